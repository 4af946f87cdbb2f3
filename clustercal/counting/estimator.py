"""The Landy-Szalay estimates of w(theta) and of xi(R, pi), from pair counts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from itertools import chain
from operator import add
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from clustercal.arrays import ARCMIN, BoolArray, FloatArray
from clustercal.counting.cylinders import DeepTree, Located, build_deep_tree, count_cylinders
from clustercal.counting.engines import ENGINES, Advance, Engine
from clustercal.counting.jackknife import PatchSums, dropped_fraction
from clustercal.counting.points import Points, group_count, group_rows, select_rows
from clustercal.counting.samples import check_size
from clustercal.counting.workers import Workers, available_workers
from clustercal.errors import InputError, suggest

# --------------------------------------------------------------------------------------------------
# The terms of the estimate: DD, DR, RD and RR.

_ROUNDING = 1e-11  # what is left of a sum, at most, when all its terms are subtracted


@dataclass(frozen=True, eq=False)
class PairCounts:
    """Sums of w_i w_j over the ordered pairs in each bin, and over those at any separation.

    `squares` is the sum of (w_i w_j)^2 over the latter.
    """

    binned: PatchSums
    possible: PatchSums
    squares: FloatArray

    def __add__(self, other: "PairCounts") -> "PairCounts":
        binned, possible = self.binned + other.binned, self.possible + other.possible
        return PairCounts(binned, possible, self.squares + other.squares)

    def shares(self, dropped: float) -> FloatArray:
        """Return the fraction of pairs in each bin: for the whole sky, then without each patch."""
        binned, possible = (
            np.vstack([sums.total()[np.newaxis], sums.without_each_patch(dropped)])
            for sums in (self.binned, self.possible)
        )
        return binned / possible


def count_groups(ours: Any, theirs: Any, count: Callable[[Any, Any], PatchSums]) -> PairCounts:
    """Count the fewest pairs of prepared groups that use every group of two catalogues.

    That is every pair of points if either catalogue is whole, as a cluster sample always is.
    """

    def counted(g: int) -> PairCounts:
        a, b = ours[g % len(ours)], theirs[g % len(theirs)]
        return PairCounts(count(a, b), *_possible_pairs(a, b))

    return reduce(add, map(counted, range(max(len(ours), len(theirs)))))


def _possible_pairs(a: Any, b: Any) -> tuple[PatchSums, FloatArray]:
    """Return the `possible` and `squares` of two prepared catalogues, to broadcast with the bins.

    Notes
    -----
    Their sums of weights are indexed [patch], or [patch, sample]. A point does not pair with
    itself, so a catalogue has (sum w)^2 - sum w^2 pairs.
    """
    n_patches, shape = len(a.weight), a.weight.shape + b.weight.shape[1:] + (1,) * a.weight.ndim
    ours, theirs = a.weight.reshape(n_patches, -1, 1), b.weight.reshape(n_patches, 1, -1)
    inside = ours * theirs
    crossing = ours * (theirs.sum(axis=0) - theirs) + theirs * (ours.sum(axis=0) - ours)
    squares = np.outer(a.squared_weight.sum(axis=0), b.squared_weight.sum(axis=0))
    if a is b:
        inside -= a.squared_weight.reshape(ours.shape) * np.eye(len(squares))
        with np.errstate(invalid="ignore"):  # The sum of w^4 is as if the weights were equal.
            squares -= np.diag(np.diag(squares) ** 1.5 / a.weight.sum(axis=0) ** 2)
    return PatchSums(inside.reshape(shape), crossing.reshape(shape)), squares.reshape(shape[1:])


def landy_szalay(dd: FloatArray, dr: FloatArray, rd: FloatArray, rr: FloatArray) -> FloatArray:
    """Return w from pair counts, each divided by its sum over all separations.

    Notes
    -----
    w = (DD - DR - RD + RR) / RR, where D stands for the data and R for the randoms: Landy & Szalay
    (1993), and Baxter et al. (2016), Eq. 6.
    """
    return (dd - dr - rd) / rr + 1


def emptied(sums: PatchSums, dropped: float) -> BoolArray:
    """Say which sums are left with no pairs without each patch."""
    return sums.without_each_patch(dropped) <= _ROUNDING * sums.total()


# --------------------------------------------------------------------------------------------------
# The Landy-Szalay estimate of w(theta), with its jackknife realisations.

Term = tuple[Points, Points]
_PROGRESS = "Counting pairs: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


def count_pairs(
    wanted: Iterable[Term],
    groups: Mapping[Points, int],
    edges: FloatArray,
    centres: FloatArray,
    engine: Engine,
    workers: Workers,
) -> dict[Term, PairCounts]:
    """Count each wanted pair of catalogues once, each being split into so many `groups`."""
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
            x: [engine.prepare(select_rows(x, rows), centres, workers) for rows in group_rows(x, n)]
            for x, n in groups.items()
        }

        def count(a: Points, b: Points) -> PairCounts:
            step = costs[a, b] / max(groups[a], groups[b]) * n_ranks

            def advance(fraction: float) -> None:
                with bar.get_lock():
                    bar.update(min(fraction * step, bar.total - bar.n))

            in_bins = partial(engine.count_bins, edges=edges, workers=workers, advance=advance)
            return count_groups(parts[a], parts[b], in_bins)

        # Sparse catalogues cost more per pair, so starting with them would overstate the time left.
        for a, b in sorted(costs, key=costs.__getitem__, reverse=True):
            counts[a, b] = counts[b, a] = count(a, b)
        bar.update(bar.total - bar.n)
    return counts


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
    if engine not in ENGINES:
        raise InputError(f"[counting] engine = {engine} is unknown. {suggest(engine, ENGINES)}")
    workers = available_workers(comm)
    counts = count_pairs(chain(*terms), groups, edges, centres, ENGINES[engine], workers)

    w = np.empty((1 + len(centres), len(pairs), len(edges) - 1))
    n_pairs, random_share = np.empty((2, *w.shape[1:]))
    influence = np.empty_like(w[1:])
    for k, (i, j) in enumerate(pairs):
        four = [counts[term] for term in terms[k]]
        label = names[i] if i == j else f"{names[i]} with {names[j]}"
        _check_counts(four, dropped, edges, label)
        dd, dr, rd, rr = (term.shares(dropped) for term in four)
        w[:, k], random_share[k] = landy_szalay(dd, dr, rd, rr), rr[0]
        influence[:, k] = _influence(four)
        n_pairs[k] = four[0].binned.total() / (2 if clusters[i] is clusters[j] else 1)
    return Estimate(w[0], n_pairs, w[1:], random_share, influence)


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


@dataclass(frozen=True, eq=False)
class _OneAtATime:
    """A list of trees that holds only the last. It lets go of that before building the next."""

    build: Callable[[int], DeepTree]
    size: int
    held: dict[int, DeepTree] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, g: int) -> DeepTree:
        if g not in self.held:
            self.held.clear()
            self.held[g] = self.build(g)
        return self.held[g]


class Layer(NamedTuple):
    """Samples that are counted together, such as a slice's: their data, and groups of randoms."""

    data: list[DeepTree]
    randoms: list[DeepTree] | _OneAtATime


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

    whole = [build_deep_tree(data, centres, workers)]
    if sum(len(own.distance) for own in randoms) > MOST_RANDOMS_HELD:
        return Layer(whole, _OneAtATime(tree, n_groups))
    return Layer(whole, [tree(g) for g in range(n_groups)])


