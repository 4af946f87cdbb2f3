"""The cuts and likelihood of xi(R, pi), and the prior on its amplitude."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from clustercal.arrays import BoolArray, FloatArray
from clustercal.data import DataSet
from clustercal.data.samples import FIDUCIAL_H0
from clustercal.errors import InputError
from clustercal.judgements import (
    MASK_ERROR,
    MEASURED_SHAPES,
    VALIDATED_GALAXY_R,
    VALIDATED_R,
    WEAK_SIGNAL,
)
from clustercal.parameters import (
    CROSS_SMALL_SCALE,
    EXCESS,
    GALAXY_SMALL_SCALE,
    PHOTOZ_SCALE,
    SMALL_SCALE_ERROR,
)
from clustercal.parts import Context, option
from clustercal.statistics.likelihood import (
    EDGE_TOLERANCE,
    Calibration,
    Gaussian,
    Likelihood,
    Noise,
    build_likelihood,
    cut_for_each,
    with_noise,
)
from clustercal.statistics.xi_rp_pi import FittedSeparations, LineOfSight, merge_sparse_rows
from clustercal.statistics.xi_rp_pi.covariance import mask_modes
from clustercal.statistics.xi_rp_pi.prediction import LineOfSightPhysics, LineOfSightProbe

log = logging.getLogger("clustercal")


@dataclass(frozen=True, eq=False)
class AmplitudePrior:
    """n ln(g), where g is a model's amplitude relative to a smooth fit.

    Notes
    -----
    The data are Gaussian in g, and the parameters are nearly linear in ln(g). A weaker signal
    leaves each of m measured shapes more room, so flat priors weigh it by g^-m. With the skewness
    of ln(g), the posterior mean of ln(g) is then low by (m + 2) times its variance. A prior of
    g^(m + 2) cancels that. It is Jeffreys's prior, times one more power of g.
    """

    weights: FloatArray
    power: float

    def __call__(self, theory: FloatArray) -> FloatArray:
        """Return the term in the log posterior, for models on the last axis."""
        return self.power * np.log(np.maximum(theory @ self.weights, 1e-3))


def amplitude_prior(
    gaussian: Gaussian, smooth: FloatArray, shapes: float = MEASURED_SHAPES
) -> AmplitudePrior:
    """Return the term for data of which `smooth` is a rough fit."""
    whitened = smooth @ gaussian.whitening
    weights = gaussian.whitening @ whitened / (whitened @ whitened)
    signal = max(float(gaussian.data @ weights), 0.0) ** 2 * float(whitened @ whitened)
    return AmplitudePrior(weights, (shapes + 2) * signal / (signal + WEAK_SIGNAL))


def amplitude_prior_of_rows(
    gaussian: Gaussian, covariance: FloatArray, smooth: FloatArray, own: BoolArray
) -> AmplitudePrior:
    """Return the term for the amplitude of the clusters' `own` rows, as if there were no others.

    Rows with galaxies are more precise, so the amplitude of all would be that of the galaxies, and
    the prior would move their bias and not the mass.
    """
    if own.all() or not own.any():
        return amplitude_prior(gaussian, smooth)
    alone = build_likelihood(gaussian.data[own], covariance[np.ix_(own, own)])
    term, weights = amplitude_prior(alone, smooth[own]), np.zeros(len(own))
    weights[own] = term.weights
    return AmplitudePrior(weights, term.power)


@dataclass(frozen=True)
class LineOfSightOptions(LineOfSightPhysics):
    """The model and the cuts of a fit of xi(R, pi)."""

    r_min: tuple[float, ...] = option(
        (VALIDATED_R,),
        "Smallest transverse separation, in comoving Mpc/h: one, or one for each sample. A pair "
        "of samples takes the stricter cut, so inf leaves a sample out",
    )
    galaxy_r_min: float = option(VALIDATED_GALAXY_R, "The same for rows with galaxies, if larger")
    r_max: tuple[float, ...] = option((np.inf,), "Largest transverse separation, likewise")
    pi_max: tuple[float, ...] = option((np.inf,), "Largest along the line of sight, likewise")
    mask_error: float = option(
        MASK_ERROR, "Prior width of the correlation that a wrong mask adds; 0 trusts the mask"
    )
    amplitude_prior: bool = option(
        True,
        "Offset the pull of flat priors on the amplitude of xi(R, pi), as Jeffreys's prior does",
    )


def refuse_idle_small_scales(context: Context, scale_dependence: bool) -> None:
    """Refuse an error on the small-scale terms of clustering if the model has no such terms."""
    for each in (SMALL_SCALE_ERROR, GALAXY_SMALL_SCALE, CROSS_SMALL_SCALE):
        if any(context.range_of(each)) and not scale_dependence:
            raise InputError(
                f"[{each.section}] {each.name} does nothing with scale_dependence = F. Remove one."
            )


def refuse_excess(context: Context, statistic: str) -> None:
    """Refuse the boost that depends on scale, which only the clusters' own w(theta) has."""
    if any(context.range_of(EXCESS)):
        raise InputError(
            f"[selection_bias] excess is a model of the clusters' own w(theta), and {statistic} "
            "would ignore it. Remove it, and give boost a range."
        )


