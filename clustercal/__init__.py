"""Weigh galaxy clusters by their clustering.

From catalogues to figures: `measure_wtheta` gives a `DataSet`, `load_pipeline` a posterior,
`best_fit` and `sample` fit it, `write_chain` saves the chain, and `write_report` or `plots` show
it. `Model` predicts without a pipeline, and `Posterior` fits without one. Bad input raises
`InputError`.

The examples in the docstrings run in a folder made by ``clustercal init``, after
``import clustercal``. docs/python.md has more.
"""

from importlib import import_module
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
