"""``clustercal demo``: the whole job on a mock, by the commands that a user would type."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from clustercal.data import read_datavector
from clustercal.errors import InputError
from clustercal.files import Outputs

_SHOWN = (
    *(f"mass_richness--{name}" for name in ("ln_a", "alpha", "beta")),
    "selection_bias--boost",
    "cosmological_parameters--omega_m",
    "cosmological_parameters--sigma_8",
)


class Job(NamedTuple):
    """The commands of a demo, which start in its folder, and the files that they write."""

    data: str
    chain: str
    report: str
    steps: tuple[str, ...]


def _clustering() -> Job:
    data, chain, report = "output/demo_wtheta.fits", "output/demo_chain.txt", "output/demo_report"
    steps = (
        "clustercal mock measurement/mock_selection_catalog.ini",
        f"clustercal measure measurement/mock_selection.ini -p output.file={data}",
        f"cosmosis pipelines/mass_richness.ini -p clustercal.data_file={data} "
        f"output.filename={chain} clustercal.overwrite=T",
        f"clustercal report {chain} --output {report}",
    )
    return Job(data, chain, report, steps)


def _joint() -> Job:
    data = "output/demo_joint.fits"
    steps = (
        # Few sources with little noise give the errors of 8 per square arcminute. The counts are
        # fitted too, so the halos are as many as the cosmology has, and poorer to make up for it.
        "clustercal mock measurement/mock_selection_catalog.ini -p shear.density=0.05 "
        "shear.shape_noise=0.02 cosmological_parameters.sigma_8=0.816 mass_function.scaling=0 "
        "richness_mass.ln_richness=3.88",
        f"clustercal measure measurement/mock_selection.ini -p output.file={data} "
        "shear.file=catalogs/mock_selection/sources.fits",
        f"clustercal init joint --data {data}",
        "cd joint",
        "cosmosis pipelines/joint.ini -p clustercal.overwrite=T",
        "clustercal report output/joint_emcee.txt --output output/report",
    )
    return Job(data, "joint/output/joint_emcee.txt", "joint/output/report", steps)


def run(folder: str | Path, joint: bool = False) -> None:
    """Make a mock in `folder`, measure it, fit it and report, then print the result.

    The fit is of its clustering or, if `joint`, of its counts and lensing too.
    """
    job, here = _joint() if joint else _clustering(), Path(folder)
    # Keeps a name that starts with a dash from being taken for an option.
    name = shlex.quote(f"./{folder}" if str(folder).startswith("-") else str(folder))
    # The other steps guard their own outputs, but CosmoSIS is told to overwrite the chain.
    outputs = Outputs(Path(folder), "demo", "choose another folder", label="joint" * joint)
    outputs.check([job.chain])
    _execute(init := f"clustercal init {name}", Path())
    try:
        for step in job.steps:
            if step.startswith("cd "):
                here /= step.removeprefix("cd ")
            else:
                _execute(step, here)
    finally:
        outputs.record([job.chain])
    print(
        "",
        _result(Path(folder), job),
        f"\nThe report is {Path(folder, job.report, 'index.html')}",
        "\nThese commands made it. For your own survey, leave out the mock and name your files in "
        "the config:\n",
        *(f"    {command}" for command in (init, f"cd {name}", *job.steps)),
        sep="\n",
    )


def _execute(command: str, folder: Path) -> None:
    print(f"\n$ {command}", flush=True)
    name, *arguments = shlex.split(command)
    # This environment's programs come first, whether or not it has been activated.
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if (program := shutil.which(name, path=path)) is None:
        raise InputError(f"The program {name} is not installed. Install it in this environment.")
    if subprocess.run([program, *arguments], cwd=folder, check=False).returncode:
        raise InputError(f"The demo stopped at `{command}`, for the reason given above.")


def _result(folder: Path, job: Job) -> str:
    summary = json.loads((folder / job.report / "summary.json").read_text(encoding="utf-8"))
    truth, fitted = read_datavector(folder / job.data).truth, summary["parameters"]
    # The joint fit derives its mass from a relation of richness to mass.
    if derived := summary["derived"].get("cluster_mass--ln_a"):
        fitted["mass_richness--ln_a"] = derived
    lines = ["Mass-richness relation of the mock, with the other parameters marginalised:"]
    for key in filter(fitted.__contains__, _SHOWN):
        name, mean, sd = key.partition("--")[2], fitted[key]["mean"], fitted[key]["sd"]
        lines.append(f"    {name:<7} = {mean:6.3f} +- {sd:.3f}   truth {truth[key]:.3f}")
    verdict = "converged" if summary["converged"] else "has NOT converged"
    lines.append(
        f"    chi2 = {summary['chi2']:.1f} for {summary['dof']} degrees of freedom; "
        f"the chain {verdict}"
    )
    return "\n".join(lines)
