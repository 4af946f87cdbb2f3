"""Each way to install, into an environment outside the checkout that borrows its dependencies."""

import subprocess
import sys
from pathlib import Path

import pytest

from clustercal import read_chains
from clustercal.inference.ensemble import default_walkers
from tests.pipelines import SHORT, command

pytestmark = pytest.mark.validation
CHECKOUT = Path(__file__).parents[2]


def call(*arguments, **keywords):
    return subprocess.run(arguments, check=True, capture_output=True, text=True, **keywords).stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    clone = tmp_path_factory.mktemp("clone")
    call("git", "clone", CHECKOUT, clone)
    call(sys.executable, "-m", "build", cwd=clone)
    return {
        "wheel": next(clone.glob("dist/*.whl")),
        "sdist": next(clone.glob("dist/*.tar.gz")),
        "git": f"git+{clone.as_uri()}",
    }


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_installed_read_only_package_runs_a_pipeline(sources, kind, tmp_path):
    environment, folder = tmp_path / "env", tmp_path / "my work"
    python = environment / "bin/python"
    call(sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", environment)
    call(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", sources[kind])
    call("chmod", "-R", "a-w", environment)
    try:
        call(environment / "bin/clustercal", "init", folder, cwd=tmp_path)
        call(python, *command(SHORT), cwd=folder)
    finally:
        call("chmod", "-R", "u+w", environment)
    [chain] = read_chains([folder / "output/sdss_dr8_emcee.txt"])
    assert str(environment) not in chain.file.ini("params")
    assert len(chain.file.rows) == 5 * default_walkers(len(chain.names), guided=True)
