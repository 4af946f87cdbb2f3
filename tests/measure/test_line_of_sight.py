import json
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
from astropy.cosmology import FlatLambdaCDM
from numpy.testing import assert_allclose

from clustercal.config import parse_config
from clustercal.counting.jackknife import jackknife_covariance
from clustercal.counting.patches import patch_centres
from clustercal.data.samples import FIDUCIAL_H0, fiducial_distance
from clustercal.errors import InputError
from clustercal.measure import Inputs, read_settings
from clustercal.measure.core import Catalogues, weigh_randoms
from clustercal.measure.inputs import read_inputs
from clustercal.measure.pairing import check_coverage, pair_up
from clustercal.statistics.xi_rp_pi.measurement import (
    at_best_redshifts,
    measure_separations,
    plan_separations,
)

CONFIG = """
[bins]
richness = 20 30 inf
redshift = 0.2 0.3 0.4
theta_min = 20
theta_max = 80
n_theta = 2
[jackknife]
patches = 40
[covariance]
method = analytic
"""


def configured(*overrides):
    return read_settings(parse_config(CONFIG, overrides))


def separations(inputs, settings, paired, centres):
    catalogues = Catalogues(inputs, inputs, settings, paired, None, centres, None, None)
    return measure_separations(catalogues)


@pytest.fixture(scope="module")
def run(toy):
    centres = patch_centres(toy.randoms.points, 40, 1)

    def measured(*overrides, **inputs):
        survey = replace(Inputs(toy.clusters, toy.randoms), **inputs)
        settings = configured(*overrides)
        paired = check_coverage(pair_up(survey, settings), settings, drawn=False)
        paired, _ = weigh_randoms(paired, survey, settings, centres)
        return separations(survey, settings, paired, centres)

    return measured


@pytest.fixture(scope="module")
def plain(run):
    return run()


def assert_unclustered(rows):
    """The rows scatter about 0 by their shot noise, and so does their mean in each bin of pi."""
    assert np.mean(rows.xi**2 / rows.shot_variance) == pytest.approx(1, abs=0.3)
    for pi in np.unique(rows.pi_min):
        weight = (rows.pi_min == pi) / rows.shot_variance
        assert abs(weight @ rows.xi) < 3.5 * np.sqrt(weight.sum())


def copying(toy, clusters, multiple=30):
    """Randoms that each take a cluster's redshift and richness."""
    parent = np.repeat(np.arange(len(clusters)), multiple)
    sky = toy.draw(len(parent), 7, labelled=False)
    return replace(sky, z=clusters.z[parent], richness=clusters.richness[parent])


def test_distances_are_astropys():
    z = np.array([1e-3, 0.1, 1, 8])
    expected = FlatLambdaCDM(H0=67.74, Om0=0.3089).comoving_distance(z).value
    assert_allclose(fiducial_distance(z), expected, rtol=1e-9)


def test_every_two_samples_have_the_rows_that_their_slices_reach(plain):
    rows, realisations = plain
    assert realisations.shape == (40, len(rows.xi))
    order = list(zip(rows.first, rows.second, rows.r_min, rows.pi_min, strict=True))
    assert order == sorted(set(order))
    assert {row[:2] for row in order} == {(i, j) for i in range(4) for j in range(i, 4)}
    # The slices are 263 and 248 Mpc/h deep.
    across = rows.first // 2 != rows.second // 2
    assert rows.pi_max[~across].max() * FIDUCIAL_H0 <= 340
    assert rows.pi_max[across].max() * FIDUCIAL_H0 == pytest.approx(500)
    assert_unclustered(rows)


