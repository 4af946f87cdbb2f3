"""The matter of a mock: its density, its velocities, and the random numbers that sample it."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft
from scipy.ndimage import map_coordinates
from scipy.special import ndtri, owens_t, pdtr

from clustercal.arrays import BoolArray, FloatArray, IntArray
from clustercal.counting.points import mix_bits
from clustercal.errors import InputError

# --------------------------------------------------------------------------------------------------
# A density field on a lattice that can be sampled with an exactly linear bias.
#
# The cells where a Gaussian field is highest form "peaks". Points spread evenly over the peaks have
# the correlation function B^2 xi(r), by the choice of the Gaussian field's spectrum. A point that
# lies in a peak with probability b / B, and anywhere otherwise, then has the linear bias b.
#
# An exponential in place of the threshold would do the same, but its rare, huge densities make the
# amplitude scatter far more between realisations than that of real clusters does.

MAX_CELLS = 600_000_000  # The field then takes 2.4 GB, in single precision.
# Comoving Mpc left empty between opposite faces, which are neighbours in a periodic box.
_PADDING = 120.0
_SHORTEST_SIDE = 700.0  # Mpc. A smaller box would lack the long modes of xi.
_TRIAL_CELLS = 33  # along each side of the small lattice on which the peaks' filling is chosen
# The correlation coefficients of the Gaussian field at which the peaks' xi is tabulated.
_GAUSSIAN_CORRELATIONS = np.sin(np.linspace(-0.5, np.pi / 2, 4000))

Correlation = Callable[[FloatArray], FloatArray]
Flow = Callable[[FloatArray, FloatArray], FloatArray]


@dataclass(frozen=True, eq=False)
class Box:
    """A periodic lattice. The rows of `axes` are its directions, in equatorial coordinates."""

    axes: FloatArray
    corner: FloatArray
    shape: tuple[int, ...]
    cell: float

    @property
    def volume(self) -> float:
        """In comoving Mpc^3."""
        return float(np.prod(self.shape) * self.cell**3)

    def positions(self, places: FloatArray) -> FloatArray:
        """Turn places in cells, with shape (3, n), into positions about the observer."""
        return self.axes.T @ (self.corner[:, np.newaxis] + self.cell * places)

    def outward(self, places: FloatArray) -> FloatArray:
        """Return the unit vectors, in the box's own axes, from the observer to some places."""
        offsets = self.corner[:, np.newaxis] + self.cell * places
        return offsets / np.linalg.norm(offsets, axis=0)


def enclosing_box(directions: FloatArray, near: float, far: float, cell: float) -> Box:
    """Return a box around some unit vectors, with shape (3, n), between two distances."""
    axes = np.linalg.eigh(np.cov(directions))[1].T[::-1]
    # Which way an eigenvector points is up to the linear algebra library; a seed's mock is not.
    axes = axes * np.sign(axes @ [1.0, np.e, np.pi])[:, np.newaxis]
    along = np.hstack([near * axes @ directions, far * axes @ directions])
    sides = np.maximum(np.ptp(along, axis=1) + _PADDING, _SHORTEST_SIDE)
    shape = tuple(2 * fft.next_fast_len(int(side / cell / 2) + 1) for side in sides)
    if (cells := np.prod(shape, dtype=float)) > MAX_CELLS:
        raise InputError(
            f"The mock needs {cells:,.0f} cells of {cell:g} Mpc; the limit is {MAX_CELLS:,}. "
            "Raise [mock] cell, or narrow [mock] redshift or [region]."
        )
    middle = (along.min(axis=1) + along.max(axis=1)) / 2
    return Box(axes, middle - cell * np.array(shape) / 2, shape, cell)


