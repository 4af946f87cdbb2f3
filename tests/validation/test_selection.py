"""The default fit, of xi(R, pi) with the boost free, on N-body cones and on mocks."""

from functools import cache

import numpy as np
import pytest
from scipy import stats
from scipy.spatial import KDTree

import clustercal
from clustercal import mocks
from clustercal.config import read_config
from clustercal.counting.points import unit_vectors
from clustercal.files import shipped_root
from clustercal.measure import read_settings
from tests.cones import (
    BOOST,
    LN_A,
    NOT_IN_MOCKS,
    TRUE_LN_A,
    default_posterior,
    measure_cone,
    summarise,
)
from tests.validation.box_cones import KERNELS, counted_cones

pytestmark = pytest.mark.validation
LINEAR = {"clustering_like.scale_dependence": "F"}
_NO_WTHETA = ("bins.n_theta=1", "bins.theta_max=60", "covariance.method=jackknife")
CONFIGS = shipped_root() / "measurement"
# The mocks' own values of the parameters that their headers lack, by section and name.
IN_EVERY_MOCK = {
    "mass_richness--boost_variance": 1.2,
    "selection_bias--tidal_richness_slope": 0.0,
    "selection_bias--local_richness_slope": 0.0,
    "selection_bias--local_z_slope": 0.0,
    "selection_bias--centre_velocity": 300.0,
    "photoz--pull": 0.0,
    "halo_bias--small_scale": 0.0,
    "halo_bias--infall": 0.0,
}
VARIED_BETWEEN_MOCKS = ("b_scaling", "centre_bias", "unclustered")


@pytest.mark.parametrize(
    ("richness", "spectra"), [("LAMBDA", 0.8), ("LAMBDA", 0.0), ("LAMBDA_MEMBERS", 0.8)]
)
def test_the_cones_give_back_their_mass(public_data, richness, spectra):
    fits = [
        summarise(default_posterior(measure_cone(public_data, number, richness, spectra)))
        for number in (1, 2, 3)
    ]
    ln_a, boost = (np.array([fit.mean(name) for fit in fits]) for name in (LN_A, BOOST))
    print(f"\n{richness}, {spectra:.0%} spectra: ln A {ln_a.round(2)} +- {fits[0].sd(LN_A):.2f}")
    print(f"mean {ln_a.mean():.3f}, boost {boost.round(2)} +- {fits[0].sd(BOOST):.2f}")
    assert ln_a.mean() == pytest.approx(TRUE_LN_A[richness], abs=0.1)
    if richness == "LAMBDA_MEMBERS":
        assert abs(boost.mean()) < fits[0].sd(BOOST)
    else:
        assert boost.mean() > 0.15


def test_new_cones_give_back_their_mass_whatever_the_finders_kernel(public_data):
    found = {name: [] for name in KERNELS}
    for seed in range(1, 5):
        for name, clusters, truth in counted_cones(public_data, seed):
            data = measure_cone(public_data, 1, "LAMBDA", 0.8, change=lambda _, new=clusters: new)
            fit = summarise(default_posterior(data))
            found[name].append((fit.mean(LN_A) - truth, fit.mean(BOOST)))
    offsets, boosts = np.mean(list(found.values()), axis=1).T
    print(f"\n{list(found)}: ln A less truth {offsets.round(2)}, boost {boosts.round(2)}")
    assert np.abs(offsets).max() < 0.1
    assert boosts[1:].min() > boosts[0] + 0.05


def with_holes(radius, seed):
    """Remove the clusters in discs of `radius` degrees that cover a tenth of the sky."""
    rng, chord = np.random.default_rng(seed), 2 * np.sin(np.radians(radius) / 2)
    centres = rng.normal(size=(round(-np.log(0.9) * 4 / chord**2), 3))
    tree = KDTree(centres / np.linalg.norm(centres, axis=1, keepdims=True))
    return lambda clusters: clusters.select(tree.query(unit_vectors(clusters.points).T)[0] > chord)


@cache
def best_ln_a(folder, number, radius):
    holes = {"change": with_holes(radius, number)} if radius else {}
    posterior = default_posterior(measure_cone(folder, number, "LAMBDA", 0.8, **holes))
    return clustercal.best_fit(posterior).point[posterior.names.index(LN_A)]


@pytest.mark.parametrize("radius", [0.5, 1.5])
def test_holes_that_the_randoms_lack_leave_the_mass_alone(public_data, radius):
    shifts = [best_ln_a(public_data, n, radius) - best_ln_a(public_data, n, 0) for n in (1, 2, 3)]
    print(f"\nholes of {radius} degrees move ln A by {np.round(shifts, 3)}")
    assert abs(np.mean(shifts)) < 0.1


def measured_mocks(seeds, *overrides):
    plan = mocks.plan_mock(
        mocks.read_mock_settings(CONFIGS / "mock_selection_catalog.ini", overrides)
    )
    cheaper = ("randoms.multiple=30", "cross_slices.pairs=none", "jackknife.patches=100")
    config = read_config(CONFIGS / "mock_selection.ini", (*cheaper, "cells.nside=0", *_NO_WTHETA))
    for seed in seeds:
        yield mocks.measure_mock(plan, mocks.draw_clusters(plan, seed), read_settings(config), seed)


