"""What the figures show, by the numbers that they carry."""

from dataclasses import replace

import numpy as np
import pytest

from clustercal import InputError, load_pipeline, load_results, plots, read_datavector, write_report
from clustercal.inference.chains import Chain
from clustercal.report.mass_figures import mass_points, measured_biases
from clustercal.report.results import Result
from tests.fitted import CHAIN
from tests.pipelines import SDSS, WITH_COUNTS


def around(posterior, spread=1e-3):
    """A cloud about the start stands in for a chain."""
    noise = np.random.default_rng(1).normal(size=(400, len(posterior.names)))
    draws = posterior.start + spread * posterior.prior_sd * (noise - noise.mean(0))
    ess = np.full(len(posterior.names), 400)
    chain = Chain(posterior.names, "emcee", draws, np.full(400, 1 / 400), np.zeros(400), ess, "")
    return Result("test", chain, posterior)


@pytest.mark.usefixtures("default_workspace")
def test_the_points_follow_the_data_and_not_the_model():
    data = read_datavector("data/sdss_dr8_ngc.fits")
    true = load_pipeline(SDSS, None, {"mass_richness.ln_a": 33.8, "mass_richness.alpha": 0.8}, data)
    point, clusters = true.at(true.start)
    data.line_of_sight.rows.xi[:] = true.model.predict(point, "line_of_sight")
    values = {"mass_richness.ln_a": 33.2, "mass_richness.alpha": 0.8}
    result = around(load_pipeline(SDSS, values=values, data=data))
    assert measured_biases(result)[0] == pytest.approx(clusters.bias, abs=0.005)
    [points] = mass_points(result, 0.25)
    assert points.ln_mass[1] == pytest.approx(33.8 + 0.8 * np.log(points.richness / 35), abs=0.005)
    assert np.all(np.diff(points.ln_mass, axis=0) > 0.02)


@pytest.mark.usefixtures("default_workspace")
def test_counts_are_drawn_against_richness_and_withheld_if_blind():
    data = read_datavector("data/sdss_dr8_ngc.fits")
    clear, blind = (
        plots.counts(around(load_pipeline("pipelines/selection_bias.ini", WITH_COUNTS, data=each)))
        for each in (data, replace(data, blind=True))
    )
    assert clear.numbers["counts"]["data"] == pytest.approx(
        [x.count for x in data.samples], rel=0.1
    )
    assert clear.figure.axes[1].get_xlabel() == r"richness $\lambda$"
    assert blind.csv.startswith("series,sample,richness,residual\nBLIND counts,")
    assert not blind.figure.axes[0].has_data()


@pytest.mark.usefixtures("fitted")
def test_bad_choices_are_refused_before_anything_is_written(tmp_path):
    for choice, message in [
        ({"labels": ["a", "b"]}, "different label for each chain"),
        ({"parameters": ["mass_richness.lna"]}, "Did you mean mass_richness.ln_a"),
        ({"style": "nonesuch"}, "not a Matplotlib style"),
    ]:
        with pytest.raises(InputError, match=message):
            write_report(CHAIN, tmp_path / "out", **choice)
    assert not list(tmp_path.glob("out/*"))
    [result] = load_results(CHAIN)
    assert result.legend == "clustering"
    with pytest.raises(InputError, match="varies omega_m"):
        plots.cosmology(result)
