"""Read and check the catalogues of clusters, galaxies and randoms."""

import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.catalogs import Catalogue
from clustercal.catalogs import columns as usual
from clustercal.catalogs.columns import Columns, Names, Rows, Table, as_numbers, plain, sentinels
from clustercal.catalogs.footprint import Footprint, footprint_for, is_auto
from clustercal.catalogs.healpix import MapLayout, rotated
from clustercal.catalogs.tables import open_table
from clustercal.counting.points import unit_vectors
from clustercal.errors import InputError, require

# --------------------------------------------------------------------------------------------------
# Read and check the files of clusters and randoms.

# The column or formula of each quantity, or None if the table lacks it.
Found = Mapping[str, str | None]
# What each quantity may be. The limits are wide, and serve to catch sentinels such as -1 or 99.
_LIMITS = {
    "z": (0.0, 8.0, "a redshift from 0 to 8"),
    "z_err": (0.0, 0.5, "a redshift error from 0 to 0.5"),
    "richness": (0.0, np.inf, "a richness of 0 or more (for a logarithm, give 10**COLUMN)"),
    "delta": (-1.0, 8.0, "a member concentration Delta from -1 to 8"),
    "weight": (0.0, 1e20, "a weight of 0 or more"),
}
# Photo-zs whose names are too various to take unasked, in `plain` form.
_OTHER_REDSHIFT = re.compile(
    r"^z_?(ph|red|mean|med|mode|peak|best|cl|mc|b$)|(photo|best|dnf|bpz)_?z"
)
# What a finder may have set its threshold on: signal-to-noise, likelihood, flux or count rate.
_DETECTION = re.compile(
    r"(\w+_)?(snr?|s[/_]n|signal_to_noise|significance|xi|(det|ext)_like|flux|f_?x|rate)[\d_]*"
    r"|(snr?|flux)_(?!e)\w+"
)
_GALACTIC: tuple[Names, Names] = (
    [["glon", "gal_l", "lii", "galactic_longitude"], ["_glon"], ["l"]],
    [["glat", "gal_b", "bii", "galactic_latitude"], ["_glat"], ["b"]],
)
_BOSS_WEIGHTS = {"weight_systot", "weight_cp", "weight_noz"}
# Two rows are one cluster if they lie within this angle, in radians, and this redshift.
_SAME_POSITION = np.radians(0.1 / 3600)
_SAME_REDSHIFT = 0.005
# A column that is only named delta is refused if its mean is further than this from 0.
_DELTA_MEAN = 0.03


@dataclass(frozen=True)
class SkyTable:
    """The keys of any config section that names a table of points on the sky."""

    file: Path | None = None
    """The catalogue."""
    table: str = ""
    """Where the file has several tables: the name or number of one, or its HDF5 group."""
    cuts: str = ""
    """Comparisons that a row must pass: `SNR > 5, FLAGS & 4 == 0, KIND != star`. A missing number
    fails. Words match in any letter case, and must match some row."""
    angle_unit: Literal["degree", "radian"] | None = None
    """`degree` or `radian`, for a file that states no unit. Unset, it is degrees, but positions
    that look like radians are refused."""
    ra: str = ""
    """Column of right ascension, or of Galactic longitude if it is named `GLON` or `l`."""
    dec: str = ""
    """Column of declination, or `GLAT` or `b`."""
    z: str = ""
    """Column of redshift. One that is named `cz`, or is in km/s, is divided by c."""


@dataclass(frozen=True)
class CatalogueFile(SkyTable):
    """A table, its cuts, and the names of its columns where they are not the usual ones."""

    select: str = ""
    """An HDF5 dataset that lists the rows to use. DES Y3's is found unasked; `none` uses every
    row."""
    richness: str = ""
    """Column of richness, or of any positive observable. Like every column, it may be a formula:
    `10**logM200`."""
    weight: str = ""
    """Column or formula of the weights, or `none`. Unset, it is `WEIGHT` or else 1, and a file with
    other columns that look like weights or corrections is refused."""


