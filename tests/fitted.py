"""Converged chains of the SDSS pipeline, for the tests of all that reads chains."""

import contextlib
from functools import cache

from clustercal.workspace import init
from tests.pipelines import init_wtheta, run

CHAIN = "output/sdss_dr8_emcee.txt"


@cache
def quotable_folder(base):
    """The default fit."""
    init(folder := base / "quotable")
    with contextlib.chdir(folder):
        run({"emcee.effective_samples": 400})
    return folder


@cache
def fitted_folder(base):
    """A fit of w(theta) with no boost, weighted by the jackknife like a separate implementation."""
    folder = base / "fitted"
    init_wtheta(folder)
    with contextlib.chdir(folder):
        run({"emcee.effective_samples": 400, "wtheta_like.covariance": "jackknife"})
    return folder
