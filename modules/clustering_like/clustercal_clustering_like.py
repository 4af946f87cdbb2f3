"""CosmoSIS module: the likelihood of xi(R, pi) or, where the data lack it, of w(theta)."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from cosmosis import DataBlock

from clustercal.arrays import FloatArray, is_positive_definite
from clustercal.data import Correlations, DataSet
from clustercal.data.samples import FIDUCIAL_H0, VALIDATED_GALAXY_R
from clustercal.errors import InputError
from clustercal.host.patches import module_functions
from clustercal.host.stage import Setup, Stage
from clustercal.inference.amplitude_prior import AmplitudePrior, amplitude_prior_of_rows
from clustercal.inference.likelihood import Likelihood, build_likelihood, with_heavy_tails
from clustercal.inference.mask import require_sound_mask
from clustercal.inference.posterior import AMPLITUDE_PRIOR
from clustercal.parameters import (
    BOOST,
    CENTRE_VELOCITY,
    CROSS_SMALL_SCALE,
    GALAXIES,
    GALAXY_PHOTOZ_SCALE,
    GALAXY_SMALL_SCALE,
    PHOTOZ_SCALE,
    SMALL_SCALE_ERROR,
    Parameter,
)
from clustercal.parts import option
from clustercal.statistics.projection import Physics
from clustercal.statistics.wtheta.galaxies import served_joint_rows
from clustercal.statistics.wtheta.prediction import served_rows
from clustercal.statistics.xi_rp_pi import CATALOGUE_SCALE_ERROR, VALIDATED_R
from clustercal.statistics.xi_rp_pi.covariance import MASK_ERROR, mask_modes
from clustercal.statistics.xi_rp_pi.merging import FittedSeparations, merge_sparse_rows
from clustercal.statistics.xi_rp_pi.prediction import LineOfSightPhysics, LineOfSightProbe

log = logging.getLogger("clustercal")


@dataclass(frozen=True)
class ClusteringOptions(LineOfSightPhysics):
    """The section [clustering_like]."""

    statistic: Literal["auto", "line_of_sight", "wtheta"] = option(
        "auto", "line_of_sight or wtheta; auto takes the first where the data vector has it"
    )
    r_min: float = option(VALIDATED_R, "Smallest transverse separation, in comoving Mpc/h")
    galaxy_r_min: float = option(VALIDATED_GALAXY_R, "The same for rows with galaxies, if larger")
    r_max: float = option(np.inf, "Largest transverse separation")
    pi_max: float = option(np.inf, "Largest separation along the line of sight")
    mask_error: float = option(
        MASK_ERROR, "Prior width of the correlation that a wrong mask adds; 0 trusts the mask"
    )
    amplitude_prior: bool = option(
        True,
        "Offset the pull of flat priors on the amplitude of xi(R, pi), as Jeffreys's prior does",
    )
    boost_prior: tuple[float, float] = option(
        (0.25, 0.15), "With w(theta) alone: the mean and width of a Gaussian prior on the boost"
    )


def _require_fittable_galaxies(data: DataSet, rows: Correlations) -> None:
    """Refuse angular rows with galaxies that would give a wrong result, or none."""
    if data.galaxies[0].edge_from_catalogue:
        raise InputError(
            "The galaxies' footprint was drawn by a catalogue, and w(theta) would take its unseen "
            "holes for clustering. Fit xi(R, pi), which marginalises over them; or measure again "
            "with the galaxies' own mask or randoms."
        )
    if not data.galaxy_ends(rows).any():
        raise InputError(
            "No row of w(theta) with galaxies is left to fit. Lower [clustering_like] "
            "galaxy_r_min, or measure wider angles."
        )
    if not is_positive_definite(rows.covariance):
        raise InputError(
            f"A jackknife of {rows.patches} patches cannot be inverted for the {len(rows.w)} rows "
            "of clusters and galaxies. Measure with more, or with [covariance] method = analytic."
        )


class ClusteringLikelihood(Stage):
    """Fits one statistic of the pairs, with what else the data say of the photo-z errors."""

    Options = ClusteringOptions
    takes_cosmologies = True
    parameters = (*LineOfSightProbe.parameters, *GALAXIES)

    def __init__(self, setup: Setup, options: ClusteringOptions) -> None:
        super().__init__(setup, options)
        measured = self.data.line_of_sight
        by_default = "line_of_sight" if measured else "wtheta"
        self.name = by_default if options.statistic == "auto" else options.statistic
        if self.name == "wtheta" and self.data.galaxies:
            self.name = "galaxy_wtheta"
        for each in (SMALL_SCALE_ERROR, GALAXY_SMALL_SCALE, CROSS_SMALL_SCALE):
            if any(self.model.context.range_of(each)) and not options.scale_dependence:
                raise InputError(
                    f"[{each.section}] {each.name} does nothing with scale_dependence = F. "
                    "Remove one."
                )
        self.constraints: dict[str, tuple[Parameter, Likelihood]] = {}
        self.mask_dof = 0.0
        self.errors_unchecked = (
            self.name == "line_of_sight" and not self.data.require(self.name).redshifts.spectra
        )
        self.amplitude_prior: AmplitudePrior | None = None
        if self.name == "line_of_sight":
            self._set_up_separations(options)
        else:
            self._set_up_angles(options)
        # One values file serves both statistics, though velocities this small do nothing to w.
        self.parameters = tuple(dict.fromkeys([*self.probe.parameters, CENTRE_VELOCITY]))

    def _constrain(self, name: str, parameter: Parameter, mean: float, width: float) -> None:
        """Add a Gaussian term for a parameter, if it is varied."""
        low, high = self.model.context.range_of(parameter)
        if high > low:
            gaussian = build_likelihood(np.array([mean]), np.array([[width**2]]))
            self.constraints[name] = parameter, gaussian

    def _owns_relation(self) -> bool:
        """Say whether this is the first survey with its relation, whose prior must count once."""
        names, relation = self.setup.names, self.model.relation or "cluster_bias"
        return names.number == 1 or names.section(relation) == f"{relation}_{names.number}"

    def _set_up_separations(self, options: ClusteringOptions) -> None:
        physics = LineOfSightPhysics(options.rsd, options.scale_dependence)
        self.probe = self.model.use("line_of_sight", physics)
        measured = self.data.require("line_of_sight")
        rows, slack = measured.rows, 1.01 * FIDUCIAL_H0
        self.keep = (rows.r_min * slack >= options.r_min) & (
            (rows.r_max * FIDUCIAL_H0 <= 1.01 * options.r_max)
            & (rows.pi_max * FIDUCIAL_H0 <= 1.01 * options.pi_max)
        )
        self.keep &= (measured.galaxy_ends == 0) | (rows.r_min * slack >= options.galaxy_r_min)
        if not self.keep.any():
            raise InputError(
                "The cuts in [clustering_like] leave no data. A bin is kept only if it lies wholly "
                f"within them, and R spans {rows.r_min.min() * FIDUCIAL_H0:g} to "
                f"{rows.r_max.max() * FIDUCIAL_H0:g} Mpc/h."
            )
        if (close := rows.r_min * slack < options.r_min).any():
            log.warning(
                "Left out: %d rows within R = %g Mpc/h (r_min).", close.sum(), options.r_min
            )
        validated = np.where(measured.galaxy_ends == 0, VALIDATED_R, VALIDATED_GALAXY_R)
        if (inner := self.keep & (rows.r_min * slack < validated)).any():
            log.warning(
                "Caution: %d rows are fitted as [clustering_like] asks, though the model is "
                "validated only from R = %g Mpc/h.",
                inner.sum(),
                validated[inner].min(),
            )
        merged = merge_sparse_rows(self.data, self.keep)
        self.fitted: Callable[[FloatArray], FloatArray] = merged
        self.mask_modes = mask_modes(self.data.tracers, measured, options.mask_error)
        modes = merged(self.mask_modes.T)
        covariance = merged.covariance(measured) + modes.T @ modes
        self.likelihood = build_likelihood(merged(rows.xi), covariance)
        self.mask_dof = float(np.sum((modes @ self.likelihood.whitening) ** 2))
        if options.amplitude_prior and self.setup.integrates and self._owns_relation():
            self.amplitude_prior = amplitude_prior_of_rows(
                self.likelihood,
                covariance,
                merged(measured.analytic.xi),
                merged(measured.galaxy_ends) == 0,
            )
        self.rows: Any = FittedSeparations(merged, self.mask_modes, covariance)
        self._constrain("photoz", PHOTOZ_SCALE, 0.0, measured.redshifts.scale_error)

    def _set_up_angles(self, options: ClusteringOptions) -> None:
        require_sound_mask(self.data, "w(theta)")
        physics = Physics(rsd=options.rsd, scale_dependence=options.scale_dependence)
        rows = self.data.require(self.name)
        of_galaxies = () if self.data.galaxies else ("galaxy_r_min",)
        cuts = [
            each
            for each in ("r_min", *of_galaxies, "r_max", "pi_max", "mask_error")
            if getattr(options, each) != getattr(ClusteringOptions, each)
        ]
        if cuts:
            raise InputError(
                f"[clustering_like] {cuts[0]} is for xi(R, pi), and this fit has w(theta). Remove "
                "it, or cut angles with the modules matter_w and wtheta_like."
            )
        if self.data.galaxies:
            self.keep = served_joint_rows(self.data, rows, options.galaxy_r_min)
            _require_fittable_galaxies(self.data, rows.select(self.keep))
            self._constrain("galaxy_photoz", GALAXY_PHOTOZ_SCALE, 0.0, CATALOGUE_SCALE_ERROR)
        else:
            self.keep = served_rows(self.data.samples, rows)
        self.probe = self.model.use(self.name, physics)
        self.rows, self.fitted = rows.select(self.keep), lambda w: w[..., self.keep]
        self.likelihood = build_likelihood(self.rows.w, self.rows.covariance, self.rows.patches)
        self._constrain("photoz", PHOTOZ_SCALE, 0.0, CATALOGUE_SCALE_ERROR)
        self._constrain("boost_prior", BOOST, *options.boost_prior)
        if "boost_prior" in self.constraints:
            log.warning(
                "Caution: w(theta) alone cannot tell selection from mass, so this fit marginalises "
                "over a prior of %g +- %g on the boost. `clustercal measure` gives xi(R, pi), "
                "which measures it.",
                *options.boost_prior,
            )

    def run(self, block: DataBlock) -> None:
        """Write the likelihood of the statistic, and the calibrations' own."""
        point = self.point(block)
        theory = self.fitted(self.probe.predict(point, self.clusters(block)))
        self.put_likelihood(block, self.name, self.likelihood, theory)
        if self.amplitude_prior:
            block.put_double("likelihoods", f"{AMPLITUDE_PRIOR}_like", self.amplitude_prior(theory))
        for name, (parameter, gaussian) in self.constraints.items():
            value = np.atleast_1d(point.get(parameter))
            value = value if parameter is BOOST else np.log(np.maximum(value, 1e-10))
            if parameter is PHOTOZ_SCALE and self.errors_unchecked:
                value = with_heavy_tails(value, 1 / gaussian.whitening.item())
            self.put_likelihood(block, name, gaussian, value)
        if self.detailed:
            block.put_double_array_1d("data_vector", f"{self.name}_kept", self.keep.astype(float))
            block.put_double("data_vector", f"{self.name}_marginalised", self.mask_dof)


__getattr__ = module_functions(ClusteringLikelihood)
