"""The matter about a halo: its profile, its mass in other definitions, and its lensing."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use
from numpy.typing import ArrayLike
from scipy.fft import fht

from clustercal.arrays import FloatArray
from clustercal.cosmology.universe import Cosmology, Universe
from clustercal.errors import InputError
from clustercal.halos.variance import OVERDENSITY
from clustercal.parameters import Parameter
from clustercal.parts import Value
from clustercal.plugins import Checked, own_values, read_arguments

CRITICAL_OVERDENSITIES = {"M200c": 200.0, "M500c": 500.0}
# In ln(concentration): how far simulations and cosmologies disagree on the mean, and its scatter.
CONCENTRATION_ERROR, CONCENTRATION_SCATTER = 0.2, 0.35

# Profiles are tabulated at these radii, in Mpc. Their number is odd, for then FFTLog does not ring.
RADII = np.geomspace(3e-5, 1e3, 165)
_LN_STEP = np.log(RADII[1] / RADII[0])
# It fades out the correlation of matter beyond 400 Mpc, so that its transforms do not ring.
TWO_HALO_TAPER = np.exp(-((RADII / 400) ** 2))
# In 1 / Mpc: the wavenumbers that FFTLog pairs with `RADII`, and finer ones for Halofit's xi(r).
_K = 1 / RADII[::-1]
_FINE_K = np.geomspace(1e-6, 1e7, 2047)


def duffy08_concentration(mass_over_h: FloatArray, z: ArrayLike) -> FloatArray:
    """Return R200m over the scale radius, for M200m in Msun/h: Duffy et al. (2008), all halos."""
    return 10.14 * (mass_over_h / 2e12) ** -0.081 * (1 + np.asarray(z)) ** -1.01


def halo_radius(mass: FloatArray, mean_density: ArrayLike) -> FloatArray:
    """Return R200m in comoving Mpc, for M200m in Msun and a density in Msun per comoving Mpc^3."""
    return np.cbrt(3 * mass / (4 * np.pi * OVERDENSITY * np.asarray(mean_density)))


def richness_radius(richness: FloatArray) -> FloatArray:
    """Return redMaPPer's radius of a cluster, R_lambda = (richness / 100)^0.2, in Mpc/h."""
    return (richness / 100) ** 0.2


def nfw_enclosed(x: FloatArray) -> FloatArray:
    """Return the mass within `x` scale radii, over 4 pi times the scale density and volume."""
    return np.log1p(x) - x / (1 + x)


def nfw_density(
    r: FloatArray, mass: FloatArray, concentration: FloatArray, mean_density: ArrayLike
) -> FloatArray:
    """Return an NFW halo's density over the mean, at radii in comoving Mpc. Arguments broadcast.

    Notes
    -----
    Navarro, Frenk & White (1997): the density is rho_s / (x (1 + x)^2) at x scale radii, with the
    rho_s for which the mass within R200m is M200m.
    """
    scale_density = OVERDENSITY / 3 * concentration**3 / nfw_enclosed(concentration)
    x = r / (halo_radius(mass, mean_density) / concentration)
    return scale_density / (x * (1 + x) ** 2)


def nfw_correlation(
    r: FloatArray,
    mass: FloatArray,
    concentration: FloatArray,
    mean_density: FloatArray,
    bias: FloatArray,
    xi_matter: FloatArray,
    **_: ArrayLike,
) -> FloatArray:
    """Return the halo-matter correlation, which is the density about a halo over the mean, less 1.

    Notes
    -----
    It is the greater of the one-halo and two-halo terms, as in McClintock et al. (2019).
    """
    one_halo = nfw_density(r, mass, concentration, mean_density) - 1
    two_halo = bias * xi_matter
    return np.maximum(one_halo, two_halo)


def splashback_correlation(
    *, r: FloatArray, mass: FloatArray, r200m: FloatArray, **inputs: FloatArray
) -> FloatArray:
    """Return `nfw_correlation`, less the dip that N-body halos have just outside R200m.

    Notes
    -----
    Few orbits reach beyond the splashback radius, so the density there falls below NFW's. The dip
    is a Gaussian in ln r. It takes some mass from within R200m too, which the NFW profile makes
    up. The four numbers are fitted to the lensing of halos above 1.3e14 Msun/h, in three
    cosmologies from z = 0.1 to 0.65, with the concentration free.
    """
    depth, radius, width, extra_mass = 0.36, 1.37, 0.25, 0.032  # radius in R200m, width in ln r
    distance = (np.log(r) - np.log(radius * r200m)) / width
    dip = 1 - depth * np.exp(-(distance**2) / 2)
    return nfw_correlation(r=r, mass=(1 + extra_mass) * mass, **inputs) * dip


