import numpy as np
import pytest

from clustercal.statistics.likelihood import build_likelihood
from clustercal.statistics.xi_rp_pi.prediction import amplitude_prior, amplitude_prior_of_rows


def posterior_mean(data, corrected):
    """The mean of ln(g) for the model g (1, s_1, s_2, s_3), with errors of 0.1 and flat priors."""
    likelihood = build_likelihood(data, 0.01 * np.eye(4))
    g = np.exp(np.linspace(-0.9, 0.5, 300))
    # Each s integrates to a width of 0.1 / g.
    weight = np.exp(-((g - data[0]) ** 2) / 0.02) / g**3
    if corrected:
        weight *= np.exp(amplitude_prior(likelihood, np.eye(4)[0], 3)(np.outer(g, np.eye(4)[0])))
    return np.average(np.log(g), weights=weight)


def test_it_takes_the_bias_out_of_the_posterior_mean():
    noise, chance = np.polynomial.hermite_e.hermegauss(7)
    data = np.outer(1 + 0.1 * noise, np.eye(4)[0])
    flat, corrected = (
        np.average([posterior_mean(each, on) for each in data], weights=chance) for on in (0, 1)
    )
    assert flat < -0.05
    assert abs(corrected) < 0.005


def test_it_makes_no_signal_out_of_noise():
    likelihood = build_likelihood(np.array([0.3, -1.0]), np.eye(2))
    assert amplitude_prior(likelihood, np.array([5.0, 0.0])).power < 0.1


def test_rows_with_galaxies_leave_the_term_as_it_is_for_the_clusters_alone():
    smooth, own = np.array([10.0, 6.0, 3.0]), np.array([True, True, False])
    covariance = np.diag([1.0, 1.0, 0.01]) + 0.01 * np.outer(smooth, smooth)
    joint = amplitude_prior_of_rows(build_likelihood(smooth, covariance), covariance, smooth, own)
    alone = amplitude_prior(build_likelihood(smooth[:2], covariance[:2, :2]), smooth[:2])
    assert joint(smooth * [0.8, 0.9, 2.0]) == pytest.approx(alone(smooth[:2] * [0.8, 0.9]))
