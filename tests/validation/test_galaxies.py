"""The default fit with galaxies, on N-body cones and on mocks."""

from contextlib import chdir
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from astropy.table import Table, vstack
from scipy import stats

import clustercal
from clustercal import mocks
from clustercal.config import read_config
from clustercal.data.samples import FIDUCIAL_H0, fiducial_distance
from clustercal.files import shipped_root
from clustercal.forecast.pipeline import forecast_posterior
from clustercal.measure import read_settings
from clustercal.statistics.wtheta.report import own_over_cross_bias
from tests.cones import (
    BOOST,
    LN_A,
    NOT_IN_MOCKS,
    TRUE_LN_A,
    default_posterior,
    initialised_posterior,
    measure_cone,
    summarise,
)

pytestmark = pytest.mark.validation
# Neither the cones nor the mocks are lensed.
UNLENSED = {"galaxies.magnification": 0, "galaxies.cluster_magnification": 0}
# The cones' own scatter, and no error of the halo model's large-scale bias.
STATISTICAL = {"mass_richness.sigma": 0.56, "mass_richness.boost_variance": 0}
STATISTICAL |= {"selection_bias.unclustered": 0, "halo_bias.b_scaling": 0}
CONFIGS = shipped_root() / "measurement"


def with_satellites(folder, number, scratch):
    """Write a cone's galaxies with more in its clusters: one for each 7e13 Msun, moving in them."""
    halos = Table.read(folder / "nbody" / f"cone{number}_clusters.fits")
    rng = np.random.default_rng(number)
    host = halos[np.repeat(np.arange(len(halos)), rng.poisson(halos["M200M"] / 7e13))]
    z, size = np.array(host["Z_SPEC"], float), np.cbrt(np.array(host["M200M"], float) / 3e14)
    offset = np.degrees(0.5 / FIDUCIAL_H0 * size / fiducial_distance(z)) * rng.normal(
        size=(2, len(z))
    )
    satellites = {
        "RA": np.clip(host["RA"] + offset[0] / np.cos(np.radians(host["DEC"])), 110, 260),
        "DEC": np.clip(host["DEC"] + offset[1], 0, 54),
        "Z_SPEC": z + (1 + z) * 600 * size / 299_792 * rng.normal(size=len(z)),
    }
    galaxies = Table.read(folder / "nbody" / f"cone{number}_galaxies.fits")
    vstack([galaxies, Table(satellites)]).write(file := scratch / f"{number}.fits", overwrite=True)
    return file


@cache
def cone(folder, number, satellites=False):
    with TemporaryDirectory() as scratch:
        file = folder / "nbody" / f"cone{number}_galaxies.fits"
        file = with_satellites(folder, number, Path(scratch)) if satellites else file
        galaxies = f"galaxies.file={file}", "galaxies.multiple=6"
        return measure_cone(folder, number, "LAMBDA", 0.0, *galaxies)


@pytest.fixture(scope="module")
def posterior_of(tmp_path_factory):
    """Return a function that gives the default pipeline. All these data have two slices."""
    folder = tmp_path_factory.mktemp("galaxies")

    def posterior(data, options=None, values=STATISTICAL):
        if not data.galaxies:
            return default_posterior(data, options, values)
        if not any(folder.iterdir()):
            initialised_posterior(folder, data)
        with chdir(folder):
            values = UNLENSED | values
            return clustercal.load_pipeline(
                "pipelines/mass_richness.ini", options, values, data=data
            )

    return posterior


def summary(posterior):
    """Return the mean and sd of ln A and of the boost, once the clusters' two biases agree."""
    found = summarise(posterior, effective_samples=200)
    if posterior.data.galaxies:
        ratio, error = own_over_cross_bias(posterior, found.fit)
        assert ratio == pytest.approx(1, abs=3 * error)
    return [(found.mean(name), found.sd(name)) for name in (LN_A, BOOST)]


def test_the_cones_give_back_their_mass_with_smaller_errors(public_data, posterior_of):
    alone = [measure_cone(public_data, number, "LAMBDA", 0.0) for number in (1, 2, 3)]
    joint = [cone(public_data, number) for number in (1, 2, 3)]
    before, after = (
        np.mean([summary(posterior_of(x)) for x in some], 0) for some in (alone, joint)
    )
    print(f"\nalone {before.round(3).tolist()}, {after.round(3).tolist()}")
    assert after[0, 0] == pytest.approx(TRUE_LN_A["LAMBDA"], abs=0.1)
    assert np.all(after[:, 1] < 0.85 * before[:, 1])


