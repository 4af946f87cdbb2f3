"""Time the twelve-parameter likelihood beside an empty pipeline, and our moves beside emcee's."""

import argparse
import contextlib
import io
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import emcee
import numpy as np
from cosmosis import Inifile, LikelihoodPipeline

from clustercal.arrays import FloatArray
from clustercal.host.pipeline import PipelinePosterior as Posterior
from clustercal.host.pipeline import load_pipeline
from clustercal.inference.ensemble import diagnose
from clustercal.inference.fitting import sample
from clustercal.workspace import init

PIPELINE = "pipelines/baxter2016.ini"
EMPTY_MODULES = {
    "first": "pass",
    "second": "pass",
    "third": "pass",
    "fourth": "block['likelihoods', 'empty_like'] = 0.0",
}


def pipeline(override: dict[tuple[str, str], str]) -> LikelihoodPipeline:
    """Set up the pipeline as the cosmosis command does."""
    with contextlib.redirect_stdout(io.StringIO()):
        return LikelihoodPipeline(Inifile(PIPELINE, override=override))


def empty_pipeline() -> LikelihoodPipeline:
    """Return four modules that do nothing, with the values and priors of Table 1."""
    override = {("pipeline", "modules"): " ".join(EMPTY_MODULES)}
    for name, body in EMPTY_MODULES.items():
        path = Path(f"{name}.py").resolve()
        path.write_text(f"def execute(block):\n    {body}\n    return 0\n")
        override[name, "file"] = str(path)
    return pipeline(override)


def compare_calls(posterior: Posterior, points: FloatArray) -> None:
    """Print the CPU time per point of each route."""
    empty, ours = empty_pipeline(), pipeline({})
    assert np.isfinite(empty.posterior(points[0])[0])
    routes: list[Callable[[], object]] = [
        lambda: [empty.posterior(point) for point in points],
        lambda: [ours.posterior(point) for point in points],
        lambda: posterior.log_posterior(points),
    ]
    # The routes take turns, so that a busy machine slows all of them alike.
    times = [[cpu_seconds(route) for route in routes] for _ in range(15)]
    nothing, call, batch = np.median(times, axis=0) / len(points) * 1e6
    print(f"four empty modules  {nothing:6.0f} us")
    print(f"a CosmoSIS call     {call:6.0f} us, {call / nothing:.2f}x the empty pipeline")
    print(f"Python, many points {batch:6.1f} us, {call / batch:.1f}x the rate of CosmoSIS")


def cpu_seconds(job: Callable[[], object]) -> float:
    """Return the CPU time of one run."""
    start = time.process_time()
    job()
    return time.process_time() - start


def compare_moves(posterior: Posterior, steps: int = 30_000) -> None:
    """Print the gain over the stretch move in effective samples per step, which cost the same."""
    ours = sample(posterior, 4000, progress=False)
    stretch = emcee.EnsembleSampler(
        32, len(posterior.names), posterior.log_posterior, vectorize=True
    )
    stretch.random_state = np.random.RandomState(1).get_state()
    stretch.run_mcmc(ours.samples[-32:], steps)
    stock = diagnose(stretch.get_chain(), stretch.get_log_prob()).tau.max()
    tau = len(ours.samples) / ours.ess.min()
    print(f"autocorrelation time: stretch {stock:.0f}, ours {tau:.0f}; {stock / tau:.1f}x")


def main() -> None:
    """Run the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="skip the comparison of moves")
    quick = parser.parse_args().quick
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        init(folder)
        posterior = load_pipeline(PIPELINE)
        compare_calls(posterior, sample(posterior, max_steps=40, progress=False).samples[-512:])
        if not quick:
            compare_moves(posterior)


if __name__ == "__main__":
    main()
