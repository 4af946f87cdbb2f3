"""Our forms of the samplers emcee and importance, and batches of points for nautilus and zeus."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from cosmosis import LikelihoodPipeline, Sampler
from cosmosis.runtime import logs
from cosmosis.runtime.prior import TruncatedGaussianPrior
from cosmosis.samplers.emcee import emcee_sampler
from cosmosis.samplers.importance import importance_sampler

from clustercal.arrays import FloatArray
from clustercal.errors import InputError
from clustercal.files import atomic_path
from clustercal.host.pipeline import PipelinePosterior, evaluator_of
from clustercal.host.stage import without_traceback
from clustercal.inference.chains import ROW_WORTH_KEY, even_draws, read_chain_file, read_chains
from clustercal.inference.ensemble import EFFECTIVE_SAMPLES, MAX_STEPS, Ensemble, default_walkers
from clustercal.inference.fitting import better_start, guide_fitter, trial_samples
from clustercal.inference.posterior import gaussian_quantiles


def evaluate_point(point: FloatArray) -> list[float]:
    """Return the log posterior, the log prior and the extra outputs. MPI workers call this."""
    posterior, (prior, extra) = emcee_sampler.log_probability_function(point.tolist())
    return [posterior, prior, *extra]


class EmceeSampler(emcee_sampler.EmceeSampler):
    """Stands in for CosmoSIS's emcee, under the same name so that its tools read the chain."""

    def config(self) -> None:
        """Read the options, and let CosmoSIS place the walkers."""
        can_batch = self.is_master() and evaluator_of(self.pipeline).can_batch(cosmologies=True)
        self.posterior = PipelinePosterior(self.pipeline) if can_batch else None
        fit_guide = guide_fitter(self.posterior) if self.posterior else None
        walkers = default_walkers(self.pipeline.nvaried, bool(fit_guide))
        for name, default in {"walkers": walkers, "samples": MAX_STEPS}.items():
            self.ini.set("emcee", name, self.ini.get("emcee", name, fallback=str(default)))
        seed = self.read_ini("seed", int, 1)
        np.random.seed(seed)  # noqa: NPY002  (CosmoSIS draws the start from the global generator)
        super().config()
        if self.is_master():
            names = [str(each) for each in self.pipeline.varied_params]
            wanted = self.read_ini("effective_samples", int, EFFECTIVE_SAMPLES)
            self.run = Ensemble(self._evaluator(), names, seed, wanted, self.samples, logs.overview)
            if self.posterior:
                self.run.fit_guide, self.run.trial = fit_guide, trial_samples(self.posterior)
        self.steps: Iterator[tuple[FloatArray, FloatArray]] | None = None
        self.finished = False

    def _evaluator(self) -> Callable[[FloatArray], FloatArray]:
        """Return the fastest way to get `evaluate_point` of many points."""
        if not self.posterior or (self.pool and self.posterior.evaluator.run_others):
            mapper: Any = self.pool.map if self.pool else map
            return lambda points: np.array(list(mapper(evaluate_point, points)))
        if self.pool:
            logs.overview("This pipeline is fastest on one process, so the others will wait.")
        return self.posterior.chain_columns

    def _start(self) -> FloatArray:
        """Return CosmoSIS's start or, for a new chain whose start is unset, a better one."""
        is_set = self.read_ini("random_start", bool, False) or self.distribution_hints.has_cov()
        is_set |= any(self.read_ini(x, str, "") for x in ("start_points", "covmat", "start_method"))
        if is_set or self.run.positions or not self.posterior:
            return np.array(self.p0)
        random = np.random.default_rng(self.run.seed)
        return better_start(self.posterior, np.array(self.p0), random, bool(self.run.fit_guide))

    def resume(self) -> None:
        """Take up the steps that the chain file holds."""
        if self.output.resumed:
            chain = read_chain_file(Path(self.output.filename_base + ".txt"))
            self.nwalkers = int(chain.metadata["walkers"])
            steps = chain.rows.reshape(-1, self.nwalkers, len(chain.columns))
            self.run.positions += list(steps[..., : self.ndim])
            self.run.log_posteriors += list(steps[..., -1])
            self.p0 = self.run.positions[-1]
            logs.overview(f"Resuming after step {len(steps)}")

    def execute(self) -> None:
        """Take one step; CosmoSIS flushes the file after each."""
        self.steps = self.steps or self.run.steps(self._start())
        if (step := next(self.steps, None)) is None:
            self._finish()
            return
        points, rows = (each.tolist() for each in step)
        for point, (posterior, prior, *extra) in zip(points, rows, strict=True):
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


