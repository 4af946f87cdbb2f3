"""Draw each fitted statistic, and the panels of data over residuals that several of them share."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from clustercal.arrays import BoolArray, FloatArray
from clustercal.optimise import marginal_errors
from clustercal.report.figures import (
    GREY,
    add_key,
    axis_label,
    colour,
    key_entry,
    literal,
    log_x,
    log_y,
)
from clustercal.report.page import Plot
from clustercal.report.results import CALIBRATIONS, CLUSTERING, Result
from clustercal.report.tables import interval, numbered
from clustercal.statistics.base import STATISTICS, Statistic

_ENTRIES = ("data", "theory", "inverse_covariance")
# The best fit is a hollow symbol behind each datum: a dash would look like an error bar.
_MODEL: dict[str, Any] = {"marker": "s", "ms": 9, "mfc": "none", "mew": 0.8, "ls": "", "zorder": 1}


def fitted_vectors(result: Result, name: str) -> dict[str, FloatArray]:
    """Return a likelihood's data, error, best-fitting model and residual over that error."""
    keys = [("data_vector", f"{name}_{entry}") for entry in _ENTRIES]
    data, theory, inverse = result.posterior.outputs(result.fit.point, *keys)
    error = marginal_errors(np.atleast_2d(inverse))
    if result.posterior.writes("data_vector", f"{name}_model"):  # The covariance is the user's.
        theory = result.posterior.predict(result.fit.point, name)
        error = result.posterior.at_start("data_vector", f"{name}_error")
    return {"data": data, "error": error, "model": theory, "residual": (data - theory) / error}


def over_residuals(rows: dict[str, FloatArray], columns: int = 1) -> tuple[Figure, Any, Any]:
    """Return a figure, its upper panels, and those below them for the residuals."""
    figure = Figure(figsize=(max(3.0 * columns, 4.4) + 0.6, 4.2), layout="constrained")
    upper, lower = figure.subplots(
        2, columns, sharex=True, sharey="row", squeeze=False, height_ratios=(3, 1)
    )
    for panel in lower:
        panel.axhspan(-1, 1, color=GREY, alpha=0.2, linewidth=0)
    reach = max(2.5, 1.15 * abs(rows["residual"]).max())
    lower[0].set(ylabel="residual / σ", ylim=(-reach, reach))
    return figure, upper, lower


def series_style(index: int) -> dict[str, Any]:
    """Return the colour and marker of a series of points."""
    return {"color": colour(index), "marker": "oD^v<"[index % 5], "ms": 3.5, "ls": ""}


def draw_rows(
    upper: Axes,
    lower: Axes,
    x: FloatArray,
    rows: dict[str, FloatArray],
    own: BoolArray,
    index: int,
    label: str = "",
    line: bool = False,
) -> None:
    """Draw the rows `own` as the series `index`."""
    style, shade = series_style(index), colour(index)
    lower.plot(x[own], rows["residual"][own], label=label, **style)
    if "data" in rows:
        upper.errorbar(x[own], rows["data"][own], rows["error"][own], lw=1, **style)
        upper.plot(x[own], rows["model"][own], lw=1, color=shade, **({} if line else _MODEL))


def against_richness(
    result: Result, x: FloatArray, z_ranges: FloatArray, rows: dict[str, FloatArray], label: str
) -> Figure:
    """Draw rows at the richnesses `x`, a series for each range of redshift."""
    figure, [upper], [lower] = over_residuals(rows)
    slices = np.unique(z_ranges, axis=0)
    for index, ends in enumerate(slices):
        nudged = x * (1 + 0.04 * (index - (len(slices) - 1) / 2))
        draw_rows(upper, lower, nudged, rows, (z_ranges == ends).all(1), index, interval(ends, "z"))
    log_x(lower, x.min() / 1.25, x.max() * 1.25)
    lower.set_xlabel(axis_label(result.posterior.data.proxy))
    if "data" in rows:
        if 0 < 3 * rows["data"].min() < rows["data"].max():
            log_y(upper)
        upper.set_ylabel(label)
    else:
        upper.remove()
        lower.set_subplotspec(figure.add_gridspec()[0])
        figure.set_figheight(2.4)
    add_key(figure, *[key_entry("best fit", **_MODEL)] * ("data" in rows))
    return figure


def samples_plot(
    result: Result, name: str, rows: dict[str, FloatArray], label: str, caption: str, of: Any = ...
) -> list[Plot]:
    """Draw a statistic with one row for each sample, or for each that `of` indexes."""
    samples = result.posterior.data.samples
    x = np.array([each.mean_richness for each in samples])[of]
    z_ranges = np.array([each.z_range for each in samples])[of]
    where = {"sample": np.array([each.name for each in samples])[of], "richness": x}
    figure = against_richness(result, x, z_ranges, rows, label)
    return [Plot(name, caption, figure, {name.removeprefix("stacked_"): where | rows})]


def _own_plot(result: Result, name: str, number: int) -> Plot:
    """Draw a likelihood of which we know only the vectors."""
    rows = fitted_vectors(result, name)
    x, data = np.arange(1.0, len(rows["data"]) + 1), rows["data"]
    figure, [upper], [lower] = over_residuals(rows)
    draw_rows(upper, lower, x, rows, x > 0, 0, "data")
    add_key(figure, key_entry("best fit", **_MODEL))
    if data.min() > 0 and data.max() > 10 * data.min():
        log_y(upper)
    upper.set_ylabel(literal(name))
    lower.set_xlabel("element of the data vector")
    lower.xaxis.set_major_locator(MaxNLocator(integer=True))
    caption = f"The data of the likelihood {name}, and the best fit."
    return Plot(f"likelihood_{number}", caption, figure, {name: {"element": x} | rows})


def fit_figures(results: Sequence[Result]) -> dict[str, list[Plot]]:
    """Draw the data and best fit of every likelihood, under the title of its section."""
    sections: dict[str, list[Plot]] = defaultdict(list)
    surveys, others = [survey for each in results for survey in each.surveys], count(1)
    for number, result in enumerate(surveys, 1):
        if not result.has_best_fit:
            continue
        for name in result.posterior.likelihoods:
            statistic = result.posterior.model.parts.get(name)
            if (plots := statistic and statistic.figures(result, number)) is not None:
                plots = [replace(x, name=numbered(x.name, number)) for x in plots]
            else:
                plots = [_own_plot(result, name, next(others))] if _is_drawn(result, name) else []
            whose = f"{result.label}. " * (len(surveys) > 1)
            title = (statistic or Statistic).section
            sections[title] += [replace(x, caption=whose + x.caption) for x in plots]
    return sections


def _is_drawn(result: Result, name: str) -> bool:
    """Say whether to draw a likelihood that has no figure of its own."""
    has_vectors = all(result.posterior.writes("data_vector", f"{name}_{x}") for x in _ENTRIES)
    if not has_vectors or name.endswith((*CLUSTERING, *CALIBRATIONS)):
        return False
    if result.whole is None or name in STATISTICS:
        return True
    # Another survey's statistic is drawn with that survey, and a user's likelihood with the first.
    return not name.endswith(tuple(STATISTICS)) and result is result.whole.surveys[0]
