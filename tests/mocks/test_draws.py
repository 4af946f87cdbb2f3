import numpy as np
import pytest
from scipy import stats

from clustercal.mocks.field import draws_of


def streams(labels, seed=1):
    return draws_of(np.asarray(labels), np.random.default_rng(seed))


def test_draws_are_normal_and_independent_across_points_draws_seeds_and_generations():
    draws = streams(range(50_000))
    parent, children = draws.offspring(1.0)
    first, second, other = draws.normal(), draws.normal(), streams(range(50_000), 2).normal()
    child = children.normal()
    assert min(stats.kstest(each, "norm").pvalue for each in (first, child)) > 0.001
    pairs = [(first, second), (first, other), (first[1:], first[:-1]), (first[parent], child)]
    assert max(abs(np.corrcoef(*pair)[0, 1]) for pair in [*pairs, (child[1:], child[:-1])]) < 0.018


def test_a_points_draws_do_not_depend_on_the_other_points():
    assert streams([3, 9, 27]).uniform()[2] == streams([27]).uniform()[0]


@pytest.mark.parametrize("mean", [0.3, 150.0])
def test_offspring_are_poisson(mean):
    count = np.bincount(streams(range(20_000)).offspring(mean)[0], minlength=20_000)
    assert count.mean() == pytest.approx(mean, abs=4 * np.sqrt(mean / 20_000))
    assert count.var() == pytest.approx(mean, rel=0.06)
