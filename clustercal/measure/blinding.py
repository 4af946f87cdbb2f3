"""Blinding: move a measurement to a universe that only the phrase knows (Muir et al. 2020).

It comes before the analytic covariances, so that those are fitted to the blind values. Whatever
then depends on the shift follows from the shifted statistics alone.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields, is_dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import scipy  # loads scipy.linalg, which is slow to import, on first use
from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

from clustercal import parameters
from clustercal.arrays import FloatArray, IntArray
from clustercal.data import DataSet, Survey
from clustercal.data.dataset import STORAGE
from clustercal.data.samples import Galaxies
from clustercal.errors import InputError
from clustercal.model import POPULATIONS, Model
from clustercal.optimise import least_squares
from clustercal.parameters import ALPHA, BETA, BOOST, LN_A, OMEGA_M, SIGMA_8, Parameter
from clustercal.parts import Ranges
from clustercal.statistics.base import all_statistics

# The least and greatest size of the shift in ln(mass), and the greatest in ln(S_8) and ln(Omega_m).
MASS_SHIFT = (0.3, 0.55)
S_8_SHIFT, OMEGA_M_SHIFT = 0.06, 0.1
# Loose priors for the reference, which need only come near the data: (centre, width).
RELATION_PRIORS = {LN_A: (33.5, 1.0), ALPHA: (1.2, 0.3), BETA: (0.0, 1.5)}
LN_RICHNESS, MASS_SLOPE, Z_SLOPE, _ = parameters.RICHNESS_MASS
CLUSTERING_PRIORS = RELATION_PRIORS | {BOOST: (0.1, 0.3)}
# The factors on the photo-z errors for which the reference is tabulated.
REFERENCE_RANGES = {parameters.PHOTOZ_SCALE.key: (0.5, 2.0)}
_SZ_MASS_BIASES = {parameters.PLANCK_SZ[0].key, parameters.SPT_SZ[0].key}  # Each is 1 - b.
# The share of its prediction by which the reference may miss a row, besides the row's own error.
MODEL_ERROR = 0.1
# A row that expects fewer pairs than this may well hold none.
FEW_PAIRS = 5.0
_MIXED_AT_ONCE = 100  # Sparse rows. The cost of a rotation grows as the cube of this.

Values = dict[str, Any]
Predict = Callable[[Values], FloatArray]
Priors = Mapping[Parameter, tuple[float, float]]

# For each record, the fields that say nothing of the shift, and those that blinding replaces.
# Add a field to the first only if it depends on neither the clustering, the masses nor the counts.
# A field that is not listed cannot be blinded. Each statistic lists its own in its `Storage`.
FIELDS: dict[type, tuple[str, str]] = {
    DataSet: (
        "config proxy",
        "samples survey shot_noise origin truth blind blind_tag galaxies cross_covariance "
        + " ".join(STORAGE),
    ),
    Galaxies: (
        "slice_index count mean_z window area overlap mean_weight edge_from_catalogue",
        "noise",
    ),
    Survey: (
        "split patches notes trends richest edge_from_clusters completeness richness_step z_step "
        "columns incomplete limit noise",
        "area area_error slice_areas area_curve dropped abundances delta sz_delta maps",
    ),
    **{kind: names for each in STORAGE.values() for kind, names in each.when_blind.items()},
}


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
        """Return the parameters of the shifted universe, for any kind of relation."""
        moved = values | {OMEGA_M.key: self.omega_m, SIGMA_8.key: self.sigma_8}
        if LN_A.key in values:
            return moved | {LN_A.key: values[LN_A.key] + self.ln_mass}
        for key in values.keys() & _SZ_MASS_BIASES:
            return moved | {key: values[key] * np.exp(-self.ln_mass)}
        lower = values[MASS_SLOPE.key] * self.ln_mass
        return moved | {LN_RICHNESS.key: values[LN_RICHNESS.key] - lower}


class Reference(NamedTuple):
    """A model of a statistic that is free enough to leave only noise, and its loose priors."""

    predict: Predict
    priors: Priors


@dataclass(frozen=True, repr=False)
class Blinder:
    """What a statistic needs to blind itself: the `true` data set, the shift and random numbers."""

    true: DataSet
    shift: Shift
    rng: np.random.Generator

    def predictions(
        self,
        reference: Reference,
        measured: FloatArray,
        error: FloatArray,
        model_error: float = MODEL_ERROR,
    ) -> tuple[FloatArray, FloatArray]:
        """Return the model at a rough fit to `measured`, and at that fit once it is shifted."""
        best = rough_fit(reference, measured, error, model_error)
        return reference.predict(best), reference.predict(self.shift.applied(best))


def rough_fit(
    reference: Reference, measured: FloatArray, error: FloatArray, model_error: float = MODEL_ERROR
) -> Values:
    """Return the reference's best parameters, with independent rows that it may miss a little."""
    predict, priors = reference
    usual = predict({each.key: centre for each, (centre, _) in priors.items()})
    error = np.hypot(error, model_error * usual)
    return _best_fit(lambda values: (predict(values) - measured) / error, priors)


