import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Give the run an empty cache, in which its workers and subprocesses share CAMB's tables."""
    if "XDG_CACHE_HOME" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="clustercal-cache-")
        config.add_cleanup(folder.cleanup)
        os.environ["XDG_CACHE_HOME"] = folder.name


@pytest.fixture(scope="session")
def public_data():
    folder = os.environ.get("CLUSTERCAL_TEST_DATA", "")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set CLUSTERCAL_TEST_DATA to the folder of public catalogues")
    return Path(folder).resolve()


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A working folder whose pipelines fit w(theta)."""
    from tests.pipelines import init_wtheta

    init_wtheta(folder := tmp_path / "my work")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def default_workspace(tmp_path, monkeypatch):
    """A working folder just as `clustercal init` makes it."""
    from clustercal.workspace import init

    init(folder := tmp_path / "my defaults")
    monkeypatch.chdir(folder)
    return folder
