"""Other people's likelihoods count in every fit and error."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import clustercal
from clustercal.inference.fitting import fit_at
from clustercal.parts import NoOptions
from clustercal.report.results import load_results
from clustercal.studies import open_study
from tests.pipelines import NUISANCE, SDSS, add_module, run

pytestmark = pytest.mark.usefixtures("workspace")
LN_A = "block['mass_richness', 'ln_a']"


def imposing(quantity, mean, sd, module="mine"):
    line = f"block['likelihoods', 'mine_like'] = -(({quantity} - {mean}) / {sd}) ** 2 / 2"
    return add_module(module, line)


def test_a_bare_likelihood_sets_the_best_fit_and_its_error():
    fit = clustercal.best_fit(clustercal.load_pipeline(SDSS, imposing(LN_A, 33.24, 0.02)))
    assert fit.point[0] == pytest.approx(33.24, abs=0.01)
    assert fit.error[0] == pytest.approx(0.02, rel=0.01)


def test_it_sets_the_error_in_the_report_of_maxlike():
    run(imposing(LN_A, 33.24, 0.02) | {"runtime.sampler": "maxlike"}, NUISANCE)
    [result] = load_results(["output/sdss_dr8_maxlike.txt"], {})
    assert result.sd[0] == pytest.approx(0.02, rel=0.03)


def test_it_sets_the_errors_of_a_study():
    overrides = [f"{key}={value}" for key, value in imposing(LN_A, 33.24, 0.02).items()]
    study = open_study("physics", Path(SDSS), Path("study"), overrides, NoOptions)
    found = study.estimate(total=True)
    assert_allclose([found["error"]["ln_a"], found["total_error"]["ln_a"]], 0.02, 0.03)


def test_a_bare_likelihood_counts_as_it_would_with_a_theory_vector():
    quantity = f"np.exp({LN_A} - 33) * block['mass_richness', 'alpha']"
    bare = clustercal.load_pipeline(SDSS, imposing(quantity, 2.0, 0.05, "bare"), NUISANCE)
    lines = f"""
        block['likelihoods', 'full_like'] = -(({quantity} - 2.0) / 0.05) ** 2 / 2
        block['data_vector', 'full_theory'] = np.array([{quantity}])
        block['data_vector', 'full_inverse_covariance'] = np.array([[400.0]])
    """
    full = clustercal.load_pipeline(SDSS, add_module("full", lines), NUISANCE)
    point = bare.point({"mass_richness.ln_a": 33 + np.log(2 / 1.2), "mass_richness.alpha": 1.2})
    assert_allclose(fit_at(bare, point).covariance, fit_at(full, point).covariance, 0.01)
    # Eight sigma from its peak, the curvature is far from the Fisher matrix.
    point[0] += 0.2
    assert_allclose(fit_at(bare, point, expected=True).error, fit_at(full, point).error, 0.01)


def test_a_wall_beside_the_point_is_refused():
    wall = f"block['likelihoods', 'mine_like'] = 0.0 if {LN_A} < 33.701 else -np.inf"
    posterior = clustercal.load_pipeline(SDSS, add_module("wall", wall), NUISANCE)
    with pytest.raises(clustercal.InputError, match="rules out points beside"):
        fit_at(posterior, posterior.point({"mass_richness.ln_a": 33.7}))


def test_the_fisher_sampler_refuses_a_likelihood_that_it_cannot_use():
    with pytest.raises(clustercal.InputError, match=r"cannot use the mine .*forecast --pipeline"):
        run(imposing(LN_A, 33.24, 0.02) | {"runtime.sampler": "fisher"}, NUISANCE)
