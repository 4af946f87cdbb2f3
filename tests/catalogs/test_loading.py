import gzip
from dataclasses import replace

import h5py
import numpy as np
import pytest
from astropy.table import Table

from clustercal.catalogs import tables
from clustercal.catalogs.loading import CatalogueFile, ClusterFile, read_clusters, read_randoms
from clustercal.errors import InputError

VALUES = {
    "ra": [10.5, 200.25, 350.0],
    "dec": [-5.5, 20.0, 61.25],
    "z": [0.25, 0.125, 0.5],
    "z_err": [0.0078125, 0.015625, 0.03125],
    "richness": [20.5, 33.0, 101.25],
}
ROWS = list(zip(*VALUES.values(), strict=True))
LAYOUTS = {
    "public": "RA DEC Z_LAMBDA Z_LAMBDA_ERR LAMBDA",
    "internal": "RA DEC Z_LAMBDA Z_LAMBDA_E LAMBDA_CHISQ",
    "vizier": "RAJ2000 DEJ2000 zlambda e_zlambda lambda",
    "home-made": "Ra dec Redshift z_err Richness",
}


def table(layout="public"):
    return Table(list(VALUES.values()), names=LAYOUTS[layout].split())


def lines(separator):
    return "".join(separator.join(map(str, row)) + "\n" for row in ROWS)


def assert_clean(path, **keys):
    clusters = read_clusters(ClusterFile(path, **keys))
    clusters = replace(clusters, ra=np.degrees(clusters.ra), dec=np.degrees(clusters.dec))
    for name, values in VALUES.items():
        np.testing.assert_allclose(clusters[name], values, rtol=1e-14)


def written(tmp_path, content, name="clusters.fits"):
    content.write(tmp_path / name)
    return tmp_path / name


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("suffix", ["fits", "fits.gz", "csv", "ecsv", "parquet", "hdf5"])
def test_every_layout_reads_in_every_format(layout, suffix, tmp_path, recwarn):
    assert_clean(written(tmp_path, table(layout), f"clusters.{suffix}"))


def test_fits_is_read_in_chunks_past_float32_and_vector_columns(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "CHUNK_BYTES", 1)
    content = Table({name: column.astype("f4") for name, column in table().items()})
    content["PZ"], content["Z"] = np.ones((3, 21)), [9.0] * 3
    assert_clean(path := written(tmp_path, content))
    with pytest.raises(InputError, match="PZ has 21 values in each row"):
        read_clusters(ClusterFile(path, richness="pz"))


HEADER = "ra,dec,z,z_err,richness\n"
TEXTS = {
    "windows": "\ufeff" + (HEADER + lines(",")).replace("\n", "\r\n"),
    "german": (HEADER.replace(",", ";") + lines(";")).replace(".", ","),
    "title": "Clusters, 2024,,,\n,,,,\n" + HEADER + lines(",").replace("\n", "\n,,,,\n\n"),
    "hash in a name": "name,"
    + HEADER
    + "".join(f"A #1,{row}\n# note, 1\n" for row in lines(",").split()),
    "line break in a name": "n,name,"
    + HEADER
    + "".join(f"7,A,{row}\n" for row in lines(",").split()).replace("A", '"A\nB"', 1),
    "units": HEADER + "deg,deg,,,\n" + lines(", "),
    "savetxt": "# made in 2024 by code 3\n# ra dec z z_err richness\n" + lines("   "),
    "quoted": '"RA (deg)","Dec (deg)","z","z err","richness"\n'
    + lines(",").replace("20.5", '"20.5"'),
    "negative ra": HEADER + lines(",").replace("350.0", "-10").replace("200.25", "-159.75"),
    "vizier": "#RESOURCE=yCat\n#Column\tRAJ2000\t(F10.6)\n\n"
    + "RAJ2000\tDEJ2000\tzlambda\te_zlambda\tlambda\ndeg\tdeg\t \t \t \n"
    + "\t".join(["------"] * 5)
    + "\n"
    + lines("\t ")
    + "\n#END\n",
}


