"""Give each sample of clusters or galaxies its randoms, and check that they cover the same sky."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from clustercal.arrays import BoolArray, FloatArray, row_labels
from clustercal.catalogs import Catalogue
from clustercal.catalogs import footprint as footprints
from clustercal.catalogs.footprint import Footprint, GalacticPlane
from clustercal.catalogs.gaps import FEWEST_CLUSTERS, RANDOMS_PER_CLUSTER, Gaps, find_gaps
from clustercal.catalogs.healpix import centre_of, pixel_of
from clustercal.catalogs.loading import GalaxySurvey
from clustercal.catalogs.selection import following_randoms
from clustercal.counting.patches import patch_centres
from clustercal.counting.points import (
    Points,
    blocks,
    random_keys,
    select_rows,
    thinned,
    unit_vectors,
)
from clustercal.counting.samples import Bins, bin_index
from clustercal.data import Dropped, make_window
from clustercal.data.samples import Galaxies, occupied_range
from clustercal.data.survey import DensityMaps, Limit
from clustercal.errors import InputError
from clustercal.measure.inputs import (
    Inputs,
    Labels,
    check_few_outside,
    is_on_sky,
    sample_labels,
    select_clusters,
)
from clustercal.measure.settings import Settings

ENOUGH_RANDOMS = 10  # For each cluster. Fewer add over 10% to the errors, and get a caution.

Pixels = NDArray[np.int32]

_FINEST = 12  # the HEALPix order whose pixels, 0.9' wide, still fit 32 bits
_FINEST_FOR_CLUSTERS = 8  # The HEALPix order of maps of clusters: pixels of 14'.
_RANDOMS_PER_PIXEL = 6  # With this mean, only 0.25% of covered pixels hold none.
_CLUSTERS_PER_PIXEL = 25  # Pixels are widened until a typical one expects so many.
_MOST_MAP_PIXELS = 10_000  # It keeps the maps in a data vector small.
_SURELY_NOT_EMPTY = 15  # A pixel that expects so many clusters is a gap if it has none.
_MOST_RANDOMS_SEARCHED = 1_000_000  # More would only take longer.
_LOOSEST = 0.5  # If more of an outline is empty, too few of its randoms lie among the clusters.


@dataclass(frozen=True, eq=False)
class Paired:
    """Clusters with their `sample`, and randoms with their `group`; `serving` joins the two.

    Randoms that are not used stay in place with the group -1, which saves a copy of them all.
    """

    bins: Bins
    clusters: Catalogue
    sample: Labels
    randoms: Catalogue
    group: Labels
    serving: Labels
    limit: Limit | None = None

    def points(self, samples: Iterable[int]) -> tuple[list[Points], list[Points]]:
        """Return the clusters and randoms of some samples. Shared randoms are one object."""
        samples, everything = list(samples), self.randoms.points
        groups = {}
        for group in set(self.serving[samples]):
            rows = self.group == group
            groups[group] = everything if rows.all() else select_rows(everything, rows)
        clusters = [select_rows(self.clusters.points, self.sample == s) for s in samples]
        return clusters, [groups[self.serving[s]] for s in samples]

    def counts(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the numbers of clusters and of randoms in each sample."""
        n = len(self.serving)
        return np.bincount(self.sample, minlength=n), _sums_by(self.group, n)[self.serving]

    def shot_noise(self) -> np.ndarray:
        """Return `DataSet.shot_noise`, from the weights of the clusters and of their randoms."""
        clusters = _inverse_numbers(self.sample, self.clusters["weight"], len(self.serving))
        randoms = _inverse_numbers(self.group, self.randoms["weight"], len(self.serving))
        shared = self.serving[:, np.newaxis] == self.serving
        return np.diag(clusters) + shared * randoms[self.serving]

    def served(self) -> np.ndarray:
        """Return the number of clusters, in all slices, that each sample's randoms stand for."""
        return np.bincount(self.serving[self.sample])[self.serving]

    def expected(self, samples: Sequence[int] = ()) -> np.ndarray:
        """Return the weight of clusters that each random stands for: of these samples, or all."""
        n, weight = len(self.serving), self.randoms["weight"]
        chosen = self.clusters["weight"] * np.isin(self.sample, samples or range(n))
        served = np.bincount(self.serving[self.sample], chosen, n)
        scale = served / np.where(served > 0, _sums_by(self.group, n, weight), 1)
        return np.append(scale, 0).astype(np.float32)[self.group] * weight


