"""Fill the block from the surrogate, as the standard library's consistency and camb would."""

from dataclasses import dataclass, replace

import numpy as np
import scipy  # loads scipy.interpolate, which is slow to import, on first use

from clustercal.arrays import Arrays, FloatArray
from clustercal.cosmology import approximate
from clustercal.cosmology.camb import camb_background, camb_universe
from clustercal.cosmology.surrogate import train_emulator
from clustercal.cosmology.universe import Cosmology, Universe, s_8_over_sigma_8
from clustercal.errors import InputError
from clustercal.inference.block import Block, derived_parameters
from clustercal.inference.stages import Setup, Stage
from clustercal.parameters import COSMOLOGY_SECTION
from clustercal.parts import Value, option

# Relative errors allowed to the surrogate. DESI measures the distances over the horizon to 2e-3.
_TOLERANCE = {"hubble": 3e-5, "horizon": 3e-5, "z_drag": 1e-3, "amplitudes": 1e-3}
_NODES = 32  # in ln(1 + z); a spline through so many follows H(z) to 1e-6
_DISTANCES, _SPECTRA = 200, 50  # the redshifts at which each is written
# In h / Mpc. The library's projection holds P(k) at its last value, so cosmic shear needs as much.
_K_H = np.geomspace(1e-4, 500, 400)


@dataclass(frozen=True)
class FastCambOptions:
    """The section [fast_camb]."""

    zmax: float = option(3.0, "The greatest redshift of the tables, from 0.5 to 5")
    spectra: bool = option(True, "Write growth and P(k) too, which BAO and supernovae do not need")


