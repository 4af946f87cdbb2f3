"""Pair counts in bins of R and pi, and the tree with distances that they need."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import isqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clustercal.arrays import BoolArray, FloatArray, IntArray
from clustercal.compiled import compiled, inlined
from clustercal.counting.jackknife import PatchSums
from clustercal.counting.lanes import (
    WIDTH,
    absolute,
    aligned_zeros,
    bits_below,
    first_lane,
    floor,
    larger,
    load,
    spread,
    sqrt,
    squared_distances,
    store,
    store_indices,
    where_below,
)
from clustercal.counting.points import Points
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

# --------------------------------------------------------------------------------------------------
# The tree of several samples together, whose points have distances as well as directions.

# The numbers of the rows in a `DeepTree`.
DISTANCE, SAMPLE = range(2)
NEAR, FAR = range(2)
_LEAF_ASPECT = 2.0  # depth over width: bins are much longer in pi than in R


@dataclass(frozen=True, eq=False)
class Located:
    """Points with their comoving distances, which are above 0."""

    points: Points
    distance: FloatArray


class DeepTree(NamedTuple):
    """Some samples, ready for counting.

    Attributes
    ----------
    sky
        The tree of all their directions. Only its points have weights, not its cells.
    points
        Two more rows for each leaf, with a lane for each point: DISTANCE and SAMPLE.
    leaves
        Two more rows for each twig, with a lane for each leaf: its NEAR and FAR distances.
    twigs, patches
        The NEAR and FAR distances of each.
    weight, squared_weight
        Their sums, with shape (n_patches, n_samples).
    """

    sky: Tree
    points: FloatArray
    leaves: FloatArray
    twigs: FloatArray
    patches: FloatArray
    weight: FloatArray
    squared_weight: FloatArray


def build_deep_tree(samples: Sequence[Located], centres: FloatArray, workers: Workers) -> DeepTree:
    """Put the points of some samples in one tree, so that one pass counts every pair of them."""
    ra, dec, weight = (
        np.concatenate([getattr(sample.points, name) for sample in samples], dtype=np.float64)
        for name in ("ra", "dec", "weight")
    )
    distance = np.concatenate([sample.distance for sample in samples], dtype=np.float64)
    label = np.repeat(np.arange(len(samples)), [len(sample.distance) for sample in samples])
    # Each point takes its number through the tree in place of its weight. Spare lanes get 0.
    order, height = _by_distance(distance)
    numbered = Points(ra[order], dec[order], np.add(order, 1, dtype=np.float64))
    sky = build_tree(numbered, centres, workers, height)
    number = sky.points[WEIGHT::4].astype(np.int64)
    rows = np.where(number > 0, number, number[:, :1]) - 1
    sky.points[WEIGHT::4] = weight = weight[rows] * (number > 0)
    points = aligned_zeros(2 * len(rows))
    points[DISTANCE::2], points[SAMPLE::2] = distance, label = distance[rows], label[rows]

    twig, lane = _owners(sky.twigs["first_leaf"], len(rows))
    leaves = aligned_zeros(2 * len(sky.twigs))
    leaves[NEAR::2] = np.inf
    leaves[2 * twig + NEAR, lane] = distance.min(axis=1)
    leaves[2 * twig + FAR, lane] = distance.max(axis=1)
    twigs = np.column_stack([leaves[NEAR::2].min(axis=1), leaves[FAR::2].max(axis=1)])
    patch, _ = _owners(sky.patches["first_twig"], len(twigs))
    patches = np.tile([np.inf, 0.0], (len(centres), 1))
    np.minimum.at(patches[:, NEAR], patch, twigs[:, NEAR])
    np.maximum.at(patches[:, FAR], patch, twigs[:, FAR])

    cell = np.repeat(patch[twig], WIDTH) * len(samples) + label.ravel()
    sums = (np.bincount(cell, weight.ravel() ** k, len(centres) * len(samples)) for k in (1, 2))
    total, squared = (np.reshape(s, (len(centres), -1)).astype(np.float64) for s in sums)
    return DeepTree(sky, points, leaves, twigs, patches, total, squared)


def _by_distance(distance: FloatArray) -> tuple[IntArray, float]:
    """Return the rows in rough order of distance, and the height that gives leaves their shape."""
    if not (len(distance) and (depth := np.ptp(distance))):
        return np.arange(len(distance)), 0.0
    step = ((distance - distance.min()) * (1000 / depth)).astype(np.uint16)  # for a radix sort
    return np.argsort(step, kind="stable"), float(depth / distance.mean()) / _LEAF_ASPECT


def _owners(first: IntArray, n_members: int) -> tuple[IntArray, IntArray]:
    """Return the cell that holds each member and its place there, given each cell's first."""
    owner = np.repeat(np.arange(len(first)), np.diff(first, append=n_members))
    return owner, np.arange(n_members) - first[owner]


