"""Tables of plain text, the numbers and names in them, and how they are set in LaTeX."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

from clustercal.data import DataSet, Sample
from clustercal.parameters import PARAMETERS
from clustercal.plugins import OWN_PARAMETERS

CODE_NAME = "Name"
# What a page of LaTeX's article, which is smaller than a journal's, holds in \footnotesize: letters
# across, with two for each gap between columns; and rows below a caption.
_PAGE_LETTERS, _PAGE_ROWS = 80, 44
_SYMBOLS = {each.column: each.symbol for each in PARAMETERS.values()}
_SYMBOLS |= {"cosmological_parameters--s_8": "S₈", "cluster_mass--ln_a": "ln A"}
_UNITS = {
    each.column: unit[1]
    for each in PARAMETERS.values()
    if (unit := re.search(r", in (?:comoving )?(Mpc/h|km/s|eV)$", each.meaning))
}

_NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta kappa lambda mu nu xi pi rho sigma tau phi chi "
    "psi omega Gamma Delta Lambda Sigma Phi Omega pm times leq geq infty langle rangle"
)
_SIGNS = {
    sign: f"\\{name} "
    for sign, name in zip("αβγδεζηθκλμνξπρστφχψωΓΔΛΣΦΩ±×≤≥∞⟨⟩", _NAMES.split(), strict=True)
} | {"☉": r"_\odot ", "′": "'", "−": "-", "<": "<", ">": ">"}
_LOWER, _UPPER = "₀₁₂₃₄₅₆₇₈₉ₘₛₐₖᵥ", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻"
_ON_THE_LINE = str.maketrans(_LOWER + _UPPER, "0123456789msakv0123456789-")
_SPECIAL = f"[{''.join(_SIGNS)}{_LOWER}{_UPPER}]"
# Indices that plain text has no letters for, as in M200m and N(eff).
_INDEX = r"(?<=M)[25]00[mc]|\((?:b|eff|mis|sel|sat|intr|min)\)"
_NUMBER = r"-?\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_WORD = rf"(?<![A-Za-z0-9_'.\\-])(?:ln|log|M[25]00[mc]|[b-zA-HJ-Z]|{_NUMBER})(?![A-Za-z0-9_'])"
_TERM = rf"(?:{_SPECIAL}|{_WORD})(?:{_INDEX})?"
_FORMULA = re.compile(rf"{_TERM}(?:(?:[ (]|\)? ?[/=+] ?|, |\) )?{_TERM})*\)?")
_IS_MATHS = re.compile(rf"{_SPECIAL}|{_INDEX}|=|\bln |^-|\de[-+]\d|^[A-Za-z]\([A-Za-z]\)$")
_ESCAPES = str.maketrans(
    {sign: "\\" + sign for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\~{}", "|": r"\textbar{}"}
    | {"^": r"\^{}", "–": "--", "[": "{[}", "]": "{]}", "*": "{*}"}
)


@dataclass(frozen=True)
class Table:
    """Cells of plain text. `name` is the stem of the table's file.

    A last column of names in the code, headed `CODE_NAME`, is left out of the LaTeX.
    """

    name: str
    caption: str
    header: list[str]
    rows: list[list[str]]

    def __len__(self) -> int:
        """Count the rows. A page leaves out a table that has none."""
        return len(self.rows)

    @property
    def text(self) -> str:
        """The table with its columns lined up."""
        lines = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    @property
    def latex(self) -> str:
        """Table environments that need no package, and fit the page: more than one if long."""
        shown = len(self.header) - (self.header[-1] == CODE_NAME)
        cells = [line[:shown] for line in (self.header, *self.rows)]
        widths = _wrapped_widths(cells)
        columns = "".join(rf"p{{{x / _PAGE_LETTERS:.2f}\linewidth}}" if x else "l" for x in widths)
        # \raggedright takes \\ for a line break within its cell.
        end = r" \tabularnewline" if widths[-1] else r" \\"
        header, *rows = (" & ".join(map(_cell, line, widths)) + end for line in cells)
        lines = []
        for start in range(0, max(len(rows), 1), _PAGE_ROWS):
            lines += [
                r"\begin{table*}",
                r"\centering",
                rf"\caption{{{'Continued. ' * bool(start)}{to_latex(self.caption)}}}",
                *[rf"\label{{tab:{self.name}}}"] * (not start),
                r"\smallskip\footnotesize\renewcommand{\arraystretch}{1.15}\tabcolsep=4pt",
                rf"\begin{{tabular}}{{{columns}}}",
                *(r"\hline", header, r"\hline", *rows[start : start + _PAGE_ROWS], r"\hline"),
                r"\end{tabular}",
                r"\end{table*}",
            ]
        return "\n".join(lines) + "\n"


def _wrapped_widths(cells: list[list[str]]) -> list[int]:
    """Return the letters across each column that must wrap for a table to fit, and 0 for others."""
    longest = [max(map(len, column)) for column in zip(*cells, strict=True)]
    limit = max(longest)
    while limit > 1 and sum(min(each, limit) + 2 for each in longest) > _PAGE_LETTERS:
        limit -= 1
    return [limit if each > limit else 0 for each in longest]


def _cell(text: str, width: int) -> str:
    """Set a cell in LaTeX. If it has a `width`, it wraps, even within a file's name."""
    if not width:
        return to_latex(text)
    return r"\raggedright " + re.sub(r"\\_|/", r"\g<0>\\allowbreak{}", to_latex(text))


