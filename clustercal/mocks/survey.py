"""What a survey sees of a mock: its sky, photo-z errors, spectra, mistakes and lensed sources."""

from dataclasses import dataclass, replace

import numpy as np
import scipy  # loads scipy.spatial, which is slow to import, on first use

from clustercal.arrays import ARCMIN, BoolArray, FloatArray
from clustercal.catalogs import Catalogue
from clustercal.catalogs.footprint import Footprint, read_footprint
from clustercal.catalogs.healpix import SkyMap, centre_of, pixel_of
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.universe import SPEED_OF_LIGHT, Universe
from clustercal.counting.points import Points, unit_vectors
from clustercal.data.samples import FIDUCIAL_H0, PIVOT_Z, fiducial_distance
from clustercal.errors import InputError
from clustercal.halos import profiles
from clustercal.halos.bias import HALO_BIAS_MODELS
from clustercal.halos.profiles import RADII
from clustercal.mocks.field import Draws
from clustercal.mocks.population import OfCluster, forward_halos, tabulated
from clustercal.mocks.settings import Centres, MockSettings, Spectra
from clustercal.parameters import MASS_RICHNESS, UNCLUSTERED
from clustercal.parts import Point
from clustercal.selection.boost import sample_boost
from clustercal.selection.mass_richness import MassRichness, mean_log_mass, power_law_terms
from clustercal.statistics.lensing import inverse_critical_density

_OUTLINE_POINTS = 30_000  # random directions, which stand for the footprint's shape
_COVER_NSIDE = 32  # of the map of ones that stands in where there is no mask
_CONDITION_NSIDE = 64  # of the map of the observing condition
_PIVOT_RICHNESS = 30.0  # at which [photoz] and [spectra] are given
_STEP = 1e-4  # in redshift, for derivatives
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
            chance = chance * (1 + self.gradient * self.condition.at(ra, dec)) / self.oversampling
        found[found] = uniform[found] < chance
        return found

    @property
    def oversampling(self) -> float:
        """The factor by which points are drawn in excess, so that `finds` can thin them."""
        return 1 + abs(self.gradient)


def mock_sky(settings: MockSettings) -> Sky:
    """Read the footprint, which without a file is the whole of [region]."""
    mask = settings.footprint
    if mask.file:
        source = mask.map_file(mask.file, "footprint")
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


def mean_photoz_pull(settings: MockSettings, universe: Universe, density: OfCluster) -> OfCluster:
    """Return the mean pull (z_obs - z) / sigma at fixed true z, for the median error sigma.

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
    has_spectrum = _has_spectrum(clusters, settings.spectra, draws, rng)
    low, high = settings.mock.redshift
    in_range = (z >= low) & (z < high)
    # Each fault takes its draws whether it is on or not, so that none changes another.
    outlier, quantile = in_range & (draws.uniform() < settings.photoz.outliers), draws.uniform()
    if outlier.any():
        z[outlier] = np.quantile(z[in_range], quantile[outlier])
        z_err = np.where(outlier, spread * typical_error(settings, richness, z), z_err)
    seen = replace(clusters, z=z, z_err=z_err * settings.photoz.stated_factor, z_spec=z_spec)
    seen = _with_wrong_centres(_marked(seen, "outlier", outlier), settings.centres, sky, draws)
    seen = _with_spectra(seen, has_spectrum, settings.spectra, draws)
    seen = _with_false_entries(seen, float(settings.point.get(UNCLUSTERED)), sky, draws, rng)
    held = np.flatnonzero(in_range & (z < sky.footprint.z_max(seen.ra, seen.dec)))
    if not len(held):
        raise InputError(
            "The mock holds no clusters. Widen [region], [mock] redshift or [richness] range."
        )
    return replace(seen, source="the mock").select(held[np.argsort(-richness[held], kind="stable")])


def _marked(clusters: Catalogue, name: str, faulty: BoolArray) -> Catalogue:
    """Add a column that is 1 for the clusters with a fault, if there are any."""
    mark = {name: faulty.astype(float)} if faulty.any() else {}
    return replace(clusters, columns=clusters.columns | mark)


def _has_spectrum(
    clusters: Catalogue, spectra: Spectra, draws: Draws, rng: np.random.Generator
) -> BoolArray:
    z, covered = clusters.columns["z_spec"], 1 - spectra.patchy * (1 - spectra.fraction)
    share = (
        spectra.fraction
        * (clusters["richness"] / _PIVOT_RICHNESS) ** spectra.richness_slope
        * ((1 + z) / (1 + PIVOT_Z)) ** spectra.z_slope
        * (spectra.z_max is None or z < spectra.z_max)
    )
    patches = rng.random(12 * _PATCH_NSIDE**2) < covered
    in_patch = patches[pixel_of(_PATCH_NSIDE, clusters.ra, clusters.dec)]
    return in_patch & (draws.uniform() * covered < share)


def _with_wrong_centres(clusters: Catalogue, centres: Centres, sky: Sky, draws: Draws) -> Catalogue:
    """Move some clusters to a satellite's position and redshift, if that lies in the footprint."""
    wrong, z = draws.uniform() < centres.wrong, clusters["z_spec"]
    east, north, velocity = draws.normal(), draws.normal(), centres.velocity * draws.normal()
    if not wrong.any():
        return clusters
    angle = centres.offset / (FIDUCIAL_H0 * fiducial_distance(z))
    ra = (clusters.ra + angle * east / np.cos(clusters.dec)) % (2 * np.pi)
    dec = np.arcsin(np.sin(clusters.dec + angle * north))
    wrong &= sky.footprint.region.contains(ra, dec) & sky.footprint.allows(ra, dec, None)
    return replace(
        _marked(clusters, "wrong_centre", wrong),
        ra=np.where(wrong, ra, clusters.ra),
        dec=np.where(wrong, dec, clusters.dec),
        z_spec=z + wrong * (1 + z) * velocity / SPEED_OF_LIGHT,
    )


