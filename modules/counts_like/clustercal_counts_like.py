"""CosmoSIS module: the likelihood of the number of clusters in each sample."""

from clustercal.host.patches import module_functions
from clustercal.inference.stages import LikelihoodStage


class CountsLikelihood(LikelihoodStage):
    """Compares the counts, allowing for shot noise, sample variance and the error of the area."""

    statistic = "counts"


__getattr__ = module_functions(CountsLikelihood)
