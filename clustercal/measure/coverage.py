"""Check that clusters and randoms cover the same sky."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from clustercal.arrays import BoolArray
from clustercal.catalogs.footprint import gaps_around
from clustercal.catalogs.gaps import FEWEST_CLUSTERS, RANDOMS_PER_CLUSTER, Gaps, find_gaps
from clustercal.catalogs.healpix import centre_of, pixel_of
from clustercal.counting.points import Points, blocks, random_keys
from clustercal.data.survey import DensityMaps
from clustercal.errors import InputError
from clustercal.measure.inputs import Inputs
from clustercal.measure.pairing import Paired, check_randoms, pair_up
from clustercal.measure.selection import check_few_outside
from clustercal.measure.settings import Settings

Pixels = NDArray[np.int32]

_FINEST = 12  # the HEALPix order whose pixels, 0.9' wide, still fit 32 bits
_FINEST_FOR_CLUSTERS = 8
_RANDOMS_PER_PIXEL = 6
_CLUSTERS_PER_PIXEL = 25
_MOST_MAP_PIXELS = 10_000
_SURELY_NOT_EMPTY = 15
_MOST_RANDOMS_SEARCHED = 1_000_000
_LOOSEST = 0.5  # If more of an outline is empty, too few of its randoms lie among the clusters.


def pair_on_one_sky(
    inputs: Inputs, settings: Settings, *, borrowed: bool = False
) -> tuple[Inputs, Paired, list[str]]:
    """Pair clusters with randoms that cover their sky and no more.

    A loose footprint is tightened, and randoms from a file that would need it are refused. Returns
    the inputs with the footprint that was used, the pairing, and cautions. A `borrowed` footprint
    is another catalogue's, so it is searched for gaps even if that one drew it.
    """
    paired, drawn = pair_up(inputs, settings), inputs.randoms is None
    notes = check_randoms(paired)
    searched = inputs.footprint and inputs.footprint.follows_clusters and not borrowed
    if not searched and (gaps := _gaps(paired, inputs, settings)):
        ra, dec = np.degrees(gaps.example)
        where = f"has no clusters at any redshift, for instance at RA {ra:.1f}, Dec {dec:.1f}"
        if not drawn:
            raise InputError(
                f"{paired.randoms.source}: {gaps.share:.0%} of the randoms lie where "
                f"{paired.clusters.source} {where}. That would count as clustering. Use the "
                "catalogue's own randoms, or set [randoms] footprint = auto to leave those out."
            )
        assert inputs.footprint is not None
        inputs = replace(inputs, footprint=inputs.footprint.less(gaps))
        paired = pair_up(inputs, settings)
        notes.append(
            f"{gaps.share:.0%} of the footprint {where}. That sky was left out, and randoms were "
            "drawn in the rest."
        )
    return inputs, check_coverage(paired, settings, drawn=drawn), notes


def _gaps(paired: Paired, inputs: Inputs, settings: Settings) -> Gaps | None:
    """Search the randoms' sky with every row of the catalogue, whether it is measured or not."""
    clusters, footprint, randoms = inputs.clusters, inputs.footprint, paired.randoms
    if settings.region.max_empty == 1:
        return None
    covered = settings.region.contains(clusters.ra, clusters.dec)
    if footprint is not None:
        covered &= footprint.allows(clusters.ra, clusters.dec, None)
    if covered.sum() < FEWEST_CLUSTERS:
        return None
    wanted = min(RANDOMS_PER_CLUSTER * int(covered.sum()), _MOST_RANDOMS_SEARCHED)
    weight = paired.expected(range(len(paired.serving)))
    keys = random_keys(randoms.points, seed=0)

    rows = (weight > 0) & (keys <= min(wanted / np.count_nonzero(weight), 1) * (2**32 - 1))
    some = Points(randoms.ra[rows], randoms.dec[rows], weight[rows])
    gaps = find_gaps(clusters.points, covered, some, settings.region.max_empty)
    if gaps is None or gaps.share < _LOOSEST:
        return gaps
    return replace(gaps_around(clusters), share=gaps.share, example=gaps.example)


