"""Signal-to-noise selection and the unbinned likelihood, against brute force and cosmocnc."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from astropy.cosmology import FlatLambdaCDM
from scipy.special import ndtr

import clustercal
from clustercal.data.files import replace_datavector
from clustercal.data.samples import binned_sample
from clustercal.errors import InputError
from clustercal.measure.blinding import Shift, blind
from clustercal.report.relation import as_in_sz_fits
from clustercal.statistics.counts.prediction import CountsLikelihood, CountsOptions, UnbinnedCounts
from tests.builders import sz_survey


@pytest.fixture(scope="module")
def model():
    return clustercal.Model(sz_survey("spt"), "richness_mass")


def likelihood(model, **options):
    return CountsLikelihood(model.part("counts"), CountsOptions(**options))


def test_spts_counts_and_masses_are_the_sums_over_fields_and_scatter(model):
    found, population = model.clusters({}), model.population
    halos, noise = population.tables(model.point({}).cosmology)[0], model.data.survey.noise
    rows, rule = population.nodes["samples"], population.bins["samples"].rule
    mass, z = np.exp(halos.table.ln_mass), rule.z[:, np.newaxis]
    m500c, universe = 0.8 * halos.table.m500c_share[rows] * mass, FlatLambdaCDM(67.74, 0.3089)
    e_z = universe.efunc(z)
    zeta = 4.14 * (m500c * 0.6774 / 3e14) ** 1.5 * (e_z / universe.efunc(0.6)) ** 0.6
    radius = np.cbrt(m500c / (2000 / 3 * np.pi * 2.775e11 * (0.6774 * e_z) ** 2))
    size = 3437.75 * radius / universe.angular_diameter_distance(z).value
    deviates = np.linspace(-6, 6, 61)
    scatter = np.exp(-(deviates**2) / 2) / np.sqrt(2 * np.pi) * 0.2
    above = 0
    for share, rms in zip(noise.shares, noise.value, strict=True):
        true = (zeta / np.interp(size, noise.grid, rms))[..., np.newaxis] * np.exp(0.2 * deviates)
        above += share * (ndtr(np.sqrt(true**2 + 3) - 6) * (true > 2)) @ scatter
    number = rule.weight[:, 0] @ (above * halos.number[rows])
    np.testing.assert_allclose(found.density.reshape(2, 2).sum(1), number.sum(1), rtol=0.003)
    total_mass = (found.density * found.mass).reshape(2, 2).sum(1)
    np.testing.assert_allclose(total_mass, number @ mass, rtol=0.003)


def test_reports_give_the_m500c_that_the_relation_was_fitted_to(model):
    cosmology = model.point({}).cosmology
    table = model.population.tables(cosmology)[0].table
    clusters = (table.ln_mass > 32.5) & (table.ln_mass < 35.5)
    found = as_in_sz_fits(table.ln_mass[clusters], table.z[:, np.newaxis], cosmology)
    np.testing.assert_allclose(found.ln_ratio, np.log(table.m500c_share[:, clusters]), atol=0.003)


def test_a_batch_gives_each_points_own_likelihood(model):
    values = {"spt_sz.one_minus_b": [0.7, 0.9], "spt_sz.scatter": [0.1, 0.3]}

    def ln_like(values):
        return likelihood(model).compare(model.point(values), model.clusters(values)).ln_like

    singly = [ln_like({key: x[i] for key, x in values.items()}) for i in (0, 1)]
    np.testing.assert_allclose(ln_like(values), singly)
    np.testing.assert_allclose(ln_like(values | {"spt_sz.one_minus_b": 0.7})[0], singly[0])


@pytest.mark.parametrize("sigma_z", [0, 0.03])
def test_binned_counts_tend_to_the_unbinned_as_bins_shrink(model, sigma_z):
    rows = model.data.unbinned
    kept = (rows.z > 0.2) & (rows.richness < 30)
    # In the middles of bins, so that the error of binning falls as the square of their width.
    z = 0.2 + 0.7 * (np.floor((rows.z[kept] - 0.2) / 0.7 * 8) + 0.5) / 8
    richness = 6 * 5 ** ((np.floor(np.emath.logn(5, rows.richness[kept] / 6) * 8) + 0.5) / 8)
    rows = replace(rows, richness=richness, z=z, weight=rows.weight[kept])
    rows = replace(rows, richness_edges=(6, 30), z_grid=np.linspace(0.2, 0.9, 24))
    values = {"spt_sz.b": [1.5, 1.8, 1.5], "spt_sz.c": [0.6, 0.6, -0.5]}
    misses = []
    for n in (8, 24):
        z, edges = np.linspace(0.2, 0.9, n + 1), np.geomspace(6, 30, n + 1)
        counts = np.histogram2d(rows.z, rows.richness, [z, edges])[0].ravel()
        bins = [(i, j, z[i : i + 2], edges[j : j + 2]) for i, j in np.ndindex(n, n)]
        samples = tuple(binned_sample(*each, 100, sigma_z) for each in bins)
        data = replace(model.data, samples=samples, unbinned=rows)
        clusters = clustercal.Model(data, "richness_mass").clusters(values)
        expected = data.survey.area * clusters.density
        binned = np.log(expected) @ counts - expected.sum(axis=1)
        misses.append(np.diff(UnbinnedCounts(data).ln_like(clusters.abundance) - binned))
    assert abs(misses[0]).max() > 0.5
    np.testing.assert_allclose(misses[1], misses[0] / 3**2, atol=0.02)


def test_simulated_clusters_have_the_likelihoods_peak_at_the_truth(model):
    point = model.point({})
    data = likelihood(model).simulate(model.data, point, model.clusters({}), None)
    steps = np.array([-0.01, 0.01])
    for key, true in (("spt_sz.one_minus_b", 0.8), ("spt_sz.b", 1.5), ("spt_sz.c", 0.6)):
        abundance = model.clusters({key: np.append(true, true + steps)}).abundance
        middle, low, high = UnbinnedCounts(data).ln_like(abundance)
        assert abs(high - low) / 2 < 0.1 * np.sqrt(2 * middle - low - high)  # a tenth of an error
    drawn = likelihood(model).simulate(data, point, model.clusters({}), np.random.default_rng(1))
    assert len(drawn.unbinned.z) == sum(each.count for each in drawn.samples)
    mean = np.average(data.unbinned.z, weights=data.unbinned.weight)
    assert drawn.unbinned.z.mean() == pytest.approx(mean, abs=0.04)


@pytest.mark.parametrize("as_sacc", [False, True])
def test_the_files_keep_the_noise_and_the_clusters(model, tmp_path, as_sacc):
    replace_datavector(tmp_path / "a.fits", model.data, as_sacc=as_sacc)
    data = clustercal.read_datavector(tmp_path / "a.fits")
    np.testing.assert_equal(vars(data.unbinned), vars(model.data.unbinned))
    np.testing.assert_equal(vars(data.survey.noise), vars(model.data.survey.noise))


@pytest.mark.validation
def test_blind_data_have_no_clusters_and_a_shifted_mass(model):
    def with_counts(values):
        counts = model.predict(values, "counts")
        samples = zip(model.data.samples, counts, strict=True)
        return replace(model.data, samples=tuple(replace(x, count=n) for x, n in samples))

    hidden, shift = blind(with_counts({}), "a phrase"), Shift.of("a phrase")
    assert hidden.unbinned is None
    moved = {f"cosmological_parameters.{x}": getattr(shift, x) for x in ("omega_m", "sigma_8")}
    expected = model.predict(moved | {"spt_sz.one_minus_b": 0.8 / np.exp(shift.ln_mass)}, "counts")
    np.testing.assert_allclose([x.count for x in hidden.samples], expected, atol=1)


def test_options_that_would_be_ignored_are_refused(model):
    with pytest.raises(InputError, match="Remove richness_model"):
        clustercal.Model(model.data, "richness_mass", richness_model="projected")
    with pytest.raises(InputError, match="set unbinned = F"):
        likelihood(model, correction=(1.03,))


@pytest.mark.validation
def test_the_unbinned_likelihood_is_cosmocncs():
    """benchmarks/sz_peers.py wrote its values, which are per unit of signal-to-noise."""
    data, fixed = sz_survey("planck"), {"h0": 0.6774, "omega_b": 0.0486, "n_s": 0.9667, "mnu": 0}
    model, rows = clustercal.Model(data, "richness_mass"), data.unbinned
    unit = np.log(np.where(np.isfinite(rows.z), data.survey.area, 1) / rows.richness).sum()
    for point in json.loads(Path(__file__).with_name("sz_peers.json").read_text()):
        theirs, cosmology = point.pop("ln_like"), {x: point.pop(x) for x in ("omega_m", "sigma_8")}
        values = {f"cosmological_parameters.{name}": x for name, x in (fixed | cosmology).items()}
        values |= {f"planck_sz.{name}": x for name, x in point.items()}
        ours = UnbinnedCounts(data).ln_like(model.clusters(values).abundance) + unit
        assert ours == pytest.approx(theirs, abs=0.2)
