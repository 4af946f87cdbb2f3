"""One self-contained HTML page, with its figures, tables and JSON as files beside it."""

import base64
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import jinja2
import numpy as np
from matplotlib.figure import Figure

from clustercal.files import Outputs, write_text
from clustercal.report.figures import save_figure
from clustercal.report.tables import Table
from clustercal.version import VERSION

Kind = Literal["headline", "fine", "caution", "failure", "plain"]
_WATERMARK: dict[str, Any] = {"size": 50, "alpha": 0.15, "ha": "center", "va": "center"}
_PAGE = ("index.html", "summary.json")


@dataclass(frozen=True)
class Plot:
    """A figure. `name` is the stem of its files."""

    name: str
    caption: str
    figure: Figure


@dataclass(frozen=True)
class Finding:
    """A statement, and how much it should worry the reader."""

    text: str
    kind: Kind = "plain"


@dataclass(frozen=True)
class Listing:
    """Text to be shown as it is, such as an ini file."""

    title: str
    text: str
    folded: bool = True


Item = Plot | Table | Finding | Listing


@dataclass(frozen=True)
class Section:
    """A heading and what stands under it."""

    title: str
    items: Sequence[Item]


def page_outputs(folder: Path, command: str) -> Outputs:
    """Return a page's outputs, and refuse at once a folder that holds someone else's page."""

    def recognise(path: Path) -> bool:
        """Compare a file with the copy of it that the page holds."""
        try:
            page, summary = ((folder / name).read_bytes() for name in _PAGE)
            if json.loads(summary)["command"] != command or b"Made by clustercal" not in page:
                return False
            content = path.read_bytes()
            if path.suffix in (".png", ".pdf"):
                copy = f',{base64.b64encode(content).decode()}"'
            else:
                copy = jinja2.Template("<pre>{{ text | e }}</pre>").render(text=content.decode())
        except (OSError, ValueError, LookupError, TypeError):
            return False
        return path in [folder / name for name in _PAGE] or copy.encode() in page

    outputs = Outputs(folder, command, recognise=recognise)
    outputs.check(_PAGE)
    return outputs


def plain(value: Any) -> Any:
    """Return nested results in JSON's own types, with None for numbers that are not finite."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _html(folder: Path, title: str, sections: Sequence[Section]) -> str:
    def embedded(plot: Plot, kind: str) -> str:
        return base64.b64encode((folder / f"figures/{plot.name}.{kind}").read_bytes()).decode()

    template = jinja2.Template(
        Path(__file__).with_suffix(".html").read_text(encoding="utf-8"),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return template.render(title=title, sections=sections, embedded=embedded, version=VERSION)


def write_page(
    outputs: Outputs,
    title: str,
    sections: Sequence[Section],
    summary: dict[str, Any],
    texts: Mapping[str, str] = {},
    *,
    blind: bool,
) -> None:
    """Write index.html, summary.json, figures/, tables/ and any further `texts`, by file name.

    Figures and tables travel alone, so each says for itself if it is `blind`.
    """
    title, summary = "BLIND. " * blind + title, summary | {"blind": blind}
    sections = [section for section in sections if section.items]
    files = []
    with outputs.writing() as scratch:
        for item in (item for section in sections for item in section.items):
            if isinstance(item, Table):
                files.append(f"tables/{item.name}.tex")
                table = replace(item, caption="BLIND. " * blind + item.caption)
                write_text(scratch / files[-1], table.latex)
            elif isinstance(item, Plot):
                files += [f"figures/{item.name}.{kind}" for kind in ("png", "pdf")]
                if blind:
                    item.figure.text(0.5, 0.5, "BLIND", **_WATERMARK)
                save_figure(item.figure, scratch / "figures" / item.name)
        for name, text in texts.items():
            write_text(scratch / name, text)
        summary = summary | {"command": outputs.command, "version": VERSION, "files": files}
        write_text(scratch / "summary.json", json.dumps(plain(summary), indent=1) + "\n")
        write_text(scratch / "index.html", _html(scratch, title, sections))
