"""Put the CosmoSIS modules, ini files and shipped data into the wheel, as ``clustercal/share``."""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

SHARED_FOLDERS = ("modules", "pipelines", "values", "priors", "measurement", "data", "examples")


class BuildWithSharedFolders(build_py):
    """The usual build, plus the folders that users read and copy."""

    def run(self) -> None:
        """Build the package, then copy the folders into it."""
        super().run()
        if self.editable_mode:
            return
        share = Path(self.build_lib, "clustercal", "share")
        shutil.rmtree(share, ignore_errors=True)
        for folder in SHARED_FOLDERS:
            shutil.copytree(folder, share / folder, ignore=shutil.ignore_patterns("__pycache__"))


setup(cmdclass={"build_py": BuildWithSharedFolders})
