"""The analytic covariance of xi(R, pi).

Across the line of sight the sky is flat and the field is expanded in Fourier modes. Along it the
slices are cut into cells, so that their depths and the pairs that cross them are exact.
`add_separation_covariance` applies it to measured rows, as `statistics.calibration` describes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use
from scipy.sparse import csr_array, vstack
from scipy.special import j1

from clustercal.arrays import FloatArray, IntArray, midpoints
from clustercal.cosmology.universe import Universe
from clustercal.counting.jackknife import jackknife_covariance
from clustercal.data import DataSet
from clustercal.data.samples import Galaxies, layers, slices_of
from clustercal.judgements import HIERARCHICAL_Q
from clustercal.optimise import least_squares
from clustercal.parameters import BOOST, CENTRE_VELOCITY, DEPTH, galaxy_bias
from clustercal.parts import Point
from clustercal.selection.boost import kernel_transform, trend_terms
from clustercal.selection.population import Clusters
from clustercal.statistics import calibration
from clustercal.statistics.pair_sum import radial_shells
from clustercal.statistics.wtheta import paired_areas
from clustercal.statistics.xi_rp_pi import (
    LineOfSight,
    RedshiftErrors,
    SeparationCovariance,
    SeparationRows,
    fitted_separations,
)
from clustercal.statistics.xi_rp_pi.prediction import centre_damping, error_transform

# 1 / Mpc, across and along the line of sight. The second grid repeats every 4,200 Mpc.
_K_ACROSS = np.geomspace(1e-3, 2.0, 14)
_K_ALONG = np.arange(0.00075, 0.6, 0.0015)
_CELL = 12.0  # Mpc: the depth of a radial cell
_MOST_CELLS = 48  # In a slice. The cost grows as the cube of this.
# Slices further apart than this, in Mpc, do not correlate.
_FARTHEST = 250.0

# The smooth fit's loose priors: on `LN_BIAS_TREND`, then the selection boost and the mask's m.
_TREND, _BOOST, _MASK = slice(3), 3, 4
_CENTRE = np.r_[calibration.LN_BIAS_TREND, 0.1, 0.0]
_WIDTH = np.r_[calibration.LN_BIAS_TREND_WIDTH, 0.3, 0.1]
# Sample variance, as a share of xi, for weighing the rows before their covariance is known.
_ROUGH_SHARE = 0.1
_STEP = 1e-4  # for derivatives
# Rows that are nearly all shot noise say little of their sample variance, so it counts as this.
_LEAST_SAMPLE_VARIANCE = 0.25


@dataclass(frozen=True, eq=False)
class _Slice:
    """A slice in radial cells. `amplitude` is its mean field over its bias: [k across, k along]."""

    edges: FloatArray
    share: FloatArray
    amplitude: FloatArray

    @property
    def chi(self) -> FloatArray:
        return midpoints(self.edges)


def _slice(data: DataSet, index: int, universe: Universe, bias: FloatArray, boost: float) -> _Slice:
    """Cut one slice of clusters or galaxies into cells, and give it its samples' mean field.

    Notes
    -----
    The amplitude is sqrt(P(k)) [1 + (f / b) mu^2 + boost K(k_z depth)] D(k_z). D is the damping by
    photo-z errors, by wrong centres and by the depth of a cell.
    """
    own = np.flatnonzero(layers(data.tracers) == index)
    samples, errors = [data.tracers[i] for i in own], data.require("line_of_sight").redshifts
    if isinstance(samples[0], Galaxies):
        errors, boost = RedshiftErrors(np.zeros(len(data.tracers))), 0.0
    weight = np.array([each.count for each in samples]) / sum(each.count for each in samples)
    shells = [radial_shells(each.window) for each in samples]
    low, high = min(s.edges[0] for s in shells), max(s.edges[-1] for s in shells)
    edges = np.linspace(low, high, 1 + int(np.clip((high - low) / _CELL, 4, _MOST_CELLS)))
    photometric = np.array([s.share @ error_transform(s, errors, _K_ALONG) for s in shells])
    damping = weight @ (1 + (1 - errors.spec_fraction[own, np.newaxis]) * (photometric - 1))
    damping *= np.sinc(_K_ALONG * (edges[1] - edges[0]) / (2 * np.pi))

    z = np.array([weight @ [each.mean_z for each in samples]])
    damping *= centre_damping(z, CENTRE_VELOCITY.default, _K_ALONG)[0, 0]
    k = np.hypot.outer(_K_ACROSS, _K_ALONG)
    power = universe.power(k.ravel(), z, nonlinear=True).reshape(k.shape)
    response = 1 + universe.growth_rate(z) / (weight @ bias[own]) * (_K_ALONG / k) ** 2
    response += boost * kernel_transform(_K_ALONG * DEPTH.default / universe.h0)
    share = weight @ [each.between(edges) for each in shells]
    return _Slice(edges, np.maximum(share, 1e-12), np.sqrt(power) * response * damping)


def _field(a: _Slice, b: _Slice) -> FloatArray:
    """Return the cross-power of two slices' cells, indexed [k across, cell, cell]."""
    if max(a.edges[0] - b.edges[-1], b.edges[0] - a.edges[-1]) > _FARTHEST:
        return np.zeros((len(_K_ACROSS), len(a.chi), len(b.chi)))
    cosine = np.cos(np.multiply.outer(_K_ALONG, np.subtract.outer(a.chi, b.chi)))
    return np.tensordot(a.amplitude * b.amplitude, cosine, 1) * (_K_ALONG[1] - _K_ALONG[0]) / np.pi


