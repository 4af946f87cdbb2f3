"""Precise means and variances of a posterior, by importance sampling from a short chain."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import chi2, multivariate_t, norm, qmc

from clustercal.arrays import FloatArray
from clustercal.errors import InputError
from clustercal.host.pipeline import PipelinePosterior as Posterior
from clustercal.inference.chains import Chain
from clustercal.inference.fitting import sample
from clustercal.report.priors import BY_PRIOR, priors_of

_PILOT_SAMPLES = 200
_BATCH = 4096
_LOWEST_EFFICIENCY = 0.01
# Degrees of freedom of the t distribution, whose tails must be heavier than the posterior's.
_TAILS = 5


@dataclass(frozen=True)
class Moments:
    """Each parameter's mean and variance, and the effective samples behind them."""

    mean: FloatArray
    variance: FloatArray
    ess: float


class _Proposal:
    """Draws what the data leave alone from its prior, and the rest about its trend with that."""

    def __init__(self, posterior: Posterior, pilot: Chain) -> None:
        priors = priors_of(posterior).values()
        roles = [p.role(x, pilot.weights) for p, x in zip(priors, pilot.samples.T, strict=True)]
        self.loose = np.array(roles) == BY_PRIOR
        self.loose[0] &= not self.loose.all()
        self.priors = [prior for prior, loose in zip(priors, self.loose, strict=True) if loose]
        terms, rest = self._terms(pilot.samples), pilot.samples[:, ~self.loose]
        self.trend = np.linalg.lstsq(terms, rest)[0]
        self.shape = np.atleast_2d(np.cov((rest - terms @ self.trend).T))

    def _terms(self, points: FloatArray) -> FloatArray:
        return np.column_stack([np.ones(len(points)), points[:, self.loose]])

    def draw(self, levels: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Turn uniform numbers, one more than the parameters, into points and their log density."""
        points, log_density = np.empty((len(levels), len(self.loose))), np.zeros(len(levels))
        for prior, column in zip(self.priors, np.flatnonzero(self.loose), strict=True):
            points[:, column], own = prior.draw(levels[:, column])
            log_density += own
        offsets = norm.ppf(levels[:, :-1][:, ~self.loose]) @ np.linalg.cholesky(self.shape).T
        offsets *= np.sqrt(_TAILS / chi2.ppf(levels[:, -1:], _TAILS))
        points[:, ~self.loose] = self._terms(points) @ self.trend + offsets
        return points, log_density + multivariate_t(shape=self.shape, df=_TAILS).logpdf(offsets)


def posterior_moments(posterior: Posterior, effective_samples: int, seed: int) -> Moments:
    """Return the moments from at least this many effective samples.

    A chain needs some thirty points for each, and these weighted draws about two.
    """
    pilot = sample(posterior, _PILOT_SAMPLES, seed)
    if not pilot.converged:
        raise InputError(f"A chain did not converge: {pilot.problem}. Narrow the widest priors.")
    proposal = _Proposal(posterior, pilot)
    sequence = qmc.Sobol(len(posterior.names) + 1, rng=seed)
    points, log_weights, ess = np.empty((0, len(posterior.names))), np.empty(0), 0.0
    while ess < effective_samples:
        drawn, log_density = proposal.draw(sequence.random(_BATCH).clip(1e-9, 1 - 1e-9))
        points = np.vstack([points, drawn])
        log_weights = np.append(log_weights, posterior.log_posterior(drawn) - log_density)
        weights = np.exp(log_weights - log_weights.max())
        weights /= weights.sum()
        ess = float(1 / (weights @ weights))
        if len(points) > 10 * _BATCH and not ess > _LOWEST_EFFICIENCY * len(points):
            raise InputError(
                "The posterior is too far from one compact peak to measure its variance precisely. "
                "Fix, or narrow the priors of, the parameters that the data leave open."
            )
    mean = weights @ points
    return Moments(mean, weights @ (points - mean) ** 2, ess)
