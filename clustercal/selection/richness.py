"""Forward models of what is observed of a halo: its richness, or an estimate of its mass.

A parameter is a float, or a column of shape (points, 1) to evaluate many points at once.
"""

from dataclasses import dataclass

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.halos.table import HaloTable

PIVOT_MASS = 5e14  # Msun / h
FORWARD_PIVOT_Z = 0.45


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


@dataclass(frozen=True)
class RichnessModel:
    """The mean of ln(richness) at fixed mass and its intrinsic scatter; by default, DES's."""

    ln_richness: float | FloatArray = 4.26
    mass_slope: float | FloatArray = 0.943
    z_slope: float | FloatArray = 0.207
    scatter: float | FloatArray = 0.15


@dataclass(frozen=True)
class ObservedMassModel:
    """The offset and scatter of ln M_obs at z = 0, and their slopes with ln(1 + z)."""

    ln_m_bias: float | FloatArray = 0.0
    scatter: float | FloatArray = 0.2
    bias_evolution: float | FloatArray = 0.0
    scatter_evolution: float | FloatArray = 0.0


def _on_nodes(*parameters: float | FloatArray) -> list[FloatArray]:
    """Shape parameters to broadcast against [z, mass]."""
    return [np.asarray(value)[..., np.newaxis] for value in parameters]


def log_richness(table: HaloTable, model: RichnessModel) -> LogNormal:
    """Return the distribution of ln(richness) at each node.

    Notes
    -----
    The mean is m = ln_richness + mass_slope ln(M / 5e14 Msun/h) + z_slope ln((1 + z) / 1.45).
    The variance is scatter^2 + (e^m - 1) / e^(2m); the second term is the Poisson scatter of the
    satellites, which is zero for a halo too small to have any.
    """
    ln_richness, mass_slope, z_slope, scatter = _on_nodes(
        model.ln_richness, model.mass_slope, model.z_slope, model.scatter
    )
    mean = (
        ln_richness + z_slope * np.log((1 + table.z[:, np.newaxis]) / (1 + FORWARD_PIVOT_Z))
    ) + (mass_slope * (table.ln_mass - np.log(PIVOT_MASS / table.h0)))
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
