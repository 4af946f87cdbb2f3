from dataclasses import replace

import numpy as np
import pytest

from clustercal import read_datavector
from clustercal.files import shipped_root
from clustercal.statistics.xi_rp_pi.measurement import without_uneven_depth
from tests.cones import measure_cone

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


@pytest.mark.validation
@pytest.mark.parametrize("n_slices", [2, 10])
def test_the_finding_does_not_depend_on_the_slices(public_data, n_slices):
    def thinned(clusters):
        """Lose most of the poorest clusters in every other strip, 15 degrees wide."""
        lost = (np.degrees(clusters.ra) % 30 < 15) & (clusters.richness < 28)
        return clusters.select(~lost | (np.random.default_rng(0).random(len(clusters)) < 0.25))

    edges = " ".join(map(str, np.linspace(0.1, 0.33, n_slices + 1)))
    keys = (f"bins.redshift={edges}", "bins.theta_min=65")
    even, uneven = (
        measure_cone(public_data, 2, "LAMBDA", 0.8, *keys, change=change).line_of_sight
        for change in (replace, thinned)
    )
    assert even.uneven_depth == 0
    assert uneven.uneven_depth == pytest.approx(0.11, abs=0.03)
