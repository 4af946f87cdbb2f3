"""The dependence of bias on concentration that we assume, against halos of N-body light cones."""

import healpy as hp
import numpy as np
import pytest
from astropy.table import Table
from scipy.spatial import KDTree
from scipy.special import ndtri
from scipy.stats import rankdata

from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.universe import Cosmology
from clustercal.halos.bias import HALO_BIAS_MODELS
from clustercal.halos.variance import log_collapse_mass, mass_variance
from clustercal.selection.boost import secondary_series, wechsler06_secondary_bias

pytestmark = pytest.mark.validation

SHELL = (12.0, 35.0)  # Mpc/h: beyond the infall regions, and well within the acoustic scale
MASS_EDGES = (7e13, 1e14, 2e14, np.inf)  # Msun/h
N_PATCHES = 12 * 4**2


def excess_neighbours(halos, universe, rng):
    """Return each halo's neighbours in the `SHELL`, less those that randoms lead one to expect."""
    distance = universe.distance(np.array(halos["Z_SPEC"], float)) * universe.h0
    unit = hp.ang2vec(np.array(halos["RA"], float), np.array(halos["DEC"], float), lonlat=True)
    # Each cone is a cap about RA 180, Dec 0.
    multiple, n = 4, len(halos)
    cosine = rng.uniform(1 - halos.meta["AREA"] / 20626.48, 1, multiple * n)
    phi, sine = rng.uniform(0, 2 * np.pi, multiple * n), np.sqrt(np.clip(1 - cosine**2, 0, 1))
    randoms = np.c_[-cosine, sine * np.cos(phi), sine * np.sin(phi)]
    place = unit * distance[:, np.newaxis]

    def in_shell(points):
        tree = KDTree(points)
        inner, outer = (tree.query_ball_point(place, r, return_length=True) for r in SHELL)
        return outer - inner

    return (
        in_shell(place) - in_shell(randoms * np.tile(distance, multiple)[:, np.newaxis]) / multiple
    )


def cone_sums(file):
    """Return sums [mass bin, patch, order] whose ratios give a_1 and a_2: found, predicted, norm.

    In narrow cells of mass and redshift, c' is made a unit Gaussian by its ranks, and a halo's
    excess of neighbours is fitted as the cell's mean times 1 + a_1 c' + a_2 (c'^2 - 1).
    """
    halos = Table.read(file)
    keys = ("omega_m", "sigma_8", "h0", "omega_b", "n_s", "mnu")
    universe = stored_universe(Cosmology.of({k: halos.meta[k.upper()] for k in keys}), 1.0)
    excess = excess_neighbours(halos, universe, np.random.default_rng(1))
    z, mass = np.array(halos["Z_SPEC"], float), np.array(halos["M200M"], float)
    group = np.digitize(mass * universe.h0, MASS_EDGES[1:])
    patch = hp.ang2pix(4, np.array(halos["RA"], float), np.array(halos["DEC"], float), lonlat=True)
    series, grid = secondary_series(wechsler06_secondary_bias), np.log(np.geomspace(1e9, 1e16, 99))
    sums = np.zeros((3, len(MASS_EDGES) - 1, N_PATCHES, 2))
    for index in range(len(MASS_EDGES) - 1):
        own = np.flatnonzero(group == index)
        for shell in np.array_split(own[np.argsort(z[own])], 4):
            at = z[shell].mean()
            ln_m_star = log_collapse_mass(grid, mass_variance(universe).sigma(grid, at))
            for cell in np.array_split(shell[np.argsort(mass[shell])], 4):
                c = ndtri((rankdata(halos["CONCENTRATION"][cell]) - 0.5) / len(cell))
                ln_mass, mean = np.log(mass[cell]).mean(), excess[cell].mean()
                # In redshift space the monopole goes as b + f / 3, and only b depends on c'.
                bias = HALO_BIAS_MODELS["tinker10"](universe, np.array(ln_mass), np.array(at))
                share = bias / (bias + universe.growth_rate(at) / 3)
                terms = share * mean * np.c_[c, c**2 - 1]
                found = terms * (excess[cell] - mean)[:, np.newaxis]
                predicted = terms**2 * series.at(ln_mass - ln_m_star)
                for total, values in zip(sums, (found, predicted, terms**2), strict=True):
                    np.add.at(total[index], patch[cell], values)
    return sums


def with_error(above, below):
    """Return the ratio of two sums over the first axis, and its jackknife error."""
    without = (above.sum(axis=0) - above) / (below.sum(axis=0) - below)
    return above.sum(axis=0) / below.sum(axis=0), np.sqrt((len(above) - 1) * without.var(axis=0))


def test_halos_of_low_concentration_cluster_more_by_about_the_assumed_amount(public_data):
    # A box's two cones share structures, so each patch of sky holds both. [box, mass, patch, order]
    files = [
        [f"lightcones/{box}_{cone}_halos.fits.gz" for cone in ("near", "deep")] for box in "abc"
    ]
    sums = np.array([sum(cone_sums(public_data / name) for name in box) for box in files])
    found, predicted, norm = sums.swapaxes(0, 1)

    def by_patch(values):
        return values.reshape(-1, 2)

    for index, low in enumerate(MASS_EDGES[:-1]):
        mean, error = with_error(by_patch(found[:, index]), by_patch(norm[:, index]))
        assumed = with_error(by_patch(predicted[:, index]), by_patch(norm[:, index]))[0]
        print(f"From {low:g} Msun/h: a_1, a_2 = {mean} +- {error}; assumed {assumed}")
        assert max(mean[0] + 5 * error[0], assumed[0]) < 0
    ratio, error = with_error(by_patch(found.sum(axis=1)), by_patch(predicted.sum(axis=1)))
    boxes = found.sum(axis=(1, 2)) / predicted.sum(axis=(1, 2))
    print(f"Found over assumed: {ratio} +- {error}; a_1 in each box {boxes[:, 0]}")
    # Noise in the measured concentration can only dilute the slope.
    assert 0.3 < ratio[0] < 1 + 3 * error[0]
