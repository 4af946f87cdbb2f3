"""Small samples and rows built by hand, for tests of the theory."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from clustercal.arrays import ARCMIN
from clustercal.data import Correlations, DataSet, Nodes, Sample, Survey, Window
from clustercal.data.samples import Proxy, binned_sample
from clustercal.data.survey import NoiseMap
from clustercal.halos.bias import tinker10_bias
from clustercal.selection.binning import grid_bins
from clustercal.statistics.counts import Unbinned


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


def sz_survey(relation, edges=(6, 9, np.inf), slices=(0.02, 0.2, 0.9)):
    """Return 300 made-up SZ clusters, of which 5 lack a redshift, in 9 patches of unequal noise."""
    rng, size = np.random.default_rng(4), np.geomspace(1, 60, 12)
    typical = 1e-4 * np.hypot(1, size / 3) if relation == "planck" else 0.8 + 0 * size
    values = typical * rng.lognormal(0, 0.25, (9, 1)) * size ** rng.normal(0, 0.05, (9, 1))
    area = rng.uniform(0.5, 1.5, 9) * (0.6 if relation == "planck" else 0.1)
    noise = NoiseMap(tuple("abcdefghi"), size, values, relation, area=area)
    ratio, z = edges[0] * (1 + rng.pareto(3, 300)), 0.02 + 0.88 * rng.beta(1.5, 3.5, 300)
    counts = np.histogram2d(z, ratio, [slices, edges])[0]
    samples = tuple(
        binned_sample(i, j, slices[i : i + 2], edges[j : j + 2], counts[i, j])
        for i, j in np.ndindex(counts.shape)
    )
    z[:5] = np.nan
    grids = np.linspace(*np.log([6, 2 * ratio.max()]), 24), np.geomspace(0.04, 0.92, 24) - 0.02
    return DataSet(
        samples,
        survey=Survey(area=area.sum(), noise=noise),
        proxy=Proxy(8.0, 0.25, "gas", "q", False),
        unbinned=Unbinned(ratio, z, np.ones(300), edges, *grids),
    )


def bin_halos(table, rule, richness, ln_edges, number):
    """Return the `counts`, mean `mass` and mean `bias` of halos, indexed [..., slice, bin]."""
    bins, bias = grid_bins(rule, ln_edges), tinker10_bias(table.sigma)
    found = np.array(bins.means(richness, number, np.exp(table.ln_mass), bias))
    counts, mass, bias = found.reshape(*found.shape[:-1], len(rule.weight), -1)
    return SimpleNamespace(counts=counts, mass=mass, bias=bias)
