"""Exact pair counts in angular bins: from our own trees, or from TreeCorr as a cross-check."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from clustercal.arrays import FloatArray
from clustercal.compiled import compiled, inlined
from clustercal.counting import lanes, tree
from clustercal.counting.jackknife import PatchSums
from clustercal.counting.lanes import WIDTH, Lanes, add_to, load, squared_distances, where_below
from clustercal.counting.patches import nearest_patch
from clustercal.counting.points import Points, select_rows, unit_vectors
from clustercal.counting.tree import RADIUS, WEIGHT, Tree, X, Y, Z
from clustercal.counting.workers import Share, Workers, sum_over_patches

Advance = Callable[[float], Any]  # is told each fraction of the work done

# --------------------------------------------------------------------------------------------------
# Our own counter.
#
# Two twigs or leaves whose separations all fall in one angular bin are counted whole. Other leaves
# are compared point by point, in float64, with only the bin edges that pass between them. Distances
# are chords, whose squares keep their precision at small angles, unlike cosines.


class _Tally(NamedTuple):
    """The bin edges as chords, and working space.

    Row k of `histogram` sums, lane by lane, the pairs that have k edges at or below them. For
    each leaf of a twig, `spans` has the number of edges below its nearest and farthest pairs.
    """

    edges: FloatArray
    histogram: FloatArray
    spans: FloatArray


class _Leaves(NamedTuple):
    """A leaf's rows, with the `weights` of its pairs, and the `chosen` points of another leaf."""

    points: FloatArray
    weights: Lanes
    others: FloatArray
    chosen: int


def count_trees(
    a: Tree, b: Tree, edges: FloatArray, workers: Workers, advance: Advance
) -> PatchSums:
    """Count ordered pairs."""
    if a.size < b.size:
        a, b = b, a  # the denser catalogue has the fuller leaves, so it takes the lanes
    chords = 2 * np.sin(edges / 2)

    def count(share: Share) -> None:
        bins = _Tally(chords, lanes.aligned_zeros(len(edges) + 1), lanes.aligned_zeros(2))
        _count_patches(a, b, a is b, bins, share)
        advance((share.last - share.first) / len(a.patches))

    return sum_over_patches(count, a, b, len(edges) - 1, workers)


@compiled
def _count_patches(a: Tree, b: Tree, auto: bool, bins: _Tally, share: Share) -> None:
    """Add the pairs between some patches of `a` and all of `b` to the inside and crossing sums."""
    for p in range(share.first, share.last):
        here = a.patches[p]
        q = tree.next_patch(b, p if auto else 0, here, bins.edges[-1]) if here.n_points else -1
        while q >= 0:
            there = b.patches[q]
            for i in range(here.first_twig, tree.end_of_twigs(here)):
                if _out_of_reach(a.twigs[i], there, bins.edges[-1]):
                    continue
                for j in range(
                    i if auto and p == q else there.first_twig, tree.end_of_twigs(there)
                ):
                    if not _out_of_reach(a.twigs[i], b.twigs[j], bins.edges[-1]):
                        _count_twigs(a, i, b, j, auto, bins)
            share.touched[p] = share.touched[q] = True
            for k in range(len(bins.edges) - 1):
                found = 0.0
                for lane in range(WIDTH):
                    found += bins.histogram[k + 1, lane]
                lanes.store(bins.histogram, k + 1, 0.0)
                share.sums[p, int(p != q), k] += found
                if p != q:
                    share.sums[q, 1, k] += found
            q = tree.next_patch(b, q + 1, here, bins.edges[-1])


@inlined
def _out_of_reach(a: np.record, b: np.record, chord: float) -> bool:
    return tree.squared_chord(a, b.x, b.y, b.z) > (chord + a.radius + b.radius) ** 2


