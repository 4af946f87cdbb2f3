"""Count clusters in equal-area cells, and describe the cells from the randoms that they hold."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from clustercal.arrays import SQUARE_DEGREE, FloatArray, IntArray
from clustercal.catalogs import Catalogue
from clustercal.catalogs.healpix import centre_of, pixel_of
from clustercal.counting import points as sky_points
from clustercal.counting.points import Points, blocks, select_rows, thinned, unit_vectors
from clustercal.data import DataSet
from clustercal.measure.core import Catalogues
from clustercal.measure.pairing import Paired
from clustercal.statistics.cells import Cells, cell_width, mean_counts

# The least coverage of each kind of cell, relative to a typical cell. Slivers are left out: their
# variance comes from scales at which bias is not linear.
COVERAGE_STEPS = np.array([0.25, 0.4, 0.55, 0.7, 0.85])
_N_KINDS = len(COVERAGE_STEPS)
# Both are in cell widths. No two points of a HEALPix cell are 2.2 widths apart.
_SEPARATION_EDGES = np.append(0, np.geomspace(0.02, 2.2, 48))
_NEIGHBOUR_RINGS = np.array([0.5, 1.2, 1.7, 2.5, 3.5])
_PAIRS_PER_SLICE = 150_000  # Pairs of randoms, for a smooth histogram of separations.
_BLOCK = 1 << 21  # Points summed at once, to bound the memory.


def measure(data: DataSet, catalogues: Catalogues) -> DataSet:
    """Add the counts in cells, unless ``[cells] nside`` is 0."""
    nside = catalogues.settings.cells.nside
    return replace(data, cells=count_cells(catalogues.paired, nside)) if nside else data


def summary(data: DataSet) -> list[str]:
    """Give the number and size of the cells."""
    if (cells := data.cells) is None:
        return []
    size = cells.width**2 / SQUARE_DEGREE
    return [f"Counts in {len(cells.pixel):,} cells of {size:.3g} square degrees"]


def count_cells(paired: Paired, nside: int) -> Cells:
    """Return the counts of every sample in the cells that the randoms cover."""
    clusters, n_samples = paired.clusters, len(paired.serving)
    pixel, cell = _occupied(paired, nside)
    ours = pixel_of(nside, clusters.ra, clusters.dec)
    place = np.minimum(np.searchsorted(pixel, ours), len(pixel) - 1)
    found = np.where(pixel[place] == ours, paired.sample, -1)
    weighted, squared = _sums(place, found, clusters, (len(pixel), n_samples))
    counts = weighted * weighted.sum(axis=0) / np.maximum(squared.sum(axis=0), 1e-300)

    sums, squares = _sums(cell, paired.group, paired.randoms, (len(pixel), n_samples))
    share = (sums / np.maximum(sums.sum(axis=0), 1e-300))[:, paired.serving]
    chosen, chosen_cell, chosen_group = _shuffled_randoms(paired, cell)
    kinds, separations, noise, residuals = [], [], [], []
    for samples in map(paired.bins.in_slice, range(paired.bins.shape[0])):
        # The number of this slice's clusters that a unit of weight in each group stands for.
        served = np.bincount(paired.serving[samples], counts[:, samples].sum(axis=0), n_samples)
        worth = served / np.maximum(sums.sum(axis=0), 1e-300)
        mean = sums @ worth
        kinds.append(kind := _kinds(mean))
        spread, total = (
            np.bincount(kind + 1, each, _N_KINDS + 1)[1:] for each in (squares @ worth**2, mean)
        )
        noise.append(spread / np.maximum(total, 1e-300))
        points = replace(chosen, weight=chosen.weight * worth[chosen_group])
        separations.append(_separations(points, chosen_cell, kind, cell_width(nside)))
        residuals.append(_residuals(counts[:, samples], share[:, samples], kind))

    used = np.max(kinds, axis=0) >= 0
    return Cells(
        nside=nside,
        pixel=pixel[used],
        counts=counts[used],
        share=share[used],
        kind=np.transpose(kinds)[used],
        theta_edges=cell_width(nside) * _SEPARATION_EDGES,
        separations=np.array(separations),
        noise=np.array(noise),
        redundancy=_redundancy(np.array(residuals)[:, used], nside, pixel[used]),
    )


def _occupied(paired: Paired, nside: int) -> tuple[IntArray, np.ndarray]:
    """Return the pixels that hold randoms in use, and the place among them of each such random."""
    randoms, seen = paired.randoms, np.zeros(12 * nside**2, dtype=bool)
    pixels = np.empty(len(randoms), dtype=np.uint16)
    for rows in blocks(len(randoms)):
        pixels[rows] = pixel_of(nside, randoms.ra[rows], randoms.dec[rows])
        seen[pixels[rows][paired.group[rows] >= 0]] = True
    return np.flatnonzero(seen), (np.cumsum(seen) - 1).clip(0).astype(np.uint16)[pixels]


def _sums(
    cell: np.ndarray, group: np.ndarray, points: Catalogue, shape: tuple[int, int]
) -> FloatArray:
    """Return the summed weights, then squared weights, [cell, group]. Group -1 is left out."""
    sums, weights = np.zeros((2, shape[0] * shape[1])), points["weight"]
    for rows in blocks(len(cell), _BLOCK):
        index = cell[rows].astype(int) * shape[1] + np.maximum(group[rows], 0)
        weight = weights[rows].astype(float) * (group[rows] >= 0)
        sums += [np.bincount(index, each, sums.shape[1]) for each in (weight, weight**2)]
    return sums.reshape(2, *shape)


def _kinds(mean: FloatArray) -> IntArray:
    """Sort cells by their mean count, over that of the cell which holds the median cluster."""
    ordered = np.sort(mean)
    typical = ordered[np.searchsorted(np.cumsum(ordered), ordered.sum() / 2)]
    return np.searchsorted(COVERAGE_STEPS * typical, mean, side="left") - 1


def _shuffled_randoms(paired: Paired, cell: np.ndarray) -> tuple[Points, IntArray, IntArray]:
    """Return some of the randoms with their cells and groups: by cell, and in no order within."""
    everything, used = paired.randoms.points, paired.group >= 0
    keys = sky_points.random_keys(everything, seed=0)
    wanted = _PAIRS_PER_SLICE * (1 if paired.randoms.z is None else paired.bins.shape[0])
    rows = np.flatnonzero(thinned(wanted, used, keys))
    rows = rows[np.argsort(cell[rows].astype(np.int64) << 32 | keys[rows], kind="stable")]
    return select_rows(everything, rows), cell[rows].astype(int), paired.group[rows].astype(int)


def _separations(points: Points, cell: IntArray, kind: IntArray, width: float) -> FloatArray:
    """Return the histogram of separations in each kind of cell, from one pair for each point."""
    used = (points.weight > 0) & (kind[cell] >= 0)
    points, cell = select_rows(points, used), cell[used]
    xyz = unit_vectors(points)
    angle = 2 * np.arcsin(np.minimum(np.linalg.norm(np.diff(xyz), axis=0) / 2, 1))
    # The n - 1 pairs of neighbours in the list stand for all n (n - 1) pairs of a cell.
    weight = points.weight[1:] * points.weight[:-1] * np.bincount(cell)[cell[1:]]
    n = len(_SEPARATION_EDGES) - 1
    index = kind[cell[1:]] * n + np.searchsorted(width * _SEPARATION_EDGES[1:-1], angle)
    pairs = np.bincount(index, weight * (np.diff(cell) == 0), _N_KINDS * n).reshape(-1, n)
    # A rare kind may have drawn no pair; all the cells together then stand for it.
    pairs[(pairs.sum(axis=1) == 0) & np.isin(range(_N_KINDS), kind)] = pairs.sum(axis=0)
    return pairs / np.maximum(pairs.sum(axis=1, keepdims=True), 1e-300)


def _residuals(counts: FloatArray, share: FloatArray, kind: IntArray) -> FloatArray:
    """Return each cell's excess of clusters, scaled to a variance of 1; NaN if it is not used."""
    used = kind >= 0
    mean = mean_counts(counts[used], share[used]).sum(axis=1)
    excess = np.full(len(kind), np.nan)
    excess[used] = (counts[used].sum(axis=1) - mean) / np.sqrt(np.maximum(mean, 1e-300))
    return excess / (np.sqrt(np.nanmean(excess**2)) or 1)


