"""Counts in cells: their variance in cylinders, and in a survey's own cells."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use
from scipy.special import j1

from clustercal.arrays import FloatArray, lagrange_basis
from clustercal.data import Cells, Correlations, Sample
from clustercal.errors import InputError
from clustercal.parameters import EXCESS, PHOTOZ_SCALE, UNCLUSTERED
from clustercal.parts import Context, Point, option
from clustercal.selection.boost import clustered_pairs
from clustercal.selection.population import Clusters
from clustercal.statistics.base import Statistic, deferred
from clustercal.statistics.pair_sum import BEYOND_LINEAR, AngularTerms
from clustercal.statistics.projection import Physics, Projection, cluster_wtheta, plan_projection
from clustercal.statistics.wtheta.prediction import matter_terms

_LN_STEP = 0.15  # in ln k, between the nodes at which P(k) is taken
_FINE_POINTS = 128  # Between two nodes, enough to follow the oscillating window.

_N_ANGLES = 12  # At which w is projected, to be splined over a cell's separations.


def _folded_rule(
    window: Callable[[FloatArray], FloatArray], low: float, high: float
) -> tuple[FloatArray, FloatArray]:
    """Return nodes and weights for the integral of window(x) P(x) d ln x, where P is smooth.

    The window oscillates, so it is summed finely against a cubic through P's four nearest nodes.
    """
    ln_x = np.arange(np.log(low), np.log(high), _LN_STEP)
    t = (np.arange(_FINE_POINTS) + 0.5) / _FINE_POINTS
    basis = lagrange_basis(np.arange(-1.0, 3.0), t)
    shares = window(np.exp(ln_x[1:-2, np.newaxis] + _LN_STEP * t)) @ basis
    node = np.arange(len(shares))[:, np.newaxis] + np.arange(4)
    return np.exp(ln_x), np.bincount(node.ravel(), shares.ravel()) * _LN_STEP / _FINE_POINTS


@cache
def _cylinder_rule() -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return k_perp R, k_par L / 2 and the weights indexed by both."""
    u, across = _folded_rule(lambda u: 4 * j1(u) ** 2, 0.01, 300)
    v, along = _folded_rule(lambda v: np.sin(v) ** 2 / v, 3e-4, 3000)
    return u, v, np.outer(across, along)


def cylinder_variance(
    k: FloatArray, power: FloatArray, radius: FloatArray, length: FloatArray
) -> FloatArray:
    """Return the variance of the density contrast in cylinders, for one finely sampled P(k).

    Notes
    -----
    Wu, Rozo & Wechsler (2008), Eq. 4, with W = (2 J_1(u) / u) (sin v / v), u = k_perp R and
    v = k_par L / 2.
    """
    u, v, weight = _cylinder_rule()
    across = np.square(u / radius[:, np.newaxis])[:, :, np.newaxis]
    along = np.square(2 * v / length[:, np.newaxis])[:, np.newaxis, :]
    spectrum = np.interp(across + along, k**2, power, right=0.0)
    return np.tensordot(spectrum, weight) / (np.pi**2 * radius**2 * length)


def sample_covariance(counts: FloatArray, bias: FloatArray, variance: FloatArray) -> FloatArray:
    """Return S, indexed [..., bin, bin], for cells whose matter has the given variance.

    Notes
    -----
    Wu, Rozo & Wechsler (2008), Eqs. 3 and 17. All the bins of a cell trace the same matter.
    """
    response = counts * bias * np.sqrt(variance)[..., np.newaxis]
    return response[..., :, np.newaxis] * response[..., np.newaxis, :]


def shot_noise(counts: FloatArray) -> FloatArray:
    """Return the Poisson covariance diag(counts), indexed [..., bin, bin]."""
    return counts[..., np.newaxis] * np.eye(counts.shape[-1])


def _angles(cells: Cells) -> tuple[FloatArray, FloatArray]:
    """Return the angle that stands for each bin of separation, and a few nodes that span them."""
    edges = cells.theta_edges
    centres = np.append(edges[1] / 2, np.sqrt(edges[1:-1] * edges[2:]))
    return centres, np.geomspace(centres[0], centres[-1], _N_ANGLES)


