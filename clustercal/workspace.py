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


def _set_option(text: str, name: str, path: Path) -> str:
    """Replace an option's value by a path, which CosmoSIS must read back unchanged."""
    if not str(path).isascii() or re.search(r"\s[;#]|\$|[\r\n]", str(path)):
        raise InputError(
            f"CosmoSIS cannot read the path {path} from an ini file. Move it to one in ASCII, "
            "with no $, and no ; or # after a space."
        )
    line = f"{name} = {str(path).replace('%', '%%')}"
    return re.sub(rf"(?m)^{name} = .*$", lambda _: line, text)


def _set_free_biases(text: str, samples: Sequence[Sample]) -> str:
    """Replace the lines of a values file's ``[cluster_bias]`` section, if it has one."""
    lines = values_lines(free_bias(sample.name) for sample in samples) or "[cluster_bias]\n"
    return re.sub(r"(?m)^\[cluster_bias\]\n(b_.*\n)*", lambda _: lines, text)


def _contents(data_file: Path | None) -> dict[Path, bytes]:
    root = shipped_root()
    files = {
        path.relative_to(root): path.read_bytes()
        for folder in _FOLDERS
        for path in sorted((root / folder).iterdir())
        if path.is_file()
    }
    for path in sorted(Path(__file__).parent.glob("forecast/*/*.ini")):
        files[Path("forecast", path.parent.name, path.name)] = path.read_bytes()

    samples = read_datavector(data_file).samples if data_file else ()
    for name, content in files.items():
        if name.suffix != ".ini":
            continue
        text = content.decode()
        if name.parts[0] == "pipelines":
            text = _set_option(text, "root", root)
            if data_file:
                text = _set_option(text, "data_file", data_file.resolve())
        elif name.parts[0] == "values" and data_file:
            text = _set_free_biases(
                text, samples if name.stem == "free_bias" else free_samples(samples)
            )
        files[name] = text.encode()
    return files


def init(folder: str | Path, data_file: str | Path | None = None) -> None:
    """Copy the ini files and shipped data into `folder`, leaving any edited copy alone."""
    files = _contents(Path(data_file) if data_file else None)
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
