"""Fits of counts in cells to mocks with a known richness-mass relation. Run with -s for figures."""

import contextlib
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import healpy as hp
import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import sem

import clustercal
from clustercal import mocks
from clustercal.arrays import SQUARE_DEGREE
from clustercal.catalogs.footprint import Footprint, uniform_randoms
from clustercal.catalogs.healpix import SkyMap
from clustercal.config import parse_config
from clustercal.counting.patches import patch_centres
from clustercal.data import Correlations
from clustercal.files import shipped_root
from clustercal.inference.fitting import derivatives, fit_at_peak
from clustercal.measure import Inputs, measure_catalogue, read_settings
from clustercal.statistics.cells.prediction import ExcessVariance, slice_cells

pytestmark = pytest.mark.validation

N_MOCKS = 200  # enough to show a bias of a fifth of one survey's error
CONFIGS = shipped_root() / "measurement"
TRUTH = {
    "richness_mass.ln_richness": 3.9,
    "richness_mass.mass_slope": 0.8,
    "richness_mass.z_slope": 0.0,
    "richness_mass.scatter": 0.4,
}
MOCK = ["richness.model=forward", "richness.range=20 500", "projection.f=0", "assembly_bias.c1=0"]
# w(theta) is not used, so it is made as cheap as can be.
MEASUREMENT = """
[bins]
richness = 20 28 41 500
redshift = 0.18 0.26 0.33
theta_min = 20
theta_max = 30
n_theta = 1
[jackknife]
patches = 30
[covariance]
method = jackknife
[line_of_sight]
edges = none
[cross_slices]
pairs = none
"""
CASES = {
    "whole": ["randoms.multiple=30"],
    "masked": ["randoms.multiple=10", "region.max_outside=1"],
    "sparse": ["randoms.multiple=40", "bins.richness=41 60 500", "cells.nside=32"],
}


def holed(footprint):
    """A footprint with half of its sky masked, in blotches about two degrees wide."""
    lon, lat = hp.pix2ang(256, np.arange(12 * 256**2), nest=True, lonlat=True)
    waves = np.random.default_rng(0).normal(size=(3, 12, 1))
    field = np.sin(waves[0] * lon + waves[1] * lat + 9 * waves[2]).sum(axis=0)
    return Footprint(SkyMap(256, None, 1.0 * (field > 0)), region=footprint.region)


@pytest.fixture(scope="module")
def plan():
    overrides = [*MOCK, *(f"{key}={value}" for key, value in TRUTH.items())]
    return mocks.plan_mock(mocks.read_mock_settings(CONFIGS / "mock_sdss_catalog.ini", overrides))


@pytest.fixture(scope="module")
def catalogues(plan):
    return [mocks.draw_clusters(plan, seed) for seed in range(1, N_MOCKS + 1)]


@pytest.fixture(scope="module")
def measured(plan, catalogues):
    """Return a function that gives a case's data vector of every mock."""

    @cache
    def vectors(case):
        footprint = holed(plan.sky.footprint) if case == "masked" else plan.sky.footprint
        settings = read_settings(parse_config(MEASUREMENT, CASES[case]))
        area = footprint.areas([0.1, 0.2])[0] / SQUARE_DEGREE
        region = replace(settings.region, **vars(footprint.region), area=area)
        randoms = uniform_randoms(footprint, 20_000, np.random.default_rng(0))
        centres = patch_centres(randoms.points, settings.jackknife.patches, 1)
        found = []
        # The same for every mock, and slow to find.
        with patch.object(Footprint, "areas", return_value=footprint.areas(settings.bins.redshift)):
            for seed, clusters in enumerate(catalogues, 1):
                own = replace(settings, region=region, randoms=replace(settings.randoms, seed=seed))
                inputs = Inputs(clusters, footprint=footprint)
                found.append(measure_catalogue(inputs, own, centres=centres))
        return found

    return vectors


def posterior_of(data, values):
    with contextlib.chdir(shipped_root()):
        # These mocks have no selection.
        values = {"selection_bias.boost": 0, "selection_bias.tidal": 0} | values
        return clustercal.load_pipeline("pipelines/counts_in_cells.ini", None, values, data=data)


