"""The correlation of selected clusters, summed over wavenumbers along the line of sight.

The clusters' density contrast is that of matter times

    b + f mu^2 + tidal (mu^2 - 1/3) + boost b K(k_parallel) + pull F(k_parallel),

where `selection.boost` gives K and F. At a fixed transverse separation R, the correlation's
transform along the line of sight is therefore a few spectra of matter, times powers of K and F.
Redshift errors and the bins of a statistic are both plain weights on the wavenumbers, so this one
sum serves xi(R, pi), w(theta) and counts in cells.
Lengths are fiducial comoving Mpc, as in the data.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial.legendre import leggauss
from numpy.typing import NDArray

from clustercal.arrays import Arrays, FloatArray, IntArray, midpoints
from clustercal.cosmology.correlation import correlation_table, redshift_space_terms
from clustercal.cosmology.universe import Universe
from clustercal.data import Correlations, Window
from clustercal.data.samples import FIDUCIAL_H0, Tracer, fiducial_distance, fiducial_slope, layers
from clustercal.errors import InputError
from clustercal.halos.bias import (
    PIVOT_PEAK_HEIGHT,
    error_shape,
    peak_height_of,
    scale_dependence,
    unequal_mass_term,
)
from clustercal.parameters import (
    CROSS_SMALL_SCALE,
    DEPTH,
    EXCESS,
    GALAXY_SMALL_SCALE,
    INFALL,
    LOCAL_TERMS,
    PHOTOZ_PULL,
    SELECTION_BOOST,
    SELECTION_TERMS,
    SMALL_SCALE_ERROR,
    WING_COUPLING,
)
from clustercal.parts import Context, Point
from clustercal.selection.boost import (
    kernel_depth,
    kernel_transform,
    local_factor,
    pull_transform,
    sample_boost,
    sample_tidal,
    trend_terms,
)
from clustercal.statistics.projection import Physics

# The parameters that make clusters more than linear tracers.
BEYOND_LINEAR = (*SELECTION_BOOST, *SELECTION_TERMS, *LOCAL_TERMS, SMALL_SCALE_ERROR, PHOTOZ_PULL)
# Mpc. Beyond this the correlation of matter along the line of sight is negligible.
_CORRELATION_REACH = 400.0
# The finder's kernel passes next to nothing above this wavenumber, for any depth over 60 Mpc.
SELECTION_K_MAX = 0.12
# Mpc. Bins of pi for the Fourier transform: fine at the peak, and wide in the tail.
_PI_EDGES = 1.5 * np.sinh(np.linspace(0, np.arcsinh(1500 / 1.5), 201))


@dataclass(frozen=True, eq=False)
class RadialShells:
    """A sample in thin shells of observed distance. `weight` and `sigma` are [shell, component]."""

    z: FloatArray
    edges: FloatArray
    weight: FloatArray
    sigma: FloatArray

    @property
    def chi(self) -> FloatArray:
        """The middle of each shell."""
        return midpoints(self.edges)

    @property
    def share(self) -> FloatArray:
        """The fraction of the clusters in each shell."""
        return self.weight.sum(axis=1)

    def between(self, edges: FloatArray) -> FloatArray:
        """Return the fraction of the clusters between each two distances, on the last axis."""
        return np.diff(np.interp(edges, self.edges, np.append(0, np.cumsum(self.share))))

    def transform(self, k: FloatArray, photoz: bool) -> NDArray[np.complex128]:
        """Return the Fourier transform of the distribution of true distances."""
        damping = np.exp(-photoz * (self.sigma[..., np.newaxis] * k) ** 2 / 2)
        waves = np.exp(1j * np.outer(self.edges, k))
        top_hats = np.diff(waves, axis=0) / np.outer(1j * np.diff(self.edges), k)
        return np.einsum("sc,sck,sk->k", self.weight, damping, top_hats)


def radial_shells(window: Window) -> RadialShells:
    """Return a window's top-hats and photo-z errors as fiducial distances."""
    z_low = np.unique(window.z_low)
    order = np.argsort(window.z_low, kind="stable").reshape(len(z_low), -1)
    sigma = window.sigma * fiducial_slope((window.z_low + window.z_high) / 2)
    edges = fiducial_distance(np.append(z_low, window.z_high.max()))
    z = (z_low + window.z_high[order[:, 0]]) / 2
    return RadialShells(z, edges, window.weight[order] / window.weight.sum(), sigma[order])


