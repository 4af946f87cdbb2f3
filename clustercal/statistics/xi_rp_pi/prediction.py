"""xi(R, pi) in bins of transverse and line-of-sight separation: its model and likelihood."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use

from clustercal.arrays import BoolArray, FloatArray, IntArray, midpoints
from clustercal.cosmology.universe import SPEED_OF_LIGHT
from clustercal.data import DataSet
from clustercal.data.samples import FIDUCIAL_H0, fiducial_slope
from clustercal.errors import InputError, log
from clustercal.judgements import (
    CLOSE_PAIR_DEPTH,
    MASK_ERROR,
    MEASURED_SHAPES,
    SHAPES_FROM_SPECTRA,
    VALIDATED_GALAXY_R,
    VALIDATED_R,
    WEAK_SIGNAL,
)
from clustercal.parameters import (
    CENTRE_VELOCITY,
    GALAXY_PHOTOZ_SCALE,
    INFALL,
    PHOTOZ_SCALE,
    TIDAL,
    UNCLUSTERED,
)
from clustercal.parts import Context, Point, Value, option
from clustercal.selection.boost import clustered_pairs
from clustercal.selection.population import Clusters
from clustercal.statistics import likelihood, pair_sum
from clustercal.statistics.base import Statistic, deferred, photoz_scales
from clustercal.statistics.galaxies import (
    GalaxyTerms,
    galaxy_parameters,
    lensing_in_separation,
)
from clustercal.statistics.projection import Physics
from clustercal.statistics.xi_rp_pi import (
    LineOfSight,
    RedshiftErrors,
    fitted_separations,
)

_LAG_STEP = 2.5  # Mpc, in the mean over a bin of pi
# At a separation R, the spectrum along the line of sight falls about as exp(-k R).
_K_MAX_TIMES_RADIUS = 3.5
_SMOOTH_STEP = 0.05  # in ln k; it resolves the acoustic wiggles for as long as they last


@dataclass(frozen=True)
class LineOfSightPhysics:
    """What the model of xi(R, pi) includes."""

    rsd: bool = option(True, "Include redshift-space distortions")
    scale_dependence: bool = option(
        True, "Include what N-body halos show beyond linear order, in bias, infall and selection"
    )


def error_transform(
    shells: pair_sum.RadialShells, errors: RedshiftErrors, k: FloatArray
) -> FloatArray:
    """Return the Fourier transform of the photo-z errors in each shell, indexed [shell, k].

    Notes
    -----
    The errors are two Gaussians. For a stated error sigma in Mpc, the transform is
    (1 - t) exp(-(s k sigma)^2 / 2) + t exp(-(s_t k sigma)^2 / 2), with the core's `scale` s, and
    the tail's fraction t and scale s_t.
    """
    exponent = -((shells.sigma[..., np.newaxis] * k) ** 2) / 2
    core, tail = (np.exp(exponent * scale**2) for scale in (errors.scale, errors.tail_scale))
    mixed = core + errors.tail_fraction * (tail - core)
    weight = shells.weight + 1e-30
    return np.einsum("sc,sck->sk", weight / weight.sum(axis=1, keepdims=True), mixed)


def centre_damping(z: FloatArray, velocity: Value, k: FloatArray) -> FloatArray:
    """Return the transform of the shifts of centres with an rms `velocity` in km/s: [z, point, k].

    Notes
    -----
    Most centres are at rest and a few are satellites, so their shifts have long tails. For an
    exponential distribution of rms s, the transform is 1 / (1 + (k s)^2 / 2).
    """
    shift = np.outer((1 + z) * fiducial_slope(z) / SPEED_OF_LIGHT, velocity)
    return 1 / (1 + (shift[..., np.newaxis] * k) ** 2 / 2)


def _pair_damping(
    shells: list[pair_sum.RadialShells], errors: RedshiftErrors, pairs: IntArray, k: FloatArray
) -> FloatArray:
    """Return the transform of the error in the separation of each pair of samples: [pair, k].

    Notes
    -----
    None, one or both of a pair have spectra. Patchy spectra make the first and last commoner. The
    part of two photo-z errors that neighbours share drops out of their difference.
    """
    alone = [error_transform(each, errors, k) for each in shells]
    unshared = [error_transform(x, errors, k * (1 - errors.correlation) ** 0.5) for x in shells]
    spec = [errors.spec_share(i, x.z, x.share + 1e-30).clip(0, 1) for i, x in enumerate(shells)]
    damping = []
    for a, b in pairs:
        near = -((np.subtract.outer(shells[a].chi, shells[b].chi) / CLOSE_PAIR_DEPTH) ** 2) / 2
        weight = np.outer(*(shells[s].share / shells[s].chi for s in (a, b)))
        weight = (weight + 1e-30) * np.exp(near - near.max())
        weight /= weight.sum()
        f_a, f_b = spec[a][:, np.newaxis], spec[b]
        excess = errors.patchiness * np.sqrt(f_a * (1 - f_a) * f_b * (1 - f_b))
        both = np.minimum(f_a * f_b + excess, np.minimum(f_a, f_b))
        only_b, only_a, neither = f_b - both, f_a - both, 1 - f_a - f_b + both
        damping.append(
            np.sum(weight * both)
            + (weight * only_b).sum(axis=1) @ alone[a]
            + (weight * only_a).sum(axis=0) @ alone[b]
            + np.sum(unshared[a] * (weight * neither @ unshared[b]), axis=0)
        )
    return np.array(damping)


def _lag_weights(
    shells: list[pair_sum.RadialShells], pairs: IntArray, bins: FloatArray, k: FloatArray
) -> FloatArray:
    """Return the mean of cos(k pi) over the random pairs in each bin of pi: [pair, k, bin]."""
    first, second = pairs.T
    ranges, range_of = np.unique([x.edges[[0, -1]] for x in shells], axis=0, return_inverse=True)
    means = np.zeros((len(pairs), len(k), len(bins)))
    for index, (low, high) in enumerate(bins):
        pi = np.linspace(low, high, 4 + int((high - low) / _LAG_STEP))
        weight = np.full((len(pairs), len(pi) - 1), 1e-100)
        for number, (near, far) in enumerate(ranges):
            # Within a fixed R, the number of pairs goes as the two shares over the two distances.
            grid, own = np.linspace(near, far, 129), range_of[first] == number
            chi = midpoints(grid)
            shares = {a: shells[a].between(grid) / chi for a in np.unique(first[own])}
            for other, sign in product(np.unique(second[own]), (-1, 1)):
                b, there = shells[other], chi[:, np.newaxis] + sign * pi
                if there.min() < b.edges[-1] and there.max() > b.edges[0]:
                    found = np.abs(b.between(there)) / np.maximum(there[:, 1:], b.edges[0] + 1)
                    alike = own & (second == other)
                    weight[alike] += np.array([shares[a] for a in first[alike]]) @ found
        cosine = np.diff(np.sin(np.outer(k, pi))) / (k[:, np.newaxis] * np.diff(pi))
        means[..., index] = weight @ cosine.T / weight.sum(axis=1, keepdims=True)
    return means


def _fewer_wavenumbers(k: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return some of these, and the matrix [those, all] that interpolates a spectrum from them.

    Beyond the finder's kernel only the weights of the bins oscillate fast, and not the spectra.
    """
    first = int(np.searchsorted(k, pair_sum.SELECTION_K_MAX))
    smooth = np.geomspace(k[first], k[-1], 2 + int(np.log(k[-1] / k[first]) / _SMOOTH_STEP))
    between = scipy.interpolate.CubicSpline(smooth, np.eye(len(smooth)))(k[first:])
    return np.append(k[:first], smooth), scipy.linalg.block_diag(np.eye(first), between.T)


