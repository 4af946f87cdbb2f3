"""Read every file that a config names, and choose the clusters that are measured."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from clustercal.arrays import BoolArray, FloatArray
from clustercal.catalogs import Catalogue, loading, selection
from clustercal.catalogs.columns import RICHNESS as USUAL_NAMES
from clustercal.catalogs.columns import plain, row_list
from clustercal.catalogs.conditions import read_condition_map
from clustercal.catalogs.footprint import Footprint, footprint_for, is_auto, without_galactic_plane
from clustercal.catalogs.healpix import SkyMap
from clustercal.catalogs.lensing import read_profiles
from clustercal.catalogs.members import concentration, match_sz, member_radius
from clustercal.catalogs.tables import reading
from clustercal.counting.samples import Bins, FilledBins, bin_index, for_rounded_values
from clustercal.data import samples
from clustercal.data.samples import PIVOT_RICHNESS, PIVOT_Z, RICHNESS, Proxy
from clustercal.data.survey import AreaCurve, Completeness, Limit, NoiseMap
from clustercal.errors import InputError
from clustercal.measure.settings import Settings
from clustercal.parameters import ALPHA, BETA, BOOST, BOOST_RICHNESS_SLOPE, BOOST_Z_SLOPE, LN_A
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
    galaxies: loading.GalaxySurvey | None = None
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


def is_on_sky(
    points: Catalogue, inputs: Inputs, settings: Settings, z: FloatArray | None = None
) -> BoolArray:
    """Say which points lie within the region and the footprint; given `z`, within its depth too."""
    inside = settings.region.contains(points.ra, points.dec)
    if inputs.footprint:
        inside &= inputs.footprint.allows(points.ra, points.dec, z)
    return inside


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
    table = selection.read_selection(settings.selection, settings.bins.redshift)
    patch = settings.selection.patch if table and len(table.names) > 1 else "none"
    with_z, without_z = settings.clusters, None
    if table or settings.selection.unbinned:
        with_z, without_z = loading.split_by_redshift(settings.clusters)
    clusters = loading.read_clusters(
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
        if is_auto(source.footprint) and not (table and len(table.names) > 1):
            footprint = without_galactic_plane(footprint, clusters)
    randoms = None
    if source.file:
        randoms = loading.read_randoms(source, shared, if_present=split, patch=patch)
    is_placed = any(each and each.patch is not None for each in (clusters, randoms))
    if patch.lower() not in ("", "none") and not is_placed:
        raise InputError(f"No clusters or randoms have a column {patch}. Change [selection] patch.")
    if isinstance(table, Limit):
        clusters = selection.above_limit(clusters, table)
    area_file, found = settings.region.area_file, settings.region.completeness_file
    richness, slices = clusters["richness"], settings.bins.redshift
    has_area = settings.region.area or area_file or (footprint and footprint.measures_area)
    return Inputs(
        completeness=selection.read_completeness(found, richness, slices) if found else None,
        area_curve=selection.read_area_curve(area_file, slices) if area_file else None,
        profiles=read_profiles(settings.lensing, clusters),
        clusters=clusters,
        uncut=loading.read_uncut(settings.clusters) if has_area else None,
        in_sz=match_sz(settings.sz, clusters) if settings.sz.file else None,
        footprint=footprint,
        maps={name: read_condition_map(name, c) for name, c in conditions if c.map},
        randoms=randoms,
        limit=table if isinstance(table, Limit) else None,
        noise=table if isinstance(table, NoiseMap) else None,
        without_z=without_z or None,
        galaxies=loading.read_galaxies(settings.galaxies),
    )


# --------------------------------------------------------------------------------------------------
# Choose the clusters that are measured, put each in its sample, and describe their observable.

Labels = NDArray[np.int16]

# The median of any optical finder's number of galaxies lies within these.
_GALAXIES = (4.0, 200.0)
# A given pivot may lie this factor beyond the clusters. Further off, it is in another unit.
_PIVOT_REACH = 4.0


def select_clusters(
    clusters: Catalogue, footprint: Footprint | None, settings: Settings
) -> tuple[Catalogue, Bins]:
    """Return the clusters to measure, in a fixed order, and the bins with their split's edges."""
    bins, source = settings.bins, clusters.source
    clusters = replace(clusters, row=clusters["row"])
    clusters = clusters.select(np.lexsort((clusters["z"], clusters.dec, clusters.ra)))
    inside = settings.region.contains(clusters.ra, clusters.dec)
    clusters = clusters.without(~inside, "clusters lie outside [region]")
    for key, quantity in (("redshift", "z"), ("richness", "richness")):
        beyond = bin_index(clusters[quantity], getattr(bins, key)) < 0
        clusters = clusters.without(beyond, f"clusters lie outside [bins] {key}")
    clusters = clusters.without(clusters["weight"] == 0, "clusters have no weight")
    if footprint is not None:
        clusters = _in_footprint(clusters, footprint, settings)
    if not len(clusters):
        why = "; ".join(f"{lost.count:,} {lost.reason}" for lost in clusters.dropped)
        raise InputError(f"{source}: no clusters are left to measure ({why}). Change the cuts.")
    bins = for_rounded_values(bins, clusters["richness"], clusters["z"])
    if clusters.member_radius is not None:
        clusters = _with_delta(clusters, settings)
    if bins.split:
        clusters, bins = _with_split(clusters, bins)
    alone = sample_labels(clusters, bins)[0] < 0
    return clusters.without(alone, "clusters are alone in a bin that is left out"), bins


