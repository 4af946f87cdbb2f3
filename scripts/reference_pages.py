"""The reference pages of the commands, configs, files and Python, for write_reference.py.

A config key's meaning is the string under its field, as Sphinx reads attributes.
"""

import argparse
import ast
import inspect
import re
from dataclasses import MISSING, fields
from functools import cached_property
from importlib import import_module
from itertools import pairwise
from typing import Any

import clustercal
from clustercal import cli
from clustercal.catalogs import columns as usual
from clustercal.catalogs.conditions import Condition
from clustercal.catalogs.footprint import Region
from clustercal.catalogs.healpix import MapLayout
from clustercal.catalogs.loading import SkyTable
from clustercal.catalogs.sources import CONVENTIONS
from clustercal.data import sacc_file, twopoint
from clustercal.forecast import settings as forecast
from clustercal.inference import chains
from clustercal.inference.chains import Chain
from clustercal.inference.fitting import Fit
from clustercal.inference.posterior import Posterior
from clustercal.measure.settings import SECTIONS
from clustercal.mocks.settings import MockSettings
from clustercal.report.page import Plot

GENERATED = "*Generated from the code by `scripts/write_reference.py`. Do not edit.*\n"
MEASUREMENT = SECTIONS | {"condition_NAME": Condition, "subregion_NAME": Region}
_MEASUREMENT = """\
`clustercal measure CONFIG` reads an ini file. `-p section.key=value` replaces any key, and an empty
value restores its default. [Your survey](your_survey.md) has examples.

Paths are relative to the working folder, and may hold `~` or `${VARIABLE}`. Lists are separated by
spaces, flags are `T` or `F`, and `;` or `#` starts a comment. Letter case matters only in paths. An
unknown section or key is an error.

A key that names a column is needed only where the [usual names](#usual-column-names) do not apply.
It may give the column's number, from 1, or `none`.

Each `[subregion_NAME]` is a part of the sky whose counts the report compares, and may lie outside
`[region]`. With none, the survey's eastern and western halves are compared.
"""
_USUAL = """\
## Usual column names

These are found in any letter case. The redshift's error is its name with `_err`, `_e`, `err`,
`_error` or `_std` after it, or `e_` before. Randoms prefer the name given for them, and
`avg_lambdaout` for richness. Members have `r`; and `p` or `pmem`, `p_free`, `theta_i` and
`theta_r`.
"""
_MOCK = """\
`clustercal mock CONFIG` reads these keys, all optional; see [mocks](mocks.md). The sections
`[cosmological_parameters]`, `[mass_richness]`, `[projection]`, `[assembly_bias]`, `[halo_bias]`,
`[selection_bias]` (only `tidal` and `unclustered`) and
those of the forward model hold [a fit's parameters](reference.md#parameters), one value each.
"""
_FORECAST = """\
`clustercal forecast --survey FILE` reads these keys; see [forecasts](mocks.md#a-planned-survey).
Give one of `[observed_mass]` and `[richness]`. `--wtheta` needs `[richness]` and `[wtheta]`.
`[cosmology]` is in the file of `--cosmology`. In either file, `[priors]` gives any parameter a
Gaussian width, and 0 fixes it.
"""


def table(header: str, rows: list[list[str]]) -> str:
    """Return a Markdown table, or nothing if it has no rows."""
    columns = header.split(", ")
    lines = [f"| {' | '.join(row)} |" for row in [columns, ["---"] * len(columns), *rows]]
    return "\n".join(lines) + "\n" if rows else ""


def shown(default: Any) -> str:
    """Return a value as an ini file has it."""
    if isinstance(default, bool):
        return "FT"[default]
    if isinstance(default, list | tuple):
        return " ".join(map(shown, default))
    if isinstance(default, float):
        return f"{default:g}"
    return "" if default is None else str(default)


def page(title: str, *parts: str) -> str:
    """Return a generated page, marked as one."""
    return "\n".join(filter(None, [f"# {title}\n", GENERATED, *parts]))


def meanings(kind: type) -> dict[str, str]:
    """Return the string under each field of a dataclass, its inherited ones included."""
    found = {}
    for each in reversed(kind.__mro__[:-1]):
        [definition] = ast.parse(inspect.getsource(each)).body
        for node, below in pairwise(ast.iter_child_nodes(definition)):
            match node, below:
                case ast.AnnAssign(ast.Name(key)), ast.Expr(ast.Constant(str(text))):
                    found[key] = " ".join(text.split())
    return found


def _key_row(key: str, default: Any, meaning: str) -> list[str]:
    text = "required" if default is MISSING else shown(default) and f"`{shown(default)}`"
    return [f"`{key}`", text, meaning]


