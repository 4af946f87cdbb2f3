"""The mean w(theta) of a mock, from its own field and selection.

This shares no projection code with the theory, so it tells a fault of one from that of the other.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from numpy.polynomial.legendre import leggauss
from scipy.integrate import cumulative_trapezoid
from scipy.spatial import KDTree
from scipy.special import ndtr

from clustercal.arrays import FloatArray
from clustercal.cosmology.correlation import correlation_table
from clustercal.data import Correlations, Sample
from clustercal.mocks import population, survey
from clustercal.mocks.lightcone import MockPlan

_SHELL = 3.0  # Mpc: the thickness of the shells that are summed along the line of sight
_SEPARATIONS = np.geomspace(0.1, 20_000, 1500)  # Mpc, at which correlations are tabulated
_LATTICE_REACH = 300.0  # Mpc; within every box, and far beyond any effect of the cells


def selection(plan: MockPlan, sample: Sample, edges: FloatArray) -> FloatArray:
    """Return a sample's number, summed bias, summed boost b and sensitivity to displacement.

    Each is per steradian, for shells between the distances `edges`. The last is the change in the
    number when the shell's clusters all seem 1 Mpc farther away.
    """
    settings = plan.settings
    ln_low, ln_high = np.log(np.clip(sample.richness_range, *settings.richness.range))
    x, weight = leggauss(12)
    richness = np.exp((ln_low + ln_high + x * (ln_high - ln_low)) / 2)[:, np.newaxis]
    z_edges = np.interp(edges, plan.chi, plan.z)
    z = (z_edges[1:] + z_edges[:-1]) / 2
    number, bias, boost = (
        population.tabulated(plan.richness, plan.z, table)(richness, z)
        for table in (plan.density, plan.bias, plan.boost)
    )
    number *= np.outer(weight * (ln_high - ln_low) / 2, np.diff(edges**3) / 3)

    scatter, share = hermegauss(3)
    spread = np.exp(settings.photoz.scatter * scatter)[:, np.newaxis, np.newaxis]
    mean = spread * plan.mean_photoz_pull(*np.broadcast_arrays(richness, z))

    def below(edge: float, true: FloatArray) -> FloatArray:
        at = np.array(edge) if settings.photoz.unbiased_at == "observed" else true
        error = spread * survey.typical_error(settings, richness, at)
        # The floor spreads a spectroscopic edge over the shell that holds it.
        deviate = (edge - true) / np.maximum(error, np.diff(z_edges) / 2)
        return np.average(ndtr(deviate - mean), 0, share)

    low, high = np.clip(sample.z_range, *settings.mock.redshift)
    inner, chance, outer = (
        below(high, true) - below(low, true) for true in (z_edges[:-1], z, z_edges[1:])
    )
    terms = [chance, chance * bias, chance * bias * boost, (outer - inner) / np.diff(edges)]
    return np.sum(number * terms, axis=1)


def _correlations(plan: MockPlan) -> FloatArray:
    """Return xi, the mean infall, and the displacements' correlations along and across a pair."""
    r, table = _SEPARATIONS, correlation_table(plan.universe, plan.z[0], plan.z[-1])
    xi = table.at(table.multipoles[0], np.array(np.mean(plan.settings.mock.redshift)), r)
    within = r < _LATTICE_REACH
    xi[within] = plan.field.correlation(r[within])
    enclosed = cumulative_trapezoid(xi * r**2, r, initial=0)
    beyond = cumulative_trapezoid(xi * r, r, initial=0)
    trace = enclosed / r + beyond[-1] - beyond
    across = cumulative_trapezoid(trace * r**2, r, initial=0) / r**3
    return np.array([xi, enclosed / r**2, trace - 2 * across, across])


def _edges(plan: MockPlan) -> FloatArray:
    return np.linspace(plan.chi[0], plan.chi[-1], int(np.ptp(plan.chi) / _SHELL))


