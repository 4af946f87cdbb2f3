"""A forecast as plain data for JSON, and as a table to read."""

import textwrap
from typing import Any

import numpy as np

from clustercal.arrays import SQUARE_DEGREE, BoolArray, FloatArray
from clustercal.forecast.analysis import Forecast
from clustercal.inference.fisher import marginal_errors

# The linear shift is trusted where the direct fit is within either of these.
_AGREEMENT_IN_SIGMA = 0.1
_AGREEMENT_IN_SHIFT = 0.25
_DERIVATIVE_TOLERANCE = 0.01

Columns = dict[str, tuple[str, str]]


def disagrees(direct: FloatArray, linear: FloatArray, errors: FloatArray) -> BoolArray:
    """Return the parameters whose linear shift is too far from the direct fit to be trusted."""
    allowed = np.maximum(_AGREEMENT_IN_SIGMA * errors, _AGREEMENT_IN_SHIFT * np.abs(linear))
    return np.abs(direct - linear) > allowed


def shift_warnings(result: Forecast) -> list[str]:
    """Return each reason not to trust the linear shift."""
    model, shift, fit = result.model, result.shift, result.fit
    variance = model.survey.variance
    moves = dict(zip(model.free, shift.consistent, strict=True))
    shifted = model.truth.get(variance, 0.0) + moves.get(variance, 0.0)
    reasons = []
    if shifted < 0:
        reasons.append(f"it implies a negative {variance}, {shifted:.2g}, which no fit can reach")
    if not fit.converged:
        return [*reasons, "the direct fit found no maximum to check it against"]
    if fit.at_bound:
        reasons.append("the direct fit stops at zero scatter")
    apart = disagrees(fit.shift, shift.consistent, shift.errors)
    names = [
        name
        for name, differs in zip(model.free, apart, strict=True)
        if differs and name in ("omega_de", "w", "wa", "mnu", *model.survey.values)
    ]
    if names:
        reasons.append(f"the direct fit disagrees in {', '.join(names)}")
    return reasons


def error_warnings(result: Forecast) -> list[str]:
    """Return each reason to doubt the errors."""
    model, survey = result.model, result.model.survey
    variance = survey.variance
    fixed_r = dict(zip(model.free, marginal_errors(result.fisher_fixed_r), strict=True))
    warnings = []
    if fixed_r.get(variance, 0.0) > model.truth.get(variance, 0.0):
        warnings.append(f"The errors are rough: that of {variance} reaches below zero.")
    if abs(survey.r) + marginal_errors(result.fisher_free_r)[-1] > 1:
        warnings.append("The errors with r free are rough: that of r reaches beyond |r| = 1.")
    if result.derivative_change > _DERIVATIVE_TOLERANCE:
        warnings.append("The derivatives have not converged. Give loose parameters a prior.")
    return warnings


def summarise(result: Forecast) -> dict[str, Any]:
    """Return all of a forecast as lists, dictionaries and numbers."""
    model, survey, shift, fit = result.model, result.model.survey, result.shift, result.fit

    def keyed(values: FloatArray) -> dict[str, float]:
        return dict(zip([*model.free, "r"], (values + 0.0).tolist(), strict=False))

    reasons = shift_warnings(result)
    distrust = [f"The linear shift cannot be trusted: {'; '.join(reasons)}."] if reasons else []
    return {
        "probe": "counts",
        "name": survey.name,
        "fiducial": model.truth,
        "priors": {name: width for name, width in survey.priors.items() if np.isfinite(width)},
        "sigma_8": model.nearby.sigma_8,
        "h0": model.fiducial.h0,
        "area": round(survey.area / SQUARE_DEGREE, 6),
        "cell_area": round(survey.cell_area / SQUARE_DEGREE, 6),
        "total_counts": float(survey.cells * result.cells.counts.sum()),
        "errors_no_assembly_bias": keyed(marginal_errors(result.standard.fisher)),
        "errors_fixed_r": keyed(marginal_errors(result.fisher_fixed_r)),
        "errors_free_r": keyed(marginal_errors(result.fisher_free_r)),
        "errors_modified": keyed(shift.errors),
        "shift": keyed(shift.consistent),
        "shift_over_sigma": keyed(shift.consistent / shift.errors),
        "printed_shift_over_sigma": keyed(shift.printed / shift.errors),
        "direct_shift_over_sigma": keyed(fit.shift / shift.errors) if fit.converged else None,
        "shift_trusted": not reasons,
        "derivative_change": result.derivative_change,
        "warnings": distrust + error_warnings(result),
        "fisher": {"parameters": [*model.free, "r"], "matrix": result.fisher_free_r.tolist()},
        "cells": {
            "z_edges": survey.z_edges.round(9).tolist(),
            "counts": result.cells.counts.tolist(),
            "bias": result.cells.bias.tolist(),
            "bias_no_assembly_bias": result.standard.cells.bias.tolist(),
            "matter_variance": result.cells.matter_variance.tolist(),
        },
    }


_COLUMNS = {
    "fiducial": ("fiducial", ".4g"),
    "errors_fixed_r": ("r fixed", "#.3g"),
    "errors_free_r": ("r free", "#.3g"),
    "errors_modified": ("r ignored", "#.3g"),
    "shift_over_sigma": ("linear", "+.2f"),
    "direct_shift_over_sigma": ("direct fit", "+.2f"),
}


def table_lines(summary: dict[str, Any], columns: Columns) -> list[str]:
    """Return a row for each parameter; `columns` has a title and a format for some of the keys."""
    width = max(17, *map(len, summary["fiducial"])) + 1
    lines = [" " * width + "".join(f"{title:>11}" for title, _ in columns.values())]
    for name in summary["fiducial"]:
        cells = [
            format(summary[key][name], style) if name in (summary[key] or {}) else "-"
            for key, (_, style) in columns.items()
        ]
        lines.append(f"{name:{width}}" + "".join(f"{cell:>11}" for cell in cells))
    return lines


def page(lines: list[str], notes: list[str], warnings: list[str]) -> str:
    """Return a table with its notes and warnings below."""
    notes = [*notes, *(f"Warning: {warning}" for warning in warnings)]
    return "\n".join([*lines, "", *(textwrap.fill(note, 84) for note in notes)]) + "\n"


def format_table(summary: dict[str, Any]) -> str:
    """Return the text that `clustercal forecast` prints."""
    slices, bins = np.shape(summary["cells"]["counts"])
    lines = [
        f"{summary['name']} (sigma_8 = {summary['sigma_8']:.3f}): "
        f"{summary['total_counts']:,.0f} clusters in {summary['area']:g} square degrees; "
        f"slices x bins = {slices} x {bins}",
        "",
        f"{'':29}{'error':^33}{'shift / error':>22}",
        *table_lines(summary, _COLUMNS),
    ]
    notes = ["The shift is what a fit that ignores assembly bias finds, minus the truth."]
    if summary["shift_trusted"]:
        notes.append(
            f"The direct fit agrees with the linear shift, to {_AGREEMENT_IN_SHIFT:.0%} or "
            f"{_AGREEMENT_IN_SIGMA} of the error."
        )
    notes.append(
        f"Doubling the derivatives' steps moves no result by more than "
        f"{summary['derivative_change']:.0e} of its error."
    )
    return page(lines, notes, summary["warnings"])
