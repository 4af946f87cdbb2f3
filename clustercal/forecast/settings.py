"""The ini files of surveys and cosmologies."""

import runpy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, field, make_dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from clustercal.arrays import SQUARE_DEGREE, FloatArray
from clustercal.config import Config, read_config
from clustercal.errors import InputError, choose, suggest
from clustercal.forecast.fiducial import Fiducial
from clustercal.forecast.survey import OBSERVED_MASS, SCATTER_RANGE, Survey
from clustercal.halos.bias import HALO_BIAS_MODELS
from clustercal.halos.mass_function import MASS_FUNCTIONS
from clustercal.parameters import MNU, N_S, WA, W
from clustercal.selection.assembly_bias import SECONDARY_BIASES, SecondarySeries, secondary_series
from clustercal.selection.richness import RICHNESS_MODELS, RichnessModel
from clustercal.selection.richness_mass import ForwardOptions

SURVEYS = Path(__file__).with_name("surveys")
COSMOLOGIES = Path(__file__).with_name("cosmologies")
DEFAULT_COSMOLOGY = "WMAP3"
MOST_SLICES = 100
MOST_BINS = 20


class _Key(NamedTuple):
    """A key of a config. A default of None leaves it out, and MISSING requires it."""

    meaning: str = ""
    default: Any = MISSING
    limits: tuple[float, float] = (-np.inf, np.inf)
    kind: Any = float


_EDGES = tuple[float, ...]
# Inside these ranges the quadratures hold, and a slip of units falls outside them.
_SURVEY = {
    "area": _Key("The survey's square degrees.", limits=(1, 41253)),
    "cell_area": _Key("One cell's square degrees.", 10.0, (0.5, 1000)),
    "z_min": _Key("The lowest redshift.", 0.0, (0, 3)),
    "z_max": _Key("The highest redshift.", limits=(0.02, 3)),
    "delta_z": _Key(f"The width of each of up to {MOST_SLICES} slices.", 0.1, (0.02, 1)),
}
_MASS_ERRORS = {
    "ln_m_bias": "The offset of ln M_obs at fixed mass; 0 unless it is given.",
    "bias_evolution": "Giving it makes the offset a power of 1 + z, with this free exponent.",
    "scatter_evolution": "The same for the scatter.",
}
_OBSERVED_MASS = {
    each.name: _Key(_MASS_ERRORS.get(each.name, ""), None, each.limits)
    for each in OBSERVED_MASS.parameters
} | {
    "scatter": _Key("The scatter of ln M_obs at fixed mass.", limits=SCATTER_RANGE),
    "log10_edges": _Key(
        f"Edges of up to {MOST_BINS} bins in log10(M_obs h / Msun); the last may be `inf`.",
        kind=_EDGES,
    ),
}
_RICHNESS = {
    "edges": _Key(f"Edges of up to {MOST_BINS} bins, from richness 3.", kind=_EDGES),
    "model": _Key(
        "Any `richness_model` of a fit. Its parameters are further keys here, with their usual "
        "defaults. Remove or empty those of another model.",
        ForwardOptions.richness_model,
        kind=str,
    ),
}
_COSMOLOGY = {
    "omega_de": _Key("The density of dark energy, in flat space.", limits=(0.3, 0.92)),
    "w": _Key("Its equation of state.", W.default, (-2.5, -0.4)),
    "delta_zeta": _Key("The root of A_s at k = 0.05 / Mpc.", limits=(1e-5, 1e-4)),
    "n_s": _Key("The spectral index.", limits=N_S.limits),
    "omega_b_h2": _Key("The physical density of baryons.", limits=(0.005, 0.04)),
    "omega_m_h2": _Key("The physical density of all matter.", limits=(0.05, 0.3)),
    **{
        each.name: _Key(f"{each.meaning}. Giving it makes it a free parameter.", None, each.limits)
        for each in (WA, MNU)
    },
}
_ASSEMBLY_BIAS = {
    "r": _Key(
        "The correlation of the intrinsic scatter with concentration; for other models than "
        "`lognormal`, of the whole scatter.",
        0.0,
        (-1, 1),
    ),
    "function": _Key(
        "Or `FILE.py:NAME`, which is run as Python: a function of the arrays c' and M / M* that "
        "returns the relative bias.",
        "wechsler06",
        kind=str,
    ),
}
_HALOS = {
    "mass_function": _Key(
        f"One of {', '.join(MASS_FUNCTIONS)}.", ForwardOptions.mass_function, kind=str
    ),
    "bias": _Key(f"One of {', '.join(HALO_BIAS_MODELS)}.", ForwardOptions.halo_bias, kind=str),
}
_WTHETA = {
    "sigma_z": _Key("The photo-z error over 1 + z.", limits=(0, 0.1)),
    "theta_max": _Key("The largest angle in arcmin: one, or one for each slice.", kind=_EDGES),
    "theta_min": _Key("The smallest angle. Give this, `r_min` or neither.", (), kind=_EDGES),
    "r_min": _Key("The smallest separation, in physical Mpc/h; by default 5.", None),
    "n_theta": _Key("The number of angular bins.", 4, (1, 50), int),
    "halo_bias_error": _Key("The fractional error of the halo bias.", 0.06, (0, 0.5)),
}
SECTIONS = {
    "survey": _SURVEY,
    "observed_mass": _OBSERVED_MASS,
    "richness": _RICHNESS,
    "assembly_bias": _ASSEMBLY_BIAS,
    "halos": _HALOS,
    "wtheta": _WTHETA,
    "cosmology": _COSMOLOGY,
}