@dataclass(frozen=True, eq=False)
class Field:
    """The recipe for peaks that fill the fraction `filling` of a box, and have the bias `bias`.

    `power` is the Gaussian field's spectrum over one octant of wavenumbers.
    """

    box: Box
    bias: float
    filling: float
    power: FloatArray

    def correlation(self, r: FloatArray) -> FloatArray:
        """Return the xi(r) that points of unit bias really have, averaged over directions.

        Points are even within cells, so theirs is the lattice's own, interpolated linearly.
        """
        gaussian = fft.idctn(self.power, type=1)
        lattice = np.interp(gaussian, _GAUSSIAN_CORRELATIONS, _peak_correlations(self.filling))
        mu = (np.arange(610) + 0.5) / 610
        phi = np.pi / 2 * (np.arange(610) * (5**0.5 - 1) / 2 % 1)
        directions = [mu, *np.sqrt(1 - mu**2) * np.array([np.cos(phi), np.sin(phi)])]
        places = [np.outer(r / self.box.cell, each) for each in directions]
        return map_coordinates(lattice, places, order=1).mean(axis=1) / self.bias**2


def _peak_correlations(filling: float) -> FloatArray:
    """Return the peaks' xi at each of a table of Gaussian correlations rho.

    Notes
    -----
    Two unit normals both exceed nu with probability P - 2 T(nu, sqrt((1 - rho) / (1 + rho))), where
    P is the probability for one and T is Owen's function.
    """
    rho = _GAUSSIAN_CORRELATIONS
    return (filling - 2 * owens_t(-ndtri(filling), np.sqrt((1 - rho) / (1 + rho)))) / filling**2 - 1


def _gaussian_power(
    xi: Correlation, bias: float, filling: float, cell: float, octant: tuple[int, ...]
) -> FloatArray:
    squares = sum(np.square(axis) for axis in np.ix_(*map(np.arange, octant)))
    r = cell * np.sqrt(np.maximum(np.arange(np.max(squares) + 1), 1))
    # Spreading points over cells adds cell^2 / 12 times the Laplacian, so take that off first.
    step = 0.15
    outer, inner = ((1 + s) * xi(r * (1 + s)) for s in (step, -step))
    target = xi(r) - cell**2 / 12 * (outer + inner - 2 * xi(r)) / (step * r) ** 2
    rho = np.interp(bias**2 * target, _peak_correlations(filling), _GAUSSIAN_CORRELATIONS)
    rho[0] = 1
    return fft.dctn(rho[squares], type=1)


def _mean_over_modes(power: FloatArray) -> float:
    """Return the variance of a field whose spectrum is given over one octant."""
    for _ in range(power.ndim):
        power = np.trapezoid(power) / (power.shape[-1] - 1)
    return float(power)


