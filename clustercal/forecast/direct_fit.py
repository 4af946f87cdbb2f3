"""The parameters that a real fit would find, to check the linear shift against.

A cell's counts are Poisson, with means m_i exp(s_i x - s_i^2 / 2) for one unit Gaussian x, and
s_i^2 = ln(1 + b_i^2 sigma_V^2). That keeps the paper's mean and variance, never goes negative, and
holds at any counts. The fit maximises this likelihood's mean over all possible data.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from clustercal.arrays import FloatArray, inverse_of
from clustercal.forecast.model import Cells, CountsModel
from clustercal.optimise import minimise

_DENSITY_RULE = hermegauss(10)
_REACH = 8.0
_MOST_NODES = 2000


@dataclass(frozen=True, eq=False)
class DirectFit:
    """The best fit minus the truth. `at_bound` says that the fit ran into zero scatter."""

    shift: FloatArray
    converged: bool
    at_bound: bool


def log_spread(cells: Cells) -> FloatArray:
    """Return s_i, indexed [slice, bin]."""
    return np.sqrt(np.log1p(cells.bias**2 * cells.matter_variance[:, np.newaxis]))


def _rates(counts: FloatArray, spread: FloatArray, x: FloatArray) -> FloatArray:
    """Return the Poisson means, indexed [slice, x, bin]."""
    spread = spread[:, np.newaxis]
    return counts[:, np.newaxis] * np.exp(spread * (x[:, np.newaxis] - spread / 2))


def _three_point_rule(cumulants: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the Gauss rule of distributions whose first five cumulants lie on the last axis."""
    mean, variance, third, fourth, fifth = np.moveaxis(cumulants, -1, 0)
    # The Jacobi matrix of the distribution's orthogonal polynomials, about its mean.
    skew = third / variance
    second = fourth / variance + 2 * variance - skew**2
    jacobi = np.zeros((*mean.shape, 3, 3))
    jacobi[..., 1, 0], jacobi[..., 2, 1] = np.sqrt(variance), np.sqrt(second)
    jacobi[..., 1, 1] = skew
    jacobi[..., 2, 2] = ((fifth - 2 * skew * fourth) / variance + 4 * third + skew**3) / second
    nodes, vectors = np.linalg.eigh(jacobi)
    return mean[..., np.newaxis] + nodes, vectors[..., 0, :] ** 2


def mean_log_likelihood(model: Cells, truth: Cells) -> float:
    """Return <ln L> of one cell of every slice, for data drawn from `truth`, up to a constant.

    Notes
    -----
    ln L = sum of N_i (ln m_i - s_i^2 / 2) + G(T), where T = sum of N_i s_i and
    G(T) = ln of the integral of exp(T x - x^2 / 2 - sum of the Poisson means at x) dx.
    So only T's distribution is needed, and at each true x its cumulants are known.
    """
    spread, true_spread = log_spread(model), log_spread(truth)
    true_x, weight = _DENSITY_RULE
    true_rates = _rates(truth.counts, true_spread, true_x)
    powers = np.maximum(spread, 1e-6)[..., np.newaxis] ** np.arange(1, 6)
    statistic, share = _three_point_rule(true_rates @ powers)

    # One cell's counts pin x down to about this width, which the sum over x must resolve.
    width = 1 / np.sqrt(1 + np.max(true_rates[:, -3, np.newaxis] @ true_spread[..., None] ** 2))
    x, step = np.linspace(-_REACH, _REACH, min(int(2 * _REACH / width), _MOST_NODES), retstep=True)
    baseline = -(x**2) / 2 - _rates(model.counts, spread, x).sum(axis=-1)
    exponent = statistic[..., np.newaxis] * x + baseline[:, np.newaxis, np.newaxis]
    peak = exponent.max(axis=-1, keepdims=True)
    g = peak[..., 0] + np.log(step * np.exp(np.maximum(exponent - peak, -50)).sum(axis=-1))
    linear = truth.counts * (np.log(model.counts) - spread**2 / 2)
    return float(linear.sum() + np.vecdot(g, share).sum(axis=0) @ weight / weight.sum())


def fit_without_assembly_bias(model: CountsModel, fisher: FloatArray) -> DirectFit:
    """Fit the model with r = 0, whose Fisher matrix is given, to cells with the survey's r."""
    names, prior, truth = model.free, model.prior_matrix(model.free), model.cells(model.truth)
    start, bounds = np.array([model.truth[name] for name in names]), model.bounds(names)

    def cost(point: FloatArray) -> float:
        cells = model.cells({**model.truth, **dict(zip(names, point, strict=True)), "r": 0.0})
        pull = (point - start) @ prior @ (point - start) / 2
        return pull - model.survey.cells * mean_log_likelihood(cells, truth)

    if model.survey.r == 0:
        return DirectFit(0 * start, converged=True, at_bound=False)
    steps, covariance = model.steps(names) / 10, inverse_of(fisher)
    point, converged = minimise(
        partial(np.apply_along_axis, cost, 1), start, covariance, steps, bounds, tolerance=1e-5
    )
    stopped = set(np.array(names)[np.abs(point - bounds).min(axis=0) < 1e-8])
    variance = model.survey.variance
    return DirectFit(point - start, converged and stopped <= {variance}, variance in stopped)
