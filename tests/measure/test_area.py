import healpy
import numpy as np
import pytest

from clustercal.arrays import SQUARE_DEGREE
from clustercal.catalogs.footprint import read_footprint
from clustercal.catalogs.healpix import MapFile
from clustercal.errors import InputError

ONE_BIN = ("bins.richness=20 inf", "bins.redshift=0.2 0.4", "bins.theta_min=20")


@pytest.mark.parametrize(
    "overrides", [["region.area=560"], ["region.area=420", "region.max_holes=0.35"]]
)
def test_an_area_that_the_randoms_bear_out_is_kept(toy, overrides):
    survey = toy.measure(*ONE_BIN, *overrides).survey
    assert f"region.area={survey.area / SQUARE_DEGREE:.0f}" == overrides[0]
    assert not any("effective area" in note for note in survey.notes)


@pytest.mark.parametrize("factor", [2, 1.1, 0.85, 0.7])
def test_counts_refuse_an_area_that_the_randoms_rule_out(toy, factor):
    survey = toy.measure(*ONE_BIN, f"region.area={597 * factor}").survey
    with pytest.raises(InputError, match="randoms cover about") as error:
        survey.areas(1)
    covered = str(error.value).split("cover about ")[1].split(".")[0]
    assert float(covered) == pytest.approx(597, rel=0.03)


@pytest.mark.parametrize(("area", "kept"), [(550, True), (597, True), (615, False), (520, False)])
def test_a_footprint_bounds_the_area_closely(toy, tmp_path, area, kept):
    healpy.write_map(tmp_path / "sky.fits", np.ones(192), coord="C", dtype=float)
    footprint = read_footprint(MapFile(tmp_path / "sky.fits", "randoms"), (), 0.0)
    region = ("region.ra=20 50", "region.dec=-10 10", "randoms.multiple=3", f"region.area={area}")
    survey = toy.measure(*ONE_BIN, *region, randoms=None, footprint=footprint).survey
    assert (survey.area is not None) == kept
