"""CosmoSIS module: bias as a power law in richness and redshift (Baxter et al. 2016, Eq. 10)."""

from cosmosis import DataBlock

from clustercal.arrays import FloatArray
from clustercal.host.bias_stage import BiasStage
from clustercal.host.parameters import Parameter, read_parameters
from clustercal.host.patches import module_functions
from clustercal.host.stage import Setup
from clustercal.selection.mass_richness import cluster_sum, power_law_bias

PARAMETERS = [
    Parameter("bias_richness", "a", "0.5  3.5  10.0", low=0.0),
    Parameter("bias_richness", "alpha", "-1.0  0.6  2.0"),
    Parameter("bias_richness", "beta", "-10.0  2.0  15.0"),
]


class BiasRichness(BiasStage):
    """Averages the power law over each sample."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.parameters += PARAMETERS
        self.points = cluster_sum([sample.nodes for sample in self.modelled], scatter_points=1)

    def model_bias(self, block: DataBlock) -> FloatArray:
        """Return Eq. 11."""
        return power_law_bias(self.points, *read_parameters(block, PARAMETERS))


setup, execute = module_functions(BiasRichness)
