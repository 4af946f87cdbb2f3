import io
import subprocess
import sys
from dataclasses import dataclass, is_dataclass, replace

import numpy as np
import pytest
from astropy.io import fits
from hypothesis import example, given
from hypothesis import strategies as st

from clustercal.arrays import BoolArray, FloatArray, IntArray
from clustercal.counting.samples import Bins, make_samples
from clustercal.data import (
    Cells,
    Correlations,
    DataSet,
    DeltaSummary,
    Survey,
    Trend,
    read_datavector,
    write_datavector,
)
from clustercal.data.twopoint import get_text, put_text, read_records, record_tables
from clustercal.errors import InputError
from clustercal.files import shipped_root

SHIPPED = shipped_root() / "tests/released/work/data" / "sdss_dr8_ngc.fits"


@pytest.fixture(scope="module")
def data():
    return read_datavector(SHIPPED)


def assert_same(a, b):
    assert type(a) is type(b)
    if is_dataclass(a):
        a, b = tuple(vars(a).values()), tuple(vars(b).values())
    if isinstance(a, tuple):
        for x, y in zip(a, b, strict=True):
            assert_same(x, y)
    elif isinstance(a, np.ndarray) and a.dtype.kind != "f":
        np.testing.assert_array_equal(a, b, strict=True)
    elif isinstance(a, np.ndarray | float):
        np.testing.assert_allclose(a, b, rtol=1e-14, strict=True)
    else:
        assert a == b


@pytest.mark.parametrize("name", ["a.fits", "a.sacc"])
def test_everything_survives_a_round_trip(data, tmp_path, name):
    three, two = np.arange(3.0), np.arange(2.0)
    trends = tuple(
        Trend(name, len(v) == 3, v, v, v, v, v, 1.0, 2.0, 2, 0.5, -1.0, 0.1)
        for name, v in [("étoiles ", three), ("dust", two)]
    )
    delta = DeltaSummary(5, 0.1, 0.01, two, three, np.ones((1, 2)), two[:1], np.array([np.nan]))
    survey = replace(
        data.survey,
        trends=trends,
        delta=delta,
        sz_delta=delta,
        split="Δ",
        notes=("a", "b's &"),
        slice_areas=(1.0, 0.5),
    )
    full = replace(
        data,
        samples=tuple(replace(s, split_index=0, split_range=(-0.1, 0.2)) for s in data.samples),
        config="[clusters]\nfile = données/" + "x'" * 3000 + " \n",
        origin="模拟",
        truth={"mass_richness--ln_a": 33.15},
        survey=survey,
    )
    write_datavector(tmp_path / name, full)
    assert_same(read_datavector(tmp_path / name), full)


def test_each_reading_is_of_the_file_as_it_now_is(data, tmp_path):
    write_datavector(path := tmp_path / "a.fits", data)
    edited = read_datavector(path)
    edited.wtheta.w[0] = 7.0
    assert read_datavector(path).wtheta.w[0] == data.wtheta.w[0]
    write_datavector(path, edited)
    assert read_datavector(path).wtheta.w[0] == 7.0


@pytest.mark.parametrize("name", ["a.fits", "a.sacc"])
def test_no_statistic_is_mandatory(data, tmp_path, name):
    bare = DataSet(data.samples, survey=data.survey)
    write_datavector(tmp_path / name, bare)
    assert_same(found := read_datavector(tmp_path / name), bare)
    with pytest.raises(InputError, match=r"has no w\(theta\)"):
        found.require("wtheta")


@dataclass(frozen=True)
class Inner:
    matrix: FloatArray
    mask: BoolArray | None = None


@dataclass(frozen=True)
class Outer:
    index: IntArray
    inner: Inner | None = None
    several: tuple[Inner, ...] = ()
    names: tuple[str, ...] = ()
    span: tuple[float, float] | None = None
    flag: bool = False


