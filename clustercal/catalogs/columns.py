"""A user's table, whatever its format: its columns' names, formulas, cuts and positions."""

import ast
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clustercal.arrays import BoolArray, FloatArray, IntArray
from clustercal.catalogs.text import RADIAN, SEXAGESIMAL, degrees_in, split_unit
from clustercal.data import Dropped
from clustercal.errors import InputError, suggest

# --------------------------------------------------------------------------------------------------
# Arithmetic on a table's columns, such as ``10**logM200``. No Python is run.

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
    """Return a formula's value in each row. Where it is undefined, that is NaN or infinite."""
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


# --------------------------------------------------------------------------------------------------
# From the names and values in a user's table to the quantities that we need.

Columns = dict[str, NDArray[Any]]
# Groups of usual names, best first. Two matches in one group are ambiguous.
Names = Sequence[Sequence[str]]

RA: Names = [["ra", "raj2000", "ra_deg", "radeg", "right_ascension"], ["_raj2000"], ["rahms"]]
DEC: Names = [
    ["dec", "dej2000", "decj2000", "dec_deg", "decdeg", "dedeg", "declination"],
    ["_dej2000"],
    ["dedms"],
]
SPECTROSCOPIC: Names = [
    ["z_spec", "zspec", "spec_z", "specz", "z_sp", "zsp"],
    ["z_spec_bcg", "bcg_spec_z", "bcg_z_spec", "cg_spec_z"],
]
# Nearby catalogues give c times the redshift, in km/s.
_VELOCITY, OVER_C = ["cz", "cz_cmb", "czcmb", "cz_helio"], " / 299792.458"
REDSHIFT: Names = [
    ["z_lambda", "zlambda"],
    ["zredmagic", "z_redmagic"],
    ["z", "redshift"],
    ["z_phot", "zphot", "z_photo", "photo_z", "photoz", "zph"],
    *SPECTROSCOPIC,
    _VELOCITY,
]
RANDOMS_REDSHIFT: Names = [["ztrue"], *REDSHIFT]
RICHNESS: Names = [["lambda", "lambda_chisq", "richness"]]
WEIGHT: Names = [["weight", "weights"]]
IDENTIFIER: Names = [["mem_match_id"], ["id"]]

# Names of weights and corrections, in `plain` form. WISE's magnitudes (w1, w1mpro), redMaPPer's
# connectivity (w) and quantities such as a weighted mean or a corrected mass must not match.
_CORRECTION = re.compile(
    r"weight(?!ed)|wgh?t|boost|completeness|fkp|systot|^w_|^w(sys|cp|noz|comp|tot|star|see)"
    r"|(^|_)(wts?|corrections?|calib(ration)?|corr_?factor)(_|\d|$)"
)

# The numbers that catalogues write where they have no value.
_SENTINELS = (-999, 999, -9999, 9999, -99999, 99999, -999999, 999999)
_COMPARISONS: dict[str, Callable[[Any, Any], BoolArray]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
}
# What a cut may compare with a column of booleans.
_FLAGS = {"t": 1, "true": 1, "f": 0, "false": 0}
_CUT = re.compile(rf"([^&<>=!]+?)\s*(?:&\s*(\d+)\s*)?({'|'.join(_COMPARISONS)})\s*([^<>=!]+)")


