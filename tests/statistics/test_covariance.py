from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import legendre_p_all

from clustercal.arrays import ARCMIN
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.universe import Cosmology
from clustercal.statistics.projection import matter_templates, plan_projection
from clustercal.statistics.wtheta.covariance import (
    Rings,
    Sampling,
    blank_rows,
    cap_area,
    cap_overlap,
    plan_covariance,
    project_rings,
    wtheta_covariance,
)
from tests.builders import volume_sample
from tests.statistics.pixel_survey import cap_pixels, compare


@pytest.fixture(scope="module")
def universe():
    return stored_universe(Cosmology(), 0.5)


@pytest.fixture(scope="module")
def samples(universe):
    return [
        volume_sample(universe, 0.18, 0.26, 0.008),
        volume_sample(universe, 0.26, 0.33, 0.012, slice_index=1),
    ]


@pytest.fixture(scope="module")
def rings(samples, universe):
    return project_rings(samples, universe)


@pytest.mark.parametrize(
    ("a", "b", "distance"),
    [(0.5, 0.8, 0.6), (0.3, 0.4, 1.0), (0.2, 1.5, 0.5), (2.0, 2.5, 2.8), (2.9, 0.4, 2.7)],
)
def test_caps_share_the_points_that_lie_in_both(a, b, distance):
    z = (np.arange(400_000) + 0.5) / 200_000 - 1
    x = np.sqrt(1 - z**2) * np.cos(np.arange(len(z)) * np.pi * (3 - 5**0.5))
    both = (z > np.cos(a)) & (z * np.cos(distance) + x * np.sin(distance) > np.cos(b))
    assert_allclose(cap_overlap(a, b, distance), 4 * np.pi * both.mean(), atol=1e-3)


def test_tiny_caps_overlap_as_flat_discs_do():
    assert_allclose(cap_overlap(1e-7, 1e-7, 1e-7), (2 * np.pi / 3 - 3**0.5 / 2) * 1e-14, 1e-9)


def mean_legendre(low, high, ell):
    """The mean of each Legendre polynomial over annuli, indexed [annulus, ell]."""

    def integral(theta):
        p = legendre_p_all(ell[-1] + 1, np.cos(theta))[0]
        return (p[ell + 1] - p[ell - 1]).T / (2 * ell + 1)

    return (integral(low) - integral(high)) / (np.cos(low) - np.cos(high))[:, None]


def test_the_whole_sky_gives_the_sum_over_multipoles():
    ell, edges = np.arange(1, 3000), np.append(0, np.geomspace(1e-3, np.pi, 300))
    mixing = np.random.default_rng(0).uniform(0.2, 1, (3, 3, 1)) * np.exp(
        -((ell / np.array([30, 60, 100])[:, None]) ** 2)
    )
    spectra = 4e-4 * np.einsum("akl,bkl->abl", mixing, mixing)
    modes = (2 * ell + 1) / (4 * np.pi)
    terms = np.zeros((4, 3, 3, 300))
    terms[0] = spectra * modes @ mean_legendre(edges[:-1], edges[1:], ell).T
    rings = Rings(edges, terms, np.array([0, 0, 1]), np.zeros(3))

    rows = blank_rows([(0, 0), (0, 1), (1, 1), (2, 2), (0, 2), (2, 1)], np.geomspace(0.02, 0.3, 4))
    stretch = np.where(rows.first == 2, 1.3, 1)
    rows = replace(rows, theta_min=rows.theta_min * stretch, theta_max=rows.theta_max * stretch)
    noise, one = np.diag([2e-4, 1e-3, 5e-4]) + 5e-5, np.ones(len(rows.w))
    plan = plan_covariance(rings, rows, Sampling(noise, 4 * np.pi * one, one))
    found = wtheta_covariance(plan, np.ones(3))

    a, b = rows.first, rows.second

    def paired(x):
        return x[a][:, a] * x[b][:, b] + x[a][:, b] * x[b][:, a]

    p = mean_legendre(rows.theta_min, rows.theta_max, ell)
    power = paired(spectra + noise[..., None]) - paired(noise)[..., None]
    clustering = np.einsum("il,jl,ijl,l->ij", p, p, power, modes) / (4 * np.pi)
    low, high = cap_area(rows.theta_min), cap_area(rows.theta_max)
    common = np.maximum(np.minimum.outer(high, high) - np.maximum.outer(low, low), 0)
    shot = paired(noise) * (common / np.outer(high - low, high - low) - 1 / (4 * np.pi))
    crowding = np.outer(*[1 + np.sum(spectra[a, b] * modes * p, axis=1)] * 2)
    expected = crowding * clustering + np.sqrt(crowding) * shot / (4 * np.pi)
    scale = np.sqrt(np.outer(*[np.diag(expected)] * 2))
    assert_allclose(found / scale, expected / scale, atol=3e-3)


def test_rings_hold_the_projection_of_each_pair_either_way_round(samples, universe, rings):
    rows = blank_rows([(0, 0), (0, 1), (1, 0), (1, 1)], np.geomspace(30, 200, 5) * ARCMIN)
    direct = matter_templates(plan_projection(samples, rows), universe)[0]
    assert_allclose(rings.row_terms(rows), direct, rtol=0.01, atol=1e-5)


def test_errors_match_the_scatter_of_log_normal_skies(rings):
    edges = np.radians([2.5, 3.7, 5.5, 8.0])
    analytic, drawn, _ = compare(rings, 3.7, 400, cap_pixels(1200, 64), 64, edges, 1500)
    assert_allclose(np.sqrt(np.diag(analytic) / np.diag(drawn)), 1, 0.15)
