"""Fisher matrices: of Gaussian data, and of a likelihood that gives only its value.

Means are indexed [..., datum] and covariances [..., datum, datum]; leading axes are independent
blocks, which are summed. A derivative has one more axis in front, for the parameter.
"""

from itertools import combinations

import numpy as np

from clustercal.arrays import FloatArray, inverse_of
from clustercal.optimise import Bounds, OfPoints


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
