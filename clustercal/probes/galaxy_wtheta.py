"""The angular correlations of galaxies, with clusters and with themselves."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from clustercal.arrays import Arrays, FloatArray
from clustercal.cosmology.correlation import correlation_table
from clustercal.cosmology.universe import Universe
from clustercal.data import Correlations, DataSet, Sample
from clustercal.data.galaxies import Galaxies
from clustercal.errors import InputError
from clustercal.parameters import GALAXY_PHOTOZ_SCALE, PHOTOZ_SCALE
from clustercal.parts import Context, Point
from clustercal.probes.galaxies import GalaxyTerms, lensing_strength, magnification_slopes
from clustercal.probes.pair_sum import AngularTerms
from clustercal.probes.probe import Probe
from clustercal.probes.projection import (
    Physics,
    angular_nodes,
    cluster_wtheta,
    matter_templates,
    plan_projection,
    redshift_range,
)
from clustercal.selection.population import Clusters

_LENS_PLANES = 400
Some = TypeVar("Some", Sample, Galaxies)


def lensing_templates(data: DataSet, rows: Correlations, universe: Universe) -> FloatArray:
    """Return w of the first's density with the second's convergence, the reverse, and of both.

    Notes
    -----
    In Limber's approximation each is the integral over distance of two kernels times the projected
    correlation of matter. That of convergence is 3/2 Omega_m (H_0 / c)^2 (1 + z) chi times the mean
    of 1 - chi / chi_source over the sources behind (Bartelmann & Schneider 2001).
    """
    windows = [each.window for each in data.tracers]
    edges = np.linspace(0, redshift_range(windows)[1], _LENS_PLANES + 1)
    z = (edges[1:] + edges[:-1]) / 2
    chi, width = universe.distance(z), np.diff(universe.distance(edges))
    share = np.array([np.diff(each.cumulative(edges)) for each in windows])
    lensing = lensing_strength(universe, z) * chi * (share @ np.maximum(1 - chi / chi[:, None], 0))
    theta, weight = angular_nodes(np.c_[rows.theta_min, rows.theta_max], bin_average=True)
    table = correlation_table(universe, 0.0, float(edges[-1]))
    projected = np.vecdot(
        weight[:, None], table.at(table.projected, z[:, None], theta[:, None] * chi[:, None])
    )
    a, b = rows.first, rows.second
    kernels = share[a] * lensing[b], lensing[a] * share[b], lensing[a] * lensing[b] * width
    return np.vecdot(kernels, projected)


def _with_errors(tracer: Some, scale: float) -> Some:
    return replace(tracer, window=replace(tracer.window, sigma=scale * tracer.window.sigma))


class GalaxyWthetaProbe(Probe):
    """Predicts `DataSet.galaxy_wtheta`, with the parameters of xi(R, pi) and with magnification."""

    Options = Physics

    def __init__(self, context: Context, options: Any = None) -> None:
        super().__init__(context, options or Physics(scale_dependence=True))
        self.rows: Correlations = self.data.require("galaxy_wtheta")
        self.terms = lru_cache(maxsize=2)(self._terms)

    def _terms(self, scale: float, galaxy_scale: float) -> tuple[Any, AngularTerms, GalaxyTerms]:
        """Prepare for one size of each tracer's photo-z errors."""
        data = replace(
            self.data,
            samples=tuple(_with_errors(each, scale) for each in self.data.samples),
            galaxies=tuple(_with_errors(each, galaxy_scale) for each in self.data.galaxies),
        )
        context = replace(self.context, data=data, use_surrogate=False)
        projection = plan_projection(data.tracers, self.rows, self.options)

        def compute(universe: Universe) -> Arrays:
            lensing = lensing_templates(data, self.rows, universe)
            return {"matter": matter_templates(projection, universe)[0], "lensing": lensing}

        templates = context.per_cosmology("galaxy_wtheta", compute, dict)
        beyond_linear = AngularTerms(context, "galaxy_wtheta", self.rows, self.options)
        return templates, beyond_linear, GalaxyTerms(data, beyond_linear.layout)

    def predict(self, point: Point, clusters: Clusters) -> FloatArray:
        """Return w in every row."""
        scales = point.each((PHOTOZ_SCALE, GALAXY_PHOTOZ_SCALE))
        if any(map(np.ndim, scales)):
            raise InputError("galaxy_wtheta takes one scatter_scale. Evaluate each in turn.")
        templates, beyond_linear, galaxies = self.terms(*scales)
        found, bias = templates(point.cosmology), galaxies.bias(point, clusters.bias)
        a, b = self.rows.first, self.rows.second
        w = cluster_wtheta(found["matter"], bias[:, a], bias[:, b])
        w = w + beyond_linear(point, bias, galaxies.small_scale(point))
        w = w * galaxies.correlation(point)[beyond_linear.layout.pair].T
        slope, (first, second, both) = magnification_slopes(point, self.data), found["lensing"]
        w = w + bias[:, a] * slope[:, b] * first
        w = w + slope[:, a] * (bias[:, b] * second + slope[:, b] * both)
        return w if point.is_batch or clusters.bias.ndim > 1 else w[0]
