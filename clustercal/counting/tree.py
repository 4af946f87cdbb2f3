"""The tree in which the pair counters hold a catalogue."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clustercal.arrays import FloatArray, IntArray
from clustercal.compiled import compiled, inlined
from clustercal.counting import lanes
from clustercal.counting.lanes import WIDTH, aligned_zeros, least, load, squared_distances
from clustercal.counting.patches import PatchArray, nearest_centres
from clustercal.counting.points import Points, blocks, select_rows, unit_vectors
from clustercal.counting.workers import Workers

# --------------------------------------------------------------------------------------------------
# Order a patch's points so that those in each leaf and each twig lie close together.
#
# Any order gives the right counts. A good one lets more pairs of cells be counted whole.

# A key packs two coarse coordinates above the point's row, so that it moves as one word.
_STEPS = (1 << 15) - 1
_ROW = (1 << 32) - 1
_U_SHIFT, _V_SHIFT = 47, 32


@inlined
def order_into_cells(points: FloatArray, axes: FloatArray, height: float, order: IntArray) -> None:
    """Fill `order` with the rows of a k-d tree along two axes, cut at whole twigs and leaves.

    The rows may rise along a third axis, over a `height` in radians. They are then first cut into
    shells, about as thick as their leaves are wide.
    """
    n_points = len(points)
    u_low = v_low = np.inf
    u_high = v_high = -np.inf
    for i in range(n_points):
        u, v = _project(points, i, axes)
        u_low, u_high = min(u_low, u), max(u_high, u)
        v_low, v_high = min(v_low, v), max(v_high, v)
    scale = _STEPS / max(u_high - u_low, v_high - v_low, 1e-9)
    for i in range(n_points):
        u, v = _project(points, i, axes)
        order[i] = int((u - u_low) * scale) << _U_SHIFT | int((v - v_low) * scale) << _V_SHIFT | i

    area = (u_high - u_low) * (v_high - v_low)
    shell = n_points
    if height > 0:
        shell = int(1.4 * (WIDTH * area * (n_points / height) ** 2) ** (1 / 3))

    # Go down the tree to each leaf in turn. A cell is cut on the way to its first leaf.
    for leaf in range(0, n_points, WIDTH):
        start, stop = 0, n_points
        while stop - start > WIDTH:
            if stop - start > TWIG_SIZE:
                cut = start + groups_of(TWIG_SIZE, stop - start) // 2 * TWIG_SIZE
            else:
                cut = start + groups_of(WIDTH, stop - start) // 2 * WIDTH
            if start == leaf and stop - start <= shell:
                _select(order[start:stop], cut - start)
            start, stop = (start, cut) if leaf < cut else (cut, stop)
    for i in range(n_points):
        order[i] &= _ROW


@inlined
def _project(points: FloatArray, i: int, axes: FloatArray) -> tuple[float, float]:
    x, y, z = points[i, 0], points[i, 1], points[i, 2]
    return (
        x * axes[0, 0] + y * axes[0, 1] + z * axes[0, 2],
        x * axes[1, 0] + y * axes[1, 1] + z * axes[1, 2],
    )


@compiled
def _select(keys: IntArray, cut: int) -> None:
    """Move the `cut` keys that lie lowest along the longer side to the front (quickselect)."""
    u_low = v_low = _STEPS
    u_high = v_high = 0
    for i in range(len(keys)):
        u, v = keys[i] >> _U_SHIFT, keys[i] >> _V_SHIFT & _STEPS
        u_low, u_high = min(u_low, u), max(u_high, u)
        v_low, v_high = min(v_low, v), max(v_high, v)
    shift, low, high = _U_SHIFT, u_low, u_high + 1
    if v_high - v_low > u_high - u_low:
        shift, low, high = _V_SHIFT, v_low, v_high + 1
    mask, start, stop = _STEPS << shift, 0, len(keys)
    while start < cut < stop and high - low > 1:
        # Guess the cut's coordinate as if the points were even, but always narrow the range.
        fraction = min(max((cut - start) / (stop - start), 0.15), 0.85)
        pivot = low + max(int((high - low) * fraction), 1)
        middle = np.uint64(start)  # unsigned, so that Numba adds no test for a negative index
        for i in range(np.uint64(start), np.uint64(stop)):
            key = keys[i]
            keys[i], keys[middle] = keys[middle], key
            middle += np.uint64(key & mask < pivot << shift)
        split = int(np.int64(middle))
        if split <= cut:
            start, low = split, pivot
        else:
            stop, high = split, pivot


# --------------------------------------------------------------------------------------------------
# Points arranged in three levels of bounding spheres: patches, twigs and leaves.
#
# A leaf holds up to WIDTH points and a twig up to WIDTH leaves, so that either fills one SIMD
# vector. Only the last twig of a patch, and the last leaf of that twig, may be partly empty.

TWIG_SIZE = WIDTH * WIDTH
# The numbers of the rows in a `Tree`.
X, Y, Z, WEIGHT, RADIUS = range(5)
Spheres = NDArray[np.void]
_SPHERE = np.dtype(
    [(name, np.float64) for name in ("x", "y", "z", "radius", "weight", "squared_weight")]
    + [(name, np.int64) for name in ("n_points", "first_leaf", "first_twig")]
)
_MARGIN = 1e-14  # added to each radius; it exceeds the rounding error of any distance
# A thread arranges about so many points at a time.
_POINTS_PER_TASK = 1 << 15


class Tree(NamedTuple):
    """One catalogue, ready for counting.

    Attributes
    ----------
    patches, twigs
        One record each.
    leaves
        Five rows for each twig, with a lane for each leaf: X, Y, Z, WEIGHT and RADIUS.
    points
        Four rows for each leaf, with a lane for each point. Spare lanes have no weight.
    bounds
        The patches again, WIDTH at a time, in four rows: X, Y, Z and radius; NaN if empty.
    """

    patches: Spheres
    twigs: Spheres
    leaves: FloatArray
    points: FloatArray
    bounds: FloatArray

    @property
    def size(self) -> int:
        """The number of points."""
        return int(self.patches["n_points"].sum())

    @property
    def weight(self) -> FloatArray:
        """The sum of the weights in each patch."""
        return self.patches["weight"]

    @property
    def squared_weight(self) -> FloatArray:
        """The sum of the squared weights in each patch."""
        return self.patches["squared_weight"]


def empty_tree(n_points: IntArray) -> Tree:
    """Return a tree with room for so many points in each patch."""
    patches = np.zeros(len(n_points), _SPHERE)
    patches["n_points"] = n_points
    n_leaves, n_twigs = -(-n_points // WIDTH), -(-n_points // TWIG_SIZE)
    patches["first_leaf"] = np.cumsum(n_leaves) - n_leaves
    patches["first_twig"] = np.cumsum(n_twigs) - n_twigs
    return Tree(
        patches,
        np.zeros(n_twigs.sum(), _SPHERE),
        aligned_zeros(5 * n_twigs.sum()),
        aligned_zeros(4 * n_leaves.sum()),
        aligned_zeros(4 * -(-len(patches) // WIDTH)),
    )


def build_tree(points: Points, centres: FloatArray, workers: Workers, height: float = 0.0) -> Tree:
    """Divide points among the patches, and each patch into twigs and leaves.

    Points that are sorted by distance may give a `height`, as for `order_into_cells`.
    """
    n_patches, pieces = len(centres), blocks(len(points.ra))
    patch = nearest_centres(points, centres, workers)
    sizes = np.array([np.bincount(patch[rows], minlength=n_patches) for rows in pieces], np.int64)
    sizes = sizes.reshape(len(pieces), n_patches)

    tree = empty_tree(n_points := sizes.sum(axis=0))
    patches = tree.patches
    # Until its patch is arranged, each point is a row (x, y, z, weight) in the same memory.
    table = tree.points.reshape(-1, 4)
    places = np.cumsum(sizes, axis=0) - sizes + WIDTH * patches["first_leaf"]

    def deal(i: int) -> None:
        piece = select_rows(points, pieces[i])
        weight = np.array(piece.weight, np.float64)
        _deal(unit_vectors(piece), weight, patch[pieces[i]], places[i], table)

    def arrange(part: slice) -> None:
        largest = n_points[part].max()
        order, copy = np.empty(largest, np.int64), np.empty((largest, 4))
        _arrange(tree, patches[part], axes[part], height, order, copy)

    axes = _sky_axes(np.asarray(centres, np.float64))
    workers.map_here(deal, range(len(pieces)))
    step = -(-n_patches * _POINTS_PER_TASK // max(len(patch), 1))
    workers.map_here(arrange, blocks(n_patches, step))
    bounds = np.column_stack([patches[name] for name in ("x", "y", "z", "radius")])
    bounds[n_points == 0] = np.nan
    tree.bounds[:] = lanes.side_by_side(bounds, np.nan)
    return tree


@inlined
def next_patch(tree: Tree, start: int, sphere: np.record, chord: float) -> int:
    """Return the first patch from `start` on that comes within a chord of a sphere, or -1."""
    wanted = -1 << start % WIDTH
    for group in range(start // WIDTH, len(tree.bounds) // 4):
        reach = load(tree.bounds, 4 * group + 3) + (sphere.radius + chord)
        squares = squared_distances(tree.bounds, 4 * group, sphere.x, sphere.y, sphere.z)
        near = wanted & lanes.bits_below(squares, reach * reach)
        if near:
            return WIDTH * group + lanes.first_lane(near)
        wanted = -1
    return -1


def _sky_axes(centres: FloatArray) -> FloatArray:
    """Return two perpendicular directions along the sky at each centre."""
    across = np.cross(centres, np.eye(3)[np.abs(centres).argmin(axis=1)])
    across /= np.linalg.norm(across, axis=1, keepdims=True)
    return np.ascontiguousarray(np.stack([across, np.cross(centres, across)], axis=1))


@inlined
def groups_of(size: int, n_points: int) -> int:
    """Return the number of leaves or twigs that hold so many points."""
    return (n_points + size - 1) // size


@inlined
def end_of_twigs(patch: np.record) -> int:
    """Return the number of the twig after a patch's last."""
    return patch.first_twig + groups_of(TWIG_SIZE, patch.n_points)


