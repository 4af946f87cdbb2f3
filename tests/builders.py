"""Small samples and rows built by hand, for tests of the theory."""

from dataclasses import replace

import numpy as np

from clustercal.arrays import ARCMIN
from clustercal.data import Correlations, Nodes, Sample, Window
from clustercal.data.proxy import Proxy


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


def in_unit(data, unit, selection="optical"):
    """The same data set, had its richness been multiplied by `unit`."""
    samples = tuple(
        replace(
            each,
            richness_range=tuple(unit * edge for edge in each.richness_range),
            nodes=replace(each.nodes, richness=unit * each.nodes.richness),
        )
        for each in data.samples
    )
    return replace(data, samples=samples, proxy=Proxy(35 * unit, 0.25, selection, "Y", False))


def elsewhere(data):
    """The same data set, had it been measured on the opposite side of the sky."""
    patches = data.survey.patches
    patches = replace(patches, ra=patches.ra + np.pi, dec=-patches.dec)
    return replace(data, survey=replace(data.survey, patches=patches))
