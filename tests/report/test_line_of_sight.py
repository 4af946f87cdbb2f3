"""Reports and studies of the default pipelines, which fit xi(R, pi)."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from clustercal import best_fit, load_pipeline, read_datavector, studies
from clustercal.inference.chains import Chain
from clustercal.report.results import Result
from clustercal.report.tables import richness_bin, to_latex
from clustercal.report.verdict import failures, findings
from clustercal.statistics.xi_rp_pi.report import line_of_sight_plot, line_of_sight_terms
from clustercal.studies import Study
from tests.pipelines import SDSS

pytestmark = pytest.mark.usefixtures("default_workspace")


def gaussian_result(options=None, data=None, values=None):
    """Draws about the best fit stand in for a chain, which would take long."""
    values = {"mass_richness.sigma": 0.4, "projection.f": 0} | (values or {})
    posterior = load_pipeline(SDSS, options, values, data)
    fit = best_fit(posterior)
    draws = np.random.default_rng(1).multivariate_normal(fit.point, fit.covariance, 200)
    draws = draws.clip(posterior.lower, posterior.upper)
    weights, ess = np.full(200, 1 / 200), np.full(len(fit.point), 200)
    chain = Chain(fit.names, "emcee", draws, weights, posterior.log_posterior(draws), ess, "")
    return Result("sdss", chain, posterior)


def test_a_mask_error_shows_in_the_mask_term_and_not_in_the_wings_or_as_a_failure():
    clean = gaussian_result(data=read_datavector("data/sdss_dr8_ngc.fits"))
    data = read_datavector("data/sdss_dr8_ngc.fits")
    rows, between = data.line_of_sight.rows, data.cross_slices
    rows.xi[:] += 0.1 * (1 + data.line_of_sight.analytic.xi)
    holes = gaussian_result(data=replace(data, cross_slices=replace(between, w=between.w + 0.15)))
    (_, wings, mask), (_, new_wings, new_mask) = map(line_of_sight_terms, (clean, holes))
    far, near = rows.pi_min > 400, (rows.pi_min > 80) & (rows.pi_max < 200)
    assert np.mean((new_mask - mask)[far]) == pytest.approx(0.1, abs=0.01)
    assert new_wings[near].mean() == pytest.approx(wings[near].mean(), rel=0.2)
    assert any("mask term allows for this" in each.text for each in findings(holes))
    assert not failures(holes)

    assert any("measured along the line of sight" in each.text for each in findings(clean))
    [plot] = line_of_sight_plot(clean, 1)
    assert len(plot.figure.axes) == 3


def test_a_gas_sample_is_drawn_without_wings_and_named_without_braces():
    data = read_datavector("data/sdss_dr8_ngc.fits")
    data = replace(data, proxy=replace(data.proxy, label="M_{500c}"))
    names = ("boost", "richness_slope", "z_slope")
    values = {f"selection_bias.{each}": 0 for each in names}
    [plot] = line_of_sight_plot(gaussian_result(data=data, values=values), 1)
    legend = plot.figure.legends[0].get_texts()
    assert "wings" not in plot.caption + " ".join(each.get_text() for each in legend)
    assert to_latex(richness_bin(data.samples[0], data)).count(r"M_{\mathrm{500c}}") == 1


def test_a_fit_of_w_alone_says_that_the_boost_rests_on_a_prior():
    result = gaussian_result({"clustering_like.statistic": "wtheta"})
    cautions = [each.text for each in findings(result) if each.kind == "caution"]
    assert any("only marginalises over a prior" in each for each in cautions)


def test_studies_fit_the_boost_and_cut_separations(monkeypatch):
    monkeypatch.setattr(Study, "_judge", lambda _: {"Poor fit.": "failure"})
    studies.run("robustness", SDSS, "out")
    summary = json.loads(Path("out/summary.json").read_text())
    whole, cut = summary["baseline"], summary["variations"]["without the smallest R"]["fit"]
    assert {"selection_bias--boost", "photoz--scatter_scale"} <= whole["point"].keys()
    assert "selection_bias--depth" not in whole["point"]
    assert cut["dof"] < whole["dof"]
    assert cut["error"]["ln_a"] > whole["error"]["ln_a"]
    assert (summary["quotable"], summary["cautions"][0]) == (False, "Poor fit.")
