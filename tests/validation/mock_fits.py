"""Fits to a mock's data vector, with the nuisance parameters held at the truth."""

from contextlib import chdir
from dataclasses import dataclass, replace
from unittest.mock import patch

import numpy as np
from scipy.special import softmax
from scipy.stats import multivariate_t

import clustercal
from clustercal.files import shipped_root
from tests.pipelines import NUISANCE, RELEASED

NAMES = ["mass_richness--ln_a", "mass_richness--alpha", "mass_richness--beta"]


@dataclass(frozen=True)
class Recovery:
    """Fits of NAMES, indexed [mock, parameter]. `peak` and `mean` are less the truth.

    `rank` is the share of the posterior that lies below the truth.
    """

    peak: np.ndarray
    mean: np.ndarray
    sd: np.ndarray
    rank: np.ndarray
    chi2: np.ndarray

    @property
    def covered(self):
        return np.mean(np.abs(self.rank - 0.5) < 0.34, axis=0)

    @property
    def precision(self):
        """The standard error of the mean of `peak`."""
        return self.peak.std(axis=0, ddof=1) / np.sqrt(len(self.peak))

    def __str__(self):
        lines = [
            f"{name.partition('--')[2]:<6} best fit {self.peak[:, i].mean():+.3f} +- "
            f"{self.precision[i]:.3f}, posterior mean {self.mean[:, i].mean():+.3f}, error "
            f"{self.sd[:, i].mean():.3f}, scatter {self.peak[:, i].std(ddof=1):.3f}, covered "
            f"{self.covered[i]:.0%}"
            for i, name in enumerate(NAMES)
        ]
        chi2 = f"chi2 {self.chi2.mean():.1f}, scatter {self.chi2.std(ddof=1):.1f}"
        return "\n".join([*lines, f"{chi2}; {len(self.chi2)} mocks"])


def with_rows(data, **changes):
    return replace(data, wtheta=replace(data.wtheta, **changes))


def load(data, options=None):
    """Return the posterior of w(theta) in memory; reading a file would cost more than the fit."""
    values = {name: data.truth[name.replace(".", "--")] for name in NUISANCE}
    reader = patch("clustercal.host.stage.read_datavector", return_value=data)
    options = {"runtime.root": shipped_root()} | (options or {})
    with chdir(RELEASED), reader:
        posterior = clustercal.load_pipeline("pipelines/mass_richness.ini", options, values)
    assert posterior.data is data
    return posterior


def _recover(posterior):
    """Integrate the posterior by importance sampling, which is quicker than a chain."""
    fit, rng = clustercal.best_fit(posterior), np.random.default_rng(0)
    mean, covariance = fit.point, fit.covariance
    for _ in range(6):
        proposal = multivariate_t(mean, covariance, df=8)
        points = proposal.rvs(2000, rng)
        weight = softmax(posterior.log_posterior(points) - proposal.logpdf(points))
        mean, covariance = weight @ points, np.cov(points.T, aweights=weight)
        if 1 / (weight @ weight) > 700:
            break
    columns = [posterior.names.index(name) for name in NAMES]
    truth = [posterior.data.truth[name] for name in NAMES]
    peak, offsets = fit.point[columns] - truth, points[:, columns] - truth
    sd = np.sqrt(np.diag(covariance))[columns]
    return peak, weight @ offsets, sd, weight @ (offsets < 0), fit.chi2


def recover(vectors):
    found = [_recover(load(data)) for data in vectors]
    return Recovery(*map(np.array, zip(*found, strict=True)))
