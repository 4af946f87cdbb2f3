"""The example script, and those examples in docstrings that take long."""

import runpy

import pytest

import clustercal
from clustercal import cli
from tests.pipelines import run
from tests.test_python import run_examples

pytestmark = pytest.mark.validation


def test_the_script_goes_from_a_mock_catalogue_to_its_true_mass(default_workspace):
    assert cli.main(["mock", "measurement/mock_selection_catalog.ini"]) == 0
    names = runpy.run_path("examples/catalogue_to_figure.py")
    truth = names["data"].truth["mass_richness--ln_a"]
    assert names["ln_mass"] == pytest.approx(truth, abs=3 * names["error"])
    assert (default_workspace / "output/example_mass_richness.pdf").stat().st_size > 5000
    run_examples(clustercal.measure_wtheta)


@pytest.mark.usefixtures("default_workspace")
def test_the_example_of_a_report_runs():
    run({"emcee.effective_samples": 400})
    run_examples(clustercal.write_report)
