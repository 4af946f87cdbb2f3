"""What every probe gives."""

from clustercal.arrays import FloatArray
from clustercal.parts import Part, Point
from clustercal.selection.population import Clusters


class Probe(Part):
    """One statistic of the clusters."""

    def predict(self, point: Point, clusters: Clusters) -> FloatArray:
        """Return the statistic's mean, with the data's rows on the last axis."""
        raise NotImplementedError
