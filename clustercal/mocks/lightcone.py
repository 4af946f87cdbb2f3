"""Clusters on a light cone, with true positions, peculiar velocities and photo-z errors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtri

from clustercal.arrays import BoolArray, FloatArray, IntArray
from clustercal.catalogs.catalogue import Catalogue
from clustercal.cosmology.correlation import correlation_table
from clustercal.cosmology.universe import Universe
from clustercal.errors import InputError
from clustercal.mocks import population, redshifts
from clustercal.mocks.draws import Draws, draws_of
from clustercal.mocks.field import Field, displacements, draw_peaks, enclosing_box, plan_field
from clustercal.mocks.population import OfCluster
from clustercal.mocks.settings import MockSettings
from clustercal.mocks.sky import Sky, mock_sky

MAX_CLUSTERS = 30_000_000
MAX_BIAS = 30.0
_MODEL_SECTIONS = {
    "schechter": ("mass_richness", "projection", "halo_bias", "assembly_bias"),
    "forward": ("richness_mass", "halo_bias", "assembly_bias"),
}
_GROWTH_SEPARATION = 15.0  # Mpc, in the middle of the scales that are fitted
_SHARED_BIAS = 0.003
_BAND = 0.02


@dataclass(frozen=True, eq=False)
class MockPlan:
    """All of a mock that no seed changes.

    `chi`, `growth` and `growth_rate` go with the true redshifts `z`; growth is 1 for the field.
    `density` is per comoving Mpc^3 and unit of ln(richness), and `bias` is the mean over Delta;
    both are indexed [richness, z]. `accuracy` is the largest fractional error of the mock's xi(r)
    from two cells to 60 Mpc, at any of its redshifts.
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
    accuracy: float
    truth: dict[str, float]

    @property
    def mean_deviate(self) -> OfCluster:
        """The mean photo-z error at fixed true redshift, in standard deviations."""
        density = population.tabulated(self.richness, self.z, self.density)
        return redshifts.mean_deviate(self.settings, self.universe, density)


def plan_mock(settings: MockSettings) -> MockPlan:
    """Prepare to draw any number of mocks. The seed and [output] are not used."""
    if settings.halos.file:
        raise InputError("A config with [halos] needs no plan. Call clusters_from_halos instead.")
    sky = mock_sky(settings)
    z = np.linspace(*redshifts.true_range(settings), 96)
    richness = np.geomspace(*settings.richness.range, 256)
    universe = redshifts.mock_universe(settings)
    chi = universe.distance(z)
    box = enclosing_box(sky.directions, chi[0], chi[-1], settings.mock.cell)
    if settings.richness.model == "forward":
        densities, biases = population.forward_tables(settings, universe, richness, z)
    else:
        densities = _table(population.schechter_density(settings.richness), richness, z)
        biases = _table(population.model_bias(settings, universe), richness, z)

    table, z_field = correlation_table(universe, z[0], z[-1]), np.mean(settings.mock.redshift)

    def xi(r: FloatArray | float, z: FloatArray | np.floating = z_field) -> FloatArray:
        return table.at(table.multipoles[0], np.atleast_1d(z), np.asarray(r))

    growth = np.sqrt(xi(_GROWTH_SEPARATION, z) / xi(_GROWTH_SEPARATION))
    rich = richness >= min(population.RICH, richness[-1] / 2)
    ceiling = _bias_ceiling(settings, (biases * growth)[rich], (densities * chi**2)[rich])
    field = plan_field(xi, ceiling, box)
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
        accuracy=float(np.max(np.abs(error))),
        truth=settings.truth(*_MODEL_SECTIONS[settings.richness.model]),
    )


def _table(function: OfCluster, richness: FloatArray, z: FloatArray) -> FloatArray:
    table = np.broadcast_to(function(richness[:, np.newaxis], z), (len(richness), len(z)))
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
    enough = trials[summed - trials * above <= _SHARED_BIAS * weight @ each]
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


