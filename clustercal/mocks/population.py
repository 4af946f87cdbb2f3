"""A mock's clusters: their number, bias and Delta, and the richness that a finder counts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.integrate import quad
from scipy.interpolate import RectBivariateSpline
from scipy.special import gammainc, gammaincc, gammainccinv

from clustercal.arrays import BoolArray, FloatArray, IntArray
from clustercal.cosmology.universe import Universe
from clustercal.data import Nodes
from clustercal.data.samples import PIVOT_RICHNESS, PIVOT_Z
from clustercal.errors import InputError
from clustercal.halos.bias import HALO_BIAS_MODELS, PEAK_HEIGHT_RANGE, halo_pair_ratio
from clustercal.halos.mass_function import MASS_FUNCTIONS, mass_nodes
from clustercal.halos.variance import COLLAPSE_THRESHOLD
from clustercal.mocks.field import Draws, Field
from clustercal.mocks.settings import Counting, MockSettings, Schechter
from clustercal.parameters import ASSEMBLY_BIAS, B_SCALING, MASS_RICHNESS
from clustercal.selection import richness_mass
from clustercal.selection.binning import mass_weights
from clustercal.selection.mass_richness import bias_at_point, cluster_sum, power_law_terms
from clustercal.selection.richness import RICHNESS_MODELS

# --------------------------------------------------------------------------------------------------
# What a mock's clusters are like: their number, bias and Delta.

# A function of richness and true redshift, whose arguments broadcast.
OfCluster = Callable[[FloatArray, FloatArray], FloatArray]

RICH = 20.0  # The richness above which clusters are fitted, and [richness] density counts them.
_DELTA_LIMIT = 4.0  # standard deviations; it keeps every radius positive


def schechter_density(model: Schechter) -> OfCluster:
    """Return the number of clusters per comoving Mpc^3 and unit of ln(richness).

    Notes
    -----
    It goes as richness^slope exp(-richness / cutoff) (1 + z)^evolution. `density` is its integral
    above a richness of 20, at z = 0.25.
    """

    def shape(richness: FloatArray) -> FloatArray:
        return richness**model.slope * np.exp(-richness / model.cutoff)

    above = quad(lambda x: shape(np.exp(x)), np.log(RICH), np.log(max(model.range[1], 2 * RICH)))[0]
    return lambda richness, z: (
        model.density / above * shape(richness) * ((1 + z) / (1 + PIVOT_Z)) ** model.evolution
    )


def tabulated(richness: FloatArray, z: FloatArray, table: FloatArray) -> OfCluster:
    """Interpolate a table indexed [richness, z]."""
    spline = RectBivariateSpline(np.log(richness), z, table, kx=1, ky=1)
    return lambda richness, z: spline.ev(np.log(richness), z)


def model_bias(settings: MockSettings, universe: Universe) -> OfCluster:
    """Return the mean bias at fixed richness and redshift: Baxter et al. (2016), Eq. 38."""
    halo_bias = HALO_BIAS_MODELS[settings.mock.halo_bias.lower()]

    def mean_bias(richness: FloatArray, z: FloatArray) -> FloatArray:
        richness, z = np.broadcast_arrays(richness, z)
        # One sample of one cluster, with the others on the axis that points of a chain take.
        one = cluster_sum([Nodes(np.ones(1), np.zeros(1), np.ones(1), np.zeros(1))])
        each = replace(one, richness=richness[..., np.newaxis], z=z[..., np.newaxis])
        bias = bias_at_point(each, lambda ln_m: halo_bias(universe, ln_m, each.z), settings.point)
        return bias[..., 0]

    return mean_bias


class HaloMeans(NamedTuple):
    """The density of halos, as in `schechter_density`, and means over them: [richness, z].

    The powers of the peak height nu, times the bias, are for its scale dependence.
    """

    density: FloatArray
    bias: FloatArray
    mass: FloatArray
    ln_mass: FloatArray
    ln_mass_squared: FloatArray
    bias_nu: FloatArray
    bias_nu_squared: FloatArray


def forward_halos(
    settings: MockSettings, universe: Universe, richness: FloatArray, z: FloatArray
) -> HaloMeans:
    """Return the halos that the forward model gives each richness."""
    mock, point, ln_mass = settings.mock, settings.point, mass_nodes(1e11, 2e16, 0.03)
    halo_bias = HALO_BIAS_MODELS[mock.halo_bias.lower()]
    arrays = richness_mass.halo_arrays(universe, z, ln_mass, halo_bias)
    halos = richness_mass.halos_from(arrays, z, ln_mass, MASS_FUNCTIONS[mock.mass_function.lower()])
    model = RICHNESS_MODELS[mock.richness_model.lower()]
    observable = model.distribution(halos.table, *point.each(model.parameters))
    factor = richness_mass.mass_function_factor(halos.table, point)
    halos = replace(halos, number=halos.number * factor)
    density = richness_mass.density_at(halos, observable, richness)
    bias = (1 + point.get(B_SCALING)) * halos.bias
    nu = np.clip(COLLAPSE_THRESHOLD / halos.table.sigma, *PEAK_HEIGHT_RANGE)
    values = np.broadcast_arrays(
        bias, np.exp(ln_mass), ln_mass, ln_mass**2, bias * nu, bias * nu**2
    )
    means = mass_weights(observable, halos.number, richness) @ np.stack(values, axis=-1)
    return HaloMeans(density.T, *means.T)


def pair_ratio(
    halos: HaloMeans, number: FloatArray, z: float
) -> Callable[[FloatArray], FloatArray]:
    """Return the mean of `halo_pair_ratio` over pairs, given the `number` at each table node."""
    mean, square = (
        np.sum(number * each) / np.sum(number * halos.bias)
        for each in (halos.bias_nu, halos.bias_nu_squared)
    )
    # The ratio is quadratic, so two peak heights with the right mean and variance stand for all.
    heights = mean + np.sqrt(square - mean**2) * np.array([-1, 1])
    return lambda r_mpc_over_h: np.mean(
        [halo_pair_ratio(r_mpc_over_h, z, one, two) for one in heights for two in heights], axis=0
    )


def draw_delta(settings: MockSettings, draws: Draws) -> FloatArray:
    """Draw member concentrations, whose mean is zero at every richness and redshift."""
    return settings.members.delta_scatter * draws.normal().clip(-_DELTA_LIMIT, _DELTA_LIMIT)


def delta_factor(settings: MockSettings, delta: FloatArray) -> FloatArray:
    """Return a cluster's bias over the mean at its richness and redshift.

    Notes
    -----
    It is 1 + c1 Delta / (1 - c1 <Delta>), where <Delta> is the mean member concentration of
    clusters selected by mass alone: Baxter et al. (2016), Eqs. 23 and 27.
    """
    mean_delta, c1 = settings.point.each(ASSEMBLY_BIAS)
    return 1 + delta * c1 / (1 - c1 * mean_delta)


# --------------------------------------------------------------------------------------------------
# Richness counted along the line of sight, and the masses and boost that come of it.
#
# A finder cannot tell a halo's members from the galaxies of a group in front or behind. The groups
# lie in the field's peaks. A halo in a long overdense region is likelier to have one in its
# cylinder, and so to cross a richness edge; nothing here puts in the boost that results.
#
# Two choices keep the mock's unphysical three-point function out of its two-point one. A halo gains
# one group at most. And a halo that is itself in a peak has the mean chance: to count its own peak
# would select such halos, and raise the bias at fixed mass by a fifth.

# Each kernel's reach in units of the depth, and its shape over -1 to 1. All have the same rms.
_KERNELS: dict[str, tuple[float, Callable[[FloatArray], FloatArray]]] = {
    "parabola": (1.0, lambda x: 1 - x**2),
    "gaussian": (3.5 / 5**0.5, lambda x: np.exp(-((3.5 * x) ** 2) / 2)),
    "tophat": (0.6**0.5, np.ones_like),
}
# Mpc. So much peak on one line of sight is rare enough that chances above 1 lose 1% of the groups.
_LONGEST_IN_PEAKS = 30.0


@dataclass(frozen=True, eq=False)
class Finder:
    """A finder's cylinder: steps along the line of sight in comoving Mpc, and their weights."""

    counting: Counting
    steps: FloatArray
    weights: FloatArray

    @property
    def reach(self) -> float:
        """The farthest that it looks."""
        return float(self.steps[-1])