@dataclass(frozen=True)
class Table:
    """An open table, which the config's `section` names.

    Attributes
    ----------
    stored
        Yields consecutive runs of rows of the named columns. What the file marks as missing is NaN,
        blank or None.
    selected, selection
        The rows to use, counted from 0, if the file itself lists them; and the name of that list.
    group
        The table's place in an HDF5 file.
    dropped
        The counts of the rows that `rows` has left out.
    """

    path: Path
    names: list[str]
    stored: Callable[[Sequence[str]], Iterator[Columns]]
    units: dict[str, str] = field(default_factory=dict)
    header: Any = field(default_factory=dict)
    selected: IntArray | None = None
    selection: str = ""
    group: str = ""
    section: str = ""
    dropped: list[Dropped] = field(default_factory=list)

    @property
    def stored_names(self) -> list[str]:
        """`names`, without the angles that we join from the CDS's hours, minutes and seconds."""
        return [name for name in self.names if name in self.units]

    @property
    def plain_names(self) -> set[str]:
        """`names`, in `plain` form."""
        return set(map(plain, self.names))

    def find(self, key: str, given: str, usual: Names = ()) -> str | None:
        """Return the column that the config's `key` names or numbers, or else a `usual` one.

        The config may also give a formula of columns, which is read like one. A redshift that is a
        velocity becomes such a formula.
        """
        name = self._column(key, given, usual)
        if name and key in ("z", "z_spec", "z_err", "randoms_z"):
            unit = re.sub(r"[ .^]", "", self.units.get(name) or split_unit(name)[1] or "").lower()
            if plain(name).removeprefix("e_") in _VELOCITY or unit in ("km/s", "kms-1"):
                return quoted(name) + OVER_C
        return name

    def _column(self, key: str, given: str, usual: Names) -> str | None:
        if given.lower() == "none":
            return None
        if self.names.count(given) == 1 and given:
            return given
        if given.isdecimal() and 0 < int(given) <= len(self.names):
            return self.names[int(given) - 1]
        for group in [[plain(given)]] if given else usual:
            found = [name for name in self.names if plain(name) in group]
            if len(found) > 1:
                raise InputError(
                    f"{self.path}: {' and '.join(found)} could each be the {key} column, among "
                    f"{', '.join(self.names)}. Set [{self.section}] {key}, or rename one."
                )
            if found:
                return found[0]
        if given and not self.columns_in(given, key):
            hint = f" A formula of columns may have {GRAMMAR}." * bool(set(given) & set("+*/^("))
            raise InputError(
                f"{self.path}: no column {given} among {', '.join(self.names)}. "
                f"Change [{self.section}] {key}.{hint}"
            )
        return given or None

    def need(self, key: str, given: str, usual: Names = ()) -> str:
        """Return what `find` finds, and refuse a table without it."""
        if (name := self.find(key, given, usual)) is not None:
            return name
        if self.names[:1] == ["1"]:
            raise InputError(
                f"{self.path}: has no line of column names. Name the columns in the first line, "
                f"or set [{self.section}] {key} to a column's number, from 1."
            )
        raise InputError(
            f"{self.path}: no {key} column among {', '.join(self.names)}. "
            f"Set [{self.section}] {key} to its name."
        )

    def columns_in(self, found: str, key: str = "") -> dict[str, str]:
        """Return the table's own name for each column in what `find` found."""
        if found in self.names:
            return {found: found}
        return {name: self.need(key, name) for name in formula_columns(found)}

    def read(self, names: Sequence[str]) -> Iterator[Columns]:
        """Yield what `find` found, for consecutive runs of rows.

        A formula is NaN wherever one of its columns is missing or holds a sentinel.
        """
        formulas = {name: self.columns_in(name) for name in names if name not in self.names}
        stored = [column for name in names for column in self.columns_in(name).values()]
        for chunk in self.stored(list(dict.fromkeys(stored))):
            for formula, columns in formulas.items():
                terms = {name: as_numbers(chunk[x]).astype(float) for name, x in columns.items()}
                if len({values.shape for values in terms.values()}) > 1:
                    raise InputError(f"{self.path}: {formula} has a column of arrays. Omit it.")
                for values in terms.values():
                    values[sentinels(values, -99, 99)] = np.nan
                chunk[formula] = _value(_parse(formula), terms.__getitem__)
            yield {name: chunk[name] for name in names}

    def whole(self, names: Sequence[str], most: float = math.inf) -> Columns:
        """Return all the rows that `read` yields, of which there must be from 1 to `most`."""
        chunks, count = [], 0
        for chunk in self.read(names):
            chunks.append(chunk)
            count += len(chunk[names[0]])
            if count > most:
                raise InputError(f"{self.path}: has over {most:,} rows. Give a shorter table.")
        if not count:
            raise InputError(f"{self.path}: has no rows. Add them below the column names.")
        return joined(chunks)

    def rows(self, names: Sequence[str], cuts: str = "") -> Iterator["Rows"]:
        """Yield the rows that pass `cuts`, and finally count the others in `dropped`."""
        texts = [text.strip() for text in re.split(r",|\sand\s", cuts, flags=re.I) if text.strip()]
        tests = {text: _Cut(self, text) for text in texts}
        wanted = [*names, *(cut.name for cut in tests.values())]
        selected = None if self.selected is None else np.sort(self.selected)
        lost: Counter[str] = Counter()
        total = 0
        for columns in self.read(wanted):
            for name, values in columns.items():
                if values.ndim > 1:
                    raise InputError(
                        f"{self.path}: column {name} has {values[0].size} values in each row. "
                        f"Name a column with one in [{self.section}]."
                    )
            numbers = np.arange(total, total + len(columns[wanted[0]]))
            passes = {}
            if selected is not None:
                start, stop = np.searchsorted(selected, [total, total + len(numbers)])
                passes[f"are not in {self.selection}"] = np.isin(numbers, selected[start:stop])
            passes |= {f"fail {text}": cut.passes(columns[cut.name]) for text, cut in tests.items()}
            total += len(numbers)
            keep = np.ones(len(numbers), dtype=bool)
            for reason, passed in passes.items():
                lost[reason] += int(np.sum(keep & ~passed))
                keep &= passed
            if keep.any():
                yield Rows(self, numbers, {name: columns[name] for name in names}).select(keep)
        if not total:
            raise InputError(f"{self.path}: no rows in the table.")
        for text, cut in tests.items():
            if not cut.matched:
                raise InputError(
                    f"{self.path}: no row of {cut.name} holds {cut.value}, as the cut {text!r} "
                    f"expects. {suggest(cut.word, cut.seen)} Change [{self.section}] cuts."
                )
        if total == lost.total():
            why = "; ".join(f"{count:,} {reason}" for reason, count in lost.items())
            cure = f"Change [{self.section}] cuts."
            raise InputError(f"{self.path}: no rows are left ({why}). {cure}")
        self.dropped.extend(Dropped(n, f"{self.section} {reason}") for reason, n in lost.items())


