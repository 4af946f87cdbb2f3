"""[selection] limit: unclustered clusters, thinned by a limit that the measurement must undo."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from astropy.table import Table
from scipy.special import ndtr

import clustercal
from clustercal.arrays import SQUARE_DEGREE
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.universe import Cosmology
from clustercal.data.files import replace_datavector
from clustercal.errors import InputError
from clustercal.halos.bias import tinker10_bias
from clustercal.halos.mass_function import halo_counts, halo_table, tinker08_multiplicity
from clustercal.measure import summary

Z = np.linspace(0.2, 0.4, 21)
# West of RA 35 the limit passes 30 at z = 0.3. In the east it is half as high again.
LIMITS = {"west": 30 * (Z / 0.3) ** 2, "east": 45 * (Z / 0.3) ** 2}
LIMITED = ("selection.limit=limit.csv", "bins.richness=20 29 45 inf", "randoms.multiple=10")


def write_limit(limits=LIMITS, z=Z):
    rows = [
        (at, x, patch, 298.5) for patch in limits for at, x in zip(z, limits[patch], strict=True)
    ]
    Table(rows=rows, names=("z", "limit", "patch", "area")).write("limit.csv", overwrite=True)


@pytest.fixture
def table(config, toy):
    """The clusters before the limit, each with its patch."""
    c = toy.draw(4000, 3)
    rows = Table({"RA": np.degrees(c.ra), "DEC": np.degrees(c.dec), "Z": c.z, "Z_ERR": c.z_err})
    rows["LAMBDA"], rows["FIELD"] = c.richness, np.where(rows["RA"] < 35, "west", "east")
    rows.write("clusters.fits", overwrite=True)
    write_limit()
    return rows


def is_found(rows):
    return rows["LAMBDA"] > np.where(rows["RA"] < 35, 30, 45) * (rows["Z"] / 0.3) ** 2


def test_a_limit_drops_clusters_leaves_bins_out_and_leaves_no_clustering(table):
    data = clustercal.measure_wtheta("toy.ini", [*LIMITED, "line_of_sight.edges=0 40 100 200"])
    assert [x.name for x in data.samples] == ["z1_r1", "z1_r2", "z1_r3", "z2_r2", "z2_r3"]
    assert sum(x.count for x in data.samples) == pytest.approx(is_found(table).sum(), abs=3)
    assert data.survey.area / SQUARE_DEGREE == pytest.approx(597)
    assert not data.survey.incomplete
    # The pairs are near, and the patches wide. Uniform randoms would give w of 0.1 to 1.
    w, error = data.wtheta.w, np.sqrt(np.diag(data.wtheta.covariance))
    assert np.mean((w / error) ** 2) < 2
    assert abs(np.average(w, weights=error**-2)) < 0.02
    rows = data.line_of_sight.rows
    assert abs(np.average(rows.xi, weights=1 / rows.shot_variance)) < 0.02
    # No cluster of richness 29 to 45 is found beyond z = 0.367.
    assert data.samples[3].window.cumulative(np.array([0.37]), 0) > 0.995

    for name, as_sacc in (("a.fits", False), ("a.sacc", True)):
        replace_datavector(Path(name), data, as_sacc=as_sacc)
        limit = clustercal.read_datavector(name).survey.limit
        assert limit.names == ("east", "west")
        np.testing.assert_allclose(limit.value, [LIMITS["east"], LIMITS["west"]])


def test_randoms_that_cannot_follow_the_patches_get_a_caution(table):
    table[is_found(table)]["RA", "DEC", "Z", "Z_ERR", "LAMBDA"].write("bare.fits")
    overrides = [*LIMITED, "clusters.file=bare.fits", "region.max_empty=1"]
    data = clustercal.measure_wtheta("toy.ini", overrides)
    assert "randoms cannot follow it" in data.survey.notes[0]
    assert data.wtheta.w.mean() > 0.1


def test_a_slice_that_the_limit_empties_is_left_out(table):
    Path("limit.csv").write_text("z,limit\n0.2,20\n0.29,30\n0.3,1e5\n0.4,1e5\n")
    data = clustercal.measure_wtheta("toy.ini", LIMITED)
    assert {x.z_range for x in data.samples} == {(0.2, 0.3)}
    assert data.survey.area is None


def test_counts_are_refused_above_a_limit_that_is_too_low(table):
    rng = np.random.default_rng(0)
    table[table["LAMBDA"] > 40 * rng.lognormal(0, 0.25, len(table))].write("soft.fits")
    Path("limit.csv").write_text("z,limit\n0,0.4\n1,0.4\n")
    data = clustercal.measure_wtheta(
        "toy.ini", [*LIMITED, "clusters.file=soft.fits", "region.area=590"]
    )
    with pytest.raises(InputError, match=r"thins out above \[selection\] limit"):
        clustercal.Model(data, "richness_mass").part("counts")


def test_clusters_without_a_redshift_are_made_up_by_the_rest(table):
    table["Z"][np.flatnonzero(table["LAMBDA"] > 45)[::5]] = -1
    table.write("clusters.fits", overwrite=True)
    Path("limit.csv").write_text("z,limit\n0,20\n1,20\n")
    data = clustercal.measure_wtheta("toy.ini", LIMITED)
    assert [x.mean_weight for x in data.samples[:3]] == pytest.approx([1, 1, 1.25], abs=0.002)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("z,limit\n0.25,20\n0.4,30\n", "must span all slices"),
        ("z,limit\n0.2,20\n0.2,21\n0.4,30\n", "row 2 repeat"),
        ("z,flux\n0.2,20\n0.4,30\n", "no column limit"),
        ("redshift,limit\n0.2,20\n0.4,30\n", "redshift would be left unused"),
        ("patch,limit\n1,20\n2,30\n", "no column area"),
        ("patch,area,limit\nwest,300,20\nnorth,290,30\n", "has no patch east"),
        ("patch,area,limit\nwest,100,20\neast,100,30\n", "cover 200 square degrees"),
        ("z,limit,width\n0.2,20,5\n0.4,30,5\n", r"width of the limit in ln\(observable\)"),
        ("z,limit\n0.2,2e14\n0.4,3e14\n", "4,000 clusters lie below the limit"),
    ],
)
def test_a_bad_table_is_refused(table, text, message):
    Path("limit.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        clustercal.measure_wtheta("toy.ini", [*LIMITED, "region.area=590"])


def test_the_model_of_a_limit_is_the_sum_over_halos_that_pass_it(table):
    data = clustercal.measure_wtheta(
        "toy.ini", [*LIMITED, "clusters.selection=gas", "clusters.sigma_z=0"]
    )
    # The west's edge is soft, and the east's sharp.
    limit = replace(data.survey.limit, width=np.outer([0, 0.2], np.ones(len(Z))))
    data = replace(data, survey=replace(data.survey, limit=limit))
    found = clustercal.Model(data, "richness_mass").clusters({})

    z, ln_mass = np.arange(0.2005, 0.4, 0.001), np.arange(31, 37, 0.04)
    halos = halo_table(stored_universe(Cosmology(), 0.5), z, ln_mass)
    number = halo_counts(halos, tinker08_multiplicity) * 0.001
    mean = 4.26 + 0.943 * (ln_mass - np.log(5e14 / 0.6774)) + np.log(data.proxy.unit)
    mean = mean + 0.207 * np.log((1 + z[:, np.newaxis]) / 1.45)
    east, west = (np.log(np.interp(z, Z, LIMITS[x]))[:, np.newaxis] for x in ("east", "west"))
    for index, sample in enumerate(data.samples):
        low, high = np.log(np.minimum(sample.richness_range, 3000))
        sharp = ndtr((high - mean) / 0.15) - ndtr((np.clip(east, low, high) - mean) / 0.15)
        steps = np.linspace(low, high, 101)
        chances = np.diff([ndtr((x - mean) / 0.15) for x in steps], axis=0)
        soft = np.sum(chances * [ndtr((x - west) / 0.2) for x in (steps[1:] + steps[:-1]) / 2], 0)
        own = number * (sharp + soft) / 2 * ((z < 0.3) == (sample.slice_index == 0))[:, np.newaxis]
        assert found.density[index] == pytest.approx(own.sum(), rel=0.004)
        assert found.mass[index] == pytest.approx(np.sum(own * np.exp(ln_mass)) / own.sum(), 0.003)
        bias = np.sum(own * tinker10_bias(halos.sigma)) / own.sum()
        assert found.bias[index] == pytest.approx(bias, rel=0.002)


def test_stacks_follow_the_limit_and_unbinned_counts_hold_every_cluster(table):
    table["Z"][np.flatnonzero(table["LAMBDA"] > 90)[:3]] = np.nan
    table.write("clusters.fits", overwrite=True)
    overrides = [*LIMITED, "selection.unbinned=T", "clusters.sigma_z=0"]
    data = clustercal.measure_wtheta("toy.ini", overrides)
    assert len(data.unbinned.z) == is_found(table).sum() + 3
    assert "3 with no redshift. The file holds their values" in summary(data)

    profiles = clustercal.read_datavector(Path(__file__).parents[1] / "frozen/profiles_v2.fits")
    stacks = tuple(
        replace(stack, z_range=x.z_range, richness_range=x.richness_range)
        for stack, x in zip(itertools.cycle(profiles.profiles.stacks), data.samples)
    )
    data = replace(data, profiles=replace(profiles.profiles, stacks=stacks))
    found = clustercal.Model(data, "richness_mass").clusters({})
    # A stack also weights each redshift by its lensing, which moves these masses by under 0.5%.
    np.testing.assert_allclose(found.stacks.mass, found.mass, rtol=0.005)
    low = replace(data.survey.limit, value=data.survey.limit.value / 10)
    complete = replace(data, survey=replace(data.survey, limit=low))
    unlimited = clustercal.Model(complete, "richness_mass").clusters({}).stacks.mass
    assert found.stacks.mass[3] > 1.05 * unlimited[3]
    # The total also has the bin that was left out, in which the limit leaves next to nothing.
    assert found.abundance[0] == pytest.approx(data.survey.area * found.density.sum(), rel=0.002)
