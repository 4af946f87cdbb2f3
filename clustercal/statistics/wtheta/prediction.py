"""w(theta) of each pair of samples, of clusters or galaxies: its model and likelihood."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, make_dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Literal

import numpy as np

from clustercal.arrays import ARCMIN, BoolArray, FloatArray, is_positive_definite
from clustercal.data import Correlations, DataSet, Sample
from clustercal.data.samples import FIDUCIAL_H0, fiducial_distance, slices_of
from clustercal.errors import InputError, log
from clustercal.judgements import (
    BOOST_PRIOR,
    CATALOGUE_SCALE_ERROR,
    MASK_SHARE_OF_WTHETA,
    SMALLEST_SEPARATION,
    VALIDATED_GALAXY_R,
)
from clustercal.parameters import BOOST, GALAXY_PHOTOZ_SCALE, PHOTOZ_SCALE, UNCLUSTERED, Parameter
from clustercal.parts import Context, Point, option
from clustercal.selection.boost import clustered_pairs
from clustercal.selection.population import Clusters
from clustercal.statistics import pair_sum
from clustercal.statistics.base import PhotozCases, Statistic, deferred, photoz_scales
from clustercal.statistics.galaxies import (
    GalaxyTerms,
    galaxy_parameters,
    joint_photoz_scales,
    lensing_in_angle,
)
from clustercal.statistics.likelihood import (
    EDGE_TOLERANCE,
    Calibration,
    Likelihood,
    Noise,
    build_likelihood,
    cut_for_each,
    with_noise,
)
from clustercal.statistics.projection import (
    Physics,
    Projection,
    cluster_wtheta,
    matter_templates,
    plan_projection,
)
from clustercal.statistics.wtheta import describe_angles
from clustercal.statistics.xi_rp_pi import DISTANT

_ROUNDED_EDGE = 0.97  # A bin may start 3% inside the limit, since angles are rounded.
_BEYOND_LINEAR = {each.key for each in pair_sum.BEYOND_LINEAR}


def validated_rows(samples: Sequence[Sample], rows: Correlations) -> BoolArray:
    """Return the rows whose whole bin lies beyond the `SMALLEST_SEPARATION`."""
    # A slice that starts near z = 0 has hardly any clusters there.
    z = np.array([max(sample.z_range[0], sample.mean_z / 2) for sample in samples])
    z = np.maximum(z[rows.first], z[rows.second])
    separation = rows.theta_min * fiducial_distance(z) * FIDUCIAL_H0 / (1 + z)
    return separation >= _ROUNDED_EDGE * SMALLEST_SEPARATION


def served_rows(
    samples: Sequence[Sample],
    rows: Correlations,
    wanted: BoolArray | bool = True,
    asked: BoolArray | bool = False,
) -> BoolArray:
    """Return those of the `wanted` rows that a fit can use, and name the others in a caution.

    Rows inside the validated scales are kept only where the user has `asked` for them.
    """
    keep, inner = np.full(len(rows.w), wanted), ~validated_rows(samples, rows)
    validity = f"the model is validated only from {SMALLEST_SEPARATION:g} physical Mpc/h"
    reasons = {
        f"{validity}. The option theta_min can ask for them": inner & np.logical_not(asked),
        f"the {rows.covariance_method} covariance does not hold there": ~rows.usable,
    }
    notes = []
    for reason, unserved in reasons.items():
        if (lost := keep & unserved).any():
            notes.append(f"The fit leaves out {describe_angles(samples, rows, lost)}: {reason}.")
            keep &= ~lost
    if not keep.any():
        raise InputError(f"{' '.join(notes)} Nothing is left: measure with other angles in [bins].")
    if (keep & inner).any():
        angles = describe_angles(samples, rows, keep & inner)
        notes.append(f"{angles} are fitted as the cuts ask, though {validity}.")
    for note in notes:
        log.warning("Caution: %s", note)
    return keep


def clustering_tolerance(data: DataSet) -> float:
    """Return the relative error that moves clustering by 0.05 sigma, and so chi2 by about 0.1."""
    squares = [100.0]
    if rows := data.wtheta:
        squares.append(float(rows.w @ np.linalg.solve(rows.covariance, rows.w)))
    if (measured := data.line_of_sight) and measured.factors:
        # Taking the rows as independent overstates their precision, by about this factor.
        squares.append(np.sum((measured.factors.xi / measured.error) ** 2) / 2)
    return float(0.05 / np.sqrt(max(squares)))


def matter_terms(
    context: Context,
    name: str,
    physics: Physics,
    plan: Callable[[Physics, Any], Projection],
    cases: Callable[[Context], PhotozCases] = photoz_scales,
    tolerance: float | None = None,
) -> Callable[[Point], FloatArray]:
    """Return a function that gives w_dd, w_dv, w_vd and w_vv at a point, end to end.

    `plan` lays out the rows, for the factors on the photo-z errors that `cases` gives.
    `tolerance` replaces the relative error that the context allows to a surrogate.
    """
    if PHOTOZ_SCALE.key in context.ranges and not physics.photoz:
        raise InputError("[photoz] scatter_scale does nothing with photoz = F. Remove one of them.")
    scales, blend = cases(context)
    projection = plan(physics, scales)
    at_scales = context.per_cosmology(
        name,
        lambda universe: {"terms": matter_templates(projection, universe).reshape(len(scales), -1)},
        lambda arrays: arrays["terms"],
        tolerance=tolerance,
        signed=["terms"],
        batched=True,
    )

    def terms(point: Point) -> FloatArray:
        weights, table = blend(point), at_scales(point.cosmology)
        return weights @ table if table.ndim == 2 else (weights[..., np.newaxis, :] @ table)[:, 0]

    return terms


class WthetaProbe(Statistic):
    """Applies the samples' biases to the projected correlations of matter."""

    title, measures, is_of_pairs = "w(θ)", "clustering", True
    own_cautions = (
        "Fits leave out",
        "The analytic errors",
        "[covariance] method = analytic",
        "No jackknife is kept",
        "whose noise adds",
        "w(theta) and cells do not",
    )
    likelihood = "wtheta.prediction:WthetaLikelihood"
    Options = Physics
    parameters = (*pair_sum.BEYOND_LINEAR, UNCLUSTERED, PHOTOZ_SCALE)

    measure = deferred("wtheta.measurement:measure")
    add_covariance = deferred("wtheta.measurement:add_covariance")
    blind = deferred("wtheta.measurement:blind")
    match_chi2 = deferred("wtheta.measurement:match_chi2")
    summary = deferred("wtheta.measurement:summary")
    data_figures = deferred("wtheta.report:data_figures")
    null_tests = deferred("wtheta.report:slice_tests")
    findings = deferred("wtheta.report:findings")
    citations = deferred("wtheta.report:citations")
    scale_cuts = deferred("wtheta.report:angle_cuts")

    @cached_property
    def rows(self) -> Correlations:
        """The data's rows."""
        return self.data.require("wtheta")

    @cached_property
    def matter(self) -> Callable[[Point], FloatArray]:
        """The function that gives the four matter terms of every row, end to end."""
        plan = partial(plan_projection, self.data.samples, self.rows)
        return matter_terms(self.context, "matter_w", self.options, plan)

    @cached_property
    def beyond_linear(self) -> pair_sum.AngularTerms:
        """The function that adds selection and scale-dependent bias."""
        return pair_sum.AngularTerms(self.context, "wtheta", self.rows, self.options)

    def is_beyond_linear(self, point: Point) -> bool:
        """Say whether w needs more of the cosmology than the four matter terms."""
        return self.options.scale_dependence or not _BEYOND_LINEAR.isdisjoint(point.values)

    def predict(
        self, point: Point, clusters: Clusters, terms: FloatArray | None = None
    ) -> FloatArray:
        """Return w in every row. `terms` replaces our own `matter`.

        Notes
        -----
        w = (1 - unclustered)^2 (w_linear + w_added) f. w_linear is `cluster_wtheta`. `AngularTerms`
        gives w_added, from selection and the scale dependence of bias, and the factor f by which
        the overdense regions that selection prefers cluster more.
        """
        rows, terms = self.rows, self.matter(point) if terms is None else terms
        first, second = clusters.bias.take(rows.first, -1), clusters.bias.take(rows.second, -1)
        if clusters.row_factors is not None:
            first = first * clusters.row_factors[..., : len(rows.w)]
            second = second * clusters.row_factors[..., len(rows.w) :]
        w = cluster_wtheta(terms.reshape(*terms.shape[:-1], 4, -1).swapaxes(0, -2), first, second)
        if self.is_beyond_linear(point):
            w = self.beyond_linear(w, point, clusters.bias)
        return clustered_pairs(point) * w


