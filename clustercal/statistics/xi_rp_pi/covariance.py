"""The analytic covariance of xi(R, pi), and the modes by which a wrong mask can move it.

Across the line of sight the sky is flat and the field is expanded in Fourier modes. Along it the
slices are cut into cells, so that their depths and the pairs that cross them are exact.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use
from scipy.special import j1

from clustercal.arrays import FloatArray, IntArray
from clustercal.cosmology.universe import Universe
from clustercal.data import DataSet
from clustercal.data.samples import Galaxies, Tracer, fiducial_distance, layers
from clustercal.parameters import CENTRE_VELOCITY, DEPTH
from clustercal.selection.boost import kernel_transform
from clustercal.statistics.pair_sum import radial_shells
from clustercal.statistics.xi_rp_pi import LineOfSight, RedshiftErrors, SeparationRows
from clustercal.statistics.xi_rp_pi.prediction import centre_damping, error_transform

_K_ACROSS = np.geomspace(1e-3, 2.0, 14)
_K_ALONG = np.arange(0.00075, 0.6, 0.0015)
_CELL = 12.0  # Mpc
_MOST_CELLS = 48
# Slices further apart than this, in Mpc, do not correlate.
_FARTHEST = 250.0
# Holes in a tenth of the sky give a correlation of this size.
MASK_ERROR = 0.1
_MASK_SMOOTHNESS = 1.5  # in ln(theta)
_SLICE_SHARE = 0.05


@dataclass(frozen=True, eq=False)
class _Slice:
    """A slice in radial cells. `amplitude` is its mean field over its bias: [k across, k along]."""

    edges: FloatArray
    share: FloatArray
    amplitude: FloatArray

    @property
    def chi(self) -> FloatArray:
        return (self.edges[1:] + self.edges[:-1]) / 2


def _slice(data: DataSet, index: int, universe: Universe, bias: FloatArray, boost: float) -> _Slice:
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


def _field(a: _Slice, b: _Slice) -> FloatArray | None:
    """Return the cross-power of two slices' cells, indexed [k across, cell, cell]."""
    if max(a.edges[0] - b.edges[-1], b.edges[0] - a.edges[-1]) > _FARTHEST:
        return None
    cosine = np.cos(np.multiply.outer(_K_ALONG, np.subtract.outer(a.chi, b.chi)))
    return np.tensordot(a.amplitude * b.amplitude, cosine, 1) * (_K_ALONG[1] - _K_ALONG[0]) / np.pi


def _pair_weights(a: _Slice, b: _Slice, bins: FloatArray, area: float) -> FloatArray:
    """Return the share of each bin's pairs in two cells, over the root of their area."""
    offsets = (np.arange(6) + 0.5) / 6
    fine_a, fine_b = (
        s.edges[:-1, np.newaxis] + np.outer(np.diff(s.edges), offsets) for s in (a, b)
    )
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


