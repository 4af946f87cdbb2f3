"""Compare the unbinned likelihood of Planck's counts with cosmocnc's, in value and in speed.

Run it in a folder where measurement/planck_sz.ini has been measured. With ``--freeze``, from the
checkout, it writes tests/selection/sz_peers.json for made-up clusters. It needs cosmocnc
(github.com/inigozubeldia/cosmocnc), which reads this file as its description of the survey.
"""

import json
import sys
import time
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import camb
import numpy as np
from astropy.cosmology import FlatLambdaCDM
from scipy.interpolate import CubicSpline

import clustercal
from clustercal.arrays import FloatArray
from clustercal.data import DataSet
from clustercal.statistics.counts.prediction import UnbinnedCounts

FIXED = {"h0": 0.6774, "omega_b": 0.0486, "n_s": 0.9667, "mnu": 0.0}
RANGES = {"omega_m": (0.2, 0.45), "sigma_8": (0.6, 0.95)}
# Planck's priors, with that on 1 - b from the lensing of Hoekstra et al. (2015).
PRIORS = {
    "one_minus_b": (0.78, 0.092),
    "log10_y_star": (-0.19, 0.02),
    "alpha": (1.79, 0.08),
    "beta": (0.66, 0.5),
    "scatter": (0.173, 0.023),
}
# At its default grids cosmocnc is timed. For values it gets finer ones, and so fewer patches.
FINE, PATCHES = {"n_z": 199, "n_points": 16384}, 12


class scaling_relations:  # noqa: N801
    """ln(true signal-to-noise) from ln(M500c / 1e14 Msun), and then its exponential."""

    def __init__(self, cnc_params: dict[str, Any], **_: Any) -> None:
        self.noise = cnc_params["data"].survey.noise
        self.skyfracs = self.noise.area / (4 * np.pi)

    def initialise_scaling_relation(self, **_: Any) -> None:
        """Do nothing."""

    def get_n_layers(self) -> int:
        """Return the steps that each have a scatter."""
        return 2

    def get_cutoff(self, layer: int) -> float:
        """Return the least value after a step."""
        return 2.0 if layer else -np.inf

    def precompute_scaling_relation(self, params: Any, other_params: Any, **_: Any) -> None:
        """Keep the parameters, and the cosmology at one redshift."""
        self.p, self.at_z = params, other_params

    def eval_scaling_relation(self, x: FloatArray, layer: int, patch_index: int, **_: Any) -> Any:
        """Take one step."""
        self.value = np.exp(x)
        if layer == 0:
            p, (h, e_z, d_a) = self.p, (self.at_z[key] for key in ("H0", "E_z", "D_A"))
            mass, h70 = p["one_minus_b"] * np.exp(x), h / 70
            y = 10 ** p["log10_y_star"] * h70 ** (p["alpha"] - 2) * (mass / 6) ** p["alpha"]
            y *= 1e-4 * e_z ** p["beta"] * (10800 / np.pi / d_a) ** 2
            size = 6.997 * (h70 * e_z) ** (-2 / 3) * (mass / 3) ** (1 / 3) * 500 / d_a
            self.value = np.log(y / np.interp(size, self.noise.grid, self.noise.value[patch_index]))
        return self.value

    def eval_derivative_scaling_relation(self, x: FloatArray, layer: int, **_: Any) -> Any:
        """Return the slope of the last step."""
        return self.value if layer else np.gradient(self.value, x)


def scatter(params: dict[str, float], **_: Any) -> Any:
    """Return the variance of each step."""
    return SimpleNamespace(get_cov=lambda layer, **_: 1.0 if layer else params["scatter"] ** 2)


def cluster_catalogue_survey(cnc_params: dict[str, Any], **_: Any) -> Any:
    """Return the clusters, all in the first patch."""
    rows = cnc_params["data"].unbinned
    columns = {"q": rows.richness, "z": rows.z, "z_std": 0 * rows.richness}
    return SimpleNamespace(catalogue=columns, catalogue_patch={"q": 0 * rows.richness})


def their_cosmology(omega_m: float, sigma_8: float, settings: dict[str, Any]) -> Any:
    """Return CAMB's spectrum and Astropy's distances, as cosmocnc takes them."""
    h, omega_b = FIXED["h0"], FIXED["omega_b"]
    densities = {"ombh2": omega_b * h**2, "omch2": (omega_m - omega_b) * h**2, "mnu": 0}
    given = camb.set_params(H0=100 * h, ns=FIXED["n_s"], **densities)
    given.set_matter_power(np.linspace(1.1, 0, 12), kmax=30, nonlinear=False, silent=True)
    results, k = camb.get_results(given), np.geomspace(1e-4, 25, 4000)
    power = results.get_matter_power_interpolator(False, hubble_units=False, k_hunit=False).P
    scale = (sigma_8 / results.get_sigma8_0()) ** 2
    return SimpleNamespace(
        background_cosmology=FlatLambdaCDM(100 * h, omega_m, Tcmb0=2.7255),
        power_spectrum=SimpleNamespace(
            get_linear_power_spectrum=lambda z: (k, scale * power(z, k))
        ),
        cosmo_params={"h": h, "Om0": omega_m},
        cnc_params=settings,
        z_CMB=1090.0,
    )


