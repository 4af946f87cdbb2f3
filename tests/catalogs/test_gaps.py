import numpy as np
import pytest

from clustercal.catalogs import Catalogue
from clustercal.catalogs.footprint import footprint_of
from clustercal.catalogs.gaps import find_gaps
from clustercal.errors import InputError

AREA = 120 * np.degrees(np.sin(np.radians(60)) + np.sin(np.radians(5)))


def box(count, seed, margin=0):
    """Points at RA -60 to 60 and Dec -5 to 60, in degrees."""
    rng = np.random.default_rng(seed)
    sines = np.sin(np.radians([-5 - margin, 60 + margin]))
    ra = rng.uniform(-60 - margin, 60 + margin, count)
    return np.array([ra, np.degrees(np.arcsin(rng.uniform(*sines, count)))])


def catalogue(points, weight=None):
    return Catalogue(np.radians(points[0] % 360), np.radians(points[1]), weight)


def search(clusters, randoms, weight=None):
    everywhere = np.ones(clusters.shape[1], dtype=bool)
    return find_gaps(
        catalogue(clusters).points, everywhere, catalogue(randoms, weight).points, 0.01
    )


def test_a_bare_catalogue_gives_its_own_outline_with_every_cluster_inside():
    clusters = catalogue(box(3000, 1))
    footprint = footprint_of(clusters)
    assert footprint.allows(clusters.ra, clusters.dec, None).all()
    ra, dec = np.radians(box(100_000, 2, margin=5))
    outer = 130 * np.degrees(np.sin(np.radians(65)) + np.sin(np.radians(10)))
    assert footprint.allows(ra, dec, None).mean() * outer == pytest.approx(AREA, rel=0.015)
    assert footprint.allows(*np.radians(box(20_000, 3, margin=-4)), None).all()
    assert not footprint.measures_area


def test_too_few_clusters_show_no_footprint():
    with pytest.raises(InputError, match="50 clusters are too few"):
        footprint_of(catalogue(box(50, 1)))


def test_the_voids_of_a_strongly_clustered_catalogue_are_kept():
    rng = np.random.default_rng(4)
    points = np.repeat(box(1200, 4, margin=3), 4, axis=1) + rng.normal(0, 0.7, (2, 4800))
    points = points[:, (np.abs(points[0]) < 60) & (points[1] > -5) & (points[1] < 60)]
    assert search(points, box(30_000, 5)) is None


@pytest.mark.parametrize(("voids", "found"), [(1, False), (4, True)])
def test_one_void_in_a_small_catalogue_is_allowed_but_not_several(voids, found):
    points = box(1000, 6)
    for ra in (-45, -15, 15, 45)[:voids]:  # each lacks 20 clusters, or 2% of them
        points = points[:, np.hypot(points[0] - ra, points[1] - 5) > 6.6]
    assert (search(points, box(8000, 7)) is not None) == found


def test_shallow_sky_is_no_gap_if_the_randoms_know_of_it():
    clusters, randoms = box(3000, 1), box(20_000, 2)
    kept = (clusters[0] < 0) | (np.arange(3000) % 12 == 0)
    assert search(clusters[:, kept], randoms, np.where(randoms[0] < 0, 1, 1 / 12)) is None


@pytest.mark.parametrize(
    "missing",
    [
        lambda ra, dec: (np.abs(dec - 11.5) < 3.5) | (np.abs(dec - 34.5) < 3.5),
        lambda ra, dec: np.abs(dec - 20) < 1,
        lambda ra, dec: np.abs(ra - 20) < 2,
        lambda ra, dec: np.abs(dec - 20 - ra / 2) < 2.5,
        lambda ra, dec: np.hypot(ra, dec - 20) < 9,
    ],
    ids=["wide strips", "narrow strip", "meridian", "slanting strip", "hole"],
)
def test_sky_that_a_sparse_catalogue_lacks_is_found(missing):
    clusters, randoms = box(1500, 1), box(12_000, 2)
    gaps = search(clusters[:, ~missing(*clusters)], randoms)
    found, lost = gaps.at(*np.radians(randoms)) > 0, missing(*randoms)
    assert found[lost].mean() > 0.75
    assert found[~lost].mean() < 0.02


def test_a_thin_rim_around_the_catalogue_is_found():
    gaps = search(box(3000, 1), box(25_000, 2, margin=2))
    outer = 124 * np.degrees(np.sin(np.radians(62)) + np.sin(np.radians(7)))
    assert gaps.share == pytest.approx(1 - AREA / outer, abs=0.015)
