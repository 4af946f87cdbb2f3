"""Read a survey's selection function, and make its clusters and randoms follow it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import scipy  # loads scipy.spatial, which is slow to import, on first use

from clustercal.arrays import SQUARE_DEGREE, FloatArray, IntArray
from clustercal.catalogs import Catalogue
from clustercal.catalogs.columns import row_list
from clustercal.catalogs.tables import NumberTable
from clustercal.counting.points import random_keys, unit_vectors
from clustercal.data.survey import AreaCurve, Completeness, Limit, NoiseMap, PatchTable
from clustercal.errors import InputError

_WHOLE_SKY = 41253.5  # square degrees, rounded up


@dataclass(frozen=True)
class SelectionFiles:
    """The section [selection]: [which clusters are found](gas.md), and how they are counted."""

    limit: Path | None = None
    """A table of `z` and `limit`, the least observable that is found. Optional: `width`, that of a
    soft edge in ln(observable); `patch` and its `area` in square degrees."""
    noise: Path | None = None
    """In place of `limit`, where the observable is a signal-to-noise ratio: a table of `patch`,
    `area` and `noise` (or its inverse, `depth_factor`). Optional: `size`, theta_500 in arcmin."""
    relation: Literal["planck", "spt"] | None = None
    """With `noise`: the signal, which is `planck`'s Y_500 in square arcmin or `spt`'s zeta."""
    patch: str = ""
    """Column of the clusters or randoms that names their patch. Unset, it is `patch` or `field`."""
    unbinned: bool = False
    """Keep each cluster's observable and redshift, for the unbinned likelihood. The data vector is
    then as private as the catalogue."""

    def __post_init__(self) -> None:
        if self.limit and self.noise:
            raise InputError(
                "[selection] has both limit and noise. Keep one: the threshold in signal-to-noise "
                "is the first edge of [bins] richness."
            )
        if bool(self.noise) != bool(self.relation):
            raise InputError("[selection] noise and relation go together. Set both, or neither.")

    @property
    def file(self) -> Path | None:
        """The table of the selection function, if there is one."""
        return self.limit or self.noise


def read_selection(source: SelectionFiles, z_edges: Sequence[float]) -> Limit | NoiseMap | None:
    """Read the table that the section names, if any."""
    if source.file is None:
        return None
    table = NumberTable(source.file, "selection", 200_000)
    return _noise_map(table, source.relation) if source.relation else _limit(table, z_edges)


def _limit(table: NumberTable, z_edges: Sequence[float]) -> Limit:
    z = table.get("z", 0, 20, "the redshift") if "z" in table.names else None
    columns = [table.get("limit", 0, 1e60, "the least observable found, in the catalogue's unit")]
    if "width" in table.names:
        columns.append(table.get("width", 0, 2, "the width of the limit in ln(observable)"))
    ends = z_edges[0], z_edges[-1]
    grid = np.union1d(ends, np.clip([] if z is None else z, *ends))
    names, area, values = _by_patch(table, z, grid, columns)
    width = values[1] if len(values) > 1 else 0 * values[0]
    return Limit(names, grid, values[0], width, area=area)


def _noise_map(table: NumberTable, relation: str) -> NoiseMap:
    if "depth_factor" in table.names and "noise" not in table.names:
        noise = 1 / table.get("depth_factor", 1e-30, 1e30, "the factor on the signal")
    else:
        noise = table.get("noise", 1e-30, 1e30, "the rms noise, in the unit of the signal")
    size = None
    if "size" in table.names:
        size = table.get("size", 1e-3, 1e4, "the filter's theta_500 in arcmin")
    grid = np.ones(1) if size is None else np.unique(size)
    names, area, [values] = _by_patch(table, size, grid, [noise])
    return NoiseMap(names, grid, values, relation, area=area)


def _by_patch(
    table: NumberTable, x: FloatArray | None, grid: FloatArray, columns: list[FloatArray]
) -> tuple[tuple[str, ...], FloatArray | None, FloatArray]:
    """Return the patches' names and areas, and columns against `x` as [column, patch, grid]."""
    must_span = "z" in table.used  # A size beyond the table takes the nearest; a redshift may not.
    x = np.zeros(len(columns[0])) if x is None else x
    key = table.first("patch", "field")
    area_key = table.first("area", "area_deg2", "square_degrees")
    labels = table.words(key, "the patch's name", blanks=True) if key else [""] * len(x)
    names, first, patch = np.unique(labels, return_index=True, return_inverse=True)
    area = None
    if area_key or len(names) > 1:
        each = table.get(area_key or "area", 1e-9, _WHOLE_SKY, "the patch's square degrees")
        table.refuse(each != each[first][patch], "the area changes", "Give one for each patch.")
        if each[first].sum() > _WHOLE_SKY:
            raise InputError(f"{table.path}: its areas exceed the sky. Give square degrees.")
        area = each[first] * SQUARE_DEGREE
    table.refuse_unused("width|sigma|area|frac|patch|theta|redshift", "Rename or remove them.")
    values = np.empty((len(columns), len(names), len(grid)))
    for index in range(len(names)):
        rows = np.flatnonzero(patch == index)
        rows = rows[np.argsort(x[rows])]
        if len(twice := rows[1:][np.diff(x[rows]) == 0]):
            raise InputError(f"{table.path}: {row_list(twice)} repeat an earlier one. Keep one.")
        if must_span and (x[rows[0]] > grid[0] or x[rows[-1]] < grid[-1]):
            raise InputError(
                f"{table.path}: must span all slices, from z = {grid[0]:g} to {grid[-1]:g}, in "
                "every patch. Extend it, or narrow [bins] redshift."
            )
        values[:, index] = [np.interp(grid, x[rows], each[rows]) for each in columns]
    return tuple(names.tolist()), area, values


