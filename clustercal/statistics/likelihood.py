"""How a statistic is compared with its data: what all likelihoods share."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import block_diag, cholesky, solve_triangular
from scipy.linalg.blas import dtrmm

from clustercal.arrays import BoolArray, FloatArray, hartlap_factor, is_positive_definite
from clustercal.data import DataSet
from clustercal.data.storage import Stacked
from clustercal.errors import InputError
from clustercal.parameters import Parameter
from clustercal.parts import Point
from clustercal.plugins import Checked, read_arguments
from clustercal.selection.population import Clusters
from clustercal.statistics.base import imported, statistic_class

# A bin's edge may pass a cut by this factor, since people type edges to two or three figures.
EDGE_TOLERANCE = 1.01
# Beyond so many rows a covariance's eigenvectors take seconds, and soon minutes. Cholesky's factor
# is twenty times as quick, but a singular covariance has none.
MANY_ROWS = 3000
# A simulation's noise: its source, the noise in each row if that is drawn already, or None.
Noise = np.random.Generator | FloatArray | None


class Term(NamedTuple):
    """One term of ln L, with the rows that it compares.

    `inverse_covariance` is a function, since only a Fisher matrix or a report asks for it.
    """

    ln_like: FloatArray
    chi2: FloatArray
    theory: FloatArray
    data: FloatArray
    inverse_covariance: Callable[[], FloatArray]


@dataclass(frozen=True)
class Gaussian:
    """A Gaussian or, where `exponent` is set, a multivariate t distribution.

    `whitening` turns residuals into unit normals, with Hartlap's factor if the covariance was
    estimated; `t_scale` undoes that factor for the t distribution, which takes its place.
    """

    data: FloatArray
    whitening: FloatArray
    exponent: float = 0.0
    t_scale: float = 1.0

    @cached_property
    def inverse_covariance(self) -> FloatArray:
        """The unbiased estimate of the inverse covariance."""
        return self.whitening @ self.whitening.T

    def chi2(self, theory: FloatArray) -> FloatArray:
        """Return chi-squared over the last axis."""
        residual = theory - self.data
        if residual.ndim == 2 and residual.size:
            # The matrix is triangular, which halves the work of a batch.
            residual = dtrmm(1.0, self.whitening, residual.T, trans_a=True).T
        else:
            residual = residual @ self.whitening
        return np.vecdot(residual, residual)

    def log_likelihood(self, chi2: FloatArray) -> FloatArray:
        """Return ln L, up to a constant."""
        if self.exponent:
            return -self.exponent / 2 * np.log1p(chi2 / self.t_scale)
        return -chi2 / 2

    def term(self, theory: FloatArray) -> Term:
        """Compare a prediction with the data."""
        chi2 = self.chi2(theory)
        ln_like = self.log_likelihood(chi2)
        return Term(ln_like, chi2, theory, self.data, lambda: self.inverse_covariance)


def percival_exponent(patches: int, size: int, fitted: int) -> float:
    """Return m of Percival et al. (2022), for `fitted` parameters.

    With it, credible intervals have the coverage of confidence intervals.
    """
    b = (patches - size - 2) / ((patches - size - 1) * (patches - size - 4))
    return fitted + 2 + (patches - 1 + b * (size - fitted)) / (1 + b * (size - fitted))


def build_likelihood(
    data: FloatArray,
    covariance: FloatArray,
    patches: int = 0,
    correction: str = "hartlap",
    fitted: int = 0,
) -> Gaussian:
    """Return the likelihood with one correction for a covariance from `patches` patches.

    Notes
    -----
    Sellentin & Heavens (2016) have L proportional to (1 + chi2 / (N - 1))^(-N / 2). Percival et
    al. (2022) replace the exponent's N by m. With no patches the covariance is taken as exact.
    """
    size = len(data)
    whitening = solve_triangular(cholesky(covariance), np.eye(size))
    if not patches or correction == "none":
        return Gaussian(data, whitening)
    if patches <= size + 4:
        raise InputError(
            f"A covariance from {patches} patches cannot be inverted for {size} data points. "
            "Measure with more patches or with [covariance] method = analytic, or cut scales or "
            "pairs."
        )
    factor = hartlap_factor(patches, size)
    exponents = {"sellentin": patches, "percival": percival_exponent(patches, size, fitted)}
    return Gaussian(
        data, whitening * np.sqrt(factor), exponents.get(correction, 0.0), factor * (patches - 1)
    )


def with_noise(mean: FloatArray, covariance: FloatArray, rng: Noise) -> FloatArray:
    """Return a draw from a Gaussian, or else its mean plus any given noise."""
    if not isinstance(rng, np.random.Generator):
        return mean if rng is None else mean + rng
    if len(mean) > MANY_ROWS:
        with suppress(np.linalg.LinAlgError):
            return mean + rng.standard_normal(len(mean)) @ cholesky(covariance.T)
    # Rows may differ in size by many powers of ten, so the draw is of unit variances.
    error = np.sqrt(np.diag(covariance))
    correlation = covariance / np.outer(error, error)
    return mean + error * rng.multivariate_normal(0 * mean, correlation, method="eigh")


def cut_for_each(values: ArrayLike, count: int, name: str, of: str) -> FloatArray:
    """Return a cut, which the user gives once or for each of `count` bins, for each."""
    if np.size(values) not in (1, count):
        raise InputError(f"{name} takes one number, or one for each of the {count} {of}.")
    return np.broadcast_to(np.asarray(values, dtype=float), count)


def with_heavy_tails(residual: FloatArray, width: float) -> FloatArray:
    """Shrink large residuals, so that a Gaussian of this `width` in them is Student's t.

    That suits a calibration that is usually good, but may be wholly wrong. With two degrees of
    freedom, -2 ln L = 3 ln(1 + x^2 / 2), where x is the residual over a scale. A scale of
    sqrt(3 / 2) widths keeps the Gaussian's core.
    """
    return np.sign(residual) * width * np.sqrt(3 * np.log1p((residual / width) ** 2 / 3))


@dataclass(frozen=True)
class Calibration:
    """A measurement of one parameter, such as the size of the photo-z errors, as a term of ln L.

    Attributes
    ----------
    mean, width
        Of a Gaussian in the parameter or, if `in_log`, in its natural logarithm.
    heavy_tails
        Whether the measurement may be wholly wrong, so that Student's t replaces the Gaussian.
    """

    parameter: Parameter
    mean: float
    width: float
    in_log: bool = False
    heavy_tails: bool = False

    @cached_property
    def _gaussian(self) -> Gaussian:
        return build_likelihood(np.array([self.mean]), np.array([[self.width**2]]))

    def term(self, point: Point) -> Term:
        """Compare a point's value with the measurement."""
        value = np.atleast_1d(point.get(self.parameter))
        if self.in_log:
            value = np.log(np.maximum(value, 1e-10))  # A range may start at 0.
        if self.heavy_tails:
            value = self.mean + with_heavy_tails(value - self.mean, self.width)
        return self._gaussian.term(value)


