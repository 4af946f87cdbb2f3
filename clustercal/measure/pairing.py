"""Give each sample of clusters its randoms, and check that they suit it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from clustercal.catalogs.catalogue import Catalogue
from clustercal.catalogs.footprint import Footprint, depth_randoms, uniform_randoms
from clustercal.counting.points import Points, blocks, select_rows
from clustercal.counting.samples import Bins
from clustercal.data import Dropped
from clustercal.errors import InputError
from clustercal.measure.inputs import Inputs
from clustercal.measure.selection import Labels, sample_labels, select_clusters
from clustercal.measure.settings import Settings

ENOUGH_RANDOMS = 10


@dataclass(frozen=True, eq=False)
class Paired:
    """Clusters with their `sample`, and randoms with their `group`; `serving` joins the two.

    Randoms that are not used stay in place with the group -1, which saves a copy of them all.
    """

    bins: Bins
    clusters: Catalogue
    sample: Labels
    randoms: Catalogue
    group: Labels
    serving: Labels

    def points(self, samples: Iterable[int]) -> tuple[list[Points], list[Points]]:
        """Return the clusters and randoms of some samples. Shared randoms are one object."""
        samples, everything = list(samples), self.randoms.points
        groups = {}
        for group in set(self.serving[samples]):
            rows = self.group == group
            groups[group] = everything if rows.all() else select_rows(everything, rows)
        clusters = [select_rows(self.clusters.points, self.sample == s) for s in samples]
        return clusters, [groups[self.serving[s]] for s in samples]

    def counts(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the numbers of clusters and of randoms in each sample."""
        n = len(self.serving)
        randoms = sum(
            np.bincount(self.group[b] + 1, minlength=n + 1) for b in blocks(len(self.group))
        )
        return np.bincount(self.sample, minlength=n), np.asarray(randoms)[1:][self.serving]

    def shot_noise(self) -> np.ndarray:
        """Return `DataSet.shot_noise`, from the weights of the clusters and of their randoms."""
        clusters = _inverse_numbers(self.sample, self.clusters["weight"], len(self.serving))
        randoms = _inverse_numbers(self.group, self.randoms["weight"], len(self.serving))
        shared = self.serving[:, np.newaxis] == self.serving
        return np.diag(clusters) + shared * randoms[self.serving]

    def served(self) -> np.ndarray:
        """Return the number of clusters, in all slices, that each sample's randoms stand for."""
        return np.bincount(self.serving[self.sample])[self.serving]

    def expected(self, samples: Iterable[int]) -> np.ndarray:
        """Return the weight of these samples' clusters that each random stands for."""
        n, weight = len(self.serving) + 1, self.randoms["weight"]
        chosen = self.clusters["weight"] * np.isin(self.sample, list(samples))
        served = np.bincount(self.serving[self.sample] + 1, chosen, n)
        total = sum(np.bincount(self.group[b] + 1, weight[b], n) for b in blocks(len(weight)))
        scale = served / np.where(served > 0, total, 1)
        return np.append(scale[1:], 0).astype(np.float32)[self.group] * weight


def _inverse_numbers(label: Labels, weight: np.ndarray, n: int) -> np.ndarray:
    """Return 1 / the effective number of points of each label from 0 to `n` - 1; -1 is unused."""
    total, squares = (
        sum(
            np.bincount(label[part] + 1, weight[part].astype(float) ** power, n + 1)[1:]
            for part in blocks(len(label))
        )
        for power in (1, 2)
    )
    return squares / np.maximum(total, 1e-100) ** 2


def pair_up(inputs: Inputs, settings: Settings) -> Paired:
    """Select the clusters, and read off or draw their randoms."""
    clusters, bins = select_clusters(inputs.clusters, inputs.footprint, settings)
    sample, _ = sample_labels(clusters, bins)
    counts = np.bincount(sample, minlength=np.prod(bins.shape))
    if np.any(counts < 2):
        raise InputError(
            f"{clusters.source}: sample {bins.describe(int(counts.argmin()))} has "
            f"{'only one cluster' if counts.min() else 'no clusters'}. Widen or remove that bin "
            "in [bins]."
        )
    if inputs.randoms is not None:
        randoms = inputs.randoms
        group, serving = sample_labels(randoms, bins)
        randoms = _exclude_unused(randoms, group, inputs.footprint, settings)
    elif inputs.footprint is not None:
        footprint = replace(inputs.footprint, region=settings.region)
        rng, multiple = np.random.default_rng(settings.randoms.seed), settings.randoms.multiple
        if footprint.depth is None:
            fullest = counts.reshape(bins.shape[0], -1).sum(axis=1).max()
            randoms = uniform_randoms(footprint, int(multiple * fullest), rng)
        else:
            randoms = depth_randoms(footprint, clusters, multiple, rng)
        group, serving = sample_labels(randoms, bins)
    else:
        raise InputError("A measurement needs randoms, or a footprint to draw them in.")
    return Paired(bins, clusters, sample, randoms, group, serving)


