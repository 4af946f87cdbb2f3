"""Our sampler: an ensemble of walkers that learns the posterior's shape, and its convergence."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy.fft import next_fast_len
from scipy.special import ndtr

from clustercal.arrays import FloatArray, IntArray, inverse_of
from clustercal.errors import InputError
from clustercal.inference.guide import Guide

EFFECTIVE_SAMPLES = 1000  # gives each mean to 3% of its error
MAX_STEPS = 20_000  # for each walker
# Autocorrelation times that are dropped after every walker has reached the posterior.
BURN_IN_TIMES = 5
# The least length of a chain, in those times. In a shorter one, R-hat cannot test the walkers.
LENGTH_IN_TIMES = 25
MAX_R_HAT = 1.05  # Gelman and Rubin's statistic, which is 1 where all parts of a chain agree
_APART_R_HAT = 1.5  # Above this the walkers may be in different modes, which a message should say.
NOTHING_FINITE = (
    "None of the points tried has a finite likelihood. Check the ranges in the values file, and "
    "run with -p runtime.sampler=test to see why."
)
_SECONDS_BETWEEN_REPORTS = 5.0
_FIRST_FIT, _BETWEEN_FITS = 100, 50  # steps before the proposal is fitted, and between refits
_DIFFERENTIAL_SHARE = 0.25  # of the steps; they keep the chain moving where the proposal is poor
# The acceptance rate to aim for. Longer steps seldom visit a curved posterior's tails.
_ACCEPTANCE = 0.45
# Each parameter is made nearly Gaussian by matching its quantiles at these standard deviations.
_SCORES = np.array([-2.0, -1.0, 0.0, 1.0, 2.0])
_FREEDOM = 5.0  # of the proposal's Student t: heavy tails, so that the posterior's own are visited
_LEAST_GAIN = 0.02  # the share of an axis' remaining variance that a shear must explain
_FIRST_GUIDE = 20  # steps before a guide is first fitted
# The factor by which the chain grows between its fits, if most of its moves fail, and otherwise.
_POOR_GUIDE_GROWTH, _GUIDE_GROWTH = 1.5, 2.5
_TRIAL_WORTH = 60  # The steps for which a trial chain's samples stand.
# The least and the most of the steps that follow a guide. Between them, the share is three times
# its acceptance rate, so a poor guide gives way to the other moves.
_GUIDED_SHARE = (0.1, 0.9)

# Takes samples [point, parameter], and any earlier guide, and fits a guide near them.
GuideFitter = Callable[[FloatArray, np.random.Generator, Guide | None], Guide | None]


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
        slowest, worst = int(np.argmax(self.tau)), int(np.argmax(self.r_hat))
        disagreement = (
            f"parts of the chain disagree on {names[worst]} "
            f"(R-hat {self.r_hat[worst]:.2f}, above {MAX_R_HAT})"
        )
        if self.kept < LENGTH_IN_TIMES * self.tau[slowest]:
            return (
                f"{names[slowest]} has run for {self.kept / self.tau[slowest]:.0f} of the "
                f"{LENGTH_IN_TIMES} autocorrelation times needed"
            ) + f", and {disagreement}" * bool(_APART_R_HAT < self.r_hat[worst] < np.inf)
        if self.ess[slowest] < effective_samples:
            return (
                f"{names[slowest]} has {self.ess[slowest]:.0f} of the "
                f"{effective_samples:.0f} effective samples needed"
            )
        return disagreement if self.r_hat[worst] > MAX_R_HAT else ""


def autocorrelation_time(chain: FloatArray) -> FloatArray:
    """Return the integrated time of a chain indexed [step, walker, parameter].

    It is that of the mean or of the spread, whichever is longer. A walker that never moved gives
    the chain's whole length.

    Notes
    -----
    Deviations are from the mean of all walkers. About each walker's own mean, as in emcee, a chain
    of 40 times would give one that is a quarter too short.
    """
    steps, size = len(chain), next_fast_len(2 * len(chain), real=True)
    tau = np.empty(chain.shape[2])
    for index, series in enumerate(chain.T):
        offsets = series - series.mean()
        transform = np.fft.rfft([offsets, abs(offsets) - abs(offsets).mean()], size)
        lagged = np.fft.irfft(np.vecdot(transform.mT, transform.mT).real, size)[:, :steps]
        with np.errstate(invalid="ignore", divide="ignore"):
            sums = np.max(2 * np.cumsum(lagged / lagged[:, :1], axis=1) - 1, axis=0)
        # Sokal's window, as in emcee: stop at the first lag that is five times the sum.
        ended = np.flatnonzero(np.arange(steps) >= 5 * sums)
        tau[index] = sums[ended[0] if len(ended) else -1]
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
    # A slow drift escapes those tests, but then a later start gives more effective samples.
    times = {x: autocorrelation_time(chain[x:]) for x in (burn_in, (burn_in + steps // 2) // 2)}
    burn_in = max(times, key=lambda start: (steps - start) / times[start].max())
    kept = chain[burn_in:]
    return Diagnosis(burn_in, len(kept), walkers, times[burn_in], split_r_hat(kept))


def differential_step(
    walkers: FloatArray, others: FloatArray, random: np.random.Generator
) -> FloatArray:
    """Move each walker by a part of the difference between two others.

    Notes
    -----
    Differential evolution (ter Braak 2006): x' = x + gamma (x_1 - x_2). For a Gaussian in d
    dimensions the best gamma is 2.38 / sqrt(2 d). We take 0.8 of that, with 10% of jitter.
    """
    count, size = walkers.shape
    first = random.integers(len(others), size=count)
    second = (first + random.integers(1, len(others), size=count)) % len(others)
    gamma = 0.8 * 2.38 / np.sqrt(2 * size) * random.normal(1, 0.1, (count, 1))
    return walkers + gamma * (others[first] - others[second])


def _piecewise_linear(
    x: FloatArray, knots: FloatArray, values: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Interpolate `values` [knot, parameter] at points `x`, and return ln of the Jacobian too."""
    piece, axis = (x[:, np.newaxis] > knots[1:-1]).sum(axis=1), np.arange(x.shape[1])
    slope = (np.diff(values, axis=0) / np.diff(knots, axis=0))[piece, axis]
    return values[piece, axis] + slope * (x - knots[piece, axis]), np.log(slope).sum(axis=1)


