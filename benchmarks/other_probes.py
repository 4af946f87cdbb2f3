"""Time clusters with DESI's BAO and Pantheon, beside those two likelihoods alone.

Run it in a working folder that has pipelines/joint_bao_sn.ini and the standard library:

    python benchmarks/other_probes.py

Every point has a new cosmology. Times are CPU time, so set OMP_NUM_THREADS=1.
"""

import time
from collections.abc import Callable, Mapping
from importlib.metadata import version

import numpy as np
from cosmosis import LikelihoodPipeline

from clustercal import load_pipeline
from clustercal.arrays import FloatArray
from clustercal.host.guards import stages_of
from clustercal.host.pipeline import set_up
from clustercal.inference.ensemble import default_walkers

PIPELINE = "pipelines/joint_bao_sn.ini"
ALONE = {
    "pipeline.modules": "fast_camb desi pantheon",
    "pipeline.extra_output": "",
    "pipeline.priors": "",
}
THEIR_SECTIONS = ("cosmological_parameters", "supernova_params")
# The least that the library's own camb can do and still give the sound horizon.
WITH_CAMB = ALONE | {
    "pipeline.modules": "consistency camb desi pantheon",
    "consistency.file": "cosmosis-standard-library/utility/consistency/consistency_interface.py",
    "camb.file": "cosmosis-standard-library/boltzmann/camb/camb_interface.py",
    "camb.mode": "thermal",
    "camb.nz": 300,
}
FLAT = {"cosmological_parameters.omega_k": 0.0, "cosmological_parameters.tau": 0.06}
TURNS = 15


def seconds(job: Callable[[], object]) -> float:
    """Return the CPU time of one run."""
    start = time.process_time()
    job()
    return time.process_time() - start


def without_clusters(
    options: Mapping[str, object], values: dict[str, float] | None = None
) -> LikelihoodPipeline:
    """Set up the pipeline with other modules, and drop the clusters' parameters."""
    pipeline = set_up(PIPELINE, options, values)
    pipeline.parameters = [each for each in pipeline.parameters if each.section in THEIR_SECTIONS]
    pipeline.reset_fixed_varied_parameters()
    return pipeline


def main() -> None:
    """Print the time of a point by each route, and its ratio to the first."""
    joint, clusters = load_pipeline(PIPELINE), load_pipeline("pipelines/joint.ini")
    alone = without_clusters(ALONE)
    for stage in [*stages_of(joint.pipeline), *stages_of(clusters.pipeline)]:
        stage.detailed = False  # as under a sampler
    size = len(joint.names)
    steps = np.random.default_rng(1).normal(size=(default_walkers(size, guided=True), size))
    points = np.clip(joint.start + 0.05 * joint.prior_sd * steps, joint.lower, joint.upper)
    own = points[:, [joint.names.index(name) for name in clusters.names]]
    theirs = points[:, [joint.names.index(str(each)) for each in alone.varied_params]]
    fast_camb, *likelihoods = alone.modules

    def given_distances() -> float:
        blocks = [alone.build_starting_block(point) for point in theirs]
        for block in blocks:
            fast_camb.execute(block)
        return seconds(lambda: [each.execute(block) for block in blocks for each in likelihoods])

    def by_cosmosis(pipeline: LikelihoodPipeline, at: FloatArray) -> Callable[[], float]:
        assert np.isfinite(pipeline.posterior(at[0])[0])
        return lambda: seconds(lambda: [pipeline.posterior(point) for point in at])

    routes = {
        "BAO and supernovae after fast_camb, through CosmoSIS": by_cosmosis(alone, theirs),
        "their two modules only, with the distances for free": given_distances,
        "clusters alone, in our sampler": lambda: seconds(lambda: clusters.chain_columns(own)),
        "all together, in our sampler": lambda: seconds(lambda: joint.chain_columns(points)),
        "all together, through CosmoSIS": by_cosmosis(joint.pipeline, points),
    }
    # The routes take turns, so that a busy machine slows all of them alike.
    times = np.median([[route() for route in routes.values()] for _ in range(TURNS)], axis=0)
    found = dict(zip(routes, times, strict=True))
    if version("camb").startswith("1."):  # The library's module needs CAMB 1.6.
        library = by_cosmosis(without_clusters(WITH_CAMB, FLAT), theirs)
        found["BAO and supernovae after the library's camb"] = library()
    for name, total in found.items():
        print(f"{name:54}{1e3 * total / len(points):7.2f} ms {total / times[0]:6.2f}x")


if __name__ == "__main__":
    main()
