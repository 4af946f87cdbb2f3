"""The emulator's own Halofit, distances and normalisation, against CAMB's."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import hyp2f1, spherical_jn

from clustercal.cosmology.approximate import growth_factor
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.prior_box import PriorBox
from clustercal.cosmology.surrogate import Emulator
from clustercal.cosmology.universe import Cosmology

UNUSUAL = Cosmology(omega_m=0.24, h0=0.75, n_s=0.93, sigma_8=0.9, mnu=0.3, w=-0.8, wa=-0.6)


def test_one_run_gives_the_universe_of_any_amplitude_and_tilt():
    emulator = Emulator(PriorBox((), 1.0, 10.0, False)).with_runs([replace(UNUSUAL, n_s=1.0)])
    ours, exact = emulator(UNUSUAL), stored_universe(UNUSUAL, 1.0)
    # CAMB starts Halofit with a step at 0.005 h / Mpc, which no two grids sample alike.
    k, z = np.geomspace(8e-3, 9, 80), np.array([0.1, 0.45, 0.9])
    for nonlinear in (False, True):
        found, expected = (each.power(k, z, nonlinear=nonlinear) for each in (ours, exact))
        assert_allclose(found, expected, 1e-3)
    assert_allclose(ours.distance(z), exact.distance(z), 1e-5)
    assert_allclose(ours.growth_rate(z), exact.growth_rate(z), 1e-3)
    assert_allclose([ours.a_s, ours.omega_traced], [exact.a_s, exact.omega_traced], 2e-4)


def test_sigma_8_is_the_converged_integral_of_the_spectrum():
    """CAMB's own sum is 0.05% low at this omega_m."""
    universe = stored_universe(Cosmology(omega_m=0.35, sigma_8=0.8), 0.5, total_matter=True)
    k = np.linspace(1e-4, 10, 200_000)
    x = 8 / universe.h0 * k
    integrand = k**2 * universe.power(k, np.zeros(1))[0] * (3 * spherical_jn(1, x) / x) ** 2
    assert_allclose(np.sqrt(np.trapezoid(integrand, k) / (2 * np.pi**2)), 0.8, 1e-5)


@pytest.mark.parametrize("w", [-0.4, -1.0, -2.5])
def test_growth_is_the_hypergeometric_solution_for_constant_w(w):
    z = np.linspace(0, 3, 7)
    dark_over_matter = 0.76 / 0.24 * (1 + z) ** (3 * w)
    exact = hyp2f1(-1 / (3 * w), (w - 1) / (2 * w), 1 - 5 / (6 * w), -dark_over_matter) / (1 + z)
    assert_allclose(growth_factor(Cosmology(omega_m=0.24, w=w), z, -14), exact, 2e-7)
