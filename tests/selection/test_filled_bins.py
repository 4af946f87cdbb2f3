import numpy as np
import pytest

from clustercal.counting.samples import Bins, make_samples
from clustercal.errors import InputError
from clustercal.selection.binning import require_filled


def samples(count, z=(0.2, 0.3), poorest=20.0, edge=20.0, seed=0, whole=False):
    rng, ones = np.random.default_rng(seed), np.ones(count)
    redshift = np.cbrt(rng.uniform(*np.power(z, 3), count))
    richness = poorest * (1 + rng.pareto(3, count))
    bins = Bins((edge, np.inf), (0.2, 0.3), (100.0,), 2, (30.0,))
    richness = np.floor(richness) if whole else richness
    return make_samples(bins, 0 * ones, richness, redshift, 0.01 * ones, ones, 0 * ones)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"z": (0.2, 0.28)}, r"span only z = 0.200 to 0.280.*\[bins\] redshift"),
        ({"z": (0.22, 0.3)}, "span only z = 0.220 to 0.300"),
        ({"poorest": 22.0}, r"start at a richness of 22, not 20.*\[bins\] richness"),
    ],
)
def test_a_catalogue_that_stops_inside_a_bin_is_refused(limits, message):
    with pytest.raises(InputError, match=message):
        require_filled(samples(2000, **limits))


@pytest.mark.parametrize("count", [2, 20, 100, 2000])
def test_the_gaps_of_chance_and_of_whole_richnesses_pass(count):
    for seed in range(10):
        assert require_filled(samples(count, seed=seed)) is None
        assert require_filled(samples(count, edge=19.5, seed=seed, whole=True)) is None
