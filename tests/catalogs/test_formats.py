"""What a file says about itself is used: its format, its units and its missing values."""

import bz2
import gzip

import h5py
import numpy as np
import pyarrow as pa
import pytest
from astropy import units as u
from astropy.coordinates import Angle
from astropy.io import fits
from astropy.table import Table
from pyarrow import parquet

from clustercal.catalogs.loading import CatalogueFile, ClusterFile, read_clusters, read_randoms
from clustercal.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyWarning")

RA, DEC = np.array([10.5, 200.25, 350.0]), np.array([-0.5, 20.0, -61.2625])
FORMATS = {
    "fits": {"format": "fits"},
    "ecsv": {"format": "ascii.ecsv"},
    "votable": {"format": "votable"},
    "votable binary": {"format": "votable", "tabledata_format": "binary2"},
    "ipac": {"format": "ascii.ipac"},
    "mrt": {"format": "ascii.mrt"},
    "parquet": {"format": "parquet"},
    "hdf5": {"format": "hdf5", "path": "points", "serialize_meta": True},
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "points.dat"


def assert_positions(path, rows=slice(None), **keys):
    points = read_randoms(CatalogueFile(path, **keys))
    np.testing.assert_allclose(np.degrees([points.ra, points.dec]), [RA[rows], DEC[rows]], 1e-7)


def text(head, ra=RA, dec=DEC, row="{} {}"):
    return head + "\n" + "".join(row.format(*pair) + "\n" for pair in zip(ra, dec, strict=True))


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(("unit", "size"), [("h", 15), ("rad", 180 / np.pi), ("arcmin", 1 / 60)])
def test_angles_are_converted_from_the_unit_that_the_file_states(kind, unit, size, path):
    Table({"RA": RA / size * u.Unit(unit), "DEC": DEC * u.deg}).write(path, **FORMATS[kind])
    assert_positions(path)


def test_units_are_read_from_hdf5_attributes_and_parquet_fields(path):
    with h5py.File(path, "w") as file:
        file["ra"], file["dec"] = RA / 15, DEC
        file["ra"].attrs["Units"] = np.bytes_("hours")
    assert_positions(path)
    fields = [pa.field("ra", pa.float64(), metadata={"unit": "hourangle"}), ("dec", pa.float64())]
    parquet.write_table(pa.table([RA / 15, DEC], schema=pa.schema(fields)), path)
    assert_positions(path)


@pytest.mark.parametrize(
    ("head", "row"),
    [
        ("RA\tDEC\tnote\nh\tdeg\t\n--\t--\t--", "{}\t{}\tx"),
        ("ra,dec\nfloat,float\n[Hours],[degrees]", "{},{}"),
        ("ra,dec,n\nhh.hhh,,", "{},{},1"),
        ("# ra dec\n# (hr) (deg)", "{} {}"),
        ("id ra dec\n h deg", "7 {} {}"),
        ("id ra dec\n- h deg", "7 {} {}"),
        ("RA (h),Dec (deg)", "{},{}"),
        ("RA [h] Dec [deg]", "{} {}"),
        ("#   1 RA  Right ascension [h]\n#   2 DEC  Declination [deg]", "{} {}"),
    ],
)
def test_hours_are_read_wherever_a_text_file_states_them(head, row, path):
    path.write_text(text(head, RA / 15, row=row))
    assert_positions(path)


def test_a_name_can_state_the_unit(path):
    path.write_text(text("ra_hours dec", RA / 15))
    assert_positions(path, ra="ra_hours")


@pytest.mark.parametrize(
    ("head", "keys", "message"),
    [
        ("ra dec n\npixel deg -", {}, "ra is in 'pixel'"),
        ("ra dec n\nh deg -", {"angle_unit": "degree"}, r"Remove \[randoms\] angle_unit"),
        ("ra dec n\nrad rad -", {"angle_unit": "degree"}, r"Remove \[randoms\] angle_unit"),
        ("ra dec n\nh", {}, "one for each column"),
    ],
)
def test_a_unit_that_cannot_be_used_is_refused(head, keys, message, path):
    path.write_text(text(head, RA / 100, DEC / 100, "{} {} 1"))
    with pytest.raises(InputError, match=message):
        read_randoms(CatalogueFile(path, **keys))


@pytest.mark.parametrize(
    "head",
    [
        "ra dec z\n" + "# column 1: as in the ReadMe\n# made by Alice\n" * 9,
        "# ra dec z\n# angles in deg\n# revised last week",
        "# dec ra z\nra dec z",
        "ra dec z\n# one h later",
        "Clusters within one deg of 3C273\nra dec z",
    ],
)
def test_names_are_found_among_comments(head, path):
    path.write_text(text(head, row="{} {} 0.2"))
    assert_positions(path)


@pytest.mark.parametrize("separator", [":", " ", "fromunit"])
@pytest.mark.parametrize("kind", ["fits", "ascii.csv", "votable"])
def test_sexagesimal_angles_are_read(separator, kind, path):
    ra = Angle(RA, "deg").to_string("hourangle", sep=separator, pad=True)
    dec = Angle(DEC, "deg").to_string(sep=separator, alwayssign=True, pad=True)
    Table({"RA": ra, "DEC": dec}).write(path, format=kind)
    assert_positions(path)


@pytest.mark.parametrize("bad", ["13:61:00", "25:00:00", "200.25", ""])
def test_a_bad_sexagesimal_angle_is_refused(bad, path):
    path.write_text(text("ra,dec,n", ["00:42:00", bad, "23:20:00"], row="{},{},1"))
    with pytest.raises(InputError, match="ra is not a right ascension in row 2"):
        read_randoms(CatalogueFile(path))


README = """\
Byte-by-byte Description of file: points.dat
--------------------------------------------------------------------------------
   Bytes Format Units   Label     Explanations
--------------------------------------------------------------------------------
   1-  2  I2    h       RAh       Right ascension
   4-  5  I2    min     RAm       Right ascension
   7- 10  F4.1  s       RAs       Right ascension
      12  A1    ---     DE-       Sign
  13- 14  I2    deg     DEd       Declination
  16- 17  I2    arcmin  DEm       Declination
  19- 20  I2    arcsec  DEs       Declination
  22- 24  I3    ---     N         ?=999 Galaxies
--------------------------------------------------------------------------------
"""
CDS_ROWS = "00 42 00.0 -00 30 00  12\n13 21 00.0 +20 00 00 999\n23 20 00.0 -61 15 45   3\n"


def test_a_cds_table_is_read_with_its_description_above_or_beside_it(path):
    path.write_text(README + CDS_ROWS)
    assert_positions(path)
    path.with_name("ReadMe").write_text(README)
    (path := path.with_name("points.dat.gz")).write_bytes(gzip.compress(CDS_ROWS.encode()))
    assert_positions(path, [0, 2], cuts="N > 0")


def test_numpy_files_are_read_by_name_or_number(tmp_path):
    np.save(tmp_path / "named.npy", np.rec.fromarrays([RA, DEC.astype(">f8")], names="ra,dec"))
    np.savez_compressed(tmp_path / "named.npz", ra=RA, dec=DEC)
    np.save(tmp_path / "bare.npy", np.c_[DEC, RA])
    assert_positions(tmp_path / "named.npy")
    assert_positions(tmp_path / "named.npz")
    assert_positions(tmp_path / "bare.npy", ra="2", dec="1")


def test_bzip2_is_read(path):
    path.write_bytes(bz2.compress(text("ra dec").encode()))
    assert_positions(path)


def test_a_fits_column_of_varying_length_is_passed_over(path):
    members = fits.Column("MEMBERS", "PJ()", array=[np.arange(n) for n in (1, 50, 3)])
    columns = [members, fits.Column("RA", "D", array=RA), fits.Column("DEC", "D", array=DEC)]
    fits.BinTableHDU.from_columns(columns).writeto(path)
    assert_positions(path)
    with pytest.raises(InputError, match=r"MEMBERS has .* values in each row"):
        assert_positions(path, weight="members")


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [*((kind, "i4") for kind in [*FORMATS, "csv"]), ("fits", "u2"), ("hdf5", "f4"), ("ipac", "f4")],
)
def test_a_masked_value_fails_every_cut_and_is_no_weight(kind, dtype, path):
    count = np.ma.array([3, 4, 5], mask=[0, 1, 0], dtype=dtype)
    options = FORMATS.get(kind, {"format": "csv"})
    Table({"RA": RA, "DEC": DEC, "NGAL": count}).write(path, **options)
    assert_positions(path, [0, 2], cuts="NGAL > 0")
    assert_positions(path, [0, 2], cuts="NGAL != 1")
    with pytest.raises(InputError, match=r"NGAL is not a weight .* row 2"):
        assert_positions(path, weight="NGAL")


