"""The prior of one parameter, and the sum of those of all that are varied."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri

from clustercal.arrays import FloatArray

# The probabilities at which a prior keeps its quantiles: its two ends, and 200 between them.
LEVELS = np.r_[1e-9, (np.arange(200) + 0.5) / 200, 1 - 1e-9]


def gaussian_quantiles(
    levels: FloatArray, mean: float, sd: float, low: float, high: float
) -> FloatArray:
    """Return the quantiles of a Gaussian that is cut at `low` and `high`."""
    if low > mean:  # By symmetry, since a probability near 1 would lose its digits.
        return -gaussian_quantiles(1 - levels, -mean, sd, -high, -low)
    below, up_to_high = ndtr((np.array([low, high]) - mean) / sd)
    return np.clip(mean + sd * ndtri(below + levels * (up_to_high - below)), low, high)


@dataclass(frozen=True)
class Prior:
    """A prior of any form.

    Attributes
    ----------
    low, high
        Its ends, beyond which it has next to no probability.
    quantiles
        The values at evenly spaced probabilities between them.
    text
        How a table shows it.
    gaussian
        The mean and standard deviation of one that is Gaussian, before it is cut.
    log_peak
        ln of the density of a flat prior, or of a Gaussian at its mean.
    log_density
        ln of the density at a value, for a prior of any other form.
    """

    low: float
    high: float
    quantiles: FloatArray
    text: str
    gaussian: tuple[float, float] | None = None
    log_peak: float = 0.0
    log_density: Callable[[float], float] | None = None

    @classmethod
    def flat(cls, low: float, high: float) -> "Prior":
        """Return a uniform prior."""
        quantiles = low + (high - low) * LEVELS[1:-1]
        return cls(low, high, quantiles, f"[{low:g}, {high:g}]", log_peak=-np.log(high - low))

    @classmethod
    def normal(cls, mean: float, sd: float, low: float, high: float) -> "Prior":
        """Return a Gaussian prior, cut at `low` and `high` and normalised between them."""
        values = gaussian_quantiles(LEVELS, mean, sd, low, high)
        inside = abs(np.diff(ndtr((-1 if low > mean else 1) * (np.array([low, high]) - mean) / sd)))
        log_peak = -np.log(np.sqrt(2 * np.pi) * sd * inside.item())
        ends, text = values[[0, -1]].tolist(), f"{mean:g} ± {sd:g}"
        return cls(ends[0], ends[1], values[1:-1], text, (mean, sd), log_peak)

    def times_gaussian(self, mean: float, sd: float) -> "Prior":
        """Return its product with a Gaussian. Any but a Gaussian prior is taken as flat."""
        if self.gaussian:
            precisions = np.array([self.gaussian[1], sd]) ** -2.0
            mean = float(np.average([self.gaussian[0], mean], weights=precisions))
            sd = float(precisions.sum() ** -0.5)
        quantiles = gaussian_quantiles(LEVELS[1:-1], mean, sd, self.low, self.high)
        return Prior(self.low, self.high, quantiles, f"{mean:.4g} ± {sd:.2g}", (mean, sd))

    @property
    def centre(self) -> float:
        """The median."""
        return float(np.median(self.quantiles))


class JointPrior:
    """The sum of the log priors of some parameters, within their ranges `lower` to `upper`."""

    def __init__(self, priors: Sequence[Prior], lower: FloatArray, upper: FloatArray) -> None:
        self.lower, self.upper = lower.copy(), upper.copy()
        self.mean, self.precision = np.zeros((2, len(priors)))
        self.log_peak = sum(each.log_peak for each in priors)
        self.others = {i: each.log_density for i, each in enumerate(priors) if each.log_density}
        for index, each in enumerate(priors):
            if each.gaussian:
                self.mean[index], self.precision[index] = each.gaussian[0], each.gaussian[1] ** -2
            elif not each.log_density:  # A flat prior may be narrower than the range.
                self.lower[index] = max(lower[index], each.low)
                self.upper[index] = min(upper[index], each.high)

    def __call__(self, points: FloatArray) -> FloatArray:
        """Return it at each of some points, indexed [point, parameter]."""
        inside = np.all((points >= self.lower) & (points <= self.upper), axis=1)
        total = np.where(inside, self.log_peak, -np.inf)
        total -= (points - self.mean) ** 2 @ self.precision / 2
        for index, log_density in self.others.items():
            total += [log_density(value) for value in points[:, index].tolist()]
        return total
