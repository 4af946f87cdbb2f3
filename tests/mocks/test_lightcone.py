from dataclasses import replace

import healpy
import numpy as np
import pytest
from astropy.table import Table
from hypothesis import given
from hypothesis import strategies as st

from clustercal import mocks
from clustercal.arrays import SQUARE_DEGREE
from clustercal.config import parse_config
from clustercal.errors import InputError
from clustercal.halos.mass_function import (
    halo_counts,
    halo_table,
    mass_nodes,
    tinker08_multiplicity,
)
from clustercal.measure import read_settings
from clustercal.mocks import population
from clustercal.mocks.lightcone import share_excess
from clustercal.model import Model
from clustercal.parts import Point
from clustercal.selection.binning import redshift_rule
from clustercal.selection.richness import log_richness
from clustercal.selection.richness_mass import ForwardOptions
from clustercal.statistics.projection import cluster_wtheta, matter_templates, plan_projection
from tests.builders import bin_halos

BINS = """[bins]
richness = 15 30 inf
redshift = 0.18 0.26 0.33
theta_min = 39 30
theta_max = 100
n_theta = 2
[randoms]
multiple = 10
[jackknife]
patches = 80
[cross_slices]
fit = T
n_theta = 1
"""


@pytest.fixture(scope="module")
def data(plan, clusters):
    return mocks.measure_mock(plan, clusters, read_settings(parse_config(BINS)), 1)


def test_the_measured_vector_agrees_with_the_mocks_own_mean(plan, data):
    rows = data.wtheta
    expected = mocks.expected_wtheta(plan, data.samples, rows)
    assert np.max(expected / rows.error) > 4
    assert np.max(np.abs(rows.w - expected) / rows.error) < 3.5
    assert data.truth["mass_richness--ln_a"] == 33.15
    assert data.survey.area / SQUARE_DEGREE == pytest.approx(889.75, rel=0.005)


def test_the_mocks_projection_agrees_with_the_theorys(plan, data):
    rows, (_, bias) = data.wtheta, mocks.expected_samples(plan, data.samples)
    [templates] = matter_templates(plan_projection(data.samples, rows), plan.universe)
    theory = cluster_wtheta(templates, bias[rows.first], bias[rows.second])
    expected = mocks.expected_wtheta(plan, data.samples, rows)
    assert theory == pytest.approx(expected, rel=0.03, abs=0.004)


def test_counts_are_within_sample_variance_of_their_mean(plan, data):
    expected, _ = mocks.expected_samples(plan, data.samples)
    variance = 1 / expected + mocks.integral_constraint(plan, data.samples).diagonal()
    found = np.array([sample.count for sample in data.samples])
    assert np.all((variance > 1.5 / expected) & (variance < 0.1**2))
    assert np.max(np.abs(found / expected - 1) / np.sqrt(variance)) < 3


def test_a_seed_gives_one_catalogue_even_if_the_last_digits_of_the_spectrum_change(plan, clusters):
    nudged = replace(plan, field=replace(plan.field, filling=plan.field.filling * 1.001))
    shared = [
        np.isin(clusters.ra, mocks.draw_clusters(*which).ra).mean()
        for which in ((plan, 1), (nudged, 1), (plan, 2))
    ]
    assert shared[0] == 1
    assert 0.99 < shared[1] < 1
    assert shared[2] == 0


def test_photo_z_errors_describe_the_true_redshift_given_the_observed_one(clusters):
    deviate = (clusters.columns["z_spec"] - clusters.z) / clusters.z_err
    assert (deviate.mean(), deviate.std()) == pytest.approx((0, 1), abs=0.035)


def test_peculiar_velocities_are_a_few_hundred_km_per_second(clusters):
    z_true = clusters.columns["z_true"]
    assert 250 < 3e5 * np.std((clusters.columns["z_spec"] - z_true) / (1 + z_true)) < 450


def test_bias_follows_the_model_and_rises_with_delta(plan, clusters):
    model = population.model_bias(plan.settings, plan.universe)
    ratio = clusters.columns["bias"] / model(clusters.richness, clusters.columns["z_true"])
    slope, intercept = np.polyfit(clusters.delta, ratio, 1)
    assert slope == pytest.approx(2.45 / (1 - 2.45 * 0.032), rel=0.015)
    assert intercept == pytest.approx(1, abs=0.002)