@dataclass(frozen=True)
class ClusterFile(CatalogueFile):
    """The section [clusters]."""

    selection: Literal["optical", "gas"] = "optical"
    """`optical`, or `gas` for SZ and X-ray samples, which have no boost."""
    label: str = ""
    """The observable's name in reports, such as `M_{500c}`. By default its column's."""
    z_err: str = ""
    """Column of the redshift's error."""
    sigma_z: float | None = None
    """The photo-z error over 1 + z, in place of that column; 0 is spectroscopic. One of the two is
    needed, unless `z` is the spectroscopic column."""
    z_spec: str = ""
    """Column of spectroscopic redshift. Rows without one are blank, or hold NaN, 0 or -1."""
    delta: str = ""
    """Column of the member concentration Delta, in place of `[members]`. Without either, Delta is
    0. A column called `delta` is taken unasked only if its mean is near 0."""
    id: str = ""
    """Column of the identifier that `[members]` refers to."""
    name: str = ""
    """Column of the name that `[sz]` refers to."""


def read_clusters(
    source: ClusterFile,
    further: Mapping[str, str] = {},
    *,
    identifiers: bool = False,
    names: bool = False,
    patch: str = "none",
) -> Catalogue:
    """Read clusters. `further` maps the names of more columns to the ``section.key`` that asks.

    `patch` is the column that names a patch of the selection function, if the file has it.
    """
    with _open(source, "clusters") as table:
        found = redshift_columns(table, source)
        found["richness"] = richness = table.need("richness", source.richness, usual.RICHNESS)
        found["delta"] = table.find("delta", source.delta, [["delta"]])
        found["patch"] = _patch_column(table, patch)
        if found["delta"] and found["delta"].lower() == source.dec.lower():
            found["delta"] = None
        if identifiers:
            found["identifier"] = table.need("id", source.id, usual.IDENTIFIER)
        if names:
            found["name"] = table.find("name", source.name, [["name"]])
        more = _further(table, further)
        found["weight"] = weight_column(table, "weight", source.weight, found | more)
        usual.refuse_logarithm(table, richness, "[clusters] richness = ")
        clusters = read_points(table, source, found, more)
        usual.refuse_logarithm(table, richness, "[clusters] richness = ", clusters["richness"])
        cards = ((str(key).split(), value) for key, value in table.header.items())
        truth = {k[1].lower(): float(v) for k, v in cards if len(k) == 2 and k[0] == "TRUTH"}
    clusters = replace(clusters, truth=truth, observable=richness)
    if not found["z_err"]:
        sigma_z = source.sigma_z or 0.0
        clusters = replace(clusters, z_err=sigma_z * (1 + clusters["z"].astype(float)))
    # Members, which are what asks for identifiers, give their own Delta.
    if found["delta"] and not (source.delta or identifiers):
        _check_unnamed_delta(clusters, found["delta"])
    _check_duplicates(clusters)
    return clusters


def _patch_column(table: Table, given: str) -> str | None:
    names = [[plain(given)]] if given else [["patch"], ["field"]]
    table = replace(table, section="selection")
    return None if given.lower() == "none" else table.find("patch", "", names)


def split_by_redshift(source: ClusterFile) -> tuple[ClusterFile, Catalogue]:
    """Return the section with a cut that keeps the clusters with a redshift, and the others."""
    with _open(source, "clusters") as table:
        z = redshift_columns(table, source)["z"]
        richness = table.need("richness", source.richness, usual.RICHNESS)
        every = read_points(table, source, {"richness": richness, "z_spec": z})
    lacking = every.select(np.isnan(every["z_spec"]))
    cuts = f"{source.cuts}, {z} > 0" if len(lacking) else source.cuts
    return replace(source, cuts=cuts), lacking


def read_uncut(source: ClusterFile) -> Catalogue | None:
    """Read every row that has a position, unchecked, to show what the selection has left out.

    Its `columns` are the measures of detection, such as signal-to-noise, other than the observable.
    Returns None if there are neither these nor cuts.
    """
    with _open(source, "clusters") as table:
        ra, dec = _position_columns(table, source)
        z = table.need("z", source.z, [*usual.REDSHIFT, [plain(source.z_spec)]])
        richness = table.need("richness", source.richness, usual.RICHNESS)
        observable = table.columns_in(richness).values()
        signals = [n for n in table.names if _DETECTION.fullmatch(plain(n)) and n not in observable]
        if not (signals or source.cuts):
            return None
        # A column of arrays, such as fluxes in several bands, is no threshold.
        signals = [n for n in signals if next(table.read([n]))[n].ndim == 1]
        whole = usual.joined(
            {name: as_numbers(rows.columns[name]) for name in (z, richness, *signals)}
            | usual.angles(rows, ra, dec, source.angle_unit)
            | {"+row": rows.numbers}
            for rows in table.rows([ra, dec, z, richness, *signals])
        )
    placed = (np.abs(whole["ra"]) <= 360) & (np.abs(whole["dec"]) <= 90)
    whole = {name: values[placed] for name, values in whole.items()}
    return Catalogue(
        *_equatorial(table, {ra: whole["ra"], dec: whole["dec"]}, source.angle_unit),
        z=np.where(whole[z] <= _LIMITS["z"][1], whole[z], np.nan),
        richness=whole[richness],
        row=whole["+row"],
        columns={name: whole[name] for name in signals},
    )


