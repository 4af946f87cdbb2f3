"""Divide tasks among threads and MPI ranks, and return their results in a fixed order."""

import os
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numba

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
