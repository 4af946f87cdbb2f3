import numpy as np
from numpy.testing import assert_allclose
from scipy.signal import lfilter

from clustercal.inference.ensemble import Ensemble, diagnose


def autoregressive(steps, memory=0.9):
    noise = np.random.default_rng(0).normal(size=(steps, 16, 1))
    return lfilter([np.sqrt(1 - memory**2)], [1, -memory], noise, axis=0)


def judge(chain):
    return diagnose(chain, -(chain[..., 0] ** 2) / 2)


def test_autocorrelation_time_of_a_known_process():
    diagnosis = judge(autoregressive(40_000))
    assert_allclose(diagnosis.tau, (1 + 0.9) / (1 - 0.9), 0.1)
    assert not diagnosis.problem(["x"], 1000)


def test_a_short_chain_is_not_converged():
    assert "autocorrelation times" in judge(autoregressive(300)).problem(["x"], 10)


def test_burn_in_covers_a_slow_approach():
    chain = autoregressive(4000)
    chain[:600] += np.linspace(30, 0, 600)[:, np.newaxis, np.newaxis]
    assert 600 < judge(chain).burn_in < 1000


def test_a_walker_in_another_mode_or_stuck_is_noticed():
    apart, stuck = autoregressive(4000), autoregressive(4000)
    apart[:, 0] += 5
    stuck[:, 0] = 0.1
    assert "disagree on x" in judge(apart).problem(["x"], 100)
    assert judge(stuck).problem(["x"], 100)


def test_the_ensemble_samples_a_correlated_gaussian():
    covariance = np.array([[1.0, 2.7], [2.7, 9.0]])
    inverse = np.linalg.inv(covariance)
    run = Ensemble(lambda x: -np.vecdot(x @ inverse, x)[:, np.newaxis] / 2, "xy", 1, 3000)
    list(run.steps(np.random.default_rng(0).normal(5, 0.01, (32, 2))))
    assert not run.problem()
    samples = np.concatenate(run.positions[run.diagnosis().burn_in :])
    assert_allclose(samples.mean(axis=0) / [1, 3], 0, atol=0.06)
    assert_allclose(np.cov(samples.T), covariance, 0.08)


def test_the_ensemble_samples_edges_and_skewed_tails():
    def log_density(x):
        inside = (abs(x[:, 0]) < 1) & (x[:, 1] > 0)
        return np.where(inside, -x[:, 1] - (x[:, 2] - x[:, 0] ** 2) ** 2 / 2, -np.inf)[:, None]

    run = Ensemble(log_density, "xyz", 1, 8000)
    list(run.steps(np.random.default_rng(0).normal(0.5, 0.01, (32, 3))))
    samples = np.concatenate(run.positions[run.diagnosis().burn_in :])
    assert_allclose(samples.mean(axis=0), [0, 1, 1 / 3], atol=0.04)
    assert_allclose(samples.std(axis=0), np.sqrt([1 / 3, 1, 1 + 4 / 45]), 0.04)


def test_burn_in_covers_the_spreading_out_from_a_start_at_the_peak():
    chain = autoregressive(1000, memory=0.3)
    chain[:200] *= np.geomspace(0.01, 1, 200)[:, np.newaxis, np.newaxis]
    assert 200 < judge(chain).burn_in < 400
