from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import sacc
from numpy.testing import assert_allclose, assert_array_equal

from clustercal import load_pipeline
from clustercal.arrays import ARCMIN, SQUARE_DEGREE
from clustercal.data import read_datavector, write_datavector
from clustercal.errors import InputError
from clustercal.files import shipped_root
from clustercal.statistics.lensing import LensingMasses

COSMODC2 = "formats/cosmodc2_redmapper_counts_sacc.fits"
XI = "cluster_density_xiRPi"


@pytest.fixture(scope="module")
def data():
    return read_datavector(shipped_root() / "data" / "sdss_dr8_ngc.fits")


@pytest.fixture(scope="module")
def written(data, tmp_path_factory):
    """Without xi(R, pi), which is slow to save."""
    path = tmp_path_factory.mktemp("sacc") / "a.sacc"
    write_datavector(path, replace(data, line_of_sight=None))
    return path


@pytest.fixture
def file(written):
    return sacc.Sacc.load_fits(str(written))


def reread(file, folder):
    file.save_fits(str(folder / "b.sacc"))
    return read_datavector(folder / "b.sacc")


def test_sacc_finds_w_and_counts_under_its_own_types(data, file):
    theta, w, covariance = file.get_theta_xi(
        "cluster_density_xi", "z1_r1", "z1_r2", return_cov=True
    )
    assert_allclose(theta * ARCMIN, data.wtheta.theta[4:8])
    assert_array_equal(w, data.wtheta.w[4:8])
    assert_array_equal(covariance, data.wtheta.covariance[4:8, 4:8])
    assert file.metadata["covariance_method"] == "analytic"
    assert file.get_tracer("z2_r3").metadata["richness_min"] == 41
    point = file.get_data_points("cluster_counts")[1]
    survey, z, richness = map(file.get_tracer, point.tracers)
    assert point.value == data.samples[1].count
    assert_allclose([survey.sky_area, z.lower, 10**richness.upper], [7000, 0.18, 41])


