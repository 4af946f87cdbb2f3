"""Each command, stopped in the middle of writing a file.

A limit on file size stands for a full disk. With the limit's signal left at its default, the
process is instead killed at that very write, with no chance to clean up.
"""

import subprocess
import sys
from pathlib import Path

import pytest

from clustercal import read_chains
from tests.pipelines import COSMOSIS, NUISANCE, command, init_wtheta

pytestmark = pytest.mark.validation
LIMITED = """
import resource, runpy, signal, sys
_, action, limit, *sys.argv = sys.argv
signal.signal(signal.SIGXFSZ, getattr(signal, action))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (int(limit), int(limit)))
runpy.run_path(sys.argv[0], run_name="__main__")
"""
FATES = pytest.mark.parametrize("fate", ["SIG_IGN", "SIG_DFL"], ids=["disk full", "killed"])
CHAIN = "output/sdss_dr8_emcee.txt"
SMALL = "region.ra=150,190 region.dec=0,30"
# Each command, and what its second run changes.
COMMANDS = {
    "mock": (f"mock measurement/mock_sdss_catalog.ini -p {SMALL}", "mock.seed=2"),
    "measure": (
        "measure measurement/mock_sdss.ini -p jackknife.patches=150 bins.n_theta=2",
        "bins.theta_max=90",
    ),
    "report": (f"report {CHAIN} --output report", ""),
    "masses": (f"masses {CHAIN} catalogs/mock_sdss/clusters.fits --output masses.fits", ""),
    "study": ("study physics pipelines/sdss_dr8.ini --output study", ""),
    "forecast": ("forecast --survey SPT --output forecast_out", "--r 0.3"),
}


def arguments(line):
    return [Path(COSMOSIS).with_name("clustercal"), *(w.replace(",", " ") for w in line.split())]


def limited(folder, fate, limit, command):
    launch = [sys.executable, "-B", "-c", LIMITED, fate, str(limit), *command]
    return subprocess.run(launch, cwd=folder, capture_output=True, text=True)


def visible_files(folder):
    paths = (path for path in folder.rglob("*") if ".partial" not in str(path) and path.is_file())
    return {path: path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    init_wtheta(folder)
    # Only a fit with a boost gives masses.
    boosted = "pipeline.modules=mass_richness clustering_like", "clustering_like.statistic=wtheta"
    boosted += ("clustering_like.file=modules/clustering_like/clustercal_clustering_like.py",)
    launch = [COSMOSIS, "pipelines/sdss_dr8.ini", "-v", "selection_bias.boost=-0.5 0.2 1.5"]
    subprocess.run([*launch, "-p", *boosted], cwd=folder, check=True)
    for line, _ in COMMANDS.values():
        subprocess.run(arguments(line), cwd=folder, check=True, capture_output=True)
    return folder


@FATES
@pytest.mark.parametrize("name", COMMANDS)
def test_earlier_results_survive(finished, name, fate):
    before = visible_files(finished)
    result = limited(finished, fate, 10_000, arguments(" ".join(COMMANDS[name])))
    assert result.returncode != 0
    if fate == "SIG_IGN":
        assert "Free some space" in result.stderr
        assert "Traceback" not in result.stderr
    after = visible_files(finished)
    assert [path for path in before | after if before.get(path) != after.get(path)] == []


@FATES
def test_a_chain_that_is_cut_short_is_not_converged_and_resumes(workspace, fate):
    command = [COSMOSIS, "pipelines/sdss_dr8.ini"]
    result = limited(workspace, fate, 300_000, command)  # bytes, or about 40 steps
    assert result.returncode != 0
    if fate == "SIG_IGN":
        assert "Free some space" in result.stdout
        assert "Traceback" not in result.stderr
    [cut] = read_chains([CHAIN])
    assert not cut.converged
    subprocess.run([*command, "-p", "runtime.resume=T"], check=True, capture_output=True)
    [whole] = read_chains([CHAIN])
    assert whole.converged
    kept = len(cut.file.rows) // 32 * 32
    assert (whole.file.rows[:kept] == cut.file.rows[:kept]).all()


def test_nautilus_resumes_after_a_kill_while_it_saves(workspace):
    options = {"n_live": 300, "n_eff": 800, "n_networks": 1}
    line = command(
        {"runtime.sampler": "nautilus"} | {f"nautilus.{k}": v for k, v in options.items()}
    )
    fixed = ["-v", *(f"{name}={value}" for name, value in NUISANCE.items())]
    assert limited(workspace, "SIG_DFL", 250_000, line + fixed).returncode < 0
    resumed = subprocess.run([*line, "runtime.resume=T", *fixed], check=True, capture_output=True)
    assert b"Resuming Nautilus" in resumed.stdout + resumed.stderr
    assert read_chains(["output/sdss_dr8_nautilus.txt"])[0].converged
