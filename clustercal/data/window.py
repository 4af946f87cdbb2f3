"""A smooth redshift window from a sample's noisy redshifts."""

import numpy as np
from numpy.polynomial import Polynomial, legendre
from scipy.special import log_softmax

from clustercal.arrays import FloatArray
from clustercal.data.contents import Window

N_TOP_HATS = 32
HIGHEST_ORDER = 10
CLUSTERS_PER_ORDER = 20
CLUSTERS_FOR_A_TILT = 300
# Narrower towards the largest errors, which are the most spread out.
ERROR_QUANTILES = np.array([0.0, 0.25, 0.55, 0.8, 0.95, 1.0])


def occupied_range(z: FloatArray, z_range: tuple[float, float]) -> tuple[float, float]:
    """Return `z_range`, less any end that the catalogue plainly does not reach."""
    if len(z) < CLUSTERS_PER_ORDER or np.ptp(z) == 0:
        return z_range
    ordered = np.sort(z)
    # Gaps between the outermost clusters set the scale of a gap that chance could leave.
    low_gap, high_gap = (ordered[10] - ordered[0]) / 10, (ordered[-1] - ordered[-11]) / 10
    low, high = z_range
    if ordered[0] - low > 30 * low_gap:
        low = float(ordered[0] - low_gap)
    if high - ordered[-1] > 30 * high_gap:
        high = float(ordered[-1] + high_gap)
    return low, high


def make_window(
    z: FloatArray,
    z_err: FloatArray,
    z_range: tuple[float, float],
    weight: FloatArray | None = None,
    *,
    shape: FloatArray | None = None,
) -> Window:
    """Return the smooth window of clusters with observed redshifts `z` and errors `z_err`.

    `shape` is the first guess at the share of each top-hat, as `smooth_shares` gives for the whole
    slice. A small sample keeps it unless its redshifts plainly say otherwise.

    Notes
    -----
    w goes as the integral of W^2, which noise in W would inflate. So the density is fitted, and
    the errors are a smooth function of z times a few quantile groups.
    """
    weight = np.ones(len(z)) if weight is None else np.asarray(weight, dtype=float)
    edges = np.linspace(*z_range, N_TOP_HATS + 1)
    shares = smooth_shares(z, z_range, weight, shape)
    sigma, group_shares = _error_groups(z, z_err, weight, (edges[:-1] + edges[1:]) / 2)
    return Window(
        z_low=np.tile(edges[:-1], len(sigma)),
        z_high=np.tile(edges[1:], len(sigma)),
        sigma=sigma.ravel(),
        weight=np.outer(group_shares, shares).ravel(),
    )


def smooth_shares(
    z: FloatArray, z_range: tuple[float, float], weight: FloatArray, shape: FloatArray | None = None
) -> FloatArray:
    """Return the smoothed share of the clusters in each of equal top-hats across `z_range`.

    Notes
    -----
    The density is `shape` (by default z^2) times the exponential of a polynomial, fitted by
    maximum likelihood, with its order chosen by the Bayesian information criterion. Each order
    adds 1/N to the integral of W^2, but a missed tilt changes it at first order, so all but the
    smallest samples get a tilt.
    """
    edges = np.linspace(*z_range, N_TOP_HATS + 1)
    observed = np.histogram(z, edges, weights=weight)[0] / weight.sum()
    log_shape = np.log(np.diff(edges**3) if shape is None else np.maximum(shape, 1e-300))
    n = weight.sum() ** 2 / np.sum(weight**2)
    highest = min(HIGHEST_ORDER, int(n / CLUSTERS_PER_ORDER), int(np.sum(observed > 0)) // 2)
    lowest = min(int(n >= CLUSTERS_FOR_A_TILT), highest)
    fits = {k: _log_shares(observed, log_shape, k) for k in range(lowest, highest + 1)}
    best = min(fits, key=lambda order: order * np.log(n) - 2 * n * observed @ fits[order])
    return np.exp(fits[best])


def _log_shares(observed: FloatArray, log_shape: FloatArray, order: int) -> FloatArray:
    """Maximise the multinomial likelihood, which is concave, by damped Newton steps."""
    basis = legendre.legvander(np.linspace(-1, 1, len(observed)), order)[:, 1:]
    fit = log_softmax(log_shape)
    for _ in range(50 if order else 0):
        centred = basis - np.exp(fit) @ basis
        curvature = centred.T @ (np.exp(fit)[:, np.newaxis] * centred)
        step = basis @ np.linalg.solve(curvature + 1e-10 * np.eye(order), observed @ centred)
        trials = log_softmax(fit + np.outer(0.5 ** np.arange(20), step), axis=1)
        better = trials[np.argmax(trials @ observed)]
        if observed @ (better - fit) < 1e-14:
            break
        fit = better
    return fit


def _error_groups(
    z: FloatArray, z_err: FloatArray, weight: FloatArray, z_grid: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the photo-z error of each quantile group at each `z_grid`, and the groups' shares."""
    photometric = z_err > 0
    if not photometric.any():
        return np.zeros((1, len(z_grid))), np.ones(1)
    known = z[photometric]
    degree = min(3, len(np.unique(known)) // CLUSTERS_PER_ORDER)
    trend = Polynomial.fit(
        known, np.log(z_err[photometric]), degree, domain=[known.min(), known.max() + 1e-6]
    )

    def typical(at: FloatArray) -> FloatArray:
        return np.exp(trend(np.clip(at, known.min(), known.max())))

    ratio = z_err / typical(z)
    quantiles = ERROR_QUANTILES if np.ptp(ratio) > 0.02 else np.array([0.0, 1.0])
    order = np.argsort(ratio)
    share = weight[order] / weight.sum()
    below = np.interp(
        quantiles, np.append(0, np.cumsum(share)), np.append(0, np.cumsum(share * ratio[order]))
    )
    return np.outer(np.diff(below) / np.diff(quantiles), typical(z_grid)), np.diff(quantiles)
