"""The errors that a pipeline would give if its data were its own prediction at the start."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.config import parse_config
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.prior_box import progress
from clustercal.cosmology.universe import Cosmology, Universe, s_8_over_sigma_8
from clustercal.data import DataSet
from clustercal.errors import InputError
from clustercal.forecast.fisher import by_name, page, table_lines
from clustercal.halos.variance import sigma_8
from clustercal.host.pipeline import load_pipeline, set_up
from clustercal.host.stage import pipeline_setups
from clustercal.inference.fitting import derivatives, fit_at, gaussian_likelihoods
from clustercal.inference.posterior import Posterior, Settings
from clustercal.optimise import OfPoints, derived_errors
from clustercal.parts import Point
from clustercal.selection.population import Clusters, StackHalos
from clustercal.statistics.lensing.covariance import covariance_terms, planned_profiles

# Beyond this factor between prediction and data, their covariance is not that of the prediction.
_LARGEST_RATIO = 1.3
_COLUMNS = {"fiducial": ("start", ".4g"), "errors": ("error", "#.3g"), "priors": ("prior", "#.3g")}


def _with_progress(function: OfPoints) -> OfPoints:
    return lambda points: np.concatenate(
        [function(points[[i]]) for i in progress(range(len(points)), "Forecast")]
    )


def _s_8(cosmology: Cosmology | Universe) -> float:
    """Return sigma_8 (Omega_m / 0.3)^0.5, of all matter unless another module gave the spectra."""
    if isinstance(cosmology, Universe):
        amplitude = sigma_8(cosmology)
    else:
        amplitude = cosmology.sigma_8 or sigma_8(stored_universe(cosmology, 0.1, total_matter=True))
    return amplitude * s_8_over_sigma_8(cosmology.omega_m)


def _derived(posterior: Posterior) -> tuple[list[str], OfPoints]:
    """Return the names of the derived quantities, and the function that gives them."""
    model, proxy = posterior.model, posterior.data.proxy
    names = ["ln_m200m"] * model.has_masses + ["s_8"] * model.context.cosmology_varies

    def quantities(point: Point, _: Clusters) -> FloatArray:
        found = []
        if "ln_m200m" in names:
            found.append(model.masses(point, proxy.pivot, proxy.pivot_z).ln_mass.item())
        if "s_8" in names:
            found.append(_s_8(point.cosmology))
        return np.array(found)

    return names, _with_progress(lambda points: posterior.evaluate(points, quantities))


def _warnings(posterior: Posterior, errors: FloatArray) -> list[str]:
    warnings = []
    for name in gaussian_likelihoods(posterior):
        if posterior.writes("data_vector", f"{name}_data"):
            theory = np.atleast_1d(posterior.at_start("data_vector", f"{name}_theory"))
            data, inverse = posterior.measured(name), posterior.inverse_covariance(name)
            signal = theory @ inverse @ theory
            ratio = theory @ inverse @ data / signal if len(data) > 1 and signal else 1.0
            if not 1 / _LARGEST_RATIO < ratio < _LARGEST_RATIO and (ratio - 1) ** 2 * signal > 9:
                warnings.append(
                    f"The {name} data are {ratio:.2g} times the start's prediction, so their "
                    "covariance does not suit it. Move the start nearer to the best fit."
                )
    room = np.minimum(posterior.start - posterior.lower, posterior.upper - posterior.start)
    cut = (room < errors) & (errors < 0.9 * posterior.prior_sd)
    if cut.any():
        names = ", ".join(np.array(posterior.names)[cut])
        warnings.append(f"The errors are rough: the range of {names} ends within one error.")
    return warnings


def forecast_posterior(posterior: Posterior) -> dict[str, Any]:
    """Return the Fisher forecast about the start, with the data vector's covariance, as for JSON.

    Parameters are keyed ``section--name``. Of the derived ones, ``ln_m200m`` is ln of the mean
    M200m / Msun at the pivot, and ``s_8`` is sigma_8 (Omega_m / 0.3)^0.5.
    """
    names, start = posterior.names, posterior.start
    if not names:
        raise InputError(
            "The pipeline varies nothing. Give a parameter a range in the values file."
        )
    fit = fit_at(posterior, start, expected=True, watch=_with_progress)
    extra, derived = _derived(posterior)
    values = np.append(start, derived(start[np.newaxis]))
    errors = derived_errors(derivatives(derived, posterior, start), fit.covariance)
    keyed = partial(by_name, [*names, *extra])
    return {
        "probe": "pipeline",
        "likelihoods": posterior.likelihoods,
        "pivot": {"richness": posterior.data.proxy.pivot, "z": posterior.data.proxy.pivot_z},
        "fiducial": keyed(values),
        "errors": keyed(np.append(fit.error, errors)),
        "priors": keyed(posterior.prior_sd),
        "covariance": {"parameters": names, "matrix": fit.covariance.tolist()},
        "warnings": _warnings(posterior, fit.error),
    }


def _with_planned_lensing(
    path: str, options: Settings, values: Settings, sources: Sequence[float]
) -> DataSet:
    """Return the pipeline's data, with its own prediction of the stacks that `sources` give."""
    setup, *others = pipeline_setups(set_up(path, {**options, "pipeline.modules": ""}, values))
    if others:
        raise InputError("--sources takes one survey. Give [clustercal] data_file one file.")
    data = replace(setup.model.data, profiles=planned_profiles(setup.model.data, *sources))
    if setup.shared.power == "surrogate":  # One point needs no training.
        options = {**options, "clustercal.power": "camb"}
    posterior = load_pipeline(path, options, values, data)
    if "profiles" not in posterior.likelihoods:
        raise InputError(
            f"--sources would do nothing, since {path} fits no lensing profiles. Use lensing.ini "
            "or joint.ini from `clustercal init DIR`, with -p clustercal.data_file=FILE."
        )
    rows, probe = data.require("profiles"), posterior.model.part("profiles")
    halos = StackHalos(*(posterior.at_start("cluster_stacks", x) for x in StackHalos._fields))
    [mean] = posterior.evaluate(
        posterior.start[np.newaxis], lambda point, x: probe.predict(point, replace(x, stacks=halos))
    )
    universe = stored_universe(Cosmology(), np.ceil(rows.stacks[0].source_z))
    covariance = np.sum(covariance_terms(rows, rows.noise, halos, universe), axis=0)
    rows = replace(rows, delta_sigma=mean, covariance=(covariance + covariance.T) / 2, noise=None)
    return replace(data, profiles=rows)


