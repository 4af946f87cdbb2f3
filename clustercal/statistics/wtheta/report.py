"""What a report shows and checks of w(theta): its figures, and the null tests between slices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from clustercal.arrays import ARCMIN, BoolArray, FloatArray, IntArray
from clustercal.data import Correlations, DataSet, Sample, whole_slices
from clustercal.data.samples import slices_of
from clustercal.errors import InputError
from clustercal.inference.fitting import Fit, derivatives
from clustercal.inference.posterior import Posterior
from clustercal.report import figures
from clustercal.report.page import Finding, Plot
from clustercal.report.posterior_figures import chain_key
from clustercal.report.results import MAX_CHAINS, Result, chosen_option, fitted_pairs, same_data
from clustercal.report.tables import interval, numbered, richness_bin
from clustercal.report.verdict import NullTest
from clustercal.statistics.likelihood import build_likelihood
from clustercal.statistics.wtheta.prediction import distant_correlation, validated_rows

_PANEL = 1.9, 1.5  # inches
_MOST_PANELS = 12  # Of the correlations between slices, the nearest first.
_CORRECTIONS = {
    "hartlap": "Hartlap, Simon & Schneider (2007)",
    "sellentin": "Sellentin & Heavens (2016)",
    "percival": "Percival et al. (2022)",
}


@dataclass(frozen=True)
class BetweenSlices:
    """Correlations of whole slices that were not fitted, and what the best fit predicts."""

    rows: Correlations
    model: FloatArray | None


def predict_wtheta(posterior: Posterior, point: FloatArray, rows: Correlations) -> FloatArray:
    """Return w(theta) in other rows than the fitted ones, with the pipeline's own biases."""
    rows = replace(rows, covariance=np.eye(len(rows.w)), patches=0)
    values, clusters = posterior.at(point)
    model = posterior.model.with_data(replace(posterior.data, wtheta=rows), values)
    if model.population:
        clusters = replace(model.clusters(values), bias=clusters.bias)
    return model.part("wtheta").predict(values, clusters)


@lru_cache(maxsize=MAX_CHAINS)
def between_slices(result: Result) -> BetweenSlices | None:
    """Return the correlations between slices, if they were measured and left out of the fit."""
    posterior, data = result.posterior, result.posterior.data
    if (cross := data.cross_slices) is None:
        return None
    if not (served := cross.usable & validated_rows(data.samples, cross)).any():
        return None
    rows, matrix = whole_slices(data.samples, cross := cross.select(served), data.shot_noise)
    own_projection = "wtheta_like" in posterior.modules and "matter_w" not in posterior.modules
    if own_projection or not (result.chain.converged and posterior.writes("cluster_bias", "bias")):
        return BetweenSlices(rows, None)
    return BetweenSlices(rows, matrix @ predict_wtheta(posterior, result.fit.point, cross))


def _each_pair(first: IntArray, second: IntArray) -> dict[tuple[int, int], BoolArray]:
    """Return the rows of each two samples or slices, in order."""
    pairs = sorted(set(zip(first.tolist(), second.tolist(), strict=True)))
    return {(a, b): (first == a) & (second == b) for a, b in pairs}


def _is_of_mask(data: DataSet, excess: float) -> bool:
    """Say whether the distant pairs of xi(R, pi), which set the mask term, show an excess of w too.

    A mask adds alike at every pi. An excess that they lack is from wrong redshifts or the model.
    Half of it will do, since the two have different angles.
    """
    if data.line_of_sight and data.line_of_sight.uneven_depth:
        return True
    mask, error = distant_correlation(data) or (0.0, 0.0)
    return bool(np.sign(excess) * mask + 2 * error > abs(excess) / 2)


def slice_tests(result: Result) -> list[NullTest]:
    """Test the correlation of each two slices against the best fit or, lacking that, zero."""
    if (between := between_slices(result)) is None:
        return []
    data, tests = result.posterior.data, []
    for (near, far), chosen in _each_pair(between.rows.first, between.rows.second).items():
        rows = between.rows.select(chosen)
        model = np.zeros(len(rows.w)) if between.model is None else between.model[chosen]
        chi2 = build_likelihood(rows.w, rows.covariance, rows.patches).chi2(model)
        against = "zero" if between.model is None else "the best fit"
        name = f"w(θ) between slices {near + 1} and {far + 1}, against {against}"
        # Neighbours do correlate, so zero is no null for them.
        decisive = bool(between.model is not None or far > near + 1)
        cure = "Check the mask" + (" and the photo-z errors." if far == near + 1 else ".")
        of_mask = _is_of_mask(data, float(np.average(rows.w - model, weights=rows.error**-2)))
        tests.append(NullTest(name, float(chi2), len(rows.w), decisive, cure, of_mask))
    return tests