@inlined
def leaf_centre(tree: Tree, twig: int, lane: int) -> tuple[float, float, float]:
    """Return x, y and z for one leaf of a twig."""
    rows, first = tree.leaves.flat, 5 * WIDTH * twig + lane
    return rows[first + WIDTH * X], rows[first + WIDTH * Y], rows[first + WIDTH * Z]


@inlined
def squared_chord(cell: np.record, x: float, y: float, z: float) -> float:
    """Return the squared distance from the centre of a patch or twig to a point."""
    return (cell.x - x) ** 2 + (cell.y - y) ** 2 + (cell.z - z) ** 2


@compiled
def _deal(
    xyz: FloatArray, weight: FloatArray, patch: PatchArray, place: IntArray, table: FloatArray
) -> None:
    for i in range(len(patch)):
        row = place[patch[i]]
        place[patch[i]] += 1
        table[row, X], table[row, Y], table[row, Z] = xyz[X, i], xyz[Y, i], xyz[Z, i]
        table[row, WEIGHT] = weight[i]


@compiled
def _arrange(
    tree: Tree, cells: Spheres, axes: FloatArray, height: float, order: IntArray, copy: FloatArray
) -> None:
    """Put the points of some patches into leaves, and bound the leaves, twigs and patches."""
    for p in range(len(cells)):
        patch = cells[p]
        if patch.n_points == 0:
            continue
        for i in range(patch.n_points):
            for column in range(4):
                copy[i, column] = tree.points.flat[4 * (WIDTH * patch.first_leaf + i) + column]
            patch.squared_weight += copy[i, WEIGHT] * copy[i, WEIGHT]
        order_into_cells(copy[: patch.n_points], axes[p], height, order)
        fill_patch(tree, patch, copy, order)