def _locate(name: str, folder: Path, kind: str) -> Path:
    built_in = {path.stem.upper(): path for path in folder.glob("*.ini")}
    if name.upper() in built_in:
        return built_in[name.upper()]
    if not Path(name).exists():
        raise InputError(
            f"{name} is neither a file nor a built-in {kind}. {suggest(name.upper(), built_in)}"
        )
    return Path(name)


def _read(name: str, folder: Path, kind: str, overrides: Sequence[str]) -> Config:
    path = _locate(name, folder, kind)
    sections = read_config(path, overrides).sections
    return Config(name.upper() if path.parent == folder else name, sections)


def _section(config: Config, name: str, keys: Mapping[str, _Key]) -> dict[str, Any]:
    """Return a section's values in the order of `keys`, without those that are left out."""
    fields = [(key, each.kind, field(default=each.default)) for key, each in keys.items()]
    values = vars(config.section(name, make_dataclass(name, fields, kw_only=True)))
    for key, (_, _, (low, high), _) in keys.items():
        if isinstance(value := values[key], int | float) and not low <= value <= high:
            raise InputError(
                f"{config.name}: [{name}] {key} = {value:g}. Give a value from {low:g} to {high:g}."
            )
    return {key: value for key, value in values.items() if value is not None}


def _slices(config: Config, z_min: float, z_max: float, delta_z: float) -> FloatArray:
    slices = (z_max - z_min) / delta_z
    if abs(slices - round(slices)) > 1e-6 or not 1 <= round(slices) <= MOST_SLICES:
        raise InputError(
            f"{config.name}: [survey] z_min to z_max holds {slices:.4g} slices of delta_z. "
            f"Make that a whole number from 1 to {MOST_SLICES}."
        )
    return np.linspace(z_min, z_max, round(slices) + 1)


def _edges(config: Config, key: str, given: Sequence[float], low: float, high: float) -> FloatArray:
    edges = np.array(given)
    rising = 2 <= len(edges) <= MOST_BINS + 1 and np.all(edges[1:] > edges[:-1])
    if not (rising and low <= edges[0] and edges[-2] <= high):
        raise InputError(
            f"{config.name}: {key} = {' '.join(f'{edge:g}' for edge in edges)}. Give the rising "
            f"edges of 1 to {MOST_BINS} bins, each of which starts between {low:g} and {high:g}."
        )
    return edges


def _observable(config: Config, z_max: float) -> tuple[RichnessModel, FloatArray, dict[str, float]]:
    if ("richness" in config.sections) == ("observed_mass" in config.sections):
        raise InputError(f"{config.name}: give one of [observed_mass] and [richness].")
    if "richness" in config.sections:
        name = config.sections["richness"].get("model") or ForwardOptions.richness_model
        model = choose(RICHNESS_MODELS, name, f"{config.name}: [richness] model")
        keys = {
            each.name: _Key(each.meaning, each.default, each.limits) for each in model.parameters
        }
        # An empty key is one of another model's, which -p has cleared.
        config.sections["richness"] = {k: x for k, x in config.sections["richness"].items() if x}
        if "scatter" in keys:
            keys["scatter"] = keys["scatter"]._replace(
                limits=(SCATTER_RANGE[0], keys["scatter"].limits[1])
            )
        values = _section(config, "richness", keys | _RICHNESS)
        del values["model"]
        edges = _edges(config, "[richness] edges", values.pop("edges"), 3, 1000)
        return model, np.log(edges), values

    values = {"ln_m_bias": 0.0} | _section(config, "observed_mass", _OBSERVED_MASS)
    far_scatter = values["scatter"] * (1 + z_max) ** values.get("scatter_evolution", 0)
    if not SCATTER_RANGE[0] <= far_scatter <= SCATTER_RANGE[1]:
        raise InputError(
            f"{config.name}: scatter_evolution takes the scatter to {far_scatter:.2g} at z_max. "
            f"Keep it from {SCATTER_RANGE[0]:g} to {SCATTER_RANGE[1]:g}."
        )
    edges = _edges(config, "[observed_mass] log10_edges", values.pop("log10_edges"), 12, 15.5)
    return OBSERVED_MASS, np.log(10) * edges, values


