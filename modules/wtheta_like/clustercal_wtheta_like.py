"""CosmoSIS module: the likelihood of the measured w(theta) (Baxter et al. 2016, section 5.4)."""

from clustercal.host.patches import module_functions
from clustercal.inference.pair_stages import AngularStage


class WthetaLikelihood(AngularStage):
    """Applies the biases to the matter terms, and compares the result with the data."""


__getattr__ = module_functions(WthetaLikelihood)
