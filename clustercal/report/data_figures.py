"""Figures of the data: each fitted statistic over its residuals, and the survey itself."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import FuncFormatter, MaxNLocator

from clustercal.arrays import ARCMIN, BoolArray, FloatArray, midpoints, sky_directions
from clustercal.catalogs.healpix import SkyMap, centre_of
from clustercal.data import DataSet, Patches
from clustercal.data.survey import DensityMaps
from clustercal.optimise import marginal_errors
from clustercal.report import figures
from clustercal.report.figures import BAXTER, GREY, colour, literal
from clustercal.report.page import Numbers, Plot
from clustercal.report.results import CALIBRATIONS, Result
from clustercal.report.tables import interval, numbered, richness_bin, with_error
from clustercal.statistics.base import STATISTICS, Statistic
from clustercal.statistics.cells import cell_width
from clustercal.statistics.projection import redshift_range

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
    figures.log_x(lower, x.min() / 1.25, x.max() * 1.25)
    lower.set_xlabel(figures.axis_label(result.posterior.data.proxy))
    if "data" in rows:
        if 0 < 3 * rows["data"].min() < rows["data"].max():
            figures.log_y(upper)
        upper.set_ylabel(label)
    else:
        upper.remove()
        lower.set_subplotspec(figure.add_gridspec()[0])
        figure.set_figheight(2.4)
    figures.add_key(figure, *[figures.key_entry("best fit", **_MODEL)] * ("data" in rows))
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
    figures.add_key(figure, figures.key_entry("best fit", **_MODEL))
    if data.min() > 0 and data.max() > 10 * data.min():
        figures.log_y(upper)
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
    # A statistic of pairs has drawn its rows with the data's figures.
    if not has_vectors or name.endswith(CALIBRATIONS) or result.posterior.fitted_rows(name):
        return False
    if result.whole is None or name in STATISTICS:
        return True
    # Another survey's statistic is drawn with that survey, and a user's likelihood with the first.
    return not name.endswith(tuple(STATISTICS)) and result is result.whole.surveys[0]


# --------------------------------------------------------------------------------------------------
# The survey itself, from the diagnostics that the data vector carries.

_WIDTH = 7.5  # inches
_MOST_DOTS = 30_000  # clusters on a map; more would hide the randoms under them


def redshift_plot(data: DataSet) -> list[Plot]:
    """Draw each sample's distribution of true redshift."""
    low, high = redshift_range([sample.window for sample in data.samples], 0.7)
    edges = np.linspace(low - 0.01 * (high - low), high + 0.01 * (high - low), 300).clip(1e-6)
    edges = np.unique(edges)
    figure, [axes] = figures.panels(1, size=(7.0, 2.9))
    labels = [literal(richness_bin(sample, data)) for sample in data.samples]
    middles, numbers = midpoints(edges), Numbers()
    for label, sample in zip(labels, data.samples, strict=True):
        density = np.diff(sample.window.cumulative(edges)) / np.diff(edges)
        numbers[sample.name] = {"z": middles, "n": density}
        # Bins often share one distribution, so each line has gaps for those under it.
        index = [*dict.fromkeys(labels)].index(label)
        dashes = ("-", "--", "-.", ":")[index % 4]
        axes.plot(middles, density, color=colour(index), linestyle=dashes, label=label)
    for edge in {edge for sample in data.samples for edge in sample.z_range}:
        axes.axvline(edge, color=GREY, linewidth=0.6, label="edge of a slice")
    axes.set(xlabel="redshift z", ylabel="n(z)", ylim=(0, None))
    figures.add_key(figure)
    caption = (
        "Each sample's distribution of true redshift, of unit area. Grey lines are the slices' "
        "edges in observed redshift."
    )
    return [Plot("redshift_distribution", caption, figure, numbers)]


def trends_plot(data: DataSet) -> list[Plot]:
    """Draw the cluster density against each observing condition."""
    if not (trends := data.survey.trends):
        return []
    figure, axes = figures.panels(len(trends), 3, (3.3, 2.7))
    weighted = any(trend.weighted for trend in trends)
    for each, panel in zip(trends, axes, strict=True):
        x, old, new = each.value, colour(0), colour(1)
        panel.axhline(1, color=GREY, linewidth=0.5)
        panel.errorbar(x, each.before, each.before_error, fmt="o", ms=4, label="unweighted", c=old)
        panel.plot(x, 1 + each.slope * (x - each.pivot), "--", c=old, lw=1, label="linear fit")
        if weighted:
            x = x + 0.012 * np.ptp(x)
            panel.errorbar(x, each.after, each.after_error, fmt="s", ms=3, label="weighted", c=new)
        panel.set_xlabel(literal(each.name))
        panel.locator_params("x", nbins=4)
    figure.supylabel("density / mean", fontsize="medium")
    figures.add_key(figure)
    caption = "Cluster density against observing conditions, with linear fits"
    columns = ("value", "before", "before_error", "after", "after_error")
    numbers = {each.name: {name: getattr(each, name) for name in columns} for each in trends}
    return [Plot("observing_conditions", f"{caption} (after {BAXTER}, Fig. 2).", figure, numbers)]