# --------------------------------------------------------------------------------------------------
# Exact pair counts in bins of transverse and line-of-sight separation.
#
# For points at distances chi_1 and chi_2, pi = |chi_1 - chi_2| and R^2 = chord^2 chi_1 chi_2. Bins
# are too many, and tracers too sparse, for cells to be counted whole. So each pair that the tree
# cannot rule out is given its place in a histogram, a leaf at a time, in float64.

# A factor on the largest R^2, so that rounding rules out no pair that the exact test would keep.
_ROUNDING_MARGIN = 1 + 1e-12
# The most in all copies of the histogram together, so that they stay in the processor's cache.
_CACHED_VALUES = 8192
# The rows of `_Tally.offsets`.
_COPY, _NOWHERE = range(2)


class _Tally(NamedTuple):
    """The bin edges, and working space.

    `bins_per_length` is from `_bins_per_length`, for pi.
    `histogram` is [sample of a, sample of b, R, pi], flattened, and in several copies, so that one
    addition need not wait for the last. `offsets` has each lane's copy, and its place beyond them
    for pairs in no bin. Pairs wait in `places` and `weights`. For each leaf of a twig, `spans`
    counts the edges in R, then in pi, below the least and the most of its pairs with another leaf.
    """

    r_squared: FloatArray
    pi_edges: FloatArray
    bins_per_length: float
    histogram: FloatArray
    offsets: FloatArray
    spans: NDArray[np.uint32]
    places: NDArray[np.uint32]
    weights: FloatArray


