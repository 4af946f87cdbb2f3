"""A statistic of your own: the mean Sunyaev-Zel'dovich signal Y500 of each sample.

To measure it from the catalogue's column Y500, in arcmin^2, add to the measurement's config:

    [own]
    statistics = examples/compton_y.py:ComptonY

To fit it, add statistic_like to the end of the pipeline's modules, with:

    [statistic_like]
    statistic = examples/compton_y.py:ComptonY

and put this in the values file. A priors file takes the same names.

    [compton_y]
    mass_bias = 0.4  0.8  1.3
    slope = 1.4  1.78  2.1
"""

import numpy as np

from clustercal import OwnParameter, StackedStatistic

ARCMIN_PER_RADIAN = 10800 / np.pi


class ComptonY(StackedStatistic):
    """Y500, the Compton parameter integrated over a sphere of radius R500c."""

    name = "compton_y"
    label = "Y500 [arcmin²]"
    columns = ("Y500",)

    def of_halo(
        self,
        m500c,
        z,
        e_z,
        distance,
        h0,
        mass_bias=OwnParameter("1 − b", limits=(0.1, 3), default=0.8),
        slope=OwnParameter("α(Y)", limits=(1, 2.5), default=1.78),
    ):
        """Return the mean Y500 of halos of mass M500c in Msun, in arcmin^2.

        Arnaud et al. (2010), Eqs. 25 to 27, whose hydrostatic masses are (1 - b) M500c:
        Y500 D_A^2 = 0.6145 x 2.925e-5 E(z)^(2/3) (M h70 / 3e14 Msun)^slope Mpc^2 / h70.
        """
        h70, angular_distance = h0 / 0.7, distance / (1 + z)
        mass = mass_bias * m500c * h70 / 3e14
        square_mpc = 0.6145 * 2.925e-5 / h70 * e_z ** (2 / 3) * mass**slope
        return square_mpc * (ARCMIN_PER_RADIAN / angular_distance) ** 2
