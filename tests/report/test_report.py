import json
import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import chi2

from clustercal import cli, masses, plots, read_datavector, report, write_datavector
from clustercal.errors import InputError
from clustercal.report import command, listings
from clustercal.report.command import chain_summary
from clustercal.report.results import Result, load_results
from clustercal.report.tables import with_error
from clustercal.report.verdict import failures, findings
from clustercal.statistics.wtheta.report import between_slices
from tests.fitted import CHAIN
from tests.pipelines import NUISANCE, SHORT, add_module, run

pytestmark = pytest.mark.usefixtures("fitted")
LN_A = "mass_richness--ln_a"
FEW = NUISANCE | {"mass_richness.alpha": 1.2, "mass_richness.beta": 4.0}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def sampled(path, options=None, values=FEW):
    run({"output.filename": path, "emcee.effective_samples": 400} | (options or {}), values)
    [result] = load_results([path], {})
    return result


def verdict(result):
    return " ".join(finding.text for finding in findings(result))


def test_a_report_has_the_sdss_result_and_an_unconverged_chain_then_clears_it(tmp_path, capsys):
    odd = tmp_path / "<script>_a&b $x^.txt"
    run(SHORT | {"output.filename": tmp_path / "short.txt"})
    (tmp_path / "short.txt").rename(odd)
    folder = tmp_path / "out"
    style = tmp_path / "mine.mplstyle"
    style.write_text("font.family: serif")
    options = ["--labels", "DR8 & co", "--parameters", "beta", "ln_a", "--style", str(style)]
    assert cli.main(["report", CHAIN, "--output", str(folder), *options]) == 0
    assert (
        (folder / "figures/corner.csv")
        .read_text()
        .startswith("series,mass_richness.ln_a,mass_richness.beta\nDR8 & co,3")
    )
    assert b"DejaVuSerif" in (folder / "figures/corner.pdf").read_bytes()
    drawn = [{x.stem for x in folder.glob(f"figures/*.{kind}")} for kind in ("pdf", "csv")]
    assert drawn[0] == drawn[1]
    assert all(hasattr(plots, re.sub(r"_z\d", "", name)) for name in drawn[0])
    summary, page = json.loads((folder / "summary.json").read_text()), Page(folder / "index.html")
    ln_a = summary["parameters"][LN_A]
    # From a separate implementation of the same analysis.
    assert (ln_a["mean"], ln_a["sd"]) == pytest.approx((33.93, 0.18), abs=0.03)
    assert summary["converged"] is True
    assert summary["dof"] == 48 - 3
    assert summary["p_value"] == pytest.approx(chi2.sf(summary["chi2"], 45))
    assert (summary["mass_at_pivot"], summary["ln_mass_at_pivot"]) == (None, {})
    assert summary["parameters"]["projection--q"]["set_by_prior"]
    biases = [each["mean"] for each in summary["bias"].values()]
    assert biases == pytest.approx([3.2, 3.4, 5.2, 3.7, 4.5, 6.0], abs=0.3)
    assert "slices 1 and 2, against the best fit" in summary["null_tests"][0]["name"]
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert page.text.index("Not to be quoted") < page.text.index("Priors and posteriors")
    assert "Simet" in page.text
    assert any("its own jackknife" in each for each in summary["cautions"])
    assert any("allows no boost" in each for each in summary["failures"])
    for name in ("mass_richness", "corner", "wtheta_z2", "correlation_matrix", "footprint"):
        assert (folder / f"figures/{name}.pdf").read_bytes().startswith(b"%PDF")
    assert re.search(
        r"\$\\ln\\,A\$ & [^&]* & \$33\.9\d \\pm ", (folder / "tables/parameters.tex").read_text()
    )

    capsys.readouterr()
    (folder / "figures/mine.png").write_text("")
    report.run([odd], folder)
    summary, page = json.loads((folder / "summary.json").read_text()), Page(folder / "index.html")
    assert summary["converged"] is False
    assert summary["mass_at_pivot"] is None
    for text in (capsys.readouterr().out, page.text):
        assert "NOT CONVERGED" in text
        assert "M200m" not in text
        assert "Posterior" not in text
    assert "script" not in page.tags
    assert odd.stem in page.text
    assert not (folder / "tables/parameters.tex").exists()
    assert not (folder / "figures/mass_richness.pdf").exists()
    assert (folder / "figures/mine.png").exists()


