"""The example of a module in docs/python.md, and the surrogate standing in for it."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad

from clustercal import load_pipeline
from tests.pipelines import SDSS, edit

pytestmark = pytest.mark.usefixtures("workspace")
PAGE = (Path(__file__).parents[2] / "docs/python.md").read_text()
[EXAMPLE] = re.findall(r"(?ms)^```python\n(.*?)^```", PAGE.partition("## A module that needs")[2])
SIGNED_PAIR = """
class Pair(Stage):
    def __init__(self, setup, options):
        super().__init__(setup, options)
        k, z = np.array([0.05, 0.1, 0.2]), np.array([0.2])
        def compute(universe):
            power = universe.power(k, z)[0]
            return power, power - 0.8 * power.mean()
        self.both = per_cosmology(self, setup, compute, tolerance=[1e-3, 2e-3], signed=True)

    def run(self, block):
        block["mine", "power"], block["mine", "excess"] = self.both(block)

__getattr__ = module_functions(Pair)
"""


def load(name, code, options=None, values=None):
    Path(f"{name}.py").write_text(code)
    modules = f"matter_w mass_richness wtheta_like {name}"
    return load_pipeline(
        SDSS, {f"{name}.file": f"{name}.py", "pipeline.modules": modules} | (options or {}), values
    )


def test_a_module_of_your_own_gets_the_pipelines_universe():
    posterior = load("distances", EXAMPLE)
    [found] = posterior.outputs(posterior.start, ("mine", "distances"))
    slope = lambda z: 2997.92458 / 0.6774 / np.sqrt(0.3089 * (1 + z) ** 3 + 0.6911)  # noqa: E731
    assert_allclose(found, [quad(slope, 0, z)[0] for z in (0.2, 0.3)], 1e-4)


@pytest.mark.validation
def test_the_surrogate_stands_in_for_a_tuple_of_arrays():
    edit("values/planck2015.ini", "a_s = 2.141e-9", "sigma_8 = 0.7 0.8 0.9")
    found = {}
    for power in ("camb", "surrogate"):
        posterior = load("pair", EXAMPLE + SIGNED_PAIR, {"clustercal.power": power})
        point = posterior.point({"cosmological_parameters.sigma_8": 0.87})
        found[power] = np.array(posterior.outputs(point, ("mine", "power"), ("mine", "excess")))
    assert any(name.startswith("Pair") for name in posterior.model.context.surrogates)
    assert_allclose(found["surrogate"], found["camb"], atol=1e-3 * found["camb"][0].mean())