def mocks_from_the_priors():
    """Yield 100 mocks, in ten sets that follow the shipped priors on what no fit can measure.

    An interval can cover the truth as often as it says only if the truth varies as its priors do.
    A mock's wrong centres stay in their halos, so its `b_scaling` stands for `centre_bias` too.
    """
    levels, boost, with_spectra = (np.arange(10) + 0.5) / 10, 0.28, 0.8
    centres = boost * with_spectra * np.array([-0.1, 0.1])
    scalings = stats.norm.ppf(levels, centres[0], np.hypot(0.03, centres[1]))
    # This order leaves the two uncorrelated.
    false_shares = stats.halfnorm.ppf(levels, 0, 0.015)[[4, 9, 1, 6, 2, 7, 3, 0, 8, 5]]
    # These give the centres of the priors on the scatter, the tide and the centres' velocity.
    usual = ("richness_mass.scatter=0.28", "selection_bias.tidal=-0.5", "centres.wrong=0.25")
    for number, (scaling, false_share) in enumerate(zip(scalings, false_shares, strict=True)):
        first = 101 + 10 * number  # The first hundred seeds served to design the priors.
        own = f"halo_bias.b_scaling={scaling}", f"selection_bias.unclustered={false_share}"
        yield from measured_mocks(range(first, first + 10), *usual, *own)


def recovery(fits):
    """Return each mock's miss and error of ln A, the rank of its truth, and its chi2's p-value."""
    rows = []
    for data, fit in fits:
        ln_a = (fit.mean(LN_A) - data.truth[LN_A], fit.sd(LN_A), fit.rank(LN_A, data.truth[LN_A]))
        boost = (fit.mean(BOOST) - data.truth[BOOST], fit.sd(BOOST))
        rows.append((*ln_a, *boost, fit.fit.chi2, fit.fit.dof))
    offset, error, rank, boost, boost_error, chi2, dof = np.transpose(rows)
    print(
        f"\n{len(rows)} mocks: ln A less truth {offset.mean():+.3f} +- {stats.sem(offset):.3f}, "
        f"error {error.mean():.3f}, scatter {offset.std():.3f}, covered "
        f"{np.mean(np.abs(rank - 0.5) < 0.34):.0%}; boost {boost.mean():+.3f}, error "
        f"{boost_error.mean():.3f}, scatter {boost.std():.3f}; chi2 {chi2.mean():.1f} +- "
        f"{chi2.std():.1f} for {dof.mean():.1f}"
    )
    return offset, error, rank, stats.chi2.sf(chi2, dof)


def drawn_priors(data, number):
    """Return the shipped priors, with centres that are drawn about the mock's truth.

    For a Gaussian that is the same as drawing the truth about the centre, which mocks cannot do.
    Each two mocks take opposite draws, so that these add no noise to the mean.
    """
    rng, sign = np.random.default_rng(number // 2), (-1) ** number
    truth, text = data.truth | IN_EVERY_MOCK, "%include priors/mass_richness.ini\n"
    from_boost = truth["mass_richness--boost_variance"] * truth[BOOST]
    truth["mass_richness--sigma"] = np.sqrt(truth["mass_richness--sigma"] ** 2 - from_boost)
    for column, prior in default_posterior(data).priors.items():
        section, name = column.split("--")
        if prior.gaussian and column in truth and name not in VARIED_BETWEEN_MOCKS:
            width = prior.gaussian[1]
            centre = truth[column] + sign * rng.normal(0, width)
            text += f"[{section}]\n{name} = gaussian {centre} {width}\n"
    return text


@pytest.fixture(scope="module")
def hundred():
    return list(mocks_from_the_priors())


def shipped_fit(data, options=None):
    """Every parameter is free, and the bias depends on scale. But mocks have no `coupling`."""
    return data, summarise(default_posterior(data, options, {"selection_bias.coupling": 0}), 200)


def test_the_posterior_mean_is_unbiased(hundred):
    offset, error, _, _ = recovery(map(shipped_fit, hundred))
    assert abs(offset.mean()) < error.mean() / 4


def test_errors_are_honest_and_chi2_follows_its_distribution(hundred, tmp_path):
    priors, fits = tmp_path / "priors.ini", []
    for number, data in enumerate(hundred):
        priors.write_text(drawn_priors(data, number))
        fits.append(shipped_fit(data, {"pipeline.priors": priors}))
    _, _, rank, p_values = recovery(fits)
    assert 0.61 <= np.mean(np.abs(rank - 0.5) < 0.34) <= 0.75
    assert stats.kstest(p_values, "uniform").pvalue > 0.01


@pytest.mark.parametrize(("kernel", "depth"), [("gaussian", 150), ("tophat", 240)])
def test_a_kernel_of_another_shape_and_depth_leaves_the_mass_alone(kernel, depth):
    """Both mock and fit have linear bias here, and what mocks leave out is held at zero."""
    own = f"counting.kernel={kernel}", f"counting.depth={depth}", "counting.fraction=0.07"
    fits = []
    for data in measured_mocks(range(101, 113), "mock.scale_dependent_bias=F", *own):
        held = NOT_IN_MOCKS | {"mass_richness.sigma": data.truth["mass_richness--sigma"]}
        fits.append((data, summarise(default_posterior(data, LINEAR, held))))
    assert abs(recovery(fits)[0].mean()) < 0.1
