"""Other observables, units and surveys, on N-body light cones and on real catalogues."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from astropy.table import Table

from clustercal import best_fit, load_pipeline
from clustercal.cli import main
from clustercal.errors import InputError
from clustercal.files import shipped_root
from tests.cones import TRUE_LN_A, measure_cone
from tests.pipelines import run

pytestmark = pytest.mark.validation
PIPELINE, CHAIN = "pipelines/mass_richness.ini", "output/mass_richness_emcee.txt"


def ln_a(data, options=None):
    """Return the best ln A and its error, at the cones' own scatter."""
    fit = best_fit(load_pipeline(PIPELINE, options, {"mass_richness.sigma": 0.3}, data))
    print(f"ln A = {fit.point[0]:.4f} +- {fit.error[0]:.4f}, chi2 {fit.chi2:.1f} for {fit.dof}")
    return fit.point[0], fit.error[0]


def measured(config, folder, *overrides):
    """Measure with a shipped config, and fill a folder for the result."""
    config = shipped_root() / "measurement" / config
    assert main(["measure", str(config), "-p", "output.file=data.fits", *overrides]) == 0
    assert main(["init", folder, "--data", "data.fits"]) == 0


def test_a_cone_in_any_unit_gives_one_right_answer(public_data, default_workspace, monkeypatch):
    found = {}
    for unit, selection in ((1e13, "gas"), (1e-6, "gas"), (1e13, "optical"), (1, "optical")):
        table = Table.read(public_data / "nbody/cone1_clusters.fits")
        table["LAMBDA_MEMBERS"] = unit * table["LAMBDA_MEMBERS"].astype(float)
        table[table["LAMBDA_MEMBERS"] > 15 * unit].write("cone.fits", overwrite=True)
        edges = " ".join(f"{unit * edge:g}" for edge in (20, 28, 41, np.inf))
        keys = f"bins.richness={edges}", f"bins.pivot={35 * unit:g}", "clusters.file=cone.fits"
        measured(
            "any_unit.ini",
            folder := f"{selection}{unit:g}",
            *keys,
            f"clusters.selection={selection}",
        )
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            found[unit, selection] = ln_a(None)
    assert found[1e13, "gas"] == pytest.approx(found[1e-6, "gas"], abs=1e-3)
    assert found[1e13, "optical"] == pytest.approx(found[1, "optical"], abs=1e-3)
    for mean, error in found.values():
        assert abs(mean - TRUE_LN_A["LAMBDA_MEMBERS"]) < 2 * error


def test_two_halves_of_a_cone_give_the_whole_cones_result(public_data, default_workspace):
    whole, west, east = (
        measure_cone(public_data, 1, "LAMBDA", 0.8, f"region.ra={ra}")
        for ra in ("110 260", "110 185", "185 260")
    )
    mean, error = ln_a(whole)
    for options in (None, {"clustercal.tie": "selection_bias photoz projection"}):
        joined = ln_a([west, east], options)
        assert joined[0] == pytest.approx(mean, abs=error / 2)
        assert joined[1] == pytest.approx(error, rel=0.2)
    with pytest.raises(InputError, match="overlap"):
        ln_a([whole, east])


def test_a_depth_that_the_randoms_lack_does_not_move_the_mass(public_data, default_workspace):
    def thinned(clusters):
        """Lose most of the poorest clusters in every other strip, 15 degrees wide."""
        lost = (np.degrees(clusters.ra) % 30 < 15) & (clusters.richness < 28)
        return clusters.select(~lost | (np.random.default_rng(0).random(len(clusters)) < 0.25))

    even, uneven = (
        measure_cone(public_data, 2, "LAMBDA", 0.8, change=change) for change in (replace, thinned)
    )
    assert even.line_of_sight.uneven_depth == 0 < uneven.line_of_sight.uneven_depth
    mean, error = ln_a(uneven)
    assert mean == pytest.approx(ln_a(even)[0], abs=error / 3)


def test_act_is_weighed_near_its_sz_masses(public_data, default_workspace, monkeypatch):
    catalogue = str(public_data / "sz/act_dr5.csv.gz")
    measured("act_dr5.ini", "act", f"clusters.file={catalogue}")
    with pytest.raises(InputError, match="init DIR --data"):
        load_pipeline(PIPELINE, {"clustercal.data_file": "data.fits"})
    monkeypatch.chdir("act")
    run(pipeline=PIPELINE)
    assert main(["masses", CHAIN, catalogue, "--output", "m.ecsv", "--definition", "M500c"]) == 0
    table = Table.read("m.ecsv")
    near = table[(abs(table["M500c"] / 2.4e14 - 1) < 0.1) & (abs(table["redshift"] - 0.52) < 0.05)]
    ratio = np.mean(near["M500C_NFW"] / near["M500c"])
    error = np.mean(near["M500C_NFW_ERR_CALIBRATION"] / near["M500C_NFW"])
    print(f"M500c over the SZ mass: {ratio:.2f}, with an error of {error:.2f} in ln")
    assert abs(np.log(ratio)) < 2 * error < 0.6


def test_sdss_and_des_y1_are_fitted_and_reported_together(public_data, default_workspace, capsys):
    catalogue = str(public_data / "des_y1/desY1a1.csv.gz")
    assert (
        main(["measure", "measurement/des_y1_public.ini", "-p", f"clusters.file={catalogue}"]) == 0
    )
    run({"emcee.effective_samples": 400}, pipeline="pipelines/sdss_des_y1.ini")
    chain = "output/sdss_des_y1_emcee.txt"
    assert main(["report", chain, "--output", "report"]) == 0
    summary = json.loads(Path("report/summary.json").read_text())
    sdss, des = summary["surveys"]
    assert summary["quotable"]
    tests = [each["against_shared_relation"] for each in (sdss, des)]
    assert tests[0]["ln_mass"] == pytest.approx(-tests[1]["ln_mass"], abs=0.1 * tests[0]["sd"])
    assert (len(sdss["bias"]), len(des["bias"])) == (6, 9)
    mass = des["mass_at_pivot"]
    mcclintock = 3.08e14 * (mass["richness"] / 40) ** 1.356 * ((1 + mass["z"]) / 1.35) ** -0.3
    assert abs(mass["ln_m200m"] - np.log(mcclintock)) < 3 * mass["sd"]
    assert main(["masses", chain, catalogue, "--output", "m.fits"]) == 1
    assert "--survey 2 for data/des_y1_public.fits" in capsys.readouterr().err
    assert main(["masses", chain, catalogue, "--output", "m.fits", "--survey", "2"]) == 0
    assert np.mean(Table.read("m.fits")["M200M_FLAG"] % 8 == 0) > 0.9
