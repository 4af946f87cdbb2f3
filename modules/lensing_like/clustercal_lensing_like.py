"""CosmoSIS module: the likelihood of mean masses from weak lensing."""

from pathlib import Path

import numpy as np
from cosmosis import DataBlock

from clustercal.errors import InputError
from clustercal.host.parameters import read_parameters
from clustercal.host.patches import module_functions
from clustercal.host.stage import Setup, Stage, read_vector
from clustercal.host.universe import REQUIRED
from clustercal.inference.likelihood import build_likelihood
from clustercal.inference.tables import read_lensing


class LensingLikelihood(Stage):
    """Compares the model's mean masses with those of ``[clustercal] lensing_file``."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        path = Path(setup.shared.text("lensing_file"))
        # Richness means something else in each catalogue, and nothing in a fit would show it.
        catalogue = setup.options.text("catalogue", "")
        if catalogue.lower() not in f"{self.data.origin}\n{self.data.config}".lower():
            raise InputError(
                f"{path} is meant for the catalogue {catalogue}, which the data vector's origin "
                "and config do not name. Set [clustercal] lensing_file to a table for your own "
                f"catalogue, and [{setup.options.section}] catalogue to a word of its name or to "
                "nothing."
            )
        self.table = read_lensing(path)
        self.likelihood = build_likelihood(self.table.log10_mass, self.table.covariance)

    def run(self, block: DataBlock) -> None:
        """Write the likelihood ``lensing`` and its theory vector."""
        table = self.table
        mass = read_vector(block, "cluster_mass", "lensing", len(table.log10_mass))
        [omega_m] = read_parameters(block, REQUIRED[:1])
        # The masses that lensing would infer, in the cosmology that the table assumed.
        theory = np.log10(np.maximum(mass, 1.0)) - table.slope * (omega_m - table.omega_m)
        self.put_likelihood(block, "lensing", self.likelihood, theory)


setup, execute = module_functions(LensingLikelihood)
