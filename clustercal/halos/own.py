"""Gives a user's mass function, halo bias or profile the same form as the built-in ones.

A user's function names its arguments, and is given those. It is called for one redshift and one
point in parameter space at a time, so it need know nothing of batches.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.cosmology.universe import Universe
from clustercal.errors import InputError
from clustercal.halos.bias import CLUSTER_MASSES, HaloBiasModel, tinker10_beyond
from clustercal.halos.mass_function import MassFunction, mass_function, tinker08_multiplicity
from clustercal.halos.profiles import RADII, Profile
from clustercal.halos.variance import mass_variance
from clustercal.plugins import Checked, own_values, read_arguments

HALO_INPUTS = ("sigma", "mass", "z", "slope", "cosmology", "universe")
PROFILE_INPUTS = (
    "r",
    "mass",
    "z",
    "concentration",
    "r200m",
    "mean_density",
    "bias",
    "xi_matter",
    "h0",
)
# Stands for zero in a ratio of mass functions, whose logarithm is interpolated.
_NO_HALOS = 1e-30
# Published mass functions agree to some 20% at this mass in Msun. One that is this many times
# Tinker's, or as much below it, is in other units.
_TYPICAL_MASS, _OTHER_UNITS = 1e14, 10.0
# The Hankel transforms ring unless a profile is tame at both ends of `RADII`. Within these limits,
# and faded out beyond 400 Mpc, power laws of slope -1.5 to -2.2 give DeltaSigma to 0.6%.
_STEEPEST_CUSP, _MOST_AT_LAST_RADIUS = 2.2, 0.05
_FADING = np.exp(-((RADII / 400) ** 4))


def _halo_inputs(function: Checked) -> list[str]:
    inputs, _ = read_arguments(function, HALO_INPUTS)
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


def own_profile(function: Callable[..., Any]) -> Profile:
    """Return the model for a user's halo-matter correlation, which is called for each halo."""
    checked = Checked(function, "the density over the mean, less 1")
    inputs, own = read_arguments(checked, PROFILE_INPUTS, "profile")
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
