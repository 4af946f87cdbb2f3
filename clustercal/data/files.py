"""Read and write data vectors, and keep those that are replaced, since chains may rest on them."""

import glob
import warnings
import zlib
from copy import deepcopy
from functools import lru_cache
from itertools import count
from pathlib import Path

from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning

from clustercal.data.dataset import DataSet, check_datavector
from clustercal.data.sacc_file import OUR_METADATA, is_sacc, load_sacc, save_sacc
from clustercal.data.twopoint import from_hdus, to_hdus
from clustercal.errors import InputError
from clustercal.files import atomic_path, file_hash

_FOLDER = "replaced"


def read_datavector(path: str | Path) -> DataSet:
    """Read a twopoint file of ours or a SACC file, and refuse any that a fit could not trust.

    Parameters
    ----------
    path
        A file from `clustercal measure` or `write_datavector`, of any release.

    Examples
    --------
    >>> data = clustercal.read_datavector("data/sdss_dr8_ngc.fits")
    >>> data.samples[0].name, data.wtheta.covariance.shape
    ('z1_r1', (48, 48))
    """
    if not Path(path).is_file():
        raise InputError(
            f"{path}: no such data vector. Paths are relative to the working folder; "
            "`clustercal measure` makes the file."
        )
    try:
        # astropy only warns of a file that ends early; that is refused below.
        with warnings.catch_warnings(action="ignore", category=AstropyWarning):
            if is_sacc(path):
                return load_sacc(path)
            return deepcopy(_read_twopoint(str(path), file_hash(Path(path).resolve())))
    except (OSError, EOFError, zlib.error, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{path}: not a whole clustercal data vector; it is truncated, damaged or not FITS "
            f"({str(error).split('. ')[0]}). Copy it again, or remake it with `clustercal measure`."
        ) from error


@lru_cache(maxsize=8)
def _read_twopoint(path: str, _contents_hash: str) -> DataSet:
    """Parse a file once: reports and studies load its pipeline many times."""
    with fits.open(path, memmap=False, lazy_load_hdus=False) as hdus:
        return from_hdus(hdus, path)


def write_datavector(path: str | Path, data: DataSet) -> None:
    """Write a data set, whole or not at all.

    Parameters
    ----------
    path
        SACC if it ends in .sacc, and otherwise twopoint FITS. An existing file is replaced.
    data
        From `measure_wtheta` or `read_datavector`.

    Examples
    --------
    >>> data = clustercal.read_datavector("data/sdss_dr8_ngc.fits")
    >>> clustercal.write_datavector("data/copy.fits", data)
    """
    check_datavector(data, str(path))
    with atomic_path(path) as scratch:
        _save(scratch, data, as_sacc=False)


def _save(path: Path, data: DataSet, as_sacc: bool) -> None:
    if as_sacc or path.suffix.lower() == ".sacc":
        save_sacc(path, data)
    else:
        to_hdus(data).writeto(path, overwrite=True)


def is_ours(path: Path) -> bool:
    """Say whether a file is a data vector that clustercal wrote, in either format."""
    try:
        with warnings.catch_warnings(action="ignore"), fits.open(path) as hdus:
            metadata = (hdu for hdu in hdus if hdu.header.get("SACCTYPE") == "metadata")
            return "CLCALFMT" in hdus[0].header or any(
                key in repr(hdu.header) for hdu in metadata for key in OUR_METADATA
            )
    except OSError:
        return False


def earlier_versions(path: Path) -> list[Path]:
    """Return the kept copies of the data vectors that once stood at `path`."""
    pattern = f"{glob.escape(path.stem)}.[0-9]*{glob.escape(path.suffix)}"
    return sorted((path.parent / _FOLDER).glob(pattern))


def replace_datavector(path: Path, data: DataSet, *, as_sacc: bool = False) -> Path | None:
    """Write `data`, and return where the different file that it replaced is kept, if any."""
    check_datavector(data, str(path))
    with atomic_path(path) as scratch:
        _save(scratch, data, as_sacc)
        earlier = path.read_bytes() if path.exists() else b""
        return None if earlier in (b"", scratch.read_bytes()) else _keep(path, earlier)


def _keep(path: Path, contents: bytes) -> Path:
    names = (path.parent / _FOLDER / f"{path.stem}.{n}{path.suffix}" for n in count(1))
    copy = next(name for name in names if not name.exists() or name.read_bytes() == contents)
    with atomic_path(copy) as scratch:
        scratch.write_bytes(contents)
    return copy
