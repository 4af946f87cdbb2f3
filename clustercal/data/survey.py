"""What a measurement learned about the survey besides w(theta). The field names are file format."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr

from clustercal.arrays import FloatArray, IntArray, midpoints, smoothed_ramp
from clustercal.errors import InputError


@dataclass(frozen=True)
class Dropped:
    """Rows left out of the measurement, and why."""

    count: int
    reason: str


@dataclass(frozen=True)
class Patches:
    """The jackknife patches' centres and typical width, in radians."""

    ra: FloatArray
    dec: FloatArray
    size: float


@dataclass(frozen=True)
class DensityMaps:
    """The randoms' weight in NEST pixels, over that in a typical one, and the clusters in them."""

    nside: int
    pixel: IntArray
    randoms: FloatArray
    clusters: IntArray | None = None


@dataclass(frozen=True)
class Trend:
    """Cluster density over its mean against one observing condition (Baxter et al., Fig. 2).

    `value` is the condition's mean in each bin. `before` and `after` are without and with the
    weights on the randoms, and each chi2 is against a flat trend, for `dof` degrees of freedom.
    The line 1 + slope (value - pivot) is this condition's term in Eq. 9 if it is `weighted`, and
    otherwise the fit to it alone.
    """

    name: str
    weighted: bool
    value: FloatArray
    before: FloatArray
    before_error: FloatArray
    after: FloatArray
    after_error: FloatArray
    chi2_before: float
    chi2_after: float
    dof: int
    pivot: float
    slope: float
    slope_error: float


@dataclass(frozen=True)
class Abundance:
    """Clusters against richness in one region and slice (Baxter et al., Fig. 7).

    `relative_area` is the region's area over that of the w(theta) measurement.
    """

    region: str
    slice_index: int
    relative_area: float
    richness_edges: FloatArray
    counts: FloatArray


@dataclass(frozen=True)
class DeltaSummary:
    """The distribution of member concentration in a set of clusters (Baxter et al., Fig. 3).

    `counts` is a histogram over (richness, Delta). `scatter` is the standard deviation of Delta in
    each richness bin and `richness` the bin's mean; both are NaN for fewer than two clusters.
    """

    count: int
    mean: float
    error: float
    richness_edges: FloatArray
    delta_edges: FloatArray
    counts: FloatArray
    richness: FloatArray
    scatter: FloatArray


@dataclass(frozen=True, eq=False)
class AreaCurve:
    """The effective area in steradians at rising redshifts, and linear between them."""

    z: FloatArray
    area: FloatArray

    def at(self, z: FloatArray) -> FloatArray:
        """Return the area. Beyond the table it keeps its last value."""
        return np.interp(z, self.z, self.area)

    def slice_means(self, edges: FloatArray) -> FloatArray:
        """Return the mean area between each two edges, weighted by z^2 as volume roughly is."""
        z = edges[:-1] + np.outer(np.arange(0.5, 200) / 200, np.diff(edges))
        return np.average(self.at(z), axis=0, weights=z**2)


@dataclass(frozen=True, eq=False)
class Completeness:
    """The chance that a cluster is in the catalogue, on rising grids: `chance`[z, richness]."""

    z: FloatArray
    richness: FloatArray
    chance: FloatArray

    def at(self, richness: FloatArray, z: FloatArray) -> FloatArray:
        """Interpolate in ln(richness) and z, holding the ends. Richness is a new first axis."""
        rows = [np.interp(np.log(richness), np.log(self.richness), row) for row in self.chance]
        return np.array([np.interp(z, self.z, column) for column in np.transpose(rows)])

    def in_cells(self, ln_edges: FloatArray, z: FloatArray) -> FloatArray:
        """Return the chance in narrow cells of ln(richness), which are a new first axis."""
        return self.at(np.exp(midpoints(ln_edges)), z)


@dataclass(frozen=True, eq=False)
class PatchTable:
    """A `value`[patch, grid] in patches of sky, linear along a rising `grid` and held beyond it.

    The patches' `names` are sorted. Their `area` is in steradians; a lone patch needs none.
    """

    names: tuple[str, ...]
    grid: FloatArray
    value: FloatArray
    area: FloatArray | None = field(default=None, kw_only=True)

    @property
    def shares(self) -> FloatArray:
        """Each patch's share of the survey."""
        return np.ones(1) if self.area is None else self.area / self.area.sum()


