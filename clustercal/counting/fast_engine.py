"""Exact pair counts from our own trees.

Two twigs or leaves whose separations all fall in one angular bin are counted whole. Other leaves
are compared point by point, in float64, with only the bin edges that pass between them. Distances
are chords, whose squares keep their precision at small angles, unlike cosines.
"""

from collections.abc import Callable
from math import isqrt
from typing import Any, NamedTuple

import numpy as np

from clustercal.arrays import BoolArray, FloatArray
from clustercal.compiled import compiled, inlined
from clustercal.counting.jackknife import PatchSums
from clustercal.counting.lanes import (
    WIDTH,
    aligned_zeros,
    bits_below,
    first_lane,
    load,
    spread,
    sqrt,
    squared_distances,
    store,
    where_below,
)
from clustercal.counting.tree import (
    RADIUS,
    TWIG_SIZE,
    WEIGHT,
    Tree,
    X,
    Y,
    Z,
    build_tree,
    groups_of,
    next_patch,
)
from clustercal.counting.workers import Workers, sum_over_patches

prepare = build_tree


class _Tally(NamedTuple):
    """The bin edges as chords, and working space.

    Row k of `histogram` sums, lane by lane, the pairs that have k edges at or below them. For
    each leaf of a twig, `spans` has the number of edges below its nearest and farthest pairs.
    """

    edges: FloatArray
    histogram: FloatArray
    spans: FloatArray


def count(
    a: Tree, b: Tree, edges: FloatArray, workers: Workers, advance: Callable[[float], Any]
) -> PatchSums:
    """Count ordered pairs."""
    if a.size < b.size:
        a, b = b, a  # the denser catalogue has the fuller leaves, so it takes the lanes
    n_patches, n_bins = len(a.patches), len(edges) - 1
    chords = 2 * np.sin(edges / 2)

    def count_from(first: int, last: int, sums: FloatArray, touched: BoolArray) -> None:
        bins = _Tally(chords, aligned_zeros(n_bins + 2), aligned_zeros(2))
        _count_patches(a, b, a is b, first, last, bins, sums, touched)
        advance((last - first) / n_patches)

    return sum_over_patches(count_from, n_patches, n_bins, isqrt(a.size * b.size), workers)


@compiled
def _count_patches(
    a: Tree,
    b: Tree,
    auto: bool,
    first: int,
    last: int,
    bins: _Tally,
    sums: FloatArray,
    touched: BoolArray,
) -> None:
    """Add the pairs between some patches of `a` and all of `b` to the inside and crossing sums."""
    for p in range(first, last):
        here = a.patches[p]
        if here.n_points == 0:
            continue
        q = p - 1 if auto else -1
        while True:
            q = next_patch(b, q + 1, here, bins.edges[-1])
            if q < 0:
                break
            there = b.patches[q]
            for i in range(here.first_twig, here.first_twig + groups_of(TWIG_SIZE, here.n_points)):
                if _out_of_reach(a.twigs[i], there, bins.edges[-1]):
                    continue
                end = there.first_twig + groups_of(TWIG_SIZE, there.n_points)
                for j in range(i if auto and p == q else there.first_twig, end):
                    if not _out_of_reach(a.twigs[i], b.twigs[j], bins.edges[-1]):
                        _count_twigs(a, a.twigs[i], b, b.twigs[j], auto, bins)
            touched[p] = touched[q] = True
            for k in range(len(bins.edges) - 1):
                found = 0.0
                for lane in range(WIDTH):
                    found += bins.histogram[k + 1, lane]
                store(bins.histogram, k + 1, spread(0.0))
                if p == q:
                    sums[p, 0, k] += found
                else:
                    sums[p, 1, k] += found
                    sums[q, 1, k] += found


@inlined
def _squared_distance(a: np.record, b: np.record) -> float:
    dx, dy, dz = a.x - b.x, a.y - b.y, a.z - b.z
    return dx * dx + dy * dy + dz * dz


@inlined
def _out_of_reach(a: np.record, b: np.record, chord: float) -> bool:
    reach = chord + a.radius + b.radius
    return _squared_distance(a, b) > reach * reach


@inlined
def _add(histogram: FloatArray, row: int, values: Any) -> None:
    store(histogram, row, load(histogram, row) + values)


