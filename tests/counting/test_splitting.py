import numpy as np
import pytest
from numpy.testing import assert_allclose

from clustercal.counting.estimator import estimate_wtheta
from clustercal.counting.points import group_count, group_rows, select_rows

PAIRS = [(0, 0), (0, 1), (1, 1)]


@pytest.mark.parametrize(
    ("n_randoms", "n_clusters", "expected"),
    [(500_000, 10_000, 1), (999_999, 10_000, 1), (5_000_000, 10_000, 10), (99_999, 5, 1)],
)
def test_groups_hold_at_least_50_per_cluster_and_are_never_small(n_randoms, n_clusters, expected):
    assert group_count(n_randoms, n_clusters) == expected


def test_split_counts_equal_brute_force_over_the_matched_groups(brute, monkeypatch):
    monkeypatch.setattr("clustercal.counting.points.MIN_GROUP_SIZE", 1)
    rng = np.random.default_rng(0)
    clusters = [brute.cap(rng, 4), brute.cap(rng, 4)]
    randoms = [brute.cap(rng, 650), brute.cap(rng, 450)]
    edges, centres = np.geomspace(0.02, 0.1, 4), brute.to_vectors(brute.cap(rng, 9))
    group = {x: np.zeros(len(x.ra), int) for x in randoms}
    for x, n_groups in zip(randoms, (3, 2), strict=True):
        for g, rows in enumerate(group_rows(x, n_groups)):
            group[x][rows] = g

    def counted(a, b):
        if a not in group or b not in group:
            return 1
        return (group[a] if a is b else group[a] % 2)[:, None] == group[b]

    found = estimate_wtheta(clusters, randoms, PAIRS, edges, centres, names="ab")
    expected = [brute.wtheta(clusters, randoms, pair, edges, counted) for pair in PAIRS]
    assert_allclose(found.w, expected, atol=1e-10)


def test_randoms_at_50_per_cluster_of_all_slices_stay_whole_for_one_slice(brute, monkeypatch):
    monkeypatch.setattr("clustercal.counting.points.MIN_GROUP_SIZE", 1)
    rng = np.random.default_rng(2)
    samples = [brute.cap(rng, 5)], [brute.cap(rng, 750)]
    edges, centres = np.geomspace(0.02, 0.1, 4), brute.to_vectors(brute.cap(rng, 9))
    found = estimate_wtheta(*samples, [(0, 0)], edges, centres, names="a", served=[15])
    assert_allclose(found.w[0], brute.wtheta(*samples, (0, 0), edges), atol=1e-10)


def test_few_clusters_sharing_a_large_sorted_file_lose_nothing_by_its_splitting(brute, monkeypatch):
    rng = np.random.default_rng(1)
    clusters = [brute.cap(rng, 600, radius=1), brute.cap(rng, 150, radius=1)]
    randoms = brute.cap(rng, 400_000, radius=1)
    edges, centres = np.geomspace(0.02, 0.05, 3), brute.to_vectors(brute.cap(rng, 20, radius=1))

    def estimate(rows):
        shared = [select_rows(randoms, rows)] * 2
        return estimate_wtheta(clusters, shared, PAIRS, edges, centres, names="ab")

    by_dec, by_ra = estimate(np.argsort(randoms.dec)), estimate(np.argsort(randoms.ra))
    monkeypatch.setattr("clustercal.counting.points.MIN_GROUP_SIZE", 10**9)
    whole = estimate(slice(None))
    assert_allclose(by_dec.realisations, by_ra.realisations, atol=1e-11)
    poisson_error = whole.pairs**-0.5
    assert 0 < np.max(np.abs(by_dec.w - whole.w) / poisson_error) < 0.02
    assert_allclose(by_dec.realisations.std(axis=0), whole.realisations.std(axis=0), rtol=0.01)
