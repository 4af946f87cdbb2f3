"""Exact pair counts in bins of transverse and line-of-sight separation.

For points at distances chi_1 and chi_2, pi = |chi_1 - chi_2| and R^2 = chord^2 chi_1 chi_2.
Bins are too many, and tracers too sparse, for cells to be counted whole. So each pair that the
tree cannot rule out is given its place in a histogram, a leaf at a time, in float64.
"""

from math import isqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clustercal.arrays import BoolArray, FloatArray
from clustercal.clustering.compiled import compiled, inlined
from clustercal.clustering.deep_tree import DISTANCE, FAR, NEAR, SAMPLE, DeepTree
from clustercal.clustering.jackknife import PatchSums
from clustercal.clustering.lanes import (
    WIDTH,
    absolute,
    aligned_zeros,
    bits_below,
    first_lane,
    load,
    spread,
    sqrt,
    squared_distances,
    store,
    store_indices,
    where_below,
)
from clustercal.clustering.tasks import sum_over_patches
from clustercal.clustering.tree import RADIUS, TWIG_SIZE, WEIGHT, X, Y, Z, groups_of
from clustercal.clustering.workers import Workers

_SLACK = 1 + 1e-12  # so that rounding rules out no pair that the exact test would keep


class _Tally(NamedTuple):
    """The bin edges, and working space.

    `histogram` is [sample of a, sample of b, R, pi], flattened, and then a place for each lane's
    pairs that lie in no bin; `nowhere` has those places. Pairs wait in `places` and `weights`.
    """

    r_squared: FloatArray
    pi_edges: FloatArray
    histogram: FloatArray
    nowhere: FloatArray
    places: NDArray[np.uint32]
    weights: FloatArray


def count_cylinders(
    a: DeepTree, b: DeepTree, r_edges: FloatArray, pi_edges: FloatArray, workers: Workers
) -> PatchSums:
    """Count ordered pairs in bins [low, high), with shape [patch, sample of a, of b, R, pi].

    When `a` is `b`, each pair counts in both orders. The first of `r_edges` must be above 0.
    """
    if a.sky.size < b.sky.size:  # the denser catalogue has the smaller leaves: it takes the lanes
        sums = count_cylinders(b, a, r_edges, pi_edges, workers)
        return PatchSums(sums.inside.swapaxes(1, 2), sums.crossing.swapaxes(1, 2))
    shape = (*a.weight.shape, b.weight.shape[1], len(r_edges) - 1, len(pi_edges) - 1)
    n_bins = int(np.prod(shape[1:]))

    def count_from(first: int, last: int, sums: FloatArray, touched: BoolArray) -> None:
        bins = _Tally(
            np.square(r_edges, dtype=np.float64),
            np.array(pi_edges, np.float64),
            np.zeros(n_bins + WIDTH),
            np.arange(n_bins, n_bins + WIDTH, dtype=np.float64)[np.newaxis],
            np.zeros((TWIG_SIZE, WIDTH), np.uint32),
            aligned_zeros(TWIG_SIZE),
        )
        _count_patches(a, b, a is b, first, last, bins, sums, touched)

    sums = sum_over_patches(count_from, shape[0], n_bins, isqrt(a.sky.size * b.sky.size), workers)
    inside, crossing = sums.inside.reshape(shape), sums.crossing.reshape(shape)
    if a is b:
        return PatchSums(inside + inside.swapaxes(1, 2), crossing + crossing.swapaxes(1, 2))
    return PatchSums(inside, crossing)


@compiled
def _count_patches(
    a: DeepTree,
    b: DeepTree,
    auto: bool,
    first: int,
    last: int,
    bins: _Tally,
    sums: FloatArray,
    touched: BoolArray,
) -> None:
    """Add the pairs between some patches of `a` and all of `b`; if `auto`, in one order only."""
    histogram = bins.histogram
    for p in range(first, last):
        here = a.sky.patches[p]
        if here.n_points == 0:
            continue
        for q in range(p if auto else 0, len(b.patches)):
            there = b.sky.patches[q]
            if there.n_points == 0 or _apart(here, a.patches[p], there, b.patches[q], bins):
                continue
            for i in range(here.first_twig, here.first_twig + groups_of(TWIG_SIZE, here.n_points)):
                end = there.first_twig + groups_of(TWIG_SIZE, there.n_points)
                for j in range(i if auto and p == q else there.first_twig, end):
                    if not _apart(a.sky.twigs[i], a.twigs[i], b.sky.twigs[j], b.twigs[j], bins):
                        _count_twigs(a, i, b, j, auto and i == j, bins)
            touched[p] = touched[q] = True
            for k in range(sums.shape[2]):
                sums[p, int(p != q), k] += histogram[k]
            for k in range(sums.shape[2] if p != q else 0):
                sums[q, 1, k] += histogram[k]
            for k in range(sums.shape[2]):
                histogram[k] = 0.0


