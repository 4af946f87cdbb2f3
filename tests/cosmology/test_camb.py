"""CAMB has settings for the whole process, which other codes change."""

import camb
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from clustercal.cosmology.camb import camb_linear, camb_universe
from clustercal.cosmology.universe import Cosmology

COSMOLOGY, SHORT_K = Cosmology(sigma_8=0.8), 0.5


def linear():
    return camb_linear(COSMOLOGY, np.zeros(1), SHORT_K)["total"]


def nonlinear():
    return camb_universe.__wrapped__(COSMOLOGY, 0.1, SHORT_K).nonlinear  # without its cache


@pytest.mark.parametrize("spectrum", [linear, nonlinear])
def test_ccls_lower_accuracy_changes_no_spectrum_and_is_left_in_place(spectrum, monkeypatch):
    found = []
    for target in (1, 0):  # as CAMB 2 is installed, and as CCL leaves it
        monkeypatch.setattr(camb.config, "AccuracyTarget", target, raising=False)
        found.append(spectrum())
        assert camb.config.AccuracyTarget == target
    assert_array_equal(*found)
