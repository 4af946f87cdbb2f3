"""Figures of the parameters: contours, marginals and traces."""

import contextlib
import io
import logging
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from clustercal.arrays import FloatArray, midpoints
from clustercal.cosmology.universe import s_8_over_sigma_8
from clustercal.errors import InputError, suggest
from clustercal.inference.chains import MARKOV_SAMPLERS, even_draws
from clustercal.report import figures
from clustercal.report.figures import BAXTER, GREY, TRUTH, colour, literal
from clustercal.report.page import Numbers, Plot
from clustercal.report.relation import POWER_LAW
from clustercal.report.results import BOOST, BY_PRIOR, Result
from clustercal.report.tables import numbered, symbol, with_unit
from clustercal.report.verdict import unquotable_label

MAX_IN_CORNER = 6  # parameters, unless the user chooses them
MOST_CHOSEN = 12  # With more, a corner plot's panels cannot be read.
_OMEGA_M, _SIGMA_8, _S_8 = (f"cosmological_parameters--{x}" for x in ("omega_m", "sigma_8", "s_8"))
_FIRST = (_OMEGA_M, _SIGMA_8, _S_8, "cluster_mass--ln_a", *POWER_LAW, BOOST)
# Planck Collaboration (2020), VI, Table 2: TT, TE, EE + lowE + lensing.
_PLANCK = {_OMEGA_M: (0.3153, 0.0073), _SIGMA_8: (0.8111, 0.0060), _S_8: (0.832, 0.013)}
_DRAWS_IN_FILE = 2000  # in the CSV file beside a figure: enough to draw its contours again


def legend_text(result: Result) -> str:
    """Name a chain in a figure, which may travel without the verdict."""
    return result.legend + unquotable_label(result)


def chain_key(results: Sequence[Result], shown: Sequence[Result], prefix: str = " ") -> list[Any]:
    """Return legend entries for some of the chains, each in its own colour."""
    return [
        Line2D([], [], color=colour(index), label=prefix + literal(legend_text(result)))
        for index, result in enumerate(results)
        if any(result is each for each in shown)
    ]


def _quantities(result: Result) -> dict[str, FloatArray]:
    """Return the samples of all that varies, with whichever of sigma_8 and S_8 the other gives."""
    found = {name: x for name, x in result.columns[0].items() if 0 < np.ptp(x) < np.inf}
    if _OMEGA_M in found and found.keys() & {_SIGMA_8, _S_8}:
        factor = s_8_over_sigma_8(found[_OMEGA_M])
        found.setdefault(_SIGMA_8, found.get(_S_8, factor) / factor)
        found.setdefault(_S_8, found[_SIGMA_8] * factor)
    return found


def _truth(result: Result) -> dict[str, float]:
    """Return a mock's true parameters, with the S_8 that they give."""
    truth = dict(result.truth)
    if truth.keys() >= {_OMEGA_M, _SIGMA_8}:
        truth[_S_8] = truth[_SIGMA_8] * s_8_over_sigma_8(truth[_OMEGA_M])
    return truth


def chosen_parameters(results: Sequence[Result], wanted: Sequence[str]) -> list[str]:
    """Return the full names of parameters given as ``section.name`` or, if unique, as ``name``."""
    known = list(dict.fromkeys(name for each in results for name in _quantities(each)))
    names = []
    for given in [wanted] if isinstance(wanted, str) else wanted:
        key = given.lower().replace(".", "--").replace("/", "--")
        found = [name for name in known if key in (name, name.partition("--")[2])]
        if len(found) != 1:
            choices = [name.replace("--", ".") for name in found or known]
            fault = "names several parameters" if found else "is not varied or derived in a chain"
            raise InputError(f"{given} {fault}. {suggest(given, choices)}")
        names += found
    if len(set(names)) > MOST_CHOSEN:
        raise InputError(f"A corner plot holds at most {MOST_CHOSEN} parameters. Choose fewer.")
    return list(dict.fromkeys(names))


