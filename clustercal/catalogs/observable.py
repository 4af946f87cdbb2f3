"""Refuse an observable that is a logarithm: a power law in it would give absurd masses."""

import re

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.catalogs.columns import RICHNESS, plain
from clustercal.catalogs.formulas import quoted
from clustercal.catalogs.tables import Table
from clustercal.errors import InputError

# As in logM200, lgM, M_log, log10(Y) or the unit dex(Msun); but Lgal is a luminosity.
_LOGARITHM = re.compile(r"(?<![a-z])(log|lg(?!a)|ln|dex)|(log|log10)$")
_NATURAL = re.compile(r"(?<![a-z])ln")
# ln(1e47), which exceeds the logarithm of any mass or luminosity in its usual units.
_LARGEST_LOGARITHM = 110
# Between these lies the natural logarithm of a mass in Msun.
_LN_MASS = (25, 36)
# The counts above any observable x fall more slowly than x to this power.
_STEEPEST_COUNTS = 4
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
    narrow = 1 < span < (1.2 if called_richness and positive.max() > 17 else 2.2)
    return bool(narrow and (1 - span**-_STEEPEST_COUNTS) ** len(positive) < _CHANCE)
