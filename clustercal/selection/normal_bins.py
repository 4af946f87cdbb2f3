"""The chance that a normal variable falls in each bin, compiled for batches of points."""

import math
from functools import partial

import numpy as np
from numpy.polynomial.hermite_e import hermevander
from scipy.special import ndtr

from clustercal.arrays import FloatArray
from clustercal.compiled import compiled

# Beyond these deviates the chance of a greater one is 1, or 0, in double precision.
_FIRST, _LAST = -8.5, 38.5
# Between the nodes of the table, in standard deviations. Six Taylor terms then give 1e-8.
_STEP = 1 / 32


def _taylor_series() -> FloatArray:
    """Return the upper tail's first six coefficients about each node, in powers of steps."""
    x = np.arange(_FIRST, _LAST + _STEP, _STEP)
    density = np.exp(-(x**2) / 2) / np.sqrt(2 * np.pi)
    factors = [(-_STEP) ** order / math.factorial(order) for order in range(1, 6)]
    return np.c_[ndtr(-x), density[:, np.newaxis] * hermevander(x, 4) * factors]


_SERIES = _taylor_series()


@partial(compiled, fastmath={"contract"})  # fuses each product with its sum
def _fill_tails(
    edges: FloatArray, mean: FloatArray, scale: FloatArray, series: FloatArray, out: FloatArray
) -> None:
    """Set out[edge, node] to the chance above that edge, less the chance above the next."""
    last = len(series) - 1.0
    for edge in range(len(edges)):
        places = out[edge]
        if edges[edge] == np.inf:
            break
        for node in range(len(places)):
            place = (edges[edge] - mean[node]) * scale[node] - _FIRST / _STEP
            places[node] = 0.0 if place < 0 else last if place > last else place
        for node in range(len(places)):
            nearest = np.uint32(places[node] + 0.5 if places[node] >= 0 else 0.0)
            x, c = places[node] - nearest, series[nearest]
            places[node] = c[0] + x * (c[1] + x * (c[2] + x * (c[3] + x * (c[4] + x * c[5]))))
        if edge:
            for node in range(len(places)):
                out[edge - 1, node] -= places[node]


def normal_bins(edges: FloatArray, mean: FloatArray, variance: FloatArray) -> FloatArray:
    """Return the chance of each bin [..., bin, node], for `mean` and `variance` [..., node].

    Within eight standard deviations each tail is good to 1e-8 of itself.
    """
    mean, scale = np.broadcast_arrays(mean, 1 / (_STEP * np.sqrt(variance)))
    out = np.empty((len(edges), mean.size))
    _fill_tails(np.array(edges, float), mean.flatten(), scale.flatten(), _SERIES, out)
    return np.moveaxis(out[:-1].reshape(-1, *mean.shape), 0, -2)
