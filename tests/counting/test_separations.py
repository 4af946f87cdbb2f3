import os
import platform
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from clustercal.counting.cylinders import Located, build_deep_tree, count_cylinders
from clustercal.counting.estimator import build_layer, estimate_xi
from clustercal.counting.jackknife import dropped_fraction
from clustercal.counting.points import Points, group_rows
from clustercal.counting.workers import Workers

ONE = Workers(1)
R_EDGES, PI_EDGES = np.array([6.0, 10, 16, 25, 40]), np.array([0.0, 30, 45, 60, 100, 260])


def cone(brute, rng, n, *field, depth=(300, 700), weighted=True):
    return Located(brute.cap(rng, n, *field, weighted=weighted), rng.uniform(*depth, n))


def every_pair(brute, a, b, r_edges=R_EDGES, pi_edges=PI_EDGES):
    """Each ordered pair's weight and bin, the last bin being for those that lie in none."""
    angle, weight = brute.every_pair(a.points, b.points)
    near, far = a.distance.astype(float)[:, None], b.distance.astype(float)
    r = np.searchsorted(r_edges, 2 * np.sin(angle / 2) * np.sqrt(near * far), "right") - 1
    pi = np.searchsorted(pi_edges, np.abs(near - far), "right") - 1
    n_r, n_pi = len(r_edges) - 1, len(pi_edges) - 1
    binned = (r >= 0) & (r < n_r) & (pi >= 0) & (pi < n_pi)
    return weight, np.where(binned, r * n_pi + pi, n_r * n_pi)


def count(ours, theirs, centres, r_edges=R_EDGES, pi_edges=PI_EDGES):
    a = build_deep_tree(ours, centres, ONE)
    b = a if theirs is ours else build_deep_tree(theirs, centres, ONE)
    return count_cylinders(a, b, r_edges, pi_edges, ONE)


def assert_equals_brute_force(brute, ours, theirs, centres, *edges):
    found = count(ours, theirs, centres, *edges)
    size = found.inside[0, 0, 0].size
    for i, j in np.ndindex(len(ours), len(theirs)):
        weight, place = every_pair(brute, ours[i], theirs[j], *edges)
        in_a, in_b = (brute.patch_of(s.points, centres) for s in (ours[i], theirs[j]))
        for p in range(len(centres)):
            members = (in_a == p)[:, None].astype(int) + (in_b == p)
            for sums, chosen in (found.inside, members == 2), (found.crossing, members == 1):
                expected = np.bincount(place[chosen], weight[chosen], size + 1)[:-1]
                assert_allclose(sums[p, i, j].ravel(), expected, rtol=1e-12)
    return found.total()


@pytest.mark.parametrize(
    "field",
    [
        pytest.param((0.1, 0, 0), id="across RA 0"),
        pytest.param((0.1, 0, np.pi / 2), id="north pole"),
        pytest.param((0.1, 1, -1.55), id="south pole"),
    ],
)
def test_counts_equal_brute_force(brute, field):
    rng = np.random.default_rng(1)
    dense, sparse = ([cone(brute, rng, n, *field) for n in sizes] for sizes in ([500, 200], [90]))
    # The last two patches are empty.
    centres = brute.to_vectors(brute.cap(rng, 3, *field))
    centres = np.vstack([centres, -centres[:2]])
    for a, b in (dense, dense), (dense, sparse), (sparse, dense):
        assert assert_equals_brute_force(brute, a, b, centres).all()


@given(
    seed=st.integers(0, 2**32),
    sizes=st.tuples(*[st.sampled_from([0, 1, 2, 15, 16, 17, 100, 257, 500])] * 3),
    radius=st.sampled_from([1e-3, 0.1, np.pi]),
    depth=st.sampled_from([(1, 100), (90, 100), (50, 3000)]),
    n_bins=st.tuples(st.integers(1, 12), st.integers(1, 30)),
    n_patches=st.sampled_from([1, 2, 5]),
)
def test_any_small_survey_equals_brute_force(brute, seed, sizes, radius, depth, n_bins, n_patches):
    rng = np.random.default_rng(seed)
    field = radius, rng.uniform(0, 7), rng.uniform(-1.6, 1.6)
    *ours, other = (cone(brute, rng, n, *field, depth=depth) for n in sizes)
    centres = brute.to_vectors(brute.cap(rng, n_patches, *field))
    reach = rng.choice([0.1, 1], 2) * [radius * depth[1], np.ptp(depth)]
    edges = [np.sort(rng.uniform(0, top, n + 1)) for top, n in zip(reach, n_bins, strict=True)]
    for theirs in ours, [other]:
        assert_equals_brute_force(brute, ours, theirs, centres, *edges)


