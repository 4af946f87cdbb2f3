"""A range of right ascension and declination."""

from dataclasses import dataclass

import numpy as np

from clustercal.arrays import BoolArray, FloatArray
from clustercal.errors import InputError


@dataclass(frozen=True)
class Region:
    """A part of the sky, as ranges [low, high) of RA and Dec."""

    ra: tuple[float, float] = (0.0, 360.0)
    """Range in degrees, running east: `300 90` wraps through zero."""
    dec: tuple[float, float] = (-90.0, 90.0)
    """Range in degrees."""

    def check(self, section: str) -> None:
        """Refuse ranges that are empty or off the sphere."""
        if self.ra[0] == self.ra[1] or max(map(abs, self.ra)) > 360 or self._width == 0:
            raise InputError(f"[{section}] ra must be two different angles, in degrees.")
        if not -90 <= self.dec[0] < self.dec[1] <= 90:
            raise InputError(f"[{section}] dec must be two rising angles from -90 to 90 degrees.")

    @property
    def _width(self) -> float:
        span = self.ra[1] - self.ra[0]
        return 360.0 if span >= 360 else span % 360

    def contains(self, ra: FloatArray, dec: FloatArray, margin: float = 0.0) -> BoolArray:
        """Say which points lie inside, or could lie within `margin` of it. All are radians."""
        low, high = np.radians(self.dec)
        inside = (dec >= low - margin) & (dec < (high + margin if self.dec[1] < 90 else np.inf))
        if self._width < 360:
            pad = margin and margin / np.cos(np.minimum(np.abs(dec) + margin, np.pi / 2))
            pad = np.minimum(pad, np.pi)
            east = (ra - np.radians(self.ra[0] % 360) + pad) % (2 * np.pi)
            inside &= east < np.radians(self._width) + 2 * pad
        return inside
