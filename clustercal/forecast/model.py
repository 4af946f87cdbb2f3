"""The model of a planned survey's counts in cells (Wu, Rozo & Wechsler 2008)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import cast

import numpy as np

from clustercal.arrays import Arrays, FloatArray
from clustercal.cache import cached_arrays
from clustercal.cosmology import approximate
from clustercal.cosmology.camb import camb_universe, stored_universe
from clustercal.cosmology.prior_box import progress
from clustercal.cosmology.universe import CRITICAL_DENSITY, Cosmology, Universe
from clustercal.forecast.settings import Survey, Values, cosmology_of, moved, paper_parameters
from clustercal.halos.bias import HALO_BIAS_MODELS, UniversalBias
from clustercal.halos.variance import log_collapse_mass, mass_variance, sigma_8
from clustercal.optimise import slopes
from clustercal.selection.binning import bin_sum, grid_bins, masses_for, redshift_rule
from clustercal.selection.boost import excess_selection
from clustercal.selection.richness import LogNormal
from clustercal.selection.richness_mass import Halos, halo_arrays, halos_from
from clustercal.statistics.cells.prediction import cylinder_variance, sample_covariance, shot_noise

# --------------------------------------------------------------------------------------------------
# The halos and cells of a planned survey, in cosmologies near its fiducial one.

# The parameters that change the shape of P(k), and the step in each between runs of CAMB.
SHAPE = ("n_s", "ln_omega_b_h2", "ln_omega_m_h2")
SHAPE_STEP = 0.02
# ln(M200m / Msun). It starts below the collapse mass M*, which is tiny at high redshift.
LN_MASS = np.arange(8.0, 38.0, 0.025)
WAVENUMBERS = np.geomspace(1e-6, 100.0, 1500)  # 1 / Mpc, for the variance of matter in a cell
_FIRST_LN_A = -14  # Growth is followed from so early that dark energy is negligible for any w.
_SIZE_STEP = 0.05  # in ln of a cell's radius or length
# Where every parameter takes runs of CAMB, these need longer steps to rise above its noise.
_CAMB_STEPS = {"omega_de": 0.01, "w": 0.05, "wa": 0.1}


def _run_camb(fiducial: Cosmology, step: float) -> Arrays:
    z_max = 0.1  # Only today's spectra are used.
    centre = camb_universe(fiducial, z_max)
    universes = [centre] + [
        replace(centre, linear=centre.linear * (centre.k / approximate.PIVOT_WAVENUMBER) ** tilt)
        for tilt in (step, -step)
    ]
    stepped = [moved(fiducial, name, change) for name in SHAPE[1:] for change in (step, -step)]
    universes += [camb_universe(each, z_max) for each in progress(stepped, "CAMB")]
    return {
        "ln_sigma": np.log([mass_variance(each).sigma(LN_MASS, 0.0) for each in universes]),
        "slope": np.array([mass_variance(each).slope(LN_MASS, 0.0) for each in universes]),
        "power": np.vstack([each.power(WAVENUMBERS, np.zeros(1)) for each in universes]),
        "sigma_8": np.array(sigma_8(centre)),
    }


@lru_cache(maxsize=16)
def camb_spectra(fiducial: Cosmology, step: float = SHAPE_STEP) -> Arrays:
    """Return today's ``ln_sigma`` and ``slope`` on `LN_MASS`, and ``power`` on `WAVENUMBERS`.

    Row 0 is the fiducial model. Then come steps up and down in each parameter of `SHAPE`.
    """
    inputs = (fiducial, step, LN_MASS, WAVENUMBERS)
    return cached_arrays("forecast", inputs, lambda: _run_camb(fiducial, step))


def _along_axes(rows: FloatArray, offsets: FloatArray) -> FloatArray:
    """Interpolate by a parabola along each axis, given the centre and each step up and down.

    `offsets`, in steps, is indexed [axis, column] and broadcasts against the rows.
    """
    up, down = rows[1::2] - rows[0], rows[2::2] - rows[0]
    return rows[0] + np.sum(offsets * (up - down) + offsets**2 * (up + down), axis=0) / 2


def _offsets(cosmology: Cosmology, fiducial: Cosmology) -> dict[str, float]:
    """Return how far each of the `paper_parameters` lies from its fiducial value."""
    centre = paper_parameters(fiducial)
    return {name: value - centre[name] for name, value in paper_parameters(cosmology).items()}


def _cylinders(survey: Survey, distance: Callable[[FloatArray], FloatArray]) -> FloatArray:
    """Return the radius and the length of each slice's cell."""
    radius = distance(survey.z_middle) * np.sqrt(survey.cell_area / np.pi)
    return np.array([radius, np.diff(distance(survey.z_edges))])


