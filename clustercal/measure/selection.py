"""Choose the clusters that are measured, and put each in its sample."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from clustercal.arrays import BoolArray
from clustercal.catalogs.catalogue import Catalogue
from clustercal.catalogs.columns import row_list
from clustercal.catalogs.footprint import Footprint
from clustercal.catalogs.members import concentration
from clustercal.counting.samples import Bins, bin_index, for_rounded_values
from clustercal.errors import InputError
from clustercal.measure.settings import Settings

Labels = NDArray[np.int16]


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
    return _with_split(clusters, bins) if bins.split else (clusters, bins)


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
    label, serving = np.zeros(len(points), dtype=np.int16), np.zeros(bins.shape, dtype=np.int16)
    for (values, edges), position in zip(axes, np.indices(bins.shape, dtype=np.int16), strict=True):
        if values is not None:
            index = bin_index(values, edges)
            label = np.where((label < 0) | (index < 0), -1, label * (len(edges) - 1) + index)
            serving = serving * (len(edges) - 1) + position
    return label, serving.ravel()
