"""Run each of our modules once for every survey, each time under that survey's names."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from cosmosis import DataBlock, LikelihoodPipeline
from cosmosis.runtime.parameter import Parameter as GivenParameter
from cosmosis.runtime.prior import Prior

from clustercal.data import DataSet, read_datavector
from clustercal.errors import InputError
from clustercal.files import split_paths
from clustercal.host.stage import Setup, SharedOptions, Stage, read_options, survey_setup
from clustercal.inference.surveys import (
    NUISANCES,
    OPTICAL_SECTIONS,
    RELATIONS,
    SurveyNames,
    join_surveys,
    require_independent,
)
from clustercal.parameters import Parameter


class SurveyBlock:
    """A datablock in which one survey's entries have the plain names."""

    def __init__(self, block: DataBlock, names: SurveyNames) -> None:
        self.block, self.names = block, names

    def __getattr__(self, method: str) -> Callable[..., Any]:
        call, key = getattr(self.block, method), self.names.key
        return lambda section, name, *rest: call(*key(section, name), *rest)

    def __getitem__(self, key: tuple[str, str]) -> Any:
        return self.block[self.names.key(*key)]

    def keys(self) -> list[tuple[str, str]]:
        """Return every entry's section and name."""
        return [self.names.key(*key) for key in self.block.keys()]  # noqa: SIM118


def survey_block(block: DataBlock, names: SurveyNames) -> Any:
    """Return a block as one survey sees it."""
    return block if names.number == 1 else SurveyBlock(block, names)


def _copy_parameters(pipeline: LikelihoodPipeline, names: SurveyNames, data: DataSet) -> None:
    """Give a survey the first one's range, and prior, wherever the files give it none."""
    priors = Prior.load_priors(pipeline.priors_files) if pipeline.priors_files else {}
    skipped = () if data.proxy.is_optical else OPTICAL_SECTIONS
    for first in list(pipeline.parameters):
        key = names.key(first.section, first.name)
        if first.section not in (*RELATIONS, *NUISANCES) or first.section in skipped:
            continue
        if key[0] != f"{first.section}_{names.number}":
            continue
        given = next((each for each in pipeline.parameters if each == key), None)
        like = first if given is None else given
        prior = priors.get(key, priors.get((first.section, first.name)))
        limits = like.limits if like.is_varied() else None
        try:
            own = GivenParameter(*key, like.start, limits, prior)
        except ValueError as error:
            raise InputError(
                f"The prior of [{key[0]}] {key[1]} misses its range. Give it one of its own."
            ) from error
        if given is None:
            pipeline.parameters.append(own)
        else:
            given.prior = own.prior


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


def pipeline_setups(pipeline: LikelihoodPipeline) -> list[Setup]:
    """Read ``[clustercal]`` and the data, and start a model with no parts for each survey."""
    shared = read_options(pipeline, "clustercal", SharedOptions)
    if not shared.data_file:
        raise InputError("[clustercal] has no data_file. Add a line `data_file = ...` to it.")
    files = split_paths(shared.data_file)
    surveys = [read_datavector(file) for file in files]
    if len(files) == 1:
        return [survey_setup(pipeline, shared, files[0], surveys[0], SurveyNames())]
    if shared.lensing_file:
        raise InputError(
            "[clustercal] lensing_file holds for one catalogue, and data_file lists several. "
            "Remove it, and give each measurement its own [lensing] profiles."
        )
    require_independent(surveys, files)
    joined = join_surveys(surveys, shared.tie, {each.section for each in pipeline.parameters})
    for names, data in joined[1:]:
        _copy_parameters(pipeline, names, data)
    setups = []
    for file, (names, data) in zip(files, joined, strict=True):
        try:
            setup = survey_setup(pipeline, shared, file, data, names)
        except InputError as error:
            raise InputError(f"Survey {names.number}, {file}: {error}") from error
        if names.number > 1:
            setup = replace(setup, cosmology=lambda view, read=setup.cosmology: read(view.block))  # type: ignore[misc]
        setups.append(setup)
    return setups


class EachSurvey(Stage):
    """One module's stages, for all surveys. Its `parameters` have their names in the files."""

    def __init__(self, setups: Sequence[Setup], build: Callable[[Setup], Stage]) -> None:
        self.stages = []
        for setup in setups:
            with _naming(setup):
                self.stages.append(build(setup))
        super().__init__(setups[0], self.stages[0].options)
        self.parameters = self._renamed("parameters")
        self.takes_cosmologies = self.stages[0].takes_cosmologies

    def _renamed(self, attribute: str) -> tuple[Parameter, ...]:
        return tuple(
            replace(each, section=stage.setup.names.section(each.section))
            for stage in self.stages
            for each in getattr(stage, attribute)
        )

    @property
    def scalar_parameters(self) -> tuple[Parameter, ...]:
        """Those that cannot be columns, in any survey."""
        return self._renamed("scalar_parameters")

    def of_survey(self, index: int) -> Stage:
        """Return one survey's stage."""
        return self.stages[index]

    def run(self, block: DataBlock) -> None:
        """Do this step for each survey."""
        for stage in self.stages:
            with _naming(stage.setup):
                stage.run(survey_block(block, stage.setup.names))


def build_stage(pipeline: LikelihoodPipeline, section: str, kind: type[Stage]) -> Stage:
    """Set up one of our modules from its section. One survey gets the stage itself."""
    if not hasattr(pipeline, "clustercal_setups"):
        pipeline.clustercal_setups = pipeline_setups(pipeline)
    setups = pipeline.clustercal_setups

    def build(setup: Setup) -> Stage:
        return kind(setup, read_options(pipeline, section, kind.options_for(setup.model.data)))

    return EachSurvey(setups, build) if len(setups) > 1 and kind.per_survey else build(setups[0])