class ScaledByGrowth:
    """The halos of nearby cosmologies, where sigma(M, z) = sigma(M) D(z) and it sets the bias.

    That holds without massive neutrinos. Dark energy then changes only the growth factor D and the
    distances, so five runs of CAMB give the whole neighbourhood of the fiducial cosmology.
    """

    def __init__(self, survey: Survey, fiducial: Cosmology, z: FloatArray, step: float) -> None:
        self.survey, self.fiducial, self.z, self.step = survey, fiducial, z, step
        self.bias = cast(UniversalBias, HALO_BIAS_MODELS[survey.halo_bias])
        self.spectra = camb_spectra(fiducial, step)
        self.sigma_8 = float(self.spectra["sigma_8"])
        self.growth_today = approximate.growth_factor(fiducial, np.zeros(1), _FIRST_LN_A)
        # The cells' variance today, stepped in the spectrum's shape, in radius and in length.
        self.sizes = _cylinders(survey, partial(approximate.comoving_distance, fiducial))
        power = self.spectra["power"]
        stretches = np.exp(_SIZE_STEP * np.array([[1, 0], [-1, 0], [0, 1], [0, -1]]))
        cases = [(row, *self.sizes) for row in power]
        cases += [(power[0], *(self.sizes * each[:, np.newaxis])) for each in stretches]
        self.ln_variance = np.log([cylinder_variance(WAVENUMBERS, *case) for case in cases])

    def arrays(self, cosmology: Cosmology, masses: slice) -> Arrays:
        """Return `halo_arrays` on some of `LN_MASS`, with ln M* and the cells' variance."""
        z, middle, offsets = self.z, self.survey.z_middle, _offsets(cosmology, self.fiducial)
        distance = partial(approximate.comoving_distance, cosmology)
        shape = np.array([[offsets[name]] for name in SHAPE]) / self.step
        stretch = np.log(_cylinders(self.survey, distance) / self.sizes) / _SIZE_STEP
        # The amplitude of fluctuations over the fiducial one today: at the nodes, and mid-slice.
        scale = np.sqrt(cosmology.a_s / self.fiducial.a_s) / self.growth_today
        amplitude = scale * approximate.growth_factor(cosmology, np.append(z, middle), _FIRST_LN_A)
        at_nodes, in_cells = np.split(amplitude, [len(z)])
        sigma_today = np.exp(_along_axes(self.spectra["ln_sigma"], shape))
        sigma = np.outer(at_nodes, sigma_today[masses])
        ln_variance = _along_axes(self.ln_variance, np.vstack([shape + 0 * middle, stretch]))
        # Per steradian and unit redshift.
        volume = distance(z) ** 2 / approximate.hubble_rate(cosmology, z)
        mean_density = CRITICAL_DENSITY * cosmology.omega_m * cosmology.h0**2
        return {
            "sigma": sigma,
            "slope": _along_axes(self.spectra["slope"][:, masses], shape) + 0 * sigma,
            "background": np.append(volume, [mean_density, cosmology.h0]),
            "bias": self.bias.of_sigma(sigma),
            "ln_collapse_mass": log_collapse_mass(LN_MASS, sigma_today, at_nodes),
            "variance": np.exp(ln_variance) * in_cells**2,
        }


