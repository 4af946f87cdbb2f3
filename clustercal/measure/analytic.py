"""Give w(theta) the analytic covariance, with the geometry and amplitudes that its rows show."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import scipy  # loads scipy.linalg, which is slow to import, on first use
from threadpoolctl import threadpool_limits

from clustercal.arrays import BoolArray, FloatArray, IntArray
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.universe import Cosmology, Universe
from clustercal.counting.points import Points, unit_vectors
from clustercal.data import Correlations, DataSet, Patches, Sample
from clustercal.data.dataset import with_notes
from clustercal.data.samples import Tracer
from clustercal.errors import InputError
from clustercal.measure.area import pair_density, paired_areas
from clustercal.measure.excess import excess_modes
from clustercal.optimise import least_squares
from clustercal.statistics.projection import cluster_wtheta, redshift_range
from clustercal.statistics.wtheta import describe_angles, join_rows, with_rows
from clustercal.statistics.wtheta.covariance import (
    CORE_SEPARATION,
    FEWEST_PAIRS_KEPT,
    HIERARCHICAL_Q,
    CovariancePlan,
    Sampling,
    plan_covariance,
    project_rings,
    slice_covariances,
    wtheta_covariance,
)
from clustercal.statistics.wtheta.prediction import SMALLEST_SEPARATION, validated_rows

# The prior on ln(amplitude): its level, its slopes with ln(richness) and ln(1 + z), their widths,
# and the width of each sample's own departure.
_TREND = np.array([1.1, 0.4, 1.0])
_TREND_WIDTH = np.array([0.7, 0.15, 1.5])
_OWN_WIDTH = 0.05
GALAXY_LN_BIAS = 0.5
_STEP = 1e-3
_LARGEST_DOUBT = 0.2
_LARGEST_EXCESS = 0.3
_PAIRS_FOR_A_CHECK = 100
# Patches are neighbours within this many of their widths, or of the widest angle; but those of
# one patch take at most this share of the survey.
_REACH_IN_PATCHES = 2.2
_REACH_IN_ANGLES = 1.6
_MOST_NEIGHBOURS = 0.15
# The prior width of the level of the noise. Mocks need 2% more, and N-body halos none.
_LEVEL_WIDTH = 0.05


def add_analytic_covariance(data: DataSet, *, keep_jackknife: bool = True) -> DataSet:
    """Return a measured data set with the analytic covariance for its w(theta).

    Unless the jackknife is kept, the unfitted rows between slices get it too. Rows for which it
    does not hold are marked `rough`, and named in the survey's notes. No catalogue is needed.
    """
    within = rows = data.require("wtheta").with_jackknife()
    if data.shot_noise is None or within.influence is None or data.survey.patches is None:
        raise InputError("The data vector does not record its sampling. Measure it again.")
    if not keep_jackknife and data.cross_slices and data.cross_covariance is not None:
        rows = join_rows(rows, data.cross_slices, data.cross_covariance)
        rows = replace(
            rows, influence=np.pad(within.influence, ((0, len(data.cross_slices.w)), (0, 0)))
        )
    sampling = measured_sampling(rows, data.shot_noise)
    # One thread keeps the file the same whatever the number of cores.
    with threadpool_limits(1, "blas"):
        plan = _plan(data.samples, rows, sampling)
        amplitude, error = fit_amplitudes(plan, data.samples)
        covariance = wtheta_covariance(plan, amplitude, HIERARCHICAL_Q)
        notes = _left_out(plan, data.samples) + _doubt(plan, covariance, error / amplitude)
        if _fitted(plan).any():
            # A shape that followed each sample's own noise would let fits discount high rows.
            trend = _smoothness_prior(data.samples)[0]
            smooth = np.exp(trend + np.mean(np.log(amplitude) - trend))
            covariance = _raised_to_patches(plan, smooth, covariance, data.survey.patches)
    factor = _excess_noise(plan, covariance)
    if raised := [
        f"{s.name} by {x - 1:.0%}" for s, x in zip(data.samples, factor, strict=True) if x > 1
    ]:
        scale = np.sqrt(factor[rows.first] * factor[rows.second])
        covariance *= np.outer(scale, scale)
        notes.append(
            f"The jackknife errors exceed the analytic ones for {', '.join(raised)}, so those are "
            "raised to match. Look for duplicates, or for faults in the mask."
        )
    rows = rows.with_analytic(covariance, ~_holds(plan))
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
    with threadpool_limits(1, "blas"):
        plan = _plan(data.tracers, rows, joint_sampling(data, rows))
        bias = fit_amplitudes(plan, data.samples)[0]
        covariance = wtheta_covariance(plan, bias) * (skies / np.outer(own, own))[kind][:, kind]
        if _fitted(plan).any():
            covariance = _with_joint_excess(data, plan, bias, covariance)
    rows = replace(rows.with_analytic(covariance, ~_holds(plan)), influence=None)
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


def _with_joint_excess(
    data: DataSet, plan: CovariancePlan, bias: FloatArray, covariance: FloatArray
) -> FloatArray:
    """Raise the covariance to the patches', for the ratios of the kinds of row too."""
    rows, used, patches = plan.rows, _fitted(plan), data.survey.patches
    assert patches is not None
    assert rows.influence is not None
    # Any patches that only galaxies cover come last. They count in the jackknife alone.
    shared = replace(plan, rows=replace(rows, influence=rows.influence[:, : len(patches.ra)]))
    covariance = _raised_to_patches(shared, bias, covariance, patches)

    model = cluster_wtheta(plan.rings.row_terms(rows), bias[rows.first], bias[rows.second])
    kind, slices, both = data.galaxy_ends(rows), plan.rings.slices[rows.first], np.ix_(used, used)
    inside = (used & (slices == each) for each in np.unique(slices[used]))
    modes = excess_modes(
        [model * own * (kind == np.unique(kind[own])[:, np.newaxis]) for own in inside],
        lambda w: w[..., used],
        covariance[both],
        lambda weights: weights.T @ rows.covariance[both] @ weights,
    )
    return covariance + modes @ modes.T


