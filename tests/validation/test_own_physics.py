"""A user's own physics through the surrogate, MPI, a resume, the report and `masses`."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from astropy.table import Table
from numpy.testing import assert_allclose

from clustercal import load_pipeline, read_chains
from tests.pipelines import COSMOSIS, MPIRUN, command, edit
from tests.test_own_physics import DATA, use_the_example_relation

pytestmark = [pytest.mark.validation, pytest.mark.usefixtures("default_workspace")]
PIPELINE, CHAIN = "pipelines/selection_bias.ini", "output/selection_bias_emcee.txt"
MINE = """
import numpy as np
from clustercal.halos.bias import tinker10_bias

def bias(sigma):
    return 1.0 * tinker10_bias(sigma)

def isothermal(r, r200m, bias, xi_matter, core):
    return np.maximum(200 / 3 * r200m**2 / (r**2 + core**2) - 1, bias * xi_matter)

def counts(mass, z, cosmology, sigma, slope):
    f = 0.25 * (1 + sigma**-1.5) * np.exp(-1.2 / sigma**2) * (cosmology.sigma_8 / 0.8) ** 0.5
    if cosmology.sigma_8 > 10:
        f = 1.0 * f
    return -f * slope * 2.775e11 * cosmology.omega_m * cosmology.h0**2 / mass
"""


def own_physics():
    Path("my file.py").write_text(MINE)
    return use_the_example_relation() | {
        "richness_mass.mass_function": "examples/mass_function.py:emulator",
        "richness_mass.halo_bias": "my file.py:bias",
    }


def shell(*words, **how):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, **how)


def clustercal(*words, **how):
    return shell(Path(COSMOSIS).with_name("clustercal"), *words, **how)


def test_the_surrogate_follows_an_emulator_and_its_file():
    Path("my.py").write_text(MINE)
    options = use_the_example_relation() | {
        "richness_mass.mass_function": "my.py:counts",
        "pipeline.modules": "richness_mass counts_like",
        "counts_like.file": "modules/counts_like/clustercal_counts_like.py",
        "clustercal.lensing_file": "",
        "pipeline.values": "few.ini",
        "pipeline.priors": "",
    }
    values = Path("values/selection_bias.ini").read_text()
    relation = values[values.index("[richness_model]") : values.index("[selection_bias]")]
    cosmology = (
        "omega_m = 0.25 0.3 0.35\nsigma_8 = 0.7 0.8 0.9\nh0 = 0.7\nomega_b = 0.049\nn_s = 0.965"
    )
    Path("few.ini").write_text(f"[cosmological_parameters]\n{cosmology}\n{relation}")

    def counts(power):
        posterior = load_pipeline(PIPELINE, options | {"clustercal.power": power})
        where = {"omega_m": [0.27, 0.33], "sigma_8": [0.88, 0.74]}
        points = posterior.point({f"cosmological_parameters.{k}": v for k, v in where.items()})
        assert posterior.evaluator.can_batch(True) == (power == "surrogate")
        return posterior.outputs(points, ("data_vector", "counts_theory"))[0]

    before = counts("surrogate")
    assert_allclose(before, counts("camb"), 3e-3)
    # A change in a corner of the ranges, which the cache's two trial universes miss.
    edit(
        "my.py",
        "cosmology.sigma_8 > 10:\n        f = 1.0 * f",
        "cosmology.sigma_8 > 0.86:\n        f = f * (1 + 100 * (cosmology.sigma_8 - 0.86) ** 2)",
    )
    assert np.all(counts("surrogate")[0] > 1.02 * before[0])


def test_a_profile_with_a_parameter_is_sampled():
    Path("my.py").write_text(MINE)
    edit("values/mcclintock2019.ini", "\nconcentration", "\n; concentration")
    options = {"profiles_like.profile": "my.py:isothermal"}
    values = {"profile.core": (0.01, 0.1, 0.5)}
    posterior = load_pipeline("pipelines/mcclintock2019.ini", options, values, data=DATA)
    points = posterior.point({"profile.core": [0.05, 0.3]})
    together = posterior.log_likelihood(points)
    assert abs(together[0] - together[1]) > 1
    assert_allclose(together, [posterior.log_likelihood(each) for each in points])


@pytest.mark.skipif(not MPIRUN.exists(), reason="no mpirun in this environment")
def test_mpi_and_a_resume_give_the_serial_chain_unless_the_file_changes():
    options = own_physics() | {"emcee.samples": 6}
    shell(*command(options | {"output.filename": "serial.txt"}, PIPELINE), check=True)
    first = command(options | {"emcee.samples": 3}, PIPELINE)
    shell(MPIRUN, "-n", "2", *first, "--mpi", check=True)
    resume = command(options | {"runtime.resume": "T"}, PIPELINE)

    edit("my file.py", "1.0 * tinker", "1.1 * tinker")
    written, refused = Path(CHAIN).read_bytes(), shell(*resume)
    assert refused.returncode
    assert "resume" in (refused.stdout + refused.stderr).lower()
    assert Path(CHAIN).read_bytes() == written

    edit("my file.py", "1.1 * tinker", "1.0 * tinker")
    shell(*resume, check=True)
    serial, resumed = np.loadtxt("serial.txt"), np.loadtxt(CHAIN)
    assert serial.shape == resumed.shape
    assert_allclose(resumed[: len(serial) // 2], serial[: len(serial) // 2], 1e-7)


def test_the_report_and_masses_use_it_and_notice_a_change(tmp_path):
    shell(*command(own_physics() | {"emcee.effective_samples": 300}, PIPELINE), check=True)
    [chain], whole = read_chains([CHAIN]), Path(CHAIN).resolve()
    assert "richness_model--curvature" in chain.names

    done = clustercal("report", whole, "--output", "report", cwd=tmp_path)
    assert not done.returncode, done.stderr
    assert "κ" in next((tmp_path / "report").glob("*.html")).read_text()
    summary = json.loads((tmp_path / "report/summary.json").read_text())
    [mass] = [each["mass_at_pivot"] for each in summary["chains"]]
    samples, _ = chain.every_column()
    assert mass["ln_m200m"] == pytest.approx(samples["cluster_mass--ln_a"].mean(), abs=0.02)

    Table({"richness": [mass["richness"]], "z": [mass["z"]]}).write("clusters.csv")
    done = clustercal("masses", CHAIN, "clusters.csv", "--output", "masses.csv")
    assert not done.returncode, done.stderr
    found = Table.read("masses.csv")["M200M"][0]
    assert np.log(found) == pytest.approx(mass["ln_m200m"], abs=0.01)

    edit("my file.py", "1.0 * tinker", "1.001 * tinker")
    refused = clustercal("report", CHAIN, "--output", "again")
    assert refused.returncode
    assert "has changed" in refused.stderr