def own_over_cross_bias(posterior: Posterior, fit: Fit) -> tuple[float, float] | None:
    """Return the clusters' bias from their own pairs over that from galaxies, and its error.

    Notes
    -----
    The rows of two clusters get a free amplitude, the square of that ratio. It is fitted to first
    order about the best fit, along with every parameter.
    """
    name = next(filter(posterior.fitted_rows, ("line_of_sight", "galaxy_wtheta")), None)
    if not (name and posterior.data.galaxies):
        return None
    data, fitted = posterior.data, posterior.fitted_rows(name)
    if name == "line_of_sight":
        kind = np.rint(fitted.merge(data.require(name).galaxy_ends))
    else:
        kind = data.galaxy_ends(fitted)
    if not ((kind == 1).any() and (kind == 2).any()):
        return None
    theory = posterior.predict(fit.point, name)
    slopes = derivatives(lambda x: posterior.predict(x, name), posterior, fit.point)
    own = theory * (kind == 0)
    weights = posterior.inverse_covariance(name) @ own
    shared = slopes @ weights
    precision = weights @ own - shared @ fit.covariance @ shared
    excess = weights @ (posterior.measured(name) - theory) / precision
    return float(1 + excess / 2), float(precision**-0.5 / 2)


def bias_tests(result: Result) -> list[NullTest]:
    """Return the test that `own_over_cross_bias` is 1, where the fit has galaxies."""
    if not (result.chain.converged or result.is_point):
        return []
    if (found := own_over_cross_bias(result.posterior, result.fit)) is None:
        return []
    ratio, error = found
    name = f"Clusters' bias from their own pairs over that from galaxies, {ratio:.2f} ± {error:.2f}"
    cure = "Raise [clustering_like] galaxy_r_min, and check the redshifts of both catalogues."
    return [NullTest(name, ((ratio - 1) / error) ** 2, 1, cure=cure, of_mask=False)]


def findings(result: Result) -> list[Finding]:
    """Caution against a fit that is weighted by the jackknife."""
    text = (
        "w(θ) is weighted by its own jackknife, which gives larger errors to rows that are "
        "high by chance. For sparse samples the biases and masses then come out low. The "
        "default, [wtheta_like] covariance = analytic, avoids that."
    )
    rows = result.posterior.fitted_rows()
    return [Finding(text, "caution")] if rows and rows.patches else []


def citations(posterior: Posterior) -> list[str]:
    """Return the works behind a fit of any statistic of pairs, and behind a jackknife of w."""
    works = ["Halofit: Takahashi et al. (2012)", "The estimator: Landy & Szalay (1993)"]
    if "clustering_like" in posterior.modules:
        works.append("Scale-dependent bias, from Dark Emulator: Nishimichi et al. (2019)")
    if rows := posterior.fitted_rows("wtheta"):
        if rows.covariance_method.startswith("corrected"):
            works.append("The corrected jackknife: Mohammad & Percival (2022)")
        correction = chosen_option(posterior, "correction", "hartlap")
        if rows.patches and correction in _CORRECTIONS:
            works.append(f"The estimated covariance: {_CORRECTIONS[correction]}")
    return works


def angle_cuts(posterior: Posterior) -> dict[str, Callable[[], dict[str, Any]]]:
    """Offer fits without the first or the last angular bin that each pair of samples uses."""
    data, name = posterior.data, str(fitted_pairs(posterior))

    def without(end: int) -> dict[str, Any]:
        rows, kept = data.require(name), posterior.kept(name)
        pair, keep = rows.first * len(data.tracers) + rows.second, np.ones(len(kept), dtype=bool)
        for each in np.unique(pair[kept]):
            if len(used := np.flatnonzero(kept & (pair == each))) > 1:
                keep[used[end]] = False
        if keep.all():
            raise InputError("The fit has only one angular bin.")
        cut = replace(data, cross_slices=None, cross_covariance=None, **{name: rows.select(keep)})
        return {"data": cut}

    return {"smallest angles": partial(without, 0), "largest angles": partial(without, -1)}


