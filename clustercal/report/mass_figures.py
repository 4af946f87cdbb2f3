"""Figures of mass and of bias against richness: the data as points, and the model as bands."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain, cycle, repeat
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from clustercal.arrays import FloatArray
from clustercal.data import Nodes
from clustercal.data.samples import slices_of
from clustercal.errors import InputError
from clustercal.optimise import minimise, slopes
from clustercal.parameters import LN_A, OCCUPATION, RICHNESS_MASS
from clustercal.parts import Point
from clustercal.report import figures
from clustercal.report.figures import BAXTER, GREY, TRUTH, colour, literal
from clustercal.report.page import Numbers, Plot
from clustercal.report.posterior_figures import chain_key, legend_text
from clustercal.report.relation import POWER_LAW, Relation, power_law, published_relations
from clustercal.report.results import MAX_CHAINS, Result, fitted_pairs
from clustercal.report.tables import interval, numbered

_UNIT = 1e14  # Msun
_MARKERS = "osD^"  # of redshift slices; any more of them share one
# The outline of a limit's marker: a bar at the limit, and an arrow down from it.
_ARROW = np.array([[-2, 0], [2, 0], [0, 0], [0, -8], [-2, -5], [0, -8], [2, -5]])

# The parameter that scales all masses in each model, and a step in it of about 1 in ln M.
_AMPLITUDES = {
    LN_A.key: 1.0,
    RICHNESS_MASS[0].key: -0.7,
    OCCUPATION[0].key: 0.43,
    "richness_model.ln_amplitude": -0.7,
}
# The changes in ln M among which each bin's own mass is found.
_LN_MASS_SHIFTS = np.linspace(-2.5, 2.0, 46)


class MassPoints(NamedTuple):
    """`ln_mass` is of M200m / Msun, moved along the relation from `z` to the pivot's redshift.

    It is indexed [(-1 sigma, best, +1 sigma), point], and is infinite where the data set no bound.
    """

    method: str
    richness: FloatArray
    z: FloatArray
    z_ranges: FloatArray
    ln_mass: FloatArray


@lru_cache(maxsize=MAX_CHAINS)
def measured_biases(result: Result) -> tuple[FloatArray, FloatArray] | None:
    """Return each sample's bias and its error, from a fit of the pairs in which all are free.

    The errors are those at the model's biases. Pairs go as the square of the bias, so errors at a
    sparse sample's own best value, which may be near zero, would mean nothing.
    """
    posterior, name = result.posterior, fitted_pairs(result.posterior)
    if name is None or name not in posterior.model.parts or not result.chain.converged:
        return None
    probe, (point, clusters) = posterior.model.part(name), posterior.at(result.centre)
    keep = posterior.setup.likelihoods[name].fitted

    def theory(biases: FloatArray) -> FloatArray:
        return np.array([keep(probe.predict(point, replace(clusters, bias=b))) for b in biases])

    bias = np.array(clusters.bias)
    data, inverse = posterior.measured(name), posterior.inverse_covariance(name)
    # Whatever a user's own modules add to the theory stays as it is.
    data = data - posterior.predict(result.centre, name) + theory(bias[np.newaxis])[0]
    bounds = np.full_like(bias, 0.1), np.full_like(bias, np.inf)

    def cost(biases: FloatArray) -> FloatArray:
        residual = data - theory(biases)
        return np.vecdot(residual @ inverse, residual) / 2

    slope = slopes(theory, bias, 1e-3, bounds)
    # The floor gives a sample that the cuts leave out a vast error, and no singular matrix.
    fisher: FloatArray = slope @ inverse @ slope.T + 1e-6 * np.eye(len(bias))
    covariance = np.linalg.inv(fisher).astype(float)
    error = np.sqrt(np.diag(covariance))
    bias = minimise(cost, bias, covariance, 1e-3, bounds, tolerance=1e-5).point
    return np.where(error < 100, bias, np.nan), error


def mean_richness_and_z(nodes: Sequence[Nodes]) -> FloatArray:
    """Return the mean richness of each set of clusters, and then the mean redshift."""
    return np.transpose([[each.richness, each.z] @ each.weight for each in nodes])


def _with_other_masses(result: Result, shifts: FloatArray) -> Point | None:
    """Return a batch of points that differ from the posterior's mean by `shifts` in all ln M."""
    population, (point, _) = result.posterior.model.population, result.posterior.at(result.centre)
    for each in population.parameters if population else ():
        if each.name == "one_minus_b":
            column = point.get(each) * np.exp(-shifts[:, np.newaxis])
        elif step := _AMPLITUDES.get(each.key):
            column = point.get(each) + step * shifts[:, np.newaxis]
        else:
            continue
        return point._replace(values={**point.values, each.key: column})
    return None


