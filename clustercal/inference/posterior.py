"""A model, statistics and priors: predictions and probabilities at many points at once."""

import copy
import hashlib
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri

from clustercal import parameters as ours
from clustercal.arrays import BoolArray, FloatArray
from clustercal.data import DataSet
from clustercal.errors import InputError, choose, suggest
from clustercal.inference import stages
from clustercal.inference.block import Key, ParameterSource
from clustercal.inference.evaluation import Evaluator, check_ranges, refuse_double_counting
from clustercal.inference.stages import AMPLITUDE_PRIOR, Section, Setup, SharedOptions
from clustercal.inference.surveys import survey_block
from clustercal.model import Model
from clustercal.parameters import COSMOLOGY, COSMOLOGY_SECTION
from clustercal.parts import Point
from clustercal.plugins import digests
from clustercal.selection.population import Clusters
from clustercal.statistics.base import STATISTICS, statistics_among

# --------------------------------------------------------------------------------------------------
# The prior of one parameter, and the sum of those of all that are varied.

# The probabilities at which a prior keeps its quantiles: its two ends, and 200 between them.
LEVELS = np.r_[1e-9, (np.arange(200) + 0.5) / 200, 1 - 1e-9]


def gaussian_quantiles(
    levels: FloatArray, mean: float, sd: float, low: float, high: float
) -> FloatArray:
    """Return the quantiles of a Gaussian that is cut at `low` and `high`."""
    if low > mean:  # By symmetry, since a probability near 1 would lose its digits.
        return -gaussian_quantiles(1 - levels, -mean, sd, -high, -low)
    below, up_to_high = ndtr((np.array([low, high]) - mean) / sd)
    return np.clip(mean + sd * ndtri(below + levels * (up_to_high - below)), low, high)


@dataclass(frozen=True)
class Prior:
    """A prior of any form.

    Attributes
    ----------
    low, high
        Its ends, beyond which it has next to no probability.
    quantiles
        The values at evenly spaced probabilities between them.
    text
        How a table shows it.
    gaussian
        The mean and standard deviation of one that is Gaussian, before it is cut.
    log_peak
        ln of the density of a flat prior, or of a Gaussian at its mean.
    log_density
        ln of the density at a value, for a prior of any other form.
    """

    low: float
    high: float
    quantiles: FloatArray
    text: str
    gaussian: tuple[float, float] | None = None
    log_peak: float = 0.0
    log_density: Callable[[float], float] | None = None

    @classmethod
    def flat(cls, low: float, high: float) -> "Prior":
        """Return a uniform prior."""
        quantiles = low + (high - low) * LEVELS[1:-1]
        return cls(low, high, quantiles, f"[{low:g}, {high:g}]", log_peak=-np.log(high - low))

    @classmethod
    def normal(cls, mean: float, sd: float, low: float, high: float) -> "Prior":
        """Return a Gaussian prior, cut at `low` and `high` and normalised between them."""
        values = gaussian_quantiles(LEVELS, mean, sd, low, high)
        inside = abs(np.diff(ndtr((-1 if low > mean else 1) * (np.array([low, high]) - mean) / sd)))
        log_peak = -np.log(np.sqrt(2 * np.pi) * sd * inside.item())
        ends, text = values[[0, -1]].tolist(), f"{mean:g} ± {sd:g}"
        return cls(ends[0], ends[1], values[1:-1], text, (mean, sd), log_peak)

    def times_gaussian(self, mean: float, sd: float) -> "Prior":
        """Return its product with a Gaussian. Any but a Gaussian prior is taken as flat."""
        if self.gaussian:
            precisions = np.array([self.gaussian[1], sd]) ** -2.0
            mean = float(np.average([self.gaussian[0], mean], weights=precisions))
            sd = float(precisions.sum() ** -0.5)
        quantiles = gaussian_quantiles(LEVELS[1:-1], mean, sd, self.low, self.high)
        return Prior(self.low, self.high, quantiles, f"{mean:.4g} ± {sd:.2g}", (mean, sd))

    @property
    def centre(self) -> float:
        """The median."""
        return float(np.median(self.quantiles))


