"""Time 12 stacks of 11 radii with miscentring, beside cluster_toolkit and CROW.

Run `PYTHONPATH=. python benchmarks/lensing.py` with the packages that lensing_peers.py names. All
three leave out the Boltzmann code. cluster_toolkit has one halo a stack, on a grid just fine enough
for 1%; CROW sums over halos, as we do, but has no miscentring.
"""

import argparse
import resource
import time
from collections.abc import Callable
from importlib import import_module
from itertools import count

import lensing_peers as peers
import numpy as np

from clustercal.model import Model


def seconds(call: Callable[[], object], repeats: int) -> float:
    """Return the CPU time of a call, after one to warm up."""
    call()
    start = time.process_time()
    for _ in range(repeats):
        call()
    return (time.process_time() - start) / repeats


def main(size: int) -> None:
    """Print each code's time, its ratio to ours, and the errors against the finest grid."""
    recorded = import_module("tests.statistics.lensing_peers")
    data, steps = recorded.survey(), count()
    model = Model(data, "richness_mass")
    point = recorded.cosmology("true") | recorded.values("lensing")
    point |= recorded.values("richness_mass")

    def ours() -> np.ndarray:
        return model.predict(point | {"lensing.tau_mis": 0.17 + 1e-9 * next(steps)}, "profiles")

    ccl = peers.cosmology(**peers.ASSUMED)
    matter = {each["z"]: peers.matter(ccl, each["z"]) for each in peers.one_halo_each()}
    recipe = peers.crow_recipe(ccl)
    times = {
        "clustercal": seconds(ours, 1000),
        "cluster_toolkit": seconds(lambda: peers.toolkit_profiles(ccl, matter, size), 5),
        "CROW": seconds(lambda: peers.crow_profiles(recipe), 3),
    }
    for name, each in times.items():
        print(f"{name:16} {1000 * each:8.2f} ms {each / times['clustercal']:6.0f} times ours")
    theirs = peers.toolkit_profiles(ccl, matter, size) / recorded.PEERS["toolkit"]
    print(f"Worst error: ours {abs(ours() / data.profiles.delta_sigma - 1).max():.2%}", end="")
    print(f", cluster_toolkit on {size} radii {abs(theirs - 1).max():.2%}")
    print(f"Peak memory, peers included: {resource.getrusage(0).ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=40, help="radii in cluster_toolkit's grid")
    main(parser.parse_args().size)
