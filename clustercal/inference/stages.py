"""The steps from parameters to ln L. Each CosmoSIS module is one, and a `Posterior` runs them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.config import Config
from clustercal.cosmology.universe import Cosmology, Universe, s_8_over_sigma_8
from clustercal.data import DataSet
from clustercal.data.dataset import BLIND_NOTICE
from clustercal.errors import InputError, log
from clustercal.inference.block import Block, read_parameters, read_vector
from clustercal.inference.surveys import RELATIONS, SurveyNames, survey_block
from clustercal.model import POPULATIONS, Model
from clustercal.parameters import COSMOLOGY_SECTION, OMEGA_M, SIGMA_8, Parameter
from clustercal.parts import NoOptions, Point, Ranges, option
from clustercal.plugins import Checked, is_plugin
from clustercal.selection.population import Clusters, HaloOptions, StackHalos
from clustercal.statistics import likelihood as comparison
from clustercal.statistics.base import STATISTICS, own_statistic
from clustercal.statistics.likelihood import Likelihood, Noise, Term, likelihood_class

# A prior that depends on the prediction. CosmoSIS can only take it as one of the likelihoods.
AMPLITUDE_PRIOR = "amplitude_prior"
# Where the block holds each vector of `Clusters`.
_CLUSTER_KEYS = {
    "bias": ("cluster_bias", "bias"),
    "row_factors": ("cluster_bias", "row_factors"),
    "density": ("cluster_counts", "density"),
    "abundance": ("cluster_counts", "abundance"),
    "mass": ("cluster_mass", "mean"),
    "lensing_mass": ("cluster_mass", "lensing"),
}
_STACK_KEYS = [("cluster_stacks", name) for name in StackHalos._fields]
_NO_COSMOLOGY = Cosmology()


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
    covariance_file: str = option(
        "", "Your own covariance of all rows of covariance_of, as .npy or text; one a survey"
    )
    covariance_of: tuple[str, ...] = option(
        (),
        "Its statistics, in its order, such as counts profiles; unset, all in the modules' order",
    )
    reproduces: str = option(
        "", "The paper that the pipeline repeats. Its report compares with it, and quotes no mass"
    )
    overwrite: bool = option(False, "Replace a finished chain")


@dataclass(frozen=True)
class Section:
    """The text of one stage's options.

    `inherited` are those of an ini's [DEFAULT], which it need not know. `parameters` are the names
    in the values file's section of the same name. `preset` holds values that need no reading,
    such as a function that was given to a `Model`.
    """

    name: str
    texts: Mapping[str, str]
    inherited: Mapping[str, str] = field(default_factory=dict)
    parameters: Collection[str] = ()
    preset: Mapping[str, Any] = field(default_factory=dict)

    def options(self, kind: type) -> Any:
        """Build the dataclass `kind`, and refuse unknown names."""
        known = {each.name for each in fields(kind)}
        for name in sorted((self.texts.keys() - known) & set(self.parameters)):
            raise InputError(
                f"[{self.name}] {name} is a parameter, and belongs in the values file. On the "
                "command line, set it with -v, not -p."
            )
        texts = {name: text for name, text in self.inherited.items() if name in known}
        texts |= self.texts
        options: Any = Config("The pipeline", {self.name: texts}).section(self.name, kind)
        return replace(options, **{k: x for k, x in self.preset.items() if k not in texts})


@dataclass(frozen=True)
class Setup:
    """What all stages share, for one survey.

    `cosmology` reads that of a block. `detailed` asks for outputs that only a Fisher matrix or a
    person needs. `integrates` is false if every sampler only looks for a peak, or maps ln L.
    """

    shared: SharedOptions
    model: Model
    cosmology: Callable[[Block], Cosmology | Universe]
    detailed: bool = True
    integrates: bool = True
    file: str = ""
    names: SurveyNames = field(default_factory=SurveyNames)
    likelihoods: dict[str, Likelihood] = field(default_factory=dict)

    @cached_property
    def covariance(self) -> comparison.GivenCovariance | None:
        """That of ``covariance_file`` and of a SACC file's counts, if there is either.

        It is read once all the `likelihoods` are set up.
        """
        matrices, data = self._users_covariance(), self.model.data
        left = self.likelihoods.keys() - {name for names in matrices for name in names}
        if (supplied := data.counts_covariance) and "counts" in left:
            matrix = supplied.matrix(data if "profiles" in left else replace(data, profiles=None))
            matrices[("counts", "profiles")[: 1 + (len(matrix) > len(data.samples))]] = matrix
        return comparison.GivenCovariance(matrices, self.likelihoods) if matrices else None

    def _users_covariance(self) -> dict[tuple[str, ...], FloatArray]:
        file, names = self.shared.covariance_file, self.shared.covariance_of
        if not (file or names):
            return {}
        able = [name for name, each in self.likelihoods.items() if each.size]
        names = names or tuple(self.likelihoods)
        if not (file and names and len(set(names).intersection(able)) == len(names)):
            raise InputError(
                "[clustercal] covariance_of goes with covariance_file, and takes any of these, in "
                f"the order of its rows: {' '.join(able) or 'none'}."
            )
        from clustercal.catalogs.tables import read_matrix  # slow to import

        size = sum(self.likelihoods[name].size for name in names)
        return {names: read_matrix(Path(file), (size, size))}


def start_model(shared: SharedOptions, data: DataSet, ranges: Ranges) -> Model:
    """Return one survey's model, with no parts: each stage adds its own."""
    if data.blind:
        log.warning(BLIND_NOTICE)
    if shared.lensing_file and data.lensing_masses and data.truth:
        log.warning(
            "The data vector's simulated lensing masses take the place of %s.", shared.lensing_file
        )
    elif shared.lensing_file:
        if data.blind:
            raise InputError(
                f"{shared.data_file} is blind, but {shared.lensing_file} is not shifted with it, "
                "and a fit of both would show the shift. Remove [clustercal] lensing_file. "
                "Profiles in the measurement's [lensing] section are blinded with the rest."
            )
        from clustercal.inference.tables import read_lensing  # slow to import

        steps = data.survey.richness_step, data.survey.z_step
        data = replace(data, lensing_masses=read_lensing(Path(shared.lensing_file), *steps))
    total, surrogate = shared.matter == "total", shared.power == "surrogate"
    return Model(data, None, ranges, total_matter=total, surrogate=surrogate)


