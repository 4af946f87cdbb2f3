"""Fast stand-ins for CAMB, and for any function of its results, over a box of cosmologies."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields, replace
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use

from clustercal.arrays import Arrays, FloatArray, lagrange_basis
from clustercal.cache import cached_arrays
from clustercal.cosmology import approximate
from clustercal.cosmology.camb import camb_linear, table_redshifts
from clustercal.cosmology.gaussian_process import GaussianProcess, fit_process
from clustercal.cosmology.prior_box import PriorBox, progress
from clustercal.cosmology.universe import DEFAULT_K_MAX, Cosmology, Universe, without_neutrinos
from clustercal.errors import InputError

# --------------------------------------------------------------------------------------------------
# Universes in a few milliseconds: the closed forms of `approximate`, times CAMB's ratio to them.
#
# The ratio is near 1 and depends on little but the physical densities. The package ships it for the
# usual cosmologies, and a user's own runs of CAMB correct it, or carry it to others.

TOLERANCE = 5e-4  # in P(k); about the noise of CAMB itself
MOST_RUNS = 78  # of CAMB over the whole box
SHIPPED_FILE = Path(__file__).with_name("camb_ratio.npz")  # from scripts/write_camb_ratio.py
# The cosmologies for which it needs no further run, with tables to z = 5 and k = 10 / Mpc.
_SHIPPED_DENSITIES = ("omega_m", 0.1, 0.6), ("h0", 0.5, 0.92), ("omega_b", 0.03, 0.07)
_SHIPPED_OTHERS = ("mnu", 0.0, 0.6), ("w", -2.0, -0.33), ("wa", -3.0, 3.0), ("nnu", 3.04, 3.05)
SHIPPED_BOX = PriorBox(_SHIPPED_DENSITIES + _SHIPPED_OTHERS, 5.0, DEFAULT_K_MAX, total_matter=False)
# Most runs stop at this wavenumber, in 1 / Mpc, which halves their cost. The ratio beyond it
# changes so little that one run in a few gives it.
_SHORT_K = 2.0
_LONG_EVERY, _FIRST_LONG = 4, 2
_OVERSHOOT = 1.05  # CAMB's last wavenumber, over the one that it is asked for
# The wavenumbers, in 1 / Mpc, at which the ratio is learnt. They are densest over the acoustic
# peaks.
_NODES = np.exp(
    np.r_[
        np.linspace(np.log(5e-5), np.log(4e-3), 16, endpoint=False),
        np.linspace(np.log(4e-3), np.log(0.5), 190, endpoint=False),
        np.linspace(np.log(0.5), np.log(_SHORT_K), 12),
    ]
)
# How fully each node moves with the sound horizon: 1 at the peaks, falling to 0 at the last node.
_FOLLOWS_SOUND = np.sin(np.pi / 2 * np.minimum(np.log(_SHORT_K / _NODES) / np.log(5), 1)) ** 2
_USUAL_SOUND_HORIZON = 147.0  # Mpc
_BAND = 16  # Nodes; no statistic resolves the spectrum more finely.
# Chebyshev nodes in ln(1 + z), scaled to run from -1 to 1.
TIMES = -np.cos(np.linspace(0, np.pi, 8))
# The first guess at the kernel's length in each of `_coordinates`.
_SCALES = np.array([2.0, 2.0, 0.5, 2.0, 2.0, 6.0, 6.0, 6.0, 15.0, 2.0, 2.0, 2.0])


def _coordinates(cosmology: Cosmology) -> FloatArray:
    """Return what the ratio depends on. `_SCALES` has the distances over which it does."""
    c, h2 = cosmology, cosmology.h0**2
    cold = c.omega_m - c.omega_nu
    densities = [math.log(cold * h2 / 0.14), math.log(c.omega_b / cold / 0.16), c.omega_nu / cold]
    late = [math.log(c.omega_m / 0.3), c.w + 1, c.wa, *approximate.early_dark_energy(c)]
    masses = np.log1p([c.mnu / 0.1, c.mnu / max(c.num_massive_neutrinos, 1) / 0.1])  # all, and each
    return np.array([*densities, *masses, c.nnu - 3, *late])


def _wavenumbers(cosmology: Cosmology) -> FloatArray:
    """Return nodes that move with the acoustic peaks, so that the ratio at each stays smooth."""
    return _NODES * (_USUAL_SOUND_HORIZON / approximate.sound_horizon(cosmology)) ** _FOLLOWS_SOUND


def _tail(k_max: float) -> FloatArray:
    """Return the nodes beyond `_SHORT_K`."""
    last = _OVERSHOOT * k_max
    return np.geomspace(_SHORT_K, last, 2 + int(5 * np.log(last / _SHORT_K)))[1:]


@cache
def _shipped(part: str) -> tuple[GaussianProcess, FloatArray]:
    """Return the process and the components of the "near" or "tail" part of `Emulator.ratios`."""
    with np.load(SHIPPED_FILE) as file:
        arrays = (file[f"{part}_{each.name}"] for each in fields(GaussianProcess))
        return GaussianProcess(*arrays), file[f"{part}_components"] / file[f"{part}_weight"]


@dataclass(frozen=True, eq=False)
class Emulator:
    """Gives the universes of a box, from the closed forms, the `shipped` ratio and `runs` of CAMB.

    Each of the last two may be left out.
    """

    box: PriorBox
    runs: tuple[Cosmology, ...] = ()
    shipped: bool = False

    @cached_property
    def _z(self) -> FloatArray:
        top = max(SHIPPED_BOX.z_max, math.ceil(self.box.z_max))
        return np.expm1(np.log1p(top) * (TIMES + 1) / 2)

    @cached_property
    def _tail(self) -> FloatArray:
        return _tail(self.box.k_max)

    @cached_property
    def _from_shipped_tail(self) -> FloatArray:
        """The weights [shipped node, node] of an interpolation in ln k, which is level beyond."""
        theirs = np.log(_tail(SHIPPED_BOX.k_max))
        return np.array([np.interp(np.log(self._tail), theirs, row) for row in np.eye(len(theirs))])

    def _is_long(self, run: Cosmology) -> bool:
        # Chosen by the run's own digits, so that another box makes the same choice.
        digits = round(1e6 * sum(each or 0 for each in vars(run).values()))
        return digits % _LONG_EVERY == 0 or run in self.runs[:_FIRST_LONG]

    def _camb(self, run: Cosmology) -> Arrays:
        inputs = (run, self._z, self.box.k_max if self._is_long(run) else _SHORT_K)
        return cached_arrays("camb", inputs, lambda: camb_linear(*inputs))

    def ratios(self, run: Cosmology) -> tuple[FloatArray, FloatArray]:
        """Return ln of CAMB's results over the closed forms: up to `_SHORT_K`, and beyond it."""
        found, k = self._camb(run), np.append(_wavenumbers(run), self._tail)
        smooth = approximate.smooth_power(run, found["k"], self._z)
        spectra = [found["total"], found["cold"]] / smooth
        spline = scipy.interpolate.CubicSpline(np.log(found["k"]), np.log(spectra), axis=-1)
        near, tail = np.split(spline(np.log(np.clip(k, *found["k"][[0, -1]]))), [len(_NODES)], -1)
        hubble = np.log(found["hubble"] / approximate.hubble_rate(run, self._z))
        return np.append(near, hubble), (tail - near[..., -1:]).ravel()

    def _shipped_ratios(self, cosmology: Cosmology) -> tuple[FloatArray, FloatArray]:
        """Return what the package knows of the `ratios`."""
        rows = 2 * len(TIMES)
        if not self.shipped:
            return np.zeros(rows * len(_NODES) + len(TIMES)), np.zeros(rows * len(self._tail))
        x, parts = _coordinates(cosmology), map(_shipped, ("near", "tail"))
        near, tail = (process(x) @ components for process, components in parts)
        return near, (tail.reshape(rows, -1) @ self._from_shipped_tail).ravel()

    @cached_property
    def processes(self) -> tuple[GaussianProcess, GaussianProcess]:
        """Those that give the two `ratios`, less what was shipped."""
        # Each process takes the runs in an order of its own, and finds the others' in the cache.
        # So MPI ranks, or separate jobs, share the work with no messages and no locks.
        order = np.random.default_rng().permutation(len(self.runs)).tolist()
        near, tail = (np.empty((len(order), x.size)) for x in self._shipped_ratios(Cosmology()))
        for index in progress(order, "Surrogate: CAMB"):
            run = self.runs[index]
            near[index], tail[index] = map(np.subtract, self.ratios(run), self._shipped_ratios(run))
        x = np.array(list(map(_coordinates, self.runs)))
        long = list(map(self._is_long, self.runs))
        return fit_process(x, near, _SCALES), fit_process(x[long], tail[long], _SCALES)

    @property
    def error(self) -> float:
        """The rms error of P(k), in bands of k, that three runs in four have if left out."""
        left_out = self.processes[0].left_out[:, : -len(TIMES)]
        errors = left_out.reshape(len(self.runs), -1, len(_NODES))[..., -10 * _BAND :]
        bands = errors.reshape(len(errors), -1, _BAND).mean(axis=-1)
        rms = bands.std(axis=1) if self.box.has_sigma_8 else np.sqrt(np.mean(bands**2, axis=1))
        return float(np.quantile(rms, 0.75))

    def with_runs(self, cosmologies: Sequence[Cosmology]) -> "Emulator":
        """Return an emulator that has also run CAMB at these points."""
        primordial = {"a_s": Cosmology.a_s, "n_s": Cosmology.n_s, "sigma_8": None}
        added = (replace(each, **primordial) for each in cosmologies)  # type: ignore[arg-type]
        return replace(self, runs=tuple(dict.fromkeys((*self.runs, *added))))

    def most_telling(self, candidates: Sequence[Cosmology], count: int) -> list[Cosmology]:
        """Return some of the `candidates`, at which further runs would teach it much."""
        x = np.array(list(map(_coordinates, candidates)))
        return [candidates[each] for each in self.processes[0].most_telling(x, count)]

    def _between_times(self, z: FloatArray) -> FloatArray:
        return lagrange_basis(TIMES, 2 * np.log1p(z) / np.log1p(self._z[-1]) - 1)

    def _correction(self, cosmology: Cosmology) -> tuple[FloatArray, FloatArray]:
        """Return ln of the factors on the spectra [species, time, k] and on H."""
        vector, tail = self._shipped_ratios(cosmology)
        if self.runs:
            more = [each(_coordinates(cosmology)) for each in self.processes]
            vector, tail = vector + more[0], tail + more[1]
        near = vector[: -len(TIMES)].reshape(2, len(TIMES), -1)
        tail = near[..., -1:] + tail.reshape(2, len(TIMES), -1)
        return np.concatenate([near, tail], axis=-1), vector[-len(TIMES) :]

    def __call__(self, cosmology: Cosmology) -> Universe:
        """Return what `camb_universe` would."""
        c, k = cosmology, np.append(_wavenumbers(cosmology), self._tail)
        z, z_power = table_redshifts(self.box.z_max)
        on_spectra, on_hubble = self._correction(c)
        smooth = approximate.smooth_power(c, k, z_power)
        linear, cold = np.exp(self._between_times(z_power) @ on_spectra) * smooth
        fine = approximate.on_fine_grid(k, linear)
        unscaled = approximate.rms_contrast(8 / c.h0, fine[0])
        sigma_8 = unscaled if c.sigma_8 is None else c.sigma_8
        scale = (sigma_8 / unscaled) ** 2
        hubble = approximate.hubble_rate(c, z) * np.exp(self._between_times(z) @ on_hubble)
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
        if self.box.total_matter:
            return total
        return without_neutrinos(total, scale * cold, c.omega_nu)


