"""joint.ini and lensing.ini on the deep N-body light cones, with photo-zs. See docs/results.md."""

from contextlib import chdir
from functools import cache

import numpy as np
import pytest
from scipy.optimize import least_squares
from scipy.stats import chi2

import clustercal
from clustercal.arrays import SQUARE_DEGREE
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.universe import Cosmology
from clustercal.counting.patches import nearest_patch, patch_centres
from clustercal.counting.points import Points
from clustercal.halos.mass_function import halo_counts, halo_table, tinker08_multiplicity
from clustercal.inference.fitting import derivatives, fit_at_peak
from clustercal.measure.core import measure_statistics
from clustercal.parameters import BOOST, INCOMPLETENESS
from clustercal.parts import Point
from clustercal.report.results import Result
from clustercal.report.verdict import failures
from clustercal.selection.richness import projected_richness
from clustercal.selection.richness_mass import mass_function_factor
from tests.validation.light_cones import (
    DEEP,
    HALOS,
    PIVOT,
    PIVOT_Z,
    RELATION,
    SLICES,
    fit,
    prepare,
    read_cone,
    record,
    survey,
    with_priors,
)

pytestmark = pytest.mark.validation
DEEP_HALOS = [name for name in HALOS if "deep" in name]
LENSING_LINKS = [
    "own_boost",
    "own_boost_richness_slope",
    "own_boost_z_slope",
    "two_halo_tilt",
    "transition",
]

RICHNESS_LINKS = ["boost_variance", "tail", "missed", "incompleteness"]
LINKS = LENSING_LINKS + RICHNESS_LINKS
NOT_IN_CONES = {
    "lensing.m": 0,
    "mass_function.log10_baryon_mass": 12,
    "selection_bias.false_share": 0,
}
# A log-normal richness, and profiles with miscentring as in McClintock et al. (2019).
USUAL_VALUES = """
[richness_mass]
ln_richness = 3.0 3.9 5.5
mass_slope = 0.4 0.75 1.3
z_slope = -4.0 0.5 4.0
scatter = 0.05 0.2 0.6
[lensing]
concentration = 0.3 1.0 2.5
f_mis = 0.0 0.25 1.0
tau_mis = 0.03 0.17 0.4
m = -0.1 0.0 0.1
[cosmological_parameters]
omega_m = 0.12 0.3 0.5
sigma_8 = 0.55 0.82 1.2
"""
USUAL_PRIORS = """
[lensing]
f_mis = gaussian 0.25 0.08
tau_mis = gaussian 0.17 0.04
m = gaussian 0.0 0.02
"""


@pytest.fixture(scope="module")
def cone(public_data, tmp_path_factory):
    """Return a cone by name, with Omega_m and sigma_8 free in joint.ini unless `fixed`."""
    if not (public_data / "lightcones").is_dir():
        pytest.skip("the folder of public data has no light cones")

    @cache
    def prepared(name, fixed=False):
        free = () if fixed else ("omega_m", "sigma_8")
        return prepare(public_data, tmp_path_factory.mktemp("cone"), name, 0.0, free=free)

    return prepared


def results(posterior, points):
    """Return ln M at the pivot, Omega_m and S_8 at each point."""
    keys = ("cluster_mass", "ln_a"), ("cosmological_parameters", "s_8")
    ln_a, s_8 = posterior.outputs(points, *keys)
    omega_m = points[:, posterior.names.index("cosmological_parameters--omega_m")]
    return np.column_stack([ln_a, omega_m, s_8])


def truth(cone):
    """Return the true `results`. The forward model's relation is no power law."""
    omega_m, sigma_8 = cone.cosmology["omega_m"], cone.cosmology["sigma_8"]
    return np.array([cone.curved_truth[0], omega_m, sigma_8 * np.sqrt(omega_m / 0.3)])


