"""The analytic covariance of stacked profiles, after Wu et al. (2019).

Lengths are comoving Mpc and surface densities comoving Msun / pc^2, until the end.
"""

from typing import NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from numpy.polynomial.legendre import leggauss
from scipy.special import j0, j1

from clustercal.arrays import ARCMIN, FloatArray
from clustercal.cosmology.universe import Universe
from clustercal.data import DataSet
from clustercal.data.samples import fiducial_distance
from clustercal.errors import InputError
from clustercal.halos import profiles
from clustercal.halos.profiles import RADII, Projector, halo_radius, miscentring, nfw_correlation
from clustercal.selection.population import StackHalos
from clustercal.statistics import lensing
from clustercal.statistics.lensing import PC2_PER_MPC2, Noise, Profiles, inverse_critical_density

# The multipoles of the integrals. They resolve the oscillations of annuli up to a few degrees.
_ELL = np.geomspace(1, 1e6, 3000)
# The measure ell d ell / (2 pi).
_ELL_WEIGHT = _ELL**2 * np.log(_ELL[1] / _ELL[0]) / (2 * np.pi)
# The scatter in ln of a halo's projected profile, from its shape and orientation.
_ORIENTATION_SCATTER = 0.2
# d ln P / d delta: how the small-scale power rises with the density around a cluster.
_POWER_RESPONSE = 2.5
# Of an NFW halo's mass with a concentration of 5, over R200m^2.
_MEAN_SQUARE_RADIUS = 0.3
# Of redMaPPer's centres, this share is wrong, by this scale in Mpc (McClintock et al. 2019).
_MISCENTRED, _OFFSET = 0.25, 0.2


def annulus_filter(inner: FloatArray, outer: FloatArray) -> FloatArray:
    """Return the mean of J_2(ell theta) over annuli in radians, indexed [annulus, ell]."""
    low, high = (np.outer(each, _ELL) for each in (inner, outer))
    below, above = (-2 * j0(x) - x * j1(x) for x in (low, high))
    return 2 * (above - below) / (high**2 - low**2)


class Terms(NamedTuple):
    """The parts of the covariance, in the profiles' units.

    Attributes
    ----------
    shapes
        Shape noise, which clusters share where they are close on the sky.
    structure
        Lensing by all other matter, and the sample variance of the clusters' own surroundings.
    halos
        The scatter between the halos of a stack, and between their neighbours.
    """

    shapes: FloatArray
    structure: FloatArray
    halos: FloatArray


