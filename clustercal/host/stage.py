"""Read a pipeline's values, priors, options and data, and set up our stages from them."""

import configparser
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cosmosis import CosmosisConfigurationError, Inifile, LikelihoodPipeline
from cosmosis.runtime.parameter import Parameter
from cosmosis.runtime.prior import Prior

from clustercal.data import DataSet, read_datavector
from clustercal.errors import InputError
from clustercal.files import split_paths
from clustercal.inference import stages, surveys
from clustercal.inference.block import AMPLITUDES, Key, ParameterSource, universe_of
from clustercal.inference.stages import Section, Setup, SharedOptions, Stage
from clustercal.inference.surveys import SurveyNames
from clustercal.parameters import COSMOLOGY_SECTION

_STOCK_LOAD_PARAMETERS = Parameter.load_parameters
_FAULTS = (configparser.Error, ValueError, OSError, ArithmeticError, TypeError, IndexError)
_VALUE_CURE = "Write one number, or three: minimum start maximum."
_PRIOR_CURE = "Write, for example: gaussian 0.1 0.04."
# These look for a peak, or map ln L, and so take no mean over the posterior.
_PEAK_SAMPLERS = {"maxlike", "minuit", "gridmax", "fisher", "star"}


class PipelineError(InputError, CosmosisConfigurationError):
    """Bad input, in the form that the cosmosis command prints with no traceback."""


@contextmanager
def without_traceback() -> Iterator[None]:
    """Turn any `InputError` into a `PipelineError`."""
    try:
        yield
    except InputError as error:
        raise PipelineError(str(error)) from None


def _read(file: str | Inifile, parse: Callable[[str], object], cure: str) -> Inifile:
    """Read a file, and try `parse` on each of its values."""
    where = file if isinstance(file, str) else "The chain's header"
    try:
        ini = file if isinstance(file, Inifile) else Inifile(file, print_include_messages=False)
        lines = list(ini)
    except configparser.ParsingError as error:
        line = getattr(error, "line", None) or error.errors[0][1].replace("\\n", "")
        raise PipelineError(
            f"{error.source}: the line {line.strip()} is neither a [section] nor a "
            "`name = value` inside one. Start a comment with a semicolon."
        ) from None
    except _FAULTS as error:
        raise PipelineError(
            f"{where} cannot be read: {error}. Paths are relative to the working folder, and "
            "one after %include may hold no space."
        ) from None
    for key, text in lines:
        _try_line(where, key, text, parse, cure)
    return ini


def _try_line(where: str, key: Key, text: str, parse: Callable[[str], object], cure: str) -> None:
    try:
        parse(text)
    except _FAULTS:
        raise PipelineError(
            f"{where}: [{key[0]}] {key[1]} = {' '.join(text.split())} cannot be read. {cure}"
        ) from None


def _parse_value(text: str) -> Parameter:
    return Parameter("", "", *Parameter.parse_parameter(text))


Changes = dict[tuple[str, str], str]


def _drop_replaced_amplitude(values: Inifile, changes: Changes) -> list[str]:
    """Remove the file's amplitude, such as a_s, if -v gives another, and return its name."""
    in_file = [name for name in AMPLITUDES if values.has_option(COSMOLOGY_SECTION, name)]
    given = {name for name in AMPLITUDES if (COSMOLOGY_SECTION, name) in changes}
    if not given or given & set(in_file):
        return []
    for name in in_file:
        values.remove_option(COSMOLOGY_SECTION, name)
    return in_file


def as_run(file: str, changes: Changes) -> Inifile:
    """Return a values file with the changes of -v, for a chain's header."""
    changes = {(section.lower(), name.lower()): x for (section, name), x in changes.items()}
    _drop_replaced_amplitude(values := Inifile(file or None, print_include_messages=False), changes)
    return Inifile(values, override=changes)


def load_parameters(
    value_file: str | Inifile,
    priors_files: list[str | Inifile] | None = None,
    override: Changes | None = None,
) -> list[Parameter]:
    """Stand in for CosmoSIS's own. The list and dict change in place, for the chain's header."""
    values = _read(value_file, _parse_value, _VALUE_CURE) if value_file else Inifile(None)
    if priors_files and all(isinstance(each, str) for each in priors_files):
        priors_files[:] = split_paths(" ".join(priors_files))  # CosmoSIS splits at every space.
    priors = [_read(each, Prior.parse_prior, _PRIOR_CURE) for each in priors_files or ()]
    sections = {section.lower(): section for section in values.sections()}
    for section, name in list(override := override if override is not None else {}):
        key = (sections.get(section.lower(), section.lower()), name.lower())
        override[key] = override.pop((section, name))
        _try_line("-v", key, override[key], _parse_value, _VALUE_CURE)
    for name in _drop_replaced_amplitude(values, override):
        for index, each in enumerate(priors):
            if priors_files and each.has_option(COSMOLOGY_SECTION, name):
                each.remove_option(COSMOLOGY_SECTION, name)
                priors_files[index] = each
    try:
        return _STOCK_LOAD_PARAMETERS(values, priors, override)
    except ValueError as error:
        raise PipelineError(
            f"The priors do not fit the values ({error}). Give each parameter at most one prior, "
            "which overlaps its range."
        ) from None


