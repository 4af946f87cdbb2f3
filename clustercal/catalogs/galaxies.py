"""Read a catalogue of galaxies, and its randoms."""

from dataclasses import dataclass, replace
from pathlib import Path

from clustercal.catalogs import columns as usual
from clustercal.catalogs.catalogue import Catalogue
from clustercal.catalogs.columns import find_column
from clustercal.catalogs.footprint import (
    Footprint,
    footprint_for,
)
from clustercal.catalogs.healpix import MapLayout
from clustercal.catalogs.loading import (
    ClusterFile,
    SkyTable,
    read_points,
    redshift_columns,
    weight_column,
)
from clustercal.catalogs.tables import open_table
from clustercal.errors import InputError

_SECTION = "galaxies"


@dataclass(frozen=True)
class GalaxyFile(SkyTable, MapLayout):
    """The section [galaxies]: a second tracer. [region] and the slices apply to it too.

    `angle_unit`, `ra` and `dec` hold for their randoms as well.
    """

    file: Path | None = None
    """The table of galaxies."""
    select: str = ""
    """As in `[clusters]`."""
    z: str = ""
    """As in `[clusters]`. Only this one redshift is used."""
    z_err: str = ""
    """As in `[clusters]`."""
    sigma_z: float | None = None
    """As in `[clusters]`: 0 is spectroscopic."""
    weight: str = ""
    """As in `[clusters]`. For BOSS: `WEIGHT_SYSTOT * (WEIGHT_CP + WEIGHT_NOZ - 1)`."""
    randoms: Path | None = None
    """Their own randoms. With no randoms or `footprint`, they share the clusters' sky."""
    randoms_table: str = ""
    """As `table`, for the randoms. Without `randoms`, it is in the galaxies' own file."""
    randoms_select: str = ""
    """As `select`, for the randoms."""
    randoms_cuts: str = ""
    """As `cuts`, for the randoms."""
    randoms_z: str = ""
    """The randoms' redshifts, found unasked. `none` if the depth is the same everywhere."""
    randoms_weight: str = ""
    """As `weight`, for the randoms."""
    multiple: int = 20
    """Randoms for each galaxy: drawn, or the most that are used from a file."""
    footprint: Path | None = None
    """As in `[randoms]`."""
    veto: tuple[Path, ...] = ()
    """As in `[randoms]`."""

    def __post_init__(self) -> None:
        given = [key for key, value in vars(self).items() if value != getattr(GalaxyFile, key)]
        for holds, message in (
            (self.file or not given, "file is missing. Set it."),
            (self.multiple >= 2, "multiple must be 2 or more."),
            (self.footprint or not self.veto, "veto needs a footprint too. Set it."),
            (
                self.randoms_file or not any(key.startswith("randoms_") for key in given),
                "has keys for randoms, but no randoms. Set randoms, or randoms_table.",
            ),
        ):
            if not holds:
                raise InputError(f"[galaxies] {message}")

    @property
    def is_auto(self) -> bool:
        """Whether the footprint is to be found from the catalogue."""
        return str(self.footprint).lower() == "auto"

    @property
    def randoms_file(self) -> Path | None:
        """The file that holds their randoms, if any."""
        return self.randoms or (self.file if self.randoms_table else None)

    @property
    def files(self) -> list[Path | None]:
        """Every file that the section names."""
        return [self.file, self.randoms, None if self.is_auto else self.footprint, *self.veto]


@dataclass(frozen=True, eq=False)
class GalaxySurvey:
    """Galaxies with `z` and `z_err`. With no `randoms` or `footprint` they share the clusters'."""

    galaxies: Catalogue
    randoms: Catalogue | None = None
    footprint: Footprint | None = None


def read_galaxies(source: GalaxyFile) -> GalaxySurvey | None:
    """Read all that the section names, if anything."""
    if source.file is None:
        return None
    with open_table(source.file, _SECTION, source.table, source.select) as table:
        asked = ClusterFile(z=source.z, z_err=source.z_err, sigma_z=source.sigma_z, z_spec="none")
        found = redshift_columns(table, asked, _SECTION)
        found["weight"] = weight_column(table, _SECTION, "weight", source.weight, found)
        galaxies = read_points(table, _SECTION, source, found, {})
    if not found["z_err"]:
        galaxies = replace(galaxies, z_err=(source.sigma_z or 0.0) * (1 + galaxies["z"]))
    randoms = footprint = None
    if path := source.randoms_file:
        place = source.randoms_table, source.randoms_select
        if (path, *place) == (source.file, source.table, source.select):
            raise InputError(
                f"[galaxies] names one table of {path} for both galaxies and randoms. Set "
                "randoms_table to that of the randoms."
            )
        with open_table(path, _SECTION, *place, prefix="randoms_") as table:
            z = find_column(table, _SECTION, "randoms_z", source.randoms_z, usual.RANDOMS_REDSHIFT)
            weight = weight_column(table, _SECTION, "randoms_weight", source.randoms_weight, {})
            layout = replace(source, cuts=source.randoms_cuts)
            randoms = read_points(table, _SECTION, layout, {"z": z, "weight": weight}, {})
        # They are many, and single precision places them to 0.1 arcsec.
        randoms = replace(randoms, ra=randoms.ra.astype("f4"), dec=randoms.dec.astype("f4"))
    if source.footprint:
        mask = source.map_file(source.footprint, _SECTION)
        footprint = footprint_for(galaxies, mask, source.veto)
    return GalaxySurvey(galaxies, randoms, footprint)
