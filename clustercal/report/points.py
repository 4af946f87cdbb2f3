"""What each sample or lensing bin says by itself, to be drawn over the fitted relation.

Every other parameter is held at its posterior mean, so these errors leave out what points share.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.interpolate import CubicSpline

from clustercal.arrays import FloatArray
from clustercal.data import Nodes
from clustercal.errors import InputError
from clustercal.optimise import slopes
from clustercal.parameters import LN_A, OCCUPATION, RICHNESS_MASS
from clustercal.parts import Point
from clustercal.report.results import CLUSTERING, Result

# The parameter that scales all masses in each model, and a step in it of about 1 in ln M.
_AMPLITUDES = {
    LN_A.key: 1.0,
    RICHNESS_MASS[0].key: -0.7,
    OCCUPATION[0].key: 0.43,
    "richness_model.ln_amplitude": -0.7,
}
_LN_MASS_SHIFTS = np.linspace(-2.5, 2.0, 46)


class MassPoints(NamedTuple):
    """`ln_mass` is of M200m / Msun, moved along the relation from `z` to the pivot's redshift.

    It is indexed [(-1 sigma, best, +1 sigma), point], and is infinite where the data set no bound.
    """

    method: str
    richness: FloatArray
    z: FloatArray
    ln_mass: FloatArray


def measured_biases(result: Result) -> tuple[FloatArray, FloatArray] | None:
    """Return each sample's bias and its error, from a fit of the pairs in which all are free.

    Where the pairs are too few to settle that fit, as in sparse SZ samples, there are none.
    """
    posterior = result.posterior
    name = next((each for each in CLUSTERING if posterior.fitted_rows(each)), None)
    if name not in posterior.model.parts or not result.chain.converged:
        return None
    probe, (point, clusters) = posterior.model.part(name), posterior.at(result.centre)
    keep: Callable[[FloatArray], FloatArray] = (
        posterior.fitted_rows(name).merge
        if name == "line_of_sight"
        else (lambda w: w[..., posterior.kept(name)])
    )

    def theory(biases: FloatArray) -> FloatArray:
        return np.array([keep(probe.predict(point, replace(clusters, bias=b))) for b in biases])

    bias = np.array(clusters.bias)
    data, inverse = (
        posterior.at_start("data_vector", f"{name}_{each}")
        for each in ("data", "inverse_covariance")
    )
    # Whatever a user's own modules add to the theory stays as it is.
    data = data - posterior.predict(result.centre, name) + theory(bias[np.newaxis])[0]
    bounds = np.full_like(bias, 0.1), np.full_like(bias, np.inf)
    for _ in range(20):
        slope = slopes(theory, bias, np.full_like(bias, 1e-3), bounds)
        # The floor gives a sample that the cuts leave out a vast error, and no singular matrix.
        covariance = np.linalg.inv(slope @ inverse @ slope.T + 1e-6 * np.eye(len(bias)))
        step = covariance @ slope @ inverse @ (data - theory(bias[np.newaxis])[0])
        error, before = np.sqrt(np.diag(covariance)), bias
        bias = np.maximum(bias + np.clip(step, -1, 1), bounds[0])
        if np.all(abs(bias - before) < 0.01 * error):
            return np.where(error < 100, bias, np.nan), error
    return None


def _means(nodes: Sequence[Nodes]) -> FloatArray:
    return np.transpose([[each.richness, each.z] @ each.weight for each in nodes])


def _with_other_masses(result: Result) -> Point | None:
    """Return a batch of points that differ from the posterior's mean by a factor on all masses."""
    population, (point, _) = result.posterior.model.population, result.posterior.at(result.centre)
    for each in population.parameters if population else ():
        if step := _AMPLITUDES.get(each.key):
            column = point.get(each) + step * _LN_MASS_SHIFTS[:, np.newaxis]
            return point._replace(values={**point.values, each.key: column})
    return None


