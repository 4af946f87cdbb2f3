"""Find the clusters that a Sunyaev-Zel'dovich catalogue also holds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from clustercal.arrays import ARCMIN, BoolArray
from clustercal.catalogs import columns as usual
from clustercal.catalogs.catalogue import Catalogue
from clustercal.catalogs.columns import as_text, find_column, need_column, passing_rows
from clustercal.catalogs.loading import CatalogueFile, read_points
from clustercal.catalogs.tables import Table, open_table
from clustercal.counting.points import unit_vectors
from clustercal.errors import InputError


@dataclass(frozen=True)
class SzFile:
    """The section [sz]."""

    file: Path | None = None
    """A catalogue, such as PSZ2, over whose counterparts Delta is averaged."""
    table: str = ""
    """As in `[clusters]`."""
    cuts: str = ""
    """As in `[clusters]`."""
    match: Literal["name", "position"] | None = None
    """`name` or `position`. Unset, it is by name if both files have names."""
    name: str = ""
    """Column of the optical counterpart's name; usually `REDMAPPER`."""
    angle_unit: Literal["degree", "radian"] | None = None
    """As in `[clusters]`."""
    ra: str = ""
    """Column of right ascension."""
    dec: str = ""
    """Column of declination."""
    z: str = ""
    """Column of redshift. A source with none matches nothing by position."""
    radius: float = 10.0
    """Matching radius in arcmin. The richest cluster within it is the match."""
    z_tolerance: float = 0.03
    """The greatest difference in redshift, over 1 + z."""


def match_sz(source: SzFile, clusters: Catalogue) -> BoolArray:
    """Say which clusters are in the SZ catalogue: by name if both have names, else by position."""
    assert source.file is not None
    with open_table(source.file, "sz", source.table) as table:
        name = find_column(table, "sz", "name", source.name, [["redmapper"]])
        named = name is not None and clusters.name is not None
        if source.match == "position" or not (named or source.match or source.name):
            return _by_position(table, source, clusters)
        if name is None or clusters.name is None:
            raise InputError(
                f"{table.path}: matching by name needs the clusters' names in both files. Set "
                "[sz] name and [clusters] name, or [sz] match = position."
            )
        chunks = passing_rows(table, "sz", [name], source.cuts, [])
        listed = np.concatenate([as_text(rows.columns[name]) for rows in chunks])
    ours, theirs = (
        np.array(["".join(name.lower().split()) for name in names.tolist()])
        for names in (clusters.name, listed)
    )
    return np.isin(ours, theirs) & (ours != "")


def _by_position(table: Table, source: SzFile, clusters: Catalogue) -> BoolArray:
    """Take the richest cluster near each SZ source. Sources without a redshift match nothing."""
    from scipy.spatial import KDTree

    redshift = need_column(table, "sz", "z", source.z, usual.REDSHIFT)
    layout = CatalogueFile(
        cuts=source.cuts, angle_unit=source.angle_unit, ra=source.ra, dec=source.dec
    )
    sources = read_points(table, "sz", layout, {"z_spec": redshift}, {})
    nearby = KDTree(unit_vectors(clusters.points).T).query_ball_point(
        unit_vectors(sources.points).T, 2 * np.sin(source.radius * ARCMIN / 2)
    )
    matched = np.zeros(len(clusters), dtype=bool)
    for near, z in zip(nearby, sources["z_spec"], strict=True):
        if near := [i for i in near if abs(clusters["z"][i] - z) < source.z_tolerance * (1 + z)]:
            matched[max(near, key=lambda i: clusters["richness"][i])] = True
    return matched
