"""Mean masses in bins, as weak lensing would infer them."""

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.errors import InputError
from clustercal.parts import Point
from clustercal.probes.probe import Probe
from clustercal.selection.population import Clusters


class LensingMassProbe(Probe):
    """Predicts log10(M200m h / Msun), in the cosmology that the table of masses assumed."""

    def predict(self, point: Point, clusters: Clusters) -> FloatArray:
        """Return the mass in each row of the table."""
        table, mass = self.data.lensing_masses, clusters.lensing_mass
        if table is None or mass is None:
            raise InputError(
                "Lensing masses need [clustercal] lensing_file and the richness_mass model."
            )
        shift = table.slope * (point.cosmology.omega_m - table.omega_m)
        return np.log10(np.maximum(mass, 1.0)) - shift
