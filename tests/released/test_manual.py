"""Every command, option, key and Python name in the manual of version 0.1.0 is still taken.

tests/validation/test_released_manual.py runs its examples to the end.
"""

import ast
import inspect
import pkgutil
import re
import shlex
from pathlib import Path

import cosmosis.main
import numpy as np
import pytest
from cosmosis import Inifile
from numpy.testing import assert_allclose

from clustercal import InputError, cli, load_pipeline, mocks
from clustercal.config import parse_config, read_config
from clustercal.files import shipped_root
from clustercal.forecast import read_forecast
from clustercal.host.guards import SAMPLER_OPTIONS, check_options
from clustercal.measure import read_settings
from tests.released.manual import KEYS, PAGES, blocks

pytestmark = pytest.mark.usefixtures("released_folder")
READERS = {
    "measure": lambda changes: read_settings(read_config("measurement/sdss_dr8.ini", changes)),
    "mock": lambda changes: mocks.read_mock_settings("measurement/mock_sdss_catalog.ini", changes),
    "forecast": lambda changes: read_forecast("DES_richness", overrides=changes),
}
# From here on, the lists are what the manual's prose and tables show.
COMMANDS = """
clustercal root
clustercal demo
clustercal demo DIR
clustercal init DIR --data FILE
clustercal mock CONFIG -p mock.seed=2 output.folder=catalogs/second
clustercal report CHAIN --output DIR -p clustercal.data_file=PATH
clustercal masses CHAIN CATALOG --output FILE -p clusters.richness=NAME clusters.z=NAME
clustercal study physics PIPELINE --output DIR -v projection.f=0 -p study.config=my_survey.ini
clustercal forecast --survey LSST --output DIR
"""
CHOICES = {
    "measure": "clusters.angle_unit=degree,radian clusters.select=none clusters.weight=none "
    "randoms.ordering=ring,nest randoms.frame=equatorial,galactic,ecliptic "
    "jackknife.method=corrected,simple covariance.method=both,jackknife,analytic "
    "counting.engine=fast,treecorr cross_slices.pairs=auto,all,adjacent,none "
    "cross_slices.fit=T,F cells.nside=0,4,8,16,32,64",
    "mock": "richness.model=schechter photoz.unbiased_at=observed,true photoz.sigma_z=0",
    "forecast": "halos.mass_function=tinker08,tinker10,jenkins01 halos.bias=tinker10,sheth01 "
    "assembly_bias.function=wechsler06 priors.z_slope=0,0.3",
}
OPTIONS = {
    "sdss_dr8": "clustercal.power=camb,surrogate clustercal.overwrite=T matter_w.bin_average=F "
    "clustercal.matter=cdm_baryon mass_richness.halo_bias=sheth01 mass_richness.free_below=20 "
    "wtheta_like.covariance=analytic,jackknife wtheta_like.theta_min=40 wtheta_like.theta_max=90 "
    "wtheta_like.correction=hartlap,sellentin,percival,none wtheta_like.cut_pairs=1,1; "
    "wtheta_like.angle_range_1_2=45_100",
    "bias_richness": "bias_richness.free_below=20",
    "selection_bias": "richness_mass.mass_function=tinker10 richness_mass.free_below=20 "
    "richness_mass.halo_bias=sheth01 richness_mass.photoz_unbiased_at=true_z "
    "lensing_like.catalogue=DR8",
    "counts_in_cells": "cells_like.photoz=F cells_like.rsd=F counts_like.richness_min=28",
}
# Each name, with the arguments that the manual gives it.
PYTHON = {
    "clustercal:InputError": "",
    "clustercal:measure_wtheta": "config_path overrides",
    "clustercal:read_datavector": "path",
    "clustercal:write_datavector": "path data",
    "clustercal:load_pipeline": "path options values",
    "clustercal:best_fit": "posterior start",
    "clustercal:sample": "posterior effective_samples seed",
    "clustercal:read_chains": "paths",
    "clustercal.files:atomic_path": "",
    "clustercal.inference.universe:per_cosmology": "stage setup compute tolerance signed",
    **{
        f"clustercal.mocks:{name}": ""
        for name in (
            *("plan_mock", "read_mock_settings", "draw_clusters", "measure_mock"),
            *("expected_wtheta", "expected_samples", "integral_constraint", "clusters_from_halos"),
        )
    },
    **{
        f"clustercal.forecast.fisher:{name}": ""
        for name in ("fisher_matrix", "shift_from_wrong_covariance", "shift_from_wrong_mean")
    },
}


def commands(program):
    script = "".join(block for page in PAGES for block in blocks(page, "sh")) + COMMANDS
    [paper] = re.findall(r'PAPER="(.*)"', script)
    script = script.replace("\\\n", "").replace("$PAPER", paper).replace("$model", "free_bias")
    lines = re.findall(rf"(?m)^ *(?:mpirun -n \d+ )?{program} ([^|>&\n]*)", script)
    return [shlex.split(line, comments=True) for line in dict.fromkeys(lines)]


