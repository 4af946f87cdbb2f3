"""The N-body light cones with a matched-filter finder, measured and fitted as a user would."""

import json
import re
import runpy
import shutil
import tempfile
from contextlib import chdir, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from astropy.table import Table
from scipy.optimize import minimize

import clustercal
from clustercal.config import parse_config
from clustercal.data import write_datavector
from clustercal.files import atomic_path, shipped_root
from clustercal.measure import measure_catalogue, read_settings
from clustercal.measure.inputs import read_inputs
from clustercal.report.results import Result
from clustercal.report.verdict import failures
from clustercal.workspace import init

FINDERS = ("a_{}_1", "a_{}_2", "a_{}_3", "b_{}_1", "b_{}_2", "c_{}_1", "c_{}_2")
NEAR, DEEP = ([name.format(cone) for name in FINDERS] for cone in ("near", "deep"))
HALOS = [f"{box}_{cone}_halos" for cone in ("near", "deep") for box in "abc"]
RELATION = [f"mass_richness--{name}" for name in ("ln_a", "alpha", "beta")]
SLICES = {"near": (0.1, 0.24, 0.33), "deep": (0.2, 0.35, 0.5, 0.65)}
PIVOT, PIVOT_Z = 30, {"near": 0.25, "deep": 0.45}
NO_SELECTION = {"selection_bias.boost": 0, "selection_bias.tidal": 0}
CONFIG = """
[clusters]
file = {folder}/clusters.fits
[randoms]
file = {folder}/randoms.fits
[region]
area = {area}
area_error = 1
[bins]
richness = 20 30 45 60 inf
redshift = {slices}
pivot = 30
pivot_z = {pivot_z}
[cells]
nside = 0
"""


def record(fit, name, miss, error):
    """Keep a fit's miss and error of ln M, and any of Omega_m and S_8, for the README's figure."""
    path = shipped_root() / "output" / "validation" / "light_cones" / fit / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(path) as file:
        file.write_text(json.dumps({"miss": list(miss), "error": list(error)}))


def read_cone(public_data, name):
    """Return a catalogue. Halos get a richness with 20% of scatter, and Gaussian photo-zs."""
    table = Table.read(public_data / "lightcones" / f"{name}.fits.gz")
    if "LAMBDA" in table.colnames:
        return table
    noise = np.random.default_rng(5).normal(size=(2, len(table)))
    mass = np.array(table["M200M"], float) * table.meta["H0"]
    table["LAMBDA"] = PIVOT * (mass / 2.2e14) ** 0.75 * np.exp(0.2 * noise[0])
    table["Z_LAMBDA_ERR"] = 0.006 * (1 + table["Z_SPEC"])
    table["Z_LAMBDA"] = table["Z_SPEC"] + table["Z_LAMBDA_ERR"] * noise[1]
    return table[table["LAMBDA"] >= 20]


def true_relation(table, cone, curved=False):
    """Return ln A, alpha and beta of the mean of the clusters' own masses.

    They are those of the best power law or, for a `curved` relation, its own at the pivot.
    """
    table = table[(table["Z_LAMBDA"] > SLICES[cone][0]) & (table["Z_LAMBDA"] < SLICES[cone][-1])]
    richness, z, mass = (np.array(table[key], float) for key in ("LAMBDA", "Z_LAMBDA", "M200M"))
    x, y = np.log(richness / PIVOT), np.log((1 + z) / (1 + PIVOT_Z[cone]))
    terms = np.array([z * 0 + 1, x, y, *([x**2, x * y, y**2] if curved else [])])
    start = [1, 1, 0, 0, 0, 0][: len(terms)]
    # A gamma regression, whose solution is the mean whatever the shape of the scatter.
    found = minimize(lambda p: np.mean(p @ terms + mass / 1e14 * np.exp(-p @ terms)), start).x
    return found[:3] + np.array([np.log(1e14), 0, 0])


@dataclass(frozen=True)
class Cone:
    """A working folder with a measured cone, and the truth."""

    name: str
    folder: Path
    truth: np.ndarray
    curved_truth: np.ndarray
    cosmology: dict

    def posterior(self, pipeline="mass_richness", options=None, values=None):
        with chdir(self.folder):
            return clustercal.load_pipeline(f"pipelines/{pipeline}.ini", options, values)