class PointReader:
    """Reads some parameters from a block: those that are required, and any others that it has."""

    def __init__(self, setup: Setup, parameters: Sequence[Parameter], cosmology: bool) -> None:
        self.parameters = parameters
        self.cosmology = setup.cosmology if cosmology else None
        self.given: list[Parameter] | None = None

    def __call__(self, block: Block) -> Point:
        """Return a block's point."""
        if self.given is None:
            has = block.has_value
            self.given = [x for x in self.parameters if x.required or has(x.section, x.name)]
            self.keys = [each.key for each in self.given]
        values = dict(zip(self.keys, read_parameters(block, self.given), strict=True))
        return Point(values, self.cosmology(block) if self.cosmology else _NO_COSMOLOGY)


class Stage:
    """One step of a pipeline, which reads the block, calls the model and writes the block.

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
    def build(cls, setup: Setup, section: Section) -> "Stage":
        """Set it up from the text of its options."""
        return cls(setup, section.options(cls.Options))

    def of_survey(self, index: int) -> "Stage":
        """Return the stage that does this step for one survey, counted from 0."""
        return self

    @cached_property
    def point(self) -> PointReader:
        """The function that gives a block's point."""
        return PointReader(self.setup, self.parameters, self.uses_cosmology)

    def clusters(self, block: Block) -> Clusters:
        """Return the biases that an earlier module wrote, which may be a user's own."""
        return Clusters(read_vector(block, "cluster_bias", "bias", len(self.data.samples)))

    def run(self, block: Block) -> None:
        """Do this step."""
        raise NotImplementedError

    def put_term(self, block: Block, name: str, term: Term) -> None:
        """Write a term of ln L under CosmoSIS's usual names."""
        block.put_double("likelihoods", f"{name}_like", term.ln_like)
        block.put_double("data_vector", f"{name}_chi2", term.chi2)
        block.put_double_array_1d("data_vector", f"{name}_theory", term.theory)
        if self.detailed:
            inverse = term.inverse_covariance()
            block.put_double_array_1d("data_vector", f"{name}_data", term.data)
            block.put_double_array_nd("data_vector", f"{name}_inverse_covariance", inverse)