def _secondary(config: Config, text: str) -> SecondarySeries:
    path, _, name = text.rpartition(":")
    if not path:
        setting = f"{config.name}: [assembly_bias] function"
        return secondary_series(choose(SECONDARY_BIASES, text, setting))
    try:
        return secondary_series(runpy.run_path(path)[name])
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{config.name}: [assembly_bias] function = {text} failed with {error!r}. It must "
            "name a Python file, and in it a function of two arrays, c' and M / M*."
        ) from error


def _priors(config: Config, names: Iterable[str]) -> dict[str, float]:
    priors = _section(config, "priors", dict.fromkeys(names, _Key(default=None)))
    for name, width in priors.items():
        if not (width >= 1e-8 or (width == 0 and name != "r")):
            raise InputError(
                f"{config.name}: [priors] {name} = {width:g}. Give a width of 1e-8 or more"
                + ("." if name == "r" else ", or 0 to fix the parameter.")
            )
    return priors


def _fiducial(config: Config) -> Fiducial:
    config.check_sections(["cosmology", "priors"])
    given = _section(config, "cosmology", _COSMOLOGY)
    for name in ("delta_zeta", "omega_b_h2", "omega_m_h2"):
        given[f"ln_{name}"] = float(np.log(given.pop(name)))
    # Massless neutrinos are the paper's model, in which their mass is no parameter.
    given["mnu"] = given.get("mnu") or None
    return Fiducial(**given)


def read_forecast(
    survey: str,
    cosmology: str | None = None,
    scatter: float | None = None,
    r: float | None = None,
    overrides: Sequence[str] = (),
) -> tuple[Survey, Fiducial]:
    """Read a survey and a cosmology, each a built-in name or the path of an ini file.

    `overrides` are written ``section.key=value``. `scatter` and `r` replace the survey's own.
    """
    cosmological = [text for text in overrides if text.strip().lower().startswith("cosmology.")]
    config = _read(survey, SURVEYS, "survey", [t for t in overrides if t not in cosmological])
    config.check_sections(
        ["survey", "observed_mass", "richness", "assembly_bias", "halos", "priors", "wtheta"]
    )
    binned_by = "richness" if "richness" in config.sections else "observed_mass"
    for section, key, value in ((binned_by, "scatter", scatter), ("assembly_bias", "r", r)):
        if value is not None:
            config.sections.setdefault(section, {})[key] = str(value)
    universe = _read(cosmology or DEFAULT_COSMOLOGY, COSMOLOGIES, "cosmology", cosmological)
    fiducial = _fiducial(universe)

    geometry = _section(config, "survey", _SURVEY)
    area, cell_area = (geometry.pop(key) * SQUARE_DEGREE for key in ("area", "cell_area"))
    if cell_area > area:
        raise InputError(f"{config.name}: [survey] cell_area exceeds area. Make the cells smaller.")
    observable, ln_edges, values = _observable(config, geometry["z_max"])
    variance = "var_ln_m" if observable is OBSERVED_MASS else "var_ln_richness"
    if "scatter" in values:
        values[variance] = values.pop("scatter") ** 2
    assembly = _section(config, "assembly_bias", _ASSEMBLY_BIAS)
    halos, where = _section(config, "halos", _HALOS), f"{config.name}: [halos]"
    choose(HALO_BIAS_MODELS, halos["bias"], f"{where} bias")
    names = [*fiducial.values, *values, "r"]
    return Survey(
        name=f"{config.name} in {universe.name}",
        area=area,
        cell_area=cell_area,
        z_edges=_slices(config, **geometry),
        ln_edges=ln_edges,
        observable=observable,
        values=values,
        variance=variance,
        r=assembly["r"],
        multiplicity=choose(MASS_FUNCTIONS, halos["mass_function"], f"{where} mass_function"),
        halo_bias=halos["bias"].lower(),
        secondary=_secondary(config, assembly["function"]),
        priors=_priors(universe, fiducial.values) | _priors(config, names),
        wtheta=_section(config, "wtheta", _WTHETA) if "wtheta" in config.sections else None,
    ), fiducial
