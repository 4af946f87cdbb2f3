"""Forward models of what is observed of a halo: its richness, or an estimate of its mass.

A parameter is a float, or a column of shape (points, 1) to evaluate many points at once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy.special import ndtr

from clustercal.arrays import FloatArray
from clustercal.data.samples import RICHNESS, Proxy
from clustercal.errors import InputError
from clustercal.halos.mass_function import Expansion, HaloTable
from clustercal.parameters import BOOST, OCCUPATION, RICHNESS_MASS, RICHNESS_SCATTER, Parameter
from clustercal.parts import Value, with_axes
from clustercal.plugins import Checked, own_values, read_arguments
from clustercal.selection.occupation import DES_Y1_KERNEL, SDSS_KERNEL, occupation
from clustercal.selection.population import HALO_INPUTS, halo_inputs

# The pivots of To & Krause (2021).
PIVOT_MASS = 5e14  # Msun / h
FORWARD_PIVOT_Z = 0.45
# The galaxies that a halo of richness 30 gains from another in projection. Fits to the clusters of
# seven simulated finders give 14 +- 5, and a power of 0.35 +- 0.2 of the halo's own richness.
PROJECTED_GAIN = 14.0
# The shot noise of projected galaxies over that of a halo's own, per unit of the boost. The same
# fits give 1.4 to 3.9.
PROJECTED_SHOT_NOISE = 3.0
# The richness left to a halo whose galaxies are all missed. It only keeps the logarithm finite.
_FEWEST_GALAXIES = 1e-3
# The step in ln M for a model with no Poisson scatter, and the least scatter that it resolves.
FINE_LN_MASS_STEP = 0.05
LEAST_LN_MASS_SCATTER = FINE_LN_MASS_STEP / 2

# For a user's relation: its section in the values file, and the parameters by which reports know
# its amplitude and its slopes with mass and redshift.
RELATION_SECTION = "richness_model"
RELATION_ROLES = ("ln_amplitude", "mass_slope", "z_slope")


class Observable(Protocol):
    """The distribution of an observable at fixed mass, on the nodes [..., z, mass] of a table."""

    def at(self, nodes: slice) -> "Observable":
        """Return the part at some of the redshifts."""

    def chance(self, ln_edges: FloatArray) -> FloatArray:
        """Return the chance of each bin, indexed [..., z, bin, mass]. The top edge may be inf."""

    def log_density(self, ln_values: FloatArray) -> FloatArray:
        """Return ln of the probability per unit logarithm, indexed [..., z, value, mass]."""


@dataclass(frozen=True, eq=False)
class LogNormal:
    """The distribution of an observable's logarithm at fixed mass, indexed [..., z, mass].

    `intrinsic` is the part of `variance` that can correlate with other properties of the halo.
    """

    mean: FloatArray
    variance: FloatArray
    intrinsic: FloatArray

    def at(self, nodes: slice) -> "LogNormal":
        """Return the part at some of the redshifts, for a `mean` and `variance` that have all."""
        return LogNormal(self.mean[..., nodes, :], self.variance[..., nodes, :], self.intrinsic)

    def deviates(self, ln_edges: FloatArray) -> FloatArray:
        """Return the edges in standard deviations above the mean: [..., z, edge, mass]."""
        offset = ln_edges[:, np.newaxis] - self.mean[..., np.newaxis, :]
        return offset / np.sqrt(self.variance)[..., np.newaxis, :]

    def chance(self, ln_edges: FloatArray) -> FloatArray:
        """Return the chance of each bin: Wu, Rozo & Wechsler (2008), Eq. 10."""
        if self.mean.ndim > 2:
            from clustercal.selection.normal_bins import normal_bins  # slow to import

            return normal_bins(ln_edges, self.mean, self.variance)
        above = ndtr(-self.deviates(ln_edges))
        return above[..., :-1, :] - above[..., 1:, :]

    def log_density(self, ln_values: FloatArray) -> FloatArray:
        """Return ln of the probability per unit logarithm."""
        norm = np.log(2 * np.pi * self.variance)[..., np.newaxis, :]
        return -(self.deviates(ln_values) ** 2 + norm) / 2


@dataclass(frozen=True, eq=False)
class WithTail:
    """A mixture of two log-normals, in which `tail` has the weight `share`, indexed [..., 1, 1]."""

    core: LogNormal
    tail: LogNormal
    share: FloatArray

    def at(self, nodes: slice) -> "WithTail":
        """Return the part at some of the redshifts."""
        return WithTail(self.core.at(nodes), self.tail.at(nodes), self.share)

    def chance(self, ln_edges: FloatArray) -> FloatArray:
        """Return the chance of each bin."""
        core = self.core.chance(ln_edges)
        return core + self.share[..., np.newaxis] * (self.tail.chance(ln_edges) - core)

    def log_density(self, ln_values: FloatArray) -> FloatArray:
        """Return ln of the probability per unit logarithm."""
        share = self.share[..., np.newaxis].clip(1e-300, 1 - 1e-16)
        core, tail = self.core.log_density(ln_values), self.tail.log_density(ln_values)
        return np.logaddexp(np.log1p(-share) + core, np.log(share) + tail)


@dataclass(frozen=True)
class ObservedMassModel:
    """The offset and scatter of ln M_obs at z = 0, and their slopes with ln(1 + z)."""

    ln_m_bias: Value = 0.0
    scatter: Value = 0.2
    bias_evolution: Value = 0.0
    scatter_evolution: Value = 0.0


def _poisson_variance(ln_richness: FloatArray) -> FloatArray:
    """Return the variance of ln(richness) from the Poisson scatter of a halo's satellites."""
    inverse_richness = np.exp(-np.maximum(ln_richness, 1e-6))
    return inverse_richness * (1 - inverse_richness)


