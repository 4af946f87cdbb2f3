from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm, poisson

from clustercal.forecast import CountsModel, read_forecast
from clustercal.forecast.fisher import (
    fit_without_assembly_bias,
    mean_log_likelihood,
    standard_analysis,
)
from clustercal.forecast.model import Cells
from clustercal.optimise import marginal_errors


def probabilities(cells, most):
    """P(N_1, N_2) for every pair of counts."""
    x = np.linspace(-7, 7, 401)
    spread = np.sqrt(np.log(1 + cells.bias[0] ** 2 * cells.matter_variance[0]))
    first, second = (
        poisson.pmf(np.arange(most)[:, None], mean * np.exp(s * x - s**2 / 2))
        for mean, s in zip(cells.counts[0], spread, strict=True)
    )
    return (first * norm.pdf(x) * (x[1] - x[0])) @ second.T + 1e-300


@pytest.mark.parametrize(
    ("counts", "variance"), [((0.3, 0.01), 0.08), ((8.0, 1.0), 0.03), ((150.0, 20.0), 0.005)]
)
def test_the_mean_likelihood_equals_a_sum_over_all_counts(counts, variance):
    truth = Cells(np.array([counts]), None, np.array([[2.0, 3.5]]), np.array([variance]))
    true = probabilities(truth, 500)
    for model in (
        replace(truth, bias=truth.bias * [0.9, 0.8]),
        replace(truth, counts=truth.counts * [1.05, 0.9]),
    ):
        expected = np.sum(true * np.log(probabilities(model, 500) / true))
        found = mean_log_likelihood(model, truth) - mean_log_likelihood(truth, truth)
        assert_allclose(found, expected, 0.005)


@pytest.mark.parametrize("survey", ["SDSS", "DES"])
def test_data_without_assembly_bias_are_fitted_by_the_truth(survey):
    model = CountsModel(*read_forecast(survey, r=1e-9))
    fit = fit_without_assembly_bias(model, standard_analysis(model).fisher)
    assert fit.converged
    errors = marginal_errors(standard_analysis(model).fisher)
    assert_allclose(fit.shift / errors, 0, atol=0.003)


def test_the_fit_is_a_maximum_of_the_mean_posterior():
    model = CountsModel(*read_forecast("SDSS"))
    truth, prior = model.cells(model.truth), model.prior_matrix(model.free)

    def posterior(shift):
        moved = {name: model.truth[name] + x for name, x in zip(model.free, shift, strict=True)}
        mean = mean_log_likelihood(model.cells({**moved, "r": 0.0}), truth)
        return model.survey.cells * mean - shift @ prior @ shift / 2

    best = fit_without_assembly_bias(model, standard_analysis(model).fisher).shift
    steps = [*np.eye(len(best)) * 1e-3, best * 0.02]
    others = [posterior(best + sign * step) for step in steps for sign in (1, -1)]
    assert posterior(best) > max(others)
