from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from clustercal.arrays import ARCMIN
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.correlation import correlation_table, kaiser_terms
from clustercal.cosmology.universe import Cosmology
from clustercal.errors import InputError
from clustercal.statistics.projection import (
    Physics,
    cluster_wtheta,
    matter_templates,
    plan_projection,
)
from tests.builders import empty_rows, volume_sample


@pytest.fixture(scope="module")
def universe():
    return stored_universe(Cosmology(), 1.0, total_matter=True)


def at_centre(universe, samples, theta, **physics):
    rows = empty_rows([theta / 1.1, theta * 1.1], second=len(samples) - 1)
    plan = plan_projection(samples, rows, Physics(bin_average=False, **physics))
    return matter_templates(plan, universe)[0]


def double_sum(universe, a, b, theta, cells=900):
    edges = [np.linspace(*each.window.support(), cells + 1) for each in (a, b)]
    z_a, z_b = ((each[1:] + each[:-1]) / 2 for each in edges)
    table = correlation_table(universe, 0.0, 1.0)
    terms = kaiser_terms(universe, table, z_a[:, np.newaxis], z_b, theta * ARCMIN)
    return np.diff(a.window.cumulative(edges[0])) @ terms @ np.diff(b.window.cumulative(edges[1]))


@pytest.mark.parametrize(
    ("first", "second", "theta"),
    [
        ((0.18, 0.26, 0.0), None, 45.0),
        ((0.18, 0.26, 0.008), (0.26, 0.33, 0.013), 40.0),
        ((0.18, 0.26, 0.0), (0.26, 0.33, 0.0), 80.0),
        ((0.0, 0.2, 0.01), None, 120.0),
        ((0.2, 0.8, 0.02), None, 250.0),
    ],
    ids=["sharp", "across slices", "across sharp slices", "from z = 0", "deep and wide"],
)
def test_projection_equals_a_plain_double_sum(universe, first, second, theta):
    samples = [volume_sample(universe, *first)]
    samples += [volume_sample(universe, *second, slice_index=1)] if second else []
    expected = double_sum(universe, samples[0], samples[-1], theta)
    w = cluster_wtheta(at_centre(universe, samples, theta), 2.0, 4.0)
    # The terms cancel at the widest angle, so the error is measured against their sizes.
    size = cluster_wtheta(np.abs(expected), 2.0, 4.0)
    assert abs(w - cluster_wtheta(expected, 2.0, 4.0)) < 3e-3 * size


def test_a_window_grid_that_starts_at_zero_changes_nothing(universe):
    sample = volume_sample(universe, 0.18, 0.26, 0.008)
    window = sample.window
    padded = replace(
        window,
        z_low=np.append(0.0, window.z_low),
        z_high=np.append(0.18, window.z_high),
        sigma=np.append(0.008, window.sigma),
        weight=np.append(0.0, window.weight),
    )
    for physics in ({}, {"limber": True}):
        plain, wide = (
            cluster_wtheta(at_centre(universe, [each], 60.0, **physics), 3.0, 3.0)
            for each in (sample, replace(sample, window=padded))
        )
        assert_allclose(wide, plain, 1e-3)


def test_limber_has_no_correlation_between_sharp_slices(universe):
    samples = [volume_sample(universe, 0.1, 0.2, 0.0), volume_sample(universe, 0.2, 0.3, 0.0, 1)]
    assert abs(at_centre(universe, samples, 60.0, limber=True, rsd=False)).max() < 1e-7


def test_clusters_beyond_the_tables_are_refused(universe):
    sample = volume_sample(universe, 0.8, 0.99, 0.02)
    with pytest.raises(InputError, match=r"1\.090.*tabulated from 0\.000 to 1\.000"):
        at_centre(universe, [sample], 30.0)


def test_angles_finer_than_the_spectrum_resolves_are_refused(universe):
    with pytest.raises(InputError, match="Raise theta_min"):
        at_centre(universe, [volume_sample(universe, 0.18, 0.26, 0.008)], 1.0)
