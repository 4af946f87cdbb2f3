import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from astropy import constants
from astropy.cosmology import FlatLambdaCDM
from astropy.table import Table
from numpy.testing import assert_allclose
from sacc import Sacc
from scipy.integrate import quad

from clustercal import Model, load_pipeline
from clustercal.catalogs.selection import read_area_curve
from clustercal.data import read_datavector
from clustercal.data.sacc_file import open_sacc
from clustercal.errors import InputError
from clustercal.files import shipped_root
from clustercal.measure import measure, run, summary

CONFIG = """
[clusters]
file = clusters.csv
[lensing]
file = stacks.csv
omega_m = 0.3
h0 = 0.7
source_z = 0.9
"""
HEADER = "z_min,z_max,richness_min,richness_max,"
UNITS = "r_min_physical_mpc,r_max_physical_mpc,delta_sigma_physical_msun_pc2,error"
BOOST = ",boost,boost_error"
ROWS = np.array(
    [
        [0.2, 0.4, 20, 40, 0.5, 1.0, 50, 5],
        [0.2, 0.4, 20, 40, 1.0, 2.0, 20, 3],
        [0.2, 0.4, 40, 100, 0.5, 1.0, 90, 9],
    ]
)


def write_table(names=UNITS, rows=ROWS):
    np.savetxt("stacks.csv", rows, "%.10g", ",", header=HEADER + names, comments="")


def write_sacc(kind="cluster_delta_sigma", values=ROWS[:, 6] * 1e12, errors=ROWS[:, 7] * 1e12):
    """Lay the rows out as TXPipe's CLClusterSACC does, with the counts first."""
    file = Sacc()
    file.add_tracer("survey", "survey", 100.0)
    file.add_tracer("bin_z", "bin_z_0", 0.2, 0.4)
    for index, (richness, radii) in enumerate(
        [([20, 40], (0.55, 1.1, 7 / 9)), ([40, 100], (1.1, 2.2, 14 / 9))]
    ):
        file.add_tracer("bin_richness", f"bin_rich_{index}", *np.log10(richness))
        file.add_tracer("bin_radius", f"radius_{index}", *radii)
        file.add_data_point("cluster_counts", ("survey", f"bin_rich_{index}", "bin_z_0"), 30)
    for (j, k), value in zip([(0, 0), (0, 1), (1, 0)], values, strict=True):
        tracers = ("survey", f"bin_rich_{j}", "bin_z_0", f"radius_{k}")
        file.add_data_point(kind, tracers, value)
    file.add_covariance(np.diag([30, 30, *errors**2]))
    file.save_fits("stacks.sacc", overwrite=True)
    return ["lensing.file=stacks.sacc", "lensing.sacc_radii=physical_mpc"]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    columns = np.random.default_rng(1).uniform([0, 0, 0.2, 20], [40, 40, 0.4, 100], (60, 4))
    Table(columns, names=["ra", "dec", "z", "lambda"]).write("clusters.csv")
    Path("stacks.ini").write_text(CONFIG)
    write_table()


def holds_the_rows(data):
    rows = data.profiles
    assert_allclose(np.c_[rows.r_min, rows.r_max, rows.delta_sigma, rows.error], ROWS[:, 4:])
    assert [rows.stacks[each].richness_range for each in rows.stack] == [*map(tuple, ROWS[:, 2:4])]
    return sum(each.count for each in data.samples) == 60


def test_a_table_survives_both_formats_of_the_data_vector():
    write_table(UNITS + BOOST, np.c_[ROWS, [1.2, 1.1, 1.3], [0.01] * 3])
    run("stacks.ini", ["output.sacc=out.sacc"])
    for data in map(read_datavector, ("wtheta.fits", "out.sacc")):
        assert holds_the_rows(data)
        assert data.profiles.comoving is False
        assert data.profiles.stacks[1].boost.value.tolist() == [1.3]
        assert data.survey.richest == Table.read("clusters.csv")["lambda"].max()


@pytest.mark.parametrize(("save", "file"), [(np.savetxt, "c.txt.gz"), (np.save, "c.npy")])
def test_the_names_of_the_columns_give_the_units(save, file):
    names = "r_min_comoving_mpc_h,r_max_comoving_mpc_h,delta_sigma_comoving_h_msun_pc2,other"
    write_table(names, ROWS * [1, 1, 1, 1, 0.7, 0.7, 1 / 0.7, 1])
    save(file, np.diag((ROWS[:, 7] / 0.7) ** 2))
    data = measure("stacks.ini", [f"lensing.covariance={file}"])
    assert holds_the_rows(data)
    assert data.profiles.comoving


