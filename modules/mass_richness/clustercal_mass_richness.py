"""CosmoSIS module: bias from the mass-richness relation (Baxter et al. 2016, Eq. 38)."""

from clustercal.host.patches import module_functions
from clustercal.inference.stages import PopulationStage


class MassRichness(PopulationStage):
    """Averages the halo bias over each sample's masses."""

    relation = "mass_richness"


__getattr__ = module_functions(MassRichness)
