"""Null tests: what the data vector says that the fit did not use."""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from scipy.special import chdtrc

from clustercal.arrays import FloatArray
from clustercal.data import Abundance, Correlations, DataSet, whole_slices
from clustercal.inference.fitting import Fit, derivatives
from clustercal.inference.posterior import Posterior
from clustercal.statistics.likelihood import build_likelihood
from clustercal.statistics.wtheta.likelihood import distant_correlation
from clustercal.statistics.wtheta.prediction import validated_rows

_FEWEST_EXPECTED = 5


@dataclass(frozen=True)
class NullTest:
    """A chi-squared that is near `dof` if all is well. One that is not `decisive` only informs.

    One `of_mask` shows a fault that a fit's mask term would allow for.
    """

    name: str
    chi2: float
    dof: int
    decisive: bool = True
    cure: str = ""
    of_mask: bool = True

    @property
    def p_value(self) -> float:
        """The probability to exceed it."""
        return float(chdtrc(self.dof, self.chi2))


@dataclass(frozen=True)
class BetweenSlices:
    """Correlations of whole slices that were not fitted, and what the best fit predicts."""

    rows: Correlations
    model: FloatArray | None


def predict_wtheta(posterior: Posterior, point: FloatArray, rows: Correlations) -> FloatArray:
    """Return w(theta) in other rows than the fitted ones, with the pipeline's own biases."""
    rows = replace(rows, covariance=np.eye(len(rows.w)), patches=0)
    values, clusters = posterior.at(point)
    model = posterior.model.with_data(replace(posterior.data, wtheta=rows), values)
    if model.population:
        clusters = replace(model.clusters(values), bias=clusters.bias)
    return model.part("wtheta").predict(values, clusters)


def between_slices(posterior: Posterior, point: FloatArray | None) -> BetweenSlices | None:
    """Return the correlations between slices, if they were measured and left out of the fit."""
    data = posterior.data
    if data.cross_slices is None:
        return None
    cross = data.cross_slices
    if not (served := cross.usable & validated_rows(data.samples, cross)).any():
        return None
    rows, matrix = whole_slices(data.samples, cross := cross.select(served))
    own_projection = "wtheta_like" in posterior.modules and "matter_w" not in posterior.modules
    if point is None or own_projection or not posterior.writes("cluster_bias", "bias"):
        return BetweenSlices(rows, None)
    return BetweenSlices(rows, matrix @ predict_wtheta(posterior, point, cross))


def _is_of_mask(data: DataSet, excess: float) -> bool:
    """Say whether the distant pairs of xi(R, pi), which set the mask term, show an excess of w too.

    A mask adds alike at every pi. An excess that they lack is from wrong redshifts or the model.
    Half of it will do, since the two have different angles.
    """
    if data.line_of_sight and data.line_of_sight.uneven_depth:
        return True
    mask, error = distant_correlation(data) or (0.0, 0.0)
    return bool(np.sign(excess) * mask + 2 * error > abs(excess) / 2)


def _slice_tests(data: DataSet, between: BetweenSlices) -> list[NullTest]:
    tests = []
    for near, far in sorted(set(zip(between.rows.first, between.rows.second, strict=True))):
        chosen = (between.rows.first == near) & (between.rows.second == far)
        rows = between.rows.select(chosen)
        model = np.zeros(len(rows.w)) if between.model is None else between.model[chosen]
        chi2 = build_likelihood(rows.w, rows.covariance, rows.patches).chi2(model)
        against = "zero" if between.model is None else "the best fit"
        name = f"w(θ) between slices {near + 1} and {far + 1}, against {against}"
        # Neighbours do correlate, so zero is no null for them.
        decisive = bool(between.model is not None or far > near + 1)
        cure = "Check the mask" + (" and the photo-z errors." if far == near + 1 else ".")
        of_mask = _is_of_mask(data, float(np.average(rows.w - model, weights=rows.error**-2)))
        tests.append(NullTest(name, float(chi2), len(rows.w), decisive, cure, of_mask))
    return tests