def _from_clustering(result: Result, batch: Point, pivot_z: float) -> list[MassPoints]:
    model = result.posterior.model
    if model.population is None or (measured := measured_biases(result)) is None:
        return []
    modelled = ~model.population.is_free
    richness, z = mean_richness_and_z([each.nodes for each in model.population.modelled])
    curves = model.clusters(batch).bias[:, modelled]
    ln_mass = model.masses(batch, richness, pivot_z).ln_mass[:, 0]
    levels = (measured[0] + np.outer([-1, 0, 1], measured[1]))[:, modelled]
    found = [
        np.interp(level, curve, masses, -np.inf, np.inf)
        for level, curve, masses in zip(levels.T, curves.T, ln_mass.T, strict=True)
    ]
    z_ranges = np.array([each.z_range for each in result.posterior.data.samples])[modelled]
    return [MassPoints("clustering", richness, z, z_ranges, np.transpose(found))]


def mass_points(result: Result, pivot_z: float) -> list[MassPoints]:
    """Return the masses of single bins, by each method that the chain fits."""
    statistics = [each.statistic for each in result.posterior.setup.likelihoods.values()]

    def weighed(batch: Point | None) -> list[MassPoints]:
        found = _from_clustering(result, batch, pivot_z) if batch else []
        return found + [x for each in statistics for x in each.bin_masses(result, batch, pivot_z)]

    for share in (1, 0.5, 0.25):
        with suppress(InputError):  # It reaches beyond the masses that the model tabulates.
            return weighed(_with_other_masses(result, share * _LN_MASS_SHIFTS))
    return weighed(None)


def _draw_points(axes: Axes, points: MassPoints, shade: str) -> None:
    """Draw masses with a marker for each redshift slice; one with no best value is a limit."""
    ranges = points.z_ranges
    if len(np.unique(ranges, axis=0)) > len(_MARKERS):
        ranges = np.full_like(ranges, [ranges.min(), ranges.max()])
    slices, number = np.unique(ranges, axis=0, return_inverse=True)
    is_lensing, number = points.method == "lensing", number.ravel()
    # Side by side, with each slice's lensing next to its clustering.
    x = points.richness * 1.03 ** (number - number.max() / 2 + (0.25 if is_lensing else -0.25))
    levels = np.exp(np.clip(points.ln_mass - np.log(_UNIT), -20, 20))
    (low, middle, high), known = levels, np.isfinite(points.ln_mass)
    # A bar without a bound runs off the figure.
    reach = np.r_[axes.get_ylim(), 0.8 * levels[known], 1.25 * levels[known]]
    style: dict[str, Any] = {"color": shade, "lw": 1, "ms": 4.5}
    style["mfc"] = "white" if is_lensing else shade
    for index, ends in enumerate(slices):
        if (own := (number == index) & known[1]).any():
            label = f"{points.method}, {interval(ends, 'z')}"
            errors = np.array([middle - low, high - middle])[:, own]
            axes.errorbar(x[own], middle[own], errors, fmt=_MARKERS[index], label=label, **style)
    for level, side, marker in ((2, "upper", _ARROW), (0, "lower", _ARROW * [1, -1])):
        if (own := known[level] & ~known[1]).any():
            style |= {"ls": "", "marker": marker, "ms": 18, "mfc": "none"}
            axes.plot(x[own], levels[level, own], label=f"1σ {side} limit", **style)
    axes.set_ylim(reach.min(), reach.max())


