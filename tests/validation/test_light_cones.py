"""The default fit, with the shipped priors and all parameters free, on N-body light cones.

Three boxes have seven finders between them. See docs/results.md.
"""

from contextlib import chdir
from functools import cache

import numpy as np
import pytest

import clustercal
from clustercal.parameters import INFALL, WING_COUPLING
from clustercal.report.results import Result
from clustercal.report.verdict import failures
from tests.validation.light_cones import (
    DEEP,
    HALOS,
    NEAR,
    NO_SELECTION,
    fit,
    prepare,
    record,
    with_priors,
)

pytestmark = pytest.mark.validation
GROUPS = {
    "near, with spectra": [(name, 0.8) for name in NEAR],
    "photo-zs alone": [(name, 0.0) for name in NEAR + DEEP],
    "halos": [(name, 0.8) for name in HALOS],
}
LOCAL = ("local_richness_slope", "local_z_slope")
BIAS_SLOPE = 0.43  # d ln b / d ln M
FIRST_BOX_INFALL = 0.85  # from the true members of the cones in nbody/, a separate simulation
BOOST, TIDAL = "selection_bias--boost", "selection_bias--tidal"


@pytest.fixture(scope="module")
def cone(public_data, tmp_path_factory):
    if not (public_data / "lightcones").is_dir():
        pytest.skip("the folder of public data has no light cones")
    return cache(lambda *which: prepare(public_data, tmp_path_factory.mktemp("cone"), *which))


@pytest.fixture(scope="module")
def outcomes(cone):
    """Those with spectra are sampled for longer, since their error lies near its target."""
    return {
        group: [fit(cone(name, x), effective_samples=1000 if x else 400) for name, x in cones]
        for group, cones in GROUPS.items()
    }


def summary(title, found):
    """Print and return the mean miss and error of ln A, alpha and beta, and their pulls."""
    miss, error = (np.array([getattr(each, key) for each in found]) for key in ("miss", "error"))
    pulls = np.sqrt(np.mean((miss / error) ** 2, axis=0))
    print(f"\n{title}: miss {miss.mean(0).round(3)}, error {error.mean(0).round(3)}, ", end="")
    print(f"rms pull {pulls.round(2)}")
    return miss.mean(0), error, pulls


def check_accuracy(outcomes):
    """Assert that the relations are right within their errors, and return each group's errors."""
    found = {group: summary(group, each) for group, each in outcomes.items()}
    every = [each for group in outcomes.values() for each in group]
    pulls, failed = summary("all", every)[2], sum(bool(each.failures) for each in every)
    print(f"{failed} fail the verdict")
    for (miss, _, _), limit in zip(found.values(), (0.05, 0.08, 0.05), strict=True):
        assert abs(miss[0]) < limit
    assert pulls.max() < 1.3
    assert failed <= len(every) / 20
    return {group: error[:, 0].mean() for group, (_, error, _) in found.items()}


def test_the_cones_give_back_their_relations(outcomes):
    for group, cones in GROUPS.items():
        for (name, spectra), found in zip(cones, outcomes[group], strict=True):
            record("spectra" if spectra else "photoz", name, found.miss[:1], found.error[:1])
    errors = check_accuracy(outcomes)
    assert errors["near, with spectra"] <= 0.12
    assert errors["photo-zs alone"] <= 0.2


def test_angles_with_no_selection_miss_by_far_more(cone):
    """That is the usual method. It shows that these cones can tell a wrong model."""
    misses = []
    for name in NEAR + DEEP:
        own = cone(name, 0.0)
        found = clustercal.best_fit(
            own.posterior(options={"clustering_like.statistic": "wtheta"}, values=NO_SELECTION)
        )
        misses.append(found.point[0] - own.truth[0])
        record("usual_clustering", name, misses[-1:], found.error[:1])
    print(f"\nw(theta) with no selection: {np.round(misses, 2)}, mean {np.mean(misses):+.2f}")
    assert np.mean(misses) > 0.3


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


def best(cone, values):
    """Return each parameter's best value and error, with the errors of halo bias held at 0."""
    held = {"halo_bias.b_scaling": 0, "halo_bias.small_scale": 0}
    held |= {f"selection_bias.{name}": 0 for name in ("centre_bias", *LOCAL)}
    # These priors leave the boost and the infall flat.
    priors = {"pipeline.priors": "priors/clustering.ini"}
    found = clustercal.best_fit(cone.posterior(options=priors, values=held | values))
    fitted = dict(zip(found.names, zip(found.point, found.error, strict=True), strict=True))
    return fitted | {"tilt": BIAS_SLOPE * (found.point[1:3] - cone.truth[1:])}


@pytest.fixture(scope="module")
def calibrations(cone):
    """Fit the constants beyond linear order to each catalogue with spectra, at its true scatter."""
    pure = {"selection_bias.unclustered": 0, "mass_richness.boost_variance": 0}
    plain = NO_SELECTION | {"mass_richness.sigma": 0.26}
    free = {WING_COUPLING.key: (-8, 2, 10), INFALL.key: INFALL.default, "mass_richness.sigma": 0.62}
    found = {name: best(cone(name, 0.8), pure | plain) for name in HALOS}
    return found | {name: best(cone(name, 0.8), pure | free) for name in NEAR + DEEP}


