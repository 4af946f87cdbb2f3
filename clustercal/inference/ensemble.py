"""emcee with differential-evolution moves, run until it has converged."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import emcee
import numpy as np

from clustercal.arrays import FloatArray
from clustercal.errors import InputError
from clustercal.inference.convergence import Diagnosis, diagnose

EFFECTIVE_SAMPLES = 1000
MAX_STEPS = 20_000
NOTHING_FINITE = (
    "None of the points tried has a finite likelihood. Check the ranges in the values file, and "
    "run with -p runtime.sampler=test to see why."
)
_SECONDS_BETWEEN_REPORTS = 5.0


def default_walkers(size: int) -> int:
    """Return enough walkers for `size` parameters."""
    return max(32, 2 * size + 8)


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
        moves = emcee.moves.DEMove(sigma=0.1, gamma0=0.8 * 2.38 / np.sqrt(2 * size))
        sampler = emcee.EnsembleSampler(walkers, size, self.evaluate, moves=moves)
        # emcee's own evaluation handles one point at a time, and prints over our error messages.
        sampler.compute_log_prob = self._evaluate
        # A resumed run must not repeat the random numbers of its first part.
        random = np.random.RandomState([self.seed, len(self.positions)])
        state = emcee.State(start, random_state=random.get_state())
        reported = time.monotonic()
        status = ""
        while len(self.positions) < self.max_steps and (status := self.problem()):
            done = len(self.positions)
            count = min(max(200, done // 10), self.max_steps - done)
            for state in sampler.sample(  # noqa: B020
                state, iterations=count, store=False, skip_initial_state_check=done > 0
            ):
                self.positions.append(state.coords.copy())
                self.log_posteriors.append(state.log_prob.copy())
                yield state.coords, state.blobs
                if time.monotonic() > reported + _SECONDS_BETWEEN_REPORTS:
                    reported = time.monotonic()
                    self.report(f"Step {len(self.positions)}" + f": {status}" * (done > 0))
            if not np.isfinite(state.log_prob).any():
                raise InputError(NOTHING_FINITE)

    def _evaluate(self, points: FloatArray) -> tuple[FloatArray, FloatArray]:
        rows = self.evaluate(points)
        return rows[:, 0].copy(), rows
