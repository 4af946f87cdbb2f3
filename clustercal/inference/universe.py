"""Cached or emulated functions of the cosmology, for a module of your own."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np

from clustercal.arrays import Arrays, FloatArray
from clustercal.cosmology.universe import Universe
from clustercal.inference.stages import Setup

Result = FloatArray | tuple[FloatArray, ...]
_ALONE = "array"
_calls = count(1)


def _named(result: Result) -> Arrays:
    if isinstance(result, tuple):
        return {str(index): each for index, each in enumerate(result)}
    return {_ALONE: result}


def _unnamed(arrays: Arrays) -> Result:
    return arrays[_ALONE] if _ALONE in arrays else tuple(arrays.values())


def per_cosmology(
    stage: object,
    setup: Setup,
    compute: Callable[[Universe], Result],
    *,
    tolerance: float | Sequence[float] | None = None,
    signed: bool = False,
) -> Callable[[Any], Result]:
    """Return `compute` as a cached function of the datablock, which a surrogate may stand in for.

    Parameters
    ----------
    stage, setup
        A `host.stage.Stage`, and the `setup` that its constructor is given.
    compute
        Gives an array or a tuple of them, of fixed shapes and smooth in cosmology.
    tolerance
        The relative error allowed to the surrogate, for all arrays or for each.
    signed
        Whether entries can come near zero. Errors are then relative to each array's rms.
    """
    allowed: Any = tolerance
    if np.ndim(allowed):
        allowed = _named(tuple(allowed)) | {_ALONE: allowed[0]}
    evaluate = setup.model.context.per_cosmology(
        f"{type(stage).__name__} {next(_calls)}",
        lambda universe: _named(compute(universe)),
        _unnamed,
        tolerance=allowed,
        signed=signed,
    )
    return lambda block: evaluate(setup.cosmology(block))
