"""Where a module's cosmology comes from: the values file, or an earlier module's tables."""

from functools import lru_cache

import numpy as np
from cosmosis import DataBlock
from scipy.interpolate import RectBivariateSpline

from clustercal.arrays import FloatArray
from clustercal.cosmology.standard_library import (
    OTHER_NAMES,
    OTHER_PHYSICS,
    cure_for,
    require_agreement,
    require_consistent,
    require_fine,
)
from clustercal.cosmology.universe import (
    Cosmologies,
    Cosmology,
    Universe,
    require_flat,
    without_neutrinos,
)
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
    WA,
    Parameter,
    W,
)
from clustercal.parameters import COSMOLOGY_SECTION as SECTION


def _named(name: str, usual: str = "") -> Parameter:
    return Parameter(SECTION, name, "", "", 0.0, (-np.inf, np.inf), usual)


class ParameterSource:
    """Reads the cosmological parameters. `is_chosen` says that the user asked for our own CAMB.

    `is_steady` says that no module changes them, so that each block need be read only once.
    """

    def __init__(self, is_chosen: bool, is_steady: bool) -> None:
        self.is_chosen, self.is_steady = is_chosen, is_steady
        self.parameters: list[Parameter] = []
        self.cosmology = lru_cache(maxsize=8)(self._cosmology)
        # All stages of a block that has columns must get the same `Cosmologies`.
        self.last: tuple[object, Cosmology] = None, Cosmology()

    def _find_parameters(self, block: DataBlock) -> list[Parameter]:
        after_boltzmann = block.has_section("matter_power_lin")
        if after_boltzmann and not self.is_chosen:
            raise InputError(
                "An earlier module wrote a power spectrum, which clustercal would not use. Set "
                "[clustercal] power = block to use it, or power = camb to run CAMB regardless."
            )
        # The standard library's camb writes its defaults to [recfast].
        for section in filter(
            block.has_section, OTHER_PHYSICS - ({"recfast"} if after_boltzmann else set())
        ):
            raise InputError(
                f"[{section}] is given, but clustercal's own CAMB, with the Halofit of Takahashi "
                f"et al. (2012), would ignore it. {cure_for(section)}"
            )
        amplitudes = [each for each in (SIGMA_8, A_S) if block.has_value(SECTION, each.name)]
        others = {name for name in OTHER_NAMES if block.has_value(SECTION, name)}
        if after_boltzmann:
            # It has written every form of the amplitude, of which sigma_8 is the outcome.
            amplitudes, others = amplitudes[:1], others - {"log1e10as", "a_s_1e9", "sigma_12"}
        if block.has_value(SECTION, "consistency_module_was_used"):
            others -= {"cosmomc_theta"}  # It has become h0.
        given = [each for each in OPTIONAL_COSMOLOGY if block.has_value(SECTION, each.name)]
        required = [OMEGA_M, H0, OMEGA_B, N_S, *(amplitudes or [A_S])]
        missing = [each.name for each in required if not block.has_value(SECTION, each.name)]
        if missing and others:
            raise InputError(
                f"[{SECTION}] has {', '.join(sorted(others))} but lacks {', '.join(missing)}. Give "
                "those, or put the standard library's consistency module first in the pipeline."
            )
        return [*required, *given, *map(_named, sorted(others))]

    def _cosmology(self, *values: float) -> Cosmology:
        named = {each.name: x for each, x in zip(self.parameters, values, strict=True)}
        others = {name: named.pop(name) for name in sorted(OTHER_NAMES & named.keys())}
        require_agreement(cosmology := Cosmology.of(named), others)
        return cosmology

    def __call__(self, block: DataBlock) -> Cosmology:
        """Return a block's cosmology."""
        if block is self.last[0]:
            return self.last[1]
        self.parameters = self.parameters or self._find_parameters(block)
        values = read_parameters(block, self.parameters)
        if np.ndarray not in map(type, values):
            self.last = block if self.is_steady else None, self.cosmology(*values)
            return self.last[1]
        first = self.cosmology(*(float(np.ravel(each)[0]) for each in values))
        named = zip((each.name for each in self.parameters), values, strict=True)
        columns = {name: each for name, each in named if name in vars(first)}
        self.last = block, Cosmologies(**vars(first) | columns)
        return self.last[1]


class TableSource:
    """Universes from the standard library's sections, keyed on their bytes."""

    def __init__(self, total_matter: bool, z_max: float) -> None:
        self.total_matter, self.z_max = total_matter, z_max

    def __call__(self, block: DataBlock) -> Universe:
        """Return the universe in a block's tables."""
        sections = ["matter_power_lin", "matter_power_nl"]
        if not self.total_matter:
            massless = block.has_value(SECTION, "mnu") and block[SECTION, "mnu"] == 0
            if not massless:
                sections.append("cdm_baryon_power_lin")
        for section in ["distances", *sections]:
            if not block.has_section(section):
                cure = "Put one that does first in [pipeline] modules."
                if "cdm" in section:
                    cure = (
                        "Give the standard library's camb `power_spectra = delta_tot delta_nonu`, "
                        "or set [clustercal] matter = total."
                    )
                raise InputError(
                    f"[clustercal] power = block, but no earlier module wrote the {section} "
                    f"section. {cure}"
                )
        stated = [OMEGA_M, H0, *[_named("omega_nu", "0.0014")] * (len(sections) == 3)]
        # A table of w(z) takes the place of w and wa.
        optional = [SIGMA_8] if block.has_section("de_equation_of_state") else [SIGMA_8, W, WA]
        stated += [each for each in optional if block.has_value(SECTION, each.name)]
        if block.has_value(SECTION, "omega_k"):
            require_flat(block[SECTION, "omega_k"])
        arrays = [block["distances", name] for name in ("z", "d_m", "h")]
        for section in sections:
            arrays += block.get_grid(section, "z", "k_h", "p_k")
        values = zip((each.name for each in stated), read_parameters(block, stated), strict=True)
        tables = (np.ascontiguousarray(each).tobytes() for each in arrays)
        return _block_universe(tuple(values), self.z_max, tuple(sections), *tables)


def _regrid(
    z: FloatArray, k: FloatArray, power: FloatArray, new_z: FloatArray, new_k: FloatArray
) -> FloatArray:
    spline = RectBivariateSpline(z, np.log(k), np.log(power).reshape(len(z), len(k)))
    return np.exp(spline(new_z, np.log(new_k)))


@lru_cache(maxsize=2)
def _block_universe(
    values: tuple[tuple[str, float], ...], z_max: float, sections: tuple[str, ...], *raw: bytes
) -> Universe:
    stated = dict(values)
    omega_m, h0 = stated["omega_m"], stated["h0"]
    z, chi, hubble, *grids = (np.frombuffer(each) for each in raw)
    z_axes, k_axes = grids[0::3], grids[1::3]
    require_fine("distances", z, z_max)
    for section, z_axis, k_axis in zip(sections, z_axes, k_axes, strict=True):
        require_fine(section, z_axis, z_max, k_axis)
    # Modules may tabulate each spectrum on its own grid; use the part that all of them cover.
    z_power, k_h = (
        axes[0][(axes[0] >= max(map(min, axes))) & (axes[0] <= min(map(max, axes)))]
        for axes in (z_axes, k_axes)
    )
    require_fine("The range that all spectra cover", z_power, z_max)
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
    require_consistent(total, cdm_baryon[0] if cdm_baryon else None, stated)
    return without_neutrinos(total, cdm_baryon[0], stated["omega_nu"]) if cdm_baryon else total
