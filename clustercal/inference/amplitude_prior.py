"""A prior that keeps flat priors from dragging the mean of an amplitude below its best fit."""

from dataclasses import dataclass

import numpy as np

from clustercal.arrays import BoolArray, FloatArray
from clustercal.inference.likelihood import Likelihood, build_likelihood

# The slopes with richness and redshift, the boost, and in part its depth and trends. One more
# stands for the covariance, which is fitted to the same data and so favours low rows a little.
# It was set on mocks whose noise was added to the model, and then reversed.
_MEASURED_SHAPES = 4.5
# The correction is an expansion in noise over signal, so it fades below this (S / N)^2.
_WEAK = 10.0


@dataclass(frozen=True, eq=False)
class AmplitudePrior:
    """n ln(g), where g is a model's amplitude relative to a smooth fit.

    Notes
    -----
    The data are Gaussian in g, and the parameters are nearly linear in ln(g). A weaker signal
    leaves each of m measured shapes more room, so flat priors weigh it by g^-m. With the skewness
    of ln(g), the posterior mean of ln(g) is then low by (m + 2) times its variance. A prior of
    g^(m + 2) cancels that. It is Jeffreys's prior, times one more power of g.
    """

    weights: FloatArray
    power: float

    def __call__(self, theory: FloatArray) -> FloatArray:
        """Return the term in the log posterior, for models on the last axis."""
        return self.power * np.log(np.maximum(theory @ self.weights, 1e-3))


def amplitude_prior(
    likelihood: Likelihood, smooth: FloatArray, shapes: float = _MEASURED_SHAPES
) -> AmplitudePrior:
    """Return the term for data of which `smooth` is a rough fit."""
    whitened = smooth @ likelihood.whitening
    weights = likelihood.whitening @ whitened / (whitened @ whitened)
    signal = max(float(likelihood.data @ weights), 0.0) ** 2 * float(whitened @ whitened)
    return AmplitudePrior(weights, (shapes + 2) * signal / (signal + _WEAK))


def amplitude_prior_of_rows(
    likelihood: Likelihood, covariance: FloatArray, smooth: FloatArray, own: BoolArray
) -> AmplitudePrior:
    """Return the term for the amplitude of the clusters' `own` rows, as if there were no others.

    Rows with galaxies are more precise, so the amplitude of all would be that of the galaxies, and
    the prior would move their bias and not the mass.
    """
    if own.all() or not own.any():
        return amplitude_prior(likelihood, smooth)
    alone = build_likelihood(likelihood.data[own], covariance[np.ix_(own, own)])
    term, weights = amplitude_prior(alone, smooth[own]), np.zeros(len(own))
    weights[own] = term.weights
    return AmplitudePrior(weights, term.power)
