"""Merge the rows of xi(R, pi) that hold few pairs, so that their errors are nearly Gaussian."""

from dataclasses import dataclass

import numpy as np

from clustercal.arrays import BoolArray, FloatArray, IntArray
from clustercal.data import DataSet
from clustercal.data.samples import layers
from clustercal.judgements import FEWEST_PAIRS_IN_A_ROW
from clustercal.statistics.xi_rp_pi import LineOfSight

# More rows than this would make a likelihood slow, and add next to nothing.
MOST_ROWS = 2000
_ENTRIES_AT_ONCE = 2_000_000  # of the covariance, to bound the memory


@dataclass(frozen=True, eq=False)
class Merging:
    """Weighted means of rows. Those in `order`, from each of `starts` to the next, make one."""

    order: IntArray
    starts: IntArray
    weight: FloatArray

    def __call__(self, values: FloatArray) -> FloatArray:
        """Merge the last axis."""
        return np.add.reduceat(values.take(self.order, -1) * self.weight, self.starts, axis=-1)

    def covariance(self, measured: LineOfSight) -> FloatArray:
        """Return the covariance of the merged rows, without holding that of all rows at once."""
        every = np.arange(len(measured.rows.xi))
        parts = np.array_split(every, 1 + len(every) ** 2 // _ENTRIES_AT_ONCE)
        half = np.vstack([self(measured.covariance_of(part[:, None], every)) for part in parts])
        return self(half.T)


@dataclass(frozen=True, eq=False)
class FittedSeparations:
    """How xi(R, pi) is fitted: the merging of its rows, and their `covariance`.

    That includes the `mask_modes`, which are indexed [row before merging, mode].
    """

    merge: Merging
    mask_modes: FloatArray
    covariance: FloatArray


def _starts(cell: IntArray, pairs: FloatArray, fewest: float) -> IntArray:
    """Cut each cell's rows, which rise in pairs, into runs that each hold enough."""
    starts, held = [], fewest
    for index, (new, count) in enumerate(zip(np.diff(cell, prepend=-1), pairs, strict=True)):
        if new or held >= fewest:
            starts.append(index)
            held = 0.0
        held += count
    return np.array(starts)


def merge_sparse_rows(data: DataSet, keep: BoolArray) -> Merging:
    """Merge rows of the same slices, R and pi, until each expects enough pairs or has them all.

    The choice and the weights follow the smooth fit behind the covariance, and so no row's noise.
    """
    measured: LineOfSight = data.require("line_of_sight")
    rows, slices = measured.rows, layers(data.tracers)
    labels = np.c_[slices[rows.first], slices[rows.second], rows.r_min, rows.pi_min]
    cell = np.unique(labels, axis=0, return_inverse=True)[1]
    one_plus_xi = 1 + np.maximum(measured.analytic.xi, 0)
    pairs = one_plus_xi / rows.shot_variance
    order = np.lexsort((pairs, cell))
    order = order[keep[order]]
    fewest, most = FEWEST_PAIRS_IN_A_ROW, max(MOST_ROWS, 2 * len(np.unique(cell[order])))
    while len(starts := _starts(cell[order], pairs[order], fewest)) > most:
        fewest *= 2
    bias = measured.analytic.bias
    weight = (bias[rows.first] * bias[rows.second] / (rows.shot_variance * one_plus_xi))[order]
    sizes = np.diff(starts, append=len(order))
    return Merging(order, starts, weight / np.repeat(np.add.reduceat(weight, starts), sizes))
