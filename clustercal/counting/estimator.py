"""The Landy-Szalay estimates of w(theta) and of xi(R, pi), from pair counts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from importlib import import_module
from operator import add
from typing import Any, NamedTuple, Protocol

import numpy as np
from tqdm import tqdm

from clustercal.arrays import ARCMIN, BoolArray, FloatArray
from clustercal.counting.cylinders import DeepTree, Located, build_deep_tree, count_cylinders
from clustercal.counting.jackknife import PatchSums, dropped_fraction
from clustercal.counting.points import Points, group_count, group_rows, matched_groups, select_rows
from clustercal.counting.samples import check_size
from clustercal.counting.workers import Workers, available_workers
from clustercal.errors import InputError, suggest

# --------------------------------------------------------------------------------------------------
# The interface that pair counters share.

ENGINES = {"fast": "fast_engine", "treecorr": "treecorr_engine"}


class Patched(Protocol):
    """Points divided among the patches, in whatever form their engine needs."""

    @property
    def weight(self) -> FloatArray:
        """The sum of the weights in each patch."""

    @property
    def squared_weight(self) -> FloatArray:
        """The sum of the squared weights in each patch."""


class Engine(Protocol):
    """A module that counts pairs."""

    def prepare(self, points: Points, centres: FloatArray, workers: Workers) -> Patched:
        """Divide points among the patches."""

    def count(
        self, a: Any, b: Any, edges: FloatArray, workers: Workers, advance: Callable[[float], Any]
    ) -> PatchSums:
        """Count ordered pairs of prepared points in the bins [low, high), in radians.

        When `a` is `b`, each pair counts twice. `advance` is told each fraction of the work done.
        """


def load_engine(name: str) -> Engine:
    """Import the engine that the user named."""
    if name not in ENGINES:
        raise InputError(f"[counting] engine = {name} is unknown. {suggest(name, ENGINES)}")
    return import_module(f"clustercal.counting.{ENGINES[name]}")


# --------------------------------------------------------------------------------------------------
# Count several pairs of catalogues with one engine, each only once.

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


# --------------------------------------------------------------------------------------------------
# The Landy-Szalay estimate of w(theta), with its jackknife realisations.

_ROUNDING = 1e-11  # what is left of a sum, at most, when all its terms are subtracted


@dataclass(frozen=True, eq=False)
class Estimate:
    """The correlation functions of some pairs of samples.

    Attributes
    ----------
    w
        Shape (n_pairs, n_theta).
    pairs
        The weighted number of distinct pairs of clusters, DD, with the same shape.
    realisations
        w with each patch left out, with shape (n_patches, n_pairs, n_theta).
    random_share
        The fraction of all pairs of randoms that lies in each bin, with the shape of `w`.
    influence
        What each patch adds to w, with the shape of `realisations`. Each pair counts once in all.
    """

    w: FloatArray
    pairs: FloatArray
    realisations: FloatArray
    random_share: FloatArray
    influence: FloatArray


def estimate_wtheta(
    clusters: Sequence[Points],
    randoms: Sequence[Points],
    pairs: Sequence[tuple[int, int]],
    edges: FloatArray,
    centres: FloatArray,
    *,
    names: Sequence[str],
    engine: str = "fast",
    method: str = "corrected",
    served: Sequence[int] | None = None,
    comm: Any = None,
) -> Estimate:
    """Measure w(theta) for pairs of cluster samples.

    Parameters
    ----------
    clusters, randoms
        One of each per sample. Samples may share randoms, by giving the same object.
    pairs
        The samples to correlate, counted from 0.
    edges
        Of the angular bins [low, high), in radians.
    centres
        Of the jackknife patches, from `patch_centres`.
    names
        Of the samples, for error messages.
    engine
        ``fast`` or ``treecorr``.
    method
        The jackknife: ``corrected`` or ``simple``.
    served
        The number of clusters that each sample's randoms stand for, if that includes clusters
        not given here, such as other slices'. It decides whether the randoms are split.
    comm
        An mpi4py communicator. Every rank gives the same arguments and gets the same result.
    """
    edges = np.asarray(edges, np.float64)
    used = sorted({sample for pair in pairs for sample in pair})
    check_size(len(centres), len(used), len(edges) - 1)
    _check_edges(edges)
    dropped = dropped_fraction(method, len(centres))
    for i in used:
        _check_points(clusters[i], "clusters", names[i])
        _check_points(randoms[i], "randoms", names[i])

    if served is None:
        samples = list(zip(clusters, randoms, strict=True))
        served = [sum(len(d.ra) for d, r in samples if r is own) for own in randoms]
    groups = {clusters[i]: 1 for i in used}
    groups |= {randoms[i]: group_count(len(randoms[i].ra), served[i]) for i in used}
    terms = [
        [(first[i], second[j]) for first in (clusters, randoms) for second in (clusters, randoms)]
        for i, j in pairs
    ]
    wanted = [term for four in terms for term in four]
    counts = count_pairs(
        wanted, groups, edges, centres, load_engine(engine), available_workers(comm)
    )

    w = np.empty((1 + len(centres), len(pairs), len(edges) - 1))
    n_pairs, random_share = np.empty((2, *w.shape[1:]))
    influence = np.empty_like(w[1:])
    for k, (i, j) in enumerate(pairs):
        four = [counts[term] for term in terms[k]]
        label = names[i] if i == j else f"{names[i]} with {names[j]}"
        _check_counts(four, dropped, edges, label)
        dd, dr, rd, rr = (normalised(term, dropped) for term in four)
        w[:, k], random_share[k] = landy_szalay(dd, dr, rd, rr), rr[0]
        influence[:, k] = _influence(four)
        n_pairs[k] = four[0].binned.total() / (2 if clusters[i] is clusters[j] else 1)
    return Estimate(w[0], n_pairs, w[1:], random_share, influence)


def landy_szalay(dd: FloatArray, dr: FloatArray, rd: FloatArray, rr: FloatArray) -> FloatArray:
    """Return w from pair counts, each divided by its sum over all separations.

    Notes
    -----
    w = (DD - DR - RD + RR) / RR, where D stands for the data and R for the randoms: Landy & Szalay
    (1993), and Baxter et al. (2016), Eq. 6.
    """
    return (dd - dr - rd) / rr + 1


def normalised(counts: PairCounts, dropped: float) -> FloatArray:
    """Return the fraction of pairs in each bin: for the whole sky, then without each patch."""
    binned, possible = (
        np.vstack([sums.total()[np.newaxis], sums.without_each_patch(dropped)])
        for sums in (counts.binned, counts.possible)
    )
    return binned / possible


def emptied(sums: PatchSums, dropped: float) -> BoolArray:
    """Say which sums are left with no pairs without each patch."""
    return sums.without_each_patch(dropped) <= _ROUNDING * sums.total()


def _influence(four: Sequence[PairCounts]) -> FloatArray:
    """Return the first-order change in w from each patch, given DD, DR, RD and RR.

    A patch owns half of each pair that crosses its border, but all of its points, which set the
    mean density.
    """
    shares, changes = [], []
    for binned, possible in ((term.binned, term.possible) for term in four):
        shares.append(share := binned.total() / possible.total())
        own = (
            binned.inside + binned.crossing / 2 - share * (2 * possible.inside + possible.crossing)
        )
        changes.append(own / possible.total())
    (dd, dr, rd, rr), (d_dd, d_dr, d_rd, d_rr) = shares, changes
    return (d_dd - d_dr - d_rd - (dd - dr - rd) * d_rr / rr) / rr


def _check_edges(edges: FloatArray) -> None:
    if not (edges[0] > 0 and np.all(np.diff(edges) > 0) and edges[-1] <= np.pi * (1 + 1e-12)):
        raise InputError(
            f"Angular bins from {edges[0] / ARCMIN:g}' to {edges[-1] / ARCMIN:g}': the edges must "
            "rise, from above 0 to at most 180 degrees. Change [bins] theta_min or theta_max."
        )


def _check_points(points: Points, kind: str, name: str) -> None:
    columns = (points.ra, points.dec, points.weight)
    if any(np.shape(column) != (len(points.ra),) for column in columns):
        raise InputError(f"{name}: the {kind} need one RA, one Dec and one weight each.")
    if not all(np.isfinite(column).all() for column in columns) or np.any(points.weight < 0):
        raise InputError(
            f"{name}: some {kind} have a negative weight, or a position or weight that is not "
            "finite. Remove those rows."
        )
    if not points.weight.any():
        raise InputError(
            f"{name} has no {kind}{' of positive weight' if len(points.ra) else ''}. "
            "Widen or remove that bin in [bins]."
        )


def _check_counts(
    four: Sequence[PairCounts], dropped: float, edges: FloatArray, label: str
) -> None:
    """Refuse DD, DR, RD and RR counts that would divide by zero."""
    rr = four[-1]

    def angles(k: int) -> str:
        return f"angular bin {k + 1} ({edges[k] / ARCMIN:.4g}' to {edges[k + 1] / ARCMIN:.4g}')"

    if len(empty := np.flatnonzero(rr.binned.total() <= 0)):
        raise InputError(
            f"{label}: {angles(empty[0])} has no random pairs. Use more randoms, or change "
            "[bins] theta_min, theta_max or n_theta."
        )
    if len(lost := np.argwhere(emptied(rr.binned, dropped))):
        raise InputError(
            f"{label}: without jackknife patch {int(lost[0, 0]) + 1}, {angles(int(lost[0, 1]))} "
            "has no random pairs. Use more randoms, or wider angular bins."
        )
    if any(emptied(term.possible, dropped).any() for term in four):
        raise InputError(
            f"{label}: too few clusters, or all in one jackknife patch, so that no pair is left "
            "when a patch is removed. Widen or remove that bin in [bins]."
        )


# --------------------------------------------------------------------------------------------------
# The Landy-Szalay estimate of xi(R, pi), for any tracers with their own randoms.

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