def refuse_idle_small_scales(context: Context, scale_dependence: bool) -> None:
    """Refuse an error on the small-scale terms of clustering if the model has no such terms."""
    for each in (SMALL_SCALE_ERROR, GALAXY_SMALL_SCALE, CROSS_SMALL_SCALE):
        if any(context.range_of(each)) and not scale_dependence:
            raise InputError(
                f"[{each.section}] {each.name} does nothing with scale_dependence = F. Remove one."
            )


def refuse_excess(context: Context, statistic: str) -> None:
    """Refuse the boost that depends on scale, which only the clusters' own w(theta) has."""
    if any(context.range_of(EXCESS)):
        raise InputError(
            f"[selection_bias] excess is a model of the clusters' own w(theta), and {statistic} "
            "would ignore it. Remove it, and give boost a range."
        )


def wavenumbers(context: Context, reach: float, k_max: float) -> tuple[FloatArray, float]:
    """Return even wavenumbers and the weight of each, for separations up to `reach`.

    Their period is long enough that neither the correlation nor its wings wrap around.
    """
    deepest = max(context.range_of(DEPTH)[1], 2 * DEPTH.default) / FIDUCIAL_H0
    step = 2 * np.pi / (reach + 2 * deepest + _CORRELATION_REACH)
    return np.arange(step / 2, k_max, step), step / np.pi


def matter_spectra(universe: Universe, z: FloatArray, r_edges: FloatArray, k: FloatArray) -> Arrays:
    """Transform the correlation of matter along the line of sight, in annuli [group, annulus, end].

    Returns
    -------
    spectra
        [group, term, annulus, k], for each of the `Terms`.
    growth_rate
        f at each group's redshift `z`.
    unit
        Fiducial Mpc along the line of sight, per true Mpc/h, at the same redshifts.
    """
    table = correlation_table(universe, float(z.min()), float(z.max()) + 1e-3)
    across = universe.distance(z) / fiducial_distance(z)
    along = universe.distance_slope(z) / fiducial_slope(z)
    x, weight = leggauss(3)
    low, high = r_edges[..., :1], r_edges[..., 1:]
    radius = (low + high + x * (high - low)) / 2
    weight = weight * radius / (radius @ weight)[..., np.newaxis]
    # The true separations, in Mpc, are indexed [group, annulus, node in the annulus, pi].
    at_z, stretch_r, stretch_pi = np.reshape([z, across, along], (3, -1, 1, 1, 1))
    pi = stretch_pi * midpoints(_PI_EDGES)
    r = np.hypot(stretch_r * radius[..., np.newaxis], pi)
    multipoles = [table.at(each, at_z, r) for each in table.multipoles]
    density, mu2, _, mu4 = redshift_space_terms(multipoles, 1.0, 1.0, pi / r, pi / r, 1.0)
    r_h = r * universe.h0  # Mpc/h
    shape = scale_dependence(r_h, at_z)
    shape[0] -= 1
    halo_terms = density * [*shape, unequal_mass_term(r_h, at_z), error_shape(r_h)]
    terms = np.einsum("tgrap,gra->gtrp", [density, mu2, mu4, *halo_terms], weight)
    transform = 2 * np.diff(np.sin(np.outer(_PI_EDGES, k)), axis=0) / k
    # The infall term is the slope along pi of a flux of pairs, and is transformed by parts.
    flux = pi * (density + multipoles[1]) * density / 3
    flux = np.einsum("grap,gra->grp", flux, weight) / along[:, np.newaxis, np.newaxis]
    infall = flux @ (-2 * np.diff(np.cos(np.outer(_PI_EDGES, k)), axis=0))
    return {
        "spectra": np.concatenate([terms @ transform, infall[:, np.newaxis]], axis=1),
        "growth_rate": universe.growth_rate(z),
        "unit": 1 / (universe.h0 * along),
    }


