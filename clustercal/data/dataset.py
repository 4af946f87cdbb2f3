"""The data set: samples, statistics of them, and what must hold before it is written or fitted."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, overload

import numpy as np

from clustercal.arrays import FloatArray, IntArray
from clustercal.data.samples import RICHNESS, Galaxies, Proxy, Sample, Tracer
from clustercal.data.storage import MEASURE_AGAIN, STACKED_STORAGE, Stacked
from clustercal.data.survey import Survey
from clustercal.errors import InputError
from clustercal.statistics import cells, counts, lensing, wtheta, xi_rp_pi
from clustercal.statistics.cells import Cells
from clustercal.statistics.counts import CountsCovariance, Unbinned
from clustercal.statistics.lensing import LensingMasses, Profiles
from clustercal.statistics.wtheta import Correlations
from clustercal.statistics.xi_rp_pi import LineOfSight, SeparationRows

# How each statistic is stored, in the order of a SACC file's points.
STORAGE = {
    **wtheta.STORAGE,
    **xi_rp_pi.STORAGE,
    **lensing.STORAGE,
    **cells.STORAGE,
    **counts.STORAGE,
    "stacked": STACKED_STORAGE,
}
# How the `origin` of a simulated data set starts.
SIMULATED, NOISELESS = "SIMULATED", "SIMULATED without noise"
BLIND_NOTICE = (
    "BLIND. The data were shifted by a secret amount, so no mass or cosmology here is the true one."
)


@dataclass(frozen=True)
class DataSet:
    """Everything that a fit needs, and no catalogue rows unless `unbinned`. Each part is optional.

    A new field of this class or of `Survey` is saved with no further code, provided that it has a
    default and a type that `twopoint.py` lists.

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
    stacked
        Users' own statistics, each with its `name`, and each row's `sample` and `value`.
    unbinned
        If it was asked for, each cluster's `richness` and `z`.
    counts_covariance
        What a SACC file gave, if that was more than shot noise.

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
    stacked: tuple[Stacked, ...] = ()
    unbinned: Unbinned | None = None
    counts_covariance: CountsCovariance | None = None

    @property
    def tracers(self) -> tuple[Tracer, ...]:
        """The samples of clusters, then those of galaxies."""
        return (*self.samples, *self.galaxies)

    @property
    def tracer_noise(self) -> FloatArray:
        """One over the effective number of each of the `tracers`, with their randoms' part."""
        assert self.shot_noise is not None
        return np.r_[np.diag(self.shot_noise), [each.noise for each in self.galaxies]]

    def galaxy_ends(self, rows: Correlations | SeparationRows) -> IntArray:
        """Return how many of each row's two tracers are galaxies."""
        return np.sum(np.array([rows.first, rows.second]) >= len(self.samples), axis=0)

    @overload
    def require(self, name: Literal["wtheta"]) -> Correlations: ...
    @overload
    def require(self, name: str) -> Any: ...
    def require(self, name: str) -> Any:
        """Return the record in a field, or refuse a data set that lacks it."""
        what, cure, *_ = STORAGE[name]
        if (statistic := getattr(self, name)) is None:
            if self.blind and not STORAGE[name].when_blind:
                cure = "They cannot be blinded. Measure again without [blinding]"
            raise InputError(
                f"The data vector has no {what}. {cure}, or use a pipeline that does not fit it."
            )
        return statistic


def shown_count(data: DataSet, sample: Sample) -> str:
    """Return a count to print. A shifted one would unblind whoever knows the catalogue's size."""
    return "blind" if data.blind else f"{sample.count:,.10g}"


def with_notes(data: DataSet, notes: list[str]) -> DataSet:
    """Return `data` with more cautions."""
    return replace(data, survey=replace(data.survey, notes=(*data.survey.notes, *notes)))


def check_datavector(data: DataSet, where: str) -> None:
    """Refuse a data vector that would give a fit no meaning. `where` starts the message."""
    for sample in data.samples:
        _check_sample(sample, where)
    for storage in STORAGE.values():
        storage.check(data, where)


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
        raise InputError(
            f"{where}: the nodes or window of {sample.name} are damaged. {MEASURE_AGAIN}"
        )
