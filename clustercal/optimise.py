"""The one optimiser, and the derivatives that it and the Fisher matrices use.

Every function that is passed in takes many points at once, indexed [point, parameter].
"""

from collections.abc import Callable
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
