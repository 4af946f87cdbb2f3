"""Exact sums of the sources' shears in annuli about lenses, on the pair counter's tree.

Each lens has annuli of its own on the sky, so it meets the sources' leaves alone. Only lenses have
jackknife patches. So the sources are sorted once, along a curve that fills the sky, and each run
of them becomes a small tree that stays in the processor's cache while all its lenses visit it.

Shapes are in TreeCorr's convention: e1 > 0 is stretched east-west, and e2 > 0 from south-east to
north-west.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clustercal.arrays import FloatArray, IntArray
from clustercal.compiled import compiled, inlined
from clustercal.counting import lanes
from clustercal.counting.lanes import WIDTH, Lanes, aligned_zeros, bits_below, load, where_below
from clustercal.counting.points import Points, blocks, unit_vectors
from clustercal.counting.tree import RADIUS, Tree, X, Y, Z, empty_tree, fill_patch, groups_of
from clustercal.counting.workers import Workers

# The sums over pairs, for k = 1 / Sigma_crit, the product w of the two weights, and the direction
# phi of the lens from the source:
#   E1_COS ... E2_COS  w k e1 cos(2 phi) and so on. They give the signal in any sign convention.
#   RESPONSE           w k^2 R
#   VARIANCE           (w k)^2 (e1^2 + e2^2) / 2, the shape noise of a sum of e_t or of e_x
E1_COS, E2_SIN, E1_SIN, E2_COS, RESPONSE, VARIANCE = range(N_SUMS := 6)
# The factors on those sums that give the sums of w k e_t and of w k e_x.
TANGENTIAL, CROSS = np.array([[-1, -1, 0, 0, 0, 0], [0, 0, 1, -1, 0, 0]], float)

# A source's row is one cache line: x, y, z, a 0 for the tree's weight, and then these four.
_SHAPE = 4
_E1, _E2, _RESPONSE, _NEARNESS = range(4)
# A source's key holds its bin, its hemisphere, its place along the curve and its row.
_AXIS_BITS, _ROW_BITS = 16, 24
_BIN_SHIFT = 1 + 2 * _AXIS_BITS + _ROW_BITS
_TREE_SIZE = 1 << 14  # sources, which take a megabyte
_TREES_AT_ONCE = 8  # for each thread. Their sums wait in memory, to be added in order.
_AHEAD = 64  # rows that are on their way from memory while one is used
_TINY = 1e-300  # keeps the direction finite for a source on top of a lens, which is in no annulus


class Lenses(NamedTuple):
    """Lenses in order of their patch, and within it of their `group`, whose pairs are summed.

    A pair has 1 / Sigma_crit = `strength` (1 - `distance` x the source's nearness), and counts
    only if that nearness is below `nearness_limit`. `xyz` holds unit vectors, and `chords` the
    edges of each lens's annuli on the unit sphere. `strength` is indexed [source bin, lens].
    """

    xyz: FloatArray
    patch: IntArray
    group: IntArray
    weight: FloatArray
    chords: FloatArray
    distance: FloatArray
    strength: FloatArray
    nearness_limit: FloatArray


class Sources:
    """Room for one piece of a shear catalogue, of up to 2^24 sources."""

    def __init__(self, capacity: int) -> None:
        self.rows = aligned_zeros(capacity // 2 + 1).reshape(-1, 8)
        self.keys, self.size = np.empty(capacity, np.int64), 0

    def add(self, points: Points, source_bin: IntArray, *shapes: FloatArray) -> None:
        """Append sources with `shapes` e1, e2, d<e> / d(shear) and 1 / comoving distance."""
        xyz, own = unit_vectors(points), slice(self.size, self.size + len(points.ra))
        _write_keys(xyz, source_bin, self.size, np.empty_like(xyz, np.uint32), self.keys[own])
        _write_rows(xyz, points.weight, shapes, self.rows[own])
        self.size = own.stop


@compiled
def _write_keys(
    xyz: FloatArray, source_bin: IntArray, first_row: int, work: NDArray[np.uint32], keys: IntArray
) -> None:
    """Place the sources along Hilbert's curve, in each hemisphere's stereographic projection.

    That projection keeps shapes, so any run of sources is compact. Any order gives the right sums.
    """
    u, v, place, half = work[0], work[1], work[2], (1 << _AXIS_BITS - 1) - 1
    for i in range(len(keys)):
        scale = half / (1 + abs(xyz[Z, i]))
        u[i], v[i], place[i] = xyz[X, i] * scale + half, xyz[Y, i] * scale + half, 0
    for bit in range(_AXIS_BITS - 1, -1, -1):
        for i in range(len(keys)):
            x, y = u[i], v[i]
            right, upper = np.uint32(x >> bit & 1), np.uint32(y >> bit & 1)
            place[i] = 4 * place[i] + (3 * right ^ upper)
            # In the two lower quadrants the curve is mirrored, in one diagonal or the other.
            mirror = (x ^ y ^ -right) & (upper - 1)
            u[i], v[i] = x ^ mirror, y ^ mirror
    for i in range(len(keys)):
        part = 2 * source_bin[i] + (xyz[Z, i] > 0)
        keys[i] = (part << 2 * _AXIS_BITS | place[i]) << _ROW_BITS | first_row + i


@compiled
def _write_rows(
    xyz: FloatArray, weight: FloatArray, shapes: tuple[FloatArray, ...], rows: FloatArray
) -> None:
    e1, e2, response, nearness = shapes
    for i in range(len(rows)):
        rows[i, X], rows[i, Y], rows[i, Z] = xyz[X, i], xyz[Y, i], xyz[Z, i]
        rows[i, _SHAPE + _E1], rows[i, _SHAPE + _E2] = weight[i] * e1[i], weight[i] * e2[i]
        rows[i, _SHAPE + _RESPONSE] = weight[i] * response[i]
        rows[i, _SHAPE + _NEARNESS] = nearness[i]


class _Patches(NamedTuple):
    """Where each patch's lenses start, and the chord from its first lens that their annuli span."""

    starts: IntArray
    reach: FloatArray


class _Run(NamedTuple):
    """Sources of one bin in a tree, their weighted shapes in the same lanes, and sums by lane."""

    source_bin: int
    tree: Tree
    shapes: FloatArray
    tally: FloatArray


def sum_shears(
    lenses: Lenses,
    sources: Sources,
    sums: FloatArray,
    workers: Workers,
    advance: Callable[[int], Any],
) -> None:
    """Add the pairs in annuli [low, high) to `sums` [patch, group, annulus, sum].

    The order of summation depends on the data alone, so any number of threads gives the same bits.
    `advance` is told the numbers of sources that are done.
    """
    _, starts, patch = np.unique(lenses.patch, return_index=True, return_inverse=True)
    reach = np.linalg.norm(lenses.xyz - lenses.xyz[starts[patch]], axis=1) + lenses.chords[:, -1]
    patches = _Patches(np.append(starts, len(patch)), np.maximum.reduceat(reach, starts))
    keys = sources.keys[: sources.size]
    keys.sort()
    bins = np.split(keys, np.searchsorted(keys, np.arange(1, len(lenses.strength)) << _BIN_SHIFT))
    runs = [own[rows] for own in bins for rows in blocks(len(own), _TREE_SIZE)]

    def count(own: IntArray) -> tuple[IntArray, FloatArray]:
        tree, tally = empty_tree(np.array([len(own)])), aligned_zeros(sums[0, 0].size)
        run = _Run(own[0] >> _BIN_SHIFT, tree, aligned_zeros(len(tree.points)), tally)
        _fill_tree(tree, run.shapes, sources.rows, own & (1 << _ROW_BITS) - 1)
        last, found = np.empty(len(patch), np.int64), np.empty_like(sums.reshape(-1, len(tally)))
        size = _sum_tree(lenses, patches, run, last, found)
        return last[:size].copy(), found[:size].reshape(-1, *sums.shape[2:]).copy()

    for some in blocks(len(runs), _TREES_AT_ONCE * workers.threads):
        for last, found in workers.map_here(count, runs[some]):
            sums[lenses.patch[last], lenses.group[last]] += found
        advance(sum(map(len, runs[some])))


@compiled
def _fill_tree(tree: Tree, shapes: FloatArray, rows: FloatArray, order: IntArray) -> None:
    """Put the sources in a tree of one patch, and their weighted shapes in the same lanes."""
    for i in range(len(order)):
        lanes.prefetch(rows[order[min(i + _AHEAD, len(order) - 1)]])
        for column in range(4):
            shapes[i // WIDTH * 4 + column, i % WIDTH] = rows[order[i], _SHAPE + column]
    fill_patch(tree, tree.patches[0], rows, order)


@compiled
def _sum_tree(
    lenses: Lenses, patches: _Patches, run: _Run, last: IntArray, found: FloatArray
) -> int:
    """Fill a row of `found` for each patch's group that reaches the tree, and return their number.

    `last` gets one lens of each.
    """
    whole, tally, size = run.tree.patches[0], run.tally, 0
    for p in range(len(patches.reach)):
        start, stop, is_reached = patches.starts[p], patches.starts[p + 1], False
        if _distance(whole, lenses.xyz[start]) > patches.reach[p] + whole.radius:
            continue
        for i in range(start, stop):
            strength, reach = lenses.strength[run.source_bin, i], lenses.chords[i, -1]
            if strength != 0 and _distance(whole, lenses.xyz[i]) < reach + whole.radius:
                is_reached = True
                for t in range(len(run.tree.twigs)):
                    _sum_twig(lenses, i, strength, run, run.tree.twigs[t])
            if is_reached and (i + 1 == stop or lenses.group[i + 1] != lenses.group[i]):
                for row in range(len(tally)):
                    found[size, row] = tally[row].sum()
                    lanes.store(tally, row, 0.0)
                last[size], size, is_reached = i, size + 1, False
    return size


@inlined
def _distance(cell: np.record, lens: FloatArray) -> float:
    return np.sqrt((cell.x - lens[X]) ** 2 + (cell.y - lens[Y]) ** 2 + (cell.z - lens[Z]) ** 2)


@inlined
def _sum_twig(lenses: Lenses, i: int, strength: float, run: _Run, twig: np.record) -> None:
    """Add the pairs of one lens with a twig, from the outermost annulus inwards."""
    _, tree, shapes, tally = run
    edges, (x, y, z), top = lenses.chords[i], lenses.xyz[i], 5 * twig.first_twig
    if _distance(twig, lenses.xyz[i]) > edges[-1] + twig.radius:
        return
    to_leaf = lanes.sqrt(lanes.squared_distances(tree.leaves, top, x, y, z))
    radius, in_use = load(tree.leaves, top + RADIUS), (1 << groups_of(WIDTH, twig.n_points)) - 1
    slope, limit, weight = strength * lenses.distance[i], lenses.nearness_limit[i], lenses.weight[i]
    for annulus in range(len(edges) - 2, -1, -1):
        low, high = edges[annulus], edges[annulus + 1]
        within = in_use & bits_below(to_leaf - radius, high)
        if within == 0:
            return
        chosen = within & bits_below(low, to_leaf + radius)
        if chosen == 0:
            continue
        e1_cos = e2_sin = e1_sin = e2_cos = response = variance = lanes.spread(0.0)
        while chosen:
            row = 4 * (twig.first_leaf + lanes.first_lane(chosen))
            chosen &= chosen - 1
            square = lanes.squared_distances(tree.points, row, x, y, z)
            cos_2phi, sin_2phi = _twice_the_angle(tree.points, row, x, y, z, square)
            nearness = load(shapes, row + _NEARNESS)
            inverse = where_below(nearness, limit, strength - slope * nearness, 0.0)
            inverse = where_below(square, high * high, inverse, 0.0)
            inverse = where_below(square, low * low, 0.0, inverse)
            e1, e2 = inverse * load(shapes, row + _E1), inverse * load(shapes, row + _E2)
            e1_cos, e2_sin = e1_cos + e1 * cos_2phi, e2_sin + e2 * sin_2phi
            e1_sin, e2_cos = e1_sin + e1 * sin_2phi, e2_cos + e2 * cos_2phi
            response = response + inverse * inverse * load(shapes, row + _RESPONSE)
            variance = variance + (e1 * e1 + e2 * e2)
        first = annulus * N_SUMS
        lanes.add_to(tally, first + E1_COS, weight * e1_cos)
        lanes.add_to(tally, first + E2_SIN, weight * e2_sin)
        lanes.add_to(tally, first + E1_SIN, weight * e1_sin)
        lanes.add_to(tally, first + E2_COS, weight * e2_cos)
        lanes.add_to(tally, first + RESPONSE, weight * response)
        lanes.add_to(tally, first + VARIANCE, weight * weight / 2 * variance)


@inlined
def _twice_the_angle(
    points: FloatArray, row: int, x: float, y: float, z: float, squared_chord: Lanes
) -> tuple[Lanes, Lanes]:
    """Return cos and sin of 2 phi, for the great circle to a lens, at each source of a leaf.

    Notes
    -----
    phi runs from west through north. `west` and `north` are the lens's components along those
    directions at the source, both times cos(Dec), which cancels.
    """
    west = x * load(points, row + Y) - y * load(points, row + X)
    north = z - load(points, row + Z) * (1 - 0.5 * squared_chord)
    ratio = (west + west) / (west * west + (north * north + _TINY))
    return ratio * west - 1, ratio * north
