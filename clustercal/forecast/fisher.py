"""Fisher forecasts of counts in cells: errors, and the shift from fitting with a wrong model."""

import textwrap
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from clustercal.arrays import SQUARE_DEGREE, BoolArray, FloatArray, inverse_of
from clustercal.errors import InputError
from clustercal.forecast.model import Cells, CountsModel
from clustercal.optimise import contract, fisher_matrix, marginal_errors, minimise
from clustercal.statistics.cells.prediction import shot_noise

# --------------------------------------------------------------------------------------------------
# The paper's Appendix, for any Gaussian data. Arrays are as for `fisher_matrix`.


def shift_from_wrong_covariance(
    fisher: FloatArray, covariance: FloatArray, d_covariance: FloatArray, excess: FloatArray
) -> FloatArray:
    """Return the fitted minus the true parameters, if the data's covariance is larger by `excess`.

    Notes
    -----
    Wu, Rozo & Wechsler (2008), Eqs. 18 and A4:

        shift_a = sum over b of (F^-1)_ab Tr[C^-1 (dC / d theta_b) C^-1 excess] / 2,

    where C is the model's `covariance`, and the Fisher matrix F includes any priors.
    """
    inverse = inverse_of(covariance)
    source = contract(d_covariance, (inverse @ excess @ inverse)[np.newaxis])[:, 0] / 2
    return inverse_of(fisher) @ source


def shift_from_wrong_mean(
    fisher: FloatArray, covariance: FloatArray, d_mean: FloatArray, excess: FloatArray
) -> FloatArray:
    """Return the fitted minus the true parameters, if the data's mean is larger by `excess`.

    Notes
    -----
    Wu, Rozo & Wechsler (2008), Eq. A9:

        shift_a = sum over b of (F^-1)_ab (dm / d theta_b)^T C^-1 excess,

    where m is the model's mean, C its `covariance`, and the Fisher matrix F includes any priors.
    """
    weighted = inverse_of(covariance) @ excess[..., np.newaxis]
    return inverse_of(fisher) @ contract(d_mean, weighted[np.newaxis])[:, 0]


# --------------------------------------------------------------------------------------------------
# The parameters that a real fit would find, to check the linear shift against.
#
# A cell's counts are Poisson, with means m_i exp(s_i x - s_i^2 / 2) for one unit Gaussian x, and
# s_i^2 = ln(1 + b_i^2 sigma_V^2). That keeps the paper's mean and variance, never goes negative,
# and holds at any counts. The fit maximises this likelihood's mean over all possible data.

_DENSITY_RULE = hermegauss(10)  # Gauss-Hermite nodes and weights, for the mean over the true x
# The likelihood sums over x from minus to plus this, with at most so many nodes.
_LARGEST_X = 8.0
_MOST_NODES = 2000


@dataclass(frozen=True, eq=False)
class DirectFit:
    """The best fit minus the truth. `at_bound` says that the fit ran into zero scatter."""

    shift: FloatArray
    converged: bool
    at_bound: bool


def log_scatter(cells: Cells) -> FloatArray:
    """Return s_i, the scatter of ln(a cell's Poisson mean), indexed [slice, bin]."""
    return np.sqrt(np.log1p(cells.bias**2 * cells.matter_variance[:, np.newaxis]))


def _rates(counts: FloatArray, spread: FloatArray, x: FloatArray) -> FloatArray:
    """Return the Poisson means, indexed [slice, x, bin]."""
    spread = spread[:, np.newaxis]
    return counts[:, np.newaxis] * np.exp(spread * (x[:, np.newaxis] - spread / 2))


