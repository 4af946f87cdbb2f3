"""Each parameter's prior, and whether it is the prior or the data that sets the posterior."""

from dataclasses import dataclass

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.host.pipeline import PipelinePosterior as Posterior

AT_EDGE = "against its prior's edge"
BY_PRIOR = "set by its prior"
_LEVELS = np.concatenate([[1e-9], (np.arange(200) + 0.5) / 200, [1 - 1e-9]])
# A Gaussian that is cut two standard deviations from its mean has this share within half of one.
_EDGE_SHARE = 0.045


@dataclass(frozen=True)
class Prior:
    """A prior of any form, as evenly spaced quantiles between its two ends."""

    low: float
    high: float
    quantiles: FloatArray
    text: str

    @property
    def centre(self) -> float:
        """The median."""
        return float(np.median(self.quantiles))

    def draw(self, levels: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Turn uniform numbers into draws from nearly this prior, and their exact log density."""
        values = np.concatenate([[self.low], self.quantiles, [self.high]])
        step = np.searchsorted(_LEVELS[1:-1], levels)
        return np.interp(levels, _LEVELS, values), np.log(np.diff(_LEVELS) / np.diff(values))[step]

    def role(self, values: FloatArray, weights: FloatArray) -> str:
        """Say how the prior shapes these samples of the posterior; nothing if it hardly does."""
        mean = weights @ values
        sd, width = np.sqrt(weights @ (values - mean) ** 2), self.quantiles.std()
        if sd > 0.8 * width and abs(mean - self.quantiles.mean()) < 0.4 * width:
            return BY_PRIOR
        shares = [weights @ (abs(values - edge) < sd / 2) for edge in (self.low, self.high)]
        return AT_EDGE if max(shares) > _EDGE_SHARE else ""


def priors_of(posterior: Posterior) -> dict[str, Prior]:
    """Return the prior of each varied parameter."""
    priors = {}
    for each in posterior.pipeline.varied_params:
        values = np.array([each.denormalize_from_prior(level) for level in _LEVELS])
        low, high = np.clip(values[[0, -1]], *each.limits).tolist()
        text = str(each.prior)
        if text.startswith("U("):
            text = f"[{each.prior.a:g}, {each.prior.b:g}]"
        elif text.startswith("N("):
            text = f"{each.prior.mu:g} ± {each.prior.sigma:g}"
        priors[str(each)] = Prior(low, high, values[1:-1], text)
    return priors