@inlined
def fill_patch(tree: Tree, patch: np.record, table: FloatArray, order: IntArray) -> None:
    """Put rows of `table`, which start with x, y, z and weight, into a patch in this `order`."""
    for t in range(groups_of(TWIG_SIZE, patch.n_points)):
        twig = tree.twigs[patch.first_twig + t]
        twig.first_twig, twig.first_leaf = patch.first_twig + t, patch.first_leaf + WIDTH * t
        twig.n_points = min(patch.n_points - TWIG_SIZE * t, TWIG_SIZE)
        for lane in range(groups_of(WIDTH, twig.n_points)):
            _fill_leaf(tree, twig, lane, table, order, TWIG_SIZE * t + WIDTH * lane)
        _bound(twig, tree.leaves)
    _bound(patch, tree.leaves)


@inlined
def _fill_leaf(
    tree: Tree, twig: np.record, lane: int, copy: FloatArray, order: IntArray, start: int
) -> None:
    """Write the points `order[start:]` into one leaf of a twig, and bound them."""
    points, leaves = tree.points, tree.leaves
    row, top = 4 * (twig.first_leaf + lane), 5 * twig.first_twig
    size = min(twig.n_points - WIDTH * lane, WIDTH)
    weight = 0.0
    for i in range(WIDTH):
        source = order[start + min(i, size - 1)]  # spare lanes repeat the last position
        for axis in range(3):
            points[row + axis, i] = copy[source, axis]
        points[row + WEIGHT, i] = copy[source, WEIGHT] if i < size else 0.0
        weight += points[row + WEIGHT, i]
    for axis in range(3):
        values = load(points, row + axis)
        leaves[top + axis, lane] = (least(values) - least(0.0 - values)) / 2
    x, y, z = leaf_centre(tree, twig.first_twig, lane)
    farthest = -least(0.0 - squared_distances(points, row, x, y, z))
    leaves[top + RADIUS, lane], leaves[top + WEIGHT, lane] = np.sqrt(farthest) + _MARGIN, weight


@compiled
def _bound(sphere: np.record, leaves: FloatArray) -> None:
    """Set the centre, radius and weight of a twig or patch from those of its leaves."""
    n_leaves = groups_of(WIDTH, sphere.n_points)
    for leaf in range(n_leaves):
        top, lane = 5 * (sphere.first_twig + leaf // WIDTH), leaf % WIDTH
        sphere.x += leaves[top + X, lane] / n_leaves
        sphere.y += leaves[top + Y, lane] / n_leaves
        sphere.z += leaves[top + Z, lane] / n_leaves
        sphere.weight += leaves[top + WEIGHT, lane]
    for leaf in range(n_leaves):
        top, lane = 5 * (sphere.first_twig + leaf // WIDTH), leaf % WIDTH
        x, y, z = leaves[top + X, lane], leaves[top + Y, lane], leaves[top + Z, lane]
        reach = np.sqrt(squared_chord(sphere, x, y, z)) + leaves[top + RADIUS, lane]
        sphere.radius = max(sphere.radius, reach)
