from dataclasses import replace

import healpy as hp
import healsparse
import numpy as np
import pytest
from astropy.coordinates import SkyCoord
from astropy.io import fits
from astropy.table import Table

from clustercal.arrays import SQUARE_DEGREE
from clustercal.catalogs import Catalogue
from clustercal.catalogs.footprint import Region, depth_randoms, read_footprint, read_polygons
from clustercal.catalogs.healpix import MapFile, read_map
from clustercal.errors import InputError

NSIDE = 16
LON, LAT = hp.pix2ang(NSIDE, np.arange(12 * NSIDE**2), lonlat=True)
FRACTION = np.select([LAT > 30, LAT > 0], [1.0, 0.5], 0.0)
ZMAX = np.where(LON < 180, 0.3, 0.6)
SEEN = np.flatnonzero(FRACTION)


def sky(count, seed=0):
    rng = np.random.default_rng(seed)
    return rng.uniform(0, 2 * np.pi, count), np.arcsin(rng.uniform(-1, 1, count))


def zmask(file, **options):
    columns = {"HPIX": SEEN, "ZMAX": ZMAX[SEEN], "FRACGOOD": FRACTION[SEEN]}
    Table(columns, meta={"NSIDE": NSIDE, "NEST": 0})[::-1].write(file, **options)


def sparse(path, **options):
    values = np.rec.fromarrays([FRACTION[SEEN], ZMAX[SEEN]], names="fracgood,zmax")
    mask = healsparse.HealSparseMap.make_empty(2, NSIDE, values.dtype, primary="fracgood")
    mask[hp.ring2nest(NSIDE, SEEN)] = np.asarray(values)
    mask.write(str(path), **options)


UNSEEN = np.where(FRACTION > 0, FRACTION, hp.UNSEEN)
WRITERS = {
    "zmask": zmask,
    "zmask ecsv": lambda path: zmask(path, format="ascii.ecsv"),
    "zmask hdf5": lambda file: zmask(file, format="hdf5", path="mask"),
    "zmask parquet": lambda path: zmask(path, format="parquet"),
    "healsparse": sparse,
    "healsparse hdf5": lambda path: sparse(path, format="hdf5"),
    "healsparse parquet": lambda path: sparse(path, format="parquet", nside_io=1),
    "ring": lambda path: hp.write_map(path, UNSEEN, dtype=np.float32),
    "nest": lambda path: hp.write_map(path, hp.reorder(FRACTION, r2n=True), nest=True),
    "partial": lambda path: hp.write_map(path, UNSEEN, partial=True),
    "compressed": lambda path: fits.CompImageHDU(
        FRACTION.reshape(-1, 1024),
        fits.Header({"ORDERING": "RING"}),
        quantize_level=0,
        compression_type="GZIP_1",
    ).writeto(path),
    "image": lambda path: fits.writeto(path, FRACTION, fits.Header({"ORDERING": "RING"})),
}


def footprint(tmp_path, kind="zmask", **keys):
    WRITERS[kind](tmp_path / "mask.fits")
    return read_footprint(MapFile(tmp_path / "mask.fits", "randoms"), **keys)


@pytest.mark.parametrize("kind", WRITERS)
def test_every_healpix_layout_gives_the_same_coverage(kind, tmp_path):
    found, (ra, dec) = footprint(tmp_path, kind), sky(2000)
    pixel = hp.ang2pix(NSIDE, np.pi / 2 - dec, ra)
    np.testing.assert_array_equal(np.nan_to_num(found.mask.at(ra, dec)), FRACTION[pixel])
    assert found.measures_area
    if kind.startswith(("zmask", "healsparse")):
        np.testing.assert_allclose(found.z_max(ra, dec), (ZMAX * (FRACTION > 0))[pixel])


def test_randoms_and_area_follow_the_coverage(tmp_path):
    found = footprint(tmp_path)
    ra, dec = found.draw(20_000, np.random.default_rng(0))
    share = np.mean(FRACTION[hp.ang2pix(NSIDE, np.pi / 2 - dec, ra)] == 1)
    assert share == pytest.approx(np.sum(FRACTION == 1) / FRACTION.sum(), abs=0.01)
    area, shares = replace(found, min_coverage=0.8).areas([0.1, 0.3, 0.5])
    assert area == pytest.approx(4 * np.pi * np.mean(FRACTION == 1), rel=0.002)
    assert shares == pytest.approx([1, 0.5], abs=0.003)


def test_randoms_keep_the_clusters_distribution_where_depth_varies(tmp_path):
    z, richness = np.tile([0.2, 0.4], 200), np.arange(400.0)
    clusters = Catalogue(z, z, z=z, richness=richness)
    randoms = depth_randoms(footprint(tmp_path), clusters, 4, np.random.default_rng(0))
    np.testing.assert_allclose(np.bincount(randoms.richness.astype(int), randoms.weight), 4, 1e-6)
    shallow = ZMAX[hp.ang2pix(NSIDE, np.pi / 2 - randoms.dec, randoms.ra)] == 0.3
    assert set(randoms.z[shallow]) == {0.2}
    assert set(randoms.weight[randoms.z == 0.2]) == {1}


