"""The public names of the package, and the examples in their docstrings."""

import doctest
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import clustercal
from clustercal.inference.posterior import Posterior
from tests.fitted import quotable_folder
from tests.pipelines import NUISANCE, SDSS, WITH_COUNTS

SLOW = {"measure_wtheta", "write_report"}  # run by tests/validation/test_example.py
OF_A_CHAIN = {"load_results", "plots", "read_chains"}
OTHERS = set(dir(clustercal)) - SLOW - OF_A_CHAIN - {"InputError", "__version__"}


def run_examples(thing):
    parsed = doctest.DocTestParser().get_doctest(
        thing.__doc__, {"clustercal": clustercal}, "", "", 0
    )
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(parsed)
    assert attempted
    assert not failed


def test_the_public_names_are_listed_without_importing_them():
    code = "import clustercal, sys; print(dir(clustercal), 'numpy' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert all(f"'{name}'" in printed for name in ("Model", "DataSet", "sample", "load_pipeline"))
    assert printed.endswith("False\n")


@pytest.mark.usefixtures("default_workspace")
def test_the_examples_run():
    for name in sorted(OTHERS):
        run_examples(getattr(clustercal, name))
    run_examples(Posterior.predict)


def test_the_examples_that_need_a_chain_run(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(quotable_folder(tmp_path_factory.getbasetemp()))
    for name in sorted(OF_A_CHAIN):
        run_examples(getattr(clustercal, name))


@pytest.mark.usefixtures("workspace")
def test_a_saved_chain_is_the_same_chain_of_the_same_posterior():
    data = clustercal.read_datavector("data/sdss_dr8_ngc.fits")
    data.wtheta.w[:] *= 0.9
    values = NUISANCE | {"mass_richness.alpha": 1.2, "mass_richness.beta": (-5, 1, 9)}
    options = {
        "mass_richness.halo_bias": "sheth01",
        "pipeline.extra_output": "data_vector/wtheta_chi2",
    }
    posterior = clustercal.load_pipeline(SDSS, options, values, data)
    chain = clustercal.sample(posterior, 400, progress=False)
    Path("values/sdss_dr8.ini").write_text("; edited since")
    file = clustercal.write_chain("my chains/100%.txt", chain)
    [result] = clustercal.load_results(file)
    assert result.chain.converged
    assert np.array_equal(result.chain.samples, chain.samples)
    assert result.mismatch == pytest.approx(0, abs=1e-8)
    assert result.derived["data_vector--wtheta_chi2"][0] == pytest.approx(
        posterior.chi2(chain.samples).mean()
    )
    with pytest.raises(clustercal.InputError, match="overwrite=True"):
        clustercal.write_chain(file, chain)
    with pytest.raises(clustercal.InputError, match="write_chain first"):
        clustercal.plots.corner(chain)


@pytest.mark.usefixtures("default_workspace")
def test_a_posterior_predicts_a_statistic_that_it_does_not_fit():
    fitted, other = (
        clustercal.load_pipeline("pipelines/selection_bias.ini", each) for each in (WITH_COUNTS, {})
    )
    points = fitted.point({"richness_mass.ln_richness": [3.9, 4.1]})
    assert other.predict(points, "counts") == pytest.approx(fitted.predict(points, "counts"))
    with pytest.raises(clustercal.InputError, match="counts"):
        other.predict(points, "count")
