"""The lensing covariance against N-body halos and DES, and the stacks on public shapes."""

from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pytest
from astropy.coordinates import angular_separation
from astropy.cosmology import FlatLambdaCDM
from astropy.table import Table

import clustercal.measure  # It must load before a statistic's measurement.
from clustercal import cli
from clustercal.catalogs import Catalogue
from clustercal.catalogs.lensing import LensingFiles
from clustercal.catalogs.sources import ShearFiles
from clustercal.config import parse_config
from clustercal.counting.jackknife import jackknife_covariance
from clustercal.counting.patches import nearest_patch, patch_centres
from clustercal.counting.points import Points, unit_vectors
from clustercal.counting.shears import CROSS, RESPONSE, TANGENTIAL, VARIANCE
from clustercal.counting.workers import Workers
from clustercal.statistics.lensing.covariance import covariance_terms
from clustercal.statistics.lensing.measurement import (
    add_covariance,
    gather_stacks,
    smooth_profiles,
    stack_settings,
)
from clustercal.statistics.lensing.stacking import source_geometry, sum_pairs

pytestmark = pytest.mark.validation

EDGES, RICHNESS = np.geomspace(0.0323, 30, 16), (20, 30, 45, 60, np.inf)
COLUMNS = "z_min z_max richness_min richness_max r_min_physical_mpc r_max_physical_mpc"
COLUMNS += " delta_sigma_physical_msun_pc2 error"


def with_errors_only(folder, clusters, rows, source_z):
    Table(rows=rows, names=COLUMNS.split()).write(folder / "stacks.csv", overwrite=True)
    config = f"""
        [clusters]
        file = {clusters}
        [lensing]
        file = {folder}/stacks.csv
        omega_m = 0.3
        h0 = 0.7
        source_z = {source_z}
    """
    return gather_stacks(stack_settings(parse_config(config)))


def correlation(covariance):
    return covariance / np.sqrt(np.outer(*[np.diag(covariance)] * 2))


def by_radius(ours, theirs, n_radii):
    """Return the ratio of the errors at each radius, as a mean over the stacks."""
    return np.sqrt(np.diag(ours) / np.diag(theirs)).reshape(-1, n_radii).mean(axis=0)


def test_the_covariance_matches_that_of_des_y1(public_data, tmp_path):
    folder, rows, levels = public_data / "des_y1", [], []
    bins = product(enumerate(pairwise((0.2, 0.35, 0.5, 0.65))), enumerate(pairwise(RICHNESS), 3))
    for (i, z), (j, richness) in bins:
        name = f"lensing/full-unblind-v2-mcal-zmix_y1subtr_l{j}_z{i}_profile.dat"
        _, value, error, _, cross_error = np.loadtxt(folder / name).T[:, 4:]
        # Within 2 Mpc, the jackknife of the cross component is nearly all shape noise.
        levels.append(np.mean((cross_error**2 * np.diff(EDGES[4:] ** 2))[:5]))
        rows += [
            (*z, *richness, *x) for x in zip(EDGES[4:-1], EDGES[5:], value, error, strict=True)
        ]
    clusters = folder / "desY1a1.csv.gz"
    config = f"[clusters]\nfile = {clusters}\n[lensing]\nfolder = {folder}/lensing"
    theirs = gather_stacks(stack_settings(parse_config(config))).profiles
    planes = " ".join(str(each.source_z) for each in theirs.stacks[::4])
    data = with_errors_only(tmp_path, clusters, rows, planes)
    theirs, given = theirs.select(theirs.r_min > 0.19).covariance, data.profiles
    shapes = np.outer(levels, 1 / np.diff(EDGES[4:] ** 2)).ravel()
    _, halos, universe = smooth_profiles(data)
    noise = replace(given.noise, shape_variance=shapes)
    ratio = by_radius(sum(covariance_terms(given, noise, halos, universe)), theirs, 11)
    print(f"Errors over DES's: {ratio.round(2)}")
    assert ratio == pytest.approx(1, abs=0.15)

    # The release's jackknife errors are whole, so they stay. Shape noise alone would not.
    np.testing.assert_allclose(add_covariance(data).profiles.error, given.error)
    bare = replace(data, profiles=replace(given, covariance=np.diag(shapes), noise=noise))
    completed = add_covariance(bare).profiles.covariance
    assert by_radius(completed, theirs, 11) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("cones", ["a_deep_1 a_near_1", "b_deep_1 b_near_2 c_deep_2 c_near_1"])
