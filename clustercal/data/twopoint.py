"""A data set as a CosmoSIS twopoint FITS file.

`clustercal measure` writes this file. It holds everything that a fit needs, and no catalogue rows
unless it is `unbinned`.
The `twopoint` package reads its first three tables, and `clustercal.read_datavector` reads all.

In the file, samples count from 1: richness runs fastest, then the split column, then the slice. In
Python they count from 0, and angles and areas are in radians and steradians. Rows of w(theta) go by
slice, then by pair (1,1), (1,2) ... (2,2) ..., then by angle. Fitted rows between slices come last.
A statistic that was not measured is absent from the file, and `None` in Python.

A reader ignores extensions that it does not know. It refuses a file of a later format, one that is
cut short, and another code's twopoint file, which lacks the richnesses.

### Primary header

- `CLCALFMT`, `CLCALVER`: the format's version, which is 3, and clustercal's.
- `NEXTEND`: the number of extensions.
- `AREA`, `AREAERR`: the effective area and its error in square degrees, if known.

Text is kept in numbered cards, such as `ORG00001`. To read it, join them and undo the
percent-encoding.

- `ORG`: the origin of the data.
- `CFG`: the config, with its overrides.
- `CUT`: a line for each reason that rows were dropped, starting with their number.
- `NOT`: the cautions that the measurement printed.
- `SPL`: the column that splits the samples.

### w(theta) and the samples

- `COVMAT`: the [covariance](model.md#covariance) of `wtheta` that fits use, as an image.
- `wtheta`: `BIN1`, `BIN2`, `ANGBIN` (from 0), `VALUE`, `ANG`, `ANGLEMIN`, `ANGLEMAX` (arcmin),
  `NPAIRS`, the `RANDOM_SHARE` of all pairs of randoms, and each patch's `INFLUENCE` on the value.
  `ROUGH` marks any rows for which `COVMAT` holds only a rough variance: leave them out of a fit.
  The cards `COVMETH` and `NPATCH` say how the covariance was made; 0 patches means that it has no
  sampling noise.
- `nz_cluster`: each sample's density in true redshift, as `Z_LOW`, `Z_MID`, `Z_HIGH`, `BIN1` and so
  on. It is for other codes. A file in which it disagrees with `WINDOWS` is refused.
- `SAMPLES`: a row for each sample, with its `NAME`; `Z_BIN`, `RICHNESS_BIN` and `SPLIT_BIN` (0 if
  not split); their edges `Z_MIN`, `Z_MAX`, `RICHNESS_MIN`, `RICHNESS_MAX`, `SPLIT_MIN` and
  `SPLIT_MAX`; `COUNT` and `MEAN_WEIGHT`.
- `NODES`: a few weighted points that stand for each sample's clusters, as the arrays `RICHNESS`,
  `Z`, `WEIGHT` and `DELTA`. The clusters' mean of a smooth f(richness, z) is the sum of `WEIGHT` f,
  and that of Delta f is the sum of `DELTA` f. Single weights may be negative.
- `WINDOWS`: each sample's n(z), as the arrays `Z_LOW`, `Z_HIGH`, `SIGMA` and `WEIGHT`. They are
  top-hats in observed redshift, each with its Gaussian photo-z error.

### Other statistics

- `LINE_OF_SIGHT_ROWS`: xi(R, pi), as arrays over its rows, with samples from 0 and lengths in
  comoving Mpc.
- `LINE_OF_SIGHT`: its jackknife errors.
- `LINE_OF_SIGHT_FACTORS`: the factors of its analytic covariance, with two matrices in SciPy's CSR
  form.
- `LINE_OF_SIGHT_REDSHIFTS`: what spectra show of the photo-z errors.
- `JACKKNIFE_COVMAT`: the jackknife of w(theta), where `COVMAT` is analytic. In Python it is
  `data.wtheta.with_jackknife()`. Format 1 had the jackknife in `COVMAT`, and the other in
  `ANALYTIC_COVMAT`.
- `CROSS_SLICES`: correlations between slices that are not fitted, laid out as `wtheta`.
  `CROSS_COVMAT` is their covariance, and `JOINT_COVMAT` that of `wtheta` (rows) with them.
- `CELLS`: a row for each equatorial NEST `PIXEL` of the card `NSIDE`. For each sample it has the
  `COUNTS` and the `SHARE` of its randoms. For each slice it has the cell's `KIND`: 1 to 5 by rising
  coverage, or 0 if the cell is not used.
- `CELL_GEOMETRY`: a row for each slice. `SEPARATIONS`, by kind and angle, is the histogram over
  `THETA_EDGES` of pairs of randoms in one cell. `NOISE`, by kind, is the clusters per random.
  `REDUNDANCY` [divides the log likelihood](joint.md#counts-in-cells).
- `CELL_VARIANCE`: only of a simulation without noise, the true variance by kind and sample.
- `GALAXIES`, `GALAXIES_WINDOW`: each slice's galaxies, which rows number on after the samples.
- `GALAXY_WTHETA`: w(theta) of clusters and galaxies, with one covariance.
- `PROFILES`: DeltaSigma in Msun/pc^2, with its annuli in Mpc, covariance and assumed cosmology.
- `PROFILES_STACKS...`: each stack's bin, nodes, sources and boost factors.
- `STACKED`: a row for each statistic of your own, with its `NAME` and the arrays `SAMPLE`,
  `ELEMENT` (both from 0), `VALUE` and `COVARIANCE`.

### The survey

- `SLICE_AREAS`: each slice's `AREA` in square degrees, where the depth varies.
- `AREA_CURVE`: the effective `AREA` in steradians against `Z`.
- `COMPLETENESS`: the `CHANCE` that a cluster is found, on a grid of `Z` and `RICHNESS`.
- `PATCHES`: the jackknife patches' centres `RA` and `DEC` and their typical `SIZE`, in radians.
- `MAPS`: coarse maps in the NEST pixels `PIXEL` at `NSIDE`. They give the weight of the `RANDOMS`
  over that in a typical pixel, and the number of `CLUSTERS`.
- `TRENDS`: a row for each observing condition. It has the density against its `VALUE`, `BEFORE` and
  `AFTER` weighting, with errors, chi-squared and the fitted `SLOPE`.
- `ABUNDANCES`: a row for each `REGION` and slice, with the `COUNTS` between `RICHNESS_EDGES` and
  the `RELATIVE_AREA`.
- `DELTA`, `SZ_DELTA`: the `MEAN` of Delta, its `ERROR` and its histogram against richness, for all
  clusters and for the SZ sample.
- `PROXY`: the observable's `PIVOT`, `PIVOT_Z`, `SELECTION`, `LABEL` and `COUNTS_GALAXIES`. Without
  this table it is a richness, with the pivot at 35 and 0.25.
- `TRUTH`: a mock's parameters, by `NAME` (`section--name`) and `VALUE`.
- `SURVEY`: one row of further fields, such as the `RICHEST` cluster, the `COLUMNS` that were read,
  and why any sample is `INCOMPLETE`. `LIMIT`, `NOISE` and `UNBINNED` hold [those](gas.md).
- `DATASET`: one row of further fields, such as the `SHOT_NOISE` between samples. Arrays are flat,
  with a matrix's shape in a column `..._SHAPE`.
"""

