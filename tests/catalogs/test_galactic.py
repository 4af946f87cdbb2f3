"""Galactic coordinates, cz, and the sky that the Milky Way hides."""

import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.table import Table

from clustercal.catalogs.footprint import Footprint, Region, without_galactic_plane
from clustercal.catalogs.healpix import SkyMap
from clustercal.catalogs.loading import ClusterFile, read_clusters
from clustercal.errors import InputError

WHOLE_SKY = Footprint(SkyMap(1, None, np.ones(12)))
RNG = np.random.default_rng(0)
SKY = SkyCoord(RNG.uniform(0, 6.28, 1500), np.arcsin(RNG.uniform(-1, 1, 1500)), unit="rad")
LON, LAT, Z = SKY.galactic.l.deg, SKY.galactic.b.deg, RNG.uniform(0.01, 0.2, 1500)


def read(tmp_path, columns, units=None, **keys):
    Table(columns | {"LAMBDA": 20 / Z}, units=units).write(tmp_path / "a.ecsv", overwrite=True)
    return read_clusters(ClusterFile(file=tmp_path / "a.ecsv", **keys))


@pytest.mark.parametrize("names", [("GLON", "GLAT"), ("l", "b")])
def test_galactic_coordinates_and_cz_are_converted(tmp_path, names):
    clusters = read(tmp_path, dict(zip(names, (LON, LAT), strict=True)) | {"cz": Z * 299792.458})
    assert SkyCoord(clusters.ra, clusters.dec, unit="rad").separation(SKY).arcsec.max() < 0.5
    np.testing.assert_allclose(clusters.z, Z)
    assert not clusters.z_err.any()


def test_named_columns_are_converted_too(tmp_path):
    columns = {"RA": 0 * Z, "DEC": 0 * Z, "GLON": LON, "GLAT": LAT, "V": Z * 299792.458}
    clusters = read(tmp_path, columns, {"V": "km/s"}, ra="glon", dec="glat", z="V")
    np.testing.assert_allclose([clusters.dec, clusters.z], [SKY.dec.rad, Z], atol=1e-5)
    with pytest.raises(InputError, match="only one of GLON and DEC is Galactic"):
        read(tmp_path, columns, ra="GLON", z="V", sigma_z=0)


def test_a_region_leaves_out_low_latitudes():
    region = Region(galactic_latitude=30)
    np.testing.assert_array_equal(region.contains(SKY.ra.rad, SKY.dec.rad), abs(LAT) > 30)
    area, _ = Footprint(WHOLE_SKY.mask, region=region).areas([0, 1], 100_000)
    assert area == pytest.approx(2 * np.pi, rel=0.01)
    with pytest.raises(InputError, match="galactic_latitude"):
        Region(galactic_latitude=-20).check("region")


def test_a_plane_that_is_thinned_but_not_empty_is_found(tmp_path):
    clusters = read(tmp_path, {"GLON": LON, "GLAT": LAT, "Z_SPEC": Z})
    assert not without_galactic_plane(WHOLE_SKY, clusters).vetoes
    thinned = clusters.select((abs(LAT) > 20) | (np.arange(len(Z)) % 4 == 0))
    [plane] = without_galactic_plane(WHOLE_SKY, thinned).vetoes
    assert np.degrees(plane.latitude) == pytest.approx(20, abs=1.5)
