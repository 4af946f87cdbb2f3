"""Add calibrated masses to a catalogue: `clustercal masses`."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits
from astropy.table import Table

from clustercal.arrays import FloatArray
from clustercal.catalogs import columns
from clustercal.catalogs.columns import Table as Source
from clustercal.catalogs.tables import file_format, open_bytes, open_table
from clustercal.catalogs.text import RADIAN, degrees_in
from clustercal.config import parse_config, recorded_section
from clustercal.counting.samples import bin_index
from clustercal.data import DataSet
from clustercal.errors import InputError
from clustercal.files import Outputs
from clustercal.halos.profiles import CRITICAL_OVERDENSITIES
from clustercal.inference.posterior import Settings
from clustercal.report.relation import Relation
from clustercal.report.results import Result, load_results
from clustercal.report.verdict import findings, require_quotable, rests_on_prior

# The bits of M200M_FLAG.
BEYOND_RICHNESS, BEYOND_REDSHIFT, NO_MASS, FROM_PRIOR = 1, 2, 4, 8
MAX_Z = 8.0  # A larger redshift is a catalogue's mark for a missing one.
BLIND_COLUMN = "M200M_BLIND"
COLUMNS = ("M200M", "M200M_ERR", "M200M_ERR_CALIBRATION", "M200M_FLAG")
# The masses in other definitions. SZ and X-ray catalogues often have an M500C of their own.
_CONVERTED = {name: f"{name.upper()}_NFW" for name in CRITICAL_OVERDENSITIES}
_FITTED = "M500C_FIT"
_ADDED = {*COLUMNS, BLIND_COLUMN} | {
    each.replace("M200M", mass) for mass in (*_CONVERTED.values(), _FITTED) for each in COLUMNS[:-1]
}
# Values that all lie this factor beyond the calibrated ones are in another unit.
_ANOTHER_UNIT = 30
# Without its unit, an angle would pass for degrees. The keys are sizes in degrees.
_ANGLES: dict[float | None, str] = {15: "h", RADIAN: "rad", 1 / 60: "arcmin", 1 / 3600: "arcsec"}
# astropy's name for the format of each suffix.
_FORMATS = dict.fromkeys((".fits", ".fit", ".fits.gz"), "fits")
_FORMATS |= {".csv": "ascii.csv", ".ecsv": "ascii.ecsv", ".txt": "ascii.commented_header"}
_FORMATS |= {".parquet": "parquet", ".hdf5": "hdf5", ".h5": "hdf5"}
# New columns, by name.
Added = dict[str, Any]


@dataclass(frozen=True)
class Columns:
    """The keys of [clusters] that say where a catalogue's richnesses and redshifts are."""

    table: str = ""
    richness: str = ""
    z: str = ""


def mass_columns(result: Result, relation: Relation, richness: FloatArray, z: FloatArray) -> Added:
    """Return the mean mass of each cluster in Msun, its total and calibration errors, and a flag.

    Each error is the mass times the standard deviation of its logarithm.
    """
    valid = (richness > 0) & np.isfinite(richness) & (z > 0) & (z < MAX_Z)
    richness, z = np.where(valid, richness, 1.0), np.where(valid, z, 0.0)
    found = relation.at(richness, z)
    mass = np.where(valid, np.exp(found.ln_mass), np.nan)
    flag = BEYOND_RICHNESS * (bin_index(richness, relation.richness_range) < 0)
    flag += BEYOND_REDSHIFT * (bin_index(z, relation.z_range) < 0)
    flag += FROM_PRIOR * rests_on_prior(result, richness, z)
    errors = mass * np.hypot(found.error, found.scatter), mass * found.error
    flag = np.where(valid, flag, NO_MASS).astype(np.int16)
    return dict(zip(COLUMNS, (mass, *errors, flag), strict=True))


