"""A pipeline as a Python object: predictions and probabilities at many points at once."""

import contextlib
import io
import logging
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from cosmosis import CosmosisConfigurationError, Inifile, LikelihoodPipeline
from cosmosis.runtime import logs
from cosmosis.runtime.module import SetupError
from cosmosis.runtime.parameter import Parameter
from cosmosis.runtime.prior import UniformPrior
from numpy.typing import ArrayLike

from clustercal.arrays import BoolArray, FloatArray
from clustercal.data import DataSet
from clustercal.data.files import earlier_versions
from clustercal.errors import InputError, suggest
from clustercal.files import shipped_root
from clustercal.host import batch, guards
from clustercal.host.outputs import MODEL_KEY, file_digest, model_digest
from clustercal.inference.chainfile import ChainFile

Settings = Mapping[str, Any]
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


class Posterior:
    """The model, data and priors of a pipeline; `load_pipeline` makes one.

    A point is an array of the varied parameters in the order of `names`. Every method takes one
    point, or many on a first axis.
    """

    def __init__(self, pipeline: LikelihoodPipeline) -> None:
        self.pipeline = pipeline
        self.names = [str(each) for each in pipeline.varied_params]
        self.fixed = {str(each): float(each.start) for each in pipeline.fixed_params}
        self.start: FloatArray = pipeline.start_vector()
        self.lower: FloatArray = pipeline.min_vector()
        self.upper: FloatArray = pipeline.max_vector()
        self._first = pipeline.run_parameters(self.start)
        if self._first is None:
            raise InputError("The model rules out the start in the values file. Move it.")
        self.likelihoods: list[str] = list(pipeline.likelihood_names)
        self.data: DataSet = guards.stages_of(pipeline)[0].data

    @property
    def is_fast(self) -> bool:
        """Whether points are evaluated together, which needs a fixed cosmology and our modules."""
        return batch.can_batch(self.pipeline)

    @property
    def kept_rows(self) -> BoolArray:
        """The rows of the data vector's w(theta) that the cuts leave in the likelihood."""
        return self.at_start("data_vector", "wtheta_kept") > 0

    @cached_property
    def prior_sd(self) -> FloatArray:
        """The standard deviation of each parameter's prior."""
        quantiles = (np.arange(200) + 0.5) / 200
        return np.array(
            [
                np.std([each.denormalize_from_prior(q) for q in quantiles])
                for each in self.pipeline.varied_params
            ]
        )

    def point(self, changes: Settings) -> FloatArray:
        """Return the start, with ``{"section.name": value}`` changed; arrays give many points."""
        columns = dict(zip(self.names, self.start, strict=True))
        for key, value in changes.items():
            if (name := key.replace(".", "--")) not in columns:
                raise InputError(f"{key} is not a varied parameter. {suggest(name, self.names)}")
            columns[name] = value
        return np.stack(np.broadcast_arrays(*columns.values()), axis=-1).astype(float)

    def at_start(self, section: str, name: str) -> Any:
        """Return an entry of the datablock at the start, such as ``wtheta_inverse_covariance``."""
        if not self._first.has_value(section, name):
            raise InputError(f"The pipeline does not write {section}/{name}.")
        return self._first[section, name]

    def outputs(self, points: ArrayLike, *keys: tuple[str, str]) -> list[FloatArray]:
        """Return entries of the datablock, such as ``("cluster_bias", "bias")``, at each point."""
        points = self._as_points(points)
        shapes = {key: np.shape(self.at_start(*key)) for key in keys}
        results = batch.run_points(self.pipeline, np.atleast_2d(points), shapes)
        return [each[0] for each in results] if points.ndim == 1 else results

    def predict(self, points: ArrayLike, likelihood: str = "wtheta") -> FloatArray:
        """Return a likelihood's theory vector, for the rows that the cuts leave."""
        return self.outputs(points, ("data_vector", f"{likelihood}_theory"))[0]

    def chi2(self, points: ArrayLike) -> FloatArray:
        """Return chi-squared, summed over the likelihoods that give one."""
        keys = [("data_vector", f"{name}_chi2") for name in self.likelihoods_with("chi2")]
        return np.sum(self.outputs(points, *keys), axis=0)

    def likelihoods_with(self, entry: str) -> list[str]:
        """Return the likelihoods that write ``data_vector/<name>_<entry>``."""
        has = self._first.has_value
        return [name for name in self.likelihoods if has("data_vector", f"{name}_{entry}")]

    def log_likelihood(self, points: ArrayLike) -> FloatArray:
        """Return the sum of the pipeline's log likelihoods."""
        return self._log_likelihood_and(points)[0]

    def _log_likelihood_and(self, points: ArrayLike, *keys: tuple[str, str]) -> list[FloatArray]:
        terms = [("likelihoods", f"{name}_like") for name in self.likelihoods]
        results = self.outputs(points, *terms, *keys)
        total = np.sum(results[: len(terms)], axis=0)
        if np.isnan(total).any():
            raise InputError("A likelihood is NaN. Mend its module, or keep the points in range.")
        return [total, *results[len(terms) :]]

    def log_prior(self, points: ArrayLike) -> FloatArray:
        """Return the log prior, which is -inf outside the ranges of the values file."""
        points = self._as_points(points)
        rows = np.atleast_2d(points)
        lower, upper, height = self._flat_priors
        total = np.where(np.all((rows >= lower) & (rows <= upper), axis=1), height, -np.inf)
        for index, each in enumerate(self.pipeline.varied_params):
            if not isinstance(each.prior, UniformPrior):
                total += [each.prior(value) for value in rows[:, index].tolist()]
        return total.reshape(points.shape[:-1])[()]

    @cached_property
    def _flat_priors(self) -> tuple[FloatArray, FloatArray, float]:
        """The box that the ranges and the flat priors leave, and their log density in it."""
        lower, upper, height = self.lower.copy(), self.upper.copy(), 0.0
        for index, each in enumerate(self.pipeline.varied_params):
            if isinstance(each.prior, UniformPrior):
                lower[index] = max(lower[index], each.prior.a)
                upper[index] = min(upper[index], each.prior.b)
                height += each.prior.norm
        return lower, upper, height

    def log_posterior(self, points: ArrayLike) -> FloatArray:
        """Return the log prior plus the log likelihood, which runs only inside the prior."""
        points = self._as_points(points)
        total = self.log_prior(np.atleast_2d(points))
        inside = np.isfinite(total)
        total[inside] += self.log_likelihood(np.atleast_2d(points)[inside])
        return total.reshape(points.shape[:-1])[()]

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

    def _as_points(self, points: ArrayLike) -> FloatArray:
        points = np.asarray(points, dtype=float)
        if points.ndim not in (1, 2) or points.shape[-1] != len(self.names):
            raise InputError(
                f"Points have shape {points.shape}, but each needs {len(self.names)} values on "
                f"the last axis: {', '.join(self.names)}."
            )
        return points


