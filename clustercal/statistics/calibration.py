"""Calibrate an analytic covariance on the survey itself, for any statistic of pairs.

A Gaussian covariance needs the tracers' biases, and lacks what is not Gaussian. So each statistic

1. fits smooth biases to its own rows, under the loose prior `LN_BIAS_TREND`;
2. works out its analytic covariance for those, in the `default_universe`;
3. adds any further scatter that the jackknife patches show: in the level of the noise
   (`noise_level`), and in the model's amplitudes (`excess_modes`).

Nothing is ever lowered. Only a few numbers come from the patches, since a whole jackknife matrix
is too noisy to invert.
"""

from collections.abc import Callable, Sequence

import numpy as np
import scipy  # loads scipy.linalg, which is slow to import, on first use

from clustercal.arrays import FloatArray
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.universe import Cosmology, Universe
from clustercal.counting.points import Points, unit_vectors
from clustercal.data import Patches, Sample
from clustercal.data.samples import Tracer
from clustercal.judgements import NOISE_LEVEL_WIDTH
from clustercal.statistics.projection import redshift_range

OfRows = Callable[[FloatArray], FloatArray]
Scatter = Callable[[FloatArray], FloatArray | float]

# The prior on ln(bias): its mean, its slopes with ln(richness) and ln(1 + z), and their widths.
# They span all cluster samples, from groups to SZ surveys.
LN_BIAS_TREND = np.array([1.1, 0.4, 1.0])
LN_BIAS_TREND_WIDTH = np.array([0.7, 0.15, 1.5])
_OWN_WIDTH = 0.05  # in ln(bias): how far one sample may depart from that trend
GALAXY_LN_BIAS = 0.5  # The centre of the same prior for galaxies, whose bias is near 1.6.


def excess_modes(
    shapes: Sequence[FloatArray],
    fitted: OfRows,
    covariance: FloatArray,
    scatter: Scatter,
    weighting: FloatArray | None = None,
) -> FloatArray:
    """Return modes [row, mode] for any scatter in the slices' amplitudes that `covariance` lacks.

    The sum of their outer products is to be added to it.

    Parameters
    ----------
    shapes
        For each slice, the model's parts whose amplitudes may scatter, indexed [part, row].
    fitted
        Turns rows, on the last axis, into those of the `covariance`.
    scatter
        Given weights [slice, fitted row, part], gives the covariance [part, part] that the patches
        show for those sums of the rows, added up over the slices.
    weighting
        The covariance that a fit is weighted by, if that has terms which no patch can show.

    Notes
    -----
    Fields that are far from Gaussian mostly move all the rows of a slice together. The jackknife
    of a long vector is noisy, but that of one amplitude per slice is not. The amplitude A is the
    factor on the model m that fits the rows d best, A = m C^-1 d / (m C^-1 m). If the patches show
    r times the variance that C predicts for it, on average over the slices, each slice gains
    (r - 1) Var(A) m m^T. That lies along the model itself, so it widens a fit's errors without
    pulling on it.

    With galaxies a slice has three amplitudes, for none, one and two galaxies in a pair. r is then
    a matrix, and the same is done along each of its axes, so their ratios are held too.
    """
    factor = scipy.linalg.cho_factor(covariance if weighting is None else weighting)
    by_size: dict[int, list[tuple[FloatArray, FloatArray]]] = {}
    for parts in shapes:
        weights = scipy.linalg.cho_solve(factor, fitted(parts).T)
        weights = weights @ np.linalg.inv(fitted(parts) @ weights)
        # In units of the predicted errors of the amplitudes, so that the scatter is r itself.
        root = np.linalg.cholesky(weights.T @ covariance @ weights)
        scaled = parts.T @ root, np.linalg.solve(root, weights.T).T
        by_size.setdefault(len(parts), []).append(scaled)
    modes = []
    for alike in by_size.values():
        own, weights = map(np.array, zip(*alike, strict=True))
        ratio, axes = np.linalg.eigh(np.atleast_2d(scatter(weights)) / len(alike))
        modes += list(own @ axes * np.sqrt(np.maximum(ratio - 1, 0)))
    return np.hstack(modes)


def default_universe(samples: Sequence[Tracer]) -> Universe:
    """Return the default cosmology's tables, to a round redshift so that runs can share them."""
    z_max = float(np.ceil(2 * redshift_range([each.window for each in samples])[1] + 0.04) / 2)
    return stored_universe(Cosmology(), z_max)


def smooth_bias_prior(samples: Sequence[Sample]) -> tuple[FloatArray, FloatArray]:
    """Return the mean of ln(amplitude) for each sample, and the matrix that whitens it."""
    trends = np.array(
        [[s.nodes.weight @ np.log(x) for x in (s.nodes.richness, 1 + s.nodes.z)] for s in samples]
    )
    design = np.column_stack([np.ones(len(samples)), trends - trends.mean(axis=0)])
    spread = (design * LN_BIAS_TREND_WIDTH**2) @ design.T + _OWN_WIDTH**2 * np.eye(len(samples))
    return design @ LN_BIAS_TREND, np.linalg.inv(np.linalg.cholesky(spread))


def noise_level(whitened: FloatArray, patches: Patches, reach: float, area: float) -> float:
    """Return the factor, at least 1, by which the patches show more noise than a covariance.

    Parameters
    ----------
    whitened
        [row, patch]. What each patch adds to each row, whitened by that covariance.
    reach, area
        The angle within which patches are neighbours, and the survey's area in steradians.

    Notes
    -----
    Triples of clusters add to the noise of every row, by an amount that depends on the sample's
    three-point function. The patches give the chi2 per row that the noise alone would have, 1 + e.
    It is one number for all rows, so it moves no best fit. Its own variance is V = 2 / (rows x
    independent regions), so a prior of width s draws it towards 1: the factor is
    1 + e s^2 / (s^2 + V).
    """
    excess = spatial_variance(whitened, patches, reach) / len(whitened) - 1
    variance = 2 * np.pi * reach**2 / area / len(whitened)
    return 1 + max(excess, 0) * NOISE_LEVEL_WIDTH**2 / (NOISE_LEVEL_WIDTH**2 + variance)


def spatial_variance(influence: FloatArray, patches: Patches, reach: float) -> float:
    """Return the summed variance of some estimates, from their `influence` [estimate, patch].

    Notes
    -----
    A jackknife takes the patches as independent, and so misses the structures that span several.
    This adds the products of patches within `reach` (Conley 1999, J. Econometrics 92, 1), and
    allows for the mean that was taken off. A noisy estimate V of a variance is more often low than
    high: given V, the expected variance is V + Var(V) / V.
    """
    xyz = unit_vectors(Points(patches.ra, patches.dec, np.ones(len(patches.ra)))).T
    tree = scipy.spatial.KDTree(xyz)
    i, j = tree.query_pairs(2 * np.sin(reach / 2), output_type="ndarray").T
    free = 1 - (len(xyz) + 2 * len(i)) / len(xyz) ** 2

    def products(values: FloatArray) -> FloatArray:
        """Return each patch's value times the sum over itself and its neighbours."""
        around = np.bincount(i, values[j], len(xyz)) + np.bincount(j, values[i], len(xyz))
        return values * (values + around) / free

    shares = np.sum([products(each) for each in influence], axis=0)
    variance, noise = shares.sum(), abs(products(shares - shares.mean()).sum())
    return float(variance + min(noise / variance, variance)) if variance > 0 else 0.0
