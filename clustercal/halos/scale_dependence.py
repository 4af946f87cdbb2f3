"""How the bias of halos depends on their separation: a fit to Dark Emulator.

In real space, with x = (nu_1 + nu_2) / 2 - `PIVOT_PEAK_HEIGHT`,

    xi_hh(r) / (b_1 b_2 xi_Halofit(r)) = c_0 + c_1 x + c_2 x^2 + u (nu_1 - nu_2)^2.

b is the bias on large scales, so the fit leaves the amplitude to b(M). The emulator is that of
Nishimichi et al. (2019), and scripts/fit_scale_dependence.py makes the table. From 6 to
40 Mpc/h it follows the emulator's xi to 1.3% rms at Omega_m = 0.32, where it is fitted, and to 1.4%
at 0.36. At 0.24 the mean is as good, but the fit is 8% low at 6 Mpc/h and 8% high at 40.
"""

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use
from numpy.typing import ArrayLike

from clustercal.arrays import FloatArray
from clustercal.halos.bias import tinker10_bias
from clustercal.halos.variance import COLLAPSE_THRESHOLD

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
