"""What all of our CosmoSIS modules have in common: each is one part of the pipeline's model."""

import logging
from collections.abc import Callable, Sequence
from configparser import ConfigParser
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

from cosmosis import DataBlock, LikelihoodPipeline

from clustercal.arrays import FloatArray
from clustercal.config import Config
from clustercal.cosmology.universe import Cosmology, Universe
from clustercal.data import DataSet
from clustercal.data.dataset import BLIND_NOTICE
from clustercal.errors import InputError
from clustercal.host.block import put_data, put_fit, read_parameters, read_vector
from clustercal.host.spectra import ParameterSource, TableSource
from clustercal.inference.likelihood import Likelihood
from clustercal.inference.surveys import SurveyNames
from clustercal.model import POPULATIONS, Model
from clustercal.parameters import COSMOLOGY, Parameter
from clustercal.parts import NoOptions, Point, option
from clustercal.selection.population import Clusters, HaloOptions, StackHalos

_NO_COSMOLOGY = Cosmology()
_PEAK_SAMPLERS = {"maxlike", "minuit", "gridmax", "fisher", "star"}
STACK_KEYS = [("cluster_stacks", name) for name in StackHalos._fields]


@dataclass(frozen=True)
class SharedOptions:
    """The section [clustercal]."""

    data_file: str = option("", "The data vector; or several, for surveys that do not overlap")
    tie: tuple[str, ...] = option(
        (), "Sections that surveys of one observable are to share, such as mass_richness or photoz"
    )
    power: Literal["camb", "block", "surrogate"] | None = option(
        None, "Where distances and P(k) come from: camb (the default), block or surrogate"
    )
    matter: Literal["cdm_baryon", "total"] = option(
        "cdm_baryon", "What halos trace: cdm_baryon or total"
    )
    lensing_file: str = option("", "A table of lensing masses")
    reproduces: str = option(
        "", "The paper that the pipeline repeats. Its report compares with it, and quotes no mass"
    )
    overwrite: bool = option(False, "Replace a finished chain")


def own_options(ini: ConfigParser, section: str) -> list[str]:
    """Return the names in a section, without those that it inherits from [DEFAULT]."""
    names = ini.options(section) if ini.has_section(section) else []
    return [name for name in names if name not in ini.defaults()]


def read_options(pipeline: LikelihoodPipeline, section: str, kind: type) -> Any:
    """Build the dataclass `kind` from a section of the pipeline, and refuse unknown names."""
    ini, known = pipeline.options, {each.name for each in fields(kind)}
    given = set(own_options(ini, section)) - {"file"}
    for each in pipeline.parameters:
        if each.section == section and each.name in given - known:
            raise InputError(
                f"[{section}] {each.name} is a parameter, and belongs in the values file. On the "
                "command line, set it with -v, not -p."
            )
    given |= {name for name in known if ini.has_option(section, name)}
    texts = {name: ini.get(section, name).strip() for name in sorted(given)}
    return Config("The pipeline", {section: texts}).section(section, kind)


@dataclass(frozen=True)
class Setup:
    """What all of a pipeline's modules share, for one survey.

    `cosmology` reads that of a block. `detailed` asks for outputs that only a Fisher matrix or a
    person needs. `integrates` is false if every sampler only looks for a peak, or maps ln L.
    """

    shared: SharedOptions
    model: Model
    cosmology: Callable[[DataBlock], Cosmology | Universe]
    detailed: bool
    integrates: bool
    file: str
    names: SurveyNames


def survey_setup(
    pipeline: LikelihoodPipeline,
    shared: SharedOptions,
    file: str,
    data: DataSet,
    names: SurveyNames,
) -> Setup:
    """Start one survey's model, with no parts."""
    if data.blind:
        logging.getLogger("clustercal").warning(BLIND_NOTICE)
    if shared.lensing_file:
        if data.blind:
            raise InputError(
                f"{shared.data_file} is blind, but {shared.lensing_file} is not shifted with it, "
                "and a fit of both would show the shift. Remove [clustercal] lensing_file. "
                "Profiles in the measurement's [lensing] section are blinded with the rest."
            )
        from clustercal.inference.tables import read_lensing  # slow to import

        steps = data.survey.richness_step, data.survey.z_step
        data = replace(data, lensing_masses=read_lensing(Path(shared.lensing_file), *steps))
    ranges = {
        f"{names.section(each.section)}.{each.name}": (float(each.limits[0]), float(each.limits[1]))
        for each in pipeline.parameters
    }
    total, from_block = shared.matter == "total", shared.power == "block"
    model = Model(data, None, ranges, total_matter=total, surrogate=shared.power == "surrogate")
    as_shipped = all(Path(x.filename).name.startswith("clustercal_") for x in pipeline.modules)
    source = (
        TableSource(total, model.context.z_max)
        if from_block
        else ParameterSource(shared.power == "camb", as_shipped)
    )
    samplers = set(pipeline.options.get("runtime", "sampler", fallback="test").split())
    detailed, integrates = bool({"fisher", "test"} & samplers), bool(samplers - _PEAK_SAMPLERS)
    return Setup(shared, model, source, detailed, integrates, file, names)