class _Shear(NamedTuple):
    """Takes `slope` times the product of axes `a` and `b` from a third, which keeps volumes."""

    axis: int
    a: int
    b: int
    slope: float


def _straighten(x: FloatArray) -> list[_Shear]:
    """Take the strongest curved degeneracies out of samples, in place, and return how."""
    a, b = np.triu_indices(x.shape[1])
    axes = np.arange(x.shape[1])[:, np.newaxis]
    centred, products = x - x.mean(axis=0), (x.T[a] * x.T[b])
    crossed, norm = centred.T @ products.T, len(x) * products.var(axis=1)
    shears: list[_Shear] = []
    while len(shears) < x.shape[1]:
        precision = inverse_of(centred.T @ centred + 1e-9 * np.eye(x.shape[1]))
        # Of each product with what the other axes leave unexplained of each axis.
        overlap = precision @ crossed / np.diag(precision)[:, np.newaxis]
        gain = overlap**2 / norm * np.diag(precision)[:, np.newaxis] * (axes != a) * (axes != b)
        axis, pair = np.unravel_index(np.argmax(gain), gain.shape)
        if gain[axis, pair] < _LEAST_GAIN:
            break
        shears.append(_Shear(int(axis), a[pair], b[pair], float(overlap[axis, pair] / norm[pair])))
        x[:, axis] -= shears[-1].slope * products[pair]
        # Only the terms with that axis have changed.
        changed = (a == axis) | (b == axis)
        centred[:, axis] = x[:, axis] - x[:, axis].mean()
        products[changed] = new = x.T[a[changed]] * x.T[b[changed]]
        crossed[:, changed], norm[changed] = centred.T @ new.T, len(x) * new.var(axis=1)
        crossed[axis] = products @ centred[:, axis]
    return shears


