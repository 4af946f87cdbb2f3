"""The figure of the counts against the best fit."""

import numpy as np

from clustercal.report.page import Plot
from clustercal.report.results import Result
from clustercal.report.statistic_figures import against_richness, fitted_vectors


def counts_plot(result: Result, _number: int) -> list[Plot]:
    """Draw the number of clusters in each sample."""
    data, rows = result.posterior.data, fitted_vectors(result, "counts")
    caption = (
        "The number of clusters in each sample, and the best fit (dashes). The errors, which are "
        "correlated, include sample variance."
    )
    if data.blind:  # A shifted count would unblind whoever knows the catalogue's size.
        rows, caption = {"residual": rows["residual"]}, "The counts' residuals from the best fit."
    x = np.array([each.nodes.weight @ each.nodes.richness for each in data.samples])
    z_ranges = np.array([each.z_range for each in data.samples])
    figure = against_richness(result, x, z_ranges, rows, "clusters in the bin")
    where = {"sample": [each.name for each in data.samples], "richness": x}
    return [Plot("counts", caption, figure, {"counts": where | rows})]
