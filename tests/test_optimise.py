import numpy as np
from numpy.testing import assert_allclose
from scipy.optimize import lsq_linear

from clustercal.optimise import least_squares, minimise

RNG = np.random.default_rng(0)
# Columns that are nearly parallel, and of very different sizes.
DESIGN = (1 + 1e-3 * RNG.normal(size=(20, 4))) * [1e-4, 1, 1, 1e4]
DATA = DESIGN @ [1e4, 2, -1, 1e-4] + 1e-4 * RNG.normal(size=20)


def test_a_degenerate_fit_ends_on_its_bound_with_the_exact_covariance():
    lower, steps = np.array([-np.inf, -np.inf, 0, -np.inf]), [1, 1e-4, 1e-4, 1e-8]
    found, covariance = least_squares(
        lambda x: (x @ DESIGN.T - DATA) / 1e-4, np.array([0, 0, 1.0, 0]), steps, (lower, np.inf)
    )
    assert found.converged
    expected = lsq_linear(DESIGN, DATA, (lower, np.inf), "bvls").x
    assert_allclose((found.point - expected) / np.sqrt(np.diag(covariance)), 0, atol=0.01)
    assert_allclose(covariance, 1e-8 * np.linalg.inv(DESIGN.T @ DESIGN), 1e-4)


def test_a_step_into_a_region_that_is_ruled_out_is_taken_back():
    def cost(x):
        return np.where(x[:, 0] < 2, np.hypot(1, x[:, 0] - 1), np.inf)

    found = minimise(cost, np.array([-2.0]), np.array([[100.0]]), 1e-6)
    assert found.converged
    assert_allclose(found.point, 1, 1e-3)
