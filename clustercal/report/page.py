"""One self-contained HTML page, with its figures, tables and JSON as files beside it."""

import base64
import csv
import io
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
from jinja2 import StrictUndefined, Template
from matplotlib.figure import Figure

from clustercal.files import Outputs, write_text
from clustercal.report.figures import save_figure, typeset
from clustercal.report.tables import Table
from clustercal.version import VERSION

Kind = Literal["headline", "fine", "caution", "failure", "plain"]
_WATERMARK: dict[str, Any] = {"size": 50, "alpha": 0.15, "ha": "center", "va": "center"}
_PAGE = ("index.html", "summary.json")


# The columns of each series in a figure, by its name. A single value stands for a whole column.
Numbers = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Plot:
    """A Matplotlib `figure`, with its `caption` and the `numbers` that it shows.

    `name` is the stem of its files in a report.
    """

    name: str
    caption: str
    figure: Figure
    numbers: Numbers = field(default_factory=dict, repr=False)
    blind: bool = False

    def __post_init__(self) -> None:
        typeset(self.figure)

    def blinded(self) -> "Plot":
        """Return the plot with BLIND written across it, and in each row of its numbers."""
        if not self.blind:
            self.figure.text(0.5, 0.5, "BLIND", **_WATERMARK)
        return replace(self, blind=True)

    @property
    def csv(self) -> str:
        """The numbers, with a row for each point and the name of its series first."""
        names = dict.fromkeys(name for columns in self.numbers.values() for name in columns)
        writer = csv.DictWriter(text := io.StringIO(), ["series", *names], lineterminator="\n")
        writer.writeheader()
        for series, columns in self.numbers.items():
            cells = np.broadcast_arrays(*map(np.atleast_1d, columns.values()))
            for row in zip(*(each.tolist() for each in cells), strict=True):
                words = (f"{each:.7g}" if isinstance(each, float) else each for each in row)
                name = {"series": "BLIND " * self.blind + series}
                writer.writerow(name | dict(zip(columns, words, strict=True)))
        return text.getvalue()

    def save(self, stem: str | Path) -> list[Path]:
        """Write `stem` as .png and .pdf, with the numbers as .csv, and return those files."""
        stem = Path(re.sub(r"\.(png|pdf|csv)$", "", str(stem)))
        save_figure(self.figure, stem)
        if self.numbers:
            write_text(Path(f"{stem}.csv"), self.csv)
        return [Path(f"{stem}.{kind}") for kind in ("png", "pdf", "csv")[: 2 + bool(self.numbers)]]

    def _repr_png_(self) -> bytes:
        """Show the figure in a notebook."""
        self.figure.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()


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
# What stands under each heading.
Sections = Mapping[str, Sequence[Item]]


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
                copy = Template("<pre>{{ text | e }}</pre>").render(text=content.decode())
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


def _html(folder: Path, title: str, sections: Sections) -> str:
    def embedded(plot: Plot, kind: str) -> str:
        return base64.b64encode((folder / f"figures/{plot.name}.{kind}").read_bytes()).decode()

    text = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    template = Template(text, autoescape=True, trim_blocks=True, undefined=StrictUndefined)
    return template.render(title=title, sections=sections, embedded=embedded, version=VERSION)


def write_page(
    outputs: Outputs,
    title: str,
    sections: Sections,
    summary: dict[str, Any],
    texts: Mapping[str, str] = {},
    *,
    blind: bool,
) -> None:
    """Write index.html, summary.json, figures/, tables/ and any further `texts`, by file name.

    Figures and tables travel alone, so each says for itself if it is `blind`.
    """
    title, summary = "BLIND. " * blind + title, summary | {"blind": blind}
    sections = {name: list(filter(None, items)) for name, items in sections.items() if any(items)}
    files = []
    with outputs.writing() as scratch:
        for item in chain(*sections.values()):
            if isinstance(item, Table):
                files.append(f"tables/{item.name}.tex")
                table = replace(item, caption="BLIND. " * blind + item.caption)
                write_text(scratch / files[-1], table.latex)
            elif isinstance(item, Plot):
                written = (item.blinded() if blind else item).save(scratch / "figures" / item.name)
                files += [f"figures/{each.name}" for each in written]
        for name, text in texts.items():
            write_text(scratch / name, text)
        summary = summary | {"command": outputs.command, "version": VERSION, "files": files}
        write_text(scratch / "summary.json", json.dumps(plain(summary), indent=1) + "\n")
        write_text(scratch / "index.html", _html(scratch, title, sections))
