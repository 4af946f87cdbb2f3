"""Lensing data from other codes: the profiles in lensing_peers.json, and masses from CCL."""

import json
from pathlib import Path

import numpy as np
import pyccl
from scipy.special import ndtr

from clustercal.arrays import SQUARE_DEGREE
from clustercal.data import DataSet, Nodes, Survey
from clustercal.data.samples import binned_sample
from clustercal.statistics.lensing import BoostFactors, Profiles, Stack

PEERS = json.loads(Path(__file__).with_suffix(".json").read_text())
EDGES = np.array(PEERS["edges"])


def values(section, given=None):
    return {f"{section}.{name}": value for name, value in (given or PEERS[section]).items()}


def cosmology(name):
    return values("cosmological_parameters", PEERS[name] | {"mnu": 0.0})


def _data(stacks, profiles):
    """Return a data set, given each stack's redshifts, their counts and its richness."""
    boost = BoostFactors(EDGES, np.array(PEERS["boost"]), 1e-6 * np.eye(len(EDGES)))
    samples, described = [], []
    for index, (bins, (z, counts, richness)) in enumerate(zip(PEERS["bins"], stacks, strict=True)):
        z, counts, ranges = np.atleast_1d(z), np.atleast_1d(counts), list(map(tuple, bins))
        samples.append(binned_sample(*divmod(index, 4), *ranges, round(counts.sum())))
        nodes = Nodes(np.full(len(z), richness), z, counts / counts.sum(), 0 * z)
        described.append(Stack(*ranges, nodes, PEERS["source_z"], boost=boost))
    number, value = np.repeat(range(12), 11), np.ravel(profiles)
    radii = np.tile(EDGES[:-1], 12), np.tile(EDGES[1:], 12)
    # About the errors of DES Y1.
    rows = Profiles(
        number, *radii, value, np.diag((value / 7) ** 2), 0.3, 0.7, False, (*described,)
    )
    survey = Survey(PEERS["square_degrees"] * SQUARE_DEGREE)
    return DataSet(tuple(samples), survey=survey, profiles=rows)


def single_halos():
    return _data([(each["z"], 1, each["richness"]) for each in PEERS["halos"]], PEERS["toolkit"])


def survey():
    stacks = [(each["z"], each["counts"], each["richness"]) for each in PEERS["survey"]]
    return _data(stacks, [each["delta_sigma"] for each in PEERS["survey"]])


def ccl_masses(table, cosmology, ln_richness, mass_slope, z_slope, scatter):
    """Return log10 of the mean mass in Msun/h in each row's bin, with massless neutrinos."""
    omega_m, h, omega_b, n_s, sigma_8 = (cosmology[name] for name in PEERS["true"])
    ccl = pyccl.Cosmology(Omega_c=omega_m - omega_b, Omega_b=omega_b, h=h, n_s=n_s, sigma8=sigma_8)
    mass, tinker = np.geomspace(5e12, 6e15, 200), pyccl.halos.MassFuncTinker08(mass_def="200m")
    found = []
    for row in table:
        halos, ln_edges = 0, np.log([[row["richness_min"]], [row["richness_max"]]])
        for z in np.linspace(row["z_min"], row["z_max"], 21)[1::2]:
            mean = ln_richness + mass_slope * np.log(mass / 5e14) + z_slope * np.log((1 + z) / 1.45)
            width = np.sqrt(scatter**2 + np.expm1(mean) / np.exp(2 * mean))
            volume = ccl.comoving_volume_element(1 / (1 + z)) / (1 + z) ** 2
            chance = np.diff(ndtr((ln_edges - mean) / width), axis=0)[0]
            halos = halos + chance * volume * tinker(ccl, mass / h, 1 / (1 + z))
        found.append(np.log10(np.average(mass, weights=halos)))
    return found
