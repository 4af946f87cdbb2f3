"""xi(R, pi): the correlation in bins of transverse and line-of-sight separation.

This file has its record, `LineOfSight`; how that is stored; and what a fit makes of it: sparse
rows are merged, so that their errors are nearly Gaussian, and a wrong mask is marginalised over.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from scipy.sparse import csr_array, diags_array, eye_array

from clustercal import judgements
from clustercal.arrays import BoolArray, FloatArray, IntArray, row_labels
from clustercal.data.samples import FIDUCIAL_H0, Tracer, fiducial_distance, layers, slices_of
from clustercal.data.storage import MEASURE_AGAIN, Edit, Points, Storage, pair_labels
from clustercal.errors import InputError

if TYPE_CHECKING:
    from sacc import Sacc

    from clustercal.data import DataSet


# Clusters further apart than this along the line of sight, in Mpc, share only the mask.
DISTANT = 255 / FIDUCIAL_H0

# More rows than this would make a likelihood slow, and add next to nothing.
MOST_ROWS = 2000
# Rows of more slices than this are merged in bands of neighbours, which still show any trend.
_MOST_BANDS = 10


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
    scale_error: float = judgements.CATALOGUE_SCALE_ERROR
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
        from two that share their first cluster, at unit `noise` too. Only their symmetric parts
        count, and only the first's sum over both orders. So each sum is kept in one entry.
    modes
        [row, mode]. Further scatter in the model's amplitudes, where the jackknife shows it.
    """

    xi: FloatArray
    bias: FloatArray
    noise: FloatArray
    non_gaussian: FloatArray = field(metadata={"column": "CROWDING"})
    cell: IntArray
    four_clusters: csr_array
    three_clusters: csr_array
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

    def _terms(self, weights: csr_array) -> Iterator[tuple[csr_array, csr_array]]:
        """Yield matrices A and C for each term A C A^T in the covariance of sums of the rows.

        The `weights` of the sums are indexed [sum, row].

        Notes
        -----
        For rows i and j, of the samples (a, b) and (c, d), the terms are:

        - the Poisson variance of the pairs, (1 + xi) `shot_variance`, where i = j;
        - sample variance, b_a b_b b_c b_d `four_clusters`, from two pairs with no common cluster;
        - (1 / N) times the other two biases times `three_clusters`, for each sample of N clusters
          that the rows share. This term and the last are raised by (1 + Q xi_i) (1 + Q xi_j).
        """
        rows, parts = self.rows, self.analytic
        yield weights, diags_array(rows.shot_variance * (1 + np.maximum(parts.xi, 0)))

        ends = np.array([rows.first, rows.second])
        shape = len(rows.xi), parts.four_clusters.shape[0]
        row = np.broadcast_to(np.arange(len(rows.xi)), ends.shape)

        def by_cell(factor: FloatArray, used: BoolArray) -> csr_array:
            """Add up some of a `factor` [order, row] in each sum and cell."""
            values = (factor * parts.non_gaussian)[used]
            return weights @ csr_array((values, (row[used], parts.cell[used])), shape)

        # Each of the two ways to match the rows' samples is counted twice.
        both = parts.bias[ends] * parts.bias[ends[::-1]] / np.sqrt(2)
        yield by_cell(both, np.full(ends.shape, True)), parts.four_clusters
        for sample, noise in enumerate(parts.noise):
            other = parts.bias[ends[::-1]] * np.sqrt(noise)
            yield by_cell(other, ends == sample), parts.three_clusters

    def covariance_of(self, weights: csr_array) -> FloatArray:
        """Return the analytic covariance of sums of the rows, with `weights` [sum, row]."""
        modes = weights @ self.analytic.modes.reshape(weights.shape[1], -1)
        total = modes @ modes.T
        for sums, factor in self._terms(weights):
            used = np.flatnonzero(np.diff(sums.indptr))  # A sample is in few of the sums.
            own = sums[used]
            total[np.ix_(used, used)] += (own @ factor @ own.T).toarray()
        return (total + total.T) / 2

    @property
    def covariance(self) -> FloatArray:
        """The analytic covariance of all rows."""
        return self.covariance_of(eye_array(len(self.rows.xi), format="csr"))

    @property
    def error(self) -> FloatArray:
        """The standard deviation of each row."""
        parts = self.analytic
        # Only the entries that join a row's own two cells matter.
        own = np.hstack([parts.cell[[0, 0]], parts.cell, parts.cell[::-1], parts.cell[[1, 1]]])
        kept = csr_array((np.full(own.shape[1], True), tuple(own)), parts.four_clusters.shape)
        four, three = kept * parts.four_clusters, kept * parts.three_clusters
        few = replace(parts, four_clusters=four, three_clusters=three)
        terms = replace(self, factors=few)._terms(eye_array(len(self.rows.xi), format="csr"))
        variance = sum((sums @ factor * sums).sum(axis=1) for sums, factor in terms)
        return np.sqrt(variance + sum(mode**2 for mode in parts.modes.T))