def _points(
    panel: Axes, rows: Correlations, chosen: BoolArray, label: str = "data", shade: str = "black"
) -> None:
    if chosen.any():
        theta, w, error = rows.theta[chosen] / ARCMIN, rows.w[chosen], rows.error[chosen]
        panel.errorbar(theta, w, error, fmt="o", ms=3, lw=1, color=shade, label=label)


def _model_line(panel: Axes, theta: FloatArray, model: FloatArray, shade: Any) -> None:
    """Draw a model, which is NaN in the rows that were cut. A single row gets a dash."""
    panel.plot(theta / ARCMIN, model, "-" if np.isfinite(model).sum() > 1 else "_", color=shade)


def _angle_columns(rows: Correlations, chosen: BoolArray | slice = slice(None)) -> dict[str, Any]:
    """Return rows of w(theta) for the file beside a figure, with the samples counted from 1."""
    names = "first", "second", "theta_arcmin", "w", "error"
    columns = rows.first + 1, rows.second + 1, rows.theta / ARCMIN, rows.w, rows.error
    return {name: each[chosen] for name, each in zip(names, columns, strict=True)}


def _angle_axis(panel: Axes, rows: Correlations, chosen: BoolArray) -> None:
    figures.log_x(
        panel, rows.theta_min[chosen].min() / ARCMIN, rows.theta_max[chosen].max() / ARCMIN
    )


def angular_statistic(result: Result) -> str | None:
    """Return the statistic of angles that a chain fits, if any. The clusters' rows come first."""
    return next(filter(result.posterior.fitted_rows, ("wtheta", "galaxy_wtheta")), None)


def _used_rows(shown: Sequence[Result]) -> tuple[Correlations, BoolArray]:
    """Return the clusters' rows in the first fit, with its covariance, and which they are."""
    data = shown[0].posterior.data
    rows = data.require("wtheta")
    for result in shown:
        if name := angular_statistic(result):
            fitted = result.posterior.fitted_rows(name)
            own = fitted.select(data.galaxy_ends(fitted) == 0)
            return own, result.posterior.kept(name)[: len(rows.w)]
    return rows, np.ones(len(rows.w), dtype=bool)


def _method(rows: Correlations) -> str:
    if rows.patches:
        return f"from the {rows.covariance_method} of {rows.patches} patches"
    return rows.covariance_method


def _spans(data: DataSet) -> dict[int, str]:
    """Return each slice's range of redshift."""
    return {each.slice_index: "{:.3g}–{:.3g}".format(*each.z_range) for each in data.samples}


def _pair_grid(data: DataSet, block: BoolArray) -> tuple[Figure, dict[tuple[int, int], Axes]]:
    """Lay out a panel for each pair of samples, by hand: a layout engine is slow for so many."""
    rows = data.require("wtheta")
    pairs = _each_pair(rows.first[block], rows.second[block])
    down, across = (sorted(set(side)) for side in zip(*pairs, strict=True))
    width, height = max(_PANEL[0] * len(across), 3.6) + 1.2, _PANEL[1] * len(down) + 1.0
    figure = Figure(figsize=(width, height))
    figure.set_layout_engine("none")
    figure.subplots_adjust(0.8 / width, 0.55 / height, 1 - 0.4 / width, 1 - 0.4 / height)
    grid = figure.add_gridspec(len(down), len(across), wspace=0.06, hspace=0.08)
    names = [figures.literal(richness_bin(each, data)).replace(", ", "\n") for each in data.samples]
    axes: dict[tuple[int, int], Axes] = {}
    for a, b in pairs:
        row_start = next((panel for pair, panel in axes.items() if pair[0] == a), None)
        panel = figure.add_subplot(grid[down.index(a), across.index(b)], sharey=row_start)
        axes[a, b] = panel
        lowest = a == max(first for first, second in pairs if second == b)
        panel.tick_params(labelleft=row_start is None, labelbottom=lowest, labelsize="small")
        panel.set(xlabel="θ [arcmin]" * lowest, ylabel="w(θ)" * (row_start is None))
        panel.yaxis.set_major_locator(MaxNLocator(4))
        _angle_axis(panel, rows, block)
        low, high = panel.get_xlim()
        # A label at the right edge would run into those of the next panel down.
        panel.set_xticks([x for x in panel.get_xticks() if low <= x < high * (low / high) ** 0.08])
        if a == down[0]:
            panel.set_title(names[b], fontsize="small", y=1)
        if b == across[-1]:
            at = panel.transAxes
            panel.text(1.03, 0.5, names[a], size="small", transform=at, rotation=270, va="center")
    return figure, axes