class PopulationStage(Stage):
    """Writes what the model's `relation` says of each sample."""

    relation: ClassVar[str]

    def __init_subclass__(cls) -> None:
        cls.Options = POPULATIONS[cls.relation].Options
        cls.parameters = POPULATIONS[cls.relation].parameters
        cls.uses_cosmology = issubclass(cls.Options, HaloOptions)
        cls.takes_cosmologies = cls.relation == "richness_mass"

    def __init__(self, setup: Setup, options: Any) -> None:
        super().__init__(setup, options)
        self.population = self.model.use(self.relation, options, *self._tables())
        self.parameters = self.population.parameters
        # The forward model is the one that is fitted for the cosmology, so it also gives S_8.
        self.gives_s_8 = self.relation == "richness_mass"
        if self.gives_s_8:
            self.sigma_8 = self.model.context.per_cosmology(
                "sigma_8",
                lambda universe: {"sigma_8": np.array([universe.sigma_8])},
                lambda arrays: x if (x := arrays["sigma_8"]).ndim > 1 else float(x[0]),
                tolerance=1e-3,
                batched=True,
            )

    def _tables(self) -> list[Any]:
        """Return the user's b(M) and projection kernel, since the model reads no files."""
        options = self.options
        if not isinstance(options, HaloOptions):
            return []
        if (str(options.halo_bias).lower() == "table") != bool(options.halo_bias_file):
            raise InputError(
                f"[{self.relation}] halo_bias = table and halo_bias_file go together. Set both, "
                "or neither."
            )
        bias_file, kernel_file = options.halo_bias_file, getattr(options, "kernel_file", "")
        if not (bias_file or kernel_file):
            return []
        from clustercal.inference.tables import read_halo_bias, read_kernel  # slow to import

        varied = self.model.context.cosmology_varies
        bias = read_halo_bias(Path(bias_file), self.relation, varied) if bias_file else None
        return [bias, read_kernel(Path(kernel_file), self.relation)] if kernel_file else [bias]

    def run(self, block: Block) -> None:
        """Write the biases of all samples, and whatever else the relation gives."""
        clusters = self.population.clusters(self.point(block))
        for name, key in _CLUSTER_KEYS.items():
            if (vector := getattr(clusters, name)) is not None:
                block.put_double_array_1d(*key, vector)
        for key, vector in zip(_STACK_KEYS, clusters.stacks or (), strict=False):
            block.put_double_array_1d(*key, vector)
        if clusters.ln_a is not None:
            block.put_double("cluster_mass", "ln_a", clusters.ln_a)
        if self.gives_s_8 and not block.has_value(COSMOLOGY_SECTION, "s_8"):
            self._put_s_8(block)

    def _put_s_8(self, block: Block) -> None:
        """Write S_8 = sigma_8 (Omega_m / 0.3)^(1/2)."""
        if block.has_value(COSMOLOGY_SECTION, SIGMA_8.name):
            [sigma_8] = read_parameters(block, [SIGMA_8])
        else:
            sigma_8 = self.sigma_8(self.setup.cosmology(block))
        [omega_m] = read_parameters(block, [OMEGA_M])
        block.put_double(COSMOLOGY_SECTION, "s_8", sigma_8 * s_8_over_sigma_8(omega_m))


