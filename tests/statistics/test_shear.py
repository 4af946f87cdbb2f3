"""From a shear catalogue to stacks, against brute force with astropy's geometry."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier
from types import SimpleNamespace

import numpy as np
import pytest
from astropy import constants, units
from astropy.coordinates import angular_separation, position_angle
from astropy.cosmology import FlatLambdaCDM
from astropy.table import Table

from clustercal.catalogs import sources as reader
from clustercal.catalogs.catalogue import Catalogue
from clustercal.catalogs.lensing import LensingFiles
from clustercal.catalogs.sources import ShearFiles, SourceReader
from clustercal.counting.points import unit_vectors
from clustercal.counting.workers import Workers
from clustercal.data import read_datavector
from clustercal.errors import InputError
from clustercal.measure.command import measure, run, summary
from clustercal.statistics.lensing.report import shear_tests
from clustercal.statistics.lensing.stacking import Lensed, matched_randoms, stack_shears

ASSUMED = FlatLambdaCDM(70, 0.3)
EDGES = (0.3, 0.8, 2.0, 5.0)
NZ = np.linspace(0.005, 1.995, 200)
BINS = np.exp(-(((NZ - np.array([[0.3], [0.6], [1.0]])) / 0.15) ** 2) / 2)
BINS /= BINS.sum(axis=1, keepdims=True)
_GRID = np.linspace(0, 3, 30_001)
_CHI = ASSUMED.comoving_distance(_GRID).value


def chi(z):
    return np.interp(z, _GRID, _CHI)


def inverse_critical(z_lens, z_source):
    factor = (4 * np.pi * constants.G / constants.c**2 * units.Mpc).to_value("pc2 / Msun")
    return factor * chi(z_lens) / (1 + z_lens) * np.maximum(1 - chi(z_lens) / chi(z_source), 0)


def geometry(lens_ra, lens_dec, z, table):
    """Return the physical radius, and exp(2i phi) for phi from west through north."""
    ra, dec = np.radians(table["ra"].value), np.radians(table["dec"].value)
    east_of_north = position_angle(ra, dec, lens_ra, lens_dec).rad
    radius = angular_separation(ra, dec, lens_ra, lens_dec) * chi(z) / (1 + z)
    return radius, np.exp(2j * (east_of_north + np.pi / 2))


def scattered(rng, n, dec=20.0, width=2.0):
    """Return degrees in a field across RA = 0, or around the pole."""
    if dec == 90:
        return rng.uniform(0, 360, n), 90 - width / 2 * np.sqrt(rng.uniform(size=n))
    return rng.uniform(-width / 2, width / 2, n) % 360, dec + rng.uniform(-width / 2, width / 2, n)


def lensed_sources(rng, lenses, n, noise=0.02, **field):
    """Return sources behind isothermal lenses, with DeltaSigma = 60 Msun / pc^2 at 1 Mpc."""
    table = Table(dict(zip(("ra", "dec"), scattered(rng, n, **field), strict=True)))
    table["bin"] = rng.integers(1, 4, n)
    table["z"] = np.choose(table["bin"] - 1, [rng.choice(NZ, n, p=each) for each in BINS])
    table["weight"], table["r"] = rng.uniform(0.5, 2, n), rng.uniform(0.5, 0.9, n)
    shear = np.zeros(n, complex)
    for ra, dec, z in zip(lenses.ra, lenses.dec, lenses.z, strict=True):
        radius, phase = geometry(ra, dec, z, table)
        shear -= 60 / np.maximum(radius, 0.2) * inverse_critical(z, table["z"].value) * phase
    table["e1"] = table["r"] * shear.real + rng.normal(0, noise, n)
    table["e2"] = table["r"] * shear.imag + rng.normal(0, noise, n)
    return table


def field(tmp_path, dec=20.0):
    rng = np.random.default_rng(3)
    lenses, randoms = (
        Catalogue(
            *np.radians(scattered(rng, n, dec)),
            rng.uniform(0.5, 2, n),
            rng.uniform(0.2, 0.4, n),
            rng.uniform(20, 40, n),
        )
        for n in (12, 50)
    )
    table = lensed_sources(rng, lenses, 6000, dec=dec)
    table.write(tmp_path / "sources.fits")
    Table({"z": NZ} | {f"BIN{k + 1}": x for k, x in enumerate(BINS)}).write(tmp_path / "nz.csv")
    stack = Lensed((0.2, 0.4), (20, 40), lenses, matched_randoms(lenses, randoms, 3, 0))
    centres = np.ascontiguousarray(unit_vectors(randoms.points).T[:7])

    def stacked(workers=None, file=(tmp_path / "sources.fits",), **keys):
        shear = ShearFiles(file, **{"response": "r"} | keys)
        lensing = LensingFiles(r_edges=EDGES)
        return stack_shears([stack], shear, lensing, centres, workers or Workers(1))[0]

    return SimpleNamespace(table=table, stack=stack, centres=centres, stacked=stacked)


def brute_force(lenses, table, tomographic, m):
    """Return each lens's sums of e_t, e_x and R, indexed [sum, lens, annulus]."""
    sums = []
    for ra, dec, weight, z in zip(lenses.ra, lenses.dec, lenses.weight, lenses.z, strict=True):
        radius, phase = geometry(ra, dec, z, table)
        k = inverse_critical(z, table["z"].value) * (table["z"].value > z + 0.1)
        if tomographic:
            k = (BINS @ inverse_critical(z, NZ) * (z + 0.1 < BINS @ NZ))[table["bin"] - 1]
        turned = -(table["e1"].value + 1j * table["e2"].value) / phase
        terms = (turned.real, turned.imag, k * table["r"].value * (1 + m))
        pairs = weight * table["weight"].value * k
        sums.append([np.histogram(radius, EDGES, weights=pairs * each)[0] for each in terms])
    return np.swapaxes(sums, 0, 1)