def delta_plot(data: DataSet) -> list[Plot]:
    """Draw the distribution of member concentration, for all clusters and for the SZ sample."""
    survey = data.survey
    if (every := survey.delta) is None:
        return []
    figure, (left, right) = figures.panels(2, 2, (3.9, 3.0))
    density = every.counts.T / np.diff(every.delta_edges)[:, np.newaxis]
    grid = every.richness_edges, every.delta_edges
    mesh = left.pcolormesh(*grid, density, cmap="Blues", norm=PowerNorm(0.5))
    figure.colorbar(mesh, label="clusters per unit Δ")
    figures.log_x(left, every.richness_edges[0], every.richness_edges[-1])
    left.set(xlabel=figures.axis_label(data.proxy), ylabel="Δ")
    summaries = {"all": every} | ({"SZ": survey.sz_delta} if survey.sz_delta else {})
    numbers: Numbers = {}
    for index, (name, summary) in enumerate(summaries.items()):
        edges, counts = summary.delta_edges, summary.counts.sum(axis=0)
        middles, scale = midpoints(edges), summary.count * np.diff(edges)
        low, high = ((counts + sign * np.sqrt(counts)) / scale for sign in (-1, 1))
        label = f"{name}: ⟨Δ⟩ = {with_error(summary.mean, summary.error)}"
        right.fill_between(middles, low, high, color=colour(index), alpha=0.55, lw=0, label=label)
        right.plot(middles, counts / scale, color=colour(index), linewidth=1)
        numbers[name] = {"delta": middles, "p": counts / scale, "low": low, "high": high}
        if index:
            i, j = np.nonzero(summary.counts)
            richness = np.sqrt(summary.richness_edges[i] * summary.richness_edges[i + 1])
            area = 40 * summary.counts[i, j] / summary.counts.max()
            left.scatter(richness, middles[j], area, colour(index), label=f"{name} clusters")
    right.set(xlabel="Δ", ylabel="p(Δ)", ylim=(0, None))
    figures.add_key(figure)
    caption = "Member concentration Δ against richness, and its distribution with Poisson errors"
    return [Plot("concentration", f"{caption} (after {BAXTER}, Fig. 3).", figure, numbers)]


def abundance_plot(data: DataSet) -> list[Plot]:
    """Draw the density of clusters against richness, in each region of the sky."""
    if not (abundances := data.survey.abundances):
        return []
    z_ranges = {sample.slice_index: sample.z_range for sample in data.samples}
    regions = list(dict.fromkeys(each.region for each in abundances))
    figure, axes = figures.panels(len(z_ranges), 4, (2.9, 2.7), sharex=True, sharey=True)
    numbers: Numbers = {}
    for each in abundances:
        edges, used, index = each.richness_edges, each.counts > 0, regions.index(each.region)
        scale = (each.relative_area * np.diff(np.log(edges)))[used]
        richness = np.sqrt(edges[1:] * edges[:-1])[used] * (1 + 0.02 * index)
        counts = each.counts[used]
        style: dict[str, Any] = {"ms": 3.5, "lw": 1, "color": colour(index)}
        style |= {"fmt": "os^v"[index % 4], "label": f" {literal(each.region)}"}
        numbers[f"{each.region}, slice {each.slice_index + 1}"] = {
            "low": edges[:-1][used],
            "high": edges[1:][used],
            "per_ln_richness": counts / scale,
            "error": np.sqrt(counts) / scale,
        }
        axes[each.slice_index].errorbar(richness, counts / scale, np.sqrt(counts) / scale, **style)
    for panel, z_range in zip(axes, z_ranges.values(), strict=True):
        panel.set_title(interval(z_range, "z"), fontsize="medium")
        panel.set_xlabel(figures.axis_label(data.proxy))
    axes[0].set(yscale="log", ylabel=literal(f"clusters per unit ln {data.proxy.symbol}"))
    figures.log_x(axes[0], edges[0], edges[-1])
    figures.add_key(figure)
    caption = (
        f"Clusters against {data.proxy.name} in each region, scaled to the area of the measurement "
        f"(after {BAXTER}, Fig. 7). The errors are Poisson, without sample variance."
    )
    return [Plot("abundance", caption, figure, numbers)]


def footprint_plot(data: DataSet) -> list[Plot]:
    """Draw the footprint, as far as the data vector records it."""
    if data.survey.maps:
        return [_maps_plot(data.survey.maps)]
    return [_patches_plot(data.survey.patches)] if data.survey.patches else []


