"""Tables of plain text, for the terminal and for LaTeX, and the numbers and names in them."""

import math
import re
from dataclasses import dataclass

from clustercal.data import DataSet, Sample
from clustercal.parameters import PARAMETERS
from clustercal.plugins import OWN_PARAMETERS
from clustercal.report.latex import to_latex

CODE_NAME = "Name"
_SYMBOLS = {f"{each.section}--{each.name}": each.symbol for each in PARAMETERS.values()}
_SYMBOLS |= {"cosmological_parameters--s_8": "S₈", "cluster_mass--ln_a": "ln A"}
_UNITS = {
    f"{each.section}--{each.name}": unit[1]
    for each in PARAMETERS.values()
    if (unit := re.search(r", in (?:comoving )?(Mpc/h|km/s|eV)$", each.meaning))
}


@dataclass(frozen=True)
class Table:
    """Cells of plain text. `name` is the stem of the table's file.

    A last column of names in the code, headed `CODE_NAME`, is left out of the LaTeX.
    """

    name: str
    caption: str
    header: list[str]
    rows: list[list[str]]

    @property
    def text(self) -> str:
        """The table with its columns lined up."""
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    @property
    def latex(self) -> str:
        """A table environment that needs no package."""
        shown = len(self.header) - (self.header[-1] == CODE_NAME)
        header, *rows = (
            " & ".join(map(to_latex, line[:shown])) + r" \\" for line in (self.header, *self.rows)
        )
        lines = [
            r"\begin{table*}",
            r"\centering",
            rf"\caption{{{to_latex(self.caption)}}}",
            rf"\label{{tab:{self.name}}}",
            r"\smallskip\renewcommand{\arraystretch}{1.2}",
            rf"\begin{{tabular}}{{{'l' * shown}}}",
            *(r"\hline", header, r"\hline", *rows, r"\hline"),
            r"\end{tabular}",
            r"\end{table*}",
        ]
        return "\n".join(lines) + "\n"


def symbol(name: str) -> str:
    """Return a short label for a parameter called ``section--name``."""
    if own := re.fullmatch(r"(\w+)_(\d)--(\w+)", name):
        return f"{symbol(f'{own[1]}--{own[3]}')} ({own[2]})"
    if free := re.fullmatch(r"cluster_bias--b_(\w+)", name):
        return f"b({free[1].replace('_', ', ')})"
    if declared := OWN_PARAMETERS.get(name.replace("--", ".")):
        return declared.symbol
    return _SYMBOLS.get(name, name.rpartition("--")[2])


def with_unit(name: str) -> str:
    """Return a parameter's `symbol`, and its unit if it has one."""
    unit = _UNITS.get(re.sub(r"_\d--", "--", name))
    return f"{symbol(name)} [{unit}]" if unit else symbol(name)


def signed(value: float, decimals: int = 2) -> str:
    """Write a shift, with its sign."""
    return f"{value:+z.{decimals}f}".replace("-", "−")


def to_precision(value: float, error: float) -> str:
    """Write a value to the second significant figure of an error."""
    if not 0 < error < math.inf:
        return f"{value:.4g}"
    decimals = 1 - math.floor(math.log10(float(f"{error:.1e}")))
    if decimals > 6:
        digits = max(math.floor(math.log10(abs(value) or error)) + decimals, 1)
        return f"{value:.{digits}e}"
    return f"{value:z.{max(decimals, 0)}f}".replace("-", "−")


def with_error(value: float, error: float) -> str:
    """Write a measurement."""
    return f"{to_precision(value, error)} ± {to_precision(error, error)}"


def probability(value: float) -> str:
    """Write a probability to exceed."""
    return f"p = {value:.2g}" if value >= 1e-6 else "p < 1e-6"


def interval(limits: tuple[float, float], quantity: str) -> str:
    """Write the range of a bin."""
    low, high = limits
    if high == math.inf:
        return f"{quantity} ≥ {low:.3g}"
    below = f"{quantity} < {high:.3g}"
    return below if low == -math.inf else f"{low:.3g} ≤ {below}"


def richness_bin(sample: Sample, data: DataSet) -> str:
    """Describe a sample within its slice."""
    richness, split = interval(sample.richness_range, data.proxy.symbol), data.survey.split
    if sample.split_index is None:
        return richness
    return f"{richness}, {interval(sample.split_range, 'Δ' if split.lower() == 'delta' else split)}"
