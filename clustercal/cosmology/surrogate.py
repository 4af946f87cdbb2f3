"""Stand in for a function of the universe with a polynomial, fitted to emulated universes."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from clustercal.arrays import Arrays, FloatArray
from clustercal.cache import cached_arrays
from clustercal.cosmology.emulator import Emulator, train_emulator
from clustercal.cosmology.polynomial import Polynomial, fit_polynomial, leading_terms
from clustercal.cosmology.prior_box import PriorBox, progress
from clustercal.cosmology.universe import Cosmology, Universe
from clustercal.errors import InputError

TEST_POINTS = 24
_POINTS_PER_TERM = 1.7
_GROWTH = 1.5

Outputs = Sequence[FloatArray]


class Focus(NamedTuple):
    """Where the posterior is: `points` at which to fit the polynomials, and more CAMB `runs`."""

    points: tuple[Cosmology, ...] = ()
    runs: tuple[Cosmology, ...] = ()


@dataclass(frozen=True, eq=False)
class _Coding:
    """Turns arrays into one vector in which differences are relative errors.

    An array whose `sign` is +1 or -1 becomes its logarithm. One with 0, whose entries may cross
    zero, becomes the logarithm of its rms, followed by the array over that rms.
    """

    shapes: list[tuple[int, ...]]
    signs: list[float]
    parts: list[slice]

    @classmethod
    def of(cls, example: Outputs, signs: FloatArray) -> "_Coding":
        sizes = [np.size(each) + (sign == 0) for each, sign in zip(example, signs, strict=True)]
        ends = np.cumsum(sizes).tolist()
        parts = list(map(slice, [0, *ends], ends))
        return cls([np.shape(each) for each in example], signs.tolist(), parts)

    def encode(self, arrays: Outputs) -> FloatArray:
        coded = []
        for array, sign in zip(map(np.ravel, arrays), self.signs, strict=True):
            rms = np.sqrt(np.mean(array**2)) + 1e-300
            coded.append(np.log(sign * array) if sign else np.append(np.log(rms), array / rms))
        return np.concatenate(coded)

    def decode(self, vector: FloatArray) -> list[FloatArray]:
        arrays = []
        for shape, sign, part in zip(self.shapes, self.signs, self.parts, strict=True):
            coded = vector[..., part]
            array = np.exp(coded) if sign else np.exp(coded[..., :1]) * coded[..., 1:]
            arrays.append((-array if sign < 0 else array).reshape(vector.shape[:-1] + shape))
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
    within. It is that of the fit to the whole box, to which `points` points went.
    """

    polynomial: Polynomial
    coding: _Coding
    names: list[str]
    points: int
    error: FloatArray

    def __call__(self, position: FloatArray) -> Arrays:
        """Return what the function would at a `PriorBox.position`; a batch adds a first axis."""
        return dict(zip(self.names, self.coding.decode(self.polynomial(position)), strict=True))


class Surrogates(dict[str, Surrogate]):
    """Those of one model, by name, and what they have in common.

    `forget` holds a function for each cache of their results. `z_max` is the greatest that any
    needs, and `take_batches` says whether all of their users can take `Cosmologies`.
    """

    def __init__(self) -> None:
        self.focus, self.bypassed, self.take_batches, self.z_max = Focus(), False, True, 0.0
        self.forget: list[Callable[[], None]] = []

    def _forget(self) -> None:
        for each in self.forget:
            each()

    def refine(self, focus: Focus) -> None:
        """Have each fitted again when it is next called."""
        self.focus = focus
        self.clear()
        self._forget()

    @contextmanager
    def bypass(self) -> Iterator[None]:
        """Use CAMB itself meanwhile."""
        self.bypassed = True
        self._forget()
        try:
            yield
        finally:
            self.bypassed = False
            self._forget()