def test_fits_nulls_are_found_in_scaled_and_ascii_columns(path):
    columns = [fits.Column("RA", "D", array=RA), fits.Column("DEC", "D", array=DEC)]
    scaled = fits.BinTableHDU.from_columns([*columns, fits.Column("N", "I", array=[3, 99, 5])])
    scaled.writeto(path)
    for key, value in {"TNULL3": 99, "TSCAL3": 0.5}.items():
        fits.setval(path, key, value=value, ext=1)
    assert_positions(path, [0, 2], cuts="N > 0")
    count = fits.Column("N", "I4", array=[3, 99, 5], null="99")
    fits.TableHDU.from_columns([*columns, count]).writeto(path, overwrite=True)
    assert_positions(path, [0, 2], cuts="N >= 0")


@pytest.mark.parametrize("kind", ["fits", "csv", "parquet", "votable"])
def test_a_cut_on_a_word_ignores_case_and_must_match(kind, path):
    Table({"RA": RA, "DEC": DEC, "KIND": ["Galaxy", "STAR", "galaxy"]}).write(path, format=kind)
    assert_positions(path, [0, 2], cuts="KIND != star")
    assert_positions(path, [0, 2], cuts="kind == 'GALAXY'")
    with pytest.raises(InputError, match=r"no row of KIND holds stars.* star\?"):
        assert_positions(path, cuts="KIND != stars")


