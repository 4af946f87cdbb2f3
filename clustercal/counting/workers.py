"""Divide pair counts among threads and MPI ranks. Any number of them gives the same sums."""

import os
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from math import isqrt
from typing import Any, NamedTuple, TypeVar

import numba
import numpy as np

from clustercal.arrays import BoolArray, FloatArray, IntArray
from clustercal.counting.jackknife import PatchSums

# --------------------------------------------------------------------------------------------------
# Divide tasks among threads and MPI ranks, and return their results in a fixed order.

Task = TypeVar("Task")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Workers:
    """The threads of this process, and the mpi4py communicator that it belongs to, if any."""

    threads: int
    comm: Any = None

    @property
    def rank(self) -> int:
        """The rank of this process."""
        return 0 if self.comm is None else self.comm.rank

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        """One set of threads for all tasks; they end when this object does."""
        return ThreadPoolExecutor(self.threads)

    def map_here(self, work: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
        """Run every task in this process."""
        if self.threads == 1 or len(tasks) < 2:
            return [work(task) for task in tasks]
        return list(self._pool.map(work, tasks))

    def map_shared(self, work: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
        """Run each task on one rank, and give every rank all the results."""
        if self.comm is None:
            return self.map_here(work, tasks)
        size = self.comm.size
        shares = self.comm.allgather(self.map_here(work, tasks[self.rank :: size]))
        return [shares[i % size][i // size] for i in range(len(tasks))]


def available_workers(comm: Any = None) -> Workers:
    """Use this rank's share of the cores, up to NUMBA_NUM_THREADS and OMP_NUM_THREADS."""
    # numba.get_num_threads() would reset OpenMP's thread count for every library in the process.
    threads = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
    if (limit := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        threads = min(threads, int(limit))
    if comm is not None:
        host, cores = socket.gethostname(), _usable_cores()
        everyone = comm.allgather((host, cores))
        sharing = sum(name == host and bool(cores & theirs) for name, theirs in everyone)
        threads = min(threads, len(cores) // sharing)
    return Workers(max(threads, 1), comm)


def _usable_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


# --------------------------------------------------------------------------------------------------
# Divide one count among threads and ranks, by ranges of patches.

# A count is cut into tasks of about so many points: enough tasks to share, each worth starting.
_POINTS_PER_TASK = 32_768
_MAX_TASKS = 512
_MAX_TASK_VALUES = 20_000_000  # at wide angles, each task returns sums for every patch and bin


class Share(NamedTuple):
    """One task of a count: the pairs that start in the patches from `first` to before `last`.

    It adds them to `sums` [patch, inside or crossing, bin], and marks the patches as `touched`.
    """

    first: int
    last: int
    sums: FloatArray
    touched: BoolArray


def sum_over_patches(
    count: Callable[[Share], None], a: Any, b: Any, n_bins: int, workers: Workers
) -> PatchSums:
    """Add up the tasks of two trees' count. They, and so the sums, depend on the data alone."""
    n_patches, n_points = len(a.patches), isqrt(a.size * b.size)
    # A power of two divides evenly among the usual numbers of threads.
    wanted = 2 << (n_points // _POINTS_PER_TASK).bit_length()
    n_tasks = max(min(wanted, n_patches, _MAX_TASKS, _MAX_TASK_VALUES // (n_patches * n_bins)), 1)

    def run(task: int) -> tuple[IntArray, FloatArray]:
        sums, touched = np.zeros((n_patches, 2, n_bins)), np.zeros(n_patches, np.bool_)
        count(Share(task * n_patches // n_tasks, (task + 1) * n_patches // n_tasks, sums, touched))
        return np.flatnonzero(touched), sums[touched]

    total = np.zeros((n_patches, 2, n_bins))
    for patches, sums in workers.map_shared(run, range(n_tasks)):
        total[patches] += sums
    return PatchSums(inside=total[:, 0], crossing=total[:, 1])
