"""Pair counts in bins of R and pi, and the tree with distances that they need."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clustercal.arrays import FloatArray, IntArray
from clustercal.compiled import compiled, inlined
from clustercal.counting import lanes, tree
from clustercal.counting.jackknife import PatchSums
from clustercal.counting.lanes import WIDTH, Lanes, absolute, bits_below, load, stepped, where_below
from clustercal.counting.points import Points
from clustercal.counting.tree import RADIUS, WEIGHT, Tree, X, Y, Z, groups_of
from clustercal.counting.workers import Share, Workers, sum_over_patches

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
    sky = tree.build_tree(numbered, centres, workers, height)
    deep = DeepTree(
        sky,
        lanes.aligned_zeros(len(sky.points) // 2),
        lanes.aligned_zeros(2 * len(sky.twigs)),
        np.tile([np.inf, 0.0], (len(sky.twigs), 1)),
        np.tile([np.inf, 0.0], (len(centres), 1)),
        *np.zeros((2, len(centres), len(samples))),
    )
    _add_depths(deep, weight, distance, label)
    return deep


def _by_distance(distance: FloatArray) -> tuple[IntArray, float]:
    """Return the rows in rough order of distance, and the height that gives leaves their shape."""
    if not (len(distance) and (depth := np.ptp(distance))):
        return np.arange(len(distance)), 0.0
    step = ((distance - distance.min()) * (1000 / depth)).astype(np.uint16)  # for a radix sort
    return np.argsort(step, kind="stable"), float(depth / distance.mean()) / _LEAF_ASPECT


@compiled
def _add_depths(deep: DeepTree, weight: FloatArray, distance: FloatArray, label: IntArray) -> None:
    """Exchange each point's number for its weight, distance and sample, and bound the distances."""
    for p in range(len(deep.patches)):
        patch = deep.sky.patches[p]
        for n in range(groups_of(WIDTH, patch.n_points)):
            leaf, twig, near, far = patch.first_leaf + n, patch.first_twig + n // WIDTH, np.inf, 0.0
            weights = deep.sky.points[4 * leaf + WEIGHT]
            for lane in range(min(patch.n_points - WIDTH * n, WIDTH)):
                row = int(weights[lane]) - 1
                weights[lane] = weight[row]
                deep.points[2 * leaf + DISTANCE, lane] = distance[row]
                deep.points[2 * leaf + SAMPLE, lane] = label[row]
                deep.weight[p, label[row]] += weight[row]
                deep.squared_weight[p, label[row]] += weight[row] ** 2
                near, far = min(near, distance[row]), max(far, distance[row])
            deep.leaves[2 * twig + NEAR, n % WIDTH] = near
            deep.leaves[2 * twig + FAR, n % WIDTH] = far
            for span in deep.twigs[twig], deep.patches[p]:
                span[NEAR], span[FAR] = min(span[NEAR], near), max(span[FAR], far)


# --------------------------------------------------------------------------------------------------
# Exact pair counts in bins of transverse and line-of-sight separation.
#
# For points at distances chi_1 and chi_2, pi = |chi_1 - chi_2| and R^2 = chord^2 chi_1 chi_2. Bins
# are too many, and tracers too sparse, for cells to be counted whole. So each pair that the tree
# cannot rule out is measured, in float64, and compared with the edges that pass between its two
# leaves. About half are in no bin. The rest join a queue, which is then added to a histogram.
# Dense galaxies put two leaves' pairs in so few bins that they are summed in registers instead.

# A factor on the largest R^2, so that rounding rules out no pair that the exact test would keep.
_ROUNDING_MARGIN = 1 + 1e-12
# The most in all copies of the histogram together, so that they stay in the processor's cache.
_CACHED_VALUES = 4096
# Working space is read once for each two patches. With so many possible pairs for each of its
# values, that costs less than the pairs do.
_PAIRS_PER_VALUE = 100
_QUEUE = 256  # pairs, beyond which the queue is emptied. Two leaves add at most as many again.
_FEWEST_SUMMED = 9  # points of a leaf within reach of another; fewer are quicker to queue
Positions = tuple[Lanes, Lanes, Lanes, Lanes]  # x, y, z and distance


