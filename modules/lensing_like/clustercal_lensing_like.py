"""CosmoSIS module: the likelihood of mean masses from weak lensing."""

from dataclasses import dataclass

import numpy as np
from cosmosis import DataBlock

from clustercal.errors import InputError
from clustercal.host.block import read_vector
from clustercal.host.patches import module_functions
from clustercal.host.stage import Setup, Stage
from clustercal.inference.likelihood import build_likelihood
from clustercal.parts import option
from clustercal.selection.population import Clusters


@dataclass(frozen=True)
class LensingOptions:
    """The section [lensing_like]."""

    catalogue: str = option(
        "",
        "A word that the data vector's origin or config must hold, unless both it and the table "
        "record their catalogue's richest cluster",
    )


class LensingLikelihood(Stage):
    """Compares the model's mean masses with those of ``[clustercal] lensing_file``."""

    Options = LensingOptions
    takes_cosmologies = True

    def __init__(self, setup: Setup, options: LensingOptions) -> None:
        super().__init__(setup, options)
        table, richest = self.data.require("lensing_masses"), self.data.survey.richest
        # Richness means something else in each catalogue, and nothing in a fit would show it.
        name = setup.shared.lensing_file
        if table.richest and richest:
            if abs(richest / table.richest - 1) > 1e-4:
                raise InputError(
                    f"{name} is for the catalogue whose richest cluster has {table.richest:g}, but "
                    f"the data vector's has {richest:g}. Set [clustercal] lensing_file to a table "
                    "for your own catalogue. If yours is a part of the same one, remove the column "
                    "catalogue_richest."
                )
        elif options.catalogue.lower() not in f"{self.data.origin}\n{self.data.config}".lower():
            raise InputError(
                f"{name} is meant for the catalogue {options.catalogue}, which the data vector's "
                "origin and config do not name. Set [clustercal] lensing_file to a table for your "
                "own catalogue, and [lensing_like] catalogue to a word of its name or to nothing."
            )
        self.probe = self.model.use("lensing")
        self.likelihood = build_likelihood(table.log10_mass, table.covariance)

    def run(self, block: DataBlock) -> None:
        """Write the likelihood ``lensing`` and its theory vector."""
        mass = read_vector(block, "cluster_mass", "lensing", len(self.likelihood.data))
        theory = self.probe.predict(self.point(block), Clusters(np.empty(0), lensing_mass=mass))
        self.put_likelihood(block, "lensing", self.likelihood, theory)


__getattr__ = module_functions(LensingLikelihood)
