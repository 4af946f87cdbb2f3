from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from clustercal.arrays import ARCMIN, SQUARE_DEGREE
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.universe import Cosmology
from clustercal.data import Patches, read_datavector
from clustercal.errors import InputError
from clustercal.measure import run
from clustercal.statistics import calibration
from clustercal.statistics.projection import cluster_wtheta, matter_templates, plan_projection
from clustercal.statistics.wtheta import covariance as analytic
from clustercal.statistics.wtheta.covariance import (
    Sampling,
    blank_rows,
    fit_amplitudes,
    kept_in_round_survey,
    measured_sampling,
    plan_covariance,
    project_rings,
    wtheta_covariance,
)

ANALYTIC = ("covariance.method=analytic", "bins.redshift=0.2 0.3", "bins.theta_min=20")


@pytest.fixture(scope="module")
def on_100_patches(toy):
    return toy.measure(*ANALYTIC, "jackknife.patches=100").wtheta


def test_a_vector_too_long_for_its_patches_is_pointed_to_it_and_written(config, capsys, baseline):
    with pytest.raises(InputError, match="method = analytic"):
        run(config, ["jackknife.patches=4"])
    run(config, ["jackknife.patches=4", "covariance.method=analytic"])
    assert "12 values of w(theta); analytic covariance" in capsys.readouterr().out
    data = read_datavector("wtheta.fits")
    assert (data.wtheta.patches, data.cross_slices.patches) == (0, 0)
    assert_allclose(data.wtheta.w, baseline.wtheta.w, atol=1e-9)


def test_unclustered_weighted_points_scatter_as_their_pairs_do(toy, monkeypatch):
    monkeypatch.setattr(analytic, "fit_amplitudes", lambda *_: np.full((2, 2), 1e-9))
    weight = np.where(np.arange(len(toy.clusters)) % 2, 3.0, 1.0)
    data = toy.measure(*ANALYTIC, clusters=replace(toy.clusters, weight=weight))
    rows, counts = data.wtheta, np.array([sample.count for sample in data.samples])
    plain = toy.measure(*ANALYTIC[1:]).wtheta
    # Weights of 1 and 3 leave 4/5 of the points' worth, and the randoms add their own noise.
    a, b = (5 / 4 + counts[end] / len(toy.randoms) for end in (rows.first, rows.second))
    assert_allclose(rows.error, np.sqrt(a * b * (1 + plain.w) / plain.pairs), 0.03)


def test_angles_that_fits_will_leave_out_are_named(toy):
    data = toy.measure(*ANALYTIC, "bins.theta_min=2", "bins.theta_max=1500", "bins.n_theta=8")
    close, unvalidated, wide = data.survey.notes
    assert "2' to 10.47' in slice 1: the analytic covariance does not hold within 4 Mpc" in close
    assert "10.47' to 54.77' in slice 1: the model is validated only from 5" in unvalidated
    assert "655.7' to 1500' in slice 1: the survey's edges" in wide
    assert data.wtheta.usable[:8].tolist() == [False] * 2 + [True] * 5 + [False]


@pytest.mark.parametrize("overrides", [("analytic", 1), ("both", 1), ("both", 20)])
def test_analytic_errors_do_not_depend_on_the_number_of_patches(toy, on_100_patches, overrides):
    method, patches = overrides
    rows = toy.measure(
        *ANALYTIC, f"covariance.method={method}", f"jackknife.patches={patches}"
    ).wtheta
    assert_allclose(rows.covariance, on_100_patches.covariance, 1e-6)
    assert (rows.jackknife.patches if rows.jackknife else 1) == patches


@pytest.mark.parametrize("edges", [(30, 50, 100), (200, 300, 450, 700, 1000, 1500), (30, 40)])
def test_the_area_is_read_from_the_random_pairs(edges):
    area, rows = 900 * SQUARE_DEGREE, blank_rows([(0, 0)], np.array(edges) * ARCMIN)
    share = kept_in_round_survey(area, rows.theta) * rows.solid_angle / area
    sampling = measured_sampling(replace(rows, random_share=share), np.array([[1 / 500]]))
    assert_allclose(sampling.area, area, 0.025)
    assert_allclose(sampling.noise, area / 500, 0.025)


def test_the_amplitudes_that_made_a_vector_are_recovered(baseline):
    samples, bias = baseline.samples[:2], np.array([2.5, 4.0])
    universe = stored_universe(Cosmology(), 0.5)
    rows = blank_rows([(0, 0), (0, 1), (1, 1)], np.geomspace(30, 100, 4) * ARCMIN)
    terms = matter_templates(plan_projection(samples, rows), universe)[0]
    rows = replace(rows, w=cluster_wtheta(terms, bias[rows.first], bias[rows.second]))
    sampling = Sampling(np.eye(2) * 1e-5, np.full(9, 12.0), np.ones(9))
    plan = plan_covariance(project_rings(samples, universe), rows, sampling)
    assert_allclose(fit_amplitudes(plan, samples)[0], bias, 0.01)


