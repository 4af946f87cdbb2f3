"""Small samples and rows built by hand, for tests of the theory."""

import numpy as np

from clustercal.arrays import ARCMIN
from clustercal.data import Correlations, Nodes, Sample, Window


def volume_sample(universe, z_low, z_high, sigma, slice_index=0):
    """A sample of constant comoving density, with one photo-z error."""
    edges = np.linspace(z_low, z_high, 65)
    volume = np.diff(universe.distance(edges) ** 3)
    window = Window(edges[:-1], edges[1:], np.full(64, sigma), volume / volume.sum())
    nodes = Nodes(np.array([30.0]), np.array([(z_low + z_high) / 2]), np.ones(1), np.zeros(1))
    return Sample(slice_index, 0, (z_low, z_high), (20.0, np.inf), 1000, nodes, window)


def empty_rows(edges_arcmin, first=0, second=0):
    edges = np.array(edges_arcmin) * ARCMIN
    n = len(edges) - 1
    return Correlations(
        np.full(n, first),
        np.full(n, second),
        np.arange(n),
        edges[:-1],
        edges[1:],
        np.zeros(n),
        np.ones(n),
        np.eye(n),
        "exact",
        0,
    )
