from dataclasses import replace

import numpy as np
import pytest

from clustercal import read_datavector
from clustercal.files import shipped_root
from clustercal.measure.depth import without_uneven_depth

DATA = read_datavector(shipped_root() / "data/mock_selection.fits")


def test_an_even_survey_is_left_alone():
    measured, notes = without_uneven_depth(DATA.line_of_sight, DATA.samples)
    assert measured is DATA.line_of_sight
    assert not notes


@pytest.mark.parametrize("contrast", [(0.7, 0.3, 0.0), (0.7, 0.7, 0.7)])
def test_a_depth_that_each_sample_follows_is_divided_out(contrast):
    rows = DATA.line_of_sight.rows
    own = np.array([contrast[each.richness_index] for each in DATA.samples])
    uneven = replace(rows, xi=(1 + rows.xi) * (1 + own[rows.first] * own[rows.second]) - 1)
    found, [note] = without_uneven_depth(replace(DATA.line_of_sight, rows=uneven), DATA.samples)
    added, left = np.average(abs([uneven.xi, found.rows.xi] - rows.xi), 1, 1 / rows.shot_variance)
    # What is left must lie well within the width that fits marginalise over, twice this.
    assert left < min(found.uneven_depth, added / 5)
    assert "depth varies" in note
