"""The bias of cluster samples in the models of Baxter et al. (2016).

A parameter is a float, or a column of shape (points, 1) to evaluate many points at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.linalg import block_diag

from clustercal import parameters as params
from clustercal.arrays import FloatArray
from clustercal.cosmology.universe import Cosmology, Universe
from clustercal.data import Nodes
from clustercal.data.samples import RICHNESS, Proxy
from clustercal.errors import InputError
from clustercal.halos.bias import HaloBiasModel
from clustercal.halos.variance import LN_MASS_RANGE
from clustercal.parts import Context, Point, Value, with_axes
from clustercal.plugins import digests
from clustercal.selection import population
from clustercal.selection.population import Clusters, MassesAt, OfHalos, StackHalos

# b as a function of ln(M200m / Msun), at the redshifts of some points.
HaloBias = Callable[[FloatArray], FloatArray]

# The grid in ln(M / Msun) on which ln b is interpolated linearly.
_LN_MASS_STEP = 0.04
_LN_MASS = np.arange(*LN_MASS_RANGE, _LN_MASS_STEP)


@dataclass(frozen=True)
class MassRichness:
    """The mean mass at fixed richness (Eq. 14), and the scatter and skewness of ln M about it."""

    ln_a: Value
    alpha: Value
    beta: Value
    sigma: Value
    skewness: Value = 0.0


def projection_variance(boost_variance: Value, boost: Value) -> Value:
    """Return what projections add to the variance of ln M at fixed richness.

    They also make the boost, and in simulated finders the two are in proportion.
    """
    return boost_variance * np.maximum(boost, 0)


def relation_at(point: Point) -> MassRichness:
    """Return a point's relation, with all of its scatter."""
    ln_a, alpha, beta, sigma = point.each(params.MASS_RICHNESS)
    projected = projection_variance(point.get(params.BOOST_VARIANCE), point.get(params.BOOST))
    scatter = (sigma**2 + projected) ** 0.5
    return MassRichness(ln_a, alpha, beta, scatter, point.get(params.MASS_SKEWNESS))


def pivot_logs(richness: FloatArray, z: FloatArray, proxy: Proxy) -> tuple[FloatArray, FloatArray]:
    """Return ln(richness / pivot) and ln((1 + z) / (1 + pivot_z)), at the data's own pivot.

    The power laws of Eqs. 10 and 14 have the slopes alpha and beta in these two.
    """
    return np.log(richness / proxy.pivot), np.log((1 + z) / (1 + proxy.pivot_z))


@dataclass(frozen=True)
class ClusterSum:
    """Points in richness, z and mass scatter, and the matrices that average them over samples.

    `scatter` is in standard deviations. `weight` and `delta` are indexed [point, sample].
    """

    richness: FloatArray
    z: FloatArray
    scatter: FloatArray
    weight: FloatArray
    delta: FloatArray
    proxy: Proxy = RICHNESS

    @cached_property
    def logs(self) -> tuple[FloatArray, FloatArray]:
        """The `pivot_logs` of the points, which no parameter changes."""
        return pivot_logs(self.richness, self.z, self.proxy)


def cluster_sum(
    samples: Sequence[Nodes], scatter_points: int = 4, proxy: Proxy = RICHNESS
) -> ClusterSum:
    """Join the samples' nodes with a Gauss-Hermite rule for the integral over mass (Eq. 12)."""
    scatter, share = hermegauss(scatter_points)
    share = share[:, np.newaxis] / share.sum()
    richness = np.concatenate([nodes.richness for nodes in samples])
    return ClusterSum(
        richness=np.tile(richness, scatter_points),
        z=np.tile(np.concatenate([nodes.z for nodes in samples]), scatter_points),
        scatter=np.repeat(scatter, len(richness)),
        weight=np.kron(share, block_diag(*(nodes.weight for nodes in samples)).T),
        delta=np.kron(share, block_diag(*(nodes.delta for nodes in samples)).T),
        proxy=proxy,
    )


def power_law_terms(richness: FloatArray, z: FloatArray, proxy: Proxy = RICHNESS) -> FloatArray:
    """Return what multiplies a power law's ln A, alpha and beta in its logarithm: a last axis."""
    return np.stack(np.broadcast_arrays(1.0, *pivot_logs(richness, z, proxy)), axis=-1)


