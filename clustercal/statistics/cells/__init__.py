"""Counts of clusters in equal-area cells on the sky.

This file has their record, `Cells`, and how that is stored.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from clustercal.arrays import ARCMIN, FloatArray, IntArray
from clustercal.data.storage import MEASURE_AGAIN, Edit, Points, Storage
from clustercal.errors import InputError

if TYPE_CHECKING:
    from astropy.io.fits import HDUList
    from sacc import Sacc

    from clustercal.data import DataSet


@dataclass(frozen=True)
class Cells:
    """Counts in the equatorial NEST HEALPix cells `pixel`.

    In each slice the cells are sorted into a few kinds by how fully the survey covers them.

    Attributes
    ----------
    counts
        [cell, sample]. Where clusters have weights, their sum over a sample's sum(w^2) / sum(w),
        which scatters as a count does.
    share
        [cell, sample]. The fraction of the sample's weighted randoms that lie in the cell.
    kind
        [cell, slice]. -1 where too little of the cell is covered for it to be used.
    theta_edges, separations
        The angles between two random points of one cell: a histogram [slice, kind, angle] that
        sums to 1, or to 0 for a kind with no cells.
    noise
        [slice, kind]. Clusters per random: the variance of a cell's mean count, over that count.
    redundancy
        [slice]. 1 plus the sum of the squared correlations of a cell's count with its neighbours'.
    variance, skewness
        Only of a simulation without noise, whose `counts` are their means: the true variance of
        the density [kind, sample], and its skewness.
    """

    nside: int
    pixel: IntArray
    counts: FloatArray
    share: FloatArray
    kind: IntArray
    theta_edges: FloatArray
    separations: FloatArray
    noise: FloatArray
    redundancy: FloatArray
    variance: FloatArray | None = None
    skewness: float = 0.0

    @property
    def width(self) -> float:
        """The square root of a whole cell's area, in radians."""
        return cell_width(self.nside)


def cell_width(nside: int) -> float:
    """Return the square root of a HEALPix cell's area, in radians."""
    return float(np.sqrt(np.pi / 3) / nside)


def mean_counts(counts: FloatArray, share: FloatArray) -> FloatArray:
    """Divide each sample's clusters among some cells as its randoms are; all are [cell, sample]."""
    total = share.sum(axis=0)
    return share * counts.sum(axis=0) / np.where(total > 0, total, 1)


def _check(data: "DataSet", where: str) -> None:
    if (cells := data.cells) is None:
        return
    n_cells, n_slices = len(cells.pixel), data.samples[-1].slice_index + 1
    amounts = (cells.counts, cells.share, cells.separations, cells.noise, cells.redundancy - 1)
    is_sound = (
        cells.counts.shape == cells.share.shape == (n_cells, len(data.samples))
        and cells.kind.shape == (n_cells, n_slices)
        and cells.kind.max() < cells.noise.shape[1]
        and all(np.all((each >= 0) & (each < np.inf)) for each in amounts)
    )
    if not is_sound:
        raise InputError(
            f"{where}: the counts in cells are damaged or of other samples. {MEASURE_AGAIN}"
        )


def _to_fits(data: "DataSet") -> list[Any]:
    from astropy.io.fits import Header, ImageHDU

    from clustercal.data.twopoint import table

    if (cells := data.cells) is None:
        return []
    columns = {"PIXEL": cells.pixel, "COUNTS": cells.counts, "SHARE": cells.share}
    counts = table("CELLS", columns | {"KIND": cells.kind + 1})
    counts.header.update({"NSIDE": cells.nside, "ORDERING": "NESTED", "COORDSYS": "C"})
    edges = np.tile(cells.theta_edges / ARCMIN, (len(cells.noise), 1))
    columns = {"THETA_EDGES": edges, "SEPARATIONS": cells.separations, "NOISE": cells.noise}
    geometry = table("CELL_GEOMETRY", columns | {"REDUNDANCY": cells.redundancy})
    geometry.columns["THETA_EDGES"].unit = "arcmin"
    if cells.variance is None:
        return [counts, geometry]
    header = Header({"SKEWNESS": cells.skewness})
    return [counts, geometry, ImageHDU(cells.variance, header, "CELL_VARIANCE")]


def _from_fits(hdus: "HDUList") -> dict[str, Any]:
    from clustercal.data.twopoint import floats

    if "CELLS" not in hdus:
        return {}
    hdu, geometry = hdus["CELLS"], hdus["CELL_GEOMETRY"].data
    counts, share, kind = (
        hdu.data[name].reshape(len(hdu.data), -1) for name in ("COUNTS", "SHARE", "KIND")
    )
    cells = Cells(
        nside=hdu.header["NSIDE"],
        pixel=hdu.data["PIXEL"].astype(np.int64),
        counts=floats(counts),
        share=floats(share),
        kind=kind.astype(np.int64) - 1,
        theta_edges=floats(geometry["THETA_EDGES"][0]) * ARCMIN,
        separations=floats(geometry["SEPARATIONS"]),
        noise=floats(geometry["NOISE"]),
        redundancy=floats(geometry["REDUNDANCY"]),
    )
    if "CELL_VARIANCE" in hdus:
        truth = hdus["CELL_VARIANCE"]
        cells = replace(cells, variance=floats(truth.data), skewness=truth.header["SKEWNESS"])
    return {"cells": cells}


def _to_sacc(_: "Sacc", data: "DataSet") -> Points | None:
    """Give each sample's variance between cells, with the error that it has for normal counts."""
    if (cells := data.cells) is None:
        return None
    slices = [each.slice_index for each in data.samples]
    used = cells.kind[:, slices] >= 0
    counts, n_cells = cells.counts * used, np.maximum(used.sum(axis=0), 1)
    variance = np.sum((counts - mean_counts(counts, cells.share * used)) ** 2, axis=0) / n_cells
    if cells.variance is not None:
        relative = cells.variance[cells.kind[:, slices], range(len(slices))]
        variance = np.sum(counts + counts**2 * relative, axis=0) / n_cells
    covariance = np.diag(2 * variance**2 * cells.redundancy[slices] / n_cells)
    tracers: list[tuple[str, ...]] = [(each.name,) for each in data.samples]
    return Points(["cluster_counts_cellVariance"] * len(tracers), tracers, variance, covariance, {})


def _from_sacc(data: "DataSet", edit: Edit) -> "DataSet":
    """Keep the cells only if all samples are left, since they are fitted together."""
    written = _to_sacc(None, data)
    if written and not np.allclose(edit.value, written.value[edit.keep], rtol=1e-9):
        raise InputError(
            "the variance in cells has been edited, but fits use the cells themselves, which are "
            "in the metadata. Restore its points, or remove them."
        )
    return data if edit.keep.all() else replace(data, cells=None)


STORAGE = {
    "cells": Storage(
        "counts in cells",
        "Measure again with a [cells] nside other than 0",
        _to_sacc,
        _from_sacc,
        is_editable=False,
        check=_check,
        fits_fields=("cells",),
        to_fits=_to_fits,
        from_fits=_from_fits,
    )
}
