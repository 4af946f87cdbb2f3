"""The bins of a measurement: its samples of clusters, its angles, and their limits."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clustercal.arrays import ARCMIN, BoolArray, FloatArray, IntArray
from clustercal.data import Sample, make_nodes, make_window
from clustercal.data.samples import (
    FIDUCIAL_H0,
    before_rounding,
    fiducial_distance,
    first_guesses,
    occupied_range,
)
from clustercal.data.survey import Limit
from clustercal.errors import InputError
from clustercal.judgements import SMALLEST_SEPARATION

# --------------------------------------------------------------------------------------------------
# The largest measurement that we accept.

# These bound the memory and the time of a measurement. The most values of the jackknife take 400
# MB.
MAX_PATCHES = 10_000
MAX_SAMPLES = 40
MAX_THETA_BINS = 200
MAX_JACKKNIFE_VALUES = 50_000_000
MAX_SEPARATION_ROWS = 20_000


def check_size(n_patches: int, n_samples: int, n_theta: int) -> None:
    """Refuse a measurement that is too large, given the number of samples counted together."""
    for found, least, most, what, key in (
        (n_patches, 2, MAX_PATCHES, "jackknife patches", "[jackknife] patches"),
        (n_samples, 1, MAX_SAMPLES, "samples counted together", "the edges in [bins]"),
        (n_theta, 1, MAX_THETA_BINS, "angular bins", "[bins] n_theta"),
    ):
        if not least <= found <= most:
            raise InputError(
                f"{found:,} {what}: there must be from {least} to {most:,}. Change {key}."
            )
    n_pairs = n_samples * (n_samples + 1) // 2
    if n_patches * n_pairs * n_theta > MAX_JACKKNIFE_VALUES:
        raise InputError(
            f"{n_patches:,} patches, {n_pairs:,} pairs of samples and {n_theta} angular bins make "
            f"{n_patches * n_pairs * n_theta:,} jackknife values; the limit is "
            f"{MAX_JACKKNIFE_VALUES:,}. Lower [jackknife] patches or use fewer [bins]."
        )


# --------------------------------------------------------------------------------------------------
# The bins that divide clusters into samples, and pairs into angles.

MAX_SLICES = 50
# The largest angle over the smallest, about as in Baxter et al. (2016), section 4.1.
_ANGULAR_RANGE = 3.0
# Nearer than this, 5 Mpc/h spans so many degrees that counting is slow.
_NEARBY_Z = 0.1
# Rounding by less than this fraction of a value changes counts by under 1%.
_LEAST_ROUNDING = 0.003
_GOLDEN_RATIO = (1 + 5**0.5) / 2  # Its multiples, modulo 1, spread evenly.


@dataclass(frozen=True)
class Bins:
    """The section [bins]. Bins are [low, high), and samples go by slice, split, then richness.

    Where richness or redshift is coarsely rounded, the data vector records the unrounded edges:
    with whole-number richnesses, `25 32` stands for 24.5 to 31.5.
    """

    richness: tuple[float, ...]
    """Edges of the richness bins; the last may be `inf`."""
    redshift: tuple[float, ...]
    """Edges of the slices."""
    theta_max: tuple[float, ...] = ()
    """The largest angle of w(theta) in arcmin: one value, or one for each slice. Unset, it is three
    times the smallest."""
    n_theta: int = 2
    """The number of logarithmic angular bins."""
    theta_min: tuple[float, ...] = ()
    """The smallest angle in arcmin: one value, or one for each slice."""
    r_min: float | None = None
    """In place of `theta_min`: physical Mpc/h at each slice's near edge, for Omega_m = 0.3089.
    With neither, it is 5, the least at which the model holds."""
    split: str = ""
    """A column of the clusters, or `delta`, by which to split each sample. Randoms that have the
    column are split too."""
    split_edges: tuple[float, ...] = ()
    """Its bin edges."""
    split_quantiles: int | None = None
    """In place of edges: this many bins with equal numbers of clusters."""
    pivot: float | None = None
    """Richness at which amplitudes are quoted. By default 35 if the clusters span it, else their
    median."""
    pivot_z: float | None = None
    """The same in redshift, with 0.25."""

    def __post_init__(self) -> None:
        for key in ("richness", "redshift", *["split_edges"] * bool(self.split_edges)):
            edges = getattr(self, key)
            if len(edges) < 2 or not all(low < high for low, high in pairwise(edges)):
                raise InputError(f"[bins] {key} must be two or more rising edges.")
        n_slices = len(self.redshift) - 1
        if self.redshift[0] < 0 or self.redshift[-1] > 8 or n_slices > MAX_SLICES:
            raise InputError(
                f"[bins] redshift must lie from 0 to 8, in at most {MAX_SLICES} slices."
            )
        if not 0 <= (self.pivot_z or 0) <= 8:
            raise InputError("[bins] pivot_z must lie from 0 to 8.")
        if self.theta_min and self.r_min is not None:
            raise InputError("[bins] takes one of theta_min and r_min, and not both.")
        if self.r_min is not None and not (self.r_min > 0 and self.redshift[0] > 0):
            raise InputError("[bins] r_min, and with it the first redshift, must be above 0.")
        for key in ("theta_min", "theta_max"):
            if len(getattr(self, key)) not in (0, 1, n_slices):
                raise InputError(
                    f"[bins] {key} needs one value, or one for each of {n_slices} slices."
                )
        ways_to_split = bool(self.split_edges) + (self.split_quantiles is not None)
        if ways_to_split != bool(self.split) or self.shape[1] < 1:
            raise InputError(
                "[bins] split names a column, and goes with either split_edges or a positive "
                "number of split_quantiles."
            )

    @property
    def shape(self) -> tuple[int, int, int]:
        """The numbers of slices, split bins and richness bins."""
        n_splits = len(self.split_edges) - 1 if self.split_edges else self.split_quantiles
        return len(self.redshift) - 1, 1 if n_splits is None else n_splits, len(self.richness) - 1

    @property
    def places(self) -> IntArray:
        """Each sample's slice, split bin and richness bin, indexed [sample, axis]."""
        return np.argwhere(np.ones(self.shape))

    def in_slice(self, index: int) -> range:
        """Return the numbers of a slice's samples."""
        return range(*np.searchsorted(self.places[:, 0], [index, index + 1]).tolist())

    def describe(self, sample: int) -> str:
        """Return a sample's name and bins, for messages."""
        i, k, j = self.places[sample]
        name = f"z{i + 1}_r{j + 1}" + f"_s{k + 1}" * bool(self.split)
        return (
            f"{name} (z {self.redshift[i]:g} to {self.redshift[i + 1]:g}, richness "
            f"{self.richness[j]:g} to {self.richness[j + 1]:g})"
        )

    def angular_edges(self, slice_index: int, n_theta: int | None = None) -> FloatArray:
        """Return a slice's logarithmic bin edges in radians."""
        if self.theta_min:
            low = self.theta_min[slice_index % len(self.theta_min)] * ARCMIN
        else:
            near, far = self.redshift[slice_index : slice_index + 2]
            if self.r_min is None:  # A slice that starts near z = 0 has hardly any clusters there.
                near = max(near, min(far / 4, _NEARBY_Z))
            distance = float(fiducial_distance(np.array(near))) * FIDUCIAL_H0 / (1 + near)
            low = (self.r_min or SMALLEST_SEPARATION) / distance
        high = _ANGULAR_RANGE * low
        if self.theta_max:
            high = self.theta_max[slice_index % len(self.theta_max)] * ARCMIN
        if not 0 < low < high <= np.pi:
            raise InputError(
                f"[bins] slice {slice_index + 1} would run from {low / ARCMIN:.4g}' to "
                f"{high / ARCMIN:.4g}'. Angles must rise, from above 0 to at most 180 degrees: "
                f"change theta_max or {'theta_min' if self.theta_min else 'r_min'}."
            )
        return np.geomspace(low, high, (n_theta or self.n_theta) + 1)


