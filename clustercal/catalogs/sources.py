"""Read a shear catalogue in pieces, with the columns and responses of the surveys."""

import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from glob import glob
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import numpy as np

from clustercal.arrays import BoolArray, FloatArray
from clustercal.catalogs import columns as usual
from clustercal.catalogs.columns import Columns, Names, Rows, Table, as_numbers, plain
from clustercal.catalogs.loading import weight_column
from clustercal.catalogs.tables import CACHED_ROWS, open_table
from clustercal.config import Between
from clustercal.counting.points import blocks
from clustercal.data import Dropped
from clustercal.errors import InputError

# Sources in memory at once. They take 300 MB.
PIECE_SIZE = 1 << 22
MAX_SOURCE_Z = 10.0  # No lensing survey has sources beyond this.
MAX_SOURCE_BINS = 20  # Tomographic bins. Each adds two parameters to a fit.
# Noise takes a measured shape beyond 1, but not this far. Failed fits and sentinels lie beyond.
_LARGEST_SHAPE = 4.0
_MOST_NZ_ROWS = 100_000  # A longer table of n(z) is some other file, such as a catalogue.
_HSC = "i_hsmshaperegauss"
_RA: Names = [*usual.RA, ["alpha_j2000", "i_ra", "coord_ra"]]
_DEC: Names = [*usual.DEC, ["delta_j2000", "i_dec", "coord_dec"]]
_SHAPES = ("e{}", "e_{}", "g{}", "gamma{}", "mcal_g{}", "gauss_g{}", _HSC + "_e{}")
_BIN: Names = [["bin", "z_bin", "zbin", "tomobin", "tomo_bin", "source_bin", "bhat", "hsc_y3_zbin"]]
# Columns that calibrate the shapes, in `plain` form.
_CALIBRATION = re.compile(r"r_?(11|22)|m|m_sel|e_?rms|rms_e|.*(respons|shear_bias|_1p$).*")


class Convention(NamedTuple):
    """What a survey's columns mean. A file is the survey's if it has all the columns in `marks`.

    With no `response`, the file has none. `lacks` is what the user must give as `m`. The `weight`
    and each of the `cuts` are used if the file has their column. The bin before `first_bin` holds
    the sources that the survey does not use.
    """

    survey: str
    marks: str
    response: str = ""
    lacks: str = ""
    weight: str = ""
    flip_e2: bool = False
    first_bin: int | None = None
    cuts: tuple[str, ...] = ()


_SIMULATED = "the bias from image simulations"
_METACAL_LACKS = f"{_SIMULATED}, plus the selection response over the mean R"
# From the sources of dsigma 1.2 and TXPipe. The first that matches is taken.
CONVENTIONS = (
    Convention("DES metacalibration", "r11 r22", "(r11 + r22) / 2", _METACAL_LACKS, first_bin=0),
    *(
        Convention(
            "TXPipe metacalibration",
            f"{g}1_1p {g}2_2p",
            f"({g}1_1p - {g}1_1m + {g}2_2p - {g}2_2m) / 0.04",  # sheared by +-0.01
            _METACAL_LACKS,
            "weight",
            first_bin=0,
            cuts=("flags == 0", "mcal_flags == 0"),
        )
        for g in ("g", "mcal_g")
    ),
    Convention(
        "HSC",
        f"{_HSC}_derived_rms_e",
        f"2 * (1 - {_HSC}_derived_rms_e**2) * (1 + {_HSC}_derived_shear_bias_m)",
        "the bias from the cuts on resolution and magnitude",
        f"{_HSC}_derived_weight",
        flip_e2=True,
        first_bin=1,
        cuts=("b_mode_mask == T",),
    ),
    Convention("KiDS", "e1 e2 tomobin", "1", _SIMULATED, first_bin=1),
    Convention("KiDS", "e1 e2 z_b", "1", _SIMULATED),
    Convention(
        "Rubin object table",
        f"{_HSC}_e1",
        flip_e2=True,
        cuts=("refextendedness == 1", f"{_HSC}_flag == F"),
    ),
    # It lists each galaxy five times, of which four are sheared on purpose.
    Convention(
        "Rubin metadetection",
        "gauss_g1",
        cuts=("metastep == ns", "is_primary == T", "gauss_flags == 0"),
    ),
    *(
        Convention("dsigma", f"e_1 w m {marks}", f"{response} * (1 + m)", first_bin=0)
        for marks, response in (
            ("r_11 r_22", "(r_11 + r_22) / 2"),
            ("e_rms m_sel", "2 * (1 - e_rms**2) * (1 + m_sel)"),
        )
    ),
)
_PLAIN_SHEARS = Convention("", "", "1")