def phrase_tag(phrase: str) -> str:
    """Return four characters that show whether two data sets share a phrase, and not its shift.

    They are too few to confirm a guess from any long list of phrases.
    """
    return hashlib.sha256(_digest(phrase)).hexdigest()[:4]


def _digest(phrase: str) -> bytes:
    return hashlib.sha256(" ".join(phrase.split()).encode(errors="surrogatepass")).digest()


def blind(data: DataSet, phrase: str, own: Sequence[str] = ()) -> DataSet:
    """Return a measurement with every statistic shifted, and all else that could tell withheld.

    `own` names a user's statistics, as ``file.py:name``.

    Notes
    -----
    The blind value is m(shifted) + s [d - m(reference)], for the model m. Shot noise would betray
    the true counts, so s scales each residual to the error that the blind data set implies.
    """
    check_blindable(data)
    shift = Shift.of(phrase)
    blinder = Blinder(data, shift, np.random.default_rng(shift.seed))
    hidden = _without_clues(data, phrase)
    with threadpool_limits(1, "blas"):
        for statistic in sorted(all_statistics(own), key=lambda each: not each.is_blinded_first):
            hidden = statistic.blind(hidden, blinder)
    return hidden


def with_true_chi2(hidden: DataSet, true: DataSet) -> DataSet:
    """Give a fit of the blind data a chi2 as likely as in truth. Both have their covariances."""
    with threadpool_limits(1, "blas"):
        for statistic in all_statistics():
            hidden = statistic.match_chi2(hidden, true)
    return hidden


def reference_model(
    data: DataSet, relation: str = "mass_richness", ranges: Ranges | None = None
) -> Model:
    """Return a model in which every sample has a mass, however poor its clusters.

    A fit may give those a free bias. Here that would leave them unshifted beside the others.
    """
    model = Model(data, relation, ranges)
    model.use(relation, POPULATIONS[relation].Options(free_below=0))
    return model


class FittedRows(NamedTuple):
    """A statistic's `values`, how a fit cuts or merges them, and the covariance that results."""

    reference: Reference
    values: FloatArray
    fitted: Callable[[FloatArray], FloatArray]
    covariance: FloatArray

    def best_fit(self) -> tuple[FloatArray, float]:
        """Return the reference's best fit, in all rows, and its chi2."""
        predict, root = self.reference.predict, np.linalg.cholesky(self.covariance)

        def pulls(values: Values) -> FloatArray:
            misfit = self.fitted(predict(values) - self.values)
            return scipy.linalg.solve_triangular(root, misfit.T, lower=True).T

        best = _best_fit(pulls, self.reference.priors)
        return predict(best), float(np.sum(pulls(best) ** 2))


def with_matched_chi2(hidden: FittedRows, true: FittedRows) -> FloatArray:
    """Return the blind values with their residuals scaled, so that chi2 is as likely as in truth.

    Notes
    -----
    The two covariances differ in more than a factor on each row, and so does the merging of sparse
    rows. Since ln(chi2 / n) has the variance 2 / n for n rows, sqrt(n) ln(chi2 / n) is kept.
    Residuals are taken from the best fit, which therefore stays.
    """
    (_, chi2), (best, blind_chi2) = true.best_fit(), hidden.best_fit()
    n, blind_n = len(true.covariance), len(hidden.covariance)
    wanted = blind_n * (chi2 / n) ** np.sqrt(n / blind_n)
    return best + (hidden.values - best) * np.sqrt(wanted / blind_chi2)