@lru_cache(maxsize=8)
def train_emulator(box: PriorBox, further: tuple[Cosmology, ...]) -> Emulator:
    """Add runs of CAMB until the spectrum is within the `TOLERANCE`, and then any `further` ones.

    Past `MOST_RUNS` it is cheaper to place them where the posterior is. A box within the shipped
    one needs none, unless its tables reach greater wavenumbers.
    """
    if further:
        return train_emulator(box, ()).with_runs(further)
    two_neutrinos = ("num_massive_neutrinos", 2, 2) in box.limits  # The runs have one or three.
    if box.n_slow and SHIPPED_BOX.holds(box) and not two_neutrinos:
        for_the_tail = box.transfer_points(_FIRST_LONG) if box.k_max > SHIPPED_BOX.k_max else ()
        return Emulator(box, shipped=True).with_runs(for_the_tail)
    most = min(2 ** (box.n_slow + 3), MOST_RUNS)
    count = min(6 + 2 * box.n_slow**2, most) if box.n_slow else 1
    while True:
        emulator = Emulator(box).with_runs(box.transfer_points(count))
        if count >= most or not box.n_slow or emulator.error <= TOLERANCE:
            return emulator
        count = min(math.ceil(1.4 * count), most)


# --------------------------------------------------------------------------------------------------
# Stand in for a function of the universe with a Gaussian process over emulated universes.

