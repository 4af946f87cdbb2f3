"""The projection of matter correlations through redshift windows, to w(theta)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.polynomial.legendre import leggauss
from numpy.typing import ArrayLike

from clustercal.arrays import ARCMIN, FloatArray, IntArray, lagrange_basis, midpoints
from clustercal.cosmology.correlation import K_MAX_TIMES_SEPARATION, correlation_table, kaiser_terms
from clustercal.cosmology.universe import DEFAULT_K_MAX, Universe
from clustercal.data import Correlations, Window
from clustercal.data.samples import Tracer, layers
from clustercal.errors import InputError
from clustercal.parts import option

MAX_WAVENUMBER = 500.0  # 1 / Mpc
_FINE_CELLS = 256  # The cells in redshift over which the windows are summed.
_LAG_STEP = 0.04  # in arcsinh of z_a - z_b, over a tenth of the smallest transverse separation


@dataclass(frozen=True)
class Physics:
    """The approximations made in the projection. Baxter et al. (2016) have T, F, F, T.

    `limber` applies to the density term alone: velocities have no Limber limit.
    """

    limber: bool = option(False, "Use Limber's approximation for the density term")
    photoz: bool = option(True, "Include photo-z scatter")
    rsd: bool = option(True, "Include redshift-space distortions")
    bin_average: bool = option(True, "Average over each angular bin, rather than take its centre")
    scale_dependence: bool = option(False, "Include the scale dependence of halo bias")


@dataclass(frozen=True)
class _Quadrature:
    """Nodes in two redshifts, and weights indexed [photo-z scale, pair of samples, node]."""

    z_a: FloatArray
    z_b: FloatArray
    weight: FloatArray


@dataclass(frozen=True)
class _SlicePair:
    """The rows that correlate two slices, with all that does not depend on cosmology.

    Several cases of the photo-z errors may be one for these slices: `scale_of_case` says which.
    """

    rows: IntArray
    scale_of_case: IntArray
    pair_of_row: IntArray
    bin_of_row: IntArray
    theta: FloatArray
    theta_weight: FloatArray
    exact: _Quadrature
    limber: _Quadrature


@dataclass(frozen=True)
class Projection:
    """A data vector's geometry, ready to project any universe.

    `shape` is that of the `matter_templates`. `nearest` has the mean redshift and the angle of the
    row that probes the smallest separation.
    """

    physics: Physics
    z_range: tuple[float, float]
    nearest: tuple[float, float]
    shape: tuple[int, int, int]
    slice_pairs: tuple[_SlicePair, ...]


def redshift_range(windows: Sequence[Window], scatter_scale: float = 1.0) -> tuple[float, float]:
    """Return the true redshifts that the windows span."""
    low, high = zip(*(window.support(scatter_scale) for window in windows), strict=True)
    return min(low), max(high)


def _nearest(samples: Sequence[Tracer], rows: Correlations) -> tuple[float, float]:
    """Return the mean redshift and the angle of the row that probes the smallest separation."""
    mean_z = np.array([sample.mean_z for sample in samples])[rows.first]
    row = np.argmin(mean_z * rows.theta_min)
    return float(mean_z[row]), float(rows.theta_min[row])


def wavenumber_needed(samples: Sequence[Tracer], rows: Correlations) -> float:
    """Return a k_max, in 1 / Mpc, that resolves the smallest angle in any plausible cosmology."""
    z, theta = _nearest(samples, rows)
    shortest_distance = 2500 * np.log1p(z)  # Mpc
    needed = K_MAX_TIMES_SEPARATION / (shortest_distance * theta)
    return float(np.clip(np.ceil(needed), DEFAULT_K_MAX, MAX_WAVENUMBER))


def angular_nodes(bins: FloatArray, bin_average: bool) -> tuple[FloatArray, FloatArray]:
    """Return angles and weights, indexed [bin, node], that average over each annulus."""
    ln_low, ln_high = np.log(bins.T)[..., np.newaxis]
    x, weight = leggauss(3 + int(3 * np.max(ln_high - ln_low)) if bin_average else 1)
    theta = np.exp((ln_low + ln_high + x * (ln_high - ln_low)) / 2)
    weight = weight * theta * np.sin(theta)
    return theta, weight / weight.sum(axis=1, keepdims=True)


class _Side(NamedTuple):
    """One end of some pairs of samples: each pair's window, and the factors on their errors."""

    windows: list[Window]
    scales: FloatArray

    @property
    def z_range(self) -> tuple[float, float]:
        """The true redshifts that it spans with the largest errors."""
        return redshift_range(self.windows, self.scales.max())

    def shares(self, edges: FloatArray, scale: float) -> list[FloatArray]:
        """Return the fraction of each window between some true redshifts, on the last axis."""
        distinct = {id(each): each for each in self.windows}
        grid = np.linspace(*redshift_range(list(distinct.values()), scale), 1025)
        share = {
            key: np.diff(np.interp(edges, grid, window.cumulative(grid, scale)))
            for key, window in distinct.items()
        }
        return [share[id(each)] for each in self.windows]


