"""Reports of every sampler and of every kind of pipeline."""

import json
from pathlib import Path

import numpy as np
import pytest

from clustercal import report
from clustercal.report import listings
from clustercal.report.results import load_results
from tests.pipelines import NUISANCE, run

pytestmark = [pytest.mark.validation, pytest.mark.usefixtures("workspace")]


def summary_of(*chains):
    report.run(chains, "report")
    return json.loads(Path("report/summary.json").read_text())


def test_the_chains_of_all_samplers_are_overlaid_and_agree():
    quick = {
        "emcee": {},
        "zeus": {"zeus.samples": 450, "zeus.nsteps": 450, "zeus.walkers": 12},
        "metropolis": {"metropolis.samples": 45_000, "metropolis.tuning_end": 6000},
        "nautilus": {"nautilus.n_live": 400, "nautilus.n_networks": 0},
        "dynesty": {"dynesty.nlive": 300, "dynesty.sample": "unif"},
    }
    for sampler, options in quick.items():
        run({"runtime.sampler": sampler} | options, NUISANCE)
    chains = summary_of(*(f"output/sdss_dr8_{sampler}.txt" for sampler in quick))["chains"]
    first = chains[0]["parameters"]["mass_richness--ln_a"]
    for chain in chains:
        assert chain["converged"], chain["problem"]
        assert not [each for each in chain["cautions"] if "has changed" in each]
        own = chain["parameters"]["mass_richness--ln_a"]
        for moment in ("mean", "sd"):
            assert own[moment] == pytest.approx(first[moment], abs=0.2 * first["sd"])
        assert chain["chi2"] == pytest.approx(chains[0]["chi2"], abs=0.01)


@pytest.mark.parametrize("pipeline", ["selection_bias", "counts_in_cells"])
def test_a_forward_models_band_passes_through_its_own_ln_a(pipeline):
    run({"emcee.effective_samples": 400}, pipeline=f"pipelines/{pipeline}.ini")
    summary = summary_of(f"output/{pipeline}_emcee.txt")
    [result] = load_results([f"output/{pipeline}_emcee.txt"], {})
    own, (ln_mass, error) = summary["derived"]["cluster_mass--ln_a"], result.relation.at_pivot
    assert ln_mass == pytest.approx(own["mean"], abs=0.15 * own["sd"])
    assert error == pytest.approx(own["sd"], rel=0.1)
    # Counts in cells give no mass to quote for real optical clusters.
    assert (summary["mass_at_pivot"] is None) == (pipeline == "counts_in_cells")
    if pipeline == "counts_in_cells":
        # Without a boost, the edge at no scatter would hold the error to 0.04.
        assert error > 0.06
        assert any("prior's edge" in each for each in summary["cautions"])
    drawn = "lensing_masses" if pipeline == "selection_bias" else "counts"
    assert Path(f"report/figures/{drawn}.csv").exists()
    assert Path("report/figures/wtheta_z1.pdf").exists() == (pipeline == "selection_bias")


def test_evidences_equal_the_integral_and_are_divided_only_on_the_same_rows(tmp_path):
    def sampled(path, options, values):
        run({"output.filename": path} | options, values)
        return load_results([path], {})[0]

    few = NUISANCE | {"mass_richness.alpha": 1.2, "mass_richness.beta": 4.0}
    nested = {"runtime.sampler": "dynesty", "dynesty.nlive": 200, "dynesty.sample": "unif"}
    drawn = {"runtime.sampler": "apriori", "apriori.nsample": 1200}
    narrow = few | {"mass_richness.ln_a": "33.7 34 34.3"}
    results = [
        sampled(tmp_path / "wide.txt", nested, few | {"mass_richness.ln_a": "33.2 34 34.8"}),
        sampled(tmp_path / "narrow.txt", drawn, narrow),
        sampled(tmp_path / "cut.txt", drawn | {"wtheta_like.theta_max": 80}, narrow),
    ]
    for result in results:
        grid = np.linspace(result.posterior.lower, result.posterior.upper, 2000)
        exact = np.log(np.exp(result.posterior.log_likelihood(grid)).mean())
        found, error = listings.log_evidence(result)
        assert found == pytest.approx(exact, abs=3 * error)
        assert error < 0.2
    assert [each["chains"] for each in listings.evidence_ratios(results)] == [["wide", "narrow"]]
