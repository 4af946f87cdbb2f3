import numpy as np
import pytest
from numpy.testing import assert_allclose

from clustercal.errors import InputError
from clustercal.files import shipped_root
from clustercal.inference.tables import read_halo_bias, read_lensing

SDSS = shipped_root() / "data/sdss_lensing.csv"
TEXT = "".join(line for line in SDSS.read_text().splitlines(True) if line[0] != "#")


@pytest.fixture
def save(tmp_path):
    def write(text):
        (tmp_path / "table.csv").write_text(text)
        return tmp_path / "table.csv"

    return write


def test_the_sdss_covariance_is_that_of_its_authors_code():
    # The diagonal and the common element of the matrix in MCostanzi/NumCounts.
    expected = np.full((5, 5), 5.763e-4)
    np.fill_diagonal(expected, [2.261e-3, 2.753e-3, 3.291e-3, 4.006e-3, 3.977e-3])
    assert_allclose(read_lensing(SDSS).covariance, expected, 0.015)


def test_each_shared_column_adds_a_common_error(save):
    lines = TEXT.splitlines()
    tilt = [-0.02, -0.01, 0.0, 0.01, 0.02]
    text = "".join(f"{a},{b}\n" for a, b in zip(lines, ["Shared tilt", *tilt], strict=True))
    added = read_lensing(save(text)).covariance - read_lensing(SDSS).covariance
    assert_allclose(added, np.outer(tilt, tilt), atol=1e-15)


@pytest.mark.parametrize("name", ["selection_correction", "error_sys", "slope_sigma_8"])
def test_a_correction_or_error_of_the_masses_is_not_passed_over(save, name):
    header, *rows = TEXT.splitlines()
    with pytest.raises(InputError, match="unused"):
        read_lensing(save("\n".join([f"{header},{name}", *(f"{row},0.02" for row in rows)])))


def test_a_spreadsheets_copy_reads_the_same(save):
    text = "SDSS masses\n\n" + TEXT.upper().replace(",", ";").replace(".", ",").replace(
        "140", "inf"
    )
    table = read_lensing(save(text))
    assert_allclose(table.log10_mass, read_lensing(SDSS).log10_mass)
    assert table.richness_ranges[-1, 1] == np.inf


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("14.263", "1.8e14", "log10_mass_msun_h is not a number from 12 to 16 in row 2"),
        ("0.052", "", "error is not a number.*row 3"),
        ("slope_omega_m", "slope", "no column slope_omega_m"),
        ("20,27.9", "27.9,20", "richness_min is not below richness_max in row 1"),
        ("37.6,50.3", "20,27.9", "repeated in row 3"),
    ],
)
def test_a_bad_lensing_table_is_refused(save, old, new, message):
    with pytest.raises(InputError, match=message):
        read_lensing(save(TEXT.replace(old, new)))


@pytest.mark.parametrize(
    ("text", "varies", "message"),
    [
        ("mass_msun,z,bias\n1e14,0.2,2\n1e15,0.2,6\n", True, "column nu"),
        ("mass_msun,z,bias\n14,0.2,2\n15,0.2,6\n", False, "M200m in Msun"),
        ("mass_msun,z,bias\n1e13,0.2,1\n1e14,0.2,2\n", False, "Extend it"),
        ("nu,bias\n1,1\n1,2\n4,7\n", False, "repeated in row 2"),
        ("mass,bias\n1e14,2\n1e15,6\n", False, "no column mass_msun"),
    ],
)
def test_a_bad_bias_table_is_refused(save, text, varies, message):
    with pytest.raises(InputError, match=message):
        read_halo_bias(save(text), "richness_mass", varies)


def test_a_mass_marked_in_another_unit_is_refused(save):
    rows = "1e14,0.2,2\n1e15,0.2,6\n"
    read_halo_bias(save("mass_msun,z,bias\nMsun,,\n" + rows), "richness_mass", False)
    with pytest.raises(InputError, match="marked as msun/h, but must be in Msun"):
        read_halo_bias(save("mass_msun,z,bias\nMsun/h,,\n" + rows), "richness_mass", False)
    with pytest.raises(InputError, match="must be in Msun/h"):
        read_lensing(save(TEXT.replace("\n", "\n,,,,log(Msun),dex,dex,,,\n", 1)))