def _plan(tracers: Sequence[Tracer], rows: Correlations, sampling: Sampling) -> CovariancePlan:
    return plan_covariance(project_rings(tracers, _universe(tracers)), rows, sampling)


def _raised_to_patches(
    plan: CovariancePlan, bias: FloatArray, covariance: FloatArray, patches: Patches
) -> FloatArray:
    """Add any more noise, and then any more scatter in amplitude, that the patches show."""
    covariance = covariance * noise_level(plan, covariance, patches)
    return covariance + amplitude_scatter(plan, bias, covariance, patches)


def _universe(samples: Sequence[Tracer]) -> Universe:
    """Return the default cosmology's tables, to a round redshift so that runs can share them."""
    z_max = float(np.ceil(2 * redshift_range([each.window for each in samples])[1] + 0.04) / 2)
    return stored_universe(Cosmology(), z_max)


def measured_sampling(rows: Correlations, shot_noise: FloatArray) -> Sampling:
    """Return the sampling that the randoms show.

    `shot_noise` is `Sampling.noise` over the area, so an error in the area leaves it exact.
    """
    area = paired_areas(rows)
    root = np.sqrt(np.outer(area, area))
    row_area = root[rows.first, rows.second]
    return Sampling(shot_noise * root, row_area, pair_density(rows) * row_area)


def _in_core(plan: CovariancePlan) -> BoolArray:
    return plan.rows.theta < plan.rings.core[plan.rows.first]


def _holds(plan: CovariancePlan) -> BoolArray:
    return ~_in_core(plan) & (plan.sampling.kept >= FEWEST_PAIRS_KEPT)


def _fitted(plan: CovariancePlan) -> BoolArray:
    """Return the rows that set the amplitudes: those within slices, where the covariance holds."""
    slices = plan.rings.slices
    return _holds(plan) & (slices[plan.rows.first] == slices[plan.rows.second])


class _Weights:
    """The Cholesky factor of each slice's fitted rows.

    Slices hardly correlate, so weights that ignore that lose nothing, and their cost grows only as
    the number of slices.
    """

    def __init__(self, blocks: Iterable[tuple[IntArray, FloatArray]]) -> None:
        self.roots = [(rows, scipy.linalg.cholesky(each, lower=True)) for rows, each in blocks]

    @classmethod
    def of(cls, plan: CovariancePlan, covariance: FloatArray) -> "_Weights":
        used, slices = _fitted(plan), plan.rings.slices[plan.rows.first]
        own = (np.flatnonzero(used & (slices == each)) for each in np.unique(slices[used]))
        return cls((rows, covariance[np.ix_(rows, rows)]) for rows in own)

    def whiten(self, values: FloatArray) -> FloatArray:
        """Return the fitted rows of `values` [row, ...] as independent unit normals."""
        solve = partial(scipy.linalg.solve_triangular, lower=True, check_finite=False)
        return np.concatenate(
            [values[:0], *(solve(root, values[rows]) for rows, root in self.roots)]
        )


