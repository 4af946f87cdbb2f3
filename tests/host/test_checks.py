import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
from cosmosis import Sampler

from clustercal import read_chains
from clustercal.errors import InputError
from clustercal.host.guards import OF_ALL_SAMPLERS, SAMPLER_OPTIONS
from clustercal.host.pipeline import load_pipeline
from clustercal.host.samplers import EmceeSampler
from tests.pipelines import SDSS, SHORT, add_module, command, edit, run

pytestmark = pytest.mark.usefixtures("workspace")


def refused(message, options=None, values=None):
    with pytest.raises(InputError, match=re.escape(message)):
        run(SHORT | (options or {}), values)


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("matter_w.limbr", "T", "Did you mean limber?"),
        ("matter_w.limber", "maybe", "write T or F"),
        ("matter_ww.limber", "T", "Did you mean [matter_w]?"),
        ("richness_mass.halo_bias", "sheth01", "runs matter_w, mass_richness, wtheta_like"),
        ("clustercal.datafile", "x.fits", "Did you mean data_file?"),
        ("clustercal.data_file", "absent.fits", "absent.fits"),
        ("clustercal.power", "cmab", "Did you mean camb?"),
        ("clustercal.power", "block", "no earlier module wrote the distances"),
        ("wtheta_like.correction", "hartlapp", "Did you mean hartlap?"),
        ("wtheta_like.theta_min", "200", "leave no data"),
        ("wtheta_like.theta_min", "1 2 3", "one for each of the 2 slices"),
        ("wtheta_like.cut_pairs", "1,4", "not a pair"),
        ("emcee.walker", "64", "Did you mean walkers?"),
        ("runtime.resum", "T", "Did you mean resume?"),
        ("pipeline.prior", "priors/table1.ini", "Did you mean priors?"),
        ("pipeline.modules", "matter_w wtheta_like", "No module has written cluster_bias/bias"),
        ("pipeline.extra_output", "data_vector/wtheta_chi", "mean data_vector/wtheta_chi2?"),
        ("pipeline.extra_output", "cluster_bias/bias", "Add #6"),
        ("output.file_name", "chain.txt", "Did you mean filename?"),
        ("projection.f", "0.2", "with -v, not -p"),
        ("mass_richness.free_below", "500", "Lower free_below"),
        ("mass_richness.free_below", "25", "[cluster_bias]\nb_z1_r1 = 0.2  3.0  10.0\nb_z2_r1"),
    ],
)
def test_a_bad_option_is_refused_before_any_output(workspace, option, value, message):
    refused(message, {option: value})
    assert not (workspace / "output").exists()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("mass_richness.lna", "30 33 35", "Did you mean [mass_richness] ln_a?"),
        ("cosmological_parameters.m_nu", "0.1", "Did you mean [cosmological_parameters] mnu?"),
        ("cluster_bias.b_z1_r1", "1 2 3", "no module reads. Was it written for other bins?"),
        ("cosmological_parameters.h0", "67.7", "h0 = 0.6774"),
        ("cosmological_parameters.omega_k", "0.01", "omega_k"),
        ("cosmological_parameters.h0", "0,68", "-v: [cosmological_parameters] h0 = 0,68 cannot"),
        ("mass_richness.alpha", "0 5 2", "minimum start maximum"),
        ("projection.q", "0.1 0.7 1.0", "the model takes 0.5 to 1"),
    ],
)
def test_a_bad_value_is_refused(name, value, message):
    refused(message, values={name: value})


def test_an_override_of_a_module_that_does_not_run_is_refused():
    cells, option = "pipelines/counts_in_cells.ini", {"matter_w.photoz": "F"}
    with pytest.raises(InputError, match=r"Nothing reads the section \[matter_w\]"):
        run(SHORT | option, pipeline=cells)
    with pytest.raises(InputError, match="runs richness_mass, counts_like, cells_like"):
        load_pipeline(cells, option)


def test_a_renamed_value_gets_the_near_miss_and_the_line_to_add():
    edit("values/sdss_dr8.ini", "alpha", "aplha")
    refused("It has [mass_richness] aplha: did you mean [mass_richness] alpha?")
    refused("[mass_richness]\nalpha = -0.5  1.2  4.0")


def test_a_misspelt_optional_parameter_is_refused():
    refused("Did you mean [photoz] scatter_scale?", values={"photoz.scater_scale": 1.1})


@pytest.mark.parametrize(
    ("old", "new"), [("b_scaling =", "bscaling ="), ("[halo_bias]", "[halobias]")]
)
def test_a_misspelt_prior_is_refused(old, new):
    edit("priors/table1.ini", old, new)
    refused("Did you mean [halo_bias] b_scaling?")


def test_a_prior_on_a_fixed_parameter_is_refused():
    prior = "[cosmological_parameters]\nomega_m = gaussian 0.3 0.01\n"
    edit("priors/table1.ini", "[halo_bias]", f"{prior}[halo_bias]")
    refused("has a prior on [cosmological_parameters] omega_m")


def test_shortcuts_that_would_freeze_a_parameter_are_refused():
    varied = {"cosmological_parameters.omega_m": "0.2 0.3089 0.4"}
    refused("would freeze omega_m", {"pipeline.shortcut": "mass_richness"}, varied)
    refused("would freeze", {"pipeline.shortcut": "wtheta_like"})
    refused("fast_slow", {"pipeline.fast_slow": "T"})


def test_fisher_on_the_edge_of_a_prior_names_the_parameter():
    refused("projection--g starts at 0", {"runtime.sampler": "fisher"}, {"projection.g": "0 0 1"})