TEST_POINTS = 24  # cosmologies, kept out of the training, at which the error is measured
# Each round of training multiplies the number of points by the first, up to the second.
_POINTS_FACTOR, _MOST_OVER_THE_BOX = 1.5, 300
# Of the tolerance: the rms of principal components that are dropped.
_NEGLIGIBLE_COMPONENT = 0.006
# Far from the focus: the weight of points in the components, and the share of error left to them.
_FAR_WEIGHT, _FAR_ERROR_SHARE = 0.03, 0.2

Outputs = Sequence[FloatArray]
# A function's arrays at each cosmology, given these further runs; None where they are not finite.
Known = dict[tuple[Cosmology, ...], dict[Cosmology, Outputs | None]]


class Focus(NamedTuple):
    """Where the posterior is: `points` at which to fit the surrogates, and more CAMB `runs`."""

    points: tuple[Cosmology, ...] = ()
    runs: tuple[Cosmology, ...] = ()


class _Coding:
    """Turns arrays into one vector in which differences are relative errors.

    An array whose `sign` is +1 or -1 becomes its logarithm. One with 0, whose entries may cross
    zero, becomes the logarithm of its rms, followed by the array over that rms.
    """

    def __init__(self, example: Outputs, signs: FloatArray) -> None:
        self.shapes, self.signs = list(map(np.shape, example)), signs.tolist()
        ends = np.cumsum(list(map(np.size, example)) + (signs == 0)).tolist()
        self.parts = list(map(slice, [0, *ends], ends))

    def encode(self, arrays: Outputs) -> FloatArray:
        coded = []
        for array, sign in zip(map(np.ravel, arrays), self.signs, strict=True):
            rms = np.sqrt(np.mean(array**2)) + 1e-300
            coded.append(np.log(sign * array) if sign else np.append(np.log(rms), array / rms))
        return np.concatenate(coded)

    def decode(self, scores: FloatArray, components: FloatArray) -> list[FloatArray]:
        """Return the arrays of the vector ``scores @ components``, in few passes over it."""
        arrays = []
        for shape, sign, part in zip(self.shapes, self.signs, self.parts, strict=True):
            own = components[:, part]
            if sign:
                array = scores @ own
                np.exp(array, out=array)
            else:
                array = (scores * np.exp(scores @ own[:, :1])) @ own[:, 1:]
            arrays.append((-array if sign < 0 else array).reshape(scores.shape[:-1] + shape))
        return arrays

    def error(self, found: FloatArray, exact: FloatArray) -> FloatArray:
        """Return the rms relative error of each array."""
        errors = []
        for sign, part in zip(self.signs, self.parts, strict=True):
            offset = found[part] - exact[part]
            if not sign:
                offset = offset[1:] + offset[0] * exact[part][1:]
            errors.append(np.sqrt(np.mean(offset**2)))
        return np.array(errors)


