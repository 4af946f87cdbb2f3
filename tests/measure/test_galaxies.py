"""Measuring and fitting with [galaxies], on unclustered points."""

from contextlib import chdir
from dataclasses import replace

import numpy as np
import pytest
from astropy.cosmology import FlatLambdaCDM
from astropy.table import Table
from numpy.testing import assert_allclose
from sacc import Sacc

from clustercal import InputError, Model, load_pipeline, read_datavector, simulate, write_datavector
from clustercal.catalogs.footprint import footprint_of
from clustercal.catalogs.loading import GalaxyFile, GalaxySurvey, read_galaxies
from clustercal.config import read_config
from clustercal.files import shipped_root
from clustercal.measure import read_settings
from clustercal.measure.blinding import Shift, blind
from clustercal.statistics.calibration import default_universe
from clustercal.statistics.wtheta.covariance import (
    add_galaxy_covariance,
    joint_sampling,
    plan_covariance,
    project_rings,
    wtheta_covariance,
)
from clustercal.statistics.xi_rp_pi import mask_modes
from clustercal.statistics.xi_rp_pi.covariance import geometry_terms
from clustercal.workspace import init
from tests.cones import initialised_posterior

ROWS = ("line_of_sight.edges=0 40 150", "line_of_sight.r_edges=6 12 24", "bins.richness=20 inf")
ROWS += ("galaxies.file=galaxies.fits", "galaxies.multiple=5", "cross_slices.pairs=none")


def moved(points, degrees):
    return replace(points, ra=points.ra + np.radians(degrees))


@pytest.fixture(scope="module")
def galaxies(toy):
    """Weighted galaxies in the upper part of the second slice."""
    rng, points = np.random.default_rng(5), toy.draw(3000, 6)
    z, weight = rng.uniform(0.33, 0.45, 3000), rng.uniform(0.5, 2, 3000)
    return replace(points, z=z, z_err=0 * z, weight=weight, richness=None, source="galaxies.fits")


@pytest.fixture(scope="module")
def partial(toy, galaxies):
    """The galaxies cover a third of the clusters' sky, and twice as much beside it."""
    randoms = moved(toy.draw(12_000, 7, labelled=False), 20)
    return toy.measure(*ROWS, galaxies=GalaxySurvey(moved(galaxies, 20), randoms))


def test_pairs_with_galaxies_equal_brute_force(toy, galaxies, partial):
    near = toy.clusters.z < 0.3
    inside = moved(galaxies, 20).select(galaxies.z < 0.4)
    tracers = [toy.clusters.select(near), toy.clusters.select(~near), inside]
    chi = [FlatLambdaCDM(67.74, 0.3089).comoving_distance(x.z).value for x in tracers]
    xyz = [
        np.c_[np.cos(x.dec) * np.cos(x.ra), np.cos(x.dec) * np.sin(x.ra), np.sin(x.dec)]
        for x in tracers
    ]
    rows, angles = partial.line_of_sight.rows, partial.galaxy_wtheta
    for a in range(3):
        chord = np.sqrt(np.maximum(2 - 2 * xyz[a] @ xyz[2].T, 0))
        i, j = np.nonzero(chord < 0.05)
        r, pi = chord[i, j] * np.sqrt(chi[a][i] * chi[2][j]), abs(chi[a][i] - chi[2][j])
        weight = tracers[a]["weight"][i] * inside.weight[j] / (1 + (a == 2))
        own = np.flatnonzero((rows.first == a) & (rows.second == 2))
        assert own.size
        for k in own:
            held = (r >= rows.r_min[k]) & (r < rows.r_max[k])
            held &= (pi >= rows.pi_min[k]) & (pi < rows.pi_max[k])
            assert rows.pairs[k] == pytest.approx(weight @ held)
        theta = 2 * np.arcsin(chord[i, j] / 2)
        for k in np.flatnonzero((angles.first == a) & (angles.second == 2)):
            held = (theta >= angles.theta_min[k]) & (theta < angles.theta_max[k])
            assert angles.pairs[k] == pytest.approx(weight @ held)
    assert angles.first[angles.second == 2].tolist() == [1, 1, 2, 2]
    assert_allclose(angles.w[angles.second < 2], partial.wtheta.w)


def test_a_partial_overlap_is_found_and_shows_no_correlation(partial):
    [sample], measured = partial.galaxies, partial.line_of_sight
    assert (sample.slice_index, sample.window.z_low.min()) == (1, pytest.approx(0.33, abs=1e-3))
    assert (sample.area, sample.overlap) == pytest.approx((1, 1 / 3), abs=0.04)
    pulls = (measured.rows.xi**2 / measured.rows.shot_variance)[measured.galaxy_ends > 0]
    assert pulls.mean() < 2.5


