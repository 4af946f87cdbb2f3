import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

from clustercal.errors import InputError
from clustercal.selection.boost import (
    excess_selection,
    secondary_series,
    wechsler06_secondary_bias,
)
from clustercal.selection.richness import LogNormal

EDGES = np.array([0.0, 0.4, np.inf])
MEAN = np.array([-0.5, 0.1, 0.6])
LN_RATIO = np.array([1.0, 4.0, 7.0])


def excess(function, r, intrinsic=0.09):
    observable = LogNormal(MEAN[None], np.array([[0.09]]), np.array([[intrinsic]]))
    return excess_selection(secondary_series(function), LN_RATIO[None], observable, EDGES, r)[0]


def integral_over_c(function, r):
    """Eqs. 14 and 16 with the Gaussian of Eqs. 20 and 21, summed directly."""
    c = np.linspace(-8, 8, 40_000)[:, None]
    weight = norm.pdf(c) / norm.pdf(c).sum()
    relative = function(c, np.exp(LN_RATIO))
    relative = relative / np.sum(weight * relative, axis=0)
    width = 0.3 * np.sqrt(1 - r**2) + 1e-9
    chance = np.diff(norm.cdf(EDGES[:, None, None], MEAN + 0.3 * r * c, width), axis=0)
    return np.sum(weight * (relative - 1) * chance, axis=1)


def unnormalised_exponential(c, mass_ratio):
    return 7 * np.exp(-0.05 * np.log(mass_ratio) * c)


@pytest.mark.parametrize("r", [-1.0, -0.5, 0.4, 1.0])
@pytest.mark.parametrize("function", [wechsler06_secondary_bias, unnormalised_exponential])
def test_the_series_equals_the_integral_over_concentration(function, r):
    assert_allclose(excess(function, r), integral_over_c(function, r), atol=1e-4)


def test_no_correlation_adds_exactly_nothing():
    assert not excess(wechsler06_secondary_bias, 0.0).any()


def test_poisson_scatter_dilutes_the_correlation():
    diluted = excess(wechsler06_secondary_bias, -0.8, intrinsic=0.09 / 4)
    assert_allclose(diluted, integral_over_c(wechsler06_secondary_bias, -0.4), atol=1e-4)


def test_a_function_without_a_positive_mean_is_refused():
    with pytest.raises(InputError, match="positive mean"):
        secondary_series(lambda c, ratio: c - 1)
