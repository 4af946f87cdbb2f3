"""Sources for a mock, lensed by its clusters.

A mock has no matter but its clusters. So each is given the profile that makes their stacks right,
once the lensing by its correlated neighbours has been added.
"""

import numpy as np
import scipy  # loads scipy.spatial, which is slow to import, on first use

from clustercal.arrays import ARCMIN, FloatArray
from clustercal.catalogs import Catalogue
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.universe import Universe
from clustercal.counting.points import Points, unit_vectors
from clustercal.errors import InputError
from clustercal.halos.bias import HALO_BIAS_MODELS
from clustercal.halos.profiles import (
    RADII,
    Projector,
    duffy08_concentration,
    halo_radius,
    matter_correlation,
    splashback_correlation,
)
from clustercal.mocks.population import forward_halos, tabulated
from clustercal.mocks.settings import MockSettings
from clustercal.mocks.survey import Sky
from clustercal.parameters import MASS_RICHNESS
from clustercal.parts import Point
from clustercal.selection.boost import sample_boost
from clustercal.selection.mass_richness import MassRichness, mean_log_mass, power_law_terms
from clustercal.statistics.lensing import inverse_critical_density

MAX_SOURCES = 30_000_000  # They then take 4 GB.
_FARTHEST_Z = 3.0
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
    profiles = _profiles(clusters, lens_z, settings, universe, sky.area, rng)

    xyz, distance = unit_vectors(Points(ra, dec, z)), universe.distance(z)
    tree = scipy.spatial.KDTree(xyz.T, balanced_tree=False)
    convergence, shear = np.zeros(len(z)), np.zeros(len(z), complex)
    lenses = zip(unit_vectors(clusters.points).T, lens_z, universe.distance(lens_z), strict=True)
    for (lens, redshift, chi), (sigma, delta_sigma) in zip(lenses, profiles, strict=True):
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
    clusters: Catalogue,
    z: FloatArray,
    settings: MockSettings,
    universe: Universe,
    rng: np.random.Generator,
) -> FloatArray:
    """Return each halo's own M200m, or draw one from the mock's true relation."""
    if "mass" in clusters.columns:
        return clusters.columns["mass"]
    richness = clusters["richness"]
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
    clusters: Catalogue,
    z: FloatArray,
    settings: MockSettings,
    universe: Universe,
    area: float,
    rng: np.random.Generator,
) -> FloatArray:
    """Return Sigma and DeltaSigma in comoving Msun / pc^2, indexed [cluster, which, radius].

    Notes
    -----
    In Fourier space, a stack of clusters with profiles u and biases b shows u + b P sum(n b u), for
    the matter's spectrum P and the clusters' densities n. That is the wanted profile t if
    u = t - b P sum(n b t) / (1 + P sum(n b^2)).
    """
    mass, density = _masses(clusters, z, settings, universe, rng), np.array(universe.mean_density)
    halo_bias = HALO_BIAS_MODELS[settings.mock.halo_bias.lower()]
    bias = (
        clusters.columns["bias"]
        if "bias" in clusters.columns
        else halo_bias(universe, np.log(mass), z)
    )
    truth = Point({key.replace("--", "."): value for key, value in clusters.truth.items()})
    boosts = sample_boost(truth, power_law_terms(clusters["richness"], z)[:, 1:])
    project, outside = (
        Projector.onto(_PROFILE_RADII),
        1 / (1 + (_TRANSITION / universe.h0 / RADII) ** 4),
    )
    profiles = np.empty((len(z), 2, len(_PROFILE_RADII)))
    for shell in np.unique(z // _SHELL):
        own, middle = z // _SHELL == shell, np.array([(shell + 0.5) * _SHELL])
        matter = matter_correlation(universe, middle, RADII[np.newaxis])[0]
        matter *= np.exp(-((RADII / 400) ** 2))
        m, b, boost = (each[own, np.newaxis] for each in (mass, bias, boosts))
        selection = 1 + boost * (_OWN_BOOST + (1 - _OWN_BOOST) * outside)
        correlation = splashback_correlation(
            r=RADII,
            mass=m,
            r200m=halo_radius(m, density),
            concentration=duffy08_concentration(m * universe.h0, middle),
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
        profiles[own] = np.stack([spectrum @ project.sigma, spectrum @ project.delta_sigma], axis=1)
    return profiles * density * 1e-12
