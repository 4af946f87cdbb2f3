"""CosmoSIS module: a correlated Gaussian prior, from a table or from another chain."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from cosmosis import DataBlock

from clustercal.errors import InputError
from clustercal.host.block import read_parameters
from clustercal.host.patches import module_functions
from clustercal.host.stage import Setup, Stage
from clustercal.inference.likelihood import build_likelihood
from clustercal.inference.priors import full_key, read_prior_chain, read_prior_table
from clustercal.parameters import Parameter
from clustercal.parts import option


@dataclass(frozen=True)
class PriorOptions:
    """The section [gaussian_prior]."""

    table: str = option("", "Columns parameter, mean and sd, then any correlations")
    chain: str = option("", "Or one file of a chain from CosmoSIS, CosmoMC or Cobaya")
    parameters: tuple[str, ...] = option(
        (), "Those to take, as section.name or a cosmological name; by default all in a table"
    )


class GaussianPrior(Stage):
    """Multiplies the priors of the values and priors files by one Gaussian."""

    Options = PriorOptions
    uses_cosmology = per_survey = False

    def __init__(self, setup: Setup, options: PriorOptions) -> None:
        super().__init__(setup, options)
        wanted = list(map(full_key, options.parameters))
        if bool(options.table) == bool(options.chain) or not (options.table or wanted):
            raise InputError("[gaussian_prior] needs either a table, or a chain and parameters.")
        read = read_prior_table if options.table else read_prior_chain
        keys, mean, covariance = read(Path(options.table or options.chain), wanted)
        for key, centre, sd in zip(keys, mean, np.sqrt(np.diag(covariance)), strict=True):
            low, high = self.model.context.ranges.get(key, (0, 0))
            if not (low < high and low - 3 * sd < centre < high + 3 * sd):
                raise InputError(
                    f"[gaussian_prior] puts {key} at {centre:.4g} +- {sd:.2g}, but the values file "
                    "does not vary it there. Give it a range, or leave it out of `parameters`."
                )
        self.read = [
            Parameter(section, name, name, "", 0.0, (-np.inf, np.inf), "")
            for section, _, name in (key.partition(".") for key in keys)
        ]
        self.likelihood = build_likelihood(mean, covariance)

    def run(self, block: DataBlock) -> None:
        """Write the likelihood ``gaussian_prior``."""
        values = np.broadcast_arrays(*map(np.atleast_1d, read_parameters(block, self.read)))
        self.put_likelihood(block, "gaussian_prior", self.likelihood, np.concatenate(values, -1))


__getattr__ = module_functions(GaussianPrior)
