"""Fit the smooth projection kernels in clustercal/selection/occupation.py.

    python scripts/fit_richness_kernel.py sdss FOLDER
    python scripts/fit_richness_kernel.py des_y1 FOLDER

The target is the table that each analysis's own code integrates: the chance that a halo lands in
each richness bin, against its true richness and redshift. FOLDER is the data folder of
github.com/MCostanzi/NumCounts for SDSS, and of github.com/estevesjh/y3_cluster_cpp for DES Y1.
"""

import sys
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from clustercal.arrays import FloatArray
from clustercal.selection.occupation import FittedKernel

# The files of redshifts, true richnesses and chances; the first bin's number; edges; redshifts.
SURVEYS = {
    "sdss": (
        ("z_in_talbe_v27.dat", "l_in_talbe_v27.dat", "int_P_lob_ltr_ztr_Deltal_{}_v27.dat"),
        1,
        (20, 27.9, 37.6, 50.3, 69.3, 140),
        (0.1, 0.3),
    ),
    "des_y1": (
        tuple(f"int_lc_lt_des_t_{each}.txt" for each in ("zt_bins", "lt_bins", "lbd_bin{}")),
        0,
        (20, 30, 45, 60, 200),
        (0.2, 0.65),
    ),
}
START = np.array([[1, 0, 0, 0], [1.5, 0.5, 0, 0], [-2, -0.8, 0, 0], [2, 1, 0, 0], [-2.5, -1, 0, 0]])
# A few bins do not fix all twenty terms. This keeps them near those that Costanzi et al. tabulate.
LEEWAY = np.array([[20, 20, 20, 20], [5, 2, 0.3, 5], [5, 2, 0.3, 5], *[[5, 3, 0.3, 5]] * 2])


def read_chances(survey: str, folder: Path) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return redshifts, true richnesses, and the chances indexed [bin, z, true richness]."""
    (z_file, true_file, chance_file), first, edges, (low, high) = SURVEYS[survey]
    z, true = np.loadtxt(folder / z_file), np.loadtxt(folder / true_file)
    chance = [np.loadtxt(folder / chance_file.format(first + i)) for i in range(len(edges) - 1)]
    inside = (z > low - 1e-6) & (z < high + 1e-6)
    return z[inside], true, np.reshape(chance, (-1, len(z), len(true)))[:, inside]


def abundance(true: FloatArray) -> FloatArray:
    """Return roughly the number of halos that each true richness stands for."""
    return np.gradient(true) * true**-3 * np.exp(-true / 60)


def main(survey: str, folder: Path) -> None:
    """Print the fit, and its errors in each bin's counts and mean true richness."""
    z, true, chance = read_chances(survey, folder)
    edges, z_range = SURVEYS[survey][2:]
    number = abundance(true)
    counts = chance @ number

    def chances(terms: FloatArray) -> FloatArray:
        kernel = FittedKernel(z_range, terms.reshape(START.shape))(z[:, np.newaxis], true)
        return -np.diff(kernel.above(np.reshape(edges, (-1, 1, 1))), axis=0)

    def residuals(terms: FloatArray) -> FloatArray:
        # Each bin's cumulative counts, so that errors do not add up.
        error = np.cumsum((chances(terms) - chance) * number, axis=-1) / counts[..., np.newaxis]
        return np.append(error, (terms - START.ravel()) / LEEWAY.ravel())

    terms = least_squares(residuals, START.ravel()).x.round(3)
    print(*(f"{tuple(row)}," for row in terms.reshape(START.shape).tolist()), sep="\n")
    fitted = chances(terms)
    ratio = fitted @ number / counts
    mean = fitted @ (number * true) / (chance @ (number * true)) / ratio
    for name, each in (("counts", ratio), ("mean true richness", mean)):
        print(f"{name}, fit / table - 1: mean over z {(each.mean(axis=1) - 1).round(4)}", end="")
        print(f"; rms at single redshifts {np.sqrt(np.mean((each - 1) ** 2)):.4f}")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
