"""Jackknife patches: their centres, and the patch of each point."""

import threading
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from clustercal.arrays import FloatArray, IntArray
from clustercal.compiled import compiled, inlined
from clustercal.counting import lanes
from clustercal.counting.lanes import WIDTH, bits_below, first_lane, squared_distances
from clustercal.counting.points import Points, blocks, random_keys, select_rows, unit_vectors
from clustercal.counting.workers import Workers, available_workers
from clustercal.errors import InputError

# --------------------------------------------------------------------------------------------------
# Find the nearest patch centre to each of many points.
#
# Space is cut into cubes somewhat smaller than a patch. The first point in a cube makes a shortlist
# of the centres that could be nearest anywhere in it, and later points try only those.

PatchArray = NDArray[np.int16]
# A cube's side, over the distance between neighbouring centres; and the most cubes along an axis.
_CUBE_OVER_SPACING = 0.8
_MAX_CUBES_ACROSS = 128
_FAR = 9.0  # a coordinate for spare lanes, which no unit vector is nearest to


class _Shortlists(NamedTuple):
    """Groups of WIDTH centres as four rows (x, y, z, index), and each cube's span of groups.

    The first groups hold every centre. `used` counts the groups filled so far.
    """

    rows: FloatArray
    used: NDArray[np.int64]
    spans: NDArray[np.int32]
    corner: FloatArray
    side: float