def main_parameters(results: Sequence[Result]) -> list[str]:
    """Return the cosmology, the mass and the boost, then other parameters that the data set."""
    names = [
        name
        for result in results
        for name in _quantities(result)
        if name in _FIRST or result.roles.get(name, BY_PRIOR) != BY_PRIOR
    ]

    def rank(name: str) -> int:
        return _FIRST.index(name) if name in _FIRST else len(_FIRST) + ("mass" not in name)

    names = sorted(dict.fromkeys(names or results[0].chain.names), key=rank)
    return ([name for name in names if "cluster_bias" not in name] or names)[:MAX_IN_CORNER]


def corner_plots(results: Sequence[Result], chosen: Sequence[str] = ()) -> list[Plot]:
    """Draw joint posteriors, of the main parameters unless some are `chosen` by their full names.

    Chains that share any of them are overlaid.
    """
    groups: list[list[Result]] = []
    for result in (each for each in results if each.chain.converged):
        own = set(chosen or main_parameters([result])) & _quantities(result).keys()
        group = next((x for x in groups if chosen or own & set(main_parameters(x))), None)
        if own and group is None:
            groups.append([result])
        elif own and group:
            group.append(result)
    caption = f"Joint posteriors, enclosing 68% and 95% (after {BAXTER}, Figs. 5 and 6)."
    plots = []
    for number, group in enumerate(groups, 1):
        known = {name for each in group for name in _quantities(each)}
        names = [name for name in chosen or main_parameters(group) if name in known]
        group = [each for each in group if _quantities(each).keys() & set(names)]
        figure, name = _corner(results, group, names), numbered("corner", number)
        plots.append(Plot(name, caption, figure, _draws(group, names)))
    return plots


def _draws(results: Sequence[Result], names: Sequence[str]) -> Numbers:
    """Return samples of equal weight, from which the contours can be drawn again."""
    return {
        each.legend: {
            name.replace("--", "."): values[even_draws(each.columns[1], _DRAWS_IN_FILE)]
            for name, values in _quantities(each).items()
            if name in names
        }
        for each in results
    }


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


class _Densities:
    """A chain's smoothed posteriors, from GetDist, which allows for the priors' edges."""

    def __init__(self, result: Result, names: Sequence[str]) -> None:
        from getdist import MCSamples  # slow to import

        found, weights = _quantities(result), result.columns[1]
        # GetDist reads names as patterns.
        self.tags = {name: f"p{index}" for index, name in enumerate(names) if name in found}
        priors = {self.tags[n]: p for n, p in result.posterior.priors.items() if n in self.tags}
        with _quiet():
            self.samples = MCSamples(
                samples=np.transpose([found[name] for name in self.tags]),
                weights=weights / weights.max(),
                names=list(self.tags.values()),
                ranges={tag: (prior.low, prior.high) for tag, prior in priors.items()},
                sampler="uncorrelated",
                settings={"smooth_scale_1D": 0.35, "smooth_scale_2D": 0.5, "fine_bins_2D": 128},
            )
        self.reach = {
            name: np.quantile(found[name], [3e-4, 1 - 3e-4], weights=weights, method="inverted_cdf")
            for name in self.tags
        }

    def draw(self, axes: Axes, x: str, y: str, shade: str) -> None:
        """Draw the contours of two parameters, or the posterior of one that is named twice."""
        if not {x, y} <= self.tags.keys():
            return
        with _quiet():
            if x == y:
                density = self.samples.get1DDensity(self.tags[x])
                axes.plot(density.x, density.P / density.P.max(), color=shade)
                return
            density = self.samples.get2DDensity(self.tags[x], self.tags[y])
        levels, grid = density.getContourLevels((0.95, 0.68)), (density.x, density.y, density.P)
        axes.contourf(*grid, [*levels, np.inf], colors=[(shade, 0.25), (shade, 0.55)])
        axes.contour(*grid, levels, colors=[shade], linewidths=0.8)


