"""The columns of a user's table: their names, formulas, cuts, positions and observable."""

import ast
import operator
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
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
    """An open table. `read` yields consecutive runs of rows of the named columns.

    What the file marks as missing is NaN, blank or None.
    `selected` lists the rows to use, counted from 0, if the file itself says so in `selection`.
    `group` is its place in an HDF5 file.
    """

    path: Path
    names: list[str]
    read: Callable[[Sequence[str]], Iterator[Columns]]
    units: dict[str, str] = field(default_factory=dict)
    header: Any = field(default_factory=dict)
    selected: NDArray[np.int64] | None = None
    selection: str = ""
    group: str = ""

    @property
    def stored_names(self) -> list[str]:
        """`names`, without the angles that we join from the CDS's hours, minutes and seconds."""
        return [name for name in self.names if name in self.units]


def find_column(table: Table, section: str, key: str, given: str, usual: Names = ()) -> str | None:
    """Return the column that the config names or numbers, or else one with a usual name.

    The config may also give a formula of columns, which `read_columns` reads like one. A redshift
    that is a velocity becomes such a formula.
    """
    name = _column(table, section, key, given, usual)
    if name and key in ("z", "z_spec", "z_err", "randoms_z"):
        unit = re.sub(r"[ .^]", "", table.units.get(name) or split_unit(name)[1] or "").lower()
        if plain(name).removeprefix("e_") in _VELOCITY or unit in ("km/s", "kms-1"):
            return quoted(name) + OVER_C
    return name


def _column(table: Table, section: str, key: str, given: str, usual: Names) -> str | None:
    if given.lower() == "none":
        return None
    if table.names.count(given) == 1 and given:
        return given
    if given.isdecimal() and 0 < int(given) <= len(table.names):
        return table.names[int(given) - 1]
    for group in [[plain(given)]] if given else usual:
        found = [name for name in table.names if plain(name) in group]
        if len(found) > 1:
            raise InputError(
                f"{table.path}: {' and '.join(found)} could each be the {key} column, among "
                f"{', '.join(table.names)}. Set [{section}] {key}, or rename one."
            )
        if found:
            return found[0]
    if parts := formula_columns(given):
        for part in parts:
            need_column(table, section, key, part)
        return given
    if given:
        hint = f" A formula of columns may have {GRAMMAR}." * bool(set(given) & set("+*/^("))
        raise InputError(
            f"{table.path}: no column {given} among {', '.join(table.names)}. "
            f"Change [{section}] {key}.{hint}"
        )
    return None


def need_column(table: Table, section: str, key: str, given: str, usual: Names = ()) -> str:
    """Return what `find_column` finds, and refuse a table without it."""
    if (name := find_column(table, section, key, given, usual)) is None:
        if table.names[:1] == ["1"]:
            raise InputError(
                f"{table.path}: has no line of column names. Name the columns in the first line, "
                f"or set [{section}] {key} to a column's number, from 1."
            )
        raise InputError(
            f"{table.path}: no {key} column among {', '.join(table.names)}. "
            f"Set [{section}] {key} to its name."
        )
    return name


def read_columns(table: Table, names: Sequence[str]) -> Iterator[Columns]:
    """Yield what `find_column` found, for consecutive runs of rows.

    A formula is NaN wherever one of its columns is missing or holds a sentinel.
    """
    formulas = {name: columns_in(table, name) for name in names if name not in table.names}
    stored = [column for name in names for column in columns_in(table, name).values()]
    for chunk in table.read(list(dict.fromkeys(stored))):
        for formula, columns in formulas.items():
            terms = {name: as_numbers(chunk[each]).astype(float) for name, each in columns.items()}
            if len({values.shape for values in terms.values()}) > 1:
                raise InputError(f"{table.path}: {formula} has a column of arrays. Leave it out.")
            for values in terms.values():
                values[sentinels(values, -99, 99)] = np.nan
            chunk[formula] = evaluate(formula, terms)
        yield {name: chunk[name] for name in names}


def columns_in(table: Table, found: str) -> dict[str, str]:
    """Return the table's own name for each column in what `find_column` found."""
    if found in table.names:
        return {found: found}
    return {name: need_column(table, "", "", name) for name in formula_columns(found)}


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
    section: str
    numbers: IntArray
    columns: Columns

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
                f"[{self.section}] cuts."
            )


