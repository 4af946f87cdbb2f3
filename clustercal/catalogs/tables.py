"""Tables in any format, read a few columns and many rows at a time."""

import lzma
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import IO, Any

import numpy as np
from astropy.io import fits
from astropy.utils.data import get_readable_fileobj
from astropy.utils.exceptions import AstropyWarning
from numpy.typing import NDArray

from clustercal.arrays import BoolArray, FloatArray
from clustercal.catalogs import columns as usual
from clustercal.catalogs import text
from clustercal.catalogs.columns import Columns, Table, as_numbers, as_text, plain, row_list
from clustercal.errors import InputError, suggest

# Read at a time, to bound the memory: bytes of a FITS table, and rows of any other.
CHUNK_BYTES = 1 << 25
CHUNK_ROWS = 1 << 20
CACHED_ROWS = 1 << 15  # The columns of so many rows stay in the processor's cache.
_FITS_NUMBERS = [count + kind for count in ("", "1") for kind in "BIJKED"]
_BAD_ARCHIVE = zlib.error, lzma.LZMAError, zipfile.BadZipFile
_BAD_FILE = OSError, EOFError, ValueError, TypeError, fits.VerifyError, *_BAD_ARCHIVE
# How each format starts. astropy itself goes by the file's name, or guesses.
_MARKS = {
    "fits": rb"SIMPLE  =",
    "hdf5": rb"\x89HDF",
    "parquet": rb"PAR1",
    "numpy": rb"\x93NUMPY|PK\x03\x04(?s:.{26})[^/]+?\.npy",
    "votable": rb"\s*<(?s:.*)VOTABLE",
    "ecsv": rb"# %ECSV",
    "cds": rb"(?:[^#\n].*\n|\n)*?Byte-by-byte Description",
    "ipac": rb"(?:\\.*\n|\r?\n)*(?:\|.*\|[ \r]*\n)+ +\S",
    "sextractor": rb"(?:# +\d+ +\w.*\n){2,} *[-+\d]",
}
_READERS = {"ecsv": "Ecsv", "cds": "Cds", "ipac": "Ipac", "sextractor": "SExtractor"}
_ASTROPY_NOTES = ".__table_column_meta__"
# The CDS gives each part of a sexagesimal angle its own column.
_JOINED = {"RAhms": ("RAh", "RAm", "RAs"), "DEdms": ("DE-", "DEd", "DEm", "DEs")}
# Where DES Y3 keeps each kind of table, and the index of the rows to use.
_DES_Y3 = {
    "clusters": ("catalog/cluster", "index/redmapper/lgt20/select"),
    "randoms": ("randoms", "index/redmapper/lgt20/random_select"),
    "members": ("catalog/cluster_members", "none"),
    "shear": ("catalog/metacal/unsheared", "index/select"),
}
_DES_Y3_SOURCE_BINS = "catalog/sompz/unsheared/bhat"


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever a library raises about a bad file into one message."""
    if not path.exists():
        raise InputError(f"{path}: no such file. Paths are relative to the working folder.")
    try:
        with warnings.catch_warnings(action="ignore", category=AstropyWarning):
            yield
    except _BAD_FILE as error:
        raise InputError(
            f"{path}: cannot be read; it is truncated, damaged or of an unknown format "
            f"({' '.join(str(error).split())[:200]}). Download or write it again."
        ) from error


def has_keyword(path: Path, keyword: str) -> bool:
    """Say whether a file is FITS with this keyword in its primary header."""
    with suppress(InputError), reading(path):
        return keyword in fits.getheader(path)
    return False


def open_bytes(path: Path) -> AbstractContextManager[IO[bytes]]:
    """Open a file for reading, whether or not it is compressed."""
    return get_readable_fileobj(path.absolute(), encoding="binary")


def file_format(path: Path) -> str:
    """Name a file's format, going by its content and not its name."""
    if path.is_dir():
        return "folder"
    with open_bytes(path) as file:
        start = file.read(1 << 16).removeprefix(b"\xef\xbb\xbf")
    return next((name for name, mark in _MARKS.items() if re.match(mark, start)), "text")


