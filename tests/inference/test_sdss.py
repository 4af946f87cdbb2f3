"""The real catalogue's fits, against a separate implementation and against the paper."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from clustercal import best_fit, load_pipeline, sample
from clustercal.cli import main
from clustercal.files import shipped_root
from tests.pipelines import NUISANCE, PAPER_PHYSICS, SDSS, init_wtheta

JACKKNIFE = {"wtheta_like.covariance": "jackknife"}
# Values and errors from a separate code with its own randoms, jackknife and total-matter P(k).
BEST_FITS = {
    ("default", "free_bias"): (
        [3.167, 3.442, 5.173, 3.733, 4.494, 6.011],
        [0.284, 0.395, 0.467, 0.288, 0.367, 0.608],
    ),
    ("default", "bias_richness"): ([4.09, 0.547, 3.295], [0.153, 0.1, 1.114]),
    ("default", "sdss_dr8"): ([33.95, 1.109, 4.149], [0.079, 0.197, 2.31]),
    ("paper", "free_bias"): (
        [2.989, 3.246, 4.919, 3.248, 3.961, 5.331],
        [0.265, 0.368, 0.441, 0.248, 0.32, 0.536],
    ),
    ("paper", "bias_richness"): ([3.769, 0.562, 2.026], [0.139, 0.099, 1.101]),
    ("paper", "sdss_dr8"): ([33.778, 1.18, 1.632], [0.079, 0.202, 2.356]),
}


@pytest.fixture(scope="module")
def sdss_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdss")
    init_wtheta(folder, shipped_root() / "data/sdss_dr8_ngc.fits")
    return folder


@pytest.fixture
def sdss_workspace(sdss_folder, monkeypatch):
    monkeypatch.chdir(sdss_folder)


def assert_posterior(chain, mean, sd):
    assert chain.converged
    assert np.all(np.abs(chain.mean[:3] - mean) < 0.3 * np.array(sd))
    assert_allclose(chain.sd[:3], sd, 0.15)


@pytest.mark.usefixtures("sdss_workspace")
@pytest.mark.parametrize(("physics", "pipeline"), BEST_FITS)
def test_best_fits_are_within_half_an_error_of_a_separate_code(physics, pipeline):
    options = JACKKNIFE | (PAPER_PHYSICS if physics == "paper" else {})
    values = NUISANCE if pipeline == "sdss_dr8" else None
    fit = best_fit(load_pipeline(f"pipelines/{pipeline}.ini", options, values))
    point, error = map(np.array, BEST_FITS[physics, pipeline])
    assert np.all(np.abs(fit.point - point) < error / 2)
    assert_allclose(fit.error, error, 0.15)


@pytest.mark.usefixtures("workspace")
def test_the_posterior_under_table_1_priors():
    chain = sample(load_pipeline(SDSS, JACKKNIFE))
    assert_posterior(chain, [33.926, 1.109, 4.142], [0.18, 0.221, 2.403])


@pytest.mark.validation
@pytest.mark.usefixtures("workspace")
def test_the_posterior_with_the_papers_approximations_and_jackknife(public_data):
    Path("catalogs").symlink_to(public_data / "sdss")
    assert main(["measure", "measurement/sdss_dr8_ngc.ini", "-p", "jackknife.method=simple"]) == 0
    chain = sample(load_pipeline(SDSS, PAPER_PHYSICS | JACKKNIFE), 4000)
    print(f"\nPaper's approximations: {chain.mean[:3]} +- {chain.sd[:3]}")
    assert_posterior(chain, [33.73, 1.133, 1.773], [0.196, 0.273, 2.903])


@pytest.mark.usefixtures("workspace")
def test_the_biases_of_table_2_give_back_table_1():
    bias, error = np.array([[2.8, 3.1, 4.6, 3.0, 3.7, 5.1], [0.2, 0.3, 0.3, 0.2, 0.3, 0.4]])
    posterior = load_pipeline(SDSS, PAPER_PHYSICS)

    def chi2(points):
        [model] = posterior.outputs(points, ("cluster_bias", "bias"))
        return np.sum(((model - bias) / error) ** 2, axis=-1)

    def columns(points):
        prior = posterior.log_prior(points)
        total, inside = prior.copy(), np.isfinite(prior)
        total[inside] -= chi2(points[inside]) / 2
        return np.column_stack([total, prior])

    posterior.chain_columns = columns
    chain = sample(posterior)
    print(f"\nTable 2 gives {chain.mean[:3]} +- {chain.sd[:3]}")
    published, sd = np.array([[33.66, 1.18, 1.86], [0.18, 0.16, 2.4]])
    assert np.all(np.abs(chain.mean[:3] - published) < 0.6 * sd)
    assert_posterior(chain, [33.62, 1.25, 1.4], [0.18, 0.17, 2.3])