def _limits(densities: Sequence[_Densities], name: str, *marks: float) -> tuple[float, float]:
    ends = np.concatenate([marks, *(each.reach.get(name, ()) for each in densities)])
    return ends.min(), ends.max()


def _corner(results: Sequence[Result], done: Sequence[Result], names: Sequence[str]) -> Figure:
    """Lay the panels out by hand: a layout engine is slow for so many."""
    key, truth, count = chain_key(results, done), _truth(done[0]), len(names)
    densities = [_Densities(each, names) for each in done]
    width = max(4.0, 1.1 * count + 0.9)
    figure, margin = Figure(figsize=(width, width)), 0.95 / width
    figure.set_layout_engine("none")
    figure.subplots_adjust(left=margin, bottom=margin, right=0.98, top=0.99)
    grid = figure.add_gridspec(count, count, wspace=0, hspace=0)
    limits = {n: _limits(densities, n, *([truth[n]] if n in truth else [])) for n in names}
    for row, column in np.transpose(np.tril_indices(count)).tolist():
        panel, x, y = figure.add_subplot(grid[row, column]), names[column], names[row]
        for each, entry in zip(densities, key, strict=True):
            each.draw(panel, x, y, entry.get_color())
        if x in truth:
            panel.axvline(truth[x], **TRUTH)
        if y in truth and x != y:
            panel.axhline(truth[y], **TRUTH)
        panel.set(xticks=_ticks(*limits[x]), yticks=_ticks(*limits[y]) if x != y else [])
        panel.set(xlim=limits[x], ylim=limits[y] if x != y else (0, 1.1))
        bottom, left = bool(row == count - 1), bool(column == 0 and row)
        panel.tick_params(direction="in", labelsize="small", labelbottom=bottom, labelleft=left)
        panel.tick_params("x", labelrotation=45)
        panel.set(xlabel=_label(x) * bottom, ylabel=_label(y) * left)
    figure.align_labels()
    figures.add_key(
        figure, *key, *[figures.key_entry("truth", **TRUTH)] * bool(truth.keys() & set(names))
    )
    return figure


def _label(name: str, letters: int = 12) -> str:
    return literal(textwrap.fill(with_unit(name), letters, break_long_words=False))


def _ticks(low: float, high: float) -> FloatArray:
    """Return a few ticks, clear of the ends, where they would meet those of the next panel."""
    ticks = np.array(MaxNLocator(5, steps=(1, 2, 4, 5, 10)).tick_values(low, high))
    return ticks[abs(ticks - (low + high) / 2) < 0.41 * (high - low)]


def cosmology_plot(results: Sequence[Result]) -> list[Plot]:
    """Draw sigma_8 and S_8 against Omega_m, with Planck's values."""
    done = [x for x in results if x.chain.converged and _quantities(x).keys() >= _PLANCK.keys()]
    if not done:
        return []
    key, densities = chain_key(results, done), [_Densities(x, list(_PLANCK)) for x in done]
    figure, axes = figures.panels(2, 2, (3.2, 2.8))
    truth = _truth(done[0])
    for panel, name in zip(axes, (_SIGMA_8, _S_8), strict=True):
        for each, entry in zip(densities, key, strict=True):
            each.draw(panel, _OMEGA_M, name, entry.get_color())
        (x, dx), (y, dy) = _PLANCK[_OMEGA_M], _PLANCK[name]
        panel.errorbar(x, y, dy, dx, ".", color="black", lw=1, label="Planck 2018")
        if _S_8 in truth:
            panel.plot(truth[_OMEGA_M], truth[name], "*", ms=9, c="k", mfc="white", label="truth")
        panel.set_xlim(_limits(densities, _OMEGA_M, x - 3 * dx, x + 3 * dx, truth.get(_OMEGA_M, x)))
        panel.set_ylim(_limits(densities, name, y - 3 * dy, y + 3 * dy, truth.get(name, y)))
        panel.set(xlabel=symbol(_OMEGA_M), ylabel=symbol(name))
    figures.add_key(figure, *key)
    caption = (
        "Posteriors of Ωₘ, σ₈ and S₈, which is σ₈ times the root of Ωₘ / 0.3, enclosing 68% and "
        "95%. The cross is ±1σ from Planck Collaboration (2020), with CMB lensing."
    )
    return [Plot("cosmology", caption, figure, _draws(done, list(_PLANCK)))]


