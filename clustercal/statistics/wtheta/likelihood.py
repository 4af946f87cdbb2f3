"""The cuts and likelihood of w(theta): Baxter et al. (2016), section 5.4."""

import logging
from dataclasses import dataclass, field, make_dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np

from clustercal.arrays import ARCMIN, BoolArray, FloatArray, is_positive_definite
from clustercal.data import Correlations, DataSet
from clustercal.data.samples import slices_of
from clustercal.errors import InputError
from clustercal.judgements import (
    BOOST_PRIOR,
    CATALOGUE_SCALE_ERROR,
    MASK_SHARE_OF_WTHETA,
    VALIDATED_GALAXY_R,
)
from clustercal.parameters import BOOST, GALAXY_PHOTOZ_SCALE, PHOTOZ_SCALE
from clustercal.parts import option
from clustercal.statistics.likelihood import (
    EDGE_TOLERANCE,
    Calibration,
    Likelihood,
    Noise,
    build_likelihood,
    cut_for_each,
    with_noise,
)
from clustercal.statistics.projection import Physics
from clustercal.statistics.wtheta.prediction import served_joint_rows, served_rows
from clustercal.statistics.xi_rp_pi import DISTANT
from clustercal.statistics.xi_rp_pi.likelihood import refuse_excess, refuse_idle_small_scales

log = logging.getLogger("clustercal")


@dataclass(frozen=True)
class AngularCuts:
    """Which rows of w(theta) are fitted, and by which covariance."""

    covariance: Literal["analytic", "jackknife"] | None = option(
        None, "analytic (the default) or jackknife"
    )
    correction: Literal["hartlap", "sellentin", "percival", "none"] | None = option(
        None,
        "For the jackknife's noise: hartlap (the default), sellentin, percival or none. Setting it "
        "selects the jackknife",
    )
    theta_min: tuple[float, ...] = option(
        (), "In arcmin; one value, or one per slice. Unset, it is 5 physical Mpc/h"
    )
    theta_max: tuple[float, ...] = option((np.inf,), "In arcmin; one value, or one per slice")
    cut_pairs: str = option("", "Pairs of samples to leave out, such as 1,1 1,2")


@dataclass(frozen=True)
class WthetaOptions(AngularCuts, Physics):
    """The model and the cuts of a fit of w(theta)."""

    scale_dependence: bool = option(True, "Include the scale dependence of halo bias")
    galaxy_r_min: float = option(VALIDATED_GALAXY_R, "Smallest separation of rows with galaxies")
    boost_prior: tuple[float, float] = option(BOOST_PRIOR, "Mean and width of a prior on the boost")


def distant_correlation(data: DataSet) -> tuple[float, float] | None:
    """Return the mean xi of clusters so distant that only a mask adds any, and its error."""
    measured = data.line_of_sight
    if not (
        measured and (far := (measured.rows.pi_min > DISTANT) & (measured.galaxy_ends == 0)).any()
    ):
        return None
    weight = 1 / measured.rows.shot_variance[far]
    return float(np.average(measured.rows.xi[far], weights=weight)), float(weight.sum() ** -0.5)


def require_sound_mask(data: DataSet, statistic: str) -> None:
    """Refuse a footprint that the catalogue drew, unless distant pairs show that it is good."""
    if data.line_of_sight and data.line_of_sight.uneven_depth:
        raise InputError(
            f"The randoms do not follow the survey's depth, and {statistic} would take that for "
            "clustering. Fit xi(R, pi), which allows for it, as pipelines/mass_richness.ini does; "
            "or measure again with the survey's own randoms."
        )
    if not data.survey.edge_from_clusters:
        return
    found = "Without xi(R, pi) at large pi, nothing shows whether it has any"
    if distant := distant_correlation(data):
        (mask, error), angles = distant, data.require("wtheta")
        w = np.average(angles.w, weights=angles.error**-2)
        if np.hypot(mask, error) < MASK_SHARE_OF_WTHETA * w:
            return
        found = f"Distant pairs show that they add {mask:.3f} +- {error:.3f} to a w of {w:.2f}"
    raise InputError(
        f"The footprint was drawn by the catalogue, and {statistic} would take its unseen holes "
        f"for clustering. {found}. Fit xi(R, pi), which marginalises over them, as "
        "pipelines/mass_richness.ini does; or measure again with the survey's own mask."
    )


