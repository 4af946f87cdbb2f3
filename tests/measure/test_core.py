from dataclasses import replace

import healpy as hp
import numpy as np
import pytest

from clustercal.arrays import SQUARE_DEGREE
from clustercal.catalogs.footprint import Footprint
from clustercal.catalogs.healpix import SkyMap
from clustercal.config import parse_config
from clustercal.data import whole_slices
from clustercal.errors import InputError
from clustercal.measure import Inputs, measure_catalogue, read_settings
from clustercal.statistics.wtheta.measurement import summary
from clustercal.statistics.wtheta.prediction import validated_rows

LON, LAT = hp.pix2ang(64, np.arange(12 * 64**2), nest=True, lonlat=True)
BOX = SkyMap(64, None, 1.0 * ((LON > 19) & (LON < 51) & (np.abs(LAT) < 11)))
REGION = ("region.ra=20 50", "region.dec=-10 10")


def chi2(rows):
    return rows.w @ np.linalg.solve(rows.covariance, rows.w)


def dropped(data):
    return {lost.reason: lost.count for lost in data.survey.dropped}


def pair_fraction(a, b, low, high):
    cosine = np.outer(np.sin(a.dec), np.sin(b.dec))
    cosine += np.outer(np.cos(a.dec), np.cos(b.dec)) * np.cos(np.subtract.outer(a.ra, b.ra))
    inside = (cosine <= np.cos(low)) & (cosine > np.cos(high))
    return (
        a.weight
        @ inside
        @ b.weight
        / (a.weight.sum() * b.weight.sum() - (a is b) * a.weight @ a.weight)
    )


def test_each_row_is_landy_szalay_for_its_samples_with_their_own_randoms(toy):
    rng = np.random.default_rng(0)
    clusters, randoms = (
        replace(toy.draw(n, n), weight=rng.uniform(0.5, 2, n)) for n in (400, 2000)
    )
    data = toy.measure(clusters=clusters, randoms=randoms)
    d, r = (
        [c.select((c.z >= 0.3) * 2 + (c.richness >= 30) == k) for k in range(4)]
        for c in (clusters, randoms)
    )
    assert [sample.count for sample in data.samples] == [len(sample) for sample in d]
    assert list(zip(data.wtheta.first, data.wtheta.second, strict=True))[::2] == [
        (0, 0), (0, 1), (1, 1), (2, 2), (2, 3), (3, 3)
    ]  # fmt: skip
    for rows in (data.wtheta, data.cross_slices):
        for a, b, *edges, w in zip(
            rows.first, rows.second, rows.theta_min, rows.theta_max, rows.w, strict=True
        ):
            dd, dr, rd, rr = (pair_fraction(x[a], y[b], *edges) for x in (d, r) for y in (d, r))
            assert w == pytest.approx((dd - dr - rd) / rr + 1, abs=1e-9)
    mean = np.average(d[3].richness, weights=d[3].weight)
    assert data.samples[3].nodes.weight @ data.samples[3].nodes.richness == pytest.approx(
        mean, rel=1e-4
    )


def test_row_order_changes_nothing(toy, baseline):
    rng = np.random.default_rng(0)
    clusters, randoms = (c.select(rng.permutation(len(c))) for c in (toy.clusters, toy.randoms))
    shuffled = toy.measure(clusters=clusters, randoms=randoms)
    np.testing.assert_allclose(shuffled.wtheta.w, baseline.wtheta.w, atol=1e-12)
    np.testing.assert_allclose(shuffled.wtheta.covariance, baseline.wtheta.covariance, atol=1e-12)
    np.testing.assert_array_equal(
        shuffled.samples[1].window.weight, baseline.samples[1].window.weight
    )


def test_a_survey_across_ra_zero_gives_the_same_w(toy, baseline):
    clusters, randoms = (
        replace(c, ra=(c.ra - 0.6) % (2 * np.pi)) for c in (toy.clusters, toy.randoms)
    )
    moved = toy.measure("region.ra=300 90", clusters=clusters, randoms=randoms)
    np.testing.assert_allclose(moved.wtheta.w, baseline.wtheta.w, atol=1e-10)
    assert [a.relative_area for a in moved.survey.abundances] == pytest.approx([0.5] * 4, abs=0.05)


def test_whole_slices_equal_a_measurement_without_richness_bins(toy, baseline):
    merged, _ = whole_slices(baseline.samples, baseline.cross_slices)
    undivided = toy.measure("bins.richness=20 inf").cross_slices
    np.testing.assert_allclose(merged.w, undivided.w, atol=1e-12)
    np.testing.assert_allclose(merged.error, undivided.error, rtol=0.02)


def test_the_summary_gives_slices_with_no_pairs_their_poisson_error(baseline):
    rows, noise = baseline.cross_slices, np.diag(baseline.shot_noise)
    one_pair = noise[rows.first] * noise[rows.second]
    empty = replace(
        rows, w=0 * rows.w - 1, covariance=1e-6 * rows.covariance, random_share=one_pair
    )
    lines = summary(replace(baseline, cross_slices=empty))[:-1]
    # Each line is the mean of four rows, unequally weighted, which each expect one pair.
    assert lines
    assert all(0.5 <= float(line.split("+-")[1]) < 1 for line in lines)


