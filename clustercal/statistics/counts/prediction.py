"""The counts of clusters, in bins or one by one: their prediction and their likelihood."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use
from numpy.polynomial.legendre import legvander
from scipy.special import kl_div, spherical_jn

from clustercal.arrays import FloatArray, IntArray, midpoints, sky_directions
from clustercal.cosmology.universe import GROWTH_WAVENUMBER, HUBBLE_DISTANCE, Universe
from clustercal.data import DataSet, Patches, Sample
from clustercal.data.samples import slices_of
from clustercal.errors import InputError
from clustercal.parts import Context, Point, option
from clustercal.selection.binning import redshift_basis, require_filled
from clustercal.selection.population import Clusters
from clustercal.statistics.base import Statistic, deferred
from clustercal.statistics.counts import Unbinned
from clustercal.statistics.likelihood import Likelihood, Noise, Term, with_noise
from clustercal.statistics.projection import cluster_wtheta, redshift_range

if TYPE_CHECKING:
    from clustercal.report.page import Plot
    from clustercal.report.results import Result

# --------------------------------------------------------------------------------------------------
# The unbinned likelihood of each cluster's observable and redshift.

_STEPS = 200  # in redshift, for the integral over a cluster's unknown one
_CELLS = 24  # A simulation divides each bin into so many cells, in redshift and in the observable.


class UnbinnedCounts:
    """Evaluates the Poisson point process that `Clusters.abundance` describes."""

    def __init__(self, data: DataSet) -> None:
        self.data, self.rows = data, data.require("unbinned")
        rows, known = self.rows, np.isfinite(self.rows.z)
        self.size = rows.ln_richness_grid.size * rows.z_grid.size + 1
        # ln n is linear in its values on the grid, so the sum over clusters is a weight on each.
        in_z, in_richness = self._bases(rows.z[known], rows.richness[known])
        self.on_grid = (in_z.T * rows.weight[known] @ in_richness).ravel()

        edges = np.linspace(rows.z_grid[0], rows.z_grid[-1], _STEPS + 1)
        z = midpoints(edges)
        self.lacking_bases = self._bases(z, rows.richness[~known])
        self.lacking_sky = self._sky(z, rows.richness[~known]) * (edges[1] - edges[0])
        self.lacking_weight = rows.weight[~known]

    def _bases(self, z: FloatArray, richness: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the splines' weights on each axis of the grid, indexed [value, node]."""
        grid = self.rows.ln_richness_grid
        in_richness = scipy.interpolate.CubicSpline(grid, np.eye(len(grid)))(np.log(richness))
        return redshift_basis(self.rows.z_grid, z), in_richness

    def _sky(self, z: FloatArray, richness: FloatArray) -> FloatArray:
        """Return the steradians over which a cluster would be found, indexed [z, richness]."""
        survey, samples = self.data.survey, self.data.samples
        starts = np.unique([each.z_range[0] for each in samples])
        area = survey.areas(len(starts))[np.searchsorted(starts[1:], z, side="right")]
        area = survey.area_curve.at(z) if survey.area_curve else area
        found = survey.found.at(richness, z) if survey.found else np.ones((len(richness), 1))
        return (found.reshape(len(richness), found.shape[-1]) * area).T

    def _density(self, abundance: FloatArray, in_z: FloatArray, in_x: FloatArray) -> FloatArray:
        """Return n at each redshift with each observable, given their `_bases`."""
        table = abundance[..., 1:].reshape(*abundance.shape[:-1], in_z.shape[1], in_x.shape[1])
        return np.exp(in_z @ (table @ in_x.T))

    def ln_like(self, abundance: FloatArray) -> FloatArray:
        """Return the sum over the clusters of ln n, less the number expected.

        Notes
        -----
        n is dN / (dz d ln(observable)). The area and the chance of being found are constant
        factors, and are left out. For a cluster with no redshift, n is integrated over the slices.
        """
        ln_like = abundance[..., 1:] @ self.on_grid - abundance[..., 0]
        if not len(self.lacking_weight):
            return ln_like
        number = np.sum(self._density(abundance, *self.lacking_bases) * self.lacking_sky, axis=-2)
        return ln_like + np.log(number + 1e-300) @ self.lacking_weight

    def simulate(
        self, abundance: FloatArray, counts: FloatArray, rng: np.random.Generator | None
    ) -> Unbinned:
        """Return the samples' `counts` of clusters: drawn, or as weights on a fine grid."""
        rows, parts = self.rows, []
        samples = {(x.z_range, x.richness_range): k for k, x in enumerate(self.data.samples)}
        reach = np.exp(rows.ln_richness_grid[[0, -1]])
        slices = sorted({each.z_range for each in self.data.samples})
        for z_range in slices:
            for richness_range in pairwise(rows.richness_edges):
                ends = np.array([z_range, np.log(np.clip(richness_range, *reach))])
                step = np.diff(ends) / _CELLS
                z, x = ends[:, :1] + step * np.arange(0.5, _CELLS)
                mean = self._density(abundance, *self._bases(z, np.exp(x))) * step.prod()
                mean = (mean * self._sky(z, np.exp(x))).ravel()
                cells = np.array(np.meshgrid(z, x, indexing="ij")).reshape(2, -1)
                if (index := samples.get((z_range, richness_range))) is None:
                    count, each = rng.poisson(mean.sum()) if rng else mean.sum(), 1.0
                else:
                    count, each = counts[index], self.data.samples[index].mean_weight
                if count and rng:
                    drawn = rng.choice(cells, round(count), p=mean / mean.sum(), axis=1)
                    drawn += step * rng.uniform(-0.5, 0.5, drawn.shape)
                    parts.append([*drawn, np.full(round(count), each)])
                elif count:
                    parts.append([*cells, mean / mean.sum() * count * each])
        z, x, weight = np.hstack(parts)
        return replace(rows, richness=np.exp(x), z=z, weight=weight)