def settings(text):
    """Expand ``key=a,b`` to each choice. One that ends in a semicolon is taken whole."""
    for key, _, choices in (each.partition("=") for each in text.split()):
        for choice in [choices[:-1]] if choices.endswith(";") else choices.split(","):
            yield key, re.sub(r"(?<=\d)_(?=\d)", " ", choice)


def is_known(kind, key):
    try:
        READERS[kind]([f"{key}="])
    except InputError as error:
        return "unknown" not in str(error)
    return True


@pytest.mark.parametrize("kind", READERS)
def test_every_config_key_and_choice_is_taken(kind):
    keys = [f"{section}.{key}" for section, names in KEYS[kind].items() for key in names.split()]
    assert [key for key in keys if not is_known(kind, key)] == []
    assert not is_known(kind, f"{keys[0]}_invented")
    for key, choice in settings(CHOICES[kind]):
        READERS[kind]([f"{key}={choice}"])


def test_every_config_is_read():
    for path in Path("measurement").glob("*.ini"):
        if path.stem.endswith("_catalog"):
            mocks.read_mock_settings(path)
        else:
            read_settings(read_config(path))
    read_settings(parse_config("".join(blocks("your_survey.md", "ini"))))
    for survey in ("SDSS", "DES", "SPT", "SPT5", "LSST", "SDSS_richness", "DES_richness"):
        for cosmology in ("WMAP1", "WMAP3", "Planck"):
            read_forecast(survey, cosmology)


def test_every_clustercal_command_parses_and_its_config_is_read():
    found = [cli._parser().parse_args(words) for words in commands("clustercal")]
    assert len(found) > 40
    for each in found:
        assert callable(pkgutil.resolve_name(f"clustercal.{each.function}"))
        if each.function.startswith("measure"):
            read_settings(read_config(each.config_path, each.overrides))


def test_every_cosmosis_command_sets_up():
    Path("output").mkdir()
    Path("priors/tight.ini").write_bytes(Path("priors/table1.ini").read_bytes())
    Path("output/cross.fits").write_bytes(Path("data/sdss_dr8_ngc.fits").read_bytes())
    # These need their own files, or CAMB runs that test_predictions.py has not made already.
    slow = ("log_bias", "joint_cosmology", "limber", "scatter_scale")
    for words in commands("cosmosis"):
        given = cosmosis.main.parser.parse_args(words)
        if not any(each in " ".join(words) for each in slow):
            options, values = (
                {".".join(key): value for key, value in (each or {}).items()}
                for each in (given.params, given.variables)
            )
            posterior = load_pipeline(given.inifile, options, values)
            assert np.isfinite(posterior.log_posterior(posterior.start))
    check_options(
        posterior.pipeline, (), SAMPLER_OPTIONS.keys() & Inifile(given.inifile).sections()
    )


@pytest.mark.parametrize("pipeline", OPTIONS)
def test_every_option_of_a_module_is_taken(pipeline):
    together = [{}, {}, {}, {}]
    for key, choice in settings(OPTIONS[pipeline]):
        if "covariance" in key:
            together.append({key: choice})
        else:
            next(each for each in together if key not in each)[key] = choice
    for options in filter(None, together):
        posterior = load_pipeline(f"pipelines/{pipeline}.ini", options)
        assert np.isfinite(posterior.log_posterior(posterior.start))


def test_the_recipe_for_another_pipeline_names_modules_that_exist():
    [recipe] = blocks("own_modules.md", "ini")
    files = re.findall(r"\$\{CLUSTERCAL_ROOT\}/(\S+)", recipe)
    assert [(shipped_root() / each).is_file() for each in files] == [True] * 3


@pytest.mark.parametrize("name", PYTHON)
def test_every_python_name_takes_its_arguments(name):
    found = pkgutil.resolve_name(name)
    assert callable(found)
    if arguments := PYTHON[name].split():
        taken = list(inspect.signature(found).parameters)
        assert [each for each in taken if each in arguments] == arguments
        assert taken[0] == arguments[0]


def test_the_imports_of_every_python_example_work():
    trees = [ast.parse(block) for page in PAGES for block in blocks(page, "python")]
    imports = [n for t in trees for n in t.body if isinstance(n, ast.Import | ast.ImportFrom)]
    exec(compile(ast.Module(imports, []), "manual", "exec"), {})


def test_the_examples_that_read_predict_and_fit_run():
    names = {}
    exec(blocks("file_formats.md", "python")[0] + blocks("python.md", "python")[0], names)
    posterior, fit = names["posterior"], names["fit"]
    assert names["w"].shape == (1000, 48)
    assert posterior.is_fast
    assert_allclose(fit.error**2, np.diag(fit.covariance))
    assert_allclose(posterior.chi2(fit.point), fit.chi2)
    parts = posterior.log_prior(fit.point) + posterior.log_likelihood(fit.point)
    assert_allclose(posterior.log_posterior(fit.point), parts)