def _redundancy(residuals: FloatArray, nside: int, pixel: IntArray) -> FloatArray:
    """Return 1 + sum(r^2) for each slice, over the cells near a cell in that slice and the next.

    Notes
    -----
    For Gaussian counts whose correlation is r, the squares have the correlation r^2. So this is the
    factor by which a variance scatters more than it would over independent cells.
    """
    from scipy.spatial import KDTree

    xyz = unit_vectors(Points(*centre_of(nside, pixel), np.ones(len(pixel)))).T
    tree, rings = KDTree(xyz), _NEIGHBOUR_RINGS * cell_width(nside)
    near = tree.sparse_distance_matrix(tree, rings[-1], output_type="ndarray")
    ring, n_slices = np.searchsorted(rings[:-1], near["v"]), len(residuals)
    total = np.zeros(n_slices)
    for i, j in [*((k, k) for k in range(n_slices)), *pairwise(range(n_slices))]:
        product = residuals[i, near["i"]] * residuals[j, near["j"]]
        known = np.isfinite(product) & ((i != j) | (ring > 0))
        pairs, sums, squares = (
            np.bincount(ring[known], product[known] ** power, len(rings)) for power in range(3)
        )
        # Without each product's own square, which one slice lists twice, noise adds nothing.
        squared = np.sum((sums**2 - (1 + (i == j)) * squares) / np.maximum(pairs, 1))
        total[list({i, j})] += squared
    return 1 + np.maximum(total, 0) / np.isfinite(residuals).sum(axis=1)
