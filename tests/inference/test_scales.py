"""Scales that the model or the covariance cannot serve are left out, and named."""

from dataclasses import replace

import numpy as np
import pytest

import clustercal
from clustercal.arrays import ARCMIN
from clustercal.errors import InputError
from clustercal.files import shipped_root
from clustercal.host.pipeline import load_pipeline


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
