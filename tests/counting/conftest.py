"""A brute-force twin of the estimator, which shares no code with it, and skies to try it on."""

from types import SimpleNamespace

import numpy as np
import pytest

from clustercal.counting.points import Points


def to_vectors(points):
    ra, dec = points.ra.astype(float), points.dec.astype(float)
    return np.stack([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)], axis=1)


def from_vectors(xyz, weight):
    x, y, z = xyz.T
    return Points(np.arctan2(y, x) % (2 * np.pi), np.arctan2(z, np.hypot(x, y)), weight)


def cap(rng, n, radius=0.1, ra=2.0, dec=0.5, weighted=True):
    """Uniform points within `radius` of a direction."""
    theta = 2 * np.arcsin(np.sin(radius / 2) * np.sqrt(rng.random(n)))
    phi = rng.uniform(0, 2 * np.pi, n)
    east = np.array([-np.sin(ra), np.cos(ra), 0])
    up = np.array([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)])
    local = np.stack([np.sin(theta) * np.cos(phi), np.sin(theta) * np.sin(phi), np.cos(theta)], 1)
    weight = rng.uniform(0.5, 2, n) if weighted else np.ones(n)
    return from_vectors(local @ [east, np.cross(up, east), up], weight)


def patch_of(points, centres):
    return np.linalg.norm(to_vectors(points)[:, None] - centres, axis=2).argmin(axis=1)


def every_pair(a, b):
    """The angle and the weight of each ordered pair, by the haversine formula."""
    ra, dec = a.ra.astype(float)[:, None], a.dec.astype(float)[:, None]
    haversine = (
        np.sin((dec - b.dec) / 2) ** 2
        + np.cos(dec) * np.cos(b.dec.astype(float)) * np.sin((ra - b.ra) / 2) ** 2
    )
    weight = np.outer(a.weight.astype(float), b.weight)
    if a is b:
        np.fill_diagonal(weight, 0)
    return 2 * np.arcsin(np.sqrt(np.minimum(haversine, 1))), weight


def binned(angle, weight, edges):
    index = np.searchsorted(edges, angle.ravel(), side="right")
    return np.bincount(index, weight.ravel(), len(edges) + 1)[1:-1]


def patch_counts(a, b, edges, centres):
    """Each patch's inside and crossing pairs."""
    angle, weight = every_pair(a, b)
    in_a, in_b = patch_of(a, centres), patch_of(b, centres)
    inside, crossing = np.zeros((2, len(centres), len(edges) - 1))
    for p in range(len(centres)):
        members = (in_a == p)[:, None].astype(int) + (in_b == p)
        inside[p] = binned(angle[members == 2], weight[members == 2], edges)
        crossing[p] = binned(angle[members == 1], weight[members == 1], edges)
    return inside, crossing


def wtheta(clusters, randoms, pair, edges, pair_factor=lambda a, b: 1):
    """Landy-Szalay, with each pair's weight multiplied by a factor."""

    def fraction(first, second):
        a, b = first[pair[0]], second[pair[1]]
        angle, weight = every_pair(a, b)
        weight = weight * pair_factor(a, b)
        return binned(angle, weight, edges) / weight.sum()

    rr = fraction(randoms, randoms)
    dd, dr = fraction(clusters, clusters), fraction(clusters, randoms)
    return (dd - dr - fraction(randoms, clusters) + rr) / rr


@pytest.fixture(scope="session")
def brute():
    functions = (to_vectors, from_vectors, cap, patch_of, every_pair, binned, patch_counts, wtheta)
    return SimpleNamespace(**{function.__name__: function for function in functions})
