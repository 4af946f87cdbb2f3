"""The abundance of halos: published fits, and tables of it in redshift and mass."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use
from numpy.polynomial import polynomial
from numpy.typing import ArrayLike

from clustercal.arrays import FloatArray
from clustercal.cosmology.universe import Universe
from clustercal.halos.bias import tinker10_bias
from clustercal.halos.variance import COLLAPSE_THRESHOLD, OVERDENSITY, mass_variance

Multiplicity = Callable[[FloatArray, ArrayLike], FloatArray]


def jenkins01_multiplicity(sigma: FloatArray, z: ArrayLike) -> FloatArray:
    """Multiplicity f(sigma) of friends-of-friends halos (linking length 0.2), the same at every z.

    Notes
    -----
    Jenkins et al. (2001), Eq. 9. Good to 20% for -1.2 < ln(1 / sigma) < 1.05.
    """
    return 0.315 * np.exp(-(np.abs(0.61 - np.log(sigma)) ** 3.8))


def tinker08_multiplicity(sigma: FloatArray, z: ArrayLike) -> FloatArray:
    """Multiplicity f(sigma) of halos of mass M200m.

    Notes
    -----
    Tinker et al. (2008), Eqs. 3 and 5-8. Good to 5% for 1e11 < M h / Msun < 1e15 at z = 0, and
    calibrated to z = 2.5.
    """
    expansion = 1 + np.asarray(z)
    alpha = 10 ** -((0.75 / np.log10(OVERDENSITY / 75)) ** 1.2)
    amplitude = 0.186 * expansion**-0.14
    a = 1.47 * expansion**-0.06
    b = 2.57 * expansion**-alpha
    return amplitude * ((sigma / b) ** -a + 1) * np.exp(-1.19 / sigma**2)


def tinker10_shape(nu: FloatArray, z: ArrayLike) -> FloatArray:
    """Return nu f(nu) / alpha of Tinker et al. (2010), Eqs. 8-12 and Table 4, held beyond z = 3."""
    expansion = 1 + np.minimum(z, 3.0)
    beta, gamma = 0.589 * expansion**0.2, 0.864 * expansion**-0.01
    phi, eta = -0.729 * expansion**-0.08, -0.243 * expansion**0.27
    return (1 + (beta * nu) ** (-2 * phi)) * nu ** (1 + 2 * eta) * np.exp(-gamma * nu**2 / 2)


@cache
def _tinker10_amplitudes() -> tuple[FloatArray, FloatArray]:
    # The integrand falls only as nu^0.3 towards small peaks.
    z, ln_nu = np.linspace(0, 3, 151), np.arange(-50, 3, 0.2)
    nu = np.exp(ln_nu)
    integrand = tinker10_bias(COLLAPSE_THRESHOLD / nu) * tinker10_shape(nu, z[:, np.newaxis])
    return z, 1 / (0.2 * integrand.sum(axis=1))


def tinker10_multiplicity(sigma: FloatArray, z: ArrayLike) -> FloatArray:
    """Multiplicity f(sigma) of halos of mass M200m.

    Notes
    -----
    Tinker et al. (2010), Eq. 8. At every redshift the amplitude makes matter unbiased with respect
    to itself (their Eq. 7), as with CCL's ``norm_all_z``.
    """
    amplitude = np.interp(np.asarray(z, float), *_tinker10_amplitudes())
    return amplitude * tinker10_shape(COLLAPSE_THRESHOLD / sigma, z)


def mass_function(
    multiplicity: FloatArray, ln_mass: ArrayLike, slope: FloatArray, mean_density: ArrayLike
) -> FloatArray:
    """Return dn / d ln M per comoving Mpc^3, where `slope` is d ln sigma / d ln M.

    Notes
    -----
    Tinker et al. (2008), Eq. 2.
    """
    return multiplicity * slope * np.divide(mean_density, -np.exp(ln_mass))


MASS_FUNCTIONS: dict[str, Multiplicity] = {
    "jenkins01": jenkins01_multiplicity,
    "tinker08": tinker08_multiplicity,
    "tinker10": tinker10_multiplicity,
}


@dataclass(frozen=True, eq=False)
class HaloTable:
    """What the counts need of a cosmology, on nodes in z and an even grid in ln(M / Msun).

    `sigma` and its `slope` d ln sigma / d ln M are indexed [z, mass]. `volume` is
    dV / dz per steradian. In a batch of cosmologies each has a first axis of points, and the two
    constants are columns.
    """

    z: FloatArray
    ln_mass: FloatArray
    sigma: FloatArray
    slope: FloatArray
    volume: FloatArray
    mean_density: float | FloatArray
    h0: float | FloatArray


def mass_nodes(low: float = 2e12, high: float = 1e16, step: float = 0.15) -> FloatArray:
    """Return an even grid in ln M. The default range serves richness above 10.

    The sums are good to 1e-3 while the scatter in ln M at fixed observable exceeds 0.6 `step`.
    """
    return np.arange(np.log(low), np.log(high) + step, step)


def halo_table(universe: Universe, z: FloatArray, ln_mass: FloatArray) -> HaloTable:
    """Tabulate a universe on the nodes."""
    variance = mass_variance(universe)
    return HaloTable(
        z=z,
        ln_mass=ln_mass,
        sigma=variance.sigma(ln_mass, z[:, np.newaxis]),
        slope=variance.slope(ln_mass, z[:, np.newaxis]),
        volume=universe.distance(z) ** 2 * universe.distance_slope(z),
        mean_density=universe.mean_density,
        h0=universe.h0,
    )


def halo_counts(table: HaloTable, multiplicity: Multiplicity) -> FloatArray:
    """Return the halos that each mass node stands for, per steradian and unit z: [z, mass]."""
    f = multiplicity(table.sigma, table.z[:, np.newaxis])
    mass_in_shell = (table.ln_mass[1] - table.ln_mass[0]) * table.volume * table.mean_density
    return mass_function(f, table.ln_mass, table.slope, mass_in_shell[..., np.newaxis])


def table_at(table: HaloTable, z: FloatArray) -> HaloTable:
    """Move a table to other redshifts and to finer masses, for means at fixed richness.

    A cubic in ln(1 + z) carries sigma(M) far beyond the nodes. The volume is set to 1.
    """
    ln_mass = np.linspace(table.ln_mass[0], table.ln_mass[-1], 3 * len(table.ln_mass) - 2)

    def moved(values: FloatArray) -> FloatArray:
        at_z = polynomial.polyval(np.log1p(z), polynomial.polyfit(np.log1p(table.z), values, 3))
        return scipy.interpolate.CubicSpline(table.ln_mass, at_z)(ln_mass).T

    sigma, slope = np.exp(moved(np.log(table.sigma))), moved(table.slope)
    return replace(table, z=z, ln_mass=ln_mass, sigma=sigma, slope=slope, volume=np.ones(len(z)))
