"""A data set as SACC, the format of LSST DESC.

w(theta) and the counts are SACC's own data points. What it has no type for goes in its metadata,
as a compressed twopoint file. On reading, the points and their covariance are what counts, so
cuts and edits made with the `sacc` package take effect.
"""

import base64
import io
import logging
import warnings
import zlib
from contextlib import redirect_stdout
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from astropy.io import fits

from clustercal.arrays import ARCMIN, SQUARE_DEGREE, FloatArray
from clustercal.data.correlations import Correlations
from clustercal.data.dataset import DataSet, check_datavector
from clustercal.data.samples import binned_sample
from clustercal.data.survey import Survey
from clustercal.data.twopoint import from_hdus, nz, nz_edges, to_hdus
from clustercal.errors import InputError

if TYPE_CHECKING:
    from sacc import BaseTracer, DataPoint, Sacc

log = logging.getLogger("clustercal")

WTHETA, COUNTS, DELTA_SIGMA = "cluster_density_xi", "cluster_counts", "cluster_delta_sigma"
_REST = "clustercal_data_set"
# Version 1 wrote only the second.
OUR_METADATA = (_REST, "jackknife_patches")


def is_sacc(path: str | Path) -> bool:
    """Say whether a file is SACC, in FITS or HDF5."""
    with Path(path).open("rb") as file:
        if file.read(4) == b"\x89HDF":
            return True
    with fits.open(path) as hdus:
        return "CLCALFMT" not in hdus[0].header and any("SACCTYPE" in x.header for x in hdus)


def open_sacc(path: str | Path) -> "Sacc":
    """Load any SACC file, without what the package prints and warns of old layouts."""
    from sacc import Sacc

    with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        file = Sacc.load(str(path))
        file.mean = file.mean  # Turns masked values into NaN.
    return file


def save_sacc(path: Path, data: DataSet) -> None:
    """Write a data set as SACC, in FITS."""
    file = _to_sacc(data)
    # Without its w, so that blinding the points leaves no copy of them.
    rest = replace(data, wtheta=data.wtheta and replace(data.wtheta, w=0 * data.wtheta.theta))
    to_hdus(rest).writeto(buffer := io.BytesIO())
    file.metadata[_REST] = base64.b64encode(zlib.compress(buffer.getvalue())).decode()
    file.save_fits(str(path), overwrite=True)


def _to_sacc(data: DataSet) -> "Sacc":
    """Return the part of a data set for which SACC has types."""
    from sacc import Sacc
    from scipy.linalg import block_diag

    file, edges = Sacc(), nz_edges(data.samples)
    for sample in data.samples:
        keys = ("z_min", "z_max", "richness_min", "richness_max")
        limits = zip(keys, (*sample.z_range, *sample.richness_range), strict=True)
        about = {"count": sample.count} | {key: float(x) for key, x in limits if x < np.inf}
        z, density = (edges[:-1] + edges[1:]) / 2, nz(sample, edges)
        file.add_tracer("NZ", sample.name, z, density, quantity="cluster_density", metadata=about)
    blocks = [_add_wtheta(file, data, data.wtheta)] if data.wtheta else []
    # DESC's bins have no place for a split, and its counts none for weights.
    if data.survey.area and all(s.split_index is None and s.mean_weight == 1 for s in data.samples):
        blocks.append(_add_counts(file, data))
    if blocks:
        file.add_covariance(block_diag(*blocks))
    if data.blind:
        file.metadata["blind"] = True
    return file


def _add_wtheta(file: "Sacc", data: DataSet, rows: Correlations) -> FloatArray:
    for k, theta in enumerate(rows.theta):
        file.add_data_point(
            WTHETA,
            (data.samples[rows.first[k]].name, data.samples[rows.second[k]].name),
            rows.w[k],
            theta=theta / ARCMIN,
            theta_min=rows.theta_min[k] / ARCMIN,
            theta_max=rows.theta_max[k] / ARCMIN,
            npair=rows.pairs[k],
        )
    file.metadata.update(covariance_method=rows.covariance_method, jackknife_patches=rows.patches)
    return rows.covariance


def _add_counts(file: "Sacc", data: DataSet) -> FloatArray:
    """Add the counts, and return their covariance from shot noise and the error of the area."""
    survey, counts = data.survey, np.array([float(sample.count) for sample in data.samples])
    areas = survey.areas(max(sample.slice_index for sample in data.samples) + 1)
    for sample in data.samples:
        i, j = sample.slice_index, sample.richness_index
        names = (f"survey_{i}" if survey.slice_areas else "survey", f"bin_z_{i}", f"rich_{j}")
        with np.errstate(divide="ignore"):
            values = ([areas[i] / SQUARE_DEGREE], sample.z_range, np.log10(sample.richness_range))
        for kind, name, own in zip(("survey", "bin_z", "bin_richness"), names, values, strict=True):
            if name not in file.tracers:
                file.add_tracer(kind, name, *np.array(own))
        file.add_data_point(COUNTS, names, sample.count)
    return np.diag(counts) + np.outer(counts, counts) * (survey.area_error / areas.max()) ** 2


