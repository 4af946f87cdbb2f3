"""A planned survey and its cosmology, and the ini files that describe them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from clustercal.arrays import SQUARE_DEGREE, FloatArray, midpoints
from clustercal.config import Between, Config, optional_numbers, read_config
from clustercal.cosmology.universe import Cosmology
from clustercal.errors import InputError, choose, suggest
from clustercal.halos.bias import HALO_BIAS_MODELS
from clustercal.halos.mass_function import MASS_FUNCTIONS, HaloTable, Multiplicity
from clustercal.parameters import MNU, N_S, WA, Parameter, W
from clustercal.plugins import resolve
from clustercal.selection import richness
from clustercal.selection.boost import SECONDARY_BIASES, SecondarySeries, secondary_series
from clustercal.selection.richness import RICHNESS_MODELS, Observable, RichnessModel
from clustercal.selection.richness_mass import ForwardOptions

# --------------------------------------------------------------------------------------------------
# A planned survey, and the observables by which it may bin its clusters.

Values = Mapping[str, float]
# Of ln M_obs at fixed mass. The grid in mass does not resolve a narrower scatter.
SCATTER_RANGE = (0.025, 1.5)
_LIMITS = {"ln_m_bias": (-2.0, 2.0), "scatter": SCATTER_RANGE}
# The paper's observable: a mass with a log-normal error, in the form of a richness model.
OBSERVED_MASS = RichnessModel(
    tuple(
        Parameter("observed_mass", name, name, "", default, _LIMITS.get(name, (-3, 3)), "")
        for name, default in vars(richness.ObservedMassModel()).items()
    ),
    lambda table, *values: richness.log_observed_mass(table, richness.ObservedMassModel(*values)),
)


def paper_parameters(cosmology: Cosmology) -> dict[str, float]:
    """Return a cosmology under the names that a forecast's users type and read.

    The first six are those of Wu, Rozo & Wechsler (2008), Table 2. Their priors are Gaussian in
    these, so they are also the axes of the Fisher matrix. The models take only a `Cosmology`.
    """
    return {
        "omega_de": 1 - cosmology.omega_m,
        "w": cosmology.w,
        "ln_delta_zeta": math.log(cosmology.a_s) / 2,
        "n_s": cosmology.n_s,
        "ln_omega_b_h2": math.log(cosmology.omega_b * cosmology.h0**2),
        "ln_omega_m_h2": math.log(cosmology.omega_m * cosmology.h0**2),
        "wa": cosmology.wa,
        "mnu": cosmology.mnu,
    }


def cosmology_of(values: Values) -> Cosmology:
    """Invert `paper_parameters`. `wa` and `mnu` are 0 unless they are given."""
    h0 = float(np.sqrt(np.exp(values["ln_omega_m_h2"]) / (1 - values["omega_de"])))
    return Cosmology(
        omega_m=1 - values["omega_de"],
        h0=h0,
        omega_b=float(np.exp(values["ln_omega_b_h2"])) / h0**2,
        a_s=float(np.exp(2 * values["ln_delta_zeta"])),
        **{name: values.get(name, 0.0) for name in ("n_s", "w", "wa", "mnu")},
    )


def moved(cosmology: Cosmology, name: str, change: float) -> Cosmology:
    """Return the cosmology with a change added to one of its `paper_parameters`."""
    values = paper_parameters(cosmology)
    return cosmology_of(values | {name: values[name] + change})


@dataclass(frozen=True, eq=False)
class Survey:
    """The cells and bins of a survey, and the true model of its clusters. Areas are steradians.

    `values` are the observable's parameters, with any scatter squared and named `variance`, as in
    Wu, Rozo & Wechsler (2008). `r` is its correlation with the secondary property. `cosmological`
    names the `paper_parameters` that the forecast has. `priors` holds Gaussian widths by parameter;
    a width of 0 fixes the parameter.
    """

    name: str
    area: float
    cell_area: float
    z_edges: FloatArray
    ln_edges: FloatArray
    observable: RichnessModel
    values: Values
    variance: str
    r: float
    multiplicity: Multiplicity
    halo_bias: str
    secondary: SecondarySeries
    cosmological: list[str]
    priors: Values
    wtheta: "PlannedWtheta | None"

    @property
    def cells(self) -> float:
        """The number of cells in each slice."""
        return self.area / self.cell_area

    @property
    def z_middle(self) -> FloatArray:
        """The middle of each slice."""
        return midpoints(self.z_edges)

    def distribution(self, table: HaloTable, values: Values) -> Observable:
        """Return the observable's distribution on the nodes of a table."""
        values = {**values, "scatter": np.sqrt(values.get(self.variance, 0.0))}
        parameters, distribution = self.observable.parameters, self.observable.distribution
        return distribution(table, *(values.get(each.name, each.default) for each in parameters))


