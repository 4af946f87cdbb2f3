"""Typed access to a module's section of the pipeline, with unknown names refused."""

from collections.abc import Collection
from typing import Any

import numpy as np
from cosmosis import DataBlock

from clustercal.arrays import FloatArray
from clustercal.errors import InputError, suggest


class Options:
    """One section of the pipeline's ini file, which remembers the names that were asked for."""

    def __init__(self, block: DataBlock, section: str) -> None:
        self.section = section
        self._given = {name: block[section, name] for _, name in block.keys(section)}
        self._inherited = {name for _, name in block.keys("_cosmosis_default_section")}
        self._known: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def _get(self, name: str, default: Any) -> Any:
        self._known.add(name)
        if default is None and name not in self._given:
            raise InputError(f"[{self.section}] has no {name}. Add a line `{name} = ...` to it.")
        return self._given.get(name, default)

    def _refuse(self, name: str, cure: str) -> InputError:
        return InputError(f"[{self.section}] {name} = {self._given[name]} is not valid. {cure}")

    def text(self, name: str, default: str | None = None) -> str:
        """Return a string; with no default it is required."""
        return str(self._get(name, default))

    def choice(self, name: str, choices: Collection[str], default: str | None = None) -> str:
        """Return one of `choices`, given in any letter case."""
        value = self.text(name, default).lower()
        if value not in choices:
            raise self._refuse(name, suggest(value, choices))
        return value

    def flag(self, name: str, default: bool) -> bool:
        """Return a boolean."""
        value = self._get(name, default)
        if np.ndim(value) or value not in (False, True):
            raise self._refuse(name, "Write T or F.")
        return bool(value)

    def numbers(self, name: str, default: Any, sizes: Collection[int] = (1,)) -> FloatArray:
        """Return a list of numbers, whose length must be one of `sizes`."""
        value = np.atleast_1d(self._get(name, default))
        if value.dtype.kind not in "if" or len(value) not in sizes or np.isnan(value).any():
            counts = " or ".join(map(str, sorted(set(sizes))))
            raise self._refuse(name, f"It takes {counts} number(s), separated by spaces.")
        return value.astype(float)

    def number(self, name: str, default: float | None = None) -> float:
        """Return a float; with no default it is required."""
        return float(self.numbers(name, default)[0])

    def is_unasked(self, name: str) -> bool:
        """Say whether the section itself gives `name`, and nothing has asked for it."""
        return name in self._given.keys() - self._known - self._inherited

    def refuse_unknown(self, also_known: Collection[str] = ()) -> None:
        """Refuse any name that nothing has asked for."""
        known = self._known | set(also_known)
        for name in sorted(filter(self.is_unasked, self._given.keys() - known)):
            raise InputError(f"[{self.section}] has no option {name}. {suggest(name, known)}")