def read_randoms(
    source: CatalogueFile,
    further: Mapping[str, str] = {},
    *,
    if_present: str = "",
    patch: str = "none",
) -> Catalogue:
    """Read randoms as `read_clusters` would, with the column `if_present` if they have it."""
    richness: Names = [["avg_lambdaout"], *usual.RICHNESS]
    with _open(source, "randoms") as table:
        found = {
            "z": table.find("z", source.z, usual.RANDOMS_REDSHIFT),
            "richness": table.find("richness", source.richness, richness),
            "patch": _patch_column(table, patch),
        }
        more = _further(table, further)
        for_bins = replace(table, section="bins")
        if if_present and (name := for_bins.find("split", "", [[if_present.lower()]])):
            more[if_present] = name
        found["weight"] = weight_column(table, "weight", source.weight, found | more)
        return read_points(table, source, found, more)


def _open(source: CatalogueFile, section: str) -> AbstractContextManager[Table]:
    if source.file is None:
        raise InputError(f"[{section}] file is missing. Set it.")
    return open_table(source.file, section, source.table, source.select)


def _further(table: Table, further: Mapping[str, str]) -> dict[str, str]:
    found = {}
    for name, setting in further.items():
        section, key = setting.rsplit(".", 1)
        found[name] = replace(table, section=section).need(key, name)
    return found


def weight_column(table: Table, key: str, given: str, taken: Found) -> str | None:
    """Find the weights. Unless they are `given`, no other column may look like weights.

    Their names do not say how to combine them: BOSS and eBOSS use the same three differently.
    `taken` holds the columns that serve as something else.
    """
    section = table.section
    if given.isdecimal() and given not in table.names:
        raise InputError(
            f"[{section}] {key} = {given} names no column of {table.path}. For equal weights, "
            f"set {key} = none."
        )
    # In redMaPPer's clusters, W is no weight.
    names = usual.WEIGHT if section == "clusters" else [*usual.WEIGHT, ["w"]]
    found = table.find(key, given, names)
    if not given:
        cure = f"Set [{section}] {key} to the column or formula of the whole weight, or to none."
        if not found and table.plain_names >= _BOSS_WEIGHTS:
            cure += (
                " BOSS's is WEIGHT_SYSTOT * (WEIGHT_CP + WEIGHT_NOZ - 1), and eBOSS's is "
                "WEIGHT_SYSTOT * WEIGHT_CP * WEIGHT_NOZ."
            )
        if "weight_fkp" in table.plain_names:
            cure += " Use WEIGHT_FKP for both a catalogue and its randoms, or for neither."
        usual.refuse_unused_corrections(table.path, table.names, [found, *taken.values()], cure)
    return found


def redshift_columns(table: Table, source: ClusterFile) -> dict[str, str | None]:
    """Find the redshift, the spectroscopic one, and the error of the first and of no other."""
    section, named = table.section, [[plain(source.z_spec)]] if source.z_spec else []
    z = table.need("z", source.z, [*usual.REDSHIFT, *named])
    spectroscopic = plain(z) in chain(*usual.SPECTROSCOPIC) or z.endswith(usual.OVER_C)
    others = [name for name in table.names if _OTHER_REDSHIFT.search(plain(name))]
    if spectroscopic and others and not source.z:
        raise InputError(
            f"{table.path}: has {others[0]} beside the spectroscopic {z}. Set [{section}] z to "
            "the redshift that the catalogue was selected by."
        )
    spectra = [[plain(z)]] if spectroscopic else usual.SPECTROSCOPIC
    z_spec = table.find("z_spec", source.z_spec, spectra)
    found = {"z": z, "z_spec": z_spec, "z_err": None}
    stated = source.z_err.lower() not in ("", "none")
    if source.sigma_z is not None:
        if stated or not 0 <= source.sigma_z < 0.5:
            raise InputError(f"[{section}] sigma_z must be from 0 to 0.5, and z_err then left out.")
        return found
    stems = ["z", "redshift"] if plain(z) in ("z", "redshift") else [plain(z)]
    forms = ("{}_err", "{}_e", "{}err", "{}_error", "{}_std", "e_{}")
    own = [form.format(stem) for stem in stems for form in forms]
    if spectroscopic or z == z_spec:
        if stated and plain(source.z_err) not in own:
            raise InputError(
                f"{table.path}: {z} is spectroscopic, so {source.z_err} is not its error. "
                f"Leave [{section}] z_err out."
            )
        return found | {"z_err": table.find("z_err", source.z_err)}
    if name := table.find("z_err", source.z_err, [own]):
        return found | {"z_err": name}
    raise InputError(
        f"{table.path}: no column for the error of {z} among {', '.join(table.names)}. Set "
        f"[{section}] z_err to its name, or [{section}] sigma_z to the photo-z error over (1 + z); "
        "sigma_z = 0 means spectroscopic."
    )


