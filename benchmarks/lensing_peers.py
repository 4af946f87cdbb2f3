"""Lensing profiles from other people's codes, with nothing of clustercal.

Run as a script, it writes tests/statistics/lensing_peers.json. It needs pyccl, clmm,
lsstdesc-crow and cluster_toolkit (github.com/tmcclintock/cluster_toolkit). Lengths here are
comoving Mpc/h.
"""

import json
from itertools import pairwise, product
from pathlib import Path

import clmm
import cluster_toolkit as toolkit
import crow
import numpy as np
import pyccl
from numpy.polynomial.legendre import leggauss
from numpy.typing import NDArray
from scipy.special import ndtr

Array = NDArray[np.float64]

Z_EDGES, RICHNESS_EDGES = (0.2, 0.35, 0.5, 0.65), (20.0, 30.0, 45.0, 60.0, 200.0)
STACKS = list(product(pairwise(Z_EDGES), pairwise(RICHNESS_EDGES)))
EDGES = np.geomspace(0.2, 30, 12)  # physical Mpc
ASSUMED = {"omega_m": 0.3, "h0": 0.7, "omega_b": 0.05, "n_s": 0.96, "sigma_8": 0.8}
TRUE = {"omega_m": 0.24, "h0": 0.76, "omega_b": 0.045, "n_s": 0.965, "sigma_8": 0.9}
RELATION = {"ln_richness": 4.1, "mass_slope": 0.75, "z_slope": 0.3, "scatter": 0.25}
LENSING = {"concentration": 0.9, "f_mis": 0.25, "tau_mis": 0.17, "m": 0.02}
SOURCE_Z, BOOST, SQUARE_DEGREES = 0.95, (0.3, 0.5), 1500.0

_R, _K = np.geomspace(1e-3, 1e3, 1000), np.geomspace(1e-5, 3e3, 3000)
_TINKER = pyccl.halos.MassFuncTinker08(mass_def="200m")
_BIAS = pyccl.halos.HaloBiasTinker10(mass_def="200m")
_DUFFY = pyccl.halos.ConcentrationDuffy08(mass_def="200m")


def cosmology(
    omega_m: float, h0: float, omega_b: float, n_s: float, sigma_8: float
) -> pyccl.Cosmology:
    """Return CCL's cosmology, with massless neutrinos and its own Halofit."""
    return pyccl.Cosmology(
        Omega_c=omega_m - omega_b, Omega_b=omega_b, h=h0, n_s=n_s, sigma8=sigma_8
    )


def matter(ccl: pyccl.Cosmology, z: float) -> Array:
    """Return the correlation of matter."""
    h = ccl["h"]
    return toolkit.xi.xi_mm_at_r(_R, _K, ccl.nonlin_matter_power(_K * h, 1 / (1 + z)) * h**3)


def halo(ccl: pyccl.Cosmology, xi_mm: Array, mass: float, z: float) -> Array:
    """Return the correlation of matter with a halo of M200m in Msun."""
    concentration = LENSING["concentration"] * _DUFFY(ccl, mass, 1 / (1 + z))
    own = toolkit.xi.xi_nfw_at_r(_R, mass * ccl["h"], concentration, ccl["Omega_m"])
    return toolkit.xi.xi_hm(own, _BIAS(ccl, mass, 1 / (1 + z)) * xi_mm)


def measured(
    ccl: pyccl.Cosmology, assumed: pyccl.Cosmology, xi: Array, z: float, richness: float, size: int
) -> Array:
    """Return the DeltaSigma that someone who assumed another cosmology finds, in Msun / pc^2.

    cluster_toolkit's miscentring is wrong if `size` changes within a process.
    """
    a, h, radii = 1 / (1 + z), ccl["h"], np.geomspace(3e-3, 120, size)
    # One physical Mpc of the measurement's.
    unit = ccl.comoving_radial_distance(a) / assumed.comoving_radial_distance(a) * h / a
    # This halo fills in the centre, inside the tables, where it hardly matters.
    centre = (2e14, 5.0, ccl["Omega_m"])
    sigma = toolkit.deltasigma.Sigma_at_R(radii, _R, xi, *centre)
    inner = radii[1:-1]  # Rounding puts the two ends outside its splines.
    delta = toolkit.deltasigma.DeltaSigma_at_R(inner, radii, sigma, *centre)
    offset = LENSING["tau_mis"] * (richness / 100) ** 0.2 / assumed["h"] * unit
    off = toolkit.miscentering.Sigma_mis_at_R(radii, radii, sigma, *centre, offset, kernel="gamma")
    delta += LENSING["f_mis"] * (
        toolkit.miscentering.DeltaSigma_mis_at_R(inner, radii, off) - delta
    )
    sigma = (sigma + LENSING["f_mis"] * (off - sigma))[1:-1]
    true, taken = (
        each.sigma_critical(a_lens=a, a_source=1 / (1 + SOURCE_Z)) / 1e12 for each in (ccl, assumed)
    )
    shear = delta / (true * a**2 / h - sigma)
    shear /= toolkit.boostfactors.boost_nfw_at_R(inner / unit, *BOOST)
    binned = toolkit.averaging.average_profile_in_bins(EDGES * unit, inner, shear)
    return (1 + LENSING["m"]) * taken * binned


def one_halo_each() -> list[dict[str, float]]:
    """Return a halo for each of the 12 stacks."""
    middles = ((sum(z) / 2, 1.2 * richness[0]) for z, richness in STACKS)
    return [{"z": z, "richness": n, "mass": 3e14 * (n / 40) ** 1.35} for z, n in middles]


