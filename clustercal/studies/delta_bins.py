"""The biases of clusters split by member concentration: measured, and in three models."""

from dataclasses import replace

import numpy as np

from clustercal import measure
from clustercal.arrays import FloatArray
from clustercal.catalogs.catalogue import Catalogue
from clustercal.data import DataSet, DeltaSummary, make_nodes
from clustercal.data.proxy import RICHNESS, Proxy
from clustercal.errors import InputError
from clustercal.inference.likelihood import build_likelihood, within_angles
from clustercal.inference.posterior import Posterior
from clustercal.measure.selection import Labels, sample_labels, select_clusters
from clustercal.model import Model
from clustercal.optimise import least_squares, slopes
from clustercal.parameters import (
    ALPHA,
    ASSEMBLY_BIAS,
    BETA,
    BLENDING,
    LN_A,
    MASS_RICHNESS,
    PHOTOZ_SCALE,
    SIGMA,
)
from clustercal.parts import Point
from clustercal.selection.mass_richness import MassRichness, mean_log_mass
from clustercal.selection.population import Clusters
from clustercal.statistics.wtheta.prediction import served_rows
from clustercal.studies.study import Json

INTRINSIC_SCATTER = 0.3
_STEP = 1e-4
_FEWEST_FOR_SCATTER = 10


def maximally_correlated_log_mass(
    clusters: Catalogue, summary: DeltaSummary, relation: MassRichness, proxy: Proxy = RICHNESS
) -> FloatArray:
    """Return ln M of each cluster if Delta accounted for all of its scatter.

    Notes
    -----
    Baxter et al. (2016), Eqs. 34 and 35.
    """
    richness, z, delta = (clusters[name].astype(float) for name in ("richness", "z", "delta"))
    full = summary.counts.sum(axis=1) >= _FEWEST_FOR_SCATTER
    sigma_delta = np.interp(richness, summary.richness[full], summary.scatter[full])
    sigma = np.sqrt(INTRINSIC_SCATTER**2 + relation.alpha**2 * proxy.unit / richness)
    mean = mean_log_mass(richness, z, replace(relation, sigma=sigma), proxy)
    return mean + delta / sigma_delta * sigma


def fit_biases(base: Posterior, model: Model, point: Point) -> Json:
    """Fit a free bias to each of the model's samples, within the angles that `base` fits.

    Notes
    -----
    The analytic covariance weights the fit, since weights from the jackknife would pull it low.
    But it gives all bins of Delta nearly one bias, and Gaussian fields, which fails
    where assembly bias is strong. So the errors are the jackknife's, carried through the fit.
    """
    rows = model.data.require("wtheta")
    kept = served_rows(model.data.samples, rows)
    slices = np.array([each.slice_index for each in model.data.samples])
    if fitted := base.fitted_rows():
        theirs = np.array([each.slice_index for each in base.data.samples])[fitted.first]
        for number in np.unique(slices):
            low = fitted.theta_min[theirs == number].min(initial=np.inf)
            high = fitted.theta_max[theirs == number].max(initial=0)
            kept = kept & ((slices[rows.first] != number) | within_angles(rows, low, high))
    rows = rows.select(kept)
    if len(np.unique(rows.first)) < len(slices):
        raise InputError("The cuts leave no angle in one slice. Widen them, or drop that slice.")
    likelihood = build_likelihood(rows.w, rows.covariance, rows.patches)
    # The free biases take up any boost from selection.
    point = point._replace(values={k: x for k, x in point.values.items() if k == PHOTOZ_SCALE.key})

    def residuals(bias: FloatArray) -> FloatArray:
        w = model.part("wtheta").predict(point, Clusters(bias))[..., kept]
        return (w - rows.w) @ likelihood.whitening

    found, covariance = least_squares(residuals, np.full(len(slices), 3.0), _STEP)
    if not found.converged:
        raise InputError("No best fit of the biases in bins of Delta was found. Use fewer bins.")
    response = covariance @ slopes(residuals, found.point, _STEP) @ likelihood.whitening.T
    return {
        "bias": found.point,
        "weighting": covariance,
        "covariance": response @ rows.with_jackknife().covariance @ response.T,
        "chi2": np.sum(residuals(found.point) ** 2),
        "dof": len(rows.w) - len(slices),
    }


def _with_masses(
    data: DataSet, clusters: Catalogue, sample: Labels, richness: FloatArray
) -> DataSet:
    """Return the data vector with other richnesses, which stand for the clusters' masses."""
    z, weight = clusters["z"].astype(float), clusters["weight"]
    samples = []
    for number, each in enumerate(data.samples):
        rows = sample == number
        nodes = make_nodes(richness[rows], z[rows], (z[rows].min(), z[rows].max()), weight[rows])
        samples.append(replace(each, nodes=nodes))
    return replace(data, samples=tuple(samples))


def measure_delta_bins(base: Posterior, best: FloatArray, settings: measure.Settings) -> Json:
    """Measure and fit the biases of the split samples, and predict them at the point `best`.

    `plain` is the mean of b(richness, z), `times_delta` that of Delta b(richness, z), and `maximal`
    that of b(M) with Eq. 34's masses.
    """
    inputs = measure.read_inputs(settings)
    if inputs.clusters.delta is None and inputs.clusters.member_radius is None:
        raise InputError(
            f"{settings.clusters.file} has no member concentration Delta. Give its members with "
            "-p measure.members.file=FILE, or its column with -p measure.clusters.delta=NAME."
        )
    data = measure.measure_catalogue(inputs, settings)
    model, (point, _) = base.model.with_data(data), base.at(best)

    def bias(model: Model, changes: dict[str, float]) -> FloatArray:
        values = {**point.values, **dict.fromkeys((mean_delta.key, c1.key), 0.0), **changes}
        return model.clusters(point._replace(values=values)).bias

    mean_delta, c1 = ASSEMBLY_BIAS
    plain, with_delta = bias(model, {}), bias(model, {c1.key: 1.0})
    assert data.survey.delta is not None
    clusters, bins = select_clusters(inputs.clusters, inputs.footprint, settings)
    relation = MassRichness(*point.each(MASS_RICHNESS))
    ln_mass = maximally_correlated_log_mass(clusters, data.survey.delta, relation, data.proxy)
    # With a slope of 1 and no scatter, evolution or blends, a richness is a mass.
    richness = data.proxy.pivot * np.exp(ln_mass - point.get(LN_A))
    weighed = _with_masses(data, clusters, sample_labels(clusters, bins)[0], richness)
    identity = {ALPHA.key: 1.0, BETA.key: 0.0, SIGMA.key: 0.0, BLENDING[0].key: 0.0}
    maximal, sz = bias(model.with_data(weighed), identity), data.survey.sz_delta
    return fit_biases(base, model, point) | {
        "plain": plain,
        "times_delta": with_delta - plain,
        "maximal": maximal,
        "bin": [sample.split_index for sample in data.samples],
        "count": [sample.count for sample in data.samples],
        "delta": [sample.nodes.delta.sum() for sample in data.samples],
        "edges": [clusters["delta"].min(), *bins.split_edges[1:-1], clusters["delta"].max()],
        "sz": sz and {"count": sz.count, "mean": sz.mean, "error": sz.error},
    }
