"""Draw a mock's clusters and galaxies on a light cone."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from clustercal.arrays import BoolArray, FloatArray, IntArray
from clustercal.catalogs import Catalogue
from clustercal.cosmology.correlation import correlation_table
from clustercal.cosmology.universe import SPEED_OF_LIGHT, Universe
from clustercal.errors import InputError
from clustercal.mocks import field as matter
from clustercal.mocks import population, survey
from clustercal.mocks.field import Draws, Field, draw_peaks, draws_of
from clustercal.mocks.population import Finder, OfCluster
from clustercal.mocks.settings import MASS_FUNCTION_CHANGES, MockSettings
from clustercal.mocks.survey import Sky, mock_sky
from clustercal.parameters import TIDAL

# --------------------------------------------------------------------------------------------------
# Clusters on a light cone, with true positions, peculiar velocities and photo-z errors.

MAX_CLUSTERS = 30_000_000  # in the box, which then takes several GB
MAX_BIAS = 30.0  # of the peaks. Rarer ones are too few in a box to trace its field.
_GROWTH_SEPARATION = 15.0  # Mpc. Growth is read from xi here, amid the scales that are fitted.
# No cluster's bias can exceed that of the peaks. So much of the summed bias may lie above it, and
# is passed to the next richest clusters within a shell of this width in redshift.
_BIAS_ABOVE_PEAKS = 0.003
_Z_SHELL = 0.02
_LEAST_OUTSIDE = 0.5  # in bias; it keeps clusters that are nearly all in peaks from dividing by 0
# The greatest factor by which the tide may raise the density of clusters outside peaks.
_MOST_TIDAL_FACTOR = 3.0
_TIDAL_SCALE = 15.0  # Mpc: the Gaussian smoothing at which the tidal term is made exact


class Candidates(NamedTuple):
    """The halos that are drawn, by their own richness. The tables are as in `MockPlan`."""

    richness: FloatArray
    density: FloatArray
    bias: FloatArray


class _Points(NamedTuple):
    """Halos in the survey. `places` are in cells, and `state` is that of their `Draws`.

    `own` is the richness before a finder adds any group to it. `selection_factor` is as in
    `with_infall`.
    """

    places: FloatArray
    in_peak: BoolArray
    state: NDArray[np.uint64]
    ra: FloatArray
    dec: FloatArray
    z: FloatArray
    richness: FloatArray
    delta: FloatArray
    bias: FloatArray
    own: FloatArray
    selection_factor: FloatArray

    def select(self, kept: BoolArray, draws: Draws) -> "_Points":
        """Return some of the halos, whose random numbers go on from `draws`."""
        return _Points._make(each[..., kept] for each in self._replace(state=draws.state))


@dataclass(frozen=True, eq=False)
class MockPlan:
    """All of a mock that no seed changes.

    `chi`, `growth` and `growth_rate` go with the true redshifts `z`; growth is 1 for the field.
    `density` is per comoving Mpc^3 and unit of ln(richness), `bias` is the mean over Delta, and
    `boost` comes from the `finder`; all are indexed [observed richness, z]. `accuracy` is the
    largest fractional error of the mock's xi(r) from two cells to 60 Mpc, at any of its redshifts.
    `infall` multiplies the velocities of `linear_infall`.
    """

    settings: MockSettings
    universe: Universe
    sky: Sky
    field: Field
    z: FloatArray
    chi: FloatArray
    growth: FloatArray
    growth_rate: FloatArray
    richness: FloatArray
    density: FloatArray
    bias: FloatArray
    boost: FloatArray
    finder: Finder | None
    candidates: Candidates
    accuracy: float
    infall: float
    truth: dict[str, float]

    @property
    def mean_photoz_pull(self) -> OfCluster:
        """The mean photo-z error at fixed true redshift, in standard deviations."""
        density = population.tabulated(self.richness, self.z, self.density)
        return survey.mean_photoz_pull(self.settings, self.universe, density)


def plan_mock(settings: MockSettings) -> MockPlan:
    """Prepare to draw any number of mocks. The seed and [output] are not used."""
    if settings.halos.file:
        raise InputError("A config with [halos] needs no plan. Call clusters_from_halos instead.")
    sky = mock_sky(settings)
    z = np.linspace(*survey.true_range(settings), 96)
    richness = np.geomspace(*settings.richness.range, 256)
    universe = survey.mock_universe(settings)
    chi = universe.distance(z)
    h0, cell, model = universe.h0, settings.mock.cell, settings.counting
    finder = population.plan_finder(model, h0, cell) if model.fraction else None
    reach = finder.reach if finder else 0.0
    box = matter.enclosing_box(sky.directions, chi[0] - reach, chi[-1] + reach, cell)

    own = population.own_richness_nodes(model, richness) if finder else richness
    if settings.richness.model == "forward":
        halos = population.forward_halos(settings, universe, own, z)
        seen = population.as_observed(model, halos, own, richness) if finder else halos
        tables = [seen.density, seen.bias]
    else:
        density = population.schechter_density(settings.richness)
        bias = population.model_bias(settings, universe)
        tables = [each(richness[:, np.newaxis], z) for each in (density, bias)]
    densities, biases = (_checked(each, richness, z) for each in tables)

    table, z_field = correlation_table(universe, z[0], z[-1]), np.mean(settings.mock.redshift)
    rich = richness >= min(population.RICH, richness[-1] / 2)
    inside = np.clip(z, *settings.mock.redshift) == z
    number = densities * chi**2 * universe.distance_slope(z) * np.outer(rich, inside)
    ratio = np.ones_like
    if settings.mock.scale_dependent_bias:
        ratio = population.pair_ratio(seen, number, float(z_field))  # type: ignore[assignment]

    def xi(r: FloatArray | float, z: FloatArray | np.floating = z_field) -> FloatArray:
        return table.at(table.multipoles[0], np.atleast_1d(z), np.asarray(r)) * ratio(h0 * r)

    growth = np.sqrt(xi(_GROWTH_SEPARATION, z) / xi(_GROWTH_SEPARATION))
    ceiling = _bias_ceiling(settings, (biases * growth)[rich], (densities * chi**2)[rich])
    field = matter.plan_field(xi, ceiling, box)
    candidates, boost = Candidates(richness, densities, biases), np.zeros_like(biases)
    truth = settings.truth(settings.relation)
    if finder:
        population.check_fraction(finder, field)
        reaches = population.chance_to_reach(model, own, richness[0])[:, np.newaxis]
        candidates = Candidates(own, halos.density * reaches, halos.bias)
        boost = population.selection_bias(model, halos, own, richness, ceiling / growth) / biases
        truth = settings.truth(MASS_FUNCTION_CHANGES)
        truth |= population.observed_truth(seen, boost, richness, z, number)
        truth["selection_bias--depth"] = model.depth
    r = np.geomspace(2 * box.cell, max(60, 2 * box.cell), 12)
    edges = np.linspace(*settings.mock.redshift, 3)[:, np.newaxis]
    error = np.interp(edges, z, growth) ** 2 * field.correlation(r) / xi(r, edges) - 1
    return MockPlan(
        settings=settings,
        universe=universe,
        sky=sky,
        field=field,
        z=z,
        chi=chi,
        growth=growth,
        growth_rate=universe.growth_rate(z),
        richness=richness,
        density=densities,
        bias=biases,
        boost=boost,
        finder=finder,
        candidates=candidates,
        accuracy=float(np.max(np.abs(error))),
        infall=matter.infall_factor(field, xi),
        truth=truth,
    )


def _checked(table: FloatArray, richness: FloatArray, z: FloatArray) -> FloatArray:
    table = np.broadcast_to(table, (len(richness), len(z)))
    if not (np.all(np.isfinite(table) & (table >= 0)) and table.any()):
        raise InputError(
            "A mock's density and bias must be finite, not negative and not all zero, over "
            f"richness {richness[0]:g} to {richness[-1]:g} and z = {z[0]:.3f} to {z[-1]:.3f}."
        )
    return table


def _bias_ceiling(settings: MockSettings, bias: FloatArray, number: FloatArray) -> float:
    """Return the peaks' bias: by default the lowest that cuts 0.3% off the rich clusters' sum."""
    delta = settings.members.delta_scatter * ndtri((np.arange(32) + 0.5) / 32)
    each = np.multiply.outer(bias, population.delta_factor(settings, delta)).ravel()
    weight = np.repeat(number.ravel(), len(delta))
    trials = np.arange(1, MAX_BIAS + 0.05, 0.1)
    above = np.cumsum(np.histogram(each, [*trials, np.inf], weights=weight)[0][::-1])[::-1]
    summed = np.cumsum(np.histogram(each, [*trials, np.inf], weights=weight * each)[0][::-1])[::-1]
    enough = trials[summed - trials * above <= _BIAS_ABOVE_PEAKS * weight @ each]
    if not len(enough):
        raise InputError(
            f"The richest clusters would have a bias above {MAX_BIAS:g}, which no mock can give. "
            "Lower [mass_richness] ln_a, alpha or beta."
        )
    if (chosen := settings.mock.max_bias) is not None and chosen < enough[0]:
        raise InputError(
            f"[mock] max_bias = {chosen:g} is below the bias of many clusters. Raise it to "
            f"{enough[0]:.1f} or more, or remove it."
        )
    return float(enough[0]) if chosen is None else chosen


def share_excess(bias: FloatArray, order: IntArray, ceiling: float) -> FloatArray:
    """Cap biases, and pass what was cut on to the next clusters in `order`, keeping the sum."""
    room = np.cumsum(ceiling - bias[order])
    # What is still owed after a cluster is the depth of this sum below its earlier peak.
    owed = np.maximum.accumulate(np.maximum(room, 0)) - room
    shared = np.empty_like(bias)
    shared[order] = bias[order] - np.diff(owed, prepend=0)
    return shared


def field_generator(seed: int) -> np.random.Generator:
    """Return the generator whose first draws are the field of a seed."""
    return np.random.default_rng([seed, 1])


def _check_number(expected: float, what: str, cure: str) -> None:
    if expected > MAX_CLUSTERS:
        raise InputError(
            f"The mock's box would hold {expected:,.0f} {what}; the limit is {MAX_CLUSTERS:,}. "
            f"{cure}, or narrow [region]."
        )


def draw_clusters(plan: MockPlan, seed: int) -> Catalogue:
    """Return one realisation, in memory.

    Its `columns` are ``z_true`` (cosmological), ``z_spec`` (with the peculiar velocity),
    ``bias`` and, with [counting], ``lambda_members``, the halo's own richness.
    """
    settings, field, box = plan.settings, plan.field, plan.field.box
    rng = field_generator(seed)
    peak_density = plan.candidates.density.max(axis=1)
    steps = np.diff(np.log(plan.candidates.richness))
    envelope = np.maximum(peak_density[1:], peak_density[:-1]) * steps
    expected = envelope.sum() * plan.sky.oversampling * box.volume
    _check_number(expected, "clusters", "Raise the low end of [richness] range")
    peaks = draw_peaks(field, rng)
    cells = draws_of(np.ravel_multi_index(tuple(peaks), box.shape), rng)
    parent, inside = cells.offspring(expected / np.prod(box.shape) / field.filling)
    tidal = settings.point.get(TIDAL)
    excess = _MOST_TIDAL_FACTOR if tidal else 1
    _, anywhere = draws_of(np.arange(1), rng).offspring(expected * excess)
    in_peaks = peaks[:, parent] + [inside.uniform() for _ in box.shape]
    in_box = np.array([side * anywhere.uniform() for side in box.shape])
    clustered = _candidates(plan, in_peaks, envelope, inside, clustered=True)
    even = _candidates(plan, in_box, envelope, anywhere, clustered=False)
    found = _Points._make(map(np.hstack, zip(clustered, even, strict=True)))
    if plan.finder:
        found = _count(plan, plan.finder, peaks, found)
    if tidal:
        found = _select_by_tide(plan, peaks, found)
    places, in_peak, state, ra, dec, z, richness, delta, bias, own, selection_factor = found

    z_spec = with_infall(plan, peaks, places, in_peak, z, bias, selection_factor)
    columns = {"z_true": z, "z_spec": z_spec, "bias": bias}
    if plan.finder:
        columns["lambda_members"] = own
    clusters = Catalogue(ra, dec, richness=richness, delta=delta, columns=columns, truth=plan.truth)
    return survey.observe(clusters, settings, plan.sky, plan.mean_photoz_pull, Draws(state), rng)


def with_infall(
    plan: MockPlan,
    peaks: IntArray,
    places: FloatArray,
    in_peak: BoolArray,
    z: FloatArray,
    bias: FloatArray,
    selection_factor: FloatArray | float = 1.0,
) -> FloatArray:
    """Return the redshifts `z` of points at `places`, with their peculiar velocities.

    `selection_factor` is how far a finder raises the density of such points outside peaks.
    """
    field, flow = plan.field, matter.radial_displacement(plan.field, peaks)
    growth, rate = (np.interp(z, plan.z, x) for x in (plan.growth, plan.growth_rate))
    if plan.settings.mock.linear_infall:
        share = (1 - bias * growth / field.bias) * selection_factor
        speed = plan.infall * rate * growth
        moved = matter.linear_infall(field.box, flow, places, in_peak, share, speed)
    else:
        moved = rate * growth * flow(places, field.box.outward(places))
    return z + moved / plan.universe.distance_slope(z) if len(z) else z


def _select_by_tide(plan: MockPlan, peaks: IntArray, halos: _Points) -> _Points:
    """Return the halos that the tide selects.

    Notes
    -----
    The clusters' contrast gains `tidal` times the tide along the line of sight. Only those outside
    peaks respond, which keeps the mock's three-point function out of its two-point one. They are
    only the share 1 - b / B of all clusters, where B is the peaks' bias, so they must respond more
    strongly. They were drawn `_MOST_TIDAL_FACTOR` times too densely, and are thinned here.
    No density can be negative, so the response is clipped; a gain and an offset make up for that.
    """
    growth = np.interp(halos.z, plan.z, plan.growth)
    draws, outside = Draws(halos.state), ~halos.in_peak
    share = np.maximum(plan.field.bias - halos.bias * growth, _LEAST_OUTSIDE) / plan.field.bias
    tide = matter.radial_tide(plan.field, peaks, halos.places)
    smooth = matter.radial_tide(plan.field, peaks, halos.places, _TIDAL_SCALE)
    linear, smooth = plan.settings.point.get(TIDAL) * growth * tide / share, smooth * outside
    gain = offset = achieved = 1.0
    for _ in range(30):
        response = np.clip(offset + gain * linear, 0, _MOST_TIDAL_FACTOR)
        if outside.any():
            achieved = float((response - 1) @ smooth / (linear @ smooth))
            gain, offset = gain / achieved, offset + 1 - response[outside].mean()
    if not abs(achieved - 1) < 0.02:
        raise InputError(
            "[selection_bias] tidal is more than this mock can give. Bring it nearer to 0, or "
            f"raise [mock] max_bias above {plan.field.bias:.1f}."
        )
    kept = halos.in_peak | (_MOST_TIDAL_FACTOR * draws.uniform() < response)
    return halos._replace(selection_factor=halos.selection_factor * response).select(kept, draws)


def _count(plan: MockPlan, finder: Finder, peaks: IntArray, halos: _Points) -> _Points:
    """Return the halos that the finder makes rich enough."""
    own, outside, draws = halos.richness, ~halos.in_peak, Draws(halos.state)
    count = np.ones(len(own))
    count[outside] = population.count_peaks(finder, plan.field, peaks, halos.places[:, outside])
    poorest, richest = plan.settings.richness.range
    richness = own + population.draw_gains(finder.counting, own, poorest, count, draws)
    kept = (richness >= poorest) & (richness < richest)
    halos = halos._replace(richness=richness).select(kept, draws)
    outside_peaks = np.maximum(plan.field.bias / plan.growth - plan.bias, _LEAST_OUTSIDE)
    response = population.tabulated(plan.richness, plan.z, plan.boost * plan.bias / outside_peaks)
    factor = 1 + response(halos.richness, halos.z) * (count[kept] - 1)
    return halos._replace(selection_factor=factor)


def _candidates(
    plan: MockPlan, places: FloatArray, envelope: FloatArray, draws: Draws, *, clustered: bool
) -> _Points:
    """Thin points to the clusters that lie in peaks, or to those that lie anywhere.

    `envelope` is the density of the points in each step of richness. It is at least that of the
    clusters, as rejection sampling needs.
    """

    def thin(keep: BoolArray, *columns: Any) -> list[Any]:
        return [column[keep] for column in columns]

    nodes, densities, biases = plan.candidates
    position = plan.field.box.positions(places)
    chi = np.linalg.norm(position, axis=0)
    in_shell = (chi > plan.chi[0]) & (chi < plan.chi[-1])
    rows, draws, chi, x, y, height = thin(in_shell, np.arange(len(chi)), draws, chi, *position)
    ra, dec = np.arctan2(y, x) % (2 * np.pi), np.arcsin(height / chi)
    z = np.interp(chi, plan.chi, plan.z)
    seen = plan.sky.finds(ra, dec, draws.uniform())
    rows, draws, ra, dec, z = thin(seen, rows, draws, ra, dec, z)

    step = np.searchsorted(np.cumsum(envelope[:-1]), envelope.sum() * draws.uniform())
    width = np.log(nodes[1] / nodes[0])
    richness = nodes[step] * np.exp(width * draws.uniform())
    density = population.tabulated(nodes, plan.z, densities)(richness, z)
    exists = draws.uniform() * envelope[step] < density * width
    rows, draws, ra, dec, z, richness = thin(exists, rows, draws, ra, dec, z, richness)

    delta = population.draw_delta(plan.settings, draws)
    bias = population.tabulated(nodes, plan.z, biases)(richness, z)
    bias = np.maximum(bias * population.delta_factor(plan.settings, delta), 0)
    highest = plan.field.bias / np.interp(z, plan.z, plan.growth)
    chance = share_excess(bias / highest, np.lexsort((-richness, z // _Z_SHELL)), 1.0)
    kept = (draws.uniform() < chance) == clustered
    columns = thin(kept, draws.state, ra, dec, z, richness, delta, chance * highest, richness)
    in_peak = np.full(kept.sum(), clustered)
    return _Points._make([places[:, rows[kept]], in_peak, *columns, np.ones(len(in_peak))])


# --------------------------------------------------------------------------------------------------
# Galaxies that trace the same field as a mock's clusters, with a linear bias.


def draw_galaxies(plan: MockPlan, seed: int) -> Catalogue | None:
    """Return the galaxies that go with `draw_clusters` of the same seed, if the config has any.

    They have one comoving density and one bias at all redshifts. They cover the clusters'
    footprint to its depth, but do not follow the observing condition.
    """
    model, field, box = plan.settings.galaxies, plan.field, plan.field.box
    if not model.density:
        return None
    chance = model.bias * plan.growth / field.bias
    if chance.max() > 1:
        raise InputError(
            f"[galaxies] bias = {model.bias:g} is above the {field.bias / plan.growth.max():.1f} "
            "that this mock can give. Lower it, or raise [mock] max_bias."
        )
    expected = model.density * box.volume
    _check_number(expected, "galaxies", "Lower [galaxies] density")
    peaks, rng = draw_peaks(field, field_generator(seed)), np.random.default_rng([seed, 3])
    clustered = rng.poisson(expected * peaks.shape[1] / np.prod(box.shape) / field.filling)
    in_peaks = peaks[:, rng.integers(peaks.shape[1], size=clustered)] + rng.random((3, clustered))
    in_box = rng.random((3, rng.poisson(expected))) * np.array(box.shape)[:, np.newaxis]
    places = np.hstack([in_peaks, in_box])
    in_peak, (x, y, height) = np.arange(places.shape[1]) < clustered, box.positions(places)
    chi = np.sqrt(x**2 + y**2 + height**2)
    kept = (rng.random(len(chi)) < np.interp(chi, plan.chi, chance)) == in_peak
    rows = np.flatnonzero(kept & (chi > plan.chi[0]) & (chi < plan.chi[-1]))
    ra, dec = np.arctan2(y[rows], x[rows]) % (2 * np.pi), np.arcsin(height[rows] / chi[rows])
    seen = replace(plan.sky, gradient=0.0).finds(ra, dec, rng.random(len(rows)))
    rows, ra, dec = rows[seen], ra[seen], dec[seen]

    z = np.interp(chi[rows], plan.chi, plan.z)
    z = with_infall(plan, peaks, places[:, rows], in_peak[rows], z, np.full(len(z), model.bias))
    z += (1 + z) * rng.normal(0, np.hypot(model.dispersion / SPEED_OF_LIGHT, model.sigma_z), len(z))
    low, high = plan.settings.mock.redshift
    held = (z >= low) & (z < np.minimum(high, plan.sky.footprint.z_max(ra, dec)))
    galaxies = Catalogue(ra, dec, z=z, z_err=model.sigma_z * (1 + z), source="the mock's galaxies")
    return galaxies.select(held)
