"""What the figures show, by the numbers that they carry."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
from matplotlib.figure import Figure

from clustercal import InputError, load_pipeline, load_results, plots, read_datavector, write_report
from clustercal.inference.chains import Chain
from clustercal.report.figures import add_key
from clustercal.report.mass_figures import MassPoints, mass_points, measured_biases
from clustercal.report.results import Result
from tests.builders import sz_survey
from tests.fitted import CHAIN
from tests.pipelines import SDSS, WITH_COUNTS


def around(posterior, spread=1e-3, count=400):
    """A cloud about the start stands in for a chain."""
    noise = np.random.default_rng(1).normal(size=(count, len(posterior.names)))
    draws = posterior.start + spread * posterior.prior_sd * (noise - noise.mean(0))
    ess = np.full(len(posterior.names), 400)
    chain = Chain(
        posterior.names, "emcee", draws, np.full(count, 1 / count), np.zeros(count), ess, ""
    )
    return Result("test", chain, posterior)


def key_of(plot):
    return [each.get_text() for each in plot.figure.legends[0].get_texts()]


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
    assert [each.get_ylabel() for each in blind.figure.axes] == [r"residual / $\sigma$"]
    assert key_of(clear)[-1] == "best fit"
    assert "best fit" not in key_of(blind)


@pytest.mark.usefixtures("default_workspace")
def test_the_key_names_each_slice_and_limit_and_a_sample_without_pairs_keeps_the_others_points():
    data = read_datavector("data/sdss_dr8_ngc.fits")
    true = load_pipeline(SDSS, data=data)
    point, clusters = true.at(true.start)
    bias = clusters.bias * [1, 1, 1, 1, 1, 0]
    xi = true.model.part("line_of_sight").predict(point, replace(clusters, bias=bias))
    data.line_of_sight.rows.xi[:] = xi
    result = around(load_pipeline(SDSS, data=data))
    assert measured_biases(result)[0] == pytest.approx(bias, abs=0.11)
    plot = plots.mass_richness(result)
    slices = [each for each in key_of(plot) if each.startswith("clustering")]
    assert slices == [rf"clustering, ${a} \leq z < {b}$" for a, b in ((0.18, 0.26), (0.26, 0.33))]
    assert "Left out: 1 of 6 bins" in plot.caption

    ln_mass = np.array([[-np.inf, 33], [-np.inf, np.inf], [33, np.inf]])
    limits = MassPoints("lensing", np.array([30, 60]), np.ones(2), np.ones((2, 2)), ln_mass)
    with patch("clustercal.report.mass_figures.mass_points", return_value=[limits]):
        key = key_of(plots.mass_richness(result))
    assert [each.split()[-2] for each in key if "limit" in each] == ["upper", "lower"]


@pytest.mark.usefixtures("default_workspace")
def test_cells_are_drawn_by_sample_and_the_caption_says_why_the_masses_have_no_points():
    result = around(load_pipeline("pipelines/counts_in_cells.ini"), count=20)
    assert "There are no points: only pairs or lensing" in plots.mass_richness(result).caption
    assert list(plots.cells(result).numbers["cells"]["sample"][:2]) == ["z1_r1", "z1_r2"]


@pytest.mark.usefixtures("default_workspace")
def test_the_band_follows_a_relation_that_bends_with_distance():
    posterior = load_pipeline("pipelines/planck_sz.ini", data=sz_survey("planck"))
    result = around(posterior, count=4)
    z, point = np.array([0.03, 0.07, 0.25, 0.7]), posterior.at(posterior.start)[0]
    direct = posterior.model.masses(point, 8, z).ln_mass[:, 0]
    assert result.relation.at(np.array(8), z).ln_mass == pytest.approx(direct, abs=0.005)


@pytest.mark.parametrize("layout", ["constrained", "none"])
def test_a_key_of_many_long_labels_stays_on_the_figure_and_off_the_panels(layout):
    figure = Figure(figsize=(4, 3), layout=layout)
    axes = figure.subplots()
    for index in range(9):
        axes.plot([0, index], label=f"chain {index} " + "with a long name " * (index % 5))
    add_key(figure)
    figure.draw_without_rendering()
    key = figure.legends[0].get_window_extent()
    assert 0 < key.x0 < key.x1 < figure.bbox.x1
    assert 2 * figure.dpi < axes.bbox.y1 < key.y0 < key.y1 < figure.bbox.y1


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
