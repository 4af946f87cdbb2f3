"""The example of a stacked Compton y, from a catalogue to masses, as its docstring says."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from astropy.table import Table
from numpy.testing import assert_allclose

from clustercal import best_fit, load_pipeline, read_chains
from clustercal.workspace import init
from tests.pipelines import COSMOSIS, MPIRUN, command
from tests.statistics.test_stacked import RELATION, VALUES, arnaud_y500

pytestmark = pytest.mark.validation
COMPTON_Y, PIPELINE = "examples/compton_y.py:ComptonY", "pipelines/mass_richness.ini"
OPTIONS = {
    "pipeline.modules": "mass_richness clustering_like statistic_like",
    "statistic_like.statistic": COMPTON_Y,
}
Y_ALONE = OPTIONS | {"pipeline.values": "y.ini", "pipeline.priors": ""}


def shell(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return done.stdout


def clustercal(*words):
    return shell(Path(COSMOSIS).with_name("clustercal"), *words)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A mock whose clusters have masses from `RELATION`, and a noisy Y500 with 1 - b = 0.8."""
    with pytest.MonkeyPatch.context() as patch:
        init(folder := tmp_path_factory.mktemp("compton") / "work")
        patch.chdir(folder)
        clustercal("mock", "measurement/mock_selection_catalog.ini")
        table = Table.read(file := "catalogs/mock_selection/clusters.fits")
        richness, z = (np.array(table[name], float) for name in ("LAMBDA", "Z_LAMBDA"))
        (ln_a, alpha, beta, sigma), rng = RELATION.values(), np.random.default_rng(1)
        mass = np.exp(ln_a) * (richness / 35) ** alpha * ((1 + z) / 1.25) ** beta
        mass *= rng.lognormal(-(sigma**2) / 2, sigma, len(z))
        table["Y500"] = rng.normal(list(map(arnaud_y500, mass, z)), 2e-4)
        table.meta.clear()  # The truth is no longer that of the mock.
        table.write(file, overwrite=True)
        asked = f"own.statistics={COMPTON_Y}"
        printed = clustercal("measure", "measurement/mock_selection.ini", "-p", asked)
        assert "6 values of compton_y" in printed
        lines = [line.strip() for line in Path("examples/compton_y.py").read_text().splitlines()]
        section = "\n".join(["", *lines[lines.index("[compton_y]") :][:3], ""])
        values = Path("values/mass_richness.ini")
        values.write_text(values.read_text() + section)
        Path("y.ini").write_text("%include values/planck2015.ini" + section)
    return folder


@pytest.fixture(autouse=True)
def _in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def test_the_mass_bias_is_recovered():
    options = Y_ALONE | {"pipeline.modules": "mass_richness statistic_like"}
    posterior = load_pipeline(PIPELINE, options, VALUES)
    fit = best_fit(posterior)
    assert fit.names == ["compton_y--mass_bias", "compton_y--slope"]
    assert np.all(abs(fit.point - [0.8, 1.78]) < 3 * fit.error)
    assert fit.error[0] < 0.02
    assert fit.chi2 < 15


@pytest.mark.parametrize("relation", ["mass_richness", "richness_mass"])
def test_the_surrogate_follows_camb(relation):
    options = Y_ALONE | {"pipeline.modules": f"{relation} statistic_like"}
    options[f"{relation}.file"] = f"modules/{relation}/clustercal_{relation}.py"
    forward = {"ln_richness": 4.0, "mass_slope": 0.8, "z_slope": 0.0, "scatter": 0.1}
    own = RELATION if relation == "mass_richness" else forward
    values = {f"{relation}.{name}": value for name, value in own.items()}
    values["cosmological_parameters.omega_m"] = (0.25, 0.3, 0.35)

    def predicted(power):
        posterior = load_pipeline(PIPELINE, options | {"clustercal.power": power}, values)
        return posterior.predict(posterior.point({"cosmological_parameters.omega_m": [0.27, 0.33]}))

    exact = predicted("camb")
    assert abs(exact[0] / exact[1] - 1).min() > 0.02
    assert_allclose(predicted("surrogate"), exact, 2e-3)


@pytest.mark.skipif(not MPIRUN.exists(), reason="no mpirun in this environment")
def test_mpi_and_a_resume_give_the_serial_chain():
    options = OPTIONS | {"emcee.samples": 6, "output.filename": "resumed.txt"}
    shell(*command(options | {"output.filename": "serial.txt"}, PIPELINE))
    shell(MPIRUN, "-n", "2", *command(options | {"emcee.samples": 3}, PIPELINE), "--mpi")
    shell(*command(options | {"runtime.resume": "T"}, PIPELINE))
    serial, resumed = np.loadtxt("serial.txt"), np.loadtxt("resumed.txt")
    assert serial.shape == resumed.shape
    assert_allclose(resumed[: len(serial) // 2], serial[: len(serial) // 2], 1e-7)


def test_the_report_draws_it_and_masses_follow():
    shell(*command(OPTIONS | {"emcee.effective_samples": 300}, PIPELINE))
    [chain] = read_chains([file := "output/mass_richness_emcee.txt"])
    assert "compton_y--mass_bias" in chain.names
    clustercal("report", file, "--output", "report")
    assert Path("report/figures/stacked_compton_y.png").exists()
    assert "1 − b" in Path("report/index.html").read_text()
    mass = json.loads(Path("report/summary.json").read_text())["mass_at_pivot"]

    Table({"richness": [mass["richness"]], "z": [mass["z"]]}).write("clusters.csv")
    clustercal("masses", file, "clusters.csv", "--output", "masses.csv")
    assert np.log(Table.read("masses.csv")["M200M"][0]) == pytest.approx(mass["ln_m200m"], abs=0.01)
