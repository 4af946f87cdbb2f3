"""The mock's config: a class for each section, with each key's meaning."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from clustercal import parameters
from clustercal.catalogs.footprint import Region
from clustercal.catalogs.healpix import MapLayout
from clustercal.catalogs.loading import SkyTable
from clustercal.config import Between, Config, optional_numbers, read_config
from clustercal.cosmology.universe import Cosmology
from clustercal.errors import InputError, choose, require
from clustercal.halos.bias import HALO_BIAS_MODELS
from clustercal.halos.mass_function import MASS_FUNCTIONS
from clustercal.parameters import ASSEMBLY_BIAS, B_SCALING, BLENDING, MASS_RICHNESS, Parameter
from clustercal.parts import Point
from clustercal.selection.richness import RICHNESS_MODELS
from clustercal.selection.richness_mass import ForwardOptions

_COSMOLOGY = [each for each in parameters.COSMOLOGY if hasattr(Cosmology, each.name)]
MASS_FUNCTION_CHANGES = (parameters.MASS_FUNCTION_SCALING, *parameters.MASS_FUNCTION_TILT)
_FORWARD = [each for model in RICHNESS_MODELS.values() for each in model.parameters]
_FORWARD += MASS_FUNCTION_CHANGES
_SELECTION = (parameters.TIDAL, parameters.UNCLUSTERED)
_PARAMETERS = (*_COSMOLOGY, *MASS_RICHNESS, *BLENDING, *ASSEMBLY_BIAS, B_SCALING, *_FORWARD)
_PARAMETERS += _SELECTION


@dataclass(frozen=True)
class Mock:
    """The section [mock]."""

    seed: Annotated[int, Between(0, 2**63 - 1)] = 1
    """Fixes the catalogue. On another machine, CAMB's last digits may change a few clusters."""
    redshift: Annotated[tuple[float, float], Between(0.02, 3)] = (0.18, 0.33)
    """The range of observed redshift."""
    cell: Annotated[float, Between(2, 50)] = 6.0
    """The lattice spacing in comoving Mpc. xi(r) is right beyond two cells."""
    max_bias: Annotated[float | None, Between(1, 30)] = None
    """The bias of the peaks, which no cluster can exceed. By default it follows from the model. A
    higher one makes the field less Gaussian."""
    halo_bias: str = ForwardOptions.halo_bias
    """As in a fit, but not `table`."""
    mass_function: str = ForwardOptions.mass_function
    """As in a fit."""
    richness_model: str = ForwardOptions.richness_model
    """As in a fit."""
    scale_dependent_bias: bool = False
    """Multiply xi(r) by the fit's scale dependence, averaged over the clusters above richness
    20."""
    linear_infall: bool = False
    """Give pairs the velocities of linear theory. Otherwise clusters in peaks fall together too
    fast for a fit of xi(R, pi)."""


@dataclass(frozen=True)
class Mask(MapLayout):
    """The section [footprint]: the keys that a measurement's [randoms] has for the same files."""

    file: Path | None = None
    """A mangle or HEALPix mask. Coverage fractions and `ZMAX` are obeyed."""
    veto: tuple[Path, ...] = ()
    """As in a measurement's `[randoms]`."""
    min_coverage: Annotated[float, Between(0, 1)] = 0.0
    """As in a measurement's `[randoms]`."""


@dataclass(frozen=True)
class Schechter:
    """The section [richness]. The defaults follow the counts of SDSS redMaPPer above 20."""

    model: Literal["schechter", "forward"] = "schechter"
    """`schechter` takes counts from the keys below, and bias from `[mass_richness]`. `forward`
    takes both from halos, by `[richness_mass]`."""
    range: Annotated[tuple[float, float], Between(1, 2000)] = (5.0, 300.0)
    """The lowest and highest richness."""
    density: Annotated[float, Between(1e-10, 0.01)] = 3.8e-6
    """Clusters per Mpc^3 above richness 20, at z = 0.25."""
    slope: Annotated[float, Between(-6, 2)] = -1.4
    """Power of richness in dn / d ln richness."""
    cutoff: Annotated[float, Between(5, np.inf)] = 47.0
    """Richness of its exponential cutoff."""
    evolution: Annotated[float, Between(-20, 20)] = -3.3
    """Its power of 1 + z."""


