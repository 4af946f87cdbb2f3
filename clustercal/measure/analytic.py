"""Give measured rows the analytic covariance, with the geometry and amplitudes that they show."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import scipy  # loads scipy.linalg, which is slow to import, on first use
from threadpoolctl import threadpool_limits

from clustercal.arrays import ARCMIN, BoolArray, FloatArray
from clustercal.cache import cached_arrays
from clustercal.cosmology.camb import camb_universe
from clustercal.cosmology.universe import Cosmology, Universe
from clustercal.data import Correlations, DataSet, Sample
from clustercal.data.correlations import join_rows
from clustercal.data.dataset import with_notes, with_rows
from clustercal.errors import InputError
from clustercal.measure.area import pair_density, paired_areas
from clustercal.optimise import least_squares
from clustercal.probes.projection import cluster_wtheta, redshift_range
from clustercal.probes.wtheta_covariance import (
    CORE_SEPARATION,
    FEWEST_PAIRS_KEPT,
    CovariancePlan,
    Sampling,
    plan_covariance,
    project_rings,
    wtheta_covariance,
)

# The prior on ln(amplitude): its level, its slopes with ln(richness) and ln(1 + z), their widths,
# and the width of each sample's own departure.
_TREND = np.array([1.1, 0.4, 1.0])
_TREND_WIDTH = np.array([0.7, 0.15, 1.5])
_OWN_WIDTH = 0.05
_STEP = 1e-3
_LARGEST_DOUBT = 0.2
# Fewer patches than this give errors too noisy to check the analytic ones by.
_PATCHES_FOR_A_CHECK = 100
_LARGEST_EXCESS = 0.2


def add_analytic_covariance(data: DataSet, *, keep_jackknife: bool = True) -> DataSet:
    """Return a measured data set with the analytic covariance for its w(theta).

    Unless the jackknife is kept, the unfitted rows between slices get it too. Cautions on where
    it does not hold join the survey's notes. No catalogue is needed.
    """
    rows, n = data.require("wtheta").with_jackknife(), len(data.require("wtheta").w)
    if data.shot_noise is None:
        raise InputError("The data vector does not record its sampling. Measure it again.")
    if not keep_jackknife and data.cross_slices and data.cross_covariance is not None:
        rows = join_rows(rows, data.cross_slices, data.cross_covariance)
    sampling = measured_sampling(rows, data.shot_noise)
    # One thread keeps the file the same whatever the number of cores.
    with threadpool_limits(1, "blas"):
        plan = plan_covariance(project_rings(data.samples, _universe(data.samples)), rows, sampling)
        if not _fitted(plan).any():
            if not keep_jackknife:
                raise InputError(" ".join(_cautions(plan, 0.0)))
            return with_notes(data, _cautions(plan, 0.0))
        amplitude, error = fit_amplitudes(plan, data.samples)
        covariance, higher = (wtheta_covariance(plan, b) for b in (amplitude, amplitude + error))
        doubt = np.sqrt(np.diag(higher) / np.diag(covariance))[_holds(plan)].max() - 1
        covariance += amplitude_scatter(plan, amplitude, covariance)
    analytic = rows.with_analytic(covariance, ~_holds(plan))
    cautions = _cautions(plan, doubt) + _against_jackknife(plan, analytic, data.samples)
    if keep_jackknife:
        return with_notes(replace(data, wtheta=analytic), cautions)
    fitted = np.arange(len(rows.w)) < n
    return with_notes(with_rows(data, replace(analytic, jackknife=None), fitted), cautions)


def _universe(samples: Sequence[Sample]) -> Universe:
    """Return the default cosmology's tables, to a round redshift so that runs can share them."""
    z_max = float(np.ceil(2 * redshift_range([each.window for each in samples])[1] + 0.04) / 2)

    tables = cached_arrays(
        "universe", (Cosmology(), z_max), lambda: camb_universe(Cosmology(), z_max).tables
    )
    return Universe.of(Cosmology(), tables)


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

    The fit is made twice, the second time with the covariance that the first one gives.

    Notes
    -----
    A loose prior ties the samples to a common trend. Without it, one that is low by chance would
    get small errors, and pull every later fit down: by 17% in w for 500 square degrees.
    """
    used = _fitted(plan)
    rows = plan.rows.select(used)
    terms = plan.rings.row_terms(rows)
    expected, whitening = _smoothness_prior(samples)

    def residuals(ln_bias: FloatArray, root: FloatArray) -> FloatArray:
        bias = np.exp(ln_bias)
        misfit = cluster_wtheta(terms, bias[..., rows.first], bias[..., rows.second]) - rows.w
        whitened = scipy.linalg.solve_triangular(root, misfit.T, lower=True, check_finite=False)
        return np.concatenate([whitened, whitening @ (ln_bias - expected).T]).T

    ln_bias = expected
    for _ in range(2):
        fitted = wtheta_covariance(plan, np.exp(ln_bias))[np.ix_(used, used)]
        root = scipy.linalg.cholesky(fitted, lower=True)
        (ln_bias, _), covariance = least_squares(partial(residuals, root=root), ln_bias, _STEP)
    return np.exp(ln_bias), np.exp(ln_bias) * np.sqrt(np.diag(covariance))


def amplitude_scatter(plan: CovariancePlan, bias: FloatArray, covariance: FloatArray) -> FloatArray:
    """Return the scatter in amplitude that the jackknife finds and `covariance` lacks.

    Notes
    -----
    Fields that are far from Gaussian mostly move all the rows of a slice together. The jackknife
    of a long vector is noisy, but that of one amplitude per slice is not. The added term lies
    along the model itself, so it widens a fit's errors without pulling on it.
    """
    rows = plan.rows
    if rows.patches < _PATCHES_FOR_A_CHECK:
        return 0 * covariance
    used = _fitted(plan)
    model = cluster_wtheta(plan.rings.row_terms(rows), bias[rows.first], bias[rows.second])
    slices, both = plan.rings.slices[rows.first], np.ix_(used, used)
    shapes = model * (used & (slices == np.unique(slices[used])[:, np.newaxis]))
    weights = np.zeros_like(shapes)
    weights[:, used] = scipy.linalg.cho_solve(
        scipy.linalg.cho_factor(covariance[both]), shapes[:, used].T
    ).T
    weights /= np.vecdot(weights, shapes)[:, np.newaxis]
    predicted, found = (np.vecdot(weights @ x, weights) for x in (covariance, rows.covariance))
    roots = shapes.T * np.sqrt(max(found.sum() / predicted.sum() - 1, 0) * predicted)
    return roots @ roots.T


def _cautions(plan: CovariancePlan, doubt: float) -> list[str]:
    rows, cautions = plan.rows, []
    if (close := _in_core(plan)).any():
        cautions.append(
            f"The analytic covariance does not hold within {CORE_SEPARATION:g} Mpc, which bins up "
            f"to {rows.theta_max[close].max() / ARCMIN:.3g}' probe. Raise [bins] theta_min, cut "
            "those scales in the fit, or use the jackknife."
        )
    if (wide := plan.sampling.kept < FEWEST_PAIRS_KEPT).any():
        cautions.append(
            f"From {rows.theta_min[wide].min() / ARCMIN:.0f}' the survey's edges remove over "
            f"{1 - FEWEST_PAIRS_KEPT:.0%} of the pairs, and the analytic covariance does not hold. "
            "Lower [bins] theta_max, or cut those scales in the fit."
        )
    if doubt > _LARGEST_DOUBT:
        cautions.append(
            f"The analytic errors are uncertain by up to {doubt:.0%}, since these rows hardly "
            "measure how strongly some samples cluster. Use wider bins of richness or redshift, "
            "or lower [bins] theta_min."
        )
    return cautions


def _against_jackknife(
    plan: CovariancePlan, analytic: Correlations, samples: Sequence[Sample]
) -> list[str]:
    """Name the samples that scatter more, at angles where the jackknife holds, than predicted."""
    rows, found = plan.rows, []
    if rows.patches < _PATCHES_FOR_A_CHECK:
        return []
    checked = (rows.theta**2 < plan.sampling.area / rows.patches) & ~_in_core(plan)
    excess = rows.error / analytic.error - 1
    for index, sample in enumerate(samples):
        own = checked & (rows.first == index) & (rows.second == index)
        if own.any() and excess[own].mean() > _LARGEST_EXCESS:
            found.append(f"{sample.name} by {excess[own].mean():.0%}")
    if not found:
        return []
    return [
        f"The jackknife errors exceed the analytic ones for {', '.join(found)}. Look for "
        "duplicates or faults in the mask; or the clusters are far from Gaussian, and need "
        "[covariance] method = jackknife."
    ]
