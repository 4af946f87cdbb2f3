"""The code blocks and config keys of the manual of version 0.1.0. Never edit manual.json."""

import json
from pathlib import Path

_MANUAL = json.loads(Path(__file__).with_name("manual.json").read_text())
KEYS = _MANUAL["keys"]
PAGES = list(_MANUAL["examples"])


def blocks(page, language):
    found = _MANUAL["examples"][page]
    return ["\n".join(each["lines"]) + "\n" for each in found if each["language"] == language]
