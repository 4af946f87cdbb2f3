"""Each statistic as SACC's data points, and how a file's cuts and edits of them are taken back."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from clustercal.arrays import ARCMIN, SQUARE_DEGREE, BoolArray, FloatArray
from clustercal.data.dataset import DataSet, with_notes
from clustercal.data.samples import Sample
from clustercal.data.twopoint import nz, nz_edges
from clustercal.errors import InputError
from clustercal.statistics.cells import mean_counts
from clustercal.statistics.lensing import mean_radius
from clustercal.statistics.wtheta import Correlations
from clustercal.statistics.xi_rp_pi import SeparationRows

if TYPE_CHECKING:
    from sacc import Sacc

COUNTS, DELTA_SIGMA = "cluster_counts", "cluster_delta_sigma"
# SACC's names for pairs with no galaxy, one and two.
_SOURCES = np.array(["cluster", "clusterGalaxy", "galaxy"])
_PC2_PER_MPC2 = 1e12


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


def _tracer_names(data: DataSet) -> list[str]:
    return [*(x.name for x in data.samples), *(f"galaxies_{x.name}" for x in data.galaxies)]


def add_redshift_tracers(file: "Sacc", data: DataSet) -> None:
    """Add the distribution in true redshift of each sample of clusters or galaxies."""
    for name, tracer in zip(_tracer_names(data), data.tracers, strict=True):
        about = {"count": tracer.count}
        if isinstance(tracer, Sample):
            keys = ("z_min", "z_max", "richness_min", "richness_max")
            limits = zip(keys, (*tracer.z_range, *tracer.richness_range), strict=True)
            about |= {key: float(x) for key, x in limits if x < np.inf}
            edges, quantity = nz_edges(data.samples), "cluster_density"
        else:
            edges, quantity = nz_edges(data.galaxies), "galaxy_density"
        z = (edges[:-1] + edges[1:]) / 2
        file.add_tracer("NZ", name, z, nz(tracer, edges), quantity=quantity, metadata=about)


def _add_bins(file: "Sacc", z_name: str, richness_name: str, z: Any, richness: Any) -> list[str]:
    with np.errstate(divide="ignore"):
        file.add_tracer("bin_z", z_name, *np.array(z, float))
        file.add_tracer("bin_richness", richness_name, *np.log10(richness))
    return [z_name, richness_name]


def _pairs(
    data: DataSet, rows: Correlations | SeparationRows, statistic: str
) -> tuple[list[str], list[tuple[str, ...]]]:
    names = _tracer_names(data)
    types = [f"{each}_density_{statistic}" for each in _SOURCES[data.galaxy_ends(rows)]]
    return types, [(names[a], names[b]) for a, b in zip(rows.first, rows.second, strict=True)]


def _angles(name: str, statistic: str, _: "Sacc", data: DataSet) -> Points:
    rows: Correlations = getattr(data, name)
    tags = {key: getattr(rows, key) / ARCMIN for key in ("theta", "theta_min", "theta_max")}
    tags["npair"] = rows.pairs
    return Points(*_pairs(data, rows, statistic), rows.w, rows.covariance, tags)


def _take_angles(name: str, data: DataSet, edit: Edit) -> DataSet:
    rows: Correlations = replace(getattr(data, name).select(edit.keep), w=edit.value)
    if edit.covariance is not None:
        # A count of patches that was left as we wrote it says nothing of the new matrix.
        patches = 0 if edit.patches == rows.patches else edit.patches
        rows = replace(rows, covariance=edit.covariance, covariance_method="given", rough=None)
        rows = replace(rows, patches=patches)
    changes: dict[str, Any] = {name: rows if edit.keep.any() else None}
    if data.cross_covariance is not None and name != "galaxy_wtheta":
        between = data.cross_covariance.compress(edit.keep, axis=int(name == "cross_slices"))
        changes["cross_covariance"] = between if between.size else None
    return replace(data, **changes)


def _separations(_: "Sacc", data: DataSet) -> Points:
    measured = data.require("line_of_sight")
    rows = measured.rows
    tags = {key: getattr(rows, key) for key in ("r_min", "r_max", "pi_min", "pi_max")}
    tags["npair"] = rows.pairs
    covariance = measured.covariance if measured.factors else np.diag(measured.jackknife_error**2)
    return Points(*_pairs(data, rows, "xiRPi"), rows.xi, covariance, tags)


def _take_separations(data: DataSet, edit: Edit) -> DataSet:
    if edit.covariance is not None:
        raise InputError(
            "the covariance of xi(R, pi) has been edited, but fits build it from the factors in "
            "the metadata. Restore it, or remove the points of xi(R, pi) to fit w(theta)."
        )
    measured, keep = data.require("line_of_sight"), edit.keep
    columns = {name: each[keep] for name, each in vars(measured.rows).items()}
    if own := measured.factors:
        modes = own.modes[keep] if own.modes.size else own.modes
        own = replace(own, xi=own.xi[keep], crowding=own.crowding[keep], modes=modes)
        own = replace(own, cell=own.cell[:, keep])
    measured = replace(
        measured,
        rows=replace(SeparationRows(**columns), xi=edit.value),
        jackknife_error=measured.jackknife_error[keep],
        factors=own,
        realisations=None if measured.realisations is None else measured.realisations[:, keep],
    )
    return replace(data, line_of_sight=measured if keep.any() else None)


def _profiles(file: "Sacc", data: DataSet) -> Points:
    rows = data.require("profiles")
    bins = [
        _add_bins(file, f"stack_z_{k}", f"stack_rich_{k}", each.z_range, each.richness_range)
        for k, each in enumerate(rows.stacks)
    ]
    annuli, annulus = np.unique(np.c_[rows.r_min, rows.r_max], axis=0, return_inverse=True)
    for k, ends in enumerate(annuli):
        file.add_tracer("bin_radius", f"radius_{k}", *ends, mean_radius(*ends))
    tracers = [(*bins[i], f"radius_{k}") for i, k in zip(rows.stack, annulus, strict=True)]
    # DESC's type is for physical lengths.
    types = [DELTA_SIGMA + "_comoving" * rows.comoving] * len(tracers)
    value, covariance = rows.delta_sigma * _PC2_PER_MPC2, rows.covariance * _PC2_PER_MPC2**2
    return Points(types, tracers, value, covariance, {})


def _take_profiles(data: DataSet, edit: Edit) -> DataSet:
    rows = data.require("profiles").select(edit.keep)
    rows = replace(rows, delta_sigma=edit.value / _PC2_PER_MPC2)
    if edit.covariance is not None:
        rows = replace(rows, covariance=edit.covariance / _PC2_PER_MPC2**2)
    return replace(data, profiles=rows if edit.keep.any() else None)


def _masses(file: "Sacc", data: DataSet) -> Points:
    rows = data.require("lensing_masses")
    tracers = [
        tuple(_add_bins(file, f"mass_z_{k}", f"mass_rich_{k}", *ranges))
        for k, ranges in enumerate(zip(rows.z_ranges, rows.richness_ranges, strict=True))
    ]
    types = ["cluster_mass_log10Mean"] * len(tracers)
    return Points(types, tracers, rows.log10_mass, rows.covariance, {})


def _take_masses(data: DataSet, edit: Edit) -> DataSet:
    rows, keep = data.require("lensing_masses"), edit.keep
    rows = replace(rows, **{name: x[keep] for name, x in vars(rows).items() if np.ndim(x)})
    covariance = rows.covariance[:, keep] if edit.covariance is None else edit.covariance
    rows = replace(rows, log10_mass=edit.value, covariance=covariance)
    return replace(data, lensing_masses=rows if keep.any() else None)


def _cells(_: "Sacc", data: DataSet) -> Points:
    """Give each sample's variance between cells, with the error that it has for normal counts."""
    cells, slices = data.require("cells"), [each.slice_index for each in data.samples]
    used = cells.kind[:, slices] >= 0
    counts, n_cells = cells.counts * used, np.maximum(used.sum(axis=0), 1)
    variance = np.sum((counts - mean_counts(counts, cells.share * used)) ** 2, axis=0) / n_cells
    covariance = np.diag(2 * variance**2 * cells.redundancy[slices] / n_cells)
    tracers: list[tuple[str, ...]] = [(each.name,) for each in data.samples]
    return Points(["cluster_counts_cellVariance"] * len(tracers), tracers, variance, covariance, {})


