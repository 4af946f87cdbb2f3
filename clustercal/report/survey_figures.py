"""Figures of the survey itself, from the diagnostics that the data vector carries."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import FuncFormatter, MaxNLocator

from clustercal.arrays import ARCMIN, FloatArray
from clustercal.catalogs.healpix import SkyMap, centre_of
from clustercal.data import DataSet, Patches, Survey
from clustercal.data.survey import DensityMaps
from clustercal.report.figures import (
    BAXTER,
    GREY,
    add_key,
    axis_label,
    colour,
    key_entry,
    literal,
    log_x,
    panels,
)
from clustercal.report.page import Numbers, Plot
from clustercal.report.tables import interval, richness_bin, with_error
from clustercal.statistics.cells import cell_width
from clustercal.statistics.projection import redshift_range

_WIDTH = 7.5  # inches
_MOST_DOTS = 30_000  # clusters on a map; more would hide the randoms under them


def redshift_plot(data: DataSet) -> Plot:
    """Draw each sample's distribution of true redshift."""
    low, high = redshift_range([sample.window for sample in data.samples], 0.7)
    edges = np.linspace(low - 0.01 * (high - low), high + 0.01 * (high - low), 300).clip(1e-6)
    edges = np.unique(edges)
    figure, [axes] = panels(1, size=(7.0, 2.9))
    labels = [literal(richness_bin(sample, data)) for sample in data.samples]
    middles, numbers = (edges[1:] + edges[:-1]) / 2, Numbers()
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
    add_key(figure)
    caption = (
        "Each sample's distribution of true redshift, of unit area. Grey lines are the slices' "
        "edges in observed redshift."
    )
    return Plot("redshift_distribution", caption, figure, numbers)


def trends_plot(survey: Survey) -> list[Plot]:
    """Draw the cluster density against each observing condition."""
    if not survey.trends:
        return []
    figure, axes = panels(len(survey.trends), 3, (3.3, 2.7))
    weighted = any(trend.weighted for trend in survey.trends)
    for trend, panel in zip(survey.trends, axes, strict=True):
        x = trend.value
        panel.axhline(1, color=GREY, linewidth=0.5)
        panel.errorbar(
            x, trend.before, trend.before_error, fmt="o", ms=4, c=colour(0), label="unweighted"
        )
        panel.plot(
            x, 1 + trend.slope * (x - trend.pivot), "--", c=colour(0), lw=1, label="linear fit"
        )
        if weighted:
            x = x + 0.012 * np.ptp(x)
            panel.errorbar(
                x, trend.after, trend.after_error, fmt="s", ms=3, c=colour(1), label="weighted"
            )
        panel.set_xlabel(literal(trend.name))
        panel.locator_params("x", nbins=4)
    figure.supylabel("density / mean", fontsize="medium")
    add_key(figure)
    caption = (
        f"Cluster density against observing conditions, with linear fits (after {BAXTER}, Fig. 2)."
    )
    columns = ("value", "before", "before_error", "after", "after_error")
    numbers = {each.name: {name: getattr(each, name) for name in columns} for each in survey.trends}
    return [Plot("observing_conditions", caption, figure, numbers)]


def delta_plot(data: DataSet) -> list[Plot]:
    """Draw the distribution of member concentration, for all clusters and for the SZ sample."""
    survey = data.survey
    if (every := survey.delta) is None:
        return []
    figure, (left, right) = panels(2, 2, (3.9, 3.0))
    density = every.counts.T / np.diff(every.delta_edges)[:, np.newaxis]
    mesh = left.pcolormesh(
        every.richness_edges, every.delta_edges, density, cmap="Blues", norm=PowerNorm(0.5)
    )
    figure.colorbar(mesh, label="clusters per unit Δ")
    log_x(left, every.richness_edges[0], every.richness_edges[-1])
    left.set(xlabel=axis_label(data.proxy), ylabel="Δ")
    summaries = {"all": every} | ({"SZ": survey.sz_delta} if survey.sz_delta else {})
    numbers: Numbers = {}
    for index, (name, summary) in enumerate(summaries.items()):
        edges, counts = summary.delta_edges, summary.counts.sum(axis=0)
        middles, scale = (edges[1:] + edges[:-1]) / 2, summary.count * np.diff(edges)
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
    add_key(figure)
    caption = "Member concentration Δ against richness, and its distribution with Poisson errors"
    return [Plot("concentration", f"{caption} (after {BAXTER}, Fig. 3).", figure, numbers)]


