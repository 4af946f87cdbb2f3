"""CosmoSIS module: counts, mean masses and biases from a forward model of richness."""

from clustercal.host.patches import module_functions
from clustercal.inference.stages import PopulationStage


class RichnessMass(PopulationStage):
    """Sums the halos that the richness model puts in each sample, and in each lensing bin."""

    relation = "richness_mass"


__getattr__ = module_functions(RichnessMass)
