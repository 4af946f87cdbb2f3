"""Fits of counts in cells to mocks with a known richness-mass relation. Run with -s for figures."""

import contextlib
from dataclasses import replace

import healpy as hp
import numpy as np
import pytest

import clustercal
from clustercal import mocks
from clustercal.arrays import SQUARE_DEGREE
from clustercal.catalogs.footprint import Footprint
from clustercal.catalogs.healpix import SkyMap
from clustercal.config import parse_config
from clustercal.data import Correlations
from clustercal.files import shipped_root
from clustercal.measure import Inputs, measure_catalogue, read_settings
from clustercal.statistics.cells.prediction import ExcessVariance, slice_cells

pytestmark = pytest.mark.validation

N_MOCKS = 40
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
    "sparse": ["randoms.multiple=30", "bins.richness=41 60 500", "cells.nside=32"],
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
def files(plan, tmp_path_factory):
    footprints = dict.fromkeys(CASES, plan.sky.footprint) | {"masked": holed(plan.sky.footprint)}
    areas = {case: each.areas([0.1, 0.2])[0] / SQUARE_DEGREE for case, each in footprints.items()}
    folder, paths = tmp_path_factory.mktemp("cells"), {case: [] for case in CASES}
    for seed in range(1, N_MOCKS + 1):
        clusters = mocks.draw_clusters(plan, seed)
        for case, footprint in footprints.items():
            own = [*CASES[case], f"randoms.seed={seed}"]
            settings = read_settings(parse_config(MEASUREMENT, own))
            region = replace(settings.region, **vars(footprint.region), area=areas[case])
            inputs = Inputs(clusters, footprint=footprint)
            data = measure_catalogue(inputs, replace(settings, region=region))
            paths[case].append(folder / f"{case}{seed}.fits")
            clustercal.write_datavector(paths[case][-1], data)
    return paths


def posterior_of(path, values):
    with contextlib.chdir(shipped_root()):
        options = {"clustercal.data_file": path}
        # These mocks have no selection.
        values = {"selection_bias.boost": 0, "selection_bias.tidal": 0} | values
        return clustercal.load_pipeline("pipelines/counts_in_cells.ini", options, values)


def lattice_factor(plan, path):
    """Return the mocks' cell variance over the model's: their lattice smooths the closest pairs."""
    posterior = posterior_of(path, TRUTH)
    samples, cells = posterior.data.samples, posterior.data.cells
    edges, n = np.maximum(cells.theta_edges, cells.theta_edges[1] / 10), len(cells.theta_edges) - 1
    sample, k = np.divmod(np.arange(len(samples) * n), n)
    rows = Correlations(sample, sample, k, edges[k], edges[k + 1], 0.0 * k, 0.0 * k, None, "", 0)
    w = mocks.expected_wtheta(plan, samples, rows).reshape(-1, n)
    parts = slice_cells(samples, cells)
    own = [pairs @ w[part.samples].T for pairs, part in zip(cells.separations, parts, strict=True)]
    model = posterior.at_start("data_vector", "cells_theory")
    return ExcessVariance(parts).predict(own).sum() / model.sum()


def assert_recovered(what, offsets, errors):
    """The mean offset is within three of its errors, and the errors match the scatter."""
    scatter, error = np.std(offsets, ddof=1), np.sqrt(np.mean(np.square(errors)))
    print(f"{what}: {np.mean(offsets):+.4f} +- {scatter / N_MOCKS**0.5:.4f};", end=" ")
    print(f"scatter {scatter:.4f}, stated error {error:.4f}")
    assert abs(np.mean(offsets)) < 3 * scatter / N_MOCKS**0.5
    assert scatter / error == pytest.approx(1, abs=3 / np.sqrt(2 * N_MOCKS))


@pytest.mark.parametrize("case", CASES)
def test_the_cells_alone_give_the_true_bias(plan, files, case):
    factor = lattice_factor(plan, files[case][0])
    print(f"lattice factor, {case}: {factor:.3f}")
    shipped = posterior_of(files[case][0], TRUTH)
    index = shipped.names.index("cells--skewness")
    midpoints = np.linspace(shipped.lower[index], shipped.upper[index], 15)[1::2]
    grid = np.meshgrid(np.linspace(-0.5, 0.5, 41), midpoints)
    scaling, skewness = (each.ravel() for each in grid)
    means, errors, ratios = [], [], []
    for path in files[case]:
        posterior = posterior_of(path, TRUTH)
        points = posterior.point({"halo_bias.b_scaling": scaling, "cells.skewness": skewness})
        [ln_like] = posterior.outputs(points, ("likelihoods", "cells_like"))
        weight = np.exp(ln_like - ln_like.max())
        means.append(np.average(scaling, weights=weight))
        errors.append(np.sqrt(np.cov(scaling, aweights=weight, ddof=0)))
        data, theory = (posterior.at_start("data_vector", f"cells_{k}") for k in ("data", "theory"))
        ratios.append(data.sum() / theory.sum() / factor)
    spread = np.std(ratios, ddof=1) / N_MOCKS**0.5
    print(f"variance over the model's, {case}: {np.mean(ratios):.3f} +- {spread:.3f}")
    assert np.mean(ratios) == pytest.approx(1, abs=3 * spread)
    assert_recovered(f"b / b_true - 1, {case}", np.array(means) - (factor**0.5 - 1), errors)


def test_the_pipeline_gives_the_true_relation(plan, files):
    smoothing = lattice_factor(plan, files["whole"][0]) ** 0.5 - 1
    exact = {"halo_bias.b_scaling": smoothing, "mass_function.scaling": 0.0}
    offsets, errors = [], []
    for path in files["whole"]:
        posterior = posterior_of(path, exact)
        fit = clustercal.best_fit(posterior, truth := posterior.point(TRUTH))
        steps = np.diag(0.01 * fit.error)
        points = np.vstack([truth, fit.point, fit.point + steps])
        [ln_a] = posterior.outputs(points, ("cluster_mass", "ln_a"))
        slope = (ln_a[2:] - ln_a[1]) / np.diag(steps)
        offsets.append([*(fit.point - truth)[:4], ln_a[1] - ln_a[0]])
        errors.append([*fit.error[:4], np.sqrt(slope @ fit.covariance @ slope)])
    for k, name in enumerate([*TRUTH, "ln A"]):
        assert_recovered(name, np.array(offsets)[:, k], np.array(errors)[:, k])
