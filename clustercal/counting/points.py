"""Weighted points on the sky, and the groups into which large random catalogues are split."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from clustercal.arrays import BoolArray, FloatArray, IntArray

# --------------------------------------------------------------------------------------------------
# Weighted points on the sky.

_BLOCK = 1 << 16  # rows at a time, so that temporaries stay in the processor's cache
# Positions are rounded to 0.4 milliarcsec for `random_keys`, so that each angle fits 32 bits.
_KEY_STEPS_PER_RADIAN = 2.0**29


@dataclass(frozen=True, eq=False)
class Points:
    """Positions in radians, with weights. Arrays may be float32; all arithmetic is float64."""

    ra: FloatArray
    dec: FloatArray
    weight: FloatArray


def select_rows(points: Points, rows: IntArray | BoolArray | slice) -> Points:
    """Return some of the points."""
    return Points(points.ra[rows], points.dec[rows], points.weight[rows])


def unit_vectors(points: Points) -> FloatArray:
    """Return Cartesian positions on the unit sphere, with shape (3, n)."""
    xyz = np.empty((3, len(points.ra)))
    for rows in blocks(len(points.ra), 8192):
        cos_ra, sin_ra = _cos_and_sin(points.ra[rows])
        cos_dec, sin_dec = _cos_and_sin(points.dec[rows])
        xyz[0, rows], xyz[1, rows], xyz[2, rows] = cos_dec * cos_ra, cos_dec * sin_ra, sin_dec
    return xyz


def _cos_and_sin(angle: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return both from one tangent, which is faster than a sine and a cosine."""
    tangent = np.tan(np.multiply(angle, 0.5, dtype=np.float64))
    one_plus_cos = 2 / (1 + tangent * tangent)
    return one_plus_cos - 1, tangent * one_plus_cos


def blocks(n_rows: int, size: int = _BLOCK) -> list[slice]:
    """Cut a range of rows into consecutive slices."""
    return [slice(start, start + size) for start in range(0, n_rows, size)]


def thinned(wanted: float, used: BoolArray, keys: NDArray[np.uint32]) -> BoolArray:
    """Choose about so many of the `used` points, by their `random_keys`."""
    return used & (keys <= min(wanted / np.count_nonzero(used), 1) * (2**32 - 1))


def random_keys(points: Points, seed: int) -> NDArray[np.uint32]:
    """Return a uniform random number for each point, fixed by its position and not by its row."""
    salt = np.random.SeedSequence(seed).generate_state(1, np.uint64)[0]
    keys = np.empty(len(points.ra), np.uint32)
    for rows in blocks(len(keys)):
        ra = np.asarray(points.ra[rows], np.float64) % (2 * np.pi)
        dec = np.asarray(points.dec[rows], np.float64) + np.pi
        # Rounding makes the key blind to the last bits, which depend on the range given for RA.
        high, low = (np.rint(x * _KEY_STEPS_PER_RADIAN).astype(np.uint64) for x in (ra, dec))
        keys[rows] = mix_bits((high << 32 | low) + salt) >> 32
    return keys


def mix_bits(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Scramble integers with the output function of SplitMix64."""
    bits = (bits ^ bits >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> 27) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


# --------------------------------------------------------------------------------------------------
# Split large random catalogues, so that the cost of RR grows in proportion to their size.
#
# Keihanen et al. (2019): RR is counted only within groups, while DR uses every random.

# In one group. With so many, the noise of RR is far below that of DD.
RANDOMS_PER_CLUSTER = 50
# Counting this many takes a moment, so smaller groups would only add noise.
MIN_GROUP_SIZE = 50_000
_SEED = 2**32  # not a seed that people choose for the patches, whose subsample uses the same keys


def group_count(n_randoms: int, n_clusters: int, per_cluster: int = RANDOMS_PER_CLUSTER) -> int:
    """Return the number of groups for a random catalogue that serves so many clusters."""
    return max(n_randoms // max(per_cluster * n_clusters, MIN_GROUP_SIZE), 1)


def group_rows(randoms: Points, n_groups: int) -> list[IntArray] | list[slice]:
    """Deal the rows into groups at random, however the catalogue is sorted."""
    if n_groups == 1:
        return [slice(None)]
    group = (random_keys(randoms, _SEED) % n_groups).astype(np.min_scalar_type(n_groups))
    ends = np.cumsum(np.bincount(group, minlength=n_groups))
    return np.split(
        np.argsort(group, kind="stable").astype(np.min_scalar_type(len(group))), ends[:-1]
    )
