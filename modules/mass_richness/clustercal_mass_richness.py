"""CosmoSIS module: bias from the mass-richness relation (Baxter et al. 2016, Eq. 38)."""

from functools import partial

from cosmosis import DataBlock

from clustercal.arrays import FloatArray
from clustercal.host.bias_stage import BiasStage, halo_bias_model
from clustercal.host.parameters import Parameter, read_parameters
from clustercal.host.patches import module_functions
from clustercal.host.stage import Setup
from clustercal.host.universe import per_cosmology
from clustercal.selection.mass_richness import (
    AssemblyBias,
    Blending,
    MassRichness,
    cluster_sum,
    halo_bias_grid,
    interpolate_halo_bias,
    mass_richness_bias,
)

PARAMETERS = [
    Parameter("mass_richness", "ln_a", "30.0  33.7  35.0"),
    Parameter("mass_richness", "alpha", "-0.5  1.2  4.0"),
    Parameter("mass_richness", "beta", "-20.0  2.0  20.0"),
    Parameter("mass_richness", "sigma", "0.05  0.25  0.5", 0.0, 1.2),
    Parameter("projection", "f", "0.0  0.1  1.0", 0.0, 1.0),
    Parameter("projection", "q", "0.5  0.75  1.0", 0.5, 1.0),
    Parameter("projection", "g", "0.0  0.5  1.0", 0.0, 1.0),
    Parameter("assembly_bias", "mean_delta", "0.011  0.032  0.053"),
    Parameter("assembly_bias", "c1", "0.95  2.45  3.95"),
    Parameter("halo_bias", "b_scaling", "-0.5  0.0  0.5", low=-1.0),
]


class MassRichnessBias(BiasStage):
    """Averages the halo bias over each sample's masses."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.parameters += PARAMETERS
        self.points = cluster_sum([sample.nodes for sample in self.modelled])

        model, z = halo_bias_model(setup), self.points.z
        self.halo_bias = per_cosmology(
            self,
            setup,
            lambda universe: halo_bias_grid(partial(model, universe), z),
            lambda grid: interpolate_halo_bias(grid, z),
        )

    def model_bias(self, block: DataBlock) -> FloatArray:
        """Return Eq. 38."""
        *relation, f, q, g, mean_delta, c1, b_scaling = read_parameters(block, PARAMETERS)
        return mass_richness_bias(
            self.points,
            self.halo_bias(block),
            MassRichness(*relation),
            Blending(f, q, g),
            AssemblyBias(mean_delta, c1),
            b_scaling,
        )


setup, execute = module_functions(MassRichnessBias)
