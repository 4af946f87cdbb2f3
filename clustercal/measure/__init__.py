"""From catalogues to a data vector: `clustercal measure`."""

from clustercal.measure.command import measure, measure_catalogue, run
from clustercal.measure.inputs import Inputs, read_inputs
from clustercal.measure.settings import Settings, read_settings

__all__ = [
    "Inputs",
    "Settings",
    "measure",
    "measure_catalogue",
    "read_inputs",
    "read_settings",
    "run",
]
