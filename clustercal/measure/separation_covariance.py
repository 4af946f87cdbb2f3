"""Give the rows of xi(R, pi) their analytic covariance, with the amplitudes that they show."""

from dataclasses import replace

import numpy as np
import scipy  # loads scipy.optimize, which is slow to import, on first use
from threadpoolctl import threadpool_limits

from clustercal.arrays import FloatArray
from clustercal.data import DataSet
from clustercal.data.line_of_sight import LineOfSight, SeparationCovariance
from clustercal.measure.analytic import _universe
from clustercal.measure.area import paired_areas
from clustercal.model import Model
from clustercal.parameters import BOOST
from clustercal.parts import Point
from clustercal.probes.line_of_sight_covariance import geometry_terms
from clustercal.selection.boost import trend_terms
from clustercal.selection.population import Clusters

# Loose priors on ln(bias), its slopes with ln(richness) and ln(1 + z), the boost and the mask.
_CENTRE = np.array([1.1, 0.4, 1.0, 0.1, 0.0])
_WIDTH = np.array([0.7, 0.15, 1.5, 0.3, 0.1])
# Sample variance, as a share of xi, for weighing the rows before their covariance is known.
_ROUGH_SHARE = 0.1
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
        point = Point({BOOST.key: x[3]}, universe)
        return probe.predict(point, Clusters(np.exp(design @ x[:3])))

    def residuals(x: FloatArray) -> FloatArray:
        # The last unknown is a constant from the mask.
        misfit = (1 + predict(x)) * (1 + x[4]) - 1 - rows.xi
        return np.append(misfit / rough_error, (x - _CENTRE) / _WIDTH)

    # One thread keeps the file the same whatever the number of cores.
    with threadpool_limits(1, "blas"):
        usual = np.maximum(predict(_CENTRE), 0)
        rough_error = np.sqrt(rows.shot_variance * (1 + usual) + (_ROUGH_SHARE * usual) ** 2)
        x = scipy.optimize.least_squares(residuals, _CENTRE, ftol=1e-6).x
        bias, xi = np.exp(design @ x[:3]), predict(x)
        cell, four, three = geometry_terms(data, universe, area, bias, x[3])
    noise, crowding = np.diag(data.shot_noise), 1 + HIERARCHICAL_Q * np.maximum(xi, 0)  # type: ignore[arg-type]
    factors = SeparationCovariance(xi, bias, noise, crowding, cell, four, three)
    return replace(data, line_of_sight=replace(measured, factors=factors))