def test_sample_variance_goes_with_the_area_in_common(partial):
    [sample], kind = partial.galaxies, partial.line_of_sight.galaxy_ends
    terms = []
    for area, overlap in (1, 1), (2, 0.25):
        data = replace(partial, galaxies=(replace(sample, area=area, overlap=overlap),))
        cell, four, _ = geometry_terms(
            data, default_universe(data.samples), 0.2, np.full(3, 2.0), 0.0
        )
        rows = [
            np.flatnonzero(data.line_of_sight.rows.first == x)[i]
            for x, i in ((1, 0), (1, -4), (2, 0))
        ]
        assert kind[rows].tolist() == [0, 1, 2]
        terms.append((four + four.T).toarray()[np.ix_(cell[0, rows], cell[0, rows])])
    assert_allclose(terms[1] / terms[0], [[1, 1, 1 / 8], [1, 4, 1 / 2], [1 / 8, 1 / 2, 1 / 2]])


def test_each_kind_of_row_has_a_mask_term_of_its_own(partial):
    modes, kind = (
        mask_modes(partial.tracers, partial.line_of_sight),
        partial.line_of_sight.galaxy_ends,
    )
    assert np.array_equal(modes @ modes.T > 0, kind[:, None] == kind)


def test_galaxies_leave_the_clusters_rows_alone_and_may_share_their_randoms(toy, galaxies):
    shared = toy.measure(*ROWS, galaxies=GalaxySurvey(galaxies))
    rows, kind = shared.line_of_sight.rows, shared.line_of_sight.galaxy_ends
    assert np.array_equal(rows.xi[kind == 0], toy.measure(*ROWS).line_of_sight.rows.xi)
    assert shared.galaxies[0].overlap == pytest.approx(1, abs=0.01)
    assert np.mean((rows.xi**2 / rows.shot_variance)[kind > 0]) < 2.5


@pytest.mark.parametrize("name", ["data.fits", "data.sacc"])
def test_a_file_keeps_the_galaxies(partial, tmp_path, name):
    write_datavector(tmp_path / name, partial)
    again = read_datavector(tmp_path / name)
    assert np.array_equal(again.line_of_sight.covariance, partial.line_of_sight.covariance)
    assert np.array_equal(again.galaxy_wtheta.covariance, partial.galaxy_wtheta.covariance)
    assert again.galaxies[0].overlap == partial.galaxies[0].overlap


def test_an_edit_of_w_in_sacc_reaches_the_fit_with_galaxies_too(partial, tmp_path):
    write_datavector(tmp_path / "a.sacc", replace(partial, line_of_sight=None))
    file = Sacc.load(str(tmp_path / "a.sacc"))
    file.data[0].value = 7.0
    file.remove_selection("galaxy_density_xi")
    file.save_fits(str(tmp_path / "b.sacc"))
    again, rows = read_datavector(tmp_path / "b.sacc"), partial.galaxy_wtheta
    assert again.wtheta.w[0] == 7
    assert again.galaxy_wtheta.w.tolist() == [7, *rows.w[partial.galaxy_ends(rows) < 2][1:]]


def test_init_writes_the_parameters_and_the_default_fit_uses_every_kind_of_row(partial, tmp_path):
    posterior = initialised_posterior(tmp_path, partial)
    assert [x for x in posterior.names if x.startswith("galaxies--b")] == ["galaxies--b_z2"]
    assert posterior.priors["galaxies--correlation"].gaussian == (1, 0.02)
    kind = np.rint(posterior.fitted_rows("line_of_sight").merge(partial.line_of_sight.galaxy_ends))
    low, high = posterior.predict(
        posterior.point(
            {
                "galaxies.b_z2": posterior.start[posterior.names.index("galaxies--b_z2")]
                * np.array([1, 2])
            }
        )
    )
    assert set(kind) == {0, 1, 2}
    assert np.array_equal(low != high, kind > 0)


@pytest.fixture(scope="module")
def angular(partial):
    """The same as if they had photo-zs and only angles were measured, with analytic errors."""
    [sample] = partial.galaxies
    window = replace(sample.window, sigma=sample.window.sigma + 0.02)
    # A measurement with the jackknife alone keeps no influence of the patches.
    rows = replace(partial.galaxy_wtheta, influence=np.zeros((len(partial.galaxy_wtheta.w), 200)))
    data = replace(partial, galaxies=(replace(sample, window=window),), line_of_sight=None)
    return add_galaxy_covariance(replace(data, galaxy_wtheta=rows))


def test_angular_shot_noise_is_the_jackknifes_on_a_partly_shared_sky(partial):
    rows = partial.galaxy_wtheta
    rings = project_rings(partial.tracers, default_universe(partial.tracers))
    sampling = joint_sampling(partial, rows)
    plan = plan_covariance(replace(rings, terms=0 * rings.terms), rows, sampling)
    ratio = np.diag(wtheta_covariance(plan, np.ones(3))) ** 0.5 / rows.error
    # Either whole sky in place of the common one would give 0.6.
    assert_allclose(ratio[partial.galaxy_ends(rows) > 0], 1, 0.3)
    assert np.all(sampling.kept > 0.7)


