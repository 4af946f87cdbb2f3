"""CosmoSIS module: distances, growth and spectra for other people's likelihoods."""

from clustercal.host.patches import module_functions
from clustercal.inference.fast_camb import FastCambStage


class FastCamb(FastCambStage):
    """Stands in for the standard library's consistency and camb, but for the CMB."""


__getattr__ = module_functions(FastCamb)
