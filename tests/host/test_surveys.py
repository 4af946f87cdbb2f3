from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from clustercal import load_pipeline, read_datavector
from clustercal.data import write_datavector
from clustercal.data.samples import Proxy
from clustercal.errors import InputError
from clustercal.files import shipped_root
from clustercal.inference.surveys import join_surveys
from clustercal.parameters import PARAMETERS
from clustercal.workspace import init
from tests.builders import elsewhere, in_unit

PIPELINE = "pipelines/mass_richness.ini"
SDSS = read_datavector(shipped_root() / "data/sdss_dr8_ngc.fits")
SOUTH = elsewhere(SDSS)


@pytest.fixture(autouse=True)
def _in_the_shipped_folder(monkeypatch):
    monkeypatch.chdir(shipped_root())


def test_surveys_share_the_relation_at_one_pivot_and_keep_their_own_nuisances():
    both = load_pipeline(PIPELINE, data=[SDSS, replace(SOUTH, proxy=Proxy(50, 0.3))])
    one = load_pipeline(PIPELINE, data=SDSS)
    shared = {"mass_richness.ln_a": [33.3, 33.7]}
    own = {"selection_bias.boost": 0.5, "photoz.scatter_scale": 1.3}
    point = both.point(shared | {key.replace(".", "_2."): x for key, x in own.items()})
    apart = [one.log_likelihood(one.point(each)) for each in (shared, shared | own)]
    assert_allclose(both.log_likelihood(point), sum(apart))
    assert_allclose(both.surveys[1].predict(point), one.predict(one.point(shared | own)))
    assert both.priors["selection_bias_2--depth"].text == one.priors["selection_bias--depth"].text
    assert both.is_fast


def test_each_survey_takes_its_own_covariance(tmp_path):
    files = [tmp_path / "north.npy", tmp_path / "south.npy"]
    for file, factor in zip(files, (1, 4), strict=True):
        np.save(file, factor * SDSS.line_of_sight.covariance)
    both = load_pipeline(PIPELINE, {"clustercal.covariance_file": files}, data=[SDSS, SOUTH])
    for survey, file in zip(both.surveys, files, strict=True):
        alone = load_pipeline(PIPELINE, {"clustercal.covariance_file": file}, data=SDSS)
        key = "data_vector", "line_of_sight_chi2"
        assert survey.at_start(*key) == pytest.approx(alone.at_start(*key))


def test_only_the_physics_of_matter_and_halos_is_common_to_all_surveys():
    names = join_surveys([SDSS, in_unit(SOUTH, 1e13)])[1][0]
    common = {x.section for x in PARAMETERS.values() if names.section(x.section) == x.section}
    assert common == {"cosmological_parameters", "halo_bias", "mass_function", "cells"}


def test_nuisances_are_tied_and_relations_parted_only_on_request():
    options, values = {"clustercal.tie": "selection_bias"}, {"mass_richness_2.ln_a": (32, 33, 35)}
    names = load_pipeline(PIPELINE, options, values, [SDSS, SOUTH]).names
    own = {name.partition("--")[0] for name in names if "_2--" in name}
    assert own == {"mass_richness_2", "photoz_2"}


def test_another_catalogue_shares_the_relation_only_on_request():
    other = replace(SOUTH, survey=replace(SOUTH.survey, richest=150.0), proxy=Proxy(50, 0.3))
    names, data = join_surveys([SDSS, other])[1]
    assert (names.section("mass_richness"), data.proxy.pivot) == ("mass_richness_2", 50)
    names, data = join_surveys([SDSS, other], ["mass_richness"])[1]
    assert (names.section("mass_richness"), data.proxy.pivot) == ("mass_richness", 35)
    with pytest.raises(InputError, match="Remove one"):
        join_surveys([SDSS, other], ["mass_richness"], ["mass_richness_2"])
    with pytest.raises(InputError, match="cannot share mass_richness"):
        join_surveys([SDSS, in_unit(other, 1e13)], ["mass_richness"])


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        (SDSS, {}, "overlap on the sky at z = 0.18 to 0.33"),
        (replace(SOUTH, blind=True), {}, "Only one of .* is blind"),
        (SOUTH, {"pipeline.likelihoods": "line_of_sight"}, "lacks survey2_line_of_sight"),
    ],
)
def test_a_fit_that_would_mislead_is_refused(second, options, message):
    with pytest.raises(InputError, match=message):
        load_pipeline(PIPELINE, options, data=[SDSS, second])


def test_init_gives_each_survey_the_sections_and_pipelines_that_suit_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_datavector("sz clusters.fits", in_unit(SDSS, 1e13, "gas"))
    write_datavector("optical.fits", SOUTH)
    init(".", "sz clusters.fits", "optical.fits")
    kept = {path.stem for path in Path("pipelines").glob("*.ini")}
    clustering = {"mass_richness", "bias_richness", "free_bias", "counts_in_cells"}
    assert kept == {"common", "joint", "joint_bao_sn", "joint_planck", *clustering}
    priors = load_pipeline(PIPELINE).priors
    assert {"selection_bias_2--boost", "selection_bias--boost"} & set(priors) == {
        "selection_bias_2--boost"
    }
    slopes = [priors[f"mass_richness{n}--alpha"].gaussian[0] for n in ("", "_2")]
    assert_allclose(slopes, [0.9, 1.2])
    assert np.isfinite((free := load_pipeline("pipelines/free_bias.ini")).chi2(free.start))
