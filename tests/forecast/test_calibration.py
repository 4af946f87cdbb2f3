import json
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose

from clustercal import Model, Posterior, read_datavector
from clustercal.cli import main
from clustercal.errors import InputError
from clustercal.forecast import CountsModel, read_forecast, run
from clustercal.forecast.calibration import forecast_calibration, format_table, summarise
from clustercal.forecast.pipeline import forecast_posterior


@cache
def sdss(r=None, *overrides):
    return forecast_calibration(*read_forecast("sdss_richness", r=r, overrides=overrides))


def test_the_samples_are_those_of_the_counts_model():
    model = CountsModel(*read_forecast("sdss_richness"))
    cells, clusters = model.cells(model.truth), sdss().clusters
    assert_allclose(clusters.counts, model.survey.cells * cells.counts.ravel(), 1e-3)
    assert_allclose(clusters.bias * clusters.boost, cells.bias.ravel(), 1e-3)
    richness = clusters.samples[1].nodes.weight @ clusters.samples[1].nodes.richness
    mass = np.exp(clusters.relation[0]) * (richness / 35) ** clusters.relation[1]
    assert_allclose(mass, cells.mass[:, 1].mean(), 0.02)


def test_the_rows_are_those_of_the_paper():
    rows = summarise(sdss())["wtheta"]
    assert len(rows["w"]) == 48
    assert_allclose([rows["theta_min"][0], rows["theta_max"][-1]], [39, 100], 0.01)


def test_a_boost_in_bias_moves_the_mass_as_an_error_in_the_halo_bias_would():
    result = sdss()
    mass_per_bias = np.sqrt(result.total[-1] ** 2 - result.statistical[-1] ** 2) / 0.06
    boost = np.average(result.clusters.boost, weights=result.clusters.counts) - 1
    assert boost > 0.01
    assert_allclose(result.shift[-1], mass_per_bias * boost, 0.05)
    assert_allclose(result.direct, result.shift, 0.08)
    assert summarise(result)["shift_trusted"]


def test_no_correlation_gives_no_shift_and_one_bin_no_slope(capsys, tmp_path):
    arguments = ["--survey", "sdss_richness", "--wtheta", "--r", "0", "--output", str(tmp_path)]
    assert main(["forecast", *arguments, "-p", "richness.edges=20 inf", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["shift"] == found["direct_shift"] == {"ln_a": 0, "beta": 0, "mean_ln_m": 0}
    assert (tmp_path / "wtheta.txt").read_text() == format_table(found)
    assert_allclose(found["errors_statistical"]["mean_ln_m"], sdss().statistical[-1], 0.1)


def test_a_pipeline_forecasts_the_same_errors_from_the_data_vector(tmp_path):
    run("sdss_richness", r=0.0, output=str(tmp_path), wtheta=True)
    planned, cosmology = sdss(0.0), read_forecast("sdss_richness")[1]
    values = {
        f"cosmological_parameters.{k}": x for k, x in vars(cosmology).items() if x is not None
    }
    for name, true in zip(planned.free, planned.truth, strict=False):
        values[f"mass_richness.{name}"] = (true - 3, true, true + 3)
    values |= {
        "mass_richness.beta": planned.truth[2],
        "mass_richness.sigma": planned.clusters.relation[3],
    }
    model = Model(read_datavector(tmp_path / "wtheta.fits"))
    posterior = Posterior(model, ["wtheta"], values, options={"wtheta.scale_dependence": False})
    assert posterior.chi2(posterior.start) < 0.01
    found = forecast_posterior(posterior)["errors"]["mass_richness--alpha"]
    assert_allclose(found, planned.statistical[1], 0.05)


def test_errors_fall_as_the_root_of_the_area():
    assert_allclose(sdss(None, "survey.area=28000").statistical, sdss().statistical / 2, 0.02)


@pytest.mark.parametrize(
    ("survey", "overrides", "message"),
    [
        ("DES", [], "needs the sections"),
        ("sdss_richness", ["wtheta.theta_min=30"], r"\[wtheta\] takes one of theta_min and r_min"),
        ("sdss_richness", ["wtheta.theta_max=20"], "Angles must rise"),
        ("sdss_richness", ["wtheta.sigma_z=1"], "Give a value from 0 to 0.1"),
        ("sdss_richness", ["wtheta.r_min=0.5"], "within single halos"),
        ("sdss_richness", ["wtheta.theta_max=9000"], "too wide for 7000"),
        ("sdss_richness", ["richness.edges=20 400 inf"], "needs 10 in each"),
        ("des_richness", ["survey.delta_z=0.02", "wtheta.n_theta=50"], "limit is 5,000"),
    ],
)
def test_bad_input_is_refused_with_its_cure(survey, overrides, message):
    with pytest.raises(InputError, match=message):
        run(survey, overrides=overrides, wtheta=True)
