"""Exact sums of the sources' shears in annuli about lenses, on the pair counter's tree.

Each lens has annuli of its own on the sky, so it meets the sources' leaves alone. Shapes are in
TreeCorr's convention: e1 > 0 is stretched east-west, and e2 > 0 from south-east to north-west.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from clustercal.arrays import FloatArray, IntArray
from clustercal.compiled import compiled, inlined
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
    store_indices,
    where_below,
)
from clustercal.counting.points import Points
from clustercal.counting.tree import RADIUS, TWIG_SIZE, WEIGHT, Tree, X, Y, Z, build_tree, groups_of
from clustercal.counting.workers import Workers

# The sums over pairs, for k = 1 / Sigma_crit and the product w of the two weights:
#   FROM_E1, FROM_E2   w k e_t, in the parts that e1 and e2 give. They are equal on average.
#   CROSS              w k e_x
#   RESPONSE           w k^2 R
#   VARIANCE           (w k)^2 (e1^2 + e2^2) / 2, the shape noise of either sum of shears
FROM_E1, FROM_E2, CROSS, RESPONSE, VARIANCE = range(N_SUMS := 5)
# The rows that each leaf of sources has besides its positions.
_E1, _E2, _RESPONSE, _NEARNESS = range(4)
_TINY = 1e-300  # keeps the direction finite for a source on top of a lens, which is in no annulus


class Shapes(NamedTuple):
    """Sources. Their `response` is d<e> / d(shear), and `nearness` is 1 / comoving distance."""

    points: Points
    e1: FloatArray
    e2: FloatArray
    response: FloatArray
    nearness: FloatArray


class Lenses(NamedTuple):
    """Lenses in order of their patch. The pairs of each are added to one `group` of its patch.

    A pair has 1 / Sigma_crit = `strength` (1 - `distance` x the source's nearness), and counts
    only if that nearness is below `nearness_limit`. `xyz` holds unit vectors, with shape (n, 3).
    """

    xyz: FloatArray
    patch: IntArray
    group: IntArray
    weight: FloatArray
    radians_per_mpc: FloatArray
    distance: FloatArray
    strength: FloatArray
    nearness_limit: FloatArray


class _Tally(NamedTuple):
    """Working space: sums by lane, in rows [annulus, sum]; each leaf's first and last annulus."""

    histogram: FloatArray
    spans: NDArray[np.uint32]


def sum_shears(
    lenses: Lenses,
    sources: Shapes,
    r_edges: FloatArray,
    centres: FloatArray,
    workers: Workers,
    advance: Callable[[float], Any] = lambda _: None,
) -> FloatArray:
    """Return the sums in annuli [low, high), indexed [patch, group, annulus, sum].

    Each patch of lenses is one task, so any number of threads gives the same bits.
    """
    # Each source takes its number through the tree in place of its weight. Spare lanes get 0.
    points = sources.points
    numbers = np.arange(1.0, len(points.ra) + 1)
    tree = build_tree(Points(points.ra, points.dec, numbers), centres, workers)
    shapes = aligned_zeros(len(tree.points))
    columns = (np.ascontiguousarray(each, np.float64) for each in (points.weight, *sources[1:]))
    table = aligned_zeros(len(numbers) // 4 + 1).reshape(-1, 4)
    _weigh(tuple(columns), table[1 : len(numbers) + 1])
    _fill_leaves(tree.points, table, shapes)

    n_annuli = len(r_edges) - 1
    sums = np.zeros((len(centres), lenses.group.max() + 1, n_annuli, N_SUMS))
    starts = np.searchsorted(lenses.patch, np.arange(len(centres) + 1))
    cells = np.column_stack([tree.patches[axis] for axis in "xyz"])

    def count(patch: int) -> None:
        own = Lenses._make(column[starts[patch] : starts[patch + 1]] for column in lenses)
        angles = np.minimum(np.outer(own.radians_per_mpc, r_edges), np.pi)
        chords = 2 * np.sin(angles / 2)
        reach = np.max(np.linalg.norm(own.xyz - centres[patch], axis=1) + chords[:, -1])
        gaps = np.linalg.norm(cells - centres[patch], axis=1) - tree.patches["radius"]
        near = np.flatnonzero((gaps <= reach) & (tree.patches["n_points"] > 0))
        tally = _Tally(aligned_zeros(n_annuli * N_SUMS), np.zeros((2, WIDTH), np.uint32))
        _sum_patches(own, chords, tree, shapes, near, tally, sums[patch])
        advance(len(own.xyz) / len(lenses.xyz))

    workers.map_here(count, np.flatnonzero(np.diff(starts)).tolist())
    return sums


@compiled
def _weigh(sources: tuple[FloatArray, ...], table: FloatArray) -> None:
    """Write each source's weighted shape as one row, which one read from memory then fetches."""
    weight, e1, e2, response, nearness = sources
    for i in range(len(table)):
        table[i, _E1], table[i, _E2] = weight[i] * e1[i], weight[i] * e2[i]
        table[i, _RESPONSE], table[i, _NEARNESS] = weight[i] * response[i], nearness[i]


@compiled
def _fill_leaves(points: FloatArray, table: FloatArray, shapes: FloatArray) -> None:
    """Put each row of `table` in its source's leaf and lane."""
    for row in range(0, len(points), 4):
        for lane in range(WIDTH):
            number = np.uint64(points[row + WEIGHT, lane])
            for column in range(4):
                shapes[row + column, lane] = table[number, column]


@compiled
def _sum_patches(
    lenses: Lenses,
    chords: FloatArray,
    tree: Tree,
    shapes: FloatArray,
    near: IntArray,
    tally: _Tally,
    sums: FloatArray,
) -> None:
    """Take the patches of sources in turn, so that each stays in the cache for all the lenses."""
    for q in near:
        patch = tree.patches[q]
        for i in range(len(chords)):
            edges = chords[i]
            first, last = _annuli_of(patch, lenses.xyz[i], edges)
            if first > last or lenses.strength[i] == 0:
                continue
            for t in range(groups_of(TWIG_SIZE, patch.n_points)):
                _sum_twig(lenses, i, edges, tree, tree.twigs[patch.first_twig + t], shapes, tally)
            _empty(tally.histogram, first, last, lenses.weight[i], sums[lenses.group[i]])


@inlined
def _annuli_of(cell: np.record, lens: FloatArray, edges: FloatArray) -> tuple[int, int]:
    """Return the first and last annulus that a cell may reach into. With none, last < first."""
    distance = np.sqrt((cell.x - lens[X]) ** 2 + (cell.y - lens[Y]) ** 2 + (cell.z - lens[Z]) ** 2)
    first = last = len(edges) - 1
    while first > 0 and edges[first] > distance - cell.radius:
        first -= 1
    last -= 1
    while last >= first and edges[last] > distance + cell.radius:
        last -= 1
    return first, last


@inlined
def _empty(histogram: FloatArray, first: int, last: int, weight: float, sums: FloatArray) -> None:
    """Move one lens's sums out of the lanes, and give them its weight."""
    for annulus in range(first, last + 1):
        for kind in range(N_SUMS):
            row, total = annulus * N_SUMS + kind, 0.0
            for lane in range(WIDTH):
                total += histogram[row, lane]
            store(histogram, row, spread(0.0))
            sums[annulus, kind] += total * (weight * weight / 2 if kind == VARIANCE else weight)


@inlined
def _sum_twig(
    lenses: Lenses,
    i: int,
    edges: FloatArray,
    tree: Tree,
    twig: np.record,
    shapes: FloatArray,
    tally: _Tally,
) -> None:
    """Add the pairs of one lens with the leaves of a twig that it reaches."""
    histogram, spans = tally
    lens = lenses.xyz[i]
    first, last = _annuli_of(twig, lens, edges)
    if first > last:
        return
    top = 5 * twig.first_twig
    distance = sqrt(squared_distances(tree.leaves, top, lens[X], lens[Y], lens[Z]))
    radius = load(tree.leaves, top + RADIUS)
    nearest, farthest = distance - radius, distance + radius
    zero, one = spread(0.0), spread(1.0)
    inner = outer = spread(first)
    for k in range(first + 1, last + 1):
        inner = where_below(nearest, spread(edges[k]), inner, inner + one)
        outer = where_below(farthest, spread(edges[k]), outer, outer + one)
    store_indices(spans, 0, inner)
    store_indices(spans, 1, outer)

    chosen = bits_below(nearest, spread(edges[-1])) & (1 << groups_of(WIDTH, twig.n_points)) - 1
    strength, limit = spread(lenses.strength[i]), spread(lenses.nearness_limit[i])
    lens_distance, x, y, z = spread(lenses.distance[i]), lens[X], lens[Y], lens[Z]
    while chosen:
        leaf = first_lane(chosen)
        chosen &= chosen - 1
        row = 4 * (twig.first_leaf + leaf)
        square = squared_distances(tree.points, row, x, y, z)
        cos_2phi, sin_2phi = _twice_the_angle(tree.points, row, x, y, z, square)
        nearness = load(shapes, row + _NEARNESS)
        inverse = where_below(nearness, limit, strength * (one - lens_distance * nearness), zero)
        e1, e2 = inverse * load(shapes, row + _E1), inverse * load(shapes, row + _E2)
        response = inverse * inverse * load(shapes, row + _RESPONSE)
        from_e1, from_e2 = zero - e1 * cos_2phi, zero - e2 * sin_2phi
        cross, variance = e1 * sin_2phi - e2 * cos_2phi, e1 * e1 + e2 * e2
        for k in range(np.int64(spans[0, leaf]), np.int64(spans[1, leaf]) + 1):
            low, high = spread(edges[k] * edges[k]), spread(edges[k + 1] * edges[k + 1])
            inside = where_below(square, low, zero, where_below(square, high, one, zero))
            _add(histogram, k * N_SUMS + FROM_E1, inside * from_e1)
            _add(histogram, k * N_SUMS + FROM_E2, inside * from_e2)
            _add(histogram, k * N_SUMS + CROSS, inside * cross)
            _add(histogram, k * N_SUMS + RESPONSE, inside * response)
            _add(histogram, k * N_SUMS + VARIANCE, inside * variance)


@inlined
def _twice_the_angle(
    points: FloatArray, row: int, x: float, y: float, z: float, squared_chord: Any
) -> tuple[Any, Any]:
    """Return cos and sin of 2 phi, for the great circle to a lens, at each source of a leaf.

    Notes
    -----
    phi runs from west through north. `west` and `north` are the lens's components along those
    directions at the source, both times cos(Dec), which cancels.
    """
    west = spread(x) * load(points, row + Y) - spread(y) * load(points, row + X)
    source_z = load(points, row + Z)
    north = spread(z) - source_z + spread(0.5) * source_z * squared_chord
    norm = spread(1.0) / (west * west + north * north + spread(_TINY))
    return (west * west - north * north) * norm, (west + west) * north * norm


@inlined
def _add(histogram: FloatArray, row: int, values: Any) -> None:
    store(histogram, row, load(histogram, row) + values)