def test_the_covariance_matches_the_scatter_of_light_cones(public_data, tmp_path, cones):
    """The terms were chosen with box a in view. Boxes b and c have other cosmologies."""
    found = [
        cone_comparison(public_data / f"lightcones/{x}.fits.gz", tmp_path) for x in cones.split()
    ]
    ratio = np.mean([by_radius(*each, 8) for each in found], axis=0)
    print(f"Errors over the cones': {ratio.round(2)}")
    assert ratio == pytest.approx(1, abs=0.15)
    for offset in (1, 8):  # the next radius, and the next bin of richness
        ours, theirs = (
            np.mean([np.diag(correlation(each[k]), offset).mean() for each in found])
            for k in (0, 1)
        )
        assert ours == pytest.approx(theirs, abs=0.07)


def cone_comparison(path, tmp_path):
    """Return our covariance of noiseless stacks, and a jackknife of the cone's own profiles."""
    table, assumed = Table.read(path), FlatLambdaCDM(70, 0.3)
    slices = (0.1, 0.24, 0.33) if table.meta["AREA"] > 40000 else (0.2, 0.35, 0.5, 0.65)
    points = Points(
        *(np.radians(table[x].value.astype(float)) for x in ("RA", "DEC")), np.ones(len(table))
    )
    patch, z = nearest_patch(points, patch_centres(points, 100, 1)), table["Z_LAMBDA"].value
    lens, source = (assumed.comoving_distance(x).value for x in (z, table.meta["SOURCE_Z"]))
    # Sources in an annulus, over Sigma_crit^2.
    weight, profiles = (1 - lens / source) ** 2, table["DELTA_SIGMA"].value[:, 2:].astype(float)
    rows, without = [], []
    for ends, richness in product(pairwise(slices), pairwise(RICHNESS)):
        own = weight * (np.digitize(z, ends) == 1) * (np.digitize(table["LAMBDA"], richness) == 1)
        others = own * (patch != np.arange(100)[:, np.newaxis])
        without.append(others @ profiles / others.sum(axis=1, keepdims=True))
        mean = own @ profiles / own.sum()
        rows += [
            (*ends, *richness, *x, 1e-4) for x in zip(EDGES[7:-1], EDGES[8:], mean, strict=True)
        ]
    data = with_errors_only(tmp_path, path, rows, table.meta["SOURCE_Z"])
    _, halos, universe = smooth_profiles(data)
    depth = 300 / table.meta["H0"]
    terms = covariance_terms(data.profiles, data.profiles.noise, halos, universe, depth)
    return sum(terms), jackknife_covariance(np.hstack(without))


def field_sums(path, ra, dec, edges, z_lens, z_source, **keys):
    """Return the sums about some places in degrees, indexed [sum, annulus]."""
    lenses = Catalogue(np.radians(ra), np.radians(dec), z=np.full(len(ra), z_lens))
    shear, centre = ShearFiles((path,), **keys), unit_vectors(lenses.points).T[:1].copy()
    geometry = source_geometry(shear, LensingFiles(source_z=(z_source,)))
    sums = sum_pairs([lenses], shear, geometry, edges, centre, Workers(1)).pairs[0, 0].T
    return sums, geometry.of_bins(np.array([z_lens]))[0, 0]


def test_abell_2744_is_detected(public_data):
    path, edges = public_data / "shear/abell2744_hst.fits.gz", np.geomspace(0.1, 0.8, 5)
    cuts = "e1 > -1, e1 < 1, e2 > -1, e2 < 1, MAG_AUTO > 24"
    sums, _ = field_sums(path, [3.5863], [-30.4002], edges, 0.308, 1.2, cuts=cuts)
    tangential, cross = (x / sums[VARIANCE] ** 0.5 for x in (TANGENTIAL @ sums, CROSS @ sums))
    print(f"Abell 2744: {tangential.sum() / 2:.1f} sigma; cross chi2 {cross @ cross:.1f} for 4")
    assert tangential.min() > 5
    assert cross @ cross < 13.3  # 1% of chance


