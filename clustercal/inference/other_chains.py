"""Other codes' chains, with their cosmological parameters named by meaning and not by spelling."""

import contextlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.cosmology.universe import Cosmology
from clustercal.errors import InputError
from clustercal.parameters import MNU

Columns = dict[str, FloatArray]

_BURN_IN = 0.3
# So many independent samples give a standard deviation to 7%.
_FEWEST_SAMPLES = 100
# The CosmoSIS standard library's names, with those of CosmoMC, CAMB, CLASS and MontePython.
_SPELLINGS = {
    "h0": "h",
    "omega_m": "omegam omega0_m",
    "omega_b": "omegab omega0_b",
    "omega_c": "omegac omega_cdm omega0_cdm",
    "omega_lambda": "omegal omega_l omega_de",
    "omega_k": "omegak omk",
    "ommh2": "omegamh2",
    "ombh2": "omegabh2",
    "omch2": "omegach2",
    "sigma_8": "sigma8 sigma8_input sigma_8_input",
    "s_8": "s8 s_8_input",
    "a_s": "as",
    "a_s_1e9": "as_1e9",
    "log1e10as": "loga ln10^{10}a_s ln_a_s_1e10",
    "n_s": "ns",
    "w": "w0 w_0 w0_fld",
    "wa": "w_a wa_fld",
    "mnu": "m_nu m_tot",
    "nnu": "neff n_eff",
    "tau": "tau_reio",
}
_OUR_NAME = {each: ours for ours, theirs in _SPELLINGS.items() for each in theirs.split()}
# In CLASS a small omega is a density times h^2. In CosmoSIS, which has no capitals, it is not.
_TIMES_H2 = {"omega_m": "ommh2", "omega_b": "ombh2", "omega_cdm": "omch2", "omega_c": "omch2"}
_ONLY_CLASS = {"omega_cdm", "ln10^{10}A_s", "ln_A_s_1e10", "tau_reio", "100theta_s", "theta_s_100"}
_ONLY_COSMOSIS = {"h0", "a_s", "sigma_8", "s_8"}

# Each parameter from others. The first rule whose columns are there is used.
_RULES: list[tuple[str, Callable[[Columns], FloatArray]]] = [
    ("h0", lambda c: c["hubble"] / 100),
    ("omega_b", lambda c: c["ombh2"] / c["h0"] ** 2),
    ("omega_c", lambda c: c["omch2"] / c["h0"] ** 2),
    ("omega_m", lambda c: c["ommh2"] / c["h0"] ** 2),
    ("omega_m", lambda c: 1 - c["omega_lambda"] - c.get("omega_k", 0)),
    ("omega_m", lambda c: c["omega_b"] + c["omega_c"] + _omega_nu(c)),
    ("sigma_8", lambda c: c["s_8"] / np.sqrt(c["omega_m"] / 0.3)),
    ("sigma_8", lambda c: c["s8omegamp5"] / np.sqrt(c["omega_m"])),
    ("a_s", lambda c: 1e-10 * np.exp(c["log1e10as"])),
    ("a_s", lambda c: 1e-9 * c["a_s_1e9"]),
    # A values file may vary these instead, before the standard library's consistency module.
    ("hubble", lambda c: 100 * c["h0"]),
    ("ombh2", lambda c: c["omega_b"] * c["h0"] ** 2),
    ("omch2", lambda c: c["omega_c"] * c["h0"] ** 2),
    ("ommh2", lambda c: c["omega_m"] * c["h0"] ** 2),
    ("s_8", lambda c: c["sigma_8"] * np.sqrt(c["omega_m"] / 0.3)),
    ("log1e10as", lambda c: np.log(1e10 * c["a_s"])),
    ("a_s_1e9", lambda c: 1e9 * c["a_s"]),
]


def _omega_nu(columns: Columns) -> FloatArray:
    """Return the neutrinos' density: as sampled, or else for the usual least mass."""
    if "omnuh2" in columns:
        return columns["omnuh2"] / columns["h0"] ** 2
    # CLASS's m_ncdm is the mass of one of an unstated number of neutrinos, so it will not do.
    mass: Any = columns["mnu"] if "m_ncdm" in columns else columns.get("mnu", MNU.default)
    return Cosmology(mnu=mass, h0=1.0).omega_nu / columns["h0"] ** 2