def filled_bins(clusters: Catalogue, footprint: Footprint | None, settings: Settings) -> Bins:
    """Return the config's bins, less those that hold under two clusters."""
    clusters, bins = select_clusters(clusters, footprint, settings)
    counts = np.bincount(sample_labels(clusters, bins)[0], minlength=len(bins.places))
    filled = counts.reshape(bins.shape) > 1
    slices = np.flatnonzero(filled.any(axis=(1, 2)))
    # Slices must adjoin, so an empty one between two others is refused later, as without a limit.
    if filled.all() or not len(slices) or np.ptp(slices) >= len(slices):
        return settings.bins
    return FilledBins.of(settings.bins, filled)


def _in_footprint(clusters: Catalogue, footprint: Footprint, settings: Settings) -> Catalogue:
    outside = footprint.outside(clusters.ra, clusters.dec)
    check_few_outside(clusters, outside, footprint.source, settings)
    clusters = clusters.without(outside, "clusters lie outside the footprint")
    vetoed = footprint.vetoed(clusters.ra, clusters.dec)
    clusters = clusters.without(vetoed, "clusters are vetoed, or under min_coverage")
    too_far = clusters["z"] >= footprint.z_max(clusters.ra, clusters.dec)
    return clusters.without(too_far, "clusters lie beyond the footprint's ZMAX")


def check_few_outside(
    clusters: Catalogue, outside: BoolArray, what: str, settings: Settings
) -> None:
    """Refuse to drop more clusters than a mask's ragged edge explains."""
    if outside.sum() > settings.region.max_outside * len(clusters):
        raise InputError(
            f"{clusters.source}: {outside.sum():,} of {len(clusters):,} clusters "
            f"({outside.mean():.1%}) lie outside {what}: {row_list(clusters['row'][outside])}. "
            "Check that the files belong together, that RA and Dec are not swapped and that a "
            "map's ordering and frame are right. To measure only where they overlap, set "
            "[region] max_outside = 1."
        )


def _with_delta(clusters: Catalogue, settings: Settings) -> Catalogue:
    radius = clusters["member_radius"]
    if np.any(lonely := ~(radius > 0)):
        raise InputError(
            f"{settings.members.file}: no members, or none off centre, for the clusters in "
            f"{row_list(clusters['row'][lonely])} of {clusters.source}. Check [members] id and "
            "[clusters] id, or leave those clusters out with [clusters] cuts."
        )
    delta, slices = np.zeros(len(clusters)), bin_index(clusters["z"], settings.bins.redshift)
    for rows in (slices == index for index in np.unique(slices)):
        delta[rows] = concentration(radius[rows], clusters["richness"][rows], clusters["z"][rows])
    return replace(clusters, delta=delta)


def _with_split(clusters: Catalogue, bins: Bins) -> tuple[Catalogue, Bins]:
    if bins.split.lower() == "delta":
        require_delta(clusters, "[bins] split = delta")
        clusters = replace(clusters, columns=clusters.columns | {bins.split: clusters["delta"]})
    values = clusters.columns[bins.split]
    if bins.split_quantiles:
        levels = np.linspace(0, 1, bins.split_quantiles + 1)[1:-1]
        # An edge on a single-precision 0.3 must be 0.3, not 0.30000001.
        written = (values.astype(str) if values.itemsize == 4 else values).astype(float)
        edges = np.quantile(written, levels)
        if len(np.unique([written.min(), *edges])) < bins.split_quantiles:
            raise InputError(
                f"{clusters.source}: {bins.split} has too few distinct values for "
                f"{bins.split_quantiles} quantiles. Set [bins] split_edges instead."
            )
        bins = replace(bins, split_quantiles=None, split_edges=(-np.inf, *edges.tolist(), np.inf))
    beyond = bin_index(values, bins.split_edges) < 0
    return clusters.without(beyond, "clusters lie outside [bins] split_edges"), bins


def require_delta(clusters: Catalogue, user: str) -> None:
    """Refuse a setting that needs Delta where there is none."""
    if clusters.delta is None and clusters.member_radius is None:
        raise InputError(
            f"{clusters.source}: {user} needs each cluster's Delta. Set [members] file, or "
            "[clusters] delta to its column."
        )