def _three_point_rule(cumulants: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the Gauss rule of distributions whose first five cumulants lie on the last axis."""
    mean, variance, third, fourth, fifth = np.moveaxis(cumulants, -1, 0)
    # The Jacobi matrix of the distribution's orthogonal polynomials, about its mean.
    skew = third / variance
    second = fourth / variance + 2 * variance - skew**2
    jacobi = np.zeros((*mean.shape, 3, 3))
    jacobi[..., 1, 0], jacobi[..., 2, 1] = np.sqrt(variance), np.sqrt(second)
    jacobi[..., 1, 1] = skew
    jacobi[..., 2, 2] = ((fifth - 2 * skew * fourth) / variance + 4 * third + skew**3) / second
    nodes, vectors = np.linalg.eigh(jacobi)
    return mean[..., np.newaxis] + nodes, vectors[..., 0, :] ** 2


def mean_log_likelihood(model: Cells, truth: Cells) -> float:
    """Return <ln L> of one cell of every slice, for data drawn from `truth`, up to a constant.

    Notes
    -----
    ln L = sum of N_i (ln m_i - s_i^2 / 2) + G(T), where T = sum of N_i s_i and
    G(T) = ln of the integral of exp(T x - x^2 / 2 - sum of the Poisson means at x) dx.
    So only T's distribution is needed, and at each true x its cumulants are known.
    """
    spread, true_spread = log_scatter(model), log_scatter(truth)
    true_x, weight = _DENSITY_RULE
    true_rates = _rates(truth.counts, true_spread, true_x)
    powers = np.maximum(spread, 1e-6)[..., np.newaxis] ** np.arange(1, 6)
    statistic, share = _three_point_rule(true_rates @ powers)

    # One cell's counts pin x down to about this width, which the sum over x must resolve.
    width = 1 / np.sqrt(1 + np.max(true_rates[:, -3, np.newaxis] @ true_spread[..., None] ** 2))
    n_nodes = min(int(2 * _LARGEST_X / width), _MOST_NODES)
    x, step = np.linspace(-_LARGEST_X, _LARGEST_X, n_nodes, retstep=True)
    baseline = -(x**2) / 2 - _rates(model.counts, spread, x).sum(axis=-1)
    exponent = statistic[..., np.newaxis] * x + baseline[:, np.newaxis, np.newaxis]
    peak = exponent.max(axis=-1, keepdims=True)
    g = peak[..., 0] + np.log(step * np.exp(np.maximum(exponent - peak, -50)).sum(axis=-1))
    linear = truth.counts * (np.log(model.counts) - spread**2 / 2)
    return float(linear.sum() + np.vecdot(g, share).sum(axis=0) @ weight / weight.sum())


def fit_without_assembly_bias(model: CountsModel, fisher: FloatArray) -> DirectFit:
    """Fit the model with r = 0, whose Fisher matrix is given, to cells with the survey's r."""
    names, prior, truth = model.free, model.prior_matrix(model.free), model.cells(model.truth)
    start, bounds = np.array([model.truth[name] for name in names]), model.bounds(names)

    def cost(point: FloatArray) -> float:
        cells = model.cells({**model.truth, **dict(zip(names, point, strict=True)), "r": 0.0})
        pull = (point - start) @ prior @ (point - start) / 2
        return pull - model.survey.cells * mean_log_likelihood(cells, truth)

    if model.survey.r == 0:
        return DirectFit(0 * start, converged=True, at_bound=False)
    steps, covariance = model.steps(names) / 10, inverse_of(fisher)
    point, converged = minimise(
        partial(np.apply_along_axis, cost, 1), start, covariance, steps, bounds, tolerance=1e-5
    )
    stopped = set(np.array(names)[np.abs(point - bounds).min(axis=0) < 1e-8])
    variance = model.survey.variance
    return DirectFit(point - start, converged and stopped <= {variance}, variance in stopped)


# --------------------------------------------------------------------------------------------------
# A survey's errors, and how far ignoring assembly bias moves its parameters.

# A Fisher matrix with a larger condition number leaves some combination of parameters unmeasured.
_WORST_CONDITION = 1e11


class Analysis:
    """A survey's cells at one value of r, their derivatives, and the Fisher matrix with priors.

    Notes
    -----
    Wu, Rozo & Wechsler (2008), Eq. 12. Each cell adds to the Fisher matrix

        F_ab = m_a^T C^-1 m_b + Tr[C^-1 S_a C^-1 S_b] / 2,

    where m is the mean count in each bin, S the sample covariance, C = S + diag(m), and a
    subscript is the derivative by that one of the parameters in `names`.
    """

    def __init__(self, model: CountsModel, r: float, names: list[str], step_scale: float) -> None:
        values, survey = {**model.truth, "r": r}, model.survey
        self.model, self.cells = model, model.cells(values)
        if not model.free:
            raise InputError(f"{survey.name}: [priors] fixes every parameter. Leave one free.")
        if (total := survey.cells * self.cells.counts.sum()) < 1:
            raise InputError(
                f"{survey.name}: the survey holds {total:.1g} clusters. "
                "Lower its bins' edges, or enlarge it."
            )
        self.d_counts, self.d_sample = model.derivatives(values, names, step_scale)
        one_cell = fisher_matrix(self.d_counts, self.cells.covariance, self.d_sample)
        self.fisher = survey.cells * one_cell + model.prior_matrix(names)
        scale = np.sqrt(np.maximum(np.diag(self.fisher), 1e-300))
        strengths, directions = np.linalg.eigh(self.fisher / np.outer(scale, scale))
        if strengths[0] * _WORST_CONDITION < 1:
            loose = np.array(names)[np.abs(directions[:, 0]) > 0.1]
            raise InputError(
                f"{survey.name}: the counts cannot measure {', '.join(loose)}. "
                "Add slices or bins, or give widths in [priors]."
            )


@dataclass(frozen=True, eq=False)
class Shift:
    """What the standard analysis finds, minus the truth, and its modified Fisher matrix.

    `consistent` has the derivative of S in the source term of Eq. 18, as its Fisher matrix does.
    `printed` has that of C, as in the paper.
    """

    consistent: FloatArray
    printed: FloatArray
    fisher: FloatArray

    @property
    def errors(self) -> FloatArray:
        """The errors that the standard analysis reports."""
        return marginal_errors(self.fisher)


def standard_analysis(model: CountsModel, step_scale: float = 1.0) -> Analysis:
    """Return the self-calibration that takes r to be 0."""
    return Analysis(model, 0.0, model.free, step_scale)


def fisher_with_assembly_bias(model: CountsModel, step_scale: float = 1.0) -> FloatArray:
    """Return the Fisher matrix of the right model, with r last (Wu et al. 2008, Eqs. 12, 17)."""
    return Analysis(model, model.survey.r, [*model.free, "r"], step_scale).fisher


def assembly_bias_shift(standard: Analysis, r: float) -> Shift:
    """Return the effect on the standard analysis of a true correlation `r`.

    Notes
    -----
    Wu, Rozo & Wechsler (2008), Eqs. 18 and 19. The correlation leaves the mean counts alone. It
    changes the clusters' bias and so their covariance, which the fit then explains by other masses.
    """
    model, covariance = standard.model, standard.cells.covariance
    true = model.cells({**model.truth, "r": r}).covariance
    excess = model.survey.cells * (true - covariance)
    consistent, printed = (
        shift_from_wrong_covariance(standard.fisher, covariance, derivative, excess)
        for derivative in (standard.d_sample, standard.d_sample + shot_noise(standard.d_counts))
    )
    modified = fisher_matrix(standard.d_counts, covariance, standard.d_sample, true)
    modified = model.survey.cells * modified + model.prior_matrix(model.free)
    return Shift(consistent, printed, modified)


class Forecast:
    """A survey's forecast. Arrays follow `model.free`; `fisher_free_r` has r after them.

    `fisher_fixed_r` is the Fisher matrix of the right model, with r known. `derivative_change` is
    the most that doubling the derivatives' steps moves an error or a shift, in units of that error.
    """

    def __init__(self, model: CountsModel) -> None:
        self.model, self.cells = model, model.cells(model.truth)
        self.standard = standard_analysis(model)
        self.fisher_free_r = fisher = fisher_with_assembly_bias(model)
        self.fisher_fixed_r = fisher[:-1, :-1]
        self.shift = shift = assembly_bias_shift(self.standard, model.survey.r)
        self.fit = fit_without_assembly_bias(model, self.standard.fisher)
        coarse = assembly_bias_shift(standard_analysis(model, 2.0), model.survey.r)
        changes = [
            marginal_errors(fisher_with_assembly_bias(model, 2.0)) / marginal_errors(fisher) - 1,
            coarse.errors / shift.errors - 1,
            (coarse.consistent - shift.consistent) / shift.errors,
        ]
        self.derivative_change = float(np.abs(np.concatenate(changes)).max())


def forecast(model: CountsModel) -> Forecast:
    """Forecast a survey, and check the derivatives and the linear shift."""
    return Forecast(model)


# --------------------------------------------------------------------------------------------------
# A forecast as plain data for JSON, and as a table to read.

# The linear shift is trusted where the direct fit is within either of these.
_AGREEMENT_IN_SIGMA = 0.1
_AGREEMENT_IN_SHIFT = 0.25
_DERIVATIVE_TOLERANCE = 0.01  # of an error: the most that doubling the steps may move a result
_REPORTED = ("omega_de", "w", "wa", "mnu")  # The other cosmological parameters follow their priors.

Columns = dict[str, tuple[str, str]]


def by_name(names: list[str], values: FloatArray) -> dict[str, float]:
    """Return the values under the first of these names, with no negative zeros."""
    return dict(zip(names, (values + 0.0).tolist(), strict=False))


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
    apart = np.array(model.free)[disagrees(fit.shift, shift.consistent, shift.errors)]
    names = [name for name in apart if name in (*_REPORTED, *model.survey.values)]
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
    keyed = partial(by_name, [*model.free, "r"])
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
