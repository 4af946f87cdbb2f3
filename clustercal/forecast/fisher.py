"""The shifts that come from fitting with a wrong model. Arrays are as for `fisher_matrix`."""

import numpy as np

from clustercal.arrays import FloatArray, inverse_of
from clustercal.optimise import contract, fisher_matrix

__all__ = ["fisher_matrix", "shift_from_wrong_covariance", "shift_from_wrong_mean"]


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
