from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

from clustercal.counting.engines import ENGINES
from clustercal.counting.estimator import estimate_wtheta
from clustercal.counting.points import Points, select_rows
from clustercal.errors import InputError

EDGES = np.geomspace(0.02, 0.1, 4)
PAIRS = [(0, 0), (0, 1), (1, 1)]
TOLERANCE = {"fast": 1e-11, "treecorr": 1e-6}
engines = pytest.mark.parametrize("engine", ENGINES)
seeds = st.integers(0, 2**32)


def estimate(clusters, randoms, centres, pairs=PAIRS, edges=EDGES, **options):
    names = ["poor", "rich"]
    return estimate_wtheta(clusters, randoms, pairs, edges, centres, names=names, **options)


def assert_same(found, expected):
    assert_allclose(found.w, expected.w, atol=1e-11)
    assert_allclose(found.realisations, expected.realisations, atol=1e-11)


@pytest.fixture(scope="module")
def sky(brute):
    rng = np.random.default_rng(0)
    clusters = [brute.cap(rng, 80), brute.cap(rng, 30)]
    randoms = [brute.cap(rng, 300), brute.cap(rng, 200)]
    return clusters, randoms, brute.to_vectors(brute.cap(rng, 6))


@engines
@pytest.mark.parametrize("shared", [False, True], ids=["own randoms", "shared randoms"])
class TestAgainstBruteForce:
    @pytest.fixture
    def sky(self, sky, shared):
        clusters, randoms, centres = sky
        return clusters, [randoms[0]] * 2 if shared else randoms, centres

    def test_w_and_the_number_of_distinct_pairs(self, brute, sky, engine):
        clusters, randoms, _ = sky
        found = estimate(*sky, engine=engine)
        for k, (i, j) in enumerate(PAIRS):
            expected = brute.wtheta(clusters, randoms, (i, j), EDGES)
            assert_allclose(found.w[k], expected, atol=TOLERANCE[engine])
            angle, weight = brute.every_pair(clusters[i], clusters[j])
            distinct = brute.binned(angle, np.triu(weight) if i == j else weight, EDGES)
            assert_allclose(found.pairs[k], distinct, rtol=TOLERANCE[engine])

    def test_the_share_of_random_pairs_in_each_bin(self, brute, sky, engine):
        randoms = sky[1]
        for share, (i, j) in zip(estimate(*sky, engine=engine).random_share, PAIRS, strict=True):
            angle, weight = brute.every_pair(randoms[i], randoms[j])
            expected = brute.binned(angle, weight, EDGES) / weight.sum()
            assert_allclose(share, expected, rtol=TOLERANCE[engine])

    def test_the_simple_jackknife_is_deleting_each_patch_from_all(self, brute, sky, engine):
        clusters, randoms, centres = sky
        found = estimate(*sky, engine=engine, method="simple")
        for p, realisation in enumerate(found.realisations):
            left = {x: select_rows(x, brute.patch_of(x, centres) != p) for x in clusters + randoms}
            samples = [left[x] for x in clusters], [left[x] for x in randoms]
            expected = [brute.wtheta(*samples, pair, EDGES) for pair in PAIRS]
            assert_allclose(realisation, expected, atol=TOLERANCE[engine])

    def test_the_corrected_jackknife_keeps_part_of_each_crossing_pair(self, brute, sky, engine):
        clusters, randoms, centres = sky
        by_members = np.array([1, 1 - 6 / (2 + np.sqrt(2) * 5), 0])
        for p, realisation in enumerate(estimate(*sky, engine=engine).realisations):

            def factor(a, b, p=p):
                in_a, in_b = ((brute.patch_of(x, centres) == p).astype(int) for x in (a, b))
                return by_members[in_a[:, None] + in_b]

            expected = [brute.wtheta(clusters, randoms, pair, EDGES, factor) for pair in PAIRS]
            assert_allclose(realisation, expected, atol=TOLERANCE[engine])


@engines
def test_a_sparse_sample_that_leaves_patches_empty_is_ordinary(brute, sky, engine):
    clusters, randoms, _ = sky
    clusters = [clusters[0], select_rows(clusters[1], slice(5))]
    centres = brute.to_vectors(brute.cap(np.random.default_rng(1), 30))
    centres[-1] *= -1  # the last patch holds nothing at all
    found = estimate(clusters, randoms, centres, engine=engine)
    expected = [brute.wtheta(clusters, randoms, pair, EDGES) for pair in PAIRS]
    assert_allclose(found.w, expected, atol=TOLERANCE[engine])
    assert np.isfinite(found.realisations).all()
    assert_allclose(found.realisations[-1], found.w, atol=1e-12)


def test_weights_on_the_randoms_alone_change_w_but_their_scale_does_not(sky):
    clusters, randoms, centres = sky
    clusters = [replace(x, weight=np.ones(len(x.ra))) for x in clusters]
    weighted, doubled, unweighted = (
        estimate(clusters, [replace(x, weight=change(x.weight)) for x in randoms], centres)
        for change in (lambda w: w, lambda w: 2 * w, np.ones_like)
    )
    assert np.abs(weighted.w - unweighted.w).min() > 1e-5
    assert_array_equal(doubled.w, weighted.w)


