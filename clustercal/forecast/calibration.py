"""The w(theta) of a planned survey, and what assembly bias does to its masses: `--wtheta`.

It makes a data vector without noise, so that any pipeline can forecast other fits of it.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations_with_replacement, pairwise
from typing import Any

import numpy as np
import scipy  # loads scipy.linalg, which is slow to import, on first use

from clustercal.arrays import ARCMIN, SQUARE_DEGREE, FloatArray, inverse_of, midpoints
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.prior_box import progress
from clustercal.cosmology.universe import DEFAULT_K_MAX, Cosmology, Universe
from clustercal.counting.samples import Bins
from clustercal.data import Correlations, DataSet, Sample, Window, make_nodes
from clustercal.data.dataset import NOISELESS
from clustercal.data.samples import PIVOT_RICHNESS, PIVOT_Z
from clustercal.errors import InputError
from clustercal.forecast.fisher import by_name, disagrees, page, shift_from_wrong_mean, table_lines
from clustercal.forecast.model import CountsModel
from clustercal.forecast.settings import OBSERVED_MASS, PlannedWtheta, Survey
from clustercal.judgements import FEWEST_PAIRS_KEPT
from clustercal.model import Model
from clustercal.optimise import derived_errors, information_in_mean, minimise, slopes
from clustercal.parameters import B_SCALING, MASS_RICHNESS
from clustercal.parts import Point, Value
from clustercal.selection.binning import mass_weights
from clustercal.selection.mass_richness import power_law_terms
from clustercal.selection.population import HaloOptions
from clustercal.selection.richness import log_richness
from clustercal.statistics.projection import redshift_range
from clustercal.statistics.wtheta import covariance as analytic

# --------------------------------------------------------------------------------------------------
# The samples and the rows of w(theta) that a planned survey would measure.

MOST_ROWS = 5000  # values of w(theta); their covariance then takes several seconds
FEWEST_CLUSTERS = 10  # in a sample; with fewer, a Gaussian covariance of pairs means little
# The fine grid on which clusters are predicted: steps in z for each slice, and in ln(richness).
_STEPS_IN_SLICE = 6
_LN_RICHNESS_STEP = 0.08
_OPEN_BIN_REACH = 3.0  # in ln(richness): a last bin with no upper edge is followed this far


@dataclass(frozen=True, eq=False)
class Population:
    """A survey's samples, from the forward model of richness.

    `bias` is each one's without assembly bias, and `boost` the factor that assembly bias brings.
    `relation` holds ln_a, alpha, beta and sigma of the power law nearest to the model's masses.
    """

    samples: tuple[Sample, ...]
    counts: FloatArray
    bias: FloatArray
    boost: FloatArray
    relation: FloatArray


def planned_rows(survey: Survey, settings: PlannedWtheta) -> Correlations:
    """Return a row for each two samples of a slice and each angle, as a measurement would."""
    n_slices, n_bins = len(survey.z_edges) - 1, len(survey.ln_edges) - 1
    if (n_rows := n_slices * n_bins * (n_bins + 1) // 2 * settings.n_theta) > MOST_ROWS:
        raise InputError(
            f"{survey.name}: w(theta) would have {n_rows:,} values; the limit is {MOST_ROWS:,}. "
            "Use fewer slices, richness bins or angles."
        )
    try:
        bins = Bins(
            richness=tuple(np.exp(survey.ln_edges)),
            redshift=tuple(survey.z_edges),
            theta_max=settings.theta_max,
            n_theta=settings.n_theta,
            theta_min=settings.theta_min,
            r_min=settings.r_min,
        )
        edges = np.array([bins.angular_edges(index) for index in range(n_slices)])
    except InputError as error:
        raise InputError(f"{survey.name}: {str(error).replace('[bins]', '[wtheta]')}") from None
    pairs = [
        pair for i in range(n_slices) for pair in combinations_with_replacement(bins.in_slice(i), 2)
    ]
    rows = analytic.blank_rows(pairs, edges[0])
    low, high = (edges[rows.first // n_bins, rows.angle_bin + end] for end in (0, 1))
    return replace(rows, theta_min=low, theta_max=high)


def planned_covariance(
    survey: Survey, clusters: Population, rows: Correlations, universe: Universe, bias: FloatArray
) -> FloatArray:
    """Return the analytic covariance of a round survey with unlimited randoms, where it holds."""
    rings, area = analytic.project_rings(clusters.samples, universe), survey.area
    kept = analytic.kept_in_round_survey(area, rows.theta)
    if np.any(rows.theta < rings.core[rows.first]):
        raise InputError(
            f"{survey.name}: the smallest angles lie within single halos, where clusters do not "
            "follow matter. Raise [wtheta] r_min or theta_min."
        )
    if kept.min() < FEWEST_PAIRS_KEPT:
        raise InputError(
            f"{survey.name}: the largest angles are too wide for {area / SQUARE_DEGREE:g} "
            "square degrees. Lower [wtheta] theta_max."
        )
    sampling = analytic.Sampling(np.diag(area / clusters.counts), np.full(len(kept), area), kept)
    return analytic.wtheta_covariance(analytic.plan_covariance(rings, rows, sampling), bias)


def population(survey: Survey, fiducial: Cosmology, sigma_z: float) -> Population:
    """Predict the clusters on a fine grid in redshift and richness, and gather them in samples."""
    n_slices = len(survey.z_edges) - 1
    z_edges = np.linspace(survey.z_edges[0], survey.z_edges[-1], _STEPS_IN_SLICE * n_slices + 1)
    limits = np.minimum(survey.ln_edges, survey.ln_edges[-2] + _OPEN_BIN_REACH)
    steps = np.ceil(np.diff(limits) / _LN_RICHNESS_STEP).astype(int)
    starts = np.append(0, np.cumsum(steps))
    ln_edges = np.interp(np.arange(starts[-1] + 1), starts, limits)
    model = CountsModel(replace(survey, z_edges=z_edges, ln_edges=ln_edges), fiducial)
    plain, true = (model.cells({**model.truth, "r": r}) for r in (0.0, survey.r))
    number = survey.cells * plain.counts
    z, richness = np.meshgrid(midpoints(z_edges), np.exp(midpoints(ln_edges)), indexing="ij")

    samples, sums = [], []
    for i, j in np.ndindex(n_slices, len(steps)):
        part = np.s_[i * _STEPS_IN_SLICE : (i + 1) * _STEPS_IN_SLICE, starts[j] : starts[j + 1]]
        weight, hats = number[part], z_edges[i * _STEPS_IN_SLICE :][: _STEPS_IN_SLICE + 1]
        sums.append([np.sum(weight * each) for each in (1, plain.bias[part], true.bias[part])])
        z_range = (float(hats[0]), float(hats[-1]))
        if (count := round(weight.sum())) < FEWEST_CLUSTERS:
            raise InputError(
                f"{survey.name}: z {hats[0]:.3g} to {hats[-1]:.3g} holds {count} clusters in the "
                f"bin from richness {np.exp(limits[j]):g}, and w(theta) needs {FEWEST_CLUSTERS} in "
                "each. Merge bins, or change the redshift range."
            )
        scatter, shares = sigma_z * (1 + midpoints(hats)), weight.sum(axis=1) / weight.sum()
        samples.append(
            Sample(
                slice_index=i,
                richness_index=j,
                z_range=z_range,
                richness_range=list(pairwise(np.exp(survey.ln_edges).tolist()))[j],
                count=count,
                nodes=make_nodes(richness[part].ravel(), z[part].ravel(), z_range, weight.ravel()),
                window=Window(hats[:-1], hats[1:], scatter, shares),
            )
        )
    counts, bias_sum, true_sum = np.transpose(sums)
    root, mass = np.sqrt(number).reshape(-1, 1), np.maximum(plain.mass, 1).reshape(-1, 1)
    design = power_law_terms(richness.ravel(), z.ravel())
    fitted = np.linalg.lstsq(design * root, np.log(mass) * root)[0]
    relation = np.append(fitted, _mass_scatter(model))
    return Population(tuple(samples), counts, bias_sum / counts, true_sum / bias_sum, relation)


def _mass_scatter(model: CountsModel) -> float:
    """Return the scatter of ln M at the pivot richness."""
    survey, values = model.survey, model.truth
    if survey.observable.distribution is log_richness:
        return np.sqrt(values[survey.variance] + 1 / PIVOT_RICHNESS) / values["mass_slope"]
    halos = model.halos(model.fiducial)[0]
    richness = survey.distribution(halos.table, values)
    weight = mass_weights(richness, halos.number, np.array([PIVOT_RICHNESS])).mean(axis=0)[0]
    return float(np.sqrt(np.cov(halos.table.ln_mass, aweights=weight, ddof=0)))


# --------------------------------------------------------------------------------------------------
# How well w(theta) would calibrate a planned survey's masses, and what assembly bias does to it.
#
# The fit is that of Baxter et al. (2016), Eq. 38, at fixed cosmology.

_PARAMETERS = (*MASS_RICHNESS, B_SCALING)
_STEP = 0.02  # in each parameter, for derivatives
# The direct fit has failed if it moves ln_a, alpha or beta this far from the truth.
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

    @property
    def data(self) -> DataSet:
        """The survey's samples and their w(theta), with assembly bias and without noise."""
        origin = f"{NOISELESS}, for the planned survey {self.survey.name}"
        return DataSet(self.clusters.samples, self.rows, origin=origin)


