"""One model of selection for counts and lensing, and the pipelines that use it."""

from dataclasses import replace

import numpy as np
import pytest
from astropy.cosmology import FlatLambdaCDM
from numpy.testing import assert_allclose

from clustercal import Model, load_pipeline, read_datavector, write_datavector
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.universe import Cosmology
from clustercal.files import shipped_root
from clustercal.halos.mass_function import halo_table
from clustercal.selection.richness import projected_richness
from clustercal.selection.richness_mass import ForwardOptions
from clustercal.workspace import init
from tests.test_frozen_likelihoods import STACKS


@pytest.fixture(scope="module")
def data():
    north = read_datavector(shipped_root() / "data" / "sdss_dr8_ngc.fits")
    return replace(north, profiles=read_datavector(STACKS).profiles)


@pytest.fixture(scope="module")
def model(data):
    model = Model(data, None, {"selection_bias.boost": (0, 1)})
    model.use("richness_mass", ForwardOptions(richness_model="projected"))
    return model


def test_projected_richness_is_that_of_halos_drawn_one_by_one():
    table = halo_table(stored_universe(Cosmology(), 0.5), np.r_[0.3], np.log([1.5e14]))
    found = projected_richness(table, 4.0, 0.8, 0.0, 0.15, 0.4, 1.0, 0.5, 1.2, 12.0, 0.25)
    rng, n = np.random.default_rng(0), 400_000
    mean = np.exp(4.0) * (1.5e14 * table.h0 / 5e14) ** 0.8 - 12 * 0.25
    variance = (0.15**2 + 0.4 * 0.25) * (1.3 / 1.45) ** 2 + (0.5 + 3 * 0.25) * (mean - 1) / mean**2
    gain = 14 * (mean / 30) ** 0.35 * rng.normal(1, 0.5, n) * (rng.random(n) < 1.2 * 0.25)
    richness = mean * np.exp(rng.normal(0, variance**0.5, n)) + gain
    edges = np.array([12.0, 20, 30, 1000])
    # The tail is a log-normal with the gain's mean and variance, and so not exact.
    assert_allclose(
        found.chance(np.log(edges)).ravel(), np.histogram(richness, edges)[0] / n, atol=0.02
    )
    fine = np.linspace(np.log(20), np.log(30), 400)
    area = np.trapezoid(np.exp(found.log_density(fine)).ravel(), fine)
    assert area == pytest.approx(found.chance(np.log(edges)).ravel()[1], rel=1e-4)


def test_with_no_projections_it_is_the_log_normal(data, model):
    assert_allclose(model.predict({}, "counts"), Model(data, "richness_mass").predict({}, "counts"))


def test_baryons_lower_the_masses_and_leave_the_counts_and_biases(model):
    none, strong = (model.clusters({"mass_function.log10_baryon_mass": x}) for x in (12.0, 15.5))
    plain = model.clusters({})
    assert_allclose(none.mass, plain.mass, 1e-4)
    for found, before in ((strong.mass, plain.mass), (strong.stacks.mass, plain.stacks.mass)):
        kept_gas = 1 / (1 + (10**15.5 / (0.6774 * before)) ** 2)
        assert_allclose(found / before, 0.87 + 0.13 * kept_gas, atol=0.005)
    assert_allclose([strong.density, strong.bias], [plain.density, plain.bias])
    found = model.masses({"mass_function.log10_baryon_mass": 15.5}, 35, 0.25).ln_mass.item()
    assert found == pytest.approx(strong.ln_a, abs=0.003)


def test_false_entries_add_to_the_counts_and_dilute_the_rest(model):
    for statistic, factor in (("counts", 1 / 0.9), ("profiles", 0.9), ("wtheta", 0.81)):
        found, pure = (
            model.predict({"selection_bias.unclustered": x}, statistic) for x in (0.1, 0)
        )
        assert_allclose(found, factor * pure)


def test_photoz_outliers_dilute_the_clustering_alone(model):
    outliers = {"selection_bias.unclustered": 0.1, "selection_bias.false_share": 0}
    for statistic, factor in (("counts", 1), ("profiles", 1), ("wtheta", 0.81)):
        assert_allclose(model.predict(outliers, statistic), factor * model.predict({}, statistic))


