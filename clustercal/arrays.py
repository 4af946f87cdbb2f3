"""Array types, the angular units used at the package's edges, and small steps on arrays."""

import numpy as np
import scipy  # loads scipy.special on first use
from numpy.polynomial.chebyshev import chebvander
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]
Arrays = dict[str, FloatArray]

ARCMIN = np.pi / (180 * 60)  # radians
SQUARE_DEGREE = (np.pi / 180) ** 2  # steradians


def midpoints(edges: FloatArray) -> FloatArray:
    """Return the middle of each bin."""
    return (edges[1:] + edges[:-1]) / 2


def sky_directions(ra: FloatArray, dec: FloatArray) -> FloatArray:
    """Return the unit vectors of positions in radians, with x, y and z on a new last axis."""
    return np.stack([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)], axis=-1)


def row_labels(*columns: FloatArray | IntArray) -> IntArray:
    """Return the place of each row of a table among its distinct rows, in sorted order."""
    return np.unique(np.column_stack(columns), axis=0, return_inverse=True)[1]


def inverse_of(matrix: FloatArray) -> FloatArray:
    """Return the inverse over the last two axes; NumPy's own annotation loses the precision."""
    return np.asarray(np.linalg.inv(matrix), dtype=float)


def lagrange_basis(nodes: FloatArray, x: FloatArray) -> FloatArray:
    """Return each node's Lagrange polynomial at `x`, on a new last axis. Both are of order one."""
    degree = len(nodes) - 1
    return chebvander(x, degree) @ np.linalg.inv(chebvander(nodes, degree))


def is_positive_definite(covariance: FloatArray) -> bool:
    """Say whether a matrix is symmetric and can be inverted as a covariance, whatever its scale."""
    variance = np.diag(covariance)
    if not np.all(variance > 0):
        return False
    correlation = covariance / np.sqrt(np.outer(variance, variance))
    if not np.all(abs(correlation - correlation.T) <= 1e-8):
        return False
    # Much quicker than finding the least eigenvalue.
    correlation[np.diag_indices(len(variance))] -= 1e-12
    return bool(scipy.linalg.lapack.dpotrf(correlation.T, overwrite_a=True, clean=False)[1] == 0)


def hartlap_factor(patches: int, size: int) -> float:
    """Return the factor that unbiases an inverse covariance: Baxter et al. (2016), Eq. 37."""
    return (patches - size - 2) / (patches - 1)


def smoothed_ramp(offset: FloatArray, sigma: FloatArray) -> FloatArray:
    """Return max(offset, 0) smoothed by a Gaussian: the integral of Phi(offset / sigma)."""
    x = offset / sigma
    return sigma * (x * scipy.special.ndtr(x) + np.exp(-(x**2) / 2) / np.sqrt(2 * np.pi))
