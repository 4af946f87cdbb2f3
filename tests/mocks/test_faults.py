"""The faults that a mock can be given, each measured from the catalogue alone."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import fft
from scipy.ndimage import map_coordinates
from scipy.spatial import KDTree

from clustercal import mocks
from clustercal.counting.points import unit_vectors
from clustercal.errors import InputError
from clustercal.mocks.field import draw_peaks
from clustercal.mocks.lightcone import field_generator


@pytest.fixture(scope="module")
def spoilt(plan, dense_settings):
    """Draw the catalogue of `clusters` again, with faults."""
    return lambda *keys: mocks.draw_clusters(replace(plan, settings=dense_settings(*keys)), 1)


def test_photo_zs_can_be_outliers_and_have_wrong_errors(clusters, spoilt):
    found = spoilt("photoz.outliers=0.15", "photoz.stated_factor=2")
    moved = found.z != clusters.z
    assert np.array_equal(moved, found.columns["outlier"])
    assert moved.mean() == pytest.approx(0.15, abs=0.015)
    assert abs(np.corrcoef(found.z[moved], found.z_spec[moved])[0, 1]) < 0.1
    assert found.z[moved].mean() == pytest.approx(clusters.z.mean(), abs=0.004)
    pulls = ((found.z - found.z_spec) / found.z_err)[~moved]
    assert pulls.std() == pytest.approx(0.5, abs=0.02)


def test_spectra_can_favour_some_clusters_and_be_filled_with_photo_zs(spoilt):
    keys = ("fraction=0.3", "richness_slope=1", "z_slope=-10", "z_max=0.28", "best_z=T")
    found = spoilt(*(f"spectra.{key}" for key in keys))
    has, z = found.z_spec != found.z, found.columns["z_spec"]
    assert np.isfinite(found.z_spec).all()
    assert not has[z > 0.28].any()
    chance = np.minimum(0.3 * found.richness / 30 * ((1 + z) / 1.25) ** -10, 1)
    for part in (z < 0.22, z > 0.25, found.richness > 30):
        part &= z < 0.28
        assert has[part].sum() == pytest.approx(chance[part].sum(), abs=3 * has[part].sum() ** 0.5)


def test_spectra_can_be_of_the_wrong_galaxy(clusters, spoilt):
    found = spoilt("spectra.wrong=0.1")
    miss = (found.z_spec - clusters.z_spec) / (1 + clusters.z_spec)
    assert np.mean(miss != 0) == pytest.approx(0.1, abs=0.012)
    assert miss[miss != 0].std() == pytest.approx(0.03, rel=0.1)


def test_wrong_centres_move_the_position_and_the_spectrum(plan, clusters, spoilt):
    found = spoilt("centres.wrong=0.3", "centres.offset=0.4", "centres.velocity=500")
    wrong = found.columns["wrong_centre"] > 0
    assert wrong.mean() == pytest.approx(0.3, abs=0.02)
    assert np.array_equal(found.z, clusters.z)
    assert plan.sky.footprint.region.contains(found.ra, found.dec).all()
    velocity = 299792 * (found.z_spec - clusters.z_spec) / (1 + clusters.z_spec)
    chord = np.linalg.norm(unit_vectors(found.points) - unit_vectors(clusters.points), axis=0)
    offset = chord * plan.universe.distance(clusters.z_spec) * plan.universe.h0
    assert not np.any([velocity[~wrong], offset[~wrong]])
    assert velocity[wrong].std() == pytest.approx(500, rel=0.05)
    assert np.mean(offset[wrong] ** 2) == pytest.approx(2 * 0.4**2, rel=0.08)


def test_false_clusters_have_no_excess_of_neighbours(plan, clusters, spoilt):
    found = spoilt("selection_bias.unclustered=0.3")
    false, distance = found.columns["unclustered"] > 0, plan.universe.distance(found.z_spec)
    assert len(found) == len(clusters)
    assert false.mean() == pytest.approx(0.3, abs=0.02)
    unit = unit_vectors(found.points).T
    tree = KDTree((unit * distance[:, np.newaxis])[~false])

    def neighbours(directions, rows):
        points = directions[rows] * distance[rows, np.newaxis]
        return tree.query_ball_point(points, 25.0, return_length=True).mean()

    ra, dec = plan.sky.footprint.draw(len(found), np.random.default_rng(0))
    by_chance = neighbours(unit_vectors(replace(found.points, ra=ra, dec=dec)).T, false)
    assert neighbours(unit, false) == pytest.approx(by_chance, rel=0.1)
    assert neighbours(unit, ~false) - 1 > 1.5 * by_chance


def test_the_truth_names_the_selection_only_where_there_is_any(dense_settings):
    truth = dense_settings("selection_bias.tidal=-0.5").truth([])
    assert {k: v for k, v in truth.items() if "selection" in k} == {"selection_bias--tidal": -0.5}


def test_a_tidal_term_beyond_reach_is_refused(spoilt):
    with pytest.raises(InputError, match="tidal is more than this mock can give"):
        spoilt("selection_bias.tidal=-3")


def response_to_matter(plan, seed, bands):
    """Return b and t of delta_c = [b + t (mu^2 - 1/3)] delta_m, in each band of k in 1 / Mpc.

    They come from the monopole and quadrupole of the cross power between clusters and matter, with
    each cluster's own line of sight. The same sums over randoms, weighted by the matter, norm them.
    """
    field, box, clusters = plan.field, plan.field.box, mocks.draw_clusters(plan, seed)
    matter = np.zeros(box.shape, "f4")
    matter[tuple(draw_peaks(field, field_generator(seed)))] = 1 / (field.filling * field.bias)
    modes = fft.rfftn(matter)
    frequencies = [*map(fft.fftfreq, box.shape[:2]), fft.rfftfreq(box.shape[2])]
    k = np.ix_(*((2 * np.pi / box.cell * each).astype("f4") for each in frequencies))
    squared = np.maximum(sum(each**2 for each in k), 1e-12)

    rng, n, z = np.random.default_rng(seed), len(clusters), clusters.columns["z_true"]
    ra, dec = plan.sky.footprint.draw(4 * n, rng)
    randoms = replace(clusters.points, ra=ra, dec=dec, weight=np.ones(4 * n))
    unit = box.axes @ np.hstack([unit_vectors(clusters.points), unit_vectors(randoms)])
    # Randoms follow a smooth n(z), or they would take radial modes out.
    smooth = np.clip(rng.choice(z, 4 * n) + rng.normal(0, 0.005, 4 * n), plan.z[0], plan.z[-1])
    z = np.r_[z, smooth]
    places = (unit * plan.universe.distance(z) - box.corner[:, np.newaxis]) / box.cell - 0.5
    growth, found = np.interp(z, plan.z, plan.growth), []
    for low, high in bands:
        band = modes * ((squared > low**2) & (squared < high**2))

        def at_points(factor, band=band):
            grid = fft.irfftn(band * factor, box.shape)
            return growth * map_coordinates(grid, places, order=0, mode="grid-wrap")

        density = at_points(1)
        along = sum(
            (1 + (i != j)) * unit[i] * unit[j] * at_points(k[i] * k[j] / squared)
            for i in range(3)
            for j in range(i + 1)
        )
        terms = np.array([density, along - density / 3])
        excess = terms[:, :n].mean(axis=1) - terms[:, n:].mean(axis=1)
        found.append(np.linalg.solve(np.cov(terms[:, n:]), excess))
    return np.array(found)


@pytest.mark.validation
def test_the_tidal_term_is_the_quadrupole_of_the_cross_power_with_matter(dense_settings):
    sky = ("region.ra=330 30", "region.dec=-30 30", "richness.range=20 300")
    keys = (*sky, "richness.density=2e-4", "photoz.sigma_z=0")
    bands, found = [(0.015, 0.06), (0.06, 0.12), (0.12, 0.2)], []
    for tidal in (0, -0.65):
        plan = mocks.plan_mock(dense_settings(*keys, f"selection_bias.tidal={tidal}"))
        found.append([response_to_matter(plan, seed, bands) for seed in (11, 12, 13, 14)])
    # With the same fields on both sides, most of the sample variance cancels.
    change = np.diff(found, axis=0)[0]
    (bias, tidal), error = change.mean(axis=0).T, change.std(axis=0, ddof=1)[:, 1] / 2
    print(f"In bands of k, b moves by {bias}, and the tidal term by {tidal} +- {error}")
    assert np.all(abs(bias) < 0.06)
    assert tidal[:2] == pytest.approx(-0.65, abs=0.1)
    assert tidal[2] == pytest.approx(-0.65, abs=0.2)