class PointReader:
    """Reads some parameters from a block: those that are required, and any others that it has."""

    def __init__(self, setup: Setup, parameters: Sequence[Parameter], cosmology: bool) -> None:
        self.parameters = parameters
        self.cosmology = setup.cosmology if cosmology else None
        self.given: list[Parameter] | None = None
        self.keys: list[str] = []

    def __call__(self, block: DataBlock) -> Point:
        """Return a block's point."""
        if self.given is None:
            self.given = [
                each
                for each in self.parameters
                if each.required or block.has_value(each.section, each.name)
            ]
            self.keys = [each.key for each in self.given]
        values = dict(zip(self.keys, read_parameters(block, self.given), strict=True))
        return Point(values, self.cosmology(block) if self.cosmology else _NO_COSMOLOGY)


class Stage:
    """One step of a pipeline, which reads the block, calls the model and writes the block.

    `run` is given CosmoSIS's datablock or, from Python, a block that holds many points at once.
    There each varied parameter is a column of shape (points, 1), and arrays gain a first axis.
    `parameters` lists all that it may read, and `Options` is the dataclass of its section.
    """

    Options: ClassVar[type] = NoOptions
    parameters: tuple[Parameter, ...] = ()
    # Whether `run` can take columns of the cosmological parameters, where a surrogate is used.
    takes_cosmologies = False
    uses_cosmology = True
    # Whether it runs once for each of several data files.
    per_survey = True

    def __init__(self, setup: Setup, options: Any) -> None:
        self.setup, self.options = setup, options
        self.model, self.data, self.detailed = setup.model, setup.model.data, setup.detailed

    @classmethod
    def options_for(cls, data: DataSet) -> type:
        """Return `Options`, with any that depend on the data's samples."""
        return cls.Options

    @property
    def scalar_parameters(self) -> tuple[Parameter, ...]:
        """Those that cannot be columns; where one is varied, points run one at a time."""
        return COSMOLOGY if self.uses_cosmology else ()

    def of_survey(self, index: int) -> "Stage":
        """Return the stage that does this step for one survey, counted from 0."""
        return self

    @cached_property
    def point(self) -> PointReader:
        """The function that gives a block's point."""
        return PointReader(self.setup, self.parameters, self.uses_cosmology)

    def clusters(self, block: DataBlock) -> Clusters:
        """Return the biases that an earlier module wrote, which may be a user's own."""
        return Clusters(read_vector(block, "cluster_bias", "bias", len(self.data.samples)))

    def run(self, block: DataBlock) -> None:
        """Do this step."""
        raise NotImplementedError

    def put_likelihood(
        self,
        block: DataBlock,
        name: str,
        likelihood: Likelihood,
        theory: FloatArray,
    ) -> None:
        """Write a likelihood under CosmoSIS's usual names."""
        chi2 = likelihood.chi2(theory)
        put_fit(block, name, likelihood.log_likelihood(chi2), chi2, theory)
        if self.detailed:
            put_data(block, name, likelihood.data, likelihood.inverse_covariance)


class PopulationStage(Stage):
    """Writes what the model's `relation` says of each sample."""

    relation: ClassVar[str]

    def __init_subclass__(cls) -> None:
        cls.Options = POPULATIONS[cls.relation].Options
        cls.parameters = POPULATIONS[cls.relation].parameters
        cls.uses_cosmology = issubclass(cls.Options, HaloOptions)

    def __init__(self, setup: Setup, options: Any) -> None:
        super().__init__(setup, options)
        self.population = self.model.use(self.relation, options, *self._tables())
        self.parameters = self.population.parameters

    def _tables(self) -> list[Any]:
        """Return the user's b(M) if the options name one, since the model reads no files."""
        options = self.options
        if not isinstance(options, HaloOptions):
            return []
        if (options.halo_bias.lower() == "table") != bool(options.halo_bias_file):
            raise InputError(
                f"[{self.relation}] halo_bias = table and halo_bias_file go together. Set both, "
                "or neither."
            )
        if not options.halo_bias_file:
            return []
        from clustercal.inference.tables import read_halo_bias  # slow to import

        varied = self.model.context.cosmology_varies
        return [read_halo_bias(Path(options.halo_bias_file), self.relation, varied)]

    def run(self, block: DataBlock) -> None:
        """Write the biases of all samples, and whatever else the relation gives."""
        clusters = self.population.clusters(self.point(block))
        for key, vector in (
            (("cluster_bias", "bias"), clusters.bias),
            (("cluster_bias", "row_factors"), clusters.row_factors),
            (("cluster_counts", "density"), clusters.density),
            (("cluster_mass", "mean"), clusters.mass),
            (("cluster_mass", "lensing"), clusters.lensing_mass),
            *zip(STACK_KEYS, clusters.stacks or (), strict=False),
        ):
            if vector is not None:
                block.put_double_array_1d(*key, vector)
        if clusters.ln_a is not None:
            block.put_double("cluster_mass", "ln_a", clusters.ln_a)