class ImportanceSampler(importance_sampler.ImportanceSampler):
    """Reweights draws from a converged chain, where CosmoSIS's own would take every row."""

    # Draws for each effective sample of the chain. They keep 4 / 5 of its information.
    DRAWS = 4

    def load_samples(self, filename: str) -> None:
        """Take draws of equal weight from after the burn-in."""
        names = [str(each) for each in self.pipeline.varied_params]
        with without_traceback():
            chain = read_chains(filename)[0]
            if self.add_to_likelihood:
                raise InputError(
                    "[importance] add_to_likelihood would count the priors twice. Remove it, and "
                    "list the old modules with the new."
                )
            if not chain.converged:
                raise InputError(f"{filename} cannot be reweighted: {chain.problem}.")
            if differing := sorted({*names} ^ {*chain.names}):
                raise InputError(
                    f"Only one of {filename} and this pipeline varies {', '.join(differing)}, and "
                    "weights cannot add or remove a parameter. Vary the same, or run a new chain."
                )
        rows = even_draws(chain.weights, round(self.DRAWS * chain.ess.min()))
        self.samples = chain.samples[rows][:, [chain.names.index(each) for each in names]]
        self.original_posteriors, self.original_extras = chain.log_posterior[rows], dict[str, Any]()
        self.number_samples, self.current_index = len(rows), 0
        for name in ("old_post", "log_weight", "prior", "post"):
            self.output.add_column(name, float)
        self.output.metadata(ROW_WORTH_KEY, 1 / (1 + self.DRAWS))


# Defining a subclass has registered it. Only a pipeline of ours may do that.
STOCK_SAMPLERS = {
    "emcee": emcee_sampler.EmceeSampler,
    "importance": importance_sampler.ImportanceSampler,
}
Sampler.registry.update(STOCK_SAMPLERS)


# Gives `PipelinePosterior.chain_columns`.
Columns = Callable[[FloatArray], FloatArray]
_SECONDS_BETWEEN_SAVES = 5.0  # of nautilus's state; a kill loses no more work than this


def from_unit_cube(pipeline: LikelihoodPipeline, shares: FloatArray) -> FloatArray:
    """Return the points [point, parameter] at these quantiles of the priors."""
    columns: list[Any] = []
    for each, column in zip(pipeline.varied_params, shares.T, strict=True):
        # CosmoSIS searches for each quantile of a Gaussian, which takes longer than a likelihood.
        if isinstance(prior := each.prior, TruncatedGaussianPrior):
            ends = prior.lower, prior.upper
            columns.append(gaussian_quantiles(column, prior.mu, prior.sigma, *ends))
        else:
            columns.append(list(map(each.denormalize_from_prior, column.tolist())))
    return np.transpose(columns)


@contextmanager
def _batched_nautilus(pipeline: LikelihoodPipeline, evaluate: Columns) -> Iterator[None]:
    """Change the arguments with which CosmoSIS builds the sampler. MPI ranks train its networks."""
    import nautilus

    stock = nautilus.Sampler

    def likelihood(points: FloatArray) -> tuple[FloatArray, ...]:
        posterior, prior, *extra = evaluate(points).T
        return posterior - np.where(np.isfinite(prior), prior, 0), prior, *extra

    def build(_prior: Any, _likelihood: Any, size: int, pool: Any, **options: Any) -> Any:
        options |= {"vectorized": True, "pool": (None, pool)}
        return stock(lambda shares: from_unit_cube(pipeline, shares), likelihood, size, **options)

    nautilus.Sampler = build
    try:
        yield
    finally:
        nautilus.Sampler = stock


@contextmanager
def with_batches(sampler: Sampler, record: Callable[[FloatArray], None]) -> Iterator[None]:
    """Meanwhile, let a sampler skip the datablock if it can. `record` sees each log posterior."""
    pipeline = sampler.pipeline
    is_stock = type(sampler).__module__.startswith("cosmosis")
    wanted = is_stock and sampler.name in ("nautilus", "zeus") and sampler.is_master()
    # Under MPI, the ranks share the work of other people's modules.
    wanted = wanted and not (sampler.pool and evaluator_of(pipeline).run_others)
    if not (wanted and evaluator_of(pipeline).can_batch(cosmologies=True)):
        yield
        return
    columns = PipelinePosterior(pipeline).chain_columns

    def evaluate(points: FloatArray) -> FloatArray:
        rows = columns(points)
        record(rows[:, 0])
        return rows

    if sampler.name == "nautilus":
        with _batched_nautilus(pipeline, evaluate):
            yield
        return
    sampler.sampler.vectorize = True
    sampler.sampler.logprob_fn = lambda points: [
        (posterior, (prior, extra)) for posterior, prior, *extra in evaluate(points).tolist()
    ]
    yield


@cache
def save_nautilus_atomically() -> None:
    """Have nautilus save its state whole. It rewrites its file in place, which a kill can ruin."""
    import nautilus  # slow to import

    class AtomicSampler(nautilus.Sampler):
        """Stands in for nautilus's own sampler."""

        _saved = -float("inf")

        def write(self, filepath: str | Path, overwrite: bool = False) -> None:
            """Save all of the state."""
            with atomic_path(filepath) as scratch:
                super().write(scratch, overwrite=True)
            self._saved = time.monotonic()

        def write_shell_update(self, filepath: str | Path, shell: int) -> None:
            """Save all of the state now and then, in place of a part of it after every batch."""
            if time.monotonic() > self._saved + _SECONDS_BETWEEN_SAVES:
                self.write(filepath)

    nautilus.Sampler = AtomicSampler
