"""Closed forms for the expansion and the power spectrum, which take a millisecond.

The linear spectrum is good to several percent. `surrogate` learns CAMB's ratio to it.
"""

from functools import cache, lru_cache

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use
from numpy.polynomial import chebyshev, legendre

from clustercal.arrays import FloatArray
from clustercal.cosmology.universe import HUBBLE_DISTANCE, Cosmology

PIVOT_WAVENUMBER = 0.05  # 1 / Mpc
# Wavenumbers in 1 / Mpc for integrals of the spectrum, and their step in ln k.
FINE_STEP = 0.02
FINE_K = np.exp(np.arange(np.log(1e-3), np.log(1e3), FINE_STEP))
_LINEAR_BELOW = 0.005  # h / Mpc. As in CAMB, Halofit leaves smaller wavenumbers alone.
_CMB_TEMPERATURE = 2.7255 / 2.7  # in units of 2.7 K, as Eisenstein & Hu (1998) have it
_TERMS_PER_E_FOLD = 4  # of the Chebyshev series for the growth factor, in ln a
_EARLY_REDSHIFTS = np.array([5.0, 50.0, 1000.0])  # at which `early_dark_energy` is taken
_MIDPOINTS = (np.arange(12) + 0.5) / 12  # of the steps in a / a_drag, for the sound horizon
_NODES, _WEIGHTS = legendre.leggauss(16)  # for the integral that gives a distance
_DRAG_REDSHIFT = 1060  # about 1 + z at which baryons leave the photons, in any usual cosmology
_BARYON_LOADING = 3.04e4  # R = 3 rho_b / (4 rho_gamma), which slows sound, over Omega_b h^2 a
_RADIATION = 4.18e-5  # Omega h^2 of photons and three massless neutrinos


def dark_energy_density(cosmology: Cosmology, z: FloatArray) -> FloatArray:
    """Return the density of dark energy with w(a) = w + wa (1 - a), over today's critical one."""
    c, x = cosmology, 1 + z
    return (1 - c.omega_m) * x ** (3 * (1 + c.w + c.wa)) * np.exp(-3 * c.wa * z / x)


def squared_expansion(cosmology: Cosmology, z: FloatArray) -> FloatArray:
    """Return (H / H0)^2, without radiation."""
    return cosmology.omega_m * (1 + z) ** 3 + dark_energy_density(cosmology, z)


def dark_energy_share(cosmology: Cosmology, z: FloatArray) -> FloatArray:
    """Return Omega_de(z), which is dark energy's share of the density."""
    return dark_energy_density(cosmology, z) / squared_expansion(cosmology, z)


def hubble_rate(cosmology: Cosmology, z: FloatArray) -> FloatArray:
    """Return H(z) / c in 1 / Mpc, without radiation."""
    return cosmology.h0 / HUBBLE_DISTANCE * np.sqrt(squared_expansion(cosmology, z))


def comoving_distance(cosmology: Cosmology, z: FloatArray) -> FloatArray:
    """Return the integral of c dz / H from 0 to each redshift, in Mpc."""
    return z / 2 * (1 / hubble_rate(cosmology, np.outer(z, (_NODES + 1) / 2)) @ _WEIGHTS)


def early_dark_energy(cosmology: Cosmology) -> FloatArray:
    """Return dark energy's share of the density at three early times, on the last axis.

    These rise steeply as w + wa nears 0, and the spectrum is smooth in them but not in w and wa.
    """
    return dark_energy_share(cosmology, _EARLY_REDSHIFTS)


@cache
def _collocation(first_ln_a: int) -> tuple[FloatArray, list[FloatArray]]:
    """Return redshifts, and the Chebyshev polynomials there with two derivatives by ln a."""
    degree = -_TERMS_PER_E_FOLD * first_ln_a
    x, basis = -np.cos(np.linspace(0, np.pi, degree + 1)), np.eye(degree + 1)
    slopes = [chebyshev.chebder(basis, order, -2 / first_ln_a) for order in range(3)]
    values = [np.asarray(chebyshev.chebval(x, each), float).T for each in slopes]
    return np.expm1(first_ln_a * (x - 1) / 2), values


