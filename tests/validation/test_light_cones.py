"""The default fit, with the shipped priors and all parameters free, on N-body light cones.

Three boxes have seven finders between them. See docs/results.md.
"""

from functools import cache

import numpy as np
import pytest

import clustercal
from clustercal.parameters import INFALL, PERCOLATION, WING_COUPLING
from tests.validation.light_cones import DEEP, HALOS, NEAR, RELATION, fit, prepare

pytestmark = pytest.mark.validation
GROUPS = {
    "near, with spectra": [(name, 0.8) for name in NEAR],
    "photo-zs alone": [(name, 0.0) for name in NEAR + DEEP],
    "halos": [(name, 0.8) for name in HALOS],
}
BOOST, TIDAL = "selection_bias--boost", "selection_bias--tidal"


@pytest.fixture(scope="module")
def cone(public_data, tmp_path_factory):
    if not (public_data / "lightcones").is_dir():
        pytest.skip("the folder of public data has no light cones")
    return cache(lambda *which: prepare(public_data, tmp_path_factory.mktemp("cone"), *which))


@pytest.fixture(scope="module")
def outcomes(cone):
    return {group: [fit(cone(*each)) for each in cones] for group, cones in GROUPS.items()}


def summary(title, found):
    """Print and return the mean miss and error of ln A, alpha and beta, and their pulls."""
    miss, error = (np.array([getattr(each, key) for each in found]) for key in ("miss", "error"))
    pulls = np.sqrt(np.mean((miss / error) ** 2, axis=0))
    print(f"\n{title}: miss {miss.mean(0).round(3)}, error {error.mean(0).round(3)}, ", end="")
    print(f"rms pull {pulls.round(2)}")
    return miss.mean(0), error, pulls


def check_targets(outcomes):
    miss, error, _ = summary("near, with spectra", outcomes["near, with spectra"])
    assert abs(miss[0]) < 0.05
    assert error[:, 0].mean() <= 0.12
    miss, error, _ = summary("photo-zs alone", outcomes["photo-zs alone"])
    assert abs(miss[0]) < 0.08
    assert error[:, 0].mean() <= 0.2
    miss, _, _ = summary("halos", outcomes["halos"])
    assert abs(miss[0]) < 0.05
    every = [each for group in outcomes.values() for each in group]
    assert summary("all", every)[2].max() < 1.3
    assert sum(bool(each.failures) for each in every) <= len(every) / 20


def test_the_cones_give_back_their_relations(outcomes):
    check_targets(outcomes)


@pytest.mark.parametrize("name", [BOOST, TIDAL])
def test_halos_show_no_selection_and_finders_do(outcomes, name):
    halos, finders = (
        np.array([(each.mean[name], each.sd[name]) for each in outcomes[group]]).T
        for group in ("halos", "near, with spectra")
    )
    print(f"\n{name}: halos {halos.mean(axis=1).round(3)}, finders {finders[0].round(2)}")
    assert abs(halos[0].mean()) < 2 * halos[1].mean() / np.sqrt(len(HALOS))
    assert np.all(np.abs(finders[0]) > 2 * finders[1])


def test_small_scales_need_no_correction(outcomes):
    found = [each.mean["halo_bias--small_scale"] for each in outcomes["near, with spectra"]]
    print(f"\nsmall_scale: {np.round(found, 2)}")
    assert abs(np.mean(found)) < 0.05