class Profile(NamedTuple):
    """A model of the halo-matter correlation.

    `correlation` takes the values of the `parameters`, then each of `_PROFILE_INPUTS` by name.
    All are arrays that broadcast, with the radius on the last axis.
    """

    correlation: Callable[..., FloatArray]
    parameters: tuple[Parameter, ...] = ()
    uses_concentration: bool = True


PROFILES = {"nfw": Profile(nfw_correlation), "splashback": Profile(splashback_correlation)}

# What a user's profile may ask for: the radii, the halo, and then the matter around it.
_OF_THE_HALO = ("mass", "z", "concentration", "r200m")
_PROFILE_INPUTS = ("r", *_OF_THE_HALO, "mean_density", "bias", "xi_matter", "h0")
# The Hankel transforms ring unless a profile is tame at both ends of `RADII`. Within these limits,
# and faded out beyond 400 Mpc, power laws of slope -1.5 to -2.2 give DeltaSigma to 0.6%.
_STEEPEST_CUSP, _MOST_AT_LAST_RADIUS = 2.2, 0.05
_FADING = np.exp(-((RADII / 400) ** 4))


def own_profile(function: Callable[..., Any]) -> Profile:
    """Return the model for a user's halo-matter correlation, which is called for each halo."""
    checked = Checked(function, "the density over the mean, less 1")
    inputs, own = read_arguments(checked, _PROFILE_INPUTS, "profile")
    if "r" not in inputs:
        raise InputError(f"{checked.label} must take r, the comoving radius in Mpc.")

    def correlation(*parameters: FloatArray, **offered: FloatArray) -> FloatArray:
        given = {name: offered[name] for name in inputs} | own_values(own, parameters)
        shape = np.broadcast_shapes(*map(np.shape, (*offered.values(), *parameters)))
        arrays = {name: np.broadcast_to(value, shape) for name, value in given.items()}
        xi = np.empty(shape)
        for halo in np.ndindex(shape[:-1]):
            arguments = {
                name: value[halo].copy() if name in ("r", "xi_matter") else value.item(*halo, 0)
                for name, value in arrays.items()
            }
            xi[halo] = checked(shape[-1:], **arguments)
        too_steep = 1 + xi[..., 0] > (1 + xi[..., 1]) * (RADII[1] / RADII[0]) ** _STEEPEST_CUSP
        if too_steep.any() or np.any(abs(xi[..., -1]) > _MOST_AT_LAST_RADIUS):
            raise InputError(
                f"{checked.label} cannot be projected. Return {checked.quantity}: it must be near "
                f"0 at 1000 Mpc, and no steeper than r^-{_STEEPEST_CUSP} at the centre. To join a "
                "halo to its surroundings, return np.maximum(density - 1, bias * xi_matter)."
            )
        return xi * _FADING

    return Profile(correlation, tuple(own.values()), "concentration" in inputs)


# An NFW halo's mean density within x scale radii, up to a factor, in order of rising density.
_X = np.geomspace(300, 0.01, 2000)
_LN_DENSITY = np.log(nfw_enclosed(_X) / _X**3)


class Conversion(NamedTuple):
    """ln(M / M200m), its systematic error, and its scatter between halos."""

    ln_ratio: FloatArray
    error: FloatArray
    scatter: FloatArray


def log_mass_ratio(
    mass_over_h: FloatArray, z: FloatArray, overdensity: FloatArray, ln_factor: float = 0.0
) -> FloatArray:
    """Return ln(M / M200m), for the sphere of another `overdensity` with respect to the mean.

    Notes
    -----
    Hu & Kravtsov (2003), Appendix C: the halo is NFW, with M200m in Msun/h. Its concentration is
    that of Duffy et al. (2008), times exp(`ln_factor`).
    """
    concentration = duffy08_concentration(mass_over_h, z) * np.exp(ln_factor)
    whole = nfw_enclosed(concentration)
    x = np.interp(np.log(overdensity / OVERDENSITY * whole / concentration**3), _LN_DENSITY, _X)
    return np.log(nfw_enclosed(x) / whole)


