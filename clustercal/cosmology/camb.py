"""Distances and power spectra from CAMB."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.cache import cached_arrays
from clustercal.cosmology.universe import (
    DEFAULT_K_MAX,
    Cosmology,
    Universe,
    UnphysicalCosmologyError,
    without_neutrinos,
)


@lru_cache(maxsize=64)
def camb_universe(
    cosmology: Cosmology, z_max: float, k_max: float = DEFAULT_K_MAX, total_matter: bool = False
) -> Universe:
    """Run CAMB, with the Halofit of Takahashi et al. (2012), from z = 0 to `z_max`.

    Halos trace CDM and baryons, unless `total_matter` is set.
    """
    return camb_universes([cosmology], z_max, k_max, total_matter)[0]


@lru_cache(maxsize=64)
def stored_universe(
    cosmology: Cosmology, z_max: float, k_max: float = DEFAULT_K_MAX, total_matter: bool = False
) -> Universe:
    """Return `camb_universe` through the disk cache, for a cosmology that later runs will use."""
    inputs = (cosmology, float(z_max), float(k_max), total_matter)
    tables = cached_arrays("universe", inputs, lambda: camb_universe(*inputs).tables)
    return Universe.of(cosmology, tables)


def camb_universes(
    cosmologies: Sequence[Cosmology], z_max: float, k_max: float, total_matter: bool
) -> list[Universe]:
    """Return `camb_universe` of cosmologies that differ only in their `PRIMORDIAL` parameters.

    They share their transfer functions, and so cost hardly more than one.
    """
    import camb

    first = cosmologies[0]
    h2 = first.h0**2
    settings = camb.CAMBparams(WantCls=False, Want_CMB=False, DoLensing=False)
    settings.set_cosmology(
        H0=100 * first.h0, ombh2=first.omega_b * h2, mnu=first.mnu, nnu=first.nnu
    )
    settings.omch2 = (first.omega_m - first.omega_b) * h2 - settings.omnuh2
    if settings.omch2 <= 0 or first.w + first.wa >= 0:
        raise UnphysicalCosmologyError(
            f"{first} has no cold dark matter or no matter era. "
            "It needs omega_m > omega_b + omega_nu and w + wa < 0."
        )
    settings.set_dark_energy(first.w, wa=first.wa, dark_energy_model="ppf" if first.wa else "fluid")
    z_power = np.expm1(np.linspace(0, np.log1p(z_max), 6 + int(10 * np.log1p(z_max))))
    settings.set_matter_power(z_power[::-1], kmax=k_max, nonlinear=False, silent=True)
    settings.NonLinearModel.set_params(halofit_version="takahashi")
    results = camb.get_results(settings)
    z = np.expm1(np.linspace(0, np.log1p(z_max), 64))

    def spectrum(species: str, nonlinear: bool = False) -> tuple[FloatArray, ...]:
        return results.get_linear_matter_power_spectrum(
            species, species, hubble_units=False, k_hunit=False, nonlinear=nonlinear
        )

    def universe(cosmology: Cosmology) -> Universe:
        results.Params.InitPower.set_params(As=cosmology.a_s, ns=cosmology.n_s)
        results.calc_power_spectra()
        if cosmology.sigma_8 is not None:
            results.Params.InitPower.As *= (cosmology.sigma_8 / results.get_sigma8_0()) ** 2
            results.calc_power_spectra()
        k, _, linear = spectrum("delta_tot")
        total = Universe(
            h0=cosmology.h0,
            omega_m=cosmology.omega_m,
            omega_traced=cosmology.omega_m,
            z=z,
            chi=results.comoving_radial_distance(z),
            hubble=results.h_of_z(z),
            z_power=z_power,
            k=k,
            linear=linear,
            nonlinear=spectrum("delta_tot", nonlinear=True)[2],
            a_s=results.Params.InitPower.As,
            cosmology=cosmology,
        )
        if total_matter:
            return total
        return without_neutrinos(total, spectrum("delta_nonu")[2], settings.omnuh2 / h2)

    return [universe(cosmology) for cosmology in cosmologies]
