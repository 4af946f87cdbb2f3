"""The box of cosmologies that a values file allows, and CAMB's universes at points in it."""

import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import scipy  # loads scipy.stats, which is slow to import, on first use
from tqdm import tqdm

from clustercal.arrays import Arrays, FloatArray
from clustercal.cache import cached_arrays
from clustercal.cosmology.camb import camb_universes
from clustercal.cosmology.universe import PRIMORDIAL, Cosmology, Universe, UnphysicalCosmologyError
from clustercal.errors import InputError

MAX_RUNS = 512
# What we tabulate is nearly a power law in these.
_LOGARITHMIC = ("omega_m", "h0", "omega_b", "a_s", "sigma_8")


def progress(items: Iterable[int], label: str) -> Iterable[int]:
    """Show a progress bar on slow work; under MPI, for the first rank alone."""
    mpi = sys.modules.get("mpi4py.MPI")
    silent = bool(mpi and mpi.Is_initialized() and mpi.COMM_WORLD.rank)
    interval = 0.2 if sys.stderr.isatty() else 20.0
    return tqdm(items, label, unit="run", delay=1.0, mininterval=interval, disable=silent)


@dataclass(frozen=True)
class PriorBox:
    """The limits of each parameter of `Cosmology` that is given, and what CAMB must tabulate.

    CAMB's runs are numbered: from 0 up for training, and from -1 down for testing. A run has one
    value of the slow parameters, which change the transfer function, and many of the others.
    """

    limits: tuple[tuple[str, float, float], ...]
    z_max: float
    k_max: float
    total_matter: bool

    @cached_property
    def varied(self) -> list[tuple[str, float, float]]:
        """The limits of the varied parameters, the slow ones first."""
        varied = [each for each in self.limits if each[2] > each[1]]
        return sorted(varied, key=lambda each: each[0] in PRIMORDIAL)

    @cached_property
    def n_slow(self) -> int:
        """The number of varied parameters that need a new CAMB run."""
        return sum(name not in PRIMORDIAL for name, _, _ in self.varied)

    @property
    def per_run(self) -> int:
        """The number of cosmologies in each CAMB run."""
        return max((len(self.varied) - self.n_slow) * (4 if self.n_slow else 16), 1)

    def position(self, cosmology: Cosmology) -> FloatArray:
        """Return a cosmology's place in the cube from -1 to 1, and refuse one outside the box."""
        values = vars(cosmology)
        for name, low, high in self.limits:
            if values[name] is None or not low <= values[name] <= high:
                raise InputError(
                    f"{name} = {values[name]} is outside the surrogate's box, {low:g} to "
                    f"{high:g}. Widen its range in the values file, or set "
                    "[clustercal] power = camb."
                )
        if names := [name for name, usual in self._defaults if values[name] != usual]:
            raise InputError(
                f"An earlier module sets {', '.join(names)}, but the surrogate takes its box from "
                "the values file. Give the cosmology there, or set [clustercal] power = camb."
            )
        return np.array(
            [
                2 * math.log(values[name] / low) / math.log(high / low) - 1
                if name in _LOGARITHMIC
                else 2 * (values[name] - low) / (high - low) - 1
                for name, low, high in self.varied
            ]
        )

    @cached_property
    def _defaults(self) -> list[tuple[str, float | None]]:
        """The parameters that the box leaves out, with the values that CAMB is given for them."""
        given = {name for name, _, _ in self.limits}
        return [item for item in vars(Cosmology()).items() if item[0] not in given]

    @cached_property
    def _training_points(self) -> FloatArray:
        """Sobol points, crowded towards the faces, where a polynomial strays most."""
        size = len(self.varied)
        points = scipy.stats.qmc.Sobol(size, rng=1).random(MAX_RUNS * self.per_run)
        points = points.reshape(MAX_RUNS, self.per_run, size)
        if self.n_slow:
            slow = scipy.stats.qmc.Sobol(self.n_slow, rng=2).random(MAX_RUNS)
            points[..., : self.n_slow] = slow[:, np.newaxis]
        return -np.cos(np.pi * points)

    def points(self, run: int) -> FloatArray:
        """Return the places in the cube of one run's cosmologies."""
        if run >= 0:
            return self._training_points[run]
        points = np.random.default_rng(-run).uniform(-1, 1, (self.per_run, len(self.varied)))
        points[:, : self.n_slow] = points[0, : self.n_slow]
        return points

    def cosmologies(self, run: int) -> list[Cosmology]:
        """Return one run's cosmologies."""
        is_log = np.array([name in _LOGARITHMIC for name, _, _ in self.varied])
        ends = np.array([each[1:] for each in self.varied], dtype=float).T
        low, high = np.log(ends, out=ends, where=is_log)
        rows = (low + high) / 2 + (high - low) / 2 * self.points(run)
        np.exp(rows, out=rows, where=is_log)
        fixed = {name: low for name, low, _ in self.limits}
        names = [name for name, _, _ in self.varied]
        return [Cosmology(**fixed | dict(zip(names, row, strict=True))) for row in rows.tolist()]

    def run_camb(self, runs: Sequence[int]) -> None:
        """Make these runs, unless the disk cache holds them.

        Each process takes them in an order of its own, and finds the others' finished runs in the
        cache. So MPI ranks, or separate jobs, share the work with no messages and no locks.
        """
        for run in progress(np.random.default_rng().permutation(runs).tolist(), "Surrogate: CAMB"):
            universes(self, run)


@lru_cache(maxsize=2 * MAX_RUNS)
def universes(box: PriorBox, run: int) -> list[Universe]:
    """Return the universes of one CAMB run, which the disk cache keeps."""
    inputs = (box.cosmologies(run), box.z_max, box.k_max, box.total_matter)

    def compute() -> Arrays:
        try:
            found = camb_universes(*inputs)
        except UnphysicalCosmologyError as error:
            raise InputError(
                f"The surrogate needs every cosmology within the ranges of the values file, but "
                f"{error} Narrow the ranges, or set [clustercal] power = camb."
            ) from None
        return {name: np.array([each.tables[name] for each in found]) for name in found[0].tables}

    tables = cached_arrays("camb", inputs, compute)
    return [
        Universe.of(cosmology, {name: table[index] for name, table in tables.items()})
        for index, cosmology in enumerate(inputs[0])
    ]
