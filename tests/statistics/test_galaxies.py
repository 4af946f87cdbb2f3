"""The model of the rows with galaxies, against CCL and against the clusters' own model."""

from dataclasses import replace

import numpy as np
import pyccl
import pytest
from numpy.testing import assert_allclose

from clustercal.cosmology.camb import camb_universe
from clustercal.cosmology.universe import Cosmology
from clustercal.data import DataSet
from clustercal.data.samples import Galaxies, fiducial_distance
from clustercal.model import Model
from clustercal.parts import Point
from clustercal.selection.population import Clusters
from clustercal.statistics.projection import Physics
from clustercal.statistics.wtheta import join_rows
from clustercal.statistics.xi_rp_pi import LineOfSight, RedshiftErrors, SeparationRows
from clustercal.statistics.xi_rp_pi.prediction import LineOfSightPhysics
from tests.builders import empty_rows, volume_sample

BIAS, GALAXY_BIAS, SLOPE = 3.5, 1.7, 3.0
GALAXIES = {"galaxies.b_z1": GALAXY_BIAS, "galaxies.magnification": SLOPE}
NO_LENSING = {"galaxies.magnification": 0.0, "galaxies.cluster_magnification": 0.0}


@pytest.fixture(scope="module")
def universe():
    return camb_universe(Cosmology(), 1.0, total_matter=True)


@pytest.fixture(scope="module")
def ccl(universe):
    """CCL with our spectrum, so that only the projection is compared."""
    z, k = np.linspace(1, 0, 21), np.geomspace(1e-4, 100, 400)
    power = {
        "a": 1 / (1 + z),
        "k": k,
        "delta_matter:delta_matter": universe.power(k, z, nonlinear=True),
    }
    c = universe.cosmology
    return pyccl.CosmologyCalculator(
        Omega_c=c.omega_m - c.omega_b, Omega_b=c.omega_b, h=c.h0, n_s=c.n_s, A_s=c.a_s,
        pk_linear=power, pk_nonlin=power,
    )  # fmt: skip


def from_ccl(ccl, tracers, theta, lensed):
    """Return w of two (tracer, bias, C), in Limber's approximation."""
    counts, ell = [], np.geomspace(1, 30_000, 400)
    for tracer, bias, slope in tracers:
        # CCL's integrals miss part of a window that is narrow beside its grid.
        edges = np.linspace(*tracer.window.support(), 1001)
        z = (edges[1:] + edges[:-1]) / 2
        counts.append(
            pyccl.NumberCountsTracer(
                ccl,
                dndz=(z, np.diff(tracer.window.cumulative(edges))),
                bias=(z, np.full(len(z), bias)),
                mag_bias=(z, np.full(len(z), (slope + 2) / 5)) if lensed else None,
                has_rsd=False,
            )
        )
    spectrum = pyccl.angular_cl(ccl, *counts, ell)
    return pyccl.correlation(ccl, ell=ell, C_ell=spectrum, theta=np.degrees(theta))


def survey(universe, clusters, galaxies):
    sample, other = volume_sample(universe, *clusters), volume_sample(universe, *galaxies)
    return DataSet((sample,), galaxies=(Galaxies(0, 10**5, other.mean_z, other.window, 1e-5),))


def with_separations(data, pairs, r_edges, pi_edges):
    pair, r, pi = np.indices((len(pairs), len(r_edges) - 1, len(pi_edges) - 1)).reshape(3, -1)
    edges, blank = (r_edges[r], r_edges[r + 1], pi_edges[pi], pi_edges[pi + 1]), np.zeros(len(r))
    rows = SeparationRows(*np.array(pairs)[pair].T, *edges, *[blank] * 4)
    errors = RedshiftErrors(np.zeros(len(data.samples)))
    return replace(data, line_of_sight=LineOfSight(rows, errors, blank))


@pytest.mark.parametrize(
    "galaxies",
    [(0.3, 0.5, 0.02), pytest.param((0.7, 0.85, 0.01), marks=pytest.mark.validation)],
    ids=["mixed", "behind"],
)
def test_angular_rows_and_their_magnification_match_ccl(universe, ccl, galaxies):
    data, angles = survey(universe, (0.3, 0.5, 0.012), galaxies), np.geomspace(20, 45, 9)
    rows = join_rows(empty_rows(angles, 0, 1), empty_rows(angles, 1, 1), np.zeros((8, 8)))
    probe = Model(replace(data, galaxy_wtheta=rows), None).use(
        "galaxy_wtheta", Physics(True, rsd=False)
    )
    w, bare = (
        probe.predict(Point(values, universe), Clusters(np.array([BIAS]))).reshape(2, -1)
        for values in (GALAXIES, GALAXIES | NO_LENSING)
    )
    ends = (data.samples[0], BIAS, -2), (data.galaxies[0], GALAXY_BIAS, SLOPE)
    for index, first in enumerate(ends):
        theirs, unlensed = (
            from_ccl(ccl, (first, ends[1]), rows.theta[:8], x) for x in (True, False)
        )
        assert_allclose(w[index], theirs, 0.01)
        assert_allclose((w - bare)[index], theirs - unlensed, 0.02)


