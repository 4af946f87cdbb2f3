"""The block through which stages pass their results, and how parameters are read from it.

In a pipeline it is CosmoSIS's datablock. Elsewhere it is a `Block`, which needs no CosmoSIS.
"""

import difflib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use

from clustercal import parameters as ours
from clustercal.arrays import FloatArray
from clustercal.cosmology import universe
from clustercal.cosmology.approximate import hubble_rate, on_fine_grid, rms_contrast
from clustercal.cosmology.universe import Cosmologies, Cosmology, Universe, s_8_over_sigma_8
from clustercal.errors import InputError
from clustercal.parameters import COSMOLOGY_SECTION as SECTION
from clustercal.parameters import Parameter, values_lines
from clustercal.parts import Ranges

Key = tuple[str, str]  # section, name
_WRITTEN_BACK = 1e-5  # relative; the most by which CAMB rounds a parameter that it was given


class Block(dict[Key, Any]):
    """The part of a datablock's interface that stages use.

    It can hold many points at once. Each varied parameter is then a column of shape (points, 1),
    and arrays gain a first axis.
    """

    def get_double(self, section: str, name: str) -> Any:
        """Return an entry."""
        return self[section, name]

    def put_double(self, section: str, name: str, value: Any) -> None:
        """Store an entry."""
        self[section, name] = value

    def has_value(self, section: str, name: str) -> bool:
        """Say whether an entry exists."""
        return (section, name) in self

    def has_section(self, section: str) -> bool:
        """Say whether a section has any entry."""
        return any(section == each for each, _ in self)

    def put_grid(self, section: str, *names_and_arrays: Any) -> None:
        """Store two axes and a table, each after its name."""
        for name, array in zip(names_and_arrays[::2], names_and_arrays[1::2], strict=True):
            self[section, name] = array

    def get_grid(self, section: str, *names: str) -> list[FloatArray]:
        """Return two axes and a table."""
        return [self[section, name] for name in names]

    get_double_array_1d = get_double
    put_double_array_1d = put_double_array_nd = put_double


def read_parameters(block: Block, parameters: Sequence[Parameter]) -> list[Any]:
    """Return each parameter's value: a float or, in a batch of points, a column."""
    try:
        return [block.get_double(each.section, each.name) for each in parameters]
    except Exception:  # CosmoSIS's own kinds of error cannot be named without importing it.
        # The slow way also takes integers, such as `w = -1`.
        missing = [each for each in parameters if not block.has_value(each.section, each.name)]
        if missing:
            raise InputError(_lacking(block, missing, parameters)) from None
        return [float(block[each.section, each.name]) for each in parameters]


def _lacking(block: Block, missing: Sequence[Parameter], wanted: Sequence[Parameter]) -> str:
    others = {f"[{section}] {name}" for section, name in block.keys()}  # noqa: SIM118
    others -= {f"[{each.section}] {each.name}" for each in wanted}
    message = f"The values file lacks {', '.join(each.name for each in missing)}. "
    for each in missing:
        full_name = f"[{each.section}] {each.name}"
        if near := difflib.get_close_matches(full_name, others, n=1, cutoff=0.86):
            message += f"It has {near[0]}: did you mean {full_name}? "
    return f"{message}The lines to add:\n\n{values_lines(missing)}"


def read_vector(block: Block, section: str, name: str, size: int) -> FloatArray:
    """Return a vector that an earlier module wrote, which may be a user's own."""
    try:
        vector = block.get_double_array_1d(section, name)
    except Exception:  # As in `read_parameters`.
        raise InputError(
            f"No module has written {section}/{name}, as a vector of floats. Put the one that "
            "does earlier in [pipeline] modules."
        ) from None
    if vector.shape[-1] != size:
        raise InputError(
            f"{section}/{name} has {vector.shape[-1]} values, but this data vector needs {size}. "
            "Mend the module that writes it."
        )
    return vector


# --------------------------------------------------------------------------------------------------
# The cosmology of a block. The standard library has other names for its parameters, and our CAMB
# takes only the fields of `Cosmology`. Any other name must agree with those, or be refused.

