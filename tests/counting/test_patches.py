import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import KDTree
from threadpoolctl import threadpool_limits

from clustercal.counting.patches import nearest_patch, patch_centres
from clustercal.counting.points import Points, select_rows, unit_vectors
from clustercal.errors import InputError


@pytest.fixture(scope="module")
def randoms(brute):
    return brute.cap(np.random.default_rng(0), 60_000, radius=0.7, ra=0, dec=1.2)


def test_patches_are_of_about_equal_area(randoms):
    centres = patch_centres(randoms, 100, seed=1)
    assert_allclose(np.linalg.norm(centres, axis=1), 1)
    sizes = np.bincount(nearest_patch(randoms, centres), minlength=100)
    assert sizes.std() < 0.15 * sizes.mean()


def test_centres_depend_on_the_seed_but_not_on_row_order_or_threads(randoms):
    with threadpool_limits(1):
        centres = patch_centres(randoms, 40, seed=1)
    shuffled = select_rows(randoms, np.random.default_rng(1).permutation(60_000))
    with threadpool_limits(3, user_api="openmp"):
        assert_array_equal(patch_centres(shuffled, 40, seed=1), centres)
    assert not np.allclose(patch_centres(randoms, 40, seed=2), centres)


def test_centres_do_not_depend_on_the_range_of_ra(randoms):
    signed = np.where(randoms.ra > np.pi, randoms.ra - 2 * np.pi, randoms.ra)
    found = patch_centres(Points(signed, randoms.dec, randoms.weight), 40, seed=1)
    assert_allclose(found, patch_centres(randoms, 40, seed=1), atol=1e-12)


def test_randoms_without_weight_get_no_patches(randoms):
    west = randoms.ra > np.pi
    centres = patch_centres(Points(randoms.ra, randoms.dec, 1.0 * west), 10, seed=1)
    assert np.all(centres[:, 1] < 0)


@pytest.mark.parametrize("n_patches", [2, 63, 100])
def test_barely_enough_randoms_give_distinct_centres(randoms, n_patches):
    centres = patch_centres(select_rows(randoms, slice(100)), n_patches, seed=1)
    assert np.isfinite(centres).all()
    assert len(np.unique(centres, axis=0)) == n_patches


@pytest.mark.parametrize("rows", [np.arange(0), np.arange(9), np.arange(1000) % 9])
def test_fewer_distinct_randoms_than_patches_are_refused(randoms, rows):
    with pytest.raises(InputError, match="cannot define 10 patches"):
        patch_centres(select_rows(randoms, rows), 10, seed=1)


@pytest.mark.parametrize(
    ("n_centres", "radius"), [(1, 1), (2, 1), (17, 1e-3), (800, 0.3), (3000, np.pi)]
)
def test_the_nearest_patch_equals_scipys(brute, n_centres, radius):
    rng = np.random.default_rng(2)
    centres = brute.to_vectors(brute.cap(rng, n_centres, radius))
    points = brute.cap(rng, 70_000, min(1.5 * radius, np.pi))
    expected = KDTree(centres).query(brute.to_vectors(points))[1]
    assert_array_equal(nearest_patch(points, centres), expected)


def test_unit_vectors_are_right_to_rounding_at_the_poles_and_every_quarter_turn(brute):
    ra, dec = np.meshgrid(np.linspace(-2, 2, 81) * np.pi, np.linspace(-0.5, 0.5, 41) * np.pi)
    points = Points(ra.ravel(), dec.ravel(), np.ones(ra.size))
    assert_allclose(unit_vectors(points).T, brute.to_vectors(points), rtol=0, atol=1e-15)
