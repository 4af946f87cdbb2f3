from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from astropy.table import Table

from clustercal import mocks
from clustercal.cosmology.correlation import correlation_table
from clustercal.errors import InputError
from clustercal.files import shipped_root
from clustercal.halos.mass_function import (
    halo_counts,
    halo_table,
    mass_nodes,
    tinker08_multiplicity,
)
from clustercal.mocks import population, write_mock
from clustercal.mocks.field import Box, Field
from clustercal.mocks.settings import Counting

# 900 square degrees, with forty times the density of SDSS.
DENSE = ("region.ra=345 15", "region.dec=-15 15", "mass_function.scaling=29")


def settings_with(*overrides):
    config = shipped_root() / "measurement" / "mock_selection_catalog.ini"
    return mocks.read_mock_settings(config, DENSE + overrides)


@pytest.fixture(scope="module")
def plan():
    return mocks.plan_mock(settings_with())


@pytest.fixture(scope="module")
def clusters(plan):
    return mocks.draw_clusters(plan, 1)


@pytest.mark.parametrize("kernel", ["parabola", "gaussian", "tophat"])
def test_every_kernel_has_the_rms_of_a_parabola_of_that_depth(kernel):
    finder = population.plan_finder(Counting(depth=140, kernel=kernel), h0=0.7, cell=6)
    assert finder.weights @ finder.steps**2 == pytest.approx(200**2 / 5, rel=0.01)


def test_only_peaks_on_the_line_of_sight_are_counted_and_nearer_ones_for_more():
    box = Box(np.eye(3), np.array([1000.0, -52.5, -52.5]), (200, 21, 21), 5.0)
    finder = population.plan_finder(Counting(depth=200), h0=1, cell=0.1)
    places = np.array([[100.5, 120.5, 145.5, 100.5], [10.5, 10.5, 10.5, 12.5], [10.5] * 4])
    field, peak = Field(box, 5.0, 0.01, np.empty(0)), np.array([[100], [10], [10]])
    share = 5 / (4 / 3 * 200) / 0.01
    found = population.count_peaks(finder, field, peak, places)
    assert found == pytest.approx(share * np.array([1, 0.75, 0, 0]), rel=0.025)


def test_drawn_clusters_have_the_counts_and_bias_of_the_mean_catalogue(plan, clusters):
    edges = [20, 28, 41, 300]
    bins = pairwise(edges)
    samples = [SimpleNamespace(richness_range=each, z_range=(0.18, 0.33)) for each in bins]
    number, bias = mocks.expected_samples(plan, samples)
    found, summed = (
        np.histogram(clusters.richness, edges, weights=each)[0]
        for each in (None, clusters.columns["bias"])
    )
    assert found / len(clusters) == pytest.approx(number / number.sum(), rel=0.04)
    assert summed / found == pytest.approx(bias, rel=0.02)
    assert 0.15 < np.mean(clusters.richness > clusters.columns["lambda_members"]) < 0.35


def test_the_truth_is_the_mean_mass_of_halos_drawn_one_by_one(plan):
    rng, ln_mass = np.random.default_rng(1), mass_nodes(1e13, 3e15, 0.002)
    table = halo_table(plan.universe, np.array([0.25]), ln_mass)
    ln_mass = np.repeat(ln_mass, 600)
    number = np.repeat(halo_counts(table, tinker08_multiplicity)[0], 600)
    mean = np.exp(4.0 + 0.8 * (ln_mass - np.log(5e14 / 0.6774)))
    own = mean * rng.lognormal(0, np.sqrt(0.1**2 + (mean - 1) / mean**2))
    seen = own + rng.poisson(0.85 * own) * (rng.random(len(own)) < 0.09)
    number *= np.abs(np.log(seen / 35)) < 0.1
    ln_mass -= plan.truth["mass_richness--alpha"] * np.log(seen / 35)
    ln_a = np.log(np.average(np.exp(ln_mass), weights=number))
    assert plan.truth["mass_richness--ln_a"] == pytest.approx(ln_a, abs=0.015)
    assert not any(key.startswith("richness_mass") for key in plan.truth)


def test_scale_dependent_bias_lowers_clustering_near_20_mpc_over_h_alone(plan):
    r, table = np.array([20, 75]) / 0.6774, correlation_table(plan.universe, 0.2, 0.3)
    ratio = plan.field.correlation(r) / table.at(table.multipoles[0], np.array(0.255), r)
    assert ratio == pytest.approx([0.89, 1], abs=0.025)


def test_spectra_are_partial_and_patchy_and_reach_the_file(plan, clusters, tmp_path):
    has = np.isfinite(clusters.z_spec)
    np.testing.assert_array_equal(clusters.z_spec[has], clusters.columns["z_spec"][has])
    assert has.mean() == pytest.approx(0.8, abs=0.05)
    sky = (clusters.ra + 1) % (2 * np.pi), clusters.dec
    everyone, with_one = (np.histogram2d(*sky, 16, weights=each)[0] for each in (None, 1.0 * has))
    assert np.min(with_one / everyone) < 0.2

    few = clusters.select(np.arange(100))
    write_mock(few, settings_with(f"output.folder={tmp_path}"), plan.sky)
    written = Table.read(tmp_path / "clusters.fits", mask_invalid=False)["Z_SPEC"]
    np.testing.assert_array_equal(written, few.z_spec)


def test_more_groups_than_the_peaks_can_hold_are_refused(plan):
    finder = population.plan_finder(Counting(fraction=0.2), 0.6774, 6)
    with pytest.raises(InputError, match="fraction must be below"):
        population.check_fraction(finder, plan.field)