@dataclass(frozen=True, eq=False)
class _Training:
    box: PriorBox
    compute: Callable[[Universe], Arrays]
    tolerance: FloatArray
    signed: list[bool]
    name: str

    def _evaluate(
        self, points: Sequence[Cosmology], runs: tuple[Cosmology, ...] = ()
    ) -> list[tuple[FloatArray, list[FloatArray]]]:
        """Return the position and the arrays of each point at which they are finite."""
        emulator, found = train_emulator(self.box, runs), []
        for index in progress(range(len(points)), f"Surrogate: {self.name}"):
            with np.errstate(all="ignore"):
                universe = emulator(points[index])
                if not np.all(universe.nonlinear > 0):
                    continue
                arrays = list(self.compute(universe).values())
            if all(np.isfinite(each).all() for each in arrays):
                found.append((self.box.position(points[index]), arrays))
        if 2 * len(found) < len(points):
            raise InputError(
                f"[{self.name}] is not finite over most of the ranges of the values file, so no "
                "surrogate can be trained. Narrow them, or set [clustercal] power = camb."
            )
        return found

    def _fit(self, x: FloatArray, y: FloatArray, weights: FloatArray, least: float) -> Polynomial:
        exponents = leading_terms(self.box.rates, int(len(x) / _POINTS_PER_TERM))
        return fit_polynomial(exponents, x, y, weights, least * self.tolerance.min())

    def over_the_box(self) -> Arrays:
        """Add points until the test points are within the tolerance, or more would be wasteful."""
        size = len(self.box.varied)
        count, most, done = 8 + 2 * size**2, 16 + 10 * size**2, 0
        known = self._evaluate(self.box.test_points(min(TEST_POINTS, 8 * size)))
        tests = len(known)
        while True:
            known += self._evaluate(self.box.training_points(count)[done:])
            positions, every = zip(*known, strict=True)
            signs = np.where(self.signed, 0.0, list(map(_common_sign, zip(*every, strict=True))))
            coding = _Coding.of(every[0], signs)
            x, y = np.array(positions), np.array(list(map(coding.encode, every)))
            polynomial = self._fit(x[tests:], y[tests:], np.ones(len(x) - tests), 0.01)
            errors = np.array(list(map(coding.error, polynomial(x[:tests]), y)))
            error = np.quantile(errors, 0.9, axis=0) / self.tolerance
            if error.max() <= 1 or count >= most:
                return asdict(polynomial) | {"signs": signs, "x": x[tests:], "error": error}
            count, done = min(int(_GROWTH * count), most), count

    def at_the_focus(self, rough: Surrogate, spread: FloatArray, focus: Focus) -> Arrays:
        """Fit the focus closely, and keep loosely to the `rough` fit at the points `spread`."""
        positions, every = zip(*self._evaluate(focus.points, focus.runs), strict=True)
        with np.errstate(invalid="ignore"):
            y = np.array(list(map(rough.coding.encode, every)))
        sound = np.isfinite(y).all(axis=1)
        x, y = np.r_[spread, np.array(positions)[sound]], np.r_[rough.polynomial(spread), y[sound]]
        weights = np.where(np.arange(len(x)) < len(spread), 0.03 / max(1, rough.error.max()), 1)
        # Components that are slight beside an array's rms still matter on large scales.
        return asdict(self._fit(x, y, weights, 0.003))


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
) -> Surrogate:
    """Return a tested surrogate for `compute`. `Context.per_cosmology` describes the arguments.

    The disk cache knows `compute` by its results in two approximate universes, which reflect the
    data vector, the module's options, the files that it reads and its code.
    """
    with np.errstate(all="ignore"):
        probes = [compute(Emulator(box)(each)) for each in box.test_points(2)]
    names, example = list(probes[0]), list(probes[0].values())
    if not all(isinstance(each, np.ndarray | float) for each in example):
        raise InputError(f"[{name}] cannot use a surrogate. Set [clustercal] power = camb.")
    allowed = np.array(
        [tolerance[k] if isinstance(tolerance, Mapping) else tolerance for k in names]
    )
    is_signed = [signed if isinstance(signed, bool) else each in signed for each in names]
    # Single precision, so that the rounding of another processor gives the same key.
    results = [np.frexp(each) for probe in probes for each in (*probe.values(), allowed)]
    digests = [(np.float32(digits).tobytes(), power.tobytes()) for digits, power in results]
    training, key = _Training(box, compute, allowed, is_signed, name), (box, is_signed, digests)
    stored: dict[str, Any] = cached_arrays("surrogate", key, training.over_the_box)

    def surrogate(arrays: Mapping[str, Any]) -> Surrogate:
        polynomial = Polynomial(*(arrays[each.name] for each in fields(Polynomial)))
        coding = _Coding.of(example, stored["signs"])
        return Surrogate(polynomial, coding, names, len(stored["x"]), stored["error"])

    rough = surrogate(stored)
    if not focus.points:
        return rough
    return surrogate(
        cached_arrays(
            "surrogate", (key, focus), lambda: training.at_the_focus(rough, stored["x"], focus)
        )
    )
