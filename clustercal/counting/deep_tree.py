"""The tree of several samples together, whose points have distances as well as directions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clustercal.arrays import FloatArray, IntArray
from clustercal.counting.lanes import WIDTH, aligned_zeros
from clustercal.counting.points import Points
from clustercal.counting.tree import WEIGHT, Tree, build_tree
from clustercal.counting.workers import Workers

DISTANCE, SAMPLE = range(2)
NEAR, FAR = range(2)
_LEAF_ASPECT = 2.0  # depth over width: bins are much longer in pi than in R


@dataclass(frozen=True, eq=False)
class Located:
    """Points with their comoving distances, which are above 0."""

    points: Points
    distance: FloatArray


class DeepTree(NamedTuple):
    """Some samples, ready for counting.

    Attributes
    ----------
    sky
        The tree of all their directions. Only its points have weights, not its cells.
    points
        Two more rows for each leaf, with a lane for each point: DISTANCE and SAMPLE.
    leaves
        Two more rows for each twig, with a lane for each leaf: its NEAR and FAR distances.
    twigs, patches
        The NEAR and FAR distances of each.
    weight, squared_weight
        Their sums, with shape (n_patches, n_samples).
    """

    sky: Tree
    points: FloatArray
    leaves: FloatArray
    twigs: FloatArray
    patches: FloatArray
    weight: FloatArray
    squared_weight: FloatArray


def build_deep_tree(samples: Sequence[Located], centres: FloatArray, workers: Workers) -> DeepTree:
    """Put the points of some samples in one tree, so that one pass counts every pair of them."""
    ra, dec, weight = (
        np.concatenate([getattr(sample.points, name) for sample in samples], dtype=np.float64)
        for name in ("ra", "dec", "weight")
    )
    distance = np.concatenate([sample.distance for sample in samples], dtype=np.float64)
    label = np.repeat(np.arange(len(samples)), [len(sample.distance) for sample in samples])
    # Each point takes its number through the tree in place of its weight. Spare lanes get 0.
    order, height = _by_distance(distance)
    numbered = Points(ra[order], dec[order], np.add(order, 1, dtype=np.float64))
    sky = build_tree(numbered, centres, workers, height)
    number = sky.points[WEIGHT::4].astype(np.int64)
    rows = np.where(number > 0, number, number[:, :1]) - 1
    sky.points[WEIGHT::4] = weight = weight[rows] * (number > 0)
    points = aligned_zeros(2 * len(rows))
    points[DISTANCE::2], points[SAMPLE::2] = distance, label = distance[rows], label[rows]

    twig, lane = _owners(sky.twigs["first_leaf"], len(rows))
    leaves = aligned_zeros(2 * len(sky.twigs))
    leaves[NEAR::2] = np.inf
    leaves[2 * twig + NEAR, lane] = distance.min(axis=1)
    leaves[2 * twig + FAR, lane] = distance.max(axis=1)
    twigs = np.column_stack([leaves[NEAR::2].min(axis=1), leaves[FAR::2].max(axis=1)])
    patch, _ = _owners(sky.patches["first_twig"], len(twigs))
    patches = np.tile([np.inf, 0.0], (len(centres), 1))
    np.minimum.at(patches[:, NEAR], patch, twigs[:, NEAR])
    np.maximum.at(patches[:, FAR], patch, twigs[:, FAR])

    cell = np.repeat(patch[twig], WIDTH) * len(samples) + label.ravel()
    sums = (np.bincount(cell, weight.ravel() ** k, len(centres) * len(samples)) for k in (1, 2))
    total, squared = (np.reshape(s, (len(centres), -1)).astype(np.float64) for s in sums)
    return DeepTree(sky, points, leaves, twigs, patches, total, squared)


def _by_distance(distance: FloatArray) -> tuple[IntArray, float]:
    """Return the rows in rough order of distance, and the height that gives leaves their shape."""
    if not (len(distance) and (depth := np.ptp(distance))):
        return np.arange(len(distance)), 0.0
    step = ((distance - distance.min()) * (1000 / depth)).astype(np.uint16)  # for a radix sort
    return np.argsort(step, kind="stable"), float(depth / distance.mean()) / _LEAF_ASPECT


def _owners(first: IntArray, n_members: int) -> tuple[IntArray, IntArray]:
    """Return the cell that holds each member and its place there, given each cell's first."""
    owner = np.repeat(np.arange(len(first)), np.diff(first, append=n_members))
    return owner, np.arange(n_members) - first[owner]
