"""Give each sample of a slice its own randoms, at distances that follow its smooth n(z).

Randoms that copied the clusters' redshifts would copy their radial structure too, and so take it
out of xi: the radial integral constraint (de Mattia & Ruhlmann-Kleider 2019).
"""

import numpy as np
from numpy.typing import NDArray

from clustercal.arrays import FloatArray, IntArray
from clustercal.catalogs.catalogue import Catalogue
from clustercal.counting.cylinders import Located
from clustercal.counting.patches import nearest_patch
from clustercal.counting.points import Points, blocks, mix_bits, random_keys, select_rows
from clustercal.data.samples import N_TOP_HATS, fiducial_distance, occupied_range, smooth_shares
from clustercal.measure.pairing import Paired

RANDOMS_PER_CLUSTER = 40
MIN_RANDOMS = 10_000  # for a sample. They cost nothing, and define the narrow bins of a rare one.
_RANDOMS_FOR_AREA = 500_000
_PRIOR_PAIRS = 20
_MAX_REWEIGHTING = 10.0
_KEYS = 2**32
Keys = NDArray[np.uint32]


def randoms_in_slice(
    paired: Paired, index: int, keys: Keys, centres: FloatArray, multiple: int = RANDOMS_PER_CLUSTER
) -> list[Located]:
    """Return the randoms of each of a slice's samples. `keys` come from `selection_keys`."""
    samples, randoms = paired.bins.in_slice(index), paired.randoms
    in_slice = np.isin(paired.sample, samples)
    z, weight = (paired.clusters[name][in_slice].astype(float) for name in ("z", "weight"))
    sample = paired.sample[in_slice]
    reach = occupied_range(z, (paired.bins.redshift[index], paired.bins.redshift[index + 1]))
    edges = np.linspace(*reach, N_TOP_HATS + 1)
    usable = randoms["weight"] > 0
    if randoms.z is not None:
        usable &= (randoms.z >= reach[0]) & (randoms.z < reach[1])
    groups = paired.serving[samples].tolist()
    short = np.min_scalar_type(len(usable))
    pools = {
        x: np.flatnonzero(usable & (paired.group == x)).astype(short) for x in sorted({*groups})
    }
    shape = np.diff(edges**3)
    if randoms.z is not None:
        shape *= _relative_area(randoms, np.concatenate([*pools.values()]), keys, edges, centres)
    if len(z):
        shape = smooth_shares(z, reach, weight, shape)

    located, start = [], 0.618 * index  # samples that share a pool take different parts of it
    for number, group in zip(samples, groups, strict=True):
        own, pool = sample == number, pools[group]
        wanted = max(multiple * int(own.sum()), MIN_RANDOMS) * own.any()
        rows = _some(pool, keys, wanted, start)
        start += len(rows) / max(len(pool), 1)
        if not len(rows):
            located.append(Located(select_rows(randoms.points, rows), np.zeros(0)))
            continue
        shares = smooth_shares(z[own], reach, weight[own], shape)
        quantile = np.empty(len(rows))
        for part in blocks(len(rows)):
            scrambled = mix_bits(keys[rows[part]].astype(np.uint64) + np.uint64(number * _KEYS))
            quantile[part] = (scrambled >> 12) / 2**52 + 2**-53
        weights = randoms["weight"][rows]
        if randoms.z is not None:
            weights = weights.astype(float)
            _rank(randoms.z[rows], weights, quantile, edges, shape, shares)
        below = np.append(0, np.cumsum(shares))
        distance = np.interp(quantile, below, fiducial_distance(edges))
        del quantile  # A slice may have tens of millions.
        located.append(Located(Points(randoms.ra[rows], randoms.dec[rows], weights), distance))
    return located


def selection_keys(randoms: Catalogue, seed: int) -> Keys:
    """Return the random numbers that choose randoms and their distances, whatever their order."""
    return random_keys(randoms.points, seed + 2 * _KEYS)  # apart from the patches' and the groups'


def _some(rows: IntArray, keys: Keys, wanted: int, start: float = 0.0) -> IntArray:
    """Return about so many of the rows: those whose keys follow a fraction `start` of them all."""
    if wanted >= len(rows):
        return rows
    return rows[keys[rows] - np.uint32(start % 1 * _KEYS) < _KEYS * int(wanted) // len(rows)]


def _rank(
    z: FloatArray,
    weight: FloatArray,
    quantile: FloatArray,
    edges: FloatArray,
    shape: FloatArray,
    shares: FloatArray,
) -> None:
    """Give randoms that have redshifts their weight and quantile in the smooth n(z), `shares`.

    Both change in place. `quantile` comes in at random, to break ties.
    Weights take out any broad difference between their n(z) and that one. What is left is
    structure, which goes when each random moves a few Mpc, in order; so depth is still followed.
    """
    own = smooth_shares(z, (edges[0], edges[-1]), weight, shape)
    factor = np.clip(shares / np.maximum(own, 1e-300), 1 / _MAX_REWEIGHTING, _MAX_REWEIGHTING)
    for part in blocks(len(z)):
        weight[part] *= factor[np.searchsorted(edges[1:-1], z[part], side="right")]
        quantile[part] = z[part] + 1e-6 * quantile[part]
    order, total, below = np.argsort(quantile), weight.sum(), 0.0
    for rows in (order[part] for part in blocks(len(z))):
        summed = np.cumsum(np.append(below, weight[rows]))
        quantile[rows], below = (summed[1:] - weight[rows] / 2) / total, summed[-1]


def _relative_area(
    randoms: Catalogue, rows: IntArray, keys: Keys, edges: FloatArray, centres: FloatArray
) -> FloatArray:
    """Return the area that the randoms cover in each bin of redshift, up to a factor.

    Where depth varies, n(z) has real steps that no smooth fit would follow. The chance that two
    randoms of one bin share a patch goes as one over that area, whatever their number. A sparse
    bin is drawn towards the mean.
    """
    rows = _some(rows, keys, _RANDOMS_FOR_AREA)
    patch = nearest_patch(select_rows(randoms.points, rows), centres)
    cell = np.searchsorted(edges[1:-1], randoms["z"][rows], side="right") * len(centres) + patch
    counts = np.bincount(cell, minlength=N_TOP_HATS * len(centres)).reshape(N_TOP_HATS, -1)
    together = (counts * (counts - 1)).sum(axis=1) / 2
    possible = counts.sum(axis=1) * (counts.sum(axis=1) - 1) / 2
    if not together.any():
        return np.ones(N_TOP_HATS)
    return (possible * together.sum() / possible.sum() + _PRIOR_PAIRS) / (together + _PRIOR_PAIRS)
