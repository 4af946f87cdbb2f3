"""Scales that the model or the covariance cannot serve are left out, and named."""

from dataclasses import replace

import numpy as np
import pytest

import clustercal
from clustercal.arrays import ARCMIN
from clustercal.errors import InputError
from clustercal.files import shipped_root
from clustercal.host.pipeline import load_pipeline
from tests.pipelines import RELEASED


@pytest.fixture
def load(monkeypatch, tmp_path):
    """Fit SDSS with its innermost bins stretched to 20', and no covariance for its outermost."""
    monkeypatch.chdir(shipped_root() / "tests/released/work")
    data = clustercal.read_datavector("data/sdss_dr8_ngc.fits")
    rows = data.wtheta.with_jackknife()
    rows = replace(rows, theta_min=np.where(rows.angle_bin == 0, 20 * ARCMIN, rows.theta_min))
    rows = rows.with_analytic(data.wtheta.covariance, rows.angle_bin == 3)
    clustercal.write_datavector(tmp_path / "a.fits", replace(data, wtheta=rows))

    def fitted_bins(**options):
        options = {f"wtheta_like.{name}": value for name, value in options.items()}
        options["clustercal.data_file"] = tmp_path / "a.fits"
        options["runtime.root"] = shipped_root()
        posterior = load_pipeline("pipelines/sdss_dr8.ini", options)
        return np.bincount(rows.angle_bin[posterior.kept_rows], minlength=4).tolist()

    return fitted_bins


def test_they_are_left_out_and_the_rest_keep_the_analytic_covariance(load, caplog):
    assert load() == [0, 12, 12, 0]
    told = caplog.text
    assert "leaves out 20' to 49.35' in slice 1 and 20' to 40.54' in slice 2: the model" in told
    assert "to 100' in slice 2: the analytic covariance does not hold" in told
    assert "jackknife" not in told


def test_inner_scales_are_fitted_when_asked_for_by_name(load, caplog):
    assert load(theta_min=20) == [12, 12, 12, 0]
    assert "are fitted as the cuts ask" in caplog.text
    assert load(angle_range_1_2="20 100", covariance="jackknife") == [1, 12, 12, 12]


def test_a_fit_with_none_left_is_refused(load):
    with pytest.raises(InputError, match=r"validated only from 5.*Nothing is left"):
        load(theta_max=50)


@pytest.mark.usefixtures("workspace")
def test_both_modules_of_wtheta_take_the_same_cuts():
    cuts = {"theta_min": "45 35", "cut_pairs": "1,2", "angle_range_3_3": "40 80"}
    cuts |= {"correction": "sellentin"}
    old = load_pipeline(
        "pipelines/free_bias.ini", {f"wtheta_like.{name}": x for name, x in cuts.items()}
    )
    cuts |= {"statistic": "wtheta", "scale_dependence": "F"}
    options = {f"clustering_like.{name}": x for name, x in cuts.items()}
    options |= {"clustering_like.file": "modules/clustering_like/clustercal_clustering_like.py"}
    new = load_pipeline(
        "pipelines/free_bias.ini", options | {"pipeline.modules": "free_bias clustering_like"}
    )
    assert 0 < new.kept_rows.sum() == old.kept_rows.sum() < len(old.kept_rows) - 10
    assert new.log_likelihood(new.start) == pytest.approx(old.log_likelihood(old.start), 1e-12)


@pytest.mark.usefixtures("default_workspace")
def test_what_only_wtheta_would_use_is_refused_in_a_fit_of_separations():
    with pytest.raises(InputError, match=r"theta_min is for w\(theta\)"):
        load_pipeline("pipelines/sdss_dr8.ini", {"clustering_like.theta_min": 30})
    with pytest.raises(InputError, match="would ignore it"):
        load_pipeline(
            "pipelines/selection_bias.ini",
            {"pipeline.values": RELEASED / "values/selection_bias.ini", "pipeline.priors": ""},
            {"selection_bias.excess": 0.3},
        )