class GalaxyWthetaProbe(Statistic):
    """Predicts `DataSet.galaxy_wtheta`, with the parameters of xi(R, pi) and with magnification."""

    title, measures, is_of_pairs = "w(θ) of clusters and galaxies", "clustering", True
    likelihood = "wtheta.prediction:GalaxyWthetaLikelihood"
    Options = Physics
    parameters: tuple[Parameter, ...] = (*pair_sum.BEYOND_LINEAR, UNCLUSTERED, PHOTOZ_SCALE)

    # It is measured with the clusters' w(theta), since one jackknife must cover both.
    summary = deferred("wtheta.measurement:galaxy_summary")
    null_tests = deferred("wtheta.report:bias_tests")
    citations = deferred("wtheta.report:citations")
    scale_cuts = deferred("wtheta.report:angle_cuts")

    def __init__(self, context: Context, options: Any = None) -> None:
        super().__init__(context, options or Physics(scale_dependence=True))
        data, physics, rows = self.data, self.options, self.data.require("galaxy_wtheta")
        self.parameters = (*self.parameters, *galaxy_parameters(data))
        # Taking the rows as independent overstates their precision, by about this factor.
        precision = np.sqrt(max(np.sum((rows.w / rows.error) ** 2) / 2, 1))
        tolerance = min(context.tolerance, 0.05 / precision)
        plan, name = partial(plan_projection, data.tracers, rows), "galaxy_wtheta"
        self.matter = matter_terms(context, name, physics, plan, joint_photoz_scales, tolerance)
        self.beyond_linear = pair_sum.AngularTerms(context, "galaxy_wtheta_halos", rows, physics)
        self.galaxies = GalaxyTerms(data, self.beyond_linear.layout, lensing_in_angle(context))

    def predict(self, point: Point, clusters: Clusters) -> FloatArray:
        """Return w in every row."""
        galaxies, (a, b) = self.galaxies, self.galaxies.ends_of_rows
        bias = galaxies.bias(point, clusters.bias)
        w = cluster_wtheta(np.split(self.matter(point), 4, axis=-1), bias[:, a], bias[:, b])
        w = self.beyond_linear(w, point, bias, galaxies.small_scale(point))
        w = w * galaxies.correlation(point)[self.beyond_linear.layout.pair].T
        w = w + galaxies.magnification(point, bias)
        return w if point.is_batch or clusters.bias.ndim > 1 else w[0]