AMPLITUDES = ("a_s", "sigma_8", "s_8", "log1e10as", "a_s_1e9")
# Sections from which the standard library's Boltzmann modules take physics that ours lacks.
OTHER_PHYSICS = {
    "halo_model_parameters",
    "de_equation_of_state",
    "primordial_power_spectrum",
    "modified_gravity",
    "recfast",
}


def _omega_c(c: Cosmology) -> float:
    return c.omega_m - c.omega_b - c.omega_nu


def _massless_neutrinos(c: Cosmology) -> float:
    """Return what is left of nnu, of which CAMB gives each massive one a third of the usual."""
    return max(c.nnu - bool(c.mnu) * c.num_massive_neutrinos * min(c.nnu, ours.NNU.default) / 3, 0)


# Each gives the implied value, or None if ours imply none, and the difference allowed from it.
_Implied = tuple[Callable[[Cosmology], float | None], float]
# The standard library's `consistency` turns these into ours.
_DERIVED: dict[str, _Implied] = {
    "hubble": (lambda c: 100 * c.h0, 0.01),
    "ommh2": (lambda c: c.omega_m * c.h0**2, 1e-4),
    "ombh2": (lambda c: c.omega_b * c.h0**2, 2e-5),
    "omch2": (lambda c: _omega_c(c) * c.h0**2, 1e-4),
    "omnuh2": (lambda c: c.omega_nu * c.h0**2, 2e-5),
    "omlamh2": (lambda c: (1 - c.omega_m) * c.h0**2, 1e-4),
    "omega_c": (_omega_c, 2e-4),
    "omega_nu": (lambda c: c.omega_nu, 5e-5),
    "omega_lambda": (lambda c: 1 - c.omega_m, 2e-4),
    "baryon_fraction": (lambda c: c.omega_b / c.omega_m, 2e-4),
    "s_8": (lambda c: c.sigma_8 and c.sigma_8 * s_8_over_sigma_8(c.omega_m), 5e-4),
    "log1e10as": (lambda c: None if c.sigma_8 else math.log(1e10 * c.a_s), 1e-3),
    "a_s_1e9": (lambda c: None if c.sigma_8 else 1e9 * c.a_s, 2e-3),
}
_SYNONYMS = {"w0": "w", "w_0": "w", "w_a": "wa", "ns": "n_s", "n_eff": "nnu"}
_SYNONYMS |= dict.fromkeys(("sigma8", "sigma8_input", "sigma_8_input"), "sigma_8")
# What our CAMB takes for granted.
_ASSUMED: dict[str, _Implied] = {
    **dict.fromkeys(("nrun", "nrunrun", "n_run", "k", "delta_neff"), (lambda _: 0.0, 0.0)),
    **dict.fromkeys(("num_nu_massive", "massive_nu"), (lambda c: c.num_massive_neutrinos, 0.0)),
    **dict.fromkeys(("massless_nu", "num_nu_massless"), (_massless_neutrinos, 0.02)),
    "standard_neutrino_neff": (lambda _: 3.044, 0.005),
    "tcmb": (lambda _: 2.7255, 1e-3),
    "yhe": (lambda _: 0.245, 0.006),
    "cs2_de": (lambda _: 1.0, 0.0),
    "k_s": (lambda _: 0.05, 0.0),
    "cosmomc_theta": (lambda _: None, 0.0),
    "sigma_12": (lambda _: None, 0.0),
}
OTHER_NAMES = {*_DERIVED, *_SYNONYMS, *_ASSUMED}


def derived_parameters(cosmology: Cosmology) -> dict[str, Any]:
    """Return the densities and the Hubble constant in the forms that `consistency` adds."""
    return {name: x(cosmology) for name, (x, _) in _DERIVED.items() if name not in AMPLITUDES}


def cure_for(name: str) -> str:
    """Return how to have one of `OTHER_NAMES` used."""
    if name in _SYNONYMS:
        return f"Give it as {_SYNONYMS[name]}."
    if name in _DERIVED:
        return (
            "Remove it; or give it in place of the parameter that it determines, with the "
            "standard library's consistency module first in the pipeline."
        )
    return "Remove it, or run a Boltzmann module that takes it, with [clustercal] power = block."