@contextmanager
def open_table(
    path: Path,
    section: str,
    table: str = "",
    select: str = "",
    verbatim: bool = False,
    prefix: str = "",
) -> Iterator[Table]:
    """Open the table in `path`, for a config section and two of its keys.

    With `verbatim`, the cells of a text file stay text. `prefix` starts the names of those keys.
    """
    keys = f"[{section}] {prefix}"
    with reading(path), ExitStack() as files:
        match kind := file_format(path):
            case "folder":
                raise InputError(f"{path}: is a folder. Name the table's file in [{section}].")
            case "hdf5":
                import h5py

                file = files.enter_context(h5py.File(path))
                found = _hdf5_table(path, file, keys, table, select, section)
            case "fits":
                found = _fits_table(path, keys, table)
            case "parquet":
                found = _parquet_table(path)
            case "numpy":
                found = _numpy_table(path)
            case _:
                file = files.enter_context(open_bytes(path))
                found = _text_table(path, file, kind, keys, table, verbatim)
        yield _completed(found, section)


def _completed(table: Table, section: str) -> Table:
    """Apply what any format can say by its columns' names: units, astropy's masks, CDS angles."""
    joined = {name: parts for name, parts in _JOINED.items() if set(parts) <= set(table.names)}

    def read(names: Sequence[str]) -> Iterator[Columns]:
        masks = {name: f"{name}.mask" for name in names if f"{name}.mask" in table.names}
        stored = [part for name in (*names, *masks.values()) for part in joined.get(name, [name])]
        for chunk in table.stored(list(dict.fromkeys(stored))):
            for name in joined.keys() & set(names):
                *sign, whole, minutes, seconds = (chunk[part].astype(str) for part in joined[name])
                minus = np.where(np.strings.strip(sign[0]) == "-", "-", "") if sign else ""
                chunk[name] = minus + whole + ":" + minutes + ":" + seconds
            yield {n: _filled(chunk[n], n in masks and chunk[masks[n]] != 0) for n in names}

    units = {n: text.tidy_unit(table.units.get(n)) or text.split_unit(n)[1] for n in table.names}
    return replace(table, names=[*table.names, *joined], stored=read, units=units, section=section)


def _filled(values: NDArray[Any], missing: Any) -> NDArray[Any]:
    if not np.any(missing):
        return values
    # A float cannot hold a long identifier.
    fits_float = values.dtype.kind in "fb" or (values.dtype.kind in "iu" and values.max() < 2**53)
    return np.where(missing, np.array(np.float32("nan") if fits_float else None), values)


def _choose(path: Path, keys: str, wanted: str, names: Mapping[int, str]) -> int:
    """Return the number of the table that `wanted` names or numbers, or of the only one."""
    if not names:
        raise EOFError("it holds no table")
    chosen = [k for k, name in names.items() if wanted.lower() in ("", str(k), name.lower())]
    if len(chosen) != 1:
        listed = ", ".join(f"{number} {name}".strip() for number, name in names.items())
        raise InputError(f"{path}: holds the tables {listed}. Set {keys}table to one.")
    return chosen[0]


def _array_table(path: Path, arrays: Mapping[str, Any], **known: Any) -> Table:
    """Serve columns that can be sliced, and may be masked."""

    def read(names: Sequence[str]) -> Iterator[Columns]:
        if len(lengths := {len(arrays[name]) for name in names}) > 1:
            raise ValueError("its columns differ in length")
        n_rows, selected = lengths.pop(), known.get("selected")
        if selected is not None and np.any((selected < 0) | (selected >= n_rows)):
            raise ValueError(f"{known['selection']} points outside the {n_rows} rows")
        for start in range(0, n_rows, CHUNK_ROWS):
            chunk = ((name, arrays[name][start : start + CHUNK_ROWS]) for name in names)
            yield {name: _filled(_native(v), np.ma.getmask(v)) for name, v in chunk}

    return Table(path, list(arrays), read, **known)


def _native(values: NDArray[Any]) -> NDArray[Any]:
    return np.array(values, dtype=values.dtype.newbyteorder("="))


