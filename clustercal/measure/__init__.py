"""From catalogues to a data vector: `clustercal measure`, under mpirun or not.

This file has the steps of a measurement, in order.
"""

import os
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from clustercal.arrays import SQUARE_DEGREE, FloatArray
from clustercal.config import read_config
from clustercal.data import DataSet
from clustercal.data.dataset import BLIND_NOTICE, check_datavector, shown_count
from clustercal.data.files import earlier_versions, is_ours, read_datavector, replace_datavector
from clustercal.errors import InputError, abort_job
from clustercal.measure.blinding import blind, phrase_tag, with_true_chi2
from clustercal.measure.core import caution, measure_statistics
from clustercal.measure.inputs import Inputs, read_inputs
from clustercal.measure.settings import Settings, read_settings
from clustercal.statistics.base import all_statistics
from clustercal.statistics.lensing import measurement as lensing
from clustercal.statistics.lensing.measurement import StackSettings

_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")


def measure_catalogue(
    inputs: Inputs, settings: Settings, *, centres: FloatArray | None = None, comm: Any = None
) -> DataSet:
    """Measure every statistic and its covariance, reading and writing no file.

    Parameters
    ----------
    inputs
        The survey. The files named in `settings` are not used.
    settings
        The bins and all other choices.
    centres
        Jackknife patch centres as unit vectors, to save finding them for each of many mocks.
    comm
        An mpi4py communicator, among whose ranks the pair counts are divided.
    """
    counted = measure_statistics(inputs, settings, centres=centres, comm=comm)
    data = _with_covariances(counted, settings, inputs.clusters.source)
    caution(data.survey.notes[len(counted.survey.notes) :], comm)
    if not (phrase := settings.blinding.phrase):
        return data
    hidden = blind(counted, phrase, settings.own.statistics)
    hidden = _with_covariances(hidden, settings, inputs.clusters.source)
    # Cautions about the blind values would differ with the shift.
    hidden = replace(hidden, survey=replace(hidden.survey, notes=data.survey.notes))
    return with_true_chi2(hidden, data)


def _with_covariances(data: DataSet, settings: Settings, source: str) -> DataSet:
    """Give each statistic the covariance that fits will use, and check the whole."""
    # One thread keeps the file the same whatever the number of cores.
    with threadpool_limits(1, "blas"):
        for statistic in all_statistics(settings.own.statistics):
            data = statistic.add_covariance(data, settings)
    check_datavector(data, source)
    return data


def measure(config_path: str | Path, overrides: Sequence[str] = ()) -> DataSet:
    """Measure every statistic of a config, as `clustercal measure` does, but write nothing.

    Parameters
    ----------
    config_path
        A measurement config, which names the catalogues and the bins.
    overrides
        Settings to replace, each as ``section.key=value``.

    Examples
    --------
    After ``clustercal mock measurement/mock_selection_catalog.ini``:

    >>> data = clustercal.measure_wtheta("measurement/mock_selection.ini", ["bins.n_theta=2"])
    >>> len(data.samples), data.wtheta.w.shape
    (6, (24,))
    """
    return _measure(_settings(config_path, overrides))


def _settings(config_path: str | Path, overrides: Sequence[str]) -> Settings | StackSettings:
    config = read_config(config_path, overrides)
    if "blinding" in config.sections and not config.sections["blinding"].get("phrase"):
        # Besides the wish to unblind, a phrase that starts with # or ; ends up here.
        caution(["[blinding] has no phrase, so this measurement is NOT blind."], None)
    return lensing.stack_settings(config) or read_settings(config)


def _measure(settings: Settings | StackSettings, comm: Any = None) -> DataSet:
    if isinstance(settings, StackSettings):
        data, phrase = lensing.gather_stacks(settings), settings.blinding.phrase
        return lensing.add_covariance(blind(data, phrase) if phrase else data)
    return measure_catalogue(read_inputs(settings), settings, comm=comm)


def run(config_path: str | Path, overrides: Sequence[str] = ()) -> None:
    """Measure, write the data vector and print a summary, on all ranks if started by mpirun."""
    with mpi_job() as comm:
        settings = _settings(config_path, overrides)
        _check_outputs(settings, Path(config_path))
        _check_kept_copies(settings)
        data = _measure(settings, comm)
        if comm is None or comm.rank == 0:
            _check_kept_copies(settings, data)
            print(summary(data))
            for path, as_sacc in ((settings.output.file, False), (settings.output.sacc, True)):
                if path is not None:
                    kept = replace_datavector(path, data, as_sacc=as_sacc)
                    print(f"Wrote {path}")
                    if kept:
                        print(f"The data vector that it replaced is kept as {kept}")


