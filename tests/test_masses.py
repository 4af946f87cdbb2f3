from pathlib import Path

import numpy as np
import pytest
from astropy.table import Table

from clustercal import masses, read_chains
from clustercal.errors import InputError
from tests.fitted import CHAIN, quotable_folder
from tests.pipelines import SHORT, run

ROWS = """ID;Lambda;Redshift;Dec;Code
007;35;0,25;27,233412917827273;9007199254740993
008;90;0,3;1,5;
009;12;0,2;2;3
010;900;0,5;3;4
011;;0,2;4;5
012;30;-1;5;6
"""


@pytest.fixture(autouse=True)
def catalog(tmp_path_factory, tmp_path, monkeypatch):
    monkeypatch.chdir(quotable_folder(tmp_path_factory.getbasetemp()))
    (tmp_path / "in.csv").write_text(ROWS)
    return tmp_path / "in.csv"


def test_each_row_gets_the_chains_mass_with_errors_and_a_flag(catalog, tmp_path):
    masses.run(CHAIN, catalog, tmp_path / "out.fits")
    table, [chain] = Table.read(tmp_path / "out.fits"), read_chains([CHAIN])
    named = dict(zip((x.partition("--")[2] for x in chain.names), chain.samples.T, strict=True))
    ln_a, alpha, beta = (named[name] for name in ("ln_a", "alpha", "beta"))
    sigma = np.sqrt(named["sigma"] ** 2 + named["boost_variance"] * np.maximum(named["boost"], 0))
    each = ln_a + alpha * np.log(90 / 35) + beta * np.log(1.3 / 1.25)
    mass, total, calibration = (table[name][1] for name in masses.COLUMNS[:3])
    assert np.log(mass) == pytest.approx(each.mean())
    assert calibration / mass == pytest.approx(each.std())
    assert total / mass == pytest.approx(np.sqrt(each.var() + np.mean(sigma**2)))
    assert (table["M200M_FLAG"] % masses.FROM_PRIOR).tolist() == [0, 0, 1, 3, 4, 4]
    assert (table.meta["CAL_OM"], table.meta["CAL_SIG8"]) == pytest.approx((0.309, 0.816), abs=1e-3)
    assert table.meta["CAL_SCAT"] == pytest.approx(np.sqrt(np.mean(sigma**2)), abs=1e-3)
    assert f"with ln sigma_8 {table.meta['CAL_DSIG']:.1f}"[:-1] in table.meta["MASSCAL"]
    assert table["M200M"].mask.tolist() == [False] * 4 + [True] * 2


@pytest.mark.parametrize("suffix", [".fits.gz", ".ecsv"])
def test_the_users_own_columns_come_through_unchanged(catalog, tmp_path, suffix):
    masses.run(CHAIN, catalog, tmp_path / f"out{suffix}")
    table = Table.read(tmp_path / f"out{suffix}")
    assert table["ID"][0] == "007"
    assert table["Dec"][0] == 27.233412917827273
    assert table["Code"].tolist()[:3] == [9007199254740993, None, 3]


def test_columns_can_be_named_and_an_earlier_output_replaced(tmp_path):
    Table({"NGAL": [35.0], "ZP": [0.25], "MAGS": [[1.0, 2.0]]}).write(tmp_path / "in.fits")
    with pytest.raises(InputError, match="no richness column among NGAL"):
        masses.run(CHAIN, tmp_path / "in.fits", tmp_path / "out.h5")
    for _ in range(2):
        names = ["clusters.richness=NGAL", "clusters.z=ZP"]
        masses.run(CHAIN, tmp_path / "in.fits", tmp_path / "out.h5", names)
    [row] = Table.read(tmp_path / "out.h5")
    assert np.log(row["M200M"]) == pytest.approx(read_chains([CHAIN])[0].mean[0])
    assert row["MAGS"].tolist() == [1, 2]


def test_an_unconverged_chain_gives_no_masses(catalog, tmp_path):
    run(SHORT | {"output.filename": tmp_path / "short.txt"})
    with pytest.raises(InputError, match="has not converged"):
        masses.run(tmp_path / "short.txt", catalog, tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()


def test_no_other_file_is_overwritten(catalog):
    for output in (catalog, Path(CHAIN), Path("data/sdss_dr8_ngc.fits")):
        with pytest.raises(InputError, match="would be overwritten"):
            masses.run(CHAIN, catalog, output)
    assert catalog.read_text() == ROWS


def test_a_table_of_masses_that_the_user_has_added_to_is_not_overwritten(catalog, tmp_path):
    masses.run(CHAIN, catalog, output := tmp_path / "out.ecsv")
    table = Table.read(output)
    table["MINE"] = 1
    table.write(output, overwrite=True)
    with pytest.raises(InputError, match="has changed since"):
        masses.run(CHAIN, catalog, output)
    with pytest.raises(InputError, match="exists and is not from"):
        masses.run(CHAIN, catalog, output.rename(tmp_path / "moved.ecsv"))


def test_a_cds_table_keeps_its_values(tmp_path):
    rules = "-" * 60
    (tmp_path / "ReadMe").write_text(
        f"Byte-by-byte Description of file: in.dat\n{rules}\nBytes Format Units Label Notes\n"
        f"{rules}\n 1- 4 F4.2 --- z Redshift\n 6- 7 I2 --- lambda Richness\n{rules}\n"
    )
    (tmp_path / "in.dat").write_text("0.25 35\n0.21 90\n")
    masses.run(CHAIN, tmp_path / "in.dat", tmp_path / "out.fits")
    table = Table.read(tmp_path / "out.fits")
    assert (table["z"].tolist(), table["lambda"].tolist()) == ([0.25, 0.21], [35, 90])


@pytest.mark.parametrize("suffix", [".fits", ".hdf5"])
def test_a_sentinel_gets_no_mass_and_hours_stay_hours(catalog, tmp_path, suffix):
    catalog.write_text("ra,dec,z,lambda\nh,deg,,\n10.5,20,0.25,35\n11,21,0.25,999\n12,22,0.25,\n")
    masses.run(CHAIN, catalog, output := tmp_path / f"out{suffix}")
    table = Table.read(output)
    assert (table["M200M_FLAG"].tolist(), table["ra"].unit) == ([0, 4, 4], "h")


def test_a_logarithm_gives_masses_only_through_a_formula(catalog, tmp_path):
    catalog.write_text(f"ra,dec,z\n1,2,0.2\n\nz,ln_n,code\n0.25,{np.log(35)},7\n0.3,-99,8\n")
    keys, output = ["clusters.table=2", "clusters.richness=ln_n"], tmp_path / "out.csv"
    with pytest.raises(InputError, match=r"-p clusters.richness=exp\(ln_n\)"):
        masses.run(CHAIN, catalog, output, keys)
    masses.run(CHAIN, catalog, output, [keys[0], "clusters.richness=exp(ln_n)"])
    pivot, missing = Table.read(output)
    assert np.log(pivot["M200M"]) == pytest.approx(read_chains([CHAIN])[0].mean[0])
    assert missing["M200M_FLAG"] == masses.NO_MASS


def test_the_parts_of_a_sexagesimal_angle_are_copied_as_they_are(catalog, tmp_path):
    catalog.write_text("RAh,RAm,RAs,z,lambda\n1,2,3.5,0.25,35\n")
    for _ in range(2):
        masses.run(CHAIN, catalog, tmp_path / "out.csv")
    names = Table.read(tmp_path / "out.csv").colnames
    assert names == ["RAh", "RAm", "RAs", "z", "lambda", *masses.COLUMNS]
