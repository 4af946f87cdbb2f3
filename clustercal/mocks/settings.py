"""The mock's config: a class for each section. docs/mocks.md has the keys."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import numpy as np

from clustercal.catalogs.healpix import Frame, Ordering
from clustercal.catalogs.region import Region
from clustercal.config import read_config
from clustercal.cosmology.universe import Cosmology
from clustercal.errors import InputError
from clustercal.parameters import PARAMETERS


@dataclass(frozen=True)
class Mock:
    """The section [mock]. `redshift` is the observed range, and `cell` is in comoving Mpc."""

    seed: int = 1
    redshift: tuple[float, float] = (0.18, 0.33)
    cell: float = 6.0
    max_bias: float | None = None


@dataclass(frozen=True)
class Mask:
    """The section [footprint]: the keys that a measurement's [randoms] has for the same files."""

    file: Path | None = None
    veto: tuple[Path, ...] = ()
    min_coverage: float = 0.0
    field: str = ""
    ordering: Ordering | None = None
    frame: Frame | None = None
    nside: int | None = None


@dataclass(frozen=True)
class Schechter:
    """The section [richness]. The defaults follow the counts of SDSS redMaPPer above 20."""

    model: Literal["schechter", "forward"] = "schechter"
    range: tuple[float, float] = (5.0, 300.0)
    density: float = 3.8e-6
    slope: float = -1.4
    cutoff: float = 47.0
    evolution: float = -3.3


@dataclass(frozen=True)
class PhotoZ:
    """The section [photoz]. The defaults follow the errors of SDSS redMaPPer."""

    sigma_z: tuple[float, ...] = (0.0045, 0.012)
    richness_slope: float = -0.2
    scatter: float = 0.1
    unbiased_at: Literal["observed", "true"] = "observed"


@dataclass(frozen=True)
class Forward:
    """The section [richness_mass]: richness at fixed mass, for [richness] model = forward."""

    ln_richness: float = PARAMETERS["richness_mass.ln_richness"].default
    mass_slope: float = PARAMETERS["richness_mass.mass_slope"].default
    z_slope: float = PARAMETERS["richness_mass.z_slope"].default
    scatter: float = PARAMETERS["richness_mass.scatter"].default


@dataclass(frozen=True)
class Relation:
    """The section [mass_richness]; by default that of Baxter et al. (2016), section 5.5."""

    ln_a: float = 33.15
    alpha: float = 1.0
    beta: float = 1.0
    sigma: float = 0.2


@dataclass(frozen=True)
class Blends:
    """The section [projection]."""

    f: float = 0.0
    q: float = 0.75
    g: float = 0.5


@dataclass(frozen=True)
class BiasScaling:
    """The section [halo_bias]."""

    b_scaling: float = 0.0


@dataclass(frozen=True)
class Assembly:
    """The section [assembly_bias]."""

    mean_delta: float = 0.0
    c1: float = 0.0


@dataclass(frozen=True)
class Members:
    """The section [members]."""

    delta_scatter: float = 0.09


@dataclass(frozen=True)
class Conditions:
    """The section [conditions]: the fractional change in density from centre to edge."""

    gradient: float = 0.0


@dataclass(frozen=True)
class HaloFile:
    """The section [halos]: a light cone, and the names of its columns."""

    file: Path | None = None
    table: str = ""
    cuts: str = ""
    angle_unit: Literal["degree", "radian"] | None = None
    ra: str = ""
    dec: str = ""
    z: str = ""
    mass: str = ""
    mass_unit: Literal["msun", "msun/h"] | None = None


@dataclass(frozen=True)
class Output:
    """The section [output]. `randoms` is their number over that of the clusters."""

    folder: Path = Path("catalogs/mock")
    randoms: int = 30


@dataclass(frozen=True)
class MockSettings:
    """A whole config, checked. Each field is the section of its name."""

    mock: Mock = field(default_factory=Mock)
    region: Region = field(default_factory=Region)
    footprint: Mask = field(default_factory=Mask)
    richness: Schechter = field(default_factory=Schechter)
    photoz: PhotoZ = field(default_factory=PhotoZ)
    cosmological_parameters: Cosmology = field(default_factory=Cosmology)
    mass_richness: Relation = field(default_factory=Relation)
    richness_mass: Forward = field(default_factory=Forward)
    projection: Blends = field(default_factory=Blends)
    halo_bias: BiasScaling = field(default_factory=BiasScaling)
    assembly_bias: Assembly = field(default_factory=Assembly)
    members: Members = field(default_factory=Members)
    conditions: Conditions = field(default_factory=Conditions)
    halos: HaloFile = field(default_factory=HaloFile)
    output: Output = field(default_factory=Output)

    def __post_init__(self) -> None:
        self.region.check("region")
        _check_ranges(self)
        _check_combinations(self)

    def truth(self, *sections: str) -> dict[str, float]:
        """Return the cosmology and the parameters of some sections, keyed ``section--name``."""
        values = {
            f"{section}--{name}": value
            for section in ("cosmological_parameters", *sections)
            for name, value in asdict(getattr(self, section)).items()
            if value is not None
        }
        if self.cosmological_parameters.sigma_8 is not None:
            del values["cosmological_parameters--a_s"]
        return values