@pytest.mark.parametrize("count", [1, 2, 3])
def test_any_dataclass_of_arrays_survives_a_round_trip(count):
    one, two = Inner(np.ones((1, 1)), np.array([True, False])), Inner(np.eye(2, 3))
    records = (
        Outer(np.arange(1), two, (one, two), ("é ", ""), (0.1, np.inf), True),
        Outer(np.arange(0)),
        Outer(np.arange(6).reshape(1, 2, 3).ravel(), one, (two,)),
    )[:count]
    fits.HDUList([fits.PrimaryHDU(), *record_tables("X", records)]).writeto(file := io.BytesIO())
    assert_same(read_records(fits.HDUList.fromstring(file.getvalue()), "X", Outer), records)


def test_whole_numbers_in_one_record_do_not_round_the_others():
    records = [Inner(np.array([[1]])), Inner(np.array([[0.5]]))]
    fits.HDUList([fits.PrimaryHDU(), *record_tables("X", records)]).writeto(file := io.BytesIO())
    found = read_records(fits.HDUList.fromstring(file.getvalue()), "X", Inner)
    assert_same(found[1], records[1])


def any_cells(rng, n_cells, n_samples, n_slices):
    return Cells(
        nside=8,
        pixel=np.arange(n_cells),
        counts=rng.poisson(2, (n_cells, n_samples)) / 1.5,
        share=rng.random((n_cells, n_samples)),
        kind=rng.integers(-1, 5, (n_cells, n_slices)),
        theta_edges=np.linspace(0, 0.1, 7),
        separations=rng.random((n_slices, 5, 6)),
        noise=rng.random((n_slices, 5)),
        redundancy=1 + rng.random(n_slices),
    )


