"""Blinding: move a measurement to a universe that only the phrase knows (Muir et al. 2020).

It comes before the analytic covariances, so that those are fitted to the blind values. Whatever
then depends on the shift follows from the shifted statistics alone.
"""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import scipy  # loads scipy.linalg, which is slow to import, on first use
from threadpoolctl import threadpool_limits

from clustercal.arrays import BoolArray, FloatArray, IntArray
from clustercal.data import Correlations, DataSet
from clustercal.errors import InputError
from clustercal.measure.separation_covariance import _as_fitted
from clustercal.measure.withholding import check_blindable, rounded, without_clues
from clustercal.model import Model
from clustercal.optimise import least_squares
from clustercal.parameters import (
    ALPHA,
    BETA,
    BOOST,
    CENTRE_VELOCITY,
    CONCENTRATION,
    DEPTH,
    LN_A,
    OMEGA_M,
    PHOTOZ_PULL,
    PHOTOZ_SCALE,
    RICHNESS_MASS,
    SIGMA_8,
    SMALL_SCALE_ERROR,
    TIDAL,
    Parameter,
    galaxy_bias,
)
from clustercal.statistics.wtheta import join_rows, with_rows
from clustercal.statistics.wtheta.prediction import validated_rows
from clustercal.statistics.xi_rp_pi import LineOfSight

# The least and greatest size of the shift in ln(mass), and the greatest in ln(S_8) and ln(Omega_m).
MASS_SHIFT = (0.3, 0.55)
S_8_SHIFT, OMEGA_M_SHIFT = 0.06, 0.1
# Loose priors for the reference, which need only come near the data: (centre, width).
_RELATION = {LN_A: (33.5, 1.0), ALPHA: (1.2, 0.3), BETA: (0.0, 1.5)}
_LN_RICHNESS, _MASS_SLOPE, _Z_SLOPE, _ = RICHNESS_MASS
_FORWARD = {_LN_RICHNESS: (4.2, 1.0), _MASS_SLOPE: (0.8, 0.15), _Z_SLOPE: (0.0, 1.5)}
_ANGULAR = _RELATION | {BOOST: (0.1, 0.3)}
_ALONG_THE_LINE_OF_SIGHT = _ANGULAR | {
    DEPTH: (180.0, 60.0),
    TIDAL: (0.0, 0.5),
    CENTRE_VELOCITY: (300.0, 200.0),
    SMALL_SCALE_ERROR: (0.0, 0.2),
    PHOTOZ_PULL: (0.15, 0.2),
    PHOTOZ_SCALE: (1.0, 0.15),
}
_RANGES = {PHOTOZ_SCALE.key: (0.5, 2.0)}
_GALAXY_BIAS = (1.8, 1.0)
# The share of its prediction by which the reference may miss a row, besides the row's own error.
_MODEL_ERROR = 0.1
# A row that expects fewer pairs than this may well hold none.
_FEW_PAIRS = 5.0
_MIXED_AT_ONCE = 100

Values = dict[str, Any]
Predict = Callable[[Values], FloatArray]
Priors = Mapping[Parameter, tuple[float, float]]


@dataclass(frozen=True, repr=False)
class Shift:
    """What a phrase stands for. `seed` serves the mixing of sparse rows."""

    ln_mass: float
    omega_m: float
    sigma_8: float
    seed: int

    @classmethod
    def of(cls, phrase: str) -> "Shift":
        """Draw the shift from the phrase alone, so that all data and bins share it."""
        digest = _digest(phrase)
        mass, s_8, omega_m = np.frombuffer(digest[:12], "<i4") / 2**31
        size = MASS_SHIFT[0] + abs(mass) * (MASS_SHIFT[1] - MASS_SHIFT[0])
        # With the sign of the mass's, S_8 makes up some of the counts that heavier clusters lose.
        s_8 = np.copysign(s_8, mass)
        return cls(
            float(np.copysign(size, mass)),
            float(OMEGA_M.default * np.exp(OMEGA_M_SHIFT * omega_m)),
            float(SIGMA_8.default * np.exp(S_8_SHIFT * s_8 - OMEGA_M_SHIFT * omega_m / 2)),
            int.from_bytes(digest[12:]),
        )

    def applied(self, values: Values) -> Values:
        """Return the parameters of the shifted universe, for either kind of relation."""
        moved = values | {OMEGA_M.key: self.omega_m, SIGMA_8.key: self.sigma_8}
        if LN_A.key in values:
            return moved | {LN_A.key: values[LN_A.key] + self.ln_mass}
        lower = values[_MASS_SLOPE.key] * self.ln_mass
        return moved | {_LN_RICHNESS.key: values[_LN_RICHNESS.key] - lower}


