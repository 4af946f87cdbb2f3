"""Polynomials of several variables whose values are long vectors."""

import heapq
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from clustercal.arrays import FloatArray, IntArray

_WILD = 4.0  # A point counts for less once it is off by this many times the median.


def leading_terms(rates: FloatArray, count: int) -> IntArray:
    """Return the exponents [term, variable] of the terms that are likely to be largest.

    Each further power of a variable makes a term smaller by about that variable's rate.
    """

    def smallness(term: tuple[int, ...]) -> float:
        orderings = math.lgamma(sum(term) + 1) - sum(math.lgamma(each + 1) for each in term)
        return float(-np.log(rates) @ term) - orderings / 2

    constant = (0,) * len(rates)
    waiting, seen, terms = [(0.0, constant)], {constant}, list[tuple[int, ...]]()
    while len(terms) < count:
        terms.append(term := heapq.heappop(waiting)[1])
        for axis in range(len(rates)):
            if (higher := (*term[:axis], term[axis] + 1, *term[axis + 1 :])) not in seen:
                seen.add(higher)
                heapq.heappush(waiting, (smallness(higher), higher))
    return np.array(terms, dtype=np.int64)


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
        """Return the value of each term, on the last axis, at one point or at rows of them."""
        orders, index = self._lookup
        powers = np.cos(np.arccos(x)[..., np.newaxis] * orders).reshape(*x.shape[:-1], -1)
        return powers.T.take(index, axis=0).prod(axis=0).T

    def __call__(self, x: FloatArray) -> FloatArray:
        """Return the vector at one point, or at rows of them."""
        return self.terms(x) @ self.coefficients @ self.components


def fit_polynomial(
    exponents: IntArray, x: FloatArray, vectors: FloatArray, weights: FloatArray, negligible: float
) -> Polynomial:
    """Fit vectors indexed [point, entry], through their principal components above an rms.

    `weights` multiply the points' residuals. Wild points, as near an impossible universe, are not
    allowed to spoil the fit elsewhere.
    """
    weighted = weights[:, np.newaxis] * vectors
    strength, mixes = np.linalg.eigh(weighted @ weighted.T)
    kept = strength > max(negligible**2 * (weights @ weights) * vectors.shape[1], 0)
    kept[-1] = True
    components = np.linalg.qr(weighted.T @ mixes[:, kept][:, ::-1])[0].T
    scores = vectors @ components.T
    design, used = Polynomial(exponents, scores, components).terms(x), weights[:, np.newaxis]
    for _ in range(3):
        coefficients = np.linalg.lstsq(used * design, used * scores)[0]
        misfit = weights * np.linalg.norm(design @ coefficients - scores, axis=1)
        usual = np.median(misfit[weights == weights.max()]) + 1e-300
        used = (weights / np.hypot(1, misfit / (_WILD * usual)))[:, np.newaxis]
    return Polynomial(exponents, coefficients, np.ascontiguousarray(components))
