"""How this package's Numba functions are compiled.

Numba's cache notices changes only to a function's own file. After editing a function or constant
that another file's kernel uses, delete `__pycache__`.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from numba.core.caching import FunctionCache

# Kernels allocate nothing, so they can do without Numba's reference counts (`_nrt`), which are
# atomic operations on arrays that all threads share.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


class _Cache(FunctionCache):
    """Numba's cache, except that a damaged file or a full disk only costs time."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:  # Damage shows as any error that unpickling can raise.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function to run without the GIL, and keep the result on disk where we can."""
    kernel: Any = numba.njit(function, nogil=True, **_OPTIONS, **options)
    with suppress(RuntimeError):  # neither the package's folder nor the user's cache can be written
        kernel._cache = _Cache(function)
    return kernel


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a function that only compiled functions call, as a part of each of them."""
    options: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}
    return numba.njit(function, forceinline=True, **options)
