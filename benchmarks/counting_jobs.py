"""Synthetic surveys for the pair-counting benchmarks, and our own time on them."""

import io
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations_with_replacement
from pathlib import Path
from typing import TypeVar

import numpy as np
from astropy.table import Table

from clustercal.arrays import ARCMIN, SQUARE_DEGREE, FloatArray
from clustercal.counting.estimator import estimate_wtheta
from clustercal.counting.jackknife import jackknife_covariance
from clustercal.counting.patches import patch_centres
from clustercal.counting.points import Points

Result = TypeVar("Result")

# A child inherits its parent's peak memory, so a small process stands between them.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-c", "import clustercal.cli as c; raise SystemExit(c.main())",
                "measure", "job.ini", *sys.argv[1:]], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""
_RUNS = {
    "clustercal measure, first run": [],
    "clustercal measure, again": [],
    "clustercal measure, jackknife only": ["-p", "covariance.method=jackknife"],
}


@dataclass(frozen=True)
class Job:
    """Uniform clusters and weighted randoms in a box. Angles are arcmin; area is square degrees."""

    name: str
    sizes: tuple[int, ...]
    multiple: int
    area: float
    angles: tuple[float, float]
    n_theta: int
    n_patches: int = 800
    n_slices: int = 1

    def part(self, fraction: float) -> "Job":
        """Return a fraction of the area, at the same density and size of patch."""
        sizes = tuple(round(fraction * n) for n in self.sizes)
        n_patches = max(round(fraction * self.n_patches), 2)
        return replace(self, sizes=sizes, area=fraction * self.area, n_patches=n_patches)

    def draw(self, n: int, rng: np.random.Generator, weighted: bool) -> Points:
        """Draw points in a box centred on the equator."""
        height = min(np.sqrt(self.area * SQUARE_DEGREE / 2), 1.6)
        ra = rng.uniform(0, self.area * SQUARE_DEGREE / height, n)
        dec = np.arcsin(rng.uniform(-height / 2, height / 2, n))
        return Points(ra, dec, rng.uniform(0.8, 1.2, n) if weighted else np.ones(n))


PAPER = Job("paper-sized", (30_000, 1300, 750, 450), 30, 8000, (39, 100), 4)
DES = Job("DES-like", (4000, 1850, 600, 550), 50, 4100, (2.5, 250), 20, n_slices=3)
LSST = Job("LSST-like", (200_000, 80_000, 35_000, 18_334), 30, 20_000, (2.5, 250), 20, n_slices=3)


class Slice:
    """One redshift slice of a job, in memory."""

    def __init__(self, job: Job) -> None:
        rng = np.random.default_rng(1)
        self.job = job
        self.clusters = [job.draw(n, rng, False) for n in job.sizes]
        self.randoms = [job.draw(n * job.multiple, rng, True) for n in job.sizes]
        self.pairs = list(combinations_with_replacement(range(len(job.sizes)), 2))
        # Bins that are logarithmic in the chord let TreeCorr use its fastest metric.
        ends = 2 * np.sin(np.array(job.angles) * ARCMIN / 2)
        self.chords = np.geomspace(ends[0], ends[1], job.n_theta + 1)
        self.edges = 2 * np.arcsin(self.chords / 2)

    @cached_property
    def centres(self) -> FloatArray:
        """The patch centres, which all codes share and none is timed for."""
        return patch_centres(self.randoms[0], self.job.n_patches, seed=1)

    def measure(self) -> tuple[FloatArray, FloatArray]:
        """Return our w and its errors: patch assignment, trees, counts and jackknife."""
        names = [f"sample {i}" for i in range(len(self.clusters))]
        with redirect_stderr(io.StringIO()):  # the progress bar
            found = estimate_wtheta(
                self.clusters, self.randoms, self.pairs, self.edges, self.centres, names=names
            )
        covariance = jackknife_covariance(found.realisations.reshape(len(self.centres), -1))
        return found.w, np.sqrt(np.diag(covariance)).reshape(found.w.shape)


def use_threads(threads: int) -> None:
    """Limit our counter, in this process and in the commands that it starts."""
    os.environ["OMP_NUM_THREADS"] = str(threads)


def timed(
    work: Callable[[], Result], clock: Callable[[], float] = time.process_time, runs: int = 5
) -> tuple[float, Result]:
    """Return the best time of several runs, stopping once they have taken six seconds."""
    times: list[float] = []
    while len(times) < runs and sum(times) < 6:
        start = clock()
        result = work()
        times.append(clock() - start)
    return min(times), result


def time_ours(data: Slice) -> tuple[float, tuple[FloatArray, FloatArray]]:
    """Return the CPU seconds of `Slice.measure`, once compiled, and its result."""
    Slice(Job("warm-up", (100,), 30, 100, (30, 100), 2, 10)).measure()
    _ = data.centres
    return timed(data.measure)


def time_command(
    job: Job, runs: int = len(_RUNS), add_inputs: Callable[[Path], None] = lambda folder: None
) -> dict[str, float]:
    """Print the CPU time and peak memory of `clustercal measure`, starting from empty caches."""
    times = {}
    with tempfile.TemporaryDirectory() as folder:
        _write_inputs(job, Path(folder))
        add_inputs(Path(folder))
        environment = os.environ | {"NUMBA_CACHE_DIR": folder, "XDG_CACHE_HOME": folder}
        for label, arguments in list(_RUNS.items())[:runs]:
            run = subprocess.run(
                [sys.executable, "-c", _LAUNCHER, *arguments],
                cwd=folder, env=environment, capture_output=True, text=True,
            )  # fmt: skip
            if run.returncode:
                raise RuntimeError(run.stderr)
            times[label], peak = map(float, run.stdout.split()[-2:])
            print(f"  {label:36}{times[label]:8.2f} CPU s, peak {peak / 1e9:.2f} GB", flush=True)
    return times


def _write_inputs(job: Job, folder: Path) -> None:
    rng = np.random.default_rng(1)
    richness = 20.0 + 10 * np.arange(len(job.sizes) + 1)
    redshift = np.round(0.2 + 0.15 * np.arange(job.n_slices + 1), 2)
    for kind, multiple in ("clusters", 1), ("randoms", job.multiple):
        lows = rng.permutation(
            np.repeat(richness[:-1], job.n_slices * multiple * np.array(job.sizes))
        )
        points = job.draw(len(lows), rng, weighted=kind == "randoms")
        columns = {
            "RA": np.degrees(points.ra),
            "DEC": np.degrees(points.dec),
            "Z": rng.uniform(redshift[0], redshift[-1], len(lows)).astype(np.float32),
            "LAMBDA": (lows + rng.uniform(0.1, 9.9, len(lows))).astype(np.float32),
            "WEIGHT": points.weight.astype(np.float32),
        }
        Table(columns, copy=False).write(folder / f"{kind}.fits")
    (folder / "job.ini").write_text(
        "[clusters]\nfile = clusters.fits\nsigma_z = 0.007\n[randoms]\nfile = randoms.fits\n"
        f"[bins]\nrichness = {' '.join(map(str, richness))}\n"
        f"redshift = {' '.join(map(str, redshift))}\n"
        f"theta_min = {job.angles[0]}\ntheta_max = {job.angles[1]}\nn_theta = {job.n_theta}\n"
        f"[jackknife]\npatches = {job.n_patches}\n"
    )
