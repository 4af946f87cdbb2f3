from dataclasses import replace

import numpy as np
import pyccl
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad, simpson
from scipy.stats import norm

from clustercal.arrays import SQUARE_DEGREE
from clustercal.cosmology.universe import Universe
from clustercal.halos.bias import sheth01_bias, tinker10_bias
from clustercal.halos.mass_function import (
    MASS_FUNCTIONS,
    halo_counts,
    halo_table,
    mass_nodes,
    tinker10_shape,
)
from clustercal.halos.variance import COLLAPSE_THRESHOLD, log_collapse_mass, mass_variance
from clustercal.parameters import RICHNESS_MASS
from clustercal.selection.binning import redshift_rule
from clustercal.selection.richness import (
    ObservedMassModel,
    log_observed_mass,
    log_richness,
)
from tests.builders import bin_halos

H = 0.69
DES = [each.default for each in RICHNESS_MASS]
AREA = 4143 * SQUARE_DEGREE
EDGES = np.array([20, 30, 45, 60, 500])


@pytest.fixture(scope="module")
def ccl():
    return pyccl.Cosmology(
        Omega_c=0.252,
        Omega_b=0.048,
        h=H,
        n_s=0.96859,
        sigma8=0.84252,
        transfer_function="eisenstein_hu",
    )


@pytest.fixture(scope="module")
def universe(ccl):
    z, k = np.linspace(0, 1, 21), np.geomspace(1e-4, 50, 800)
    a = 1 / (1 + z)
    power = ccl.linear_matter_power(k, a)
    hubble = ccl.h_over_h0(a) * H / 2997.92458
    return Universe(H, 0.3, 0.3, z, ccl.comoving_radial_distance(a), hubble, z, k, power, power)


def predict(universe, rule, model=DES, edges=EDGES, mass_function="tinker08"):
    table = halo_table(universe, rule.z, mass_nodes())
    number = AREA * halo_counts(table, MASS_FUNCTIONS[mass_function])
    return bin_halos(table, rule, log_richness(table, *model), np.log(edges), number)


def brute_force(ccl, z_low, z_high, sigma_z):
    """Integrate CCL's mass function and bias on fine grids."""
    z, mass = np.linspace(z_low - 5 * sigma_z, z_high + 5 * sigma_z, 81), np.logspace(12, 16.3, 300)
    abundance, bias = pyccl.halos.MassFuncTinker08(), pyccl.halos.HaloBiasTinker10()
    sums = []
    for each in z:
        a = 1 / (1 + each)
        volume = ccl.comoving_radial_distance(a) ** 2 * 2997.92458 / H / ccl.h_over_h0(a)
        mean = 4.26 + 0.943 * np.log(mass * H / 5e14) + 0.207 * np.log((1 + each) / 1.45)
        scatter = np.sqrt(0.15**2 + np.maximum(np.expm1(mean), 0) / np.exp(2 * mean))
        chance = np.diff(norm.cdf(np.log(EDGES)[:, None], mean, scatter), axis=0)
        number = AREA * volume * abundance(ccl, mass, a) * chance
        if sigma_z:
            number *= np.diff(norm.cdf([z_low, z_high], each, sigma_z))
        moments = [number, number * mass, number * bias(ccl, mass, a)]
        sums.append(simpson(moments, x=np.log10(mass)))
    total, mass_sum, bias_sum = simpson(sums, x=z, axis=0)
    return total, mass_sum / total, bias_sum / total


@pytest.mark.parametrize("z", [0.0, 0.3, 1.0, 2.0])
def test_tinker10_leaves_matter_unbiased_at_every_redshift(ccl, z):
    def biased(ln_sigma):
        return MASS_FUNCTIONS["tinker10"](np.exp(ln_sigma), z) * tinker10_bias(np.exp(ln_sigma))

    assert quad(biased, -3, 80, points=[0, 5])[0] == pytest.approx(1, abs=1e-4)
    # CCL's amplitude is a quadratic fit to the same integral.
    fits = (pyccl.halos.MassFuncTinker10(norm_all_z=each) for each in (True, False))
    at_all_z, at_0 = (each(ccl, 1e14, 1 / (1 + z)) for each in fits)
    amplitude = MASS_FUNCTIONS["tinker10"](1.0, z) / tinker10_shape(COLLAPSE_THRESHOLD, z)
    assert amplitude == pytest.approx(0.368 * at_all_z / at_0, rel=0.005)


def tinker10_as_at_z_0(sigma, z):
    """CosmoLike, and CCL by default, keep the amplitude of z = 0."""
    return 0.368 * tinker10_shape(COLLAPSE_THRESHOLD / sigma, z)


