"""The ini files of surveys and cosmologies."""

import runpy
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, make_dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from clustercal.arrays import SQUARE_DEGREE, FloatArray
from clustercal.config import Config, read_config
from clustercal.errors import InputError, suggest
from clustercal.forecast.fiducial import Fiducial
from clustercal.forecast.model import COSMOLOGICAL
from clustercal.forecast.survey import (
    OBSERVED_MASS,
    RICHNESS,
    Observable,
    Survey,
    Values,
    WthetaSettings,
)
from clustercal.halos.bias import HALO_BIASES
from clustercal.halos.mass_function import MASS_FUNCTIONS
from clustercal.parameters import PARAMETERS
from clustercal.selection.assembly_bias import SECONDARY_BIASES, SecondarySeries, secondary_series

SURVEYS = Path(__file__).with_name("surveys")
COSMOLOGIES = Path(__file__).with_name("cosmologies")
DEFAULT_COSMOLOGY = "WMAP3"
MOST_SLICES = 100
MOST_BINS = 20

# Inside these ranges the quadratures hold, and a slip of units falls outside them.
_RANGES = {
    "area": (1, 41253),
    "cell_area": (0.5, 1000),
    "z_min": (0, 3),
    "z_max": (0.02, 3),
    "delta_z": (0.02, 1),
    "ln_m_bias": (-2, 2),
    "scatter": (0.025, 1.5),
    "bias_evolution": (-3, 3),
    "scatter_evolution": (-3, 3),
    "ln_richness": (1, 8),
    "mass_slope": (0.3, 1.5),
    "z_slope": (-3, 3),
    "r": (-1, 1),
    "sigma_z": (0, 0.1),
    "n_theta": (1, 50),
    "halo_bias_error": (0, 0.5),
    "omega_de": (0.3, 0.92),
    "w": (-2.5, -0.4),
    "delta_zeta": (1e-5, 1e-4),
    "n_s": (0.6, 1.4),
    "omega_b_h2": (0.005, 0.04),
    "omega_m_h2": (0.05, 0.3),
}

Item = TypeVar("Item")


@dataclass(frozen=True)
class _Geometry:
    area: float
    z_max: float
    z_min: float = 0.0
    delta_z: float = 0.1
    cell_area: float = 10.0


@dataclass(frozen=True)
class _ObservedMass:
    log10_edges: tuple[float, ...]
    scatter: float
    ln_m_bias: float = 0.0
    bias_evolution: float | None = None
    scatter_evolution: float | None = None


@dataclass(frozen=True)
class _Richness:
    edges: tuple[float, ...]
    ln_richness: float = PARAMETERS["richness_mass.ln_richness"].default
    mass_slope: float = PARAMETERS["richness_mass.mass_slope"].default
    z_slope: float = PARAMETERS["richness_mass.z_slope"].default
    scatter: float = PARAMETERS["richness_mass.scatter"].default


@dataclass(frozen=True)
class _AssemblyBias:
    r: float = 0.0
    function: str = "wechsler06"


@dataclass(frozen=True)
class _Halos:
    mass_function: str = "tinker08"
    bias: str = "tinker10"


@dataclass(frozen=True)
class _Cosmology:
    omega_de: float
    delta_zeta: float
    n_s: float
    omega_b_h2: float
    omega_m_h2: float
    w: float = -1.0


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


def _section(config: Config, name: str, kind: type[Item]) -> Item:
    section: Any = config.section(name, kind)
    for key, value in asdict(section).items():
        if key in _RANGES and value is not None and not _RANGES[key][0] <= value <= _RANGES[key][1]:
            low, high = _RANGES[key]
            raise InputError(
                f"{config.name}: [{name}] {key} = {value:g}. Give a value from {low:g} to {high:g}."
            )
    return section


def _choice(config: Config, key: str, name: str, table: Mapping[str, Item]) -> Item:
    if name.lower() not in table:
        raise InputError(
            f"{config.name}: {key} = {name} is unknown. {suggest(name.lower(), table)}"
        )
    return table[name.lower()]


def _slices(config: Config, geometry: _Geometry) -> FloatArray:
    slices = (geometry.z_max - geometry.z_min) / geometry.delta_z
    if abs(slices - round(slices)) > 1e-6 or not 1 <= round(slices) <= MOST_SLICES:
        raise InputError(
            f"{config.name}: [survey] z_min to z_max holds {slices:.4g} slices of delta_z. "
            f"Make that a whole number from 1 to {MOST_SLICES}."
        )
    return np.linspace(geometry.z_min, geometry.z_max, round(slices) + 1)


