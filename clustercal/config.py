"""Ini configs, read into frozen dataclasses: one class per section, one field per key."""

import configparser
import math
import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields, make_dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

from clustercal.errors import InputError, suggest

Section = TypeVar("Section")

# What stands for the blinding phrase wherever a config is recorded.
WITHHELD = "(withheld)"
_NOT_A_NUMBER = "{input} is not a number. Write it with a decimal point and no unit."
# Our words for pydantic's kinds of error.
_CURES = {
    "bool_parsing": "write T or F.",
    "float_parsing": _NOT_A_NUMBER,
    "int_parsing": _NOT_A_NUMBER,
    "int_from_float": "give a whole number.",
    "finite_number": "give a whole number.",
    "missing": "give {length} values, separated by spaces.",
    "too_long": "give {length} values, separated by spaces.",
    "literal_error": "not a known choice. {choices}",
}


@dataclass(frozen=True)
class Between:
    """The range of a key's values, ends included, as in ``Annotated[float, Between(0, 1)]``."""

    low: float
    high: float


def optional_numbers(ranges: Mapping[str, tuple[float, float]], *bases: type) -> type[Any]:
    """Return a section with the keys of `bases`, and one number for each of these ranges.

    A number that the config leaves out is None.
    """
    keys = [(key, Annotated[float | None, Between(*ends)], None) for key, ends in ranges.items()]
    return make_dataclass("Numbers", keys, bases=bases, frozen=True)


@dataclass(frozen=True)
class Config:
    """The text of each key in each section. `name` starts error messages."""

    name: str
    sections: dict[str, dict[str, str]]

    @property
    def settings(self) -> dict[str, str]:
        """Each text by ``section.key``, the form in which a pipeline takes overrides."""
        sections = self.sections.items()
        return {f"{name}.{key}": text for name, keys in sections for key, text in keys.items()}

    @property
    def text(self) -> str:
        """An ini file with these settings, without comments, empty keys or the blinding phrase."""
        sections = dict(self.sections)
        if sections.get("blinding", {}).get("phrase"):
            sections["blinding"] = {"phrase": WITHHELD}
        return "\n".join(
            f"[{section}]\n" + "".join(f"{key} = {text}\n" for key, text in keys.items() if text)
            for section, keys in sections.items()
        )

    def check_sections(self, known: Collection[str], prefixes: Sequence[str] = ()) -> None:
        """Refuse a section that is not `known`, nor one of `prefixes` followed by a name."""
        for section in self.sections:
            if section not in known and not any(re.match(f"{p}.", section) for p in prefixes):
                own_name = section.replace(" ", "_").partition("_")[2] or "NAME"
                names = [*known, *(prefix + own_name for prefix in prefixes)]
                raise InputError(
                    f"{self.name}: unknown section [{section}]. {suggest(section, names)}"
                )

    def section(self, name: str, kind: type[Section]) -> Section:
        """Build the dataclass `kind` from a section, converting by its fields' annotations.

        These may be bool, int, float, str, Path or a Literal; a tuple of one of them; or a union.
        ``Annotated`` may add a `Between`. A key that is absent or empty takes its field's default.
        """
        given = self.sections.get(name, {})
        known = {field.name: field for field in fields(kind)}  # type: ignore[arg-type]
        hints, values = get_type_hints(kind, include_extras=True), {}
        for key, text in given.items():
            if key not in known:
                raise InputError(
                    f"{self.name}: unknown key {key} in [{name}]. {suggest(key, known)}"
                )
            if text:
                try:
                    values[key] = _convert(text, hints[key])
                except ValueError as error:
                    raise InputError(f"{self.name}: [{name}] {key} = {text}: {error}") from None
                _require_in_range(values[key], hints[key], f"{self.name}: [{name}] {key}")
        for key, field in known.items():
            if key not in values and field.default is field.default_factory is MISSING:
                raise InputError(f"{self.name}: [{name}] {key} is missing. Set it.")
        return kind(**values)

    def sections_named(self, prefix: str, kind: type[Section]) -> dict[str, Section]:
        """Build `kind` from each section ``[<prefix>NAME]``, keyed by NAME."""
        named = (name for name in self.sections if name.startswith(prefix))
        return {name.removeprefix(prefix): self.section(name, kind) for name in named}


