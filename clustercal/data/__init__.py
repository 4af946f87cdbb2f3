"""The data set and its files: all that measurement and theory share."""

from clustercal.data.cells import Cells
from clustercal.data.correlations import Correlations, Jackknife, whole_slices
from clustercal.data.dataset import DataSet
from clustercal.data.files import read_datavector, write_datavector
from clustercal.data.samples import Nodes, Sample, Window, make_nodes, make_window, richness_limits
from clustercal.data.survey import Abundance, DeltaSummary, Dropped, Patches, Survey, Trend

__all__ = [
    "Abundance",
    "Cells",
    "Correlations",
    "DataSet",
    "DeltaSummary",
    "Dropped",
    "Jackknife",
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