def forecast_calibration(survey: Survey, fiducial: Cosmology) -> Calibration:
    """Forecast the fit of the mass-richness relation to a survey's w(theta).

    Notes
    -----
    Assembly bias multiplies each sample's bias by the factor that Wu, Rozo & Wechsler (2008),
    Eq. 16, gives. The linear shift is their Eq. A9.
    """
    if survey.observable is OBSERVED_MASS or (settings := survey.wtheta) is None:
        raise InputError(
            f"{survey.name}: --wtheta needs the sections [richness] and [wtheta]. Use --survey "
            "DES_richness or SDSS_richness, or a copy of one."
        )
    rows = planned_rows(survey, settings)
    next(steps := iter(progress(range(5), "Forecast")))
    clusters = population(survey, fiducial, settings.sigma_z)
    samples, truth = clusters.samples, np.append(clusters.relation, 0.0)
    z_max = redshift_range([sample.window for sample in samples])[1] + 0.02
    universe = stored_universe(fiducial, z_max, 2 * DEFAULT_K_MAX)
    # A slope needs two bins; with one it is held at the truth. So is the scatter, always.
    is_free = np.array([True, len(survey.ln_edges) > 2, len(survey.z_edges) > 2])
    axes = np.eye(len(truth))[[*is_free, False, True]]
    zero = np.zeros((1, len(axes)))

    def point(shifts: FloatArray) -> Point:
        columns = (truth + shifts @ axes).T[..., np.newaxis]
        return Point({p.key: x for p, x in zip(_PARAMETERS, columns, strict=True)}, universe)

    model = Model(DataSet(samples))
    model.use("mass_richness", HaloOptions(free_below=0, halo_bias=survey.halo_bias))
    bias = clusters.boost * model.clusters(point(zero)).bias[0]
    next(steps)
    rows = replace(rows, covariance=planned_covariance(survey, clusters, rows, universe, bias))
    next(steps)
    model = model.with_data(DataSet(samples, rows))

    def wtheta(shifts: FloatArray, boost: Value = 1.0) -> FloatArray:
        plain = model.clusters(at := point(shifts))
        return model.part("wtheta").predict(at, replace(plain, bias=boost * plain.bias))

    next(steps)
    [data] = wtheta(zero, clusters.boost)
    root = scipy.linalg.cholesky(rows.covariance, lower=True)

    def whitened(values: FloatArray) -> FloatArray:
        return scipy.linalg.solve_triangular(root, values.T, lower=True, check_finite=False).T

    next(steps)
    # Whitened rows are independent blocks of one datum, with unit variance.
    d_mean, unit = whitened(slopes(wtheta, zero[0], _STEP))[..., np.newaxis], np.eye(1)
    # The last parameter is b_scaling in units of its error, so that its prior adds 1.
    d_mean[-1] *= settings.halo_bias_error
    fisher = information_in_mean(d_mean, unit)
    fisher[-1, -1] += 1
    statistical, reach = inverse_of(fisher[:-1, :-1]), _FIT_RANGE[is_free]
    excess = whitened(data - wtheta(zero)[0])[:, np.newaxis]
    shift = shift_from_wrong_mean(fisher[:-1, :-1], unit, d_mean[:-1], excess)

    def cost(shifts: FloatArray) -> FloatArray:
        residual = whitened(wtheta(np.pad(shifts, [(0, 0), (0, 1)])) - data)
        return np.vecdot(residual, residual) / 2

    direct, converged = minimise(cost, zero[0, :-1], statistical, 1e-5, (-reach, reach))
    next(steps, None)
    means = [s.nodes.weight @ power_law_terms(s.nodes.richness, s.nodes.z) for s in samples]
    mean_terms = np.average(means, axis=0, weights=clusters.counts)
    report = np.column_stack([np.eye(len(reach)), mean_terms[is_free]])
    return Calibration(
        survey=survey,
        clusters=clusters,
        rows=replace(rows, w=data, covariance_method="analytic"),
        free=[MASS_RICHNESS[index].name for index in np.flatnonzero(is_free)],
        truth=np.append(truth[:3][is_free], mean_terms @ truth[:3]),
        statistical=derived_errors(report, statistical),
        total=derived_errors(report, inverse_of(fisher)[:-1, :-1]),
        shift=shift @ report,
        direct=direct @ report if converged and np.all(np.abs(direct) < 0.999 * reach) else None,
        signal_to_noise=float(np.linalg.norm(whitened(data))),
    )


