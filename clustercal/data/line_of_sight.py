"""Correlations in bins of transverse and line-of-sight separation, xi(R, pi)."""

from dataclasses import dataclass

import numpy as np
from scipy.special import hyp2f1

from clustercal.arrays import FloatArray, IntArray

# Redshifts become distances in this flat cosmology, of matter and a cosmological constant.
FIDUCIAL_OMEGA_M = 0.3089
FIDUCIAL_H0 = 0.6774
_HUBBLE_DISTANCE = 2997.92458 / FIDUCIAL_H0


def fiducial_distance(
    z: FloatArray, omega_m: float = FIDUCIAL_OMEGA_M, h0: float = FIDUCIAL_H0
) -> FloatArray:
    """Return the comoving distance to each redshift in the fiducial cosmology, in Mpc."""

    def horizon(a: FloatArray) -> FloatArray:
        """Integrate da / (a^2 E) from 0, without radiation."""
        series = hyp2f1(1 / 2, 1 / 6, 7 / 6, (1 - 1 / omega_m) * a**3)
        return 2 * np.sqrt(a / omega_m) * series

    span = horizon(np.ones(())) - horizon(1 / (1 + np.asarray(z, np.float64)))
    return _HUBBLE_DISTANCE * (FIDUCIAL_H0 / h0) * span


@dataclass(frozen=True)
class SeparationRows:
    """Rows of xi(R, pi), each for two samples and one bin of separation.

    For points at fiducial distances chi_1 and chi_2, pi is |chi_1 - chi_2|, and R is the chord
    between their directions times sqrt(chi_1 chi_2). Both are comoving Mpc.

    Attributes
    ----------
    first, second
        The samples, counted from 0.
    xi
        The Landy-Szalay estimate.
    pairs
        The weighted number of distinct pairs of clusters.
    random_share
        The fraction of all pairs of the two samples' randoms that lies in the bin.
    shot_variance
        The variance that `xi` would have for unclustered points, with these weights and randoms.
    """

    first: IntArray
    second: IntArray
    r_min: FloatArray
    r_max: FloatArray
    pi_min: FloatArray
    pi_max: FloatArray
    xi: FloatArray
    pairs: FloatArray
    random_share: FloatArray
    shot_variance: FloatArray