def _edges(config: Config, key: str, given: Sequence[float], low: float, high: float) -> FloatArray:
    edges = np.array(given)
    rising = 2 <= len(edges) <= MOST_BINS + 1 and np.all(edges[1:] > edges[:-1])
    if not (rising and low <= edges[0] and edges[-2] <= high):
        raise InputError(
            f"{config.name}: {key} = {' '.join(f'{edge:g}' for edge in edges)}. Give the rising "
            f"edges of 1 to {MOST_BINS} bins, each of which starts between {low:g} and {high:g}."
        )
    return edges


def _observable(config: Config, z_max: float) -> tuple[Observable, FloatArray, Values]:
    if ("richness" in config.sections) == ("observed_mass" in config.sections):
        raise InputError(f"{config.name}: give one of [observed_mass] and [richness].")
    if "richness" in config.sections:
        observable, values = RICHNESS, asdict(_section(config, "richness", _Richness))
        ln_edges = np.log(_edges(config, "[richness] edges", values.pop("edges"), 3, 1000))
    else:
        observable, values = OBSERVED_MASS, asdict(_section(config, "observed_mass", _ObservedMass))
        key = "[observed_mass] log10_edges"
        ln_edges = np.log(10) * _edges(config, key, values.pop("log10_edges"), 12, 15.5)
    far_scatter = values["scatter"] * (1 + z_max) ** (values.get("scatter_evolution") or 0)
    low, high = _RANGES["scatter"]
    if not low <= far_scatter <= high:
        raise InputError(
            f"{config.name}: scatter_evolution takes the scatter to {far_scatter:.2g} at z_max. "
            f"Keep it from {low:g} to {high:g}."
        )
    values[observable.variance] = values.pop("scatter") ** 2
    return observable, ln_edges, {key: value for key, value in values.items() if value is not None}


def _secondary(config: Config, text: str) -> SecondarySeries:
    path, _, name = text.rpartition(":")
    if not path:
        return secondary_series(_choice(config, "[assembly_bias] function", text, SECONDARY_BIASES))
    try:
        return secondary_series(runpy.run_path(path)[name])
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{config.name}: [assembly_bias] function = {text} failed with {error!r}. It must "
            "name a Python file, and in it a function of two arrays, c' and M / M*."
        ) from error


def _priors(config: Config, names: Sequence[str]) -> dict[str, float]:
    kind = make_dataclass("Priors", [(name, float | None, None) for name in names])
    given = asdict(config.section("priors", kind))
    priors = {name: width for name, width in given.items() if width is not None}
    for name, width in priors.items():
        if not (width >= 1e-8 or (width == 0 and name != "r")):
            raise InputError(
                f"{config.name}: [priors] {name} = {width:g}. Give a width of 1e-8 or more"
                + ("." if name == "r" else ", or 0 to fix the parameter.")
            )
    return priors


def _fiducial(config: Config) -> Fiducial:
    config.check_sections(["cosmology", "priors"])
    given = _section(config, "cosmology", _Cosmology)
    amplitude, baryons, matter = np.log([given.delta_zeta, given.omega_b_h2, given.omega_m_h2])
    return Fiducial(
        given.omega_de, given.w, float(amplitude), given.n_s, float(baryons), float(matter)
    )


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

    geometry = _section(config, "survey", _Geometry)
    if geometry.cell_area > geometry.area:
        raise InputError(f"{config.name}: [survey] cell_area exceeds area. Make the cells smaller.")
    observable, ln_edges, values = _observable(config, geometry.z_max)
    assembly = _section(config, "assembly_bias", _AssemblyBias)
    halos = config.section("halos", _Halos)
    return Survey(
        name=f"{config.name} in {universe.name}",
        area=geometry.area * SQUARE_DEGREE,
        cell_area=geometry.cell_area * SQUARE_DEGREE,
        z_edges=_slices(config, geometry),
        ln_edges=ln_edges,
        observable=observable,
        values=values,
        r=assembly.r,
        multiplicity=_choice(config, "[halos] mass_function", halos.mass_function, MASS_FUNCTIONS),
        halo_bias=_choice(config, "[halos] bias", halos.bias, HALO_BIASES),
        secondary=_secondary(config, assembly.function),
        priors=_priors(universe, COSMOLOGICAL) | _priors(config, [*COSMOLOGICAL, *values, "r"]),
        wtheta=_section(config, "wtheta", WthetaSettings) if "wtheta" in config.sections else None,
    ), fiducial
