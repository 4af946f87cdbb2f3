from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import ndtr

from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.universe import Cosmology
from clustercal.data import Nodes, Sample, Survey, Window
from clustercal.halos.bias import tinker10_bias
from clustercal.halos.mass_function import (
    halo_counts,
    halo_table,
    mass_nodes,
    table_at,
    tinker08_multiplicity,
)
from clustercal.selection.binning import make_bins, mass_weights, masses_for, sample_bins
from clustercal.selection.richness import log_richness

MODEL = (4.0, 0.75, 0.3, 0.2)


@pytest.fixture(scope="module")
def universe():
    return stored_universe(Cosmology(), 0.5, 10.0, False)


def predict(universe, z, richness):
    bins = make_bins(np.array(z, dtype=float), np.array(richness, dtype=float))
    table = halo_table(universe, bins.rule.z, masses_for(bins.ln_edges[0]))
    number = halo_counts(table, tinker08_multiplicity)
    bias = tinker10_bias(table.sigma)
    means = bins.means(log_richness(table, *MODEL), number, np.exp(table.ln_mass), bias)
    return SimpleNamespace(counts=means[0], mass=means[1], bias=means[2])


def test_overlapping_ranges_give_what_each_gives_alone(universe):
    z, richness = [(0.1, 0.3), (0.2, 0.4), (0.1, 0.2)], [(20, 40), (30, np.inf), (50, 60)]
    together = predict(universe, z, richness)
    for row in range(3):
        alone = predict(universe, [z[row]], [richness[row]])
        for name, values in vars(alone).items():
            assert getattr(together, name)[row] == pytest.approx(values.item(), 1e-4)


def test_the_mean_mass_at_one_richness_is_that_of_a_narrow_bin(universe):
    nodes = halo_table(universe, np.linspace(0.16, 0.38, 8), mass_nodes())
    table = table_at(nodes, np.array([0.05, 0.25, 0.49]))
    number = halo_counts(table, tinker08_multiplicity)
    weight = mass_weights(log_richness(table, *MODEL), number, np.array([80.0]))
    narrow = predict(universe, np.add.outer(table.z, [-1e-3, 1e-3]), [(79.9, 80.1)] * 3)
    assert_allclose(weight[:, 0] @ np.exp(table.ln_mass), narrow.mass, 1e-3)


@pytest.mark.parametrize("calibrated", [True, False])
def test_counts_follow_photoz_errors_that_grow_with_redshift(calibrated):
    def sigma(z):
        return 0.007 * np.exp(7 * (np.minimum(z, 0.36) - 0.2))

    def sample(low, high):
        edges = np.linspace(low, high, 17)
        window = Window(edges[:-1], edges[1:], sigma((edges[1:] + edges[:-1]) / 2), np.ones(16))
        return Sample(0, 0, (low, high), (20.0, np.inf), 1, Nodes(*np.ones((4, 1))), window)

    rule = sample_bins([sample(0.18, 0.26), sample(0.26, 0.33)], Survey(), calibrated).rule
    # One kind of redshift has the density z^2, and scatters into the other.
    z, step = np.linspace(0.1, 0.42, 3201, retstep=True)
    edges = np.array([0.18, 0.26, 0.33])
    if calibrated:
        offset = (rule.z[:, np.newaxis] - z) / sigma(z)
        true = np.exp(-(offset**2) / 2) / (np.sqrt(2 * np.pi) * sigma(z)) @ z**2 * step
        expected = np.diff(edges**3) / 3
    else:
        true = rule.z**2
        expected = np.diff(ndtr((edges[:, np.newaxis] - z) / sigma(z)) @ z**2 * step)
    # The calibrated rule is of second order in sigma; the correction itself is over 3%.
    assert_allclose(rule.weight[:, 0] @ true, expected, 5e-3 if calibrated else 2e-3)
    assert abs(np.diff(edges**3)[1] / 3 / (rule.weight[1, 0] @ rule.z**2) - 1) > 0.03
