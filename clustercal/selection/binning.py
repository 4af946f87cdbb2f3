"""Counts, mean masses and biases of halos in bins of redshift and of an observable."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use
from numpy.polynomial import Polynomial
from numpy.polynomial.legendre import leggauss
from numpy.typing import ArrayLike
from scipy.special import ndtr

from clustercal.arrays import FloatArray, lagrange_basis
from clustercal.data import DataSet, Sample, Survey, richness_limits
from clustercal.data.samples import RICHNESS, Proxy, slices_of
from clustercal.data.survey import AreaCurve, Completeness, Limit
from clustercal.errors import InputError
from clustercal.halos.mass_function import mass_nodes
from clustercal.selection.richness import FINE_LN_MASS_STEP, LEAST_LN_MASS_SCATTER, Observable

# The counts of a bin that no halo reaches. It keeps their logarithm finite.
_FEWEST_COUNTS = 1e-100
# Halos are summed to this many photo-z errors beyond the outer edges.
_PHOTOZ_REACH = 4.0
# Gauss-Legendre nodes in each slice, for the integrals that make a `RedshiftRule`.
_FINE_NODES = 48
# A slice this wide in z takes seven nodes in place of four.
_WIDE_SLICE = 0.21
# The counts above a flux or a signal-to-noise ratio are smooth in ln(z + this).
NEARBY_Z = 0.02

# The least scatter in ln(observable) that the grid in mass resolves, at the steepest slope of 2.
LEAST_SCATTER = 2 * LEAST_LN_MASS_SCATTER
# Where the completeness varies, bins are cut into cells: their width in ln(observable), and how
# many there may be.
_COMPLETENESS_STEP, _MOST_CELLS = 0.05, 100

# A sample fills its bin if its clusters span this share of the bin's volume. With this many
# clusters or more, its poorest must also lie near the bin's lower edge.
_LEAST_VOLUME = 0.99
_FEWEST_FOR_A_GAP = 20


@dataclass(frozen=True, eq=False)
class RedshiftRule:
    """Nodes in true redshift, and the weights in dz that integrate over each observed slice.

    `weight` is indexed [slice, bin, z]; its middle axis has length 1 if all bins share it. With
    photo-z scatter, single weights may be negative.
    """

    z: FloatArray
    weight: FloatArray


def redshift_rule(
    edges: ArrayLike,
    sigma_z: ArrayLike | Callable[[FloatArray], FloatArray] = 0.0,
    points: int = 4,
    calibrated: bool = False,
    area: AreaCurve | None = None,
    found: Callable[[FloatArray], FloatArray] | None = None,
) -> RedshiftRule:
    """Build the rule for adjoining slices, with `points` nodes in each.

    `sigma_z` is the photo-z error: one value, an array that broadcasts to [slice, bin], or a
    function of true redshift that puts the bins on a new first axis. The error has zero mean at
    fixed true redshift or, if `calibrated`, at fixed observed redshift. An `area` weights each
    redshift by its area over the slice's mean. `found` gives each bin's completeness, as
    `sigma_z` gives its error.

    Notes
    -----
    A polynomial through each slice's nodes stands for the counts per unit true redshift. Each
    weight is the integral of one basis polynomial times the chance of being observed in a slice,
    so sharp edges cost no extra nodes. Without scatter this is the Gauss-Legendre rule.

    Scatter turns n(z) into n + (sigma^2 n)'' / 2, to second order. With calibrated redshifts it is
    the observed distribution that scatters into the true one, so the correction changes sign.
    """
    edges = np.asarray(edges, dtype=float)
    reach = _PHOTOZ_REACH * max(np.max(sigma_z(edges) if callable(sigma_z) else sigma_z), 1e-12)
    (nodes, _), (fine, fine_weight) = leggauss(points), leggauss(_FINE_NODES)

    # Fine nodes lie closest at the edges. Beyond the outer edges, the outer polynomials carry on.
    pieces = np.concatenate([[max(edges[0] - reach, 0.0)], edges, [edges[-1] + reach]])
    width = np.diff(pieces)[:, np.newaxis] / 2
    z = pieces[:-1, np.newaxis] + width * (fine + 1)
    offset = edges.reshape(-1, 1, 1, 1) - z
    sigma = sigma_z(z) if callable(sigma_z) else np.atleast_2d(sigma_z)[..., np.newaxis, np.newaxis]
    sigma = np.maximum(sigma, 1e-12)
    chance = ndtr(offset[1:] / sigma) - ndtr(offset[:-1] / sigma)
    if calibrated:
        chance = 2 * ((offset[1:] > 0) & (offset[:-1] <= 0)) - chance
    if area:
        chance = chance * area.at(z) / area.slice_means(edges).reshape(-1, 1, 1, 1)
    if found:
        chance = chance * found(z)

    # Each slice has one polynomial, and the pieces beyond the outer edges join the outer slices.
    panels = np.delete(pieces, [1, -2])
    start, half = panels[:-1, np.newaxis], np.diff(panels)[:, np.newaxis] / 2
    panel = np.clip(np.arange(len(z)) - 1, 0, len(start) - 1)
    basis = lagrange_basis(nodes, (z - start[panel]) / half[panel] - 1)
    shares = np.einsum("sbpf,pfn->sbpn", chance * width * fine_weight, basis)
    weight = np.add.reduceat(shares, [0, *range(2, len(start) + 1)], axis=2)
    return RedshiftRule((start + half * (nodes + 1)).ravel(), weight.reshape(*weight.shape[:2], -1))


def bin_sum(rule: RedshiftRule, selection: FloatArray, quantity: FloatArray) -> FloatArray:
    """Sum a quantity indexed [..., z, mass] over the halos of each [..., slice, bin].

    `selection` is the chance that a halo is observed in each bin, from `Observable.chance`.
    """
    at_z = np.vecdot(selection, quantity[..., np.newaxis, :])
    return np.vecdot(rule.weight, at_z.mT[..., np.newaxis, :, :])


@dataclass(frozen=True, eq=False)
class HaloBins:
    """Ranges of redshift and richness, each a union of the cells of one grid.

    `member` is 1 where a cell lies in a range, and is indexed [cell, range].
    """

    rule: RedshiftRule
    ln_edges: FloatArray
    member: FloatArray

    def means(
        self, richness: Observable, halos: FloatArray, *quantities: FloatArray
    ) -> list[FloatArray]:
        """Return each range's counts per steradian, then its mean of each quantity.

        Parameters
        ----------
        richness
            The distribution of the observable at each node in redshift and mass.
        halos
            The halos that each node stands for, from `halo_counts`, indexed [..., z, mass].
        quantities
            Functions of mass and redshift on the same nodes.

        Notes
        -----
        Wu, Rozo & Wechsler (2008), Eqs. 9 and 11. The mean of q is the integral over z and M of
        (dV / dz) (dn / dM) P(bin | M, z) q(M, z), over the same without q, which is the counts.

        At a corner of a wide prior no halo may reach a range. Its means are then those of the
        lightest halo, so that its lensing profile is finite, and the point merely fits badly.
        """
        chance = richness.chance(self.ln_edges)

        def total(quantity: FloatArray) -> FloatArray:
            in_cells = bin_sum(self.rule, chance, quantity)
            return in_cells.reshape(*in_cells.shape[:-2], -1) @ self.member

        counts = np.maximum(total(halos), _FEWEST_COUNTS)
        means = [total(halos * each) / counts for each in quantities]
        if (is_empty := counts == _FEWEST_COUNTS).any():
            lightest = [np.atleast_2d(each)[..., 0, :1] for each in quantities]
            means = [np.where(is_empty, *pair) for pair in zip(lightest, means, strict=True)]
        return [counts, *means]


def grid_bins(rule: RedshiftRule, ln_edges: FloatArray) -> HaloBins:
    """Return the bins that are the cells themselves: each slice's bins of richness in turn."""
    return HaloBins(rule, ln_edges, np.eye(len(rule.weight) * (len(ln_edges) - 1)))


