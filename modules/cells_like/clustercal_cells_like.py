"""CosmoSIS module: the likelihood of how clusters divide among cells (Wu et al. 2008)."""

from functools import partial

import numpy as np
from cosmosis import DataBlock

from clustercal.errors import InputError
from clustercal.host.matter_terms import matter_terms
from clustercal.host.parameters import Parameter, read_parameters
from clustercal.host.patches import module_functions
from clustercal.host.stage import Setup, Stage, put_data, put_fit, read_vector
from clustercal.inference.cell_likelihood import CellLikelihood, ExcessVariance, slice_cells
from clustercal.probes.cells import cell_average, plan_cell_projection
from clustercal.probes.wtheta import Physics, cluster_wtheta

SKEWNESS = Parameter("cells", "skewness", "0.5  2.5  5.5", 0.0, 6.0)


class CellsLikelihood(Stage):
    """Turns the biases into cell variances, and gives the chance of the counts in the cells."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        samples, cells = self.data.samples, self.data.require("cells")
        if ("selection_bias", "excess") in setup.limits:
            raise InputError(
                f"[{setup.options.section}] takes one bias for all scales. Remove "
                "[selection_bias] excess from the values file, and use b0."
            )
        self.parameters = [SKEWNESS]
        self.parts = slice_cells(samples, cells)
        self.likelihoods = [CellLikelihood(part) for part in self.parts]
        self.summary = ExcessVariance(self.parts)
        self.average = cell_average(samples, cells)
        physics = Physics(
            photoz=setup.options.flag("photoz", True), rsd=setup.options.flag("rsd", True)
        )
        plan = partial(plan_cell_projection, samples, cells)
        self.terms = matter_terms(self, setup, physics, plan)

    def run(self, block: DataBlock) -> None:
        """Write the likelihood ``cells``, and the summary that stands for it in a chi-squared."""
        bias = read_vector(block, "cluster_bias", "bias", len(self.data.samples))[..., np.newaxis]
        terms = self.terms(block)
        terms = terms.reshape(*terms.shape[:-1], 4, *self.average.shape[1:])
        w = cluster_wtheta(np.moveaxis(terms, -3, 0), bias, bias)
        variance = np.maximum(np.vecdot(self.average, w[..., np.newaxis, :, :]), 0)
        by_slice = [variance[..., part.samples] for part in self.parts]
        [skewness] = read_parameters(block, [SKEWNESS])
        pairs = zip(self.likelihoods, by_slice, strict=True)
        total = np.sum([likelihood(each, skewness) for likelihood, each in pairs], axis=0)
        theory, gaussian = self.summary.predict(by_slice), self.summary.likelihood
        put_fit(block, "cells", total, gaussian.chi2(theory), theory)
        if self.detailed:
            put_data(block, "cells", gaussian.data, gaussian.inverse_covariance)


setup, execute = module_functions(CellsLikelihood)
