from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from clustercal.arrays import ARCMIN, SQUARE_DEGREE
from clustercal.cosmology.camb import camb_universe
from clustercal.cosmology.universe import Cosmology
from clustercal.data import read_datavector
from clustercal.errors import InputError
from clustercal.measure import analytic, run
from clustercal.measure.analytic import fit_amplitudes, measured_sampling
from clustercal.probes.projection import cluster_wtheta, matter_templates, plan_projection
from clustercal.probes.wtheta_covariance import (
    Sampling,
    blank_rows,
    kept_in_round_survey,
    plan_covariance,
    project_rings,
    wtheta_covariance,
)

ANALYTIC = ("covariance.method=analytic", "bins.redshift=0.2 0.3", "bins.theta_min=20")


def test_a_vector_too_long_for_its_patches_is_pointed_to_it_and_written(config, capsys, baseline):
    with pytest.raises(InputError, match="method = analytic"):
        run(config, ["jackknife.patches=4"])
    run(config, ["jackknife.patches=4", "covariance.method=analytic"])
    assert "12 values of w(theta); analytic covariance" in capsys.readouterr().out
    data = read_datavector("wtheta.fits")
    assert (data.wtheta.patches, data.cross_slices.patches, data.survey.notes) == (0, 0, ())
    assert_allclose(data.wtheta.w, baseline.wtheta.w, atol=1e-9)


def test_unclustered_weighted_points_scatter_as_their_pairs_do(toy, monkeypatch):
    monkeypatch.setattr(analytic, "fit_amplitudes", lambda *_: np.zeros((2, 2)))
    weight = np.where(np.arange(len(toy.clusters)) % 2, 3.0, 1.0)
    data = toy.measure(*ANALYTIC, clusters=replace(toy.clusters, weight=weight))
    rows, counts = data.wtheta, np.array([sample.count for sample in data.samples])
    plain = toy.measure(*ANALYTIC[1:]).wtheta
    # Weights of 1 and 3 leave 4/5 of the points' worth, and the randoms add their own noise.
    a, b = (5 / 4 + counts[end] / len(toy.randoms) for end in (rows.first, rows.second))
    assert_allclose(rows.error, np.sqrt(a * b * (1 + plain.w) / plain.pairs), 0.03)


def test_angles_where_it_does_not_hold_are_cautioned_against(toy):
    notes = toy.measure(*ANALYTIC, "bins.theta_min=2", "bins.theta_max=1500", "bins.n_theta=8")
    close, wide = notes.survey.notes
    assert "within 4 Mpc, which bins up to 10.5'" in close
    assert "From 656' the survey's edges" in wide
    with pytest.raises(InputError, match="does not hold within 4 Mpc"):
        toy.measure(*ANALYTIC, "bins.theta_min=2", "bins.theta_max=10")


@pytest.mark.parametrize("edges", [(30, 50, 100), (200, 300, 450, 700, 1000, 1500), (30, 40)])
def test_the_area_is_read_from_the_random_pairs(edges):
    area, rows = 900 * SQUARE_DEGREE, blank_rows([(0, 0)], np.array(edges) * ARCMIN)
    share = kept_in_round_survey(area, rows.theta) * rows.solid_angle / area
    sampling = measured_sampling(replace(rows, random_share=share), np.array([[1 / 500]]))
    assert_allclose(sampling.area, area, 0.025)
    assert_allclose(sampling.noise, area / 500, 0.025)


def test_the_amplitudes_that_made_a_vector_are_recovered(baseline):
    samples, bias = baseline.samples[:2], np.array([2.5, 4.0])
    universe = camb_universe(Cosmology(), 0.5)
    rows = blank_rows([(0, 0), (0, 1), (1, 1)], np.geomspace(30, 100, 4) * ARCMIN)
    terms = matter_templates(plan_projection(samples, rows), universe)[0]
    rows = replace(rows, w=cluster_wtheta(terms, bias[rows.first], bias[rows.second]))
    sampling = Sampling(np.eye(2) * 1e-5, np.full(9, 12.0), np.ones(9))
    plan = plan_covariance(project_rings(samples, universe), rows, sampling)
    assert_allclose(fit_amplitudes(plan, samples)[0], bias, 0.01)


def test_scatter_that_the_model_lacks_is_found_by_the_jackknife(toy):
    rng, clusters = np.random.default_rng(1), toy.clusters
    twin = np.arange(len(clusters)) // 2 * 2
    ra = clusters.ra[twin] + rng.normal(0, 1e-4, len(twin))
    doubled = replace(clusters.select(twin), ra=ra)
    [note] = toy.measure(*ANALYTIC, "jackknife.patches=100", clusters=doubled).survey.notes[-1:]
    assert "jackknife errors exceed the analytic ones for z1_r1 by" in note


def test_only_the_amplitude_is_widened_and_only_by_enough_patches(baseline):
    rings = project_rings(baseline.samples[:1], camb_universe(Cosmology(), 0.5))
    rows, bias = blank_rows([(0, 0)], np.geomspace(30, 100, 5) * ARCMIN), np.full(1, 3.0)
    sampling = Sampling(np.eye(1) * 1e-3, np.ones(4), np.ones(4))
    plan = plan_covariance(rings, rows, sampling)
    plain = wtheta_covariance(plan, bias)
    w = cluster_wtheta(rings.row_terms(rows), bias, bias)
    wider = plain + 0.04 * np.outer(w, w)
    for jackknife, patches, expected in (
        (wider, 100, wider),
        (wider, 99, plain),
        (plain / 2, 800, plain),
    ):
        measured = replace(plan, rows=replace(rows, covariance=jackknife, patches=patches))
        assert_allclose(plain + analytic.amplitude_scatter(measured, bias, plain), expected)


def test_beside_a_jackknife_it_is_left_out_wherever_it_does_not_hold(toy):
    both = ("covariance.method=both", "bins.theta_min=2", "cross_slices.pairs=none")
    data = toy.measure(*both, "bins.theta_max=10 80")
    missing = data.wtheta.rough
    assert (missing == (data.wtheta.theta < 10 * ARCMIN)).all()
    assert 0 < missing.sum() < len(missing)
    nowhere = toy.measure(*both, "bins.theta_max=8")
    assert nowhere.wtheta.patches == 40
    assert "does not hold within 4 Mpc" in nowhere.survey.notes[-1]