def marginals_plot(results: Sequence[Result]) -> list[Plot]:
    """Draw every parameter's posterior over its prior."""
    done = [each for each in results if each.chain.converged]
    if not (names := list(dict.fromkeys(name for each in done for name in each.chain.names))):
        return []
    figure, axes = figures.panels(len(names), 5, (1.9, 1.45))
    key, numbers = chain_key(results, done), Numbers()
    for name, panel in zip(names, axes, strict=True):
        having = [(r, entry) for r, entry in zip(done, key, strict=True) if name in r.chain.names]
        for result, entry in having:
            chain, prior = result.chain, result.priors[name]
            index, (mean, sd) = chain.names.index(name), result.moments[name]
            edges = np.linspace(max(mean - 4 * sd, prior.low), min(mean + 4 * sd, prior.high), 21)
            shares = np.histogram(chain.samples[:, index], edges, weights=chain.weights)[0]
            panel.stairs(shares / np.diff(edges), edges, color=entry.get_color(), linewidth=1.3)
            columns = {"low": edges[:-1], "high": edges[1:], "density": shares / np.diff(edges)}
            numbers[f"{result.legend}: {name.replace('--', '.')}"] = columns
        first, limits = having[0][0], panel.get_xlim()
        steps = first.priors[name].quantiles
        middles, density = midpoints(steps), 1 / (len(steps) * np.diff(steps))
        panel.fill_between(middles, density, color=GREY, alpha=0.3, linewidth=0, label="prior")
        if name in first.truth:
            panel.axvline(first.truth[name], label="truth", **TRUTH)
            limits = (min(limits[0], first.truth[name]), max(limits[1], first.truth[name]))
        panel.set(xlim=limits, yticks=[], xlabel=_label(name, 22))
        panel.locator_params("x", nbins=3)
    figures.add_key(figure, *key)
    return [Plot("marginals", "Each parameter's posterior over its prior.", figure, numbers)]


def trace_plot(result: Result, number: int) -> list[Plot]:
    """Draw the course of a Markov chain that has not converged, to show why."""
    chain, file = result.chain, result.file
    if chain.converged or chain.sampler not in MARKOV_SAMPLERS:
        return []
    walkers = int(file.metadata.get("walkers", 1))
    names = [*(chain.names[index] for index in np.argsort(chain.ess)[:3]), "post"]
    figure, axes = figures.panels(len(names), 2, (4.0, 1.9), sharex=True)
    steps = np.arange(len(file.rows) // walkers)
    steps = steps[:: max(len(steps) // 400, 1)]
    numbers: Numbers = {}
    for name, panel in zip(names, axes, strict=True):
        values = file.column(name)[steps[:, np.newaxis] * walkers + np.arange(min(walkers, 16))]
        panel.plot(steps, values, color=GREY, linewidth=0.4)
        numbers[name] = {"step": steps} | {f"walker_{k}": x for k, x in enumerate(values.T, 1)}
        panel.set_ylabel("log posterior" if name == "post" else literal(symbol(name)))
    figure.supxlabel("step", fontsize="medium")
    figure.suptitle(f"NOT CONVERGED: {literal(result.legend)}", color="#b3261e")
    caption = "The course of the slowest parameters, burn-in included."
    return [Plot(f"trace_{number}", caption, figure, numbers)]
