import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from clustercal import load_pipeline, read_datavector, write_datavector
from clustercal.cli import main
from clustercal.inference.stages import LikelihoodStage
from clustercal.statistics import likelihood
from clustercal.statistics.cells.prediction import CellLikelihood, ExcessVariance, slice_cells
from clustercal.workspace import init
from tests.builders import elsewhere
from tests.pipelines import SDSS, run
from tests.test_frozen_likelihoods import NORTH, STACKS

pytestmark = pytest.mark.usefixtures("default_workspace")
JOINT, CELLS = "pipelines/des_y1_joint.ini", "pipelines/counts_in_cells.ini"


def simulate(pipeline, options, *more, output="data/simulated.fits"):
    """Run the command, and return the same pipeline with the result as its data."""
    words = [f"{key}={value}" for key, value in options.items()]
    assert (
        main(["simulate", pipeline, "--output", output, *more, *["-p"] * bool(words), *words]) == 0
    )
    changed = {"clustercal.data_file": output, "clustercal.power": "camb"}
    return load_pipeline(pipeline, options | changed)


@pytest.fixture
def every_statistic(default_workspace):
    data = replace(read_datavector(NORTH), profiles=read_datavector(STACKS).profiles)
    write_datavector("data/all.fits", data)
    return {"clustercal.data_file": "data/all.fits"}


def chi2_by_statistic(posterior):
    names = [x.likelihood.name for x in posterior.stages if isinstance(x, LikelihoodStage)]
    return {name: posterior.at_start("data_vector", f"{name}_chi2") for name in names}


@pytest.mark.parametrize(
    ("pipeline", "options", "names"),
    [
        (JOINT, {"clustercal.data_file": "data/all.fits"}, {"counts", "profiles", "line_of_sight"}),
        ("pipelines/des_y1.ini", {}, {"counts", "lensing"}),
        ("pipelines/baxter2016.ini", {}, {"wtheta"}),
        (CELLS, {}, {"counts", "cells"}),
    ],
)
def test_a_noiseless_vector_has_no_chi2_at_its_truth(pipeline, options, names, every_statistic):
    posterior = simulate(pipeline, options)
    assert chi2_by_statistic(posterior) == pytest.approx(dict.fromkeys(names, 0), abs=1e-9)
    assert [posterior.data.truth[name] for name in posterior.names] == posterior.start.tolist()


def test_what_is_not_simulated_cannot_be_fitted():
    data = simulate(SDSS, {"clustercal.data_file": NORTH}, output="simulated.sacc").data
    assert (data.wtheta, data.cells, data.cross_slices, data.survey.area) == (None,) * 4
    assert data.line_of_sight


def test_the_noise_is_that_of_the_likelihood(every_statistic):
    posterior = simulate(JOINT, every_statistic)
    block, rng = posterior.evaluator.run(posterior.start), np.random.default_rng(3)
    _, counts, profiles, _ = posterior.stages
    readers = {
        counts: lambda data: np.array([each.count for each in data.samples]),
        profiles: lambda data: data.profiles.delta_sigma,
    }
    for stage, read in readers.items():
        draws = np.array([read(stage.simulate(block, posterior.data, rng)) for _ in range(200)])
        mean, inverse = (
            block["data_vector", f"{stage.likelihood.name}_{entry}"]
            for entry in ("theory", "inverse_covariance")
        )
        residual = stage.likelihood.fitted(draws) - mean
        chi2 = np.einsum("ni,ij,nj->n", residual, inverse, residual)
        assert chi2.mean() == pytest.approx(len(mean), abs=4 * np.sqrt(2 * len(mean) / 200))


def test_a_seed_gives_the_same_noise_and_a_chi2_near_the_number_of_rows():
    first, again = (simulate(SDSS, {}, "--seed", "5") for _ in range(2))
    assert_array_equal(first.data.line_of_sight.rows.xi, again.data.line_of_sight.rows.xi)
    rows = len(first.predict(first.start))
    assert chi2_by_statistic(first)["line_of_sight"] == pytest.approx(
        rows, abs=4 * (2 * rows) ** 0.5
    )


