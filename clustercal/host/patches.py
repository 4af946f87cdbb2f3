"""All that reaches into CosmoSIS's internals. Tested on 3.25 and 3.26.

CosmoSIS has no hook between setting up a pipeline and opening its output, so importing this module
wraps three of its functions. The wrappers of a run leave pipelines without our modules alone.
"""

import inspect
import os
import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import cosmosis.main
import numpy as np
from cosmosis import CosmosisConfigurationError, DataBlock, LikelihoodPipeline, MPIPool, Sampler
from cosmosis.output import output_registry
from cosmosis.samplers.emcee.emcee_sampler import EmceeSampler as StockEmcee

from clustercal.cosmology.universe import UnphysicalCosmologyError
from clustercal.errors import InputError, abort_job
from clustercal.host import guards, outputs
from clustercal.host.sampler import EmceeSampler
from clustercal.host.stage import Stage, pipeline_setup, read_options
from clustercal.inference.chainfile import CHAIN_FORMAT, FORMAT_KEY
from clustercal.inference.ensemble import NOTHING_FINITE
from clustercal.version import VERSION

HOPELESS_AFTER = 5000
_STOCK_SETUP_OUTPUT = cosmosis.main.setup_output
_STOCK_MAIN_LOOP = cosmosis.main.sampler_main_loop
_STOCK_CLOSE_POOL = MPIPool.close
_COMPILED_SAMPLERS = ("multinest", "polychord")


class PipelineError(InputError, CosmosisConfigurationError):
    """Bad input, in the form that the cosmosis command prints with no traceback."""


def module_functions(
    stage: type[Stage],
) -> tuple[Callable[[DataBlock], Stage], Callable[[DataBlock, Stage], int]]:
    """Return the `setup` and `execute` that make a stage a CosmoSIS module."""

    def setup(config: DataBlock) -> Stage:
        pipeline = LikelihoodPipeline.pipeline_being_set_up[-1]
        ini = pipeline.options
        ours = ini.has_option("emcee", "effective_samples")
        Sampler.registry["emcee"] = EmceeSampler if ours else StockEmcee
        # We refuse unknown options ourselves, and CosmoSIS would call the known ones unused.
        for _, name in config.keys("module_options"):
            config["module_options", name]
        try:
            if not hasattr(pipeline, "clustercal_setup"):
                pipeline.clustercal_setup = pipeline_setup(pipeline)
            shared, section = pipeline.clustercal_setup, config["pipeline", "current_module"]
            options = read_options(pipeline, section, stage.options_for(shared.model.data))
            return stage(shared, options)
        except InputError as error:
            raise PipelineError(str(error)) from None

    def execute(block: DataBlock, built: Stage) -> int:
        try:
            built.run(block)
        except UnphysicalCosmologyError as error:
            print(error, file=sys.stderr)
            return 1
        return 0

    return setup, execute


def _message(error: BaseException) -> str:
    if isinstance(error, InputError | CosmosisConfigurationError):
        return str(error)
    return "".join(traceback.format_exception(error))


def _close_pool(pool: MPIPool) -> None:
    """End the whole job if this rank is leaving with an error; the others would wait for ever."""
    if error := sys.exception():
        abort_job(pool.comm, _message(error))
    _STOCK_CLOSE_POOL(pool)


class _Watch:
    """Stands in for a pipeline's `likelihood`, so that a fault stops the run."""

    def __init__(self, pipeline: LikelihoodPipeline, pool: MPIPool | None) -> None:
        self.pipeline, self.pool = pipeline, pool
        self.calls = self.finite = 0
        self.sampler = ""

    def __call__(self, point: Any, return_data: bool = False, all_params: bool = False) -> Any:
        self.calls += 1
        try:
            result = LikelihoodPipeline.likelihood(self.pipeline, point, True, all_params)
            if abs(result[0]) < np.inf:
                self.finite += 1
            else:
                self._explain(point, result[2])
        except (Exception, SystemExit) as error:
            self._stop(error)
        return result if return_data else result[:2]

    def _explain(self, point: Any, block: DataBlock | None) -> None:
        for name in self.pipeline.likelihood_names if block else ():
            if not (value := block["likelihoods", f"{name}_like"]) < np.inf:  # type: ignore[index]
                raise InputError(
                    f"The {name} likelihood is {value} at {np.array(point)}. Mend the module that "
                    "gives it: a point that is ruled out must give -inf."
                )
        if self.calls >= HOPELESS_AFTER:
            self.require_finite(self.finite)

    def require_finite(self, finite: int) -> None:
        if not finite:
            raise PipelineError(NOTHING_FINITE)

    def _stop(self, error: BaseException) -> NoReturn:
        if self.pool:
            abort_job(self.pool.comm, _message(error))
        sys.stdout.flush()
        print(_message(error), file=sys.stderr, flush=True)
        if self.sampler in _COMPILED_SAMPLERS:
            os._exit(1)  # Fortran would swallow any exception.
        raise SystemExit(1)


