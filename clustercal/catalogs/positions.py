"""Right ascensions and declinations, from the unit in which a table has them to radians."""

import re

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.catalogs.columns import Rows, as_numbers, as_text, row_list
from clustercal.catalogs.tables import Columns, Table
from clustercal.catalogs.text import SEXAGESIMAL
from clustercal.catalogs.units import RADIAN, degrees_in
from clustercal.errors import InputError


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
            np.radians(values, out=values)
        elif not fits:
            raise InputError(
                f"{table.path}: {name} reaches {np.abs(values).max():.4g}, too much for radians. "
                f"Set [{section}] angle_unit = degree."
            )
