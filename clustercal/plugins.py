"""A user's own code, named in an ini as ``file.py:name``."""

import hashlib
import inspect
import math
import re
import sys
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.errors import InputError, choose, suggest
from clustercal.parameters import Parameter

_PREFIX = "clustercal_user_"
# The parameters that users' functions have declared, by ``section.name``, for labels.
OWN_PARAMETERS: dict[str, Parameter] = {}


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


def digests(*choices: Any) -> tuple[str, ...]:
    """Return the `digest` of each of some settings that names a file."""
    return tuple(digest(each) for each in choices if isinstance(each, str) and is_plugin(each))


def with_full_paths(options: Any) -> Any:
    """Return a dataclass of options with each ``file.py:name`` as a full path."""
    for key, text in getattr(options, "__dict__", {}).items():
        if isinstance(text, str) and is_plugin(text):
            path, _, name = _read(text)
            options = replace(options, **{key: f"{path}:{name}"})
    return options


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


def resolve(
    table: Mapping[str, Any], choice: Any, setting: str, adapt: Callable[[Any], Any] = lambda x: x
) -> Any:
    """Return the model for a setting: a name in `table`, ``file.py:name``, or a function.

    `adapt` gives a user's function the form that the entries of `table` have.
    """
    if not isinstance(choice, str):
        return adapt(choice)
    if is_plugin(choice):
        return adapt(load(choice))
    try:
        return choose(table, choice, setting)
    except InputError as error:
        raise InputError(f"{error} For your own, write my.py:function.") from None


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
        return self.check(self.run(*args, **keywords), shape, keywords)

    def run(self, *args: Any, **keywords: Any) -> Any:
        """Call the function, and return its result unchecked."""
        try:
            return self.function(*args, **keywords)
        except InputError:
            raise
        except Exception as error:
            reason = _explain(error, self._file)
            raise InputError(f"{self.label} failed. {reason} Mend that function.") from error

    def check(self, returned: Any, shape: tuple[int, ...], keywords: dict[str, Any]) -> FloatArray:
        """Return a result as an array of this shape. `keywords` are the arguments that gave it."""
        try:
            result = np.asarray(returned)
        except ValueError:  # Several results, of unlike shapes.
            result = np.array(None)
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


class OwnParameter(NamedTuple):
    """Declares an argument of your function as a parameter, to be given in the values file.

    Parameters
    ----------
    symbol
        Its label in figures and tables, as plain text.
    limits
        The range in which it has a meaning. A values file that goes beyond it is refused.
    default
        A likely value, which blinding assumes. A values file must still give the parameter.

    Examples
    --------
    >>> def profile(r, r200m, slope=clustercal.OwnParameter("α", limits=(1.5, 2.1))):
    ...     return 200 * (1 - slope / 3) * (r / r200m) ** -slope
    """

    symbol: str
    limits: tuple[float, float] = (-math.inf, math.inf)
    default: float = math.nan


def read_arguments(
    function: Checked, offered: Collection[str], section: str = ""
) -> tuple[list[str], dict[str, Parameter]]:
    """Return which `offered` inputs a function asks for, and its own parameters by argument.

    Any other argument is a parameter in `section`, unless it has a plain default.
    """
    if not callable(function.function):
        raise InputError(f"A {function.label} cannot give {function.quantity}. Name a function.")
    inputs, own = [], dict[str, Parameter]()
    for name, argument in inspect.signature(function.function).parameters.items():
        if name in offered:
            inputs.append(name)
            continue
        declared = OwnParameter(name) if argument.default is argument.empty else argument.default
        if not isinstance(declared, OwnParameter) or str(argument).startswith("*"):
            continue
        if not section:
            raise InputError(
                f"{function.label} takes {name}, which clustercal cannot give it. "
                f"Name its arguments from: {', '.join(offered)}."
            )
        if name.lower() in map(str.lower, own):
            raise InputError(
                f"{function.label} has two parameters called {name.lower()}, for a values file "
                "ignores letter case. Rename one."
            )
        meaning, usual = f"A parameter of {function.label}", "MINIMUM  START  MAXIMUM"
        symbol, limits, default = declared
        own[name] = Parameter(
            section, name.lower(), symbol, meaning, default, limits, usual, required=True
        )
    OWN_PARAMETERS.update({each.key: each for each in own.values()})
    return inputs, own


def own_values(own: Mapping[str, Parameter], values: Collection[Any]) -> dict[str, Any]:
    """Return the values of a function's own parameters by argument, and refuse missing ones."""
    for each, value in zip(own.values(), values, strict=True):
        if np.isnan(value).any():
            raise InputError(f"{each.meaning}, {each.key}, has no value. Give it one.")
    return dict(zip(own, values, strict=True))
