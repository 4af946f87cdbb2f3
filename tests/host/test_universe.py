from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from clustercal import load_pipeline, read_chains, sample, write_chain
from clustercal.errors import InputError
from clustercal.host.chains import chain_posterior
from tests.pipelines import SDSS, SHORT, add_module, edit, run

pytestmark = pytest.mark.usefixtures("workspace")
FIRST = "{} matter_w mass_richness wtheta_like"
BLOCK = {"clustercal.power": "block"}

FROM_CAMB = """
from clustercal.cosmology.universe import Cosmology
from clustercal.cosmology.camb import stored_universe
total, cold = (stored_universe(Cosmology(), 1.0, total_matter=each) for each in (True, False))
h, keep = total.h0, total.z_power <= {z_max}
for name, values in dict(z=total.z, d_m=total.chi, h=total.hubble).items():
    block["distances", name] = values
block["cosmological_parameters", "omega_nu"] = cold.omega_m - cold.omega_traced
for section, power in dict(
    matter_power_lin=total.linear, matter_power_nl=total.nonlinear, cdm_baryon_power_lin=cold.linear
).items():
    p_k = power[keep].T * h**3
    block.put_grid(section, "k_h", total.k / h, "z", total.z_power[keep], "p_k", p_k)
"""
FROM_FILES = """
load = lambda *parts: np.loadtxt("/".join([{folder!r}, *parts]) + ".txt")
for name in ("z", "d_m", "h"):
    block["distances", name] = load("distances", name)
block["cosmological_parameters", "omega_nu"] = 0.00140707
for section in ("matter_power_lin", "matter_power_nl", "cdm_baryon_power_lin"):
    z, k_h, p_k = (load(section, name) for name in ("z", "k_h", "p_k"))
    block.put_grid(section, "z", z, "k_h", k_h, "p_k", p_k)
"""


def theory(options=None, values=None):
    posterior = load_pipeline(SDSS, options, values)
    return posterior.predict(posterior.start)


def test_an_upstream_module_gives_the_same_theory_as_camb():
    upstream = add_module("boltzmann", FROM_CAMB.format(z_max=1.1), modules=FIRST)
    assert_allclose(theory(upstream | BLOCK), theory(), 5e-4)
    with pytest.raises(InputError, match="power = block"):
        theory(upstream)


def test_an_upstream_table_that_ends_too_soon_is_refused():
    upstream = add_module("shallow", FROM_CAMB.format(z_max=0.3), modules=FIRST)
    with pytest.raises(InputError, match="Widen the redshift range"):
        theory(upstream | BLOCK)


def test_the_standard_librarys_own_output_gives_the_same_theory_as_camb(public_data):
    folder = public_data.parent / "reference/standard_library_block"
    if not folder.is_dir():
        pytest.skip("no saved datablock of the CosmoSIS standard library")
    upstream = add_module("saved", FROM_FILES.format(folder=str(folder)), modules=FIRST)
    its = {"omega_m": 0.309, "h0": 0.677, "a_s": 2.14e-9}
    values = {f"cosmological_parameters.{name}": value for name, value in its.items()}
    assert_allclose(theory(upstream | BLOCK, values), theory(None, values), 1e-3)


def cosmology(**values):
    return {f"cosmological_parameters.{name}": value for name, value in values.items()}


@pytest.mark.parametrize(
    "line",
    [
        "S_8=0.7",
        "log1e10As=2.9",
        "A_s_1e9=2.0",
        "ombh2=0.024",
        "omch2=0.11",
        "ommh2=0.15",
        "hubble=70",
        "omega_c=0.25",
        "omega_nu=0.01",
        "omnuh2=0.002",
        "omega_lambda=0.7",
        "omega_k=0.01",
        "nrun=0.01",
        "w0=-0.9",
        "num_nu_massive=3",
        "yhe=0.3",
        "tcmb=2.8",
        "cosmomc_theta=1.04",
        "sigma8_input=0.7",
    ],
)
def test_a_stated_parameter_that_would_be_ignored_is_refused(line):
    name, value = line.split("=")
    idle = add_module("idle", "pass", modules=FIRST)
    body = f"block['cosmological_parameters', {name!r}] = {value}"
    sets = add_module(f"sets_{name}", body, modules=FIRST)
    for options, values in ((idle, cosmology(**{name: value})), (sets, None)):
        with pytest.raises(InputError, match=name.lower()):
            theory(options, values)


def test_other_names_may_restate_the_cosmology_but_not_vary_unused():
    same = cosmology(hubble=67.74, ombh2=0.0223, omch2=0.1188, nrun=0, num_massive_neutrinos=1)
    assert_allclose(theory(None, same), theory(), 1e-12)
    with pytest.raises(InputError, match="varies hubble"):
        theory(add_module("idle", "pass", modules=FIRST), cosmology(hubble="60 67.74 80"))