def _take_cells(data: DataSet, edit: Edit) -> DataSet:
    """Keep the cells only if all samples are left, since they are fitted together."""
    if not np.allclose(edit.value, _cells(None, data).value[edit.keep], rtol=1e-9):
        raise InputError(
            "the variance in cells has been edited, but fits use the cells themselves, which are "
            "in the metadata. Restore its points, or remove them."
        )
    return data if edit.keep.all() else replace(data, cells=None)


def _counts(file: "Sacc", data: DataSet) -> Points:
    """Give the counts, with their covariance from shot noise and the error of the area."""
    survey, counts = data.survey, np.array([float(sample.count) for sample in data.samples])
    areas = survey.areas(max(sample.slice_index for sample in data.samples) + 1)
    tracers = []
    for sample in data.samples:
        i, j = sample.slice_index, sample.richness_index
        sky = f"survey_{i}" if survey.slice_areas else "survey"
        file.add_tracer("survey", sky, areas[i] / SQUARE_DEGREE)
        bins = _add_bins(file, f"bin_z_{i}", f"rich_{j}", sample.z_range, sample.richness_range)
        tracers.append((sky, *bins))
    covariance = np.diag(counts) + np.outer(counts, counts) * (survey.area_error / areas.max()) ** 2
    return Points([COUNTS] * len(tracers), tracers, counts, covariance, {})


