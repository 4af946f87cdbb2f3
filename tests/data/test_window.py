import numpy as np
import pytest
from scipy.special import ndtr

from clustercal.data import make_window
from clustercal.data.samples import occupied_range

SLICE = (0.18, 0.26)
GRID = np.linspace(0.05, 0.4, 701)
FINE = np.linspace(*SLICE, 4001)
SHAPES = {
    "volume": FINE**2,
    "flat": np.ones_like(FINE),
    "turning over": FINE**2 * np.exp(-((FINE / 0.24) ** 8)),
}


def draw(shape, count, rng):
    return np.interp(rng.random(count), np.cumsum(shape) / shape.sum(), FINE)


def squared_integral(cumulative):
    return np.sum(np.diff(cumulative) ** 2 / np.diff(GRID))


@pytest.mark.parametrize("shape", SHAPES)
def test_few_spectroscopic_clusters_do_not_inflate_the_integral_of_w_squared(shape):
    rng = np.random.default_rng(1)
    truth = squared_integral(np.interp(GRID, FINE, np.cumsum(SHAPES[shape]) / SHAPES[shape].sum()))
    windows = [make_window(draw(SHAPES[shape], 430, rng), np.zeros(430), SLICE) for _ in range(80)]
    found = np.mean([squared_integral(window.cumulative(GRID)) for window in windows])
    assert found == pytest.approx(truth, rel=0.008)


@pytest.mark.parametrize("spectroscopic", [0, 0.4])
def test_window_equals_the_sum_of_every_clusters_gaussian(spectroscopic):
    rng = np.random.default_rng(2)
    z, weight = draw(SHAPES["turning over"], 10_000, rng), rng.uniform(0.5, 1.5, 10_000)
    z_err = (
        0.008
        * (z / 0.2) ** 2
        * rng.lognormal(0, 0.3, len(z))
        * (rng.random(len(z)) > spectroscopic)
    )
    each = ndtr((GRID[:, np.newaxis] - z) / np.maximum(z_err, 1e-9)) * weight / weight.sum()
    literal = each.sum(axis=1)
    self_pairs = np.sum(np.diff(each, axis=0) ** 2) / (GRID[1] - GRID[0])
    found = make_window(z, z_err, SLICE, weight).cumulative(GRID)
    assert np.abs(found - literal).max() < 0.01
    assert squared_integral(found) == pytest.approx(
        squared_integral(literal) - self_pairs, rel=0.005
    )


@pytest.mark.parametrize("z", [[0.2], [0.2, 0.25], [0.2] * 500, [0.181, 0.259] * 200])
def test_degenerate_redshifts_give_a_finite_window(z):
    window = make_window(np.array(z), np.full(len(z), 0.01), SLICE)
    assert window.weight.sum() == pytest.approx(1)
    assert window.sigma == pytest.approx(0.01)


def test_a_slice_is_trimmed_only_where_the_catalogue_ends():
    z = draw(SHAPES["volume"], 500, np.random.default_rng(3))
    assert occupied_range(z, SLICE) == SLICE
    assert occupied_range(z, (0.0, 1.0)) == pytest.approx(SLICE, abs=0.001)
