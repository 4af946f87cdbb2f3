"""The data set: samples, statistics of them, and what must hold before it is written or fitted."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, overload

import numpy as np

from clustercal.arrays import BoolArray, FloatArray, IntArray, is_positive_definite
from clustercal.data.proxy import RICHNESS, Proxy
from clustercal.data.samples import Galaxies, Sample, Tracer
from clustercal.data.survey import Survey
from clustercal.errors import InputError
from clustercal.statistics.cells import Cells
from clustercal.statistics.lensing import LensingMasses, Profiles, check_profiles
from clustercal.statistics.wtheta import Correlations
from clustercal.statistics.xi_rp_pi import LineOfSight, SeparationRows

# The fields of DataSet that a likelihood may need: what each is called, and how to get it.
STATISTICS = {
    "wtheta": ("w(theta)", "Make it with `clustercal measure`"),
    "line_of_sight": ("xi(R, pi)", "Measure again, without [line_of_sight] edges = none"),
    "galaxy_wtheta": ("w(theta) of galaxies", "Measure again with a [galaxies] file"),
    "cells": ("counts in cells", "Measure again with a [cells] nside other than 0"),
    "lensing_masses": ("lensing masses", "Set [clustercal] lensing_file"),
    "profiles": ("lensing profiles", "Measure again with a [lensing] folder or file"),
}
BLIND_NOTICE = (
    "BLIND. The data were shifted by a secret amount, so no mass or cosmology here is the true one."
)
_CURE = "Make the file again with `clustercal measure`."


@dataclass(frozen=True)
class DataSet:
    """Everything that a fit needs, and no catalogue rows. Every statistic is optional.

    A new field of this class, of `Survey` or of `Sample` is saved with no further code, provided
    that it has a default and a type that `records.py` lists.

    Attributes
    ----------
    samples
        The tracers, with their counts.
    wtheta
        Rows of w(theta): `w`, `covariance`, the samples `first` and `second`, and `theta_min` and
        `theta_max` in radians.
    line_of_sight
        xi(R, pi). Its `rows` have `xi`, and their edges in comoving Mpc.
    cells, lensing_masses, profiles
        Counts in cells; log10 of M200m h / Msun; and DeltaSigma in Msun / pc^2.
    proxy
        What their richness is, and its pivot.
    config, origin
        The text of the settings that made it, and a line that says where the numbers come from.
    truth
        A mock's parameters, keyed ``section--name``.
    cross_slices, cross_covariance
        w(theta) between redshift slices that is not fitted; and the covariance of `wtheta` (first
        axis) with it, by the same method as its own.
    shot_noise
        [sample, sample]. One over the effective number of clusters on the diagonal, plus one over
        that of the randoms wherever two samples share them.
    blind, blind_tag
        Whether every statistic has been shifted by a secret amount; and four characters that data
        sets share if they had one phrase.
    galaxies
        Further tracers. Rows number them on after the `samples`.
    galaxy_wtheta
        The rows of `wtheta`, then those with galaxies in each slice, with one covariance.

    Examples
    --------
    >>> data = clustercal.read_datavector("data/sdss_dr8_ngc.fits")
    >>> isinstance(data, clustercal.DataSet), data.samples[0].z_range
    (True, (0.18, 0.26))
    """

    samples: tuple[Sample, ...]
    wtheta: Correlations | None = None
    config: str = ""
    origin: str = ""
    truth: dict[str, float] = field(default_factory=dict)
    cross_slices: Correlations | None = None
    cross_covariance: FloatArray | None = None
    cells: Cells | None = None
    survey: Survey = field(default_factory=Survey)
    shot_noise: FloatArray | None = None
    line_of_sight: LineOfSight | None = None
    lensing_masses: LensingMasses | None = None
    profiles: Profiles | None = None
    proxy: Proxy = RICHNESS
    blind: bool = False
    galaxies: tuple[Galaxies, ...] = ()
    galaxy_wtheta: Correlations | None = None
    blind_tag: str = ""

    @property
    def tracers(self) -> tuple[Tracer, ...]:
        """The samples of clusters, then those of galaxies."""
        return (*self.samples, *self.galaxies)

    def galaxy_ends(self, rows: Correlations | SeparationRows) -> IntArray:
        """Return how many of each row's two tracers are galaxies."""
        return np.sum(np.array([rows.first, rows.second]) >= len(self.samples), axis=0)

    @overload
    def require(self, name: Literal["wtheta"]) -> Correlations: ...
    @overload
    def require(self, name: str) -> Any: ...
    def require(self, name: str) -> Any:
        """Return one of the `STATISTICS`, or refuse a data set that lacks it."""
        what, cure = STATISTICS[name]
        if (statistic := getattr(self, name)) is None:
            if self.blind and name in ("cells", "lensing_masses", "galaxy_wtheta"):
                cure = "They cannot be blinded. Measure again without [blinding]"
            raise InputError(
                f"The data vector has no {what}. {cure}, or use a pipeline that does not fit it."
            )
        return statistic


