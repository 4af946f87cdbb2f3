"""The survey's effective area: as stated or masked, and as the pairs of randoms show it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from clustercal.arrays import SQUARE_DEGREE, FloatArray
from clustercal.catalogs.footprint import Footprint
from clustercal.data import Correlations, Sample, Survey
from clustercal.measure.settings import Settings

# Limits on the effective area over that which the randoms show. Small holes only lower the ratio.
_IMPOSSIBLE_ABOVE = 1.15
_DOUBTFUL_BELOW = 0.7


def effective_areas(
    footprint: Footprint | None, settings: Settings
) -> tuple[float | None, tuple[float, ...]]:
    """Return the effective area if it is known, and that of each slice if the depth varies."""
    area = None if settings.region.area is None else settings.region.area * SQUARE_DEGREE
    if footprint is None or not (footprint.measures_area or (area and footprint.depth)):
        return area, ()
    measured, shares = replace(footprint, region=settings.region).areas(settings.bins.redshift)
    area = area or measured
    return area, () if footprint.depth is None else tuple((area * shares).tolist())


def pair_density(rows: Correlations) -> FloatArray:
    """Return each measured row's share of all pairs of randoms, per steradian of its annulus."""
    assert rows.random_share is not None
    return rows.random_share / rows.solid_angle


def paired_areas(rows: Correlations) -> FloatArray:
    """Return the area that each sample's randoms cover, from their pairs in each measured row.

    Notes
    -----
    The share per steradian of annulus is the fraction of pairs that the edges leave, over the
    area. It falls linearly at small angles, so a line through it gives the area. Holes much
    smaller than the angles do not show.
    """
    density = pair_density(rows)
    random_share = density * rows.solid_angle
    autos = ((rows.first == each) & (rows.second == each) for each in np.unique(rows.first))
    return np.array([_area(rows.theta[own], density[own], random_share[own]) for own in autos])


def _area(theta: FloatArray, density: FloatArray, share: FloatArray) -> float:
    straight = (density > 0.7 * density[:2].mean()) | (np.arange(len(theta)) < 2)
    theta, density, share = theta[straight], density[straight], share[straight]
    mean = np.average(density, weights=share)
    if len(theta) == 1:
        return 1 / mean
    at_zero = np.polyfit(theta, density, 1, w=np.sqrt(share))[1]
    # Bins that are close together give a noisy slope. Allow ten times that of a round survey.
    steepest = 1 + 10 * np.average(theta, weights=share) * np.sqrt(4 * mean / np.pi)
    return 1 / float(np.clip(at_zero, mean, mean * steepest))


def check_area(
    survey: Survey, samples: Sequence[Sample], covered: FloatArray
) -> tuple[Survey, list[str]]:
    """Withhold an area that the randoms, which cover `covered`, rule out; doubt a small one."""
    # The randoms of a split sample may keep to a part of the sky.
    if survey.area is None or survey.split:
        return survey, []
    covered = covered.reshape(samples[-1].slice_index + 1, -1).max(axis=1)
    stated = survey.areas(len(covered))
    ratio = stated / covered

    def comparison(index: np.intp) -> str:
        return (
            f"The effective area of slice {index + 1} is {stated[index] / SQUARE_DEGREE:,.0f} "
            f"square degrees, but its randoms cover about {covered[index] / SQUARE_DEGREE:,.0f}."
        )

    cure = "Set [region] area to what is left after every cut, or give a [randoms] footprint."
    if ratio.max() > _IMPOSSIBLE_ABOVE:
        note = f"{comparison(ratio.argmax())} It is left out, so counts cannot be fitted. {cure}"
        return replace(survey, area=None, area_error=0.0, slice_areas=()), [note]
    if ratio.min() < _DOUBTFUL_BELOW:
        note = f"{comparison(ratio.argmin())} Unless holes explain that, counts will mislead."
        return survey, [f"{note} {cure}"]
    return survey, []