def spanning(values):
    """Return the Gaussian whose one sigma just holds the values."""
    return (max(values) + min(values)) / 2, np.ptp(values) / 2


def coupling_from(boxes, calibrations):
    value, error = np.transpose(
        [calibrations[name]["selection_bias--coupling"] for name in NEAR + DEEP if name[0] in boxes]
    )
    return float(np.average(value, weights=error**-2))


def centre_bias_from(boxes, cone, constants):
    """Return the `centre_bias` that would make some boxes' masses right, with 80% spectra."""
    held = constants | {f"selection_bias.{name}": 0 for name in ("centre_bias", "unclustered")}
    cones = [cone(name, 0.8) for name in NEAR + DEEP if name[0] in boxes]
    fits = [clustercal.best_fit(own.posterior(values=held)) for own in cones]
    miss = sum(found.point[0] - own.truth[0] for found, own in zip(fits, cones, strict=True))
    boost = sum(found.point[found.names.index(BOOST)] for found in fits)
    return BIAS_SLOPE * miss / (0.8 * boost)


def settings_from(boxes, cone, calibrations):
    """Return the constants, and the Gaussian priors on selection, that some boxes give."""
    fits = [found for name, found in calibrations.items() if name[0] in boxes]
    finders = [found for found in fits if TIDAL in found]
    constants = {WING_COUPLING.key: coupling_from(boxes, calibrations)}
    priors = {"centre_bias": spanning([centre_bias_from(boxes, cone, constants), 0])}
    for name in ("boost", "tidal", "centre_velocity", "richness_slope", "z_slope", "depth"):
        # One sigma spans the finders and, where that has a meaning, no selection at all.
        values = [found[f"selection_bias--{name}"][0] for found in finders]
        priors[name] = spanning(values if name == "depth" else [*values, 0])
    infalls = [found["halo_bias--infall"][0] for found in fits if TIDAL not in found]
    priors["infall"] = spanning([*infalls, FIRST_BOX_INFALL])
    tilt = np.sum([found["tilt"] for found in finders], 0) / sum(
        found[BOOST][0] for found in finders
    )
    priors |= {name: (slope, abs(slope)) for name, slope in zip(LOCAL, tilt, strict=True)}
    print(f"\nboxes {boxes}:", {k: round(x, 3) for k, x in constants.items()}, end=" ")
    print({name: np.round(each, 2).tolist() for name, each in priors.items()})
    return constants, priors


def test_the_shipped_constants_are_those_of_all_three_boxes(cone, calibrations):
    constants, priors = settings_from("abc", cone, calibrations)
    shipped = cone(NEAR[0], 0.8).posterior().priors["selection_bias--centre_bias"].gaussian
    assert priors["centre_bias"] == pytest.approx(shipped, abs=0.03)
    # The limits are the errors of one joint fit of all the catalogues, twice over.
    assert constants[WING_COUPLING.key] == pytest.approx(WING_COUPLING.default, abs=0.9)
    infall, error = np.transpose([calibrations[name]["halo_bias--infall"] for name in HALOS])
    assert np.average(infall, weights=error**-2) == pytest.approx(INFALL.default, abs=0.05)


def test_constants_and_priors_from_two_boxes_serve_the_third(cone, calibrations, tmp_path):
    settings = {box: settings_from("abc".replace(box, ""), cone, calibrations) for box in "abc"}

    def held_out(name, spectra):
        constants, priors = settings[name[0]]
        priors = {key: x for key, x in priors.items() if spectra or key != "centre_bias"}
        own = with_priors(cone(name, spectra), tmp_path / f"{name}_{spectra}", priors)
        return fit(own, values=constants)

    check_accuracy({group: [held_out(*each) for each in cones] for group, cones in GROUPS.items()})


@pytest.mark.parametrize("finder", [1, 2])
def test_counts_in_cells_come_out_high_and_are_not_quoted(public_data, cone, tmp_path, finder):
    """Wu, Rozo & Wechsler (2008), with a prior on selection and the true cosmology."""
    found = []
    for box in "abc":
        own = prepare(public_data, tmp_path / box, f"{box}_near_{finder}", 0.0, "cells.nside=16")
        posterior = own.posterior("counts_in_cells")
        chain = clustercal.sample(posterior, effective_samples=100, progress=False)
        [ln_a] = posterior.outputs(chain.samples[::20], ("cluster_mass", "ln_a"))
        with chdir(own.folder):
            assert any("Counts in cells" in x for x in failures(Result(box, chain, posterior)))
        found.append((ln_a.mean() - own.truth[0], ln_a.std()))
    miss, error = np.transpose(found)
    print(f"\nfinder {finder}, counts in cells: miss {miss.round(2)}, error {error.round(2)}")
    assert np.all((miss > 0.02) & (miss < 0.15))  # as the verdict says
