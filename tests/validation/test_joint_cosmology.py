"""The joint fit against mock catalogues, which share its halo model but none of its sums."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from astropy.table import Table
from numpy.testing import assert_allclose
from scipy.stats import chi2

from clustercal import load_pipeline, mocks
from clustercal.cosmology.camb import camb_universe
from clustercal.cosmology.universe import Cosmology
from clustercal.data import write_datavector
from clustercal.inference.fitting import best_fit, fit_at_peak, sample
from clustercal.statistics.counts.prediction import (
    SurveyVariance,
    counts_covariance,
)
from clustercal.statistics.projection import cluster_wtheta, matter_templates, plan_projection
from tests.statistics import lensing_peers as peers
from tests.statistics.lensing_peers import ccl_masses
from tests.validation.mock_suite import SDSS, Suite

pytestmark = pytest.mark.validation

JOINT = "pipelines/joint_cosmology.ini"
MOCKS_AVERAGED = 6
OTHERS = {"h0": 0.7, "omega_b": 0.049, "n_s": 0.965}
TRUTHS = {
    "planck": ({"omega_m": 0.31, "sigma_8": 0.81}, (4.1, 0.8, 0.0, 0.2), 1.2),
    "low": ({"omega_m": 0.23, "sigma_8": 0.92}, (4.0, 0.7, 0.5, 0.25), 1.0),
}
PEER_VALUES = """
[cosmological_parameters]
omega_m = 0.15 0.3 0.4
sigma_8 = 0.6 0.8 1.1
h0 = 0.76
omega_b = 0.045
n_s = 0.965
mnu = 0.0
[richness_mass]
ln_richness = 3.0 4.3 5.5
mass_slope = 0.4 0.9 1.3
z_slope = -4.0 0.0 4.0
; Counts and mean profiles hardly constrain this: its error would be that of its range.
scatter = 0.25
[lensing]
concentration = 0.3 1.2 2.5
f_mis = 0.25
tau_mis = 0.17
m = 0.02
"""


def mean_of_mocks(suite):
    """Return the first mock's data vector, with the mean counts and w(theta) of several."""
    seeds = range(1, MOCKS_AVERAGED + 1)
    vectors = [suite.measure(mocks.draw_clusters(suite.plan, seed), seed) for seed in seeds]
    counts = np.mean([[each.count for each in data.samples] for data in vectors], axis=0)
    first = vectors[0]
    return replace(
        first,
        samples=tuple(
            replace(each, count=round(n)) for each, n in zip(first.samples, counts, strict=True)
        ),
        wtheta=replace(first.wtheta, w=np.mean([data.wtheta.w for data in vectors], axis=0)),
    )


@pytest.mark.parametrize("name", TRUTHS)
def test_the_joint_fit_recovers_the_cosmology_of_mock_catalogues(workspace, name):
    cosmology, relation, b0 = TRUTHS[name]
    names = ["ln_richness", "mass_slope", "z_slope", "scatter"]
    truth = {f"cosmological_parameters.{key}": value for key, value in (cosmology | OTHERS).items()}
    truth |= {f"richness_mass.{key}": value for key, value in zip(names, relation, strict=True)}
    mock = ["richness.model=forward", "richness.range=15 500", f"halo_bias.b_scaling={b0 - 1}"]
    mock += ["projection.f=0", "assembly_bias.c1=0", *(f"{k}={v}" for k, v in truth.items())]
    suite = Suite(name, 0, tuple(mock), ("bins.richness=20 28 41 inf",))
    write_datavector("mock.fits", mean_of_mocks(suite))
    truth["selection_bias.b0"] = b0

    # The mocks have no shear, so CCL gives the lensing masses, as measured for the true Omega_m.
    table = Table.read("data/sdss_lensing.csv", format="ascii.csv", comment="#")
    table["log10_mass_msun_h"] = ccl_masses(table, cosmology | OTHERS, *relation)
    table["omega_m"] = cosmology["omega_m"]
    table.remove_column("catalogue_richest")
    table.write("data/sdss_lensing.csv", overwrite=True)

    options = {"clustercal.data_file": "mock.fits", "lensing_like.catalogue": ""}
    posterior = load_pipeline(JOINT, options)
    chain = sample(posterior, effective_samples=400, progress=False)
    true = posterior.point(truth)
    for row in zip(chain.names, true, chain.mean, chain.sd, strict=True):
        print("{:40} {:7.3f} {:7.3f} +- {:.3f}".format(*row))
    assert chain.converged
    # The errors are those of one survey, and the data are several times less noisy.
    assert np.all(abs(chain.mean - true) < chain.sd)