# --------------------------------------------------------------------------------------------------
# The number of clusters in each sample, and its sample variance over a whole footprint.

# Shorter waves add about 1% to the variance of a slice 200 Mpc deep.
_K_MAX = 0.11  # 1 / Mpc
_PHASE_STEP = 0.5  # Radians of k chi. The sums resolve every oscillation of j_l(k chi).
_PAIR_BINS = 8192  # Bins of the angle between patches, each 1.3' wide.


def footprint_power(area: float, patches: Patches | None, highest: int) -> FloatArray:
    """Return the mean of P_l(cos theta) over all pairs of points in the footprint, from l = 0.

    The footprint is taken as equal discs about the patches' centres, or else as one disc.
    """
    ra, dec = (patches.ra, patches.dec) if patches else np.zeros((2, 1))
    centres = sky_directions(ra, dec)
    angles = np.arccos(np.clip(centres @ centres.T, -1, 1))
    pairs = np.bincount(np.rint(angles.ravel() * (_PAIR_BINS / np.pi)).astype(int))
    between = pairs @ legvander(np.cos(np.arange(len(pairs)) * np.pi / _PAIR_BINS), highest)

    height = area / len(ra) / (2 * np.pi)
    legendre = np.append(1.0, legvander(1 - height, highest + 1))
    disc = (legendre[:-2] - legendre[2:]) / ((2 * np.arange(highest + 1) + 1) * height)
    return between / pairs.sum() * disc**2


