"""The manual against the code."""

import os
import re
import runpy
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from clustercal import cli, load_pipeline, read_chains
from tests.pipelines import COSMOSIS

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: path
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
}
MODULES = {path.parent.name: path for path in sorted(ROOT.glob("modules/*/module.yaml"))}
OWN_MODULES = "## A bias model of your own"


def blocks(page, language, start="", stop="\0"):
    """Return a page's code between two headings."""
    text = PAGES[page].read_text()
    part = text[text.index(start) :].partition(stop)[0]
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", part)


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
    assert [path.name for path in ROOT.glob("docs/*.md") if f"(docs/{path.name})" not in text] == []


def test_every_page_that_the_code_names_exists():
    folders = ("clustercal", "modules", "pipelines", "values", "priors", "measurement")
    kinds = {".py", ".ini", ".yaml", ".sh", ".html"}
    files = [path for each in folders for path in (ROOT / each).rglob("*") if path.suffix in kinds]
    named = {name for path in files for name in re.findall(r"docs/(\w+\.md)", path.read_text())}
    assert named
    assert named <= PAGES.keys()


def test_the_written_manual_stays_short():
    texts = [path.read_text() for path in ROOT.glob("docs/*.md")]
    written = [text for text in texts if "Generated from the code" not in text[:200]]
    assert len(written) <= 16
    assert sum(len(text.split()) for text in written) <= 22_000


def test_every_clustercal_command_in_the_manual_parses():
    scripts = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", "")
    commands = re.findall(r"(?m)^(?:mpirun -n \d+ )?clustercal ([^|>&\n]*)", scripts)
    assert len(commands) > 10
    for command in commands:
        assert cli._parser().parse_args(shlex.split(command, comments=True)).function


@pytest.mark.usefixtures("workspace")
def test_the_python_page_runs():
    names = {}
    exec("".join(blocks("python.md", "python", stop=OWN_MODULES)), names)
    assert names["w"].shape == (1000, 48)


def test_the_example_of_a_bias_model_runs(workspace):
    environment = os.environ | {"PATH": f"{Path(COSMOSIS).parent}:/usr/bin:/bin"}
    script = blocks("python.md", "sh", OWN_MODULES)[0]
    subprocess.run(["bash", "-ec", script], env=environment, check=True)
    [chain] = read_chains([workspace / "output/log_bias_maxlike.txt"])
    assert 3.5 < chain.best[0] < 4.7


def test_the_reference_and_module_files_follow_the_declarations():
    generated = runpy.run_path(str(ROOT / "scripts/write_reference.py"))["generated"]()
    stale = [path.name for path, text in generated.items() if path.read_text() != text]
    assert not stale, "run scripts/write_reference.py"


@pytest.mark.parametrize("name", ["free_bias", "counts_in_cells", "selection_bias", "sdss_dr8"])
def test_each_module_yaml_lists_what_the_module_writes(workspace, name):
    posterior = load_pipeline(f"pipelines/{name}.ini")
    pipeline = posterior.pipeline
    listed = {
        (section, entry)
        for module in pipeline.modules
        for section, entries in yaml.safe_load(MODULES[module.name].read_text())["outputs"].items()
        for entry in entries
    }
    given = {(each.section, each.name) for each in pipeline.parameters}
    assert set(posterior._first.keys()) - given <= listed
