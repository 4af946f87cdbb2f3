"""Proposals for an ensemble of walkers."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

from clustercal.arrays import FloatArray, inverse_of

_SCORES = np.array([-2.0, -1.0, 0.0, 1.0, 2.0])
_FREEDOM = 5.0  # Heavy tails, so that the posterior's own are visited.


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


@dataclass(frozen=True, eq=False)
class Likeness:
    """A distribution like the posterior: Student's t, with each axis bent to its quantiles."""

    quantiles: FloatArray
    scores: FloatArray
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
        root = np.linalg.cholesky(np.cov(bent.T) + 1e-12 * np.eye(samples.shape[1])).T.astype(float)
        return cls(quantiles, scores, bent.mean(axis=0), root, inverse_of(root))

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
        old = (bent - self.mean) @ self.whitening
        before = _FREEDOM + np.vecdot(old, old)
        width = stride * np.sqrt(before / random.chisquare(size + _FREEDOM, count))
        new = np.sqrt(1 - stride**2) * old + width[:, np.newaxis] * random.normal(size=old.shape)
        points, ln_back = _along(self.mean + new @ self.root, self.scores, self.quantiles)
        fall = (size + _FREEDOM) / 2 * np.log((_FREEDOM + np.vecdot(new, new)) / before)
        return points, fall + ln_slope + ln_back