class Likelihood:
    """The cuts of one statistic, and the probability of the rows that they leave.

    A subclass sets `gaussian`, or else replaces `compare`. Its `Options` hold the cuts, and any of
    the statistic's own options that a fit may set.

    Attributes
    ----------
    parameters
        Those that it reads, beside the statistic's own.
    needs
        The fields of `Clusters` that the prediction reads, each with its length.
    keep
        Which of the data's rows pass the cuts, if there are any.
    rows
        The fitted rows with their covariance, for reports on a statistic of pairs.
    added_covariance
        What the fit adds to the measurement's covariance, in the fitted rows.
    marginalised
        How many degrees of freedom the covariance itself marginalises over.
    has_mask_term
        Whether it allows for the correlation that a wrong mask adds.
    takes_cosmologies
        Whether the points of a batch may differ in their cosmology.
    calibrations
        Further terms of ln L, by name.
    amplitude_prior
        A term of the log prior, as a function of the fitted prediction.
    """

    name: str
    Options: ClassVar[type]
    parameters: tuple[Parameter, ...] = ()
    gaussian: Gaussian
    keep: BoolArray | None = None
    rows: Any = None
    added_covariance: FloatArray | float = 0.0
    marginalised: float | None = None
    has_mask_term = False
    takes_cosmologies = True
    amplitude_prior: Callable[[FloatArray], FloatArray] | None = None

    def __init__(self, statistic: Any, options: Any) -> None:
        self.statistic, self.options, self.data = statistic, options, statistic.data
        self.needs = {"bias": len(self.data.samples)}
        self.calibrations: dict[str, Calibration] = {}

    @classmethod
    def options_for(cls, data: DataSet) -> type:
        """Return `Options`, with any that depend on the data's samples."""
        return cls.Options

    @classmethod
    def all_parameters(cls) -> tuple[Parameter, ...]:
        """Return its `parameters` and the statistic's, less any that depend on the data."""
        return (*cls.parameters, *statistic_class(cls.name).parameters)

    @classmethod
    def physics(cls, options: Any) -> Any:
        """Return those of the options that belong to the statistic's prediction."""
        return recast(options, statistic_class(cls.name).Options)

    def calibrate(self, name: str, calibration: Calibration) -> None:
        """Add a calibration, if its parameter is varied."""
        low, high = self.statistic.context.range_of(calibration.parameter)
        if high > low:
            self.calibrations[name] = calibration

    @property
    def size(self) -> int:
        """The number of rows before any cuts."""
        return 0 if self.keep is None else len(self.keep)

    def fitted(self, values: FloatArray) -> FloatArray:
        """Turn all of the statistic's rows, on the last axis, into those that are fitted."""
        return values if self.keep is None else values.compress(self.keep, -1)

    def show_covariance(self, covariance: FloatArray) -> None:
        """Have reports show the fitted rows with a user's covariance."""
        if self.rows is not None:
            self.rows = replace(self.rows, covariance=covariance)

    def compare(self, point: Point, clusters: Clusters) -> Term:
        """Compare the prediction at a point with the data."""
        return self.gaussian.term(self.fitted(self.statistic.predict(point, clusters)))

    def simulate(self, data: DataSet, point: Point, clusters: Clusters, rng: Noise) -> DataSet:
        """Return `data` with this statistic as the model predicts it, plus any noise."""
        return self.with_rows(data, self.statistic.predict(point, clusters), rng)

    def with_rows(self, data: DataSet, mean: FloatArray, rng: Noise) -> DataSet:
        """Return `data` with this statistic's record, whose rows are `mean` plus any noise."""
        raise NotImplementedError


