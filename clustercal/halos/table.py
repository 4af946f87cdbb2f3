"""All that counts need of a cosmology, on nodes in redshift and mass."""

from dataclasses import dataclass, replace

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use
from numpy.polynomial import polynomial

from clustercal.arrays import FloatArray
from clustercal.cosmology.universe import Universe
from clustercal.halos.mass_function import Multiplicity, mass_function
from clustercal.halos.variance import mass_variance


@dataclass(frozen=True, eq=False)
class HaloTable:
    """What the counts need of a cosmology, on nodes in z and an even grid in ln(M / Msun).

    `sigma` and its `slope` d ln sigma / d ln M are indexed [z, mass]. `volume` is
    dV / dz per steradian. In a batch of cosmologies each has a first axis of points, and the two
    constants are columns.
    """

    z: FloatArray
    ln_mass: FloatArray
    sigma: FloatArray
    slope: FloatArray
    volume: FloatArray
    mean_density: float | FloatArray
    h0: float | FloatArray


def mass_nodes(low: float = 2e12, high: float = 1e16, step: float = 0.15) -> FloatArray:
    """Return an even grid in ln M. The default range serves richness above 10.

    The sums are good to 1e-3 while the scatter in ln M at fixed observable exceeds 0.6 `step`.
    """
    return np.arange(np.log(low), np.log(high) + step, step)


def halo_table(universe: Universe, z: FloatArray, ln_mass: FloatArray) -> HaloTable:
    """Tabulate a universe on the nodes."""
    variance = mass_variance(universe)
    return HaloTable(
        z=z,
        ln_mass=ln_mass,
        sigma=variance.sigma(ln_mass, z[:, np.newaxis]),
        slope=variance.slope(ln_mass, z[:, np.newaxis]),
        volume=universe.distance(z) ** 2 * universe.distance_slope(z),
        mean_density=universe.mean_density,
        h0=universe.h0,
    )


def halo_counts(table: HaloTable, multiplicity: Multiplicity) -> FloatArray:
    """Return the halos that each mass node stands for, per steradian and unit z: [z, mass]."""
    f = multiplicity(table.sigma, table.z[:, np.newaxis])
    mass_in_shell = (table.ln_mass[1] - table.ln_mass[0]) * table.volume * table.mean_density
    return mass_function(f, table.ln_mass, table.slope, mass_in_shell[..., np.newaxis])


def table_at(table: HaloTable, z: FloatArray) -> HaloTable:
    """Move a table to other redshifts and to finer masses, for means at fixed richness.

    A cubic in ln(1 + z) carries sigma(M) far beyond the nodes. The volume is set to 1.
    """
    ln_mass = np.linspace(table.ln_mass[0], table.ln_mass[-1], 3 * len(table.ln_mass) - 2)

    def moved(values: FloatArray) -> FloatArray:
        at_z = polynomial.polyval(np.log1p(z), polynomial.polyfit(np.log1p(table.z), values, 3))
        return scipy.interpolate.CubicSpline(table.ln_mass, at_z)(ln_mass).T

    sigma, slope = np.exp(moved(np.log(table.sigma))), moved(table.slope)
    return replace(table, z=z, ln_mass=ln_mass, sigma=sigma, slope=slope, volume=np.ones(len(z)))
