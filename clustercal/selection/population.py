"""What every model of the clusters gives, and free biases for the samples that it leaves out."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.data import DataSet, Sample
from clustercal.errors import InputError
from clustercal.halos.bias import HALO_BIAS_MODELS, HaloBiasModel
from clustercal.halos.mass_function import Expansion, own_halo_bias
from clustercal.halos.profiles import CRITICAL_OVERDENSITIES, log_mass_ratio
from clustercal.parameters import free_bias
from clustercal.parts import Context, NoOptions, Part, Point, Value, option
from clustercal.plugins import resolve

OfHalos = Callable[[FloatArray, FloatArray], FloatArray]
# What a user's function of halos may ask for.
HALO_INPUTS = ("mass", "z", "h0", "m200c", "m500c", "e_z", "distance")


def halo_inputs(
    mass: FloatArray, z: FloatArray, h0: Value, expansion: Expansion | None, names: Collection[str]
) -> dict[str, Value]:
    """Return some of `HALO_INPUTS`. The arguments broadcast, and `mass` is M200m in Msun.

    Other masses are those of an NFW halo with the concentration of Duffy et al. (2008).
    """
    inputs = {"mass": mass, "z": z, "h0": h0}
    if expansion is not None:
        inputs |= {"e_z": expansion.rate, "distance": z * expansion.distance_over_z}
        for definition, overdensity in CRITICAL_OVERDENSITIES.items():
            if definition.lower() in names:
                ln_ratio = log_mass_ratio(mass * h0, z, overdensity / expansion.omega_m)
                inputs[definition.lower()] = mass * np.exp(ln_ratio)
    return {name: inputs[name] for name in names}


class StackHalos(NamedTuple):
    """The halos of each lensing stack: their mean M200m in Msun, scatter of ln M and mean bias."""

    mass: FloatArray
    scatter: FloatArray
    bias: FloatArray

    @classmethod
    def of(cls, mass: FloatArray, root_mass: FloatArray, bias: FloatArray) -> "StackHalos":
        """Return the log-normal with these means of M and sqrt(M).

        A profile goes as a power of mass near those two, so higher moments hardly change it.
        """
        return cls(mass, np.sqrt(4 * np.abs(np.log(mass / root_mass**2))), bias)


@dataclass
class Clusters:
    """What the samples are like at a point. The last axis of each array is the sample.

    Attributes
    ----------
    bias
        Large-scale halo bias.
    density
        Clusters per steradian.
    mass
        Mean M200m, in Msun.
    lensing_mass
        Mean M200m in each row of the table of lensing masses, in Msun/h.
    ln_a
        ln of the mean M200m / Msun at the pivot.
    row_factors
        Factors on the first sample's bias in every row of w(theta), then on the second's.
    stacks
        The halos behind each lensing profile, where the data have any.
    abundance
        For unbinned counts: the number of clusters expected, then ln of their density on the grid.
    """

    bias: FloatArray
    density: FloatArray | None = None
    mass: FloatArray | None = None
    lensing_mass: FloatArray | None = None
    ln_a: FloatArray | None = None
    row_factors: FloatArray | None = None
    stacks: StackHalos | None = None
    abundance: FloatArray | None = None


class MassesAt(NamedTuple):
    """ln <M200m / Msun> and the standard deviation of ln M, each indexed [..., z, richness]."""

    ln_mass: FloatArray
    scatter: FloatArray


@dataclass(frozen=True)
class PopulationOptions:
    """The options of any model of bias."""

    free_below: float | None = option(
        None, "Bins that start below this get a free bias; unset, 20 for a count of galaxies"
    )


@dataclass(frozen=True)
class HaloOptions(PopulationOptions):
    """The options of a model that goes through halo masses."""

    halo_bias: str = option(
        "tinker10", f"b(M): {', '.join(HALO_BIAS_MODELS)}, table or my.py:function"
    )
    halo_bias_file: str = option("", "With table: columns nu and bias, or mass_msun, z and bias")


def free_samples(data: DataSet, free_below: float | None = None) -> list[Sample]:
    """Return the samples that reach below a richness, where clusters and halos match poorly."""
    return [x for x in data.samples if not data.proxy.describes(x.richness_range[0], free_below)]


class Population(Part):
    """A model of the samples. Subclasses give `modelled_clusters`."""

    Options: ClassVar[type] = PopulationOptions

    def __init__(self, context: Context, options: Any = None) -> None:
        super().__init__(context, options)
        samples = self.data.samples
        free_below = self.data.proxy.lowest(getattr(self.options, "free_below", np.inf))
        names = [sample.name for sample in free_samples(self.data, free_below)]
        self.free = tuple(map(free_bias, names))
        self.parameters = (*self.free, *self.parameters)
        self.is_free = np.array([sample.name in names for sample in samples])
        self.modelled = [sample for sample in samples if sample.name not in names]
        if not self.modelled and free_below < np.inf:
            raise InputError(
                f"Every richness bin starts below free_below = {free_below:g}, so the model would "
                "describe none of them. Lower free_below. For SZ or X-ray clusters, measure with "
                "[clusters] selection = gas, and run `clustercal init DIR --data FILE`."
            )
        places = np.eye(len(samples))
        self._place_free, self._place_modelled = places[self.is_free], places[~self.is_free]

    def modelled_clusters(self, point: Point) -> Clusters:
        """Return `clusters`, with the biases of the `modelled` samples alone."""
        raise NotImplementedError

    def clusters(self, point: Point) -> Clusters:
        """Return the properties of all samples, free and modelled, in the data's order."""
        found = self.modelled_clusters(point)
        if self.free:
            found.bias = found.bias @ self._place_modelled
            for value, place in zip(point.each(self.free), self._place_free, strict=True):
                found.bias = found.bias + value * place
        return found


class FreeBias(Population):
    """One bias per sample: Baxter et al. (2016), Table 2."""

    Options = NoOptions

    def modelled_clusters(self, point: Point) -> Clusters:
        """Return no samples."""
        return Clusters(np.empty(0))


class HaloPopulation(Population):
    """A model that gives clusters their masses. `halo_bias` replaces the b(M) of the options."""

    Options = HaloOptions

    def __init__(
        self, context: Context, options: Any = None, halo_bias: HaloBiasModel | None = None
    ) -> None:
        super().__init__(context, options)
        self.halo_bias: HaloBiasModel = halo_bias or resolve(
            HALO_BIAS_MODELS, self.options.halo_bias, "halo_bias", own_halo_bias
        )

    def mean(self, point: Point, function: OfHalos) -> FloatArray:
        """Return the mean of a function over the halos of each modelled sample: [value, sample].

        The function takes M200m in Msun and z, each indexed [halo], and returns [value, halo].
        This is for one point, not a batch.
        """
        raise NotImplementedError

    def masses(self, point: Point, richness: FloatArray, z: FloatArray) -> MassesAt:
        """Return the masses of clusters on a grid of richness and redshift."""
        raise NotImplementedError
