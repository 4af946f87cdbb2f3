"""Samples of clusters and of galaxies as theory sees them, and the distances that data assume.

A sample of clusters is some nodes in (richness, z), and a window in redshift.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.polynomial import Polynomial, chebyshev, legendre
from scipy.special import hyp2f1, log_softmax

from clustercal.arrays import BoolArray, FloatArray, IntArray, lagrange_basis, smoothed_ramp
from clustercal.data.survey import Limit
from clustercal.judgements import NZ_HIGHEST_ORDER

# --------------------------------------------------------------------------------------------------
# The mass proxy: the observable that ranks the clusters. The code calls any of them richness.

# The pivots of Baxter et al. (2016), which are central for SDSS redMaPPer.
PIVOT_RICHNESS = 35.0
PIVOT_Z = 0.25
# Below this many galaxies, clusters and halos match poorly.
POOR_RICHNESS = 20.0
# Pivots that differ by more than this factor are in different units.
_SAME_UNIT = 5.0


@dataclass(frozen=True)
class Proxy:
    """What the observable is, and where its relations are pinned. The defaults suit redMaPPer.

    Attributes
    ----------
    pivot, pivot_z
        The observable, in its own unit, and the redshift at which amplitudes are quoted.
    selection
        optical, or gas for SZ and X-ray samples.
    label
        Its name. Empty for the usual richness.
    counts_galaxies
        Whether it is a number of galaxies, and so has a natural unit and Poisson scatter.
    """

    pivot: float = PIVOT_RICHNESS
    pivot_z: float = PIVOT_Z
    selection: str = "optical"
    label: str = ""
    counts_galaxies: bool = True

    @property
    def is_optical(self) -> bool:
        """Whether the finder sees galaxies in projection."""
        return self.selection == "optical"

    @property
    def name(self) -> str:
        """What a sentence calls it."""
        return self.symbol if self.label else "richness"

    @property
    def symbol(self) -> str:
        """Its label as plain text, such as M500c for ``M_{500c}``."""
        return re.sub(r"_\{(\w+)\}", r"\1", self.label) or "λ"

    @property
    def unit(self) -> float:
        """The amount that stands for one galaxy, in formulas made for a richness."""
        return 1.0 if self.counts_galaxies else self.pivot / PIVOT_RICHNESS

    def lowest(self, given: float | None) -> float:
        """Return the least value that a model describes: as `given`, or else the usual one."""
        return POOR_RICHNESS * self.counts_galaxies if given is None else given

    def describes(self, edge: float, given: float | None) -> bool:
        """Say whether a bin starts at or above `lowest`. Whole numbers record 20 as 19.5."""
        rounded = math.floor(edge + 0.5) if self.counts_galaxies and edge > 0 else edge
        return max(edge, rounded) >= self.lowest(given)

    def is_same(self, other: "Proxy") -> bool:
        """Say whether another survey has this observable in this unit, whatever its pivot."""
        kinds = {(x.selection, x.label.lower(), x.counts_galaxies) for x in (self, other)}
        return len(kinds) == 1 and 1 / _SAME_UNIT < self.unit / other.unit < _SAME_UNIT


RICHNESS = Proxy()


def pivot_coordinates(richness: FloatArray | float, z: FloatArray | float) -> FloatArray:
    """Return ln(richness) and ln(1 + z), in which relations are linear, on a last axis."""
    return np.stack(np.broadcast_arrays(np.log(richness), np.log1p(z)), axis=-1)


def is_central(
    pivot: tuple[float, float], clusters: FloatArray, weight: FloatArray | None = None
) -> BoolArray:
    """Say whether a pivot's richness, and its redshift, lie within one sigma of the clusters' mean.

    Further out, the error of a slope adds more to that of the mass than the amplitude's does.
    `clusters` are their `pivot_coordinates`.
    """
    mean = np.average(clusters, axis=0, weights=weight)
    variance = np.average((clusters - mean) ** 2, axis=0, weights=weight)
    return (pivot_coordinates(*pivot) - mean) ** 2 <= variance


# --------------------------------------------------------------------------------------------------
# Samples.

Range = tuple[float, float]  # the low and high ends
# A sample has nodes enough to average powers of richness and of 1 + z that are this steep.
STEEPEST_RICHNESS_POWER = 1.5
STEEPEST_REDSHIFT_POWER = 10.0
N_TOP_HATS = 32  # The bins of observed redshift in a sample's window.
CLUSTERS_PER_ORDER = 20  # A polynomial in redshift gets one order for so many clusters.
CLUSTERS_FOR_A_TILT = 300  # With so many, n(z) is always given a slope.
# Narrower towards the largest errors, which are the most spread out.
ERROR_QUANTILES = np.array([0.0, 0.25, 0.55, 0.8, 0.95, 1.0])


# Redshifts become distances in this flat cosmology, of matter and a cosmological constant.
FIDUCIAL_OMEGA_M = 0.3089
FIDUCIAL_H0 = 0.6774
_HUBBLE_DISTANCE = 2997.92458 / FIDUCIAL_H0  # c / H0 in Mpc
NZ_STEP = 0.001  # in z, for the n(z) that files offer to other codes


@dataclass(frozen=True)
class Nodes:
    """A quadrature rule that stands for a sample's clusters (Baxter et al. 2016, Eq. 11).

    For any smooth f, the weighted mean over clusters of f(richness, z) is ``weight @ f`` at the
    nodes, and that of Delta f(richness, z) is ``delta @ f``. Single weights may be negative.
    """

    richness: FloatArray
    z: FloatArray
    weight: FloatArray
    delta: FloatArray


@dataclass(frozen=True)
class Window:
    """A sample's redshift distribution: top-hats in observed z, each with its photo-z scatter."""

    z_low: FloatArray
    z_high: FloatArray
    sigma: FloatArray
    weight: FloatArray

    def support(self, scatter_scale: float = 1.0) -> Range:
        """Return the range of true redshift outside which the window is negligible."""
        reach, used = 5 * scatter_scale * self.sigma, self.weight != 0
        low, high = (self.z_low - reach)[used].min(), (self.z_high + reach)[used].max()
        return max(float(low), 0.0), float(high)

    def cumulative(self, z: FloatArray, scatter_scale: float = 1.0) -> FloatArray:
        """Return the fraction of clusters whose true redshift lies between 0 and each `z`.

        `scatter_scale` multiplies the photo-z errors; 0 takes observed redshifts as true.
        """
        sigma = np.maximum(scatter_scale * self.sigma, 1e-9)
        parts = np.array([self.z_low, self.z_high, sigma, self.weight], float)
        return _cumulative(parts.tobytes(), np.append(0.0, z).tobytes()).copy()


