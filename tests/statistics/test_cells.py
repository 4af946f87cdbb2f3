import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import erf, ive, j1

from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.universe import Cosmology
from clustercal.data import Cells
from clustercal.statistics.cells.prediction import (
    cell_average,
    cylinder_variance,
    plan_cell_projection,
    sample_covariance,
    shot_noise,
)
from clustercal.statistics.projection import Physics, cluster_wtheta, matter_templates
from tests.builders import volume_sample


@pytest.mark.parametrize(("radius", "length"), [(6.0, 400.0), (150.0, 150.0), (300.0, 40.0)])
def test_cylinder_variance_of_a_gaussian_spectrum_has_its_closed_form(radius, length):
    k, scale = np.geomspace(1e-6, 100, 3000), 8.0
    x, y = radius**2 / (2 * scale**2), length / (2 * scale)
    across = (1 - ive(0, x) - ive(1, x)) / (np.pi * radius**2)
    along = (erf(y) + np.expm1(-(y**2)) / (y * np.sqrt(np.pi))) / length
    found = cylinder_variance(
        k, np.exp(-((k * scale) ** 2)), np.array([radius]), np.array([length])
    )
    assert_allclose(found, across * along, 2e-3)


def test_covariance_is_that_of_poisson_draws_from_a_biased_field():
    rng = np.random.default_rng(1)
    counts, bias, variance = np.array([30.0, 8.0]), np.array([1.5, 3.0]), np.array(0.06**2)
    drawn = rng.poisson(counts * (1 + bias * rng.normal(0, 0.06, (400_000, 1))))
    expected = sample_covariance(counts, bias, variance) + shot_noise(counts)
    assert_allclose(np.cov(drawn.T), expected, 0.02)


@pytest.mark.parametrize(("sigma_z", "growth"), [(0.0, False), (0.013, False), (0.013, True)])
def test_variance_in_a_round_cell_equals_the_integral_over_wavenumbers(sigma_z, growth):
    universe, radius, bias = stored_universe(Cosmology(), 0.5), np.radians(2.0), 3.0
    sample = volume_sample(universe, 0.26, 0.33, sigma_z)
    edges = radius * np.append(0, np.geomspace(0.035, 3.9, 48))
    x = np.minimum(edges / (2 * radius), 1)
    # The chance that two points of a disc are closer than x diameters.
    closer = 1 + 2 / np.pi * (
        (4 * x**2 - 1) * np.arccos(x) - x * (1 + 2 * x**2) * np.sqrt(1 - x**2)
    )
    cells = Cells(16, *[None] * 4, edges, np.diff(closer).reshape(1, 1, -1), None, None)
    plan = plan_cell_projection([sample], cells, Physics(rsd=growth), [1.0])
    w = cluster_wtheta(matter_templates(plan, universe)[0], bias, bias)

    # A flat sky at the slice's middle: (b + f mu^2)^2 P(k) times the square of the cell's window.
    z, middle = np.linspace(0.18, 0.41, 461), sample.nodes.z
    chi, share = universe.distance((z[1:] + z[:-1]) / 2), np.diff(sample.window.cumulative(z))
    k_par, k_perp = np.arange(0.0005, 0.5, 0.001), np.geomspace(1e-4, 3, 600)[:, np.newaxis]
    u = k_perp[..., np.newaxis] * chi * radius
    window = np.abs((2 * j1(u[:, 0]) / u[:, 0] * share) @ np.exp(1j * np.outer(chi, k_par))) ** 2
    k = np.hypot(k_par, k_perp)
    power = universe.power(k.ravel(), middle, nonlinear=True).reshape(k.shape)
    power *= (bias + growth * universe.growth_rate(middle) * (k_par / k) ** 2) ** 2
    expected = np.sum(power * window * k_perp**2) * 0.001 * np.log(3e4) / 599 / (2 * np.pi**2)
    assert cell_average([sample], cells)[0, 0] @ w == pytest.approx(expected, rel=0.01)
