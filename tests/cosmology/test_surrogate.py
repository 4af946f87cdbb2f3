"""Training, testing and caching, with a cheap formula in the place of CAMB."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from clustercal.cosmology import prior_box
from clustercal.cosmology.prior_box import PriorBox
from clustercal.cosmology.surrogate import train_surrogate
from clustercal.cosmology.universe import Cosmology, Universe, UnphysicalCosmologyError
from clustercal.errors import InputError

LIMITS = (("omega_m", 0.15, 0.5), ("h0", 0.7, 0.7), ("sigma_8", 0.6, 1.1), ("w", -1.5, -0.5))
BOX = PriorBox(LIMITS, 0.5, 10.0, False)
POINT = {"omega_m": 0.31, "h0": 0.7, "sigma_8": 0.83, "w": -0.9}
K = np.linspace(0.1, 3, 30)


def toy(cosmology):
    power = cosmology.sigma_8**2 / (1 + K * cosmology.omega_m) ** (2 - cosmology.w)
    return Universe(cosmology.h0, cosmology.omega_m, cosmology.w, K, K, K, K, K, power, power)


def quantities(universe):
    mixed = universe.linear * np.cos(K * (1 + universe.omega_m))
    return {"negative": -universe.linear.reshape(5, 6), "mixed": mixed}


def position(values, box=BOX):
    return box.position(Cosmology(**values))


@pytest.fixture
def runs(tmp_path, monkeypatch):
    made = []

    def universes(cosmologies, *_):
        made.append(cosmologies)
        assert len({(each.omega_m, each.w) for each in cosmologies}) == 1
        return list(map(toy, cosmologies))

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(prior_box, "camb_universes", universes)
    prior_box.universes.cache_clear()
    yield made
    prior_box.universes.cache_clear()


def train(compute=quantities, tolerance=2e-3, box=BOX):
    prior_box.universes.cache_clear()  # as in a new process
    return train_surrogate(box, compute, tolerance, (), "toy")


def test_it_gives_arrays_of_either_sign_within_the_tolerance(runs):
    found = train()(position(POINT))
    negative, mixed = quantities(toy(Cosmology(**POINT))).values()
    assert_allclose(found["negative"], negative, 2e-3)
    assert_allclose(found["mixed"], mixed, atol=2e-3 * abs(mixed).max())


def test_a_tighter_tolerance_adds_runs_and_repeats_none(runs):
    loose, tight = train(tolerance=0.05), train(tolerance=3e-4)
    assert tight.runs > loose.runs
    assert tight.error.max() < 3e-4 < loose.error.max()
    assert len({repr(each) for each in runs}) == len(runs)


def test_test_points_are_not_training_points(runs):
    slow = [BOX.cosmologies(run)[0].omega_m for run in range(-12, 64)]
    assert len(set(slow)) == len(slow)


def test_a_second_start_computes_only_the_key(runs):
    calls = []
    first = train()
    runs.clear()
    second = train(lambda universe: calls.append(1) or quantities(universe))
    assert (len(runs), len(calls)) == (0, 4)
    assert_allclose(second(position(POINT))["mixed"], first(position(POINT))["mixed"], 0)


def test_another_function_shares_the_runs_but_not_the_fit(runs):
    first = train(lambda universe: {"p": universe.linear})
    runs.clear()
    second = train(lambda universe: {"p": 1.0001 * universe.linear})
    assert not runs
    assert_allclose(second(position(POINT))["p"] / first(position(POINT))["p"], 1.0001, 1e-5)


def test_another_box_is_trained_afresh(runs):
    train()
    runs.clear()
    wider = PriorBox((("omega_m", 0.15, 0.6), *LIMITS[1:]), 0.5, 10.0, False)
    far = POINT | {"omega_m": 0.58}
    assert_allclose(
        train(box=wider)(position(far, wider))["negative"].ravel(),
        -toy(Cosmology(**far)).linear,
        2e-3,
    )
    assert runs


def test_what_it_cannot_learn_is_refused(runs):
    with pytest.raises(InputError, match=r"not good enough.*power = camb"):
        train(lambda universe: {"p": universe.linear * (1 + (universe.omega_m > 0.3))})


@pytest.mark.parametrize("change", [{"omega_m": 0.501}, {"h0": 0.71}, {"w": -1.6}, {"mnu": 0.1}])
def test_points_outside_the_box_are_refused(change):
    with pytest.raises(InputError, match=f"{next(iter(change))}.*power = camb"):
        position(POINT | change)


def test_the_corners_are_inside_the_box():
    assert_allclose(position({name: high for name, _, high in LIMITS}), 1)
    assert_allclose(position({name: low for name, low, _ in LIMITS}), -1)


def test_a_box_with_impossible_universes_is_refused(runs, monkeypatch):
    def impossible(*_):
        raise UnphysicalCosmologyError("it has no cold dark matter.")

    monkeypatch.setattr(prior_box, "camb_universes", impossible)
    with pytest.raises(InputError, match="Narrow the ranges") as caught:
        train()
    assert not isinstance(caught.value, UnphysicalCosmologyError)
