"""The mass must not depend on how well the user knows the footprint."""

import numpy as np
import pytest

import clustercal
from clustercal.files import shipped_root

pytestmark = pytest.mark.validation

CONFIG = """
[clusters]
z = Z_LAMBDA
richness = LAMBDA
[randoms]
multiple = 100
[bins]
richness = 20 28 41 inf
redshift = 0.1 0.24 0.33
theta_min = 60 35
theta_max = 120
n_theta = 2
[jackknife]
patches = 100
[cross_slices]
pairs = none
[cells]
nside = 0
"""


@pytest.mark.parametrize("cone", [0, 1, 2])
def test_the_true_footprint_a_loose_outline_and_auto_give_one_mass(
    public_data, tmp_path, monkeypatch, cone
):
    config, whole_sky = tmp_path / "cone.ini", tmp_path / "sky.ply"
    config.write_text(CONFIG)
    whole_sky.write_text("1 polygons\npolygon 0 ( 1 caps, 1 weight, 0 pixel, 12.5 str):\n0 0 1 2\n")
    footprints = {
        "true": [f"randoms.footprint={whole_sky}", "region.ra=110 260", "region.dec=0 54"],
        "loose": [f"randoms.footprint={whole_sky}", "region.ra=100 263", "region.dec=-8 56"],
        "auto": ["randoms.footprint=auto"],
    }
    monkeypatch.chdir(shipped_root())
    ln_a = {}
    for name, overrides in footprints.items():
        file = sorted((public_data / "nbody").glob("cone*_clusters.fits"))[cone]
        data = clustercal.measure_wtheta(config, [f"clusters.file={file}", *overrides])
        assert data.survey.edge_from_clusters == (name != "true")
        fit = clustercal.best_fit(
            clustercal.load_pipeline("pipelines/mass_richness.ini", data=data)
        )
        ln_a[name] = fit.point[fit.names.index("mass_richness--ln_a")]
    assert np.ptp(list(ln_a.values())) < 0.1
