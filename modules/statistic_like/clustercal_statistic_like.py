"""CosmoSIS module: the likelihood of a statistic of your own."""

from clustercal.host.patches import module_functions
from clustercal.inference.stages import OwnStatisticStage


class StatisticLikelihood(OwnStatisticStage):
    """Compares the statistic's prediction with the data that it holds."""


__getattr__ = module_functions(StatisticLikelihood)