@pytest.mark.parametrize("name", ["stacks.hdf5", "stacks.fits"])
def test_a_table_in_a_format_that_sacc_also_has_is_read_as_a_table(name):
    table = Table.read("stacks.csv")
    table.write(name, **({"path": "data"} if "hdf5" in name else {}))
    assert holds_the_rows(measure("stacks.ini", [f"lensing.file={name}"]))


@pytest.mark.filterwarnings("ignore::astropy.utils.exceptions.AstropyWarning")
def test_sacc_is_read_from_hdf5():
    settings = write_sacc()
    open_sacc("stacks.sacc").save_hdf5("stacks.hdf5")
    assert holds_the_rows(measure("stacks.ini", [*settings, "lensing.file=stacks.hdf5"]))


def test_a_column_of_arrays_is_refused_by_name():
    table = Table.read("stacks.csv")
    table["error"] = np.ones((3, 2))
    table.write("stacks.fits")
    with pytest.raises(InputError, match="error has several values in each row"):
        measure("stacks.ini", ["lensing.file=stacks.fits"])


def test_a_covariance_may_be_parted_by_semicolons():
    np.savetxt("c.csv", np.diag(ROWS[:, 7] ** 2), delimiter=";")
    assert holds_the_rows(measure("stacks.ini", ["lensing.covariance=c.csv"]))


def test_stacks_too_poor_for_a_default_fit_are_measured():
    columns = np.random.default_rng(2).uniform([0, 0, 0.2, 5], [40, 40, 0.4, 10], (60, 4))
    Table(columns, names=["ra", "dec", "z", "lambda"]).write("clusters.csv", overwrite=True)
    write_table(rows=[[0.2, 0.4, 5, 10, 0.5, 1.0, 20, 2], [0.2, 0.4, 5, 10, 1.0, 2.0, 8, 1]])
    rows = measure("stacks.ini").profiles
    assert_allclose(np.c_[rows.delta_sigma, np.sqrt(np.diag(rows.covariance))], [[20, 2], [8, 1]])


def test_radii_beyond_the_validated_ones_are_fitted_with_a_caution(monkeypatch, caplog):
    data = measure("stacks.ini")
    monkeypatch.chdir(shipped_root())
    load_pipeline("pipelines/mcclintock2019.ini", {"profiles_like.r_min": 0.05}, None, data)
    assert "not validated" in caplog.text


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"kind": "cluster_shear"},
        {"values": np.log10(ROWS[:, 6]) + 12, "errors": ROWS[:, 7] / ROWS[:, 6] / np.log(10)},
    ],
)
def test_sacc_is_read_in_each_of_descs_conventions(variant):
    assert holds_the_rows(measure("stacks.ini", write_sacc(**variant)))


def test_another_codes_sacc_can_keep_its_edges():
    rows = measure("stacks.ini", [*write_sacc(), "lensing.sacc_annuli=edges"]).profiles
    assert_allclose(rows.r_max, [1.1, 2.2, 1.1])


def stack_as_txpipe(profile, annuli, old_edges=None):
    """Average a profile over sources as CLMM does, and save it with the edges that TXPipe does."""
    radius = annuli[-1] * np.sqrt(np.random.default_rng(2).random(3_000_000))
    sources = np.histogram(radius, annuli)[0]
    centres, values = (
        np.histogram(radius, annuli, weights=each)[0] / sources
        for each in (radius, profile(radius))
    )
    inner = np.sqrt(centres[1:] * centres[:-1])
    edges = np.r_[centres[0] ** 2 / inner[0], inner, centres[-1] ** 2 / inner[-1]]
    edges = edges if old_edges is None else old_edges
    file = Sacc()
    file.add_tracer("bin_z", "z", 0.2, 0.4)
    file.add_tracer("bin_richness", "rich", *np.log10([20, 40]))
    for k, value in enumerate(values):
        file.add_tracer("bin_radius", f"radius_{k}", edges[k], edges[k + 1], centres[k])
        file.add_data_point("cluster_delta_sigma", ("rich", "z", f"radius_{k}"), value * 1e12)
    file.add_covariance(np.diag((values * 1e11) ** 2))
    file.to_canonical_order()
    file.save_fits("stacks.sacc", overwrite=True)
    return measure("stacks.ini", ["lensing.file=stacks.sacc", "lensing.sacc_radii=physical_mpc"])