def wtheta_plots(results: Sequence[Result], shown: Sequence[Result]) -> list[Plot]:
    """Draw w(theta) for every pair of samples, a figure to a slice, with each chain's best fit."""
    data = shown[0].posterior.data
    rows, slices = data.require("wtheta"), slices_of(data.samples)
    fitting = [each for each in shown if angular_statistic(each) and each.has_best_fit]
    key, (used, kept) = chain_key(results, fitting, "best fit: "), _used_rows(shown)
    models = np.full((len(fitting), len(rows.w)), np.nan)
    for model, result in zip(models, fitting, strict=True):
        own = result.posterior.kept(str(angular_statistic(result)))[: len(model)]
        model[own] = result.posterior.predict(result.fit.point)[: own.sum()]
    plots = []
    for (near, far), block in _each_pair(slices[rows.first], slices[rows.second]).items():
        figure, axes = _pair_grid(data, block)
        for (a, b), panel in axes.items():
            chosen = (rows.first == a) & (rows.second == b)
            panel.axhline(0, color=figures.GREY, linewidth=0.5)
            _points(panel, used, chosen[kept])
            _points(panel, rows, chosen & ~kept, "cut from the fit", figures.GREY)
            for model, entry in zip(models, key, strict=True):
                _model_line(panel, rows.theta[chosen], model[chosen], entry.get_color())
        numbers = dict.fromkeys((near, far))
        z_ranges = (data.samples[np.argmax(slices == each)].z_range for each in numbers)
        title = " with ".join(interval(each, "z") for each in z_ranges)
        figures.add_key(figure, *key, title=title)
        caption = (
            f"Auto- and cross-correlations for {title}"
            + ", with the best fit" * bool(key)
            + f" (after {figures.BAXTER}, Figs. 8 and 9)."
            + f" The errors, which are correlated, are {_method(used)}."
        )
        values = {"data": _angle_columns(used, block[kept])}
        values["cut"] = _angle_columns(rows, block & ~kept)
        for result, model in zip(fitting, models, strict=True):
            fit = {"w": model[block], "error": np.nan}
            values[f"best fit, {result.legend}"] = _angle_columns(rows, block) | fit
        name = "wtheta_" + "_".join(f"z{n + 1}" for n in numbers)
        plots.append(Plot(name, caption, figure, values))
    return plots


def galaxy_wtheta_plot(result: Result, number: int) -> list[Plot]:
    """Draw the angular rows with galaxies, and the model of a fit that has galaxies."""
    posterior, is_fitted = result.posterior, angular_statistic(result) == "galaxy_wtheta"
    data, rows = posterior.data, posterior.data.galaxy_wtheta
    if not (rows and result.has_best_fit and (is_fitted or posterior.fitted_rows("line_of_sight"))):
        return []
    shown = data.galaxy_ends(rows) > 0
    kept = posterior.kept("galaxy_wtheta") if is_fitted else shown
    model = np.full(len(kept), np.nan)
    predicted = posterior.predict(result.fit.point, "galaxy_wtheta")
    model[kept] = predicted if is_fitted else predicted[kept]
    figure, axes = figures.panels(len(data.galaxies), 3, (3.1, 3.2), sharey=True)
    for index, (galaxies, panel) in enumerate(zip(data.galaxies, axes, strict=True)):
        own = rows.second == len(data.samples) + index
        for place, first in enumerate(np.unique(rows.first[own])):
            chosen, tracer = own & (rows.first == first), data.tracers[first]
            name = richness_bin(tracer, data) if isinstance(tracer, Sample) else "galaxies"
            shade = figures.colour(place) if isinstance(tracer, Sample) else "black"
            _points(panel, rows, chosen & kept, figures.literal(name), shade)
            _points(panel, rows, chosen & ~kept, "cut from the fit", figures.GREY)
            _model_line(panel, rows.theta[chosen], model[chosen], shade)
        _angle_axis(panel, rows, own)
        panel.set_title(f"z: {_spans(data)[galaxies.slice_index]}", fontsize="medium")
        panel.set_xlabel("θ [arcmin]")
    axes[0].set_ylabel("w(θ) with galaxies")
    figures.add_key(figure, figures.key_entry("best fit" if is_fitted else "predicted by the fit"))
    lines = (
        f"The lines are the best fit of {result.label}, with magnification."
        if is_fitted
        else f"ξ(R, π) holds the same pairs, so these are not fitted: the lines are what "
        f"{result.label} predicts, with magnification and no mask term."
    )
    caption = f"The angular correlations of the galaxies. The errors are {_method(rows)}. {lines}"
    numbers = {"galaxies": _angle_columns(rows, shown) | {"model": model[shown]}}
    return [Plot(numbered("galaxy_wtheta", number), caption, figure, numbers)]


