"""Assembly bias: a second halo property that moves both the bias and the observable.

The property is c', scaled to a unit Gaussian at fixed mass (Wu, Rozo & Wechsler 2008, Eq. 22).
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.hermite_e import hermegauss, hermevander
from scipy.special import factorial, ndtri

from clustercal.arrays import FloatArray
from clustercal.errors import InputError
from clustercal.selection.richness import LogNormal, Observable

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
