"""The mass proxy: the observable that ranks the clusters. The code calls any of them richness."""

import math
import re
from dataclasses import dataclass

import numpy as np

from clustercal.arrays import BoolArray, FloatArray

# The pivots of Baxter et al. (2016), which are central for SDSS redMaPPer.
PIVOT_RICHNESS = 35.0
PIVOT_Z = 0.25
# Below this many galaxies, clusters and halos match poorly.
POOR_RICHNESS = 20.0
# Pivots that differ by more than this factor are in different units.
_SAME_UNIT = 5.0


@dataclass(frozen=True)
class Proxy:
    """What the observable is, and where its relations are pinned. The defaults suit redMaPPer.

    Attributes
    ----------
    pivot, pivot_z
        The observable, in its own unit, and the redshift at which amplitudes are quoted.
    selection
        optical, or gas for SZ and X-ray samples.
    label
        Its name. Empty for the usual richness.
    counts_galaxies
        Whether it is a number of galaxies, and so has a natural unit and Poisson scatter.
    """

    pivot: float = PIVOT_RICHNESS
    pivot_z: float = PIVOT_Z
    selection: str = "optical"
    label: str = ""
    counts_galaxies: bool = True

    @property
    def is_optical(self) -> bool:
        """Whether the finder sees galaxies in projection."""
        return self.selection == "optical"

    @property
    def name(self) -> str:
        """What a sentence calls it."""
        return self.symbol if self.label else "richness"

    @property
    def symbol(self) -> str:
        """Its label as plain text, such as M500c for ``M_{500c}``."""
        return re.sub(r"_\{(\w+)\}", r"\1", self.label) or "λ"

    @property
    def unit(self) -> float:
        """The amount that stands for one galaxy, in formulas made for a richness."""
        return 1.0 if self.counts_galaxies else self.pivot / PIVOT_RICHNESS

    def lowest(self, given: float | None) -> float:
        """Return the least value that a model describes: as `given`, or else the usual one."""
        return POOR_RICHNESS * self.counts_galaxies if given is None else given

    def describes(self, edge: float, given: float | None) -> bool:
        """Say whether a bin starts at or above `lowest`. Whole numbers record 20 as 19.5."""
        rounded = math.floor(edge + 0.5) if self.counts_galaxies and edge > 0 else edge
        return max(edge, rounded) >= self.lowest(given)

    def is_same(self, other: "Proxy") -> bool:
        """Say whether another survey has this observable in this unit, whatever its pivot."""
        kinds = {(x.selection, x.label.lower(), x.counts_galaxies) for x in (self, other)}
        return len(kinds) == 1 and 1 / _SAME_UNIT < self.unit / other.unit < _SAME_UNIT


RICHNESS = Proxy()


def pivot_coordinates(richness: FloatArray | float, z: FloatArray | float) -> FloatArray:
    """Return ln(richness) and ln(1 + z), in which relations are linear, on a last axis."""
    return np.stack(np.broadcast_arrays(np.log(richness), np.log1p(z)), axis=-1)


def is_central(
    pivot: tuple[float, float], clusters: FloatArray, weight: FloatArray | None = None
) -> BoolArray:
    """Say whether a pivot's richness, and its redshift, lie within one sigma of the clusters' mean.

    Further out, the error of a slope adds more to that of the mass than the amplitude's does.
    `clusters` are their `pivot_coordinates`.
    """
    mean = np.average(clusters, axis=0, weights=weight)
    variance = np.average((clusters - mean) ** 2, axis=0, weights=weight)
    return (pivot_coordinates(*pivot) - mean) ** 2 <= variance
