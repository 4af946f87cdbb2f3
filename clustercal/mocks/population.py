"""What a mock's clusters are like: their number, bias and Delta."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.integrate import quad
from scipy.interpolate import RectBivariateSpline

from clustercal.arrays import FloatArray
from clustercal.cosmology.universe import Universe
from clustercal.data import Nodes
from clustercal.data.proxy import PIVOT_Z
from clustercal.halos.bias import HALO_BIAS_MODELS
from clustercal.halos.mass_function import MASS_FUNCTIONS, mass_nodes
from clustercal.halos.scale_dependence import PEAK_HEIGHT_RANGE, halo_pair_ratio
from clustercal.halos.variance import COLLAPSE_THRESHOLD
from clustercal.mocks.draws import Draws
from clustercal.mocks.settings import MockSettings, Schechter
from clustercal.parameters import ASSEMBLY_BIAS, B_SCALING
from clustercal.selection.binning import mass_weights
from clustercal.selection.mass_richness import ClusterSum, bias_at_point, cluster_sum
from clustercal.selection.richness import RICHNESS_MODELS
from clustercal.selection.richness_mass import (
    at_richness,
    halo_arrays,
    halos_from,
    mass_function_factor,
)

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
    halo_bias = HALO_BIAS_MODELS[settings.mock.halo_bias.lower()]

    def mean_bias(richness: FloatArray, z: FloatArray) -> FloatArray:
        richness, z = np.broadcast_arrays(richness, z)
        # One sample of one cluster, with the others on the axis that points of a chain take.
        one = cluster_sum([Nodes(np.ones(1), np.zeros(1), np.ones(1), np.zeros(1))])
        column = z[..., np.newaxis]
        return bias_at_point(
            ClusterSum(richness[..., np.newaxis], column, one.scatter, one.weight, one.delta),
            lambda ln_mass: halo_bias(universe, ln_mass, column),
            settings.point,
        )[..., 0]

    return mean_bias


class HaloMeans(NamedTuple):
    """The density of halos, as in `schechter_density`, and means over them: [richness, z].

    The powers of the peak height nu, times the bias, are for its scale dependence.
    """

    density: FloatArray
    bias: FloatArray
    mass: FloatArray
    ln_mass: FloatArray
    ln_mass_squared: FloatArray
    bias_nu: FloatArray
    bias_nu_squared: FloatArray


def forward_halos(
    settings: MockSettings, universe: Universe, richness: FloatArray, z: FloatArray
) -> HaloMeans:
    """Return the halos that the forward model gives each richness."""
    mock, point, ln_mass = settings.mock, settings.point, mass_nodes(1e11, 2e16, 0.03)
    arrays = halo_arrays(universe, z, ln_mass, HALO_BIAS_MODELS[mock.halo_bias.lower()])
    halos = halos_from(arrays, z, ln_mass, MASS_FUNCTIONS[mock.mass_function.lower()])
    model = RICHNESS_MODELS[mock.richness_model.lower()]
    observable = model.distribution(halos.table, *point.each(model.parameters))
    halos = replace(halos, number=halos.number * mass_function_factor(halos.table, point))
    density = at_richness(halos, observable, richness)[0]
    bias = (1 + point.get(B_SCALING)) * halos.bias
    nu = np.clip(COLLAPSE_THRESHOLD / halos.table.sigma, *PEAK_HEIGHT_RANGE)
    values = np.broadcast_arrays(
        bias, np.exp(ln_mass), ln_mass, ln_mass**2, bias * nu, bias * nu**2
    )
    means = mass_weights(observable, halos.number, richness) @ np.stack(values, axis=-1)
    return HaloMeans(density.T, *means.T)


def pair_ratio(
    halos: HaloMeans, number: FloatArray, z: float
) -> Callable[[FloatArray], FloatArray]:
    """Return the mean of `halo_pair_ratio` over pairs, given the `number` at each table node."""
    mean, square = (
        np.sum(number * each) / np.sum(number * halos.bias)
        for each in (halos.bias_nu, halos.bias_nu_squared)
    )
    # The ratio is quadratic, so two peak heights with the right mean and variance stand for all.
    heights = mean + np.sqrt(square - mean**2) * np.array([-1, 1])
    return lambda r_mpc_over_h: np.mean(
        [halo_pair_ratio(r_mpc_over_h, z, one, two) for one in heights for two in heights], axis=0
    )


def draw_delta(settings: MockSettings, draws: Draws) -> FloatArray:
    """Draw member concentrations, whose mean is zero at every richness and redshift (Eq. 22)."""
    return settings.members.delta_scatter * draws.normal().clip(-_DELTA_LIMIT, _DELTA_LIMIT)


def delta_factor(settings: MockSettings, delta: FloatArray) -> FloatArray:
    """Return a cluster's bias over the mean at its richness and redshift (Eqs. 23 and 27)."""
    mean_delta, c1 = settings.point.each(ASSEMBLY_BIAS)
    return 1 + delta * c1 / (1 - c1 * mean_delta)