@given(st.lists(st.floats(0, 3), min_size=1, max_size=20))
def test_capping_biases_keeps_their_sum(values):
    bias = np.array(values + [0.0] * 40)
    shared = share_excess(bias, np.arange(len(bias)), 1.0)
    assert shared.sum() == pytest.approx(bias.sum())
    assert np.all((shared < 1 + 1e-9) & (shared > np.minimum(bias, 1) - 1e-9))


def test_a_gradient_tilts_the_density(plan):
    tilted = mocks.draw_clusters(replace(plan, sky=replace(plan.sky, gradient=-0.6)), 1)
    anywhere = plan.sky.condition.at(*plan.sky.footprint.draw(50_000, np.random.default_rng(1)))
    found = plan.sky.condition.at(tilted.ra, tilted.dec).mean()
    assert (found - anywhere.mean()) / anywhere.var() == pytest.approx(-0.6, abs=0.12)


def test_a_masks_coverage_and_depth_are_obeyed(dense_settings, tmp_path):
    pixels = np.arange(12 * 32**2)
    ra, dec = healpy.pix2ang(32, pixels, lonlat=True)
    mask = {"FRACGOOD": np.where(dec > 0, 1, 0.3), "ZMAX": np.where(ra < 180, 0.25, 0.4)}
    meta = {"NSIDE": 32, "ORDERING": "RING"}
    Table({"HPIX": pixels} | mask, meta=meta).write(tmp_path / "mask.fits")
    settings = dense_settings(f"footprint.file={tmp_path / 'mask.fits'}", "mock.cell=12")
    found = mocks.draw_clusters(mocks.plan_mock(settings), 1)
    pixel = healpy.ang2pix(32, *np.degrees([found.ra, found.dec]), lonlat=True)
    assert np.all(found.z < mask["ZMAX"][pixel])
    assert found.z.max() > 0.32
    assert np.mean(dec[pixel] > 0) == pytest.approx(1 / 1.3, abs=0.06)


def test_the_forward_model_gives_the_theorys_counts_and_biases(catalog_config, data):
    overrides = (
        *("region.ra=0 30", "region.dec=0 30", "mock.cell=12", "projection.f=0"),
        *("richness.model=forward", "richness.range=15 1000", "richness_mass.mass_slope=0.8"),
        *("photoz.unbiased_at=true_z", "photoz.sigma_z=0.008", "photoz.richness_slope=0"),
    )
    plan = mocks.plan_mock(mocks.read_mock_settings(catalog_config, overrides))
    number, bias = mocks.expected_samples(plan, data.samples)
    rule = redshift_rule([0.18, 0.26, 0.33], 0.01)
    table = halo_table(plan.universe, rule.z, mass_nodes())
    richness = log_richness(table, 4.26, 0.8, 0.207, 0.15)
    halos = plan.sky.area * halo_counts(table, tinker08_multiplicity)
    theory = bin_halos(table, rule, richness, np.log([15, 30, 1000]), halos)
    assert number == pytest.approx(theory.counts.ravel(), rel=0.01)
    assert bias == pytest.approx(theory.bias.ravel(), rel=0.005)
    assert plan.truth["richness_mass--mass_slope"] == 0.8
    assert "mass_richness--ln_a" not in plan.truth


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["mass_richness.ln_a=37", "mass_richness.alpha=3"], "no mock can give"),
        (["mock.max_bias=2"], "below the bias of many"),
        (["richness.density=1e-2", "richness.range=2 300"], "the limit is"),
        (["richness.density=1e-10"], "holds no clusters"),
    ],
)
def test_impossible_mocks_are_refused(dense_settings, overrides, message):
    with pytest.raises(InputError, match=message):
        mocks.draw_clusters(mocks.plan_mock(dense_settings("mock.cell=20", *overrides)), 1)


def test_a_mock_takes_a_projected_occupation_and_a_tilted_mass_function(catalog_config, data):
    given = {"occupation.alpha": 0.7, "mass_function.slope": 0.2}
    overrides = (
        *("region.ra=0 30", "region.dec=0 30", "mock.cell=12", "projection.f=0"),
        *("richness.model=forward", "richness.range=15 1000"),
        *("mock.richness_model=occupation_sdss", *(f"{k}={v}" for k, v in given.items())),
    )
    plan = mocks.plan_mock(mocks.read_mock_settings(catalog_config, overrides))
    model = Model(data)
    model.use("richness_mass", ForwardOptions(0, richness_model="occupation_sdss"))
    density = model.clusters(Point(given, plan.universe)).density
    number, _ = mocks.expected_samples(plan, data.samples)
    assert number == pytest.approx(plan.sky.area * density, rel=0.02)
