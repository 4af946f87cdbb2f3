"""A user's mass function, halo bias, relation and lensing profile, and the shipped examples."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

from clustercal import InputError, Model, OwnParameter, load_pipeline, plugins, read_datavector
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.universe import Cosmology
from clustercal.files import shipped_root
from clustercal.halos.bias import sheth01_bias, tinker10_bias
from clustercal.halos.mass_function import (
    own_mass_function,
    tinker08_multiplicity,
    tinker10_multiplicity,
)
from clustercal.halos.profiles import convert_mass, nfw_correlation
from clustercal.halos.variance import mass_variance
from clustercal.report.tables import symbol
from tests.builders import elsewhere

EXAMPLES = shipped_root() / "examples"
BOCQUET, EMULATOR = (f"{EXAMPLES}/mass_function.py:{name}" for name in ("bocquet16", "emulator"))
CURVED = f"{EXAMPLES}/relation.py:curved"
STACKS = read_datavector(Path(__file__).with_name("frozen") / "profiles_v2.fits").profiles
DATA = replace(read_datavector(shipped_root() / "data/sdss_dr8_ngc.fits"), profiles=STACKS)
STRAIGHT = {
    "richness_model.ln_amplitude": 4.26,
    "richness_model.mass_slope": 0.943,
    "richness_model.z_slope": 0.207,
    "richness_model.curvature": 0.0,
    "richness_model.scatter": 0.15,
    "richness_model.scatter_slope": 0.0,
}
THREE = {key: STRAIGHT[key] for key in list(STRAIGHT)[:3]}


def forward(**physics):
    return Model(DATA, "richness_mass", **physics)


def assert_same(found, expected, tolerance):
    for name in ("bias", "density", "mass", "ln_a", "stacks"):
        if getattr(expected, name) is not None:
            assert_allclose(getattr(found, name), getattr(expected, name), tolerance, err_msg=name)


@pytest.mark.parametrize("name", ["mass_function.py", "relation.py"])
def test_the_examples_are_short(name):
    assert len((EXAMPLES / name).read_text().splitlines()) < 60


@pytest.mark.parametrize("name", [BOCQUET, EMULATOR])
def test_the_example_mass_functions_agree_with_ccl(name):
    # dn / d ln M from CCL 3.3.6: MassFuncBocquet16(mass_def="200m", hydro=True).
    ccl = [[1.9980e-05, 4.8058e-06, 4.8232e-07], [1.6484e-05, 3.2920e-06, 2.2234e-07]]
    universe = stored_universe(Cosmology(mnu=0.0), 0.7, 10.0, False)
    mass, z = np.array([1e14, 3e14, 1e15]), np.array([[0.1], [0.3]])
    model, variance = own_mass_function(plugins.load(name)), mass_variance(universe)
    f = model.multiplicity(variance.sigma(np.log(mass), z), z)
    f *= model.ratio(universe, np.log(mass), z)
    assert_allclose(-f * universe.mean_density / mass * variance.slope(np.log(mass), z), ccl, 3e-3)


def test_the_example_relation_gives_the_masses_of_a_direct_integral():
    values = STRAIGHT | {"richness_model.curvature": -0.03, "richness_model.scatter_slope": -0.2}
    found = forward(mass_function=EMULATOR, richness_model=CURVED).masses(values, [25, 120], 0.2)

    ln_mass = np.linspace(np.log(1e13), np.log(1e16), 3000)
    sigma = mass_variance(stored_universe(Cosmology(), 0.7, 10.0, False)).sigma(ln_mass, 0.2)
    halos = -plugins.load(BOCQUET)(sigma, 0.2) * np.gradient(np.log(sigma)) / np.exp(ln_mass)
    x = ln_mass - np.log(5e14 / 0.6774)
    mean = 4.26 + 0.943 * x - 0.03 * x**2 + 0.207 * np.log(1.2 / 1.45)
    poisson = np.clip(np.exp(-mean) - np.exp(-2 * mean), 0, None)
    width = np.sqrt(0.15**2 * np.exp(-0.4 * np.tanh(x)) + poisson)
    weights = halos * norm.pdf(np.log([[25], [120]]), mean, width)
    assert_allclose(found.ln_mass[0], np.log(weights @ np.exp(ln_mass) / weights.sum(1)), atol=2e-4)


def test_the_built_in_models_given_as_ones_own_change_nothing():
    own = forward(
        mass_function=tinker10_multiplicity,
        halo_bias=sheth01_bias,
        richness_model=CURVED,
        profile=nfw_correlation,
    )
    usual = forward(mass_function="tinker10", halo_bias="sheth01")
    # The grid in mass is finer for a relation of one's own.
    assert_same(own.clusters(STRAIGHT), usual.clusters({}), 2e-3)
    assert_allclose(own.predict(STRAIGHT, "profiles"), usual.predict({}, "profiles"), 1e-3)
    grid = [25, 60, 150], [0.05, 0.25, 0.7]
    assert_allclose(own.masses(STRAIGHT, *grid), usual.masses({}, *grid), atol=1e-3)


def test_a_mass_function_reaches_every_mean_over_halos():
    def tilted(sigma, mass, z, cosmology):
        factor = 1.2 + 0.3 * (np.log10(mass * cosmology.h0) - 13.8124)
        return tinker08_multiplicity(sigma, z) * factor

    own, usual = forward(mass_function=tilted), forward()
    tilt = {"mass_function.scaling": 0.2, "mass_function.slope": 0.3}
    assert_same(own.clusters({}), usual.clusters(tilt), 1e-10)
    assert_allclose(own.masses({}, 30, 0.3), usual.masses(tilt, 30, 0.3), atol=1e-4)


@pytest.mark.parametrize("relation", ["mass_richness", "richness_mass"])
def test_a_halo_bias_reaches_clustering_and_lensing(relation):
    def bias(mass, z, universe):
        assert isinstance(z, float)
        assert 0.999e12 < mass.min() < mass.max() < 1.001e16
        return 1.1 * tinker10_bias(mass_variance(universe).sigma(np.log(mass), z))

    bias.mass_range = (1e12, 1e16)
    usual = Model(DATA, relation).clusters({"halo_bias.b_scaling": 0.1})
    assert_same(Model(DATA, relation, halo_bias=bias).clusters({}), usual, 1e-10)


def test_a_relation_may_use_other_masses_and_the_expansion():
    seen = {}

    def relation(m500c, mass, z, e_z, distance, ln_amplitude, mass_slope, z_slope):
        seen.update(m500c=m500c, mass=mass, z=z, e_z=e_z, distance=distance)
        return ln_amplitude + mass_slope * np.log(m500c / 3e14) + z_slope * np.log(e_z), 0.2

    model, universe = (
        forward(richness_model=relation),
        stored_universe(Cosmology(), 0.7, 10.0, False),
    )
    for ask in (lambda: model.clusters(THREE), lambda: model.masses(THREE, 30, [0.05, 0.6])):
        ask()
        z, conversion = (
            seen["z"],
            convert_mass(np.log(seen["mass"]), seen["z"], "M500c", Cosmology()),
        )
        assert_allclose(seen["m500c"], seen["mass"] * np.exp(conversion.ln_ratio), 1e-3)
        assert_allclose(seen["e_z"] ** 2, 0.3089 * (1 + z) ** 3 + 0.6911, 1e-3)
        assert_allclose(seen["distance"], universe.distance(z), 1e-3)


def test_a_power_law_profile_has_its_closed_form_lensing():
    def isothermal(r, strength=OwnParameter("A")):  # noqa: B008
        return strength / r**2

    model = Model(DATA, profile=isothermal)
    values = {f"cosmological_parameters.{x}": getattr(STACKS, x) for x in ("omega_m", "h0")}
    found = model.predict(values | {"profile.strength": [1.0, 2.0]}, "profiles")
    # Sigma = DeltaSigma = pi A rho / R in comoving units, and the mean of 1 / R is 2 / (R1 + R2).
    part, density = model.part("profiles"), 2.775e-1 * STACKS.h0**2 * STACKS.omega_m
    expansion = 1 + part.z.mean(axis=1)[STACKS.stack] * (not STACKS.comoving)
    expected = np.pi * density * expansion * 2 / (STACKS.r_min + STACKS.r_max)
    expected *= part.calibration[STACKS.stack]
    far = part.kept & (STACKS.r_min > 2)
    assert_allclose(found[:, far], np.outer([1, 2], expected[far]), 0.03)
    assert "lensing.concentration" not in [each.key for each in part.parameters]


@pytest.mark.parametrize("profile", [lambda r: 500 / r**2 - 1, lambda r: 500 / r**2.5])
def test_a_profile_whose_projection_would_ring_is_refused(profile):
    with pytest.raises(InputError, match="cannot be projected"):
        Model(DATA, profile=profile).predict({}, "profiles")


def test_functions_written_for_one_point_take_batches():
    def relation(mass, ln_amplitude, mass_slope, z_slope):
        if ln_amplitude > 4.1:
            mass_slope = min(mass_slope, 0.8)
        return ln_amplitude + mass_slope * np.array([np.log(each / 7e14) for each in mass]), 0.25

    model, key = forward(richness_model=relation), "richness_model.ln_amplitude"
    each = [model.predict(THREE | {key: x}, "counts") for x in (4.0, 4.2)]
    assert_allclose(model.predict(THREE | {key: [4.0, 4.2]}, "counts"), each, 1e-7)


def with_roles(result):
    return lambda mass, ln_amplitude, mass_slope, z_slope: result(np.log(mass / 1e13))


@pytest.mark.parametrize(
    ("physics", "message"),
    [
        ({"mass_function": lambda s, z: s}, "takes s, which clustercal cannot give"),
        ({"mass_function": lambda z, sigma: sigma}, "sigma or mass as its first"),
        ({"mass_function": lambda mass: 1e-5 / mass}, "times the mass function of Tinker"),
        ({"mass_function": lambda sigma: -sigma}, "non-negative"),
        ({"mass_function": "bocquet16"}, "For your own, write my.py:function"),
        ({"mass_function": f"{EXAMPLES}/relation.py:PIVOT_Z"}, "A float cannot give"),
        ({"halo_bias": lambda sigma: sigma[1:]}, "returned an array of shape"),
        ({"halo_bais": tinker10_bias}, "Did you mean halo_bias"),
        ({"richness_model": lambda mass, a: (mass, a)}, "no parameter ln_amplitude"),
        ({"richness_model": with_roles(lambda x: x)}, "must return two things"),
        ({"richness_model": with_roles(lambda x: (x, 0.01))}, "too narrow"),
        ({"richness_model": with_roles(lambda x: (x, -0.2))}, "scatter .* non-negative"),
        ({"richness_model": CURVED}, "richness_model.curvature, has no value"),
    ],
)
def test_a_function_that_cannot_be_right_is_refused(physics, message):
    with pytest.raises(InputError, match=message):
        forward(**physics).clusters(THREE if "richness_model" in physics else {})


def use_the_example_relation():
    """Edit the working folder as the example's docstring says, and return the options."""
    lines = [line.strip() for line in Path("examples/relation.py").read_text().splitlines()]
    start = lines.index("[richness_model]")
    values = Path("values/selection_bias.ini")
    before, _, rest = values.read_text().partition("[richness_mass]\n")
    values.write_text(before + "\n".join(lines[start : start + 7]) + rest[rest.index("\n\n") :])
    priors = Path("priors/selection_bias.ini")
    priors.write_text(priors.read_text().replace("[richness_mass]", "[richness_model]"))
    return {"richness_mass.richness_model": "examples/relation.py:curved"}


