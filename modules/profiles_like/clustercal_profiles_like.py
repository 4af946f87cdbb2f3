"""CosmoSIS module: the likelihood of stacked lensing profiles."""

import logging

import numpy as np
from cosmosis import DataBlock

from clustercal.host.block import read_vector
from clustercal.host.patches import module_functions
from clustercal.host.stage import STACK_KEYS, Setup, Stage
from clustercal.inference.likelihood import build_likelihood
from clustercal.selection.population import Clusters, StackHalos
from clustercal.statistics.lensing.profiles import ProfileOptions, ProfileProbe


class ProfileLikelihood(Stage):
    """Gives each stack's halos their profile, and compares it with the data."""

    Options = ProfileOptions
    takes_cosmologies = True
    parameters = ProfileProbe.parameters

    def __init__(self, setup: Setup, options: ProfileOptions) -> None:
        super().__init__(setup, options)
        self.probe = probe = self.model.use("profiles", options)
        self.kept = kept = np.flatnonzero(probe.kept)
        if options.r_min < ProfileOptions.r_min or options.r_max > ProfileOptions.r_max:
            logging.getLogger("clustercal").warning(
                "Caution: [profiles_like] asks for radii beyond %g to %g physical Mpc, where the "
                "model is not validated.",
                ProfileOptions.r_min,
                ProfileOptions.r_max,
            )
        self.likelihood = build_likelihood(
            probe.rows.delta_sigma[kept], probe.covariance[np.ix_(kept, kept)]
        )

    def run(self, block: DataBlock) -> None:
        """Write the likelihood ``profiles`` and its theory vector."""
        size = len(self.probe.rows.stacks)
        halos = StackHalos(*(read_vector(block, *key, size) for key in STACK_KEYS))
        theory = self.probe.predict(self.point(block), Clusters(np.empty(0), stacks=halos))
        self.put_likelihood(block, "profiles", self.likelihood, theory.take(self.kept, -1))
        if self.detailed:
            block.put_double_array_1d("data_vector", "profiles_kept", self.probe.kept.astype(float))


__getattr__ = module_functions(ProfileLikelihood)