def require_agreement(cosmology: Cosmology, stated: Mapping[str, float]) -> None:
    """Refuse any of `OTHER_NAMES` whose value is not the one that `cosmology` implies."""
    for name, value in stated.items():
        if name in _SYNONYMS:
            implied, allowed = getattr(cosmology, _SYNONYMS[name]), 5e-4
        else:
            function, allowed = _DERIVED.get(name) or _ASSUMED[name]
            implied = function(cosmology)
        if not cosmology.mnu and "massive" in name:
            continue
        if implied is None or abs(value - implied) > allowed:
            amplitude = "sigma_8" if cosmology.sigma_8 else "a_s"
            model = f"takes its amplitude from {amplitude}, and " * (name in AMPLITUDES)
            model += "would ignore it" if implied is None else f"would use {implied:.5g}"
            found = f"[{SECTION}] {name} = {value:.5g}"
            raise InputError(f"{found}, but the model {model}. {cure_for(name)}")


def cosmological(name: str, usual: str = "") -> Parameter:
    """Declare a cosmological parameter that is none of ours, so that it can be read."""
    return Parameter(SECTION, name, "", "", 0.0, (-np.inf, np.inf), usual)


class ParameterSource:
    """Reads the cosmological parameters. `camb_chosen` says that the user chose our spectra.

    `is_steady` says that no module changes them, so that each block need be read only once.
    `ranges` are those of the values file, by ``section.name``.
    """

    def __init__(self, camb_chosen: bool, is_steady: bool, ranges: Ranges) -> None:
        self.camb_chosen, self.is_steady, self.ranges = camb_chosen, is_steady, ranges
        self.parameters: list[Parameter] = []
        self.cosmology = lru_cache(maxsize=8)(self._cosmology)
        # All stages of a block that has columns must get the same `Cosmologies`.
        self.last: tuple[object, Cosmology] = None, Cosmology()

    @contextmanager
    def afresh(self) -> Iterator[None]:
        """Meanwhile, read the blocks of a different set of modules, which give other parameters."""
        usual = self.parameters, self.cosmology
        self.parameters, self.cosmology = [], lru_cache(maxsize=8)(self._cosmology)
        try:
            yield
        finally:
            self.parameters, self.cosmology = usual

    def _find_parameters(self, block: Block) -> list[Parameter]:
        after_boltzmann = block.has_section("matter_power_lin")
        if after_boltzmann and not self.camb_chosen:
            raise InputError(
                "An earlier module wrote a power spectrum, which clustercal would not use. Set "
                "[clustercal] power = block to use it, or camb or surrogate for our own."
            )
        # The standard library's camb writes its defaults to [recfast].
        unusable = OTHER_PHYSICS - {"recfast"} if after_boltzmann else OTHER_PHYSICS
        for section in filter(block.has_section, unusable):
            raise InputError(
                f"[{section}] is given, but clustercal's own CAMB, with the Halofit of Takahashi "
                f"et al. (2012), would ignore it. {cure_for(section)}"
            )
        amplitudes = [x for x in (ours.SIGMA_8, ours.A_S) if block.has_value(SECTION, x.name)]
        others = {name for name in OTHER_NAMES if block.has_value(SECTION, name)}
        if after_boltzmann:
            # It has written every form of the amplitude, of which sigma_8 is the outcome.
            amplitudes = [ours.A_S] if ours.A_S.key in self.ranges else amplitudes[:1]
            others -= {"log1e10as", "a_s_1e9", "sigma_12", "s_8"}
        if block.has_value(SECTION, "consistency_module_was_used"):
            others -= {"cosmomc_theta"}  # It has become h0.
        given = [each for each in ours.OPTIONAL_COSMOLOGY if block.has_value(SECTION, each.name)]
        required = [ours.OMEGA_M, ours.H0, ours.OMEGA_B, ours.N_S, *(amplitudes or [ours.A_S])]
        missing = [each.name for each in required if not block.has_value(SECTION, each.name)]
        if missing and others:
            raise InputError(
                f"[{SECTION}] has {', '.join(sorted(others))} but lacks {', '.join(missing)}. Give "
                "those, or put the standard library's consistency module first in the pipeline."
            )
        return [*required, *given, *map(cosmological, sorted(others))]

    def _cosmology(self, *values: float) -> Cosmology:
        named = {each.name: x for each, x in zip(self.parameters, values, strict=True)}
        for name, value in named.items():
            # A Boltzmann module writes back what it was given, to its own precision.
            low, high = self.ranges.get(f"{SECTION}.{name}", (value, value))
            nearest = min(max(value, low), high)
            named[name] = nearest if abs(nearest - value) <= _WRITTEN_BACK * abs(value) else value
        others = {name: named.pop(name) for name in sorted(OTHER_NAMES & named.keys())}
        require_agreement(cosmology := Cosmology.of(named), others)
        return cosmology

    def __call__(self, block: Block) -> Cosmology:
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