def test_each_tracers_photoz_errors_scale_by_themselves_in_a_batch(universe):
    rows = join_rows(empty_rows([30, 60], 0, 1), empty_rows([30, 60], 1, 1), np.zeros((1, 1)))
    rows = join_rows(empty_rows([30, 60]), rows, np.zeros((1, 2)))
    scales = {"photoz.scatter_scale": [0.6, 1.7], "galaxies.scatter_scale": [1.9, 0.8]}

    def predicted(ours, theirs, values):
        data = survey(universe, (0.3, 0.4, 0.012 * ours), (0.3, 0.4, 0.02 * theirs))
        model = Model(replace(data, galaxy_wtheta=rows), None, dict.fromkeys(values, (0.4, 2.5)))
        point = Point(GALAXIES | NO_LENSING | values, universe)
        return model.use("galaxy_wtheta", Physics()).predict(point, Clusters(np.array([BIAS])))

    expected = [predicted(*each, {}) for each in zip(*scales.values(), strict=True)]
    assert_allclose(predicted(1, 1, {k: np.c_[x] for k, x in scales.items()}), expected, 2e-3)


@pytest.mark.validation
@pytest.mark.parametrize("order", [1, -1], ids=["clusters in front", "galaxies in front"])
def test_magnification_along_the_line_of_sight_matches_ccl(universe, ccl, order):
    data = survey(universe, *[(0.3, 0.31, 0.0), (0.48, 0.49, 0.0)][::order])
    r_edges = np.array([14.0, 15.0, 16.0])
    data = with_separations(data, [(0, 1)], r_edges, np.array([400.0, 800.0]))
    probe, clusters = Model(data, None).part("line_of_sight"), Clusters(np.array([BIAS]))
    xi, bare = (
        probe.predict(Point(x, universe), clusters) for x in (GALAXIES, GALAXIES | NO_LENSING)
    )
    theta = (r_edges[:-1] + 0.5) / np.sqrt(fiducial_distance(np.array([0.305, 0.485])).prod())
    # Only the farther is magnified, which leaves out the lensing of both.
    slopes = np.array([-2, SLOPE]) * [0, 1][::order]
    ends = list(zip(data.tracers, (BIAS, GALAXY_BIAS), slopes, strict=True))
    assert_allclose(xi - bare, from_ccl(ccl, ends, theta, lensed=True), 0.02)


def test_galaxies_correlate_as_clusters_with_their_bias_and_errors_and_no_selection(universe):
    """The clusters' model is itself tested against an integral in three dimensions."""
    bins = [(0, 0), (0, 1), (1, 1)], np.array([9.0, 20.0, 45.0]), np.array([0.0, 45, 120, 300])
    data = with_separations(survey(universe, (0.2, 0.4, 0.008), (0.2, 0.4, 0.01)), *bins)
    twins = data.samples[0], volume_sample(universe, 0.2, 0.4, 0.015)
    twins = twins[0], replace(twins[1], nodes=replace(twins[1].nodes, richness=np.array([1e-30])))
    boost = {"boost": 0.4, "richness_slope": 1.0, "tidal": -0.6, "tidal_richness_slope": 1.0}
    boost = {f"selection_bias.{k}": x for k, x in (boost | {"centre_velocity": 0.0}).items()}
    values = GALAXIES | NO_LENSING | boost | {"galaxies.dispersion": 0.0}
    values |= {"galaxies.scatter_scale": 1.5, "galaxies.correlation": np.array([[1.0], [0.9]])}
    probe = Model(data, None, {"galaxies.scatter_scale": (1.5, 1.5)}).part("line_of_sight")
    found = probe.predict(Point(values, universe), Clusters(np.array([BIAS])))
    twin = Model(with_separations(DataSet(twins), *bins), None).use(
        "line_of_sight", LineOfSightPhysics()
    )
    expected = twin.predict(Point(boost, universe), Clusters(np.array([BIAS, GALAXY_BIAS])))
    assert_allclose(found[0], expected, 1e-3)
    assert_allclose(found[1] / found[0], np.repeat([1, 0.9, 1], 6))