def test_a_fit_of_angles_uses_the_galaxies_unasked(angular, tmp_path, caplog):
    posterior = initialised_posterior(tmp_path, angular)
    assert {"galaxy_wtheta", "galaxy_photoz"} <= set(posterior.likelihoods)
    assert "galaxies--dispersion" not in posterior.names
    rows = posterior.fitted_rows("galaxy_wtheta")
    kind = angular.galaxy_ends(rows)
    assert set(kind) == {0, 1, 2}
    assert np.all(rows.covariance[np.ix_(kind == 0, kind == 2)].any(axis=0))
    low, high = posterior.predict(posterior.point({"galaxies.b_z2": np.array([1.0, 2.0])}))
    assert np.array_equal(low != high, kind > 0)

    with chdir(tmp_path):
        load_pipeline("pipelines/free_bias.ini")
        assert "wtheta_like leaves out the galaxies" in caplog.text
        drawn = replace(angular, galaxies=(replace(angular.galaxies[0], edge_from_catalogue=True),))
        with pytest.raises(InputError, match="footprint was drawn by a catalogue"):
            load_pipeline("pipelines/mass_richness.ini", data=drawn)


@pytest.mark.validation
def test_blind_rows_with_galaxies_move_onto_the_shifted_model(partial):
    model, measured, phrase = Model(partial), partial.line_of_sight, "seven green herons"
    values = {"mass_richness.ln_a": 33.4, "mass_richness.alpha": 1.2, "mass_richness.beta": 0.0}
    values |= {"selection_bias.boost": 0.1, "galaxies.b_z2": 1.6}
    before, after = (
        model.predict(x, "line_of_sight") for x in (values, Shift.of(phrase).applied(values))
    )
    exact = replace(measured, rows=replace(measured.rows, xi=before), factors=None)
    hidden = blind(replace(partial, line_of_sight=exact), phrase)
    assert hidden.galaxy_wtheta is None
    for kind in range(3):
        own = measured.galaxy_ends == kind
        missed = np.linalg.norm((hidden.line_of_sight.rows.xi - after)[own])
        assert missed < 0.2 * np.linalg.norm((after - before)[own])


def test_galaxies_that_miss_the_clusters_are_refused(toy, galaxies):
    randoms = moved(toy.randoms, 60)
    for survey, message in (
        (GalaxySurvey(moved(galaxies, 60), randoms), "share next to no sky"),
        (GalaxySurvey(replace(galaxies, z=galaxies.z + 0.2)), "no slice of"),
        (GalaxySurvey(moved(galaxies, 15)), r"galaxies.fits has no galaxies .* the clusters' sky"),
    ):
        with pytest.raises(InputError, match=message):
            toy.measure(*ROWS, galaxies=survey)


def test_gaps_in_the_galaxies_are_found_within_a_footprint_that_the_clusters_drew(toy, galaxies):
    gapped = galaxies.select(np.abs(np.abs(np.degrees(galaxies.dec)) - 4) > 1)
    with pytest.raises(InputError, match="has no galaxies at any redshift"):
        toy.measure(*ROWS, footprint=footprint_of(toy.clusters), galaxies=GalaxySurvey(gapped))


def test_blind_galaxies_need_the_line_of_sight(toy):
    with pytest.raises(InputError, match=r"\[galaxies\] can be blinded only"):
        toy.measure(*ROWS, "line_of_sight.edges=none", "blinding.phrase=seven green herons")


def test_the_lowz_config_combines_the_weights_of_a_stand_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = read_settings(read_config(shipped_root() / "measurement/boss_lowz.ini")).galaxies
    source.file.parent.mkdir()
    sky = {"RA": [150.0, 160.0], "DEC": [10.0, 20.0], "Z": [0.2, 0.3], "WEIGHT_FKP": [0.2, 0.3]}
    weights = {"WEIGHT_SYSTOT": [1.1, 0.9], "WEIGHT_CP": [2.0, 1.0], "WEIGHT_NOZ": [2.0, 1.0]}
    Table(sky | weights).write(source.file)
    Table(sky).write(source.randoms)
    survey = read_galaxies(source)
    assert_allclose(survey.galaxies.weight, [3.3, 0.9])
    assert not survey.galaxies.z_err.any()
    assert (survey.randoms.weight, survey.randoms.z.tolist()) == (None, [0.2, 0.3])
    for weight, message in (
        ("open(Z) * 2", "no column open.*formula"),
        ("Z * 2 + Y", "no column Y"),
        ("Z - 1", "0 or more"),
    ):
        with pytest.raises(InputError, match=message):
            read_galaxies(GalaxyFile(source.file, sigma_z=0, weight=weight))


@pytest.mark.parametrize(
    ("fixture", "name"), [("partial", "line_of_sight"), ("angular", "galaxy_wtheta")]
)
def test_rows_with_galaxies_are_simulated(fixture, name, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_datavector("measured.fits", request.getfixturevalue(fixture))
    init(".", "measured.fits")
    simulate.run("pipelines/mass_richness.ini", ["simulated.fits"])
    posterior = load_pipeline(
        "pipelines/mass_richness.ini", {"clustercal.data_file": "simulated.fits"}
    )
    assert posterior.at_start("data_vector", f"{name}_chi2") == pytest.approx(0, abs=1e-9)
