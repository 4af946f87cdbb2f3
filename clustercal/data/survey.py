"""What a measurement learned about the survey besides w(theta). The field names are file format."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from clustercal.arrays import FloatArray, IntArray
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

    def why_incomplete(self, samples: Iterable[int]) -> str:
        """Say why the counts of these samples, numbered from 0, cannot be fitted; or return ""."""
        reasons = [self.incomplete[index] for index in samples] if self.incomplete else []
        if not (reasons := [each for each in reasons if each]):
            return ""
        return (
            f"Counts need complete samples or a selection function. {reasons[0]}"
            + f" {len(reasons) - 1} more of the samples are incomplete too." * (len(reasons) > 1)
            + " Measure again with [region] completeness_file, or with [bins] that are complete."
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