@pytest.mark.validation
def test_noiseless_cells_give_the_mean_likelihood_of_noisy_ones():
    posterior = simulate(CELLS, {}, output="cells.sacc")
    stage, rng = posterior.stages[-1], np.random.default_rng(2)
    truth, skewness = posterior.data.cells.variance, posterior.data.cells.skewness
    factors = np.array([0.8, 0.99, 1, 1.01, 1.25])[:, np.newaxis, np.newaxis]

    def ln_like(of_slices):
        total = sum(x(factors * truth[:, x.part.samples], skewness) for x in of_slices)
        return total - total[2]

    block, noisy = posterior.evaluator.run(posterior.start), []
    for _ in range(150):
        cells = stage.simulate(block, posterior.data, rng).cells
        noisy.append(ln_like(map(CellLikelihood, slice_cells(posterior.data.samples, cells))))
    found = ln_like(stage.likelihood.of_slices)
    assert found[1] == pytest.approx(found[3], rel=0.05)
    assert found.argmax() == 2
    # The sum of the two sides is free of most of the noise, which tilts ln L.
    assert found[0] + found[4] == pytest.approx(np.mean(noisy, 0)[[0, 4]].sum(), rel=0.15)


def test_cells_are_drawn_with_the_predicted_variance():
    posterior = simulate(CELLS, {}, "--seed", "1")
    stage, rng = posterior.stages[-1], np.random.default_rng(1)
    block, found = posterior.evaluator.run(posterior.start), []
    for _ in range(200):
        cells = stage.simulate(block, posterior.data, rng).cells
        found.append(ExcessVariance(slice_cells(posterior.data.samples, cells)).likelihood.data)
    pulls = (np.mean(found, 0) - posterior.predict(posterior.start)) / np.std(found, 0) * 200**0.5
    assert_allclose(pulls, 0, atol=4)


def test_a_measured_vector_is_never_overwritten(capsys):
    before = Path(NORTH).read_bytes()
    assert main(["simulate", SDSS, "--output", NORTH]) == 1
    assert "not a simulated data vector" in capsys.readouterr().err
    assert Path(NORTH).read_bytes() == before


@pytest.mark.validation
def test_the_report_marks_the_truth_and_the_fit_finds_it():
    simulate(SDSS, {}, "-v", "mass_richness.ln_a=33.7")
    run({"clustercal.data_file": "data/simulated.fits", "emcee.effective_samples": 400})
    assert main(["report", "output/sdss_dr8_emcee.txt", "--output", "report"]) == 0
    summary = json.loads(Path("report/summary.json").read_text())
    ln_a = summary["parameters"]["mass_richness--ln_a"]
    assert ln_a["truth"] == 33.7
    assert ln_a["mean"] == pytest.approx(33.7, abs=0.5 * ln_a["sd"])
    assert not any("Too good" in each for each in summary["cautions"])


def test_noise_follows_a_users_covariance():
    np.save("tight.npy", 1e-8 * np.eye(len(read_datavector(NORTH).line_of_sight.rows.xi)))
    options = {"clustercal.data_file": NORTH, "clustercal.covariance_file": "tight.npy"}
    mean, noisy = (simulate(SDSS, options, *seed).data for seed in ([], ["--seed", "1"]))
    noise = noisy.line_of_sight.rows.xi - mean.line_of_sight.rows.xi
    assert noise.std() == pytest.approx(1e-4, rel=0.1)


def test_each_survey_gets_a_file_with_its_own_truth(tmp_path, monkeypatch):
    write_datavector("south.fits", elsewhere(read_datavector(NORTH)))
    init(tmp_path / "both", NORTH, "south.fits")
    monkeypatch.chdir(tmp_path / "both")
    pipeline, changed = "pipelines/mass_richness.ini", "selection_bias_2.boost"
    assert main(["simulate", pipeline, "--output", "a.fits", "b.fits", "-v", f"{changed}=0.6"]) == 0
    posterior = load_pipeline(pipeline, {"clustercal.data_file": "a.fits b.fits"})
    assert posterior.chi2(posterior.point({changed: 0.6})) == pytest.approx(0, abs=1e-9)
    assert [x.data.truth["selection_bias--boost"] for x in posterior.surveys] == [0.2, 0.6]


@pytest.mark.parametrize("correlation", [0.6, 1.0])
def test_the_noise_of_many_rows_has_their_covariance_even_if_singular(monkeypatch, correlation):
    monkeypatch.setattr(likelihood, "MANY_ROWS", 1)
    error, rng = np.array([4.0, 2.0**-20]), np.random.default_rng(1)
    expected = np.array([[1, correlation], [correlation, 1]])
    covariance = expected * np.outer(error, error)
    pulls = [likelihood.with_noise(error, covariance, rng) / error - 1 for _ in range(3000)]
    np.testing.assert_allclose(np.cov(pulls, rowvar=False), expected, atol=0.1)
    np.testing.assert_allclose(np.mean(pulls, axis=0), 0, atol=0.1)