def _sums_by(label: Labels, n: int, weight: np.ndarray | None = None, power: int = 1) -> np.ndarray:
    """Return the number of points of each label from 0 to `n` - 1, or the sum of weight^power.

    The label -1 is left out. It works in blocks, since randoms may fill much of the memory.
    """
    sums = []
    for rows in blocks(len(label)):
        terms = None if weight is None else weight[rows].astype(float) ** power
        sums.append(np.bincount(label[rows] + 1, terms, n + 1)[1:])
    return np.sum(sums, axis=0)


def _inverse_numbers(label: Labels, weight: np.ndarray, n: int) -> np.ndarray:
    """Return 1 / the effective number of points of each label: sum(w^2) / sum(w)^2."""
    return _sums_by(label, n, weight, 2) / np.maximum(_sums_by(label, n, weight), 1e-100) ** 2


def pair_up(inputs: Inputs, settings: Settings) -> Paired:
    """Select the clusters, and read off or draw their randoms."""
    clusters, bins = select_clusters(inputs.clusters, inputs.footprint, settings)
    sample, _ = sample_labels(clusters, bins)
    counts = np.bincount(sample, minlength=len(bins.places))
    if np.any(counts < 2):
        raise InputError(
            f"{clusters.source}: sample {bins.describe(int(counts.argmin()))} has "
            f"{'only one cluster' if counts.min() else 'no clusters'}. Widen or remove that bin "
            "in [bins]."
        )
    table, randoms = inputs.limit or inputs.noise, inputs.randoms
    # Randoms from a file that have redshifts follow the selection already.
    is_placed = inputs.clusters.patch is not None or bool(randoms and randoms.patch is not None)
    must_follow = is_placed and (randoms is None or randoms.z is None)
    if randoms is None:
        if inputs.footprint is None:
            raise InputError("A measurement needs randoms, or a footprint to draw them in.")
        footprint = replace(inputs.footprint, region=settings.region)
        rng, multiple = np.random.default_rng(settings.randoms.seed), settings.randoms.multiple
        if footprint.depth is None:
            # All slices share the randoms, unless a limit gives them redshifts and rejects some.
            fullest = np.bincount(bins.places[:, 0], counts).max()
            served = 2 * len(clusters) if must_follow and inputs.limit else fullest
            randoms = footprints.uniform_randoms(footprint, int(multiple * served), rng)
        else:
            randoms = footprints.depth_randoms(footprint, clusters, multiple, rng)
    if table and must_follow:
        randoms = following_randoms(randoms, table, clusters, inputs.clusters)
    group, serving = sample_labels(randoms, bins)
    if inputs.randoms is not None:
        randoms = _exclude_unused(randoms, group, inputs.footprint, settings)
    return Paired(bins, clusters, sample, randoms, group, serving, inputs.limit)


def _exclude_unused(
    randoms: Catalogue, group: Labels, footprint: Footprint | None, settings: Settings
) -> Catalogue:
    """Set `group` to -1 for the randoms that the cuts remove, and count them."""
    if footprint is not None and footprint.depth is not None and randoms.z is None:
        raise InputError(
            f"{randoms.source}: has no redshifts, so it cannot follow the depth of "
            f"{footprint.source}. Set [randoms] z, or remove [randoms] file to draw randoms."
        )
    lost = {"randoms lie outside [bins]": int(np.sum(group < 0))}
    for rows in blocks(len(group), 1 << 20):
        ra, dec = randoms.ra[rows], randoms.dec[rows]
        cuts = {"randoms lie outside [region]": ~settings.region.contains(ra, dec)}
        if randoms.weight is not None:
            cuts["randoms have no weight"] = randoms.weight[rows] == 0
        if footprint is not None:
            z = None if footprint.depth is None else randoms["z"][rows]
            cuts["randoms are masked by the footprint"] = ~footprint.allows(ra, dec, z)
        for reason, cut in cuts.items():
            lost[reason] = lost.get(reason, 0) + int(np.sum(cut & (group[rows] >= 0)))
            group[rows][cut] = -1
    dropped = [Dropped(count, reason) for reason, count in lost.items() if count]
    return replace(randoms, dropped=(*randoms.dropped, *dropped))


