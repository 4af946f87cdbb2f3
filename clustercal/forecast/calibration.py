"""How well w(theta) would calibrate a planned survey's masses, and what assembly bias does to it.

The fit is that of Baxter et al. (2016), Eq. 38, at fixed cosmology.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import least_squares

from clustercal.arrays import SQUARE_DEGREE, FloatArray
from clustercal.cosmology.camb import camb_universe
from clustercal.cosmology.universe import DEFAULT_K_MAX, Universe
from clustercal.data import Correlations
from clustercal.errors import InputError
from clustercal.forecast.fiducial import Fiducial
from clustercal.forecast.fisher import shift_from_wrong_mean
from clustercal.forecast.planned import Population, planned_rows, population, round_sampling
from clustercal.forecast.survey import RICHNESS, Survey
from clustercal.halos.variance import mass_variance
from clustercal.probes.projection import (
    cluster_wtheta,
    matter_templates,
    plan_projection,
    redshift_range,
)
from clustercal.probes.wtheta_covariance import (
    FEWEST_PAIRS_KEPT,
    plan_covariance,
    project_rings,
    wtheta_covariance,
)
from clustercal.selection.mass_richness import (
    AssemblyBias,
    Blending,
    MassRichness,
    Value,
    cluster_sum,
    mass_richness_bias,
    power_law_terms,
    tabulate_halo_bias,
)

PARAMETERS = ("ln_a", "alpha", "beta")
FEWEST_CLUSTERS = 10
_STEP = 0.02
_FIT_RANGE = np.array([5.0, 2.0, 8.0])


@dataclass(frozen=True, eq=False)
class Calibration:
    """A forecast. Arrays follow `free`, and then the mean over all clusters of ln <M | richness>.

    `statistical` errors hold the halo bias fixed, and `total` ones allow for its error. `shift` is
    the linear estimate of what a fit that ignores assembly bias finds, minus the truth. `direct`
    is the fit itself, or None if it has no minimum.
    """

    survey: Survey
    clusters: Population
    rows: Correlations
    free: list[str]
    truth: FloatArray
    statistical: FloatArray
    total: FloatArray
    shift: FloatArray
    direct: FloatArray | None
    signal_to_noise: float


def _bias_model(
    survey: Survey, clusters: Population, universe: Universe
) -> Callable[[FloatArray, float], FloatArray]:
    """Return the samples' biases as a function of `PARAMETERS` and of b_scaling."""
    points, variance = (
        cluster_sum([s.nodes for s in clusters.samples]),
        mass_variance(universe),
    )
    halo_bias = tabulate_halo_bias(
        lambda ln_mass, z: survey.halo_bias(variance.sigma(ln_mass, z)), points.z
    )

    def model(values: FloatArray, b_scaling: float) -> FloatArray:
        relation = MassRichness(values[0], values[1], values[2], clusters.relation.sigma)
        return mass_richness_bias(
            points, halo_bias, relation, Blending(), AssemblyBias(), b_scaling
        )

    return model


def _mean_log_mass_row(clusters: Population) -> FloatArray:
    """Return the derivatives, by `PARAMETERS`, of the clusters' mean ln <M | richness, z>."""
    means = [
        sample.nodes.weight @ power_law_terms(sample.nodes.richness, sample.nodes.z)
        for sample in clusters.samples
    ]
    return np.average(means, axis=0, weights=clusters.counts)


def _require_clusters(survey: Survey, clusters: Population) -> None:
    poorest = min(clusters.samples, key=lambda sample: sample.count)
    if poorest.count < FEWEST_CLUSTERS:
        raise InputError(
            f"{survey.name}: z {poorest.z_range[0]:.3g} to {poorest.z_range[1]:.3g} holds "
            f"{poorest.count} clusters in the bin from richness {poorest.richness_range[0]:g}, and "
            f"w(theta) needs {FEWEST_CLUSTERS} in each. Merge bins, or change the redshift range."
        )


