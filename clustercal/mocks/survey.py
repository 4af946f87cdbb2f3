"""What a survey sees of a mock: its sky, its photo-z errors and its spectra."""

from dataclasses import dataclass, replace

import numpy as np

from clustercal.arrays import BoolArray, FloatArray
from clustercal.catalogs.catalogue import Catalogue
from clustercal.catalogs.footprint import Footprint, read_footprint
from clustercal.catalogs.healpix import MapFile, SkyMap, centre_of, pixel_of
from clustercal.clustering.points import Points, unit_vectors
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.universe import SPEED_OF_LIGHT, Universe
from clustercal.errors import InputError
from clustercal.mocks.draws import Draws
from clustercal.mocks.population import OfCluster
from clustercal.mocks.settings import MockSettings, Spectra

_OUTLINE_POINTS = 30_000
_COVER_NSIDE = 32
_CONDITION_NSIDE = 64
_PIVOT_RICHNESS = 30.0
_STEP = 1e-4
_PATCH_NSIDE = 16  # 3.7 degrees, about the size of a spectrograph's plate


@dataclass(frozen=True, eq=False)
class Sky:
    """A footprint, its effective area in steradians, and unit vectors spread over it.

    `condition` is an observing condition that runs from -1 to 1 along the footprint's length. The
    density of clusters goes as 1 + `gradient` times it.
    """

    footprint: Footprint
    area: float
    directions: FloatArray
    condition: SkyMap
    gradient: float

    def finds(self, ra: FloatArray, dec: FloatArray, uniform: FloatArray) -> BoolArray:
        """Say which points are seen: those whose random number is below the coverage there."""
        found = self.footprint.region.contains(ra, dec)
        ra, dec = ra[found], dec[found]
        chance = self.footprint.mask.at(ra, dec) * ~self.footprint.vetoed(ra, dec)
        if self.gradient:
            chance = chance * (1 + self.gradient * self.condition.at(ra, dec)) / self.boost
        found[found] = uniform[found] < chance
        return found

    @property
    def without_gradient(self) -> "Sky":
        """The same sky, for points that do not follow the condition."""
        return replace(self, gradient=0.0)

    @property
    def boost(self) -> float:
        """The factor by which `finds` thins points so that no chance exceeds 1."""
        return 1 + abs(self.gradient)


def mock_sky(settings: MockSettings) -> Sky:
    """Read the footprint, which without a file is the whole of [region]."""
    mask = settings.footprint
    if mask.file:
        source = MapFile(mask.file, "footprint", mask.field, mask.ordering, mask.frame, mask.nside)
        footprint = read_footprint(source, mask.veto, mask.min_coverage)
    else:
        footprint = Footprint(SkyMap(_COVER_NSIDE, None, np.ones(12 * _COVER_NSIDE**2)))
    footprint = replace(footprint, region=settings.region)
    directions = _directions(*footprint.draw(_OUTLINE_POINTS, np.random.default_rng(0)))
    area, _ = footprint.areas(settings.mock.redshift)
    return Sky(footprint, area, directions, _condition(directions), settings.conditions.gradient)


def _directions(ra: FloatArray, dec: FloatArray) -> FloatArray:
    return unit_vectors(Points(ra, dec, np.ones(len(ra))))


def _condition(directions: FloatArray) -> SkyMap:
    middle = directions.mean(axis=1, keepdims=True)
    farthest = (directions - middle)[:, np.argmax(np.linalg.norm(directions - middle, axis=0))]
    pixels = _directions(*centre_of(_CONDITION_NSIDE, np.arange(12 * _CONDITION_NSIDE**2)))
    values = farthest @ (pixels - middle) / (farthest @ farthest)
    return SkyMap(_CONDITION_NSIDE, None, values.clip(-1, 1))


def typical_error(settings: MockSettings, richness: FloatArray, z: FloatArray) -> FloatArray:
    """Return the median photo-z error; over 1 + z, it is linear across the mock's redshifts."""
    model = settings.photoz
    scaled = np.interp(z, settings.mock.redshift, np.resize(model.sigma_z, 2))
    return scaled * (1 + z) * (richness / _PIVOT_RICHNESS) ** model.richness_slope


