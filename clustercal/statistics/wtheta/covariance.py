"""The analytic covariance of w(theta): Gaussian sample variance and shot noise.

It is worked in real space on the sphere, from the projection's own w(theta) in thin rings. The
second half of this file applies it to measured rows, as `statistics.calibration` describes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import combinations_with_replacement, product

import numpy as np
import scipy  # loads scipy.linalg, which is slow to import, on first use
from numpy.polynomial.legendre import leggauss

from clustercal import judgements
from clustercal.arrays import BoolArray, FloatArray, IntArray, midpoints
from clustercal.cosmology.prior_box import progress
from clustercal.cosmology.universe import Universe
from clustercal.data import Correlations, DataSet, Patches, Sample
from clustercal.data.dataset import with_notes
from clustercal.data.samples import Tracer, slices_of
from clustercal.errors import InputError
from clustercal.optimise import least_squares
from clustercal.statistics import calibration, projection
from clustercal.statistics.calibration import OfRows, Scatter
from clustercal.statistics.wtheta import (
    all_rows,
    describe_angles,
    paired_areas,
    with_rows,
)
from clustercal.statistics.wtheta.prediction import validated_rows

_RING_STEP = 0.08  # in ln(theta)
_LEAST_ONE_PLUS_W = 0.1  # It keeps the shot noise positive.

_LN_BIAS_STEP = 1e-3  # for derivatives
_ERROR_OF_ERRORS = 0.2  # A caution is given where the errors are themselves this uncertain.
_EXCESS_ERROR = 0.3  # A sample's errors are raised where the jackknife's are this much larger.
_PAIRS_FOR_A_CHECK = 100  # Rows that expect fewer pairs have too noisy a jackknife error.
# Patches are neighbours within this many of their widths, or of the widest angle; but those of
# one patch take at most this share of the survey.
_REACH_IN_PATCHES = 2.2
_REACH_IN_ANGLES = 1.6
_MOST_NEIGHBOURS = 0.15


@dataclass(frozen=True, eq=False)
class Sampling:
    """How a survey samples the sky, in steradians.

    `noise` is the power of shot noise, indexed [sample, sample]: 1 / density on the diagonal,
    plus 1 / density of the randoms wherever two samples share them. For each row, `area` is the
    survey's and `kept` the fraction of the pairs that its edges leave.
    """

    noise: FloatArray
    area: FloatArray
    kept: FloatArray


@dataclass(frozen=True, eq=False)
class Rings:
    """The four terms of w in rings that cover the sphere, indexed [term, sample, sample, ring].

    `slices` has each sample's slice, and `core` the angle within which its w is held constant.
    """

    edges: FloatArray
    terms: FloatArray
    slices: IntArray
    core: FloatArray

    def wtheta(self, bias: FloatArray) -> FloatArray:
        """Return w, indexed [sample, sample, ring]."""
        return projection.cluster_wtheta(
            self.terms, bias[:, np.newaxis, np.newaxis], bias[:, np.newaxis]
        )

    def row_terms(self, rows: Correlations) -> FloatArray:
        """Return the terms averaged over each row's angles, indexed [term, row]."""
        inside = np.clip(self.edges, rows.theta_min[:, np.newaxis], rows.theta_max[:, np.newaxis])
        share = np.diff(cap_area(inside)) / rows.solid_angle[:, np.newaxis]
        return np.vecdot(self.terms[:, rows.first, rows.second], share)


def cap_area(radius: FloatArray) -> FloatArray:
    """Return the solid angle within an angular radius."""
    return 4 * np.pi * np.sin(radius / 2) ** 2