def _about_points(result: Result, found: Sequence[MassPoints]) -> str:
    """Return the caption's sentences on the masses of single bins, or on why there are none."""
    if not found:
        if not (fitted_pairs(result.posterior) or "lensing" in result.fitted_statistics):
            return " There are no points: only pairs or lensing can weigh a bin on its own."
        return " There are no points: this model has no known amplitude to refit in each bin."
    bounded = [np.isfinite(levels).any() for each in found for levels in each.ln_mass.T]
    lost = f" Left out: {bounded.count(False)} of {len(bounded)} bins, whose own data give neither "
    lost += "a mass nor a limit near the relation."
    return (
        f" Points are the masses of single bins in {result.label}, moved along the relation to "
        "that redshift. They hold all other parameters at their means, so their errors leave out "
        "the calibration that they share, which the band includes."
    ) * any(bounded) + lost * (not all(bounded))


def relation_plot(results: Sequence[Result], number: int = 1) -> list[Plot]:
    """Draw mean mass against richness, with the masses of single bins and published relations."""
    relations = {index: each.relation for index, each in enumerate(results) if each.relation}
    if not relations:
        return []
    first = min(relations)
    # Other observables do not belong on this axis, and get figures of their own.
    others = [k for k, each in relations.items() if not each.proxy.is_same(relations[first].proxy)]
    relations = {k: each for k, each in relations.items() if k not in others}
    result, relation = results[first], relations[first]
    data, z = result.posterior.data, np.array(relation.pivot[1])
    figure, [axes] = figures.panels(1, size=(5.0, 3.4))
    numbers: Numbers = {}
    # Gas samples are weighed in M500c.
    definition = "M200m" if data.proxy.is_optical else "M500c"
    column = f"{definition.lower()}_msun"

    def columns(richness: FloatArray, z: Any, ln_mass: FloatArray) -> dict[str, Any]:
        low, middle, high = np.exp(ln_mass)
        return {"richness": richness, "z": z, column: middle, "low": low, "high": high}

    def band(shown: Relation, label: str, shade: str, style: Any = "-") -> None:
        richness = np.geomspace(*shown.richness_range)
        masses = shown.converted(definition).at(richness, z)
        levels = masses.ln_mass + np.outer([-1, 0, 1], masses.error)
        (low, middle, high), alpha = np.exp(levels) / _UNIT, 0.25 if style == "-" else 0.15
        axes.fill_between(richness, low, high, color=shade, alpha=alpha, lw=0)
        axes.plot(richness, middle, color=shade, linestyle=style, label=f" {literal(label)}")
        numbers[label] = columns(richness, z, levels)

    published = {}
    for index, own in relations.items():
        label = legend_text(results[index])
        band(own, f"fit to {label}" if label == results[index].fitted_to else label, colour(index))
        for each in published_relations(results[index].posterior.data, result.assumed):
            published[each.source] = each, own.richness_range
    shades = chain([colour(len(results))], repeat("#555555"))
    for (each, ends), style, shade in zip(published.values(), cycle(("--", ":", "-.")), shades):
        theirs = replace(relation, at=each.at, richness_range=ends)
        band(theirs, f"{each.source}, {each.method}", shade, style)
    reach = np.array([each.richness_range for each in relations.values()])
    if data.truth.keys() >= set(POWER_LAW):
        richness, pivot = np.geomspace(*reach[0]), (data.proxy.pivot, data.proxy.pivot_z)
        true = power_law(np.array([data.truth[x] for x in POWER_LAW]), np.zeros((3, 3)), pivot)
        truth = np.exp(replace(relation, at=true).converted(definition).at(richness, z).ln_mass)
        axes.plot(richness, truth / _UNIT, label=" truth", **TRUTH)
        numbers["truth"] = {"richness": richness, "z": z, column: truth}
    if (bias := result.one_minus_b) and bias["unit"] and bias["definition"] == definition:
        stated = reach[0] * bias["unit"]
        axes.plot(reach[0], stated / _UNIT, ":", color="black", label=" the catalogue's own mass")
        numbers["catalogue"] = {"richness": reach[0], "z": z, column: stated}
    figures.log_y(axes)
    caption = f"Mean mass at fixed {data.proxy.name} and z = {z:g}. Bands are ±1σ on the mean."
    if any(each.rescaled is not None for each, _ in published.values()):
        caption += f" Published relations are moved to the cosmology of {result.label}."
    # More than the first chain's points would hide the bands.
    found = mass_points(result, float(z))
    caption += _about_points(result, found)
    for points in found:
        ln_mass, known = points.ln_mass.copy(), np.isfinite(points.ln_mass)
        if definition != "M200m":
            ln_mass[known] += relation.convert(ln_mass[known], z, definition).ln_ratio
        _draw_points(axes, points._replace(ln_mass=ln_mass), colour(first))
        numbers[f"bins, {points.method}"] = columns(points.richness, points.z, ln_mass)
    figures.log_x(axes, reach.min(), reach.max())
    figures.log_y(axes)
    axes.set_xlabel("catalogue's " * ("catalogue" in numbers) + figures.axis_label(data.proxy))
    axes.set_ylabel(f"⟨{definition}⟩ at z = {z:g}  [10¹⁴ M☉]")
    figures.add_key(figure)
    plot = Plot(numbered("mass_richness", number), caption, figure, numbers)
    return [plot, *relation_plot([results[k] for k in others], number + 1)]