def _exclude_unused(
    randoms: Catalogue, group: Labels, footprint: Footprint | None, settings: Settings
) -> Catalogue:
    """Set `group` to -1 for the randoms that the cuts remove, and count them."""
    lost = {"randoms lie outside [bins]": int(np.sum(group < 0))}
    for rows in blocks(len(group), 1 << 20):
        ra, dec = randoms.ra[rows], randoms.dec[rows]
        cuts = {"randoms lie outside [region]": ~settings.region.contains(ra, dec)}
        if randoms.weight is not None:
            cuts["randoms have no weight"] = randoms.weight[rows] == 0
        if footprint is not None:
            z = None if footprint.depth is None else _redshifts(randoms, footprint)[rows]
            cuts["randoms are masked by the footprint"] = ~footprint.allows(ra, dec, z)
        for reason, cut in cuts.items():
            lost[reason] = lost.get(reason, 0) + int(np.sum(cut & (group[rows] >= 0)))
            group[rows][cut] = -1
    dropped = [Dropped(count, reason) for reason, count in lost.items() if count]
    return replace(randoms, dropped=(*randoms.dropped, *dropped))


def _redshifts(randoms: Catalogue, footprint: Footprint) -> np.ndarray:
    if randoms.z is None:
        raise InputError(
            f"{randoms.source}: has no redshifts, so it cannot follow the depth of "
            f"{footprint.source}. Set [randoms] z, or remove [randoms] file to draw randoms."
        )
    return randoms.z


def check_randoms(paired: Paired) -> list[str]:
    """Refuse randoms that are too few or miss part of a bin; return a note if they add noise."""
    bins, randoms = paired.bins, paired.randoms
    n_clusters, n_randoms = paired.counts()
    for quantity in ("z", "richness"):
        if getattr(randoms, quantity) is not None:
            _check_range(paired, quantity)
    worst = int(np.argmin(n_randoms / n_clusters))
    ratio = n_randoms[worst] / n_clusters[worst]
    if ratio < 1:
        raise InputError(
            f"{randoms.source}: {n_randoms[worst]:,} randoms for the {n_clusters[worst]:,} "
            f"clusters of {bins.describe(worst)}. There must be more randoms than clusters, and 30 "
            "times as many is usual. Check that the two files are not swapped, and [region]."
        )
    if ratio < ENOUGH_RANDOMS:
        # The Poisson variance of Landy-Szalay goes as 1/DD + 4/DR + 1/RR = (1 + 1/ratio)^2 / DD.
        return [
            f"Sample {bins.describe(worst)} has only {ratio:.1f} randoms per cluster, whose noise "
            f"adds about {1 / ratio:.0%} to its errors. 30 per cluster would add 3%."
        ]
    return []


def _check_range(paired: Paired, quantity: str) -> None:
    values = paired.randoms[quantity]
    low, high, n = values.min(), values.max(), len(values)
    # The two files may hold the same rounded values in different precisions.
    found = paired.clusters[quantity]
    beyond = (found < low * (1 - 1e-6)) | (found > high * (1 + 1e-6))
    counts = np.bincount(paired.sample)
    # Chance puts about two in every n clusters beyond the extremes of n randoms.
    excess = (np.bincount(paired.sample, beyond) - 10 * len(beyond) / n) / counts
    if excess.max() > 0.1:
        raise InputError(
            f"{paired.randoms.source}: its {quantity} runs only from {low:.4g} to {high:.4g}, "
            f"which does not cover sample {paired.bins.describe(int(excess.argmax()))}. Change "
            f"[bins], or, if the footprint is the same at every {quantity}, set [randoms] "
            f"{quantity} = none."
        )