def check_randoms(paired: Paired) -> list[str]:
    """Refuse randoms that are too few or miss part of a bin; return a note if they add noise."""
    bins, randoms = paired.bins, paired.randoms
    n_clusters, n_randoms = paired.counts()
    for quantity in ("z", "richness"):
        if getattr(randoms, quantity) is not None:
            _check_range(paired, quantity)
    worst = int(np.argmin(n_randoms / n_clusters))
    ratio = n_randoms[worst] / n_clusters[worst]
    if ratio < 1:
        raise InputError(
            f"{randoms.source}: {n_randoms[worst]:,} randoms for the {n_clusters[worst]:,} "
            f"clusters of {bins.describe(worst)}. There must be more randoms than clusters, and 30 "
            "times as many is usual. Check that the two files are not swapped, and [region]."
        )
    if ratio < ENOUGH_RANDOMS:
        # The Poisson variance of Landy-Szalay goes as 1/DD + 4/DR + 1/RR = (1 + 1/ratio)^2 / DD.
        return [
            f"Sample {bins.describe(worst)} has only {ratio:.1f} randoms per cluster, whose noise "
            f"adds about {1 / ratio:.0%} to its errors. 30 per cluster would add 3%."
        ]
    return []


def _check_range(paired: Paired, quantity: str) -> None:
    values = paired.randoms[quantity]
    low, high, n = values.min(), values.max(), len(values)
    # The two files may hold the same rounded values in different precisions.
    found = paired.clusters[quantity]
    beyond = (found < low * (1 - 1e-6)) | (found > high * (1 + 1e-6))
    counts = np.bincount(paired.sample)
    # Chance puts about two in every n clusters beyond the extremes of n randoms.
    excess = (np.bincount(paired.sample, beyond) - 10 * len(beyond) / n) / counts
    if excess.max() > 0.1:
        raise InputError(
            f"{paired.randoms.source}: its {quantity} runs only from {low:.4g} to {high:.4g}, "
            f"which does not cover sample {paired.bins.describe(int(excess.argmax()))}. Change "
            f"[bins], or, if the footprint is the same at every {quantity}, set [randoms] "
            f"{quantity} = none."
        )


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
    for veto in inputs.footprint.vetoes if inputs.footprint else ():
        latitude = round(np.degrees(veto.latitude)) if isinstance(veto, GalacticPlane) else 0
        if latitude > settings.region.galactic_latitude:
            notes.append(
                f"The catalogue thins out within {latitude} degrees of the Galactic plane. That "
                "sky and its clusters were left out."
            )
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
    clusters, randoms = inputs.clusters, paired.randoms
    if settings.region.max_empty == 1:
        return None
    covered = is_on_sky(clusters, inputs, settings)
    if covered.sum() < FEWEST_CLUSTERS:
        return None
    wanted = min(RANDOMS_PER_CLUSTER * int(covered.sum()), _MOST_RANDOMS_SEARCHED)
    weight = paired.expected()
    some = _thinned(Points(randoms.ra, randoms.dec, weight), weight > 0, wanted)
    gaps = find_gaps(clusters.points, covered, some, settings.region.max_empty)
    if gaps is None or gaps.share < _LOOSEST:
        return gaps
    return replace(footprints.gaps_around(clusters), share=gaps.share, example=gaps.example)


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
    part = row_labels(bins.places[:, :2])
    parts = [np.flatnonzero(part == each) for each in range(part.max() + 1)]
    outside = np.zeros(len(clusters), dtype=bool)
    if not drawn:
        for groups in {tuple(paired.serving[samples]) for samples in parts}:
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
    expected, size = paired.expected(), 12 * 4**order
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
        i, k, _ = paired.bins.places[samples[0]]
        split = f", bin {k + 1} of {paired.bins.split}" * bool(paired.bins.split)
        raise InputError(
            f"{paired.randoms.source}: at least {gaps.sum() / found.sum():.0%} of the randoms lie "
            f"where {paired.clusters.source} has no clusters of slice {i + 1}{split}, for instance "
            f"at RA {ra:.1f}, Dec {dec:.1f}. That would count as clustering. Limit [region] to the "
            "catalogue's sky or use randoms that follow its depth; if the gaps are real voids, "
            "raise [region] max_empty."
        )