class LineOfSightProbe(Statistic):
    """Predicts xi(R, pi): the halos' core, the wings from selection, and redshift errors."""

    title, measures, is_of_pairs = "ξ(R, π)", "clustering", True
    measures_boost = True
    likelihood = "xi_rp_pi.prediction:LineOfSightLikelihood"
    Options = LineOfSightPhysics
    parameters = (*pair_sum.BEYOND_LINEAR, INFALL, CENTRE_VELOCITY, UNCLUSTERED, PHOTOZ_SCALE)

    check_size = deferred("xi_rp_pi.measurement:check_size")
    measure = deferred("xi_rp_pi.measurement:measure")
    add_covariance = deferred("xi_rp_pi.covariance:add_separation_covariance")
    blind = deferred("xi_rp_pi.measurement:blind")
    match_chi2 = deferred("xi_rp_pi.measurement:match_chi2")
    summary = deferred("xi_rp_pi.measurement:summary")
    figures = deferred("xi_rp_pi.report:line_of_sight_plot")
    findings = deferred("xi_rp_pi.report:findings")
    citations = deferred("wtheta.report:citations")
    scale_cuts = deferred("xi_rp_pi.report:separation_cuts")
    section = "Along the line of sight"

    def __init__(self, context: Context, options: Any = None) -> None:
        super().__init__(context, options)
        measured: LineOfSight = self.data.require("line_of_sight")
        rows, samples = measured.rows, self.data.tracers
        layout = pair_sum.pair_layout(
            samples, rows.first, rows.second, np.c_[rows.r_min, rows.r_max]
        )
        k_max = np.clip(_K_MAX_TIMES_RADIUS / rows.r_min.min(), 0.2, 0.6)
        even, step = pair_sum.wavenumbers(context, rows.pi_max.max(), k_max)
        k, spread = _fewer_wavenumbers(even)
        self.spectra = pair_sum.PairSum(
            context, "line_of_sight", layout, k, Physics(**vars(self.options))
        )
        self.spectra.photometric = 1 - measured.redshifts.spec_fraction
        shells = [pair_sum.radial_shells(each.window) for each in samples]
        pairs = layout.ends.T
        bins, pi_bin = np.unique(np.c_[rows.pi_min, rows.pi_max], axis=0, return_inverse=True)
        n_samples, n_galaxies = len(self.data.samples), len(self.data.galaxies)
        self.weights = spread @ (_lag_weights(shells, pairs, bins, even) * step)
        self.cluster_ends = np.sum(pairs < n_samples, axis=1).reshape(-1, 1, 1)
        self.index = (layout.pair, slice(None), layout.annulus, pi_bin)

        # The errors of clusters and of galaxies are independent. Each has a factor of its own, in
        # which the other counts as having spectra.
        exact = np.append(measured.redshifts.spec_fraction, np.ones(n_galaxies))
        errors = {PHOTOZ_SCALE: replace(measured.redshifts, spec_fraction=exact)}
        if any(each.is_photometric for each in self.data.galaxies):
            exact = np.append(np.ones(n_samples), np.zeros(n_galaxies))
            errors[GALAXY_PHOTOZ_SCALE] = RedshiftErrors(exact)
        self.dampings = []
        for parameter, own in errors.items():
            scales, blend = photoz_scales(context, parameter)
            damping = _pair_damping(shells, own, pairs, np.outer(scales, k).ravel())
            self.dampings.append((blend, damping.reshape(len(pairs), len(scales), -1)))
        self.parameters = (*self.parameters, *galaxy_parameters(self.data))
        self.galaxies = None
        if n_galaxies:
            self.galaxies = GalaxyTerms(self.data, layout, lensing_in_separation(context, shells))

    def _wrong_centres(self, point: Point) -> FloatArray:
        """Return the damping by the velocities of wrong centres, indexed [pair, point, k]."""
        layout = self.spectra.layout
        one = centre_damping(layout.z, point.get(CENTRE_VELOCITY), self.spectra.k)
        if self.galaxies:
            return one[layout.group] ** self.cluster_ends
        return (one * one)[layout.group]

    def predict(self, point: Point, clusters: Clusters) -> FloatArray:
        """Return xi in every row, for a survey whose mask is right.

        Notes
        -----
        For samples a and b, xi(R, pi) is the integral over k > 0 of P_ab(R, k) D_ab(k) <cos(k pi)>
        dk / pi. Here k runs along the line of sight, P_ab is `PairSum`'s spectrum in the annulus,
        D_ab is the damping by redshift errors and by the velocities of wrong centres, and the mean
        is over the random pairs in the bin of pi. Galaxies add their `magnification`.
        """
        bias, small_scale = clusters.bias, None
        damping = self._wrong_centres(point)
        for blend, table in self.dampings:
            damping = damping * (np.atleast_2d(blend(point)) @ table)
        if self.galaxies:
            bias, small_scale = self.galaxies.bias(point, bias), self.galaxies.small_scale(point)
            damping = damping * self.galaxies.damping(point, self.spectra.k)
        spectra, non_linear = self.spectra(point, bias, small_scale, linear=True)
        in_place = spectra if spectra.shape[1] >= damping.shape[1] else None
        spectra = np.multiply(spectra, damping[:, :, np.newaxis], out=in_place)
        xi = spectra.reshape(len(spectra), -1, spectra.shape[-1]) @ self.weights
        xi = (xi.reshape(*spectra.shape[:3], -1) * non_linear[..., np.newaxis])[self.index].T
        if self.galaxies:
            xi = xi + self.galaxies.magnification(point, bias)
        else:  # With galaxies, their `damping` holds this.
            xi = clustered_pairs(point) * xi
        return xi if point.is_batch or clusters.bias.ndim > 1 else xi[0]