@pytest.mark.parametrize(
    ("annuli", "old_edges"),
    [((0.5, 10, 4), None), ((0.3, 6, 13), None), ((0.2, 3, 6), np.geomspace(0.5, 5, 6))],
)
def test_txpipes_annuli_are_those_that_it_stacked(annuli, old_edges):
    def profile(r):
        return 100 / (0.3 + r)

    annuli = np.geomspace(*annuli)
    rows = stack_as_txpipe(profile, annuli, old_edges).profiles
    assert_allclose(np.sort([rows.r_min, rows.r_max]), [annuli[:-1], annuli[1:]], 0.005)
    means = [
        quad(lambda r: 2 * r * profile(r), a, b)[0] / (b**2 - a**2)
        for a, b in zip(rows.r_min, rows.r_max, strict=True)
    ]
    assert_allclose(rows.delta_sigma, means, 0.001)


def test_the_model_fits_its_own_profile_once_txpipe_has_stacked_it():
    edges, point = np.geomspace(0.45, 11, 61), {"mass_richness.ln_a": 33.5}
    write_table(rows=[[*ROWS[0, :4], a, b, 1, 1] for a, b in pairwise(edges)])
    fine = Model(measure("stacks.ini")).predict(point, "profiles")
    radii = np.sqrt(edges[1:] * edges[:-1])
    data = stack_as_txpipe(lambda r: np.interp(r, radii, fine), np.geomspace(0.5, 10, 4))
    assert_allclose(Model(data).predict(point, "profiles"), data.profiles.delta_sigma, 0.004)


@pytest.mark.parametrize("names", [",Boost Factor,boost_factor_error", ",boost,boost_err"])
def test_boost_factors_are_used_under_any_usual_name_unless_declined(names):
    write_table(UNITS + names, np.c_[ROWS, [1.2, 1.1, 1.3], [0.01] * 3])
    data = measure("stacks.ini")
    assert data.profiles.stacks[0].boost.value.tolist() == [1.2, 1.1]
    assert "Used: the boost factors in boost" in summary(data)
    data = measure("stacks.ini", ["lensing.ignore=boost boost_factor"])
    assert data.profiles.stacks[0].boost is None
    assert "No boost factors" in summary(data)


@pytest.mark.parametrize("name", ["b", "1+m", "f_bias", "f_cl", "shear_calibration", "sys_error"])
def test_no_column_that_looks_like_a_correction_is_passed_over(name):
    write_table(f"{UNITS},n_sources,{name}", np.c_[ROWS, [[900, 1.05]] * 3])
    with pytest.raises(InputError, match="unused"):
        measure("stacks.ini")
    data = measure("stacks.ini", [f"lensing.ignore={name}"])
    assert f"Columns not used: n_sources, {name}" in summary(data)


@pytest.mark.parametrize("matrix", [False, True])
def test_rows_that_no_fit_could_use_are_left_out_and_named(matrix):
    others = [
        [0.2, 0.4, 20, 40, 0, 0.1, 300, 90],
        [0.2, 0.4, 20, 40, 0.25, 0.5, -999, 1],
        [0.2, 0.4, 20, 40, 2, 4, 0, 0],
        [0.1, 0.2, 100, 200, 0.5, 1, np.nan, 1],
    ]
    rows, boosts = np.r_[ROWS, others], [[1.2, 0.01], [1, 1e-30], [1, 0], *[[0, 0]] * 4]
    write_table(UNITS + BOOST, np.c_[rows, boosts])
    np.savetxt("c.txt", np.diag(rows[:, 7] ** 2))
    options = ["lensing.covariance=c.txt"] * matrix
    data = measure("stacks.ini", [*options, "lensing.source_z=0.7 0.9"])
    assert holds_the_rows(data)
    first, second = data.profiles.stacks
    assert (first.boost.value.tolist(), first.source_z, second.boost) == ([1.2], 0.9, None)
    assert "rows 4, 5, 6, 7" in summary(data)


def test_a_mistyped_number_is_not_taken_for_an_empty_row():
    Path("stacks.csv").write_text(Path("stacks.csv").read_text().replace(",50,", ",(50),"))
    with pytest.raises(InputError, match="is not a number in row 1"):
        measure("stacks.ini")


