"""Ways for tests to run the shipped pipelines."""

import shutil
import sys
import textwrap
from pathlib import Path

import cosmosis

from clustercal.workspace import init

RELEASED = Path(__file__).with_name("released") / "work"
COSMOSIS = str(Path(sys.executable).with_name("cosmosis"))
MPIRUN = Path(sys.executable).with_name("mpirun")
SDSS = "pipelines/sdss_dr8.ini"
SHORT = {"emcee.samples": 5}
# The centres of the priors in Baxter et al. (2016), Table 1.
NUISANCE = {
    "mass_richness.sigma": 0.25,
    "projection.f": 0.1,
    "projection.q": 0.75,
    "projection.g": 0.5,
    "halo_bias.b_scaling": 0.0,
    "assembly_bias.mean_delta": 0.032,
    "assembly_bias.c1": 2.45,
}
PAPER_PHYSICS = {
    "matter_w.limber": "T",
    "matter_w.photoz": "F",
    "matter_w.rsd": "F",
    "clustercal.matter": "total",
}
WITH_COUNTS = {
    "pipeline.modules": "richness_mass clustering_like counts_like",
    "counts_like.file": "modules/counts_like/clustercal_counts_like.py",
    "clustercal.lensing_file": "",
}


def init_wtheta(folder, *data_files):
    """Make a working folder whose pipelines fit w(theta), as the release's did: that is quicker."""
    init(folder, *data_files)
    for name in ("sdss_dr8", "mass_richness", "selection_bias", "joint_cosmology"):
        for path in RELEASED.glob(f"[pv]*/{name}.ini"):
            shutil.copy(path, Path(folder, path.relative_to(RELEASED)))


def _pairs(settings):
    return {tuple(key.split(".")): str(value) for key, value in (settings or {}).items()}


def run(options=None, values=None, pipeline=SDSS):
    """Do what the cosmosis command does, in this process, where CAMB's result is cached."""
    return cosmosis.run_cosmosis(pipeline, override=_pairs(options), variables=_pairs(values))


def command(options, pipeline=SDSS):
    return [COSMOSIS, pipeline, "-p", *(f"{key}={value}" for key, value in options.items())]


def add_module(name, execute, setup="pass", modules="matter_w mass_richness wtheta_like {}"):
    """Write someone else's module, and return the options that put it in the pipeline."""
    path = Path(f"{name}.py").resolve()
    setup, execute = (textwrap.indent(textwrap.dedent(each), "    ") for each in (setup, execute))
    path.write_text(
        f"import numpy as np\n\ndef setup(options):\n{setup}\n    return {{'calls': 0}}\n\n"
        f"def execute(block, state):\n    state['calls'] += 1\n{execute}\n    return 0\n"
    )
    return {f"{name}.file": path, "pipeline.modules": modules.format(name)}


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))
