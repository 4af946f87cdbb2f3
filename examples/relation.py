"""A richness-mass relation of your own: it bends, and its scatter changes with mass.

Put this in the pipeline:

    [richness_mass]
    richness_model = examples/relation.py:curved

and this in the values file, in place of [richness_mass]. A priors file takes the same names.

    [richness_model]
    ln_amplitude = 3.0  4.0  5.5
    mass_slope = 0.4  0.75  1.3
    z_slope = -4.0  0.0  4.0
    curvature = -0.05  0.0  0.05
    scatter = 0.05  0.2  0.5
    scatter_slope = -0.3  0.0  0.3
"""

import numpy as np

from clustercal import OwnParameter

PIVOT_MASS = 5e14  # Msun / h
PIVOT_Z = 0.45


def curved(
    mass,
    z,
    h0,
    ln_amplitude=OwnParameter("ln λ₀"),
    mass_slope=OwnParameter("A(M)", limits=(0.1, 2)),
    z_slope=OwnParameter("B(z)"),
    curvature=OwnParameter("κ"),
    scatter=OwnParameter("σ(ln λ)", limits=(0, 1.5)),
    scatter_slope=OwnParameter("q"),
):
    """Return the mean and the standard deviation of ln(richness), at M200m in Msun."""
    x = np.log(mass * h0 / PIVOT_MASS)
    evolution = z_slope * np.log((1 + z) / (1 + PIVOT_Z))
    mean = ln_amplitude + mass_slope * x + curvature * x**2 + evolution

    # All of the scatter is yours to give, so add that of counting the satellite galaxies.
    richness = np.exp(mean)
    poisson_variance = np.maximum(richness - 1, 0) / richness**2
    # The trend levels off, or else the countless small halos would scatter into the sample.
    intrinsic = scatter * np.exp(scatter_slope * np.tanh(x))
    return mean, np.sqrt(intrinsic**2 + poisson_variance)
