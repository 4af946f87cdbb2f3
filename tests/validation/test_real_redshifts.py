"""Redshifts and samples as they really come, made by spoiling the N-body cones."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from clustercal.catalogs import Catalogue
from tests.cones import LN_A, default_posterior, measure_cone, summarise

pytestmark = pytest.mark.validation


def best_z_column(clusters, rng):
    return replace(
        clusters, z_spec=np.where(np.isnan(clusters.z_spec), clusters.z, clusters.z_spec)
    )


def only_nearby_spectra(clusters, rng):
    return replace(clusters, z_spec=np.where(clusters.z_spec < 0.2, clusters.z_spec, np.nan))


def _some_shuffled(values, share, rng):
    others = rng.choice(values[np.isfinite(values)], len(values))
    return np.where((rng.random(len(values)) < share) & np.isfinite(values), others, values)


def wrong_galaxies(clusters, rng):
    return replace(clusters, z_spec=_some_shuffled(clusters.z_spec, 0.1, rng))


def photoz_outliers(clusters, rng):
    return replace(clusters, z=_some_shuffled(clusters.z, 0.15, rng))


def errors_too_large(clusters, rng):
    return replace(clusters, z_err=2 * clusters.z_err)


def errors_too_small(clusters, rng):
    return replace(clusters, z_err=clusters.z_err / 1.5)


def false_clusters(clusters: Catalogue, rng):
    false, other = rng.random(len(clusters)) < 0.1, rng.permutation(len(clusters))
    return replace(clusters, ra=np.where(false, clusters.ra[other], clusters.ra))


@cache
def ln_a(folder, spectra, spoil=None, unclustered=None):
    """Return the mean over three cones of ln A, and of its error."""
    found, rng = [], np.random.default_rng(7)
    for number in (1, 2, 3):
        change = {"change": lambda clusters: spoil(clusters, rng)} if spoil else {}
        data = measure_cone(folder, number, "LAMBDA", spectra, **change)
        values = {"selection_bias.unclustered": unclustered} if unclustered else None
        fit = summarise(default_posterior(data, values=values))
        found.append((fit.mean(LN_A), fit.sd(LN_A)))
    return np.mean(found, axis=0)


@pytest.mark.parametrize(
    ("spoil", "spectra", "clean_spectra", "unclustered"),
    [
        (best_z_column, 0.3, 0.3, None),
        (best_z_column, 0.8, 0.8, None),
        (only_nearby_spectra, 1.0, 0.3, None),
        (wrong_galaxies, 0.8, 0.8, None),
        (photoz_outliers, 0.8, 0.8, None),
        (errors_too_large, 0.0, 0.0, None),
        (errors_too_small, 0.0, 0.0, None),
        (photoz_outliers, 0.0, 0.0, 0.13),  # The rest land within their errors.
        (false_clusters, 0.8, 0.8, 0.1),
    ],
)
def test_the_mass_is_that_of_the_clean_catalogue(
    public_data, spoil, spectra, clean_spectra, unclustered
):
    found, error = ln_a(public_data, spectra, spoil, unclustered)
    clean, _ = ln_a(public_data, clean_spectra)
    print(f"\n{spoil.__name__}, {spectra:.0%} spectra: {found:.2f} +- {error:.2f}, not {clean:.2f}")
    assert abs(found - clean) < error / 2
