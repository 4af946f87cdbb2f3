"""Beside the standard library and Cobaya. Tests of either skip unless it is there."""

import os
from functools import cache
from importlib.metadata import version
from pathlib import Path

import camb
import numpy as np
import pytest
from numpy.testing import assert_allclose

from clustercal import best_fit, load_pipeline
from clustercal.cosmology.camb import usual_accuracy
from clustercal.errors import InputError
from clustercal.host.pipeline import set_up
from clustercal.inference.fitting import chi2_errors
from clustercal.workspace import init
from tests.pipelines import add_module
from tests.test_frozen_likelihoods import NORTH

pytestmark = pytest.mark.usefixtures("default_workspace")
COUNTS = "richness_mass counts_like lensing_like"
FAST_CAMB = {"fast_camb.file": "modules/fast_camb/clustercal_fast_camb.py"}
LIBRARY = "cosmosis-standard-library"
CAMB = {
    "consistency.file": f"{LIBRARY}/utility/consistency/consistency_interface.py",
    "camb.file": f"{LIBRARY}/boltzmann/camb/camb_interface.py",
    "camb.mode": "power",
    "camb.nonlinear": "pk",
    "camb.halofit_version": "takahashi",
    "camb.power_spectra": "delta_tot delta_nonu",
    "camb.kmax": 15.0,
    "camb.nz": 40,
}
FIXED = {"omega_m": 0.28, "h0": 0.7, "omega_b": 0.046, "n_s": 0.96, "a_s": 2.2e-9, "mnu": 0.3}


@pytest.fixture(autouse=True)
def camb_as_installed():
    """These tests run CAMB themselves, perhaps after one that ran CCL."""
    with usual_accuracy():
        yield


def counts(modules=COUNTS, options=(), **cosmology):
    """DES Y1's counts and masses, with three massive neutrinos."""
    values = FIXED | {"num_massive_neutrinos": 3, "omega_k": 0.0, "tau": 0.06} | cosmology
    values = {f"cosmological_parameters.{name}": x for name, x in values.items()}
    options = {"pipeline.modules": modules, "pipeline.priors": "", **dict(options)}
    return load_pipeline("pipelines/des_y1.ini", options, values)


@cache
def near_peak():
    """A point that fits well, and is on no prior's edge."""
    return 0.999 * best_fit(posterior := counts()).point + 0.001 * posterior.start


def by_camb(omega_m, z, k_max=10):
    settings = camb.set_params(
        H0=70, ombh2=0.046 * 0.49, mnu=0.3, num_massive_neutrinos=3, As=2.2e-9, ns=0.96, tau=0.06
    )
    settings.omch2 = (omega_m - 0.046) * 0.49 - settings.omnuh2
    settings.WantCls = False
    settings.set_matter_power(z[::-1], kmax=k_max, nonlinear=True, silent=True)
    settings.NonLinearModel.set_params(halofit_version="takahashi")
    return camb.get_results(settings)


def check_tables(block, omega_m, k_max=10):
    z = block["growth_parameters", "z"]
    exact, near = by_camb(omega_m, z, k_max), block["distances", "z"][1:]
    assert block["distances", "rs_zdrag"] == pytest.approx(
        exact.get_derived_params()["rdrag"], 5e-5
    )
    assert_allclose(block["distances", "d_l"][1:], exact.luminosity_distance(near), 5e-5)
    assert_allclose(block["distances", "h"][1:], exact.h_of_z(near), 5e-5)
    assert_allclose(block["distances", "rs_dv"][1:], exact.get_BAO(near, exact.Params)[:, 0], 1e-4)
    assert_allclose(block["growth_parameters", "sigma_8"], exact.get_sigma8()[::-1], 2e-3)
    assert_allclose(block["growth_parameters", "fsigma_8"], exact.get_fsigma8()[::-1], 5e-3)
    for section, variable in (
        ("matter_power_lin", "delta_tot"),
        ("cdm_baryon_power_lin", "delta_nonu"),
    ):
        _, k_h, power = block.get_grid(section, "z", "k_h", "p_k")
        spline = exact.get_matter_power_interpolator(False, variable, variable)
        known = (k_h > 1e-3) & (k_h < 10)
        assert_allclose(power[:, known], spline.P(z, k_h[known]), 5e-3)
    assert block["distances", "zdrag"] == pytest.approx(exact.get_derived_params()["zdrag"], 1e-3)
    # Cosmic shear reaches far beyond the wavenumbers that clusters need.
    _, k_h, power = block.get_grid("matter_power_nl", "z", "k_h", "p_k")
    known = (k_h > 1e-3) & (k_h < 1.4 * k_max)
    assert k_h[-1] == pytest.approx(500)
    assert_allclose(power[:, known], exact.get_matter_power_interpolator().P(z, k_h[known]), 0.01)


