"""What rows with galaxies need: their bias, motions and photo-z errors, and magnification."""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np

from clustercal import parameters
from clustercal.arrays import FloatArray, midpoints
from clustercal.cosmology.correlation import correlation_table
from clustercal.cosmology.universe import HUBBLE_DISTANCE, SPEED_OF_LIGHT, Cosmology, Universe
from clustercal.data import DataSet
from clustercal.data.samples import fiducial_distance, fiducial_slope
from clustercal.parts import Context, Point
from clustercal.selection.boost import clustered_pairs
from clustercal.statistics.base import PhotozCases, photoz_scales
from clustercal.statistics.lensing import mean_radius
from clustercal.statistics.pair_sum import PairLayout, RadialShells
from clustercal.statistics.projection import angular_nodes, redshift_range

_LENSING_RADII = np.geomspace(0.1, 1500, 80)  # Mpc
_LENS_PLANES = 400  # Even in z, from 0 to the farthest source.
# The relative error allowed to a surrogate of the magnification, a small part of any row.
_LENSING_TOLERANCE = 0.05
_SCALES = 6  # Factors on each tracer's photo-z errors. A table of w(theta) has their square.

# Gives the correlations that lensing makes for unit bias and slope, indexed [..., term, row].
LensingTerms = Callable[[Cosmology | Universe], FloatArray]


def galaxy_parameters(data: DataSet) -> tuple[parameters.Parameter, ...]:
    """Return the parameters that the galaxies of a data set bring, if it has any."""
    if not data.galaxies:
        return ()
    matters = {
        parameters.GALAXY_PHOTOZ_SCALE: any(each.is_photometric for each in data.galaxies),
        parameters.DISPERSION: data.line_of_sight is not None,
    }
    others = [each for each in parameters.GALAXIES if matters.get(each, True)]
    return (*(parameters.galaxy_bias(each.name) for each in data.galaxies), *others)


def joint_photoz_scales(context: Context) -> PhotozCases:
    """Return `photoz_scales` for every two factors, of clusters and galaxies: [case, tracer]."""
    ours, blend_ours = photoz_scales(context, parameters.PHOTOZ_SCALE, _SCALES)
    theirs, blend_theirs = photoz_scales(context, parameters.GALAXY_PHOTOZ_SCALE, _SCALES)

    def weights(point: Point) -> FloatArray:
        grid = blend_ours(point)[..., np.newaxis] * blend_theirs(point)[..., np.newaxis, :]
        return grid.reshape(*grid.shape[:-2], -1)

    return _of_tracers(context.data, np.array(list(product(ours, theirs)))), weights


def _of_tracers(data: DataSet, values: FloatArray) -> FloatArray:
    """Give a column for the clusters, and one for the galaxies, to each of their samples."""
    return np.repeat(values, [len(data.samples), len(data.galaxies)], axis=1)


def _columns(values: list[FloatArray | float]) -> FloatArray:
    """Put numbers, or the columns of a batch, side by side: [point, value]."""
    return np.hstack(np.broadcast_arrays(*map(np.atleast_2d, values)))


