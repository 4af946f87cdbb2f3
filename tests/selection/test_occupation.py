from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from clustercal.data.survey import AreaCurve
from clustercal.errors import InputError
from clustercal.inference.tables import read_kernel
from clustercal.parts import Point
from clustercal.selection.binning import redshift_rule
from clustercal.selection.occupation import DES_Y1_KERNEL, SDSS_KERNEL, Coefficients, occupation
from clustercal.selection.richness_mass import mass_function_factor

EDGES = np.array([20, 30, 45, 60, np.inf])
MASS = np.array([4e13, 1.5e14, 6e14])  # Msun / h
TABLE = SimpleNamespace(z=np.array([0.3]), ln_mass=np.log(MASS / 0.7), h0=0.7)
N = 100_000


def shares(richness):
    return np.array([np.histogram(each, EDGES)[0] for each in richness.T]).T / len(richness)


def agrees(chance, found):
    """Allow for the noise of the draws, and 2% for a true richness that is not a whole number."""
    return np.all(abs(chance - found) < 4 * np.sqrt(chance / N) + 0.02 * chance + 1e-5)


def observe(kernel, rng):
    """Draw one observed richness for each true one, as Costanzi et al. (2019) describe it."""
    projected, masked, loss = rng.random((3, *kernel.mu.shape))
    gain = (projected < kernel.fprj) * rng.exponential(1 / kernel.tau)
    return rng.normal(kernel.mu, kernel.sigma) + gain - (masked < kernel.fmsk) * loss * kernel.true


@pytest.mark.parametrize("scatter", [0.11, 0.31])
@pytest.mark.parametrize("kernel", [None, DES_Y1_KERNEL])
def test_the_chance_of_each_bin_is_that_of_drawn_galaxies(kernel, scatter):
    rng, m1, least = np.random.default_rng(2), 10**12.4, 10**11.2
    mean = ((MASS - least) / (m1 - least)) ** 0.75 * (1.3 / 1.45) ** 0.5
    true = 1 + rng.poisson(mean, (N, 3)) + scatter * mean * rng.normal(size=(N, 3))
    drawn = observe(kernel(0.3, np.maximum(true, 0.01)), rng) if kernel else true
    model = occupation(TABLE, 12.4, 1.2, 0.75, 0.5, scatter, kernel=kernel)
    chance = model.chance(np.log(EDGES))[0]
    # Three cumulants do not fix the far tail of the true richness, which projection buries.
    assert agrees(
        *(each * (kernel is not None or chance > 0.02) for each in (chance, shares(drawn)))
    )

    fine = np.linspace(np.log(20), np.log(30), 41)
    density = np.exp(model.log_density(fine))[0]
    assert_allclose(np.trapezoid(density, fine, axis=0), chance[0], 0.01, 1e-5)


def test_a_batch_of_occupations_gives_what_each_does():
    points = np.array([[12.4, 1.2, 0.75, 0.5, 0.1], [12.2, 1.4, 0.6, -1.0, 0.75]])
    models = [occupation(TABLE, *x, kernel=SDSS_KERNEL) for x in (points.T[..., None], *points)]
    for method, at in (("chance", EDGES), ("log_density", EDGES[:2])):
        batch, *each = (getattr(model, method)(np.log(at)) for model in models)
        assert_allclose(batch, each)


def test_the_kernel_does_not_overflow_where_the_gain_is_small():
    kernel = Coefficients(*np.array([100.0, 100, 20, 50, 0.9, 0.1]))
    observed = np.linspace(-200, 400, 601)
    assert kernel.density(observed).sum() == pytest.approx(1)
    assert observed @ kernel.density(observed) == pytest.approx(100 + 0.9 / 50 - 0.1 * 100 / 2)


def test_the_sdss_kernel_fills_the_bins_as_its_authors_tables_do(public_data):
    folder, edges = public_data / "sdss_costanzi19", np.array([20, 27.9, 37.6, 50.3, 69.3, 140])
    z, true = (np.loadtxt(folder / f"{name}_in_talbe_v27.dat") for name in "zl")
    theirs = np.array(
        [np.loadtxt(folder / f"int_P_lob_ltr_ztr_Deltal_{i}_v27.dat") for i in "12345"]
    )
    inside, number = (z > 0.09) & (z < 0.31), np.gradient(true) * true**-3.5 * np.exp(-true / 80)
    table = read_kernel(public_data / "projection/sdss_costanzi19_coefficients.csv", "")
    for kernel, tolerance in ((SDSS_KERNEL, 0.015), (table, 0.03)):
        ours = -np.diff(kernel(z[inside, None], true).above(edges[:, None, None]), axis=0)
        assert_allclose(ours.sum(1) @ number, theirs[:, inside].sum(1) @ number, tolerance)


def test_a_kernel_with_a_hole_in_its_grid_is_refused(tmp_path):
    rows = [f"{z},{t},{t},3,0.2,0.9,0.1" for z in (0.1, 0.3) for t in (5, 150)]
    path = tmp_path / "kernel.csv"
    path.write_text("\n".join(["z,lambda_true,mu,sigma,tau,fprj,fmsk", *rows]))
    assert read_kernel(path, "")(np.array(0.9), np.array(400.0)).mu == pytest.approx(400)
    path.write_text(path.read_text().replace("0.3,150", "0.1,150"))
    with pytest.raises(InputError, match="one row for each z"):
        read_kernel(path, "")


def test_independent_priors_at_the_moved_pivot_are_the_published_correlated_one():
    rng = np.random.default_rng(3)
    scaling, slope = rng.normal([-0.0412, 0.0408], [0.0109, 0.0215], (100_000, 2)).T[..., None]
    given = {"scaling": scaling, "slope": slope, "log10_pivot": 12.286}
    table = SimpleNamespace(ln_mass=np.log(10 ** np.array([13.8124, 14.8124]) / 0.7), h0=0.7)
    point = Point({f"mass_function.{name}": value for name, value in given.items()})
    q, higher = mass_function_factor(table, point)[:, 0].T
    assert_allclose([np.mean(higher - q), q.mean()], [0.0408, 1.0211], atol=5e-4)
    assert_allclose(np.cov(higher - q, q), [[4.61e-4, 7.04e-4], [7.04e-4, 1.192e-3]], 0.02)


def test_an_area_that_falls_with_redshift_weights_the_counts_within_a_slice():
    area, edges = AreaCurve(np.array([0.3, 0.55, 0.65]), np.array([1, 1, 0.4])), [0.35, 0.5, 0.65]
    rule, z = redshift_rule(edges, area=area), np.linspace(0.5, 0.65, 2001)
    found = rule.weight[1, 0] @ np.exp(-6 * rule.z) * area.slice_means(np.array(edges))[1]
    assert found == pytest.approx(np.trapezoid(area.at(z) * np.exp(-6 * z), z), 2e-4)
