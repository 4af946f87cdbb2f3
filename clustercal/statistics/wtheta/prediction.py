"""The angular correlation function w(theta) of each pair of samples, of clusters or galaxies."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from clustercal.arrays import Arrays, BoolArray, FloatArray, IntArray
from clustercal.cosmology.correlation import correlation_table
from clustercal.cosmology.universe import Universe
from clustercal.data import Correlations, DataSet, Sample
from clustercal.data.samples import FIDUCIAL_H0, Galaxies, Tracer, fiducial_distance
from clustercal.errors import InputError
from clustercal.judgements import SMALLEST_SEPARATION
from clustercal.parameters import GALAXY_PHOTOZ_SCALE, PHOTOZ_SCALE, UNCLUSTERED, Parameter
from clustercal.parts import Context, Point
from clustercal.selection.boost import clustered_pairs
from clustercal.selection.population import Clusters
from clustercal.statistics.base import Statistic, deferred, photoz_scales
from clustercal.statistics.galaxies import (
    GalaxyTerms,
    galaxy_parameters,
    lensing_strength,
    magnification_slopes,
)
from clustercal.statistics.likelihood import EDGE_TOLERANCE
from clustercal.statistics.pair_sum import BEYOND_LINEAR, AngularTerms
from clustercal.statistics.projection import (
    Physics,
    Projection,
    angular_nodes,
    cluster_wtheta,
    matter_templates,
    plan_projection,
    redshift_range,
)
from clustercal.statistics.wtheta import describe_angles

log = logging.getLogger("clustercal")

_ROUNDED_EDGE = 0.97  # A bin may start 3% inside the limit, since angles are rounded.

_LENS_PLANES = 400  # Even in z, from 0 to the farthest source.
_SCALES = 6  # of each tracer's photo-z errors; the table has their square
_BEYOND_LINEAR = {each.key for each in BEYOND_LINEAR}
Some = TypeVar("Some", Sample, Galaxies)


def validated_rows(samples: Sequence[Sample], rows: Correlations) -> BoolArray:
    """Return the rows whose whole bin lies beyond the `SMALLEST_SEPARATION`."""
    # A slice that starts near z = 0 has hardly any clusters there.
    z = np.array([max(sample.z_range[0], sample.mean_z / 2) for sample in samples])
    z = np.maximum(z[rows.first], z[rows.second])
    separation = rows.theta_min * fiducial_distance(z) * FIDUCIAL_H0 / (1 + z)
    return separation >= _ROUNDED_EDGE * SMALLEST_SEPARATION


def served_rows(
    samples: Sequence[Sample],
    rows: Correlations,
    wanted: BoolArray | bool = True,
    asked: BoolArray | bool = False,
) -> BoolArray:
    """Return those of the `wanted` rows that a fit can use, and name the others in a caution.

    Rows inside the validated scales are kept only where the user has `asked` for them.
    """
    keep, inner = np.full(len(rows.w), wanted), ~validated_rows(samples, rows)
    validity = f"the model is validated only from {SMALLEST_SEPARATION:g} physical Mpc/h"
    reasons = {
        f"{validity}. The option theta_min can ask for them": inner & np.logical_not(asked),
        f"the {rows.covariance_method} covariance does not hold there": ~rows.usable,
    }
    notes = []
    for reason, unserved in reasons.items():
        if (lost := keep & unserved).any():
            notes.append(f"The fit leaves out {describe_angles(samples, rows, lost)}: {reason}.")
            keep &= ~lost
    if not keep.any():
        raise InputError(f"{' '.join(notes)} Nothing is left: measure with other angles in [bins].")
    if (keep & inner).any():
        angles = describe_angles(samples, rows, keep & inner)
        notes.append(f"{angles} are fitted as the cuts ask, though {validity}.")
    for note in notes:
        log.warning("Caution: %s", note)
    return keep


def clustering_tolerance(data: DataSet) -> float:
    """Return the relative error that moves clustering by 0.05 sigma, and so chi2 by about 0.1."""
    squares = [100.0]
    if rows := data.wtheta:
        squares.append(float(rows.w @ np.linalg.solve(rows.covariance, rows.w)))
    if (measured := data.line_of_sight) and measured.factors:
        # Taking the rows as independent overstates their precision, by about this factor.
        squares.append(np.sum((measured.factors.xi / measured.error) ** 2) / 2)
    return float(0.05 / np.sqrt(max(squares)))


def matter_terms(
    context: Context,
    name: str,
    physics: Physics,
    plan: Callable[[Physics, Sequence[float]], Projection],
) -> Callable[[Point], FloatArray]:
    """Return a function that gives w_dd, w_dv, w_vd and w_vv at a point, end to end.

    `plan` lays out the rows, for each of some factors on the photo-z errors.
    """
    if PHOTOZ_SCALE.key in context.ranges and not physics.photoz:
        raise InputError("[photoz] scatter_scale does nothing with photoz = F. Remove one of them.")
    scales, blend = photoz_scales(context)
    projection = plan(physics, scales.tolist())
    at_scales = context.per_cosmology(
        name,
        lambda universe: {"terms": matter_templates(projection, universe).reshape(len(scales), -1)},
        lambda arrays: arrays["terms"],
        signed=["terms"],
        batched=True,
    )

    def terms(point: Point) -> FloatArray:
        weights, table = blend(point), at_scales(point.cosmology)
        return weights @ table if table.ndim == 2 else (weights[..., np.newaxis, :] @ table)[:, 0]

    return terms


class WthetaProbe(Statistic):
    """Applies the samples' biases to the projected correlations of matter."""

    title, measures = "w(θ)", "clustering"
    likelihood = "wtheta.likelihood:WthetaLikelihood"
    Options = Physics
    parameters = (*BEYOND_LINEAR, UNCLUSTERED, PHOTOZ_SCALE)

    measure = deferred("wtheta.measurement:measure")
    add_covariance = deferred("wtheta.measurement:add_covariance")
    blind = deferred("wtheta.measurement:blind")
    match_chi2 = deferred("wtheta.measurement:match_chi2")
    summary = deferred("wtheta.measurement:summary")
    data_figures = deferred("wtheta.report:data_figures")
    null_tests = deferred("wtheta.report:slice_tests")
    findings = deferred("wtheta.report:findings")

    @cached_property
    def rows(self) -> Correlations:
        """The data's rows."""
        return self.data.require("wtheta")

    @cached_property
    def matter(self) -> Callable[[Point], FloatArray]:
        """The function that gives the four matter terms of every row, end to end."""
        plan = partial(plan_projection, self.data.samples, self.rows)
        return matter_terms(self.context, "matter_w", self.options, plan)

    @cached_property
    def beyond_linear(self) -> AngularTerms:
        """The function that adds selection and scale-dependent bias."""
        return AngularTerms(self.context, "wtheta", self.rows, self.options)

    def is_beyond_linear(self, point: Point) -> bool:
        """Say whether w needs more of the cosmology than the four matter terms."""
        return self.options.scale_dependence or not _BEYOND_LINEAR.isdisjoint(point.values)

    def predict(
        self, point: Point, clusters: Clusters, terms: FloatArray | None = None
    ) -> FloatArray:
        """Return w in every row. `terms` replaces our own `matter`."""
        rows, terms = self.rows, self.matter(point) if terms is None else terms
        first, second = clusters.bias.take(rows.first, -1), clusters.bias.take(rows.second, -1)
        if clusters.row_factors is not None:
            first = first * clusters.row_factors[..., : len(rows.w)]
            second = second * clusters.row_factors[..., len(rows.w) :]
        w = cluster_wtheta(terms.reshape(*terms.shape[:-1], 4, -1).swapaxes(0, -2), first, second)
        if self.is_beyond_linear(point):
            w = self.beyond_linear(w, point, clusters.bias)
        return clustered_pairs(point) * w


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