def cap_overlap(a: FloatArray, b: FloatArray, distance: FloatArray) -> FloatArray:
    """Return the solid angle that caps of radii `a` and `b` share. Arguments broadcast.

    Notes
    -----
    It is two sectors less two triangles of sides a, b and `distance`. The half-angle formulas
    keep their precision at small angles, and cover caps that do not meet or hold one another.
    """
    half = (a + b + distance) / 2
    s, s_a, s_b, s_d = (np.clip(half - side, 0, np.pi) for side in (0, a, b, distance))
    sin, sin_a, sin_b, sin_d = (np.sin(x) for x in (s, s_a, s_b, s_d))
    angle_a = np.arctan2(np.sqrt(sin_a * sin_d), np.sqrt(sin * sin_b))
    angle_b = np.arctan2(np.sqrt(sin_b * sin_d), np.sqrt(sin * sin_a))
    tangents = np.tan(s / 2) * np.tan(s_a / 2) * np.tan(s_b / 2) * np.tan(s_d / 2)
    sectors = 2 / np.pi * (angle_a * cap_area(a) + angle_b * cap_area(b))
    return sectors - 8 * np.arctan(np.sqrt(tangents))


def kept_in_round_survey(area: float, theta: FloatArray) -> FloatArray:
    """Return the fraction of pairs at each angle that the edge of a round survey leaves."""
    radius = np.array(2 * np.arcsin(min(np.sqrt(area / (4 * np.pi)), 1 - 1e-9)))
    return cap_overlap(radius, radius, theta) / cap_area(radius)


def blank_rows(pairs: Sequence[tuple[int, int]], edges: FloatArray) -> Correlations:
    """Return unmeasured rows for each pair of samples and each angular bin, angle fastest."""
    first, second = np.repeat(np.transpose(pairs), len(edges) - 1, axis=1)
    angle = np.tile(np.arange(len(edges) - 1), len(pairs))
    zero = np.zeros(len(angle))
    covariance = np.broadcast_to(0.0, (len(angle), len(angle)))
    low, high = edges[angle], edges[angle + 1]
    return Correlations(first, second, angle, low, high, zero, zero, covariance, "none", 0)


def project_rings(samples: Sequence[Tracer], universe: Universe) -> Rings:
    """Project a universe for all pairs of samples whose slices touch or overlap in redshift."""
    slices = slices_of(samples)
    mean_z = np.array([sample.mean_z for sample in samples])
    core = np.minimum(judgements.CORE_SEPARATION / universe.distance(mean_z), 1.0)
    count = int(np.log(np.pi / core.min()) / _RING_STEP)
    edges = np.geomspace(core.min() * 1.001, np.pi, count + 1)
    members = [np.flatnonzero(slices == index).tolist() for index in np.unique(slices)]
    # The redshifts of each slice, out to three times its photo-z errors.
    spans = {
        slices[x[0]]: projection.redshift_range([samples[i].window for i in x], 0.6)
        for x in members
    }
    terms = np.zeros((4, len(samples), len(samples), count + 1))
    both = list(combinations_with_replacement(members, 2))
    for near, far in progress(both, "Covariance of w(theta)", delay=5):
        low, high = np.transpose([spans[slices[near[0]]], spans[slices[far[0]]]])
        if low.max() > high.min() + 1e-6:
            continue
        pairs = [(a, b) for a, b in product(near, far) if far is not near or a <= b]
        start = np.searchsorted(edges, core[[*near, *far]].max())
        rows = blank_rows(pairs, edges[start:])
        plan = projection.plan_projection(samples, rows, projection.Physics(bin_average=False))
        found = projection.matter_templates(plan, universe)[0].reshape(4, len(pairs), -1)
        found = np.pad(found, ((0, 0), (0, 0), (start + 1, 0)), mode="edge")
        a, b = np.transpose(pairs)
        terms[:, b, a] = found[[0, 2, 1, 3]]
        terms[:, a, b] = found
    return Rings(np.append(0.0, edges), terms, slices, core)


@dataclass(frozen=True, eq=False)
class _Block:
    """The rows that join two slices. Each row's `ends` index those slices' `samples`."""

    rows: IntArray
    samples: tuple[IntArray, IntArray]
    ends: tuple[IntArray, IntArray]
    bins: IntArray
    bin_of_row: IntArray

    def reversed(self) -> "_Block":
        return replace(self, samples=self.samples[::-1], ends=self.ends[::-1])


