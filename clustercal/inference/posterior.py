"""A model with its data and priors: predictions and probabilities at many points at once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from clustercal.arrays import BoolArray, FloatArray
from clustercal.data import DataSet
from clustercal.errors import InputError, choose, suggest
from clustercal.model import Model
from clustercal.parts import Point
from clustercal.selection.population import Clusters
from clustercal.statistics.base import STATISTICS

Settings = Mapping[str, Any]
# A prior that depends on the prediction. CosmoSIS can only take it as one of the likelihoods.
AMPLITUDE_PRIOR = "amplitude_prior"


@dataclass(frozen=True)
class Prior:
    """A prior of any form, as evenly spaced quantiles between its two ends.

    `gaussian` is the mean and standard deviation of one that is Gaussian, before it is cut.
    """

    low: float
    high: float
    quantiles: FloatArray
    text: str
    gaussian: tuple[float, float] | None = None

    @property
    def centre(self) -> float:
        """The median."""
        return float(np.median(self.quantiles))


class Posterior(ABC):
    """The model, data and priors of a pipeline; `load_pipeline` makes one.

    A point is an array of the varied parameters in the order of `names`. Every method takes one
    point, or many on a first axis.
    """

    names: list[str]
    fixed: dict[str, float]
    start: FloatArray
    lower: FloatArray
    upper: FloatArray
    likelihoods: list[str]
    # The name of each survey's `AMPLITUDE_PRIOR`, if it has one.
    named_priors: list[str]
    model: Model
    data_file: str
    # Whether points are evaluated together, which needs a fixed cosmology and our own modules.
    is_fast: bool
    # Whether CAMB, or another Boltzmann code, runs for every point.
    is_slow: bool
    # The section of each of our modules that runs, such as {"wtheta_like": "my_fit"}.
    modules: dict[str, str]
    # The text of the options of those modules and of [clustercal], by ``section.name``.
    options: dict[str, str]

    @property
    def data(self) -> DataSet:
        """The data that are fitted; of several `surveys`, the first."""
        return self.model.data

    @property
    @abstractmethod
    def surveys(self) -> list["Posterior"]:
        """The same posterior for each data file, with that survey's model under the plain names."""

    @property
    @abstractmethod
    def priors(self) -> dict[str, Prior]:
        """The prior of each varied parameter."""

    @cached_property
    def prior_sd(self) -> FloatArray:
        """The standard deviation of each parameter's prior."""
        return np.array([prior.quantiles.std() for prior in self.priors.values()])

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A text that changes with the data, parameters, priors, options or modules' code."""

    @abstractmethod
    def fitted_rows(self, likelihood: str = "wtheta") -> Any:
        """Return the rows that one of our likelihoods fits, with their covariance, or else None."""

    def section(self, module: str) -> str:
        """Return the name that the pipeline gives to one of our modules, which it must run."""
        if module not in self.modules:
            raise InputError(
                f"This needs the module {module}, which the pipeline does not run. Give one that "
                "does, such as pipelines/baxter2016.ini."
            )
        return self.modules[module]

    @abstractmethod
    def log_parameter_priors(self, points: ArrayLike) -> FloatArray:
        """Return the sum of the log `priors`, which is -inf outside the values file's ranges."""

    @abstractmethod
    def writes(self, section: str, name: str) -> bool:
        """Say whether the pipeline has this output."""

    @abstractmethod
    def at_start(self, section: str, name: str) -> Any:
        """Return an entry of the datablock at the start, such as ``wtheta_inverse_covariance``."""

    @abstractmethod
    def outputs(self, points: ArrayLike, *keys: tuple[str, str]) -> list[FloatArray]:
        """Return entries of the datablock, such as ``("cluster_bias", "bias")``, at each point."""

    @abstractmethod
    def evaluate(
        self, points: ArrayLike, function: Callable[[Point, Clusters], FloatArray]
    ) -> FloatArray:
        """Return a function of the model's point and of the samples' biases, at each point.

        Both are as the pipeline leaves them, whoever's modules set them.
        """

    @abstractmethod
    def at(self, point: FloatArray) -> tuple[Point, Clusters]:
        """Return what `evaluate` gives its function, at one point."""

    @abstractmethod
    def holding(self, name: str, value: float) -> AbstractContextManager[None]:
        """Meanwhile, give a fixed parameter, ``section--name``, another value in every module."""

    @abstractmethod
    def chain_columns(self, points: FloatArray) -> FloatArray:
        """Return rows of the log posterior, the log prior and the pipeline's ``extra_output``."""

    @property
    def kept_rows(self) -> BoolArray:
        """The rows of the data vector's w(theta) that the cuts leave in the likelihood."""
        return self.kept("wtheta")

    def kept(self, statistic: str) -> BoolArray:
        """Return the rows of a statistic of pairs that the cuts leave in its likelihood."""
        return self.at_start("data_vector", f"{statistic}_kept") > 0

    def point(self, changes: Settings) -> FloatArray:
        """Return the start, with ``{"section.name": value}`` changed; arrays give many points."""
        columns = dict(zip(self.names, self.start, strict=True))
        for key, value in changes.items():
            if (name := key.replace(".", "--")) not in columns:
                raise InputError(f"{key} is not a varied parameter. {suggest(name, self.names)}")
            columns[name] = value
        return np.stack(np.broadcast_arrays(*columns.values()), axis=-1).astype(float)

    def predict(self, points: ArrayLike, likelihood: str | None = None) -> FloatArray:
        """Return a statistic, with its rows on the last axis; by default, the clustering.

        For one of the `likelihoods` these are the fitted rows, after any cuts and merging. For any
        other statistic of `Model.predict` they are all the rows that the data hold.

        Examples
        --------
        >>> posterior = clustercal.load_pipeline("pipelines/sdss_dr8.ini")
        >>> posterior.likelihoods[0], posterior.predict(posterior.start, "wtheta").shape
        ('line_of_sight', (48,))
        """
        pairs = [x for x in ("line_of_sight", "wtheta", "galaxy_wtheta") if x in self.likelihoods]
        name = likelihood or [*pairs, *self.likelihoods][0]
        if self.writes("data_vector", f"{name}_theory"):
            return self.outputs(points, ("data_vector", f"{name}_theory"))[0]
        choose(
            dict.fromkeys([*self.likelihoods_with("theory"), *STATISTICS]), name, "The statistic"
        )
        model = self._unfitted

        def predicted(point: Point, clusters: Clusters) -> FloatArray:
            whole = (
                replace(model.clusters(point), bias=clusters.bias) if model.relation else clusters
            )
            return model.part(name).predict(point, whole)

        return self.evaluate(points, predicted)

    @cached_property
    def _unfitted(self) -> Model:
        """A model for other statistics, which must not add to the fit's own surrogates."""
        return self.model.with_data(self.data)

    def chi2(self, points: ArrayLike) -> FloatArray:
        """Return chi-squared, summed over the likelihoods that give one."""
        keys = [("data_vector", f"{name}_chi2") for name in self.likelihoods_with("chi2")]
        return np.sum(self.outputs(points, *keys), axis=0)

    def likelihoods_with(self, entry: str) -> list[str]:
        """Return the likelihoods that write ``data_vector/<name>_<entry>``."""
        return [name for name in self.likelihoods if self.writes("data_vector", f"{name}_{entry}")]

    def log_likelihood(self, points: ArrayLike) -> FloatArray:
        """Return the sum of the pipeline's log likelihoods."""
        return self._sum_and(points, self.likelihoods)[0]

    def _sum_and(
        self, points: ArrayLike, names: list[str], *keys: tuple[str, str]
    ) -> list[FloatArray]:
        """Return the sum of these terms of the log posterior, and then any other outputs."""
        terms = [("likelihoods", f"{name}_like") for name in names]
        results = self.outputs(points, *terms, *keys)
        total = np.sum(results[: len(terms)], axis=0)
        if np.isnan(total).any():
            raise InputError("A likelihood is NaN. Mend its module, or keep the points in range.")
        return [total, *results[len(terms) :]]

    def log_prior(self, points: ArrayLike) -> FloatArray:
        """Return the log prior: that of each parameter, and the `named_priors`."""
        return self._plus_inside(points, self.named_priors)

    def log_posterior(self, points: ArrayLike) -> FloatArray:
        """Return the log prior plus the log likelihood, which runs only inside the prior."""
        return self._plus_inside(points, [*self.likelihoods, *self.named_priors])

    def log_profile(self, points: ArrayLike) -> FloatArray:
        """Return `log_posterior` less the `named_priors`, which mend means and would bias peaks."""
        return self._plus_inside(points, self.likelihoods)

    def _plus_inside(self, points: ArrayLike, names: list[str]) -> FloatArray:
        """Return `log_parameter_priors` plus these terms, which run only where that is finite."""
        points = self._as_points(points)
        total = self.log_parameter_priors(np.atleast_2d(points))
        inside = np.isfinite(total)
        if names:
            total[inside] += self._sum_and(np.atleast_2d(points)[inside], names)[0]
        return total.reshape(points.shape[:-1])[()]

    def _as_points(self, points: ArrayLike) -> FloatArray:
        points = np.asarray(points, dtype=float)
        if points.ndim not in (1, 2) or points.shape[-1] != len(self.names):
            raise InputError(
                f"Points have shape {points.shape}, but each needs {len(self.names)} values on "
                f"the last axis: {', '.join(self.names)}."
            )
        return points
