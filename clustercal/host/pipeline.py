"""A CosmoSIS pipeline as a `Posterior`, from its ini file."""

import configparser
import contextlib
import io
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from cosmosis import Inifile, LikelihoodPipeline
from cosmosis.runtime import logs
from cosmosis.runtime.module import SetupError
from cosmosis.runtime.parameter import Parameter
from cosmosis.runtime.prior import GaussianPrior, TruncatedGaussianPrior, UniformPrior
from numpy.typing import ArrayLike

from clustercal.arrays import FloatArray
from clustercal.data import DataSet, write_datavector
from clustercal.errors import InputError
from clustercal.files import shipped_root
from clustercal.host import batch, guards
from clustercal.host.accuracy import focus_surrogates
from clustercal.host.outputs import file_digest, model_digest
from clustercal.host.saving import Origin
from clustercal.host.stage import PointReader, Stage, own_options
from clustercal.host.surveys import survey_block
from clustercal.inference.posterior import AMPLITUDE_PRIOR, Posterior, Prior, Settings
from clustercal.parameters import COSMOLOGY_SECTION
from clustercal.parts import Point
from clustercal.selection.population import Clusters


def _overrides(settings: Settings | None) -> dict[tuple[str, str], str]:
    """Turn ``{"section.name": value}`` into CosmoSIS's form."""
    result = {}
    for key, value in (settings or {}).items():
        section, _, name = key.replace("--", ".").partition(".")
        if not name:
            raise InputError(f"{key} is not a setting. Write it as section.name.")
        words = value if isinstance(value, list | tuple | np.ndarray) else [value]
        result[section, name] = " ".join(map(str, words))
    return result


def _prior(parameter: Parameter) -> Prior:
    levels = [1e-9, *(np.arange(200) + 0.5) / 200, 1 - 1e-9]
    values = np.array([parameter.denormalize_from_prior(level) for level in levels])
    low, high = np.clip(values[[0, -1]], *parameter.limits).tolist()
    prior, text, gaussian = parameter.prior, str(parameter.prior), None
    if isinstance(prior, UniformPrior):
        text = f"[{prior.a:g}, {prior.b:g}]"
    elif isinstance(prior, GaussianPrior | TruncatedGaussianPrior):
        text, gaussian = f"{prior.mu:g} ± {prior.sigma:g}", (prior.mu, prior.sigma)
    return Prior(low, high, values[1:-1], text, gaussian)


