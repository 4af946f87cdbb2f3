"""xi(R, pi): the correlation in bins of transverse and line-of-sight separation.

This file has its record, `LineOfSight`; how that is stored; and how its sparse rows are merged
for a fit, so that their errors are nearly Gaussian.
"""

from dataclasses import dataclass, field, replace
from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from clustercal.arrays import BoolArray, FloatArray, IntArray
from clustercal.data.samples import FIDUCIAL_H0, layers
from clustercal.data.storage import MEASURE_AGAIN, Edit, Points, Storage, pair_labels
from clustercal.errors import InputError
from clustercal.judgements import CATALOGUE_SCALE_ERROR, FEWEST_PAIRS_IN_A_ROW

if TYPE_CHECKING:
    from sacc import Sacc

    from clustercal.data import DataSet


# Clusters further apart than this along the line of sight, in Mpc, share only the mask.
DISTANT = 255 / FIDUCIAL_H0

# More rows than this would make a likelihood slow, and add next to nothing.
MOST_ROWS = 2000
_ENTRIES_AT_ONCE = 2_000_000  # of the covariance, to bound the memory


@dataclass(frozen=True)
class SeparationRows:
    """Rows of xi(R, pi), each for two samples and one bin of separation.

    For points at fiducial distances chi_1 and chi_2, pi is |chi_1 - chi_2|, and R is the chord
    between their directions times sqrt(chi_1 chi_2). Both are comoving Mpc.

    Attributes
    ----------
    first, second
        The tracers, counted from 0: the samples of clusters, then any of galaxies.
    xi
        The Landy-Szalay estimate.
    pairs
        The weighted number of distinct pairs of clusters.
    random_share
        The fraction of all pairs of the two samples' randoms that lies in the bin.
    shot_variance
        The variance that `xi` would have for unclustered points, with these weights and randoms.
    """

    first: IntArray
    second: IntArray
    r_min: FloatArray
    r_max: FloatArray
    pi_min: FloatArray
    pi_max: FloatArray
    xi: FloatArray
    pairs: FloatArray
    random_share: FloatArray
    shot_variance: FloatArray


@dataclass(frozen=True)
class RedshiftErrors:
    """Which clusters have spectra, and what those say of the photo-z errors.

    Attributes
    ----------
    spec_fraction, patchiness
        The share of each sample that has a spectrum, and how that correlates between neighbours.
    spectra
        The clusters that calibrate the rest. With none, the catalogue's own errors stand.
    offset
        The mean of z_spec - z. Its trend with redshift was added to each photo-z before counting.
    scale, scale_error
        The width of the errors' Gaussian core over the catalogue's error, and the error of its ln.
    tail_fraction, tail_scale
        The share of a second, wider Gaussian, and its width over the catalogue's error.
    correlation
        That of the photo-z errors of neighbouring clusters.
    trend_z, trend
        The share of all clusters that have a spectrum, at some rising redshifts.
    copied, discordant
        The share of all clusters whose z_spec only repeats the photo-z, and is taken for none; and
        the share whose two redshifts disagree so far that they were left out.
    """

    spec_fraction: FloatArray
    patchiness: float = 0.0
    spectra: int = 0
    offset: float = 0.0
    scale: float = 1.0
    scale_error: float = CATALOGUE_SCALE_ERROR
    tail_fraction: float = 0.0
    tail_scale: float = 1.0
    correlation: float = 0.0
    trend_z: FloatArray = field(default_factory=lambda: np.zeros(1))
    trend: FloatArray = field(default_factory=lambda: np.zeros(1))
    copied: float = 0.0
    discordant: float = 0.0

    def spec_share(self, sample: int, z: FloatArray, weight: FloatArray) -> FloatArray:
        """Return the share with spectra at each of a sample's redshifts, given their `weight`.

        It is the `trend` of all samples, moved towards 0 or 1 until its mean is the sample's own.
        """
        trend = np.interp(z, self.trend_z, self.trend)
        mean, own = np.average(trend, weights=weight), self.spec_fraction[sample]
        if own < mean:
            return trend * own / mean
        return 1 - (1 - trend) * (1 - own) / max(1 - mean, 1e-12)


