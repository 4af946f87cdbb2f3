"""Tables as people write them: the spelling of units, and the layout of delimited text."""

import csv
import math
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from io import TextIOBase
from itertools import islice, pairwise
from pathlib import Path
from typing import IO, Any

from numpy.typing import NDArray

from clustercal.errors import InputError

# --------------------------------------------------------------------------------------------------
# The units that a table states, in the spellings that people use.

RADIAN = math.degrees(1)  # in degrees
# The spellings of each unit of angle, and its size in degrees.
_DEGREES_IN = {
    r"(decimal )?deg.*|d|°|dms|d+[:. ][dm].*": 1.0,
    r"rad(ians?)?": RADIAN,
    r"(decimal )?hours?|hour ?angle|h|hrs?|hms|h+[:. ][hm].*": 15.0,
    r"a(rc.?)?min(ute)?s?": 1 / 60,
    r"a(rc.?)?sec(ond)?s?": 1 / 3600,
    r"mas": 1 / 3.6e6,
}
_SOLAR_MASS = re.compile(r"m\W*_?\W*(sun|sol|odot)|solmass")
_SCALES = re.compile(r"msun|[kmg]?pc|deg|arcmin|\bsr\b|(?:\b|(?<=little))h")


def tidy_unit(unit: object) -> str:
    """Return a unit in lower case and without brackets, or "" for a way of writing none."""
    text = (unit.decode() if isinstance(unit, bytes) else str(unit)).lower().strip("\"'[]() ")
    return "" if re.fullmatch(r"[-=]*|none|null|n/a|unknown", text) else text


@lru_cache
def degrees_in(unit: str) -> float | None:
    """Return the size of a tidy unit in degrees, or None if it is not an angle."""
    return next((size for name, size in _DEGREES_IN.items() if re.fullmatch(name, unit)), None)


def has_little_h(unit: str) -> bool | None:
    """Say whether a tidy unit is Msun/h as against Msun, or return None if it is neither."""
    return "h" in unit if _SOLAR_MASS.search(unit) else None


def contradicts(unit: str, meant: str) -> bool:
    """Say whether a tidy unit has another mass, length, area or power of h than the one meant."""
    found, wanted = (
        set(_SCALES.findall(_SOLAR_MASS.sub(" msun ", each))) for each in (unit, meant.lower())
    )
    return bool(found) and found != wanted


def is_unit(text: str) -> bool:
    """Say whether this is a unit that could change a result."""
    unit = tidy_unit(text)
    return degrees_in(unit) is not None or has_little_h(unit) is not None


def split_unit(name: str) -> tuple[str, str]:
    """Part a column's name from a unit in brackets after it, as in ``RA (deg)``."""
    parts = re.fullmatch(r"(.+?)\s*([(\[].+[)\]])\s*", name)
    return (parts[1], tidy_unit(parts[2])) if parts and is_unit(parts[2]) else (name, "")


# --------------------------------------------------------------------------------------------------
# Delimited text. pandas reads the rows; no library finds the names among titles and units.

