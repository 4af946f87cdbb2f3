"""A user's statistic, fitted by the module statistic_like or by a `Posterior`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from clustercal import InputError, Model, Posterior, best_fit, load_pipeline, read_datavector
from tests.pipelines import edit, run

pytestmark = pytest.mark.usefixtures("default_workspace")
CODE = """
from dataclasses import dataclass

import numpy as np

from clustercal import OwnParameter
from clustercal.statistics.base import Statistic


class Scaled(Statistic):
    name = "scaled"

    @dataclass(frozen=True)
    class Options:
        error: float = 0.5

    def __init__(self, context, options):
        super().__init__(context, options)
        self.observed = np.array([4.0, 6.0])
        self.covariance = options.error**2 * np.eye(2)

    def predict(self, clusters, factor=OwnParameter("A", (0, 5))):
        return float(factor) * clusters.bias[:2]
"""
PIPELINE = "pipelines/free_bias.ini"
OPTIONS = {
    "pipeline.modules": "matter_w free_bias wtheta_like statistic_like",
    "statistic_like.statistic": "my.py:Scaled",
    "statistic_like.error": 0.25,
}
VALUES = {"scaled.factor": "0.5 2 4"}


@pytest.fixture(autouse=True)
def _file(default_workspace):
    Path("my.py").write_text(CODE)


def test_its_likelihood_is_the_gaussian_in_a_batch_and_through_cosmosis():
    posterior = load_pipeline(PIPELINE, OPTIONS, VALUES)
    factor, first, second = np.array([[1.0, 2.5], [2.0, 1.5], [3.0, 2.2]])
    biases = {"cluster_bias.b_z1_r1": first, "cluster_bias.b_z1_r2": second}
    points = posterior.point(biases | {"scaled.factor": factor})
    expected = -((factor * first - 4) ** 2 + (factor * second - 6) ** 2) / (2 * 0.25**2)
    assert posterior.is_fast
    assert_allclose(posterior.outputs(points, ("likelihoods", "scaled_like"))[0], expected)
    singly = [posterior.pipeline.posterior(each)[0] for each in points]
    assert_allclose(posterior.log_posterior(points), singly)


def test_it_is_fitted_without_a_pipeline():
    model = Model(read_datavector("data/mock_sdss.fits"), "free_bias")
    values = {f"cluster_bias.b_{each.name}": 2.0 for each in model.data.samples}
    values["scaled.factor"] = (0.5, 1, 4)
    fit = best_fit(Posterior(model, ["my.py:Scaled"], values, options={"my.py:Scaled.error": 0.1}))
    assert_allclose([fit.point[0], fit.error[0]], [2.5, 0.1 / np.sqrt(8)], 1e-3)


def test_a_chain_is_not_resumed_once_its_file_has_changed():
    options = OPTIONS | {"emcee.samples": 3}
    run(options, VALUES, PIPELINE)
    edit("my.py", "[4.0, 6.0]", "[4.0, 6.001]")
    with pytest.raises(InputError, match="cannot be resumed"):
        run(options | {"runtime.resume": "T"}, VALUES, PIPELINE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Scaled(Statistic)", "Scaled", "subclass of Statistic"),
        ("np.eye(2)", "np.ones((2, 2))", "positive definite"),
        ("self.observed =", "self.measured =", "must set `observed`"),
        ("[:2]", "[:3]", r"shape \(2,\)"),
        ("float(factor)", "np.nan", "returned nan"),
        ("float(factor)", "factr", "my.py, line 23: NameError"),
        ('"scaled"', '"wtheta"', "already a statistic"),
        ("error: float", "width: float", "unknown key error"),
        ("(0, 5)", "(1, 5)", "the model takes 1 to 5"),
    ],
)
def test_a_slip_in_it_gets_one_message(old, new, message):
    edit("my.py", old, new)
    with pytest.raises(InputError, match=message):
        load_pipeline(PIPELINE, OPTIONS, VALUES)


def test_it_cannot_unblind_the_data():
    blind = replace(read_datavector("data/mock_sdss.fits"), blind=True)
    with pytest.raises(InputError, match="would show the shift"):
        load_pipeline(PIPELINE, OPTIONS, VALUES, blind)
