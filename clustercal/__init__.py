"""Weigh galaxy clusters by their clustering.

From catalogues to figures: `measure_wtheta` gives a `DataSet`, `load_pipeline` a posterior,
`best_fit` and `sample` fit it, `write_chain` saves the chain, and `write_report` or `plots` show
it. `Model` predicts without a pipeline, and `Posterior` fits without one. Bad input raises
`InputError`.

The examples in the docstrings run in a folder made by ``clustercal init``, after
``import clustercal``. docs/python.md has more.
"""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from clustercal.errors import InputError
from clustercal.version import VERSION as __version__  # noqa: N811

# Imported on first use, so that the command line starts at once.
_HOMES = {
    "DataSet": "data:DataSet",
    "Model": "model:Model",
    "OwnParameter": "plugins:OwnParameter",
    "Posterior": "inference.posterior:Posterior",
    "StackedStatistic": "statistics.stacked:StackedStatistic",
    "best_fit": "inference.fitting:best_fit",
    "load_pipeline": "host.pipeline:load_pipeline",
    "load_results": "report.results:load_results",
    "measure_wtheta": "measure:measure",
    "plots": "plots",
    "read_chains": "inference.chains:read_chains",
    "read_datavector": "data:read_datavector",
    "sample": "inference.fitting:sample",
    "write_chain": "host.chains:write_chain",
    "write_datavector": "data:write_datavector",
    "write_report": "report.command:write_report",
}
__all__ = ["InputError", "__version__", *_HOMES]


def _refuse_old_modules() -> None:
    """Stop a module of version 0.1.0 here, since CosmoSIS gives its failed import a traceback."""
    # CosmoSIS puts a module's folder first on the path while it imports that module.
    for file in Path(sys.path[0]).glob("clustercal_*.py") if "cosmosis" in sys.modules else ():
        if b"from clustercal.inference.host import" in file.read_bytes():
            raise SystemExit(
                f"{file} is a module of clustercal 0.1.0, which {__version__} cannot run. Make a "
                "new folder with `clustercal init NEW --data FILE`, or set [runtime] root in "
                "pipelines/common.ini to the folder that `clustercal root` prints."
            )


_refuse_old_modules()


def __getattr__(name: str) -> Any:
    """Import a public name from its module."""
    if name not in _HOMES:
        raise AttributeError(f"module 'clustercal' has no attribute {name!r}")
    path, _, attribute = _HOMES[name].partition(":")
    module = import_module(f"clustercal.{path}")
    return getattr(module, attribute) if attribute else module


def __dir__() -> list[str]:
    """List the public names, whether or not they have been imported yet."""
    return __all__