@dataclass(frozen=True, eq=False)
class CovariancePlan:
    """All of a covariance that the biases leave unchanged.

    An annulus is centred at each of some distances from a point, and `weight` integrates over
    them. `kernel` is the share of it in each ring about the point and, last, 1 / its area where it
    covers the point itself. It is indexed [bin, distance, ring], less its mean over distance.
    `scale` multiplies each row's errors.
    """

    rings: Rings
    rows: Correlations
    sampling: Sampling
    blocks: tuple[_Block, ...]
    weight: FloatArray
    kernel: FloatArray
    scale: FloatArray

    def wtheta(self, bias: FloatArray) -> FloatArray:
        """Return w in each row, given each sample's linear bias on the last axis."""
        first, second = bias[..., self.rows.first], bias[..., self.rows.second]
        return projection.cluster_wtheta(self._row_terms, first, second)

    @cached_property
    def _row_terms(self) -> FloatArray:
        return self.rings.row_terms(self.rows)

    @property
    def in_core(self) -> BoolArray:
        """The rows at angles so small that their w is held constant."""
        return self.rows.theta < self.rings.core[self.rows.first]

    @property
    def holds(self) -> BoolArray:
        """The rows for which the covariance holds."""
        return ~self.in_core & (self.sampling.kept >= judgements.FEWEST_PAIRS_KEPT)

    @cached_property
    def fitted(self) -> BoolArray:
        """The rows that set the amplitudes: those within slices, where the covariance holds."""
        slices = self.rings.slices
        return self.holds & (slices[self.rows.first] == slices[self.rows.second])

    @property
    def fitted_by_slice(self) -> list[BoolArray]:
        """The `fitted` rows of each slice that has any."""
        slices = self.rings.slices[self.rows.first]
        return [self.fitted & (slices == each) for each in np.unique(slices[self.fitted])]


def plan_covariance(rings: Rings, rows: Correlations, sampling: Sampling) -> CovariancePlan:
    """Work out the geometry of the rows' angular bins.

    Notes
    -----
    Distances count by how often they occur in a round survey of the same area, and each row is
    then scaled to the pairs that it really has. The chance that a polygon lies inside falls with
    its perimeter, so each correlation counts by the root of the fraction kept at its angle. The
    estimator takes the mean density from the survey itself, which removes the kernels' mean.
    """
    limits = np.column_stack([rows.theta_min, rows.theta_max])
    bins, bin_of_row = np.unique(limits, axis=0, return_inverse=True)
    knots = np.union1d(rings.edges, bins)
    nodes, shares = leggauss(2)
    half = np.diff(knots)[:, np.newaxis] / 2
    distance = (knots[:-1, np.newaxis] + half * (nodes + 1)).ravel()
    weight = (half * shares).ravel() * 2 * np.pi * np.sin(distance)
    # The floor serves long, thin surveys, which hold wider pairs than any round one.
    weight *= np.maximum(kept_in_round_survey(sampling.area.mean(), distance), 1e-6)

    area = np.diff(cap_area(bins))
    radii, ends = np.unique(bins, return_inverse=True)
    # The last ring ends at the antipode, so a cap lies wholly within it.
    within = np.array([cap_overlap(a, rings.edges[1:-1], distance[:, np.newaxis]) for a in radii])
    whole = np.broadcast_to(cap_area(radii)[:, np.newaxis, np.newaxis], (*within.shape[:2], 1))
    caps = np.diff(within, prepend=0, append=whole)
    in_ring = (caps[ends[:, 1]] - caps[ends[:, 0]]) / area[..., np.newaxis]
    middles = midpoints(rings.edges)
    in_ring *= np.sqrt(np.maximum(kept_in_round_survey(sampling.area.mean(), middles), 0))
    on_point = ((bins[:, :1] < distance) & (distance < bins[:, 1:])) / area
    kernel = np.concatenate([in_ring, on_point[..., np.newaxis]], axis=2)
    kernel -= np.average(kernel, axis=1, weights=weight, keepdims=True)
    scale = (sampling.area * sampling.kept * (on_point @ weight)[bin_of_row]) ** -0.5

    kinds = rings.slices[rows.first] * len(rings.slices) + rings.slices[rows.second]
    blocks = []
    for index in (np.flatnonzero(kinds == kind) for kind in np.unique(kinds)):
        columns = rows.first, rows.second, bin_of_row
        (near, a), (far, b), used = (np.unique(x[index], return_inverse=True) for x in columns)
        blocks.append(_Block(index, (near, far), (a, b), *used))
    return CovariancePlan(rings, rows, sampling, tuple(blocks), weight, kernel, scale)


