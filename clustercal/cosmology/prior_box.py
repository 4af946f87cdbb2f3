"""The box of cosmologies that a values file allows, and points spread through it."""

import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from typing import TypeVar

import numpy as np
from tqdm import tqdm

from clustercal.arrays import BoolArray, FloatArray
from clustercal.cosmology.approximate import early_dark_energy
from clustercal.cosmology.universe import PRIMORDIAL, Cosmology
from clustercal.errors import InputError

# Predictions are nearly power laws in these, so the box is spanned by their logarithms.
_LOGARITHMIC = ("omega_m", "h0", "omega_b", "a_s", "sigma_8")
# The change in each parameter, or in its logarithm, over which predictions stop being linear in it.
_CURVATURE_LENGTHS = {"omega_m": 1.0, "h0": 0.6, "omega_b": 1.6, "mnu": 1.0, "nnu": 5.0}
_CURVATURE_LENGTHS |= {"n_s": 0.6, "a_s": 2.4, "sigma_8": 1.2, "w": 1.5, "wa": 5.0}
# Candidate points are drawn in blocks. If so many blocks lack enough possible ones, we give up.
_BLOCK = 4096
_MOST_BLOCKS = 40
# Runs of CAMB may lie outside the box by this share of its side, which steadies the fit at its
# faces.
_MARGIN = 0.04

Item = TypeVar("Item")


def progress(items: Iterable[Item], label: str, delay: float = 1.0) -> Iterable[Item]:
    """Show a progress bar on work that outlasts a `delay` in seconds.

    Under MPI, only the first rank does.
    """
    mpi = sys.modules.get("mpi4py.MPI")
    silent = bool(mpi and mpi.Is_initialized() and mpi.COMM_WORLD.rank)
    interval = 0.2 if sys.stderr.isatty() else 8.0
    return tqdm(items, label, unit="run", delay=delay, mininterval=interval, disable=silent)


def even_points(size: int, start: int, stop: int) -> FloatArray:
    """Return part of a sequence that fills the unit cube evenly, however much of it is taken.

    Notes
    -----
    Halton's, with each base's digits permuted so that high dimensions do not line up.
    """
    points = np.zeros((stop - start, size))
    for axis, base in enumerate((2, 3, 5, 7, 11, 13, 17, 19, 23)[:size]):
        random, left = np.random.RandomState(base), np.arange(start, stop)
        for place in range(1, math.ceil(24 / math.log2(base))):
            left, digit = np.divmod(left, base)
            points[:, axis] += random.permutation(base)[digit] / base**place
    return points


