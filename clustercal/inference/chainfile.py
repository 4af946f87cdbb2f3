"""CosmoSIS's text chains, as they are on disk: perhaps cut off at any byte."""

import io
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.errors import InputError

CHAIN_FORMAT = 1
FORMAT_KEY = "clustercal_chain_format"
# Samplers write their columns to many digits, but CAMB is not the same to the last on all machines.
SAME_POSTERIOR = 0.2
MODEL_KEY = "clustercal_model"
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
        """Return one column."""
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


def read_chain_file(path: Path) -> ChainFile:
    """Read a chain, leaving out a last line that was cut short."""
    lines = _whole_lines(path)
    notes = [line.decode(errors="replace").rstrip() for line in lines if line.startswith(b"#")]
    if lines and not lines[0].startswith(b"#"):
        raise InputError(
            f"{path} does not start with a # line of column names. Give a CosmoSIS text chain."
        )
    columns = notes[0][1:].lower().split() if notes else []
    pairs = (note[1:].partition("=") for note in notes[1:] if not note.startswith("##"))
    metadata = {key: value.partition(" #")[0] for key, _, value in pairs}
    if int(metadata.get(FORMAT_KEY, CHAIN_FORMAT)) > CHAIN_FORMAT:
        raise InputError(f"{path} was written by a newer clustercal. Upgrade this one to read it.")
    body = b"".join(line for line in lines if _is_row(line))
    try:
        rows = np.loadtxt(io.BytesIO(body), ndmin=2) if body else np.empty((0, len(columns)))
        rows = rows.reshape(len(rows), len(columns))
    except ValueError as error:
        raise InputError(
            f"{path}: its rows are not {len(columns)} numbers each, as its first line says "
            f"({error}). Restore the file that CosmoSIS wrote."
        ) from error
    comments = [note[3:] for note in notes if note.startswith("##")]
    return ChainFile(path, columns, rows, metadata, comments)


def keep_first_rows(path: Path, count: int) -> None:
    """Cut the file after `count` rows, which also drops the lines that say how the run ended."""
    lines = _whole_lines(path)
    ends = np.cumsum([len(line) for line in lines])[[_is_row(line) for line in lines]]
    os.truncate(path, ends[count - 1])
