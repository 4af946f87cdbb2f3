"""The survey's footprint: ranges of RA and Dec, masks and vetoes, and randoms drawn within it."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import rel_entr

from clustercal.arrays import BoolArray, FloatArray, IntArray
from clustercal.catalogs import Catalogue, gaps
from clustercal.catalogs.gaps import Gaps
from clustercal.catalogs.healpix import MapFile, SkyMap, read_map
from clustercal.catalogs.tables import file_format, open_bytes, reading
from clustercal.counting.points import Points
from clustercal.errors import InputError

# --------------------------------------------------------------------------------------------------
# Ranges of right ascension, declination and Galactic latitude.


def from_galactic_plane(ra: FloatArray, dec: FloatArray) -> FloatArray:
    """Return the size of the Galactic latitude. All angles are radians."""
    pole_ra, pole_dec = gaps.GALACTIC_POLE
    sine = np.sin(dec) * np.sin(pole_dec) + np.cos(dec) * np.cos(pole_dec) * np.cos(ra - pole_ra)
    return np.arcsin(np.minimum(abs(sine), 1))


@dataclass(frozen=True)
class GalacticPlane:
    """A veto of the sky within a `latitude` of the plane, in radians."""

    latitude: float

    def at(self, ra: FloatArray, dec: FloatArray) -> FloatArray:
        """Return 1 at the positions that it vetoes, and 0 elsewhere."""
        return (from_galactic_plane(ra, dec) < self.latitude).astype(float)


@dataclass(frozen=True)
class Region:
    """A part of the sky, as ranges [low, high) of RA and Dec."""

    ra: tuple[float, float] = (0.0, 360.0)
    """Range in degrees, running east: `300 90` wraps through zero."""
    dec: tuple[float, float] = (-90.0, 90.0)
    """Range in degrees."""
    galactic_latitude: float = 0.0
    """Leave out the sky within this many degrees of the Galactic plane."""

    def check(self, section: str) -> None:
        """Refuse ranges that are empty or off the sphere."""
        if self.ra[0] == self.ra[1] or max(map(abs, self.ra)) > 360 or self._width == 0:
            raise InputError(f"[{section}] ra must be two different angles, in degrees.")
        if not -90 <= self.dec[0] < self.dec[1] <= 90:
            raise InputError(f"[{section}] dec must be two rising angles from -90 to 90 degrees.")
        if not 0 <= self.galactic_latitude < 90:
            raise InputError(f"[{section}] galactic_latitude is the least |b|: 0 to 90 degrees.")

    @property
    def _width(self) -> float:
        span = self.ra[1] - self.ra[0]
        return 360.0 if span >= 360 else span % 360

    def contains(self, ra: FloatArray, dec: FloatArray, margin: float = 0.0) -> BoolArray:
        """Say which points lie inside, or could lie within `margin` of it. All are radians."""
        low, high = np.radians(self.dec)
        inside = (dec >= low - margin) & (dec < (high + margin if self.dec[1] < 90 else np.inf))
        if self._width < 360:
            pad = margin and margin / np.cos(np.minimum(np.abs(dec) + margin, np.pi / 2))
            pad = np.minimum(pad, np.pi)
            east = (ra - np.radians(self.ra[0] % 360) + pad) % (2 * np.pi)
            inside &= east < np.radians(self._width) + 2 * pad
        if self.galactic_latitude:
            inside &= from_galactic_plane(ra, dec) >= np.radians(self.galactic_latitude) - margin
        return inside


# --------------------------------------------------------------------------------------------------
# Mangle polygon files.

_POLYGON = re.compile(r"polygon\s+(-?\d+)\s*\(\s*(\d+)\s*caps?\b([^)]*)\)\s*:?", re.I)
# Of a coarse map (0.9 degrees) that settles most positions without asking pymangle.
_COVER_NSIDE = 64
# In that map, a pixel that the edge of a polygon may cross.
_MIXED = -1.0
# With more, making that map takes longer than it saves.
_MOST_POLYGONS_TO_COVER = 3000


@dataclass(frozen=True, eq=False)
class Polygons:
    """A pymangle mask, each polygon's caps as rows (x, y, z, cm), and its weight."""

    mask: Any
    caps: list[FloatArray]
    weights: FloatArray

    def at(self, ra: FloatArray, dec: FloatArray) -> FloatArray:
        """Return the weight over the greatest weight, or NaN outside every polygon."""
        weight = self._pixels.at(ra, dec)
        if len(ask := np.flatnonzero(weight == _MIXED)):
            polygon, own = self.mask.polyid_and_weight(np.degrees(ra[ask]), np.degrees(dec[ask]))
            weight[ask] = np.where(polygon >= 0, own, np.nan)
        return weight / (self.weights.max() or 1)

    def cover(self) -> SkyMap:
        """Return 1 in every coarse pixel that could touch a polygon."""
        return SkyMap(_COVER_NSIDE, None, np.isfinite(self._pixels.values).astype(float))

    @cached_property
    def _pixels(self) -> SkyMap:
        """Each coarse pixel's weight: NaN if no polygon can touch it, `_MIXED` if an edge may."""
        import healpy

        weights = np.full(12 * _COVER_NSIDE**2, _MIXED)
        if len(self.caps) <= _MOST_POLYGONS_TO_COVER:
            centres = np.array(healpy.pix2vec(_COVER_NSIDE, np.arange(len(weights)), nest=True))
            weights[:], margin = np.nan, 1.05 * healpy.max_pixrad(_COVER_NSIDE)
            for caps, weight in zip(self.caps[::-1], self.weights[::-1], strict=True):
                # A negative cm stands for the complement, which is a cap about the opposite axis.
                side = np.where(caps[:, 3:] < 0, -1, 1)
                radius = np.arccos(np.clip(side * (1 - np.abs(caps[:, 3:])), -1, 1))
                cosine, reach = side * caps[:, :3] @ centres, np.minimum(radius + margin, np.pi)
                near = np.flatnonzero(np.all(cosine >= np.cos(reach) - 1e-9, axis=0))
                inside = cosine[:, near] > np.cos(np.maximum(radius - margin, 0)) + 1e-9
                weights[near] = np.where(inside.all(axis=0), weight, _MIXED)
        return SkyMap(_COVER_NSIDE, None, weights)