def _typed(cells: Any, parsed: Any) -> Any:
    """Return a column of a text file as numbers, unless that would change what it says."""
    text = np.array([cell.strip() if isinstance(cell, str) else "" for cell in cells], dtype=str)
    blank = text == ""
    digits = np.strings.lstrip(text, "+-")
    whole = np.strings.isdecimal(digits)
    padded = whole & np.strings.startswith(digits, "0") & (digits != "0")
    if parsed.dtype.kind in "iuf" and not padded.any():
        filled = np.where(blank, "0", np.strings.replace(text, ",", "."))
        with suppress(ValueError, OverflowError):
            return np.ma.array(filled.astype(int if all(whole | blank) else float), mask=blank)
    return text


def _copy(path: Path, source: Source, wanted: Columns) -> Table:
    """Return every row and column as the file has it."""
    kind, names = file_format(path), [name for name in source.stored_names if name]
    if kind == "fits":
        # Whole, so that null values, columns of varying length and the header survive.
        hdu = int(wanted.table) if wanted.table.isdecimal() else wanted.table or None
        return Table.read(path, format="fits", hdu=hdu, unit_parse_strict="silent")
    if kind == "ecsv":
        with open_bytes(path) as file:
            return Table.read(file.read().decode("utf-8-sig").splitlines(), format="ascii.ecsv")
    cells = _whole(source, names)
    if kind == "text":
        with open_table(path, "clusters", wanted.table, verbatim=True) as text:
            cells = {k: _typed(v, cells[k]) for k, v in _whole(text, names).items()}
    units = {name: _ANGLES.get(degrees_in(source.units[name])) for name in names}
    cells = {name: columns.as_text(x) if x.dtype == object else x for name, x in cells.items()}
    return Table(cells, units={name: unit for name, unit in units.items() if unit})


def _whole(source: Source, names: Sequence[str]) -> dict[str, Any]:
    chunks = list(source.read(names))
    if not sum(len(chunk[names[0]]) for chunk in chunks):
        raise InputError(f"{source.path}: no rows in the table. Give a catalogue of clusters.")
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in names}


def _numbers(source: Source, key: str, given: str, names: columns.Names) -> FloatArray:
    name = source.need(key, given, names)
    values = columns.as_numbers(_whole(source, [name])[name]).astype(float)
    if values.ndim > 1 or not np.isfinite(values).any():
        raise InputError(
            f"{source.path}: column {name} does not hold one number in each row. Name the right "
            f"one with -p clusters.{key}=NAME."
        )
    if key == "richness":
        values[columns.sentinels(values)] = np.nan
        columns.refuse_logarithm(source, name, "-p clusters.richness=", values)
    return values


def _as_measured(wanted: Columns, path: Path, data: DataSet) -> Columns:
    """Fill in the columns that the measurement named, where the user now names none."""
    keys = recorded_section(data.config, "clusters")
    same_file = Path(keys.get("file", "")).name == path.name
    table = wanted.table or keys.get("table", "") * same_file
    with open_table(path, "clusters", table) as source:
        names = set(map(columns.plain, source.names))
    richness, z = (keys.get(key, "") for key in ("richness", "z"))
    # Another redshift will do, or another of the usual names for richness, but no other observable.
    needed = columns.plain(richness) in names or columns.plain(richness) not in columns.RICHNESS[0]
    has_z = names >= set(map(columns.plain, columns.formula_columns(z) or [z]))
    return Columns(table, wanted.richness or richness * needed, wanted.z or z * has_z)


def _require_same_unit(path: Path, richness: FloatArray, relation: Relation) -> None:
    low, high = relation.richness_range
    given = richness[richness > 0]
    if len(given) and not np.any((given > low / _ANOTHER_UNIT) & (given < high * _ANOTHER_UNIT)):
        raise InputError(
            f"{path}: its {relation.proxy.name} is near {np.median(given):.2g}, but was calibrated "
            f"from {low:.3g} to {high:.3g}. Convert it to that unit, or name the right column with "
            "-p clusters.richness=NAME."
        )


