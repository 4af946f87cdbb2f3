"""Pair counts from TreeCorr with no approximation, as a cross-check of our own counter."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import treecorr
from threadpoolctl import threadpool_limits

from clustercal.arrays import FloatArray
from clustercal.counting.jackknife import PatchSums
from clustercal.counting.patches import nearest_patch
from clustercal.counting.points import Points, select_rows, unit_vectors
from clustercal.counting.workers import Workers


@dataclass(frozen=True, eq=False)
class Catalogues:
    """One TreeCorr catalogue for each patch that has points, and its reach from the centre."""

    by_patch: dict[int, treecorr.Catalog]
    centres: FloatArray
    radius: FloatArray
    weight: FloatArray
    squared_weight: FloatArray


def prepare(points: Points, centres: FloatArray, workers: Workers) -> Catalogues:
    """Divide points among the patches."""
    patch = nearest_patch(points, centres)
    ends = np.cumsum(np.bincount(patch, minlength=len(centres)))
    by_patch = {}
    radius = np.full(len(centres), -np.inf)
    weight, squared_weight = np.zeros((2, len(centres)))
    for p, rows in enumerate(np.split(np.argsort(patch, kind="stable"), ends[:-1])):
        part = select_rows(points, rows)
        w = part.weight.astype(np.float64)
        if w.any():
            by_patch[p] = treecorr.Catalog(
                ra=part.ra, dec=part.dec, w=w, ra_units="rad", dec_units="rad"
            )
            radius[p] = np.linalg.norm(unit_vectors(part).T - centres[p], axis=1).max()
            weight[p], squared_weight[p] = w.sum(), np.sum(w**2)
    return Catalogues(by_patch, centres, radius, weight, squared_weight)


def count(
    a: Catalogues,
    b: Catalogues,
    edges: FloatArray,
    workers: Workers,
    advance: Callable[[float], Any],
) -> PatchSums:
    """Count ordered pairs, visiting only the pairs of patches that are within reach."""
    counters = _counters(edges)

    def count_from(p: int) -> dict[int, FloatArray]:
        gap = np.linalg.norm(b.centres - a.centres[p], axis=1) - a.radius[p] - b.radius
        near = [q for q in np.flatnonzero(gap <= edges[-1]).tolist() if a is not b or q >= p]
        found = {q: _count_patches(counters, a.by_patch[p], b.by_patch[q]) for q in near}
        advance(1 / len(a.by_patch))
        return found

    # TreeCorr holds the GIL, and its own threads would make the order of summation vary.
    with threadpool_limits(1, user_api="openmp"):
        results = Workers(1, workers.comm).map_shared(count_from, list(a.by_patch))
    inside, crossing = np.zeros((2, len(a.centres), len(edges) - 1))
    for p, found in zip(a.by_patch, results, strict=True):
        inside[p] = found.pop(p, 0.0)
        for q, counts in found.items():
            crossing[[p, q]] += counts
    orders = 2 if a is b else 1
    return PatchSums(orders * inside, orders * crossing)


def _counters(edges: FloatArray) -> list[treecorr.NNCorrelation]:
    """Return one counter if the bins are logarithmic, as TreeCorr needs, or else one per bin."""
    is_log = np.allclose(edges, np.geomspace(edges[0], edges[-1], len(edges)), rtol=1e-13, atol=0)
    spans = [(edges[0], edges[-1])] if is_log else list(pairwise(edges))
    n_bins = (len(edges) - 1) // len(spans)
    return [
        treecorr.NNCorrelation(
            min_sep=low, max_sep=high, nbins=n_bins, bin_slop=0, metric="Arc", min_top=0, verbose=0
        )
        for low, high in spans
    ]


def _count_patches(
    counters: list[treecorr.NNCorrelation], a: treecorr.Catalog, b: treecorr.Catalog
) -> FloatArray:
    for counter in counters:
        counter.clear()
        if a is b:
            counter.process_auto(a, num_threads=1)
        else:
            counter.process_cross(a, b, num_threads=1)
    return np.concatenate([counter.weight for counter in counters])
