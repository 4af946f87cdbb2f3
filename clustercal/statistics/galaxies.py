"""What rows with galaxies need: their bias and motions, and magnification in xi(R, pi)."""

import numpy as np

from clustercal.arrays import Arrays, FloatArray
from clustercal.cosmology.correlation import correlation_table
from clustercal.cosmology.universe import HUBBLE_DISTANCE, SPEED_OF_LIGHT, Universe
from clustercal.data import DataSet
from clustercal.data.samples import fiducial_distance, fiducial_slope
from clustercal.parameters import (
    CLUSTER_MAGNIFICATION,
    CROSS_CORRELATION,
    CROSS_SMALL_SCALE,
    DISPERSION,
    GALAXIES,
    GALAXY_MAGNIFICATION,
    GALAXY_PHOTOZ_SCALE,
    GALAXY_SMALL_SCALE,
    SMALL_SCALE_ERROR,
    Parameter,
    galaxy_bias,
)
from clustercal.parts import Context, Point
from clustercal.selection.boost import clustered_pairs
from clustercal.statistics.pair_sum import PairLayout, RadialShells

_LENSING_RADII = np.geomspace(0.1, 1500, 80)  # Mpc


def galaxy_parameters(data: DataSet) -> tuple[Parameter, ...]:
    """Return the parameters that the galaxies of a data set bring, if it has any."""
    if not data.galaxies:
        return ()
    matters = {
        GALAXY_PHOTOZ_SCALE: any(each.is_photometric for each in data.galaxies),
        DISPERSION: data.line_of_sight is not None,
    }
    others = [each for each in GALAXIES if matters.get(each, True)]
    return (*(galaxy_bias(each.name) for each in data.galaxies), *others)


def _columns(values: list[FloatArray | float]) -> FloatArray:
    """Put numbers, or the columns of a batch, side by side: [point, value]."""
    return np.hstack(np.broadcast_arrays(*map(np.atleast_2d, values)))


class GalaxyTerms:
    """The galaxies' part in each pair of tracers. Arrays are indexed [pair, point, ...]."""

    def __init__(self, data: DataSet, layout: PairLayout) -> None:
        self.biases = [galaxy_bias(each.name) for each in data.galaxies]
        ends = np.array([layout.first, layout.second])
        is_galaxy = ends >= len(data.samples)
        self.kind = is_galaxy.sum(axis=0)
        z = np.array([each.mean_z for each in data.tracers])[ends]
        # The variance of a pair's separation, in Mpc^2, for galaxies that move at 1 km/s.
        self.variance = np.sum(is_galaxy * ((1 + z) * fiducial_slope(z) / SPEED_OF_LIGHT) ** 2, 0)

    def bias(self, point: Point, of_clusters: FloatArray) -> FloatArray:
        """Return the bias of every tracer, indexed [point, tracer]."""
        parts = np.atleast_2d(of_clusters), _columns(point.each(self.biases))
        size = max(map(len, parts))
        return np.hstack([np.broadcast_to(each, (size, each.shape[1])) for each in parts])

    def small_scale(self, point: Point) -> FloatArray:
        """Return the fractional error at 8 Mpc/h. That of the cross-correlation is its own."""
        own, theirs, cross = point.each((SMALL_SCALE_ERROR, GALAXY_SMALL_SCALE, CROSS_SMALL_SCALE))
        return _columns([own, (own + theirs) / 2 + cross, theirs]).T[self.kind]

    def correlation(self, point: Point) -> FloatArray:
        """Return the factor from unclustered entries, and from the coefficient of correlation."""
        clustered = clustered_pairs(point)
        crossed = np.sqrt(clustered) * point.get(CROSS_CORRELATION)
        return _columns([clustered, crossed, 1.0]).T[self.kind]

    def damping(self, point: Point, k: FloatArray) -> FloatArray:
        """Return the factor from the galaxies' random motions and imperfect correlation."""
        variance = np.outer(self.variance, point.get(DISPERSION) ** 2)[..., np.newaxis]
        return self.correlation(point)[..., np.newaxis] * np.exp(-variance * k**2 / 2)


