"""Small tables and matrices, which are read whole."""

import io
import re
import warnings
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from clustercal.arrays import SQUARE_DEGREE, BoolArray, FloatArray
from clustercal.catalogs.columns import (
    as_numbers,
    as_text,
    plain,
    refuse_unused_corrections,
    row_list,
)
from clustercal.catalogs.tables import file_format, open_bytes, open_table, reading
from clustercal.catalogs.text import contradicts
from clustercal.data.survey import AreaCurve, Completeness
from clustercal.errors import InputError

# A longer file cannot be a matrix of the expected shape, and is not read to its end.
_MOST_BYTES_PER_NUMBER = 100
# What the end of a column's name says of its unit.
_UNITS = {
    "_msun": "Msun",
    "_msun_h": "Msun/h",
    "_mpc": "Mpc",
    "_mpc_h": "Mpc/h",
    "_h_msun_pc2": "h Msun/pc^2",
    "_msun_pc2": "Msun/pc^2",
    "square_degrees": "deg^2",
}


class NumberTable:
    """A table's columns as numbers, by names in lower case. `used` holds those that were read.

    `headings` has each name as the file spells it.
    """

    def __init__(self, path: Path, section: str, most: int) -> None:
        self.path = path
        self.used: set[str] = set()
        with open_table(path, section) as table:
            given = [name for name in table.names if name]
            for name in given:
                meant = next((u for end, u in _UNITS.items() if plain(name).endswith(end)), "")
                if meant and contradicts(table.units[name], meant):
                    raise InputError(
                        f"{path}: column {name} is marked as {table.units[name]}, but must be in "
                        f"{meant}. Convert it, or mend the unit."
                    )
            chunks = []
            for chunk in table.read(given):
                chunks.append(chunk)
                if sum(len(each[given[0]]) for each in chunks) > most:
                    raise InputError(f"{path}: has over {most:,} rows. Give a shorter table.")
        self.names = [plain(name) for name in given]
        if twice := {name for name in self.names if self.names.count(name) > 1}:
            raise InputError(f"{path}: has two columns named {min(twice)}. Rename one.")
        if not any(len(each[given[0]]) for each in chunks):
            raise InputError(f"{path}: has no rows. Add them below the column names.")
        self.headings = dict(zip(self.names, given, strict=True))
        self._cells = {name: [x[key] for x in chunks] for name, key in self.headings.items()}

    def _take(self, name: str, what: str) -> list[Any]:
        if name not in self.names:
            raise InputError(
                f"{self.path}: no column {name} among {', '.join(self.names)}. Add it: {what}."
            )
        self.used.add(name)
        return self._cells[name]

    def words(self, name: str, what: str) -> list[str]:
        """Return a column of text, and refuse any blank."""
        words = np.concatenate([as_text(each) for each in self._take(name, what)])
        self.refuse(words == "", f"{name} is blank", f"It is {what}.")
        return words.tolist()

    def finite(self, name: str, what: str) -> FloatArray:
        """Return a column of any numbers, and refuse any blank."""
        values = self.column(name, what)
        self.refuse(~np.isfinite(values), f"{name} has no number", f"It is {what}.")
        return values

    def column(self, name: str, what: str) -> FloatArray:
        """Return a column, with NaN wherever it is blank."""
        values = np.concatenate([as_numbers(each) for each in self._take(name, what)]).astype(float)
        cells = zip(chain(*self._cells[name]), np.isnan(values), strict=True)
        garbled = [failed and any(map(str.isdigit, str(cell))) for cell, failed in cells]
        self.refuse(np.array(garbled), f"{name} is not a number", "Write it as in -1.25e3.")
        return values

    def text(self, name: str) -> list[str]:
        """Return a column of names."""
        self.used.add(name)
        return [cell for each in self._cells[name] for cell in as_text(each).tolist()]

    def get(
        self, name: str, low: float, high: float, what: str, rows: BoolArray | bool = True
    ) -> FloatArray:
        """Return a column, refusing values outside [low, high] in all rows, or in `rows`."""
        values = self.column(name, what)
        self.refuse(
            rows & ~((values >= low) & (values <= high)),
            f"{name} is not a number from {low:g} to {high:g}",
            f"It is {what}.",
        )
        return values

    def ranges(self, name: str, high: float) -> FloatArray:
        """Return the columns ``<name>_min`` and ``<name>_max``, indexed [row, end]."""
        ends = [self.get(f"{name}_{end}", 0, high, f"an edge in {name}") for end in ("min", "max")]
        self.refuse(ends[0] >= ends[1], f"{name}_min is not below {name}_max", "Mend the edges.")
        return np.column_stack(ends)

    def refuse(self, bad: BoolArray, fault: str, cure: str) -> None:
        """Stop if any row is bad."""
        if bad.any():
            raise InputError(f"{self.path}: {fault} in {row_list(np.flatnonzero(bad))}. {cure}")

    def refuse_unused(self, pattern: str, cure: str) -> None:
        """Stop at any unread column that is named like a correction, or that `pattern` matches."""
        refuse_unused_corrections(self.path, self.names, self.used, cure)
        if found := [x for x in self.names if x not in self.used and re.search(pattern, x)]:
            raise InputError(f"{self.path}: {', '.join(found)} would be left unused. {cure}")


