"""The ``clustercal`` command. Each subcommand imports its code only when it is run."""

import argparse
import atexit
import gc
import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any, TextIO

from clustercal.errors import InputError
from clustercal.files import shipped_root
from clustercal.version import VERSION


def _add_list(parser: argparse.ArgumentParser, *flags: str, **keywords: Any) -> None:
    """Add an option that takes several words, and may be given again."""
    parser.add_argument(*flags, nargs="+", action="extend", default=[], **keywords)


def _add_overrides(parser: argparse.ArgumentParser, of: str) -> None:
    purpose = f"replace settings of {of}"
    _add_list(parser, "-p", "--params", dest="overrides", metavar="SECTION.KEY=VALUE", help=purpose)


def _add_variables(parser: argparse.ArgumentParser, **keywords: Any) -> None:
    purpose = "replace lines of the pipeline's values file"
    _add_list(parser, "-v", "--variables", metavar="SECTION.NAME=VALUE", help=purpose, **keywords)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="clustercal", description="Weigh galaxy clusters by their clustering."
    )
    parser.add_argument("--version", action="version", version=f"clustercal {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, function: str, purpose: str) -> argparse.ArgumentParser:
        """Add a subcommand, whose arguments are the keywords of ``module:function``."""
        added = commands.add_parser(name, help=purpose, description=purpose)
        added.set_defaults(function=function)
        return added

    init = command("init", "cli:init", "copy the ini files and data into a folder")
    init.add_argument("folder", metavar="DIR")
    _add_list(init, "--data", metavar="FILE", help="fit this data vector, or several surveys'")
    purpose = "fix these parameters in every pipeline, such as h0=0.7 sigma_8=0.8"
    _add_list(init, "--cosmology", metavar="NAME=VALUE", help=purpose)

    command("root", "cli:root", "print the folder that holds the installed modules/")

    measure = command("measure", "measure:run", "measure a catalogue, and write a data vector")
    measure.add_argument("config_path", metavar="CONFIG")
    _add_overrides(measure, "the config")

    mock = command("mock", "mocks:run", "write a mock catalogue with a known truth")
    mock.add_argument("config_path", metavar="CONFIG")
    _add_overrides(mock, "the config")

    report = command("report", "report:run", "summarise chains as a page, figures and JSON")
    report.add_argument("chains", metavar="CHAIN", nargs="+")
    report.add_argument("--output", metavar="DIR", required=True)
    report.add_argument("--labels", metavar="TEXT", nargs="+", help="a name for each chain")
    purpose = "those of the corner plot: up to 12, varied or derived, as name or section.name"
    report.add_argument("--parameters", metavar="NAME", nargs="+", default=(), help=purpose)
    report.add_argument("--style", metavar="STYLE", help="a Matplotlib style's name or file")
    _add_overrides(report, "the chains' pipeline, such as clustercal.data_file if it has moved")

    masses = command("masses", "masses:run", "add calibrated masses to a catalogue")
    masses.add_argument("chain", metavar="CHAIN")
    masses.add_argument("catalog", metavar="CATALOG")
    masses.add_argument("--output", metavar="FILE", required=True)
    masses.add_argument("--definition", choices=("M200c", "M500c"), help="add this mass too")
    masses.add_argument("--survey", type=int, metavar="N", help="of a chain's data files, from 1")
    _add_overrides(masses, "the columns (clusters.richness=NAME) or the chain's pipeline")

    study = command("study", "studies:run", "run one of the analyses of Baxter et al. (2016)")
    purpose = "error-budget, cosmology, assembly-bias, robustness or physics"
    study.add_argument("name", metavar="NAME", help=purpose)
    study.add_argument("pipeline", metavar="PIPELINE")
    study.add_argument("--output", metavar="DIR", required=True)
    _add_overrides(study, "the pipeline or the study")
    _add_variables(study, dest="overrides", type="values.{}".format)

    forecast = command("forecast", "forecast:run", "forecast a survey's calibration of mass")
    subject = forecast.add_mutually_exclusive_group(required=True)
    purpose = "SDSS, DES, SPT, SPT5, LSST, SDSS_richness, DES_richness or an ini file"
    subject.add_argument("--survey", help=purpose)
    subject.add_argument("--pipeline", metavar="FILE", help="any pipeline, at its values' start")
    purpose = "write Figs. 1-5 and Table 3 of Wu, Rozo & Wechsler (2008)"
    subject.add_argument("--paper", metavar="DIR", help=purpose)
    purpose = "forecast w(theta) in place of counts in cells"
    forecast.add_argument("--wtheta", action="store_true", help=purpose)
    forecast.add_argument("--cosmology", help="WMAP1, WMAP3 (default), Planck or an ini file")
    forecast.add_argument("--scatter", type=float, metavar="S", help="scatter of the observable")
    forecast.add_argument("--r", type=float, help="its correlation with concentration")
    forecast.add_argument("--json", dest="as_json", action="store_true", help="print JSON only")
    forecast.add_argument("--output", metavar="DIR", help="also write the tables and figures")
    purpose = "with --pipeline: planned lensing, by N sources per square arcminute at redshift Z, "
    purpose += "with shape noise E"
    forecast.add_argument("--sources", nargs=3, type=float, metavar=("N", "Z", "E"), help=purpose)
    _add_overrides(forecast, "the survey, cosmology or pipeline")
    _add_variables(forecast)

    simulate = command("simulate", "simulate:run", "write a pipeline's model as a data vector")
    simulate.add_argument("pipeline", metavar="PIPELINE")
    purpose = "one for each of its data files"
    simulate.add_argument("--output", metavar="FILE", nargs="+", required=True, help=purpose)
    simulate.add_argument("--seed", type=int, metavar="N", help="add noise, drawn with this seed")
    _add_overrides(simulate, "the pipeline")
    _add_variables(simulate)

    demo = command("demo", "demo:run", "run the whole job on a mock")
    demo.add_argument("folder", metavar="DIR", nargs="?", default="demo")
    purpose = "stack shears too, and fit the cosmology"
    demo.add_argument("--joint", action="store_true", help=purpose)
    return parser


def init(folder: str, data: Sequence[str], cosmology: Sequence[str]) -> None:
    """Fill a folder, and say what to type next."""
    from clustercal import workspace
    from clustercal.data import read_datavector

    fixed = dict(each.lower().partition("=")[::2] for each in cosmology)
    if len(fixed) < len(cosmology):
        raise InputError("--cosmology names a parameter twice. Give each once, as NAME=VALUE.")
    left_out = workspace.init(folder, *data, cosmology=fixed)
    by_reason: dict[str, list[str]] = {}
    for name, reason in left_out.items():
        by_reason.setdefault(reason.partition(". ")[0].rstrip("."), []).append(name.stem)
    if left_out:
        print(f"Left out {len(left_out)} pipelines:")
    for reason, names in by_reason.items():
        print(f"  {reason}: {', '.join(names)}")
    for file in data:
        print(f"The pipelines fit {folder / workspace.data_name(Path(folder), Path(file))}.")
    written = sorted({each.stem for each in Path(folder).glob("pipelines/*.ini")} - {"common"})
    best = "mass_richness" if data else "sdss_dr8"
    # A selection function is given for the sake of the counts.
    if "joint" in written and any(read_datavector(file).survey.has_selection for file in data):
        best = "joint"
    pipeline = best if best in written else written[0]
    print(f"Next: cd {shlex.quote(folder)} && cosmosis pipelines/{pipeline}.ini")


def root() -> None:
    """Print where the modules are, for use in other people's pipelines."""
    print(shipped_root())


class _Screen:
    """Standard output, which may be a pipe whose reader leaves before the work is done."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> object:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
            if not isinstance(error, BrokenPipeError):
                raise
        return len(text)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit status."""
    keywords = vars(_parser().parse_args(arguments))
    module, _, function = keywords.pop("function").partition(":")
    # Imports and figures make many objects, and searching them often would take a tenth longer.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        with redirect_stdout(_Screen(sys.stdout)):  # type: ignore[type-var]
            getattr(import_module(f"clustercal.{module}"), function)(**keywords)
    except (InputError, OSError) as error:
        print(f"clustercal: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("clustercal: interrupted", file=sys.stderr)
        return 130
    return 0
