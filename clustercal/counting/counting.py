"""Count several pairs of catalogues with one engine, each only once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from clustercal.arrays import FloatArray
from clustercal.counting.engines import Engine, Patched
from clustercal.counting.jackknife import PatchSums
from clustercal.counting.points import Points, select_rows
from clustercal.counting.splitting import group_rows, matched_groups
from clustercal.counting.workers import Workers

Term = tuple[Points, Points]
_PROGRESS = "Counting pairs: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


@dataclass(frozen=True, eq=False)
class PairCounts:
    """Weighted pairs in each angular bin, and in one column those at any separation."""

    binned: PatchSums
    possible: PatchSums

    def __add__(self, other: "PairCounts") -> "PairCounts":
        return PairCounts(self.binned + other.binned, self.possible + other.possible)


def count_pairs(
    wanted: Sequence[Term],
    groups: Mapping[Points, int],
    edges: FloatArray,
    centres: FloatArray,
    engine: Engine,
    workers: Workers,
) -> dict[Term, PairCounts]:
    """Count the wanted pairs of catalogues, each catalogue being split into so many `groups`."""
    costs: dict[Term, float] = {}
    for a, b in wanted:
        if (b, a) not in costs:
            costs[a, b] = len(a.ra) * len(b.ra) / min(groups[a], groups[b]) / (2 if a is b else 1)
    n_ranks = 1 if workers.comm is None else workers.comm.size
    counts: dict[Term, PairCounts] = {}
    with tqdm(
        total=sum(costs.values()), bar_format=_PROGRESS, delay=2, mininterval=1,
        disable=workers.rank > 0,
    ) as bar:  # fmt: skip
        parts = {
            points: [
                engine.prepare(select_rows(points, rows), centres, workers)
                for rows in group_rows(points, n_groups)
            ]
            for points, n_groups in groups.items()
        }
        # Sparse catalogues cost more per pair, so starting with them would overstate the time left.
        for (a, b), cost in sorted(costs.items(), key=lambda item: -item[1]):
            matches = matched_groups(groups[a], groups[b])

            def advance(fraction: float, step: float = cost / len(matches) * n_ranks) -> None:
                with bar.get_lock():
                    bar.update(min(fraction * step, bar.total - bar.n))

            for g, h in matches:
                first, second = parts[a][g], parts[b][h]
                binned = engine.count(first, second, edges, workers, advance)
                found = PairCounts(binned, possible_pairs(first, second))
                counts[a, b] = counts[b, a] = counts[a, b] + found if (a, b) in counts else found
        bar.update(bar.total - bar.n)
    return counts


def possible_pairs(a: Patched, b: Patched) -> PatchSums:
    """Return the weighted number of ordered pairs at any separation, which normalises the counts.

    Notes
    -----
    A point does not pair with itself, so a catalogue has (sum w)^2 - sum w^2 pairs.
    """
    return pairs_by_patch(a.weight, b.weight, a.squared_weight if a is b else 0.0)


def pairs_by_patch(a: FloatArray, b: FloatArray, own: FloatArray | float) -> PatchSums:
    """Pair two catalogues' sums of weights in each patch, less each point's pair with itself."""
    crossing = a * (b.sum(axis=0) - b) + b * (a.sum(axis=0) - a)
    return PatchSums((a * b - own)[..., np.newaxis], crossing[..., np.newaxis])