def test_cosmolike_published_counts_and_biases(universe, monkeypatch):
    monkeypatch.setitem(MASS_FUNCTIONS, "tinker10", tinker10_as_at_z_0)
    binned = predict(universe, redshift_rule([0.2, 0.4]), mass_function="tinker10")
    assert_allclose(binned.counts[0], [4027, 1849, 612, 528], 0.03)
    middle = predict(universe, redshift_rule([0.299, 0.301]), mass_function="tinker10")
    assert_allclose(middle.bias[0], [2.857, 3.453, 4.119, 5.340], 0.01)


@pytest.mark.parametrize("sigma_z", [0.0, 0.03])
def test_counts_masses_and_biases_match_ccl(ccl, universe, sigma_z):
    binned = predict(universe, redshift_rule([0.2, 0.3, 0.45], sigma_z))
    for row, limits in enumerate([(0.2, 0.3), (0.3, 0.45)]):
        found = [binned.counts[row], binned.mass[row], binned.bias[row]]
        assert_allclose(found, brute_force(ccl, *limits, sigma_z), 2e-3)


def test_photoz_weights_hold_the_moments_of_a_smeared_slice():
    sigma = np.array([[0.0, 0.01, 0.02], [0.005, 0.03, 0.01]])
    rule = redshift_rule([0.2, 0.3, 0.5], sigma)
    sharp = np.diff(np.array([0.2, 0.3, 0.5]) ** 3)[:, None] / 3
    assert_allclose(rule.weight @ rule.z**2, sharp + sigma**2 * [[0.1], [0.2]], rtol=1e-5)


def test_columns_of_parameters_give_the_results_of_each_row(universe):
    rule = redshift_rule([0.1, 0.2, 0.3], 0.01)
    rows = np.array([[4.0, 0.9, 0.0, 0.2], [4.4, 1.1, -0.5, 0.1], [4.2, 0.8, 1.0, 0.4]])
    together = predict(universe, rule, rows.T[..., None])
    for index, row in enumerate(rows):
        alone = predict(universe, rule, row)
        assert_allclose(together.counts[index], alone.counts)
        assert_allclose(together.mass[index], alone.mass)


def test_an_open_top_bin_holds_all_the_bins_above_its_edge(universe):
    rule = redshift_rule([0.2, 0.4])
    whole = predict(universe, rule, edges=[20, np.inf]).counts.item()
    assert_allclose(predict(universe, rule, edges=[20, 30, 1e4]).counts.sum(), whole)


def test_a_bin_that_no_halo_reaches_stays_finite(universe):
    binned = predict(universe, redshift_rule([0.2, 0.4]), edges=[1e9, np.inf])
    assert binned.counts.item() < 1e-50
    assert np.isfinite([binned.mass, binned.bias]).all()


def test_observed_mass_evolves_as_powers_of_one_plus_z(universe):
    table = halo_table(universe, np.array([0.0, 1.0]), np.log([1e14, 2e14]))
    model = ObservedMassModel(np.log(3), 0.2, bias_evolution=-1.0, scatter_evolution=2.0)
    observable = log_observed_mass(table, model)
    assert_allclose(np.exp(observable.mean[:, 0]), [3e14 * H, 1.5e14 * H])
    assert_allclose(np.sqrt(observable.variance[:, 0]), [0.2, 0.8])
    still = log_observed_mass(table, replace(model, bias_evolution=0.0, scatter_evolution=0.0))
    assert_allclose(still.mean, observable.mean[:1])


def test_the_other_fits_match_ccl(ccl, universe):
    mass, a = np.logspace(12, 15, 7), 1 / 1.5
    table = halo_table(universe, np.array([0.5]), np.log(mass))
    for name, fit in (("Jenkins01", MASS_FUNCTIONS["jenkins01"]), ("Tinker10", tinker10_as_at_z_0)):
        per_dex = pyccl.halos.MassFunc.from_name(name)()(ccl, mass, a)
        found = halo_counts(table, fit)[0] / table.volume
        assert_allclose(found, 0.5 * per_dex, 3e-3)
    bias = pyccl.halos.HaloBiasSheth01()(ccl, mass, a)
    assert_allclose(sheth01_bias(table.sigma[0]), bias, 2e-3)


def test_sigma_of_the_collapse_mass_is_the_threshold(ccl, universe):
    ln_mass = mass_nodes(1e10)
    sigma = mass_variance(universe).sigma(ln_mass, 0.0)
    mass = np.exp(log_collapse_mass(ln_mass, sigma, ccl.growth_factor(0.5)))
    assert_allclose(ccl.sigmaM(mass, 0.5), 1.686, 1e-3)
