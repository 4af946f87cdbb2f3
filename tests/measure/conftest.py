from dataclasses import replace

import numpy as np
import pytest
from astropy.table import Table

from clustercal.catalogs import Catalogue
from clustercal.config import parse_config
from clustercal.measure import Inputs, measure_catalogue, read_settings

CONFIG = """
[clusters]
file = clusters.fits
[randoms]
file = randoms.fits
[bins]
richness = 20 30 inf
redshift = 0.2 0.3 0.4
theta_min = 20 15
theta_max = 80
n_theta = 2
[jackknife]
patches = 40
[line_of_sight]
edges = none
[covariance]
method = jackknife
"""


class Toy:
    """An unclustered survey of 600 square degrees, at RA 20 to 50 and Dec -10 to 10."""

    def __init__(self):
        self.clusters, self.randoms = self.draw(2000, 1), self.draw(15_000, 2, labelled=False)

    @staticmethod
    def draw(count, seed, labelled=True):
        rng, reach = np.random.default_rng(seed), np.sin(np.radians(10))
        ra, dec = (
            np.radians(rng.uniform(20, 50, count)),
            np.arcsin(rng.uniform(-reach, reach, count)),
        )
        if not labelled:
            return Catalogue(ra, dec, source="randoms.fits")
        z, richness = rng.uniform(0.2, 0.4, count), 20 * (1 + rng.pareto(2, count))
        return Catalogue(ra, dec, None, z, richness, np.full(count, 0.01), source="clusters.fits")

    def measure(self, *overrides, centres=None, **inputs):
        settings = read_settings(parse_config(CONFIG, overrides))
        survey = replace(Inputs(self.clusters, self.randoms), **inputs)
        return measure_catalogue(survey, settings, centres=centres)

    def write(self, folder):
        c, r = self.clusters, self.randoms
        columns = {"ID": np.arange(len(c)), "RA": np.degrees(c.ra), "DEC": np.degrees(c.dec)}
        Table(columns | {"Z": c.z, "Z_ERR": c.z_err, "LAMBDA": c.richness}).write(
            folder / "clusters.fits"
        )
        Table({"RA": np.degrees(r.ra), "DEC": np.degrees(r.dec)}).write(folder / "randoms.fits")
        (folder / "toy.ini").write_text(CONFIG)


@pytest.fixture(scope="session")
def toy():
    return Toy()


@pytest.fixture(scope="session")
def baseline(toy):
    return toy.measure()


@pytest.fixture
def config(toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toy.write(tmp_path)
    return "toy.ini"
