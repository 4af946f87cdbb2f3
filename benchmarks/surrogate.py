"""The surrogate against direct CAMB: the cost of a call and, given a chain, the error in chi2.

Run it in the folder that holds pipelines/:

    python benchmarks/surrogate.py [--chain output/joint_cosmology_emcee.txt] [--samples 200]

Times are CPU seconds, so set OMP_NUM_THREADS=1.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from clustercal import load_pipeline
from clustercal.arrays import FloatArray
from clustercal.cosmology.camb import camb_universe
from clustercal.cosmology.universe import Cosmology
from clustercal.host.guards import stages_of
from clustercal.host.pipeline import PipelinePosterior as Posterior
from clustercal.inference.chains import read_chains
from clustercal.inference.ensemble import default_walkers
from clustercal.inference.fitting import focus_surrogates

PIPELINE = "pipelines/joint_cosmology.ini"


def seconds_per_call(function: Callable[[Any], Any], arguments: Any) -> float:
    """Return the mean CPU time of a function over some arguments."""
    start = time.process_time()
    for each in arguments:
        function(each)
    return (time.process_time() - start) / len(arguments)


def time_calls(posterior: Posterior, direct: Posterior) -> None:
    """Time CosmoSIS's own call and our sampler's batch, with a new cosmology at each point."""
    random = np.random.default_rng(1)
    walkers = default_walkers(len(posterior.names))
    steps = random.normal(size=(8 * walkers, len(posterior.names)))
    points = posterior.start + 0.1 * posterior.prior_sd * steps
    steps_of_walkers = np.split(points, 8)
    for stage in stages_of(posterior.pipeline):
        stage.detailed = False
    # The routes take turns, so that a busy machine slows all of them alike.
    times = [
        [
            seconds_per_call(posterior.pipeline.likelihood, points),
            seconds_per_call(posterior.chain_columns, steps_of_walkers) / walkers,
            seconds_per_call(direct.pipeline.likelihood, points[turn : turn + 1]),
            seconds_per_call(lambda h0: camb_universe(Cosmology(h0=h0), 0.5), [0.66 + turn / 100]),
        ]
        for turn in range(5)
    ]
    fast, batched, slow, camb = np.median(times, axis=0)
    print(f"one CAMB run            {camb:8.2f} s")
    print(f"call, power = camb      {slow:8.2f} s")
    print(f"call, power = surrogate {fast * 1e3:8.2f} ms: {camb / fast:.0f}x faster than CAMB")
    print(f"a point in our sampler  {batched * 1e3:8.2f} ms: {camb / batched:.0f}x")


def compare(posterior: Posterior, direct: Posterior, points: FloatArray, sd: FloatArray) -> None:
    """Print the error in chi2 at posterior samples, and what reweighting does to their means."""
    keys = [("data_vector", f"{name}_chi2") for name in posterior.likelihoods]
    keys += [("likelihoods", f"{name}_like") for name in posterior.likelihoods]
    errors = np.subtract(direct.outputs(points, *keys), posterior.outputs(points, *keys))
    chi2, log_weight = errors.reshape(2, -1, len(points)).sum(axis=1)
    shift = np.average(points, axis=0, weights=np.exp(log_weight)) - points.mean(axis=0)
    median, most, worst = np.quantile(abs(chi2), [0.5, 0.95, 1])
    print(f"error in chi2: median {median:.4f}, 95% {most:.4f}, largest {worst:.4f}")
    print(f"largest shift of a mean on reweighting: {abs(shift / sd).max():.4f} sigma")


def main() -> None:
    """Train if need be, then time and compare."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--chain", help=f"a chain of {PIPELINE}")
    parser.add_argument("--samples", type=int, default=200, help="each costs a CAMB run")
    arguments = parser.parse_args()

    start = time.process_time()
    focus_surrogates(posterior := load_pipeline(PIPELINE))
    posterior.log_likelihood(posterior.start)
    print(f"set-up, with any training {time.process_time() - start:6.1f} s")
    for name, each in posterior.model.context.surrogates.items():
        print(f"  {name}: {each.points} points, {each.error.max():.2f} of its tolerance")
    direct = load_pipeline(PIPELINE, {"clustercal.power": "camb"})
    time_calls(posterior, direct)
    if arguments.chain:
        [chain] = read_chains([arguments.chain])
        points = np.random.default_rng(2).choice(chain.samples, arguments.samples, p=chain.weights)
        compare(posterior, direct, points, chain.sd)


if __name__ == "__main__":
    main()