@dataclass(frozen=True)
class ShearFiles:
    """The section [shear]: the sources, from which the lensing profiles are measured.

    The columns of DES, HSC, KiDS and Rubin are found unasked. Any column may be a formula.
    """

    file: tuple[Path, ...] = ()
    """The catalogue: one file or several, or a pattern such as `tiles/*.fits`."""
    table: str = ""
    """Where a file has several tables: the name or number of one, or its HDF5 group."""
    select: str = ""
    """An HDF5 dataset that lists the rows to use."""
    cuts: str = ""
    """Comparisons that a row must pass, as for clusters. A survey's usual flags are added."""
    angle_unit: Literal["degree", "radian"] | None = None
    """`degree` or `radian`, for a file that states no unit."""
    ra: str = ""
    """Column of right ascension."""
    dec: str = ""
    """Column of declination."""
    e1: str = ""
    """Column of the first component of the shape, which is positive for a stretch east-west."""
    e2: str = ""
    """Column of the second, which is positive from south-east to north-west, as in TreeCorr."""
    flip_e1: bool = False
    """Change the sign of e1."""
    flip_e2: bool | None = None
    """Change the sign of e2. Unset, that is done for the columns of HSC and Rubin's objects."""
    weight: str = ""
    """Column of the weights, or `none`."""
    response: str = ""
    """The mean shape per unit of shear: a column, a formula or one number. Unset, it is the
    survey's, or 1 for a file with no column that looks like a calibration."""
    m: Annotated[tuple[float, ...], Between(-0.5, 0.5)] = ()
    """The multiplicative bias that the response lacks: one value, or one for each bin."""
    m_error: Annotated[tuple[float, ...], Between(0, 0.5)] = (0.01,)
    """The width of its Gaussian prior, which `init --data` gives to each bin's `[lensing] m_I`."""
    z: str = ""
    """Column of each source's redshift, which is taken as true. For photo-zs, prefer `nz`."""
    nz: Path | None = None
    """In place of `z`: the weighted distribution of true redshifts, as a table of `z` or `z_mid`,
    and `bin1`, `bin2` and so on, or `n`."""
    nz_table: str = ""
    """Where that file has several tables, the one to use: `nz_source` in a twopoint file."""
    bin: str = ""
    """With several distributions: the column of each source's tomographic bin."""
    first_bin: Literal["0", "1"] | None = None
    """The number by which that column calls the first bin. Unset, it is the survey's, or else 1."""
    z_error: Annotated[tuple[float, ...], Between(0, 0.2)] = (0.015,)
    """The same for `[lensing] dz_I`, a shift of all the redshifts or of each bin's."""
    z_gap: Annotated[float, Between(0, 2)] = 0.1
    """A source, or a bin's mean, must lie this far in redshift behind a cluster."""
    randoms: Annotated[int, Between(1, 1000)] = 20
    """The most random points stacked for each cluster. They add 1 / this to the variance, and the
    time goes as their number."""

    def __post_init__(self) -> None:
        if self.z and self.nz:
            raise InputError("[shear] has both z and nz. Keep one.")
        if self.bin and not self.nz:
            raise InputError("[shear] bin needs the bins' redshift distributions. Set nz.")

    @property
    def files(self) -> list[Path]:
        """Every file of sources, with patterns expanded. One that matches nothing stays."""
        found: list[Path] = []
        for path in self.file:
            matches = [] if Path(path).exists() else sorted(glob(str(path)))  # noqa: PTH207
            found += [Path(name) for name in matches] or [path]
        if len({path.resolve() for path in found}) < len(found):
            raise InputError("[shear] file names a file twice. Name each once.")
        return found

    def for_each_bin(self, key: str, n_bins: int) -> FloatArray:
        """Return `m`, `m_error` or `z_error`, with a value for each bin."""
        if len(values := getattr(self, key) or (0.0,)) not in (1, n_bins):
            raise InputError(f"[shear] {key} needs one value, or one for each of {n_bins} bins.")
        return np.broadcast_to(values, n_bins)


