"""Sky that is emptier of clusters than chance and clustering can explain.

A mask of occupied pixels would erase the real voids, and with them part of the clustering. Here a
gap is a disc or a strip so large that the whole survey is unlikely to hold one such void.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from clustercal.arrays import BoolArray, FloatArray, IntArray
from clustercal.catalogs.healpix import SkyMap, pixel_of
from clustercal.catalogs.strips import Strip, empty_strips, in_strips
from clustercal.counting.points import Points, unit_vectors
from clustercal.judgements import DISC_GAP_RARITY, STRIP_GAP_RARITY

FEWEST_CLUSTERS = 100
RANDOMS_PER_CLUSTER = 8
_NEIGHBOURS = 12
_SMALLEST_RADIUS = np.radians(0.5)
_LARGEST_RADIUS = np.radians(30)
_FINEST_ORDER = 10
# Empty discs reach into a straight edge by this times radius / expected^(2/3), on average.
_BITE = 1.5
_MOST_ROUNDS = 5
# One gap of up to this many times the smallest may be a void, if clusters come in tight groups.
_ONE_VOID = 1.5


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
        if tolerated is not None and share <= max(tolerated, _ONE_VOID * least / expected.sum()):
            return None
        before = least / expected.sum()
        expected, least = sky.calibrate(~empty, rarity)
        if abs(least / expected.sum() / before - 1) < 0.1:
            break
    # The random that lies farthest from any cluster.
    worst = np.argmax(sky.tree.query(sky.probes)[0] * empty)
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
        self.xyz, self.probes = unit_vectors(clusters).T, unit_vectors(randoms).T
        self.tree, self.probe_tree = (
            KDTree(x, balanced_tree=False) for x in (self.xyz, self.probes)
        )
        self.typical = _some(self.xyz[covered])
        self.weight = randoms.weight / np.mean(randoms.weight, dtype=float)
        self.cells = pixel_of(2**_FINEST_ORDER, clusters.ra[covered], clusters.dec[covered])
        self.probe_cells = pixel_of(2**_FINEST_ORDER, randoms.ra, randoms.dec)

    def first_guess(self) -> FloatArray:
        """Return the clusters that each random stands for, from their numbers near clusters."""
        reach = self.tree.query(self.typical, [_NEIGHBOURS + 1])[0][:, 0]
        near = self.probe_tree.query_ball_point(self.typical, reach, return_length=True)
        return self.weight * _NEIGHBOURS / max(np.median(near), 1)

    def calibrate(self, kept: BoolArray, rarity: float) -> tuple[FloatArray, float]:
        """Return the clusters for each random, and how many a gap must lack to be so rare.

        Notes
        -----
        With a mean count N and a variance N + xi N^2, a cell is empty with the negative binomial
        chance (1 + N xi)^(-1 / xi), which fits the voids among galaxies (Croton et al. 2004).
        """
        weight, cells = self.weight[kept], self.probe_cells[kept]
        scale = len(self.cells) / weight.sum()
        means, rarities = [0.0], [0.0]
        for order in range(_order(self.radius(self.weight * scale, rarity)), -1, -1):
            shift = 2 * (_FINEST_ORDER - order)
            found = np.bincount(self.cells >> shift, minlength=12 * 4**order)
            mean, noise = (
                np.bincount(cells >> shift, (scale * weight) ** power, len(found))
                for power in (1, 2)
            )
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
        chord = np.median(self.probe_tree.query(self.typical, [count])[0])
        return float(np.clip(_angle(chord), _SMALLEST_RADIUS, _LARGEST_RADIUS))

    def search(
        self, expected: FloatArray, least: float, rarity: float, whole_edge: bool
    ) -> tuple[FloatArray, FloatArray, list[Strip], BoolArray]:
        """Return the centres and radii of empty discs, the strips, and the randoms in either."""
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
        centres, radii = centres[chosen], radii[chosen] - _BITE * radius * least ** (-2 / 3)
        empty = self._union(self._held(centres, radii), np.ones(len(radii), dtype=bool))
        strips = []
        if radius > _SMALLEST_RADIUS:
            in_strip = least * (1 + (STRIP_GAP_RARITY - DISC_GAP_RARITY) / rarity)
            strips = empty_strips(self.xyz, self.probes, evidence * ~empty, in_strip, radius)
        if not strips:
            return centres, radii, strips, empty
        stripped = in_strips(strips, self.probes)
        if not whole:
            # Discs that sit in a strip would only nibble at its sides.
            held = self._held(centres, radii)
            apart = np.array([evidence[x] @ ~stripped[x] > least / 4 for x in held], dtype=bool)
            centres, radii, empty = centres[apart], radii[apart], self._union(held, apart)
        return centres, radii, strips, empty | stripped

    def _held(self, centres: FloatArray, radii: FloatArray) -> list[IntArray]:
        held = self.probe_tree.query_ball_point(centres, 2 * np.sin(radii / 2), return_sorted=False)
        return [np.array(rows, dtype=np.int32) for rows in held]

    def _union(self, held: list[IntArray], chosen: BoolArray) -> BoolArray:
        inside = np.zeros(len(self.probes), dtype=bool)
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