def typical(vectors):
    """Return the first, with the mean shapes of all their cells: its own are 1% noisy."""
    separations = np.mean([data.cells.separations for data in vectors], axis=0)
    return replace(vectors[0], cells=replace(vectors[0].cells, separations=separations))


def expected_variances(plan, data):
    """Return the mocks' own variance in each slice, [kind of cell, sample], to first order."""
    samples, cells = data.samples, data.cells
    edges, n = np.maximum(cells.theta_edges, cells.theta_edges[1] / 10), len(cells.theta_edges) - 1
    sample, k = np.divmod(np.arange(len(samples) * n), n)
    rows = Correlations(sample, sample, k, edges[k], edges[k + 1], 0.0 * k, 0.0 * k, None, "", 0)
    w = mocks.expected_wtheta(plan, samples, rows).reshape(-1, n)
    parts = slice_cells(samples, cells)
    return [pairs @ w[part.samples].T for pairs, part in zip(cells.separations, parts, strict=True)]


def lattice_factor(plan, data):
    """Return the mocks' cell variance over the model's: their lattice smooths the closest pairs."""
    summary = ExcessVariance(slice_cells(data.samples, data.cells))
    model = posterior_of(data, TRUTH).at_start("data_vector", "cells_theory")
    return summary.predict(expected_variances(plan, data)).sum() / model.sum()


def realised_variance(plan, catalogues, data):
    """Return each mock's variance over that expected, by brute force in cells wholly on its sky.

    That needs no randoms, and takes the mean density from all the mocks together.
    """
    nside, n_pixels = data.cells.nside, 12 * data.cells.nside**2
    corners = hp.boundaries(nside, np.arange(n_pixels), 4).transpose(0, 2, 1).reshape(-1, 3)
    inside = plan.sky.footprint.region.contains(*np.radians(hp.vec2ang(corners, lonlat=True)))
    whole = inside.reshape(n_pixels, -1).all(axis=1)
    found = expected = 0
    parts = slice_cells(data.samples, data.cells)
    for part, variance in zip(parts, expected_variances(plan, data), strict=True):
        samples = [data.samples[index] for index in part.samples]
        edges = [samples[0].richness_range[0], *(each.richness_range[1] for each in samples)]
        bins = np.arange(n_pixels + 1), samples[0].z_range, edges
        counts = np.array(
            [
                np.histogramdd((hp.ang2pix(nside, np.pi / 2 - x.dec, x.ra), x.z, x.richness), bins)[
                    0
                ][whole, 0]
                for x in catalogues
            ]
        )
        mean, total = counts.mean(axis=(0, 1)), counts.sum(axis=2)
        found += np.mean((total - mean.sum()) ** 2 - total, axis=1) / mean.sum() ** 2
        expected += np.average(np.sqrt(variance[-1]), weights=mean) ** 2
    return found / expected


def assert_recovered(what, offsets, errors):
    """The mean offset is within three of its errors, and the errors match the scatter."""
    scatter, error = np.std(offsets, ddof=1), np.sqrt(np.mean(np.square(errors)))
    print(f"{what}: {np.mean(offsets):+.4f} +- {scatter / N_MOCKS**0.5:.4f};", end=" ")
    print(f"scatter {scatter:.4f}, stated error {error:.4f}")
    assert abs(np.mean(offsets)) < 3 * scatter / N_MOCKS**0.5
    assert scatter / error == pytest.approx(1, abs=3 / np.sqrt(2 * N_MOCKS))


