"""Measure how far each constant of clustercal/judgements.py moves the result that it bears on.

    python scripts/vary_judgements.py CATALOGS [NAME ...]

Run it in the project's root. CATALOGS is a folder with the public catalogues, in the layout that
the tests' CLUSTERCAL_TEST_DATA has. For each constant it takes another value, measures a catalogue
again, and fits the default pipeline. It prints the change in ln(mean mass at the pivot), and in
that one's error. Each trial takes some 5 CPU seconds.
"""

import argparse
import contextlib
import logging
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import clustercal
from clustercal import judgements

_SDSS = (
    "clusters.file={}/sdss/redmapper_dr8_public_v5.10_catalog.fits.gz",
    "randoms.footprint={}/sdss/boss_survey.ply",
)
# Each case's measurement config, and its overrides.
CASES = {
    "SDSS": ("sdss_dr8", _SDSS),
    "SDSS without spectra": ("sdss_dr8", (*_SDSS, "clusters.z_spec=none")),
    "SDSS with sigma_z": ("sdss_dr8", (*_SDSS, "clusters.z_spec=none", "clusters.sigma_z=0.008")),
    "SDSS w(theta)": ("sdss_dr8", (*_SDSS, "line_of_sight.edges=none")),
    "ACT": ("act_dr5", ("clusters.file={}/sz/act_dr5.csv.gz",)),
}
# Each constant's case, and another value that a careful person might have chosen.
TRIALS: dict[str, tuple[str, Any]] = {
    "DISC_GAP_RARITY": ("ACT", 6.0),
    "STRIP_GAP_RARITY": ("ACT", 14.0),
    "NZ_HIGHEST_ORDER": ("SDSS", 5),
    "UNCHECKED_SCALE_ERROR": ("SDSS without spectra", 0.1),
    "GUESSED_SCALE_ERROR": ("SDSS with sigma_z", 0.15),
    "LEAST_SCALE_ERROR": ("SDSS", 0.1),
    "USUAL_PHOTOZ_TAIL": ("SDSS without spectra", (0.05, 3.0)),
    "DISCORDANT_SIGMAS": ("SDSS", 3.0),
    "CLIPPED_SIGMAS": ("SDSS", 4.0),
    "CLOSE_PAIR_DEPTH": ("SDSS", 40.0),
    "VALIDATED_R": ("SDSS", 9.0),
    "SMALLEST_SEPARATION": ("SDSS w(theta)", 7.0),
    "CORE_SEPARATION": ("SDSS", 6.0),
    "FEWEST_PAIRS_KEPT": ("SDSS w(theta)", 0.7),
    "PI_EDGES_WITH_SPECTRA": ("SDSS", (10, 20)),
    "FEWEST_PAIRS_IN_A_ROW": ("SDSS", 40.0),
    "XI_RANDOMS_PER_CLUSTER": ("SDSS", 60),
    "HIERARCHICAL_Q": ("SDSS", 1.0),
    "NOISE_LEVEL_WIDTH": ("SDSS w(theta)", 0.15),
    "MASK_ERROR": ("SDSS", 0.2),
    "MASK_SMOOTHNESS": ("SDSS", 0.75),
    "MASK_SHARE_BY_SLICE": ("SDSS", 0.2),
    "NATURAL_DEPTH_SCATTER": ("SDSS", 0.015),
    "MEASURED_SHAPES": ("SDSS", 3.5),
    "SHAPES_FROM_SPECTRA": ("SDSS", 0.0),
    "WEAK_SIGNAL": ("ACT", 20.0),
    "BOOST_PRIOR": ("SDSS w(theta)", (0.15, 0.15)),
}


def _fit(case: str, catalogs: Path, scratch: Path, changes: dict[str, Any]) -> tuple[float, float]:
    """Return ln_a and its error. The library must not have been imported yet."""
    for name, value in changes.items():
        getattr(judgements, name)  # A misspelt name would otherwise move nothing.
        setattr(judgements, name, value)
    from clustercal import workspace
    from clustercal.inference.fitting import derivatives

    logging.disable(logging.WARNING)
    config, overrides = CASES[case]
    data = clustercal.measure_wtheta(
        f"measurement/{config}.ini", [each.format(catalogs) for each in overrides]
    )
    if not (folder := scratch / case).exists():
        clustercal.write_datavector(scratch / "measured.fits", data)
        workspace.init(folder, scratch / "measured.fits")
    with contextlib.chdir(folder):
        posterior = clustercal.load_pipeline("pipelines/mass_richness.ini", data=data)
    best = clustercal.best_fit(posterior)

    def amplitude_prior(points: Any) -> Any:
        return posterior.log_posterior(points) - posterior.log_profile(points)

    # A best fit leaves out the prior on the amplitude, so add its pull, to first order.
    pull = best.covariance @ np.ravel(derivatives(amplitude_prior, posterior, best.point))
    index = best.names.index("mass_richness--ln_a")
    return best.point[index] + pull[index], best.error[index]


def fit(case: str, catalogs: Path, scratch: Path, changes: dict[str, Any]) -> tuple[float, float]:
    """Fit in a new process, since modules copy the constants when they are imported."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_fit, case, catalogs, scratch, changes).result()


def main() -> None:
    """Print the usual fit of each case, and each trial's shift from it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("catalogs", type=Path)
    parser.add_argument("names", nargs="*", help="the constants to vary; by default all")
    arguments = parser.parse_args()
    usual: dict[str, tuple[float, float]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.names or TRIALS:
            case, value = TRIALS[name]
            inputs = case, arguments.catalogs, Path(scratch)
            if case not in usual:
                usual[case] = fit(*inputs, {})
                print("{}: ln M = {:.3f} +- {:.3f}".format(case, *usual[case]), flush=True)
            ln_mass, error = fit(*inputs, {name: value})
            shift, change = ln_mass - usual[case][0], error / usual[case][1] - 1
            print(f"{name} = {value}, on {case}: {shift:+z.3f}, error {change:+z.1%}", flush=True)


if __name__ == "__main__":
    main()