def test_counts_and_profiles_from_other_codes_give_back_their_cosmology(workspace):
    """CCL and cluster_toolkit made them, with distances for another cosmology than the true one."""
    write_datavector("peers.fits", peers.survey())
    truth = peers.values("richness_mass") | peers.values("lensing")
    truth |= peers.values("cosmological_parameters", peers.PEERS["true"])
    Path("peers.ini").write_text(PEER_VALUES)
    options = {
        "clustercal.data_file": "peers.fits",
        "clustercal.lensing_file": "",
        "pipeline.modules": "richness_mass counts_like profiles_like",
        "pipeline.values": "peers.ini",
        "pipeline.priors": "",
        "richness_mass.richness_model": "lognormal",
        "counts_like.correction": 1,
        "profiles_like.file": "modules/profiles_like/clustercal_profiles_like.py",
    }
    posterior = load_pipeline("pipelines/des_y1.ini", options)
    fit = best_fit(posterior)
    true = np.array([truth[name.replace("--", ".")] for name in fit.names])
    for row in zip(fit.names, true, fit.point, fit.error, strict=True):
        print("{:40} {:7.3f} {:7.3f} +- {:.3f}".format(*row))
    # The data have no noise.
    assert np.all(abs(fit.point - true) < 0.3 * fit.error)

    points = fit.point + np.outer([-1, 0.5, 1], fit.error)
    assert posterior.evaluator.can_batch(cosmologies=True)
    one_by_one = [posterior.pipeline.likelihood(each)[0] for each in points]
    assert_allclose(posterior.log_likelihood(points), one_by_one, atol=1e-4)


@pytest.fixture(scope="module")
def rich():
    """The counts and w(theta) of the mocks' samples above richness 20, and the model for them."""
    vectors = SDSS.vectors
    first = vectors[0]
    kept = [index for index, each in enumerate(first.samples) if each.richness_range[0] >= 20]
    rows = np.isin(first.wtheta.first, kept) & np.isin(first.wtheta.second, kept)
    counts = np.array([[data.samples[index].count for index in kept] for data in vectors])
    w = np.array([data.wtheta.w[rows] for data in vectors])
    bias = mocks.expected_samples(SDSS.plan, first.samples)[1]
    universe = camb_universe(Cosmology(), 0.5, 10.0, False)

    plan = SurveyVariance(
        [first.samples[index] for index in kept], first.survey.area, first.survey.patches
    )
    mean = counts.mean(axis=0)
    relative = counts_covariance(plan.of_slices(universe), plan.slice_of, bias[kept])

    chosen = first.wtheta.select(rows)
    [templates] = matter_templates(plan_projection(first.samples, chosen), universe)
    slope = cluster_wtheta(templates, 1.01 * bias[chosen.first], 1.01 * bias[chosen.second])
    slope -= cluster_wtheta(templates, bias[chosen.first], bias[chosen.second])
    covariance = np.mean([data.wtheta.select(rows).covariance for data in vectors], axis=0)
    return counts, np.diag(mean) + np.outer(mean, mean) * relative, w, covariance, slope


def test_the_covariance_of_the_counts_is_that_of_the_mocks(rich):
    counts, covariance, *_ = rich
    offset = counts - counts.mean(axis=0)
    total = np.vecdot(offset, np.linalg.solve(covariance, offset.T).T).sum()
    dof = offset.size - offset.shape[1]
    ratio = counts.sum(axis=1).std(ddof=1) / np.sqrt(covariance.sum())
    print(f"{len(counts)} mocks: chi2 / dof {total / dof:.3f}; total, sd over ours {ratio:.3f}")
    assert 0.003 < chi2.sf(total, dof) < 0.997
    assert_allclose(ratio, 1, atol=3 / np.sqrt(2 * len(counts)))


def change_of_errors(r):
    """Return the fractional change in each SDSS error if the two amplitudes correlate by r."""
    posterior = load_pipeline(JOINT)
    fit = fit_at_peak(posterior, posterior.start)  # Its covariance matches the slopes below.
    steps = 0.01 * fit.error
    pulls = []
    for name in ("counts", "wtheta"):
        theory = posterior.predict(fit.point, name)
        slopes = (posterior.predict(fit.point + np.diag(steps), name) - theory) / steps[:, None]
        inverse = posterior.at_start("data_vector", f"{name}_inverse_covariance")
        # How far the best fit moves when this probe's amplitude is high by one sigma.
        pulls.append(
            fit.covariance @ slopes @ inverse @ theory / np.sqrt(theory @ inverse @ theory)
        )
    return dict(zip(fit.names, r * pulls[0] * pulls[1] / fit.error**2, strict=True))


def test_the_covariance_of_counts_with_wtheta_can_be_left_out(rich, workspace):
    counts, counts_covariance, w, covariance, slope = rich

    def whitened(values, matrix):
        return np.linalg.solve(np.linalg.cholesky(matrix), (values - values.mean(axis=0)).T).T

    a, b = whitened(counts, counts_covariance), whitened(w, covariance)
    cross = np.corrcoef(a.T, b.T)[: a.shape[1], a.shape[1] :]
    probability = chi2.sf(np.sum(cross**2) * (len(a) - 1), cross.size)

    # A fit takes little from each probe but its amplitude, so this is the correlation that counts.
    amplitudes = counts @ np.linalg.solve(counts_covariance, counts.mean(axis=0))
    r = np.corrcoef(amplitudes, w @ np.linalg.solve(covariance, slope))[0, 1]
    print(f"{len(a)} mocks: rms r {cross.std():.3f}, p {probability:.2f}; amplitudes {r:.2f}")
    assert probability > 0.003
    changes = change_of_errors(abs(r) + 2 / np.sqrt(len(a)))
    print("errors change by", {name: round(float(each), 4) for name, each in changes.items()})
    assert max(map(abs, changes.values())) < 0.03