def test_a_galactic_map_is_rotated(tmp_path):
    hp.write_map(tmp_path / "b.fits", LAT, coord="G")
    (latitude,), (ra, dec) = read_map(MapFile(tmp_path / "b.fits", "map")), sky(500)
    assert np.abs(latitude.at(ra, dec) - SkyCoord(ra, dec, unit="rad").galactic.b.deg).max() < 4
    places = np.arange(0, 3000, 7)
    assert list(latitude.index(*latitude.scatter(places, np.random.default_rng(0)))) == list(places)


def test_a_bare_map_must_be_whole_and_have_its_ordering_stated(tmp_path):
    np.savetxt(path := tmp_path / "map.dat", LAT)
    with pytest.raises(InputError, match=r"\[map\] ordering = ring or nest"):
        read_map(MapFile(path, "map"))
    assert read_map(MapFile(path, "map", ordering="ring"))[0].at(np.zeros(1), np.ones(1) * 1.5) > 80
    with pytest.raises(InputError, match="coverage fractions from 0 to 1"):
        read_footprint(MapFile(path, "map", ordering="ring"))
    np.savetxt(path, LAT[:-5])
    with pytest.raises(InputError, match="truncated"):
        read_map(MapFile(path, "map", ordering="ring"))


def circles(path, *polygons):
    text = f"{len(polygons)} polygons\n"
    for number, (axis, radius, weight) in enumerate(polygons):
        text += f"polygon {number} ( 1 caps, {weight} weight, 0 pixel, 0.1 str):\n"
        text += f" {axis} {1 - np.cos(np.radians(radius))}\n"
    path.write_text(text, newline="\r\n")
    return path


def test_randoms_in_polygons_follow_weights_and_vetoes(tmp_path):
    mask = circles(tmp_path / "mask.ply", ("0 0 1", 2, 1), ("1 0 0", 2, 0.5), ("0 1 0", 0.2, 1))
    veto = circles(tmp_path / "veto.ply", ("0 0 1", 1, 0))
    found = read_footprint(MapFile(mask, "randoms"), [veto])
    ra, dec = np.degrees(found.draw(30_000, np.random.default_rng(0)))
    assert not found.measures_area
    assert dec.max() < 89
    shares = [np.mean(dec > 88), np.mean((dec < 3) & (np.abs(ra - 90) < 1))]
    assert shares[0] == pytest.approx(3 / 5.04, abs=0.01)
    assert shares[1] == pytest.approx(0.04 / 5.04, rel=0.2)
    with pytest.raises(InputError, match="nothing is left"):
        replace(found, region=Region(dec=(-50, -40))).draw(10, np.random.default_rng(0))


def test_a_truncated_polygon_file_is_refused(tmp_path):
    path = circles(tmp_path / "mask.ply", ("0 0 1", 2, 1), ("1 0 0", 2, 1))
    for end in (-25, -80):
        (tmp_path / "cut.ply").write_bytes(path.read_bytes()[:end])
        with pytest.raises(InputError, match="truncated"):
            read_footprint(MapFile(tmp_path / "cut.ply", "randoms"))


@pytest.mark.parametrize("limits", [(300, 90), (-60, 90)])
def test_a_region_wraps_through_zero(limits):
    ra = np.radians([0, 89, 91, 299, 301, -10])
    assert list(Region(limits).contains(ra, np.zeros(6))) == [1, 1, 0, 0, 1, 1]


def test_randoms_fill_the_boss_outline_as_pymangle_reads_it(public_data):
    import pymangle

    path = public_data / "sdss" / "boss_survey.ply"
    ra, dec = np.degrees(
        read_footprint(MapFile(path, "randoms")).draw(40_000, np.random.default_rng(0))
    )
    mask = pymangle.Mangle(str(path))
    assert mask.contains(ra, dec).all()
    assert np.mean((ra > 90) & (ra < 300)) == pytest.approx(7600 / mask.area, abs=0.007)


@pytest.mark.parametrize("name", ["test_dr8_mask.fit", "test_dr8_mask_hs.fit"])
def test_redmappers_own_masks_have_the_area_in_their_header(name, public_data):
    found = read_footprint(MapFile(public_data / "redmapper_internal" / name, "randoms"))
    assert found.areas([0.1, 0.2])[0] / SQUARE_DEGREE == pytest.approx(3.29708599, rel=1e-5)