@pytest.mark.parametrize(("tomographic", "dec"), [(False, 20.0), (True, -60.0), (False, 90)])
def test_stacks_equal_brute_force(tmp_path, tomographic, dec):
    made, m = field(tmp_path, dec), np.array([0.01, -0.02, 0.05])
    keys = {"nz": tmp_path / "nz.csv", "m": tuple(m)} if tomographic else {"m": (0.05,)}
    found, bias = made.stacked(**keys), m[made.table["bin"] - 1] if tomographic else 0.05
    both = made.stack.clusters, made.stack.randoms
    sums = [brute_force(each, made.table, tomographic, bias) for each in both]
    patches = [(made.centres @ unit_vectors(each.points)).argmax(axis=0) for each in both]

    def estimate(left_out):
        ours, theirs = (x[:, p != left_out].sum(axis=1) for x, p in zip(sums, patches, strict=True))
        return ours[:2] / ours[2] - theirs[:2] / theirs[2], ours[2] / theirs[2]

    (tangential, cross), boost = estimate(-1)
    # Our 4 pi G / c^2 has five figures.
    np.testing.assert_allclose(found.delta_sigma, tangential, rtol=2e-5)
    np.testing.assert_allclose(found.checks.cross, cross, rtol=2e-5, atol=1e-5)
    np.testing.assert_allclose(found.stacks[0].boost.value, boost, rtol=1e-6)
    jackknife = 6 * np.cov([estimate(k)[0][0] for k in range(7)], rowvar=False, bias=True)
    np.testing.assert_allclose(found.jackknife, jackknife, rtol=1e-4)


def test_calibration_priors_match_a_changed_calibration(tmp_path):
    made, keys = field(tmp_path), {"nz": tmp_path / "nz.csv", "z_error": (0.01,)}
    before = made.stacked(**keys)
    by_m, by_z = before.noise.calibration.reshape(2, 3)
    # Sources that truly lie further, or respond more, than we assume give too high a signal.
    after = made.stacked(**keys, m=(0, 0, -0.01))
    assert np.mean(after.delta_sigma / before.delta_sigma) - 1 == pytest.approx(by_m[2], rel=0.05)
    nearer = Table.read(tmp_path / "nz.csv")
    nearer["z"] -= 0.005
    nearer[1:].write(tmp_path / "nz.csv", overwrite=True)
    change = made.stacked(**keys).delta_sigma / before.delta_sigma - 1
    assert 2 * change.mean() == pytest.approx(by_z.sum(), rel=0.1)


