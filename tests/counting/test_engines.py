import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial import KDTree

from clustercal.counting.engines import ENGINES
from clustercal.counting.points import Points, select_rows
from clustercal.counting.workers import Workers

TOLERANCE = {"fast": 1e-12, "treecorr": 2e-7}  # TreeCorr keeps weights as float32
engines = pytest.mark.parametrize("engine", ENGINES)


def count(engine, a, b, edges, centres):
    (prepare, count_bins), workers = ENGINES[engine], Workers(1)
    first = prepare(a, centres, workers)
    second = first if a is b else prepare(b, centres, workers)
    return count_bins(first, second, edges, workers, lambda fraction: None)


def assert_equals_brute_force(brute, engine, a, b, edges, centres):
    found = count(engine, a, b, edges, centres)
    inside, crossing = brute.patch_counts(a, b, edges, centres)
    # With no absolute tolerance, an empty bin must hold exactly zero.
    assert_allclose(found.inside, inside, rtol=TOLERANCE[engine])
    assert_allclose(found.crossing, crossing, rtol=TOLERANCE[engine])
    return found.total()


@engines
@pytest.mark.parametrize(
    ("field", "edges"),
    [
        pytest.param((0.1, 2, 0.5), np.geomspace(0.002, 0.1, 25), id="24 bins"),
        pytest.param((0.1, 0, 0), np.geomspace(0.01, 0.05, 5), id="across RA 0"),
        pytest.param((0.1, 0, np.pi / 2), np.geomspace(0.01, 0.05, 5), id="north pole"),
        pytest.param((0.1, 1, -1.55), np.geomspace(0.01, 0.05, 5), id="south pole"),
        pytest.param((np.pi, 0, 0), np.geomspace(0.1, np.pi, 7), id="whole sky to 180 degrees"),
        pytest.param((0.3, 4, 0), np.array([1e-3, 0.3, 0.31, 1]), id="wide uneven bins"),
        pytest.param((2e-6, 5, 1), np.geomspace(1e-7, 3e-6, 6), id="below an arcsecond"),
    ],
)
def test_counts_equal_brute_force(brute, engine, field, edges):
    rng = np.random.default_rng(1)
    dense, sparse = brute.cap(rng, 900, *field), brute.cap(rng, 150, *field)
    centres = brute.to_vectors(brute.cap(rng, 3, *field))
    for a, b in (dense, dense), (dense, sparse), (sparse, dense):
        assert assert_equals_brute_force(brute, engine, a, b, edges, centres).all()


@given(
    seed=st.integers(0, 2**32),
    sizes=st.tuples(*[st.sampled_from([1, 2, 15, 16, 17, 100, 256, 257, 600])] * 2),
    radius=st.sampled_from([1e-4, 0.01, 1, np.pi]),
    n_bins=st.integers(1, 40),
    n_patches=st.sampled_from([1, 2, 17]),
)
def test_any_small_sky_equals_brute_force(brute, seed, sizes, radius, n_bins, n_patches):
    rng = np.random.default_rng(seed)
    field = radius, rng.uniform(0, 7), rng.uniform(-1.6, 1.6)
    a, b, centres = (brute.cap(rng, n, *field) for n in (*sizes, n_patches))
    edges = np.sort(rng.uniform(0, radius, n_bins + 1))
    for other in a, b:
        assert_equals_brute_force(brute, "fast", a, other, edges, brute.to_vectors(centres))


def test_a_dense_field_counted_by_whole_cells_equals_scipy(brute):
    rng = np.random.default_rng(2)
    points = brute.cap(rng, 20_000, weighted=False)
    edges = np.array([0.001, 0.004, 0.12, 0.19])
    tree = KDTree(brute.to_vectors(points))
    expected = np.diff(tree.count_neighbors(tree, 2 * np.sin(edges / 2)))
    centres = brute.to_vectors(brute.cap(rng, 5))
    assert_array_equal(count("fast", points, points, edges, centres).total(), expected)


@engines
def test_coincident_points_and_zero_weights_are_counted_rightly(brute, engine):
    rng = np.random.default_rng(3)
    sites = brute.cap(rng, 30)
    rows = np.concatenate([np.zeros(600, int), rng.integers(0, 30, 200)])
    points = Points(sites.ra[rows], sites.dec[rows], rng.integers(0, 3, 800).astype(float))
    centres = brute.to_vectors(sites)[:3]
    assert_equals_brute_force(brute, engine, points, points, np.geomspace(1e-7, 0.2, 9), centres)


@pytest.mark.parametrize("edge", [1e-6, 1e-3, 0.03, 1.0])
def test_pairs_a_nanoarcsecond_from_an_edge_fall_on_the_right_side(edge):
    offsets = np.tile([-5e-15, 5e-15], 20)
    origin = Points(np.array([1.3]), np.array([0.2]), np.ones(1))
    ring = Points(np.full(40, 1.3), 0.2 + edge + offsets, np.tile([1.0, 100.0], 20))
    found = count("fast", origin, ring, edge * np.array([0.5, 1, 2]), np.eye(3))
    assert_array_equal(found.total(), [20, 2000])


@engines
def test_float32_gives_the_counts_of_the_same_values_in_float64(brute, engine):
    rng = np.random.default_rng(4)
    points = brute.cap(rng, 1000, radius=1e-4, ra=6)
    single = Points(*(x.astype(">f4") for x in (points.ra, points.dec, points.weight)))
    double = Points(*(x.astype(float) for x in (single.ra, single.dec, single.weight)))
    edges, centres = np.geomspace(1e-6, 1e-4, 6), brute.to_vectors(select_rows(points, slice(4)))
    found, expected = (count(engine, p, p, edges, centres) for p in (single, double))
    assert_array_equal(found.inside, expected.inside)
    assert_array_equal(found.crossing, expected.crossing)
