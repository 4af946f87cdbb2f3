"""The samples and the rows of w(theta) that a planned survey would measure."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement, pairwise
from typing import Any

import numpy as np

from clustercal.arrays import SQUARE_DEGREE, FloatArray
from clustercal.cosmology.universe import Universe
from clustercal.counting.samples import Bins
from clustercal.data import Correlations, Sample, Window, make_nodes
from clustercal.data.proxy import PIVOT_RICHNESS
from clustercal.errors import InputError
from clustercal.forecast.fiducial import Fiducial
from clustercal.forecast.model import CountsModel
from clustercal.forecast.survey import Survey
from clustercal.selection.binning import mass_weights
from clustercal.selection.mass_richness import power_law_terms
from clustercal.selection.richness import log_richness
from clustercal.statistics.wtheta.covariance import (
    FEWEST_PAIRS_KEPT,
    Sampling,
    blank_rows,
    kept_in_round_survey,
    plan_covariance,
    project_rings,
    wtheta_covariance,
)

MOST_ROWS = 5000
FEWEST_CLUSTERS = 10
_STEPS_IN_SLICE = 6
_LN_RICHNESS_STEP = 0.08
_OPEN_BIN_REACH = 3.0  # in ln richness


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


def planned_rows(survey: Survey, settings: Mapping[str, Any]) -> Correlations:
    """Return a row for each two samples of a slice and each angle, as a measurement would."""
    n_slices, n_bins = len(survey.z_edges) - 1, len(survey.ln_edges) - 1
    if (n_rows := n_slices * n_bins * (n_bins + 1) // 2 * settings["n_theta"]) > MOST_ROWS:
        raise InputError(
            f"{survey.name}: w(theta) would have {n_rows:,} values; the limit is {MOST_ROWS:,}. "
            "Use fewer slices, richness bins or angles."
        )
    try:
        angles: list[Any] = [*map(settings.get, ("theta_max", "n_theta", "theta_min", "r_min"))]
        bins = Bins(tuple(np.exp(survey.ln_edges)), tuple(survey.z_edges), *angles)
        edges = np.array([bins.angular_edges(index) for index in range(n_slices)])
    except InputError as error:
        raise InputError(f"{survey.name}: {str(error).replace('[bins]', '[wtheta]')}") from None
    pairs = [
        pair for i in range(n_slices) for pair in combinations_with_replacement(bins.in_slice(i), 2)
    ]
    rows = blank_rows(pairs, edges[0])
    low, high = (edges[rows.first // n_bins, rows.angle_bin + end] for end in (0, 1))
    return replace(rows, theta_min=low, theta_max=high)


def planned_covariance(
    survey: Survey, clusters: Population, rows: Correlations, universe: Universe, bias: FloatArray
) -> FloatArray:
    """Return the analytic covariance of a round survey with unlimited randoms, where it holds."""
    rings, area = project_rings(clusters.samples, universe), survey.area
    kept = kept_in_round_survey(area, rows.theta)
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
    sampling = Sampling(np.diag(area / clusters.counts), np.full(len(kept), area), kept)
    return wtheta_covariance(plan_covariance(rings, rows, sampling), bias)


def population(survey: Survey, fiducial: Fiducial, sigma_z: float) -> Population:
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
    z, richness = np.meshgrid(_middles(z_edges), np.exp(_middles(ln_edges)), indexing="ij")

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
        scatter, shares = sigma_z * (1 + _middles(hats)), weight.sum(axis=1) / weight.sum()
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


def _middles(edges: FloatArray) -> FloatArray:
    return (edges[1:] + edges[:-1]) / 2


def _mass_scatter(model: CountsModel) -> float:
    """Return the scatter of ln M at the pivot richness."""
    survey, values = model.survey, model.truth
    if survey.observable.distribution is log_richness:
        return np.sqrt(values[survey.variance] + 1 / PIVOT_RICHNESS) / values["mass_slope"]
    halos = model.halos(model.fiducial)[0]
    richness = survey.distribution(halos.table, values)
    weight = mass_weights(richness, halos.number, np.array([PIVOT_RICHNESS])).mean(axis=0)[0]
    return float(np.sqrt(np.cov(halos.table.ln_mass, aweights=weight, ddof=0)))