def toolkit_profiles(ccl: pyccl.Cosmology, xi_mm: dict[float, Array], size: int) -> Array:
    """Return the profiles of `one_halo_each`."""
    halos = (each.values() for each in one_halo_each())
    return np.array(
        [measured(ccl, ccl, halo(ccl, xi_mm[z], mass, z), z, n, size) for z, n, mass in halos]
    )


def crow_recipe(ccl: pyccl.Cosmology) -> "crow.GridBinnedClusterRecipe":
    """Return CROW's fastest recipe, with the two-halo term. Its miscentring does not work."""
    theory = crow.ClusterShearProfile(ccl, _TINKER, 5.0, is_delta_sigma=True, two_halo_term=True)
    relation = crow.mass_proxy.MurataUnbinned(14.6, 0.45)
    return crow.GridBinnedClusterRecipe(
        theory, crow.kernel.SpectroscopicRedshift(), relation, mass_interval=(13.0, 15.7)
    )


def crow_profiles(recipe: "crow.GridBinnedClusterRecipe") -> list[Array]:
    """Return its 12 stacks, computed afresh."""
    recipe.setup()
    radii, kind = np.sqrt(EDGES[1:] * EDGES[:-1]), crow.ClusterProperty.DELTASIGMA
    return [
        recipe.evaluate_theory_prediction_lensing_profile(z, tuple(np.log10(n)), radii, 1500, kind)
        for z, n in STACKS
    ]


def survey(size: int) -> list[dict[str, object]]:
    """Return each stack's counts and profile in the TRUE cosmology, summed over its halos."""
    ccl, assumed, (x, weight) = cosmology(**TRUE), cosmology(**ASSUMED), leggauss(4)
    mass, stacks = np.geomspace(3e12, 6e15, 60), []
    for (low, high), edges in STACKS:
        z, richness = low + (high - low) * (x + 1) / 2, np.geomspace(*edges, 41)
        number, profiles, shares = [], [], []
        for each, dz in zip(z, weight * (high - low) / 2, strict=True):
            a, xi_mm = 1 / (1 + each), matter(ccl, each)
            mean = RELATION["ln_richness"] + RELATION["mass_slope"] * np.log(mass * ccl["h"] / 5e14)
            mean += RELATION["z_slope"] * np.log((1 + each) / 1.45)
            width = np.sqrt(RELATION["scatter"] ** 2 + np.expm1(mean) / np.exp(2 * mean))
            chance = np.diff(ndtr((np.log(richness)[:, np.newaxis] - mean) / width), axis=0)
            volume = (
                ccl.comoving_volume_element(a) * a**2 * dz * np.radians(1) ** 2 * SQUARE_DEGREES
            )
            halos = chance * _TINKER(ccl, mass, a) * np.log10(mass[1] / mass[0]) * volume
            typical = np.average(np.sqrt(richness[1:] * richness[:-1]), weights=halos.sum(axis=1))
            xi = np.average([halo(ccl, xi_mm, m, each) for m in mass], 0, halos.sum(axis=0))
            profiles.append(measured(ccl, assumed, xi, each, typical, size))
            number.append(halos.sum())
            critical = assumed.sigma_critical(a_lens=a, a_source=1 / (1 + SOURCE_Z))
            shares.append(number[-1] / (critical * assumed.angular_diameter_distance(a)) ** 2)
        profile = np.average(profiles, axis=0, weights=shares)
        stacks.append({"z": z, "counts": number, "richness": typical, "delta_sigma": profile})
    return stacks


def clmm_halo(mass: float, concentration: float, z: float) -> dict[str, object]:
    """Return an NFW halo's Sigma and DeltaSigma at the edges, in physical Msun / Mpc^2."""
    model = clmm.Modeling(massdef="mean", delta_mdef=200, halo_profile_model="nfw")
    model.set_cosmo(clmm.Cosmology(H0=70.0, Omega_dm0=0.25, Omega_b0=0.05, Omega_k0=0.0))
    model.set_mass(mass)
    model.set_concentration(concentration)
    sigma, delta = model.eval_surface_density(EDGES, z), model.eval_excess_surface_density(EDGES, z)
    return {"mass": mass, "concentration": concentration, "z": z, "sigma": sigma, "delta": delta}


if __name__ == "__main__":
    fiducial = cosmology(**ASSUMED)
    correlations = {each["z"]: matter(fiducial, each["z"]) for each in one_halo_each()}
    found = {
        "made_by": "benchmarks/lensing_peers.py",
        "edges": EDGES,
        "bins": STACKS,
        "assumed": ASSUMED,
        "true": TRUE,
        "richness_mass": RELATION,
        "lensing": LENSING,
        "source_z": SOURCE_Z,
        "boost": toolkit.boostfactors.boost_nfw_at_R(EDGES, *BOOST),
        "square_degrees": SQUARE_DEGREES,
        "clmm": [clmm_halo(*each) for each in ((3e13, 8, 0.1), (3e14, 5, 0.4), (2e15, 3, 0.9))],
        "halos": one_halo_each(),
        "toolkit": toolkit_profiles(fiducial, correlations, 400),
        "survey": survey(400),
    }
    text = json.dumps(found, default=np.ndarray.tolist)
    short = json.loads(text, parse_float=lambda number: float(f"{float(number):.6g}"))
    target = Path(__file__).parents[1] / "tests/statistics/lensing_peers.json"
    target.write_text(json.dumps(short) + "\n")
