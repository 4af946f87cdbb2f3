"""CosmoSIS's chains as they are on disk: text, perhaps cut off at any byte, or FITS."""

import glob
import io
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.errors import InputError
from clustercal.files import atomic_path

CHAIN_FORMAT = 2
FORMAT_KEY = "clustercal_chain_format"
# Samplers write their columns to many digits, but CAMB is not the same to the last on all machines.
SAME_POSTERIOR = 0.2
MODEL_KEY = "clustercal_model"
SURROGATE_KEY = "surrogate_chi2_error"
RANK_KEY = "clustercal_rank"
INPUTS = {
    "clustercal_data": "the data vector",
    "clustercal_parameters": "the parameters or their ranges",
    "clustercal_priors": "the priors",
    MODEL_KEY: "the modules or their options",
    "clustercal_layout": "the sampler, its walkers, its processes or the extra outputs",
}


@dataclass(frozen=True)
class ChainFile:
    """The whole lines of one file. `metadata` joins the ``#key=value`` lines of both ends."""

    path: Path
    columns: list[str]
    rows: FloatArray
    metadata: dict[str, str]
    comments: list[str]

    def column(self, name: str) -> FloatArray:
        """Return one column. The earliest chains call their posterior ``like``."""
        name = "like" if name == "post" and name not in self.columns else name
        if name not in self.columns:
            raise InputError(f"{self.path} has no column {name}. Restore what CosmoSIS wrote.")
        return self.rows[:, self.columns.index(name)]

    def ini(self, part: str) -> str:
        """Return the text of the ``params``, ``values`` or ``priors`` file that made the chain."""
        marks = [f"{end}_OF_{part.upper()}_INI" for end in ("START", "END")]
        if not set(marks) <= set(self.comments):
            raise InputError(f"{self.path}: the header has no {part} file. Restore its # lines.")
        start, end = map(self.comments.index, marks)
        return "\n".join(self.comments[start + 1 : end]) + "\n"


def _whole_lines(path: Path) -> list[bytes]:
    try:
        lines = path.read_bytes().splitlines(keepends=True)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give the path of a CosmoSIS chain.") from error
    return lines if lines and lines[-1].endswith(b"\n") else lines[:-1]


def _is_row(line: bytes) -> bool:
    return not line.startswith(b"#") and not line.isspace()


def _read_fits(path: Path) -> tuple[list[bytes], FloatArray]:
    from astropy.io import fits  # slow to import

    try:
        with fits.open(path, memmap=False) as hdus:
            table, notes = hdus[1].data, hdus["NOTES"].data.tobytes()
            return notes.splitlines(), np.array([table[name] for name in table.names], float).T
    except (OSError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is not a whole FITS chain of a clustercal pipeline ({error}). Give one that "
            "is, or a text chain."
        ) from error


def read_chain_file(path: Path) -> ChainFile:
    """Read a chain with any delimiter, leaving out a last line that was cut short."""
    lines, rows = _read_fits(path) if path.suffix == ".fits" else (_whole_lines(path), None)
    notes = [line.decode(errors="replace").rstrip() for line in lines if line.startswith(b"#")]
    if lines and not lines[0].startswith(b"#"):
        raise InputError(
            f"{path} does not start with a # line of column names. Give a CosmoSIS text chain."
        )
    names = notes[0][1:].lower() if notes else ""
    # The delimiter is whatever follows the first name, which is section--name.
    first = re.match(r"\s*[\w.-]+(\\t|[^\w.-]+)", names)
    delimiter = (first[1].strip() if first else "") or " "
    columns = names.replace(delimiter, " ").split()
    pairs = (note[1:].partition("=") for note in notes[1:] if not note.startswith("##"))
    metadata = {key: value.partition(" #")[0] for key, _, value in pairs}
    if int(metadata.get(FORMAT_KEY, CHAIN_FORMAT)) > CHAIN_FORMAT:
        raise InputError(f"{path} was written by a newer clustercal. Upgrade this one to read it.")
    body = b"".join(line for line in lines if _is_row(line)).replace(delimiter.encode(), b" ")
    try:
        if rows is None:
            rows = np.loadtxt(io.BytesIO(body), ndmin=2) if body else np.empty((0, len(columns)))
        rows = rows.reshape(len(rows), len(columns))
    except ValueError as error:
        raise InputError(
            f"{path}: its rows are not {len(columns)} numbers each, as its first line says "
            f"({error}). Restore the file that CosmoSIS wrote."
        ) from error
    comments = [note[3:] for note in notes if note.startswith("##")]
    return ChainFile(path, columns, rows, metadata, comments)


def write_fits_chain(chain: ChainFile, path: Path) -> None:
    """Write a text chain as CosmoSIS's FITS table, with its ``#`` lines whole in ``NOTES``."""
    from astropy.io import fits  # slow to import
    from astropy.table import Table

    table = fits.table_to_hdu(Table(chain.rows, names=chain.columns))
    for key, text in chain.metadata.items():
        if (key + text).isascii() and len(key + text) < 60 and re.fullmatch(r"\w+", key):
            value: str | float = text
            with suppress(ValueError):
                value = int(text) if text.isdecimal() else float(text)
            if isinstance(value, str) or np.isfinite(value):
                table.header[f"HIERARCH {key.upper()}"] = value
    notes = b"".join(line for line in _whole_lines(chain.path) if not _is_row(line))
    hdus = [fits.PrimaryHDU(), table, fits.ImageHDU(np.frombuffer(notes, np.uint8), name="NOTES")]
    with atomic_path(path) as scratch:
        fits.HDUList(hdus).writeto(scratch)


def metadata_of(path: Path) -> dict[str, str]:
    """Return a chain's `metadata`, or nothing if the file is no chain."""
    try:
        return read_chain_file(path).metadata
    except InputError:
        return {}


def is_fits_copy(copy: Path, path: Path) -> bool:
    """Say whether `copy` was made from the text chain at `path`."""
    return metadata_of(copy).get("uuid", "") == metadata_of(path).get("uuid")


def rank_path(name: Path, number: int) -> Path:
    """Return the file of one MPI rank, counted from 1."""
    return name.with_stem(f"{name.stem}_{number}")


def numbered_paths(name: Path) -> list[Path]:
    """Return the files that have the names of `rank_path`."""
    found = name.parent.glob(f"{glob.escape(name.stem)}_*{name.suffix}")
    return sorted(each for each in found if each.stem[len(name.stem) + 1 :].isdecimal())


def is_rank_file(path: Path) -> bool:
    """Say whether an MPI rank wrote this numbered file, which a user may also have named so."""
    return metadata_of(path).get(RANK_KEY) == path.stem.rpartition("_")[2] != "0"


def keep_first_rows(path: Path, count: int) -> None:
    """Cut the file after `count` rows, which also drops the lines that say how the run ended."""
    lines = _whole_lines(path)
    ends = np.cumsum([len(line) for line in lines])[[_is_row(line) for line in lines]]
    os.truncate(path, ends[count - 1] if count else sum(map(len, lines)))
