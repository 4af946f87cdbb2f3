"""What the parts of a model share: the point that they evaluate, and the data and ranges."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from clustercal.arrays import Arrays, FloatArray
from clustercal.cosmology.camb import camb_universe, stored_universe
from clustercal.cosmology.prior_box import PriorBox
from clustercal.cosmology.surrogate import Surrogates, train_surrogate
from clustercal.cosmology.universe import Cosmologies, Cosmology, Universe
from clustercal.data import DataSet
from clustercal.errors import InputError
from clustercal.parameters import COSMOLOGY, COSMOLOGY_SECTION, TAU, Parameter

# A float, or a column of shape (points, 1) to evaluate many points at once.
Value = float | FloatArray
Ranges = Mapping[str, tuple[float, float]]
Result = TypeVar("Result")


def with_axes(*values: Value, count: int = 1) -> list[FloatArray]:
    """Give each value `count` more axes at its end, so that it broadcasts against a grid."""
    index = (..., *[np.newaxis] * count)
    return [np.asarray(each)[index] for each in values]


class Point(NamedTuple):
    """Parameters by ``section.name``, and a cosmology: one for the batch, or `Cosmologies`."""

    values: Mapping[str, Value]
    cosmology: Cosmology | Universe = Cosmology()

    def get(self, parameter: Parameter) -> Value:
        """Return a parameter's value, or else its default."""
        return self.values.get(parameter.key, parameter.default)

    def each(self, parameters: Iterable[Parameter]) -> list[Any]:
        """Return `get` of several parameters."""
        values = self.values
        return [values.get(each.key, each.default) for each in parameters]

    @property
    def is_batch(self) -> bool:
        """Whether this is many points."""
        return isinstance(self.cosmology, Cosmologies) or any(
            isinstance(each, np.ndarray) for each in self.values.values()
        )

    def has(self, parameter: Parameter) -> bool:
        """Say whether a parameter is given."""
        return parameter.key in self.values


@dataclass(frozen=True, eq=False)
class Context:
    """The data that a model describes, the ranges of its parameters, and how CAMB is run.

    `tolerance` is the relative error in clustering that these data can bear.
    """

    data: DataSet
    ranges: Ranges
    z_max: float
    k_max: float
    total_matter: bool
    use_surrogate: bool
    tolerance: float
    surrogates: Surrogates = field(default_factory=Surrogates)

    def range_of(self, parameter: Parameter) -> tuple[float, float]:
        """Return the least and greatest value that a parameter will take."""
        return self.ranges.get(parameter.key, (parameter.default, parameter.default))

    def within_range(self, point: Point, parameter: Parameter) -> Value:
        """Return the value of a parameter over whose range a part has made its tables."""
        value, (low, high) = point.get(parameter), self.range_of(parameter)
        ends = (value, value) if isinstance(value, float) else (value.min(), value.max())
        if ends[0] < low or ends[1] > high:
            raise InputError(
                f"{parameter.key} lies outside {low:g} to {high:g}, for which the model was set "
                "up. Give its range in the values file, or in the ranges of Model."
            )
        return value

    @property
    def cosmology_limits(self) -> tuple[tuple[str, float, float], ...]:
        """The range of each given parameter on which distances or spectra depend."""
        given = {each.name: self.range_of(each) for each in COSMOLOGY if each.key in self.ranges}
        return tuple((name, *given[name]) for name in vars(Cosmology()) if name in given)

    @property
    def cosmology_varies(self) -> bool:
        """Whether any cosmological parameter is varied, under any of its names."""
        varied = (key for key, (low, high) in self.ranges.items() if high > low)
        return any(key.startswith(f"{COSMOLOGY_SECTION}.") and key != TAU.key for key in varied)

    @property
    def is_emulated(self) -> bool:
        """Whether surrogates stand in for CAMB."""
        return self.use_surrogate and self.cosmology_varies

    def box(self, z_max: float = 0.0) -> PriorBox:
        """Return the cosmologies allowed, with tables that reach the samples and `z_max`."""
        # Rounded up, so that all parts, and similar data, share their CAMB runs.
        z_max = math.ceil(10 * max(self.z_max, z_max)) / 10
        return PriorBox(self.cosmology_limits, z_max, self.k_max, self.total_matter)

    def per_cosmology(
        self,
        name: str,
        compute: Callable[[Universe], Arrays],
        finish: Callable[[Arrays], Result],
        *,
        z_max: float = 0.0,
        tolerance: float | Mapping[str, float] | None = None,
        signed: Collection[str] | bool = (),
        batched: bool = False,
        sources: tuple[str, ...] = (),
    ) -> Callable[[Cosmology | Universe], Result]:
        """Return ``finish(compute(universe))`` as a cached function of the cosmology.

        Parameters
        ----------
        name
            Names the work in messages.
        compute
            Gives named arrays of fixed shapes, smooth in cosmology. The surrogate stands in for it.
        z_max
            Extends the tables beyond the samples' redshifts.
        tolerance
            The relative error allowed to the surrogate, for all arrays or for each.
        signed
            The arrays whose entries can come near zero, or True for all. Their errors are relative
            to their rms.
        batched
            Whether `finish`, and all that uses its result, can take a first axis of points.
        sources
            The digests of any user's files that `compute` calls, for the key of the disk cache.
        """
        box, surrogates, emulated = self.box(z_max), self.surrogates, self.is_emulated
        allowed = self.tolerance if tolerance is None else tolerance
        fixed = Cosmology(**{key: low for key, low, _ in box.limits})

        @lru_cache(maxsize=2 if emulated else 8)
        def evaluate(cosmology: Cosmology | Universe) -> Result:
            if isinstance(cosmology, Universe):
                return finish(compute(cosmology))
            if surrogates.bypassed:
                return finish(compute(surrogates.bypassed(cosmology)))
            if not emulated:
                # A chain's own cosmologies would fill the disk, and never be asked for again.
                run = stored_universe if cosmology == fixed else camb_universe
                return finish(compute(run(cosmology, box.z_max, self.k_max, self.total_matter)))
            position = _position(cosmology, self._any_box)
            # Training waits for the first point, by when the pipeline's files have been checked.
            if name not in surrogates:
                known = surrogates.known.setdefault(name, {})
                surrogates[name] = train_surrogate(
                    box, compute, allowed, signed, name, surrogates.focus, known, sources
                )
            return finish(surrogates[name](position))

        surrogates.forget.append(evaluate.cache_clear)
        surrogates.z_max = max(surrogates.z_max, box.z_max)
        surrogates.take_batches &= batched
        return evaluate

    @cached_property
    def _any_box(self) -> PriorBox:
        return self.box()


@lru_cache(maxsize=1)
def _position(cosmology: Cosmology, box: PriorBox) -> FloatArray:
    """Place a point once for all parts."""
    return box.position(cosmology)


def option(default: Any, meaning: str) -> Any:
    """Declare a field of a dataclass of options, with its line in the reference."""
    return field(default=default, metadata={"meaning": meaning})


@dataclass(frozen=True)
class NoOptions:
    """The options of a part that has none."""


class Part:
    """A population of clusters or a probe of them, set up for one data set.

    `Options` is the dataclass of its settings, and `parameters` lists all that it may read.
    """

    Options: ClassVar[type] = NoOptions
    parameters: tuple[Parameter, ...] = ()

    def __init__(self, context: Context, options: Any = None) -> None:
        self.context, self.data = context, context.data
        self.options = self.Options() if options is None else options