def test_settings_of_another_nonlinear_model_are_refused():
    idle = add_module("idle", "pass", modules=FIRST)
    with pytest.raises(InputError, match="halo_model_parameters"):
        theory(idle, {"halo_model_parameters.logT_AGN": 7.8})
    with pytest.raises(InputError, match=r"Nothing reads the section \[camb\]"):
        theory(idle | {"camb.halofit_version": "mead2020"})


def test_a_module_that_changes_the_cosmology_after_ours_have_used_it_is_refused():
    body = "block['cosmological_parameters', 'omega_m'] = 0.25"
    with pytest.raises(InputError, match="late changes omega_m"):
        theory(add_module("late", body, modules="matter_w {} mass_richness wtheta_like"))


def test_s_8_that_an_earlier_module_converts_is_used():
    body = "c = 'cosmological_parameters'\n"
    body += "block[c, 'sigma_8'] = block[c, 's_8'] * (block[c, 'omega_m'] / 0.3) ** -0.5"
    converts, s_8 = add_module("converts", body, modules=FIRST), 0.7 * (0.3089 / 0.3) ** 0.5
    usual = theory()
    assert abs(np.mean(theory(converts, cosmology(s_8=(0.6, s_8, 1))) / usual) - 1) > 0.02
    edit("values/planck2015.ini", "tau =", "s_8 = 0.7\ntau =")
    with pytest.raises(InputError, match="both a_s and s_8"):
        theory(converts)
    sets = add_module(
        "sets_sigma_8", "block['cosmological_parameters', 'sigma_8'] = 0.7", modules=FIRST
    )
    edit("values/planck2015.ini", "s_8 = 0.7", "")
    with pytest.raises(InputError, match="both a_s and sigma_8"):
        theory(sets)


SPOIL = "block[{0!r}, {1!r}] = block[{0!r}, {1!r}] * {2}"
THIN = """
for section in ("matter_power_lin", "matter_power_nl", "cdm_baryon_power_lin"):
    z, k_h, p_k = block.get_grid(section, "z", "k_h", "p_k")
    block.replace_grid(section, "z", z[::{0}], "k_h", k_h[::{1}], "p_k", p_k[::{0}, ::{1}])
"""


@pytest.mark.parametrize(
    ("name", "change", "values", "message"),
    [
        ("linear", SPOIL.format("matter_power_lin", "p_k", 1.03), {}, "matter_power_nl and"),
        ("cold", SPOIL.format("cdm_baryon_power_lin", "p_k", 0.98), {}, "cdm_baryon_power_lin and"),
        ("in_mpc_h", SPOIL.format("distances", "d_m", 0.68), {}, "distances/d_m"),
        ("sigma", "block['cosmological_parameters', 'sigma_8'] = 0.83", {}, "sigma_8 and that"),
        ("few_z", THIN.format(3, 1), {}, "Raise nz"),
        ("few_k", THIN.format(1, 5), {}, "Raise nk"),
        ("other_w", "", cosmology(w=-0.9), "distances/h"),
        ("other_omega", "", cosmology(omega_m=0.32), "distances/h"),
        ("running", "", cosmology(nrun=0.01), "nrun"),
        ("feedback", "", {"halo_model_parameters.logt_agn": 8}, "no module reads"),
    ],
)
def test_tables_that_are_coarse_or_disagree_are_refused(name, change, values, message):
    upstream = add_module(name, FROM_CAMB.format(z_max=1.1) + change, modules=FIRST)
    with pytest.raises(InputError, match=message):
        theory(upstream | BLOCK, values)


LAST = "matter_w mass_richness wtheta_like {}"
# Flat distances for w(z) = -1 + w1 ln(1 + z), by the trapezoid rule.
BACKGROUND = """
c, z = "cosmological_parameters", np.linspace(0, 2.5, 2001)
w1 = block["dark_energy", "w1"] if block.has_section("dark_energy") else 0
omega_m = {omega_m}
dark = (1 - omega_m) * np.exp(1.5 * w1 * np.log1p(z) ** 2)
h = block[c, "h0"] / 2997.92458 * np.sqrt(omega_m * (1 + z) ** 3 + dark)
block["distances", "z"], block["distances", "h"] = z, h
block["distances", "d_m"] = np.r_[0, np.cumsum(np.diff(z) * (1 / h[1:] + 1 / h[:-1]) / 2)]
"""
OWN_DISTANCES = BACKGROUND.format(omega_m="block[c, 'omega_m']")
FEEDBACK = """
z, k_h, p_k = block.get_grid("matter_power_nl", "z", "k_h", "p_k")
p_k = p_k / (1 + block["baryons", "heat"] * k_h / (1 + k_h))
block.replace_grid("matter_power_nl", "z", z, "k_h", k_h, "p_k", p_k)
"""
HEAT, OMEGA_M = {"baryons.heat": (-0.2, 0, 0.2)}, cosmology(omega_m=(0.25, 0.3089, 0.35))