def plan_finder(counting: Counting, h0: float, cell: float) -> Finder:
    """Sample the kernel at least once in each cell."""
    reach, shape = _KERNELS[counting.kernel]
    reach *= counting.depth / h0
    count = max(int(2 * reach / cell) + 1, 32)
    x = (2 * np.arange(count) + 1) / count - 1
    return Finder(counting, reach * x, shape(x) / shape(x).sum())


def check_fraction(finder: Finder, field: Field) -> None:
    """Refuse so many groups that the chance of one would often exceed 1, and weaken the boost."""
    length = (finder.steps[1] - finder.steps[0]) / finder.weights.max()
    if finder.counting.fraction > (limit := field.filling * length / _LONGEST_IN_PEAKS):
        raise InputError(
            f"[counting] fraction must be below {limit:.2g} with this depth and peaks of bias "
            f"{field.bias:.1f}. Lower it, and raise [counting] gain for a larger boost."
        )


def own_richness_nodes(counting: Counting, observed: FloatArray) -> FloatArray:
    """Return a grid that starts far below any halo that a group brings into the catalogue."""
    return np.geomspace(observed[0] / (1 + counting.gain) / 4, observed[-1], 512)


def chance_to_reach(counting: Counting, own: FloatArray, poorest: float) -> FloatArray:
    """Return the chance that a halo with a group in its cylinder gets into the catalogue.

    Notes
    -----
    The group adds a Poisson number of galaxies. Richness is not whole, so the gamma distribution
    with the same mean and variance stands for that.
    """
    return gammaincc(counting.gain * own, np.maximum(poorest - own, 0))


