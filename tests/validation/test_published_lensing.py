"""The three pipelines that follow a paper on lensing, against that paper's numbers."""

import numpy as np
import pytest

from clustercal import load_pipeline
from clustercal.inference.fitting import sample
from clustercal.measure.command import run

pytestmark = [pytest.mark.validation, pytest.mark.usefixtures("workspace")]


def columns(chain, section, *names):
    return [chain.samples[:, chain.names.index(f"{section}--{name}")] for name in names]


def test_the_des_y1_stacks_give_the_relation_of_mcclintock_et_al(public_data):
    folder = public_data / "des_y1"
    files = [f"clusters.file={folder / 'desY1a1.csv.gz'}", f"lensing.folder={folder / 'lensing'}"]
    run("measurement/des_y1_lensing.ini", files)
    chain = sample(load_pipeline("pipelines/mcclintock2019.ini"), progress=False)
    ln_a, alpha, beta = columns(chain, "mass_richness", "ln_a", "alpha", "beta")
    mass = np.exp(ln_a) * (40 / 35) ** alpha * (1.35 / 1.25) ** beta
    print(*(f"{each.mean():.4g} +- {each.std():.3g}" for each in (mass, alpha, beta)), sep="\n")
    assert mass.mean() == pytest.approx(3.081e14, 0.05)
    assert alpha.mean() == pytest.approx(1.356, abs=0.07)


def cosmology(name):
    """Return samples of Omega_m, sigma_8 and S_8."""
    chain = sample(load_pipeline(f"pipelines/{name}.ini"), 400, progress=False)
    omega_m, sigma_8 = columns(chain, "cosmological_parameters", "omega_m", "sigma_8")
    found = omega_m, sigma_8, sigma_8 * np.sqrt(omega_m / 0.3)
    print(*(f"{each.mean():.3f} +- {each.std():.3f}" for each in found), sep="\n")
    return found


def test_the_sdss_tables_give_the_published_s_8():
    *_, s_8 = cosmology("costanzi2019")
    assert 0.79 - 0.04 < s_8.mean() < 0.79 + 0.05
    assert s_8.std() == pytest.approx(0.045, 0.3)


def test_the_des_y1_tables_give_the_published_omega_m_and_error_of_s_8():
    """S_8 itself comes out 1.1 sigma above the paper's: docs/results.md has what is known."""
    omega_m, _, s_8 = cosmology("des_y1")
    assert 0.179 - 0.038 < omega_m.mean() < 0.179 + 0.031
    assert s_8.std() == pytest.approx(0.04, 0.3)
