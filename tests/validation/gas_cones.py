"""Flux-limited and noise-limited samples of the light cones' halos, made with no code of ours."""

from contextlib import chdir

import numpy as np
from astropy.cosmology import FlatLambdaCDM
from astropy.table import Table
from scipy.optimize import newton

import clustercal
from clustercal.data import write_datavector
from clustercal.workspace import init
from tests.validation.light_cones import SLICES, Cone

CONFIG = """
[clusters]
file = clusters.fits
richness = SIGNAL
selection = gas
[randoms]
file = randoms.fits
[selection]
{selection}
[bins]
richness = {edges} inf
redshift = {slices}
[cells]
nside = 0
"""
# Two patches, south and north of the equator.
DEPTH = np.array([1.0, 1.5])


def m500c(m200m, z, universe):
    """Convert masses by the NFW profile, with the concentrations of Duffy et al. (2008)."""
    c = 10.14 * (m200m * universe.h / 2e12) ** -0.081 * (1 + z) ** -1.01

    def enclosed(x):
        return np.log1p(x) - x / (1 + x)

    density = 2.5 / universe.Om(z) * enclosed(c) / c**3
    x = np.exp(newton(lambda t: np.log(enclosed(np.exp(t)) / density) - 3 * t, np.log(c / 2)))
    return m200m * enclosed(x) / enclosed(c)


def planck_signal(mass, z, universe):
    """Return Y_500 in square arcmin and theta_500 in arcmin, for (1 - b) M500c in Msun."""
    h70, e_z = universe.h / 0.7, universe.efunc(z)
    nodes = np.linspace(np.min(z), np.max(z) + 1e-6, 200)
    distance = np.interp(z, nodes, universe.angular_diameter_distance(nodes).value)
    area = 1e-4 * 10**-0.19 * h70 ** (1.79 - 2) * (mass / 6e14) ** 1.79 * e_z**0.66  # Mpc^2
    radius = (mass / (500 * 4 / 3 * np.pi * 2.775e11 * universe.h**2 * e_z**2)) ** (1 / 3)
    return area * (3437.75 / distance) ** 2, 3437.75 * radius / distance


class Halos:
    """A cone's halos, with their patch of sky."""

    def __init__(self, public_data, box, cone):
        self.table = table = Table.read(public_data / "lightcones" / f"{box}_{cone}_halos.fits.gz")
        self.cone, self.meta = cone, table.meta
        self.mass, self.z = (np.array(table[key], float) for key in ("M200M", "Z_SPEC"))
        self.patch = (table["DEC"] > 0).astype(int)
        self.universe = FlatLambdaCDM(100 * table.meta["H0"], table.meta["OMEGA_M"])
        self.area = np.full(2, min(table.meta["AREA"], 41252.9) / 2)


def flux_limited(halos):
    """Luminosities, whose flux limit passes the lowest bin's edge in the first slice or soon after.

    The near cone's limit is sharp, and the deep cone's soft. Like each kind of sample, it returns
    the [selection], its table, the bins, and a function that draws observables and who is found.
    """
    crossing, width = {"near": (0.15, 0.0), "deep": (0.3, 0.15)}[halos.cone]
    z = np.linspace(0.05, 0.7, 131)
    distance = halos.universe.luminosity_distance
    curve = 0.4 * (distance(z) / distance(crossing)).value ** 2
    rows = [
        (at, limit / DEPTH[patch], width, patch, halos.area[patch])
        for patch in (0, 1)
        for at, limit in zip(z, curve, strict=True)
    ]
    mean = (halos.mass * halos.meta["H0"] / 3e14) ** 1.3 * (1 + halos.z)

    def draw(rng):
        luminosity = mean * np.exp(0.3 * rng.normal(size=len(mean)))
        limit = np.interp(halos.z, z, curve) / DEPTH[halos.patch]
        return luminosity, luminosity > limit * np.exp(width * rng.normal(size=len(mean)))

    table = Table(rows=rows, names=("z", "limit", "width", "patch", "area"))
    return "limit = selection.csv", table, "0.55 0.9 1.6 3", draw


