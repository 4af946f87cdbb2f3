"""Reading and writing CosmoSIS's datablock, with messages that name the cure."""

import difflib
from collections.abc import Sequence
from typing import Any

from cosmosis import DataBlock
from cosmosis.datablock import BlockError

from clustercal.arrays import FloatArray
from clustercal.errors import InputError
from clustercal.parameters import Parameter, values_lines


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


def put_fit(
    block: DataBlock, name: str, log_likelihood: FloatArray, chi2: FloatArray, theory: FloatArray
) -> None:
    """Write what a likelihood gives at every point."""
    block.put_double("likelihoods", f"{name}_like", log_likelihood)
    block.put_double("data_vector", f"{name}_chi2", chi2)
    block.put_double_array_1d("data_vector", f"{name}_theory", theory)


def put_data(block: DataBlock, name: str, data: FloatArray, inverse_covariance: FloatArray) -> None:
    """Write what a likelihood gives only for a Fisher matrix or a person."""
    block.put_double_array_1d("data_vector", f"{name}_data", data)
    block.put_double_array_nd("data_vector", f"{name}_inverse_covariance", inverse_covariance)


def read_vector(block: DataBlock, section: str, name: str, size: int) -> FloatArray:
    """Return a vector that an earlier module wrote, which may be a user's own."""
    try:
        vector = block.get_double_array_1d(section, name)
    except (BlockError, KeyError, ValueError):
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
