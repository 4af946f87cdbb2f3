"""Distances and power spectra from CAMB."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import lru_cache
from importlib.metadata import version
from typing import TYPE_CHECKING

import numpy as np

from clustercal.arrays import Arrays, FloatArray
from clustercal.cache import cached_arrays
from clustercal.cosmology.approximate import halofit, on_fine_grid, rms_contrast
from clustercal.cosmology.universe import DEFAULT_K_MAX, Cosmology, Universe, without_neutrinos
from clustercal.errors import InputError

if TYPE_CHECKING:
    import camb

_ACCURACY_TARGET = 1  # CAMB 2's default. With 0, which is CAMB 1's accuracy, P(k) moves by 0.2%.


@contextmanager
def usual_accuracy() -> Iterator[None]:
    """Meanwhile, run CAMB at its default accuracy.

    That is one setting for the whole process, and CCL lowers it whenever it runs CAMB.
    """
    import camb

    theirs = getattr(camb.config, "AccuracyTarget", _ACCURACY_TARGET)  # CAMB 1 has none.
    camb.config.AccuracyTarget = _ACCURACY_TARGET
    try:
        yield
    finally:
        camb.config.AccuracyTarget = theirs


def table_redshifts(z_max: float) -> tuple[FloatArray, FloatArray]:
    """Return the redshifts of a universe's distances, and those of its spectra."""
    top = np.log1p(z_max)
    return np.expm1(np.linspace(0, top, 64)), np.expm1(np.linspace(0, top, 6 + int(10 * top)))


def _settings(cosmology: Cosmology) -> "camb.CAMBparams":
    import camb

    cosmology.require_physical()
    c, h2 = cosmology, cosmology.h0**2
    settings = camb.CAMBparams(WantCls=False, Want_CMB=False, DoLensing=False)
    if c.mnu and c.num_massive_neutrinos not in (1, 2, 3):
        raise InputError("With a neutrino mass, fix num_massive_neutrinos at 1, 2 or 3.")
    neutrinos = {"mnu": c.mnu, "nnu": c.nnu, "num_massive_neutrinos": int(c.num_massive_neutrinos)}
    settings.set_cosmology(H0=100 * c.h0, ombh2=c.omega_b * h2, **neutrinos)
    settings.omch2 = max((c.omega_m - c.omega_b) * h2 - settings.omnuh2, 1e-8)
    settings.set_dark_energy(c.w, wa=c.wa, dark_energy_model="ppf" if c.wa else "fluid")
    return settings


@usual_accuracy()
def camb_background(cosmology: Cosmology, z: FloatArray) -> tuple[FloatArray, float, float]:
    """Return H / c in 1 / Mpc; and the drag epoch's sound horizon in Mpc, and its redshift."""
    import camb

    results = camb.get_background(_settings(cosmology))
    derived = results.get_derived_params()
    return results.h_of_z(z), derived["rdrag"], derived["zdrag"]


def _run(cosmology: Cosmology, z: FloatArray, k_max: float) -> "camb.CAMBdata":
    import camb

    settings = _settings(cosmology)
    settings.set_matter_power(z[::-1], kmax=k_max, nonlinear=False, silent=True)
    settings.NonLinearModel.set_params(halofit_version="takahashi")
    settings.InitPower.set_params(As=cosmology.a_s, ns=cosmology.n_s)
    return camb.get_results(settings)


def _spectrum(
    results: "camb.CAMBdata", species: str, nonlinear: bool = False
) -> tuple[FloatArray, FloatArray, FloatArray]:
    return results.get_linear_matter_power_spectrum(
        species, species, hubble_units=False, k_hunit=False, nonlinear=nonlinear
    )


@usual_accuracy()
def camb_linear(cosmology: Cosmology, z: FloatArray, k_max: float) -> Arrays:
    """Return H / c, and the linear spectra [z, k] of all matter and of the cold, given a_s."""
    results = _run(cosmology, z, k_max)
    k, _, total = _spectrum(results, "delta_tot")
    tables = {"k": k, "total": total, "cold": _spectrum(results, "delta_nonu")[2]}
    return tables | {"hubble": results.h_of_z(z)}


@lru_cache(maxsize=64)
@usual_accuracy()
def camb_universe(
    cosmology: Cosmology, z_max: float, k_max: float = DEFAULT_K_MAX, total_matter: bool = False
) -> Universe:
    """Run CAMB, with the Halofit of Takahashi et al. (2012), from z = 0 to `z_max`.

    Halos trace CDM and baryons, unless `total_matter` is set.
    """
    h0, omega_m = cosmology.h0, cosmology.omega_m
    z, z_power = table_redshifts(z_max)
    results = _run(cosmology, z_power, k_max)
    if cosmology.sigma_8 is not None:
        k, _, linear = _spectrum(results, "delta_tot")
        found = rms_contrast(8 / h0, on_fine_grid(k, linear[0]))
        results.Params.InitPower.As *= (cosmology.sigma_8 / found) ** 2
        results.calc_power_spectra()
    k, _, linear = _spectrum(results, "delta_tot")
    fine = on_fine_grid(k, linear)
    if version("camb").startswith("1."):
        # Its Halofit finds the non-linear scale so roughly that P(k) jumps by 0.3% between
        # redshifts or cosmologies. Ours agrees with that of CAMB 2 to 1e-4.
        nonlinear = halofit(cosmology, k, z_power, linear, fine)
    else:
        nonlinear = _spectrum(results, "delta_tot", nonlinear=True)[2]
    total = Universe(
        h0=h0,
        omega_m=omega_m,
        omega_traced=omega_m,
        z=z,
        chi=results.comoving_radial_distance(z),
        hubble=results.h_of_z(z),
        z_power=z_power,
        k=k,
        linear=linear,
        nonlinear=nonlinear,
        a_s=results.Params.InitPower.As,
        sigma_8=rms_contrast(8 / h0, fine[0]),
        cosmology=cosmology,
    )
    if total_matter:
        return total
    omega_nu = results.Params.omnuh2 / h0**2
    return without_neutrinos(total, _spectrum(results, "delta_nonu")[2], omega_nu)


@lru_cache(maxsize=64)
def stored_universe(
    cosmology: Cosmology, z_max: float, k_max: float = DEFAULT_K_MAX, total_matter: bool = False
) -> Universe:
    """Return `camb_universe` through the disk cache, for a cosmology that later runs will use."""
    inputs = (cosmology, float(z_max), float(k_max), total_matter)
    key = (*inputs, [each.name for each in fields(Universe)])
    tables = cached_arrays("universe", key, lambda: camb_universe(*inputs).tables)
    return Universe.of(cosmology, tables)