def convert_mass(
    ln_mass: FloatArray, z: FloatArray, definition: str, cosmology: Cosmology
) -> Conversion:
    """Return the conversion of ln(M200m / Msun) to M200c or M500c, in a flat universe."""
    omega_m, w, wa = cosmology.omega_m, cosmology.w, cosmology.wa
    dark_energy_growth = (1 + z) ** (3 * (w + wa)) * np.exp(-3 * wa * z / (1 + z))  # over matter's
    critical_over_mean = 1 + (1 / omega_m - 1) * dark_energy_growth
    overdensity = CRITICAL_OVERDENSITIES[definition] * critical_over_mean
    of_halos = partial(log_mass_ratio, np.exp(ln_mass) * cosmology.h0, z, overdensity)
    low, middle, high = (of_halos(step * CONCENTRATION_ERROR) for step in (-1, 0, 1))
    error = np.abs(high - low) / 2
    return Conversion(middle, error, error * CONCENTRATION_SCATTER / CONCENTRATION_ERROR)


def nfw_surface_shape(x: FloatArray) -> FloatArray:
    """Return an NFW halo's surface density at `x` scale radii, over 2 rho_s r_s.

    Notes
    -----
    Wright & Brainerd (2000). One complex arctangent covers both x < 1 and x > 1; at 1 it is 1/3.
    """
    x = np.where(abs(x - 1) < 1e-5, 1 + 1e-5, x)
    root = np.sqrt((x**2 - 1).astype(complex))
    return (1 - (np.arctan(root) / root).real) / (x**2 - 1)


def matter_correlation(universe: Universe, z: FloatArray, r: FloatArray) -> FloatArray:
    """Return r^2 xi(r) from Halofit, for comoving radii indexed [z, r].

    Beyond its table the spectrum continues as a power law. That shows only well inside a
    cluster, where the halo's own density is the greater.
    """
    fine = 1 / _FINE_K[::-1]
    power = universe.power(_FINE_K, z, nonlinear=True) * np.exp(-((_FINE_K / 1e5) ** 2))
    transform = fht(_FINE_K**1.5 * power, np.log(fine[1] / fine[0]), 0.5, bias=0.5)
    table = transform * np.sqrt(fine) / (2 * np.pi) ** 1.5
    rows = zip(np.log(r), table, strict=True)
    return np.array([np.interp(ln_r, np.log(fine), row) for ln_r, row in rows])


def miscentring(fraction: ArrayLike, scale: FloatArray) -> FloatArray:
    """Return the factor on the projected spectrum from wrong centres, on a new last axis.

    Notes
    -----
    A `fraction` of centres are offset by s, with p(s) = s exp(-s / scale) / scale^2 (McClintock
    et al. 2019). The mean over offsets is a convolution in the plane of the sky, and the
    transform of that distribution is (1 + k^2 scale^2)^(-3/2).
    """
    square = 1 + (scale[..., np.newaxis] * _K) ** 2
    return 1 + np.asarray(fraction)[..., np.newaxis] * (1 / (square * np.sqrt(square)) - 1)


@dataclass(frozen=True, eq=False)
class Projector:
    """Projects a density onto the sky, by two Hankel transforms (FFTLog) held as matrices.

    `spectrum` takes r^2 rho(r) at `RADII` to k P(k), where P is the Fourier transform of rho.
    `sigma` and `delta_sigma` take that to the surface density and its excess.
    """

    spectrum: FloatArray
    sigma: FloatArray
    delta_sigma: FloatArray

    @classmethod
    def onto(cls, radii: FloatArray) -> "Projector":
        """Return the projector to some transverse radii, from 0.01 to 200 Mpc."""
        unit = np.eye(len(RADII))
        spectrum = (2 * np.pi) ** 1.5 * fht(unit / np.sqrt(RADII), _LN_STEP, 0.5, bias=-0.5)
        spline = scipy.interpolate.make_interp_spline(np.log(RADII), unit, 5)(np.log(radii)).T
        hankel = (fht(unit, _LN_STEP, order) @ spline / (2 * np.pi * radii) for order in (0, 2))
        return cls(spectrum / np.sqrt(_K), *hankel)

    def __call__(self, density: FloatArray, offsets: Value = 1.0) -> tuple[FloatArray, ...]:
        """Return Sigma and DeltaSigma, given r^2 rho(r) and the factor from `miscentring`.

        Notes
        -----
        They are the integrals of k P(k) J_0(kR) and k P(k) J_2(kR), over 2 pi.
        """
        spectrum = density @ self.spectrum * offsets
        return spectrum @ self.sigma, spectrum @ self.delta_sigma