def _check(data: "DataSet", where: str) -> None:
    if (measured := data.line_of_sight) is None:
        return
    rows, columns = measured.rows, list(vars(measured.rows).values())
    factors = list(vars(measured.factors).values()) if measured.factors else []
    factors = [each.data if isinstance(each, csr_array) else each for each in factors]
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

    @cached_property
    def _matrix(self) -> csr_array:
        return csr_array((self.weight, self.order, np.append(self.starts, len(self.order))))

    def __call__(self, values: FloatArray) -> FloatArray:
        """Merge the last axis."""
        used = values.reshape(-1, values.shape[-1])[:, : self._matrix.shape[1]]
        return (self._matrix @ used.T).T.reshape(*values.shape[:-1], -1)

    def covariance(self, measured: LineOfSight) -> FloatArray:
        """Return the covariance of the merged rows, without holding that of all rows at once."""
        shape = len(self.starts), len(measured.rows.xi)
        ends = np.append(self.starts, len(self.order))
        return measured.covariance_of(csr_array((self.weight, self.order, ends), shape))


def weighted_means(order: IntArray, starts: IntArray, weight: FloatArray) -> Merging:
    """Return the `Merging` in which each of the data's rows counts in proportion to a `weight`."""
    totals = np.repeat(np.add.reduceat(weight[order], starts), np.diff(starts, append=len(order)))
    return Merging(order, starts, weight[order] / totals)


@dataclass(frozen=True, eq=False)
class FittedSeparations:
    """How xi(R, pi) is fitted: the merging of its rows, and their `covariance`.

    That is the covariance `of_pairs`, plus the outer product of each of the `mask_modes`, which are
    indexed [row before merging, mode].
    """

    merge: Merging
    mask_modes: FloatArray
    of_pairs: FloatArray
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
    """Merge rows of the same bands of slices, R and pi, until each expects enough pairs or all.

    The choice and the weights follow the smooth fit behind the covariance, and so no row's noise.
    """
    measured: LineOfSight = data.require("line_of_sight")
    rows, ends = measured.rows, np.array([measured.rows.first, measured.rows.second])
    slices, layer = slices_of(data.tracers), layers(data.tracers)
    kinds = (np.arange(len(layer)) - np.searchsorted(layer, layer))[ends]  # places in their slices
    bands = slices // math.ceil((slices.max() + 1) / _MOST_BANDS)
    bands[len(data.samples) :] += _MOST_BANDS  # Galaxies are not merged with clusters.
    cell = row_labels(*bands[ends], rows.r_min, rows.pi_min)
    one_plus_xi = 1 + np.maximum(measured.analytic.xi, 0)
    pairs = one_plus_xi / rows.shot_variance
    # One pair in a row that expects far fewer would fail any chi2. So such rows join those of
    # other bands, and then of other pi, apart from the first bin, which has most signal.
    for shared in ([rows.r_min, rows.pi_min], [rows.r_min, rows.pi_min > 0]):
        is_sparse = np.bincount(cell, pairs * keep)[cell] < 1
        cell = row_labels(np.where(is_sparse, -1 - row_labels(measured.galaxy_ends, *shared), cell))
    # Rows of the same two richnesses stay together, so that the trend with richness survives.
    alike = row_labels(cell, *np.where(np.diff(bands[ends], axis=0), kinds, np.sort(kinds, axis=0)))
    order = np.lexsort((pairs, alike, np.bincount(alike, pairs)[alike], cell))
    order = order[keep[order]]
    fewest, most = judgements.FEWEST_PAIRS_IN_A_ROW, max(MOST_ROWS, 2 * len(np.unique(cell[order])))
    while len(starts := _starts(cell[order], pairs[order], fewest)) > most:
        fewest *= 2
    bias = measured.analytic.bias
    weight = bias[rows.first] * bias[rows.second] / (rows.shot_variance * one_plus_xi)
    return weighted_means(order, starts, weight)


