"""The Landy-Szalay estimate of xi(R, pi), for any tracers with their own randoms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from clustercal.arrays import BoolArray, FloatArray
from clustercal.counting.cylinders import DeepTree, Located, build_deep_tree, count_cylinders
from clustercal.counting.estimator import (
    PairCounts,
    emptied,
    landy_szalay,
    normalised,
    pairs_by_patch,
)
from clustercal.counting.jackknife import PatchSums, dropped_fraction
from clustercal.counting.points import group_rows, matched_groups, select_rows
from clustercal.counting.workers import Workers

# RR divides the estimate. With fewer pairs, its noise would be over 20% and its bias over 4%.
MIN_RANDOM_PAIRS = 25
# A layer with more randoms holds one group's tree at a time, and builds it again for each count.
MOST_RANDOMS_HELD = 5_000_000


class Trees(NamedTuple):
    """So many trees, which a function gives by number."""

    size: int
    tree: Callable[[int], DeepTree]


@dataclass(frozen=True, eq=False)
class Layer:
    """Samples that are counted together, such as a slice's: their data, and groups of randoms."""

    data: DeepTree
    randoms: Trees


@dataclass(frozen=True, eq=False)
class SeparationEstimate:
    """The correlations of two layers, each with shape [sample of first, of second, R, pi].

    Attributes
    ----------
    defined
        Where there are enough random pairs for an estimate. Elsewhere the rest mean nothing.
    xi, pairs, random_share, shot_variance
        As in `clustercal.statistics.xi_rp_pi.SeparationRows`.
    realisations
        `xi` with each patch left out, on a further first axis.
    """

    defined: BoolArray
    xi: FloatArray
    pairs: FloatArray
    random_share: FloatArray
    shot_variance: FloatArray
    realisations: FloatArray


def build_layer(
    data: Sequence[Located],
    randoms: Sequence[Located],
    n_groups: int,
    centres: FloatArray,
    workers: Workers,
) -> Layer:
    """Prepare samples, given the data and randoms of each. RR is counted within `n_groups`."""
    dealt = [group_rows(own.points, n_groups) for own in randoms]

    def tree(g: int) -> DeepTree:
        group = [
            Located(select_rows(own.points, rows[g]), own.distance[rows[g]])
            for own, rows in zip(randoms, dealt, strict=True)
        ]
        return build_deep_tree(group, centres, workers)

    if sum(len(own.distance) for own in randoms) > MOST_RANDOMS_HELD:
        groups = Trees(n_groups, _only_the_last(tree))
    else:
        groups = Trees(n_groups, list(map(tree, range(n_groups))).__getitem__)
    return Layer(build_deep_tree(data, centres, workers), groups)


def _only_the_last(build: Callable[[int], DeepTree]) -> Callable[[int], DeepTree]:
    """Keep one tree. Unlike `lru_cache`, let go of it before building the next."""
    held: dict[int, DeepTree] = {}

    def tree(g: int) -> DeepTree:
        if g not in held:
            held.clear()
            held[g] = build(g)
        return held[g]

    return tree


def estimate_xi(
    first: Layer,
    second: Layer,
    r_edges: FloatArray,
    pi_edges: FloatArray,
    workers: Workers,
    method: str = "corrected",
    advance: Callable[[float], object] = lambda fraction: None,
) -> SeparationEstimate:
    """Correlate every sample of one layer with every sample of another, or of itself.

    Parameters
    ----------
    r_edges, pi_edges
        Of the bins [low, high), in the unit of the distances. `r_edges` start above 0.
    method
        The jackknife: ``corrected`` or ``simple``.
    advance
        Is told each fraction of the work done.
    """
    dropped = dropped_fraction(method, len(first.data.patches))

    n_first, n_second = first.randoms.size, second.randoms.size
    n_counts = 1 + max(n_first, n_second) + n_second + n_first * (first is not second)

    def count(a: DeepTree, b: DeepTree) -> tuple[Any, ...]:
        sums = count_cylinders(a, b, r_edges, pi_edges, workers)
        advance(1 / n_counts)
        return sums, _possible_pairs(a, b), _squared_pair_weight(a, b)

    def term(ours: Trees, theirs: Trees) -> _Term:
        groups = matched_groups(ours.size, theirs.size)
        counts = (count(ours.tree(g), theirs.tree(h)) for g, h in groups)
        binned, possible, squares = reduce(lambda x, y: tuple(map(add, x, y)), counts)
        return _Term(
            normalised(PairCounts(binned, possible), dropped),
            possible.total(),
            squares / possible.total() ** 2,
            emptied(binned, dropped).sum(axis=0) == 0,
            emptied(possible, dropped).sum(axis=0) == 0,
        )

    # Empty samples and bins divide by zero, and are then not `defined`.
    with np.errstate(divide="ignore", invalid="ignore"):
        ours, theirs = Trees(1, lambda _: first.data), Trees(1, lambda _: second.data)
        dd, rr = term(ours, theirs), term(first.randoms, second.randoms)
        dr = term(ours, second.randoms)
        rd = dr.transposed() if first is second else term(first.randoms, theirs)
        xi = landy_szalay(dd.share, dr.share, rd.share, rr.share)
        # A sample with itself has each pair in both orders.
        orders = 1 + (first is second) * np.eye(*xi.shape[1:3])[..., np.newaxis, np.newaxis]
        enough = rr.share[0] / (orders * rr.noise) >= MIN_RANDOM_PAIRS
        return SeparationEstimate(
            defined=enough & rr.filled & dd.paired & dr.paired & rd.paired,
            xi=xi[0],
            pairs=dd.share[0] * dd.possible / orders,
            random_share=rr.share[0],
            shot_variance=orders * (dd.noise + dr.noise + rd.noise + rr.noise) / rr.share[0],
            realisations=xi[1:],
        )


class _Term(NamedTuple):
    """One of DD, DR, RD and RR. The last four axes of each array are those of the estimate.

    `share` is the fraction of the `possible` pairs in each bin: for the whole sky, then without
    each patch. `noise` is one over the effective number of possible pairs. Whichever patch is left
    out, `filled` bins still hold pairs, and `paired` samples still have some at any separation.
    """

    share: FloatArray
    possible: FloatArray
    noise: FloatArray
    filled: BoolArray
    paired: BoolArray

    def transposed(self) -> "_Term":
        """Return the term with its two layers exchanged."""
        return _Term._make(np.swapaxes(values, -4, -3) for values in self)


def _possible_pairs(a: DeepTree, b: DeepTree) -> PatchSums:
    """Return the ordered pairs at any separation, with shape [patch, of a, of b, 1, 1]."""
    own = a.squared_weight[..., np.newaxis] * np.eye(a.weight.shape[1]) if a is b else 0.0
    sums = pairs_by_patch(a.weight[:, :, np.newaxis], b.weight[:, np.newaxis], own)
    return PatchSums(sums.inside[..., np.newaxis], sums.crossing[..., np.newaxis])


def _squared_pair_weight(a: DeepTree, b: DeepTree) -> FloatArray:
    """Return the sum of (w_i w_j)^2 over ordered pairs, with shape [of a, of b, 1, 1]."""
    squares = np.outer(a.squared_weight.sum(axis=0), b.squared_weight.sum(axis=0))
    if a is b:  # less the points with themselves, as if their weights were equal
        squares -= np.diag(np.diag(squares) ** 1.5 / a.weight.sum(axis=0) ** 2)
    return squares[..., np.newaxis, np.newaxis]