# --------------------------------------------------------------------------------------------------
# The distances and spectra that another module has tabulated, and checks on them.

# With these steps, in ln(1 + z) and in ln k, interpolation moves w(theta) by under 0.2%.
_MAX_Z_STEP = 0.15
_MAX_K_STEP = 0.16
_WIGGLES = (0.03, 0.3)  # h / Mpc
_LINEAR_K = 1e-3  # h / Mpc


def _widest_step(nodes: FloatArray, low: float, high: float) -> float:
    reaches = (nodes[1:] > low) & (nodes[:-1] < high)
    return float(np.diff(np.log(nodes))[reaches].max(initial=0))


def _require_fine(section: str, z: FloatArray, z_max: float, k_h: FloatArray | None = None) -> None:
    """Refuse a table whose redshifts up to `z_max`, or wavenumbers, are too far apart."""
    if len(z) < 4 or _widest_step(1 + np.sort(z), 1, 1 + z_max) > _MAX_Z_STEP:
        raise InputError(
            f"{section} has {len(z)} redshifts from {z.min():g} to {z.max():g}, too few to "
            f"interpolate. It needs at least 4, in steps under {_MAX_Z_STEP} (1 + z). Raise nz in "
            "the module that writes it."
        )
    if k_h is not None and (k_h[0] > 2 * _LINEAR_K or _widest_step(k_h, *_WIGGLES) > _MAX_K_STEP):
        raise InputError(
            f"{section} has {len(k_h)} wavenumbers from {k_h[0]:.2g} to {k_h[-1]:.2g} h/Mpc, too "
            f"few to interpolate. They must start by {2 * _LINEAR_K:g}, in steps under "
            f"{_MAX_K_STEP} in ln k. Raise nk in the module that writes it."
        )


def _require_same(what: str, found: FloatArray, expected: FloatArray, allowed: float) -> None:
    error = np.max(np.abs(found / expected - 1), initial=0)
    if not error <= allowed:
        raise InputError(
            f"The tables of [clustercal] power = block disagree: {what} differ by {error:.1%}. "
            "They must all be of the stated cosmology, in the standard library's units. A module "
            "that rescales one spectrum must rescale all; or give sigma_8 to camb itself."
        )


def require_consistent(
    total: Universe, cdm_baryon: FloatArray | None, stated: Mapping[str, float]
) -> None:
    """Refuse tables that contradict each other, or the `stated` sigma_8, w, wa and omega_nu."""
    z, k_h = total.z, total.k / total.h0
    # Radiation, and neutrinos that are still fast, count for under 1e-3 here.
    near = z <= (min(2.0, total.z_power[-1]) if "w" in stated else 0)
    cosmology = Cosmology(total.omega_m, total.h0, w=stated.get("w", -1), wa=stated.get("wa", 0))
    hubble = hubble_rate(cosmology, z[near])
    _require_same("distances/h and that of h0, omega_m, w and wa", total.hubble[near], hubble, 2e-3)

    near = z <= total.z_power[-1]
    chi = scipy.interpolate.CubicSpline(z, 1 / total.hubble).antiderivative()(z[near][1:])
    found = total.chi[near][1:] - total.chi[0]
    _require_same("distances/d_m and the integral of 1 / h", found, chi, 2e-3)

    large = np.searchsorted(k_h, _LINEAR_K)
    what = "matter_power_nl and matter_power_lin on large scales"
    _require_same(what, total.nonlinear[:, large], total.linear[:, large], 0.01)
    if cdm_baryon is not None:
        # Neutrinos cluster like the rest on the largest scales, and not at all on the smallest.
        most = total.linear * (1 - stated["omega_nu"] / total.omega_m) ** -2
        expected = np.clip(cdm_baryon, total.linear, most)
        what = "cdm_baryon_power_lin and matter_power_lin, beyond the effect of neutrinos,"
        _require_same(what, cdm_baryon[:, large:], expected[:, large:], 0.005)
    if "sigma_8" in stated and total.z_power[0] == 0:
        sigma_8 = rms_contrast(8 / total.h0, on_fine_grid(total.k, total.linear[0]))
        what = "sigma_8 and that of matter_power_lin"
        _require_same(what, np.array(sigma_8), np.array(stated["sigma_8"]), 0.005)