def read_matrix(path: Path, shape: tuple[int, int], blanks: bool = False) -> FloatArray:
    """Read a matrix of a known shape: .npy, or bare numbers parted by spaces or commas.

    With `blanks`, it may hold NaN.
    """
    with reading(path), warnings.catch_warnings(action="ignore"):
        most = _MOST_BYTES_PER_NUMBER * (shape[0] * shape[1] + 100)
        with open_bytes(path) as file:
            content = file.read(most)
        if len(content) == most:
            matrix = np.empty(0)
        elif file_format(path) == "numpy":
            matrix = np.asarray(np.load(io.BytesIO(content)), dtype=float)
        else:
            lines = content.decode("utf-8-sig", "replace").replace(",", " ").splitlines()
            matrix = np.loadtxt(lines, ndmin=2)
    if matrix.shape != shape or not (blanks or np.isfinite(matrix).all()):
        raise InputError(
            f"{path}: must hold {shape[0]} rows of {shape[1]} finite numbers. Mend it."
        )
    return matrix


def read_area_curve(path: Path, z_edges: Sequence[float]) -> AreaCurve:
    """Read the columns ``z`` and ``square_degrees``, which must span the slices."""
    table = NumberTable(path, "region", 10_000)
    z = table.get("z", 0, 8, "the redshift")
    area = table.get("square_degrees", 0, 41253, "the effective area at that redshift")
    table.refuse(np.diff(z, prepend=-1) <= 0, "z does not rise", "Sort the rows, each z once.")
    table.refuse_unused("frac", "Put them into square_degrees, and remove their columns.")
    curve = AreaCurve(z, area * SQUARE_DEGREE)
    if z[0] > z_edges[0] or z[-1] < z_edges[-1] or not curve.slice_means(np.array(z_edges)).all():
        raise InputError(
            f"{path}: must give an area for all slices, from z = {z_edges[0]:g} to "
            f"{z_edges[-1]:g}. Extend it, or narrow [bins] redshift."
        )
    return curve


def read_completeness(path: Path, richness: FloatArray, z_edges: Sequence[float]) -> Completeness:
    """Read the columns ``richness``, ``completeness`` and, if it varies with redshift, ``z``.

    `richness` holds the catalogue's own values, which show the unit that the table must have.
    """
    table = NumberTable(path, "region", 100_000)
    chance = table.get("completeness", 0, 1, "the fraction of clusters that are found")
    values = table.get("richness", 1e-30, 1e30, "the observable, in the catalogue's unit")
    z = table.get("z", 0, 8, "the redshift") if "z" in table.names else np.zeros(len(values))
    table.refuse_unused("purity", "Give completeness / purity as completeness, and remove them.")
    (z, row), (values, column) = (np.unique(each, return_inverse=True) for each in (z, values))
    if not len(chance) == len(z) * len(values) == len(np.unique(row * len(values) + column)):
        raise InputError(f"{path}: must have one row for each z with each richness. Complete it.")
    if values[0] > richness.max() or values[-1] < richness.min():
        raise InputError(
            f"{path}: richness spans {values[0]:.3g} to {values[-1]:.3g}, and the clusters "
            f"{richness.min():.3g} to {richness.max():.3g}. Give it in their unit."
        )
    if len(z) > 1 and (z[0] > z_edges[0] or z[-1] < z_edges[-1]):
        raise InputError(
            f"{path}: must span all slices, from z = {z_edges[0]:g} to {z_edges[-1]:g}. Extend it, "
            "or narrow [bins] redshift."
        )
    return Completeness(z, values, chance[np.lexsort((column, row))].reshape(len(z), -1))
