"""CosmoSIS module: one free bias per sample (Baxter et al. 2016, Table 2)."""

from clustercal.host.bias_stage import BiasStage
from clustercal.host.patches import module_functions
from clustercal.host.stage import Setup


class FreeBias(BiasStage):
    """Gathers the parameters ``b_z1_r1``, ``b_z1_r2`` ... into one vector."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, all_free=True)


setup, execute = module_functions(FreeBias)