def load_sacc(path: str | Path) -> DataSet:
    """Read a SACC file of ours whole, or the cluster counts in another code's."""
    from sacc import Sacc

    # The package prints and warns of old layouts and of empty selections.
    with redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        file = Sacc.load(str(path))
        if _REST in file.metadata:
            packed = zlib.decompress(base64.b64decode(file.metadata[_REST]))
            data = _with_points(from_hdus(fits.HDUList.fromstring(packed), path), file, path)
        else:
            data = _counts_alone(file, path)
    check_datavector(data, str(path))
    return data


def _with_points(data: DataSet, file: "Sacc", path: str | Path) -> DataSet:
    """Return `data` with the file's w(theta). Refuse other edits, which a fit would ignore."""
    written = _to_sacc(data)
    counts = [
        {p.tracers: p.value for p in each.get_data_points(COUNTS)} for each in (file, written)
    ]
    edited = [
        name
        for name in written.tracers.keys() & file.tracers.keys()
        if not _same_tracer(file.tracers[name], written.tracers[name])
    ]
    if edited or (counts[0] and counts[0] != counts[1]):
        raise InputError(
            f"{path}: {f'the tracer {min(edited)} has' if edited else 'the counts have'} been "
            "edited since clustercal wrote the file. Only w(theta) and its covariance may be: "
            "make other changes in the config, and measure again."
        )
    index = file.indices(WTHETA)
    if data.wtheta is None or not len(index):
        return replace(data, wtheta=None, cross_covariance=None)

    def label(point: "DataPoint") -> tuple[object, ...]:
        return (*sorted(point.tracers), *map(point.get_tag, ("theta_min", "theta_max")))

    known = {label(point): k for k, point in enumerate(written.get_data_points(WTHETA))}
    keep = np.array([known.get(label(file.data[k]), -1) for k in index])
    if keep.min() < 0 or not file.has_covariance():
        raise InputError(
            f"{path}: its w(theta) has lost its covariance, or has bins that clustercal did not "
            "measure. Measure again with the bins that you want."
        )
    rows = replace(data.wtheta.select(keep), w=file.mean[index])
    covariance = file.covariance.dense[np.ix_(index, index)]
    if not np.array_equal(covariance, rows.covariance):
        rows = replace(rows, covariance=covariance, covariance_method="given", rough=None)
        # A count of patches that was left as we wrote it says nothing of the new matrix.
        patches = int(file.metadata.get("jackknife_patches", 0))
        rows = replace(rows, patches=0 if patches == rows.patches else patches)
    joint = data.cross_covariance
    return replace(data, wtheta=rows, cross_covariance=None if joint is None else joint[keep])


def _same_tracer(a: "BaseTracer", b: "BaseTracer") -> bool:
    keys = [key for key in ("z", "nz", "lower", "upper", "sky_area") if hasattr(b, key)]
    return all(np.allclose(getattr(a, key), getattr(b, key), 1e-6, 1e-6) for key in keys)


def _counts_alone(file: "Sacc", path: str | Path) -> DataSet:
    """Return counts in DESC's convention: by survey, bin of z and bin of log10(richness)."""
    found, areas = {}, set()
    for point in (points := file.get_data_points(COUNTS)):
        own = {file.tracers[name].type_name: file.tracers[name] for name in point.tracers}
        if own.keys() == {"survey", "bin_z", "bin_richness"} and point.value % 1 == 0:
            z, richness = own["bin_z"], own["bin_richness"]
            ends = [z.lower, z.upper, 10**richness.lower, 10**richness.upper]
            edges = np.strings.mod("%.10g", np.array(ends)).astype(float).tolist()
            found[tuple(edges[:2]), tuple(edges[2:])] = int(point.value)
            areas.add(float(own["survey"].sky_area))
    slices, bins = (sorted({key[axis] for key in found}) for axis in (0, 1))
    if not (len(points) == len(found) == len(slices) * len(bins) and len(areas) == 1):
        raise InputError(
            f"{path}: a SACC file of {', '.join(file.get_data_types())} that this clustercal "
            f"did not write. Of such a file it reads only {COUNTS}: whole numbers, for one "
            "survey and each bin_z and bin_richness. For w(theta), run `clustercal measure`."
        )
    samples = tuple(
        binned_sample(i, j, z, richness, found[z, richness])
        for (i, z), (j, richness) in product(enumerate(slices), enumerate(bins))
    )
    unread = ", ".join(sorted(set(file.get_data_types()) - {COUNTS}))
    note = (
        f"Only the counts of {Path(path).name} are read{f', not its {unread}' * bool(unread)}. "
        "Their covariance comes from the model, and redshifts and the area are taken as exact."
    )
    log.warning("Caution: %s", note)
    survey = Survey(area=areas.pop() * SQUARE_DEGREE, notes=(note,))
    return DataSet(samples, origin=f"Counts from {Path(path).name}", survey=survey)