def read_area_curve(path: Path, z_edges: Sequence[float]) -> AreaCurve:
    """Read the columns ``z`` and ``square_degrees``, which must span the slices."""
    table = NumberTable(path, "region", 10_000)
    z = table.get("z", 0, 8, "the redshift")
    area = table.get("square_degrees", 0, 41253, "the effective area at that redshift")
    table.refuse(np.diff(z, prepend=-1) <= 0, "z does not rise", "Sort the rows, each z once.")
    table.refuse_unused("frac", "Put them into square_degrees, and remove their columns.")
    curve = AreaCurve(z, area * SQUARE_DEGREE)
    if z[0] > z_edges[0] or z[-1] < z_edges[-1] or not curve.slice_means(np.array(z_edges)).all():
        raise InputError(
            f"{path}: must give an area for all slices, from z = {z_edges[0]:g} to "
            f"{z_edges[-1]:g}. Extend it, or narrow [bins] redshift."
        )
    return curve


def read_completeness(path: Path, richness: FloatArray, z_edges: Sequence[float]) -> Completeness:
    """Read the columns ``richness``, ``completeness`` and, if it varies with redshift, ``z``.

    `richness` holds the catalogue's own values, which show the unit that the table must have.
    """
    table = NumberTable(path, "region", 100_000)
    chance = table.get("completeness", 0, 1, "the fraction of clusters that are found")
    values = table.get("richness", 1e-30, 1e30, "the observable, in the catalogue's unit")
    z = table.get("z", 0, 8, "the redshift") if "z" in table.names else np.zeros(len(values))
    table.refuse_unused("purity", "Give completeness / purity as completeness, and remove them.")
    (z, row), (values, column) = (np.unique(each, return_inverse=True) for each in (z, values))
    if not len(chance) == len(z) * len(values) == len(np.unique(row * len(values) + column)):
        raise InputError(f"{path}: must have one row for each z with each richness. Complete it.")
    if values[0] > richness.max() or values[-1] < richness.min():
        raise InputError(
            f"{path}: richness spans {values[0]:.3g} to {values[-1]:.3g}, and the clusters "
            f"{richness.min():.3g} to {richness.max():.3g}. Give it in their unit."
        )
    if len(z) > 1 and (z[0] > z_edges[0] or z[-1] < z_edges[-1]):
        raise InputError(
            f"{path}: must span all slices, from z = {z_edges[0]:g} to {z_edges[-1]:g}. Extend it, "
            "or narrow [bins] redshift."
        )
    return Completeness(z, values, chance[np.lexsort((column, row))].reshape(len(z), -1))


def _patch_numbers(points: Catalogue, table: PatchTable) -> IntArray:
    """Return the place in the table of the patch that each point names."""
    if (unknown := ~np.isin(points["patch"], table.names)).any():
        raise InputError(
            f"{points.source}: the selection function has no patch {points['patch'][unknown][0]}. "
            "Add it, cut those rows, or change [selection] patch."
        )
    return np.searchsorted(table.names, points["patch"])


def above_limit(clusters: Catalogue, limit: Limit) -> Catalogue:
    """Leave out the clusters that the limit rules out: in their own patch, or else in all."""
    chance = limit.chances(clusters["richness"], clusters["z"])
    if clusters.patch is not None:
        chance = chance[_patch_numbers(clusters, limit), np.arange(len(clusters))][np.newaxis]
    sliced = (clusters["z"] >= limit.grid[0]) & (clusters["z"] < limit.grid[-1])
    return clusters.without(sliced & (chance.max(axis=0) < 1e-6), "clusters lie below the limit")


def is_unplaced(table: PatchTable, clusters: Catalogue, randoms: Catalogue | None) -> bool:
    """Say whether the selection varies over the sky, and nothing shows the randoms where."""
    follows = randoms is not None and (randoms.z is not None or randoms.patch is not None)
    return len(table.names) > 1 and clusters.patch is None and not follows


def following_randoms(
    randoms: Catalogue, table: Limit | NoiseMap, clusters: Catalogue, placed: Catalogue
) -> Catalogue:
    """Weight uniform randoms by the number of `clusters` that their patch would find.

    A random that names no patch lies in that of the nearest of the clusters in `placed`.

    Notes
    -----
    Under a limit, each random takes a cluster's observable and redshift. Its weight is the chance
    of finding that cluster there, over the mean chance on the sky. Under noise, the counts above a
    signal-to-noise q fall as q^-k, and so go as noise^-k. Hill (1975) gives k.
    """
    if randoms.patch is not None:
        patch = _patch_numbers(randoms, table)
    else:
        tree = scipy.spatial.KDTree(unit_vectors(placed.points).T)
        patch = _patch_numbers(placed, table)[tree.query(unit_vectors(randoms.points).T)[1]]
    changes: dict[str, Any] = {}
    if isinstance(table, NoiseMap):
        slope = 1 / np.mean(np.log(clusters["richness"] / clusters["richness"].min()))
        noise = np.median(table.value / np.median(table.value, axis=0), axis=1)
        weight = noise[patch] ** -slope
    else:
        parent = random_keys(randoms.points, seed=0) % len(clusters)
        if randoms.z is None:
            changes = {name: clusters[name][parent] for name in ("richness", "z")}
        richness, z = (changes.get(name, getattr(randoms, name)) for name in ("richness", "z"))
        weight, mean = np.zeros((2, len(randoms)))
        for index, share in enumerate(table.shares):
            [chance] = table.chances(richness, z, [index])
            weight, mean = np.where(patch == index, chance, weight), mean + share * chance
        weight /= np.maximum(mean, 1e-300)
    return replace(randoms, weight=randoms["weight"] * weight, **changes).select(weight > 0)
