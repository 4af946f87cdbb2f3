import json
from pathlib import Path

import numpy as np
import pytest

from clustercal import load_pipeline, studies
from clustercal.errors import InputError
from clustercal.studies import Study, open_study, physics
from clustercal.studies.error_budget import posterior_moments
from tests.pipelines import NUISANCE, SDSS

pytestmark = pytest.mark.usefixtures("workspace")
SLOPES_FIXED = {"mass_richness.alpha": 1.2, "mass_richness.beta": 4.0}


def study(name, *overrides):
    studies.run(name, SDSS, "out", overrides)
    return json.loads(Path("out/summary.json").read_text())


def held(values):
    return [f"values.{name}={value}" for name, value in values.items()]


def test_the_error_budgets_sampler_gives_the_moments_of_a_grid():
    values = {k: v for k, v in (NUISANCE | SLOPES_FIXED).items() if k != "halo_bias.b_scaling"}
    posterior = load_pipeline(SDSS, values=values)
    grid = np.mgrid[33:34.9:80j, -0.3:0.3:60j].reshape(2, -1).T
    weights = np.exp(posterior.log_posterior(grid))
    mean, variance, _ = posterior_moments(posterior, 40_000, seed=3)
    assert mean == pytest.approx(np.average(grid, 0, weights), abs=0.002)
    assert variance == pytest.approx(np.diag(np.cov(grid.T, aweights=weights)), rel=0.02)


def test_the_error_budget_follows_the_slope_of_bias_with_mass():
    values = {k: v for k, v in (NUISANCE | SLOPES_FIXED).items() if k != "halo_bias.b_scaling"}
    summary = study("error-budget", *held(values), "study.effective_samples=15000")
    shares = summary["variance_share"]["ln_a"]
    assert list(shares) == ["statistical", "halo_bias", "assembly_bias", "projection"]
    assert shares["projection"] == 0
    assert sum(shares.values()) == pytest.approx(1, abs=0.05)
    # Assembly bias scales b by 1 - c1 <Delta>, and b_scaling by 1 +- 0.06.
    per_ln_bias = summary["left_out"]["assembly_bias"]["shift"]["ln_a"] / np.log(1 - 2.45 * 0.032)
    from_halo_bias = np.sqrt(shares["halo_bias"]) * summary["total_error"]["ln_a"]
    assert from_halo_bias == pytest.approx(0.06 * per_ln_bias, rel=0.07)
    assert 0.15 < summary["left_out"]["assembly_bias"]["raises_a_by"] < 0.2


