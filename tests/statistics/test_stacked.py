"""A user's stacked statistic, by the shipped example of Compton y."""

from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from astropy.cosmology import FlatLambdaCDM
from astropy.table import Table
from numpy.testing import assert_allclose, assert_array_equal
from sacc import Sacc
from scipy.optimize import brentq

from clustercal import (
    InputError,
    Model,
    Posterior,
    measure_wtheta,
    read_datavector,
    write_datavector,
)
from clustercal.files import shipped_root
from clustercal.measure.blinding import Shift
from tests.measure.conftest import Toy

EXAMPLE = shipped_root() / "examples" / "compton_y.py"
COMPTON_Y = f"{EXAMPLE}:ComptonY"
ASKED = [f"own.statistics='{COMPTON_Y}'", "cross_slices.pairs=none", "cells.nside=0"]
RELATION = {"ln_a": 33.4, "alpha": 1.2, "beta": -0.5, "sigma": 0.3}
VALUES = {f"mass_richness.{name}": value for name, value in RELATION.items()}
GAS = {"compton_y.mass_bias": (0.4, 0.8, 1.3), "compton_y.slope": 1.78}
PLANCK = FlatLambdaCDM(67.74, 0.3089)


def arnaud_y500(m200m, z, mass_bias=0.8):
    """Y500 in arcmin^2, with astropy's distances and an NFW halo solved by bisection."""

    def enclosed(x):
        return np.log1p(x) - x / (1 + x)

    c = 10.14 * (m200m * PLANCK.h / 2e12) ** -0.081 * (1 + z) ** -1.01
    density = 500 / (200 * PLANCK.Om(z))
    x = brentq(lambda x: enclosed(x) / x**3 - density * enclosed(c) / c**3, 1e-3, c)
    m500c, h70 = m200m * enclosed(x) / enclosed(c), PLANCK.h / 0.7
    y = 1.7974e-5 / h70 * PLANCK.efunc(z) ** (2 / 3) * (mass_bias * m500c * h70 / 3e14) ** 1.78
    return y * (3437.747 / PLANCK.angular_diameter_distance(z).value) ** 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Unclustered points, with a Y500 that is mostly noise."""
    folder = tmp_path_factory.mktemp("compton")
    Toy().write(folder)
    table, rng = Table.read(folder / "clusters.fits"), np.random.default_rng(3)
    table["Y500"] = 1e-4 * (table["LAMBDA"] / 30 + rng.normal(size=len(table)))
    table.write(folder / "clusters.fits", overwrite=True)
    return folder


@pytest.fixture(scope="module")
def data(folder):
    with chdir(folder):
        return measure_wtheta("toy.ini", ASKED)


def members(folder, sample):
    table = Table.read(folder / "clusters.fits")
    z, richness = sample.z_range, sample.richness_range
    inside = (table["Z"] >= z[0]) & (table["Z"] < z[1])
    return table[inside & (table["LAMBDA"] >= richness[0]) & (table["LAMBDA"] < richness[1])]


def posterior_of(data, options=None, relation="mass_richness", values=VALUES):
    options = {f"{COMPTON_Y}.{key}": value for key, value in (options or {}).items()}
    return Posterior(Model(data, relation), [COMPTON_Y], values | GAS, options=options)


def test_the_example_is_short():
    assert len(EXAMPLE.read_text().splitlines()) < 60


def test_the_means_and_errors_are_those_of_the_column(folder, data):
    [rows] = data.stacked
    signals = [members(folder, each)["Y500"] for each in data.samples]
    assert_allclose(rows.value, [each.mean() for each in signals], rtol=1e-6)
    errors = [each.std() / len(each) ** 0.5 for each in signals]
    assert_allclose(np.sqrt(np.diag(rows.covariance)), errors, rtol=0.3)


def test_the_prediction_is_the_mean_over_the_clusters_and_their_masses(folder, data):
    x, weight = np.polynomial.hermite_e.hermegauss(5)
    ln_a, alpha, beta, sigma = RELATION.values()

    def mean_y(richness, z):
        mean_mass = np.exp(ln_a) * (richness / 35) ** alpha * ((1 + z) / 1.25) ** beta
        masses = mean_mass * np.exp(sigma * x - sigma**2 / 2)
        return np.average([arnaud_y500(mass, z) for mass in masses], weights=weight)

    posterior = posterior_of(data)
    found = posterior.predict(posterior.start, "compton_y")
    for index in (0, 3):
        own = members(folder, data.samples[index])
        expected = np.mean([mean_y(*each) for each in zip(own["LAMBDA"], own["Z"], strict=True)])
        assert found[index] == pytest.approx(expected, rel=0.003)

    [rows], points = data.stacked, posterior.point({"compton_y.mass_bias": [0.8, 0.4]})
    assert_allclose(posterior.predict(points, "compton_y"), [found, found * 0.5**1.78])
    residual, hartlap = found - rows.value, (rows.patches - 4 - 2) / (rows.patches - 1)
    chi2 = hartlap * residual @ np.linalg.solve(rows.covariance, residual)
    assert posterior.log_likelihood(points)[0] == pytest.approx(-chi2 / 2)


def test_the_forward_model_gives_the_mean_mass_that_it_gives_for_counts(data):
    model = Model(data, "richness_mass")
    point = model.point({})
    means = model.population.mean(point, lambda mass, z: np.array([mass, z]))
    assert_allclose(means[0], model.clusters(point).mass)
    assert_allclose(means[1], [0.25, 0.25, 0.35, 0.35], atol=0.01)


@pytest.mark.parametrize("name", ["y.fits", "y.sacc"])
def test_files_keep_it(data, tmp_path, name):
    write_datavector(tmp_path / name, data)
    [rows], [read] = data.stacked, read_datavector(tmp_path / name).stacked
    for field, value in vars(rows).items():
        assert_array_equal(getattr(read, field), value)


def test_a_cut_of_its_sacc_points_is_fitted(data, tmp_path):
    write_datavector(tmp_path / "y.sacc", data)
    file = Sacc.load_fits(str(tmp_path / "y.sacc"))
    file.remove_selection("cluster_stacked_compton_y", ("z1_r2",))
    file.save_fits(str(tmp_path / "cut.sacc"))
    whole, cut = posterior_of(data), posterior_of(read_datavector(tmp_path / "cut.sacc"))
    assert_allclose(cut.predict(cut.start), np.delete(whole.predict(whole.start), 1))


def test_a_table_gives_its_rows_in_any_order(data, tmp_path):
    (table := tmp_path / "y.csv").write_text(
        "z_min,z_max,richness_min,richness_max,value,error,shared_beam\n"
        "0.3,0.4,30,inf,3e-4,2e-5,1e-5\n0.2,0.3,20,30,5e-5,1e-5,2e-6\n"
    )
    whole, bare = posterior_of(data), replace(data, stacked=())
    residual = whole.predict(whole.start)[[3, 0]] - [3e-4, 5e-5]
    covariance = np.diag([4e-10, 1e-10]) + np.outer([1e-5, 2e-6], [1e-5, 2e-6])
    chi2 = posterior_of(bare, {"table": table}).chi2(whole.start)
    assert chi2 == pytest.approx(residual @ np.linalg.solve(covariance, residual))

    with pytest.raises(InputError, match="a table is given too"):
        posterior_of(data, {"table": table})
    with pytest.raises(InputError, match="has no compton_y"):
        posterior_of(bare)
    table.write_text(table.read_text().replace("20,30", "20,35"))
    with pytest.raises(InputError, match="not one sample's in row 2"):
        posterior_of(bare, {"table": table})


def test_a_profile_has_a_row_for_each_column(folder, monkeypatch):
    monkeypatch.chdir(folder)
    Path("two.py").write_text(
        "import numpy as np, clustercal\n"
        "class Two(clustercal.StackedStatistic):\n"
        "    name, columns = 'two', ('Z', 'LAMBDA')\n"
        "    def of_halo(self, z, mass, amplitude):\n"
        "        return np.c_[z, amplitude * mass]\n"
    )
    data = measure_wtheta("toy.ini", [*ASKED, "own.statistics=two.py:Two"])
    values = VALUES | {"mass_richness.alpha": 1, "mass_richness.beta": 0}
    values["two.amplitude"] = (0, 35 / np.exp(33.4), 1)
    posterior = Posterior(Model(data), ["two.py:Two"], values)
    assert_allclose(posterior.predict(posterior.start), data.stacked[0].value, rtol=1e-3)


def test_a_sample_in_too_few_patches_is_refused(folder):
    with chdir(folder), pytest.raises(InputError, match="too few for the covariance"):
        measure_wtheta("toy.ini", [*ASKED, "bins.richness=20 300 inf"])


def test_blinding_moves_it_as_it_moves_the_masses(folder, data):
    with chdir(folder):
        hidden = measure_wtheta("toy.ini", [*ASKED, "blinding.phrase=herons"])
    [true], [rows], shift = data.stacked, hidden.stacked, Shift.of("herons")
    factor = rows.value / true.value
    # The shift in cosmology, and the concentration's slope with mass, change that a little.
    assert_allclose(np.log(factor), 1.78 * shift.ln_mass, atol=0.1)
    assert_allclose(rows.covariance, true.covariance * np.outer(factor, factor))
    assert np.isfinite(posterior_of(hidden).chi2([0.8]))


def test_blinding_needs_its_parameters_defaults(folder, monkeypatch):
    monkeypatch.chdir(folder)
    Path("bare.py").write_text(EXAMPLE.read_text().replace(", default=1.78", ""))
    with pytest.raises(InputError, match=r"Write slope=clustercal\.OwnParameter"):
        measure_wtheta("toy.ini", [*ASKED, "own.statistics=bare.py:ComptonY", "blinding.phrase=a"])


def test_it_needs_masses(data):
    biases = {f"cluster_bias.b_{each.name}": 3 for each in data.samples}
    with pytest.raises(InputError, match="needs the clusters' masses"):
        posterior_of(data, relation="free_bias", values=biases)


def test_it_is_simulated(data):
    posterior = posterior_of(data)
    block = posterior.evaluator.run(posterior.start)
    simulated = posterior.stages[-1].simulate(block, replace(data, stacked=()), None)
    assert posterior.chi2(posterior.start) > 1
    assert posterior_of(simulated).chi2(posterior.start) == 0
