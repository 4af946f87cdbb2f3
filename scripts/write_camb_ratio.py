"""Write clustercal/cosmology/camb_ratio.npz: CAMB's ratio to the closed forms, for every user.

It runs CAMB about 450 times, through the cache. Run it again after changing the closed forms, or
the nodes or coordinates in surrogate.py.
"""

from dataclasses import asdict, replace

import numpy as np

from clustercal.arrays import Arrays, FloatArray
from clustercal.cosmology.gaussian_process import GaussianProcess
from clustercal.cosmology.surrogate import SHIPPED_BOX, SHIPPED_FILE, TIMES, Emulator
from clustercal.cosmology.universe import Cosmology
from clustercal.files import atomic_path

COMPONENTS = {"near": 60, "tail": 12}  # principal ones that are kept
HUBBLE_WEIGHT = 30.0  # Distances must be so much more accurate than spectra.
ROUNDING = 3e-6  # of each component's usual share in ln of the ratio, so that the file compresses
# The runs crowd where most fits are. Each family frees these, beside omega_m, h0 and omega_b; fixes
# those; and has so many runs.
FAMILIES = (
    ((), {}, 90),
    ((), {"mnu": 0.0}, 30),
    ((), {"num_massive_neutrinos": 3}, 25),
    (("mnu",), {}, 50),
    (("mnu",), {"num_massive_neutrinos": 3}, 60),
    (("w",), {}, 45),
    (("w", "wa"), {}, 60),
    (("mnu", "w", "wa"), {}, 50),
    (("mnu", "w", "wa"), {"num_massive_neutrinos": 3}, 40),
)


def cosmologies() -> list[Cosmology]:
    """Return those at which CAMB is run. No two families share their densities."""
    every: list[Cosmology] = []
    for freed, fixed, count in FAMILIES:
        names = ("omega_m", "h0", "omega_b", *freed)
        box = replace(SHIPPED_BOX, limits=tuple(x for x in SHIPPED_BOX.limits if x[0] in names))
        every += [
            replace(each, **fixed) for each in box.transfer_points(len(every) + count)[-count:]
        ]
    return every


def compressed(process: GaussianProcess, count: int, weight: FloatArray) -> Arrays:
    """Return a process for the amplitudes of some principal components, and those as integers.

    Each entry of the process's vectors counts by its `weight`.
    """
    vectors = weight * process(process.centre + process.nodes @ np.linalg.inv(process.metric))
    _, strengths, axes = np.linalg.svd(vectors, full_matrices=False)
    axes, steps = axes[:count], ROUNDING * len(vectors) ** 0.5 / strengths[:count, np.newaxis]
    to_steps = (weight * axes * steps).T
    smaller = replace(process, mean=process.mean @ to_steps, weights=process.weights @ to_steps)
    return asdict(smaller) | {"components": np.round(axes / steps).astype("i4"), "weight": weight}


if __name__ == "__main__":
    emulator = Emulator(SHIPPED_BOX).with_runs(cosmologies())
    arrays: Arrays = {}
    for (part, count), process in zip(COMPONENTS.items(), emulator.processes, strict=True):
        weight = np.ones(len(process.mean))
        weight[-len(TIMES) :] = HUBBLE_WEIGHT if part == "near" else 1
        arrays |= {f"{part}_{key}": x for key, x in compressed(process, count, weight).items()}
    with atomic_path(SHIPPED_FILE) as scratch:
        np.savez_compressed(scratch, **arrays)  # type: ignore[arg-type]
    print(f"Left out in turn, three runs in four are within {emulator.error:.1e} in P(k).")
