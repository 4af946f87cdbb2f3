from dataclasses import replace

import numpy as np
import pytest
from cosmosis import CosmosisConfigurationError
from getdist import loadMCSamples
from matplotlib.mathtext import MathTextParser
from numpy.testing import assert_allclose

from clustercal import load_pipeline, load_results, read_chains
from clustercal.parameters import PARAMETERS
from clustercal.report.command import chain_summary, getdist_files
from clustercal.report.tables import as_formula
from clustercal.report.verdict import checks
from tests.fitted import CHAIN
from tests.pipelines import SDSS, add_module, run

pytestmark = pytest.mark.usefixtures("fitted")
LN_A = "mass_richness--ln_a"


def test_getdist_loads_the_chain_without_burn_in(tmp_path):
    [result] = load_results(CHAIN)
    for name, text in getdist_files(result, "chain").items():
        (tmp_path / name).write_text(text)
    samples, chain = loadMCSamples(str(tmp_path / "chain"), no_cache=True), result.chain
    assert samples.paramNames.list() == chain.names
    assert_allclose(samples.getMeans(), chain.mean, rtol=1e-7)
    assert_allclose(np.sqrt(samples.getVars()), chain.sd, rtol=1e-5)
    assert samples.loglikes.min() == pytest.approx(-chain.log_posterior.max())
    assert samples.paramNames.parWithName("mass_richness--alpha").label == r"\alpha"
    assert samples.ranges.getUpper(LN_A) == result.posterior.upper[0]


def test_every_label_is_a_formula():
    for text in [*(each.symbol for each in PARAMETERS.values()), "my_own #1 {$"]:
        MathTextParser("path").parse(f"${as_formula(text)}$")
    assert as_formula("ln A") == r"\ln\,A"


def reweight(folder, options=(), values=None):
    chain = folder / "reweighted.txt"
    given = {"runtime.sampler": "importance", "importance.input": CHAIN, "output.filename": chain}
    run(given | {"wtheta_like.covariance": "jackknife"} | dict(options), values)
    return chain


def test_importance_sampling_multiplies_the_posterior_by_the_new_prior(tmp_path):
    [old] = read_chains(CHAIN)
    mean, sd = old.mean[0] + 0.5 * old.sd[0], 3 * old.sd[0]
    (priors := tmp_path / "priors.ini").write_text(f"[mass_richness]\nln_a = gaussian {mean} {sd}")
    [result] = load_results(reweight(tmp_path, {"pipeline.priors": f"priors/table1.ini {priors}"}))
    weights = old.weights * np.exp(-(((old.samples[:, 0] - mean) / sd) ** 2) / 2)
    expected = np.average(old.samples[:, 0], weights=weights)
    found = chain_summary(result)["parameters"][LN_A]
    assert found["mean"] == pytest.approx(expected, abs=0.08 * old.sd[0])
    assert 0.7 < found["ess"] / old.ess.min() < 0.8
    assert np.isin(result.chain.samples[:, 0], old.samples[:, 0]).all()
    assert result.mismatch == pytest.approx(0, abs=1e-6)


def test_importance_sampling_cannot_fix_a_parameter(tmp_path):
    with pytest.raises(CosmosisConfigurationError, match="varies mass_richness--beta"):
        reweight(tmp_path, values={"mass_richness.beta": 0})


def test_the_verdict_says_when_lensing_is_multiplied_in():
    [result] = load_results(CHAIN)
    shear = add_module("cosmic_shear", "block['shear_cl', 'ell'] = np.arange(2.0, 9.0)")
    with_shear = replace(result, posterior=load_pipeline(SDSS, shear))
    found = [any("as if independent" in x.text for x in checks(y)) for y in (result, with_shear)]
    assert found == [False, True]


def test_a_figures_key_names_outside_data():
    [result] = load_results(CHAIN)
    bao = add_module("flat_bao", "block['likelihoods', 'bao_like'] = 0.0")
    assert replace(result, posterior=load_pipeline(SDSS, bao)).fitted_to == "clustering + bao"


def test_getdist_gets_the_derived_parameters(tmp_path):
    name = "cluster_bias--bias_0"
    [result] = load_results(reweight(tmp_path, {"pipeline.extra_output": "cluster_bias/bias#6"}))
    for file, text in getdist_files(result, "chain").items():
        (tmp_path / file).write_text(text)
    samples = loadMCSamples(str(tmp_path / "chain"), no_cache=True)
    assert samples.paramNames.parWithName(name).isDerived
    assert samples.mean(name) == pytest.approx(result.derived[name][0])
