"""Cosmological parameters, and the distances and power spectra that follow from them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use
from numpy.typing import ArrayLike

from clustercal import parameters
from clustercal.arrays import Arrays, FloatArray
from clustercal.errors import InputError

CRITICAL_DENSITY = 2.77536627e11  # Msun / Mpc^3, for h = 1
HUBBLE_DISTANCE = 2997.92458  # Mpc, for h = 1
SPEED_OF_LIGHT = 100 * HUBBLE_DISTANCE  # km/s
GROWTH_WAVENUMBER = 0.1  # 1 / Mpc; neutrinos make growth depend slightly on scale
DEFAULT_K_MAX = 10.0  # 1 / Mpc; enough for Halofit and for sigma(M) of groups and clusters
PRIMORDIAL = ("a_s", "sigma_8", "n_s")


@dataclass(frozen=True)
class Cosmology:
    """A flat cosmology; by default that of Baxter et al. (2016), section 8.

    `omega_m` includes the massive neutrinos, which share `mnu` eV equally. `sigma_8`, of total
    matter, replaces `a_s` where it is given.
    """

    omega_m: float = parameters.OMEGA_M.default
    h0: float = parameters.H0.default
    omega_b: float = parameters.OMEGA_B.default
    n_s: float = parameters.N_S.default
    a_s: float = parameters.A_S.default
    sigma_8: float | None = None
    mnu: float = parameters.MNU.default
    w: float = parameters.W.default
    wa: float = parameters.WA.default
    nnu: float = parameters.NNU.default
    num_massive_neutrinos: float = parameters.MASSIVE_NEUTRINOS.default

    @classmethod
    def of(cls, values: Mapping[str, float]) -> "Cosmology":
        """Return the cosmology of the parameters in a values file, by name."""
        values = dict(values)
        values.pop("tau", None)  # Reionisation leaves the matter spectrum alone.
        require_flat(values.pop("omega_k", 0.0))
        if "a_s" in values and "sigma_8" in values:
            section = parameters.COSMOLOGY_SECTION
            raise InputError(f"[{section}] sets both a_s and sigma_8. Keep one of them.")
        return cls(**values)

    @property
    def omega_nu(self) -> float:
        """The massive neutrinos' share of the critical density.

        Omega_nu h^2 = (N_eff / 3)^(3/4) m_nu / 94.0641 eV, where m_nu is the sum of the masses.
        """
        return self.mnu * (self.nnu / 3) ** 0.75 / 94.0641 / self.h0**2

    @property
    def is_physical(self) -> bool:
        """Whether there is cold dark matter, and an era that matter dominates."""
        return (self.omega_m > self.omega_b + self.omega_nu) & (self.w + self.wa < 0)

    def require_physical(self) -> None:
        """Refuse parameters that describe no universe."""
        if not np.all(self.is_physical):
            raise UnphysicalCosmologyError(
                f"{self} has no cold dark matter or no matter era. "
                "It needs omega_m > omega_b + omega_nu and w + wa < 0."
            )


class Cosmologies(Cosmology):
    """A batch, in which each varied parameter is a column of shape (points, 1)."""

    # Arrays have no hash, so caches know a batch by its identity.
    __eq__, __hash__ = object.__eq__, object.__hash__


def s_8_over_sigma_8(omega_m: Any) -> Any:
    """Return (Omega_m / 0.3)^(1/2), for a number or an array.

    S_8 is sigma_8 times this: about the combination that lensing and counts measure best.
    """
    return np.sqrt(omega_m / 0.3)


def require_flat(omega_k: float) -> None:
    """Refuse curvature."""
    if abs(omega_k) > 1e-8:
        raise InputError(f"omega_k = {omega_k:g}, but the models are for flat space. Set it to 0.")


class UnphysicalCosmologyError(InputError):
    """Parameters that describe no universe; a sampler should reject the point."""


@lru_cache(maxsize=4)
def _between_redshifts(z: bytes) -> "scipy.interpolate.CubicSpline":
    """Return each redshift's weight in a spline, as a function of ln(1 + z)."""
    nodes = np.log1p(np.frombuffer(z))
    return scipy.interpolate.CubicSpline(nodes, np.eye(len(nodes)))


