from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import logsumexp
from scipy.stats import norm, poisson

import clustercal
from clustercal.data import read_datavector, write_datavector
from clustercal.errors import InputError
from clustercal.statistics.cells import mean_counts
from clustercal.statistics.cells.prediction import (
    CellLikelihood,
    ExcessVariance,
    SliceCells,
    log_density,
    slice_cells,
)
from tests.pipelines import run

PIPELINE = "pipelines/counts_in_cells.ini"
G, STEP = np.linspace(-14, 14, 5601, retstep=True)
VARIANCE = np.array([[0.3, 0.6], [0.15, 0.3]])


def density(variance, skewness, g=G):
    a, q, c = log_density(variance, skewness)
    return np.exp(a * g - q * g**2 / 2 - c)


def cells(n_cells, mean, contrast=None, noise=0.0, seed=0):
    """Two samples in half and whole cells; `contrast(variance, rng)` draws their densities."""
    rng = np.random.default_rng(seed)
    kind = np.eye(2)[(rng.random(n_cells) > 0.3).astype(int)]
    share = np.outer(kind @ [0.5, 1.0], [1, 0.4])
    rho = density(kind @ VARIANCE, 3.0, rng.normal(size=(n_cells, 1)))
    counts = rng.poisson(mean * share * (contrast(kind @ VARIANCE, rng) if contrast else rho))
    if noise:
        randoms = rng.poisson(mean * share.sum(axis=1) / noise)
        counts, kind = counts[randoms > 0], kind[randoms > 0]
        share = np.outer(randoms[randoms > 0], [1, 0.4])
    return SliceCells([0, 1], counts, mean_counts(counts, share), kind, np.full(2, noise), 1.0)


def fitted_scale(part, skewness=None):
    likelihood = CellLikelihood(part)
    bounds = [(0.1, 5), (skewness or 0, skewness or 6)]
    return minimize(
        lambda x: -likelihood(x[0] * VARIANCE, x[1]), [1.2, skewness or 3], bounds=bounds
    ).x[0]


@pytest.mark.parametrize("skewness", [0.0, 2.0, 3.0, 5.0])
def test_the_density_has_the_mean_variance_and_skewness_asked_for(skewness):
    weight = norm.pdf(G) * STEP
    delta = density(0.3, skewness) - 1
    assert [weight @ delta, weight @ delta**2] == pytest.approx([0, 0.3], abs=1e-9)
    delta = density(1e-3, skewness) - 1
    assert weight @ delta**3 / 1e-6 == pytest.approx(skewness, abs=0.03)


@pytest.mark.parametrize("mean", [0.05, 4.0, 500.0])
@pytest.mark.parametrize("skewness", [1.0, 3.0, 5.0])
def test_the_likelihood_is_the_literal_sum_over_each_cells_density(mean, skewness):
    part = cells(120 if mean < 1 else 25, mean)
    literal = 0.0
    for counts, means, variance in zip(part.counts, part.mean, part.kind @ VARIANCE, strict=True):
        rates = means * density(variance, skewness, G[::2, np.newaxis])
        terms = poisson.logpmf(counts, rates).sum(axis=1) + norm.logpdf(G[::2])
        literal += logsumexp(terms, b=2 * STEP) - poisson.logpmf(counts, means).sum()
    widening = np.sum(part.mean**2 * (part.kind @ VARIANCE) / part.mean.sum(axis=0))
    expected = literal + np.log1p(widening) / 2
    assert CellLikelihood(part)(VARIANCE, skewness) == pytest.approx(expected, abs=1e-3)
    assert CellLikelihood(replace(part, redundancy=2.0))(VARIANCE, skewness) == pytest.approx(
        expected / 2, abs=1e-3
    )


def test_the_variance_is_recovered_from_a_fraction_of_a_cluster_in_each_cell():
    # About 4,000 pairs, so 6% in the variance.
    assert fitted_scale(cells(100_000, 0.2), 3.0) == pytest.approx(1, abs=0.15)


def test_a_free_skewness_recovers_the_variance_of_a_density_that_is_not_lognormal():
    from scipy.stats import gamma

    def contrast(variance, rng):
        return gamma.ppf(rng.random((len(variance), 1)), 1 / variance, scale=variance)

    part = cells(12_000, 8.0, contrast)
    assert fitted_scale(part) == pytest.approx(1, abs=0.04)
    assert fitted_scale(part, 3.0) > 1.06


