"""Photo-z errors, and the clusters that they leave in the survey."""

from dataclasses import replace

import numpy as np

from clustercal.arrays import FloatArray
from clustercal.catalogs.catalogue import Catalogue
from clustercal.cosmology.camb import camb_universe
from clustercal.cosmology.universe import Universe
from clustercal.errors import InputError
from clustercal.mocks.draws import Draws
from clustercal.mocks.population import OfCluster
from clustercal.mocks.settings import MockSettings
from clustercal.mocks.sky import Sky

_PIVOT_RICHNESS = 30.0
_STEP = 1e-4


def typical_error(settings: MockSettings, richness: FloatArray, z: FloatArray) -> FloatArray:
    """Return the median photo-z error; over 1 + z, it is linear across the mock's redshifts."""
    model = settings.photoz
    scaled = np.interp(z, settings.mock.redshift, np.resize(model.sigma_z, 2))
    return scaled * (1 + z) * (richness / _PIVOT_RICHNESS) ** model.richness_slope


def true_range(settings: MockSettings, errors: float = 3.5) -> tuple[float, float]:
    """Return the redshifts from which velocities and so many errors bring clusters into a mock."""
    ends = np.array(settings.mock.redshift)
    reach = errors * (typical_error(settings, np.array(settings.richness.range[0]), ends) + 0.001)
    return max(ends[0] - reach[0], 0.005), ends[1] + reach[1]


def mock_universe(settings: MockSettings) -> Universe:
    """Return the mock's universe, to a round redshift so that similar mocks share one."""
    z_max = float(np.ceil(10 * true_range(settings)[1] + 0.2) / 10)
    return camb_universe(settings.cosmological_parameters, z_max)


def mean_deviate(settings: MockSettings, universe: Universe, density: OfCluster) -> OfCluster:
    """Return the mean of (z_obs - z) / sigma at fixed true redshift z, for the median error sigma.

    Notes
    -----
    A catalogue's error usually describes z given z_obs: z = z_obs - sigma(z_obs) x, with x a unit
    normal. By Bayes' theorem x given z is then normal too, to first order in sigma, about
    d sigma / dz + sigma d ln N / dz, where N is the number of clusters per unit redshift.
    """
    low, high = settings.mock.redshift
    grid = np.linspace(low, high, 200)
    ln_volume = np.log(universe.distance(grid) ** 2 * universe.distance_slope(grid))

    def mean(richness: FloatArray, z: FloatArray) -> FloatArray:
        z = np.clip(z, low + _STEP, high - _STEP)
        sides = z - _STEP, z + _STEP
        near, far = (typical_error(settings, richness, at) for at in sides)
        fewer, more = (
            np.log(density(richness, at) + 1e-300) + np.interp(at, grid, ln_volume) for at in sides
        )
        shift = (far - near + (far + near) / 2 * (more - fewer)) / (2 * _STEP)
        return shift * (settings.photoz.unbiased_at == "observed")

    return mean


def observe(
    clusters: Catalogue,
    settings: MockSettings,
    sky: Sky,
    mean: OfCluster,
    draws: Draws,
) -> Catalogue:
    """Add errors to ``z_spec``; return the clusters that the survey holds, richest first."""
    z = z_spec = clusters.columns["z_spec"]
    richness, spread = clusters["richness"], np.exp(settings.photoz.scatter * draws.normal())
    deviate = spread * mean(richness, z_spec) + draws.normal()
    # An error that belongs to the observed redshift is found by iteration.
    for _ in range(12 if settings.photoz.unbiased_at == "observed" else 1):
        z_err = spread * typical_error(settings, richness, z)
        z = z_spec + z_err * deviate
    low, high = settings.mock.redshift
    deepest = np.minimum(high, sky.footprint.z_max(clusters.ra, clusters.dec))
    held = np.flatnonzero((z >= low) & (z < deepest))
    if not len(held):
        raise InputError(
            "The mock holds no clusters. Widen [region], [mock] redshift or [richness] range."
        )
    observed = replace(clusters, z=z, z_err=z_err, source="the mock")
    return observed.select(held[np.argsort(-richness[held], kind="stable")])