class JointPrior:
    """The sum of the log priors of some parameters, within their ranges `lower` to `upper`."""

    def __init__(self, priors: Sequence[Prior], lower: FloatArray, upper: FloatArray) -> None:
        self.lower, self.upper = lower.copy(), upper.copy()
        self.mean, self.precision = np.zeros((2, len(priors)))
        self.log_peak = sum(each.log_peak for each in priors)
        self.others = {i: each.log_density for i, each in enumerate(priors) if each.log_density}
        for index, each in enumerate(priors):
            if each.gaussian:
                self.mean[index], self.precision[index] = each.gaussian[0], each.gaussian[1] ** -2
            elif not each.log_density:  # A flat prior may be narrower than the range.
                self.lower[index] = max(lower[index], each.low)
                self.upper[index] = min(upper[index], each.high)

    def __call__(self, points: FloatArray) -> FloatArray:
        """Return it at each of some points, indexed [point, parameter]."""
        inside = np.all((points >= self.lower) & (points <= self.upper), axis=1)
        total = np.where(inside, self.log_peak, -np.inf)
        total -= (points - self.mean) ** 2 @ self.precision / 2
        for index, log_density in self.others.items():
            total += [log_density(value) for value in points[:, index].tolist()]
        return total


# --------------------------------------------------------------------------------------------------
# The posterior, and the settings that it takes from Python.

Settings = Mapping[str, Any]
# The options of [clustercal] that a `Model` does not settle.
_FILE_OPTIONS = {"lensing_file", "covariance_file", "covariance_of"}


def as_key(setting: str) -> Key:
    """Split ``section.name`` or ``section--name``."""
    section, _, name = setting.replace("--", ".").rpartition(".")
    if not (section and name):
        raise InputError(f"{setting} is not a setting. Write it as section.name.")
    return section, name


def as_texts(settings: Settings | None) -> dict[Key, str]:
    """Return ``{"section.name": value}`` as an ini would hold it."""
    return {
        as_key(key): " ".join(map(str, x)) if isinstance(x, list | tuple | np.ndarray) else str(x)
        for key, x in (settings or {}).items()
    }


def _numbers(key: str, value: Any, sizes: tuple[int, ...], meaning: str) -> list[float]:
    """Return a user's value as so many finite numbers."""
    numbers = np.atleast_1d(value)
    has_size = numbers.ndim == 1 and len(numbers) in sizes
    if not (has_size and numbers.dtype.kind in "fiu" and np.isfinite(numbers).all()):
        raise InputError(f"{key} = {value!r} cannot be read. Give {meaning}.")
    return numbers.astype(float).tolist()


def _read_values(values: Settings) -> dict[Key, list[float]]:
    """Return each parameter's minimum, start and maximum. The cosmology has its defaults."""
    meaning = "one number, or (minimum, start, maximum)"
    given = {as_key(key): _numbers(key, x, (1, 3), meaning) for key, x in values.items()}
    amplitude = ours.SIGMA_8 if as_key(ours.SIGMA_8.key) in given else ours.A_S
    for each in (ours.OMEGA_M, ours.H0, ours.OMEGA_B, ours.N_S, amplitude):
        given.setdefault(as_key(each.key), [each.default])
    return {key: 3 * each if len(each) == 1 else each for key, each in given.items()}


def _read_priors(varied: Mapping[Key, list[float]], gaussians: Settings) -> list[Prior]:
    """Return the prior of each varied parameter: flat over its range, or a Gaussian within it."""
    priors = {key: Prior.flat(low, high) for key, (low, _, high) in varied.items()}
    for name, value in gaussians.items():
        mean, sd = _numbers(name, value, (2,), "(mean, standard deviation)")
        if (key := as_key(name)) not in varied:
            raise InputError(f"{name} has a prior, but is not varied. Give it a range in `values`.")
        low, _, high = varied[key]
        if not low - 10 * sd < mean < high + 10 * sd or sd <= 0:
            raise InputError(f"The prior of {name} misses its range, or has no width. Mend it.")
        priors[key] = Prior.normal(mean, sd, low, high)
    return list(priors.values())


