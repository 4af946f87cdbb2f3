"""Where a module's distances and power spectra come from: ``[clustercal] power``."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields
from functools import cache, lru_cache
from typing import Any

import numpy as np
from cosmosis import DataBlock
from scipy.interpolate import RectBivariateSpline

from clustercal.arrays import FloatArray
from clustercal.cosmology.camb import DEFAULT_K_MAX, camb_universe
from clustercal.cosmology.prior_box import PriorBox
from clustercal.cosmology.surrogate import Surrogate, train_surrogate
from clustercal.cosmology.universe import Cosmology, Universe, without_neutrinos
from clustercal.data import DataSet
from clustercal.errors import InputError
from clustercal.host.parameters import Parameter, read_parameters
from clustercal.host.stage import Setup, Stage
from clustercal.probes.wtheta import redshift_range, wavenumber_needed

SECTION = "cosmological_parameters"
REQUIRED = [
    Parameter(SECTION, "omega_m", "0.3089", 0.01, 1.0),
    Parameter(SECTION, "h0", "0.6774", 0.2, 1.5),
    Parameter(SECTION, "omega_b", "0.0486", 0.001, 0.3),
    Parameter(SECTION, "n_s", "0.9667", 0.0, 2.0),
]
A_S = Parameter(SECTION, "a_s", "2.141e-9", 1e-11, 1e-7)
SIGMA_8 = Parameter(SECTION, "sigma_8", "0.816", 0.1, 3.0)
FLAT = Parameter(SECTION, "omega_k", "0.0", 0.0, 0.0)
OPTIONAL = [
    Parameter(SECTION, "mnu", "0.06", 0.0, 5.0),
    Parameter(SECTION, "w", "-1.0"),
    Parameter(SECTION, "wa", "0.0"),
    Parameter(SECTION, "nnu", "3.044", 1.0, 10.0),
    Parameter(SECTION, "tau", "0.066"),
    FLAT,
]
COSMOLOGY = [*REQUIRED, A_S, SIGMA_8, *OPTIONAL]
PHOTOZ_SCALE = Parameter("photoz", "scatter_scale", "0.5  1.0  2.0", 0.0, 10.0)


def photoz_scale_limits(setup: Setup) -> tuple[float, float]:
    """Return the range of the factor on the photo-z errors, which is 1 unless it is a parameter."""
    return setup.limits.get((PHOTOZ_SCALE.section, PHOTOZ_SCALE.name), (1.0, 1.0))


def is_varied(setup: Setup) -> bool:
    """Say whether the values file varies a parameter that distances or spectra depend on."""
    return any(high > low for _, low, high in _cosmology_limits(setup))


def _cosmology_limits(setup: Setup) -> tuple[tuple[str, float, float], ...]:
    names = [each.name for each in fields(Cosmology)]
    return tuple(
        (name, float(setup.limits[SECTION, name][0]), float(setup.limits[SECTION, name][1]))
        for name in names
        if (SECTION, name) in setup.limits
    )


def wtheta_tolerance(data: DataSet) -> float:
    """Return the relative error that moves w(theta) by 0.05 sigma, and so chi2 by about 0.1."""
    if (rows := data.wtheta) is None:
        return 0.005
    return 0.05 / max(float(np.sqrt(rows.w @ np.linalg.solve(rows.covariance, rows.w))), 10.0)


def per_cosmology(
    stage: Stage,
    setup: Setup,
    compute: Callable[[Universe], Any],
    finish: Callable[[Any], Any] = lambda result: result,
    *,
    z_max: float = 0.0,
    tolerance: float | Sequence[float] | None = None,
    signed: bool = False,
) -> Callable[[DataBlock], Any]:
    """Return a function that gives `finish` of `compute` of a block's universe, and caches it.

    `z_max` extends the tables beyond the samples' windows.

    A surrogate can stand in for a `compute` that gives an array or a tuple of them, smooth in
    cosmology. `tolerance` is the relative error allowed, for all or for each; by default it is
    `wtheta_tolerance`. Set `signed` if entries can come near zero: errors are then relative to
    the rms of the array.
    """
    power = setup.shared.choice("power", ("camb", "block", "surrogate"), "camb")
    total_matter = setup.shared.choice("matter", ("cdm_baryon", "total"), "cdm_baryon") == "total"
    source = (
        _BlockSource(total_matter) if power == "block" else _CambSource(setup, total_matter, z_max)
    )
    stage.scalar_parameters += COSMOLOGY

    def evaluate(key: Any) -> Any:
        return compute(source.universe(key))

    if isinstance(source, _CambSource) and power == "surrogate" and is_varied(setup):
        box = PriorBox(_cosmology_limits(setup), source.z_max, source.k_max, total_matter)
        allowed = wtheta_tolerance(setup.data) if tolerance is None else tolerance

        # Training waits for the first point, by when the pipeline's files have been checked.
        @cache
        def trained() -> Surrogate:
            surrogate = train_surrogate(box, compute, allowed, signed, setup.options.section)
            stage.surrogates.append(surrogate)
            return surrogate

        def evaluate(key: Any) -> Any:
            position = _position(box, source.names, key)
            return trained()(position)

    cached = lru_cache(maxsize=8)(lambda key: finish(evaluate(key)))
    return lambda block: cached(source.key(block))


@lru_cache(maxsize=1)
def _position(box: PriorBox, names: tuple[str, ...], key: Any) -> FloatArray:
    """Place a point in the box once, for all the modules."""
    return box.position(_cosmology_values(names, key))


def _cosmology_values(names: tuple[str, ...], key: Any) -> dict[str, float]:
    values = dict(zip(names, key, strict=True))
    values.pop("tau", None)  # Reionisation leaves the matter spectrum alone.
    _require_flat(values.pop("omega_k", 0.0))
    return values


def _require_flat(omega_k: float) -> None:
    if abs(omega_k) > 1e-8:
        raise InputError(f"omega_k = {omega_k:g}, but the models are for flat space. Set it to 0.")


class _CambSource:
    """Universes from CAMB, keyed on the cosmological parameters."""

    def __init__(self, setup: Setup, total_matter: bool, z_max: float) -> None:
        if (SECTION, "a_s") in setup.limits and (SECTION, "sigma_8") in setup.limits:
            raise InputError(f"[{SECTION}] sets both a_s and sigma_8. Keep one of them.")
        samples = setup.data.samples
        windows = [sample.window for sample in samples]
        reach = redshift_range(windows, max(1.0, photoz_scale_limits(setup)[1]))[1]
        # Rounded up, so that modules and similar data vectors share their CAMB runs.
        self.z_max = float(np.ceil(10 * max(reach + 0.02, z_max))) / 10
        self.k_max = (
            wavenumber_needed(samples, setup.data.wtheta) if setup.data.wtheta else DEFAULT_K_MAX
        )
        self.total_matter = total_matter
        self.is_chosen = setup.shared.text("power", "").lower() == "camb"
        self.parameters: list[Parameter] = []
        self.names: tuple[str, ...] = ()

    def _find_parameters(self, block: DataBlock) -> list[Parameter]:
        if not self.is_chosen and block.has_section("matter_power_lin"):
            raise InputError(
                "An earlier module wrote a power spectrum, which clustercal would not use. Set "
                "[clustercal] power = block to use it, or power = camb to run CAMB regardless."
            )
        by_sigma_8 = block.has_value(SECTION, "sigma_8") and not block.has_value(SECTION, "a_s")
        given = [each for each in OPTIONAL if block.has_value(SECTION, each.name)]
        return [*REQUIRED, SIGMA_8 if by_sigma_8 else A_S, *given]

    def key(self, block: DataBlock) -> Hashable:
        if not self.parameters:
            self.parameters = self._find_parameters(block)
            self.names = tuple(each.name for each in self.parameters)
        return tuple(read_parameters(block, self.parameters))

    def universe(self, key: Any) -> Universe:
        cosmology = Cosmology(**_cosmology_values(self.names, key))
        return camb_universe(cosmology, self.z_max, self.k_max, self.total_matter)


class _BlockSource:
    """Universes from the standard library's sections, keyed on their bytes."""

    def __init__(self, total_matter: bool) -> None:
        self.total_matter = total_matter

    def key(self, block: DataBlock) -> Hashable:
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
            [omega_nu] = read_parameters(block, [Parameter(SECTION, "omega_nu", "0.0014")])
        if block.has_value(SECTION, "omega_k"):
            _require_flat(block[SECTION, "omega_k"])
        arrays = [block["distances", name] for name in ("z", "d_m", "h")]
        for section in sections:
            arrays += block.get_grid(section, "z", "k_h", "p_k")
        omega_m, h0 = read_parameters(block, REQUIRED[:2])
        return omega_m, h0, omega_nu, *(np.ascontiguousarray(each).tobytes() for each in arrays)

    def universe(self, key: Any) -> Universe:
        return _block_universe(key)


def _regrid(
    z: FloatArray, k: FloatArray, power: FloatArray, new_z: FloatArray, new_k: FloatArray
) -> FloatArray:
    spline = RectBivariateSpline(z, np.log(k), np.log(power).reshape(len(z), len(k)))
    return np.exp(spline(new_z, np.log(new_k)))


@lru_cache(maxsize=2)
def _block_universe(key: Any) -> Universe:
    omega_m, h0, omega_nu, *raw = key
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
