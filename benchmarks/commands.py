"""Time every command, pipeline and Python entry point as a user starts it, with peak memory.

Each runs in a new process: on an SDSS-like mock, and then with ten times the clusters, the rows of
the data vector, or the chain's length. The caches of compiled code and of CAMB's results start
empty.
"""

import argparse
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

ABUNDANCE = 0.72  # of the shipped mock's halos, over the mass function's
MEASURE = "clustercal measure measurement/mock_selection.ini"
CHAIN = "output/mass_richness_emcee.txt"
CLUSTERS = "catalogs/mock_selection/clusters.fits"
# Twenty samples have ten times as many pairs as the usual six.
MORE_SAMPLES = "bins.richness=20 21 22.2 23.6 25.3 27.5 30.5 34.5 41 53 inf"
SOUTH = "region.dec=-81.1 -10"  # The same area. A prior for SDSS must come from other sky.
PRIOR = (
    f"cosmosis pipelines/sdss_dr8.ini -p runtime.sampler=test gaussian_prior.chain={CHAIN} "
    "'pipeline.modules=mass_richness clustering_like gaussian_prior' "
    "'gaussian_prior.parameters=mass_richness.ln_a mass_richness.alpha'"
)
# Later jobs read what these write, so they always run.
NEEDED = ("mock", "measure", "mass_richness.ini")
LOAD = "import clustercal as c; p = c.load_pipeline('pipelines/mass_richness.ini')"
PYTHON = {
    "measure_wtheta": "import clustercal as c; c.measure_wtheta('measurement/mock_selection.ini')",
    "read_datavector": "import clustercal as c; c.read_datavector('data/mock_selection.fits')",
    "load_pipeline": LOAD,
    "predict, 100,000 points": f"{LOAD}; p.predict([p.start] * 100_000)",
    "best_fit": f"{LOAD}; c.best_fit(p)",
    "sample": f"{LOAD}; c.sample(p)",
}


def pipelines(*names: str) -> dict[str, str]:
    """Return the commands that run these pipelines."""
    return {f"{name}.ini": f"cosmosis pipelines/{name}.ini" for name in names}


def studies(*names: str) -> dict[str, str]:
    """Return the commands that run these studies."""
    command = "clustercal study {0} pipelines/mass_richness.ini --output {0}"
    return {f"study {name}": command.format(name) for name in names}


def on_a_mock(clusters: int = 1, bins: str = "") -> dict[str, str]:
    """Return the jobs whose input grows, for so many times the clusters, or for other bins."""
    measure = f"{MEASURE} -p '{bins}'" if bins else MEASURE
    return {
        "mock": "clustercal mock measurement/mock_selection_catalog.ini "
        f"-p mass_function.scaling={clusters * ABUNDANCE - 1:g} '{SOUTH}'",
        **({"measure, compiling": MEASURE} if clusters == 1 and not bins else {}),
        "measure": measure,
        "init --data": "clustercal init suited --data data/mock_selection.fits",
        "simulate": "clustercal simulate pipelines/mass_richness.ini --output noisy.fits --seed 1",
        "forecast --pipeline": "clustercal forecast --pipeline pipelines/mass_richness.ini",
        **pipelines("mass_richness"),
        **ON_A_CHAIN,
        **studies("physics", "cosmology", "error-budget", "assembly-bias", "robustness"),
        **{name: f"python -c {shlex.quote(code)}" for name, code in PYTHON.items()},
    }


ON_A_CHAIN = {
    "report": f"clustercal report {CHAIN} --output report",
    "masses": f"clustercal masses {CHAIN} {CLUSTERS} --output masses.fits",
    "[gaussian_prior]": PRIOR,
    "read_chains": f"python -c \"import clustercal as c; c.read_chains(['{CHAIN}'])\"",
}
LONG_CHAIN = {
    "mock": on_a_mock()["mock"],
    "measure": MEASURE,
    "mass_richness.ini": "cosmosis pipelines/mass_richness.ini -p emcee.effective_samples=10000",
    **ON_A_CHAIN,
}
AS_SHIPPED = {
    "--help": "clustercal --help",
    "init": "clustercal init again",
    "forecast, running CAMB": "clustercal forecast --survey DES",
    "forecast": "clustercal forecast --survey DES",
    "forecast --wtheta": "clustercal forecast --survey DES_richness --wtheta",
    "forecast --paper": "clustercal forecast --paper wu2008",
    **pipelines("baxter2016", "free_bias", "bias_richness"),
    **pipelines("sdss_dr8", "counts_in_cells", "selection_bias", "joint_cosmology"),
    "joint_cosmology.ini again": "cosmosis pipelines/joint_cosmology.ini -p clustercal.overwrite=T",
    "report on it": "clustercal report output/joint_cosmology_emcee.txt --output joint",
    "demo": "clustercal demo",
    "demo --joint": "clustercal demo joint_demo --joint",
}
GROUPS = {
    "usual": on_a_mock(),
    "clusters": on_a_mock(clusters=10),
    "rows": on_a_mock(bins=MORE_SAMPLES),
    "chain": LONG_CHAIN,
    "shipped": AS_SHIPPED,
}


def time_jobs(title: str, jobs: Mapping[str, str], folder: Path) -> None:
    """Print each job's wall-clock time, CPU time, peak memory and longest time with no output."""
    print(f"\n{title:28}{'wall s':>8}{'CPU s':>8}{'GB':>7}{'silent s':>10}")
    for name, command in jobs.items():
        times, output = [time.perf_counter()], b""
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        job = subprocess.Popen(shlex.split(command), cwd=folder, **pipes)
        assert job.stdout
        while text := os.read(job.stdout.fileno(), 1 << 16):
            times.append(time.perf_counter())
            output += text
        _, status, used = os.wait4(job.pid, 0)
        if status:
            raise RuntimeError(f"{command} failed:\n{output.decode()}")
        times.append(time.perf_counter())
        wall, cpu = times[-1] - times[0], used.ru_utime + used.ru_stime
        # As on an idle machine, where the job would not wait for the processor.
        silent = max(b - a for a, b in pairwise(times)) * min(cpu / wall, 1)
        memory = used.ru_maxrss / 2**20
        print(f"{name:28}{wall:8.2f}{cpu:8.2f}{memory:7.2f}{silent:10.1f}", flush=True)


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=GROUPS, help=f"some of {', '.join(GROUPS)}")
    parser.add_argument(
        "--only", nargs="+", default=[""], help="jobs with these words in their name"
    )
    parser.add_argument("--skip", nargs="+", default=[], help="all but those")
    args = parser.parse_args()

    def is_wanted(job: str) -> bool:
        is_named = any(word in job for word in args.only)
        return job in NEEDED or (is_named and not any(word in job for word in args.skip))

    with tempfile.TemporaryDirectory() as name:
        os.environ.update(NUMBA_CACHE_DIR=f"{name}/numba", XDG_CACHE_HOME=f"{name}/cache")
        os.environ["PYTHONUNBUFFERED"] = "1"
        for group in args.groups:
            folder = Path(name, group)
            subprocess.run(["clustercal", "init", folder], check=True, capture_output=True)
            time_jobs(group, {k: job for k, job in GROUPS[group].items() if is_wanted(k)}, folder)


if __name__ == "__main__":
    main()
