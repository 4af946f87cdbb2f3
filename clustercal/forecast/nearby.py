"""The halos and cells of a planned survey, in cosmologies near its fiducial one."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from clustercal.arrays import Arrays, FloatArray
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.universe import CRITICAL_DENSITY, Universe
from clustercal.forecast.fiducial import LN_MASS, SHAPE, WAVENUMBERS, Fiducial, camb_spectra
from clustercal.forecast.survey import Survey
from clustercal.halos.bias import HALO_BIAS_MODELS, UniversalBias
from clustercal.halos.variance import log_collapse_mass, mass_variance, sigma_8
from clustercal.selection.richness_mass import halo_arrays
from clustercal.statistics.cells.prediction import cylinder_variance

_SIZE_STEP = 0.05
_CAMB_STEPS = {"omega_de": 0.01, "w": 0.05, "wa": 0.1}


def _along_axes(rows: FloatArray, offsets: FloatArray) -> FloatArray:
    """Interpolate by a parabola along each axis, given the centre and each step up and down.

    `offsets`, in steps, is indexed [axis, column] and broadcasts against the rows.
    """
    up, down = rows[1::2] - rows[0], rows[2::2] - rows[0]
    return rows[0] + np.sum(offsets * (up - down) + offsets**2 * (up + down), axis=0) / 2


def _cylinders(survey: Survey, distance: Callable[[FloatArray], FloatArray]) -> FloatArray:
    """Return the radius and the length of each slice's cell."""
    radius = distance(survey.z_middle) * np.sqrt(survey.cell_area / np.pi)
    return np.array([radius, np.diff(distance(survey.z_edges))])


class ClosedForms:
    """The paper's model: one spectrum, scaled by growth, and a bias that follows sigma(M, z)."""

    def __init__(
        self, survey: Survey, fiducial: Fiducial, z: FloatArray, step: float, bias: UniversalBias
    ) -> None:
        self.survey, self.fiducial, self.z, self.step, self.bias = survey, fiducial, z, step, bias
        self.spectra = camb_spectra(fiducial, step)
        self.sigma_8 = float(self.spectra["sigma_8"])
        # The cells' variance today, stepped in the spectrum's shape, in radius and in length.
        self.sizes, power = _cylinders(survey, fiducial.distance), self.spectra["power"]
        stretches = np.exp(_SIZE_STEP * np.array([[1, 0], [-1, 0], [0, 1], [0, -1]]))
        cases = [(row, *self.sizes) for row in power]
        cases += [(power[0], *(self.sizes * each[:, np.newaxis])) for each in stretches]
        self.ln_variance = np.log([cylinder_variance(WAVENUMBERS, *case) for case in cases])

    def arrays(self, model: Fiducial, masses: slice) -> Arrays:
        """Return `halo_arrays` on some of `LN_MASS`, with ln M* and the cells' variance."""
        z, centre, middle = self.z, self.fiducial, self.survey.z_middle
        shape = np.array([[getattr(model, n) - getattr(centre, n)] for n in SHAPE]) / self.step
        stretch = np.log(_cylinders(self.survey, model.distance) / self.sizes) / _SIZE_STEP
        scale = np.exp(model.ln_delta_zeta - centre.ln_delta_zeta) / centre.growth(0.0)
        today, growth = np.exp(_along_axes(self.spectra["ln_sigma"], shape)), model.growth(z)
        sigma = np.outer(scale * growth, today[masses])
        ln_variance = _along_axes(self.ln_variance, np.vstack([shape + 0 * middle, stretch]))
        constants = [CRITICAL_DENSITY * np.exp(model.ln_omega_m_h2), model.h0]
        return {
            "sigma": sigma,
            "slope": _along_axes(self.spectra["slope"][:, masses], shape) + 0 * sigma,
            "background": np.append(model.distance(z) ** 2 * model.distance_slope(z), constants),
            "bias": self.bias.of_sigma(sigma),
            "ln_collapse_mass": log_collapse_mass(LN_MASS, today, scale * growth),
            "variance": np.exp(ln_variance) * (scale * model.growth(middle)) ** 2,
        }


class SteppedCamb:
    """Any cosmology and halo bias: the model's own tables, a step each way in each parameter."""

    def __init__(self, survey: Survey, fiducial: Fiducial, z: FloatArray, step: float) -> None:
        self.survey, self.fiducial, self.z = survey, fiducial, z
        self.steps = dict.fromkeys(fiducial.values, step) | _CAMB_STEPS
        self.steps["mnu"] = min(0.03, (fiducial.mnu or 0) / 2)
        self.sigma_8 = sigma_8(self._universe(fiducial))
        self._exact = lru_cache(maxsize=None)(self._tabulate)

    def _universe(self, model: Fiducial) -> Universe:
        return stored_universe(model.cosmology(), np.ceil(self.survey.z_edges[-1]))

    def _tabulate(self, model: Fiducial, first_mass: int | None) -> Arrays:
        universe, survey, coarse = self._universe(model), self.survey, LN_MASS[::4]
        bias = HALO_BIAS_MODELS[survey.halo_bias]
        sigma = mass_variance(universe).sigma(coarse, self.z[:, np.newaxis])
        sizes = _cylinders(survey, universe.distance).T[..., np.newaxis]
        cases = zip(universe.power(WAVENUMBERS, survey.z_middle), sizes, strict=True)
        return halo_arrays(universe, self.z, LN_MASS[first_mass:], bias) | {
            "ln_collapse_mass": np.array([log_collapse_mass(coarse, row) for row in sigma]),
            "variance": np.hstack([cylinder_variance(WAVENUMBERS, p, *size) for p, size in cases]),
        }

    def arrays(self, model: Fiducial, masses: slice) -> Arrays:
        """Return `halo_arrays` on some of `LN_MASS`, with ln M* and the cells' variance."""
        centre = self._exact(self.fiducial, masses.start)
        found = dict(centre)
        for name, value in self.fiducial.values.items():
            step = self.steps[name]
            if offset := (getattr(model, name) - value) / step:
                ends = [
                    self._exact(self.fiducial.moved(name, s), masses.start) for s in (step, -step)
                ]
                for key, middle in centre.items():
                    rows = np.log([each[key] / middle for each in (centre, *ends)])
                    found[key] = found[key] * np.exp(_along_axes(rows, np.array(offset)))
        return found


def nearby_halos(
    survey: Survey, fiducial: Fiducial, z: FloatArray, step: float
) -> ClosedForms | SteppedCamb:
    """Return the paper's closed forms where they hold, on nodes in redshift, and else CAMB."""
    bias = HALO_BIAS_MODELS[survey.halo_bias]
    if isinstance(bias, UniversalBias) and fiducial.wa is fiducial.mnu is None:
        return ClosedForms(survey, fiducial, z, step, bias)
    return SteppedCamb(survey, fiducial, z, step)
