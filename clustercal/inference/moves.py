"""Proposals for an ensemble of walkers."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from clustercal.arrays import FloatArray, inverse_of

_SCORES = np.array([-2.0, -1.0, 0.0, 1.0, 2.0])
_FREEDOM = 5.0  # Heavy tails, so that the posterior's own are visited.
_LEAST_GAIN = 0.02  # The share of an axis' remaining variance that a shear must explain.


def differential_step(
    walkers: FloatArray, others: FloatArray, random: np.random.Generator
) -> FloatArray:
    """Move each walker by a part of the difference between two others: ter Braak (2006)."""
    count, size = walkers.shape
    first = random.integers(len(others), size=count)
    second = (first + random.integers(1, len(others), size=count)) % len(others)
    gamma = 0.8 * 2.38 / np.sqrt(2 * size) * random.normal(1, 0.1, (count, 1))
    return walkers + gamma * (others[first] - others[second])


def _along(x: FloatArray, knots: FloatArray, values: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return a broken line through [knot, parameter] at points `x`, and ln of its Jacobian."""
    piece, axis = (x[:, np.newaxis] > knots[1:-1]).sum(axis=1), np.arange(x.shape[1])
    slope = (np.diff(values, axis=0) / np.diff(knots, axis=0))[piece, axis]
    return values[piece, axis] + slope * (x - knots[piece, axis]), np.log(slope).sum(axis=1)


class _Shear(NamedTuple):
    """Takes `slope` times the product of axes `a` and `b` from a third, which keeps volumes."""

    axis: int
    a: int
    b: int
    slope: float


def _straighten(x: FloatArray) -> list[_Shear]:
    """Take the strongest curved degeneracies out of samples, in place, and return how."""
    a, b = np.triu_indices(x.shape[1])
    axes = np.arange(x.shape[1])[:, np.newaxis]
    shears: list[_Shear] = []
    while len(shears) < x.shape[1]:
        centred = x - x.mean(axis=0)
        precision = inverse_of(centred.T @ centred + 1e-9 * np.eye(x.shape[1]))
        # What the other axes leave unexplained of each.
        residual = centred @ precision / np.diag(precision)
        products = x[:, a] * x[:, b]
        products -= products.mean(axis=0)
        overlap, norm = residual.T @ products, np.vecdot(products.T, products.T)
        gain = overlap**2 / norm * np.diag(precision)[:, np.newaxis] * (axes != a) * (axes != b)
        axis, pair = np.unravel_index(np.argmax(gain), gain.shape)
        if gain[axis, pair] < _LEAST_GAIN:
            break
        shears.append(
            found := _Shear(int(axis), a[pair], b[pair], float(overlap[axis, pair] / norm[pair]))
        )
        x[:, axis] -= found.slope * x[:, found.a] * x[:, found.b]
    return shears


@dataclass(frozen=True, eq=False)
class Likeness:
    """A distribution like the posterior: Student's t, sheared, and bent to each axis' quantiles."""

    quantiles: FloatArray
    scores: FloatArray
    shears: list[_Shear]
    mean: FloatArray
    root: FloatArray
    whitening: FloatArray

    @classmethod
    def of(cls, samples: FloatArray) -> "Likeness | None":
        """Fit samples [point, parameter], unless they hardly differ."""
        quantiles = np.quantile(samples, ndtr(_SCORES), axis=0)
        if not np.all(np.diff(quantiles, axis=0) > 0):
            return None
        scores = np.broadcast_to(_SCORES[:, np.newaxis], quantiles.shape)
        bent = np.clip(_along(samples, quantiles, scores)[0], -4, 4)
        shears = _straighten(bent)
        root = np.linalg.cholesky(np.cov(bent.T) + 1e-12 * np.eye(samples.shape[1])).T.astype(float)
        return cls(quantiles, scores, shears, bent.mean(axis=0), root, inverse_of(root))

    def propose(
        self, walkers: FloatArray, stride: float, random: np.random.Generator
    ) -> tuple[FloatArray, FloatArray]:
        """Return new points, and ln of the Hastings ratio. A `stride` of 1 forgets the old ones.

        Notes
        -----
        The t-preconditioned Crank-Nicolson step of Grumitt, Karamanis & Seljak (2024), which
        leaves this distribution unchanged.
        """
        count, size = walkers.shape
        bent, ln_slope = _along(walkers, self.quantiles, self.scores)
        for axis, a, b, slope in self.shears:
            bent[:, axis] -= slope * bent[:, a] * bent[:, b]
        old = (bent - self.mean) @ self.whitening
        before = _FREEDOM + np.vecdot(old, old)
        width = stride * np.sqrt(before / random.chisquare(size + _FREEDOM, count))
        new = np.sqrt(1 - stride**2) * old + width[:, np.newaxis] * random.normal(size=old.shape)
        bent = self.mean + new @ self.root
        for axis, a, b, slope in reversed(self.shears):
            bent[:, axis] += slope * bent[:, a] * bent[:, b]
        points, ln_back = _along(bent, self.scores, self.quantiles)
        fall = (size + _FREEDOM) / 2 * np.log((_FREEDOM + np.vecdot(new, new)) / before)
        return points, fall + ln_slope + ln_back