class SurveyVariance:
    """The sample variance of some samples' slices, over a footprint of `area` steradians.

    Its attributes are the part that no cosmology changes. Distances are fractions `edges` of that
    to `z[-1]`, and wavenumbers are `phase` over it. `bessel` is indexed [multipole, phase, cell],
    and the cumulative windows `below` [slice, z].
    """

    def __init__(self, samples: Sequence[Sample], area: float, patches: Patches | None) -> None:
        z = np.linspace(0, redshift_range([each.window for each in samples])[1], 1025)
        slices, self.slice_of = np.unique(slices_of(samples), return_inverse=True)
        share = np.eye(len(slices))[self.slice_of].T * [max(each.count, 1) for each in samples]
        windows = [each.window.cumulative(z) for each in samples]
        self.z, self.below = z, share @ windows / share.sum(1, keepdims=True)

        # In Mpc: about the distance to the last redshift, for h = 0.7. It only sizes the grids.
        usual_distance = 1.25 * HUBBLE_DISTANCE / 0.7 * np.log1p(z[-1])
        reach = _K_MAX * usual_distance
        self.phase = np.arange(_PHASE_STEP, reach, 2 * _PHASE_STEP)
        self.edges = edges = np.linspace(0, 1.02, int(reach / _PHASE_STEP))

        # The angular spectrum is smooth, so a few multipoles stand for all.
        every = np.arange(int(reach) + 1)
        multipoles = np.unique(np.append(0, np.geomspace(1, every[-1], 28).round()))
        power = (2 * every + 1) / (4 * np.pi) * footprint_power(area, patches, every[-1])
        weight = [power @ np.interp(every, multipoles, multipoles == each) for each in multipoles]

        x = np.outer(self.phase, midpoints(edges))
        fine = np.arange(0, x.max() + 0.1, 0.05)
        bessel = [np.interp(x, fine, spherical_jn(int(each), fine)) for each in multipoles]
        self.bessel, self.multipole_weight = np.array(bessel), np.array(weight)

    def of_slices(self, universe: Universe) -> FloatArray:
        """Return the covariance of the slices' mean contrasts: [term, slice, term, slice].

        The terms are density and velocity: a contrast is b times the first plus the second.

        Notes
        -----
        It is the sum over l of (2l + 1) / (4 pi) `footprint_power` C_l, where C_l is 2 / pi times
        the integral of k^2 P(k) F_l(k) F'_l(k) dk, with linear P(k) and no Limber approximation.
        F_l is the integral of W D j_l(k chi) dz for density, and of -W D f j_l''(k chi) dz
        for velocity.
        """
        chi = universe.distance(self.z)
        edges, k = self.edges * chi[-1], self.phase / chi[-1]
        z = np.interp(midpoints(edges), chi, self.z)
        power = universe.power(np.append(k, GROWTH_WAVENUMBER), self.z[:1])[0]
        growth = np.sqrt(universe.power(np.array([GROWTH_WAVENUMBER]), z)[:, 0] / power[-1])
        density = np.array([np.diff(np.interp(edges, chi, each)) for each in self.below]) * growth

        # By parts, the two derivatives move from the Bessel function to the window.
        bend = np.diff(density * universe.growth_rate(z), 2, prepend=0, append=0)
        transforms = self.bessel @ np.concatenate([density, -bend]).T
        transforms[..., len(density) :] /= (2 * np.sin(k * edges[1] / 2)[:, np.newaxis]) ** 2

        weight = np.outer(self.multipole_weight, 2 / np.pi * k**2 * power[:-1] * (k[1] - k[0]))
        transforms = transforms.reshape(weight.size, -1)
        return ((transforms.T * weight.ravel()) @ transforms).reshape(2 * (2, len(density)))


def counts_covariance(variance: FloatArray, slice_of: IntArray, bias: FloatArray) -> FloatArray:
    """Return the sample covariance of the samples' counts, over the products of their means."""
    pairs = variance.take(slice_of, -3).take(slice_of, -1)
    terms = [pairs[..., a, :, b, :] for a in (0, 1) for b in (0, 1)]
    return cluster_wtheta(terms, bias[..., np.newaxis], bias[..., np.newaxis, :])


@dataclass(frozen=True)
class CountsOptions:
    """The samples whose counts are used."""

    richness_min: float | None = option(
        None, "Bins that start below this are left out; unset, 20 for a count of galaxies"
    )
    cut_samples: tuple[str, ...] = option((), "Samples to leave out, such as z1_r1 z3_r4")
    correction: tuple[float, ...] = option(
        (1.0,), "Factor that corrects the counts, as for miscentring: one, or one for each sample"
    )
    unbinned: bool = option(True, "Use each cluster's own values, where the data vector has them")