def _bins_per_length(edges: FloatArray) -> float:
    """Return one over the step of even edges, or else 0. It puts an edge in the bin above it."""
    step = (edges[-1] - edges[0]) / (len(edges) - 1)
    is_even = np.allclose(edges, edges[0] + step * np.arange(len(edges)), 1e-15, 0)
    return float(is_even * (1 + 1e-15) / step)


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
    n_bins, lanes = int(np.prod(shape[1:])), np.arange(WIDTH)
    # Every copy is read once for each two patches, which must not cost more than their pairs.
    pairs_of_patches = a.sky.size * b.sky.size // shape[0] ** 2
    copies = int(np.clip(min(pairs_of_patches // 20, _CACHED_VALUES) // n_bins, 1, WIDTH))

    def count_from(first: int, last: int, sums: FloatArray, touched: BoolArray) -> None:
        bins = _Tally(
            np.square(r_edges, dtype=np.float64),
            np.array(pi_edges, np.float64),
            _bins_per_length(pi_edges),
            np.zeros(copies * n_bins + WIDTH),
            np.array([lanes % copies * n_bins, copies * n_bins + lanes], np.float64),
            np.zeros((4, WIDTH), np.uint32),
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
    histogram, n_bins = bins.histogram, sums.shape[2]
    nearest = np.inf
    for q in range(len(b.patches)):
        nearest = min(nearest, b.patches[q, NEAR])
    for p in range(first, last):
        here = a.sky.patches[p]
        if here.n_points == 0:
            continue
        chord = np.sqrt(bins.r_squared[-1] * _ROUNDING_MARGIN / (a.patches[p, NEAR] * nearest))
        q = p - 1 if auto else -1
        while True:
            q = next_patch(b.sky, q + 1, here, chord)
            if q < 0:
                break
            there = b.sky.patches[q]
            if _apart(here, a.patches[p], there, b.patches[q], bins):
                continue
            for i in range(here.first_twig, here.first_twig + groups_of(TWIG_SIZE, here.n_points)):
                end = there.first_twig + groups_of(TWIG_SIZE, there.n_points)
                for j in range(i if auto and p == q else there.first_twig, end):
                    if not _apart(a.sky.twigs[i], a.twigs[i], b.sky.twigs[j], b.twigs[j], bins):
                        _count_twigs(a, i, b, j, auto and i == j, bins)
            touched[p] = touched[q] = True
            for start in range(n_bins, len(histogram) - WIDTH, n_bins):
                _move(histogram[start:], histogram[:n_bins], 0.0)
            if p != q:
                _move(histogram, sums[q, 1], 1.0)
            _move(histogram, sums[p, int(p != q)], 0.0)


@inlined
def _move(source: FloatArray, target: FloatArray, kept: float) -> None:
    """Add the first values of `source` to `target`, and keep a multiple of them."""
    for k in range(len(target)):
        target[k] += source[k]
        source[k] *= kept


@inlined
def _apart(
    a: np.record, span_a: FloatArray, b: np.record, span_b: FloatArray, bins: _Tally
) -> bool:
    """Say whether two cells surely have no pair in any bin."""
    dx, dy, dz = a.x - b.x, a.y - b.y, a.z - b.z
    gap = np.sqrt(dx * dx + dy * dy + dz * dz) - a.radius - b.radius
    if gap * abs(gap) * span_a[NEAR] * span_b[NEAR] > bins.r_squared[-1] * _ROUNDING_MARGIN:
        return True
    return max(span_a[NEAR] - span_b[FAR], span_b[NEAR] - span_a[FAR]) >= bins.pi_edges[-1]


@inlined
def _count_twigs(a: DeepTree, i: int, b: DeepTree, j: int, same: bool, bins: _Tally) -> None:
    """Add two twigs' pairs to the histogram, taking each leaf of `a` with all the leaves of `b`."""
    twig_a, twig_b = a.sky.twigs[i], b.sky.twigs[j]
    cells_a, cells_b = a.sky.leaves, b.sky.leaves
    widest, deepest = spread(bins.r_squared[-1] * _ROUNDING_MARGIN), spread(bins.pi_edges[-1])
    near_b, far_b = load(b.leaves, 2 * j + NEAR), load(b.leaves, 2 * j + FAR)
    occupied = (1 << groups_of(WIDTH, twig_b.n_points)) - 1
    for n in range(groups_of(WIDTH, twig_a.n_points)):
        x, y, z = cells_a[5 * i + X, n], cells_a[5 * i + Y, n], cells_a[5 * i + Z, n]
        radius = spread(cells_a[5 * i + RADIUS, n])
        near, far = spread(a.leaves[2 * i + NEAR, n]), spread(a.leaves[2 * i + FAR, n])
        chord = sqrt(squared_distances(cells_b, 5 * j, x, y, z))
        extent = radius + load(cells_b, 5 * j + RADIUS)
        least_square = (chord - extent) * absolute(chord - extent) * near * near_b
        least_pi = larger(larger(near - far_b, near_b - far), spread(0.0))
        close = occupied & bits_below(least_square, widest) & bits_below(least_pi, deepest)
        if same:
            close &= -1 << n  # each pair of leaves once
        if not close:
            continue
        most_square = (chord + extent) * (chord + extent) * far * far_b
        _span(
            bins.r_squared,
            least_square * spread(1 / _ROUNDING_MARGIN),
            most_square * spread(_ROUNDING_MARGIN),
            0,
            bins.spans,
        )
        _span(bins.pi_edges, least_pi, larger(far - near_b, far_b - near), 2, bins.spans)
        waiting = 0
        while close:
            m = first_lane(close)
            close &= close - 1
            leaf = twig_b.first_leaf + m
            distances = load(b.points, 2 * leaf + DISTANCE)
            gap = sqrt(squared_distances(b.sky.points, 4 * leaf, x, y, z)) - radius
            chosen = (1 << min(twig_b.n_points - WIDTH * m, WIDTH)) - 1
            chosen &= bits_below(gap * absolute(gap) * near * distances, widest)
            chosen &= bits_below(larger(near - distances, distances - far), deepest)
            share = 0.5 if same and m == n else 1.0  # a leaf with itself gives both orders
            waiting = _place(a, twig_a.first_leaf + n, b, leaf, m, chosen, share, waiting, bins)
        for row in range(waiting):
            for lane in range(WIDTH):
                bins.histogram[bins.places[row, lane]] += bins.weights[row, lane]


@inlined
def _span(edges: FloatArray, least: Any, most: Any, row: int, spans: NDArray[np.uint32]) -> None:
    """Write how many edges lie at or below each end of each lane's range of values, as two rows."""
    first = last = spread(0.0)
    for e in range(len(edges)):
        first = where_below(least, spread(edges[e]), first, first + spread(1.0))
        last = where_below(most, spread(edges[e]), last, last + spread(1.0))
    store_indices(spans, row, first)
    store_indices(spans, row + 1, last)


@inlined
def _place(
    a: DeepTree,
    leaf_a: int,
    b: DeepTree,
    leaf_b: int,
    lane: int,
    chosen: int,
    share: float,
    waiting: int,
    bins: _Tally,
) -> int:
    """Queue the pairs of a leaf with the `chosen` points of another; return the queue's length."""
    r_squared, pi_edges, spans = bins.r_squared, bins.pi_edges, bins.spans
    n_r, n_pi = len(r_squared) - 1, len(pi_edges) - 1
    # The first and last bins that these pairs may fall in, and whether any may fall in none.
    first_r, last_r = max(spans[0, lane] - 1, 0), min(spans[1, lane], n_r) - 1
    first_pi, last_pi = max(spans[2, lane] - 1, 0), min(spans[3, lane], n_pi) - 1
    leaves_r = spans[0, lane] == 0 or spans[1, lane] > n_r
    leaves_pi = spans[2, lane] == 0 or spans[3, lane] > n_pi
    weights = load(a.sky.points, 4 * leaf_a + WEIGHT) * spread(share)
    start = load(a.points, 2 * leaf_a + SAMPLE) * spread(b.weight.shape[1] * n_r * n_pi)
    start = start + load(bins.offsets, _COPY) + spread(first_r * n_pi)
    is_whole = chosen == (1 << WIDTH) - 1 and b.weight.shape[1] == 1
    if is_whole and last_r < first_r + 3 and last_pi < first_pi + 2:
        # Dense galaxies put two leaves' pairs in so few bins that they can be summed first.
        for p in range(first_pi, last_pi + 1):
            sums = _in_three_annuli(a, leaf_a, b, leaf_b, first_r, p, bins)
            for r in range(last_r - first_r + 1):
                store_indices(bins.places, waiting, start + spread(r * n_pi + p))
                store(bins.weights, waiting, weights * sums[r])
                waiting += 1
        return waiting

    nowhere, one, stride = load(bins.offsets, _NOWHERE), spread(1.0), spread(n_pi)
    r_low, r_high = spread(r_squared[0]), spread(r_squared[n_r])
    pi_low, pi_high = spread(pi_edges[0]), spread(pi_edges[n_pi])
    while chosen:
        k = np.uint64(first_lane(chosen))
        chosen &= chosen - 1
        squares, pi = _separations(a, leaf_a, b, leaf_b, k)
        if bins.bins_per_length and last_pi > first_pi + 1:
            place = floor((pi - pi_low) * spread(bins.bins_per_length))
            place = where_below(place, spread(last_pi), place, spread(last_pi))
        else:
            place = spread(first_pi)
            for e in range(first_pi, last_pi):
                place = where_below(pi, spread(pi_edges[1:][e]), place, place + one)
        place = place + start + spread(b.points[2 * leaf_b :][SAMPLE, k] * n_r * n_pi)
        for e in range(first_r, last_r):
            place = where_below(squares, spread(r_squared[1:][e]), place, place + stride)
        if leaves_r:
            place = where_below(squares, r_high, place, nowhere)
            place = where_below(squares, r_low, nowhere, place)
        if leaves_pi:
            place = where_below(pi, pi_low, nowhere, where_below(pi, pi_high, place, nowhere))
        store_indices(bins.places, waiting, place)
        store(bins.weights, waiting, weights * spread(b.sky.points[4 * leaf_b :][WEIGHT, k]))
        waiting += 1
    return waiting


@inlined
def _separations(a: DeepTree, leaf_a: int, b: DeepTree, leaf_b: int, k: Any) -> tuple[Any, Any]:
    """Return R^2 and pi between the points of one leaf and point `k` of another."""
    other, distances = b.sky.points[4 * leaf_b :], load(a.points, 2 * leaf_a + DISTANCE)
    distance = spread(b.points[2 * leaf_b :][DISTANCE, k])
    chords = squared_distances(a.sky.points, 4 * leaf_a, other[X, k], other[Y, k], other[Z, k])
    return chords * (distances * distance), absolute(distances - distance)


@inlined
def _in_three_annuli(
    a: DeepTree, leaf_a: int, b: DeepTree, leaf_b: int, first_r: int, pi_bin: int, bins: _Tally
) -> tuple[Any, Any, Any]:
    """Return the weight of a whole leaf of `b` about each point of `a`'s, in three bins of R."""
    edges, zero = bins.r_squared[first_r:], spread(0.0)
    low, high = spread(bins.pi_edges[pi_bin]), spread(bins.pi_edges[pi_bin + 1])
    hole = inner = middle = outer = zero  # the weight within each edge
    for k in range(WIDTH):
        squares, pi = _separations(a, leaf_a, b, leaf_b, k)
        weight = spread(b.sky.points[4 * leaf_b :][WEIGHT, k])
        weight = where_below(pi, low, zero, where_below(pi, high, weight, zero))
        hole = where_below(squares, spread(edges[0]), hole + weight, hole)
        inner = where_below(squares, spread(edges[:2][-1]), inner + weight, inner)
        middle = where_below(squares, spread(edges[:3][-1]), middle + weight, middle)
        outer = where_below(squares, spread(edges[:4][-1]), outer + weight, outer)
    return inner - hole, middle - inner, outer - middle
