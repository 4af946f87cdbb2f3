"""``clustercal demo``: the whole job on a mock, by the commands that a user would type."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from clustercal.data import read_datavector
from clustercal.errors import InputError
from clustercal.files import Outputs

_DATA = "output/demo_wtheta.fits"
_CHAIN = "output/demo_chain.txt"
_REPORT = "output/demo_report"
STEPS = (
    "clustercal mock measurement/mock_selection_catalog.ini",
    f"clustercal measure measurement/mock_selection.ini -p output.file={_DATA}",
    f"cosmosis pipelines/mass_richness.ini -p clustercal.data_file={_DATA} "
    f"output.filename={_CHAIN} clustercal.overwrite=T",
    f"clustercal report {_CHAIN} --output {_REPORT}",
)


def run(folder: str | Path) -> None:
    """Make a mock in `folder`, measure it, fit it and report, then print the result."""
    # Keeps a name that starts with a dash from being taken for an option.
    name = shlex.quote(f"./{folder}" if str(folder).startswith("-") else str(folder))
    # The other steps guard their own outputs, but CosmoSIS is told to overwrite the chain.
    outputs = Outputs(Path(folder), "demo", "choose another folder")
    outputs.check([_CHAIN])
    _execute(init := f"clustercal init {name}", Path())
    try:
        for step in STEPS:
            _execute(step, Path(folder))
    finally:
        outputs.record([_CHAIN])
    print(
        "",
        _result(Path(folder)),
        f"\nThe report is {Path(folder, _REPORT, 'index.html')}",
        "\nThese commands made it. For your own survey, leave out the mock and name your files in "
        "the config:\n",
        *(f"    {command}" for command in (init, f"cd {name}", *STEPS)),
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


def _result(folder: Path) -> str:
    summary = json.loads((folder / _REPORT / "summary.json").read_text(encoding="utf-8"))
    truth = read_datavector(folder / _DATA).truth
    lines = ["Mass-richness relation of the mock, with the other parameters marginalised:"]
    for name in ("ln_a", "alpha", "beta", "boost"):
        key = f"{'selection_bias' if name == 'boost' else 'mass_richness'}--{name}"
        found, true = summary["parameters"][key], truth[key]
        lines.append(f"    {name:<5} = {found['mean']:5.2f} +- {found['sd']:.2f}   truth {true:g}")
    verdict = "converged" if summary["converged"] else "has NOT converged"
    lines.append(
        f"    chi2 = {summary['chi2']:.1f} for {summary['dof']} degrees of freedom; "
        f"the chain {verdict}"
    )
    return "\n".join(lines)
