"""What selection adds to the clustering of halos: the optical boost, and assembly bias.

A finder counts galaxies in a long cylinder, so a halo in a long overdense region is richer than its
mass. The clusters' contrast gains boost b K(k_parallel) times that of matter, where K is the
transform of the finder's kernel in depth. `selection_boost` and `scale_dependent_boost` are the
factors of DES's analyses, which act on w(theta) alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.hermite_e import hermegauss, hermevander
from scipy.special import factorial, ndtri

from clustercal import parameters as params
from clustercal.arrays import FloatArray
from clustercal.data import DataSet, Sample
from clustercal.errors import InputError
from clustercal.halos.mass_function import HaloTable
from clustercal.parts import Point, Value
from clustercal.selection.mass_richness import power_law_terms
from clustercal.selection.richness import PIVOT_MASS, LogNormal, Observable
from clustercal.statistics.lensing import Stack


def trend_terms(data: DataSet, tracers: Sequence[Sample | Stack] = ()) -> FloatArray:
    """Return each sample's mean ln of richness and of 1 + z, over the pivot's: [sample, 2].

    Any `tracers` take the samples' place.
    """
    nodes = [each.nodes for each in tracers or data.samples]
    return np.array([x.weight @ power_law_terms(x.richness, x.z, data.proxy)[:, 1:] for x in nodes])


def sample_boost(point: Point, trends: FloatArray) -> FloatArray:
    """Return the boost of each sample, on the last axis, given their `trend_terms`.

    It is the boost at the pivot, times a power of richness and a power of 1 + z.
    """
    at_pivot, richness_slope, z_slope = point.each(params.BOOST_LAW)
    return at_pivot * np.exp(richness_slope * trends[:, 0] + z_slope * trends[:, 1])


def sample_tidal(point: Point, trends: FloatArray) -> FloatArray:
    """Return each sample's response to the tide, on the last axis, given their `trend_terms`.

    Notes
    -----
    Halos align with the tidal field, and one that points at the observer looks richer. The
    contrast so gains tidal (mu^2 - 1/3) delta (Hirata 2009). Rich clusters are rare, so the same
    gain in richness changes their number more.
    """
    tidal, richness_slope = point.each(params.TIDAL_LAW)
    return tidal * np.exp(richness_slope * trends[:, 0])


def local_factor(point: Point, trends: FloatArray, with_spectra: FloatArray) -> FloatArray:
    """Return the factor on each sample's bias from selection within a few Mpc of the halo.

    `trends` are the `trend_terms`, less their mean over all clusters. `with_spectra` is the share
    of each sample that is placed by its centre's spectrum.

    Notes
    -----
    ln(factor) = boost (centre_bias with_spectra + the local slopes times the trends)

    A wrong centre often lies in a lighter halo on the same line of sight. Its spectrum puts the
    cluster there, with that halo's lower bias. A photo-z is a mean over all members, and does not.

    Close neighbours add to a halo's richness, which raises the bias, and take its galaxies, which
    lowers it. Neither makes wings, so no measurement can tell them from mass. In simulated finders
    they nearly cancel on average, but the first gains with redshift and the second with richness.
    """
    centre_bias, richness_slope, z_slope = point.each(params.LOCAL_TERMS)
    neighbours = richness_slope * trends[:, 0] + z_slope * trends[:, 1]
    return np.exp(point.get(params.BOOST) * (centre_bias * with_spectra + neighbours))


def clustered_pairs(point: Point) -> Value:
    """Return the share of pairs of entries in which neither is false, nor far from its redshift."""
    return (1 - point.get(params.UNCLUSTERED)) ** 2


def purity(point: Point) -> Value:
    """Return the share of a catalogue's entries that are real halos."""
    return 1 - point.get(params.UNCLUSTERED) * point.get(params.FALSE_SHARE)


def kernel_depth(point: Point, z: FloatArray, pivot_z: float) -> FloatArray:
    """Return the kernel's half-length at some redshifts, in comoving Mpc/h."""
    depth, z_slope = point.each((params.DEPTH, params.DEPTH_Z_SLOPE))
    return depth * ((1 + z) / (1 + pivot_z)) ** z_slope


def kernel_transform(x: FloatArray) -> FloatArray:
    """Return K for the parabola 1 - (l / depth)^2, at x = k_parallel depth > 0."""
    # K = 3 (sin x / x - cos x) / x^2. One tangent gives both, and is several times as quick.
    tangent = np.tan(x / 2)
    return 3 * (2 * tangent / x - 1 + tangent**2) / ((1 + tangent**2) * x**2)


def pull_transform(x: FloatArray) -> FloatArray:
    """Return the contrast that pulled photo-zs add, per unit pull and of matter's, at k depth = x.

    Notes
    -----
    A cluster's photo-z is a mean over its members, projected ones included. It so moves by
    pull times the integral of l G(l) delta(l) dl, where G is a unit Gaussian with the kernel's rms.
    The convergence of that flow is (k sigma)^2 G(k), with sigma^2 = depth^2 / 5.
    """
    return x**2 / 5 * np.exp(-(x**2) / 10)


def selection_boost(table: HaloTable, b0: Value, mass_slope: Value) -> FloatArray:
    """Return the factor on the large-scale bias of selected halos, indexed [..., 1, mass].

    Notes
    -----
    To & Krause (2021): b0 (M / 5e14 Msun/h)^mass_slope.
    """
    ln_ratio = table.ln_mass - np.log(PIVOT_MASS / table.h0)
    return (b0 * np.exp(mass_slope * ln_ratio))[..., np.newaxis, :]


