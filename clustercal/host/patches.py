"""Our stages as CosmoSIS modules, and the changes to CosmoSIS that they need.

Nothing is changed until CosmoSIS takes one of our modules into a pipeline. Tested on CosmoSIS 3.25
and 3.26. These are all the changes that `host` makes, each with its reason:

- `setup_output`: the one place between set-up and opening the chain, for the guards. It reads its
  caller's frame, since CosmoSIS passes on neither the pipeline nor the `-p` options.
- `sampler_main_loop`: writes the header early enough for a resume, and checks the surrogate.
- `write_header_output`: leaves out an amplitude that `-v` has replaced.
- Our pipeline's `likelihood`: CosmoSIS turns an exception or a NaN into -inf.
- `Parameter.load_parameters`, `DataBlock.put_string`: paths with spaces or accents, and clear
  messages.
- `MPIPool.close`: an error on one rank would hang the job.
- The sampler `emcee`: our sampler, under a name that `cosmosis-postprocess` knows.
- The sampler `importance`: CosmoSIS's takes every row of a chain, burn-in too.
- `nautilus.Sampler`: a kill while it saves would lose the run; and it takes batches of points.
- The likelihood of a running zeus: it takes batches too.
"""

import inspect
import os
import runpy
import sys
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import cosmosis.main
import numpy as np
from cosmosis import DataBlock, FitsOutput, Inifile, LikelihoodPipeline, MPIPool, Sampler
from cosmosis.datablock import BlockError
from cosmosis.datablock.cosmosis_py import lib
from cosmosis.output import OutputBase, output_registry
from cosmosis.runtime.parameter import Parameter

from clustercal.arrays import FloatArray
from clustercal.cosmology.universe import UnphysicalCosmologyError
from clustercal.errors import InputError, abort_job, choose
from clustercal.files import shipped_root
from clustercal.host import guards, outputs, samplers
from clustercal.host import stage as stages
from clustercal.host.pipeline import PipelinePosterior
from clustercal.host.stage import PipelineError, without_traceback
from clustercal.inference import chains, fitting
from clustercal.inference.ensemble import NOTHING_FINITE
from clustercal.inference.stages import Stage

HOPELESS_AFTER = 5000  # points; a run that has found no finite likelihood by then is stopped
_STOCK_SETUP_OUTPUT = cosmosis.main.setup_output
_STOCK_MAIN_LOOP = cosmosis.main.sampler_main_loop
_COMPILED_SAMPLERS = ("multinest", "polychord")
_POSTERIOR_SAMPLERS = (*chains.MARKOV_SAMPLERS, *chains.NESTED_SAMPLERS, "importance")
_STOCK_CLOSE_POOL = MPIPool.close
_STOCK_WRITE_HEADER = cosmosis.main.write_header_output


# --------------------------------------------------------------------------------------------------
# A run of the cosmosis command: check the pipeline, guard its chain, and stop at any fault.


def message_of(error: BaseException) -> str:
    """Return the one message of bad input, or else a traceback."""
    if isinstance(error, InputError | cosmosis.CosmosisConfigurationError):
        return str(error)
    return "".join(traceback.format_exception(error))