def test_pairs_are_those_of_the_clusters_at_their_best_redshifts(toy, run):
    rng, c = np.random.default_rng(10), toy.clusters
    z_spec = np.where(rng.random(len(c)) < 0.5, c.z + rng.normal(0, 0.02, len(c)), np.nan)
    rows, _ = run(clusters=replace(c, z_spec=z_spec))
    z = np.where(np.isnan(z_spec), c.z, z_spec)
    sample = 2 * (np.digitize(z, [0.2, 0.3, 0.4]) - 1) + (c.richness >= 30)
    chi = FlatLambdaCDM(H0=67.74, Om0=0.3089).comoving_distance(z).value
    xyz = np.column_stack(
        [np.cos(c.dec) * np.cos(c.ra), np.cos(c.dec) * np.sin(c.ra), np.sin(c.dec)]
    )
    for i, j in (0, 0), (0, 1), (1, 2), (3, 3):
        a, b = sample == i, sample == j
        r = np.linalg.norm(xyz[a, None] - xyz[b], axis=2) * np.sqrt(np.outer(chi[a], chi[b]))
        pi = np.abs(chi[a, None] - chi[b])[r < 60]
        r = r[r < 60]
        for k in np.flatnonzero((rows.first == i) & (rows.second == j)):
            inside = (r >= rows.r_min[k]) & (r < rows.r_max[k])
            inside &= (pi >= rows.pi_min[k]) & (pi < rows.pi_max[k])
            assert rows.pairs[k] == pytest.approx(inside.sum() / (1 + (i == j)))


@pytest.mark.parametrize("with_redshifts", [False, True])
def test_the_order_of_the_rows_does_not_matter_but_the_seed_does(toy, run, with_redshifts):
    randoms = copying(toy, toy.clusters, 10) if with_redshifts else toy.randoms
    rng = np.random.default_rng(2)
    one_slice = "bins.redshift=0.2 0.3"
    rows, _ = run(one_slice, randoms=randoms)
    shuffled, _ = run(
        one_slice,
        clusters=toy.clusters.select(rng.permutation(len(toy.clusters))),
        randoms=randoms.select(rng.permutation(len(randoms))),
    )
    for field in fields(rows):
        assert_allclose(getattr(shuffled, field.name), getattr(rows, field.name), atol=1e-9)
    assert not np.array_equal(
        run(one_slice, "randoms.seed=2", randoms=randoms)[0].xi[:5], rows.xi[:5]
    )


def test_richness_bins_may_differ_in_their_redshifts(toy, run):
    c, rng = toy.draw(6000, 3), np.random.default_rng(30)
    tilt = np.where(c.richness < 30, 0.4 - c.z, c.z - 0.2) / 0.2
    clusters = c.select(rng.random(len(c)) < tilt**2)
    bins = "bins.redshift=0.2 0.4"
    for randoms in toy.randoms, replace(copying(toy, clusters, 15), richness=None):
        assert_unclustered(run(bins, clusters=clusters, randoms=randoms)[0])


@pytest.mark.parametrize("copied", [False, True])
def test_radial_structure_is_not_taken_out_by_the_randoms(toy, run, copied):
    c = toy.draw(8000, 4)
    wave = np.cos(2 * np.pi * fiducial_distance(c.z) * FIDUCIAL_H0 / 40)
    clusters = c.select(np.random.default_rng(40).random(len(c)) < (1 + wave) / 2)
    rows, _ = run(
        *("bins.redshift=0.2 0.4", "bins.richness=20 inf", "line_of_sight.r_edges=6 40"),
        "line_of_sight.edges=0 10 30 50",
        clusters=clusters,
        randoms=copying(toy, clusters, 15) if copied else toy.randoms,
    )
    # xi is cos(2 pi pi / 40) / 2, which averages 1 / pi over each of these bins.
    assert_allclose(rows.xi, np.array([1, -1, 1]) / np.pi, atol=0.05)


def test_a_step_in_depth_is_not_taken_for_clustering(toy, run):
    def seen(points):
        return points.select((points.z < 0.29) | (points.ra < np.radians(27)))

    rows, _ = run(
        *("bins.redshift=0.2 0.4", "bins.richness=20 inf", "line_of_sight.r_edges=6 40"),
        clusters=seen(toy.draw(20_000, 5)),
        randoms=replace(seen(toy.draw(200_000, 6)), richness=None),
    )
    assert np.all(np.abs(rows.xi) < 3.5 * np.sqrt(rows.shot_variance))
    assert np.abs(rows.xi[:8]).max() < 0.02