def _pair_weights(a: _Slice, b: _Slice, bins: FloatArray, area: float) -> FloatArray:
    """Return the share of each bin's pairs in two cells, over the root of their area."""
    offsets = (np.arange(6) + 0.5) / 6
    fine_a, fine_b = (s.edges[:-1, None] + np.outer(np.diff(s.edges), offsets) for s in (a, b))
    pi = np.abs(np.subtract.outer(fine_a, fine_b))
    inside = np.array([((pi >= low) & (pi < high)).mean(axis=(1, 3)) for low, high in bins])
    weight = inside * np.outer(a.share / a.chi, b.share / b.chi)
    weight /= weight.sum(axis=(1, 2), keepdims=True) + 1e-300
    return weight / np.sqrt(area * np.outer(a.chi, b.chi))


def _annulus_products(annuli: FloatArray) -> FloatArray:
    """Return the weights [k across, annulus, annulus] for the integral over d^2k / (2 pi)^2."""
    k = np.arange(_K_ACROSS[0], _K_ACROSS[-1], 0.3 / annuli.max())
    discs = annuli[..., np.newaxis] * j1(annuli[..., np.newaxis] * k) / k
    window = 2 * (discs[:, 1] - discs[:, 0]) / np.diff(annuli**2)
    # The integrand falls steeply, so it is k times it that the spline follows.
    spline = scipy.interpolate.CubicSpline(np.log(_K_ACROSS), np.diag(_K_ACROSS))(np.log(k))
    return np.einsum("kn,rk,sk->nrs", spline, window, window) * (k[1] - k[0]) / (2 * np.pi)


def _in_columns(values: FloatArray, columns: IntArray, width: int) -> csr_array:
    """Return a sparse matrix of some `width`, in which each row's `values` fill those `columns`."""
    starts = len(columns) * np.arange(len(values) + 1, dtype=np.int32)
    indices = np.tile(columns.astype(np.int32), len(values))
    return csr_array((values.ravel(), indices, starts), (len(values), width))


