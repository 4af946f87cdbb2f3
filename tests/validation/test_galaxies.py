"""The default fit with galaxies, on N-body cones and on mocks."""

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
from clustercal.data.line_of_sight import FIDUCIAL_H0, fiducial_distance
from clustercal.files import shipped_root
from clustercal.measure import read_settings
from clustercal.report.galaxies import own_over_cross_bias
from tests.cones import BOOST, LN_A, TRUE_LN_A, initialised_posterior, measure_cone

pytestmark = pytest.mark.validation
# Neither the cones nor the mocks are lensed.
UNLENSED = {"galaxies.magnification": 0, "galaxies.cluster_magnification": 0}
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
def cone_masses(folder, spectra, satellites):
    """Return each cone's ln A and its error, once its two biases of the clusters agree."""
    found = []
    for number in 1, 2, 3:
        with TemporaryDirectory() as scratch:
            file = folder / "nbody" / f"cone{number}_galaxies.fits"
            file = with_satellites(folder, number, Path(scratch)) if satellites else file
            galaxies = f"galaxies.file={file}", "galaxies.multiple=10"
            data = measure_cone(folder, number, "LAMBDA", spectra, *galaxies)
            values = UNLENSED | {"mass_richness.sigma": 0.375, "projection.f": 0}
            posterior = initialised_posterior(Path(scratch), data, values=values)
        fit = clustercal.best_fit(posterior)
        ratio, error = own_over_cross_bias(posterior, fit)
        assert ratio == pytest.approx(1, abs=3 * error)
        found.append([each[fit.names.index(LN_A)] for each in (fit.point, fit.error)])
    print(f"\n{spectra:.0%} spectra, satellites {satellites}: ln A {np.round(found, 3).tolist()}")
    return np.transpose(found)


@pytest.mark.parametrize("spectra", [0.0, 0.8])
def test_the_cones_give_back_their_mass(public_data, spectra):
    ln_a, _ = cone_masses(public_data, spectra, False)
    assert ln_a.mean() == pytest.approx(TRUE_LN_A["LAMBDA"], abs=0.1)


def test_many_satellites_move_the_mass_by_under_half_its_error(public_data):
    (plain, error), (crowded, _) = (cone_masses(public_data, 0.0, x) for x in (False, True))
    assert abs(np.mean(crowded - plain)) < error.mean() / 2


def test_small_mocks_are_covered_and_fit(tmp_path):
    small = ("mock.scale_dependent_bias=F", "region.ra=110 170", "region.dec=0 40")
    small += ("galaxies.density=4e-5", "spectra.fraction=0")
    plan = mocks.plan_mock(mocks.read_mock_settings(CONFIGS / "mock_selection_catalog.ini", small))
    cheaper = ("randoms.multiple=30", "cross_slices.pairs=none", "jackknife.patches=100")
    cheaper += (
        "cells.nside=0",
        "covariance.method=jackknife",
        "bins.n_theta=1",
        "bins.theta_max=60",
    )
    cheaper += ("galaxies.file=unused.fits", "galaxies.multiple=6")
    settings = read_settings(read_config(CONFIGS / "mock_selection.ini", cheaper))
    exact = "halo_bias.b_scaling halo_bias.small_scale galaxies.small_scale projection.f"
    held = UNLENSED | dict.fromkeys([*exact.split(), "galaxies.cross_small_scale"], 0)
    held["mass_richness.sigma"] = plan.truth["mass_richness--sigma"]
    pulls, chi2 = [], []
    for seed in range(1, 51):
        clusters, galaxies = mocks.draw_clusters(plan, seed), mocks.draw_galaxies(plan, seed)
        data = mocks.measure_mock(plan, clusters, settings, seed, galaxies=galaxies)
        linear = {"clustering_like.scale_dependence": "F"}
        fit = clustercal.best_fit(initialised_posterior(tmp_path / str(seed), data, linear, held))
        found = {x: fit.names.index(x) for x in (LN_A, BOOST)}
        pulls.append([(fit.point[i] - data.truth[x]) / fit.error[i] for x, i in found.items()])
        chi2.append(fit.chi2 / fit.dof)
    covered = np.sum(np.abs(pulls) < 1, axis=0)
    print(f"\ncovered: {covered} of {len(pulls)}; chi2 / dof {np.mean(chi2):.3f}")
    assert all(stats.binomtest(int(each), len(pulls), 0.683).pvalue > 0.01 for each in covered)
    assert np.mean(chi2) == pytest.approx(1, abs=0.03)
