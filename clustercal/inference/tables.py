"""The small tables that modules read: lensing masses, a halo bias and a projection kernel."""

from pathlib import Path

import numpy as np

from clustercal.catalogs.tables import NumberTable
from clustercal.data.samples import before_rounding
from clustercal.errors import InputError
from clustercal.halos.bias import HaloBiasModel, bias_from_masses, bias_from_peak_heights
from clustercal.selection.occupation import Kernel, tabulated_kernel
from clustercal.statistics.lensing import LensingMasses

# A longer table is some other file, such as a catalogue.
MAX_ROWS, MAX_LENSING_ROWS = 10_000, 200


def read_lensing(path: Path, richness_step: float = 0.0, z_step: float = 0.0) -> LensingMasses:
    """Read a table of lensing masses, for a catalogue that is rounded to these steps.

    Each column named ``shared...`` is one common error.
    """
    table = NumberTable(path, "clustercal", MAX_LENSING_ROWS)
    ranges = table.ranges("z", 5.0), table.ranges("richness", np.inf)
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
    ranges = before_rounding(ranges[0], z_step), before_rounding(ranges[1], richness_step)
    empty = (np.diff(ranges) == 0).any(axis=(0, 2))
    table.refuse(empty, "a bin holds none of the catalogue's rounded values", "Widen it.")
    ln_a_s = a_s_slope = richest = None
    if {"ln_a_s", "slope_ln_a_s"} & set(table.names):
        ln_a_s = table.get("ln_a_s", 0, 7, "the ln(1e10 A_s) for which the mass was measured")
        a_s_slope = table.get("slope_ln_a_s", -1, 1, "d log10 M / d ln A_s")
    if "catalogue_richest" in table.names:
        given = table.get("catalogue_richest", 0, np.inf, "the catalogue's greatest richness")
        table.refuse(given != given[0], "catalogue_richest changes", "Give one for all rows.")
        richest = float(given[0])
    masses = LensingMasses(
        z_ranges=ranges[0],
        richness_ranges=ranges[1],
        log10_mass=mass,
        covariance=np.diag(error**2) + np.transpose(shared) @ shared,
        omega_m=table.get("omega_m", 0.05, 1, "the Omega_m for which the mass was measured"),
        slope=table.get("slope_omega_m", -10, 10, "d log10 M / d Omega_m"),
        ln_a_s=ln_a_s,
        a_s_slope=a_s_slope,
        richest=richest,
    )
    table.refuse_unused(
        r"err|sys|slope|bias",
        "Apply any correction to the masses and remove its column. Add an error to `error`, or "
        "start its name with shared if all rows share it.",
    )
    return masses


def read_kernel(path: Path, section: str) -> Kernel:
    """Read the coefficients of a projection kernel, on a grid of ``z`` and ``lambda_true``."""
    table = NumberTable(path, section, MAX_ROWS)
    z, at_z = np.unique(table.get("z", 0, 5, "the redshift"), return_inverse=True)
    richness = table.get("lambda_true", 0.1, 5000, "the true richness")
    true, at_true = np.unique(richness, return_inverse=True)
    grid = np.full((len(z), len(true), 5), np.nan)
    if len(richness) == len(z) * len(true):
        mu = table.get("mu", -100, 1e4, "the Gaussian's mean")
        sigma = table.get("sigma", 0.1, 1e3, "the Gaussian's standard deviation")
        tau = table.get("tau", 1e-3, 100, "the rate of the exponential gain")
        f_prj = table.get("fprj", 0, 1, "the chance of a gain")
        f_msk = table.get("fmsk", 0, 1, "the chance of a loss")
        grid[at_z, at_true] = np.column_stack([mu, sigma, tau, f_prj, f_msk])
    if np.isnan(grid).any() or len(z) < 2 or true[0] > 10 or true[-1] < 100:
        raise InputError(
            f"{path}: needs one row for each z and lambda_true of a grid, with two redshifts or "
            "more and richnesses from 10 or less to 100 or more. Complete it."
        )
    return tabulated_kernel(z, true, grid)


def read_halo_bias(path: Path, section: str, cosmology_varies: bool) -> HaloBiasModel:
    """Read a table with the columns ``nu`` and ``bias``, or ``mass_msun``, ``z`` and ``bias``."""
    table = NumberTable(path, section, MAX_ROWS)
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
