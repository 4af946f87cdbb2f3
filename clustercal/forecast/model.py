"""A survey's counts in cells as a function of the parameters, and their derivatives."""

from dataclasses import asdict, dataclass, fields
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.forecast.fiducial import (
    LN_MASS,
    SHAPE_STEP,
    WAVENUMBERS,
    Fiducial,
    along_axes,
    camb_spectra,
)
from clustercal.forecast.survey import Survey, Values
from clustercal.halos.table import HaloTable, halo_counts
from clustercal.halos.variance import log_collapse_mass
from clustercal.probes.cells import cylinder_variance, sample_covariance, shot_noise
from clustercal.selection.assembly_bias import excess_selection
from clustercal.selection.binning import bin_halos, bin_sum, redshift_rule

COSMOLOGICAL = tuple(field.name for field in fields(Fiducial))

# The narrowest scatter that the grid in mass resolves.
SMALLEST_SCATTER = 0.02

_STEP = 1e-3
_SIZE_STEP = 0.05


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


class Step(NamedTuple):
    """The cells on either side of a point, `span` apart in one parameter."""

    up: Cells
    down: Cells
    span: float


def differences(steps: list[Step]) -> tuple[FloatArray, FloatArray]:
    """Return the derivatives of the counts and of their sample covariance."""
    d_counts = [(up.counts - down.counts) / span for up, down, span in steps]
    d_sample = [(up.sample_covariance - down.sample_covariance) / span for up, down, span in steps]
    return np.array(d_counts), np.array(d_sample)


@dataclass(frozen=True, eq=False)
class _Halos:
    """All that depends on cosmology alone."""

    table: HaloTable
    per_cell: FloatArray
    bias: FloatArray
    ln_mass_ratio: FloatArray
    matter_variance: FloatArray


class CountsModel:
    """Predicts a survey's cells near a fiducial cosmology.

    `truth` holds every parameter's true value, and `free` names those that a fit varies, r apart.
    """

    def __init__(self, survey: Survey, fiducial: Fiducial, shape_step: float = SHAPE_STEP) -> None:
        self.survey = survey
        self.spectra = camb_spectra(fiducial, shape_step)
        self.truth = {**asdict(fiducial), **survey.values, "r": survey.r}
        self.free = [name for name in self.truth if name != "r" and survey.priors.get(name) != 0]
        points = 3 + int(np.diff(survey.z_edges).max() / 0.11)
        self._rule = redshift_rule(survey.z_edges, points=points)
        self._middle = (survey.z_edges[1:] + survey.z_edges[:-1]) / 2
        self._halos = lru_cache(maxsize=16)(self._find_halos)
        self._masses = self._masses_in_reach(fiducial)

    def prior_matrix(self, names: list[str]) -> FloatArray:
        """Return the priors' share of the Fisher matrix."""
        return np.diag([self.survey.priors.get(name, np.inf) ** -2.0 for name in names])

    def cells(self, values: Values) -> Cells:
        """Return the cells' counts, mass, bias and matter variance.

        Notes
        -----
        Wu, Rozo & Wechsler (2008), Eqs. 4, 9 and 16; at r = 0 the last is Eq. 11.
        """
        survey = self.survey
        halos = self._halos(Fiducial(*(values[name] for name in COSMOLOGICAL)))
        observable = survey.observable.distribution(halos.table, values)
        selection = observable.chance(survey.ln_edges)
        binned = bin_halos(halos.table, self._rule, selection, halos.per_cell, halos.bias)
        bias = binned.bias
        if values["r"]:
            excess = excess_selection(
                survey.secondary, halos.ln_mass_ratio, observable, survey.ln_edges, values["r"]
            )
            bias = bias + bin_sum(self._rule, excess, halos.per_cell * halos.bias) / binned.counts
        return Cells(binned.counts, binned.mass, bias, halos.matter_variance)

    def neighbours(self, values: Values, names: list[str], step_scale: float = 1.0) -> list[Step]:
        """Return the cells a small step up and down in each parameter."""
        steps = []
        for name in names:
            is_variance = name == self.survey.observable.variance
            step = step_scale * (values[name] / 100 if is_variance else _STEP)
            up, down = (self.cells({**values, name: values[name] + each}) for each in (step, -step))
            steps.append(Step(up, down, 2 * step))
        return steps

    def _masses_in_reach(self, fiducial: Fiducial) -> slice:
        """Drop the halos too small to reach the lowest bin, even as the parameters move."""
        table = self._table(fiducial, slice(None))[0]
        observable = self.survey.observable.distribution(table, self.truth)
        nearest = observable.deviates(self.survey.ln_edges[:1] - 1).min(axis=(0, 1))
        return slice(min(int(np.argmax(nearest < 7)), len(LN_MASS) - 2), None)

    def _table(self, cosmology: Fiducial, masses: slice) -> tuple[HaloTable, FloatArray]:
        """Return the halo table, and ln M* at its redshifts."""
        z, offsets = self._rule.z, self.spectra.offsets(cosmology)
        sigma = np.exp(along_axes(self.spectra.ln_sigma, offsets))
        amplitude = self.spectra.amplitude(cosmology, z)
        table = HaloTable(
            z=z,
            ln_mass=LN_MASS[masses],
            sigma=np.outer(amplitude, sigma[masses]),
            slope=along_axes(self.spectra.slope[:, masses], offsets)[np.newaxis],
            volume=cosmology.distance(z) ** 2 * cosmology.distance_slope(z),
            mean_density=cosmology.mean_density,
            h0=cosmology.h0,
        )
        return table, log_collapse_mass(LN_MASS, sigma, amplitude)

    def _find_halos(self, cosmology: Fiducial) -> _Halos:
        table, ln_collapse_mass = self._table(cosmology, self._masses)
        return _Halos(
            table=table,
            per_cell=self.survey.cell_area * halo_counts(table, self.survey.multiplicity),
            bias=self.survey.halo_bias(table.sigma),
            ln_mass_ratio=table.ln_mass - ln_collapse_mass[:, np.newaxis],
            matter_variance=self._matter_variance(cosmology),
        )

    def _cylinders(self, cosmology: Fiducial) -> FloatArray:
        """Return the radius and the length of each slice's cell."""
        radius = cosmology.distance(self._middle) * np.sqrt(self.survey.cell_area / np.pi)
        return np.array([radius, np.diff(cosmology.distance(self.survey.z_edges))])

    @cached_property
    def _ln_variance(self) -> FloatArray:
        """The cells' variance today, stepped in the spectrum's shape, in radius and in length."""
        sizes, power = self._cylinders(self.spectra.fiducial), self.spectra.power
        stretches = np.exp(_SIZE_STEP * np.array([[1, 0], [-1, 0], [0, 1], [0, -1]]))
        cases = [(row, *sizes) for row in power]
        cases += [(power[0], *(sizes * stretch[:, np.newaxis])) for stretch in stretches]
        return np.log([cylinder_variance(WAVENUMBERS, *case) for case in cases])

    def _matter_variance(self, cosmology: Fiducial) -> FloatArray:
        stretch = np.log(self._cylinders(cosmology) / self._cylinders(self.spectra.fiducial))
        shape = np.outer(self.spectra.offsets(cosmology), np.ones_like(self._middle))
        today = np.exp(along_axes(self._ln_variance, np.vstack([shape, stretch / _SIZE_STEP])))
        return today * self.spectra.amplitude(cosmology, self._middle) ** 2