def _power_law(
    table: HaloTable, ln_richness: Value, mass_slope: Value, z_slope: Value
) -> FloatArray:
    """Return ln_richness + mass_slope ln(M / 5e14 Msun/h) + z_slope ln((1 + z) / 1.45)."""
    ln_richness, mass_slope, z_slope, h0 = with_axes(ln_richness, mass_slope, z_slope, table.h0)
    ln_expansion = np.log((1 + table.z[:, np.newaxis]) / (1 + FORWARD_PIVOT_Z))
    ln_mass = table.ln_mass - np.log(PIVOT_MASS / h0)
    return (ln_richness + z_slope * ln_expansion) + mass_slope * ln_mass


def log_richness(table: HaloTable, *parameters: Value, proxy: Proxy = RICHNESS) -> LogNormal:
    """Return the distribution of ln(richness) at each node, given `RICHNESS_MASS`.

    Notes
    -----
    The mean m is the `_power_law`.
    The variance is scatter^2 + (e^m - 1) / e^(2m); the second term is the Poisson scatter of the
    satellites, which is zero for a halo too small to have any. An observable that counts no
    galaxies lacks that term, and m is in units of its pivot / 35.
    """
    mean, [scatter] = _power_law(table, *parameters[:3]), with_axes(parameters[3])
    if not proxy.counts_galaxies:
        return LogNormal(mean + np.log(proxy.unit), scatter**2 + 0 * mean, scatter**2)
    return LogNormal(mean, scatter**2 + _poisson_variance(mean), scatter**2)


def projected_richness(table: HaloTable, *parameters: Value) -> Observable:
    """Return richness as any optical finder counts it, given `RICHNESS_MASS` and so on.

    The parameters go on with `RICHNESS_SCATTER` and the boost.

    Notes
    -----
    Each effect of projection goes as the boost B that it gives to the clustering, so that plain
    halos have none.

    - A finder subtracts a background, so the mean of ln(richness) is m = ln(e^`_power_law` -
      missed B), and a small halo is never a cluster.
    - With P = (e^m - 1) / e^(2m) the Poisson variance, that of ln(richness) is
      (scatter^2 + boost_variance B) ((1 + z) / 1.45)^(2 scatter_z_slope)
      + (poisson + `PROJECTED_SHOT_NOISE` B) P.
    - The share tail B of halos also gains `PROJECTED_GAIN` (e^m / 30)^0.35 galaxies, with a
      standard deviation of half that.
    """
    scatter, boost_variance, z_slope, poisson, tail, missed, boost = with_axes(*parameters[3:])
    boost = np.maximum(boost, 0)
    richness = np.exp(_power_law(table, *parameters[:3])) - missed * boost
    mean = np.log(np.maximum(richness, _FEWEST_GALAXIES))
    growth = ((1 + table.z[:, np.newaxis]) / (1 + FORWARD_PIVOT_Z)) ** (2 * z_slope)
    intrinsic = (scatter**2 + boost_variance * boost) * growth
    variance = intrinsic + (poisson + PROJECTED_SHOT_NOISE * boost) * _poisson_variance(mean)
    core = LogNormal(np.broadcast_to(mean, variance.shape), variance, scatter**2)
    if not tail.any():
        return core
    gain = PROJECTED_GAIN / 30**0.35 * np.exp((0.35 - 1) * core.mean)  # over the halo's own
    gained_variance = (variance + (gain / 2) ** 2) / (1 + gain) ** 2
    gained = LogNormal(core.mean + np.log1p(gain), gained_variance, scatter**2)
    return WithTail(core, gained, np.atleast_2d(np.minimum(tail * boost, 1)))


