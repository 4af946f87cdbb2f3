"""Figures of what the chains say: the relation, the biases and the parameters."""

import contextlib
import io
import logging
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from clustercal.arrays import FloatArray
from clustercal.inference.chains import MARKOV_SAMPLERS
from clustercal.report.figures import GREY, axis_label, colour, literal, log_x, panels
from clustercal.report.page import Plot
from clustercal.report.published import published_relations
from clustercal.report.relation import POWER_LAW, Masses, power_law
from clustercal.report.results import BOOST, BY_PRIOR, Result
from clustercal.report.tables import interval, symbol
from clustercal.report.verdict import failures

MAX_IN_CORNER = 6
_TRUTH: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1.0}


def chain_key(results: Sequence[Result], shown: Sequence[Result]) -> list[Line2D]:
    """Return legend entries for some of the chains, each in its own colour."""
    return [
        Line2D([], [], color=colour(index), label=f" {literal(result.label)}")
        for index, result in enumerate(results)
        if any(result is each for each in shown)
    ]


def _band(
    axes: Axes, richness: FloatArray, masses: Masses, shade: str, label: str, style: Any = "-"
) -> None:
    low, middle, high = (np.exp(masses.ln_mass + k * masses.error) / 1e14 for k in (-1, 0, 1))
    axes.fill_between(
        richness, low, high, color=shade, alpha=0.25 if style == "-" else 0.15, linewidth=0
    )
    axes.plot(richness, middle, color=shade, linestyle=style, label=f" {label}")


def relation_plot(results: Sequence[Result], number: int = 1) -> list[Plot]:
    """Draw mean mass against richness, with its error as a band."""
    relations = {index: each.relation for index, each in enumerate(results) if each.relation}
    if not relations:
        return []
    first = min(relations)
    # Other observables do not belong on this axis, and get figures of their own.
    others = [k for k, each in relations.items() if not each.proxy.is_same(relations[first].proxy)]
    relations = {k: each for k, each in relations.items() if k not in others}
    data, z = results[first].posterior.data, np.array(relations[first].pivot[1])
    figure, [axes] = panels(1, size=(5.6, 3.8))
    for index, relation in relations.items():
        richness = np.geomspace(*relation.richness_range)
        label = literal(results[index].label) + ", not to be quoted" * bool(
            failures(results[index].whole or results[index])
        )
        _band(axes, richness, relation.at(richness, z), colour(index), label)
    richness = np.geomspace(*relations[first].richness_range)
    caption = f"Mean mass at fixed richness and z = {z:g}. Bands are ±1σ on the mean, not scatter."
    published = {
        each.source: (each, relation.richness_range)
        for index, relation in relations.items()
        for each in published_relations(results[index].posterior.data, results[index].h0)
    }
    for (each, ends), style in zip(published.values(), cycle(("-.", ":", (0, (6, 2, 1, 2, 1, 2))))):
        where, label = np.geomspace(*ends), literal(f"{each.source}, {each.method}")
        _band(axes, where, each.at(where, z), GREY, label, style)
    if data.truth.keys() >= set(POWER_LAW):
        truth = power_law(
            np.array([data.truth[name] for name in POWER_LAW]),
            np.zeros((3, 3)),
            pivot=(data.proxy.pivot, data.proxy.pivot_z),
        )
        axes.plot(richness, np.exp(truth(richness, z).ln_mass) / 1e14, label=" truth", **_TRUTH)
    log_x(axes, richness[0], richness[-1])
    axes.set(
        yscale="log", xlabel=axis_label(data.proxy), ylabel=f"mean M200m at z = {z:g}  [10¹⁴ M☉]"
    )
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.legend(frameon=False, loc="upper left")
    plot = Plot("mass_richness" + f"_{number}" * (number > 1), caption, figure)
    return [plot, *relation_plot([results[k] for k in others], number + 1)]


