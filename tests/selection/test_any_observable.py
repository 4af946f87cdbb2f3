from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

from clustercal import read_datavector
from clustercal.catalogs import Catalogue
from clustercal.catalogs.loading import ClusterFile, read_clusters
from clustercal.catalogs.selection import read_completeness
from clustercal.cosmology.camb import camb_universe
from clustercal.cosmology.universe import Cosmology
from clustercal.data import DataSet, Survey, write_datavector
from clustercal.data.samples import Proxy, binned_sample
from clustercal.errors import InputError
from clustercal.files import shipped_root
from clustercal.halos.mass_function import (
    halo_counts,
    halo_table,
    mass_nodes,
    tinker08_multiplicity,
)
from clustercal.halos.profiles import convert_mass
from clustercal.measure.inputs import describe_proxy, truth_at_pivot
from clustercal.model import Model
from tests.builders import in_unit

SDSS = read_datavector(shipped_root() / "data/sdss_dr8_ngc.fits")
BOOSTED = {"selection_bias.boost": 0.3, "selection_bias.richness_slope": -0.5}


@pytest.mark.parametrize("unit", [1e-15, 1e14])
def test_no_prediction_depends_on_the_unit(unit):
    data = in_unit(SDSS, unit)
    expected = Model(SDSS).predict(BOOSTED, "line_of_sight")
    assert_allclose(Model(data).predict(BOOSTED, "line_of_sight"), expected, 1e-9)
    own, other = (Model(each, "richness_mass") for each in (data, in_unit(SDSS, 1e3)))
    assert_allclose(own.predict({}, "counts"), other.predict({}, "counts"), 1e-9)
    assert own.clusters({}).ln_a == pytest.approx(own.masses({}, 35 * unit, 0.25).ln_mass.item())


def test_counts_match_a_direct_sum_with_completeness_and_no_poisson_term(tmp_path):
    def chance(value, z):
        return np.clip(np.log(value / 2e-13) - 3 * (z - 0.2), 0, 1)

    grid = np.meshgrid(np.geomspace(1e-13, 1e-12, 80), np.linspace(0.1, 0.4, 31))
    rows = np.column_stack([each.ravel() for each in (*grid, chance(*grid))])[::-1]
    np.savetxt(file := tmp_path / "found.txt", rows, header="richness z completeness")
    edges = [2e-13, 4e-13, np.inf]
    data = DataSet(
        tuple(binned_sample(0, j, (0.2, 0.3), edges[j : j + 2], 100) for j in (0, 1)),
        proxy=Proxy(3.5e-13, 0.25, "gas", "flux", counts_galaxies=False),
        survey=Survey(completeness=read_completeness(file, np.array([3e-13]), (0.2, 0.3))),
    )
    write_datavector(tmp_path / "data.fits", data)
    values = {"ln_richness": 4.0, "mass_slope": 1.6, "z_slope": 0.0, "scatter": 0.08}
    model = Model(read_datavector(tmp_path / "data.fits"), "richness_mass")
    found = model.clusters({f"richness_mass.{k}": v for k, v in values.items()}).density

    z, ln_value = np.linspace(0.2025, 0.2975, 20), np.log(2e-13) + np.arange(0.005, 7, 0.01)
    table = halo_table(camb_universe(Cosmology(), 0.5, 10.0, False), z, mass_nodes(1e13, step=0.02))
    mean = np.log(1e-14) + 4 + 1.6 * (table.ln_mass - np.log(5e14 / 0.6774))
    each = halo_counts(table, tinker08_multiplicity) @ norm.pdf(ln_value, mean[:, None], 0.08)
    each = 0.005 * 0.01 * np.sum(each * chance(np.exp(ln_value), z[:, None]), axis=0)
    assert_allclose(found, np.bincount(ln_value > np.log(4e-13), each), 0.01)
    with pytest.raises(InputError, match="in their unit"):
        read_completeness(file, np.array([3.0]), (0.2, 0.3))