def own_options(ini: configparser.ConfigParser, section: str) -> list[str]:
    """Return the names in a section, without those that it inherits from [DEFAULT]."""
    names = ini.options(section) if ini.has_section(section) else []
    return [name for name in names if name not in ini.defaults()]


def _section(pipeline: LikelihoodPipeline, name: str) -> Section:
    """Return the text of a section's options."""
    ini = pipeline.options
    own = sorted(set(own_options(ini, name)) - {"file"})
    inherited = list(ini.defaults()) if ini.has_section(name) else []
    return Section(
        name,
        {each: ini.get(name, each).strip() for each in own},
        {each: ini.get(name, each).strip() for each in inherited},
        [each.name for each in pipeline.parameters if each.section == name],
    )


def _survey_setup(
    pipeline: LikelihoodPipeline,
    shared: SharedOptions,
    file: str,
    data: DataSet,
    names: SurveyNames,
) -> Setup:
    """Start one survey's model, with no parts."""
    ranges = {
        f"{names.section(each.section)}.{each.name}": (float(each.limits[0]), float(each.limits[1]))
        for each in pipeline.parameters
    }
    model = stages.start_model(shared, data, ranges)
    as_shipped = all(Path(x.filename).name.startswith("clustercal_") for x in pipeline.modules)
    source: Any = ParameterSource(shared.power is not None, as_shipped, ranges)
    if shared.power == "block":
        context = model.context
        source = partial(universe_of, total_matter=context.total_matter, z_max=context.z_max)
    samplers = set(pipeline.options.get("runtime", "sampler", fallback="test").split())
    detailed, integrates = bool({"fisher", "test"} & samplers), bool(samplers - _PEAK_SAMPLERS)
    return Setup(shared, model, source, detailed, integrates, file, names)


def _copy_parameters(pipeline: LikelihoodPipeline, names: SurveyNames, data: DataSet) -> None:
    """Give a survey the first one's range, and prior, wherever the files give it none."""
    priors = Prior.load_priors(pipeline.priors_files) if pipeline.priors_files else {}
    copied = {*surveys.RELATIONS, *surveys.NUISANCES}
    copied -= set(() if data.proxy.is_optical else surveys.OPTICAL_SECTIONS)
    for first in list(pipeline.parameters):
        key = names.key(first.section, first.name)
        if first.section not in copied:
            continue
        # Another survey has other bins of sources, with errors of their own.
        if key[0] != f"{first.section}_{names.number}" or re.fullmatch(r"(m|dz)_\d+", first.name):
            continue
        given = next((each for each in pipeline.parameters if each == key), None)
        like = first if given is None else given
        prior = priors.get(key, priors.get((first.section, first.name)))
        limits = like.limits if like.is_varied() else None
        try:
            own = Parameter(*key, like.start, limits, prior)
        except ValueError as error:
            raise InputError(
                f"The prior of [{key[0]}] {key[1]} misses its range. Give it one of its own."
            ) from error
        if given is None:
            pipeline.parameters.append(own)
        else:
            given.prior = own.prior


def pipeline_setups(pipeline: LikelihoodPipeline) -> list[Setup]:
    """Read ``[clustercal]`` and the data, and start a model with no parts for each survey."""
    shared = _section(pipeline, "clustercal").options(SharedOptions)
    if not shared.data_file:
        raise InputError("[clustercal] has no data_file. Add a line `data_file = ...` to it.")
    files = split_paths(shared.data_file)
    data_sets = [read_datavector(file) for file in files]
    if len(files) == 1:
        return [_survey_setup(pipeline, shared, files[0], data_sets[0], SurveyNames())]
    if shared.lensing_file:
        raise InputError(
            "[clustercal] lensing_file holds for one catalogue, and data_file lists several. "
            "Remove it, and give each measurement its own [lensing] profiles."
        )
    if len(matrices := split_paths(shared.covariance_file) or [""] * len(files)) != len(files):
        raise InputError(f"[clustercal] covariance_file takes {len(files)} files, one a survey.")
    surveys.require_independent(data_sets, files)
    given = {each.section for each in pipeline.parameters}
    joined = surveys.join_surveys(data_sets, shared.tie, given)
    for names, data in joined[1:]:
        _copy_parameters(pipeline, names, data)
    setups: list[Setup] = []
    for file, matrix, (names, data) in zip(files, matrices, joined, strict=True):
        own = replace(shared, covariance_file=matrix)
        try:
            setup = _survey_setup(pipeline, own, file, data, names)
        except InputError as error:
            raise InputError(f"Survey {names.number}, {file}: {error}") from error
        if names.number > 1:
            # A reader of its own would take the S_8 that the first survey writes for an input.
            source = (setup if shared.power == "block" else setups[0]).cosmology
            setup = replace(setup, cosmology=lambda view, read=source: read(view.block))  # type: ignore[misc]
        setups.append(setup)
    return setups


def build_stage(pipeline: LikelihoodPipeline, section: str, kind: type[Stage]) -> Stage:
    """Set up one of our modules from its section. One survey gets the stage itself."""
    if not hasattr(pipeline, "clustercal_setups"):
        pipeline.clustercal_setups = pipeline_setups(pipeline)
    setups = pipeline.clustercal_setups

    def build(setup: Setup) -> Stage:
        return kind.build(setup, _section(pipeline, section))

    is_each = len(setups) > 1 and kind.per_survey
    return stages.EachSurvey(setups, build) if is_each else build(setups[0])
