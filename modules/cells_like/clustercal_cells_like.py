"""CosmoSIS module: the likelihood of how clusters divide among cells (Wu et al. 2008)."""

import numpy as np
from cosmosis import DataBlock

from clustercal.host.block import put_data, put_fit
from clustercal.host.patches import module_functions
from clustercal.host.stage import Setup, Stage
from clustercal.inference.cell_likelihood import CellLikelihood, ExcessVariance, slice_cells
from clustercal.inference.mask import require_sound_mask
from clustercal.parameters import SKEWNESS
from clustercal.statistics.cells.prediction import CellOptions, CellProbe


class CellsLikelihood(Stage):
    """Gives the chance of the counts in the cells, from their predicted variance."""

    Options = CellOptions
    parameters = (SKEWNESS, *CellProbe.parameters)

    def __init__(self, setup: Setup, options: CellOptions) -> None:
        super().__init__(setup, options)
        require_sound_mask(self.data, "counts in cells")
        self.probe = self.model.use("cells", options)
        self.parts = slice_cells(self.data.samples, self.probe.cells)
        self.likelihoods = [CellLikelihood(part) for part in self.parts]
        self.summary = ExcessVariance(self.parts)

    def run(self, block: DataBlock) -> None:
        """Write the likelihood ``cells``, and the summary that stands for it in a chi-squared."""
        point = self.point(block)
        variance = self.probe.predict(point, self.clusters(block))
        by_slice = [variance[..., part.samples] for part in self.parts]
        pairs = zip(self.likelihoods, by_slice, strict=True)
        total = np.sum(
            [likelihood(each, point.get(SKEWNESS)) for likelihood, each in pairs], axis=0
        )
        theory, gaussian = self.summary.predict(by_slice), self.summary.likelihood
        put_fit(block, "cells", total, gaussian.chi2(theory), theory)
        if self.detailed:
            put_data(block, "cells", gaussian.data, gaussian.inverse_covariance)


__getattr__ = module_functions(CellsLikelihood)
