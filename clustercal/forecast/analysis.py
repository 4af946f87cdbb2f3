"""A survey's errors, and how far ignoring assembly bias moves its parameters."""

from dataclasses import dataclass

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.errors import InputError
from clustercal.forecast.direct_fit import DirectFit, fit_without_assembly_bias
from clustercal.forecast.fisher import fisher_matrix, marginal_errors, shift_from_wrong_covariance
from clustercal.forecast.model import Cells, CountsModel, differences
from clustercal.probes.cells import shot_noise

_WORST_CONDITION = 1e11


@dataclass(frozen=True, eq=False)
class StandardAnalysis:
    """The self-calibration that takes r to be 0, about the true parameters."""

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

    standard: StandardAnalysis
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


def _require_constraint(model: CountsModel, fisher: FloatArray, names: list[str]) -> None:
    scale = np.sqrt(np.maximum(np.diag(fisher), 1e-300))
    strengths, directions = np.linalg.eigh(fisher / np.outer(scale, scale))
    if strengths[0] * _WORST_CONDITION < 1:
        loose = [name for name, x in zip(names, directions[:, 0], strict=True) if abs(x) > 0.1]
        raise InputError(
            f"{model.survey.name}: the counts cannot measure {', '.join(loose)}. "
            "Add slices or bins, or give widths in [priors]."
        )


def standard_analysis(model: CountsModel, step_scale: float = 1.0) -> StandardAnalysis:
    """Differentiate the model that has no assembly bias (Eq. 12, with the priors)."""
    values = {**model.truth, "r": 0.0}
    cells = model.cells(values)
    if not model.free:
        raise InputError(f"{model.survey.name}: [priors] fixes every parameter. Leave one free.")
    if (total := model.survey.cells * cells.counts.sum()) < 1:
        raise InputError(
            f"{model.survey.name}: the survey holds {total:.1g} clusters. "
            "Lower its bins' edges, or enlarge it."
        )
    d_counts, d_sample = differences(model.neighbours(values, model.free, step_scale))
    fisher = model.survey.cells * fisher_matrix(d_counts, cells.covariance, d_sample)
    fisher += model.prior_matrix(model.free)
    _require_constraint(model, fisher, model.free)
    return StandardAnalysis(model, cells, d_counts, d_sample, fisher)


def assembly_bias_shift(standard: StandardAnalysis, r: float) -> Shift:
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


def fisher_with_assembly_bias(model: CountsModel, step_scale: float = 1.0) -> FloatArray:
    """Return the Fisher matrix of the right model, with r as its last parameter (Eqs. 12, 17)."""
    names = [*model.free, "r"]
    d_counts, d_sample = differences(model.neighbours(model.truth, names, step_scale))
    fisher = fisher_matrix(d_counts, model.cells(model.truth).covariance, d_sample)
    fisher = model.survey.cells * fisher + model.prior_matrix(names)
    _require_constraint(model, fisher, names)
    return fisher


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
        fit=fit_without_assembly_bias(model),
        derivative_change=float(np.abs(np.concatenate(changes)).max()),
    )
