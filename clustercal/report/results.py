"""A chain together with the pipeline that made it, and what follows from the two."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import chdtrc

from clustercal.arrays import FloatArray
from clustercal.config import Config
from clustercal.data import Correlations
from clustercal.errors import InputError
from clustercal.host.pipeline import PipelinePosterior as Posterior
from clustercal.host.pipeline import chain_posterior
from clustercal.inference.chainfile import ChainFile
from clustercal.inference.chains import POINT_SAMPLERS, Chain, read_chains
from clustercal.inference.fitting import Fit, best_fit, fit_at
from clustercal.report.priors import Prior, priors_of
from clustercal.report.relation import Relation, chain_relation

MAX_CHAINS = 6
# CPU seconds per point beyond which a model, such as one that calls CAMB, is evaluated sparingly.
_SLOW = 0.02


@dataclass(frozen=True)
class Result:
    """`label` names the chain to the reader."""

    label: str
    chain: Chain
    file: ChainFile
    posterior: Posterior

    @property
    def is_point(self) -> bool:
        """Whether the sampler gave one point, and no samples."""
        return self.chain.sampler in POINT_SAMPLERS

    @cached_property
    def is_slow(self) -> bool:
        """Whether a point is too costly to search for the peak, or to evaluate by the thousand."""
        if self.posterior.is_fast:
            return False
        start = time.process_time()
        self.posterior.log_likelihood((self.chain.best + self.posterior.start) / 2)
        return time.process_time() - start > _SLOW

    @cached_property
    def fit(self) -> Fit:
        """The peak of the posterior or, for a slow model, the best sample."""
        best = np.clip(self.chain.best, self.posterior.lower, self.posterior.upper)
        if self.is_point or self.is_slow or not self.chain.converged:
            return fit_at(self.posterior, best)
        try:
            return best_fit(self.posterior, best)
        except InputError:
            return fit_at(self.posterior, best)

    @property
    def p_value(self) -> float:
        """The probability to exceed the best fit's chi-squared."""
        return float(chdtrc(self.fit.dof, self.fit.chi2)) if self.fit.dof > 0 else np.nan

    @property
    def sd(self) -> FloatArray:
        """The posterior's widths or, about a single point, their Gaussian approximation."""
        return self.fit.error if self.is_point else self.chain.sd

    @cached_property
    def mismatch(self) -> float:
        """The chain's highest log posterior, less what the pipeline now gives at that point."""
        if self.is_point:
            return 0.0
        best = np.clip(self.chain.best, self.posterior.lower, self.posterior.upper)
        return float(self.chain.log_posterior.max() - self.posterior.log_posterior(best))

    @cached_property
    def draws(self) -> FloatArray:
        """Points of equal weight, spread through the chain, from which to derive quantities."""
        count = 60 if self.is_slow else 4000 if self.posterior.is_fast else 500
        # Steps of the golden ratio never keep time with the number of walkers.
        levels = np.arange(1, count + 1) * (np.sqrt(5) - 1) / 2 % 1
        total = np.cumsum(self.chain.weights)
        points = self.chain.samples[np.searchsorted(total, levels * total[-1])]
        return np.clip(points, self.posterior.lower, self.posterior.upper)

    @cached_property
    def derived(self) -> dict[str, tuple[float, float]]:
        """The mean and standard deviation of each ``extra_output`` of a converged chain."""
        chain, file, size = self.chain, self.file, len(self.chain.names)
        extra = [name for name in file.columns[size:] if "--" in name]
        if not (extra and chain.converged):
            return {}
        # The samples are rows of the file, and of any others that were joined to it.
        row_of = {row.tobytes(): number for number, row in enumerate(file.rows[:, :size])}
        rows = np.array([row_of.get(point.tobytes(), -1) for point in chain.samples])
        weights = chain.weights[rows >= 0] / chain.weights[rows >= 0].sum()
        columns = {name: file.column(name)[rows[rows >= 0]] for name in extra}
        return {
            name: (mean := weights @ values, np.sqrt(weights @ (values - mean) ** 2))
            for name, values in columns.items()
        }

    def writes(self, section: str, name: str) -> bool:
        """Say whether the pipeline has this output."""
        try:
            self.posterior.at_start(section, name)
        except InputError:
            return False
        return True

    @cached_property
    def biases(self) -> FloatArray | None:
        """The bias of each sample at each of the `draws`, for a converged model that has them."""
        if not (self.chain.converged and self.writes("cluster_bias", "bias")):
            return None
        return self.posterior.outputs(self.draws, ("cluster_bias", "bias"))[0]

    @cached_property
    def relation(self) -> Relation | None:
        """The mass-richness relation, for a converged model that has one."""
        if not self.chain.converged:
            return None
        return chain_relation(self.chain, self.posterior, self.draws)

    @cached_property
    def priors(self) -> dict[str, Prior]:
        """The prior of each parameter."""
        return priors_of(self.posterior)

    @cached_property
    def roles(self) -> dict[str, str]:
        """How its prior shapes each parameter."""
        return {
            name: self.priors[name].role(values, self.chain.weights) if self.chain.converged else ""
            for name, values in zip(self.chain.names, self.chain.samples.T, strict=True)
        }

    @property
    def truth(self) -> dict[str, float]:
        """A mock's true value of each varied parameter that it has."""
        truth = self.posterior.data.truth
        return {name: truth[name] for name in self.chain.names if name in truth}

    @property
    def h0(self) -> float:
        """The fixed Hubble parameter, or its mean."""
        values = self.posterior.fixed | dict(zip(self.chain.names, self.chain.mean, strict=True))
        return values.get("cosmological_parameters--h0", np.nan)