@pytest.mark.parametrize(("n_cells", "mean", "noise"), [(8000, 8.0, 0.2), (60_000, 0.5, 0.05)])
def test_noise_in_the_randoms_is_not_taken_for_clustering(n_cells, mean, noise):
    part = cells(n_cells, mean, noise=noise)
    summary = ExcessVariance([part])
    assert (scale := fitted_scale(part, 3.0)) == pytest.approx(1, abs=0.07)
    assert summary.likelihood.chi2(summary.predict([VARIANCE])) < 9
    assert fitted_scale(replace(part, noise=np.zeros(2)), 3.0) > scale + 0.07


def test_the_summary_is_unbiased_and_knows_its_error():
    summaries = [ExcessVariance([cells(300, 5.0, seed=seed)]) for seed in range(300)]
    found = np.array([each.likelihood.data - each.predict([VARIANCE]) for each in summaries])
    claimed = np.mean([np.linalg.inv(each.likelihood.inverse_covariance) for each in summaries], 0)
    assert np.all(np.abs(found.mean(axis=0)) < 3 * found.std(axis=0) / 300**0.5)
    assert np.sqrt(np.diag(claimed)) == pytest.approx(found.std(axis=0), rel=0.2)


def test_the_shipped_pipeline_runs_and_gives_the_same_in_batches(workspace):
    run({"emcee.samples": 3}, pipeline=PIPELINE)
    assert (
        "cluster_mass--ln_a" in (workspace / "output/counts_in_cells_emcee.txt").read_text().lower()
    )
    posterior = clustercal.load_pipeline(PIPELINE, values={"photoz.scatter_scale": (0.9, 1, 1.1)})
    points = posterior.point({"cells.skewness": [1.0, 4.0], "photoz.scatter_scale": [0.95, 1.05]})
    singly = [posterior.pipeline.likelihood(point)[0] for point in points]
    assert posterior.log_likelihood(points) == pytest.approx(singly, abs=1e-3)


def test_sdss_cells_give_the_mass_that_its_w_theta_gives(workspace):
    options = {
        "pipeline.modules": "mass_richness cells_like",
        "cells_like.file": clustercal.files.shipped_root()
        / "modules/cells_like/clustercal_cells_like.py",
    }
    from_w = clustercal.best_fit(clustercal.load_pipeline("pipelines/sdss_dr8.ini"))
    values = dict(zip(from_w.names[1:], from_w.point[1:], strict=True))
    posterior = clustercal.load_pipeline(
        "pipelines/sdss_dr8.ini", options, values | {"cells.skewness": (0.5, 2.5, 5.5)}
    )
    from_cells = clustercal.best_fit(posterior)
    assert from_cells.error[0] < 0.15
    assert from_cells.point[0] == pytest.approx(from_w.point[0], abs=2 * from_cells.error[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: replace(d, cells=None), r"no counts in cells.*\[cells\] nside"),
        (lambda d: replace(d, cells=replace(d.cells, noise=d.cells.noise + 2)), "about 2 randoms"),
        (lambda d: replace(d, cells=replace(d.cells, nside=64)), "about 11 Mpc/h wide"),
        (lambda d: replace(d, survey=replace(d.survey, area=None)), "no effective area"),
        (
            lambda d: replace(
                d,
                cells=replace(
                    d.cells, kind=np.where(d.cells.pixel[:, None] < 20, d.cells.kind, -1)
                ),
            ),
            "Slice 1 covers .* cells.*nside above 16",
        ),
    ],
)
def test_a_data_vector_that_cannot_give_counts_in_cells_is_refused(change, message, workspace):
    write_datavector("other.fits", change(read_datavector("data/sdss_dr8_ngc.fits")))
    with pytest.raises(InputError, match=message):
        clustercal.load_pipeline(PIPELINE, {"clustercal.data_file": "other.fits"})


@pytest.mark.parametrize(("nside", "cautioned"), [(16, False), (32, True)])
def test_cells_narrower_than_the_validated_ones_are_named(nside, cautioned, workspace, caplog):
    data = read_datavector("data/sdss_dr8_ngc.fits")
    slice_cells(data.samples, replace(data.cells, nside=nside))
    assert ("validated only from 30" in caplog.text) == cautioned
