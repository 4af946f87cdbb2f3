"""What a statistic's record tells the files: how it is checked, written and read back.

Each folder of `clustercal.statistics` gives a `Storage` for its fields of `DataSet`. The readers
and writers loop over those.
"""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from clustercal.arrays import BoolArray, FloatArray

if TYPE_CHECKING:
    from astropy.io.fits import HDUList
    from sacc import Sacc

    from clustercal.data import DataSet

MEASURE_AGAIN = "Make the file again with `clustercal measure`."
# SACC's names for pairs with no galaxy, one and two.
_SOURCES = np.array(["cluster", "clusterGalaxy", "galaxy"])


class Points(NamedTuple):
    """One statistic's rows: their data types, tracers, values, covariance and tags."""

    types: list[str]
    tracers: list[tuple[str, ...]]
    value: FloatArray
    covariance: FloatArray
    tags: dict[str, FloatArray]


class Edit(NamedTuple):
    """What a file holds of a statistic: the rows that are left, and their values.

    `covariance` is None unless it was changed. `patches` is the file's count of jackknife patches.
    """

    keep: BoolArray
    value: FloatArray
    covariance: FloatArray | None = None
    patches: int = 0


class Storage(NamedTuple):
    """How one statistic is kept in a `DataSet` and its files.

    Attributes
    ----------
    title, cure
        For the message that it is missing: what it is called, and how to get it.
    to_sacc
        Gives its points, or None if it has none, and adds any tracers of theirs to the file.
    from_sacc
        Takes back the cuts and edits of those points, or refuses any that a fit would ignore.
    is_editable
        Whether the points are a SACC file's only copy of its values.
    check
        Refuses a record that would give a fit no meaning. Its text starts the message.
    when_blind
        For each class in the record, the fields that say nothing of a blinding shift, and those
        that `Statistic.blind` replaces. With none, a blind data set withholds the record.
    fits_fields, to_fits, from_fits
        The fields that have a FITS layout of their own, with their writer and reader. Any other
        field is saved by `records.py`.
    """

    title: str
    cure: str
    to_sacc: Callable[["Sacc", "DataSet"], Points | None]
    from_sacc: Callable[["DataSet", Edit], "DataSet"]
    is_editable: bool = True
    check: Callable[["DataSet", str], None] = lambda *_: None
    when_blind: Mapping[type, tuple[str, str]] = {}
    fits_fields: tuple[str, ...] = ()
    to_fits: Callable[["DataSet"], list[Any]] = lambda _: []
    from_fits: Callable[["HDUList"], dict[str, Any]] = lambda _: {}


def tracer_names(data: "DataSet") -> list[str]:
    """Return SACC's name for each sample of clusters or galaxies."""
    return [*(x.name for x in data.samples), *(f"galaxies_{x.name}" for x in data.galaxies)]


def add_bins(file: "Sacc", z_name: str, richness_name: str, z: Any, richness: Any) -> list[str]:
    """Add a range of redshift and one of richness to a file's tracers, and return their names."""
    with np.errstate(divide="ignore"):
        file.add_tracer("bin_z", z_name, *np.array(z, float))
        file.add_tracer("bin_richness", richness_name, *np.log10(richness))
    return [z_name, richness_name]


def pair_labels(
    data: "DataSet", rows: Any, statistic: str
) -> tuple[list[str], list[tuple[str, ...]]]:
    """Return the data type and the two tracers of each row of a correlation."""
    names = tracer_names(data)
    types = [f"{each}_density_{statistic}" for each in _SOURCES[data.galaxy_ends(rows)]]
    return types, [(names[a], names[b]) for a, b in zip(rows.first, rows.second, strict=True)]