class SteppedCamb:
    """Any cosmology and halo bias: the model's own tables, a step each way in each parameter."""

    def __init__(self, survey: Survey, fiducial: Cosmology, z: FloatArray, step: float) -> None:
        self.survey, self.fiducial, self.z = survey, fiducial, z
        longer = _CAMB_STEPS | {"mnu": min(0.03, fiducial.mnu / 2)}
        self.steps = {name: longer.get(name, step) for name in survey.cosmological}
        self.sigma_8 = sigma_8(self._universe(fiducial))
        self._exact = lru_cache(maxsize=None)(self._tabulate)

    def _universe(self, cosmology: Cosmology) -> Universe:
        return stored_universe(cosmology, np.ceil(self.survey.z_edges[-1]))

    def _tabulate(self, cosmology: Cosmology, first_mass: int | None) -> Arrays:
        universe, survey, coarse = self._universe(cosmology), self.survey, LN_MASS[::4]
        bias = HALO_BIAS_MODELS[survey.halo_bias]
        sigma = mass_variance(universe).sigma(coarse, self.z[:, np.newaxis])
        sizes = _cylinders(survey, universe.distance).T[..., np.newaxis]
        cases = zip(universe.power(WAVENUMBERS, survey.z_middle), sizes, strict=True)
        return halo_arrays(universe, self.z, LN_MASS[first_mass:], bias) | {
            "ln_collapse_mass": np.array([log_collapse_mass(coarse, row) for row in sigma]),
            "variance": np.hstack([cylinder_variance(WAVENUMBERS, p, *size) for p, size in cases]),
        }

    def arrays(self, cosmology: Cosmology, masses: slice) -> Arrays:
        """Return `halo_arrays` on some of `LN_MASS`, with ln M* and the cells' variance."""
        centre = self._exact(self.fiducial, masses.start)
        found, offsets = dict(centre), _offsets(cosmology, self.fiducial)
        for name, step in self.steps.items():
            # Rounding alone must not start runs of CAMB for a parameter that is fixed.
            if abs(offset := offsets[name] / step) > 1e-9:
                sides = (moved(self.fiducial, name, change) for change in (step, -step))
                ends = [self._exact(each, masses.start) for each in sides]
                for key, middle in centre.items():
                    rows = np.log([each[key] / middle for each in (centre, *ends)])
                    found[key] = found[key] * np.exp(_along_axes(rows, np.array(offset)))
        return found


# --------------------------------------------------------------------------------------------------
# A survey's counts in cells as a function of the parameters, and their derivatives.

# The narrowest scatter that the grid in mass resolves.
_SMALLEST_SCATTER = 0.02
# The direct fit keeps within these, where the growth and the distances are well behaved.
_LIMITS = {"omega_de": (0.01, 0.99), "w": (-5.0, -0.1)}
_STEP = 1e-3  # in each parameter, for derivatives
_SEVEN_SIGMA = 1.28e-12  # Halos with a smaller chance of reaching the lowest bin are left out.


@dataclass(frozen=True, eq=False)
class Cells:
    """One cell of each slice. `counts`, mean `mass` and mean `bias` are indexed [slice, bin]."""

    counts: FloatArray
    mass: FloatArray
    bias: FloatArray
    matter_variance: FloatArray

    @property
    def sample_covariance(self) -> FloatArray:
        """The covariance S of the cells' Poisson means, indexed [slice, bin, bin]."""
        return sample_covariance(self.counts, self.bias, self.matter_variance)

    @property
    def covariance(self) -> FloatArray:
        """The covariance C of the counts, with shot noise."""
        return self.sample_covariance + shot_noise(self.counts)