def _with_spectra(
    clusters: Catalogue, has_spectrum: BoolArray, spectra: Spectra, draws: Draws
) -> Catalogue:
    """Keep the spectra that were taken, some of them of the wrong galaxy."""
    wrong, z = has_spectrum & (draws.uniform() < spectra.wrong), clusters["z_spec"]
    z = np.abs(z + wrong * (1 + z) * spectra.wrong_sigma_z * draws.normal())
    z_spec = np.where(has_spectrum, z, clusters["z"] if spectra.best_z else np.nan)
    return replace(_marked(clusters, "wrong_spectrum", wrong), z_spec=z_spec)


def _with_false_entries(
    clusters: Catalogue, share: float, sky: Sky, draws: Draws, rng: np.random.Generator
) -> Catalogue:
    """Put a share of the clusters anywhere on the sky, which keeps the counts as they were."""
    false, ra, dec = draws.uniform() < share, clusters.ra.copy(), clusters.dec.copy()
    ra[false], dec[false] = sky.footprint.draw(int(false.sum()), rng)
    return replace(_marked(clusters, "unclustered", false), ra=ra, dec=dec)


# --------------------------------------------------------------------------------------------------
# Sources for a mock, lensed by its clusters.
#
# A mock has no matter but its clusters. So each is given the profile that makes their stacks right,
# once the lensing by its correlated neighbours has been added.

MAX_SOURCES = 30_000_000  # They then take 4 GB.
_FARTHEST_Z = 3.0  # The rare sources beyond it are put here, where the tables of distance end.
# Comoving Mpc. A cluster lenses out to the last, which serves stacks to about half as far.
_PROFILE_RADII = np.geomspace(0.02, 60, 80)
_SHELL = 0.03  # in redshift: clusters that share a density and a spectrum
# Selection's boost reaches a halo's own profile in this share, and in full beyond this radius in
# Mpc/h, as in the light cones from which priors/profiles.ini comes.
_OWN_BOOST, _TRANSITION = 0.55, 3.2
# Lensing is capped where it is strong, within about 0.1 Mpc of the richest clusters.
_MOST_CONVERGENCE, _MOST_SHEAR = 0.8, 1.0


def draw_sources(clusters: Catalogue, settings: MockSettings, sky: Sky) -> Catalogue:
    """Return unclustered sources with true redshifts, and the `columns` e1 and e2."""
    model, rng = settings.shear, np.random.default_rng([settings.mock.seed, 3])
    if (n := round(model.density * sky.area / ARCMIN**2)) > MAX_SOURCES:
        raise InputError(
            f"The mock would have {n:,} sources; the limit is {MAX_SOURCES:,}. Lower [shear] "
            "density, and shape_noise with its square root, which keeps the stacks' errors."
        )
    ra, dec = sky.footprint.draw(max(n, 1), rng)
    order = np.lexsort((ra, np.rint(np.degrees(dec))))  # Neighbours are then close in memory.
    ra, dec = ra[order], dec[order]
    # n(z) goes as z^2 exp(-(z / z0)^1.5), whose mean is 1.505 z0 (Smail et al. 1995).
    z = np.clip(model.mean_z / 1.505 * rng.gamma(2, size=len(ra)) ** (2 / 3), 0.01, _FARTHEST_Z)
    universe = stored_universe(settings.cosmology, _FARTHEST_Z + 0.1)
    if "unclustered" in clusters.columns:
        clusters = clusters.select(clusters.columns["unclustered"] == 0)
    lens_z = clusters.columns.get("z_true", clusters.columns["z_spec"])
    lenses = replace(clusters, z=lens_z)
    masses = _masses(lenses, settings, universe, rng)
    signals = _profiles(lenses, masses, settings, universe, sky.area)

    xyz, distance = unit_vectors(Points(ra, dec, z)), universe.distance(z)
    tree = scipy.spatial.KDTree(xyz.T, balanced_tree=False)
    convergence, shear = np.zeros(len(z)), np.zeros(len(z), complex)
    places = zip(unit_vectors(clusters.points).T, lens_z, universe.distance(lens_z), strict=True)
    for (lens, redshift, chi), (sigma, delta_sigma) in zip(places, signals, strict=True):
        near = np.array(tree.query_ball_point(lens, _PROFILE_RADII[-1] / chi), int)
        near = near[distance[near] > chi]
        x, y, height = source = xyz[:, near]
        # The direction to the lens, from west through north, as `counting.shears` has it.
        towards = lens[0] * y - lens[1] * x + 1j * (lens[2] - height * (lens @ source))
        radius = chi * np.linalg.norm(source.T - lens, axis=1)
        inverse = inverse_critical_density(redshift, chi, distance[near]) * (1 + redshift) ** 2
        convergence[near] += inverse * np.interp(radius, _PROFILE_RADII, sigma)
        tangential = inverse * np.interp(radius, _PROFILE_RADII, delta_sigma)
        shear[near] -= tangential * towards / towards.conj()
    reduced = shear / (1 - np.minimum(convergence, _MOST_CONVERGENCE))
    reduced /= np.maximum(np.abs(reduced) / _MOST_SHEAR, 1)
    e1, e2 = rng.normal([reduced.real, reduced.imag], model.shape_noise)
    return Catalogue(ra, dec, z=z, columns={"e1": e1, "e2": e2})


