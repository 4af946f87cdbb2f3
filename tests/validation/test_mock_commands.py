"""The demo and the light cone, through the commands that users type."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import clustercal
from clustercal import cli
from clustercal.files import shipped_root
from tests.pipelines import edit

pytestmark = pytest.mark.validation


def test_the_demo_recovers_the_truth_remakes_the_shipped_vector_and_runs_twice(tmp_path, capfd):
    folder, results = tmp_path / "my demo", []
    for _ in range(2):
        assert cli.main(["demo", str(folder)]) == 0
        results.append(capfd.readouterr().out.partition("Mass-richness relation of the mock")[2])
    assert results[0] == results[1]
    assert "cosmosis pipelines/mass_richness.ini" in results[0]
    page = Path(re.search("The report is (.*)", results[0])[1])
    summary = json.loads(page.with_name("summary.json").read_text())
    assert page.is_file()
    assert summary["converged"]

    made = clustercal.read_datavector(folder / "output" / "demo_wtheta.fits")
    for name in ("ln_a", "alpha", "beta"):
        found = summary["parameters"][f"mass_richness--{name}"]
        assert abs(found["mean"] - made.truth[f"mass_richness--{name}"]) < 2.5 * found["sd"]
    shipped = clustercal.read_datavector(shipped_root() / "data" / "mock_selection.fits").wtheta
    # One cluster more or fewer changes the randoms. Another seed would differ by 1.4.
    assert np.std((made.wtheta.w - shipped.w) / shipped.error) < 0.4
    assert made.wtheta.covariance_method == shipped.covariance_method
    print("\nThe demo", results[0].partition("\n\n")[0])


def test_the_joint_demo_recovers_the_mass_and_the_cosmology(tmp_path, capfd):
    assert cli.main(["demo", str(tmp_path), "--joint"]) == 0
    result = capfd.readouterr().out.partition("Mass-richness relation of the mock")[2]
    found = {x[0]: x[1:] for x in re.findall(r"(\w+) += +(\S+) \+- (\S+) +truth (\S+)", result)}
    assert set(found) == {"ln_a", "boost", "omega_m", "sigma_8"}
    for mean, sd, truth in np.array(list(found.values()), float):
        assert abs(mean - truth) < 2.5 * sd
    assert "the chain converged" in result
    assert "lensing_checks" in Path(re.search("The report is (.*)", result)[1]).read_text()
    print("\nThe joint demo", result.partition("\n\n")[0])


def test_pinocchio_halos_give_back_their_mass(public_data, workspace):
    file = public_data / "halos" / "pinocchio.example.plc.out"
    assert cli.main(["mock", "measurement/mock_halos_catalog.ini", "-p", f"halos.file={file}"]) == 0
    assert cli.main(["measure", "measurement/mock_halos.ini"]) == 0
    truth = clustercal.read_datavector("output/mock_halos.fits").truth
    edit("values/planck2015.ini", "a_s = 2.141e-9", "sigma_8 = 0.8")
    values = {"projection.q": 1, "projection.g": 0} | truth
    del values["mass_richness--ln_a"]
    options = {"clustercal.data_file": "output/mock_halos.fits"}
    fit = clustercal.best_fit(clustercal.load_pipeline("pipelines/sdss_dr8.ini", options, values))
    [ln_a], [error] = fit.point, fit.error
    print(f"\nPINOCCHIO: ln A = {ln_a:.2f} +- {error:.2f}, chi2 {fit.chi2:.1f} for {fit.dof}")
    assert abs(ln_a - 33.15) < 3 * error < 0.9
