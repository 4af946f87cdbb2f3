"""A survey's counts in cells as a function of the parameters, and their derivatives."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.cosmology.prior_box import progress
from clustercal.forecast.fiducial import LN_MASS, SHAPE_STEP, Fiducial
from clustercal.forecast.nearby import nearby_halos
from clustercal.forecast.survey import Survey, Values
from clustercal.optimise import slopes
from clustercal.selection.assembly_bias import excess_selection
from clustercal.selection.binning import HaloBins, bin_halos, bin_sum, masses_for, redshift_rule
from clustercal.selection.richness import LogNormal
from clustercal.selection.richness_mass import Halos, halos_from
from clustercal.statistics.cells.prediction import sample_covariance, shot_noise

# The narrowest scatter that the grid in mass resolves.
_SMALLEST_SCATTER = 0.02
_LIMITS = {"omega_de": (0.01, 0.99), "w": (-5.0, -0.1)}
_STEP = 1e-3
_SEVEN_SIGMA = 1.28e-12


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

    def __init__(self, survey: Survey, fiducial: Fiducial, shape_step: float = SHAPE_STEP) -> None:
        self.survey, self.fiducial = survey, fiducial
        self.truth = {**fiducial.values, **survey.values, "r": survey.r}
        self.free = [name for name in self.truth if name != "r" and survey.priors.get(name) != 0]
        points = 3 + int(np.diff(survey.z_edges).max() / 0.11)
        self._rule = redshift_rule(survey.z_edges, points=points)
        self.nearby = nearby_halos(survey, fiducial, self._rule.z, shape_step)
        # Drop the halos too small to reach the lowest bin, even as the parameters move.
        self._masses = slice(None)
        observable = survey.distribution(self._halos(fiducial)[0].table, self.truth)
        reach = observable.chance(np.array([survey.ln_edges[0] - 1, np.inf])).max(axis=(0, 1))
        kept = reach > _SEVEN_SIGMA
        if not isinstance(observable, LogNormal):
            # Projections can lift any halo into a bin, so stop where the pipelines do.
            kept &= masses_for([HaloBins(self._rule, survey.ln_edges, None)])[0] <= LN_MASS
        self._masses = slice(min(int(np.argmax(kept)), len(LN_MASS) - 2), None)
        self.halos = lru_cache(maxsize=32)(self._halos)

    def _halos(self, cosmology: Fiducial) -> tuple[Halos, FloatArray, FloatArray]:
        """Return the halos, their ln(M / M*), and the variance of matter in each slice's cell."""
        arrays, ln_mass = self.nearby.arrays(cosmology, self._masses), LN_MASS[self._masses]
        halos = halos_from(arrays, self._rule.z, ln_mass, self.survey.multiplicity)
        return halos, ln_mass - arrays["ln_collapse_mass"][:, np.newaxis], arrays["variance"]

    def cells(self, values: Values) -> Cells:
        """Return the cells' counts, mass, bias and matter variance.

        Notes
        -----
        Wu, Rozo & Wechsler (2008), Eqs. 4, 9 and 16; at r = 0 the last is Eq. 11.
        """
        survey, rule, edges = self.survey, self._rule, self.survey.ln_edges
        cosmology = Fiducial(**{name: values[name] for name in self.fiducial.values})
        halos, ln_mass_ratio, variance = self.halos(cosmology)
        observable = survey.distribution(halos.table, values)
        found = bin_halos(halos.table, rule, observable.chance(edges), halos.number, halos.bias)
        bias = found.bias
        if r := values["r"]:
            excess = excess_selection(survey.secondary, ln_mass_ratio, observable, edges, r)
            bias = bias + bin_sum(rule, excess, halos.number * halos.bias) / found.counts
        return Cells(survey.cell_area * found.counts, found.mass, bias, variance)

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
            moved = [{**values, **dict(zip(names, point, strict=True))} for point in points]
            found = [self.cells(moved[i]) for i in progress(range(len(moved)), "Derivatives")]
            return np.array([np.dstack([each.counts, each.sample_covariance]) for each in found])

        point = np.array([values[name] for name in names])
        both = slopes(moments, point, step_scale * self.steps(names), self.bounds(names))
        return both[..., 0], both[..., 1:]
