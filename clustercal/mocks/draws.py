"""A stream of random numbers for each point.

With one stream for all, a last digit that moved one cell out of the peaks would change every later
draw, and a seed would give another catalogue on another machine.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, pdtr

from clustercal.arrays import BoolArray, FloatArray, IntArray
from clustercal.counting.points import mix_bits

_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


@dataclass(eq=False)
class Draws:
    """The states of SplitMix64 generators, one for each point."""

    state: NDArray[np.uint64]

    def __getitem__(self, rows: BoolArray | IntArray) -> "Draws":
        return Draws(self.state[rows])

    def uniform(self) -> FloatArray:
        """Return each point's next number, strictly between 0 and 1."""
        self.state = self.state + _INCREMENT
        return ((mix_bits(self.state) >> np.uint64(12)) + 0.5) / 2**52

    def normal(self) -> FloatArray:
        """Return each point's next unit normal."""
        return ndtri(self.uniform())

    def offspring(self, mean: float) -> tuple[IntArray, "Draws"]:
        """Give each point a Poisson number of children; return their parents and their streams."""
        reach = 10 * np.sqrt(mean) + 20
        counts = np.arange(int(max(mean - reach, 0)), int(mean + reach))
        count = counts[np.searchsorted(pdtr(counts[:-1], mean), self.uniform())]
        parent = np.repeat(np.arange(len(count)), count)
        birth = np.arange(len(parent)) - (np.cumsum(count) - count)[parent]
        return parent, Draws(mix_bits(mix_bits(~self.state)[parent] + birth.astype(np.uint64)))


def draws_of(labels: IntArray, rng: np.random.Generator) -> Draws:
    """Return streams that depend only on each point's label and on the state of `rng`."""
    return Draws(mix_bits(labels.astype(np.uint64) + rng.integers(2**64, dtype=np.uint64)))