def growth_factor(cosmology: Cosmology, z: FloatArray, first_ln_a: int = -6) -> FloatArray:
    """Return D, which equals a in the matter era, as if all matter were cold.

    Dark energy is neglected before `first_ln_a`. The default is soon after recombination. With
    -14, D is within 2e-7 of the exact solution for any constant w from -2.5 to -0.4.

    Notes
    -----
    Linder & Jenkins (2003), Eq. 11, for g = D / a as a function of ln a:
    g'' + (5 - 3 w Omega_de) g' / 2 + 3 (1 - w) Omega_de g / 2 = 0.
    """
    expansion = Cosmology(cosmology.omega_m, w=cosmology.w, wa=cosmology.wa)  # for the cache
    series = _growth_series(expansion, first_ln_a)
    # T_n(cos t) = cos(n t), which is faster than NumPy's loop over the terms.
    angle = np.arccos(1 + 2 * np.log1p(z) / first_ln_a)
    return np.cos(np.multiply.outer(angle, np.arange(len(series)))) @ series / (1 + z)


@lru_cache(maxsize=16)
def _growth_series(cosmology: Cosmology, first_ln_a: int) -> FloatArray:
    """Return the Chebyshev coefficients of g, which starts at 1 with no slope."""
    at, (value, slope, curvature) = _collocation(first_ln_a)
    w = (cosmology.w + cosmology.wa * at / (1 + at))[:, np.newaxis]
    omega_de = dark_energy_share(cosmology, at)[:, np.newaxis]
    equations = curvature + (2.5 - 1.5 * w * omega_de) * slope + 1.5 * (1 - w) * omega_de * value
    equations[0], equations[-1] = value[0], slope[0]
    return np.linalg.solve(equations, np.eye(len(at))[0])


def sound_horizon(cosmology: Cosmology) -> FloatArray:
    """Return the sound horizon at the drag epoch in Mpc, on a last axis of length 1.

    Notes
    -----
    Aubourg et al. (2015), Eq. 17, without massive neutrinos.
    Any early dark energy shortens it, by the mean of its effect on 1 / H along the sound's path.
    """
    c, h2, a = cosmology, cosmology.h0**2, _MIDPOINTS / _DRAG_REDSHIFT
    cold, baryons = (c.omega_m - c.omega_nu) * h2, c.omega_b * h2
    usual = 56.067 / (cold**0.2436 * baryons**0.128876 * (1 + (c.nnu - 3.046) / 30.6))
    density = c.omega_m / a**3 + _RADIATION / h2 / a**4
    path = 1 / (a**2 * np.sqrt(density * (1 + _BARYON_LOADING * baryons * a)))
    shorter = (1 + dark_energy_density(c, 1 / a - 1) / density) ** -0.5
    return usual * np.sum(path * shorter, -1, keepdims=True) / path.sum(-1, keepdims=True)


def smooth_power(cosmology: Cosmology, k: FloatArray, z: FloatArray) -> FloatArray:
    """Return the linear P(k) in Mpc^3, with no acoustic oscillations, indexed [z, k].

    Notes
    -----
    Eisenstein & Hu (1998), Eqs. 28 to 31, where f_b is the baryons' share of the cold matter and
    `shape` is h times their effective shape parameter Gamma. The Poisson equation then gives the
    density contrast: (2 / 5) (c k / H0)^2 T(k) D(z) / Omega_m times the primordial curvature.
    """
    c = cosmology
    omega_h2, f_b = (c.omega_m - c.omega_nu) * c.h0**2, c.omega_b / (c.omega_m - c.omega_nu)
    alpha = 1 - 0.328 * np.log(431 * omega_h2) * f_b + 0.38 * np.log(22.3 * omega_h2) * f_b**2
    shape = omega_h2 * (alpha + (1 - alpha) / (1 + (0.43 * k * sound_horizon(c)) ** 4))
    q = k * _CMB_TEMPERATURE**2 / shape
    logarithm = np.log(2 * np.e + 1.8 * q)
    transfer = logarithm / (logarithm + (14.2 + 731 / (1 + 62.5 * q)) * q**2)
    contrast = 0.4 * (k * HUBBLE_DISTANCE / c.h0) ** 2 / c.omega_m * transfer
    primordial = c.a_s * (k / PIVOT_WAVENUMBER) ** (c.n_s - 1)  # dimensionless, of curvature
    at_unit_growth = 2 * np.pi**2 / k**3 * primordial * contrast**2
    return np.outer(growth_factor(c, z) ** 2, at_unit_growth)


def on_fine_grid(k: FloatArray, power: FloatArray) -> FloatArray:
    """Return spectra at `FINE_K`, as power laws beyond the last `k`."""
    spline = scipy.interpolate.CubicSpline(np.log(k), np.log(power), axis=-1)
    inside = np.log(np.minimum(FINE_K, k[-1]))
    return np.exp(spline(inside) + spline(np.log(k[-1:]), 1) * (np.log(FINE_K) - inside))


