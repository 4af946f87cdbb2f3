"""A survey's errors, and how far ignoring assembly bias moves its parameters."""

from dataclasses import dataclass

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.errors import InputError
from clustercal.forecast.direct_fit import DirectFit, fit_without_assembly_bias
from clustercal.forecast.fisher import shift_from_wrong_covariance
from clustercal.forecast.model import Cells, CountsModel
from clustercal.inference.fisher import fisher_matrix, marginal_errors
from clustercal.statistics.cells.prediction import shot_noise

_WORST_CONDITION = 1e11


@dataclass(frozen=True, eq=False)
class Analysis:
    """A survey's cells at one value of r, their derivatives, and the Fisher matrix with priors."""

    model: CountsModel
    cells: Cells
    d_counts: FloatArray
    d_sample: FloatArray
    fisher: FloatArray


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


@dataclass(frozen=True, eq=False)
class Forecast:
    """A survey's forecast. Arrays follow `model.free`; `fisher_free_r` has r after them.

    `derivative_change` is the most that doubling the derivatives' steps moves an error or a shift,
    in units of that error.
    """

    standard: Analysis
    cells: Cells
    fisher_free_r: FloatArray
    shift: Shift
    fit: DirectFit
    derivative_change: float

    @property
    def model(self) -> CountsModel:
        """The survey and its true parameters."""
        return self.standard.model

    @property
    def fisher_fixed_r(self) -> FloatArray:
        """The Fisher matrix of the right model, with r known."""
        return self.fisher_free_r[:-1, :-1]


def _analyse(model: CountsModel, r: float, names: list[str], step_scale: float) -> Analysis:
    values, survey = {**model.truth, "r": r}, model.survey
    cells = model.cells(values)
    if not model.free:
        raise InputError(f"{survey.name}: [priors] fixes every parameter. Leave one free.")
    if (total := survey.cells * cells.counts.sum()) < 1:
        raise InputError(
            f"{survey.name}: the survey holds {total:.1g} clusters. "
            "Lower its bins' edges, or enlarge it."
        )
    d_counts, d_sample = model.derivatives(values, names, step_scale)
    fisher = survey.cells * fisher_matrix(d_counts, cells.covariance, d_sample)
    fisher += model.prior_matrix(names)
    scale = np.sqrt(np.maximum(np.diag(fisher), 1e-300))
    strengths, directions = np.linalg.eigh(fisher / np.outer(scale, scale))
    if strengths[0] * _WORST_CONDITION < 1:
        loose = [name for name, x in zip(names, directions[:, 0], strict=True) if abs(x) > 0.1]
        raise InputError(
            f"{survey.name}: the counts cannot measure {', '.join(loose)}. "
            "Add slices or bins, or give widths in [priors]."
        )
    return Analysis(model, cells, d_counts, d_sample, fisher)


def standard_analysis(model: CountsModel, step_scale: float = 1.0) -> Analysis:
    """Return the self-calibration that takes r to be 0 (Wu et al. 2008, Eq. 12)."""
    return _analyse(model, 0.0, model.free, step_scale)


def fisher_with_assembly_bias(model: CountsModel, step_scale: float = 1.0) -> FloatArray:
    """Return the Fisher matrix of the right model, with r last (Wu et al. 2008, Eqs. 12, 17)."""
    return _analyse(model, model.survey.r, [*model.free, "r"], step_scale).fisher


def assembly_bias_shift(standard: Analysis, r: float) -> Shift:
    """Return the effect on the standard analysis of a true correlation `r`.

    Notes
    -----
    Wu, Rozo & Wechsler (2008), Eqs. 18 and 19.
    """
    model, covariance = standard.model, standard.cells.covariance
    true = model.cells({**model.truth, "r": r}).covariance
    excess = model.survey.cells * (true - covariance)
    consistent, printed = (
        shift_from_wrong_covariance(standard.fisher, covariance, derivative, excess)
        for derivative in (standard.d_sample, standard.d_sample + shot_noise(standard.d_counts))
    )
    modified = fisher_matrix(standard.d_counts, covariance, standard.d_sample, true)
    return Shift(
        consistent, printed, model.survey.cells * modified + model.prior_matrix(model.free)
    )


def forecast(model: CountsModel) -> Forecast:
    """Forecast a survey, and check the derivatives and the linear shift."""
    standard, fisher = standard_analysis(model), fisher_with_assembly_bias(model)
    shift = assembly_bias_shift(standard, model.survey.r)
    coarse = assembly_bias_shift(standard_analysis(model, 2.0), model.survey.r)
    changes = [
        marginal_errors(fisher_with_assembly_bias(model, 2.0)) / marginal_errors(fisher) - 1,
        coarse.errors / shift.errors - 1,
        (coarse.consistent - shift.consistent) / shift.errors,
    ]
    return Forecast(
        standard=standard,
        cells=model.cells(model.truth),
        fisher_free_r=fisher,
        shift=shift,
        fit=fit_without_assembly_bias(model, standard.fisher),
        derivative_change=float(np.abs(np.concatenate(changes)).max()),
    )