def test_fast_camb_writes_cambs_tables_with_three_massive_neutrinos():
    posterior = counts(f"fast_camb {COUNTS}", FAST_CAMB)
    check_tables(posterior.pipeline.run_parameters(posterior.start), 0.28)


@pytest.mark.validation
def test_so_does_its_surrogate():
    posterior = counts(f"fast_camb {COUNTS}", FAST_CAMB, omega_m=(0.2, 0.28, 0.4))
    point = posterior.point({"cosmological_parameters.omega_m": 0.337})
    check_tables(posterior.pipeline.run_parameters(point), 0.337, k_max=40)
    assert posterior.log_likelihood(point) == pytest.approx(
        counts(omega_m=0.337).log_likelihood(point[1:]), 1e-3
    )


@pytest.mark.validation
def test_a_module_that_needs_spectra_is_left_out_of_the_surrogates_trial_chain():
    shear = 'block["likelihoods", "shear_like"] = -block["matter_power_nl", "p_k"].mean() / 1e9'
    options = add_module("slow_shear", shear, modules=f"fast_camb {{}} {COUNTS}") | FAST_CAMB
    posterior = counts(options=options, a_s=(1.5e-9, 2.2e-9, 3e-9))
    posterior.focus()
    assert posterior.model.context.surrogates.focus.points
    assert posterior.pipeline.modules[1].data["calls"] < 10
    assert abs(chi2_errors(posterior, np.r_[near_peak(), 2.2e-9][np.newaxis])) < 0.05


def test_a_share_of_a_neutrino_is_refused():
    with pytest.raises(InputError, match="1, 2 or 3"):
        counts(num_massive_neutrinos=1.5)


@pytest.fixture
def survey(tmp_path, monkeypatch, default_workspace):
    """A working folder whose joint.ini fits counts and xi(R, pi)."""
    init(tmp_path / "survey", NORTH)
    monkeypatch.chdir(tmp_path / "survey")


def test_init_suits_the_pipelines_with_other_probes_without_the_library(survey):
    for name in ("joint_bao_sn", "joint_planck"):
        assert (
            " richness_mass counts_like clustering_like\n"
            in Path(f"pipelines/{name}.ini").read_text()
        )


def link_library():
    if not Path(folder := os.environ.get("CLUSTERCAL_TEST_LIBRARY", "none")).is_dir():
        pytest.skip("set CLUSTERCAL_TEST_LIBRARY to the CosmoSIS standard library")
    if not version("camb").startswith("1."):
        pytest.skip("the library's camb module needs CAMB 1.6")
    Path(LIBRARY).symlink_to(folder)


@pytest.mark.validation
@pytest.mark.parametrize(
    ("modules", "power"),
    [
        (f"consistency camb {COUNTS}", "block"),
        (f"consistency camb {COUNTS}", "camb"),
        (f"consistency camb {COUNTS}", "surrogate"),
        (f"consistency {COUNTS} camb", "camb"),
        (f"consistency {COUNTS} camb", "surrogate"),
    ],
)
def test_either_order_with_the_librarys_camb_gives_our_own_likelihood(modules, power, monkeypatch):
    link_library()
    varied = {"omega_m": (0.25, 0.28, 0.32)}
    posterior = counts(modules, CAMB | {"clustercal.power": power}, **varied)
    alone = counts(options={"clustercal.power": "camb"}, **varied)
    point = np.r_[0.28, near_peak()]
    posterior.focus()
    assert posterior.pipeline.run_count < 5
    assert posterior.log_likelihood(point) == pytest.approx(alone.log_likelihood(point), abs=0.05)
    # Counts integrate over the survey once for each cosmology.
    monkeypatch.setattr("clustercal.statistics.counts.prediction.SurveyVariance.of_slices", None)
    assert np.isfinite(posterior.log_likelihood(posterior.start))


@pytest.mark.validation
def test_consistency_may_not_turn_our_s_8_into_the_amplitude():
    link_library()
    with pytest.raises(InputError, match="Put it first"):
        counts(f"{COUNTS} consistency camb", CAMB)