def read_config(path: str | Path, overrides: Sequence[str] = ()) -> Config:
    """Read an ini file, then apply overrides written ``section.key=value``."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: cannot read this config ({error.strerror}).") from error
    except UnicodeError as error:
        raise InputError(f"{path}: not UTF-8 text. Save the config as UTF-8.") from error
    return parse_config(text, overrides, str(path))


def parse_config(text: str, overrides: Sequence[str] = (), name: str = "config") -> Config:
    """Parse ini text. Names are blind to letter case; ``;`` and ``#`` start comments."""
    parser = configparser.ConfigParser(
        interpolation=None, inline_comment_prefixes=(";", "#"), default_section="\0"
    )
    # Left as it is, an indented key would become part of the value above it.
    lines = [line.strip() for line in text.splitlines()]
    try:
        parser.read_file([line.lower() if line[:1] == "[" else line for line in lines], name)
    except (configparser.DuplicateOptionError, configparser.DuplicateSectionError) as error:
        what = f"[{error.section}] {getattr(error, 'option', '')}".strip()
        raise InputError(f"{name}, line {error.lineno}: {what} appears twice. Keep one.") from None
    except configparser.ParsingError as error:
        number = getattr(error, "lineno", None) or error.errors[0][0]
        raise InputError(
            f"{name}, line {number}: {lines[number - 1][:60]!r} is neither a [section] nor a "
            "`key = value` inside one. Start a comment with a semicolon."
        ) from None
    sections: dict[str, dict[str, str]] = {}
    for section in parser.sections():
        sections.setdefault(section.strip(), {}).update(parser[section])
    for override in overrides:
        if not (parts := re.fullmatch(r"([^=]+)\.([^=.]+)=(.*)", override)):
            raise InputError(
                f"-p {override}: write an override as section.key=value, with quotes around a "
                "value that has spaces."
            )
        section, key, value = (part.strip() for part in parts.groups())
        sections.setdefault(section.lower(), {})[key.lower()] = value
    return Config(name, sections)


def recorded_section(text: str, name: str) -> dict[str, str]:
    """Return the keys of one section of the config that a data set records."""
    return parse_config(text).sections.get(name, {})


def _convert(text: str, kind: Any) -> Any:
    from pydantic import TypeAdapter, ValidationError  # slow to import

    parts = _parts(kind)
    sequence = next((part for part in parts if get_origin(part) is tuple), None)
    # A list of numbers may have words, such as `auto`, that stand for the whole of it.
    if sequence and (word := text.strip("\"'").lower()) in parts:
        return word
    value = [_tidy(x, parts) for x in _split(text, parts)] if sequence else _tidy(text, parts)
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        fault = error.errors()[0]
        choices = suggest(str(fault["input"]), [x for x in parts if isinstance(x, str)])
        cure = _CURES.get(fault["type"], "{msg}.")
        raise ValueError(
            cure.format(**fault, length=len(get_args(sequence)), choices=choices)
        ) from None


def _require_in_range(value: Any, kind: Any, key: str) -> None:
    numbers = value if isinstance(value, tuple) else (value,)
    for limits in (part for part in _parts(kind) if isinstance(part, Between)):
        if not all(limits.low <= each <= limits.high for each in numbers):
            raise InputError(
                f"{key} = {' '.join(f'{each:g}' for each in numbers)}. "
                f"Give a value from {limits.low:g} to {limits.high:g}."
            )


def _parts(kind: Any) -> list[Any]:
    """Return a type, and all the types and choices within it."""
    return [kind, *(part for inner in get_args(kind) for part in _parts(inner))]


def _split(text: str, parts: list[Any]) -> list[str]:
    if int not in parts and float not in parts:
        return [item.rstrip(",") for item in shlex.split(text)]
    items = text.strip("[]()\"'").replace(",", " ").split()
    if re.search(r"\d,\d", text) and (len(items) == 2 or len(text.split()) > 1):
        raise ValueError("is the comma a decimal mark? Use decimal points, and spaces between.")
    return items


def _tidy(text: str, parts: list[Any]) -> str | float:
    """Undo the ways of writing a value that ini files allow and pydantic does not."""
    text = re.sub(r"""^(["'])(.*)\1$""", r"\2", text)
    if (int in parts or float in parts) and not text.isdecimal():
        with suppress(ValueError):
            number = float(text.replace("\N{MINUS SIGN}", "-"))
            if not math.isnan(number):
                return number
        if "nan" in text.lower():
            raise ValueError(_NOT_A_NUMBER.format(input=text))
    if Path in parts:
        return os.path.expanduser(os.path.expandvars(text))  # noqa: PTH111
    return text if str in parts and text.lower() not in parts else text.lower()
