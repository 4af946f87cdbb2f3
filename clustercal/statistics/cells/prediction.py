"""Counts in cells: their variance, and the likelihood of the counts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use
from scipy.linalg import block_diag
from scipy.special import j1

from clustercal.arrays import FloatArray, lagrange_basis
from clustercal.cosmology.universe import HUBBLE_DISTANCE
from clustercal.data import Cells, Correlations, DataSet, Sample
from clustercal.errors import InputError, log
from clustercal.parameters import EXCESS, PHOTOZ_SCALE, SKEWNESS, UNCLUSTERED
from clustercal.parts import Context, Point, option
from clustercal.selection.boost import clustered_pairs
from clustercal.selection.population import Clusters
from clustercal.statistics.base import Statistic, deferred
from clustercal.statistics.cells import mean_counts
from clustercal.statistics.likelihood import Likelihood, Noise, Term, build_likelihood
from clustercal.statistics.pair_sum import BEYOND_LINEAR, AngularTerms
from clustercal.statistics.projection import Physics, Projection, cluster_wtheta, plan_projection
from clustercal.statistics.wtheta.prediction import matter_terms, require_sound_mask

if TYPE_CHECKING:
    from clustercal.report.page import Plot
    from clustercal.report.results import Result

# --------------------------------------------------------------------------------------------------
# Counts in cells: their variance in cylinders, and in a survey's own cells.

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
    likelihood = "cells.prediction:CellsLikelihood"
    Options = CellOptions
    parameters = (*BEYOND_LINEAR, UNCLUSTERED, PHOTOZ_SCALE)

    measure = deferred("cells.measurement:measure")
    summary = deferred("cells.measurement:summary")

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

    def figures(self, result: "Result", number: int) -> "list[Plot]":
        """Draw the variance between cells of each sample."""
        from clustercal.report.data_figures import fitted_vectors, samples_plot

        caption = (
            "The covariance between cells of each sample's density contrast with that of its whole "
            "slice, less shot noise, and the best fit. This is a summary: the fit uses every cell."
        )
        rows = fitted_vectors(result, "cells")
        return samples_plot(result, "cells", rows, "variance between cells", caption)


# --------------------------------------------------------------------------------------------------
# The likelihood of counts in cells, given each sample's total: a Poisson mixture.


FEWEST_CELLS = 20  # in a slice; fewer give its variance to worse than 30%
FEWEST_RANDOMS = 7  # in the median cell; fewer leave its coverage too noisy
NARROWEST_CELL = 15.0  # Mpc/h; the variance of a narrower one comes mostly from non-linear bias
VALIDATED_CELL = 30.0  # Mpc/h; the narrowest that was tested on mocks
# The extent and the least step of the sum over a cell's density, in standard deviations.
_REACH, _FINEST_STEP = 6.5, 0.02
# Cells that are drawn in each slice to average ln L over the noise. They give errors to about 5%.
_DRAWN_CELLS = 2000


@dataclass(frozen=True, eq=False)
class SliceCells:
    """One slice's cells. `counts` and `mean` are [cell, sample]; `kind` is [cell, kind], 0 or 1."""

    samples: list[int]
    counts: FloatArray
    mean: FloatArray
    kind: FloatArray
    noise: FloatArray
    redundancy: float


