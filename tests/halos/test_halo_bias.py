import numpy as np
import pyccl
import pytest
from numpy.testing import assert_allclose

from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.universe import Cosmology
from clustercal.halos.bias import (
    HALO_BIAS_MODELS,
    bias_from_masses,
    bias_from_peak_heights,
    castro24_virial_bias,
    log_virial_mass,
    peak_height,
)
from clustercal.halos.variance import LN_MASS_RANGE

MASS = np.geomspace(1e13, 1e15, 5)
# CosmologyCalculator.bias of the authors' CCToolkit, at these virial masses in our cosmology.
CCTOOLKIT = {
    0.0: [1.0105, 1.2972, 1.8189, 2.7912, 4.6805],
    0.4: [1.2910, 1.7384, 2.5328, 3.9931, 6.8218],
}


@pytest.fixture(scope="module")
def universe():
    return stored_universe(Cosmology(), 0.5, 10.0, False)


@pytest.mark.parametrize("z", CCTOOLKIT)
def test_castro24_matches_its_authors_code(universe, z):
    assert_allclose(castro24_virial_bias(universe, np.log(MASS), np.array(z)), CCTOOLKIT[z], 1e-3)


@pytest.mark.parametrize("z", [0.0, 0.4])
def test_virial_masses_match_ccl(universe, z):
    ccl = pyccl.Cosmology(
        Omega_c=universe.omega_traced - 0.0486, Omega_b=0.0486, h=0.6774, n_s=0.9667, sigma8=0.8
    )
    concentration = pyccl.halos.ConcentrationDuffy08(mass_def="200m")
    convert = pyccl.halos.mass_translator(
        mass_in="200m", mass_out="vir", concentration=concentration
    )
    found = np.exp(log_virial_mass(universe, np.log(MASS), np.array(z)))
    assert_allclose(found, convert(ccl, MASS, 1 / (1 + z)), 2e-3)


def test_castro24_takes_m200m(universe):
    ln_mass, z = np.log(MASS), np.array(0.25)
    virial = castro24_virial_bias(universe, log_virial_mass(universe, ln_mass, z), z)
    assert_allclose(HALO_BIAS_MODELS["castro24"](universe, ln_mass, z), virial)


@pytest.mark.parametrize("name", HALO_BIAS_MODELS)
def test_every_mass_of_a_wide_prior_has_a_bias(universe, name):
    bias = HALO_BIAS_MODELS[name](universe, np.linspace(*LN_MASS_RANGE), np.array([[0.0], [0.5]]))
    assert np.all((bias > 0.5) & np.isfinite(bias))


def test_a_few_rows_of_a_model_give_that_model(universe):
    sheth = HALO_BIAS_MODELS["sheth01"]
    rows, z = np.log(np.geomspace(1e13, 3e15, 12)), np.full(12, 0.1)
    bias = sheth(universe, rows, z)
    at = np.log(MASS[1:]), np.array([[0.1], [0.3]])
    for table in (
        bias_from_masses(rows, z, bias),
        bias_from_peak_heights(peak_height(universe, rows, z), bias),
    ):
        assert_allclose(table(universe, *at), sheth(universe, *at), 2e-3)


def test_a_table_is_interpolated_between_its_redshifts(universe):
    tinker = HALO_BIAS_MODELS["tinker10"]
    rows, z = np.tile(np.log(MASS), 2), np.repeat([0.1, 0.3], 5)
    table = bias_from_masses(rows, z, tinker(universe, rows, z) * (1 + z))
    at = np.log(2e14), np.array([0.0, 0.15, 0.4])
    assert_allclose(table(universe, *at) / tinker(universe, *at), [1.1, 1.15, 1.3])
