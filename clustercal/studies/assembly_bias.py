"""Bias against member concentration Delta: Baxter et al. (2016), sections 5.3 and 5.3.1."""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc

from clustercal.arrays import FloatArray
from clustercal.errors import InputError
from clustercal.report.figures import colour, panels
from clustercal.report.page import Finding, Item, Listing, Plot
from clustercal.report.tables import Table, probability, signed, to_precision, with_error
from clustercal.studies import fits, remeasure
from clustercal.studies.delta_bins import measure_delta_bins
from clustercal.studies.study import Json, MeasuringSettings, Outcome, Study

FEWEST_PATCHES = 50
MODELS = {
    "linear": "assembly bias (Eq. 33)",
    "maximal_correlation": "mass follows Δ (Eq. 34)",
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


def _plot(result: Json) -> Plot:
    bins = result["bins"]
    figure, [axes] = panels(1, size=(5.4, 3.6))
    edges = np.clip(
        bins["edges"], *(bins["delta"][[0, -1]] + np.ptp(bins["delta"]) * np.array([-0.35, 0.35]))
    )
    for index, name in enumerate(("maximal_correlation", "linear")):
        model = result["models"][name]
        style: Json = {
            "color": colour(2 - index),
            "alpha": 0.45,
            "fill": True,
            "label": MODELS[name],
        }
        low, high = model["bias"] - model["error"], model["bias"] + model["error"]
        axes.stairs(high, edges, baseline=low, **style)
    axes.errorbar(
        bins["delta"], bins["bias"], bins["error"], fmt="o", color="black", label="measured"
    )
    axes.use_sticky_edges = False
    axes.autoscale_view()
    axes.set(xlabel="member concentration Δ", ylabel="bias b")
    axes.legend(frameon=False)
    return Plot(
        "bias_against_delta",
        "Bias in bins of Δ, with each model's ±1σ (after Baxter et al. 2016, Fig. 4).",
        figure,
    )


def _tables(result: Json) -> list[Item]:
    bins, models = result["bins"], result["models"]
    rows = [
        [
            signed(delta, 3),
            f"{bins['clusters'][index]:,}",
            with_error(bins["bias"][index], error),
            *(to_precision(model["bias"][index], error) for model in models.values()),
        ]
        for index, (delta, error) in enumerate(zip(bins["delta"], bins["error"], strict=True))
    ]
    fitted = [
        f"{m['chi2']:.1f} / {m['dof']} ({probability(m['p_value'])})" for m in models.values()
    ]
    header = ["Mean Δ", "Clusters", "Measured", *MODELS.values()]
    caption = "Bias in bins of Δ, and in three models that each have a free amplitude."
    return [Table("bias_against_delta", caption, header, [*rows, ["χ² / dof", "", "", *fitted]])]


def run(study: Study) -> Outcome:
    """Measure the modelled clusters again in bins of Delta, and fit for d1."""
    base = study.base
    base.section("mass_richness")
    edges = np.array(
        [sample.richness_range for sample in base.model.part("mass_richness").modelled]
    )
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
    settings = remeasure.measurement(study, changes)
    if settings.jackknife.patches < FEWEST_PATCHES:
        raise InputError(
            f"The error of d1 comes from the jackknife, and {settings.jackknife.patches} patches "
            f"are too few for it. Set -p measure.jackknife.patches={FEWEST_PATCHES}, or more."
        )
    best = base.point(fits.nuisances(base) | fits.fit_part(study, "the relation")["point"])
    split = study.part(
        "biases in bins of Delta",
        remeasure.identity(settings),
        lambda: measure_delta_bins(base, best, settings),
    )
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
        text = f"Free biases fit w(θ) badly: χ² / dof = {split['chi2']:.1f} / {split['dof']}."
        items.append(Finding(text, "caution"))
    study.texts["assembly_bias_values.ini"] = lines = _values_lines(priors)
    items += [*_tables(result), _plot(result), Listing("Lines for a values file", lines, False)]
    return result | {"mean_delta": sz, "priors": priors}, items