def true_scatter(public_data, cone):
    """Return the standard deviation of ln M at fixed richness and redshift, near the pivot."""
    table = read_cone(public_data, cone.name)
    near = (abs(np.log(table["LAMBDA"] / PIVOT)) < 0.2) & (abs(table["Z_LAMBDA"] - 0.45) < 0.1)
    table = table[near & (table["M200M"] > 0)]
    return np.std(np.log(table["M200M"]) - cone.truth[1] * np.log(table["LAMBDA"]))


def joint_chain(public_data, cone):
    posterior = cone.posterior("joint")
    chain = clustercal.sample(posterior, effective_samples=200, progress=False)
    with chdir(cone.folder):
        result = Result(cone.name, chain, posterior)
        failed, found = failures(result), results(posterior, result.draws)
    scatter = posterior.model.masses(posterior.at(chain.mean)[0], PIVOT, PIVOT_Z["deep"]).scatter
    miss, error = found.mean(axis=0) - truth(cone), found.std(axis=0)
    off = scatter.item() - true_scatter(public_data, cone)
    print(f"\n{cone.name}: {miss.round(3)} +- {error.round(3)}, scatter {off:+.2f}, {failed}")
    return miss, error, off, bool(failed)


def check_joint(title, miss, error):
    pulls = np.sqrt(np.mean((miss / error) ** 2, axis=0))
    print(f"\n{title}: ln M, Omega_m, S_8 miss by {miss.mean(0).round(3)}, ", end="")
    print(f"errors {error.mean(0).round(3)}, rms pulls {pulls.round(2)}")
    assert np.all(np.abs(miss.mean(axis=0)) < [0.04, 0.012, 0.012])
    assert np.all(error.mean(axis=0) <= [0.07, 0.022, 0.025])
    assert pulls.max() < 1.3


def test_the_joint_fit_gives_back_masses_and_cosmology(public_data, cone):
    found = [joint_chain(public_data, cone(name)) for name in DEEP]
    miss, error, scatter, failed = map(np.array, zip(*found, strict=True))
    for each in zip(DEEP, miss, error, strict=True):
        record("joint", *each)
    check_joint("finders", miss, error)
    assert np.abs(scatter).max() < 0.1
    assert failed.sum() <= 1


def test_the_joint_fit_of_plain_halos_is_right_too(public_data, cone):
    found = [joint_chain(public_data, cone(name)) for name in DEEP_HALOS]
    miss, error, scatter, failed = map(np.array, zip(*found, strict=True))
    assert np.sqrt(np.mean((miss / error) ** 2)) < 1.3
    assert np.abs(scatter).max() < 0.1
    assert not failed.any()


@pytest.mark.parametrize("names", [DEEP, DEEP_HALOS], ids=["finders", "halos"])
def test_lensing_alone_gives_back_the_mass(cone, names):
    found = [fit(cone(name, fixed=True), "lensing", effective_samples=1500) for name in names]
    miss, error = np.transpose([(each.miss[0], each.error[0]) for each in found])
    print(f"\nlensing.ini: {miss.round(3)} +- {error.round(3)}, mean {miss.mean():+.3f}")
    assert abs(miss.mean()) < 0.06
    assert error.max() <= 0.11
    assert np.sqrt(np.mean((miss / error) ** 2)) < 1.3
    assert sum(bool(each.failures) for each in found) <= 1


def gaussian_results(posterior):
    """Return the best fit, and the derivatives of its `results`, indexed [parameter, result]."""
    best = fit_at_peak(posterior, posterior.start)  # Its covariance matches the slopes there.
    return best, derivatives(lambda points: results(posterior, points), posterior, best.point)