class Distributions(NamedTuple):
    """The `share` of each tomographic bin's sources at each redshift `z`, indexed [bin, z]."""

    z: FloatArray
    share: FloatArray


def read_distributions(path: Path, table_name: str) -> Distributions:
    """Read n(z) as twopoint files and dsigma have it, or from a plain table."""
    with open_table(path, "shear", table_name, prefix="nz_") as table:
        by_name = {plain(name): name for name in table.names}
        z_name = next((by_name[x] for x in ("z_mid", "z", "redshift") if x in by_name), None)
        matches = filter(None, (re.fullmatch(r"(?:bin|nz?)_?(\d*)", name) for name in by_name))
        names = [by_name[x[0]] for x in sorted(matches, key=lambda x: int(x[1] or 0))]
        if not (z_name and names):
            raise InputError(
                f"{path}: needs a column z or z_mid, and bin1, bin2 and so on or n, but has "
                f"{', '.join(table.names)}. Rename them."
            )
        columns = table.whole([z_name, *names], _MOST_NZ_ROWS).values()
    z, *density = np.column_stack([as_numbers(each) for each in columns]).T.astype(float)
    if not (len(z) > 1 and np.all(np.diff(z) > 0) and 0 <= z[0] < z[-1] <= 20):
        raise InputError(
            f"{path}: needs 2 to {_MOST_NZ_ROWS:,} rows, and in each {z_name} must be a number "
            "from 0 to 20, above the one before. Mend it."
        )
    share = np.array(density) * np.gradient(z)
    if not (np.isfinite(share).all() and np.all(share.sum(axis=1) > 0)):
        raise InputError(f"{path}: each n(z) must be finite, with a positive sum. Mend it.")
    if len(share) > MAX_SOURCE_BINS:
        raise InputError(f"{path}: has over {MAX_SOURCE_BINS} bins. Merge some.")
    return Distributions(z, share / share.sum(axis=1, keepdims=True))


