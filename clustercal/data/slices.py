"""Correlations between whole redshift slices, from the rows of their samples."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.data.contents import Correlations, Sample


def whole_slices(samples: Sequence[Sample], rows: Correlations) -> tuple[Correlations, FloatArray]:
    """Average the cross-slice rows over richness, for each two slices and each angle.

    Returns
    -------
    merged
        Its `first` and `second` index slices, not samples.
    matrix
        ``merged.w = matrix @ rows.w``; apply it to a model of `rows` too.

    Notes
    -----
    Each pair of samples counts by the product of their summed weights. Where a slice's samples
    share their randoms, this is exactly the estimate from the undivided slices.
    """
    slice_of = np.array([sample.slice_index for sample in samples])
    total = np.array([sample.count * sample.mean_weight for sample in samples])
    near, far = np.sort([slice_of[rows.first], slice_of[rows.second]], axis=0)
    labels = np.column_stack([near, far, rows.angle_bin])
    kinds = np.unique(labels[near != far], axis=0)
    belongs = (kinds[:, np.newaxis] == labels).all(axis=2)
    matrix = belongs * total[rows.first] * total[rows.second]
    matrix /= matrix.sum(axis=1, keepdims=True)
    example = belongs.argmax(axis=1)
    merged = replace(
        rows,
        first=kinds[:, 0],
        second=kinds[:, 1],
        angle_bin=kinds[:, 2],
        theta_min=rows.theta_min[example],
        theta_max=rows.theta_max[example],
        w=matrix @ rows.w,
        pairs=belongs @ rows.pairs,
        covariance=matrix @ rows.covariance @ matrix.T,
        analytic=None,
    )
    return merged, matrix
