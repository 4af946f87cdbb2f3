"""Cached or emulated functions of the cosmology, for a module of your own."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from clustercal.arrays import Arrays
from clustercal.cosmology.universe import Universe


def per_cosmology(
    stage: Any,
    setup: Any,
    compute: Callable[[Universe], Any],
    *,
    tolerance: float | Sequence[float] | None = None,
    signed: bool = False,
) -> Callable[[Any], Any]:
    """Return `compute`, which gives an array or a tuple of them, as a function of the datablock.

    `stage` and `setup` are those of `host.stage.Stage`. `tolerance` is the relative error allowed
    to the surrogate, for all arrays or for each. Set `signed` if entries can come near zero.
    """

    def named(universe: Universe) -> Arrays:
        result = compute(universe)
        return {str(i): x for i, x in enumerate(result)} if type(result) is tuple else {"": result}

    each = {str(i): x for i, x in enumerate(tolerance)} if np.ndim(tolerance) else tolerance  # type: ignore[arg-type]
    evaluate = setup.model.context.per_cosmology(
        f"{type(stage).__name__}.{id(compute)}",
        named,
        lambda arrays: arrays[""] if "" in arrays else tuple(arrays.values()),
        tolerance=each,
        signed=["", *map(str, range(100))] * signed,
    )
    return lambda block: evaluate(setup.cosmology(block))
