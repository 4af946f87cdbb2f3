import numpy as np
import pytest

from clustercal.catalogs.catalogue import Catalogue
from clustercal.measure.redshift_errors import calibrate_errors, photoz_offset, without_offset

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


@pytest.mark.parametrize(("guessed", "width"), [(False, 0.1), (True, 0.3)])
def test_a_handful_of_spectra_leaves_the_errors_as_stated_with_a_prior(guessed, width):
    clusters = catalogue(lambda ra, z, rng: 3.0, lambda ra, rng: np.arange(N) < 10)
    found = calibrate(clusters, guessed)
    assert (found.spectra, found.offset, found.scale, found.scale_error) == (0, 0, 1, width)
