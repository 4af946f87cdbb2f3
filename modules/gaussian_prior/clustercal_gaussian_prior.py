"""CosmoSIS module: a correlated Gaussian prior, from a table or from another chain."""

from clustercal.gaussian_prior import GaussianPriorStage
from clustercal.host.patches import module_functions


class GaussianPrior(GaussianPriorStage):
    """Multiplies the priors of the values and priors files by one Gaussian."""


__getattr__ = module_functions(GaussianPrior)