@dataclass(frozen=True)
class PhotoZ:
    """The section [photoz]. The defaults follow the errors of SDSS redMaPPer."""

    sigma_z: Annotated[tuple[float, ...], Between(0, 0.05)] = (0.0045, 0.012)
    """The median error over 1 + z at richness 30: one value, or one for each end of `[mock]
    redshift`. 0 is spectroscopic."""
    richness_slope: Annotated[float, Between(-1, 0)] = -0.2
    """The error's power of richness."""
    scatter: Annotated[float, Between(0, 0.5)] = 0.1
    """The error's log-normal scatter."""
    unbiased_at: Literal["observed", "true_z", "true"] = "observed"
    """The redshift at which errors average to zero: `observed`, or `true_z` (also written
    `true`)."""
    stated_factor: Annotated[float, Between(0.1, 10)] = 1.0
    """The error that the catalogue states, over the true one."""
    outliers: Annotated[float, Between(0, 1)] = 0.0
    """The share of photo-zs that are drawn from the catalogue's n(z), whatever the true redshift.
    `OUTLIER` marks them."""


@dataclass(frozen=True)
class Spectra:
    """The section [spectra]."""

    fraction: Annotated[float, Between(0, 1)] = 1.0
    """The share of clusters with a `Z_SPEC`, at richness 30 and z = 0.25."""
    richness_slope: Annotated[float, Between(-5, 5)] = 0.0
    """That share's power of richness. It stops at 1, or at the share of the sky that is covered."""
    z_slope: Annotated[float, Between(-50, 50)] = 0.0
    """Its power of 1 + z."""
    z_max: Annotated[float | None, Between(0, np.inf)] = None
    """The redshift beyond which no cluster has a spectrum."""
    patchy: Annotated[float, Between(0, 1)] = 0.0
    """The share of the missing spectra that lie in empty patches of 3.7 degrees."""
    wrong: Annotated[float, Between(0, 1)] = 0.0
    """The share of spectra that belong to a galaxy in front or behind. `WRONG_SPECTRUM` marks
    them."""
    wrong_sigma_z: Annotated[float, Between(0, 0.2)] = 0.03
    """The rms difference in redshift between such a galaxy and the cluster, over 1 + z."""
    best_z: bool = False
    """Write the photo-z in `Z_SPEC` where there is no spectrum, as a column of best redshifts
    does."""


@dataclass(frozen=True)
class Centres:
    """The section [centres]: satellite galaxies that the finder takes for centres."""

    wrong: Annotated[float, Between(0, 1)] = 0.0
    """The share of clusters with a wrong centre. `WRONG_CENTRE` marks them."""
    offset: Annotated[float, Between(0, 3)] = 0.3
    """Its rms offset along each axis of the sky, in comoving Mpc/h."""
    velocity: Annotated[float, Between(0, 3000)] = 600.0
    """Its rms velocity along the line of sight in km/s, which moves the spectrum but not the
    photo-z."""


@dataclass(frozen=True)
class Counting:
    """The section [counting]: groups along the line of sight that add to a halo's richness."""

    fraction: Annotated[float, Between(0, 0.2)] = 0.0
    """The share of halos with a group projected on them. 0 turns counting off."""
    gain: Annotated[float, Between(0.2, 3)] = 1.0
    """A group's mean richness over the halo's own."""
    depth: Annotated[float, Between(20, 500)] = 180.0
    """The finder's reach in comoving Mpc/h, as in a fit."""
    kernel: Literal["parabola", "gaussian", "tophat"] = "parabola"
    """`parabola`; or `gaussian` or `tophat`, with the same rms."""


@dataclass(frozen=True)
class GalaxyModel:
    """The section [galaxies]: a second tracer in the clusters' field."""

    density: Annotated[float, Between(0, 0.01)] = 0.0
    """Galaxies per Mpc^3; BOSS LOWZ has 1e-4. They go to `galaxies.fits`, with
    `galaxy_randoms.fits`."""
    bias: Annotated[float, Between(0, 10)] = 1.8
    """Their linear bias."""
    dispersion: Annotated[float, Between(0, 2000)] = 300.0
    """Their random velocity in km/s."""
    sigma_z: Annotated[float, Between(0, 0.05)] = 0.0
    """Their photo-z error over 1 + z."""


