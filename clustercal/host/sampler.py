"""Our ensemble as a CosmoSIS sampler."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from cosmosis import Sampler
from cosmosis.runtime import logs
from cosmosis.samplers.emcee import emcee_sampler

from clustercal.arrays import FloatArray
from clustercal.host.batch import can_batch
from clustercal.host.pipeline import PipelinePosterior
from clustercal.inference.chainfile import read_chain_file
from clustercal.inference.ensemble import EFFECTIVE_SAMPLES, MAX_STEPS, Ensemble, default_walkers


def evaluate_point(point: FloatArray) -> list[float]:
    """Return the log posterior, the log prior and the extra outputs. MPI workers call this."""
    posterior, (prior, extra) = emcee_sampler.log_probability_function(point.tolist())
    return [posterior, prior, *extra]


class EmceeSampler(emcee_sampler.EmceeSampler):
    """Stands in for CosmoSIS's emcee, under the same name so that its tools read the chain."""

    def config(self) -> None:
        """Read the options, and let CosmoSIS place the walkers."""
        defaults = {"walkers": default_walkers(self.pipeline.nvaried), "samples": MAX_STEPS}
        for name, default in defaults.items():
            self.ini.set("emcee", name, self.ini.get("emcee", name, fallback=str(default)))
        seed = self.read_ini("seed", int, 1)
        np.random.seed(seed)  # noqa: NPY002  (CosmoSIS draws the start from the global generator)
        super().config()
        if self.is_master():
            self.run = Ensemble(
                self._evaluator(),
                [str(each) for each in self.pipeline.varied_params],
                seed,
                self.read_ini("effective_samples", int, EFFECTIVE_SAMPLES),
                self.samples,
                logs.overview,
            )
        self.steps: Iterator[tuple[FloatArray, FloatArray]] | None = None
        self.finished = False

    def _evaluator(self) -> Callable[[FloatArray], FloatArray]:
        """Return the fastest way to get `evaluate_point` of many points."""
        if not can_batch(self.pipeline, cosmologies=True):
            mapper: Any = self.pool.map if self.pool else map
            return lambda points: np.array(list(mapper(evaluate_point, points)))
        if self.pool:
            logs.overview("This pipeline is fastest on one process, so the others will wait.")
        return PipelinePosterior(self.pipeline).chain_columns

    def resume(self) -> None:
        """Take up the steps that the chain file holds."""
        if self.output.resumed:
            chain = read_chain_file(Path(self.output.filename_base + ".txt"))
            steps = chain.rows.reshape(-1, self.nwalkers, len(chain.columns))
            self.run.positions += list(steps[..., : self.ndim])
            self.run.log_posteriors += list(steps[..., -1])
            self.p0 = self.run.positions[-1]
            logs.overview(f"Resuming after step {len(steps)}")

    def execute(self) -> None:
        """Take one step; CosmoSIS flushes the file after each."""
        self.steps = self.steps or self.run.steps(np.array(self.p0))
        if (step := next(self.steps, None)) is None:
            self._finish()
            return
        for point, (posterior, prior, *extra) in zip(
            *(each.tolist() for each in step), strict=True
        ):
            self.output.parameters([*point, *extra, prior, posterior])

    def _finish(self) -> None:
        self.finished = True
        diagnosis, problem = self.run.diagnosis(), self.run.problem()
        self.distribution_hints.set_from_sample(
            np.concatenate(self.run.positions[diagnosis.burn_in :]),
            np.concatenate(self.run.log_posteriors[diagnosis.burn_in :]),
        )
        self.output.final("converged", not problem)
        self.output.final("burn_in_rows", diagnosis.burn_in * self.nwalkers)
        if problem:
            logs.error(
                f"NOT CONVERGED at the cap of {self.samples} steps: {problem}. To go on, run again "
                f"with -p runtime.resume=T emcee.samples={max(MAX_STEPS, 2 * self.samples)}"
            )
        else:
            logs.overview(
                f"Converged after {len(self.run.positions)} steps: autocorrelation time "
                f"{diagnosis.tau.max():.0f}, {diagnosis.ess.min():.0f} effective samples."
            )

    def is_converged(self) -> bool:
        """Tell CosmoSIS whether to stop, which it also does at the cap."""
        return self.finished


# Defining a subclass has registered it. Only a pipeline of ours may do that.
Sampler.registry["emcee"] = emcee_sampler.EmceeSampler
