"""The study of assembly bias: how clustering depends on the member concentration Delta."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import chdtrc

from clustercal import measure, parameters
from clustercal.arrays import FloatArray
from clustercal.catalogs import Catalogue
from clustercal.data import DataSet, DeltaSummary, make_nodes
from clustercal.data.samples import RICHNESS, Proxy, slices_of
from clustercal.errors import InputError
from clustercal.inference.posterior import Posterior
from clustercal.measure.inputs import Labels, sample_labels, select_clusters
from clustercal.model import Model
from clustercal.optimise import least_squares, slopes
from clustercal.parts import Point
from clustercal.report.figures import BAXTER, add_key, colour, panels
from clustercal.report.page import Finding, Item, Listing, Plot
from clustercal.report.tables import Table, probability, signed, to_precision, with_error
from clustercal.selection.mass_richness import MassRichness, mean_log_mass
from clustercal.selection.population import Clusters
from clustercal.statistics.likelihood import build_likelihood
from clustercal.statistics.wtheta.prediction import served_rows, within_angles
from clustercal.studies import Json, MeasuringSettings, Outcome, Study, identity

# --------------------------------------------------------------------------------------------------
# The biases of clusters split by member concentration: measured, and in three models.

# Of ln M at fixed richness, besides the Poisson scatter: Baxter et al. (2016), Eq. 35.
INTRINSIC_SCATTER = 0.3
# In bias, for derivatives.
_STEP = 1e-4
# A bin of richness with fewer clusters does not measure the scatter of Delta.
_FEWEST_FOR_SCATTER = 10


def maximally_correlated_log_mass(
    clusters: Catalogue, summary: DeltaSummary, relation: MassRichness, proxy: Proxy = RICHNESS
) -> FloatArray:
    """Return ln M of each cluster if Delta accounted for all of its scatter.

    Notes
    -----
    Baxter et al. (2016), Eqs. 34 and 35:

        ln M = <ln M | richness, z> + sigma Delta / sigma_Delta,
        sigma^2 = 0.3^2 + alpha^2 / richness,

    where sigma_Delta is the measured scatter of Delta at that richness.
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
    But it assumes Gaussian fields, and nearly one bias for all bins of Delta, and those fail
    where assembly bias is strong.
    So the errors are the jackknife's, carried through the fit.
    """
    rows = model.data.require("wtheta")
    kept = served_rows(model.data.samples, rows)
    slices = slices_of(model.data.samples)
    if fitted := base.fitted_rows():
        theirs = slices_of(base.data.samples)[fitted.first]
        for number in np.unique(slices):
            low = fitted.theta_min[theirs == number].min(initial=np.inf)
            high = fitted.theta_max[theirs == number].max(initial=0)
            kept = kept & ((slices[rows.first] != number) | within_angles(rows, low, high))
    rows = rows.select(kept)
    if len(np.unique(rows.first)) < len(slices):
        raise InputError("The cuts leave no angle in one slice. Widen them, or drop that slice.")
    likelihood = build_likelihood(rows.w, rows.covariance, rows.patches)
    # The free biases take up any boost from selection.
    photoz = parameters.PHOTOZ_SCALE.key
    point = point._replace(values={key: x for key, x in point.values.items() if key == photoz})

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

    mean_delta, c1 = parameters.ASSEMBLY_BIAS
    plain, with_delta = bias(model, {}), bias(model, {c1.key: 1.0})
    assert data.survey.delta is not None
    clusters, bins = select_clusters(inputs.clusters, inputs.footprint, settings)
    relation = MassRichness(*point.each(parameters.MASS_RICHNESS))
    ln_mass = maximally_correlated_log_mass(clusters, data.survey.delta, relation, data.proxy)
    # With a slope of 1 and no scatter, evolution or blends, a richness is a mass.
    richness = data.proxy.pivot * np.exp(ln_mass - point.get(parameters.LN_A))
    weighed = _with_masses(data, clusters, sample_labels(clusters, bins)[0], richness)
    zeros = (parameters.BETA, parameters.SIGMA, parameters.BLENDING[0])
    as_mass = {parameters.ALPHA.key: 1.0} | {each.key: 0.0 for each in zeros}
    maximal, sz = bias(model.with_data(weighed), as_mass), data.survey.sz_delta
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


# --------------------------------------------------------------------------------------------------
# Bias against member concentration Delta: Baxter et al. (2016), sections 5.3 and 5.3.1.

# With fewer, the jackknife's error on d1 would itself be uncertain by over 10%.
FEWEST_PATCHES = 50
MODELS = {
    "linear": "assembly bias, linear in Δ",
    "maximal_correlation": "mass follows Δ",
    "none": "Δ plays no part",
}


@dataclass(frozen=True)
class Settings(MeasuringSettings):
    """`bins` is the number of bins of Delta, which hold equal numbers of clusters."""

    bins: int = 3

    def __post_init__(self) -> None:
        if not 3 <= self.bins <= 8:
            raise InputError("study.bins must be from 3 to 8: the fit has two parameters.")


def linear_fit(templates: FloatArray, covariance: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the least-squares matrix from data to the columns' amplitudes, and their errors."""
    weighted = np.linalg.solve(covariance, templates).T
    errors = np.linalg.inv(weighted @ templates)
    return errors @ weighted, errors