def read_points(
    table: Table, source: SkyTable, found: Found, further: Mapping[str, str] = {}
) -> Catalogue:
    """Read positions, the quantities `found` in the named columns, and `further` columns."""
    ra, dec = _position_columns(table, source)
    names = {quantity: name for quantity, name in found.items() if name}
    whole: dict[str, Any] = usual.joined(
        usual.positions(rows, ra, dec, source.angle_unit)
        | _quantities(rows, names)
        | {f"+{key}": _any_number(rows, name) for key, name in further.items()}
        for rows in table.rows([ra, dec, *names.values(), *further.values()], source.cuts)
    )
    place = _equatorial(table, {ra: whole.pop("ra"), dec: whole.pop("dec")}, source.angle_unit)
    more = {key: whole.pop(f"+{key}") for key in further}
    points = Catalogue(*place, **whole, columns=more, source=str(table.path))
    return replace(points, dropped=tuple(table.dropped), read_as=_read_as(table, names, further))


def _position_columns(table: Table, source: SkyTable) -> tuple[str, str]:
    """Find RA and Dec or, in a table that has neither, Galactic longitude and latitude."""
    names, present = (usual.RA, usual.DEC), table.plain_names
    if not present.intersection(chain(*usual.RA, *usual.DEC)):
        has_both = all(present.intersection(chain(*each)) for each in _GALACTIC)
        names = _GALACTIC if has_both else names
    ra = table.need("ra", source.ra, names[0])
    dec = table.need("dec", source.dec, names[1])
    if (plain(ra) in chain(*_GALACTIC[0])) != (plain(dec) in chain(*_GALACTIC[1])):
        keys = f"[{table.section}] ra and dec"
        raise InputError(f"{table.path}: only one of {ra} and {dec} is Galactic. Set {keys}.")
    return ra, dec


def _equatorial(table: Table, given: Columns, unit: str | None) -> tuple[FloatArray, FloatArray]:
    """Return RA and Dec in radians, from two whole columns keyed by their names."""
    usual.to_radians(table, given, unit)
    ra, dec = given.values()
    if plain(next(iter(given))) in chain(*_GALACTIC[0]):
        ra, dec = rotated(ra, dec, "G", "C")
    return np.mod(ra, 2 * np.pi, out=ra), dec


def _read_as(table: Table, names: Mapping[str, str], further: Mapping[str, str]) -> str:
    """Say which columns were used, and which weights and corrections were not."""
    shown = {**names, "weight": names.get("weight", "none")}
    asked = [*names.values(), *further.values()]
    used = [column for name in asked for column in table.columns_in(name).values()]
    text = ", ".join(f"{quantity} = {name}" for quantity, name in shown.items())
    unused = usual.unused_corrections(table.names, used)
    return text + f"; not used: {', '.join(unused)}" * bool(unused)


def _quantities(rows: Rows, names: Mapping[str, str]) -> Columns:
    values = {q: rows.checked(n, *_LIMITS[q]) for q, n in names.items() if q in _LIMITS}
    if "z_spec" in names:
        z_spec = as_numbers(rows.columns[names["z_spec"]])
        values["z_spec"] = np.where((z_spec > 0) & (z_spec <= _LIMITS["z"][1]), z_spec, np.nan)
    if rows.table.section == "clusters":
        richness = values["richness"].astype(float)
        absurd = (richness == 0) | (richness > 1e6 * (np.median(richness) or np.inf))
        rows.refuse(names["richness"], absurd | sentinels(richness), "a measured richness")
        if "z" in names:
            rows.refuse(names["z"], values["z"] == 0, "a measured redshift")
        values["row"] = rows.numbers
    return values | {q: usual.as_text(rows.columns[n]) for q, n in names.items() if q not in values}