@given(
    shape=st.tuples(*[st.integers(1, 3)] * 3),
    n_cells=st.integers(0, 3),
    area=st.none() | st.floats(1e-4, 12.0),
    text=st.text(max_size=100),
    seed=st.integers(0, 1000),
)
def test_a_data_vector_of_any_shape_survives_a_round_trip(
    shape, n_cells, area, text, seed, tmp_path_factory
):
    (n_slices, n_richness, n_theta), rng = shape, np.random.default_rng(seed)
    bins = Bins(
        (*(20.0 * 2 ** np.arange(n_richness)).tolist(), np.inf),
        tuple((0.1 * np.arange(1, n_slices + 2)).tolist()),
        theta_min=(10.0,),
        theta_max=(100.0,),
        n_theta=n_theta,
    )
    n = n_slices * n_richness
    label = np.repeat(np.arange(n), rng.integers(2, 40, n))
    u = rng.random((5, len(label)))
    richness, z = 20 * 2 ** (label % n_richness + u[0]), 0.1 * (1 + label // n_richness + u[1])
    samples = make_samples(bins, label, richness, z, 0.02 * u[2], 1 + u[3], u[4] - 0.5)
    sample, angle = np.divmod(np.arange(n * n_theta), n_theta)
    edges, draws = bins.angular_edges(0), rng.normal(size=(len(sample), 60))
    rows = Correlations(
        sample,
        sample,
        angle,
        edges[angle],
        edges[angle + 1],
        *draws.T[:2],
        np.cov(draws).reshape(len(sample), -1),
        "simple jackknife",
        seed,
    )
    original = DataSet(
        samples,
        rows.with_analytic(2 * rows.covariance, angle < n_theta - 1) if seed % 2 else rows,
        config=text,
        origin=text[::-1],
        cells=any_cells(rng, n_cells, n, n_slices) if n_cells else None,
        survey=Survey(area, area / 30 if area else 0.0),
    )
    path = tmp_path_factory.mktemp("round") / "a.fits"
    write_datavector(path, original)
    assert_same(read_datavector(path), original)


@given(st.text(max_size=300))
@example(" " * 200 + "&\r\n%20'" + "a" * 65 + " b\udcff")
def test_any_text_survives_a_header(text):
    header = fits.Header()
    put_text(header, "CFG", text)
    assert get_text(fits.Header.fromstring(header.tostring()), "CFG") == text


def test_the_twopoint_package_reads_our_file(data, tmp_path):
    twopoint = pytest.importorskip("twopoint")
    write_datavector(tmp_path / "a.fits", data)
    file = twopoint.TwoPointFile.from_fits(str(tmp_path / "a.fits"))
    spectrum, kernel = file.get_spectrum("wtheta"), file.get_kernel("nz_cluster")
    np.testing.assert_array_equal(spectrum.value, data.wtheta.w)
    np.testing.assert_array_equal(file.covmat, fits.getdata(SHIPPED, "ANALYTIC_COVMAT"))
    assert list(zip(spectrum.bin1, spectrum.bin2, strict=True))[:16:4] == [
        (1, 1),
        (1, 2),
        (1, 3),
        (2, 2),
    ]
    assert spectrum.angle_min[0] == pytest.approx(39)
    assert np.trapezoid(kernel.nzs, kernel.z) == pytest.approx(np.ones(6), abs=1e-5)


def _set(name, key, value, column=None):
    def edit(hdus):
        (hdus[name].data if column is None else hdus[name].data[column])[key] = value

    return edit


def _shrink_covariance(hdus):
    hdus["COVMAT"].data = np.eye(40)
    hdus["ANALYTIC_COVMAT"].name = "UNKNOWN"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda hdus: hdus[0].header.set("CLCALFMT", 4), "format 4.*Upgrade"),
        (lambda hdus: hdus[0].header.remove("CLCALFMT"), "twopoint file that clustercal did not"),
        (_set("COVMAT", (2, 2), np.nan), "covariance is not finite in row 3"),
        (_set("ANALYTIC_COVMAT", np.s_[:2, :2], 0.01), "positive definite"),
        (_set("COVMAT", (0, 1), 0.001), "symmetric"),
        (_shrink_covariance, "48 rows but a covariance"),
        (_set("wtheta", 4, np.inf, "VALUE"), "w is not finite in row 5"),
        (_set("ANALYTIC_COVMAT", (0, 1), 1.0), "symmetric"),
        (_set("CELLS", 4, -1.0, "COUNTS"), "counts in cells are damaged"),
        (_set("wtheta", 4, 7, "BIN2"), "not among 1 to 6"),
        (_set("nz_cluster", np.s_[200:220], 1.0, "BIN2"), "nz_cluster BIN2 disagrees"),
    ],
)
def test_a_file_that_a_fit_cannot_trust_is_refused(edit, message, tmp_path):
    with fits.open(SHIPPED) as hdus:
        edit(hdus)
        hdus.writeto(tmp_path / "a.fits")
    with pytest.raises(InputError, match=message):
        read_datavector(tmp_path / "a.fits")


def test_later_additions_are_ignored(data, tmp_path):
    with fits.open(SHIPPED) as hdus:
        hdus.append(fits.ImageHDU(np.eye(2), name="LATER"))
        hdus.writeto(tmp_path / "a.fits")
    assert_same(read_datavector(tmp_path / "a.fits"), data)


def test_a_file_cut_anywhere_is_refused(tmp_path):
    whole = SHIPPED.read_bytes()
    for size in [*range(0, len(whole), 3 * 2880), 100, 50_001, len(whole) - 2880]:
        (tmp_path / "a.fits").write_bytes(whole[:size])
        with pytest.raises(InputError, match="truncated"):
            read_datavector(tmp_path / "a.fits")


def test_another_codes_twopoint_file_is_refused(public_data):
    with pytest.raises(InputError, match=r"did not write.*xi_plus"):
        read_datavector(public_data / "formats" / "cfhtlens_heymans13.fits")


def test_importing_the_data_vector_stays_light():
    heavy = "{'numba', 'treecorr', 'healpy', 'sacc', 'pandas'} & set(sys.modules)"
    code = f"import sys, clustercal.data; sys.exit(str({heavy}) if {heavy} else 0)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=shipped_root())
