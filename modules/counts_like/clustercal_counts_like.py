"""CosmoSIS module: the likelihood of the number of clusters in each sample."""

import numpy as np
from cosmosis import DataBlock

from clustercal.host.block import put_data, put_fit, read_vector
from clustercal.host.patches import module_functions
from clustercal.host.stage import Setup, Stage
from clustercal.inference.likelihood import counts_likelihood
from clustercal.statistics.counts.prediction import CountsOptions


class CountsLikelihood(Stage):
    """Compares the counts, allowing for shot noise, sample variance and the error of the area."""

    Options = CountsOptions
    takes_cosmologies = True

    def __init__(self, setup: Setup, options: CountsOptions) -> None:
        super().__init__(setup, options)
        self.probe = self.model.use("counts", options)

    def run(self, block: DataBlock) -> None:
        """Write the likelihood ``counts`` and its theory vector."""
        density = read_vector(block, "cluster_counts", "density", len(self.data.samples))
        point, clusters, observed = self.point(block), self.clusters(block), self.probe.observed
        clusters.density = density
        expected = self.probe.predict(point, clusters)
        relative = self.probe.relative_covariance(point, clusters)
        chi2, log_likelihood = counts_likelihood(observed, expected, relative)
        put_fit(block, "counts", log_likelihood, chi2, expected)
        if self.detailed:
            covariance = np.diag(observed) + np.outer(observed, observed) * relative
            put_data(block, "counts", observed, np.linalg.inv(covariance))


__getattr__ = module_functions(CountsLikelihood)