def plan_field(xi: Correlation, bias: float, box: Box) -> Field:
    """Return the field whose peaks have the correlation function bias^2 xi(r) beyond a cell or so.

    The variance in a cell is free. The smallest that a Gaussian field can give is taken, since
    rarer peaks scatter more.
    """
    for variance in xi(np.array([box.cell]))[0] * np.geomspace(1.5, 8, 36):
        filling = float(1 / (1 + bias**2 * variance))
        trial = _gaussian_power(xi, bias, filling, box.cell, (_TRIAL_CELLS,) * 3)
        if _mean_over_modes(np.maximum(-trial, 0)) < 5e-4:
            break
    octant = tuple(n // 2 + 1 for n in box.shape)
    power = np.maximum(_gaussian_power(xi, bias, filling, box.cell, octant), 0)
    return Field(box, bias, filling, power / _mean_over_modes(power))


def draw_peaks(field: Field, rng: np.random.Generator) -> IntArray:
    """Return the cells that lie in peaks, with shape (3, n)."""
    shape = field.box.shape
    amplitude = np.sqrt(field.power * np.prod(shape) / 2).astype(np.float32)
    # The inverse real transform keeps only the Hermitian half of these two planes.
    amplitude[..., [0, -1]] *= np.sqrt(2)
    modes = rng.standard_normal((*shape[:2], shape[2] + 2), np.float32).view(np.complex64)
    rows, columns = (np.minimum(np.arange(n), n - np.arange(n)) for n in shape[:2])
    for plane, row in zip(modes, rows, strict=True):
        plane *= amplitude[row, columns]
    modes = fft.ifftn(modes, axes=(0, 1), overwrite_x=True)
    threshold = np.float32(-ndtri(field.filling))
    high = np.array([fft.irfft(plane) > threshold for plane in modes])
    return np.array(np.unravel_index(np.flatnonzero(high), shape))


def _matter_modes(field: Field, peaks: IntArray) -> tuple[NDArray[Any], tuple[NDArray[Any], ...]]:
    """Return the peaks' counts in cells twice as wide as modes over k^2, and the three parts of k.

    k is in cycles for each wide cell. Flows and tides are smooth, so such cells serve.
    """
    shape = tuple(n // 2 for n in field.box.shape)
    counts = np.bincount(np.ravel_multi_index(tuple(peaks // 2), shape), minlength=np.prod(shape))
    modes = fft.rfftn(counts.reshape(shape).astype(np.float32))
    axes = [fft.fftfreq(n)[:kept] for n, kept in zip(shape, modes.shape, strict=True)]
    frequencies: tuple[NDArray[Any], ...] = np.ix_(*(each.astype(np.float32) for each in axes))
    squared = sum(np.square(each) for each in frequencies)
    modes /= np.where(squared > 0, squared, np.inf)
    # Undo the smoothing by the cells and the interpolation, but not where aliases dominate.
    for each in frequencies:
        modes /= np.maximum(np.sinc(each) ** 3, 0.7)
    return modes, frequencies


def _in_wide_cells(grid: NDArray[Any], places: FloatArray) -> FloatArray:
    return map_coordinates(grid, places / 2 - 0.5, order=1, mode="grid-wrap")


def radial_displacement(field: Field, peaks: IntArray) -> Flow:
    """Return the linear displacement in Mpc, at places in cells and along unit vectors there.

    Notes
    -----
    Its divergence is minus the matter contrast, which is that of the peaks over their bias.
    """
    box, (modes, frequencies) = field.box, _matter_modes(field, peaks)
    shape = tuple(n // 2 for n in box.shape)
    scale = 2 * box.cell / (2 * np.pi) / (8 * field.filling * field.bias)
    components = [fft.irfftn(modes * (1j * each), shape) for each in frequencies]

    def along(places: FloatArray, directions: FloatArray) -> FloatArray:
        vectors = [_in_wide_cells(each, places) for each in components]
        return scale * np.sum(vectors * directions, axis=0)

    return along


def radial_tide(
    field: Field, peaks: IntArray, places: FloatArray, smoothing: float = 0.0
) -> FloatArray:
    """Return the tidal tensor's component along the line of sight n, at places in cells.

    Notes
    -----
    It is n_i n_j (k_i k_j / k^2 - delta_ij / 3) times the matter contrast: (mu^2 - 1/3) delta_m.
    That is first smoothed with a Gaussian whose rms is `smoothing`, in Mpc.
    """
    (modes, k), n = _matter_modes(field, peaks), field.box.outward(places)
    for each in k:
        modes *= np.exp(-((np.pi * each * smoothing / field.box.cell) ** 2) / 2)
    shape, tide = tuple(side // 2 for side in field.box.shape), np.zeros(places.shape[1])
    for i, j in combinations_with_replacement(range(3), 2):
        tensor = _in_wide_cells(fft.irfftn(modes * (k[i] * k[j]), shape), places)
        tide += tensor * (n[i] ** 2 - 1 / 3 if i == j else 2 * n[i] * n[j])
    return tide / (8 * field.filling * field.bias)


# --------------------------------------------------------------------------------------------------
# Velocities that distort a mock's clustering as linear theory has it (Kaiser 1987).

_FEWEST_MOVING = 0.25  # the rare clusters with a smaller share outside peaks get too little infall
# A point's displacement is found by bisection: up to 64 Mpc, to within 64 / 2^9 Mpc.
_LONGEST_MOVE = 64.0
_BISECTIONS = 9
_FIRST_PI_EDGE = 45.0  # Mpc: the edge of the first bin along the line of sight


def infall_factor(field: Field, xi: Correlation) -> float:
    """Return the factor that makes up for the clustering within cells, which the lattice lacks.

    Infall goes as the excess mass within r, and it matters most at the first edge in pi.
    """
    r = (np.arange(200) + 0.5) * _FIRST_PI_EDGE / 200
    return float(xi(r) @ r**2 / (field.correlation(r) @ r**2))


def linear_infall(
    box: Box,
    flow: Flow,
    places: FloatArray,
    in_peak: BoolArray,
    share: FloatArray,
    rate: FloatArray,
) -> FloatArray:
    """Return how far each point moves outward in redshift space, in Mpc.

    `share` is the density there of like points outside peaks, over the mean of all like points.
    `rate` is f times the growth.

    Notes
    -----
    Peaks are far denser than real clusters' surroundings, so clusters in them would fall through
    each other. They take the flow of a distant place, and the others make up for that. Those then
    move too far for first order, which would lose a tenth of the infall. So each takes the flow
    u(s) of the place s where it lands: their density is then exactly 1 - du / ds.
    """
    outward, moved = box.outward(places), np.empty(len(rate))
    distant = places[:, in_peak] + np.array(box.shape)[:, np.newaxis] / 2
    moved[in_peak] = rate[in_peak] * flow(distant, outward[:, in_peak])

    start, outward = places[:, ~in_peak], outward[:, ~in_peak]
    strength = (rate / np.maximum(share, _FEWEST_MOVING))[~in_peak]
    shift = np.zeros(len(strength))
    for step in _LONGEST_MOVE / 2 ** np.arange(1, _BISECTIONS + 1):
        wanted = strength * flow(start + shift * outward / box.cell, outward)
        shift += step * np.sign(wanted - shift)
    moved[~in_peak] = shift
    return moved


# --------------------------------------------------------------------------------------------------
# A stream of random numbers for each point.
#
# With one stream for all, a last digit that moved one cell out of the peaks would change every
# later draw, and a seed would give another catalogue on another machine.

_INCREMENT = np.uint64(0x9E3779B97F4A7C15)  # SplitMix64's step: 2^64 over the golden ratio


@dataclass(eq=False)
class Draws:
    """The states of SplitMix64 generators, one for each point."""

    state: NDArray[np.uint64]

    def __getitem__(self, rows: BoolArray | IntArray) -> "Draws":
        return Draws(self.state[rows])

    def uniform(self) -> FloatArray:
        """Return each point's next number, strictly between 0 and 1."""
        self.state = self.state + _INCREMENT
        return ((mix_bits(self.state) >> np.uint64(12)) + 0.5) / 2**52

    def normal(self) -> FloatArray:
        """Return each point's next unit normal."""
        return ndtri(self.uniform())

    def offspring(self, mean: float) -> tuple[IntArray, "Draws"]:
        """Give each point a Poisson number of children; return their parents and their streams."""
        reach = 10 * np.sqrt(mean) + 20
        counts = np.arange(int(max(mean - reach, 0)), int(mean + reach))
        count = counts[np.searchsorted(pdtr(counts[:-1], mean), self.uniform())]
        parent = np.repeat(np.arange(len(count)), count)
        birth = np.arange(len(parent)) - (np.cumsum(count) - count)[parent]
        return parent, Draws(mix_bits(mix_bits(~self.state)[parent] + birth.astype(np.uint64)))


def draws_of(labels: IntArray, rng: np.random.Generator) -> Draws:
    """Return streams that depend only on each point's label and on the state of `rng`."""
    return Draws(mix_bits(labels.astype(np.uint64) + rng.integers(2**64, dtype=np.uint64)))