def kept_rows(measured: LineOfSight, cuts: LineOfSightOptions) -> BoolArray:
    """Return the rows that lie wholly within the cuts, and caution against unvalidated ones."""
    rows, has_galaxies = measured.rows, measured.galaxy_ends > 0
    # The cuts are in comoving Mpc/h, and the rows in Mpc.
    r_min, r_max, pi_max = (FIDUCIAL_H0 * each for each in (rows.r_min, rows.r_max, rows.pi_max))

    def starts_beyond(radius: float | FloatArray) -> BoolArray:
        return EDGE_TOLERANCE * r_min >= radius

    def of_both_samples(name: str, for_galaxies: float) -> FloatArray:
        count, given = len(measured.redshifts.spec_fraction), getattr(cuts, name)
        cut = cut_for_each(given, count, f"[clustering_like] {name}", "samples")
        # Galaxies are numbered after the samples, and take the loosest of their cuts.
        return np.append(cut, for_galaxies)[np.minimum([rows.first, rows.second], count)]

    least = of_both_samples("r_min", np.min(cuts.r_min)).max(axis=0)
    most = of_both_samples("r_max", np.max(cuts.r_max)).min(axis=0)
    deepest = of_both_samples("pi_max", np.max(cuts.pi_max)).min(axis=0)
    keep = starts_beyond(least) & starts_beyond(np.where(has_galaxies, cuts.galaxy_r_min, 0.0))
    keep &= (r_max <= EDGE_TOLERANCE * most) & (pi_max <= EDGE_TOLERANCE * deepest)
    if not keep.any():
        raise InputError(
            "The cuts in [clustering_like] leave no data. A bin is kept only if it lies wholly "
            f"within them, and R spans {r_min.min():g} to {r_max.max():g} Mpc/h."
        )
    if (close := ~starts_beyond(least)).any():
        radii = " or ".join(f"{each:g}" for each in np.unique(least))
        log.warning("Left out: %d rows within R = %s Mpc/h (r_min).", close.sum(), radii)
    validated = np.where(has_galaxies, VALIDATED_GALAXY_R, VALIDATED_R)
    if (inner := keep & ~starts_beyond(validated)).any():
        log.warning(
            "Caution: %d rows are fitted as [clustering_like] asks, though the model is "
            "validated only from R = %g Mpc/h.",
            inner.sum(),
            validated[inner].min(),
        )
    return keep


class LineOfSightLikelihood(Likelihood):
    """A Gaussian in xi(R, pi), after rows with few pairs have been merged.

    Notes
    -----
    The covariance is C + sum_k m_k m_k^T. C is that of the pairs, and each m_k is a pattern that a
    wrong mask would add, at the size of its prior. This marginalises over their amplitudes.
    """

    name = "line_of_sight"
    Options = LineOfSightOptions

    def __init__(self, statistic: LineOfSightProbe, options: LineOfSightOptions) -> None:
        super().__init__(statistic, options)
        refuse_idle_small_scales(statistic.context, options.scale_dependence)
        refuse_excess(statistic.context, "xi(R, pi)")
        measured: LineOfSight = self.data.require(self.name)
        self.keep = kept_rows(measured, options)
        merge = merge_sparse_rows(self.data, self.keep)
        unmerged_modes = mask_modes(self.data.tracers, measured, options.mask_error)
        modes = merge(unmerged_modes.T)
        self.added_covariance, self.has_mask_term = modes.T @ modes, bool(modes.any())
        covariance = merge.covariance(measured) + self.added_covariance
        self.rows = FittedSeparations(merge, unmerged_modes, covariance)
        self.gaussian = build_likelihood(merge(measured.rows.xi), covariance)
        self.marginalised = float(np.sum((modes @ self.gaussian.whitening) ** 2))
        if options.amplitude_prior:
            smooth = merge(measured.analytic.xi)
            of_clusters = merge(measured.galaxy_ends.astype(float)) == 0
            self.amplitude_prior = amplitude_prior_of_rows(
                self.gaussian, covariance, smooth, of_clusters
            )
        # Without spectra, nothing has checked the catalogue's stated photo-z errors.
        errors, unchecked = measured.redshifts, not measured.redshifts.spectra
        self.calibrate(
            "photoz",
            Calibration(PHOTOZ_SCALE, 0.0, errors.scale_error, in_log=True, heavy_tails=unchecked),
        )

    def fitted(self, values: FloatArray) -> FloatArray:
        """Cut and merge the rows on the last axis."""
        return self.rows.merge(values)

    def with_rows(self, data: DataSet, mean: FloatArray, rng: Noise) -> DataSet:
        """Return `data` with this xi(R, pi), as measured through a mask that is right."""
        measured: LineOfSight = self.data.require(self.name)
        rows = replace(measured.rows, xi=with_noise(mean, measured.covariance, rng))
        return replace(data, line_of_sight=replace(measured, rows=rows))