def true_range(settings: MockSettings, errors: float = 3.5) -> tuple[float, float]:
    """Return the redshifts from which velocities and so many errors bring clusters into a mock."""
    ends = np.array(settings.mock.redshift)
    reach = errors * (typical_error(settings, np.array(settings.richness.range[0]), ends) + 0.001)
    if settings.galaxies.density:
        scatter = np.hypot(settings.galaxies.sigma_z, settings.galaxies.dispersion / SPEED_OF_LIGHT)
        reach = np.maximum(reach, errors * (scatter * (1 + ends) + 0.001))
    return max(ends[0] - reach[0], 0.005), ends[1] + reach[1]


def mock_universe(settings: MockSettings) -> Universe:
    """Return the mock's universe, to a round redshift so that similar mocks share one."""
    z_max = float(np.ceil(10 * true_range(settings)[1] + 0.2) / 10)
    return stored_universe(settings.cosmology, z_max)


def mean_deviate(settings: MockSettings, universe: Universe, density: OfCluster) -> OfCluster:
    """Return the mean of (z_obs - z) / sigma at fixed true redshift z, for the median error sigma.

    Notes
    -----
    A catalogue's error usually describes z given z_obs: z = z_obs - sigma(z_obs) x, with x a unit
    normal. By Bayes' theorem x given z is then normal too, to first order in sigma, about
    d sigma / dz + sigma d ln N / dz, where N is the number of clusters per unit redshift.
    """
    low, high = settings.mock.redshift
    grid = np.linspace(low, high, 200)
    ln_volume = np.log(universe.distance(grid) ** 2 * universe.distance_slope(grid))

    def mean(richness: FloatArray, z: FloatArray) -> FloatArray:
        z = np.clip(z, low + _STEP, high - _STEP)
        sides = z - _STEP, z + _STEP
        near, far = (typical_error(settings, richness, at) for at in sides)
        fewer, more = (
            np.log(density(richness, at) + 1e-300) + np.interp(at, grid, ln_volume) for at in sides
        )
        shift = (far - near + (far + near) / 2 * (more - fewer)) / (2 * _STEP)
        return shift * (settings.photoz.unbiased_at == "observed")

    return mean


def observe(
    clusters: Catalogue,
    settings: MockSettings,
    sky: Sky,
    mean: OfCluster,
    draws: Draws,
    rng: np.random.Generator,
) -> Catalogue:
    """Add errors to ``z_spec``; return the clusters that the survey holds, richest first."""
    z = z_spec = clusters.columns["z_spec"]
    richness, spread = clusters["richness"], np.exp(settings.photoz.scatter * draws.normal())
    deviate = spread * mean(richness, z_spec) + draws.normal()
    # An error that belongs to the observed redshift is found by iteration.
    for _ in range(12 if settings.photoz.unbiased_at == "observed" else 1):
        z_err = spread * typical_error(settings, richness, z)
        z = z_spec + z_err * deviate
    low, high = settings.mock.redshift
    deepest = np.minimum(high, sky.footprint.z_max(clusters.ra, clusters.dec))
    held = np.flatnonzero((z >= low) & (z < deepest))
    if not len(held):
        raise InputError(
            "The mock holds no clusters. Widen [region], [mock] redshift or [richness] range."
        )
    z_spec = np.where(_has_spectrum(clusters, settings.spectra, draws, rng), z_spec, np.nan)
    observed = replace(clusters, z=z, z_err=z_err, z_spec=z_spec, source="the mock")
    return observed.select(held[np.argsort(-richness[held], kind="stable")])


def _has_spectrum(
    clusters: Catalogue, spectra: Spectra, draws: Draws, rng: np.random.Generator
) -> BoolArray:
    covered = 1 - spectra.patchy * (1 - spectra.fraction)
    patches = rng.random(12 * _PATCH_NSIDE**2) < covered
    in_patch = patches[pixel_of(_PATCH_NSIDE, clusters.ra, clusters.dec)]
    return in_patch & (draws.uniform() * covered < spectra.fraction)