def _contractions(
    plan: CovariancePlan, field: FloatArray, kernel: FloatArray, one: _Block, other: _Block
) -> FloatArray | float:
    """Return the integral of F_ac F_bd + F_ad F_bc over the sphere, for rows (a, b) and (c, d).

    Those are of two blocks. F is `field` [sample, sample, k] times the `kernel` [bin, distance, k]
    of one of the rows.
    """

    def contraction(left: _Block, right: _Block, twice: bool = False) -> FloatArray | float:
        fields = [field[np.ix_(left.samples[end], right.samples[end])] for end in (0, 1)]
        if not all(each.any() for each in fields):
            return 0.0
        near = np.tensordot(fields[0], kernel[left.bins], (2, 2))
        far = np.tensordot(fields[1], kernel[right.bins], (2, 2))
        a, b, i = (index[:, np.newaxis] for index in (*left.ends, left.bin_of_row))
        products = np.tensordot(near * plan.weight, far, (3, 3))
        orders = (right.ends, right.ends[::-1])[: 1 + twice]
        return sum(products[a, c, i, b, d, right.bin_of_row] for c, d in orders)

    def both_ways(left: _Block, right: _Block) -> FloatArray | float:
        if np.array_equal(*right.samples):  # Then the same products serve.
            return contraction(left, right, twice=True)
        return contraction(left, right) + contraction(left, right.reversed())

    forth = both_ways(one, other)
    back = forth if one is other else both_ways(other, one)
    return (forth + np.transpose(back)) / 2


def wtheta_covariance(
    plan: CovariancePlan, bias: FloatArray, q: float = 1.0, *, only_fitted: bool = False
) -> FloatArray:
    """Return the covariance of the Landy-Szalay estimates of the plan's rows.

    `only_fitted` saves time by working out no more than the blocks of `plan.fitted_by_slice`.

    Notes
    -----
    For Gaussian fields, the covariance of w_ab in bin i with w_cd in bin j is the integral over
    the sphere of (F_ac^i F_bd^j + F_ad^i F_bc^j) / area, where F^i is w, plus the noise times a
    delta function, averaged over an annulus i. This equals the usual sum over multipoles of
    (C_ac + N_ac) (C_bd + N_bd) + (C_ad + N_ad) (C_bc + N_bc).

    A bin holds 1 + w times as many pairs as chance would put there. So the term in N^2 gains a
    factor 1 + w, which is exact for Poisson pairs, and the others (1 + q w_i) (1 + q w_j). `q` is
    the three-point function over the products of two-point ones, and 1 for log-normal fields.
    """
    noise = plan.sampling.noise[..., np.newaxis]
    field = np.concatenate([plan.rings.wtheta(bias), noise], axis=2)
    # A linear bias can take w below -1 between slices, where no count of pairs could follow it.
    one_plus_w = np.maximum(1 + plan.wtheta(bias), _LEAST_ONE_PLUS_W)
    scale = np.sqrt(one_plus_w) * plan.scale
    non_gaussian = (1 + q * (one_plus_w - 1)) / np.sqrt(one_plus_w)
    total = np.zeros((len(scale), len(scale)))
    for one, other in combinations_with_replacement(plan.blocks, 2):
        i, j = one.rows, other.rows
        if only_fitted and not (one is other and plan.fitted[i].any()):
            continue
        whole = _contractions(plan, field, plan.kernel, one, other)
        if np.ndim(whole):  # Distant slices share nothing.
            shot = _contractions(plan, noise, plan.kernel[..., -1:], one, other)
            block = (whole - shot) * np.outer(non_gaussian[i], non_gaussian[j]) + shot
            block *= np.outer(scale[i], scale[j])
            total[np.ix_(i, j)], total[np.ix_(j, i)] = block, block.T
    return total