@pytest.mark.parametrize("kind", ["TNULL", "BLANK", "BAD_DATA", "text", "npy"])
def test_pixels_that_a_map_marks_as_missing_have_no_value(kind, tmp_path):
    path, expected = tmp_path / "stars.fits", np.where(LAT > 0, 7, np.nan)
    stored = np.where(LAT > 0, 7, 999)
    if kind == "TNULL":
        column = fits.Column("N", "1024J", null=999, array=stored.reshape(-1, 1024))
        fits.BinTableHDU.from_columns([column]).writeto(path)
    elif kind == "text":
        np.savetxt(path, expected)
    elif kind == "npy":
        np.save(path := tmp_path / "stars.npy", expected)
    else:
        fits.writeto(path, stored, fits.Header({kind: 999}))
    np.testing.assert_equal(read_map(MapFile(path, "map", ordering="nest"))[0].values, expected)


def test_a_text_list_of_pixels_is_read_unless_it_holds_a_word(tmp_path):
    (path := tmp_path / "mask.csv").write_text("hpix_ring,fracgood\n5,0.5\n9,1\n2,\n")
    (found,) = read_map(MapFile(path, "map", nside=NSIDE))
    np.testing.assert_equal(found.at(*np.radians([LON, LAT])[:, [5, 9, 2]]), [0.5, 1, np.nan])
    path.write_text(path.read_text() + "3,half\n")
    with pytest.raises(InputError, match="half is not a number"):
        read_map(MapFile(path, "map", nside=NSIDE))


def test_a_veto_takes_from_the_config_only_what_it_does_not_say(tmp_path):
    np.savetxt(bare := tmp_path / "bare.dat", np.ones(len(LAT)))
    np.savetxt(plane := tmp_path / "plane.dat", np.abs(LAT) < 10)
    hp.write_map(
        cap := tmp_path / "cap.fits", hp.reorder(1.0 * (LAT > 60), r2n=True), nest=True, coord="C"
    )
    found = read_footprint(
        MapFile(bare, "randoms", ordering="ring", frame="galactic"), [plane, cap]
    )
    galactic_centre, pole, neither = (266.4, -28.9), (0, 89), (180, 0)
    assert list(found.vetoed(*np.radians([galactic_centre, pole, neither]).T)) == [1, 1, 0]


@pytest.mark.parametrize("pixelization", ["", "pixelization 1s\n"])
def test_the_later_of_overlapping_polygons_sets_the_weight(pixelization, tmp_path):
    path = circles(tmp_path / "a.ply", ("0 0 1", 9, 1), ("0 0 1", 6, 0), ("0 0 1", 3, 0.5))
    path.write_text(path.read_text().replace("polygons\n", "polygons\n" + pixelization))
    mask = read_footprint(MapFile(path, "randoms")).mask
    np.testing.assert_equal(mask.at(np.ones(4), np.radians([80, 83, 86, 89])), [np.nan, 1, 0, 0.5])
    with pytest.raises(InputError, match="unclear which are the vetoes"):
        read_footprint(MapFile(path, "randoms"), [path])


def test_the_later_polygon_wins_within_a_pixel_of_a_pixelized_file(tmp_path):
    path = circles(tmp_path / "a.ply", ("0.5 0.5 0.70710678", 9, 1), ("0.5 0.5 0.70710678", 3, 0))
    text = path.read_text().replace("polygons\n", "polygons\npixelization 1s\n")
    path.write_text(text.replace("0 pixel", "1 pixel"))
    mask = read_footprint(MapFile(path, "randoms")).mask
    np.testing.assert_equal(mask.at(*np.radians([[45, 45], [45, 50]])), [0, 1])


def test_overlapping_polygons_of_any_size_give_the_weights_of_brute_force(tmp_path):
    rng = np.random.default_rng(1)
    axes, points = (
        x / np.linalg.norm(x, axis=-1, keepdims=True)
        for x in (rng.normal(size=(40, 2, 3)), rng.normal(size=(200_000, 3)))
    )
    sizes = np.exp(rng.uniform(np.log(1e-4), np.log(1.9), (40, 2))) * rng.choice([-1, 1], (40, 2))
    sizes[:, 0] = abs(sizes[:, 0]) ** 0.3 / 2
    weights, lines = np.append(rng.choice([0, 0.25, 0.5], 39), 1), ["40 polygons"]
    expected = np.full(len(points), np.nan)
    for number, (axis, cm, weight) in enumerate(zip(axes, sizes, weights, strict=True)):
        lines.append(f"polygon {number} ( 2 caps, {weight} weight, 0 pixel, 0 str):")
        lines += [" ".join(map(repr, row)) for row in np.c_[axis, cm].tolist()]
        expected[np.all((1 - points @ axis.T < abs(cm)) == (cm > 0), axis=1)] = weight
    (path := tmp_path / "mask.ply").write_text("\n".join(lines))
    ra, dec = np.arctan2(points[:, 1], points[:, 0]) % (2 * np.pi), np.arcsin(points[:, 2])
    np.testing.assert_array_equal(read_polygons(path).at(ra, dec), expected)
    assert len(np.unique(expected)) == 5
