"""A per-user disk cache of arrays that are slow to compute. Deleting it is always safe."""

import hashlib
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from clustercal.arrays import Arrays
from clustercal.errors import InputError
from clustercal.files import atomic_path
from clustercal.version import VERSION


def cache_folder() -> Path:
    """Return ``$XDG_CACHE_HOME/clustercal``, by default under ``~/.cache``."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "clustercal"


def _exact_text(value: object) -> str:
    """Return a repr in which arrays, however deep, have every element and every digit."""
    # A user's own print options must not change it.
    usual: dict[str, Any] = {"precision": 8, "linewidth": 75, "suppress": False, "sign": "-"}
    with np.printoptions(threshold=sys.maxsize, floatmode="unique", legacy=False, **usual):
        return repr(value)


def cache_path(kind: str, inputs: object) -> Path:
    """Return the file for these inputs, under this version of clustercal and of CAMB.

    `inputs` is anything whose repr spells it out: numbers, text, arrays, and tuples or
    dataclasses of them.
    """
    key = _exact_text((VERSION, version("camb"), inputs))
    return cache_folder() / f"{kind}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.npz"


def cached_arrays(kind: str, inputs: object, compute: Callable[[], Arrays]) -> Arrays:
    """Return ``compute()``, from disk if it has been run for these inputs.

    A damaged entry is computed afresh, and a folder that cannot be written only costs time.
    """
    path = cache_path(kind, inputs)
    # Damage shows as any of a dozen errors from zipfile and NumPy.
    with suppress(Exception), path.open("rb") as file, np.load(file) as stored:
        if stored.zip.testzip() is None and int(stored["_entries"]) == len(stored) - 1:
            return {name: stored[name] for name in stored if name != "_entries"}
    arrays = compute()
    with suppress(InputError), atomic_path(path) as scratch:
        np.savez(scratch, _entries=len(arrays), **arrays)  # type: ignore[arg-type]
    return arrays
