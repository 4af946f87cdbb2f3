"""What every statistic gives, and the table of statistics."""

from collections.abc import Callable
from importlib import import_module

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use

from clustercal.arrays import FloatArray
from clustercal.errors import choose
from clustercal.parameters import PHOTOZ_SCALE, Parameter
from clustercal.parts import Context, Part, Point
from clustercal.selection.population import Clusters

# Each statistic's name, and its class within this package, which is imported on first use.
STATISTICS = {
    "line_of_sight": "xi_rp_pi.prediction:LineOfSightProbe",
    "wtheta": "wtheta.prediction:WthetaProbe",
    "galaxy_wtheta": "wtheta.galaxies:GalaxyWthetaProbe",
    "counts": "counts.prediction:CountsProbe",
    "cells": "cells.prediction:CellProbe",
    "lensing": "lensing.masses:LensingMassProbe",
    "profiles": "lensing.profiles:ProfileProbe",
}


class Statistic(Part):
    """One statistic of the clusters. An instance is set up for one data set and one model."""

    def predict(self, point: Point, clusters: Clusters) -> FloatArray:
        """Return the statistic's mean, with the data's rows on the last axis."""
        raise NotImplementedError


def statistic_class(name: str) -> type[Statistic]:
    """Return the class of one of the `STATISTICS`."""
    module, _, attribute = choose(STATISTICS, name, "The statistic").partition(":")
    return getattr(import_module(f"clustercal.statistics.{module}"), attribute)


def photoz_scales(
    context: Context, parameter: Parameter = PHOTOZ_SCALE, count: int = 12
) -> tuple[FloatArray, Callable[[Point], FloatArray]]:
    """Return factors on the photo-z errors to tabulate, and a function that gives their weights."""
    low, high = context.range_of(parameter)
    # Even steps in the square root crowd the scales near zero, where the correlations bend most.
    scales = np.linspace(low**0.5, high**0.5, count if high > low else 1) ** 2
    spline = scipy.interpolate.CubicSpline(scales, np.eye(len(scales))) if high > low else None
    only = np.ones(1)

    def weights(point: Point) -> FloatArray:
        scale = context.within_range(point, parameter)
        return only if spline is None else spline(scale if np.ndim(scale) == 0 else scale[:, 0])  # type: ignore[index]

    return scales, weights