def within_angles(rows: Correlations, low: FloatArray, high: FloatArray) -> BoolArray:
    """Return the rows whose whole bin lies between two angles."""
    return (rows.theta_min * EDGE_TOLERANCE >= low) & (rows.theta_max <= high * EDGE_TOLERANCE)


def _of_pair(rows: Correlations, a: int, b: int) -> BoolArray:
    """Return the rows of a pair of samples, named in either order."""
    return ((rows.first == a) & (rows.second == b)) | ((rows.first == b) & (rows.second == a))


def _pairs(rows: Correlations) -> list[tuple[int, int]]:
    """Return the measured pairs of samples, counted from 1, in both orders."""
    measured = set(zip((rows.first + 1).tolist(), (rows.second + 1).tolist(), strict=True))
    return sorted(measured | {pair[::-1] for pair in measured})


def with_angle_ranges(kind: type, rows: Correlations | None) -> type:
    """Return a dataclass of options with ``angle_range_I_J`` added for each pair of samples."""
    names = [f"angle_range_{a}_{b}" for a, b in (_pairs(rows) if rows else ())]
    extra = [(name, tuple[float, float] | None, field(default=None)) for name in names]
    return make_dataclass("Options", extra, bases=(kind,), frozen=True)


def _within_cuts(
    options: AngularCuts, data: DataSet, rows: Correlations, section: str
) -> tuple[BoolArray, BoolArray]:
    """Return the rows within the user's cuts, and those whose smallest angle the user has set."""
    slices = slices_of(data.tracers)
    name = f"[{section}] theta_min, like theta_max,"
    low, high = (
        cut_for_each(each, slices.max() + 1, name, "slices")[slices[rows.first]]
        for each in (options.theta_min or 0.0, options.theta_max)
    )
    keep = within_angles(rows, low * ARCMIN, high * ARCMIN)
    asked = np.full(len(keep), bool(options.theta_min))

    pairs = {f"{a},{b}": _of_pair(rows, a - 1, b - 1) for a, b in _pairs(rows)}
    for pair, its_rows in pairs.items():
        if limits := getattr(options, f"angle_range_{pair.replace(',', '_')}", None):
            keep &= ~its_rows | within_angles(rows, limits[0] * ARCMIN, limits[1] * ARCMIN)
            asked |= its_rows
    for pair in options.cut_pairs.split():
        if pair not in pairs:
            raise InputError(
                f"[{section}] cut_pairs names {pair}, which is not a pair of the data "
                f"vector. Choose from: {' '.join(f'{a},{b}' for a, b in _pairs(rows) if a <= b)}."
            )
        keep &= ~pairs[pair]
    if not keep.any():
        raise InputError(
            f"The cuts in [{section}] leave no data. The bins span "
            f"{rows.theta_min.min() / ARCMIN:g} to {rows.theta_max.max() / ARCMIN:g} arcmin, and "
            "a bin is kept only if it lies wholly within the cuts."
        )
    return keep, asked


def _with_chosen_covariance(options: AngularCuts, rows: Correlations, section: str) -> Correlations:
    """Return the rows with the covariance to fit by. A correction implies the jackknife."""
    estimated = rows.patches or (rows.jackknife and options.correction)
    choice = options.covariance or ("jackknife" if estimated else "analytic")
    chosen = rows if choice == "analytic" else rows.with_jackknife()
    if bool(chosen.patches) != (choice == "jackknife"):
        raise InputError(
            f"[{section}] covariance = {choice}, but the data vector has no such "
            "covariance. Remove that line, or measure again."
        )
    if options.covariance == "analytic" and options.correction not in (None, "none"):
        raise InputError(
            f"[{section}] correction is for the jackknife, and does nothing with "
            "covariance = analytic. Remove one of them."
        )
    if chosen.patches:
        log.warning(
            "Caution: this fit is weighted by the jackknife, which biases sparse samples low. "
            "See docs/model.md."
        )
    return chosen