def shown_count(data: DataSet, sample: Sample) -> str:
    """Return a count to print. A shifted one would unblind whoever knows the catalogue's size."""
    return "blind" if data.blind else f"{sample.count:,.10g}"


def with_rows(data: DataSet, rows: Correlations, fitted: BoolArray) -> DataSet:
    """Return `data` with the `fitted` rows as its w(theta), and any others as `cross_slices`."""
    if fitted.all():
        return replace(data, wtheta=rows, cross_slices=None, cross_covariance=None)
    return replace(
        data,
        wtheta=rows.select(fitted),
        cross_slices=replace(rows.select(~fitted), influence=None),
        cross_covariance=rows.covariance[np.ix_(fitted, ~fitted)],
    )


def with_notes(data: DataSet, notes: list[str]) -> DataSet:
    """Return `data` with more cautions."""
    return replace(data, survey=replace(data.survey, notes=(*data.survey.notes, *notes)))


def check_datavector(data: DataSet, where: str) -> None:
    """Refuse a data vector that would give a fit no meaning. `where` starts the message."""
    for sample in data.samples:
        _check_sample(sample, where)
    if data.wtheta is not None:
        _check_rows(data.wtheta, len(data.samples), f"{where}, wtheta")
        if data.wtheta.jackknife:
            _check_rows(data.wtheta.with_jackknife(), len(data.samples), f"{where}, wtheta")
        if not is_positive_definite(data.wtheta.covariance):
            raise InputError(
                f"{where}: the covariance is not symmetric and positive definite. "
                "Measure again with more jackknife patches, or with fewer or wider bins."
            )
    if data.profiles is not None:
        check_profiles(data.profiles, where)
    if data.cross_slices is not None:
        _check_rows(data.cross_slices, len(data.samples), f"{where}, cross-slice rows")
    if data.galaxy_wtheta is not None:
        _check_rows(data.galaxy_wtheta, len(data.tracers), f"{where}, rows with galaxies")
    measured = data.line_of_sight
    if measured and not measured.is_sound(len(data.samples), len(data.tracers)):
        raise InputError(f"{where}: the rows of xi(R, pi) are damaged or of other samples. {_CURE}")
    if data.cells is not None and not _sound_cells(data.cells, data.samples):
        raise InputError(f"{where}: the counts in cells are damaged or of other samples. {_CURE}")


def _check_rows(rows: Correlations, n_samples: int, where: str) -> None:
    n = len(rows.w)
    if n == 0 or rows.covariance.shape != (n, n):
        raise InputError(
            f"{where}: {n} rows but a covariance of shape {rows.covariance.shape}. {_CURE}"
        )
    bins = np.sort([rows.first, rows.second], axis=0)
    _, first_seen = np.unique(np.vstack([bins, rows.theta_min]), axis=1, return_index=True)
    faults = {
        "w is not finite": ~np.isfinite(rows.w),
        "the covariance is not finite": ~np.isfinite(rows.covariance).all(axis=1),
        "the covariance is not symmetric": ~(
            abs(rows.covariance - rows.covariance.T) <= 1e-8 * np.outer(rows.error, rows.error)
        ).all(axis=1),
        f"a sample is not among 1 to {n_samples}": (bins[0] < 0) | (bins[1] >= n_samples),
        "the angles are not a range within 0 to 180 degrees": ~(
            (rows.theta_min > 0) & (rows.theta_min < rows.theta_max) & (rows.theta_max < 3.1416)
        ),
        "an earlier row is repeated": ~np.isin(np.arange(n), first_seen),
    }
    for fault, bad in faults.items():
        if bad.any():
            raise InputError(f"{where}: {fault} in row {np.argmax(bad) + 1}. {_CURE}")


def _sound_cells(cells: Cells, samples: tuple[Sample, ...]) -> bool:
    n_cells, n_slices = len(cells.pixel), samples[-1].slice_index + 1
    amounts = (cells.counts, cells.share, cells.separations, cells.noise, cells.redundancy - 1)
    return bool(
        cells.counts.shape == cells.share.shape == (n_cells, len(samples))
        and cells.kind.shape == (n_cells, n_slices)
        and cells.kind.max() < cells.noise.shape[1]
        and all(np.all((each >= 0) & (each < np.inf)) for each in amounts)
    )


def _check_sample(sample: Sample, where: str) -> None:
    nodes, window = sample.nodes, sample.window
    sound = (
        all(np.isfinite(array).all() for array in (*vars(nodes).values(), *vars(window).values()))
        and abs(nodes.weight.sum() - 1) < 1e-6
        and np.all(nodes.richness > 0)
        and np.all((window.z_low < window.z_high) & (window.sigma >= 0) & (window.weight >= 0))
        and window.weight.sum() > 0
    )
    if not sound:
        raise InputError(f"{where}: the nodes or window of {sample.name} are damaged. {_CURE}")
