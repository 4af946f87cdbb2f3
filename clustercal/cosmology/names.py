"""The CosmoSIS standard library's other cosmological parameters, and the values that ours imply.

Our CAMB takes only the fields of `Cosmology`. Any other name must agree with those, or be refused.
"""

import math
from collections.abc import Callable, Mapping

from clustercal.cosmology.universe import Cosmology
from clustercal.errors import InputError
from clustercal.parameters import COSMOLOGY_SECTION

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
_ASSUMED: dict[str, _Implied] = {
    **dict.fromkeys(("nrun", "nrunrun", "n_run", "k", "delta_neff"), (lambda _: 0.0, 0.0)),
    **dict.fromkeys(
        ("num_massive_neutrinos", "num_nu_massive", "massive_nu"), (lambda _: 1.0, 0.0)
    ),
    **dict.fromkeys(
        ("massless_nu", "num_nu_massless"), (lambda c: c.nnu * (2 / 3 if c.mnu else 1), 0.02)
    ),
    "standard_neutrino_neff": (lambda _: 3.044, 0.005),
    "tcmb": (lambda _: 2.7255, 1e-3),
    "yhe": (lambda _: 0.245, 0.006),
    "cs2_de": (lambda _: 1.0, 0.0),
    "k_s": (lambda _: 0.05, 0.0),
    "cosmomc_theta": (lambda _: None, 0.0),
    "sigma_12": (lambda _: None, 0.0),
}
OTHER_NAMES = {*_DERIVED, *_SYNONYMS, *_ASSUMED}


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