def served_joint_rows(
    data: DataSet, rows: Correlations, galaxy_r_min: float, wanted: BoolArray, asked: BoolArray
) -> BoolArray:
    """Return the rows that a fit can use. Those with galaxies also start at a comoving Mpc/h."""
    # Galaxies have the slices, and so the smallest angles, of the clusters.
    of_slice = {each.slice_index: each for each in data.samples}
    samples = [*data.samples, *(of_slice[each.slice_index] for each in data.galaxies)]
    distance = fiducial_distance(np.array([each.mean_z for each in data.tracers]))[rows.second]
    far = EDGE_TOLERANCE * rows.theta_min * distance * FIDUCIAL_H0 >= galaxy_r_min
    return served_rows(samples, rows, wanted & (far | (data.galaxy_ends(rows) == 0)), asked)


def _with_errors(tracer: Some, scale: float) -> Some:
    return replace(tracer, window=replace(tracer.window, sigma=scale * tracer.window.sigma))


def _plan_at_scales(
    data: DataSet, rows: Correlations, physics: Physics, ours: FloatArray, theirs: FloatArray
) -> tuple[Projection, IntArray]:
    """Lay out the rows for some factors on the clusters' photo-z errors, and on the galaxies'.

    Each tracer has a copy for each of its factors. The indices returned are of the projection's
    rows, as [pair of factors, row].
    """
    tracers: list[Tracer] = [_with_errors(each, x) for each in data.samples for x in ours]
    first_galaxy = len(tracers)
    tracers += [_with_errors(each, x) for each in data.galaxies for x in theirs]
    i, j = np.indices((len(ours), len(theirs))).reshape(2, -1, 1)
    clusters = len(ours) * np.arange(len(data.samples)) + i
    copy = np.hstack([clusters, first_galaxy + len(theirs) * np.arange(len(data.galaxies)) + j])
    labels = np.broadcast_arrays(copy[:, rows.first], copy[:, rows.second], np.arange(len(rows.w)))
    (first, second, row), index = np.unique(
        np.reshape(labels, (3, -1)), axis=1, return_inverse=True
    )
    # A projection reads only these four columns.
    copies = replace(
        rows,
        first=first,
        second=second,
        theta_min=rows.theta_min[row],
        theta_max=rows.theta_max[row],
    )
    return plan_projection(tracers, copies, physics), index.reshape(len(copy), -1)


