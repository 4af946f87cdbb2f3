"""When a Markov chain can be trusted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from clustercal.arrays import FloatArray

BURN_IN_TIMES = 5
LENGTH_IN_TIMES = 40
MAX_R_HAT = 1.05


@dataclass(frozen=True)
class Diagnosis:
    """Steps to discard, and per parameter the autocorrelation time in steps and the split R-hat."""

    burn_in: int
    kept: int
    walkers: int
    tau: FloatArray
    r_hat: FloatArray

    @property
    def ess(self) -> FloatArray:
        """The effective sample size of each parameter."""
        return self.kept * self.walkers / self.tau

    def problem(self, names: Sequence[str], effective_samples: float) -> str:
        """Return why the chain has not converged, or nothing if it has."""
        slowest = int(np.argmax(self.tau))
        if self.kept < LENGTH_IN_TIMES * self.tau[slowest]:
            return (
                f"{names[slowest]} has run for {self.kept / self.tau[slowest]:.0f} of the "
                f"{LENGTH_IN_TIMES} autocorrelation times needed"
            )
        if self.ess[slowest] < effective_samples:
            return (
                f"{names[slowest]} has {self.ess[slowest]:.0f} of the "
                f"{effective_samples:.0f} effective samples needed"
            )
        if self.r_hat.max() > MAX_R_HAT:
            return (
                f"parts of the chain disagree on {names[int(np.argmax(self.r_hat))]} "
                f"(R-hat {self.r_hat.max():.2f}, above {MAX_R_HAT})"
            )
        return ""


def autocorrelation_time(chain: FloatArray) -> FloatArray:
    """Return the integrated time of a chain indexed [step, walker, parameter].

    A walker that never moved gives the chain's whole length.
    """
    steps, size = len(chain), 2 ** math.ceil(math.log2(2 * len(chain)))
    tau = np.empty(chain.shape[2])
    for index, series in enumerate(chain.T):
        transform = np.fft.rfft(series - series.mean(axis=1, keepdims=True), size)
        lagged = np.fft.irfft(np.abs(transform) ** 2)[:, :steps]
        with np.errstate(invalid="ignore", divide="ignore"):
            sums = 2 * np.cumsum((lagged / lagged[:, :1]).mean(axis=0)) - 1
        # Sokal's window, as in emcee: stop at the first lag that is five times the sum.
        tau[index] = sums[np.argmin(np.arange(steps) < 5 * sums)]
    stuck = (np.ptp(chain, axis=0) == 0).any(axis=0)
    return np.where(stuck | ~np.isfinite(tau), len(chain), np.maximum(tau, 1.0))


def split_r_hat(chain: FloatArray) -> FloatArray:
    """Return Gelman and Rubin's statistic, over the two halves of every walker."""
    half = len(chain) // 2
    parts = np.concatenate([chain[:half], chain[half : 2 * half]], axis=1)
    within = parts.var(axis=0).mean(axis=0)
    return np.sqrt(1 + parts.mean(axis=0).var(axis=0, ddof=1) / np.maximum(within, 1e-300))


def diagnose(chain: FloatArray, log_posterior: FloatArray) -> Diagnosis:
    """Judge a chain indexed [step, walker, parameter].

    Burn-in lasts until every walker has reached the posterior's typical height, and then a few
    autocorrelation times more. It also outlasts the walkers' spreading out from their start, but
    never takes more than half of the chain.
    """
    steps, walkers, size = chain.shape
    if steps < 8:
        return Diagnosis(0, steps, walkers, np.full(size, float(steps)), np.full(size, np.inf))
    typical = np.quantile(log_posterior[steps // 2 :], 0.25, method="nearest")
    arrived = np.argmax(log_posterior >= typical, axis=0).max()
    settling = BURN_IN_TIMES * autocorrelation_time(chain[steps // 2 :]).max()
    spread = chain.std(axis=1)
    widened = np.argmax(spread >= np.median(spread[steps // 2 :], axis=0), axis=0).max()
    burn_in = min(int(max(arrived + settling, 1.5 * widened)), steps // 2)
    kept = chain[burn_in:]
    return Diagnosis(burn_in, len(kept), walkers, autocorrelation_time(kept), split_r_hat(kept))