class _Tally(NamedTuple):
    """Two trees, the bin edges, and working space. A bin is [sample of a, of b, R, pi], flattened.

    Attributes
    ----------
    r_squared
        The edges in R^2, with 0 put first. No pair is then too close to have a bin.
    bins_per_length
        One over the step of `pi_edges` if they are even, or else 0.
    histogram, copy
        Indexed [copy, bin], so that one addition need not wait for the last; and where each lane's
        copy starts.
    by_lane
        The sums from registers, indexed [bin, lane]. It has no rows if there are to be none.
    places, weights
        The queue: each pair's place in the histogram, and the product of its weights.
    chosen, spans
        For each leaf of a twig of `b`, against one leaf of `a`: a bit for each point within reach;
        and the number of edges in R, then in pi, at or below the least and the most of their pairs.
    """

    a: DeepTree
    b: DeepTree
    r_squared: FloatArray
    pi_edges: FloatArray
    bins_per_length: float
    histogram: FloatArray
    copy: FloatArray
    by_lane: FloatArray
    places: NDArray[np.uint32]
    weights: FloatArray
    chosen: IntArray
    spans: NDArray[np.uint32]


def count_cylinders(
    a: DeepTree, b: DeepTree, r_edges: FloatArray, pi_edges: FloatArray, workers: Workers
) -> PatchSums:
    """Count ordered pairs in bins [low, high), with shape [patch, sample of a, of b, R, pi].

    When `a` is `b`, each pair counts in both orders. The first of `r_edges` must be above 0.
    """
    if a.sky.size < b.sky.size:  # the denser catalogue has the smaller leaves: it takes the lanes
        return count_cylinders(b, a, r_edges, pi_edges, workers).transposed()
    shape = (*a.weight.shape, b.weight.shape[1], len(r_edges), len(pi_edges) - 1)
    n_bins, step = int(np.prod(shape[1:])), np.ptp(pi_edges) / shape[-1]
    is_even = np.allclose(pi_edges, pi_edges[0] + step * np.arange(len(pi_edges)), 1e-15, 0)
    n_values = a.sky.size * b.sky.size // shape[0] ** 2 // _PAIRS_PER_VALUE
    copies = int(np.clip(min(n_values, _CACHED_VALUES) // n_bins, 1, WIDTH))
    can_sum = shape[1:3] == (1, 1) and n_values > WIDTH * n_bins

    def count(share: Share) -> None:
        bins = _Tally(
            a,
            b,
            r_squared=np.square(np.append(0.0, r_edges)),
            pi_edges=np.array(pi_edges, np.float64),
            bins_per_length=float(is_even * (1 + 1e-15) / step),  # an edge is in the bin above it
            histogram=np.zeros((copies, n_bins)),
            copy=np.arange(WIDTH, dtype=np.float64)[np.newaxis] % copies * n_bins,
            by_lane=lanes.aligned_zeros(n_bins * can_sum),
            places=np.zeros(_QUEUE + WIDTH * WIDTH, np.uint32),
            weights=np.zeros(_QUEUE + WIDTH * WIDTH),
            chosen=np.zeros(WIDTH, np.int64),
            spans=np.zeros((4, WIDTH), np.uint32),
        )
        _count_patches(bins, a is b, b.patches[:, NEAR].min(), share)

    sums = sum_over_patches(count, a.sky, b.sky, n_bins, workers)
    sums = PatchSums(*(x.reshape(shape)[..., 1:, :] for x in (sums.inside, sums.crossing)))
    return sums + sums.transposed() if a is b else sums


@compiled
def _count_patches(bins: _Tally, auto: bool, nearest_b: float, share: Share) -> None:
    """Add the pairs between some patches of `a` and all of `b`; if `auto`, in one order only."""
    a, b = bins.a, bins.b
    for p in range(share.first, share.last):
        here = a.sky.patches[p]
        chord = np.sqrt(bins.r_squared[-1] * _ROUNDING_MARGIN / (a.patches[p, NEAR] * nearest_b))
        q = tree.next_patch(b.sky, p if auto else 0, here, chord) if here.n_points else -1
        while q >= 0:
            there, waiting = b.sky.patches[q], np.int64(0)
            if not _apart(here, a.patches[p], there, b.patches[q], bins):
                for i in range(here.first_twig, tree.end_of_twigs(here)):
                    first = i if auto and p == q else there.first_twig
                    for j in range(first, tree.end_of_twigs(there)):
                        if not _apart(a.sky.twigs[i], a.twigs[i], b.sky.twigs[j], b.twigs[j], bins):
                            waiting = _count_twigs(bins, i, j, auto and i == j, waiting)
                _empty_queue(bins, waiting)
                _move_to_patches(bins, p, q, share)
            q = tree.next_patch(b.sky, q + 1, here, chord)


@inlined
def _move_to_patches(bins: _Tally, p: int, q: int, share: Share) -> None:
    """Add what has been counted to two patches' sums, and clear it."""
    found = bins.histogram[0]
    for k in range(len(bins.by_lane)):
        found[k] += bins.by_lane[k].sum()
        lanes.store(bins.by_lane, k, 0.0)
    for copy in range(1, len(bins.histogram)):
        _move(bins.histogram[copy], found, 0.0)
    if p != q:
        _move(found, share.sums[q, 1], 1.0)
    _move(found, share.sums[p, int(p != q)], 0.0)
    share.touched[p] = share.touched[q] = True


@inlined
def _move(source: FloatArray, target: FloatArray, kept: float) -> None:
    """Add `source` to `target`, and keep a multiple of it."""
    for k in range(len(target)):
        target[k] += source[k]
        source[k] *= kept


@inlined
def _apart(
    a: np.record, span_a: FloatArray, b: np.record, span_b: FloatArray, bins: _Tally
) -> bool:
    """Say whether two cells surely have no pair in any bin."""
    gap = np.sqrt(tree.squared_chord(a, b.x, b.y, b.z)) - a.radius - b.radius
    if gap * abs(gap) * span_a[NEAR] * span_b[NEAR] > bins.r_squared[-1] * _ROUNDING_MARGIN:
        return True
    return max(span_a[NEAR] - span_b[FAR], span_b[NEAR] - span_a[FAR]) >= bins.pi_edges[-1]


@inlined
def _count_twigs(bins: _Tally, i: int, j: int, same: bool, waiting: int) -> int:
    """Take each leaf of a twig of `a` with all those of one of `b`; return the queue's length."""
    a, b = bins.a, bins.b
    twig_a, twig_b = a.sky.twigs[i], b.sky.twigs[j]
    for n in range(groups_of(WIDTH, twig_a.n_points)):
        close = _within_reach(bins, i, n, j, n if same else 0)  # each pair of leaves once
        while close:
            m = lanes.first_lane(close)
            close &= close - 1
            leaf_a, leaf_b, spans = twig_a.first_leaf + n, twig_b.first_leaf + m, bins.spans[:, m]
            # A leaf with itself gives both orders.
            weights = load(a.sky.points, 4 * leaf_a + WEIGHT) * (0.5 if same and m == n else 1.0)
            is_narrow = (spans[1] <= spans[0] + 3) & (spans[3] <= spans[2] + 1)
            is_full = lanes.count_lanes(bins.chosen[m]) >= _FEWEST_SUMMED
            if (len(bins.by_lane) > 0) & is_narrow & is_full:
                _sum_leaves(bins, _positions(a, leaf_a), weights, leaf_b, m)
            else:
                waiting = _queue(bins, leaf_a, weights, leaf_b, m, waiting)
            if waiting > _QUEUE:
                waiting = _empty_queue(bins, waiting)
    return waiting


@inlined
def _within_reach(bins: _Tally, i: int, n: int, j: int, first: int) -> int:
    """Return a bit for each leaf of twig `j`, from the `first`, that leaf `n` of twig `i` reaches.

    Fill `chosen` and `spans` for them.
    """
    a, b, twig = bins.a, bins.b, bins.b.sky.twigs[j]
    widest, deepest = bins.r_squared[-1] * _ROUNDING_MARGIN, bins.pi_edges[-1]
    (x, y, z), radius = tree.leaf_centre(a.sky, i, n), a.sky.leaves[5 * i + RADIUS, n]
    near, far = a.leaves[2 * i + NEAR, n], a.leaves[2 * i + FAR, n]
    near_b, far_b = load(b.leaves, 2 * j + NEAR), load(b.leaves, 2 * j + FAR)
    chord = lanes.sqrt(lanes.squared_distances(b.sky.leaves, 5 * j, x, y, z))
    extent = radius + load(b.sky.leaves, 5 * j + RADIUS)
    least_square = (chord - extent) * absolute(chord - extent) * near * near_b
    least_pi = lanes.larger(lanes.larger(near - far_b, near_b - far), 0.0)
    close = lanes.first_lanes(groups_of(WIDTH, twig.n_points)) & -1 << first
    close &= bits_below(least_square, widest) & bits_below(least_pi, deepest)
    if not close:
        return 0
    most_square = (chord + extent) * (chord + extent) * far * far_b * _ROUNDING_MARGIN
    _span(bins.r_squared[1:], least_square * (1 / _ROUNDING_MARGIN), most_square, bins.spans)
    _span(bins.pi_edges, least_pi, lanes.larger(far - near_b, far_b - near), bins.spans[2:])
    reached = 0
    while close:
        m = lanes.first_lane(close)
        close &= close - 1
        leaf = twig.first_leaf + m
        distances = load(b.points, 2 * leaf + DISTANCE)
        gap = lanes.sqrt(lanes.squared_distances(b.sky.points, 4 * leaf, x, y, z)) - radius
        chosen = lanes.first_lanes(twig.n_points - WIDTH * m)
        chosen &= bits_below(gap * absolute(gap) * near * distances, widest)
        chosen &= bits_below(lanes.larger(near - distances, distances - far), deepest)
        bins.chosen[m] = chosen
        reached |= (chosen != 0) << m
    return reached


@inlined
def _span(edges: FloatArray, least: Lanes, most: Lanes, spans: NDArray[np.uint32]) -> None:
    """Write how many edges lie at or below each end of each lane's range of values, as two rows."""
    first = last = lanes.truncated(0.0)
    for e in range(len(edges)):
        first, last = stepped(first, 1, least, edges[e]), stepped(last, 1, most, edges[e])
    lanes.store_places(spans, 0, first)
    lanes.store_places(spans, 1, last)


@inlined
def _positions(deep: DeepTree, leaf: int) -> Positions:
    sky, distances = deep.sky.points, load(deep.points, 2 * leaf + DISTANCE)
    return load(sky, 4 * leaf + X), load(sky, 4 * leaf + Y), load(sky, 4 * leaf + Z), distances


@inlined
def _pairs(positions: Positions, b: DeepTree, leaf: int, k: int) -> tuple[Lanes, Lanes, float]:
    """Return R^2 and pi between some positions and point `k` of a leaf, and that point's weight."""
    x, y, z, distances = positions
    # Through `flat`, Numba adds no test for a negative index.
    sky, first = b.sky.points.flat, 4 * WIDTH * leaf + k
    dx, dy, dz = x - sky[first + WIDTH * X], y - sky[first + WIDTH * Y], z - sky[first + WIDTH * Z]
    distance = b.points.flat[WIDTH * (2 * leaf + DISTANCE) + k]
    squares = (dx * dx + dy * dy + dz * dz) * (distances * distance)
    return squares, absolute(distances - distance), sky[first + WIDTH * WEIGHT]


@inlined
def _queue(bins: _Tally, leaf_a: int, weights: Lanes, leaf_b: int, lane: int, waiting: int) -> int:
    """Queue the pairs of a leaf with the chosen points of another; return the queue's length."""
    a, b, spans, chosen = bins.a, bins.b, bins.spans[:, lane], bins.chosen[lane]
    n_r, n_pi, n_samples = len(bins.r_squared) - 1, len(bins.pi_edges) - 1, b.weight.shape[1]
    r_high, pi_low, pi_high = bins.r_squared[n_r], bins.pi_edges[0], bins.pi_edges[n_pi]
    # The first and last bins that these pairs may fall in.
    first_r, last_r = min(spans[0], n_r - 1), min(spans[1], n_r - 1)
    first_pi, last_pi = max(spans[2] - 1, 0), min(spans[3], n_pi) - 1
    start = load(a.points, 2 * leaf_a + SAMPLE) * (n_samples * n_r * n_pi) + load(bins.copy, 0)
    start, positions = lanes.truncated(start) + first_r * n_pi, _positions(a, leaf_a)
    while chosen:
        k = lanes.first_lane(chosen)
        chosen &= chosen - 1
        squares, pi, weight = _pairs(positions, b, leaf_b, k)
        kept = bits_below(squares, r_high)
        if pi_low > 0:
            kept &= ~bits_below(pi, pi_low)
        if bins.bins_per_length:
            steps = (pi - pi_low) * bins.bins_per_length
            kept &= bits_below(steps, n_pi)
            places = start + lanes.truncated(steps)
        else:
            kept &= bits_below(pi, pi_high)
            places = _climb(start + first_pi, 1, pi, bins.pi_edges, first_pi, last_pi)
        places = _climb(places, n_pi, squares, bins.r_squared, first_r, last_r)
        if n_samples > 1:
            places = places + int(b.points.flat[WIDTH * (2 * leaf_b + SAMPLE) + k]) * n_r * n_pi
        lanes.pack_places(bins.places, waiting, places, kept)
        waiting = lanes.pack(bins.weights, waiting, weights * weight, kept)
    return waiting


@inlined
def _climb(
    places: Lanes, step: int, values: Lanes, edges: FloatArray, first: int, last: int
) -> Lanes:
    """Add a step for each bin by which values lie above the `first`. None is above the `last`."""
    while first < last:  # two edges at a time, so that fewer loops end unexpectedly
        places = stepped(places, step, values, edges.flat[first + 1])
        places = stepped(places, step, values, edges.flat[first + 2])
        first += 2
    return places


@inlined
def _empty_queue(bins: _Tally, waiting: int) -> int:
    """Add the pairs that are waiting to the histogram, and return the number left."""
    for i in range(waiting):
        bins.histogram.flat[bins.places[i]] += bins.weights[i]
    return 0


@inlined
def _sum_leaves(bins: _Tally, positions: Positions, weights: Lanes, leaf: int, lane: int) -> None:
    """Add the pairs of two leaves, between which pass at most three edges in R and one in pi."""
    first_r, _, below_least, below_most = bins.spans[:, lane]
    n_r, n_pi = len(bins.r_squared) - 1, len(bins.pi_edges) - 1
    for p in range(max(below_least - 1, 0), min(below_most, n_pi)):
        # Each constant compiles to a loop of its own.
        if below_least == below_most:
            annuli = _in_annuli(bins, positions, leaf, first_r, p, False)
        else:
            annuli = _in_annuli(bins, positions, leaf, first_r, p, True)
        for r in range(4):
            if first_r + r < n_r:
                lanes.add_to(bins.by_lane, (first_r + r) * n_pi + p, weights * annuli[r])


@inlined
def _in_annuli(
    bins: _Tally, positions: Positions, leaf: int, first_r: int, pi_bin: int, is_cut: bool
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Return a leaf's weight about each position, in four bins of R and one of pi.

    Unless it `is_cut` by an edge, all of the leaf lies in that bin of pi.
    """
    edges, low, high = bins.r_squared[first_r:], bins.pi_edges[pi_bin], bins.pi_edges[pi_bin + 1]
    e1, e2, e3 = edges[:2][-1], edges[:3][-1], edges[:4][-1]  # the last repeats, if there are few
    sum1 = sum2 = sum3 = total = lanes.spread(0.0)
    for k in range(WIDTH):
        squares, pi, own = _pairs(positions, bins.b, leaf, k)
        weight = lanes.spread(own)
        if is_cut:
            weight = where_below(pi, low, 0.0, where_below(pi, high, weight, 0.0))
        sum1 = where_below(squares, e1, sum1 + weight, sum1)
        sum2 = where_below(squares, e2, sum2 + weight, sum2)
        sum3 = where_below(squares, e3, sum3 + weight, sum3)
        total = total + weight
    return sum1, sum2 - sum1, sum3 - sum2, total - sum3
