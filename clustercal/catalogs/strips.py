"""Long strips of sky that hold no cluster, and are too narrow to hold an empty disc."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from clustercal.arrays import BoolArray, FloatArray

# Missing sky mostly follows a latitude: equatorial, Galactic or ecliptic. RA and Dec of the poles.
_POLES = np.radians([(0.0, 90.0), (192.8595, 27.1283), (270.0, 66.5607)])
# The strips that discs miss are widest in sparse catalogues, where more directions cost little.
_DIRECTIONS, _DIRECTIONS_TIMES_CLUSTERS = (6, 36), 60_000
_LENGTHS = (4, 6, 10, 30)  # in radii of the smallest empty disc


@dataclass(frozen=True, eq=False)
class Frame:
    """Strips run along the parallels about a `pole`, or else along its `meridians`."""

    pole: FloatArray
    meridians: bool = False

    def coordinates(self, xyz: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the angles along and across the strips, for unit vectors [point, 3]."""
        east = np.cross(self.pole, np.eye(3)[np.abs(self.pole).argmin()])
        longitude = np.arctan2(xyz @ east, xyz @ np.cross(east, self.pole))
        latitude = np.arcsin(np.clip(xyz @ self.pole, -1, 1))
        return (latitude, longitude) if self.meridians else (longitude, latitude)


@dataclass(frozen=True, eq=False)
class Strip:
    """Ranges of a frame's two angles."""

    frame: Frame
    along: tuple[float, float]
    across: tuple[float, float]

    def holds(self, along: FloatArray, across: FloatArray) -> BoolArray:
        """Say which of the frame's coordinates lie inside."""
        inside = (along >= self.along[0]) & (along < self.along[1])
        return inside & (across > self.across[0]) & (across < self.across[1])


def in_strips(strips: Sequence[Strip], xyz: FloatArray) -> BoolArray:
    """Say which unit vectors [point, 3] lie in any strip."""
    inside = np.zeros(len(xyz), dtype=bool)
    for frame, own in groupby(sorted(strips, key=lambda s: id(s.frame)), lambda s: s.frame):
        coordinates = frame.coordinates(xyz)
        for strip in own:
            inside |= strip.holds(*coordinates)
    return inside


def empty_strips(
    clusters: FloatArray, randoms: FloatArray, expected: FloatArray, least: float, radius: float
) -> list[Strip]:
    """Return strips without clusters, each of which lacks `least` that no emptier one lacks.

    Positions are unit vectors [point, 3], and each random stands for `expected` clusters.
    """
    randoms, expected = randoms[expected > 0], expected[expected > 0]
    xyz, weight = np.vstack([clusters, randoms]), np.append(np.zeros(len(clusters)), expected)
    found: list[tuple[float, Strip]] = []
    for frame, lengths in _frames(clusters, radius):
        along, across = frame.coordinates(xyz)
        order = np.argsort(across)
        ordered = along[order], across[order], weight[order]
        for length in lengths:
            found += _gaps(frame, length, *ordered, least)
    strips = []
    for _, strip in sorted(found, key=lambda each: -each[0]):
        inside = in_strips([strip], randoms)
        if expected[inside].sum() > least - 2:
            strips.append(strip)
            expected[inside] = 0
    return strips


def _frames(clusters: FloatArray, radius: float) -> Iterator[tuple[Frame, list[float]]]:
    lengths = [radius * each for each in _LENGTHS]
    ra, dec = _POLES.T
    poles = np.column_stack([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec)])
    for frame in (*map(Frame, poles), Frame(poles[0], meridians=True)):
        yield frame, [*lengths, 2 * np.pi]
    # Poles at right angles to the middle of the survey give strips that cross it every way.
    first, second = np.linalg.svd(clusters.mean(axis=0, keepdims=True))[2][1:]
    count = np.clip(_DIRECTIONS_TIMES_CLUSTERS // len(clusters), *_DIRECTIONS)
    for angle in np.pi * (np.arange(count) + 0.5) / count:
        yield Frame(first * np.cos(angle) + second * np.sin(angle)), lengths[:-1]


def _gaps(
    frame: Frame,
    length: float,
    along: FloatArray,
    across: FloatArray,
    weight: FloatArray,
    least: float,
) -> Iterator[tuple[float, Strip]]:
    """Cut the sky into columns, and yield the wide gaps between clusters, whose weight is 0."""
    column = ((along + np.pi) / length).astype(np.int16)
    order = np.argsort(column, kind="stable")
    column, weight = column[order], weight[order]
    stops = (weight == 0) | (np.diff(column, prepend=-1) != 0)
    starts = np.flatnonzero(stops)
    lacking, ends = np.add.reduceat(weight, starts), np.append(starts[1:], len(weight))
    for k in np.flatnonzero(lacking > least):
        rows = slice(starts[k], ends[k])
        running, angles = np.cumsum(weight[rows]), across[order[rows]]
        # On average, the true edge lies one cluster's worth of sky beyond the last cluster.
        low, high = np.interp([1, lacking[k] - 1], running, angles)
        if weight[starts[k]]:
            low = angles[0] - 1e-9
        if ends[k] == len(weight) or column[ends[k]] != column[starts[k]]:
            high = angles[-1] + 1e-9
        start = int(column[starts[k]]) * length - np.pi
        yield lacking[k], Strip(frame, (start, start + length), (low, high))
