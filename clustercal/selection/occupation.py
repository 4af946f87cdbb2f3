"""The richness of Costanzi et al. (2019): a halo's galaxies, and what projection does to them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use
from scipy.special import expit, log_ndtr, ndtr

from clustercal.arrays import FloatArray
from clustercal.halos.mass_function import HaloTable
from clustercal.parts import Value, with_axes

# --------------------------------------------------------------------------------------------------
# Projection in the richness: what a finder reports for a halo of a given true richness.
#
# After Costanzi et al. (2019, MNRAS 482, 490). At true richness t the observed richness is a
# Gaussian; plus, with chance `fprj`, an exponential gain from other halos on the line of sight;
# less, with chance `fmsk`, a loss to richer clusters that is uniform from 0 to t.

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
        observed = np.minimum(observed, _OPEN_EDGE)
        near, far = self._unmasked(observed), self._unmasked(observed + self.true)
        averaged = (near[order + 1] - far[order + 1]) / self.true
        return np.maximum((1 - self.fmsk) * near[order] + self.fmsk * averaged, 0)

    def density(self, observed: FloatArray) -> FloatArray:
        """Return the probability per unit observed richness."""
        return self._masked(observed, 0)

    def above(self, observed: FloatArray) -> FloatArray:
        """Return the chance of a greater observed richness."""
        return self._masked(observed, 1)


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
        fits = (a + b * x + c * x**2 + d * offset for a, b, c, d in self.terms)
        mu, sigma, tau, fprj, fmsk = fits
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


# --------------------------------------------------------------------------------------------------
# Richness as a halo occupation: a central galaxy and its satellites, seen through projections.

OCCUPATION_PIVOT_Z = 0.45  # Abbott et al. (2020)

# Nodes in true richness. In its square root, Poisson scatter has the same width everywhere.
_TRUE_RICHNESS = np.arange(0.2, 45, 0.4) ** 2
# The chance of each bin is tabulated against the mean number of satellites and the scatter.
_LN_SATELLITES_STEP, _SCATTER_STEP = 0.02, 0.025
_LN_SATELLITES = np.arange(-1.0, 7.0, _LN_SATELLITES_STEP)
_SCATTER = np.arange(0, 0.81, _SCATTER_STEP)


def _deviate(true: FloatArray, mean: FloatArray, scatter: FloatArray) -> tuple[FloatArray, ...]:
    """Return the unit Gaussian variable that stands for a true richness, and its derivative.

    Notes
    -----
    The transform of Wilson & Hilferty (1931) gives the mean, variance and third cumulant of
    1 + Poisson(mean) + Gaussian(0, scatter x mean). Costanzi et al. use a skew-normal to that end.
    """
    width = np.sqrt(mean + (scatter * mean) ** 2)  # the standard deviation
    skew = mean / width**3 / 6  # a sixth of the skewness
    root = np.cbrt(np.maximum(1 + 3 * skew * (true - 1 - mean) / width, 1e-3))
    return (root - 1) / skew + skew, 1 / (width * root**2)


def _node_weights(mean: FloatArray, scatter: FloatArray) -> FloatArray:
    """Return the chance of each of the nodes in true richness, on a new last axis."""
    mean, scatter = with_axes(mean, scatter)
    x, slope = _deviate(_TRUE_RICHNESS, mean, scatter)
    weight = np.exp(-(x**2) / 2) * slope * np.sqrt(_TRUE_RICHNESS)
    positive = ndtr(-_deviate(np.zeros(1), mean, scatter)[0])
    return weight * (positive / weight.sum(axis=-1, keepdims=True))


@cache
def _tabulated_weights() -> FloatArray:
    """Return `_node_weights` on the grid. Rows run over the scatter, then the mean."""
    weights = _node_weights(np.exp(_LN_SATELLITES), _SCATTER[:, np.newaxis])
    return weights.reshape(-1, len(_TRUE_RICHNESS))


@lru_cache(maxsize=8)
def _chance_table(kernel: Kernel, z: bytes, ln_edges: bytes) -> FloatArray:
    """Return the chance of each bin. Rows run over z, then the scatter, then the mean."""
    coefficients = kernel(np.frombuffer(z).reshape(-1, 1, 1), _TRUE_RICHNESS[:, np.newaxis])
    in_bin = np.maximum(-np.diff(coefficients.above(np.exp(np.frombuffer(ln_edges)))), 0)
    return (_tabulated_weights() @ in_bin).reshape(-1, in_bin.shape[-1])


@lru_cache(maxsize=8)
def _kernel_density(kernel: Kernel, z: bytes, ln_values: bytes) -> FloatArray:
    """Return the probability per unit ln(observed richness), indexed [z, value, true richness]."""
    observed = np.exp(np.frombuffer(ln_values))[:, np.newaxis]
    return observed * kernel(np.frombuffer(z).reshape(-1, 1, 1), _TRUE_RICHNESS).density(observed)


@dataclass(frozen=True, eq=False)
class Occupation:
    """The true richness, given ln of the mean number of satellites, indexed [..., z, mass]."""

    z: FloatArray
    ln_satellites: FloatArray
    scatter: FloatArray

    def at(self, nodes: slice) -> "Occupation":
        """Return the part at some of the redshifts."""
        return replace(self, z=self.z[nodes], ln_satellites=self.ln_satellites[..., nodes, :])

    def _deviates(self, ln_values: FloatArray) -> tuple[FloatArray, ...]:
        mean = np.exp(self.ln_satellites)[..., np.newaxis, :]
        return _deviate(np.exp(ln_values)[:, np.newaxis], mean, self.scatter[..., np.newaxis])

    def chance(self, ln_edges: FloatArray) -> FloatArray:
        """Return the chance of each bin, indexed [..., z, bin, mass]."""
        return -np.diff(ndtr(-self._deviates(ln_edges)[0]), axis=-2)

    def log_density(self, ln_values: FloatArray) -> FloatArray:
        """Return ln of the probability per unit logarithm, indexed [..., z, value, mass]."""
        x, slope = self._deviates(ln_values)
        return np.log(slope / np.sqrt(2 * np.pi)) + ln_values[:, np.newaxis] - x**2 / 2


@dataclass(frozen=True, eq=False)
class ProjectedOccupation:
    """The richness that a finder reports for halos with a given occupation."""

    true: Occupation
    kernel: Kernel

    def at(self, nodes: slice) -> "ProjectedOccupation":
        """Return the part at some of the redshifts."""
        return ProjectedOccupation(self.true.at(nodes), self.kernel)

    def chance(self, ln_edges: FloatArray) -> FloatArray:
        """Return the chance of each bin, indexed [..., z, bin, mass]."""
        # Bilinear interpolation in the table: along the mean, and across the scatter.
        z, scatter = self.true.z, self.true.scatter
        table = _chance_table(self.kernel, z.tobytes(), ln_edges.tobytes())
        ln_satellites = np.minimum(self.true.ln_satellites, _LN_SATELLITES[-2])
        position = (ln_satellites - _LN_SATELLITES[0]) / _LN_SATELLITES_STEP
        column, row = position.astype(np.intp), (scatter / _SCATTER_STEP).astype(np.intp)
        rows_before = np.arange(len(z))[:, np.newaxis] * len(_SCATTER) + row
        index = rows_before * len(_LN_SATELLITES) + column
        along = (position - column)[..., np.newaxis]
        # The chances are nearly linear in the variance.
        across = (((scatter / _SCATTER_STEP) ** 2 - row**2) / (2 * row + 1))[..., np.newaxis]
        low, high = (
            table.take(start, 0) * (1 - along) + table.take(start + 1, 0) * along
            for start in (index, index + len(_LN_SATELLITES))
        )
        return (low + (high - low) * across).mT

    def log_density(self, ln_values: FloatArray) -> FloatArray:
        """Return ln of the probability per unit logarithm, indexed [..., z, value, mass]."""
        density = _kernel_density(self.kernel, self.true.z.tobytes(), ln_values.tobytes())
        mean = np.exp(np.minimum(self.true.ln_satellites, _LN_SATELLITES[-1]))
        return np.log(density @ _node_weights(mean, self.true.scatter).mT + 1e-300)


def occupation(
    table: HaloTable, *parameters: Value, kernel: Kernel | None = None
) -> Occupation | ProjectedOccupation:
    """Return the distribution of richness at each node, given `OCCUPATION`.

    Notes
    -----
    Costanzi et al. (2019, MNRAS 488, 4779), with the evolution of Abbott et al. (2020): the mean
    number of satellites is ((M - Mmin) / (M1 - Mmin))^alpha ((1 + z) / 1.45)^z_slope. It is held
    above 0.37, far below that of any halo that a catalogue of clusters holds.
    """
    log10_m1, log10_ratio, alpha, z_slope, scatter, h0 = with_axes(*parameters, table.h0)
    mass_over_m1, min_over_m1 = np.exp(table.ln_mass) * h0 / 10.0**log10_m1, 10.0**-log10_ratio
    excess = (mass_over_m1 - min_over_m1) / (1 - min_over_m1)
    ln_expansion = np.log((1 + table.z[:, np.newaxis]) / (1 + OCCUPATION_PIVOT_Z))
    ln_satellites = alpha * np.log(np.maximum(excess, 1e-30)) + z_slope * ln_expansion
    true = Occupation(table.z, np.maximum(ln_satellites, _LN_SATELLITES[0]), scatter)
    return ProjectedOccupation(true, kernel) if kernel else true