def our_name(name: str) -> str:
    """Return our name for a cosmological parameter that is spelt, in lower case, another way."""
    return _OUR_NAME.get(name, name)


def by_meaning(columns: Columns) -> Columns:
    """Add our names to a chain's cosmological columns, and every parameter that follows."""
    found = {our_name(name): values for name, values in columns.items()} | columns
    # Without its capital, only its size tells H0 in km/s/Mpc from h.
    if "h0" in found and np.median(found["h0"]) > 5:
        found["h0"] = found["h0"] / 100
    for name, rule in _RULES:
        if name not in found:
            with contextlib.suppress(KeyError):
                found[name] = rule(found)
    return found


def _load(root: str) -> Any:
    """Return GetDist's samples of the posterior: past any burn-in, and at a temperature of 1."""
    from getdist import IniFile, MCSamples, loadMCSamples  # slow to import

    if (header := MCSamples(root)).paramNames is None:
        raise FileNotFoundError("nothing names its columns")
    burn_in = _BURN_IN if header.sampler == "mcmc" else 0
    samples = loadMCSamples(root, no_cache=True, settings={"ignore_rows": burn_in})
    temperature = samples.properties.float("temperature", 1.0)
    # CosmoMC states it only in its copy of the input, in which action 0 is sampling.
    if Path(inputs := f"{root}.inputparams").is_file() and not IniFile(inputs).int("action", 0):
        temperature = IniFile(inputs).float("temperature", temperature)
    samples.cool(temperature)
    return samples


def _is_times_h2(name: str, label: str, names: set[str], of_class: bool) -> bool | None:
    """Say whether a density with a small omega includes h^2; or None, if nothing shows it."""
    if of_class or f"O{name[1:]}" in names or re.search(r"\\omega|h\^?\{?2", label):
        return True
    return False if "\\Omega" in label or names & _ONLY_COSMOSIS else None


def read_getdist_chain(path: Path) -> tuple[Columns, FloatArray]:
    """Return the columns and weights of all files of a chain of CosmoMC, Cobaya or MontePython."""
    try:
        with contextlib.redirect_stdout(None):
            samples = _load(re.sub(r"([_.]\d+)?\.txt$", "", str(path.resolve())))
    except Exception as error:  # GetDist raises many kinds.
        raise InputError(
            f"{path} is no chain of CosmoSIS, CosmoMC, Cobaya or MontePython ({error}). Give one, "
            "with its .paramnames or .updated.yaml beside it."
        ) from error
    weights, names = samples.weights, set(samples.getParamNames().list())
    if not (effective := weights.sum() ** 2 / (weights @ weights)) >= _FEWEST_SAMPLES:
        raise InputError(
            f"{path} has {effective:.0f} of the {_FEWEST_SAMPLES} effective samples needed, once "
            "burn-in is dropped and any tempering undone. Give a longer chain."
        )
    theory = (samples.paramNames.info_dict or {}).get("theory") or {}
    of_class = "classy" in theory or bool(names & _ONLY_CLASS)
    columns = {
        our_name(name.lower()): np.full(len(weights), value)
        for name, value in samples.ranges.fixedValueDict().items()
        if our_name(name.lower()) in ("h0", "mnu")
    }
    for each, values in zip(samples.getParamNames().names, samples.samples.T, strict=True):
        name, described = each.name.lower(), " ".join([each.label, *each.renames])
        if each.name in _TIMES_H2:
            if (times_h2 := _is_times_h2(name, described, names, of_class)) is None:
                raise InputError(
                    f"{path}: nothing shows whether its {name} includes h^2, as in CLASS. In its "
                    f".paramnames or .yaml, call it {_TIMES_H2[name]} if so, or else O{name[1:]}."
                )
            name = _TIMES_H2[name] if times_h2 else name
        # MontePython saves a parameter over its scale, with which it starts the label.
        scale = re.match(r"\$?10\^\{(-\d+)\}", each.label)
        columns[name] = values * 10.0 ** int(scale[1]) if scale else values
        for alias in set(each.renames) - _TIMES_H2.keys():
            columns.setdefault(alias.lower(), columns[name])
    return columns, weights
