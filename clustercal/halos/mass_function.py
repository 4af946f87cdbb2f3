"""The abundance of halos: published fits, and tables of it in redshift and mass."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use
from numpy.polynomial import polynomial
from numpy.typing import ArrayLike

from clustercal.arrays import FloatArray
from clustercal.cosmology.universe import HUBBLE_DISTANCE, Universe
from clustercal.errors import InputError
from clustercal.halos.bias import CLUSTER_MASSES, HaloBiasModel, tinker10_beyond, tinker10_bias
from clustercal.halos.variance import COLLAPSE_THRESHOLD, mass_variance
from clustercal.plugins import Checked, read_arguments

# f(sigma, z): the share of all mass that lies in halos, per unit of ln(1 / sigma).
Multiplicity = Callable[[FloatArray, ArrayLike], FloatArray]


def jenkins01_multiplicity(sigma: FloatArray, z: ArrayLike) -> FloatArray:
    """Multiplicity f(sigma) of friends-of-friends halos (linking length 0.2), the same at every z.

    Notes
    -----
    Jenkins et al. (2001), Eq. 9. Good to 20% for -1.2 < ln(1 / sigma) < 1.05.
    """
    return 0.315 * np.exp(-(np.abs(0.61 - np.log(sigma)) ** 3.8))


# Tinker et al. (2008), Table 2: the overdensity with respect to the mean, then A, a, b and c.
_TINKER08 = np.array(
    [
        (200, 0.186, 1.47, 2.57, 1.19),
        (300, 0.200, 1.52, 2.25, 1.27),
        (400, 0.212, 1.56, 2.05, 1.34),
        (600, 0.218, 1.61, 1.87, 1.45),
        (800, 0.248, 1.87, 1.59, 1.58),
        (1200, 0.255, 2.13, 1.51, 1.80),
        (1600, 0.260, 2.30, 1.46, 1.97),
        (2400, 0.260, 2.53, 1.44, 2.24),
        (3200, 0.260, 2.66, 1.41, 2.44),
    ]
)


def tinker08_multiplicity(
    sigma: FloatArray, z: ArrayLike, row: FloatArray = _TINKER08[0]
) -> FloatArray:
    """Multiplicity f(sigma) of halos of mass M200m, or of the overdensity of another `row`.

    Notes
    -----
    Tinker et al. (2008), Eqs. 3 and 5-8. Good to 5% for 1e11 < M h / Msun < 1e15 at z = 0, and
    calibrated to z = 2.5.
    """
    expansion = 1 + np.asarray(z)
    overdensity, amplitude, a, b, c = row
    alpha = 10 ** -((0.75 / np.log10(overdensity / 75)) ** 1.2)
    amplitude, a, b = amplitude * expansion**-0.14, a * expansion**-0.06, b * expansion**-alpha
    return amplitude * ((sigma / b) ** -a + 1) * np.exp(-c / sigma**2)


def tinker10_shape(nu: FloatArray, z: ArrayLike) -> FloatArray:
    """Return nu f(nu) / alpha of Tinker et al. (2010), Eqs. 8-12 and Table 4, held beyond z = 3."""
    expansion = 1 + np.minimum(z, 3.0)
    beta, gamma = 0.589 * expansion**0.2, 0.864 * expansion**-0.01
    phi, eta = -0.729 * expansion**-0.08, -0.243 * expansion**0.27
    return (1 + (beta * nu) ** (-2 * phi)) * nu ** (1 + 2 * eta) * np.exp(-gamma * nu**2 / 2)


@cache
def _tinker10_amplitudes() -> tuple[FloatArray, FloatArray]:
    """Return redshifts, and the alpha at each for which the integral of b(nu) f(nu) is 1."""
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
    Tinker et al. (2008), Eq. 2: dn / d ln M = f(sigma) (mean density / M) |d ln sigma / d ln M|,
    with the density in Msun per comoving Mpc^3.
    """
    return multiplicity * slope * np.divide(mean_density, -np.exp(ln_mass))


MASS_FUNCTIONS: dict[str, Multiplicity] = {
    "jenkins01": jenkins01_multiplicity,
    "tinker08": tinker08_multiplicity,
    "tinker10": tinker10_multiplicity,
}


class MassFunction(NamedTuple):
    """A `multiplicity`, times any `ratio` of the universe, a row of ln M and a column of z."""

    multiplicity: Multiplicity
    ratio: Callable[[Universe, FloatArray, FloatArray], FloatArray] | None = None


class Expansion(NamedTuple):
    """H(z) / H_0, the comoving distance over z in Mpc, and Omega_m(z), at a table's redshifts."""

    rate: FloatArray
    distance_over_z: FloatArray
    omega_m: FloatArray

    @classmethod
    def of(cls, universe: Universe, z: FloatArray) -> "Expansion":
        """Return those of a universe."""
        rate = HUBBLE_DISTANCE / (universe.h0 * universe.distance_slope(z))
        return cls(rate, universe.distance(z) / z, universe.omega_m * (1 + z) ** 3 / rate**2)