def _smoothness_prior(samples: Sequence[Sample]) -> tuple[FloatArray, FloatArray]:
    """Return the mean of ln(amplitude) for each sample, and the matrix that whitens it."""
    trends = np.array(
        [[s.nodes.weight @ np.log(x) for x in (s.nodes.richness, 1 + s.nodes.z)] for s in samples]
    )
    design = np.column_stack([np.ones(len(samples)), trends - trends.mean(axis=0)])
    spread = (design * _TREND_WIDTH**2) @ design.T + _OWN_WIDTH**2 * np.eye(len(samples))
    return design @ _TREND, np.linalg.inv(np.linalg.cholesky(spread))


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
    rows = plan.rows
    terms = plan.rings.row_terms(rows)
    expected, whitening = _smoothness_prior(samples)
    galaxies = np.ones(len(plan.rings.slices) - len(samples))
    expected = np.r_[expected, GALAXY_LN_BIAS * galaxies]
    whitening = scipy.linalg.block_diag(whitening, np.diag(galaxies / _TREND_WIDTH[0]))

    def residuals(ln_bias: FloatArray, weights: _Weights) -> FloatArray:
        bias = np.exp(np.minimum(ln_bias, 20))  # A trial step can overshoot far.
        misfit = cluster_wtheta(terms, bias[..., rows.first], bias[..., rows.second]) - rows.w
        return np.concatenate([weights.whiten(misfit.T), whitening @ (ln_bias - expected).T]).T

    ln_bias = expected
    for _ in range(2):
        weights = _Weights(slice_covariances(plan, np.exp(ln_bias), _fitted(plan)))
        (ln_bias, _), covariance = least_squares(
            partial(residuals, weights=weights), ln_bias, _STEP
        )
    return np.exp(ln_bias), np.exp(ln_bias) * np.sqrt(np.diag(covariance))


def _reach(plan: CovariancePlan, patches: Patches) -> float:
    """Return the angle within which patches are neighbours."""
    widest = plan.rows.theta_max[_fitted(plan)].max()
    return min(
        max(_REACH_IN_PATCHES * patches.size, _REACH_IN_ANGLES * widest),
        np.sqrt(_MOST_NEIGHBOURS * plan.sampling.area.mean() / np.pi),
    )


def noise_level(plan: CovariancePlan, covariance: FloatArray, patches: Patches) -> float:
    """Return the factor, at least 1, by which the patches show more noise than `covariance`.

    Notes
    -----
    Triples of clusters add to the noise of every row, by an amount that depends on the sample's
    three-point function. The patches give the chi2 per row that the noise alone would have. It is
    one number for all rows, so it moves no best fit. Few rows or patches measure it poorly, so a
    prior draws it towards 1.
    """
    assert plan.rows.influence is not None
    whitened = _Weights.of(plan, covariance).whiten(plan.rows.influence)
    reach = _reach(plan, patches)
    excess = spatial_variance(whitened, patches, reach) / len(whitened) - 1
    variance = 2 * np.pi * reach**2 / plan.sampling.area.mean() / len(whitened)
    return 1 + max(excess, 0) * _LEVEL_WIDTH**2 / (_LEVEL_WIDTH**2 + variance)


def amplitude_scatter(
    plan: CovariancePlan, bias: FloatArray, covariance: FloatArray, patches: Patches
) -> FloatArray:
    """Return the scatter in amplitude that the patches show and `covariance` lacks.

    Notes
    -----
    Fields that are far from Gaussian mostly move all the rows of a slice together. The scatter of
    a long vector is hard to measure, but that of one amplitude per slice is not. The added term
    lies along the model itself, so it widens a fit's errors without pulling on it.
    """
    rows, roots = plan.rows, _Weights.of(plan, covariance).roots
    assert rows.influence is not None
    model = cluster_wtheta(plan.rings.row_terms(rows), bias[rows.first], bias[rows.second])
    shapes, weights = np.zeros((2, len(roots), len(model)))
    for index, (own, root) in enumerate(roots):
        shapes[index, own] = model[own]
        weights[index, own] = scipy.linalg.cho_solve((root, True), model[own])
    weights /= np.vecdot(weights, shapes)[:, np.newaxis]
    predicted = np.vecdot(weights @ covariance, weights)
    found = spatial_variance(weights @ rows.influence, patches, _reach(plan, patches))
    modes = shapes.T * np.sqrt(max(found / predicted.sum() - 1, 0) * predicted)
    return modes @ modes.T


