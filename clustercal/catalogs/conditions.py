"""Cluster density against observing conditions, and the weights that flatten it.

Baxter et al. (2016), section 4.2. Equation numbers are theirs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clustercal.arrays import FloatArray, hartlap_factor
from clustercal.catalogs.healpix import MapLayout, SkyMap, read_map
from clustercal.counting.jackknife import jackknife_covariance
from clustercal.counting.points import blocks
from clustercal.data import Trend
from clustercal.errors import InputError

# A map's rarest values, such as dust in a few clouds, would otherwise set the slope.
CLIPPED_TAIL = 0.001
MOST_MISSING = 0.1  # of the footprint. More suggests the wrong ordering or frame.
_BLOCK = 1 << 20  # points at a time, which bounds the memory


@dataclass(frozen=True)
class Condition(MapLayout):
    """A section [condition_NAME]: a HEALPix map, or a column of both clusters and randoms."""

    map: Path | None = None
    """A HEALPix or healsparse map."""
    column: str = ""
    """In place of a map: a column of both the clusters and the random file."""
    missing: float | None = None
    """A value that means no data, besides a map's NaN and UNSEEN. Up to 10% of the footprint may
    lack data."""
    weight: bool = True
    """Weight the randoms by the fitted trend. `F` only measures it."""
    n_bins: int = 10
    """Bins of equal area in which the trend is shown. The fit uses none."""


def read_condition_map(name: str, condition: Condition) -> SkyMap:
    """Read the map of a condition that has one."""
    assert condition.map is not None
    return read_map(condition.map_file(condition.map, f"condition_{name}"))[0]


@dataclass(frozen=True, eq=False)
class Tracers:
    """Clusters or randoms: each condition's values (NaN if unknown), weights and patches.

    The randoms' weights are scaled to the number of clusters that they stand for.
    """

    values: Sequence[NDArray[Any]]
    weight: NDArray[Any]
    patch: NDArray[Any]
    n_patches: int

    def blocks(self) -> list["Tracers"]:
        """Cut the points into runs short enough for temporary arrays."""
        return [
            Tracers([v[r] for v in self.values], self.weight[r], self.patch[r], self.n_patches)
            for r in blocks(len(self.weight), _BLOCK)
        ]


@dataclass(frozen=True)
class _Scale:
    """A condition's bin edges, whose ends clip it, and its mean and spread over the randoms."""

    edges: FloatArray
    pivot: float
    spread: float

    def standard(self, values: FloatArray) -> FloatArray:
        clipped = np.clip(values.astype(float), self.edges[0], self.edges[-1])
        return np.nan_to_num((clipped - self.pivot) / self.spread)


def fit_conditions(
    conditions: dict[str, Condition], clusters: Tracers, randoms: Tracers
) -> tuple[NDArray[np.float32], tuple[Trend, ...]]:
    """Return the factor on each random's weight, and each condition's trend before and after.

    Notes
    -----
    Eq. 9 for several conditions s_k at once: n / <n> = 1 + sum B_k (s_k - <s_k>). Least squares
    without bins gives Cov(s) B = <s>_clusters - <s>_randoms, with the covariance over the randoms.
    """
    described = zip(conditions.items(), randoms.values, strict=True)
    scales = [_scale(name, condition, values, randoms) for (name, condition), values in described]
    products = _without_each_patch(sum(_moments(b, scales) for b in randoms.blocks()))
    sums = _without_each_patch(sum(_moments(b, scales) for b in clusters.blocks()))[:, 0]
    weighted = [k for k, condition in enumerate(conditions.values()) if condition.weight]
    names = ", ".join(name for name, condition in conditions.items() if condition.weight)
    terms = [0, *(k + 1 for k in weighted)]
    if np.linalg.cond(products[0][np.ix_(terms, terms)]) > 1e8:
        raise InputError(
            f"Among the conditions {names}, one is a linear function of the others. "
            "Set weight = F for it."
        )
    joint = _slopes(products, sums, weighted)
    factor = np.ones(len(randoms.weight), dtype=np.float32)
    for rows, block in zip(blocks(len(factor), _BLOCK), randoms.blocks(), strict=True):
        standard = (scales[k].standard(block.values[k]) for k in weighted)
        factor[rows] += sum(slope * s for slope, s in zip(joint[0], standard, strict=True))
    if np.any(factor[randoms.weight > 0] <= 0):
        raise InputError(
            f"The density fitted to {names} is negative in part of the footprint, so a linear "
            "weight cannot describe it. Mask that part, or set weight = F."
        )
    reweighted = replace(randoms, weight=randoms.weight * factor)
    trends = []
    for k, (name, scale) in enumerate(zip(conditions, scales, strict=True)):
        slope = joint[:, weighted.index(k)] if k in weighted else _slopes(products, sums, [k])[:, 0]
        bins = [_binned(each, k, scale) for each in (clusters, randoms, reweighted)]
        trends.append(_trend(name, k in weighted, scale, slope / scale.spread, bins))
    return factor, tuple(trends)


