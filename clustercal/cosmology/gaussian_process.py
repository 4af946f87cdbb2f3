"""Interpolate vectors between scattered points, and say where further points would help most.

The kernel is a squared exponential. Equations are those of Rasmussen & Williams (2006).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy  # loads scipy.optimize, which is slow to import, on first use

from clustercal.arrays import FloatArray

_USUAL_NOISE = 1e-8  # of the kernel's own variance
_LEAST_NOISE = 1e-11  # Keeps the kernel's matrix invertible.
_MOST_STEPS = 60  # of the search for the kernel's length scales
_MOST_TO_LEARN_FROM = 600  # points in that search, whose cost goes as their cube
# The weight, against ln of the error, of a penalty on mixing the kernel's axes. It stops
# overfitting.
_ROTATION_PENALTY = 2.0


def _kernel(a: FloatArray, b: FloatArray) -> FloatArray:
    exponent = a @ b.T
    exponent -= np.vecdot(a, a)[..., np.newaxis] / 2
    exponent -= np.vecdot(b, b) / 2
    return np.exp(exponent, out=exponent)


def _cholesky(kernel: FloatArray, noise: FloatArray | float) -> FloatArray:
    return scipy.linalg.cholesky(kernel + noise * np.eye(len(kernel)), lower=True)


def _inverse(root: FloatArray) -> FloatArray:
    lower = scipy.linalg.lapack.dpotri(root, lower=True)[0]
    return lower + np.tril(lower, -1).T


@dataclass(frozen=True, eq=False)
class GaussianProcess:
    """The mean of a process whose kernel has unit length in (point - `centre`) @ `metric`.

    `nodes` are the fitted points in those units, and `weights` is indexed [node, entry].
    """

    centre: FloatArray
    metric: FloatArray
    noise: FloatArray
    nodes: FloatArray
    mean: FloatArray
    weights: FloatArray

    def _scaled(self, points: FloatArray) -> FloatArray:
        return (points - self.centre) @ self.metric

    def __call__(self, points: FloatArray) -> FloatArray:
        """Return the vector at one point, or at rows of them."""
        return self.mean + _kernel(self._scaled(points), self.nodes) @ self.weights

    @cached_property
    def _root(self) -> FloatArray:
        return _cholesky(_kernel(self.nodes, self.nodes), self.noise)

    @property
    def left_out(self) -> FloatArray:
        """The error at each node [node, entry] of a fit to all the others: Eq. 5.12."""
        return self.weights / np.diag(_inverse(self._root))[:, np.newaxis]

    def most_telling(self, candidates: FloatArray, count: int) -> list[int]:
        """Choose rows one by one, each with a chance that goes as the variance still left there."""
        scaled, random = self._scaled(candidates), np.random.default_rng(1)
        known, count = len(self.nodes), min(count, len(scaled))
        # The covariance that is left is the kernel less factor.T @ factor: Eq. 2.19.
        factor = np.empty((known + count, len(scaled)))
        factor[:known] = scipy.linalg.solve_triangular(
            self._root, _kernel(self.nodes, scaled), lower=True
        )
        noise, variance = self.noise.min(), 1 - np.vecdot(factor[:known].T, factor[:known].T)
        chosen: list[int] = []
        for row in range(known, known + count):
            chance = np.maximum(variance, 1e-15)
            chance[chosen] = 0
            chosen.append(index := int(random.choice(len(scaled), p=chance / chance.sum())))
            left = _kernel(scaled[index], scaled) - factor[:row, index] @ factor[:row]
            factor[row] = left / np.sqrt(max(variance[index], 0) + noise)
            variance -= factor[row] ** 2
        return chosen

    def with_loose(
        self, points: FloatArray, vectors: FloatArray, share: float
    ) -> "GaussianProcess":
        """Add points far from the others, each to be fitted to a `share` of its present error."""
        fitted = self._root @ (self._root.T @ self.weights)
        variance = np.vdot(self.weights, fitted) / len(fitted) + 1e-300
        errors = share * np.linalg.norm(self(points) - vectors, axis=1)
        noise = np.append(self.noise, self.noise.max() + errors**2 / variance)
        nodes = np.r_[self.nodes, self._scaled(points)]
        root = _cholesky(_kernel(nodes, nodes), noise)
        weights = scipy.linalg.cho_solve((root, True), np.r_[fitted, vectors - self.mean])
        return GaussianProcess(self.centre, self.metric, noise, nodes, self.mean, weights)


def _left_out_loss(
    x: FloatArray, y: FloatArray, metric: FloatArray, noise: float
) -> tuple[float, FloatArray, float]:
    """Return ln of the mean leave-one-out error, and its slopes by `metric` and `noise`: Eq. 5.13.

    With the mean square, a few wild points would decide it.
    """
    nodes = x @ metric
    kernel = _kernel(nodes, nodes)
    inverse = _inverse(_cholesky(kernel, noise))
    weights, diagonal = inverse @ y, np.diag(inverse)
    squares = np.vecdot(weights, weights) + 1e-200
    errors = np.sqrt(squares) / diagonal
    shares = errors / errors.sum()
    crossed = inverse @ (weights * (shares / squares)[:, np.newaxis]) @ weights.T
    half = inverse * np.sqrt(shares / diagonal)
    by_kernel = half @ half.T - (crossed + crossed.T) / 2
    pull = by_kernel * kernel
    by_metric = 2 * x.T @ (pull @ nodes - pull.sum(axis=1, keepdims=True) * nodes)
    return float(np.log(errors.mean())), by_metric, float(np.trace(by_kernel))


def _learn(x: FloatArray, y: FloatArray, oblique: bool) -> tuple[FloatArray, float]:
    """Return the metric and the noise with the least errors, starting from unit lengths."""
    size = x.shape[1]
    free = oblique * (1 - np.eye(size))
    if y.shape[1] > len(y):
        y = np.transpose(np.linalg.qr(y.T, mode="r"))

    def unpack(trial: FloatArray) -> tuple[FloatArray, FloatArray, float]:
        # The diagonal has ln of each coordinate's stretch; the rest turns it towards others.
        matrix = trial[:-1].reshape(size, size)
        stretch = np.exp(np.diag(matrix))[:, np.newaxis]
        return stretch, matrix * free, _USUAL_NOISE * float(np.exp(3 * trial[-1]))

    def loss(trial: FloatArray) -> tuple[float, FloatArray]:
        stretch, turn, noise = unpack(trial)
        metric, cost = stretch * (np.eye(size) + turn), _ROTATION_PENALTY / len(x)
        value, by_metric, by_noise = _left_out_loss(x, y, metric, noise + _LEAST_NOISE)
        by_stretch = np.diag(np.vecdot(by_metric, metric))
        slopes = by_stretch + stretch * by_metric * free + 2 * cost * turn
        return value + cost * float(np.sum(turn**2)), np.append(slopes, 3 * noise * by_noise)

    start, limits = np.zeros(size**2 + 1), {"maxfun": _MOST_STEPS, "ftol": 1e-4}
    found = scipy.optimize.minimize(
        loss, start, jac=True, method="L-BFGS-B", bounds=[(-4, 4)] * len(start), options=limits
    )
    stretch, turn, noise = unpack(found.x)
    return stretch * (np.eye(size) + turn), noise + _LEAST_NOISE


def fit_process(
    points: FloatArray, vectors: FloatArray, scales: FloatArray, *, oblique: bool = False
) -> GaussianProcess:
    """Fit vectors [point, entry], starting from a guess at each coordinate's length scale.

    With `oblique`, the kernel's axes may be any mixtures of the coordinates. That needs more
    points, and pays where one mixture, such as the acoustic scale, does most of the bending.
    """
    centre, mean = points.mean(axis=0), vectors.mean(axis=0)
    x, y = (points - centre) / scales, vectors - mean
    some = np.random.default_rng(1).permutation(len(x))[:_MOST_TO_LEARN_FROM]
    metric, noise = _learn(x[some], y[some], oblique)
    nodes = x @ metric
    weights = scipy.linalg.cho_solve((_cholesky(_kernel(nodes, nodes), noise), True), y)
    metric = metric / scales[:, np.newaxis]
    return GaussianProcess(centre, metric, np.full(len(x), noise), nodes, mean, weights)