class PipelinePosterior(Posterior):
    """Evaluates a pipeline that CosmoSIS has set up."""

    origin: Origin | None = None  # set by `load_pipeline`, for `write_chain`

    def __init__(self, pipeline: LikelihoodPipeline, survey: int = 0) -> None:
        self.pipeline, self.survey = pipeline, survey
        self.setup = pipeline.clustercal_setups[survey]
        self.naming, self.data_file = self.setup.names, self.setup.file
        self.names = [self.naming.parameter(str(each)) for each in pipeline.varied_params]
        self.fixed = {
            self.naming.parameter(str(each)): float(each.start) for each in pipeline.fixed_params
        }
        self.start: FloatArray = pipeline.start_vector()
        self.lower: FloatArray = pipeline.min_vector()
        self.upper: FloatArray = pipeline.max_vector()
        self._first = pipeline.run_parameters(self.start)
        if self._first is None:
            raise InputError("The model rules out the start in the values file. Move it.")
        terms = list(map(self.naming.likelihood, pipeline.likelihood_names))
        self.likelihoods = [name for name in terms if not name.endswith(AMPLITUDE_PRIOR)]
        self.named_priors = [name for name in terms if name.endswith(AMPLITUDE_PRIOR)]
        self.stages = [each.of_survey(survey) for each in guards.stages_of(pipeline)]
        self.model, self.is_fast = self.setup.model, batch.can_batch(pipeline)
        power = self.setup.shared.power
        varied = any(name.startswith(COSMOLOGY_SECTION) for name in self.names)
        self.is_slow = power == "block" or (varied and power != "surrogate")
        self._blanks: dict[tuple[tuple[str, str], ...], list[FloatArray]] = {}
        self._ours = {
            Path(each.filename).stem.removeprefix("clustercal_"): each
            for each in pipeline.modules
            if isinstance(each.data, Stage)
        }
        self.modules = {name: each.name for name, each in self._ours.items()}
        self.options = {
            f"{section}.{name}": pipeline.options.get(section, name)
            for section in ("clustercal", *self.modules.values())
            for name in own_options(pipeline.options, section)
        }

    @cached_property
    def surveys(self) -> list[Posterior]:
        """The same posterior for each data file, with that survey's model under the plain names."""
        every = range(len(self.pipeline.clustercal_setups))
        return [self if k == self.survey else PipelinePosterior(self.pipeline, k) for k in every]

    @cached_property
    def priors(self) -> dict[str, Prior]:
        """The prior of each varied parameter."""
        return dict(zip(self.names, map(_prior, self.pipeline.varied_params), strict=True))

    @property
    def fingerprint(self) -> str:
        """A text that changes with the data, parameters, priors, options or modules' code."""
        pipeline = self.pipeline
        files = [each.file for each in pipeline.clustercal_setups]
        files += (_code_of(Path(each.filename)) for each in pipeline.modules)
        # Sorted, since a chain's header does not keep the place of a parameter that -v added.
        values = sorted((str(each), each.limits, str(each.prior)) for each in pipeline.parameters)
        return repr([[file_digest(Path(each)) for each in files], values, model_digest(pipeline)])

    def fitted_rows(self, likelihood: str = "wtheta") -> Any:
        """Return the rows that one of our likelihoods fits, with their covariance, or else None."""
        for module, each in self._ours.items():
            stage = each.data.of_survey(self.survey)
            if getattr(stage, "name", module.removesuffix("_like")) == likelihood:
                return getattr(stage, "rows", None)
        return None

    def writes(self, section: str, name: str) -> bool:
        """Say whether the pipeline has this output."""
        return bool(self._first.has_value(*self.naming.key(section, name)))

    def at_start(self, section: str, name: str) -> Any:
        """Return an entry of the datablock at the start, such as ``wtheta_inverse_covariance``."""
        if not self.writes(section, name):
            raise InputError(f"The pipeline does not write {section}/{name}.")
        return self._first[self.naming.key(section, name)]

    def outputs(self, points: ArrayLike, *keys: tuple[str, str]) -> list[FloatArray]:
        """Return entries of the datablock, such as ``("cluster_bias", "bias")``, at each point."""
        points = self._as_points(points)
        if keys not in self._blanks:
            # Where a point is ruled out, its likelihoods are -inf and its other entries NaN.
            self._blanks[keys] = [
                np.full(np.shape(self.at_start(*x)), -np.inf if x[0] == "likelihoods" else np.nan)
                for x in keys
            ]
        blank, kept = self._blanks[keys], [self.naming.key(*key) for key in keys]
        results = batch.run_points(
            self.pipeline,
            np.atleast_2d(points),
            lambda block: [block[key] for key in kept],
            blank,
            cosmologies=True,
        )
        return [each[0] for each in results] if points.ndim == 1 else results

    def evaluate(
        self, points: ArrayLike, function: Callable[[Point, Clusters], FloatArray]
    ) -> FloatArray:
        """Return a function of the model's point and of the samples' biases, at each point."""
        points = self._as_points(points)

        def read(block: Any) -> list[FloatArray]:
            return [function(*self._read(block))]

        blank = [np.full(np.shape(read(self._first)[0]), np.nan)]
        [result] = batch.run_points(self.pipeline, np.atleast_2d(points), read, blank)
        return result[0] if points.ndim == 1 else result

    def at(self, point: FloatArray) -> tuple[Point, Clusters]:
        """Return what `evaluate` gives its function, at one point."""
        return self._read(self.pipeline.run_parameters(point))

    @cached_property
    def _read(self) -> Callable[[Any], tuple[Point, Clusters]]:
        stages = [stage for stage in self.stages if stage.per_survey] or self.stages
        parameters = [each for stage in stages for each in stage.parameters]
        point = PointReader(self.setup, parameters, any(each.uses_cosmology for each in stages))

        def read(block: Any) -> tuple[Point, Clusters]:
            own = survey_block(block, self.naming)
            return point(own), stages[0].clusters(own)

        return read

    def log_parameter_priors(self, points: ArrayLike) -> FloatArray:
        """Return the sum of the log `priors`, which is -inf outside the values file's ranges."""
        points = self._as_points(points)
        rows = np.atleast_2d(points)
        lower, upper, height, mean, precision = self._usual_priors
        total = np.where(np.all((rows >= lower) & (rows <= upper), axis=1), height, -np.inf)
        total -= (rows - mean) ** 2 @ precision / 2
        for index, each in enumerate(self.pipeline.varied_params):
            if not isinstance(each.prior, (UniformPrior, TruncatedGaussianPrior)):
                total += [each.prior(value) for value in rows[:, index].tolist()]
        return total.reshape(points.shape[:-1])[()]

    @cached_property
    def _usual_priors(self) -> tuple[FloatArray, FloatArray, float, FloatArray, FloatArray]:
        """The box that flat and Gaussian priors leave, and their log peak, means and precisions."""
        mean, precision = np.zeros((2, len(self.names)))
        lower, upper, height = self.lower.copy(), self.upper.copy(), 0.0
        for index, each in enumerate(self.pipeline.varied_params):
            if isinstance(prior := each.prior, UniformPrior):
                low, high, height = prior.a, prior.b, height + prior.norm
            elif isinstance(prior, TruncatedGaussianPrior):
                low, high, height = prior.lower, prior.upper, height - prior.norm
                mean[index], precision[index] = prior.mu, prior.sigma**-2
            else:
                continue
            lower[index], upper[index] = max(lower[index], low), min(upper[index], high)
        return lower, upper, height, mean, precision

    @contextlib.contextmanager
    def holding(self, name: str, value: float) -> Iterator[None]:
        """Meanwhile, give a fixed parameter, ``section--name``, another value in every module."""
        parameter = self.pipeline.fixed_params[list(self.fixed).index(name)]
        start, parameter.start = parameter.start, value
        try:
            yield
        finally:
            parameter.start = start

    def chain_columns(self, points: FloatArray) -> FloatArray:
        """Return rows of the log posterior, the log prior and the pipeline's ``extra_output``."""
        prior = self.log_parameter_priors(points)
        inside = np.isfinite(prior)
        keys = [("likelihoods", f"{name}_like") for name in self.named_priors]
        extra = guards.extra_outputs(self.pipeline)
        ln_like, *found = self._sum_and(points[inside], self.likelihoods, *keys, *extra)
        self.pipeline.run_count += len(ln_like)
        self.pipeline.run_count_ok += np.isfinite(ln_like).sum()
        prior = prior[inside] + sum(found[: len(keys)])
        rows = np.full((len(points), 2 + self.pipeline.number_extra), -np.inf)
        rows[inside] = np.column_stack([prior + ln_like, prior, *found[len(keys) :]])
        return rows


