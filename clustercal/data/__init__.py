"""The data vector and its FITS file: all that measurement and theory share."""

from clustercal.data.cells import Cells
from clustercal.data.contents import Correlations, DataSet, Nodes, Sample, Window
from clustercal.data.nodes import make_nodes
from clustercal.data.reading import read_datavector
from clustercal.data.slices import whole_slices
from clustercal.data.survey import Abundance, DeltaSummary, Dropped, Patches, Survey, Trend
from clustercal.data.window import make_window
from clustercal.data.writing import write_datavector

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
    "whole_slices",
    "write_datavector",
]