def _require_scales(survey: Survey, rows: Correlations, core: FloatArray, kept: FloatArray) -> None:
    """Refuse the angles at which the analytic covariance does not hold."""
    if np.any(rows.theta < core[rows.first]):
        raise InputError(
            f"{survey.name}: the smallest angles lie within single halos, where clusters do not "
            "follow matter. Raise [wtheta] r_min or theta_min."
        )
    if kept.min() < FEWEST_PAIRS_KEPT:
        raise InputError(
            f"{survey.name}: the largest angles are too wide for {survey.area / SQUARE_DEGREE:g} "
            "square degrees. Lower [wtheta] theta_max."
        )


def forecast_calibration(survey: Survey, fiducial: Fiducial) -> Calibration:
    """Forecast the fit of the mass-richness relation to a survey's w(theta).

    Notes
    -----
    Assembly bias multiplies each sample's bias by the factor that Wu, Rozo & Wechsler (2008),
    Eq. 16, gives. The linear shift is their Eq. A9.
    """
    if survey.observable is not RICHNESS or (settings := survey.wtheta) is None:
        raise InputError(
            f"{survey.name}: --wtheta needs the sections [richness] and [wtheta]. Use --survey "
            "DES_richness or SDSS_richness, or a copy of one."
        )
    rows = planned_rows(survey, settings)
    clusters = population(survey, fiducial, settings.sigma_z)
    _require_clusters(survey, clusters)
    z_max = redshift_range([sample.window for sample in clusters.samples])[1] + 0.02
    universe = camb_universe(fiducial.cosmology(), z_max, 2 * DEFAULT_K_MAX)
    rings = project_rings(clusters.samples, universe)
    sampling = round_sampling(survey.area, clusters.counts, rows)
    _require_scales(survey, rows, rings.core, sampling.kept)
    terms = matter_templates(plan_projection(clusters.samples, rows), universe)[0]
    biases = _bias_model(survey, clusters, universe)

    relation = clusters.relation
    truth = np.array([relation.ln_a, relation.alpha, relation.beta])
    # A slope needs two bins; with one it is held at the truth.
    is_free = np.array([True, len(survey.ln_edges) > 2, len(survey.z_edges) > 2])
    axes = np.eye(3)[is_free]

    def wtheta(shift: FloatArray, b_scaling: float = 0.0, boost: Value = 1.0) -> FloatArray:
        b = boost * biases(truth + shift @ axes, b_scaling)
        return cluster_wtheta(terms, b[rows.first], b[rows.second])

    zero = np.zeros(len(axes))
    true_bias, data = clusters.boost * biases(truth, 0.0), wtheta(zero, boost=clusters.boost)
    covariance = wtheta_covariance(plan_covariance(rings, rows, sampling), true_bias)
    root = np.linalg.cholesky(covariance)

    def whiten(w: FloatArray) -> FloatArray:
        return solve_triangular(root, w.T, lower=True, check_finite=False).T

    steps = _STEP * np.eye(len(axes))
    d_mean = np.array([wtheta(step) - wtheta(-step) for step in steps]) / (2 * _STEP)
    d_scaling = (wtheta(zero, _STEP) - wtheta(zero, -_STEP)) / (2 * _STEP)
    slopes = whiten(np.vstack([d_mean, settings.halo_bias_error * d_scaling]))
    fisher = slopes @ slopes.T
    fisher[-1, -1] += 1
    statistical = fisher[:-1, :-1]

    reach = _FIT_RANGE[is_free]
    fit = least_squares(lambda x: whiten(wtheta(x) - data), zero, bounds=(-reach, reach))
    mean_row = _mean_log_mass_row(clusters)
    report = np.vstack([np.eye(len(axes)), mean_row[is_free]])

    def errors(matrix: FloatArray) -> FloatArray:
        inverse = np.linalg.inv(matrix)[: len(axes), : len(axes)]
        return np.sqrt(np.diag(report @ inverse @ report.T))

    return Calibration(
        survey=survey,
        clusters=clusters,
        rows=replace(rows, w=data, covariance=covariance, covariance_method="analytic"),
        free=[name for name, free in zip(PARAMETERS, is_free, strict=True) if free],
        truth=np.append(truth[is_free], mean_row @ truth),
        statistical=errors(statistical),
        total=errors(fisher),
        shift=report @ shift_from_wrong_mean(statistical, covariance, d_mean, data - wtheta(zero)),
        direct=report @ fit.x if fit.success and not fit.active_mask.any() else None,
        signal_to_noise=float(np.linalg.norm(whiten(data))),
    )
