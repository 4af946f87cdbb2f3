"""Take the universe from other modules' tables, and refuse a pipeline that has two universes.

The pipeline is run at its start, and again with its parameters moved. Each time, whatever the
finished block says of the expansion, the growth and the halos must be what the clusters were given.
So the test is of what modules do, whatever their names and order.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from cosmosis import DataBlock, LikelihoodPipeline
from cosmosis.runtime.parameter import Parameter
from scipy.interpolate import CubicSpline, RectBivariateSpline

from clustercal.arrays import FloatArray
from clustercal.cosmology.approximate import hubble_rate, on_fine_grid, rms_contrast
from clustercal.cosmology.camb import camb_universe
from clustercal.cosmology.universe import (
    GROWTH_WAVENUMBER,
    Cosmology,
    Universe,
    require_flat,
    without_neutrinos,
)
from clustercal.errors import InputError
from clustercal.inference.block import (
    OTHER_NAMES,
    OTHER_PHYSICS,
    Key,
    cosmological,
    read_parameters,
)
from clustercal.inference.stages import Stage
from clustercal.parameters import A_S, COSMOLOGY, H0, OMEGA_M, PARAMETERS, SIGMA_8, WA, W
from clustercal.parameters import COSMOLOGY_SECTION as SECTION

_TABLES = {"distances", "growth_parameters", "matter_power_lin"}
_UNIVERSE = {*_TABLES, "matter_power_nl", SECTION, *OTHER_PHYSICS}
# Where other modules tabulate halos, and the section of ours that does the same job.
_HALO_TABLES = {
    "mass_function": "mass_function",
    "halo_bias": "halo_bias",
    "tinker_bias_function": "halo_bias",
}
# Tensors, the CMB's lensing and BAO's free ruler leave the matter alone.
_WITHOUT_MATTER = ("r_t", "n_t", "a_lens", "alens", "h0rd")
# These depend on the masses and profiles of halos, and not only on P(k).
_HALO_PROBES = {"counts", "cells", "lensing", "profiles"}
# Codes that solve one cosmology agree to well within these, and so do definitions of growth.
_SAME_DISTANCE, _SAME_GROWTH = 0.003, 0.02
_Z_MAX = 3.0  # the redshift up to which tables are compared; BAO reach z = 2.3
_CURE = (
    "Put the modules that make distances and P(k) before clustercal's, and set [clustercal] "
    "power = block"
)


# --------------------------------------------------------------------------------------------------
# Checks on the distances and spectra that another module has tabulated.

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
    chi = CubicSpline(z, 1 / total.hubble).antiderivative()(z[near][1:])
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
        stated = [OMEGA_M, H0, *[cosmological("omega_nu", "0.0014")] * (len(sections) == 3)]
        # A table of w(z) takes the place of w and wa.
        optional = [A_S, SIGMA_8, *[W, WA] * (not block.has_section("de_equation_of_state"))]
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
    _require_fine("distances", z, z_max)
    for section, z_axis, k_axis in zip(sections, z_axes, k_axes, strict=True):
        _require_fine(section, z_axis, z_max, k_axis)
    # Modules may tabulate each spectrum on its own grid; use the part that all of them cover.
    z_power, k_h = (
        axes[0][(axes[0] >= max(map(min, axes))) & (axes[0] <= min(map(max, axes)))]
        for axes in (z_axes, k_axes)
    )
    _require_fine("The range that all spectra cover", z_power, z_max)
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
        stated.get("a_s", np.nan),
        stated.get("sigma_8", np.nan),
    )
    require_consistent(total, cdm_baryon[0] if cdm_baryon else None, stated)
    return without_neutrinos(total, cdm_baryon[0], stated["omega_nu"]) if cdm_baryon else total


# --------------------------------------------------------------------------------------------------
# Runs of a pipeline, to see what its modules do.


@dataclass
class Run:
    """One run of a pipeline: its block, and what other people's modules did there.

    `read` has all that they read, `read_first` the sections that they read before the clusters
    took their `cosmology`, and `causes` what was read by those that describe the universe.
    `writers` names the last to write each entry. `read_by_us` is what our own modules read.
    """

    block: DataBlock
    cosmology: Cosmology | Universe | None = None
    read: set[Key] = field(default_factory=set)
    read_by_us: set[Key] = field(default_factory=set)
    read_first: set[str] = field(default_factory=set)
    causes: set[Key] = field(default_factory=set)
    writers: dict[Key, str] = field(default_factory=dict)


def logged(block: DataBlock, kinds: Collection[str], since: int = 0) -> set[Key]:
    """Return the entries that a block's log lists under these kinds, such as READ-OK."""
    log = map(block.get_log_entry, range(since, block.get_log_count()))
    return {(entry[1].lower(), entry[2].lower()) for entry in log if entry[0] in kinds}


