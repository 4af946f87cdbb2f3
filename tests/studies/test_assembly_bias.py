from pathlib import Path

import numpy as np
import pytest

from clustercal import load_pipeline
from clustercal.catalogs import Catalogue
from clustercal.catalogs.members import summarise_delta
from clustercal.selection.mass_richness import MassRichness
from clustercal.studies.assembly_bias import analyse, flat_prior, maximally_correlated_log_mass
from tests.delta_mock import make_dense_mock, study_of_mock
from tests.pipelines import SDSS


def test_a_mock_gives_back_its_d1_as_lines_for_a_values_file(workspace):
    make_dense_mock(3.6)
    found = study_of_mock("assembly-bias")
    assert found["d1"] == pytest.approx(3.6, abs=3 * found["d1_error"])
    assert found["d1"] > 4 * found["d1_error"]
    chi2 = [found["models"][name]["chi2"] for name in ("linear", "maximal_correlation", "none")]
    assert chi2 == sorted(chi2)

    values = Path("values/sdss_dr8.ini")
    values.write_text(values.read_text() + "%include assembly-bias/assembly_bias_values.ini\n")
    assert load_pipeline(SDSS).upper[-1] == pytest.approx(1.5 * found["d1"], abs=1e-3)


@pytest.mark.parametrize("d1", [0.0, 3.6])
def test_d1_and_its_error_are_right_over_many_draws(d1):
    delta, plain = np.tile([-0.1, 0.0, 0.1], 2), np.repeat([3.0, 4.0], 3)
    covariance = 0.04 * (np.eye(6) + 0.3)
    split = {
        "plain": plain,
        "times_delta": plain * delta,
        "maximal": plain * (1 + delta),
        "covariance": covariance,
        "weighting": 0.01 * np.eye(6),
        "bin": [0, 1, 2] * 2,
        "count": [100] * 3 + [150] * 3,
        "delta": delta,
        "edges": [],
    }
    draws = np.random.default_rng(1).multivariate_normal(
        0.9 * plain * (1 + d1 * delta), covariance, 600
    )
    found = [analyse(split | {"bias": bias}) for bias in draws]
    pulls = [(each["d1"] - d1) / each["d1_error"] for each in found]
    assert (np.mean(pulls), np.std(pulls)) == pytest.approx((0, 1), abs=0.12)
    assert np.mean([each["models"]["linear"]["chi2"] for each in found]) == pytest.approx(
        1, abs=0.2
    )


def test_maximally_correlated_masses_keep_the_mean_and_the_scatter_of_equation_35():
    rng, n = np.random.default_rng(1), 20_000
    richness, delta = np.full(n, 35.0), rng.normal(0, 0.09, n)
    clusters = Catalogue(
        np.zeros(n), np.zeros(n), z=np.full(n, 0.25), richness=richness, delta=delta
    )
    summary = summarise_delta(clusters, np.array([20.0, 50.0]))
    ln_mass = maximally_correlated_log_mass(clusters, summary, MassRichness(33.6, 1.2, 2.0, 0.0))
    assert np.log(np.exp(ln_mass).mean()) == pytest.approx(33.6, abs=0.01)
    assert ln_mass.std() == pytest.approx(np.sqrt(0.09 + 1.44 / 35), rel=1e-3)


def test_the_prior_is_the_papers_unless_the_measurement_is_too_weak_for_it():
    assert flat_prior(3.6, 0.7) == pytest.approx([1.8, 3.6, 5.4])
    low, _, high = flat_prior(0.1, 0.7)
    assert (high - low) / np.sqrt(12) == pytest.approx(0.7)
