"""Split large random catalogues, so that the cost of RR grows in proportion to their size.

Keihanen et al. (2019): RR is counted only within groups, while DR uses every random.
"""

import numpy as np

from clustercal.arrays import IntArray
from clustercal.counting.points import Points, random_keys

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


def matched_groups(n_first: int, n_second: int) -> list[tuple[int, int]]:
    """Return the pairs of groups to count: the fewest that use every group of both catalogues.

    That is every pair of points if either catalogue is whole, as a cluster sample always is.
    """
    return [(g % n_first, g % n_second) for g in range(max(n_first, n_second))]
