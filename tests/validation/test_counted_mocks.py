"""Mocks whose richness is counted along the line of sight, against linear theory.

The estimator and the projection here share no code with the library's.
"""

import numba
import numpy as np
import pytest
from scipy.integrate import cumulative_trapezoid
from scipy.ndimage import convolve1d

from clustercal import mocks
from clustercal.cosmology.correlation import correlation_table
from clustercal.files import shipped_root
from clustercal.mocks import population

pytestmark = pytest.mark.validation

CONFIG = shipped_root() / "measurement" / "mock_selection_catalog.ini"
# Exact redshifts for all, and three times the shipped density. Lengths here are in Mpc/h.
OVERRIDES = ("photoz.sigma_z=0", "mass_function.scaling=1")
R_EDGES = np.array([6, 10, 16, 25, 40])
PI_EDGES = np.array([0, 30, 60, 100, 150, 200, 260, 340])
# Each gives the bias to 6%, and their mean must show 1.5%.
MOCKS = 200


@numba.njit
def count(one, two):
    """Count pairs in cells of 1 by 1. Rows hold a unit vector and a distance, sorted by height."""
    pairs = np.zeros((R_EDGES[-1], PI_EDGES[-1]))
    widest = R_EDGES[-1] / min(one[:, 3].min(), two[:, 3].min())
    starts = np.searchsorted(two[:, 2], one[:, 2] - widest)
    ends = np.searchsorted(two[:, 2], one[:, 2] + widest)
    for i in range(len(one)):
        x, y, height, chi = one[i]
        for j in range(starts[i], ends[i]):
            chord = (x - two[j, 0]) ** 2 + (y - two[j, 1]) ** 2 + (height - two[j, 2]) ** 2
            if 0 < chord < widest**2:
                r, pi = np.sqrt(chord * chi * two[j, 3]), abs(chi - two[j, 3])
                if r < R_EDGES[-1] and pi < PI_EDGES[-1]:
                    pairs[int(r), int(pi)] += 1
    return pairs


def points(plan, ra, dec, z):
    chi = plan.universe.distance(z) * plan.universe.h0
    rows = np.array([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec), chi]).T
    return rows[np.argsort(dec)]


def binned(cells):
    return np.add.reduceat(np.add.reduceat(cells, R_EDGES[:-1], -2), PI_EDGES[:-1], -1)


def measure(plan):
    """Return each mock's Landy-Szalay xi, with the true mean density, and the random pairs."""
    rng, z = np.random.default_rng(0), np.linspace(*plan.settings.mock.redshift, 2000)
    density = np.interp(z, plan.z, np.trapezoid(plan.density, np.log(plan.richness), axis=0))
    dn_dz = density * plan.universe.distance(z) ** 2 * plan.universe.distance_slope(z)
    number, many = np.trapezoid(dn_dz, z) * plan.sky.area, 150_000
    randoms = points(
        plan, *plan.sky.footprint.draw(many, rng), rng.choice(z, many, p=dn_dz / dn_dz.sum())
    )
    rr, found = count(randoms, randoms) / many**2, []
    for seed in range(MOCKS):
        clusters = mocks.draw_clusters(plan, seed)
        data = points(plan, clusters.ra, clusters.dec, clusters.z)
        excess = count(data, data) / number**2 - 2 * count(data, randoms) / (number * many) + rr
        found.append(binned(excess) / binned(rr))
    return np.array(found), rr


def theory(plan, rr):
    """Return xi as a function of factors on the true bias and on the true boost times bias."""
    universe, model, z = plan.universe, plan.settings.counting, np.mean(plan.settings.mock.redshift)
    inside = np.clip(plan.z, *plan.settings.mock.redshift) == plan.z
    number = plan.density * plan.chi**2 * universe.distance_slope(plan.z) * inside
    b, s, f = (
        np.average(each * plan.growth, weights=number)
        for each in (plan.bias, plan.bias * plan.boost, plan.growth_rate + 0 * number)
    )
    own = plan.candidates.richness
    halos = population.forward_halos(plan.settings, universe, own, plan.z)
    ratio = population.pair_ratio(
        population.as_observed(model, halos, own, plan.richness), number, z
    )

    pi = np.arange(-800, 800) + 0.5
    r = np.hypot(np.arange(R_EDGES[-1])[:, np.newaxis] + 0.5, pi)
    table, mu2 = correlation_table(universe, 0.2, 0.3), (pi / r) ** 2
    # The mock's one field carries the scale dependence, so every term has it. Hamilton (1992).
    grid = np.geomspace(0.05, 900, 3000)
    real = table.at(table.multipoles[0], z, grid / universe.h0) * ratio(grid)
    bar, double_bar = (
        n * cumulative_trapezoid(real * grid ** (n - 1), grid, initial=0) / grid**n for n in (3, 5)
    )
    xi_0, xi_2, xi_4 = (
        np.interp(r, grid, each) for each in (real, bar - real, real + 2.5 * bar - 3.5 * double_bar)
    )
    p_2, p_4 = (3 * mu2 - 1) / 2, (35 * mu2**2 - 30 * mu2 + 3) / 8
    mixed = f * (xi_0 - 2 * p_2 * xi_2) / 3
    velocities = f**2 * (xi_0 / 5 - 4 / 7 * p_2 * xi_2 + 8 / 35 * p_4 * xi_4)
    kernel = 1 - (np.arange(-180, 181) / model.depth) ** 2
    once, mixed_once = (convolve1d(each, kernel / kernel.sum()) for each in (xi_0, mixed))
    twice = convolve1d(once, kernel / kernel.sum())

    def xi(bias_factor, boost_factor):
        halo, selection = b * bias_factor, s * boost_factor
        cells = halo**2 * xi_0 + 2 * halo * mixed + velocities
        cells += 2 * selection * (halo * once + mixed_once) + selection**2 * twice
        return binned(cells[:, 800 : 800 + PI_EDGES[-1]] * rr) / binned(rr)

    return xi


def test_counting_gives_the_wings_of_linear_theory_and_leaves_the_halo_bias_alone():
    plan = mocks.plan_mock(mocks.read_mock_settings(CONFIG, OVERRIDES))
    found, rr = measure(plan)
    xi, error = theory(plan, rr), found.std(axis=0)
    slopes = np.array([(xi(1.01, 1) - xi(1, 1)) / error, (xi(1, 1.01) - xi(1, 1)) / error]) / 0.01
    offsets = ((found - xi(1, 1)) / error).reshape(MOCKS, -1)
    bias, boost = np.linalg.lstsq(slopes.reshape(2, -1).T, offsets.T)[0]
    print(f"\nBias {bias.mean():+.3f} and boost {boost.mean():+.3f}, as shares of the truth")
    assert abs(bias.mean()) < 0.015
    for offset, precision in ((bias, 0.01), (boost, 0.03)):
        assert abs(offset.mean()) / 3 < offset.std() / np.sqrt(MOCKS) < precision
    wings = slice(2, 5)
    assert found.mean(axis=0)[:, wings].sum() > 5 * abs(xi(1, 0)[:, wings].sum())
