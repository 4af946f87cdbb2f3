"""The mean and covariance of some parameters, from a table or from another analysis's chain."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from clustercal.arrays import FloatArray, is_positive_definite
from clustercal.catalogs.columns import as_numbers, as_text, plain, row_list
from clustercal.catalogs.tables import open_table, reading
from clustercal.errors import InputError, suggest
from clustercal.inference.chainfile import metadata_of
from clustercal.inference.chains import read_chains
from clustercal.inference.other_chains import Columns, by_meaning, our_name, read_getdist_chain
from clustercal.parameters import COSMOLOGY_SECTION

MOST_PARAMETERS = 200
_PRIOR_COLUMNS = ["parameter", "mean", "sd"]


class Gaussian(NamedTuple):
    """Parameters by ``section.name``, with their mean and covariance."""

    keys: list[str]
    mean: FloatArray
    covariance: FloatArray


def full_key(name: str) -> str:
    """Return ``section.name``. A name without a section is a cosmological parameter."""
    name = name.strip().lower().replace("--", ".")
    return name if "." in name else f"{COSMOLOGY_SECTION}.{name}"


def our_key(key: str) -> str:
    """Return a `full_key` with our spelling of a cosmological name, such as sigma_8 for sigma8."""
    section, _, name = key.partition(".")
    return full_key(our_name(name)) if section == COSMOLOGY_SECTION else key


def _checked(path: Path, found: Gaussian) -> Gaussian:
    finite = np.isfinite(found.mean).all() and np.isfinite(found.covariance).all()
    if not (finite and is_positive_definite(found.covariance)):
        raise InputError(
            f"{path}: the covariance of {', '.join(found.keys)} is not finite, symmetric and "
            "positive definite. Name each parameter once, and none that is fixed or follows from "
            "the others."
        )
    return found


def read_prior_table(path: Path, wanted: Sequence[str] = ()) -> Gaussian:
    """Read the columns parameter, mean and sd, then any correlations, named like the rows."""
    with open_table(path, "gaussian_prior") as table:
        names = [name for name in table.names if name]
        chunks = list(table.read(names)) if len(names) <= MOST_PARAMETERS + 3 else []
    names.sort(key=lambda name: [plain(name) != each for each in _PRIOR_COLUMNS])
    if not chunks or [plain(name) for name in names[:3]] != _PRIOR_COLUMNS:
        raise InputError(
            f"{path}: must have the columns parameter, mean and sd, and have a row for each "
            f"of 1 to {MOST_PARAMETERS} parameters. Mend it."
        )
    first, *rest = (np.concatenate([chunk[name] for chunk in chunks]) for name in names)
    keys = [full_key(each) for each in as_text(first).astype(str)]
    mean, sd, *columns = (as_numbers(each).astype(float) for each in rest)
    heads = [full_key(name) for name in names[3:]]
    if not len(keys) == len(set(keys)) <= MOST_PARAMETERS or sorted(heads) not in (
        [],
        sorted(keys),
    ):
        raise InputError(
            f"{path}: needs one row for each parameter and, after sd, either no columns or one of "
            f"correlations named after each row. It has the rows {', '.join(keys)} and the columns "
            f"{', '.join(names)}. Mend it."
        )
    for name, values in zip(names[1:], (mean, sd, *columns), strict=True):
        if len(bad := np.flatnonzero(~np.isfinite(values))):
            raise InputError(f"{path}: column {name} has no number in {row_list(bad)}. Give one.")
    correlation = np.array(
        [columns[heads.index(key)] for key in keys] if heads else np.eye(len(sd))
    )
    if not (np.allclose(np.diag(correlation), 1) and np.all(sd > 0)):
        raise InputError(f"{path}: each sd must be above 0, and each self-correlation 1. Mend it.")
    for key in set(wanted) - set(keys):
        raise InputError(f"{path} has no row for {key}. {suggest(key, keys)}")
    rows = [keys.index(key) for key in wanted or keys]
    covariance = (correlation * np.outer(sd, sd))[np.ix_(rows, rows)]
    return _checked(path, Gaussian([keys[row] for row in rows], mean[rows], covariance))


def _from_cosmosis(path: Path) -> tuple[Columns, FloatArray]:
    chain = read_chains([path])[0]
    if not chain.converged:
        raise InputError(f"{path} gives no prior: {chain.problem}. Use a chain that has converged.")
    if "clustercal_blind" in metadata_of(path):
        raise InputError(
            f"{path} is blind, so its values are shifted, and would shift this fit. Use a chain "
            "of data that are not blind."
        )
    return chain.every_column()


def read_prior_chain(path: Path, wanted: Sequence[str]) -> Gaussian:
    """Return the moments of a chain's parameters, marginalised over all others."""
    with reading(path):
        of_cosmosis = b"#n_varied=" in path.read_bytes()
    given, weights = (_from_cosmosis if of_cosmosis else read_getdist_chain)(path)
    prefix = f"{COSMOLOGY_SECTION}."
    columns = by_meaning({full_key(name).removeprefix(prefix): x for name, x in given.items()})
    values = []
    for key in wanted:
        name, ours = (each.removeprefix(prefix) for each in (key, our_key(key)))
        if name not in columns and ours not in columns:
            raise InputError(f"{path} has no samples of {name}. {suggest(name, columns)}")
        values.append(columns[name if name in columns else ours])
    mean = np.average(values, axis=1, weights=weights)
    covariance = np.atleast_2d(np.cov(values, aweights=weights, ddof=0))
    return _checked(path, Gaussian(list(wanted), mean, covariance))