@dataclass(frozen=True, eq=False)
class Surrogate:
    """A trained function of cosmology.

    `error` is each array's error over its tolerance, which 90% of the test points in the box are
    within. It is that of the fit to the whole box, to which `points` points went. The `process`
    gives the amplitudes of the principal `components`, which are indexed [component, entry].
    """

    process: GaussianProcess
    components: FloatArray
    coding: _Coding
    names: list[str]
    points: int
    error: FloatArray

    def __call__(self, position: FloatArray) -> Arrays:
        """Return what the function would at a `PriorBox.position`; a batch adds a first axis."""
        arrays = self.coding.decode(self.process(position), self.components)
        return dict(zip(self.names, arrays, strict=True))


class Surrogates(dict[str, Surrogate]):
    """Those of one model, by name, and what they have in common.

    `forget` holds a function for each cache of their results. `z_max` is the greatest that any
    needs, and `take_batches` says whether all of their users can take `Cosmologies`. `known` spares
    work from one focus to the next. `trials` has the samples that found the focus, by the
    posterior's fingerprint and then by parameter.
    """

    def __init__(self) -> None:
        self.focus, self.take_batches, self.z_max = Focus(), True, 0.0
        self.bypassed: Callable[[Cosmology], Universe] | None = None
        self.forget: list[Callable[[], None]] = []
        self.known: dict[str, Known] = {}
        self.trials: dict[str, Arrays] = {}

    def _forget(self) -> None:
        for each in self.forget:
            each()

    def refine(self, focus: Focus) -> None:
        """Have each fitted again when it is next called."""
        self.focus = focus
        self.clear()
        self._forget()

    @contextmanager
    def bypass(self, source: Callable[[Cosmology], Universe]) -> Iterator[None]:
        """Meanwhile, compute everything from the universes of a `source`."""
        self.bypassed = lru_cache(maxsize=1)(source)
        self._forget()
        try:
            yield
        finally:
            self.bypassed = None
            self._forget()