def test_other_modules_keep_their_parameters_priors_and_options(workspace):
    theirs = add_module("theirs", "block['likelihoods', 'x_like'] = -block['theirs', 'x'] ** 2")
    edit("priors/table1.ini", "[projection]", "[theirs]\nspare = gaussian 0 1\n[projection]")
    values = {"theirs.x": "-1 0 1", "theirs.unread": 3, "cosmological_parameters.yhe": 0.24}
    assert run(SHORT | theirs | {"theirs.anything": 1}, values) == 0
    assert "theirs--x" in (workspace / "output/sdss_dr8_emcee.txt").read_text()
    refused("Did you mean", theirs, values | {"mass_richnes.ln_a": 33})


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("divides", "1 / 0", "ZeroDivisionError"),
        ("gives_nan", "block['likelihoods', 'wtheta_like'] = np.nan", "likelihood is nan"),
    ],
)
def test_a_fault_in_any_module_stops_the_run(workspace, capsys, name, fault, message):
    with pytest.raises(SystemExit, match="1"):
        run(SHORT | add_module(name, f"if state['calls'] > 70: {fault}"))
    assert message in capsys.readouterr().err
    assert "#complete" not in (workspace / "output/sdss_dr8_emcee.txt").read_text()


@pytest.mark.parametrize("sampler", ["emcee", "apriori", "test"])
def test_a_run_with_no_finite_sample_fails(sampler):
    veto = add_module("vetoes", "block['likelihoods', 'veto_like'] = -np.inf")
    refused("finite likelihood", veto | {"runtime.sampler": sampler, "apriori.nsample": 5})


def test_a_correction_is_refused_with_the_analytic_covariance():
    options = {"wtheta_like.covariance": "analytic", "wtheta_like.correction": "sellentin"}
    refused("Remove one of them", options)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("values/planck2015.ini", "h0 =", "h0", "planck2015.ini: the line 'h0 0.6774"),
        ("values/sdss_dr8.ini", "30.0  33.7", "30.0, 33.7", "[mass_richness] ln_a = 30.0, 33.7"),
        ("values/sdss_dr8.ini", "30.0  33.7  35.0", "35 33 30", "sdss_dr8.ini: [mass_richness]"),
        ("values/sdss_dr8.ini", "planck2015", "absent", "values/sdss_dr8.ini cannot be read"),
        ("priors/table1.ini", "0.0 0.06", "0.06", "table1.ini: [halo_bias] b_scaling"),
        ("values/sdss_dr8.ini", "-0.5  0.0  0.5", "0.0", "a prior on [halo_bias] b_scaling"),
    ],
)
def test_a_bad_line_is_named_with_its_file(file, old, new, message):
    edit(file, old, new)
    refused(message)


def test_names_given_with_v_are_blind_to_letter_case():
    values = {"cosmological_parameters.A_s": 2.141e-9, "Mass_Richness.Ln_A": 33.1}
    assert load_pipeline(SDSS, values=values).fixed["mass_richness--ln_a"] == 33.1
    run(SHORT, values)
    assert "mass_richness--ln_a" not in read_chains(["output/sdss_dr8_emcee.txt"])[0].names


@pytest.mark.parametrize("name", SAMPLER_OPTIONS)
def test_the_known_options_are_those_that_each_sampler_reads(name):
    sampler = EmceeSampler if name == "emcee" else Sampler.registry[name]
    source = "".join(map(inspect.getsource, sampler.__mro__[:-1])).lower()
    read = set(re.findall(r"read_ini\w*\(\s*['\"](\w+)", source))
    read |= {"resume"} if sampler.internal_resume else set()
    assert read == {*SAMPLER_OPTIONS[name].split(), *OF_ALL_SAMPLERS.split()}


UNCHANGED = """
import importlib.util, pathlib, pkgutil, runpy, sys
import cosmosis, cosmosis.main, nautilus
from cosmosis.output import output_registry
from cosmosis.runtime.parameter import Parameter

def state():
    owners = (cosmosis.main, cosmosis.MPIPool, cosmosis.DataBlock, cosmosis.LikelihoodPipeline,
              Parameter, nautilus)
    return [dict(vars(each)) for each in owners], {**cosmosis.Sampler.registry, **output_registry}

before = state()
import clustercal.host
for found in pkgutil.iter_modules(clustercal.host.__path__, "clustercal.host."):
    if not found.name.endswith("cobaya") or importlib.util.find_spec("cobaya"):  # It is optional.
        importlib.import_module(found.name)
modules = [runpy.run_path(str(path)) for path in pathlib.Path("modules").glob("*/*.py")]
assert modules and state() == before
cosmosis.Module("matter_w", "modules/matter_w/clustercal_matter_w.py")
assert state() != before
"""


def test_importing_our_code_changes_nothing_in_cosmosis_or_nautilus():
    subprocess.run([sys.executable, "-c", UNCHANGED], check=True)


def test_a_later_pipeline_gets_the_stock_emcee():
    run(SHORT)
    assert Sampler.registry["emcee"].__module__.startswith("cosmosis")


def test_a_root_with_the_modules_of_version_0_1_gets_one_message():
    old = Path("old/modules/matter_w/clustercal_matter_w.py")
    old.parent.mkdir(parents=True)
    old.write_text("from clustercal.inference.host import module_functions\n")
    result = subprocess.run(
        command({"runtime.root": Path("old").resolve()}), capture_output=True, text=True
    )
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "clustercal init NEW" in result.stderr
