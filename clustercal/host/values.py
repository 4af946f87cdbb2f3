"""Reading the values and priors files, with one message for a line that cannot be read."""

import configparser
from collections.abc import Callable

from cosmosis import CosmosisConfigurationError, Inifile
from cosmosis.runtime.parameter import Parameter
from cosmosis.runtime.prior import Prior

from clustercal.cosmology.standard_library import AMPLITUDES
from clustercal.errors import InputError
from clustercal.files import split_paths
from clustercal.parameters import COSMOLOGY_SECTION

_STOCK_LOAD_PARAMETERS = Parameter.load_parameters
_FAULTS = (configparser.Error, ValueError, OSError, ArithmeticError, TypeError, IndexError)
_VALUE_CURE = "Write one number, or three: minimum start maximum."
_PRIOR_CURE = "Write, for example: gaussian 0.1 0.04."


class PipelineError(InputError, CosmosisConfigurationError):
    """Bad input, in the form that the cosmosis command prints with no traceback."""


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


def _try_line(
    where: str, key: tuple[str, str], text: str, parse: Callable[[str], object], cure: str
) -> None:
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