@pytest.mark.parametrize("r_edges", [R_EDGES, R_EDGES[:2], R_EDGES[2:]])
def test_dense_points_whose_leaves_span_few_bins_equal_brute_force(brute, r_edges):
    rng = np.random.default_rng(5)
    one, *two = (cone(brute, rng, n, 0.03, depth=(500, 560)) for n in (900, 600, 500))
    centres, galaxies = brute.to_vectors(brute.cap(rng, 2, 0.03)), [one]
    for ours in galaxies, two:
        assert_equals_brute_force(brute, ours, galaxies, centres, r_edges, PI_EDGES[:3])


def test_points_on_an_edge_in_pi_fall_in_the_bin_above_it(brute):
    rng = np.random.default_rng(2)
    points = [Located(brute.cap(rng, 700, 0.05), 400.0 + 5 * rng.integers(0, 60, 700))]
    for pi_edges in PI_EDGES, PI_EDGES[1:3], np.arange(0.0, 200, 5), np.arange(10.0, 290, 35):
        assert_equals_brute_force(brute, points, points, np.eye(3), R_EDGES, pi_edges)


@pytest.mark.parametrize("edge", range(len(R_EDGES)))
def test_pairs_a_hair_from_an_edge_in_r_fall_on_the_right_side(edge):
    angle = 2 * np.arcsin(R_EDGES[edge] / 2 / np.sqrt(400 * 420)) + np.tile([-5e-15, 5e-15], 20)
    origin = Located(Points(np.array([1.3]), np.array([0.2]), np.ones(1)), np.array([400.0]))
    ring = Located(Points(np.full(40, 1.3), 0.2 + angle, np.tile([1.0, 100], 20)), np.full(40, 420))
    expected = np.zeros(len(R_EDGES) + 1)
    expected[edge : edge + 2] = 20, 2000
    assert_array_equal(count([origin], [ring], np.eye(3)).total()[0, 0, :, 0], expected[1:-1])


def test_float32_is_counted_in_float64(brute):
    drawn = cone(brute, np.random.default_rng(3), 500, 1e-4, 6)
    columns = drawn.points.ra, drawn.points.dec, drawn.points.weight, drawn.distance
    *sky, distance = (column.astype(">f4") for column in columns)
    single = [Located(Points(*sky), distance)]
    assert_equals_brute_force(brute, single, single, np.eye(3), R_EDGES / 1000, PI_EDGES)


@pytest.mark.parametrize("n_groups", [1, 3])
def test_the_estimate_and_its_jackknife_equal_brute_force(brute, n_groups):
    rng = np.random.default_rng(4)
    data, randoms = ([cone(brute, rng, k * n, 0.05) for n in (60, 40, 50)] for k in (1, 9))
    centres = brute.to_vectors(brute.cap(rng, 4, 0.05))
    near, far = (
        build_layer(data[s], randoms[s], n_groups, centres, ONE) for s in (slice(2), slice(2, 3))
    )
    group = {}
    for own in randoms:
        group[own] = np.empty(len(own.distance))
        for g, rows in enumerate(group_rows(own.points, n_groups)):
            group[own][rows] = g

    def share(a, b):
        """For the whole sky, then without each patch."""
        weight, place = every_pair(brute, a, b)
        if a in group and b in group:
            weight = weight * (group[a][:, None] == group[b])
        in_a, in_b = (brute.patch_of(s.points, centres) for s in (a, b))
        kept = np.array([1, 1 - dropped_fraction("corrected", 4), 0])
        weights = [weight * kept[1 * (in_a == p)[:, None] + (in_b == p)] for p in range(-1, 4)]
        sums = np.array([np.bincount(place.ravel(), w.ravel()) for w in weights])
        return (sums[:, :-1] / sums.sum(axis=1, keepdims=True)).reshape(5, 4, 5), weight.sum()

    within, across = (estimate_xi(near, other, R_EDGES, PI_EDGES, ONE) for other in (near, far))
    for found, i, j in (within, 0, 0), (within, 0, 1), (across, 1, 2):
        (dd, possible), (dr, _), (rd, _), (rr, _) = (
            share(a[i], b[j]) for a in (data, randoms) for b in (data, randoms)
        )
        xi, at = (dd - dr - rd + rr) / rr, (i, j % 2)
        assert found.defined[at].all()
        assert_allclose(found.xi[at], xi[0], atol=1e-11)
        assert_allclose(found.realisations[:, i, j % 2], xi[1:], atol=1e-11)
        assert_allclose(found.random_share[at], rr[0], rtol=1e-12)
        assert_allclose(found.pairs[at], dd[0] * possible / (1 + (i == j)), rtol=1e-12)