def draw_clusters(plan: MockPlan, seed: int) -> Catalogue:
    """Return one realisation, in memory.

    Its `columns` are ``z_true`` (cosmological), ``z_spec`` (with the peculiar velocity) and
    ``bias``.
    """
    settings, field, box = plan.settings, plan.field, plan.field.box
    rng = np.random.default_rng([seed, 1])
    peak_density = plan.density.max(axis=1)
    widest = np.maximum(peak_density[1:], peak_density[:-1]) * np.diff(np.log(plan.richness))
    if (expected := widest.sum() * plan.sky.boost * box.volume) > MAX_CLUSTERS:
        raise InputError(
            f"The mock's box would hold {expected:,.0f} clusters; the limit is "
            f"{MAX_CLUSTERS:,}. Raise the low end of [richness] range, or narrow [region]."
        )
    peaks = draw_peaks(field, rng)
    cells = draws_of(np.ravel_multi_index(tuple(peaks), box.shape), rng)
    parent, inside = cells.offspring(expected / np.prod(box.shape) / field.filling)
    _, anywhere = draws_of(np.arange(1), rng).offspring(expected)
    in_peaks = peaks[:, parent] + [inside.uniform() for _ in box.shape]
    in_box = np.array([side * anywhere.uniform() for side in box.shape])
    parts = [
        _candidates(plan, in_peaks, widest, inside, clustered=True),
        _candidates(plan, in_box, widest, anywhere, clustered=False),
    ]
    places, state, ra, dec, z, richness, delta, bias = map(np.hstack, zip(*parts, strict=True))

    chi, growth, rate = (np.interp(z, plan.z, x) for x in (plan.chi, plan.growth, plan.growth_rate))
    radial = np.sum(displacements(field, peaks, places) * box.positions(places), axis=0) / chi
    z_spec = z + rate * growth * radial / plan.universe.distance_slope(z) if len(z) else z
    columns = {"z_true": z, "z_spec": z_spec, "bias": bias}
    clusters = Catalogue(ra, dec, richness=richness, delta=delta, columns=columns, truth=plan.truth)
    return redshifts.observe(clusters, settings, plan.sky, plan.mean_deviate, Draws(state))


def _candidates(
    plan: MockPlan, places: FloatArray, widest: FloatArray, draws: Draws, *, clustered: bool
) -> list[Any]:
    """Thin points to the clusters that lie in peaks, or to those that lie anywhere.

    `widest` is the points' density in each step of richness, which is at least the clusters'.
    """

    def thin(keep: BoolArray, *columns: Any) -> list[Any]:
        return [column[keep] for column in columns]

    position = plan.field.box.positions(places)
    chi = np.linalg.norm(position, axis=0)
    in_shell = (chi > plan.chi[0]) & (chi < plan.chi[-1])
    rows, draws, chi, x, y, height = thin(in_shell, np.arange(len(chi)), draws, chi, *position)
    ra, dec = np.arctan2(y, x) % (2 * np.pi), np.arcsin(height / chi)
    z = np.interp(chi, plan.chi, plan.z)
    rows, draws, ra, dec, z = thin(
        plan.sky.finds(ra, dec, draws.uniform()), rows, draws, ra, dec, z
    )

    step = np.searchsorted(np.cumsum(widest[:-1]), widest.sum() * draws.uniform())
    width = np.log(plan.richness[1] / plan.richness[0])
    richness = plan.richness[step] * np.exp(width * draws.uniform())
    density = population.tabulated(plan.richness, plan.z, plan.density)(richness, z)
    exists = draws.uniform() * widest[step] < density * width
    rows, draws, ra, dec, z, richness = thin(exists, rows, draws, ra, dec, z, richness)

    delta = population.draw_delta(plan.settings, draws)
    bias = population.tabulated(plan.richness, plan.z, plan.bias)(richness, z)
    bias = np.maximum(bias * population.delta_factor(plan.settings, delta), 0)
    highest = plan.field.bias / np.interp(z, plan.z, plan.growth)
    chance = share_excess(bias / highest, np.lexsort((-richness, z // _BAND)), 1.0)
    kept = (draws.uniform() < chance) == clustered
    columns = thin(kept, draws.state, ra, dec, z, richness, delta, chance * highest)
    return [places[:, rows[kept]], *columns]
