"""Fit the table in clustercal/halos/bias.py to Dark Emulator, and print it.

It takes ten seconds, and needs `pip install dark_emulator==1.1.2` (Nishimichi et al. 2019).
Lengths are in Mpc/h and masses in Msun/h here, as in the emulator.
"""

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import scipy.integrate
import scipy.misc

from clustercal.arrays import FloatArray
from clustercal.cosmology.camb import camb_universe
from clustercal.cosmology.correlation import correlation_table
from clustercal.cosmology.universe import Cosmology
from clustercal.halos import bias as fit
from clustercal.halos.variance import COLLAPSE_THRESHOLD, mass_variance

if TYPE_CHECKING:
    from dark_emulator.darkemu import base_class as Emulator  # noqa: N812

R = np.geomspace(3.0, 55.0, 40)
REDSHIFTS = np.linspace(0.0, 1.4, 8)
# log10 of the density of halos above each edge in mass. The emulator only rescales the clustering
# of rarer halos than the last, so they all go in one bin.
LOG_DENSITY_EDGES = np.array([-3.0, -3.5, -4.0, -4.5, -5.0, -5.75])
OMEGA_B_H2, OMEGA_C_H2, OMEGA_NU_H2, N_S, SIGMA_8 = 0.02225, 0.1198, 0.00064, 0.9645, 0.816


@dataclass(frozen=True)
class Pair:
    """Two bins of mass: xi / (b1 b2 xi_nl) at `R`, and the fit's terms, averaged."""

    z: float
    peak_heights: tuple[float, float]
    terms: FloatArray
    ratio: FloatArray


def load_emulator() -> "Emulator":
    """Import the emulator, which asks SciPy for names that it no longer has."""
    scipy.misc.derivative = None  # only for growth rates, which are not used here
    scipy.integrate.trapz = scipy.integrate.trapezoid
    scipy.integrate.simps = scipy.integrate.simpson
    from dark_emulator import darkemu

    return darkemu.base_class()


def set_cosmology(emulator: "Emulator", omega_m: float) -> Cosmology:
    """Move the emulator to `omega_m`, at fixed physical densities and sigma_8."""
    parameters = np.array([OMEGA_B_H2, OMEGA_C_H2, 1 - omega_m, 3.094, N_S, -1.0])
    emulator.set_cosmology(parameters)
    parameters[3] += 2 * np.log(SIGMA_8 / emulator.get_sigma8())
    emulator.set_cosmology(parameters)
    h2 = (OMEGA_B_H2 + OMEGA_C_H2 + OMEGA_NU_H2) / omega_m
    return Cosmology(omega_m, h2**0.5, OMEGA_B_H2 / h2, N_S, sigma_8=SIGMA_8)


def emulate(emulator: "Emulator", cosmology: Cosmology, z: float) -> list[Pair]:
    """Return every pair of mass bins at one redshift."""
    # The simulations' particles stand for all matter, neutrinos included.
    universe, h = camb_universe(cosmology, 1.5, total_matter=True), cosmology.h0
    table = correlation_table(universe, 0.0, 1.5)
    xi_matter = table.at(table.multipoles[0], np.array(z), R / h)

    # Thin shells of mass, each with its peak height and its share of n b.
    mass = np.geomspace(1e12, 3e15, 60)
    log_above = np.log10([emulator.mass_to_dens(each, z) for each in mass])
    shells = np.arange(LOG_DENSITY_EDGES[0], -8.3, -0.05)
    middle = (shells[1:] + shells[:-1]) / 2
    ln_mass = np.interp(-middle, -log_above, np.log(mass / h))
    nu = COLLAPSE_THRESHOLD / mass_variance(universe).sigma(ln_mass, z)
    weight = -np.diff([10**each * emulator.get_bias(each, z).item() for each in shells])
    bin_of = np.digitize(middle, LOG_DENSITY_EDGES) - 1

    # The emulator gives the halos above a mass; bins are differences of n1 n2 xi.
    size = len(LOG_DENSITY_EDGES)
    above = np.zeros((size + 1, size + 1, len(R)))
    indices = list(itertools.combinations_with_replacement(range(size), 2))
    for i, j in indices:
        a, b = LOG_DENSITY_EDGES[[i, j]]
        above[i, j] = above[j, i] = 10 ** (a + b) * emulator.get_xiauto(R, a, b, z)
    binned = np.diff(np.diff(above, axis=0), axis=1)
    bias = -np.diff([*(10**n * emulator.get_bias(n, z).item() for n in LOG_DENSITY_EDGES), 0])

    def pair(i: int, j: int) -> Pair:
        one, two = bin_of == i, bin_of == j
        x = np.add.outer(nu[one], nu[two]) / 2 - fit.PIVOT_PEAK_HEIGHT
        terms = (x**0, x, x**2, np.subtract.outer(nu[one], nu[two]) ** 2)
        weights = np.outer(weight[one], weight[two])
        return Pair(
            z,
            (np.average(nu[one], weights=weight[one]), np.average(nu[two], weights=weight[two])),
            np.array([np.average(term, weights=weights) for term in terms]),
            binned[i, j] / (bias[i] * bias[j] * xi_matter),
        )

    return [pair(i, j) for i, j in indices]


def predict(table: FloatArray, pairs: list[Pair]) -> FloatArray:
    """Return the ratios that a table gives, indexed [pair, r]."""
    return np.array([1 + pair.terms @ fit.interpolate(table, R, pair.z) for pair in pairs])


def best_table(pairs: list[Pair]) -> FloatArray:
    """Solve for the table by least squares in the fractional error.

    Pairs whose peak heights differ by over 1 count for less: a survey of clusters has few.
    """
    ratio = np.array([pair.ratio for pair in pairs])
    unlike = np.array([np.ptp(pair.peak_heights) for pair in pairs])
    weight = 1 / (ratio * np.maximum(unlike, 1)[:, None] ** 2)
    units = np.eye(fit.TABLE.size).reshape(-1, *fit.TABLE.shape)
    design = np.array([((predict(unit, pairs) - 1) * weight).ravel() for unit in units])
    solution = np.linalg.lstsq(design.T, ((ratio - 1) * weight).ravel())[0]
    return solution.reshape(fit.TABLE.shape).round(3)


def print_residuals(label: str, table: FloatArray, pairs: list[Pair]) -> None:
    """Print the fit's fractional errors in xi from 6 to 40 Mpc/h, for like and unlike masses."""
    errors = predict(table, pairs) / np.array([pair.ratio for pair in pairs]) - 1
    unlike = np.array([np.ptp(pair.peak_heights) for pair in pairs])
    for low, high in ((0, 0.01), (0.01, 1), (1, 2)):
        chosen = errors[(low <= unlike) & (unlike < high)][:, (R > 6) & (R < 40)]
        print(
            f"{label}, peak heights {low} to {high} apart: mean {chosen.mean():+.1%}, "
            f"rms {np.sqrt(np.mean(chosen**2)):.1%}, worst {np.abs(chosen).max():.1%}"
        )


def main() -> None:
    """Fit at Planck's Omega_m, and test on either side of it."""
    emulator = load_emulator()
    samples = {}
    for omega_m in (0.3156, 0.24, 0.36):
        cosmology = set_cosmology(emulator, omega_m)
        samples[omega_m] = [pair for z in REDSHIFTS for pair in emulate(emulator, cosmology, z)]
    table = best_table(samples[0.3156])
    print(np.array2string(table, separator=", ", floatmode="fixed", suppress_small=True))
    for omega_m, pairs in samples.items():
        print_residuals(f"Omega_m = {omega_m}", table, pairs)


if __name__ == "__main__":
    main()
