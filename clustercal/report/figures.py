"""Making and saving figures."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.mathtext import MathTextParser
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from clustercal.data.proxy import Proxy
from clustercal.files import atomic_path

# Okabe and Ito's colours, which people with colour blindness can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
GREY = "#8a8a8a"


def colour(index: int) -> str:
    """Return the colour of a chain, or of any other series."""
    return COLOURS[index % len(COLOURS)]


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


def log_x(axes: Axes, low: float, high: float) -> None:
    """Make the x axis logarithmic, with a few ticks at plain numbers."""
    axes.set(xscale="log", xlim=(low, high))
    steps: Sequence[float] = (1, 2, 5) if high / low < 100 else (1,)
    if high / low < 12:
        steps = (1, 2, 3, 5) if high / low > 5 else (1, 1.5, 2, 3, 5, 7)
    axes.xaxis.set_major_locator(LogLocator(subs=steps))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_locator(NullLocator())


def save_figure(figure: Figure, stem: Path) -> None:
    """Write `stem`.png for the screen and `stem`.pdf for print, each whole or not at all."""
    # Without its date, a PDF is the same from run to run.
    for suffix, metadata in ((".png", None), (".pdf", {"CreationDate": None})):
        with atomic_path(stem.with_name(stem.name + suffix)) as scratch:
            figure.savefig(scratch, dpi=150, metadata=metadata)
        figure.set_layout_engine("none")  # Laid out once, which is half of the work.