def phrase_tag(phrase: str) -> str:
    """Return four characters that show whether two data sets share a phrase, and not its shift.

    They are too few to confirm a guess from any long list of phrases.
    """
    return hashlib.sha256(_digest(phrase)).hexdigest()[:4]


def _digest(phrase: str) -> bytes:
    return hashlib.sha256(" ".join(phrase.split()).encode(errors="surrogatepass")).digest()


def blind(data: DataSet, phrase: str) -> DataSet:
    """Return a measurement with every statistic shifted, and all else that could tell withheld.

    Notes
    -----
    The blind value is m(shifted) + s [d - m(reference)], for the model m. Shot noise would betray
    the true counts, so s scales each residual to the error that the blind data set implies.
    """
    check_blindable(data)
    shift = Shift.of(phrase)
    rng = np.random.default_rng(shift.seed)
    with threadpool_limits(1, "blas"):
        hidden = replace(without_clues(data, _counts(data, shift)), blind_tag=phrase_tag(phrase))
        if data.wtheta is not None:
            rows = _angles(data, hidden, shift, rng)
            hidden = with_rows(hidden, rows, np.arange(len(rows.w)) < len(data.wtheta.w))
        if data.line_of_sight is not None:
            hidden = replace(hidden, line_of_sight=_separations(data, hidden, shift, rng))
        if (profiles := data.profiles) is not None:
            priors = _RELATION | {CONCENTRATION: (1.0, 0.2)}
            predict = partial(Model(data).predict, statistic="profiles")
            values = profiles.delta_sigma
            before, after = _predictions(predict, values, profiles.error, priors, shift)
            hidden = replace(
                hidden, profiles=replace(profiles, delta_sigma=values + after - before)
            )
    return hidden


def with_true_chi2(hidden: DataSet, true: DataSet) -> DataSet:
    """Scale the blind clustering's residuals, so that a fit's chi2 is as likely as in truth.

    Notes
    -----
    Both data sets have their covariances. These differ in more than a factor on each row, and so
    does the merging of sparse rows. Since ln(chi2 / n) has the variance 2 / n for n rows,
    sqrt(n) ln(chi2 / n) is kept. Residuals are taken from the best fit, which therefore stays.
    """

    def rescaled(statistic: str, pairs: _Pairs) -> tuple[FloatArray, FloatArray]:
        _, chi2, n = _goodness_of_fit(true, statistic)
        best, blind_chi2, blind_n = _goodness_of_fit(hidden, statistic)
        wanted = blind_n * (chi2 / n) ** np.sqrt(n / blind_n)
        value = best + (pairs.value - best) * np.sqrt(wanted / blind_chi2)
        return value, pairs.weighted(hidden, value)

    with threadpool_limits(1, "blas"):
        if (rows := hidden.wtheta) and _fitted_angles(hidden).any() and _fitted_angles(true).any():
            w, pairs = rescaled("wtheta", _Pairs.angular(rows))
            hidden = replace(hidden, wtheta=replace(rows, w=w, pairs=pairs))
        if measured := hidden.line_of_sight:
            xi, pairs = rescaled("line_of_sight", _Pairs.spatial(measured))
            moved = replace(measured.rows, xi=xi, pairs=pairs)
            hidden = replace(hidden, line_of_sight=replace(measured, rows=moved))
    return hidden


def _fitted_angles(data: DataSet) -> BoolArray:
    rows = data.require("wtheta")
    return rows.usable & validated_rows(data.samples, rows)


def _goodness_of_fit(data: DataSet, statistic: str) -> tuple[FloatArray, float, int]:
    """Return the reference's best fit with the full covariance, its chi2, and the rows fitted."""
    fitted: Callable[[FloatArray], FloatArray]
    if statistic == "wtheta":
        rows, used = data.require("wtheta"), np.flatnonzero(_fitted_angles(data))
        measured, covariance = rows.w, rows.covariance[np.ix_(used, used)]
        fitted = partial(np.take, indices=used, axis=-1)
    else:
        fitted, covariance, mask = _as_fitted(data)
        measured, covariance = data.require(statistic).rows.xi, covariance + mask
    predict, priors = _reference(data, statistic)
    root = np.linalg.cholesky(covariance)

    def pulls(values: Values) -> FloatArray:
        misfit = fitted(predict(values) - measured)
        return scipy.linalg.solve_triangular(root, misfit.T, lower=True).T

    best = _best_fit(pulls, priors)
    return predict(best), float(np.sum(pulls(best) ** 2)), len(root)


