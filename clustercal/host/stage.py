"""What all of our CosmoSIS modules have in common."""

import os
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from cosmosis import DataBlock
from cosmosis.datablock import BlockError

from clustercal.arrays import FloatArray
from clustercal.cosmology.surrogate import Surrogate
from clustercal.data import DataSet, read_datavector
from clustercal.errors import InputError
from clustercal.host.options import Options
from clustercal.host.parameters import Parameter
from clustercal.inference.likelihood import Likelihood

SHARED_OPTIONS = ("data_file", "power", "matter", "lensing_file", "overwrite")


@dataclass(frozen=True)
class Setup:
    """What a module is given once: its own options, those of ``[clustercal]``, and the data.

    `limits` has the range of each parameter of the values file, by (section, name). `detailed`
    asks for outputs that only a Fisher matrix or a person needs.
    """

    options: Options
    shared: Options
    data: DataSet
    limits: dict[tuple[str, str], tuple[float, float]]
    detailed: bool


class Stage:
    """One step of a pipeline.

    `run` is given CosmoSIS's datablock or, from Python, a block that holds many points at once.
    There each varied parameter is a column of shape (points, 1), and arrays gain a first axis.
    """

    def __init__(self, setup: Setup) -> None:
        self.data = setup.data
        self.detailed = setup.detailed
        self.parameters: list[Parameter] = []
        # Parameters that cannot be columns; where one is varied, points run one at a time.
        self.scalar_parameters: list[Parameter] = []
        self.surrogates: list[Surrogate] = []

    def run(self, block: DataBlock) -> None:
        """Read the block, call the library and write the block."""
        raise NotImplementedError

    def put_likelihood(
        self, block: DataBlock, name: str, likelihood: Likelihood, theory: FloatArray
    ) -> None:
        """Evaluate a likelihood, and write it under CosmoSIS's usual names."""
        chi2 = likelihood.chi2(theory)
        put_fit(block, name, likelihood.log_likelihood(chi2), chi2, theory)
        if self.detailed:
            put_data(block, name, likelihood.data, likelihood.inverse_covariance)


def put_fit(
    block: DataBlock, name: str, log_likelihood: FloatArray, chi2: FloatArray, theory: FloatArray
) -> None:
    """Write what a likelihood gives at every point."""
    block.put_double("likelihoods", f"{name}_like", log_likelihood)
    block.put_double("data_vector", f"{name}_chi2", chi2)
    block.put_double_array_1d("data_vector", f"{name}_theory", theory)


def put_data(block: DataBlock, name: str, data: FloatArray, inverse_covariance: FloatArray) -> None:
    """Write what a likelihood gives only for a Fisher matrix or a person."""
    block.put_double_array_1d("data_vector", f"{name}_data", data)
    block.put_double_array_nd("data_vector", f"{name}_inverse_covariance", inverse_covariance)


def read_vector(block: DataBlock, section: str, name: str, size: int) -> FloatArray:
    """Return a vector that an earlier module wrote, which may be a user's own."""
    try:
        vector = block.get_double_array_1d(section, name)
    except (BlockError, KeyError, ValueError):
        raise InputError(
            f"No module has written {section}/{name}, as a vector of floats. Put the one that "
            "does earlier in [pipeline] modules."
        ) from None
    if vector.shape[-1] != size:
        raise InputError(
            f"{section}/{name} has {vector.shape[-1]} values, but this data vector needs {size}. "
            "Mend the module that writes it."
        )
    return vector


@lru_cache(maxsize=1)
def _read_once(path: Path, contents: bytes) -> DataSet:
    """Parse the data vector for the first module alone; `contents` notices a changed file."""
    return read_datavector(path)


def build_stage(
    stage: type[Stage],
    config: DataBlock,
    limits: dict[tuple[str, str], tuple[float, float]],
    detailed: bool,
) -> Stage:
    """Set up a stage from the whole ini file, and refuse the options that it did not ask for."""
    shared = Options(config, "clustercal")
    shared.refuse_unknown(SHARED_OPTIONS)
    options = Options(config, config["pipeline", "current_module"])
    path = Path(shared.text("data_file"))
    readable = path.is_file() and os.access(path, os.R_OK)
    data = _read_once(path, path.read_bytes()) if readable else read_datavector(path)
    built = stage(Setup(options, shared, data, limits, detailed))
    for section, name in limits:
        if section == options.section and options.is_unasked(name):
            raise InputError(
                f"[{section}] {name} is a parameter, and belongs in the values file. On the "
                "command line, set it with -v, not -p."
            )
    options.refuse_unknown(["file"])
    return built