class GalaxyTerms:
    """The galaxies' part in each pair of tracers. Arrays are indexed [pair, point, ...]."""

    def __init__(self, data: DataSet, layout: PairLayout, lensing: LensingTerms) -> None:
        self.data, self.lensing, self.ends_of_rows = data, lensing, layout.ends[:, layout.pair]
        self.biases = [parameters.galaxy_bias(each.name) for each in data.galaxies]
        is_galaxy = layout.ends >= len(data.samples)
        self.kind = is_galaxy.sum(axis=0)
        z = np.array([each.mean_z for each in data.tracers])[layout.ends]
        # The variance of a pair's separation, in Mpc^2, for galaxies that move at 1 km/s.
        self.variance = np.sum(is_galaxy * ((1 + z) * fiducial_slope(z) / SPEED_OF_LIGHT) ** 2, 0)

    def bias(self, point: Point, of_clusters: FloatArray) -> FloatArray:
        """Return the bias of every tracer, indexed [point, tracer]."""
        parts = np.atleast_2d(of_clusters), _columns(point.each(self.biases))
        size = max(map(len, parts))
        return np.hstack([np.broadcast_to(each, (size, each.shape[1])) for each in parts])

    def small_scale(self, point: Point) -> FloatArray:
        """Return the fractional error at 8 Mpc/h. That of the cross-correlation is its own."""
        own, theirs, cross = point.each(
            (
                parameters.SMALL_SCALE_ERROR,
                parameters.GALAXY_SMALL_SCALE,
                parameters.CROSS_SMALL_SCALE,
            )
        )
        return _columns([own, (own + theirs) / 2 + cross, theirs]).T[self.kind]

    def correlation(self, point: Point) -> FloatArray:
        """Return the factor from unclustered entries, and from the coefficient of correlation."""
        clustered = clustered_pairs(point)
        crossed = np.sqrt(clustered) * point.get(parameters.CROSS_CORRELATION)
        return _columns([clustered, crossed, 1.0]).T[self.kind]

    def damping(self, point: Point, k: FloatArray) -> FloatArray:
        """Return the factor from the galaxies' random motions and imperfect correlation."""
        variance = np.outer(self.variance, point.get(parameters.DISPERSION) ** 2)[..., np.newaxis]
        return self.correlation(point)[..., np.newaxis] * np.exp(-variance * k**2 / 2)

    def magnification(self, point: Point, bias: FloatArray) -> FloatArray:
        """Return what lensing adds to each row, indexed [point, row], given each tracer's bias.

        Notes
        -----
        A tracer's contrast gains C kappa, where kappa is the convergence and C = 5 s - 2 for number
        counts of slope s. So the correlation of a and b gains
        b_a C_b <delta kappa> + C_a b_b <kappa delta> + C_a C_b <kappa kappa>.
        """
        slopes = _columns(
            point.each((parameters.CLUSTER_MAGNIFICATION, parameters.GALAXY_MAGNIFICATION))
        )
        slope, (a, b) = _of_tracers(self.data, slopes), self.ends_of_rows
        delta_kappa, kappa_delta, *kappa_kappa = np.moveaxis(self.lensing(point.cosmology), -2, 0)
        added = bias[:, a] * slope[:, b] * delta_kappa + slope[:, a] * bias[:, b] * kappa_delta
        if kappa_kappa:  # xi(R, pi) leaves it out.
            added = added + slope[:, a] * slope[:, b] * kappa_kappa[0]
        return added


def _lensing_strength(universe: Universe, z: FloatArray) -> FloatArray:
    """Return 3/2 Omega_m (H_0 / c)^2 (1 + z), in 1 / Mpc^2."""
    return 1.5 * universe.omega_m * (universe.h0 / HUBBLE_DISTANCE) ** 2 * (1 + z)


def _per_cosmology(
    context: Context,
    name: str,
    compute: Callable[[Universe], FloatArray],
    weigh: Callable[..., Any],
) -> LensingTerms:
    return context.per_cosmology(
        name,
        lambda universe: {"table": compute(universe)},
        lambda arrays: weigh(arrays["table"]),
        tolerance=_LENSING_TOLERANCE,
        signed=["table"],
        batched=True,
    )


def lensing_in_angle(context: Context) -> LensingTerms:
    """Return <delta kappa>, <kappa delta> and <kappa kappa> in the rows of w(theta) with galaxies.

    Notes
    -----
    In Limber's approximation each is the integral over distance of two kernels times the projected
    correlation of matter. That of convergence is 3/2 Omega_m (H_0 / c)^2 (1 + z) chi times the mean
    of 1 - chi / chi_source over the sources behind (Bartelmann & Schneider 2001).
    """
    rows, windows = context.data.require("galaxy_wtheta"), [x.window for x in context.data.tracers]
    edges = np.linspace(0, redshift_range(windows)[1], _LENS_PLANES + 1)
    z, a, b = midpoints(edges), rows.first, rows.second
    share = np.array([np.diff(each.cumulative(edges)) for each in windows])
    theta, weight = angular_nodes(np.c_[rows.theta_min, rows.theta_max], bin_average=True)

    def compute(universe: Universe) -> FloatArray:
        chi, width = universe.distance(z), np.diff(universe.distance(edges))
        efficiency = share @ np.maximum(1 - chi / chi[:, None], 0)
        lensing = _lensing_strength(universe, z) * chi * efficiency
        table = correlation_table(universe, 0.0, float(edges[-1]))
        projected = table.at(table.projected, z[:, None], theta[:, None] * chi[:, None])
        kernels = share[a] * lensing[b], lensing[a] * share[b], lensing[a] * lensing[b] * width
        return np.vecdot(kernels, np.vecdot(weight[:, None], projected))

    return _per_cosmology(context, "angular_magnification", compute, np.asarray)


