"""A CosmoSIS pipeline as a `Posterior`, from its ini file."""

import configparser
import contextlib
import copy
import io
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from cosmosis import DataBlock, Inifile, LikelihoodPipeline
from cosmosis.runtime import logs
from cosmosis.runtime.module import SetupError
from cosmosis.runtime.parameter import Parameter
from cosmosis.runtime.prior import TruncatedGaussianPrior, UniformPrior
from cosmosis.samplers.emcee.emcee_sampler import EmceeSampler

from clustercal.arrays import FloatArray
from clustercal.data import DataSet, write_datavector
from clustercal.errors import InputError
from clustercal.files import shipped_root
from clustercal.host import guards
from clustercal.host.guards import Run
from clustercal.host.outputs import file_digest, fingerprint, model_digest
from clustercal.host.stage import as_run, own_options
from clustercal.inference.block import Block, Key, ParameterSource
from clustercal.inference.evaluation import Evaluator
from clustercal.inference.fast_camb import FastCambStage
from clustercal.inference.fitting import focus_surrogates
from clustercal.inference.posterior import LEVELS, Posterior, Prior, Settings, as_texts
from clustercal.inference.stages import Stage


def prior_of(parameter: Parameter) -> Prior:
    """Return our form of one of CosmoSIS's priors, which it has cut to the parameter's range."""
    prior = parameter.prior
    if isinstance(prior, UniformPrior):
        return Prior.flat(prior.a, prior.b)
    if isinstance(prior, TruncatedGaussianPrior):
        return Prior.normal(prior.mu, prior.sigma, prior.lower, prior.upper)
    values = np.array([parameter.denormalize_from_prior(level) for level in LEVELS])
    low, high = np.clip(values[[0, -1]], *parameter.limits).tolist()
    return Prior(low, high, values[1:-1], str(prior), log_density=prior)


class OtherModules:
    """Runs other people's modules on each point of a batch that our stages have done together.

    Each point's datablock holds only what they read at the `start`, since filling it takes longer
    than they do. A point at which they do anything else than they did there is not trusted.
    """

    def __init__(self, pipeline: LikelihoodPipeline, start: Run) -> None:
        self.modules = [each for each in pipeline.modules if not isinstance(each.data, Stage)]
        self.written = start.writers.keys()
        given = (key for key in start.read - self.written if start.block.has_value(*key))
        self.inputs = {key: np.asarray(start.block[key]) for key in sorted(given)}
        block = self._run([start.block[key] for key in self.inputs])
        terms = [key for key in self.written if key[0] == "likelihoods"]
        is_same = block and all(block.has_value(*x) and block[x] == start.block[x] for x in terms)
        # The length of the datablock's log tells whether they have read and written the same.
        self.usual_log = self.log if is_same else None

    def _run(self, inputs: Sequence[Any]) -> DataBlock | None:
        block = DataBlock()
        for (key, usual), value in zip(self.inputs.items(), inputs, strict=True):
            if usual.ndim:
                (block.put_double_array_1d if usual.ndim == 1 else block.put)(*key, value)
            elif usual.dtype == float or value != usual:
                block.put_double(*key, value)
            else:  # The values file has an integer, which its reader may insist on.
                block.put(*key, usual.item())
        try:
            is_done = all(each.execute(block) == 0 for each in self.modules)
        except Exception:  # If it is a true fault, the whole pipeline will raise it again.
            is_done = False
        self.log = block.get_log_count()
        return block if is_done else None

    def __call__(self, batch: Block, size: int, wanted: Sequence[Key]) -> bool:
        """Do what `Evaluator.finish_batch` describes."""
        if not self.inputs.keys() <= batch.keys():
            return False
        columns = [
            np.broadcast_to(np.reshape(batch[key], (-1, *usual.shape)), (size, *usual.shape))
            for key, usual in self.inputs.items()
        ]
        found: dict[Key, list[Any]] = {key: [] for key in wanted if key in self.written}
        for row in range(size):
            block = self._run([each[row] for each in columns])
            if block is None or self.log != self.usual_log:
                return False
            for key, values in found.items():
                values.append(block[key])
        batch.update(found)
        return True


def evaluator_of(pipeline: LikelihoodPipeline) -> Evaluator:
    """Return what runs a pipeline's points: without CosmoSIS, if every module is ours."""
    stages = guards.stages_of(pipeline)
    fixed = {(each.section, each.name): float(each.start) for each in pipeline.fixed_params}
    varied = [(each.section, each.name) for each in pipeline.varied_params]
    evaluator = Evaluator(pipeline.clustercal_setups, stages, fixed, varied)
    if not guards.is_all_ours(pipeline):
        start = getattr(pipeline, "clustercal_start", None)
        if start and not start.writers.keys() & start.read_by_us and evaluator.can_batch(True):
            others = OtherModules(pipeline, start)
            evaluator.finish_batch = others if others.usual_log else None
        evaluator.run_others = pipeline.run_parameters
    return evaluator


class Origin:
    """What a pipeline was made from, kept as it was then: files may change during a session."""

    def __init__(self, pipeline: LikelihoodPipeline, changes: dict[Key, str]) -> None:
        """Record a pipeline that has just been set up, with these `changes` to its values."""
        self.folder, self.digests = Path.cwd(), fingerprint(pipeline, EmceeSampler, 1)
        self.inis = {
            "params": ini_text(pipeline.options),
            "values": ini_text(as_run(pipeline.values_file, changes)),
            "priors": "".join(ini_text(Inifile(each)) for each in pipeline.priors_files),
        }
        files = [Path(each.file).resolve() for each in pipeline.clustercal_setups]
        self.data = {each: each.read_bytes() for each in files}


