"""The interface that pair counters share."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, Protocol

from clustercal.arrays import FloatArray
from clustercal.counting.jackknife import PatchSums
from clustercal.counting.points import Points
from clustercal.counting.workers import Workers
from clustercal.errors import InputError, suggest

ENGINES = {"fast": "fast_engine", "treecorr": "treecorr_engine"}


class Patched(Protocol):
    """Points divided among the patches, in whatever form their engine needs."""

    @property
    def weight(self) -> FloatArray:
        """The sum of the weights in each patch."""

    @property
    def squared_weight(self) -> FloatArray:
        """The sum of the squared weights in each patch."""


class Engine(Protocol):
    """A module that counts pairs."""

    def prepare(self, points: Points, centres: FloatArray, workers: Workers) -> Patched:
        """Divide points among the patches."""

    def count(
        self, a: Any, b: Any, edges: FloatArray, workers: Workers, advance: Callable[[float], Any]
    ) -> PatchSums:
        """Count ordered pairs of prepared points in the bins [low, high), in radians.

        When `a` is `b`, each pair counts twice. `advance` is told each fraction of the work done.
        """


def load_engine(name: str) -> Engine:
    """Import the engine that the user named."""
    if name not in ENGINES:
        raise InputError(f"[counting] engine = {name} is unknown. {suggest(name, ENGINES)}")
    return import_module(f"clustercal.counting.{ENGINES[name]}")