def slice_cells(samples: Sequence[Sample], cells: Cells) -> list[SliceCells]:
    """Return the cells that each slice uses, and refuse too few to show a variance."""
    parts = []
    for index, kind in enumerate(cells.kind.T):
        own = [k for k, sample in enumerate(samples) if sample.slice_index == index]
        counts, share = (each[kind >= 0][:, own] for each in (cells.counts, cells.share))
        if len(counts) < (needed := max(FEWEST_CELLS, 2 * len(own))):
            raise InputError(
                f"Slice {index + 1} covers {len(counts)} cells, and their variance needs {needed}. "
                f"Measure again with [cells] nside above {cells.nside}."
            )
        if (width := cells.width * HUBBLE_DISTANCE * samples[own[0]].mean_z) < NARROWEST_CELL:
            raise InputError(
                f"The cells of slice {index + 1} are about {width:.0f} Mpc/h wide, and the model "
                f"holds from {NARROWEST_CELL:g}. Measure again with a lower [cells] nside, or "
                "without the nearest clusters."
            )
        if width < VALIDATED_CELL:
            log.warning(
                "Caution: the cells of slice %d are about %.0f Mpc/h wide, and the model is "
                "validated only from %g. Masses may come out low: lower [cells] nside.",
                *(index + 1, width, VALIDATED_CELL),
            )
        if not counts.sum(axis=0).all():
            raise InputError(
                f"Sample {samples[own[counts.sum(axis=0).argmin()]].name} has no clusters in the "
                "cells that are used. Measure again with wider [bins]."
            )
        kinds = np.eye(cells.noise.shape[1])[kind[kind >= 0]]
        mean, redundancy = mean_counts(counts, share), float(cells.redundancy[index])
        parts.append(SliceCells(own, counts, mean, kinds, cells.noise[index], redundancy))
        if (randoms := np.median(mean.sum(axis=1) / (kinds @ cells.noise[index]))) < FEWEST_RANDOMS:
            raise InputError(
                f"A cell of slice {index + 1} holds about {int(randoms)} randoms, and its coverage "
                f"needs {FEWEST_RANDOMS}. Measure again with more, or a lower [cells] nside."
            )
    return parts


def log_density(variance: FloatArray, skewness: float | FloatArray) -> list[FloatArray]:
    """Return a, q and c such that exp(a g - q g^2 / 2 - c) has mean 1 and this variance.

    Notes
    -----
    g is a unit normal. `skewness`, from 0 to 6, is the limit of <delta^3> / <delta^2>^2 at small
    variance: 3 makes the density lognormal, and 2 nearly a gamma variate.
    """
    ln_second = np.log1p(variance)
    bend = (1 - skewness / 3) * ln_second
    q = np.expm1(2 * bend) / 2
    a_squared = np.maximum(ln_second - np.log(np.cosh(bend)), 0) * (1 + q) * (1 + 2 * q)
    return [np.sqrt(a_squared), q, (a_squared / (1 + q) - np.log1p(q)) / 2]


def draw_cells(
    part: SliceCells, variance: FloatArray, skewness: float, rng: np.random.Generator
) -> SliceCells:
    """Draw each cell's density, clusters and randoms. `variance` is [kind, sample]."""
    a, q, c = log_density(part.kind @ variance, skewness)
    g = rng.normal(size=(len(part.mean), 1))
    counts = rng.poisson(part.mean * np.exp(a * g - q * g**2 / 2 - c)).astype(float)
    randoms = part.mean.sum(axis=1) / np.maximum(part.kind @ part.noise, 1e-12)
    coverage = np.maximum(rng.poisson(randoms), 1) / randoms
    return replace(part, counts=counts, mean=part.mean * coverage[:, np.newaxis])


