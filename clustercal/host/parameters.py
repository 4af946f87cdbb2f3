"""The parameters that a module reads from the datablock."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
from cosmosis import DataBlock
from cosmosis.datablock import BlockError

from clustercal.data import Sample
from clustercal.errors import InputError


@dataclass(frozen=True)
class Parameter:
    """A name in the values file, a usual right-hand side, and the range where it has a meaning."""

    section: str
    name: str
    example: str
    low: float = -np.inf
    high: float = np.inf


def free_bias_parameters(samples: Sequence[Sample]) -> list[Parameter]:
    """Return one free bias per sample, with the prior of Baxter et al. (2016), Table 1."""
    return [Parameter("cluster_bias", f"b_{sample.name}", "0.2  3.0  10.0") for sample in samples]


def values_lines(parameters: Sequence[Parameter]) -> str:
    """Return the text that adds these parameters to a values file."""
    return "\n".join(
        f"[{section}]\n" + "".join(f"{each.name} = {each.example}\n" for each in group)
        for section, group in groupby(parameters, lambda each: each.section)
    )


def read_parameters(block: DataBlock, parameters: Sequence[Parameter]) -> list[Any]:
    """Return each parameter's value: a float or, in a batch of points, a column."""
    try:
        return [block.get_double(each.section, each.name) for each in parameters]
    except BlockError:
        # The slow way also takes integers, such as `w = -1`.
        missing = [each for each in parameters if not block.has_value(each.section, each.name)]
        if missing:
            raise InputError(_missing_message(block, missing, parameters)) from None
        return [float(block[each.section, each.name]) for each in parameters]


def _missing_message(
    block: DataBlock, missing: Sequence[Parameter], wanted: Sequence[Parameter]
) -> str:
    others = {f"[{section}] {name}" for section, name in block.keys()}  # noqa: SIM118
    others -= {f"[{each.section}] {each.name}" for each in wanted}
    message = f"The values file lacks {', '.join(each.name for each in missing)}. "
    for each in missing:
        full_name = f"[{each.section}] {each.name}"
        if near := difflib.get_close_matches(full_name, others, n=1, cutoff=0.86):
            message += f"It has {near[0]}: did you mean {full_name}? "
    return f"{message}The lines to add:\n\n{values_lines(missing)}"