def _begin_run(pipeline: LikelihoodPipeline, run: dict[str, Any]) -> None:
    """Check the whole pipeline, and name its output."""
    ini, pool, methods = run["ini"], run["pool"], run["sample_methods"]
    if pool and not isinstance(pool, MPIPool):
        raise InputError(
            f"--smp loses work in CosmoSIS. Use MPI: mpirun -n {pool.size} cosmosis --mpi ..."
        )
    guards.check_options(pipeline, run["override"] or (), run["sampler_classes"])
    guards.check_parameters(pipeline)
    if methods[0] == "fisher":
        guards.check_fisher_start(pipeline)
    if not ini.has_section("output"):
        ini.add_section("output")
    if not ini.get("output", "filename", fallback=""):
        name = Path(run["ini_original"]).stem if run["ini_is_str"] else "clustercal"
        ini.set("output", "filename", f"output/{name}_{methods[-1]}.txt".replace("%", "%%"))
    pipeline.likelihood = _Watch(pipeline, pool)
    if "nautilus" in methods:
        import_module("clustercal.host.nautilus_state")


def _chain_path(run: dict[str, Any], files: int) -> Path:
    """Return the file that CosmoSIS is about to open."""
    ini, methods, number = run["ini"], run["sample_methods"], run["sampler_number"]
    name, method = ini.get("output", "filename"), methods[number]
    if number < len(methods) - 1:
        repeat = f".{methods[:number].count(method)}" if methods.count(method) > 1 else ""
        name = f"{Path(name).with_suffix('')}.{method}{repeat}{Path(name).suffix}"
    extension = output_registry[ini.get("output", "format", fallback="text")].FILE_EXTENSION
    rank = f"_{run['pool'].rank + 1}" if files > 1 else ""
    return Path(name.removesuffix(extension) + rank + extension)


def _open_guarded_output(
    pipeline: LikelihoodPipeline, run: dict[str, Any], arguments: list[Any]
) -> Any:
    ini, pool, sampler = run["ini"], run["pool"], run["sampler_class"]
    if not sampler.needs_output or run["output_original"] is not None:
        return _STOCK_SETUP_OUTPUT(*arguments)
    files = pool.size if pool and sampler.parallel_output else 1
    path = _chain_path(run, files)
    resume = ini.getboolean("runtime", "resume", fallback=False) or (
        sampler.internal_resume and ini.getboolean(sampler.name, "resume")
    )
    if writes := run["is_root"] or files > 1:
        inputs = outputs.fingerprint(pipeline, sampler, files)
        lock = outputs.lock_chain(path, ini.getboolean("output", "lock", fallback=True))
        overwrite = ini.getboolean("clustercal", "overwrite", fallback=False)
        resume = outputs.prepare_chain(path, pipeline, sampler, inputs, resume, overwrite)
    if pool:
        # No rank opens its file until all may.
        resume = pool.allreduce([resume])[pool.rank if writes else 0]
    if sampler.internal_resume:
        ini.set(sampler.name, "resume", str(resume))
    outputs.name_sampler_state(ini, sampler.name, path)

    arguments[6] = resume and not sampler.internal_resume
    output = _STOCK_SETUP_OUTPUT(*arguments)
    if writes:
        output.clustercal_lock = lock
        workdir = os.path.relpath(Path.cwd(), path.resolve().parent)
        header = {
            FORMAT_KEY: CHAIN_FORMAT,
            "clustercal_version": VERSION,
            "clustercal_workdir": workdir,
        }
        for key, item in (header | inputs).items():
            output.metadata(key, item)
    return output


def _setup_output(*arguments: Any) -> Any:
    run = inspect.currentframe().f_back.f_locals  # type: ignore[union-attr]
    pipeline = run["pipeline"]
    if not guards.stages_of(pipeline):
        return _STOCK_SETUP_OUTPUT(*arguments)
    try:
        if run["sampler_number"] == 0:
            _begin_run(pipeline, run)
        pipeline.likelihood.sampler = run["sampler_name"]
        return _open_guarded_output(pipeline, run, list(arguments))
    except InputError as error:
        raise PipelineError(str(error)) from None


def _main_loop(sampler: Sampler, output: Any, pool: MPIPool | None, is_root: bool) -> None:
    watch = sampler.pipeline.likelihood
    if not isinstance(watch, _Watch):
        _STOCK_MAIN_LOOP(sampler, output, pool, is_root)
        return
    lock = getattr(output, "clustercal_lock", None)
    try:
        if lock and sampler.internal_resume:
            # These write their rows at the very end, and a resume needs the header before then.
            output._begun_sampling([])
            output.begun_sampling = True
            output.flush()
        _STOCK_MAIN_LOOP(sampler, output, pool, is_root)
        counts = np.array([watch.calls, watch.finite])
        calls, finite = pool.allreduce(counts) if pool else counts
        if calls:
            watch.require_finite(finite)
    except InputError as error:
        raise PipelineError(str(error)) from None
    except KeyboardInterrupt:
        resumes = sampler.supports_resume or sampler.internal_resume
        cure = " To go on, run again with -p runtime.resume=T." if resumes else ""
        raise PipelineError(f"Interrupted.{cure}") from None
    except OSError as error:
        raise PipelineError(
            f"The chain cannot be written ({error}). Free some space, then run again with "
            "-p runtime.resume=T."
        ) from None
    finally:
        if lock:
            lock.close()


cosmosis.main.setup_output = _setup_output
cosmosis.main.sampler_main_loop = _main_loop
MPIPool.close = _close_pool
