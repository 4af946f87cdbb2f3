"""Weigh galaxy clusters by their clustering. docs/python.md describes these names."""

from importlib import import_module
from typing import Any

from clustercal.errors import InputError
from clustercal.version import VERSION as __version__  # noqa: N811

# Imported on first use, so that the command line starts at once.
_HOMES = {
    "Model": "clustercal.model:Model",
    "DataSet": "clustercal.data:DataSet",
    "measure_wtheta": "clustercal.measure:measure",
    "read_datavector": "clustercal.data:read_datavector",
    "write_datavector": "clustercal.data:write_datavector",
    "load_pipeline": "clustercal.host.pipeline:load_pipeline",
    "best_fit": "clustercal.inference.fitting:best_fit",
    "sample": "clustercal.inference.fitting:sample",
    "read_chains": "clustercal.inference.chains:read_chains",
}
__all__ = ["InputError", "__version__", *_HOMES]


def __getattr__(name: str) -> Any:
    """Import a public name from its module."""
    if name not in _HOMES:
        raise AttributeError(f"module 'clustercal' has no attribute {name!r}")
    module, _, attribute = _HOMES[name].partition(":")
    return getattr(import_module(module), attribute)