def _read(path: Path, wanted: Columns) -> tuple[Table, FloatArray, FloatArray]:
    """Return a whole catalogue, and its richnesses and redshifts."""
    with open_table(path, "clusters", wanted.table) as source:
        names = [name for name in source.names if name]
        if taken := [n for n in names if n.upper() in _ADDED or names.count(n) > 1]:
            raise InputError(
                f"{path}: the output would have two columns called {taken[0]}. Rename this one, or "
                "give the catalogue as it was before masses were added."
            )
        richness = _numbers(source, "richness", wanted.richness, columns.RICHNESS)
        z = _numbers(source, "z", wanted.z, columns.REDSHIFT)
        return _copy(path, source, wanted), richness, z


def _calibration(chain: Path, options: Settings, survey: int | None) -> tuple[Result, Relation]:
    result, *others = load_results([chain], options)
    if others:
        raise InputError(f"The files of {chain} hold different runs. Name one of them.")
    if not result.chain.converged:
        raise InputError(
            f"{chain} has not converged, so it gives no masses: {result.chain.problem}. Use a "
            "chain that has."
        )
    files = [each.posterior.data_file for each in result.surveys]
    if not 1 <= (number := (len(files) == 1) if survey is None else survey) <= len(files):
        listed = ", ".join(f"--survey {n} for {file}" for n, file in enumerate(files, 1))
        raise InputError(f"Say which of the surveys in {chain} the catalogue is: {listed}.")
    own = result.surveys[number - 1]
    if own.relation is None:
        raise InputError(
            f"The model of {chain} has no mass-richness relation. Use a chain of a pipeline that "
            "fits one, such as pipelines/mass_richness.ini."
        )
    require_quotable(result)
    return own, own.relation


def _format(output: Path) -> str:
    for suffix, name in _FORMATS.items():
        if output.name.lower().endswith(suffix):
            return name
    raise InputError(f"{output}: end its name with one of {', '.join(_FORMATS)}.")


def _outputs(output: Path, names: Sequence[str]) -> Outputs:
    """Refuse an output that would destroy something. `names` are the catalogue's columns."""

    def recognise(path: Path) -> bool:
        with suppress(InputError), open_table(path, "clusters") as earlier:
            return {*earlier.stored_names} - _ADDED == {*names} and {*COLUMNS} <= {*earlier.names}
        return False

    outputs = Outputs(output.parent, "masses", recognise=recognise, label=output.name)
    outputs.check([output.name])
    return outputs


def _write(table: Table, output: Path, outputs: Outputs, kind: str) -> None:
    options = {"path": "clusters", "serialize_meta": True} if kind == "hdf5" else {}
    if kind == "hdf5":
        table.convert_unicode_to_bytestring()
    with outputs.writing() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            table.write(scratch / output.name, format=kind, **options)
        except (ValueError, TypeError, fits.VerifyError) as error:
            raise InputError(
                f"{output}: this format cannot hold the catalogue's columns ({error}). Write "
                ".ecsv, or the catalogue's own format."
            ) from error


def _header(result: Result, origin: str) -> dict[str, Any]:
    """Return where the masses come from, the cosmology that they assume, and their scatter."""
    found = result.headline
    cosmology, slopes = found["cosmology"], found["slopes"]
    numbers = {
        "CAL_OM": cosmology["omega_m"],
        "CAL_SIG8": cosmology["sigma_8"],
        "CAL_H0": cosmology["h0"],
        "CAL_DOM": slopes["omega_m"],
        "CAL_DSIG": slopes["sigma_8"],
        "CAL_SCAT": found["scatter"],
    }
    text = (
        "; at Omega_m = {:.4g}, sigma_8 = {:.3f}, h = {:.4g}; slopes of ln M with ln Omega_m "
        "{:.2f} and with ln sigma_8 {:.2f}; scatter of ln M {:.2f}".format(*numbers.values())
    )
    known = {key: round(value, 4) for key, value in numbers.items() if np.isfinite(value)}
    return {"MASSCAL": ascii(origin)[1:-1] + text} | known