def _best_fit(pulls: Predict, priors: Priors) -> Values:
    """Return the parameters that minimise the sum of the squared `pulls`, with Gaussian priors."""
    keys, (centre, width) = [each.key for each in priors], np.transpose(list(priors.values()))
    lower, upper = np.transpose([REFERENCE_RANGES.get(each.key, each.limits) for each in priors])

    def residuals(points: FloatArray) -> FloatArray:
        return np.hstack([pulls(dict(zip(keys, points.T, strict=True))), (points - centre) / width])

    best = least_squares(residuals, centre, width / 100, (lower, upper))[0].point
    return dict(zip(keys, best.tolist(), strict=True))


@dataclass(frozen=True)
class PairRows:
    """Rows of a correlation: their samples, their bin across the sky, and the jackknife error.

    `share` is the fraction of the pairs of randoms, rounded so as to hide the number of randoms.
    """

    first: IntArray
    second: IntArray
    annulus: IntArray
    value: FloatArray
    share: FloatArray
    error: FloatArray

    def expected(self, data: DataSet) -> FloatArray:
        """Return the number of distinct pairs, were the clusters of `data` unclustered."""
        number = 1 / data.tracer_noise
        return number[self.first] * number[self.second] * self.share / self.orders

    def weighted(self, data: DataSet, value: FloatArray) -> FloatArray:
        """Return the weighted number of pairs that a correlation `value` implies."""
        total = np.array([each.count * each.mean_weight for each in data.tracers])
        possible = total[self.first] * total[self.second] / self.orders
        return possible * self.share * np.maximum(1 + value, 0)

    @property
    def orders(self) -> IntArray:
        """The times that each pair is counted: twice within one sample."""
        return 1 + (self.first == self.second)


def shifted_pairs(
    rows: PairRows, reference: Reference, hidden: DataSet, blinder: Blinder
) -> tuple[FloatArray, FloatArray]:
    """Return the blind rows, and the factor by which the error of each has changed."""
    true, rng = blinder.true, blinder.rng
    expected = rows.expected(true)
    kind = np.sum(np.array([rows.first, rows.second]) >= len(true.samples), axis=0)
    before, after = blinder.predictions(reference, rows.value, expected**-0.5)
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
    # of sparse rows among themselves hides that, and keeps their chi2. It also draws their noise
    # anew, which moves a fit, so the rows that clustering fills with pairs are left out of it.
    clustered = expected * (1 + np.maximum(before, 0))
    if n_sparse := np.sum(clustered < FEW_PAIRS):
        sparse = rng.permutation(np.argsort(clustered)[: max(n_sparse, 8)])
        for part in np.array_split(sparse, 1 + len(sparse) // _MIXED_AT_ONCE):
            pull[part] = np.linalg.qr(rng.normal(size=(len(part), len(part))))[0] @ pull[part]
    return after + scale * old * pull, scale


def check_blindable(record: Any) -> None:
    """Refuse a record that holds anything of which blinding does not know."""
    known = " ".join(FIELDS[type(record)]).split()
    for field in fields(record):
        value = getattr(record, field.name)
        if field.name not in known and (field.default is MISSING or value is not field.default):
            raise InputError(
                f"{type(record).__name__}.{field.name} cannot be blinded, and might give the shift "
                "away. Measure without it, or without [blinding]."
            )
        for part in value if isinstance(value, tuple) else (value,):
            if is_dataclass(part) and type(part) in FIELDS:
                check_blindable(part)


def rounded(values: ArrayLike, digits: int) -> FloatArray:
    """Keep so many significant digits of positive values, which hides any ratio of two counts."""
    unit = 10 ** (np.floor(np.log10(values)) + 1 - digits)
    return np.round(values / unit) * unit


def _without_clues(data: DataSet, phrase: str) -> DataSet:
    """Return `data` marked as blind, and without all that blinding does not shift."""
    maps = data.survey.maps and replace(data.survey.maps, clusters=None)
    withheld = {name: getattr(DataSet, name) for name, x in STORAGE.items() if not x.when_blind}
    return replace(
        data,
        **withheld,
        blind=True,
        blind_tag=phrase_tag(phrase),
        origin=f"BLIND. {data.origin}",
        truth={},
        # Their randoms may be the clusters', whose number would show the clusters' own.
        galaxies=tuple(replace(x, noise=float(rounded(x.noise, 2))) for x in data.galaxies),
        survey=replace(data.survey, maps=maps),
    )