def test_an_empty_annulus_in_sacc_is_left_out():
    data = measure("stacks.ini", write_sacc(values=[np.nan, 2e13, 9e13]))
    assert_allclose(data.profiles.delta_sigma, [20, 90])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: write_table("r_min,r_max,delta_sigma,error"), "name states its unit"),
        (lambda: write_table(UNITS.replace("a_physical", "a_comoving")), "both be physical"),
        (lambda: write_table(rows=ROWS[[0, 1, 0]]), "no annulus may be repeated"),
        (lambda: write_table(rows=ROWS * [2, 2, 1, 1, 1, 1, 1, 1]), "no cluster lies in"),
        (lambda: ["lensing.source_z=0.3"], "behind the clusters"),
        (lambda: ["lensing.h0=70"], "Set all three"),
        (lambda: ["lensing.covariance=stacks.csv"], "cannot be read"),
        (lambda: write_sacc()[:1], "does not save the unit"),
        (lambda: write_sacc("cluster_shear", ROWS[:, 6] / 4e3), "sacc_values = reduced_shear"),
        (lambda: write_sacc(values=ROWS[:, 6]), "not in Msun / Mpc"),
        (lambda: write_sacc(values=[13.7, 13.3, 14], errors=ROWS[:, 7]), "errors of over 2"),
        (lambda: write_table(rows=ROWS * [1, 1, 1, 1, 1, 1, 1, 0]), "every row has no value"),
        (lambda: write_table(UNITS + ",boost", np.c_[ROWS, [1.2] * 3]), "no column boost_error"),
        (lambda: write_table(UNITS + BOOST, np.c_[ROWS, [[1.2, 0]] * 3]), "have no errors"),
    ],
)
def test_what_would_have_to_be_guessed_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        measure("stacks.ini", change() or [])


def test_the_stacks_of_des_y1_are_refused_for_other_clusters(public_data):
    Path("des.ini").write_text("[clusters]\nfile = des.csv.gz\n[lensing]\n")
    shutil.copy(public_data / "des_y1/desY1a1.csv.gz", "des.csv.gz")
    folder = [f"lensing.folder={public_data / 'des_y1/lensing'}"]
    assert [each.count for each in measure("des.ini", folder).samples[:2]] == [762, 376]
    with pytest.raises(InputError, match="those that DES stacked"):
        measure("des.ini", [*folder, "clusters.cuts=dec < -30"])


def test_an_area_that_stops_short_of_the_slices_is_refused():
    Path("area.csv").write_text("z,square_degrees\n0.2,100\n0.5,50\n")
    assert read_area_curve(Path("area.csv"), (0.2, 0.5)).at(0.35) == pytest.approx(0.022846, 1e-4)
    with pytest.raises(InputError, match="an area for all slices"):
        read_area_curve(Path("area.csv"), (0.2, 0.6))


def test_stacks_of_rounded_clusters_have_the_edges_that_those_stand_for():
    clusters = Table.read("clusters.csv")
    clusters["lambda"], clusters["z"] = clusters["lambda"].round(), clusters["z"].round(2)
    clusters.write("clusters.csv", overwrite=True)
    stack = measure("stacks.ini").profiles.stacks[0]
    assert (stack.z_range, stack.richness_range) == ((0.195, 0.395), (19.5, 39.5))


def test_a_redshift_in_single_precision_lies_on_its_edge():
    clusters = Table.read("clusters.csv")
    clusters["z"][0] = 0.26
    expected, clusters["z"] = (
        np.sum(clusters["z"] >= 0.26),
        clusters["z"].astype("f4").astype(float),
    )
    clusters.write("clusters.fits")
    write_table(rows=ROWS + np.eye(8)[0] * 0.06)
    samples = measure("stacks.ini", ["clusters.file=clusters.fits"]).samples
    assert sum(each.count for each in samples) == expected


@pytest.mark.parametrize(
    ("column", "unit"), [(4, "kpc"), (5, "Mpc/h"), (6, "solMass / Mpc2"), (6, "h Msun/pc^2")]
)
def test_a_stated_unit_must_be_that_of_the_columns_name(column, unit):
    def write(units):
        header = f"{HEADER}{UNITS}\n{','.join(units)}"
        np.savetxt("stacks.csv", ROWS, "%.10g", ",", header=header, comments="")

    write(units := ["", "", "", "", "Mpc", "physical Mpc", "M_sun pc-2", "solMass / pc2"])
    assert holds_the_rows(measure("stacks.ini"))
    units[column] = unit
    write(units)
    with pytest.raises(InputError, match="is marked as"):
        measure("stacks.ini")


