"""Any text, and any dataclass of arrays, in the few forms that FITS allows.

A field may be a number, a boolean, text, an array of any shape, a sparse square matrix, a tuple of
numbers or texts, a dictionary of them, another such dataclass or a tuple of those. Any may be
``| None = None``. A tuple of dataclasses needs the default ``()``. A field that has been renamed
gives the name that files know as ``metadata={"column": NAME}``.
"""

import json
import re
import string
from collections.abc import Collection, Sequence
from dataclasses import fields, is_dataclass
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints
from urllib.parse import quote, unquote

import numpy as np
from astropy.io import fits
from numpy.typing import NDArray
from scipy.sparse import csr_array

from clustercal.arrays import FloatArray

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
