"""Give the rows of xi(R, pi) their analytic covariance, with the amplitudes that they show."""

from dataclasses import replace

import numpy as np
import scipy  # loads scipy.linalg, which is slow to import, on first use
from threadpoolctl import threadpool_limits

from clustercal.arrays import FloatArray
from clustercal.data import DataSet
from clustercal.data.line_of_sight import LineOfSight, SeparationCovariance
from clustercal.measure.analytic import _universe
from clustercal.measure.area import paired_areas
from clustercal.model import Model
from clustercal.optimise import least_squares
from clustercal.parameters import BOOST, galaxy_bias
from clustercal.parts import Point
from clustercal.probes.line_of_sight_covariance import geometry_terms, mask_modes
from clustercal.probes.merging import merge_sparse_rows
from clustercal.selection.boost import trend_terms
from clustercal.selection.population import Clusters

# Loose priors on ln(bias), its slopes with ln(richness) and ln(1 + z), the boost and the mask.
_CENTRE = np.array([1.1, 0.4, 1.0, 0.1, 0.0])
_WIDTH = np.array([0.7, 0.15, 1.5, 0.3, 0.1])
# Sample variance, as a share of xi, for weighing the rows before their covariance is known.
_ROUGH_SHARE = 0.1
_GALAXY_LN_BIAS = 0.5
_STEP = 1e-4
# Clusters' three-point function is about this times the products of their two-point functions.
HIERARCHICAL_Q = 0.5


def add_separation_covariance(data: DataSet) -> DataSet:
    """Return `data` with the covariance of xi(R, pi), from a smooth fit to those rows.

    The fit has five numbers, so that no row's error follows its own noise. Galaxies add their
    biases, and a mask term for each of their two kinds of row.
    """
    measured: LineOfSight = data.require("line_of_sight")
    rows, probe = measured.rows, Model(data, None).part("line_of_sight")
    universe = _universe(data.samples)
    count = np.array([each.count for each in data.samples])
    design = trend_terms(data)
    design = np.column_stack([np.ones(len(count)), design - count @ design / count.sum()])
    area = float(paired_areas(data.require("wtheta")).max())
    keys, n_masks = [galaxy_bias(each.name).key for each in data.galaxies], 2 * bool(data.galaxies)
    centre = np.r_[_CENTRE, np.zeros(n_masks), np.full(len(keys), _GALAXY_LN_BIAS)]
    width = np.r_[_WIDTH, np.full(n_masks, _WIDTH[4]), np.full(len(keys), _WIDTH[0])]
    of_galaxies = slice(len(centre) - len(keys), None)

    def predict(x: FloatArray) -> FloatArray:
        biases = dict(zip(keys, np.exp(x[:, of_galaxies].T[..., np.newaxis]), strict=True))
        point = Point({BOOST.key: x[:, 3:4], **biases}, universe)
        return probe.predict(point, Clusters(np.exp(x[:, :3] @ design.T)))

    def residuals(x: FloatArray) -> FloatArray:
        misfit = (1 + predict(x)) * (1 + x[:, 4 + measured.galaxy_ends]) - 1 - rows.xi
        return np.hstack([misfit / rough_error, (x - centre) / width])

    # One thread keeps the file the same whatever the number of cores.
    with threadpool_limits(1, "blas"):
        usual = np.maximum(predict(centre[np.newaxis])[0], 0)
        rough_error = np.sqrt(rows.shot_variance * (1 + usual) + (_ROUGH_SHARE * usual) ** 2)
        x = least_squares(residuals, centre, _STEP)[0].point
        bias, [xi] = np.exp(np.r_[design @ x[:3], x[of_galaxies]]), predict(x[np.newaxis])
        assert data.shot_noise is not None
        noise = np.r_[np.diag(data.shot_noise), [each.noise for each in data.galaxies]]
        factors = SeparationCovariance(
            xi,
            bias,
            noise,
            1 + HIERARCHICAL_Q * np.maximum(xi, 0),
            *geometry_terms(data, universe, area, bias, x[3]),
            modes=np.zeros((len(xi), 1)),
        )
        data = replace(data, line_of_sight=replace(measured, factors=factors))
        modes = _excess_modes(data)
    finished = replace(measured, factors=replace(factors, modes=modes), realisations=None)
    return replace(data, line_of_sight=finished)


def _excess_modes(data: DataSet) -> FloatArray:
    """Return modes [row, mode] for any scatter in amplitude that only the jackknife finds.

    Notes
    -----
    Fields that are far from Gaussian mostly move all the rows of a slice together. The jackknife
    of a long vector is noisy, but that of one amplitude per slice is not. The modes lie along the
    model itself, so they widen a fit's errors without pulling on it. With galaxies a slice has
    three amplitudes, for none, one and two galaxies in a pair, and so their ratios are held too.
    """
    measured: LineOfSight = data.require("line_of_sight")
    if measured.realisations is None:
        return measured.analytic.modes
    rows, slices = measured.rows, np.array([each.slice_index for each in data.tracers])
    ends, kind = slices[[rows.first, rows.second]], measured.galaxy_ends
    merged = merge_sparse_rows(data, np.ones(len(rows.xi), dtype=bool))
    covariance, mask = merged.covariance(measured), merged(mask_modes(data.tracers, measured).T)
    factor = scipy.linalg.cho_factor(covariance + mask.T @ mask)
    realisations = merged(measured.realisations)
    found: dict[int, list[tuple[FloatArray, FloatArray]]] = {}
    for index in np.unique(ends):
        share = (ends == index).mean(axis=0)
        kinds = np.unique(kind[share == 1] if np.any(share == 1) else 0)
        shapes = measured.analytic.xi * share * (kind == kinds[:, np.newaxis])
        weights = scipy.linalg.cho_solve(factor, merged(shapes).T)
        weights = weights @ np.linalg.inv(merged(shapes) @ weights)
        root = np.linalg.cholesky(weights.T @ covariance @ weights)
        pulls = np.linalg.solve(root, ((realisations - realisations.mean(axis=0)) @ weights).T)
        ratio = (len(realisations) - 1) / len(realisations) * pulls @ pulls.T
        found.setdefault(len(kinds), []).append((shapes.T @ root, ratio))
    modes = []
    for alike in found.values():
        excess, axes = np.linalg.eigh(np.mean([ratio for _, ratio in alike], axis=0))
        modes += [own @ axes * np.sqrt(np.maximum(excess - 1, 0)) for own, _ in alike]
    return np.hstack(modes)
