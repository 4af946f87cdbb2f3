"""The block through which stages pass their results, and how parameters are read from it.

In a pipeline it is CosmoSIS's datablock. Elsewhere it is a `Block`, which needs no CosmoSIS.
"""

import difflib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.cosmology.standard_library import (
    OTHER_NAMES,
    OTHER_PHYSICS,
    cure_for,
    require_agreement,
)
from clustercal.cosmology.universe import Cosmologies, Cosmology
from clustercal.errors import InputError
from clustercal.parameters import (
    A_S,
    H0,
    N_S,
    OMEGA_B,
    OMEGA_M,
    OPTIONAL_COSMOLOGY,
    SIGMA_8,
    Parameter,
    values_lines,
)
from clustercal.parameters import COSMOLOGY_SECTION as SECTION
from clustercal.parts import Ranges

Key = tuple[str, str]  # section, name
_WRITTEN_BACK = 1e-5  # relative; the most by which CAMB rounds a parameter that it was given


class Block(dict[Key, Any]):
    """The part of a datablock's interface that stages use.

    It can hold many points at once. Each varied parameter is then a column of shape (points, 1),
    and arrays gain a first axis.
    """

    def get_double(self, section: str, name: str) -> Any:
        """Return an entry."""
        return self[section, name]

    def put_double(self, section: str, name: str, value: Any) -> None:
        """Store an entry."""
        self[section, name] = value

    def has_value(self, section: str, name: str) -> bool:
        """Say whether an entry exists."""
        return (section, name) in self

    def has_section(self, section: str) -> bool:
        """Say whether a section has any entry."""
        return any(section == each for each, _ in self)

    def put_grid(self, section: str, *names_and_arrays: Any) -> None:
        """Store two axes and a table, each after its name."""
        for name, array in zip(names_and_arrays[::2], names_and_arrays[1::2], strict=True):
            self[section, name] = array

    def get_grid(self, section: str, *names: str) -> list[FloatArray]:
        """Return two axes and a table."""
        return [self[section, name] for name in names]

    get_double_array_1d = get_double
    put_double_array_1d = put_double_array_nd = put_double


def read_parameters(block: Block, parameters: Sequence[Parameter]) -> list[Any]:
    """Return each parameter's value: a float or, in a batch of points, a column."""
    try:
        return [block.get_double(each.section, each.name) for each in parameters]
    except Exception:  # CosmoSIS's own kinds of error cannot be named without importing it.
        # The slow way also takes integers, such as `w = -1`.
        missing = [each for each in parameters if not block.has_value(each.section, each.name)]
        if missing:
            raise InputError(_missing_message(block, missing, parameters)) from None
        return [float(block[each.section, each.name]) for each in parameters]


def _missing_message(
    block: Block, missing: Sequence[Parameter], wanted: Sequence[Parameter]
) -> str:
    others = {f"[{section}] {name}" for section, name in block.keys()}  # noqa: SIM118
    others -= {f"[{each.section}] {each.name}" for each in wanted}
    message = f"The values file lacks {', '.join(each.name for each in missing)}. "
    for each in missing:
        full_name = f"[{each.section}] {each.name}"
        if near := difflib.get_close_matches(full_name, others, n=1, cutoff=0.86):
            message += f"It has {near[0]}: did you mean {full_name}? "
    return f"{message}The lines to add:\n\n{values_lines(missing)}"


def read_vector(block: Block, section: str, name: str, size: int) -> FloatArray:
    """Return a vector that an earlier module wrote, which may be a user's own."""
    try:
        vector = block.get_double_array_1d(section, name)
    except Exception:  # As in `read_parameters`.
        raise InputError(
            f"No module has written {section}/{name}, as a vector of floats. Put the one that "
            "does earlier in [pipeline] modules."
        ) from None
    if vector.shape[-1] != size:
        raise InputError(
            f"{section}/{name} has {vector.shape[-1]} values, but this data vector needs {size}. "
            "Mend the module that writes it."
        )
    return vector


def cosmological(name: str, usual: str = "") -> Parameter:
    """Declare a cosmological parameter that is none of ours, so that it can be read."""
    return Parameter(SECTION, name, "", "", 0.0, (-np.inf, np.inf), usual)


