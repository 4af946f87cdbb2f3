"""Mean masses in bins, as weak lensing would infer them."""

from typing import Any

import numpy as np

from clustercal.arrays import Arrays, FloatArray
from clustercal.cosmology.universe import Universe
from clustercal.errors import InputError
from clustercal.parts import Context, Point
from clustercal.selection.population import Clusters
from clustercal.statistics.base import Statistic, deferred
from clustercal.statistics.lensing import LensingMasses
from clustercal.statistics.lensing.profiles import ProfileProbe


def _amplitude(universe: Universe) -> Arrays:
    if np.isnan(universe.a_s):
        raise InputError(
            "The lensing masses change with A_s, which another module's tables do not give. Set "
            "[clustercal] power = camb or surrogate, or remove the column slope_ln_a_s."
        )
    return {"a_s": np.array([universe.a_s])}


class LensingMassProbe(Statistic):
    """Predicts log10(M200m h / Msun), in the cosmology that the table of masses assumed."""

    title, measures = "lensing masses", "lensing"
    likelihood = "lensing.likelihood:LensingMassLikelihood"
    figures = deferred("lensing.report:masses_plot")

    def __init__(self, context: Context, options: Any = None) -> None:
        super().__init__(context, options)
        self.table: LensingMasses = self.data.require("lensing_masses")
        self.ln_a_s = context.per_cosmology(
            "lensing",
            _amplitude,
            lambda arrays: np.log(1e10 * arrays["a_s"]),
            tolerance=0.01,
            batched=True,
        )

    def predict(self, point: Point, clusters: Clusters) -> FloatArray:
        """Return the mass in each row of the table.

        Notes
        -----
        Lensing that assumed Omega_m' and A_s' infers log10 <M> - s (Omega_m - Omega_m') -
        s_A ln(A_s / A_s'), where the table gives the slopes s and s_A (Costanzi et al. 2019).
        """
        table, mass = self.table, clusters.lensing_mass
        if mass is None:
            raise InputError("Lensing masses need a forward model of richness. Use richness_mass.")
        shift = table.slope * (point.cosmology.omega_m - table.omega_m)
        if table.a_s_slope is not None:
            shift = shift + table.a_s_slope * (self.ln_a_s(point.cosmology) - table.ln_a_s)
        return np.log10(np.maximum(mass, 1.0)) - shift


class ProfileStatistic(ProfileProbe):
    """The profiles, with their steps before and after a fit."""

    title, measures = "lensing profiles", "lensing"
    likelihood = "lensing.likelihood:ProfileLikelihood"
    measure = deferred("lensing.measurement:measure")
    add_covariance = deferred("lensing.measurement:add_covariance")
    blind = deferred("lensing.measurement:blind")
    summary = deferred("lensing.measurement:summary")
    figures = deferred("lensing.report:profiles_plot")
    null_tests = deferred("lensing.report:shear_tests")
    findings = deferred("lensing.report:profile_findings")