def abundance_plot(data: DataSet) -> list[Plot]:
    """Draw the density of clusters against richness, in each region of the sky."""
    abundances = data.survey.abundances
    if not abundances:
        return []
    z_ranges = {sample.slice_index: sample.z_range for sample in data.samples}
    regions = list(dict.fromkeys(each.region for each in abundances))
    figure, axes = panels(len(z_ranges), 4, (2.9, 2.7), sharex=True, sharey=True)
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
        panel.set_xlabel(axis_label(data.proxy))
    axes[0].set(yscale="log", ylabel=literal(f"clusters per unit ln {data.proxy.symbol}"))
    log_x(axes[0], edges[0], edges[-1])
    add_key(figure)
    caption = (
        f"Clusters against {data.proxy.name} in each region, scaled to the area of the measurement "
        f"(after {BAXTER}, Fig. 7). The errors are Poisson, without sample variance."
    )
    return [Plot("abundance", caption, figure, numbers)]


def footprint_plot(survey: Survey) -> list[Plot]:
    """Draw the footprint, as far as the data vector records it."""
    if survey.maps:
        return [_maps_plot(survey.maps)]
    return [_patches_plot(survey.patches)] if survey.patches else []


def _maps_plot(maps: DensityMaps) -> Plot:
    width = cell_width(maps.nside)
    figure, axes, ra, dec = _sky(*centre_of(maps.nside, maps.pixel), 2 * width)
    randoms = SkyMap(maps.nside, maps.pixel, np.where(maps.randoms > 0, maps.randoms, np.nan))
    density = randoms.at(ra.ravel(), dec.ravel()).reshape(ra.shape)
    image = _show(axes, density, cmap="YlOrBr", vmin=0, vmax=3)
    figure.colorbar(
        image, label="randoms / typical", boundaries=np.linspace(0, 1.6, 33), ticks=[0, 0.5, 1, 1.5]
    )
    caption = f"The randoms, in pixels {np.degrees(width):.2g}° wide."
    if maps.clusters is not None:
        rng, pixels = np.random.default_rng(1), np.arange(len(maps.pixel))
        shown = rng.binomial(maps.clusters, min(_MOST_DOTS / maps.clusters.sum(), 1))
        x, y = randoms.scatter(np.repeat(pixels, shown), rng)
        x = ra.min() + (x - ra.min()) % (2 * np.pi)
        size = float(np.clip(8000 / shown.sum(), 0.2, 4))
        axes.scatter(np.degrees(x), np.sin(y), size, "black", linewidths=0, rasterized=True)
        add_key(figure, key_entry("clusters", marker=".", ms=3, ls=""))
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

    def directions(ra: FloatArray, dec: FloatArray) -> FloatArray:
        return np.stack([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)], axis=-1)

    figure, axes, ra, dec = _sky(patches.ra, patches.dec, 1.5 * patches.size)
    distance, patch = KDTree(directions(patches.ra, patches.dec)).query(
        directions(ra, dec), distance_upper_bound=0.8 * patches.size
    )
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
    figure, [axes] = panels(1, size=(_WIDTH, height))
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
    extent = (west, east, *axes.get_ylim())
    return axes.imshow(
        values, origin="lower", extent=extent, aspect="auto", interpolation="none", **style
    )