import json
import re
import string
from collections.abc import Collection, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints
from urllib.parse import quote, unquote

import numpy as np
from astropy.io import fits
from numpy.typing import NDArray
from scipy.sparse import csr_array

from clustercal.arrays import SQUARE_DEGREE, FloatArray, midpoints
from clustercal.data.dataset import STORAGE, DataSet, check_datavector
from clustercal.data.samples import Nodes, Sample, Window, nz, nz_edges
from clustercal.data.survey import Dropped, Survey
from clustercal.errors import InputError
from clustercal.version import VERSION

FORMAT_VERSION = 3  # of the files that we write. All earlier ones must still open.
# The fields that have a layout of their own. All others go through `record_tables`.
_DATASET_LAID_OUT = {"samples", "config", "origin", "truth", "survey"}
_DATASET_LAID_OUT |= {name for each in STORAGE.values() for name in each.fits_fields}
_SURVEY_LAID_OUT = {"area", "area_error", "slice_areas", "split", "dropped", "notes"}


def to_hdus(data: DataSet) -> fits.HDUList:
    """Lay out a data set."""
    statistics = [hdu for each in STORAGE.values() for hdu in each.to_fits(data)]
    hdus = [
        *statistics[:2],  # A twopoint file starts with its covariance, its rows and its n(z).
        _nz_table(data.samples),
        *statistics[2:],
        _samples_table(data.samples),
        *record_tables("NODES", [sample.nodes for sample in data.samples]),
        *record_tables("WINDOWS", [sample.window for sample in data.samples]),
        *_optional_hdus(data),
        *record_tables("SURVEY", [data.survey], _SURVEY_LAID_OUT, prefix=""),
        *record_tables("DATASET", [data], _DATASET_LAID_OUT, prefix=""),
    ]
    return fits.HDUList([_primary(data, len(hdus)), *hdus])