def _cells_within(
    ranges: FloatArray, completeness: Completeness | Limit | None = None
) -> tuple[FloatArray, FloatArray]:
    """Return the distinct edges of some ranges, and which cells each holds: [cell, range].

    Where a `completeness` varies, the cells are narrow enough to take it as constant.
    """
    edges = np.unique(ranges)
    if completeness:
        low, high = np.log(np.clip(completeness.richness[[0, -1]], edges[0], edges[-1]))
        cells = min(int((high - low) / _COMPLETENESS_STEP) + 1, _MOST_CELLS)
        more = np.unique(np.exp(np.linspace(low, high, cells + 1)))
        edges = np.union1d(edges, more[~np.isclose(more[:, np.newaxis], edges, 1e-3, 0).any(1)])
    within = (edges[:-1, np.newaxis] >= ranges[:, 0]) & (edges[1:, np.newaxis] <= ranges[:, 1])
    return edges, within.astype(float)


def make_bins(
    z_ranges: FloatArray,
    richness_ranges: FloatArray,
    sigma_z: float | Callable[[FloatArray], FloatArray] = 0.0,
    calibrated: bool = False,
    area: AreaCurve | None = None,
    completeness: Completeness | Limit | None = None,
    is_steep: bool = False,
) -> HaloBins:
    """Return the bins for ranges indexed [range, end]. The rest is as for `redshift_rule`.

    Counts that go as a high power of distance, `is_steep`, get more nodes in redshift.
    """
    z_edges, in_z = _cells_within(z_ranges)
    edges, in_richness = _cells_within(richness_ranges, completeness)
    points = 4 if np.diff(z_edges).max() < _WIDE_SLICE else 7
    if is_steep:
        points = max(points, int(5 + 4 * np.diff(np.log(z_edges + NEARBY_Z)).max()))
    ln_edges = np.log(np.maximum(edges, 1e-100))
    found = partial(completeness.in_cells, ln_edges) if completeness else None
    rule = redshift_rule(z_edges, sigma_z, points, calibrated, area, found)
    member = (in_z[:, np.newaxis] * in_richness).reshape(-1, len(z_ranges))
    return HaloBins(rule, ln_edges, member)


