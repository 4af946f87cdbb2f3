"""An ensemble of walkers that learns the posterior's shape, run until it has converged."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from clustercal.arrays import FloatArray, IntArray
from clustercal.errors import InputError
from clustercal.inference.convergence import Diagnosis, diagnose
from clustercal.inference.moves import Likeness, differential_step

EFFECTIVE_SAMPLES = 1000
MAX_STEPS = 20_000
NOTHING_FINITE = (
    "None of the points tried has a finite likelihood. Check the ranges in the values file, and "
    "run with -p runtime.sampler=test to see why."
)
_SECONDS_BETWEEN_REPORTS = 5.0
_FIRST_FIT, _BETWEEN_FITS = 100, 50  # steps
_DIFFERENTIAL_SHARE = 0.25
_ACCEPTANCE = 0.45  # Bolder strides are faster, but visit a curved posterior's tails too seldom.


def default_walkers(size: int) -> int:
    """Return enough walkers for `size` parameters."""
    return max(32, 2 * size + 8)


@dataclass
class _Walkers:
    """Where the walkers are, their rows from `evaluate`, and how they move."""

    evaluate: Callable[[FloatArray], FloatArray]
    points: FloatArray
    rows: FloatArray
    random: np.random.Generator
    likeness: Likeness | None = None
    stride: float = 0.7
    accepted: list[float] = field(default_factory=list)

    def learn(self, steps: Sequence[FloatArray]) -> None:
        """Fit the proposal to past steps. It settles as they grow, so the chain stays true."""
        self.likeness = Likeness.of(np.concatenate(steps))
        if self.accepted:
            change = np.exp(2 * (np.mean(self.accepted) - _ACCEPTANCE))
            self.stride, self.accepted = float(np.clip(self.stride * change, 0.02, 1)), []

    def _try(self, which: IntArray, points: FloatArray, ln_ratio: FloatArray | float) -> float:
        rows = self.evaluate(points)
        needed = self.rows[which, 0] - ln_ratio - self.random.exponential(size=len(which))
        taken = rows[:, 0] > needed
        self.points[which[taken]], self.rows[which[taken]] = points[taken], rows[taken]
        return float(taken.mean())

    def step(self) -> None:
        """Offer each walker one move. The differential ones assume nothing about the shape."""
        order = self.random.permutation(len(self.points))
        if self.likeness and self.random.random() > _DIFFERENTIAL_SHARE:
            proposal = self.likeness.propose(self.points[order], self.stride, self.random)
            self.accepted.append(self._try(order, *proposal))
            return
        for half, others in ((order[::2], order[1::2]), (order[1::2], order[::2])):
            points = differential_step(self.points[half], self.points[others], self.random)
            self._try(half, points, 0.0)


@dataclass
class Ensemble:
    """A run of the sampler. To resume, fill `positions` and `log_posteriors` with past steps.

    `evaluate` takes points indexed [point, parameter] and returns rows that start with the log
    posterior; any further columns are carried along.
    """

    evaluate: Callable[[FloatArray], FloatArray]
    names: Sequence[str]
    seed: int = 1
    effective_samples: int = EFFECTIVE_SAMPLES
    max_steps: int = MAX_STEPS
    report: Callable[[str], None] = print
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

    def steps(self, start: FloatArray) -> Iterator[tuple[FloatArray, FloatArray]]:
        """Yield the walkers' positions and their rows from `evaluate`, until done or capped."""
        walkers, size = start.shape
        if walkers < 2 * size + 2:
            raise InputError(
                f"{walkers} walkers are too few for {size} parameters. Use {default_walkers(size)}."
            )
        # A resumed run must not repeat the random numbers of its first part.
        random = np.random.default_rng([self.seed, len(self.positions)])
        moving = _Walkers(self.evaluate, start.copy(), self.evaluate(start), random)
        reported, status = time.monotonic(), ""
        while len(self.positions) < self.max_steps and (status := self.problem()):
            done = len(self.positions)
            for step in range(done, min(done + max(100, done // 10), self.max_steps)):
                if step >= _FIRST_FIT and (step == done or step % _BETWEEN_FITS == 0):
                    moving.learn(self.positions[step // 2 :: 1 + step // 200])
                moving.step()
                self.positions.append(moving.points.copy())
                self.log_posteriors.append(moving.rows[:, 0].copy())
                yield self.positions[-1], moving.rows.copy()
                if time.monotonic() > reported + _SECONDS_BETWEEN_REPORTS:
                    reported = time.monotonic()
                    self.report(f"Step {len(self.positions)}" + f": {status}" * (done > 0))
            if not np.isfinite(moving.rows[:, 0]).any():
                raise InputError(NOTHING_FINITE)