# --------------------------------------------------------------------------------------------------
# Give the galaxies their slices and randoms, and find how much sky they share with clusters.

FEWEST_GALAXIES = 200  # in a slice
LEAST_OVERLAP = 0.02  # of the smaller of the two skies
_RANDOMS_FOR_AREA = 40_000  # They give the overlap of two skies to about 1%.
_NEIGHBOURS = 4  # The distance to this nearest random sets the resolution of that overlap.
# The checks of a catalogue's sky are written for clusters. The patterns spare the names of files.
_WORDS = {
    r"(?<=\s)clusters(?![\w/-]|\.\w)|^clusters(?= )": "galaxies",
    r"(?<=\s)cluster(?![\w/-]|\.\w)": "galaxy",
    "to its errors": "to its shot noise",
    r"\[randoms\] file": "[galaxies] randoms",
    r"\[randoms\] z\b": "[galaxies] randoms_z",
    r"\[randoms\]": "[galaxies]",
    r"[Ss]ample z\d+_r1 \((z \S+ to \S+), richness 0 to inf\)": r"the slice of \1",
    r"z\d+_r1 \((z \S+ to \S+), richness 0 to inf\)": r"\1",
}


@dataclass(frozen=True, eq=False)
class PairedGalaxies:
    """Galaxies with their randoms, as one sample a slice.

    `centres` are the clusters' jackknife patches, and more for any sky that only galaxies cover.
    """

    paired: Paired
    samples: tuple[Galaxies, ...]
    centres: FloatArray
    dropped: tuple[Dropped, ...]
    notes: list[str]

    def points(self, index: int, multiple: int) -> tuple[Points, Points]:
        """Return the galaxies of one of the `samples`, and about so many randoms for each."""
        [galaxies], [randoms] = self.paired.points([index])
        return galaxies, _thinned(randoms, randoms.weight > 0, multiple * len(galaxies.ra))


def pair_galaxies(
    inputs: Inputs, settings: Settings, clusters: Paired, centres: FloatArray
) -> PairedGalaxies | None:
    """Select the galaxies of the clusters' slices, if there are any, and give them randoms."""
    if (survey := inputs.galaxies) is None:
        return None
    own, slices = _as_clusters(survey, inputs, settings, clusters.bins.redshift)
    edges = clusters.bins.redshift[slices.start : slices.stop + 1]
    bins = Bins((0, np.inf), edges, theta_max=(2,), n_theta=1, theta_min=(1,))
    multiple, seed = settings.galaxies.multiple, settings.randoms.seed + 1
    randoms = replace(settings.randoms, multiple=multiple, seed=seed)
    alone = Settings(bins=bins, randoms=randoms, region=settings.region)
    shared = survey.randoms is None and survey.footprint is None
    try:
        own, paired, notes = pair_on_one_sky(own, alone, borrowed=shared)
    except InputError as error:
        cure = " The galaxies share the clusters' sky unless [galaxies] has randoms or a footprint."
        raise InputError(_reworded(str(error)) + cure * shared) from None

    ours, theirs = _some_randoms(clusters), _some_randoms(paired)
    area, overlap = sky_shares(ours, theirs)
    if overlap < LEAST_OVERLAP * min(area, 1):
        raise InputError(
            f"{survey.galaxies.source} and {clusters.clusters.source} share next to no sky. Check "
            "RA, Dec and their units, or remove [galaxies]."
        )
    noise, samples = np.diag(paired.shot_noise()).tolist(), []
    own_edge = bool(own.footprint and own.footprint.follows_clusters)
    for index, slice_index in enumerate(slices):
        members = paired.clusters.select(paired.sample == index)
        z, z_err, weight = (members[name].astype(float) for name in ("z", "z_err", "weight"))
        z_range = paired.bins.redshift[index], paired.bins.redshift[index + 1]
        z = np.clip(z, *z_range)
        window = make_window(z, z_err, occupied_range(z, z_range), weight)
        galaxies = Galaxies(
            slice_index=slice_index,
            count=len(z),
            mean_z=float(np.average(z, weights=weight)),
            window=window,
            noise=noise[index],
            area=area,
            overlap=overlap,
            mean_weight=float(weight.mean()),
            edge_from_catalogue=own_edge,
        )
        samples.append(galaxies)
    return PairedGalaxies(
        paired,
        tuple(samples),
        _with_more_patches(centres, ours, theirs, area, settings.jackknife.seed),
        tuple(Dropped(x.count, _reworded(x.reason)) for x in paired.clusters.dropped),
        [f"For the galaxies: {_reworded(note)}" for note in notes],
    )


