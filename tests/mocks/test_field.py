import numpy as np
import pytest
from scipy.spatial import KDTree

from clustercal.errors import InputError
from clustercal.mocks.field import (
    Box,
    Field,
    draw_peaks,
    enclosing_box,
    linear_infall,
    plan_field,
    radial_displacement,
)


def xi(r):
    return (r / 7) ** -1.7 * np.exp(-r / 60)


def test_points_in_peaks_have_the_correlation_function_asked_for():
    box, rng = Box(np.eye(3), np.zeros(3), (160,) * 3, 6.0), np.random.default_rng(1)
    field, edges, found = plan_field(xi, 4.0, box), np.array([12.0, 15, 20, 28]), []
    for _ in range(3):
        peaks = draw_peaks(field, rng)
        assert peaks.shape[1] / 160**3 == pytest.approx(field.filling, rel=0.1)
        points = 6 * (peaks + rng.random(peaks.shape)).T
        tree = KDTree(points, boxsize=960)
        pairs = np.diff(tree.count_neighbors(tree, edges))
        found.append(pairs / (len(points) ** 2 / box.volume * np.diff(edges**3) * 4 * np.pi / 3))
    r = np.linspace(edges[:-1], edges[1:], 50)
    assert np.mean(found, 0) - 1 == pytest.approx(16 * np.average(xi(r), 0, r**2), rel=0.04)
    assert field.correlation(edges) == pytest.approx(xi(edges), rel=0.01)


def test_a_plane_wave_gives_the_zeldovich_displacement():
    axes, rng = np.eye(3)[[1, 2, 0]], np.random.default_rng(1)
    box, k = Box(axes, np.zeros(3), (64,) * 3, 5.0), 2 * np.pi * 3 / 320
    contrast = 0.8 * np.cos(k * 5 * (np.arange(64) + 0.5))[:, None, None]
    peaks = np.array(np.nonzero(rng.random(box.shape) < 0.5 * (1 + contrast)))
    places = 64 * rng.random((3, 2000))
    flow = radial_displacement(Field(box, 2.0, 0.5, np.empty(0)), peaks)
    moved = np.array([flow(places, each[:, None]) for each in np.eye(3)])
    expected = -0.4 / k * np.sin(k * 5 * places[0])
    assert moved[0] @ expected / (expected @ expected) == pytest.approx(1, abs=0.02)
    assert np.std(moved[1:]) < 0.2 * np.std(expected)


def test_a_strong_flow_still_gives_a_density_that_is_linear_in_it():
    box, k = Box(np.eye(3), np.array([1e6, 0, 0]), (64,) * 3, 5.0), 2 * np.pi / 80
    places = np.zeros((3, 8000))
    places[0] = np.linspace(0, 16, 8000, endpoint=False)

    def flow(at, _directions):
        return 0.4 / k * np.sin(k * 5 * at[0])

    half = np.full(8000, 0.5)
    moved = linear_infall(box, flow, places, half < 0, half, 2 * half)
    phase = k * (5 * places[0] + moved)
    # Half of the points stand for all, so their contrast is -0.8 cos(k s), with no harmonic.
    assert 2 * np.mean(np.cos(phase)) == pytest.approx(-0.8, abs=0.005)
    assert abs(2 * np.mean(np.cos(2 * phase))) < 0.005


def test_a_box_beyond_the_limit_is_refused():
    with pytest.raises(InputError, match=r"Raise \[mock\] cell"):
        enclosing_box(np.hstack([np.eye(3), -np.eye(3)]), 1000, 5000, 6)