class OwnLikelihood(Likelihood):
    """A Gaussian in a user's statistic, which holds its `observed` rows and their `covariance`.

    Its `predict` is given one point at a time, with all that the population says of the clusters.
    Any other argument of `predict` is a parameter, in the section of the statistic's `name`.
    """

    def __init__(self, statistic: Any, options: Any) -> None:
        super().__init__(statistic, options)
        kind = type(statistic)
        self.name = (getattr(kind, "name", "") or kind.__name__).lower()
        observed, covariance = (
            np.asarray(getattr(statistic, each, np.nan), dtype=float)
            for each in ("observed", "covariance")
        )
        fits = observed.ndim == 1 and observed.size and covariance.shape == 2 * observed.shape
        finite = np.isfinite(observed).all() and np.isfinite(covariance).all()
        if not (fits and finite and is_positive_definite(covariance)):
            raise InputError(
                f"{kind.__name__} must set `observed` to a vector of finite numbers, and "
                "`covariance` to a symmetric, positive definite matrix of that size. Their shapes "
                f"are {observed.shape} and {covariance.shape}. Mend its __init__."
            )
        self.gaussian = build_likelihood(observed, covariance)
        self.keep = np.ones(len(observed), bool)
        self.predict = Checked(statistic.predict, "a value for each observed row")
        self.inputs, self.own = read_arguments(self.predict, ("point", "clusters"), self.name)
        self.population = statistic.population
        self.parameters = (*self.own.values(), *getattr(self.population, "parameters", ()))

    def compare(self, point: Point, clusters: Clusters) -> Term:
        """Compare the prediction at a point, or at each of a batch, with the data."""
        if not point.is_batch and clusters.bias.ndim == 1:
            return self.gaussian.term(self._predict_one(point, clusters.bias))
        size = max(map(np.size, [clusters.bias[..., 0], *point.values.values()]))
        columns = {key: np.broadcast_to(x, (size, 1))[:, 0] for key, x in point.values.items()}
        theory = [
            self._predict_one(
                point._replace(values={k: float(x[i]) for k, x in columns.items()}), bias
            )
            for i, bias in enumerate(np.broadcast_to(clusters.bias, (size, self.needs["bias"])))
        ]
        return self.gaussian.term(np.array(theory))

    def simulate(self, data: DataSet, point: Point, clusters: Clusters, rng: Noise) -> DataSet:
        """Return `data` with a stacked statistic as the model predicts it, plus any noise."""
        if not isinstance(rows := getattr(self.statistic, "rows", None), Stacked):
            raise InputError(
                f"{self.name} keeps its own data, which a data vector cannot replace. Take it out "
                "of [pipeline] modules to simulate the rest."
            )
        mean = self._predict_one(point, clusters.bias)
        value = with_noise(mean, self.statistic.covariance, rng)
        return replace(data, stacked=(*data.stacked, replace(rows, value=value)))

    def _predict_one(self, point: Point, bias: FloatArray) -> FloatArray:
        clusters = self.population.clusters(point) if self.population else Clusters(bias)
        offered = {"point": point, "clusters": replace(clusters, bias=bias)}
        inputs = {name: offered[name] for name in self.inputs}
        own = {name: point.get(each) for name, each in self.own.items()}
        return self.predict(self.gaussian.data.shape, **inputs, **own)


