"""A CosmoSIS pipeline as a `Posterior`, from its ini file or from the header of its chain."""

import configparser
import contextlib
import io
import logging
import os
import tempfile
from collections.abc import Callable, Sequence
from functools import cached_property, partial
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
from clustercal.data.files import earlier_versions
from clustercal.errors import InputError
from clustercal.files import shipped_root, split_paths
from clustercal.host import batch, guards
from clustercal.host.accuracy import focus_surrogates
from clustercal.host.outputs import file_digest, model_digest
from clustercal.host.saving import Origin
from clustercal.host.stage import PointReader, Stage, own_options
from clustercal.host.surveys import survey_block
from clustercal.inference.chainfile import FORMAT_KEY, MODEL_KEY, ChainFile
from clustercal.inference.posterior import Posterior, Prior, Settings
from clustercal.parameters import COSMOLOGY_SECTION
from clustercal.parts import Point
from clustercal.selection.population import Clusters

log = logging.getLogger("clustercal")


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
        self.likelihoods: list[str] = list(map(self.naming.likelihood, pipeline.likelihood_names))
        self.stages = [each.of_survey(survey) for each in guards.stages_of(pipeline)]
        self.model, self.is_fast = self.setup.model, batch.can_batch(pipeline)
        power = self.setup.shared.power
        varied = any(name.startswith(COSMOLOGY_SECTION) for name in self.names)
        self.is_slow = power == "block" or (varied and power != "surrogate")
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
        files += [each.filename for each in pipeline.modules]
        values = [(str(each), each.limits, str(each.prior)) for each in pipeline.parameters]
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
        # Where a point is ruled out, its likelihoods are -inf and its other entries NaN.
        blank = [
            np.full(np.shape(self.at_start(*key)), -np.inf if key[0] == "likelihoods" else np.nan)
            for key in keys
        ]
        kept = [self.naming.key(*key) for key in keys]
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

    def log_prior(self, points: ArrayLike) -> FloatArray:
        """Return the log prior, which is -inf outside the ranges of the values file."""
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

    def chain_columns(self, points: FloatArray) -> FloatArray:
        """Return rows of the log posterior, the log prior and the pipeline's ``extra_output``."""
        prior = self.log_prior(points)
        inside = np.isfinite(prior)
        found = self._log_likelihood_and(points[inside], *guards.extra_outputs(self.pipeline))
        self.pipeline.run_count += len(found[0])
        self.pipeline.run_count_ok += np.isfinite(found[0]).sum()
        rows = np.full((len(points), 2 + self.pipeline.number_extra), -np.inf)
        rows[inside] = np.column_stack([prior[inside] + found[0], prior[inside], *found[1:]])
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
        raise InputError(
            f"The pipeline cannot be set up: {error}. Its paths are relative to the working "
            "folder, which must be the one that holds pipelines/."
        ) from error


def _build(
    ini: Any,
    options: Settings | None,
    changes: Settings | None,
    columns: Sequence[str] = (),
    **files: Any,
) -> PipelinePosterior:
    pipeline = set_up(ini, options, changes, **files)
    # A parameter that -v adds is a chain's last column, but its header files it by section.
    place = {name: index for index, name in enumerate(columns)}
    pipeline.varied_params.sort(key=lambda each: place.get(str(each), len(place)))
    if not guards.stages_of(pipeline):
        raise InputError("The pipeline has no clustercal module. Give one of those in pipelines/.")
    # A report's overrides go to all of its chains, which may run different modules.
    guards.check_options(pipeline, () if files else _overrides(options))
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
        return _build(str(path), options, values)
    # A user's own modules read the data file too, so it has to be a file.
    with tempfile.TemporaryDirectory() as folder:
        surveys = [data] if isinstance(data, DataSet) else data
        files = [Path(folder, f"data{number}.fits") for number in range(1, len(surveys) + 1)]
        for file, each in zip(files, surveys, strict=True):
            write_datavector(file, each)
        return _build(str(path), {**(options or {}), "clustercal.data_file": files}, values)