def test_cosmology_finds_slopes_despite_curvature_and_keeps_its_parts(monkeypatch):
    calls = []

    def estimate(study, values=None):
        if len(calls) == 5 and "stopped" not in calls:
            calls.append("stopped")
            raise KeyboardInterrupt
        calls.append(values)
        x = (
            np.divide(list(values.values()), [0.3089, 2.141e-9, 0.6774]) - 1
            if values
            else np.zeros(3)
        )
        best = {
            "ln_a": 33 + x @ [3, 1, 2] - 5 * x[0] ** 2,
            "alpha": 1 - x[2] + x[0] * x[1],
            "beta": 2,
        }
        return {"best": best, "error": dict.fromkeys(best, 0.1), "chi2": 1, "at_prior_edge": []}

    monkeypatch.setattr(Study, "estimate", estimate)
    monkeypatch.setattr(Study, "_judge", lambda _: {})
    with pytest.raises(KeyboardInterrupt):
        study("cosmology")
    slopes = study("cosmology")["slopes"]
    assert slopes["ln_a"] == pytest.approx({"omega_m": 3, "a_s": 1, "h0": 2})
    assert slopes["alpha"] == pytest.approx({"omega_m": 0, "a_s": 0, "h0": -1}, abs=1e-9)
    assert len(calls) == 13 + 1

    monkeypatch.setattr(Study, "estimate", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        study("cosmology", "wtheta_like.theta_max=80")


def test_physics_gives_the_shifts_of_a_separate_implementation():
    summary = study("physics", "wtheta_like.covariance=jackknife")
    effects = summary["effects"]
    means = {k: [x["mean"] for x in e.get("w_change", {}).values()] for k, e in effects.items()}
    assert means["all"] == pytest.approx([-0.10, -0.22], abs=0.02)
    assert effects["all"]["shift"]["ln_a"] == pytest.approx(0.17, abs=0.03)
    assert means["exact_projection"] == pytest.approx([-0.07, -0.09], abs=0.02)
    assert all(0.03 < x < 0.14 for x in means["rsd"])
    assert means["bin_average"] == pytest.approx([-0.01, -0.015], abs=0.005)
    assert effects["analytic"]["without"]["best"] == pytest.approx(summary["baseline"]["best"])
    assert effects["analytic"]["shift"]["ln_a"] > 0
    assert "which is not there" in summary["skipped"]["corrected jackknife, not plain"]


def test_a_scale_cut_equals_the_likelihoods_own_and_the_rest_is_listed_as_not_done():
    summary = study("robustness")
    cut = summary["variations"]["without the smallest angles"]["fit"]
    posterior = load_pipeline(
        SDSS, {"wtheta_like.theta_min": "45 35"}, NUISANCE | {"mass_richness.sigma": 0.275}
    )
    assert posterior.chi2(list(cut["best"].values())) == pytest.approx(cut["chi2"], abs=0.02)
    assert cut["dof"] == 36 - 3
    whole, change = summary["baseline"], summary["variations"]["without the smallest angles"]
    chance = np.sqrt(cut["error"]["ln_a"] ** 2 - whole["error"]["ln_a"] ** 2)
    assert change["shift_over_sigma"]["ln_a"] == pytest.approx(change["shift"]["ln_a"] / chance)
    assert ["no boost" in each for each in summary["failures"]] == [True]
    assert list(summary["skipped"]) == ["other maps, patches and regions"]
    row = Path("out/figures/shifts.csv").read_text().splitlines()[1]
    assert list(map(float, row.split(",")[2:])) == pytest.approx([change["shift"]["ln_a"], chance])


def test_the_key_of_the_shifts_names_every_mark_and_no_other(workspace):
    opened = open_study("physics", Path(SDSS), workspace / "out", [], physics.Settings)
    ones = dict.fromkeys(opened.targets, 1.0)

    def key(change):
        plot = opened.shifts_plot({"a": change}, {"error": ones, "total_error": ones}, "")
        return [each.get_text() for each in plot.figure.legends[0].get_texts()]

    assert key({"shift": ones}) == ["total error", "statistical error", "shift of the best fit"]
    assert key({"shift": ones, "error": ones})[-1].endswith("by chance")


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("error_budgets", "a.b=1", "Did you mean error-budget"),
        ("cosmology", "study.stepp=0.1", "Did you mean step"),
        ("cosmology", "study.step=10", "is a fraction"),
        ("cosmology", "measure.jackknife.patches=9", "measures nothing"),
        ("robustness", "measure.clusters.file=gone.fits", "needs gone.fits"),
        ("assembly-bias", "study.bins=3", "which is not there"),
    ],
)
def test_a_mistake_is_refused_before_any_work(name, override, message):
    with pytest.raises(InputError, match=message):
        study(name, override)
    assert not Path("out").exists()


def test_a_switch_to_the_jackknife_keeps_hartlaps_factor(workspace):
    opened = open_study("physics", Path(SDSS), workspace / "out", [], physics.Settings)
    switched = opened.load(opened.weighted_by() | opened.weighted_by("jackknife"))
    plain = opened.load({"wtheta_like.covariance": "jackknife"})
    assert switched.chi2(plain.start) == plain.chi2(plain.start)