def from_hdus(hdus: fits.HDUList, path: str | Path) -> DataSet:
    """Read what `to_hdus` laid out, now or in an earlier format. `path` starts error messages."""
    _check_format(hdus, path)
    truth = hdus["TRUTH"].data if "TRUTH" in hdus else []
    [others] = read_fields(hdus, "DATASET", DataSet, _DATASET_LAID_OUT, prefix="")
    for storage in STORAGE.values():
        others |= storage.from_fits(hdus)
    data = DataSet(
        **others,
        samples=_samples(hdus),
        config=get_text(hdus[0].header, "CFG"),
        origin=get_text(hdus[0].header, "ORG"),
        truth={unescape(row["NAME"]): float(row["VALUE"]) for row in truth},
        survey=_survey(hdus),
    )
    check_datavector(data, str(path))
    _check_nz(hdus["nz_cluster"].data, data, path)
    return data


def _primary(data: DataSet, n_extensions: int) -> fits.PrimaryHDU:
    hdu = fits.PrimaryHDU()
    header, survey = hdu.header, data.survey
    header["CLCALFMT"] = (FORMAT_VERSION, "version of the clustercal data vector format")
    header["CLCALVER"] = (VERSION, "version of clustercal")
    header["NEXTEND"] = (n_extensions, "number of extensions")
    if survey.area is not None:
        header["AREA"] = (survey.area / SQUARE_DEGREE, "[deg2] effective area")
        header["AREAERR"] = (survey.area_error / SQUARE_DEGREE, "[deg2] its standard deviation")
    put_text(header, "ORG", data.origin)
    put_text(header, "CFG", data.config)
    put_text(header, "SPL", survey.split)
    put_text(header, "CUT", "".join(f"{d.count} {_one_line(d.reason)}" for d in survey.dropped))
    put_text(header, "NOT", "".join(map(_one_line, survey.notes)))
    return hdu


def _one_line(text: str) -> str:
    return " ".join(text.splitlines()) + "\n"


def _nz_table(samples: Sequence[Sample]) -> fits.BinTableHDU:
    edges = nz_edges(samples)
    columns = {"Z_LOW": edges[:-1], "Z_MID": midpoints(edges), "Z_HIGH": edges[1:]}
    columns |= {f"BIN{i}": nz(sample, edges) for i, sample in enumerate(samples, start=1)}
    hdu = table("nz_cluster", columns)
    hdu.header.update({"NZDATA": True, "NBIN": len(samples), "NZ": len(edges) - 1})
    return hdu


def _samples_table(samples: Sequence[Sample]) -> fits.BinTableHDU:
    columns: dict[str, Any] = {
        "NAME": [s.name for s in samples],
        "Z_BIN": [s.slice_index + 1 for s in samples],
        "RICHNESS_BIN": [s.richness_index + 1 for s in samples],
        "SPLIT_BIN": [0 if s.split_index is None else s.split_index + 1 for s in samples],
    }
    for name in ("Z", "RICHNESS", "SPLIT"):
        ranges = np.array([getattr(s, f"{name.lower()}_range") for s in samples], dtype=float)
        columns[f"{name}_MIN"], columns[f"{name}_MAX"] = ranges.T
    columns["COUNT"] = [s.count for s in samples]
    columns["MEAN_WEIGHT"] = [float(s.mean_weight) for s in samples]
    return table("SAMPLES", columns)


