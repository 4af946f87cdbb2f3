from dataclasses import replace

import numpy as np
import pytest
import sacc
from numpy.testing import assert_allclose, assert_array_equal

from clustercal import load_pipeline
from clustercal.arrays import ARCMIN, SQUARE_DEGREE
from clustercal.data import read_datavector, write_datavector
from clustercal.errors import InputError
from clustercal.files import shipped_root

COSMODC2 = "formats/cosmodc2_redmapper_counts_sacc.fits"


@pytest.fixture(scope="module")
def data():
    return read_datavector(shipped_root() / "data" / "sdss_dr8_ngc.fits")


@pytest.fixture(scope="module")
def written(data, tmp_path_factory):
    """Without xi(R, pi), which is not among SACC's points and is slow to save."""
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


def test_a_sacc_file_gives_the_same_likelihood(data, tmp_path):
    write_datavector(tmp_path / "a.sacc", data)
    pipeline = shipped_root() / "pipelines/sdss_dr8.ini"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(shipped_root())
        ours, theirs = (
            load_pipeline(pipeline, options)
            for options in ({}, {"clustercal.data_file": tmp_path / "a.sacc"})
        )
    assert theirs.log_likelihood(ours.start) == pytest.approx(ours.log_likelihood(ours.start))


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
