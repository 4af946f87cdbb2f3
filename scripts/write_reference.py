"""Write each module.yaml's options and parameters, and the reference pages, from the declarations.

Run it after changing a parameter, an option, a config key, a pipeline or a public docstring. The
tests check that it has been run.
"""

import re
import runpy
from dataclasses import fields
from itertools import groupby
from pathlib import Path
from typing import Any

import yaml
from reference_pages import page, pages, shown, table

from clustercal.inference.stages import PopulationStage, SharedOptions, Stage
from clustercal.parameters import (
    COSMOLOGY,
    GALAXIES,
    LENSING,
    PARAMETERS,
    Parameter,
    free_bias,
    galaxy_bias,
    source_bin,
)
from clustercal.version import VERSION

ROOT = Path(__file__).resolve().parents[1]
FREE_BIAS = free_bias("zI_rJ")
GALAXY_BIAS = galaxy_bias("zI")
DECLARED = [
    *(each for each in PARAMETERS.values() if each not in GALAXIES),
    *source_bin("I"),
    FREE_BIAS,
    GALAXY_BIAS,
    *GALAXIES,
]
_TYPES = {bool: "bool", int: "int", float: "real", tuple: "real 1d"}
_INTRODUCTION = """\
Paths are relative to the working folder. On the `cosmosis` command line, `-p section.option=value`
sets an option and `-v section.parameter=value` a parameter.

## Pipelines

All include `common.ini`. `clustercal init DIR --data FILE` copies FILE for them, and matches the
values files to it. A chain goes to `output/<pipeline>_<sampler>.txt` unless `[output] filename` is
set.
"""
_MODULES = """\
## Modules

Each is in `modules/<name>/`, with a `module.yaml`. Vectors follow the data vector's order of
samples or rows. A likelihood NAME also writes `data_vector/NAME_theory` and `NAME_chi2`, and under
the test and fisher samplers `NAME_data` and `NAME_inverse_covariance`.
"""


def options(kind: type) -> dict[str, dict[str, Any]]:
    """Describe a dataclass of options as module.yaml does."""
    described = {}
    for each in fields(kind):
        default = each.default
        described[each.name] = {
            "meaning": each.metadata["meaning"],
            "type": _TYPES.get(type(default), "str"),
            "default": list(default) if isinstance(default, tuple) else default,
        }
    return described


def module_description(folder: Path) -> dict[str, Any]:
    """Return a module.yaml with its options and parameters brought up to date."""
    text = yaml.safe_load((folder / "module.yaml").read_text(encoding="utf-8"))
    names = runpy.run_path(str(folder / text["interface"]), run_name="module")
    [stage] = [
        each
        for each in names.values()
        if isinstance(each, type) and issubclass(each, Stage) and each.__module__ == "module"
    ]
    parameters = [*(COSMOLOGY * stage.uses_cosmology), *stage.parameters]
    parameters += [FREE_BIAS] * issubclass(stage, PopulationStage)
    parameters += [GALAXY_BIAS] * (GALAXIES[0] in parameters)
    parameters += source_bin("I") * (LENSING[0] in parameters)
    inputs: dict[str, dict[str, Any]] = {}
    for each in parameters:
        optional = "" if each.required else f" (optional: {each.default:g})"
        entry = {"meaning": each.meaning + optional, "type": "real"}
        inputs.setdefault(each.section, {})[each.name] = entry
    declared = {each.key for each in DECLARED}
    for section, entries in (text["inputs"] or {}).items():
        for name, entry in entries.items():
            if f"{section}.{name}" not in declared:
                inputs.setdefault(section, {})[name] = entry
    return text | {"version": VERSION, "params": options(stage.Options), "inputs": inputs}


def options_table(described: dict[str, dict[str, Any]]) -> str:
    """Tabulate `options`."""
    rows = [[f"`{k}`", shown(each["default"]), each["meaning"]] for k, each in described.items()]
    return table("option, default, meaning", rows)


def _parameter_row(each: Parameter) -> list[str]:
    default = "required" if each.required else f"{each.default:g}"
    return [f"`{each.name}`", default, "{:g} to {:g}".format(*each.limits), each.meaning]


def reference(modules: dict[str, dict[str, Any]]) -> str:
    """Return the reference page."""
    pipelines = [
        [f"`{path.name}`", re.match(r"(;.*\n)+", path.read_text())[0].replace("\n;", "")[2:-1]]  # type: ignore[index]
        for path in sorted(ROOT.glob("pipelines/*.ini"))
        if path.stem != "common"
    ]
    parts = [_INTRODUCTION, table("file in `pipelines/`, fits", pipelines)]
    parts += ["## The [clustercal] section\n", options_table(options(SharedOptions))]
    parts.append("## Parameters\n")
    for (section, source), group in groupby(DECLARED, lambda each: (each.section, each.source)):
        parts.append(f"`[{section}]`" + f", after {source}" * bool(source) + "\n")
        parts.append(table("name, default, range, meaning", list(map(_parameter_row, group))))
    parts.append(_MODULES)
    for name, module in modules.items():
        reads = ", ".join(f"`[{section}]`" for section in module["inputs"])
        writes = [
            [f"`{section}/{entry}`", about["meaning"]]
            for section, entries in module["outputs"].items()
            for entry, about in entries.items()
            if section != "data_vector"
        ]
        parts += [f"### {name}\n", f"{module['explanation']} It reads {reads}.\n"]
        parts += [table("writes, meaning", writes), options_table(module["params"])]
    return page("Pipelines, modules and parameters", *parts)


def generated() -> dict[Path, str]:
    """Return the text that each generated file should have."""
    folders = sorted(path.parent for path in ROOT.glob("modules/*/module.yaml"))
    modules = {folder.name: module_description(folder) for folder in folders}
    files = {
        ROOT / "modules" / name / "module.yaml": yaml.safe_dump(text, sort_keys=False, width=100)
        for name, text in modules.items()
    }
    docs = pages() | {"reference.md": reference(modules)}
    return files | {ROOT / "docs" / name: text for name, text in docs.items()}


if __name__ == "__main__":
    for path, content in generated().items():
        path.write_text(content, encoding="utf-8")
