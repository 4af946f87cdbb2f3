"""Other people's calibrations of the same catalogue, from tables that users can extend."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.catalogs.columns import as_numbers, as_text
from clustercal.catalogs.tables import open_table
from clustercal.config import parse_config
from clustercal.data import DataSet
from clustercal.errors import InputError, choose
from clustercal.files import shipped_root
from clustercal.report.relation import MassFunction, power_law
from clustercal.report.response import Assumed

RELATIONS, PARAMETERS = Path("data/published_relations.csv"), Path("data/published_parameters.csv")
_NUMBERS = ["mass", "mass_error", "pivot", "alpha", "alpha_error", "pivot_z", "beta", "beta_error"]


@dataclass(frozen=True)
class Published:
    """A relation, who measured it, how, and for which catalogue.

    `mean` and `error` are those of its ln A, alpha and beta, about `pivot`. `rescaled` is what has
    been added to ln A for the cosmology, or None where that dependence is unknown.
    """

    source: str
    method: str
    catalogue: str
    pivot: tuple[float, float]
    mean: FloatArray
    error: FloatArray
    rescaled: float | None

    @property
    def at(self) -> MassFunction:
        """Its masses."""
        return power_law(self.mean, np.diag(self.error**2), pivot=self.pivot)


def is_catalogue(data: DataSet, words: str) -> bool:
    """Say whether real data name every one of these words; ``a|b`` allows either."""
    file = parse_config(data.config).sections.get("clusters", {}).get("file", "")
    name = f"{data.origin} {Path(file).name}".lower()
    # Within a file name, but not within a longer word or number: y1a1 holds y1, and y10 does not.
    patterns = ("|".join(map(re.escape, word.split("|"))) for word in words.lower().split())
    named = all(re.search(rf"(?:{pattern})(?!\d)", name) for pattern in patterns)
    return named and not data.truth and "mock" not in name


def _rows(path: Path, words: Sequence[str], numbers: Sequence[str]) -> list[tuple[Any, ...]]:
    """Return some columns of the working folder's table, or else of ours, by row."""
    path, names = path if path.is_file() else shipped_root() / path, [*words, *numbers]
    with open_table(path, "relations") as table:
        if missing := [name for name in names if name not in table.names]:
            raise InputError(f"{path} has no column {missing[0]}. Restore its line of names.")
        rows = [
            row
            for chunk in table.read(names)
            for row in zip(
                *(as_text(chunk[name]).astype(str).tolist() for name in words),
                *(as_numbers(chunk[name]).astype(float).tolist() for name in numbers),
                strict=True,
            )
        ]
    for row in rows:
        if not (all(row[: len(words)]) and np.isfinite(row[len(words) :]).all()):
            raise InputError(
                f"{path}: the row of {row[0]} lacks a value. Fill every column, with 0 for a slope "
                "or an error that is not given."
            )
    return rows


def _parameters() -> list[tuple[Any, ...]]:
    return _rows(PARAMETERS, ["source", "parameter"], ["value", "error", "mass_slope"])


def published_results(source: str) -> dict[str, tuple[float, float]]:
    """Return the cosmological parameters that a paper measured, with their errors."""
    return {name: (x, error) for own, name, x, error, _ in _parameters() if own == source and error}


def _rescaling(source: str, assumed: Assumed) -> float | None:
    """Return the change in a paper's ln(M h), from its own cosmology to the `assumed` one."""
    terms = [
        slope * (choose(assumed._asdict(), name, f"{PARAMETERS}: a slope's parameter") - value)
        for own, name, value, _, slope in _parameters()
        if own == source and slope
    ]
    return float(np.log(10) * sum(terms)) if terms and np.isfinite(terms).all() else None


def all_relations(assumed: Assumed) -> list[Published]:
    """Return every relation in the table, in Msun and at the `assumed` cosmology."""
    found = []
    for source, method, catalogue, *row in _rows(
        RELATIONS, ["source", "method", "catalogue"], _NUMBERS
    ):
        mass, mass_error, pivot, alpha, alpha_error, pivot_z, beta, beta_error = row
        if not (mass > 1e11 and pivot > 0):
            raise InputError(
                f"{RELATIONS}: the mass of {source} is not in Msun/h, or its pivot is not "
                "positive. Mend that row."
            )
        shift = _rescaling(source, assumed)
        mean = np.array([np.log(mass / assumed.h0) + (shift or 0), alpha, beta])
        error = np.array([mass_error / mass, alpha_error, beta_error])
        found.append(
            Published(source, method.lower(), catalogue, (pivot, pivot_z), mean, error, shift)
        )
    return found


def published_relations(data: DataSet, assumed: Assumed) -> list[Published]:
    """Return those of this catalogue, unless it has been measured in another unit."""
    return [
        each
        for each in all_relations(assumed)
        if is_catalogue(data, each.catalogue) and 0.2 < each.pivot[0] / data.proxy.pivot < 5
    ]