NO_CATALOGUE = ["clusters.file=", "lensing.sacc_radii=physical_mpc"]


def test_reduced_shear_is_multiplied_by_the_critical_density():
    given = write_sacc("cluster_shear", ROWS[:, 6] / 4e3, ROWS[:, 7] / 4e3)
    rows = measure("stacks.ini", [*given, "lensing.sacc_values=reduced_shear"]).profiles
    universe, z = FlatLambdaCDM(70, 0.3), rows.stacks[0].nodes.weight @ rows.stacks[0].nodes.z
    lens, source = universe.angular_diameter_distance([z, 0.9])
    between = source - lens * (1 + z) / 1.9
    critical = (constants.c**2 / (4 * np.pi * constants.G) * source / (lens * between)).to(
        "Msun/pc2"
    )
    assert rows.delta_sigma[0] == pytest.approx(50 / 4e3 * critical.value, 1e-3)
    assert rows.error[0] == pytest.approx(rows.delta_sigma[0] / 10)


def test_a_sacc_file_needs_no_catalogue_for_its_counts_and_profiles():
    data = measure("stacks.ini", [*write_sacc(), *NO_CATALOGUE])
    assert [each.count for each in data.samples] == [30, 30]
    assert holds_the_rows(data)


def test_a_sacc_files_covariance_is_kept_whole_unless_its_counts_have_only_shot_noise():
    settings = [*write_sacc(), *NO_CATALOGUE]
    assert measure("stacks.ini", settings).counts_covariance is None
    file = open_sacc("stacks.sacc")
    matrix = file.covariance.dense + np.outer(file.mean, file.mean) * 0.1**2
    file.add_covariance(matrix, overwrite=True)
    file.data[3].value = np.nan
    file.reorder([1, 2, 0, 3, 4])
    file.save_fits("stacks.sacc", overwrite=True)
    data, rows = measure("stacks.ini", settings), [0, 1, 2, 4]
    unit = np.array([1, 1, 1e-12, 1e-12])
    assert_allclose(
        data.counts_covariance.matrix(data), matrix[rows][:, rows] * np.outer(unit, unit)
    )
    blind = measure("stacks.ini", [*settings, "blinding.phrase=x", "output.file=blind.fits"])
    counts = [each.count for each in blind.samples]
    assert_allclose(np.diag(blind.counts_covariance.matrix(blind))[:2] / counts, 1.3)


def test_a_sacc_file_with_an_empty_bin_can_be_blinded():
    settings = [*write_sacc(), *NO_CATALOGUE, "blinding.phrase=x"]
    file = open_sacc("stacks.sacc")
    file.data[1].value, variance = 0, np.diag(file.covariance.dense) * [1, 0, 1, 1, 1]
    file.add_covariance(np.diag(variance), overwrite=True)
    file.save_fits("stacks.sacc", overwrite=True)
    data = measure("stacks.ini", settings)
    assert data.counts_covariance is None
    assert 0 < data.samples[1].count < data.samples[0].count


def test_cosmodc2_is_refused_as_released_and_is_whole_once_its_covariance_is_in_order(public_data):
    path = public_data / "formats/cosmodc2_counts_and_shear_sacc.fits"
    settings = [*NO_CATALOGUE, "lensing.source_z=1.4"]
    with pytest.raises(InputError, match="another order than its points"):
        measure("stacks.ini", [*settings, f"lensing.file={path}"])
    # Its points were added as a count, its 12 radii, the next count and so on, but its variances
    # as all counts and then all radii. The sacc package then sorted both alike.
    file = open_sacc(path)
    z, richness, radius = np.transpose(
        [
            [int(x.rpartition("_")[2]) for x in (*point.tracers[1:], "_-1")][:3]
            for point in file.data
        ]
    )
    stack = 4 * z + richness
    as_added = np.diag(file.covariance.dense)[np.argsort(13 * stack + 1 + radius)]
    variance = as_added[np.where(radius < 0, stack, 28 + 12 * stack + radius)]
    assert variance[:28].tolist() == file.mean[:28].tolist()
    np.save("mended.npy", np.diag(variance[28:]))
    data = measure(
        "stacks.ini", [*settings, f"lensing.file={path}", "lensing.covariance=mended.npy"]
    )
    assert len(data.samples) + len(data.profiles.delta_sigma) == 364
