"""Stand in for a function of the universe with a polynomial, trained on CAMB and tested on it."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
from scipy.linalg import lstsq, svd

from clustercal.arrays import Arrays, FloatArray, IntArray
from clustercal.cache import cached_arrays
from clustercal.cosmology.prior_box import MAX_RUNS, PriorBox, progress, universes
from clustercal.cosmology.universe import Universe
from clustercal.errors import InputError

TEST_RUNS = 12
_WORST_FACTOR = 3.0
_HIGHEST_DEGREE = 8
_RUNS_PER_TERM = 1.5
_POINTS_PER_TERM = 2.0
_MOST_TERMS = 1500  # More would make a call slow.

Outputs = Sequence[FloatArray]


def total_degree(size: int, degree: int) -> IntArray:
    """Return all sets of `size` exponents that sum to at most `degree`: [term, variable]."""
    terms: list[tuple[int, ...]] = [()]
    for _ in range(size):
        terms = [(*term, power) for term in terms for power in range(degree + 1 - sum(term))]
    return np.array(terms, dtype=np.int64).reshape(len(terms), size)


@dataclass(frozen=True, eq=False)
class Polynomial:
    """Products of Chebyshev polynomials on the cube from -1 to 1.

    `exponents` is indexed [term, variable], `coefficients` [term, component] and `components`
    [component, entry].
    """

    exponents: IntArray
    coefficients: FloatArray
    components: FloatArray

    @cached_property
    def _lookup(self) -> tuple[FloatArray, IntArray]:
        orders = np.arange(self.exponents.max() + 1.0)
        index = self.exponents + len(orders) * np.arange(self.exponents.shape[1])
        return orders, np.ascontiguousarray(index.T)

    def terms(self, x: FloatArray) -> FloatArray:
        """Return the value of each term at one point."""
        orders, index = self._lookup
        return np.cos(np.arccos(x)[:, np.newaxis] * orders).take(index).prod(axis=0)

    def __call__(self, x: FloatArray) -> FloatArray:
        """Return the vector at one point."""
        return self.terms(x) @ self.coefficients @ self.components


def fit_polynomial(
    exponents: IntArray, x: FloatArray, vectors: FloatArray, negligible: float
) -> Polynomial:
    """Fit vectors indexed [point, entry], through their principal components above an rms."""
    scores, strength, components = svd(vectors, full_matrices=False)
    kept = strength > negligible * np.sqrt(vectors.size)
    empty = Polynomial(exponents, np.empty(0), np.empty(0))
    design = np.array([empty.terms(point) for point in x])
    coefficients = lstsq(design, scores[:, kept] * strength[kept])[0]
    return Polynomial(exponents, np.ascontiguousarray(coefficients), components[kept])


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
            coded = vector[part]
            array = np.exp(coded) if sign else math.exp(coded[0]) * coded[1:]
            arrays.append((-array if sign < 0 else array).reshape(shape))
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

    `error` is each array's bound, which 95% of the test points meet and none exceeds threefold.
    """

    polynomial: Polynomial
    coding: _Coding
    names: list[str]
    runs: int
    error: FloatArray

    def __call__(self, position: FloatArray) -> Arrays:
        """Return what the function would, at a `PriorBox.position`."""
        return dict(zip(self.names, self.coding.decode(self.polynomial(position)), strict=True))


def _exponents(box: PriorBox, runs: int) -> IntArray:
    """Return the most terms that so many runs determine well."""
    degrees = range(_HIGHEST_DEGREE + 1)
    enough = max(runs / _RUNS_PER_TERM, 1)
    slow_degree = max(each for each in degrees if math.comb(box.n_slow + each, each) <= enough)
    best = total_degree(len(box.varied), 0)
    for degree in degrees[1 : slow_degree + 3]:
        terms = total_degree(len(box.varied), degree)
        terms = terms[terms[:, : box.n_slow].sum(axis=1) <= slow_degree]
        if len(terms) <= min(runs * box.per_run / _POINTS_PER_TERM, _MOST_TERMS):
            best = terms
    return best