@dataclass(frozen=True, eq=False)
class Proposal:
    """A proposal distribution that is fitted to the posterior.

    Two changes of variable bring the samples close to a Student t. Each parameter's `quantiles`
    are mapped to the `scores` of a unit Gaussian, and then `shears` straighten curved degeneracies.
    The t distribution has this `mean`, and `root` is the Cholesky factor of its scale matrix.
    """

    quantiles: FloatArray
    scores: FloatArray
    shears: list[_Shear]
    mean: FloatArray
    root: FloatArray
    whitening: FloatArray

    @classmethod
    def of(cls, samples: FloatArray) -> "Proposal | None":
        """Fit samples [point, parameter], unless they hardly differ."""
        quantiles = np.quantile(samples, ndtr(_SCORES), axis=0)
        if not np.all(np.diff(quantiles, axis=0) > 0):
            return None
        scores = np.broadcast_to(_SCORES[:, np.newaxis], quantiles.shape)
        mapped = np.clip(_piecewise_linear(samples, quantiles, scores)[0], -4, 4)
        shears = _straighten(mapped)
        root = np.linalg.cholesky(np.cov(mapped.T) + 1e-12 * np.eye(samples.shape[1])).T.astype(
            float
        )
        return cls(quantiles, scores, shears, mapped.mean(axis=0), root, inverse_of(root))

    def propose(
        self, walkers: FloatArray, step_size: float, random: np.random.Generator
    ) -> tuple[FloatArray, FloatArray]:
        """Return new points, and ln of the Hastings ratio. At `step_size` 1 they are independent.

        Notes
        -----
        The t-preconditioned Crank-Nicolson step of Grumitt, Karamanis & Seljak (2024), which
        leaves this distribution unchanged.
        """
        count, size = walkers.shape
        mapped, ln_slope = _piecewise_linear(walkers, self.quantiles, self.scores)
        for axis, a, b, slope in self.shears:
            mapped[:, axis] -= slope * mapped[:, a] * mapped[:, b]
        old = (mapped - self.mean) @ self.whitening
        before = _FREEDOM + np.vecdot(old, old)
        width = step_size * np.sqrt(before / random.chisquare(size + _FREEDOM, count))
        new = np.sqrt(1 - step_size**2) * old + width[:, np.newaxis] * random.normal(size=old.shape)
        mapped = self.mean + new @ self.root
        for axis, a, b, slope in reversed(self.shears):
            mapped[:, axis] += slope * mapped[:, a] * mapped[:, b]
        points, ln_back = _piecewise_linear(mapped, self.scores, self.quantiles)
        fall = (size + _FREEDOM) / 2 * np.log((_FREEDOM + np.vecdot(new, new)) / before)
        return points, fall + ln_slope + ln_back


def default_walkers(size: int, guided: bool = False) -> int:
    """Return enough walkers for `size` parameters. With a guide they need only span them all."""
    return max(32, size + 12 if guided else 2 * size + 8)


@dataclass
class _Walkers:
    """Where the walkers are, their rows from `evaluate`, and how they move."""

    evaluate: Callable[[FloatArray], FloatArray]
    points: FloatArray
    rows: FloatArray
    random: np.random.Generator
    proposal: Proposal | None = None
    step_size: float = 0.7
    accepted: list[float] = field(default_factory=list)
    guide: Guide | None = None
    guided: list[float] = field(default_factory=list)  # the acceptance rates with this guide

    def learn(self, samples: FloatArray) -> None:
        """Fit the proposal to past samples. It settles as they grow, so the chain stays true."""
        self.proposal = Proposal.of(samples)
        if self.accepted:
            change = np.exp(2 * (np.mean(self.accepted) - _ACCEPTANCE))
            self.step_size, self.accepted = float(np.clip(self.step_size * change, 0.02, 1)), []

    def _try(self, which: IntArray, points: FloatArray, ln_ratio: FloatArray | float) -> float:
        rows = self.evaluate(points)
        needed = self.rows[which, 0] - ln_ratio - self.random.exponential(size=len(which))
        taken = rows[:, 0] > needed
        self.points[which[taken]], self.rows[which[taken]] = points[taken], rows[taken]
        return float(taken.mean())

    def step(self) -> None:
        """Offer each walker one move. The differential ones assume nothing about the shape."""
        order = self.random.permutation(len(self.points))
        if self.guide and self.random.random() < np.clip(3 * np.mean(self.guided), *_GUIDED_SHARE):
            move = self.guide.propose(self.points[order], self.random)
            self.guided.append(self._try(order, *move))
            return
        if self.proposal and self.random.random() > _DIFFERENTIAL_SHARE:
            move = self.proposal.propose(self.points[order], self.step_size, self.random)
            self.accepted.append(self._try(order, *move))
            return
        for half, others in ((order[::2], order[1::2]), (order[1::2], order[::2])):
            points = differential_step(self.points[half], self.points[others], self.random)
            self._try(half, points, 0.0)