def module_section(posterior: Posterior, module: str) -> str:
    """Return the name that a pipeline gives to one of our modules, and refuse one without it."""
    for each in posterior.pipeline.modules:
        if Path(each.filename).name == f"clustercal_{module}.py":
            return each.name
    raise InputError(
        f"This needs the module {module}, which the pipeline does not run. Give one that does, "
        "such as pipelines/mass_richness.ini."
    )


def fitted_rows(posterior: Posterior) -> Correlations | None:
    """Return the rows of w(theta) that our likelihood fits, with the covariance that it uses."""
    with suppress(InputError):
        section = module_section(posterior, "wtheta_like")
        return next(each.data.rows for each in posterior.pipeline.modules if each.name == section)
    return None


def without_surrogate(posterior: Posterior) -> dict[str, Any]:
    """Return the option that runs CAMB itself, for a variant that is not worth a training."""
    power = posterior.pipeline.options.get("clustercal", "power", fallback="")
    return {"clustercal.power": "camb"} if power.lower() == "surrogate" else {}


def pipeline_options(config: Config) -> dict[str, Any]:
    """Return overrides in the form that a pipeline takes."""
    sections = config.sections.items()
    return {f"{section}.{key}": text for section, keys in sections for key, text in keys.items()}


def load_results(paths: Sequence[str | Path], options: dict[str, Any]) -> list[Result]:
    """Read chains, joining the files of each posterior, and set up their pipelines."""
    chains = read_chains(paths)
    if len(chains) > MAX_CHAINS:
        raise InputError(
            f"These files hold {len(chains)} different chains, and a report can overlay "
            f"{MAX_CHAINS}. Give fewer at a time."
        )
    files = [chain.file for chain in chains if chain.file]
    labels = [file.path.stem for file in files]
    if len(set(labels)) < len(labels):
        labels = [str(file.path.with_suffix("")) for file in files]
    results = []
    for label, chain, file in zip(labels, chains, files, strict=True):
        posterior = chain_posterior(file, options)
        if posterior.names != chain.names:
            raise InputError(
                f"{file.path} has the columns {', '.join(chain.names)}, but the values in its "
                f"header vary {', '.join(posterior.names)}. Restore the file that CosmoSIS wrote."
            )
        results.append(Result(label, chain, file, posterior))
    return results
