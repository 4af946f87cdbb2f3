"""Lay out the rows of the data vector and measure them, a slice or two at a time."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations, combinations_with_replacement, product
from typing import Any

import numpy as np

from clustercal.arrays import BoolArray, FloatArray
from clustercal.counting.estimator import Estimate, estimate_wtheta
from clustercal.counting.jackknife import jackknife_covariance
from clustercal.counting.points import RANDOMS_PER_CLUSTER
from clustercal.counting.samples import MAX_SAMPLES
from clustercal.data import Correlations, Patches
from clustercal.errors import InputError
from clustercal.measure.galaxies import PairedGalaxies
from clustercal.measure.pairing import Paired
from clustercal.measure.settings import Settings

CHEAP_PAIRS = 5e9
CHEAP_ROWS = 1000
MAX_ROWS = 10_000


@dataclass(frozen=True, eq=False)
class Block:
    """Pairs of samples that are counted together, in one set of angular bins."""

    pairs: list[tuple[int, int]]
    edges: FloatArray
    fitted: bool


Estimates = dict[Block, Estimate]


def plan_blocks(paired: Paired, settings: Settings, patches: Patches) -> list[Block]:
    """Return a block for each slice, then for each two slices, the fitted ones first."""
    bins, cross = paired.bins, settings.cross_slices
    blocks = [
        Block(list(combinations_with_replacement(bins.in_slice(i), 2)), bins.angular_edges(i), True)
        for i in range(bins.shape[0])
    ]
    chosen = _slice_pairs(paired, settings, patches)
    # Neighbours overlap at the far slice's near edge, where its smallest angle was chosen.
    blocks += [
        Block(
            list(product(bins.in_slice(i), bins.in_slice(j))),
            bins.angular_edges(j, cross.n_theta),
            cross.fit and j == i + 1,
        )
        for i, j in chosen
    ]
    if (n_rows := sum(len(b.pairs) * (len(b.edges) - 1) for b in blocks)) > MAX_ROWS:
        raise InputError(
            f"{n_rows:,} rows with those between slices; the limit is {MAX_ROWS:,}. "
            "Set [cross_slices] pairs = adjacent or none."
        )
    return sorted(blocks, key=lambda block: not block.fitted)


def _slice_pairs(paired: Paired, settings: Settings, patches: Patches) -> list[tuple[int, int]]:
    bins, cross = paired.bins, settings.cross_slices
    every = list(combinations(range(bins.shape[0]), 2))
    choices = {"all": every, "adjacent": [(i, j) for i, j in every if j == i + 1], "none": []}
    if cross.pairs != "auto":
        return choices[cross.pairs]
    in_group = np.minimum(paired.counts()[1], RANDOMS_PER_CLUSTER * paired.served())
    # Samples that share their randoms count them once.
    counted = [
        sum({paired.serving[s]: in_group[s] for s in bins.in_slice(i)}.values())
        for i in range(bins.shape[0])
    ]
    area, n = len(patches.ra) * patches.size**2, len(bins.in_slice(0))
    for pairs in (every, choices["adjacent"]):
        work = sum(
            float(counted[i]) * counted[j] * np.pi * bins.angular_edges(j)[-1] ** 2 / area
            for i, j in pairs
        )
        if (
            work < CHEAP_PAIRS
            and len(pairs) * n**2 * cross.n_theta <= CHEAP_ROWS
            and 2 * n <= MAX_SAMPLES
        ):
            return pairs
    return choices["adjacent" if cross.fit else "none"]


def estimate_blocks(
    paired: Paired, blocks: Iterable[Block], centres: FloatArray, settings: Settings, comm: Any
) -> Estimates:
    """Count the pairs of each block."""
    return {block: _estimate(paired, block, centres, settings, comm) for block in blocks}


def measure_galaxy_wtheta(
    paired: Paired, galaxies: PairedGalaxies, clusters: Estimates, settings: Settings, comm: Any
) -> Correlations:
    """Correlate each slice's galaxies with its clusters and themselves, in the slice's angles.

    The fitted rows of the `clusters` come first, so that one jackknife covers all.
    """
    found, centres = {block: x for block, x in clusters.items() if block.fitted}, galaxies.centres
    if any(len(each.realisations) != len(centres) for each in found.values()):
        found = estimate_blocks(paired, found, centres, settings, comm)
    for index, sample in enumerate(galaxies.samples):
        own, number = paired.bins.in_slice(sample.slice_index), len(paired.serving) + index
        edges = paired.bins.angular_edges(sample.slice_index)
        block = Block([(each, number) for each in (*own, number)], edges, True)
        (points, randoms), theirs = (
            paired.points(own),
            galaxies.points(index, settings.galaxies.multiple),
        )
        found[block] = estimate_wtheta(
            [*points, theirs[0]],
            [*randoms, theirs[1]],
            [(each, len(own)) for each in range(len(own) + 1)],
            edges,
            centres,
            names=[
                *map(paired.bins.describe, own),
                f"the galaxies of slice {sample.slice_index + 1}",
            ],
            engine=settings.counting.engine,
            method=settings.jackknife.method,
            # Galaxies have little shot noise, so their randoms go in small groups.
            served=[*paired.served()[own].tolist(), sample.count // 25],
            comm=comm,
        )
    return joined_rows(found, settings)[0]


def joined_rows(found: Estimates, settings: Settings) -> tuple[Correlations, BoolArray]:
    """Return every block's rows with their joint covariance, and which of them are fitted."""
    blocks, estimates = list(found), list(found.values())
    patches = len(estimates[0].realisations)
    rows = [
        (*pair, k, block.edges[k], block.edges[k + 1], block.fitted)
        for block in blocks
        for pair in block.pairs
        for k in range(len(block.edges) - 1)
    ]
    first, second, angle_bin, low, high, fitted = map(np.array, zip(*rows, strict=True))
    realisations = np.hstack([e.realisations.reshape(patches, -1) for e in estimates])
    measured = Correlations(
        first=first,
        second=second,
        angle_bin=angle_bin,
        theta_min=low,
        theta_max=high,
        w=np.concatenate([estimate.w.ravel() for estimate in estimates]),
        pairs=np.concatenate([estimate.pairs.ravel() for estimate in estimates]),
        covariance=jackknife_covariance(realisations),
        covariance_method=f"{settings.jackknife.method} jackknife",
        patches=patches,
        random_share=np.concatenate([estimate.random_share.ravel() for estimate in estimates]),
        influence=np.hstack([e.influence.reshape(patches, -1) for e in estimates]).T,
    )
    return measured, fitted


def _estimate(
    paired: Paired, block: Block, centres: FloatArray, settings: Settings, comm: Any
) -> Estimate:
    samples = sorted({sample for pair in block.pairs for sample in pair})
    return estimate_wtheta(
        *paired.points(samples),
        [(samples.index(a), samples.index(b)) for a, b in block.pairs],
        block.edges,
        centres,
        names=[paired.bins.describe(sample) for sample in samples],
        engine=settings.counting.engine,
        method=settings.jackknife.method,
        served=paired.served()[samples].tolist(),
        comm=comm,
    )