def mean_log_mass(
    richness: FloatArray, z: FloatArray, relation: MassRichness, proxy: Proxy = RICHNESS
) -> FloatArray:
    """Mean of ln(M200m / Msun) at fixed richness and redshift.

    Notes
    -----
    Baxter et al. (2016), Eq. 15. The amplitude refers to the mean mass, hence the scatter term.
    """
    ln_richness, ln_z = pivot_logs(richness, z, proxy)
    ln_median = relation.ln_a - relation.sigma**2 / 2
    return ln_median + relation.alpha * ln_richness + relation.beta * ln_z


def _log_masses(points: ClusterSum, relation: MassRichness) -> FloatArray:
    """Return ln M at each point, skewed as `relation` asks, with the same mean M and scatter.

    Notes
    -----
    For a unit Gaussian x, the deviate a x + c (x^2 - 1) has the variance a^2 + 2 c^2 and, to first
    order, the skewness 6 c / a (Cornish & Fisher). The mean of its exponential is
    exp(a^2 / (2 - 4 c) - c) / sqrt(1 - 2 c), where a Gaussian has the exp(sigma^2 / 2) of
    `mean_log_mass`.
    """
    x, sigma, (ln_richness, ln_z) = points.scatter, relation.sigma, points.logs
    c = sigma * relation.skewness / 6
    a = (sigma**2 - 2 * c**2) ** 0.5
    # At the pivot and x = 0. The - c of the deviate cancels that of its mean.
    ln_median = relation.ln_a - a**2 / (2 - 4 * c) + np.log1p(-2 * c) / 2
    return ln_median + relation.alpha * ln_richness + relation.beta * ln_z + (a + c * x) * x


def power_law_bias(points: ClusterSum, a: Value, alpha: Value, beta: Value) -> FloatArray:
    """Return each sample's bias.

    Notes
    -----
    Baxter et al. (2016), Eqs. 10 and 11.
    """
    ln_richness, ln_z = points.logs
    return a * np.exp(alpha * ln_richness + beta * ln_z) @ points.weight


def halo_bias_grid(
    bias: Callable[[FloatArray, FloatArray], FloatArray], z: FloatArray
) -> FloatArray:
    """Return b(ln M, z) on a fine grid in mass, at each distinct one of the redshifts."""
    return bias(_LN_MASS, np.unique(z)[:, np.newaxis])


def interpolate_halo_bias(grid: FloatArray, z: FloatArray) -> HaloBias:
    """Turn a `halo_bias_grid` into a fast function of ln M, whose last axis goes with `z`."""
    row = np.searchsorted(np.unique(z), z)
    table = np.log(grid).ravel()
    rise = np.diff(table)
    offset = row * len(_LN_MASS) - _LN_MASS[0] / _LN_MASS_STEP
    low, high = _LN_MASS[0], _LN_MASS[-2]

    def halo_bias(ln_mass: FloatArray) -> FloatArray:
        if not low < ln_mass.min() <= ln_mass.max() < high:
            raise InputError(
                f"The mass-richness parameters give ln M from {ln_mass.min():.1f} to "
                f"{ln_mass.max():.1f}, outside {low:.0f} to {high:.0f}. Masses are in Msun, so "
                "ln_a is near 33: narrow the ranges in the values file."
            )
        position = ln_mass * (1 / _LN_MASS_STEP) + offset
        index = position.astype(np.intp)
        return np.exp(table.take(index) + rise.take(index) * (position - index))

    return halo_bias


def blended_log_mass_shift(point: Point) -> Value:
    """Return ln of a blend's effective mass over that of a single halo of the same richness.

    Notes
    -----
    Baxter et al. (2016), Eq. 20: the ratio is q^alpha + g (1 - q)^alpha, where q is the larger
    halo's share of the richness and g the share of the smaller halo's mass that counts. At q = 1
    there is no second halo, whatever the sign of alpha.
    """
    alpha, (_, q, g) = point.get(params.ALPHA), point.each(params.BLENDING)
    companion = (q < 1) * ((1 - q) / q + (q == 1)) ** alpha
    return alpha * np.log(q) + np.log1p(g * companion)