@dataclass(frozen=True, eq=False)
class Universe:
    """Tables of distances and power spectra for the matter that halos trace.

    `hubble` is H / c in 1 / Mpc, on the grid `z`. The spectra are indexed [z_power, k]. `omega_m`
    is that of all matter, `omega_traced` that of the matter in the spectra. `cosmology` holds the
    parameters that made the tables, unless they came from someone else's module. `a_s` and
    `sigma_8`, of all matter, are then NaN unless it states them; otherwise both are known.
    """

    h0: float
    omega_m: float
    omega_traced: float
    z: FloatArray
    chi: FloatArray
    hubble: FloatArray
    z_power: FloatArray
    k: FloatArray
    linear: FloatArray
    nonlinear: FloatArray
    a_s: float = np.nan
    sigma_8: float = np.nan
    cosmology: Cosmology | None = None

    @property
    def tables(self) -> Arrays:
        """All but `cosmology`, for a cache; ``Universe.of(cosmology, tables)`` restores it."""
        return {each.name: np.asarray(getattr(self, each.name)) for each in fields(self)[:-1]}

    @classmethod
    def of(cls, cosmology: Cosmology, tables: Arrays) -> "Universe":
        """Return the universe with these `tables`."""
        values: dict[str, Any] = {name: np.asarray(table)[()] for name, table in tables.items()}
        return cls(**values, cosmology=cosmology)

    @property
    def mean_density(self) -> float:
        """The comoving density of the traced matter, in Msun / Mpc^3."""
        return CRITICAL_DENSITY * self.h0**2 * self.omega_traced

    def require(self, z: ArrayLike) -> None:
        """Refuse redshifts outside the tables."""
        low, high = max(self.z[0], self.z_power[0]), min(self.z[-1], self.z_power[-1])
        if np.min(z) < low - 1e-9 or np.max(z) > high + 1e-9:
            raise InputError(
                f"The clusters, with their photo-z scatter, span z = {np.min(z):.3f} to "
                f"{np.max(z):.3f}, but distances and P(k) are tabulated from {low:.3f} to "
                f"{high:.3f}. Widen the redshift range of the module that writes them."
            )

    def distance(self, z: ArrayLike) -> FloatArray:
        """Return the comoving distance."""
        self.require(z)
        return self._distance(z)

    def distance_slope(self, z: ArrayLike) -> FloatArray:
        """Return d chi / dz = c / H(z)."""
        self.require(z)
        return 1 / self._hubble(z)

    def matter_fraction(self, z: ArrayLike) -> FloatArray:
        """Return Omega(z) of the traced matter."""
        inverse_rate = self.distance_slope(z) * self.h0 / HUBBLE_DISTANCE
        return self.omega_traced * (1 + np.asarray(z)) ** 3 * inverse_rate**2

    def growth_rate(self, z: ArrayLike) -> FloatArray:
        """Return f = d ln D / d ln a."""
        self.require(z)
        return -self._log_growth(np.log1p(z), 1)

    def power(self, k: FloatArray, z: FloatArray, *, nonlinear: bool = False) -> FloatArray:
        """Return P(k) in Mpc^3, indexed [z, k].

        Beyond the tabulated wavenumbers it continues as a power law. Callers keep their integrals
        insensitive to that: see `correlation.K_MAX_TIMES_SEPARATION` and `halos.mass_variance`.
        """
        self.require(z)
        spline = self._log_nonlinear if nonlinear else self._log_linear
        inside = np.log(np.clip(k, self.k[0], self.k[-1]))
        table = spline(inside) + spline(inside, 1) * (np.log(k) - inside)
        return np.exp(_between_redshifts(self.z_power.astype(float).tobytes())(np.log1p(z)) @ table)

    @cached_property
    def _distance(self) -> "scipy.interpolate.CubicSpline":
        return scipy.interpolate.CubicSpline(self.z, self.chi)

    @cached_property
    def _hubble(self) -> "scipy.interpolate.CubicSpline":
        return scipy.interpolate.CubicSpline(self.z, self.hubble)

    @cached_property
    def _log_linear(self) -> "scipy.interpolate.CubicSpline":
        return scipy.interpolate.CubicSpline(np.log(self.k), np.log(self.linear), axis=1)

    @cached_property
    def _log_nonlinear(self) -> "scipy.interpolate.CubicSpline":
        return scipy.interpolate.CubicSpline(np.log(self.k), np.log(self.nonlinear), axis=1)

    @cached_property
    def _log_growth(self) -> "scipy.interpolate.CubicSpline":
        power = self.power(np.array([GROWTH_WAVENUMBER]), self.z_power)[:, 0]
        return scipy.interpolate.CubicSpline(np.log1p(self.z_power), np.log(power) / 2)


def without_neutrinos(total: Universe, linear: FloatArray, omega_nu: float) -> Universe:
    """Return the tables for CDM and baryons, given their linear spectrum.

    Halofit is calibrated for total matter, so its spectrum is scaled by the linear ratio.
    """
    nonlinear = total.nonlinear * linear / total.linear
    return replace(total, omega_traced=total.omega_m - omega_nu, linear=linear, nonlinear=nonlinear)