def bias_plot(results: Sequence[Result], shown: Sequence[Result]) -> list[Plot]:
    """Draw each sample's bias against its richness or, if that splits the samples, its Delta."""
    if not (shown := [each for each in shown if each.biases is not None]):
        return []
    data = shown[0].posterior.data
    by_delta = data.survey.split.lower() == "delta"
    slices = np.array([sample.slice_index for sample in data.samples])
    nodes = [sample.nodes for sample in data.samples]
    x = np.array([n.delta.sum() if by_delta else n.weight @ n.richness for n in nodes])
    figure, axes = panels(slices.max() + 1, 4, (2.9, 2.7), sharex=True, sharey=True)
    key = chain_key(results, shown)
    for number, panel in enumerate(axes):
        inside = slices == number
        for place, (result, entry) in enumerate(zip(shown, key, strict=True)):
            assert result.biases is not None
            bias, nudge = result.biases[:, inside], 0.04 * (place - (len(shown) - 1) / 2)
            at = x[inside] + nudge * (np.ptp(x) if by_delta else x[inside])
            panel.errorbar(at, bias.mean(0), bias.std(0), fmt="o", ms=4, color=entry.get_color())
        panel.set_title(interval(data.samples[inside.argmax()].z_range, "z"), fontsize="medium")
        panel.set_xlabel("mean Δ" if by_delta else f"mean {axis_label(data.proxy)}")
    if not by_delta:
        log_x(axes[0], x.min() / 1.3, x.max() * 1.3)
    figure.supylabel("bias b", fontsize="medium")
    if len(results) > 1:
        figure.legend(
            handles=key, frameon=False, loc="outside upper center", ncols=min(len(axes), 3)
        )
    return [Plot("bias", "The bias of each sample, in each chain's model.", figure)]


def main_parameters(results: Sequence[Result]) -> list[str]:
    """Return the parameters that the data constrain, those of the mass and the cosmology first."""
    names = [
        name
        for result in results
        for name, role in result.roles.items()
        if role != BY_PRIOR or name in POWER_LAW
    ]

    def rank(name: str) -> int:
        return (
            0
            if name in (*POWER_LAW, BOOST)
            else 1
            if "cosmo" in name
            else 2 + ("cluster_bias" in name)
        )

    names = sorted(dict.fromkeys(names or results[0].chain.names), key=rank)
    return [name for name in names if rank(name) < 3][:MAX_IN_CORNER] or names[:MAX_IN_CORNER]


def corner_plots(results: Sequence[Result]) -> list[Plot]:
    """Draw the joint posteriors of the main parameters, overlaying the chains that share them."""
    groups: list[list[Result]] = []
    for result in (each for each in results if each.chain.converged):
        own = set(main_parameters([result]))
        group = next((group for group in groups if own & set(main_parameters(group))), None)
        if group is None:
            groups.append(group := [])
        group.append(result)
    caption = "Joint posteriors of the main parameters, enclosing 68% and 95% (Figs. 5 and 6)."
    return [
        Plot("corner" + f"_{number}" * (number > 1), caption, _corner(results, group))
        for number, group in enumerate(groups, 1)
    ]


def _corner(results: Sequence[Result], done: Sequence[Result]) -> Figure:
    from getdist import MCSamples, plots
    from matplotlib import pyplot

    names = main_parameters(done)
    done = [each for each in done if set(names) & set(each.chain.names)]
    # GetDist reads names as patterns, and labels as LaTeX.
    tags = {name: f"p{index}" for index, name in enumerate(names)}

    def samples_of(result: Result) -> MCSamples:
        chain = result.chain
        columns = [index for index, name in enumerate(chain.names) if name in tags]
        own = [chain.names[index] for index in columns]
        return MCSamples(
            samples=chain.samples[:, columns],
            weights=chain.weights / chain.weights.max(),
            names=[tags[name] for name in own],
            ranges={
                tags[n]: (result.posterior.priors[n].low, result.posterior.priors[n].high)
                for n in own
            },
            sampler="uncorrelated",
            settings={"smooth_scale_1D": 0.35, "smooth_scale_2D": 0.5, "fine_bins_2D": 128},
        )

    key, truth = chain_key(results, done), done[0].truth
    shades = [entry.get_color() for entry in key]
    plotter = plots.get_subplot_plotter(width_inch=max(4.5, 1.6 * len(names)), scaling=False)
    plotter.settings.alpha_filled_add = 0.6
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            roots = [samples_of(each) for each in done]
            every = MCSamples(samples=np.eye(len(tags) + 1, len(tags)), names=list(tags.values()))
            plotter.triangle_plot(
                roots,
                every.paramNames.names,
                filled=True,
                contour_colors=shades,
                line_args=[{"color": shade} for shade in shades],
                markers={tags[name]: value for name, value in truth.items() if name in tags},
                marker_args={"color": "black", "ls": "--", "lw": 1.0},
                legend_labels=[],
            )
    finally:
        logging.disable(logging.NOTSET)
    for index, name in enumerate(names):
        plotter.subplots[-1, index].set_xlabel(literal(symbol(name)), fontsize="large")
        low, high = (bottom := plotter.subplots[-1, index]).get_xlim()
        ticks, margin = np.array(MaxNLocator(3).tick_values(low, high)), 0.1 * (high - low)
        bottom.set_xticks(ticks[(ticks > low + margin) & (ticks < high - margin)])
        if index:
            plotter.subplots[index, 0].set_ylabel(literal(symbol(name)), fontsize="large")
    figure = plotter.fig
    pyplot.close(figure)
    for legend in list(figure.legends):
        legend.remove()
    key += [Line2D([], [], label=" truth", **_TRUTH)] * bool(truth.keys() & tags.keys())
    figure.legend(handles=key, frameon=False, loc="upper right")
    figure.set_layout_engine("none")
    margin = 0.75 / figure.get_figwidth()
    plotter.gridspec.update(left=margin, bottom=margin, right=0.98, top=0.98, wspace=0, hspace=0)
    return figure


