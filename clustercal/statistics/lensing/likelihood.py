"""The likelihoods of weak lensing: of a table of mean masses, and of stacked profiles."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.data import DataSet
from clustercal.errors import InputError
from clustercal.parts import option
from clustercal.statistics.lensing.masses import LensingMassProbe
from clustercal.statistics.lensing.profiles import ProfileOptions, ProfileProbe
from clustercal.statistics.likelihood import (
    EDGE_TOLERANCE,
    Likelihood,
    Noise,
    build_likelihood,
    cut_for_each,
    with_noise,
)

log = logging.getLogger("clustercal")

# Relative. One catalogue's greatest richness agrees this well, however a table has rounded it.
_SAME_RICHNESS = 1e-4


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


@dataclass(frozen=True)
class ProfileCuts(ProfileOptions):
    """The section [profiles_like], whose radii may differ between stacks."""

    r_min: tuple[float, ...] = option(  # type: ignore[assignment]
        (ProfileOptions.r_min,),
        "Bins that start below this are left out, in physical Mpc: one, or one for each stack. "
        "inf leaves a stack out",
    )
    r_max: tuple[float, ...] = option(  # type: ignore[assignment]
        (ProfileOptions.r_max,), "Bins that end beyond this are left out, likewise"
    )


class ProfileLikelihood(Likelihood):
    """A Gaussian in DeltaSigma, within the cuts."""

    name = "profiles"
    Options = ProfileCuts

    def __init__(self, statistic: ProfileProbe, options: ProfileCuts) -> None:
        super().__init__(statistic, options)
        least, most = ProfileOptions.r_min, ProfileOptions.r_max
        if np.min(options.r_min) < least or np.max(options.r_max) > most:
            log.warning(
                "Caution: [profiles_like] asks for radii beyond %g to %g physical Mpc, where the "
                "model is not validated.",
                least,
                most,
            )
        rows, name = statistic.rows, "[profiles_like] r_min, like r_max,"
        to_data_units = (1 + statistic.z.mean(axis=1)) ** rows.comoving
        low, high = (
            (cut_for_each(each, len(rows.stacks), name, "stacks") * to_data_units)[rows.stack]
            for each in (options.r_min, options.r_max)
        )
        statistic.kept *= (EDGE_TOLERANCE * rows.r_min >= low) & (
            rows.r_max <= EDGE_TOLERANCE * high
        )
        if not statistic.kept.any():
            raise InputError(f"{name} leaves no lensing bin in any stack. Widen the cuts.")
        self.needs = {"stacks": len(statistic.rows.stacks)}
        self.keep = keep = statistic.kept.astype(bool)
        self.added_covariance = (statistic.covariance - statistic.rows.covariance)[keep][:, keep]
        self.gaussian = build_likelihood(
            statistic.rows.delta_sigma[keep], statistic.covariance[np.ix_(keep, keep)]
        )

    @classmethod
    def physics(cls, options: ProfileCuts) -> ProfileOptions:
        """Return the model's options, with the widest of the stacks' cuts."""
        own = super().physics(options)
        return replace(own, r_min=np.min(options.r_min), r_max=np.max(options.r_max))

    def with_rows(self, data: DataSet, mean: FloatArray, rng: Noise) -> DataSet:
        """Return `data` with these profiles."""
        delta_sigma = with_noise(mean, self.statistic.covariance, rng)
        return replace(data, profiles=replace(self.statistic.rows, delta_sigma=delta_sigma))