def bias_plot(results: Sequence[Result], shown: Sequence[Result]) -> list[Plot]:
    """Draw each sample's bias against its richness or, if that splits the samples, its Delta."""
    if not (shown := [each for each in shown if each.biases is not None]):
        return []
    data = shown[0].posterior.data
    by_delta = data.survey.split.lower() == "delta"
    slices = slices_of(data.samples)
    nodes = [sample.nodes for sample in data.samples]
    x = np.array([n.delta.sum() if by_delta else n.weight @ n.richness for n in nodes])
    figure, axes = figures.panels(slices.max() + 1, 4, (2.9, 2.7), sharex=True, sharey=True)
    key, numbers = chain_key(results, shown), Numbers()
    where = {"sample": [each.name for each in data.samples], "delta" if by_delta else "richness": x}
    for place, (result, entry) in enumerate(zip(shown, key, strict=True)):
        assert result.biases is not None
        population, shade = result.posterior.model.population, entry.get_color()
        free = population.is_free if population else np.zeros(len(x), bool)
        model = np.array([result.biases.mean(0), result.biases.std(0)])
        refitted = None if free.all() else measured_biases(result)
        measured = np.where(free, model, np.nan if refitted is None else refitted)
        model[:, free] = np.nan
        step = 0.04 * (np.full_like(x, np.ptp(x)) if by_delta else x)
        at = x + step * (place - (len(shown) - 1) / 2)
        for number, panel in enumerate(axes):
            own = slices == number
            bias, error = measured[:, own]
            panel.errorbar(at[own], bias, error, fmt="o", ms=4, lw=1, color=shade)
            own &= ~free
            bias, error = model[:, own]
            panel.bar(at[own], 2 * error, 3 * step[own], bias - error, color=shade, alpha=0.3)
            panel.use_sticky_edges = False
        columns = {"bias": measured[0], "error": measured[1]}
        numbers[result.legend] = where | columns | {"model": model[0], "model_error": model[1]}
    for number, panel in enumerate(axes):
        z_range = data.samples[np.argmax(slices == number)].z_range
        panel.set_title(interval(z_range, "z"), size="medium")
        panel.set_xlabel("mean Δ" if by_delta else f"mean {figures.axis_label(data.proxy)}")
    if not by_delta:
        figures.log_x(axes[0], x.min() / 1.3, x.max() * 1.3)
    axes[0].set_ylim(bottom=max(axes[0].get_ylim()[0], 0))
    figure.supylabel("halo bias b", fontsize="medium")
    key = key * (len(results) > 1)
    shade = GREY if key else colour(0)
    caption = f"The bias of each sample (after {BAXTER}, Fig. 4)."
    if any(np.isfinite(each["model"]).any() for each in numbers.values()):
        key.append(Patch(color=shade, alpha=0.3, label="model, ±1σ"))
        caption += " Boxes are what the model implies."
    if any(np.isfinite(each["bias"]).any() for each in numbers.values()):
        key.append(figures.key_entry("measured", color=shade, marker="o", ms=4, ls=""))
        caption += " Points are fitted freely to the pairs; beside a box, they hold all other "
        caption += "parameters at their means."
    else:
        caption += " There are no points, since no pairs were fitted."
    figures.add_key(figure, *key)
    return [Plot("bias", caption, figure, numbers)]
