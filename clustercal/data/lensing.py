"""What weak lensing says of the same clusters."""

from dataclasses import dataclass

from clustercal.arrays import FloatArray


@dataclass(frozen=True, eq=False)
class LensingMasses:
    """Mean masses in bins, as log10(M200m h / Msun). The ranges are indexed [row, end].

    The masses were measured for `omega_m`, and change with it by `slope`.
    """

    z_ranges: FloatArray
    richness_ranges: FloatArray
    log10_mass: FloatArray
    covariance: FloatArray
    omega_m: FloatArray
    slope: FloatArray