def test_the_best_fit_predicts_the_correlation_between_slices():

    [result] = load_results([CHAIN], {})
    # From a separate implementation.
    assert between_slices(result).model == pytest.approx([0.06, 0.03], abs=0.005)


def test_a_mass_that_a_prior_cuts_is_called_no_measurement(tmp_path):
    result = sampled(tmp_path / "c.txt", values=FEW | {"mass_richness.ln_a": "30 32 32.6"})
    assert chain_summary(result)["parameters"][LN_A]["at_prior_edge"]
    assert "not a measurement" in verdict(result)
    assert "Poor fit" in verdict(result)
    assert "jackknife" not in verdict(result)
    assert findings(result)[0].kind == "failure"
    assert "Mean M200m" not in verdict(result)
    assert not chain_summary(result)["quotable"]
    (tmp_path / "in.csv").write_text("richness,z\n30,0.2\n")
    with pytest.raises(InputError, match=r"gives no masses\..*not a measurement"):
        masses.run(tmp_path / "c.txt", tmp_path / "in.csv", tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()


def test_a_fit_with_no_boost_gives_no_masses_to_the_command_or_to_python(tmp_path):
    (tmp_path / "in.csv").write_text("richness,z\n30,0.2\n")
    with pytest.raises(InputError, match="allows no boost"):
        masses.run(CHAIN, tmp_path / "in.csv", tmp_path / "out.csv")
    with pytest.raises(InputError, match="allows no boost"):
        _ = load_results(CHAIN)[0].masses_at_pivot


def test_a_reproduction_stands_beside_its_paper_and_has_no_headline(tmp_path):
    result = sampled(tmp_path / "c.txt", {"clustercal.reproduces": "Baxter et al. (2016)"})
    [why] = failures(result)
    assert "reproduction of Baxter" in why
    assert "ln M =" not in verdict(result)
    assert chain_summary(result)["mass_at_pivot"] is None
    table = listings.reproduction_table(result)
    assert table.rows[0][1:] == [with_error(*result.relation.at_pivot), "33.66 ± 0.18"]


def test_an_edge_on_another_parameter_can_decide_the_masses(tmp_path):
    result = sampled(tmp_path / "c.txt", values=FEW | {"mass_richness.alpha": "1.4 1.5 4"})
    assert result.roles[LN_A] == ""
    assert "not a measurement: α is against its prior's edge at 1.4" in failures(result)[0]
    assert "Acceptable" not in verdict(result)


def test_a_pull_on_a_gaussian_prior_is_said_first(tmp_path):
    values = FEW | {"mass_richness.ln_a": 33.45, "halo_bias.b_scaling": "-0.5 0 0.9"}
    result = sampled(tmp_path / "c.txt", values=values)
    grid = np.linspace(0, 0.9, 901)
    like = np.exp(result.posterior.log_likelihood(grid[:, None]))
    mean = np.average(grid, weights=like)
    tension = mean / np.sqrt(np.average((grid - mean) ** 2, weights=like) + 0.06**2)
    pull = chain_summary(result)["parameters"]["halo_bias--b_scaling"]["prior_pull"]
    assert pull == pytest.approx(tension, rel=0.1)
    assert re.match(r"The data pull b\(M\) scaling \d.\dσ above", findings(result)[0].text)
    assert failures(result)


def test_a_second_chains_failed_null_test_is_said_first_and_their_tension_is_given(tmp_path):
    data = read_datavector("data/sdss_dr8_ngc.fits")
    data.cross_slices.w[:] += 0.3
    data.wtheta.w[:] *= 0.7
    write_datavector(tmp_path / "bad.fits", data)
    good = sampled(tmp_path / "good.txt")
    bad = sampled(tmp_path / "bad.txt", {"clustercal.data_file": tmp_path / "bad.fits"})
    first = next(x for x in command.verdict([good, bad]) if "no boost" not in x.text)
    assert (first.kind, first.text[:22]) == ("failure", "bad: A null test fails")
    assert "Check the mask" in first.text
    assert len(failures(good)) == 1

    [tension] = listings.tensions([good, bad])
    expected = (good.chain.mean - bad.chain.mean) / np.hypot(good.chain.sd, bad.chain.sd)
    assert tension["sigma"] == pytest.approx(expected[0], rel=0.01)
    assert not listings.tensions([good, replace(good, label="same data")])
    assert np.isnan(listings.log_evidence(good)).all()


def test_the_predictive_check_is_the_share_of_drawn_data_that_fit_worse():
    [result] = load_results([CHAIN], {})
    drawn = np.random.default_rng(1).normal(size=(len(result.draws), 48))
    worse = np.sum(drawn**2, axis=1) > result.posterior.chi2(result.draws)
    assert result.predictive_p["wtheta"] == pytest.approx(worse.mean(), abs=0.025)


def test_a_mock_has_its_truth_and_no_lensing_mass(tmp_path):
    options = {
        "clustercal.data_file": "data/mock_sdss.fits",
        "pipeline.values": "values/table1.ini",
    }
    result = sampled(tmp_path / "c.txt", options, NUISANCE)
    assert chain_summary(result)["parameters"][LN_A]["truth"] == 33.15
    assert "This is a mock" in verdict(result)
    assert "Simet" not in verdict(result)
    assert not failures(result)  # It has no boost, so a fit may leave that out.


def test_a_mocks_whole_scatter_is_not_the_truth_of_its_part_without_the_boost():
    sigma, truth = "mass_richness--sigma", read_datavector("data/mock_selection.fits").truth

    def marked(boost_variance):
        fixed = {"mass_richness--boost_variance": boost_variance}
        posterior = SimpleNamespace(data=SimpleNamespace(truth=truth), fixed=fixed)
        return Result.truth.fget(SimpleNamespace(posterior=posterior, priors={}))

    assert marked(0.0) == truth
    assert truth.keys() - marked(1.2).keys() == {sigma}


def test_a_mass_from_weak_data_is_not_passed_off_as_a_measurement(tmp_path, monkeypatch):
    data = read_datavector("data/sdss_dr8_ngc.fits")
    data.wtheta.covariance[:] *= 20
    write_datavector(tmp_path / "weak.fits", data)
    result = sampled(tmp_path / "c.txt", {"clustercal.data_file": tmp_path / "weak.fits"})
    assert "too weak to quote" in verdict(result)
    # An error just short of that limit still gets a caution.
    monkeypatch.setattr("clustercal.report.verdict._WEAK", 1.01 * result.relation.at_pivot[1])
    assert "low by up to half its error" in verdict(replace(result))


@pytest.mark.parametrize("sampler", ["maxlike", "fisher"])
def test_a_single_point_is_not_passed_off_as_a_posterior(tmp_path, sampler):
    result = sampled(tmp_path / "c.txt", {"runtime.sampler": sampler})
    summary = chain_summary(result)
    assert not summary["converged"]
    assert summary["mass_at_pivot"] is None
    at = result.chain.mean + np.array([[-0.01], [0.01]])
    slope = np.diff(result.posterior.predict(at), axis=0)[0] / 0.02
    fisher = slope @ result.posterior.at_start("data_vector", "wtheta_inverse_covariance") @ slope
    assert summary["parameters"][LN_A]["sd"] == pytest.approx(fisher**-0.5, rel=0.01)


def test_weights_and_a_users_own_likelihood_are_taken_into_account(tmp_path):
    own = "block['likelihoods', 'own_like'] = -(block['mass_richness', 'ln_a'] - 33.8)**2 / 0.0008"
    options = add_module("own", own) | {"runtime.sampler": "apriori", "apriori.nsample": 1500}
    options["pipeline.extra_output"] = "halo_bias/b_scaling likelihoods/own_like"
    result = sampled(tmp_path / "c.txt", options, FEW | {"mass_richness.ln_a": "33.72 33.8 33.9"})
    grid = np.linspace(33.72, 33.9, 60)
    exact = np.average(grid, weights=np.exp(result.posterior.log_posterior(grid[:, None])))
    assert result.relation.at_pivot[0] == pytest.approx(exact, abs=0.003)
    own_like = result.chain.weights @ -((result.chain.samples[:, 0] - 33.8) ** 2) / 0.0008
    assert result.derived["likelihoods--own_like"][0] == pytest.approx(own_like)
    assert "without the likelihood own" in verdict(result)


def test_a_model_changed_since_the_run_is_pointed_out():
    [same], [changed] = (load_results([CHAIN], o) for o in ({}, {"matter_w.photoz": "F"}))
    assert "has changed" not in verdict(same)
    assert "has changed since the run" in findings(changed)[0].text


def test_someone_elses_page_is_not_overwritten(tmp_path):
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(InputError, match="would be overwritten"):
        report.run([CHAIN], tmp_path)
    assert Path(tmp_path, "index.html").read_text() == "mine"
