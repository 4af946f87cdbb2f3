"""A user's own code, named in an ini as ``file.py:name``."""

import hashlib
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.errors import InputError, choose, suggest

_PREFIX = "clustercal_user_"


def is_plugin(text: str) -> bool:
    """Return whether a setting's value names a Python file, and not a built-in model."""
    return re.search(r"\.py\s*(:[^/\\]*)?$", text.strip()) is not None


def _read(text: str) -> tuple[Path, bytes, str]:
    """Return the file that ``file.py:name`` points to, its contents, and the name."""
    file, _, name = (part.strip() for part in text.rpartition(":"))
    if not file or not name:
        raise InputError(f"{text}: say what to take from this file, as in my.py:function.")
    path = Path(file).expanduser().resolve()
    try:
        return path, path.read_bytes(), name
    except OSError as error:
        raise InputError(
            f"{text}: cannot read {path} ({error.strerror}). "
            "Give its path from the folder where you run the command."
        ) from error


def digest(text: str) -> str:
    """Return a digest of the name and the file's contents, which moving the file leaves alone."""
    _, source, name = _read(text)
    return hashlib.sha256(name.encode() + b"\0" + source).hexdigest()[:16]


def _explain(error: BaseException, file: str) -> str:
    """Say what went wrong, and at which line of the user's file."""
    lines = [at.lineno for at in traceback.extract_tb(error.__traceback__) if at.filename == file]
    where = f"{file}, line {lines[-1]}: " if lines else ""
    return f"{where}{type(error).__name__}: {str(error).rstrip('.')}."


@cache
def _run(path: Path, source: bytes) -> ModuleType:
    """Run a file once for each of its versions, so that what runs is what `digest` describes."""
    module = ModuleType(_PREFIX + hashlib.sha256(bytes(path) + source).hexdigest()[:16])
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # Dataclasses and pickle look for it there.
    try:
        exec(compile(source, path, "exec", dont_inherit=True), module.__dict__)
    except (Exception, SystemExit) as error:
        reason = _explain(error, str(path))
        raise InputError(f"{path.name} does not run. {reason} Mend that file.") from error
    return module


def load(text: str) -> Any:
    """Return the object that ``file.py:name`` names. The path starts at the working folder."""
    path, source, name = _read(text)
    module = _run(path, source)
    if not hasattr(module, name):
        own = [
            key
            for key, value in vars(module).items()
            if getattr(value, "__module__", None) == module.__name__
        ]
        hint = suggest(name, own) if own else "Define it there."
        raise InputError(f"{text}: {path} defines no {name}. {hint}")
    return getattr(module, name)


def resolve(table: Mapping[str, Any], choice: Any, setting: str) -> Any:
    """Return the model for a setting: a name in `table`, ``file.py:name``, or the model itself."""
    if not isinstance(choice, str):
        return choice
    return load(choice) if is_plugin(choice) else choose(table, choice, setting)


@dataclass(frozen=True)
class Checked:
    """A user's function, whose exceptions and impossible results become one clear message.

    Attributes
    ----------
    function
        The user's function.
    quantity
        What it returns, for messages, such as ``"the halo bias"``.
    sign
        What every value must be, besides finite.
    """

    function: Callable[..., Any]
    quantity: str
    sign: Literal["finite", "non-negative", "positive"] = "finite"

    @property
    def label(self) -> str:
        """The function as the user knows it."""
        name = getattr(self.function, "__name__", type(self.function).__name__)
        return f"{Path(self._file).name}:{name}" if self._file else name

    @property
    def _file(self) -> str:
        module = sys.modules.get(getattr(self.function, "__module__", ""))
        return getattr(module, "__file__", None) or ""

    def __call__(self, shape: tuple[int, ...], /, *args: Any, **keywords: Any) -> FloatArray:
        """Call the function, and return its result as an array of this shape.

        One number stands for a whole array. Nothing else is broadcast, since an array of another
        shape is more likely a mistake.
        """
        try:
            returned = self.function(*args, **keywords)
        except InputError:
            raise
        except Exception as error:
            reason = _explain(error, self._file)
            raise InputError(f"{self.label} failed. {reason} Mend that function.") from error
        result = np.asarray(returned)
        if result.dtype.kind not in "fiu":
            found = f"{result.dtype} values" if result.ndim else type(returned).__name__
            raise InputError(f"{self.label} returned {found}. Return {self.quantity}, as numbers.")
        if result.ndim and result.shape != shape:
            raise InputError(
                f"{self.label} returned an array of shape {result.shape}. "
                f"Return {self.quantity} with shape {shape}."
            )
        result = np.broadcast_to(result.astype(float), shape)
        allowed = {"finite": True, "non-negative": result >= 0, "positive": result > 0}[self.sign]
        if not (good := np.isfinite(result) & allowed).all():
            first = np.unravel_index(np.argmin(good), shape)
            raise InputError(
                f"{self.label} returned {result[first]:g}{self._where(first, shape, keywords)}. "
                f"Make {self.quantity} {self.sign} there, or narrow the ranges in the values file."
            )
        return result

    @staticmethod
    def _where(index: tuple[Any, ...], shape: tuple[int, ...], keywords: dict[str, Any]) -> str:
        """Name the arguments that gave one element of the result."""
        values = [
            f"{name} = {np.broadcast_to(value, shape)[index]:.4g}"
            for name, value in keywords.items()
            if isinstance(value, float | np.ndarray) and np.shape(value) in ((), shape)
        ]
        return " at " + ", ".join(values) if values else ""