class ParameterSource:
    """Reads the cosmological parameters. `camb_chosen` says that the user chose our spectra.

    `is_steady` says that no module changes them, so that each block need be read only once.
    `ranges` are those of the values file, by ``section.name``.
    """

    def __init__(self, camb_chosen: bool, is_steady: bool, ranges: Ranges) -> None:
        self.camb_chosen, self.is_steady, self.ranges = camb_chosen, is_steady, ranges
        self.parameters: list[Parameter] = []
        self.cosmology = lru_cache(maxsize=8)(self._cosmology)
        # All stages of a block that has columns must get the same `Cosmologies`.
        self.last: tuple[object, Cosmology] = None, Cosmology()

    def forget(self) -> None:
        """Look again for the parameters that are given, since other modules are about to run."""
        self.parameters = []
        self.cosmology.cache_clear()

    def _find_parameters(self, block: Block) -> list[Parameter]:
        after_boltzmann = block.has_section("matter_power_lin")
        if after_boltzmann and not self.camb_chosen:
            raise InputError(
                "An earlier module wrote a power spectrum, which clustercal would not use. Set "
                "[clustercal] power = block to use it, or camb or surrogate for our own."
            )
        # The standard library's camb writes its defaults to [recfast].
        for section in filter(
            block.has_section, OTHER_PHYSICS - ({"recfast"} if after_boltzmann else set())
        ):
            raise InputError(
                f"[{section}] is given, but clustercal's own CAMB, with the Halofit of Takahashi "
                f"et al. (2012), would ignore it. {cure_for(section)}"
            )
        amplitudes = [each for each in (SIGMA_8, A_S) if block.has_value(SECTION, each.name)]
        others = {name for name in OTHER_NAMES if block.has_value(SECTION, name)}
        if after_boltzmann:
            # It has written every form of the amplitude, of which sigma_8 is the outcome.
            amplitudes = [A_S] if A_S.key in self.ranges else amplitudes[:1]
            others -= {"log1e10as", "a_s_1e9", "sigma_12", "s_8"}
        if block.has_value(SECTION, "consistency_module_was_used"):
            others -= {"cosmomc_theta"}  # It has become h0.
        given = [each for each in OPTIONAL_COSMOLOGY if block.has_value(SECTION, each.name)]
        required = [OMEGA_M, H0, OMEGA_B, N_S, *(amplitudes or [A_S])]
        missing = [each.name for each in required if not block.has_value(SECTION, each.name)]
        if missing and others:
            raise InputError(
                f"[{SECTION}] has {', '.join(sorted(others))} but lacks {', '.join(missing)}. Give "
                "those, or put the standard library's consistency module first in the pipeline."
            )
        return [*required, *given, *map(cosmological, sorted(others))]

    def _cosmology(self, *values: float) -> Cosmology:
        named = {each.name: x for each, x in zip(self.parameters, values, strict=True)}
        for name, value in named.items():
            # A Boltzmann module writes back what it was given, to its own precision.
            low, high = self.ranges.get(f"{SECTION}.{name}", (value, value))
            nearest = min(max(value, low), high)
            named[name] = nearest if abs(nearest - value) <= _WRITTEN_BACK * abs(value) else value
        others = {name: named.pop(name) for name in sorted(OTHER_NAMES & named.keys())}
        require_agreement(cosmology := Cosmology.of(named), others)
        return cosmology

    def __call__(self, block: Block) -> Cosmology:
        """Return a block's cosmology."""
        if block is self.last[0]:
            return self.last[1]
        self.parameters = self.parameters or self._find_parameters(block)
        values = read_parameters(block, self.parameters)
        if np.ndarray not in map(type, values):
            self.last = block if self.is_steady else None, self.cosmology(*values)
            return self.last[1]
        first = self.cosmology(*(float(np.ravel(each)[0]) for each in values))
        named = zip((each.name for each in self.parameters), values, strict=True)
        columns = {name: each for name, each in named if name in vars(first)}
        self.last = block, Cosmologies(**vars(first) | columns)
        return self.last[1]
