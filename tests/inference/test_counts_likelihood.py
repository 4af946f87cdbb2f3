import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm, poisson

from clustercal.statistics.counts.prediction import counts_likelihood


def ours(observed, expected, relative):
    return counts_likelihood(np.array(observed, dtype=float), expected, np.array(relative))[1]


@pytest.mark.parametrize("observed", [0, 2, 500])
def test_shot_noise_alone_is_poisson(observed):
    expected = (observed + 1) * np.array([[0.5], [1.0], [1.7]])
    exact = poisson.logpmf(observed, expected[:, 0])
    assert_allclose(np.diff(ours([observed], expected, [[0.0]])), np.diff(exact))


def test_a_fluctuating_mean_matches_the_integral_over_the_fluctuation():
    observed, response = np.array([1200, 430, 6]), np.array([0.02, 0.035, 0.05])
    expected = observed * np.array(
        [[1.0, 1, 1], [1.05, 1.08, 1], [0.95, 1.05, 2], [0.96, 0.9, 0.5]]
    )
    delta = np.linspace(-7, 7, 1001)[:, np.newaxis, np.newaxis]
    chance = poisson.pmf(observed, expected * np.exp(response * delta)).prod(axis=-1)
    exact = np.log(norm.pdf(delta.ravel()) @ chance)
    found = ours(observed, expected, np.outer(response, response))
    assert_allclose(found - found[0], exact - exact[0], atol=0.05)