def _taken_by(stage: Stage, block: DataBlock) -> dict[Key, float]:
    """Return the value that a stage has used for each parameter, given or not."""
    parameters = list(stage.parameters)
    if stage.of_survey(0).uses_cosmology:
        parameters += [each for each in COSMOLOGY if each.name != "tau"]
    return {
        (each.section, each.name): block[each.section, each.name] if given else each.default
        for each in parameters
        # A Boltzmann module may add the other form of the amplitude.
        if (given := block.has_value(each.section, each.name)) or not each.required
    }


def run_modules(pipeline: LikelihoodPipeline, point: FloatArray) -> Run | None:
    """Run the modules and check that they agree, or return None if one rules the point out."""
    run = Run(block := pipeline.build_starting_block(point))
    taken: dict[Key, float] = {}
    ours: set[Key] = set()
    for module in pipeline.modules:
        since = block.get_log_count()
        if module.execute(block) != 0:
            return None
        if isinstance(stage := module.data, Stage):
            run.read_by_us |= logged(block, ["READ-OK"], since)
            taken |= _taken_by(stage, block)
            ours |= logged(block, ["WRITE-OK"], since)
            if run.cosmology is None and stage.of_survey(0).uses_cosmology:
                total = TableSource(True, stage.model.context.z_max)
                from_tables = stage.setup.shared.power == "block"
                run.cosmology = total(block) if from_tables else stage.setup.cosmology(block)
            continue
        read = logged(block, ("READ-OK", "READ-DEFAULT"), since)
        written = logged(block, ("WRITE-OK", "REPLACE-OK"), since)
        if (SECTION, "s_8") in read & ours and (SECTION, "sigma_8") in written - taken.keys():
            raise InputError(
                f"The module {module.name} would make the amplitude from the S_8 that clustercal "
                "writes, in place of a_s. Put it first in [pipeline] modules."
            )
        run.read |= read
        run.read_first |= {section for section, _ in read if run.cosmology is None}
        run.causes |= read if any(section in _UNIVERSE for section, _ in written) else set()
        run.writers |= dict.fromkeys(written, module.name)
        for key in sorted(written & taken.keys()):
            # A later Boltzmann module writes back what it was given, to its own precision.
            if not np.isclose(block[key], taken[key], rtol=2e-3, atol=1e-13):
                raise InputError(
                    f"The module {module.name} changes {key[1]} from {taken[key]:.4g} to "
                    f"{block[key]:.4g} after clustercal has used it. Put it first in [pipeline] "
                    "modules."
                )
    if run.cosmology is not None:
        _refuse_other_physics(run, {section for section, _ in taken})
        _refuse_other_tables(run, run.cosmology)
    return run


def _refuse_other_physics(run: Run, our_sections: Collection[str]) -> None:
    """Refuse what a module says of dark energy, halos and the like, if the clusters ignore it."""
    for (section, name), module in sorted(run.writers.items()):
        if _HALO_TABLES.get(section) in our_sections and f"{section}.{name}" not in PARAMETERS:
            raise InputError(
                f"The module {module} writes {section}/{name}, but clustercal would use its own. "
                f"Remove that module, and choose ours with the option {_HALO_TABLES[section]}."
            )
        # Boltzmann modules write their defaults to these two.
        if section in OTHER_PHYSICS - {"recfast", "halo_model_parameters"} and not (
            isinstance(run.cosmology, Universe) and section in run.read_first
        ):
            raise InputError(
                f"The module {module} writes [{section}], which the clusters would ignore. Remove "
                "it; or list it, then a Boltzmann module that reads it, then clustercal's, and set "
                "[clustercal] power = block."
            )


def _ratios(block: DataBlock, universe: Universe) -> Iterator[tuple[Key, FloatArray, float]]:
    """Yield each of the block's tables over that of `universe`, and how far from 1 it may be."""

    def growth(z: FloatArray) -> FloatArray:
        return np.sqrt(universe.power(np.array([GROWTH_WAVENUMBER]), z)[:, 0])

    def reached(z: FloatArray) -> FloatArray:
        return (z > max(0.01, universe.z_power[0])) & (
            z < min(universe.z[-1], universe.z_power[-1])
        )

    ours: dict[Key, Callable[[FloatArray], FloatArray]] = {
        ("distances", "h"): lambda z: 1 / universe.distance_slope(z),
        ("distances", "d_m"): universe.distance,
        ("distances", "d_a"): lambda z: universe.distance(z) / (1 + z),
        ("distances", "d_l"): lambda z: universe.distance(z) * (1 + z),
        ("growth_parameters", "f_z"): universe.growth_rate,
        ("growth_parameters", "d_z"): growth,
    }
    # Codes take growth on different scales, and with or without the neutrinos' share of matter.
    omega_nu = block[SECTION, "omega_nu"] if block.has_value(SECTION, "omega_nu") else 0.0
    same_growth = _SAME_GROWTH + 1.5 * omega_nu / universe.omega_m
    for (section, name), function in ours.items():
        if block.has_value(section, name) and (rows := reached(z := block[section, "z"])).any():
            ratio = block[section, name][rows] / function(z[rows])
            ratio /= ratio[0] if name == "d_z" else 1  # Codes normalise it in several ways.
            yield (section, name), ratio, _SAME_DISTANCE if section == "distances" else same_growth
    if block.has_value("matter_power_lin", "p_k"):
        z, k_h, power = block.get_grid("matter_power_lin", "z", "k_h", "p_k")
        # Halos form from these scales.
        if (rows := reached(z)).any() and (columns := (k_h > 0.01) & (k_h < 1)).any():
            expected = universe.power(k_h[columns] * universe.h0, z[rows]) * universe.h0**3
            yield ("matter_power_lin", "p_k"), power[rows][:, columns] / expected, _SAME_GROWTH


