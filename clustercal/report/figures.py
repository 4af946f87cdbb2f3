"""Making and saving figures."""

import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import matplotlib
import matplotlib.style
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.mathtext import MathTextParser
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, NullLocator

from clustercal.data.samples import Proxy
from clustercal.errors import InputError
from clustercal.files import atomic_path
from clustercal.report.tables import to_mathtext

# Okabe and Ito's colours, which people with colour blindness can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
GREY = "#8a8a8a"
TRUTH: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1.0}
_LETTERS_PER_INCH = 12  # in a key
BAXTER = "Baxter et al. 2016"
Style = str | Path | Mapping[str, Any] | None


@contextmanager
def styled(style: Style) -> Iterator[None]:
    """Draw in a Matplotlib style: its name, its file or a dictionary of settings."""
    with matplotlib.rc_context():
        try:
            matplotlib.style.use(dict(style) if isinstance(style, Mapping) else style or {})
        except (OSError, KeyError, ValueError) as error:
            raise InputError(
                f"{style} is not a Matplotlib style. Give a .mplstyle file, or one of "
                f"{', '.join(each for each in matplotlib.style.available if each[0] != '_')}."
            ) from error
        yield


def colour(index: int) -> str:
    """Return the colour of a chain or any other series: ours, unless a style sets its own."""
    cycle = matplotlib.rcParams["axes.prop_cycle"]
    is_default = cycle == matplotlib.rcParamsDefault["axes.prop_cycle"]
    colours = COLOURS if is_default else cycle.by_key().get("color", COLOURS)
    return to_hex(colours[index % len(colours)])


def literal(text: str) -> str:
    """Keep Matplotlib from reading a user's text as mathematics."""
    return text.replace("$", r"\$")


def axis_label(proxy: Proxy) -> str:
    """Name the observable. A label with braces, such as ``M_{500c}``, is set as mathematics."""
    if "{" in proxy.label and "$" not in proxy.label:
        with suppress(ValueError):
            MathTextParser("path").parse(f"${proxy.label}$")
            return f"${proxy.label}$"
    return literal(proxy.label or "richness λ")


def panels(
    count: int, columns: int = 3, size: tuple[float, float] = (3.2, 2.7), **shared: Any
) -> tuple[Figure, list[Axes]]:
    """Return a figure with `count` panels of a `size` in inches, in rows of about equal length."""
    rows = math.ceil(count / columns)
    columns = math.ceil(count / rows)
    figure = Figure(figsize=(size[0] * columns + 0.6, size[1] * rows + 0.4), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).ravel())
    for index in range(count, len(axes)):
        axes[index].remove()
        axes[index - columns].tick_params(labelbottom=True)
    return figure, axes[:count]


def key_entry(label: str, color: str = "black", **style: Any) -> Line2D:
    """Return an entry of a key that stands for lines or markers of several colours."""
    return Line2D([], [], label=label, color=color, **style)


def add_key(figure: Figure, *entries: Artist, title: str | None = None) -> None:
    """List all that has a label, and further `entries`, above the panels, where it hides nothing.

    The key takes as few rows as the figure's width allows, and the figure grows to hold them.
    """
    drawn = [handle for axes in figure.axes for handle in axes.get_legend_handles_labels()[0]]
    handles = {str(each.get_label()): each for each in (*drawn, *entries)}
    width, height = figure.get_size_inches()
    letters = int(_LETTERS_PER_INCH * width)
    labels = [to_mathtext(textwrap.fill(x, letters, break_long_words=False)) for x in handles]
    style: dict[str, Any] = {"loc": "outside upper center", "fontsize": "small", "title": title}
    style |= {"frameon": False, "columnspacing": 1.2}
    for columns in sorted({math.ceil(len(labels) / n) for n in range(1, len(labels) + 1)})[::-1]:
        key = figure.legend(handles.values(), labels, ncols=columns, **style)
        key_width, key_height = (x / figure.dpi for x in key.get_window_extent().size)
        if key_width < 0.97 * width or columns == 1:
            break
        key.remove()
    figure.set_figheight(height + key_height + 0.1)
    if not figure.get_constrained_layout():
        kept, margins = height / figure.get_figheight(), figure.subplotpars
        figure.subplots_adjust(bottom=kept * margins.bottom, top=kept * margins.top)


def _tick(value: float, _position: int) -> str:
    digits, _, power = f"{value:g}".partition("e")
    return rf"${digits}{{\times}}10^{{{int(power)}}}$" if power else digits


def _plain_ticks(axis: Axis) -> None:
    """Put a few ticks on a logarithmic axis, at plain numbers."""
    low, high = axis.get_view_interval()
    steps: Sequence[float] = (1, 2, 5) if high / low < 150 else (1,)
    if high / low < 12:
        steps = (1, 2, 3, 5) if high / low > 5 else (1, 1.5, 2, 3, 5, 7)
    axis.set_major_locator(LogLocator(subs=steps))
    axis.set_major_formatter(FuncFormatter(_tick))
    axis.set_minor_formatter(NullFormatter())


def log_x(axes: Axes, low: float, high: float) -> None:
    """Make the x axis logarithmic, between two limits."""
    axes.set(xscale="log", xlim=(low, high))
    _plain_ticks(axes.xaxis)
    axes.xaxis.set_minor_locator(NullLocator())


def log_y(axes: Axes) -> None:
    """Make the y axis logarithmic."""
    axes.set_yscale("log")
    _plain_ticks(axes.yaxis)


def typeset(figure: Figure) -> None:
    """Set the formulas in a figure's titles, labels and legends as mathematics."""
    texts: list[Text] = list(figure.texts)
    legends = list(figure.legends)
    for axes in figure.axes:
        texts += [axes.title, axes.xaxis.label, axes.yaxis.label, *axes.texts]
        legends += filter(None, [axes.get_legend()])
    texts += [each for key in legends for each in (key.get_title(), *key.get_texts())]
    for text in texts:
        text.set_text(to_mathtext(text.get_text()))


def save_figure(figure: Figure, stem: Path) -> None:
    """Write `stem`.png for the screen and `stem`.pdf for print, each whole or not at all."""
    # Without its date, a PDF is the same from run to run.
    for suffix, metadata in ((".png", None), (".pdf", {"CreationDate": None})):
        # Journals refuse the Type 3 fonts that are Matplotlib's default.
        fonts = matplotlib.rc_context({"pdf.fonttype": 42})
        with fonts, atomic_path(stem.with_name(stem.name + suffix)) as scratch:
            figure.savefig(scratch, dpi=150, metadata=metadata)
        figure.set_layout_engine("none")  # Laid out once, which is half of the work.