def log_observed_mass(table: HaloTable, model: ObservedMassModel) -> LogNormal:
    """Return the distribution of ln(M_obs h / Msun) at each node.

    Notes
    -----
    Wu, Rozo & Wechsler (2008), section 4.1: the mean is ln M + ln M_bias. Here M_bias and the
    scatter may also go as powers of 1 + z.
    """
    ln_m_bias, scatter, bias_evolution, scatter_evolution = with_axes(*vars(model).values())
    # Without evolution one row serves every redshift.
    evolves = bias_evolution.any() or scatter_evolution.any()
    expansion = 1 + table.z[: None if evolves else 1, np.newaxis]
    mean = table.ln_mass + (np.log(table.h0) + ln_m_bias + bias_evolution * np.log(expansion))
    variance = (scatter * expansion**scatter_evolution) ** 2
    return LogNormal(mean, variance, variance)


class RichnessModel(NamedTuple):
    """A family of `Observable`.

    Attributes
    ----------
    distribution
        Takes a `HaloTable`, then the values of the `parameters`.
    has_poisson_scatter
        Whether the scatter is sure to be wide enough for a coarse grid in mass.
    uses_expansion
        Whether it reads the table's `expansion`.
    """

    parameters: tuple[Parameter, ...]
    distribution: Callable[..., Observable]
    has_poisson_scatter: bool = True
    uses_expansion: bool = False


RICHNESS_MODELS = {
    "lognormal": RichnessModel(RICHNESS_MASS, log_richness),
    "projected": RichnessModel((*RICHNESS_MASS, *RICHNESS_SCATTER, BOOST), projected_richness),
    "occupation": RichnessModel(OCCUPATION, occupation),
    "occupation_sdss": RichnessModel(OCCUPATION, partial(occupation, kernel=SDSS_KERNEL)),
    "occupation_des_y1": RichnessModel(OCCUPATION, partial(occupation, kernel=DES_Y1_KERNEL)),
}


def own_richness_model(function: Callable[..., Any], observed: FloatArray) -> RichnessModel:
    """Return the log-normal model for a user's function, which gives its mean and scatter.

    The function is called for one point at a time, with all nodes in flat arrays. The grid in
    mass must resolve the scatter over the range of the `observed` values.
    """
    mean_of = Checked(function, "the mean of ln(observable)")
    scatter_of = Checked(function, "the scatter of ln(observable)", "non-negative")
    inputs, own = read_arguments(mean_of, HALO_INPUTS, RELATION_SECTION)
    if not {"mass", "m200c", "m500c"} & set(inputs):
        raise InputError(f"{mean_of.label} must take mass, m200c or m500c as an argument.")
    if lacking := [name for name in RELATION_ROLES if name not in own]:
        raise InputError(
            f"{mean_of.label} has no parameter {lacking[0]}. The report tells whether a mass is "
            f"measured from {', '.join(RELATION_ROLES)}, so give it all three, with no plain "
            "default. The values file can fix a slope."
        )

    def distribution(table: HaloTable, *parameters: Value) -> LogNormal:
        mass, z, [h0] = np.exp(table.ln_mass), table.z[:, np.newaxis], with_axes(table.h0)
        expansion = table.expansion and Expansion(*with_axes(*table.expansion))
        given = halo_inputs(mass, z, h0, expansion, inputs)
        given |= own_values(own, with_axes(*parameters))
        nodes = len(table.z), len(table.ln_mass)
        shape = np.broadcast_shapes(nodes, *map(np.shape, given.values()))
        arrays = {name: np.broadcast_to(value, shape) for name, value in given.items()}
        mean, scatter = np.empty((2, *shape))
        for point in np.ndindex(shape[:-2]):
            arguments = {
                name: value.item(*point, 0, 0) if name in (*own, "h0") else value[point].flatten()
                for name, value in arrays.items()
            }
            pair = mean_of.run(**arguments)
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise InputError(
                    f"{mean_of.label} must return two things: the mean of ln(observable), and its "
                    "scatter."
                )
            mean[point].flat = mean_of.check(pair[0], (math.prod(nodes),), arguments)
            scatter[point].flat = scatter_of.check(pair[1], (math.prod(nodes),), arguments)
        slope = np.gradient(mean, table.ln_mass[1] - table.ln_mass[0], axis=-1)
        counted = (mean > np.log(observed.min())) & (mean < np.log(observed.max()))
        if np.any(counted & (scatter < 0.999 * LEAST_LN_MASS_SCATTER * abs(slope))):
            raise InputError(
                f"{mean_of.label} gives a scatter of under {LEAST_LN_MASS_SCATTER} in ln M, too "
                "narrow for the sum over masses. Raise the least scatter in the values file."
            )
        variance = np.maximum(scatter**2, 1e-12)
        return LogNormal(mean, variance, variance)

    uses_expansion = not set(inputs) <= {"mass", "z", "h0"}
    return RichnessModel(tuple(own.values()), distribution, False, uses_expansion)