def forecast_pipeline(
    path: str,
    overrides: Sequence[str] = (),
    variables: Sequence[str] = (),
    sources: Sequence[float] | None = None,
) -> dict[str, Any]:
    """Return `forecast_posterior` of a pipeline file, given the words after ``-p`` and ``-v``.

    `sources` are those of a planned lensing survey: their number per square arcminute, their
    redshift, and the rms of each component of their shapes.
    """
    options, values = (parse_config("", each).settings for each in (overrides, variables))
    # Other people's modules may print, and standard output is kept for the result.
    with redirect_stdout(sys.stderr):
        data = _with_planned_lensing(path, options, values, sources) if sources else None
        return {"name": path} | forecast_posterior(load_pipeline(path, options, values, data))


def format_table(summary: dict[str, Any]) -> str:
    """Return the text that `clustercal forecast --pipeline` prints."""
    title = f"{summary['name']}: likelihoods {', '.join(summary['likelihoods'])}"
    notes = ["Each prior counts as a Gaussian of its own standard deviation, which is shown."]
    if "ln_m200m" in summary["errors"]:
        pivot = "richness {richness:g} and z = {z:g}".format(**summary["pivot"])
        notes.append(f"ln_m200m is ln <M200m / Msun> at {pivot}.")
    return page([title, "", *table_lines(summary, _COLUMNS)], notes, summary["warnings"])
