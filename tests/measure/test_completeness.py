"""Counts are fitted only where a sample is complete, or its selection function is given."""

from pathlib import Path

import healpy
import numpy as np
import pytest
from astropy.table import Table

import clustercal
from clustercal.arrays import SQUARE_DEGREE
from clustercal.errors import InputError
from clustercal.measure import summary

AREA = "region.area=590"
PLANCK = """
[clusters]
cuts = REDSHIFT > 0, COSMO == T
richness = MSZ
selection = gas
sigma_z = 0.005
[randoms]
footprint = auto
[region]
area = 28000
[bins]
richness = 2 5 inf
redshift = 0.03 0.2 0.5
theta_min = 60
theta_max = 400
n_theta = 3
"""


@pytest.fixture
def table(config):
    """The toy's clusters, with a signal-to-noise that follows richness and a random flag."""
    rows, rng = Table.read("clusters.fits"), np.random.default_rng(5)
    rows["SNR"] = rows["LAMBDA"] / 4 * rng.lognormal(0, 0.25, len(rows))
    rows["FLAG"] = rng.random(len(rows)) < 0.5
    return rows


def measured(rows, *overrides):
    rows.write("clusters.fits", overwrite=True)
    return clustercal.measure_wtheta("toy.ini", overrides)


def test_cuts_that_halve_a_bin_need_a_selection_function(table):
    data = measured(table, AREA, "clusters.cuts=FLAG == T")
    clustercal.write_datavector("a.fits", data)
    model = clustercal.Model(clustercal.read_datavector("a.fits"), "richness_mass")
    with pytest.raises(InputError, match=r"z1_r1 is incomplete: .*cuts.* (4[5-9]|5[0-5])% "):
        model.part("counts")
    np.savetxt("half.txt", [[10, 0.5], [1e4, 0.5]], header="richness completeness")
    data = measured(table, AREA, "clusters.cuts=FLAG == T", "region.completeness_file=half.txt")
    assert (
        clustercal.Model(data, "richness_mass").part("counts").observed.sum() == table["FLAG"].sum()
    )
    assert "Clusters: z = Z, z_err = Z_ERR, richness = LAMBDA, weight = none" in summary(data)


def test_rows_dropped_for_want_of_a_redshift_count_against_their_own_richness(table):
    table["Z"][table["FLAG"] & (table["LAMBDA"] < 30)] = -1
    reasons = measured(table, AREA, "clusters.cuts=Z > 0").survey.incomplete
    assert list(map(bool, reasons)) == [True, False, True, False]


def test_cuts_on_the_sky_or_beyond_the_bins_lose_nothing(table):
    table["FIELD"] = np.where(table["DEC"] > 0, "north", "south")
    cuts = "clusters.cuts=FIELD == north, LAMBDA > 22", "randoms.cuts=DEC > 0"
    survey = measured(table, "region.area=295", "bins.richness=22 30 inf", *cuts).survey
    assert (survey.area is not None, survey.incomplete) == (True, ())


def test_a_file_that_was_cut_in_signal_is_incomplete_with_or_without_that_column(table):
    bins = "bins.richness=20 70 inf", "bins.redshift=0.2 0.4", "bins.theta_min=20"
    table = table[table["SNR"] > 8]
    poor, rich = measured(table, AREA, *bins).survey.incomplete
    assert ("SNR = 8" in poor, rich) == (True, "")
    table.remove_column("SNR")
    poor, rich = measured(table, AREA, *bins).survey.incomplete
    assert ("thins out" in poor, rich) == (True, "")


def test_a_mask_of_0_and_1_gives_its_area(table):
    ra, dec = healpy.pix2ang(64, np.arange(12 * 64**2), lonlat=True)
    mask = (abs(ra - 35) < 14) & (abs(dec) < 9)
    healpy.write_map("mask.fits", mask, coord="C", dtype=np.int16)
    survey = measured(table, "randoms.footprint=mask.fits", "region.max_outside=1").survey
    assert survey.area / SQUARE_DEGREE == pytest.approx(41253 * mask.mean(), rel=1e-3)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.validation
def test_plancks_cosmology_sample_measures_cleanly_and_its_counts_are_refused(public_data, config):
    Path(config).write_text(PLANCK)
    path = public_data / "sz/HFI_PCCS_SZ-union_R2.08.fits"
    data = clustercal.measure_wtheta(config, [f"clusters.file={path}"])
    assert list(map(bool, data.survey.incomplete)) == [True] * 4
