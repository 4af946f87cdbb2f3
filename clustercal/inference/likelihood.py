"""The likelihood of a data vector whose covariance may itself be estimated, and its cuts."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.linalg.blas import dtrmm
from scipy.special import kl_div

from clustercal.arrays import BoolArray, FloatArray
from clustercal.counting.jackknife import hartlap_factor
from clustercal.data import Correlations
from clustercal.errors import InputError

CORRECTIONS = ("hartlap", "sellentin", "percival", "none")
_EDGE_SLACK = 1.01  # People type a bin's edge to two or three figures.


@dataclass(frozen=True)
class Likelihood:
    """A Gaussian or, where `exponent` is set, a multivariate t distribution.

    `whitening` turns residuals into unit normals, with Hartlap's factor if the covariance was
    estimated; `t_scale` undoes that factor for the t distribution, which takes its place.
    """

    data: FloatArray
    whitening: FloatArray
    exponent: float = 0.0
    t_scale: float = 1.0

    @cached_property
    def inverse_covariance(self) -> FloatArray:
        """The unbiased estimate of the inverse covariance."""
        return self.whitening @ self.whitening.T

    def chi2(self, theory: FloatArray) -> FloatArray:
        """Return chi-squared over the last axis."""
        residual = theory - self.data
        if residual.ndim == 2 and residual.size:
            # The matrix is triangular, which halves the work of a batch.
            residual = dtrmm(1.0, self.whitening, residual.T, trans_a=True).T
        else:
            residual = residual @ self.whitening
        return np.vecdot(residual, residual)

    def log_likelihood(self, chi2: FloatArray) -> FloatArray:
        """Return ln L, up to a constant."""
        if self.exponent:
            return -self.exponent / 2 * np.log1p(chi2 / self.t_scale)
        return -chi2 / 2


def percival_exponent(patches: int, size: int, fitted: int) -> float:
    """Return m of Percival et al. (2022), for `fitted` parameters.

    With it, credible intervals have the coverage of confidence intervals.
    """
    b = (patches - size - 2) / ((patches - size - 1) * (patches - size - 4))
    return fitted + 2 + (patches - 1 + b * (size - fitted)) / (1 + b * (size - fitted))


def build_likelihood(
    data: FloatArray,
    covariance: FloatArray,
    patches: int = 0,
    correction: str = "hartlap",
    fitted: int = 0,
) -> Likelihood:
    """Return the likelihood with one correction for a covariance from `patches` patches.

    Notes
    -----
    Sellentin & Heavens (2016) have L proportional to (1 + chi2 / (N - 1))^(-N / 2). Percival et
    al. (2022) replace the exponent's N by m. With no patches the covariance is taken as exact.
    """
    size = len(data)
    whitening = solve_triangular(cholesky(covariance), np.eye(size))
    if not patches or correction == "none":
        return Likelihood(data, whitening)
    if patches <= size + 4:
        raise InputError(
            f"A covariance from {patches} patches cannot be inverted for {size} data points. "
            "Measure with more patches or with [covariance] method = analytic, or cut scales or "
            "pairs."
        )
    factor = hartlap_factor(patches, size)
    exponents = {"sellentin": patches, "percival": percival_exponent(patches, size, fitted)}
    return Likelihood(
        data, whitening * np.sqrt(factor), exponents.get(correction, 0.0), factor * (patches - 1)
    )


def with_heavy_tails(residual: FloatArray, width: float) -> FloatArray:
    """Shrink large residuals, so that a Gaussian of this `width` in them is Student's t.

    That suits a calibration that is usually good, but may be wholly wrong. With two degrees of
    freedom, -2 ln L = 3 ln(1 + x^2 / 2), where x is the residual over a scale. A scale of
    sqrt(3 / 2) widths keeps the Gaussian's core.
    """
    return np.sign(residual) * width * np.sqrt(3 * np.log1p((residual / width) ** 2 / 3))


def counts_likelihood(
    observed: FloatArray, expected: FloatArray, relative: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return chi-squared and ln L of Poisson counts whose means fluctuate.

    `relative` is the covariance of the means over the products of `expected`.

    Notes
    -----
    The residuals are the signed roots of the Poisson deviance, 2 (n ln(n / N) - n + N), and their
    covariance is 1 + sqrt(N) `relative` sqrt(N). This is the Poisson likelihood where shot noise
    dominates, however few the counts, and tends to the Gaussian where they are many.
    """
    root = np.sqrt(expected)
    covariance = np.eye(len(observed)) + relative * (root[..., np.newaxis] * root[..., None, :])
    residual = np.copysign(np.sqrt(2 * np.abs(kl_div(observed, expected))), observed - expected)
    chi2 = np.vecdot(residual, np.linalg.solve(covariance, residual[..., np.newaxis])[..., 0])
    return chi2, -(chi2 + np.linalg.slogdet(covariance)[1]) / 2


def within_angles(rows: Correlations, low: FloatArray, high: FloatArray) -> BoolArray:
    """Return the rows whose whole bin lies between two angles."""
    return (rows.theta_min * _EDGE_SLACK >= low) & (rows.theta_max <= high * _EDGE_SLACK)


def of_pair(rows: Correlations, a: int, b: int) -> BoolArray:
    """Return the rows of a pair of samples, named in either order."""
    return ((rows.first == a) & (rows.second == b)) | ((rows.first == b) & (rows.second == a))