def mask_modes(
    samples: Sequence[Tracer], measured: LineOfSight, error: float = judgements.MASK_ERROR
) -> FloatArray:
    """Return the changes in xi that errors in the mask can make, indexed [row, mode].

    Each mode has a unit Gaussian prior. `error` is the standard deviation of the mask's own
    angular correlation m(theta). `samples` are all the tracers. Galaxies have a mask of their own,
    so their rows, and those that cross them with clusters, each have another m.

    Notes
    -----
    Holes that the randoms lack turn 1 + xi into (1 + m) (1 + xi), at every pi alike. m is a
    Gaussian process in ln(theta). Each two slices also get a smaller constant of their own. Where
    the depth was found uneven, each two samples also get a loose constant and a tilt of their own.
    """
    rows = measured.rows
    chi = fiducial_distance(np.array([each.mean_z for each in samples]))
    ln_angle = np.log(rows.r_min * rows.r_max / (chi[rows.first] * chi[rows.second])) / 2
    centres = np.arange(ln_angle.min() - 1.5, ln_angle.max() + 1.9, 0.5)
    bumps = np.exp(-((np.subtract.outer(ln_angle, centres) / judgements.MASK_SMOOTHNESS) ** 2))
    bumps /= np.linalg.norm(bumps, axis=1, keepdims=True)
    kinds = measured.galaxy_ends[:, np.newaxis]
    bumps = np.hstack([bumps * (kinds == each) for each in np.unique(kinds)])
    group = row_labels(*layers(samples)[[rows.first, rows.second]])
    modes = error * np.hstack(
        [bumps, judgements.MASK_SHARE_BY_SLICE * np.eye(group.max() + 1)[group]]
    )
    if measured.uneven_depth and error:
        pair = row_labels(rows.first, rows.second)
        own = np.eye(pair.max() + 1)[pair]
        tilt = own * np.subtract.outer(ln_angle, ln_angle @ own / own.sum(axis=0))
        modes = np.hstack([modes, measured.uneven_depth * np.hstack([2 * own, tilt / 4])])
    return modes * (1 + measured.analytic.xi[:, np.newaxis])


def fitted_separations(
    data: "DataSet", keep: BoolArray | bool = True, mask_error: float = judgements.MASK_ERROR
) -> FittedSeparations:
    """Return how some rows are fitted, with a prior of width `mask_error` on the mask term."""
    measured: LineOfSight = data.require("line_of_sight")
    merge = merge_sparse_rows(data, np.full(len(measured.rows.xi), keep))
    modes, of_pairs = mask_modes(data.tracers, measured, mask_error), merge.covariance(measured)
    merged = merge(modes.T)
    return FittedSeparations(merge, modes, of_pairs, of_pairs + merged.T @ merged)