def _optional_hdus(data: DataSet) -> list[fits.BinTableHDU | fits.ImageHDU]:
    hdus = []
    if data.truth:
        values = np.array(list(data.truth.values()), dtype=float)
        hdus.append(table("TRUTH", {"NAME": list(map(escape, data.truth)), "VALUE": values}))
    if areas := data.survey.slice_areas:
        hdus.append(table("SLICE_AREAS", {"AREA": np.array(areas) / SQUARE_DEGREE}))
    return hdus


def _check_format(hdus: fits.HDUList, path: str | Path) -> None:
    header = hdus[0].header
    if "CLCALFMT" not in header:
        twopoint = any(hdu.header.get("2PTDATA") for hdu in hdus)
        raise InputError(
            f"{path}: a {'twopoint' if twopoint else 'FITS'} file that clustercal did not write "
            f"(it holds {', '.join(hdu.name or 'a table' for hdu in hdus)}). A fit needs the "
            "clusters' richnesses and redshifts too: make the file with `clustercal measure`."
        )
    if header["CLCALFMT"] > FORMAT_VERSION:
        raise InputError(
            f"{path}: format {header['CLCALFMT']}, written by clustercal {header['CLCALVER']}; "
            f"this is {VERSION}, which reads up to format {FORMAT_VERSION}. Upgrade clustercal."
        )
    if len(hdus) <= header["NEXTEND"]:
        raise EOFError(f"{len(hdus) - 1} of its {header['NEXTEND']} extensions are there")
    for hdu in hdus:
        _ = hdu.data


def _check_nz(rows: fits.FITS_rec, data: DataSet, path: str | Path) -> None:
    edges = np.append(rows["Z_LOW"], rows["Z_HIGH"][-1])
    on_grid = np.allclose(rows["Z_MID"], midpoints(edges), rtol=0, atol=1e-7)
    for number, sample in enumerate(data.samples, start=1):
        expected = nz(sample, edges)
        if not (on_grid and np.allclose(rows[f"BIN{number}"], expected, 0, 1e-5 * expected.max())):
            raise InputError(
                f"{path}: nz_cluster BIN{number} disagrees with the table WINDOWS, from which it "
                "was written. Fits use WINDOWS, so an edit to nz_cluster would have no effect. "
                "Measure again with the redshifts or errors ([clusters] sigma_z) that you want."
            )


def _samples(hdus: fits.HDUList) -> tuple[Sample, ...]:
    nodes, windows = read_records(hdus, "NODES", Nodes), read_records(hdus, "WINDOWS", Window)
    return tuple(
        Sample(
            slice_index=int(row["Z_BIN"]) - 1,
            richness_index=int(row["RICHNESS_BIN"]) - 1,
            z_range=(float(row["Z_MIN"]), float(row["Z_MAX"])),
            richness_range=(float(row["RICHNESS_MIN"]), float(row["RICHNESS_MAX"])),
            count=row["COUNT"].item(),
            nodes=its_nodes,
            window=window,
            split_index=int(row["SPLIT_BIN"]) - 1 if row["SPLIT_BIN"] else None,
            split_range=(float(row["SPLIT_MIN"]), float(row["SPLIT_MAX"])),
            mean_weight=float(row["MEAN_WEIGHT"]),
        )
        for row, its_nodes, window in zip(hdus["SAMPLES"].data, nodes, windows, strict=True)
    )


def _survey(hdus: fits.HDUList) -> Survey:
    [others] = read_fields(hdus, "SURVEY", Survey, _SURVEY_LAID_OUT, prefix="")
    header = hdus[0].header
    areas = hdus["SLICE_AREAS"].data["AREA"] if "SLICE_AREAS" in hdus else []
    cuts = (line.split(" ", 1) for line in get_text(header, "CUT").splitlines())
    return Survey(
        **others,
        area=header["AREA"] * SQUARE_DEGREE if "AREA" in header else None,
        area_error=header.get("AREAERR", 0.0) * SQUARE_DEGREE,
        slice_areas=tuple(float(area) * SQUARE_DEGREE for area in areas),
        split=get_text(header, "SPL"),
        dropped=tuple(Dropped(int(count), reason) for count, reason in cuts),
        notes=tuple(get_text(header, "NOT").splitlines()),
    )