def test_angles_with_galaxies_give_the_mass_of_the_line_of_sight(public_data, posterior_of):
    """Given the boost, which angles cannot measure."""
    found = []
    for data in (cone(public_data, number) for number in (1, 2, 3)):
        fit = clustercal.best_fit(posterior_of(data))
        ln_a, boost = (fit.point[fit.names.index(name)] for name in (LN_A, BOOST))
        values = STATISTICAL | {"selection_bias.boost": boost}
        fit = clustercal.best_fit(
            posterior_of(data, {"clustering_like.statistic": "wtheta"}, values)
        )
        index = fit.names.index(LN_A)
        found.append([fit.point[index] - ln_a, fit.error[index], fit.chi2, fit.dof])
    shift, error, chi2, dof = np.mean(found, axis=0)
    print(f"\nangles move ln A by {shift:.3f}; error {error:.3f}; chi2 {chi2:.1f} for {dof:.1f}")
    assert abs(shift) < error
    assert stats.chi2.sf(chi2, dof) > 0.01


def test_no_number_of_galaxies_would_halve_the_errors(public_data, posterior_of):
    """The clusters' own shot noise stays, and is about as large as their power."""
    data = cone(public_data, 1)
    measured = data.line_of_sight
    fewer = np.r_[np.ones(len(data.samples)), np.full(len(data.galaxies), 1e-3)]
    shot = measured.rows.shot_variance * fewer[measured.rows.first] * fewer[measured.rows.second]
    factors = replace(measured.factors, noise=measured.factors.noise * fewer)
    dense = replace(measured, rows=replace(measured.rows, shot_variance=shot), factors=factors)
    surveys = measure_cone(public_data, 1, "LAMBDA", 0.0), data, replace(data, line_of_sight=dense)
    errors = [forecast_posterior(posterior_of(each))["errors"] for each in surveys]
    alone, found, limit = np.array([[each[LN_A], each[BOOST]] for each in errors])
    print(f"\nerrors fall to {(found / alone).round(2)}; with 1,000 times more, {limit / alone}")
    assert np.all((alone / 2 < limit) & (limit < found))


def test_many_satellites_move_the_mass_by_under_half_its_error(public_data, posterior_of):
    plain, crowded = (
        clustercal.best_fit(posterior_of(data))
        for data in (cone(public_data, 1), cone(public_data, 1, satellites=True))
    )
    shift = dict(zip(plain.names, crowded.point - plain.point, strict=True))
    print(f"\nsatellites move ln A by {shift[LN_A]:.3f} and the boost by {shift[BOOST]:.3f}")
    assert abs(shift[LN_A]) < plain.error[plain.names.index(LN_A)] / 2


def test_small_mocks_are_covered_and_fit(posterior_of):
    small = ("mock.scale_dependent_bias=F", "region.ra=110 170", "region.dec=0 40")
    small += ("galaxies.density=4e-5", "spectra.fraction=0")
    plan = mocks.plan_mock(mocks.read_mock_settings(CONFIGS / "mock_selection_catalog.ini", small))
    cheaper = ("randoms.multiple=20", "cross_slices.pairs=none", "jackknife.patches=100")
    cheaper += ("cells.nside=0", "covariance.method=jackknife", "bins.n_theta=1")
    cheaper += ("bins.theta_max=45", "galaxies.file=unused.fits", "galaxies.multiple=5")
    settings = read_settings(read_config(CONFIGS / "mock_selection.ini", cheaper))
    held = NOT_IN_MOCKS | {"galaxies.small_scale": 0, "galaxies.cross_small_scale": 0}
    held["mass_richness.sigma"] = plan.truth["mass_richness--sigma"]
    offsets, errors, chi2, dof = [], [], [], []
    for seed in range(1, 51):
        clusters, galaxies = mocks.draw_clusters(plan, seed), mocks.draw_galaxies(plan, seed)
        data = mocks.measure_mock(plan, clusters, settings, seed, galaxies=galaxies)
        found = summarise(posterior_of(data, {"clustering_like.scale_dependence": "F"}, held), 100)
        offsets.append([found.mean(name) - data.truth[name] for name in (LN_A, BOOST)])
        errors.append([found.sd(name) for name in (LN_A, BOOST)])
        chi2.append(found.fit.chi2)
        dof.append(found.fit.dof)
    covered, p_values = np.sum(np.abs(offsets) < errors, axis=0), stats.chi2.sf(chi2, dof)
    mean, error, scatter = np.mean(offsets, 0), np.mean(errors, 0), np.std(offsets, 0, ddof=1)
    spread = np.std(np.subtract(chi2, dof) / np.sqrt(2 * np.array(dof)), ddof=1)
    print(f"\nln A and boost: mean {mean}, error {error}, scatter {scatter}, covered {covered}")
    print(f"chi2 {np.mean(chi2):.0f} for {np.mean(dof):.0f}, and scatters {spread:.2f} as much")
    print(f"least p {np.sort(p_values)[:6].round(4)}")
    assert all(stats.binomtest(int(each), len(errors), 0.683).pvalue > 0.01 for each in covered)
    assert np.all(scatter < 1.2 * error)
    assert np.all(np.abs(mean) < 3 * scatter / np.sqrt(len(offsets)))
    assert np.mean(chi2) == pytest.approx(np.mean(dof), rel=0.03)
    assert stats.binomtest(int(np.sum(p_values < 0.05)), len(chi2), 0.05).pvalue > 0.01
    assert p_values.min() > 0.01 / len(chi2)
