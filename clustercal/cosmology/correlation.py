"""Correlation functions of matter in three dimensions, from the non-linear power spectrum."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.fft import fht
from scipy.ndimage import map_coordinates

from clustercal.arrays import FloatArray
from clustercal.cosmology.universe import Universe

# The spectrum is tapered to zero at its last wavenumber. That leaves correlations unchanged, to
# 1e-3, at separations above this number divided by that wavenumber.
K_MAX_TIMES_SEPARATION = 40.0

# The grids of the FFTLog transform, in 1 / Mpc and Mpc. They are wide so that it does not ring.
_K = np.geomspace(1e-7, 1e4, 3072)
_LN_STEP = np.log(_K[1] / _K[0])
_R = 1 / _K[::-1]
# Of the tables. Between rows, xi is interpolated linearly.
_Z_STEP = 0.015


@dataclass(frozen=True)
class CorrelationTable:
    """Transforms of P(k), indexed [z, r] on even grids in z and ln r."""

    z: FloatArray
    multipoles: tuple[FloatArray, FloatArray, FloatArray]
    projected: FloatArray

    def at(self, table: FloatArray, z: FloatArray, r: FloatArray) -> FloatArray:
        """Interpolate one of the tables; `z` and `r` broadcast."""
        row = (z - self.z[0]) / (self.z[1] - self.z[0])
        column = np.log(r / _R[0]) / _LN_STEP
        return map_coordinates(table, np.broadcast_arrays(row, column), order=1, mode="nearest")


@lru_cache(maxsize=2)
def correlation_table(universe: Universe, z_low: float, z_high: float) -> CorrelationTable:
    """Transform the spectrum over a range of redshift.

    Notes
    -----
    xi_l(r) = integral of k^2 P(k) j_l(kr) dk / (2 pi^2), for l = 0, 2 and 4. The projected
    correlation is w_p(r) = integral of k P(k) J_0(kr) dk / (2 pi).
    """
    z = np.linspace(z_low, z_high, 2 + int((z_high - z_low) / _Z_STEP))
    power = universe.power(_K, z, nonlinear=True) * np.exp(-((2 * _K / universe.k[-1]) ** 4))
    xi_0, xi_2, xi_4 = (
        fht(_K**1.5 * power, _LN_STEP, order + 0.5) / (2 * np.pi * _R) ** 1.5 for order in (0, 2, 4)
    )
    return CorrelationTable(z, (xi_0, xi_2, xi_4), fht(_K * power, _LN_STEP, 0) / (2 * np.pi * _R))


def kaiser_terms(
    universe: Universe, table: CorrelationTable, z_a: FloatArray, z_b: FloatArray, theta: FloatArray
) -> FloatArray:
    """Return the four terms of the redshift-space correlation of two points, on a new first axis.

    Notes
    -----
    Each point's contrast is (b + f mu^2) delta, with mu measured from its own line of sight, so
    xi = b_a b_b xi_dd + b_a xi_dv + b_b xi_vd + xi_vv holds at any angle (Szalay, Matsubara &
    Landy 1998, without the Doppler term). P(k) is taken midway between the two redshifts.
    """
    chi_a, chi_b = universe.distance(z_a), universe.distance(z_b)
    f_a, f_b = universe.growth_rate(z_a), universe.growth_rate(z_b)
    cosine = np.cos(theta)
    r = np.sqrt((chi_a - chi_b) ** 2 + 4 * chi_a * chi_b * np.sin(theta / 2) ** 2)
    mu_a, mu_b = (chi_a - chi_b * cosine) / r, (chi_a * cosine - chi_b) / r
    multipoles = [table.at(multipole, (z_a + z_b) / 2, r) for multipole in table.multipoles]
    return redshift_space_terms(multipoles, f_a, f_b, mu_a, mu_b, cosine)


def redshift_space_terms(
    multipoles: list[FloatArray],
    f_a: FloatArray | float,
    f_b: FloatArray | float,
    mu_a: FloatArray,
    mu_b: FloatArray,
    cosine: FloatArray | float,
) -> FloatArray:
    """Return `kaiser_terms` from the multipoles and the cosines; on a flat sky, `cosine` is 1."""
    xi_0, xi_2, xi_4 = multipoles
    isotropic = 1 + 2 * cosine**2
    aligned = mu_a**2 + mu_b**2 + 4 * cosine * mu_a * mu_b
    velocities = (
        xi_0 * isotropic / 15
        - xi_2 * (3 * aligned - 2 * isotropic) / 21
        + xi_4 * (35 * mu_a**2 * mu_b**2 - 5 * aligned + isotropic) / 35
    )
    return np.array(
        [
            xi_0,
            f_b * (xi_0 - xi_2 * (3 * mu_b**2 - 1)) / 3,
            f_a * (xi_0 - xi_2 * (3 * mu_a**2 - 1)) / 3,
            f_a * f_b * velocities,
        ]
    )