def marginals_plot(results: Sequence[Result]) -> list[Plot]:
    """Draw every parameter's posterior over its prior."""
    done = [each for each in results if each.chain.converged]
    if not (names := list(dict.fromkeys(name for each in done for name in each.chain.names))):
        return []
    figure, axes = panels(len(names), 5, (1.9, 1.45))
    key = chain_key(results, done)
    for name, panel in zip(names, axes, strict=True):
        having = [(r, entry) for r, entry in zip(done, key, strict=True) if name in r.chain.names]
        for result, entry in having:
            chain, prior = result.chain, result.posterior.priors[name]
            index = chain.names.index(name)
            reach = chain.mean[index] + 4 * chain.sd[index] * np.array([-1, 1])
            edges = np.linspace(max(reach[0], prior.low), min(reach[1], prior.high), 21)
            shares = np.histogram(chain.samples[:, index], edges, weights=chain.weights)[0]
            panel.stairs(shares / np.diff(edges), edges, color=entry.get_color(), linewidth=1.3)
        first, limits = having[0][0], panel.get_xlim()
        steps = first.posterior.priors[name].quantiles
        middles, density = (steps[1:] + steps[:-1]) / 2, 1 / (len(steps) * np.diff(steps))
        panel.fill_between(middles, density, color=GREY, alpha=0.3, linewidth=0)
        if name in first.truth:
            panel.axvline(first.truth[name], **_TRUTH)
            limits = (min(limits[0], first.truth[name]), max(limits[1], first.truth[name]))
        panel.set(xlim=limits, yticks=[], xlabel=literal(symbol(name)))
        panel.locator_params("x", nbins=3)
    if len(results) > 1:
        figure.legend(handles=key, frameon=False, loc="outside upper center", ncols=3)
    caption = "Each parameter's posterior (line) over its prior (grey)."
    return [Plot("marginals", caption + " Dashes mark the truth." * bool(done[0].truth), figure)]


def trace_plot(result: Result, number: int) -> list[Plot]:
    """Draw the course of a Markov chain that has not converged, to show why."""
    chain, file = result.chain, result.file
    if chain.converged or chain.sampler not in MARKOV_SAMPLERS:
        return []
    walkers = int(file.metadata.get("walkers", 1))
    names = [*(chain.names[index] for index in np.argsort(chain.ess)[:3]), "post"]
    figure, axes = panels(len(names), 2, (4.0, 1.9), sharex=True)
    steps = np.arange(len(file.rows) // walkers)
    steps = steps[:: max(len(steps) // 400, 1)]
    for name, panel in zip(names, axes, strict=True):
        values = file.column(name)[steps[:, np.newaxis] * walkers + np.arange(min(walkers, 16))]
        panel.plot(steps, values, color=GREY, linewidth=0.4)
        panel.set_ylabel("log posterior" if name == "post" else literal(symbol(name)))
    figure.supxlabel("step", fontsize="medium")
    figure.suptitle(f"NOT CONVERGED: {literal(result.label)}", color="#b3261e")
    caption = "The course of the slowest parameters, burn-in included."
    return [Plot(f"trace_{number}", caption, figure)]
