"""Set plain text, with its Greek letters and indices, as LaTeX or as Matplotlib's mathematics."""

import re
from collections.abc import Callable

_NAMES = "alpha beta delta epsilon theta lambda xi pi sigma tau chi Delta Sigma Omega"
_NAMES += " pm times leq geq infty langle rangle"
_SIGNS = {
    sign: f"\\{name} " for sign, name in zip("αβδεθλξπστχΔΣΩ±×≤≥∞⟨⟩", _NAMES.split(), strict=True)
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
_IS_MATHS = re.compile(rf"{_SPECIAL}|{_INDEX}|=|\bln |^-|^[A-Za-z]\([A-Za-z]\)$")
_ESCAPES = str.maketrans(
    {sign: "\\" + sign for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\~{}", "|": r"\textbar{}"}
    | {"^": r"\^{}", "–": "--", "[": "{[}", "]": "{]}", "*": "{*}"}
)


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


def to_mathtext(text: str) -> str:
    """Do the same for a figure, whose font may have no Greek. Text with dollars is left alone."""
    return text if "$" in text else _typeset(text, str)
