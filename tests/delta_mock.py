"""A small, dense mock catalogue with Delta, measured, in the working folder."""

import json
from pathlib import Path

from clustercal import measure, mocks, studies

DATA = "clustercal.data_file=dense.fits"


def dense_mock(c1):
    """Return its config, and the overrides."""
    return "measurement/mock_sdss_catalog.ini", [
        *("region.ra=150 180", "region.dec=-15 15", "mock.redshift=0.18 0.33"),
        *("richness.range=20 300", "richness.density=4e-5", "output.randoms=10"),
        *(f"assembly_bias.c1={c1}", "assembly_bias.mean_delta=0"),
    ]


def make_dense_mock(c1, seed=1, more=()):
    config, overrides = dense_mock(c1)
    mocks.run(config, [*overrides, f"mock.seed={seed}", *more])
    measure.run(
        "measurement/mock_sdss.ini",
        [
            *("bins.richness=20 30 inf", "bins.n_theta=2", "bins.theta_max=80", "region.area="),
            *("jackknife.patches=150", "cross_slices.pairs=none", "cells.nside=0"),
            *("output.file=dense.fits", "line_of_sight.edges=none"),
        ],
    )


def study_of_mock(name, *overrides):
    studies.run(name, "pipelines/sdss_dr8.ini", name, [DATA, *overrides])
    return json.loads(Path(name, "summary.json").read_text())
