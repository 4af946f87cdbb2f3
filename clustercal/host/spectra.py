"""Where a module's cosmology comes from: the values file, or an earlier module's tables."""

from functools import lru_cache

import numpy as np
from cosmosis import DataBlock
from scipy.interpolate import RectBivariateSpline

from clustercal.arrays import FloatArray
from clustercal.cosmology.universe import Cosmology, Universe, require_flat, without_neutrinos
from clustercal.errors import InputError
from clustercal.host.block import read_parameters
from clustercal.parameters import (
    A_S,
    H0,
    N_S,
    OMEGA_B,
    OMEGA_M,
    OPTIONAL_COSMOLOGY,
    SIGMA_8,
    Parameter,
)
from clustercal.parameters import COSMOLOGY_SECTION as SECTION

_OMEGA_NU = Parameter(SECTION, "omega_nu", "", "", 0.0, (0, 1), "0.0014")


class ParameterSource:
    """Reads the cosmological parameters. `is_chosen` says that the user asked for our own CAMB."""

    def __init__(self, is_chosen: bool) -> None:
        self.is_chosen = is_chosen
        self.parameters: list[Parameter] = []
        self.cosmology = lru_cache(maxsize=8)(self._cosmology)

    def _find_parameters(self, block: DataBlock) -> list[Parameter]:
        if not self.is_chosen and block.has_section("matter_power_lin"):
            raise InputError(
                "An earlier module wrote a power spectrum, which clustercal would not use. Set "
                "[clustercal] power = block to use it, or power = camb to run CAMB regardless."
            )
        by_sigma_8 = block.has_value(SECTION, "sigma_8") and not block.has_value(SECTION, "a_s")
        given = [each for each in OPTIONAL_COSMOLOGY if block.has_value(SECTION, each.name)]
        return [OMEGA_M, H0, OMEGA_B, N_S, SIGMA_8 if by_sigma_8 else A_S, *given]

    def _cosmology(self, *values: float) -> Cosmology:
        return Cosmology.of({each.name: x for each, x in zip(self.parameters, values, strict=True)})

    def __call__(self, block: DataBlock) -> Cosmology:
        """Return a block's cosmology."""
        self.parameters = self.parameters or self._find_parameters(block)
        return self.cosmology(*read_parameters(block, self.parameters))


class TableSource:
    """Universes from the standard library's sections, keyed on their bytes."""

    def __init__(self, total_matter: bool) -> None:
        self.total_matter = total_matter

    def __call__(self, block: DataBlock) -> Universe:
        """Return the universe in a block's tables."""
        sections = ["matter_power_lin", "matter_power_nl"]
        omega_nu = 0.0
        if not self.total_matter:
            massless = block.has_value(SECTION, "mnu") and block[SECTION, "mnu"] == 0
            if not massless:
                sections.append("cdm_baryon_power_lin")
        for section in ["distances", *sections]:
            if not block.has_section(section):
                other_way = ", or set [clustercal] matter = total" if "cdm" in section else ""
                raise InputError(
                    f"[clustercal] power = block, but no earlier module wrote the {section} "
                    f"section. Put one that does first in [pipeline] modules{other_way}."
                )
        if len(sections) == 3:
            [omega_nu] = read_parameters(block, [_OMEGA_NU])
        if block.has_value(SECTION, "omega_k"):
            require_flat(block[SECTION, "omega_k"])
        arrays = [block["distances", name] for name in ("z", "d_m", "h")]
        for section in sections:
            arrays += block.get_grid(section, "z", "k_h", "p_k")
        omega_m, h0 = read_parameters(block, [OMEGA_M, H0])
        tables = (np.ascontiguousarray(each).tobytes() for each in arrays)
        return _block_universe(omega_m, h0, omega_nu, *tables)


def _regrid(
    z: FloatArray, k: FloatArray, power: FloatArray, new_z: FloatArray, new_k: FloatArray
) -> FloatArray:
    spline = RectBivariateSpline(z, np.log(k), np.log(power).reshape(len(z), len(k)))
    return np.exp(spline(new_z, np.log(new_k)))


@lru_cache(maxsize=2)
def _block_universe(omega_m: float, h0: float, omega_nu: float, *raw: bytes) -> Universe:
    z, chi, hubble, *grids = (np.frombuffer(each) for each in raw)
    z_axes, k_axes = grids[0::3], grids[1::3]
    # Modules may tabulate each spectrum on its own grid; use the part that all of them cover.
    z_power, k_h = (
        axes[0][(axes[0] >= max(map(min, axes))) & (axes[0] <= min(map(max, axes)))]
        for axes in (z_axes, k_axes)
    )
    if len(z_power) < 4:
        raise InputError(
            f"P(k) is tabulated at {len(z_power)} redshifts, and growth needs at least 4. "
            "Raise nz in the module that writes it."
        )
    linear, nonlinear, *cdm_baryon = (
        _regrid(z_axis, k_axis, p_k, z_power, k_h) / h0**3
        for z_axis, k_axis, p_k in zip(z_axes, k_axes, grids[2::3], strict=True)
    )
    order = np.argsort(z)
    total = Universe(
        h0,
        omega_m,
        omega_m,
        z[order],
        chi[order],
        hubble[order],
        z_power,
        k_h * h0,
        linear,
        nonlinear,
    )
    return without_neutrinos(total, cdm_baryon[0], omega_nu) if cdm_baryon else total