class Terms(NamedTuple):
    """What multiplies each spectrum of `matter_spectra`, indexed [pair, point].

    The first three spectra are P, mu^2 P and mu^4 P. The next five are P times c_0 - 1, c_1, c_2, u
    and `error_shape`, which `halos/bias.py` explains.

    The last is for non-linear infall. In linear theory two halos approach at
    (b_a + b_b) f r xi_bar / 3, where xi_bar is the mean of matter's xi within r. Close pairs of
    N-body halos carry more flux than that, by the factor 1 + infall b_a b_b xi. The correlation in
    redshift space then gains infall b_a b_b (b_a + b_b) f d(pi xi_bar xi / 3) / d pi.
    """

    density: FloatArray
    mu2: FloatArray
    mu4: FloatArray
    c_0: FloatArray
    c_1: FloatArray
    c_2: FloatArray
    unequal_masses: FloatArray
    small_scale_error: FloatArray
    infall: FloatArray


class Response(NamedTuple):
    """A tracer's contrast over matter's: isotropic + radial mu^2 + kernel K + pull F."""

    isotropic: FloatArray
    radial: FloatArray
    kernel: FloatArray
    pull: FloatArray


def _kaiser_factors(a: Response, b: Response) -> FloatArray:
    """Return what multiplies P, mu^2 P and mu^4 P in the product of two responses."""
    mixed = a.isotropic * b.radial + b.isotropic * a.radial
    return np.array([a.isotropic * b.isotropic, mixed, a.radial * b.radial])


def _kernel_factors(a: Response, b: Response) -> FloatArray:
    """Return the rest of that product: K, F, K^2, K F and F^2, times P and then times mu^2 P."""
    of_density = [
        a.kernel * b.isotropic + b.kernel * a.isotropic,
        a.pull * b.isotropic + b.pull * a.isotropic,
        a.kernel * b.kernel,
        a.kernel * b.pull + b.kernel * a.pull,
        a.pull * b.pull,
    ]
    of_mu2 = [a.kernel * b.radial + b.kernel * a.radial, a.pull * b.radial + b.pull * a.radial]
    return np.array([of_density, of_mu2 + 3 * [np.zeros_like(a.kernel)]])


@dataclass(frozen=True, eq=False)
class PairLayout:
    """Rows arranged as [pair of samples, annulus], with the pairs sorted into groups of two slices.

    `ends` has the two tracers of each pair, indexed [end, pair]. `group` goes with the pairs too,
    `z` and `r_edges` with the groups, and `pair` and `annulus` with the rows.
    """

    ends: IntArray
    group: IntArray
    z: FloatArray
    r_edges: FloatArray
    pair: IntArray
    annulus: IntArray


def pair_layout(
    samples: Sequence[Tracer], first: IntArray, second: IntArray, edges: FloatArray
) -> PairLayout:
    """Arrange rows, each of two samples and two transverse `edges`."""
    slices, ends = layers(samples), np.column_stack([first, second])
    labels, pair = np.unique(np.c_[slices[ends], ends], axis=0, return_inverse=True)
    groups, group = np.unique(labels[:, :2], axis=0, return_inverse=True)
    count = np.array([each.count for each in samples])
    summed_z = np.bincount(slices, count * [each.mean_z for each in samples])
    slice_z = summed_z / np.maximum(np.bincount(slices, count), 1)
    annulus, annuli = np.empty(len(first), dtype=np.int64), []
    for index in range(len(groups)):
        own = group[pair] == index
        distinct, annulus[own] = np.unique(edges[own], axis=0, return_inverse=True)
        annuli.append(distinct)
    most = max(map(len, annuli))
    r_edges = np.array([np.resize(each, (most, 2)) for each in annuli])
    z = slice_z[groups].mean(axis=1)
    return PairLayout(labels[:, 2:].T, group, z, r_edges, pair, annulus)


