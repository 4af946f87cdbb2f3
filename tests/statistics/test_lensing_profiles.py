from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from clustercal.catalogs.lensing import LensingFiles, read_profiles
from clustercal.catalogs.loading import ClusterFile, read_clusters
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.universe import CRITICAL_DENSITY, Cosmology
from clustercal.errors import InputError
from clustercal.halos.bias import HALO_BIAS_MODELS
from clustercal.halos.profiles import RADII, Projector, nfw_density, nfw_surface_shape
from clustercal.model import Model
from clustercal.parts import Point
from clustercal.selection.population import Clusters, StackHalos
from clustercal.statistics.lensing import BoostFactors
from clustercal.statistics.lensing.prediction import ProfileOptions, fit_boost
from tests.statistics.lensing_peers import EDGES, PEERS, cosmology, single_halos, survey, values

# The relation that gives the peers' single halos.
SINGLE = {"ln_a": np.log(3e14 * (35 / 40) ** 1.35), "alpha": 1.35, "beta": 0, "sigma": 0}
AT_SINGLE = cosmology("assumed") | values("lensing") | values("mass_richness", SINGLE)
AT_TRUTH = cosmology("true") | values("lensing") | values("richness_mass")


@pytest.mark.parametrize("halo", PEERS["clmm"])
def test_an_nfw_halo_matches_clmm(halo):
    density = CRITICAL_DENSITY * 0.7**2 * 0.3 * (1 + halo["z"]) ** 3
    shape = nfw_density(RADII, np.array(halo["mass"]), np.array(halo["concentration"]), density)
    sigma, delta_sigma = Projector.onto(EDGES)(density * RADII**2 * shape)
    assert_allclose(delta_sigma, halo["delta"], 0.003)
    assert_allclose(sigma[EDGES < 15], np.array(halo["sigma"])[EDGES < 15], 0.003)


def test_the_full_model_matches_cluster_toolkit():
    data = single_halos()
    assert_allclose(Model(data).predict(AT_SINGLE, "profiles"), data.profiles.delta_sigma, 0.002)


def test_stacks_measured_for_the_wrong_cosmology_match_a_sum_over_halos():
    data = survey()
    model = Model(data, "richness_mass")
    assert_allclose(model.predict(AT_TRUTH, "profiles"), data.profiles.delta_sigma, 0.01)
    counts = [sum(each["counts"]) for each in PEERS["survey"]]
    assert_allclose(model.predict(AT_TRUTH, "counts"), counts, 0.002)


def test_comoving_bins_give_the_same_profile():
    data = single_halos()
    rows, z = data.profiles, np.repeat([each["z"] for each in PEERS["halos"]], 11)
    stacks = tuple(
        replace(each, boost=replace(each.boost, radius=EDGES * (1 + each.nodes.z)))
        for each in rows.stacks
    )
    radii = {"r_min": rows.r_min * (1 + z), "r_max": rows.r_max * (1 + z)}
    model = Model(replace(data, profiles=replace(rows, comoving=True, stacks=stacks, **radii)))
    assert_allclose(model.predict(AT_SINGLE, "profiles") * (1 + z) ** 2, rows.delta_sigma, 0.002)
    assert model.use("profiles", ProfileOptions(r_min=0.3)).kept.sum() == 120


@pytest.mark.parametrize(
    ("relation", "point", "more"),
    [
        ("mass_richness", AT_SINGLE, "projection.f"),
        ("richness_mass", AT_TRUTH, "mass_function.slope"),
    ],
)
def test_a_batch_gives_what_single_points_give(relation, point, more):
    model = Model(survey(), relation)
    point = point | {more: 0.1, "lensing.concentration_slope": 0.1}
    point |= {"selection_bias.boost": 0.2, "lensing.transition": 1, "lensing.transition_slope": 2}
    varied = [key for key in point if not key.startswith("cosmo")]
    together = model.predict(point | {k: [point[k], point[k] + 0.05] for k in varied}, "profiles")
    alone = model.predict(point | {key: point[key] + 0.05 for key in varied}, "profiles")
    assert_allclose(together, [model.predict(point, "profiles"), alone], 1e-10)


