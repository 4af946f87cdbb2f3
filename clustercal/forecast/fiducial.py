"""The cosmology of a planned survey, in the parameters of Wu, Rozo & Wechsler (2008).

The paper's is flat, with constant w and no massive neutrinos. There P(k, z) = P(k) D(z)^2, and dark
energy changes only D and the distances, which have closed forms. So five runs of CAMB give the
whole neighbourhood of a fiducial model.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.polynomial.legendre import leggauss
from numpy.typing import ArrayLike
from scipy.special import hyp2f1

from clustercal.arrays import Arrays, FloatArray
from clustercal.cache import cached_arrays
from clustercal.cosmology.camb import camb_universe
from clustercal.cosmology.prior_box import progress
from clustercal.cosmology.universe import HUBBLE_DISTANCE, Cosmology
from clustercal.halos.variance import mass_variance, sigma_8

SHAPE = ("n_s", "ln_omega_b_h2", "ln_omega_m_h2")
PIVOT_WAVENUMBER = 0.05  # 1 / Mpc
SHAPE_STEP = 0.02
LN_MASS = np.arange(8.0, 38.0, 0.025)
WAVENUMBERS = np.geomspace(1e-6, 100.0, 1500)

_NODES, _WEIGHTS = leggauss(16)


@dataclass(frozen=True)
class Fiducial:
    """The six parameters of the paper's Table 2, and two more that are None unless given."""

    omega_de: float
    w: float
    ln_delta_zeta: float
    n_s: float
    ln_omega_b_h2: float
    ln_omega_m_h2: float
    wa: float | None = None
    mnu: float | None = None

    @property
    def h0(self) -> float:
        """The Hubble constant over 100 km/s/Mpc."""
        return float(np.sqrt(np.exp(self.ln_omega_m_h2) / (1 - self.omega_de)))

    @property
    def values(self) -> dict[str, float]:
        """The parameters that are given."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def moved(self, name: str, change: float) -> "Fiducial":
        """Return the model with a change added to one parameter."""
        return replace(self, **{name: getattr(self, name) + change})

    def cosmology(self) -> Cosmology:
        """Return the same model in the parameters that the rest of the suite uses."""
        return Cosmology(
            omega_m=1 - self.omega_de,
            h0=self.h0,
            omega_b=float(np.exp(self.ln_omega_b_h2)) / self.h0**2,
            n_s=self.n_s,
            a_s=float(np.exp(2 * self.ln_delta_zeta)),
            mnu=self.mnu or 0.0,
            w=self.w,
            wa=self.wa or 0.0,
        )

    def _dark_energy_ratio(self, z: ArrayLike) -> FloatArray:
        return self.omega_de / (1 - self.omega_de) * np.add(1, z) ** (3 * self.w)

    def distance_slope(self, z: FloatArray) -> FloatArray:
        """Return d chi / dz = c / H(z), without radiation."""
        matter = np.exp(self.ln_omega_m_h2) * (1 + z) ** 3
        return HUBBLE_DISTANCE / np.sqrt(matter * (1 + self._dark_energy_ratio(z)))

    def distance(self, z: FloatArray) -> FloatArray:
        """Return the comoving distance."""
        return z / 2 * (self.distance_slope(np.outer(z, (_NODES + 1) / 2)) @ _WEIGHTS)

    def growth(self, z: ArrayLike) -> FloatArray:
        """Return the linear growth factor, which is 1 / (1 + z) while matter dominates."""
        a, b, c = -1 / (3 * self.w), (self.w - 1) / (2 * self.w), 1 - 5 / (6 * self.w)
        return hyp2f1(a, b, c, -self._dark_energy_ratio(z)) / np.add(1, z)


def _run_camb(fiducial: Fiducial, step: float) -> Arrays:
    z_max = 0.1
    centre = camb_universe(fiducial.cosmology(), z_max)
    universes = [centre] + [
        replace(centre, linear=centre.linear * (centre.k / PIVOT_WAVENUMBER) ** tilt)
        for tilt in (step, -step)
    ]
    moved = [fiducial.moved(name, change) for name in SHAPE[1:] for change in (step, -step)]
    universes += [camb_universe(moved[i].cosmology(), z_max) for i in progress(range(4), "CAMB")]
    return {
        "ln_sigma": np.log([mass_variance(each).sigma(LN_MASS, 0.0) for each in universes]),
        "slope": np.array([mass_variance(each).slope(LN_MASS, 0.0) for each in universes]),
        "power": np.vstack([each.power(WAVENUMBERS, np.zeros(1)) for each in universes]),
        "sigma_8": np.array(sigma_8(centre)),
    }


@lru_cache(maxsize=16)
def camb_spectra(fiducial: Fiducial, step: float = SHAPE_STEP) -> Arrays:
    """Return today's ``ln_sigma`` and ``slope`` on `LN_MASS`, and ``power`` on `WAVENUMBERS`.

    Row 0 is the fiducial model. Then come steps up and down in each parameter of `SHAPE`.
    """
    inputs = (fiducial, fiducial.cosmology(), step, LN_MASS, WAVENUMBERS)
    return cached_arrays("forecast", inputs, lambda: _run_camb(fiducial, step))