def is_mangle(path: Path) -> bool:
    """Say whether a file starts as a polygon file does."""
    with reading(path):
        if file_format(path) != "text":
            return False
        with open_bytes(path) as file:
            return bool(_POLYGON.search(file.read(1 << 16).decode(errors="replace")))


def read_polygons(path: Path) -> Polygons:
    """Read a polygon file.

    pymangle's parser reports little and accepts one spelling, so it gets a checked, tidy copy.
    That is in reverse order: where polygons overlap, mangle takes the last and pymangle the first.
    """
    import pymangle

    with reading(path), open_bytes(path) as file:
        text = re.sub(r"#.*", "", file.read().decode("utf-8-sig", "replace"))
        head, *parts = _POLYGON.split(text)
        stated = re.search(r"(\d+)\s+polygons", head, re.I)
        if stated and int(stated[1]) != len(parts) // 4:
            raise EOFError(f"it announces {stated[1]} polygons and holds {len(parts) // 4}")
        lines, caps, weights, pixels = [], [], [], []
        for start in reversed(range(0, len(parts), 4)):
            number, n_caps, properties, body = parts[start : start + 4]
            numbers = body.split()
            if len(numbers) != 4 * int(n_caps):
                raise EOFError(f"polygon {number} lacks 4 numbers for each of its {n_caps} caps")
            caps.append(np.array(numbers, dtype=float).reshape(-1, 4))
            said = {k.lower(): v for v, k in re.findall(r"([^\s,]+)\s+([A-Za-z]+)", properties)}
            weights.append(float(said.get("weight", 1)))
            pixels.append(int(said.get("pixel", 0)))
            lines.append(
                f"polygon {abs(int(number))} ( {n_caps} caps, {weights[-1]} weight, "
                f"{pixels[-1]} pixel, {float(said.get('str', 0))} str):"
            )
            lines += [" ".join(numbers[i : i + 4]) for i in range(0, len(numbers), 4)]
        if not np.all(np.array(weights) >= 0):
            raise InputError(f"{path}: a polygon has a negative weight. Set it to 0.")
        # pymangle looks only among the polygons of a point's own pixel, so each must have one.
        if level := re.search(r"pixelization\s+(\d+)s", head, re.I):
            first = (4 ** int(level[1]) - 1) // 3
            if first <= min(pixels) and max(pixels) <= 4 * first:
                lines.insert(0, f"pixelization {level[1]}s")
        with tempfile.TemporaryDirectory() as folder:
            tidy = Path(folder) / "mask.ply"
            tidy.write_text("\n".join([f"{len(caps)} polygons", *lines, ""]))
            return Polygons(pymangle.Mangle(str(tidy)), caps, np.array(weights))


# --------------------------------------------------------------------------------------------------
# The survey's footprint: where clusters could be found, and to what redshift.

