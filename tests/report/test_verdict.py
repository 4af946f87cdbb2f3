"""What makes a fit quotable, and what its headline then says."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from astropy.table import Table

from clustercal import (
    best_fit,
    load_pipeline,
    load_results,
    masses,
    plots,
    read_datavector,
    sample,
    write_chain,
    write_datavector,
)
from clustercal.data.samples import Proxy
from clustercal.inference.chains import Chain
from clustercal.report.relation import own_definition
from clustercal.report.results import Result
from clustercal.report.verdict import failures, findings
from clustercal.workspace import init
from tests.builders import elsewhere, in_unit, sz_survey
from tests.pipelines import add_module, edit
from tests.report.test_figures import around
from tests.test_frozen_likelihoods import STACKS

pytestmark = pytest.mark.usefixtures("default_workspace")
NORTH, PIPELINE = "data/sdss_dr8_ngc.fits", "pipelines/mass_richness.ini"
LN_A, ALPHA, BOOST = "mass_richness.ln_a", "mass_richness.alpha", "selection_bias.boost"
FREE = {LN_A: (31, 33.3, 36), ALPHA: (-0.5, 1.2, 3), BOOST: (-0.5, 0.2, 1.5)}
HELD = {"mass_richness.beta": 2, "mass_richness.sigma": 0.4}


def small(values=None, options=None, data=None):
    """Return the default pipeline with no nuisance parameter but the boost."""
    Path("values/small.ini").write_text("%include values/planck2015.ini\n")
    options = {"pipeline.values": "values/small.ini", "pipeline.priors": ""} | (options or {})
    values = {k: v for k, v in (FREE | HELD | (values or {})).items() if v is not None}
    return load_pipeline(PIPELINE, options, values, data or read_datavector(NORTH))


def result_of(posterior):
    """Draws with the moments of the best fit stand in for a chain, which would take long."""
    fit = best_fit(posterior)
    noise = np.random.default_rng(1).normal(size=(200, len(fit.point)))
    noise = np.linalg.qr(noise - noise.mean(0))[0] * np.sqrt(200)
    draws = fit.point + noise @ np.linalg.cholesky(fit.covariance).T
    draws = draws.clip(posterior.lower, posterior.upper)
    weights, ess = np.full(200, 1 / 200), np.full(len(fit.point), 200)
    chain = Chain(fit.names, "emcee", draws, weights, posterior.log_posterior(draws), ess, "")
    return Result("test", chain, posterior)


def with_prior(row):
    Path("prior.csv").write_text(f"parameter,mean,sd\n{row}\n")
    modules = "mass_richness clustering_like gaussian_prior"
    return {"pipeline.modules": modules, "gaussian_prior.table": "prior.csv"}


def with_priors_file(text):
    Path("priors/mine.ini").write_text(text)
    return {"pipeline.priors": "priors/mine.ini"}


@pytest.mark.parametrize(
    ("values", "options", "reason"),
    [
        ({}, lambda: with_prior(f"{LN_A},33.7,0.02"), "its prior of 33.7 ± 0.02"),
        ({}, lambda: with_priors_file("[mass_richness]\nln_a = gaussian 33.45 0.08"), "its prior"),
        ({LN_A: (33.2, 33.3, 33.4)}, dict, "not a measurement"),
        ({BOOST: 0.25}, dict, "holds it fixed"),
        ({}, lambda: with_prior(f"{BOOST},0,0.01"), "holds it fixed"),
    ],
)
def test_a_mass_that_the_user_has_decided_is_not_quotable(values, options, reason):
    assert reason in " ".join(failures(result_of(small(values, options()))))


def test_a_fit_of_spectra_that_holds_the_tidal_term_fails():
    worst = findings(result_of(small()))[0]
    assert (worst.kind, "holds the tidal term" in worst.text) == ("failure", True)


@pytest.mark.parametrize("own_boost", [0.55, (0.0, 0.55, 1.1)])
def test_a_fit_of_profiles_that_holds_their_own_boost_fails(own_boost):
    options = {"pipeline.values": "values/small.ini", "pipeline.priors": ""}
    Path("values/small.ini").write_text("%include values/planck2015.ini\n")
    values = FREE | HELD | {"lensing.own_boost": own_boost}
    posterior = load_pipeline("pipelines/lensing.ini", options, values, read_datavector(STACKS))
    failed = [each.text for each in findings(result_of(posterior)) if each.kind == "failure"]
    assert any("own profiles" in each for each in failed) == (own_boost == 0.55)


def test_the_slopes_are_those_of_real_refits_and_the_headline_gives_them():
    tidal = {"selection_bias.tidal": (-2, -0.4, 1)}
    result = result_of(small(tidal))
    found = result.headline
    assert found["cosmology"]["sigma_8"] == pytest.approx(0.8159, abs=0.001)  # Planck 2015
    assert found["scatter"] == pytest.approx(0.4)
    [text] = (each.text for each in findings(result) if each.kind == "headline")
    assert f"σ₈ = 0.816, h = 0.677. Slopes of ln M: +{found['slopes']['omega_m']:.1f}" in text
    edit("values/planck2015.ini", "a_s = 2.141e-9", "sigma_8 = 0.816")
    for name, usual in (("omega_m", 0.3089), ("sigma_8", 0.816)):
        moved = best_fit(small(tidal | {f"cosmological_parameters.{name}": usual * np.exp(-0.04)}))
        slope = (result.fit.point[0] - moved.point[0]) / 0.04
        assert found["slopes"][name] == pytest.approx(slope, abs=0.15)


def test_the_slope_of_a_varied_parameter_is_the_chains_regression():
    edit("values/planck2015.ini", "a_s = 2.141e-9", "sigma_8 = 0.816")
    posterior = small()
    fixed = result_of(posterior)
    ln_ratio = np.random.default_rng(2).normal(0, 0.05, 200)
    samples = np.c_[0.816 * np.exp(ln_ratio), fixed.chain.samples]
    samples[:, 1] = 33.3 + 2.5 * ln_ratio
    varied = small(
        {"cosmological_parameters.sigma_8": (0.6, 0.816, 1)}, {"clustercal.power": "surrogate"}
    )
    chain = replace(fixed.chain, names=varied.names, samples=samples)
    found = Result("varied", chain, varied).headline
    assert found["slopes"]["sigma_8"] == pytest.approx(2.5, abs=0.02)
    assert found["cosmology"]["varied"] == ["sigma_8"]


def test_masses_that_rest_on_a_slopes_prior_are_flagged():
    richness, z = np.array([30.0, 40, 100]), np.full(3, 0.27)
    for options, flags in ((None, [0, 0, 0]), (with_prior(f"{ALPHA},1.2,0.1"), [0, 0, 8])):
        result = result_of(small(options=options))
        found = masses.mass_columns(result, result.relation, richness, z)
        assert found["M200M_FLAG"].tolist() == flags


def test_the_headline_is_where_the_data_are_unless_the_pivot_was_chosen():
    far = replace(read_datavector(NORTH), proxy=Proxy(90, 0.19))
    richness, z = result_of(small({LN_A: (32, 34.4, 37)}, data=far)).relation.pivot
    assert (richness, z) == pytest.approx((30, 0.27), rel=0.05)
    chosen = replace(far, config="[bins]\npivot = 90\n")
    assert result_of(small({LN_A: (32, 34.4, 37)}, data=chosen)).relation.pivot == (90, z)


def test_a_gas_sample_is_weighed_in_m500c_against_its_own_masses():
    data = in_unit(read_datavector(NORTH), 0.04, "gas")
    result = result_of(
        small({BOOST: None}, data=replace(data, proxy=replace(data.proxy, label="MSZ")))
    )
    m500c, error = result.masses_at_pivot["M500c"]
    bias, ratio = result.headline["one_minus_b"], 1.4e14 / np.exp(m500c)
    assert (bias["mean"], bias["sd"]) == pytest.approx((ratio, ratio * error))
    band = plots.mass_richness(result).numbers["test"]
    drawn = np.interp(np.log(1.4), np.log(band["richness"]), np.log(band["m500c_msun"]))
    assert drawn == pytest.approx(m500c, abs=1e-3)
    for label, definition in (
        ("M_{200c}", "M200c"),
        ("M500", "M500c"),
        ("SNR", None),
        ("Y500", None),
        ("Mgas500", None),
    ):
        assert own_definition(replace(data, proxy=replace(data.proxy, label=label))) == definition


def test_init_gives_a_gas_sample_a_pipeline_that_runs(monkeypatch):
    write_datavector("gas.fits", in_unit(read_datavector(NORTH), 1e13, "gas"))
    init("gas", "gas.fits")
    monkeypatch.chdir("gas")
    assert "mass_richness--boost_variance" not in load_pipeline(PIPELINE).names


def test_each_survey_is_tested_against_the_relation_that_they_share():
    north, south = read_datavector(NORTH), elsewhere(read_datavector(NORTH))
    true = small()
    for data, ln_a in ((north, 33.3), (south, 33.65)):
        point = true.at(true.point({LN_A: ln_a}))[0]
        data.line_of_sight.rows.xi[:] = true.model.predict(point, "line_of_sight")
    result = result_of(small({ALPHA: 1.2}, data=[north, south]))
    own = {"mass_richness_2.ln_a": FREE[LN_A], "mass_richness_2.alpha": 1.2}
    apart = best_fit(small(own | {ALPHA: 1.2}, data=[north, south]))
    difference = np.array(
        [{"mass_richness--ln_a": -1, "mass_richness_2--ln_a": 1}.get(x, 0) for x in apart.names]
    )
    test = result.surveys[1].against_shared
    assert test.ln_mass == pytest.approx(difference @ apart.point, abs=0.03)
    assert test.sd == pytest.approx(np.sqrt(difference @ apart.covariance @ difference), rel=0.05)
    assert result.surveys[0].against_shared.ln_mass == pytest.approx(-test.ln_mass, abs=0.005)
    cautions = [each.text for each in findings(result) if each.kind == "caution"]
    assert sum("One relation may not suit" in each for each in cautions) == 2


def test_a_chain_in_which_two_catalogues_shared_a_relation_unasked_still_opens(monkeypatch):
    south = elsewhere(read_datavector(NORTH))
    write_datavector("other.fits", replace(south, survey=replace(south.survey, richest=150.0)))
    with monkeypatch.context() as as_released:
        as_released.setattr("clustercal.inference.surveys._same_catalogue", lambda *_: True)
        posterior = load_pipeline(PIPELINE, {"clustercal.data_file": [NORTH, "other.fits"]})
        write_chain("old.txt", sample(posterior, max_steps=2, progress=False))
    [result] = load_results("old.txt")
    assert result.posterior.names == posterior.names
    assert result.mismatch == pytest.approx(0, abs=1e-4)


def test_the_mask_term_excuses_no_correlation_that_distant_pairs_lack():
    data = read_datavector(NORTH)
    data.cross_slices.w[:] += 0.3
    assert "A null test fails" in " ".join(failures(result_of(small(data=data))))


def test_a_fit_of_counts_alone_repeats_no_caution_about_the_errors_of_clustering():
    of_pairs = "The analytic errors are uncertain by up to 40%, since these rows hardly measure"
    of_sky = "3% of the footprint has no clusters at any redshift"

    def cautions(pipeline, data, options=None):
        data = replace(data, survey=replace(data.survey, notes=(of_pairs, of_sky)))
        result = around(load_pipeline(pipeline, options, data=data), count=4)
        unfinished = replace(result, chain=replace(result.chain, problem="it is short"))
        return [each.text for each in findings(unfinished) if each.kind == "caution"]

    assert cautions("pipelines/planck_sz.ini", sz_survey("planck")) == [of_sky]
    assert cautions(PIPELINE, read_datavector(NORTH)) == [of_pairs, of_sky]
    own = add_module(
        "w", "block['likelihoods', 'w_like'] = 0.0", "pass", "richness_mass counts_like {}"
    )
    assert cautions("pipelines/planck_sz.ini", sz_survey("planck"), own) == [of_pairs, of_sky]


def test_an_sz_relations_own_m500c_is_not_named_for_an_nfw_halo(monkeypatch):
    posterior = load_pipeline("pipelines/planck_sz.ini", data=sz_survey("planck"))
    result = around(posterior, count=4)
    monkeypatch.setattr(masses, "load_results", lambda *_: [result])
    monkeypatch.setattr(masses, "require_quotable", lambda _: None)
    monkeypatch.setattr(masses, "findings", lambda _: [])
    Path("in.csv").write_text("richness,z\n8,0.25\n")
    for definition, column in (("M500c", "M500C_FIT"), ("M200c", "M200C_NFW")):
        masses.run("chain.txt", "in.csv", "out.csv", definition=definition)
        added = Table.read("out.csv").colnames[-3:]
        assert added == [column, f"{column}_ERR", f"{column}_ERR_CALIBRATION"]