def spatial_variance(influence: FloatArray, patches: Patches, reach: float) -> float:
    """Return the summed variance of some estimates, from their `influence` [estimate, patch].

    Notes
    -----
    A jackknife takes the patches as independent, and so misses the structures that span several.
    This adds the products of patches within `reach` (Conley 1999, J. Econometrics 92, 1), and
    allows for the mean that was taken off. A noisy estimate V of a variance is more often low than
    high: given V, the expected variance is V + Var(V) / V.
    """
    xyz = unit_vectors(Points(patches.ra, patches.dec, np.ones(len(patches.ra)))).T
    tree = scipy.spatial.KDTree(xyz)
    i, j = tree.query_pairs(2 * np.sin(reach / 2), output_type="ndarray").T
    free = 1 - (len(xyz) + 2 * len(i)) / len(xyz) ** 2

    def products(values: FloatArray) -> FloatArray:
        """Return each patch's value times the sum over itself and its neighbours."""
        around = np.bincount(i, values[j], len(xyz)) + np.bincount(j, values[i], len(xyz))
        return values * (values + around) / free

    shares = np.sum([products(each) for each in influence], axis=0)
    variance, noise = shares.sum(), abs(products(shares - shares.mean()).sum())
    return float(variance + min(noise / variance, variance)) if variance > 0 else 0.0


def _excess_noise(plan: CovariancePlan, covariance: FloatArray) -> FloatArray:
    """Return the factor by which each sample's jackknife errors plainly exceed ours, or else 1."""
    rows, factor = plan.rows, np.ones(len(plan.rings.slices))
    if rows.patches:
        # Only where the patches are wider than the angles.
        checked = (rows.theta**2 < plan.sampling.area / rows.patches) & _holds(plan)
        # With few pairs, a row that is high by chance has a large jackknife error too.
        density = 1 / np.diag(plan.sampling.noise)[rows.first]
        expected = density**2 * plan.sampling.area * plan.sampling.kept * rows.solid_angle / 2
        checked &= expected >= _PAIRS_FOR_A_CHECK
        ratio = rows.error / np.sqrt(np.diag(covariance))
        for index in np.unique(rows.first[own := checked & (rows.first == rows.second)]):
            factor[index] = ratio[own & (rows.first == index)].mean()
    chance = 3 / np.sqrt(2 * max(rows.patches, 1))
    return np.where(factor > 1 + max(_LARGEST_EXCESS, chance), factor, 1.0)


def _left_out(plan: CovariancePlan, samples: Sequence[Sample]) -> list[str]:
    """Name the rows that fits will leave out, and why."""
    rows, wide = plan.rows, plan.sampling.kept < FEWEST_PAIRS_KEPT
    reasons = {
        f"the analytic covariance does not hold within {CORE_SEPARATION:g} Mpc": _in_core(plan),
        f"the model is validated only from {SMALLEST_SEPARATION:g} physical Mpc/h": (
            ~validated_rows(samples, rows) & ~_in_core(plan)
        ),
        f"the survey's edges remove over {1 - FEWEST_PAIRS_KEPT:.0%} of the pairs": wide,
    }
    return [
        f"Fits leave out {describe_angles(samples, rows, chosen)}: {reason}."
        for reason, chosen in reasons.items()
        if chosen.any()
    ]


def _doubt(plan: CovariancePlan, covariance: FloatArray, error: FloatArray) -> list[str]:
    """Say if the fractional `error` of the amplitudes leaves the errors themselves uncertain."""
    rows, noise, area = plan.rows, plan.sampling.noise, plan.sampling.area * plan.sampling.kept
    a, b = rows.first, rows.second
    shot = (noise[a, a] * noise[b, b] + noise[a, b] ** 2) / (area * rows.solid_angle)
    # The rest of the variance goes as the second to fourth power of the amplitudes.
    growth = (1 - shot / np.diag(covariance)) * (((1 + error[a]) * (1 + error[b])) ** 1.5 - 1)
    doubt = np.sqrt(1 + growth[_holds(plan)].max(initial=0)) - 1
    return [
        f"The analytic errors are uncertain by up to {doubt:.0%}, since these rows hardly measure "
        "how strongly some samples cluster. Use wider bins of richness or redshift."
    ] * int(doubt > _LARGEST_DOUBT)
