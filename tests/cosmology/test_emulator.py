"""The emulator's own Halofit, distances and normalisation, against CAMB's."""

from dataclasses import replace
from importlib.metadata import version

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import hyp2f1, spherical_jn

from clustercal.cosmology import camb
from clustercal.cosmology.approximate import growth_factor
from clustercal.cosmology.camb import stored_universe
from clustercal.cosmology.prior_box import PriorBox
from clustercal.cosmology.surrogate import Emulator, train_emulator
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


@pytest.fixture
def accurate_universe(monkeypatch):
    """CAMB 1 is itself 3e-4 from its converged P(k) at the acoustic peaks, unless it is boosted."""
    if not version("camb").startswith("1."):
        return stored_universe
    usual = camb._settings
    monkeypatch.setattr(camb, "_settings", lambda c: usual(c).set_accuracy(AccuracyBoost=2))
    return camb.camb_universe.__wrapped__


@pytest.mark.parametrize(
    ("cosmology", "tolerance"),
    [
        (Cosmology(), 3e-4),
        (Cosmology(omega_m=0.2, h0=0.8, omega_b=0.04, sigma_8=0.9, mnu=0.0), 6e-4),
        (Cosmology(omega_m=0.4, h0=0.6, mnu=0.2, num_massive_neutrinos=3), 6e-4),
        (UNUSUAL, 1e-3),
    ],
)
def test_the_shipped_ratio_needs_no_run_of_camb(cosmology, tolerance, accurate_universe):
    fixed = [(name, x, x) for name, x in vars(cosmology).items() if name != "h0" and x is not None]
    emulator = train_emulator(PriorBox((("h0", 0.55, 0.85), *fixed), 1.0, 10.0, False), ())
    assert not emulator.runs
    ours, exact = emulator(cosmology), accurate_universe(cosmology, 1.0)
    k, z = np.geomspace(1e-2, 9, 80), np.array([0.1, 0.45, 0.9])
    assert np.sqrt(np.mean(np.log(ours.power(k, z) / exact.power(k, z)) ** 2)) < tolerance
    assert_allclose(ours.distance(z), exact.distance(z), 2e-5)


@pytest.mark.parametrize(
    "limit", [("omega_m", 0.1, 0.9), ("nnu", 2.0, 4.0), ("num_massive_neutrinos", 2.0, 2.0)]
)
def test_other_boxes_are_learnt_from_camb_alone(limit, monkeypatch):
    monkeypatch.setattr(Emulator, "error", 0.0)  # which spares the runs themselves
    emulator = train_emulator.__wrapped__(PriorBox((("h0", 0.6, 0.8), limit), 1, 10, False), ())
    assert len(emulator.runs) >= 8
    assert not emulator.shipped


@pytest.mark.validation
def test_runs_carry_the_shipped_ratio_to_greater_wavenumbers():
    cosmology, k, z = Cosmology(), np.geomspace(1, 15, 30), np.array([0.3])
    emulator = train_emulator(PriorBox((("omega_m", 0.25, 0.35),), 0.5, 16.0, False), ())
    assert len(emulator.runs) == 2
    exact = stored_universe(cosmology, 0.5, 16.0)
    assert_allclose(emulator(cosmology).power(k, z), exact.power(k, z), 1e-3)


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
