import numpy as np
import pytest
from astropy.cosmology import FlatLambdaCDM

from clustercal.arrays import ARCMIN
from clustercal.counting.samples import Bins, bin_index, for_rounded_values
from clustercal.errors import InputError

PAPER = {
    "richness": (5, 20, np.inf),
    "redshift": (0.18, 0.26, 0.33),
    "theta_max": (100,),
    "n_theta": 4,
}


def test_five_mpc_over_h_gives_the_papers_angles():
    bins = Bins(**PAPER, r_min=5)
    assert [bins.angular_edges(i)[0] / ARCMIN for i in (0, 1)] == pytest.approx([39, 30], abs=0.6)


def test_default_angles_span_5_to_15_mpc_over_h_even_from_redshift_zero():
    bins = Bins((20, np.inf), (0.0, 0.2, 0.6))
    distance = FlatLambdaCDM(100, 0.3089).angular_diameter_distance([0.05, 0.2]).value
    for index in (0, 1):
        separations = bins.angular_edges(index) * distance[index]
        assert separations == pytest.approx([5, 5 * 3**0.5, 15])


def test_bins_hold_their_lower_edge_only():
    assert list(bin_index(np.array([4, 5, 19.9, 20, 28, np.nan]), (5, 20, 28))) == [
        -1,
        0,
        0,
        1,
        -1,
        -1,
    ]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"richness": (20, 5)}, "richness must be two or more rising"),
        ({"redshift": (0.1, np.inf)}, "redshift must lie"),
        ({"theta_min": (1, 2, 3)}, "one for each of 2 slices"),
        ({"theta_min": (30, 200)}, "slice 2 would run from 200'"),
        ({"r_min": 5}, "not both"),
        ({"split": "delta"}, "split_edges"),
        ({"split": "delta", "split_quantiles": 0}, "positive"),
    ],
)
def test_senseless_bins_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        Bins(**PAPER | {"theta_min": (30,)} | keys).angular_edges(1)


@pytest.mark.parametrize("stored", ["f4", "f8"])
def test_single_precision_values_fall_in_the_bins_of_their_decimals(stored):
    hundredths = np.arange(1, 200)
    values = (hundredths / 100).astype("f4").astype(stored)
    assert list(bin_index(values, tuple(np.arange(1, 201) / 100))) == list(hundredths - 1)
    assert list(bin_index(np.array([0.26 - 1e-10]), (0.18, 0.26, 0.33))) == [0]


@pytest.mark.parametrize(
    ("values", "edges", "expected"),
    [
        (np.arange(25, 90), (25, 32, 45, np.inf), (24.5, 31.5, 44.5, np.inf)),
        (np.arange(1, 90), (0, 25.5, 31.2), (0.5, 25.5, 31.5)),
        (np.arange(50, 99, dtype="f4") / 10, (5, 7.3), (4.95, 7.25)),
        (np.arange(20, 99) * 1e13, (2e14, 5e14), (1.95e14, 4.95e14)),
        (np.arange(2000, 9000) / 100, (20, 30), (20, 30)),
        (np.round(np.geomspace(2e14, 9e14)), (2e14, 5e14), (2e14, 5e14)),
        (np.arange(20, 90) + 0.3, (20, 30), (20, 30)),
        (np.array([30, 40]), (20, 35, 50), (20, 35, 50)),
    ],
)
def test_edges_move_to_where_rounded_values_begin(values, edges, expected):
    bins = Bins(**PAPER | {"richness": edges}, r_min=5)
    moved = for_rounded_values(bins, values, np.geomspace(0.2, 0.3))
    assert (moved.richness, moved.redshift) == (expected, bins.redshift)
    np.testing.assert_equal(bin_index(values, expected), bin_index(values, edges))
