"""The measurement config: a class for each section, with each key's meaning."""

from dataclasses import dataclass, field, fields, is_dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from clustercal.catalogs.conditions import Condition
from clustercal.catalogs.footprint import Region, is_auto
from clustercal.catalogs.healpix import MapLayout
from clustercal.catalogs.lensing import LensingFiles
from clustercal.catalogs.loading import CatalogueFile, ClusterFile, GalaxyFile
from clustercal.catalogs.members import MemberFile, SzFile
from clustercal.catalogs.selection import SelectionFiles
from clustercal.catalogs.sources import ShearFiles
from clustercal.config import WITHHELD, Config
from clustercal.counting.engines import ENGINES
from clustercal.counting.jackknife import METHODS
from clustercal.counting.samples import Bins, check_size
from clustercal.errors import InputError, require, suggest

# Percival et al.'s correction, the most demanding, is finite only beyond this many spare patches.
SPARE_PATCHES = 5
# The analytic covariance takes the scatter in amplitude from at least this many patches.
FEWEST_PATCHES = 100
WHOLE_SKY = 41253  # square degrees
MAX_SEPARATION_BINS = 50  # in each of R and pi; the covariance grows as their product squared


@dataclass(frozen=True)
class Randoms(CatalogueFile, MapLayout):
    """The section [randoms]: a file, a footprint to draw in, or a file cut to a footprint.

    Randoms with no redshift serve every slice, and those with no richness every richness bin.
    """

    footprint: Path | None = None
    """Mangle polygons, a HEALPix map, a healsparse map, or `auto` to find it from the catalogue.
    Where polygons overlap, the later one sets the weight."""
    veto: tuple[Path, ...] = ()
    """Files of sky to leave out: every mangle polygon, or any pixel above 0. `ordering`, `frame`
    and `nside` apply to them too."""
    multiple: int = 30
    """Randoms drawn for each cluster. 30 is enough for most surveys."""
    seed: int = 1
    """Seed of the drawn randoms."""
    min_coverage: float = 0.0
    """Leave out the sky whose coverage fraction is lower."""


@dataclass(frozen=True)
class SurveyRegion(Region):
    """The section [region]: the part of the sky to measure, and its area."""

    area: float | None = None
    """Effective square degrees, after every cut. Unset, it comes from a HEALPix or healsparse
    footprint, or is unknown. Only counts need it. One that exceeds the footprint by 1%, or what the
    randoms cover by 6%, is left out of the file, and counts cannot be fitted. So is one that falls
    short by more than `max_holes`."""
    area_error: float = 0.0
    """Its standard deviation in square degrees, over which fits of counts marginalise."""
    area_file: Path | None = None
    """In place of `area`, where that varies with redshift: a table of `z` and `square_degrees`."""
    completeness_file: Path | None = None
    """For counts: a table of `richness`, `completeness` and, if it varies, `z`, on a grid."""
    max_outside: float = 0.03
    """The fraction of clusters that may lie outside the footprint or far from any random. They are
    dropped; more is an error."""
    max_empty: float = 0.01
    """The fraction of randoms that may lie in gaps with no clusters. With more, a footprint is
    tightened and a file of randoms is refused."""
    max_holes: float = 0.1
    """The fraction of the footprint, or of the randoms' sky, that `area` may put down to holes too
    small to show in them."""


@dataclass(frozen=True)
class Jackknife:
    """The section [jackknife]."""

    patches: int = 800
    """The number of k-means patches. A jackknife needs 5 more than there are rows of w(theta), and
    should have several times as many, each wider than `theta_max`. The analytic covariance works
    with any number."""
    method: str = "corrected"
    """Pairs that cross patches are weighted as by Mohammad & Percival (2022). `simple` drops them,
    as in Baxter et al. (2016)."""
    seed: int = 1
    """Seed of the patches."""


@dataclass(frozen=True)
class Covariance:
    """The section [covariance]."""

    method: Literal["both", "jackknife", "analytic"] = "both"
    """The covariance of w(theta): `analytic`, which fits use, `jackknife` or `both`."""


@dataclass(frozen=True)
class Counting:
    """The section [counting]."""

    engine: str = "fast"
    """`fast`, or `treecorr` as a slower cross-check of w(theta)."""


@dataclass(frozen=True)
class CrossSlices:
    """The section [cross_slices]: the w(theta) between slices, by default as a null test."""

    pairs: Literal["auto", "all", "adjacent", "none"] = "auto"
    """The slices to correlate: `all`, `adjacent` or `none`. `auto` is the first of these within 5e9
    pairs of randoms and 1,000 rows."""
    n_theta: int = 2
    """Angular bins, over the far slice's range."""
    fit: bool = False
    """Put the rows of adjacent slices in the fitted vector."""