def noise_limited(halos):
    """Signal-to-noise as Planck measures it in the near cone, and as SPT does in the deep one."""
    mass = 0.8 * m500c(halos.mass, halos.z, halos.universe)
    if halos.cone == "near":
        signal, size = planck_signal(mass, halos.z, halos.universe)
        sizes = np.geomspace(0.5, 60, 40)
        noise = 2.2e-5 * np.hypot(1, sizes / 3) ** 1.3
        mean = signal / np.interp(size, sizes, noise) * DEPTH[halos.patch]
        rows = [
            (patch, halos.area[patch], at, each / DEPTH[patch])
            for patch in (0, 1)
            for at, each in zip(sizes, noise, strict=True)
        ]
        relation, scatter, extra = "planck", 0.173, 0
        table = Table(rows=rows, names=("patch", "area", "size", "noise"))
    else:
        growth = halos.universe.efunc(halos.z) / halos.universe.efunc(0.6)
        depth = 3.5 * DEPTH
        mean = depth[halos.patch] * 4.14 * (mass * halos.meta["H0"] / 3e14) ** 1.5 * growth**0.6
        relation, scatter, extra = "spt", 0.2, 3
        table = Table({"patch": [0, 1], "area": halos.area, "depth_factor": depth})

    def draw(rng):
        true = mean * np.exp(scatter * rng.normal(size=len(mean)))
        return np.sqrt(true**2 + extra) + rng.normal(size=len(mean)), true > 2

    selection = f"noise = selection.csv\nrelation = {relation}\nunbinned = T"
    return selection, table, "6 8 12", draw


def true_mass(halos, draw, pivot, pivot_z, rng):
    """Return ln of the mean mass at the pivot, from many draws of the observable."""
    rows = []
    for _ in range(30):
        x, y = np.log(np.abs(draw(rng)[0]) / pivot), halos.z - pivot_z
        near = (abs(x) < 0.1) & (abs(y) < 0.03)
        rows.append(np.c_[halos.mass, x * 0 + 1, x, y, y**2][near])
    rows = np.vstack(rows)
    return np.log(np.linalg.lstsq(rows[:, 1:], rows[:, 0])[0][0])


def prepare(public_data, folder, box, cone, kind, *overrides):
    """Measure a sample, and write its pipelines with Omega_m and sigma_8 free."""
    halos = Halos(public_data, box, cone)
    rng = np.random.default_rng([ord(box), len(kind.__name__), cone == "deep"])
    selection, table, edges, draw = kind(halos)
    signal, found = draw(rng)
    found &= signal > float(edges.split()[0])
    columns = {key: halos.table[key] for key in ("RA", "DEC", "Z_SPEC")}
    clusters = Table(columns | {"SIGNAL": signal, "PATCH": halos.patch})[found]
    # The sky is a cap about RA 180, Dec 0.
    n = 60 * len(clusters)
    cosine = rng.uniform(max(1 - halos.meta["AREA"] / 20626.48, -1), 1, n)
    turn = rng.uniform(0, 2 * np.pi, n)
    across = np.sqrt(1 - cosine**2) * np.array([np.cos(turn), np.sin(turn)])
    ra, dec = np.degrees([np.arctan2(across[0], -cosine), np.arcsin(across[1])])
    slices = " ".join(map(str, SLICES[cone]))
    keys = ("omega_m", "sigma_8", "h0", "omega_b", "n_s", "mnu")
    cosmology = {key: halos.meta[key.upper()] for key in keys}
    folder.mkdir(parents=True, exist_ok=True)
    with chdir(folder):
        table.write("selection.csv")
        clusters.write("clusters.fits")
        Table({"RA": ra % 360, "DEC": dec, "PATCH": (dec > 0) * 1}).write("randoms.fits")
        config = CONFIG.format(selection=selection, edges=edges, slices=slices)
        (folder / "config.ini").write_text(config)
        data = clustercal.measure_wtheta("config.ini", overrides)
    write_datavector(folder / "data.fits", data)
    init(folder, folder / "data.fits", cosmology={key: cosmology[key] for key in keys[2:]})
    truth = np.array([true_mass(halos, draw, data.proxy.pivot, data.proxy.pivot_z, rng)])
    return Cone(f"{box}_{cone}_{kind.__name__}", folder, truth, truth, cosmology)