@dataclass
class SourceReader:
    """Reads the files in turn. With no `n_bins`, each source has its own redshift.

    Once `pieces` has ended, `note` and `dropped` say how they were read, and `shapes` holds the
    column of e1 and of e2, each with whether it was flipped.
    """

    source: ShearFiles
    n_bins: int = 0
    note: str = ""
    shapes: tuple[tuple[str, bool], ...] = ()
    dropped: list[Dropped] = field(default_factory=list)

    def pieces(self) -> Iterator[Iterator[Columns]]:
        """Yield the chunks of each piece, which has under `PIECE_SIZE` + `CACHED_ROWS` sources.

        Where the pieces end depends on the files alone.
        """

        def numbered() -> Iterator[tuple[int, Columns]]:
            before = 0
            for chunk in chain.from_iterable(map(self.chunks, self.source.files)):
                for rows in blocks(len(chunk["ra"]), CACHED_ROWS):
                    part = {key: column[rows] for key, column in chunk.items()}
                    yield before // PIECE_SIZE, part
                    before += len(part["ra"])

        return ((chunk for _, chunk in own) for _, own in groupby(numbered(), itemgetter(0)))

    def chunks(self, path: Path) -> Generator[Columns, None, None]:
        """Yield runs of one file's ra, dec, e1, e2, weight, response, bin (from 0) and any z."""
        source = self.source
        with open_table(path, "shear", source.table, source.select) as table:
            convention = _convention(table, source)
            names, unit = self._columns(table, convention), source.angle_unit
            response = _constant(source.response or convention.response)
            self._describe(path, convention, {"response": str(response)} | names)
            first_bin = convention.first_bin if source.first_bin is None else int(source.first_bin)
            cuts = _cuts(table, source.cuts, convention)
            for rows in table.rows([*names.values()], cuts):
                # Surveys keep their failed fits, with no weight and with sentinels for shapes.
                if weight := names.get("weight"):
                    keep = rows.checked(weight, 0, 1e20, "a weight of 0 or more") > 0
                    rows = self._kept(rows, keep, "have no weight")
                if "bin" in names and first_bin is not None and first_bin == convention.first_bin:
                    keep = as_numbers(rows.columns[names["bin"]]) != first_bin - 1
                    rows = self._kept(rows, keep, "are in no bin")
                if not len(rows.numbers):
                    continue
                chunk = usual.positions(rows, names["ra"], names["dec"], source.angle_unit)
                # A later run of a sorted file may lie in a corner, and so look like radians.
                in_degrees = abs(chunk["ra"]).max() > 7 or abs(chunk["dec"]).max() > 2
                usual.to_radians(table, {names[key]: chunk[key] for key in chunk}, unit)
                unit = "degree" if in_degrees and not unit else unit
                chunk |= self._quantities(rows, names, first_bin)
                for key, value in (("weight", 1.0), ("response", response), ("bin", 0)):
                    if key not in chunk:
                        chunk[key] = np.full(len(rows.numbers), value)
                for key, (_, is_flipped) in zip(("e1", "e2"), self.shapes, strict=True):
                    chunk[key] = -chunk[key] if is_flipped else chunk[key]
                yield chunk
            self.dropped += table.dropped

    def _describe(self, path: Path, convention: Convention, used: dict[str, str]) -> None:
        """Set `shapes` and `note`, which must be the same for every file."""
        source = self.source
        flip_e2 = convention.flip_e2 if source.flip_e2 is None else source.flip_e2
        self.shapes = (used["e1"], source.flip_e1), (used["e2"], flip_e2)
        used |= {f"e{k}": f"-({name})" for k, (name, flip) in enumerate(self.shapes, 1) if flip}
        note = ", ".join(f"{key} = {name}" for key, name in used.items())
        note = f"Sources{f' ({convention.survey})' * bool(convention.survey)}: {note}"
        if self.note not in ("", note):
            raise InputError(
                f"{path}: would be read otherwise than {source.files[0]}. {note}. Name the "
                "columns in [shear], or give files that are alike."
            )
        self.note = note

    def _kept(self, rows: Rows, keep: BoolArray, fault: str) -> Rows:
        if not keep.all():
            self.dropped.append(Dropped(int(np.sum(~keep)), f"shear {fault}"))
        return rows.select(keep)

    def _columns(self, table: Table, convention: Convention) -> dict[str, str]:
        source = self.source
        wanted: dict[str, Names] = {"ra": _RA, "dec": _DEC}
        wanted |= {f"e{k}": [[form.format(k)] for form in _SHAPES] for k in (1, 2)}
        if self.n_bins > 1 or source.bin:
            wanted["bin"] = _BIN
        elif not self.n_bins:
            wanted["z"] = [["z", "redshift", "z_source", "z_s"]]
            if not table.find("z", source.z, wanted["z"]):
                raise InputError(
                    f"{table.path}: no z column among {', '.join(table.names)}. Set [shear] z to "
                    "its name, [shear] nz to a table of n(z), or [lensing] source_z to one plane."
                )
        names = {key: table.need(key, getattr(source, key), wanted[key]) for key in wanted}
        if _constant(response := source.response or convention.response) is None:
            names["response"] = table.need("response", response)
        taken = {x: table.find("", x) for x in usual.formula_columns(response)} | names
        usual_weight = convention.weight * (convention.weight in table.plain_names)
        weight = weight_column(table, "weight", source.weight or usual_weight, taken)
        return names | ({"weight": weight} if weight else {})

    def _quantities(self, rows: Rows, names: dict[str, str], first_bin: int | None) -> Columns:
        first = 1 if first_bin is None else first_bin
        last = first + self.n_bins - 1
        other_count = f"(if they count from {1 - first}, set [shear] first_bin = {1 - first})"
        shape = (-_LARGEST_SHAPE, _LARGEST_SHAPE, f"a shape within +-{_LARGEST_SHAPE:g}")
        limits = {
            "e1": shape,
            "e2": shape,
            "weight": (0, np.inf, "a weight"),
            "response": (-1e3, 1e3, "a response"),
            "z": (0, MAX_SOURCE_Z, f"a redshift from 0 to {MAX_SOURCE_Z:g}"),
            "bin": (first, last, f"a bin from {first} to {last} {other_count}"),
        }
        given = {key: rows.checked(names[key], *limits[key]) for key in limits if key in names}
        found = {key: np.asarray(values, np.float64) for key, values in given.items()}
        if "bin" in found:
            rows.refuse(names["bin"], found["bin"] % 1 != 0, "a whole number")
            found["bin"] = (found["bin"] - first).astype(int)
        return found


