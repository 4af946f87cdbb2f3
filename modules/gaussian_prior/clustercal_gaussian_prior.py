"""CosmoSIS module: a correlated Gaussian prior, from a table or from another chain."""

from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
from cosmosis import DataBlock
from cosmosis.runtime import logs

from clustercal.data import DataSet, read_datavector
from clustercal.errors import InputError
from clustercal.files import split_paths
from clustercal.host.block import read_parameters
from clustercal.host.guards import stages_of
from clustercal.host.outputs import file_digest
from clustercal.host.patches import module_functions
from clustercal.host.pipeline import PipelinePosterior
from clustercal.host.stage import Setup, Stage
from clustercal.inference.chainfile import metadata_of
from clustercal.inference.likelihood import build_likelihood
from clustercal.inference.priors import full_key, our_key, read_prior_chain, read_prior_table
from clustercal.inference.surveys import require_independent
from clustercal.parameters import Parameter
from clustercal.parts import option


@dataclass(frozen=True)
class PriorOptions:
    """The section [gaussian_prior]."""

    table: str = option("", "Columns parameter, mean and sd, then any correlations")
    chain: str = option("", "Or one file of a chain from CosmoSIS, CosmoMC, Cobaya or MontePython")
    parameters: tuple[str, ...] = option(
        (), "Those to take, as section.name or a cosmological name; by default all in a table"
    )


def _data_behind(chain: Path, files: list[str]) -> list[DataSet]:
    """Return all the data that one of our own chains rests on, and refuse it if it is no prior.

    It must pass its verdict, and share no clusters with the data vectors in `files`.
    """
    from clustercal.report.results import load_results  # slow to import
    from clustercal.report.verdict import failures

    if not (digests := metadata_of(chain).get("clustercal_data")):
        return []
    twice = (
        f"[gaussian_prior] {chain} rests on the same clusters as this fit, so they would count "
        "twice. Take the prior from independent data, or fit all the statistics together."
    )
    if any(file_digest(Path(file)) in digests.split("+") for file in files):
        raise InputError(twice)
    verbosity = logs.get_level()
    try:
        [result] = load_results(chain)
    except InputError as error:
        raise InputError(
            f"[gaussian_prior] {chain} cannot be checked without its working folder. Restore "
            f"that, or give the prior as a table. ({error})"
        ) from error
    logs.set_level(verbosity)  # Loading a pipeline mutes CosmoSIS.
    behind = [survey.posterior.data for survey in result.surveys]
    assert isinstance(result.posterior, PipelinePosterior)
    for stage in stages_of(result.posterior.pipeline):
        behind += getattr(stage, "data_behind", [])
    for file, other in product(files, behind):
        try:
            ours = replace(read_datavector(file), blind=False)
            require_independent([ours, other], [file, str(chain)])
        except InputError as error:
            raise InputError(twice) from error
    if failed := failures(result):
        raise InputError(
            f"[gaussian_prior] {chain} fails its verdict, so it gives no prior. {failed[0]}"
        )
    return behind


class GaussianPrior(Stage):
    """Multiplies the priors of the values and priors files by one Gaussian."""

    Options = PriorOptions
    uses_cosmology = per_survey = False

    def __init__(self, setup: Setup, options: PriorOptions) -> None:
        super().__init__(setup, options)
        wanted = list(map(full_key, options.parameters))
        if bool(options.table) == bool(options.chain) or not (options.table or wanted):
            raise InputError("[gaussian_prior] needs either a table, or a chain and parameters.")
        read = read_prior_table if options.table else read_prior_chain
        keys, mean, covariance = read(Path(options.table or options.chain), wanted)
        if options.chain:
            self.data_behind = _data_behind(
                Path(options.chain), split_paths(setup.shared.data_file)
            )
        ranges = self.model.context.ranges
        keys = [key if key in ranges else our_key(key) for key in keys]
        if len(set(keys)) < len(keys):
            raise InputError("[gaussian_prior] has one parameter under two names. Keep one.")
        for key, centre, sd in zip(keys, mean, np.sqrt(np.diag(covariance)), strict=True):
            low, high = ranges.get(key, (0, 0))
            if not (low < high and low - 3 * sd < centre < high + 3 * sd):
                raise InputError(
                    f"[gaussian_prior] puts {key} at {centre:.4g} +- {sd:.2g}, but the values file "
                    "does not vary it there. If that value is as we mean it (omega_b and omega_m "
                    "have no h^2, and h0 is H0 / 100), give it a range. Or leave it out of "
                    "`parameters`."
                )
        self.read = [
            Parameter(section, name, name, "", 0.0, (-np.inf, np.inf), "")
            for section, _, name in (key.partition(".") for key in keys)
        ]
        self.likelihood = build_likelihood(mean, covariance)

    def run(self, block: DataBlock) -> None:
        """Write the likelihood ``gaussian_prior``."""
        values = np.broadcast_arrays(*map(np.atleast_1d, read_parameters(block, self.read)))
        self.put_likelihood(block, "gaussian_prior", self.likelihood, np.concatenate(values, -1))


__getattr__ = module_functions(GaussianPrior)
