"""The survey's footprint: where clusters could be found, and to what redshift."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from clustercal.arrays import BoolArray, FloatArray, IntArray
from clustercal.catalogs.catalogue import Catalogue
from clustercal.catalogs.gaps import (
    FEWEST_CLUSTERS,
    RANDOMS_PER_CLUSTER,
    Gaps,
    find_gaps,
    surroundings,
)
from clustercal.catalogs.healpix import MapFile, SkyMap, read_map
from clustercal.catalogs.mangle import Polygons, is_mangle, read_polygons
from clustercal.catalogs.region import Region
from clustercal.counting.points import Points
from clustercal.errors import InputError

_BATCH = 1 << 20
_FRACTION = [["fracgood", "fracdet", "frac_good", "fraction", "coverage"]]
_DEPTH = [["zmax", "z_max"]]


@dataclass(frozen=True, eq=False)
class Footprint:
    """A mask within a region, less vetoes and pixels covered less than `min_coverage`.

    `depth` is the greatest redshift in each of the mask's pixels. `measures_area` says that the
    mask is a map of coverage, whose area is the effective one; polygons may be only an outline.
    """

    mask: SkyMap | Polygons
    depth: SkyMap | None = None
    vetoes: tuple[SkyMap | Polygons | Gaps, ...] = ()
    min_coverage: float = 0.0
    region: Region = Region()  # noqa: RUF009
    measures_area: bool = False
    source: str = "the footprint"

    @property
    def follows_clusters(self) -> bool:
        """Whether the catalogue itself has drawn some of the edge."""
        return any(isinstance(veto, Gaps) for veto in self.vetoes)

    def less(self, gaps: Gaps) -> "Footprint":
        """Return the footprint without these gaps. Its area is then not known well enough."""
        return replace(self, vetoes=(*self.vetoes, gaps), measures_area=False)

    def outside(self, ra: FloatArray, dec: FloatArray) -> BoolArray:
        """Say which points the mask does not cover at all."""
        return ~(self.mask.at(ra, dec) > 0)

    def vetoed(self, ra: FloatArray, dec: FloatArray) -> BoolArray:
        """Say which points lie in a veto, or where the coverage is too low."""
        vetoed = np.zeros(len(ra), dtype=bool)
        if self.min_coverage:
            vetoed |= self.mask.at(ra, dec) < self.min_coverage
        for veto in self.vetoes:
            values = veto.at(ra, dec)
            vetoed |= np.isfinite(values) if isinstance(veto, Polygons) else values > 0
        return vetoed

    def z_max(self, ra: FloatArray, dec: FloatArray) -> FloatArray:
        """Return the greatest redshift at which a cluster could be found at each position."""
        if self.depth is None:
            return np.full(len(ra), np.inf)
        return np.nan_to_num(self.depth.at(ra, dec), nan=0.0)

    def allows(self, ra: FloatArray, dec: FloatArray, z: FloatArray | None) -> BoolArray:
        """Say where a cluster could be found, at redshift `z` if that is given."""
        deep_enough = True if z is None else z < self.z_max(ra, dec)
        return ~self.outside(ra, dec) & ~self.vetoed(ra, dec) & deep_enough

    def draw(self, count: int, rng: np.random.Generator) -> tuple[FloatArray, FloatArray]:
        """Return `count` random positions, with a density proportional to the coverage."""
        ra, dec = np.empty(count), np.empty(count)
        found = tried = 0
        while found < count:
            size = min(int(1.05 * (count - found) * (tried + 1) / (found + 1)) + 1000, _BATCH)
            new_ra, new_dec = (angle[: count - found] for angle in self._trial(size, rng))
            ra[found : found + len(new_ra)], dec[found : found + len(new_ra)] = new_ra, new_dec
            found, tried = found + len(new_ra), tried + size
            if not found and tried > 2 * _BATCH:
                raise self._empty()
        return ra, dec

    def areas(self, z_edges: Sequence[float], trials: int = _BATCH) -> tuple[float, FloatArray]:
        """Return the covered area in steradians, and the fraction of it that each slice has.

        That is the mean over the slice's volume, taken as z^2 dz, of the fraction deep enough.
        """
        cover, _, running = self._proposal
        ra, dec = self._trial(trials, np.random.default_rng(0))
        area = float(running[-1] * np.pi / (3 * cover.nside**2) * len(ra) / trials)
        cubes, reach = np.array(z_edges) ** 3, self.z_max(ra, dec) ** 3
        shares = np.clip((reach[:, np.newaxis] - cubes[:-1]) / np.diff(cubes), 0, 1).mean(axis=0)
        return area, shares

    @cached_property
    def _proposal(self) -> tuple[SkyMap, IntArray, FloatArray]:
        """Pixels that hold the whole footprint, and the running sum of their coverage."""
        import healpy

        cover = self.mask.cover() if isinstance(self.mask, Polygons) else self.mask
        places = np.flatnonzero(cover.values > 0)
        if self.region != Region():
            margin = 1.05 * healpy.max_pixrad(cover.nside)
            parts = np.array_split(places, len(places) // _BATCH + 1)
            places = np.concatenate(
                [p[self.region.contains(*cover.centres(p), margin)] for p in parts]
            )
        if not len(places):
            raise self._empty()
        return cover, places, np.cumsum(cover.values[places], dtype=float)

    def _trial(self, size: int, rng: np.random.Generator) -> tuple[FloatArray, FloatArray]:
        """Return those of `size` proposed positions that fall in the footprint."""
        cover, places, running = self._proposal
        chosen = places[np.searchsorted(running, np.sort(rng.random(size)) * running[-1])]
        ra, dec = cover.scatter(rng.permutation(chosen), rng)
        keep = self.region.contains(ra, dec)
        ra, dec = ra[keep], dec[keep]
        keep = ~self.vetoed(ra, dec)
        if isinstance(self.mask, Polygons):
            keep &= rng.random(len(ra)) < self.mask.at(ra, dec)
        return ra[keep], dec[keep]

    def _empty(self) -> InputError:
        return InputError(
            f"{self.source}: nothing is left of the footprint. "
            "Check [region], and [randoms] veto and min_coverage."
        )


def footprint_of(clusters: Catalogue, vetoes: tuple[SkyMap | Polygons, ...] = ()) -> Footprint:
    """Find the outline of a catalogue from all its rows. Holes of a few clusters do not show."""
    if len(clusters) < FEWEST_CLUSTERS:
        raise InputError(
            f"{clusters.source}: {len(clusters)} clusters are too few to show a footprint, which "
            f"takes {FEWEST_CLUSTERS}. Give [randoms] a file, or a mask as its footprint."
        )
    loose = Footprint(surroundings(clusters.points), None, vetoes, source="footprint = auto")
    return loose.less(gaps_around(clusters, loose))


def gaps_around(clusters: Catalogue, loose: Footprint | None = None) -> Gaps:
    """Return all the sky that a catalogue leaves empty, using randoms in a `loose` outline."""
    loose = loose or Footprint(surroundings(clusters.points))
    count = min(2 * RANDOMS_PER_CLUSTER * len(clusters), _BATCH)
    randoms = Points(*loose.draw(count, np.random.default_rng(0)), np.ones(count))
    gaps = find_gaps(clusters.points, ~loose.vetoed(clusters.ra, clusters.dec), randoms, None)
    assert gaps is not None
    return gaps


def read_footprint(
    source: MapFile, vetoes: Sequence[Path] = (), min_coverage: float = 0.0
) -> Footprint:
    """Read a footprint and its vetoes, each as mangle polygons or a HEALPix map."""
    holes = read_vetoes(source, vetoes)
    if is_mangle(source.path):
        mask = read_polygons(source.path)
        return Footprint(mask, None, holes, min_coverage, source=str(source.path))
    coverage, *depth = read_map(source, _FRACTION, _DEPTH)
    if depth and np.array_equal(coverage.values, depth[0].values, equal_nan=True):
        coverage = replace(coverage, values=(coverage.values > 0).astype(np.float32))
    if np.any(bad := (coverage.values < 0) | (coverage.values > 1.001)):
        raise InputError(
            f"{source.path}: a footprint holds coverage fractions from 0 to 1, but {bad.sum():,} "
            f"pixels do not (the first is {coverage.values[bad][0]:g}). Name the right column in "
            f"[{source.section}] field, or mend the map."
        )
    return Footprint(
        coverage,
        next(iter(depth), None),
        holes,
        min_coverage,
        measures_area=True,
        source=str(source.path),
    )


def read_vetoes(like: MapFile, paths: Sequence[Path]) -> tuple[SkyMap | Polygons, ...]:
    """Read vetoes. A map that does not give its own layout has that of `like`."""
    return tuple(_read_veto(replace(like, path=path, field="", shared=True)) for path in paths)


def _read_veto(source: MapFile) -> SkyMap | Polygons:
    if not is_mangle(source.path):
        return read_map(source)[0]
    veto = read_polygons(source.path)
    if veto.weights.any() and not veto.weights.all():
        raise InputError(
            f"{source.path}: some polygons have the weight 0 and some do not, so it is unclear "
            "which are the vetoes. Keep only those, or give the file as the footprint."
        )
    return veto