@inlined
def _count_twigs(a: Tree, i: int, b: Tree, j: int, auto: bool, bins: _Tally) -> None:
    """Add two twigs' pairs to the histogram, taking each leaf of `b` with all the leaves of `a`."""
    edges, histogram, spans = bins
    twig_a, twig_b, same = a.twigs[i], b.twigs[j], auto and i == j
    orders = 2.0 if auto and not same else 1.0
    distance = np.sqrt(tree.squared_chord(twig_a, twig_b.x, twig_b.y, twig_b.z))
    low = high = 0
    for k in range(len(edges)):
        low += edges[k] < distance - twig_a.radius - twig_b.radius
        high += edges[k] < distance + twig_a.radius + twig_b.radius
    if low == high:
        histogram[low, 0] += orders * twig_a.weight * twig_b.weight
        return

    occupied = lanes.first_lanes(tree.groups_of(WIDTH, twig_a.n_points))
    for n in range(tree.groups_of(WIDTH, twig_b.n_points)):
        x, y, z = tree.leaf_centre(b, j, n)
        weight_b = b.leaves[5 * j + WEIGHT, n]
        distances = lanes.sqrt(squared_distances(a.leaves, 5 * i, x, y, z))
        extents = load(a.leaves, 5 * i + RADIUS) + b.leaves[5 * j + RADIUS, n]
        nearest, farthest = distances - extents, distances + extents
        whole = load(a.leaves, 5 * i + WEIGHT) * (orders * weight_b)
        passed = reached = lanes.spread(low)
        for k in range(low, high):
            edge = edges[k]
            add_to(histogram, k, where_below(edge, farthest, 0.0, whole))
            whole = where_below(edge, nearest, whole, 0.0)
            passed = where_below(edge, nearest, passed + 1, passed)
            reached = where_below(edge, farthest, reached + 1, reached)
        add_to(histogram, high, whole)
        lanes.store(spans, 0, passed)
        lanes.store(spans, 1, reached)

        undecided = lanes.bits_below(passed, reached) & occupied
        if same:
            undecided &= -1 << n  # each pair of leaves once, for both orders
        others = b.points[4 * (twig_b.first_leaf + n) :]
        present = lanes.first_lanes(twig_b.n_points - WIDTH * n)
        while undecided:
            m = lanes.first_lane(undecided)
            undecided &= undecided - 1
            chosen = present
            if spans[1, m] == len(edges):  # some points may be out of reach of the whole leaf
                x, y, z = tree.leaf_centre(a, i, m)
                reach = edges[-1] + a.leaves[5 * i + RADIUS, m]
                chosen &= lanes.bits_below(squared_distances(others, 0, x, y, z), reach * reach)
            if chosen:
                points = a.points[4 * (twig_a.first_leaf + m) :]
                weights = load(points, WEIGHT) * (2.0 if same and m != n else orders)
                leaves = _Leaves(points, weights, others, chosen)
                _count_leaves(leaves, weight_b, int(spans[0, m]), int(spans[1, m]), bins)


@inlined
def _count_leaves(leaves: _Leaves, their_weight: float, low: int, high: int, bins: _Tally) -> None:
    """Add two leaves' pairs to the histogram, comparing them with edges `low` to `high` - 1."""
    within = lanes.spread(0.0)
    while low < high:
        # Each constant compiles to a loop of its own, with its sums in registers.
        if high - low == 1:
            within = _sweep(1, leaves, low, within, bins)
        elif high - low == 2:
            within = _sweep(2, leaves, low, within, bins)
        elif high - low == 3:
            within = _sweep(3, leaves, low, within, bins)
        else:
            within = _sweep(4, leaves, low, within, bins)
        low += 4
    # The leaf's weight was summed in the same order as `within`, so an empty bin gets exactly 0.
    add_to(bins.histogram, high, leaves.weights * (their_weight - within))


@inlined
def _sweep(n_edges: int, leaves: _Leaves, low: int, before: Lanes, bins: _Tally) -> Lanes:
    """Fill the bins below up to four edges, and return the others' weight within the last."""
    points, weights, others, chosen = leaves
    edges, last = bins.edges, low + n_edges - 1
    e0, e1, e2, e3 = edges[low], edges[min(low + 1, last)], edges[min(low + 2, last)], edges[last]
    sum0 = sum1 = sum2 = sum3 = lanes.spread(0.0)
    while chosen:
        j = np.uint64(lanes.first_lane(chosen))
        chosen &= chosen - 1
        squares = squared_distances(points, 0, others[X, j], others[Y, j], others[Z, j])
        sum0 = where_below(squares, e0 * e0, sum0 + others[WEIGHT, j], sum0)
        sum1 = where_below(squares, e1 * e1, sum1 + others[WEIGHT, j], sum1)
        sum2 = where_below(squares, e2 * e2, sum2 + others[WEIGHT, j], sum2)
        sum3 = where_below(squares, e3 * e3, sum3 + others[WEIGHT, j], sum3)
    within = before, sum0, sum1, sum2, sum3
    for k in range(n_edges):
        add_to(bins.histogram, low + k, weights * (within[k + 1] - within[k]))
    return within[n_edges]


