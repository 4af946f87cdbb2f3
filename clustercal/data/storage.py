"""What a statistic's record tells the files: how it is checked, written and read back.

Each folder of `clustercal.statistics` gives a `Storage` for its fields of `DataSet`. The readers
and writers loop over those. Users' statistics share one record, `Stacked`, which is here.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import scipy  # loads scipy.linalg, which is slow to import, on first use

from clustercal.arrays import BoolArray, FloatArray, IntArray, is_positive_definite
from clustercal.errors import InputError

if TYPE_CHECKING:
    from astropy.io.fits import HDUList
    from sacc import Sacc

    from clustercal.data import DataSet

MEASURE_AGAIN = "Make the file again with `clustercal measure`."
BETWEEN_STATISTICS = (
    "it has been given a covariance between two statistics, which a fit would ignore. Set that to "
    "0 again, and give the whole matrix as [clustercal] covariance_file."
)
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
        field is saved by `twopoint.py`.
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


@dataclass(frozen=True)
class Stacked:
    """The record of a user's statistic: rows of the mean of some signal over a sample.

    Attributes
    ----------
    sample, element
        Each row's sample, and which of its values it is, such as the bin of radius; from 0.
    patches
        For a jackknife, the fewest patches that any sample occupies. 0 if the covariance is exact.
    width
        The number of values that each sample has, before any cuts.
    """

    name: str
    sample: IntArray
    element: IntArray
    value: FloatArray
    covariance: FloatArray
    patches: int = 0
    width: int = 1

    def select(self, keep: BoolArray) -> "Stacked":
        """Return some of the rows."""
        sample, element, value = self.sample[keep], self.element[keep], self.value[keep]
        covariance = self.covariance[np.ix_(keep, keep)]
        return replace(self, sample=sample, element=element, value=value, covariance=covariance)


def _check_stacked(data: "DataSet", where: str) -> None:
    if len({rows.name for rows in data.stacked}) < len(data.stacked):
        raise InputError(f"{where}: two of your statistics have one name. Rename one.")
    for rows in data.stacked:
        is_sound = (
            rows.covariance.shape == 2 * rows.value.shape
            and np.isfinite(rows.value).all()
            and is_positive_definite(rows.covariance)
            and np.all((rows.sample >= 0) & (rows.sample < len(data.samples)))
        )
        if not is_sound:
            raise InputError(
                f"{where}: {rows.name} is damaged, or its covariance is not positive definite, as "
                f"when a value is the same for all clusters. {MEASURE_AGAIN}"
            )


def _stacked_to_sacc(_: "Sacc", data: "DataSet") -> Points | None:
    if not (every := data.stacked):
        return None
    return Points(
        [f"cluster_stacked_{rows.name}" for rows in every for _ in rows.value],
        [(data.samples[sample].name,) for rows in every for sample in rows.sample],
        np.concatenate([rows.value for rows in every]),
        scipy.linalg.block_diag(*(rows.covariance for rows in every)),
        {"element": np.concatenate([rows.element for rows in every]).astype(float)},
    )


def _stacked_from_sacc(data: "DataSet", edit: Edit) -> "DataSet":
    owner = np.repeat(range(len(data.stacked)), [len(rows.value) for rows in data.stacked])
    left, edited = owner[edit.keep], []
    if edit.covariance is not None and edit.covariance[left != left[:, np.newaxis]].any():
        raise InputError(BETWEEN_STATISTICS)
    for index in np.unique(left):
        own = left == index
        rows = replace(data.stacked[index].select(edit.keep[owner == index]), value=edit.value[own])
        if edit.covariance is not None:
            rows = replace(rows, covariance=edit.covariance[np.ix_(own, own)])
        edited.append(rows)
    return replace(data, stacked=tuple(edited))


STACKED_STORAGE = Storage(
    "statistic of your own",
    "Measure again with [own] statistics",
    _stacked_to_sacc,
    _stacked_from_sacc,
    check=_check_stacked,
)
