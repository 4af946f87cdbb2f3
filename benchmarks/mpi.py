"""Time chains on one process and under MPI, less their start-up. This needs idle cores."""

import argparse
import os
import subprocess
import tempfile
import time

from clustercal.workspace import init

# The pipeline, its -v, and the steps of a short and a long run.
CASES = {
    "fixed cosmology": ("sdss_dr8", [], (1, 1000)),
    "varied cosmology, CAMB": (
        "sdss_dr8",
        ["-v", "cosmological_parameters.omega_m=0.25 0.31 0.4"],
        (1, 2),
    ),
}


def seconds(folder: str, ranks: int, pipeline: str, values: list[str], steps: int) -> float:
    """Return the wall-clock time of one run."""
    launch = ["mpirun", "-n", str(ranks), "cosmosis", "--mpi"] if ranks > 1 else ["cosmosis"]
    options = ["-p", f"emcee.samples={steps}", "clustercal.overwrite=T"]
    start = time.perf_counter()
    subprocess.run(
        [*launch, f"pipelines/{pipeline}.ini", *options, *values],
        cwd=folder,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        check=True,
        capture_output=True,
    )
    return time.perf_counter() - start


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    ranks = parser.parse_args().ranks
    with tempfile.TemporaryDirectory() as folder:
        init(folder)
        for name, (pipeline, values, (short, long)) in CASES.items():
            one, many = (
                seconds(folder, each, pipeline, values, long)
                - seconds(folder, each, pipeline, values, short)
                for each in (1, ranks)
            )
            print(f"{name}: {one / (long - short):.3g} s a step; {ranks} ranks, {one / many:.2f}x")


if __name__ == "__main__":
    main()
