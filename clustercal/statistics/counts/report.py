"""The figures of the counts, and of their variance between cells, against the best fit."""

from clustercal.report.page import Plot
from clustercal.report.results import Result
from clustercal.report.statistic_figures import fitted_vectors, samples_plot


def counts_plot(result: Result, _number: int) -> list[Plot]:
    """Draw the number of clusters in each sample."""
    data, rows = result.posterior.data, fitted_vectors(result, "counts")
    caption = (
        "The number of clusters in each sample, and the best fit. The errors, which are "
        "correlated, include sample variance."
    )
    if data.blind:  # A shifted count would unblind whoever knows the catalogue's size.
        rows, caption = {"residual": rows["residual"]}, "The counts' residuals from the best fit."
    return samples_plot(result, "counts", rows, "clusters in the bin", caption)


def cells_plot(result: Result, _number: int) -> list[Plot]:
    """Draw the variance between cells of each sample."""
    caption = (
        "The covariance between cells of each sample's density contrast with that of its whole "
        "slice, less shot noise, and the best fit. This is a summary: the fit uses every cell."
    )
    rows = fitted_vectors(result, "cells")
    return samples_plot(result, "cells", rows, "variance between cells", caption)
