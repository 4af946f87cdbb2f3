"""Time the forecasts and the forward model of counts: ``python benchmarks/forecast.py``."""

import os
import resource
import subprocess
import sys
import tempfile
import time
import timeit

import numpy as np
from threadpoolctl import threadpool_limits

from clustercal.arrays import FloatArray
from clustercal.cosmology.camb import camb_universe
from clustercal.cosmology.universe import Cosmology
from clustercal.forecast.paper import figure_4
from clustercal.halos.bias import tinker10_bias
from clustercal.halos.mass_function import (
    halo_counts,
    halo_table,
    mass_nodes,
    tinker08_multiplicity,
)
from clustercal.parameters import RICHNESS_MASS
from clustercal.selection.binning import grid_bins, redshift_rule
from clustercal.selection.richness import log_richness


def command_seconds(survey: str, *options: str) -> float:
    """Return the CPU time of one ``clustercal forecast --json``, start-up included."""
    script = "import sys; from clustercal.cli import main; sys.exit(main())"
    arguments = [sys.executable, "-c", script, "forecast", "--survey", survey, "--json"]
    arguments += options
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def forward_model_seconds(z_edges: list[float], richness_edges: list[float]) -> float:
    """Return the CPU time from a halo table to counts, masses and biases, with photo-z."""
    bins = grid_bins(redshift_rule(z_edges, 0.01), np.log(richness_edges))
    table = halo_table(camb_universe(Cosmology(), 0.5), bins.rule.z, mass_nodes())

    def call() -> list[FloatArray]:
        richness = log_richness(table, *(each.default for each in RICHNESS_MASS))
        number = halo_counts(table, tinker08_multiplicity)
        return bins.means(richness, number, np.exp(table.ln_mass), tinker10_bias(table.sigma))

    return min(timeit.repeat(call, timer=time.process_time, number=500)) / 500


def main() -> None:
    """Print each time, on one thread, with an empty cache to start."""
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1):
        os.environ.update(XDG_CACHE_HOME=folder, OMP_NUM_THREADS="1")
        cold = command_seconds("DES")
        print(f"DES, running CAMB: {cold:.2f} s")
        for survey in ("SDSS", "DES", "SPT", "SPT5", "LSST"):
            warm = min(command_seconds(survey) for _ in range(3))
            print(f"{survey}, cached: {warm:.2f} s ({cold / warm:.0f} times faster)")
        for n_theta in (4, 50):
            seconds = command_seconds("DES_richness", "--wtheta", f"-pwtheta.n_theta={n_theta}")
            print(f"DES_richness, {50 * n_theta:,} values of w(theta): {seconds:.1f} s")
        start = time.process_time()
        figure_4()
        print(f"Fig. 4, 2,460 forecasts: {time.process_time() - start:.1f} s")
        for edges in ([20, 28, 41, np.inf], [20, 27.9, 37.6, 50.3, 69.3, 140]):
            seconds = forward_model_seconds([0.18, 0.26, 0.33], edges)
            print(f"forward model, {2 * (len(edges) - 1)} samples: {1e6 * seconds:.0f} us")


if __name__ == "__main__":
    main()