def check_coverage(paired: Paired, settings: Settings, *, drawn: bool) -> Paired:
    """Drop the few clusters far from any random; refuse many, or sky with randoms and no clusters.

    Randoms that were `drawn` share the clusters' footprint, so only the last test applies.
    """
    bins, clusters, randoms = paired.bins, paired.clusters, paired.randoms
    ours = pixel_of(2**_FINEST, clusters.ra, clusters.dec).astype(np.int32)
    theirs = np.empty(len(randoms), dtype=np.int32)
    for rows in blocks(len(randoms)):
        theirs[rows] = pixel_of(2**_FINEST, randoms.ra[rows], randoms.dec[rows])
    # Depth may differ between slices, and a split column may vary over the sky.
    parts = np.arange(len(paired.serving)).reshape(-1, bins.shape[2])
    outside = np.zeros(len(clusters), dtype=bool)
    if not drawn:
        for groups in np.unique(paired.serving[parts], axis=0):
            served = np.isin(paired.serving[paired.sample], groups)
            outside[served] = _far_from(ours[served], theirs[np.isin(paired.group, groups)])
        check_few_outside(clusters, outside, f"the randoms of {randoms.source}", settings)
    kept = clusters.without(outside, "clusters have no randoms near them")
    paired, ours = replace(paired, clusters=kept, sample=paired.sample[~outside]), ours[~outside]
    for samples in parts:
        _check_no_gap(paired, samples.tolist(), ours, theirs, settings.region.max_empty)
    return paired


def density_maps(paired: Paired) -> DensityMaps:
    """Return coarse maps of the randoms and clusters in use, for the figure of the footprint."""
    order, randoms = _FINEST_FOR_CLUSTERS, paired.randoms
    expected, size = paired.expected(range(len(paired.serving))), 12 * 4**order
    weight = np.zeros(size)
    for rows in blocks(len(randoms), 1 << 22):
        pixels = pixel_of(2**order, randoms.ra[rows], randoms.dec[rows])
        weight += np.bincount(pixels, expected[rows], size)
    most = min(_MOST_MAP_PIXELS, np.count_nonzero(expected) / _RANDOMS_PER_PIXEL)
    while order and np.count_nonzero(weight) > most:
        order, weight = order - 1, weight.reshape(-1, 4).sum(axis=1)
    ours = pixel_of(2**order, paired.clusters.ra, paired.clusters.dec)
    found = np.bincount(ours, minlength=len(weight))
    pixel, typical = np.flatnonzero(weight + found), weight @ weight / weight.sum()
    return DensityMaps(2**order, pixel, (weight[pixel] / typical).round(2), found[pixel])


def _far_from(points: Pixels, randoms: Pixels) -> BoolArray:
    """Say which points have no random in or around their pixel, sized to hold a few randoms."""
    import healpy

    order, occupied = _FINEST, _distinct(np.sort(randoms))
    while order and len(randoms) < _RANDOMS_PER_PIXEL * len(occupied):
        order, occupied = order - 1, _distinct(occupied >> 2)
    pixels = points >> 2 * (_FINEST - order)
    far = ~np.isin(pixels, occupied)
    around = healpy.get_all_neighbours(2**order, pixels[far].astype(int), nest=True)
    far[far] = ~np.isin(around, occupied).any(axis=0)
    return far


def _distinct(ordered: Pixels) -> Pixels:
    return ordered[np.append(True, ordered[1:] != ordered[:-1])]


def _check_no_gap(
    paired: Paired, samples: list[int], ours: Pixels, theirs: Pixels, most: float
) -> None:
    order = _FINEST_FOR_CLUSTERS
    shift, size = 2 * (_FINEST - order), 12 * 4**order
    found = np.bincount(ours[np.isin(paired.sample, samples)] >> shift, minlength=size)
    weight, expected = paired.expected(samples), np.zeros(size)
    for rows in blocks(len(weight), 1 << 22):
        expected += np.bincount(theirs[rows] >> shift, weight[rows], size)
    expected *= found.sum() / expected.sum()
    while order and expected @ expected < _CLUSTERS_PER_PIXEL * found.sum():
        found, expected = (counts.reshape(-1, 4).sum(axis=1) for counts in (found, expected))
        order -= 1
    gaps = expected * ((found == 0) & (expected >= _SURELY_NOT_EMPTY))
    if gaps.sum() > most * found.sum():
        ra, dec = np.degrees(centre_of(2**order, gaps.argmax(keepdims=True)))[:, 0]
        i, k, _ = np.unravel_index(samples[0], paired.bins.shape)
        split = f", bin {k + 1} of {paired.bins.split}" * bool(paired.bins.split)
        raise InputError(
            f"{paired.randoms.source}: at least {gaps.sum() / found.sum():.0%} of the randoms lie "
            f"where {paired.clusters.source} has no clusters of slice {i + 1}{split}, for instance "
            f"at RA {ra:.1f}, Dec {dec:.1f}. That would count as clustering. Limit [region] to the "
            "catalogue's sky or use randoms that follow its depth; if the gaps are real voids, "
            "raise [region] max_empty."
        )