# Positions drawn at a time, which bounds the memory.
_BATCH = 1 << 20
# The usual names of a map's coverage fraction, and of its greatest redshift.
_FRACTION = [["fracgood", "fracdet", "frac_good", "fraction", "coverage"]]
_DEPTH = [["zmax", "z_max"]]
# The Galactic plane is cut out to the latitude, in degrees, within which the clusters' density is
# below this share of that beyond, by this much in ln L. Chance gives under 10.
_PLANE_LATITUDES, _THINNED, _PLAINLY = np.arange(1, 36), 0.6, 15.0


@dataclass(frozen=True, eq=False)
class Footprint:
    """A mask within a region, less vetoes and pixels covered less than `min_coverage`.

    `depth` is the greatest redshift in each of the mask's pixels. `measures_area` says that the
    mask is a map of coverage, whose area is the effective one; polygons may be only an outline.
    """

    mask: SkyMap | Polygons
    depth: SkyMap | None = None
    vetoes: tuple[SkyMap | Polygons | Gaps | GalacticPlane, ...] = ()
    min_coverage: float = 0.0
    region: Region = Region()
    measures_area: bool = False
    source: str = "the footprint"

    @property
    def follows_clusters(self) -> bool:
        """Whether the catalogue itself has drawn some of the edge."""
        return any(isinstance(veto, Gaps) for veto in self.vetoes)

    def less(self, empty: Gaps) -> "Footprint":
        """Return the footprint without these gaps. Its area is then not known well enough."""
        return replace(self, vetoes=(*self.vetoes, empty), measures_area=False)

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
            near = [self.region.contains(*cover.centres(part), margin) for part in parts]
            places = places[np.concatenate(near)]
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
    if len(clusters) < gaps.FEWEST_CLUSTERS:
        raise InputError(
            f"{clusters.source}: {len(clusters)} clusters are too few to show a footprint, which "
            f"takes {gaps.FEWEST_CLUSTERS}. Give [randoms] a file, or a mask as its footprint."
        )
    loose = Footprint(gaps.surroundings(clusters.points), None, vetoes, source="footprint = auto")
    return loose.less(gaps_around(clusters, loose))


def without_galactic_plane(footprint: Footprint, clusters: Catalogue) -> Footprint:
    """Veto the latitudes at which dust and stars thin a catalogue out, if they do.

    Notes
    -----
    A few clusters remain there, so no gap shows. The cut is the likeliest step in their density,
    and is repeated until the sky that is left has none. If a fraction f of N clusters lies within
    a latitude that holds a share s of the footprint, the binomial evidence for a step there is
    ln L = N [f ln(f / s) + (1 - f) ln((1 - f) / (1 - s))].
    """
    ours = np.degrees(from_galactic_plane(clusters.ra, clusters.dec))
    theirs = np.degrees(from_galactic_plane(*footprint.draw(20_000, np.random.default_rng(0))))
    cut = 0
    while len(ours := ours[ours >= cut]) and len(theirs := theirs[theirs >= cut]):
        found, share = (np.mean(x[:, np.newaxis] < _PLANE_LATITUDES, 0) for x in (ours, theirs))
        evidence = len(ours) * (rel_entr(found, share) + rel_entr(1 - found, 1 - share))
        evidence[(found * (1 - share) >= _THINNED * share * (1 - found)) | (share == 1)] = 0
        if evidence.max() < _PLAINLY:
            break
        cut = _PLANE_LATITUDES[evidence.argmax()]
    plane = (GalacticPlane(np.radians(cut)),) * bool(cut)
    return replace(footprint, vetoes=footprint.vetoes + plane)


def gaps_around(clusters: Catalogue, loose: Footprint | None = None) -> Gaps:
    """Return all the sky that a catalogue leaves empty, using randoms in a `loose` outline."""
    loose = loose or Footprint(gaps.surroundings(clusters.points))
    count = min(2 * gaps.RANDOMS_PER_CLUSTER * len(clusters), _BATCH)
    randoms = Points(*loose.draw(count, np.random.default_rng(0)), np.ones(count))
    covered = ~loose.vetoed(clusters.ra, clusters.dec)
    found = gaps.find_gaps(clusters.points, covered, randoms, None)
    assert found is not None
    return found


def is_auto(footprint: Path | None) -> bool:
    """Say whether a config asks for its footprint to be found from the catalogue."""
    return str(footprint).lower() == "auto"


def footprint_for(
    catalogue: Catalogue, source: MapFile, vetoes: Sequence[Path], min_coverage: float = 0.0
) -> Footprint:
    """Read a catalogue's footprint or, if its file is ``auto``, find it from the catalogue."""
    if is_auto(source.path):
        return footprint_of(catalogue, _read_vetoes(source, vetoes))
    return read_footprint(source, vetoes, min_coverage)