@dataclass(frozen=True)
class FilledBins(Bins):
    """Bins of which only some are samples, since a selection function empties the rest."""

    filled: tuple[tuple[int, ...], ...] = ()

    @property
    def places(self) -> IntArray:
        """Each sample's slice, split bin and richness bin."""
        return np.array(self.filled)

    @classmethod
    def of(cls, bins: Bins, filled: BoolArray) -> "FilledBins":
        """Keep the bins that are `filled`[slice, split, richness], and no empty outer slice."""
        first, last = np.flatnonzero(filled.any(axis=(1, 2)))[[0, -1]].tolist()
        slices, keys = slice(first, last + 1), vars(bins).copy()
        keys["redshift"] = bins.redshift[first : last + 2]
        keys |= {x: keys[x][slices] for x in ("theta_min", "theta_max") if len(keys[x]) > 1}
        return cls(**keys, filled=tuple(map(tuple, np.argwhere(filled[slices]).tolist())))


def bin_index(values: NDArray[Any], edges: tuple[float, ...]) -> NDArray[np.int16]:
    """Return the bin [low, high) of each value, or -1.

    0.26 in single precision is 0.25999999, and is taken to lie on the edge 0.26 all the same.
    """
    index = np.full(len(values), -1, dtype=np.int16)
    with np.errstate(over="ignore"):
        for edge in np.array(edges, dtype=np.float64):
            index += (values >= edge) | (values == np.float32(edge))
    index[index == len(edges) - 1] = -1
    return index


