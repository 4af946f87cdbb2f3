"""One converged chain of the SDSS pipeline, for the tests of all that reads chains.

It is weighted by the jackknife, like the separate implementation that the tests compare with.
"""

import contextlib
from functools import cache

from tests.pipelines import init_wtheta, run

CHAIN = "output/sdss_dr8_emcee.txt"


@cache
def fitted_folder(base):
    folder = base / "fitted"
    init_wtheta(folder)
    with contextlib.chdir(folder):
        run({"emcee.effective_samples": 400, "wtheta_like.covariance": "jackknife"})
    return folder
