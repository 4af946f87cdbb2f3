"""The model of xi(R, pi) and of the boost in w(theta), against sums that share no code with it."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import j1

from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.universe import Cosmology
from clustercal.data import DataSet, Window
from clustercal.data.samples import fiducial_distance, fiducial_slope
from clustercal.halos.bias import halo_pair_ratio, peak_height_of
from clustercal.model import Model
from clustercal.parts import Point
from clustercal.selection.population import Clusters
from clustercal.statistics.projection import Physics, matter_templates, plan_projection
from clustercal.statistics.xi_rp_pi import LineOfSight, RedshiftErrors, SeparationRows
from clustercal.statistics.xi_rp_pi.prediction import LineOfSightPhysics
from tests.builders import empty_rows, volume_sample

H, BIAS, SIGMA_Z = 0.6774, 3.2, 0.008
R_EDGES, PI_EDGES = np.array([9.0, 15.0, 45.0]), np.array([0.0, 45.0, 90.0, 200.0, 400.0])


def universe(**changes):
    return stored_universe(Cosmology(**changes), 0.5)


def separations(sample, errors):
    r, pi = np.divmod(np.arange(8), 4)
    zero, blank = np.zeros(8, int), np.zeros(8)
    edges = R_EDGES[r], R_EDGES[r + 1], PI_EDGES[pi], PI_EDGES[pi + 1]
    rows = SeparationRows(zero, zero, *edges, blank, blank, blank, blank)
    return DataSet((sample,), line_of_sight=LineOfSight(rows, errors, blank))


def predict(errors, values, cosmology=None, physics=(True, False), ranges=None):
    data = separations(volume_sample(universe(), 0.1, 0.4, SIGMA_Z), errors)
    probe = Model(data, None, ranges).use("line_of_sight", LineOfSightPhysics(*physics))
    return probe.predict(Point(values, cosmology or universe()), Clusters(np.array([BIAS])))


def in_three_dimensions(true, damping, boost, depth, pull=0.0, tidal=0.0, velocity=300.0, lost=0.0):
    """Integrate P(k) (b + f mu^2 + tidal (mu^2 - 1/3) + boost b K)^2 over both components of k."""
    z = np.array([0.25])
    across = true.distance(z) / fiducial_distance(z)
    along = true.distance_slope(z) / fiducial_slope(z)
    k_perp, k_par = np.arange(0.001, 4, 0.002)[:, None], np.arange(0.0005, 0.6, 0.001)
    k, table = np.hypot(k_perp, k_par), np.geomspace(1e-4, 5, 1500)
    power = np.interp(k, table, true.power(table, z, nonlinear=True)[0]) * np.exp(-((k / 2.5) ** 4))
    lag = np.linspace(-1, 1, 401)
    kernel = np.cos(np.outer(k_par, lag) * depth / true.h0) @ (1 - lag**2) / np.sum(1 - lag**2)
    rms = depth / true.h0 / 5**0.5
    reach = 6 * rms * lag
    moved = np.sin(np.outer(k_par, reach)) @ (reach * np.exp(-((reach / rms) ** 2) / 2))
    pulled = pull * k_par * moved / np.sum(np.exp(-((reach / rms) ** 2) / 2))
    mu2 = (k_par / k) ** 2
    selection = boost * BIAS * kernel + pulled + tidal * (mu2 - 1 / 3) - lost
    power *= (BIAS + true.growth_rate(z) * mu2 + selection) ** 2
    volume_z = np.cbrt(np.linspace(0.1**3, 0.4**3, 50))  # where the pairs are
    power *= np.mean(damping(np.outer(fiducial_slope(volume_z), k_par * along)), axis=0)
    shifts = np.random.default_rng(0).laplace(0, 0.5**0.5, 20_000) * velocity / 299_792.458
    power *= np.cos(np.outer(k_par, shifts * (1 + z) * true.distance_slope(z))).mean(axis=1) ** 2
    radii = R_EDGES * across
    annuli = 2 * np.diff(radii * j1(k_perp * radii)) / (k_perp * np.diff(radii**2))
    # In a volume-limited sample, the pairs within R go as the integral of chi_1 chi_2.
    low, high = fiducial_distance(np.array([0.1, 0.4]))
    pi = np.arange(0.25, 400, 0.5)
    pairs = np.diff([x**3 / 3 + pi * x**2 / 2 for x in (low, high - pi)], axis=0)[0]
    pairs = pairs * (np.digitize(pi, PI_EDGES) == np.arange(1, 5)[:, None])
    cosines = np.cos(np.outer(k_par, pi * along)) @ (pairs / pairs.sum(1, keepdims=True)).T
    return ((k_perp * annuli).T @ power @ cosines).ravel() * 0.002 * 0.001 / (2 * np.pi**2)


def gaussian(scale):
    return lambda k: np.exp(-((k * SIGMA_Z * scale) ** 2) / 2)


def mixed(k):
    """Half have spectra, so that with patchiness 0.4, 35% of pairs have two and 35% none."""

    def one(k):
        return 0.9 * gaussian(1.1)(k) + 0.1 * gaussian(3)(k)

    return 0.35 + 0.3 * one(k) + 0.35 * one(k * 0.8**0.5) ** 2


CALIBRATED = RedshiftErrors(np.array([0.5]), 0.4, 100, 0.0, 1.1, 0.1, 0.1, 3.0, 0.2)


@pytest.mark.parametrize(
    ("errors", "damping", "boost", "depth", "changes"),
    [
        (RedshiftErrors(np.ones(1)), np.ones_like, 0.0, 180.0, {}),
        (RedshiftErrors(np.zeros(1)), lambda k: gaussian(1)(k) ** 2, 0.4, 120.0, {}),
        (CALIBRATED, mixed, 0.3, 250.0, {"omega_m": 0.2, "h0": 0.75}),
    ],
)
def test_xi_is_the_transform_of_the_clusters_spectrum(errors, damping, boost, depth, changes):
    values = {"selection_bias.boost": boost, "selection_bias.depth": depth}
    found = predict(errors, values, universe(**changes))
    expected = in_three_dimensions(universe(**changes), damping, boost, depth)
    assert_allclose(found, expected, rtol=0.005, atol=5e-4)


def test_pulled_photoz_converge_on_matter():
    values = {"selection_bias.boost": 0.3, "photoz.pull": 0.5}
    found = predict(RedshiftErrors(np.zeros(1)), values)
    expected = in_three_dimensions(universe(), lambda k: gaussian(1)(k) ** 2, 0.3, 180.0, 0.5)
    assert_allclose(found, expected, rtol=0.005, atol=5e-4)


def test_tides_moving_centres_and_unclustered_entries_are_those_of_the_spectrum():
    values = {"boost": 0.3, "tidal": -0.8, "centre_velocity": 900.0, "unclustered": 0.1}
    found = predict(
        RedshiftErrors(np.ones(1)), {f"selection_bias.{k}": x for k, x in values.items()}
    )
    expected = in_three_dimensions(universe(), np.ones_like, 0.3, 180.0, 0.0, -0.8, 900.0)
    assert_allclose(found, 0.9**2 * expected, rtol=0.005, atol=5e-4)


def test_wrong_centres_lower_the_bias_of_clusters_with_spectra_alone():
    values = {"selection_bias.boost": 0.3, "selection_bias.centre_bias": -0.5}
    lost = BIAS * (1 - np.exp(-0.5 * 0.3))
    expected = in_three_dimensions(universe(), np.ones_like, 0.3, 180.0, lost=lost)
    assert_allclose(predict(RedshiftErrors(np.ones(1)), values), expected, rtol=0.005, atol=5e-4)
    photometric = RedshiftErrors(np.zeros(1))
    unchanged = predict(photometric, {"selection_bias.boost": 0.3})
    assert_allclose(predict(photometric, values), unchanged)


def test_spectra_that_end_at_a_redshift_pair_with_each_other():
    def damping(k):
        """The first half of the volume has spectra, and the second none."""
        return np.where(np.arange(len(k))[:, None] < len(k) / 2, 1, gaussian(1)(k) ** 2)

    step = {"trend_z": np.array([0.318, 0.320]), "trend": np.array([1.0, 0.0])}
    core = [0, 1, 4, 5]  # Pairs that are further apart can straddle the step.
    expected = in_three_dimensions(universe(), damping, 0.0, 180.0)[core]
    found, even = (predict(RedshiftErrors(np.array([0.5]), **x), {})[core] for x in (step, {}))
    assert_allclose(found, expected, 0.005)
    assert not np.allclose(even, expected, 0.02)


def test_non_linear_infall_moves_pairs_inwards_and_makes_none():
    with_it, without = (
        predict(RedshiftErrors(np.ones(1)), {"halo_bias.infall": x}, physics=(True, True))[:4]
        for x in (0.4, 0.0)
    )
    assert with_it[0] > without[0]
    assert with_it[1] < without[1]
    assert abs((with_it - without) @ np.diff(PI_EDGES)) < 1e-2 * without @ np.diff(PI_EDGES)


def test_a_varied_photoz_scale_multiplies_the_errors():
    key = "photoz.scatter_scale"
    scales = np.array([[0.7], [1.6]])
    found = predict(RedshiftErrors(np.zeros(1)), {key: scales}, ranges={key: (0.4, 2.5)})
    for row, [scale] in zip(found, scales, strict=True):
        assert_allclose(row, predict(RedshiftErrors(np.zeros(1), scale=scale), {}), atol=2e-4)


def test_scale_dependent_bias_is_that_of_the_halos():
    found = predict(RedshiftErrors(np.ones(1)), {}, physics=(False, True))[4]
    linear = predict(RedshiftErrors(np.ones(1)), {}, physics=(False, False))[4]
    radius, pi = np.meshgrid(np.linspace(15, 45, 60), np.linspace(0, 45, 60))
    r, nu = np.hypot(radius, pi) * H, peak_height_of(BIAS)
    ratio = np.average(halo_pair_ratio(r, 0.25, nu, nu), weights=radius / r**2)
    assert ratio < 0.95
    assert found / linear == pytest.approx(ratio, abs=0.005)


def smoothed(sample, depth):
    """The sample's window, convolved with the finder's kernel."""
    window, lag = sample.window, np.linspace(-1, 1, 25)[1:-1, None]
    shift = lag * depth / H / fiducial_slope(window.z_low)
    weight = (window.weight * (1 - lag**2) / np.sum(1 - lag**2)).ravel()
    ends = ((end + shift).ravel() for end in (window.z_low, window.z_high))
    return replace(sample, window=Window(*ends, np.resize(window.sigma, len(weight)), weight))


@pytest.mark.parametrize("second", [0, 1])
def test_the_boost_of_wtheta_is_that_of_windows_smoothed_by_the_kernel(second):
    edges, boost = (0.18, 0.26, 0.33), 0.4
    samples = [volume_sample(universe(), *edges[i : i + 2], SIGMA_Z, i) for i in (0, 1)]
    rows = empty_rows([35, 60, 100], 0, second)

    def terms(a, b):
        pair = [a, replace(b, slice_index=1)]
        plan = plan_projection(pair, empty_rows([35, 60, 100], 0, 1), Physics())
        return matter_templates(plan, universe())[0]

    a, b = samples[0], samples[second]
    extra = boost * BIAS
    left, right = terms(smoothed(a, 180), b), terms(a, smoothed(b, 180))
    expected = extra * (BIAS * (left[0] + right[0]) + left[1] + right[2])
    expected += extra**2 * terms(smoothed(a, 180), smoothed(b, 180))[0]

    probe = Model(DataSet(tuple(samples), rows), None).part("wtheta")
    clusters = Clusters(np.full(2, BIAS))
    with_boost, without = (
        probe.predict(Point(values, universe()), clusters)
        for values in ({"selection_bias.boost": boost}, {})
    )
    # The flat sky errs by a few percent of this term, which is a small part of w's error.
    assert_allclose(with_boost - without, expected, rtol=0.05)


def test_a_tidal_term_in_wtheta_is_a_lower_bias_and_faster_growth():
    sample, rows = volume_sample(universe(), 0.18, 0.26, SIGMA_Z), empty_rows([35, 60, 100])
    dd, dv, vd, vv = matter_templates(plan_projection([sample], rows, Physics()), universe())[0]
    bias, rate = BIAS + 0.9 / 3, 1 - 0.9 / universe().growth_rate(np.array([sample.mean_z]))
    expected = bias**2 * dd + bias * rate * (dv + vd) + rate**2 * vv
    probe, clusters = Model(DataSet((sample,), rows), None).part("wtheta"), Clusters(np.r_[BIAS])
    found, without = (
        probe.predict(Point(values, universe()), clusters)
        for values in ({"selection_bias.tidal": -0.9}, {})
    )
    assert_allclose(found - without, expected - without, rtol=0.05)
