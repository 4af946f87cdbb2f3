"""The boost that optical selection gives to the clustering of halos.

A finder counts galaxies in a long cylinder, so a halo in a long overdense region is richer than its
mass. The clusters' contrast gains boost b K(k_parallel) times that of matter, where K is the
transform of the finder's kernel in depth. The two factors at the end are those of DES's analyses,
which act on w(theta) alone.
"""

from collections.abc import Sequence

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.data import DataSet, Sample
from clustercal.halos.mass_function import HaloTable
from clustercal.parameters import (
    BOOST,
    BOOST_RICHNESS_SLOPE,
    BOOST_Z_SLOPE,
    DEPTH,
    DEPTH_Z_SLOPE,
    FALSE_SHARE,
    LOCAL_SLOPES,
    TIDAL,
    TIDAL_RICHNESS_SLOPE,
    UNCLUSTERED,
)
from clustercal.parts import Point, Value
from clustercal.selection.mass_richness import power_law_terms
from clustercal.selection.richness import PIVOT_MASS
from clustercal.statistics.lensing import Stack


def trend_terms(data: DataSet, tracers: Sequence[Sample | Stack] = ()) -> FloatArray:
    """Return each sample's mean ln of richness and of 1 + z, over the pivot's: [sample, 2].

    Any `tracers` take the samples' place.
    """
    nodes = [each.nodes for each in tracers or data.samples]
    return np.array([x.weight @ power_law_terms(x.richness, x.z, data.proxy)[:, 1:] for x in nodes])


def sample_boost(point: Point, trends: FloatArray) -> FloatArray:
    """Return the boost of each sample, on the last axis, given their `trend_terms`."""
    boost, richness_slope, z_slope = point.each((BOOST, BOOST_RICHNESS_SLOPE, BOOST_Z_SLOPE))
    return boost * np.exp(richness_slope * trends[:, 0] + z_slope * trends[:, 1])


def sample_tidal(point: Point, trends: FloatArray) -> FloatArray:
    """Return each sample's response to the tide, on the last axis, given their `trend_terms`.

    Notes
    -----
    Halos align with the tidal field, and one that points at the observer looks richer. The
    contrast so gains tidal (mu^2 - 1/3) delta (Hirata 2009). Rich clusters are rare, so the same
    gain in richness changes their number more.
    """
    return point.get(TIDAL) * np.exp(point.get(TIDAL_RICHNESS_SLOPE) * trends[:, 0])


def local_factor(point: Point, trends: FloatArray) -> FloatArray:
    """Return the factor on each sample's bias from selection within a few Mpc of the halo.

    `trends` are the `trend_terms`, less their mean over all clusters.

    Notes
    -----
    Close neighbours add to a halo's richness, which raises the bias, and take its galaxies, which
    lowers it. Neither makes wings, so no measurement can tell them from mass. In simulated finders
    they nearly cancel on average, but the first gains with redshift and the second with richness.
    """
    richness_slope, z_slope = point.each(LOCAL_SLOPES)
    return np.exp(point.get(BOOST) * (richness_slope * trends[:, 0] + z_slope * trends[:, 1]))


def clustered_pairs(point: Point) -> Value:
    """Return the share of pairs of entries in which neither is false, nor far from its redshift."""
    return (1 - point.get(UNCLUSTERED)) ** 2


def purity(point: Point) -> Value:
    """Return the share of a catalogue's entries that are real halos."""
    return 1 - point.get(UNCLUSTERED) * point.get(FALSE_SHARE)


def kernel_depth(point: Point, z: FloatArray, pivot_z: float) -> FloatArray:
    """Return the kernel's half-length at some redshifts, in comoving Mpc/h."""
    return point.get(DEPTH) * ((1 + z) / (1 + pivot_z)) ** point.get(DEPTH_Z_SLOPE)


def kernel_transform(x: FloatArray) -> FloatArray:
    """Return K for the parabola 1 - (l / depth)^2, at x = k_parallel depth > 0."""
    return 3 * (np.sin(x) / x - np.cos(x)) / x**2


def pull_transform(x: FloatArray) -> FloatArray:
    """Return the contrast that pulled photo-zs add, per unit pull and of matter's, at k depth = x.

    Notes
    -----
    A cluster's photo-z is a mean over its members, projected ones included. It so moves by
    pull times the integral of l G(l) delta(l) dl, where G is a unit Gaussian with the kernel's rms.
    The convergence of that flow is (k sigma)^2 G(k), with sigma^2 = depth^2 / 5.
    """
    return x**2 / 5 * np.exp(-(x**2) / 10)


def selection_boost(table: HaloTable, b0: Value, mass_slope: Value) -> FloatArray:
    """Return the factor on the large-scale bias of selected halos, indexed [..., 1, mass].

    Notes
    -----
    To & Krause (2021): b0 (M / 5e14 Msun/h)^mass_slope.
    """
    ln_ratio = table.ln_mass - np.log(PIVOT_MASS / table.h0)
    return (b0 * np.exp(mass_slope * ln_ratio))[..., np.newaxis, :]


def scale_dependent_boost(
    separation: FloatArray, b0: Value, excess: Value, r0: Value
) -> FloatArray:
    """Return a cluster's bias at a transverse separation over that on large scales.

    Notes
    -----
    The DES Year 6 model has the selection bias b0 + excess exp(-theta chi / r0), with both
    lengths in comoving Mpc/h.
    """
    return 1 + excess / b0 * np.exp(-separation / r0)