def _quadrature(a: _Side, b: _Side, lags: FloatArray, widths: FloatArray) -> _Quadrature:
    """Build the rule for the integral of W_a(z_a) W_b(z_b) g(z_a, z_b) over both redshifts.

    At each lag z_a - z_b, g is a smooth function of the mean redshift, and a polynomial through a
    few nodes stands for it. The windows need not be smooth: they are summed over fine cells.
    """
    (low_a, high_a), (low_b, high_b) = a.z_range, b.z_range
    half = lags[:, np.newaxis] / 2
    start = np.maximum(low_a - half, low_b + half)
    stop = np.maximum(np.minimum(high_a - half, high_b + half), start + 1e-9)
    # Correlations go as a power of distance, so they are smoothest in its logarithm.
    softening = 0.01 * max(high_a, high_b)
    span = np.log((stop + softening) / (start + softening))

    def mean_z(x: FloatArray) -> FloatArray:
        return (start + softening) * np.exp(span * (x + 1) / 2) - softening

    nodes, _ = leggauss(8 + int(10 * span.max()))
    edges = np.linspace(-1, 1, _FINE_CELLS + 1)
    basis = lagrange_basis(nodes, midpoints(edges))
    z, cells = mean_z(nodes), mean_z(edges)
    measure, weight = widths[:, np.newaxis] / np.diff(cells), []
    for scale_a, scale_b in zip(a.scales, b.scales, strict=True):
        both = zip(a.shares(cells + half, scale_a), b.shares(cells - half, scale_b), strict=True)
        weight.append([((w_a * w_b * measure) @ basis).ravel() for w_a, w_b in both])
    return _Quadrature((z + half).ravel(), (z - half).ravel(), np.array(weight))


def _slice_pair(
    tracers: Sequence[Tracer],
    rows: Correlations,
    own: IntArray,
    physics: Physics,
    scale: FloatArray,
) -> _SlicePair:
    """Lay out the `own` rows of two slices, for a `scale` indexed [tracer, case]."""
    pairs, pair_of_row = np.unique(np.c_[rows.first, rows.second][own], axis=0, return_inverse=True)
    edges = np.c_[rows.theta_min, rows.theta_max][own]
    bins, bin_of_row = np.unique(edges, axis=0, return_inverse=True)
    distinct, scale_of_case = np.unique(scale[pairs[0]], axis=1, return_inverse=True)
    a, b = (_Side([tracers[i].window for i in pairs[:, end]], distinct[end]) for end in (0, 1))

    # Lags are even in arcsinh, which resolves both the peak at zero and the acoustic bump.
    (low_a, high_a), (low_b, high_b) = a.z_range, b.z_range
    unit = 0.1 * min(high_a, high_b) * bins.min()
    first, last = np.arcsinh(np.array([low_a - high_b, high_a - low_b]) / unit)
    steps = np.linspace(first, last, 64 + int((last - first) / _LAG_STEP))
    middle = midpoints(steps)
    exact = _quadrature(a, b, unit * np.sinh(middle), unit * np.cosh(middle) * np.diff(steps))
    limber = _quadrature(a, b, np.zeros(1), np.ones(1)) if physics.limber else exact
    theta, weight = angular_nodes(bins, physics.bin_average)
    return _SlicePair(own, scale_of_case, pair_of_row, bin_of_row, theta, weight, exact, limber)


