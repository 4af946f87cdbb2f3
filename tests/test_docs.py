"""The manual against the code."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from clustercal import cli, load_pipeline, read_chains
from clustercal.host import guards, options, stage
from tests.pipelines import COSMOSIS

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
MODULES = {path.parent.name: path for path in sorted(ROOT.glob("modules/*/module.yaml"))}


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGES[page].read_text())


def anchors(path):
    headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", PAGES[page].read_text()):
        path = PAGES[page].parent / (target or page)
        assert path.exists()
        assert not anchor or anchor in anchors(path)


def test_the_readme_lists_every_page():
    text = PAGES["README.md"].read_text()
    assert [name for name in PAGES if f"(docs/{name})" not in text] == ["README.md"]


def test_every_clustercal_command_in_the_manual_parses():
    scripts = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", "")
    commands = re.findall(r"(?m)^(?:mpirun -n \d+ )?clustercal ([^|>&\n]*)", scripts)
    assert len(commands) > 10
    for command in commands:
        assert cli._parser().parse_args(shlex.split(command, comments=True)).function


@pytest.mark.usefixtures("workspace")
def test_the_python_page_runs():
    names = {}
    exec("".join(blocks("python.md", "python")), names)
    assert names["w"].shape == (1000, 48)


def test_the_example_of_a_bias_model_runs(workspace):
    environment = {"PATH": f"{Path(COSMOSIS).parent}:/usr/bin:/bin"}
    subprocess.run(["bash", "-ec", blocks("own_modules.md", "sh")[0]], env=environment, check=True)
    [chain] = read_chains([workspace / "output/log_bias_maxlike.txt"])
    assert 3.5 < chain.best[0] < 4.7


def documented(module):
    """Return a module's options, and the section/name of all that it reads and writes."""
    text = yaml.safe_load(MODULES[module].read_text())
    sections = [*(text["inputs"] or {}).items(), *text["outputs"].items()]
    entries = {f"{section}/{name}" for section, names in sections for name in names}
    return set(text["params"] or ()), entries


def generic(name):
    return re.sub(r"range_\d+_\d+", "range_I_J", re.sub(r"b_z\d+_r\d+", "b_zI_rJ", name))


def test_each_module_yaml_lists_what_the_module_uses(workspace, monkeypatch):
    asked = {}
    refuse_unknown = options.Options.refuse_unknown

    def record(self, also_known=()):
        asked.setdefault(self.section, set()).update(map(generic, self._known))
        refuse_unknown(self, also_known)

    monkeypatch.setattr(options.Options, "refuse_unknown", record)
    for name in (
        "mass_richness",
        "free_bias",
        "bias_richness",
        "counts_in_cells",
        "selection_bias",
    ):
        posterior = load_pipeline(f"pipelines/{name}.ini")
        pipeline = posterior.pipeline
        listed = set().union(*(documented(module.name)[1] for module in pipeline.modules))
        written = set(posterior._first.keys()) - {(p.section, p.name) for p in pipeline.parameters}
        read = {(p.section, p.name) for each in guards.stages_of(pipeline) for p in each.parameters}
        assert {generic("/".join(key)) for key in written | read} <= listed
    del asked["clustercal"]
    assert asked == {module: documented(module)[0] for module in asked}


def test_the_reference_lists_all_that_the_module_files_do():
    text = PAGES["reference.md"].read_text()
    named = set(re.findall(r"`([\w/]+)`", text))
    rows = re.findall(r"(?m)^\| `\[(\w+)\]` \| (.*?) \|", text)
    named |= {f"{section}/{name}" for section, names in rows for name in re.findall(r"\w+", names)}
    for module in MODULES:
        section = re.search(rf"(?ms)^### {module}$(.*?)(?=^#|\Z)", text)[1]
        given = set(re.findall(r"(?m)^\| `(\w+)` \|", section))
        assert given == documented(module)[0]
        assert {each for each in documented(module)[1] if "data_vector/" not in each} <= named
    assert set(stage.SHARED_OPTIONS) <= named