def _use_installed_modules(ini: Inifile) -> None:
    """Point our modules at this installation, since a chain may come from another machine."""
    for module in ini.get("pipeline", "modules").split():
        for path in shipped_root().glob("modules/*/*.py"):
            if path.name == Path(ini.get(module, "file")).name:
                ini.set(module, "file", str(path).replace("%", "%%"))


def chain_posterior(chain: ChainFile, options: Settings | None = None) -> PipelinePosterior:
    """Set up the pipeline that a chain's header records, with the very data that it fitted."""
    params, values, priors = (
        Inifile(io.StringIO(chain.ini(part))) for part in ("params", "values", "priors")
    )
    if not params.has_option("clustercal", "data_file"):
        raise InputError(f"{chain.path} was not made by a clustercal pipeline. Give one that was.")
    # `cosmosis --only` fixes parameters without saying so in the values.
    fixed = {
        f"{section}.{name}": Parameter.parse_parameter(text)[0]
        for (section, name), text in values
        if f"{section}--{name}".lower() not in chain.columns
    }
    if moved := (options or {}).get("clustercal.data_file"):
        whole = " ".join(str(Path(each).resolve()) for each in split_paths(str(moved)))
        options = {**(options or {}), "clustercal.data_file": whole}
    name = (options or {}).get("clustercal.data_file") or params.get("clustercal", "data_file")
    folder, files = _find_data(chain, name)
    changes = dict(options or {})
    if files != [folder / each for each in split_paths(name, folder)]:
        log.warning(
            "Caution: %s has been measured again since %s was run. The chain's own data are in %s.",
            *(name, chain.path, " ".join(map(os.path.relpath, files))),
        )
        changes["clustercal.data_file"] = files
    with contextlib.chdir(folder):
        build = partial(
            _build, params, changes=fixed, columns=chain.columns, values=values, priors=priors
        )
        first_format = str(chain.metadata.get(FORMAT_KEY)) == "1"
        posterior = _with_every_scale(build, params, changes) if first_format else build(changes)
        if not options and model_digest(posterior.pipeline) != chain.metadata[MODEL_KEY]:
            raise InputError(
                f"A table that the pipeline of {chain.path} reads has changed since the "
                "chain was run. Restore it, or run the chain again."
            )
    return posterior


def _with_every_scale(
    build: Callable[[Settings], PipelinePosterior], params: Inifile, options: Settings
) -> PipelinePosterior:
    """Rebuild a chain of format 1, which fitted every row of w(theta) within the user's cuts.

    It was weighted by the jackknife if the analytic covariance failed in any of them.
    """
    files = {name: params.get(name, "file") for name in params.get("pipeline", "modules").split()}
    section = next((name for name in files if files[name].endswith("_wtheta_like.py")), None)
    if section is None:
        return build(options)

    def assuming(**assumed: object) -> PipelinePosterior:
        unset = [key for key in assumed if not params.has_option(section, key)]
        posterior = build({f"{section}.{key}": assumed[key] for key in unset} | dict(options))
        # The chain's hash is of the options that it recorded.
        for key in unset:
            posterior.pipeline.options.remove_option(section, key)
        return posterior

    posterior = assuming(theta_min=0)
    if (usable := posterior.data.require("wtheta").usable).all():
        return posterior
    by_jackknife = assuming(theta_min=0, covariance="jackknife")
    return posterior if usable[by_jackknife.kept_rows].all() else by_jackknife


def _find_data(chain: ChainFile, name: str) -> tuple[Path, list[Path]]:
    """Return the folder that the chain ran in, and the data vectors that it fitted."""
    digests = chain.metadata.get("clustercal_data", "").split("+")
    beside = chain.path.resolve().parent / chain.metadata.get("clustercal_workdir", ".")
    for folder in filter(Path.is_dir, (beside, Path.cwd())):
        named = [folder / each for each in split_paths(name, folder)]
        versions = [path for each in named for path in (*earlier_versions(each), each)]
        found = {file_digest(path): path for path in versions if path.is_file()}
        if found.keys() >= set(digests) and len(named) == len(digests):
            return folder, [found[each] for each in digests]
    raise InputError(
        f"{chain.path} was fitted to a data vector that is not at {name}, or has changed since. "
        "Say where the original is with -p clustercal.data_file=PATH."
    )