def bias_at_point(points: ClusterSum, halo_bias: HaloBias, point: Point) -> FloatArray:
    """Return each sample's bias.

    Notes
    -----
    Baxter et al. (2016), Eq. 38. It is the mean, over a sample's clusters and their scatter in
    mass, of

        (1 + b_scaling) (c0 + c1 Delta) ((1 - f) b(M) + f b(M_blend)).

    A fraction f of clusters are blends. Delta is the concentration of a cluster's members, and
    c0 = 1 - c1 <Delta> keeps the mean bias at fixed mass. b_scaling is the fractional error of
    b(M), from section 5.3.2.
    """
    f, b_scaling = point.get(params.BLENDED), point.get(params.B_SCALING)
    mean_delta, c1 = point.each(params.ASSEMBLY_BIAS)
    shift = blended_log_mass_shift(point)
    ln_blended = _log_masses(points, relation_at(point)) + shift
    single, blended = halo_bias(np.array([ln_blended - shift, ln_blended]))
    bias = single + f * (blended - single)
    c0 = 1 - c1 * mean_delta
    return (1 + b_scaling) * (c0 * (bias @ points.weight) + c1 * (bias @ points.delta))


def stack_halos(points: ClusterSum, halo_bias: HaloBias, point: Point) -> StackHalos:
    """Return the halos of the lensing stacks that `points` describe."""
    root_mass = np.exp(_log_masses(points, relation_at(point)) / 2)
    f, shift = point.get(params.BLENDED), blended_log_mass_shift(point)
    return StackHalos.of(
        mass=root_mass**2 @ points.weight * (1 + f * np.expm1(shift)),
        root_mass=root_mass @ points.weight * (1 + f * np.expm1(shift / 2)),
        bias=bias_at_point(points, halo_bias, point),
    )


class MassRichnessPopulation(population.HaloPopulation):
    """Averages the halo bias over the masses of each sample's clusters."""

    _systematics = (*params.BLENDING, *params.ASSEMBLY_BIAS, params.B_SCALING)
    parameters = (*params.MASS_RICHNESS, params.MASS_SKEWNESS, params.BOOST_VARIANCE, *_systematics)

    def __init__(
        self, context: Context, options: Any = None, halo_bias: HaloBiasModel | None = None
    ) -> None:
        super().__init__(context, options, halo_bias)
        if params.BOOST_VARIANCE.key in context.ranges:
            self.parameters = (*self.parameters, params.BOOST)
        self.points = cluster_sum([sample.nodes for sample in self.modelled], proxy=self.data.proxy)
        self.tables = self._bias_tables("mass_richness", self.points.z)
        if profiles := self.data.profiles:
            self.stacks = cluster_sum(profiles.weighted_nodes(), proxy=self.data.proxy)
            self.stack_tables = self._bias_tables("stacks", self.stacks.z)

    def _bias_tables(self, name: str, z: FloatArray) -> Callable[[Cosmology | Universe], HaloBias]:
        return self.context.per_cosmology(
            name,
            lambda universe: {"bias": halo_bias_grid(partial(self.halo_bias, universe), z)},
            lambda arrays: interpolate_halo_bias(arrays["bias"], z),
            z_max=z.max(),
            sources=digests(self.options.halo_bias),
        )

    def modelled_clusters(self, point: Point) -> Clusters:
        """Return the samples' biases, and the halos of any lensing stacks."""
        found = Clusters(bias_at_point(self.points, self.tables(point.cosmology), point))
        if self.data.profiles:
            found.stacks = stack_halos(self.stacks, self.stack_tables(point.cosmology), point)
        return found

    def mean(self, point: Point, function: OfHalos) -> FloatArray:
        """Return the mean over single halos and, for the fraction f, over blends."""
        mass, z = np.exp(_log_masses(self.points, relation_at(point))), self.points.z
        mean = function(mass, z)
        if f := point.get(params.BLENDED):
            mean = mean + f * (function(mass * np.exp(blended_log_mass_shift(point)), z) - mean)
        return mean @ self.points.weight

    def masses(self, point: Point, richness: FloatArray, z: FloatArray) -> MassesAt:
        """Return Baxter et al. (2016), Eq. 14."""
        ln_a, alpha, beta, sigma, _ = with_axes(*vars(relation_at(point)).values())
        ln_richness, ln_z = pivot_logs(richness, z[:, np.newaxis], self.data.proxy)
        return MassesAt(*np.broadcast_arrays(ln_a + alpha * ln_richness + beta * ln_z, sigma))


class BiasRichness(population.Population):
    """Bias as a power law in richness and redshift, with no masses."""

    parameters = params.BIAS_RICHNESS

    def __init__(self, context: Context, options: Any = None) -> None:
        super().__init__(context, options)
        self.points = cluster_sum([sample.nodes for sample in self.modelled], 1, self.data.proxy)

    def modelled_clusters(self, point: Point) -> Clusters:
        """Return the samples' biases."""
        return Clusters(power_law_bias(self.points, *point.each(params.BIAS_RICHNESS)))