def rms_contrast(radius: float, fine: FloatArray) -> float:
    """Return sigma(R) for a radius in Mpc, given the linear spectrum at `FINE_K`.

    Notes
    -----
    sigma^2 = integral of k^3 P(k) W^2(kR) / (2 pi^2) d ln k, where W is the transform of a sphere.
    CAMB's own sigma_8 is up to 0.08% off, and jumps whenever its number of wavenumbers changes.
    Precise counts would notice.
    """
    x = radius * FINE_K
    window = 3 * (np.sin(x) / x - np.cos(x)) / x**2
    return float(np.sqrt(fine @ (FINE_K**3 * window**2) * FINE_STEP / (2 * np.pi**2)))


def _nonlinear_scale(k: FloatArray, variance: FloatArray) -> tuple[FloatArray, ...]:
    """Return the radius at which a Gaussian filter gives sigma = 1, and n and C there: [z, 1].

    `variance` is each wavenumber's part of the unfiltered sigma^2. Smith et al. (2003), Eqs. C5-C8.
    """
    radius = np.ones((len(variance), 1))
    for _ in range(30):
        y2 = (k * radius) ** 2
        filtered = variance * np.exp(-y2)
        total, first, second = ((filtered * y2**n).sum(axis=1, keepdims=True) for n in range(3))
        slope = 2 * first / total
        step = np.clip(np.log(total) / slope, -1, 1)
        if abs(step).max() < 1e-6:
            break
        radius = np.maximum(radius * np.exp(step), 3 / k[-1])
    return radius, slope - 3, slope**2 + 4 * (first - second) / total


def halofit(
    cosmology: Cosmology, k: FloatArray, z: FloatArray, linear: FloatArray, fine: FloatArray
) -> FloatArray:
    """Return the non-linear spectrum of all matter, indexed [z, k] like the `linear` one.

    `fine` is that linear spectrum at `FINE_K`.

    Notes
    -----
    Takahashi et al. (2012), Eqs. A1 to A14, with the terms for neutrinos that CAMB has after
    Bird, Viel & Haehnelt (2012). n and C are the spectrum's slope and curvature at the
    non-linear scale `radius`, and `de_term` is Omega_de (1 + w).
    """
    c, at = cosmology, z[:, np.newaxis]
    variance = FINE_K**3 * fine / (2 * np.pi**2) * FINE_STEP
    radius, n, C = _nonlinear_scale(FINE_K, variance)  # noqa: N806, the paper's symbol
    omega_de = dark_energy_share(c, at)
    de_term, f_nu = omega_de * (1 + c.w + c.wa * at / (1 + at)), c.omega_nu / c.omega_m

    log_a = 1.5222 + 2.8553 * n + 2.3706 * n**2 + 0.9903 * n**3 + 0.2250 * n**4 - 0.6038 * C
    a = 10 ** (log_a + 0.1749 * de_term)
    b = 10 ** (-0.5642 + 0.5864 * n + 0.5716 * n**2 - 1.5474 * C + 0.2279 * de_term)
    c_n = 10 ** (0.3698 + 2.0404 * n + 0.8161 * n**2 + 0.5869 * C)
    gamma, nu = 0.1971 - 0.0843 * n + 0.8460 * C, 10 ** (5.2105 + 3.6902 * n)
    alpha = np.abs(6.0835 + 1.3373 * n - 0.1959 * n**2 - 5.5274 * C)
    beta = 2.0379 - 0.7354 * n + 0.3157 * n**2 + 1.2490 * n**3 + 0.3980 * n**4 - 0.1682 * C
    beta += f_nu * (1.081 + 0.395 * n**2)
    f_1, f_2, f_3 = ((1 - omega_de) ** power for power in (-0.0307, -0.0585, 0.0743))

    y, k_h, to_power = k * radius, k / c.h0, 2 * np.pi**2 / k**3
    one_halo = a * y ** (3 * f_1) / (1 + b * y**f_2 + (c_n * f_3 * y) ** (3 - gamma))
    one_halo *= (1 + 0.977 * f_nu) / (1 + nu / y**2)
    delta2_linear = linear / to_power * (1 + 47.48 * f_nu * k_h**2 / (1 + 1.5 * k_h**2))
    quasi_linear = linear * (1 + delta2_linear) ** beta / (1 + alpha * delta2_linear)
    two_halo = quasi_linear * np.exp(-y / 4 - y**2 / 8)
    return np.where(k_h > _LINEAR_BELOW, two_halo + one_halo * to_power, linear)
