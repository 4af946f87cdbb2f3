"""The angular correlation function w(theta) of each pair of samples."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use

from clustercal.arrays import FloatArray
from clustercal.data import Correlations, DataSet
from clustercal.errors import InputError
from clustercal.parameters import PHOTOZ_SCALE
from clustercal.parts import Context, Point
from clustercal.probes.probe import Probe
from clustercal.probes.projection import (
    Physics,
    Projection,
    cluster_wtheta,
    matter_templates,
    plan_projection,
)
from clustercal.selection.population import Clusters


def clustering_tolerance(data: DataSet) -> float:
    """Return the relative error that moves w(theta) by 0.05 sigma, and so chi2 by about 0.1."""
    if (rows := data.wtheta) is None:
        return 0.005
    return 0.05 / max(float(np.sqrt(rows.w @ np.linalg.solve(rows.covariance, rows.w))), 10.0)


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
    low, high = context.range_of(PHOTOZ_SCALE)
    # Even steps in the square root crowd the scales near zero, where w bends most.
    scales = np.linspace(low**0.5, high**0.5, 12 if high > low else 1) ** 2
    projection = plan(physics, scales.tolist())
    blend = scipy.interpolate.CubicSpline(scales, np.eye(len(scales))) if high > low else None
    at_scales = context.per_cosmology(
        name,
        lambda universe: {"terms": matter_templates(projection, universe).reshape(len(scales), -1)},
        lambda arrays: arrays["terms"],
        signed=["terms"],
    )

    def terms(point: Point) -> FloatArray:
        tabulated = at_scales(point.cosmology)
        scale = context.within_range(point, PHOTOZ_SCALE)
        return tabulated[0] if blend is None else blend(np.squeeze(scale)) @ tabulated

    return terms


class WthetaProbe(Probe):
    """Applies the samples' biases to the projected correlations of matter."""

    Options = Physics
    parameters = (PHOTOZ_SCALE,)

    @cached_property
    def rows(self) -> Correlations:
        """The data's rows."""
        return self.data.require("wtheta")

    @cached_property
    def matter(self) -> Callable[[Point], FloatArray]:
        """The function that gives the four matter terms of every row, end to end."""
        plan = partial(plan_projection, self.data.samples, self.rows)
        return matter_terms(self.context, "matter_w", self.options, plan)

    def predict(
        self, point: Point, clusters: Clusters, terms: FloatArray | None = None
    ) -> FloatArray:
        """Return w in every row. `terms` replaces our own `matter`."""
        rows, terms = self.rows, self.matter(point) if terms is None else terms
        first, second = clusters.bias.take(rows.first, -1), clusters.bias.take(rows.second, -1)
        if clusters.row_factors is not None:
            first = first * clusters.row_factors[..., : len(rows.w)]
            second = second * clusters.row_factors[..., len(rows.w) :]
        return cluster_wtheta(
            terms.reshape(*terms.shape[:-1], 4, -1).swapaxes(0, -2), first, second
        )