@pytest.mark.parametrize("population", ["mass_richness", "richness_mass"])
def test_a_stacks_mass_favours_the_near_clusters_that_its_profile_does(data, population):
    """Sources just behind a stack weigh its near side more than distant sources do."""
    slope = {
        "mass_richness": {"mass_richness.beta": -5},
        "richness_mass": {"richness_mass.z_slope": 4},
    }
    distance, nodes = FlatLambdaCDM(70, 0.3).comoving_distance, data.profiles.stacks[0].nodes
    found, expected = [], []
    for source_z in (0.45, 3.0):
        stacks = tuple(
            replace(each, source_z=max(source_z, each.z_range[1] + 0.1))
            for each in data.profiles.stacks
        )
        moved = replace(data, profiles=replace(data.profiles, stacks=stacks))
        found.append(Model(moved, population).clusters(slope[population]).stacks.mass[0])
        weight = nodes.weight * (1 - (distance(nodes.z) / distance(stacks[0].source_z)).value) ** 2
        expected.append(np.average((1 + nodes.z) ** -5, weights=weight))
    assert np.log(expected[0] / expected[1]) > 0.02
    assert np.log(found[0] / found[1]) == pytest.approx(np.log(expected[0] / expected[1]), rel=0.3)


def test_stacks_that_no_halo_reaches_have_finite_profiles_that_fit_badly(model):
    # A corner of joint.ini: the finder loses all light halos, and the others are too rich.
    values = {"richness_mass.ln_richness": [5.5, 3.9], "richness_mass.mass_slope": [1.3, 0.7]}
    values |= {"richness_mass.scatter": 0.08, "richness_mass.poisson": 0.0}
    values |= {"selection_bias.boost": [1.5, 0.2], "selection_bias.incompleteness": 1.1}
    corner, usual = model.predict(values, "profiles")
    poorest = model.data.profiles.stack == 0
    assert model.clusters(values).density[0, 0] < 1e-50
    assert np.isfinite(corner).all()
    assert corner[poorest].sum() < usual[poorest].sum() / 2


def test_a_boost_that_is_all_the_halos_own_multiplies_the_profile(data):
    model = Model(data, "richness_mass", {"selection_bias.boost": (0, 1)})
    values = {"selection_bias.boost": 0.2, "lensing.own_boost": 1.0}
    ratio = model.predict(values, "profiles") / model.predict({}, "profiles")
    outer = model.data.profiles.r_min > 2  # where the shear is weak, and so linear
    assert outer.any()
    assert_allclose(ratio[outer], 1.2, 0.005)


def test_each_stacks_own_boost_is_linear_in_ln_richness_and_redshift(data):
    model, stack = Model(data, "richness_mass", {"selection_bias.boost": (0, 1)}), 5
    nodes, pivot = data.profiles.stacks[stack].nodes, data.proxy
    trends = np.log([nodes.richness / pivot.pivot, (1 + nodes.z) / (1 + pivot.pivot_z)])
    names = ("own_boost", "own_boost_richness_slope", "own_boost_z_slope")
    sloped, flat = (
        model.predict(
            {"selection_bias.boost": 0.2}
            | {f"lensing.{k}": x for k, x in zip(names, own, strict=False)},
            "profiles",
        )[data.profiles.stack == stack]
        for own in ([0.4, 0.3, -0.8], [0.4 + [0.3, -0.8] @ trends @ nodes.weight])
    )
    assert_allclose(sloped, flat)


@pytest.mark.parametrize(
    ("change", "likelihoods"),
    [
        ({}, {"counts", "profiles", "line_of_sight", "photoz"}),
        ({"profiles": None}, {"counts", "line_of_sight", "photoz"}),
        ({"selection": "gas"}, {"counts", "profiles", "line_of_sight", "photoz"}),
    ],
)
def test_init_suits_the_joint_fit_to_the_data(data, tmp_path, monkeypatch, change, likelihoods):
    if "selection" in change:
        change = {"proxy": replace(data.proxy, counts_galaxies=False, **change)}
    write_datavector(tmp_path / "data.fits", replace(data, **change))
    left_out = init(tmp_path, tmp_path / "data.fits")
    monkeypatch.chdir(tmp_path)
    posterior = load_pipeline("pipelines/joint.ini", {"clustercal.power": "camb"})
    assert set(posterior.likelihoods) == likelihoods
    assert ("lensing--own_boost" in posterior.names) == (not change)
    if "profiles" in likelihoods:
        assert load_pipeline("pipelines/lensing.ini").likelihoods == ["profiles"]
    else:
        assert "lensing" in {each.stem for each in left_out}