def _components(vectors: FloatArray, negligible: float) -> FloatArray:
    """Return orthonormal rows that span vectors [point, entry], but for an rms `negligible`."""
    mean = vectors.mean(axis=0)
    offsets = vectors - mean
    tall = len(vectors) > len(mean)
    strength, mixes = np.linalg.eigh(offsets.T @ offsets if tall else offsets @ offsets.T)
    mixes = mixes[:, strength > negligible**2 * vectors.size]
    return np.linalg.qr(np.c_[mean, mixes if tall else offsets.T @ mixes])[0].T.copy()


@dataclass(frozen=True, eq=False)
class _Training:
    box: PriorBox
    compute: Callable[[Universe], Arrays]
    tolerance: FloatArray
    signed: list[bool]
    name: str

    def _arrays(self, universe: Universe) -> Outputs | None:
        if not np.all(universe.nonlinear > 0):
            return None
        arrays = list(self.compute(universe).values())
        return arrays if all(np.isfinite(each).all() for each in arrays) else None

    def _evaluate(
        self, points: Sequence[Cosmology], runs: tuple[Cosmology, ...], known: Known
    ) -> tuple[FloatArray, list[Outputs]]:
        """Return the position and the arrays of each point at which they are finite."""
        emulator, done = train_emulator(self.box, runs), known.setdefault(runs, {})
        for new in progress([x for x in points if x not in done], f"Surrogate: {self.name}"):
            with np.errstate(all="ignore"):
                done[new] = self._arrays(emulator(new))
        found = {each: arrays for each in points if (arrays := done[each]) is not None}
        if 2 * len(found) < len(set(points)):
            raise InputError(
                f"[{self.name}] is not finite over most of the ranges of the values file, so no "
                "surrogate can be trained. Narrow them, or set [clustercal] power = camb."
            )
        return np.array(list(map(self.box.position, found))), list(found.values())

    def over_the_box(self) -> Arrays:
        """Add points until the test points are within the tolerance, or more would be wasteful."""
        size, known = len(self.box.varied), Known()
        count, most = 8 + 2 * size**2, min(16 + 10 * size**2, _MOST_OVER_THE_BOX)
        at, tests = self._evaluate(self.box.test_points(min(TEST_POINTS, 8 * size)), (), known)
        while True:
            x, every = self._evaluate(self.box.training_points(count), (), known)
            common = list(map(_common_sign, zip(*tests, *every, strict=True)))
            coding = _Coding(every[0], signs := np.where(self.signed, 0.0, common))
            y = np.array(list(map(coding.encode, every)))
            components = _components(y, 0.01 * self.tolerance.min())
            process = fit_process(x, y @ components.T, self.box.scales, oblique=True)
            errors = list(map(coding.error, process(at) @ components, map(coding.encode, tests)))
            error = np.quantile(errors, 0.9, axis=0) / self.tolerance
            if error.max() <= 1 or count >= most:
                found = {"components": components, "signs": signs, "x": x, "error": error}
                return asdict(process) | found
            count = min(int(_POINTS_FACTOR * count), most)

    def at_the_focus(
        self, rough: Surrogate, spread: FloatArray, focus: Focus, known: Known
    ) -> Arrays:
        """Fit the focus closely, and keep loosely to the `rough` fit at the points `spread`."""
        x, every = self._evaluate(focus.points, focus.runs, known)
        with np.errstate(invalid="ignore"):
            y = np.array(list(map(rough.coding.encode, every)))
        sound, far = np.isfinite(y).all(axis=1), rough.process(spread) @ rough.components
        x, y = x[sound], y[sound]
        weight = _FAR_WEIGHT / max(1, rough.error.max())
        centre = y.mean(axis=0)
        both = np.r_[y, centre + weight * (far - centre)]
        components = _components(both, _NEGLIGIBLE_COMPONENT * self.tolerance.min())
        close = fit_process(x, y @ components.T, self.box.scales, oblique=True)
        process = close.with_loose(spread, far @ components.T, _FAR_ERROR_SHARE)
        return asdict(process) | {"components": components}