class LikelihoodStage(Stage):
    """Predicts one `statistic` from what earlier stages wrote of the clusters, and writes ln L."""

    statistic: ClassVar[str] = ""
    takes_cosmologies = True

    def __init_subclass__(cls) -> None:
        if cls.statistic:
            kind = likelihood_class(cls.statistic)
            cls.Options, cls.parameters = kind.Options, kind.all_parameters()
            cls.takes_cosmologies = kind.takes_cosmologies

    def __init__(self, setup: Setup, options: Any) -> None:
        super().__init__(setup, options)
        self.likelihood = likelihood = self.start_likelihood()
        self.parameters = self.reads(likelihood)
        setup.likelihoods[likelihood.name] = likelihood
        # The amplitude prior mends a mean, and would bias a peak. It is on the relation, so
        # surveys that share one take it once.
        names, relation = setup.names, self.model.relation or "cluster_bias"
        is_first = names.number == 1 or names.section(relation) == f"{relation}_{names.number}"
        self.amplitude_prior = likelihood.amplitude_prior if setup.integrates and is_first else None

    @classmethod
    def build(cls, setup: Setup, section: Section) -> Stage:
        """Set it up from the text of its options, some of which depend on the data."""
        return cls(setup, section.options(cls.options_for(setup.model.data)))

    @classmethod
    def options_for(cls, data: DataSet) -> type:
        """Return `Options`, with any that depend on the data's samples."""
        return likelihood_class(cls.statistic).options_for(data)

    def start_likelihood(self) -> Likelihood:
        """Add the statistic to the model, and return its likelihood."""
        return self.fit(self.statistic)

    def fit(self, name: str) -> Likelihood:
        """Do that for one of the `STATISTICS`, with those of the options that it knows."""
        kind = likelihood_class(name)
        options = comparison.recast(self.options, kind.options_for(self.data))
        return kind(self.model.use(name, kind.physics(options)), options)

    def reads(self, likelihood: Likelihood) -> tuple[Parameter, ...]:
        """Return the parameters that this stage may read."""
        return (*likelihood.parameters, *likelihood.statistic.parameters)

    def needed_clusters(self, block: Block) -> Clusters:
        """Return what the likelihood needs of the clusters. A user's module may have written it."""
        clusters = Clusters(np.empty(0))
        for name, size in self.likelihood.needs.items():
            if name == "stacks":
                clusters.stacks = StackHalos(*(read_vector(block, *x, size) for x in _STACK_KEYS))
            elif name != "row_factors" or block.has_value(*_CLUSTER_KEYS[name]):
                setattr(clusters, name, read_vector(block, *_CLUSTER_KEYS[name], size))
        return clusters

    def compare(self, block: Block, point: Point) -> Term:
        """Return the statistic's own term of ln L."""
        return self.likelihood.compare(point, self.needed_clusters(block))

    def _given_term(self, block: Block, term: Term, given: Any) -> Term:
        """Return the term with the user's covariance, which ties it to earlier statistics."""
        name = self.likelihood.name
        block.put_double_array_1d("data_vector", f"{name}_model", term.theory)
        block.put_double_array_1d("data_vector", f"{name}_residual", term.theory - term.data)
        block.put_double_array_1d("data_vector", f"{name}_error", given.error[given.places[name]])
        so_far = given.names[: given.names.index(name) + 1]
        residuals = [block.get_double_array_1d("data_vector", f"{x}_residual") for x in so_far]
        return given.term(name, term.data, residuals)

    def simulate(self, block: Block, data: DataSet, rng: Noise) -> DataSet:
        """Return `data` with the statistic as a finished block predicts it, plus any noise."""
        return self.likelihood.simulate(data, self.point(block), self.needed_clusters(block), rng)

    def run(self, block: Block) -> None:
        """Write the likelihood of the statistic, and those of its calibrations."""
        likelihood, name, point = self.likelihood, self.likelihood.name, self.point(block)
        term, given = self.compare(block, point), self.setup.covariance
        is_given = given is not None and name in given.names
        self.put_term(block, name, self._given_term(block, term, given) if is_given else term)
        if self.amplitude_prior:
            ln_prior = self.amplitude_prior(term.theory)
            block.put_double("likelihoods", f"{AMPLITUDE_PRIOR}_like", ln_prior)
        for calibrated, calibration in likelihood.calibrations.items():
            self.put_term(block, calibrated, calibration.term(point))
        if self.detailed and likelihood.keep is not None:
            block.put_double_array_1d("data_vector", f"{name}_kept", likelihood.keep.astype(float))
        if self.detailed and likelihood.marginalised is not None:
            block.put_double("data_vector", f"{name}_marginalised", likelihood.marginalised)