@dataclass(frozen=True)
class SeparationCovariance:
    """The analytic covariance in factors, which are far smaller than the matrix.

    Attributes
    ----------
    xi, bias
        The smooth fit for which it was worked out: each row's xi, and each sample's bias.
    noise
        One over the effective number of clusters in each sample.
    non_gaussian
        1 + Q xi for each row: the factor by which the connected correlations of three and four
        clusters raise its sample variance.
    cell
        [order, row]. The row's slices and bins as an index, with its samples in either order.
    four_clusters, three_clusters
        [cell, cell]. The covariance from two pairs with no cluster in common, at unit bias; and
        from two that share their first cluster, at unit `noise` too.
    modes
        [row, mode]. Further scatter in the model's amplitudes, where the jackknife shows it.
    """

    xi: FloatArray
    bias: FloatArray
    noise: FloatArray
    non_gaussian: FloatArray = field(metadata={"column": "CROWDING"})
    cell: IntArray
    four_clusters: FloatArray
    three_clusters: FloatArray
    modes: FloatArray = field(default_factory=lambda: np.zeros((0, 0)))


@dataclass(frozen=True)
class LineOfSight:
    """The measured xi(R, pi). `jackknife_error` is only for comparison with `error`.

    The jackknife's `realisations`, [patch, row], are kept only until they have given the `factors`.
    `uneven_depth` is the scatter between samples of any correction for a varying depth.
    """

    rows: SeparationRows
    redshifts: RedshiftErrors
    jackknife_error: FloatArray
    factors: SeparationCovariance | None = None
    realisations: FloatArray | None = None
    uneven_depth: float = 0.0

    @property
    def analytic(self) -> SeparationCovariance:
        """The `factors`, which are missing only between the counting and the covariance."""
        if self.factors is None:
            raise InputError("xi(R, pi) has no covariance. Make it with `clustercal measure`.")
        return self.factors

    @property
    def galaxy_ends(self) -> IntArray:
        """How many of each row's two tracers are galaxies."""
        ends = np.array([self.rows.first, self.rows.second])
        return np.sum(ends >= len(self.redshifts.spec_fraction), axis=0)

    def covariance_of(self, i: IntArray, j: IntArray) -> FloatArray:
        """Return the analytic covariance of rows `i` and `j`, which broadcast.

        Notes
        -----
        For rows of the samples (a, b) and (c, d), it is the sum of four terms:

        - sample variance, b_a b_b b_c b_d `four_clusters`, from two pairs with no common cluster;
        - (1 / N) times the other two biases times `three_clusters`, for each sample of N clusters
          that the rows share. Both of these terms are raised by (1 + Q xi_i) (1 + Q xi_j);
        - on the diagonal, the Poisson variance of the pairs, (1 + xi) `shot_variance`;
        - the products of the `modes`.
        """
        rows, parts = self.rows, self.analytic
        ends, cell, bias = (rows.first, rows.second), parts.cell, parts.bias
        both = bias[rows.first] * bias[rows.second]
        total = both[i] * both[j] * sum(parts.four_clusters[cell[0, i], each[j]] for each in cell)
        for a, b in product((0, 1), repeat=2):
            shared = (ends[a][i] == ends[b][j]) * parts.noise[ends[b][j]]
            others = bias[ends[1 - a][i]] * bias[ends[1 - b][j]]
            total += shared * others * parts.three_clusters[cell[a, i], cell[b, j]]
        shot = rows.shot_variance * (1 + np.maximum(parts.xi, 0))
        total = total * parts.non_gaussian[i] * parts.non_gaussian[j] + (i == j) * shot[j]
        return total + sum(mode[i] * mode[j] for mode in parts.modes.T)

    @property
    def covariance(self) -> FloatArray:
        """The analytic covariance of all rows."""
        every = np.arange(len(self.rows.xi))
        return self.covariance_of(every[:, np.newaxis], every)

    @property
    def error(self) -> FloatArray:
        """The standard deviation of each row."""
        every = np.arange(len(self.rows.xi))
        return np.sqrt(self.covariance_of(every, every))


def _check(data: "DataSet", where: str) -> None:
    if (measured := data.line_of_sight) is None:
        return
    rows, columns = measured.rows, list(vars(measured.rows).values())
    factors = list(vars(measured.factors).values()) if measured.factors else []
    is_sound = (
        all(np.shape(each) == rows.xi.shape for each in columns)
        and all(np.isfinite(each).all() for each in columns + factors)
        and np.all((rows.first >= 0) & (rows.first <= rows.second))
        and np.all(rows.second < len(data.tracers))
        and np.all((rows.r_min < rows.r_max) & (rows.pi_min < rows.pi_max))
        and np.all(rows.shot_variance > 0)
        and len(measured.redshifts.spec_fraction) == len(data.samples)
    )
    if not is_sound:
        raise InputError(
            f"{where}: the rows of xi(R, pi) are damaged or of other samples. {MEASURE_AGAIN}"
        )


