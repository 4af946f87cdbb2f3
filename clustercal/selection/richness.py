"""Forward models of what is observed of a halo: its richness, or an estimate of its mass.

A parameter is a float, or a column of shape (points, 1) to evaluate many points at once.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import ndtr

from clustercal.arrays import FloatArray
from clustercal.data.proxy import RICHNESS, Proxy
from clustercal.halos.mass_function import HaloTable
from clustercal.parameters import OCCUPATION, RICHNESS_MASS, Parameter
from clustercal.parts import Value
from clustercal.selection.occupation import occupation
from clustercal.selection.richness_kernel import DES_Y1_KERNEL, SDSS_KERNEL

PIVOT_MASS = 5e14  # Msun / h
FORWARD_PIVOT_Z = 0.45


class Observable(Protocol):
    """The distribution of an observable at fixed mass, on the nodes [..., z, mass] of a table."""

    def at(self, nodes: slice) -> "Observable":
        """Return the part at some of the redshifts."""

    def chance(self, ln_edges: FloatArray) -> FloatArray:
        """Return the chance of each bin, indexed [..., z, bin, mass]. The top edge may be inf."""

    def log_density(self, ln_values: FloatArray) -> FloatArray:
        """Return ln of the probability per unit logarithm, indexed [..., z, value, mass]."""

    def draw(self, rng: np.random.Generator) -> FloatArray:
        """Return the logarithm of one random value at each node."""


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

    def draw(self, rng: np.random.Generator) -> FloatArray:
        """Return the logarithm of one random value at each node."""
        return rng.normal(self.mean, np.sqrt(self.variance))


@dataclass(frozen=True)
class ObservedMassModel:
    """The offset and scatter of ln M_obs at z = 0, and their slopes with ln(1 + z)."""

    ln_m_bias: Value = 0.0
    scatter: Value = 0.2
    bias_evolution: Value = 0.0
    scatter_evolution: Value = 0.0


def _on_nodes(*parameters: Value) -> list[FloatArray]:
    """Shape parameters to broadcast against [z, mass]."""
    return [np.asarray(value)[..., np.newaxis] for value in parameters]


def log_richness(table: HaloTable, *parameters: Value, proxy: Proxy = RICHNESS) -> LogNormal:
    """Return the distribution of ln(richness) at each node, given `RICHNESS_MASS`.

    Notes
    -----
    The mean is m = ln_richness + mass_slope ln(M / 5e14 Msun/h) + z_slope ln((1 + z) / 1.45).
    The variance is scatter^2 + (e^m - 1) / e^(2m); the second term is the Poisson scatter of the
    satellites, which is zero for a halo too small to have any. An observable that counts no
    galaxies lacks that term, and m is in units of its pivot / 35.
    """
    ln_richness, mass_slope, z_slope, scatter, h0 = _on_nodes(*parameters, table.h0)
    ln_expansion = np.log((1 + table.z[:, np.newaxis]) / (1 + FORWARD_PIVOT_Z))
    ln_mass = table.ln_mass - np.log(PIVOT_MASS / h0)
    mean = (ln_richness + z_slope * ln_expansion) + mass_slope * ln_mass
    if not proxy.counts_galaxies:
        return LogNormal(mean + np.log(proxy.unit), scatter**2 + 0 * mean, scatter**2)
    inverse = np.exp(-np.maximum(mean, 1e-6))
    return LogNormal(mean, scatter**2 + inverse * (1 - inverse), scatter**2)


def log_observed_mass(table: HaloTable, model: ObservedMassModel) -> LogNormal:
    """Return the distribution of ln(M_obs h / Msun) at each node.

    Notes
    -----
    Wu, Rozo & Wechsler (2008), section 4.1: the mean is ln M + ln M_bias. Here M_bias and the
    scatter may also go as powers of 1 + z.
    """
    ln_m_bias, scatter, bias_evolution, scatter_evolution = _on_nodes(
        model.ln_m_bias, model.scatter, model.bias_evolution, model.scatter_evolution
    )
    # Without evolution one row serves every redshift.
    evolves = bias_evolution.any() or scatter_evolution.any()
    expansion = 1 + table.z[: None if evolves else 1, np.newaxis]
    mean = table.ln_mass + (np.log(table.h0) + ln_m_bias + bias_evolution * np.log(expansion))
    variance = (scatter * expansion**scatter_evolution) ** 2
    return LogNormal(mean, variance, variance)


class RichnessModel(NamedTuple):
    """A family of `Observable`. `distribution` takes a table, then the `parameters`' values."""

    parameters: tuple[Parameter, ...]
    distribution: Callable[..., Observable]


RICHNESS_MODELS = {
    "lognormal": RichnessModel(RICHNESS_MASS, log_richness),
    "occupation": RichnessModel(OCCUPATION, occupation),
    "occupation_sdss": RichnessModel(OCCUPATION, partial(occupation, kernel=SDSS_KERNEL)),
    "occupation_des_y1": RichnessModel(OCCUPATION, partial(occupation, kernel=DES_Y1_KERNEL)),
}