def geometry_terms(
    data: DataSet, universe: Universe, area: float, bias: FloatArray, boost: float
) -> tuple[IntArray, csr_array, csr_array]:
    """Return `SeparationCovariance.cell`, `four_clusters` and `three_clusters`.

    Notes
    -----
    For a Gaussian field sampled by points, the covariance of two rows with pair weights M and M' is
    the integral over k across of J J' Tr(M^T C M' C), summed over both ways to match their
    samples. C is the cells' cross-power plus shot noise, and J the transform of an annulus. Where
    clusters and galaxies cover different skies, it goes as the area common to all four tracers,
    over the areas that each row's two have in common.
    """
    rows: SeparationRows = data.require("line_of_sight").rows
    slice_of = layers(data.tracers)
    slices = {s: _slice(data, s, universe, bias, boost) for s in np.unique(slice_of).tolist()}
    # The radial cells of all slices, in one list.
    owner = np.repeat(list(slices), [len(each.chi) for each in slices.values()])
    field = np.block([[_field(a, b) for b in slices.values()] for a in slices.values()])
    skies = data.galaxies[0].common_skies if data.galaxies else np.ones((1, 1))
    is_galaxy = np.arange(slice_of.max() + 1) > slice_of[len(data.samples) - 1]
    # The power of shot noise in each, for a sample of one cluster.
    noise = area * np.concatenate([each.chi**2 / each.share for each in slices.values()])
    noise *= np.diag(skies)[2 * is_galaxy[owner]]

    annuli, annulus = np.unique(np.c_[rows.r_min, rows.r_max], axis=0, return_inverse=True)
    bins, pi_bin = np.unique(np.c_[rows.pi_min, rows.pi_max], axis=0, return_inverse=True)
    ends = slice_of[[rows.first, rows.second]]
    labels = np.hstack([np.vstack([each, pi_bin, annulus]) for each in (ends, ends[::-1])]).T
    cells, cell = np.unique(labels, axis=0, return_inverse=True)
    cell = cell.reshape(2, -1)
    # A group is two slices and a bin of pi, and has the same pair weights in every annulus.
    groups, group = np.unique(cells[:, :3], axis=0, return_inverse=True)
    kind = is_galaxy[groups[:, :2]].sum(axis=1)
    overlap = skies / np.outer(np.diag(skies), np.diag(skies))
    across = _annulus_products(annuli)

    def flat(near: IntArray, far: IntArray) -> IntArray:
        """Return the indices of some pairs of radial cells, among all."""
        return (near[:, np.newaxis] * len(owner) + far).ravel()

    blocks, weights = {}, []
    for s, t in np.unique(groups[:, :2], axis=0).tolist():
        own = np.flatnonzero((groups[:, 0] == s) & (groups[:, 1] == t))
        one = _pair_weights(slices[s], slices[t], bins[groups[own, 2]], area)
        blocks[s, t] = own, one
        at = flat(np.flatnonzero(owner == s), np.flatnonzero(owner == t))
        weights.append(_in_columns(one, at, len(owner) ** 2))

    def term(first_ends: FloatArray, of_groups: csr_array, times: FloatArray) -> csr_array:
        """Return the upper triangle of a term, with the lower added to it.

        `first_ends` is C between the pairs' first clusters, and `of_groups` is M' [group, pair of
        radial cells]. Each group's own M counts so many `times`.
        """
        parts, by_pair = [], of_groups.tocsc()
        for (s, t), (own, one) in blocks.items():
            i = np.flatnonzero(np.isin(group, own))
            if not times[own[0]]:
                parts.append(csr_array((len(i), len(cells))))
                continue
            near, far = first_ends[:, owner == s], field[:, owner == t]
            x, y = (np.flatnonzero(each.any(axis=(0, 1))) for each in (near, far))
            spread = near[:, np.newaxis, :, x].mT @ one @ far[:, np.newaxis, :, y]
            traces = by_pair[:, flat(x, y)] @ spread.reshape(-1, len(x) * len(y)).T
            traces *= times[own[0]] * overlap[kind[own[0]], kind, np.newaxis]
            j = i[0] + np.flatnonzero(traces.any(axis=1)[group[i[0] :]])
            reached, at = np.unique(group[j], return_inverse=True)
            summed = np.tensordot(traces[reached].reshape(-1, *spread.shape[:2]), across, (1, 0))
            values = summed[at, group[i, np.newaxis] - own[0], cells[i, 3:], cells[j, 3]]
            values *= 1 + np.sign(j - i[:, np.newaxis])
            parts.append(_in_columns(values, j, len(cells)))
        (total := vstack(parts)).eliminate_zeros()
        return total

    # Both orders of a group are added up in the one that the rows have.
    in_order = np.empty(len(groups), int)
    in_order[group[cell]] = group[cell[0]]
    adding = csr_array((np.ones(len(groups)), (in_order, range(len(groups)))), (len(groups),) * 2)
    four = term(field, adding @ vstack(weights), adding.sum(axis=1))
    return cell, four, term(np.diag(noise)[np.newaxis], vstack(weights), np.ones(len(groups)))


def add_separation_covariance(data: DataSet, _settings: object = None) -> DataSet:
    """Return `data` with the covariance of xi(R, pi), from a smooth fit to those rows.

    Notes
    -----
    The fit is 1 + xi = (1 + xi_model) (1 + m), and has few numbers, so that no row's error follows
    its own noise. In order they are ln(bias) and its slopes with richness and redshift, the boost,
    and the mask's m. Galaxies add an m for each of their two kinds of row, and then their ln(bias).
    """
    from clustercal.model import Model  # which imports the statistics

    if (measured := data.line_of_sight) is None:
        return data
    rows, probe = measured.rows, Model(data, None).part("line_of_sight")
    universe = calibration.default_universe(data.samples)
    count = np.array([each.count for each in data.samples])
    design = trend_terms(data)
    design = np.column_stack([np.ones(len(count)), design - count @ design / count.sum()])
    area = float(paired_areas(data.require("wtheta")).max())
    keys, n_masks = [galaxy_bias(each.name).key for each in data.galaxies], 2 * bool(data.galaxies)
    centre = np.r_[_CENTRE, np.zeros(n_masks), np.full(len(keys), calibration.GALAXY_LN_BIAS)]
    width = np.r_[_WIDTH, np.full(n_masks, _WIDTH[_MASK]), np.full(len(keys), _WIDTH[0])]
    of_galaxies = slice(len(centre) - len(keys), None)

    def predict(x: FloatArray) -> FloatArray:
        biases = dict(zip(keys, np.exp(x[:, of_galaxies].T[..., np.newaxis]), strict=True))
        point = Point({BOOST.key: x[:, [_BOOST]], **biases}, universe)
        return probe.predict(point, Clusters(np.exp(x[:, _TREND] @ design.T)))

    def fit(whiten: Callable[[FloatArray], FloatArray], start: FloatArray) -> FloatArray:
        def residuals(x: FloatArray) -> FloatArray:
            misfit = (1 + predict(x)) * (1 + x[:, _MASK + measured.galaxy_ends]) - 1 - rows.xi
            return np.hstack([whiten(misfit), (x - centre) / width])

        return least_squares(residuals, start, _STEP)[0].point

    def with_covariance(x: FloatArray) -> DataSet:
        bias, [xi] = np.exp(np.r_[design @ x[_TREND], x[of_galaxies]]), predict(x[np.newaxis])
        non_gaussian = 1 + HIERARCHICAL_Q * np.maximum(xi, 0)
        geometry = geometry_terms(data, universe, area, bias, x[_BOOST])
        factors = SeparationCovariance(xi, bias, data.tracer_noise, non_gaussian, *geometry)
        return _with_excess_modes(data, factors)

    usual = np.maximum(predict(centre[np.newaxis])[0], 0)
    rough_error = np.sqrt(rows.shot_variance * (1 + usual) + (_ROUGH_SHARE * usual) ** 2)
    x = fit(lambda misfit: misfit / rough_error, centre)
    found = with_covariance(x)
    if data.galaxies:
        # Their rows are mostly sample variance, which the rough errors lack where xi is small.
        fitted = fitted_separations(found)
        root = np.linalg.cholesky(fitted.covariance)
        x = fit(lambda y: scipy.linalg.solve_triangular(root, fitted.merge(y).T, lower=True).T, x)
        found = _with_excess_sample_variance(with_covariance(x))
    return _changed(found, realisations=None)