def universe_of(block: Block, total_matter: bool, z_max: float) -> Universe:
    """Return the universe in the standard library's sections, which is cached by their bytes."""
    sections = ["matter_power_lin", "matter_power_nl"]
    stated = [ours.OMEGA_M, ours.H0]
    if not (total_matter or (block.has_value(SECTION, "mnu") and block[SECTION, "mnu"] == 0)):
        sections.append("cdm_baryon_power_lin")
        stated.append(cosmological("omega_nu", "0.0014"))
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
    optional = [ours.A_S, ours.SIGMA_8]
    if not block.has_section("de_equation_of_state"):  # a table of w(z), in place of w and wa
        optional += [ours.W, ours.WA]
    stated += [each for each in optional if block.has_value(SECTION, each.name)]
    if block.has_value(SECTION, "omega_k"):
        universe.require_flat(block[SECTION, "omega_k"])
    arrays = [block["distances", name] for name in ("z", "d_m", "h")]
    for section in sections:
        arrays += block.get_grid(section, "z", "k_h", "p_k")
    values = zip((each.name for each in stated), read_parameters(block, stated), strict=True)
    tables = (np.ascontiguousarray(each).tobytes() for each in arrays)
    return _block_universe(tuple(values), z_max, tuple(sections), *tables)


@lru_cache(maxsize=2)
def _block_universe(
    values: tuple[tuple[str, float], ...], z_max: float, sections: tuple[str, ...], *raw: bytes
) -> Universe:
    stated = dict(values)
    omega_m, h0 = stated["omega_m"], stated["h0"]
    z, chi, hubble, *grids = (np.frombuffer(each) for each in raw)
    z_axes, k_axes = grids[0::3], grids[1::3]
    _require_fine("distances", z, z_max)
    for section, z_axis, k_axis in zip(sections, z_axes, k_axes, strict=True):
        _require_fine(section, z_axis, z_max, k_axis)
    # Modules may tabulate each spectrum on its own grid; use the part that all of them cover.
    z_power, k_h = (
        axes[0][(axes[0] >= max(map(min, axes))) & (axes[0] <= min(map(max, axes)))]
        for axes in (z_axes, k_axes)
    )
    _require_fine("The range that all spectra cover", z_power, z_max)
    spectra = []
    for z_axis, k_axis, p_k in zip(z_axes, k_axes, grids[2::3], strict=True):
        ln_power = np.log(p_k).reshape(len(z_axis), -1)
        spline = scipy.interpolate.RectBivariateSpline(z_axis, np.log(k_axis), ln_power)
        spectra.append(np.exp(spline(z_power, np.log(k_h))) / h0**3)
    linear, nonlinear, *cdm_baryon = spectra
    order = np.argsort(z)
    total = Universe(
        h0=h0,
        omega_m=omega_m,
        omega_traced=omega_m,
        z=z[order],
        chi=chi[order],
        hubble=hubble[order],
        z_power=z_power,
        k=k_h * h0,
        linear=linear,
        nonlinear=nonlinear,
        a_s=stated.get("a_s", np.nan),
        sigma_8=stated.get("sigma_8", np.nan),
    )
    require_consistent(total, cdm_baryon[0] if cdm_baryon else None, stated)
    if not cdm_baryon:
        return total
    return universe.without_neutrinos(total, cdm_baryon[0], stated["omega_nu"])
