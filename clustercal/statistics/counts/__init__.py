"""The number of clusters in each sample.

Its record is each `Sample.count`, with the `Survey`'s area. This file stores those as SACC points.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from clustercal.arrays import (
    SQUARE_DEGREE,
)
from clustercal.data.samples import Sample
from clustercal.data.storage import Edit, Points, Storage, add_bins
from clustercal.errors import InputError

if TYPE_CHECKING:
    from sacc import Sacc

    from clustercal.data import DataSet


COUNTS = "cluster_counts"


def _to_sacc(file: "Sacc", data: "DataSet") -> Points | None:
    """Give the counts, with their covariance from shot noise and the error of the area."""
    survey, counts = data.survey, np.array([float(sample.count) for sample in data.samples])
    # DESC's bins have no place for a split, and its counts none for weights or for missed clusters.
    is_plain = all(each.split_index is None and each.mean_weight == 1 for each in data.samples)
    if not (survey.area and is_plain) or survey.incomplete:
        return None
    areas = survey.areas(max(sample.slice_index for sample in data.samples) + 1)
    tracers = []
    for sample in data.samples:
        i, j = sample.slice_index, sample.richness_index
        sky = f"survey_{i}" if survey.slice_areas else "survey"
        file.add_tracer("survey", sky, areas[i] / SQUARE_DEGREE)
        bins = add_bins(file, f"bin_z_{i}", f"rich_{j}", sample.z_range, sample.richness_range)
        tracers.append((sky, *bins))
    covariance = np.diag(counts) + np.outer(counts, counts) * (survey.area_error / areas.max()) ** 2
    return Points([COUNTS] * len(tracers), tracers, counts, covariance, {})


def _from_sacc(data: "DataSet", edit: Edit) -> "DataSet":
    if not edit.keep.any():
        note = "The effective area is withheld, since the counts were cut from the SACC file."
        notes = (*data.survey.notes, note)
        return replace(data, survey=replace(data.survey, area=None, notes=notes))
    if edit.value.tolist() != [sample.count for sample in data.samples]:
        raise InputError(
            "the counts have been edited or cut, but the other statistics' models rest on them. "
            "Keep all of them as they were, or none; or measure again with other [bins]."
        )
    return data


STORAGE = {
    "counts": Storage(
        "counts",
        "Set [region] area",
        _to_sacc,
        _from_sacc,
        is_editable=False,
        when_blind={
            Sample: (
                "slice_index richness_index z_range richness_range nodes window split_index "
                "split_range mean_weight",
                "count",
            )
        },
    )
}
