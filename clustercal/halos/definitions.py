"""From M200m to masses within a multiple of the critical density, for NFW halos."""

from typing import NamedTuple

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.cosmology.universe import Cosmology
from clustercal.halos.profiles import duffy08_concentration, nfw_enclosed
from clustercal.halos.variance import OVERDENSITY

CRITICAL_OVERDENSITIES = {"M200c": 200.0, "M500c": 500.0}
# In ln(concentration): how far simulations and cosmologies disagree on the mean, and its scatter.
CONCENTRATION_ERROR, CONCENTRATION_SCATTER = 0.2, 0.35
_X = np.geomspace(300, 0.01, 2000)
_LN_DENSITY = np.log(nfw_enclosed(_X) / _X**3)


class Conversion(NamedTuple):
    """ln(M / M200m), its systematic error, and its scatter between halos."""

    ln_ratio: FloatArray
    error: FloatArray
    scatter: FloatArray


def nfw_log_mass_ratio(concentration: FloatArray, density_ratio: FloatArray) -> FloatArray:
    """Return ln of the share of a halo's mass within which it is `density_ratio` times as dense."""
    whole = nfw_enclosed(concentration)
    x = np.interp(np.log(density_ratio * whole / concentration**3), _LN_DENSITY, _X)
    return np.log(nfw_enclosed(x) / whole)


def convert_mass(
    ln_mass: FloatArray, z: FloatArray, definition: str, cosmology: Cosmology
) -> Conversion:
    """Return the conversion of ln(M200m / Msun) to M200c or M500c, in a flat universe.

    Notes
    -----
    Hu & Kravtsov (2003), Appendix C, with the concentrations of Duffy et al. (2008).
    """
    omega_m, w, wa = cosmology.omega_m, cosmology.w, cosmology.wa
    dark = (1 + z) ** (3 * (w + wa)) * np.exp(-3 * wa * z / (1 + z))
    ratio = CRITICAL_OVERDENSITIES[definition] / OVERDENSITY * (1 + (1 / omega_m - 1) * dark)
    concentration = duffy08_concentration(np.exp(ln_mass) * cosmology.h0, z)
    low, middle, high = (
        nfw_log_mass_ratio(concentration * np.exp(step * CONCENTRATION_ERROR), ratio)
        for step in (-1, 0, 1)
    )
    error = np.abs(high - low) / 2
    return Conversion(middle, error, error * CONCENTRATION_SCATTER / CONCENTRATION_ERROR)
