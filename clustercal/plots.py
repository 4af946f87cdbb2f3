"""The figures of the report, one function each.

Each takes what `load_results` returns, or the paths of chains, and returns a plot. That has the
Matplotlib `figure`, its `caption`, the `numbers` that it shows, and `save`. Figures follow the
Matplotlib style in force. Those of the data or the survey are of the first chain.

Examples
--------
>>> results = clustercal.load_results("output/sdss_dr8_emcee.txt", labels=["SDSS"])
>>> plot = clustercal.plots.mass_richness(results)
>>> _ = plot.figure.axes[0].set_title("redMaPPer")
>>> [file.name for file in plot.save("relation")]
['relation.png', 'relation.pdf', 'relation.csv']
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from clustercal.data import DataSet
from clustercal.errors import InputError
from clustercal.report import data_figures, mass_figures, posterior_figures
from clustercal.report.page import Plot
from clustercal.report.results import Result, load_results, same_data
from clustercal.statistics.wtheta import report as wtheta_figures

Chains = Result | str | Path | Sequence[Result] | Sequence[str | Path]


def _results(chains: Chains) -> list[Result]:
    given: list[Any] = list(chains) if isinstance(chains, list | tuple) else [chains]
    if given and all(isinstance(each, Result) for each in given):
        return given
    if given and all(isinstance(each, str | Path) for each in given):
        return load_results(given)
    raise InputError(
        "A figure needs the paths of chains, or what load_results returns. Save a chain from "
        "`sample` with write_chain first."
    )


def _surveys(chains: Chains) -> list[Result]:
    return [survey for each in _results(chains) for survey in each.surveys]


def _with_first_data(results: Sequence[Result]) -> list[Result]:
    """Return the results that fit the same data as the first."""
    first = results[0]
    return [first, *(x for x in results[1:] if not x.whole and same_data(x, first))]


def _pick(results: Sequence[Result], plots: Sequence[Plot], name: str, needs: str) -> Plot:
    for plot in plots:
        if plot.name == name:
            return plot.blinded() if any(x.posterior.data.blind for x in results) else plot
    why = [f" {x.label} has not converged: {x.chain.problem}." for x in results if x.chain.problem]
    raise InputError(f"The figure {name} needs {needs}.{''.join(why)}")


def _of_fit(chains: Chains, name: str, needs: str) -> Plot:
    results = _surveys(chains)[:1]
    plots = [plot for section in data_figures.fit_figures(results).values() for plot in section]
    return _pick(results, plots, name, f"a converged fit {needs}")


def mass_richness(chains: Chains) -> Plot:
    """Draw mean M200m in Msun (for gas, M500c), with single bins and published relations."""
    results = _surveys(chains)
    plots = mass_figures.relation_plot(results)
    return _pick(results, plots, "mass_richness", "a converged chain whose model has masses")


def bias(chains: Chains) -> Plot:
    """Draw each sample's halo bias, as measured and as the model implies it."""
    results = _surveys(chains)
    plots = mass_figures.bias_plot(results, _with_first_data(results))
    return _pick(results, plots, "bias", "a converged chain whose model has biases")


def corner(chains: Chains, parameters: Sequence[str] = ()) -> Plot:
    """Draw joint posteriors of the main `parameters`, or of these: ``section.name`` or ``name``."""
    results = _results(chains)
    chosen = posterior_figures.chosen_parameters(results, parameters)
    plots = posterior_figures.corner_plots(results, chosen)
    return _pick(results, plots, "corner", "a converged chain")


def marginals(chains: Chains) -> Plot:
    """Draw every parameter's posterior over its prior."""
    results = _results(chains)
    plots = posterior_figures.marginals_plot(results)
    return _pick(results, plots, "marginals", "a converged chain")


def cosmology(chains: Chains) -> Plot:
    """Draw sigma_8 and S_8 against Omega_m."""
    results = _results(chains)
    needs = "a converged chain that varies omega_m, and varies or derives sigma_8 or s_8"
    return _pick(results, posterior_figures.cosmology_plot(results), "cosmology", needs)