class CountsProbe(Statistic):
    """Predicts the catalogue's rows in each of the samples `kept`, and how their means scatter."""

    title, measures = "counts", "counts"
    likelihood = "counts.prediction:CountsLikelihood"
    Options = CountsOptions

    measure = deferred("counts.measurement:measure")
    blind = deferred("counts.measurement:blind")
    summary = deferred("counts.measurement:summary")
    is_blinded_first = True

    def __init__(self, context: Context, options: Any = None) -> None:
        super().__init__(context, options)
        samples, survey, proxy = self.data.samples, self.data.survey, self.data.proxy
        lowest = proxy.lowest(self.options.richness_min)
        names, cut = [each.name for each in samples], self.options.cut_samples
        for name in sorted(set(cut) - set(names)):
            raise InputError(f"cut_samples has {name}, which is none of {', '.join(names)}.")
        rich = [proxy.describes(each.richness_range[0], lowest) for each in samples]
        self.kept = np.flatnonzero(rich & ~np.isin(names, cut))
        if not len(self.kept):
            raise InputError(
                f"Every richness bin {'is cut or ' * bool(cut)}starts below richness_min = "
                f"{lowest:g}, so no counts are left. Lower richness_min."
            )
        kept = [samples[index] for index in self.kept]
        if reason := survey.why_incomplete(self.kept):
            raise InputError(reason)
        require_filled([] if survey.has_selection else kept, proxy)
        slices = slices_of(kept)
        weight = np.array([each.mean_weight for each in kept])
        if not 0.5 < weight.min() <= weight.max() < 2:
            raise InputError(
                f"The clusters' weights average {weight.min():.3g} to {weight.max():.3g}, but "
                "counts take a weight as the number of clusters that a row stands for. Scale them "
                "to mean that, or measure with [clusters] weight = none."
            )
        correction = np.array(self.options.correction)
        if len(correction) not in (1, len(samples)) or not np.all(abs(correction - 1.25) < 0.75):
            raise InputError(
                f"correction must be one factor or {len(samples)}, each between 0.5 and 2. It is "
                "the true number of clusters over that in the catalogue."
            )
        weight = weight * np.broadcast_to(correction, len(samples))[self.kept]
        # The rows that are counted are the Poisson variable, and each stands for `weight` clusters.
        self.area = survey.areas(samples[-1].slice_index + 1)[slices] / weight
        self.observed = np.array([float(each.count) for each in kept])
        whole = survey.area or float(self.area.max())
        self.area_variance = (survey.area_error / whole) ** 2
        self.plan = SurveyVariance(kept, whole, survey.patches)
        self.variance = context.per_cosmology(
            "counts",
            lambda universe: {"variance": self.plan.of_slices(universe)},
            lambda arrays: arrays["variance"],
            tolerance=0.005,
            signed=["variance"],
            batched=True,
        )

    def predict(self, point: Point, clusters: Clusters) -> FloatArray:
        """Return the mean counts: each sample's clusters per steradian, times its area."""
        if clusters.density is None:
            raise InputError("Counts need a forward model of richness. Use richness_mass.")
        return self.area * clusters.density[..., self.kept]

    def relative_covariance(self, point: Point, clusters: Clusters) -> FloatArray:
        """Return the covariance from sample variance and the area, over the means' products."""
        variance, bias = self.variance(point.cosmology), clusters.bias[..., self.kept]
        return counts_covariance(variance, self.plan.slice_of, bias) + self.area_variance

    def figures(self, result: "Result", number: int) -> "list[Plot]":
        """Draw the number of clusters in each sample."""
        from clustercal.report.data_figures import fitted_vectors, samples_plot

        rows = fitted_vectors(result, "counts")
        caption = (
            "The number of clusters in each sample, and the best fit. The errors, which are "
            "correlated, include sample variance."
        )
        # A shifted count would unblind whoever knows the catalogue's size.
        if result.posterior.data.blind:
            rows = {"residual": rows["residual"]}
            caption = "The counts' residuals from the best fit."
        return samples_plot(result, "counts", rows, "clusters in the bin", caption)