def test_weights_for_observing_conditions_apply(toy, run):
    def with_seeing(points):
        return replace(points, columns={"seeing": points.dec / np.radians(10)})

    c = with_seeing(toy.draw(8000, 8))
    clusters = c.select(np.random.default_rng(80).random(len(c)) < 0.55 + 0.4 * c.columns["seeing"])
    inputs = {"clusters": clusters, "randoms": with_seeing(toy.draw(40_000, 9, labelled=False))}
    # Unweighted, the trend would add 0.17 to every row.
    condition = "condition_seeing.column=seeing", "condition_seeing.weight=T"
    assert_unclustered(run(*condition, **inputs)[0])


def test_rows_without_random_pairs_and_samples_without_clusters_are_left_out(toy, run):
    c = toy.clusters
    emptied = np.where((c.z >= 0.3) & (c.richness >= 30), 0.9, np.nan)
    rows, realisations = run(
        "line_of_sight.r_edges=0.001 0.002 6 40", clusters=replace(c, z_spec=emptied)
    )
    assert rows.r_min.min() * FIDUCIAL_H0 == pytest.approx(0.002)
    assert set(rows.second) == {0, 1, 2}
    assert np.isfinite(realisations).all()


def test_none_leaves_the_statistic_out(run):
    rows, realisations = run("line_of_sight.edges=None")
    assert (len(rows.xi), realisations.shape) == (0, (40, 0))


def test_distant_slices_are_not_paired_and_too_many_rows_are_refused():
    slices = "bins.redshift=" + " ".join(map(str, np.arange(2, 12) / 10))
    assert max(j - i for i, j in plan_separations(configured(slices), 800)) == 3
    with pytest.raises(InputError, match=r"rows along the line of sight.*limit is 20,000"):
        plan_separations(configured(slices, "bins.richness=1 2 3 4 5 6 7 8 9"), 800)


@pytest.mark.parametrize(
    "override",
    ["edges=30", "edges=0 30 30", "edges=-5 5", "edges=0 inf", "r_edges=0 5", "r_edges=none"],
)
def test_bad_edges_are_refused(override):
    with pytest.raises(InputError, match=rf"\[line_of_sight\] {override.split('=')[0]}"):
        configured(f"line_of_sight.{override}")


@pytest.fixture(scope="module")
def sdss(public_data):
    settings = configured(
        f"clusters.file={public_data / 'sdss/redmapper_dr8_public_v5.10_catalog.fits.gz'}",
        f"randoms.footprint={public_data / 'sdss/boss_survey.ply'}",
        *("region.ra=90 300", "bins.richness=20 inf", "bins.redshift=0.1 0.33"),
        "line_of_sight.edges=0 30 45 60 80 100 130 160 200 260 340",
    )
    inputs = read_inputs(settings)
    paired = pair_up(inputs, settings)
    return inputs, settings, paired, patch_centres(paired.randoms.points, 150, 1)


@pytest.mark.parametrize("case", ["spectroscopic", "photometric"])
def test_sdss_agrees_with_an_independent_measurement(sdss, case):
    inputs, settings, paired, centres = sdss
    known = json.loads(Path(__file__).with_name("sdss_line_of_sight.json").read_text())[case]
    c = inputs.clusters
    c = c.select(np.isfinite(c.z_spec)) if case == "spectroscopic" else replace(c, z_spec=None)
    inputs = replace(inputs, clusters=c)
    assert len(at_best_redshifts(paired, inputs, settings).clusters) == known["clusters"]
    rows, realisations = separations(inputs, settings, paired, centres)
    error = np.ravel(known["jackknife_error"])
    pulls = (rows.xi - np.ravel(known["xi"])) / error
    ours = np.sqrt(np.diag(jackknife_covariance(realisations)))
    # Each measurement's randoms add about a third of an error.
    assert np.sqrt(np.mean(pulls**2)) < 0.55
    assert np.mean(ours / error) == pytest.approx(1, abs=0.15)