def joined(chunks: Iterable[Columns]) -> Columns:
    """Join runs of rows, emptying them a column at a time so that a table is never held twice."""
    runs = list(chunks)
    return {name: np.concatenate([run.pop(name) for run in runs]) for name in list(runs[0])}


def sentinels(values: FloatArray, *more: float) -> BoolArray:
    """Find the stand-ins for no value. 999 is ordinary in a column whose others come near it."""
    suspect = np.isin(values, [*more, *_SENTINELS])
    others = np.abs(values[~suspect & np.isfinite(values)])
    return suspect & (np.abs(values) > 2 * others.max(initial=0))


def unused_corrections(names: Sequence[str], used: Collection[str | None]) -> list[str]:
    """Return the columns that are named like weights or corrections, and are not `used`."""
    others = (name for name in names if name not in used and not name.endswith(".mask"))
    return [name for name in others if _CORRECTION.search(plain(name))]


def refuse_unused_corrections(
    path: Path, names: Sequence[str], used: Collection[str | None], cure: str
) -> None:
    """Stop rather than pass over a weight or correction. `cure` says how to use or decline it."""
    if unused := unused_corrections(names, used):
        raise InputError(
            f"{path}: has what may be weights or corrections, which would be left unused: "
            f"{', '.join(unused)}. {cure}"
        )


def plain(name: str) -> str:
    """Ignore letter case, spaces for underscores and a unit in brackets."""
    return re.sub(r"[\s-]+", "_", split_unit(name)[0].lower().strip())