def _scale(name: str, condition: Condition, values: FloatArray, randoms: Tracers) -> _Scale:
    used = randoms.weight > 0
    known = used & np.isfinite(values)
    if (missing := 1 - known.sum() / used.sum()) > MOST_MISSING:
        raise InputError(
            f"{condition.map or condition.column}: no value over {missing:.0%} of the footprint. "
            f"Check the ordering, frame and missing of [condition_{name}]."
        )
    n_bins = max(min(condition.n_bins, randoms.n_patches // 3), 2)
    edges = np.quantile(values[known], np.linspace(CLIPPED_TAIL, 1 - CLIPPED_TAIL, n_bins + 1))
    edges = np.unique(edges).astype(float)
    if len(edges) < 2:
        raise InputError(f"[condition_{name}] has one value all over the footprint. Remove it.")
    if len(edges) == 2:
        edges = np.linspace(edges[0], edges[1], 3)
    clipped = np.clip(values[known], edges[0], edges[-1])
    mean = np.average(clipped, weights=randoms.weight[known])
    return _Scale(edges, float(mean), float(clipped.std()))


def _moments(points: Tracers, scales: Sequence[_Scale]) -> Any:
    """Sum the weighted products of 1 and the conditions, in each patch."""
    terms = [1.0, *(s.standard(v) for s, v in zip(scales, points.values, strict=True))]
    sums = np.empty((points.n_patches, len(terms), len(terms)))
    for i, j in zip(*np.triu_indices(len(terms)), strict=True):
        weight = points.weight * terms[i] * terms[j]
        sums[:, i, j] = sums[:, j, i] = np.bincount(points.patch, weight, points.n_patches)
    return sums


def _without_each_patch(sums: Any) -> FloatArray:
    """Return the total over patches, followed by the total without each."""
    total = sums.sum(axis=0, keepdims=True)
    return np.concatenate([total, total - sums])


def _slopes(products: FloatArray, sums: FloatArray, which: Sequence[int]) -> FloatArray:
    """Return the slopes B_k of `which` conditions, for the whole sky and then without each patch.

    `products` are the randoms' sums of t_i t_j, and `sums` the clusters' of t_i, where t is 1 and
    then each condition, less its mean and over its spread. They are the normal equations.
    """
    terms = [0, *(k + 1 for k in which)]
    line = (np.linalg.pinv(products[:, terms][:, :, terms]) @ sums[:, terms, np.newaxis])[..., 0]
    return line[:, 1:] / line[:, :1]


def _binned(points: Tracers, k: int, scale: _Scale) -> tuple[FloatArray, FloatArray]:
    """Return the weight in each bin, as `_without_each_patch` does, and the summed condition."""
    n = len(scale.edges) - 1
    weights, values = np.zeros(points.n_patches * n), np.zeros(n)
    for block in points.blocks():
        known = np.isfinite(block.values[k])
        value, weight = np.clip(block.values[k][known], *scale.edges[[0, -1]]), block.weight[known]
        which = np.digitize(value, scale.edges[1:-1])
        weights += np.bincount(block.patch[known].astype(int) * n + which, weight, len(weights))
        values += np.bincount(which, weight * value, n)
    return _without_each_patch(weights.reshape(-1, n)), values


def _trend(name: str, weighted: bool, scale: _Scale, slope: FloatArray, bins: list[Any]) -> Trend:
    """Compare the clusters with the randoms, before and after weighting: their `_binned` sums."""
    (counts, _), (expected, summed), (reweighted, _) = bins
    filled = np.all(expected > 1e-9 * expected[0].sum(), axis=0)

    def density(area: FloatArray) -> tuple[FloatArray, FloatArray, float]:
        shares = [a[:, filled] / a[:, filled].sum(axis=1, keepdims=True) for a in (counts, area)]
        ratio = shares[0] / shares[1]
        covariance, n = jackknife_covariance(ratio[1:]), len(ratio) - 1
        # The densities average to 1, so the last follows from the others.
        excess = ratio[0, :-1] - 1
        hartlap = hartlap_factor(n, len(excess))
        chi2 = hartlap * excess @ np.linalg.pinv(covariance[:-1, :-1]) @ excess
        return ratio[0], np.sqrt(np.diag(covariance)), float(chi2)

    before, before_error, chi2_before = density(expected)
    after, after_error, chi2_after = density(reweighted)
    return Trend(
        name=name,
        weighted=weighted,
        value=summed[filled] / expected[0, filled],
        before=before,
        before_error=before_error,
        after=after,
        after_error=after_error,
        chi2_before=chi2_before,
        chi2_after=chi2_after,
        dof=len(before) - 1,
        pivot=scale.pivot,
        slope=float(slope[0]),
        slope_error=float(np.sqrt(jackknife_covariance(slope[1:, np.newaxis])[0, 0])),
    )