# --------------------------------------------------------------------------------------------------
# A forecast for w(theta) as plain data for JSON, and as a table to read.

# Beyond this error in ln M, the bias is far from linear in it.
_LARGEST_LINEAR_ERROR = 0.5
_COLUMNS = {
    "fiducial": ("fiducial", ".3f"),
    "errors_statistical": ("stat.", "#.3g"),
    "errors_total": ("total", "#.3g"),
    "shift": ("linear", "+.3f"),
    "direct_shift": ("direct fit", "+.3f"),
    "shift_over_sigma": ("linear", "+.2f"),
}


def summarise(result: Calibration) -> dict[str, Any]:
    """Return all of a forecast as lists, dictionaries and numbers."""
    survey, clusters, rows, direct = result.survey, result.clusters, result.rows, result.direct
    keyed = partial(by_name, [*result.free, "mean_ln_m"])
    trusted = direct is not None and not disagrees(direct, result.shift, result.statistical).any()
    warnings = []
    if not trusted:
        found = "finds no minimum" if direct is None else "disagrees"
        warnings.append(f"The linear shift cannot be trusted: the direct fit {found}.")
    if result.statistical[-1] > _LARGEST_LINEAR_ERROR:
        warnings.append("The errors are rough: this survey hardly detects its clustering.")
    return {
        "probe": "wtheta",
        "name": survey.name,
        "area": round(survey.area / SQUARE_DEGREE, 6),
        "r": survey.r,
        "total_counts": float(clusters.counts.sum()),
        "signal_to_noise": result.signal_to_noise,
        "fiducial": keyed(result.truth),
        "errors_statistical": keyed(result.statistical),
        "errors_total": keyed(result.total),
        "shift": keyed(result.shift),
        "direct_shift": None if direct is None else keyed(direct),
        "shift_over_sigma": keyed(result.shift / result.statistical),
        "shift_trusted": bool(trusted),
        "warnings": warnings,
        "samples": {
            "name": [sample.name for sample in clusters.samples],
            "counts": clusters.counts.tolist(),
            "bias": (clusters.bias * clusters.boost).tolist(),
            "bias_no_assembly_bias": clusters.bias.tolist(),
        },
        "wtheta": {
            "first": (rows.first + 1).tolist(),
            "second": (rows.second + 1).tolist(),
            "theta_min": (rows.theta_min / ARCMIN).tolist(),
            "theta_max": (rows.theta_max / ARCMIN).tolist(),
            "w": rows.w.tolist(),
            "error": rows.error.tolist(),
        },
    }