@dataclass(frozen=True, eq=False)
class Limit(PatchTable):
    """The least observable that is found, on a `grid` in redshift.

    A cluster is found with the chance Phi(ln(observable / limit) / width), where Phi is the normal
    distribution function. The edge is sharp where `width`[patch, grid] is 0.
    """

    width: FloatArray

    def edge(self, patch: int, z: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return ln(limit) and the width, neither of which is quite that of 0."""
        limit, width = (np.interp(z, self.grid, each[patch]) for each in (self.value, self.width))
        # A cluster that lies on a sharp limit, to single precision, is above it.
        return np.log(np.maximum(limit, 1e-80)) - 1e-6, np.maximum(width, 1e-8)

    def chances(self, richness: ArrayLike, z: FloatArray, of: Sequence[int] = ()) -> FloatArray:
        """Return the chance of being found in each patch, or in some, on a new first axis."""
        edges = (self.edge(patch, z) for patch in of or range(len(self.names)))
        return np.array([ndtr((np.log(richness, dtype=float) - at) / width) for at, width in edges])

    def at(self, richness: FloatArray, z: FloatArray) -> FloatArray:
        """Return the mean chance over the sky, indexed [richness, z]."""
        mean = np.zeros((len(richness), len(z)))
        for patch, share in enumerate(self.shares):
            mean += share * self.chances(richness[:, np.newaxis], z, [patch])[0]
        return mean

    @property
    def richness(self) -> FloatArray:
        """The range within which the chance varies. A flux limit's starts from nearly 0."""
        reach = 1.01 * np.exp(4 * self.width)
        high = (self.value * reach).max()
        return np.maximum([(self.value / reach).min(), high], max(1e-5 * high, 1e-80))

    def in_cells(self, ln_edges: FloatArray, z: FloatArray) -> FloatArray:
        """Return the mean chance over the sky and over each cell, on a new first axis."""
        edges = np.expand_dims(ln_edges.clip(-300, 300), tuple(range(1, z.ndim + 1)))
        ramps = np.zeros(())
        for patch, share in enumerate(self.shares):
            ln_limit, width = self.edge(patch, z)
            ramps = ramps + share * smoothed_ramp(edges - ln_limit, width)
        return np.diff(ramps, axis=0) / np.diff(edges, axis=0)


@dataclass(frozen=True, eq=False)
class NoiseMap(PatchTable):
    """The noise in the signal of a `relation`, on a `grid` of theta_500 in arcmin."""

    relation: str


@dataclass(frozen=True)
class Survey:
    """Diagnostics for the report. Every part is optional.

    `area` is the effective area in steradians, if it is known, `area_error` its standard deviation
    and `slice_areas` what is left of it in each slice where the depth varies. `split` names the
    column that splits the samples. `delta` describes all measured clusters and `sz_delta` those
    matched to an SZ catalogue. `notes` are the cautions that the measurement printed.

    `area_curve` says how the area varies within the slices. `richest` is the greatest richness in
    the catalogue's file, whatever the region and bins: it tells one catalogue from another.
    `edge_from_clusters` says that the catalogue itself drew the footprint, or tightened it.
    `richness_step` and `z_step` are those to which the catalogue is coarsely rounded, or 0.
    `columns` says which columns of each catalogue were used. `incomplete` is empty, or holds for
    each sample the evidence, if any, that it lacks many of its bin's clusters.
    """

    area: float | None = None
    area_error: float = 0.0
    slice_areas: tuple[float, ...] = ()
    split: str = ""
    patches: Patches | None = None
    dropped: tuple[Dropped, ...] = ()
    trends: tuple[Trend, ...] = ()
    abundances: tuple[Abundance, ...] = ()
    delta: DeltaSummary | None = None
    sz_delta: DeltaSummary | None = None
    notes: tuple[str, ...] = ()
    area_curve: AreaCurve | None = None
    richest: float | None = None
    completeness: Completeness | None = None
    edge_from_clusters: bool = False
    maps: DensityMaps | None = None
    richness_step: float = 0.0
    z_step: float = 0.0
    columns: tuple[str, ...] = ()
    incomplete: tuple[str, ...] = ()
    limit: Limit | None = None
    noise: NoiseMap | None = None

    @property
    def found(self) -> Completeness | Limit | None:
        """The chance that a cluster with some observable and redshift is in the catalogue."""
        return self.completeness or self.limit

    @property
    def has_selection(self) -> bool:
        """Whether a selection function says which clusters the catalogue lacks."""
        return bool(self.found or self.noise)

    def why_incomplete(self, samples: Iterable[int]) -> str:
        """Say why the counts of these samples, numbered from 0, cannot be fitted; or return ""."""
        reasons = [self.incomplete[index] for index in samples] if self.incomplete else []
        if not (reasons := [each for each in reasons if each]):
            return ""
        return (
            f"Counts need complete samples or a selection function. {reasons[0]}"
            + f" {len(reasons) - 1} more of the samples are incomplete too." * (len(reasons) > 1)
            + " Measure again with the right [selection] limit or [region] completeness_file, or "
            "with [bins] that are complete."
        )

    def areas(self, n_slices: int) -> FloatArray:
        """Return each slice's effective area, which is never guessed."""
        if self.area is None:
            withheld = [note for note in self.notes if note.startswith("The effective area")]
            raise InputError(
                " ".join(withheld)
                or "The data vector has no effective area, and counts are only as right as that. "
                "Measure again with [region] area and area_error, in square degrees after "
                "masking, or with a [randoms] footprint that is a HEALPix map."
            )
        return np.array(self.slice_areas or [self.area] * n_slices)
