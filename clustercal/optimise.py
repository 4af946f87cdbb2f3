"""Best fits and their Gaussian errors: derivatives, the one optimiser, and Fisher matrices.

Every function that is passed in takes many points at once, indexed [point, parameter].
Means are indexed [..., datum] and covariances [..., datum, datum]; leading axes are independent
blocks, which are summed. A derivative has one more axis in front, for the parameter.
"""

from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import numpy as np
import scipy  # loads scipy.optimize, which is slow to import, on first use
from numpy.typing import ArrayLike

from clustercal.arrays import FloatArray, inverse_of

OfPoints = Callable[[FloatArray], FloatArray]
Bounds = tuple[FloatArray | float, FloatArray | float]
UNBOUNDED = (-np.inf, np.inf)

_MOST_STEPS = 300  # of one search
_RULED_OUT = 1e30  # stands for an infinite cost, which SLSQP cannot take
# SLSQP's codes for success, and for a search that the cost's own noise has ended.
_FINISHED = (0, 8)


class Minimum(NamedTuple):
    """The lowest point that was found, and whether the search ended there of its own accord."""

    point: FloatArray
    converged: bool


def slopes(
    function: OfPoints, point: FloatArray, steps: ArrayLike, bounds: Bounds = UNBOUNDED
) -> FloatArray:
    """Return central differences, indexed [parameter, ...], that stay within the bounds."""
    moves = np.diag(np.broadcast_to(steps, point.shape))
    above, below = np.minimum(point + moves, bounds[1]), np.maximum(point - moves, bounds[0])
    high, low = np.split(function(np.concatenate([above, below])), 2)
    return ((high - low).T / np.diag(above - below)).T


def minimise(
    cost: OfPoints,
    start: FloatArray,
    covariance: FloatArray,
    steps: ArrayLike,
    bounds: Bounds = UNBOUNDED,
    tolerance: float = 1e-9,
) -> Minimum:
    """Minimise -ln(probability), until a step gains less than `tolerance`.

    The search runs in coordinates in which `covariance`, a guess at the errors, is the unit matrix.
    Its first step is then Newton's, however degenerate the parameters. `steps` go to `slopes`.
    """
    root = np.linalg.cholesky(covariance)
    room: FloatArray = np.concatenate([start - bounds[0], bounds[1] - start])
    walls, room = np.vstack([root, -root])[np.isfinite(room)], room[np.isfinite(room)]
    walls, room = walls / (size := np.linalg.norm(walls, axis=1))[:, np.newaxis], room / size

    def point(x: FloatArray) -> FloatArray:
        return np.clip(start + root @ x, *bounds)

    # A trial step may overshoot until the cost overflows, which only rules that step out.
    @np.errstate(over="ignore", invalid="ignore")
    def trial(x: FloatArray) -> float:
        return np.fmin(cost(point(x)[np.newaxis])[0], _RULED_OUT)

    found = scipy.optimize.minimize(
        trial,
        np.zeros(len(start)),
        jac=lambda x: slopes(cost, point(x), steps, bounds) @ root,
        method="SLSQP",
        constraints={"type": "ineq", "fun": lambda x: room + walls @ x, "jac": lambda _: walls},
        options={"ftol": tolerance, "maxiter": _MOST_STEPS},
    )
    return Minimum(point(found.x), found.status in _FINISHED and found.fun < _RULED_OUT)


def least_squares(
    residuals: OfPoints, start: FloatArray, steps: ArrayLike, bounds: Bounds = UNBOUNDED
) -> tuple[Minimum, FloatArray]:
    """Fit residuals that are unit normals. Return the minimum, and the covariance about it."""

    def covariance(point: FloatArray) -> FloatArray:
        jacobian = slopes(residuals, point, steps, bounds)
        return inverse_of(jacobian @ jacobian.T)

    def cost(points: FloatArray) -> FloatArray:
        return np.sum(residuals(points) ** 2, axis=-1) / 2

    found = minimise(cost, start, covariance(start), steps, bounds, tolerance=1e-6)
    return found, covariance(found.point)


def contract(left: FloatArray, right: FloatArray) -> FloatArray:
    """Sum the product over all axes but the first of each."""
    return left.reshape(len(left), -1) @ right.reshape(len(right), -1).T


def information_in_mean(d_mean: FloatArray, inverse_covariance: FloatArray) -> FloatArray:
    """Return the Fisher matrix of Gaussian data whose covariance is fixed."""
    return contract(d_mean, np.vecdot(inverse_covariance, d_mean[..., np.newaxis, :]))


def fisher_matrix(
    d_mean: FloatArray,
    covariance: FloatArray,
    d_covariance: FloatArray,
    true_covariance: FloatArray | None = None,
) -> FloatArray:
    """Return the Fisher matrix, or the modified one if the data have another covariance.

    Notes
    -----
    Wu, Rozo & Wechsler (2008): Eqs. A5 and A6 given the derivatives of the whole covariance;
    Eqs. 12 and 19, for counts, given those of the sample covariance alone.
    """
    inverse = inverse_of(covariance)
    left = inverse @ d_covariance
    right = left if true_covariance is None else left @ inverse @ true_covariance
    matrix = information_in_mean(d_mean, inverse) + contract(left, right.mT) / 2
    return (matrix + matrix.T) / 2


def curvature(
    log_likelihood: OfPoints, point: FloatArray, steps: FloatArray, bounds: Bounds
) -> FloatArray:
    """Return minus the second derivatives of ln L, with no information where it curves upwards.

    It is infinite or NaN if ln L rules out a point within a step.
    """
    centre, moves = np.clip(point, bounds[0] + steps, bounds[1] - steps), np.diag(steps)
    middle = log_likelihood(centre[np.newaxis])

    def bend(along: FloatArray) -> FloatArray:
        points = np.clip(np.vstack([centre + along, centre - along]), *bounds)
        return (middle - log_likelihood(points)).reshape(2, -1)

    falls = bend(moves)
    matrix = np.diag(own := falls.sum(axis=0))
    # Most such likelihoods read few of the parameters, and the others need no cross terms.
    if pairs := list(combinations(np.flatnonzero(falls.any(axis=0)), 2)):
        i, j = np.transpose(pairs)
        matrix[i, j] = matrix[j, i] = (bend(moves[i] + moves[j]).sum(axis=0) - own[i] - own[j]) / 2
    if not np.isfinite(matrix).all():
        return matrix
    strengths, directions = np.linalg.eigh(matrix)
    return (directions * np.maximum(strengths, 0)) @ directions.T / np.outer(steps, steps)


def marginal_errors(fisher: FloatArray) -> FloatArray:
    """Return each parameter's error with all the others free."""
    return np.sqrt(np.diag(inverse_of(fisher)))


def derived_errors(d_derived: FloatArray, covariance: FloatArray) -> FloatArray:
    """Return the errors of quantities whose derivatives are indexed [parameter, quantity]."""
    return np.sqrt(np.diag(d_derived.T @ covariance @ d_derived))