def _sum_terms(
    factors: FloatArray, responses: FloatArray, tables: FloatArray, group: IntArray, out: FloatArray
) -> None:
    """Do `PairSum._summed` in one pass, for `tables` indexed [point, group, term, annulus, k].

    The nine `Terms` are written out, so that the loop over k vectorises.
    """
    points, _, _, annuli, size = tables.shape
    for point in range(points):
        for pair in range(len(group)):
            f, t, r = factors[pair, point], tables[point, group[pair]], responses[point, pair]
            f0, f1, f2, f3, f4, f5, f6, f7, f8 = f[:9]
            for a in range(annuli):
                total = out[pair, point, a]
                for k in range(size):
                    first = f0 * t[0, a, k] + f1 * t[1, a, k] + f2 * t[2, a, k] + f3 * t[3, a, k]
                    others = f4 * t[4, a, k] + f5 * t[5, a, k] + f6 * t[6, a, k] + f7 * t[7, a, k]
                    total[k] = first + others + f8 * t[8, a, k]
                for k in range(r.shape[1]):
                    total[k] += r[0, k] * t[0, a, k] + r[1, k] * t[1, a, k]


@cache
def _compiled_sum() -> Callable[..., None]:
    """Return `_sum_terms` compiled. Only a batch of cosmologies needs it."""
    from clustercal.compiled import compiled  # Numba is slow to load.

    return compiled(_sum_terms)