@dataclass(frozen=True, eq=False)
class HaloTable:
    """What the counts need of a cosmology, on nodes in z and an even grid in ln(M200m / Msun).

    In a batch of cosmologies each array has a first axis of points, and the constants are columns.

    Attributes
    ----------
    sigma, slope
        sigma(M, z) and d ln sigma / d ln M, indexed [z, mass].
    volume
        dV / dz per steradian, in comoving Mpc^3.
    mean_density
        That of the matter that halos trace, in Msun per comoving Mpc^3.
    ratio
        That of the `MassFunction`, if it has one, indexed [z, mass].
    expansion, m500c_share
        Present if the richness model asks for them. The second is `matched_m500c`.
    """

    z: FloatArray
    ln_mass: FloatArray
    sigma: FloatArray
    slope: FloatArray
    volume: FloatArray
    mean_density: float | FloatArray
    h0: float | FloatArray
    ratio: FloatArray | None = None
    expansion: Expansion | None = None
    m500c_share: FloatArray | None = None


def mass_nodes(low: float = 2e12, high: float = 1e16, step: float = 0.15) -> FloatArray:
    """Return an even grid in ln(M / Msun). The default range serves richness above 10.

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
    """Return the halos that each mass node stands for, per steradian and unit z: [z, mass].

    Notes
    -----
    That is dn / d ln M, times the step in ln M, times dV / dz.
    """
    f = multiplicity(table.sigma, table.z[:, np.newaxis])
    if table.ratio is not None:
        f = f * table.ratio
    mass_in_shell = (table.ln_mass[1] - table.ln_mass[0]) * table.volume * table.mean_density
    return mass_function(f, table.ln_mass, table.slope, mass_in_shell[..., np.newaxis])


def matched_m500c(universe: Universe, z: FloatArray, ln_mass: FloatArray) -> FloatArray:
    """Return M500c / M200m on a table's nodes, such that as many halos exceed each mass.

    Notes
    -----
    Both numbers are from Tinker et al. (2008), whose table is splined as in their Appendix B. SZ
    relations are fitted with that abundance of M500c. An NFW profile with the concentration of
    Duffy et al. (2008) gives clusters an M500c that is 4% to 15% lower.
    """
    wider = np.arange(ln_mass[0] - 2, ln_mass[-1] + 0.6, 0.05)
    table, overdensity = halo_table(universe, z, wider), 500 / Expansion.of(universe, z).omega_m
    spline = scipy.interpolate.CubicSpline(np.log(_TINKER08[:, 0]), _TINKER08[:, 1:])
    row = np.c_[overdensity, spline(np.log(overdensity))].T[..., np.newaxis]

    def rarity(multiplicity: Multiplicity) -> FloatArray:
        number = halo_counts(table, multiplicity) + 1e-300
        return -np.log(np.cumsum(number[:, ::-1], axis=1)[:, ::-1] - number / 2)

    of_m200m = rarity(tinker08_multiplicity)
    of_m500c = rarity(partial(tinker08_multiplicity, row=row))
    ln_m500c = [
        np.interp(np.interp(ln_mass, wider, ours), theirs, wider)
        for ours, theirs in zip(of_m200m, of_m500c, strict=True)
    ]
    return np.exp(ln_m500c - ln_mass)


def table_at(table: HaloTable, z: FloatArray) -> HaloTable:
    """Move a table to other redshifts and to finer masses, for means at fixed richness.

    A cubic in ln(1 + z) carries sigma(M) and the expansion far beyond the nodes. A user's `ratio`
    need not be so smooth, and is interpolated linearly. The volume is set to 1.
    """
    ln_mass = np.linspace(table.ln_mass[0], table.ln_mass[-1], 3 * len(table.ln_mass) - 2)

    def at_z(values: FloatArray) -> ArrayLike:
        return polynomial.polyval(np.log1p(z), polynomial.polyfit(np.log1p(table.z), values, 3))

    def moved(values: FloatArray) -> FloatArray:
        return scipy.interpolate.CubicSpline(table.ln_mass, at_z(values))(ln_mass).T

    ratio, expansion = table.ratio, table.expansion
    if ratio is not None:
        nodes, rows = np.unique(table.z, return_index=True)
        between = scipy.interpolate.RectBivariateSpline(
            nodes, table.ln_mass, np.log(ratio[rows]), kx=1, ky=1
        )
        ratio = np.exp(between.ev(z[:, np.newaxis], ln_mass))
    if expansion is not None:
        expansion = Expansion(*(np.exp(at_z(np.log(each))) for each in expansion))
    return replace(
        table,
        z=z,
        ln_mass=ln_mass,
        sigma=np.exp(moved(np.log(table.sigma))),
        slope=moved(table.slope),
        volume=np.ones(len(z)),
        ratio=ratio,
        expansion=expansion,
        m500c_share=None if table.m500c_share is None else moved(table.m500c_share),
    )


# --------------------------------------------------------------------------------------------------
# A user's mass function or halo bias, in the same form as the built-in ones.
#
# A user's function names its arguments, and is given those. It is called for one redshift and one
# point in parameter space at a time, so it need know nothing of batches.

_OWN_INPUTS = ("sigma", "mass", "z", "slope", "cosmology", "universe")
# Stands for zero in a ratio of mass functions, whose logarithm is interpolated.
_NO_HALOS = 1e-30
# Published mass functions agree to some 20% at this mass in Msun. One that is this many times
# Tinker's, or as much below it, is in other units.
_TYPICAL_MASS, _OTHER_UNITS = 1e14, 10.0


def _halo_inputs(function: Checked) -> list[str]:
    inputs, _ = read_arguments(function, _OWN_INPUTS)
    if inputs[:1] not in (["sigma"], ["mass"]):
        raise InputError(f"{function.label} must take sigma or mass as its first argument.")
    return inputs


def _mass_range(function: Any) -> tuple[float, float]:
    """Return the least and greatest mass, in Msun, at which a function may be called."""
    limits = np.asarray(getattr(function, "mass_range", CLUSTER_MASSES), dtype=object)
    numbers = limits.shape == (2,) and all(isinstance(each, int | float) for each in limits)
    if not (numbers and 0 < limits[0] <= _TYPICAL_MASS < limits[1]):
        raise InputError(
            f"mass_range = {function.mass_range} must be two masses in Msun, on either side of "
            "1e14, such as (1e13, 1e16)."
        )
    return limits[0], limits[1]


def _of_mass(function: Checked, inputs: list[str]) -> Callable[..., FloatArray]:
    """Return a user's function as one of a universe, and of ln M and z that broadcast."""

    def evaluate(universe: Universe, ln_mass: FloatArray, z: FloatArray) -> FloatArray:
        if "cosmology" in inputs and universe.cosmology is None:
            raise InputError(
                f"{function.label} takes the cosmology, which [clustercal] power = block leaves "
                "to other modules. Use power = camb or surrogate, or take `universe` instead."
            )
        amplitudes = {"a_s": float(universe.a_s), "sigma_8": float(universe.sigma_8)}
        cosmology = universe.cosmology and replace(universe.cosmology, **amplitudes)
        ln_mass, z = np.broadcast_arrays(ln_mass, z)
        variance, result = mass_variance(universe), np.empty(z.shape)
        for each in np.unique(z).tolist():
            rising, place = np.unique(ln_mass[z == each], return_inverse=True)
            offered = {
                "sigma": variance.sigma(rising, each),
                "mass": np.exp(rising),
                "z": each,
                "slope": variance.slope(rising, each),
                "cosmology": cosmology,
                "universe": universe,
            }
            result[z == each] = function(rising.shape, **{x: offered[x] for x in inputs})[place]
        return result

    return evaluate


