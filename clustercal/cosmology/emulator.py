"""Universes in a few milliseconds: the closed forms of `approximate`, times CAMB's ratio to them.

The ratio is near 1 and depends on little but the physical densities, so a few dozen runs give it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use

from clustercal.arrays import Arrays, FloatArray, lagrange_basis
from clustercal.cache import cached_arrays
from clustercal.cosmology import approximate
from clustercal.cosmology.camb import camb_linear, table_redshifts
from clustercal.cosmology.gaussian_process import GaussianProcess, fit_process
from clustercal.cosmology.prior_box import PriorBox, progress
from clustercal.cosmology.universe import HUBBLE_DISTANCE, Cosmology, Universe, without_neutrinos

TOLERANCE = 5e-4  # in P(k); about the noise of CAMB itself
MOST_RUNS = 78
# Most runs stop at this wavenumber, in 1 / Mpc, which halves their cost. The ratio beyond it
# changes so little that one run in a few gives it.
_SHORT_K = 2.0
_LONG_EVERY = 4
_OVERSHOOT = 1.05  # CAMB's last wavenumber, over the one that it is asked for
_NODES = np.exp(
    np.r_[
        np.linspace(np.log(5e-5), np.log(4e-3), 16, endpoint=False),
        np.linspace(np.log(4e-3), np.log(0.5), 190, endpoint=False),
        np.linspace(np.log(0.5), np.log(_SHORT_K), 12),
    ]
)
_FOLLOWS_SOUND = np.sin(np.pi / 2 * np.minimum(np.log(_SHORT_K / _NODES) / np.log(5), 1)) ** 2
_USUAL_SOUND_HORIZON = 147.0
_BAND = 16  # Nodes; no statistic resolves the spectrum more finely.
_TIMES = -np.cos(np.linspace(0, np.pi, 7))
_LEAST_TOP = 2.0  # The runs reach this redshift at least, so that most surveys share them.
_SCALES = np.array([2.0, 2.0, 0.5, 2.0, 6.0, 6.0, 6.0, 15.0, 2.0, 2.0, 2.0])


def _coordinates(cosmology: Cosmology) -> FloatArray:
    """Return what the ratio depends on. `_SCALES` has the distances over which it does."""
    c, h2 = cosmology, cosmology.h0**2
    cold = c.omega_m - c.omega_nu
    densities = [math.log(cold * h2 / 0.14), math.log(c.omega_b / cold / 0.16), c.omega_nu / cold]
    late = [math.log(c.omega_m / 0.3), c.w + 1, c.wa, *approximate.early_dark_energy(c)]
    return np.array([*densities, math.log1p(c.mnu / 0.1), c.nnu - 3, *late])


def _wavenumbers(cosmology: Cosmology) -> FloatArray:
    """Return nodes that move with the acoustic peaks, so that the ratio at each stays smooth."""
    return _NODES * (_USUAL_SOUND_HORIZON / approximate.sound_horizon(cosmology)) ** _FOLLOWS_SOUND


def _hubble(cosmology: Cosmology, z: FloatArray) -> FloatArray:
    return cosmology.h0 / HUBBLE_DISTANCE * np.sqrt(approximate.squared_expansion(cosmology, z))


@dataclass(frozen=True, eq=False)
class Emulator:
    """Gives the universes of a box. With no `runs` of CAMB, it gives the closed forms alone."""

    box: PriorBox
    runs: tuple[Cosmology, ...] = ()

    @cached_property
    def _z(self) -> FloatArray:
        return np.expm1(np.log1p(max(_LEAST_TOP, math.ceil(self.box.z_max))) * (_TIMES + 1) / 2)

    @cached_property
    def _tail(self) -> FloatArray:
        last = _OVERSHOOT * self.box.k_max
        return np.geomspace(_SHORT_K, last, 2 + int(5 * np.log(last / _SHORT_K)))[1:]

    def _is_long(self, run: Cosmology) -> bool:
        # Chosen by the run's own digits, so that another box makes the same choice.
        digits = round(1e6 * sum(each or 0 for each in vars(run).values()))
        return digits % _LONG_EVERY == 0 or run in self.runs[:2]

    def _camb(self, run: Cosmology) -> Arrays:
        inputs = (run, self._z, self.box.k_max if self._is_long(run) else _SHORT_K)
        return cached_arrays("camb", inputs, lambda: camb_linear(*inputs))

    def _ratios(self, run: Cosmology) -> tuple[FloatArray, FloatArray]:
        """Return ln of CAMB's results over the closed forms: up to `_SHORT_K`, and beyond it."""
        found, k = self._camb(run), np.append(_wavenumbers(run), self._tail)
        spectra = [found["total"], found["cold"]] / approximate.smooth_power(
            run, found["k"], self._z
        )
        spline = scipy.interpolate.CubicSpline(np.log(found["k"]), np.log(spectra), axis=-1)
        near, tail = np.split(spline(np.log(np.clip(k, *found["k"][[0, -1]]))), [len(_NODES)], -1)
        hubble = np.log(found["hubble"] / _hubble(run, self._z))
        return np.append(near, hubble), (tail - near[..., -1:]).ravel()

    @cached_property
    def _processes(self) -> tuple[GaussianProcess, GaussianProcess]:
        # Each process takes the runs in an order of its own, and finds the others' in the cache.
        # So MPI ranks, or separate jobs, share the work with no messages and no locks.
        order = np.random.default_rng().permutation(len(self.runs)).tolist()
        found = {each: self._ratios(self.runs[each]) for each in progress(order, "Surrogate: CAMB")}
        near, tail = map(np.array, zip(*(found[each] for each in sorted(found)), strict=True))
        x = np.array(list(map(_coordinates, self.runs)))
        long = list(map(self._is_long, self.runs))
        return fit_process(x, near, _SCALES), fit_process(x[long], tail[long], _SCALES)

    @property
    def error(self) -> float:
        """The rms error of P(k), in bands of k, that three runs in four have if left out."""
        left_out = self._processes[0].left_out[:, : -len(_TIMES)]
        errors = left_out.reshape(len(self.runs), -1, len(_NODES))[..., -10 * _BAND :]
        bands = errors.reshape(len(errors), -1, _BAND).mean(axis=-1)
        rms = bands.std(axis=1) if self.box.has_sigma_8 else np.sqrt(np.mean(bands**2, axis=1))
        return float(np.quantile(rms, 0.75))

    def with_runs(self, cosmologies: Sequence[Cosmology]) -> "Emulator":
        """Return an emulator that has also run CAMB at these points."""
        primordial = {"a_s": Cosmology.a_s, "n_s": Cosmology.n_s, "sigma_8": None}
        added = (replace(each, **primordial) for each in cosmologies)  # type: ignore[arg-type]
        return Emulator(self.box, tuple(dict.fromkeys((*self.runs, *added))))

    def most_telling(self, candidates: Sequence[Cosmology], count: int) -> list[Cosmology]:
        """Return some of the `candidates`, at which further runs would teach it much."""
        x = np.array(list(map(_coordinates, candidates)))
        return [candidates[each] for each in self._processes[0].most_telling(x, count)]

    def _between_times(self, z: FloatArray) -> FloatArray:
        return lagrange_basis(_TIMES, 2 * np.log1p(z) / np.log1p(self._z[-1]) - 1)

    def _correction(self, cosmology: Cosmology) -> tuple[FloatArray, FloatArray]:
        """Return ln of the factors on the spectra [species, time, k] and on H."""
        if not self.runs:
            return np.zeros((2, len(_TIMES), len(_NODES) + len(self._tail))), 0 * _TIMES
        vector, tail = (each(_coordinates(cosmology)) for each in self._processes)
        near = vector[: -len(_TIMES)].reshape(2, len(_TIMES), -1)
        tail = near[..., -1:] + tail.reshape(2, len(_TIMES), -1)
        return np.concatenate([near, tail], axis=-1), vector[-len(_TIMES) :]

    def __call__(self, cosmology: Cosmology) -> Universe:
        """Return what `camb_universe` would."""
        c, k = cosmology, np.append(_wavenumbers(cosmology), self._tail)
        z, z_power = table_redshifts(self.box.z_max)
        on_spectra, on_hubble = self._correction(c)
        linear, cold = np.exp(self._between_times(z_power) @ on_spectra) * approximate.smooth_power(
            c, k, z_power
        )
        fine = approximate.on_fine_grid(k, linear)
        unscaled = approximate.sigma_8_of(c.h0, fine[0])
        sigma_8 = unscaled if c.sigma_8 is None else c.sigma_8
        scale = (sigma_8 / unscaled) ** 2
        hubble = _hubble(c, z) * np.exp(self._between_times(z) @ on_hubble)
        total = Universe(
            h0=c.h0,
            omega_m=c.omega_m,
            omega_traced=c.omega_m,
            z=z,
            chi=scipy.interpolate.CubicSpline(z, 1 / hubble).antiderivative()(z),
            hubble=hubble,
            z_power=z_power,
            k=k,
            linear=scale * linear,
            nonlinear=approximate.halofit(c, k, z_power, scale * linear, scale * fine),
            a_s=scale * c.a_s,
            sigma_8=sigma_8,
            cosmology=c,
        )
        return (
            total if self.box.total_matter else without_neutrinos(total, scale * cold, c.omega_nu)
        )


@lru_cache(maxsize=8)
def train_emulator(box: PriorBox, further: tuple[Cosmology, ...]) -> Emulator:
    """Add runs of CAMB until the spectrum is within the `TOLERANCE`, and then any `further` ones.

    Past `MOST_RUNS` it is cheaper to place them where the posterior is.
    """
    if further:
        return train_emulator(box, ()).with_runs(further)
    most = min(2 ** (box.n_slow + 3), MOST_RUNS)
    count = min(6 + 2 * box.n_slow**2, most) if box.n_slow else 1
    while True:
        emulator = Emulator(box).with_runs(box.transfer_points(count))
        if count >= most or not box.n_slow or emulator.error <= TOLERANCE:
            return emulator
        count = min(math.ceil(1.4 * count), most)