# --------------------------------------------------------------------------------------------------
# The ini files of surveys and cosmologies.

SURVEYS = Path(__file__).with_name("surveys")
COSMOLOGIES = Path(__file__).with_name("cosmologies")
DEFAULT_COSMOLOGY = "WMAP3"
# Beyond these a forecast would take minutes.
MOST_SLICES = 100
MOST_BINS = 20


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """The section [survey]."""

    area: Annotated[float, Between(1, 41253)]
    """The survey's square degrees."""
    cell_area: Annotated[float, Between(0.5, 1000)] = 10.0
    """One cell's square degrees."""
    z_min: Annotated[float, Between(0, 3)] = 0.0
    """The lowest redshift."""
    z_max: Annotated[float, Between(0.02, 3)]
    """The highest redshift."""
    delta_z: Annotated[float, Between(0.02, 1)] = 0.1
    """The width of each of up to 100 slices."""


@dataclass(frozen=True, kw_only=True)
class ObservedMass:
    """The section [observed_mass]."""

    ln_m_bias: Annotated[float, Between(-2, 2)] = 0.0
    """The offset of ln M_obs at fixed mass."""
    scatter: Annotated[float, Between(*SCATTER_RANGE)]
    """The scatter of ln M_obs at fixed mass."""
    bias_evolution: Annotated[float | None, Between(-3, 3)] = None
    """Giving it makes the offset a power of 1 + z, with this free exponent."""
    scatter_evolution: Annotated[float | None, Between(-3, 3)] = None
    """The same for the scatter."""
    log10_edges: tuple[float, ...]
    """Edges of up to 20 bins in log10(M_obs h / Msun); the last may be `inf`."""


@dataclass(frozen=True)
class RichnessBins:
    """The section [richness]."""

    edges: tuple[float, ...]
    """Edges of up to 20 bins, from richness 3."""
    model: str = ForwardOptions.richness_model
    """Any `richness_model` of a fit. Its parameters are further keys here, with their usual
    defaults. Remove or empty those of another model."""


@dataclass(frozen=True)
class AssemblyBias:
    """The section [assembly_bias]."""

    r: Annotated[float, Between(-1, 1)] = 0.0
    """The correlation of the intrinsic scatter with concentration; for other models than
    `lognormal`, of the whole scatter."""
    function: str = "wechsler06"
    """Or `FILE.py:NAME`, which is run as Python: a function of the arrays c' and M / M* that
    returns the relative bias."""


@dataclass(frozen=True)
class HaloFits:
    """The section [halos]."""

    mass_function: str = ForwardOptions.mass_function
    """One of jenkins01, tinker08, tinker10."""
    bias: str = ForwardOptions.halo_bias
    """One of sheth01, tinker10, castro24."""


@dataclass(frozen=True)
class PlannedWtheta:
    """The section [wtheta]."""

    sigma_z: Annotated[float, Between(0, 0.1)]
    """The photo-z error over 1 + z."""
    theta_max: tuple[float, ...]
    """The largest angle in arcmin: one, or one for each slice."""
    theta_min: tuple[float, ...] = ()
    """The smallest angle. Give this, `r_min` or neither."""
    r_min: float | None = None
    """The smallest separation, in physical Mpc/h; by default 5."""
    n_theta: Annotated[int, Between(1, 50)] = 4
    """The number of angular bins."""
    halo_bias_error: Annotated[float, Between(0, 0.5)] = 0.06
    """The fractional error of the halo bias."""