def magnification_slopes(point: Point, data: DataSet) -> FloatArray:
    """Return each tracer's contrast per unit of convergence, indexed [point, tracer]."""
    slopes = _columns(point.each((CLUSTER_MAGNIFICATION, GALAXY_MAGNIFICATION)))
    return np.repeat(slopes, [len(data.samples), len(data.galaxies)], axis=1)


def lensing_strength(universe: Universe, z: FloatArray) -> FloatArray:
    """Return 3/2 Omega_m (H_0 / c)^2 (1 + z), in 1 / Mpc^2."""
    return 1.5 * universe.omega_m * (universe.h0 / HUBBLE_DISTANCE) ** 2 * (1 + z)


def _lensing_table(universe: Universe, z: FloatArray) -> Arrays:
    """Return `lensing_strength` times w_p(R), in fiducial Mpc and indexed [z, R]."""
    table = correlation_table(universe, float(z.min()), float(z.max()) + 1e-3)
    across = (universe.distance(z) / fiducial_distance(z))[:, np.newaxis]
    along = (universe.distance_slope(z) / fiducial_slope(z))[:, np.newaxis]
    z = z[:, np.newaxis]
    projected = table.at(table.projected, z, across * _LENSING_RADII)
    return {"table": lensing_strength(universe, z) * along * projected}


class Magnification:
    """What lensing adds to each row: the matter around the nearer tracer magnifies the farther.

    Notes
    -----
    A tracer's contrast gains C kappa, with C = 5 s - 2 for number counts of slope s. Two at
    distances near < far then correlate by b_near C_far 3/2 Omega_m (H_0 / c)^2 (1 + z) near
    (far - near) / far times the projected correlation of matter at the nearer (Hui, Gaztanaga &
    LoVerde 2007). The lensing of both by one foreground is nearly the same at every pi, and far
    smaller than the mask term, which takes it.
    """

    def __init__(self, context: Context, shells: list[RadialShells]) -> None:
        data = self.data = context.data
        rows, z = data.require("line_of_sight").rows, np.array([x.mean_z for x in data.tracers])
        self.ends = np.array([rows.first, rows.second])
        # [end that is the lens, row, radius]
        weights = np.zeros((2, len(rows.xi), len(_LENSING_RADII)))
        radius = 2 / 3 * (rows.r_max**3 - rows.r_min**3) / (rows.r_max**2 - rows.r_min**2)
        cells, cell = np.unique(
            np.c_[*self.ends, rows.pi_min, rows.pi_max], axis=0, return_inverse=True
        )
        step = np.log(_LENSING_RADII[1] / _LENSING_RADII[0])
        for index, (a, b, low, high) in enumerate(cells):
            own = np.flatnonzero(cell == index)
            for end, (kernel, shrink) in enumerate(
                _lens_geometry(shells[int(a)], shells[int(b)], low, high)
            ):
                steps = np.log(np.divide.outer(radius[own] * shrink, _LENSING_RADII)) / step
                weights[end, own] = kernel * np.maximum(1 - np.abs(steps), 0)
        self.unit = context.per_cosmology(
            "magnification",
            lambda universe: _lensing_table(universe, z),
            lambda arrays: np.vecdot(weights, arrays["table"][..., self.ends, :]),
            tolerance=0.05,
            signed=["table"],
            batched=True,
        )

    def __call__(self, point: Point, bias: FloatArray) -> FloatArray:
        """Return the addition, indexed [point, row], given each tracer's bias."""
        slope = magnification_slopes(point, self.data)
        terms = bias[:, self.ends] * slope[:, self.ends[::-1]] * self.unit(point.cosmology)
        return terms.sum(axis=1)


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
