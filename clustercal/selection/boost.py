"""The boost that optical selection gives to the clustering of halos."""

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.halos.table import HaloTable
from clustercal.parts import Value
from clustercal.selection.richness import PIVOT_MASS


def selection_boost(table: HaloTable, b0: Value, mass_slope: Value) -> FloatArray:
    """Return the factor on the large-scale bias of selected halos, indexed [..., 1, mass].

    Notes
    -----
    To & Krause (2021): b0 (M / 5e14 Msun/h)^mass_slope.
    """
    ln_ratio = table.ln_mass - np.log(PIVOT_MASS / table.h0)
    return (b0 * np.exp(mass_slope * ln_ratio))[..., np.newaxis, :]


def scale_dependent_boost(
    separation: FloatArray, b0: Value, excess: Value, r0: Value
) -> FloatArray:
    """Return a cluster's bias at a transverse separation over that on large scales.

    Notes
    -----
    The DES Year 6 model has the selection bias b0 + excess exp(-theta chi / r0), with both
    lengths in comoving Mpc/h.
    """
    return 1 + excess / b0 * np.exp(-separation / r0)
