from dataclasses import replace

import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table

from clustercal.catalogs import Catalogue
from clustercal.catalogs.loading import ClusterFile, read_clusters
from clustercal.catalogs.members import MemberFile, SzFile, concentration, match_sz, member_radius
from clustercal.errors import InputError


def hosts(*identifiers):
    zeros = np.zeros(len(identifiers))
    return Catalogue(zeros, zeros, identifier=np.array(identifiers, dtype=str))


@pytest.mark.parametrize(
    "names",
    [
        "ID R P P_FREE THETA_I THETA_R",
        "ID R PMem Pfree tLum tRad",
        "MEM_MATCH_ID R P PFREE THETA_I THETA_R",
    ],
)
@pytest.mark.parametrize("suffix", ["fits", "csv"])
def test_member_radius_is_the_weighted_mean(names, suffix, tmp_path):
    rows = [
        (10, 1.0, 0.5, 0.5, 1, 1),
        (2, 0.3, 1, 1, 1, 1),
        (10, 0.2, 1, 1, 0.5, 1),
        (99, 5, 1, 1, 1, 1),
    ]
    Table(rows=rows, names=names.split()).write(path := tmp_path / f"members.{suffix}")
    radius, _ = member_radius(MemberFile(path), hosts(2, 7, 10))
    np.testing.assert_allclose(radius, [0.3, np.nan, (0.25 + 0.1) / 0.75])
    with pytest.raises(InputError, match="identifier is repeated in row 2"):
        member_radius(MemberFile(path), hosts(2, 2))


def test_a_real_cluster_has_its_known_member_radius(public_data):
    path = public_data / "redmapper_internal" / "test_cluster_members.fit"
    cluster = hosts(fits.getdata(path)["MEM_MATCH_ID"][0])
    assert member_radius(MemberFile(path), cluster)[0] == pytest.approx(0.3322, abs=1e-4)
    assert member_radius(MemberFile(path, weights=("P",)), cluster)[0] == pytest.approx(
        0.693, abs=1e-3
    )


def test_delta_is_recovered_though_rich_distant_clusters_are_absent():
    rng = np.random.default_rng(0)
    richness, z = 5 * (1 + rng.pareto(2, 6000)), rng.uniform(0.1, 0.3, 6000)
    richness, z = (v[(richness < 20) | (z < 0.2)] for v in (richness, z))
    truth = rng.normal(0, 0.1, len(z))
    delta = concentration(0.4 * (richness / 20) ** 0.2 * (1 + z) ** -2 * (1 + truth), richness, z)
    # Ten fitted terms take up a chi-squared with ten degrees of freedom.
    assert np.sum((delta - truth) ** 2) / 0.1**2 < 25
    smooth = concentration(richness**0.5, richness, z)
    assert np.abs(smooth).max() < 1e-9
    assert [delta.mean(), delta @ z, delta @ np.log(richness)] == pytest.approx([0, 0, 0], abs=1e-8)
    assert concentration(np.array([1.0, 3.0]), richness[:2], z[:2]) == pytest.approx([-0.5, 0.5])


def test_psz2_matches_sdss_by_name_and_nearly_the_same_by_position(public_data):
    catalogue = public_data / "sdss" / "redmapper_dr8_public_v5.10_catalog.fits.gz"
    clusters = read_clusters(ClusterFile(catalogue), names=True)
    source = SzFile(public_data / "sz" / "HFI_PCCS_SZ-union_R2.08.fits")
    by_name, by_position = (
        match_sz(source, clusters),
        match_sz(source, replace(clusters, name=None)),
    )
    in_slices = (clusters.z > 0.18) & (clusters.z < 0.33)
    assert (by_name.sum(), by_name[in_slices].sum()) == (318, 129)
    assert by_position[by_name].mean() > 0.95


def test_long_identifiers_survive_beside_null_ones(tmp_path):
    identifiers = np.ma.array([2**60, 2**60 + 1, 5], mask=[0, 0, 1])
    Table({"ID": identifiers, "R": [0.1, 0.2, 0.3], "P": [1, 1, 1]}).write(tmp_path / "m.fits")
    radius, _ = member_radius(MemberFile(tmp_path / "m.fits"), hosts(2**60 + 1, 2**60, 999999))
    np.testing.assert_equal(radius, [0.2, 0.1, np.nan])


def test_sz_positions_are_read_in_their_stated_unit(tmp_path):
    (tmp_path / "sz.csv").write_text("ra,dec,z\nh,deg,\n10,20,0.2\n2,20,-1\n")
    ra, dec = np.radians([[150, 10, 30], [20, 20, 20]])
    clusters = Catalogue(ra, dec, z=np.full(3, 0.2), richness=np.ones(3))
    assert list(match_sz(SzFile(tmp_path / "sz.csv"), clusters)) == [True, False, False]
