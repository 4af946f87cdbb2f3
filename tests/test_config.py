from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import pytest
from pydantic import Field

from clustercal.config import parse_config, read_config
from clustercal.errors import InputError


@dataclass(frozen=True)
class Bins:
    edges: tuple[float, ...]
    count: int = 4
    span: tuple[float, float] | None = None
    fit: bool = False
    file: Path | None = None
    files: tuple[Path, ...] = ()
    method: Literal["simple", "corrected"] = "corrected"


def bins(text, *overrides):
    config = parse_config(text, overrides)
    config.check_sections(["bins"], ["map_"])
    return config.section("bins", Bins)


def test_values_take_their_fields_types(monkeypatch):
    monkeypatch.setenv("SURVEY", "/data")
    found = bins(
        "[bins]\nedges = 5, 20 inf\ncount = 1e3 ; why\nspan = '-1 2'\nfit = T\n"
        "file = ${SURVEY}/my 100% file.fits\nfiles = a.ply 'b c.ply'\nmethod = Simple"
    )
    assert found == Bins(
        (5.0, 20.0, float("inf")),
        1000,
        (-1.0, 2.0),
        True,
        Path("/data/my 100% file.fits"),
        (Path("a.ply"), Path("b c.ply")),
        "simple",
    )


def test_a_file_saved_on_windows_with_loose_indents_reads_the_same(tmp_path):
    path = tmp_path / "a.ini"
    path.write_bytes(b"\xef\xbb\xbf[Bins]  ; note\r\nEdges=1,2,3\r\n\r\n    COUNT : 7  \r\n")
    assert read_config(path).section("bins", Bins) == Bins((1, 2, 3), 7)


def test_overrides_replace_add_and_unset_keys_and_are_recorded():
    overrides = ["bins.edges=3 4", "bins.count=", "Bins.File=a=b.fits"]
    config = parse_config("[bins]\nedges = 1 2\ncount = 9", overrides)
    expected = Bins((3, 4), file=Path("a=b.fits"))
    assert (
        config.section("bins", Bins) == parse_config(config.text).section("bins", Bins) == expected
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[bin]\nedges = 1 2", r"unknown section \[bin\]. Did you mean bins"),
        ("[map dust]\n", "Did you mean map_dust"),
        ("[DEFAULT]\nedges = 1 2", "unknown section"),
        ("[bins]\nedge = 1 2", "unknown key edge in .* Did you mean edges"),
        ("[bins]\ncount = 2", "edges is missing"),
        ("[bins]\nedges = 1 2\nedges = 3 4", "line 3.*appears twice"),
        ("edges = 1 2", "line 1"),
        ("[bins]\nedges 1 2", "line 2"),
        ("[bins]\nedges = 0,18 0,26", "decimal mark"),
        ("[bins]\nedges = 39,5", "decimal mark"),
        ("[bins]\nedges = 1 nan", "not a number"),
        ("[bins]\nedges = 1\ncount = 2.5", "whole number"),
        ("[bins]\nedges = 1\nspan = 1", "give 2 values"),
        ("[bins]\nedges = 1\nfit = maybe", "T or F"),
        ("[bins]\nedges = 1\nmethod = simpel", "Did you mean simple"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(InputError, match=message):
        bins(text)


def test_limits_and_unions_are_honoured():
    @dataclass(frozen=True)
    class Options:
        size: Annotated[int, Field(ge=1)] = 1
        pivot: float | Literal["auto"] = 1.0

    assert parse_config("[a]\npivot = Auto").section("a", Options).pivot == "auto"
    with pytest.raises(InputError, match=r"size = 0: .* greater than or equal to 1"):
        parse_config("[a]\nsize = 0").section("a", Options)


def test_a_bad_override_or_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"section\.key=value"):
        bins("[bins]\nedges = 1 2", "count=3")
    with pytest.raises(InputError, match="quotes around a value"):
        bins("[bins]\nedges = 1 2", "bins.edges=1", "2")
    with pytest.raises(InputError, match=r"none\.ini: cannot read"):
        read_config(tmp_path / "none.ini")
