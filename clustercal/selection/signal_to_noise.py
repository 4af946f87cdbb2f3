"""The signal-to-noise ratio of an SZ cluster: a scaling relation, over noise that varies.

A halo's signal is log-normal about a power of its mass. The noise depends on the patch of sky and
on the cluster's angular size. The measured ratio scatters by 1 about the true one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import scipy  # loads scipy.ndimage and scipy.sparse on first use
from scipy.special import ndtr

from clustercal.arrays import ARCMIN, FloatArray
from clustercal.data.survey import NoiseMap
from clustercal.halos.mass_function import HaloTable
from clustercal.parameters import PLANCK_SZ, SPT_SZ, Parameter
from clustercal.parts import Value, with_axes
from clustercal.selection.richness import RichnessModel

# Halos whose true ratio is lower are never counted: a peak there is noise (Bocquet et al. 2019).
FAINTEST = 2.0
# The grid in ln(true ratio), which runs from 0.06 to 1,300. `FAINTEST` lies between two nodes.
_STEP = 0.025
_LN_TRUE = np.log(FAINTEST) + _STEP * np.arange(-139.5, 260)
# So many depths stand for all patches. Counts that go as depth^7 or less are then exact.
_DEPTHS = 4


class SzHalos(NamedTuple):
    """(1 - b) M500c in Msun, h, Omega_m today, E(z) and the angular distance in Mpc."""

    mass: FloatArray
    h0: FloatArray
    omega_m: FloatArray
    e_z: FloatArray
    distance: FloatArray

    @classmethod
    def of(cls, table: HaloTable, one_minus_b: FloatArray) -> "SzHalos":
        """Return those on a table's nodes, in shapes that broadcast to [..., z, mass]."""
        assert table.expansion is not None
        assert table.m500c_share is not None
        z, h0, e_z, distance_over_z, omega_m = with_axes(table.z, table.h0, *table.expansion)
        mass = one_minus_b * table.m500c_share * np.exp(table.ln_mass)
        return cls(mass, h0, omega_m * e_z**2 / (1 + z) ** 3, e_z, distance_over_z * z / (1 + z))

    @property
    def size(self) -> FloatArray:
        """The angle theta_500 in arcmin, as Planck Collaboration (2016, XXIV) define it."""
        at_pivot = 6.997 * (self.h0 / 0.7 * self.e_z) ** (-2 / 3) * (500 / self.distance)
        return at_pivot * np.cbrt(self.mass / 3e14)


def planck_signal(halos: SzHalos, log10_y_star: Value, alpha: Value, beta: Value) -> FloatArray:
    """Return the mean of ln(Y_500 / arcmin^2).

    Notes
    -----
    Planck Collaboration (2016, XXIV):
    D_A^2 Y_500 = 1e-4 Mpc^2 Y_* (h / 0.7)^(alpha - 2) ((1 - b) M500c / 6e14 Msun)^alpha E(z)^beta.
    """
    at_pivot = 1e-4 * 10**log10_y_star * (halos.h0 / 0.7) ** (alpha - 2) * halos.e_z**beta
    return np.log(at_pivot / (halos.distance * ARCMIN) ** 2) + alpha * np.log(halos.mass / 6e14)


def spt_signal(halos: SzHalos, a: Value, b: Value, c: Value) -> FloatArray:
    """Return the mean of ln(zeta), the unbiased significance in a field of unit depth.

    Notes
    -----
    Bocquet et al. (2019): zeta = A ((1 - b) M500c / 3e14 Msun/h)^B (E(z) / E(0.6))^C. The constant
    E(0.6) is that of a universe with a cosmological constant.
    """
    growth = halos.e_z / np.sqrt(halos.omega_m * (1.6**3 - 1) + 1)
    return np.log(a * growth**c) + b * np.log(halos.mass * halos.h0 / 3e14)


class Relation(NamedTuple):
    """A survey's `signal`, whose `parameters` are 1 - b, its own, and the scatter of its logarithm.

    A search over position and size raises the square of the mean measured ratio by `freedom`.
    """

    parameters: tuple[Parameter, ...]
    signal: Callable[..., FloatArray]
    freedom: int


SZ_RELATIONS = {
    "planck": Relation(PLANCK_SZ, planck_signal, 0),
    "spt": Relation(SPT_SZ, spt_signal, 3),
}