def nearest_centres(points: Points, centres: FloatArray, workers: Workers) -> PatchArray:
    """Return the index of the centre nearest to each point; the lowest, if there is a tie."""
    patch = np.empty(len(points.ra), np.int16)
    n_groups = -(-len(centres) // WIDTH)
    # Shortlists repay their making only if each serves several points.
    spare_groups = 20 * len(centres) if len(patch) > 10 * len(centres) else 0
    own = threading.local()

    def assign(rows: slice) -> None:
        if not hasattr(own, "lists"):
            own.lists = _no_shortlists(centres, spare_groups)
        _assign(unit_vectors(select_rows(points, rows)), own.lists, n_groups, patch[rows])

    workers.map_here(assign, blocks(len(patch)))
    return patch


def _no_shortlists(centres: FloatArray, spare_groups: int) -> _Shortlists:
    table = lanes.side_by_side(np.column_stack([centres, np.arange(len(centres))]), _FAR)
    rows = lanes.aligned_zeros(len(table) + 4 * spare_groups)
    rows[: len(table)] = table

    some = np.asarray(centres, np.float64)[:: len(centres) // 8 + 1, np.newaxis]
    distances = np.linalg.norm(some - centres, axis=2)
    spacing = np.where(distances > 0, distances, 2).min(axis=1).mean()
    extent = np.ptp(centres, axis=0) + 2 * spacing
    side = max(_CUBE_OVER_SPACING * spacing, extent.max() / _MAX_CUBES_ACROSS)
    spans = np.zeros((*np.ceil(extent / side).astype(int), 2), np.int32)
    corner = centres.min(axis=0).astype(np.float64) - spacing
    return _Shortlists(rows, np.array([len(table) // 4]), spans, corner, float(side))


@compiled
def _assign(xyz: FloatArray, lists: _Shortlists, n_groups: int, patch: PatchArray) -> None:
    rows, used, spans, corner, side = lists
    for i in range(len(patch)):
        x, y, z = xyz[0, i], xyz[1, i], xyz[2, i]
        u, v, w = (x - corner[0]) / side, (y - corner[1]) / side, (z - corner[2]) / side
        start, stop = 0, n_groups
        if 0 <= u < spans.shape[0] and 0 <= v < spans.shape[1] and 0 <= w < spans.shape[2]:
            span = spans[int(u), int(v), int(w)]
            if span[1] == 0 and 4 * (used[0] + n_groups) <= len(rows):
                middle = (int(u) + 0.5) * side, (int(v) + 0.5) * side, (int(w) + 0.5) * side
                span[0] = used[0]
                span[1] = used[0] = _shortlist(lists, n_groups, middle)
            if span[1]:
                start, stop = span[0], span[1]
        patch[i] = _nearest(rows, start, stop, x, y, z)[1]


@inlined
def _nearest(
    rows: FloatArray, start: int, stop: int, x: float, y: float, z: float
) -> tuple[float, float]:
    """Return the squared distance and the index of the nearest centre in some groups."""
    best, index = np.inf, 0.0
    for group in range(start, stop):
        squares = squared_distances(rows, 4 * group, x, y, z)
        if bits_below(squares, best):
            best = lanes.least(squares)
            index = rows[4 * group + 3, first_lane(~bits_below(best, squares))]
    return best, index


@inlined
def _shortlist(lists: _Shortlists, n_groups: int, middle: tuple[float, float, float]) -> int:
    """Fill the next groups for a cube, given its middle from the corner. Return where they end."""
    rows, used, _, corner, side = lists
    x, y, z = corner[0] + middle[0], corner[1] + middle[1], corner[2] + middle[2]
    reach = np.sqrt(_nearest(rows, 0, n_groups, x, y, z)[0]) + 1.74 * side  # over the diagonal
    slot = WIDTH * used[0]
    for group in range(n_groups):
        near = bits_below(squared_distances(rows, 4 * group, x, y, z), reach * reach)
        while near:
            lane = first_lane(near)
            for row in range(4):
                rows[slot // WIDTH * 4 + row, slot % WIDTH] = rows[4 * group + row, lane]
            near &= near - 1
            slot += 1
    while slot % WIDTH:
        rows[slot // WIDTH * 4, slot % WIDTH] = _FAR
        slot += 1
    return slot // WIDTH


# --------------------------------------------------------------------------------------------------
# Jackknife patches: k-means centres, and the nearest centre to each point.

# k-means runs on a subsample of the randoms, of so many for each patch but no fewer than the second
# number. More would not make the patches more even.
_POINTS_PER_PATCH = 150
_MIN_SUBSAMPLE = 30_000
_ITERATIONS = 30  # of k-means. The patches need only be compact, and about equal.


def patch_centres(randoms: Points, n_patches: int, seed: int) -> FloatArray:
    """Return k-means centres as unit vectors, with shape (n_patches, 3).

    They depend on the seed and the randoms' positions, but not on the order of the rows.
    """
    import treecorr

    sample = _subsample(randoms, max(_POINTS_PER_PATCH * n_patches, _MIN_SUBSAMPLE), seed)
    if len(sample.ra) < n_patches:
        raise InputError(
            f"{len(sample.ra):,} distinct randoms cannot define {n_patches:,} patches. "
            "Use more randoms, or lower [jackknife] patches."
        )
    rng = np.random.default_rng(seed)
    # With more threads, TreeCorr's order of summation changes from run to run.
    with threadpool_limits(1, user_api="openmp"):
        catalogue = treecorr.Catalog(
            ra=sample.ra, dec=sample.dec, ra_units="rad", dec_units="rad", rng=rng
        )
        field = catalogue.getNField(max_top=int(n_patches).bit_length() - 1)
        centres = field.kmeans_initialize_centers(n_patches, init="tree", rng=rng)
        field.kmeans_refine_centers(centres, max_iter=_ITERATIONS)
    return _replace_lost(centres, sample)


def _replace_lost(centres: FloatArray, sample: Points) -> FloatArray:
    """Move centres that lost all their points, and so sit at the origin, to the widest gaps."""
    lost = ~centres.any(axis=1)
    if lost.any():
        kept, xyz = centres[~lost], unit_vectors(sample).T
        gaps = np.linalg.norm(xyz - kept[nearest_patch(sample, kept)], axis=1)
        centres[lost] = xyz[np.argsort(-gaps, kind="stable")[: lost.sum()]]
    return centres


def _subsample(points: Points, size: int, seed: int) -> Points:
    """Draw about `size` distinct points of positive weight, in an order fixed by the seed."""
    keys = random_keys(points, seed)
    usable = points.weight > 0
    threshold = min(2**32 * size // max(int(np.count_nonzero(usable)), 1), 2**32 - 1)
    rows = np.flatnonzero(usable & (keys <= threshold))
    rows = rows[np.lexsort((points.dec[rows], keys[rows]))]
    return select_rows(points, rows[np.unique(keys[rows], return_index=True)[1]])


def nearest_patch(points: Points, centres: FloatArray) -> IntArray:
    """Return the index of the centre nearest to each point."""
    return nearest_centres(points, centres, available_workers()).astype(np.int64)