def test_a_sacc_file_gives_the_same_likelihood_and_its_cuts_are_the_pipelines(
    data, tmp_path, monkeypatch
):
    def like(options):
        posterior = load_pipeline("pipelines/sdss_dr8.ini", options, None)
        return posterior.log_likelihood(posterior.start)

    monkeypatch.chdir(shipped_root())
    write_datavector(tmp_path / "a.fits", data)
    write_datavector(tmp_path / "a.sacc", data)
    fits, whole, cut = (
        {"clustercal.data_file": tmp_path / x} for x in ("a.fits", "a.sacc", "b.sacc")
    )
    assert like(whole) == pytest.approx(like(fits))
    file = sacc.Sacc.load_fits(str(tmp_path / "a.sacc"))
    file.remove_selection(XI, r_max__gt=1.01 * 30 / 0.6774)
    file.to_canonical_order()
    assert len(reread(file, tmp_path).line_of_sight.rows.xi) < len(data.line_of_sight.rows.xi)
    assert like(cut) == pytest.approx(like(fits | {"clustering_like.r_max": 30}), abs=0.02)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A small data set with every statistic of clusters, and its SACC file."""
    data = read_datavector(Path(__file__).parents[1] / "frozen/wtheta_v2.sacc")
    ranges = np.array([[[0.2, 0.3]] * 2, [[20, 40], [40, np.inf]]])
    masses = LensingMasses(*ranges, np.array([14.2, 14.6]), np.eye(2) / 400, *np.ones((2, 2)) / 3)
    data, path = replace(data, lensing_masses=masses), tmp_path_factory.mktemp("small") / "a.sacc"
    write_datavector(path, data)
    return data, sacc.Sacc.load_fits(str(path))


@pytest.mark.parametrize(
    ("kind", "name", "values"),
    [
        ("cluster_density_xi", "wtheta", lambda x: x.w),
        ("cluster_density_xi_notFitted", "cross_slices", lambda x: x.w),
        (XI, "line_of_sight", lambda x: x.rows.xi),
        ("cluster_delta_sigma", "profiles", lambda x: x.delta_sigma * 1e12),
        ("cluster_mass_log10Mean", "lensing_masses", lambda x: x.log10_mass),
    ],
)
def test_every_statistic_is_points_that_can_be_edited_and_cut(small, tmp_path, kind, name, values):
    own, file = getattr(small[0], name), small[1].copy()
    index = file.indices(kind)
    assert_allclose(file.mean[index], values(own))
    file.data[index[1]].value *= 3
    file.remove_indices(index[:1])
    file.reorder(np.arange(len(file))[::-1])
    found = getattr(reread(file, tmp_path), name)
    assert_allclose(values(found), [3 * values(own)[1], *values(own)[2:]])
    assert_allclose(found.covariance, own.covariance[1:, 1:])


def test_what_is_cut_from_a_file_cannot_be_fitted(small, tmp_path):
    file = small[1].copy()
    file.keep_selection("cluster_density_xi")
    data = reread(file, tmp_path)
    assert_array_equal(data.wtheta.w, small[0].wtheta.w)
    others = data.line_of_sight, data.cross_slices, data.profiles, data.lensing_masses, data.cells
    assert others == (None,) * 5
    with pytest.raises(InputError, match="counts were cut"):
        data.survey.areas(2)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [(XI, XI, "covariance of xi"), (XI, "cluster_delta_sigma", "between two statistics")],
)
def test_a_covariance_that_a_fit_would_ignore_is_refused(small, tmp_path, first, second, message):
    file = small[1].copy()
    i, j, matrix = file.indices(first)[0], file.indices(second)[1], file.covariance.dense
    matrix[i, j] = matrix[j, i] = np.sqrt(matrix[i, i] * matrix[j, j]) / 2
    file.add_covariance(matrix, overwrite=True)
    with pytest.raises(InputError, match=message):
        reread(file, tmp_path)


@pytest.mark.parametrize("name", ["a.fits", "a.sacc"])
def test_a_models_count_is_not_rounded(small, tmp_path, name):
    first, *others = small[0].samples
    write_datavector(
        tmp_path / name, replace(small[0], samples=(replace(first, count=735.67), *others))
    )
    assert [each.count for each in read_datavector(tmp_path / name).samples] == [735.67, 55, 99, 84]


def test_cuts_and_edits_made_with_sacc_take_effect(data, file, tmp_path):
    file.remove_selection("cluster_density_xi", theta__lt=50)
    file.data[0].value = 7.0
    file.add_covariance(2 * file.covariance.dense, overwrite=True)
    found, kept = reread(file, tmp_path).wtheta, data.wtheta.select(data.wtheta.theta > 50 * ARCMIN)
    assert_array_equal(found.w, [7.0, *kept.w[1:]])
    assert_array_equal(found.covariance, 2 * kept.covariance)
    assert_array_equal(found.jackknife.covariance, kept.jackknife.covariance)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda file: setattr(file.tracers["survey"], "sky_area", 5.0), "tracer survey has"),
        (lambda file: file.tracers["z1_r1"].nz.fill(1), "tracer z1_r1 has"),
        (lambda file: setattr(file.data[-1], "value", 3), "the counts have"),
        (lambda file: setattr(file.data[-7], "value", 3), "variance in cells has"),
        (lambda file: file.data[0].tags.update(theta_min=1.0), "did not measure"),
    ],
)
def test_an_edit_that_a_fit_would_ignore_is_refused(file, tmp_path, edit, message):
    edit(file)
    with pytest.raises(InputError, match=message):
        reread(file, tmp_path)


def test_another_codes_counts_open_alone(public_data):
    data = read_datavector(public_data / COSMODC2)
    assert [sample.count for sample in data.samples[:5]] == [142, 73, 14, 6, 255]
    assert (data.samples[5].z_range, data.samples[5].richness_range) == ((0.3, 0.4), (35, 70))
    assert data.survey.area / SQUARE_DEGREE == pytest.approx(439.78986)
    assert data.wtheta is None
    assert "not its cluster_shear" in data.survey.notes[0]


def test_another_codes_correlations_are_refused(tmp_path):
    file = sacc.Sacc()
    file.add_tracer("NZ", "a", np.arange(3.0), np.ones(3))
    file.add_data_point("galaxy_density_xi", ("a", "a"), 0.1, theta=1.0)
    with pytest.raises(InputError, match="galaxy_density_xi that this clustercal did not write"):
        reread(file, tmp_path)