@pytest.mark.validation
def test_bao_and_supernovae_get_the_likelihood_of_the_librarys_camb(survey):
    link_library()
    ours = load_pipeline("pipelines/joint_bao_sn.ini")
    options = CAMB | {"camb.mode": "background", "camb.nonlinear": "none", "camb.nz": 3000}
    options["pipeline.modules"] = "consistency camb desi pantheon"
    theirs = set_up(
        "pipelines/joint_bao_sn.ini",
        options | {"camb.mode": "thermal", "pipeline.extra_output": ""},
        {"cosmological_parameters.omega_k": 0.0, "cosmological_parameters.tau": 0.06},
    )
    for omega_m, h0 in ((0.3, 0.685), (0.285, 0.67)):
        point = ours.point(
            {"cosmological_parameters.omega_m": omega_m, "cosmological_parameters.h0": h0}
        )
        found, exact = (each.run_parameters(point) for each in (ours.pipeline, theirs))
        for name in ("desi_bao_theory", "pantheon_theory"):
            assert_allclose(found["data_vector", name], exact["data_vector", name], 5e-5)


@pytest.mark.validation
def test_the_pipeline_with_planck_starts_at_a_good_fit_of_it(survey):
    link_library()
    posterior = load_pipeline("pipelines/joint_planck.ini")
    rows = len(posterior.predict(posterior.start, "planck"))
    assert posterior.at_start("data_vector", "planck_chi2") < rows + 3 * np.sqrt(2 * rows)
    assert {"counts", "line_of_sight"} < set(posterior.likelihoods)


def test_cobaya_gets_our_likelihood_and_priors():
    get_model = pytest.importorskip("cobaya.model").get_model
    posterior = counts()
    ombh2, omnuh2 = 0.046 * 0.49, by_camb(0.28, np.zeros(1)).Params.omnuh2
    extra = {"halofit_version": "takahashi", "num_massive_neutrinos": 3}
    model = get_model(
        {
            "likelihood": {"clustercal.host.cobaya.Clusters": {"pipeline": "pipelines/des_y1.ini"}},
            "theory": {"camb": {"extra_args": extra}},
            "params": {"H0": 70, "ombh2": ombh2, "omch2": 0.28 * 0.49 - ombh2 - omnuh2}
            | {"As": 2.2e-9, "ns": 0.96, "mnu": 0.3, "tau": 0.06},
        }
    )
    point = near_peak()
    found = model.logposterior(
        {x.replace("--", "__"): y for x, y in zip(posterior.names, point, strict=True)}
    )
    assert found.loglike == pytest.approx(posterior.log_likelihood(point), abs=0.02)
    fixed = {f"cosmological_parameters.{name}": x for name, x in FIXED.items()}
    with_priors = load_pipeline("pipelines/des_y1.ini", values=fixed)
    assert found.logprior == pytest.approx(with_priors.log_parameter_priors(point))


BAO = """
z, d_m = block["distances", "z"], block["distances", "d_m"]
ratio = np.interp(0.5, z, d_m) / block["distances", "rs_zdrag"]
{}
block["likelihoods", "bao_like"] = -((ratio - 13.4) / 0.2) ** 2 / 2
"""
ABOVE = 'if block["cosmological_parameters", "a_s"] > 2.5e-9: '


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("steady", 'ratio += block["cosmological_parameters", "sigma_8"]'),
        ("rules_out", ABOVE + "return 1"),
        ("reads_more", ABOVE + 'ratio += block.get_double("distances", "rdrag", default=0.0)'),
        ("feeds_ours", 'block["occupation", "alpha"] += ratio / 1000'),
    ],
)
def test_beside_other_modules_a_batch_gives_what_cosmosis_does(name, line):
    options = add_module(name, BAO.format(line), modules=f"fast_camb {{}} {COUNTS}")
    options |= FAST_CAMB | {"fast_camb.spectra": False}
    posterior = counts(options=options, a_s=(1.5e-9, 2.2e-9, 3e-9))
    assert posterior.evaluator.can_batch(cosmologies=True) == (name != "feeds_ours")
    for a_s in ([1.8e-9, 2.1e-9], [2.1e-9, 2.8e-9]):
        points = posterior.point({"cosmological_parameters.a_s": a_s})
        one_by_one = [posterior.pipeline.likelihood(each)[0] for each in points]
        assert posterior.log_likelihood(points) == pytest.approx(one_by_one, rel=1e-8)