# --------------------------------------------------------------------------------------------------
# The covariance of measured rows.


def add_analytic_covariance(data: DataSet, *, keep_jackknife: bool = True) -> DataSet:
    """Return a measured data set with the analytic covariance for its w(theta).

    Unless the jackknife is kept, the unfitted rows between slices get it too. Rows for which it
    does not hold are marked `rough`, and named in the survey's notes. No catalogue is needed.
    """
    within = rows = data.require("wtheta").with_jackknife()
    if data.shot_noise is None or within.influence is None or data.survey.patches is None:
        raise InputError("The data vector does not record its sampling. Measure it again.")
    if not keep_jackknife:
        rows = all_rows(data, within)
    plan = _plan(data.samples, rows, measured_sampling(rows, data.shot_noise))
    amplitude, error = fit_amplitudes(plan, data.samples)
    covariance = wtheta_covariance(plan, amplitude, judgements.HIERARCHICAL_Q)
    notes = _left_out(plan, data.samples) + _uncertain_errors(plan, covariance, error / amplitude)
    if plan.fitted.any():
        # A shape that followed each sample's own noise would let fits discount high rows.
        trend = calibration.smooth_bias_prior(data.samples)[0]
        smooth = np.exp(trend + np.mean(np.log(amplitude) - trend))
        covariance = _raised_to_patches(plan, smooth, covariance, data.survey.patches)
    factor = _excess_noise(plan, covariance)
    if raised := [f"{data.samples[i].name} by {x - 1:.0%}" for i, x in enumerate(factor) if x > 1]:
        scale = np.sqrt(factor[rows.first] * factor[rows.second])
        covariance *= np.outer(scale, scale)
        notes.append(
            f"The jackknife errors exceed the analytic ones for {', '.join(raised)}, so those are "
            "raised to match. Look for duplicates, or for faults in the mask."
        )
    rows = rows.with_analytic(covariance, ~plan.holds)
    if keep_jackknife:
        return with_notes(replace(data, wtheta=rows), notes)
    fitted = np.arange(len(rows.w)) < len(within.w)
    return with_notes(with_rows(data, replace(rows, jackknife=None), fitted), notes)


def add_galaxy_covariance(data: DataSet) -> DataSet:
    """Return `data` with the analytic covariance of `galaxy_wtheta`, and the jackknife beside it.

    Notes
    -----
    It is that of the clusters' w(theta), with the galaxies as further samples. Where their skies
    differ, two rows correlate by the area common to both, over the root of their own two areas.
    """
    rows: Correlations = data.require("galaxy_wtheta").with_jackknife()
    kind, skies = data.galaxy_ends(rows), data.galaxies[0].common_skies
    own = np.sqrt(np.diag(skies))
    plan = _plan(data.tracers, rows, joint_sampling(data, rows))
    bias = fit_amplitudes(plan, data.samples)[0]
    covariance = wtheta_covariance(plan, bias) * (skies / np.outer(own, own))[kind][:, kind]
    if plan.fitted.any():
        assert data.survey.patches is not None
        covariance = _raised_to_patches(plan, bias, covariance, data.survey.patches)
        # The ratios of the kinds of row may scatter too, as the jackknife alone shows.
        jackknife = rows.covariance[np.ix_(plan.fitted, plan.fitted)]
        covariance = _with_excess_modes(
            plan, bias, covariance, kind, lambda x: np.sum(x.mT @ jackknife @ x, axis=0)
        )
    rows = replace(rows.with_analytic(covariance, ~plan.holds), influence=None)
    return replace(data, galaxy_wtheta=rows)


