"""The examples of the manual of version 0.1.0, run page by page in a folder of that version."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pipelines import MPIRUN
from tests.released.conftest import released_folder  # noqa: F401
from tests.released.manual import PAGES, blocks

pytestmark = [pytest.mark.validation, pytest.mark.usefixtures("released_folder")]
# These are run in the source folder, and are no part of the product.
FOR_DEVELOPERS = r"(?m)^(make |pytest |.*python benchmarks/|export PATH).*\n"
FEW_COSMOLOGIES = " ".join(
    f"cosmological_parameters.{each}"
    for each in ("omega_m=0.3", "h0=0.7", "omega_b=0.049", "n_s=0.965")
)
SMALL = "region.ra='150 190' region.dec='0 30' region.area= jackknife.patches=60"
# What the prose around a block says to do, and caps on the longest runs.
EDITS = {
    "mkdir catalogs\n": "ln -s ../catalogs .\n",
    "PAPER=": "cd paper\nPAPER=",
    "clustercal study physics pipelines/mass_richness.ini": "cd ../default\nPAPER=\n\\g<0>",
    r"pipelines/joint_cosmology.ini\n": "pipelines/joint_cosmology.ini -p emcee.samples=200 "
    f"-v {FEW_COSMOLOGIES}\n",
    r"cosmosis pipelines/(selection_bias|counts_in_cells).ini(?=\n)": r"\g<0> -p emcee.samples=200",
    "output.filename=output/(cells|cross).txt": r"\g<0> emcee.samples=200",
    r"randoms.multiple=30": rf"\g<0> {SMALL}",
    # The changelog's step: a fit with no boost gives no masses.
    "clustercal masses output/": "clustercal init boosted\n"
    "(cd boosted && cosmosis pipelines/sdss_dr8.ini)\nclustercal masses boosted/output/",
    # And its step for a prior on the share of blends.
    "output.filename=output/tight.txt": r"\g<0> -v projection.f='0 0.01 0.2'",
    "cp forecast/": "clustercal init new\ncp new/forecast/",
    # Each is a run of its own in the manual.
    "cosmosis pipelines/sdss_dr8.ini -p emcee.samples=100": r"\g<0> clustercal.overwrite=T",
    "clustercal study assembly-bias": "clustercal measure measurement/mock_sdss.ini\n\\g<0>",
}
SUMMARY = {"converged", "problem", "parameters", "derived", "chi2", "dof", "p_value"}
SUMMARY |= {"mass_at_pivot", "bias", "cautions", "null_tests", "chains"}
PARAMETER = {"mean", "sd", "ess", "best", "at_prior_edge", "set_by_prior"}


@pytest.mark.parametrize("page", [each for each in PAGES if blocks(each, "sh")])
def test_the_shell_examples_run(page, request):
    script = re.sub(FOR_DEVELOPERS, "", "".join(blocks(page, "sh")))
    for old, new in EDITS.items():
        script = re.sub(old, new, script)
    if "clustercal init paper" in script:  # The changelog's step for new folders and matter_w.
        script = script.replace("mass_richness", "baxter2016")
    if "mpirun" in script and not MPIRUN.exists():
        pytest.skip("no mpirun in this environment")
    if re.search("catalogs|measurement/sdss|study (physics|robustness)", script):
        data = request.getfixturevalue("public_data")
        Path("catalogs").mkdir()
        for path in (*data.glob("sdss/*"), *data.glob("maps/*")):
            Path("catalogs", path.name).symlink_to(path)
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    subprocess.run(["bash", "-exc", script], env=os.environ | {"PATH": path}, check=True)
    for file in Path().glob("**/report*/summary.json"):
        summary = json.loads(file.read_text())
        assert summary.keys() >= SUMMARY
        assert all(each.keys() >= PARAMETER for each in summary["parameters"].values())


@pytest.mark.parametrize("page", [each for each in PAGES if blocks(each, "python")])
def test_the_python_examples_run(page):
    exec("".join(blocks(page, "python")), {})