@lru_cache(maxsize=512)
def _cumulative(parts: bytes, redshifts: bytes) -> FloatArray:
    """Do the work of `Window.cumulative`, which a pipeline's parts ask for many times over."""
    z_low, z_high, sigma, weight = np.frombuffer(parts).reshape(4, -1)
    z = np.frombuffer(redshifts)[:, np.newaxis]
    ramps = smoothed_ramp(z - z_low, sigma) - smoothed_ramp(z - z_high, sigma)
    below = ramps @ (weight / (z_high - z_low))
    return (below[1:] - below[0]) / (weight.sum() - below[0])


@dataclass(frozen=True)
class Sample:
    """The clusters of one redshift slice and one richness bin. Bins count from 0.

    Where samples are also split by a column, such as Delta, `split_index` and `split_range` give
    that bin. `mean_weight` is the mean of the clusters' weights.
    A model's `count` need not be whole.
    """

    slice_index: int
    richness_index: int
    z_range: Range
    richness_range: Range
    count: float
    nodes: Nodes
    window: Window
    split_index: int | None = None
    split_range: Range = (-np.inf, np.inf)
    mean_weight: float = 1.0

    @property
    def name(self) -> str:
        """The name that users type, ``z1_r2`` or ``z1_r2_s1``; its free bias is ``b_z1_r2``."""
        split = "" if self.split_index is None else f"_s{self.split_index + 1}"
        return f"z{self.slice_index + 1}_r{self.richness_index + 1}{split}"

    @property
    def mean_richness(self) -> float:
        """The clusters' mean observable."""
        return float(self.nodes.weight @ self.nodes.richness)

    @property
    def mean_z(self) -> float:
        """The clusters' mean observed redshift."""
        return float(self.nodes.weight @ self.nodes.z)

    @property
    def mean_sigma_z(self) -> float:
        """Their mean photo-z error."""
        return float(np.average(self.window.sigma, weights=self.window.weight))


