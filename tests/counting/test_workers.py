import os
import pickle
import shutil
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import clustercal
from clustercal.compiled import compiled
from clustercal.counting import estimator, workers
from clustercal.counting.cylinders import Located
from clustercal.counting.estimator import build_layer, estimate_xi
from clustercal.counting.workers import Workers, available_workers

EACH_RANK = """
import pickle
from pathlib import Path
from mpi4py.MPI import COMM_WORLD as comm
from clustercal.counting.estimator import estimate_wtheta

jobs = pickle.loads(Path("jobs").read_bytes())
found = [estimate_wtheta(*job, names="ab", engine=name, comm=comm) for name, job in jobs.items()]
Path(f"rank{comm.rank}").write_bytes(pickle.dumps(found))

from clustercal.counting.estimator import build_layer, estimate_xi
from clustercal.counting.workers import available_workers

samples, edges = pickle.loads(Path("cone").read_bytes())
workers = available_workers(comm)
layer = build_layer(*samples, workers)
estimate_xi(layer, layer, *edges, workers).realisations.tofile(f"rank{comm.rank}.xi")
"""
PRINT_THREADS = """
from threadpoolctl import threadpool_info
from clustercal.counting.workers import available_workers

print(available_workers().threads)
print(*(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "openmp"))
"""


def make_job(brute, seed, n_randoms):
    rng = np.random.default_rng(seed)
    clusters = [brute.cap(rng, n_randoms // 20), brute.cap(rng, n_randoms // 50)]
    randoms = [brute.cap(rng, n_randoms), brute.cap(rng, n_randoms // 3)]
    edges = np.geomspace(0.1, 0.5, 4) / n_randoms**0.5
    return clusters, randoms, [(0, 0), (0, 1)], edges, brute.to_vectors(brute.cap(rng, 20))


def assert_identical(found, expected):
    for name in "w", "pairs", "realisations", "random_share":
        assert_array_equal(getattr(found, name), getattr(expected, name))


@settings(max_examples=4)
@given(seed=st.integers(0, 2**32), threads=st.integers(2, 7))
def test_any_number_of_threads_gives_the_same_bits(brute, seed, threads):
    job, results = make_job(brute, seed, 150_000), []
    for n in 1, threads:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(estimator, "available_workers", lambda comm, n=n: Workers(n))
            results.append(estimator.estimate_wtheta(*job, names="ab"))
    assert_identical(*results)


def test_two_mpi_ranks_both_get_the_bits_of_one_process(brute, tmp_path):
    mpirun = shutil.which("mpirun", path=Path(sys.executable).parent) or shutil.which("mpirun")
    if not (find_spec("mpi4py") and mpirun):
        pytest.skip("needs mpi4py and mpirun")
    jobs = {"fast": make_job(brute, 1, 150_000), "treecorr": make_job(brute, 2, 3000)}
    expected = [estimator.estimate_wtheta(*job, names="ab", engine=e) for e, job in jobs.items()]
    (tmp_path / "jobs").write_bytes(pickle.dumps(jobs))
    rng = np.random.default_rng(3)
    data, randoms = ([Located(brute.cap(rng, n), rng.uniform(500, 900, n))] for n in (300, 3000))
    samples, edges = (data, randoms, 2, jobs["fast"][-1]), np.array([[5.0, 20, 40], [0, 50, 200]])
    layer = build_layer(*samples, Workers(1))
    xi = estimate_xi(layer, layer, *edges, Workers(1)).realisations
    (tmp_path / "cone").write_bytes(pickle.dumps((samples, edges)))
    environment = os.environ | {"PYTHONPATH": str(Path(clustercal.__file__).parents[1])}
    command = [mpirun, "-n", "2", sys.executable, "-c", EACH_RANK]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=200)
    for rank in "rank0", "rank1":
        for both in zip(pickle.loads((tmp_path / rank).read_bytes()), expected, strict=True):
            assert_identical(*both)
        assert_array_equal(np.fromfile(tmp_path / f"{rank}.xi"), xi.ravel())


@pytest.mark.parametrize(
    ("others", "threads"),
    [
        ([(socket.gethostname(), set(range(8)))] * 3, 2),
        ([(socket.gethostname(), set(range(8)))] * 20, 1),
        ([(socket.gethostname(), set(range(8, 16)))], 8),
        ([("another node", set(range(8)))], 8),
    ],
)
def test_ranks_that_share_cores_divide_them(monkeypatch, others, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(workers, "_usable_cores", lambda: set(range(8)))
    monkeypatch.setattr(workers.numba.config, "NUMBA_NUM_THREADS", 8)
    comm = SimpleNamespace(allgather=lambda mine: [mine, *others])
    assert available_workers(comm).threads == threads


def test_omp_num_threads_limits_our_threads_and_still_holds_for_other_libraries():
    environment = os.environ | {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "3"}
    command = [sys.executable, "-c", PRINT_THREADS]
    run = subprocess.run(command, env=environment, check=True, capture_output=True, text=True)
    assert set(run.stdout.split()) == {"1"}


def test_kernels_run_where_no_cache_can_be_written(monkeypatch):
    def refuse(locator):
        raise PermissionError("read-only file system")

    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", refuse)
    kernel = compiled(lambda x: x + 1)
    assert kernel(1) == 2
    assert kernel.stats.cache_path is None
