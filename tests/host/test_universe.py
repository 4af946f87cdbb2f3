import pytest
from numpy.testing import assert_allclose

from clustercal import load_pipeline
from clustercal.errors import InputError
from tests.pipelines import SDSS, add_module

pytestmark = pytest.mark.usefixtures("workspace")
FIRST = "{} matter_w mass_richness wtheta_like"
BLOCK = {"clustercal.power": "block"}

FROM_CAMB = """
from clustercal.cosmology.universe import Cosmology
from clustercal.cosmology.camb import camb_universe
total, cold = (camb_universe(Cosmology(), 1.0, total_matter=each) for each in (True, False))
h, keep = total.h0, total.z_power <= {z_max}
for name, values in dict(z=total.z, d_m=total.chi, h=total.hubble).items():
    block["distances", name] = values
block["cosmological_parameters", "omega_nu"] = cold.omega_m - cold.omega_traced
for section, power in dict(
    matter_power_lin=total.linear, matter_power_nl=total.nonlinear, cdm_baryon_power_lin=cold.linear
).items():
    p_k = power[keep].T * h**3
    block.put_grid(section, "k_h", total.k / h, "z", total.z_power[keep], "p_k", p_k)
"""
FROM_FILES = """
load = lambda *parts: np.loadtxt("/".join([{folder!r}, *parts]) + ".txt")
for name in ("z", "d_m", "h"):
    block["distances", name] = load("distances", name)
block["cosmological_parameters", "omega_nu"] = 0.00140707
for section in ("matter_power_lin", "matter_power_nl", "cdm_baryon_power_lin"):
    z, k_h, p_k = (load(section, name) for name in ("z", "k_h", "p_k"))
    block.put_grid(section, "z", z, "k_h", k_h, "p_k", p_k)
"""


def theory(options=None, values=None):
    posterior = load_pipeline(SDSS, options, values)
    return posterior.predict(posterior.start)


def test_an_upstream_module_gives_the_same_theory_as_camb():
    upstream = add_module("boltzmann", FROM_CAMB.format(z_max=1.1), modules=FIRST)
    assert_allclose(theory(upstream | BLOCK), theory(), 5e-4)
    with pytest.raises(InputError, match="power = block"):
        theory(upstream)


def test_an_upstream_table_that_ends_too_soon_is_refused():
    upstream = add_module("shallow", FROM_CAMB.format(z_max=0.3), modules=FIRST)
    with pytest.raises(InputError, match="Widen the redshift range"):
        theory(upstream | BLOCK)


def test_the_standard_librarys_own_output_gives_the_same_theory_as_camb(public_data):
    folder = public_data.parent / "reference/standard_library_block"
    if not folder.is_dir():
        pytest.skip("no saved datablock of the CosmoSIS standard library")
    upstream = add_module("saved", FROM_FILES.format(folder=str(folder)), modules=FIRST)
    its = {"omega_m": 0.309, "h0": 0.677, "a_s": 2.14e-9}
    values = {f"cosmological_parameters.{name}": value for name, value in its.items()}
    assert_allclose(theory(upstream | BLOCK, values), theory(None, values), 1e-3)
