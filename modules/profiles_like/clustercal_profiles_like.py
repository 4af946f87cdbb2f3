"""CosmoSIS module: the likelihood of stacked lensing profiles."""

from clustercal.host.patches import module_functions
from clustercal.inference.stages import LikelihoodStage


class ProfileLikelihood(LikelihoodStage):
    """Gives each stack's halos their profile, and compares it with the data."""

    statistic = "profiles"


__getattr__ = module_functions(ProfileLikelihood)