class _Watch:
    """Stands in for a pipeline's `likelihood`, so that a fault stops the run."""

    def __init__(self, pipeline: LikelihoodPipeline, pool: MPIPool | None) -> None:
        self.pipeline, self.pool = pipeline, pool
        self.calls = self.finite = 0
        self.sampler = ""

    def __call__(self, point: Any, return_data: bool = False, all_params: bool = False) -> Any:
        try:
            result = LikelihoodPipeline.likelihood(self.pipeline, point, True, all_params)
            if not (is_finite := abs(result[0]) < np.inf):
                self._refuse_nan(point, result[2])
            self._count(1, is_finite)
        except (Exception, SystemExit) as error:
            self._stop(error)
        return result if return_data else result[:2]

    def record(self, log_posteriors: FloatArray) -> None:
        """Count a batch of points that went round `likelihood`."""
        self._count(len(log_posteriors), np.isfinite(log_posteriors).sum())

    def _count(self, calls: int, finite: Any) -> None:
        self.calls, self.finite = self.calls + calls, self.finite + int(finite)
        if self.calls >= HOPELESS_AFTER and not self.finite:
            raise PipelineError(NOTHING_FINITE)

    def _refuse_nan(self, point: Any, block: DataBlock | None) -> None:
        for name in self.pipeline.likelihood_names if block else ():
            if not (value := block["likelihoods", f"{name}_like"]) < np.inf:  # type: ignore[index]
                raise InputError(
                    f"The {name} likelihood is {value} at {np.array(point)}. Mend the module that "
                    "gives it: a point that is ruled out must give -inf."
                )

    def _stop(self, error: BaseException) -> NoReturn:
        if self.pool:
            abort_job(self.pool.comm, message_of(error))
        sys.stdout.flush()
        print(message_of(error), file=sys.stderr, flush=True)
        if self.sampler in _COMPILED_SAMPLERS:
            os._exit(1)  # Fortran would swallow any exception.
        raise SystemExit(1)


def _is_emulated(pipeline: LikelihoodPipeline) -> bool:
    return pipeline.clustercal_setups[0].model.context.is_emulated


def _check_surrogates(sampler: Sampler, output: OutputBase) -> None:
    """Compare the finished chain with CAMB itself, and record the outcome in its footer."""
    if _is_emulated(sampler.pipeline) and sampler.name in _POSTERIOR_SAMPLERS:
        output.flush()
        [chain] = chains.read_chains([output.clustercal_path])
        error = fitting.chain_error(PipelinePosterior(sampler.pipeline), chain)
        output.final(chains.SURROGATE_KEY, f"{error:.3g}")
        print(
            f"At a few points of this chain, the surrogate's chi2 is within {error:.2g} of CAMB's."
        )


def _begin_run(
    pipeline: LikelihoodPipeline, pool: MPIPool | None, methods: list[str], overridden: Any
) -> None:
    if pool and not isinstance(pool, MPIPool):
        raise InputError(
            f"--smp loses work in CosmoSIS. Use MPI: mpirun -n {pool.size} cosmosis --mpi ..."
        )
    guards.check_options(pipeline, overridden or (), methods)
    guards.check_named_files(pipeline, overridden or ())
    guards.check_parameters(pipeline)
    if methods[0] == "fisher":
        guards.check_fisher_start(pipeline)
    if _is_emulated(pipeline) and set(methods) & set(_POSTERIOR_SAMPLERS):
        PipelinePosterior(pipeline).focus()
    pipeline.likelihood = _Watch(pipeline, pool)
    if "nautilus" in methods:
        samplers.save_nautilus_atomically()


def _chain_path(ini: Inifile, methods: list[str], number: int) -> Path:
    """Return the text file of one of a run's samplers, by CosmoSIS's rule for naming them."""
    name, method = ini.get("output", "filename"), methods[number]
    name = name.removesuffix(".txt").removesuffix(".fits")
    if number < len(methods) - 1:
        name += f".{method}" + f".{methods[:number].count(method)}" * (methods.count(method) > 1)
    return Path(f"{name}.txt")


