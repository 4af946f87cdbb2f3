import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table

from clustercal.data import read_datavector, whole_slices
from clustercal.files import shipped_root
from clustercal.measure import measure

CATALOGUE = "sdss/redmapper_dr8_public_v5.10_catalog.fits.gz"
# The same catalogue measured by a separate k-d tree code, with its own 443,057 randoms in the BOSS
# outline and 800 patches. Other randoms and patches should agree to 0.3 errors, and errors to 10%.
COUNTS = [1210, 713, 429, 1474, 840, 468]
W = np.array([
    0.3751, 0.4495, 0.2596, 0.1714, 0.3669, 0.4079, 0.3302, 0.2659, 0.6125, 0.4761, 0.2718,
    0.2663, 0.3386, 0.2525, 0.2041, 0.3757, 1.3816, 0.4768, 0.3143, 0.3555, 0.6825, 1.1052,
    0.6166, 0.8125, 0.4459, 0.4139, 0.2197, 0.1636, 0.7805, 0.415, 0.2782, 0.2425, 0.7281, 0.6055,
    0.4067, 0.3412, 0.6138, 0.7973, 0.5218, 0.2093, 0.6123, 1.141, 0.5248, 0.3848, 1.6779, 1.1943,
    0.6419, 0.5948,
])  # fmt: skip
ERROR = np.array([
    0.1338, 0.115, 0.0858, 0.0642, 0.1165, 0.1027, 0.0741, 0.0593, 0.178, 0.1219, 0.0962, 0.0809,
    0.2364, 0.1715, 0.1318, 0.1067, 0.2651, 0.1728, 0.1291, 0.1188, 0.3851, 0.3711, 0.2354,
    0.1897, 0.1297, 0.093, 0.0799, 0.0557, 0.1359, 0.0942, 0.0739, 0.0489, 0.1784, 0.1241, 0.104,
    0.0752, 0.2289, 0.2161, 0.1257, 0.0905, 0.2222, 0.2256, 0.1294, 0.109, 0.7028, 0.3853, 0.2497,
    0.1872,
])  # fmt: skip


@pytest.fixture(scope="module")
def shipped():
    return read_datavector(shipped_root() / "data" / "sdss_dr8_ngc.fits")


def test_the_shipped_vector_agrees_with_an_independent_measurement(shipped):
    assert [sample.count for sample in shipped.samples] == COUNTS
    assert np.all(np.abs(shipped.wtheta.w - W) < 0.3 * ERROR)
    assert np.mean(shipped.wtheta.with_jackknife().error / ERROR) == pytest.approx(1, abs=0.1)


def measure_sdss(public_data, *overrides):
    files = [
        f"clusters.file={public_data / CATALOGUE}",
        f"randoms.footprint={public_data / 'sdss/boss_survey.ply'}",
    ]
    return measure(shipped_root() / "measurement" / "sdss_dr8_ngc.ini", [*files, *overrides])


def test_the_shipped_config_remakes_the_shipped_vector(shipped, public_data):
    data = measure_sdss(public_data)
    np.testing.assert_allclose(
        np.diag(data.wtheta.covariance), np.diag(shipped.wtheta.covariance), 0.05
    )
    np.testing.assert_array_equal(data.cells.counts, shipped.cells.counts)
    np.testing.assert_allclose(data.wtheta.w, shipped.wtheta.w, atol=1e-8)
    # Another build of TreeCorr may settle on other patches.
    assert np.mean(
        data.wtheta.with_jackknife().error / shipped.wtheta.with_jackknife().error
    ) == pytest.approx(1, abs=0.02)
    for ours, theirs in zip(data.samples, shipped.samples, strict=True):
        np.testing.assert_allclose(ours.window.weight, theirs.window.weight, rtol=1e-5)
        np.testing.assert_allclose(ours.nodes.weight, theirs.nodes.weight, atol=1e-10)


def test_the_two_slices_correlate_as_in_the_independent_measurement(shipped):
    merged, _ = whole_slices(shipped.samples, shipped.cross_slices)
    assert np.all(np.abs(merged.w - [0.13, 0.08]) < 0.4 * merged.error)


def test_real_dust_and_star_maps_and_psz2_are_used_as_they_are(public_data, tmp_path):
    """Without the members, a known function of richness stands in for Delta."""
    clusters = Table.read(public_data / CATALOGUE)
    clusters["DELTA"] = 0.1 * (clusters["LAMBDA"] > 41)
    clusters["NAME", "RA", "DEC", "Z_LAMBDA", "Z_LAMBDA_ERR", "LAMBDA", "DELTA"].write(
        tmp_path / "clusters.fits"
    )
    sz = public_data / "sz/HFI_PCCS_SZ-union_R2.08.fits"
    data = measure_sdss(
        public_data,
        *("randoms.multiple=30", "jackknife.patches=100", "cross_slices.pairs=none"),
        f"clusters.file={tmp_path / 'clusters.fits'}",
        *("clusters.delta=DELTA", f"sz.file={sz}"),
        f"condition_dust.map={public_data / 'maps/planck_ebv_nside256_ring.fits.gz'}",
        f"condition_stars.map={public_data / 'maps/allstars17.519.9Healpixall256.dat'}",
        *("condition_dust.ordering=ring", "condition_stars.ordering=nest"),
        *("condition_stars.missing=0", "covariance.method=jackknife"),
    )
    dust, stars = data.survey.trends
    # A map read in the wrong order or frame would bring in the Galactic plane, or empty pixels.
    assert 0.005 < dust.value[0] < dust.pivot < dust.value[-1] < 0.1
    assert dust.chi2_after < dust.chi2_before
    assert stars.chi2_after < 25
    listed = np.isin(clusters["NAME"].astype(str), list(fits.getdata(sz)["REDMAPPER"]))
    z, ra = clusters["Z_LAMBDA"], clusters["RA"]
    matched = clusters["DELTA"][listed & (z > 0.18) & (z < 0.33) & (ra > 90) & (ra < 300)]
    found = data.survey.sz_delta
    assert (found.count, found.mean) == (len(matched), pytest.approx(matched.mean()))
