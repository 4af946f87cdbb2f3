"""The data vectors of many mocks. Each is kept on disk, so an interrupted run goes on.

They lie in output/validation/, in a folder named after the first mock's result, which any change
to the mocks or the measurement alters. CLUSTERCAL_VALIDATION_MOCKS names a folder to use as it is.
"""

import fcntl
import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from clustercal import mocks
from clustercal.catalogs.footprint import uniform_randoms
from clustercal.config import read_config
from clustercal.counting.patches import patch_centres
from clustercal.data import read_datavector, write_datavector
from clustercal.files import shipped_root
from clustercal.measure import read_settings
from clustercal.statistics.wtheta.covariance import add_analytic_covariance

CONFIGS = shipped_root() / "measurement"
# The plain jackknife's errors vary little, so every tenth mock is enough for their mean.
PLAIN_EVERY = 10


@dataclass(frozen=True)
class Suite:
    """The shipped mock and its measurement, with overrides. Each mock has its own randoms."""

    name: str
    count: int
    mock: tuple[str, ...] = ()
    measurement: tuple[str, ...] = ()

    @cached_property
    def plan(self):
        settings = mocks.read_mock_settings(CONFIGS / "mock_sdss_catalog.ini", self.mock)
        return mocks.plan_mock(settings)

    @cached_property
    def settings(self):
        cheaper = ("randoms.multiple=20", "cross_slices.pairs=none", "covariance.method=jackknife")
        cheaper += ("line_of_sight.edges=none",)
        return read_settings(read_config(CONFIGS / "mock_sdss.ini", cheaper + self.measurement))

    @cached_property
    def centres(self):
        randoms = uniform_randoms(self.plan.sky.footprint, 200_000, np.random.default_rng(0))
        return patch_centres(randoms.points, self.settings.jackknife.patches, 1)

    def measure(self, clusters, seed, method="corrected"):
        jackknife = replace(self.settings.jackknife, method=method)
        settings = replace(self.settings, jackknife=jackknife)
        return mocks.measure_mock(self.plan, clusters, settings, seed, self.centres)

    @cached_property
    def folder(self):
        if given := os.environ.get("CLUSTERCAL_VALIDATION_MOCKS"):
            return Path(given).resolve() / self.name
        first = self.measure(mocks.draw_clusters(self.plan, 1), 1)
        parts = [first.wtheta.w, first.wtheta.error]
        for sample in first.samples:
            parts += [*vars(sample.nodes).values(), *vars(sample.window).values()]
        digest = hashlib.sha256(np.concatenate(parts).round(6).tobytes()).hexdigest()[:8]
        return shipped_root() / "output" / "validation" / f"{self.name}-{digest}"

    @cached_property
    def paths(self):
        """The data vector of each seed from 1, made if it is not yet there."""
        paths = {seed: self.folder / f"{seed:03d}.fits" for seed in range(1, self.count + 1)}
        # Workers share the work: each passes over the mocks that another is making, then waits.
        for wait in (fcntl.LOCK_NB, 0):
            for seed in [seed for seed in paths if not paths[seed].exists()]:
                self.folder.mkdir(parents=True, exist_ok=True)
                with paths[seed].with_suffix(".lock").open("w") as lock, suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | wait)
                    if not paths[seed].exists():
                        self.write(seed, paths[seed])
        return list(paths.values())

    def write(self, seed, path):
        clusters = mocks.draw_clusters(self.plan, seed)
        if seed % PLAIN_EVERY == 0:
            write_datavector(
                path.parent / "plain" / path.name, self.measure(clusters, seed, "simple")
            )
        write_datavector(path, self.measure(clusters, seed))

    @cached_property
    def vectors(self):
        return [read_datavector(path) for path in self.paths]

    @cached_property
    def analytic_covariances(self):
        return np.array([add_analytic_covariance(data).wtheta.covariance for data in self.vectors])

    @cached_property
    def plain_vectors(self):
        chosen = self.paths[PLAIN_EVERY - 1 :: PLAIN_EVERY]
        return [read_datavector(self.folder / "plain" / path.name) for path in chosen]


SDSS = Suite("sdss", 130)
# 500 square degrees, in patches as wide as the widest angle.
SMALL = Suite(
    "small",
    200,
    mock=("region.ra=170 192.5", "region.dec=-11.2 11.2"),
    measurement=("bins.richness=5 20 30 inf", "bins.n_theta=3", "jackknife.patches=150"),
)
# One near slice of 1,600 square degrees, with angles wider than its patches.
NEAR = Suite(
    "near",
    200,
    mock=(
        "region.ra=160 200",
        "region.dec=-20 20",
        "mock.redshift=0.1 0.2",
        "richness.range=8 300",
    ),
    measurement=(
        *("bins.richness=8 20 inf", "bins.redshift=0.1 0.2", "bins.theta_min=66"),
        *("bins.theta_max=250", "bins.n_theta=3", "jackknife.patches=100"),
    ),
)