def trace(chains: Chains) -> Plot:
    """Draw the course of a Markov chain that has not converged."""
    results = _results(chains)[:1]
    plots = posterior_figures.trace_plot(results[0], 1)
    return _pick(results, plots, "trace_1", "a Markov chain that has not converged")


def line_of_sight(chains: Chains, pairs: str = "clusters") -> Plot:
    """Draw xi(R, pi) with its core, wings and mask term. `pairs` may be cross or galaxies too."""
    name = "line_of_sight" + f"_{pairs}" * (pairs != "clusters")
    return _of_fit(chains, name, "of xi(R, pi) of those pairs")


def galaxy_wtheta(chains: Chains) -> Plot:
    """Draw the angular correlations of the galaxies, and what the fit predicts for them."""
    results = _surveys(chains)[:1]
    plots = wtheta_figures.galaxy_wtheta_plot(results[0], 1)
    return _pick(results, plots, "galaxy_wtheta", "a converged fit with galaxies")


def wtheta(chains: Chains, slices: int | Sequence[int] = 1) -> Plot:
    """Draw w(theta) and the best fits, in one redshift slice or between two, counted from 1."""
    results = _surveys(chains)
    name = "wtheta" + "".join(f"_z{each}" for each in np.unique(slices))
    plots = wtheta_figures.wtheta_plots(results, _with_first_data(results))
    return _pick(results, plots, name, "w(theta) in those slices")


def correlation_matrix(chains: Chains) -> Plot:
    """Draw the correlation matrix of w(theta)."""
    results = _surveys(chains)[:1]
    plots = [wtheta_figures.correlation_plot(results)]
    return _pick(results, plots, "correlation_matrix", "w(theta)")


def between_slices(chains: Chains) -> Plot:
    """Draw w(theta) between redshift slices, and what the fit predicts for it."""
    results = _surveys(chains)[:1]
    rows, data = wtheta_figures.between_slices(results[0]), results[0].posterior.data
    plots = [wtheta_figures.between_slices_plot(rows, data)] if rows else []
    return _pick(results, plots, "between_slices", "two redshift slices")


def counts(chains: Chains) -> Plot:
    """Draw the number of clusters in each sample, and the best fit."""
    return _of_fit(chains, "counts", "with counts_like")


def cells(chains: Chains) -> Plot:
    """Draw each sample's variance between cells, and the best fit."""
    return _of_fit(chains, "cells", "with cells_like")


def lensing_masses(chains: Chains) -> Plot:
    """Draw the mean masses from lensing, in Msun/h, and the best fit."""
    return _of_fit(chains, "lensing_masses", "with lensing_like")


def lensing_profiles(chains: Chains) -> Plot:
    """Draw DeltaSigma in Msun / pc^2 against radius in Mpc, and the best fit."""
    return _of_fit(chains, "lensing_profiles", "with profiles_like")


def likelihood(chains: Chains, number: int = 1) -> Plot:
    """Draw the data and best fit of one of your own likelihoods, counted from 1."""
    return _of_fit(chains, f"likelihood_{number}", "with a Gaussian likelihood of your own")


def _of_data(chains: Chains, draw: Callable[[DataSet], list[Plot]], name: str, needs: str) -> Plot:
    results = _surveys(chains)[:1]
    return _pick(results, draw(results[0].posterior.data), name, needs)


def footprint(chains: Chains) -> Plot:
    """Draw the clusters over the randoms."""
    return _of_data(chains, data_figures.footprint_plot, "footprint", "measured data")


def redshift_distribution(chains: Chains) -> Plot:
    """Draw each sample's distribution of true redshift."""
    return _of_data(chains, data_figures.redshift_plot, "redshift_distribution", "samples")


def abundance(chains: Chains) -> Plot:
    """Draw the density of clusters against richness, in each region of the sky."""
    return _of_data(chains, data_figures.abundance_plot, "abundance", "data that are not blind")


def observing_conditions(chains: Chains) -> Plot:
    """Draw the density of clusters against each observing condition."""
    needs = "a [condition_NAME] in the measurement"
    return _of_data(chains, data_figures.trends_plot, "observing_conditions", needs)


def concentration(chains: Chains) -> Plot:
    """Draw the member concentration Delta against richness."""
    return _of_data(chains, data_figures.delta_plot, "concentration", "Delta in the measurement")
