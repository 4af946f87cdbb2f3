"""The studies on the real catalogue and on mocks with a known answer."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from astropy.table import Table

from clustercal import measure, mocks, read_datavector, studies
from clustercal.studies import Study, assembly_bias
from tests.delta_mock import dense_mock, make_dense_mock, study_of_mock
from tests.pipelines import PAPER_PHYSICS, SDSS

pytestmark = [pytest.mark.validation, pytest.mark.usefixtures("workspace")]


def study(name, *overrides):
    studies.run(name, SDSS, name, overrides)
    return json.loads(Path(name, "summary.json").read_text())


def test_halo_bias_leads_the_error_budget_of_sdss():
    summary = study("error-budget", "study.effective_samples=40000")
    shares = summary["variance_share"]["ln_a"]
    assert max(shares, key=shares.get) == "halo_bias"
    assert shares["projection"] < 0.1
    assert sum(shares.values()) == pytest.approx(1, abs=0.04)
    # Both scale the bias: by 1 +- 0.06, and by 1 less the product of two flat priors.
    c1, delta = np.random.default_rng(1).uniform([0.95, 0.011], [3.95, 0.053], (100_000, 2)).T
    expected = np.var(np.log(1 - c1 * delta)) / 0.06**2
    assert shares["assembly_bias"] / shares["halo_bias"] == pytest.approx(expected, rel=0.1)
    assert max(x for each in summary["variance_share_noise"].values() for x in each.values()) < 0.03


def test_the_cosmology_slopes_are_those_of_a_separate_implementation():
    paper = PAPER_PHYSICS | {"wtheta_like.covariance": "jackknife"}
    slopes = study("cosmology", *(f"{k}={v}" for k, v in paper.items()))["slopes"]
    assert list(slopes["ln_a"].values()) == pytest.approx([3.3, 1.0, 2.2], rel=0.1)
    assert list(slopes["alpha"].values()) == pytest.approx([-0.61, 0, -0.52], abs=0.1)


def test_north_and_south_are_measured_with_another_map(public_data):
    summary = study(
        "robustness",
        f"measure.clusters.file={public_data}/sdss/redmapper_dr8_public_v5.10_catalog.fits.gz",
        f"measure.randoms.footprint={public_data}/sdss/boss_survey.ply",
        f"measure.condition_dust.map={public_data}/maps/planck_ebv_nside256_ring.fits.gz",
        *("measure.condition_dust.ordering=ring", "measure.condition_dust.frame=equatorial"),
    )
    assert not summary["skipped"]
    # This folder fits w(theta) with no boost, and nothing else is amiss.
    # Such a fit has no mass to quote, and so none to compare with lensing.
    [no_boost] = summary["cautions"]
    assert "allows no boost" in no_boost
    north, south = summary["regions"]["north"], summary["regions"]["south"]
    assert (north["clusters"], south["clusters"]) == (5134, 2034)
    assert north["best"] == pytest.approx(summary["baseline"]["best"], abs=0.02)
    difference = north["best"]["ln_a"] - south["best"]["ln_a"]
    tension = difference / np.hypot(north["error"]["ln_a"], south["error"]["ln_a"])
    assert summary["tensions"]["north - south"]["statistical"]["ln_a"] == pytest.approx(tension)
    for name in ("weighted by dust alone", "jackknife of 720 patches, not 800"):
        assert 0 < abs(summary["variations"][name]["shift_over_sigma"]["ln_a"]) < 0.5


def test_weights_remove_a_gradient_and_the_halves_of_a_mock_hold_all_of_it():
    make_dense_mock(0, more=["conditions.gradient=0.5"])
    summary = study_of_mock(
        "robustness", "measure.condition_x.map=catalogs/mock_sdss/condition.fits"
    )
    assert summary["variations"]["weighted by x alone"]["shift_over_statistical"]["ln_a"] < -1
    west, east = summary["regions"]["west"], summary["regions"]["east"]
    total = sum(each["clusters"] for each in (west, east))
    assert total == sum(each.count for each in read_datavector("dense.fits").samples)


@pytest.mark.parametrize(
    ("name", "key", "entry", "saved"),
    [
        ("physics", "effects", "jackknife", 1),
        ("robustness", "variations", "jackknife covariance", 2),
    ],
)
def test_a_stored_jackknife_is_used_only_while_the_catalogue_gives_it(
    name, key, entry, saved, monkeypatch
):
    def shift_and_measurements(*overrides):
        shutil.rmtree(name, ignore_errors=True)
        counted.reset_mock()
        return study_of_mock(name, *overrides)[key][entry]["shift"], counted.call_count

    make_dense_mock(0)
    monkeypatch.setattr(Study, "_judge", lambda _: {})
    monkeypatch.setattr(
        measure, "measure_catalogue", counted := Mock(wraps=measure.measure_catalogue)
    )
    quick, few = shift_and_measurements()
    # Any change that the user asks for has everything measured again.
    full, many = shift_and_measurements("measure.jackknife.patches=150")
    assert quick == pytest.approx(full, abs=1e-4)
    assert few == many - saved

    clusters = Table.read(path := "catalogs/mock_sdss/clusters.fits")
    clusters.meta.clear()
    clusters[1:].write(path, overwrite=True)
    assert shift_and_measurements()[1] == many


@pytest.mark.parametrize("d1", [0.0, 3.6])
def test_d1_is_recovered_over_many_mocks(d1, monkeypatch):
    """One mock goes through the command. The rest repeat its measurement and fit, in memory."""
    monkeypatch.setattr(Study, "_judge", lambda _: {})
    split = Mock(wraps=assembly_bias.measure_delta_bins)
    monkeypatch.setattr(assembly_bias, "measure_delta_bins", split)
    make_dense_mock(d1)
    found = [study_of_mock("assembly-bias")]
    base, best, settings = split.call_args.args
    plan = mocks.plan_mock(mocks.read_mock_settings(*dense_mock(d1)))
    region = replace(settings.region, **vars(plan.sky.footprint.region), max_empty=1)
    settings = replace(settings, region=region)
    for seed in range(2, 151):
        inputs = measure.Inputs(mocks.draw_clusters(plan, seed), footprint=plan.sky.footprint)
        monkeypatch.setattr(measure, "read_inputs", Mock(return_value=inputs))
        randoms = replace(settings.randoms, seed=seed, multiple=10)
        found.append(assembly_bias.analyse(split(base, best, replace(settings, randoms=randoms))))
    values, errors = np.transpose([(each["d1"], each["d1_error"]) for each in found])
    print(f"d1 = {d1}:", values.mean(), values.std(ddof=1), errors.mean())
    # So many mocks show a bias of a quarter of the error, and measure a scatter to 6%.
    assert values.mean() == pytest.approx(d1, abs=3 * errors.mean() / np.sqrt(len(values)))
    assert np.std((values - d1) / errors, ddof=1) == pytest.approx(1, abs=0.18)