def test_counts_and_lensing_with_no_selection_miss_by_far_more(cone):
    """That is the usual method. It shows that these cones can tell a wrong model."""
    options = {"pipeline.modules": "richness_mass counts_like profiles_like"}
    options |= {"pipeline.values": "usual_values.ini", "pipeline.priors": "usual_priors.ini"}
    options |= {"richness_mass.richness_model": "lognormal"}
    misses = []
    for own in map(cone, DEEP):
        fixed = {k: x for k, x in own.cosmology.items() if k not in ("omega_m", "sigma_8")}
        lines = "".join(f"{key} = {value}\n" for key, value in fixed.items())
        (own.folder / "usual_values.ini").write_text(USUAL_VALUES + lines)
        (own.folder / "usual_priors.ini").write_text(USUAL_PRIORS)
        posterior = own.posterior("joint", options)
        best, slopes = gaussian_results(posterior)
        misses.append(results(posterior, best.point[np.newaxis])[0] - truth(own))
        error = np.sqrt(np.diag(slopes.T @ best.covariance @ slopes))
        record("usual_joint", own.name, misses[-1], error)
    print(f"\nno selection: {np.round(misses, 3).tolist()}, mean {np.mean(misses, 0).round(3)}")
    assert np.mean(misses, axis=0)[0] > 0.1


def sample_numbers(table):
    """Return each cluster's sample, numbered as in the data vector; others lie outside 0 to 11."""
    z_bin = np.digitize(table["Z_LAMBDA"], SLICES["deep"]) - 1
    return 4 * z_bin + np.digitize(table["LAMBDA"], [30, 45, 60])


def lensing_links(public_data, own, folder, shipped):
    """Fit the links between clustering and lensing with loose priors, given the true masses.

    They multiply the boost that clustering measures, so only a joint fit can find them.
    """
    loose = {key: (shipped[key][0], 3 * shipped[key][1]) for key in LENSING_LINKS}
    posterior = with_priors(own, folder, loose).posterior("joint", values=NOT_IN_CONES)
    best, table = fit_at_peak(posterior, posterior.start), read_cone(public_data, own.name)
    masses = [np.array(table["M200M"][sample_numbers(table) == n], float) for n in range(12)]
    true = np.log([each.mean() for each in masses])
    noise = np.diag([each.var() / each.mean() ** 2 / len(each) for each in masses])

    def ln_masses(points):
        return np.log(posterior.outputs(points, ("cluster_mass", "mean"))[0])

    # The Gaussian about the best fit, with the true masses as further data.
    slopes, miss = (
        derivatives(ln_masses, posterior, best.point),
        ln_masses(best.point[None])[0] - true,
    )
    pull = np.linalg.solve(slopes.T @ best.covariance @ slopes + noise, miss)
    point = best.point - best.covariance @ slopes @ pull
    return {key: point[best.names.index(f"lensing--{key}")] for key in LENSING_LINKS}


def richness_links(public_data, own):
    """Fit the clusters' numbers in bins of redshift, richness and true mass."""
    held = dict(zip(RELATION, own.truth, strict=True))
    best = clustercal.best_fit(own.posterior(values=held))
    boost = best.point[best.names.index("selection_bias--boost")]
    table, z = read_cone(public_data, own.name), np.linspace(0.2, 0.65, 10)
    ln_mass, richness = np.linspace(28.8, 36.6, 79), np.array([20, 24, 30, 37, 45, 60, 80, 1e4])
    rows = np.c_[table["Z_LAMBDA"], table["LAMBDA"], np.log(np.maximum(table["M200M"], 1))]
    found = np.histogramdd(rows, [z[::3], richness, ln_mass[::3]])[0]
    universe = stored_universe(Cosmology(**own.cosmology), 1.0)
    halos = halo_table(universe, z[:-1] + 0.025, ln_mass[:-1] + 0.05)
    number = halo_counts(halos, tinker08_multiplicity) * 0.05 * table.meta["AREA"] * SQUARE_DEGREE

    def residuals(values):
        *relation, z_slope, boost_variance, tail, missed, incompleteness = values
        point = Point({INCOMPLETENESS.key: incompleteness, BOOST.key: boost})
        scatter, poisson = 0.2, 0.5  # the means of their priors
        chance = projected_richness(
            halos, *relation, scatter, boost_variance, z_slope, poisson, tail, missed, boost
        ).chance(np.log(richness))
        expected = chance * (number * mass_function_factor(halos, point))[:, np.newaxis]
        expected = expected.reshape(3, 3, len(richness) - 1, -1, 3).sum(axis=(1, 4))
        # Anscombe's transform makes Poisson counts nearly Gaussian.
        return 2 * (np.sqrt(found + 3 / 8) - np.sqrt(np.maximum(expected, 0) + 3 / 8)).ravel()

    fitted = least_squares(residuals, [3.8, 0.7, 0.7, 0, 0.2, 0.1, 10, 0.2], x_scale="jac")
    return dict(zip(RICHNESS_LINKS, fitted.x[4:], strict=True))