def test_twice_the_shot_noise_is_found_by_the_jackknife_and_added(toy, on_100_patches):
    rng, clusters = np.random.default_rng(1), toy.clusters
    twin = np.arange(len(clusters)) // 2 * 2
    ra = clusters.ra[twin] + rng.normal(0, 1e-4, len(twin))
    data = toy.measure(*ANALYTIC, clusters=replace(clusters.select(twin), ra=ra))
    assert "jackknife errors exceed the analytic ones for z1_r1 by" in data.survey.notes[-1]
    assert np.mean(data.wtheta.error / on_100_patches.error) == pytest.approx(2, rel=0.15)


def test_the_variance_of_structures_that_span_patches_is_recovered():
    """Each patch holds the sum of a 2 x 2 block of white noise, so that neighbours share half."""
    ra, dec = np.radians(np.indices((30, 30)).reshape(2, -1) / 10)
    noise = np.random.default_rng(0).normal(size=(200, 31, 31))
    sums = noise[:, 1:, 1:] + noise[:, :-1, 1:] + noise[:, 1:, :-1] + noise[:, :-1, :-1]
    influence = sums.reshape(200, -1) - sums.mean(axis=(1, 2))[:, np.newaxis]
    found = calibration.spatial_variance(influence, Patches(ra, dec, 0.0), np.radians(0.22))
    assert found / 200 == pytest.approx((2 + 4 * 29) ** 2, rel=0.04)


def test_only_the_amplitude_is_widened_and_never_narrowed(baseline):
    rings = project_rings(baseline.samples[:1], stored_universe(Cosmology(), 0.5))
    rows, bias = blank_rows([(0, 0)], np.geomspace(30, 100, 5) * ARCMIN), np.full(1, 3.0)
    sampling = Sampling(np.eye(1) * 1e-3, np.ones(4), np.ones(4))
    plan = plan_covariance(rings, replace(rows, influence=np.zeros((4, 40))), sampling)
    plain = wtheta_covariance(plan, bias)
    w = cluster_wtheta(rings.row_terms(rows), bias, bias)
    for more in (0.04, -1e-4):
        found = plain + more * np.outer(w, w)
        modes = calibration.excess_modes(
            [w[np.newaxis]], np.asarray, plain, lambda x, found=found: x[0].T @ found @ x[0]
        )
        assert_allclose(modes @ modes.T, max(more, 0) * np.outer(w, w))


@pytest.mark.parametrize(("variance", "level"), [(0.8, 1.0), (1.2, 1.2)])
def test_the_noise_is_raised_to_what_the_patches_show_and_never_lowered(baseline, variance, level):
    rings = project_rings(baseline.samples[:1], stored_universe(Cosmology(), 0.5))
    rows = blank_rows([(0, 0)], np.geomspace(30, 100, 21) * ARCMIN)
    sampling = Sampling(np.eye(1) * 1e-3, np.full(20, 4.0), np.ones(20))
    plan = plan_covariance(rings, rows, sampling)
    plain = wtheta_covariance(plan, np.full(1, 3.0))
    # 2,500 independent patches, whose sum has `variance` times that covariance.
    ra, dec = (np.indices((50, 50)).reshape(2, -1) - 25) * 0.04
    noise = np.random.default_rng(0).normal(size=(20, 2500)) * np.sqrt(variance / 2500)
    whitened = analytic._whitening(plan, plain)(np.linalg.cholesky(plain) @ noise)
    found = calibration.noise_level(whitened, Patches(ra, dec, 0.02), reach=0.0465, area=4.0)
    assert found == pytest.approx(level, abs=0.04)


def test_bins_where_it_fails_spoil_neither_the_others_nor_the_measurement(toy):
    both = ("covariance.method=both", "bins.theta_min=2", "cross_slices.pairs=none")
    rows = toy.measure(*both, "bins.theta_max=10 80").wtheta
    assert (rows.covariance_method, rows.jackknife.patches) == ("analytic", 40)
    assert (rows.rough == (rows.theta < 10 * ARCMIN)).all()
    assert 0 < rows.rough.sum() < len(rows.w)
    nowhere = toy.measure(*both, "bins.theta_max=8")
    assert nowhere.wtheta.rough.all()
    assert "does not hold within 4 Mpc" in nowhere.survey.notes[-1]


def test_rows_without_pairs_are_left_out_of_a_jackknife(toy):
    data = toy.measure("bins.theta_min=0.3", "bins.n_theta=4", "cross_slices.pairs=none")
    assert (data.wtheta.rough == (data.wtheta.pairs == 0)).all()
    assert "they hold no pairs" in data.survey.notes[-1]
