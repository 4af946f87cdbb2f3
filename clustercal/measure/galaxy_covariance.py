"""Give the angular rows of clusters and galaxies one analytic covariance."""

from dataclasses import replace

import numpy as np
import scipy  # loads scipy.linalg, which is slow to import, on first use
from threadpoolctl import threadpool_limits

from clustercal.arrays import FloatArray
from clustercal.data import Correlations, DataSet
from clustercal.measure.analytic import (
    _fitted,
    _holds,
    _universe,
    amplitude_scatter,
    fit_amplitudes,
    measured_sampling,
    noise_level,
)
from clustercal.measure.area import paired_areas
from clustercal.measure.excess import excess_modes
from clustercal.statistics.projection import cluster_wtheta
from clustercal.statistics.wtheta.covariance import (
    CovariancePlan,
    Sampling,
    plan_covariance,
    project_rings,
    wtheta_covariance,
)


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
    # One thread keeps the file the same whatever the number of cores.
    with threadpool_limits(1, "blas"):
        rings = project_rings(data.tracers, _universe(data.tracers))
        plan = plan_covariance(rings, rows, joint_sampling(data, rows))
        bias = fit_amplitudes(plan, data.samples)[0]
        covariance = wtheta_covariance(plan, bias) * (skies / np.outer(own, own))[kind][:, kind]
        if _fitted(plan).any():
            covariance = _with_excess(data, plan, bias, covariance)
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


def _with_excess(
    data: DataSet, plan: CovariancePlan, bias: FloatArray, covariance: FloatArray
) -> FloatArray:
    """Add any more noise, and any more scatter in the amplitudes, that the patches show."""
    rows, used, patches = plan.rows, _fitted(plan), data.survey.patches
    assert patches is not None
    assert rows.influence is not None
    # Any patches that only galaxies cover come last. They count in the jackknife alone.
    shared = replace(plan, rows=replace(rows, influence=rows.influence[:, : len(patches.ra)]))
    covariance = covariance * noise_level(shared, covariance, patches)
    covariance += amplitude_scatter(shared, bias, covariance, patches)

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