def sample_labels(points: Catalogue, bins: Bins) -> tuple[Labels, Labels]:
    """Return the group of each point, or -1, and the group that serves each sample.

    Points are divided by whichever of redshift, split column and richness they have, so the groups
    of clusters are the samples themselves, and randoms with none of the three form one group.
    """
    axes = (
        (points.z, bins.redshift),
        (points.columns.get(bins.split), bins.split_edges),
        (points.richness, bins.richness),
    )
    label, serving = np.zeros(len(points), dtype=np.int16), np.zeros(len(bins.places), dtype=int)
    for (values, edges), position in zip(axes, bins.places.T, strict=True):
        if values is not None:
            index = bin_index(values, edges)
            label = np.where((label < 0) | (index < 0), -1, label * (len(edges) - 1) + index)
            serving = serving * (len(edges) - 1) + position
    used, serving = np.unique(serving, return_inverse=True)
    if isinstance(bins, FilledBins):
        numbers = np.full(np.prod(bins.shape) + 1, -1, dtype=np.int16)
        numbers[used] = range(len(used))
        label = numbers[label]
    return label, serving.astype(np.int16)


def _typical(values: FloatArray) -> float:
    return float(f"{np.median(values):.2g}")


def describe_proxy(
    clusters: Catalogue,
    source: loading.ClusterFile,
    pivot: float | None = None,
    pivot_z: float | None = None,
    edges: Sequence[float] = (),
) -> Proxy:
    """Return the observable of the measured clusters, with any pivots that the config gives.

    Other pivots are redMaPPer's where those are central, and else the medians. Both go by the
    clusters that models describe, which the `edges` of the richness bins decide.
    """
    values, z = (clusters[name].astype(float) for name in ("richness", "z"))
    counts = source.selection == "optical" and _GALAXIES[0] <= np.median(values) <= _GALAXIES[1]
    lower = [edge for edge in edges[:-1] if counts and RICHNESS.describes(edge, None)]
    modelled = values >= min(lower, default=0)
    modelled |= not modelled.any()
    coordinates = samples.pivot_coordinates(values, z)[modelled]
    central = samples.is_central((PIVOT_RICHNESS, PIVOT_Z), coordinates)
    if pivot is None:
        pivot = PIVOT_RICHNESS if central[0] else _typical(values[modelled])
    elif not values.min() / _PIVOT_REACH <= pivot <= values.max() * _PIVOT_REACH:
        raise InputError(
            f"[bins] pivot = {pivot:g}, but the clusters span {values.min():.3g} to "
            f"{values.max():.3g}. Give it in their unit, or leave it out."
        )
    if pivot_z is None:
        pivot_z = PIVOT_Z if central[1] else _typical(z[modelled])
    column = clusters.observable if source.richness.isdecimal() else source.richness
    if re.search(r"""^(col)?\d+$|["']\d+["']""", column):  # A column that has only a number.
        column = "" if counts else "observable"
    column = "" if plain(column) in USUAL_NAMES[0] else column
    return Proxy(pivot, pivot_z, source.selection, source.label or column, bool(counts))


def proxy_notes(proxy: Proxy) -> list[str]:
    """Say what is assumed of an optical observable that is no number of galaxies."""
    if proxy.counts_galaxies or not proxy.is_optical:
        return []
    return [
        f"With values near {proxy.pivot:.2g}, {proxy.name} is not a number of galaxies, so models "
        "give it no Poisson scatter and its poorest bins no free bias. If these are SZ or X-ray "
        "clusters, set [clusters] selection = gas."
    ]


def truth_at_pivot(truth: dict[str, float], proxy: Proxy) -> dict[str, float]:
    """Move a mock's amplitudes from the usual pivot, at which its catalogue states them."""
    offsets = np.log([proxy.pivot / PIVOT_RICHNESS, (1 + proxy.pivot_z) / (1 + PIVOT_Z)])
    if not offsets.any():
        return truth
    if not proxy.counts_galaxies:
        return {}
    ln_a, alpha, beta, boost, *boost_slopes = (
        each.column for each in (LN_A, ALPHA, BETA, BOOST, BOOST_RICHNESS_SLOPE, BOOST_Z_SLOPE)
    )
    a, *bias_slopes = (f"bias_richness--{name}" for name in ("a", "alpha", "beta"))
    moved = dict(truth)
    for name, slopes in ((ln_a, (alpha, beta)), (boost, boost_slopes), (a, bias_slopes)):
        if name in truth:
            shift = float(offsets @ [truth.get(each, 0.0) for each in slopes])
            moved[name] = truth[name] + shift if name == ln_a else truth[name] * np.exp(shift)
    return moved