def set_up(
    ini: Any, options: Settings | None = None, changes: Settings | None = None, **files: Any
) -> LikelihoodPipeline:
    """Set up a pipeline's modules, which refuse data that do not suit them. No point is run."""
    logs.set_verbosity("muted")
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            ini = Inifile(ini, override=_overrides(options) | {("runtime", "sampler"): "test"})
            # Python remembers a relative folder of modules as it was when first searched.
            root = Path(ini.get("runtime", "root", fallback=".")).resolve()
            ini.set("runtime", "root", str(root).replace("%", "%%"))
            if files:
                _use_installed_modules(ini)
            return LikelihoodPipeline(ini, override=_overrides(changes), **files)
    except (OSError, ValueError, SetupError, configparser.Error) as error:
        if isinstance(error, InputError):
            raise
        if isinstance(error, SetupError):
            raise InputError(
                f"{error} A module's file is relative to [runtime] root. If that is another "
                "version's folder, set it to the one that `clustercal root` prints."
            ) from error
        raise InputError(
            f"The pipeline cannot be set up: {error}. Its paths are relative to the working "
            "folder, which must be the one that holds pipelines/."
        ) from error


def build_posterior(
    ini: Any,
    options: Settings | None,
    changes: Settings | None,
    columns: Sequence[str] = (),
    **files: Any,
) -> PipelinePosterior:
    """Set up a pipeline and check it. `files` are the values and priors in a chain's header."""
    pipeline = set_up(ini, options, changes, **files)
    # A parameter that -v adds is a chain's last column, but its header files it by section.
    place = {name: index for index, name in enumerate(columns)}
    pipeline.varied_params.sort(key=lambda each: place.get(str(each), len(place)))
    if not guards.stages_of(pipeline):
        raise InputError("The pipeline has no clustercal module. Give one of those in pipelines/.")
    # A report's overrides go to all of its chains, which may run different modules.
    guards.check_options(pipeline, () if files else _overrides(options))
    if not files:
        guards.check_named_files(pipeline, _overrides(options))
    with contextlib.redirect_stdout(io.StringIO()):
        guards.check_parameters(pipeline)
        origin = None if files else Origin.of(pipeline, _overrides(changes))
    posterior = PipelinePosterior(pipeline)
    posterior.origin = origin
    # A chain's own run has always tested its surrogates, and this must be the same posterior.
    focus_surrogates(posterior, if_rough=not files)
    return posterior


