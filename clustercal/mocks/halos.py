"""Mocks from a user's light cone of halos."""

from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree
from scipy.special import wrightomega

from clustercal.arrays import FloatArray
from clustercal.catalogs import Catalogue
from clustercal.catalogs.columns import Names, row_list
from clustercal.catalogs.loading import read_points
from clustercal.catalogs.tables import open_table
from clustercal.catalogs.text import has_little_h
from clustercal.counting.points import unit_vectors
from clustercal.errors import InputError
from clustercal.mocks import population, survey
from clustercal.mocks.field import draws_of
from clustercal.mocks.settings import HaloFile, MockSettings, Schechter
from clustercal.mocks.survey import Sky, mock_sky
from clustercal.parameters import MASS_RICHNESS
from clustercal.selection.mass_richness import MassRichness, mean_log_mass, power_law_terms

# --------------------------------------------------------------------------------------------------
# Read a light cone of halos.

_REDSHIFT: Names = [["z_obs", "z_spec", "z", "redshift"]]
_MASS: Names = [["m200m", "m200b", "mass"]]
# Msun or Msun/h. A column outside it is a logarithm, or in a simulation's own unit.
_MASS_RANGE = (1e6, 1e17)


def read_halos(source: HaloFile, h0: float) -> Catalogue:
    """Return the halos, with the column ``mass`` in Msun."""
    assert source.file is not None
    with open_table(source.file, "halos", source.table) as table:
        z = table.need("z", source.z, _REDSHIFT)
        name = table.need("mass", source.mass, _MASS)
        if has_little_h(table.units.get(name, "")) not in (None, source.mass_unit == "msun/h"):
            raise InputError(
                f"{source.file}: column {name} is in {table.units[name]}, but [halos] mass_unit is "
                f"{source.mass_unit}. Change the one that is wrong."
            )
        halos = read_points(table, source, {"z": z}, {"mass": name})
    mass, (low, high) = halos.columns["mass"].astype(float), _MASS_RANGE
    if np.any(bad := (mass < low) | (mass > high)):
        where = "" if source.cuts else f" in {row_list(np.flatnonzero(bad))}"
        raise InputError(
            f"{source.file}: column {name} is not a mass from {low:g} to {high:g}{where} (the "
            f"first is {mass[bad][0]:g}). Give M200m itself, not its logarithm, in Msun or "
            f"Msun/h. [halos] mass may be a formula, such as 10**{name}."
        )
    unit = h0 if source.mass_unit == "msun/h" else 1
    return replace(halos, z=halos["z"].astype(float), columns={"mass": mass / unit})


# --------------------------------------------------------------------------------------------------
# Clusters from a light cone of halos, as in Baxter et al. (2016), section 5.5.

# The poorest cluster's mean mass must lie so many standard deviations above the lightest halo.
_COMPLETE_SIGMAS = 2.5
# A cone is too short if the redshifts that it lacks would hold more halos than this.
_SURELY_MISSING = 30
# Sky is outside the cone if no halo lies within this multiple of their median spacing.
_HOLE_RADIUS = 8.0
_FEWEST_TO_FIT = 30  # clusters, for the three coefficients and the scatter of their relation


def draw_richness(
    ln_mass: FloatArray,
    z: FloatArray,
    relation: MassRichness,
    prior: Schechter,
    rng: np.random.Generator,
) -> FloatArray:
    """Draw from P(richness | M), which goes as P(M | richness) times the Schechter function.

    Notes
    -----
    In x = ln richness that is a normal times exp(slope x - e^x / cutoff). The second factor lies
    below its tangent at the mode, so a normal about the mode can be thinned to it exactly.
    """
    at_one = mean_log_mass(np.ones(1), z, relation)
    width = relation.sigma / relation.alpha
    centre = (ln_mass - at_one) / relation.alpha + width**2 * prior.slope
    mode = centre - (wrightomega(centre + np.log(width**2 / prior.cutoff)) if width else 0)
    offset, waiting = np.empty(len(z)), np.arange(len(z))
    while len(waiting):
        offset[waiting] = trial = width * rng.normal(size=len(waiting))
        shortfall = np.exp(mode[waiting]) / prior.cutoff * (np.expm1(trial) - trial)
        waiting = waiting[rng.exponential(size=len(waiting)) < shortfall]
    return np.exp(mode + offset)


