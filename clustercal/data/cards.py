"""Any text, and records of arrays, in the few forms that FITS allows."""

import re
import string
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, TypeVar
from urllib.parse import quote, unquote

import numpy as np
from astropy.io import fits

Record = TypeVar("Record")

# An apostrophe would be doubled in a card, and a final ampersand means "continued".
_PLAIN = " " + "".join(sorted(set(string.punctuation) - set("%'&")))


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


def table(name: str, columns: dict[str, Any]) -> fits.BinTableHDU:
    """Return a binary table whose EXTNAME keeps its letter case, as twopoint readers need."""
    arrays = [np.asarray(values) for values in columns.values()]
    layout = [(n, a.dtype, a.shape[1:]) for n, a in zip(columns, arrays, strict=True)]
    hdu = fits.BinTableHDU(np.rec.fromarrays(arrays, layout))
    hdu.header["EXTNAME"] = name
    return hdu


def records_table(name: str, records: Sequence[Any]) -> fits.BinTableHDU:
    """Return a table with a row for each dataclass and a column for each of its fields.

    Arrays must have the same shape in every record, unless they are one-dimensional.
    """
    columns = []
    for field in fields(records[0]):
        values = [getattr(record, field.name) for record in records]
        first, label = values[0], field.name.upper()
        if isinstance(first, str):
            values = [escape(value) for value in values]
            form = f"{max(1, *map(len, values))}A"
        elif np.ndim(first) == 0:
            form = {"b": "L", "i": "K", "f": "D"}[np.asarray(values).dtype.kind]
        else:
            form = "PD()" if first.ndim == 1 else f"{first.size}D"
        shape = str(first.shape[::-1]) if np.ndim(first) > 1 else None
        columns.append(fits.Column(label, form, dim=shape, array=values))
    return fits.BinTableHDU.from_columns(columns, name=name)


def read_records(hdu: fits.BinTableHDU, kind: type[Record]) -> tuple[Record, ...]:
    """Read what `records_table` wrote. Columns that `kind` does not know are ignored."""

    def native(value: Any) -> Any:
        if isinstance(value, str):
            return unescape(value)
        return np.array(value, dtype=float) if np.ndim(value) else np.asarray(value).item()

    present = [f.name for f in fields(kind) if f.name.upper() in hdu.columns.names]  # type: ignore[arg-type]
    return tuple(kind(**{name: native(row[name]) for name in present}) for row in hdu.data)