# --------------------------------------------------------------------------------------------------
# The cuts and the likelihood: Baxter et al. (2016), section 5.4.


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
    if (measured := data.line_of_sight) is None:
        return None
    far = (measured.rows.pi_min > DISTANT) & (measured.galaxy_ends == 0)
    if not far.any():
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
        self.rows = self.rows.with_covariance(covariance, "given")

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
        pair_sum.refuse_idle_small_scales(statistic.context, options.scale_dependence)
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
        """Return the rows that can be fitted, and refuse galaxies that would mislead the fit.

        Rows with galaxies must also start beyond `galaxy_r_min`, in comoving Mpc/h.
        """
        pair_sum.refuse_excess(self.statistic.context, "a fit with galaxies")
        data, has_galaxies = self.data, self.data.galaxy_ends(rows) > 0
        # Galaxies have the slices, and so the smallest angles, of the clusters.
        of_slice = {each.slice_index: each for each in data.samples}
        samples = [*data.samples, *(of_slice[each.slice_index] for each in data.galaxies)]
        distance = fiducial_distance(np.array([each.mean_z for each in data.tracers]))[rows.second]
        far = EDGE_TOLERANCE * rows.theta_min * distance * FIDUCIAL_H0 >= self.options.galaxy_r_min
        keep = served_rows(samples, rows, wanted & (far | ~has_galaxies), asked)
        if data.galaxies[0].edge_from_catalogue:
            raise InputError(
                "The galaxies' footprint was drawn by a catalogue, and w(theta) would take its "
                "unseen holes for clustering. Fit xi(R, pi), which marginalises over them; or "
                "measure again with the galaxies' own mask or randoms."
            )
        if not has_galaxies[keep].any():
            raise InputError(
                "No row of w(theta) with galaxies is left to fit. Lower [clustering_like] "
                "galaxy_r_min, or measure wider angles."
            )
        return keep