@dataclass
class Ensemble:
    """A run of the sampler. To resume, fill `positions` and `log_posteriors` with past steps.

    `evaluate` takes points indexed [point, parameter] and returns rows that start with the log
    posterior; any further columns are carried along. With `fit_guide`, most moves follow a `Guide`.
    The moves are fitted from the start to any samples of a `trial` chain, [point, parameter].
    """

    evaluate: Callable[[FloatArray], FloatArray]
    names: Sequence[str]
    seed: int = 1
    effective_samples: int = EFFECTIVE_SAMPLES
    max_steps: int = MAX_STEPS
    report: Callable[[str], None] = print
    fit_guide: GuideFitter | None = None
    trial: FloatArray | None = None
    positions: list[FloatArray] = field(default_factory=list)
    log_posteriors: list[FloatArray] = field(default_factory=list)

    def diagnosis(self) -> Diagnosis:
        """Judge the steps so far."""
        return diagnose(np.array(self.positions), np.array(self.log_posteriors))

    def problem(self) -> str:
        """Return why the run has not converged, or nothing if it has."""
        if not self.positions:
            return "it has no samples"
        return self.diagnosis().problem(self.names, self.effective_samples)

    def _recent(self) -> FloatArray:
        """Return samples from the second half of the run, and at first some of the trial's."""
        step = len(self.positions)
        recent = self.positions[step // 2 :: 1 + step // 200]
        if self.trial is not None and step < _TRIAL_WORTH:
            recent.append(self.trial[len(self.trial) * step // _TRIAL_WORTH :])
        return np.concatenate(recent)

    def steps(self, start: FloatArray) -> Iterator[tuple[FloatArray, FloatArray]]:
        """Yield the walkers' positions and their rows from `evaluate`, until done or capped."""
        walkers, size = start.shape
        if walkers < (size if self.fit_guide else 2 * size) + 2:
            raise InputError(
                f"{walkers} walkers are too few for {size} parameters. Use {default_walkers(size)}."
            )
        # A resumed run must not repeat the random numbers of its first part.
        random = np.random.default_rng([self.seed, len(self.positions)])
        moving = _Walkers(self.evaluate, start.copy(), self.evaluate(start), random)
        reported, status, next_fit = time.monotonic(), "", 0
        guided_at, worth = 0, 0 if self.trial is None else _TRIAL_WORTH
        while len(self.positions) < self.max_steps and (status := self.problem()):
            done = len(self.positions)
            for step in range(done, min(done + max(_BETWEEN_FITS, done // 20), self.max_steps)):
                if (worth or step >= _FIRST_FIT) and step >= next_fit:
                    moving.learn(self._recent())
                    next_fit = step + max(_BETWEEN_FITS, step // 5)
                is_poor = sum(moving.guided) <= len(moving.guided) / 2
                growth = _POOR_GUIDE_GROWTH if is_poor else _GUIDE_GROWTH
                if self.fit_guide and step + worth >= max(_FIRST_GUIDE, growth * guided_at):
                    moving.guide = self.fit_guide(self._recent(), random, moving.guide)
                    moving.guided, guided_at = [1.0], step + worth
                moving.step()
                self.positions.append(moving.points.copy())
                self.log_posteriors.append(moving.rows[:, 0].copy())
                yield self.positions[-1], moving.rows.copy()
                if time.monotonic() > reported + _SECONDS_BETWEEN_REPORTS:
                    reported = time.monotonic()
                    self.report(f"Step {len(self.positions)}" + f": {status}" * (done > 0))
            if not np.isfinite(moving.rows[:, 0]).any():
                raise InputError(NOTHING_FINITE)