@pytest.fixture(scope="module")
def shipped(cone):
    """The mean and width of each link's prior."""
    priors = cone(DEEP[0]).posterior("joint").priors
    return {key: x.gaussian for name, x in priors.items() if (key := name.split("--")[1]) in LINKS}


@pytest.fixture(scope="module")
def links(public_data, cone, shipped, tmp_path_factory):
    """Each finder's links, given its true masses and cosmology."""
    folder, cones = tmp_path_factory.mktemp("links"), [cone(name, fixed=True) for name in DEEP]
    return {
        own.name: lensing_links(public_data, own, folder / own.name, shipped)
        | richness_links(public_data, own)
        for own in cones
    }


@pytest.mark.parametrize("key", LINKS)
def test_each_prior_holds_all_seven_finders(links, shipped, key):
    (mean, width), found = shipped[key], np.array([each[key] for each in links.values()])
    print(f"\n{key}: {found.round(2)}, with a prior of {mean} +- {width}")
    assert abs(found.mean() - mean) < width
    assert np.abs(found - mean).max() < 3 * width


def test_links_from_two_boxes_serve_the_third(public_data, cone, links, shipped, tmp_path):
    found = []
    for name in DEEP:
        others = [each for other, each in links.items() if other[0] != name[0]]
        priors = {key: (np.mean([x[key] for x in others]), shipped[key][1]) for key in LINKS}
        found.append(joint_chain(public_data, with_priors(cone(name), tmp_path / name, priors)))
    miss, error, _, _ = map(np.array, zip(*found, strict=True))
    check_joint("held out", miss, error)


def test_the_covariance_between_probes_moves_no_error_by_a_tenth(public_data, cone):
    """Each probe's part in the results is linear in its data, and is jackknifed over the sky."""
    name, n_patches = "a_deep_1", 100
    posterior, table = cone(name).posterior("joint"), read_cone(public_data, name)
    best, slopes = gaussian_results(posterior)
    points = Points(*np.radians([table["RA"], table["DEC"]]).astype(float), np.ones(len(table)))
    centres = patch_centres(points, n_patches, 1)
    with survey(public_data, name, 0.0) as (inputs, settings):
        pairs = measure_statistics(inputs, settings, centres=centres).line_of_sight.realisations
    kept = nearest_patch(points, centres) != np.arange(n_patches)[:, np.newaxis]
    members = (sample_numbers(table) == np.arange(12)[:, np.newaxis]) * 1.0
    area = np.bincount(nearest_patch(inputs.randoms.points, centres)) / len(inputs.randoms)
    profiles = members.T[..., np.newaxis] * np.array(table["DELTA_SIGMA"], float)[:, np.newaxis, 2:]
    counts = kept @ members.T
    realisations = {
        "counts": counts / (1 - area)[:, np.newaxis],
        "profiles": (np.tensordot(kept, profiles, 1) / counts[..., np.newaxis]).reshape(-1, 96),
        "line_of_sight": posterior.fitted_rows("line_of_sight").merge(pairs),
    }
    parts = []
    for probe, values in realisations.items():
        response = derivatives(lambda x, p=probe: posterior.predict(x, p), posterior, best.point)
        inverse = posterior.at_start("data_vector", f"{probe}_inverse_covariance")
        parts.append(values @ inverse @ response.T @ best.covariance @ slopes)
    between = (n_patches - 1) * (np.sum(parts, axis=0).var(axis=0) - np.var(parts, axis=1).sum(0))
    change = np.sqrt(1 + between / np.diag(slopes.T @ best.covariance @ slopes)) - 1
    print(f"\nthe errors of ln M, Omega_m and S_8 would change by {change.round(3)}")
    assert np.abs(change).max() < 0.1