# --------------------------------------------------------------------------------------------------
# Any text, and any dataclass of arrays, in the few forms that FITS allows.
#
# A field may be a number, a boolean, text, an array of any shape, a sparse square matrix, a tuple
# of numbers or texts, a dictionary of them, another such dataclass or a tuple of those. Any may be
# ``| None = None``. A tuple of dataclasses needs the default ``()``. A field that has been renamed
# gives the name that files know as ``metadata={"column": NAME}``.

# An apostrophe would be doubled in a card, and a final ampersand means "continued".
_PLAIN = " " + "".join(sorted(set(string.punctuation) - set("%'&")))
_FORMS = {"b": "L", "i": "K", "u": "K", "f": "D"}
_HALF_FORMS = {"i4": "J", "f4": "E"}
# The suffixes of a sparse matrix's columns, with SciPy's names for them.
_SPARSE = (("", "data"), ("_INDICES", "indices"), ("_INDPTR", "indptr"))


def escape(text: str) -> str:
    """Percent-encode all that FITS cannot hold, which includes a final space."""
    return _keep_final_space(quote(text, safe=_PLAIN, errors="surrogatepass"))


def unescape(text: str) -> str:
    """Undo `escape`."""
    return unquote(text, errors="surrogatepass")


def _keep_final_space(text: str) -> str:
    return re.sub(" $", "%20", text)


def put_text(header: fits.Header, prefix: str, text: str) -> None:
    """Write text of any length as the cards PREFIX00001 ..., starting one for each line."""
    lines = map(escape, text.splitlines(keepends=True))
    pieces = (piece for line in lines for piece in re.findall(".{1,66}", line))
    for number, piece in enumerate(pieces, start=1):
        header.append((f"{prefix}{number:05d}", _keep_final_space(piece)), end=True)


def get_text(header: fits.Header, prefix: str) -> str:
    """Read what `put_text` wrote."""
    cards = (card for card in header.cards if re.fullmatch(prefix + r"\d{5}", card.keyword))
    return unescape("".join(card.value for card in cards))


def narrowed(array: NDArray[Any]) -> NDArray[Any]:
    """Return numbers in four bytes each, if that changes none of them."""
    with np.errstate(over="ignore"):
        half = array.astype(f"{array.dtype.kind}4") if array.itemsize == 8 else array
    return half if np.array_equal(half, array) else array


def table(name: str, columns: dict[str, Any]) -> fits.BinTableHDU:
    """Return a binary table whose EXTNAME keeps its letter case, as twopoint readers need."""
    arrays = [np.asarray(values) for values in columns.values()]
    layout = [(n, a.dtype, a.shape[1:]) for n, a in zip(columns, arrays, strict=True)]
    hdu = fits.BinTableHDU(np.rec.fromarrays(arrays, layout))
    hdu.header["EXTNAME"] = name
    return hdu


def _saved_fields(kind: type, skip: Collection[str]) -> list[tuple[str, str, Any, type | None]]:
    """Return each field's name and column, its type less ``| None``, and any dataclass in it."""
    hints, found = get_type_hints(kind), []
    for each in (x for x in fields(kind) if x.name not in skip):
        hint, column = hints[each.name], each.metadata.get("column", each.name.upper())
        hint = get_args(hint)[0] if get_origin(hint) in (Union, UnionType) else hint
        inner: Any = get_args(hint)[0] if get_origin(hint) is tuple else hint
        found.append((each.name, column, hint, inner if is_dataclass(inner) else None))
    return found  # type: ignore[return-value]


def record_tables(
    name: str, records: Sequence[Any], skip: Collection[str] = (), prefix: str | None = None
) -> list[fits.BinTableHDU]:
    """Return a table with a row for each dataclass and a column for each field but `skip`.

    A field that holds dataclasses gets a table of its own, named ``<prefix>FIELD``; the prefix is
    ``<name>_`` by default. Where there are several records, its column counts each one's rows.
    """
    columns, nested, prefix = [], [], f"{name}_" if prefix is None else prefix
    for field, label, _, inner in _saved_fields(type(records[0]), skip) if records else ():
        values = [getattr(record, field) for record in records]
        if inner is None:
            columns += _columns(label, values)
            continue
        held = [each if isinstance(each, tuple) else (each,) * bool(each) for each in values]
        nested += record_tables(prefix + label, sum(held, ()))
        columns += _columns(label, list(map(len, held))) if len(records) > 1 else []
    return [fits.BinTableHDU.from_columns(columns, name=name), *nested] if columns else nested