def read_mock_settings(path: str | Path, overrides: Sequence[str] = ()) -> MockSettings:
    """Read and check a config, with overrides written ``section.key=value``."""
    config = read_config(path, overrides)
    kinds: dict[str, Any] = {each.name: each.type for each in fields(MockSettings)}
    if "clusters" in config.sections and "bins" in config.sections:
        raise InputError(
            f"{config.name} is a config for `clustercal measure`. For one that makes a mock, "
            "see measurement/mock_sdss_catalog.ini."
        )
    config.check_sections(kinds)
    if all(config.sections.get("cosmological_parameters", {}).get(k) for k in ("a_s", "sigma_8")):
        raise InputError("[cosmological_parameters] sets both a_s and sigma_8. Keep one of them.")
    return MockSettings(**{name: config.section(name, kind) for name, kind in kinds.items()})


_RANGES: dict[str, dict[str, tuple[float, float]]] = {
    "mock": {"seed": (0, 2**63 - 1), "redshift": (0.02, 3), "cell": (2, 50), "max_bias": (1, 30)},
    "footprint": {"min_coverage": (0, 1)},
    "richness": {
        "range": (1, 2000),
        "density": (1e-10, 1e-2),
        "slope": (-6, 2),
        "cutoff": (5, np.inf),
        "evolution": (-20, 20),
    },
    "photoz": {"sigma_z": (0, 0.05), "richness_slope": (-1, 0), "scatter": (0, 0.5)},
    "cosmological_parameters": {
        "omega_m": (0.05, 1),
        "h0": (0.2, 1.5),
        "omega_b": (0.005, 0.3),
        "n_s": (0.5, 1.5),
        "a_s": (1e-10, 1e-8),
        "sigma_8": (0.2, 2),
        "mnu": (0, 5),
        "w": (-3, -0.3),
        "wa": (-3, 3),
        "nnu": (1, 10),
    },
    "mass_richness": {"ln_a": (28, 37), "alpha": (-0.5, 4), "beta": (-20, 20), "sigma": (0, 1.2)},
    "richness_mass": {
        "ln_richness": (2, 7),
        "mass_slope": (0.3, 2),
        "z_slope": (-5, 5),
        "scatter": (0.02, 1),
    },
    "projection": {"f": (0, 1), "q": (0.5, 1), "g": (0, 1)},
    "halo_bias": {"b_scaling": (-0.9, 2)},
    "assembly_bias": {"mean_delta": (-0.5, 0.5), "c1": (-10, 10)},
    "members": {"delta_scatter": (0, 0.2)},
    "conditions": {"gradient": (-0.9, 0.9)},
    "output": {"randoms": (1, 10_000)},
}


def _check_ranges(settings: MockSettings) -> None:
    for section, ranges in _RANGES.items():
        for key, (low, high) in ranges.items():
            value = getattr(getattr(settings, section), key)
            if value is not None and not all(low <= each <= high for each in np.ravel(value)):
                raise InputError(f"[{section}] {key} must lie from {low:g} to {high:g}. Change it.")


def _check_combinations(settings: MockSettings) -> None:
    mask, assembly, halos = settings.footprint, settings.assembly_bias, settings.halos
    (z_low, z_high), (poorest, richest) = settings.mock.redshift, settings.richness.range
    modelled = settings.projection.f or settings.halo_bias.b_scaling or assembly.c1
    forward = settings.richness.model == "forward"
    rules = {
        "[mock] redshift must be two rising values.": z_low < z_high,
        "[richness] range must be two rising values.": poorest < richest,
        "[photoz] sigma_z needs one value, or one for each end of [mock] redshift.": (
            len(settings.photoz.sigma_z) in (1, 2)
        ),
        "[footprint] veto and min_coverage need a file too. Set [footprint] file.": (
            mask.file or not (mask.veto or mask.min_coverage)
        ),
        "[assembly_bias] c1 times mean_delta must be below 1, or the mean bias is negative.": (
            assembly.c1 * assembly.mean_delta < 1
        ),
        "[richness_mass] is used only with [richness] model = forward. Set that, or remove it.": (
            forward or settings.richness_mass == Forward()
        ),
        "[richness] model = forward takes no [halos], [mass_richness], [projection] or Schechter "
        "parameters. Remove them.": not forward
        or (
            (halos, settings.mass_richness) == (HaloFile(), Relation())
            and not settings.projection.f
            and settings.richness == Schechter("forward", settings.richness.range)
        ),
        "[halos] file is missing. Set it.": halos.file or halos == HaloFile(),
        "[halos] mass_unit is missing. Set it to Msun or Msun/h.": (
            halos.mass_unit or not halos.file
        ),
        "Halos bring their own bias, so with [halos] leave f, b_scaling and c1 at 0.": not (
            halos.file and modelled
        ),
        "With [halos], [mass_richness] alpha must be 0.1 or more.": (
            settings.mass_richness.alpha >= 0.1 or not halos.file
        ),
    }
    for message, holds in rules.items():
        if not holds:
            raise InputError(message)
