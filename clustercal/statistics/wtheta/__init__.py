"""w(theta): the angular correlation of clusters, and of clusters with galaxies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from clustercal.arrays import ARCMIN, BoolArray, FloatArray, IntArray
from clustercal.data.samples import Sample


@dataclass(frozen=True)
class Jackknife:
    """A covariance estimated from `patches` parts of the sky."""

    covariance: FloatArray
    method: str
    patches: int


@dataclass(frozen=True)
class Correlations:
    """Rows of w(theta), each for two samples and one bin of angle, in radians.

    Attributes
    ----------
    first, second
        The samples, counted from 0.
    pairs, random_share
        The weighted number of pairs of clusters, and the fraction of all pairs of their randoms.
    covariance
        The one that fits use.
    patches
        The number of jackknife patches behind `covariance`; 0 if it has no sampling noise.
    jackknife
        The jackknife's estimate, where `covariance` is the analytic one.
    rough
        The rows for which `covariance` holds only a rough variance. Fits leave them out.
    influence
        [row, patch]. What each of `Survey.patches` adds to w, to first order.
    """

    first: IntArray
    second: IntArray
    angle_bin: IntArray
    theta_min: FloatArray
    theta_max: FloatArray
    w: FloatArray
    pairs: FloatArray
    covariance: FloatArray
    covariance_method: str
    patches: int
    jackknife: Jackknife | None = None
    random_share: FloatArray | None = None
    rough: BoolArray | None = None
    influence: FloatArray | None = None

    @property
    def theta(self) -> FloatArray:
        """The geometric centre of each row's angular bin."""
        return np.sqrt(self.theta_min * self.theta_max)

    @property
    def error(self) -> FloatArray:
        """The standard deviation of each row."""
        return np.sqrt(np.diag(self.covariance))

    @property
    def solid_angle(self) -> FloatArray:
        """The area of each row's annulus, in steradians."""
        return 4 * np.pi * (np.sin(self.theta_max / 2) ** 2 - np.sin(self.theta_min / 2) ** 2)

    @property
    def usable(self) -> BoolArray:
        """The rows that `covariance` can weigh in a fit."""
        return np.ones(len(self.w), dtype=bool) if self.rough is None else ~self.rough

    def select(self, keep: BoolArray | IntArray) -> "Correlations":
        """Return the rows that a mask or a list of indices names."""
        index, other = np.arange(len(self.w))[keep], self.jackknife
        both = np.ix_(index, index)
        return replace(
            self,
            **{name: each[keep] for name, each in _columns(self).items()},
            covariance=self.covariance[both],
            jackknife=other and replace(other, covariance=other.covariance[both]),
        )

    def with_jackknife(self) -> "Correlations":
        """Return these rows with the jackknife as their covariance, if they have one."""
        if (other := self.jackknife) is None:
            return self
        return replace(
            self,
            covariance=other.covariance,
            covariance_method=other.method,
            patches=other.patches,
            jackknife=None,
            rough=None,
        )

    def with_analytic(self, covariance: FloatArray, rough: BoolArray) -> "Correlations":
        """Return these rows with an analytic covariance, and any jackknife kept as `jackknife`.

        The `rough` rows, for which it fails, get the larger of the two variances.
        """
        own = Jackknife(self.covariance, self.covariance_method, self.patches)
        jackknife = own if self.patches else self.jackknife
        rows = replace(self, covariance=covariance, covariance_method="analytic", patches=0)
        return replace(rows, jackknife=jackknife).with_rough(rough, np.diag(self.covariance))

    def with_rough(self, rough: BoolArray, least: FloatArray | float) -> "Correlations":
        """Return these rows with the `rough` ones uncorrelated, with at least that variance."""
        matrix = np.where(rough | rough[:, np.newaxis], 0.0, self.covariance)
        matrix[rough, rough] = np.fmax(np.diag(self.covariance), least)[rough]
        return replace(self, covariance=matrix, rough=rough if rough.any() else None)


def _columns(rows: Correlations) -> dict[str, Any]:
    return {name: x for name, x in vars(rows).items() if np.ndim(x) and name != "covariance"}


def join_rows(one: Correlations, other: Correlations, between: FloatArray) -> Correlations:
    """Return two sets of rows as one, given the covariance `between` them, [one, other]."""
    ours, theirs = _columns(one), _columns(other)
    joined: dict[str, Any] = dict.fromkeys(ours) | {
        name: np.concatenate([ours[name], theirs[name]]) for name in ours.keys() & theirs.keys()
    }
    joined["rough"] = None
    covariance = np.block([[one.covariance, between], [between.T, other.covariance]])
    return replace(one, **joined, covariance=covariance, jackknife=None)


def describe_angles(samples: Sequence[Sample], rows: Correlations, chosen: BoolArray) -> str:
    """Return the range of angles of the chosen rows in each slice, for messages."""
    of_sample = np.array([sample.slice_index for sample in samples])
    slices = np.maximum(of_sample[rows.first], of_sample[rows.second])
    return " and ".join(
        f"{rows.theta_min[own].min() / ARCMIN:.4g}' to {rows.theta_max[own].max() / ARCMIN:.4g}' "
        f"in slice {index + 1}"
        for index in np.unique(slices)
        if (own := chosen & (slices == index)).any()
    )


def whole_slices(samples: Sequence[Sample], rows: Correlations) -> tuple[Correlations, FloatArray]:
    """Average the cross-slice rows over richness, for each two slices and each angle.

    Returns
    -------
    merged
        Its `first` and `second` index slices, not samples.
    matrix
        ``merged.w = matrix @ rows.w``; apply it to a model of `rows` too.

    Notes
    -----
    Each pair of samples counts by the product of their summed weights. Where a slice's samples
    share their randoms, this is exactly the estimate from the undivided slices.
    """
    slice_of = np.array([sample.slice_index for sample in samples])
    total = np.array([sample.count * sample.mean_weight for sample in samples])
    near, far = np.sort([slice_of[rows.first], slice_of[rows.second]], axis=0)
    labels = np.column_stack([near, far, rows.angle_bin])
    kinds = np.unique(labels[near != far], axis=0)
    belongs = (kinds[:, np.newaxis] == labels).all(axis=2)
    matrix = belongs * total[rows.first] * total[rows.second]
    matrix /= matrix.sum(axis=1, keepdims=True)
    example = belongs.argmax(axis=1)
    merged = replace(
        rows,
        first=kinds[:, 0],
        second=kinds[:, 1],
        angle_bin=kinds[:, 2],
        theta_min=rows.theta_min[example],
        theta_max=rows.theta_max[example],
        w=matrix @ rows.w,
        pairs=belongs @ rows.pairs,
        covariance=matrix @ rows.covariance @ matrix.T,
        jackknife=None,
        random_share=None,
        rough=None,
        influence=None,
    )
    return merged, matrix
