import re

import numpy as np
import pytest

from clustercal.catalogs.footprint import Footprint
from clustercal.catalogs.healpix import SkyMap
from clustercal.errors import InputError
from clustercal.measure import measure
from clustercal.statistics.wtheta.prediction import require_sound_mask

QUICK = ("cross_slices.pairs=none", "line_of_sight.edges=none", "cells.nside=0")


def assert_unclustered(data):
    rows = data.wtheta
    assert abs(np.average(rows.w, weights=rows.error**-2)) < 0.03


def test_a_catalogue_needs_no_randoms(config):
    data = measure(config, ["randoms.file=", "randoms.footprint=Auto", *QUICK])
    assert_unclustered(data)
    assert sum(sample.count for sample in data.samples) == 2000
    assert data.survey.area is None
    assert data.survey.maps.clusters.sum() == 2000
    with pytest.raises(InputError, match="unseen holes"):
        require_sound_mask(data, "w(theta)")


def test_a_loose_outline_is_tightened_and_gives_no_area(toy):
    half_covered = Footprint(SkyMap(1, np.array([0, 4, 5, 8]), np.full(4, 0.5)), measures_area=True)
    data = toy.measure(*QUICK, randoms=None, footprint=half_covered)
    assert_unclustered(data)
    assert data.survey.area is None
    # 600 of 13,750 square degrees hold clusters.
    assert re.match("9[56]% of the footprint has no clusters", data.survey.notes[0])


def test_randoms_in_empty_strips_are_refused_until_auto_cuts_them(toy, config):
    from astropy.table import Table

    table = Table.read("clusters.fits")
    table[np.abs(np.abs(table["DEC"]) - 4) > 1].write("clusters.fits", overwrite=True)
    with pytest.raises(InputError, match=r"2\d% of the randoms lie where .* footprint = auto"):
        measure(config, QUICK)
    assert_unclustered(measure(config, ["randoms.footprint=auto", *QUICK]))
