"""New light cones from the N-body box, whose richness is counted with any kernel in depth."""

from itertools import product

import numpy as np
from astropy.table import Table
from scipy.optimize import minimize
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from clustercal.catalogs import Catalogue
from clustercal.data.samples import FIDUCIAL_H0, fiducial_distance
from tests.cones import CONE

# Of the separation along the line of sight, in Mpc/h. The fit assumes a parabola near 190.
KERNELS = {
    "none": np.zeros_like,
    "shallow top-hat": lambda pi: 1.0 * (np.abs(pi) < 90),
    "deep top-hat": lambda pi: 1.0 * (np.abs(pi) < 200),
    "Gaussian": lambda pi: np.exp(-((pi / 70) ** 2) / 2),
    "exponential": lambda pi: np.exp(-np.abs(pi) / 90),
}
SIDE, FARTHEST, RADIUS = 1000.0, 1250.0, 2.0  # Mpc/h
KM_S = 1.25 / (100 * np.sqrt(0.3089 * 1.25**3 + 0.6911))  # Mpc/h for each, at z = 0.25


def halos_in_cone(box, rng):
    """Return directions, distances with and without velocities, and masses."""
    place, velocity = (np.column_stack([box[v + x] for x in "XYZ"]) for v in ("", "V"))
    turn, place = Rotation.random(rng=rng).as_matrix(), (place + rng.uniform(0, SIDE, 3)) % SIDE
    parts = []
    for copy in product(range(-2, 2), repeat=3):
        xyz = (place + SIDE * np.array(copy)) @ turn
        distance = np.linalg.norm(xyz, axis=1)
        row = np.flatnonzero((distance > 150) & (distance < FARTHEST) & (xyz[:, 2] > 0))
        unit = xyz[row] / distance[row, np.newaxis]
        seen = distance[row] + KM_S * np.vecdot(velocity[row] @ turn, unit)
        parts.append((unit, distance[row], seen, np.array(box["M200M"][row], float)))
    return map(np.concatenate, zip(*parts, strict=True))


def counted_cones(folder, seed):
    """Yield each kernel's name, its clusters in one cone, and their true ln A.

    A halo adds to its own galaxies those of every poorer halo in its cylinder, times the kernel.
    That one loses them. Four in five clusters have a spectrum.
    """
    rng = np.random.default_rng(seed)
    unit, distance, seen, mass = halos_in_cone(Table.read(folder / "nbody/box_halos.fits"), rng)
    mean = 24 * (mass / 3e14) ** 0.78 * rng.lognormal(0, 0.15, len(mass))
    own = rng.poisson(mean) + rng.uniform(0.5, 1.5, len(mass))
    near = KDTree(unit).query_ball_point(unit, RADIUS / distance)
    taker, giver = np.repeat(np.arange(len(own)), list(map(len, near))), np.concatenate(near)
    taker, giver = (each[own[giver] < own[taker]] for each in (taker, giver))

    grid = np.linspace(0, 0.6, 300)
    z = np.interp(seen, fiducial_distance(grid) * FIDUCIAL_H0, grid)
    error = 0.004 + 0.09 * z**2
    photometric, z_spec = rng.normal(z, error), np.where(rng.random(len(z)) < 0.8, z, np.nan)
    ra, dec = np.arctan2(unit[:, 1], unit[:, 0]) % (2 * np.pi), np.arcsin(unit[:, 2])
    for name, kernel in KERNELS.items():
        share = kernel(seen[giver] - seen[taker])
        lost = np.bincount(giver, share, len(own))
        gained = np.bincount(taker, share * own[giver] / np.maximum(lost[giver], 1), len(own))
        richness = own * np.maximum(1 - lost, 0) + gained
        found = CONE.contains(ra, dec) & (richness >= 20) & (z < 0.39)
        clusters = Catalogue(ra, dec, None, photometric, richness, error, z_spec=z_spec)
        used = found & (z > 0.1) & (z < 0.33)
        yield name, clusters.select(found), true_ln_a(richness[used], mass[used])


def true_ln_a(richness, mass):
    """Fit the mean mass with a power law, by the likelihood of a gamma distribution."""

    def cost(relation):
        ln_mean = relation[0] + relation[1] * np.log(richness / 35)
        return np.mean(ln_mean + mass * np.exp(-ln_mean))

    return minimize(cost, [33.5, 1.2]).x[0]