def run(
    chain: str | Path,
    catalog: str | Path,
    output: str | Path,
    overrides: Sequence[str] = (),
    definition: str | None = None,
    survey: int | None = None,
) -> None:
    """Write a copy of a catalogue with each row's mass, errors and flag.

    [The manual](report.md#masses) explains the new columns. The catalogue may be any table that a
    measurement reads, and is held in memory. The measurement's columns are remembered. Name others
    with `-p clusters.richness=NAME clusters.z=NAME`, and one table of several with
    `clusters.table`.

    The output's suffix sets its format: `.fits`, `.fits.gz`, `.csv`, `.ecsv`, `.txt`, `.parquet` or
    `.hdf5`. All but `.csv` and `.txt` have a header, with the cosmology (`CAL_OM`, `CAL_SIG8`,
    `CAL_H0`), the slopes of ln M with it (`CAL_DOM`, `CAL_DSIG`) and the scatter (`CAL_SCAT`).

    The calibrated range is that of the modelled bins, up to the richest cluster in them. Where a
    slope is fixed or set mostly by its prior, flag 8 marks the rows that are beyond a factor of
    1.65 in richness, or 8% in 1 + z, from the clusters' mean.

    `--definition M500c` adds `M500C_NFW` and its two errors, and `M200c` likewise. The conversion
    takes NFW halos with the concentrations of Duffy et al. (2008). It adds to the errors a 20%
    doubt in the mean concentration, and a scatter of 35%. A fit of an SZ relation gives its own
    M500c instead, as `M500C_FIT`.
    """
    chain, catalog, output = Path(chain), Path(catalog), Path(output)
    config = parse_config("", overrides, "-p")
    wanted = config.section("clusters", Columns)
    config.sections.pop("clusters", None)
    kind = _format(output)
    result, relation = _calibration(chain, config.settings, survey)
    table, richness, z = _read(catalog, _as_measured(wanted, catalog, result.posterior.data))
    outputs = _outputs(output, table.colnames)
    _require_same_unit(catalog, richness, relation)
    added = mass_columns(result, relation, richness, z)
    if definition:
        other = mass_columns(result, relation.converted(definition), richness, z)
        mass = _FITTED if relation.is_own(definition) else _CONVERTED[definition]
        added |= {name.replace("M200M", mass): other[name] for name in COLUMNS[:-1]}
    for name, values in added.items():
        table[name] = values
        table[name].unit = None if name == COLUMNS[-1] else "solMass"
    (low, high), (near, far) = relation.richness_range, relation.z_range
    ranges = f"{low:.4g} to {high:.4g} and z {near:g} to {far:g}"
    table.meta.update(_header(result, f"clustercal, from {chain.name}, for richness {ranges}"))
    if result.posterior.data.blind:
        table[BLIND_COLUMN] = True  # Not every format has a header.
    _write(table, output, outputs, kind)
    for finding in findings(result.whole or result):
        if finding.kind in ("caution", "headline"):
            print(finding.text)
    flag = added[COLUMNS[-1]]
    print(
        f"Wrote {len(table):,} rows to {output}. "
        f"The calibration holds for {relation.proxy.name} {ranges}:\n"
        f"{np.sum(flag == 0):>10,} rows lie within it (M200M_FLAG 0)\n"
        f"{np.sum(flag & BEYOND_RICHNESS > 0):>10,} are extrapolated in richness (1)\n"
        f"{np.sum(flag & BEYOND_REDSHIFT > 0):>10,} are extrapolated in redshift (2)\n"
        f"{np.sum(flag & FROM_PRIOR > 0):>10,} rest on a slope that its prior sets (8)\n"
        f"{np.sum(flag == NO_MASS):>10,} have no valid richness or redshift, and so no mass (4)\n"
        "A row's flag is the sum of those that apply."
    )