def count_peaks(finder: Finder, field: Field, peaks: IntArray, places: FloatArray) -> FloatArray:
    """Return the kernel-weighted count of peaks along each line of sight, over its mean."""
    box = field.box
    in_peak = np.zeros(box.shape, bool)
    in_peak[tuple(peaks)] = True
    outward = box.outward(places) / box.cell
    count = np.zeros(places.shape[1])
    for step, weight in zip(finder.steps, finder.weights, strict=True):
        count += weight * in_peak[tuple((places + step * outward).astype(np.intp))]
    return count / field.filling


def draw_gains(
    counting: Counting, own: FloatArray, poorest: float, count: FloatArray, draws: Draws
) -> FloatArray:
    """Return the richness that each halo gains. They were thinned by `chance_to_reach` already."""
    has_group: BoolArray = draws.uniform() < counting.fraction * count
    above = draws.uniform() * chance_to_reach(counting, own, poorest)
    gains = np.zeros(len(own))
    gains[has_group] = gammainccinv(counting.gain * own[has_group], above[has_group])
    return gains


def _transfers(counting: Counting, own: FloatArray, observed: FloatArray) -> list[FloatArray]:
    """Return what takes a density per ln(richness) from own to observed, without and with a group.

    Each is a matrix indexed [observed, own].
    """
    step = np.log(own[1] / own[0])
    ratio = observed[:, np.newaxis] / own
    alone = np.maximum(1 - np.abs(np.log(ratio)) / step, 0)
    more, less = (
        gammainc(counting.gain * own, np.maximum(own * (ratio - np.exp(side * step / 2)), 0))
        for side in (-1, 1)
    )
    return [alone, ratio * (more - less)]


def as_observed(
    counting: Counting, halos: HaloMeans, own: FloatArray, observed: FloatArray
) -> HaloMeans:
    """Turn means at the halos' own richness into means at the observed one."""
    alone, with_group = _transfers(counting, own, observed)
    transfer = alone + counting.fraction * (with_group - alone)
    density = transfer @ halos.density + 1e-300
    return HaloMeans(density, *(transfer @ (halos.density * each) / density for each in halos[1:]))


def selection_bias(
    counting: Counting, halos: HaloMeans, own: FloatArray, observed: FloatArray, peaks: FloatArray
) -> FloatArray:
    """Return boost times b at each observed richness and z, given the peaks' bias B at each z.

    Notes
    -----
    Of the halos with bias b, the share 1 - b / B lie outside peaks. Each of those has a group in
    its cylinder with the chance `fraction` (1 + B delta), where delta is the matter contrast
    averaged over the finder's kernel. So their number at a given richness responds to delta.
    """
    alone, with_group = _transfers(counting, own, observed)
    response = (with_group - alone) @ (halos.density * np.maximum(peaks - halos.bias, 0))
    return counting.fraction * response / as_observed(counting, halos, own, observed).density


def observed_truth(
    seen: HaloMeans, boost: FloatArray, richness: FloatArray, z: FloatArray, number: FloatArray
) -> dict[str, float]:
    """Return what a fit should find, from the mean catalogue's tables and `number` at each node.

    ln A is the value at the pivot, or is carried there by the slopes from the tables' nearest edge.
    The rest are least-squares power laws and means, weighted as the clustering signal is.
    """
    weight = number * seen.bias**2
    terms = power_law_terms(richness[:, np.newaxis], z)
    root = np.sqrt(weight / weight.sum()).reshape(-1, 1)

    solve = np.linalg.pinv(terms.reshape(-1, 3) * root) * root.T
    ln_mass = np.log(np.maximum(seen.mass, 1))
    slopes = (solve @ ln_mass.ravel())[1:]
    # The relation curves, so that its power law is some 0.02 too low at the pivot.
    amplitude = tabulated(richness, z, ln_mass - terms[..., 1:] @ slopes)
    # The boost can reach zero, so its power law is taken to first order.
    at_pivot, *rises = solve @ boost.ravel()
    trend = [at_pivot, *np.divide(rises, at_pivot)]
    variance = np.average(seen.ln_mass_squared - seen.ln_mass**2, weights=weight)
    ln_a = amplitude(np.array(PIVOT_RICHNESS), np.array(PIVOT_Z))
    keys = [each.column for each in MASS_RICHNESS]
    keys += [f"selection_bias--{name}" for name in ("boost", "richness_slope", "z_slope")]
    values = map(float, [ln_a, *slopes, np.sqrt(variance), *trend])
    return dict(zip(keys, values, strict=True)) | {"projection--f": 0.0}
