"""The profiles in lensing_peers.json, which other codes made, as data sets."""

import json
from pathlib import Path

import numpy as np

from clustercal.arrays import SQUARE_DEGREE
from clustercal.data import DataSet, Nodes, Survey
from clustercal.data.lensing import BoostFactors, Profiles, Stack
from clustercal.data.samples import binned_sample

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
