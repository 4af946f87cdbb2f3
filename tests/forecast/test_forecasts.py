import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from clustercal.cosmology.camb import stored_universe
from clustercal.data import DataSet
from clustercal.forecast import CountsModel, forecast, paper, read_forecast
from clustercal.forecast.calibration import population
from clustercal.forecast.fisher import assembly_bias_shift, standard_analysis, summarise
from clustercal.forecast.settings import paper_parameters
from clustercal.halos.mass_function import (
    halo_counts,
    halo_table,
    mass_nodes,
    tinker08_multiplicity,
)
from clustercal.model import Model
from clustercal.parameters import RICHNESS_MASS
from clustercal.parts import Point
from clustercal.selection.binning import redshift_rule
from clustercal.selection.richness import RICHNESS_MODELS, LogNormal, RichnessModel, log_richness
from clustercal.selection.richness_mass import ForwardOptions
from clustercal.statistics.cells.prediction import cylinder_variance
from tests.builders import bin_halos

REFERENCE = json.loads(Path(__file__).with_name("independent_code.json").read_text())
CASES = [
    pytest.param(
        case,
        id=f"{case['name']}-{case['cosmology']}",
        marks=[pytest.mark.validation] if case["cosmology"] == "WMAP1" else [],
    )
    for case in REFERENCE["cases"]
]


@cache
def _summary(survey, cosmology, scatter, r, overrides):
    return summarise(
        forecast(CountsModel(*read_forecast(survey, cosmology, scatter, r, overrides)))
    )


def summary(survey, scatter=None, r=None, overrides=()):
    return _summary(survey, "WMAP3", scatter, r, overrides)


def dark_energy(values):
    return np.array([values["omega_de"], values["w"]])


@pytest.mark.parametrize("case", CASES)
def test_an_independent_code_gives_the_same_forecast(case):
    own = case["name"] != case["survey"]
    scatter, r = (case["scatter"], case["r"]) if own else (None, None)
    found = _summary(case["survey"], case["cosmology"], scatter, r, ())
    assert list(found["errors_free_r"]) == REFERENCE["parameters"]
    assert_allclose(found["sigma_8"], case["sigma_8"], 0.003)
    assert_allclose(found["total_counts"], case["total_counts"], 0.03)
    for key, expected in case["cells"].items():
        assert_allclose(found["cells"][key][::3], expected, 0.005 if "bias" in key else 0.03)
    for key in ("errors_no_assembly_bias", "errors_fixed_r", "errors_free_r", "errors_modified"):
        assert_allclose(list(found[key].values()), case[key], 0.03)
    for key in ("shift_over_sigma", "printed_shift_over_sigma"):
        assert list(found[key].values()) == pytest.approx(case[key], rel=0.04, abs=0.03)
    assert found["derivative_change"] < 1e-3


# The paper's tolerances were chosen after seeing the residuals: they only guard against change.
@pytest.mark.parametrize(
    ("survey", "columns", "tolerance"),
    [
        ("SPT", slice(0, 3), 0.15),
        ("SPT", slice(4, 8), 0.10),
        ("SPT5", slice(0, 3), 0.15),
        ("SPT5", slice(4, 8), 0.10),
        ("DES", slice(0, 8), 0.30),
    ],
)
def test_table_3(survey, columns, tolerance):
    assert_allclose(paper.table_3_row(survey)[columns], paper.TABLE_3[survey][columns], tolerance)


@pytest.mark.parametrize("case", paper.FIGURE_3)
def test_figure_3_is_reproduced_but_no_fit_can_reach_it(case):
    found = summary("SPT", *case)
    assert_allclose(dark_energy(found["printed_shift_over_sigma"]), paper.FIGURE_3[case], 0.25)
    assert not found["shift_trusted"]
    assert "negative var_ln_m" in found["warnings"][0]
    assert "stops at zero scatter" in found["warnings"][0]


