"""The data set and its files: all that measurement and theory share."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from clustercal.data.dataset import DataSet
from clustercal.data.samples import Nodes, Sample, Window, make_nodes, make_window, richness_limits
from clustercal.data.survey import Abundance, DeltaSummary, Dropped, Patches, Survey, Trend
from clustercal.statistics.cells import Cells
from clustercal.statistics.wtheta import Correlations, whole_slices

if TYPE_CHECKING:
    from clustercal.data.files import read_datavector, write_datavector

__all__ = [
    "Abundance",
    "Cells",
    "Correlations",
    "DataSet",
    "DeltaSummary",
    "Dropped",
    "Nodes",
    "Patches",
    "Sample",
    "Survey",
    "Trend",
    "Window",
    "make_nodes",
    "make_window",
    "read_datavector",
    "richness_limits",
    "whole_slices",
    "write_datavector",
]


def __getattr__(name: str) -> Any:
    """Import the readers on first use, since the model needs none and astropy is slow to load."""
    if name not in ("read_datavector", "write_datavector"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("clustercal.data.files"), name)