def make_nodes(
    richness: FloatArray,
    z: FloatArray,
    z_range: Range,
    weight: FloatArray | None = None,
    delta: FloatArray | None = None,
) -> Nodes:
    """Return the quadrature rule for the weighted mean over these clusters.

    Samples given the same `z_range`, which must hold every `z`, share their redshift nodes.

    Notes
    -----
    A function is interpolated on a Chebyshev grid in (ln richness, ln(1 + z)), so the weight of a
    node is the clusters' mean of its Lagrange polynomial. The grid is as fine as it takes to
    give the mean of richness^1.5 (1 + z)^10, or of any shallower power law, to 1e-4.
    """
    share = np.ones(len(z)) if weight is None else np.asarray(weight, dtype=float)
    share = share / share.sum()
    x, y = np.log(richness, dtype=float), np.log1p(z, dtype=float)
    x_nodes, x_basis = _lagrange(x, x.min(), x.max(), STEEPEST_RICHNESS_POWER, 5e-5)
    y_low, y_high = np.log1p(z_range)
    y_nodes, y_basis = _lagrange(y, y_low, y_high, STEEPEST_REDSHIFT_POWER, 1e-4)

    def spread(values: FloatArray) -> FloatArray:
        return (x_basis.T @ (values[:, np.newaxis] * y_basis)).ravel()

    return Nodes(
        richness=np.repeat(np.exp(x_nodes), len(y_nodes)),
        z=np.tile(np.expm1(y_nodes), len(x_nodes)),
        weight=spread(share),
        delta=spread(share * (0.0 if delta is None else delta)),
    )


def richness_limits(nodes: Nodes) -> Range:
    """Return the least and greatest richness of the clusters that `nodes` stand for."""
    x = np.log(np.unique(nodes.richness))
    half = np.ptp(x) / 2 / np.cos(np.pi / (2 * len(x)))
    return float(np.exp(x.mean() - half)), float(np.exp(x.mean() + half))


def _lagrange(
    x: FloatArray, low: float, high: float, power: float, tolerance: float
) -> tuple[FloatArray, FloatArray]:
    """Return Chebyshev nodes on [low, high], and each one's Lagrange polynomial at each `x`."""
    middle, half = (low + high) / 2, (high - low) / 2
    reach = power * half
    n = 1
    # The greatest relative error of interpolating exp(power x) through n nodes.
    while 2 * (reach / 2) ** n / math.factorial(n) * math.exp(reach) > tolerance:
        n += 1
    unit_nodes = chebyshev.chebpts1(n)
    return middle + half * unit_nodes, lagrange_basis(unit_nodes, (x - middle) / (half or 1.0))


def before_rounding(edges: FloatArray, step: float) -> FloatArray:
    """Return the edges that cut a quantity as these cut it once rounded to a `step`, if any."""
    if not step:
        return edges
    moved = (np.maximum(np.ceil(edges / step - 1e-6), 1) - 0.5) * step
    return np.reshape([float(f"{edge:.12g}") for edge in moved.flat], edges.shape)


def occupied_range(z: FloatArray, z_range: Range) -> Range:
    """Return `z_range`, less any end that the catalogue plainly does not reach."""
    if len(z) < CLUSTERS_PER_ORDER or np.ptp(z) == 0:
        return z_range
    ordered = np.sort(z)
    # Gaps between the outermost clusters set the scale of a gap that chance could leave.
    low_gap, high_gap = (ordered[10] - ordered[0]) / 10, (ordered[-1] - ordered[-11]) / 10
    low, high = z_range
    if ordered[0] - low > 30 * low_gap:
        low = float(ordered[0] - low_gap)
    if high - ordered[-1] > 30 * high_gap:
        high = float(ordered[-1] + high_gap)
    return low, high


def make_window(
    z: FloatArray,
    z_err: FloatArray,
    z_range: Range,
    weight: FloatArray | None = None,
    *,
    shape: FloatArray | None = None,
) -> Window:
    """Return the smooth window of clusters with observed redshifts `z` and errors `z_err`.

    `shape` is the first guess at the share of each top-hat, as `smooth_shares` gives for the whole
    slice. A small sample keeps it unless its redshifts plainly say otherwise.

    Notes
    -----
    w goes as the integral of W^2, which noise in W would inflate. So the density is fitted, and
    the errors are a smooth function of z times a few quantile groups.
    """
    weight = np.ones(len(z)) if weight is None else np.asarray(weight, dtype=float)
    edges = np.linspace(*z_range, N_TOP_HATS + 1)
    shares = smooth_shares(z, z_range, weight, shape)
    sigma, group_shares = _error_groups(z, z_err, weight, (edges[:-1] + edges[1:]) / 2)
    return Window(
        z_low=np.tile(edges[:-1], len(sigma)),
        z_high=np.tile(edges[1:], len(sigma)),
        sigma=sigma.ravel(),
        weight=np.outer(group_shares, shares).ravel(),
    )