def _rows(samples: Sequence[Sample], cells: Cells) -> Correlations:
    """Return rows of each sample with itself, at the angles that `cell_average` takes."""
    sample, node = np.divmod(np.arange(len(samples) * _N_ANGLES), _N_ANGLES)
    theta, blank = _angles(cells)[1][node], np.zeros(len(node))
    return Correlations(sample, sample, node, theta, theta, blank, blank, np.empty((0, 0)), "", 0)


def plan_cell_projection(
    samples: Sequence[Sample], cells: Cells, physics: Physics, scatter_scales: Sequence[float]
) -> Projection:
    """Plan the projection for `cell_average`."""
    rows = _rows(samples, cells)
    plan = plan_projection(samples, rows, replace(physics, bin_average=False), scatter_scales)
    # Smoothing xi on scales far below the cell's width leaves its average over the cell alone.
    return replace(plan, nearest=(plan.nearest[0], cells.width))


def cell_average(samples: Sequence[Sample], cells: Cells) -> FloatArray:
    """Return the weights [kind, sample, angle] that turn a sample's w into its cell variance.

    Notes
    -----
    The variance of the density contrast in a cell is the mean of w(theta) over the pairs of points
    in it. That is Wu, Rozo & Wechsler (2008), Eq. 4, for any shape, mask and redshift window.
    """
    centres, nodes = _angles(cells)
    # theta w(theta) is nearly flat, so that is what the spline follows.
    curve = scipy.interpolate.CubicSpline(np.log(nodes), np.diag(nodes))
    spline = curve(np.log(centres)) / centres[:, np.newaxis]
    return (cells.separations @ spline)[[sample.slice_index for sample in samples]].swapaxes(0, 1)


@dataclass(frozen=True)
class CellOptions:
    """The physics in the variance of cells."""

    photoz: bool = option(True, "Include photo-z scatter")
    rsd: bool = option(True, "Include redshift-space distortions")
    scale_dependence: bool = option(False, "Include the scale dependence of halo bias")


class CellProbe(Statistic):
    """Predicts the variance of each sample's density contrast between the survey's cells."""

    title, measures = "counts in cells", "clustering"
    fails_for_optical = (
        "Counts in cells do not give the masses of optical clusters: on N-body cones ln M is "
        "0.05 to 0.11 high, up to three times its error. Fit joint.ini or mass_richness.ini."
    )
    likelihood = "cells.likelihood:CellsLikelihood"
    Options = CellOptions
    parameters = (*BEYOND_LINEAR, UNCLUSTERED, PHOTOZ_SCALE)

    measure = deferred("cells.measurement:measure")
    summary = deferred("cells.measurement:summary")
    figures = deferred("counts.report:cells_plot")

    def __init__(self, context: Context, options: Any = None) -> None:
        super().__init__(context, options)
        samples, cells = self.data.samples, self.data.require("cells")
        if EXCESS.key in context.ranges:
            raise InputError(
                "Counts in cells take one bias for all scales. Remove [selection_bias] excess "
                "from the values file, and use b0."
            )
        self.cells, self.average = cells, cell_average(samples, cells)
        plan = partial(plan_cell_projection, samples, cells)
        self.matter = matter_terms(context, "cells", Physics(**vars(self.options)), plan)

    @cached_property
    def beyond_linear(self) -> AngularTerms:
        """The function that adds selection and scale-dependent bias to w(theta)."""
        rows, physics = _rows(self.data.samples, self.cells), Physics(**vars(self.options))
        return AngularTerms(self.context, "cells_selection", rows, physics)

    def predict(self, point: Point, clusters: Clusters) -> FloatArray:
        """Return the variance, indexed [..., kind of cell, sample]."""
        bias, terms = clusters.bias[..., np.newaxis], self.matter(point)
        terms = terms.reshape(*terms.shape[:-1], 4, *self.average.shape[1:])
        w = cluster_wtheta(np.moveaxis(terms, -3, 0), bias, bias)
        shape, w = w.shape[-2:], w.reshape(*w.shape[:-2], -1)
        if any(map(point.has, BEYOND_LINEAR)) or self.options.scale_dependence:
            w = self.beyond_linear(w, point, clusters.bias)
        w = clustered_pairs(point) * w
        w = w.reshape(*w.shape[:-1], *shape)
        return np.maximum(np.vecdot(self.average, w[..., np.newaxis, :, :]), 0)