@dataclass(frozen=True)
class SourceModel:
    """The section [shear]: sources that the clusters lens."""

    density: Annotated[float, Between(0, 100)] = 0.0
    """Sources per square arcminute; DES has 6. They go to `sources.fits`."""
    shape_noise: Annotated[float, Between(0.001, 0.4)] = 0.26
    """The rms of each component of their shapes."""
    mean_z: Annotated[float, Between(0.2, 2)] = 0.7
    """Their mean redshift."""


@dataclass(frozen=True)
class Members:
    """The section [members]."""

    delta_scatter: Annotated[float, Between(0, 0.2)] = 0.09
    """The standard deviation of Delta."""


@dataclass(frozen=True)
class Conditions:
    """The section [conditions]: an observing condition that changes the density."""

    gradient: Annotated[float, Between(-0.9, 0.9)] = 0.0
    """The fractional change in density from the footprint's centre to its far end. Randoms do not
    follow it; `condition.fits` maps it."""


@dataclass(frozen=True)
class HaloFile(SkyTable):
    """The section [halos]: a light cone, and the names of its columns."""

    file: Path | None = None
    """A light cone of halos, in any table that a measurement reads."""
    z: str = ""
    """Column of redshift, with the peculiar velocity. Usually `z_obs`, `z_spec`, `z` or
    `redshift`."""
    mass: str = ""
    """Column of M200m. Usually `m200m`, `m200b` or `mass`."""
    mass_unit: Literal["msun", "msun/h"] | None = None
    """`Msun` or `Msun/h`. It is required with a file, and checked against the file's own unit."""


@dataclass(frozen=True)
class Output:
    """The section [output]."""

    folder: Path = Path("catalogs/mock")
    """Where the files go. Only unchanged files from an earlier mock are replaced."""
    randoms: Annotated[int, Between(1, 10_000)] = 30
    """Randoms for each cluster."""


@dataclass(frozen=True)
class MockSettings:
    """A whole config, checked. Each field but `point`, the parameters, is a section."""

    mock: Mock = field(default_factory=Mock)
    region: Region = field(default_factory=Region)
    footprint: Mask = field(default_factory=Mask)
    richness: Schechter = field(default_factory=Schechter)
    photoz: PhotoZ = field(default_factory=PhotoZ)
    spectra: Spectra = field(default_factory=Spectra)
    centres: Centres = field(default_factory=Centres)
    counting: Counting = field(default_factory=Counting)
    galaxies: GalaxyModel = field(default_factory=GalaxyModel)
    shear: SourceModel = field(default_factory=SourceModel)
    members: Members = field(default_factory=Members)
    conditions: Conditions = field(default_factory=Conditions)
    halos: HaloFile = field(default_factory=HaloFile)
    output: Output = field(default_factory=Output)
    point: Point = field(default_factory=lambda: Point({}))

    def __post_init__(self) -> None:
        self.region.check("region")
        choose(HALO_BIAS_MODELS, self.mock.halo_bias, "[mock] halo_bias")
        choose(MASS_FUNCTIONS, self.mock.mass_function, "[mock] mass_function")
        _check_combinations(self)

    @property
    def cosmology(self) -> Cosmology:
        """That of [cosmological_parameters]."""
        assert isinstance(self.point.cosmology, Cosmology)
        return self.point.cosmology

    @property
    def relation(self) -> tuple[Parameter, ...]:
        """The parameters that say how many clusters there are, and of what masses."""
        if self.richness.model == "schechter":
            return (*MASS_RICHNESS, *BLENDING)
        model = choose(RICHNESS_MODELS, self.mock.richness_model, "[mock] richness_model")
        return (*model.parameters, *MASS_FUNCTION_CHANGES)

    def truth(self, chosen: Iterable[Parameter]) -> dict[str, float]:
        """Return the cosmology, the halos' bias and these parameters, keyed ``section--name``."""
        section = parameters.COSMOLOGY_SECTION
        values = {f"{section}--{name}": value for name, value in vars(self.cosmology).items()}
        del values[f"{section}--{'a_s' if self.cosmology.sigma_8 else 'sigma_8'}"]
        selection = [each for each in _SELECTION if self.point.get(each)]
        stated = (*chosen, B_SCALING, *ASSEMBLY_BIAS, *selection)
        return values | {each.column: float(self.point.get(each)) for each in stated}