def _open_chain(
    pipeline: LikelihoodPipeline,
    sampler: type[Sampler],
    ini: Inifile,
    pool: MPIPool | None,
    name: Path,
    kind: type[OutputBase],
) -> OutputBase | None:
    """Open a text chain, which alone survives a kill. One in FITS is made from it at the end."""
    rank, files = pool.rank if pool else 0, pool.size if pool and sampler.parallel_output else 1
    path = chains.rank_path(name, rank + 1) if files > 1 else name
    overwrite = ini.getboolean("clustercal", "overwrite", fallback=False)
    use_locks = ini.getboolean("output", "lock", fallback=True)
    resume = ini.getboolean("runtime", "resume", fallback=False) or (
        sampler.internal_resume and ini.getboolean(sampler.name, "resume")
    )
    if rank == 0:
        replaces = overwrite and not resume
        outputs.clear_namesakes(name, files, kind is FitsOutput, replaces, use_locks)
    if pool:
        pool.allreduce(0)  # No rank touches its file before that.
    if writes := rank == 0 or files > 1:
        inputs = outputs.fingerprint(pipeline, sampler, files)
        lock = outputs.lock_chain(path, use_locks)
        resume = outputs.prepare_chain(path, pipeline, sampler, inputs, resume, overwrite)
    if pool:
        # No rank opens its file until all may.
        resume = pool.allreduce([resume])[rank if writes else 0]
    if sampler.internal_resume:
        ini.set(sampler.name, "resume", str(resume))
    outputs.name_sampler_state(ini, sampler.name, path)
    if not writes:
        return None

    print(f"* Saving output -> {name.with_suffix(kind.FILE_EXTENSION)}")
    options = dict(ini.items("output")) | {"filename": str(path), "lock": "F"}
    text = cosmosis.TextColumnOutput if kind is FitsOutput else kind
    output = text.from_options(options, resume and not sampler.internal_resume)
    header = outputs.header(pipeline, sampler.name, path, Path.cwd(), (rank + 1) * (files > 1))
    for key, item in (header | inputs).items():
        output.metadata(key, item)
    if output.resumed and output.delimiter.strip():
        # CosmoSIS's samplers resume by giving this to genfromtxt, which splits at spaces alone.
        rows = chains.read_chain_file(path).rows.tolist()
        output._filename = [" ".join(map(str, row)) for row in rows]
    output.clustercal_lock, output.clustercal_path, close = lock, path, output.close

    def close_and_unlock() -> None:
        with lock, without_traceback():
            close()
            if kind is FitsOutput:
                chain = chains.read_chain_file(path)
                chains.write_fits_chain(chain, path.with_suffix(".fits"))

    output.close = close_and_unlock
    return output


def setup_output(*arguments: Any) -> OutputBase | None:
    """Stand in for CosmoSIS's own, which it calls between set-up and each sampler."""
    sampler, number, ini, pool, methods, _, _, given_output = arguments
    # CosmoSIS passes on neither the pipeline, nor its file's name, nor which options came from -p.
    caller = inspect.currentframe().f_back.f_locals  # type: ignore[union-attr]
    pipeline, file, overridden = (caller[key] for key in ("pipeline", "ini_original", "override"))
    for name, stock in samplers.STOCK_SAMPLERS.items():
        if Sampler.registry[name].__module__.startswith("clustercal"):
            Sampler.registry[name] = stock  # This run has chosen; a later one may not be ours.
    if not guards.stages_of(pipeline):
        return _STOCK_SETUP_OUTPUT(*arguments)
    with without_traceback():
        if number == 0:
            _begin_run(pipeline, pool, methods, overridden)
        pipeline.likelihood.sampler = sampler.name
        if not ini.has_section("output"):
            ini.add_section("output")
        if not ini.get("output", "filename", fallback=""):
            stem = Path(file).stem if isinstance(file, str | Path) else "clustercal"
            ini.set("output", "filename", f"output/{stem}_{methods[-1]}.txt".replace("%", "%%"))
        kind = choose(output_registry, ini.get("output", "format", fallback="text"), "format")
        to_file = issubclass(kind, cosmosis.TextColumnOutput | FitsOutput)
        if not (sampler.needs_output and to_file and given_output is None):
            return _STOCK_SETUP_OUTPUT(*arguments)
        return _open_chain(pipeline, sampler, ini, pool, _chain_path(ini, methods, number), kind)


