"""Catalogues of clusters and randoms: in memory here, and their readers in this folder."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clustercal.arrays import BoolArray, FloatArray, IntArray
from clustercal.counting.points import Points
from clustercal.data import Dropped


@dataclass(frozen=True, eq=False)
class Catalogue:
    """Points on the sky, in radians, and what is known of each.

    Clusters need `z`, `richness` and `z_err`; randoms need none of them. `columns` holds further
    columns under the names that the settings use. For messages, `source` names the file and `row`
    holds each point's row in it, from 0. `dropped` counts the rows left out so far.
    `z_spec` is NaN for a cluster without a spectrum, and None if the file has no such column.
    Delta is taken from `member_radius` where that is given. `truth` holds a mock's parameters.
    `patch` names a patch of the selection function. `read_as` says which of the file's columns
    were used for what, and `observable` names that of the richness.
    """

    ra: FloatArray
    dec: FloatArray
    weight: FloatArray | None = None
    z: FloatArray | None = None
    richness: FloatArray | None = None
    z_err: FloatArray | None = None
    z_spec: FloatArray | None = None
    delta: FloatArray | None = None
    member_radius: FloatArray | None = None
    identifier: NDArray[Any] | None = None
    name: NDArray[np.str_] | None = None
    patch: NDArray[np.str_] | None = None
    row: IntArray | None = None
    columns: dict[str, FloatArray] = field(default_factory=dict)
    source: str = "catalogue"
    dropped: tuple[Dropped, ...] = ()
    read_as: str = ""
    observable: str = ""
    truth: dict[str, float] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ra)

    def __getitem__(self, name: str) -> NDArray[Any]:
        """Return a quantity that must be there, such as a cluster's ``z``."""
        if (values := getattr(self, name)) is not None:
            return values
        if name == "weight":
            return np.ones(len(self), dtype=np.float32)
        if name == "row":
            return np.arange(len(self))
        raise KeyError(f"{self.source} has no {name}")

    @property
    def points(self) -> Points:
        """The positions and weights."""
        return Points(self.ra, self.dec, self["weight"])

    def select(self, rows: BoolArray | IntArray) -> "Catalogue":
        """Return some of the rows, without a copy if a mask keeps them all."""
        if rows.dtype == bool and rows.all():
            return self
        arrays: Any = {k: v[rows] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **arrays, columns={k: v[rows] for k, v in self.columns.items()})

    def without(self, drop: BoolArray, reason: str) -> "Catalogue":
        """Return the catalogue less some rows, which are counted under `reason`."""
        if not drop.any():
            return self
        dropped = (*self.dropped, Dropped(int(drop.sum()), reason))
        return replace(self.select(~drop), dropped=dropped)