def own_halo_bias(function: Callable[..., Any]) -> HaloBiasModel:
    """Return the model for a user's b(sigma, ...) or b(mass, ...)."""
    checked = Checked(function, "the halo bias", "positive")
    return tinker10_beyond(_of_mass(checked, _halo_inputs(checked)), *_mass_range(function))


def own_mass_function(function: Callable[..., Any]) -> MassFunction:
    """Return the model for a user's multiplicity f(sigma, ...) or dn / d ln M (mass, ...).

    It is Tinker et al. (2008) times a ratio. That varies far less with the cosmology than either
    does, so it is easy for the surrogate to learn. It is constant beyond the `mass_range`.
    """
    inputs = _halo_inputs(Checked(function, "the mass function"))
    is_density = inputs[0] == "mass"
    quantity = "dn / d ln M per comoving Mpc^3" if is_density else "the multiplicity f(sigma)"
    checked = Checked(function, quantity, "non-negative")
    evaluate, limits = _of_mass(checked, inputs), np.log(_mass_range(function))

    def ratio(universe: Universe, ln_mass: FloatArray, z: FloatArray) -> FloatArray:
        ln_mass, variance = np.clip(ln_mass, *limits), mass_variance(universe)
        tinker = tinker08_multiplicity(variance.sigma(ln_mass, z), z)
        if is_density:
            slope = variance.slope(ln_mass, z)
            tinker = mass_function(tinker, ln_mass, slope, universe.mean_density)
        found = evaluate(universe, ln_mass, z) / np.maximum(tinker, np.finfo(float).tiny)
        typical = found[np.argmin(z), np.argmin(abs(ln_mass - np.log(_TYPICAL_MASS)))]
        if not 1 / _OTHER_UNITS < typical < _OTHER_UNITS:
            raise InputError(
                f"At 1e14 Msun, {checked.label} is {typical:.2g} times the mass function of "
                f"Tinker et al. (2008). Return {quantity}, for M200m in Msun, with no h."
            )
        return np.maximum(found, _NO_HALOS)

    return MassFunction(tinker08_multiplicity, ratio)