@inlined
def _apart(
    a: np.record, span_a: FloatArray, b: np.record, span_b: FloatArray, bins: _Tally
) -> bool:
    """Say whether two cells surely have no pair in any bin."""
    dx, dy, dz = a.x - b.x, a.y - b.y, a.z - b.z
    gap = np.sqrt(dx * dx + dy * dy + dz * dz) - a.radius - b.radius
    if gap * abs(gap) * span_a[NEAR] * span_b[NEAR] > bins.r_squared[-1] * _SLACK:
        return True
    return max(span_a[NEAR] - span_b[FAR], span_b[NEAR] - span_a[FAR]) >= bins.pi_edges[-1]


@inlined
def _count_twigs(a: DeepTree, i: int, b: DeepTree, j: int, same: bool, bins: _Tally) -> None:
    """Add two twigs' pairs to the histogram, taking each leaf of `b` with all the leaves of `a`."""
    twig_a, twig_b = a.sky.twigs[i], b.sky.twigs[j]
    cells_a, cells_b = a.sky.leaves, b.sky.leaves
    top_a, top_b = 5 * i, 5 * j
    widest, deepest = spread(bins.r_squared[-1] * _SLACK), spread(bins.pi_edges[-1])
    near_a, far_a = load(a.leaves, 2 * i + NEAR), load(a.leaves, 2 * i + FAR)
    occupied = (1 << groups_of(WIDTH, twig_a.n_points)) - 1
    waiting = 0
    for m in range(groups_of(WIDTH, twig_b.n_points)):
        x, y, z = cells_b[top_b + X, m], cells_b[top_b + Y, m], cells_b[top_b + Z, m]
        near_b, far_b = b.leaves[2 * j + NEAR, m], b.leaves[2 * j + FAR, m]
        gap = sqrt(squared_distances(cells_a, top_a, x, y, z)) - load(cells_a, top_a + RADIUS)
        gap = gap - spread(cells_b[top_b + RADIUS, m])
        close = occupied & bits_below(gap * absolute(gap) * near_a * spread(near_b), widest)
        close &= bits_below(near_a - spread(far_b), deepest)
        close &= bits_below(spread(near_b) - far_a, deepest)
        if same:
            close &= -1 << m  # each pair of leaves once
        leaf_b = twig_b.first_leaf + m
        present = (1 << min(twig_b.n_points - WIDTH * m, WIDTH)) - 1
        while close:
            n = first_lane(close)
            close &= close - 1
            x, y, z = cells_a[top_a + X, n], cells_a[top_a + Y, n], cells_a[top_a + Z, n]
            gap = sqrt(squared_distances(b.sky.points, 4 * leaf_b, x, y, z))
            gap = gap - spread(cells_a[top_a + RADIUS, n])
            scale = load(b.points, 2 * leaf_b + DISTANCE) * spread(a.leaves[2 * i + NEAR, n])
            chosen = present & bits_below(gap * absolute(gap) * scale, widest)
            share = 0.5 if same and m == n else 1.0  # a leaf with itself gives both orders
            waiting = _place(a, twig_a.first_leaf + n, b, leaf_b, chosen, share, waiting, bins)
        _drain(bins, waiting)
        waiting = 0


@inlined
def _place(
    a: DeepTree,
    leaf_a: int,
    b: DeepTree,
    leaf_b: int,
    chosen: int,
    share: float,
    waiting: int,
    bins: _Tally,
) -> int:
    """Queue the pairs of a leaf with the `chosen` points of another; return the queue's length."""
    r_squared, pi_edges = bins.r_squared, bins.pi_edges
    n_r, n_pi = len(r_squared) - 1, len(pi_edges) - 1
    distances = load(a.points, 2 * leaf_a + DISTANCE)
    weights = load(a.sky.points, 4 * leaf_a + WEIGHT) * spread(share)
    start = load(a.points, 2 * leaf_a + SAMPLE) * spread(b.weight.shape[1] * n_r * n_pi)
    nowhere, one, stride = load(bins.nowhere, 0), spread(1.0), spread(n_pi)
    others, row = b.sky.points, 4 * leaf_b
    while chosen:
        k = np.uint64(first_lane(chosen))
        chosen &= chosen - 1
        x, y, z = others[row + X, k], others[row + Y, k], others[row + Z, k]
        distance = spread(b.points[2 * leaf_b + DISTANCE, k])
        squares = squared_distances(a.sky.points, 4 * leaf_a, x, y, z) * (distances * distance)
        pi = absolute(distances - distance)
        place = start + spread(b.points[2 * leaf_b + SAMPLE, k] * (n_r * n_pi))
        for e in range(1, n_r):
            place = where_below(squares, spread(r_squared[e]), place, place + stride)
        for e in range(1, n_pi):
            place = where_below(pi, spread(pi_edges[e]), place, place + one)
        place = where_below(squares, spread(r_squared[0]), nowhere, place)
        place = where_below(squares, spread(r_squared[n_r]), place, nowhere)
        place = where_below(pi, spread(pi_edges[0]), nowhere, place)
        place = where_below(pi, spread(pi_edges[n_pi]), place, nowhere)
        store_indices(bins.places, waiting, place)
        store(bins.weights, waiting, weights * spread(others[row + WEIGHT, k]))
        waiting += 1
    return waiting


@inlined
def _drain(bins: _Tally, waiting: int) -> None:
    for row in range(waiting):
        for lane in range(WIDTH):
            bins.histogram[bins.places[row, lane]] += bins.weights[row, lane]