def _changed(data: DataSet, **changes: Any) -> DataSet:
    """Return `data` with some fields of its xi(R, pi) replaced."""
    return replace(data, line_of_sight=replace(data.require("line_of_sight"), **changes))


def _with_excess_sample_variance(data: DataSet) -> DataSet:
    """Raise the sample variance of each kind of row with galaxies, if the jackknife's is larger.

    Notes
    -----
    A few dense regions can hold much of the galaxies' power on small scales, and so of the noise in
    every row. For our covariance C and the jackknife's J, the trace of C^-1 J is the chi2 to
    expect. It is precise, since it sums over hundreds of rows. The jackknife misses structures
    wider than its patches, so only the inner annuli count, and nothing is lowered.
    """
    measured: LineOfSight = data.require("line_of_sight")
    if (realisations := measured.realisations) is None:
        return data
    rows, kind = measured.rows, measured.galaxy_ends
    bare = replace(measured.analytic, modes=np.zeros((len(kind), 1)))
    with_sample_variance = replace(measured, factors=bare)
    shot_alone = replace(measured, factors=replace(bare, non_gaussian=np.zeros(len(kind))))
    inner, non_gaussian = rows.r_min <= np.median(np.unique(rows.r_min)), bare.non_gaussian.copy()
    for ends in np.unique(kind[inner & (kind > 0)]):
        fitted = fitted_separations(data, inner & (kind == ends))
        merge, inverse = fitted.merge, np.linalg.inv(fitted.covariance)
        excess = np.sum(inverse * (jackknife_covariance(merge(realisations)) - fitted.of_pairs))
        sample_variance = merge.covariance(with_sample_variance) - merge.covariance(shot_alone)
        share = max(np.sum(inverse * sample_variance), _LEAST_SAMPLE_VARIANCE * len(inverse))
        non_gaussian[kind == ends] *= np.sqrt(1 + max(excess, 0) / share)
    return _with_excess_modes(data, replace(bare, non_gaussian=non_gaussian))


def _with_excess_modes(data: DataSet, factors: SeparationCovariance) -> DataSet:
    """Return `data` with these factors, and any scatter in amplitude that the jackknife adds."""
    data = _changed(data, factors=replace(factors, modes=np.zeros((len(factors.xi), 1))))
    measured: LineOfSight = data.require("line_of_sight")
    if measured.realisations is None:
        return data
    rows, kind, shapes = measured.rows, measured.galaxy_ends, []
    ends = slices_of(data.tracers)[[rows.first, rows.second]]
    for index in np.unique(ends):
        share = (ends == index).mean(axis=0)
        kinds = np.unique(kind[share == 1] if np.any(share == 1) else 0)
        shapes.append(factors.xi * share * (kind == kinds[:, np.newaxis]))
    fitted = fitted_separations(data)
    realisations = fitted.merge(measured.realisations)

    def scatter(weights: FloatArray) -> FloatArray:
        return np.sum([jackknife_covariance(realisations @ each) for each in weights], axis=0)

    modes = calibration.excess_modes(
        shapes, fitted.merge, fitted.of_pairs, scatter, fitted.covariance
    )
    return _changed(data, factors=replace(factors, modes=modes))