def test_clusters_without_sources_do_not_average_the_errors_down(tmp_path):
    made = field(tmp_path)
    near = made.stack.clusters
    both = Catalogue(
        np.r_[near.ra, near.ra + 1],
        *(np.tile(near[x], 2) for x in ("dec", "weight", "z", "richness")),
    )
    far = replace(made.stack.randoms, ra=made.stack.randoms.ra + 1)
    centres = np.vstack([made.centres, unit_vectors(far.points).T[:3]])
    shear = ShearFiles((tmp_path / "sources.fits",), response="r")
    stacks = [made.stack._replace(clusters=both)]
    found, _ = stack_shears(stacks, shear, LensingFiles(r_edges=EDGES), centres, Workers(1))
    assert found.noise.clusters == pytest.approx(made.stacked().noise.clusters)
    assert 6 < found.noise.clusters[0] < len(near)


def test_pieces_files_threads_and_ranks_change_nothing(tmp_path, monkeypatch):
    made = field(tmp_path)
    whole = made.stacked()
    for k in range(5):
        made.table[k::5].write(tmp_path / f"tile{k}.parquet")
    monkeypatch.setattr(reader, "PIECE_SIZE", 1000)
    tiles = (tmp_path / "tile*.parquet",)
    serial = made.stacked(file=tiles)
    np.testing.assert_allclose(serial.delta_sigma, whole.delta_sigma, rtol=1e-11)
    assert serial.notes[-1] == "6,000 sources"
    board, barrier = [None] * 3, Barrier(3, timeout=30)

    def on_rank(rank):
        def allgather(value):
            board[rank] = value
            barrier.wait()
            everything = list(board)
            barrier.wait()
            return everything

        return made.stacked(
            Workers(2, SimpleNamespace(rank=rank, size=3, allgather=allgather)), tiles
        )

    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(on_rank, range(3)):
            np.testing.assert_array_equal(found.delta_sigma, serial.delta_sigma)
            np.testing.assert_array_equal(found.jackknife, serial.jackknife)


@pytest.mark.parametrize(
    ("keys", "cure"),
    [
        ({"e2": "-e2"}, r"negative in e2, .* flip_e2 = T"),
        ({"e1": "-e1"}, r"negative in e1, .* flip_e1 = T"),
        ({"flip_e1": True, "flip_e2": True}, "flip_e1 = F and flip_e2 = F"),
    ],
)
def test_a_wrong_sign_is_refused_with_its_cure(tmp_path, keys, cure):
    with pytest.raises(InputError, match=cure):
        field(tmp_path).stacked(**keys)


HSC = "i_hsmshaperegauss_"
SURVEYS = {
    "DES": (
        {
            "ra": 30,
            "dec": 9,
            "e_1": 0.1,
            "e_2": 0.2,
            "R11": 0.6,
            "R22": 0.8,
            "weight": 3,
            "bhat": 1,
        },
        (0.2, 0.7, 3, 1),
    ),
    "HSC": (
        {"i_ra": 30, "i_dec": 9, HSC + "e1": 0.1, HSC + "e2": 0.2, HSC + "derived_weight": 3}
        | {HSC + "derived_rms_e": 0.4, HSC + "derived_shear_bias_m": -0.1, "hsc_y3_zbin": 2},
        (-0.2, 1.512, 3, 1),
    ),
    "KiDS": (
        {"RAJ2000": 30, "DECJ2000": 9, "e1": 0.1, "e2": 0.2, "weight": 3, "TOMOBIN": 2},
        (0.2, 1, 3, 1),
    ),
    "TXPipe": (
        {"ra": 30, "dec": 9, "mcal_g1": 0.1, "mcal_g2": 0.2, "source_bin": 2}
        | {"mcal_g1_1p": 0.106, "mcal_g1_1m": 0.094, "mcal_g2_2p": 0.208, "mcal_g2_2m": 0.192},
        (0.2, 0.7, 1, 1),
    ),
}


def read(tmp_path, row, n_bins=3, **keys):
    Table(rows=[row]).write(tmp_path / "row.fits", overwrite=True)
    [piece] = SourceReader(ShearFiles((tmp_path / "row.fits",), **keys), n_bins).pieces()
    return [piece[key][0] for key in ("e2", "response", "weight", "bin")]


@pytest.mark.parametrize("survey", SURVEYS)
def test_surveys_columns_and_responses(tmp_path, survey):
    row, expected = SURVEYS[survey]
    assert read(tmp_path, row, m=(0.0,)) == pytest.approx(expected)
    with pytest.raises(InputError, match=rf"{survey}.* Set \[shear\] m"):
        read(tmp_path, row)