def _columns(label: str, values: list[Any]) -> list[fits.Column]:
    given = [each is not None for each in values]
    if not any(given):
        return []
    first = values[given.index(True)]
    if not all(given):
        filled = [first if each is None else each for each in values]
        return _columns(label, filled) + _columns(f"{label}_GIVEN", given)
    if isinstance(first, tuple | dict):
        return _columns(label, [json.dumps(each, default=np.generic.item) for each in values])
    if isinstance(first, str):
        texts = list(map(escape, values))
        return [fits.Column(label, f"{max(1, *map(len, texts))}A", array=texts)]
    if isinstance(first, csr_array):
        parts = {label + suffix: [getattr(x, name) for x in values] for suffix, name in _SPARSE}
        return [column for part in parts.items() for column in _columns(*part)]
    if np.ndim(first) == 0:
        return [fits.Column(label, _FORMS[np.asarray(values).dtype.kind], array=values)]
    # Arrays are flat and of any length, with booleans as bytes.
    arrays = list(map(np.asarray, values))
    kind = narrowed(np.concatenate(arrays, axis=None)).dtype
    form = _HALF_FORMS.get(kind.str[1:], _FORMS[kind.kind]).replace("L", "B")
    flat = fits.Column(label, f"P{form}()", array=[each.ravel() for each in arrays])
    shapes = [each.shape for each in arrays]
    return [flat, *(_columns(f"{label}_SHAPE", shapes) if np.ndim(first) > 1 else [])]


def read_fields(
    hdus: fits.HDUList, name: str, kind: type, skip: Collection[str] = (), prefix: str | None = None
) -> list[dict[str, Any]]:
    """Return the fields of each record that `record_tables` wrote. Missing ones are left out."""
    rows, labels = (hdus[name].data, hdus[name].columns.names) if name in hdus else ([{}], [])
    records: list[dict[str, Any]] = [{} for _ in rows]
    prefix = f"{name}_" if prefix is None else prefix
    for field, label, hint, inner in _saved_fields(kind, skip):
        held = list(read_records(hdus, prefix + label, inner)) if inner else []
        for record, row in zip(records, rows, strict=True):
            if inner and (count := row[label] if label in labels else len(held)):
                own, held = tuple(held[:count]), held[count:]
                record[field] = own[0] if hint is inner else own
            elif inner and label in labels:
                record[field] = None if hint is inner else ()
            elif label in labels:
                given = f"{label}_GIVEN" not in labels or row[f"{label}_GIVEN"]
                record[field] = _field(row, labels, label, hint) if given else None
    return records


def _field(row: Any, labels: Collection[str], label: str, hint: Any) -> Any:
    if hint is csr_array and f"{label}_INDPTR" in labels:
        parts = tuple(_value(row[label + suffix], FloatArray) for suffix, _ in _SPARSE)
        (matrix := csr_array(parts, (len(parts[2]) - 1,) * 2)).check_format()
        return matrix
    value = _value(row[label], hint)
    if f"{label}_SHAPE" in labels:
        value = value.reshape(_value(row[f"{label}_SHAPE"], tuple))
    return csr_array(value) if hint is csr_array else value  # Format 2 has whole matrices.


def read_records(hdus: fits.HDUList, name: str, kind: type) -> tuple[Any, ...]:
    """Read the dataclasses that `record_tables` wrote, if any. Unknown columns are ignored."""
    return tuple(kind(**found) for found in read_fields(hdus, name, kind) if found)


def _value(stored: Any, hint: Any) -> Any:
    if not isinstance(stored, str):
        value = np.asarray(stored)
        dtype = {"u": bool, "i": np.int64, "f": np.float64}.get(value.dtype.kind)
        return value.astype(dtype) if value.ndim else value.item()
    container = get_origin(hint) or hint
    text = unescape(stored)
    return container(json.loads(text)) if container in (tuple, dict) else text


def floats(values: FloatArray) -> FloatArray:
    """Return a column or an image in the machine's byte order, since FITS is big-endian."""
    return np.array(values, dtype=np.float64)