def _to_sacc(_: "Sacc", data: "DataSet") -> Points | None:
    if (measured := data.line_of_sight) is None:
        return None
    rows = measured.rows
    tags = {key: getattr(rows, key) for key in ("r_min", "r_max", "pi_min", "pi_max")}
    tags["npair"] = rows.pairs
    covariance = measured.covariance if measured.factors else np.diag(measured.jackknife_error**2)
    return Points(*pair_labels(data, rows, "xiRPi"), rows.xi, covariance, tags)


def _from_sacc(data: "DataSet", edit: Edit) -> "DataSet":
    if edit.covariance is not None:
        raise InputError(
            "the covariance of xi(R, pi) has been edited, but fits build it from the factors in "
            "the metadata. Restore it, or remove the points of xi(R, pi) to fit w(theta)."
        )
    measured, keep = data.require("line_of_sight"), edit.keep
    columns = {name: each[keep] for name, each in vars(measured.rows).items()}
    if own := measured.factors:
        modes = own.modes[keep] if own.modes.size else own.modes
        own = replace(own, xi=own.xi[keep], non_gaussian=own.non_gaussian[keep], modes=modes)
        own = replace(own, cell=own.cell[:, keep])
    measured = replace(
        measured,
        rows=replace(SeparationRows(**columns), xi=edit.value),
        jackknife_error=measured.jackknife_error[keep],
        factors=own,
        realisations=None if measured.realisations is None else measured.realisations[:, keep],
    )
    return replace(data, line_of_sight=measured if keep.any() else None)


STORAGE = {
    "line_of_sight": Storage(
        "xi(R, pi)",
        "Measure again, without [line_of_sight] edges = none",
        _to_sacc,
        _from_sacc,
        check=_check,
        # `RedshiftErrors` describes only redshifts, so it may gain any such field.
        when_blind={
            LineOfSight: ("uneven_depth", "rows redshifts jackknife_error realisations"),
            SeparationRows: (
                "first second r_min r_max pi_min pi_max",
                "xi pairs random_share shot_variance",
            ),
        },
    )
}


@dataclass(frozen=True, eq=False)
class Merging:
    """Weighted means of rows. Those in `order`, from each of `starts` to the next, make one."""

    order: IntArray
    starts: IntArray
    weight: FloatArray

    def __call__(self, values: FloatArray) -> FloatArray:
        """Merge the last axis."""
        return np.add.reduceat(values.take(self.order, -1) * self.weight, self.starts, axis=-1)

    def covariance(self, measured: LineOfSight) -> FloatArray:
        """Return the covariance of the merged rows, without holding that of all rows at once."""
        every = np.arange(len(measured.rows.xi))
        parts = np.array_split(every, 1 + len(every) ** 2 // _ENTRIES_AT_ONCE)
        half = np.vstack([self(measured.covariance_of(part[:, None], every)) for part in parts])
        return self(half.T)


@dataclass(frozen=True, eq=False)
class FittedSeparations:
    """How xi(R, pi) is fitted: the merging of its rows, and their `covariance`.

    That includes the `mask_modes`, which are indexed [row before merging, mode].
    """

    merge: Merging
    mask_modes: FloatArray
    covariance: FloatArray


def _starts(cell: IntArray, pairs: FloatArray, fewest: float) -> IntArray:
    """Cut each cell's rows, which rise in pairs, into runs that each hold enough."""
    starts, held = [], fewest
    for index, (new, count) in enumerate(zip(np.diff(cell, prepend=-1), pairs, strict=True)):
        if new or held >= fewest:
            starts.append(index)
            held = 0.0
        held += count
    return np.array(starts)


def merge_sparse_rows(data: "DataSet", keep: BoolArray) -> Merging:
    """Merge rows of the same slices, R and pi, until each expects enough pairs or has them all.

    The choice and the weights follow the smooth fit behind the covariance, and so no row's noise.
    """
    measured: LineOfSight = data.require("line_of_sight")
    rows, slices = measured.rows, layers(data.tracers)
    labels = np.c_[slices[rows.first], slices[rows.second], rows.r_min, rows.pi_min]
    cell = np.unique(labels, axis=0, return_inverse=True)[1]
    one_plus_xi = 1 + np.maximum(measured.analytic.xi, 0)
    pairs = one_plus_xi / rows.shot_variance
    order = np.lexsort((pairs, cell))
    order = order[keep[order]]
    fewest, most = FEWEST_PAIRS_IN_A_ROW, max(MOST_ROWS, 2 * len(np.unique(cell[order])))
    while len(starts := _starts(cell[order], pairs[order], fewest)) > most:
        fewest *= 2
    bias = measured.analytic.bias
    weight = (bias[rows.first] * bias[rows.second] / (rows.shot_variance * one_plus_xi))[order]
    sizes = np.diff(starts, append=len(order))
    return Merging(order, starts, weight / np.repeat(np.add.reduceat(weight, starts), sizes))