class CountsModel:
    """Predicts a survey's cells near a fiducial cosmology.

    `truth` holds every parameter's true value, and `free` names those that a fit varies, r apart.
    """

    def __init__(self, survey: Survey, fiducial: Cosmology, shape_step: float = SHAPE_STEP) -> None:
        self.survey, self.fiducial = survey, fiducial
        cosmological = {name: paper_parameters(fiducial)[name] for name in survey.cosmological}
        self.truth = {**cosmological, **survey.values, "r": survey.r}
        self.free = [name for name in self.truth if name != "r" and survey.priors.get(name) != 0]
        points = 3 + int(np.diff(survey.z_edges).max() / 0.11)
        self._rule = redshift_rule(survey.z_edges, points=points)
        self._bins = grid_bins(self._rule, survey.ln_edges)
        is_universal = isinstance(HALO_BIAS_MODELS[survey.halo_bias], UniversalBias)
        is_plain = cosmological.keys().isdisjoint(("wa", "mnu"))
        nearby = ScaledByGrowth if is_universal and is_plain else SteppedCamb
        self.nearby = nearby(survey, fiducial, self._rule.z, shape_step)
        # Drop the halos too small to reach the lowest bin, even as the parameters move.
        self._masses = slice(None)
        observable = survey.distribution(self._halos(fiducial)[0].table, self.truth)
        reach = observable.chance(np.array([survey.ln_edges[0] - 1, np.inf])).max(axis=(0, 1))
        kept = reach > _SEVEN_SIGMA
        if not isinstance(observable, LogNormal):
            # Projections can lift any halo into a bin, so stop where the pipelines do.
            kept &= masses_for(survey.ln_edges[0])[0] <= LN_MASS
        self._masses = slice(min(int(np.argmax(kept)), len(LN_MASS) - 2), None)
        self.halos = lru_cache(maxsize=32)(self._halos)

    def _halos(self, cosmology: Cosmology) -> tuple[Halos, FloatArray, FloatArray]:
        """Return the halos, their ln(M / M*), and the variance of matter in each slice's cell."""
        arrays, ln_mass = self.nearby.arrays(cosmology, self._masses), LN_MASS[self._masses]
        halos = halos_from(arrays, self._rule.z, ln_mass, self.survey.multiplicity)
        return halos, ln_mass - arrays["ln_collapse_mass"][:, np.newaxis], arrays["variance"]

    def cells(self, values: Values) -> Cells:
        """Return the cells' counts, mass, bias and matter variance.

        Notes
        -----
        Wu, Rozo & Wechsler (2008), Eqs. 4, 9 and 16. A bin's count is the integral, over the cell's
        volume and ln M, of dn / d ln M times the chance that the observable falls in the bin. Its
        mass and bias are means with the same weight. With r = 0 that is all (Eq. 11). Otherwise
        the bin favours halos of some concentrations, whose bias differs by `excess_selection`.
        """
        survey, rule, edges = self.survey, self._rule, self.survey.ln_edges
        halos, ln_mass_ratio, variance = self.halos(cosmology_of(values))
        observable = survey.distribution(halos.table, values)
        found = self._bins.means(observable, halos.number, np.exp(halos.table.ln_mass), halos.bias)
        counts, mass, bias = np.reshape(found, (3, len(rule.weight), -1))
        if r := values["r"]:
            excess = excess_selection(survey.secondary, ln_mass_ratio, observable, edges, r)
            bias = bias + bin_sum(rule, excess, halos.number * halos.bias) / counts
        return Cells(survey.cell_area * counts, mass, bias, variance)

    def prior_matrix(self, names: list[str]) -> FloatArray:
        """Return the priors' share of the Fisher matrix."""
        return np.diag([self.survey.priors.get(name, np.inf) ** -2.0 for name in names])

    def steps(self, names: list[str]) -> FloatArray:
        """Return a small change in each parameter."""
        variance = self.survey.variance
        return np.array([self.truth[name] / 100 if name == variance else _STEP for name in names])

    def bounds(self, names: list[str]) -> tuple[FloatArray, FloatArray]:
        """Return the least and greatest value of each parameter."""
        limits = _LIMITS | {each.name: each.limits for each in self.survey.observable.parameters}
        limits[self.survey.variance] = (_SMALLEST_SCATTER**2, limits.get("scatter", (0, 0))[1] ** 2)
        lower, upper = np.transpose([limits.get(name, (-np.inf, np.inf)) for name in names])
        return lower, upper

    def derivatives(
        self, values: Values, names: list[str], step_scale: float = 1.0
    ) -> tuple[FloatArray, FloatArray]:
        """Return the derivatives of the counts and of their sample covariance."""

        def moments(points: FloatArray) -> FloatArray:
            stepped = [{**values, **dict(zip(names, point, strict=True))} for point in points]
            found = [self.cells(each) for each in progress(stepped, "Derivatives")]
            return np.array([np.dstack([each.counts, each.sample_covariance]) for each in found])

        point = np.array([values[name] for name in names])
        both = slopes(moments, point, step_scale * self.steps(names), self.bounds(names))
        return both[..., 0], both[..., 1:]