@dataclass(frozen=True)
class LineOfSight:
    """The section [line_of_sight]: the bins of xi(R, pi)."""

    edges: tuple[float, ...] | Literal["auto", "none"] = "auto"
    """Bins of line-of-sight separation pi, in comoving Mpc/h, for xi(R, pi). `auto` is 0 30 45 60
    80 100 130 160 200 260 340 500; optical clusters also get 5, 10 and 20 if over 30% have spectra,
    and otherwise 15. `none` leaves the statistic out."""
    r_edges: tuple[float, ...] = (6, 10, 16, 25, 40)
    """Bins of transverse separation R, in comoving Mpc/h, from above 0."""

    def __post_init__(self) -> None:
        for key, edges in (("edges", self.pi_edges or (0, 1)), ("r_edges", self.r_edges)):
            rising = all(0 <= low < high <= 10_000 for low, high in pairwise(edges))
            if not (rising and 1 < len(edges) <= MAX_SEPARATION_BINS + 1):
                raise InputError(
                    f"[line_of_sight] {key} must be 2 to {MAX_SEPARATION_BINS + 1} rising edges, "
                    "from 0 to 10,000 comoving Mpc/h."
                )
        if self.r_edges[0] == 0:
            raise InputError("[line_of_sight] r_edges must start above 0. Raise the first.")

    @property
    def pi_edges(self) -> tuple[float, ...]:
        """`edges`, or no edges if the statistic is left out."""
        if self.edges == "auto":
            return (0, 30, 45, 60, 80, 100, 130, 160, 200, 260, 340, 500)
        return () if self.edges == "none" else self.edges


@dataclass(frozen=True)
class CellGrid:
    """The section [cells]."""

    nside: int = 16
    """The HEALPix grid of the counts in cells: 4, 8, 16 (13.4 square degrees), 32 or 64. 0 leaves
    them out."""


@dataclass(frozen=True)
class Own:
    """The section [own]."""

    statistics: tuple[str, ...] = ()
    """[Statistics of your own](python.md#a-statistic-of-your-own) to measure, each as
    `my.py:name`."""


@dataclass(frozen=True)
class Blinding:
    """The section [blinding]."""

    phrase: str = field(default="", repr=False)
    """Any secret text, which blinds the measurement. It is never stored."""

    def __post_init__(self) -> None:
        if self.phrase == WITHHELD:
            raise InputError(
                "This config was recorded in a blind data vector, which does not hold the phrase. "
                "Set [blinding] phrase again; to unblind, remove that line."
            )


@dataclass(frozen=True)
class Output:
    """The section [output]."""

    file: Path = Path("wtheta.fits")
    """The data vector. It replaces an earlier data vector, and no other kind of file. One that
    differs is kept in `replaced/` beside it, for the chains that fitted it."""
    sacc: Path | None = None
    """A SACC file to write as well."""
    origin: str = ""
    """One line of credit, which the report shows."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A whole config, checked. `text` is what the data vector records of it."""

    clusters: ClusterFile = field(default_factory=ClusterFile)
    randoms: Randoms = field(default_factory=Randoms)
    region: SurveyRegion = field(default_factory=SurveyRegion)
    selection: SelectionFiles = field(default_factory=SelectionFiles)
    bins: Bins
    jackknife: Jackknife = field(default_factory=Jackknife)
    covariance: Covariance = field(default_factory=Covariance)
    counting: Counting = field(default_factory=Counting)
    cross_slices: CrossSlices = field(default_factory=CrossSlices)
    line_of_sight: LineOfSight = field(default_factory=LineOfSight)
    cells: CellGrid = field(default_factory=CellGrid)
    galaxies: GalaxyFile = field(default_factory=GalaxyFile)
    members: MemberFile = field(default_factory=MemberFile)
    shear: ShearFiles = field(default_factory=ShearFiles)
    lensing: LensingFiles = field(default_factory=LensingFiles)
    sz: SzFile = field(default_factory=SzFile)
    own: Own = field(default_factory=Own)
    blinding: Blinding = field(default_factory=Blinding)
    output: Output = field(default_factory=Output)
    conditions: dict[str, Condition] = field(default_factory=dict)
    subregions: dict[str, Region] = field(default_factory=dict)
    text: str = ""

    def __post_init__(self) -> None:
        _check_values(self)
        _check_length(self)

    @property
    def n_rows(self) -> int:
        """The length of the fitted vector."""
        n_slices, n = self.bins.shape[0], len(self.bins.in_slice(0))
        crossed = self.cross_slices.fit * (n_slices - 1) * n**2 * self.cross_slices.n_theta
        return n_slices * n * (n + 1) // 2 * self.bins.n_theta + crossed

    @property
    def keeps_jackknife(self) -> bool:
        """Whether a jackknife is wanted, and has patches enough for the fitted vector."""
        enough = self.jackknife.patches >= self.n_rows + SPARE_PATCHES
        return enough and self.covariance.method != "analytic"

    @property
    def input_files(self) -> list[Path]:
        """Every file that the measurement reads."""
        mask = None if is_auto(self.randoms.footprint) else self.randoms.footprint
        paths = [self.clusters.file, self.randoms.file, mask, *self.randoms.veto]
        paths += [self.members.file, self.sz.file, *(c.map for c in self.conditions.values())]
        paths += [self.region.area_file, self.region.completeness_file, self.selection.file]
        paths += [self.lensing.file, self.lensing.covariance, *self.galaxies.files]
        paths += [*self.shear.files, self.shear.nz]
        return [path for path in paths if path is not None]