def smooth_shares(
    z: FloatArray, z_range: Range, weight: FloatArray, shape: FloatArray | None = None
) -> FloatArray:
    """Return the smoothed share of the clusters in each of equal top-hats across `z_range`.

    Notes
    -----
    The density is `shape` (by default z^2) times the exponential of a polynomial, fitted by
    maximum likelihood, with its order chosen by the Bayesian information criterion. Each order
    adds 1/N to the integral of W^2, but a missed tilt changes it at first order, so all but the
    smallest samples get a tilt.
    """
    edges = np.linspace(*z_range, N_TOP_HATS + 1)
    observed = np.histogram(z, edges, weights=weight)[0] / weight.sum()
    log_shape = np.log(np.diff(edges**3) if shape is None else np.maximum(shape, 1e-300))
    n = weight.sum() ** 2 / np.sum(weight**2)
    highest = min(NZ_HIGHEST_ORDER, int(n / CLUSTERS_PER_ORDER), int(np.sum(observed > 0)) // 2)
    lowest = min(int(n >= CLUSTERS_FOR_A_TILT), highest)
    fits = {k: _log_shares(observed, log_shape, k) for k in range(lowest, highest + 1)}
    best = min(fits, key=lambda order: order * np.log(n) - 2 * n * observed @ fits[order])
    return np.exp(fits[best])


def first_guesses(
    richness: FloatArray,
    z: FloatArray,
    z_range: Range,
    weight: FloatArray,
    limit: Limit | None,
    shape: FloatArray | None = None,
) -> Callable[[BoolArray], FloatArray]:
    """Return a function that gives the `shape` for `smooth_shares` of some of a slice's clusters.

    Notes
    -----
    Without a limit it is that of the whole slice. A limit puts kinks and zeros in n(z), which no
    polynomial follows. So each cluster is spread over the redshifts at which it would be found
    (Schmidt 1968), with the evolution that the whole slice shows.
    """
    if limit is None:
        shares = smooth_shares(z, z_range, weight, shape)
        return lambda _: shares
    edges = np.linspace(*z_range, N_TOP_HATS + 1)
    chance = limit.at(richness, edges) + 1e-9
    chance = chance[:, 1:] + chance[:, :-1]

    def spread(rows: BoolArray | slice, unselected: FloatArray) -> FloatArray:
        return weight[rows] / (chance[rows] @ unselected) @ chance[rows] * unselected

    volume = np.diff(edges**3) if shape is None else shape
    guess = spread(slice(None), volume)
    evolved = volume * smooth_shares(z, z_range, weight, guess) / guess
    return lambda rows: spread(rows, evolved)


def _log_shares(observed: FloatArray, log_shape: FloatArray, order: int) -> FloatArray:
    """Maximise the multinomial likelihood, which is concave, by damped Newton steps."""
    basis = legendre.legvander(np.linspace(-1, 1, len(observed)), order)[:, 1:]
    fit = log_softmax(log_shape)
    for _ in range(50 if order else 0):
        centred = basis - np.exp(fit) @ basis
        curvature = centred.T @ (np.exp(fit)[:, np.newaxis] * centred)
        step = basis @ np.linalg.solve(curvature + 1e-10 * np.eye(order), observed @ centred)
        trials = log_softmax(fit + np.outer(0.5 ** np.arange(20), step), axis=1)
        better = trials[np.argmax(trials @ observed)]
        if observed @ (better - fit) < 1e-14:
            break
        fit = better
    return fit


def _error_groups(
    z: FloatArray, z_err: FloatArray, weight: FloatArray, z_grid: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the photo-z error of each quantile group at each `z_grid`, and the groups' shares."""
    photometric = z_err > 0
    if not photometric.any():
        return np.zeros((1, len(z_grid))), np.ones(1)
    known = z[photometric]
    degree = min(3, len(np.unique(known)) // CLUSTERS_PER_ORDER)
    domain = known.min(), known.max() + 1e-6
    trend = Polynomial.fit(known, np.log(z_err[photometric]), degree, domain=domain)

    def typical(at: FloatArray) -> FloatArray:
        return np.exp(trend(np.clip(at, known.min(), known.max())))

    ratio = z_err / typical(z)
    quantiles = ERROR_QUANTILES if np.ptp(ratio) > 0.02 else np.array([0.0, 1.0])
    order = np.argsort(ratio)
    share = weight[order] / weight.sum()
    # The integral of the ratio up to each quantile, whose differences give each group's mean.
    shares, integral = (np.append(0, np.cumsum(x)) for x in (share, share * ratio[order]))
    below = np.interp(quantiles, shares, integral)
    return np.outer(np.diff(below) / np.diff(quantiles), typical(z_grid)), np.diff(quantiles)


def binned_sample(
    i: int, j: int, z: Range, richness: Range, count: float, sigma_z: float = 0.0
) -> Sample:
    """Return a sample that fills its bin evenly, in z and in ln(richness).

    Predicted counts depend on the edges alone, so this spread serves only to label figures.
    """
    high = min(richness[1], 10 * richness[0] or np.inf)
    points = np.geomspace(richness[0] or high / 10, high, 50), np.linspace(*z, 50)
    window = Window(np.array(z[:1]), np.array(z[1:]), np.full(1, sigma_z), np.ones(1))
    return Sample(i, j, z, richness, count, make_nodes(*points, z), window)


@dataclass(frozen=True)
class Galaxies:
    """The galaxies in one of the clusters' redshift slices.

    Attributes
    ----------
    noise
        One over their effective number, plus one over that of their randoms.
    area, overlap
        The sky that they cover, and that which they share with the clusters, each over the
        clusters' own.
    edge_from_catalogue
        Whether a catalogue drew their footprint, which may then hide holes.
    """

    slice_index: int
    count: int
    mean_z: float
    window: Window
    noise: float
    area: float = 1.0
    overlap: float = 1.0
    mean_weight: float = 1.0
    edge_from_catalogue: bool = False

    @property
    def common_skies(self) -> FloatArray:
        """The area that two rows share, over the clusters', by how many galaxies each has."""
        skies = np.full((3, 3), self.overlap)
        skies[0, 0], skies[2, 2] = 1.0, self.area
        return skies

    @property
    def name(self) -> str:
        """The name of the slice, ``z1``; the galaxies' bias there is ``b_z1``."""
        return f"z{self.slice_index + 1}"

    @property
    def is_photometric(self) -> bool:
        """Whether their redshifts have errors."""
        return bool(self.window.sigma.any())


Tracer = Sample | Galaxies


def slices_of(tracers: Sequence[Tracer]) -> IntArray:
    """Return each tracer's redshift slice, counted from 0."""
    return np.array([each.slice_index for each in tracers])


def layers(tracers: Sequence[Tracer]) -> IntArray:
    """Return each tracer's slice, with the galaxies' slices numbered on after the clusters'."""
    n_slices = 1 + max(each.slice_index for each in tracers)
    return np.array([x.slice_index + n_slices * isinstance(x, Galaxies) for x in tracers])


def fiducial_distance(
    z: FloatArray, omega_m: float = FIDUCIAL_OMEGA_M, h0: float = FIDUCIAL_H0
) -> FloatArray:
    """Return the comoving distance to each redshift in the fiducial cosmology, in Mpc.

    Notes
    -----
    chi = (c / H0) times the integral of dz / E, where E^2 = Omega_m (1 + z)^3 + 1 - Omega_m. In the
    scale factor a, that integral is a hypergeometric function.
    """

    def horizon(a: FloatArray) -> FloatArray:
        """Integrate da / (a^2 E) from 0, without radiation."""
        series = hyp2f1(1 / 2, 1 / 6, 7 / 6, (1 - 1 / omega_m) * a**3)
        return 2 * np.sqrt(a / omega_m) * series

    span = horizon(np.ones(())) - horizon(1 / (1 + np.asarray(z, np.float64)))
    return _HUBBLE_DISTANCE * (FIDUCIAL_H0 / h0) * span


def fiducial_slope(z: FloatArray) -> FloatArray:
    """Return d `fiducial_distance` / dz = c / H(z), in Mpc."""
    return _HUBBLE_DISTANCE / np.sqrt(FIDUCIAL_OMEGA_M * ((1 + z) ** 3 - 1) + 1)


def nz_edges(samples: Sequence[Tracer]) -> FloatArray:
    """Return a redshift grid from 0 that holds every window."""
    top = max(sample.window.support()[1] for sample in samples)
    return NZ_STEP * np.arange(int(top / NZ_STEP) + 3, dtype=np.float64)


def nz(sample: Tracer, edges: FloatArray) -> FloatArray:
    """Return the mean density of true redshifts between each two edges."""
    return np.maximum(np.diff(sample.window.cumulative(edges)), 0) / np.diff(edges)
