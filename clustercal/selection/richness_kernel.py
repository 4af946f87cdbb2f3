"""Projection in the richness: what a finder reports for a halo of a given true richness.

After Costanzi et al. (2019, MNRAS 482, 490). At true richness t the observed richness is a
Gaussian; plus, with chance `fprj`, an exponential gain from other halos on the line of sight;
less, with chance `fmsk`, a loss to richer clusters that is uniform from 0 to t.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use
from scipy.special import expit, log_ndtr, ndtr

from clustercal.arrays import FloatArray

# The true richnesses over which the smooth kernels were fitted. Beyond, they keep their shape.
FITTED_RICHNESS = (3.0, 150.0)
# A richness that stands for the infinite edge of the top bin.
_OPEN_EDGE = 1e6


class Coefficients(NamedTuple):
    """The kernel at some `true` richnesses, under the names of Costanzi et al. All broadcast.

    Attributes
    ----------
    mu, sigma
        The mean and standard deviation of the Gaussian, in galaxies.
    tau
        The rate of the exponential gain, per galaxy.
    fprj, fmsk
        The chance of a gain by projection, and that of a loss by masking.
    """

    true: FloatArray
    mu: FloatArray
    sigma: FloatArray
    tau: FloatArray
    fprj: FloatArray
    fmsk: FloatArray

    def _unmasked(self, observed: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return, before the loss: the density, the chance above, and that chance's integral."""
        u, rate = (observed - self.mu) / self.sigma, self.tau * self.sigma
        gauss, tail = np.exp(-(u**2) / 2) / np.sqrt(2 * np.pi), ndtr(-u)
        # In logarithms, since either factor alone may overflow.
        gain = np.exp(rate * (rate / 2 - u) + log_ndtr(u - rate))
        return (
            (1 - self.fprj) * gauss / self.sigma + self.fprj * self.tau * gain,
            tail + self.fprj * gain,
            self.sigma * (gauss - u * tail) + self.fprj * (tail + gain) / self.tau,
        )

    def _masked(self, observed: FloatArray, order: int) -> FloatArray:
        """Return, with the loss: the density (`order` 0) or the chance above (`order` 1)."""
        near, far = (
            self._unmasked(np.minimum(observed, _OPEN_EDGE) + loss) for loss in (0, self.true)
        )
        averaged = (near[order + 1] - far[order + 1]) / self.true
        return np.maximum((1 - self.fmsk) * near[order] + self.fmsk * averaged, 0)

    def density(self, observed: FloatArray) -> FloatArray:
        """Return the probability per unit observed richness."""
        return self._masked(observed, 0)

    def above(self, observed: FloatArray) -> FloatArray:
        """Return the chance of a greater observed richness."""
        return self._masked(observed, 1)

    def draw(self, rng: np.random.Generator) -> FloatArray:
        """Return one observed richness for each true one."""
        projected, masked, loss = rng.random((3, *self.mu.shape))
        gain = (projected < self.fprj) * rng.exponential(1 / self.tau)
        return rng.normal(self.mu, self.sigma) + gain - (masked < self.fmsk) * loss * self.true


# A function of redshift and true richness, whose arguments broadcast.
Kernel = Callable[[FloatArray, FloatArray], Coefficients]


@dataclass(frozen=True)
class FittedKernel:
    """A smooth kernel, which keeps its value at the nearest end of `z_range` outside it.

    The rows of `terms` give mu / t, ln(sigma), ln(tau), logit(fprj) and logit(fmsk). Each
    multiplies 1, x, x^2 and z less the middle of `z_range`, where x = ln(t / 30).
    """

    z_range: tuple[float, float]
    terms: tuple[tuple[float, ...], ...]

    def __call__(self, z: FloatArray, true: FloatArray) -> Coefficients:
        """Return the coefficients."""
        x = np.log(np.clip(true, *FITTED_RICHNESS) / 30)
        offset = np.clip(z, *self.z_range) - sum(self.z_range) / 2
        mu, sigma, tau, fprj, fmsk = (
            a + b * x + c * x**2 + d * offset for a, b, c, d in self.terms
        )
        return Coefficients(true, mu * true, np.exp(sigma), np.exp(tau), expit(fprj), expit(fmsk))


def tabulated_kernel(z: FloatArray, true: FloatArray, table: FloatArray) -> Kernel:
    """Interpolate mu, sigma, tau, fprj and fmsk, indexed [z, true richness, coefficient].

    Beyond the table, mu / t and the other four keep their values at its edge.
    """
    scaled = np.concatenate([table[..., :1] / true[:, np.newaxis], table[..., 1:]], axis=-1)
    interpolate = scipy.interpolate.RegularGridInterpolator((z, true), scaled)

    def kernel(at_z: FloatArray, at: FloatArray) -> Coefficients:
        inside = np.clip(at_z, z[0], z[-1]), np.clip(at, true[0], true[-1])
        ratio, *others = np.moveaxis(interpolate(inside), -1, 0)
        return Coefficients(at, ratio * at, *others)

    return kernel


# From scripts/fit_richness_kernel.py, for redMaPPer.
SDSS_KERNEL = FittedKernel(
    (0.1, 0.3),
    (
        (1.008, 0.054, -0.021, 0.192),
        (1.528, 0.489, 0.005, 0.001),
        (-1.971, -0.97, 0.02, -0.993),
        (1.268, 1.64, -0.003, -0.831),
        (-2.496, -1.021, -0.0, 0.46),
    ),
)
DES_Y1_KERNEL = FittedKernel(
    (0.2, 0.65),
    (
        (1.009, 0.113, -0.035, -0.045),
        (1.655, 0.364, 0.013, -0.1),
        (-2.075, -1.224, 0.013, -0.857),
        (1.808, 1.073, 0.003, 0.014),
        (-2.677, -0.922, -0.002, 0.101),
    ),
)
