"""Divide one count among threads and ranks, by ranges of patches."""

from collections.abc import Callable

import numpy as np

from clustercal.arrays import BoolArray, FloatArray, IntArray
from clustercal.counting.jackknife import PatchSums
from clustercal.counting.workers import Workers

_POINTS_PER_TASK = 32_768
_MAX_TASKS = 512
_MAX_TASK_VALUES = 20_000_000  # at wide angles, each task returns sums for every patch and bin


def sum_over_patches(
    count: Callable[[int, int, FloatArray, BoolArray], None],
    n_patches: int,
    n_bins: int,
    n_points: int,
    workers: Workers,
) -> PatchSums:
    """Add up the tasks of a count. They, and so the order of summation, depend on the data alone.

    ``count(first, last, sums, touched)`` takes the pairs that start in a range of patches. It adds
    them to `sums` [patch, inside or crossing, bin], and marks in `touched` the patches it added to.
    """
    # A power of two divides evenly among the usual numbers of threads.
    wanted = 2 << (n_points // _POINTS_PER_TASK).bit_length()
    n_tasks = max(min(wanted, n_patches, _MAX_TASKS, _MAX_TASK_VALUES // (n_patches * n_bins)), 1)

    def run(task: int) -> tuple[IntArray, FloatArray]:
        sums, touched = np.zeros((n_patches, 2, n_bins)), np.zeros(n_patches, np.bool_)
        count(task * n_patches // n_tasks, (task + 1) * n_patches // n_tasks, sums, touched)
        return np.flatnonzero(touched), sums[touched]

    total = np.zeros((n_patches, 2, n_bins))
    for patches, sums in workers.map_shared(run, range(n_tasks)):
        total[patches] += sums
    return PatchSums(inside=total[:, 0], crossing=total[:, 1])
