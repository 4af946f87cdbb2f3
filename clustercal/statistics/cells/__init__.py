"""Counts of clusters in equal-area cells on the sky."""

from dataclasses import dataclass

import numpy as np

from clustercal.arrays import FloatArray, IntArray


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