# --------------------------------------------------------------------------------------------------
# The cuts and the likelihood, with a prior on the amplitude.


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
    gaussian: likelihood.Gaussian, smooth: FloatArray, shapes: float = MEASURED_SHAPES
) -> AmplitudePrior:
    """Return the term for data of which `smooth` is a rough fit."""
    whitened = smooth @ gaussian.whitening
    weights = gaussian.whitening @ whitened / (whitened @ whitened)
    signal = max(float(gaussian.data @ weights), 0.0) ** 2 * float(whitened @ whitened)
    return AmplitudePrior(weights, (shapes + 2) * signal / (signal + WEAK_SIGNAL))


def amplitude_prior_of_rows(
    gaussian: likelihood.Gaussian,
    covariance: FloatArray,
    smooth: FloatArray,
    own: BoolArray,
    shapes: float = MEASURED_SHAPES,
) -> AmplitudePrior:
    """Return the term for the amplitude of the clusters' `own` rows, as if there were no others.

    Rows with galaxies are more precise, so the amplitude of all would be that of the galaxies, and
    the prior would move their bias and not the mass.
    """
    if own.all() or not own.any():
        return amplitude_prior(gaussian, smooth, shapes)
    alone = likelihood.build_likelihood(gaussian.data[own], covariance[np.ix_(own, own)])
    term, weights = amplitude_prior(alone, smooth[own], shapes), np.zeros(len(own))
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


