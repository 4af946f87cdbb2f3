"""CosmoSIS module: counts, mean masses and biases from a forward model of richness."""

from pathlib import Path
from typing import Any

import numpy as np
from cosmosis import DataBlock

from clustercal.host.block import read_parameters
from clustercal.host.patches import module_functions
from clustercal.host.stage import PopulationStage, Setup
from clustercal.parameters import COSMOLOGY_SECTION, OMEGA_M, SIGMA_8


class RichnessMass(PopulationStage):
    """Sums the halos that the richness model puts in each sample, and in each lensing bin."""

    relation = "richness_mass"
    takes_cosmologies = True

    def __init__(self, setup: Setup, options: Any) -> None:
        super().__init__(setup, options)
        self.sigma_8 = self.model.context.per_cosmology(
            "sigma_8",
            lambda universe: {"sigma_8": np.array([universe.sigma_8])},
            lambda arrays: x if (x := arrays["sigma_8"]).ndim > 1 else float(x[0]),
            tolerance=1e-3,
            batched=True,
        )

    def _tables(self) -> list[Any]:
        """Return the user's b(M) and projection kernel, where the options name them."""
        tables = super()._tables()
        if not self.options.kernel_file:
            return tables
        from clustercal.inference.tables import read_kernel  # slow to import

        return [*(tables or [None]), read_kernel(Path(self.options.kernel_file), self.relation)]

    def run(self, block: DataBlock) -> None:
        """Write the samples' counts, masses and biases, and S_8."""
        super().run(block)
        if block.has_value(COSMOLOGY_SECTION, "s_8"):
            return
        if block.has_value(COSMOLOGY_SECTION, SIGMA_8.name):
            [sigma_8] = read_parameters(block, [SIGMA_8])
        else:
            sigma_8 = self.sigma_8(self.setup.cosmology(block))
        [omega_m] = read_parameters(block, [OMEGA_M])
        block.put_double(COSMOLOGY_SECTION, "s_8", sigma_8 * (omega_m / 0.3) ** 0.5)


__getattr__ = module_functions(RichnessMass)
