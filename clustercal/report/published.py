"""Other people's calibrations of the same catalogue, from a table that users can extend."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clustercal.catalogs.columns import as_numbers, as_text
from clustercal.catalogs.tables import open_table
from clustercal.config import parse_config
from clustercal.data import DataSet
from clustercal.errors import InputError
from clustercal.files import shipped_root
from clustercal.report.relation import MassFunction, power_law

TABLE = Path("data/published_relations.csv")
_WORDS = ["source", "method", "catalogue"]
_NUMBERS = ["mass", "mass_error", "pivot", "alpha", "alpha_error", "pivot_z", "beta", "beta_error"]


@dataclass(frozen=True)
class Published:
    """A relation, who measured it, and how."""

    source: str
    method: str
    at: MassFunction


def is_catalogue(data: DataSet, words: str) -> bool:
    """Say whether real data name every one of these words; ``a|b`` allows either."""
    file = parse_config(data.config).sections.get("clusters", {}).get("file", "")
    name = f"{data.origin} {Path(file).name}".lower()
    # Within a file name, but not within a longer word or number: y1a1 holds y1, and y10 does not.
    patterns = ("|".join(map(re.escape, word.split("|"))) for word in words.lower().split())
    named = all(re.search(rf"(?:{pattern})(?!\d)", name) for pattern in patterns)
    return named and not data.truth and "mock" not in name


def published_relations(data: DataSet, h0: float) -> list[Published]:
    """Return the relations for this catalogue, in the working folder's table or else in ours."""
    path = TABLE if TABLE.is_file() else shipped_root() / TABLE
    with open_table(path, "relations") as table:
        if missing := [name for name in _WORDS + _NUMBERS if name not in table.names]:
            raise InputError(f"{path} has no column {missing[0]}. Restore its line of names.")
        chunks = list(table.read(_WORDS + _NUMBERS))
    found = []
    for chunk in chunks:
        words = zip(*(as_text(chunk[name]).astype(str).tolist() for name in _WORDS), strict=True)
        numbers = np.transpose([as_numbers(chunk[name]) for name in _NUMBERS]).astype(float)
        for (source, method, catalogue), row in zip(words, numbers, strict=True):
            mass, mass_error, pivot, alpha, alpha_error, pivot_z, beta, beta_error = row
            if not (method and catalogue and np.isfinite(row).all() and mass > 1e11 and pivot > 0):
                raise InputError(
                    f"{path}: the row of {source} lacks a value, or its mass is not in Msun/h. "
                    "Fill every column, with 0 for a slope or an error that is not given."
                )
            # The same catalogue may have been measured in another unit.
            same_unit = 0.2 < pivot / data.proxy.pivot < 5
            if is_catalogue(data, catalogue) and same_unit and np.isfinite(h0):
                mean = np.array([np.log(mass / h0), alpha, beta])
                variance = np.diag([mass_error / mass, alpha_error, beta_error]) ** 2
                at = power_law(mean, variance, pivot=(pivot, pivot_z))
                found.append(Published(source, method.lower(), at))
    return found