@pytest.mark.usefixtures("workspace")
def test_a_relations_parameters_are_guarded_and_labelled(monkeypatch, tmp_path):
    pipeline, options = "pipelines/selection_bias.ini", use_the_example_relation()
    posterior = load_pipeline(pipeline, options)
    assert posterior.is_fast
    assert posterior.priors["richness_model--z_slope"].gaussian == (0, 1)
    assert symbol("richness_model--curvature") == "κ"
    with pytest.raises(InputError, match=r"the model takes 0\.1 to 2"):
        load_pipeline(pipeline, options, values={"richness_model.mass_slope": (0, 1, 2)})
    with pytest.raises(InputError, match="no module reads"):
        load_pipeline(pipeline, options, values={"richness_mass.scatter": 0.2})
    # A report sets the model up again for other rows, from wherever it runs.
    monkeypatch.chdir(tmp_path)
    point, clusters = posterior.at(posterior.start)
    assert_allclose(posterior.model.with_data(posterior.data).clusters(point).bias, clusters.bias)


@pytest.mark.usefixtures("workspace")
def test_each_catalogue_has_its_own_copy_of_a_relations_parameters():
    options = use_the_example_relation()
    options |= {"pipeline.modules": "richness_mass", "clustercal.lensing_file": ""}
    other = elsewhere(DATA)
    other = replace(other, survey=replace(other.survey, richest=1.0))
    posterior = load_pipeline("pipelines/selection_bias.ini", options, data=[DATA, other])
    point = posterior.point({"richness_model_2.ln_amplitude": 4.3})
    first, second = (x.outputs(point, ("cluster_mass", "ln_a"))[0] for x in posterior.surveys)
    assert first - second > 0.3
    assert symbol("richness_model_2--curvature") == "κ (2)"
