"""Run our stages on many points at once, with no datablock."""

from collections.abc import Callable
from typing import Any

import numpy as np
from cosmosis import LikelihoodPipeline

from clustercal.arrays import FloatArray
from clustercal.cosmology.universe import UnphysicalCosmologyError
from clustercal.host.guards import stages_of

_CHUNK = 32  # Small enough that the work arrays stay in the processor's cache.

Key = tuple[str, str]


class BatchBlock(dict[Key, Any]):
    """The part of a datablock's interface that stages use."""

    def get_double(self, section: str, name: str) -> Any:
        """Return an entry."""
        return self[section, name]

    def put_double(self, section: str, name: str, value: Any) -> None:
        """Store an entry."""
        self[section, name] = value

    def has_value(self, section: str, name: str) -> bool:
        """Say whether an entry exists."""
        return (section, name) in self

    get_double_array_1d = get_double
    put_double_array_1d = put_double_array_nd = put_double


def can_batch(pipeline: LikelihoodPipeline) -> bool:
    """Say whether every module is ours, and takes columns of the varied parameters."""
    stages = stages_of(pipeline)
    scalars = {(each.section, each.name) for stage in stages for each in stage.scalar_parameters}
    varied = {(each.section, each.name) for each in pipeline.varied_params}
    return len(stages) == len(pipeline.modules) and not scalars & varied


def _run_chunk(pipeline: LikelihoodPipeline, points: FloatArray, batched: bool) -> Any:
    """Return the finished block, or None if the one point is ruled out."""
    stages = stages_of(pipeline)
    if len(stages) < len(pipeline.modules):
        return pipeline.run_parameters(points[0])
    block = BatchBlock(
        {(each.section, each.name): float(each.start) for each in pipeline.fixed_params}
    )
    columns = points.T[..., np.newaxis] if batched else points[0].tolist()
    block.update(
        zip(((each.section, each.name) for each in pipeline.varied_params), columns, strict=True)
    )
    try:
        for stage in stages:
            stage.run(block)
    except UnphysicalCosmologyError:
        return None
    return block


def run_points(
    pipeline: LikelihoodPipeline,
    points: FloatArray,
    read: Callable[[Any], list[FloatArray]],
    blank: list[FloatArray],
) -> list[FloatArray]:
    """Return what `read` takes from each point's finished block, or `blank` if it is ruled out."""
    batched = can_batch(pipeline)
    results = [np.full((len(points), *each.shape), each) for each in blank]
    step = _CHUNK if batched else 1
    for start in range(0, len(points), step):
        chunk = slice(start, start + step)
        if (block := _run_chunk(pipeline, points[chunk], batched)) is not None:
            for result, found in zip(results, read(block), strict=True):
                result[chunk] = found
    return results
