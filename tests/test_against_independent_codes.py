import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from clustercal.cosmology.camb import camb_universe
from clustercal.cosmology.universe import Cosmology
from clustercal.halos.bias import tinker10_bias
from clustercal.halos.mass_function import mass_function, tinker08_multiplicity
from clustercal.halos.variance import mass_variance, sigma_8
from clustercal.statistics.projection import (
    Physics,
    cluster_wtheta,
    matter_templates,
    plan_projection,
)
from tests.builders import empty_rows, volume_sample

REFERENCE = json.loads(Path(__file__).with_name("independent_codes.json").read_text())
TOLERANCE = REFERENCE["tolerances"]
[PLANCK] = REFERENCE["cosmologies"]
HALOS = PLANCK["halos"]
each_slice = pytest.mark.parametrize("case", PLANCK["slices"], ids=["near", "far"])


def universe(total_matter=True):
    return camb_universe(Cosmology(), 1.0, total_matter=total_matter)


def templates(tables, case, **physics):
    sample = volume_sample(tables, case["z_min"], case["z_max"], case["sigma_z"])
    plan = plan_projection([sample], empty_rows(case["theta_edges"]), Physics(**physics))
    return matter_templates(plan, tables)[0]


def test_background():
    table = PLANCK["background"]
    distance = universe().distance(table["z"])
    assert_allclose(distance, table["comoving_distance_Mpc"], TOLERANCE["comoving_distance"])
    hubble = 299792.458 / universe().distance_slope(table["z"])
    assert_allclose(hubble, table["H_km_s_Mpc"], TOLERANCE["H"])


def test_sigma_8():
    assert_allclose(sigma_8(universe()), PLANCK["sigma_8"], TOLERANCE["sigma_8"])


def test_sigma_8_sets_the_same_nonlinear_spectrum_as_the_matching_a_s():
    other = camb_universe(Cosmology(a_s=1e-9, sigma_8=PLANCK["sigma_8"]), 1.0, total_matter=True)
    assert_allclose(other.nonlinear, universe().nonlinear, 1e-3)


@pytest.mark.parametrize("matter", ["total_matter", "cdm_baryon"])
def test_variance_bias_and_mass_function(matter):
    tables = universe(matter == "total_matter")
    ln_mass, z = np.array(HALOS["ln_M_Msun"]), np.array(HALOS["z"])[:, np.newaxis]
    variance = mass_variance(tables)
    sigma = variance.sigma(ln_mass, z)
    assert_allclose(sigma, HALOS[matter]["sigma"], TOLERANCE["sigma_M"])
    assert_allclose(tinker10_bias(sigma), HALOS[matter]["bias"], TOLERANCE["bias"])
    multiplicity = tinker08_multiplicity(sigma, z)
    abundance = mass_function(
        multiplicity, ln_mass, variance.slope(ln_mass, z), tables.mean_density
    )
    allowed = np.where(
        ln_mass <= 35, TOLERANCE["dn_dlnM_lnM_up_to_35"], TOLERANCE["dn_dlnM_lnM_above_35"]
    )
    assert np.all(abs(abundance / HALOS[matter]["dn_dlnM_per_Mpc3"] - 1) < allowed)


@each_slice
def test_photoz_window(case):
    window = volume_sample(universe(), case["z_min"], case["z_max"], case["sigma_z"]).window
    z = np.array(case["window_z"])
    density = (window.cumulative(z + 1e-5) - window.cumulative(z - 1e-5)) / 2e-5
    allowed = TOLERANCE["photoz_window_fraction_of_peak"] * max(case["window"])
    assert_allclose(density, case["window"], atol=allowed)


@each_slice
@pytest.mark.parametrize(
    ("name", "photoz", "bin_average"),
    [("limber", False, True), ("limber_at_centres", False, False), ("limber_photoz", True, True)],
)
def test_limber(case, name, photoz, bin_average):
    w = templates(universe(), case, limber=True, rsd=False, photoz=photoz, bin_average=bin_average)
    assert_allclose(cluster_wtheta(w, 1.0, 1.0), case[name], TOLERANCE["limber_matter_w"])


@each_slice
@pytest.mark.parametrize("name", ["exact", "exact_cdm_baryon", "exact_linear"])
def test_exact_projection_with_photoz_and_velocities(case, name):
    tables = universe(name != "exact_cdm_baryon")
    if name == "exact_linear":
        tables = replace(tables, nonlinear=tables.linear)
    w = [cluster_wtheta(templates(tables, case), *pair) for pair in case["bias_pairs"]]
    assert_allclose(w, case[name], TOLERANCE["exact_rsd_w_bin_centre_up_to_100_arcmin"])


EXTENSIONS = json.loads(Path(__file__).with_name("ccl_extensions.json").read_text())
SLOW = [name for name in EXTENSIONS["cases"] if name != "both"]


@pytest.mark.parametrize(
    "name", ["both", *(pytest.param(name, marks=pytest.mark.validation) for name in SLOW)]
)
def test_evolving_dark_energy_and_other_neutrino_masses(name):
    """scripts/write_ccl_reference.py made the values."""
    case, z = EXTENSIONS["cases"][name], np.array(EXTENSIONS["z"])
    cosmology, k = Cosmology(**case["parameters"]), np.array(EXTENSIONS["k"])
    tables = camb_universe(cosmology, 1.0, total_matter=True)
    assert_allclose(tables.distance(z), case["distance"], TOLERANCE["comoving_distance"])
    assert_allclose(1 / tables.distance_slope(z), case["hubble"], TOLERANCE["H"])
    sigma = mass_variance(tables).sigma(np.log(EXTENSIONS["mass"]), z[:, np.newaxis])
    assert_allclose(sigma, case["sigma"], TOLERANCE["sigma_M"])
    assert_allclose(tables.power(k, z), case["linear"], 2e-3)
    # Halofit was fitted for constant w and no neutrino mass. Each code extends it in its own way.
    extended = cosmology.wa or cosmology.mnu
    assert_allclose(
        tables.power(k, z, nonlinear=True), case["nonlinear"], 0.02 if extended else 1e-3
    )
