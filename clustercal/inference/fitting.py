"""The best fit of a posterior, its Gaussian errors, and samples from it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag
from scipy.optimize import minimize

from clustercal.arrays import FloatArray
from clustercal.errors import InputError
from clustercal.inference.chains import Chain, markov_chain
from clustercal.inference.ensemble import EFFECTIVE_SAMPLES, MAX_STEPS, Ensemble, default_walkers
from clustercal.inference.posterior import Posterior


@dataclass(frozen=True)
class Fit:
    """A point, with the Gaussian approximation to the posterior around it.

    `dof` is the number of data less the number of parameter combinations that the data, rather
    than the priors, determine.
    """

    names: list[str]
    point: FloatArray
    covariance: FloatArray
    chi2: float
    dof: int

    @property
    def error(self) -> FloatArray:
        """The standard deviation of each parameter."""
        return np.sqrt(np.diag(self.covariance))


def _derivatives(
    function: Callable[[FloatArray], FloatArray], posterior: Posterior, point: FloatArray
) -> FloatArray:
    """Return central differences, indexed [parameter, ...], that stay inside the prior."""
    # CAMB's results are noisy at 1e-5, so a cosmology needs wider steps.
    steps = np.diag(posterior.prior_sd * (1e-5 if posterior.is_fast else 3e-3))
    above = np.minimum(point + steps, posterior.upper)
    below = np.maximum(point - steps, posterior.lower)
    high, low = np.split(function(np.concatenate([above, below])), 2)
    return ((high - low).T / np.diag(above - below)).T


def with_prior_widths(posterior: Posterior, fisher: FloatArray) -> FloatArray:
    """Return the covariance from a Fisher matrix, with each prior as a Gaussian of its width."""
    scale = np.outer(posterior.prior_sd, posterior.prior_sd)
    return scale * np.linalg.inv(fisher * scale + np.eye(len(scale)))


def fit_at(posterior: Posterior, point: FloatArray) -> Fit:
    """Return the goodness of fit and the Gaussian errors at a given point."""
    names = posterior.likelihoods_with("inverse_covariance")
    inverses = [posterior.at_start("data_vector", f"{name}_inverse_covariance") for name in names]
    keys = [("data_vector", f"{name}_theory") for name in names]
    slopes = _derivatives(
        lambda points: np.hstack(posterior.outputs(points, *keys)), posterior, point
    )
    fisher = slopes @ block_diag(*inverses) @ slopes.T
    covariance = with_prior_widths(posterior, fisher)
    dof = slopes.shape[1] - round(np.trace(fisher @ covariance))
    return Fit(posterior.names, point, covariance, float(posterior.chi2(point)), dof)


def best_fit(posterior: Posterior, start: FloatArray | None = None) -> Fit:
    """Find the peak of the posterior, from `start` or else from that of the values file."""
    start = posterior.start if start is None else start
    scale = fit_at(posterior, start).error

    def unscaled(x: FloatArray) -> FloatArray:
        return np.clip(start + x * scale, posterior.lower, posterior.upper)

    result = minimize(
        lambda x: -posterior.log_posterior(unscaled(x)),
        np.zeros(len(start)),
        jac=lambda x: -_derivatives(posterior.log_posterior, posterior, unscaled(x)) * scale,
        bounds=np.column_stack([posterior.lower - start, posterior.upper - start]) / scale[:, None],
        method="L-BFGS-B",
        options={"ftol": 1e-11 if posterior.is_fast else 1e-5, "maxcor": 30},
    )
    if result.status == 1 or not np.isfinite(result.fun):
        raise InputError(
            f"No best fit was found ({result.message}). Start nearer to it, in the values file."
        )
    return fit_at(posterior, unscaled(result.x))


def sample(
    posterior: Posterior,
    effective_samples: int = EFFECTIVE_SAMPLES,
    seed: int = 1,
    max_steps: int = MAX_STEPS,
    progress: bool = True,
) -> Chain:
    """Run the pipelines' ensemble sampler, and return its samples after burn-in."""
    size = len(posterior.names)
    random = np.random.default_rng(seed)
    # A mix of the start and a draw from the whole range is always inside that range.
    anywhere = random.uniform(posterior.lower, posterior.upper, (default_walkers(size), size))
    start = posterior.start + 0.01 * (anywhere - posterior.start)
    run = Ensemble(
        lambda points: posterior.log_posterior(points)[:, np.newaxis],
        posterior.names,
        seed,
        effective_samples,
        max_steps,
        print if progress else lambda _: None,
    )
    for _ in run.steps(start):
        pass
    positions, log_posteriors = np.array(run.positions), np.array(run.log_posteriors)
    return markov_chain(posterior.names, "emcee", positions, log_posteriors, effective_samples)
