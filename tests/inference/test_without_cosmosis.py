"""A `Posterior` that is built in Python, against the pipelines' own."""

import json
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import truncnorm

from clustercal import InputError, Model, Posterior, best_fit, read_datavector, sample, write_chain
from clustercal.files import shipped_root
from tests.test_frozen_likelihoods import NORTH, STACKS, cases, load_frozen, log_likelihoods

PAPER = {"limber": True, "photoz": False, "rsd": False, "scale_dependence": False}
# A frozen case's data, relation, statistics and options.
TWINS = {
    "mass_richness": ("data/mock_selection.fits", "mass_richness", ["line_of_sight"], {}),
    "baxter2016": (
        "data/mock_sdss.fits",
        "mass_richness",
        ["wtheta"],
        {f"wtheta.{name}": x for name, x in (PAPER | {"covariance": "jackknife"}).items()},
    ),
    "counts_in_cells": (NORTH, "richness_mass", ["counts", "cells"], {}),
    "selection_bias": (
        NORTH,
        "richness_mass",
        ["line_of_sight", "lensing"],
        {"clustercal.lensing_file": "data/sdss_lensing.csv"},
    ),
    "mcclintock2019": (
        str(STACKS),
        "mass_richness",
        ["profiles"],
        {"profiles.richness_radius": "comoving"},
    ),
}
PROGRAM = """
import json, sys
sys.modules["cosmosis"] = None  # so that importing it fails
import clustercal

found = {}
for case, ((file, relation, statistics, options), stored) in json.load(sys.stdin).items():
    data = clustercal.read_datavector(file)
    model = clustercal.Model(data, relation, total_matter=case == "baxter2016")
    start = stored["points"][0]
    ranges = {key: (low, start[key], high) for key, (low, high) in stored["ranges"].items()}
    posterior = clustercal.Posterior(model, statistics, start | ranges, options=options)
    points = [[point[name] for name in posterior.names] for point in stored["points"]]
    found[case] = {
        name: posterior.outputs(points, ("likelihoods", f"{name}_like"))[0].tolist()
        for name in [*posterior.likelihoods, *posterior.named_priors]
    }
    clustercal.sample(posterior, max_steps=2, progress=False)
print(json.dumps(found))
"""


@pytest.fixture(autouse=True)
def _root(monkeypatch):
    monkeypatch.chdir(shipped_root())


def test_it_gives_the_pipelines_likelihoods_where_cosmosis_cannot_be_imported(tmp_path):
    stored = cases()
    given = json.dumps({case: (twin, stored[case]) for case, twin in TWINS.items()})
    found = json.loads(
        subprocess.check_output([sys.executable, "-c", PROGRAM], input=given, text=True)
    )
    for case in TWINS:
        expected = log_likelihoods(load_frozen(case, stored[case], tmp_path), stored[case])
        assert found[case].keys() == expected.keys()
        for name in expected:
            assert_allclose(found[case][name], expected[name], 1e-9, 1e-9, err_msg=case)


def free_biases(statistics=("wtheta",), values=None, priors=None, options=None):
    model = Model(read_datavector("data/mock_sdss.fits"), "free_bias")
    biases = {f"cluster_bias.b_{each.name}": (1, 3, 9) for each in model.data.samples}
    return Posterior(model, statistics, biases | (values or {}), priors, options)


@pytest.mark.parametrize(("mean", "sd"), [(2.0, 0.7), (-3.0, 0.5), (12.0, 0.5)])
def test_priors_are_normalised_within_their_ranges(mean, sd):
    posterior = free_biases(priors={"cluster_bias.b_z1_r1": (mean, sd)})
    cut = truncnorm((1 - mean) / sd, (9 - mean) / sd, mean, sd)
    points = posterior.point({"cluster_bias.b_z1_r1": [0.9, 1.5, 8.0]})
    flat = (len(posterior.names) - 1) * np.log(8)
    assert_allclose(posterior.log_prior(points), cut.logpdf(points[:, 0]) - flat)
    assert posterior.priors["cluster_bias--b_z1_r1"].centre == pytest.approx(cut.median(), 1e-4)


def test_a_narrow_prior_holds_the_best_fit():
    fit = best_fit(free_biases(priors={"cluster_bias.b_z1_r2": (2.0, 0.001)}))
    assert fit.point[1] == pytest.approx(2.0, abs=0.001)


def test_it_keeps_the_physics_that_its_model_was_given():
    stored = cases()["mass_richness"]["points"][0]
    model = Model(read_datavector("data/mock_selection.fits"), halo_bias=lambda mass: 2.5)
    values = {key: x for key, x in stored.items() if not key.startswith("halo_bias")}
    posterior = Posterior(model, "line_of_sight", values | {"mass_richness--ln_a": (33, 33.5, 34)})
    [bias] = posterior.outputs([[33.0], [34.0]], ("cluster_bias", "bias"))
    assert_allclose(bias[0], bias[1], 1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"values": {"photoz.scater_scale": 1}}, "no parameter.*scatter_scale"),
        ({"values": {"cluster_bias.b_z1_r1": (1, 9)}}, "minimum, start, maximum"),
        ({"values": {"cluster_bias.b_z1_r1": (1, 10, 9)}}, "outside its range"),
        ({"priors": {"cosmological_parameters.h0": (0.7, 0.1)}}, "is not varied"),
        ({"priors": {"cluster_bias.b_z1_r1": (3, 0)}}, "no width"),
        ({"options": {"wtheta.theta_mx": 80}}, "theta_max"),
        ({"options": {"counts.richness_min": 30}}, "counts"),
        ({"statistics": ["wtheta", "wtheta"]}, "once"),
        ({"statistics": ["w"]}, "wtheta"),
    ],
)
def test_a_slip_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        free_biases(**arguments)


def test_the_same_pairs_are_not_counted_twice():
    model = Model(read_datavector(NORTH), "free_bias")
    biases = {f"cluster_bias.b_{each.name}": (1, 3, 9) for each in model.data.samples}
    with pytest.raises(InputError, match="count them twice"):
        Posterior(model, ["wtheta", "cells"], biases | {"cells.skewness": 3})


def test_its_chain_has_no_file(tmp_path):
    with pytest.raises(InputError, match="load_pipeline"):
        write_chain(tmp_path / "chain.txt", sample(free_biases(), max_steps=2, progress=False))
