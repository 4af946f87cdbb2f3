"""Delimited text. pandas reads the rows; no library finds the names among titles and units."""

import csv
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import TextIOBase
from itertools import islice
from pathlib import Path
from typing import IO, Any

from numpy.typing import NDArray

from clustercal.catalogs.units import RADIAN, degrees_in, is_unit, tidy_unit
from clustercal.errors import InputError

SEXAGESIMAL = r"([-+]?) ?(\d+)([:hd° ]) *(\d+\.?\d*)(?:[:m'′ ]+(\d+\.?\d*))?[ms'′\"″]*"
_NUMBER = r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?"
_VALUE = re.compile(f"{_NUMBER}|{SEXAGESIMAL}")
_POSITION = re.compile(r"_?(ra|dec?)(j2000|deg)?(\b|_)|right.asc|declin", re.I)
# A spreadsheet's errors, such as #N/A and #REF!, are values and not comments.
_COMMENT_LINE = re.compile(r"^[ \t]*#(?!N/A|[A-Z/0]+[!?]).*", re.MULTILINE)
_LINES_TO_SEARCH = 2000
_CHUNK_ROWS = 200_000


@dataclass(frozen=True)
class Layout:
    """How a text table is written. `skip` is the number of lines above the data."""

    path: Path
    names: list[str]
    units: dict[str, str]
    separator: str
    decimal: str
    skip: int


def text_layout(text: IO[str], path: Path) -> Layout:
    """Find the first row of numbers, and the names and units above it, or number the columns."""
    lines = [line.rstrip("\n") for line in islice(text, _LINES_TO_SEARCH)]
    if any("\0" in line for line in lines):
        raise InputError(f"{path}: not UTF-8 text or a known table. Save it as CSV or FITS.")
    plain = [bool(line.strip()) and not _COMMENT_LINE.match(line) for line in lines]
    bare = None
    for separator in "\t;|, ":
        rows = [_fields(line, separator) for line in lines]
        numbers = [sum(bool(_VALUE.fullmatch(cell)) for cell in row) for row in rows]
        data = [k for k, count in enumerate(numbers) if count and plain[k]]
        words = [k for k, count in enumerate(numbers) if not count and any(rows[k])]
        cells = " ".join(c for k in data for c in rows[k] if _VALUE.fullmatch(c))
        decimal = "," if separator != "," and cells.count(",") > cells.count(".") else "."
        for first in islice((k for k in data if numbers[k] > 1), 50):
            fitting = [k for k in words if k < first and _could_name(rows[k], rows[first])]
            if fitting:
                top = max(fitting, key=lambda k: (*_merit(rows[k], plain[k]), k))
                # A faulty row above the first sound one is still data, to be read or refused.
                start = next(k for k in data if k > top)
                names = rows[top] + [""] * (len(rows[first]) - len(rows[top]))
                near = [(rows[k], plain[k] and k > top) for k in words if top - 2 < k < start]
                near.remove((rows[top], False))
                return Layout(path, names, _units(path, names, near), separator, decimal, start)
        if data and not any(plain[: data[0]]) and (numbers[data[0]] > 1 or separator == " "):
            names = [str(number + 1) for number in range(len(rows[data[0]]))]
            bare = bare or Layout(path, names, {}, separator, decimal, data[0])
    if bare is None:
        raise InputError(
            f"{path}: found no line of column names followed by rows of as many values. "
            "Name the columns in the first line, such as: ra,dec,z,richness"
        )
    return bare


def _fields(line: str, separator: str) -> list[str]:
    line = re.sub(r"^\s*#+ *", "", line)[:100_000]
    if separator == " ":
        line = re.sub(r"(?<=[a-zA-Z]) (?=[\[(][^-])", "", " ".join(line.split()))
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _could_name(row: list[str], data: list[str]) -> bool:
    fits = not any(data[len(row) :]) and not any(row[len(data) :])
    return fits and _merit(row, True)[-1] > 1 and not any(c.endswith((",", ";")) for c in row)


def _merit(row: list[str], plain: bool) -> tuple[bool, bool, int]:
    """Rank a line as the one with the names, against titles, comments, units and dashes."""
    words = {cell.lower() for cell in row if re.search(r"[^\W\d]", cell) and not is_unit(cell)}
    return sum(bool(_POSITION.match(word)) for word in words) > 1, plain, len(words)


def _units(path: Path, names: list[str], near: list[tuple[list[str], bool]]) -> dict[str, str]:
    """Find the row of units. Above the names or in a comment, one unit alone is a remark."""
    for row, plain in near:
        stated = [unit for unit in map(tidy_unit, row) if unit]
        known = sum(map(is_unit, stated))
        if known and len(row) >= len(names) and (plain or known >= min(2, len(stated))):
            return dict(zip(names, row, strict=False))
        # Spaces cannot show which columns have no unit.
        angles, positions = (
            [u for u in stated if degrees_in(u)],
            list(filter(_POSITION.match, names)),
        )
        if angles and 2 * known > len(stated):
            if {degrees_in(unit) for unit in angles} in ({1}, {RADIAN}):
                return dict.fromkeys(positions, angles[0])
            if len(angles) == len(positions):
                return dict(zip(positions, angles, strict=True))
            raise InputError(
                f"{path}: has the units {' '.join(row)} for {len(names)} columns. Write one for "
                "each column, with - for none."
            )
    return {}


class _WithoutComments(TextIOBase):
    """Text less its comment lines. pandas would also cut a line at a # inside a value."""

    def __init__(self, text: IO[str]) -> None:
        self.text = text

    def read(self, size: int | None = -1) -> str:
        block = self.text.read(size or -1) + self.text.readline()
        return _COMMENT_LINE.sub("", block) + "\n" if "#" in block else block


def text_chunks(
    text: IO[str], layout: Layout, names: Sequence[str], verbatim: bool = False
) -> Iterator[dict[str, NDArray[Any]]]:
    """Yield the named columns for consecutive runs of rows, leaving out wholly blank rows."""
    import pandas as pd

    def values(column: pd.Series) -> NDArray[Any]:
        # pandas leaves the decimal commas in a column that also holds words.
        if layout.decimal == "," and column.dtype.kind == "O" and not verbatim:
            cells = column.astype("string").str
            number = cells.fullmatch(rf"{_NUMBER}|[-+\d: ,]+", na=False)
            number &= column.map(type).eq(str)
            column = column.mask(number, cells.translate(str.maketrans(",.", ".,")))
        return column.to_numpy()

    text.seek(0)
    for _ in range(layout.skip):
        text.readline()
    spaces, width, done = layout.separator == " ", len(layout.names), 0
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        for frame in pd.read_csv(
            _WithoutComments(text),
            sep=r"\s+" if spaces else layout.separator,
            names=range(width + 1),  # one more, so that a row with too many values shows itself
            comment="#" if spaces else None,
            decimal=layout.decimal,
            dtype=str if verbatim else None,
            skipinitialspace=layout.separator != "\t",
            keep_default_na=False,
            na_values=[""],
            chunksize=_CHUNK_ROWS,
        ):
            frame = frame.dropna(how="all")
            if (ragged := frame[width].notna() | (frame[width - 1].isna() & spaces)).any():
                raise InputError(
                    f"{layout.path}: row {done + ragged.argmax() + 1} does not have one value "
                    f"for each of the {width} columns. Mend or remove it."
                )
            done += len(frame)
            yield {name: values(frame[layout.names.index(name)]) for name in names}