SEXAGESIMAL = r"([-+]?) ?(\d+)([:hd° ]) *(\d+\.?\d*)(?:[:m'′ ]+(\d+\.?\d*))?[ms'′\"″]*"
_NUMBER = r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?"
_VALUE = re.compile(f"{_NUMBER}|{SEXAGESIMAL}")
_POSITION = re.compile(r"_?(ra|dec?)(j2000|deg)?(\b|_)|right.asc|declin", re.I)
# A spreadsheet's errors, such as #N/A and #REF!, are values and not comments.
_COMMENT_LINE = re.compile(r"^[ \t]*#(?!N/A|[A-Z/0]+[!?]).*", re.MULTILINE)
# A line of data has two numbers or more, or nothing but one. Names, titles and comments lie in the
# gaps between such lines.
_DATA = r"(?:[^\n#]*?(?<![\w.])\.?\d[\w.]*+){2}|[-+. \t]*\d\S*[ \t]*$|[ \t]*[^\s#][^\n#]*+#.*\d"
_DATA_LINE = re.compile(_DATA, re.MULTILINE)
_GAP = re.compile(rf"\n((?:(?!{_DATA}).*\n)++.+)", re.MULTILINE)
_TWO_WORDS = re.compile(r"[^\W\d]\w*+[^\w\n]+[^\W\d]")
_TABLE_NAME = re.compile(r"^[# \t]*(?:name:|table\b:?)[ \t]*(.*?)[:\s]*$", re.I | re.MULTILINE)
# What people and programs write for a missing number.
NULL_MARKS = [
    *("-" * length for length in range(1, 10)),
    *("\N{EN DASH}", "\N{EM DASH}", "\N{HORIZONTAL ELLIPSIS}", "...", ".", "?", "*", "''", '""'),
    *("nan", "NaN", "NAN", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL", "none", "None"),
    *(r"\N", r"\nodata", r"\ldots", "INDEF"),
]
# Between spaces, pandas would take "" for the end of a short row, and #N/A for a comment.
_UNSEEN_BLANK, _BLANK = re.compile(r'(?<!\S)(""|#N/A)(?!\S)'), "\N{EMPTY SET}"
_LINES_TO_SEARCH = 2000  # for the column names, below any preamble
_BLOCK = 1 << 18  # characters searched at a time for the start of another table
_CHUNK_ROWS = 200_000  # read at a time


@dataclass(frozen=True)
class Layout:
    """How a text table is written. `skip` is the number of lines above the data."""

    path: Path
    names: list[str]
    units: dict[str, str]
    separator: str
    decimal: str
    skip: int


@dataclass(eq=False)
class Part(TextIOBase):
    """One table of a text file, which reads like a file of its own.

    It has a `title` or none, and spans the characters of `text` from `start` to `stop`. `left` of
    them are still to be read. `spaces` says that its values are parted by spaces.
    """

    text: IO[str]
    title: str = ""
    start: int = 0
    stop: int = sys.maxsize
    left: int = 0
    spaces: bool = False

    def first_lines(self, count: int) -> list[str]:
        """Go back to the start, and read so many lines."""
        self.text.seek(0)
        self.text.read(self.start)
        self.left = self.stop - self.start
        lines = map(self._taken, islice(iter(self.text.readline, ""), count))
        return [line.rstrip("\n") for line in lines if line]

    def read(self, size: int | None = -1) -> str:
        """Give pandas whole lines, less comments: it would also cut a value at a #."""
        block = self._taken(self.text.read(size or -1) + self.text.readline())
        block = _COMMENT_LINE.sub("", block) + "\n" if "#" in block else block
        has_blanks = self.spaces and ('""' in block or "#N/A" in block)
        return _UNSEEN_BLANK.sub(_BLANK, block) if has_blanks else block

    def _taken(self, block: str) -> str:
        block = block[: self.left]
        self.left -= len(block)
        return block


def text_parts(text: IO[str], path: Path) -> list[Part]:
    """Divide a file into its tables. Each line of column names after the first starts another."""
    parts: list[Part] = []
    first: set[str] = set()
    for start, gap in _gaps(text):
        lines = gap.split("\n")[-_LINES_TO_SEARCH:]
        with suppress(InputError):
            names = set(_layout(lines, path).names) - {""}
            # A remark among the rows may have as many words as they have values.
            remark = all(_COMMENT_LINE.match(line) or not line.strip() for line in lines[:-1])
            familiar = len(names & first) > 1 or _merit(list(names), False)[0]
            if "1" not in names and (not parts or familiar or not remark):
                title = "".join(_TABLE_NAME.findall(gap)[-1:])
                parts.append(Part(text, title, start if parts else 0))
                first = first or names
    for part, following in pairwise(parts):
        part.stop = following.start
    return parts or [Part(text)]


def _gaps(text: IO[str]) -> Iterator[tuple[int, str]]:
    """Yield where each gap that has words starts, and its text with the line of data after it."""
    done = 0
    while block := text.read(_BLOCK) + text.readline():
        # A block ends with a line of data, so that it cuts no gap in two.
        more = [text.readline()]
        while more[-1] and not _DATA_LINE.match(more[-1]):
            more.append(text.readline())
        block += "".join(more)
        # Most blocks of a long file hold nothing but numbers, and this is the quick way to tell.
        has_words = block.encode().translate(None, b"0123456789.eE+-,;| \t\n")
        for gap in _GAP.finditer("\n" + block) if has_words else ():
            if _TWO_WORDS.search(gap[1].rpartition("\n")[0]):
                yield done + gap.start(), gap[1]
        done += len(block)


def text_layout(part: Part, path: Path) -> Layout:
    """Find the first row of numbers, and the names and units above it, or number the columns."""
    return _layout(part.first_lines(_LINES_TO_SEARCH), path)


def _layout(lines: list[str], path: Path) -> Layout:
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
        angles = [unit for unit in stated if degrees_in(unit)]
        positions = list(filter(_POSITION.match, names))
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


def text_chunks(
    part: Part, layout: Layout, names: Sequence[str], verbatim: bool = False
) -> Iterator[dict[str, NDArray[Any]]]:
    """Yield the named columns for consecutive runs of rows, leaving out wholly blank rows."""
    import pandas as pd

    def values(column: pd.Series) -> NDArray[Any]:
        if column.dtype.kind == "O":
            column = column.mask(column == _BLANK)
        # pandas leaves the decimal commas in a column that also holds words.
        if layout.decimal == "," and column.dtype.kind == "O" and not verbatim:
            cells = column.astype("string").str
            number = cells.fullmatch(rf"{_NUMBER}|[-+\d: ,]+", na=False)
            number &= column.map(type).eq(str)
            column = column.mask(number, cells.translate(str.maketrans(",.", ".,")))
        return column.to_numpy()

    part.first_lines(layout.skip)
    part.spaces = spaces = layout.separator == " "
    width, done = len(layout.names), 0
    with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
        for frame in pd.read_csv(
            part,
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
