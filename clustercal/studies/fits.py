"""The fits of a study: to its data vector, or to one that is measured again."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from clustercal import measure
from clustercal.config import parse_config, read_config
from clustercal.data import DataSet
from clustercal.errors import InputError
from clustercal.inference.fitting import best_fit, fit_at
from clustercal.inference.posterior import Posterior
from clustercal.report.figures import GREY, colour, literal, panels
from clustercal.report.page import Finding, Plot
from clustercal.report.tables import signed, symbol, to_precision
from clustercal.studies import Json, Study

# --------------------------------------------------------------------------------------------------
# Best fits with the nuisance parameters held, and the shifts between them.

_MODELS = (
    "mass_richness",
    "richness_mass",
    "occupation",
    "richness_model",
    "bias_richness",
    "cluster_bias",
)
_SCATTERS = ("--sigma", "--skewness", "--boost_variance", "--scatter")


def targets(posterior: Posterior) -> dict[str, str]:
    """Return the parameters that the pipeline sets out to measure: short names, and full ones."""
    for section in _MODELS:
        names = [
            n for n in posterior.names if n.startswith(f"{section}--") and not n.endswith(_SCATTERS)
        ]
        if names:
            return {name.partition("--")[2]: name for name in names}
    raise InputError(
        f"The pipeline varies nothing in [{'], ['.join(_MODELS)}], so there is nothing to study. "
        "Give a parameter of one of them a range in the values file."
    )


def labels(posterior: Posterior) -> dict[str, str]:
    """Return the symbol of each target."""
    return {short: symbol(name) for short, name in targets(posterior).items()}


@lru_cache(maxsize=1)
def nuisances(posterior: Posterior) -> dict[str, float]:
    """Return the parameters that the data hardly constrain, each with the centre of its prior.

    They are keyed ``section.name``. A parameter counts if its error is over half its prior's width.
    The others, such as the boost from selection or a free bias, are always fitted.
    """
    wanted = targets(posterior).values()
    loose = fit_at(posterior, posterior.start).error > posterior.prior_sd / 2
    return {
        name.replace("--", "."): round(prior.centre, 12)
        for (name, prior), is_loose in zip(posterior.priors.items(), loose, strict=True)
        if is_loose and name not in wanted and not name.startswith("cluster_bias--")
    }


def estimate(
    study: Study,
    options: Mapping[str, Any] = {},
    values: Mapping[str, Any] = {},
    data: DataSet | None = None,
    total: bool = False,
    predict_at: Mapping[str, float] | None = None,
) -> Json:
    """Fit the targets, with the nuisance parameters held at the centres of their priors.

    Left free, they would drift to the edges of their priors, and
    take the amplitude with them. `error` is statistical; `total` adds a `total_error` that has
    their priors too. `predict_at` adds the model's `w` at that point, and the data's `w_error`.
    """
    centres, names = nuisances(study.base), targets(study.base)
    held = study.load(options, {**centres, **values}, data)
    fit = best_fit(held)
    point = dict(zip(fit.names, fit.point, strict=True))

    def of_targets(order: list[str], numbers: Any) -> Json:
        return {short: numbers[order.index(name)] for short, name in names.items()}

    near_edge = np.minimum(fit.point - held.lower, held.upper - fit.point) < 0.01 * fit.error
    found = {
        "best": of_targets(fit.names, fit.point),
        "error": of_targets(fit.names, fit.error),
        "chi2": fit.chi2,
        "dof": fit.dof,
        "point": point,
        "at_prior_edge": [name for name, near in zip(fit.names, near_edge, strict=True) if near],
    }
    if total:
        whole = study.load(options, values, data) if options or values or data else study.base
        errors = fit_at(whole, whole.point(centres | point)).error
        found["total_error"] = of_targets(whole.names, errors)
    if predict_at:
        found["w"] = held.predict(held.point(predict_at))
        found["w_error"] = rows.error if (rows := held.fitted_rows()) else None
    return found


def fit_part(study: Study, name: str, **arguments: Any) -> Json:
    """Return `estimate` as a part of the study."""
    return study.part(name, arguments, lambda: estimate(study, **arguments))


def shift(start: Json, end: Json, scale: Json) -> Json:
    """Return how far the best fit moves, also in units of the errors of the fit `scale`."""
    moved = {name: end["best"][name] - best for name, best in start["best"].items()}
    return {
        "shift": moved,
        "shift_over_sigma": {name: x / scale["total_error"][name] for name, x in moved.items()},
        "shift_over_statistical": {name: x / scale["error"][name] for name, x in moved.items()},
    }


def shift_cells(change: Json, start: Json) -> list[str]:
    """Write each target's shift, and that over its total error."""
    return [
        f"{'+' * (x >= 0)}{to_precision(x, start['error'][name])} "
        f"({signed(change['shift_over_sigma'][name])}σ)"
        for name, x in change["shift"].items()
    ]


def edge_findings(fits: Mapping[str, Json]) -> list[Finding]:
    """Name the fits that a prior's edge stopped, whose shifts are therefore too small."""
    return [
        Finding(
            f"One fit ({name}) stops at the edge of the prior on "
            f"{', '.join(map(symbol, fit['at_prior_edge']))}. Widen that range to trust it.",
            "caution",
        )
        for name, fit in fits.items()
        if fit["at_prior_edge"]
    ]