def load_pipeline(
    path: str | Path,
    options: Settings | None = None,
    values: Settings | None = None,
    data: DataSet | Sequence[DataSet] | None = None,
) -> PipelinePosterior:
    """Set up a pipeline file, with the same checks as the cosmosis command.

    Parameters
    ----------
    path
        The ini file. Its own paths are relative to the working folder.
    options
        Settings to replace, as with ``cosmosis -p``.
    values
        Lines of the values file, as with ``-v``: a number fixes a parameter, and (minimum, start,
        maximum) varies it.
    data
        Takes the place of the data files: one data set, or one for each survey.

    Returns
    -------
    The posterior. Its `predict`, `chi2`, `log_likelihood` and `log_posterior` take a point, of
    shape (len(names),), or many, of shape (points, len(names)). `point` makes them.

    Examples
    --------
    >>> posterior = clustercal.load_pipeline(
    ...     "pipelines/sdss_dr8.ini",
    ...     options={"mass_richness.halo_bias": "castro24"},
    ...     values={"projection.f": 0, "mass_richness.beta": (-5, 0, 5)},
    ... )
    >>> posterior.chi2(posterior.point({"mass_richness.ln_a": [33.0, 33.2, 33.4]})).shape
    (3,)
    """
    if data is None:
        return build_posterior(str(path), options, values)
    # A user's own modules read the data file too, so it has to be a file.
    with tempfile.TemporaryDirectory() as folder:
        surveys = [data] if isinstance(data, DataSet) else data
        files = [Path(folder, f"data{number}.fits") for number in range(1, len(surveys) + 1)]
        for file, each in zip(files, surveys, strict=True):
            write_datavector(file, each)
        return build_posterior(
            str(path), {**(options or {}), "clustercal.data_file": files}, values
        )


def _code_of(path: Path) -> Path:
    """Return the file that a module runs: for a working folder's stub, the installed one."""
    is_stub = b"installed_module(__file__)" in path.read_bytes()
    return shipped_root().joinpath("modules", *path.parts[-2:]) if is_stub else path


def _use_installed_modules(ini: Inifile) -> None:
    """Point our modules at this installation, since a chain may come from another machine."""
    for module in ini.get("pipeline", "modules").split():
        for path in shipped_root().glob("modules/*/*.py"):
            if path.name == Path(ini.get(module, "file")).name:
                ini.set(module, "file", str(path).replace("%", "%%"))