def test_gas_samples_refuse_the_terms_of_optical_selection():
    with pytest.raises(InputError, match=r"boost describes optical.*init DIR --data"):
        Model(in_unit(SDSS, 1e13, "gas"), ranges={"selection_bias.boost": (0.0, 1.0)})


@pytest.mark.parametrize(
    ("unit", "z_range", "selection", "expected"),
    [
        (1, (0.1, 0.33), "optical", (35, 0.25, True)),
        (1, (0.2, 1.0), "optical", (35, 0.6, True)),
        (1, (0.4, 0.6), "optical", (35, 0.5, True)),
        (1e13, (0.2, 0.8), "optical", (3e14, 0.5, False)),
        (1e-6, (0.1, 0.35), "optical", (3e-5, 0.25, False)),
        (0.2, (0.2, 1.4), "gas", (6, 0.8, False)),
    ],
)
def test_the_pivot_lies_where_the_sample_does(unit, z_range, selection, expected):
    richness, z = np.geomspace(20, 45, 101) * unit, np.linspace(*z_range, 101)
    clusters = Catalogue(z, z, z=z, richness=richness)
    proxy = describe_proxy(clusters, ClusterFile(selection=selection))
    assert (proxy.pivot, proxy.pivot_z, proxy.counts_galaxies) == expected
    with pytest.raises(InputError, match="in their unit"):
        describe_proxy(clusters, ClusterFile(), pivot=1e3 * unit)


@pytest.mark.parametrize(("edges", "pivot"), [((4, 6, 10, np.inf), 5.7), ((4, 20, np.inf), 35)])
def test_the_pivot_goes_by_the_clusters_that_are_modelled(edges, pivot):
    richness = 4 * np.linspace(1e-3, 1, 2000) ** -0.5
    z = np.random.default_rng(1).uniform(0.1, 0.35, 2000)
    clusters = Catalogue(z, z, z=z, richness=richness)
    assert describe_proxy(clusters, ClusterFile(), edges=edges).pivot == pivot


def test_a_mocks_truth_gives_the_same_masses_at_another_pivot():
    truth = {"mass_richness--ln_a": 33.0, "mass_richness--alpha": 1.2, "mass_richness--beta": -2.0}
    masses = [
        Model(replace(SDSS, proxy=proxy)).masses(
            {k.replace("--", "."): v for k, v in truth_at_pivot(truth, proxy).items()}, 80, 0.3
        )
        for proxy in (Proxy(), Proxy(50, 0.5))
    ]
    assert_allclose(*masses)


@pytest.mark.parametrize(
    ("omega_m", "w", "definition", "ccl"),
    [
        (0.3089, -1, "M200c", [0.7427, 0.8324, 0.9330]),
        (0.3089, -1, "M500c", [0.5260, 0.5603, 0.5715]),
        (0.25, -0.8, "M500c", [0.4753, 0.4942, 0.5165]),
    ],
)
def test_other_masses_match_ccl(omega_m, w, definition, ccl):
    """The ratios are from mass_translator in CCL 3.3.6."""
    ln_mass, z = np.log([1e14, 5e14, 1e15]), np.array([0.1, 0.5, 1.4])
    found = convert_mass(ln_mass, z, definition, Cosmology(omega_m=omega_m, h0=0.7, w=w))
    assert_allclose(np.exp(found.ln_ratio), ccl, 2e-3)
    assert np.all((found.error > 0) & (found.error < 0.1))


@pytest.mark.parametrize(
    ("header", "unit", "label"),
    [("", 1, ""), ("", 1e13, "observable"), ("ra dec z MSZ\n", 0.1, "MSZ")],
)
def test_a_columns_number_is_never_its_label(header, unit, label, tmp_path):
    rows = "".join(f"{10 + k} {k} 0.2 {(20 + k) * unit}\n" for k in range(9))
    (file := tmp_path / "clusters.txt").write_text(header + rows)
    source = ClusterFile(file=file, ra="1", dec="2", z="3", richness="4", sigma_z=0.01)
    assert describe_proxy(read_clusters(source), source).label == label