def test_selection_raises_the_bias_on_large_scales_and_fades_within_the_transition():
    model = Model(single_halos())
    plain = model.predict(AT_SINGLE, "profiles")

    def added(transition):
        more = {"selection_bias.boost": 0.3, "lensing.transition": transition}
        return (model.predict(AT_SINGLE | more, "profiles") - plain).reshape(12, 11)

    # Halos of no mass have the two-halo term alone.
    bare = model.clusters(AT_SINGLE)
    bare.stacks = bare.stacks._replace(mass=np.full(12, 1e6))
    two_halo = model.part("profiles").predict(model.point(AT_SINGLE), bare).reshape(12, 11)
    assert_allclose(added(0)[:, -3:], 0.3 * two_halo[:, -3:], 0.005)
    # DeltaSigma misses the mass inside the transition even far beyond it, as 1 / R^2.
    kept = added(1.5) / added(0)
    assert kept[:, 0].max() < 0.15 < 0.9 < kept[:, -1].min()


def test_the_error_of_the_boost_factor_is_that_of_repeated_fits():
    rng, truth = np.random.default_rng(1), 1 + 0.4 * nfw_surface_shape(EDGES / 0.5)
    noisy = truth + 0.004 * rng.normal(size=(150, len(EDGES)))
    fits = [fit_boost(BoostFactors(EDGES, x, 0.004**2 * np.eye(12)), EDGES[:3]) for x in noisy]
    means = np.array([mean for mean, _ in fits])
    assert_allclose(means.mean(axis=0), truth[:3], atol=0.001)
    assert_allclose(means.std(axis=0), np.sqrt(np.diag(fits[0][1])), 0.2)


def test_profiles_need_masses_and_some_bins():
    with pytest.raises(InputError, match="need masses"):
        Model(survey(), "bias_richness").predict({}, "profiles")
    with pytest.raises(InputError, match="Widen the cuts"):
        Model(survey()).use("profiles", ProfileOptions(r_min=25))


# log10(M200m h / Msun) of one halo a stack, fitted with cluster_toolkit and McClintock's model.
DES_Y1_MASSES = [
    [14.0347, 14.3167, 14.4475, 14.7435],
    [14.0082, 14.2843, 14.4833, 14.7300],
    [13.9358, 14.2972, 14.4920, 14.7149],
]


def test_one_halo_a_stack_gives_the_masses_of_des_y1(public_data):
    clusters = read_clusters(ClusterFile(public_data / "des_y1/desY1a1.csv.gz", sigma_z=0.0))
    rows = read_profiles(LensingFiles(public_data / "des_y1/lensing"), clusters)
    probe = Model(replace(survey(), profiles=rows)).use(
        "profiles", ProfileOptions(richness_radius="comoving")
    )
    universe = stored_universe(Cosmology(**PEERS["assumed"], mnu=0.0), 0.7, 10.0, False)
    kept, z = probe.kept, probe.z.mean(axis=1)
    whitening = np.linalg.cholesky(np.linalg.inv(probe.covariance[np.ix_(kept, kept)]))
    centre, width = np.array([0.25, 0.17, 0.012]), np.array([0.08, 0.04, 0.025])

    def residuals(x):
        """Return them by stack, for each one's log10 M, ln c, f_mis, tau_mis and m."""
        mass = 10 ** x[:, 0] / 0.7
        halos = StackHalos(mass, 0 * z, HALO_BIAS_MODELS["tinker10"](universe, np.log(mass), z))
        given = dict(zip(PEERS["lensing"], [np.exp(x[:, 1]), *x.T[2:]], strict=True))
        theory = probe.predict(Point(values("lensing", given), universe), Clusters(z, stacks=halos))
        misfit = (theory - rows.delta_sigma)[kept] @ whitening
        return np.hstack([misfit.reshape(12, 11), (x[:, 2:] - centre) / width])

    x = np.tile([14.3, 0, *centre], (12, 1))
    for _ in range(10):
        slopes = np.stack([residuals(x + d) - residuals(x - d) for d in 0.002 * np.eye(5)], -1)
        x -= 0.002 * (np.linalg.pinv(slopes) @ residuals(x)[..., np.newaxis])[..., 0]
    assert_allclose(x[:, 0], np.ravel(DES_Y1_MASSES), atol=0.01)