def _reference(data: DataSet, statistic: str) -> tuple[Predict, Priors]:
    """Return a model of the clustering that is free enough to leave only noise, and its priors."""
    if statistic == "wtheta":
        return Model(data).predict, _ANGULAR
    biases = {galaxy_bias(each.name): _GALAXY_BIAS for each in data.galaxies}
    predict = partial(Model(data, ranges=_RANGES).predict, statistic=statistic)
    return predict, _ALONG_THE_LINE_OF_SIGHT | biases


def _best_fit(pulls: Predict, priors: Priors) -> Values:
    """Return the parameters that minimise the sum of the squared `pulls`, with Gaussian priors."""
    keys, (centre, width) = [each.key for each in priors], np.transpose(list(priors.values()))
    lower, upper = np.transpose([_RANGES.get(each.key, each.limits) for each in priors])

    def residuals(points: FloatArray) -> FloatArray:
        return np.hstack([pulls(dict(zip(keys, points.T, strict=True))), (points - centre) / width])

    best = least_squares(residuals, centre, width / 100, (lower, upper))[0].point
    return dict(zip(keys, best.tolist(), strict=True))


def _predictions(
    predict: Predict,
    measured: FloatArray,
    error: FloatArray,
    priors: Priors,
    shift: Shift,
    model_error: float = _MODEL_ERROR,
) -> tuple[FloatArray, FloatArray]:
    """Return the model at a rough fit to `measured`, and at that fit once it is shifted."""
    usual = predict({each.key: centre for each, (centre, _) in priors.items()})
    error = np.hypot(error, model_error * usual)
    best = _best_fit(lambda values: (predict(values) - measured) / error, priors)
    return predict(best), predict(shift.applied(best))


def _counts(data: DataSet, shift: Shift) -> IntArray | None:
    """Return the blind counts, or None where no counts can be fitted."""
    samples = data.samples
    if data.survey.area is None:
        return None
    try:
        model = Model(replace(data, profiles=None), "richness_mass")
        model.part("richness_mass")
    except InputError:  # The forward model refuses these samples, as it would in any fit.
        return None
    areas = data.survey.areas(samples[-1].slice_index + 1)
    area = np.array([areas[each.slice_index] / each.mean_weight for each in samples])
    count = np.array([each.count for each in samples])

    def predict(values: Values) -> FloatArray:
        return np.maximum(area * model.clusters(values).density, 1e-10)

    error = np.hypot(count**0.5, _MODEL_ERROR * count)
    before, after = _predictions(predict, count, error, _FORWARD, shift, model_error=0)
    moved = after * (count / before) ** np.sqrt(before / after)
    # Whole numbers: exact products would let the true ones be found by trial.
    return np.maximum(np.rint(moved), 2).astype(int)


@dataclass(frozen=True)
class _Pairs:
    """Rows of a correlation: their samples, their bin across the sky, and the jackknife error."""

    first: IntArray
    second: IntArray
    annulus: IntArray
    value: FloatArray
    share: FloatArray
    error: FloatArray

    @classmethod
    def angular(cls, rows: Correlations) -> "_Pairs":
        """Take the rows of w(theta). Exact shares of pairs would show the number of randoms."""
        assert rows.random_share is not None
        share = rounded(rows.random_share, 3)
        return cls(rows.first, rows.second, rows.angle_bin, rows.w, share, rows.error)

    @classmethod
    def spatial(cls, measured: LineOfSight) -> "_Pairs":
        """Take the rows of xi(R, pi), likewise."""
        rows, error = measured.rows, measured.jackknife_error
        annulus = np.unique(np.c_[measured.galaxy_ends, rows.r_min], axis=0, return_inverse=True)[1]
        return cls(rows.first, rows.second, annulus, rows.xi, rounded(rows.random_share, 2), error)

    def expected(self, data: DataSet) -> FloatArray:
        """Return the number of distinct pairs, were the clusters of `data` unclustered."""
        assert data.shot_noise is not None
        number = 1 / np.r_[np.diag(data.shot_noise), [each.noise for each in data.galaxies]]
        return number[self.first] * number[self.second] * self.share / self.orders

    def weighted(self, data: DataSet, value: FloatArray) -> FloatArray:
        """Return the weighted number of pairs that a correlation `value` implies."""
        total = np.array([each.count * each.mean_weight for each in data.tracers])
        possible = total[self.first] * total[self.second] / self.orders
        return possible * self.share * np.maximum(1 + value, 0)

    @property
    def orders(self) -> IntArray:
        return 1 + (self.first == self.second)


