"""Order a patch's points so that those in each leaf and each twig lie close together.

Any order gives the right counts. A good one lets more pairs of cells be counted whole.
"""

import numpy as np

from clustercal.arrays import FloatArray, IntArray
from clustercal.compiled import compiled, inlined
from clustercal.counting.lanes import WIDTH

# A key packs two coarse coordinates above the point's row, so that it moves as one word.
_STEPS = (1 << 15) - 1
_ROW = (1 << 32) - 1
_U_SHIFT, _V_SHIFT = 47, 32


@inlined
def order_into_cells(
    points: FloatArray,
    n_points: int,
    axes: FloatArray,
    height: float,
    order: IntArray,
    stack: IntArray,
) -> None:
    """Fill `order` with the rows of a k-d tree along two axes, cut at whole twigs and leaves.

    The rows may rise along a third axis, over a `height` in radians. They are then first cut into
    shells, about as thick as their leaves are wide.
    """
    u_low = v_low = np.inf
    u_high = v_high = -np.inf
    for i in range(n_points):
        u, v = _project(points, i, axes)
        u_low, u_high = min(u_low, u), max(u_high, u)
        v_low, v_high = min(v_low, v), max(v_high, v)
    scale = _STEPS / max(u_high - u_low, v_high - v_low, 1e-9)
    for i in range(n_points):
        u, v = _project(points, i, axes)
        order[i] = int((u - u_low) * scale) << _U_SHIFT | int((v - v_low) * scale) << _V_SHIFT | i

    area = (u_high - u_low) * (v_high - v_low)
    shell = n_points
    if height > 0:
        shell = int(1.4 * (WIDTH * area * (n_points / height) ** 2) ** (1 / 3))

    stack[0, 0], stack[0, 1], depth = 0, n_points, 1
    while depth:
        depth -= 1
        start, stop = stack[depth, 0], stack[depth, 1]
        while stop - start > WIDTH:
            unit = WIDTH if stop - start <= WIDTH * WIDTH else WIDTH * WIDTH
            cut = start + (stop - start + unit - 1) // unit // 2 * unit
            if stop - start <= shell:
                _select(order[start:stop], cut - start)
            stack[depth, 0], stack[depth, 1] = cut, stop
            depth += 1
            stop = cut
    for i in range(n_points):
        order[i] &= _ROW


@inlined
def _project(points: FloatArray, i: int, axes: FloatArray) -> tuple[float, float]:
    x, y, z = points[i, 0], points[i, 1], points[i, 2]
    return (
        x * axes[0, 0] + y * axes[0, 1] + z * axes[0, 2],
        x * axes[1, 0] + y * axes[1, 1] + z * axes[1, 2],
    )


@compiled
def _select(keys: IntArray, cut: int) -> None:
    """Move the `cut` keys that lie lowest along the longer side to the front (quickselect)."""
    u_low = v_low = _STEPS
    u_high = v_high = 0
    for i in range(len(keys)):
        u, v = keys[i] >> _U_SHIFT, keys[i] >> _V_SHIFT & _STEPS
        u_low, u_high = min(u_low, u), max(u_high, u)
        v_low, v_high = min(v_low, v), max(v_high, v)
    shift, low, high = _U_SHIFT, u_low, u_high + 1
    if v_high - v_low > u_high - u_low:
        shift, low, high = _V_SHIFT, v_low, v_high + 1
    mask, start, stop = _STEPS << shift, 0, len(keys)
    while start < cut < stop and high - low > 1:
        # Guess the cut's coordinate as if the points were even, but always narrow the range.
        fraction = min(max((cut - start) / (stop - start), 0.15), 0.85)
        pivot = low + max(int((high - low) * fraction), 1)
        middle = np.uint64(start)  # unsigned, so that Numba adds no test for a negative index
        for i in range(np.uint64(start), np.uint64(stop)):
            key = keys[i]
            keys[i], keys[middle] = keys[middle], key
            middle += np.uint64(key & mask < pivot << shift)
        split = int(np.int64(middle))
        if split <= cut:
            start, low = split, pivot
        else:
            stop, high = split, pivot
