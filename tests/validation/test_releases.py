"""Today's code in folders that each release made, with the chains that it ran there."""

import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import clustercal
from clustercal.cli import main
from clustercal.files import shipped_root
from tests.pipelines import COSMOSIS, SDSS

pytestmark = pytest.mark.validation
COMMITS = {"0.1.0": "e89b153", "0.2.0": "1de0715"}
CHAIN = "output/sdss_dr8_emcee.txt"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Return a function that gives a release's source, and a folder in which it has run a chain."""

    @cache
    def made(version):
        source, folder = (tmp_path_factory.mktemp(name) for name in ("source", "work"))
        git = subprocess.run(
            ["git", "archive", COMMITS[version]], cwd=Path(__file__).parents[2], capture_output=True
        )
        if git.returncode:
            pytest.skip("this needs a clone with the project's history")
        subprocess.run(["tar", "-x"], cwd=source, input=git.stdout, check=True)
        own = {"PYTHONPATH": str(source), "XDG_CACHE_HOME": str(source / "cache")}
        for command in ([sys.executable, "-m", "clustercal", "init", "."], [COSMOSIS, SDSS]):
            subprocess.run(command, cwd=folder, env=os.environ | own, check=True)
        # The changelog's step for 0.1.0, whose folders name the place where it was installed.
        common = folder / "pipelines/common.ini"
        common.write_text(common.read_text().replace(str(source), str(shipped_root())))
        return source, folder

    return made


@pytest.mark.parametrize("version", COMMITS)
def test_its_data_vectors_open_and_its_pipelines_run(version, release, monkeypatch):
    monkeypatch.chdir(release(version)[1])
    assert all(clustercal.read_datavector(path).samples for path in Path("data").glob("*.fits"))
    # Users must measure the data of the others for themselves.
    others = {"common", "des_y1_joint", "mcclintock2019", "sdss_des_y1"}
    for path in Path("pipelines").glob("*.ini"):
        if path.stem not in others:
            posterior = clustercal.load_pipeline(path, {"clustercal.power": "camb"})
            assert np.isfinite(posterior.log_posterior(posterior.start)), path


@pytest.mark.parametrize("version", COMMITS)
def test_its_chain_is_reported_whole_but_not_quoted(version, release, monkeypatch):
    monkeypatch.chdir(release(version)[1])
    [chain] = clustercal.read_chains([CHAIN])
    assert chain.file.rows == pytest.approx(np.loadtxt(CHAIN))
    main(["report", CHAIN, "--output", "report"])
    summary = json.loads(Path("report/summary.json").read_text())
    ln_a = summary["parameters"]["mass_richness--ln_a"]
    assert (ln_a["mean"], ln_a["sd"]) == pytest.approx((chain.mean[0], chain.sd[0]))
    assert not summary["quotable"]


@pytest.mark.parametrize("page", ["file_formats", "mocks", "python"])
def test_the_python_examples_of_the_last_release_run(page, release, monkeypatch):
    """test_released_manual.py has those of the first."""
    source, folder = release("0.2.0")
    monkeypatch.chdir(folder)
    text = (source / "docs" / f"{page}.md").read_text()
    exec("".join(re.findall(r"(?s)```python\n(.*?)```", text)), {})
    if page == "python":
        script = "".join(re.findall(r"(?s)```sh\n(.*?)```", text))
        path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        subprocess.run(["bash", "-exc", script], env=os.environ | {"PATH": path}, check=True)