def ini_text(ini: Inifile) -> str:
    """Return an ini as it would be written."""
    ini.write(text := io.StringIO())
    return text.getvalue()


class PipelinePosterior(Posterior):
    """The `Posterior` of a pipeline that CosmoSIS has set up, which may have others' modules."""

    origin: Origin | None = None  # set by `load_pipeline`, for `write_chain`

    def __init__(self, pipeline: LikelihoodPipeline) -> None:
        self.pipeline, self.extra_outputs = pipeline, guards.extra_outputs(pipeline)
        self.modules = {
            Path(each.filename).stem.removeprefix("clustercal_"): each.name
            for each in pipeline.modules
            if isinstance(each.data, Stage)
        }
        self.options = {
            f"{section}.{name}": pipeline.options.get(section, name)
            for section in ("clustercal", *self.modules.values())
            for name in own_options(pipeline.options, section)
        }
        varied = pipeline.varied_params
        self._begin(evaluator_of(pipeline), [*map(guards.span, varied)], [*map(prior_of, varied)])

    def _run_start(self) -> tuple[Any, list[str]]:
        """Let CosmoSIS run it, since ``[pipeline] likelihoods`` may choose among the terms."""
        return self.pipeline.run_parameters(self.start), self.pipeline.likelihood_names

    @property
    def fingerprint(self) -> str:
        """A text that changes with the data, parameters, priors, options or modules' code."""
        pipeline = self.pipeline
        files = [each.file for each in pipeline.clustercal_setups]
        files += (_code_of(Path(each.filename)) for each in pipeline.modules)
        # Sorted, since a chain's header does not keep the place of a parameter that -v added.
        values = sorted((str(each), each.limits, str(each.prior)) for each in pipeline.parameters)
        return repr([[file_digest(Path(each)) for each in files], values, model_digest(pipeline)])

    @contextlib.contextmanager
    def holding(self, name: str, value: float) -> Iterator[None]:
        """Meanwhile, give a fixed parameter, ``section--name``, another value in every module."""
        parameter = self.pipeline.fixed_params[list(self.fixed).index(name)]
        start, parameter.start = parameter.start, value
        try:
            with super().holding(name, value):
                yield
        finally:
            parameter.start = start

    def focus(self, *, if_rough: bool = False) -> None:
        """Refine the surrogates where the posterior is.

        That takes a trial chain on one process. Modules that need spectra are too slow for it, so
        it then samples the clusters alone, whose posterior is wider.
        """
        source = self.evaluator.setups[0].cosmology
        if self.model.context.is_emulated and self._first.has_section("matter_power_lin"):
            assert isinstance(source, ParameterSource)
            with source.afresh():
                if alone := self._clusters_alone():
                    return focus_surrogates(alone, if_rough=if_rough)
        return focus_surrogates(self, if_rough=if_rough)

    def _clusters_alone(self) -> Posterior | None:
        """Return the posterior without other probes, unless the clusters need another module."""
        alone = copy.copy(self)
        stages = [each for each in self.evaluator.stages if not isinstance(each, FastCambStage)]
        alone.evaluator = replace(self.evaluator, stages=stages, run_others=None, finish_batch=None)
        try:
            alone._first, terms = Posterior._run_start(alone)
        except InputError:
            return None
        alone._terms = [each for each in terms if each in self._terms]
        alone._name_for(0)
        return alone if alone._terms else None

    def chain_columns(self, points: FloatArray) -> FloatArray:
        """Return the same, and add the points to CosmoSIS's count of its runs."""
        rows = super().chain_columns(points)
        self.pipeline.run_count += np.isfinite(rows[:, 1]).sum()
        self.pipeline.run_count_ok += np.isfinite(rows[:, 0]).sum()
        return rows


@contextlib.contextmanager
def keeping_verbosity() -> Iterator[None]:
    """Afterwards, let CosmoSIS print as much as before: setting up a pipeline mutes it."""
    level = logs.get_level()
    yield
    logs.set_level(level)


def set_up(
    ini: Any, options: Settings | None = None, changes: Settings | None = None, **files: Any
) -> LikelihoodPipeline:
    """Set up a pipeline's modules, which refuse data that do not suit them. No point is run."""
    logs.set_verbosity("muted")
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            ini = Inifile(ini, override=as_texts(options) | {("runtime", "sampler"): "test"})
            # Python remembers a relative folder of modules as it was when first searched.
            root = Path(ini.get("runtime", "root", fallback=".")).resolve()
            ini.set("runtime", "root", str(root).replace("%", "%%"))
            if files:
                _use_installed_modules(ini)
            return LikelihoodPipeline(ini, override=as_texts(changes), **files)
    except InputError:
        raise
    except SetupError as error:
        raise InputError(
            f"{error} A module's file is relative to [runtime] root. If that is another "
            "version's folder, set it to the one that `clustercal root` prints."
        ) from error
    except (OSError, ValueError, configparser.Error) as error:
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
    guards.check_options(pipeline, () if files else as_texts(options))
    if not files:
        guards.check_named_files(pipeline, as_texts(options))
    with contextlib.redirect_stdout(io.StringIO()):
        guards.check_parameters(pipeline)
        origin = None if files else Origin(pipeline, as_texts(changes))
    posterior = PipelinePosterior(pipeline)
    posterior.origin = origin
    # A chain's own run has always tested its surrogates, and this must be the same posterior.
    posterior.focus(if_rough=not files)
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
        options = {**(options or {}), "clustercal.data_file": files}
        return build_posterior(str(path), options, values)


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
