"""CosmoSIS module: the likelihood of how clusters divide among cells (Wu et al. 2008)."""

from clustercal.host.patches import module_functions
from clustercal.inference.stages import LikelihoodStage


class CellsLikelihood(LikelihoodStage):
    """Gives the chance of the counts in the cells, from their predicted variance."""

    statistic = "cells"


__getattr__ = module_functions(CellsLikelihood)