class GivenCovariance:
    """A user's covariance of several statistics, with all of their rows, end to end.

    `matrices` are independent of each other, and are keyed by the names of their statistics.
    `every` has the pipeline's likelihoods by name, in the order in which they run.

    Notes
    -----
    Each statistic keeps its own term of ln L, by p(a, b) = p(a) p(b | a). With C = L L^T for the
    fitted rows, the residuals r become unit normals z = L^-1 r. L is triangular, so a statistic's
    part of z needs only its own residuals and those of earlier statistics.
    """

    def __init__(
        self, matrices: Mapping[tuple[str, ...], FloatArray], every: Mapping[str, Likelihood]
    ) -> None:
        owner = np.array([x for names in matrices for x in names for _ in range(every[x].size)])
        self.names = [name for name in every if name in owner]
        order = np.concatenate([np.flatnonzero(owner == name) for name in self.names])
        self.matrix = matrix = block_diag(*matrices.values())[np.ix_(order, order)]
        likelihoods = [every[name] for name in self.names]
        self.ends = np.cumsum([each.size for each in likelihoods])[:-1]

        def fitted(values: FloatArray) -> list[FloatArray]:
            parts = zip(likelihoods, np.split(values, self.ends, axis=-1), strict=True)
            return [each.fitted(part) for each, part in parts]

        parts = fitted(np.hstack(fitted(matrix)).T)
        edges = np.cumsum([0, *(each.shape[1] for each in parts)]).tolist()
        self.places = dict(zip(self.names, map(slice, edges, edges[1:]), strict=True))
        covariance = np.hstack(parts)
        for each, own in zip(likelihoods, self.places.values(), strict=True):
            covariance[own, own] += each.added_covariance
            each.show_covariance(covariance[own, own])
        if not is_positive_definite(covariance):
            raise InputError(
                "[clustercal] covariance_file is not symmetric and positive definite in the "
                f"fitted rows. Mend it: its rows are those of {' '.join(next(iter(matrices)))}."
            )
        self.error, self.root = np.sqrt(np.diag(covariance)), cholesky(covariance, lower=True)
        self.whitening = solve_triangular(self.root, np.eye(len(covariance)), lower=True)

    def term(self, name: str, data: FloatArray, residuals: Sequence[FloatArray]) -> Term:
        """Return a statistic's term, given model less data for it and for all before it.

        Its theory is the mean of its rows, given the data of those others.
        """
        own, places = self.places[name], self.places.values()
        normal = sum(
            x @ self.whitening[own, at].T for x, at in zip(residuals, places, strict=False)
        )
        chi2, whitening = np.vecdot(normal, normal), self.whitening[own, own]
        theory = data + normal @ self.root[own, own].T
        return Term(-chi2 / 2, chi2, theory, data, lambda: whitening.T @ whitening)

    def noise(self, rng: np.random.Generator) -> dict[str, FloatArray]:
        """Draw the noise in all rows of each statistic."""
        drawn = with_noise(np.zeros(len(self.matrix)), self.matrix, rng)
        return dict(zip(self.names, np.split(drawn, self.ends), strict=True))


def likelihood_class(name: str) -> type[Likelihood]:
    """Return the class of the likelihood of one of the `STATISTICS`."""
    return imported(statistic_class(name).likelihood)


def recast(options: Any, kind: type) -> Any:
    """Return the dataclass `kind`, with the values of any `options` of the same names."""
    return kind(**{x.name: vars(options)[x.name] for x in fields(kind) if x.name in vars(options)})
