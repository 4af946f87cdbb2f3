"""CosmoSIS module: the likelihood of mean masses from weak lensing."""

from clustercal.host.patches import module_functions
from clustercal.inference.stages import LikelihoodStage


class LensingLikelihood(LikelihoodStage):
    """Compares the model's mean masses with those of ``[clustercal] lensing_file``."""

    statistic = "lensing"


__getattr__ = module_functions(LensingLikelihood)
