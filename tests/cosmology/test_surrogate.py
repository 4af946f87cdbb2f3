"""Training, refining and caching, with a cheap formula in the place of CAMB."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from clustercal.cosmology import approximate
from clustercal.cosmology.gaussian_process import fit_process
from clustercal.cosmology.prior_box import PriorBox
from clustercal.cosmology.surrogate import Focus, train_emulator, train_surrogate
from clustercal.cosmology.universe import Cosmologies, Cosmology, UnphysicalCosmologyError
from clustercal.errors import InputError

LIMITS = (("omega_m", 0.15, 0.5), ("h0", 0.7, 0.7), ("a_s", 1e-9, 4e-9), ("w", -1.0, -1.0))
BOX = PriorBox(LIMITS, 0.5, 10.0, False)
POINT = {"omega_m": 0.31, "h0": 0.7, "a_s": 2.2e-9}
K, TODAY = np.geomspace(0.02, 1, 30), np.zeros(1)


def toy_power(cosmology, k, z):
    return approximate.smooth_power(cosmology, k, z) * (1 + cosmology.omega_m * k / (1 + k))


def of_power(power, omega_m):
    return {"negative": -power.reshape(5, 6), "mixed": power * np.cos(3 * K * (1 + omega_m))}


def quantities(universe):
    return of_power(universe.power(K, TODAY)[0], universe.omega_m)


def position(values, box=BOX):
    return box.position(Cosmology(**values))


@pytest.fixture
def runs(tmp_path, monkeypatch):
    made = []

    def linear(cosmology, z, k_max):
        cosmology.require_physical()
        made.append(cosmology)
        k = np.geomspace(5e-5, 1.05 * k_max, 130)
        power = toy_power(cosmology, k, z)
        hubble = cosmology.h0 / 2997.9 * approximate.squared_expansion(cosmology, z) ** 0.5
        return {"k": k, "total": power, "cold": power, "hubble": hubble}

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("clustercal.cosmology.surrogate.camb_linear", linear)
    monkeypatch.setattr(PriorBox, "holds", lambda *_: False)  # The shipped ratio is CAMB's.
    yield made
    train_emulator.cache_clear()


def train(compute=quantities, tolerance=2e-3, box=BOX, **more):
    train_emulator.cache_clear()  # as in a new process
    return train_surrogate(box, compute, tolerance, (), "toy", **more)


def test_it_gives_arrays_of_either_sign_within_the_tolerance_singly_or_in_a_batch(runs):
    surrogate = train()
    found = surrogate(position(POINT))
    negative, mixed = of_power(toy_power(Cosmology(**POINT), K, TODAY)[0], 0.31).values()
    assert_allclose(found["negative"], negative, 2e-3)
    assert_allclose(found["mixed"], mixed, atol=2e-3 * abs(mixed).max())
    batch = surrogate(BOX.position(Cosmologies(**POINT | {"omega_m": np.array([[0.2], [0.31]])})))
    for name, array in found.items():
        assert_allclose(batch[name][1], array, 0, 1e-8 * abs(array).max())  # Weights cancel.


def test_a_tighter_tolerance_adds_points_but_no_runs(runs):
    loose, before = train(tolerance=0.05), len(runs)
    assert train(tolerance=2e-6).points > loose.points
    assert len(runs) == before


def test_a_second_start_computes_only_the_key(runs):
    calls, first = [], train()
    runs.clear()
    second = train(lambda universe: calls.append(1) or quantities(universe))
    assert (len(runs), len(calls)) == (0, 2)
    assert_allclose(second(position(POINT))["mixed"], first(position(POINT))["mixed"], 0)


def test_another_function_shares_the_runs_but_not_the_fit(runs):
    first = train(lambda universe: {"p": universe.linear})
    runs.clear()
    second = train(lambda universe: {"p": 1.0001 * universe.linear})
    assert not runs
    assert_allclose(second(position(POINT))["p"] / first(position(POINT))["p"], 1.0001, 1e-5)


def test_a_new_range_keeps_most_runs():
    limits = (("omega_m", 0.12, 0.5), ("h0", 0.55, 0.85), ("omega_b", 0.034, 0.064))
    old, new = (
        set(replace(BOX, limits=each).transfer_points(30))
        for each in (limits, (("omega_m", 0.1, 0.5), *limits[1:]))
    )
    assert 24 <= len(old & new) < 30


def test_what_it_cannot_learn_everywhere_is_learnt_at_the_focus(runs):
    def kinked(universe):
        return {"p": np.array([universe.a_s * (1 + 5 * abs(universe.omega_m - 0.26))])}

    near = BOX.around(position(POINT) + np.random.default_rng(0).uniform(-0.15, 0.15, (30, 2)))
    rough = train(kinked, 1e-4)
    refined = train(kinked, 1e-4, focus=Focus(tuple(near), tuple(near[:2])))
    assert rough.error.max() > 10
    assert abs(rough(position(POINT))["p"] / 2.75e-9 - 1) > 1e-3
    assert_allclose(refined(position(POINT))["p"], 2.75e-9, 1e-4)


@pytest.mark.parametrize("change", [{"omega_m": 0.501}, {"h0": 0.71}, {"w": -1.6}, {"mnu": 0.1}])
def test_points_outside_the_box_are_refused(change):
    with pytest.raises(InputError, match=f"{next(iter(change))}.*power = camb"):
        position(POINT | change)


def test_the_corners_are_inside_the_box():
    assert_allclose(position({name: high for name, _, high in LIMITS}), 1)
    assert_allclose(position({name: low for name, low, _ in LIMITS}), -1)


def test_impossible_universes_are_skipped_in_training_and_ruled_out_after(runs):
    box, point = replace(BOX, limits=(("wa", -1.0, 2.0),)), {"wa": 0.2}
    found = train(box=box, tolerance=0.01)(position(point, box))["negative"]
    assert_allclose(-found.ravel(), toy_power(Cosmology(**point), K, TODAY)[0], 0.02)
    with pytest.raises(UnphysicalCosmologyError):
        position({"wa": 1.5}, box)
    with pytest.raises(InputError, match="Hardly any cosmology"):
        train(box=replace(BOX, limits=(("wa", 1.1, 2.0),)))


def test_further_points_are_chosen_where_there_are_none():
    random = np.random.default_rng(0)
    x = random.uniform(-1, 0, (40, 1))
    process = fit_process(x, np.sin(5 * x), np.ones(1))
    candidates = np.r_[random.uniform(-1, 0, (200, 1)), [[0.6], [1.2]]]
    assert set(process.most_telling(candidates, 2)) == {200, 201}


def test_a_function_that_bends_along_one_mixture_needs_few_points():
    x, tests = np.random.default_rng(0).uniform(-1, 1, (2, 90, 4))
    mixture = np.array([[2.0], [-2.0], [1.5], [1.0]])
    process = fit_process(x, np.sin(x @ mixture), np.ones(4), oblique=True)
    assert np.median(abs(process(tests) - np.sin(tests @ mixture))) < 2e-3