@pytest.mark.parametrize(
    ("name", "body", "values", "message"),
    [
        ("fixed_w1", OWN_DISTANCES, {"dark_energy.w1": 0.2}, "distances/h, from the module"),
        ("free_w1", OWN_DISTANCES, {"dark_energy.w1": (-1, 0, 1)}, "distances/h, from the module"),
        ("stuck", BACKGROUND.format(omega_m=0.3089), OMEGA_M, "distances/h, from the module"),
        ("w_of_z", "block['de_equation_of_state', 'w'] = -np.ones(3)", {}, "would ignore"),
        ("adds_wa", "block['cosmological_parameters', 'wa'] = 0.3", {}, "changes wa from 0"),
        ("hidden", "block['cosmological_parameters', 'w1']", cosmology(w1=(-1, 0, 1)), "w1 is"),
        ("bias_table", "block['halo_bias', 'b'] = np.ones(3)", {}, "would use its own"),
    ],
    ids=lambda each: str(each)[:10].strip(),
)
def test_a_later_module_with_other_physics_is_refused(name, body, values, message):
    with pytest.raises(InputError, match=message):
        theory(add_module(name, body, modules=LAST), values)


def test_a_later_module_with_the_same_cosmology_is_welcome():
    body = OWN_DISTANCES + "block['likelihoods', 'bao_like'] = -block[c, 'h0rd']"
    values = OMEGA_M | cosmology(h0rd=(90, 100, 110))
    assert_allclose(theory(add_module("bao", body, modules=LAST), values), theory(), 1e-10)


def test_feedback_is_used_by_clustering_and_refused_where_it_would_not_be():
    tables = FROM_CAMB.format(z_max=1.1)
    first = add_module("heated", tables + FEEDBACK, modules=FIRST) | BLOCK
    posterior = load_pipeline(SDSS, first, HEAT)
    cold, hot = posterior.predict(posterior.point({"baryons.heat": [0, 0.2]}))
    assert 0.9 < np.mean(hot / cold) < 0.995
    late = add_module("unheated", tables) | add_module(
        "heats", FEEDBACK, modules="unheated " + LAST
    )
    with pytest.raises(InputError, match="heat is varied for other modules"):
        theory(late | BLOCK, HEAT)
    counts = first | {"pipeline.modules": "heated richness_mass counts_like cells_like"}
    with pytest.raises(InputError, match="not the halos"):
        load_pipeline("pipelines/counts_in_cells.ini", counts, HEAT)


def test_a_mass_function_that_would_be_ignored_or_is_of_other_masses_is_refused():
    body, modules = "block['mass_function', 'dndlnmh'] = np.ones(3)", "{} richness_mass counts_like"
    for options, message in (
        (add_module("tinker", body, modules=modules), "mass_function/dndlnmh"),
        ({"richness_mass.mass_function": "jenkins01"}, "friends-of-friends"),
    ):
        with pytest.raises(InputError, match=message):
            load_pipeline("pipelines/counts_in_cells.ini", options)


def test_an_amplitude_given_with_v_replaces_the_files_in_the_run_and_its_chain():
    changed = cosmology(sigma_8=0.7)
    assert run(SHORT, changed) == 0
    [chain] = read_chains(["output/sdss_dr8_emcee.txt"])
    short = sample(load_pipeline(SDSS, None, changed), max_steps=2, progress=False)
    [saved] = read_chains([write_chain("saved.txt", short)])
    edit("values/planck2015.ini", "a_s = 2.141e-9", "sigma_8 = 0.7")
    in_file = load_pipeline(SDSS)
    for each in (chain, saved):
        for posterior in (in_file, chain_posterior(each.file)):
            assert_allclose(posterior.log_posterior(each.samples), each.log_posterior, 1e-8)


def test_a_s_replaces_a_sigma_8_that_has_a_prior_and_s_8_follows():
    edit("values/planck2015.ini", "a_s = 2.141e-9", "sigma_8 = 0.6 0.7 0.8")
    with Path("priors/counts_in_cells.ini").open("a") as file:
        file.write("[cosmological_parameters]\nsigma_8 = gaussian 0.7 0.1\n")
    posterior = load_pipeline("pipelines/counts_in_cells.ini", None, cosmology(a_s=2.141e-9))
    # Planck Collaboration (2016), Table 4, gives sigma_8 = 0.8159 for this cosmology.
    s_8 = posterior.at_start("cosmological_parameters", "s_8")
    assert s_8 == pytest.approx(0.8159 * (0.3089 / 0.3) ** 0.5, abs=2e-3)
    assert "sigma_8" not in "".join(posterior.origin.inis[x] for x in ("values", "priors"))
