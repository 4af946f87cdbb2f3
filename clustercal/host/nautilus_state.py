"""Have nautilus save its state whole or not at all.

It rewrites its file in place, so a kill at the wrong moment would leave nothing to resume.
"""

import time
from pathlib import Path

import nautilus

from clustercal.files import atomic_path

_SECONDS_BETWEEN_SAVES = 5.0


class AtomicSampler(nautilus.Sampler):
    """Stands in for nautilus's own sampler."""

    _saved = -float("inf")

    def write(self, filepath: str | Path, overwrite: bool = False) -> None:
        """Save all of the state."""
        with atomic_path(filepath) as scratch:
            super().write(scratch, overwrite=True)
        self._saved = time.monotonic()

    def write_shell_update(self, filepath: str | Path, shell: int) -> None:
        """Save all of the state now and then, in place of a part of it after every batch."""
        if time.monotonic() > self._saved + _SECONDS_BETWEEN_SAVES:
            self.write(filepath)


def save_atomically() -> None:
    """Put `AtomicSampler` where CosmoSIS will find it."""
    nautilus.Sampler = AtomicSampler
