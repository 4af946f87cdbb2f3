"""The shipped survey configs, on small unclustered stand-ins with the releases' layouts."""

import h5py
import healpy as hp
import numpy as np
import pytest
from astropy.table import Table

from clustercal.arrays import SQUARE_DEGREE
from clustercal.data import read_datavector
from clustercal.files import shipped_root
from clustercal.measure import run

N, N_RANDOMS, AREA = 3000, 36_000, 10 * np.degrees(np.sin(np.radians(10)))


def draw(count, seed, z_range):
    """Return RA, Dec, z and richness over 99.5 square degrees, as float32 where releases do."""
    rng = np.random.default_rng(seed)
    dec = np.degrees(np.arcsin(rng.uniform(0, np.sin(np.radians(10)), count)))
    z, richness = rng.uniform(*z_range, count), 20 * (1 + rng.pareto(2, count))
    return rng.uniform(150, 160, count), dec, z.astype("f4"), richness.astype("f4")


def members():
    radius = np.random.default_rng(3).uniform(0.2, 0.6, 2 * N)
    return [np.tile(np.arange(N), 2), radius, *np.full((4, 2 * N), 0.9)]


def write_fits_release(stem, z_range):
    clusters = [np.arange(N), *draw(N, 1, z_range), np.full(N, 0.01, "f4"), np.ones((N, 5))]
    tables = {
        "catalog": (clusters, "ID RA DEC Z_LAMBDA LAMBDA Z_LAMBDA_ERR P_CEN"),
        "randoms": ([*draw(N_RANDOMS, 2, z_range), np.ones(N_RANDOMS)], "RA DEC Z LAMBDA WEIGHT"),
        "members": (members(), "ID R P P_FREE THETA_I THETA_R"),
    }
    for kind, (columns, names) in tables.items():
        Table(columns, names=names.split()).write(f"catalogs/{stem}_{kind}.fits.gz")


def measured(name, output, *overrides):
    small = ["bins.theta_max=45", "bins.n_theta=1", "jackknife.patches=60"]
    small += ["covariance.method=jackknife"]
    run(shipped_root() / "measurement" / name, [*small, "cross_slices.pairs=none", *overrides])
    data = read_datavector(output)
    assert np.sqrt(np.mean((data.wtheta.w / data.wtheta.error) ** 2)) < 1.6
    return data


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "catalogs").mkdir()
    monkeypatch.chdir(tmp_path)


def test_sdss_v6_3_takes_its_area_from_the_zmask_and_delta_from_the_members():
    write_fits_release("redmapper_dr8_public_v6.3", (0.18, 0.33))
    corners = hp.ang2vec([150, 160, 160, 150], [0, 0, 10, 10], lonlat=True)
    pixels = hp.query_polygon(2048, corners)
    zmask = {"HPIX": pixels, "ZMAX": np.full(len(pixels), 0.35), "FRACGOOD": 0.9 + 0 * pixels}
    Table(zmask).write("catalogs/redmapper_dr8_public_v6.3_zmask.fits.gz")
    data = measured("sdss_v6.3.ini", "data/sdss_v6.3_ngc.fits", "region.area_error=3")
    assert sum(sample.count for sample in data.samples) == pytest.approx(N, abs=10)
    assert data.survey.areas(2) / SQUARE_DEGREE == pytest.approx(0.9 * AREA, rel=0.005)
    assert data.survey.delta.count > 0.99 * N


def test_des_y1_is_measured_against_its_randoms():
    write_fits_release("redmapper_y1a1_public_v6.4", (0.2, 0.65))
    data = measured("des_y1.ini", "data/des_y1.fits")
    assert (len(data.samples), sum(sample.count for sample in data.samples)) == (9, N)
    assert data.survey.area is None


def test_des_y3_uses_the_rows_of_its_index():
    path = "catalogs/y3_redmapper_v6.4.22+2_release.h5"
    groups = {
        "catalog/cluster": (
            [np.arange(N), *draw(N, 1, (0.2, 0.65)), np.full(N, 0.01)],
            "mem_match_id ra dec z_lambda lambda_chisq z_lambda_e",
        ),
        "randoms": (
            [*draw(N_RANDOMS, 2, (0.2, 0.65))[:3], np.ones(N_RANDOMS)],
            "ra dec ztrue weight",
        ),
        "catalog/cluster_members": (members(), "mem_match_id r p pfree theta_i theta_r"),
    }
    with h5py.File(path, "w") as file:
        for group, (columns, names) in groups.items():
            for name, column in zip(names.split(), columns, strict=True):
                file[f"{group}/{name}"] = column
        file["index/redmapper/lgt20/select"] = np.arange(100, N)
        file["index/redmapper/lgt20/random_select"] = np.arange(1000, N_RANDOMS)
    data = measured("des_y3.ini", "data/des_y3.fits", f"members.file={path}")
    assert (len(data.samples), data.survey.delta.count) == (12, N - 100)
    assert [lost.count for lost in data.survey.dropped] == [100, 1000]