def sampler_main_loop(sampler: Sampler, output: Any, pool: MPIPool | None, is_root: bool) -> None:
    """Stand in for CosmoSIS's own, so that a run which fails says why and how to go on."""
    watch = sampler.pipeline.likelihood
    if not isinstance(watch, _Watch):
        _STOCK_MAIN_LOOP(sampler, output, pool, is_root)
        return
    lock = getattr(output, "clustercal_lock", None)
    try:
        if lock and outputs.keeps_state(sampler):
            # These write their first rows late, and a resume needs the header before then.
            output._begun_sampling([])
            output.begun_sampling = True
            output.flush()
        with samplers.with_batches(sampler, watch.record):
            _STOCK_MAIN_LOOP(sampler, output, pool, is_root)
        counts = np.array([watch.calls, watch.finite])
        calls, finite = pool.allreduce(counts) if pool else counts
        if calls and not finite:
            raise PipelineError(NOTHING_FINITE)
        if lock and is_root:
            _check_surrogates(sampler, output)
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
        if lock and sys.exception():  # Otherwise it is held until the footer has been written.
            lock.close()


# --------------------------------------------------------------------------------------------------
# The other patches, and the modules that apply them all.


def _close_pool(pool: MPIPool) -> None:
    """End the whole job if this rank is leaving with an error; the others would wait for ever."""
    if error := sys.exception():
        abort_job(pool.comm, message_of(error))
    _STOCK_CLOSE_POOL(pool)


def _put_string(block: DataBlock, section: str, name: str, value: object) -> None:
    """Store text as UTF-8, which is how CosmoSIS reads it back."""
    texts = (str(each).encode() for each in (section, name, value))
    if status := lib.c_datablock_put_string(block._ptr, *texts):
        raise BlockError.exception_for_status(status, section, name)


def _write_header(output: Any, ini: Any, given: Any, pipeline: Any, values_override: Any) -> None:
    """Record the values as they were run, without an amplitude that -v has replaced."""
    if given is None:
        given = stages.as_run(pipeline.values_filename, values_override or {})
    _STOCK_WRITE_HEADER(output, ini, given, pipeline)


@cache
def _patch_cosmosis() -> None:
    cosmosis.main.setup_output = setup_output
    cosmosis.main.sampler_main_loop = sampler_main_loop
    cosmosis.main.write_header_output = _write_header
    Parameter.load_parameters = staticmethod(stages.load_parameters)
    DataBlock.put_string = _put_string
    MPIPool.close = _close_pool


def module_functions(stage: type[Stage]) -> Callable[[str], Any]:
    """Return the ``__getattr__`` of a module's file, from which CosmoSIS gets its functions.

    CosmoSIS asks for `setup` before it reads the values file or sets up any module, which is as
    early as the patches are needed.
    """

    def setup(config: DataBlock) -> Stage:
        pipeline = LikelihoodPipeline.pipeline_being_set_up[-1]
        ini = pipeline.options
        methods = ini.get("runtime", "sampler", fallback="").split()
        # We refuse unknown options ourselves, and CosmoSIS would call the known ones unused.
        for _, name in config.keys("module_options"):
            config["module_options", name]
        with without_traceback():
            built = stages.build_stage(pipeline, config["pipeline", "current_module"], stage)
        if "emcee" in methods and ini.has_option("emcee", "effective_samples"):
            Sampler.registry["emcee"] = samplers.EmceeSampler  # Until `setup_output`.
        if "importance" in methods:
            Sampler.registry["importance"] = samplers.ImportanceSampler
        return built

    def execute(block: DataBlock, built: Stage) -> int:
        try:
            built.run(block)
        except UnphysicalCosmologyError as error:
            print(error, file=sys.stderr)
            return 1
        return 0

    def attribute(name: str) -> Any:
        if name not in ("setup", "execute"):
            raise AttributeError(name)
        _patch_cosmosis()
        return setup if name == "setup" else execute

    return attribute


def installed_module(stub: str) -> Callable[[str], Any]:
    """Return `module_functions` of this installation's module, for its stub in a working folder."""
    path = shipped_root().joinpath("modules", *Path(stub).parts[-2:])
    if not path.is_file():
        raise PipelineError(f"This clustercal has no module {path.parent.name}. Upgrade it.")
    return runpy.run_path(str(path))["__getattr__"]