@pytest.mark.parametrize("cuts", ["good == T", "good != false", "good = True"])
def test_a_flag_matches_in_any_spelling_and_fails_where_missing(cuts, path):
    parquet.write_table(pa.table({"ra": RA, "dec": DEC, "good": [True, None, False]}), path)
    assert_positions(path, [0], cuts=cuts)
    path.write_text("ra,dec,good\n10.5,-0.5,t\n200,20,\n350,-61,FALSE\n")
    assert_positions(path, [0], cuts=cuts)


def test_decimal_commas_are_read_beside_words_and_not_taken_for_thousands(path):
    path.write_text("ra;dec;z;z_spec;lambda\n10,5;-5,5;0,2;0,21;30,5\n20,5;5,5;0,3;n/a;1.234\n")
    with pytest.raises(InputError, match=r"lambda is not a richness .* row 2"):
        read_clusters(ClusterFile(path, sigma_z=0.01))
    path.write_text(path.read_text().replace("1.234", "25"))
    np.testing.assert_equal(read_clusters(ClusterFile(path, sigma_z=0.01)).z_spec, [0.21, np.nan])


def test_richness_may_be_any_positive_observable(path):
    path.write_text("ra dec z M500c\n10 20 0.2 3e14\n30 20 0.3 5e14\n40 20 0.3 4e14\n")
    source = ClusterFile(path, sigma_z=0.01, richness="M500c")
    assert list(read_clusters(source).richness) == [3e14, 5e14, 4e14]
    path.write_text(path.read_text().replace("5e14", "1e30"))
    with pytest.raises(InputError, match="not a measured richness in row 2"):
        read_clusters(source)


@pytest.mark.parametrize("block", [7, 1 << 22])
@pytest.mark.parametrize(
    ("first", "second", "row", "name"),
    [
        ("#Name: a\nRA\tDEC\ndeg\tdeg", "\n#Name: J/b\nRA\tDEC\ndeg\tdeg\n--\t--", "{}\t{}", "j/b"),
        ("# ra dec", "# dec ra", "{} {}", "2"),
        ("Table north\nra,dec", "\nTable south\ndec,ra", "{},{}", "south"),
    ],
)
def test_tables_in_one_text_file_are_never_merged(
    first, second, row, name, block, path, monkeypatch
):
    monkeypatch.setattr("clustercal.catalogs.text._BLOCK", block)
    columns = (RA[2:], DEC[2:])[:: 1 if "RA" in second else -1]
    path.write_text(text(first, RA[:2], DEC[:2], row) + text(second, *columns, row))
    assert_positions(path, [0, 1], table="1")
    assert_positions(path, [2], table=name)
    with pytest.raises(InputError, match=r"holds the tables 1.*, 2.* Set \[randoms\] table"):
        assert_positions(path)


def test_a_remark_among_the_rows_starts_no_table(path):
    path.write_text(text("# ra dec").replace("\n350", "\n# southern cap\n350"))
    assert_positions(path)


@pytest.mark.parametrize("mark", ['""', "---", "-", "...", "NULL", "N/A", "#N/A", r"\nodata"])
@pytest.mark.parametrize("separator", [" ", ","])
def test_a_null_mark_in_text_is_a_missing_value(mark, separator, path):
    rows = f"ra dec n\n10.5 -0.5 {mark}\n200.25 20 3\n350 -61.2625 {mark}\n"
    path.write_text(rows.replace(" ", separator))
    assert_positions(path)
    assert_positions(path, [1], cuts="n != 1")


@pytest.mark.parametrize("mark", ["---", "  -", "...", "NaN"])
def test_a_null_mark_in_a_cds_table_is_a_missing_value(mark, path):
    path.write_text(README.replace("?=999", "?") + CDS_ROWS.replace("999", mark))
    assert_positions(path)
    assert_positions(path, [0, 2], cuts="N != 1")