def _fits_table(path: Path, keys: str, wanted: str) -> Table:
    with fits.open(path, memmap=False) as hdus:
        kinds = fits.BinTableHDU | fits.TableHDU
        names = {number: hdu.name for number, hdu in enumerate(hdus) if isinstance(hdu, kinds)}
        hdu = hdus[_choose(path, keys, wanted, names)]
        header, columns, offset = hdu.header.copy(), hdu.columns, hdu.fileinfo()["datLoc"]
    n_rows, width = header["NAXIS2"], header["NAXIS1"]
    for number, column in enumerate(columns, start=1):
        # Rows are read without the heap, so an array of varying length becomes its two pointers.
        if pointer := re.match(r"1?([PQ])", column.format):
            header[f"TFORM{number}"] = "2J" if pointer[1] == "P" else "2K"
            header.remove(f"TDIM{number}", ignore_missing=True)

    def values(rows: fits.FITS_rec, name: str) -> NDArray[Any]:
        found, stored = _native(rows[name]), np.asarray(rows)[name]
        if (null := columns[name].null) in (None, ""):
            return found
        if stored.dtype.kind == "S":
            return _filled(found, np.strings.strip(stored) == str(null).strip().encode())
        # A null is the stored value, but for unsigned integers astropy writes the scaled one.
        return _filled(found, (stored == null) | ((found == null) & (found.dtype.kind == "u")))

    def is_as_stored(name: str) -> bool:
        """Say whether a column is of numbers that need no decoding, for which astropy is slow."""
        column = columns[name]
        coding = {column.bscale, column.bzero, column.null, column.dim} - {None, ""}
        return layout.itemsize == width and column.format in _FITS_NUMBERS and not coding

    layout = columns.dtype.newbyteorder(">") if isinstance(hdu, fits.BinTableHDU) else np.dtype([])

    # A memory map would keep every column resident, and cannot see inside gzip.
    def read(names: Sequence[str]) -> Iterator[Columns]:
        as_stored = all(map(is_as_stored, names))
        step = min(max(CHUNK_BYTES // max(width, 1), 1), CACHED_ROWS if as_stored else n_rows + 1)
        with open_bytes(path) as file:
            file.seek(offset)
            for start in range(0, n_rows, step):
                count = min(step, n_rows - start)
                body = file.read(count * width)
                if len(body) < count * width:
                    raise EOFError(f"it ends in row {start + len(body) // width + 1} of {n_rows}")
                if as_stored:
                    rows: Any = np.frombuffer(body, layout)
                    yield {name: _native(rows[name]) for name in names}
                    continue
                header.update(NAXIS2=count, PCOUNT=0)
                rows = type(hdu).fromstring(header.tostring().encode() + body, uint=True).data
                yield {name: values(rows, name) for name in names}

    return Table(path, columns.names, read, {c.name: c.unit for c in columns}, hdu.header)


def _astropy_notes(lines: Sequence[bytes]) -> tuple[dict[str, str], dict[str, Any]]:
    """Return the units and the header that astropy keeps beside HDF5 and Parquet columns."""
    if not len(lines):
        return {}, {}
    from astropy.table.meta import get_header_from_yaml

    notes = get_header_from_yaml(line.decode() for line in lines)
    units = {column["name"]: column.get("unit") for column in notes.get("datatype", ())}
    return units, dict(notes.get("meta", {}))


def _hdf5_table(path: Path, file: Any, keys: str, wanted: str, select: str, section: str) -> Table:
    import h5py

    def note(name: str, item: Any) -> None:
        if getattr(item, "shape", ()) and not name.endswith(_ASTROPY_NOTES):
            found.add(name if item.dtype.names else name.rpartition("/")[0] or "/")

    found: set[str] = set()
    file.visititems(note)
    des_group, des_select = _DES_Y3.get(section, ("", ""))
    name = wanted.strip("/") or wanted or (min(found) if len(found) == 1 else des_group)
    if not name or name not in file or getattr(file[name], "dtype", np.dtype([])).names is None:
        raise InputError(
            f"{path}: set {keys}table to the group that holds the columns. " + suggest(name, found)
        )
    select = select or (des_select if name == des_group and des_select in file else "none")
    if select.lower() != "none" and select not in file:
        raise InputError(f"{path}: has no dataset {select}. Change {keys}select.")
    selected = None if select.lower() == "none" else np.asarray(file[select])
    if selected is not None and selected.dtype == bool:
        selected = np.flatnonzero(selected)
    group = file[name]
    units, header = _astropy_notes(file.get(name + _ASTROPY_NOTES, ()))
    if isinstance(group, h5py.Dataset):
        arrays = {key: group.fields(key) for key in group.dtype.names}
    else:
        arrays = {key: item for key, item in group.items() if getattr(item, "shape", ())}
        if name == _DES_Y3["shear"][0] and _DES_Y3_SOURCE_BINS in file:
            arrays["bhat"] = file[_DES_Y3_SOURCE_BINS]
        for key, item in arrays.items():
            stated = (v for k, v in item.attrs.items() if k.lower() in ("unit", "units"))
            units[key] = np.ravel(next(stated, ""))[0]
    header |= dict(group.attrs)
    return _array_table(
        path, arrays, units=units, header=header, selected=selected, selection=select, group=name
    )


def _parquet_table(path: Path) -> Table:
    from pyarrow import parquet

    def read(names: Sequence[str]) -> Iterator[Columns]:
        with parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(CHUNK_ROWS, columns=list(names)):
                yield {name: batch[name].to_numpy(zero_copy_only=False) for name in names}

    schema = parquet.read_schema(path)
    notes = (schema.metadata or {}).get(b"table_meta_yaml", b"")
    units, header = _astropy_notes(notes.splitlines())
    for column in schema:
        for key in {b"unit", b"units"}.intersection(column.metadata or ()):
            units[column.name] = column.metadata[key]
    return Table(path, schema.names, read, units, header)


def _numpy_table(path: Path) -> Table:
    """Read named fields or arrays, or number the columns of a bare array."""
    content = np.load(path, mmap_mode="r")
    if not isinstance(content, np.ndarray):
        with content:
            return _array_table(path, dict(content))
    if content.dtype.names:
        return _array_table(path, {name: content[name] for name in content.dtype.names})
    return _array_table(path, {str(k + 1): v for k, v in enumerate(np.atleast_2d(content.T))})


def _text_table(
    path: Path, file: IO[bytes], kind: str, keys: str, wanted: str, verbatim: bool
) -> Table:
    if kind == "votable":
        from astropy.io import votable

        tables = dict(enumerate(votable.parse(file).iter_tables(), start=1))
        chosen = _choose(path, keys, wanted, {k: t.name or "" for k, t in tables.items()})
        table = tables[chosen].to_table(use_names_over_ids=True)
    else:
        lines = TextIOWrapper(file, encoding="utf-8-sig", errors="replace")
        layout = None
        if kind == "text":
            parts = dict(enumerate(text.text_parts(lines, path), start=1))
            part = parts[_choose(path, keys, wanted, {k: p.title for k, p in parts.items()})]
            layout = text.text_layout(part, path)
        # The CDS describes a file of bare columns in a ReadMe beside it.
        readme, name = path.with_name("ReadMe"), path.name.removesuffix(".gz")
        if layout and not (layout.names[0] == "1" and _describes(readme, name)):
            read = partial(text.text_chunks, part, layout, verbatim=verbatim)
            return Table(path, layout.names, read, layout.units)
        from astropy.io import ascii as astropy_ascii

        reader = astropy_ascii.get_reader(
            getattr(astropy_ascii, "Cds" if layout else _READERS[kind]),
            fill_values=[(mark, "0") for mark in ["", *text.NULL_MARKS * (kind != "ecsv")]],
            fill_exclude_names=["DE-"],  # the sign of a declination
            **({"readme": str(readme)} if layout else {}),
        )
        reader.data.table_name = name
        lines.seek(0)
        table = reader.read(lines.read().splitlines())
    units = {name: getattr(column, "unit", "") for name, column in table.items()}
    arrays = {name: getattr(column, "value", column) for name, column in table.items()}
    if verbatim:
        arrays = {name: values.astype(str) for name, values in arrays.items()}
    return _array_table(path, arrays, units=units, header=table.meta)


def _describes(readme: Path, name: str) -> bool:
    pattern = rb"Byte-by-byte Description of file:(.*)"
    listed = re.findall(pattern, readme.read_bytes(), re.I) if readme.is_file() else []
    patterns = re.split("[, ]+", b" ".join(listed).decode().strip())
    return any(fnmatch(name, each) for each in patterns)


# --------------------------------------------------------------------------------------------------
# Small tables and matrices, which are read whole.

# A longer file cannot be a matrix of the expected shape, and is not read to its end.
_MOST_BYTES_PER_NUMBER = 100
# What the end of a column's name says of its unit.
_UNITS = {
    "_msun": "Msun",
    "_msun_h": "Msun/h",
    "_mpc": "Mpc",
    "_mpc_h": "Mpc/h",
    "_h_msun_pc2": "h Msun/pc^2",
    "_msun_pc2": "Msun/pc^2",
    "square_degrees": "deg^2",
}


class NumberTable:
    """A table's columns as numbers, by names in lower case. `used` holds those that were read.

    `headings` has each name as the file spells it.
    """

    def __init__(self, path: Path, section: str, most: int) -> None:
        self.path = path
        self.used: set[str] = set()
        with open_table(path, section) as table:
            given = [name for name in table.names if name]
            cells = table.whole(given, most)
        self.names = [plain(name) for name in given]
        if twice := {name for name in self.names if self.names.count(name) > 1}:
            raise InputError(f"{path}: has two columns named {min(twice)}. Rename one.")
        self.headings = dict(zip(self.names, given, strict=True))
        self._cells = {name: cells[heading] for name, heading in self.headings.items()}
        for name, heading in self.headings.items():
            meant = next((unit for end, unit in _UNITS.items() if name.endswith(end)), "")
            if meant and text.contradicts(table.units[heading], meant):
                raise InputError(
                    f"{path}: column {heading} is marked as {table.units[heading]}, but must be in "
                    f"{meant}. Convert it, or mend the unit."
                )

    def _take(self, name: str, what: str) -> NDArray[Any]:
        if name not in self.names:
            raise InputError(
                f"{self.path}: no column {name} among {', '.join(self.names)}. Add it: {what}."
            )
        if self._cells[name].ndim > 1:
            raise InputError(f"{self.path}: {name} has several values in each row. It is {what}.")
        self.used.add(name)
        return self._cells[name]

    def first(self, *names: str) -> str | None:
        """Return the first of these names that a column has, if any."""
        return next((name for name in names if name in self.names), None)

    def words(self, name: str, what: str, blanks: bool = False) -> list[str]:
        """Return a column of text. Only with `blanks` may any of it be blank."""
        words = as_text(self._take(name, what))
        self.refuse((words == "") & (not blanks), f"{name} is blank", f"It is {what}.")
        return words.tolist()

    def finite(self, name: str, what: str) -> FloatArray:
        """Return a column of any numbers, and refuse any blank."""
        values = self.column(name, what)
        self.refuse(~np.isfinite(values), f"{name} has no number", f"It is {what}.")
        return values

    def column(self, name: str, what: str) -> FloatArray:
        """Return a column, with NaN wherever it is blank."""
        values = as_numbers(self._take(name, what)).astype(float)
        cells = zip(self._cells[name], np.isnan(values), strict=True)
        garbled = [failed and any(map(str.isdigit, str(cell))) for cell, failed in cells]
        self.refuse(np.array(garbled), f"{name} is not a number", "Write it as in -1.25e3.")
        return values

    def get(
        self, name: str, low: float, high: float, what: str, rows: BoolArray | bool = True
    ) -> FloatArray:
        """Return a column, refusing values outside [low, high] in all rows, or in `rows`."""
        values = self.column(name, what)
        self.refuse(
            rows & ~((values >= low) & (values <= high)),
            f"{name} is not a number from {low:g} to {high:g}",
            f"It is {what}.",
        )
        return values

    def ranges(self, name: str, high: float) -> FloatArray:
        """Return the columns ``<name>_min`` and ``<name>_max``, indexed [row, end]."""
        ends = [self.get(f"{name}_{end}", 0, high, f"an edge in {name}") for end in ("min", "max")]
        self.refuse(ends[0] >= ends[1], f"{name}_min is not below {name}_max", "Mend the edges.")
        return np.column_stack(ends)

    def refuse(self, bad: BoolArray, fault: str, cure: str) -> None:
        """Stop if any row is bad."""
        if bad.any():
            raise InputError(f"{self.path}: {fault} in {row_list(np.flatnonzero(bad))}. {cure}")

    def refuse_unused(self, pattern: str, cure: str) -> None:
        """Stop at any unread column that is named like a correction, or that `pattern` matches."""
        usual.refuse_unused_corrections(self.path, self.names, self.used, cure)
        if found := [x for x in self.names if x not in self.used and re.search(pattern, x)]:
            raise InputError(f"{self.path}: {', '.join(found)} would be left unused. {cure}")


def read_matrix(path: Path, shape: tuple[int, int], blanks: bool = False) -> FloatArray:
    """Read a matrix of a known shape: .npy, or numbers parted by spaces, commas or semicolons.

    With `blanks`, it may hold NaN.
    """
    with reading(path), warnings.catch_warnings(action="ignore"):
        most = _MOST_BYTES_PER_NUMBER * (shape[0] * shape[1] + 100)
        with open_bytes(path) as file:
            content = file.read(most)
        if len(content) == most:
            matrix = np.empty(0)
        elif file_format(path) == "numpy":
            matrix = np.asarray(np.load(BytesIO(content)), dtype=float)
        else:
            lines = re.sub("[,;]", " ", content.decode("utf-8-sig", "replace")).splitlines()
            matrix = np.loadtxt(lines, ndmin=2)
    if matrix.shape != shape or not (blanks or np.isfinite(matrix).all()):
        rows, columns = shape
        raise InputError(f"{path}: must hold {rows} rows of {columns} finite numbers. Mend it.")
    return matrix