class CellLikelihood:
    """ln L of one slice's counts, given the variance of each sample in each kind of cell.

    Notes
    -----
    In a cell, sample s has a Poisson count n_s whose mean is scaled by rho_s, of `log_density`. All
    share one g, since they trace the same matter (Wu, Rozo & Wechsler 2008, Eq. 3), and g is summed
    over. The cell's mean count m is known only from its m / noise randoms, also a Poisson count.
    Given their sum with the clusters, the coverage drops out::

        ln L = sum n_s ln(rho_s) - (n + m / noise) ln(1 + noise <rho>)

    Dividing by the chance of the totals leaves those to the likelihood of the counts. Cells are
    multiplied as if independent, and ln L is then divided by their redundancy.
    """

    def __init__(self, part: SliceCells) -> None:
        self.part, self.noise = part, np.maximum(part.noise, 1e-12)
        counts, mean = (
            part.kind[:, :, np.newaxis] * each[:, np.newaxis] for each in (part.counts, part.mean)
        )
        points = counts.sum(axis=2) + mean.sum(axis=2) / self.noise
        # ln L is linear in its two logarithms, so all cells take one matrix product.
        columns = [counts.reshape(len(counts), -1), -points, np.ones(len(counts))]
        self.design = np.column_stack(columns).T.copy()
        self.unclustered = -np.sum(points @ np.log1p(self.noise))
        self.fractions = part.mean.sum(axis=0) / part.mean.sum()
        self.fullest = np.maximum(counts, mean).max(axis=0)
        self.leverage = np.sum(mean**2, axis=0) / part.mean.sum(axis=0)

    def __call__(self, variance: FloatArray, skewness: float | FloatArray) -> FloatArray:
        """Return ln L less that of unclustered counts. `variance` is [..., kind, sample].

        `skewness` is a number, or a column with a row for each point.
        """
        cells = np.sum(self.of_each_cell(variance, skewness), axis=-1) - self.unclustered
        totals = -np.log1p(np.sum(variance * self.leverage, axis=(-2, -1))) / 2
        return (cells - totals) / self.part.redundancy

    def of_each_cell(self, variance: FloatArray, skewness: float | FloatArray) -> FloatArray:
        """Return the cells' own terms, on the last axis."""
        a, q, c = log_density(variance, np.asarray(skewness)[..., np.newaxis])
        # Equal steps near the width of the narrowest peak in g sum it to 1e-5, and others exactly.
        curvature = np.sum((a + np.abs(q)) ** 2 * self.fullest, axis=-1).max()
        step = max(1.3 / np.sqrt(4 + curvature), _FINEST_STEP)
        g = step * np.arange(-int(_REACH / step), int(_REACH / step) + 1).reshape(-1, 1, 1)
        a, q, c = (each[..., np.newaxis, :, :] for each in (a, q, c))
        ln_density = a * g - q * g**2 / 2 - c
        nodes = ln_density.shape[:-2]
        logarithms = [
            ln_density.reshape(*nodes, -1),
            np.log1p(self.noise * (np.exp(ln_density) @ self.fractions)),
            np.broadcast_to(-(g[:, 0] ** 2) / 2, (*nodes, 1)),
        ]
        terms = np.concatenate(logarithms, axis=-1) @ self.design
        peak = terms.max(axis=-2, keepdims=True)
        terms -= peak
        # The floor spares exp its slow path for results that underflow.
        np.exp(np.maximum(terms, -60, out=terms), out=terms)
        sums = terms.sum(axis=-2) * (step / np.sqrt(2 * np.pi))
        return np.log(sums) + peak[..., 0, :]