@dataclass(frozen=True)
class OwnStatisticOptions:
    """The section [statistic_like], which also holds the statistic's own `Options`."""

    statistic: str = option("", "Your subclass of Statistic, as my.py:name")


class OwnStatisticStage(LikelihoodStage):
    """Fits a user's statistic. Its data are its own, so of several surveys it takes the first."""

    Options = OwnStatisticOptions
    takes_cosmologies = per_survey = False

    def __init__(self, setup: Setup, options: Any, kind: Any) -> None:
        self.kind = kind
        super().__init__(setup, options)

    @classmethod
    def build(cls, setup: Setup, section: Section) -> Stage:
        """Load the statistic that a section names, and give it the other options."""
        texts = dict(section.texts)
        if not (name := texts.pop("statistic", "")):
            raise InputError(f"[{section.name}] names no statistic. Add statistic = my.py:name.")
        kind = own_statistic(name)
        is_shifted = any(x.name == getattr(kind, "name", "") for x in setup.model.data.stacked)
        if setup.model.data.blind and not is_shifted:
            raise InputError(
                f"The data vector is blind, but the data of {name} are not shifted with it, and a "
                "fit of both would show the shift. Fit it once you have unblinded."
            )
        return cls(setup, replace(section, texts=texts).options(kind.Options), kind)

    def start_likelihood(self) -> Likelihood:
        """Add the statistic to the model, and return its likelihood."""
        statistic = Checked(self.kind, "a statistic").run(self.model.context, self.options)
        statistic.population = self.model.population
        likelihood = comparison.OwnLikelihood(statistic, self.options)
        if (name := likelihood.name) in (*STATISTICS, *self.model.parts):
            raise InputError(
                f"There is already a statistic called {name}. Give yours another name."
            )
        self.model.parts[name] = statistic
        return likelihood


def build_stages(
    setup: Setup, relation: str, statistics: Sequence[str], sections: Mapping[str, Section]
) -> list[Stage]:
    """Return the stages that a pipeline would have: the relation, then each statistic."""
    population: Any = type("Population", (PopulationStage,), {"relation": relation})
    stages = [population.build(setup, sections[relation])]
    for name in statistics:
        kind: Any = OwnStatisticStage
        if is_plugin(name):
            section = replace(sections[name], texts={"statistic": name, **sections[name].texts})
        else:
            kind, section = type("Fit", (LikelihoodStage,), {"statistic": name}), sections[name]
        stages.append(kind.build(setup, section))
    return stages


@contextmanager
def _naming(setup: Setup) -> Iterator[None]:
    """Say which survey a message is about, and with its own sections."""
    try:
        yield
    except InputError as error:
        text = str(error)
        for plain, own in setup.names.sections.items():
            # Some sections hold a module's options too, and those are common to all surveys.
            if plain not in (*RELATIONS, "matter_w") or "values file" in text:
                text = text.replace(f"[{plain}]", f"[{own}]")
        raise type(error)(f"Survey {setup.names.number}, {setup.file}: {text}") from error


class EachSurvey(Stage):
    """One module's stages, for all surveys. Its `parameters` have their names in the files."""

    def __init__(self, setups: Sequence[Setup], build: Callable[[Setup], Stage]) -> None:
        self.stages = []
        for setup in setups:
            with _naming(setup):
                self.stages.append(build(setup))
        super().__init__(setups[0], self.stages[0].options)
        self.parameters = tuple(
            replace(each, section=stage.setup.names.section(each.section))
            for stage in self.stages
            for each in stage.parameters
        )
        self.takes_cosmologies = self.stages[0].takes_cosmologies
        self.uses_cosmology = self.stages[0].uses_cosmology

    def of_survey(self, index: int) -> Stage:
        """Return one survey's stage."""
        return self.stages[index]

    def run(self, block: Block) -> None:
        """Do this step for each survey."""
        for stage in self.stages:
            with _naming(stage.setup):
                stage.run(survey_block(block, stage.setup.names))
