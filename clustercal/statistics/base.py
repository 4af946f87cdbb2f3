"""What every statistic gives, and the table of statistics."""

from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use

from clustercal.arrays import FloatArray
from clustercal.data import DataSet
from clustercal.errors import InputError, choose
from clustercal.parameters import PHOTOZ_SCALE, Parameter
from clustercal.parts import Context, Part, Point
from clustercal.plugins import load
from clustercal.selection.population import Clusters, Population

if TYPE_CHECKING:
    from clustercal.inference.posterior import Posterior
    from clustercal.measure.blinding import Blinder
    from clustercal.measure.core import Catalogues
    from clustercal.measure.settings import Settings
    from clustercal.report.mass_figures import MassPoints
    from clustercal.report.page import Finding, Plot
    from clustercal.report.results import Result
    from clustercal.report.verdict import NullTest

# Each statistic's name and class, in the order in which they are measured.
STATISTICS = {
    "wtheta": "wtheta.prediction:WthetaProbe",
    "line_of_sight": "xi_rp_pi.prediction:LineOfSightProbe",
    "galaxy_wtheta": "wtheta.prediction:GalaxyWthetaProbe",
    "profiles": "lensing.prediction:ProfileProbe",
    "lensing": "lensing.prediction:LensingMassProbe",
    "cells": "cells.prediction:CellProbe",
    "counts": "counts.prediction:CountsProbe",
}
# Factors on the photo-z errors for which a table is made, and their weights at a point.
PhotozCases = tuple[FloatArray, Callable[[Point], FloatArray]]


class Statistic(Part):
    """One statistic of the clusters, from the catalogue to the figure.

    An instance is set up for one data set and one model, and predicts. The class does the steps
    that come before any fit. `clustercal measure` takes every statistic through each in turn, and
    a step that a statistic does not define leaves the data as they are.
    """

    # The class that holds its cuts and ln L, as ``module:name`` within this package.
    likelihood: ClassVar[str]
    # Further columns of the clusters' file that `measure` reads.
    columns: ClassVar[tuple[str, ...]] = ()
    # For a user's statistic, the model of the clusters, which a fit sets before it predicts.
    population: Population | None = None
    # Whether other statistics' blind errors rest on this one's blind values.
    is_blinded_first: ClassVar[bool] = False
    # What a report calls it, and what it measures: clustering, counts or lensing.
    title: ClassVar[str] = ""
    measures: ClassVar[str] = ""
    # Whether its rows are pairs of tracers, in bins of separation.
    is_of_pairs: ClassVar[bool] = False
    # Whether it can tell the boost of optical selection from mass by itself.
    measures_boost: ClassVar[bool] = False
    # Why a fit of it alone gives no masses of real optical clusters, if it does not.
    fails_for_optical: ClassVar[str] = ""
    # Words that mark those of a measurement's cautions that concern only what it `measures`.
    own_cautions: ClassVar[tuple[str, ...]] = ()
    # The section of a report that shows its `figures`.
    section: ClassVar[str] = "Data and model"

    def predict(self, point: Point, clusters: Clusters) -> FloatArray:
        """Return the statistic's mean, with the data's rows on the last axis."""
        raise NotImplementedError

    def figures(self, result: "Result", number: int) -> "list[Plot] | None":
        """Draw the data against one fit, the report's `number`-th. None gets a plain figure."""
        return None

    @classmethod
    def data_figures(
        cls, results: "Sequence[Result]", alike: "Sequence[Result]"
    ) -> "dict[str, list[Plot]]":
        """Draw the first result's data against all fits of them, `alike`, by section."""
        return {}

    @classmethod
    def null_tests(cls, result: "Result") -> "list[NullTest]":
        """Test what its record says that a fit did not use, whether or not it is fitted."""
        return []

    @classmethod
    def findings(cls, result: "Result") -> "list[Finding]":
        """Return what the verdict must say of a converged fit that has this statistic."""
        return []

    @classmethod
    def citations(cls, posterior: "Posterior") -> list[str]:
        """Return the works behind a fit that has this statistic."""
        return []

    @classmethod
    def bin_masses(cls, result: "Result", shifted: Point | None, z: float) -> "list[MassPoints]":
        """Return the mass that each bin gives alone, if it can, moved along the relation to `z`.

        `shifted` is a batch of points, which differ only in a factor on all masses.
        """
        return []

    @classmethod
    def scale_cuts(cls, posterior: "Posterior") -> dict[str, Callable[[], dict[str, Any]]]:
        """Name each end of the fitted scales, with a function that gives a fit without it.

        That returns the changed `options` or `data` of the pipeline.
        """
        return {}

    @classmethod
    def check_size(cls, catalogues: "Catalogues") -> list[str]:
        """Refuse a measurement that cannot finish, before any starts. Return any cautions."""
        return []

    @classmethod
    def measure(cls, data: DataSet, catalogues: "Catalogues") -> DataSet:
        """Return `data` with this statistic's record."""
        return data

    @classmethod
    def add_covariance(cls, data: DataSet, settings: "Settings") -> DataSet:
        """Return `data` with the covariance that fits use. For blind data it follows `blind`."""
        return data

    @classmethod
    def blind(cls, hidden: DataSet, blinder: "Blinder") -> DataSet:
        """Return `hidden` with the record shifted. `Storage.when_blind` says which fields."""
        return hidden

    @classmethod
    def match_chi2(cls, hidden: DataSet, true: DataSet) -> DataSet:
        """Return `hidden` with the true goodness of fit, if its covariance follows the shift."""
        return hidden

    @classmethod
    def summary(cls, data: DataSet) -> list[str]:
        """Return the lines that a measurement prints. They must not show a blinding shift."""
        return []


def imported(name: str) -> Any:
    """Return ``module:name`` from within this package."""
    module, _, attribute = name.partition(":")
    return getattr(import_module(f"clustercal.statistics.{module}"), attribute)


def deferred(name: str) -> Any:
    """Return the function ``module:name`` as a step of a statistic, to be imported on first use.

    So a fit never loads the pair counters, nor a measurement Matplotlib.
    """
    return staticmethod(lambda *arguments: imported(name)(*arguments))


def statistic_class(name: str) -> type[Statistic]:
    """Return the class of one of the `STATISTICS`."""
    return imported(choose(STATISTICS, name, "The statistic"))


def statistics_among(names: Iterable[str]) -> dict[str, type[Statistic]]:
    """Return the class of each of the `STATISTICS` that is among some likelihoods' names."""
    return {name: statistic_class(name) for name in names if name in STATISTICS}


def own_statistic(text: str) -> type[Statistic]:
    """Return a user's class, named as ``file.py:name``."""
    if not (isinstance(kind := load(text), type) and issubclass(kind, Statistic)):
        raise InputError(
            f"{text} is no statistic. Make it a subclass of Statistic, from "
            "clustercal.statistics.base, or of clustercal.StackedStatistic."
        )
    return kind


def all_statistics(own: Sequence[str] = ()) -> list[type[Statistic]]:
    """Return the class of each of the `STATISTICS`, and then of a user's `own`."""
    return [*map(statistic_class, STATISTICS), *map(own_statistic, own)]


def photoz_scales(
    context: Context, parameter: Parameter = PHOTOZ_SCALE, count: int = 12
) -> PhotozCases:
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
