"""The default pipelines, on the shipped data."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from clustercal import InputError, Model, best_fit, load_pipeline, read_datavector
from clustercal.files import shipped_root
from clustercal.judgements import FEWEST_PAIRS_IN_A_ROW
from clustercal.statistics.xi_rp_pi import merge_sparse_rows
from tests.cones import BOOST, LN_A, default_posterior, initialised_posterior
from tests.pipelines import RELEASED, run

SDSS = "pipelines/sdss_dr8.ini"
HELD = {"mass_richness.sigma": 0.35, "projection.f": 0}


@pytest.fixture(scope="module")
def sdss():
    return read_datavector(shipped_root() / "data" / "sdss_dr8_ngc.fits")


def found(posterior, *names):
    fit = best_fit(posterior)
    return [(fit.point[i], fit.error[i]) for i in map(fit.names.index, names)]


def with_xi(data, xi):
    measured = data.line_of_sight
    return replace(data, line_of_sight=replace(measured, rows=replace(measured.rows, xi=xi)))


def test_sdss_shows_the_boost_and_the_tidal_term():
    sdss = read_datavector(shipped_root() / "data" / "sdss_dr8.fits")
    fitted = found(default_posterior(sdss, values=HELD), LN_A, BOOST, "selection_bias--tidal")
    (ln_a, error), (boost, boost_error), (tidal, tidal_error) = fitted
    # Simet et al. (2017), whose own error is 0.07.
    assert ln_a == pytest.approx(33.24, abs=2 * np.hypot(error, 0.07))
    assert boost > 2.5 * boost_error
    assert tidal_error < 0.25
    assert tidal < 0


def test_the_analytic_errors_are_the_jackknifes_on_average(sdss):
    measured = sdss.line_of_sight
    assert np.mean((measured.jackknife_error / measured.error) ** 2) == pytest.approx(1, abs=0.1)


def test_a_mask_error_is_marginalised_over(sdss):
    truth = {"mass_richness.ln_a": 33.3, "mass_richness.alpha": 1.2, "mass_richness.beta": 0}
    xi = Model(sdss).predict(truth | {"selection_bias.boost": 0.3}, "line_of_sight")
    holes = 0.11 * np.exp(-sdss.line_of_sight.rows.r_min / 40)
    wrong = with_xi(sdss, (1 + xi) * (1 + holes) - 1)
    [(clean, _)], [(masked, _)] = (
        found(default_posterior(each, values=HELD), LN_A) for each in (with_xi(sdss, xi), wrong)
    )
    trusting = default_posterior(wrong, {"clustering_like.mask_error": 0}, HELD)
    assert masked == pytest.approx(clean, abs=0.03)
    misled, right = map(best_fit, (trusting, default_posterior(with_xi(sdss, xi), values=HELD)))
    assert np.max(np.abs(misled.point - right.point) / right.error) > 1  # a whole error


def test_merged_rows_hold_enough_pairs_and_have_the_covariance_of_their_means(sdss):
    measured = sdss.line_of_sight
    rows = measured.rows
    merged = merge_sparse_rows(sdss, rows.pi_min < 100)
    matrix = merged(np.eye(len(rows.xi)))
    assert_allclose(matrix.sum(axis=0), 1)
    assert np.array_equal(matrix.any(axis=1), rows.pi_min < 100)
    assert_allclose(merged(rows.pi_min), rows.pi_min[matrix.argmax(axis=0)], atol=1e-9)
    assert (
        np.median(rows.pairs @ (matrix > 0)) > FEWEST_PAIRS_IN_A_ROW > np.quantile(rows.pairs, 0.3)
    )
    assert_allclose(
        merged.covariance(measured), matrix.T @ measured.covariance @ matrix, 1e-9, 1e-15
    )


def test_the_errors_are_the_diagonal_of_the_covariance(sdss):
    assert_allclose(sdss.line_of_sight.error**2, np.diag(sdss.line_of_sight.covariance), 1e-12)


def test_rows_of_many_slices_merge_in_bands_that_keep_their_richnesses(sdss):
    """Twenty slices of two samples, in which every row expects a quarter of enough pairs."""
    samples = [replace(sdss.samples[0], slice_index=index // 2) for index in range(40)]
    first, second = np.triu_indices(40)
    ones, kind = np.ones(len(first)), first % 2 + second % 2
    rows = replace(sdss.line_of_sight.rows, first=first, second=second, r_min=ones, pi_min=ones)
    rows = replace(rows, shot_variance=1 / np.random.default_rng(0).uniform(5, 5.5, len(first)))
    factors = replace(sdss.line_of_sight.factors, xi=0 * ones, bias=np.ones(40))
    measured = replace(sdss.line_of_sight, rows=rows, factors=factors)
    merged = merge_sparse_rows(replace(sdss, samples=samples, line_of_sight=measured), ones > 0)
    for band in (first // 4, second // 4):
        assert_allclose(merged(band**2), merged(band) ** 2)
    apart = merged(second // 4 - first // 4) > 0.5
    assert apart.sum() == 45 * 4
    assert_allclose(merged(kind**2)[apart], merged(kind)[apart] ** 2)


def test_one_point_and_a_batch_agree(sdss):
    posterior = default_posterior(sdss)
    points = posterior.start + np.outer([0.1, -0.2], posterior.prior_sd)
    alone = [posterior.pipeline.likelihood(point)[0] for point in points]
    named_prior = posterior.log_prior(points) - posterior.log_parameter_priors(points)
    assert_allclose(posterior.log_likelihood(points) + named_prior, alone, 1e-10)


def test_the_amplitude_prior_is_a_prior_and_can_be_turned_off(sdss):
    on, off = (default_posterior(sdss, {"clustering_like.amplitude_prior": x}) for x in "TF")
    points = on.point({"mass_richness.ln_a": [33.0, 33.6]})
    assert (on.named_priors, off.named_priors) == (["amplitude_prior"], [])
    assert_allclose(on.log_likelihood(points), -on.chi2(points) / 2)
    assert_allclose(on.log_profile(points), off.log_posterior(points))
    assert_allclose(on.log_posterior(points), on.log_prior(points) + on.log_likelihood(points))
    assert_allclose(on.chain_columns(points)[:, 1], on.log_prior(points))
    assert np.diff(on.log_prior(points) - off.log_prior(points)) > 1


@pytest.mark.usefixtures("default_workspace")
def test_surveys_that_share_a_relation_have_one_amplitude_prior(sdss):
    patches = sdss.survey.patches
    south = replace(
        sdss, survey=replace(sdss.survey, patches=replace(patches, dec=patches.dec - 1.4))
    )
    assert load_pipeline(SDSS, data=[sdss, south]).named_priors == ["amplitude_prior"]


@pytest.mark.usefixtures("default_workspace")
def test_a_search_for_the_peak_leaves_out_the_amplitude_prior():
    options = {"runtime.sampler": "maxlike", "maxlike.maxiter": 2, "maxlike.reiterations": 1}
    run(options | {"output.filename": "peak.txt", "maxlike.max_posterior": "F"})
    *point, _, ln_like, _ = np.loadtxt("peak.txt")
    assert ln_like == pytest.approx(load_pipeline(SDSS).log_likelihood(point))


def test_wtheta_alone_marginalises_over_the_boost_and_says_so(caplog, tmp_path):
    data = read_datavector(RELEASED / "data/sdss_dr8_ngc.fits")
    posterior = initialised_posterior(tmp_path, data, values=HELD)
    assert "marginalises over a prior of 0.25 +- 0.15" in caplog.text
    (ln_a, error), (_, boost_error) = found(posterior, LN_A, BOOST)
    assert boost_error == pytest.approx(0.15, rel=0.1)
    assert error > 0.25
    assert ln_a == pytest.approx(33.24, abs=1.5 * error)


@pytest.mark.usefixtures("default_workspace")
@pytest.mark.parametrize(
    ("pipeline", "options", "values", "message"),
    [
        (
            SDSS,
            {"pipeline.modules": "matter_w mass_richness wtheta_like clustering_like"},
            {},
            "twice",
        ),
        (SDSS, {"clustering_like.r_min": 50}, {}, "leave no data"),
        (SDSS, {"matter_w.limber": "T"}, {}, r"Nothing reads the section \[matter_w\]"),
        ("pipelines/selection_bias.ini", {}, {"selection_bias.b0": 1.2}, "Keep boost, or those"),
        ("pipelines/baxter2016.ini", {}, {"selection_bias.depth": 100}, "nothing without boost"),
    ],
)
def test_settings_that_would_mislead_are_refused(pipeline, options, values, message):
    with pytest.raises(InputError, match=message):
        load_pipeline(pipeline, options, values)


@pytest.mark.usefixtures("default_workspace")
def test_separations_inside_the_validated_ones_are_named_whether_fitted_or_not(sdss, caplog):
    measured = sdss.line_of_sight
    r_min = measured.rows.r_min
    rows = replace(measured.rows, r_min=np.where(r_min == r_min.min(), 0.9, 1) * r_min)
    data = replace(sdss, line_of_sight=replace(measured, rows=rows))
    for options, words in (({}, "Left out"), ({"clustering_like.r_min": 5}, "validated only")):
        caplog.clear()
        load_pipeline(SDSS, options, None, data)
        assert words in caplog.text


def test_rows_that_expect_no_pair_merge_further_and_keep_their_radii(sdss):
    """With a fiftieth of the clusters, as Planck has, single pairs would be far outliers."""
    measured = sdss.line_of_sight
    rows = replace(measured.rows, shot_variance=50**2 * measured.rows.shot_variance)
    sparse = replace(sdss, line_of_sight=replace(measured, rows=rows))
    merged = merge_sparse_rows(sparse, np.ones(len(rows.xi), bool))
    pairs = np.add.reduceat(
        ((1 + measured.factors.xi) / rows.shot_variance)[merged.order], merged.starts
    )
    # Poisson noise adds 1 / pairs to each row's variance of chi2, which is 2 for a Gaussian.
    assert np.mean(1 / pairs) < 2
    assert_allclose(merged(rows.r_min**2), merged(rows.r_min) ** 2)
