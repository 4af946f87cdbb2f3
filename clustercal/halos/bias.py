"""Published fits for the large-scale bias of halos, b(M200m, z). Masses and redshifts broadcast."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln

from clustercal.arrays import FloatArray
from clustercal.cosmology.universe import Universe
from clustercal.halos.profiles import duffy08_concentration, nfw_enclosed
from clustercal.halos.variance import (
    COLLAPSE_THRESHOLD,
    OVERDENSITY,
    mass_variance,
    sigma_8,
)

# A function of the universe, ln(M200m / Msun) and z.
HaloBiasModel = Callable[[Universe, FloatArray, FloatArray], FloatArray]

# M200m in Msun. A wide prior reaches masses far beyond these, at which fits mean nothing.
CLUSTER_MASSES = (1e11, 3e16)
# The step in ln M of a numerical derivative.
_LN_MASS_STEP = 0.02


def sheth01_bias(sigma: FloatArray) -> FloatArray:
    """Large-scale bias from ellipsoidal collapse, for friends-of-friends or virial masses.

    Notes
    -----
    Sheth, Mo & Tormen (2001), Eq. 8, with (a, b, c) = (0.707, 0.5, 0.6). Here x = a nu^2, for the
    peak height nu = 1.686 / sigma.
    """
    a, b, c = 0.707, 0.5, 0.6
    x = a * (COLLAPSE_THRESHOLD / sigma) ** 2
    x_c = x**c
    barrier = x_c / (x_c + b * (1 - c) * (1 - c / 2))
    return 1 + (x + b * x / x_c - barrier / np.sqrt(a)) / COLLAPSE_THRESHOLD


def tinker10_bias(sigma: FloatArray) -> FloatArray:
    """Large-scale bias of halos of mass M200m.

    Notes
    -----
    Tinker et al. (2010), Eq. 6 and Table 2: b = 1 - A nu^a / (nu^a + 1.686^a) + B nu^b + C nu^c,
    for the peak height nu = 1.686 / sigma. Calibrated for nu of about 0.4 to 4 and z < 2.5, with
    6% scatter between simulations.
    """
    nu = COLLAPSE_THRESHOLD / sigma
    y = np.log10(OVERDENSITY)
    cutoff = np.exp(-((4 / y) ** 4))
    big_a, a = 1 + 0.24 * y * cutoff, 0.44 * y - 0.88
    big_b, b = 0.183, 1.5
    big_c, c = 0.019 + 0.107 * y + 0.19 * cutoff, 2.4
    return 1 - big_a * nu**a / (nu**a + COLLAPSE_THRESHOLD**a) + big_b * nu**b + big_c * nu**c


def peak_height(universe: Universe, ln_mass: FloatArray, z: FloatArray) -> FloatArray:
    """Return nu = 1.686 / sigma(M, z)."""
    return COLLAPSE_THRESHOLD / mass_variance(universe).sigma(ln_mass, z)


@dataclass(frozen=True)
class UniversalBias:
    """A `HaloBiasModel` that depends on mass, redshift and cosmology through sigma(M, z) alone."""

    of_sigma: Callable[[FloatArray], FloatArray]

    def __call__(self, universe: Universe, ln_mass: FloatArray, z: FloatArray) -> FloatArray:
        """Return b(M, z)."""
        return self.of_sigma(mass_variance(universe).sigma(ln_mass, z))


def log_virial_mass(universe: Universe, ln_mass: FloatArray, z: FloatArray) -> FloatArray:
    """Convert ln M200m to ln M_vir, for an NFW profile.

    Notes
    -----
    The virial overdensity is that of Bryan & Norman (1998), and the concentration that of Duffy
    et al. (2008).
    """
    omega = universe.matter_fraction(z)
    virial_overdensity = (18 * np.pi**2 + 82 * (omega - 1) - 39 * (omega - 1) ** 2) / omega
    concentration = duffy08_concentration(np.exp(ln_mass) * universe.h0, z)

    # Each pass shrinks the error in the radius by a factor of at least 1.5, and 3 for clusters.
    mass_ratio = np.ones_like(concentration)
    for _ in range(12):
        radius_ratio = np.cbrt(mass_ratio * OVERDENSITY / virial_overdensity)
        mass_ratio = nfw_enclosed(concentration * radius_ratio) / nfw_enclosed(concentration)
    return ln_mass + np.log(mass_ratio)


def _castro23_log_multiplicity(nu: FloatArray, slope: FloatArray, omega: FloatArray) -> FloatArray:
    """Return ln(nu f(nu)), up to a constant, where `slope` is d ln sigma / d ln R.

    Notes
    -----
    Castro et al. (2023), with the parameters for ROCKSTAR halos.
    """
    a = (0.7962 + 0.1449 * (slope + 0.6125) ** 2) * omega**-0.0658
    p = -0.5612 - 0.4743 * (slope + 0.5)
    q = (0.3688 - 0.2804 * (slope + 0.5)) * omega**0.0251
    x = a * nu**2
    norm = q / 2 * np.log(2) + np.logaddexp(gammaln(q / 2), gammaln(q / 2 - p) - p * np.log(2))
    return q / 2 * np.log(x) - x / 2 + np.log1p(x**-p) - norm


def castro24_virial_bias(universe: Universe, ln_mass: FloatArray, z: FloatArray) -> FloatArray:
    """Large-scale bias of halos of a given virial mass.

    Notes
    -----
    Castro et al. (2024): the peak-background split of the mass function of Castro et al. (2023),
    times 1.150 (1 + 0.0929 Omega_m(z)) (1 + 0.256 s + 0.173 s^2) (1 - 0.0372 S_8), where s is
    d ln sigma / d ln R. The derivative with nu is taken along the mass axis, so s changes with it.
    """
    variance, omega = mass_variance(universe), universe.matter_fraction(z)
    threshold = COLLAPSE_THRESHOLD * (1 + 0.012299 * np.log10(omega))

    def log_multiplicity(at: FloatArray) -> FloatArray:
        nu = threshold / variance.sigma(at, z)
        return _castro23_log_multiplicity(nu, 3 * variance.slope(at, z), omega)

    rise = log_multiplicity(ln_mass + _LN_MASS_STEP) - log_multiplicity(ln_mass - _LN_MASS_STEP)
    s = 3 * variance.slope(ln_mass, z)
    ln_sigma_step = 2 * _LN_MASS_STEP * s / 3
    peak_background_split = 1 + rise / ln_sigma_step / threshold
    s_8 = sigma_8(universe) * np.sqrt(universe.omega_traced / 0.3)
    correction = 1.150 * (1 + 0.0929 * omega) * (1 + 0.256 * s + 0.173 * s**2) * (1 - 0.0372 * s_8)
    return peak_background_split * correction


def tinker10_beyond(inside: HaloBiasModel, low: float, high: float) -> HaloBiasModel:
    """Continue a model beyond a range of mass, in Msun, with the shape of Tinker et al. (2010)."""
    tinker = UniversalBias(tinker10_bias)

    def bias(universe: Universe, ln_mass: FloatArray, z: FloatArray) -> FloatArray:
        within = np.clip(ln_mass, np.log(low), np.log(high))
        ratio = inside(universe, within, z) / tinker(universe, within, z)
        return ratio * tinker(universe, ln_mass, z)

    return bias


def _castro24(universe: Universe, ln_mass: FloatArray, z: FloatArray) -> FloatArray:
    """Return the bias of Castro et al. (2024) at a given M200m."""
    return castro24_virial_bias(universe, log_virial_mass(universe, ln_mass, z), z)


def bias_from_peak_heights(nu: FloatArray, bias: FloatArray) -> HaloBiasModel:
    """Return the model for a table of b(nu), with nu rising.

    What is interpolated is the ratio to Tinker et al. (2010), which is smooth, so that a few rows
    suffice. Beyond the table that ratio is constant.
    """
    ratio = bias / tinker10_bias(COLLAPSE_THRESHOLD / nu)
    return UniversalBias(
        lambda sigma: tinker10_bias(sigma) * np.interp(COLLAPSE_THRESHOLD / sigma, nu, ratio)
    )


def bias_from_masses(ln_mass: FloatArray, z: FloatArray, bias: FloatArray) -> HaloBiasModel:
    """Return the model for rows of b(M, z), with mass rising at each redshift.

    Each redshift's rows are turned into b(nu). That is interpolated linearly in z, and holds
    unchanged beyond the table's redshifts.
    """
    redshifts = np.unique(z)

    def model(universe: Universe, at_mass: FloatArray, at_z: FloatArray) -> FloatArray:
        nu = peak_height(universe, ln_mass, z)
        parts = [
            np.interp(at_z, redshifts, redshifts == each)
            * bias_from_peak_heights(nu[z == each], bias[z == each])(universe, at_mass, at_z)
            for each in redshifts
        ]
        return np.sum(parts, axis=0)

    return model


HALO_BIAS_MODELS: dict[str, HaloBiasModel] = {
    "sheth01": UniversalBias(sheth01_bias),
    "tinker10": UniversalBias(tinker10_bias),
    "castro24": tinker10_beyond(_castro24, *CLUSTER_MASSES),
}