def test_des_moves_by_about_one_sigma_and_lsst_by_more_than_two_in_w():
    assert_allclose(dark_energy(summary("DES")["shift_over_sigma"]), 1, 0.3)
    assert summary("LSST")["shift_over_sigma"]["w"] > 2


def test_the_direct_fit_prefers_the_consistent_shift_to_the_printed_one():
    found = summary("SPT")
    direct = dark_energy(found["direct_shift_over_sigma"])
    consistent, printed = (
        np.abs(dark_energy(found[key]) - direct).max()
        for key in ("shift_over_sigma", "printed_shift_over_sigma")
    )
    assert consistent < printed / 3
    assert found["printed_shift_over_sigma"]["omega_de"] / direct[0] < 0.85
    assert found["shift_trusted"]


def test_a_shift_far_from_the_direct_fit_is_not_trusted():
    [warning, *_] = summary("SDSS", 0.8, -1.0)["warnings"]
    assert "the direct fit disagrees in omega_de, w" in warning


@pytest.mark.parametrize("survey", ["LSST", "des_richness"])
def test_there_is_no_shift_at_all_without_a_correlation(survey):
    found = summary(survey, r=0.0)
    for key in ("shift", "printed_shift_over_sigma", "direct_shift_over_sigma"):
        assert set(found[key].values()) == {0.0}
    assert found["errors_modified"] == pytest.approx(found["errors_fixed_r"])


def test_evolution_adds_free_parameters_and_fixing_them_takes_them_away():
    evolving = ("observed_mass.bias_evolution=0", "observed_mass.scatter_evolution=0")
    fixed = (*evolving, "priors.bias_evolution=0", "priors.scatter_evolution=0")
    plain, free = summary("SDSS")["errors_fixed_r"], summary("SDSS", overrides=evolving)
    assert set(free["errors_fixed_r"]) == {*plain, "bias_evolution", "scatter_evolution"}
    assert free["errors_fixed_r"]["w"] > 1.1 * plain["w"]
    assert summary("SDSS", overrides=fixed)["errors_fixed_r"] == pytest.approx(plain)


@pytest.mark.validation
def test_the_model_follows_camb_far_from_the_fiducial():
    survey, fiducial = read_forecast("des_richness", r=0.0)
    moved = replace(
        fiducial, omega_m=0.28, h0=0.686, omega_b=0.046, w=-0.85, n_s=0.99, a_s=1.105 * fiducial.a_s
    )
    model = CountsModel(survey, fiducial)
    cells = model.cells(model.truth | paper_parameters(moved))

    universe, rule = stored_universe(moved, 0.8), redshift_rule(survey.z_edges)
    table = halo_table(universe, rule.z, mass_nodes())
    richness = log_richness(table, *(each.default for each in RICHNESS_MASS))
    number = survey.cell_area * halo_counts(table, tinker08_multiplicity)
    direct = bin_halos(table, rule, richness, survey.ln_edges, number)
    assert_allclose(cells.counts, direct.counts, 0.004)
    assert_allclose(cells.bias, direct.bias, 0.001)

    k, z = np.geomspace(1e-5, 50, 2000), np.array([0.65])
    radius = universe.distance(z) * np.sqrt(survey.cell_area / np.pi)
    length = np.diff(universe.distance([0.6, 0.7]))
    variance = cylinder_variance(k, universe.power(k, z)[0], radius, length)
    assert_allclose(cells.matter_variance[-1], variance, 0.01)


@pytest.mark.validation
def test_the_steps_between_runs_of_camb_are_converged():
    survey, fiducial = read_forecast("LSST")
    usual, doubled = (
        assembly_bias_shift(standard_analysis(CountsModel(survey, fiducial, step)), survey.r)
        for step in (0.02, 0.04)
    )
    assert_allclose(doubled.errors, usual.errors, 0.002)
    assert_allclose(doubled.consistent / usual.errors, usual.consistent / usual.errors, atol=0.01)


