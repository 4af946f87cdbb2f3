import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from clustercal.errors import InputError
from clustercal.statistics.likelihood import build_likelihood, percival_exponent

random = np.random.default_rng(0)
COVARIANCE = np.cov(random.normal(size=(6, 30)))
DATA, THEORY = random.normal(size=(2, 6))


def drop(correction, patches=40):
    likelihood = build_likelihood(DATA, COVARIANCE, patches, correction, fitted=2)
    return likelihood.log_likelihood(likelihood.chi2(THEORY))


def scipy_drop(distribution):
    return distribution.logpdf(THEORY) - distribution.logpdf(DATA)


def test_hartlap_is_a_gaussian_with_the_covariance_inflated():
    inflated = COVARIANCE * 39 / (40 - 6 - 2)
    assert_allclose(drop("hartlap"), scipy_drop(stats.multivariate_normal(DATA, inflated)))


@pytest.mark.parametrize(
    ("correction", "exponent"), [("sellentin", 40), ("percival", percival_exponent(40, 6, 2))]
)
def test_t_likelihoods_take_no_second_correction(correction, exponent):
    df = exponent - 6
    expected = scipy_drop(stats.multivariate_t(DATA, COVARIANCE * 39 / df, df))
    assert_allclose(drop(correction), expected)


def test_percival_errors_match_the_scatter_of_best_fits():
    size, patches, trials = 20, 60, 4000
    draws = np.random.default_rng(1).normal(size=(trials, patches, size))
    centred = draws - draws.mean(axis=1, keepdims=True)
    inverse = np.linalg.inv(centred.swapaxes(1, 2) @ centred / (patches - 1))
    data = np.random.default_rng(2).normal(size=(trials, size))
    precision = inverse.sum(axis=(1, 2))
    best = np.vecdot(inverse.sum(axis=1), data) / precision
    residual = data - best[:, np.newaxis]
    chi2 = np.einsum("ti,tij,tj->t", residual, inverse, residual)
    variance = (patches - 1 + chi2) / precision / (percival_exponent(patches, size, 1) - 3)
    assert_allclose(variance.mean(), best.var(), 0.07)


@pytest.mark.parametrize("correction", ["hartlap", "sellentin", "percival"])
def test_an_exact_covariance_is_not_corrected(correction):
    assert_allclose(drop(correction, 0), scipy_drop(stats.multivariate_normal(DATA, COVARIANCE)))


def test_too_few_patches_are_refused():
    with pytest.raises(InputError, match="more patches"):
        drop("hartlap", 8)