def abundance_test(a: Abundance, b: Abundance) -> NullTest:
    """Compare two regions' counts with their areas, in the bins where each expects a few.

    Given the sum of two Poisson counts, either is binomial.
    """
    share, total = a.relative_area / (a.relative_area + b.relative_area), a.counts + b.counts
    used = total * min(share, 1 - share) >= _FEWEST_EXPECTED
    chi2 = np.sum((a.counts - share * total)[used] ** 2 / (total[used] * share * (1 - share)))
    name = f"Counts in {a.region} against {b.region}, slice {a.slice_index + 1} (Poisson errors)"
    return NullTest(name, float(chi2), int(used.sum()), decisive=False)


def shear_tests(data: DataSet, *, is_fitted: bool) -> list[NullTest]:
    """Test the cross component. The signal about randoms is subtracted, so it only informs."""
    if not (checks := data.profiles and data.profiles.checks):
        return []
    cross, randoms = (
        float(np.sum((value / error) ** 2))
        for value, error in (
            (checks.cross, checks.cross_error),
            (checks.about_randoms, checks.about_randoms_error),
        )
    )
    rows, cure = len(checks.cross), "Check the shapes for a rotation, or for the PSF's residuals."
    return [
        NullTest(
            "The lensing stacks' cross component", cross, rows, is_fitted, cure, of_mask=False
        ),
        NullTest("ΔΣ about random points, which is subtracted", randoms, rows, decisive=False),
    ]


def null_tests(data: DataSet, between: BetweenSlices | None) -> list[NullTest]:
    """Return every test that the data vector allows."""
    survey, tests = data.survey, _slice_tests(data, between) if between else []
    tests += [
        NullTest(
            f"Cluster density against {trend.name}" + ", after weighting" * trend.weighted,
            trend.chi2_after,
            trend.dof,
            cure="Mask the worst of that condition"
            + ", or weight by it" * (not trend.weighted)
            + ".",
        )
        for trend in survey.trends
    ]
    pairs = combinations(survey.abundances, 2)
    tests += [abundance_test(a, b) for a, b in pairs if a.slice_index == b.slice_index]
    return [test for test in tests if test.dof > 0]


def own_over_cross_bias(posterior: Posterior, fit: Fit) -> tuple[float, float] | None:
    """Return the clusters' bias from their own pairs over that from galaxies, and its error.

    Notes
    -----
    The rows of two clusters get a free amplitude, the square of that ratio. It is fitted to first
    order about the best fit, along with every parameter.
    """
    name = next(filter(posterior.fitted_rows, ("line_of_sight", "galaxy_wtheta")), None)
    if not (name and posterior.data.galaxies):
        return None
    data, fitted = posterior.data, posterior.fitted_rows(name)
    if name == "line_of_sight":
        kind = np.rint(fitted.merge(data.require(name).galaxy_ends))
    else:
        kind = data.galaxy_ends(fitted)
    if not ((kind == 1).any() and (kind == 2).any()):
        return None
    theory = posterior.predict(fit.point, name)
    slopes = derivatives(lambda x: posterior.predict(x, name), posterior, fit.point)
    measured, inverse = (
        posterior.at_start("data_vector", f"{name}_{x}") for x in ("data", "inverse_covariance")
    )
    own = theory * (kind == 0)
    weights = inverse @ own
    shared = slopes @ weights
    precision = weights @ own - shared @ fit.covariance @ shared
    excess = weights @ (measured - theory) / precision
    return float(1 + excess / 2), float(precision**-0.5 / 2)


def bias_tests(posterior: Posterior, fit: Fit) -> list[NullTest]:
    """Return the test that `own_over_cross_bias` is 1, where the fit has galaxies."""
    if (found := own_over_cross_bias(posterior, fit)) is None:
        return []
    ratio, error = found
    name = f"Clusters' bias from their own pairs over that from galaxies, {ratio:.2f} ± {error:.2f}"
    cure = "Raise [clustering_like] galaxy_r_min, and check the redshifts of both catalogues."
    return [NullTest(name, ((ratio - 1) / error) ** 2, 1, cure=cure, of_mask=False)]
