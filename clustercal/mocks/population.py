"""What a mock's clusters are like: their number, bias and Delta."""

from collections.abc import Callable
from dataclasses import astuple

import numpy as np
from scipy.integrate import quad
from scipy.interpolate import RectBivariateSpline

from clustercal.arrays import FloatArray
from clustercal.cosmology.universe import Universe
from clustercal.data import Nodes
from clustercal.halos.bias import tinker10_bias
from clustercal.halos.mass_function import tinker08_multiplicity
from clustercal.halos.table import halo_counts, halo_table, mass_nodes
from clustercal.halos.variance import mass_variance
from clustercal.mocks.draws import Draws
from clustercal.mocks.settings import MockSettings, Schechter
from clustercal.selection.mass_richness import (
    PIVOT_Z,
    AssemblyBias,
    Blending,
    ClusterSum,
    MassRichness,
    cluster_sum,
    mass_richness_bias,
)
from clustercal.selection.richness import log_richness

# A function of richness and true redshift, whose arguments broadcast.
OfCluster = Callable[[FloatArray, FloatArray], FloatArray]

RICH = 20.0
_DELTA_LIMIT = 4.0  # standard deviations; it keeps every radius positive


def schechter_density(model: Schechter) -> OfCluster:
    """Return the number of clusters per comoving Mpc^3 and unit of ln(richness).

    Notes
    -----
    It goes as richness^slope exp(-richness / cutoff) (1 + z)^evolution. `density` is its integral
    above a richness of 20, at z = 0.25.
    """

    def shape(richness: FloatArray) -> FloatArray:
        return richness**model.slope * np.exp(-richness / model.cutoff)

    above = quad(lambda x: shape(np.exp(x)), np.log(RICH), np.log(max(model.range[1], 2 * RICH)))[0]
    return lambda richness, z: (
        model.density / above * shape(richness) * ((1 + z) / (1 + PIVOT_Z)) ** model.evolution
    )


def tabulated(richness: FloatArray, z: FloatArray, table: FloatArray) -> OfCluster:
    """Interpolate a table indexed [richness, z]."""
    spline = RectBivariateSpline(np.log(richness), z, table, kx=1, ky=1)
    return lambda richness, z: spline.ev(np.log(richness), z)


def model_bias(settings: MockSettings, universe: Universe) -> OfCluster:
    """Return the mean bias at fixed richness and redshift: Baxter et al. (2016), Eq. 38."""
    variance = mass_variance(universe)

    def mean_bias(richness: FloatArray, z: FloatArray) -> FloatArray:
        richness, z = np.broadcast_arrays(richness, z)
        # One sample of one cluster, with the others on the axis that points of a chain take.
        one = cluster_sum([Nodes(np.ones(1), np.zeros(1), np.ones(1), np.zeros(1))])
        column = z[..., np.newaxis]
        return mass_richness_bias(
            ClusterSum(richness[..., np.newaxis], column, one.scatter, one.weight, one.delta),
            lambda ln_mass: tinker10_bias(variance.sigma(ln_mass, column)),
            MassRichness(**vars(settings.mass_richness)),
            Blending(**vars(settings.projection)),
            AssemblyBias(**vars(settings.assembly_bias)),
            settings.halo_bias.b_scaling,
        )[..., 0]

    return mean_bias


def forward_tables(
    settings: MockSettings, universe: Universe, richness: FloatArray, z: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the density and the bias, indexed [richness, z], of the forward richness model.

    Halos have the mass function of Tinker et al. (2008) and the bias of Tinker et al. (2010).
    """
    table = halo_table(universe, z, mass_nodes(1e11, 2e16, 0.03))
    observed = log_richness(table, *astuple(settings.richness_mass))
    deviates = observed.deviates(np.log(richness))
    # The cap keeps a richness that no halo reaches from having no bias at all.
    chance = np.exp(-np.minimum(deviates**2, 1000) / 2)
    number = halo_counts(table, tinker08_multiplicity) / table.volume[:, np.newaxis]
    number = number / np.sqrt(2 * np.pi * observed.variance)
    density = np.einsum("zrm,zm->rz", chance, number)
    biased = np.einsum("zrm,zm->rz", chance, number * tinker10_bias(table.sigma))
    return density, (1 + settings.halo_bias.b_scaling) * biased / density


def draw_delta(settings: MockSettings, draws: Draws) -> FloatArray:
    """Draw member concentrations, whose mean is zero at every richness and redshift (Eq. 22)."""
    return settings.members.delta_scatter * draws.normal().clip(-_DELTA_LIMIT, _DELTA_LIMIT)


def delta_factor(settings: MockSettings, delta: FloatArray) -> FloatArray:
    """Return a cluster's bias over the mean at its richness and redshift (Eqs. 23 and 27)."""
    assembly = settings.assembly_bias
    return 1 + delta * assembly.c1 / (1 - assembly.c1 * assembly.mean_delta)
