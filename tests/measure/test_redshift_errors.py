from dataclasses import replace

import numpy as np
import pytest

from clustercal.catalogs import Catalogue
from clustercal.statistics.xi_rp_pi.redshifts import (
    calibrate_errors,
    photoz_offset,
    without_copied_spectra,
    without_offset,
)

N = 20_000


def catalogue(errors, has_spectrum):
    """Clusters on 400 square degrees, with z_spec = z + 0.01 `errors`(ra, z, rng)."""
    rng = np.random.default_rng(3)
    ra, dec, z = rng.uniform(0, 0.35, N), rng.uniform(0, 0.35, N), rng.uniform(0.2, 0.3, N)
    z_spec = np.where(has_spectrum(ra, rng), z + 0.01 * errors(ra, z, rng), np.nan)
    return Catalogue(ra, dec, z=z, z_err=np.full(N, 0.01), z_spec=z_spec)


def calibrate(clusters, guessed=False):
    return calibrate_errors(clusters, np.zeros(N, int), photoz_offset(clusters), guessed)


def test_spectra_give_the_size_offset_and_tails_of_the_errors():
    def errors(ra, z, rng):
        return -4 * (z - 0.15) + rng.normal(size=N) * np.where(rng.random(N) < 0.06, 5, 1.3)

    clusters = catalogue(errors, lambda ra, rng: rng.random(N) < 0.7)
    found = calibrate(clusters)
    assert found.spec_fraction == pytest.approx([0.7], abs=0.01)
    assert found.offset == pytest.approx(-0.004, abs=3e-4)
    assert found.scale == pytest.approx(1.3, rel=0.03)
    assert (found.tail_fraction, found.tail_scale) == pytest.approx((0.06, 5), rel=0.15)
    assert max(found.patchiness, found.correlation) < 0.03
    moved = without_offset(clusters, photoz_offset(clusters))
    # Three coefficients from 13,000 spectra leave an rms of 2e-4.
    assert np.sqrt(np.mean((moved.z - clusters.z + 0.04 * (clusters.z - 0.15)) ** 2)) < 5e-4


def test_patchy_spectra_and_shared_errors_show_between_neighbours():
    def errors(ra, z, rng):
        return 0.5 * np.sign(np.sin(ra * np.pi / 0.0875)) + 0.75**0.5 * rng.normal(size=N)

    found = calibrate(catalogue(errors, lambda ra, rng: ra < 0.175))
    assert found.patchiness > 0.95
    assert found.correlation == pytest.approx(0.25, abs=0.05)


@pytest.mark.parametrize(("guessed", "width"), [(False, 0.2), (True, 0.3)])
def test_a_handful_of_spectra_leaves_the_errors_as_stated_with_a_prior(guessed, width):
    found = calibrate(catalogue(lambda ra, z, rng: 3.0, lambda ra, rng: np.arange(N) < 10), guessed)
    assert (found.spectra, found.offset, found.scale, found.scale_error) == (0, 0, 1, width)


def gaussian_errors(has_spectrum):
    return catalogue(lambda ra, z, rng: rng.normal(size=N), has_spectrum)


@pytest.mark.parametrize("decimals", [3, 4, 12])
@pytest.mark.parametrize("share", [0.0, 0.3, 0.8])
def test_a_z_spec_that_repeats_the_photoz_is_no_spectrum(share, decimals):
    true = gaussian_errors(lambda ra, rng: rng.random(N) < share)
    best = np.where(np.isfinite(true.z_spec), true.z_spec, true.z).round(decimals)
    found = calibrate(replace(true, z_spec=best))
    assert found.spec_fraction == pytest.approx([share], abs=0.04)
    assert found.copied == pytest.approx(1 - share, abs=0.04)
    assert found.scale == pytest.approx(1, abs=0.07)


def test_a_z_that_repeats_every_spectrum_keeps_them_and_calibrates_nothing():
    true = gaussian_errors(lambda ra, rng: rng.random(N) < 0.6)
    best = replace(true, z=np.where(np.isfinite(true.z_spec), true.z_spec, true.z))
    assert without_copied_spectra(best) is best
    found = calibrate(best)
    assert (found.spectra, found.scale) == (0, 1)
    assert found.spec_fraction == pytest.approx([0.6], abs=0.01)


def test_spectra_that_end_at_a_redshift_give_no_offset_and_no_patchiness():
    clusters = gaussian_errors(lambda ra, rng: np.ones(N, bool))
    clusters = replace(clusters, z_spec=np.where(clusters.z_spec < 0.25, clusters.z_spec, np.nan))
    found = calibrate(clusters)
    assert np.abs(without_offset(clusters, photoz_offset(clusters)).z - clusters.z).max() < 0.0015
    assert found.patchiness < 0.05
    share = found.spec_share(0, np.linspace(0.2, 0.3, 11), np.ones(11))
    assert share[[0, 2, 5, 8, 10]] == pytest.approx([1, 1, 0.5, 0, 0], abs=0.07)


@pytest.mark.parametrize(("wrong", "tail"), [("z_spec", 0.0), ("z", 0.1)])
def test_neighbours_tell_wrong_spectra_from_photoz_outliers(wrong, tail):
    rng = np.random.default_rng(4)
    ra, dec, z = np.repeat(rng.uniform([0, 0, 0.15], [1, 1, 0.45], (N // 4, 3)), 4, axis=0).T
    ra, dec = np.array([ra, dec]) + rng.normal(0, 0.004, (2, N))
    columns = {"z_spec": z, "z": z + rng.normal(0, 0.005, N)}
    columns[wrong] = np.where(rng.random(N) < 0.1, rng.uniform(0.15, 0.45, N), columns[wrong])
    found = calibrate(Catalogue(ra, dec, z_err=np.full(N, 0.005), **columns))
    assert found.discordant == pytest.approx(0.087, abs=0.01)
    assert found.tail_fraction * (found.tail_scale > 5) == pytest.approx(tail, abs=0.01)
