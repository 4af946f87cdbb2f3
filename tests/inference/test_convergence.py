from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

from clustercal import load_pipeline, sample
from clustercal.inference import fitting
from clustercal.inference.chains import read_chain_file
from clustercal.inference.ensemble import Ensemble, Guide, autocorrelation_time, diagnose
from tests.pipelines import run


def autoregressive(steps, memory=0.9):
    noise = np.random.default_rng(0).normal(size=(steps, 16, 1))
    return lfilter([np.sqrt(1 - memory**2)], [1, -memory], noise, axis=0)


def judge(chain):
    return diagnose(chain, -(chain[..., 0] ** 2) / 2)


def test_autocorrelation_time_of_a_known_process():
    diagnosis = judge(autoregressive(40_000))
    assert_allclose(diagnosis.tau, (1 + 0.9) / (1 - 0.9), 0.1)
    assert not diagnosis.problem(["x"], 1000)


def test_a_short_chain_of_many_walkers_gives_the_whole_time():
    """About each walker's own mean, this chain of 25 times would give 13."""
    noise = np.random.default_rng(0).normal(size=(575, 400, 1))
    chain = lfilter([1], [1, -0.9], noise, axis=0)[100:]
    assert_allclose(autocorrelation_time(chain), 19, 0.1)


def test_walkers_that_only_change_sign_have_a_long_time():
    chain = autoregressive(4000, memory=0.98)
    chain *= np.random.default_rng(1).choice([-1, 1], chain.shape)
    assert autocorrelation_time(chain) > 35  # That of the squares is 50.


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


def banana(x):
    """A curved ridge, and an exponential that is cut at zero. Its theory is no polynomial."""
    theory = np.column_stack([x[:, 0], (x[:, 1] - np.cosh(x[:, 0] / 2) * 4) / 0.1])
    return -np.vecdot(theory, theory) / 2 - x[:, 2], theory


@pytest.mark.parametrize("error", [1.0, 1.3])
def test_guided_moves_are_exact_even_if_the_guide_is_wrong(error):
    bounds = np.array([-9.0, -9, 0]), np.array([9.0, 99, 30])

    def predict(x):
        ln_p, theory = banana(x)
        return ln_p * error, theory

    def evaluate(x):
        inside = np.all((x >= bounds[0]) & (x <= bounds[1]), axis=1)
        return np.where(inside, banana(x)[0], -np.inf)[:, np.newaxis]

    # Exact draws must stay exact, and no other move is there to hide a fault.
    random = np.random.default_rng(0)
    x, across = random.normal(size=(2, 4000))
    points = np.column_stack([x, 4 * np.cosh(x / 2) + 0.1 * across, random.exponential(size=4000)])
    guide = Guide.fit(predict, [np.eye(2)], bounds, points, random)
    for _ in range(6):
        new, ln_ratio = guide.propose(points, random)
        gain = evaluate(new)[:, 0] - evaluate(points)[:, 0] + ln_ratio
        points = np.where((gain > -random.exponential(size=4000))[:, np.newaxis], new, points)
    assert np.mean(points[:, 0] != x) > 0.8
    unit = np.column_stack([banana(points)[1], points[:, 2] - 1])
    assert_allclose(unit.mean(axis=0), 0, atol=0.055)  # 3.5 standard errors
    assert_allclose(unit.std(axis=0), 1, atol=0.06)


def test_a_guided_chain_is_seeded_and_agrees_with_an_unguided_one(default_workspace, monkeypatch):
    posterior = load_pipeline("pipelines/baxter2016.ini")
    guided, again = (sample(posterior, max_steps=n, progress=False) for n in (2000, 30))
    monkeypatch.setattr(fitting, "GUIDED_SIZES", ())
    plain = sample(posterior, progress=False)
    assert guided.converged
    assert len(guided.run.positions) < len(plain.run.positions)
    assert np.array_equal(again.run.positions, guided.run.positions[:30])
    assert_allclose((guided.mean - plain.mean) / plain.sd, 0, atol=0.15)
    assert_allclose(guided.sd, plain.sd, 0.1)


def test_cosmosis_guides_a_chain_and_resumes_it(default_workspace, monkeypatch):
    fits, fit = [], Guide.fit
    monkeypatch.setattr(Guide, "fit", lambda *given: fits.append(fit(*given)) or fits[-1])
    for more in ({"emcee.samples": 25}, {"emcee.samples": 30, "runtime.resume": "T"}):
        run({"output.filename": "guided.txt", **more}, pipeline="pipelines/baxter2016.ini")
    assert [type(each) for each in fits] == [Guide, Guide]
    chain = read_chain_file(Path("guided.txt"))
    assert len(chain.rows) == 30 * int(chain.metadata["walkers"])


@pytest.mark.validation
@pytest.mark.parametrize(
    ("pipeline", "sizes"), [("sdss_dr8", fitting.GUIDED_SIZES), ("baxter2016", ())]
)
def test_seeds_scatter_as_the_effective_samples_say(
    pipeline, sizes, default_workspace, monkeypatch
):
    monkeypatch.setattr(fitting, "GUIDED_SIZES", sizes)
    posterior = load_pipeline(f"pipelines/{pipeline}.ini")
    chains = [sample(posterior, seed=seed, progress=False) for seed in range(30)]
    mean, sd, ess = np.moveaxis([[each.mean, each.sd, each.ess] for each in chains], 1, 0)
    stated = np.mean(sd**2 / ess, axis=0)
    ratios = [np.mean(x.var(axis=0, ddof=1) / y) for x, y in ((mean, stated), (sd, stated / 2))]
    print("Variance between seeds over that stated, of means and of errors:", ratios)
    assert max(ratios) < 1.25
