import shutil
from pathlib import Path

import pytest

from clustercal.files import shipped_root


@pytest.fixture
def released_folder(tmp_path, monkeypatch):
    """The working folder that `clustercal init` of version 0.1.0 made. Never edit work/."""
    folder = shutil.copytree(Path(__file__).with_name("work"), tmp_path / "work")
    common = folder / "pipelines/common.ini"
    common.write_text(common.read_text().replace("root = .", f"root = {shipped_root()}"))
    monkeypatch.chdir(folder)
    return folder
