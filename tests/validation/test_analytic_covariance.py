"""The analytic covariance against mocks, log-normal skies and the jackknives of real halos."""

from dataclasses import replace

import numpy as np
import pytest
from astropy.table import Table
from numpy.testing import assert_allclose
from scipy.spatial.transform import Rotation

from clustercal import mocks
from clustercal.catalogs import Catalogue
from clustercal.config import parse_config
from clustercal.cosmology.camb import camb_universe
from clustercal.cosmology.universe import Cosmology
from clustercal.data.samples import FIDUCIAL_H0, fiducial_distance
from clustercal.files import shipped_root
from clustercal.measure import Inputs, measure, measure_catalogue, read_settings
from clustercal.measure.settings import CellGrid, Covariance
from clustercal.statistics.wtheta.covariance import project_rings
from tests.builders import volume_sample
from tests.statistics.pixel_survey import cap_pixels, compare
from tests.validation.mock_suite import NEAR, SDSS, SMALL

pytestmark = pytest.mark.validation

LIGHT_CONE = """
[bins]
richness = 5 12 inf
redshift = 0.14 0.22 0.29
theta_min = 39 30
theta_max = 100
n_theta = 3
[jackknife]
patches = 150
[line_of_sight]
edges = none
"""


def against_scatter(vectors, covariances, keep):
    """Return error over scatter, chi2 per value, and the amplitude's ratio, mean and scatter."""
    w, covariances = (
        np.array([data.wtheta.w[keep] for data in vectors]),
        covariances[:, keep][..., keep],
    )
    mean, inverse = w.mean(axis=0), np.linalg.inv(covariances)
    errors = np.sqrt(np.diagonal(covariances.mean(axis=0)))
    chi2 = np.einsum("mi,mij,mj->", w - mean, inverse, w - mean) / ((len(w) - 1) * len(mean))
    weights = inverse @ mean
    amplitude, variance = np.vecdot(weights, w) / (weights @ mean), 1 / (weights @ mean)
    ratio = np.mean(errors / w.std(axis=0, ddof=1))
    scatter = amplitude.std(ddof=1)
    return ratio, chi2, np.sqrt(variance.mean()) / scatter, amplitude.mean(), scatter


@pytest.mark.parametrize("suite", [SDSS, SMALL, NEAR], ids=lambda suite: suite.name)
def test_errors_match_the_scatter_between_mocks(suite):
    vectors = suite.vectors
    rows, samples = vectors[0].wtheta, vectors[0].samples
    rich = np.array([sample.richness_range[0] >= 20 for sample in samples])
    analytic = suite.analytic_covariances
    jackknife = np.array([data.wtheta.covariance for data in vectors])
    parts = {
        "richness above 20": rich[rows.first] & rich[rows.second],
        "poorer, with itself": ~rich[rows.first] & ~rich[rows.second],
        "all": np.ones(len(rows.w), dtype=bool),
    }
    found = {name: against_scatter(vectors, analytic, keep) for name, keep in parts.items()}
    print(f"\n{suite.name}, {len(vectors)} mocks: errors, chi2, amplitude's error, mean and sd")
    for name, keep in parts.items():
        beside = against_scatter(vectors, jackknife, keep)
        print(f"{name}: analytic {np.round(found[name], 3)}, jackknife {np.round(beside, 3)}")
    assert_allclose(found["richness above 20"][1], 1, 0.2)
    for errors, _, amplitude_error, *_ in found.values():
        assert_allclose(errors, 1, 0.1)
        assert_allclose(amplitude_error, 1, 0.2)
    for *_, mean, scatter in found.values():
        assert abs(mean - 1) < scatter / 4


@pytest.mark.parametrize(("area", "nside", "degrees"), [(500, 128, 1.1), (7000, 32, 4.4)])
@pytest.mark.parametrize(("bias", "per_square_degree"), [(3.7, 0.33), (2.2, 3.0)])
def test_wide_angles_match_log_normal_skies(area, nside, degrees, bias, per_square_degree):
    universe = camb_universe(Cosmology(), 0.6)
    rings = project_rings([volume_sample(universe, 0.18, 0.26, 0.008)], universe)
    edges, pixels = np.radians(degrees * np.geomspace(1, 20, 11)), cap_pixels(area, nside)
    count = per_square_degree * area
    analytic, drawn, kept = compare(rings, bias, count, pixels, nside, edges, 1000)
    ratio = np.sqrt(np.diag(analytic) / np.diag(drawn))
    print(f"\n{area} square degrees, b = {bias}: kept {kept.round(2)}, errors {ratio.round(2)}")
    assert_allclose(ratio[kept > 0.5], 1, 0.15)


