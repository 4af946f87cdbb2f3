r"""Mass functions of your own: a fit in sigma, and one that needs the whole cosmology.

    cosmosis pipelines/selection_bias.ini \
        -p richness_mass.mass_function=examples/mass_function.py:bocquet16

Masses are M200m in Msun and lengths are comoving Mpc, with no h. See docs/python.md.
"""

import numpy as np


def bocquet16(sigma, z):
    """Return the multiplicity f(sigma) of Bocquet et al. (2016), for M200m with baryons."""
    amplitude = 0.228 * (1 + z) ** 0.285
    a = 2.15 * (1 + z) ** -0.058
    b = 1.69 * (1 + z) ** -0.366
    c = 1.30 * (1 + z) ** -0.045
    return amplitude * ((sigma / b) ** -a + 1) * np.exp(-c / sigma**2)


def emulator(mass, z, cosmology, sigma, slope):
    """Return dn / d ln M per Mpc^3, since the first argument is the mass.

    A real emulator takes only `mass`, `z` and `cosmology`. The fit above stands in for one here,
    in the units that emulators mostly use, to show the conversions.
    """
    h = cosmology.h0
    mass_over_h = mass * h  # Msun / h
    mean_density = 2.77536627e11 * (cosmology.omega_m - cosmology.omega_nu)  # h^2 Msun / Mpc^3
    per_volume = bocquet16(sigma, z) * mean_density / mass_over_h * -slope  # (h / Mpc)^3
    return per_volume * h**3


# It is asked only for these masses. Beyond them its ratio to Tinker et al. (2008) is held constant.
emulator.mass_range = (1e12, 1e16)
