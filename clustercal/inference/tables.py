"""The small tables that modules read: lensing masses, and a user's halo bias."""

from pathlib import Path

import numpy as np

from clustercal.arrays import BoolArray, FloatArray
from clustercal.catalogs.columns import as_numbers, plain, row_list
from clustercal.catalogs.tables import open_table
from clustercal.catalogs.units import has_little_h
from clustercal.data.lensing import LensingMasses
from clustercal.errors import InputError
from clustercal.halos.bias import HaloBiasModel, bias_from_masses, bias_from_peak_heights

MAX_ROWS = 10_000
MAX_LENSING_ROWS = 200


class _Columns:
    """A table's columns as numbers, by names in lower case."""

    def __init__(self, path: Path, section: str, most: int) -> None:
        self.path = path
        with open_table(path, section) as table:
            given = [name for name in table.names if name]
            for name in given:
                per_h = {"mass_msun": False, "log10_mass_msun_h": True}.get(plain(name))
                if per_h is not None and has_little_h(table.units[name]) not in (None, per_h):
                    raise InputError(
                        f"{path}: column {name} is marked as {table.units[name]}, but must be in "
                        f"Msun{'/h' * per_h}. Convert it, or mend the unit."
                    )
            chunks = []
            for chunk in table.read(given):
                chunks.append(chunk)
                if sum(len(each[given[0]]) for each in chunks) > most:
                    raise InputError(f"{path}: has over {most:,} rows. Give a shorter table.")
        self.names = [plain(name) for name in given]
        if twice := {name for name in self.names if self.names.count(name) > 1}:
            raise InputError(f"{path}: has two columns named {min(twice)}. Rename one.")
        if not any(len(each[given[0]]) for each in chunks):
            raise InputError(f"{path}: has no rows. Add them below the column names.")
        self._values = {
            name: np.concatenate([as_numbers(each[key]) for each in chunks]).astype(float)
            for name, key in zip(self.names, given, strict=True)
        }

    def get(self, name: str, low: float, high: float, what: str) -> FloatArray:
        """Return a column, refusing values outside [low, high]."""
        if name not in self.names:
            raise InputError(
                f"{self.path}: no column {name} among {', '.join(self.names)}. Add it: {what}."
            )
        values = self._values[name]
        self.refuse(
            ~((values >= low) & (values <= high)),
            f"{name} is not a number from {low:g} to {high:g}",
            f"It is {what}.",
        )
        return values

    def refuse(self, bad: BoolArray, fault: str, cure: str) -> None:
        """Stop if any row is bad."""
        if bad.any():
            raise InputError(f"{self.path}: {fault} in {row_list(np.flatnonzero(bad))}. {cure}")


def read_lensing(path: Path) -> LensingMasses:
    """Read a table of lensing masses. Each column named ``shared...`` is one common error."""
    table = _Columns(path, "clustercal", MAX_LENSING_ROWS)
    ranges = []
    for name, high, what in (("z", 5.0, "redshift"), ("richness", np.inf, "richness")):
        ends = [table.get(f"{name}_{end}", 0, high, f"a {what} edge") for end in ("min", "max")]
        table.refuse(ends[0] >= ends[1], f"{name}_min is not below {name}_max", "Mend the edges.")
        ranges.append(np.column_stack(ends))
    mass = table.get("log10_mass_msun_h", 12, 16, "log10 of the mean M200m in Msun/h")
    error = table.get("error", 1e-4, 1, "the error in log10 M that no other row shares")
    shared = [table.get("shared_error", -1, 1, "the error in log10 M that all rows share, or 0")]
    shared += [
        table.get(name, -1, 1, "an error in log10 M that all rows share")
        for name in table.names
        if name.startswith("shared") and name != "shared_error"
    ]
    _, first = np.unique(np.hstack(ranges), axis=0, return_index=True)
    table.refuse(~np.isin(np.arange(len(mass)), first), "a bin is repeated", "Give each once.")
    return LensingMasses(
        z_ranges=ranges[0],
        richness_ranges=ranges[1],
        log10_mass=mass,
        covariance=np.diag(error**2) + np.transpose(shared) @ shared,
        omega_m=table.get("omega_m", 0.05, 1, "the Omega_m for which the mass was measured"),
        slope=table.get("slope_omega_m", -10, 10, "d log10 M / d Omega_m"),
    )


def read_halo_bias(path: Path, section: str, cosmology_varies: bool) -> HaloBiasModel:
    """Read a table with the columns ``nu`` and ``bias``, or ``mass_msun``, ``z`` and ``bias``."""
    table = _Columns(path, section, MAX_ROWS)
    bias = table.get("bias", 0.1, 1e4, "the large-scale halo bias")
    if by_height := "nu" in table.names:
        x, z = table.get("nu", 0.01, 100, "the peak height 1.686 / sigma"), np.zeros(len(bias))
        low, high = 2.0, 3.0
    else:
        x = table.get("mass_msun", 1e6, 1e17, "M200m in Msun, with no h; or give a column nu")
        z = table.get("z", 0, 5, "the redshift")
        low, high = 2e14, 8e14
        if cosmology_varies:
            raise InputError(
                f"{path}: b(M) holds for one cosmology, but the values file varies it. Give the "
                "bias against the peak height, in a column nu."
            )
    order = np.lexsort([x, z])
    repeated = order[1:][(np.diff(x[order]) == 0) & (np.diff(z[order]) == 0)]
    table.refuse(np.isin(np.arange(len(x)), repeated), "a point is repeated", "Give each once.")
    for each in np.unique(z):
        if x[z == each].min() > low or x[z == each].max() < high:
            raise InputError(
                f"{path}: spans only {x[z == each].min():g} to {x[z == each].max():g} in "
                f"{'nu' if by_height else f'mass_msun at z = {each:g}'}. Extend it to the "
                f"clusters' range, at least {low:g} to {high:g}."
            )
    if by_height:
        return bias_from_peak_heights(x[order], bias[order])
    return bias_from_masses(np.log(x[order]), z[order], bias[order])
