import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from clustercal import parameters
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.universe import Cosmology
from clustercal.data import make_nodes
from clustercal.errors import InputError
from clustercal.halos.bias import tinker10_bias
from clustercal.halos.variance import mass_variance
from clustercal.parts import Point
from clustercal.selection.mass_richness import (
    bias_at_point,
    blended_log_mass_shift,
    cluster_sum,
    halo_bias_grid,
    interpolate_halo_bias,
    power_law_bias,
)

# ln_a, alpha, beta, sigma, f, q, g, mean_delta, c1, b_scaling: Baxter et al. (2016), Table 1.
PRIOR = [(30, 35), (-0.5, 4), (-20, 20), (0.05, 0.5), (0, 1), (0.5, 1), (0, 1)]
PRIOR += [(0.011, 0.053), (0.95, 3.95), (-0.5, 0.5)]
POSTERIOR = [(33, 34.6), (0.4, 1.9), (-4, 12), (0.05, 0.5), (0, 0.25), *PRIOR[5:]]

random = np.random.default_rng(3)
RICHNESS = np.minimum(41 * (1 + random.pareto(2.5, 300)), 300)
Z = random.uniform(0.26, 0.33, 300)
DELTA = random.normal(0.02, 0.1, 300)
POINTS = cluster_sum([make_nodes(RICHNESS, Z, (0.26, 0.33), delta=DELTA)])


def tabulate_halo_bias(bias, z):
    return interpolate_halo_bias(halo_bias_grid(bias, z), z)


def point_of(values, **more):
    names = (*parameters.MASS_RICHNESS, *parameters.BLENDING, *parameters.ASSEMBLY_BIAS)
    keys = [each.key for each in (*names, parameters.B_SCALING)]
    return Point(dict(zip(keys, values, strict=False)) | more)


def within(box):
    return st.tuples(*(st.floats(low, high) for low, high in box))


def tinker(ln_mass, z):
    variance = mass_variance(stored_universe(Cosmology(), 1.0, total_matter=True))
    return tinker10_bias(variance.sigma(ln_mass, z))


@pytest.fixture(scope="module")
def equation_38():
    table = tabulate_halo_bias(tinker, POINTS.z)
    return lambda values: bias_at_point(POINTS, table, point_of(values))


def literal_sum(ln_a, alpha, beta, sigma, f, q, g, mean_delta, c1, b_scaling):
    x = np.linspace(-6, 6, 25)[:, np.newaxis]
    gaussian = np.exp(-(x[:, 0] ** 2) / 2) / np.exp(-(x**2) / 2).sum()

    def mean_bias(richness, boost):
        mean_mass = np.exp(ln_a) * (richness / 35) ** alpha * ((1 + Z) / 1.25) ** beta
        return gaussian @ tinker(np.log(mean_mass * boost) - sigma**2 / 2 + sigma * x, Z)

    blended = mean_bias(q * RICHNESS, 1 + g * ((1 - q) / q) ** alpha)
    each = (1 - f) * mean_bias(RICHNESS, 1) + f * blended
    return np.mean((1 - c1 * mean_delta + c1 * DELTA) * (1 + b_scaling) * each)


@given(within(POSTERIOR))
def test_nodes_equal_the_sum_over_clusters(equation_38, point):
    assert_allclose(equation_38(point), literal_sum(*point), 1e-4)


@given(within(PRIOR))
def test_bias_is_finite_and_positive_inside_the_prior(equation_38, point):
    assert 0 < equation_38(point)[0] < np.inf


def test_bias_is_finite_and_positive_at_every_corner_of_the_prior(equation_38):
    corners = np.array(list(itertools.product(*PRIOR)), dtype=float)
    result = equation_38(corners.T[..., np.newaxis])
    assert result.shape == (1024, 1)
    assert np.all(np.isfinite(result) & (result > 0))


@pytest.mark.parametrize("alpha", [-0.5, 0.0, 1.2])
def test_a_blend_with_no_second_halo_is_a_single_halo(alpha):
    assert blended_log_mass_shift(point_of([33.0, alpha, 0.0, 0.2, 0.3, 1.0, 1.0])) == 0


def test_masses_beyond_the_table_are_refused(equation_38):
    with pytest.raises(InputError, match="ln_a is near 33"):
        equation_38([2.0, 1, 0, 0.2, 0, 1, 0, 0, 0, 0])


def test_power_law_equals_the_mean_over_clusters():
    expected = np.mean(3.54 * (RICHNESS / 35) ** 0.57 * ((1 + Z) / 1.25) ** 2)
    assert_allclose(power_law_bias(POINTS, 3.54, 0.57, 2.0), expected, 1e-6)


@pytest.mark.parametrize(("sigma", "skewness"), [(0.3, 0.0), (0.6, -0.45), (0.9, -0.8)])
def test_skewed_masses_keep_their_mean_and_scatter(sigma, skewness):
    points = cluster_sum([make_nodes(np.r_[35.0, 35.001], np.r_[0.25, 0.25], (0.249, 0.251))], 30)
    point = point_of([33.5, 0.0, 0.0, sigma], **{"mass_richness.skewness": skewness})

    def mean(function):
        return bias_at_point(points, function, point)[0]

    assert np.log(mean(np.exp)) == pytest.approx(33.5, abs=1e-6)
    centre = mean(lambda ln_mass: ln_mass)
    second, third = (mean(lambda ln_mass, n=n: (ln_mass - centre) ** n) for n in (2, 3))
    assert second == pytest.approx(sigma**2)
    assert third / sigma**3 == pytest.approx(skewness, abs=0.02)