def _common_sign(arrays: Outputs) -> float:
    """Return the sign that every entry has, or else 0."""
    return float(np.min(arrays) > 0) - float(np.max(arrays) < 0)


def train_surrogate(
    box: PriorBox,
    compute: Callable[[Universe], Arrays],
    tolerance: float | Mapping[str, float],
    signed: Collection[str] | bool,
    name: str,
    focus: Focus = Focus(),  # noqa: B008  (it is immutable)
    known: Known | None = None,
    sources: Sequence[str] = (),
) -> Surrogate:
    """Return a tested surrogate for `compute`. `Context.per_cosmology` describes the arguments.

    The disk cache knows `compute` by its results in two approximate universes, which reflect the
    data vector, the module's options, the files that it reads and its code. A user's file may
    change only elsewhere in the box, so the key has the `sources` too.
    """
    with np.errstate(all="ignore"):
        probes = [compute(Emulator(box)(each)) for each in box.test_points(2)]
    names, example = list(probes[0]), list(probes[0].values())
    if not all(isinstance(each, np.ndarray | float) for each in example):
        raise InputError(f"[{name}] cannot use a surrogate. Set [clustercal] power = camb.")
    tolerances = tolerance if isinstance(tolerance, Mapping) else dict.fromkeys(names, tolerance)
    allowed = np.array([tolerances[each] for each in names])
    is_signed = [signed if isinstance(signed, bool) else each in signed for each in names]
    # Single precision, so that the rounding of another processor gives the same key.
    results = [np.frexp(each) for probe in probes for each in (*probe.values(), allowed)]
    digests = [(np.float32(digits).tobytes(), power.tobytes()) for digits, power in results]
    training = _Training(box, compute, allowed, is_signed, name)
    key = (box, is_signed, digests, *sources)
    stored: dict[str, Any] = cached_arrays("process", key, training.over_the_box)

    def surrogate(arrays: Mapping[str, Any]) -> Surrogate:
        process = GaussianProcess(*(arrays[each.name] for each in fields(GaussianProcess)))
        coding, points = _Coding(example, stored["signs"]), len(stored["x"])
        return Surrogate(process, arrays["components"], coding, names, points, stored["error"])

    def refined() -> Arrays:
        return training.at_the_focus(rough, stored["x"], focus, {} if known is None else known)

    rough = surrogate(stored)
    return surrogate(cached_arrays("process", (key, focus), refined)) if focus.points else rough