def _refuse_other_tables(run: Run, cosmology: Cosmology | Universe) -> None:
    if not any(section in _TABLES for section, _ in run.writers):
        return
    if isinstance(cosmology, Cosmology):
        cosmology = camb_universe(cosmology, _Z_MAX, total_matter=True)
    for key, ratio, allowed in _ratios(run.block, cosmology):
        if not (error := np.abs(ratio - 1).max()) <= allowed:
            module = run.writers.get(key, "that wrote it")
            raise InputError(
                f"{'/'.join(key)}, from the module {module}, differs by {error:.1%} from that of "
                f"the clusters' cosmology. {_CURE}. All tables must be of one cosmology, in the "
                "standard library's units."
            )


def _run_moved(pipeline: LikelihoodPipeline, moved: Collection[Parameter]) -> Run | None:
    """Run with these parameters across their priors from the start, or as far as is allowed."""
    start, step = pipeline.start_vector(), np.zeros(pipeline.nvaried)
    for index, each in enumerate(pipeline.varied_params):
        if each in moved:
            ends = np.array([each.denormalize_from_prior(x) for x in (0.2, 0.8)]) - each.start
            step[index] = ends[np.argmax(np.abs(ends))]
    runs = (run_modules(pipeline, start + share * step) for share in (1, 0.5, 0.2))
    return next(filter(None, runs), None)


def _differs(first: Run, second: Run, *tables: str) -> bool:
    """Say whether two runs gave the clusters other cosmologies, or other such `tables`."""
    if not isinstance(first.cosmology, Universe):
        return first.cosmology != second.cosmology
    return any(
        not np.array_equal(getattr(first.cosmology, x), getattr(second.cosmology, x))
        for x in tables
    )


def _refuse_unfelt(given: Parameter, start: Run, moved: Run, probes: Collection[str]) -> None:
    """Refuse a parameter of the universe that the clusters do not feel, or feel only in part."""
    where, nonlinear = f"[{given.section}] {given.name} is varied", ("matter_power_nl", "p_k")
    if _differs(start, moved, "hubble", "linear"):
        return
    if _differs(start, moved, "nonlinear"):
        if probes:
            raise InputError(
                f"{where} and changes the non-linear P(k), but not the halos from which clustercal "
                f"predicts {' and '.join(probes)}. Fix it, or fit only the clusters' clustering."
            )
        return
    changes_power = start.block.has_value(*nonlinear) and not np.array_equal(
        start.block[nonlinear], moved.block[nonlinear]
    )
    if changes_power or (given.section in _UNIVERSE and given.name not in _WITHOUT_MATTER):
        raise InputError(
            f"{where} for other modules, but the clusters would ignore it. {_CURE}; or fix it. If "
            "it has no effect on distances or matter, give it a section of its own."
        )


def check_moves(pipeline: LikelihoodPipeline, start: Run) -> None:
    """Refuse modules that agree with the clusters at the `start`, but not elsewhere."""
    ours = {(SECTION, name) for name in (*OTHER_NAMES, *(each.name for each in COSMOLOGY))}
    physics = start.causes | {key for key in start.read if key[0] in _UNIVERSE}
    varied = pipeline.varied_params if start.cosmology is not None else []
    # Those that we know can move together. Each of the others must show its own effect.
    known = [each for each in varied if (each.section, each.name) in ours]
    if known and any(section in _UNIVERSE for section, _ in start.writers):
        _run_moved(pipeline, known)
    probes = {x for each in pipeline.clustercal_setups for x in each.model.parts} & _HALO_PROBES
    for each in varied:
        if (each.section, each.name) in physics - ours and (moved := _run_moved(pipeline, [each])):
            _refuse_unfelt(each, start, moved, sorted(probes))