def for_rounded_values(bins: Bins, richness: FloatArray, z: FloatArray) -> Bins:
    """Move the edges to those of the unrounded quantities. No cluster changes its bin.

    A whole-number richness of 25 stands for 24.5 to 25.5, so the edge 25 is really 24.5. The model
    of counts, and randoms whose values are not rounded, need that edge.
    """
    return replace(
        bins,
        richness=unrounded_edges(bins.richness, richness),
        redshift=unrounded_edges(bins.redshift, z),
    )


def rounding_step(values: FloatArray) -> float:
    """Return the power of ten, or half of one, to which values are rounded; 0 if that is slight."""
    distinct = np.unique(values).astype(float)
    if len(distinct) < 2:
        return 0.0
    gap = f"{np.diff(distinct).min():.0e}"
    step, least = float(gap), distinct[0]
    # A few round numbers, such as 30 and 40, are no sign of rounding to tens.
    plausible = gap[0] in "15" and 0 < 2 * _LEAST_ROUNDING * least <= step <= max(1, least / 5)
    on_grid = plausible and np.allclose(distinct / step, np.round(distinct / step), 0, 1e-3)
    return step if on_grid else 0.0


def unrounded_edges(edges: tuple[float, ...], values: FloatArray) -> tuple[float, ...]:
    """Return rising edges of rounded values as those of the quantity that they stand for."""
    moved = tuple(before_rounding(np.array(edges), rounding_step(values)).tolist())
    # A bin that holds no multiple of the step is empty, and is refused as the user wrote it.
    return moved if len(set(moved)) == len(moved) else edges


def make_samples(
    bins: Bins,
    label: NDArray[Any],
    richness: FloatArray,
    z: FloatArray,
    z_err: FloatArray,
    weight: FloatArray,
    delta: FloatArray,
    limit: Limit | None = None,
) -> tuple[Sample, ...]:
    """Describe each sample for theory. `label` is the number of each cluster's sample."""
    richness, z, z_err, weight = (np.array(a, dtype=float) for a in (richness, z, z_err, weight))
    # Rounded redshifts are spread evenly over their step, or the window would follow their comb.
    z += rounding_step(z) * (np.arange(len(z)) * _GOLDEN_RATIO % 1 - 0.5)
    samples = []
    for i, z_range in enumerate(pairwise(bins.redshift)):
        in_slice = np.flatnonzero(np.isin(label, bins.in_slice(i)))
        z[in_slice] = np.clip(z[in_slice], *z_range)  # single precision can fall short of an edge
        reach = occupied_range(z[in_slice], z_range)
        shape_of = first_guesses(richness[in_slice], z[in_slice], reach, weight[in_slice], limit)
        for number in bins.in_slice(i):
            _, k, j = bins.places[number].tolist()
            own = label[in_slice] == number
            rows, shape = in_slice[own], shape_of(own)
            samples.append(
                Sample(
                    slice_index=i,
                    richness_index=j,
                    z_range=z_range,
                    richness_range=(bins.richness[j], bins.richness[j + 1]),
                    count=len(rows),
                    nodes=make_nodes(richness[rows], z[rows], reach, weight[rows], delta[rows]),
                    window=make_window(z[rows], z_err[rows], reach, weight[rows], shape=shape),
                    split_index=k if bins.split else None,
                    split_range=(
                        (bins.split_edges[k], bins.split_edges[k + 1])
                        if bins.split
                        else (-np.inf, np.inf)
                    ),
                    mean_weight=float(weight[rows].mean()),
                )
            )
    return tuple(samples)