def _section(name: str, kind: type) -> str:
    meaning = meanings(kind)
    if bare := [each.name for each in fields(kind) if each.name not in meaning]:
        raise SystemExit(f"{kind.__name__}: write the meaning of {bare[0]} in a string under it.")
    whose = "" if name in MEASUREMENT else "a measurement's "
    keys = sorted(fields(kind), key=lambda each: hasattr(MapLayout, each.name))
    for shared, home in ((SkyTable, "clusters"), (MapLayout, "randoms")):
        if issubclass(kind, shared) and name != home:
            same = dict(meanings(shared).items() & meaning.items())
            same.pop("file", None)
            meaning |= dict.fromkeys(same, f"As in {whose}`[{home}]`.")
    rows = [_key_row(each.name, each.default, meaning[each.name]) for each in keys]
    about = re.sub(r"^(The|A) section \[\w+\][.:]\s*", "", inspect.getdoc(kind) or "")
    about = about and f"{about[0].upper()}{about[1:]}\n\n"
    return f"## [{name}]\n\n{about}{table('key, default, meaning', rows)}"


def _documented(name: str, thing: Any, level: str) -> str:
    call = ""
    if inspect.isfunction(thing):
        given = inspect.signature(thing).parameters.values()
        bare = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
        call = str(inspect.Signature(bare))
    return f"{level} {name}\n\n```text\n{name}{call}\n\n{inspect.getdoc(thing)}\n```\n"


def _python(name: str, thing: Any) -> list[str]:
    members = vars(thing) if inspect.isclass(thing) else {}
    if inspect.ismodule(thing):
        members = {k: x for k, x in vars(thing).items() if inspect.getmodule(x) is thing}
    return [_documented(name, thing, "##")] + [
        _documented(f"{name}.{key}", member, "###")
        for key, member in members.items()
        if not key.startswith("_")
        and (inspect.isfunction(member) or isinstance(member, property | cached_property))
    ]


def _usual_names() -> str:
    quantities = {
        "`ra`": usual.RA,
        "`dec`": usual.DEC,
        "`z`": usual.REDSHIFT,
        "`z` of randoms": usual.RANDOMS_REDSHIFT[:1],
        "`z_spec`": usual.SPECTROSCOPIC,
        "`richness`": usual.RICHNESS,
        "`weight`": usual.WEIGHT,
        "`id`": usual.IDENTIFIER,
    }
    rows = [
        [key, "; else ".join(", ".join(f"`{name}`" for name in group) for group in groups)]
        for key, groups in quantities.items()
    ]
    return f"{_USUAL}\n{table('key, names', rows)}"


def _shear_conventions() -> str:
    rows = [
        [
            each.survey + ", with e2 flipped" * each.flip_e2,
            f"`{each.marks}`",
            f"`{each.response}`" if each.response else "give `response`",
            ", ".join(f"`{cut}`" for cut in each.cuts),
            shown(each.first_bin),
            each.lacks,
        ]
        for each in CONVENTIONS
    ]
    header = "survey, known by the columns, response, cuts, first bin, give as `m`"
    return f"## Shear catalogues\n\n{table(header, rows)}"


def _command(name: str, parser: argparse.ArgumentParser) -> str:
    """Describe a subcommand by its arguments, and the docstring of the function that it runs."""
    module, _, function = parser.get_default("function").partition(":")
    about = inspect.getdoc(getattr(import_module(f"clustercal.{module}"), function))
    arguments = [each for each in parser._actions if each.dest != "help"]
    needed = [
        " ".join([*each.option_strings, str(each.metavar)]) for each in arguments if each.required
    ]
    rows = [
        [f"`{', '.join(each.option_strings) or each.metavar}`", each.help]
        for each in arguments
        if each.help
    ]
    usage = " ".join(["clustercal", name, *needed])
    return f"## {name}\n\n`{usage}`\n\n{table('argument, meaning', rows)}\n{about}\n"


def pages() -> dict[str, str]:
    """Return the text of each page, by its file's name."""
    mock: dict[str, Any] = {each.name: each.type for each in fields(MockSettings)[:-1]}
    public = {name: getattr(clustercal, name) for name in clustercal.__all__ if name[0] != "_"}
    public |= {each.__name__: each for each in (Posterior, Fit, Chain, Plot)}
    [commands] = [x for x in cli._parser()._actions if isinstance(x, argparse._SubParsersAction)]
    formats = {"The data vector": twopoint, "SACC": sacc_file, "The chain": chains}
    return {
        "commands.md": page("Commands", *(_command(*each) for each in commands.choices.items())),
        "file_formats.md": page(
            "File formats",
            *(f"## {title}\n\n{inspect.getdoc(module)}\n" for title, module in formats.items()),
        ),
        "measurement_config.md": page(
            "The measurement config",
            _MEASUREMENT,
            _usual_names(),
            _shear_conventions(),
            *(_section(*s) for s in MEASUREMENT.items()),
        ),
        "mock_config.md": page("The mock config", _MOCK, *(_section(*s) for s in mock.items())),
        "forecast_config.md": page(
            "The forecast config",
            _FORECAST,
            *(_section(*s) for s in forecast.SECTIONS.items()),
        ),
        "python_reference.md": page(
            "Python reference",
            "These are the names in `clustercal`, and then the classes that they return.\n"
            "[From Python](python.md) shows them together.\n",
            *(part for item in public.items() for part in _python(*item)),
        ),
    }