def scale_dependent_boost(
    separation: FloatArray, b0: Value, excess: Value, r0: Value
) -> FloatArray:
    """Return a cluster's bias at a transverse separation over that on large scales.

    Notes
    -----
    The DES Year 6 model has the selection bias b0 + excess exp(-theta chi / r0), with both
    lengths in comoving Mpc/h.
    """
    return 1 + excess / b0 * np.exp(-separation / r0)


# --------------------------------------------------------------------------------------------------
# Assembly bias: a second halo property that moves both the bias and the observable.
#
# The property is c', scaled to a unit Gaussian at fixed mass (Wu, Rozo & Wechsler 2008, Eq. 22).

# b_c(c', M / M*), for arrays that broadcast.
SecondaryBias = Callable[[FloatArray, FloatArray], FloatArray]

# ln(M / M*), where M* is the mass that is just collapsing. It is tiny at high redshift.
_LN_MASS_RATIO = np.arange(-16.0, 33.0, 0.05)
# Gauss-Hermite nodes in c', and the highest Hermite polynomial that the series keeps.
_NODES = 100
_ORDER = 12


@dataclass(frozen=True, eq=False)
class SecondarySeries:
    """b_c = 1 + the sum over n >= 1 of a_n He_n(c'), with a_n indexed [n - 1, ln(M / M*)]."""

    coefficients: FloatArray

    def at(self, ln_mass_ratio: FloatArray) -> list[FloatArray]:
        """Return a_1, a_2, ... at the given ln(M / M*)."""
        return [np.interp(ln_mass_ratio, _LN_MASS_RATIO, row) for row in self.coefficients]


def wechsler06_secondary_bias(c: FloatArray, mass_ratio: FloatArray) -> FloatArray:
    """Bias of halos of concentration c', relative to all of the same M / M*(z).

    Notes
    -----
    Wechsler et al. (2006), Eq. 6, divided by its mean over c'. We could not check the
    coefficients against that paper. On N-body halos above 7e13 Msun/h, with noisy concentrations,
    the slope with c' has this sign and 0.77 +- 0.03 of this size; the c'^2 term is not seen.
    """
    y = 0.33 * np.log(mass_ratio)
    p = 0.95 + 0.042 * y
    q = 0.1 - 0.22 * (np.exp(y) + y) / (1 + np.exp(y))
    s = 1.61 * (1 - p)
    return (p + q * c + s * c**2) / (p + s)


SECONDARY_BIASES: dict[str, SecondaryBias] = {"wechsler06": wechsler06_secondary_bias}


def secondary_series(function: SecondaryBias) -> SecondarySeries:
    """Expand b_c in Hermite polynomials of c'.

    It is divided by its mean, since halos of one mass must keep their mean bias (Eq. 1).
    """
    c, weight = hermegauss(_NODES)
    values = function(c[:, np.newaxis], np.exp(_LN_MASS_RATIO))
    values = np.broadcast_to(values, (_NODES, len(_LN_MASS_RATIO)))
    moments = (hermevander(c, _ORDER).T * weight) @ values
    if not (np.isfinite(moments).all() and (moments[0] > 0).all()):
        raise InputError(
            "The secondary bias must be finite, with a positive mean over c', for M / M* from "
            f"{np.exp(_LN_MASS_RATIO[0]):.0e} to {np.exp(_LN_MASS_RATIO[-1]):.0e}. "
            "Clip its arguments to the range in which it holds."
        )
    norm = np.sqrt(factorial(np.arange(1, _ORDER + 1)))[:, np.newaxis]
    amplitude = moments[1:] / moments[0] / norm
    order = 1 + np.max(np.flatnonzero(np.abs(amplitude).max(axis=1) > 1e-10), initial=0)
    return SecondarySeries((amplitude / norm)[:order])


def excess_selection(
    series: SecondarySeries,
    ln_mass_ratio: FloatArray,
    observable: Observable,
    ln_edges: FloatArray,
    r: float,
) -> FloatArray:
    """Return the mean over c' of (b_c - 1) times the chance of each bin: [..., z, bin, mass].

    `r` correlates c' with the intrinsic scatter of a log-normal observable. Any other is first
    mapped to a unit Gaussian by its ranks at fixed mass, and `r` is the correlation with that.
    Summed like `Observable.chance`, with the halos' counts times their bias, the result is what
    assembly bias adds to counts times bias.

    Notes
    -----
    Wu, Rozo & Wechsler (2008), Eqs. 14, 16, 20 and 21. For unit Gaussians x and c' with
    correlation r, the mean of He_n(c') at fixed x is r^n He_n(x), whose integral above an edge x
    is r^n He_(n-1)(x) phi(x). That holds at |r| = 1 too, and is exactly zero at r = 0.
    """
    if isinstance(observable, LogNormal):
        x = observable.deviates(ln_edges)
        correlation = r * np.sqrt(observable.intrinsic / observable.variance)
    else:
        above = observable.chance(np.union1d(ln_edges, np.inf))[..., ::-1, :].cumsum(axis=-2)
        above = np.concatenate([above[..., ::-1, :], 0 * above[..., :1, :]], axis=-2)
        x, correlation = -ndtri(np.clip(above[..., : len(ln_edges), :], 0, 1)), np.array(r)
    x = np.clip(x, -30, 30)
    previous, hermite = np.zeros_like(x), np.exp(-(x**2) / 2) / np.sqrt(2 * np.pi)
    excess = np.zeros(1)
    for n, coefficient in enumerate(series.at(ln_mass_ratio), 1):
        in_bin = hermite[..., :-1, :] - hermite[..., 1:, :]
        excess = excess + (coefficient * correlation**n)[..., np.newaxis, :] * in_bin
        previous, hermite = hermite, x * hermite - (n - 1) * previous
    return excess