def _from_clustering(result: Result, batch: Point, pivot_z: float) -> list[MassPoints]:
    model = result.posterior.model
    if model.population is None or (measured := measured_biases(result)) is None:
        return []
    modelled = ~model.population.is_free
    richness, z = _means([each.nodes for each in model.population.modelled])
    curves = model.clusters(batch).bias[:, modelled]
    ln_mass = model.masses(batch, richness, pivot_z).ln_mass[:, 0]
    levels = (measured[0] + np.outer([-1, 0, 1], measured[1]))[:, modelled]
    found = [
        np.interp(level, curve, masses, -np.inf, np.inf)
        for level, curve, masses in zip(levels.T, curves.T, ln_mass.T, strict=True)
    ]
    return [MassPoints("clustering", richness, z, np.transpose(found))]


def _from_profiles(result: Result, batch: Point, pivot_z: float) -> list[MassPoints]:
    model = result.posterior.model
    if "profiles" not in model.parts:
        return []
    probe = model.part("profiles")
    stacks = np.unique(probe.rows.stack[probe.kept])
    richness, z = _means([probe.rows.stacks[each].nodes for each in stacks])
    residual = probe.rows.delta_sigma - model.predict(batch, "profiles")
    ln_mass, found = model.masses(batch, richness, pivot_z).ln_mass[:, 0], []
    for stack, masses in zip(stacks, ln_mass.T, strict=True):
        own = probe.kept & (probe.rows.stack == stack)
        weighted = np.linalg.solve(probe.covariance[np.ix_(own, own)], residual[:, own].T).T
        fine = np.linspace(masses[0], masses[-1], 2000)
        chi2 = CubicSpline(masses, np.vecdot(residual[:, own], weighted))(fine)
        fine[[0, -1]] = -np.inf, np.inf
        allowed = fine[chi2 < chi2.min() + 1]
        found.append([allowed[0], fine[chi2.argmin()], allowed[-1]])
    return [MassPoints("lensing", richness, z, np.transpose(found))]


def bin_centres(result: Result, ranges: FloatArray) -> FloatArray:
    """Return the mean richness of the samples with each range or, lacking any, a typical one.

    That is the mean for dN / d richness falling as the fourth power, as redMaPPer's nearly does.
    """
    samples = result.posterior.data.samples
    means = _means([each.nodes for each in samples])[0]
    edges = np.array([each.richness_range for each in samples])
    same = np.isclose(ranges[:, np.newaxis], edges, rtol=0.01).all(axis=-1)
    typical = 1.5 * np.diff(ranges**-2.0)[:, 0] / np.diff(ranges**-3.0)[:, 0]
    return np.where(same.any(1), same @ means / np.maximum(same.sum(1), 1), typical)


def _from_lensing_masses(result: Result, pivot_z: float) -> list[MassPoints]:
    posterior = result.posterior
    if "lensing" not in posterior.model.parts:
        return []
    table = posterior.data.require("lensing_masses")
    richness = bin_centres(result, table.richness_ranges)
    fitted = posterior.model.masses(posterior.at(result.centre)[0], richness, pivot_z).ln_mass[0]
    excess = table.log10_mass - posterior.predict(result.centre, "lensing")
    levels = excess + np.outer([-1, 0, 1], np.sqrt(np.diag(table.covariance)))
    return [MassPoints("lensing", richness, table.z_ranges.mean(1), fitted + np.log(10) * levels)]


def mass_points(result: Result, pivot_z: float) -> list[MassPoints]:
    """Return the masses of single bins, by each method that the chain fits."""
    if (batch := _with_other_masses(result)) is None:
        return []
    try:
        found = [*_from_clustering(result, batch, pivot_z), *_from_profiles(result, batch, pivot_z)]
    except InputError:  # The batch reaches beyond the masses that the model tabulates.
        found = []
    return found + _from_lensing_masses(result, pivot_z)