class Posterior:
    """A model, the statistics that it is fitted to, and the priors of its parameters.

    It needs no CosmoSIS. `load_pipeline` gives the one that an ini file describes. A point is an
    array of the varied parameters in the order of `names`. Every method takes one point, or many
    on a first axis.

    Parameters
    ----------
    model
        Gives the data, the relation and any physics of your own; and says whether a surrogate
        stands in for CAMB.
    statistics
        Any of line_of_sight, wtheta, galaxy_wtheta, counts, cells, lensing and profiles; or your
        own, as ``file.py:name``.
    values
        By ``section.name``, as in a values file: a number fixes a parameter, and (minimum, start,
        maximum) varies it. The cosmology is that of Planck 2015 unless it is given.
    priors
        The mean and standard deviation of each prior that is Gaussian. The others are flat.
    options
        Those of the relation and of each statistic, such as ``"line_of_sight.r_min"``; and
        ``"clustercal.lensing_file"``, ``covariance_file`` and ``covariance_of``.

    Examples
    --------
    >>> model = clustercal.Model(clustercal.read_datavector("data/mock_sdss.fits"), "free_bias")
    >>> biases = {f"cluster_bias.b_{each.name}": (1, 3, 9) for each in model.data.samples}
    >>> posterior = clustercal.Posterior(model, ["wtheta"], biases, options={"wtheta.rsd": False})
    >>> posterior.log_posterior(posterior.point({"cluster_bias.b_z1_r2": [3.0, 3.5]})).shape
    (2,)
    """

    names: list[str]
    fixed: dict[str, float]
    start: FloatArray
    lower: FloatArray
    upper: FloatArray
    likelihoods: list[str]
    # The name of each survey's `AMPLITUDE_PRIOR`, if it has one.
    named_priors: list[str]
    # The section of each of our CosmoSIS modules that runs, as in {"wtheta_like": "my_fit"}.
    modules: dict[str, str]
    # The text of the options, by ``section.name``.
    options: dict[str, str]
    # The entries that a chain holds beside the parameters.
    extra_outputs: Sequence[Key] = ()

    def __init__(
        self,
        model: Model,
        statistics: Sequence[str],
        values: Settings,
        priors: Settings | None = None,
        options: Settings | None = None,
    ) -> None:
        statistics = [statistics] if isinstance(statistics, str) else list(statistics)
        if not (model.relation and statistics and len(set(statistics)) == len(statistics)):
            raise InputError("Give a model with a relation, and name each statistic once.")
        given, texts = _read_values(values), as_texts(options)
        readers = ("clustercal", model.relation, *statistics)
        by_section: dict[str, dict[str, str]] = {name: {} for name in readers}
        for (section, name), text in texts.items():
            if section not in by_section:
                raise InputError(f"Nothing reads {section}.{name}. {suggest(section, by_section)}")
            by_section[section][name] = text
        for name in by_section["clustercal"].keys() - _FILE_OPTIONS:
            raise InputError(f"clustercal.{name} is for pipelines. Here the Model says that.")
        sections = {
            name: Section(name, each, preset=model.chosen_options(name))
            for name, each in by_section.items()
        }

        shared = replace(
            sections["clustercal"].options(SharedOptions),
            power="surrogate" if model.context.use_surrogate else "camb",
            matter="total" if model.context.total_matter else "cdm_baryon",
        )
        ranges = {".".join(key): (low, high) for key, (low, _, high) in given.items()}
        cosmology = ParameterSource(camb_chosen=True, is_steady=True, ranges=ranges)
        setup = Setup(shared, stages.start_model(shared, model.data, ranges), cosmology)
        built = stages.build_stages(setup, model.relation, statistics, sections)
        check_ranges(built, given)
        known = [x.key for each in built for x in (*each.parameters, *COSMOLOGY)]
        for key in sorted(ranges.keys() - known):
            raise InputError(f"{key} is no parameter of this fit. {suggest(key, known)}")

        varied = {key: each for key, each in given.items() if each[0] < each[2]}
        fixed = {key: each[1] for key, each in given.items() if key not in varied}
        self.modules, self.options = {}, {".".join(key): text for key, text in texts.items()}
        self._own_code = digests(*statistics, *texts.values())
        evaluator = Evaluator([setup], built, fixed, list(varied))
        self._begin(evaluator, list(varied.values()), _read_priors(varied, priors or {}))
        refuse_double_counting(self.likelihoods)
        if self.model.context.is_emulated:
            from clustercal.inference.fitting import focus_surrogates  # which imports this file

            focus_surrogates(self, if_rough=True)

    def _begin(
        self, evaluator: Evaluator, ranges: Sequence[Sequence[float]], priors: Sequence[Prior]
    ) -> None:
        """Run the start. `ranges` has the minimum, start and maximum of each varied parameter."""
        self.evaluator, self._priors = evaluator, priors
        self.lower, self.start, self.upper = np.reshape(ranges, (-1, 3)).T.astype(float)
        self._joint_prior = JointPrior(priors, self.lower, self.upper)
        self._first, self._terms = self._run_start()
        if self._first is None:
            raise InputError("The model rules out the start in the values file. Move it.")
        self._name_for(0)

    def _run_start(self) -> tuple[Any, list[str]]:
        """Return the block at the start, and the names of the terms of the log posterior."""
        block = self.evaluator.run(self.start)
        terms = [name for section, name in block or () if section == "likelihoods"]
        return block, [each.removesuffix("_like") for each in terms]

    def _name_for(self, survey: int) -> None:
        """Show one survey's model and parameters under the plain names."""
        evaluator = self.evaluator
        self.survey, self.setup = survey, evaluator.setups[survey]
        self.model, self.naming = self.setup.model, self.setup.names
        self.data_file = self.setup.file
        self.stages = [each.of_survey(survey) for each in evaluator.stages]
        self.names = ["--".join(self.naming.key(*key)) for key in evaluator.varied]
        self.fixed = {"--".join(self.naming.key(*key)): x for key, x in evaluator.fixed.items()}
        self.priors = dict(zip(self.names, self._priors, strict=True))
        terms = list(map(self.naming.likelihood, self._terms))
        self.likelihoods = [name for name in terms if not name.endswith(AMPLITUDE_PRIOR)]
        self.named_priors = [name for name in terms if name.endswith(AMPLITUDE_PRIOR)]
        self._blanks: dict[tuple[Key, ...], list[FloatArray]] = {}
        for cached in ("surveys", "_read", "_unfitted"):
            vars(self).pop(cached, None)

    @property
    def data(self) -> DataSet:
        """The data that are fitted; of several `surveys`, the first."""
        return self.model.data

    @property
    def is_fast(self) -> bool:
        """Whether points are evaluated together, which needs a fixed cosmology and our modules."""
        return self.evaluator.can_batch()

    @property
    def is_slow(self) -> bool:
        """Whether CAMB, or another Boltzmann code, runs for every point."""
        power = self.setup.shared.power
        varied = any(name.startswith(COSMOLOGY_SECTION) for name in self.names)
        return power == "block" or (varied and power != "surrogate")

    @cached_property
    def surveys(self) -> list["Posterior"]:
        """The same posterior for each data file, with that survey's model under the plain names."""
        every = [copy.copy(self) for _ in self.evaluator.setups]
        for survey, each in enumerate(every):
            each._name_for(survey)
        every[self.survey] = self
        return every

    @cached_property
    def prior_sd(self) -> FloatArray:
        """The standard deviation of each parameter's prior."""
        return np.array([prior.quantiles.std() for prior in self.priors.values()])

    @property
    def fingerprint(self) -> str:
        """A text that changes with the data, parameters, priors, options or users' code."""
        data = hashlib.sha256(pickle.dumps(self.data)).hexdigest()
        priors = [(name, each.text) for name, each in self.priors.items()]
        options = [(self.model.relation, self.likelihoods), *(each.options for each in self.stages)]
        context = self.model.context
        return repr([data, context.ranges, context.total_matter, priors, options, self._own_code])

    def fitted_rows(self, likelihood: str = "wtheta") -> Any:
        """Return the rows that a statistic of pairs fits, with their covariance, or else None."""
        fits = (each.likelihood for each in self.stages if isinstance(each, stages.LikelihoodStage))
        return next((each.rows for each in fits if each.name == likelihood), None)

    def section(self, module: str) -> str:
        """Return the name that the pipeline gives to one of our modules, which it must run."""
        if module not in self.modules:
            raise InputError(
                f"This needs the module {module}, which the pipeline does not run. Give one that "
                "does, such as pipelines/baxter2016.ini."
            )
        return self.modules[module]

    def writes(self, section: str, name: str) -> bool:
        """Say whether the pipeline has this output."""
        return bool(self._first.has_value(*self.naming.key(section, name)))

    def at_start(self, section: str, name: str) -> Any:
        """Return an entry of the datablock at the start, such as ``wtheta_inverse_covariance``."""
        if not self.writes(section, name):
            raise InputError(f"The pipeline does not write {section}/{name}.")
        return self._first[self.naming.key(section, name)]

    def measured(self, likelihood: str) -> FloatArray:
        """Return the data that a Gaussian likelihood fits, after any cuts and merging."""
        return np.atleast_1d(self.at_start("data_vector", f"{likelihood}_data"))

    def inverse_covariance(self, likelihood: str) -> FloatArray:
        """Return the inverse of their covariance, at the start."""
        return np.atleast_2d(self.at_start("data_vector", f"{likelihood}_inverse_covariance"))

    def outputs(self, points: ArrayLike, *keys: Key) -> list[FloatArray]:
        """Return entries of the datablock, such as ``("cluster_bias", "bias")``, at each point."""
        points = self._as_points(points)
        if keys not in self._blanks:
            # Where a point is ruled out, its likelihoods are -inf and its other entries NaN.
            self._blanks[keys] = [
                np.full(np.shape(self.at_start(*x)), -np.inf if x[0] == "likelihoods" else np.nan)
                for x in keys
            ]
        blank, kept = self._blanks[keys], [self.naming.key(*key) for key in keys]
        results = self.evaluator.collect(
            np.atleast_2d(points), lambda block: [block[key] for key in kept], blank, kept
        )
        return [each[0] for each in results] if points.ndim == 1 else results

    def evaluate(
        self, points: ArrayLike, function: Callable[[Point, Clusters], FloatArray]
    ) -> FloatArray:
        """Return a function of the model's point and of the samples' biases, at each point.

        Both are as the pipeline leaves them, whoever's modules set them.
        """
        points = self._as_points(points)

        def read(block: Any) -> list[FloatArray]:
            return [function(*self._read(block))]

        blank = [np.full(np.shape(read(self._first)[0]), np.nan)]
        [result] = self.evaluator.collect(np.atleast_2d(points), read, blank)
        return result[0] if points.ndim == 1 else result

    def at(self, point: FloatArray) -> tuple[Point, Clusters]:
        """Return what `evaluate` gives its function, at one point."""
        return self._read(self.evaluator.run(np.asarray(point, dtype=float)))

    @cached_property
    def _read(self) -> Callable[[Any], tuple[Point, Clusters]]:
        own = [stage for stage in self.stages if stage.per_survey] or self.stages
        parameters = [each for stage in own for each in stage.parameters]
        point = stages.PointReader(self.setup, parameters, any(x.uses_cosmology for x in own))

        def read(block: Any) -> tuple[Point, Clusters]:
            view = survey_block(block, self.naming)
            return point(view), own[0].clusters(view)

        return read

    @contextmanager
    def holding(self, name: str, value: float) -> Iterator[None]:
        """Meanwhile, give a fixed parameter, ``section--name``, another value in every module."""
        fixed, key = self.evaluator.fixed, self.naming.key(*as_key(name))
        before, fixed[key] = fixed[key], value
        try:
            yield
        finally:
            fixed[key] = before

    @property
    def kept_rows(self) -> BoolArray:
        """The rows of the data vector's w(theta) that the cuts leave in the likelihood."""
        return self.kept("wtheta")

    def kept(self, statistic: str) -> BoolArray:
        """Return the rows of a statistic of pairs that the cuts leave in its likelihood."""
        return self.at_start("data_vector", f"{statistic}_kept") > 0

    def point(self, changes: Settings) -> FloatArray:
        """Return the start, with ``{"section.name": value}`` changed; arrays give many points."""
        columns = dict(zip(self.names, self.start, strict=True))
        for key, value in changes.items():
            if (name := key.replace(".", "--")) not in columns:
                raise InputError(f"{key} is not a varied parameter. {suggest(name, self.names)}")
            columns[name] = value
        return np.stack(np.broadcast_arrays(*columns.values()), axis=-1).astype(float)

    def predict(self, points: ArrayLike, likelihood: str | None = None) -> FloatArray:
        """Return a statistic, with its rows on the last axis; by default, the clustering.

        For one of the `likelihoods` these are the fitted rows, after any cuts and merging. For any
        other statistic of `Model.predict` they are all the rows that the data hold.

        Examples
        --------
        >>> posterior = clustercal.load_pipeline("pipelines/sdss_dr8.ini")
        >>> posterior.likelihoods[0], posterior.predict(posterior.start, "wtheta").shape
        ('line_of_sight', (24,))
        """
        pairs = [x for x, kind in statistics_among(self.likelihoods).items() if kind.is_of_pairs]
        name = likelihood or [*pairs, *self.likelihoods][0]
        # With a user's covariance, the theory depends on other statistics' data, unlike the model.
        for entry in (f"{name}_model", f"{name}_theory"):
            if self.writes("data_vector", entry):
                return self.outputs(points, ("data_vector", entry))[0]
        known = dict.fromkeys([*self.likelihoods_with("theory"), *STATISTICS])
        choose(known, name, "The statistic")
        model = self._unfitted

        def predicted(point: Point, clusters: Clusters) -> FloatArray:
            if model.relation:
                clusters = replace(model.clusters(point), bias=clusters.bias)
            return model.part(name).predict(point, clusters)

        return self.evaluate(points, predicted)

    @cached_property
    def _unfitted(self) -> Model:
        """A model for other statistics, which must not add to the fit's own surrogates."""
        return self.model.with_data(self.data)

    def chi2(self, points: ArrayLike) -> FloatArray:
        """Return chi-squared, summed over the likelihoods that give one."""
        keys = [("data_vector", f"{name}_chi2") for name in self.likelihoods_with("chi2")]
        return np.sum(self.outputs(points, *keys), axis=0)

    def likelihoods_with(self, entry: str) -> list[str]:
        """Return the likelihoods that write ``data_vector/<name>_<entry>``."""
        return [name for name in self.likelihoods if self.writes("data_vector", f"{name}_{entry}")]

    def log_likelihood(self, points: ArrayLike) -> FloatArray:
        """Return the sum of the pipeline's log likelihoods."""
        return self._sum_and(points, self.likelihoods)[0]

    def _sum_and(self, points: ArrayLike, names: list[str], *keys: Key) -> list[FloatArray]:
        """Return the sum of these terms of the log posterior, and then any other outputs."""
        terms = [("likelihoods", f"{name}_like") for name in names]
        results = self.outputs(points, *terms, *keys)
        total = np.sum(results[: len(terms)], axis=0)
        if np.isnan(total).any():
            raise InputError("A likelihood is NaN. Mend its module, or keep the points in range.")
        return [total, *results[len(terms) :]]

    def log_parameter_priors(self, points: ArrayLike) -> FloatArray:
        """Return the sum of the log `priors`, which is -inf outside the values file's ranges."""
        points = self._as_points(points)
        return self._joint_prior(np.atleast_2d(points)).reshape(points.shape[:-1])[()]

    def log_prior(self, points: ArrayLike) -> FloatArray:
        """Return the log prior: that of each parameter, and the `named_priors`."""
        return self._plus_inside(points, self.named_priors)

    def log_posterior(self, points: ArrayLike) -> FloatArray:
        """Return the log prior plus the log likelihood, which runs only inside the prior."""
        return self._plus_inside(points, [*self.likelihoods, *self.named_priors])

    def log_profile(self, points: ArrayLike) -> FloatArray:
        """Return `log_posterior` less the `named_priors`, which mend means and would bias peaks."""
        return self._plus_inside(points, self.likelihoods)

    def _plus_inside(self, points: ArrayLike, names: list[str]) -> FloatArray:
        """Return `log_parameter_priors` plus these terms, which run only where that is finite."""
        points = self._as_points(points)
        total = self.log_parameter_priors(np.atleast_2d(points))
        inside = np.isfinite(total)
        if names:
            total[inside] += self._sum_and(np.atleast_2d(points)[inside], names)[0]
        return total.reshape(points.shape[:-1])[()]

    def chain_columns(self, points: FloatArray) -> FloatArray:
        """Return rows of the log posterior, the log prior and the pipeline's ``extra_output``."""
        prior = self.log_parameter_priors(points)
        inside = np.isfinite(prior)
        keys = [("likelihoods", f"{name}_like") for name in self.named_priors]
        wanted = [*keys, *self.extra_outputs]
        ln_like, *found = self._sum_and(points[inside], self.likelihoods, *wanted)
        prior = prior[inside] + sum(found[: len(keys)])
        columns = np.column_stack([prior + ln_like, prior, *found[len(keys) :]])
        rows = np.full((len(points), columns.shape[1]), -np.inf)
        rows[inside] = columns
        return rows

    def _as_points(self, points: ArrayLike) -> FloatArray:
        points = np.asarray(points, dtype=float)
        if points.ndim not in (1, 2) or points.shape[-1] != len(self.names):
            raise InputError(
                f"Points have shape {points.shape}, but each needs {len(self.names)} values on "
                f"the last axis: {', '.join(self.names)}."
            )
        return points