class GalaxyWthetaProbe(Statistic):
    """Predicts `DataSet.galaxy_wtheta`, with the parameters of xi(R, pi) and with magnification."""

    title, measures = "w(θ) of clusters and galaxies", "clustering"
    likelihood = "wtheta.likelihood:GalaxyWthetaLikelihood"
    Options = Physics
    parameters: tuple[Parameter, ...] = (*BEYOND_LINEAR, UNCLUSTERED, PHOTOZ_SCALE)

    # It is measured with the clusters' w(theta), since one jackknife must cover both.
    summary = deferred("wtheta.measurement:galaxy_summary")
    null_tests = deferred("wtheta.report:bias_tests")

    def __init__(self, context: Context, options: Any = None) -> None:
        super().__init__(context, options or Physics(scale_dependence=True))
        data, physics = self.data, self.options
        rows = self.rows = data.require("galaxy_wtheta")
        self.parameters = (*self.parameters, *galaxy_parameters(data))
        (ours, theirs), self.blends = zip(
            *(
                photoz_scales(context, each, _SCALES)
                for each in (PHOTOZ_SCALE, GALAXY_PHOTOZ_SCALE)
            ),
            strict=True,
        )
        projection, index = _plan_at_scales(data, rows, physics, ours, theirs)

        def compute(universe: Universe) -> Arrays:
            lensing = lensing_templates(data, rows, universe)
            return {"matter": matter_templates(projection, universe)[0], "lensing": lensing}

        def finish(arrays: Arrays) -> tuple[FloatArray, FloatArray]:
            matter = arrays["matter"][..., index].swapaxes(-3, -2)
            return matter.reshape(*matter.shape[:-2], -1), arrays["lensing"]

        # Taking the rows as independent overstates their precision, by about this factor.
        precision = np.sqrt(max(np.sum((rows.w / rows.error) ** 2) / 2, 1))
        self.templates = context.per_cosmology(
            "galaxy_wtheta",
            compute,
            finish,
            tolerance={"matter": min(context.tolerance, 0.05 / precision), "lensing": 0.05},
            signed=True,
            batched=True,
        )
        self.beyond_linear = AngularTerms(context, "galaxy_wtheta_halos", rows, physics)
        self.galaxies = GalaxyTerms(data, self.beyond_linear.layout)

    def predict(self, point: Point, clusters: Clusters) -> FloatArray:
        """Return w in every row."""
        (matter, lensing), galaxies = self.templates(point.cosmology), self.galaxies
        ours, theirs = (np.atleast_2d(blend(point)) for blend in self.blends)
        weights = ours[:, :, np.newaxis] * theirs[:, np.newaxis]
        weights = weights.reshape(len(weights), -1)
        matter = weights @ matter if matter.ndim == 2 else (weights[:, np.newaxis] @ matter)[:, 0]
        bias, a, b = galaxies.bias(point, clusters.bias), self.rows.first, self.rows.second
        w = cluster_wtheta(np.split(matter, 4, axis=-1), bias[:, a], bias[:, b])
        w = self.beyond_linear(w, point, bias, galaxies.small_scale(point))
        w = w * galaxies.correlation(point)[self.beyond_linear.layout.pair].T
        slope, (first, second, both) = (
            magnification_slopes(point, self.data),
            np.moveaxis(lensing, -2, 0),
        )
        w = w + bias[:, a] * slope[:, b] * first
        w = w + slope[:, a] * (bias[:, b] * second + slope[:, b] * both)
        return w if point.is_batch or clusters.bias.ndim > 1 else w[0]