class FastCambStage(Stage):
    """Writes the derived parameters, distances, growth and spectra, for other people's modules.

    The surrogate learns only CAMB's ratio to closed forms, which is nearly 1 in any cosmology.
    """

    Options = FastCambOptions
    per_survey = False

    def __init__(self, setup: Setup, options: FastCambOptions) -> None:
        super().__init__(setup, options)
        if setup.shared.power == "block" or not 0.5 <= options.zmax <= 5:
            raise InputError(
                "fast_camb needs a zmax from 0.5 to 5, and [clustercal] power = surrogate or camb."
            )
        self.takes_cosmologies = not options.spectra
        ln_nodes = np.linspace(0, np.log1p(options.zmax), _NODES)
        self.nodes = np.expm1(ln_nodes)
        # Densest near z = 0, where supernovae interpolate the logarithm of the distance.
        self.z = options.zmax * np.linspace(0, 1, _DISTANCES) ** 2
        spline = scipy.interpolate.CubicSpline(ln_nodes, np.eye(_NODES))
        self.interpolate = spline(np.log1p(self.z)).T
        self.integrate = (spline.antiderivative()(np.log1p(self.z)) * (1 + self.nodes)).T
        self.ratios = self.model.context.per_cosmology(
            "fast_camb", self._ratios, dict, tolerance=_TOLERANCE, batched=True
        )

    def _ratios(self, universe: Universe) -> Arrays:
        assert universe.cosmology
        hubble, horizon, z_drag = camb_background(universe.cosmology, self.nodes)
        return {
            "hubble": hubble / approximate.hubble_rate(universe.cosmology, self.nodes),
            "horizon": horizon / approximate.sound_horizon(universe.cosmology),
            "z_drag": np.array([z_drag]),
            "amplitudes": np.array([universe.a_s, universe.sigma_8]),
        }

    def run(self, block: Block) -> None:
        """Write whichever parameters the block lacks, and then the tables."""
        cosmology = self.setup.cosmology(block)
        assert isinstance(cosmology, Cosmology)
        ratios = self.ratios(cosmology)
        a_s, sigma_8 = (_scalar(ratios["amplitudes"][..., [k]]) for k in (0, 1))
        sigma_8 = sigma_8 if cosmology.sigma_8 is None else cosmology.sigma_8
        values = vars(cosmology) | derived_parameters(cosmology) | {"omega_k": 0.0, "a_s": a_s}
        values |= {"sigma_8": sigma_8, "s_8": sigma_8 * s_8_over_sigma_8(cosmology.omega_m)}
        for name, value in values.items():
            if not block.has_value(COSMOLOGY_SECTION, name):
                block.put_double(COSMOLOGY_SECTION, name, value)
        horizon = _scalar(ratios["horizon"] * approximate.sound_horizon(cosmology))
        hubble = ratios["hubble"] * approximate.hubble_rate(cosmology, self.nodes)
        self._put_distances(block, hubble, horizon)
        block.put_double("distances", "zdrag", _scalar(ratios["z_drag"]))
        if self.options.spectra:
            self._put_spectra(block, cosmology)

    def _put_distances(self, block: Block, at_nodes: FloatArray, horizon: Value) -> None:
        """Write them in Mpc, for flat space, given H / c at the nodes."""
        z, hubble, d_m = self.z, at_nodes @ self.interpolate, (1 / at_nodes) @ self.integrate
        d_l, d_v = d_m * (1 + z), np.cbrt(z * d_m**2 / hubble)
        with np.errstate(divide="ignore"):  # at z = 0
            tables = {"mu": 5 * np.log10(d_l) + 25, "rs_dv": horizon / d_v, "f_ap": d_m * hubble}
        tables |= {"z": z, "a": 1 / (1 + z), "h": hubble, "d_m": d_m, "d_c": d_m}
        tables |= {"d_a": d_m / (1 + z), "d_l": d_l, "d_v": d_v}
        for name, table in tables.items():
            block.put_double_array_1d("distances", name, table)
        for name in ("rs_zdrag", "rdrag"):
            block.put_double("distances", name, horizon)

    def _universe(self, cosmology: Cosmology, total_matter: bool) -> Universe:
        context = self.model.context
        box = replace(context.box(self.options.zmax), total_matter=total_matter)
        if context.is_emulated and not context.surrogates.bypassed:
            return train_emulator(box, context.surrogates.focus.runs)(cosmology)
        return camb_universe(cosmology, box.z_max, box.k_max, total_matter)

    def _put_spectra(self, block: Block, cosmology: Cosmology) -> None:
        total, cold = self._universe(cosmology, True), self._universe(cosmology, False)
        z, h0 = np.linspace(0, self.options.zmax, _SPECTRA), cosmology.h0
        k = _K_H * h0
        linear = total.power(k, z)
        # The linear spectra are nearly power laws beyond their tables, but Halofit's is not.
        fine = approximate.on_fine_grid(k, linear)
        nonlinear = approximate.halofit(cosmology, k, z, linear, fine)
        spectra = {"matter_power_lin": linear, "matter_power_nl": nonlinear}
        for section, power in (spectra | {"cdm_baryon_power_lin": cold.power(k, z)}).items():
            block.put_grid(section, "z", z, "k_h", _K_H, "p_k", power * h0**3)
        # As in CAMB, f sigma_8 is of the velocities of CDM and baryons, and sigma_8 of all matter.
        sigma_8, f_sigma_8 = _sigma_8(total)(np.log1p(z)), -_sigma_8(cold)(np.log1p(z), 1)
        tables = {"z": z, "a": 1 / (1 + z), "sigma_8": sigma_8, "fsigma_8": f_sigma_8}
        tables |= {"d_z": np.sqrt(linear[:, 0] / linear[0, 0]), "f_z": f_sigma_8 / sigma_8}
        for name, table in tables.items():
            block.put_double_array_1d("growth_parameters", name, table)


def _scalar(values: FloatArray) -> Value:
    """Return one point's value as a float, and a batch's as the column that it is."""
    return values if values.ndim > 1 else values.item()


def _sigma_8(universe: Universe) -> "scipy.interpolate.CubicSpline":
    """Return that of a universe's spectra, as a function of ln(1 + z)."""
    fine = approximate.on_fine_grid(universe.k, universe.linear)
    values = [approximate.rms_contrast(8 / universe.h0, each) for each in fine]
    return scipy.interpolate.CubicSpline(np.log1p(universe.z_power), values)
