"""The three pipelines that follow a paper on lensing, against that paper's numbers."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq

from clustercal import load_pipeline
from clustercal.inference.fitting import sample
from clustercal.measure import run

pytestmark = [pytest.mark.validation, pytest.mark.usefixtures("workspace")]

# What the code of Abbott et al. (2020) predicts for DES Y1's bins at one point, as recorded in
# cosmosis_tests/comp_nc_matteo.txt and comp_mass_matteo.txt of github.com/estevesjh/y3_cluster_cpp.
THEIR_COUNTS = [1305, 529.0, 155.5, 96.46, 1905, 699.0, 188.0, 107.5, 1920, 643.5, 156.6, 80.21]
THEIR_MASSES = [
    [14.067, 14.296, 14.487, 14.718],
    [14.056, 14.283, 14.471, 14.682],
    [14.027, 14.254, 14.443, 14.642],
]
THEIR_POINT = """
[cosmological_parameters]
omega_m = 0.34056
h0 = 0.63366
omega_b = 0.056493
n_s = 0.97559
a_s = 2.2041e-9
mnu = 0.0
[occupation]
log10_m1 = 12.3 12.36 12.45
log10_m1_over_min = 1.405
alpha = 0.69895
z_slope = -0.2026
scatter = 0.1463
"""


def columns(chain, section, *names):
    return [chain.samples[:, chain.names.index(f"{section}--{name}")] for name in names]


def test_the_des_y1_stacks_give_the_relation_of_mcclintock_et_al(public_data):
    folder = public_data / "des_y1"
    files = [f"clusters.file={folder / 'desY1a1.csv.gz'}", f"lensing.folder={folder / 'lensing'}"]
    run("measurement/des_y1_lensing.ini", files)
    posterior = load_pipeline("pipelines/mcclintock2019.ini")
    chain, proxy = sample(posterior, progress=False), posterior.data.proxy
    ln_a, alpha, beta = columns(chain, "mass_richness", "ln_a", "alpha", "beta")
    mass = np.exp(ln_a) * (40 / proxy.pivot) ** alpha * (1.35 / (1 + proxy.pivot_z)) ** beta
    print(*(f"{each.mean():.4g} +- {each.std():.3g}" for each in (mass, alpha, beta)), sep="\n")
    assert mass.mean() == pytest.approx(3.081e14, 0.05)
    assert alpha.mean() == pytest.approx(1.356, abs=0.07)


def cosmology(name):
    """Return samples of Omega_m, sigma_8 and S_8."""
    chain = sample(load_pipeline(f"pipelines/{name}.ini"), 4000, progress=False)
    omega_m, sigma_8 = columns(chain, "cosmological_parameters", "omega_m", "sigma_8")
    found = omega_m, sigma_8, sigma_8 * np.sqrt(omega_m / 0.3)
    print(*(f"{each.mean():.3f} +- {each.std():.3f}" for each in found), sep="\n")
    return found


def test_the_sdss_tables_give_the_published_s_8():
    *_, s_8 = cosmology("costanzi2019")
    assert 0.79 - 0.04 < s_8.mean() < 0.79 + 0.05
    assert s_8.std() == pytest.approx(0.045, 0.3)


def test_counts_and_masses_are_those_of_the_des_collaborations_code():
    """S_8 rests on the masses at a given abundance, so M1 is set to give their total count."""
    Path("point.ini").write_text(THEIR_POINT)
    options = {"pipeline.values": "point.ini", "pipeline.priors": "", "pipeline.extra_output": ""}
    options |= {"clustercal.power": "camb", "counts_like.correction": 1}
    posterior = load_pipeline("pipelines/des_y1.ini", options)

    def surplus(log10_m1):
        return posterior.predict(np.array([log10_m1]), "counts").sum() - sum(THEIR_COUNTS)

    point = np.array([brentq(surplus, *posterior.lower, *posterior.upper)])
    counts = posterior.predict(point, "counts")
    offset = np.log10(*posterior.outputs(point, ("cluster_mass", "lensing"))) - np.ravel(
        THEIR_MASSES
    )
    print(f"log10 M1 = {point[0]:.3f}", counts / THEIR_COUNTS, offset, offset.mean(), sep="\n")
    assert point[0] == pytest.approx(12.360, abs=0.02)
    # Their table of projections is noisy from one redshift to the next, and ours is smooth.
    assert_allclose(counts, THEIR_COUNTS, 0.08)
    assert_allclose(offset, 0, atol=0.015)
    # This would move S_8 by 0.003.
    assert abs(offset.mean()) < 0.005


def test_the_des_y1_tables_give_the_published_omega_m_and_a_higher_s_8():
    """S_8 is 1.1 sigma above the paper's, as in a separate code: see docs/results.md."""
    omega_m, _, s_8 = cosmology("des_y1")
    assert 0.179 - 0.038 < omega_m.mean() < 0.179 + 0.031
    assert s_8.std() == pytest.approx(0.04, 0.3)
    # The separate code gives 0.692, and the paper 0.65 +- 0.04.
    assert s_8.mean() == pytest.approx(0.692, abs=0.01)