@contextmanager
def survey(public_data, name, spectra, *overrides):
    """Yield the inputs and settings of a cone in which a share of the clusters have `spectra`."""
    table, cone, rng = read_cone(public_data, name), name.split("_")[1], np.random.default_rng(1)
    keys = ("RA", "DEC", "Z_LAMBDA", "Z_LAMBDA_ERR", "LAMBDA")
    columns = {key: np.array(table[key], float) for key in keys}
    # The sky is a cap about RA 180, Dec 0.
    n, area = 25 * len(table), table.meta["AREA"]
    cosine, turn = rng.uniform(max(1 - area / 20626.48, -1), 1, n), rng.uniform(0, 2 * np.pi, n)
    across = np.sqrt(1 - cosine**2) * np.array([np.cos(turn), np.sin(turn)])
    ra, dec = np.degrees([np.arctan2(across[0], -cosine), np.arcsin(across[1])])
    if spectra:
        columns["Z_SPEC"] = np.where(rng.random(len(table)) < spectra, table["Z_SPEC"], -1)
    with tempfile.TemporaryDirectory() as scratch:
        Table(columns).write(Path(scratch, "clusters.fits"))
        Table({"RA": ra % 360, "DEC": dec}).write(Path(scratch, "randoms.fits"))
        slices = " ".join(map(str, SLICES[cone]))
        text = CONFIG.format(folder=scratch, area=area, slices=slices, pivot_z=PIVOT_Z[cone])
        # The script that comes with the cones stacks their profiles, and gives their covariance.
        stacks = runpy.run_path(str(public_data / "lightcones" / "survey.py"))["stacks"]
        lensing = [f"lensing.{key}={x}" for key, x in stacks(table, Path(scratch)).items()]
        settings = read_settings(parse_config(text, (*lensing, *overrides)))
        yield read_inputs(settings), settings


def prepare(public_data, folder, name, spectra, *overrides, free=()):
    """Measure a cone, and write its pipelines at the true cosmology, but for the `free` names."""
    with survey(public_data, name, spectra, *overrides) as (inputs, settings):
        data = measure_catalogue(inputs, settings)
    folder.mkdir(parents=True, exist_ok=True)
    write_datavector(folder / "data.fits", data)
    table = read_cone(public_data, name)
    keys = ("omega_m", "sigma_8", "h0", "omega_b", "n_s", "mnu")
    cosmology = {key: table.meta[key.upper()] for key in keys}
    init(folder, folder / "data.fits", cosmology={k: cosmology[k] for k in keys if k not in free})
    truths = (true_relation(table, name.split("_")[1], curved) for curved in (False, True))
    return Cone(name, folder, *truths, cosmology)


def with_priors(cone, folder, priors):
    """Return a copy of a cone's folder, with other Gaussian priors (mean, width) on some names."""
    folder = shutil.copytree(cone.folder, folder)
    for key, (mean, width) in priors.items():
        changed = 0
        for file in folder.glob("priors/*.ini"):
            line = f"{key} = gaussian {mean} {width}"
            text, count = re.subn(rf"(?m)^{key} = .*$", line, file.read_text())
            file.write_text(text)
            changed += count
        assert changed
    return replace(cone, folder=folder)


@dataclass(frozen=True)
class Outcome:
    """A chain's means and errors by name, the miss of its relation, and why it fails if it does."""

    mean: dict
    sd: dict
    miss: np.ndarray
    error: np.ndarray
    failures: list


def fit(cone, pipeline="mass_richness", values=None, effective_samples=400):
    posterior = cone.posterior(pipeline, values=values)
    chain = clustercal.sample(posterior, effective_samples, progress=False)
    mean, sd = (dict(zip(chain.names, each, strict=True)) for each in (chain.mean, chain.sd))
    miss, error = (np.array([each[name] for name in RELATION]) for each in (mean, sd))
    with chdir(cone.folder):
        failed = failures(Result(cone.name, chain, posterior))
    return Outcome(mean, sd, miss - cone.truth, error, failed)