def _build(ini: Any, options: Settings | None, changes: Settings | None, **files: Any) -> Posterior:
    logs.set_verbosity("muted")
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            ini = Inifile(ini, override=_overrides(options) | {("runtime", "sampler"): "test"})
            if files:
                _use_installed_modules(ini)
            pipeline = LikelihoodPipeline(ini, override=_overrides(changes), **files)
    except (OSError, ValueError, SetupError, CosmosisConfigurationError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(
            f"The pipeline cannot be set up: {error}. Its paths are relative to the working "
            "folder, which must be the one that holds pipelines/."
        ) from error
    if not guards.stages_of(pipeline):
        raise InputError("The pipeline has no clustercal module. Give one of those in pipelines/.")
    # A report's overrides go to all of its chains, which may run different modules.
    guards.check_options(pipeline, () if files else _overrides(options))
    guards.check_parameters(pipeline)
    return Posterior(pipeline)


def load_pipeline(
    path: str | Path, options: Settings | None = None, values: Settings | None = None
) -> Posterior:
    """Set up a pipeline file, with the same checks as the cosmosis command.

    `options` and `values` are its ``-p`` and ``-v``: for example ``{"matter_w.rsd": False}``, and
    ``{"projection.f": 0.1, "mass_richness.beta": (-5, 0, 5)}`` to fix one and vary another.
    """
    return _build(str(path), options, values)


def _use_installed_modules(ini: Inifile) -> None:
    """Point our modules at this installation, since a chain may come from another machine."""
    for module in ini.get("pipeline", "modules").split():
        for path in shipped_root().glob("modules/*/*.py"):
            if path.name == Path(ini.get(module, "file")).name:
                ini.set(module, "file", str(path).replace("%", "%%"))


def chain_posterior(chain: ChainFile, options: Settings | None = None) -> Posterior:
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
        options = {**(options or {}), "clustercal.data_file": Path(moved).resolve()}
    name = (options or {}).get("clustercal.data_file") or params.gettyped("clustercal", "data_file")
    folder, data_file = _find_data(chain, name)
    changes = dict(options or {})
    if data_file != folder / name:
        log.warning(
            "Caution: %s has been measured again since %s was run. The chain's own data are in %s.",
            *(name, chain.path, os.path.relpath(data_file)),
        )
        changes["clustercal.data_file"] = data_file
    with contextlib.chdir(folder):
        posterior = _build(params, changes, fixed, values=values, priors=priors)
        if not options and model_digest(posterior.pipeline) != chain.metadata[MODEL_KEY]:
            raise InputError(
                f"A table that the pipeline of {chain.path} reads has changed since the "
                "chain was run. Restore it, or run the chain again."
            )
    return posterior


def _find_data(chain: ChainFile, name: str | Path) -> tuple[Path, Path]:
    """Return the folder that the chain ran in, and the data vector that it fitted."""
    beside = chain.path.resolve().parent / chain.metadata.get("clustercal_workdir", ".")
    for folder in filter(Path.is_dir, (beside, Path.cwd())):
        for path in (folder / name, *earlier_versions(folder / name)):
            if path.is_file() and file_digest(path) == chain.metadata.get("clustercal_data"):
                return folder, path
    raise InputError(
        f"{chain.path} was fitted to a data vector that is not at {name}, or has changed since. "
        "Say where the original is with -p clustercal.data_file=PATH."
    )