def plan_projection(
    samples: Sequence[Tracer],
    rows: Correlations,
    physics: Physics = Physics(),
    scatter_scales: ArrayLike = (1.0,),
) -> Projection:
    """Do the part of the projection that no cosmology changes, for some cases of photo-z errors.

    `scatter_scales` multiply the errors. They are indexed [case] or, if the galaxies' differ from
    the clusters', [case, tracer].
    """
    scales = np.ones((len(samples), 1)) * np.transpose(scatter_scales) * physics.photoz
    slices = layers(samples)
    kinds = slices[rows.first] * (slices.max() + 1) + slices[rows.second]
    groups = [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]
    return Projection(
        physics=physics,
        z_range=redshift_range([sample.window for sample in samples], scales.max()),
        nearest=_nearest(samples, rows),
        shape=(scales.shape[1], 4, len(kinds)),
        slice_pairs=tuple(_slice_pair(samples, rows, own, physics, scales) for own in groups),
    )


def _require_resolution(universe: Universe, z: float, theta: float) -> None:
    needed = K_MAX_TIMES_SEPARATION / (universe.distance(z) * theta)
    if universe.k[-1] < needed:
        raise InputError(
            f"An angle of {theta / ARCMIN:.3g} arcmin at z = {z:.2f} needs P(k) up to "
            f"k = {needed / universe.h0:.0f} h/Mpc, but it ends at "
            f"{universe.k[-1] / universe.h0:.3g}. "
            "Raise theta_min, or the kmax of the module that writes P(k)."
        )


def matter_templates(projection: Projection, universe: Universe) -> FloatArray:
    """Return w_dd, w_dv, w_vd and w_vv, indexed [case of photo-z errors, term, row].

    Notes
    -----
    Each is the integral of W_a(z_a) W_b(z_b) xi(z_a, z_b, theta) over both redshifts. In Limber's
    approximation w_dd is the integral of W_a W_b w_p(chi theta) H / c dz, the real-space form of
    Baxter et al. (2016), Eqs. 3 and 4.
    """
    physics = projection.physics
    table = correlation_table(universe, *projection.z_range)
    _require_resolution(universe, *projection.nearest)
    templates = np.zeros(projection.shape)
    for part in projection.slice_pairs:
        theta = part.theta[..., np.newaxis]
        if physics.rsd or not physics.limber:
            terms = kaiser_terms(universe, table, part.exact.z_a, part.exact.z_b, theta)
            templates[..., part.rows] = _integrate(terms, part.exact, part)
        if physics.limber:
            templates[:, 0, part.rows] = 0
        if physics.limber and part.limber.weight.any():  # Slices that never meet have no weight.
            z = part.limber.z_a
            projected = table.at(table.projected, z, universe.distance(z) * theta)
            terms = projected[np.newaxis] / universe.distance_slope(z)
            templates[:, :1, part.rows] = _integrate(terms, part.limber, part)
    templates[:, 1:] *= physics.rsd
    return templates


def _integrate(terms: FloatArray, rule: _Quadrature, part: _SlicePair) -> FloatArray:
    """Sum terms indexed [term, bin, angle, node] to [case, term, row]."""
    total = np.einsum("tban,ba,spn->stpb", terms, part.theta_weight, rule.weight, optimize=True)
    return total[part.scale_of_case][..., part.pair_of_row, part.bin_of_row]


def cluster_wtheta(
    templates: Iterable[FloatArray], bias_a: FloatArray, bias_b: FloatArray
) -> FloatArray:
    """Return w(theta) from the four templates and the two biases of each row.

    Notes
    -----
    w = b_a b_b w_dd + b_a w_dv + b_b w_vd + w_vv, where d is the density of matter and v the
    gradient of its velocity along the line of sight. The first term is Baxter et al. (2016), Eq. 5,
    and the others are redshift-space distortions (Kaiser 1987).
    """
    w_dd, w_dv, w_vd, w_vv = templates
    return bias_a * (bias_b * w_dd + w_dv) + bias_b * w_vd + w_vv