def _photoz_trend(samples: Sequence[Sample]) -> Callable[[FloatArray], FloatArray]:
    """Return the rms photo-z error of these samples as a smooth function of redshift."""
    z, rms = [], []
    for window in (sample.window for sample in samples):
        middle, group = np.unique((window.z_low + window.z_high) / 2, return_inverse=True)
        weight = np.maximum(window.weight, 1e-30)
        variance = np.bincount(group, weight * window.sigma**2) / np.bincount(group, weight)
        z += list(middle)
        rms += list(np.sqrt(variance))
    low, high, margin = min(z), max(z), 2 * max(rms)
    degree = min(2, len(set(z)) - 1)
    trend = Polynomial.fit(z, np.log(np.maximum(rms, 1e-5)), degree, domain=[low, high + 1e-6])
    return lambda at: np.exp(trend(np.clip(at, low - margin, high + margin)))


def require_filled(samples: Sequence[Sample], proxy: Proxy = RICHNESS) -> None:
    """Refuse a catalogue that stops inside a bin, since the model counts halos over all of it."""
    for sample in samples:
        z = np.array([sample.window.z_low.min(), sample.window.z_high.max()])
        poorest, edge = richness_limits(sample.nodes)[0], sample.richness_range[0]
        spacing = float(sample.mean_richness - poorest) / max(sample.count, 1)
        # Richnesses may be whole numbers, and chance leaves a gap of a few spacings.
        has_gap = poorest - edge > max(0.99 * proxy.unit, 20 * spacing)
        if np.ptp(z**3) < _LEAST_VOLUME * np.ptp(np.power(sample.z_range, 3)):
            key, found = "redshift", f"span only z = {z[0]:.3f} to {z[1]:.3f}"
        elif has_gap and sample.count >= _FEWEST_FOR_A_GAP:
            key, found = "richness", f"start at a richness of {poorest:.3g}, not {edge:g}"
        else:
            continue
        raise InputError(
            f"The clusters of {sample.name} {found}, but the model of counts fills the whole bin. "
            f"Measure again with the edges of [bins] {key} within the catalogue's own limits, "
            "or with [selection] limit or [region] completeness_file."
        )