def shifts_plot(study: Study, changes: Mapping[str, Json], start: Json, caption: str) -> Plot:
    """Draw each shift against the statistical and total errors; `error` adds a bar to one."""
    names = labels(study.base)
    figure, axes = panels(len(names), 3, (3.0, 0.8 + 0.3 * len(changes)), sharey=True)
    for (name, label), panel in zip(names.items(), axes, strict=True):
        for kind in ("total_error", "error"):
            panel.axvspan(-start[kind][name], start[kind][name], color=GREY, alpha=0.2, linewidth=0)
        panel.axvline(0, color=GREY, linewidth=0.6)
        panel.errorbar(
            [change["shift"][name] for change in changes.values()],
            range(len(changes)),
            xerr=[change.get("error", {}).get(name, 0) for change in changes.values()],
            fmt="o",
            color=colour(0),
        )
        panel.use_sticky_edges = False
        panel.set_xlabel(f"shift in {literal(label)}")
        panel.locator_params("x", nbins=5)
    axes[0].set_yticks(range(len(changes)), map(literal, changes))
    axes[0].set_ylim(len(changes) - 0.4, -0.6)
    return Plot("shifts", f"{caption} The bands are the statistical and total errors.", figure)


# --------------------------------------------------------------------------------------------------
# Measure a study's data vector again from its catalogues, with some settings changed.


def is_asked_for(study: Study) -> bool:
    """Say whether the user has pointed to catalogues, so that their absence is an error."""
    return bool(study.settings.config or study.measure)


def measurement(study: Study, changes: Mapping[str, Any] = {}) -> measure.Settings:
    """Return the settings that made the data vector, with the user's changes and then these."""
    if not {"line_of_sight", "galaxy_wtheta"} & set(study.base.likelihoods):
        changes = {"line_of_sight.edges": "none", **changes}
    if study.base.data.blind:
        raise InputError(
            "The data vector is blind, and measuring again would unblind it. Measure each variant "
            "yourself with the same [blinding] phrase, and give all their chains to one report."
        )
    # Amplitudes can be compared only at one pivot, which other cuts would move.
    proxy = study.base.data.proxy
    changes = {"bins.pivot": proxy.pivot, "bins.pivot_z": proxy.pivot_z, **changes}
    overrides = [f"{key}={value}" for key, value in {**study.measure, **changes}.items()]
    if study.settings.config:
        config = read_config(study.settings.config, overrides)
    elif "[clusters]" in (text := study.base.data.config):
        config = parse_config(text, overrides, "The data vector's measurement config")
    else:
        raise InputError(
            "The data vector does not record a catalogue to measure again. Give a measurement "
            "config with -p study.config=FILE."
        )
    if changes.get("line_of_sight.edges") == "none":  # Such studies fit only the clusters.
        config.sections.pop("galaxies", None)
    settings = measure.read_settings(config)
    if settings.blinding.phrase:
        raise InputError(
            f"{config.name} has a [blinding] phrase, but the study's data vector is not blind. "
            "Give the config that made it."
        )
    if missing := [path for path in settings.input_files if not path.exists()]:
        raise InputError(
            f"Measuring again needs {missing[0]}, which is not there. Work in the folder where the "
            "data vector was measured, or say where its files are: -p measure.clusters.file=PATH."
        )
    if settings.cross_slices.fit or settings.cross_slices.pairs == "none":
        return settings
    return measurement(study, {**changes, "cross_slices.pairs": "none"})


def stored_jackknife(study: Study) -> str:
    """Return the method of the data vector's own jackknife, or nothing if it has none."""
    rows = study.base.data.require("wtheta").with_jackknife()
    return rows.covariance_method.removesuffix(" jackknife") if rows.patches else ""


def identity(settings: measure.Settings) -> object:
    """Return what a measurement depends on, without reading its files."""
    files = [path.stat() for path in settings.input_files]
    return settings.text, [(each.st_size, each.st_mtime_ns) for each in files]


def _same_rows(old: DataSet, new: DataSet) -> bool:
    """Say whether two measurements found the same w(theta), for the same samples."""

    def numbers(data: DataSet) -> list[Any]:
        tables = [
            vars(table).values() for each in data.samples for table in (each.nodes, each.window)
        ]
        return [data.require("wtheta").w, *(column for table in tables for column in table)]

    ours, theirs = numbers(old), numbers(new)
    return len(ours) == len(theirs) and all(
        a.shape == b.shape and np.allclose(a, b, 1e-9, 1e-12)
        for a, b in zip(ours, theirs, strict=True)
    )


def measured_part(
    study: Study, name: str, changes: Json, options: Mapping[str, Any] = {}, **arguments: Any
) -> Json:
    """Measure with these changes and `estimate` from the result, as a part of the study.

    `reproduces` says that the catalogues and config still give the study's data vector, whose own
    covariances can then stand in for further measurements.
    """
    settings = measurement(study, changes)

    def compute() -> Json:
        data = measure.measure_catalogue(measure.read_inputs(settings), settings)
        fit = estimate(study, {**study.weighted_by(), **options}, data=data, **arguments)
        return fit | {
            "clusters": sum(sample.count for sample in data.samples),
            "reproduces": not is_asked_for(study) and _same_rows(study.base.data, data),
        }

    return study.part(name, (identity(settings), options, arguments), compute)