def as_text(values: NDArray[Any]) -> NDArray[np.str_]:
    """Return a column as stripped strings, with whole numbers written without a decimal point."""
    if values.dtype.kind == "S":
        values = np.strings.decode(values, "utf-8", "replace")
    elif values.dtype.kind in "Of":
        values = np.array([_cell_text(value) for value in values.tolist()], dtype=str)
    return np.strings.strip(values.astype(str))


def _cell_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if value is None or value != value else str(value).removesuffix(".0")


def as_numbers(values: NDArray[Any]) -> NDArray[Any]:
    """Return a column as floats, with NaN for whatever is not a number."""
    if values.dtype.kind == "f":
        return values
    if values.dtype.kind in "iub":
        return values.astype(np.float64)
    import pandas as pd

    text = np.strings.replace(as_text(values), "\N{MINUS SIGN}", "-") if len(values) else values
    return np.asarray(pd.to_numeric(text.astype(object), errors="coerce"), dtype=np.float64)


def row_list(rows: IntArray) -> str:
    """Name the first few of some rows, which are counted from 0 here and from 1 for the user."""
    shown = ", ".join(str(row + 1) for row in np.sort(rows)[:5])
    more = f" and {len(rows) - 5:,} more" if len(rows) > 5 else ""
    return f"row{'s' * (len(rows) > 1)} {shown}{more}"


@dataclass(frozen=True)
class Rows:
    """Some rows of a table: their numbers, counted from 0, and their columns."""

    table: Table
    numbers: IntArray
    columns: Columns

    def select(self, keep: BoolArray) -> "Rows":
        """Return some of the rows, without a copy if that is all of them."""
        if keep.all():
            return self
        return Rows(self.table, self.numbers[keep], {n: v[keep] for n, v in self.columns.items()})

    def checked(self, name: str, low: float, high: float, what: str) -> NDArray[Any]:
        """Return a column of numbers, refusing any outside [low, high]."""
        values = as_numbers(self.columns[name])
        ends = (values.min(), values.max()) if len(values) else (low, high)
        if not (low <= ends[0] and ends[1] <= high and np.isfinite(ends).all()):
            self.refuse(name, ~((values >= low) & (values <= high) & np.isfinite(values)), what)
        return values

    def refuse(self, name: str, bad: BoolArray, what: str) -> None:
        """Stop if any row is `bad`, saying that the column should hold `what`."""
        if bad.any():
            first = str(self.columns[name][bad][0]).strip() or "blank"
            raise InputError(
                f"{self.table.path}: column {name} is not {what} in {row_list(self.numbers[bad])} "
                f"(the first is {first}). Mend those rows, or leave them out with "
                f"[{self.table.section}] cuts."
            )


class _Cut:
    """One comparison. Words match in any letter case; `matched` says whether one has so far."""

    def __init__(self, table: Table, text: str) -> None:
        key = f"[{table.section}] cuts"
        if not (parts := _CUT.fullmatch(text)):
            raise InputError(
                f"{key}: cannot understand {text!r}. Write comparisons with commas between, such "
                "as: SNR > 5, FLAGS & 4 == 0"
            )
        column, self.bits, symbol, self.value = parts.groups()
        self.name, self.compare = table.need("cuts", column), _COMPARISONS[symbol]
        self.word = self.value.strip("'\" ").lower()
        self.seen: set[str] = set()
        self.number: float | None
        try:
            self.number = int(self.value) if self.value.isdecimal() else float(self.value)
        except ValueError:
            self.number = _FLAGS.get(self.word)
            if self.bits or self.compare not in (operator.eq, operator.ne):
                raise InputError(f"{key}: in {text!r}, {self.value} is not a number.") from None
        self.matched = self.number is not None or not self.word

    def passes(self, values: NDArray[Any]) -> BoolArray:
        if self.number is None or (self.word in _FLAGS and values.dtype.kind not in "fiub"):
            words = np.strings.lower(as_text(values))
            if self.number is not None:
                same = [word for word, flag in _FLAGS.items() if flag == self.number]
                return self.compare(np.isin(words, [*same, str(self.number)]), True) & (words != "")
            self.seen |= set(words[:100].tolist())
            self.matched |= self.word in words
            return self.compare(words, self.word)
        if values.dtype.kind not in "iu":
            values = as_numbers(values)
        known = np.isfinite(values)
        if self.bits:
            values = np.where(known, values, 0).astype(np.int64) & int(self.bits)
        return self.compare(values, self.number) & known