def _maps_plot(maps: DensityMaps) -> Plot:
    width = cell_width(maps.nside)
    figure, axes, ra, dec = _sky(*centre_of(maps.nside, maps.pixel), 2 * width)
    randoms = SkyMap(maps.nside, maps.pixel, np.where(maps.randoms > 0, maps.randoms, np.nan))
    density = randoms.at(ra.ravel(), dec.ravel()).reshape(ra.shape)
    image = _show(axes, density, cmap="YlOrBr", vmin=0, vmax=3)
    shades = np.linspace(0, 1.6, 33)
    figure.colorbar(image, label="randoms / typical", boundaries=shades, ticks=[0, 0.5, 1, 1.5])
    caption = f"The randoms, in pixels {np.degrees(width):.2g}° wide."
    if maps.clusters is not None:
        rng, pixels = np.random.default_rng(1), np.arange(len(maps.pixel))
        shown = rng.binomial(maps.clusters, min(_MOST_DOTS / maps.clusters.sum(), 1))
        x, y = randoms.scatter(np.repeat(pixels, shown), rng)
        x = ra.min() + (x - ra.min()) % (2 * np.pi)
        size = float(np.clip(8000 / shown.sum(), 0.2, 4))
        axes.scatter(np.degrees(x), np.sin(y), size, "black", linewidths=0, rasterized=True)
        figures.add_key(figure, figures.key_entry("clusters", marker=".", ms=3, ls=""))
        caption += (
            " Each dot is a cluster, placed at random within its pixel. A wide patch of colour "
            "with no dots is a fault in the mask."
        )
    centres = np.degrees(centre_of(maps.nside, maps.pixel))
    columns = {"ra_deg": centres[0], "dec_deg": centres[1], "randoms": maps.randoms}
    columns |= {} if maps.clusters is None else {"clusters": maps.clusters}
    return Plot("footprint", caption, figure, {"pixels": columns})


def _patches_plot(patches: Patches) -> Plot:
    from scipy.spatial import KDTree

    figure, axes, ra, dec = _sky(patches.ra, patches.dec, 1.5 * patches.size)
    centres = KDTree(sky_directions(patches.ra, patches.dec))
    grid = sky_directions(ra, dec)
    distance, patch = centres.query(grid, distance_upper_bound=0.8 * patches.size)
    shades = np.random.default_rng(1).random(len(patches.ra) + 1)[patch]
    _show(axes, np.where(np.isfinite(distance), shades, np.nan), cmap="tab20")
    caption = (
        f"The footprint as its {len(patches.ra)} jackknife patches, about "
        f"{patches.size / ARCMIN:.0f}′ wide. They are drawn from their centres, so holes and edges "
        "are approximate."
    )
    columns = {"ra_deg": np.degrees(patches.ra), "dec_deg": np.degrees(patches.dec)}
    return Plot("footprint", caption, figure, {"patches": columns})


def _sky(
    ra: FloatArray, dec: FloatArray, pad: float
) -> tuple[Figure, Axes, FloatArray, FloatArray]:
    """Return axes that hold some positions, and the RA and Dec of a grid that fills them."""
    # The map is cut in the widest gap, so that a footprint across RA = 0 stays whole.
    ra = np.sort(ra)
    gaps = np.diff(ra, append=ra[0] + 2 * np.pi)
    west = ra[gaps.argmax()] + gaps.max()
    ra_pad = min(pad / np.cos(np.abs(dec).max()), gaps.max() / 2)
    x = np.linspace(west - ra_pad, west + 2 * np.pi - gaps.max() + ra_pad, 1000)
    reach = np.clip([dec.min() - pad, dec.max() + pad], -np.pi / 2, np.pi / 2)
    y = np.linspace(np.sin(reach[0]), np.sin(reach[1]), 400)
    height = float(np.clip(_WIDTH * np.ptp(y) / np.ptp(x), 2.8, 5))
    figure, [axes] = figures.panels(1, size=(_WIDTH, height))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value % 360:g}"))
    axes.xaxis.set_major_locator(MaxNLocator(8, steps=(1, 1.5, 3, 6, 10)))
    ticks = axes.yaxis.get_major_locator().tick_values(*np.degrees(reach))
    ticks = [tick for tick in ticks if reach[0] <= np.radians(tick) <= reach[1]]
    axes.set_yticks(np.sin(np.radians(ticks)), [f"{tick:g}".replace("-", "−") for tick in ticks])
    axes.set(xlabel="RA [degrees]", ylabel="Dec [degrees]")
    axes.set(xlim=np.degrees(x[[-1, 0]]), ylim=y[[0, -1]])
    return figure, axes, *np.meshgrid(x, np.arcsin(y))


def _show(axes: Axes, values: FloatArray, **style: Any) -> AxesImage:
    east, west = axes.get_xlim()
    style["extent"] = (west, east, *axes.get_ylim())
    return axes.imshow(values, origin="lower", aspect="auto", interpolation="none", **style)
