"""HEALPix maps: full or partial FITS tables, healsparse, bare images and text."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from astropy.io import fits
from numpy.typing import NDArray

from clustercal.arrays import FloatArray, IntArray
from clustercal.catalogs import columns
from clustercal.catalogs.columns import Names, Table, as_numbers, as_text, joined
from clustercal.catalogs.tables import file_format, open_table, reading
from clustercal.catalogs.text import NULL_MARKS
from clustercal.errors import InputError

Ordering = Literal["ring", "nest", "nested"]
Frame = Literal["equatorial", "galactic", "ecliptic"]

# A map of so many takes a few GB; a whole one at Nside 4096 has 201 million.
MAX_PIXELS = 250_000_000
_FRAMES = {"c": "C", "q": "C", "eq": "C", "icrs": "C", "fk5": "C", "g": "G", "e": "E"}
_PIXEL: Names = [["hpix", "pixel", "pix", "hpix_nest", "hpix_ring"]]
# The largest Nside that HEALPix defines.
_FINEST_NSIDE = 2**29


@dataclass(frozen=True, eq=False)
class SkyMap:
    """Values in rising NEST `pixels`, or in every pixel if that is None. NaN means no data.

    `frame` is healpy's letter: C for equatorial, G for Galactic or E for ecliptic.
    """

    nside: int
    pixels: IntArray | None
    values: NDArray[Any]
    frame: str = "C"

    def index(self, ra: FloatArray, dec: FloatArray) -> IntArray:
        """Return the place in `values` for each equatorial position, or -1."""
        pixel = pixel_of(self.nside, *rotated(ra, dec, "C", self.frame))
        if self.pixels is None:
            return pixel
        order = np.argsort(pixel)  # a sorted search stays in the processor's cache
        place = np.empty_like(pixel)
        place[order] = np.minimum(np.searchsorted(self.pixels, pixel[order]), len(self.pixels) - 1)
        return np.where(self.pixels[place] == pixel, place, -1)

    def at(self, ra: FloatArray, dec: FloatArray) -> FloatArray:
        """Return the value at each equatorial position."""
        place = self.index(ra, dec)
        return np.where(place >= 0, self.values[place], np.nan)

    def centres(self, places: IntArray) -> tuple[FloatArray, FloatArray]:
        """Return the equatorial positions of some of the map's pixels."""
        pixels = places if self.pixels is None else self.pixels[places]
        return rotated(*centre_of(self.nside, pixels), self.frame, "C")

    def scatter(self, places: IntArray, rng: np.random.Generator) -> tuple[FloatArray, FloatArray]:
        """Return a uniformly random equatorial position within each of some pixels."""
        pixels = places if self.pixels is None else self.pixels[places]
        children = (_FINEST_NSIDE // self.nside) ** 2
        fine = pixels * children + rng.integers(children, size=len(pixels))
        return rotated(*centre_of(_FINEST_NSIDE, fine), self.frame, "C")


def pixel_of(nside: int, ra: FloatArray, dec: FloatArray) -> IntArray:
    """Return the NEST pixel of each position in radians."""
    import healpy

    colatitude = np.clip(np.pi / 2 - np.asarray(dec, dtype=np.float64), 0, np.pi)
    return healpy.ang2pix(nside, colatitude, ra, nest=True)


def centre_of(nside: int, pixels: IntArray) -> tuple[FloatArray, FloatArray]:
    """Return the longitude and latitude of NEST pixels, in radians."""
    import healpy

    colatitude, longitude = healpy.pix2ang(nside, pixels, nest=True)
    return longitude, np.pi / 2 - colatitude


def rotated(lon: FloatArray, lat: FloatArray, old: str, new: str) -> tuple[FloatArray, FloatArray]:
    """Return longitudes and latitudes in another of HEALPix's frames, C, G and E. Radians."""
    if old == new or not len(lon):
        return lon, lat
    import healpy

    colatitude, lon = healpy.Rotator(coord=[old, new])(np.pi / 2 - lat, lon)
    return np.atleast_1d(lon) % (2 * np.pi), np.pi / 2 - np.atleast_1d(colatitude)


@dataclass(frozen=True, kw_only=True)
class MapLayout:
    """The keys of any config section that names a HEALPix map, for what its file does not say."""

    field: str = ""
    """The map's column, if it has several. A footprint's `FRACGOOD` is found unasked."""
    ordering: Ordering | None = None
    """`ring` or `nest`, for a map that does not say."""
    frame: Frame | None = None
    """`equatorial`, `galactic` or `ecliptic`, for a map that does not say. Unstated, it is
    equatorial."""
    nside: int | None = None
    """The resolution of a partial map that does not say."""

    def map_file(self, path: Path, section: str) -> "MapFile":
        """Return the map in a file, with this layout."""
        layout = {key: getattr(self, key) for key in ("field", "ordering", "frame", "nside")}
        return MapFile(path, section, **layout)


@dataclass(frozen=True)
class MapFile(MapLayout):
    """A map's file, with the layout that the config `section` gives it.

    With `shared`, the config speaks of another map too, so this one's header may differ from it.
    """

    path: Path
    section: str
    shared: bool = False


def read_map(source: MapFile, usual: Names = (), also: Names = ()) -> list[SkyMap]:
    """Return the map of the named, `usual` or only field; then that of the field `also`, if any."""
    path, header = source.path, {}
    with reading(path):
        kind = file_format(path)
        if kind == "fits":
            with fits.open(path, memmap=False) as hdus:
                header = dict(hdus[0].header)
                first = hdus[0 if header["NAXIS"] or len(hdus) == 1 else 1]
                if first.is_image and first.size and header.get("PIXTYPE") != "HEALSPARSE":
                    header |= dict(first.header)
                    return _assemble(source, header, None, [first.data.ravel()])
        elif kind == "hdf5":
            import h5py

            with h5py.File(path) as file:
                if "map" in file and "nside_sparse" in file["map"].attrs:
                    header["PIXTYPE"] = "HEALSPARSE"
        if kind == "folder" or header.get("PIXTYPE") == "HEALSPARSE":
            return _healsparse(source, usual, also)
        with open_table(path, source.section) as table:
            pixel = table.find("pixel", "", _PIXEL)
            others = [name for name in table.names if name not in (pixel, "")]
            names = _fields(replace(table, names=others), source, usual, also)
            runs = table.read([*names, pixel] if pixel else names)
            chunks = [{name: _numbers(path, run[name].ravel()) for name in run} for run in runs]
            if not chunks:
                raise EOFError("its table has no rows")
            whole = joined(chunks)
            header |= {str(key).upper(): value for key, value in table.header.items()}
        if pixel and "_" in pixel:
            header.setdefault("ORDERING", pixel.partition("_")[2])
        return _assemble(source, header, whole.get(pixel or ""), [whole[name] for name in names])


def _numbers(path: Path, cells: NDArray[Any]) -> NDArray[Any]:
    if cells.dtype.kind in "fiub":
        return cells
    values = as_numbers(cells)
    words = set(np.strings.lower(as_text(cells[np.isnan(values)])).tolist())
    if words := words - {"", "unseen", *map(str.lower, NULL_MARKS)}:
        raise InputError(f"{path}: {min(words)} is not a number. Mend it, or write nan.")
    return values


def _fields(table: Table, source: MapFile, usual: Names, also: Names) -> list[str]:
    only = table.names[0] if len(table.names) == 1 and not source.field else source.field
    second = table.find("field", "", also)
    first = table.need("field", only, usual)
    if not source.field:
        cure = f"Set [{source.section}] field to {first} alone, or to a formula that has them."
        columns.refuse_unused_corrections(table.path, table.names, [first], cure)
    return [first, second] if second else [first]


def _healsparse(source: MapFile, usual: Names, also: Names) -> list[SkyMap]:
    import healsparse

    try:
        sparse = healsparse.HealSparseMap.read(str(source.path))
    except (RuntimeError, LookupError) as error:
        raise ValueError(error) from error
    _check_size(source, sparse.n_valid)
    pixels = sparse.valid_pixels
    values = sparse.get_values_pix(pixels)
    if values.dtype.names:
        run = {name: values[name] for name in values.dtype.names}
        table = Table(source.path, list(run), lambda _: iter([run]), section=source.section)
        names = _fields(table, source, usual, also)
        [found] = table.read(names)
        fields = [found[name] for name in names]
    else:
        fields = [values.any(axis=1) if values.ndim > 1 else values]
    header = dict(sparse.metadata or {}) | {"NSIDE": sparse.nside_sparse, "ORDERING": "NEST"}
    return _assemble(source, header, pixels, fields)


def _check_size(source: MapFile, n_pixels: int) -> None:
    if not 0 < n_pixels <= MAX_PIXELS:
        raise InputError(
            f"{source.path}: {n_pixels:,} pixels; there must be from 1 to {MAX_PIXELS:,}. "
            "Degrade a fine mask to coverage fractions at a lower Nside."
        )


def _assemble(
    source: MapFile, header: Any, pixels: IntArray | None, fields: list[NDArray[Any]]
) -> list[SkyMap]:
    import healpy

    _check_size(source, len(fields[0]))
    header = {k: v.decode() if isinstance(v, bytes) else v for k, v in header.items()}
    nside, nested = _nside(source, header, pixels, len(fields[0])), _is_nested(source, header)
    frame = _frame(source, header)
    fields = [values.astype(np.result_type(values.dtype.type, np.float32)) for values in fields]
    for values in fields:
        values[~(np.abs(values) < 1e29)] = np.nan  # UNSEEN is -1.6375e30
        if "BAD_DATA" in header:
            values[values == float(header["BAD_DATA"])] = np.nan
    if pixels is None:
        fields = fields if nested else [healpy.reorder(values, r2n=True) for values in fields]
        return [SkyMap(nside, None, values, frame) for values in fields]
    pixels = pixels.astype(np.int64, copy=False)
    pixels = pixels if nested else healpy.ring2nest(nside, pixels)
    order = np.argsort(pixels)
    pixels = pixels[order]
    if np.any(pixels[1:] == pixels[:-1]):
        raise InputError(f"{source.path}: lists a pixel twice. Remove the copies.")
    return [SkyMap(nside, pixels, values[order], frame) for values in fields]


def _agreed(source: MapFile, key: str, in_file: Any, in_config: Any) -> Any:
    if None not in (in_file, in_config) and in_file != in_config and not source.shared:
        raise InputError(
            f"{source.path}: its header gives another {key} than [{source.section}] {key} does. "
            "Remove that key, or mend the header."
        )
    return in_config if in_file is None else in_file


def _nside(source: MapFile, header: Any, pixels: IntArray | None, length: int) -> int:
    nside = _agreed(source, "nside", header.get("NSIDE"), source.nside)
    if pixels is None:
        nside = (header.get("NSIDE") if source.shared else nside) or round((length / 12) ** 0.5)
        if length != 12 * nside**2:
            raise InputError(
                f"{source.path}: {length:,} values are not a whole HEALPix map, which has "
                "12 Nside^2. Is the file truncated?"
            )
    elif nside is None:
        raise InputError(f"{source.path}: does not give its Nside. Set [{source.section}] nside.")
    nside = int(nside)
    beyond = pixels is not None and not 0 <= pixels.min() <= pixels.max() < 12 * nside**2
    if beyond or nside & (nside - 1) or not 0 < nside <= _FINEST_NSIDE:
        raise InputError(
            f"{source.path}: Nside {nside} is not a power of 2 that holds its pixels. "
            f"Mend the header, or [{source.section}] nside."
        )
    return nside


def _is_nested(source: MapFile, header: Any) -> bool:
    stated = str(header.get("ORDERING", "")).strip().lower()[:4] or None
    if stated is None and (flag := header.get("NEST", header.get("NESTED"))) is not None:
        stated = "nest" if flag in (1, "1", "T", "True") else "ring"
    ordering = _agreed(source, "ordering", stated, source.ordering and source.ordering[:4])
    if ordering not in ("ring", "nest"):
        raise InputError(
            f"{source.path}: does not say how its pixels are ordered. "
            f"Set [{source.section}] ordering = ring or nest."
        )
    return ordering == "nest"


def _frame(source: MapFile, header: Any) -> str:
    def letter(name: str | None) -> str | None:
        name = (name or "").strip().lower()
        known = [_FRAMES[start] for start in _FRAMES if name.startswith(start)]
        if name and not known:
            raise InputError(f"{source.path}: unknown frame {name}. Mend COORDSYS in its header.")
        return known[0] if known else None

    stated = letter(header.get("COORDSYS") or header.get("FRAME"))
    return _agreed(source, "frame", stated, letter(source.frame)) or "C"
