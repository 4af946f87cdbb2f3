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
    environment = os.environ | {"PATH": f"{Path(COSMOSIS).parent}:/usr/bin:/bin"}
    subprocess.run(["bash", "-ec", blocks("own_modules.md", "sh")[0]], env=environment, check=True)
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
