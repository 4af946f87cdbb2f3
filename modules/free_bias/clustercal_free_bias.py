"""CosmoSIS module: one free bias per sample (Baxter et al. 2016, Table 2)."""

from clustercal.host.patches import module_functions
from clustercal.inference.stages import PopulationStage


class FreeBias(PopulationStage):
    """Gathers the parameters ``b_z1_r1``, ``b_z1_r2`` ... into one vector."""

    relation = "free_bias"


__getattr__ = module_functions(FreeBias)