@dataclass(frozen=True, kw_only=True)
class PaperCosmology:
    """The section [cosmology]."""

    omega_de: Annotated[float, Between(0.3, 0.92)]
    """The density of dark energy, in flat space."""
    w: Annotated[float, Between(-2.5, -0.4)] = W.default
    """Its equation of state."""
    delta_zeta: Annotated[float, Between(1e-5, 1e-4)]
    """The root of A_s at k = 0.05 / Mpc."""
    n_s: Annotated[float, Between(*N_S.limits)]
    """The spectral index."""
    omega_b_h2: Annotated[float, Between(0.005, 0.04)]
    """The physical density of baryons."""
    omega_m_h2: Annotated[float, Between(0.05, 0.3)]
    """The physical density of all matter."""
    wa: Annotated[float | None, Between(*WA.limits)] = None
    """The slope of w with 1 - a. Giving it makes it a free parameter."""
    mnu: Annotated[float | None, Between(*MNU.limits)] = None
    """Mass of the one massive neutrino, in eV. Giving it makes it a free parameter."""


# Inside the ranges of their keys the quadratures hold, and a slip of units falls outside them.
SECTIONS = {
    "survey": Geometry,
    "observed_mass": ObservedMass,
    "richness": RichnessBins,
    "assembly_bias": AssemblyBias,
    "halos": HaloFits,
    "wtheta": PlannedWtheta,
    "cosmology": PaperCosmology,
}


def _read(name: str, folder: Path, kind: str, overrides: Sequence[str]) -> Config:
    """Read the built-in file of that name in `folder`, or else the user's own."""
    built_in = {path.stem.upper(): path for path in folder.glob("*.ini")}
    if name.upper() in built_in:
        return Config(name.upper(), read_config(built_in[name.upper()], overrides).sections)
    if not Path(name).exists():
        raise InputError(
            f"{name} is neither a file nor a built-in {kind}. {suggest(name.upper(), built_in)}"
        )
    return read_config(name, overrides)


def _given(config: Config, name: str, kind: type) -> dict[str, Any]:
    """Return a section's values, without the optional ones that are left out."""
    return {key: x for key, x in vars(config.section(name, kind)).items() if x is not None}


def _slices(config: Config, geometry: Geometry) -> FloatArray:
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


def _observable(config: Config, z_max: float) -> tuple[RichnessModel, FloatArray, dict[str, float]]:
    if ("richness" in config.sections) == ("observed_mass" in config.sections):
        raise InputError(f"{config.name}: give one of [observed_mass] and [richness].")
    if "richness" in config.sections:
        name = config.sections["richness"].get("model") or ForwardOptions.richness_model
        model = choose(RICHNESS_MODELS, name, f"{config.name}: [richness] model")
        ranges = {each.name: each.limits for each in model.parameters}
        if "scatter" in ranges:
            ranges["scatter"] = SCATTER_RANGE[0], ranges["scatter"][1]
        # An empty key is one of another model's, which -p has cleared.
        config.sections["richness"] = {k: x for k, x in config.sections["richness"].items() if x}
        values: dict[str, Any] = {each.name: each.default for each in model.parameters}
        values |= _given(config, "richness", optional_numbers(ranges, RichnessBins))
        del values["model"]
        edges = _edges(config, "[richness] edges", values.pop("edges"), 3, 1000)
        return model, np.log(edges), values

    values = _given(config, "observed_mass", ObservedMass)
    far_scatter = values["scatter"] * (1 + z_max) ** values.get("scatter_evolution", 0)
    if not SCATTER_RANGE[0] <= far_scatter <= SCATTER_RANGE[1]:
        raise InputError(
            f"{config.name}: scatter_evolution takes the scatter to {far_scatter:.2g} at z_max. "
            f"Keep it from {SCATTER_RANGE[0]:g} to {SCATTER_RANGE[1]:g}."
        )
    edges = _edges(config, "[observed_mass] log10_edges", values.pop("log10_edges"), 12, 15.5)
    return OBSERVED_MASS, np.log(10) * edges, values


