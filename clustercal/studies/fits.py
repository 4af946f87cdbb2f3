"""Best fits with the nuisance parameters held, and the shifts between them."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from clustercal.data import DataSet
from clustercal.errors import InputError
from clustercal.inference.fitting import best_fit, fit_at
from clustercal.inference.posterior import Posterior
from clustercal.report.figures import GREY, colour, literal, panels
from clustercal.report.page import Finding, Plot
from clustercal.report.tables import signed, symbol, to_precision
from clustercal.studies.study import Json, Study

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
    """Return the centre of the prior of what the data hardly constrain, by ``section.name``.

    What they do measure, such as the boost from selection or a free bias, is always fitted.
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
