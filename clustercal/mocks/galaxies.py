"""Galaxies that trace the same field as a mock's clusters, with a linear bias."""

import numpy as np

from clustercal.catalogs.catalogue import Catalogue
from clustercal.cosmology.universe import SPEED_OF_LIGHT
from clustercal.errors import InputError
from clustercal.mocks.field import draw_peaks
from clustercal.mocks.lightcone import MAX_CLUSTERS, MockPlan, field_generator, with_infall


def draw_galaxies(plan: MockPlan, seed: int) -> Catalogue | None:
    """Return the galaxies that go with `draw_clusters` of the same seed, if the config has any.

    They have one comoving density and one bias at all redshifts. They cover the clusters'
    footprint to its depth, but do not follow the observing condition.
    """
    model, field, box = plan.settings.galaxies, plan.field, plan.field.box
    if not model.density:
        return None
    chance = model.bias * plan.growth / field.bias
    if chance.max() > 1:
        raise InputError(
            f"[galaxies] bias = {model.bias:g} is above the {field.bias / plan.growth.max():.1f} "
            "that this mock can give. Lower it, or raise [mock] max_bias."
        )
    if (expected := model.density * box.volume) > MAX_CLUSTERS:
        raise InputError(
            f"The mock's box would hold {expected:,.0f} galaxies; the limit is {MAX_CLUSTERS:,}. "
            "Lower [galaxies] density, or narrow [region]."
        )
    peaks, rng = draw_peaks(field, field_generator(seed)), np.random.default_rng([seed, 3])
    clustered = rng.poisson(expected * peaks.shape[1] / np.prod(box.shape) / field.filling)
    places = np.hstack(
        [
            peaks[:, rng.integers(peaks.shape[1], size=clustered)] + rng.random((3, clustered)),
            rng.random((3, rng.poisson(expected))) * np.array(box.shape)[:, np.newaxis],
        ]
    )
    in_peak, (x, y, height) = np.arange(places.shape[1]) < clustered, box.positions(places)
    chi = np.sqrt(x**2 + y**2 + height**2)
    kept = (rng.random(len(chi)) < np.interp(chi, plan.chi, chance)) == in_peak
    rows = np.flatnonzero(kept & (chi > plan.chi[0]) & (chi < plan.chi[-1]))
    ra, dec = np.arctan2(y[rows], x[rows]) % (2 * np.pi), np.arcsin(height[rows] / chi[rows])
    seen = plan.sky.without_gradient.finds(ra, dec, rng.random(len(rows)))
    rows, ra, dec = rows[seen], ra[seen], dec[seen]

    z = np.interp(chi[rows], plan.chi, plan.z)
    z = with_infall(plan, peaks, places[:, rows], in_peak[rows], z, np.full(len(z), model.bias))
    z += (1 + z) * rng.normal(0, np.hypot(model.dispersion / SPEED_OF_LIGHT, model.sigma_z), len(z))
    low, high = plan.settings.mock.redshift
    held = (z >= low) & (z < np.minimum(high, plan.sky.footprint.z_max(ra, dec)))
    galaxies = Catalogue(ra, dec, z=z, z_err=model.sigma_z * (1 + z), source="the mock's galaxies")
    return galaxies.select(held)
