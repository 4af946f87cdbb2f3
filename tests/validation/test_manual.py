"""Every shell command in the README and the manual, run page by page in an empty folder."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from astropy.table import Table

from clustercal import read_chains
from clustercal.files import shipped_root
from clustercal.workspace import init
from tests.pipelines import MPIRUN
from tests.test_docs import PAGES, blocks

pytestmark = pytest.mark.validation
FOR_DEVELOPERS = r"(?m)^(make |export PATH).*\n"
# What the prose around a block says to do.
EDITS = {
    "mkdir catalogs\n": "ln -s ../catalogs .\n",
    "clustercal init both": "cp data/sdss_dr8_ngc.fits sdss.fits\n"
    "clustercal measure measurement/des_y1_public.ini -p output.file=des.fits\n\\g<0>",
}


def link_catalogues(data, folder):
    folder.mkdir()
    for path in (*data.glob("sdss/*"), *data.glob("des_y1/*.*"), *data.glob("maps/*")):
        (folder / path.name).symlink_to(path)
    (folder / "des_y1_lensing").symlink_to(data / "des_y1/lensing")


def write_own_survey():
    """Give the config of the page on one's own survey the files of a mock."""
    Path("my.ini").write_text(blocks("your_survey.md", "ini")[0])
    config = shipped_root() / "measurement/mock_selection_catalog.ini"
    subprocess.run([sys.executable, "-m", "clustercal", "mock", config], check=True)
    for name in ("clusters.fits", "randoms.fits"):
        shutil.move(f"catalogs/mock_selection/{name}", name)
    # The page on Python stacks a Compton y.
    clusters = Table.read("clusters.fits")
    clusters["Y500"] = 1e-6 * clusters["LAMBDA"] ** 2
    clusters.write("clusters.fits", overwrite=True)


@pytest.mark.parametrize("page", [each for each in PAGES if blocks(each, "sh")])
def test_the_commands_of_a_page_run(page, public_data, tmp_path, monkeypatch):
    script = re.sub(FOR_DEVELOPERS, "", "".join(blocks(page, "sh")))
    for old, new in EDITS.items():
        script = re.sub(old, new, script)
    if "mpirun" in script and not MPIRUN.exists():
        pytest.skip("no mpirun in this environment")
    monkeypatch.chdir(tmp_path)
    if not script.startswith("clustercal init"):
        init(tmp_path)
    link_catalogues(public_data, tmp_path / "catalogs")
    if "my.ini" in script:
        write_own_survey()
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    subprocess.run(["bash", "-exc", script], env=os.environ | {"PATH": path}, check=True)
    for file in tmp_path.glob("**/output/*_emcee.txt"):
        assert read_chains([file])[0].converged