def test_shears_give_the_convergence_about_the_peaks_of_a_simulated_field(public_data):
    """The mean tangential shear at a radius is the mean convergence inside it, less that on it."""
    table = Table.read(path := public_data / "shear/simulated_field.fits.gz")
    # It holds for one distribution of sources, and those near the peaks' redshifts crowd on them.
    table = table[table["z_cgal"] > 1]
    ra, dec, kappa = (table[name].value.astype(float) for name in ("ra", "dec", "kappa"))
    distance = FlatLambdaCDM(70, 0.3).angular_diameter_distance(0.3).value
    free, peaks, radii = (abs(ra - 3.5) < 0.3) & (abs(dec - 30.5) < 0.3), [], []
    for _ in range(10):
        peaks.append(peak := np.argmax(kappa * free))
        radii.append(
            distance
            * angular_separation(*np.radians([ra, dec]), *np.radians([ra[peak], dec[peak]]))
        )
        free &= radii[-1] > 1.3
    edges, rings = np.geomspace(0.3, 2.4, 5), np.linspace(0, 2.4, 25)
    r, values = np.concatenate(radii), np.tile(kappa, len(peaks))
    on_ring = np.histogram(r, rings, weights=values)[0] / np.histogram(r, rings)[0]
    inside = np.cumsum(on_ring * np.diff(rings**2)) / rings[1:] ** 2
    excess = np.interp(r, rings[1:], inside) - values
    expected = np.histogram(r, edges, weights=excess)[0] / np.histogram(r, edges)[0]
    keys = {"angle_unit": "degree", "flip_e1": True, "cuts": "z_cgal > 1"}
    sums, inverse_critical = field_sums(path, ra[peaks], dec[peaks], edges, 0.3, 1.0, **keys)
    shear = TANGENTIAL @ sums / sums[RESPONSE] * inverse_critical
    # Both sides sample the field only at the sources.
    error = np.hypot(
        sums[VARIANCE] ** 0.5 / sums[RESPONSE] * inverse_critical,
        kappa.std() / np.histogram(r, edges)[0] ** 0.5,
    )
    print(
        f"Shear over that expected: {(shear / expected).round(2)} +- {(error / expected).round(2)}"
    )
    assert np.all(np.abs(shear - expected) < 3 * error)
    assert np.all(expected > 5 * error)


@pytest.mark.usefixtures("workspace")
def test_a_mocks_sources_give_back_its_masses_and_a_jackknife_like_the_covariance():
    def measured(shape_noise):
        keys = ["shear.density=0.05", f"shear.shape_noise={shape_noise}"]
        assert cli.main(["mock", "measurement/mock_selection_catalog.ini", "-p", *keys]) == 0
        keys = ["shear.file=catalogs/mock_selection/sources.fits", "jackknife.patches=200"]
        keys += ["shear.m_error=0", "shear.z_error=0"]
        return clustercal.measure_wtheta("measurement/mock_selection.ini", keys)

    # The mock has no matter between its clusters, so only shape noise can be compared.
    rows = measured(0.3).profiles
    ratio = by_radius(rows.covariance, rows.jackknife, 11)
    print(f"Errors over the jackknife's: {ratio.round(2)}")
    assert ratio == pytest.approx(1, abs=0.15)

    data = measured(0.02)
    fit = clustercal.best_fit(clustercal.load_pipeline("pipelines/lensing.ini", data=data))
    index, truth = fit.names.index("mass_richness--ln_a"), data.truth["mass_richness--ln_a"]
    ln_a, error = fit.point[index], fit.covariance[index, index] ** 0.5
    print(f"ln A = {ln_a:.3f} +- {error:.3f}, truth {truth:.3f}; chi2 {fit.chi2:.1f}")
    assert abs(ln_a - truth) < 2 * error < 0.4