def test_shot_variance_is_the_scatter_of_unclustered_points(brute):
    rng = np.random.default_rng(5)
    centres, pulls = brute.to_vectors(brute.cap(rng, 2)), []
    for _ in range(60):
        data, randoms = ([cone(brute, rng, k * n) for n in (300, 150)] for k in (1, 4))
        layer = build_layer(data, randoms, 2, centres, ONE)
        found = estimate_xi(layer, layer, R_EDGES, PI_EDGES, ONE)
        pulls.append(found.xi / np.sqrt(found.shot_variance))
    # Each mean is of 1,200 values, so it is good to 4%. Without the randoms' noise it would be 1.6.
    assert_allclose(np.mean(np.square(pulls), axis=(0, 3, 4)), 1, atol=0.13)


def test_any_number_of_threads_gives_the_same_bits(brute):
    rng = np.random.default_rng(6)
    data, randoms = ([cone(brute, rng, n, 1)] for n in (3000, 70_000))
    centres, found = brute.to_vectors(brute.cap(rng, 20, 1)), []
    for workers in ONE, Workers(3):
        layer = build_layer(data, randoms, 1, centres, workers)
        found.append(estimate_xi(layer, layer, R_EDGES, PI_EDGES, workers).realisations)
    assert_array_equal(*found)


def test_groups_built_one_at_a_time_give_the_same_estimate(brute, monkeypatch):
    rng = np.random.default_rng(5)
    data, randoms = ([cone(brute, rng, n, 0.05)] for n in (80, 900))
    centres, found = brute.to_vectors(brute.cap(rng, 4, 0.05)), []
    for most in 1000, 100:
        monkeypatch.setattr("clustercal.counting.estimator.MOST_RANDOMS_HELD", most)
        layer = build_layer(data, randoms, 3, centres, ONE)
        found.append(estimate_xi(layer, layer, R_EDGES, PI_EDGES, ONE).realisations)
    assert_array_equal(*found)


@pytest.mark.parametrize("pi_edges", [PI_EDGES[:3], np.arange(8.0, 50, 8)])
@pytest.mark.parametrize("r_edges", [R_EDGES, R_EDGES[:2], R_EDGES[2:] / 3])
def test_leaves_summed_in_registers_equal_brute_force(brute, monkeypatch, r_edges, pi_edges):
    monkeypatch.setattr("clustercal.counting.cylinders._PAIRS_PER_VALUE", 1)
    rng = np.random.default_rng(7)
    ours, theirs = ([cone(brute, rng, n, 0.02, depth=(500, 560))] for n in (700, 500))
    centres = brute.to_vectors(brute.cap(rng, 2, 0.02))
    for other in ours, theirs:
        assert_equals_brute_force(brute, ours, other, centres, r_edges, pi_edges)


@pytest.mark.validation
@pytest.mark.skipif(platform.machine() != "x86_64", reason="others never have AVX-512")
def test_counts_equal_brute_force_without_avx512(tmp_path):
    older = {"NUMBA_CPU_NAME": "x86-64-v2", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": tmp_path}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not avx512"]
    subprocess.run(command, env=os.environ | older, check=True)