def lensing_in_separation(context: Context, shells: list[RadialShells]) -> LensingTerms:
    """Return the first two terms in the rows of xi(R, pi): the nearer tracer magnifies the farther.

    Notes
    -----
    For tracers at distances near < far, <delta kappa> is 3/2 Omega_m (H_0 / c)^2 (1 + z) near
    (far - near) / far times the projected correlation w_p of matter at the nearer (Hui, Gaztanaga &
    LoVerde 2007). <kappa kappa> is left out: it is nearly the same at every pi, and far smaller
    than the mask term, which takes it.
    """
    data = context.data
    rows, z = data.require("line_of_sight").rows, np.array([x.mean_z for x in data.tracers])
    # [term, row, radius], and the tracer at whose redshift each term has its lens.
    weights = np.zeros((2, len(rows.xi), len(_LENSING_RADII)))
    lens = np.array([rows.first, rows.second])
    radius = mean_radius(rows.r_min, rows.r_max)
    labels = np.c_[rows.first, rows.second, rows.pi_min, rows.pi_max]
    cells, cell = np.unique(labels, axis=0, return_inverse=True)
    step = np.log(_LENSING_RADII[1] / _LENSING_RADII[0])
    for index, (a, b, low, high) in enumerate(cells):
        own, sides = cell == index, _lens_geometry(shells[int(a)], shells[int(b)], low, high)
        for term, (kernel, shrink) in enumerate(sides):
            steps = np.log(np.divide.outer(radius[own] * shrink, _LENSING_RADII)) / step
            weights[term, own] = kernel * np.maximum(1 - np.abs(steps), 0)

    def compute(universe: Universe) -> FloatArray:
        """Return `_lensing_strength` times w_p(R), in fiducial Mpc and indexed [tracer, R]."""
        table, at_z = correlation_table(universe, float(z.min()), float(z.max()) + 1e-3), z[:, None]
        across = universe.distance(at_z) / fiducial_distance(at_z)
        along = universe.distance_slope(at_z) / fiducial_slope(at_z)
        projected = table.at(table.projected, at_z, across * _LENSING_RADII)
        return _lensing_strength(universe, at_z) * along * projected

    return _per_cosmology(
        context, "magnification", compute, lambda table: np.vecdot(weights, table[..., lens, :])
    )


def _lens_geometry(
    a: RadialShells, b: RadialShells, low: float, high: float
) -> list[tuple[float, float]]:
    """Return a bin's mean near (far - near) / far, and the separation at the lens over R.

    First for the pairs in which `a` is the nearer, then for the others.
    """
    chi_a, chi_b = np.meshgrid(a.chi, b.chi, indexing="ij")
    near, far = np.minimum(chi_a, chi_b), np.maximum(chi_a, chi_b)
    width = max(np.diff(a.edges).max(), np.diff(b.edges).max())
    inside = np.diff(np.clip((np.array([low, high]) - (far - near)[..., None]) / width, -0.5, 0.5))
    pairs = inside[..., 0] * np.outer(a.share / a.chi, b.share / b.chi)
    kernel = pairs / (pairs.sum() + 1e-300) * near * (far - near) / far
    sides = kernel * (chi_a < chi_b) + 1e-300, kernel * (chi_a > chi_b) + 1e-300
    return [(x.sum(), np.average(np.sqrt(near / far), weights=x)) for x in sides]