SECTIONS: dict[str, Any] = {x.name: x.type for x in fields(Settings) if is_dataclass(x.type)}


def read_settings(config: Config) -> Settings:
    """Check a config and convert its values."""
    config.check_sections(SECTIONS, ("condition_", "subregion_"))
    return Settings(
        **{name: config.section(name, kind) for name, kind in SECTIONS.items()},
        conditions=config.sections_named("condition_", Condition),
        subregions=config.sections_named("subregion_", Region),
        text=config.text,
    )


def _check_values(settings: Settings) -> None:
    randoms, region, jackknife = settings.randoms, settings.region, settings.jackknife
    region.check("region")
    settings.lensing.check_for(settings.shear)
    for name, subregion in settings.subregions.items():
        subregion.check(f"subregion_{name}")
    for key, value, known in (
        ("[jackknife] method", jackknife.method, METHODS),
        ("[counting] engine", settings.counting.engine, ENGINES),
    ):
        if value not in known:
            raise InputError(f"{key} = {value} is unknown. {suggest(value.lower(), known)}")
    cross = settings.cross_slices
    rules = {
        "[randoms] multiple must be 1 or more.": randoms.multiple >= 1,
        "[randoms] seed and [jackknife] seed cannot be negative.": min(randoms.seed, jackknife.seed)
        >= 0,
        "[randoms] min_coverage must be from 0 to 1.": 0 <= randoms.min_coverage <= 1,
        "[randoms] veto and min_coverage need a footprint too. Set [randoms] footprint.": (
            randoms.footprint or not (randoms.veto or randoms.min_coverage)
        ),
        f"[region] area must be in square degrees, above 0 and at most {WHOLE_SKY}.": (
            region.area is None or 0 < region.area <= WHOLE_SKY
        ),
        "[region] has both area and area_file. Keep one.": not (region.area and region.area_file),
        "[selection] and [region] completeness_file are both given. Keep one.": not (
            settings.selection.file and region.completeness_file
        ),
        "[selection] noise is for SZ clusters. Set [clusters] selection = gas.": (
            settings.clusters.selection == "gas" or not settings.selection.noise
        ),
        "[region] area_error must be in square degrees, from 0 to half of the area.": (
            0 <= region.area_error <= (region.area or WHOLE_SKY) / 2
        ),
        "[region] max_outside, max_empty and max_holes are fractions, from 0 to 1.": all(
            0 <= each <= 1 for each in (region.max_outside, region.max_empty, region.max_holes)
        ),
        "[cross_slices] n_theta must be from 1 to 20.": 1 <= cross.n_theta <= 20,
        "[cross_slices] fit needs two slices or more, and pairs other than none.": not (
            cross.fit and (cross.pairs == "none" or settings.bins.shape[0] < 2)
        ),
        "[cells] nside must be 4, 8, 16, 32 or 64, or 0 for no cells.": (
            settings.cells.nside in (0, 4, 8, 16, 32, 64)
        ),
        "[sz] radius and z_tolerance must be above 0, and radius at most 600 arcmin.": (
            0 < settings.sz.radius <= 600 and settings.sz.z_tolerance > 0
        ),
        "[galaxies] can be blinded only in xi(R, pi). Remove [line_of_sight] edges = none.": (
            settings.line_of_sight.pi_edges
            or not (settings.galaxies.file and settings.blinding.phrase)
        ),
        "[members] file and [clusters] delta both give Delta. Keep one.": not (
            settings.members.file and settings.clusters.delta.lower() not in ("", "none")
        ),
    }
    for name, condition in settings.conditions.items():
        rules[f"[condition_{name}] needs one of map and column, and n_bins from 2 to 100."] = (
            bool(condition.map) != bool(condition.column) and 2 <= condition.n_bins <= 100
        )
    require(rules)


def _check_length(settings: Settings) -> None:
    bins, patches, cross = settings.bins, settings.jackknife.patches, settings.cross_slices
    n_samples, analytic = len(bins.in_slice(0)), settings.covariance.method != "jackknife"
    if analytic and patches > 0:
        patches = max(patches, FEWEST_PATCHES)
    check_size(patches, n_samples, bins.n_theta)
    if bins.shape[0] > 1 and (cross.fit or cross.pairs in ("all", "adjacent")):
        check_size(patches, 2 * n_samples, cross.n_theta)
    for slice_index in range(bins.shape[0]):
        bins.angular_edges(slice_index)
    if not (analytic or settings.keeps_jackknife):
        raise InputError(
            f"[jackknife] patches = {patches} is too few for a vector of {settings.n_rows} values: "
            f"its covariance needs at least {settings.n_rows + SPARE_PATCHES}, and several times "
            "that to be precise. Raise patches, use fewer [bins], or set [covariance] method = "
            "analytic."
        )
