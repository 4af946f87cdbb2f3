"""The example scripts, when their inputs are wrong."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from astropy.table import Table

from clustercal.files import shipped_root

FILES = ["union.fits", "sizes.txt", "fractions.txt", "noise.txt"]


@pytest.fixture
def example(tmp_path, monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(shipped_root() / "examples" / name))

    monkeypatch.chdir(tmp_path)
    return run


def test_plancks_files_are_converted_once_and_each_mistake_gets_a_message(example):
    with pytest.raises(SystemExit, match=r"union\.fits is not there"):
        example("planck_sz.py", *FILES)
    union = {name: [0.2, 0.3] for name in ("RA", "DEC", "REDSHIFT", "SNR")}
    Table(union | {"COSMO": [False, True]}).write(FILES[0])
    for name, values in zip(FILES[1:], ([1, 2, 3], [0.1, 0.2], range(6)), strict=True):
        np.savetxt(name, values)
    for order in ((1, 0, 2, 3), (0, 3, 2, 1)):
        with pytest.raises(SystemExit, match="not in this order"):
            example("planck_sz.py", *(FILES[each] for each in order))
    assert not Path("catalogs").exists()

    example("planck_sz.py", *FILES)
    assert Table.read("catalogs/planck_sz.csv")["REDSHIFT"].tolist() == [0.3]
    assert Table.read("catalogs/planck_noise.csv")["patch"].tolist() == [0, 1] * 3
    with pytest.raises(SystemExit, match="exists"):
        example("planck_sz.py", *FILES)


def test_the_worked_example_says_what_to_run_first(example):
    with pytest.raises(SystemExit, match="clustercal mock measurement"):
        example("catalogue_to_figure.py")