def _take_counts(data: DataSet, edit: Edit) -> DataSet:
    if not edit.keep.any():
        note = "The effective area is withheld, since the counts were cut from the SACC file."
        return with_notes(replace(data, survey=replace(data.survey, area=None)), [note])
    if edit.value.tolist() != [sample.count for sample in data.samples]:
        raise InputError(
            "the counts have been edited or cut, but the other statistics' models rest on them. "
            "Keep all of them as they were, or none; or measure again with other [bins]."
        )
    return data


class Statistic(NamedTuple):
    """How a statistic becomes points, adding any tracers of theirs to a file, and comes back.

    If it is `editable`, the points are the only copy of its values.
    """

    points: Callable[["Sacc", DataSet], Points]
    take: Callable[[DataSet, Edit], DataSet]
    editable: bool = True


def _angular(name: str, statistic: str = "xi") -> Statistic:
    return Statistic(partial(_angles, name, statistic), partial(_take_angles, name))


# By their fields of DataSet. The first rows of `galaxy_wtheta` share the points of `wtheta`.
SACC_STATISTICS = {
    "wtheta": _angular("wtheta"),
    "galaxy_wtheta": _angular("galaxy_wtheta"),
    "cross_slices": _angular("cross_slices", "xi_notFitted"),
    "line_of_sight": Statistic(_separations, _take_separations),
    "profiles": Statistic(_profiles, _take_profiles),
    "lensing_masses": Statistic(_masses, _take_masses),
    "cells": Statistic(_cells, _take_cells, editable=False),
    "counts": Statistic(_counts, _take_counts, editable=False),
}


def holds(data: DataSet, name: str) -> bool:
    """Say whether a data set has one of the `SACC_STATISTICS`."""
    if name != "counts":
        return getattr(data, name) is not None
    # DESC's bins have no place for a split, and its counts none for weights or for missed clusters.
    plain = all(each.split_index is None and each.mean_weight == 1 for each in data.samples)
    return bool(data.survey.area) and plain and not data.survey.incomplete