@inlined
def _count_twigs(
    a: Tree, twig_a: np.record, b: Tree, twig_b: np.record, auto: bool, bins: _Tally
) -> None:
    """Add two twigs' pairs to the histogram, taking each leaf of `b` with all the leaves of `a`."""
    edges, histogram, spans = bins
    same = auto and twig_a.first_twig == twig_b.first_twig
    orders = 2.0 if auto and not same else 1.0
    distance = np.sqrt(_squared_distance(twig_a, twig_b))
    low = high = 0
    for k in range(len(edges)):
        low += edges[k] < distance - twig_a.radius - twig_b.radius
        high += edges[k] < distance + twig_a.radius + twig_b.radius
    if low == high:
        histogram[low, 0] += orders * twig_a.weight * twig_b.weight
        return

    top_a, top_b = 5 * twig_a.first_twig, 5 * twig_b.first_twig
    occupied = (1 << groups_of(WIDTH, twig_a.n_points)) - 1
    zero, one = spread(0.0), spread(1.0)
    for j in range(groups_of(WIDTH, twig_b.n_points)):
        x, y, z = b.leaves[top_b + X, j], b.leaves[top_b + Y, j], b.leaves[top_b + Z, j]
        weight_b = b.leaves[top_b + WEIGHT, j]
        distances = sqrt(squared_distances(a.leaves, top_a, x, y, z))
        extents = load(a.leaves, top_a + RADIUS) + spread(b.leaves[top_b + RADIUS, j])
        nearest, farthest = distances - extents, distances + extents
        whole = load(a.leaves, top_a + WEIGHT) * spread(orders * weight_b)
        passed = reached = spread(low)
        for k in range(low, high):
            edge = spread(edges[k])
            _add(histogram, k, where_below(edge, farthest, zero, whole))
            whole = where_below(edge, nearest, whole, zero)
            passed = where_below(edge, nearest, passed + one, passed)
            reached = where_below(edge, farthest, reached + one, reached)
        _add(histogram, high, whole)
        store(spans, 0, passed)
        store(spans, 1, reached)

        undecided = bits_below(passed, reached) & occupied
        if same:
            undecided &= -1 << j  # each pair of leaves once, for both orders
        row_b = 4 * (twig_b.first_leaf + j)
        present = (1 << min(twig_b.n_points - WIDTH * j, WIDTH)) - 1
        while undecided:
            i = first_lane(undecided)
            undecided &= undecided - 1
            chosen = present
            if spans[1, i] == len(edges):
                chosen &= _within_reach(b.points, row_b, a.leaves, top_a, i, edges[-1])
            if chosen:
                _count_leaves(
                    a.points, 4 * (twig_a.first_leaf + i), b.points[row_b:], chosen, weight_b,
                    2.0 if same and i != j else orders, int(spans[0, i]), int(spans[1, i]), bins,
                )  # fmt: skip


@inlined
def _within_reach(
    points: FloatArray, row: int, leaves: FloatArray, top: int, lane: int, chord: float
) -> int:
    """Return a bit for each of a leaf's points that comes within a chord of another leaf."""
    x, y, z = leaves[top + X, lane], leaves[top + Y, lane], leaves[top + Z, lane]
    reach = chord + leaves[top + RADIUS, lane]
    return bits_below(squared_distances(points, row, x, y, z), spread(reach * reach))


@inlined
def _count_leaves(
    points: FloatArray,
    row: int,
    others: FloatArray,
    chosen: int,
    their_weight: float,
    orders: float,
    low: int,
    high: int,
    bins: _Tally,
) -> None:
    """Add two leaves' pairs to the histogram, comparing them with edges `low` to `high` - 1.

    Of `others`, only the points with a bit in `chosen` are visited; the rest are out of reach.
    """
    weights = load(points, row + WEIGHT) * spread(orders)
    within = spread(0.0)
    while low < high:
        # Each constant compiles to a loop of its own, with its sums in registers.
        if high - low == 1:
            within = _sweep(1, points, row, others, chosen, weights, low, within, bins)
        elif high - low == 2:
            within = _sweep(2, points, row, others, chosen, weights, low, within, bins)
        elif high - low == 3:
            within = _sweep(3, points, row, others, chosen, weights, low, within, bins)
        else:
            within = _sweep(4, points, row, others, chosen, weights, low, within, bins)
        low += 4
    # The leaf's weight was summed in the same order as `within`, so an empty bin gets exactly 0.
    _add(bins.histogram, high, weights * (spread(their_weight) - within))


@inlined
def _sweep(
    n_edges: int,
    points: FloatArray,
    row: int,
    others: FloatArray,
    chosen: int,
    weights: Any,
    low: int,
    before: Any,
    bins: _Tally,
) -> Any:
    """Fill the bins below up to four edges, and return the others' weight within the last."""
    edges, histogram, _ = bins
    last = low + n_edges - 1
    e0, e1, e2, e3 = edges[low], edges[min(low + 1, last)], edges[min(low + 2, last)], edges[last]
    sum0 = sum1 = sum2 = sum3 = spread(0.0)
    while chosen:
        j = np.uint64(first_lane(chosen))
        chosen &= chosen - 1
        squares = squared_distances(points, row, others[X, j], others[Y, j], others[Z, j])
        weight = spread(others[WEIGHT, j])
        sum0 = where_below(squares, spread(e0 * e0), sum0 + weight, sum0)
        sum1 = where_below(squares, spread(e1 * e1), sum1 + weight, sum1)
        sum2 = where_below(squares, spread(e2 * e2), sum2 + weight, sum2)
        sum3 = where_below(squares, spread(e3 * e3), sum3 + weight, sum3)
    _add(histogram, low, weights * (sum0 - before))
    if n_edges == 1:
        return sum0
    _add(histogram, low + 1, weights * (sum1 - sum0))
    if n_edges == 2:
        return sum1
    _add(histogram, low + 2, weights * (sum2 - sum1))
    if n_edges == 3:
        return sum2
    _add(histogram, low + 3, weights * (sum3 - sum2))
    return sum3