def _train(
    box: PriorBox,
    outputs: Callable[[Universe], Outputs],
    tolerance: FloatArray,
    signed: list[bool],
    name: str,
) -> Arrays:
    """Double the CAMB runs until the test points are within the tolerance."""
    runs = min(2 ** (box.n_slow + 2), MAX_RUNS) if box.n_slow else 1
    limit = min(8 * runs, MAX_RUNS)
    tests = range(-min(TEST_RUNS, (runs + 1) // 2), 0)
    known: dict[int, list[Outputs]] = {}
    while True:
        new = [run for run in range(tests.start, runs) if run not in known]
        box.run_camb(new)
        for run in progress(new, f"Surrogate: {name}"):
            known[run] = [outputs(universe) for universe in universes(box, run)]
        every = [each for run in known.values() for each in run]
        signs = np.where(signed, 0.0, list(map(_common_sign, zip(*every, strict=True))))
        coding = _Coding.of(every[0], signs)

        x, test_x = (np.concatenate(list(map(box.points, each))) for each in (range(runs), tests))
        y, test_y = (
            np.array([coding.encode(arrays) for run in each for arrays in known[run]])
            for each in (range(runs), tests)
        )
        if not (np.isfinite(y).all() and np.isfinite(test_y).all()):
            raise InputError(
                f"[{name}] is not finite everywhere within the ranges of the values file, so no "
                "surrogate can be trained. Narrow them, or set [clustercal] power = camb."
            )
        polynomial = fit_polynomial(_exponents(box, runs), x, y, tolerance.min() / 50)
        errors = np.array(list(map(coding.error, map(polynomial, test_x), test_y)))
        error = np.maximum(np.quantile(errors, 0.95, axis=0), errors.max(axis=0) / _WORST_FACTOR)
        if np.all(error <= tolerance):
            return asdict(polynomial) | {"signs": signs, "runs": np.array(runs), "error": error}
        if runs >= limit:
            worst = np.argmax(error / tolerance)
            raise InputError(
                f"The surrogate for [{name}] is not good enough: after {runs} CAMB runs it is off "
                f"by {error[worst]:.2g} at fresh points, and these data need "
                f"{np.broadcast_to(tolerance, error.shape)[worst]:.2g}. Narrow the cosmological "
                "ranges in the values file, vary fewer of them, or set [clustercal] power = camb."
            )
        runs *= 2


def _common_sign(arrays: Outputs) -> float:
    """Return the sign that every entry has, or else 0."""
    return float(np.min(arrays) > 0) - float(np.max(arrays) < 0)


def train_surrogate(
    box: PriorBox,
    compute: Callable[[Universe], Arrays],
    tolerance: float | Mapping[str, float],
    signed: Collection[str] | bool,
    name: str,
) -> Surrogate:
    """Return a tested surrogate for `compute`. `Context.per_cosmology` describes the arguments.

    The disk cache knows `compute` by its results in four universes, which reflect the data
    vector, the module's options, the files that it reads and its code.
    """
    probes = [compute(universes(box, run)[index]) for run in (0, -1) for index in (0, -1)]
    names, example = list(probes[0]), list(probes[0].values())
    if not all(isinstance(each, np.ndarray | float) for each in example):
        raise InputError(f"[{name}] cannot use a surrogate. Set [clustercal] power = camb.")
    allowed = np.array(
        [tolerance[k] if isinstance(tolerance, Mapping) else tolerance for k in names]
    )
    is_signed = [signed if isinstance(signed, bool) else each in signed for each in names]
    # Single precision, so that the rounding of another processor gives the same key.
    results = [np.frexp(each) for probe in probes for each in (*probe.values(), allowed)]
    inputs = (box, is_signed, [(np.float32(digits), power) for digits, power in results])
    stored: dict[str, Any] = cached_arrays(
        "surrogate",
        inputs,
        lambda: _train(box, lambda each: list(compute(each).values()), allowed, is_signed, name),
    )
    polynomial = Polynomial(*(stored[each.name] for each in fields(Polynomial)))
    coding = _Coding.of(example, stored["signs"])
    return Surrogate(polynomial, coding, names, int(stored["runs"]), stored["error"])