def clusters_from_halos(settings: MockSettings, sky: Sky | None = None) -> Catalogue:
    """Give each halo of [halos] a richness and a photo-z, and return those in the survey.

    Its `columns` are ``z_spec`` and ``mass``, in Msun.
    """
    sky, rng = sky or mock_sky(settings), np.random.default_rng([settings.mock.seed, 1])
    halos = read_halos(settings.halos, settings.cosmology.h0)
    _check_masses(halos, settings)
    _check_redshifts(halos, settings)
    _check_sky(halos, sky)
    halos = halos.select(sky.finds(halos.ra, halos.dec, rng.random(len(halos))))
    z, mass = halos["z"], halos.columns["mass"]
    relation = MassRichness(*settings.point.each(MASS_RICHNESS))
    richness = draw_richness(np.log(mass), z, relation, settings.richness, rng)
    draws = draws_of(np.arange(len(z)), rng)
    clusters = replace(
        halos,
        richness=richness,
        delta=population.draw_delta(settings, draws),
        columns={"z_spec": z, "mass": mass},
        truth=settings.truth(MASS_RICHNESS) | {"projection--f": 0},
    )
    poorest, richest = settings.richness.range
    kept = (richness >= poorest) & (richness < richest)
    density = population.schechter_density(settings.richness)
    mean = survey.mean_photoz_pull(settings, survey.mock_universe(settings), density)
    return survey.observe(clusters.select(kept), settings, sky, mean, draws[kept], rng)


def realised_relation(clusters: Catalogue) -> tuple[MassRichness, FloatArray] | None:
    """Fit the relation that clusters from halos really have; give the errors of its first three.

    It is the one asked for only if the halos' mass function is that which the Schechter function
    implies. Too few clusters give None.
    """
    if len(clusters) < _FEWEST_TO_FIT:
        return None
    richness, z = clusters["richness"], clusters.columns["z_spec"]
    terms = power_law_terms(richness, z)
    solve, ln_mass = np.linalg.pinv(terms), np.log(clusters.columns["mass"])
    ln_median, alpha, beta = fit = solve @ ln_mass
    sigma = float(np.std(ln_mass - terms @ fit, ddof=3))
    relation = MassRichness(ln_median + sigma**2 / 2, alpha, beta, sigma)
    return relation, sigma * np.linalg.norm(solve, axis=1)


def _check_masses(halos: Catalogue, settings: MockSettings) -> None:
    """Refuse a richness so low that its halos are lighter than the light cone holds."""
    relation = MassRichness(*settings.point.each(MASS_RICHNESS))
    lightest = halos.columns["mass"].min()
    at_one = mean_log_mass(np.ones(1), np.array(settings.mock.redshift), relation)
    ln_mass = np.log(lightest) + _COMPLETE_SIGMAS * relation.sigma
    complete = np.ceil(10 * np.exp((ln_mass - at_one.min()) / relation.alpha)) / 10
    if settings.richness.range[0] < complete:
        raise InputError(
            f"{halos.source}: the lightest halo has {lightest:.3g} Msun, so clusters are complete "
            f"only above a richness of {complete:g}. Raise the low end of [richness] range to that."
        )


def _check_redshifts(halos: Catalogue, settings: MockSettings) -> None:
    """Refuse a cone that ends where the mock still needs halos, if chance cannot explain that."""
    needed = np.array(survey.true_range(settings, errors=2))
    held = np.array([halos["z"].min(), halos["z"].max()])
    missing = np.sum(np.maximum((needed**3 - held**3) * [-1, 1], 0))
    if missing * len(halos) > _SURELY_MISSING * np.ptp(held**3):
        raise InputError(
            f"{halos.source}: its halos span z = {held[0]:.3f} to {held[1]:.3f}, but with photo-z "
            f"errors the mock needs {needed[0]:.3f} to {needed[1]:.3f}. Narrow [mock] redshift."
        )


def _check_sky(halos: Catalogue, sky: Sky) -> None:
    """Refuse a footprint that reaches beyond the cone, where its randoms would mimic clustering."""
    every = len(halos) // 20_000 + 1
    directions = unit_vectors(halos.points).T[::every]
    tree = KDTree(directions)
    spacing = np.median(tree.query(directions, 2)[0][:, 1])
    gaps, _ = tree.query(sky.directions.T, distance_upper_bound=_HOLE_RADIUS * spacing)
    if (empty := np.mean(np.isinf(gaps))) > 0.01:
        ra, dec = np.degrees([halos.ra, halos.dec])
        raise InputError(
            f"{halos.source}: has no halos in {empty:.0%} of the footprint. They span RA "
            f"{ra.min():.1f} to {ra.max():.1f} and Dec {dec.min():.1f} to {dec.max():.1f}. Set "
            "[region] or [footprint] to lie within the light cone."
        )
