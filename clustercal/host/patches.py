"""Our stages as CosmoSIS modules, and the changes to CosmoSIS that they need.

Nothing is changed until CosmoSIS takes one of our modules into a pipeline. docs/architecture.md
gives the reason for each change. Tested on CosmoSIS 3.25 and 3.26.
"""

import sys
from collections.abc import Callable
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import cosmosis.main
from cosmosis import DataBlock, LikelihoodPipeline, MPIPool, Sampler
from cosmosis.datablock import BlockError
from cosmosis.datablock.cosmosis_py import lib
from cosmosis.runtime.parameter import Parameter

from clustercal.cosmology.universe import UnphysicalCosmologyError
from clustercal.errors import abort_job
from clustercal.files import shipped_root
from clustercal.host import run
from clustercal.host.samplers import EmceeSampler, ImportanceSampler
from clustercal.host.stage import PipelineError, as_run, build_stage, load_parameters
from clustercal.inference.stages import Stage

_STOCK_CLOSE_POOL = MPIPool.close
_STOCK_WRITE_HEADER = cosmosis.main.write_header_output


def _close_pool(pool: MPIPool) -> None:
    """End the whole job if this rank is leaving with an error; the others would wait for ever."""
    if error := sys.exception():
        abort_job(pool.comm, run.message_of(error))
    _STOCK_CLOSE_POOL(pool)


def _put_string(block: DataBlock, section: str, name: str, value: object) -> None:
    """Store text as UTF-8, which is how CosmoSIS reads it back."""
    texts = (str(each).encode() for each in (section, name, value))
    if status := lib.c_datablock_put_string(block._ptr, *texts):
        raise BlockError.exception_for_status(status, section, name)


def _write_header(output: Any, ini: Any, given: Any, pipeline: Any, values_override: Any) -> None:
    """Record the values as they were run, without an amplitude that -v has replaced."""
    if given is None:
        given = as_run(pipeline.values_filename, values_override or {})
    _STOCK_WRITE_HEADER(output, ini, given, pipeline)


@cache
def _patch_cosmosis() -> None:
    cosmosis.main.setup_output = run.setup_output
    cosmosis.main.sampler_main_loop = run.sampler_main_loop
    cosmosis.main.write_header_output = _write_header
    Parameter.load_parameters = staticmethod(load_parameters)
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
        samplers = ini.get("runtime", "sampler", fallback="").split()
        # We refuse unknown options ourselves, and CosmoSIS would call the known ones unused.
        for _, name in config.keys("module_options"):
            config["module_options", name]
        with run.without_traceback():
            built = build_stage(pipeline, config["pipeline", "current_module"], stage)
        if "emcee" in samplers and ini.has_option("emcee", "effective_samples"):
            Sampler.registry["emcee"] = EmceeSampler  # Until `run.setup_output`.
        if "importance" in samplers:
            Sampler.registry["importance"] = ImportanceSampler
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
    spec = spec_from_file_location(f"installed_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise PipelineError(f"This clustercal has no module {path.parent.name}. Upgrade it.")
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)["__getattr__"]
