"""Run the stages on many points at once, and refuse stages and parameters that do not agree."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from clustercal.arrays import FloatArray, IntArray
from clustercal.cosmology.prior_box import progress
from clustercal.cosmology.universe import Cosmologies, Cosmology, UnphysicalCosmologyError
from clustercal.errors import InputError
from clustercal.inference.block import Block, Key
from clustercal.inference.stages import Setup, Stage
from clustercal.parameters import COSMOLOGY, COSMOLOGY_SECTION
from clustercal.statistics.base import statistics_among

_CHUNK = 64  # points; few enough that the work arrays stay in the processor's cache
_MANY_POINTS = 1000  # For fewer, even a hidden progress bar would be a measurable cost.
_LARGEST_KEPT_BYTES = 32_000_000  # glibc raises its threshold for returning memory no further
_COSMOLOGY = {(COSMOLOGY_SECTION, name) for name in vars(Cosmology())}


@dataclass(eq=False)
class Evaluator:
    """Turns points into finished blocks.

    Attributes
    ----------
    setups
        One for each survey.
    fixed, varied
        The values of the fixed parameters, and the names of the others in a point's order.
    run_others
        Runs one point through a pipeline that has other people's modules beside our `stages`. It
        returns the block, or None if the point is ruled out.
    finish_batch
        Is given if our stages take nothing from those modules. It runs them on each of so many
        points of our stages' block, and adds the entries that are wanted. It returns False if the
        points must go through `run_others` instead.
    """

    setups: Sequence[Setup]
    stages: Sequence[Stage]
    fixed: dict[Key, float]
    varied: Sequence[Key]
    run_others: Callable[[FloatArray], Any] | None = None
    finish_batch: Callable[[Block, int, Sequence[Key]], bool] | None = None

    def __post_init__(self) -> None:
        # Once it has freed so large a block, glibc keeps a batch's arrays for the next batch.
        # Taking them from the system each time costs an eighth of a joint fit.
        np.empty(_LARGEST_KEPT_BYTES, np.uint8)

    @cached_property
    def _unbatched(self) -> set[Key]:
        """The varied parameters that cannot be columns without a surrogate: the cosmology."""
        is_used = any(stage.uses_cosmology for stage in self.stages)
        return {(each.section, each.name) for each in COSMOLOGY if is_used} & set(self.varied)

    def _takes_cosmologies(self) -> bool:
        contexts = [each.model.context for each in self.setups]
        return all(
            each.is_emulated and each.surrogates.take_batches and not each.surrogates.bypassed
            for each in contexts
        ) and all(each.takes_cosmologies or not each.uses_cosmology for each in self.stages)

    def can_batch(self, cosmologies: bool = False) -> bool:
        """Say whether our stages take columns of the varied parameters, and other modules let them.

        With `cosmologies`, the caller too can take a batch in which the cosmology differs.
        """
        if cosmologies and self._takes_cosmologies():
            return self._unbatched <= _COSMOLOGY and bool(self.finish_batch or not self.run_others)
        return not (self._unbatched or self.run_others)

    def _possible(self, points: FloatArray) -> IntArray:
        """Return which points describe a universe, since one that does not would spoil a batch."""
        values = self.fixed | dict(zip(self.varied, points.T, strict=True))
        cosmologies = Cosmologies(**{key[1]: values[key] for key in _COSMOLOGY & values.keys()})
        return np.flatnonzero(np.broadcast_to(cosmologies.is_physical, len(points)))

    def run(self, points: FloatArray) -> Any:
        """Return a point's finished block, or our stages' for a batch; None if it is ruled out."""
        if self.run_others and points.ndim == 1:
            return self.run_others(points)
        columns = points.T[..., np.newaxis] if points.ndim == 2 else points.tolist()
        block = Block(self.fixed)
        block.update(zip(self.varied, columns, strict=True))
        try:
            for stage in self.stages:
                stage.run(block)
        except UnphysicalCosmologyError:
            return None
        return block

    def collect(
        self,
        points: FloatArray,
        read: Callable[[Any], list[FloatArray]],
        blank: list[FloatArray],
        keys: Sequence[Key] = (),
    ) -> list[FloatArray]:
        """Return what `read` takes from each point's block, or `blank` where it is ruled out.

        If it only looks up some `keys`, a batch may hold several cosmologies.
        """
        batched = self.can_batch(cosmologies=bool(keys))
        varies = batched and self.setups[0].model.context.is_emulated
        rows = self._possible(points) if varies else np.arange(len(points))
        results = [np.full((len(points), *each.shape), each) for each in blank]

        def store(block: Any, chunk: IntArray) -> None:
            for result, found in zip(results, read(block), strict=True):
                result[chunk] = np.reshape(found, (-1, *result.shape[1:]))

        starts = range(0, len(rows), _CHUNK)
        for start in progress(starts, "Batches", delay=5) if len(rows) > _MANY_POINTS else starts:
            chunk = rows[start : start + _CHUNK]
            block = self.run(points[chunk]) if batched else None
            if block and (not self.finish_batch or self.finish_batch(block, len(chunk), keys)):
                store(block, chunk)
                continue
            for row in chunk:
                if (block := self.run(points[row])) is not None:
                    store(block, np.array([row]))
        return results


def check_ranges(stages: Sequence[Stage], given: Mapping[Key, Sequence[float]]) -> None:
    """Refuse a minimum, start and maximum that are out of order, or beyond the model's limits."""
    known = [each for stage in stages for each in stage.parameters]
    known += COSMOLOGY if any(stage.uses_cosmology for stage in stages) else ()
    meanings = {(each.section, each.name): each for each in known}
    for (section, name), (low, start, high) in given.items():
        where = f"[{section}] {name}"
        if not low <= start <= high:
            raise InputError(
                f"{where} starts at {start:g}, outside its range of {low:g} to {high:g}. "
                "Write the three values as: minimum start maximum."
            )
        meaning = meanings.get((section, name))
        if meaning and not meaning.limits[0] <= low <= high <= meaning.limits[1]:
            least, most = meaning.limits
            raise InputError(
                f"{where} reaches {low if low < least else high:g}, but the model takes "
                f"{least:g} to {most:g}. For example: {name} = {meaning.usual}"
            )


def refuse_double_counting(likelihoods: Collection[str]) -> None:
    """Refuse likelihoods that measure the same thing, since their covariance is taken as zero."""
    measures = {name: kind.measures for name, kind in statistics_among(likelihoods).items()}
    if len(fitted := sorted(name for name in measures if measures[name] == "clustering")) > 1:
        raise InputError(
            f"The likelihoods {' and '.join(fitted)} measure the same pairs of clusters, so "
            "together they would count them twice. Keep one."
        )
    if list(measures.values()).count("lensing") > 1:
        raise InputError("Lensing masses and profiles measure the same shear. Keep one.")