class PairSum:
    """The spectrum along the line of sight of each pair of samples, in each annulus.

    `photometric` is the share of each sample that is placed by its photo-z.
    """

    def __init__(
        self, context: Context, name: str, layout: PairLayout, k: FloatArray, physics: Physics
    ) -> None:
        self.context, self.layout, self.k, self.physics = context, layout, k, physics
        self.trends, counts = trend_terms(context.data), [x.count for x in context.data.samples]
        self.centred_trends = self.trends - np.average(self.trends, axis=0, weights=counts)
        self.photometric = np.ones(len(self.trends))
        self.selected = int(np.searchsorted(k, SELECTION_K_MAX))
        ends = np.cumsum(2 * np.bincount(layout.group)).tolist()
        self.rows_of_group = list(map(slice, [0, *ends], ends))
        self.tables = context.per_cosmology(
            name,
            lambda universe: matter_spectra(universe, layout.z, layout.r_edges, k),
            self._for_pairs,
            signed=["spectra"],
            batched=True,
        )

    def _for_pairs(self, arrays: Arrays) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Index one cosmology's spectra by pair. A batch's stay [point, group, ...]."""
        spectra = arrays["spectra"]
        spectra = spectra[self.layout.group] if spectra.ndim == 4 else spectra
        growth_rate = np.atleast_2d(arrays["growth_rate"]).T[self.layout.group]
        return spectra, self.physics.rsd * growth_rate, arrays["unit"]

    def _of_tracers(self, point: Point, bias: FloatArray) -> list[FloatArray]:
        """Return b, boost b, pull, tidal, and what local selection adds to b: [point, tracer].

        Galaxies are not selected as clusters are, so for them all but b are 0.
        """
        boost, tidal = sample_boost(point, self.trends), sample_tidal(point, self.trends)
        pull = point.get(PHOTOZ_PULL) * self.photometric
        local = local_factor(point, self.centred_trends, 1 - self.photometric) - 1
        if galaxies := bias.shape[-1] - len(self.trends):
            of_clusters = np.atleast_2d(boost, pull, tidal, local)
            boost, pull, tidal, local = (np.pad(x, ((0, 0), (0, galaxies))) for x in of_clusters)
        return [np.atleast_2d(bias), boost * bias, pull, tidal, local * bias]

    def _responses(self, depth: FloatArray, factors: FloatArray) -> FloatArray:
        """Return what multiplies P and mu^2 P, indexed [point, pair, 2, k].

        `factors` are the `_kernel_factors`, indexed [point, pair, 2, 5].
        """
        phase = np.atleast_2d(depth)[..., np.newaxis] * self.k[: self.selected]
        kernel, pull = kernel_transform(phase), pull_transform(phase)
        shapes = np.stack([kernel, pull, kernel**2, kernel * pull, pull**2], axis=2)
        rows = factors.reshape(len(factors), -1, 5)
        total = np.empty((*rows.shape[:2], self.selected))
        for group, own in enumerate(self.rows_of_group):
            np.matmul(rows[:, own], shapes[:, group], out=total[:, own])
        return total.reshape(*factors.shape[:3], -1)

    def _summed(self, factors: FloatArray, responses: FloatArray, table: FloatArray) -> FloatArray:
        """Weigh each term by its `factors` [pair, point, term], and two by `responses` too."""
        if table.ndim == 5:
            total = np.empty((*factors.shape[:2], *table.shape[-2:]))
            table = np.broadcast_to(table, (factors.shape[1], *table.shape[1:]))
            inputs = map(np.ascontiguousarray, (factors, responses, table, self.layout.group))
            _compiled_sum()(*inputs, total)
            return total
        total = factors @ table.reshape(*table.shape[:2], -1)
        total = total.reshape(*factors.shape[:2], *table.shape[2:])
        if size := responses.shape[-1]:
            total[..., :size] += np.einsum("nptk,ptak->pnak", responses, table[:, :2, :, :size])
        return total

    def __call__(
        self, point: Point, bias: FloatArray, small_scale: FloatArray | None, *, linear: bool
    ) -> tuple[FloatArray, FloatArray]:
        """Return the spectra [pair, point, annulus, k], and a factor on the whole correlation.

        The factor, [pair, point, annulus], is for selection beyond linear order. One point gives
        length 1 on that axis.

        `bias` may go on to galaxies. `small_scale` is then each pair's own error, indexed
        [pair, point]. `linear` includes the terms of linear bias, which w(theta) has from its exact
        projection instead.

        Notes
        -----
        For tracers a and b the spectrum is the product of their two `Response`s times P, plus
        b_a b_b P [c_0 - 1 + c_1 x + c_2 x^2 + u (nu_a - nu_b)^2 + small_scale e], plus the infall
        term of `Terms`. Here nu is the peak height of halos of that bias, x is the pair's mean nu
        less `PIVOT_PEAK_HEIGHT`, and e is `error_shape`. The factor is 1 + coupling D, for the
        `_overdensity` D.
        """
        layout, (table, growth_rate, unit) = self.layout, self.tables(point.cosmology)
        depth = kernel_depth(point, layout.z, self.context.data.proxy.pivot_z) * unit
        error = point.get(SMALL_SCALE_ERROR) if small_scale is None else small_scale[:1].T
        # A batch may vary any one of these, and all must then have its axis of points.
        *of_tracers, error, infall, _ = np.broadcast_arrays(
            *self._of_tracers(point, bias), error, point.get(INFALL), depth[..., :1]
        )
        # Each is now indexed [end of the pair, pair, point].
        bias, kernel, pull, tidal, local = np.transpose(of_tracers, (0, 2, 1))[:, layout.ends]
        a, b = map(Response, bias + local - tidal / 3, growth_rate + tidal, kernel, pull)
        kaiser = _kaiser_factors(a, b)
        if not linear:
            kaiser[0] -= bias[0] * bias[1]
            kaiser[1] -= (bias[0] + bias[1]) * growth_rate
            kaiser[2] -= growth_rate**2

        nu_a, nu_b = peak_height_of(of_tracers[0].T)[layout.ends]
        nu_offset, both = (nu_a + nu_b) / 2 - PIVOT_PEAK_HEIGHT, bias[0] * bias[1]
        halos = both * self.physics.scale_dependence
        terms = Terms(
            density=kaiser[0],
            mu2=kaiser[1],
            mu4=kaiser[2],
            c_0=halos,
            c_1=halos * nu_offset,
            c_2=halos * nu_offset**2,
            unequal_masses=halos * (nu_a - nu_b) ** 2,
            small_scale_error=both * (error.T[0] if small_scale is None else small_scale),
            infall=infall.T[0] * halos * (bias[0] + bias[1]) * growth_rate,
        )
        responses = np.empty((*both.T.shape, 2, 0))
        if kernel.any() or pull.any():
            responses = self._responses(depth, _kernel_factors(a, b).transpose(3, 2, 0, 1))
        spectra = self._summed(np.stack(terms, axis=-1), responses, table)
        coupling = np.ravel(point.get(WING_COUPLING)) * self.physics.scale_dependence
        return spectra, 1 + coupling[:, np.newaxis] * self._overdensity(kernel, depth, table)

    def _overdensity(self, kernel: FloatArray, depth: FloatArray, table: FloatArray) -> FloatArray:
        """Return the overdensity that selection adds about a pair: [pair, point, annulus].

        Notes
        -----
        A cluster with the response e = boost b to the finder's column has e w_p(R) more matter at
        a distance R from it, where w_p is matter's projected correlation. That is spread over the
        kernel, a parabola whose height in the middle is 3 / (4 depth). Denser regions cluster more.
        """
        group, projected = self.layout.group, table[..., 0, :, 0]
        projected = projected[:, np.newaxis] if table.ndim == 4 else projected.swapaxes(0, 1)[group]
        height = 3 / (4 * np.atleast_2d(depth).T[group])
        return (kernel.sum(axis=0) * height)[..., np.newaxis] * projected


class AngularTerms:
    """What selection and the scale dependence of bias add to some rows of w(theta).

    The slices are hardly deeper than the finder's kernel, so the boost of w is less than
    (1 + boost)^2, and some of it goes into the correlation between slices.
    """

    def __init__(self, context: Context, name: str, rows: Correlations, physics: Physics) -> None:
        samples = context.data.tracers
        shells, slices = [radial_shells(each.window) for each in samples], layers(samples)
        # Pairs go as the square of the window, and the projected correlation about as 1 / R. So a
        # slice turns angles into R at the harmonic mean of its pairs' distances.
        squares = np.array([[s.share @ s.share, s.share @ (s.share / s.chi)] for s in shells])
        count = np.array([each.count for each in samples])
        pairs, over_chi = (np.bincount(slices, count * each)[slices] for each in squares.T)
        distance = np.sqrt((pairs / over_chi)[rows.first] * (pairs / over_chi)[rows.second])
        angles = [rows.theta_min, rows.theta_max] if physics.bin_average else 2 * [rows.theta]
        self.layout = pair_layout(samples, rows.first, rows.second, (distance * angles).T)
        reach = max(s.edges[-1] for s in shells) - min(s.edges[0] for s in shells)
        k, step = wavenumbers(context, reach, SELECTION_K_MAX)
        self.spectra = PairSum(context, name, self.layout, k, physics)
        windows = np.array([each.transform(k, physics.photoz) for each in shells])
        first, second = windows[self.layout.ends]
        self.weights = step * (first * second.conj()).real[:, np.newaxis, :, np.newaxis]

    def __call__(
        self, w: FloatArray, point: Point, bias: FloatArray, small_scale: FloatArray | None = None
    ) -> FloatArray:
        """Return w in each row, on the last axis, given its linear part `w`."""
        spectra, factor = self.spectra(point, bias, small_scale, linear=False)
        rows = self.layout.pair, slice(None), self.layout.annulus
        w = (w + (spectra @ self.weights)[..., 0][rows].T) * factor[rows].T
        return w if point.is_batch or bias.ndim > 1 else w[0]