def counts_likelihood(
    observed: FloatArray, expected: FloatArray, relative: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return chi-squared and ln L of Poisson counts whose means fluctuate.

    `relative` is the covariance of the means over the products of `expected`.

    Notes
    -----
    The residuals are the signed roots of the Poisson deviance, 2 (n ln(n / N) - n + N), and their
    covariance is 1 + sqrt(N) `relative` sqrt(N). This is the Poisson likelihood where shot noise
    dominates, however few the counts, and tends to the Gaussian where they are many.
    """
    root = np.sqrt(expected)
    covariance = np.eye(len(observed)) + relative * (root[..., np.newaxis] * root[..., None, :])
    residual = np.copysign(np.sqrt(2 * np.abs(kl_div(observed, expected))), observed - expected)
    chi2 = np.vecdot(residual, np.linalg.solve(covariance, residual[..., np.newaxis])[..., 0])
    return chi2, -(chi2 + np.linalg.slogdet(covariance)[1]) / 2


class CountsLikelihood(Likelihood):
    """Compares the counts, allowing for shot noise, sample variance and the error of the area."""

    name = "counts"
    Options = CountsOptions

    def __init__(self, statistic: CountsProbe, options: CountsOptions) -> None:
        super().__init__(statistic, options)
        self.needs = {"density": len(self.data.samples), **self.needs}
        self.keep = np.isin(range(len(self.data.samples)), statistic.kept)
        self.unbinned = None
        if self.data.unbinned and options.unbinned:
            if not self.keep.all() or set(options.correction) != {1}:
                raise InputError(
                    "Unbinned counts take every cluster as it is, so no bin can be cut, corrected "
                    "or lie below richness_min. Measure with other [bins], or set unbinned = F."
                )
            self.unbinned = UnbinnedCounts(self.data)
            self.needs["abundance"] = self.unbinned.size

    def compare(self, point: Point, clusters: Clusters) -> Term:
        """Compare the expected counts with the observed ones.

        Notes
        -----
        The unbinned likelihood takes the place of the bins' Poisson term. The bins still give the
        effect of sample variance, and the goodness of fit.
        """
        observed, expected = self.statistic.observed, self.statistic.predict(point, clusters)
        relative = self.statistic.relative_covariance(point, clusters)
        chi2, ln_like = counts_likelihood(observed, expected, relative)
        if self.unbinned and clusters.abundance is not None:
            poisson = -kl_div(observed, expected).sum(axis=-1)
            ln_like = ln_like - poisson + self.unbinned.ln_like(clusters.abundance)

        def inverse_covariance() -> FloatArray:
            counts = np.maximum(observed, 1)  # An empty bin has an error too.
            return np.linalg.inv(np.diag(counts) + np.outer(counts, counts) * relative)

        return Term(ln_like, chi2, expected, observed, inverse_covariance)

    def simulate(self, data: DataSet, point: Point, clusters: Clusters, rng: Noise) -> DataSet:
        """Return `data` with the mean counts or Poisson draws about means that scatter."""
        counts, kept = self.statistic.predict(point, clusters), self.statistic.kept.tolist()
        if isinstance(rng, np.ndarray):
            counts = np.maximum(counts + self.fitted(rng), 0)
        elif rng is not None:
            relative = self.statistic.relative_covariance(point, clusters)
            counts = rng.poisson(counts * np.maximum(with_noise(0 * counts + 1, relative, rng), 0))
        found = dict(zip(kept, counts.tolist(), strict=True))
        samples = [replace(x, count=found.get(k, x.count)) for k, x in enumerate(data.samples)]
        left = [
            "" if k in found else f"The count of {each.name} was cut, and so not simulated."
            for k, each in enumerate(samples)
        ]
        incomplete = tuple(left) if any(left) else ()
        survey = replace(data.survey, area=self.data.survey.area, incomplete=incomplete)
        data = replace(data, samples=tuple(samples), survey=survey)
        if self.unbinned and clusters.abundance is not None and not isinstance(rng, np.ndarray):
            return replace(data, unbinned=self.unbinned.simulate(clusters.abundance, counts, rng))
        return data