def test_errors_match_the_jackknife_of_sdss(public_data, tmp_path, monkeypatch):
    (tmp_path / "catalogs").mkdir()
    for name in ("redmapper_dr8_public_v5.10_catalog.fits.gz", "boss_survey.ply"):
        (tmp_path / "catalogs" / name).symlink_to(next(public_data.rglob(name)))
    monkeypatch.chdir(tmp_path)
    config = shipped_root() / "measurement/sdss_dr8_ngc.ini"
    analytic, jackknife = (
        measure(config, [f"covariance.method={method}"]).wtheta
        for method in ("analytic", "jackknife")
    )
    ratio = analytic.error / jackknife.error
    print(f"\nSDSS, analytic over jackknife errors: {ratio.mean():.3f} +- {ratio.std():.3f}")
    assert_allclose(ratio.mean(), 1, 0.1)


def test_errors_match_the_scatter_between_cones_of_dense_simulated_halos(public_data):
    """200 cones of 500 square degrees, at random places and angles in one periodic box."""
    box = Table.read(public_data / "nbody/box_halos.fits")
    place, velocity = (np.column_stack([box[v + x] for x in "XYZ"]) for v in ("", "V"))
    richness, grid = 5.001 * np.array(box["M200M"] / box["M200M"].min()), np.linspace(0, 0.5, 200)
    settings = replace(SMALL.settings, covariance=Covariance(), cells=CellGrid(0))
    settings = replace(
        settings, line_of_sight=read_settings(parse_config(LIGHT_CONE)).line_of_sight
    )
    vectors = []
    for seed in range(200):
        rng = np.random.default_rng(seed)
        turn = Rotation.random(rng=rng).as_matrix()
        xyz = ((place + rng.uniform(0, 1000, 3)) % 1000 - 500) @ turn - [715, 0, 0]
        distance = np.linalg.norm(xyz, axis=1)
        z = np.interp(distance, fiducial_distance(grid) * FIDUCIAL_H0, grid)
        z += (1 + z) * np.vecdot(velocity @ turn, xyz) / distance / 3e5
        z += rng.normal(0, 0.01, len(z))
        ra, dec = np.arctan2(xyz[:, 1], xyz[:, 0]) % (2 * np.pi), np.arcsin(xyz[:, 2] / distance)
        halos = Catalogue(ra, dec, None, z, richness, np.full(len(z), 0.01))
        halos = halos.select(SMALL.plan.sky.footprint.region.contains(ra, dec))
        vectors.append(mocks.measure_mock(SMALL.plan, halos, settings, seed, SMALL.centres))
    covariances = np.array([data.wtheta.covariance for data in vectors])
    # Each cone is a share of the one box, and the scatter about the box's own mean lacks that.
    ends = fiducial_distance(np.array(settings.bins.redshift)[[0, -1]]) * FIDUCIAL_H0
    share = SMALL.plan.sky.area * np.diff(ends**3).item() / 3 / 1000**3
    found = against_scatter(vectors, covariances * (1 - share), vectors[0].wtheta.usable)
    print(f"\nN-body cones: errors, chi2, amplitude's error, mean and sd {np.round(found, 3)}")
    assert_allclose(found[:3], 1, 0.2)


def test_errors_are_not_too_small_for_dense_halos(public_data):
    table = np.loadtxt(public_data / "halos/pinocchio.example.plc.out")
    mass, dec, ra, z = table[:, 8], *np.radians(table[:, 9:11].T), table[:, 12]
    halos = Catalogue(ra, dec, None, z, 5.001 * mass / mass.min(), np.zeros(len(z)))
    rng = np.random.default_rng(0)
    sine = rng.uniform(np.sin(np.radians(60)), 1, 200_000)
    inputs = Inputs(halos, Catalogue(rng.uniform(0, 2 * np.pi, len(sine)), np.arcsin(sine)))
    settings = read_settings(parse_config(LIGHT_CONE))
    jackknife = measure_catalogue(inputs, settings).wtheta.with_jackknife()
    settings = replace(settings, covariance=replace(settings.covariance, method="analytic"))
    ratio = measure_catalogue(inputs, settings).wtheta.error / jackknife.error
    print(f"\nPinocchio, analytic over jackknife errors: {ratio.mean():.3f} +- {ratio.std():.3f}")
    assert ratio.mean() > 0.9
