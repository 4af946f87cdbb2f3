"""The bias of halos: b(M200m, z) on large scales, and its change with separation."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use
from numpy.typing import ArrayLike
from scipy.special import gammaln

from clustercal.arrays import FloatArray
from clustercal.cosmology.universe import Universe, s_8_over_sigma_8
from clustercal.halos.profiles import duffy08_concentration, nfw_enclosed
from clustercal.halos.variance import COLLAPSE_THRESHOLD, OVERDENSITY, mass_variance, sigma_8

# --------------------------------------------------------------------------------------------------
# Published fits for the large-scale bias of halos, b(M200m, z). Masses and redshifts broadcast.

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
    s_8 = sigma_8(universe) * s_8_over_sigma_8(universe.omega_traced)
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


# --------------------------------------------------------------------------------------------------
# How the bias of halos depends on their separation: a fit to Dark Emulator.
#
# In real space, with x = (nu_1 + nu_2) / 2 - `PIVOT_PEAK_HEIGHT`,
#
#     xi_hh(r) / (b_1 b_2 xi_Halofit(r)) = c_0 + c_1 x + c_2 x^2 + u (nu_1 - nu_2)^2.
#
# b is the bias on large scales, so the fit leaves the amplitude to b(M). The emulator is that of
# Nishimichi et al. (2019), and scripts/fit_scale_dependence.py makes the table. From 6 to
# 40 Mpc/h it follows the emulator's xi to 1.3% rms at Omega_m = 0.32, where it is fitted, and to
# 1.4% at 0.36. At 0.24 the mean is as good, but the fit is 8% low at 6 Mpc/h and 8% high at 40.

# The peak height nu = 1.686 / sigma(M, z) about which the fit is expanded, and the fit's ranges.
PIVOT_PEAK_HEIGHT = 2.3
PEAK_HEIGHT_RANGE = (1.2, 4.0)
Z_RANGE = (0.0, 1.4)

# The separations of the splines' knots, in Mpc/h. At the last one the bias is linear, for Halofit
# is no guide to the acoustic peak beyond.
KNOTS = np.array([3.0, 5.0, 8.0, 13.0, 21.0, 33.0, 48.0, 70.0])
# c_0 - 1, c_1, c_2 and u, indexed [term, power of z / (1 + z), knot].
# fmt: off
TABLE = np.array([
    [[-0.147,  0.006, -0.048, -0.108, -0.120, -0.077,  0.007],
     [ 0.729,  0.199,  0.083,  0.076,  0.101,  0.075, -0.002]],
    [[-0.215, -0.078, -0.029, -0.073, -0.120, -0.126, -0.025],
     [ 1.056,  0.594,  0.211,  0.099,  0.113,  0.123,  0.005]],
    [[-0.040, -0.004,  0.081,  0.079,  0.042, -0.007,  0.020],
     [ 0.691,  0.551,  0.204,  0.059,  0.022,  0.025, -0.026]],
    [[-0.136, -0.117, -0.092, -0.052, -0.026, -0.007,  0.001],
     [-0.138, -0.054,  0.013,  0.022,  0.009, -0.001, -0.007]],
])
# fmt: on


# Tinker et al. (2010), tabulated to be inverted.
_PEAK_HEIGHTS = np.linspace(*PEAK_HEIGHT_RANGE, 200)
_BIASES = tinker10_bias(COLLAPSE_THRESHOLD / _PEAK_HEIGHTS)


def peak_height_of(bias: FloatArray) -> FloatArray:
    """Return the peak height of halos with this bias, within `PEAK_HEIGHT_RANGE`.

    It only looks up the scale dependence of halos that cluster this strongly, so it takes Tinker
    et al. (2010) whichever model gave the bias.
    """
    return np.interp(bias, _BIASES, _PEAK_HEIGHTS)


def scale_dependence(r_mpc_over_h: ArrayLike, z: ArrayLike) -> FloatArray:
    """Return c_0, c_1 and c_2 on a new first axis; the arguments broadcast.

    They are exactly (1, 0, 0) beyond 70 Mpc/h, and constant below 3 Mpc/h and outside `Z_RANGE`.
    Clip peak heights to `PEAK_HEIGHT_RANGE`.
    """
    terms = interpolate(TABLE[:3], r_mpc_over_h, z)
    terms[0] += 1
    return terms


def unequal_mass_term(r_mpc_over_h: ArrayLike, z: ArrayLike) -> FloatArray:
    """Return u, which is negative: halos of unlike masses are not perfectly correlated."""
    return interpolate(TABLE[3:], r_mpc_over_h, z)[0]


def error_shape(r_mpc_over_h: FloatArray) -> FloatArray:
    """Return the form of what the fit leaves out, as a fraction of xi that is 1 at 8 Mpc/h.

    It stands for the fit's change with Omega_m, and for selection and infall beyond linear order.
    """
    return (8 / np.maximum(r_mpc_over_h, 4)) ** 2


def halo_pair_ratio(
    r_mpc_over_h: ArrayLike, z: ArrayLike, nu_1: ArrayLike, nu_2: ArrayLike
) -> FloatArray:
    """Return xi_hh / (b_1 b_2 xi_Halofit) for two peak heights; the arguments broadcast."""
    nu_1, nu_2 = np.clip(nu_1, *PEAK_HEIGHT_RANGE), np.clip(nu_2, *PEAK_HEIGHT_RANGE)
    x = (nu_1 + nu_2) / 2 - PIVOT_PEAK_HEIGHT
    c_0, c_1, c_2, u = interpolate(TABLE, r_mpc_over_h, z)
    return 1 + c_0 + c_1 * x + c_2 * x**2 + u * (nu_1 - nu_2) ** 2


def interpolate(table: FloatArray, r_mpc_over_h: ArrayLike, z: ArrayLike) -> FloatArray:
    """Evaluate the terms of a table like `TABLE`: cubic splines in ln r that end flat at zero."""
    r, z = np.asarray(r_mpc_over_h), np.clip(z, *Z_RANGE)
    r = r.reshape((1,) * (z.ndim - r.ndim) + r.shape)
    values = np.pad(table, ((0, 0), (0, 0), (0, 1)))
    spline = scipy.interpolate.CubicSpline(np.log(KNOTS), values, axis=2, bc_type="clamped")
    at_r = spline(np.log(np.clip(r, KNOTS[0], KNOTS[-1]))) * (r < KNOTS[-1])
    return at_r[:, 0] + at_r[:, 1] * z / (1 + z)
