"""``clustercal init``: a folder of ini files and data, from which the pipelines run."""

import re
from collections.abc import Sequence
from pathlib import Path

from clustercal.data import Sample, read_datavector
from clustercal.errors import InputError
from clustercal.files import atomic_path, shipped_root
from clustercal.parameters import free_bias, values_lines
from clustercal.selection.population import free_samples

_FOLDERS = ("pipelines", "values", "priors", "measurement", "data")
# These pipelines fit a paper's own tables, whatever --data says.
_PUBLISHED_TABLES = ("costanzi2019", "des_y1")
_STUB = '''"""Runs this module of whichever clustercal is installed, so the folder can travel."""

from clustercal.host.patches import installed_module

__getattr__ = installed_module(__file__)
'''


def data_name(folder: Path, data_file: Path) -> Path:
    """Return where in the folder the data vector is, or else where its copy goes."""
    inside = data_file.resolve().is_relative_to(folder.resolve())
    name = (
        data_file.resolve().relative_to(folder.resolve())
        if inside
        else Path("data", data_file.name)
    )
    # An ini file would take these for a variable or a comment.
    return Path(re.sub(r"[$;#\r\n]", "_", str(name)))


def _set_data_file(text: str, name: Path) -> str:
    line = f"data_file = {str(name).replace('%', '%%')}"
    return re.sub(r"(?m)^data_file = .*$", lambda _: line, text)


def _set_free_biases(text: str, samples: Sequence[Sample]) -> str:
    """Replace the lines of a values file's ``[cluster_bias]`` section, if it has one."""
    lines = values_lines(free_bias(sample.name) for sample in samples) or "[cluster_bias]\n"
    return re.sub(r"(?m)^\[cluster_bias\]\n(b_.*\n)*", lambda _: lines, text)


def _contents(folder: Path, data_file: Path | None) -> dict[Path, bytes]:
    root = shipped_root()
    files = {
        path.relative_to(root): path.read_bytes()
        for each in _FOLDERS
        for path in sorted((root / each).iterdir())
        if path.is_file()
    }
    for path in sorted(root.glob("modules/*/*.py")):
        files[path.relative_to(root)] = _STUB.encode()
        # CosmoSIS copies its citations into each chain.
        if (description := path.with_name("module.yaml")).is_file():
            files[description.relative_to(root)] = description.read_bytes()
    for path in sorted(Path(__file__).parent.glob("forecast/*/*.ini")):
        files[Path("forecast", path.parent.name, path.name)] = path.read_bytes()

    data = read_datavector(data_file) if data_file else None
    for name, content in files.items():
        if name.suffix != ".ini":
            continue
        text = content.decode()
        if name.parts[0] == "pipelines" and data_file and name.stem not in _PUBLISHED_TABLES:
            text = _set_data_file(text, data_name(folder, data_file))
        elif name.parts[0] == "values" and data:
            text = _set_free_biases(
                text, data.samples if name.stem == "free_bias" else free_samples(data)
            )
        files[name] = text.encode()
    if data_file:
        files[data_name(folder, data_file)] = data_file.read_bytes()
    return files


def init(folder: str | Path, data_file: str | Path | None = None) -> None:
    """Fill `folder` with all that its pipelines read, leaving any edited copy alone."""
    files = _contents(Path(folder), Path(data_file) if data_file else None)
    for name, content in files.items():
        target = Path(folder, name)
        if target.exists() and (target.is_dir() or target.read_bytes() != content):
            raise InputError(
                f"{target} exists and differs from what init would write, so nothing was "
                "written. Choose a new folder, or remove that file."
            )
    for name, content in files.items():
        with atomic_path(Path(folder, name)) as scratch:
            scratch.write_bytes(content)
