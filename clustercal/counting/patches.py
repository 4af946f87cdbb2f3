"""Jackknife patches: k-means centres, and the nearest centre to each point."""

import numpy as np
from threadpoolctl import threadpool_limits

from clustercal.arrays import FloatArray, IntArray
from clustercal.counting.nearest import nearest_centres
from clustercal.counting.points import Points, random_keys, select_rows, unit_vectors
from clustercal.counting.workers import available_workers
from clustercal.errors import InputError

_POINTS_PER_PATCH = 150
_MIN_SUBSAMPLE = 30_000
_ITERATIONS = 30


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