def read_footprint(
    source: MapFile, vetoes: Sequence[Path] = (), min_coverage: float = 0.0
) -> Footprint:
    """Read a footprint and its vetoes, each as mangle polygons or a HEALPix map."""
    holes, name = _read_vetoes(source, vetoes), str(source.path)
    if is_mangle(source.path):
        return Footprint(read_polygons(source.path), None, holes, min_coverage, source=name)
    coverage, *depth = read_map(source, _FRACTION, _DEPTH)
    if depth and np.array_equal(coverage.values, depth[0].values, equal_nan=True):
        coverage = replace(coverage, values=(coverage.values > 0).astype(np.float32))
    if np.any(bad := (coverage.values < 0) | (coverage.values > 1.001)):
        raise InputError(
            f"{source.path}: a footprint holds coverage fractions from 0 to 1, but {bad.sum():,} "
            f"pixels do not (the first is {coverage.values[bad][0]:g}). Name the right column in "
            f"[{source.section}] field, or mend the map."
        )
    z_max = depth[0] if depth else None
    return Footprint(coverage, z_max, holes, min_coverage, measures_area=True, source=name)


def _read_vetoes(like: MapFile, paths: Sequence[Path]) -> tuple[SkyMap | Polygons, ...]:
    """Read vetoes. A map that does not give its own layout has that of `like`."""
    vetoes: list[SkyMap | Polygons] = []
    for path in paths:
        if not is_mangle(path):
            vetoes += read_map(replace(like, path=path, field="", shared=True))
            continue
        vetoes.append(polygons := read_polygons(path))
        if polygons.weights.any() and not polygons.weights.all():
            raise InputError(
                f"{path}: some polygons have the weight 0 and some do not, so it is unclear which "
                "are the vetoes. Keep only those, or give the file as the footprint."
            )
    return tuple(vetoes)


# --------------------------------------------------------------------------------------------------
# Randoms drawn in a footprint.

# More would need over 6 GB.
MAX_RANDOMS = 200_000_000
# Clusters whose randoms are drawn at a time, which bounds the memory.
_CLUSTERS_AT_ONCE = 20_000


def uniform_randoms(footprint: Footprint, count: int, rng: np.random.Generator) -> Catalogue:
    """Draw positions alone. At one depth they serve every richness and redshift alike."""
    _check_count(count)
    return Catalogue(*footprint.draw(count, rng), source=footprint.source)


def depth_randoms(
    footprint: Footprint, clusters: Catalogue, multiple: int, rng: np.random.Generator
) -> Catalogue:
    """Put each cluster at `multiple` random places, and keep those where it could be found.

    Notes
    -----
    Baxter et al. (2016), section 4. A cluster kept N1 times and rejected N2 times gives each of
    its randoms the weight (N1 + N2) / N1, so that the weighted randoms have the clusters' joint
    distribution of richness and redshift. One that is never kept is drawn for again.
    """
    _check_count(multiple * len(clusters))
    ra, dec, parents = [], [], []
    waiting = np.arange(len(clusters))
    for _ in range(100):
        for batch in np.array_split(waiting, len(waiting) // _CLUSTERS_AT_ONCE + 1):
            parent = np.repeat(batch, multiple)
            x, y = footprint.draw(len(parent), rng)
            found = clusters["z"][parent] < footprint.z_max(x, y)
            ra.append(x[found])
            dec.append(y[found])
            parents.append(parent[found].astype(np.int32))
            waiting = np.setdiff1d(waiting, parent[found])
        if not len(waiting):
            break
    else:
        raise InputError(
            f"{footprint.source}: almost none of the footprint is deep enough for {len(waiting):,} "
            f"clusters, from z = {clusters['z'][waiting].min():.3f}. Lower [bins] redshift."
        )
    parent = np.concatenate(parents)
    weight = clusters["weight"] * multiple / np.bincount(parent)
    return Catalogue(
        ra=np.concatenate(ra),
        dec=np.concatenate(dec),
        weight=weight[parent].astype(np.float32),
        z=clusters["z"][parent],
        richness=clusters["richness"][parent],
        columns={name: values[parent] for name, values in clusters.columns.items()},
        source=footprint.source,
    )


def _check_count(count: int) -> None:
    if count > MAX_RANDOMS:
        raise InputError(
            f"{count:,} randoms to draw; the limit is {MAX_RANDOMS:,}. Lower [randoms] multiple."
        )
