import json
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from clustercal.errors import InputError
from clustercal.files import Outputs, write_text
from clustercal.report.page import Plot, page_outputs, write_page
from clustercal.report.tables import Table


def write(folder, files, command="report"):
    with Outputs(folder, command).writing() as scratch:
        for name, text in files.items():
            write_text(scratch / name, text)


def contents(folder):
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def test_a_rerun_replaces_its_own_files_and_drops_only_the_stale_ones_that_are_unchanged(tmp_path):
    write(tmp_path, {"a": "1", "figures/stale": "1", "figures/edited": "1"})
    for name in ("edited", "mine"):
        write_text(tmp_path / "figures" / name, "mine")
    write(tmp_path, {"a": "2"})
    assert contents(tmp_path) == {"a": "2", "figures/edited": "mine", "figures/mine": "mine"}


@pytest.mark.parametrize(("name", "why"), [("b", "has changed"), ("figures/c", "is not from")])
def test_one_file_of_the_users_stops_the_whole_run(tmp_path, name, why):
    write(tmp_path, {"a": "1", "b": "1"})
    write_text(tmp_path / name, "mine")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=why):
        write(tmp_path, {"a": "2", "b": "2", "figures/c": "2"})
    assert contents(tmp_path) == before


def test_another_commands_file_is_not_replaced(tmp_path):
    write(tmp_path, {"a": "1"})
    with pytest.raises(InputError, match="not from `clustercal study physics`"):
        write(tmp_path, {"a": "2"}, "study physics")


def test_a_run_that_stopped_between_two_files_can_be_repeated(tmp_path, monkeypatch):
    write(tmp_path, {"a": "1", "b": "1"})
    move = Path.replace
    monkeypatch.setattr(Path, "replace", lambda a, b: 1 / 0 if b == tmp_path / "b" else move(a, b))
    with pytest.raises(ZeroDivisionError):
        write(tmp_path, {"a": "2", "b": "2"})
    monkeypatch.undo()
    assert contents(tmp_path) == {"a": "2", "b": "1"}
    write(tmp_path, {"a": "3", "b": "3"})
    assert contents(tmp_path) == {"a": "3", "b": "3"}


def test_a_page_without_its_manifest_is_known_by_the_copies_that_it_holds(tmp_path):
    def page(size):
        items = [Plot("p", "", Figure((size, 1))), Table("t", f"'{size}' <&>", ["α"], [["x"]])]
        outputs = page_outputs(tmp_path, "report")
        write_page(outputs, "", {"s": items}, {"size": size}, blind=False)
        (tmp_path / ".clustercal-report").unlink()

    page(1)
    page(2)
    assert json.loads((tmp_path / "summary.json").read_text())["size"] == 2
    for edited in (tmp_path / "figures/p.pdf", tmp_path / "tables/t.tex"):
        edited.write_bytes((original := edited.read_bytes())[:-3])
        with pytest.raises(InputError, match=edited.name):
            page(3)
        edited.write_bytes(original)
