"""Keep the data vectors that a new measurement replaces, since chains may rest on them."""

import glob
from itertools import count
from pathlib import Path

from clustercal.data.contents import DataSet
from clustercal.data.writing import file_hdus
from clustercal.files import atomic_path

_FOLDER = "replaced"


def earlier_versions(path: Path) -> list[Path]:
    """Return the kept copies of the data vectors that once stood at `path`."""
    pattern = f"{glob.escape(path.stem)}.[0-9]*{glob.escape(path.suffix)}"
    return sorted((path.parent / _FOLDER).glob(pattern))


def replace_datavector(path: Path, data: DataSet) -> Path | None:
    """Write `data`, and return where the different file that it replaced is kept, if any."""
    hdus = file_hdus(data, str(path))
    with atomic_path(path) as scratch:
        hdus.writeto(scratch, overwrite=True)
        earlier = path.read_bytes() if path.exists() else b""
        return None if earlier in (b"", scratch.read_bytes()) else _keep(path, earlier)


def _keep(path: Path, contents: bytes) -> Path:
    names = (path.parent / _FOLDER / f"{path.stem}.{n}{path.suffix}" for n in count(1))
    copy = next(name for name in names if not name.exists() or name.read_bytes() == contents)
    with atomic_path(copy) as scratch:
        scratch.write_bytes(contents)
    return copy
