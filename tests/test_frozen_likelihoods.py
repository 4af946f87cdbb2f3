"""Every shipped pipeline must give the ln L that it gave when the numbers were last frozen.

After changing the physics on purpose, run `python scripts/freeze_likelihoods.py`. Each case stores
its own ranges and points, so the values and priors files can change without it.
"""

import json
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from clustercal import load_pipeline, read_datavector
from clustercal.files import shipped_root
from tests.builders import elsewhere, sz_survey

FROZEN = Path(__file__).with_name("frozen_likelihoods.json")
STACKS = Path(__file__).with_name("frozen") / "profiles_v2.fits"
NORTH = "data/sdss_dr8_ngc.fits"
# A case is a pipeline's name and, after a comma, what these options change.
VARIANTS = {
    "sdss_dr8, w(theta)": {"clustering_like.statistic": "wtheta"},
    "sdss_dr8, cuts": {"clustering_like.r_min": 10, "clustering_like.pi_max": 100},
    "baxter2016, cuts": {
        "wtheta_like.theta_min": "39 30",
        "wtheta_like.cut_pairs": "1,2",
        "wtheta_like.correction": "percival",
    },
}
# The last two are joint.ini, plus likelihoods of the standard library, which is not ours to ship.
NOT_FROZEN = {"common", "joint_bao_sn", "joint_planck"}
# Stand-ins for the data vectors that users must measure for themselves.
DATA = {
    "mcclintock2019": lambda: read_datavector(STACKS),
    "des_y1_joint": lambda: replace(
        read_datavector(NORTH), profiles=read_datavector(STACKS).profiles
    ),
    "lensing": lambda: read_datavector(STACKS),
    "planck_sz": lambda: sz_survey("planck"),
    "spt_sz": lambda: sz_survey("spt"),
    "joint": lambda: DATA["des_y1_joint"](),
    "sdss_des_y1": lambda: [read_datavector(NORTH), elsewhere(read_datavector(NORTH))],
}


def load(case, **options):
    """Set up a case's pipeline, with CAMB in place of the surrogate, which is slow to train."""
    name = case.split(",")[0]
    options = VARIANTS.get(case, {}) | {"clustercal.power": "camb"} | options
    data = DATA[name]() if name in DATA else None
    return load_pipeline(f"pipelines/{name}.ini", options, data=data)


def load_frozen(case, stored, folder):
    """Set up a case with its stored ranges, in place of the values and priors files."""
    sections = {}
    for key, start in stored["points"][0].items():
        section, name = key.split("--")
        low, high = stored["ranges"].get(key, ("", ""))
        sections.setdefault(section, []).append(f"{name} = {low} {start} {high}\n")
    values = folder / "values.ini"
    values.write_text("".join(f"[{name}]\n{''.join(lines)}" for name, lines in sections.items()))
    return load(case, **{"pipeline.values": values, "pipeline.priors": ""})


def points_of(posterior, stored):
    return np.array([[point[name] for name in posterior.names] for point in stored["points"]])


def log_likelihoods(posterior, stored):
    """Return each term of the log posterior but the parameters' priors, at the stored points."""
    names = [*posterior.likelihoods, *posterior.named_priors]
    keys = [("likelihoods", f"{name}_like") for name in names]
    found = posterior.outputs(points_of(posterior, stored), *keys)
    return {name: each.tolist() for name, each in zip(names, found, strict=True)}


def cases():
    return json.loads(FROZEN.read_text())["cases"] if FROZEN.exists() else {}


@pytest.mark.parametrize("case", cases())
def test_each_likelihood_has_its_frozen_value(case, tmp_path, monkeypatch):
    monkeypatch.chdir(shipped_root())
    stored = cases()[case]
    found = log_likelihoods(load_frozen(case, stored, tmp_path), stored)
    # CAMB's own results move between its versions.
    tolerance = 1e-6 if version("camb") == json.loads(FROZEN.read_text())["camb"] else 5e-2
    assert found.keys() == stored["ln_like"].keys()
    for name, expected in stored["ln_like"].items():
        assert_allclose(found[name], expected, tolerance, tolerance, err_msg=name)


def test_every_shipped_pipeline_is_frozen():
    shipped = {path.stem for path in shipped_root().glob("pipelines/*.ini")} - NOT_FROZEN
    assert shipped <= cases().keys()