def test_rubin_needs_its_response(tmp_path):
    row = {"coord_ra": 30, "coord_dec": 9, "i_hsmShapeRegauss_e1": 0.1, "i_hsmShapeRegauss_e2": 0.2}
    assert read(tmp_path, row, 1, response="1.7") == pytest.approx((-0.2, 1.7, 1, 0))
    with pytest.raises(InputError, match=r"Set \[shear\] response"):
        read(tmp_path, row, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"e1": -99.0}, "e1 is not a shape"),
        ({"e2": np.nan}, "e2 is not a shape"),
        ({"bin": 0}, "a bin from 1 to 3"),
        ({"m": 0.02}, "would be left unused: m"),
        ({"weight_lensfit": 2.0}, "would be left unused: weight_lensfit"),
        ({"ra": 0.5, "dec": 0.1}, "look like radians"),
    ],
)
def test_bad_sources_are_refused(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, {"ra": 30, "dec": 9, "e1": 0.1, "e2": 0.2, "bin": 1} | change)


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("shear"), np.random.default_rng(5)
    n, sky = 120, {"width": 8.0}
    ra, dec = scattered(rng, n, **sky)
    z, richness = rng.uniform(0.2, 0.4, n), rng.uniform(20, 60, n)
    Table({"ra": ra, "dec": dec, "z": z, "lambda": richness}).write(folder / "clusters.fits")
    Table(scattered(rng, 30 * n, **sky), names=("ra", "dec")).write(folder / "randoms.fits")
    lenses = Catalogue(np.radians(ra), np.radians(dec), z=z)
    lensed_sources(rng, lenses, 60_000, **sky).write(folder / "sources.fits")
    (folder / "measure.ini").write_text(f"""
        [clusters]
        file = {folder}/clusters.fits
        sigma_z = 0.01
        [randoms]
        file = {folder}/randoms.fits
        [bins]
        richness = 20 40 60
        redshift = 0.2 0.4
        [jackknife]
        patches = 30
        [covariance]
        method = jackknife
        [line_of_sight]
        edges = none
        [cells]
        nside = 0
        [shear]
        file = {folder}/sources.fits
        response = r
        [lensing]
        r_edges = 0.3 0.8 2 5
        [output]
        file = {folder}/data.fits
        sacc = {folder}/data.sacc
    """)
    run(folder / "measure.ini")
    return folder


@pytest.mark.parametrize("name", ["data.fits", "data.sacc"])
def test_measure_recovers_the_lenses(survey, name):
    data = read_datavector(survey / name)
    rows = data.profiles
    pulls = (rows.delta_sigma - 120 / (rows.r_min + rows.r_max)) / np.sqrt(np.diag(rows.jackknife))
    assert len(rows.stacks) == 2
    assert np.abs(pulls).max() < 3.5
    assert np.all(np.diag(rows.jackknife) < (0.25 * rows.delta_sigma) ** 2)
    assert rows.noise is None
    assert rows.covariance[0, 3] > 0  # the stacks share their calibration
    cross, _ = shear_tests(
        SimpleNamespace(posterior=SimpleNamespace(data=data, likelihoods=["profiles"]))
    )
    assert cross.dof == 6
    assert cross.p_value > 0.01


def test_blinding_shifts_the_stacks_and_prints_nothing_of_it(survey):
    true = read_datavector(survey / "data.fits").profiles
    first, second = (measure(survey / "measure.ini", [f"blinding.phrase={x}"]) for x in "ab")
    assert np.abs(first.profiles.delta_sigma / true.delta_sigma - 1).mean() > 0.1
    assert first.profiles.jackknife is first.profiles.noise is None
    assert summary(first) == summary(second)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("lensing.r_edges=0.1 1", "at most 3 times"),
        ("shear.m=0 0", "one for each of 1 bins"),
        ("shear.e1=g1", "no column g1"),
        ("lensing.folder=x", "Keep one"),
        ("shear.file=", r"\[shear\] file is missing"),
        ("shear.file=none*.fits", "no such file"),
    ],
)
def test_bad_settings_are_refused(survey, setting, message):
    with pytest.raises(InputError, match=message):
        measure(survey / "measure.ini", [setting])