def kept_rows(measured: LineOfSight, cuts: LineOfSightOptions) -> BoolArray:
    """Return the rows that lie wholly within the cuts, and caution against unvalidated ones."""
    rows, has_galaxies = measured.rows, measured.galaxy_ends > 0
    # The cuts are in comoving Mpc/h, and the rows in Mpc.
    r_min, r_max, pi_max = (FIDUCIAL_H0 * each for each in (rows.r_min, rows.r_max, rows.pi_max))

    def starts_beyond(radius: float | FloatArray) -> BoolArray:
        return likelihood.EDGE_TOLERANCE * r_min >= radius

    def of_both_samples(name: str, for_galaxies: float) -> FloatArray:
        count, given = len(measured.redshifts.spec_fraction), getattr(cuts, name)
        cut = likelihood.cut_for_each(given, count, f"[clustering_like] {name}", "samples")
        # Galaxies are numbered after the samples, and take the loosest of their cuts.
        return np.append(cut, for_galaxies)[np.minimum([rows.first, rows.second], count)]

    least = of_both_samples("r_min", np.min(cuts.r_min)).max(axis=0)
    most = of_both_samples("r_max", np.max(cuts.r_max)).min(axis=0)
    deepest = of_both_samples("pi_max", np.max(cuts.pi_max)).min(axis=0)
    keep = starts_beyond(least) & starts_beyond(np.where(has_galaxies, cuts.galaxy_r_min, 0.0))
    keep &= (r_max <= likelihood.EDGE_TOLERANCE * most) & (
        pi_max <= likelihood.EDGE_TOLERANCE * deepest
    )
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


class LineOfSightLikelihood(likelihood.Likelihood):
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
        pair_sum.refuse_idle_small_scales(statistic.context, options.scale_dependence)
        pair_sum.refuse_excess(statistic.context, "xi(R, pi)")
        measured: LineOfSight = self.data.require(self.name)
        self.keep = kept_rows(measured, options)
        self.rows = fitted_separations(self.data, self.keep, options.mask_error)
        merge, covariance = self.rows.merge, self.rows.covariance
        modes = merge(self.rows.mask_modes.T)
        self.added_covariance, self.has_mask_term = modes.T @ modes, bool(modes.any())
        self.gaussian = likelihood.build_likelihood(merge(measured.rows.xi), covariance)
        self.marginalised = float(np.sum((modes @ self.gaussian.whitening) ** 2))
        if options.amplitude_prior:
            smooth, own = merge(measured.analytic.xi), merge(1.0 * measured.galaxy_ends) == 0
            shapes = MEASURED_SHAPES
            if np.ptp(statistic.context.range_of(TIDAL)):
                shapes += SHAPES_FROM_SPECTRA * float(measured.redshifts.spec_fraction.mean())
            self.amplitude_prior = amplitude_prior_of_rows(
                self.gaussian, covariance, smooth, own, shapes
            )
        # Without spectra, nothing has checked the catalogue's stated photo-z errors.
        width, unchecked = measured.redshifts.scale_error, not measured.redshifts.spectra
        scale = likelihood.Calibration(PHOTOZ_SCALE, 0.0, width, in_log=True, heavy_tails=unchecked)
        self.calibrate("photoz", scale)

    def fitted(self, values: FloatArray) -> FloatArray:
        """Cut and merge the rows on the last axis."""
        return self.rows.merge(values)

    def with_rows(self, data: DataSet, mean: FloatArray, rng: likelihood.Noise) -> DataSet:
        """Return `data` with this xi(R, pi), as measured through a mask that is right."""
        measured: LineOfSight = self.data.require(self.name)
        covariance = np.empty(0)  # That of all rows is slow to make, and only a draw needs it.
        if isinstance(rng, np.random.Generator):
            if len(mean) > likelihood.MANY_ROWS:
                log.warning("Drawing the noise of all %d rows of xi(R, pi) ...", len(mean))
            covariance = measured.covariance
        rows = replace(measured.rows, xi=likelihood.with_noise(mean, covariance, rng))
        return replace(data, line_of_sight=replace(measured, rows=rows))