@pytest.mark.parametrize("name", TEXTS)
def test_text_as_people_save_it_gives_the_clean_result(name, tmp_path):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(TEXTS[name].encode()))
    assert_clean(tmp_path / "a.txt.gz")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lines(","), "no line of column names"),
        ("", "no line of column names"),
        (HEADER + lines(",").replace("33.0", "33,5"), "row 2 does not have one value"),
        ((HEADER + lines(",")).replace(",", " ").replace("0.125 ", ""), "row 2 does not have"),
        (HEADER + lines(",").replace("0.125", "n/a"), "column z .* row 2 .*n/a"),
        (HEADER + lines(",")[:-15], "row 3"),
        (HEADER + lines(",").replace("200.25", "#N/A"), "column ra .* row 2 .*#N/A"),
        (HEADER + "10.5,-5.5\n" + lines(","), "column z .* row 1 "),
        ((HEADER + lines(",")).replace(",", " ").replace("\n", ",\n"), "no line of column names"),
    ],
)
def test_broken_text_is_refused(text, message, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_clusters(ClusterFile(tmp_path / "a.csv"))


def test_des_y3_rows_come_from_its_index(tmp_path):
    with h5py.File(tmp_path / "y3.h5", "w") as file:
        for name, column in table("internal").items():
            file[f"catalog/cluster/{name.lower()}"] = np.insert(column, 1, -1.0)
        for name in ("ra", "dec", "ztrue", "weight"):
            file[f"randoms/{name}"] = [7.0, 1.0, 2.0]
        file["index/redmapper/lgt20/select"] = [0, 2, 3]
        file["index/redmapper/lgt20/random_select"] = [2, 0]
    assert_clean(tmp_path / "y3.h5")
    randoms = read_randoms(CatalogueFile(tmp_path / "y3.h5"))
    assert (list(randoms.z), list(randoms.weight), randoms.dropped[0].count) == ([7, 2], [7, 2], 1)
    assert len(read_randoms(CatalogueFile(tmp_path / "y3.h5", select="none"))) == 3
    assert len(read_randoms(CatalogueFile(tmp_path / "y3.h5", select="None"))) == 3


def test_internal_randoms_use_their_true_redshift_and_mean_richness(tmp_path):
    content = table("internal")
    content["ZTRUE"], content["AVG_LAMBDAOUT"] = [0.1] * 3, [25.0] * 3
    randoms = read_randoms(CatalogueFile(written(tmp_path, content)))
    assert (randoms.z[0], randoms.richness[0], randoms.weight) == (0.1, 25, None)


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("RA", np.nan),
        ("DEC", -99),
        ("Z_LAMBDA", -1),
        ("Z_LAMBDA_ERR", 99),
        ("LAMBDA", 999),
        ("WEIGHT", -1),
    ],
)
def test_a_bad_value_is_named_by_file_column_and_row_unless_it_is_cut(column, value, tmp_path):
    content = table()
    content["WEIGHT"], content["FLAG"] = np.ones(3), [0, 4, 1]
    content[column][1] = value
    path = written(tmp_path, content)
    with pytest.raises(InputError, match=rf"clusters\.fits: column {column} .* row 2 "):
        read_clusters(ClusterFile(path))
    clusters = read_clusters(ClusterFile(path, cuts="flag & 4 == 0"))
    assert (list(clusters.row), clusters.dropped[0].count) == ([0, 2], 1)


