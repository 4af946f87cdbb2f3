"""Interpolate vectors between scattered points, and estimate the error without further points."""

from dataclasses import dataclass

import numpy as np

from clustercal.arrays import FloatArray, inverse_of

_SWEEPS = (3.0, 3.0, 1.7, 1.7, 1.3)
_NOISE = 1e-7
_LEAST_NOISE = 1e-11  # Keeps the kernel's matrix invertible.


def _kernel(a: FloatArray, b: FloatArray) -> FloatArray:
    return np.exp(a @ b.T - (np.vecdot(a, a)[:, np.newaxis] + np.vecdot(b, b)) / 2)


@dataclass(frozen=True, eq=False)
class GaussianProcess:
    """The mean of a process with a squared-exponential kernel.

    `left_out` is the error at each point [point, entry] of a fit to all the others.
    """

    points: FloatArray
    scales: FloatArray
    mean: FloatArray
    weights: FloatArray
    left_out: FloatArray

    def __call__(self, point: FloatArray) -> FloatArray:
        """Return the vector at one point."""
        near = _kernel(point[np.newaxis] / self.scales, self.points / self.scales)
        return self.mean + near[0] @ self.weights


def fit_process(points: FloatArray, vectors: FloatArray, scales: FloatArray) -> GaussianProcess:
    """Fit vectors [point, entry], starting from a guess at each coordinate's length scale.

    Notes
    -----
    The scales and the noise minimise the geometric mean of the leave-one-out errors, so that a few
    wild points do not decide them. Rasmussen & Williams (2006), Eq. 5.12.
    """
    mean = vectors.mean(axis=0)
    products = (vectors - mean) @ (vectors - mean).T

    def inverse(trial: FloatArray) -> FloatArray:
        scaled = (points - points.mean(axis=0)) / trial[:-1]
        noise = _LEAST_NOISE + trial[-1] ** 3
        return inverse_of(_kernel(scaled, scaled) + noise * np.eye(len(points)))

    def loss(trial: FloatArray) -> float:
        matrix = inverse(trial)
        squares = np.abs(np.vecdot(matrix @ products, matrix)) / np.diag(matrix) ** 2
        return float(np.log(squares + 1e-30).mean())

    best = np.append(scales, _NOISE ** (1 / 3))
    least = loss(best)
    for factor in _SWEEPS:
        for index in np.flatnonzero(np.append(np.ptp(points, axis=0), 1)):
            for change in (factor, 1 / factor):
                trial = best * np.where(np.arange(len(best)) == index, change, 1)
                if (found := loss(trial)) < least - 0.01:
                    best, least = trial, found
                    break
    weights = (matrix := inverse(best)) @ (vectors - mean)
    return GaussianProcess(points, best[:-1], mean, weights, weights / np.diag(matrix)[:, None])