def joint_sampling(data: DataSet, rows: Correlations) -> Sampling:
    """Return the sampling that the randoms show, in which a cross row has the area in common."""
    assert data.shot_noise is not None
    noise = scipy.linalg.block_diag(data.shot_noise, np.diag([x.noise for x in data.galaxies]))
    found, areas = measured_sampling(rows, noise), paired_areas(rows)
    overlap = data.galaxies[0].overlap * areas[: len(data.samples)].max()
    common = np.minimum(np.minimum(areas[rows.first], areas[rows.second]), overlap)
    area = np.where(data.galaxy_ends(rows) == 1, common, found.area)
    return Sampling(found.noise, area, found.kept * found.area / area)


def _raised_to_patches(
    plan: CovariancePlan, bias: FloatArray, covariance: FloatArray, patches: Patches
) -> FloatArray:
    """Add any more noise, and then any more scatter in amplitude, that the patches show."""
    rows, area = plan.rows, plan.sampling.area.mean()
    assert rows.influence is not None
    # The angle within which patches are neighbours.
    widest = rows.theta_max[plan.fitted].max()
    reach = max(_REACH_IN_PATCHES * patches.size, _REACH_IN_ANGLES * widest)
    reach = min(reach, np.sqrt(_MOST_NEIGHBOURS * area / np.pi))
    # Any patches that only galaxies cover come last. They count in the jackknife alone.
    influence = rows.influence[:, : len(patches.ra)]
    level = calibration.noise_level(_whitening(plan, covariance)(influence), patches, reach, area)

    def scatter(weights: FloatArray) -> float:
        return calibration.spatial_variance(
            weights[..., 0] @ influence[plan.fitted], patches, reach
        )

    return _with_excess_modes(plan, bias, level * covariance, np.zeros_like(rows.first), scatter)


def _with_excess_modes(
    plan: CovariancePlan, bias: FloatArray, covariance: FloatArray, kind: IntArray, scatter: Scatter
) -> FloatArray:
    """Add the `excess_modes` of an amplitude for each `kind` of row in each slice."""
    w, used = plan.wtheta(bias), plan.fitted
    shapes = [w * own * (kind == np.unique(kind[own])[:, None]) for own in plan.fitted_by_slice]
    modes = calibration.excess_modes(
        shapes, lambda x: x[..., used], covariance[np.ix_(used, used)], scatter
    )
    return covariance + modes @ modes.T


def _whitening(plan: CovariancePlan, covariance: FloatArray) -> OfRows:
    """Return a function that turns the fitted rows of an array [row, ...] into unit normals.

    Slices hardly correlate, so weights that ignore that lose nothing, and their cost grows only as
    the number of slices.
    """
    roots = [(x, np.linalg.cholesky(covariance[np.ix_(x, x)])) for x in plan.fitted_by_slice]
    solve = partial(scipy.linalg.solve_triangular, lower=True, check_finite=False)

    def whiten(values: FloatArray) -> FloatArray:
        return np.concatenate([values[:0], *(solve(root, values[own]) for own, root in roots)])

    return whiten


def _plan(tracers: Sequence[Tracer], rows: Correlations, sampling: Sampling) -> CovariancePlan:
    return plan_covariance(
        project_rings(tracers, calibration.default_universe(tracers)), rows, sampling
    )


def measured_sampling(rows: Correlations, shot_noise: FloatArray) -> Sampling:
    """Return the sampling that the randoms show.

    `shot_noise` is `Sampling.noise` over the area, so an error in the area leaves it exact.
    """
    area = paired_areas(rows)
    root = np.sqrt(np.outer(area, area))
    row_area = root[rows.first, rows.second]
    return Sampling(shot_noise * root, row_area, rows.pair_density * row_area)


