"""Find the gaps in a survey from its clusters alone: empty discs and empty strips."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
from scipy.spatial import KDTree

from clustercal.arrays import BoolArray, FloatArray, IntArray, sky_directions
from clustercal.catalogs.healpix import SkyMap, pixel_of
from clustercal.counting.points import Points, unit_vectors
from clustercal.judgements import DISC_GAP_RARITY, STRIP_GAP_RARITY

# --------------------------------------------------------------------------------------------------
# Long strips of sky that hold no cluster, and are too narrow to hold an empty disc.

# Missing sky mostly follows a latitude: equatorial, Galactic or ecliptic. RA and Dec of the poles.
GALACTIC_POLE = np.radians([192.8595, 27.1283])
_POLES = np.array([(0.0, np.pi / 2), GALACTIC_POLE, np.radians([270.0, 66.5607])])
# The strips that discs miss are widest in sparse catalogues, where more directions cost little.
_DIRECTIONS, _DIRECTIONS_TIMES_CLUSTERS = (6, 36), 60_000
_LENGTHS = (4, 6, 10, 30)  # in radii of the smallest empty disc


@dataclass(frozen=True, eq=False)
class Frame:
    """Strips run along the parallels about a `pole`, or else along its `meridians`."""

    pole: FloatArray
    meridians: bool = False

    def coordinates(self, xyz: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the angles along and across the strips, for unit vectors [point, 3]."""
        east = np.cross(self.pole, np.eye(3)[np.abs(self.pole).argmin()])
        longitude = np.arctan2(xyz @ east, xyz @ np.cross(east, self.pole))
        latitude = np.arcsin(np.clip(xyz @ self.pole, -1, 1))
        return (latitude, longitude) if self.meridians else (longitude, latitude)


@dataclass(frozen=True, eq=False)
class Strip:
    """Ranges of a frame's two angles."""

    frame: Frame
    along: tuple[float, float]
    across: tuple[float, float]

    def holds(self, along: FloatArray, across: FloatArray) -> BoolArray:
        """Say which of the frame's coordinates lie inside."""
        inside = (along >= self.along[0]) & (along < self.along[1])
        return inside & (across > self.across[0]) & (across < self.across[1])


def in_strips(strips: Sequence[Strip], xyz: FloatArray) -> BoolArray:
    """Say which unit vectors [point, 3] lie in any strip."""
    inside = np.zeros(len(xyz), dtype=bool)
    for frame, own in groupby(sorted(strips, key=lambda s: id(s.frame)), lambda s: s.frame):
        coordinates = frame.coordinates(xyz)
        for strip in own:
            inside |= strip.holds(*coordinates)
    return inside


def empty_strips(
    clusters: FloatArray, randoms: FloatArray, expected: FloatArray, least: float, radius: float
) -> list[Strip]:
    """Return strips that hold no cluster, where at least `least` are expected.

    The emptiest are taken first, and sky that one has taken does not count for the next.
    Positions are unit vectors [point, 3], and each random stands for `expected` clusters.
    """
    randoms, expected = randoms[expected > 0], expected[expected > 0]
    xyz, weight = np.vstack([clusters, randoms]), np.append(np.zeros(len(clusters)), expected)
    found: list[tuple[float, Strip]] = []
    for frame, lengths in _frames(clusters, radius):
        along, across = frame.coordinates(xyz)
        order = np.argsort(across)
        ordered = along[order], across[order], weight[order]
        for length in lengths:
            found += _gaps(frame, length, ordered, least)
    strips = []
    for _, strip in sorted(found, key=lambda each: -each[0]):
        inside = in_strips([strip], randoms)
        if expected[inside].sum() > least - 2:
            strips.append(strip)
            expected[inside] = 0
    return strips