@pytest.mark.parametrize("case", CASES)
def test_the_cells_alone_give_the_true_bias(plan, catalogues, measured, case):
    vectors = measured(case)
    factor = lattice_factor(plan, typical(vectors))
    unmasked = typical(measured(case.replace("masked", "whole")))
    realised = realised_variance(plan, catalogues, unmasked)
    print(f"\n{case}: lattice factor {factor:.3f};", end=" ")
    print(f"realised over expected {realised.mean():.3f} +- {sem(realised):.3f}")
    assert realised.mean() == pytest.approx(1, abs=3 * sem(realised))
    shipped = posterior_of(vectors[0], TRUTH)
    index = shipped.names.index("cells--skewness")
    midpoints = np.linspace(shipped.lower[index], shipped.upper[index], 21)[1::2]
    scalings = np.linspace(-0.5, 0.5, 26)
    scaling, skewness = (each.ravel() for each in np.meshgrid(scalings, midpoints))
    ln_likes, ratios = [], []
    for each in vectors:
        posterior = posterior_of(each, TRUTH)
        points = posterior.point({"halo_bias.b_scaling": scaling, "cells.skewness": skewness})
        ln_likes += posterior.outputs(points, ("likelihoods", "cells_like"))
        data, theory = (posterior.at_start("data_vector", f"cells_{k}") for k in ("data", "theory"))
        ratios.append(data.sum() / theory.sum() / factor)
    # Mock by mock, most of the noise cancels. So a variance that is 5% off would show.
    excess = ratios - realised
    print(f"variance over the model's {np.mean(ratios):.3f} +- {sem(ratios):.3f};", end=" ")
    print(f"less the realised {excess.mean():+.3f} +- {sem(excess):.3f}")
    assert abs(excess.mean()) < 3 * sem(excess) < 0.05

    weights = softmax(ln_likes, axis=1)
    means = weights @ scaling
    errors = np.sqrt(weights @ scaling**2 - means**2)
    # The prior on the skewness is for N-body halos. Take the mocks' own, from all of them together.
    own = skewness == skewness[np.argmax(np.sum(ln_likes, axis=0))]
    shift = np.mean(softmax(np.array(ln_likes)[:, own], axis=1) @ scalings - means)
    print(f"the mocks' skewness of {skewness[own][0]:.2f} moves b by {shift:+.4f}")
    true_scaling = np.sqrt(factor * realised.mean()) - 1
    assert_recovered("b / b_true - 1", means + shift - true_scaling, errors)


def test_the_pipeline_gives_the_true_relation(plan, measured):
    smoothing = lattice_factor(plan, typical(measured("whole"))) ** 0.5 - 1
    values = {"halo_bias.b_scaling": smoothing, "mass_function.scaling": 0.0}
    # A best fit's errors count each range as a prior, so these two are made too wide to matter.
    values |= {"richness_mass.ln_richness": (0, 3.9, 9), "richness_mass.scatter": (0, 0.4, 1.5)}
    offsets, errors = [], []
    for data in measured("whole"):
        posterior = posterior_of(data, values)

        def results(points, posterior=posterior):
            """The model is nearly linear in the square of the scatter, and not in the scatter."""
            [ln_a] = posterior.outputs(points, ("cluster_mass", "ln_a"))
            return np.column_stack([points[:, :3], points[:, 3] ** 2, ln_a])

        fit = fit_at_peak(posterior, truth := posterior.point(TRUTH))
        slopes = derivatives(results, posterior, fit.point)
        offsets.append(np.diff(results(np.array([truth, fit.point])), axis=0)[0])
        errors.append(np.sqrt(np.diag(slopes.T @ fit.covariance @ slopes)))
    # The median, since the error of scatter^2 vanishes for the tenth of the fits that end at zero.
    usual = np.median(errors, axis=0)
    for k, name in enumerate(["ln_richness", "mass_slope", "z_slope", "scatter^2", "ln A"]):
        assert_recovered(name, np.array(offsets)[:, k], usual[k])


def test_a_best_fit_at_no_scatter_has_errors_like_the_chains(workspace):
    """The slopes at the peak itself give a third of the chain's error in `ln_richness`."""
    posterior = clustercal.load_pipeline("pipelines/counts_in_cells.ini")
    fit, chain = clustercal.best_fit(posterior), clustercal.sample(posterior, progress=False)
    assert fit.point[posterior.names.index("richness_mass--scatter")] < 0.01
    print(f"\nerrors over the chain's: {fit.error[:4] / chain.sd[:4]}")
    assert fit.error[:4] == pytest.approx(chain.sd[:4], rel=1 / 3)
