"""Published fits for the abundance of halos."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from clustercal.arrays import FloatArray
from clustercal.halos.bias import tinker10_bias
from clustercal.halos.variance import (
    COLLAPSE_THRESHOLD,
    OVERDENSITY,
)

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