def sample_bins(
    samples: Sequence[Sample], survey: Survey, calibrated: bool, is_steep: bool = False
) -> HaloBins:
    """Return the samples' bins, with each richness bin's photo-z errors."""
    z, richness = np.array([(each.z_range, each.richness_range) for each in samples]).swapaxes(0, 1)
    _, holders = _cells_within(richness, survey.found)
    trends = [_photoz_trend(list(compress(samples, held)) or samples) for held in holders]

    def sigma_z(at: FloatArray) -> FloatArray:
        return np.array([trend(at) for trend in trends])

    return make_bins(z, richness, sigma_z, calibrated, survey.area_curve, survey.found, is_steep)


def masses_for(ln_poorest: float, proxy: Proxy = RICHNESS, is_broad: bool = True) -> FloatArray:
    """Return nodes in ln M that reach low enough for the least ln(richness) of any bin.

    With Poisson scatter the distribution `is_broad`. Any other can be narrow, and needs fine steps.
    """
    if not proxy.counts_galaxies:
        return mass_nodes(low=1e12, step=FINE_LN_MASS_STEP)
    # 2e12 Msun serves richness 20 and above. Poorer bins need lower masses, down to 2e10.
    low = 2e12 * np.clip(np.exp(ln_poorest) / 20, 0.1, 1) ** 2
    return mass_nodes(low) if is_broad else mass_nodes(low, step=FINE_LN_MASS_STEP)


def redshift_basis(nodes: FloatArray, z: FloatArray) -> FloatArray:
    """Return the weights [z, node] of a spline that suits the logarithm of the counts."""
    spline = scipy.interpolate.CubicSpline(np.log(nodes + NEARBY_Z), np.eye(len(nodes)))
    return spline(np.log(z + NEARBY_Z))


class Abundance:
    """Gives `Clusters.abundance` from the halos on the nodes of its `bins`, one for each slice.

    Notes
    -----
    The density n is per steradian, observed redshift and ln(observable). Photo-z errors average it
    over z and z +- sqrt(3) sigma, by the Gauss-Hermite rule. If they are `calibrated`, that
    correction changes sign, as in `redshift_rule`.
    """

    def __init__(self, data: DataSet, calibrated: bool) -> None:
        rows, survey = data.require("unbinned"), data.survey
        whole = rows.richness_edges[0], rows.richness_edges[-1]
        samples = [replace(each, richness_range=whole) for each in data.samples]
        self.bins = sample_bins(samples, survey, calibrated, is_steep=True)
        # The samples of one slice now have the same range, so they share its area.
        slices = slices_of(samples)
        areas = survey.areas(slices[-1] + 1) if survey.area else np.zeros(slices[-1] + 1)
        self.area = (areas / np.bincount(slices))[slices]
        self.ln_richness, self.sign = rows.ln_richness_grid, -1 if calibrated else 1
        z, step = rows.z_grid, 3**0.5 * _photoz_trend(samples)(rows.z_grid)
        shifted = np.maximum([z, z - step, z + step], z / 2)
        self.basis = [redshift_basis(self.bins.rule.z, each) for each in shifted]

    def __call__(self, richness: Observable, halos: FloatArray) -> FloatArray:
        """Return the expected number, followed by ln n[z, richness] on the grid."""
        total = self.bins.means(richness, halos)[0] @ self.area
        chance = np.exp(richness.log_density(self.ln_richness))
        on_nodes = np.log(np.vecdot(chance, halos[..., np.newaxis, :]) + _FEWEST_COUNTS)
        ln_n, nearer, farther = (each @ on_nodes for each in self.basis)
        ln_mean = np.logaddexp(np.log(4), np.logaddexp(nearer, farther) - ln_n) - np.log(6)
        ln_n = (ln_n + self.sign * ln_mean).reshape(*total.shape, -1)
        return np.concatenate([total[..., np.newaxis], ln_n], axis=-1)


def mass_weights(richness: Observable, halos: FloatArray, at: FloatArray) -> FloatArray:
    """Return P(mass node | richness, z) for each richness in `at`: [..., z, richness, mass].

    Notes
    -----
    By Bayes' theorem it goes as P(ln richness | M, z) dn / d ln M.
    """
    exponent = richness.log_density(np.log(at))
    exponent -= exponent.max(axis=-1, keepdims=True)
    weight = np.exp(exponent) * halos[..., np.newaxis, :] + 1e-300
    return weight / weight.sum(axis=-1, keepdims=True)
