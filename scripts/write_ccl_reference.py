"""Write tests/ccl_extensions.json: CCL's values for evolving dark energy and heavy neutrinos.

CCL takes its linear spectrum from CAMB, but sets CAMB up itself, and has its own distances,
growth, sigma(M) and Halofit. Nothing of clustercal is used.
"""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pyccl

BASE = {"omega_m": 0.3089, "h0": 0.6774, "omega_b": 0.0486, "n_s": 0.9667, "a_s": 2.141e-9}
CASES = {
    "thawing": {"w": -0.75, "wa": -0.9, "mnu": 0.06},
    "phantom, no neutrino mass": {"w": -1.2, "wa": 0.0, "mnu": 0.0},
    "heavy neutrino": {"w": -1.0, "wa": 0.0, "mnu": 0.5},
    "both": {"w": -0.9, "wa": 0.3, "mnu": 0.25},
}
Z, K, MASS = np.array([0.1, 0.3, 0.9]), np.array([0.02, 0.1, 0.3, 1.0]), np.logspace(13, 15, 3)


def values(case: dict[str, float]) -> dict[str, Any]:
    """Return distances in Mpc and spectra in Mpc^3, of all matter, indexed [z, ...]."""

    def cosmology(omega_c: float) -> pyccl.Cosmology:
        return pyccl.Cosmology(
            Omega_c=omega_c,
            Omega_b=BASE["omega_b"],
            h=BASE["h0"],
            n_s=BASE["n_s"],
            A_s=BASE["a_s"],
            w0=case["w"],
            wa=case["wa"],
            m_nu=case["mnu"],
            mass_split="single",
            extra_parameters={"camb": {"dark_energy_model": "ppf"}},
        )

    omega_nu = cosmology(0.25)["Omega_nu_mass"]
    ccl, a = cosmology(BASE["omega_m"] - BASE["omega_b"] - omega_nu), 1 / (1 + Z)
    found = {
        "distance": ccl.comoving_radial_distance(a),
        "hubble": ccl.h_over_h0(a) * BASE["h0"] / 2997.92458,
        "linear": ccl.linear_matter_power(K, a),
        "nonlinear": ccl.nonlin_matter_power(K, a),
        "sigma": [ccl.sigmaM(MASS, each) for each in a],
        "omega_nu": omega_nu,
    }
    rounded = np.vectorize(lambda x: float(f"{x:.7g}"))
    return {"parameters": BASE | case} | {k: rounded(x).tolist() for k, x in found.items()}


if __name__ == "__main__":
    reference = {
        "versions": {name: version(name) for name in ("pyccl", "camb")},
        "z": Z.tolist(),
        "k": K.tolist(),
        "mass": MASS.tolist(),
        "cases": {name: values(case) for name, case in CASES.items()},
    }
    path = Path(__file__).parents[1] / "tests" / "ccl_extensions.json"
    path.write_text(json.dumps(reference) + "\n")