def _check_outputs(settings: Settings | StackSettings, config_path: Path) -> None:
    """Refuse, before any work, an output that would destroy something or cannot be written."""
    output = settings.output
    taken = {path.resolve() for path in (config_path, *settings.input_files)}
    for key, path in (("file", output.file), ("sacc", output.sacc)):
        if path is None:
            continue
        folder = next(parent for parent in path.resolve().parents if parent.exists())
        if path.resolve() in taken:
            fault = "is also another file of this measurement, and would be overwritten"
        elif path.is_dir():
            fault = "is a folder"
        elif not (folder.is_dir() and os.access(folder, os.W_OK)):
            fault = f"cannot be written in {folder}"
        elif path.exists() and path.stat().st_size and not is_ours(path):
            fault = "exists and is not a data vector of clustercal's, so it will not be overwritten"
        else:
            taken.add(path.resolve())
            continue
        raise InputError(f"[output] {key} = {path} {fault}. Choose another name.")


def _check_kept_copies(settings: Settings | StackSettings, data: DataSet | None = None) -> None:
    """Refuse to write blind data where a kept copy has true values or counts, or another shift."""
    paths = [path for path in (settings.output.file, settings.output.sacc) if path]
    for copy in (each for path in paths for each in (path, *earlier_versions(path))):
        if (phrase := settings.blinding.phrase) and copy.exists() and is_ours(copy):
            earlier = read_datavector(copy)
            other_counts = data and bool(data.survey.area) != bool(earlier.survey.area)
            other_phrase = earlier.blind_tag not in ("", phrase_tag(phrase))
            if not earlier.blind or other_phrase or other_counts:
                raise InputError(
                    f"{copy} is not blind{' in the same way' * earlier.blind}, and a copy of it "
                    "beside the new data vector would give the shift away. Choose another name in "
                    "[output], or move that file away."
                )


@contextmanager
def mpi_job() -> Iterator[Any]:
    """Yield the world communicator, or None for one process. An error on any rank ends them all."""
    comm = _communicator()
    try:
        yield comm
    except BaseException as error:
        if comm is None:
            raise
        is_input = isinstance(error, InputError)
        abort_job(comm, f"clustercal: {error}" if is_input else traceback.format_exc())


def _communicator() -> Any:
    sizes = [os.environ[name] for name in _SIZE_VARIABLES if name in os.environ]
    if not any(size != "1" for size in sizes) and "PMIX_RANK" not in os.environ:
        return None
    try:
        from mpi4py import MPI
    except ImportError as error:
        if not sizes or set(sizes) == {"1"}:
            return None
        raise InputError("Started by mpirun, but mpi4py is not installed. Install it.") from error
    return MPI.COMM_WORLD if MPI.COMM_WORLD.size > 1 else None


def summary(data: DataSet) -> str:
    """Describe what was dropped, the samples, the diagnostics and the vector.

    For blind data it is the same whatever the phrase.
    """
    survey = data.survey
    lines = [BLIND_NOTICE] * data.blind
    lines += survey.columns
    lines += [f"Dropped: {lost.count:,} {lost.reason}" for lost in survey.dropped]
    lines.append("sample     redshift      richness    clusters   sigma_z")
    for sample in data.samples:
        z, richness = (f"{low:g}-{high:g}" for low, high in (sample.z_range, sample.richness_range))
        sigma, count = sample.mean_sigma_z, shown_count(data, sample)
        lines.append(f"{sample.name:<10} {z:<13} {richness:<10} {count:>9} {sigma:>9.4f}")
    lines.append(f"Pivot: {data.proxy.name} {data.proxy.pivot:g} and z = {data.proxy.pivot_z:g}")
    if survey.area is not None:
        area, error = survey.area / SQUARE_DEGREE, survey.area_error / SQUARE_DEGREE
        lines.append(f"Effective area: {area:,.1f} +- {error:.1f} square degrees")
    if survey.completeness:
        lines.append("The model of counts is corrected by [region] completeness_file")
    if table := survey.limit or survey.noise:
        what, patches = "limit" if survey.limit else "noise", len(table.names)
        lines.append(
            f"The model follows [selection] {what}, in {patches} patch{'es' * (patches > 1)}. "
            "Any bin with under two clusters is left out"
        )
    for trend in survey.trends:
        lines.append(
            f"Condition {trend.name}: slope {trend.slope:.3g} +- {trend.slope_error:.2g}; chi2 "
            f"{trend.chi2_before:.1f} before and {trend.chi2_after:.1f} after weighting, for "
            f"{trend.dof} degrees of freedom{'' if trend.weighted else ' (not weighted)'}"
        )
    if sz := survey.sz_delta:
        lines.append(f"SZ sample: {sz.count} clusters, <Delta> = {sz.mean:.4f} +- {sz.error:.4f}")
    for statistic in all_statistics():
        lines += statistic.summary(data)
    lines += [f"{len(rows.value)} values of {rows.name}" for rows in data.stacked]
    return "\n".join(lines)
