"""CosmoSIS module: the likelihood of the number of clusters in each sample."""

from functools import partial

import numpy as np
from cosmosis import DataBlock

from clustercal.errors import InputError
from clustercal.host.bias_stage import FREE_BELOW
from clustercal.host.patches import module_functions
from clustercal.host.stage import Setup, Stage, put_data, put_fit, read_vector
from clustercal.host.universe import per_cosmology
from clustercal.inference.likelihood import counts_likelihood
from clustercal.probes.counts import counts_covariance, plan_variance, survey_variance
from clustercal.selection.binning import require_filled


class CountsLikelihood(Stage):
    """Compares the counts, allowing for shot noise, sample variance and the error of the area."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        samples, survey = self.data.samples, self.data.survey
        lowest = setup.options.number("richness_min", FREE_BELOW)
        self.kept = np.flatnonzero([each.richness_range[0] >= lowest for each in samples])
        if not len(self.kept):
            raise InputError(
                f"Every richness bin starts below [{setup.options.section}] richness_min = "
                f"{lowest:g}, so no counts are left. Lower richness_min."
            )
        kept = [samples[index] for index in self.kept]
        require_filled(kept)
        slices = np.array([each.slice_index for each in kept])
        weight = np.array([each.mean_weight for each in kept])
        if not 0.5 < weight.min() <= weight.max() < 2:
            raise InputError(
                f"The clusters' weights average {weight.min():.3g} to {weight.max():.3g}, but "
                "counts take a weight as the number of clusters that a row stands for. Scale them "
                "to mean that, or measure with [clusters] weight = none."
            )
        # The rows that are counted are the Poisson variable, and each stands for `weight` clusters.
        self.area = survey.areas(samples[-1].slice_index + 1)[slices] / weight
        self.observed = np.array([float(each.count) for each in kept])
        whole = survey.area or float(self.area.max())
        self.area_variance = (survey.area_error / whole) ** 2

        plan = plan_variance(kept, whole, survey.patches)
        self.variance = per_cosmology(
            self, setup, partial(survey_variance, plan), tolerance=0.005, signed=True
        )
        self.slice_of = plan.slice_of

    def run(self, block: DataBlock) -> None:
        """Write the likelihood ``counts`` and its theory vector."""
        size = len(self.data.samples)
        expected = self.area * read_vector(block, "cluster_counts", "density", size)[..., self.kept]
        bias = read_vector(block, "cluster_bias", "bias", size)[..., self.kept]
        relative = counts_covariance(self.variance(block), self.slice_of, bias) + self.area_variance
        chi2, log_likelihood = counts_likelihood(self.observed, expected, relative)
        put_fit(block, "counts", log_likelihood, chi2, expected)
        if self.detailed:
            covariance = np.diag(self.observed) + np.outer(self.observed, self.observed) * relative
            put_data(block, "counts", self.observed, np.linalg.inv(covariance))


setup, execute = module_functions(CountsLikelihood)
