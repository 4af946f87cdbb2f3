"""Sum the nine `pair_sum.Terms` in one pass, for a batch of cosmologies."""

import numpy as np

from clustercal.arrays import FloatArray, IntArray
from clustercal.compiled import compiled


@compiled
def _fill(
    factors: FloatArray,
    responses: FloatArray,
    tables: FloatArray,
    group: IntArray,
    out: FloatArray,
) -> None:
    points, _, _, annuli, size = tables.shape
    for point in range(points):
        for pair in range(len(group)):
            f, t, r = factors[pair, point], tables[point, group[pair]], responses[point, pair]
            f0, f1, f2, f3, f4, f5, f6, f7, f8 = f[:9]
            for a in range(annuli):
                total = out[pair, point, a]
                for k in range(size):
                    first = f0 * t[0, a, k] + f1 * t[1, a, k] + f2 * t[2, a, k] + f3 * t[3, a, k]
                    others = f4 * t[4, a, k] + f5 * t[5, a, k] + f6 * t[6, a, k] + f7 * t[7, a, k]
                    total[k] = first + others + f8 * t[8, a, k]
                for k in range(r.shape[1]):
                    total[k] += r[0, k] * t[0, a, k] + r[1, k] * t[1, a, k]


def sum_terms(
    factors: FloatArray, responses: FloatArray, tables: FloatArray, group: IntArray
) -> FloatArray:
    """Return `PairSum`'s sum, for `tables` indexed [point, group, term, annulus, k]."""
    out = np.empty((*factors.shape[:2], *tables.shape[-2:]))
    tables = np.broadcast_to(tables, (factors.shape[1], *tables.shape[1:]))
    _fill(*map(np.ascontiguousarray, (factors, responses, tables, group)), out)
    return out
