"""Measure w(theta): count the pairs with either engine, and apply the Landy-Szalay estimator."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Protocol

import numpy as np
from tqdm import tqdm

from clustercal.arrays import ARCMIN, BoolArray, FloatArray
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