def correlation_plot(shown: Sequence[Result]) -> Plot:
    """Draw the correlation matrix of the fitted w(theta)."""
    data, (rows, _) = shown[0].posterior.data, _used_rows(shown)
    figure, [axes] = figures.panels(1, size=(4.6, 3.9))
    extent = (0.5, len(rows.w) + 0.5, len(rows.w) + 0.5, 0.5)
    matrix = rows.covariance / np.outer(rows.error, rows.error)
    image = axes.imshow(matrix, cmap="RdBu_r", vmin=-1, vmax=1, extent=extent, interpolation="none")
    slices = slices_of(data.samples)[rows.first]
    for edge in np.flatnonzero(np.diff(slices)) + 1.5:
        axes.axhline(edge, color="black", linewidth=0.5)
        axes.axvline(edge, color="black", linewidth=0.5)
    middles = [np.flatnonzero(slices == each).mean() + 1 for each in np.unique(slices)]
    names = [_spans(data)[each] for each in np.unique(slices)]
    axes.set_xticks(middles, names)
    axes.set_yticks(middles, names, rotation=90, va="center")
    axes.tick_params(length=0, labelsize="small")
    axes.set(xlabel="redshift slice", ylabel="redshift slice")
    figure.colorbar(image, label="correlation coefficient")
    caption = (
        f"The correlation matrix of w(θ), {_method(rows)}: by slice, then by pair of samples, then "
        f"by angle (after {figures.BAXTER}, Fig. 1)."
    )
    columns = _angle_columns(rows)
    columns |= {f"with_{number}": each for number, each in enumerate(matrix, 1)}
    return Plot("correlation_matrix", caption, figure, {"correlation": columns})


def between_slices_plot(between: BetweenSlices, data: DataSet) -> Plot:
    """Draw the correlations between whole slices, with what the fit predicts for them."""
    rows, spans = between.rows, _spans(data)
    rows_of = _each_pair(rows.first, rows.second)
    pairs = sorted(rows_of, key=lambda pair: pair[1] - pair[0])[:_MOST_PANELS]
    size = (4.0, 2.6) if len(pairs) == 1 else (2.8, 2.0)
    figure, axes = figures.panels(len(pairs), 3, size, sharey=True)
    for (near, far), panel in zip(pairs, axes, strict=True):
        chosen = rows_of[near, far]
        panel.axhline(0, color=figures.GREY, linewidth=0.5)
        _points(panel, rows, chosen)
        if between.model is not None:
            low, high = rows.theta_min[chosen] / ARCMIN, rows.theta_max[chosen] / ARCMIN
            model = between.model[chosen]
            panel.hlines(model, low, high, color=figures.colour(0), label="predicted by the fit")
        _angle_axis(panel, rows, chosen)
        panel.set_title(f"z: {spans[near]} with {spans[far]}", fontsize="medium")
    figure.supxlabel("θ [arcmin]", fontsize="medium")
    figure.supylabel("w(θ)", fontsize="medium")
    figures.add_key(figure)
    caption = (
        "Correlations between redshift slices, as w(θ)"
        + ", and the best fit's prediction, with no mask term" * (between.model is not None)
        + ". Neighbours correlate through photo-z scatter and structure across their shared edge."
    )
    columns = _angle_columns(rows)
    columns["model"] = np.nan if between.model is None else between.model
    return Plot("between_slices", caption, figure, {"slices": columns})


def data_figures(results: Sequence[Result], alike: Sequence[Result]) -> dict[str, list[Plot]]:
    """Draw the angular rows of the first result's data, with the best fits of all `alike`."""
    first, fitted = results[0], []
    if any(map(angular_statistic, alike)):
        fitted += [*wtheta_plots(results, alike), correlation_plot(alike)]
    for number, each in enumerate(results, 1):
        fitted += galaxy_wtheta_plot(each, number) if same_data(each, first) else []
    between = between_slices(first)
    nulls = [between_slices_plot(between, first.posterior.data)] if between else []
    return {"Data and model": fitted, "Null tests": nulls}