class Opaque:
    """A log-normal richness that shows only the interface of any other."""

    def __init__(self, table, ln_pivot, scatter):
        mean = ln_pivot + table.ln_mass - 34 + 0 * table.z[:, np.newaxis]
        self.inner = LogNormal(mean, np.full((1, 1), scatter**2), np.full((1, 1), scatter**2))
        self.chance, self.log_density = self.inner.chance, self.inner.log_density


def test_any_richness_model_is_forecast_with_no_further_code(monkeypatch):
    parameters = (replace(RICHNESS_MASS[0], name="ln_pivot", default=3.6), RICHNESS_MASS[3])
    models = {"opaque": Opaque, "plain": lambda *arguments: Opaque(*arguments).inner}
    found = []
    for name, distribution in models.items():
        monkeypatch.setitem(RICHNESS_MODELS, name, RichnessModel(parameters, distribution))
        blank = [f"richness.{each.name}=" for each in RICHNESS_MASS[:3]]
        overrides = (f"richness.model={name}", "richness.scatter=0.3", *blank)
        found.append(summary("sdss_richness", overrides=overrides))
    assert list(found[0]["errors_free_r"])[-3:] == ["ln_pivot", "var_ln_richness", "r"]
    for key in ("errors_free_r", "shift"):
        assert found[0][key] == pytest.approx(found[1][key], rel=1e-4)


@pytest.mark.validation
def test_an_occupation_with_projections_gives_the_clusters_of_the_pipelines():
    blank = [f"richness.{each.name}=" for each in RICHNESS_MASS]
    overrides = ("richness.model=occupation_sdss", "richness.edges=20 inf", *blank)
    survey, fiducial = read_forecast("sdss_richness", r=0.0, overrides=overrides)
    planned = population(survey, fiducial, 0.0)
    shared = Model(DataSet(planned.samples))
    shared.use("richness_mass", ForwardOptions(free_below=0, richness_model="occupation_sdss"))
    point = Point({}, stored_universe(fiducial, 0.4))
    assert_allclose(planned.counts, survey.area * shared.clusters(point).density, 0.01)
    assert_allclose(planned.bias, shared.clusters(point).bias, 0.01)
    assert_allclose(planned.relation[3], shared.masses(point, 35, 0.25).scatter, 0.05)


@pytest.mark.validation
def test_camb_at_every_step_gives_the_forecast_of_the_closed_forms():
    closed, stepped = (
        summary("des_richness", overrides=x) for x in [(), ("cosmology.wa=0", "priors.wa=0")]
    )
    assert stepped["errors_free_r"] == pytest.approx(closed["errors_free_r"], rel=0.01)
    for key in ("shift_over_sigma", "direct_shift_over_sigma"):
        assert stepped[key] == pytest.approx(closed[key], abs=0.02)


@pytest.mark.validation
def test_neutrinos_wa_and_castro24_follow_the_model_of_the_pipelines():
    overrides = ("cosmology.mnu=0.1", "cosmology.wa=0.2", "halos.bias=castro24")
    overrides += ("richness.edges=20 inf",)
    survey, fiducial = read_forecast("des_richness", r=0.0, overrides=overrides)
    model, moved = CountsModel(survey, fiducial), replace(fiducial, mnu=0.15, wa=0.35)
    assert {"mnu", "wa"} <= set(model.free)
    cells = model.cells(model.truth | paper_parameters(moved))

    samples = population(survey, fiducial, 0.0).samples
    shared = Model(DataSet(samples), "richness_mass")
    shared.use("richness_mass", ForwardOptions(free_below=0, halo_bias="castro24"))
    clusters = shared.clusters(Point({}, moved))
    assert_allclose(cells.counts.ravel(), survey.cell_area * clusters.density, 0.004)
    assert_allclose(cells.bias.ravel(), clusters.bias, 0.002)
