"""Arithmetic on a table's columns, such as ``10**logM200``. No Python is run."""

import ast
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from clustercal.arrays import FloatArray

GRAMMAR = (
    "numbers, brackets, + - * / **, exp, ln, log10, sqrt and abs; put quotes around a name that "
    "has other signs"
)
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
_FUNCTIONS = {"exp": np.exp, "ln": np.log, "log10": np.log10, "sqrt": np.sqrt, "abs": np.abs}
# Longer text could nest too deeply for the parser.
_LONGEST = 300
# The usual name of a richness is one of Python's keywords.
_LAMBDA = re.compile(r"""("[^"]*"|'[^']*')|\blambda\b""")


def formula_columns(text: str) -> list[str]:
    """Return the columns that a formula names, or none if the text is no formula."""
    names: list[str] = []
    try:
        tree = _parse(text)
        _value(tree, lambda name: names.append(name) or 1.0)  # type: ignore[func-returns-value]
    except (SyntaxError, ValueError, OverflowError):
        return []
    return [] if isinstance(tree, ast.Name) else names


def evaluate(text: str, columns: Mapping[str, FloatArray]) -> FloatArray:
    """Return a formula's value in each row. Where it is undefined, that is NaN or infinite."""
    return _value(_parse(text), columns.__getitem__)


def quoted(name: str) -> str:
    """Write a column's name as a formula needs it."""
    return name if name.isidentifier() else f'"{name}"'


def _parse(text: str) -> ast.expr:
    if len(text) > _LONGEST or "\\" in text:
        raise ValueError(text)
    text = _LAMBDA.sub(lambda found: found[1] or '"lambda"', text.strip())
    return ast.parse(text.replace("^", "**"), mode="eval").body


@np.errstate(all="ignore")
def _value(node: ast.expr, column: Callable[[str], Any]) -> Any:
    match node:
        case ast.Name(name) | ast.Constant(str(name)):
            return column(name)
        case ast.Constant(int(number) | float(number)):
            return float(number)
        case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(operand, column))
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(left, column), _value(right, column))
        case ast.Call(ast.Name(name), [argument], []) if name.lower() in _FUNCTIONS:
            return _FUNCTIONS[name.lower()](_value(argument, column))
    raise ValueError(node)