def numbered(name: str, number: int) -> str:
    """Return the name of the figure or table of a chain or survey. The first has no number."""
    return f"{name}_{number}" if number > 1 else name


def symbol(name: str) -> str:
    """Return a short label for a parameter called ``section--name``."""
    if own := re.fullmatch(r"(\w+)_(\d)--(\w+)", name):
        return f"{symbol(f'{own[1]}--{own[3]}')} ({own[2]})"
    if free := re.fullmatch(r"cluster_bias--b_(\w+)", name):
        return f"b({free[1].replace('_', ', ')})"
    if free := re.fullmatch(r"galaxies--b_(z\d+)|lensing--(m|dz)_(\d+)", name):
        return f"b(galaxies, {free[1]})" if free[1] else f"{free[2]}(source bin {free[3]})"
    if declared := OWN_PARAMETERS.get(name.replace("--", ".")):
        return declared.symbol
    # Another module's parameter must not pass for one of ours, as a supernova's m for the shear's.
    section, _, short = name.rpartition("--")
    return _SYMBOLS.get(
        name, f"{short} ({section})" if section and short in _SYMBOLS.values() else short
    )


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
    name = "Δ" if split.lower() == "delta" else "column " * split.isdecimal() + split
    return f"{richness}, {interval(sample.split_range, name)}"


def _maths(text: str) -> str:
    text = re.sub(r"(\d)e\+?(-?)0*(\d+)", r"\1\\times10^{\2\3}", text)
    text = re.sub(_INDEX, lambda index: rf"_{{\mathrm{{{index[0].strip('()')}}}}}", text)
    text = re.sub(r"(ln|log)", r"\\\1", re.sub(r"σ\((ln .)\)", r"σ_{\1}", text))
    text = re.sub(f"[{_LOWER}]+", r"_{\\mathrm{\g<0>}}", text)
    text = re.sub(f"[{_UPPER}]+", r"^{\g<0>}", text)
    text = re.sub(r"(?<=[\w},]) (?=[\w(])", r"\\,", text)
    text = text.translate(_ON_THE_LINE).translate(str.maketrans(_SIGNS))
    return "$" + "{}" * text.startswith(("^", "_")) + " ".join(text.split()) + "$"


def _typeset(text: str, words: Callable[[str], str]) -> str:
    parts, done = [], 0
    for found in _FORMULA.finditer(text):
        formula = found[0]
        if formula.endswith(")") and formula.count(")") > formula.count("("):
            formula = formula[:-1]
        # A letter is a symbol where it is all of the text, or one of the usual few.
        if _IS_MATHS.search(formula) or formula in ("b", "h", "z", "R", text[:1] * text.isalpha()):
            parts += [words(text[done : found.start()]), _maths(formula)]
            done = found.start() + len(formula)
    return "".join([*parts, words(text[done:])])


def to_latex(text: str) -> str:
    """Return text that LaTeX prints as it reads, with each formula in one pair of dollars."""
    return _typeset(text, lambda words: words.translate(_ESCAPES))


def as_formula(text: str) -> str:
    """Return text as one LaTeX formula with no dollars, which is how GetDist takes a label."""

    def upright(words: str) -> str:
        words = re.sub(r"[^\w (),./+-]", "", words).replace("_", r"\_").replace(" ", r"\ ")
        return rf"\mathrm{{{words}}}" if words else ""

    return _typeset(text, upright).replace("$", "")


def to_mathtext(text: str) -> str:
    """Do the same for a figure, whose font may have no Greek. Text with dollars is left alone."""
    return text if "$" in text else _typeset(text, str)