def covariance_terms(
    rows: Profiles, noise: Noise, halos: StackHalos, universe: Universe, depth: float = np.inf
) -> Terms:
    """Return the covariance of every row with every other.

    Parameters
    ----------
    rows
        Their annuli and stacks are used, and none of their values.
    noise
        Each row's shape noise, the numbers of clusters and randoms, and their area.
    halos
        The mean mass, scatter and bias of each stack.
    universe
        Its tables must reach the sources.
    depth
        Only matter within so many comoving Mpc of the clusters lenses, as in some simulations.

    Notes
    -----
    For stacks a and b in one slice, with n clusters per steradian on the area A,

        Cov = integral of ell d ell / (2 pi A) J_a J_b [(C_hh + 1 / n)(C_SS + N) + C_hS^a C_hS^b]

    where J is `annulus_filter`, C_hh is the clusters' spectrum, and C_SS and N are those of the
    convergence and the shape noise, times Sigma_crit^2. The term 1 / n is for a = b alone. Slices
    are taken as independent. C_hS is the cross spectrum, with the halo's own mass.
    """
    terms = Terms(np.diag(noise.shape_variance), *np.zeros((2, len(rows.stack), len(rows.stack))))
    mean_z = rows.mean_z
    expansion = (1 + mean_z[rows.stack]) ** (not rows.comoving)
    distance = rows.distance(mean_z[rows.stack])
    inner, outer = np.array([rows.r_min, rows.r_max]) * expansion / distance
    filters = annulus_filter(inner, outer) * expansion[:, np.newaxis] ** 2
    per_cluster = 1 / noise.clusters + (0 if noise.randoms is None else 1 / noise.randoms)
    # The white noise that gives each row its variance, with the holes and edges that it has.
    white = noise.shape_variance * np.pi * (outer**2 - inner**2) / per_cluster[rows.stack]
    white /= expansion**4
    density = universe.mean_density / PC2_PER_MPC2

    def integral(first: FloatArray, spectrum: FloatArray, second: FloatArray) -> FloatArray:
        return (first * spectrum * _ELL_WEIGHT) @ second.T

    for z_range in {each.z_range for each in rows.stacks}:
        members = [k for k, each in enumerate(rows.stacks) if each.z_range == z_range]
        own = np.flatnonzero(np.isin(rows.stack, members))
        z = np.average(mean_z[members], weights=noise.clusters[members])
        chi = float(universe.distance(z))
        power = universe.power(_ELL / chi, np.array([z]), nonlinear=True)[0] / chi**2
        source_z = float(np.mean([rows.stacks[k].source_z for k in members]))
        matter = density**2 * _line_of_sight_power(universe, z, source_z, depth)
        # Clusters that are spread evenly over this thickness have the same spread in distance.
        nodes = [rows.stacks[k].nodes for k in members]
        mean_square = np.mean([each.weight @ each.z**2 for each in nodes])
        spread = np.sqrt(12 * abs(mean_square - np.mean(mean_z[members] ** 2)))
        clustering = power / (max(spread, 0.01) * universe.distance_slope(z))

        block, biased = np.ix_(own, own), filters[own] * halos.bias[rows.stack[own], np.newaxis]
        shared = biased * np.sqrt(white[own, np.newaxis])
        terms.shapes[block] += integral(shared, clustering, shared) / noise.area
        mass = halos.mass[rows.stack[own], np.newaxis]
        extent = _ELL / chi * halo_radius(mass, universe.mean_density)
        own_halo = mass / PC2_PER_MPC2 / chi**2 / (1 + _MEAN_SQUARE_RADIUS * extent**2 / 6)
        crossed = biased * density * power + filters[own] * own_halo
        terms.structure[block] = integral(biased, clustering * matter, biased) / noise.area
        terms.structure[block] += integral(crossed, np.ones(1), crossed) / noise.area
        for k in members:
            own = np.flatnonzero(rows.stack == k)
            block, filtered = np.ix_(own, own), filters[own]
            terms.structure[block] += per_cluster[k] * integral(filtered, matter, filtered)
            halo = StackHalos(*(each[k] for each in halos))
            radius = lensing.mean_radius(inner[own], outer[own]) * universe.distance(mean_z[k])
            scatter, column = _halo_scatter(universe, halo, mean_z[k], radius)
            # The matter that gathers about a cluster lenses as so much more of the line of sight.
            enhanced = filtered * np.sqrt(_POWER_RESPONSE * column)[:, np.newaxis]
            neighbours = integral(enhanced, density**2 * power, enhanced)
            scatter = scatter * np.outer(expansion[own], expansion[own]) ** 2
            terms.halos[block] = (scatter + neighbours) / noise.clusters[k]
    return terms