def _frames(clusters: FloatArray, radius: float) -> Iterator[tuple[Frame, list[float]]]:
    lengths = [radius * each for each in _LENGTHS]
    poles = sky_directions(*_POLES.T)
    for frame in (*map(Frame, poles), Frame(poles[0], meridians=True)):
        yield frame, [*lengths, 2 * np.pi]
    # Poles at right angles to the middle of the survey give strips that cross it every way.
    first, second = np.linalg.svd(clusters.mean(axis=0, keepdims=True))[2][1:]
    count = np.clip(_DIRECTIONS_TIMES_CLUSTERS // len(clusters), *_DIRECTIONS)
    for angle in np.pi * (np.arange(count) + 0.5) / count:
        yield Frame(first * np.cos(angle) + second * np.sin(angle)), lengths[:-1]


def _gaps(
    frame: Frame, length: float, points: Sequence[FloatArray], least: float
) -> Iterator[tuple[float, Strip]]:
    """Cut the sky into columns, and yield the wide gaps between clusters, whose weight is 0.

    `points` are the angles along and across the frame, in order of the second, and the weights.
    """
    along, across, weight = points
    column = ((along + np.pi) / length).astype(np.int16)
    order = np.argsort(column, kind="stable")
    column, weight = column[order], weight[order]
    stops = (weight == 0) | (np.diff(column, prepend=-1) != 0)
    starts = np.flatnonzero(stops)
    lacking, ends = np.add.reduceat(weight, starts), np.append(starts[1:], len(weight))
    for k in np.flatnonzero(lacking > least):
        rows = slice(starts[k], ends[k])
        running, angles = np.cumsum(weight[rows]), across[order[rows]]
        # On average, the true edge lies one cluster's worth of sky beyond the last cluster.
        low, high = np.interp([1, lacking[k] - 1], running, angles)
        if weight[starts[k]]:
            low = angles[0] - 1e-9
        if ends[k] == len(weight) or column[ends[k]] != column[starts[k]]:
            high = angles[-1] + 1e-9
        start = int(column[starts[k]]) * length - np.pi
        yield lacking[k], Strip(frame, (start, start + length), (low, high))


# --------------------------------------------------------------------------------------------------
# Sky that is emptier of clusters than chance and clustering can explain.
#
# A mask of occupied pixels would erase the real voids, and with them part of the clustering. Here a
# gap is a disc or a strip so large that the whole survey is unlikely to hold one such void.

FEWEST_CLUSTERS = 100  # With fewer, the edge of the survey cannot be told from its voids.
RANDOMS_PER_CLUSTER = 8  # enough to measure how many clusters a gap lacks
_NEIGHBOURS = 12  # The local density is taken from the distance to so many.
# The range of the smallest gap's radius, in radians.
_SMALLEST_RADIUS = np.radians(0.5)
_LARGEST_RADIUS = np.radians(30)
_FINEST_ORDER = 10  # of the HEALPix maps of gaps, whose pixels are then 3.4' wide
# The outermost clusters lie a little inside the true edge of a survey, so empty discs overlap it.
# They do so, on average, by this times radius / N^(2/3), where a disc would hold N clusters.
_EDGE_OVERLAP = 1.5
_MOST_ROUNDS = 5  # of searching for gaps, and then measuring the clustering in the rest of the sky
# One gap of up to this many times the smallest may be a real void, if clusters come in groups.
_LARGEST_VOID = 1.5


@dataclass(frozen=True, eq=False)
class Gaps:
    """Discs, as unit vectors [disc, 3] and radii, and strips. None holds any of the `clusters`.

    `share` is the fraction of the randoms' weight that lies in them.
    """

    centres: FloatArray
    radii: FloatArray
    strips: list[Strip]
    clusters: Points
    share: float
    example: tuple[float, float]

    def at(self, ra: FloatArray, dec: FloatArray) -> FloatArray:
        """Return 1 at the positions that lie in a gap, and 0 elsewhere."""
        inside = self._discs.at(ra, dec) > 0
        if self.strips:
            inside |= in_strips(self.strips, unit_vectors(Points(ra, dec, ra)).T)
        return inside.astype(float)

    @cached_property
    def _discs(self) -> SkyMap:
        import healpy

        nside = 2 ** min(_order(self.radii.min(initial=1) / 8), _FINEST_ORDER)
        inside = np.zeros(12 * nside**2, dtype=bool)
        for centre, radius in zip(self.centres, self.radii, strict=True):
            inside[healpy.query_disc(nside, centre, radius, nest=True)] = True
        inside[pixel_of(nside, self.clusters.ra, self.clusters.dec)] = False
        return SkyMap(nside, None, inside)


def find_gaps(
    clusters: Points, covered: BoolArray, randoms: Points, tolerated: float | None
) -> Gaps | None:
    """Return the gaps among the randoms, or None if they hold at most the share `tolerated`.

    `clusters` is the whole catalogue, of which the randoms stand for those `covered`. With None
    for `tolerated`, the edge of the randoms means nothing, and the clusters draw all of it.
    A catalogue so small that one void would exceed that share is allowed one.

    Notes
    -----
    The first round takes the clusters to be unclustered. Later ones allow for the variance of the
    counts in the sky that the last round left, until the size of the smallest gap settles.
    """
    sky = _Sky(clusters, covered, randoms)
    rarity = np.log(covered.sum()) + DISC_GAP_RARITY
    expected, least = sky.first_guess(), rarity
    for _ in range(_MOST_ROUNDS):
        centres, radii, strips, empty = sky.search(expected, least, rarity, tolerated is None)
        share = float(expected[empty].sum() / expected.sum())
        one_void = _LARGEST_VOID * least / expected.sum()
        if tolerated is not None and share <= max(tolerated, one_void):
            return None
        before = least / expected.sum()
        expected, least = sky.calibrate(~empty, rarity)
        if abs(least / expected.sum() / before - 1) < 0.1:
            break
    # The random that lies farthest from any cluster.
    worst = np.argmax(sky.tree.query(sky.random_xyz)[0] * empty)
    example = float(randoms.ra[worst]), float(randoms.dec[worst])
    return Gaps(centres, radii, strips, clusters, share, example)


def surroundings(clusters: Points) -> SkyMap:
    """Return a loose outline: the coarse pixels that hold a cluster, and their neighbours."""
    import healpy

    xyz = unit_vectors(clusters).T
    spacing = np.median(KDTree(xyz).query(_some(xyz), [2 * _NEIGHBOURS])[0])
    nside = 2 ** max(_order(max(spacing, _SMALLEST_RADIUS)) - 1, 0)
    held = np.unique(pixel_of(nside, clusters.ra, clusters.dec))
    pixels = np.union1d(held, healpy.get_all_neighbours(nside, held, nest=True))
    return SkyMap(nside, pixels[pixels >= 0], np.ones(np.count_nonzero(pixels >= 0)))


class _Sky:
    """The clusters and randoms, arranged for searching."""

    def __init__(self, clusters: Points, covered: BoolArray, randoms: Points) -> None:
        self.xyz, self.random_xyz = unit_vectors(clusters).T, unit_vectors(randoms).T
        self.tree = KDTree(self.xyz, balanced_tree=False)
        self.random_tree = KDTree(self.random_xyz, balanced_tree=False)
        self.typical = _some(self.xyz[covered])
        self.weight = randoms.weight / np.mean(randoms.weight, dtype=float)
        self.cells = pixel_of(2**_FINEST_ORDER, clusters.ra[covered], clusters.dec[covered])
        self.random_cells = pixel_of(2**_FINEST_ORDER, randoms.ra, randoms.dec)

    def first_guess(self) -> FloatArray:
        """Return the clusters that each random stands for, from their numbers near clusters."""
        reach = self.tree.query(self.typical, [_NEIGHBOURS + 1])[0][:, 0]
        near = self.random_tree.query_ball_point(self.typical, reach, return_length=True)
        return self.weight * _NEIGHBOURS / max(np.median(near), 1)

    def calibrate(self, kept: BoolArray, rarity: float) -> tuple[FloatArray, float]:
        """Return the clusters for each random, and how many a gap must lack to be so rare.

        Notes
        -----
        With a mean count N and a variance N + xi N^2, a cell is empty with the negative binomial
        chance (1 + N xi)^(-1 / xi), which fits the voids among galaxies (Croton et al. 2004).
        """
        weight, cells = self.weight[kept], self.random_cells[kept]
        scale = len(self.cells) / weight.sum()
        means, rarities = [0.0], [0.0]
        for order in range(_order(self.radius(self.weight * scale, rarity)), -1, -1):
            shift = 2 * (_FINEST_ORDER - order)
            found = np.bincount(self.cells >> shift, minlength=12 * 4**order)
            mean = np.bincount(cells >> shift, scale * weight, len(found))
            noise = np.bincount(cells >> shift, (scale * weight) ** 2, len(found))
            if len(means) == 1:  # clusters far from any random say nothing of the density
                near = found[mean > 0].sum() / found.sum()
                scale, mean, noise = scale * near, mean * near, noise * near**2
            found = found * (mean > 0)
            xi = max(np.sum((found - mean) ** 2 - found - noise) / (mean @ mean), 1e-6)
            means.append(mean @ mean / mean.sum())
            rarities.append(max(np.log1p(means[-1] * xi) / xi, rarities[-1]))
            if rarities[-1] > rarity:
                break
        return self.weight * scale, max(float(np.interp(rarity, rarities, means)), rarity)

    def radius(self, expected: FloatArray, least: float) -> float:
        """Return the radius of a typical disc in which `least` clusters are expected."""
        count = int(np.clip(least / expected.mean(), 1, len(expected)))
        chord = np.median(self.random_tree.query(self.typical, [count])[0])
        return float(np.clip(_angle(chord), _SMALLEST_RADIUS, _LARGEST_RADIUS))

    def search(
        self, expected: FloatArray, least: float, rarity: float, whole_edge: bool
    ) -> tuple[FloatArray, FloatArray, list[Strip], BoolArray]:
        """Return the centres and radii of empty discs, the strips, and the randoms in either.

        `expected` is the number of clusters that each random stands for, and `least` the number
        that a gap must lack. `rarity` is -ln of the chance that a given disc is so empty. With
        `whole_edge`, every empty disc is a gap, however little of it lies among the randoms.
        """
        # Few randoms are weak evidence: one comes before any cluster with the chance 1 / (1 + n).
        evidence = np.log1p(expected)
        radius = self.radius(evidence, least)
        centres, radii, touched = _empty_discs(self.tree, radius)
        held = self._held(centres, radii)
        lacking = np.array([evidence[rows].sum() for rows in held])
        alone = lacking > 0.75 * least
        # A thin rim is no gap at any one place. If the edge is right, the discs that overlap it
        # lack as many clusters as they touch (Efron 1965), less what clustering explains.
        rim = self._union(held, ~alone) & ~self._union(held, alone)
        touches = len(np.setdiff1d(touched[~alone & (lacking > 0)], touched[alone]))
        excess = evidence[rim].sum() * rarity / least - touches
        whole = whole_edge or excess > 5 * np.sqrt(touches + 1)
        chosen = alone | whole
        centres, radii = centres[chosen], radii[chosen] - _EDGE_OVERLAP * radius * least ** (-2 / 3)
        empty = self._union(self._held(centres, radii), np.ones(len(radii), dtype=bool))
        strips = []
        if radius > _SMALLEST_RADIUS:
            in_strip = least * (1 + (STRIP_GAP_RARITY - DISC_GAP_RARITY) / rarity)
            strips = empty_strips(self.xyz, self.random_xyz, evidence * ~empty, in_strip, radius)
        if not strips:
            return centres, radii, strips, empty
        stripped = in_strips(strips, self.random_xyz)
        if not whole:
            # Discs that sit in a strip would only nibble at its sides.
            held = self._held(centres, radii)
            apart = np.array([evidence[x] @ ~stripped[x] > least / 4 for x in held], dtype=bool)
            centres, radii, empty = centres[apart], radii[apart], self._union(held, apart)
        return centres, radii, strips, empty | stripped

    def _held(self, centres: FloatArray, radii: FloatArray) -> list[IntArray]:
        """Return the randoms within each disc."""
        chords = 2 * np.sin(radii / 2)
        held = self.random_tree.query_ball_point(centres, chords, return_sorted=False)
        return [np.array(rows, dtype=np.int32) for rows in held]

    def _union(self, held: list[IntArray], chosen: BoolArray) -> BoolArray:
        """Say which randoms lie in any of the `chosen` discs."""
        inside = np.zeros(len(self.random_xyz), dtype=bool)
        for k in np.flatnonzero(chosen):
            inside[held[k]] = True
        return inside


def _empty_discs(tree: KDTree, radius: float) -> tuple[FloatArray, FloatArray, IntArray]:
    """Return discs that fill the empty sky, none smaller than `radius`, and the nearest clusters.

    Their centres are those of pixels, which are divided only near the edge of that sky.
    """
    import healpy

    found, pixels, last = [], np.arange(12), _order(radius / 2.5)
    for order in range(last + 1):
        centres = np.column_stack(healpy.pix2vec(2**order, pixels, nest=True))
        chord, nearest = tree.query(centres)
        reach, size = _angle(chord), healpy.max_pixrad(2**order)
        done = reach > (radius if order == last else radius + size)
        found.append((centres[done], np.minimum(reach, radius + 2 * size)[done], nearest[done]))
        pixels = (4 * pixels[~done & (reach + size > radius), np.newaxis] + np.arange(4)).ravel()
    centres, radii, nearest = map(np.concatenate, zip(*found, strict=True))
    return centres, radii, nearest


def _order(width: float) -> int:
    """Return the first HEALPix order whose pixels are narrower than `width`."""
    return max(int(np.ceil(np.log2(np.sqrt(np.pi / 3) / width))), 0)


def _angle(chord: FloatArray) -> FloatArray:
    return 2 * np.arcsin(np.minimum(chord / 2, 1))


def _some(xyz: FloatArray) -> FloatArray:
    """Return about 300 of the points, whatever their order."""
    return xyz[np.argsort(xyz[:, 0])[:: len(xyz) // 300 + 1]]