def geometry_terms(
    data: DataSet, universe: Universe, area: float, bias: FloatArray, boost: float
) -> tuple[IntArray, FloatArray, FloatArray]:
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
    slice_of, skies = layers(data.tracers), data.galaxies[0].common_skies if data.galaxies else None

    def sky(*pairs: tuple[int, int]) -> float:
        """Return the area common to one or two pairs of slices, over that of the clusters."""
        kinds = np.sum(np.array(pairs) > slice_of[len(data.samples) - 1], axis=1)
        return 1.0 if skies is None else skies[kinds[0], kinds[-1]]

    slices = {s: _slice(data, s, universe, bias, boost) for s in np.unique(slice_of).tolist()}
    fields = {(s, t): _field(slices[s], slices[t]) for s, t in product(slices, repeat=2)}
    annuli, annulus = np.unique(np.c_[rows.r_min, rows.r_max], axis=0, return_inverse=True)
    bins, pi_bin = np.unique(np.c_[rows.pi_min, rows.pi_max], axis=0, return_inverse=True)
    ends = slice_of[[rows.first, rows.second]]
    labels = np.hstack([np.vstack([each, pi_bin, annulus]) for each in (ends, ends[::-1])]).T
    cells, cell = np.unique(labels, axis=0, return_inverse=True)

    blocks = {}
    for s, t in np.unique(cells[:, :2], axis=0).tolist():
        index = np.flatnonzero((cells[:, 0] == s) & (cells[:, 1] == t))
        used, position = np.unique(cells[index, 2], return_inverse=True)
        blocks[s, t] = index, position, _pair_weights(slices[s], slices[t], bins[used], area)
    across = _annulus_products(annuli)
    four, three = np.zeros((2, len(cells), len(cells)))
    for ((s, t), (i, at_i, one)), ((u, v), (j, at_j, other)) in product(blocks.items(), repeat=2):
        near, far = fields[s, u], fields[t, v]
        if near is None or far is None:
            continue
        overlap = sky((s, t), (u, v)) / sky((s, t)) / sky((u, v))
        right = other @ far.mT[:, np.newaxis]
        # The power of shot noise in a cell, for a sample of one cluster.
        noise = (area * sky((s, s)) * slices[s].chi ** 2 / slices[s].share)[:, np.newaxis]
        terms = [(four, near.mT[:, np.newaxis] @ one), (three, (noise * one)[np.newaxis])]
        for total, left in terms[: 1 + (s == u)]:
            traces = left.reshape(*left.shape[:2], -1) @ right.reshape(*right.shape[:2], -1).mT
            summed = np.tensordot(traces, across, (0, 0)) * overlap
            total[np.ix_(i, j)] = summed[at_i[:, None], at_j, cells[i, 3:], cells[j, 3]]
    return cell.reshape(2, -1), (four + four.T) / 2, (three + three.T) / 2


def mask_modes(
    samples: Sequence[Tracer], measured: LineOfSight, error: float = MASK_ERROR
) -> FloatArray:
    """Return the changes in xi that errors in the mask can make, indexed [row, mode].

    Each mode has a unit Gaussian prior. `error` is the standard deviation of the mask's own
    angular correlation m(theta). `samples` are all the tracers. Galaxies have a mask of their own,
    so their rows, and those that cross them with clusters, each have another m.

    Notes
    -----
    Holes that the randoms lack turn 1 + xi into (1 + m) (1 + xi), at every pi alike. m is a
    Gaussian process in ln(theta). A constant for each two slices, a twentieth as large, stands for
    errors in depth and for the integral constraint, which is of order 1e-3. Where the depth was
    found uneven, each two samples also get a loose constant and a tilt of their own.
    """
    rows = measured.rows
    chi = fiducial_distance(np.array([each.mean_z for each in samples]))
    ln_angle = np.log(rows.r_min * rows.r_max / (chi[rows.first] * chi[rows.second])) / 2
    centres = np.arange(ln_angle.min() - 1.5, ln_angle.max() + 1.9, 0.5)
    bumps = np.exp(-((np.subtract.outer(ln_angle, centres) / _MASK_SMOOTHNESS) ** 2))
    bumps /= np.linalg.norm(bumps, axis=1, keepdims=True)
    kinds = measured.galaxy_ends[:, np.newaxis]
    bumps = np.hstack([bumps * (kinds == each) for each in np.unique(kinds)])
    slices = layers(samples)
    group = np.unique(slices[np.c_[rows.first, rows.second]], axis=0, return_inverse=True)[1]
    modes = error * np.hstack([bumps, _SLICE_SHARE * np.eye(group.max() + 1)[group]])
    if measured.uneven_depth and error:
        pair = np.unique(np.c_[rows.first, rows.second], axis=0, return_inverse=True)[1]
        own = np.eye(pair.max() + 1)[pair]
        tilt = own * np.subtract.outer(ln_angle, ln_angle @ own / own.sum(axis=0))
        modes = np.hstack([modes, measured.uneven_depth * np.hstack([2 * own, tilt / 4])])
    return modes * (1 + measured.analytic.xi[:, np.newaxis])