def planned_profiles(
    data: DataSet, density: float, source_z: float, shape_noise: float
) -> Profiles:
    """Return an empty stack of each sample in DES's annuli, with the noise of planned sources.

    Notes
    -----
    Sources of `density` n per square arcminute, each with the rms `shape_noise` s, give N clusters
    the variance (s Sigma_crit)^2 / (n N A) in an annulus of solid angle A.
    """
    samples, edges = data.samples, lensing.DES_RADII[4:]
    behind = max(each.z_range[1] for each in samples)
    if not (0 < density <= 1000 and behind < source_z <= 10 and 0 < shape_noise <= 1):
        raise InputError(
            "--sources takes up to 1,000 per square arcminute, a redshift from the clusters' "
            f"{behind:g} to 10, and a shape noise of up to 1. DES's are about 6 0.7 0.26."
        )
    if data.survey.area is None or any(each.split_index is not None for each in samples):
        raise InputError(
            "--sources needs samples that are not split, and their area. Measure again with "
            "[region] area and no [split]."
        )
    stack, annulus = np.indices((len(samples), len(edges) - 1)).reshape(2, -1)
    z, counts = np.array([(each.mean_z, each.count) for each in samples]).T
    lens, source = (fiducial_distance(x, *lensing.DES_COSMOLOGY) for x in (z, np.array(source_z)))
    per_square_mpc = density / ARCMIN**2 * counts * ((1 + z) / lens) ** 2
    level = (shape_noise / inverse_critical_density(z, lens, source)) ** 2 / per_square_mpc
    variance = level[stack] / (np.pi * np.diff(edges**2)[annulus])
    # Any measured bins of sources keep their parameters, which the pipeline may have.
    if bins := data.profiles.sources if data.profiles else None:
        trends = np.tile(bins.trends.mean(axis=0), (len(stack), 1))
        bins = lensing.SourceBins(bins.errors, trends, 0 * variance)
    stacks = [lensing.Stack(x.z_range, x.richness_range, x.nodes, source_z) for x in samples]
    return Profiles(
        stack,
        edges[annulus],
        edges[annulus + 1],
        0 * variance,
        np.diag(variance),
        *lensing.DES_COSMOLOGY,
        comoving=False,
        stacks=tuple(stacks),
        sources=bins,
        noise=Noise(variance, counts, data.survey.area),
    )


def _line_of_sight_power(universe: Universe, z: float, source_z: float, depth: float) -> FloatArray:
    """Return the convergence's spectrum, times (Sigma_crit / mean density)^2 at the clusters.

    Notes
    -----
    Limber's approximation: the integral over distance chi of P(ell / chi) / chi^2, times the
    square of that matter's lensing efficiency over the clusters'.
    """
    lens, source = universe.distance(z), universe.distance(source_z)
    near, far = np.maximum(lens - depth, 0), np.minimum(lens + depth, source)
    nodes, weights = leggauss(24)
    chi = near + (far - near) * (nodes + 1) / 2
    at = np.interp(chi, universe.chi, universe.z)
    efficiency = inverse_critical_density(at, chi, source) * (1 + at) ** 2
    efficiency /= inverse_critical_density(z, lens, source) * (1 + z) ** 2
    power = [universe.power(_ELL / x, at[[k]], nonlinear=True)[0] for k, x in enumerate(chi)]
    return (weights * (far - near) / 2 * (efficiency / chi) ** 2) @ np.array(power)


def _halo_scatter(
    universe: Universe, halo: StackHalos, z: float, radius: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the covariance of single halos' DeltaSigma, and their two-halo column in Mpc.

    Halos differ in mass, concentration and orientation, each log-normal, and in being miscentred.
    """
    deviates, shares = hermegauss(5)
    mass = halo.mass * np.exp(halo.scatter * (deviates - halo.scatter / 2))
    mass = mass[:, np.newaxis, np.newaxis]
    concentration = profiles.duffy08_concentration(mass * universe.h0, z)
    concentration = concentration * np.exp(profiles.CONCENTRATION_SCATTER * deviates)[:, np.newaxis]
    mean_density, none = np.array(universe.mean_density), np.zeros(())
    one_halo = nfw_correlation(RADII, mass, concentration, mean_density, none, none)
    project = Projector.onto(np.clip(radius, 0.01, 200))
    offsets = miscentring(np.array([0.0, 1.0]), np.full(2, _OFFSET * (1 + z)))
    signals = project(one_halo.reshape(-1, 1, len(RADII)) * RADII**2, offsets)[1]
    signals = signals.reshape(-1, len(radius)) * mean_density / PC2_PER_MPC2
    chance = np.einsum("i,j,k->ijk", shares, shares, [1 - _MISCENTRED, _MISCENTRED]).ravel()
    chance /= chance.sum()
    mean, square = chance @ signals, (signals.T * chance) @ signals
    matter = profiles.matter_correlation(universe, np.array([z]), RADII[np.newaxis])[0]
    column = halo.bias * project(matter * profiles.TWO_HALO_TAPER)[0]
    return (1 + _ORIENTATION_SCATTER**2) * square - np.outer(mean, mean), np.maximum(column, 0)
