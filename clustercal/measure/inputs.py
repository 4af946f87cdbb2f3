"""Read every file that a config names."""

from dataclasses import dataclass, field, replace

from clustercal.arrays import BoolArray
from clustercal.catalogs import Catalogue
from clustercal.catalogs.conditions import read_condition_map
from clustercal.catalogs.footprint import Footprint, footprint_for, without_galactic_plane
from clustercal.catalogs.healpix import SkyMap
from clustercal.catalogs.lensing import read_profiles
from clustercal.catalogs.loading import (
    GalaxySurvey,
    read_clusters,
    read_galaxies,
    read_randoms,
    read_uncut,
    split_by_redshift,
)
from clustercal.catalogs.members import match_sz, member_radius
from clustercal.catalogs.selection import (
    above_limit,
    read_area_curve,
    read_completeness,
    read_selection,
)
from clustercal.catalogs.tables import reading
from clustercal.data.survey import AreaCurve, Completeness, Limit, NoiseMap
from clustercal.errors import InputError
from clustercal.measure.settings import Settings
from clustercal.statistics.base import all_statistics
from clustercal.statistics.lensing import Profiles
from clustercal.statistics.lensing.stacking import check_sources


@dataclass(frozen=True, eq=False)
class Inputs:
    """A survey in memory, before any cut by region or bins.

    It needs `randoms`, a `footprint` or both. `maps` has the map of each condition, by name, and
    `in_sz` says which clusters an SZ catalogue holds. `uncut` has the file's rows before any cuts,
    and `without_z` the clusters that lack a redshift.
    """

    clusters: Catalogue
    randoms: Catalogue | None = None
    footprint: Footprint | None = None
    maps: dict[str, SkyMap] = field(default_factory=dict)
    in_sz: BoolArray | None = None
    area_curve: AreaCurve | None = None
    profiles: Profiles | None = None
    completeness: Completeness | None = None
    galaxies: GalaxySurvey | None = None
    uncut: Catalogue | None = None
    limit: Limit | None = None
    noise: NoiseMap | None = None
    without_z: Catalogue | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        """A line for each catalogue that came from a file, which says how it was read."""
        catalogues = {"Clusters": self.clusters, "Randoms": self.randoms}
        if other := self.galaxies:
            catalogues |= {"Galaxies": other.galaxies, "Galaxies' randoms": other.randoms}
        return tuple(f"{name}: {x.read_as}" for name, x in catalogues.items() if x and x.read_as)


def read_inputs(settings: Settings) -> Inputs:
    """Read and check the files, the small ones first."""
    source, split = settings.randoms, settings.bins.split
    if source.file is None and source.footprint is None:
        raise InputError(
            "[randoms] needs a file, or a footprint to draw randoms in. If you have neither, set "
            "footprint = auto."
        )
    for path in settings.input_files:
        with reading(path):
            pass
    if settings.shear.file:
        n_slices, _, n_richness = settings.bins.shape
        check_sources(settings.shear, settings.lensing, n_slices * n_richness)
    conditions = settings.conditions.items()
    shared = {c.column: f"condition_{name}.column" for name, c in conditions if c.column}
    if shared and source.file is None:
        raise InputError(
            f"A condition is the column {next(iter(shared))}, which randoms drawn in a footprint "
            "do not have. Give it as a map, or set [randoms] file."
        )
    split = "" if split.lower() == "delta" else split
    statistics = all_statistics(settings.own.statistics)
    signals = {column: "own.statistics" for each in statistics for column in each.columns}
    table = read_selection(settings.selection, settings.bins.redshift)
    patch = settings.selection.patch if table and len(table.names) > 1 else "none"
    with_z, without_z = settings.clusters, None
    if table or settings.selection.unbinned:
        with_z, without_z = split_by_redshift(settings.clusters)
    clusters = read_clusters(
        with_z,
        signals | shared | ({split: "bins.split"} if split else {}),
        identifiers=settings.members.file is not None,
        names=settings.sz.file is not None,
        patch=patch,
    )
    if settings.members.file:
        radius, dropped = member_radius(settings.members, clusters)
        clusters = replace(clusters, member_radius=radius, dropped=(*clusters.dropped, *dropped))
    footprint = None
    if source.footprint:
        mask = source.map_file(source.footprint, "randoms")
        footprint = footprint_for(clusters, mask, source.veto, source.min_coverage)
        # The patches of a selection function describe any thinning themselves.
        if source.is_auto and not (table and len(table.names) > 1):
            footprint = without_galactic_plane(footprint, clusters)
    randoms = read_randoms(source, shared, if_present=split, patch=patch) if source.file else None
    is_placed = any(each and each.patch is not None for each in (clusters, randoms))
    if patch.lower() not in ("", "none") and not is_placed:
        raise InputError(f"No clusters or randoms have a column {patch}. Change [selection] patch.")
    if isinstance(table, Limit):
        clusters = above_limit(clusters, table)
    area_file, found = settings.region.area_file, settings.region.completeness_file
    slices = settings.bins.redshift
    has_area = settings.region.area or area_file or (footprint and footprint.measures_area)
    return Inputs(
        completeness=read_completeness(found, clusters["richness"], slices) if found else None,
        area_curve=read_area_curve(area_file, slices) if area_file else None,
        profiles=read_profiles(settings.lensing, clusters),
        clusters=clusters,
        uncut=read_uncut(settings.clusters) if has_area else None,
        in_sz=match_sz(settings.sz, clusters) if settings.sz.file else None,
        footprint=footprint,
        maps={name: read_condition_map(name, c) for name, c in conditions if c.map},
        randoms=randoms,
        limit=table if isinstance(table, Limit) else None,
        noise=table if isinstance(table, NoiseMap) else None,
        without_z=without_z or None,
        galaxies=read_galaxies(settings.galaxies),
    )
