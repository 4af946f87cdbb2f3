import numpy as np
import pytest
from numpy.testing import assert_allclose

from clustercal.counting.estimator import estimate_wtheta
from clustercal.counting.jackknife import jackknife_covariance
from clustercal.counting.patches import patch_centres


def test_the_jackknife_of_a_mean_is_the_covariance_of_the_mean():
    values = np.random.default_rng(0).normal(size=(30, 4)).cumsum(axis=1)
    means = np.array([np.delete(values, k, axis=0).mean(axis=0) for k in range(30)])
    assert_allclose(jackknife_covariance(means), np.cov(values.T) / 30)


@pytest.mark.validation
def test_corrected_errors_match_the_scatter_of_poisson_skies_where_simple_ones_are_too_big(brute):
    rng = np.random.default_rng(1)
    centres = patch_centres(brute.cap(rng, 30_000, radius=0.3), 200, seed=1)
    edges = np.geomspace(0.015, 0.035, 3)
    w, variances = [], {"corrected": [], "simple": []}
    for _ in range(600):
        samples = [brute.cap(rng, 1000, radius=0.3)], [brute.cap(rng, 10_000, radius=0.3)]
        for method, found in variances.items():
            result = estimate_wtheta(*samples, [(0, 0)], edges, centres, names="a", method=method)
            found.append(np.diag(jackknife_covariance(result.realisations[:, 0])))
        w.append(result.w[0])
    corrected, simple = (
        np.sqrt(np.mean(v, axis=0)) / np.std(w, axis=0) for v in variances.values()
    )
    assert_allclose(corrected, 1, atol=0.09)  # three times the error of 600 skies
    assert np.all(simple > 1.12)
