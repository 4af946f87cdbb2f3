import numpy as np
import pytest
from astropy.io import fits
from scipy.spatial import KDTree

from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.correlation import correlation_table
from clustercal.cosmology.universe import Cosmology
from clustercal.halos.bias import (
    halo_pair_ratio,
    scale_dependence,
    tinker10_bias,
    unequal_mass_term,
)
from clustercal.halos.variance import COLLAPSE_THRESHOLD, mass_variance

# xi_hh / (b^2 xi_Halofit) from Dark Emulator 1.1.2, by (z, M200m in Msun/h). These are single
# masses, computed apart from the script that makes the fit, which uses wide bins.
R = np.array([7.0, 10.0, 15.0, 20.0, 30.0, 50.0])
EMULATED = {
    (0.22, 5e13): [1.033, 0.984, 0.958, 0.959, 0.973, 1.021],
    (0.22, 2e14): [1.003, 0.923, 0.869, 0.867, 0.904, 0.993],
    (0.3, 5e14): [1.111, 0.992, 0.898, 0.866, 0.839, 1.013],
    (0.5, 1e14): [1.023, 0.946, 0.895, 0.886, 0.919, 0.989],
}
# Their Halofit is of CDM and baryons, but the emulator's bias is relative to all matter.
CDM_OVER_ALL_MATTER = 1.008
PLANCK = Cosmology()


@pytest.mark.parametrize(("z", "mass"), EMULATED)
def test_the_fit_follows_the_emulator(z, mass):
    sigma = mass_variance(stored_universe(PLANCK, 0.6)).sigma(np.log(mass / PLANCK.h0), z)
    nu = COLLAPSE_THRESHOLD / sigma
    emulated = CDM_OVER_ALL_MATTER * np.array(EMULATED[z, mass])
    np.testing.assert_allclose(halo_pair_ratio(R, z, nu, nu), emulated, rtol=0.03)


def test_bias_is_exactly_linear_at_the_acoustic_peak_and_constant_at_small_separations():
    z = np.array([[0.0], [0.7], [3.0]])
    far = np.array([70.0, 105.0, 1e4])
    assert np.all(np.moveaxis(scale_dependence(far, z), 0, -1) == [1, 0, 0])
    assert not unequal_mass_term(far, z).any()
    np.testing.assert_allclose(scale_dependence(69.0, z), scale_dependence(70.0, z), atol=1e-3)
    np.testing.assert_array_equal(scale_dependence(0.0, z), scale_dependence(3.0, z))


def test_the_terms_add_up_to_the_ratio():
    c_0, c_1, c_2 = scale_dependence(R, 0.4)
    ratio = c_0 + 0.2 * c_1 + 0.04 * c_2 + unequal_mass_term(R, 0.4)
    np.testing.assert_allclose(halo_pair_ratio(R, 0.4, 2.0, 3.0), ratio)


@pytest.mark.validation
def test_the_fit_mends_linear_bias_in_a_simulation_that_it_never_saw(public_data):
    cosmology, z, side = Cosmology(sigma_8=0.816, mnu=0), np.array(0.25), 1000.0
    universe = stored_universe(cosmology, 0.6)
    halos = fits.getdata(public_data / "nbody" / "box_halos.fits")
    halos = halos[halos["M200M"] * cosmology.h0 > 5e13]
    tree = KDTree(np.array([halos[axis] for axis in "XYZ"], float).T % side, boxsize=side)
    edges = np.array([7.0, 10.0, 15.0, 20.0, 30.0])
    random_pairs = tree.n**2 * np.diff(4 * np.pi / 3 * edges**3) / side**3
    measured = np.diff(tree.count_neighbors(tree, edges)) / random_pairs - 1

    sigma = mass_variance(universe).sigma(np.log(halos["M200M"].astype(float)), z)
    sigma = np.quantile(sigma, (np.arange(200) + 0.5) / 200)
    nu, bias = COLLAPSE_THRESHOLD / sigma, tinker10_bias(sigma)
    r = np.linspace(edges[:-1], edges[1:], 21)[1::2]
    table = correlation_table(universe, 0.2, 0.3)
    linear = table.at(table.multipoles[0], z, r / cosmology.h0) * bias.mean() ** 2
    ratio = halo_pair_ratio(r[..., None, None], z, nu[:, None], nu) @ bias @ bias / bias.sum() ** 2
    fitted_error, linear_error = (
        measured / np.average(xi, 0, r**2) - 1 for xi in (linear * ratio, linear)
    )
    assert np.abs(fitted_error).max() < 0.05
    assert abs(fitted_error.mean()) < abs(linear_error.mean()) / 3