# --------------------------------------------------------------------------------------------------
# Right ascensions and declinations, from the unit in which a table has them to radians.


def angles(rows: Rows, ra: str, dec: str, angle_unit: str | None) -> Columns:
    """Return ``ra`` and ``dec`` from the named columns: in degrees, unless they are in radians."""
    return {"ra": _angles(rows, ra, angle_unit, 15.0), "dec": _angles(rows, dec, angle_unit, 1.0)}


def positions(rows: Rows, ra: str, dec: str, angle_unit: str | None) -> Columns:
    """Return `angles`, and refuse any that are not on the sky."""
    x, y = angles(rows, ra, dec, angle_unit).values()
    beyond_poles = (y > 90) & (y <= 360)
    if beyond_poles.any() and np.all(np.abs(x) <= 90) and beyond_poles.mean() > 0.01:
        raise InputError(
            f"{rows.table.path}: {dec} passes 90 in {row_list(rows.numbers[beyond_poles])} while "
            f"{ra} never does, so RA and Dec look swapped. Set [{rows.table.section}] ra = {dec} "
            f"and dec = {ra}."
        )
    rows.refuse(ra, ~(np.abs(x) <= 360), "a right ascension")
    rows.refuse(dec, ~(np.abs(y) <= 90), "a declination")
    return {"ra": x, "dec": y}


def _stated(table: Table, name: str) -> tuple[str, float | None]:
    """Return a column's unit, which a name such as RA_HOURS also states, and its size."""
    ending = re.split("[_ ]", name.lower())[1:][-1:]
    unit = table.units.get(name) or "".join(e for e in ending if e != "d" and degrees_in(e))
    return unit, degrees_in(unit)


def _angles(rows: Rows, name: str, angle_unit: str | None, sexagesimal: float) -> FloatArray:
    """Read a column. `sexagesimal` is the size in degrees of an unmarked first field."""
    cells, (unit, size) = rows.columns[name], _stated(rows.table, name)
    values = as_numbers(cells).astype(np.float64)
    if cells.dtype.kind in "OSU" and np.isnan(values).mean() > 0.5:
        import pandas as pd

        text = pd.Series(np.strings.replace(as_text(cells), "\N{MINUS SIGN}", "-"))
        parts = text.str.extract(f"^{SEXAGESIMAL}$")
        whole, minutes, seconds = (parts[k].astype(float).to_numpy() for k in (1, 3, 4))
        seconds = np.nan_to_num(seconds)
        sizes = parts[2].map({"h": 15.0, "d": 1.0, "°": 1.0}).fillna(size or sexagesimal)
        sizes = np.where(parts[0] == "-", -1, 1) * sizes.to_numpy(float)
        angles = sizes * (whole + minutes / 60 + seconds / 3600)
        return np.where((minutes <= 60) & (seconds <= 60), angles, np.nan)
    where = f"{rows.table.path}: column {name} is in {unit!r}"
    key = f"[{rows.table.section}] angle_unit"
    if unit and not (size or angle_unit):
        raise InputError(f"{where}. Convert it to degrees, or set {key}.")
    if size is None or size in (1, RADIAN):
        return values
    if angle_unit:
        raise InputError(f"{where}. Remove {key}, which says otherwise.")
    return values * size