def _shifted_pairs(
    rows: _Pairs,
    reference: tuple[Predict, Priors],
    true: DataSet,
    hidden: DataSet,
    shift: Shift,
    rng: np.random.Generator,
) -> tuple[FloatArray, FloatArray]:
    """Return the blind rows, and the factor by which the error of each has changed."""
    expected, (predict, priors) = rows.expected(true), reference
    kind = np.sum(np.array([rows.first, rows.second]) >= len(true.samples), axis=0)
    before, after = _predictions(predict, rows.value, expected**-0.5, priors, shift)
    old, new = (
        np.sqrt((1 + np.maximum(model, 0)) / rows.expected(data))
        for model, data in ((before, true), (after, hidden))
    )
    # The part of the error that is not shot noise goes as the clustering itself.
    excess = np.bincount(rows.annulus, (rows.error / old) ** 2) / np.bincount(rows.annulus)
    from_shot = np.maximum(excess, 1)[rows.annulus] ** -0.5
    growth = np.bincount(kind, after * before)[kind] / np.bincount(kind, before**2)[kind]
    scale = from_shot * new / old + (1 - from_shot) * growth
    pull = (rows.value - before) / old
    # A row with no pair would lie at -1, and so show how far it was moved. Rotating the residuals
    # of sparse rows among themselves hides that, and keeps their chi2.
    if n_sparse := np.sum(expected < _FEW_PAIRS):
        sparse = rng.permutation(np.argsort(expected)[: max(n_sparse, 8)])
        for part in np.array_split(sparse, 1 + len(sparse) // _MIXED_AT_ONCE):
            pull[part] = np.linalg.qr(rng.normal(size=(len(part), len(part))))[0] @ pull[part]
    return after + scale * old * pull, scale


def _angles(true: DataSet, hidden: DataSet, shift: Shift, rng: np.random.Generator) -> Correlations:
    """Return all the rows of w(theta), the fitted ones first."""
    rows = true.require("wtheta")
    if true.cross_slices is not None and true.cross_covariance is not None:
        rows = join_rows(rows, true.cross_slices, true.cross_covariance)
        own = true.require("wtheta").influence
        padding = ((0, len(true.cross_slices.w)), (0, 0))
        rows = replace(rows, influence=None if own is None else np.pad(own, padding))
    pairs, reference = _Pairs.angular(rows), _reference(replace(true, wtheta=rows), "wtheta")
    w, scale = _shifted_pairs(pairs, reference, true, hidden, shift, rng)
    # The jackknife of a sparse row tells how many pairs it holds.
    kept = scale * (pairs.expected(true) >= _FEW_PAIRS)
    shot = np.diag((kept == 0) / pairs.expected(hidden))
    return replace(
        rows,
        w=w,
        pairs=pairs.weighted(hidden, w),
        random_share=pairs.share,
        covariance=rows.covariance * np.outer(kept, kept) + shot,
        influence=None if rows.influence is None else rows.influence * kept[:, np.newaxis],
    )


def _separations(
    true: DataSet, hidden: DataSet, shift: Shift, rng: np.random.Generator
) -> LineOfSight:
    measured: LineOfSight = true.require("line_of_sight")
    rows, kind, pairs = measured.rows, measured.galaxy_ends, _Pairs.spatial(measured)
    xi, scale = _shifted_pairs(pairs, _reference(true, "line_of_sight"), true, hidden, shift, rng)
    # The randoms add a little to the shot noise.
    total = np.bincount(kind, rows.shot_variance * pairs.expected(true))[kind]
    added = rounded(total / np.bincount(kind)[kind], 3)
    shot_variance = added / pairs.expected(hidden)
    moved = replace(
        rows,
        xi=xi,
        pairs=pairs.weighted(hidden, xi),
        random_share=pairs.share,
        shot_variance=shot_variance,
    )
    # A sparse row's jackknife error tells how many pairs it holds.
    error = measured.jackknife_error * scale
    error = np.where(pairs.expected(true) < 4 * _FEW_PAIRS, np.sqrt(shot_variance), error)
    own = measured.realisations
    realisations = None if own is None else xi + scale * (own - rows.xi)
    bare = replace(hidden.require("line_of_sight"), factors=None)
    return replace(bare, rows=moved, jackknife_error=error, realisations=realisations)
