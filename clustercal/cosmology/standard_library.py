"""Check the parameters and tables that the modules of the CosmoSIS standard library give us."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use

from clustercal.arrays import FloatArray
from clustercal.cosmology.approximate import hubble_rate, on_fine_grid, rms_contrast
from clustercal.cosmology.universe import Cosmology, Universe
from clustercal.errors import InputError
from clustercal.parameters import COSMOLOGY_SECTION, NNU

# --------------------------------------------------------------------------------------------------
# The CosmoSIS standard library's other cosmological parameters, and the values that ours imply.
#
# Our CAMB takes only the fields of `Cosmology`. Any other name must agree with those, or be
# refused.

AMPLITUDES = ("a_s", "sigma_8", "s_8", "log1e10as", "a_s_1e9")
# Sections from which the standard library's Boltzmann modules take physics that ours lacks.
OTHER_PHYSICS = {
    "halo_model_parameters",
    "de_equation_of_state",
    "primordial_power_spectrum",
    "modified_gravity",
    "recfast",
}


def _omega_c(c: Cosmology) -> float:
    return c.omega_m - c.omega_b - c.omega_nu


def _massless_neutrinos(c: Cosmology) -> float:
    """Return what is left of nnu, of which CAMB gives each massive one a third of the usual."""
    return max(c.nnu - bool(c.mnu) * c.num_massive_neutrinos * min(c.nnu, NNU.default) / 3, 0)


# Each gives the implied value, or None if ours imply none, and the difference allowed from it.
_Implied = tuple[Callable[[Cosmology], float | None], float]
# The standard library's `consistency` turns these into ours.
_DERIVED: dict[str, _Implied] = {
    "hubble": (lambda c: 100 * c.h0, 0.01),
    "ommh2": (lambda c: c.omega_m * c.h0**2, 1e-4),
    "ombh2": (lambda c: c.omega_b * c.h0**2, 2e-5),
    "omch2": (lambda c: _omega_c(c) * c.h0**2, 1e-4),
    "omnuh2": (lambda c: c.omega_nu * c.h0**2, 2e-5),
    "omlamh2": (lambda c: (1 - c.omega_m) * c.h0**2, 1e-4),
    "omega_c": (_omega_c, 2e-4),
    "omega_nu": (lambda c: c.omega_nu, 5e-5),
    "omega_lambda": (lambda c: 1 - c.omega_m, 2e-4),
    "baryon_fraction": (lambda c: c.omega_b / c.omega_m, 2e-4),
    "s_8": (lambda c: c.sigma_8 and c.sigma_8 * math.sqrt(c.omega_m / 0.3), 5e-4),
    "log1e10as": (lambda c: None if c.sigma_8 else math.log(1e10 * c.a_s), 1e-3),
    "a_s_1e9": (lambda c: None if c.sigma_8 else 1e9 * c.a_s, 2e-3),
}
_SYNONYMS = {"w0": "w", "w_0": "w", "w_a": "wa", "ns": "n_s", "n_eff": "nnu"}
_SYNONYMS |= dict.fromkeys(("sigma8", "sigma8_input", "sigma_8_input"), "sigma_8")
# What our CAMB takes for granted.
_ASSUMED: dict[str, _Implied] = {
    **dict.fromkeys(("nrun", "nrunrun", "n_run", "k", "delta_neff"), (lambda _: 0.0, 0.0)),
    **dict.fromkeys(("num_nu_massive", "massive_nu"), (lambda c: c.num_massive_neutrinos, 0.0)),
    **dict.fromkeys(("massless_nu", "num_nu_massless"), (_massless_neutrinos, 0.02)),
    "standard_neutrino_neff": (lambda _: 3.044, 0.005),
    "tcmb": (lambda _: 2.7255, 1e-3),
    "yhe": (lambda _: 0.245, 0.006),
    "cs2_de": (lambda _: 1.0, 0.0),
    "k_s": (lambda _: 0.05, 0.0),
    "cosmomc_theta": (lambda _: None, 0.0),
    "sigma_12": (lambda _: None, 0.0),
}
OTHER_NAMES = {*_DERIVED, *_SYNONYMS, *_ASSUMED}


def derived_parameters(cosmology: Cosmology) -> dict[str, Any]:
    """Return the densities and the Hubble constant in the forms that `consistency` adds."""
    return {name: x(cosmology) for name, (x, _) in _DERIVED.items() if name not in AMPLITUDES}


def cure_for(name: str) -> str:
    """Return how to have one of `OTHER_NAMES` used."""
    if name in _SYNONYMS:
        return f"Give it as {_SYNONYMS[name]}."
    if name in _DERIVED:
        return (
            "Remove it; or give it in place of the parameter that it determines, with the "
            "standard library's consistency module first in the pipeline."
        )
    return "Remove it, or run a Boltzmann module that takes it, with [clustercal] power = block."


def require_agreement(cosmology: Cosmology, stated: Mapping[str, float]) -> None:
    """Refuse any of `OTHER_NAMES` whose value is not the one that `cosmology` implies."""
    for name, value in stated.items():
        if name in _SYNONYMS:
            implied, allowed = getattr(cosmology, _SYNONYMS[name]), 5e-4
        else:
            function, allowed = _DERIVED.get(name) or _ASSUMED[name]
            implied = function(cosmology)
        if not cosmology.mnu and "massive" in name:
            continue
        if implied is None or abs(value - implied) > allowed:
            amplitude = "sigma_8" if cosmology.sigma_8 else "a_s"
            model = f"takes its amplitude from {amplitude}, and " * (name in AMPLITUDES)
            model += "would ignore it" if implied is None else f"would use {implied:.5g}"
            raise InputError(
                f"[{COSMOLOGY_SECTION}] {name} = {value:.5g}, but the model {model}. "
                + cure_for(name)
            )


# --------------------------------------------------------------------------------------------------
# Checks on the distances and spectra that another module has tabulated.

# With these steps, in ln(1 + z) and in ln k, interpolation moves w(theta) by under 0.2%.
MAX_Z_STEP = 0.15
MAX_K_STEP = 0.16
_WIGGLES = (0.03, 0.3)  # h / Mpc
_LINEAR_K = 1e-3  # h / Mpc


def _widest_step(nodes: FloatArray, low: float, high: float) -> float:
    reaches = (nodes[1:] > low) & (nodes[:-1] < high)
    return float(np.diff(np.log(nodes))[reaches].max(initial=0))


def require_fine(section: str, z: FloatArray, z_max: float, k_h: FloatArray | None = None) -> None:
    """Refuse a table whose redshifts up to `z_max`, or wavenumbers, are too far apart."""
    if len(z) < 4 or _widest_step(1 + np.sort(z), 1, 1 + z_max) > MAX_Z_STEP:
        raise InputError(
            f"{section} has {len(z)} redshifts from {z.min():g} to {z.max():g}, too few to "
            f"interpolate. It needs at least 4, in steps under {MAX_Z_STEP} (1 + z). Raise nz in "
            "the module that writes it."
        )
    if k_h is not None and (k_h[0] > 2 * _LINEAR_K or _widest_step(k_h, *_WIGGLES) > MAX_K_STEP):
        raise InputError(
            f"{section} has {len(k_h)} wavenumbers from {k_h[0]:.2g} to {k_h[-1]:.2g} h/Mpc, too "
            f"few to interpolate. They must start by {2 * _LINEAR_K:g}, in steps under "
            f"{MAX_K_STEP} in ln k. Raise nk in the module that writes it."
        )


def _require_same(what: str, found: FloatArray, expected: FloatArray, allowed: float) -> None:
    error = np.max(np.abs(found / expected - 1), initial=0)
    if not error <= allowed:
        raise InputError(
            f"The tables of [clustercal] power = block disagree: {what} differ by {error:.1%}. "
            "They must all be of the stated cosmology, in the standard library's units. A module "
            "that rescales one spectrum must rescale all; or give sigma_8 to camb itself."
        )


def require_consistent(
    total: Universe, cdm_baryon: FloatArray | None, stated: Mapping[str, float]
) -> None:
    """Refuse tables that contradict each other, or the `stated` sigma_8, w, wa and omega_nu."""
    z, k_h = total.z, total.k / total.h0
    # Radiation, and neutrinos that are still fast, count for under 1e-3 here.
    near = z <= (min(2.0, total.z_power[-1]) if "w" in stated else 0)
    cosmology = Cosmology(total.omega_m, total.h0, w=stated.get("w", -1), wa=stated.get("wa", 0))
    hubble = hubble_rate(cosmology, z[near])
    _require_same("distances/h and that of h0, omega_m, w and wa", total.hubble[near], hubble, 2e-3)

    near = z <= total.z_power[-1]
    chi = scipy.interpolate.CubicSpline(z, 1 / total.hubble).antiderivative()(z[near][1:])
    found = total.chi[near][1:] - total.chi[0]
    _require_same("distances/d_m and the integral of 1 / h", found, chi, 2e-3)

    large = np.searchsorted(k_h, _LINEAR_K)
    what = "matter_power_nl and matter_power_lin on large scales"
    _require_same(what, total.nonlinear[:, large], total.linear[:, large], 0.01)
    if cdm_baryon is not None:
        # Neutrinos cluster like the rest on the largest scales, and not at all on the smallest.
        most = total.linear * (1 - stated["omega_nu"] / total.omega_m) ** -2
        expected = np.clip(cdm_baryon, total.linear, most)
        what = "cdm_baryon_power_lin and matter_power_lin, beyond the effect of neutrinos,"
        _require_same(what, cdm_baryon[:, large:], expected[:, large:], 0.005)
    if "sigma_8" in stated and total.z_power[0] == 0:
        sigma_8 = rms_contrast(8 / total.h0, on_fine_grid(total.k, total.linear[0]))
        what = "sigma_8 and that of matter_power_lin"
        _require_same(what, np.array(sigma_8), np.array(stated["sigma_8"]), 0.005)