def passing_rows(
    table: Table, section: str, names: Sequence[str], cuts: str, dropped: list[Dropped]
) -> Iterator[Rows]:
    """Yield the rows that pass `cuts`, and finally add the counts of the others to `dropped`."""
    texts = [text.strip() for text in re.split(r",|\sand\s", cuts, flags=re.I) if text.strip()]
    tests = {text: _Cut(table, section, text) for text in texts}
    wanted = list(dict.fromkeys([*names, *(cut.name for cut in tests.values())]))
    selected = None if table.selected is None else np.sort(table.selected)
    unselected = f"are not in {table.selection}"
    lost = dict.fromkeys([unselected] * (selected is not None) + [f"fail {t}" for t in tests], 0)
    total = 0
    for columns in read_columns(table, wanted):
        for name, values in columns.items():
            if values.ndim > 1:
                raise InputError(
                    f"{table.path}: column {name} has {values[0].size} values in each row. "
                    f"Name a column with one in [{section}]."
                )
        numbers = np.arange(total, total + len(columns[wanted[0]]))
        passes = {f"fail {text}": cut.passes(columns[cut.name]) for text, cut in tests.items()}
        if selected is not None:
            start, stop = np.searchsorted(selected, [total, total + len(numbers)])
            passes = {unselected: np.isin(numbers, selected[start:stop])} | passes
        total += len(numbers)
        keep = np.ones(len(numbers), dtype=bool)
        for reason, passed in passes.items():
            lost[reason] += int(np.sum(keep & ~passed))
            keep &= passed
        if not keep.all():
            numbers, columns = numbers[keep], {name: columns[name][keep] for name in names}
        if len(numbers):
            yield Rows(table, section, numbers, columns)
    for text, cut in tests.items():
        if total and not cut.matched:
            raise InputError(
                f"{table.path}: no row of {cut.name} holds {cut.value}, as the cut {text!r} "
                f"expects. {suggest(cut.word, cut.seen)} Change [{section}] cuts."
            )
    dropped += [Dropped(count, f"{section} {reason}") for reason, count in lost.items()]
    if total == sum(lost.values()):
        why = "; ".join(f"{count:,} {reason}" for reason, count in lost.items())
        cure = f"are left ({why}). Change [{section}] cuts." if total else "in the table."
        raise InputError(f"{table.path}: no rows {cure}")


class _Cut:
    """One comparison. Words match in any letter case; `matched` says whether one has so far."""

    def __init__(self, table: Table, section: str, text: str) -> None:
        if not (parts := _CUT.fullmatch(text)):
            raise InputError(
                f"[{section}] cuts: cannot understand {text!r}. Write comparisons with commas "
                "between, such as: SNR > 5, FLAGS & 4 == 0"
            )
        column, self.bits, symbol, self.value = parts.groups()
        self.name, self.compare = need_column(table, section, "cuts", column), _COMPARISONS[symbol]
        self.word = self.value.strip("'\" ").lower()
        self.seen: set[str] = set()
        try:
            self.number: float | None = (
                int(self.value) if self.value.isdecimal() else float(self.value)
            )
        except ValueError:
            self.number = _FLAGS.get(self.word)
            if self.bits or self.compare not in (operator.eq, operator.ne):
                raise InputError(
                    f"[{section}] cuts: in {text!r}, {self.value} is not a number."
                ) from None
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
            f"{ra} never does, so RA and Dec look swapped. Set [{rows.section}] ra = {dec} and "
            f"dec = {ra}."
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
    if unit and not (size or angle_unit):
        raise InputError(f"{where}. Convert it to degrees, or set [{rows.section}] angle_unit.")
    if size is None or size in (1, RADIAN):
        return values
    if angle_unit:
        raise InputError(f"{where}. Remove [{rows.section}] angle_unit, which says otherwise.")
    return values * size


def to_radians(table: Table, section: str, angles: Columns, angle_unit: str | None) -> None:
    """Convert in place the whole columns that `positions` gave, RA first, keyed by their names."""
    names, sizes = " and ".join(angles), [_stated(table, name)[1] for name in angles]
    reach = np.array([max(values.max(), -values.min()) for values in angles.values()])
    small = reach <= np.array([2 * np.pi, np.pi / 2])[: len(reach)] + 1e-6
    if small.all() and not (angle_unit or any(sizes)):
        raise InputError(
            f"{table.path}: {names} are within 2 pi and pi/2, so they look like radians. Set "
            f"[{section}] angle_unit = radian, or degree if the field really is that small."
        )
    if small.all() and angle_unit == "degree" and RADIAN in sizes:
        raise InputError(f"{table.path}: {names} are in radians. Remove [{section}] angle_unit.")
    for (name, values), size, fits in zip(angles.items(), sizes, small, strict=True):
        if (degrees_in(angle_unit or "") or size or max(s or 0 for s in sizes)) != RADIAN:
            values *= np.pi / 180  # as np.radians, which is slower
        elif not fits:
            raise InputError(
                f"{table.path}: {name} reaches {np.abs(values).max():.4g}, too much for radians. "
                f"Set [{section}] angle_unit = degree."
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