def test_200_uniform_points_have_a_mean_w_of_zero_and_not_minus_one_over_n(brute):
    rng = np.random.default_rng(5)
    w = [
        estimate(
            *([brute.cap(rng, n, radius=np.pi, weighted=False)] for n in (200, 1000)),
            np.eye(3), [(0, 0)], np.array([0.01, 2.0]),
        ).w.item()
        for _ in range(60)
    ]  # fmt: skip
    error = np.std(w) / np.sqrt(len(w))
    assert abs(np.mean(w)) < 3 * error < 0.5 / 200


def test_a_pair_named_in_reverse_order_is_the_same(sky):
    assert_same(estimate(*sky, pairs=[(1, 0)]), estimate(*sky, pairs=[(0, 1)]))


@pytest.mark.parametrize(
    ("pairs", "shared", "expected"), [(PAIRS, False, 10), (PAIRS, True, 6), ([(0, 1)], False, 4)]
)
def test_only_what_is_needed_is_counted_and_only_once(sky, monkeypatch, pairs, shared, expected):
    clusters, randoms, centres = sky
    calls, fast = [], ENGINES["fast"]

    def count(*args, **keywords):
        calls.append(1)
        return fast.count_bins(*args, **keywords)

    monkeypatch.setitem(ENGINES, "fast", fast._replace(count_bins=count))
    estimate(clusters, [randoms[0]] * 2 if shared else randoms, centres, pairs)
    assert len(calls) == expected


def changed(sky, change):
    return [change(x) for x in sky[0]], [change(x) for x in sky[1]]


@given(seeds)
def test_rotating_the_sky_changes_nothing(brute, sky, seed):
    turn = Rotation.random(rng=seed).apply
    turned = changed(sky, lambda x: brute.from_vectors(turn(brute.to_vectors(x)), x.weight))
    assert_same(estimate(*turned, turn(sky[2])), estimate(*sky))


@given(seeds)
def test_row_order_and_the_range_of_ra_change_nothing(sky, seed):
    rng = np.random.default_rng(seed)

    def shuffle(x):
        wrapped = replace(x, ra=x.ra - 2 * np.pi * rng.integers(0, 2, len(x.ra)))
        return select_rows(wrapped, rng.permutation(len(x.ra)))

    assert_same(estimate(*changed(sky, shuffle), sky[2]), estimate(*sky))


@given(seeds)
def test_the_scale_of_each_catalogues_weights_changes_nothing(sky, seed):
    rng = np.random.default_rng(seed)
    scaled = changed(sky, lambda x: replace(x, weight=x.weight * 10 ** rng.uniform(-12, 12)))
    assert_same(estimate(*scaled, sky[2]), estimate(*sky))


@pytest.mark.parametrize(("which", "kind"), [(0, "clusters"), (1, "randoms")])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: select_rows(x, slice(0)), "rich has no {}"),
        (lambda x: replace(x, weight=0 * x.weight), "rich has no {} of positive weight"),
        (lambda x: replace(x, weight=x.weight - 1), "rich: some {} have a negative weight"),
        (lambda x: replace(x, dec=np.append(x.dec[1:], np.nan)), "rich: some {} .* not finite"),
        (lambda x: replace(x, weight=x.weight[1:]), "rich: the {} need one RA"),
    ],
)
def test_an_unusable_sample_is_named(sky, which, kind, spoil, message):
    samples = [list(sky[0]), list(sky[1])]
    samples[which][1] = spoil(samples[which][1])
    with pytest.raises(InputError, match=message.format(kind)):
        estimate(*samples, sky[2])


@engines
def test_an_angular_bin_with_no_random_pairs_is_named(sky, engine):
    with pytest.raises(InputError, match=r"poor: angular bin 3 \(1031' to 1375'\) has no random"):
        estimate(*sky, edges=np.array([0.05, 0.1, 0.3, 0.4]), engine=engine)


def test_a_realisation_left_with_no_random_pairs_is_named(sky):
    clusters, (randoms, _), centres = sky
    with_twin = Points(
        np.append(randoms.ra, randoms.ra[0]),
        np.append(randoms.dec, randoms.dec[0] + 2e-6),
        np.append(randoms.weight, 0.7),
    )
    with pytest.raises(InputError, match=r"poor: without jackknife patch \d, angular bin 1"):
        estimate(clusters, [with_twin] * 2, centres, edges=np.array([1e-6, 3e-6, 0.1]))


def test_a_sample_of_one_cluster_is_named(sky):
    clusters, randoms, centres = sky
    with pytest.raises(InputError, match="rich: too few clusters"):
        estimate([clusters[0], select_rows(clusters[1], slice(1))], randoms, centres)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"engine": "treecor"}, "Did you mean treecorr"),
        ({"method": "simpel"}, "Did you mean simple"),
        ({"edges": np.array([0, 0.1])}, "above 0"),
        ({"edges": np.array([0.2, 0.1])}, "must rise"),
        ({"edges": np.array([0.2, 4])}, "at most 180"),
        ({"edges": np.geomspace(0.01, 0.1, 1000)}, "999 angular bins"),
    ],
)
def test_bad_settings_are_refused(sky, options, message):
    with pytest.raises(InputError, match=message):
        estimate(*sky, **options)