def _masses(
    clusters: Catalogue, settings: MockSettings, universe: Universe, rng: np.random.Generator
) -> FloatArray:
    """Return each halo's own M200m, or draw one from the mock's true relation."""
    if "mass" in clusters.columns:
        return clusters.columns["mass"]
    richness, z = clusters["richness"], clusters["z"]
    relation = [clusters.truth.get(each.column) for each in MASS_RICHNESS]
    if None not in relation:
        power_law = MassRichness(*relation)  # type: ignore[arg-type]
        return np.exp(rng.normal(mean_log_mass(richness, z, power_law), power_law.sigma))
    grid = np.geomspace(*settings.richness.range, 64), np.linspace(z.min(), z.max() + 0.01, 8)
    halos = forward_halos(settings, universe, *grid)
    tables = halos.ln_mass, np.sqrt(halos.ln_mass_squared - halos.ln_mass**2)
    mean, scatter = (tabulated(*grid, each)(richness, z) for each in tables)
    return np.exp(rng.normal(mean, scatter))


def _profiles(
    clusters: Catalogue, mass: FloatArray, settings: MockSettings, universe: Universe, area: float
) -> FloatArray:
    """Return Sigma and DeltaSigma in comoving Msun / pc^2, indexed [cluster, which, radius].

    Notes
    -----
    In Fourier space, a stack of clusters with profiles u and biases b shows u + b P sum(n b u), for
    the matter's spectrum P and the clusters' densities n. That is the wanted profile t if
    u = t - b P sum(n b t) / (1 + P sum(n b^2)).
    """
    z, density = clusters["z"], np.array(universe.mean_density)
    if (bias := clusters.columns.get("bias")) is None:
        bias = HALO_BIAS_MODELS[settings.mock.halo_bias.lower()](universe, np.log(mass), z)
    truth = Point({key.replace("--", "."): value for key, value in clusters.truth.items()})
    boosts = sample_boost(truth, power_law_terms(clusters["richness"], z)[:, 1:])
    project = profiles.Projector.onto(_PROFILE_RADII)
    outside = 1 / (1 + (_TRANSITION / universe.h0 / RADII) ** 4)
    signals = np.empty((len(z), 2, len(_PROFILE_RADII)))
    for shell in np.unique(z // _SHELL):
        own, middle = z // _SHELL == shell, np.array([(shell + 0.5) * _SHELL])
        matter = profiles.matter_correlation(universe, middle, RADII[np.newaxis])[0]
        matter *= profiles.TWO_HALO_TAPER
        m, b, boost = (each[own, np.newaxis] for each in (mass, bias, boosts))
        selection = 1 + boost * (_OWN_BOOST + (1 - _OWN_BOOST) * outside)
        correlation = profiles.splashback_correlation(
            r=RADII,
            mass=m,
            r200m=profiles.halo_radius(m, density),
            concentration=profiles.duffy08_concentration(m * universe.h0, middle),
            mean_density=density,
            bias=b,
            xi_matter=matter / RADII**2,
        )
        # Both are k P(k), at the wavenumbers 1 / RADII in reverse.
        wanted = (correlation * selection * RADII**2) @ project.spectrum
        power = matter @ project.spectrum * RADII[::-1]
        ends = np.clip(np.array([shell, shell + 1]) * _SHELL, z.min() - 1e-3, z.max() + 1e-3)
        volume, b = area / 3 * np.diff(universe.distance(ends) ** 3), b * (1 + boost)
        spectrum = wanted - b * power * np.sum(b * wanted, axis=0) / (volume + power * np.sum(b**2))
        signals[own] = np.stack([spectrum @ project.sigma, spectrum @ project.delta_sigma], axis=1)
    return signals * density * 1e-12
