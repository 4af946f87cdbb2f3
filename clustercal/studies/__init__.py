"""The analyses of Baxter et al. (2016), sections 5.3 to 8: `clustercal study`."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from clustercal.errors import InputError, suggest

NAMES = ("error-budget", "cosmology", "assembly-bias", "robustness", "physics")


def run(name: str, pipeline: str | Path, output: str | Path, overrides: Sequence[str] = ()) -> None:
    """Run a study of a pipeline, print its tables, and write them with its figure to a folder."""
    if name not in NAMES:
        raise InputError(f"There is no study called {name}. {suggest(name, NAMES)}")
    from clustercal.studies.study import open_study

    module = import_module(f"clustercal.studies.{name.replace('-', '_')}")
    study = open_study(name, Path(pipeline), Path(output), overrides, module.Settings)
    study.finish(*module.run(study))
