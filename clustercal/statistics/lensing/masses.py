"""Mean masses in bins, as weak lensing would infer them, and the likelihood of a table of them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from clustercal.arrays import Arrays, FloatArray
from clustercal.cosmology.universe import Universe
from clustercal.data import DataSet
from clustercal.errors import InputError
from clustercal.parts import Context, Point, option
from clustercal.selection.population import Clusters
from clustercal.statistics.base import Statistic, deferred
from clustercal.statistics.lensing import LensingMasses
from clustercal.statistics.likelihood import Likelihood, Noise, build_likelihood, with_noise

# Relative. One catalogue's greatest richness agrees this well, however a table has rounded it.
_SAME_RICHNESS = 1e-4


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
    likelihood = "lensing.masses:LensingMassLikelihood"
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


@dataclass(frozen=True)
class LensingOptions:
    """The section [lensing_like]."""

    catalogue: str = option(
        "",
        "A word that the data vector's origin or config must hold, unless both it and the table "
        "record their catalogue's richest cluster",
    )


class LensingMassLikelihood(Likelihood):
    """A Gaussian in log10 of the mean masses of ``[clustercal] lensing_file``."""

    name = "lensing"
    Options = LensingOptions

    def __init__(self, statistic: LensingMassProbe, options: LensingOptions) -> None:
        super().__init__(statistic, options)
        table, richest = statistic.table, self.data.survey.richest
        # Richness means something else in each catalogue, and nothing in a fit would show it.
        if table.richest and richest:
            if abs(richest / table.richest - 1) > _SAME_RICHNESS:
                raise InputError(
                    "The table of lensing masses is for the catalogue whose richest cluster has "
                    f"{table.richest:g}, but the data vector's has {richest:g}. Set [clustercal] "
                    "lensing_file to a table for your own catalogue. If yours is a part of the "
                    "same one, remove the column catalogue_richest."
                )
        elif options.catalogue.lower() not in f"{self.data.origin}\n{self.data.config}".lower():
            raise InputError(
                f"The table of lensing masses is meant for the catalogue {options.catalogue}, "
                "which the data vector's origin and config do not name. Set [clustercal] "
                "lensing_file to a table for your own catalogue, and [lensing_like] catalogue to "
                "a word of its name or to nothing."
            )
        self.keep = np.ones(len(table.log10_mass), bool)
        self.needs = {"lensing_mass": len(table.log10_mass)}
        self.gaussian = build_likelihood(table.log10_mass, table.covariance)

    def with_rows(self, data: DataSet, mean: FloatArray, rng: Noise) -> DataSet:
        """Return `data` with these masses, which then take the place of a pipeline's table."""
        table = self.statistic.table
        masses = replace(table, log10_mass=with_noise(mean, table.covariance, rng))
        return replace(data, lensing_masses=masses)
