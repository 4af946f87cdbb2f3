"""The number of clusters in each sample.

Its record is each `Sample.count`, with the `Survey`'s area. This file stores those as SACC points,
with any covariance that such a file supplies.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from clustercal.arrays import SQUARE_DEGREE, FloatArray, is_positive_definite
from clustercal.data.samples import Sample
from clustercal.data.storage import Edit, Points, Storage, add_bins
from clustercal.errors import InputError

if TYPE_CHECKING:
    from sacc import Sacc

    from clustercal.data import DataSet


COUNTS = "cluster_counts"


@dataclass(frozen=True, eq=False)
class CountsCovariance:
    """A covariance of the counts that came with them, and takes the place of the model's.

    It is kept in ratios, so that it follows counts that are blinded or simulated.

    Attributes
    ----------
    over_shot_noise
        [sample, sample]. The covariance over the root of the product of the two counts.
    with_profiles
        [sample, row]. The correlation with each row of the lensing profiles, unless it is all 0.
    """

    over_shot_noise: FloatArray
    with_profiles: FloatArray | None = None

    def matrix(self, data: "DataSet") -> FloatArray:
        """Return the covariance of the counts, and then of any profiles that correlate."""
        counts = self.over_shot_noise * np.outer(noise := _shot_noise(data), noise)
        if self.with_profiles is None or data.profiles is None:
            return counts
        between = self.with_profiles * np.outer(np.sqrt(np.diag(counts)), data.profiles.error)
        return np.block([[counts, between], [between.T, data.profiles.covariance]])


def _shot_noise(data: "DataSet") -> FloatArray:
    return np.sqrt([max(each.count, 1) for each in data.samples])


def with_covariance(data: "DataSet", matrix: FloatArray) -> "DataSet":
    """Return `data` with a file's covariance of its counts, and then of any profiles in any unit.

    Shot noise alone is left to the model, which adds the sample variance that it lacks.
    """
    size, noise = len(data.samples), _shot_noise(data)
    own, between = np.hsplit(matrix[:size], [size])
    if not between.any() and np.allclose(own, np.diag([each.count for each in data.samples])):
        return replace(data, counts_covariance=None)
    with np.errstate(invalid="ignore", divide="ignore"):  # `_check_covariance` refuses the result.
        error = np.sqrt(np.diag(matrix))
        correlation = between / np.outer(error[:size], error[size:]) if between.any() else None
    record = CountsCovariance(own / np.outer(noise, noise), correlation)
    return replace(data, counts_covariance=record)


def _check_covariance(data: "DataSet", where: str) -> None:
    if (record := data.counts_covariance) is None:
        return
    size, rows, between = len(data.samples), data.profiles, record.with_profiles
    fits = record.over_shot_noise.shape == (size, size) and (
        rows is None or between is None or between.shape == (size, len(rows.stack))
    )
    with np.errstate(invalid="ignore"):
        if not (fits and is_positive_definite(record.matrix(data))):
            raise InputError(
                f"{where}: the covariance of the counts, with that of any profiles, is of other "
                "rows, or is not symmetric and positive definite. Mend it in the SACC file."
            )


@dataclass(frozen=True, eq=False)
class Unbinned:
    """Each cluster's observable, redshift (NaN if it has none) and weight.

    They are all those within the slices and `richness_edges`. The model is tabulated on the grids.
    """

    richness: FloatArray
    z: FloatArray
    weight: FloatArray
    richness_edges: tuple[float, ...]
    ln_richness_grid: FloatArray
    z_grid: FloatArray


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
    ),
    "unbinned": Storage(
        "values of single clusters",
        "Measure again with [selection] unbinned = T",
        lambda *_: None,
        lambda data, _: data,
    ),
    # It has no points of its own: `sacc_file` writes it in the rows of the counts and profiles.
    "counts_covariance": Storage(
        "covariance of the counts",
        "Give one in a SACC file",
        lambda *_: None,
        lambda data, _: data,
        check=_check_covariance,
        when_blind={CountsCovariance: ("over_shot_noise with_profiles", "")},
    ),
}