def theirs(data: DataSet, point: dict[str, float], grids: dict[str, int]) -> tuple[float, float]:
    """Return cosmocnc's ln L and its CPU seconds. A cluster's patch is unknown, as it is to us."""
    for unused in ("tensorflow", "cobaya", "cobaya.likelihoods.base_classes"):
        sys.modules.setdefault(unused, MagicMock(InstallableLikelihood=object))
    import cosmocnc

    def splined(table: Any, name: str, overdensity: float) -> Any:
        return CubicSpline(np.log(table.params["Delta"]), table.params[name])(np.log(overdensity))

    z_min, z_max = data.require("unbinned").z_grid[[0, -1]]
    settings = cosmocnc.cnc_params_default | grids | {"data": data, "cosmology_tool": "astropy"}
    settings |= {"survey_sr": __file__, "survey_cat": __file__, "z_min": z_min, "z_max": z_max}
    settings |= {"obs_select": "q", "observables": [["q"]], "apply_obs_cutoff": {"['q']": True}}
    settings |= {"M_min": 1e13, "M_max": 6e15, "obs_select_max": 300.0, "number_cores_data": 1}
    cosmology = their_cosmology(point["omega_m"], point["sigma_8"], settings)
    cosmocnc.cnc.cosmology_model = lambda **_: cosmology
    cosmocnc.hmf_params.get_param = splined  # as Tinker et al. advise; it is linear by default
    counts = cosmocnc.cluster_number_counts(settings)
    counts.scal_rel_params = point
    counts.initialise()
    start = time.process_time()
    counts.get_number_counts()
    counts.abundance_tensor = counts.abundance_tensor.sum(axis=0, keepdims=True)
    counts.n_obs_matrix = counts.n_obs_matrix.sum(axis=0, keepdims=True)
    return float(counts.get_log_lik_unbinned()), time.process_time() - start


def our_function(data: DataSet, surrogate: bool = False) -> Any:
    """Return our Poisson ln L of a point, in cosmocnc's unit: per redshift and signal-to-noise."""
    limits = {name: (value, value) for name, value in FIXED.items()} | RANGES
    ranges = {f"cosmological_parameters.{name}": each for name, each in limits.items()}
    model = clustercal.Model(data, "richness_mass", ranges, surrogate=surrogate)
    counts, rows = UnbinnedCounts(data), data.require("unbinned")
    unit = np.log(np.where(np.isfinite(rows.z), data.survey.areas(1)[0], 1) / rows.richness).sum()

    def ln_like(point: dict[str, float]) -> float:
        values = {
            f"{'planck_sz' if name in PRIORS else 'cosmological_parameters'}.{name}": value
            for name, value in (FIXED | point).items()
        }
        return float(counts.ln_like(model.clusters(values).abundance) + unit)  # type: ignore[arg-type]

    return ln_like


def posterior_points(ln_like: Any, count: int) -> list[dict[str, float]]:
    """Return some points of a short chain."""
    import emcee

    (low, high), (mean, width) = (np.transpose(list(x.values())) for x in (RANGES, PRIORS))

    def ln_posterior(x: FloatArray) -> float:
        if np.any((x[:2] < low) | (x[:2] > high)) or x[-1] < 0.05:
            return -np.inf
        prior = -np.sum(((x[2:] - mean) / width) ** 2) / 2
        return prior + ln_like(dict(zip([*RANGES, *PRIORS], x.tolist(), strict=True)))

    np.random.seed(1)  # noqa: NPY002
    start = np.random.default_rng(1).normal([0.32, 0.76, *mean], 0.01, (24, 7))
    sampler = emcee.EnsembleSampler(24, 7, ln_posterior, moves=emcee.moves.DEMove())
    last = sampler.run_mcmc(start, 300).coords[:count]
    return [dict(zip([*RANGES, *PRIORS], x, strict=True)) for x in last.round(4).tolist()]


def main() -> None:
    """Compare the two codes, or freeze cosmocnc's values."""
    if "--freeze" in sys.argv:
        sys.path.insert(0, ".")
        sz_survey = import_module("tests.builders").sz_survey

        data = sz_survey("planck")
        points = posterior_points(our_function(data, surrogate=True), 4)
        rows = [point | {"ln_like": theirs(data, point, FINE)[0]} for point in points]
        Path("tests/selection/sz_peers.json").write_text(json.dumps(rows, indent=1) + "\n")
        return
    data = clustercal.read_datavector("data/planck_sz.fits")
    exact = [replace(x, window=replace(x.window, sigma=0 * x.window.sigma)) for x in data.samples]
    data = replace(data, samples=tuple(exact))
    ours = our_function(data, surrogate=True)
    points = posterior_points(ours, 10)
    start = time.process_time()
    values = [ours(point) for point in points]
    seconds, slow = (time.process_time() - start) / len(points), theirs(data, points[0], {})[1]
    print(f"A call: {1e3 * seconds:.1f} ms, against {slow:.1f} s; {slow / seconds:.0f} times")
    print(f"ln L spans {np.ptp(values):.1f} over {len(points)} points")

    noise = data.survey.noise
    assert noise is not None
    assert noise.area is not None
    groups = np.array_split(np.argsort(noise.value[:, len(noise.grid) // 3]), PATCHES)
    middles, area = (
        [x[len(x) // 2] for x in groups],
        np.array([noise.area[x].sum() for x in groups]),
    )
    fewer = replace(noise, names=noise.names[:PATCHES], value=noise.value[middles], area=area)
    data = replace(data, survey=replace(data.survey, noise=fewer))
    ours = our_function(data, surrogate=True)
    print("Ours less theirs:", np.round([ours(x) - theirs(data, x, FINE)[0] for x in points], 3))


if __name__ == "__main__":
    main()