def to_radians(table: Table, angles: Columns, angle_unit: str | None) -> None:
    """Convert in place the whole columns that `positions` gave, RA first, keyed by their names."""
    names, sizes = " and ".join(angles), [_stated(table, name)[1] for name in angles]
    key = f"[{table.section}] angle_unit"
    reach = np.array([max(values.max(), -values.min()) for values in angles.values()])
    small = reach <= np.array([2 * np.pi, np.pi / 2])[: len(reach)] + 1e-6
    if small.all() and not (angle_unit or any(sizes)):
        raise InputError(
            f"{table.path}: {names} are within 2 pi and pi/2, so they look like radians. Set "
            f"{key} = radian, or degree if the field really is that small."
        )
    if small.all() and angle_unit == "degree" and RADIAN in sizes:
        raise InputError(f"{table.path}: {names} are in radians. Remove {key}.")
    for (name, values), size, fits in zip(angles.items(), sizes, small, strict=True):
        if (degrees_in(angle_unit or "") or size or max(s or 0 for s in sizes)) != RADIAN:
            values *= np.pi / 180  # as np.radians, which is slower
        elif not fits:
            raise InputError(
                f"{table.path}: {name} reaches {np.abs(values).max():.4g}, too much for radians. "
                f"Set {key} = degree."
            )


# --------------------------------------------------------------------------------------------------
# Refuse an observable that is a logarithm: a power law in it would give absurd masses.

# As in logM200, lgM, M_log, log10(Y) or the unit dex(Msun); but Lgal is a luminosity.
_LOGARITHM = re.compile(r"(?<![a-z])(log|lg(?!a)|ln|dex)|(log|log10)$")
_NATURAL = re.compile(r"(?<![a-z])ln")
# ln(1e47), which exceeds the logarithm of any mass or luminosity in its usual units.
_LARGEST_LOGARITHM = 110
# Between these lies the natural logarithm of a mass in Msun.
_LN_MASS = (25, 36)
# The counts above any observable x fall more slowly than x to this power.
_STEEPEST_COUNTS = 4
# Values are a logarithm if true ones would span so small a range with less than this chance.
_CHANCE = 1e-3


def refuse_logarithm(table: Table, name: str, key: str, values: FloatArray | None = None) -> None:
    """Stop if a column's name, unit or `values` show a logarithm, and give the formula after `key`.

    A formula that has a power or an exponential is taken as meant.
    """
    is_column = name in table.names
    if not is_column and re.search(r"\*\*|\^|exp *\(", name.lower()):
        return
    known = np.zeros(0) if values is None else values[np.isfinite(values)].astype(float)
    stated = f"{name} {table.units.get(name, '')}".lower().strip()
    if _LOGARITHM.search(stated):
        evidence, natural = "its name or unit", bool(_NATURAL.search(stated))
    elif _like_logarithms(known, plain(name) in RICHNESS[0]):
        evidence = f"its range of {known.min():.4g} to {known.max():.4g}"
        natural = bool(_LN_MASS[0] < np.median(known) < _LN_MASS[1])
    else:
        return
    term = quoted(name) if is_column else f"({name})"
    formulas = [f"10**{term}", f"exp({term})"][:: -1 if natural else 1]
    raise InputError(
        f"{table.path}: {name} is a logarithm, going by {evidence}, but mass is a power of the "
        f"observable itself. Set {key}{formulas[0]} (or {formulas[1]}, whichever undoes it), "
        f"and give any bins in that unit. If it is no logarithm, write {term}**1."
    )


def _like_logarithms(values: FloatArray, called_richness: bool) -> bool:
    """Say whether values are negative, or span too small a factor for clusters' own spread."""
    if not len(values) or values.max() > _LARGEST_LOGARITHM or np.all(values % 1 == 0):
        return False
    # One negative value, however often it comes, is a mark for a missing one.
    if len(np.unique(values[values < 0])) > max(2, 0.05 * len(values)):
        return True
    if not len(positive := values[values > 0]):
        return False
    # Logarithms of richness span a factor of 2, and those of mass or luminosity 1.2. A file with
    # one bin of a true richness may be narrower than the first.
    span = positive.max() / positive.min()
    beyond_ln_richness = called_richness and positive.max() > 7  # no cluster has richness e^7
    narrow = 1 < span < (1.2 if beyond_ln_richness else 2.2)
    return bool(narrow and (1 - span**-_STEEPEST_COUNTS) ** len(positive) < _CHANCE)
