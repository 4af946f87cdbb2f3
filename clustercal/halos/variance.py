"""The variance of the linear density field, sigma(M, z)."""

from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use
from numpy.typing import ArrayLike

from clustercal.arrays import FloatArray
from clustercal.cosmology.universe import Universe

# delta_c: the linear contrast at which a sphere collapses, in an Einstein-de Sitter universe.
COLLAPSE_THRESHOLD = 1.68647
# A halo's mean density over the mean density of matter. It defines M200m.
OVERDENSITY = 200.0

# In ln(M / Msun). Far wider than any real halo, so that all of a wide prior has a finite bias.
LN_MASS_RANGE = (5.0, 70.0)
# The radii of the spheres, in ln(R / Mpc), which span those masses; and the wavenumbers of the
# integral, in 1 / Mpc, in steps that resolve the baryon wiggles.
_LN_RADIUS = np.arange(-9.0, 16.5, 0.1)
_LN_K_STEP = 0.015
_K = np.exp(np.arange(np.log(1e-10), np.log(1e6), _LN_K_STEP))


@dataclass(frozen=True)
class MassVariance:
    """The rms linear density contrast in spheres that hold a given mass. Arguments broadcast."""

    universe: Universe
    ln_sigma: "scipy.interpolate.RectBivariateSpline"

    def sigma(self, ln_mass: ArrayLike, z: ArrayLike) -> FloatArray:
        """Return sigma(M, z)."""
        self.universe.require(z)
        return np.exp(self.ln_sigma.ev(z, ln_mass))

    def slope(self, ln_mass: ArrayLike, z: ArrayLike) -> FloatArray:
        """Return d ln sigma / d ln M."""
        self.universe.require(z)
        return self.ln_sigma.ev(z, ln_mass, dy=1)


@cache
def _squared_top_hat() -> FloatArray:
    """Return W^2(kR), indexed [k, R]."""
    x = np.outer(_K, np.exp(_LN_RADIUS))
    # Where the k grid cannot resolve the oscillations, use their mean; near 0, the series.
    squared = np.where(x < 1, 1 - x * x / 5, 4.5 / np.square(x * x))
    resolved = (x > 0.01) & (x < 100)
    x = x[resolved]
    squared[resolved] = (3 * (np.sin(x) / x - np.cos(x)) / x**2) ** 2
    return squared


@lru_cache(maxsize=64)
def mass_variance(universe: Universe) -> MassVariance:
    """Tabulate sigma(M, z).

    Notes
    -----
    sigma^2 = integral of k^3 P(k) W^2(kR) / (2 pi^2) d ln k, with M = 4 pi R^3 rho / 3. Above
    1e12 Msun, the spectrum's power-law tail beyond k = 10 / Mpc moves sigma by under 1e-4.
    """
    z = np.linspace(universe.z_power[0], min(universe.z_power[-1], universe.z[-1]), 24)
    dimensionless = _K**3 * universe.power(_K, z) / (2 * np.pi**2)
    variance = dimensionless @ _squared_top_hat() * _LN_K_STEP
    ln_mass = np.log(4 * np.pi / 3 * universe.mean_density) + 3 * _LN_RADIUS
    spline = scipy.interpolate.RectBivariateSpline(z, ln_mass, np.log(variance) / 2)
    return MassVariance(universe, spline)


def sigma_8(universe: Universe) -> float:
    """Return today's rms linear contrast of the traced matter in spheres of 8 Mpc/h."""
    mass = 4 * np.pi / 3 * universe.mean_density * (8 / universe.h0) ** 3
    return float(mass_variance(universe).sigma(np.log(mass), 0.0))


def log_collapse_mass(
    ln_mass: FloatArray, sigma: FloatArray, growth: ArrayLike = 1.0
) -> FloatArray:
    """Return ln M*, at which `growth` times the tabulated sigma(M) is the collapse threshold."""
    return np.interp(np.log(np.divide(growth, COLLAPSE_THRESHOLD)), -np.log(sigma), ln_mass)
