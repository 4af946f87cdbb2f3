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
from clustercal.parameters import BOOST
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
_STEP = 1e-4
# Clusters' three-point function is about this times the products of their two-point functions.
HIERARCHICAL_Q = 0.5


def add_separation_covariance(data: DataSet) -> DataSet:
    """Return `data` with the covariance of xi(R, pi), from a smooth fit to those rows.

    The fit has five numbers, so that no row's error follows its own noise.
    """
    measured: LineOfSight = data.require("line_of_sight")
    rows, probe = measured.rows, Model(data, None).part("line_of_sight")
    universe = _universe(data.samples)
    count = np.array([each.count for each in data.samples])
    design = trend_terms(data)
    design = np.column_stack([np.ones(len(count)), design - count @ design / count.sum()])
    area = float(paired_areas(data.require("wtheta")).max())

    def predict(x: FloatArray) -> FloatArray:
        point = Point({BOOST.key: x[:, 3:4]}, universe)
        return probe.predict(point, Clusters(np.exp(x[:, :3] @ design.T)))

    def residuals(x: FloatArray) -> FloatArray:
        misfit = (1 + predict(x)) * (1 + x[:, 4:]) - 1 - rows.xi
        return np.hstack([misfit / rough_error, (x - _CENTRE) / _WIDTH])

    # One thread keeps the file the same whatever the number of cores.
    with threadpool_limits(1, "blas"):
        usual = np.maximum(predict(_CENTRE[np.newaxis])[0], 0)
        rough_error = np.sqrt(rows.shot_variance * (1 + usual) + (_ROUGH_SHARE * usual) ** 2)
        x = least_squares(residuals, _CENTRE, _STEP)[0].point
        bias, [xi] = np.exp(design @ x[:3]), predict(x[np.newaxis])
        noise = np.diag(data.shot_noise)  # type: ignore[arg-type]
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
    """Return modes [row, slice] for any scatter in amplitude that only the jackknife finds.

    Notes
    -----
    Fields that are far from Gaussian mostly move all the rows of a slice together. The jackknife
    of a long vector is noisy, but that of one amplitude per slice is not. The modes lie along the
    model itself, so they widen a fit's errors without pulling on it.
    """
    measured: LineOfSight = data.require("line_of_sight")
    if measured.realisations is None:
        return measured.analytic.modes
    rows, slices = measured.rows, np.array([each.slice_index for each in data.samples])
    ends = slices[[rows.first, rows.second]]
    shapes = np.array([measured.analytic.xi * (ends == s).mean(axis=0) for s in np.unique(ends)])
    merged = merge_sparse_rows(data, np.ones(len(rows.xi), dtype=bool))
    covariance, mask = merged.covariance(measured), merged(mask_modes(data.samples, measured).T)
    weights = scipy.linalg.solve(covariance + mask.T @ mask, merged(shapes).T, assume_a="pos")
    weights /= np.vecdot(weights.T, merged(shapes))
    predicted = np.vecdot(weights.T @ covariance, weights.T)
    found = (len(measured.realisations) - 1) * (merged(measured.realisations) @ weights).var(axis=0)
    return shapes.T * np.sqrt(max(np.mean(found / predicted) - 1, 0) * predicted)
