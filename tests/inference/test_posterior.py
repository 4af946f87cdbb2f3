from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import clustercal
from clustercal.arrays import ARCMIN
from clustercal.data.files import replace_datavector
from clustercal.errors import InputError
from clustercal.host.chains import chain_posterior
from tests.pipelines import NUISANCE, SDSS, SHORT, add_module, run

pytestmark = pytest.mark.usefixtures("workspace")


def draws(posterior, count=40):
    shape = (count, len(posterior.names))
    return np.random.default_rng(0).uniform(posterior.lower, posterior.upper, shape)


@pytest.mark.parametrize(
    "name", ["mass_richness", "baxter2016", "free_bias", "bias_richness", "sdss_dr8"]
)
def test_many_points_at_once_equal_cosmosis_one_by_one(name):
    posterior = clustercal.load_pipeline(f"pipelines/{name}.ini")
    points = draws(posterior)
    points[0, 0] = posterior.upper[0] + 1
    expected = [posterior.pipeline.posterior(point)[0] for point in points]
    assert posterior.is_fast
    assert np.isfinite(expected[1:]).all()
    assert_allclose(posterior.log_posterior(points), expected, 1e-10)
    assert_allclose(posterior.log_posterior(points[1]), expected[1], 1e-10)


def test_a_chain_is_the_same_whether_or_not_its_points_pass_through_the_datablock(monkeypatch):
    monkeypatch.setattr("clustercal.inference.fitting.GUIDED_SIZES", ())  # A guide needs batches.
    extra = {"pipeline.extra_output": "data_vector/wtheta_chi2 cluster_bias/bias#6"}
    run(SHORT | extra | {"output.filename": "together.txt"})
    run(SHORT | extra | {"output.filename": "apart.txt"} | add_module("idle", "pass"))
    assert_allclose(np.loadtxt("together.txt"), np.loadtxt("apart.txt"), 1e-9)


@pytest.mark.parametrize("choice", [{}, {"covariance": "jackknife"}, {"correction": "hartlap"}])
def test_cuts_keep_data_theory_and_covariance_aligned(choice):
    cuts = choice | {"theta_min": "49.35 30", "cut_pairs": "3,1 4,4", "angle_range_6_5": "40 75"}
    whole = clustercal.load_pipeline(SDSS)
    cut = clustercal.load_pipeline(SDSS, {f"wtheta_like.{key}": cuts[key] for key in cuts})
    rows = whole.data.wtheta
    pair = 10 * (rows.first + 1) + rows.second + 1
    keep = ~np.isin(pair, [13, 44]) & ((pair > 40) | (rows.theta_min > 45 * ARCMIN))
    keep &= (pair != 56) | np.isin(rows.angle_bin, [1, 2])
    assert keep.sum() == 33
    assert np.array_equal(cut.kept_rows, keep)
    residual = (whole.predict(whole.start) - rows.w)[keep]
    covariance = rows.jackknife.covariance * 799 / (800 - 33 - 2) if choice else rows.covariance
    chi2 = residual @ np.linalg.solve(covariance[np.ix_(keep, keep)], residual)
    assert_allclose(cut.log_likelihood(cut.start), -chi2 / 2)


def test_the_photoz_scale_runs_from_no_scatter_through_the_catalogue_errors():
    scaled = clustercal.load_pipeline(SDSS, values={"photoz.scatter_scale": (0, 1, 1.5)})
    w = scaled.predict(scaled.point({"photoz.scatter_scale": [0.0, 1.0, 1.5]}))
    for found, photoz in zip(w, "FT", strict=False):
        plain = clustercal.load_pipeline(SDSS, {"matter_w.photoz": photoz})
        assert_allclose(found, plain.predict(plain.start), 2e-3)
    assert np.all(w[2] < w[1])


def test_a_varied_cosmology_is_recomputed_and_an_impossible_one_ruled_out():
    values = {
        "cosmological_parameters.omega_m": (0.02, 0.3089, 0.4),
        "cosmological_parameters.w": -1,
    }
    varied, fixed = clustercal.load_pipeline(SDSS, values=values), clustercal.load_pipeline(SDSS)
    points = varied.point({"cosmological_parameters.omega_m": [0.3089, 0.33, 0.03, 0.3089]})
    found = varied.log_likelihood(points)
    assert found[0] == found[3] == pytest.approx(fixed.log_likelihood(fixed.start), rel=1e-14)
    assert abs(found[1] - found[0]) > 1
    assert found[2] == -np.inf


def test_a_bias_module_of_ones_own_can_replace_ours():
    own = add_module(
        "own_bias",
        "block['cluster_bias', 'bias'] = np.full(6, block['mine', 'b'])",
        modules="matter_w {} wtheta_like",
    )
    Path("own.ini").write_text("%include values/planck2015.ini\n[mine]\nb = 1 3 8\n")
    own |= {"pipeline.values": "own.ini", "pipeline.priors": ""}
    assert 3.5 < clustercal.best_fit(clustercal.load_pipeline(SDSS, own)).point[0] < 4.5


def test_samples_have_the_mean_and_width_of_a_direct_integral():
    fixed = NUISANCE | {"mass_richness.alpha": 1.1, "mass_richness.beta": 4}
    posterior = clustercal.load_pipeline(SDSS, values=fixed)
    grid = np.linspace(33, 35, 400)
    density = np.exp(posterior.log_posterior(grid[:, np.newaxis]))
    mean = np.average(grid, weights=density)
    sd = np.sqrt(np.cov(grid, aweights=density, ddof=0))
    chain = clustercal.sample(posterior, 10_000)
    assert chain.converged
    assert abs(chain.mean[0] - mean) < 0.08 * sd
    assert_allclose([chain.sd[0], clustercal.best_fit(posterior).error[0]], sd, 0.06)


def test_a_chain_rebuilds_its_posterior_from_anywhere_but_only_with_its_data(
    workspace, monkeypatch
):
    run(SHORT | {"matter_w.rsd": "F"}, {"projection.g": 0.3})
    monkeypatch.chdir(workspace.parent)
    [chain] = clustercal.read_chains([workspace / "output/sdss_dr8_emcee.txt"])
    assert_allclose(chain_posterior(chain.file).log_posterior(chain.samples), chain.log_posterior)
    (workspace / "data/sdss_dr8_ngc.fits").rename("moved.fits")
    with pytest.raises(InputError, match=r"clustercal\.data_file=PATH"):
        chain_posterior(chain.file)
    assert chain_posterior(chain.file, {"clustercal.data_file": "moved.fits"}).names == chain.names


def test_a_chain_keeps_its_data_when_the_file_is_measured_again(caplog):
    run(SHORT)
    path = Path("data/sdss_dr8_ngc.fits")
    data = clustercal.read_datavector(path)
    replace_datavector(path, replace(data, wtheta=replace(data.wtheta, w=2 * data.wtheta.w)))
    [chain] = clustercal.read_chains(["output/sdss_dr8_emcee.txt"])
    assert_allclose(chain_posterior(chain.file).log_posterior(chain.samples), chain.log_posterior)
    assert "data/replaced/sdss_dr8_ngc.1.fits" in caplog.text


def test_a_chain_with_a_parameter_added_on_the_command_line_is_rebuilt():
    run(SHORT, {"selection_bias.boost": "0 0.2 1", "halo_bias.small_scale": "-1 0 1"})
    [chain] = clustercal.read_chains(["output/sdss_dr8_emcee.txt"])
    found = chain_posterior(chain.file).log_posterior(chain.samples[:5])
    assert_allclose(found, chain.log_posterior[:5], atol=1e-6)