def _secondary(config: Config, text: str) -> SecondarySeries:
    function = resolve(SECONDARY_BIASES, text, f"{config.name}: [assembly_bias] function")
    try:
        return secondary_series(function)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{config.name}: [assembly_bias] function = {text} failed with {error!r}. It must "
            "name a Python file, and in it a function of two arrays, c' and M / M*."
        ) from error


def _priors(config: Config, names: Iterable[str]) -> dict[str, float]:
    priors = _given(config, "priors", optional_numbers(dict.fromkeys(names, (-np.inf, np.inf))))
    for name, width in priors.items():
        if not (width >= 1e-8 or (width == 0 and name != "r")):
            raise InputError(
                f"{config.name}: [priors] {name} = {width:g}. Give a width of 1e-8 or more"
                + ("." if name == "r" else ", or 0 to fix the parameter.")
            )
    return priors


def _fiducial(config: Config) -> dict[str, float]:
    """Return those of the `paper_parameters` that a cosmology's file gives, in their order."""
    config.check_sections(["cosmology", "priors"])
    given = _given(config, "cosmology", PaperCosmology)
    for name in ("delta_zeta", "omega_b_h2", "omega_m_h2"):
        given[f"ln_{name}"] = float(np.log(given[name]))
    # Massless neutrinos are the paper's model, in which their mass is no parameter.
    if given.get("mnu") == 0:
        del given["mnu"]
    return {name: given[name] for name in paper_parameters(Cosmology()) if name in given}


def read_forecast(
    survey: str,
    cosmology: str | None = None,
    scatter: float | None = None,
    r: float | None = None,
    overrides: Sequence[str] = (),
) -> tuple[Survey, Cosmology]:
    """Read a survey and a cosmology, each a built-in name or the path of an ini file.

    `overrides` are written ``section.key=value``. `scatter` and `r` replace the survey's own.
    """
    cosmological = [text for text in overrides if text.strip().lower().startswith("cosmology.")]
    config = _read(survey, SURVEYS, "survey", [t for t in overrides if t not in cosmological])
    config.check_sections(["priors", *(name for name in SECTIONS if name != "cosmology")])
    binned_by = "richness" if "richness" in config.sections else "observed_mass"
    for section, key, value in ((binned_by, "scatter", scatter), ("assembly_bias", "r", r)):
        if value is not None:
            config.sections.setdefault(section, {})[key] = str(value)
    universe = _read(cosmology or DEFAULT_COSMOLOGY, COSMOLOGIES, "cosmology", cosmological)
    fiducial = _fiducial(universe)

    geometry = config.section("survey", Geometry)
    if geometry.cell_area > geometry.area:
        raise InputError(f"{config.name}: [survey] cell_area exceeds area. Make the cells smaller.")
    observable, ln_edges, values = _observable(config, geometry.z_max)
    variance = "var_ln_m" if observable is OBSERVED_MASS else "var_ln_richness"
    if "scatter" in values:
        values[variance] = values.pop("scatter") ** 2
    assembly = config.section("assembly_bias", AssemblyBias)
    halos, where = config.section("halos", HaloFits), f"{config.name}: [halos]"
    choose(HALO_BIAS_MODELS, halos.bias, f"{where} bias")
    return Survey(
        name=f"{config.name} in {universe.name}",
        area=geometry.area * SQUARE_DEGREE,
        cell_area=geometry.cell_area * SQUARE_DEGREE,
        z_edges=_slices(config, geometry),
        ln_edges=ln_edges,
        observable=observable,
        values=values,
        variance=variance,
        r=assembly.r,
        multiplicity=choose(MASS_FUNCTIONS, halos.mass_function, f"{where} mass_function"),
        halo_bias=halos.bias.lower(),
        secondary=_secondary(config, assembly.function),
        cosmological=list(fiducial),
        priors=_priors(universe, fiducial) | _priors(config, [*fiducial, *values, "r"]),
        wtheta=config.section("wtheta", PlannedWtheta) if "wtheta" in config.sections else None,
    ), cosmology_of(fiducial)