class NoiselessLikelihood(CellLikelihood):
    """The mean of ln L over all the noise that a true variance could give, less that at the truth.

    Notes
    -----
    Cells are fitted by their scatter, so no one set of counts is without noise. The mean is taken
    over cells drawn from the truth. With r each one's likelihood over that at the truth, the terms
    are ln r - (r - 1). The bracket has a mean of 0, and makes each term peak exactly at the truth.
    """

    def __init__(self, part: SliceCells, variance: FloatArray, skewness: float) -> None:
        copies = -(-_DRAWN_CELLS // len(part.mean))
        mean, kind = (np.tile(each, (copies, 1)) for each in (part.mean, part.kind))
        many = replace(part, mean=mean, kind=kind, redundancy=part.redundancy * copies)
        super().__init__(draw_cells(many, variance, skewness, np.random.default_rng(part.samples)))
        self.at_truth = self.of_each_cell(variance, skewness)

    def __call__(self, variance: FloatArray, skewness: float | FloatArray) -> FloatArray:
        """Return that mean. The arguments are as for a measurement."""
        ln_ratio = self.of_each_cell(variance, skewness) - self.at_truth
        return np.sum(ln_ratio - np.expm1(ln_ratio), axis=-1) / self.part.redundancy


def _pair_weights(part: SliceCells) -> FloatArray:
    """Return each cell's expected pairs [cell, sample, sample].

    Fixing the totals removes some, and a random paired with itself is none.
    """
    total = part.mean.sum(axis=1)
    distinct = (1 - total / total.sum()) * (1 - part.kind @ part.noise / total)
    return np.einsum("cs,ct,c->cst", part.mean, part.mean, distinct)


def _excess_variance(part: SliceCells) -> tuple[FloatArray, FloatArray]:
    """Return each sample's covariance with its whole slice, less shot noise, and its covariance."""
    residual, total = part.counts - part.mean, part.mean.sum(axis=1, keepdims=True)
    expected = _pair_weights(part).sum(axis=2)
    shot = part.counts + part.mean * (part.kind @ part.noise)[:, np.newaxis]
    found = residual * residual.sum(axis=1, keepdims=True) - shot * (1 - total / total.sum())
    excess = found.sum(axis=0) / expected.sum(axis=0)
    influence = (found - excess * expected) / expected.sum(axis=0)
    covariance = influence.T @ influence
    # Cells that happen to hold no pairs would claim less than Poisson noise.
    poisson = np.sum(part.mean * (total + part.mean), axis=0) / expected.sum(axis=0) ** 2
    covariance += np.diag(np.maximum(poisson - np.diag(covariance), 1e-6 * poisson))
    return excess, covariance * part.redundancy


class ExcessVariance:
    """A summary of the cells that assumes no distribution, for chi-squared and Fisher matrices."""

    def __init__(self, parts: Sequence[SliceCells]) -> None:
        values, covariances = zip(*map(_excess_variance, parts), strict=True)
        self.likelihood = build_likelihood(np.hstack(values), block_diag(*covariances))
        pairs = [np.tensordot(part.kind.T, _pair_weights(part), 1) for part in parts]
        self.weights = [each / each.sum(axis=(0, 2))[:, np.newaxis] for each in pairs]

    def predict(self, variances: Sequence[FloatArray]) -> FloatArray:
        """Return the summary's mean, given each slice's variance [..., kind, sample]."""
        means = [
            np.einsum("...ks,...kt,kst->...s", np.sqrt(variance), np.sqrt(variance), weights)
            for variance, weights in zip(variances, self.weights, strict=True)
        ]
        return np.concatenate(means, axis=-1)


class CellsLikelihood(Likelihood):
    """The chance of the counts in the cells of all slices, given their predicted variance."""

    name = "cells"
    Options = CellOptions
    parameters = (SKEWNESS,)
    takes_cosmologies = False

    def __init__(self, statistic: CellProbe, options: CellOptions) -> None:
        super().__init__(statistic, options)
        require_sound_mask(self.data, "counts in cells")
        cells = statistic.cells
        self.slices = slice_cells(self.data.samples, cells)
        self.of_slices = [
            CellLikelihood(each)
            if cells.variance is None
            else NoiselessLikelihood(each, cells.variance[:, each.samples], cells.skewness)
            for each in self.slices
        ]
        self.summary = ExcessVariance([each.part for each in self.of_slices])
        self.gaussian = self.summary.likelihood
        self.keep = np.ones(len(self.data.samples), bool)
        if cells.variance is not None:
            mean = self.summary.predict([cells.variance[:, each.samples] for each in self.slices])
            self.gaussian = replace(self.gaussian, data=mean)

    def compare(self, point: Point, clusters: Clusters) -> Term:
        """Return ln L of the cells, with the chi-squared and rows of their `ExcessVariance`."""
        variance, skewness = self.statistic.predict(point, clusters), point.get(SKEWNESS)
        by_slice = [variance[..., each.samples] for each in self.slices]
        pairs = zip(self.of_slices, by_slice, strict=True)
        ln_like = np.sum([likelihood(each, skewness) for likelihood, each in pairs], axis=0)
        return self.gaussian.term(self.summary.predict(by_slice))._replace(ln_like=ln_like)

    def simulate(self, data: DataSet, point: Point, clusters: Clusters, rng: Noise) -> DataSet:
        """Return `data` with cells that are drawn independently, or else with their moments."""
        if isinstance(rng, np.ndarray):
            raise InputError("Cells cannot be drawn from covariance_file. Simulate without it.")
        cells, skewness = self.statistic.cells, float(point.get(SKEWNESS))
        variance = self.statistic.predict(point, clusters)
        counts, share = np.zeros(cells.counts.shape), cells.share.copy()
        for part, kind in zip(self.slices, cells.kind.T, strict=True):
            used = np.ix_(kind >= 0, part.samples)
            counts[used] = part.mean
            if isinstance(rng, np.random.Generator):
                drawn = draw_cells(part, variance[:, part.samples], skewness, rng)
                counts[used] = drawn.counts
                share[used] = drawn.mean * share[used].sum(axis=0) / part.mean.sum(axis=0)
        truth = {"variance": variance if rng is None else None, "skewness": skewness}
        return replace(data, cells=replace(cells, counts=counts, share=share, **truth))
