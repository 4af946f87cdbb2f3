"""From a shear catalogue to stacks, against brute force with astropy's geometry."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from pathlib import Path
from threading import Barrier
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from astropy import constants, units
from astropy.coordinates import angular_separation, position_angle
from astropy.cosmology import FlatLambdaCDM
from astropy.table import Table

from clustercal.catalogs import Catalogue
from clustercal.catalogs import sources as reader
from clustercal.catalogs.lensing import LensingFiles
from clustercal.catalogs.sources import ShearFiles, SourceReader
from clustercal.counting import shears
from clustercal.counting.points import unit_vectors
from clustercal.counting.workers import Workers
from clustercal.data import read_datavector
from clustercal.errors import InputError
from clustercal.files import shipped_root
from clustercal.forecast.pipeline import forecast_pipeline
from clustercal.inference.surveys import join_surveys
from clustercal.measure import measure, run, summary
from clustercal.model import Model
from clustercal.statistics.lensing import SourceBins
from clustercal.statistics.lensing.covariance import planned_profiles
from clustercal.statistics.lensing.report import shear_tests
from clustercal.statistics.lensing.stacking import (
    Lensed,
    matched_randoms,
    source_geometry,
    stack_shears,
    sum_pairs,
)
from clustercal.workspace import _fitted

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
    by_m, by_z = (before.sources.trends[0] * before.sources.errors).reshape(3, 2).T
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
    monkeypatch.setattr(shears, "_TREE_SIZE", 300)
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


def test_each_wrong_convention_is_refused_with_a_cure_that_works(tmp_path):
    made, refused = field(tmp_path), 0
    right = made.stacked().delta_sigma
    for (a, b), *signs in product((("e1", "e2"), ("e2", "e1")), ("-", "1 * "), ("-", "1 * ")):
        keys = {"e1": signs[0] + a, "e2": signs[1] + b, "flip_e2": True}
        try:
            found = made.stacked(**keys)
        except InputError as error:
            cures = str(error).partition("Set [shear] ")[2].removesuffix(".").split(" and ")
            cures = dict(each.split(" = ") for each in cures)
            keys |= {key: {"T": True, "F": False}.get(x, x) for key, x in cures.items()}
            found, refused = made.stacked(**keys), refused + 1
        np.testing.assert_allclose(found.delta_sigma, right)
    assert refused == 7


def test_shapes_that_are_all_noise_are_not_refused(tmp_path):
    made, rng = field(tmp_path), np.random.default_rng(0)
    for _ in range(5):
        made.table["e1"], made.table["e2"] = rng.normal(0.02, 0.3, (2, len(made.table)))
        made.table.write(tmp_path / "sources.fits", overwrite=True)
        rows = made.stacked()
        assert np.abs(rows.delta_sigma / rows.checks.cross_error).max() < 5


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
        {"ra": 30, "dec": 9, "mcal_g1": 0.1, "mcal_g2": 0.2, "source_bin": 1}
        | {"mcal_g1_1p": 0.106, "mcal_g1_1m": 0.094, "mcal_g2_2p": 0.208, "mcal_g2_2m": 0.192},
        (0.2, 0.7, 1, 1),
    ),
}


def read_file(path, n_bins=3, **keys):
    [chunk] = SourceReader(ShearFiles((path,), **keys), n_bins).chunks(path)
    [found] = np.transpose([chunk[key] for key in ("e2", "response", "weight", "bin")])
    return found


def read(tmp_path, row, n_bins=3, others=(), **keys):
    """Return the one source that is kept of a `row` and some changed copies of it."""
    rows = [row, *(row | each for each in others)]
    Table(rows=rows).write(tmp_path / "row.fits", overwrite=True)
    return read_file(tmp_path / "row.fits", n_bins, **keys)


@pytest.mark.parametrize("survey", SURVEYS)
def test_surveys_columns_and_responses(tmp_path, survey):
    row, expected = SURVEYS[survey]
    assert read(tmp_path, row, m=(0.0,)) == pytest.approx(expected)
    with pytest.raises(InputError, match=rf"{survey}.* Set \[shear\] m"):
        read(tmp_path, row)


@pytest.mark.parametrize(
    ("row", "others"),
    [
        (SURVEYS["DES"][0], [{"bhat": -1}, {"weight": 0, "e_1": -9999.0}]),
        (SURVEYS["HSC"][0] | {"b_mode_mask": True}, [{"hsc_y3_zbin": 0}, {"b_mode_mask": False}]),
        (
            {"ra": 30, "dec": 9, "gauss_g1": 0.1, "gauss_g2": 0.2, "bin": 2}
            | {"metaStep": "ns", "is_primary": True},
            [{"metaStep": "1p"}, {"is_primary": False}],
        ),
    ],
)
def test_rows_that_a_survey_does_not_use_are_left_out(tmp_path, row, others):
    assert read(tmp_path, row, others=others, response="1")[-1] == 1


@pytest.mark.parametrize(
    ("columns", "response"),
    [
        ({"R_11": 0.6, "R_22": 0.8}, 0.7 * 0.9),
        ({"e_rms": 0.4, "m_sel": 0.02}, 2 * 0.84 * 0.9 * 1.02),
    ],
)
def test_dsigmas_tables_hold_their_whole_response(tmp_path, columns, response):
    row = {"ra": 30, "dec": 9, "e_1": 0.1, "e_2": 0.2, "w": 3, "m": -0.1, "z_bin": 1} | columns
    assert read(tmp_path, row) == pytest.approx((0.2, response, 3, 1))


def test_des_y3_is_read_with_its_index_and_bins(tmp_path):
    with h5py.File(path := tmp_path / "indexcat.h5", "w") as file:
        for name, value in SURVEYS["DES"][0].items():
            file[f"catalog/{'sompz' if name == 'bhat' else 'metacal'}/unsheared/{name}"] = [
                2,
                value,
            ]
        file["index/select"] = [1]
    assert read_file(path, m=(0.0,)) == pytest.approx(SURVEYS["DES"][1])
    with h5py.File(path, "a") as file:
        del file["index"]
    with pytest.raises(InputError, match="holds every detection"):
        read_file(path, m=(0.0,))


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
    cross, _ = shear_tests(
        SimpleNamespace(posterior=SimpleNamespace(data=data, likelihoods=["profiles"]))
    )
    assert cross.dof == 6
    assert cross.p_value > 0.01


def test_the_source_bins_errors_are_counted_once(survey):
    data = read_datavector(survey / "data.fits")
    keys, widths = ("lensing.m_1", "lensing.dz_1"), np.array([0.01, 0.015])
    sampled = Model(data, ranges=dict.fromkeys(keys, (-0.1, 0.1)))
    np.testing.assert_allclose(data.profiles.sources.errors, widths)
    base, *moved = (
        sampled.predict({"mass_richness.ln_a": 33.0} | each, "profiles")
        for each in ({}, {keys[0]: widths[0]}, {keys[1]: widths[1]})
    )
    changes = np.array(moved) / base - 1
    np.testing.assert_allclose(changes[0], 0.01)
    assert np.all((changes[1] > 0.005) & (changes[1] < 0.03))
    # A pipeline that lacks the two parameters has the same errors in its covariance.
    added = Model(data).part("profiles").covariance - sampled.part("profiles").covariance
    assert data.profiles.sources.smooth == pytest.approx(data.profiles.delta_sigma, rel=0.6)
    changes *= data.profiles.sources.smooth
    np.testing.assert_allclose(added, changes.T @ changes, rtol=1e-6)


def test_init_gives_each_source_bin_its_priors_in_place_of_the_shared_one(survey):
    bins = SourceBins(np.array([0.01, 0.02, 0.03, 0]), np.array([[0, 0, 1, 0.8]]), np.ones(1))
    data = read_datavector(survey / "data.fits")
    surveys = join_surveys([replace(data, profiles=replace(data.profiles, sources=bins))])
    values, priors = (
        _fitted((shipped_root() / name).read_text(), Path(name), surveys).splitlines()
        for name in ("values/lensing.ini", "priors/profiles.ini")
    )
    # The first bin lies in front of the clusters, and the second's redshifts are exact.
    own = re.compile(r"m =|m_\d|dz_").match
    assert list(filter(own, values)) == ["m_2 = -0.15  0  0.15", "m = 0.0"]
    assert list(filter(own, priors)) == ["m_2 = gaussian 0.0 0.03"]


def test_planned_sources_have_the_shape_noise_of_measured_ones(survey, tmp_path):
    made = field(tmp_path)
    made.table["e1"], made.table["e2"] = np.random.default_rng(1).normal(0, 0.3, (2, 6000))
    made.table["z"], made.table["weight"] = 0.9, 1.0
    made.table.write(tmp_path / "sources.fits", overwrite=True)
    # Far from the field's edges, and in enough places to average over the sources.
    ra, dec = np.radians(scattered(np.random.default_rng(2), 200, width=1.2))
    lenses, shear = (
        Catalogue(ra, dec, z=np.full(200, 0.3)),
        ShearFiles((tmp_path / "sources.fits",)),
    )
    edges, geometry = LensingFiles().annuli[2:8], source_geometry(shear, LensingFiles())
    sums = sum_pairs([lenses], shear, geometry, edges, made.centres, Workers(1)).pairs.sum((0, 1))

    data = read_datavector(survey / "data.fits")
    nodes = replace(data.samples[0].nodes, z=np.full_like(data.samples[0].nodes.z, 0.3))
    sample = replace(data.samples[0], count=200, nodes=nodes)
    data = replace(data, samples=(sample,), survey=replace(data.survey, area=1.0))
    planned = planned_profiles(data, 6000 / (120**2 * np.cos(np.radians(20))), 0.9, 0.3)
    measured = sums[:, shears.VARIANCE] ** 0.5 / sums[:, shears.RESPONSE]
    np.testing.assert_allclose(planned.error[2:7], measured, rtol=0.1)


@pytest.mark.usefixtures("workspace")
def test_a_forecast_adds_planned_lensing_to_data_that_have_none():
    def error(*sources):
        data = ["clustercal.data_file=data/mock_selection.fits"]
        found = forecast_pipeline("pipelines/lensing.ini", data, sources=sources)
        return found["errors"]["ln_m200m"]

    assert 0.03 < error(30, 1.0, 0.26) < error(0.5, 0.5, 0.26) / 1.3
    with pytest.raises(InputError, match="a redshift from the clusters' 0"):
        error(6, 0.3, 0.26)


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
