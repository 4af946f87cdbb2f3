from dataclasses import replace

import healpy as hp
import numpy as np
import pytest
from scipy.spatial.distance import pdist

from clustercal.catalogs.healpix import pixel_of
from clustercal.config import parse_config
from clustercal.counting.points import unit_vectors
from clustercal.measure import Inputs, read_settings
from clustercal.measure.pairing import pair_up
from clustercal.statistics.cells.measurement import count_cells

BINS = "[bins]\nrichness=20 30 inf\nredshift=0.2 0.3 0.4\ntheta_min=20\ntheta_max=80\nn_theta=1"


def cells_of(clusters, randoms, nside=16):
    return count_cells(pair_up(Inputs(clusters, randoms), read_settings(parse_config(BINS))), nside)


def in_cells(points, cells, weights=None):
    pixel = hp.ang2pix(cells.nside, np.pi / 2 - points.dec, points.ra, nest=True)
    return np.bincount(pixel, weights, 12 * cells.nside**2)[cells.pixel]


def samples_of(points):
    return [points.select((points.z >= 0.3) * 2 + (points.richness >= 30) == k) for k in range(4)]


def test_cells_hold_each_samples_clusters_and_its_share_of_randoms(toy):
    randoms = toy.draw(60_000, 3)
    randoms = replace(randoms, weight=1 + randoms.ra * randoms.z)
    cells = cells_of(toy.clusters, randoms)
    for k, (ours, theirs) in enumerate(zip(*map(samples_of, (toy.clusters, randoms)), strict=True)):
        np.testing.assert_array_equal(cells.counts[:, k], in_cells(ours, cells))
        share = in_cells(theirs, cells, theirs.weight) / theirs.weight.sum()
        np.testing.assert_allclose(cells.share[:, k], share)
    assert cells.share.sum(axis=0) == pytest.approx(0.98, abs=0.02)


def test_partly_covered_cells_have_their_own_separations_and_noise(toy):
    randoms = toy.draw(100_000, 3, labelled=False)
    cells, xyz = cells_of(toy.clusters, randoms), unit_vectors(randoms.points).T
    pixel, held = pixel_of(16, randoms.ra, randoms.dec), in_cells(randoms, cells)
    centres = (cells.theta_edges[1:] + cells.theta_edges[:-1]) / 2
    means = []
    for kind in np.unique(cells.kind[:, 0]):
        own = cells.kind[:, 0] == kind
        each = [pdist(xyz[pixel == p][:400]).mean() for p in cells.pixel[own]]
        means.append(np.average(each, weights=held[own] ** 2))
        assert cells.separations[0, kind] @ centres == pytest.approx(means[-1], rel=0.03)
        assert cells.noise[0, kind] == pytest.approx(np.sum(toy.clusters.z < 0.3) / 100_000)
    assert means[0] < 0.8 * means[-1]
    assert held.min() > 0.24 * 100_000 * 13.43 / 597


def test_weighted_clusters_scatter_as_counts_do(toy):
    clusters = toy.draw(20_000, 4)
    weighted = replace(clusters, weight=np.random.default_rng(0).uniform(1, 9, 20_000))
    cells = cells_of(weighted, toy.draw(200_000, 3, labelled=False), 64)
    whole = cells.counts[cells.kind[:, 0] == 4]
    assert np.mean(whole.var(axis=0) / whole.mean(axis=0)) == pytest.approx(1.02, abs=0.08)


def test_redundancy_is_one_unless_neighbouring_cells_are_correlated(toy):
    clusters, randoms = toy.draw(20_000, 4), toy.draw(200_000, 3, labelled=False)
    assert cells_of(clusters, randoms, 64).redundancy == pytest.approx(1, abs=0.05)
    # Both slices share one wave, 20 degrees long.
    wave = np.random.default_rng(0).random(20_000) < 0.7 + 0.3 * np.sin(18 * clusters.dec)
    cells = cells_of(clusters.select(wave), randoms, 64)
    totals = cells.counts.reshape(-1, 2, 2).sum(axis=2)[cells.kind[:, 0] == 4]
    between_slices = np.corrcoef(totals.T)[0, 1]
    # Each of about 75 cells within reach has somewhat less than that correlation.
    assert 25 < (cells.redundancy[0] - 1) / between_slices**2 < 75


def test_row_order_changes_no_cell(toy, baseline):
    rng = np.random.default_rng(0)
    shuffled = cells_of(*(c.select(rng.permutation(len(c))) for c in (toy.clusters, toy.randoms)))
    for name, values in vars(baseline.cells).items():
        if values is None:  # Only a simulation has it.
            assert getattr(shuffled, name) is None
        else:
            np.testing.assert_allclose(getattr(shuffled, name), values, atol=1e-12)


def test_cells_can_be_left_out(toy):
    assert toy.measure("cells.nside=0").cells is None