class AngularLikelihood(Likelihood):
    """The rows of w(theta) within the cuts, as a Gaussian or, for a jackknife, a t distribution.

    `section` is that of the options, for messages.
    """

    name, section = "wtheta", "wtheta_like"
    Options: ClassVar[type] = AngularCuts

    def __init__(self, statistic: Any, options: Any) -> None:
        super().__init__(statistic, options)
        require_sound_mask(self.data, "w(theta)")
        rows = _with_chosen_covariance(options, self.data.require(self.name), self.section)
        self.all_rows = rows
        self.keep = self.usable_rows(rows, *_within_cuts(options, self.data, rows, self.section))
        self.rows = rows = rows.select(self.keep)
        if self.name == "wtheta":
            self.needs["row_factors"] = 2 * len(self.keep)
        if not is_positive_definite(rows.covariance):
            raise InputError(
                f"A jackknife of {rows.patches} patches cannot be inverted for the {len(rows.w)} "
                f"fitted rows, as when bins hold no pairs. Raise [{self.section}] theta_min, or "
                "measure with more patches or with [covariance] method = analytic."
            )
        varied = sum(high > low for low, high in statistic.context.ranges.values())
        correction = options.correction or "hartlap"
        self.gaussian = build_likelihood(rows.w, rows.covariance, rows.patches, correction, varied)

    @classmethod
    def options_for(cls, data: DataSet) -> type:
        """Add ``angle_range_I_J`` for each pair of samples."""
        return with_angle_ranges(cls.Options, data.require(cls.name))

    def usable_rows(self, rows: Correlations, wanted: BoolArray, asked: BoolArray) -> BoolArray:
        """Return those of the `wanted` rows for which the model and the covariance hold."""
        return served_rows(self.data.samples, rows, wanted, asked)

    def show_covariance(self, covariance: FloatArray) -> None:
        """Have reports show the fitted rows with a user's covariance, which is taken as exact."""
        self.rows = replace(self.rows, covariance=covariance, covariance_method="given", patches=0)

    def with_rows(self, data: DataSet, mean: FloatArray, rng: Noise) -> DataSet:
        """Return `data` with this w(theta). The clusters' own rows come before any of galaxies."""
        w, own = with_noise(mean, self.all_rows.covariance, rng), self.data.require("wtheta")
        data = replace(data, wtheta=replace(own, w=w[: len(own.w)], influence=None))
        if self.name == "wtheta":
            return data
        return replace(data, galaxy_wtheta=replace(self.data.require(self.name), w=w))


class WthetaLikelihood(AngularLikelihood):
    """Adds priors on what angles cannot measure: the photo-z errors and the selection boost."""

    section = "clustering_like"
    Options = WthetaOptions

    def __init__(self, statistic: Any, options: WthetaOptions) -> None:
        refuse_idle_small_scales(statistic.context, options.scale_dependence)
        super().__init__(statistic, options)
        for name, scale in (("galaxy_photoz", GALAXY_PHOTOZ_SCALE), ("photoz", PHOTOZ_SCALE)):
            if scale in statistic.parameters:
                self.calibrate(name, Calibration(scale, 0.0, CATALOGUE_SCALE_ERROR, in_log=True))
        self.calibrate("boost_prior", Calibration(BOOST, *options.boost_prior))
        if "boost_prior" in self.calibrations:
            log.warning(
                "Caution: w(theta) alone cannot tell selection from mass, so this fit marginalises "
                "over a prior of %g +- %g on the boost, times any in the priors file. "
                "`clustercal measure` gives xi(R, pi), which measures it.",
                *options.boost_prior,
            )


class GalaxyWthetaLikelihood(WthetaLikelihood):
    """Fits the clusters' own rows together with those of galaxies."""

    name = "galaxy_wtheta"

    def usable_rows(self, rows: Correlations, wanted: BoolArray, asked: BoolArray) -> BoolArray:
        """Return the rows that can be fitted, and refuse galaxies that would mislead the fit."""
        refuse_excess(self.statistic.context, "a fit with galaxies")
        keep = served_joint_rows(self.data, rows, self.options.galaxy_r_min, wanted, asked)
        if self.data.galaxies[0].edge_from_catalogue:
            raise InputError(
                "The galaxies' footprint was drawn by a catalogue, and w(theta) would take its "
                "unseen holes for clustering. Fit xi(R, pi), which marginalises over them; or "
                "measure again with the galaxies' own mask or randoms."
            )
        if not self.data.galaxy_ends(rows)[keep].any():
            raise InputError(
                "No row of w(theta) with galaxies is left to fit. Lower [clustering_like] "
                "galaxy_r_min, or measure wider angles."
            )
        return keep