@dataclass(frozen=True, eq=False)
class SignalToNoise:
    """The `Observable` of a halo that lies anywhere in the survey.

    Attributes
    ----------
    mean, share
        The mean of ln(true ratio) at each depth, and that depth's share of the sky. Both are
        indexed [..., z, mass, depth].
    scatter
        That of ln(true ratio), in a shape that broadcasts against those.
    """

    mean: FloatArray
    share: FloatArray
    scatter: FloatArray
    freedom: int

    def at(self, nodes: slice) -> "SignalToNoise":
        """Return the part at some of the redshifts."""
        return replace(self, mean=self.mean[..., nodes, :, :], share=self.share[..., nodes, :, :])

    def chance(self, ln_edges: FloatArray) -> FloatArray:
        """Return the chance of each bin."""
        return self._between(ln_edges[:-1], ln_edges[1:])

    def log_density(self, ln_values: FloatArray) -> FloatArray:
        """Return ln of the probability per unit logarithm, over one step of the grid."""
        return np.log(self._between(ln_values - _STEP / 2, ln_values + _STEP / 2) / _STEP + 1e-300)

    def _between(self, low: FloatArray, high: FloatArray) -> FloatArray:
        """Return the chance that ln(measured ratio) lies in each range: [..., z, range, mass].

        Notes
        -----
        It is tabulated against the true ratio, smoothed by the scatter, and interpolated to each
        halo by a quadratic B-spline. That adds a variance of a quarter of a step squared.
        """
        true = np.exp(_LN_TRUE[:, np.newaxis])
        peak = np.sqrt(true**2 + self.freedom)
        table = (ndtr(peak - np.exp(low)) - ndtr(peak - np.exp(high))) * (true > FAINTEST)
        mean, share, scatter = np.broadcast_arrays(self.mean, self.share, self.scatter)
        *points, n_z, n_masses, _ = mean.shape
        chance = np.empty((*points, n_z, len(low), n_masses))
        for at in np.ndindex(*points):
            width = np.sqrt((scatter[at].flat[0] / _STEP) ** 2 - 1 / 4)
            smooth = scipy.ndimage.gaussian_filter1d(table, width, 0, mode="nearest", truncate=7)
            at_halos = _interpolation(mean[at], share[at]) @ smooth
            chance[at] = at_halos.reshape(n_z, n_masses, -1).mT
        return chance


def _interpolation(ln_true: FloatArray, share: FloatArray) -> Any:
    """Return the sparse matrix [halo, node] that interpolates on the grid, and sums over depths."""
    place = np.clip((ln_true - _LN_TRUE[0]) / _STEP, 1, len(_LN_TRUE) - 2)
    nearest = np.rint(place).astype(np.int32)
    x = place - nearest
    lower, upper = share * (0.5 - x) ** 2 / 2, share * (0.5 + x) ** 2 / 2
    weights = np.stack([lower, share - lower - upper, upper], -1)
    nodes = np.stack([nearest - 1, nearest, nearest + 1], -1)
    starts = np.arange(0, nodes.size + 1, 3 * share.shape[-1], dtype=np.int32)
    shape = len(starts) - 1, len(_LN_TRUE)
    return scipy.sparse.csr_array((weights.ravel(), nodes.ravel(), starts), shape)


def typical_depths(noise: NoiseMap) -> tuple[FloatArray, FloatArray]:
    """Return a few values of the noise that stand for all patches, and their shares: [depth, size].

    Notes
    -----
    Counts go nearly as a power of 1 / noise, so these are the nodes and weights of the Gaussian
    quadrature for its distribution over the sky (Golub & Welsch 1969).
    """
    depth = 1 / noise.value.T[..., np.newaxis]
    powers = (depth / depth.max(axis=1, keepdims=True)) ** np.arange(_DEPTHS)
    orthonormal = np.linalg.qr(np.sqrt(noise.shares)[:, np.newaxis] * powers).Q
    nodes, vectors = np.linalg.eigh(orthonormal.mT @ (depth * orthonormal))
    return 1 / nodes.T, vectors[:, 0].T ** 2


def signal_to_noise_model(noise: NoiseMap) -> RichnessModel:
    """Return the model of the observable in a survey with this noise."""
    relation, depths = SZ_RELATIONS[noise.relation], typical_depths(noise)

    def distribution(table: HaloTable, *parameters: Value) -> SignalToNoise:
        one_minus_b, *own, scatter = with_axes(*parameters)
        halos = SzHalos.of(table, one_minus_b)
        size = halos.size
        rms, share = (np.stack([np.interp(size, noise.grid, x) for x in xs], -1) for xs in depths)
        mean = relation.signal(halos, *own)[..., np.newaxis] - np.log(rms)
        return SignalToNoise(mean, share, scatter[..., np.newaxis], relation.freedom)

    return RichnessModel(relation.parameters, distribution, False, uses_expansion=True)