def test_cross_slice_rows_can_join_the_fitted_vector(toy, baseline):
    fitted = toy.measure("cross_slices.fit=T")
    assert fitted.cross_slices is None
    np.testing.assert_array_equal(
        fitted.wtheta.w, np.append(baseline.wtheta.w, baseline.cross_slices.w)
    )
    np.testing.assert_allclose(fitted.wtheta.covariance[:12, 12:], baseline.cross_covariance)


def test_a_region_cuts_clusters_and_randoms_alike(toy):
    east = [c.select(c.ra >= np.radians(30)) for c in (toy.clusters, toy.randoms)]
    by_hand = toy.measure(clusters=east[0], randoms=east[1])
    data = toy.measure("region.ra=30 60", "subregion_rest.ra=0 30")
    np.testing.assert_allclose(data.wtheta.w, by_hand.wtheta.w, atol=1e-12)
    assert dropped(data)["randoms lie outside [region]"] == len(toy.randoms) - len(east[1])
    assert sum(a.counts.sum() for a in data.survey.abundances) == len(toy.clusters) - len(east[0])
    assert data.survey.abundances[0].relative_area == pytest.approx(0.5, abs=0.02)


def test_randoms_drawn_to_the_local_depth_leave_no_false_clustering(toy):
    depth = replace(BOX, values=np.where(LON < 35, 0.33, 0.5))
    data = toy.measure(*REGION, "region.area=600", randoms=None, footprint=Footprint(BOX, depth))
    too_far = toy.clusters.z >= depth.at(toy.clusters.ra, toy.clusters.dec)
    assert dropped(data) == {"clusters lie beyond the footprint's ZMAX": too_far.sum()}
    assert chi2(data.wtheta) < 40
    assert np.array(data.survey.slice_areas) / SQUARE_DEGREE == pytest.approx([600, 372], rel=0.02)
    flat = toy.measure(
        *REGION, clusters=toy.clusters.select(~too_far), randoms=None, footprint=Footprint(BOX)
    )
    assert flat.wtheta.w[6:].mean() > 0.15
    assert flat.survey.area is None


@pytest.mark.parametrize("drawn", [False, True])
def test_a_few_stray_clusters_are_dropped_and_many_are_refused(toy, drawn):
    inputs = {"randoms": None, "footprint": Footprint(BOX)} if drawn else {}
    overrides = ("randoms.multiple=10", "cross_slices.pairs=none")

    def with_strays(count):
        return replace(toy.clusters, dec=toy.clusters.dec + (np.arange(2000) < count))

    assert list(dropped(toy.measure(*overrides, clusters=with_strays(9), **inputs)).values()) == [9]
    with pytest.raises(InputError, match=r"clusters\.fits: 200 of 2,000 .* rows 1, 2, 3, 4, 5 and"):
        toy.measure(clusters=with_strays(200), **inputs)


def test_randoms_where_the_catalogue_has_no_clusters_are_refused(toy):
    with pytest.raises(InputError, match="of the randoms lie where"):
        toy.measure(clusters=toy.clusters.select(toy.clusters.ra < np.radians(40)))


def test_randoms_that_stop_at_richness_20_cannot_serve_poorer_clusters(toy):
    poorer, randoms = replace(toy.clusters, richness=toy.clusters.richness - 5), toy.draw(20_000, 3)
    for edges in ("5 20 inf", "5 30 inf"):
        with pytest.raises(InputError, match=r"does not cover sample z._r1.*richness = none"):
            toy.measure(f"bins.richness={edges}", clusters=poorer, randoms=randoms)


def test_few_randoms_are_noted_and_fewer_than_clusters_refused(toy, baseline, caplog):
    assert baseline.survey.notes == ()
    (note,) = toy.measure(randoms=toy.draw(10_000, 3)).survey.notes
    assert "randoms per cluster" in note
    assert note in caplog.text
    with pytest.raises(InputError, match="more randoms than clusters"):
        toy.measure(randoms=toy.draw(1000, 3))


def test_angles_beyond_the_patches_are_noted(toy):
    (note,) = toy.measure("bins.theta_max=300", "cross_slices.pairs=none").survey.notes
    assert "cannot be trusted" in note
    assert "[covariance] method = analytic" in note


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "bins.richness=5 20 inf",
            r"sample z1_r1 \(z 0.2 to 0.3, richness 5 to 20\) has no clusters",
        ),
        ("jackknife.patches=14", "too few for a vector of 12"),
        ("jackknife.patches=1000000", "from 2 to"),
        ("jackknife.method=simpel", "Did you mean simple"),
        ("region.dec=50 60", "no clusters are left"),
        ("region.dec=10 -10", "two rising angles"),
        ("region.area=-1", "square degrees"),
        ("condition_dust.weight=T", "one of map and column"),
    ],
)
def test_a_senseless_setting_is_refused(toy, override, message):
    with pytest.raises(InputError, match=message):
        toy.measure(override)


def test_with_few_patches_the_caution_points_to_the_analytic_covariance(toy):
    (note,) = toy.measure("jackknife.patches=20").survey.notes
    assert "inverse covariance is noisy" in note
    assert "[covariance] method = analytic" in note


def test_a_config_needs_no_angles(toy):
    config = parse_config(
        "[bins]\nrichness = 20 inf\nredshift = 0.2 0.4\n[jackknife]\npatches = 100"
    )
    data = measure_catalogue(Inputs(toy.clusters, toy.randoms), read_settings(config))
    assert data.wtheta.usable.all()
    assert validated_rows(data.samples, data.wtheta).all()
    assert np.all(data.line_of_sight.error > 0)