def analyse(split: Json) -> Json:
    """Join the slices in each bin of Delta, and fit three models, each with a free amplitude."""
    plain, count = np.array(split["plain"]), np.array(split["count"])
    member = np.equal.outer(split["bin"], np.unique(split["bin"]))
    mean = (member * count[:, np.newaxis]).T / (count @ member)[:, np.newaxis]
    # Within a bin, the slices' biases keep the ratios that the fitted relation gives them.
    shape = member * plain[:, np.newaxis] / (mean @ plain)
    join, weighting = linear_fit(shape, np.array(split["weighting"]))
    bias, covariance = join @ split["bias"], join @ split["covariance"] @ join.T
    columns = {
        "linear": [plain, split["times_delta"]],
        "maximal_correlation": [split["maximal"]],
        "none": [plain],
    }
    result: Json = {"models": {}}
    for name, vectors in columns.items():
        templates = join @ np.transpose(vectors)
        solve, analytic = linear_fit(templates, weighting)
        amplitudes, errors = solve @ bias, solve @ covariance @ solve.T
        dof = len(bias) - len(amplitudes)
        residual = bias - templates @ linear_fit(templates, covariance)[0] @ bias
        chi2 = residual @ np.linalg.solve(covariance, residual)
        result["models"][name] = {
            "bias": templates @ amplitudes,
            "error": np.sqrt(np.diag(templates @ errors @ templates.T)),
            "chi2": chi2,
            "dof": dof,
            "p_value": chdtrc(dof, chi2),
        }
        if name == "linear":
            d1 = amplitudes[1] / amplitudes[0]
            gradient = np.array([-d1, 1]) / amplitudes[0]
            # The jackknife is noisy, and Gaussian fields give the least that the error can be.
            variance = max(gradient @ each @ gradient for each in (errors, analytic))
            result |= {"d1": d1, "d1_error": np.sqrt(variance)}
    result["bins"] = {
        "edges": split["edges"],
        "clusters": count @ member,
        "delta": mean @ split["delta"],
        "bias": bias,
        "error": np.sqrt(np.diag(covariance)),
    }
    return result


def flat_prior(value: float, error: float) -> list[float]:
    """Return the paper's range of 50% to 150%, or a wider one with the measurement's variance."""
    reach = max(abs(value) / 2, np.sqrt(3) * error)
    return [value - reach, value, value + reach]


def _values_lines(priors: dict[str, list[float]]) -> str:
    lines = [f"{name} = {'  '.join(f'{x:.4f}' for x in three)}" for name, three in priors.items()]
    if "mean_delta" not in priors:
        lines.append("; Keep your mean_delta: measuring it needs an [sz] catalogue in the config.")
    return "\n".join(["[assembly_bias]", *lines, ""])