def _cuts(table: Table, given: str, convention: Convention) -> str:
    """Add the survey's cuts to the user's, except on columns that those name."""
    free = table.plain_names - set(re.findall(r"\w+", given.lower()))
    return ", ".join([given, *(cut for cut in convention.cuts if cut.split()[0] in free)])


def _constant(response: str) -> float | None:
    """Return the response if it is one number."""
    try:
        value = float(response)
    except ValueError:
        return None
    if not 0.1 <= value <= 3:
        raise InputError(
            f"[shear] response = {response}. Give a column, or a number from 0.1 to 3."
        )
    return value


def _convention(table: Table, source: ShearFiles) -> Convention:
    """Find whose columns these are. Refuse a calibration that would be left out in silence."""
    names = table.plain_names
    found = next((x for x in CONVENTIONS if names >= set(x.marks.split())), _PLAIN_SHEARS)
    if table.group.endswith("unsheared") and table.selected is None and not source.cuts:
        raise InputError(
            f"{table.path}: {table.group} holds every detection, and DES calibrates only some. "
            "Give DESY3_indexcat.h5, which lists those, or set [shear] select or cuts."
        )
    if source.response:
        return found
    if not found.response:
        raise InputError(
            f"{table.path}: a {found.survey} catalogue does not hold the response of its shapes "
            "to shear. Set [shear] response to the sample's, from the sheared catalogues or "
            "from image simulations."
        )
    unused = sorted(filter(_CALIBRATION.fullmatch, names))
    if unused and found.response == "1":
        raise InputError(
            f"{table.path}: has what may be calibrations, which would be left unused: "
            f"{', '.join(unused)}. Set [shear] response to a formula such as 1 + m or "
            "(R_11 + R_22) / 2; for distortions, as HSC's are, 2 * (1 - e_rms**2) * (1 + m); or "
            "to 1 if the shapes are calibrated."
        )
    if found.lacks and not source.m:
        raise InputError(
            f"{table.path}: has the columns of {found.survey}, whose response lacks "
            f"{found.lacks}. Set [shear] m to that, for each bin; or to 0."
        )
    return found
