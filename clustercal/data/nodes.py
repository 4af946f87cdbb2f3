"""Nodes in (richness, z) whose weighted sum stands for the sum over a sample's clusters."""

import math

import numpy as np
from numpy.polynomial import chebyshev

from clustercal.arrays import FloatArray, lagrange_basis
from clustercal.data.contents import Nodes

STEEPEST_RICHNESS_POWER = 1.5
STEEPEST_REDSHIFT_POWER = 10.0


def make_nodes(
    richness: FloatArray,
    z: FloatArray,
    z_range: tuple[float, float],
    weight: FloatArray | None = None,
    delta: FloatArray | None = None,
) -> Nodes:
    """Return the quadrature rule for the weighted mean over these clusters.

    Samples given the same `z_range`, which must hold every `z`, share their redshift nodes.

    Notes
    -----
    A function is interpolated on a Chebyshev grid in (ln richness, ln(1 + z)), so the weight of a
    node is the clusters' mean of its Lagrange polynomial. The grid is as fine as it takes to
    give the mean of richness^1.5 (1 + z)^10, or of any shallower power law, to 1e-4.
    """
    share = np.ones(len(z)) if weight is None else np.asarray(weight, dtype=float)
    share = share / share.sum()
    x, y = np.log(richness, dtype=float), np.log1p(z, dtype=float)
    x_nodes, x_basis = _lagrange(x, x.min(), x.max(), STEEPEST_RICHNESS_POWER, 5e-5)
    y_low, y_high = np.log1p(z_range)
    y_nodes, y_basis = _lagrange(y, y_low, y_high, STEEPEST_REDSHIFT_POWER, 1e-4)

    def spread(values: FloatArray) -> FloatArray:
        return (x_basis.T @ (values[:, np.newaxis] * y_basis)).ravel()

    return Nodes(
        richness=np.repeat(np.exp(x_nodes), len(y_nodes)),
        z=np.tile(np.expm1(y_nodes), len(x_nodes)),
        weight=spread(share),
        delta=spread(share * (0.0 if delta is None else delta)),
    )


def richness_limits(nodes: Nodes) -> tuple[float, float]:
    """Return the least and greatest richness of the clusters that `nodes` stand for."""
    x = np.log(np.unique(nodes.richness))
    half = np.ptp(x) / 2 / np.cos(np.pi / (2 * len(x)))
    return float(np.exp(x.mean() - half)), float(np.exp(x.mean() + half))


def _lagrange(
    x: FloatArray, low: float, high: float, power: float, tolerance: float
) -> tuple[FloatArray, FloatArray]:
    """Return Chebyshev nodes on [low, high], and each one's Lagrange polynomial at each `x`."""
    middle, half = (low + high) / 2, (high - low) / 2
    reach = power * half
    n = 1
    # The greatest relative error of interpolating exp(power x) through n nodes.
    while 2 * (reach / 2) ** n / math.factorial(n) * math.exp(reach) > tolerance:
        n += 1
    unit_nodes = chebyshev.chebpts1(n)
    return middle + half * unit_nodes, lagrange_basis(unit_nodes, (x - middle) / (half or 1.0))
