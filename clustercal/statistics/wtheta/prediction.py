"""The angular correlation function w(theta) of each pair of samples."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np

from clustercal.arrays import BoolArray, FloatArray
from clustercal.data import Correlations, DataSet, Sample
from clustercal.data.samples import FIDUCIAL_H0, fiducial_distance
from clustercal.errors import InputError
from clustercal.judgements import SMALLEST_SEPARATION
from clustercal.parameters import PHOTOZ_SCALE, UNCLUSTERED
from clustercal.parts import Context, Point
from clustercal.selection.boost import clustered_pairs
from clustercal.selection.population import Clusters
from clustercal.statistics.base import Statistic, deferred, photoz_scales
from clustercal.statistics.pair_sum import BEYOND_LINEAR, AngularTerms
from clustercal.statistics.projection import (
    Physics,
    Projection,
    cluster_wtheta,
    matter_templates,
    plan_projection,
)
from clustercal.statistics.wtheta import describe_angles

log = logging.getLogger("clustercal")

_ROUNDED_EDGE = 0.97  # A bin may start 3% inside the limit, since angles are rounded.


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

    likelihood = "wtheta.likelihood:WthetaLikelihood"
    Options = Physics
    parameters = (*BEYOND_LINEAR, UNCLUSTERED, PHOTOZ_SCALE)

    measure = deferred("wtheta.measurement:measure")
    add_covariance = deferred("wtheta.measurement:add_covariance")
    blind = deferred("wtheta.measurement:blind")
    match_chi2 = deferred("wtheta.measurement:match_chi2")
    summary = deferred("wtheta.measurement:summary")
    data_figures = deferred("wtheta.figures:data_figures")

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
        return any(map(point.has, BEYOND_LINEAR)) or self.options.scale_dependence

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
