from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from clustercal.arrays import ARCMIN
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.universe import Cosmology
from clustercal.data import Patches
from clustercal.statistics.counts.prediction import (
    SurveyVariance,
    counts_covariance,
    footprint_power,
)
from clustercal.statistics.projection import cluster_wtheta, matter_templates, plan_projection
from tests.builders import empty_rows, volume_sample


def points_in_cap(area, count, seed):
    random = np.random.default_rng(seed)
    dec = np.arcsin(1 - random.random(count) * area / (2 * np.pi))
    return random.uniform(0, 2 * np.pi, count), dec


def test_the_whole_sky_has_only_a_monopole():
    assert_allclose(footprint_power(4 * np.pi, None, 6), np.eye(7)[0], atol=1e-12)


def test_patches_that_tile_a_cap_have_its_power():
    index = np.arange(600) + 0.5
    patches = Patches(index * 2.39996, np.arcsin(1 - index / 600 / np.pi), 0.06)
    assert_allclose(footprint_power(2.0, patches, 40), footprint_power(2.0, None, 40), atol=2e-3)


def test_two_opposite_fields_have_no_odd_multipoles():
    apart = footprint_power(0.2, Patches(np.array([0.0, np.pi]), np.zeros(2), 0.3), 9)
    assert_allclose(apart, footprint_power(0.1, None, 9) * (np.arange(10) % 2 == 0), atol=1e-9)


@pytest.mark.parametrize(("first", "second"), [(0, 0), (0, 1)])
def test_the_variance_is_the_mean_of_w_over_all_pairs_in_the_footprint(first, second):
    universe = stored_universe(Cosmology(), 0.5, 10.0, False)
    universe = replace(universe, nonlinear=universe.linear)
    samples = [
        volume_sample(universe, 0.18, 0.26, 0.008),
        volume_sample(universe, 0.26, 0.33, 0.013, slice_index=1),
    ]
    area, bias = 1.0, np.array([2.0, 3.0])
    plan = SurveyVariance(samples, area, None)
    found = counts_covariance(plan.of_slices(universe), plan.slice_of, bias)

    (ra_a, dec_a), (ra_b, dec_b) = (points_in_cap(area, 1_000_000, seed) for seed in (1, 2))
    cosine = np.sin(dec_a) * np.sin(dec_b) + np.cos(dec_a) * np.cos(dec_b) * np.cos(ra_a - ra_b)
    edges = np.geomspace(16, 4000, 25)
    share = np.histogram(np.maximum(np.arccos(cosine) / ARCMIN, 16), edges)[0] / len(cosine)
    templates = matter_templates(
        plan_projection(samples, empty_rows(edges, first, second)), universe
    )
    w = cluster_wtheta(templates[0], bias[first], bias[second])
    assert found[first, second] == pytest.approx(share @ w, abs=0.015 * found[0, 0])