# --------------------------------------------------------------------------------------------------
# TreeCorr, with no approximation.


class _Catalogues(NamedTuple):
    """One TreeCorr catalogue for each patch that has points, and its reach from the centre."""

    by_patch: dict[int, Any]
    centres: FloatArray
    radius: FloatArray
    weight: FloatArray
    squared_weight: FloatArray


def _catalogues(points: Points, centres: FloatArray, workers: Workers) -> _Catalogues:
    from treecorr import Catalog  # It is slow to load.

    patch = nearest_patch(points, centres)
    ends = np.cumsum(np.bincount(patch, minlength=len(centres)))
    found = _Catalogues({}, centres, np.full(len(centres), -np.inf), *np.zeros((2, len(centres))))
    for p, rows in enumerate(np.split(np.argsort(patch, kind="stable"), ends[:-1])):
        part = select_rows(points, rows)
        w = part.weight.astype(np.float64)
        if w.any():
            found.by_patch[p] = Catalog(
                ra=part.ra, dec=part.dec, w=w, ra_units="rad", dec_units="rad"
            )
            found.radius[p] = np.linalg.norm(unit_vectors(part).T - centres[p], axis=1).max()
            found.weight[p], found.squared_weight[p] = w.sum(), np.sum(w**2)
    return found


def _count_catalogues(
    a: _Catalogues, b: _Catalogues, edges: FloatArray, workers: Workers, advance: Advance
) -> PatchSums:
    """Count ordered pairs, visiting only the pairs of patches that are within reach."""
    from treecorr import NNCorrelation

    # TreeCorr's bins are logarithmic, so others need a counter each.
    is_log = np.allclose(edges, np.geomspace(edges[0], edges[-1], len(edges)), rtol=1e-13, atol=0)
    spans = [(edges[0], edges[-1])] if is_log else list(pairwise(edges))
    exact = {"bin_slop": 0, "metric": "Arc", "min_top": 0, "verbose": 0}
    n_bins = (len(edges) - 1) // len(spans)
    counters = [
        NNCorrelation(exact, min_sep=low, max_sep=high, nbins=n_bins) for low, high in spans
    ]

    def count(ours: Any, theirs: Any) -> FloatArray:
        for counter in counters:
            counter.clear()
            if ours is theirs:
                counter.process_auto(ours, num_threads=1)
            else:
                counter.process_cross(ours, theirs, num_threads=1)
        return np.concatenate([counter.weight for counter in counters])

    def count_from(p: int) -> dict[int, FloatArray]:
        gap = np.linalg.norm(b.centres - a.centres[p], axis=1) - a.radius[p] - b.radius
        near = [q for q in np.flatnonzero(gap <= edges[-1]).tolist() if a is not b or q >= p]
        advance(1 / len(a.by_patch))
        return {q: count(a.by_patch[p], b.by_patch[q]) for q in near}

    # TreeCorr holds the GIL, and its own threads would make the order of summation vary.
    with threadpool_limits(1, user_api="openmp"):
        results = Workers(1, workers.comm).map_shared(count_from, list(a.by_patch))
    inside, crossing = np.zeros((2, len(a.centres), len(edges) - 1))
    for p, found in zip(a.by_patch, results, strict=True):
        inside[p] = found.pop(p, 0.0)
        for q, counts in found.items():
            crossing[[p, q]] += counts
    orders = 2 if a is b else 1
    return PatchSums(orders * inside, orders * crossing)


class Engine(NamedTuple):
    """A pair counter.

    `prepare` divides points among the patches. What it returns has the sums of the `weight` and
    `squared_weight` in each. `count_bins` takes two of those, and counts their ordered pairs in
    the bins [low, high), in radians. When the two are one, each pair counts twice.
    """

    prepare: Callable[[Points, FloatArray, Workers], Any]
    count_bins: Callable[..., PatchSums]


ENGINES = {
    "fast": Engine(tree.build_tree, count_trees),
    "treecorr": Engine(_catalogues, _count_catalogues),
}