def estimate_xi(
    first: Layer,
    second: Layer,
    r_edges: FloatArray,
    pi_edges: FloatArray,
    workers: Workers,
    method: str = "corrected",
    advance: Advance = lambda fraction: None,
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
    dropped = dropped_fraction(method, len(first.data[0].patches))
    n_first, n_second = len(first.randoms), len(second.randoms)
    n_counts = 1 + max(n_first, n_second) + n_second + n_first * (first is not second)

    def count(a: DeepTree, b: DeepTree) -> PatchSums:
        sums = count_cylinders(a, b, r_edges, pi_edges, workers)
        advance(1 / n_counts)
        return sums

    def term(ours: Any, theirs: Any) -> _Term:
        counts = count_groups(ours, theirs, count)
        return _Term(
            share=counts.shares(dropped),
            pairs=counts.binned.total(),
            noise=counts.squares / counts.possible.total() ** 2,
            filled=emptied(counts.binned, dropped).sum(axis=0) == 0,
            paired=emptied(counts.possible, dropped).sum(axis=0) == 0,
        )

    # Empty samples and bins divide by zero, and are then not `defined`.
    with np.errstate(divide="ignore", invalid="ignore"):
        dd, rr = term(first.data, second.data), term(first.randoms, second.randoms)
        dr = term(first.data, second.randoms)
        rd = dr.transposed() if first is second else term(first.randoms, second.data)
        xi = landy_szalay(dd.share, dr.share, rd.share, rr.share)
        # A sample with itself has each pair in both orders.
        orders = 1 + (first is second) * np.eye(*xi.shape[1:3])[..., np.newaxis, np.newaxis]
        enough = rr.share[0] / (orders * rr.noise) >= MIN_RANDOM_PAIRS
        return SeparationEstimate(
            defined=enough & rr.filled & dd.paired & dr.paired & rd.paired,
            xi=xi[0],
            pairs=dd.pairs / orders,
            random_share=rr.share[0],
            shot_variance=orders * (dd.noise + dr.noise + rd.noise + rr.noise) / rr.share[0],
            realisations=xi[1:],
        )


class _Term(NamedTuple):
    """One of DD, DR, RD and RR. The last four axes of each array are those of the estimate.

    `share` is each bin's `pairs` over those at any separation: for the whole sky, then without
    each patch. `noise` is one over the effective number of possible pairs. Whichever patch is left
    out, `filled` bins still hold pairs, and `paired` samples still have some at any separation.
    """

    share: FloatArray
    pairs: FloatArray
    noise: FloatArray
    filled: BoolArray
    paired: BoolArray

    def transposed(self) -> "_Term":
        """Return the term with its two layers exchanged."""
        return _Term._make(np.swapaxes(values, -4, -3) for values in self)