def read_mock_settings(path: str | Path, overrides: Sequence[str] = ()) -> MockSettings:
    """Read and check a config, with overrides written ``section.key=value``."""
    config = read_config(path, overrides)
    kinds: dict[str, Any] = {each.name: each.type for each in fields(MockSettings)[:-1]}
    if "clusters" in config.sections and "bins" in config.sections:
        raise InputError(
            f"{config.name} is a config for `clustercal measure`. For one that makes a mock, "
            "see measurement/mock_sdss_catalog.ini."
        )
    config.check_sections(dict.fromkeys([*kinds, *(each.section for each in _PARAMETERS)]))
    sections = {name: config.section(name, kind) for name, kind in kinds.items()}
    return MockSettings(**sections, point=_read_point(config))


def _read_point(config: Config) -> Point:
    values: dict[str, float] = {}
    for section in dict.fromkeys(each.section for each in _PARAMETERS):
        ranges = {each.name: each.limits for each in _PARAMETERS if each.section == section}
        given = vars(config.section(section, optional_numbers(ranges)))
        values |= {f"{section}.{k}": v for k, v in given.items() if v is not None}
    for key, value in values.items():
        if not np.isfinite(value):
            raise InputError("[{}] {} must be finite. Change it.".format(*key.split(".")))
    cosmology = {each.name: values.pop(each.key) for each in _COSMOLOGY if each.key in values}
    return Point(values, Cosmology.of(cosmology))


def _check_combinations(settings: MockSettings) -> None:
    mock, mask, halos, point = settings.mock, settings.footprint, settings.halos, settings.point
    (z_low, z_high), (poorest, richest) = mock.redshift, settings.richness.range
    blends, (mean_delta, c1) = point.get(BLENDING[0]), point.each(ASSEMBLY_BIAS)
    scaling, tidal = point.each((B_SCALING, parameters.TIDAL))
    modelled = blends or scaling or tidal or c1 or mock.halo_bias != Mock.halo_bias
    forward, counting = settings.richness.model == "forward", settings.counting
    changed = {each for each in _PARAMETERS if point.get(each) != each.default}
    options = (mock.mass_function, mock.richness_model, mock.scale_dependent_bias)
    forward_keys = counting.fraction or options != (Mock.mass_function, Mock.richness_model, False)
    schechter_keys = settings.richness != Schechter("forward", settings.richness.range)
    power_law_keys = halos != HaloFile() or changed.intersection(MASS_RICHNESS) or blends
    rules = {
        "[mock] redshift must be two rising values.": z_low < z_high,
        "[richness] range must be two rising values.": poorest < richest,
        "[photoz] sigma_z needs one value, or one for each end of [mock] redshift.": (
            len(settings.photoz.sigma_z) in (1, 2)
        ),
        "[galaxies] needs a density above 0, and cannot go with [halos].": (
            settings.galaxies == GalaxyModel() or (settings.galaxies.density and not halos.file)
        ),
        "[shear] needs a density above 0.": settings.shear.density
        or settings.shear == SourceModel(),
        "[footprint] veto and min_coverage need a file too. Set [footprint] file.": (
            mask.file or not (mask.veto or mask.min_coverage)
        ),
        "[assembly_bias] c1 times mean_delta must be below 1, or the mean bias is negative.": (
            c1 * mean_delta < 1
        ),
        "[richness_mass] and [mass_function] are used only with [richness] model = forward. Set "
        "that, or remove them.": forward or changed.isdisjoint(_FORWARD),
        "[counting], and [mock] mass_function, richness_model and scale_dependent_bias, need "
        "[richness] model = forward. Set that, or remove them.": forward or not forward_keys,
        f"[mock] richness_model = {mock.richness_model} has other parameters than those given. "
        f"Keep to {', '.join(each.key for each in settings.relation)}.": (
            changed.intersection(_FORWARD) <= set(settings.relation)
        ),
        "[richness] model = forward takes no [halos], [mass_richness], [projection] or Schechter "
        "parameters. Remove them.": not (forward and (schechter_keys or power_law_keys)),
        "[halos] file is missing. Set it.": halos.file or halos == HaloFile(),
        "[halos] mass_unit is missing. Set it to Msun or Msun/h.": (
            halos.mass_unit or not halos.file
        ),
        "Halos bring their own bias, so with [halos] leave f, b_scaling, tidal and c1 at 0, and "
        "[mock] halo_bias unset.": not (halos.file and modelled),
        "With [halos], [mass_richness] alpha must be 0.1 or more.": (
            point.get(parameters.ALPHA) >= 0.1 or not halos.file
        ),
    }
    require(rules)
