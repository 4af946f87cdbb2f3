"""The N-body light cones, measured as a user would, and the default fit of any data set."""

from contextlib import chdir
from dataclasses import dataclass, replace
from unittest.mock import patch

import numpy as np
from scipy.special import softmax
from scipy.stats import multivariate_t

import clustercal
from clustercal.catalogs import Catalogue
from clustercal.catalogs.footprint import Footprint, Region
from clustercal.catalogs.healpix import SkyMap
from clustercal.catalogs.loading import read_clusters, read_galaxies
from clustercal.config import parse_config
from clustercal.data import write_datavector
from clustercal.files import shipped_root
from clustercal.measure import Inputs, measure_catalogue, read_settings
from clustercal.workspace import init

LN_A, BOOST = "mass_richness--ln_a", "selection_bias--boost"
# From the clusters' own masses, at richness 35 and z = 0.25.
TRUE_LN_A = {"LAMBDA": 33.48, "LAMBDA_MEMBERS": 33.82}
# A mock's true sigma is its whole scatter. `tidal` stays free, since it also takes up the weakness
# of a mock's infall on small scales.
NOT_IN_MOCKS = {
    "halo_bias.b_scaling": 0,
    "halo_bias.small_scale": 0,
    "halo_bias.infall": 0,
    "photoz.pull": 0,
    "mass_richness.boost_variance": 0,
    "mass_richness.skewness": 0,
    "selection_bias.unclustered": 0,
    "selection_bias.centre_bias": 0,
    "selection_bias.local_richness_slope": 0,
    "selection_bias.local_z_slope": 0,
    "selection_bias.centre_velocity": 0,
}
CONE = Region(ra=(110, 260), dec=(0, 54))
CONFIG = """
[clusters]
z = Z_LAMBDA
[randoms]
file = unused.fits
[bins]
richness = 20 28 41 inf
redshift = 0.1 0.24 0.33
theta_min = 65 35
theta_max = 120
n_theta = 2
[jackknife]
patches = 100
[cross_slices]
pairs = none
[cells]
nside = 0
"""


def measure_cone(folder, number, richness, spectra, *overrides, change=lambda clusters: clusters):
    """Measure a cone in which a share `spectra` of the clusters keep their spectra.

    Any [galaxies] have randoms drawn over the same sky.
    """
    file = folder / "nbody" / f"cone{number}_clusters.fits"
    overrides = (f"clusters.file={file}", f"clusters.richness={richness}", *overrides)
    settings, rng = read_settings(parse_config(CONFIG, overrides)), np.random.default_rng(number)
    clusters = read_clusters(settings.clusters, {})
    z_spec = np.where(rng.random(len(clusters)) < spectra, clusters.z_spec, np.nan)
    ra, sin_dec = rng.uniform([110, 0], [260, np.sin(np.radians(54))], (200_000, 2)).T
    inputs = Inputs(
        change(replace(clusters, z_spec=z_spec)), Catalogue(np.radians(ra), np.arcsin(sin_dec))
    )
    if survey := read_galaxies(settings.galaxies):
        sky = Footprint(SkyMap(32, None, np.ones(12 * 32**2)), region=CONE)
        size = settings.galaxies.multiple * len(survey.galaxies) // 2
        inputs = replace(inputs, galaxies=replace(survey, randoms=Catalogue(*sky.draw(size, rng))))
    return measure_catalogue(inputs, settings)


def initialised_posterior(folder, data, options=None, values=None):
    """Return mass_richness.ini as `init --data` writes it in a new folder."""
    write_datavector(folder / "data.fits", data)
    init(folder, folder / "data.fits")
    with chdir(folder):
        return clustercal.load_pipeline("pipelines/mass_richness.ini", options, values)


def default_posterior(data, options=None, values=None):
    """Return mass_richness.ini for a data set in memory."""
    with chdir(shipped_root()), patch("clustercal.host.stage.read_datavector", return_value=data):
        return clustercal.load_pipeline("pipelines/mass_richness.ini", options, values)


@dataclass(frozen=True)
class Summary:
    """A best fit, and weighted samples of the posterior by name."""

    fit: object
    samples: dict
    weight: np.ndarray

    def mean(self, name):
        return float(self.weight @ self.samples[name])

    def sd(self, name):
        return float(np.sqrt(self.weight @ (self.samples[name] - self.mean(name)) ** 2))

    def rank(self, name, value):
        return float(self.weight @ (self.samples[name] < value))


def summarise(posterior, effective_samples=400):
    """Integrate a posterior by importance sampling, or by a slower chain where that fails."""
    fit, rng = clustercal.best_fit(posterior), np.random.default_rng(0)
    mean, covariance = fit.point, fit.covariance
    for size in (1000, 3000, 6000):
        proposal = multivariate_t(mean, covariance, df=6)
        points = proposal.rvs(size, rng)
        weight = softmax(posterior.log_posterior(points) - proposal.logpdf(points))
        mean, covariance = weight @ points, (np.cov(points.T, aweights=weight) + covariance) / 2
        if 1 / (weight @ weight) > effective_samples:
            break
    else:
        chain = clustercal.sample(posterior, effective_samples, progress=False)
        assert chain.converged
        points, weight = chain.samples, np.full(len(chain.samples), 1 / len(chain.samples))
    return Summary(fit, dict(zip(posterior.names, points.T, strict=True)), weight)