@dataclass(frozen=True)
class PriorBox:
    """The limits of each parameter of `Cosmology` that is given, and what must be tabulated."""

    limits: tuple[tuple[str, float, float], ...]
    z_max: float
    k_max: float
    total_matter: bool

    @cached_property
    def varied(self) -> list[tuple[str, float, float]]:
        """The limits of the varied parameters; first the slow, which change the transfer."""
        varied = [each for each in self.limits if each[2] > each[1]]
        return sorted(varied, key=lambda each: each[0] in PRIMORDIAL)

    @cached_property
    def n_slow(self) -> int:
        """The number of varied parameters that need a new CAMB run."""
        return sum(name not in PRIMORDIAL for name, _, _ in self.varied)

    @property
    def has_sigma_8(self) -> bool:
        """Whether sigma_8 gives the amplitude."""
        return any(name == "sigma_8" for name, _, _ in self.limits)

    def holds(self, other: "PriorBox") -> bool:
        """Say whether another box is within our redshifts, and within each limit that we have."""
        ours = {name: (low, high) for name, low, high in self.limits}
        return other.z_max <= self.z_max and all(
            ours[name][0] <= low and high <= ours[name][1]
            for name, low, high in other.limits
            if name in ours
        )

    @cached_property
    def _axes(self) -> tuple[BoolArray, FloatArray, FloatArray]:
        """Whether each varied parameter goes by its logarithm, and the two ends of its axis."""
        is_log = np.array([name in _LOGARITHMIC for name, _, _ in self.varied])
        ends = np.array([each[1:] for each in self.varied], dtype=float).T
        low, high = np.log(ends, out=ends, where=is_log)
        return is_log, low, high

    @cached_property
    def _steep(self) -> list[tuple[Callable[[Cosmology], FloatArray], list[float]]]:
        """Further coordinates, with their `scales`, in which a steep dependence becomes smooth."""
        names = {name for name, _, _ in self.varied}
        every = (
            (names & {"w", "wa"}, early_dark_energy, [1.0, 1.0, 1.0]),
            ("mnu" in names, lambda c: np.atleast_1d(np.log1p(c.mnu / 0.1)), [6.0]),
        )
        return [(function, scales) for needed, function, scales in every if needed]

    @property
    def scales(self) -> FloatArray:
        """The first guess at the kernel's length along each coordinate of a `position`."""
        _, low, high = self._axes
        lengths = np.array([_CURVATURE_LENGTHS[name] for name, _, _ in self.varied])
        steep = [each for _, scales in self._steep for each in scales]
        return np.append(4 * lengths / (high - low), steep)

    def position(self, cosmology: Cosmology) -> FloatArray:
        """Return a cosmology's place in the cube from -1 to 1, and refuse one outside the box.

        Any `_steep` coordinates follow. A batch gives a row for each of its points.
        """
        values = vars(cosmology)
        for name, low, high in self.limits:
            value = values[name]
            ends = (value.min(), value.max()) if isinstance(value, np.ndarray) else (value, value)
            if value is None or not low <= ends[0] <= ends[1] <= high:
                raise InputError(
                    f"{name} = {ends[bool(value is not None and ends[1] > high)]} is outside the "
                    f"surrogate's box, {low:g} to {high:g}. Widen its range in the values file, "
                    "or set [clustercal] power = camb."
                )
        if names := [name for name, usual in self._defaults if values[name] != usual]:
            raise InputError(
                f"An earlier module sets {', '.join(names)}, but the surrogate takes its box from "
                "the values file. Give the cosmology there, or set [clustercal] power = camb."
            )
        cosmology.require_physical()
        is_log, start, end = self._axes
        varied = [values[name] for name, _, _ in self.varied]
        x = np.concatenate(np.broadcast_arrays(*map(np.atleast_1d, varied)), axis=-1, dtype=float)
        x = 2 * (np.log(x, out=x, where=is_log) - start) / (end - start) - 1
        return np.hstack([x, *(function(cosmology) for function, _ in self._steep)])

    @cached_property
    def _defaults(self) -> list[tuple[str, float | None]]:
        """The parameters that the box leaves out, with the values that CAMB is given for them."""
        given = {name for name, _, _ in self.limits}
        return [item for item in vars(Cosmology()).items() if item[0] not in given]

    def _physical(self, rows: FloatArray) -> Iterable[Cosmology]:
        """Return the cosmologies at points along the first few `_axes`, less unphysical ones."""
        rows = np.where(self._axes[0][: rows.shape[1]], np.exp(rows), rows)
        names, fixed = [each[0] for each in self.varied], {x[0]: x[1] for x in self.limits}
        found = (Cosmology(**fixed | dict(zip(names, row, strict=False))) for row in rows.tolist())
        return (each for each in found if each.is_physical)

    def _enough(self, blocks: Iterable[FloatArray], wanted: int) -> list[Cosmology]:
        every = (each for rows in islice(blocks, _MOST_BLOCKS) for each in self._physical(rows))
        if len(found := list(islice(every, wanted))) < wanted:
            raise InputError(
                "Hardly any cosmology within the ranges of the values file is possible. It needs "
                "omega_m > omega_b + omega_nu and w + wa < 0. Move the ranges."
            )
        return found

    def _blocks(self, size: int) -> Iterable[FloatArray]:
        return (even_points(size, start, start + _BLOCK) for start in count(0, _BLOCK))

    def training_points(self, wanted: int) -> list[Cosmology]:
        """Return possible cosmologies, crowded towards the faces, where a fit strays most."""
        _, low, high = self._axes
        shares = ((1 - (1 - 1e-9) * np.cos(np.pi * each)) / 2 for each in self._blocks(len(low)))
        return self._enough((low + (high - low) * each for each in shares), wanted)

    def around(self, positions: FloatArray) -> list[Cosmology]:
        """Return the possible cosmologies among some places in the cube, or as near as it goes."""
        _, low, high = self._axes
        shares = (1 + np.clip(positions[:, : len(low)], -1 + 1e-9, 1 - 1e-9)) / 2
        return list(self._physical(low + (high - low) * shares))

    def test_points(self, wanted: int) -> list[Cosmology]:
        """Return possible cosmologies, drawn evenly over the box."""
        (_, low, high), random = self._axes, np.random.RandomState(1)
        return self._enough((random.uniform(low, high, (256, len(low))) for _ in count()), wanted)

    def transfer_points(self, wanted: int) -> list[Cosmology]:
        """Return possible cosmologies that are spread over the slow parameters.

        They are the first in the box of a pattern that repeats through all space, and whose period
        changes only where a range passes a power of two. So a new range keeps most of them.
        """
        is_log, low, high = (np.asarray(each[: self.n_slow], float) for each in self._axes)
        # No closer to a round number than this, so that few ranges lie near a change of period.
        period = 1.1 * 2.0 ** np.ceil(np.log2((high - low) * (1 + 2 * _MARGIN) / 1.1))
        margin = _MARGIN * (high - low) * is_log

        def inside(shares: FloatArray) -> FloatArray:
            rows = period * (shares + np.ceil((low - margin) / period - shares))
            return rows[np.all(rows <= high + margin, axis=1)]

        return self._enough(map(inside, self._blocks(self.n_slow)), wanted)