def _plot(bins: Json, models: Json) -> Plot:
    figure, [axes] = panels(1, size=(5.4, 3.6))
    columns = {name: bins[name] for name in ("delta", "bias", "error")}
    axes.errorbar(bins["delta"], bins["bias"], bins["error"], fmt="ko", label="measured")
    numbers, width = {"measured": columns}, 0.15 * np.diff(bins["delta"]).min()
    # The models stand side by side, since overlapping boxes would give colours that no key has.
    for index, (name, model) in enumerate(models.items()):
        x, bias, error = bins["delta"] + (index - 1) * width, model["bias"], model["error"]
        axes.bar(x, 2 * error, width, bias - error, color=(colour(index), 0.6), label=MODELS[name])
        numbers[name] = columns | {"bias": bias, "error": error}
    axes.use_sticky_edges = False
    axes.set(xlabel="mean member concentration Δ", ylabel="halo bias b")
    add_key(figure)
    caption = f"Bias in bins of Δ, with each model's ±1σ (after {BAXTER}, Fig. 4)."
    return Plot("bias_against_delta", caption, figure, numbers)


def _table(bins: Json, models: Json) -> Table:
    rows = []
    for k, (delta, error) in enumerate(zip(bins["delta"], bins["error"], strict=True)):
        measured = with_error(bins["bias"][k], error)
        modelled = [to_precision(each["bias"][k], error) for each in models.values()]
        rows.append([signed(delta, 3), f"{bins['clusters'][k]:,}", measured, *modelled])
    fits = [f"{x['chi2']:.1f} / {x['dof']} ({probability(x['p_value'])})" for x in models.values()]
    header = ["Mean Δ", "Clusters", "Measured", *MODELS.values()]
    caption = "Bias in bins of Δ, and in three models that each have a free amplitude."
    return Table("bias_against_delta", caption, header, [*rows, ["χ² / dof", "", "", *fits]])


def run(study: Study) -> Outcome:
    """Measure the modelled clusters again in bins of Delta, and fit for d1."""
    base = study.base
    base.section("mass_richness")
    edges = np.array([each.richness_range for each in base.model.part("mass_richness").modelled])
    changes = {
        "bins.richness": f"{edges.min()} {edges.max()}",
        "bins.split": "delta",
        "bins.split_quantiles": study.settings.bins,
        "bins.split_edges": "",
        "cross_slices.fit": "F",
        "cells.nside": 0,
        "line_of_sight.edges": "none",
        "covariance.method": "both",
    }
    settings = study.measurement(changes)
    if settings.jackknife.patches < FEWEST_PATCHES:
        raise InputError(
            f"The error of d1 comes from the jackknife, and {settings.jackknife.patches} patches "
            f"are too few for it. Set -p measure.jackknife.patches={FEWEST_PATCHES}, or more."
        )
    best = base.point(study.nuisances | study.fit("the relation")["point"])
    compute = partial(measure_delta_bins, base, best, settings)
    split = study.part("biases in bins of Delta", identity(settings), compute)
    result = analyse(split)
    d1, error, sz = result["d1"], result["d1_error"], split["sz"]
    priors = {"c1": flat_prior(d1, error)}
    items: list[Item] = [
        Finding(f"d₁ = {with_error(d1, error)}, {abs(d1) / error:.1f}σ from zero.", "headline")
    ]
    if sz:
        priors["mean_delta"] = flat_prior(sz["mean"], sz["error"])
        mean = with_error(sz["mean"], sz["error"])
        items.append(Finding(f"⟨Δ⟩ = {mean} over {sz['count']} SZ-selected clusters."))
    if chdtrc(split["dof"], split["chi2"]) < 0.001:
        misfit = f"χ² / dof = {split['chi2']:.1f} / {split['dof']}"
        study.caution(f"Free biases fit w(θ) badly: {misfit}.")
    study.texts["assembly_bias_values.ini"] = lines = _values_lines(priors)
    items += [show(result["bins"], result["models"]) for show in (_table, _plot)]
    items.append(Listing("Lines for a values file", lines, folded=False))
    return result | {"mean_delta": sz, "priors": priors}, items