def expected_samples(plan: MockPlan, samples: Sequence[Sample]) -> tuple[FloatArray, FloatArray]:
    """Return each sample's mean count and mean bias, in a footprint of one depth."""
    number, biased, *_ = np.sum([selection(plan, each, _edges(plan)) for each in samples], 2).T
    return number * plan.sky.area, biased / number


def _projector(plan: MockPlan, samples: Sequence[Sample]) -> Callable[[float], FloatArray]:
    """Return the function that gives w at an angle, indexed [sample, sample]."""
    edges = _edges(plan)
    chi = (edges[1:] + edges[:-1]) / 2
    growth, rate = (np.interp(chi, plan.chi, each) for each in (plan.growth, plan.growth_rate))
    shells = np.stack([selection(plan, each, edges) for each in samples], axis=1)
    biased, boosted, moved = shells[1:] * growth / shells[0].sum(axis=1, keepdims=True)
    moved = moved * rate
    if plan.finder:
        # A shell's clusters respond to the matter in all the shells that their cylinders cross.
        width = edges[1] - edges[0]
        reach = int(plan.finder.reach / width) + 1
        offsets = width * np.arange(-reach, reach + 1)
        kernel = np.interp(offsets, plan.finder.steps, plan.finder.weights, 0, 0)
        chi = chi[0] + width * np.arange(-reach, len(chi) + reach)
        biased, moved = (np.pad(each, ((0, 0), (reach, reach))) for each in (biased, moved))
        biased += [np.convolve(each, kernel / kernel.sum()) for each in boosted]
    tables, chi_a, chi_b = _correlations(plan), chi[:, np.newaxis], chi

    def every_pair(theta: float) -> FloatArray:
        cosine = np.cos(theta)
        r = np.sqrt(chi_a**2 + chi_b**2 - 2 * chi_a * chi_b * cosine)
        xi, infall, along, across = (np.interp(r, _SEPARATIONS, table) for table in tables)
        mu = (chi_b - chi_a * cosine) / r
        mixed = biased @ (-infall * mu) @ moved.T
        velocities = across * cosine - (along - across) * mu * mu.T
        return biased @ xi @ biased.T + mixed + mixed.T + moved @ velocities @ moved.T

    return every_pair


def expected_wtheta(plan: MockPlan, samples: Sequence[Sample], rows: Correlations) -> FloatArray:
    """Return the mean over realisations of each row, before the integral constraint.

    It is linear in the velocities, and holds for samples cut in richness and redshift alone, in a
    footprint of one depth.
    """
    every_pair = _projector(plan, samples)
    x, weight = leggauss(4)
    bins, which = np.unique([rows.theta_min, rows.theta_max], axis=1, return_inverse=True)
    angles = bins[0, :, np.newaxis] * (bins[1] / bins[0])[:, np.newaxis] ** ((x + 1) / 2)
    means = [
        np.average([every_pair(each) for each in theta], 0, weight * theta * np.sin(theta))
        for theta in angles
    ]
    return np.array(means)[which, rows.first, rows.second]


def integral_constraint(plan: MockPlan, samples: Sequence[Sample]) -> FloatArray:
    """Return the mean of w over all pairs of points in the footprint, indexed [sample, sample].

    A measurement takes the mean density from the survey, and so falls short by about this much.
    It is also the covariance of the samples' fractional counts, less the Poisson term.
    """
    directions = plan.sky.directions.T
    edges = np.append(0, np.geomspace(1e-3, np.pi, 60))
    first, second = map(KDTree, np.array_split(directions, 2))
    pairs = first.count_neighbors(second, 2 * np.sin(edges[1:] / 2), cumulative=False)
    theta, every_pair = np.sqrt((edges[1:] ** 2 + edges[:-1] ** 2) / 2), _projector(plan, samples)
    return np.average([every_pair(each) for each in theta[pairs > 0]], 0, pairs[pairs > 0])
