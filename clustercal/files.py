"""Writing files whole or not at all and never over a user's, and finding those that we ship."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from clustercal.errors import InputError


@contextmanager
def atomic_path(path: str | Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once the block has ended without an error.

    The scratch name keeps the suffix, from which many writers take the format.
    """
    path = Path(path)
    scratch = path.with_name(f".partial-{os.getpid()}-{path.name}")
    with _writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            _put_in_place(scratch, path)
        finally:
            scratch.unlink(missing_ok=True)


@contextmanager
def _writing_to(path: Path) -> Iterator[None]:
    """Turn any failure of the disk into one message."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{path}: cannot be written ({error.strerror or error}). "
            "Free some space or choose another path."
        ) from error


def _put_in_place(scratch: Path, path: Path) -> None:
    """Rename a file once it is on the disk, so that a crash leaves the old one or the new."""
    with scratch.open("rb") as written:
        os.fsync(written.fileno())
    scratch.replace(path)


def write_text(path: str | Path, text: str) -> None:
    """Write a UTF-8 text file atomically."""
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def file_hash(path: Path) -> str:
    """Return the hash of a plain file that can be read, and nothing for anything else."""
    if path.is_symlink() or not path.is_file() or not os.access(path, os.R_OK):
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Outputs:
    """What one command writes in a folder. It replaces only its own files, as it left them.

    A hidden manifest in the folder holds their hashes.

    Attributes
    ----------
    cure
        How the user writes somewhere else.
    recognise
        Says whether a file that the manifest does not list is ours all the same: it may have
        been copied without that hidden file.
    label
        Tells apart runs of one command that may share a folder.
    """

    folder: Path
    command: str
    cure: str = "choose another --output"
    recognise: Callable[[Path], bool] = lambda _: False
    label: str = ""

    @property
    def _manifest(self) -> Path:
        return self.folder / "-".join([".clustercal", *f"{self.command} {self.label}".split()])

    def _listed(self) -> dict[str, list[str]]:
        try:
            return {k: list(v) for k, v in json.loads(self._manifest.read_bytes()).items()}
        except (OSError, ValueError, AttributeError, TypeError):
            return {}

    def _is_ours(self, name: str, listed: dict[str, list[str]]) -> bool:
        digest = file_hash(path := self.folder / name)
        return bool(digest) and (digest in listed[name] if name in listed else self.recognise(path))

    def check(self, names: Iterable[str] = ()) -> None:
        """Refuse if writing these files would destroy anything. Call it before long work."""
        if self.folder.exists() and not self.folder.is_dir():
            raise InputError(f"{self.folder} is a file, not a folder. Move it, or {self.cure}.")
        listed = self._listed()
        for name in names:
            if os.path.lexists(self.folder / name) and not self._is_ours(name, listed):
                why = "has changed since it came" if name in listed else "exists and is not"
                raise InputError(
                    f"{self.folder / name} {why} from `clustercal {self.command}`, and would be "
                    f"overwritten. Move it, or {self.cure}."
                )

    def record(self, names: Iterable[str]) -> None:
        """List these files, as they now are, as all of the command's own."""
        write_text(self._manifest, json.dumps({n: [file_hash(self.folder / n)] for n in names}))

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield an empty folder. Once the block ends, its files replace those of the last run."""
        self.check()
        with _writing_to(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=self.folder) as scratch:
                yield Path(scratch)
                self._take(Path(scratch))

    def _take(self, scratch: Path) -> None:
        files = sorted(filter(Path.is_file, scratch.rglob("*")))
        new = {path.relative_to(scratch).as_posix(): file_hash(path) for path in files}
        now = {name: file_hash(self.folder / name) for name in new}
        self.check(name for name in new if new[name] != now[name])
        listed = self._listed()
        # Left in place, an earlier run's figure would pass for one of this run.
        beside = {self.folder / name for name in listed}
        for subfolder in scratch.glob("*/"):
            beside.update(self.folder.glob(f"{subfolder.name}/*"))
        inside = (path for path in beside if path.resolve().is_relative_to(self.folder.resolve()))
        stale = {os.path.relpath(path, self.folder) for path in inside} - new.keys()
        stale = {name for name in stale if self._is_ours(name, listed)}
        # Both versions are listed first, so that a run that is killed here can be repeated.
        write_text(self._manifest, json.dumps(listed | {n: [new[n], now[n]] for n in new}))
        for name in stale:
            (self.folder / name).unlink()
        for name in new:
            (self.folder / name).parent.mkdir(exist_ok=True)
            _put_in_place(scratch / name, self.folder / name)
        write_text(self._manifest, json.dumps({name: [new[name]] for name in new}))


def shipped_root() -> Path:
    """Return the folder that holds ``modules/``, ``pipelines/``, ``data/`` and the like."""
    package = Path(__file__).resolve().parent
    return package / "share" if (package / "share").is_dir() else package.parent


def split_paths(text: str, folder: Path = Path()) -> list[str]:
    """Split a list of files at its spaces, except at those within the name of one in `folder`."""
    words = text.replace("\n", " ").split(" ")
    for end in range(len(words), 0, -1):
        path = " ".join(words[:end]).strip().strip("\"'")
        if os.path.isfile(folder / path):  # noqa: PTH113, as a list may be too long for a name
            return [path, *split_paths(" ".join(words[end:]).strip(), folder)]
    return [text] if text else []