def test_the_profiles_of_plain_halos_are_right_to_two_percent(public_data, cone):
    """At the true masses and with no selection, only the concentration is free."""
    ratios = []
    for name in HALOS:
        own = cone(name, fixed=True)
        held = dict(zip(RELATION, own.truth, strict=True)) | {"mass_richness.sigma": 0.26}
        none = ("selection_bias.boost", "selection_bias.tidal", "lensing.f_mis", "lensing.m")
        held |= dict.fromkeys([*none, "halo_bias.b_scaling"], 0)
        posterior = own.posterior("lensing", values=held)
        model, rows = (
            posterior.predict(clustercal.best_fit(posterior).point),
            posterior.data.profiles,
        )
        weight = model**2 / np.diag(rows.covariance)
        ratios.append(
            np.average((rows.delta_sigma / model).reshape(-1, 8), 0, weight.reshape(-1, 8))
        )
    print(f"\ndata over model, by radius: {np.mean(ratios, axis=0).round(3)}")
    # From 19 to 30 Mpc the halos lie 3% below the model, which docs/joint.md gives as a limit.
    assert np.all(np.abs(np.mean(ratios, axis=0) - 1) < [0.02] * 7 + [0.04])


def test_the_selection_of_the_real_redmapper_lies_within_the_priors(public_data, cone):
    """Fit its stacks in the Buzzard simulation, over those of halos with the same masses."""
    folder, ratio, error = public_data / "buzzard", [], []
    for z_0, z_1, low, high in np.loadtxt(folder / "Buzzard_redMaPPer_redshift_information.dat")[
        :, :4
    ]:
        bins = f"z_{z_0:g}_{z_1:g}_lam_{low:g}_{high:g}.dat"
        (_, found, sd), (_, halos, halos_sd) = (
            np.loadtxt(folder / f"DeltaSigma_{kind}{bins}")[7:].T
            for kind in ("", "same_mass_redshift_distribution_")
        )
        ratio += list(found / halos)
        error += list(found / halos * np.hypot(sd / found, halos_sd / halos))
    # A cone has the same bins, and clusters of nearly the same masses.
    own = cone("a_deep_1", fixed=True)
    held = dict(zip(RELATION, own.truth, strict=True)) | {
        "lensing.m": 0,
        "lensing.concentration": 1,
    }
    posterior = own.posterior("lensing", values=held)
    plain = [
        posterior.names.index(x)
        for x in ("selection_bias--boost", "selection_bias--tidal", "lensing--f_mis")
    ]
    centre = np.array([prior.centre for prior in posterior.priors.values()])

    def residuals(point):
        unselected = point.copy()
        unselected[plain] = 0
        selected, halos = posterior.predict(np.array([point, unselected]))
        return np.r_[(selected / halos - ratio) / error, (point - centre) / posterior.prior_sd]

    found = least_squares(residuals, centre, bounds=(posterior.lower, posterior.upper))
    misfit, pulls = np.split(found.fun, [len(ratio)])
    print(f"\nchi2 {misfit @ misfit:.0f} for {len(misfit)} rows;", end=" ")
    print(
        {
            x: (round(v, 2), round(p, 1))
            for x, v, p in zip(posterior.names, found.x, pulls, strict=True)
        }
    )
    assert chi2.sf(misfit @ misfit, len(misfit)) > 0.01
    assert np.abs(pulls).max() < 2