def fit_amplitudes(
    plan: CovariancePlan, samples: Sequence[Sample]
) -> tuple[FloatArray, FloatArray]:
    """Return the linear bias of each sample that fits the rows within slices, and its error.

    The fit is made twice, the second time with the covariance that the first one gives. Any
    further tracers of the plan are galaxies, and follow the `samples`.

    Notes
    -----
    A loose prior ties the samples to a common trend. Without it, one that is low by chance would
    get small errors, and pull every later fit down: by 17% in w for 500 square degrees.
    """
    expected, prior = calibration.smooth_bias_prior(samples)
    galaxies = np.ones(len(plan.rings.slices) - len(samples))
    expected = np.r_[expected, calibration.GALAXY_LN_BIAS * galaxies]
    prior = scipy.linalg.block_diag(prior, np.diag(galaxies / calibration.LN_BIAS_TREND_WIDTH[0]))

    def residuals(ln_bias: FloatArray, whiten: OfRows) -> FloatArray:
        bias = np.exp(np.minimum(ln_bias, 20))  # A trial step can overshoot far.
        misfit = plan.wtheta(bias) - plan.rows.w
        return np.concatenate([whiten(misfit.T), prior @ (ln_bias - expected).T]).T

    ln_bias = expected
    for _ in range(2):
        whiten = _whitening(plan, wtheta_covariance(plan, np.exp(ln_bias), only_fitted=True))
        fit = least_squares(partial(residuals, whiten=whiten), ln_bias, _LN_BIAS_STEP)
        (ln_bias, _), covariance = fit
    return np.exp(ln_bias), np.exp(ln_bias) * np.sqrt(np.diag(covariance))


def _excess_noise(plan: CovariancePlan, covariance: FloatArray) -> FloatArray:
    """Return the factor by which each sample's jackknife errors plainly exceed ours, or else 1."""
    rows, factor = plan.rows, np.ones(len(plan.rings.slices))
    if rows.patches:
        # Only where the patches are wider than the angles.
        checked = (rows.theta**2 < plan.sampling.area / rows.patches) & plan.holds
        # With few pairs, a row that is high by chance has a large jackknife error too.
        density = 1 / np.diag(plan.sampling.noise)[rows.first]
        expected = density**2 * plan.sampling.area * plan.sampling.kept * rows.solid_angle / 2
        checked &= expected >= _PAIRS_FOR_A_CHECK
        ratio = rows.error / np.sqrt(np.diag(covariance))
        for index in np.unique(rows.first[own := checked & (rows.first == rows.second)]):
            factor[index] = ratio[own & (rows.first == index)].mean()
    chance = 3 / np.sqrt(2 * max(rows.patches, 1))
    return np.where(factor > 1 + max(_EXCESS_ERROR, chance), factor, 1.0)


def _left_out(plan: CovariancePlan, samples: Sequence[Sample]) -> list[str]:
    """Name the rows that fits will leave out, and why."""
    rows, core, smallest = plan.rows, judgements.CORE_SEPARATION, judgements.SMALLEST_SEPARATION
    unvalidated = ~validated_rows(samples, rows) & ~plan.in_core
    wide = plan.sampling.kept < judgements.FEWEST_PAIRS_KEPT
    reasons = {
        f"the analytic covariance does not hold within {core:g} Mpc": plan.in_core,
        f"the model is validated only from {smallest:g} physical Mpc/h": unvalidated,
        f"the survey's edges remove over {1 - judgements.FEWEST_PAIRS_KEPT:.0%} of the pairs": wide,
    }
    return [
        f"Fits leave out {describe_angles(samples, rows, chosen)}: {reason}."
        for reason, chosen in reasons.items()
        if chosen.any()
    ]


def _uncertain_errors(plan: CovariancePlan, covariance: FloatArray, error: FloatArray) -> list[str]:
    """Say if the fractional `error` of the amplitudes leaves the errors themselves uncertain."""
    rows, noise, area = plan.rows, plan.sampling.noise, plan.sampling.area * plan.sampling.kept
    a, b = rows.first, rows.second
    shot = (noise[a, a] * noise[b, b] + noise[a, b] ** 2) / (area * rows.solid_angle)
    # The rest of the variance goes as the second to fourth power of the amplitudes.
    growth = (1 - shot / np.diag(covariance)) * (((1 + error[a]) * (1 + error[b])) ** 1.5 - 1)
    doubt = np.sqrt(1 + growth[plan.holds].max(initial=0)) - 1
    return [
        f"The analytic errors are uncertain by up to {doubt:.0%}, since these rows hardly measure "
        "how strongly some samples cluster. Use wider bins of richness or redshift."
    ] * int(doubt > _ERROR_OF_ERRORS)
