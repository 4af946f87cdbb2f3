from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sacc import Sacc
from scipy.linalg import block_diag

from clustercal import load_pipeline, read_datavector, write_datavector
from clustercal.errors import InputError
from clustercal.files import shipped_root
from clustercal.inference.fitting import derivatives, fit_at, with_prior_widths
from tests.test_frozen_likelihoods import NORTH, STACKS

COSMOLOGY = {"omega_m": 0.3, "sigma_8": 0.82, "h0": 0.7, "omega_b": 0.049, "n_s": 0.965}


@pytest.fixture(autouse=True)
def in_root(monkeypatch):
    monkeypatch.chdir(shipped_root())


def joint(options=()):
    options = dict(options)
    data = options.pop("data", None)
    data = data or replace(read_datavector(NORTH), profiles=read_datavector(STACKS).profiles)
    fixed = {f"cosmological_parameters.{name}": x for name, x in COSMOLOGY.items()}
    return load_pipeline("pipelines/joint.ini", options, fixed, data)


def test_each_stack_and_sample_has_its_own_cuts():
    posterior = joint(
        {
            "profiles_like.r_min": ["inf", 3, *[1] * 10],
            "clustering_like.r_min": [6, 6, 6, 6, 20, "inf"],
            "counts_like.cut_samples": "z2_r3",
        }
    )
    lensing, xi = posterior.data.profiles, posterior.data.line_of_sight.rows
    kept = posterior.kept("profiles")
    nearest = [lensing.r_min[kept & (lensing.stack == k)].min(initial=99) for k in range(3)]
    assert nearest[0] == 99 and 3 <= nearest[1] < 4.2 and 1 <= nearest[2] < 1.4  # noqa: PT018
    kept = posterior.kept("line_of_sight")
    has = [(xi.first == k) | (xi.second == k) for k in range(6)]
    assert not kept[has[5]].any()
    assert xi.r_min[kept & has[4]].min() * 0.68 >= 20 > xi.r_min[kept & has[3]].min()
    counts = [each.count for each in posterior.data.samples]
    assert posterior.at_start("data_vector", "counts_data").tolist() == counts[:5]


@pytest.mark.parametrize(
    "source", ["profiles counts", pytest.param("sacc", marks=pytest.mark.validation)]
)
def test_a_users_covariance_of_two_statistics_gives_their_joint_gaussian(source, tmp_path):
    plain = joint(cuts := {"counts_like.cut_samples": "z1_r1"})
    counts = np.array([float(each.count) for each in plain.data.samples])
    values = np.r_[counts, plain.data.profiles.delta_sigma]
    matrix = block_diag(np.diag(2 * counts), plain.data.profiles.covariance)
    matrix += np.outer(values, values) * 0.05**2
    np.save(file := tmp_path / "covariance.npy", np.roll(matrix, -6, (0, 1)))
    given = {"clustercal.covariance_file": file, "clustercal.covariance_of": source}
    if source == "sacc":
        write_datavector(file := tmp_path / "joint.sacc", replace(plain.data, line_of_sight=None))
        points = Sacc.load_fits(str(file))
        rows = np.r_[points.indices("cluster_counts"), points.indices("cluster_delta_sigma")]
        whole, unit = points.covariance.dense, points.mean[rows] / values
        whole[np.ix_(rows, rows)] = matrix * np.outer(unit, unit)
        points.add_covariance(whole, overwrite=True)
        points.save_fits(str(file), overwrite=True)
        write_datavector(file, read_datavector(file))
        given = {"data": replace(read_datavector(file), line_of_sight=plain.data.line_of_sight)}
    posterior, names = joint(cuts | given), ("counts", "profiles")

    matrix[6:, 6:] += plain.model.part("profiles").covariance - plain.data.profiles.covariance
    kept = np.r_[plain.kept("counts"), plain.kept("profiles")]
    inverse = np.linalg.inv(matrix[kept][:, kept])
    points = plain.point({"richness_mass.ln_richness": [3.8, 4.0]})

    def model(points):
        return np.hstack([plain.predict(points, name) for name in names])

    residual = model(points) - values[kept]
    keys = [("likelihoods", f"{name}_like") for name in names]
    expected = -np.einsum("ni,ij,nj->n", residual, inverse, residual) / 2
    assert_allclose(sum(posterior.outputs(points, *keys)), expected, rtol=1e-8)
    assert_allclose(posterior.predict(points, "profiles"), plain.predict(points, "profiles"))

    alone = joint(cuts | given | {"pipeline.likelihoods": "counts profiles"})
    slopes = derivatives(model, plain, plain.start)
    errors = np.diag(with_prior_widths(plain, slopes @ inverse @ slopes.T)) ** 0.5
    assert_allclose(fit_at(alone, alone.start).error, errors, rtol=1e-4)


def test_the_data_vectors_own_covariance_changes_nothing(tmp_path):
    plain = load_pipeline("pipelines/sdss_dr8.ini")
    np.save(file := tmp_path / "xi.npy", plain.data.line_of_sight.covariance)
    posterior = load_pipeline("pipelines/sdss_dr8.ini", {"clustercal.covariance_file": file})
    assert posterior.log_posterior(plain.start) == pytest.approx(plain.log_posterior(plain.start))


@pytest.mark.parametrize(
    ("matrix", "names", "words"),
    [
        (np.eye(5), "counts", "6"),
        (-np.eye(6), "counts", "positive definite"),
        (np.eye(6), "counts wtheta", "of its rows: counts profiles line_of_sight"),
    ],
)
def test_a_covariance_that_does_not_fit_is_refused(matrix, names, words, tmp_path):
    np.save(file := tmp_path / "covariance.npy", matrix)
    with pytest.raises(InputError, match=words):
        joint({"clustercal.covariance_file": file, "clustercal.covariance_of": names})


def test_a_bin_with_no_clusters_is_fitted():
    data = read_datavector(NORTH)
    samples = (*data.samples[:-1], replace(data.samples[-1], count=0))
    data = replace(data, samples=samples, profiles=read_datavector(STACKS).profiles)
    posterior = joint({"data": data})
    assert posterior.at_start("data_vector", "counts_data")[-1] == 0
    assert np.isfinite(posterior.log_likelihood(posterior.start))
