import re
from dataclasses import MISSING, fields

import pytest
from astropy.io import fits

from clustercal.catalogs.conditions import Condition
from clustercal.catalogs.footprint import Region
from clustercal.config import parse_config
from clustercal.files import shipped_root
from clustercal.measure.settings import SECTIONS

DOCS = shipped_root() / "docs"
KINDS = SECTIONS | {"condition_NAME": Condition, "subregion_NAME": Region}


def documented():
    _, *parts = re.split(r"(?m)^## \[(\w+)\]$", (DOCS / "measurement_config.md").read_text())
    rows = (re.findall(r"(?m)^\| `(\w+)` \| ?`?([^|`]*?)`? \|", text) for text in parts[1::2])
    return dict(zip(parts[::2], map(dict, rows), strict=True))


def test_the_config_page_has_every_section():
    assert documented().keys() == KINDS.keys()


@pytest.mark.parametrize("section", KINDS)
def test_the_config_page_has_every_key_with_its_default(section):
    listed, kind = documented()[section], KINDS[section]
    defaults = {field.name: field.default for field in fields(kind)}
    assert listed.keys() == defaults.keys()
    for key, text in listed.items():
        if text == "required":
            assert defaults[key] is MISSING
        elif not text:
            assert defaults[key] in (None, "", ())
        else:
            required = "".join(f"{each} = 1 2\n" for each in listed if listed[each] == "required")
            stated = parse_config(f"[own]\n{required}{key} = {text}").section("own", kind)
            assert getattr(stated, key) == defaults[key]


def test_the_formats_page_names_every_extension_of_the_shipped_vector():
    page = (DOCS / "file_formats.md").read_text()
    with fits.open(shipped_root() / "data" / "sdss_dr8_ngc.fits") as hdus:
        assert [hdu.name for hdu in hdus[1:] if f"`{hdu.header['EXTNAME']}`" not in page] == []