def _reworded(message: str) -> str:
    for pattern, words in _WORDS.items():
        message = re.sub(pattern, words, message)
    return message


def _as_clusters(
    survey: GalaxySurvey, inputs: Inputs, settings: Settings, edges: tuple[float, ...]
) -> tuple[Inputs, range]:
    """Return the galaxies as clusters of one richness, and the slices that hold enough of them."""
    galaxies, randoms, footprint = survey.galaxies, survey.randoms, survey.footprint
    galaxies = galaxies.without(galaxies["z"] <= 0, "galaxies have no redshift")
    if randoms is None and footprint is None:
        footprint = inputs.footprint
        randoms = inputs.randoms and replace(inputs.randoms, richness=None, columns={}, dropped=())
        if footprint is not None:
            outside = footprint.outside(galaxies.ra, galaxies.dec)
            galaxies = galaxies.without(outside, "galaxies lie outside the footprint")
    index = bin_index(galaxies["z"], edges)[settings.region.contains(galaxies.ra, galaxies.dec)]
    filled = np.flatnonzero(np.bincount(index + 1, minlength=1)[1:] >= FEWEST_GALAXIES)
    if not len(filled):
        raise InputError(
            f"{galaxies.source}: {len(index):,} galaxies lie on the measured sky, and no slice of "
            f"[bins] redshift, from {edges[0]:g} to {edges[-1]:g}, holds {FEWEST_GALAXIES} of "
            "them. Use galaxies that overlap the clusters, or remove [galaxies]."
        )
    galaxies = replace(galaxies, richness=np.ones(len(galaxies), dtype=np.float32))
    return Inputs(galaxies, randoms, footprint), range(int(filled[0]), int(filled[-1]) + 1)


def _some_randoms(paired: Paired) -> Points:
    points = paired.randoms.points
    return _thinned(points, (paired.group >= 0) & (points.weight > 0), _RANDOMS_FOR_AREA)


def _thinned(points: Points, used: BoolArray, wanted: int) -> Points:
    return select_rows(points, thinned(wanted, used, random_keys(points, seed=0)))


def sky_shares(ours: Points, theirs: Points) -> tuple[float, float]:
    """Return the area of their randoms, and the area common to both, each over the area of ours.

    Notes
    -----
    The share of pairs that are close goes as the common area over the product of the two areas.
    """
    trees = [KDTree(unit_vectors(each).T) for each in (ours, theirs)]
    weights = [each.weight / each.weight.sum(dtype=float) for each in (ours, theirs)]
    reach = max(np.median(x.query(x.data[::20], _NEIGHBOURS + 1)[0][:, -1]) for x in trees)

    def close(a: int, b: int) -> float:
        # The inner radius leaves out a point with itself, as where the randoms are shared.
        radii, both = [reach / 100, reach], (weights[a], weights[b])
        return float(np.diff(trees[a].count_neighbors(trees[b], radii, weights=both))[0])

    area = close(0, 0) / close(1, 1)
    return area, min(close(0, 1) / close(1, 1), area, 1.0)


def _with_more_patches(
    centres: FloatArray, ours: Points, theirs: Points, area: float, seed: int
) -> FloatArray:
    """Add patches of like size, and at most as many again, where only the galaxies lie."""
    tree = KDTree(centres)
    far = tree.query(unit_vectors(theirs).T)[0] > tree.query(unit_vectors(ours).T)[0].max()
    more = int(len(centres) * min(far.mean() * area, 1))
    if more < 2:
        return centres
    return np.vstack([centres, patch_centres(select_rows(theirs, far), more, seed)])