@pytest.mark.parametrize(
    ("cuts", "rows"),
    [("LAMBDA >= 33", [1, 2]), ("good == T and dec > 0", [2]), ("kind != b, snr != 1", [2])],
)
@pytest.mark.parametrize("suffix", ["fits", "csv"])
def test_cuts_compare_numbers_flags_and_words(cuts, rows, suffix, tmp_path):
    content = table()
    content["GOOD"], content["KIND"], content["SNR"] = (
        [True, False, True],
        list("abc"),
        [np.nan, 2, 3],
    )
    path = written(tmp_path, content, f"a.{suffix}")
    assert list(read_clusters(ClusterFile(path, cuts=cuts)).row) == rows


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"cuts": "LAMBDA > 500"}, "no rows are left"),
        ({"cuts": "20 < LAMBDA < 30"}, "cannot understand"),
        ({"richness": "NGAL"}, "no column NGAL among RA, DEC"),
        ({"ra": "DEC", "dec": "RA"}, "swapped"),
        ({"z": "Z_LAMBDA_ERR"}, "no column for the error of Z_LAMBDA_ERR.*sigma_z"),
        ({"angle_unit": "radian"}, "too much for radians"),
    ],
)
def test_settings_that_do_not_suit_the_file_are_refused(keys, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_clusters(ClusterFile(written(tmp_path, table()), **keys))


@pytest.mark.parametrize(("values", "refused"), [([1.2, -99, 0.9], True), ([700, 999, 5], False)])
def test_a_sentinel_in_any_column_is_told_from_an_ordinary_value(values, refused, tmp_path):
    content = table()
    content["SEEING"] = values
    source = ClusterFile(written(tmp_path, content))
    if refused:
        with pytest.raises(InputError, match="SEEING is not a measured value in row 2"):
            read_clusters(source, {"seeing": "bins.split"})
    else:
        assert list(read_clusters(source, {"seeing": "bins.split"}).columns["seeing"]) == values


def test_two_candidates_for_a_column_are_refused(tmp_path):
    content = table()
    content["richness"] = [1.0, 2.0, 3.0]
    with pytest.raises(InputError, match="LAMBDA and richness could each"):
        read_clusters(ClusterFile(written(tmp_path, content)))


def test_radians_are_read_only_when_stated(tmp_path):
    content = table()
    content["RA"], content["DEC"] = np.radians(content["RA"]), np.radians(content["DEC"])
    with pytest.raises(InputError, match="look like radians"):
        assert_clean(written(tmp_path, content))
    assert_clean(tmp_path / "clusters.fits", angle_unit="radian")
    content["RA"].unit = content["DEC"].unit = "rad"
    assert_clean(written(tmp_path, content, "with_units.fits"))


@pytest.mark.parametrize("offset", [0, 1e-6])
def test_duplicated_clusters_are_refused(offset, tmp_path):
    content = table()[[0, 1, 2, 1]]
    content["RA"][3] += offset
    with pytest.raises(InputError, match="row 4 has the position and redshift of row 2"):
        read_clusters(ClusterFile(written(tmp_path, content)))


@pytest.mark.parametrize("suffix", ["fits", "fits.gz", "parquet", "hdf5"])
def test_a_truncated_file_is_refused(suffix, tmp_path, recwarn):
    content = table()[np.zeros(2000, int)]
    content["RA"] = np.random.default_rng(0).uniform(0, 360, 2000)
    path = written(tmp_path, content, f"a.{suffix}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match="truncated"):
        read_clusters(ClusterFile(path))


def test_a_mocks_truth_is_read_from_its_header(tmp_path):
    content = table()
    content.meta["HIERARCH TRUTH mass_richness--ln_a"] = 33.15
    truth = read_clusters(ClusterFile(written(tmp_path, content))).truth
    assert truth == {"mass_richness--ln_a": 33.15}


def test_the_sdss_csv_needs_sigma_z_and_then_equals_the_fits_file(public_data):
    csv = public_data / "sdss" / "sdss_dr8_redmapper_v5.10.csv.gz"
    with pytest.raises(InputError, match="sigma_z"):
        read_clusters(ClusterFile(csv))
    text = read_clusters(ClusterFile(csv, sigma_z=0.007))
    binary = read_clusters(ClusterFile(csv.with_name("redmapper_dr8_public_v5.10_catalog.fits.gz")))
    assert len(text) == 26_350
    np.testing.assert_allclose(text.z_err, 0.007 * (1 + binary.z), rtol=1e-6)
    for name in ("ra", "dec", "z", "richness"):
        np.testing.assert_allclose(text[name], binary[name], rtol=1e-6)


def test_a_column_that_only_shares_the_name_delta_is_not_taken_unasked(tmp_path):
    content = table()
    content["DELTA"] = [0.9, 1.0, 1.1]
    path = written(tmp_path, content)
    with pytest.raises(InputError, match=r"DELTA averages 1, .* delta = none"):
        read_clusters(ClusterFile(path))
    assert read_clusters(ClusterFile(path, delta="none")).delta is None
    assert read_clusters(ClusterFile(path, delta="DELTA")).delta[0] == 0.9
    content["DELTA"] -= 1
    assert read_clusters(ClusterFile(written(tmp_path, content, "zero.fits"))).delta[1] == 0


@pytest.mark.parametrize("suffix", ["fits", "csv", "ecsv"])
@pytest.mark.parametrize("none", [np.nan, 0, -1, np.ma.masked])
def test_clusters_without_a_spectrum_have_nan(none, suffix, tmp_path):
    content = Table(table(), masked=True)
    content["Z_SPEC"] = [0.26, 0.13, 0.51]
    content["Z_SPEC"][1] = none
    assert_clean(path := written(tmp_path, content, f"a.{suffix}"))
    np.testing.assert_equal(read_clusters(ClusterFile(path)).z_spec, [0.26, np.nan, 0.51])
    assert read_clusters(ClusterFile(path, z_spec="none")).z_spec is None
    with pytest.raises(InputError, match=r"Z_SPEC is not .* row 2"):
        read_clusters(ClusterFile(path, z="z_spec"))


@pytest.mark.parametrize(
    ("name", "photometric", "keys"),
    [("Z_SPEC", True, {"z": "z_spec"}), ("zspec", False, {}), ("ZS", False, {"z_spec": "zs"})],
)
def test_a_spectroscopic_redshift_has_no_error(name, photometric, keys, tmp_path):
    content = table() if photometric else table()["RA", "DEC", "LAMBDA", "Z_LAMBDA_ERR"]
    content[name] = [0.26, 0.13, 0.51]
    clusters = read_clusters(ClusterFile(path := written(tmp_path, content), **keys))
    np.testing.assert_equal([clusters.z, clusters.z_spec], [content[name]] * 2)
    np.testing.assert_equal(clusters.z_err, 0)
    with pytest.raises(InputError, match="Z_LAMBDA_ERR is not its error"):
        read_clusters(ClusterFile(path, z_err="Z_LAMBDA_ERR", **keys))