def _any_number(rows: Rows, name: str) -> FloatArray:
    values = rows.checked(name, -1e29, 1e29, "a number")
    rows.refuse(name, sentinels(values, -99, 99), "a measured value")
    return values


def _check_unnamed_delta(clusters: Catalogue, name: str) -> None:
    """Refuse a column that only shares the name: its mean would multiply every modelled bias."""
    delta = clusters["delta"].astype(float)
    if abs(delta.mean()) > _DELTA_MEAN + 4 * delta.std() / np.sqrt(len(delta)):
        raise InputError(
            f"{clusters.source}: column {name} averages {delta.mean():.2g}, but the member "
            "concentration Delta = R / <R> - 1 averages 0. If it is something else, set [clusters] "
            f"delta = none; to use it all the same, set delta = {name}."
        )


def _check_duplicates(clusters: Catalogue) -> None:
    from scipy.spatial import KDTree

    ra, dec, z = clusters.ra, clusters.dec, clusters["z"]
    scaled = np.column_stack([unit_vectors(clusters.points).T / _SAME_POSITION, z / _SAME_REDSHIFT])
    # Identical rows go first: a tree is slow on thousands of points in one place.
    order = np.lexsort((z, dec, ra))
    twins = np.all(scaled[order[1:]] == scaled[order[:-1]], axis=1)
    pairs = np.column_stack([order[:-1], order[1:]])[twins]
    if not len(pairs):
        pairs = KDTree(scaled, balanced_tree=False).query_pairs(1.0, output_type="ndarray")
    if len(pairs):
        pairs = np.sort(clusters["row"][pairs], axis=1)
        original, copy = pairs[np.argmin(pairs[:, 1])] + 1
        raise InputError(
            f"{clusters.source}: duplicated clusters in {usual.row_list(np.unique(pairs[:, 1]))}; "
            f"row {copy} has the position and redshift of row {original}. Remove the copies."
        )


# --------------------------------------------------------------------------------------------------
# Read a catalogue of galaxies, and its randoms.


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
        rules = {
            "[galaxies] file is missing. Set it.": self.file or not given,
            "[galaxies] multiple must be 2 or more.": self.multiple >= 2,
            "[galaxies] veto needs a footprint too. Set it.": self.footprint or not self.veto,
            "[galaxies] has keys for randoms, but no randoms. Set randoms, or randoms_table.": (
                self.randoms_file or not any(key.startswith("randoms_") for key in given)
            ),
        }
        require(rules)

    @property
    def randoms_file(self) -> Path | None:
        """The file that holds their randoms, if any."""
        return self.randoms or (self.file if self.randoms_table else None)

    @property
    def files(self) -> list[Path | None]:
        """Every file that the section names."""
        mask = None if is_auto(self.footprint) else self.footprint
        return [self.file, self.randoms, mask, *self.veto]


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
    with open_table(source.file, "galaxies", source.table, source.select) as table:
        asked = ClusterFile(z=source.z, z_err=source.z_err, sigma_z=source.sigma_z, z_spec="none")
        found = redshift_columns(table, asked)
        found["weight"] = weight_column(table, "weight", source.weight, found)
        galaxies = read_points(table, source, found)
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
        with open_table(path, "galaxies", *place, prefix="randoms_") as table:
            z = table.find("randoms_z", source.randoms_z, usual.RANDOMS_REDSHIFT)
            weight = weight_column(table, "randoms_weight", source.randoms_weight, {})
            layout = replace(source, cuts=source.randoms_cuts)
            randoms = read_points(table, layout, {"z": z, "weight": weight})
        # They are many, and single precision places them to 0.1 arcsec.
        randoms = replace(randoms, ra=randoms.ra.astype("f4"), dec=randoms.dec.astype("f4"))
    if source.footprint:
        mask = source.map_file(source.footprint, "galaxies")
        footprint = footprint_for(galaxies, mask, source.veto)
    return GalaxySurvey(galaxies, randoms, footprint)