def format_table(summary: dict[str, Any]) -> str:
    """Return the text that `clustercal forecast --wtheta` prints."""
    samples = summary["samples"]
    change = np.divide(samples["bias"], samples["bias_no_assembly_bias"]) - 1
    lines = [
        f"{summary['name']}: {summary['total_counts']:,.0f} clusters in {summary['area']:g} square "
        f"degrees; {len(summary['wtheta']['w'])} values of w(theta), signal to noise "
        f"{summary['signal_to_noise']:.1f}",
        "",
        f"{'':29}{'error':^22}{'shift':^22}{'/ stat.':>11}",
        *table_lines(summary, _COLUMNS),
    ]
    notes = [
        f"ln <M200m / Msun> is ln_a at richness {PIVOT_RICHNESS:g} and z = {PIVOT_Z:g}, and "
        "mean_ln_m on average over the clusters. A slope with only one bin is held fixed.",
        "The total error adds that of the halo bias. Cosmology and scatter are fixed; [priors] "
        "applies to counts alone.",
        f"With r = {summary['r']:g}, assembly bias changes the samples' bias by "
        f"{change.min():+.1%} to {change.max():+.1%}. The shift is what a fit that ignores it "
        "finds, minus the truth.",
    ]
    return page(lines, notes, summary["warnings"])
