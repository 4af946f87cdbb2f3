"""CosmoSIS module: bias as a power law in richness and redshift (Baxter et al. 2016, Eq. 10)."""

from clustercal.host.patches import module_functions
from clustercal.inference.stages import PopulationStage


class BiasRichness(PopulationStage):
    """Averages the power law over each sample."""

    relation = "bias_richness"


__getattr__ = module_functions(BiasRichness)
